"""A checked experiment, with the results that it has so far."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxrl_bias.core.errors import located, require
from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine import plan as planning
from jaxrl_bias.engine.fingerprint import digest, fingerprint, library_versions, settings_of
from jaxrl_bias.engine.groups import Group, make_groups
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import Configuration, Grid, expand
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.dataset import RESERVED, STATISTICS, TABLE, to_dataset, to_results
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.result import Label, Result

log = logging.getLogger("jaxrl_bias")


class Sweep:
    def __init__(self, experiment: Experiment, grid: Grid | None = None) -> None:
        self.experiment = experiment
        self.grid = grid = grid or expand(experiment)
        self.groups = make_groups(grid.configurations)
        with located(experiment.origin):
            self.kept = planning.kept_seeds(grid, self.groups)
            self._columns = _column_names(grid.configurations, self.groups)
        group_of = {index: group for group in self.groups for index in group.indices}
        self.results = [self._blank(c, group_of[i]) for i, c in enumerate(grid.configurations)]
        prints = [result.label.fingerprint for result in self.results]
        self.identity = digest(json.dumps([prints, str(grid.seeds), str(self.kept)]).encode())

    def remaining(self) -> list[Seeds]:
        return [self.grid.seeds - result.finished for result in self.results]

    def work_left(self) -> int:
        """Steps or episodes, summed over runs."""
        lengths = (configuration.schedule.length for configuration in self.grid.configurations)
        return sum(len(seeds) * n for seeds, n in zip(self.remaining(), lengths, strict=True))

    @property
    def unit(self) -> str:
        return self.groups[0].schedule.unit

    def lay_out(self, memory: int | None = None) -> list[planning.Layout]:
        memory = memory or planning.memory_for(self.grid)
        with located(self.experiment.origin):
            return planning.make_layouts(self.groups, self.remaining(), memory)

    def lay_out_again(self, stored: list[planning.Layout] | None) -> list[planning.Layout]:
        """The layouts of a checkpoint if they fit here, so that its wave can go on."""
        if stored is None:
            return self.lay_out()
        needed = max(planning.bytes_here(plan, self.groups, self.remaining()) for plan in stored)
        given = self.grid.options.memory_gigabytes
        if needed <= (given * 1e9 if given else machine.free_memory()):
            return stored
        problem = f"The checkpoint needs {planning.size_text(needed)} of memory"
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
        attrs = provenance(self.experiment, folder) | {
            "seeds": str(self.grid.seeds),
            "complete": int(not self.work_left()),
            "identity": self.identity,
            "curves_megabytes": self.grid.options.curves_megabytes,
        }
        swept = {column: owner for (owner, _), column in self._columns.items()}
        return to_dataset(results or self.results, self.unit, swept, attrs)

    def _blank(self, configuration: Configuration, group: Group) -> Result:
        label = Label(
            configuration.label,
            configuration.env_name,
            {self._columns[axis]: value for axis, value in configuration.swept.items()},
            json.dumps(settings_of(configuration)),
            fingerprint(configuration, group, self.grid.options.keep_parameters),
        )
        times = np.array(configuration.schedule.times)
        moments = {
            name: Moments.empty((len(times), *shape)) for name, shape in group.metrics.items()
        }
        return Result(label, times, self.kept, moments, truth=_truth(configuration, group))


def provenance(experiment: Experiment, folder: Path) -> dict[str, Any]:
    """The attributes that say where a dataset came from."""
    return {
        "name": experiment.name,
        "kind": experiment.kind,
        "description": str(experiment.document.get("description", "")),
        "experiment": experiment.to_toml(folder),
        "versions": json.dumps(library_versions()),
        "device": machine.describe(),
    }


def column_names(
    axes: Iterable[tuple[str, str]], metrics: Iterable[str], reserved: Iterable[str]
) -> dict[tuple[str, str], str]:
    """Each (owner, setting) goes by the setting's name, or by `owner.setting` if that is taken."""
    suffixes = ("", *(f"_{statistic}" for statistic in STATISTICS))
    taken = {*reserved, *(metric + suffix for metric in metrics for suffix in suffixes)}
    axes = dict.fromkeys(axes)
    uses = Counter(name for _, name in axes)
    return {
        (owner, name): f"{owner}.{name}" if name in taken or uses[name] > 1 else name
        for owner, name in axes
    }


def _truth(configuration: Configuration, group: Group) -> dict[str, np.ndarray]:
    env = configuration.task.env
    if not isinstance(env, Solved):
        return {}
    start, v = np.asarray(env.tables.start, np.float64), np.asarray(env.truth.v)
    truth = {"v_star": start @ v, "several_starts": np.float64(np.count_nonzero(start) > 1)}
    if group.shows_table:
        truth["q_star"] = np.where(env.scored_pairs(), env.truth.q, np.nan)
    return truth


def _column_names(
    configurations: Sequence[Configuration], groups: Sequence[Group]
) -> dict[tuple[str, str], str]:
    metrics = {name for group in groups for name in group.metrics}
    taken = RESERVED | {f"{name}_{part}" for name in (*metrics, TABLE) for part in STATISTICS}
    clashes = ", ".join(metrics & (taken | {TABLE}))
    require(not clashes, f"metrics: the name {clashes} is taken")
    return column_names((axis for c in configurations for axis in c.swept), metrics, taken)
