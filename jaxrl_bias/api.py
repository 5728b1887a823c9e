"""`jb.run`, `jb.plan` and `jb.merge`: from an experiment, through the engine, to the report.

The engine and the report take a second to import, so a mistake in a file is reported before that.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl_bias.core.control import reproducible
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import expand

if TYPE_CHECKING:
    import xarray as xr

    from jaxrl_bias.engine.runner import Progress, Record
    from jaxrl_bias.report.forecast import Forecast

Source = str | os.PathLike[str] | Experiment


@reproducible()
def run(
    experiment: Source,
    *,
    seeds: int | str | range | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    report: bool = True,
    tensorboard: bool = False,
    callback: "Callable[[Record], None] | None" = None,
    progress: "Callable[[Progress], None] | None" = None,
) -> "xr.Dataset":
    """Run an experiment into `out`, by default results/<name>, and return its results.

    Only what the folder does not already hold is computed, and an interrupted run resumes.
    `callback` gets a `Record` each time that a wave of seeds passes one. With `tensorboard`,
    live curves go into the folder's tensorboard/.
    """
    experiment = prepare(experiment, seeds, steps, episodes, set)
    folder = results_folder(experiment, out)
    with experiment.reading_code():
        grid = expand(experiment)
        from jaxrl_bias.engine import devices, runner
        from jaxrl_bias.engine.folder import Folder
        from jaxrl_bias.engine.sweep import Sweep
        from jaxrl_bias.results.tensorboard import TensorBoard

        board = TensorBoard(folder) if tensorboard else None
        callbacks: list[Any] = [own for own in (board and board.add, callback) if own is not None]
        dataset = runner.Runner(Folder(folder, Sweep(grid), overwrite), callbacks, progress).run()
    if board and devices.is_leader():
        board.finish(dataset)
    return _reported(dataset, folder, report and devices.is_leader())


@reproducible()
def plan(
    experiment: Source,
    *,
    seeds: int | str | range | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    trial: bool = False,
) -> "Forecast":
    """What a run would take, without training. With `trial`, a few seconds' training times it."""
    experiment = prepare(experiment, seeds, steps, episodes, set)
    with experiment.reading_code():
        grid = expand(experiment)
        from jaxrl_bias.engine.sweep import Sweep
        from jaxrl_bias.report.forecast import forecast

        return forecast(Sweep(grid), trial)


def merge(
    *sources: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overwrite: bool = False,
    report: bool = True,
) -> "xr.Dataset":
    """Merge finished results folders into `out`, as if one job had run all their seeds."""
    from jaxrl_bias.results.merging import merge_into

    folder = Path(out).expanduser()
    return _reported(merge_into(folder, sources, overwrite), folder, report)


def prepare(
    source: Source, seeds: Any, steps: Any, episodes: Any, changes: Mapping[str, Any] | None
) -> Experiment:
    require(steps is None or episodes is None, "give steps or episodes, not both")
    given = {"seeds": seeds, "steps": steps, "episodes": episodes}
    given = {key: value for key, value in given.items() if value is not None}
    return Experiment.load(source).override({**(changes or {}), **given})


def results_folder(experiment: Experiment, out: str | os.PathLike[str] | None) -> Path:
    if out is not None:
        return Path(out).expanduser()
    name = experiment.name
    with located(experiment.location):
        require(Path(name).name == name and name.strip("."), f"name: {name!r} cannot name a folder")
    return Path("results", name)


def _reported(dataset: "xr.Dataset", folder: Path, report: bool) -> "xr.Dataset":
    if report:
        from jaxrl_bias.report.page import write_report

        write_report(dataset, folder)
    return dataset
