"""Trained parameters: kept beside the results, and loaded to act with."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxrl_bias.core.control import in_float32
from jaxrl_bias.core.errors import require
from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine.wave import Wave
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.results import files, store
from jaxrl_bias.results.dataset import select_configuration
from jaxrl_bias.results.result import Result
from jaxrl_bias.training import loop
from jaxrl_bias.training.train import Policy


def save(folder: Path, wave: Wave, results: Sequence[Result]) -> None:
    for part, runs in zip(wave.parts, wave.runs, strict=True):
        stacked = machine.fetch(part.group.first.task.agent.parameters(runs.agent))
        for block, (index, seeds) in enumerate(part.owners() if machine.is_leader() else []):
            for lane, seed in enumerate(seeds.array()):
                own = jax.tree.map(lambda leaf, at=(block, lane): np.asarray(leaf[at]), stacked)
                path = _path(folder, results[index].label.fingerprint, seed)
                store.write_atomically(path, serialization.to_bytes({"parameters": own}))


@in_float32()
def load_policy(folder: str | os.PathLike[str], seed: int = 0, **which: Any) -> Policy:
    """The greedy policy of a run trained with `keep_parameters = true`.

    `which` picks the configuration by `agent`, `env` and swept settings, as far as is needed.
    """
    folder, dataset = Path(folder), store.load(folder)
    index = select_configuration(dataset, which)
    path = _path(folder, str(dataset["fingerprint"].values[index]), seed)
    require(
        path.exists(), f"{folder} has no parameters for seed {seed}; set keep_parameters = true"
    )
    task = (
        expand(Experiment.stored(dataset.attrs["experiment"], folder / files.EXPERIMENT))
        .configurations[index]
        .task
    )
    run = jax.eval_shape(loop.start, task, jax.random.key(0))
    template = {"parameters": task.agent.parameters(run.agent)}
    parameters = serialization.from_bytes(template, path.read_bytes())["parameters"]
    return Policy(task.agent, task.env, parameters)


def _path(folder: Path, fingerprint: str, seed: int) -> Path:
    return folder / files.PARAMETERS / fingerprint / f"{seed}.msgpack"
