"""The host's loop: each program, its waves, and the calls of each wave, with saving in between."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import pandas as pd
import xarray as xr

from jaxrl_bias.core.errors import TaskError, UserError
from jaxrl_bias.engine import devices, pacing, plan
from jaxrl_bias.engine.folder import Folder
from jaxrl_bias.engine.plan import Layout
from jaxrl_bias.engine.program import Program
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.results.result import Result
from jaxrl_bias.simulators import pools

log = logging.getLogger("jaxrl_bias")

_PUBLISH_SECONDS = 5.0
_CHECKPOINT_SECONDS = 30.0
_TRIAL_SECONDS = 3.0
_MARGIN = 1.1  # on a program that is too large, since not all of its memory shrinks with its waves


class Record(NamedTuple):
    """One configuration at one record, over the seeds that have reached it."""

    agent: str
    env: str
    settings: dict[str, Any]  # the swept ones
    time: int  # the step or episode
    seeds: int
    metrics: dict[str, float]  # means
    by_seed: pd.DataFrame  # a column for each metric, and a row for each seed whose curves are kept


class Progress(NamedTuple):
    """Steps or episodes, summed over runs."""

    done: float
    total: int
    unit: str
    seconds: float  # of training, without compilation


class Runner:
    def __init__(
        self,
        folder: Folder,
        callbacks: list[Callable[[Record], None]],
        progress: Callable[[Progress], None] | None,
    ) -> None:
        self.sweep, self.folder = folder.sweep, folder
        self.callbacks, self.progress = callbacks, progress
        self.total, self.done, self.seconds = 0, 0.0, 0.0
        self.publishing = pacing.Periodic(_PUBLISH_SECONDS)
        self.saving = pacing.Periodic(
            _CHECKPOINT_SECONDS, self.sweep.grid.options.checkpoint_seconds
        )
        self.layouts: list[Layout] = []
        self.resumed: Layout | None = None  # the one that holds a checkpoint's wave
        self.sized: set[int] = set()  # the groups whose memory XLA has given

    def run(self) -> xr.Dataset:
        """Train what the folder lacks. On SIGTERM or Ctrl-C, save and raise `Interrupted`."""
        if not devices.gather(self.folder.main.path.exists())[0]:
            self.sweep.lay_out()  # refuses what cannot fit, before a folder is made for it
        with self.folder.main.locked() if devices.is_leader() else nullcontext():
            self.folder.read()
            self.layouts = self.sweep.lay_out_again(self.folder.layouts())
            if self.layouts == self.folder.layouts():
                self.resumed = next(filter(self._has_work, self.layouts), None)
            self.folder.prepare()
            self.total = self.sweep.work_left()
            while layout := next(filter(self._has_work, self.layouts), None):
                if not self._try_layout(layout):
                    self.layouts = self.sweep.lay_out()
            return self.folder.finish()

    def _has_work(self, layout: Layout) -> bool:
        return any(any(self.sweep.remaining(self.sweep.groups[i])) for i in layout.groups)

    def _try_layout(self, layout: Layout) -> bool:
        """Train all of a layout's waves. False if it turns out to be the wrong size."""
        program, wave = program_of(self.sweep, layout), None
        try:
            self._compile(program)
            if self._must_resize(layout, program):
                return False
            with pacing.deferred_signals() as signals:
                pace = pacing.Pace()
                for wave in waves_of(self.sweep, program):
                    with pools.released_after():
                        self._run_wave(wave, pace, signals)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if not self._can_retry(layout, wave):
                raise UserError(
                    "a device ran out of memory. Free some and run again to resume, or lower "
                    "memory_gigabytes to start the runs under way again in smaller waves"
                ) from error
            log.warning("The device ran out of memory. Trying smaller waves")
            self.sweep.halve(layout)
            return False
        return True

    def _compile(self, program: Program) -> None:
        log.info("Compiling")
        seconds = _seconds_of(program.compile)
        for task in (self.saving, self.publishing):  # compiling has made nothing to save or show
            task.postpone(seconds)

    def _must_resize(self, layout: Layout, program: Program) -> bool:
        """A CPU's waves are sized for its cache, and a checkpoint's must stay as they are."""
        if devices.on_cpu() or layout is self.resumed:
            return False
        needed = devices.gather(program.needed_bytes())[0]
        is_too_large, is_new = needed > self.sweep.memory.device, not self.sized & {*layout.groups}
        self.sized |= {*layout.groups}
        if is_too_large or is_new:
            self.sweep.correct_estimate(layout, needed * (_MARGIN if is_too_large else 1))
        return is_too_large or (is_new and self.sweep.could_save_waves(self.layouts))

    def _can_retry(self, layout: Layout, wave: Wave | None) -> bool:
        """Smaller waves would lose any training so far, and other hosts would not follow."""
        has_trained = layout is self.resumed or bool(wave and wave.time)
        is_smallest = layout.shapes == [(1, 1)]
        return not (has_trained or is_smallest or devices.on_cpu() or jax.process_count() > 1)

    def _run_wave(self, wave: Wave, pace: pacing.Pace, signals: list[int]) -> None:
        work, clock = wave.work, time.perf_counter()
        if self.folder.restore(wave):
            log.info("Resuming from the checkpoint")
            self.total -= work * wave.time // wave.end
        else:
            self.folder.begin(wave)
        while not wave.done:
            start = wave.time
            try:
                _call(wave, pace)
            except TaskError:
                self._keep_finished_work(wave)
                raise
            if wave.done:
                self._finish(wave)
            self.done += work * (wave.time - start) / wave.end
            self._announce(wave, start)
            self._save_if_due(wave, signals)
            now = time.perf_counter()
            self.seconds, clock = self.seconds + now - clock, now
            if self.progress:
                self.progress(Progress(self.done, self.total, self.sweep.work_unit, self.seconds))

    def _save_if_due(self, wave: Wave, signals: list[int]) -> None:
        """Save and publish when the leader says that it is time, and stop on any host's signal."""
        save, publish = (devices.gather(p.is_due())[0] for p in (self.saving, self.publishing))
        stop = int(max(devices.gather(signals[0] if signals else 0)))
        if stop or save:
            with self.saving.doing():
                self.folder.save(self.layouts, wave)
        if (stop or publish) and devices.is_leader() and self.sweep.work_left():
            with self.publishing.doing():
                self.folder.publish(self._so_far(wave))
        if stop and self.sweep.work_left():
            raise pacing.Interrupted(stop)

    def _keep_finished_work(self, failed: Wave) -> None:
        """The failed call has spoilt its wave's states, so of those only a checkpoint is left."""
        if jax.process_count() > 1:  # the other hosts are not here, and would be waited for
            return
        if not self.folder.has_saved(failed):
            self.folder.save(self.layouts, None)
        if failed.time or any(result.finished for result in self.sweep.results):
            self.folder.publish(self._so_far(failed))

    def _finish(self, wave: Wave) -> None:
        self.folder.keep(wave)
        wave.add_to(self.sweep.results)
        wave.states = None  # free the devices for the next wave

    def _so_far(self, wave: Wave) -> list[Result]:
        """The finished runs' results, with the records of those under way."""
        if wave.done:
            return self.sweep.results
        results = [result.copy() for result in self.sweep.results]
        wave.add_to(results)
        return results

    def _announce(self, wave: Wave, start: int) -> None:
        """Call back for each record that the last call crossed."""
        crossed = [
            range(runs.records_by(start), runs.records_by(wave.time)) for runs in wave.groups
        ]
        if not (self.callbacks and devices.is_leader() and any(crossed)):
            return
        results = self._so_far(wave)
        for runs, records in zip(wave.groups, crossed, strict=True):
            for index, i in itertools.product(dict(runs.run_sets()), records):
                record = _record(results[index], runs.group.scalars, i)
                for callback in self.callbacks:
                    callback(record)


def _record(result: Result, metrics: list[str], i: int) -> Record:
    label, at = result.label, {name: result.moments[name].at(i) for name in metrics}
    means = {name: float(moments.mean) for name, moments in at.items() if moments.size}
    seeds = int(max(moments.size for moments in at.values()))
    values = {name: curves[:, i] for name, curves in result.curves.items()}
    by_seed = pd.DataFrame(values, pd.Index(result.kept.array(), name="seed")).dropna(how="all")
    return Record(label.agent, label.env, label.swept, int(result.times[i]), seeds, means, by_seed)


def program_of(sweep: Sweep, layout: Layout) -> Program:
    groups = [sweep.groups[index] for index in layout.groups]
    on = devices.all_devices()[: layout.devices_here()]
    return Program(groups, layout.whole_shapes(), on, len(sweep.kept))


def waves_of(sweep: Sweep, program: Program) -> Iterator[Wave]:
    """The waves that are left of one program."""
    cuts = map(plan.cut, map(sweep.remaining, program.groups), program.shapes)
    for blocks in itertools.zip_longest(*cuts, fillvalue=[]):
        yield Wave(program, blocks, sweep.kept)


def estimate_seconds(sweep: Sweep, layout: Layout) -> float:
    """For one program, by the speed of its first wave once every agent is learning."""
    program = program_of(sweep, layout)
    compiling, wave = _seconds_of(program.compile), next(waves_of(sweep, program))
    with pools.released_after():
        wave.begin()
        wave.skip_warm_up()
        first, pace, seconds = wave.time, pacing.Pace(), 0.0
        while not wave.done and seconds < _TRIAL_SECONDS:
            seconds += _call(wave, pace)
    work = len(sweep.grid.seeds) * sum(len(g.indices) * g.work for g in program.groups)
    return compiling + seconds * (wave.end - first) / (wave.time - first) * work / wave.work


def _call(wave: Wave, pace: pacing.Pace) -> float:
    """Call the program once, and return the seconds that it took."""
    start = wave.time
    if start and start in wave.first_updates():
        pace.restart()
    seconds = _seconds_of(lambda: wave.advance(pace.amount))
    pace.adjust(wave.time - start, seconds)
    pace.amount = int(devices.gather(pace.amount)[0])  # hosts keep to the leader's pace
    return seconds


def _seconds_of(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
