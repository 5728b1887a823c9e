"""A grid, with the results that it has so far."""

import functools
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from jaxrl_bias.core.digests import json_digest
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.text import size_text
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.engine import devices, plan
from jaxrl_bias.engine.groups import Group, make_groups
from jaxrl_bias.experiment import identity
from jaxrl_bias.experiment.expansion import Configuration, Grid
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import column_names, seeds_with_room, to_dataset
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.result import Label, Result

log = logging.getLogger("jaxrl_bias")

MAX_STATISTICS_BYTES = 2 * 10**9
MAX_RUNS = 10**11
_WORTH_COMPILING = 0.8  # again, if that leaves at most this share of the waves
_LIBRARY_BYTES = 7 * 10**8  # once the compiler has started
_CELL_BYTES = 32  # of one metric's statistics at one record
_MDP_COPIES = 4  # in memory at once, while an MDP is solved and put on the devices
_RESULT_COPIES = 5  # in memory at once, while results are written


class Sweep:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.identities = grid, identity.identities(grid.configurations)
        self.groups = make_groups(grid, [own.is_complete for own in self.identities])
        axes = [(o, name) for c in grid.configurations for o in c.swept for name in c.swept[o]]
        metrics = {name for group in self.groups for name in group.metrics}
        with located(grid.experiment.location):
            self.kept = _kept_seeds(grid, self.groups)
            self._columns = column_names(axes, metrics, grid.experiment.kind)
        group_of = {index: group for group in self.groups for index in group.indices}
        pairs = list(zip(self.identities, grid.configurations, strict=True))
        prints = [own.fingerprint(c.schedule) for own, c in pairs]
        self.results = [
            self._blank(c, group_of[i], prints[i]) for i, c in enumerate(grid.configurations)
        ]
        # The fingerprints under which stored work can be trusted.
        self.reusable = {own.fingerprint(c.schedule) for own, c in pairs if own.is_complete}
        keeps = [(group.keeps_states, group.keeps_parameters) for group in self.groups]
        self.digest = json_digest(
            [prints, str(grid.seeds), str(self.kept), keeps, repr(grid.exact)]
        )
        self.memory = plan.usable_memory(grid.options.memory_gigabytes)
        self.work_unit = self.groups[0].schedule.work_unit

    def can_resume(self, groups: Sequence[Group]) -> bool:
        """Whether their code can be shown to be unchanged after a stop."""
        return all(self.identities[i].is_complete for group in groups for i in group.indices)

    def remaining(self, group: Group) -> list[Seeds]:
        """For each of a group's configurations."""
        pairs = zip(group.indices, group.seeds, strict=True)
        return [seeds - self.results[index].finished for index, seeds in pairs]

    def work_left(self) -> int:
        """Steps or episodes, summed over runs."""
        return sum(group.work * sum(map(len, self.remaining(group))) for group in self.groups)

    def demands(self) -> list[plan.Demand]:
        return [plan.demand_of(group, self.remaining(group)) for group in self.groups]

    def process_bytes(self) -> int:
        """About what the host takes beside the waves: libraries, compiling, MDPs and results."""
        leaves = bytes_of([group.leaves for group in self.groups])
        cells = sum(m.size.size for result in self.results for m in result.moments.values())
        curves = sum(len(g.indices) * len(g.scalars) * len(g.schedule.times) for g in self.groups)
        results = _CELL_BYTES * cells + 4 * curves * len(self.kept)
        compiling = sum(group.footprint.compiling for group in self.groups)
        return _LIBRARY_BYTES + compiling + _MDP_COPIES * leaves + _RESULT_COPIES * results

    def lay_out(self) -> list[plan.Layout]:
        with located(self.grid.experiment.location):
            return plan.make_layouts(self.groups, self.demands(), self.memory)

    def correct_estimate(self, layout: plan.Layout, size: float) -> None:
        """From now on, a wave of this layout counts as `size` bytes of a device."""
        scale = size / plan.layout_bytes(layout, self.demands()).device
        for index in layout.groups:
            self.groups[index].memory_scale *= scale

    def could_save_waves(self, layouts: list[plan.Layout]) -> bool:
        """Whether laying out again would leave so few that it is worth compiling for."""
        before, now = (plan.total_waves(own, self.demands()) for own in (layouts, self.lay_out()))
        return now <= _WORTH_COMPILING * before

    def halve(self, layout: plan.Layout) -> None:
        """Make only half of this layout's wave fit, though still one run of each of its groups."""
        demands = self.demands()
        size = plan.layout_bytes(layout, demands).device
        one = max(plan.wave_bytes(demands[i], plan.Shape(1, 1)).device for i in layout.groups)
        self.correct_estimate(layout, size * self.memory.device / max(size / 2, one + 1))

    def lay_out_again(self, stored: list[plan.Layout] | None) -> list[plan.Layout]:
        """The layouts of a checkpoint if they fit here, so that its wave can go on."""
        if stored is None:
            return self.lay_out()
        needed = max(plan.layout_bytes(layout, self.demands()).device for layout in stored)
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

    @functools.cached_property
    def exact_variables(self) -> xr.Dataset:
        return xr.Dataset(self.grid.exact.variables() if self.grid.exact else {})

    def dataset(self, folder: Path, results: Sequence[Result] | None = None) -> xr.Dataset:
        experiment = self.grid.experiment
        attrs = {
            "name": experiment.name,
            "kind": experiment.kind,
            "description": str(experiment.document.get("description", "")),
            "experiment": experiment.to_toml(folder),
            "versions": json.dumps(identity.library_versions()),
            "arithmetic": json.dumps(identity.arithmetic()),
            "device": devices.describe(),
            "seeds": str(self.grid.seeds),
            "complete": int(not self.work_left()),
            "identity": self.digest,
            "curves_megabytes": self.grid.options.curves_megabytes,
            "tuned": json.dumps(self.grid.options.tuned or {}),
        }
        swept = {column: owner for (owner, _), column in self._columns.items()}
        dataset = to_dataset(results or self.results, self.groups[0].schedule.unit, swept, attrs)
        dataset = dataset.assign(self.exact_variables.data_vars)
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
    statistics = _CELL_BYTES * cells * sum(columns.values())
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
