"""The host's loop: programs, their waves, and stretches of each, with saving in between."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine import layout, pacing, policies
from jaxrl_bias.engine.checkpoint import Checkpoint
from jaxrl_bias.engine.plan import Layout
from jaxrl_bias.engine.program import Program
from jaxrl_bias.engine.progress import Progress, Record
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.envs import simulators
from jaxrl_bias.results import store
from jaxrl_bias.results.result import Result

log = logging.getLogger("jaxrl_bias")

_PUBLISH_SECONDS = 5.0
_CHECKPOINT_SECONDS = 30.0


def waves_of(sweep: Sweep, plan: Layout) -> Iterator[Wave]:
    """The waves that are left."""
    groups, shapes = [sweep.groups[index] for index in plan.groups], plan.whole_shapes()
    program = Program(groups, shapes, plan.devices_here())
    remaining = sweep.remaining()
    cuts = [
        layout.cut([remaining[index] for index in group.indices], shape)
        for group, shape in zip(groups, shapes, strict=True)
    ]
    for blocks in itertools.zip_longest(*cuts, fillvalue=[]):
        yield Wave(program, blocks, sweep.kept)


class Runner:
    def __init__(
        self,
        sweep: Sweep,
        folder: Path,
        callback: Callable[[Record], None] | None = None,
        progress: Callable[[Progress], None] | None = None,
    ) -> None:
        self.sweep, self.folder = sweep, folder
        self.callback, self.progress = callback, progress
        self.checkpoint = Checkpoint(folder, sweep.identity)
        self.total, self.done, self.seconds = sweep.work_left(), 0.0, 0.0
        self.publishing = pacing.Chore(_PUBLISH_SECONDS)
        self.saving = pacing.Chore(_CHECKPOINT_SECONDS, sweep.grid.options.checkpoint_seconds)

    def run(self, layouts: list[Layout]) -> None:
        """Train all that is left. On SIGTERM or Ctrl-C, save and raise `Interrupted`."""
        for plan in layouts:
            waves = waves_of(self.sweep, plan)
            if first := next(waves, None):
                self._compile(first)
                with pacing.deferred_signals() as signals:
                    pace = pacing.Pace()
                    for wave in itertools.chain([first], waves):
                        with simulators.released_after():
                            self._train(wave, pace, layouts, signals)

    def _compile(self, wave: Wave) -> None:
        """Compiling makes nothing to save or to show, so it brings no chore nearer."""
        log.info("Compiling")
        began = time.monotonic()
        wave.compile()
        for chore in (self.saving, self.publishing):
            chore.postpone(time.monotonic() - began)

    def _train(
        self, wave: Wave, pace: pacing.Pace, layouts: list[Layout], signals: list[int]
    ) -> None:
        """Run one wave to its end."""
        work, clock = wave.work, time.perf_counter()
        if self.checkpoint.restore(wave):
            log.info("Resuming from the checkpoint")
            self.total -= work * wave.tick // wave.ticks
        else:
            wave.begin()
        while not wave.done:
            start = wave.tick
            if start in wave.dearer_at():
                pace.restart()
            began = time.perf_counter()
            wave.advance(pace.ticks)
            pace.adjust(wave.tick - start, time.perf_counter() - began)
            if wave.done:
                self._finish(wave)
            self.done += work * (wave.tick - start) / wave.ticks
            self._announce(wave, start)

            pace.ticks = int(machine.gather(pace.ticks)[0])  # hosts keep to the leader's pace
            self._do_chores(wave, layouts, signals)
            now = time.perf_counter()
            self.seconds, clock = self.seconds + now - clock, now
            if self.progress:
                self.progress(Progress(self.done, self.total, self.sweep.unit, self.seconds))

    def _do_chores(self, wave: Wave, layouts: list[Layout], signals: list[int]) -> None:
        """Save and publish when the leader says that it is time, and stop on any host's signal."""
        save, publish = (machine.gather(c.is_due())[0] for c in (self.saving, self.publishing))
        stop = int(max(machine.gather(signals[0] if signals else 0)))
        if stop or save:
            self._save(wave, layouts)
        if stop or publish:
            self._publish(wave)
        if stop and self.sweep.work_left():
            raise pacing.Interrupted(stop)

    def _finish(self, wave: Wave) -> None:
        if self.sweep.grid.options.keep_parameters:
            policies.save(self.folder, wave, self.sweep.results)
        wave.add_to(self.sweep.results)
        wave.runs = None  # free the devices for the next wave

    def _so_far(self, wave: Wave) -> list[Result]:
        """The finished runs' results, with the records of those under way."""
        if wave.done:
            return self.sweep.results
        results = [result.copy() for result in self.sweep.results]
        wave.add_to(results)
        return results

    def _save(self, wave: Wave, layouts: list[Layout]) -> None:
        with self.saving.doing():
            if machine.is_leader():
                self.checkpoint.save_finished(self.sweep.dataset(self.folder))
            self.checkpoint.save_wave(layouts, wave)

    def _publish(self, wave: Wave) -> None:
        with self.publishing.doing():
            if machine.is_leader() and self.sweep.work_left():
                store.publish(self.folder, self.sweep.dataset(self.folder, self._so_far(wave)))

    def _announce(self, wave: Wave, start: int) -> None:
        """Call back for each record that the last stretch crossed."""
        crossed = [range(part.records_by(start), part.records_by(wave.tick)) for part in wave.parts]
        if not (self.callback and machine.is_leader() and any(crossed)):
            return
        results = self._so_far(wave)
        for part, records in zip(wave.parts, crossed, strict=True):
            for index, i in itertools.product(dict(part.owners()), records):
                result = results[index]
                label, at = result.label, {n: result.moments[n].at(i) for n in part.group.scalars}
                means = {name: float(moments.mean) for name, moments in at.items() if moments.size}
                seeds = int(at["diverged"].size)
                self.callback(
                    Record(label.agent, label.env, label.swept, int(result.times[i]), seeds, means)
                )
