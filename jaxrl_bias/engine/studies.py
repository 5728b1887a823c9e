"""Running a study: each case in turn, in waves of seeds spread over this host's devices."""

import functools
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine import pacing
from jaxrl_bias.engine.fingerprint import digest, library_versions
from jaxrl_bias.engine.plan import size_text
from jaxrl_bias.engine.progress import Progress
from jaxrl_bias.engine.study_design import Case, read_design
from jaxrl_bias.engine.sweep import column_names, provenance
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.objects import storable, table_of
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import moments
from jaxrl_bias.results.dataset import RESERVED, to_dataset
from jaxrl_bias.results.result import Label, Result
from jaxrl_bias.studies import lab, one_state

log = logging.getLogger("jaxrl_bias")

_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**22, 2**27  # that one wave may hold on a device
_TAKEN = RESERVED | {"variables", "split", "snr", "shown_snr", "split_mse", "best_split"}

_keys = jax.jit(jax.vmap(jax.random.key))
_trials = jax.jit(jax.vmap(lab.trial, (None, None, 0, None)), static_argnums=3)
_start = jax.jit(jax.vmap(one_state.start, (None, None, 0)))
_advance = jax.jit(jax.vmap(one_state.advance, (None, None, 0, None)))
_measure = jax.jit(jax.vmap(one_state.measure, (None, None, 0)))
_reduce = jax.jit(moments.reduce)


class Study:
    """An experiment of kind "estimators" or "one_state", checked and not yet computed."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.design = design = read_design(experiment)
        self._trains = design.unit == "step"
        self._work_unit = "network step" if self._trains else "trial"
        network_steps = sum(case.rule.members for case in design.cases) * design.times[-1]
        self._work = len(design.seeds) * (network_steps if self._trains else len(design.cases))
        axes = [axis for case in design.cases for axis in case.swept]
        self._columns = column_names(axes, (*lab.METRICS, *one_state.METRICS), _TAKEN)

    def __str__(self) -> str:
        cases, seeds = self.design.cases, self.design.seeds
        peak = max(4 * case.footprint * self._shape(case)[1] for case in cases)
        return (
            f"{self.experiment.name}: {len(cases):,} configurations x {len(seeds):,} seeds, "
            f"{self._work:,} {self._work_unit}s in all\n"
            f"devices: {machine.describe()}\n"
            f"memory: about {size_text(peak)} a device\n"
            f"per-seed values: kept for {len(self.design.kept):,} seeds; statistics cover all"
        )

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides the results."""
        design = self.design
        splits = design.splits and table_of(design.splits)
        return digest(json.dumps([self._fingerprints, str(design.seeds), splits]).encode())

    def compute(
        self, folder: Path, progress: Callable[[Progress], None] | None = None
    ) -> xr.Dataset:
        """The results, to be stored in `folder`. Writes nothing."""
        log.info("Compiling")
        attrs = provenance(self.experiment, folder)
        attrs |= {"seeds": str(self.design.seeds), "complete": 1, "identity": self.identity}
        done, began = 0.0, time.perf_counter()

        def report(work: float) -> None:
            nonlocal done
            done += work
            if progress:
                progress(Progress(done, self._work, self._work_unit, time.perf_counter() - began))

        design = self.design
        results = [
            self._run(case, fingerprint, report)
            for case, fingerprint in zip(design.cases, self._fingerprints, strict=True)
        ]
        owners = {column: owner for (owner, _), column in self._columns.items()}
        dataset = to_dataset(results, design.unit, owners, attrs)
        return _with_splits(dataset, design.splits) if design.splits else dataset

    def _run(self, case: Case, fingerprint: str, report: Callable[[float], None]) -> Result:
        design = self.design
        swept = {self._columns[axis]: value for axis, value in case.swept.items()}
        label = Label(case.label, case.table, swept, _settings(case), fingerprint)
        result = Result(label, np.array(design.times), design.kept, finished=design.seeds)
        for seeds, keys in _waves(design.seeds, *self._shape(case)):
            if self._trains:
                curves = _train(case, keys, design.times, len(seeds), report)
            else:
                curves = jax.device_get(_trials(case.problem, case.rule, keys, design.times))
                report(len(seeds))
            counted = np.arange(len(keys)) < len(seeds)
            reduced = {name: _reduce(curve, counted) for name, curve in curves.items()}
            result.add_moments(jax.tree.map(moments.Moments.from_device, reduced), None)
            if seeds & design.kept:
                result.add_curves(seeds.array(), curves)
        return result

    def _shape(self, case: Case) -> tuple[int, int]:
        """The devices, and the runs on each, that make the fewest waves and the least padding."""
        seeds = len(self.design.seeds)
        devices = min(jax.local_device_count(), seeds)
        room = _CPU_NUMBERS if machine.on_cpu() else _ACCELERATOR_NUMBERS
        waves = math.ceil(seeds / (devices * max(1, room // case.footprint)))
        return devices, math.ceil(seeds / (devices * waves))

    @functools.cached_property
    def _fingerprints(self) -> list[str]:
        """Of each case. The traced program stands for our code and the user's alike."""
        times = self.design.times

        @jax.jit
        def run(problem: Any, rule: Any, key: Array) -> Any:
            if not self._trains:
                return lab.trial(problem, rule, key, times)
            fit = one_state.advance(problem, rule, one_state.start(problem, rule, key), times[-1])
            return one_state.measure(problem, rule, fit)

        def fingerprint(case: Case) -> str:
            traced = run.trace(case.problem, case.rule, jax.random.key(0))
            code = traced.lower(lowering_platforms=("cpu",)).as_text()
            return digest(json.dumps([_settings(case), times, library_versions(), code]).encode())

        return list(map(fingerprint, self.design.cases))


def _waves(seeds: Seeds, devices: int, width: int) -> Iterator[tuple[Seeds, Array]]:
    """Each wave's seeds, and their keys, padded to one shape and spread over the devices."""
    mesh = Mesh(np.array(jax.local_devices()[:devices]), ("runs",))
    while wave := seeds.first(devices * width):
        padded = np.resize(wave.array(), devices * width)
        yield wave, _keys(jax.device_put(padded, NamedSharding(mesh, PartitionSpec("runs"))))
        seeds -= wave


def _train(
    case: Case, keys: Array, times: tuple[int, ...], runs: int, report: Callable[[float], None]
) -> dict[str, np.ndarray]:
    """Each metric [keys, times], in stretches of about a second. The first `runs` are real."""
    given = case.problem, case.rule
    # Placed as `_advance` returns them, or it would compile twice.
    fits = jax.device_put(_start(*given, keys), keys.sharding)
    records, step, pace = [], 0, pacing.Pace()
    for stop in times:
        while step < stop:
            steps, began = min(pace.ticks, stop - step), time.perf_counter()
            fits = jax.block_until_ready(_advance(*given, fits, steps))
            pace.adjust(steps, time.perf_counter() - began)
            step += steps
            report(runs * case.rule.members * steps)
        records.append(jax.device_get(_measure(*given, fits)))
    return jax.tree.map(lambda *values: np.stack(values, 1), *records)


def _settings(case: Case) -> str:
    tables = {"agent": case.rule, "env": case.problem}
    return json.dumps(storable({k: table_of(v) for k, v in tables.items()}))


def _with_splits(dataset: xr.Dataset, splits: lab.Splits) -> xr.Dataset:
    return dataset.assign_coords(
        split=np.arange(1, splits.samples), shown_snr=list(splits.snrs), snr=lab.SNRS
    ).assign(
        split_mse=(("shown_snr", "split"), np.asarray(splits.mse())),
        best_split=("snr", np.asarray(splits.best())),
    )
