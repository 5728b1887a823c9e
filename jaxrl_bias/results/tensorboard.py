"""Curves as TensorBoard's event files: a folder for each configuration, and its means over seeds.

Live files are appended to as records arrive. Once the sweep is complete, one file for each
configuration takes their place, and stays or goes with the results. No file states a version, and
TensorBoard then lets a later wave's point replace an earlier one at the same step.
"""

import io
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxrl_bias.core.digests import json_digest
from jaxrl_bias.core.errors import UserError
from jaxrl_bias.results.dataset import metric_names, swept_names, time_axis
from jaxrl_bias.results.directory import TENSORBOARD, Directory
from jaxrl_bias.results.naming import value_text

_FILE = "events.out.tfevents.{}.jaxrl_bias"  # TensorBoard reads them in the order of their names
_LONGEST_NAME = 120


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            raise UserError(f"{error}; run `pip install tensorboard`") from error
        self._event, self._writer = Event, RecordWriter
        self.directory, self._live = Directory(folder), _FILE.format(time.time_ns())
        self._has_begun = False

    def add(self, record: Any) -> None:
        """A callback, for the engine's `Record`."""
        if not self._has_begun:
            self._remove("final")  # of earlier results, which would hide the live curves
            self._has_begun = True
        path = self.directory.path / _run(record.agent, record.env, record.settings) / self._live
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            self._write(file, record.time, record.metrics)

    def finish(self, dataset: xr.Dataset) -> None:
        """With the curves that were reused too."""
        times, contents = dataset[time_axis(dataset)].values.tolist(), {}
        means = {n: dataset[f"{n}_mean"].values for n in metric_names(dataset) if n in dataset}
        agents, envs = dataset["agent"].values, dataset["env"].values
        swept = {name: dataset[name].values for name in swept_names(dataset)}
        for config, recorded in enumerate(dataset["recorded"].values):
            settings = {name: values[config] for name, values in swept.items()}
            run, file = _run(agents[config], envs[config], settings), io.BytesIO()
            for i in np.flatnonzero(recorded):
                self._write(file, times[i], {name: x[config, i] for name, x in means.items()})
            contents[f"{run}/{_FILE.format('final')}"] = file.getvalue()
        self._remove("*")
        self.directory.write(contents)

    def _write(self, file: Any, step: int, means: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": x} for name, x in means.items() if not np.isnan(x)]
        event = self._event(wall_time=time.time(), step=step, summary={"value": values})
        self._writer(file).write(event.SerializeToString())

    def _remove(self, pattern: str) -> None:
        root = self.directory.path
        files = root.glob(f"{TENSORBOARD}/*/{_FILE.format(pattern)}")
        self.directory.remove([file.relative_to(root).as_posix() for file in files])


def _run(agent: str, env: str, settings: Mapping[str, Any]) -> str:
    """A label may hold anything, so a name that had to be changed gets a hash of the whole."""
    texts = {name: value_text(value) for name, value in settings.items()}
    label = " ".join(
        [agent, "on", env, *sorted(f"{n}={text}" for n, text in texts.items() if text)]
    )
    name = re.sub(r"[^A-Za-z0-9 =.,+-]", "_", label)[:_LONGEST_NAME]
    return f"{TENSORBOARD}/{name}" + ("" if name == label else f" {json_digest(label)[:6]}")
