"""One result from jobs that ran the same experiment on different seeds."""

import os
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from jaxrl_bias.core.digests import json_digest
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import Options
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import (
    seeds_with_room,
    swept_owners,
    time_axis,
    to_dataset,
    to_results,
)
from jaxrl_bias.results.directory import EXPERIMENT, PARAMETERS, Directory, atomically
from jaxrl_bias.results.result import Result


def merge_into(
    folder: Path, sources: Sequence[str | os.PathLike[str]], overwrite: bool
) -> xr.Dataset:
    require(sources, "give the results folders to merge")
    paths = [store.results_file(source).parent for source in sources]
    require(
        folder.resolve() not in [path.resolve() for path in paths],
        f"{folder} is one of the folders to merge; give another --out",
    )
    first = store.load(sources[0])
    experiment = Experiment.stored(first.attrs["experiment"], paths[0] / EXPERIMENT)
    megabytes = first.attrs.get("curves_megabytes", Options.curves_megabytes)
    curves = [name for name, variable in first.data_vars.items() if "seed" in variable.dims]
    room = seeds_with_room(megabytes, first["recorded"].size * len(curves))

    results = [result.blank(Seeds()) for result in to_results(first)]
    for source in sources:  # one at a time, so that memory does not grow with their number
        dataset = store.load(source)
        with located(source):
            require(dataset.attrs["complete"], "is unfinished; run its command again to finish it")
            results = _joined(results, to_results(dataset), room, sources[0])

    seeds = str(results[0].finished)
    attrs = {
        key: first.attrs[key] for key in first.attrs if key not in ("kept_seeds", "format_version")
    } | {
        "seeds": seeds,
        "experiment": experiment.override({"seeds": seeds}).to_toml(folder),
        "identity": json_digest([first.attrs["identity"], seeds]),
    }
    merged = to_dataset(results, time_axis(first), swept_owners(first), attrs)
    merged = merged.assign(
        first[[name for name in first.data_vars if name not in merged]].data_vars
    )
    target, arrays = Directory(folder), experiment.large_arrays()
    parameters = {name: path for path in paths for name in Directory(path).hashed(PARAMETERS)}
    with target.locked():
        target.write_arrays(arrays)
        for name, path in parameters.items():
            with atomically(folder / name) as file:
                file.write((path / name).read_bytes())
        set_aside = target.is_ours(store.RESULTS) and not overwrite
        target.replace_results(merged, (arrays | parameters).__contains__, set_aside)
    merged.encoding["source"] = str((folder / store.RESULTS).resolve())
    return merged


def _joined(
    so_far: Sequence[Result], more: Sequence[Result], room: int, first: object
) -> list[Result]:
    require(
        [(r.label.agent, r.label.fingerprint) for r in so_far]
        == [(r.label.agent, r.label.fingerprint) for r in more],
        f"is a different experiment from {first}: its agents, settings, length, code or "
        "library versions differ",
    )
    shared = so_far[0].finished & more[0].finished
    require(not shared, f"its seeds {shared} overlap those of an earlier folder")
    kept = (so_far[0].kept | more[0].kept).first(room)
    joined = [result.blank(kept) for result in so_far]
    for result, *parts in zip(joined, so_far, more, strict=True):
        for part in parts:
            result.absorb(part)
    return joined
