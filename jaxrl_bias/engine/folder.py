"""A sweep in its results folder: what it finds there, its checkpoints, and its results.

All that a sweep makes goes into checkpoint/ until it is complete. `finished.nc` holds the waves
that are done. The state files of the wave under way count only once `progress.json` names them,
so whenever the process dies, what is there is true.
"""

import itertools
import json
import logging
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxrl_bias.core.digests import json_digest
from jaxrl_bias.core.errors import require
from jaxrl_bias.engine import devices, reuse, states
from jaxrl_bias.engine.plan import Layout, Shape
from jaxrl_bias.engine.states import StateFile
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import policies, store
from jaxrl_bias.results.directory import (
    CHECKPOINT,
    LOCK,
    STATES,
    Directory,
    atomically,
    move,
)
from jaxrl_bias.results.result import Result

log = logging.getLogger("jaxrl_bias")

_FINISHED, _PROGRESS = "finished.nc", "progress.json"


class Folder:
    def __init__(self, path: Path, sweep: Sweep, overwrite: bool) -> None:
        self.sweep, self.overwrite = sweep, overwrite
        self.main, self.checkpoint = (
            Directory(path),
            Directory(path / CHECKPOINT, needs_ledger=True),
        )
        self._final_states: list[StateFile] = []  # of earlier, shorter runs
        self._arrays = sweep.grid.experiment.large_arrays()
        self._fingerprints = {result.label.fingerprint for result in sweep.results}
        self._progress: dict[str, Any] = {}  # of the checkpoint to resume from
        self._saved_wave: str | None = None  # the digest of the one in the latest checkpoint
        self._earlier: list[xr.Dataset] = []  # the stored results that may be reused
        self._reused_states: dict[str, Seeds] = {}  # by fingerprint: whose final states must stay
        self._has_results = False  # complete ones, which stay until the sweep's are
        self._loses_results = False  # the sweep's will not hold all that those do
        self._has_other_sweep = False  # which was stopped here

    def read(self) -> None:
        """Give the sweep the stored work that it can use. Nothing is changed on disk."""
        require(
            not (self.checkpoint.path / LOCK).exists(),
            f"{self.checkpoint.path} holds results of its own, and a run needs that folder; "
            "move it, or give another --out",
        )
        sweep, published, stopped = self.sweep, self.main.read(), self.checkpoint.read(_FINISHED)
        complete = [d for d in published if d.attrs["complete"]]
        own = [d for d in stopped if d.attrs["identity"] == sweep.digest]
        self._has_results = bool(complete)
        self._earlier = [] if self.overwrite else complete + stopped
        reuse.adopt_results(sweep, own or self._earlier, self._has_parameters)
        if not self.overwrite:
            self._adopt_states()
            self._loses_results = not all(reuse.supersedes(sweep, d) for d in complete)
            unfinished = {d.attrs["identity"] for d in stopped + ([] if complete else published)}
            self._has_other_sweep = bool(unfinished - {sweep.digest}) and not own
        if own and self.checkpoint.is_ours(_PROGRESS):
            self._progress = self._usable_progress()
            self._saved_wave = self._progress.get("wave")
        for group, scale in zip(
            sweep.groups, self._progress.get("memory_scales", ()), strict=False
        ):
            group.memory_scale = scale

    def prepare(self) -> None:
        """Say what is reused and why the rest is not, and move another sweep out of the way."""
        devices.barrier()  # every host has read what the leader is about to move
        if devices.is_leader():
            reuse.explain(self.sweep, self._earlier, self._final_states)
            if self._has_other_sweep:
                self._set_aside_unfinished()
        self._earlier = []  # they may be large
        devices.barrier()

    def layouts(self) -> list[Layout] | None:
        """The layouts to go on in, whatever this machine would have chosen."""
        stored = self._progress.get("layouts")
        return stored and [Layout(g, [Shape(*shape) for shape in s], d) for g, s, d in stored]

    def save(self, layouts: list[Layout], wave: Wave | None) -> None:
        """Write a checkpoint of the finished waves, and of this one."""
        progress: dict[str, Any] = {"plan": self._plan(), "layouts": layouts, "files": []}
        progress["memory_scales"] = [group.memory_scale for group in self.sweep.groups]
        if wave and not wave.done and self.sweep.can_resume(wave.program.groups):
            progress |= {"wave": wave.digest, "time": wave.time, "restarts": wave.restarts}
            progress["files"] = [
                self._save_states(wave, i, "wave") for i in range(len(wave.groups))
            ]
        if devices.is_leader():
            if wave and "wave" in progress:
                progress["records"] = f"{STATES}/{json_digest(progress)}.wave"
                with atomically(self.checkpoint.path / progress["records"]) as file:
                    np.savez(file, *wave.buffers())
            finished = store.to_bytes(self.sweep.dataset(self.main.path))
            self.checkpoint.write({_FINISHED: finished, _PROGRESS: json.dumps(progress).encode()})
            needed = {progress.get("records"), *itertools.chain(*progress["files"])}
            waves = (name for name in self.checkpoint.hashed(STATES) if name.endswith(".wave"))
            self.checkpoint.remove([name for name in waves if name not in needed])
        self._saved_wave = progress.get("wave")
        devices.barrier()  # or the leader might remove a file of the next checkpoint

    def has_saved(self, wave: Wave) -> bool:
        return self._saved_wave == wave.digest

    def restore(self, wave: Wave) -> bool:
        """Put `wave` where it was, if it is the one that was saved."""
        if not self.has_saved(wave):
            return False
        wave.time, wave.restarts = self._progress["time"], self._progress["restarts"]
        with np.load(self.checkpoint.path / self._progress["records"]) as saved:
            for buffer, array in zip(wave.buffers(), saved.values(), strict=True):
                buffer[...] = array
        files = [
            [StateFile.open(self.checkpoint.path / n) for n in own]
            for own in self._progress["files"]
        ]
        wave.states = list(
            map(states.load, files, self._run_sets(wave), wave.program.state_shapes())
        )
        wave.reopen()
        return True

    def begin(self, wave: Wave) -> None:
        """Start a wave's runs, or put them where shorter ones ended."""
        final_states = []
        for runs, shapes in zip(
            wave.groups, wave.program.state_shapes(of_shorter=True), strict=True
        ):
            shorter, known = runs.group.shorter, self.sweep.identities
            run_sets = [
                (known[i].fingerprint(shorter), seeds) for i, seeds in runs.run_sets() if shorter
            ]
            final_states.append(shorter and states.load(self._final_states, run_sets, shapes))
        wave.begin(final_states)

    def keep(self, wave: Wave) -> None:
        """Store the parameters and the final states of a wave that is done, where they are kept."""
        for number, (runs, run_sets) in enumerate(
            zip(wave.groups, self._run_sets(wave), strict=True)
        ):
            if run_sets and runs.group.keeps_states:
                self._save_states(wave, number, "final")
            if run_sets and runs.group.keeps_parameters:
                stacked = devices.fetch(runs.group.runnable.parameters(wave.states[number].run))
                for block, (fingerprint, seeds) in enumerate(
                    run_sets if devices.is_leader() else ()
                ):
                    own = jax.tree.map(lambda leaf, block=block: leaf[block], stacked)
                    policies.save(self.checkpoint.path, fingerprint, seeds, own)

    def publish(self, results: Sequence[Result]) -> None:
        """Show unfinished results, though never in the place of complete ones."""
        directory = self.checkpoint if self._has_results else self.main
        directory.write_arrays(self._arrays)
        directory.write(directory.contents(self.sweep.dataset(directory.path, results)))

    def finish(self) -> xr.Dataset:
        dataset = self.sweep.dataset(self.main.path)
        devices.barrier()  # every host has written its states
        if devices.is_leader():
            self.main.write_arrays(self._arrays)
            self.main.replace_results(dataset, self._belongs, self._loses_results)
            made = [f"{CHECKPOINT}/{name}" for name in self.checkpoint.all_files()]
            for name in filter(self._belongs, made):
                move(self.main.path / name, self.main.path / name.partition("/")[2])
            self.main.remove(made)
        return dataset

    def _adopt_states(self) -> None:
        sweep = self.sweep
        self._final_states = self._state_files(self.main.hashed(STATES))
        reuse.adopt_states(sweep, self._final_states)
        kept = (sweep.results[i] for g in sweep.groups if g.keeps_states for i in g.indices)
        self._reused_states = {result.label.fingerprint: result.finished for result in kept}

    def _usable_progress(self) -> dict[str, Any]:
        """The checkpoint's, unless something that its wave under way needs is gone."""
        progress = json.loads((self.checkpoint.path / _PROGRESS).read_bytes())
        names = [f"{CHECKPOINT}/{name}" for name in itertools.chain(*progress["files"])]
        is_whole = "wave" not in progress or (
            len(self._state_files(names)) == len(names)
            and zipfile.is_zipfile(self.checkpoint.path / progress["records"])
        )
        if is_whole and progress["plan"] == self._plan():
            return progress
        log.warning("State files are missing or damaged, so the runs under way start again")
        return {}

    def _set_aside_unfinished(self) -> None:
        """Another sweep was stopped here. It can still be resumed from where it is moved to."""
        names = [f"{CHECKPOINT}/{name}" for name in self.checkpoint.all_files()]
        if not self._has_results:
            names += [*self.main.listed(), *self.main.hashed()]
        self.main.copy_aside(list(filter(self._belongs, names)))
        self.main.move_aside([name for name in names if not self._belongs(name)])
        if any(result.finished for result in self.sweep.results):
            self.checkpoint.write({_FINISHED: store.to_bytes(self.sweep.dataset(self.main.path))})

    def _belongs(self, name: str) -> bool:
        """Whether a file of parameters, states or arrays belongs to this sweep."""
        path = Path(name.removeprefix(f"{CHECKPOINT}/"))
        is_new = name.startswith(CHECKPOINT)
        wanted = self._fingerprints if is_new else self.sweep.reusable
        if path.suffix == ".msgpack":
            return path.parent.name in wanted and int(path.stem) in self.sweep.grid.seeds
        if path.suffix == ".final":
            run_sets = [own for file in self._state_files([name]) for own in file.run_sets]
            if is_new:
                return any(fingerprint in wanted for fingerprint, _ in run_sets)
            return any(seeds & self._reused_states.get(own, Seeds()) for own, seeds in run_sets)
        return path.as_posix() in self._arrays

    def _has_parameters(self, old: Result) -> bool:
        seeds = old.finished.array()
        return all(policies.find(self.main.path, old.label.fingerprint, seed) for seed in seeds)

    def _save_states(self, wave: Wave, number: int, suffix: str) -> list[str]:
        """Each host writes its share of a group's runs. Returns the names of all hosts' files."""
        run_sets = self._run_sets(wave)[number]
        about = [[(fingerprint, str(seeds)) for fingerprint, seeds in run_sets], number, wave.time]
        hosts = range(jax.process_count())
        names = [f"{STATES}/{json_digest([about, wave.digest, i])}.{suffix}" for i in hosts]
        path = self.checkpoint.path / names[jax.process_index()]
        states.save(path, wave.states[number], run_sets, wave.groups[number].group.schedule)
        devices.barrier()
        return names

    def _run_sets(self, wave: Wave) -> list[list[states.RunSet]]:
        labels = [result.label for result in self.sweep.results]
        return [[(labels[i].fingerprint, s) for i, s in runs.run_sets()] for runs in wave.groups]

    def _plan(self) -> str:
        """Stored layouts name groups by number, so they hold only while the groups are the same."""
        groups = [(g.indices, g.shorter, list(map(str, g.seeds))) for g in self.sweep.groups]
        return json_digest([self.sweep.digest, groups])

    def _state_files(self, names: Iterable[str]) -> list[StateFile]:
        return states.open_readable(self.main.path / name for name in names)
