"""The state of an unfinished sweep on disk.

`finished.nc` holds the waves that are done. The wave under way is an orbax folder, which counts
only once `progress.json` names it. Each is replaced atomically, in that order, so that whenever
the process dies, what is there is true.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine.layout import Shape
from jaxrl_bias.engine.plan import Layout
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.results import files, store


class Checkpoint:
    def __init__(self, results_folder: Path, identity: str) -> None:
        """`identity` names the experiment: a wave of any other is of no use."""
        self.folder = results_folder / files.CHECKPOINT
        self.finished = self.folder / "finished.nc"
        self._progress, self._identity = self.folder / "progress.json", identity

    def layouts(self) -> list[Layout] | None:
        """The layouts to go on in, whatever this machine would have chosen."""
        stored = self._read().get("layouts")
        return stored and [Layout(g, [Shape(*shape) for shape in s], d) for g, s, d in stored]

    def save_finished(self, dataset: xr.Dataset) -> None:
        store.write_dataset(self.finished, dataset)

    def save_wave(self, layouts: list[Layout], wave: Wave) -> None:
        progress: dict[str, Any] = {"identity": self._identity, "layouts": layouts}
        if not wave.done:
            name = f"wave-{wave.identity[:12]}-{wave.tick}"
            progress |= {
                "wave": wave.identity,
                "tick": wave.tick,
                "restarts": wave.restarts,
                "state": name,
            }
            with _checkpointer() as checkpointer:
                checkpointer.save(
                    (self.folder / name).resolve(), _arrays(wave.runs, wave), force=True
                )
        if machine.is_leader():
            store.write_atomically(self._progress, json.dumps(progress).encode())
            for older in self.folder.glob("wave-*"):
                if older.name != progress.get("state"):
                    shutil.rmtree(older)

    def restore(self, wave: Wave) -> bool:
        """Put `wave` where it was, if it is the one that was saved."""
        progress = self._read()
        if progress.get("wave") != wave.identity:
            return False
        shapes = wave.shapes()
        with _checkpointer() as checkpointer:
            saved = checkpointer.restore(
                (self.folder / progress["state"]).resolve(), _arrays(shapes, wave)
            )
        wave.runs = jax.tree.unflatten(jax.tree.structure(shapes), saved["device"])
        for buffer, array in zip(wave.buffers(), saved["host"], strict=True):
            buffer[...] = array
        wave.tick, wave.restarts = progress["tick"], progress["restarts"]
        wave.reopen()
        return True

    def clear(self) -> None:
        self._progress.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self) -> dict[str, Any]:
        progress = json.loads(self._progress.read_bytes()) if self._progress.exists() else {}
        return progress if progress.get("identity") == self._identity else {}


def _arrays(runs: Any, wave: Wave) -> dict[str, Any]:
    return {"device": jax.tree.leaves(runs), "host": wave.buffers()}


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # a second of importing, which short sweeps never pay

    return ocp.StandardCheckpointer()
