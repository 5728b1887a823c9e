"""A sweep in its results folder: what it finds there, its checkpoints, and its results.

All that a sweep makes goes into checkpoint/ until it is complete. `finished.nc` holds the waves
that are done. The state files of the wave under way count only once `progress.json` names them,
so whenever the process dies, what is there is true.
"""

import itertools
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxrl_bias.core.digests import json_digest
from jaxrl_bias.engine import devices, reuse, states
from jaxrl_bias.engine.plan import Layout, Shape
from jaxrl_bias.engine.states import StateFile
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.results import policies, store
from jaxrl_bias.results.directory import (
    CHECKPOINT,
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
        self.main, self.checkpoint = Directory(path), Directory(path / CHECKPOINT)
        self._final_states: list[StateFile] = []  # of earlier, shorter runs
        self._arrays = sweep.grid.experiment.large_arrays()
        self._fingerprints = {result.label.fingerprint for result in sweep.results}
        self._progress: dict[str, Any] = {}
        self._has_results = False  # complete ones, which stay until the sweep's are
        self._loses_results = False

    def open(self) -> None:
        """Give the sweep the stored work that it can use, and say why the rest is of no use."""
        sweep, published = self.sweep, self.main.read()
        complete = [d for d in published if d.attrs["complete"]]
        finished = self.checkpoint.read(_FINISHED)
        own = [d for d in finished if d.attrs["identity"] == sweep.identity]
        earlier = [] if self.overwrite else complete + finished
        reuse.adopt_results(sweep, own or earlier, self._has_parameters)
        if not self.overwrite:
            self._final_states = self._open(self.main.hashed(STATES))
            reuse.adopt_states(sweep, self._final_states)
            self._loses_results = not all(reuse.supersedes(sweep, d) for d in complete)
        if own and self.checkpoint.is_ours(_PROGRESS):
            progress = json.loads((self.checkpoint.path / _PROGRESS).read_bytes())
            self._progress = progress if progress["plan"] == self._plan() else {}
        self._has_results = bool(complete)
        devices.gather(0)  # every host has read what the leader is about to move
        if devices.is_leader():
            reuse.explain(sweep, earlier, self._final_states)
            stopped = {d.attrs["identity"] for d in finished + ([] if complete else published)}
            if stopped - {sweep.identity} and not (own or self.overwrite):
                self._set_aside_unfinished()
        devices.gather(0)

    def layouts(self) -> list[Layout] | None:
        """The layouts to go on in, whatever this machine would have chosen."""
        stored = self._progress.get("layouts")
        return stored and [Layout(g, [Shape(*shape) for shape in s], d) for g, s, d in stored]

    def save(self, layouts: list[Layout], wave: Wave) -> None:
        """Write a checkpoint."""
        progress: dict[str, Any] = {"plan": self._plan(), "layouts": layouts, "files": []}
        if not wave.done and self.sweep.can_resume:
            progress |= {"wave": wave.identity, "time": wave.time, "restarts": wave.restarts}
            progress["files"] = [
                self._save_states(wave, i, "wave") for i in range(len(wave.groups))
            ]
        if devices.is_leader():
            if "wave" in progress:
                progress["records"] = f"{STATES}/{json_digest(progress)}.wave"
                with atomically(self.checkpoint.path / progress["records"]) as file:
                    np.savez(file, *wave.buffers())
            finished = store.to_bytes(self.sweep.dataset(self.main.path))
            self.checkpoint.write({_FINISHED: finished, _PROGRESS: json.dumps(progress).encode()})
            needed = {progress.get("records"), *itertools.chain(*progress["files"])}
            waves = (name for name in self.checkpoint.hashed(STATES) if name.endswith(".wave"))
            self.checkpoint.remove([name for name in waves if name not in needed])
        devices.gather(0)  # or the leader might remove a file of the next checkpoint

    def restore(self, wave: Wave) -> bool:
        """Put `wave` where it was, if it is the one that was saved."""
        if self._progress.get("wave") != wave.identity:
            return False
        wave.time, wave.restarts = self._progress["time"], self._progress["restarts"]
        with np.load(self.checkpoint.path / self._progress["records"]) as saved:
            for buffer, array in zip(wave.buffers(), saved.values(), strict=True):
                buffer[...] = array
        files = [
            [StateFile.open(self.checkpoint.path / n) for n in own]
            for own in self._progress["files"]
        ]
        wave.states = list(map(states.load, files, self._owners(wave), wave.shapes()))
        wave.reopen()
        return True

    def begin(self, wave: Wave) -> None:
        """Start a wave's runs, or put them where shorter ones ended."""
        origins = []
        for runs, shapes in zip(wave.groups, wave.shapes(at_origin=True), strict=True):
            origin, known = runs.group.origin, self.sweep.identities
            owners = [(known[i].fingerprint(origin), seeds) for i, seeds in runs.owners() if origin]
            origins.append(origin and states.load(self._final_states, owners, shapes))
        wave.begin(origins)

    def keep(self, wave: Wave) -> None:
        """Store the parameters and the final states of a wave that is done, where they are kept."""
        for number, (runs, owners) in enumerate(zip(wave.groups, self._owners(wave), strict=True)):
            if owners and runs.group.keeps_states:
                self._save_states(wave, number, "final")
            if owners and runs.group.keeps_parameters:
                stacked = devices.fetch(runs.group.runnable.parameters(wave.states[number].run))
                for block, (fingerprint, seeds) in enumerate(owners * devices.is_leader()):
                    own = jax.tree.map(lambda leaf, block=block: leaf[block], stacked)
                    policies.save(self.checkpoint.path, fingerprint, seeds, own)

    def publish(self, results: Sequence[Result]) -> None:
        """Show unfinished results, though never in the place of complete ones."""
        directory = self.checkpoint if self._has_results else self.main
        directory.write_arrays(self._arrays)
        directory.write(directory.contents(self.sweep.dataset(directory.path, results)))

    def finish(self) -> xr.Dataset:
        dataset = self.sweep.dataset(self.main.path)
        devices.gather(0)  # every host has written its states
        if devices.is_leader():
            self.main.write_arrays(self._arrays)
            self.main.replace_results(dataset, self._is_wanted, self._loses_results)
            made = [f"{CHECKPOINT}/{name}" for name in self.checkpoint.all_files()]
            for name in filter(self._is_wanted, made):
                move(self.main.path / name, self.main.path / name.partition("/")[2])
            self.main.remove(made)
        return dataset

    def _set_aside_unfinished(self) -> None:
        """Another sweep was stopped here. It can still be resumed from where it is moved to."""
        names = [f"{CHECKPOINT}/{name}" for name in self.checkpoint.all_files()]
        names += [] if self._has_results else [*self.main.listed(), *self.main.hashed()]
        self.main.copy_aside(list(filter(self._is_wanted, names)))
        self.main.move_aside([name for name in names if not self._is_wanted(name)])
        if any(result.finished for result in self.sweep.results):
            self.checkpoint.write({_FINISHED: store.to_bytes(self.sweep.dataset(self.main.path))})

    def _is_wanted(self, name: str) -> bool:
        """Whether a file of parameters, states or arrays belongs to this sweep."""
        path = Path(name.removeprefix(f"{CHECKPOINT}/"))
        is_new = name.startswith(CHECKPOINT)
        wanted = self._fingerprints if is_new else self.sweep.reusable
        if path.suffix == ".msgpack":
            return path.parent.name in wanted and int(path.stem) in self.sweep.grid.seeds
        if path.suffix == ".final" and (is_new or not self.overwrite):
            return any(
                fingerprint in wanted
                for file in self._open([name])
                for fingerprint, _ in file.owners
            )
        return path.as_posix() in self._arrays

    def _has_parameters(self, old: Result) -> bool:
        seeds = old.finished.array()
        return all(policies.find(self.main.path, old.label.fingerprint, seed) for seed in seeds)

    def _save_states(self, wave: Wave, number: int, suffix: str) -> list[str]:
        """Each host writes its share of a group's runs. Returns the names of all hosts' files."""
        owners = self._owners(wave)[number]
        about = [[(fingerprint, str(seeds)) for fingerprint, seeds in owners], number, wave.time]
        hosts = range(jax.process_count())
        names = [f"{STATES}/{json_digest([about, wave.identity, i])}.{suffix}" for i in hosts]
        path = self.checkpoint.path / names[jax.process_index()]
        states.save(path, wave.states[number], owners, wave.groups[number].group.schedule)
        devices.gather(0)
        return names

    def _owners(self, wave: Wave) -> list[list[states.Owner]]:
        labels = [result.label for result in self.sweep.results]
        return [[(labels[i].fingerprint, s) for i, s in runs.owners()] for runs in wave.groups]

    def _plan(self) -> str:
        """Stored layouts name groups by number, so they hold only while the groups are the same."""
        groups = [(g.indices, g.origin, list(map(str, g.seeds))) for g in self.sweep.groups]
        return json_digest([self.sweep.identity, groups])

    def _open(self, names: Iterable[str]) -> list[StateFile]:
        return states.open_whole(self.main.path / name for name in names)
