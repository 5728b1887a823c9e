"""A grid, with the results that it has so far."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.text import size_text
from jaxrl_bias.engine import devices, plan
from jaxrl_bias.engine.groups import Group, make_groups
from jaxrl_bias.experiment import identity
from jaxrl_bias.experiment.expansion import Configuration, Grid
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import column_names, seeds_with_room, to_dataset, to_results
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.result import Label, Result

log = logging.getLogger("jaxrl_bias")

MAX_STATISTICS_BYTES = 2 * 10**9
MAX_RUNS = 10**11


class Sweep:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.groups = grid, make_groups(grid.configurations)
        axes = [(o, name) for c in grid.configurations for o in c.swept for name in c.swept[o]]
        metrics = {name for group in self.groups for name in group.metrics}
        with located(grid.experiment.origin):
            self.kept = _kept_seeds(grid, self.groups)
            self._columns = column_names(axes, metrics, grid.experiment.kind)
        group_of = {index: group for group in self.groups for index in group.indices}
        prints = identity.fingerprints(grid)
        self.results = [
            self._blank(c, group_of[i], prints[i]) for i, c in enumerate(grid.configurations)
        ]
        deciding = [prints, str(grid.seeds), str(self.kept), repr(grid.exact)]
        self.identity = identity.digest(json.dumps(deciding).encode())
        self.work_unit = self.groups[0].schedule.work_unit

    def remaining(self) -> list[Seeds]:
        return [self.grid.seeds - result.finished for result in self.results]

    def work_left(self) -> int:
        """Steps or episodes, summed over runs."""
        lengths = (configuration.schedule.work for configuration in self.grid.configurations)
        return sum(len(seeds) * n for seeds, n in zip(self.remaining(), lengths, strict=True))

    def lay_out(self) -> list[plan.Layout]:
        memory = plan.usable_memory(self.grid.options.memory_gigabytes)
        with located(self.grid.experiment.origin):
            return plan.make_layouts(self.groups, self.remaining(), memory)

    def lay_out_again(self, stored: list[plan.Layout] | None) -> list[plan.Layout]:
        """The layouts of a checkpoint if they fit here, so that its wave can go on."""
        if stored is None:
            return self.lay_out()
        needed = max(plan.layout_bytes(layout, self.groups, self.remaining()) for layout in stored)
        given = self.grid.options.memory_gigabytes
        if needed <= (given * 1e9 if given else devices.free_memory()):
            return stored
        problem = f"The checkpoint needs {size_text(needed)} of memory"
        require(
            given,
            f"{problem}, which is not free here. Resume on a larger machine, or set "
            "memory_gigabytes to start its unfinished runs again",
        )
        log.warning("%s, so its unfinished runs start again", problem)
        return self.lay_out()

    def reuse(self, dataset: xr.Dataset) -> bool:
        """Take over the stored results that still hold. Returns whether nothing of them is lost."""
        stored, wanted = to_results(dataset), {result.label.fingerprint for result in self.results}
        usable = {
            old.label.fingerprint: old
            for old in stored
            if old.label.fingerprint in wanted and not old.finished - self.grid.seeds
        }
        lacking = {key: (old.finished & self.kept) - old.kept for key, old in usable.items()}
        if self.grid.options.curves_megabytes > dataset.attrs.get("curves_megabytes", 0):
            usable = {key: old for key, old in usable.items() if not lacking[key]}
        elif gaps := [seeds.ranges[0].start for seeds in lacking.values() if seeds]:
            # A smaller grid has room for more curves, but they are not worth running again for.
            self.kept &= Seeds.of([range(min(gaps))])
            self.results = [result.blank(self.kept) for result in self.results]
        for result in self.results:
            if old := usable.get(result.label.fingerprint):
                result.absorb(old)
        return all(
            old.label.fingerprint in usable and not (old.finished & old.kept) - self.kept
            for old in stored
        )

    def dataset(self, folder: Path, results: Sequence[Result] | None = None) -> xr.Dataset:
        experiment = self.grid.experiment
        attrs = {
            "name": experiment.name,
            "kind": experiment.kind,
            "description": str(experiment.document.get("description", "")),
            "experiment": experiment.to_toml(folder),
            "versions": json.dumps(identity.library_versions()),
            "device": devices.describe(),
            "seeds": str(self.grid.seeds),
            "complete": int(not self.work_left()),
            "identity": self.identity,
            "curves_megabytes": self.grid.options.curves_megabytes,
        }
        swept = {column: owner for (owner, _), column in self._columns.items()}
        dataset = to_dataset(results or self.results, self.groups[0].schedule.unit, swept, attrs)
        dataset = dataset.assign(self.grid.exact.variables() if self.grid.exact else {})
        dataset.encoding["source"] = str((folder / store.RESULTS).resolve())  # as `load` gives it
        return dataset

    def _blank(self, c: Configuration, group: Group, fingerprint: str) -> Result:
        swept = {self._columns[o, name]: v for o in c.swept for name, v in c.swept[o].items()}
        label = Label(c.label, c.env_name, swept, json.dumps(c.settings), fingerprint)
        times = np.array(c.schedule.times)
        moments = {n: Moments.empty((len(times), *shape)) for n, shape in group.metrics.items()}
        return Result(label, times, self.kept, moments, truth=c.runnable.truth())


def _kept_seeds(grid: Grid, groups: Sequence[Group]) -> Seeds:
    """The first seeds, as many as have room for their own curves. Refuses an absurd grid."""
    count = len(grid.configurations)
    runs = count * len(grid.seeds)
    require(
        runs <= MAX_RUNS,
        f"{count:,} configurations x {len(grid.seeds):,} seeds is {runs:,} runs, and the limit is "
        f"{MAX_RUNS:,}; lower seeds",
    )
    cells = count * len({time for group in groups for time in group.schedule.times})
    columns = {name: math.prod(shape) for group in groups for name, shape in group.metrics.items()}
    statistics = 32 * cells * sum(columns.values())
    require(
        statistics <= MAX_STATISTICS_BYTES,
        f"the statistics alone would take {size_text(statistics)}, and the limit is "
        f"{size_text(MAX_STATISTICS_BYTES)}; lower records, or sweep fewer values",
    )
    scalars = {name for group in groups for name in group.scalars}
    kept = grid.seeds.first(seeds_with_room(grid.options.curves_megabytes, cells * len(scalars)))
    require(
        grid.experiment.kind != "one_state" or kept == grid.seeds,
        f"medians need every seed's curves, and there is room for {len(kept):,}; "
        "lower seeds or records, or raise curves_megabytes",
    )
    return kept
