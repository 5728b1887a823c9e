"""A sweep's results folder: what it reuses from there, its checkpoints, and its results.

`finished.nc` holds the waves that are done. The wave under way is an orbax folder, which counts
only once `progress.json` names it. Each is replaced atomically, in that order, so that whenever
the process dies, what is there is true.
"""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.engine import devices
from jaxrl_bias.engine.plan import Layout, Shape
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.results import store
from jaxrl_bias.results.result import Result

log = logging.getLogger("jaxrl_bias")


class Folder:
    def __init__(self, path: Path, sweep: Sweep) -> None:
        self.path, self.sweep, self._checkpoint = path, sweep, path / store.CHECKPOINT
        self._finished = self._checkpoint / "finished.nc"
        self._progress = self._checkpoint / "progress.json"

    def take_over(self, overwrite: bool) -> None:
        """Make the folder this sweep's, and give the sweep the stored work that it can use."""
        loses_nothing = self._adopt(overwrite)
        devices.gather(0)  # every host has read what the leader is about to move
        if devices.is_leader():
            place = None if loses_nothing else store.make_way(self.path, overwrite)
            reused = [result for result in self.sweep.results if result.finished]
            for own in (Path(store.PARAMETERS, result.label.fingerprint) for result in reused):
                if place and (place / own).exists():
                    shutil.copytree(place / own, self.path / own, dirs_exist_ok=True)
            if reused:
                log.info("Reusing %s finished runs", f"{sum(len(r.finished) for r in reused):,}")
            if reused and self.sweep.work_left():  # results.nc is about to hold unfinished runs
                store.write_dataset(self._finished, self.sweep.dataset(self.path))
        devices.gather(0)

    def layouts(self) -> list[Layout] | None:
        """The layouts to go on in, whatever this machine would have chosen."""
        stored = self._read_progress().get("layouts")
        return stored and [Layout(g, [Shape(*shape) for shape in s], d) for g, s, d in stored]

    def save(self, layouts: list[Layout], wave: Wave) -> None:
        if devices.is_leader():
            store.write_dataset(self._finished, self.sweep.dataset(self.path))
        progress: dict[str, Any] = {"identity": self.sweep.identity, "layouts": layouts}
        name = f"wave-{wave.identity[:12]}-{wave.time}"
        if not wave.done:
            progress |= {"wave": wave.identity, "time": wave.time, "restarts": wave.restarts}
            with _checkpointer() as checkpointer:
                place = (self._checkpoint / name).resolve()
                checkpointer.save(place, _arrays(wave.states, wave), force=True)
        if devices.is_leader():
            store.write_atomically(self._progress, json.dumps(progress).encode())
            for older in self._checkpoint.glob("wave-*"):
                if older.name != name:
                    shutil.rmtree(older)

    def restore(self, wave: Wave) -> bool:
        """Put `wave` where it was, if it is the one that was saved."""
        progress = self._read_progress()
        if progress.get("wave") != wave.identity:
            return False
        wave.time, wave.restarts, shapes = progress["time"], progress["restarts"], wave.shapes()
        place = (self._checkpoint / f"wave-{wave.identity[:12]}-{wave.time}").resolve()
        with _checkpointer() as checkpointer:
            saved = checkpointer.restore(place, _arrays(shapes, wave))
        wave.states = jax.tree.unflatten(jax.tree.structure(shapes), saved["device"])
        for buffer, array in zip(wave.buffers(), saved["host"], strict=True):
            buffer[...] = array
        wave.reopen()
        return True

    def publish(self, results: Sequence[Result]) -> None:
        store.publish(self.path, self.sweep.dataset(self.path, results))

    def finish(self) -> xr.Dataset:
        dataset = self.sweep.dataset(self.path)
        if devices.is_leader():
            store.publish(self.path, dataset)
            self._progress.unlink(missing_ok=True)
            shutil.rmtree(self._checkpoint, ignore_errors=True)
        return dataset

    def _adopt(self, overwrite: bool) -> bool:
        """Give the sweep the stored work that it can use. Returns whether nothing would be lost."""
        sweep, finished, published = self.sweep, _read(self._finished), _read(self.path)
        if finished is not None and finished.attrs["identity"] == sweep.identity:
            sweep.reuse(finished)
            return True
        if overwrite:
            return False
        is_complete = published is not None and published.attrs["complete"]
        source = published if finished is None and is_complete else finished
        keeps_all = source is not None and sweep.reuse(source)
        is_same = published is not None and published.attrs["identity"] == sweep.identity
        return is_same or (keeps_all and source is published) or not store.occupied(self.path)

    def _read_progress(self) -> dict[str, Any]:
        progress = json.loads(self._progress.read_bytes()) if self._progress.exists() else {}
        return progress if progress.get("identity") == self.sweep.identity else {}


def _read(path: Path) -> xr.Dataset | None:
    try:
        return store.load(path)
    except UserError:
        return None


def _arrays(states: Any, wave: Wave) -> dict[str, Any]:
    return {"device": jax.tree.leaves(states), "host": wave.buffers()}


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # a second of importing, which short sweeps never pay

    return ocp.StandardCheckpointer()
