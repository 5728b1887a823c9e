"""Trained parameters: kept beside the results, and loaded to act with."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxrl_bias.core.control import in_float32
from jaxrl_bias.core.errors import require
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import swept_names
from jaxrl_bias.results.naming import matching
from jaxrl_bias.results.result import Label
from jaxrl_bias.training.train import Policy


def save(folder: Path, label: Label, seeds: Seeds, stacked: Any) -> None:
    """`stacked` holds the parameters of each of the `seeds`, along its first axis."""
    for row, seed in enumerate(seeds.array()):
        own = jax.tree.map(lambda leaf, row=row: np.asarray(leaf[row]), stacked)
        content = serialization.to_bytes({"parameters": own})
        store.write_atomically(_path(folder, label.fingerprint, seed), content)


@in_float32()
def load_policy(folder: str | os.PathLike[str], seed: int = 0, **which: Any) -> Policy:
    """The greedy policy of a run trained with `keep_parameters = true`.

    `which` picks the configuration by `agent`, `env` and swept settings, as far as is needed.
    """
    folder, dataset = Path(folder), store.load(folder)
    index, *others = matching(dataset, which, exact=True)
    names = ", ".join(["agent", "env", *swept_names(dataset)])
    require(not others, f"{1 + len(others)} configurations match {which}; pick one by {names}")
    path = _path(folder, str(dataset["fingerprint"].values[index]), seed)
    require(
        path.exists(), f"{folder} has no parameters for seed {seed}; set keep_parameters = true"
    )
    grid = expand(Experiment.stored(dataset.attrs["experiment"], folder / store.EXPERIMENT))
    task: Any = grid.configurations[index].runnable
    template = {"parameters": task.parameters(jax.eval_shape(task.start, jax.random.key(0)))}
    parameters = serialization.from_bytes(template, path.read_bytes())["parameters"]
    return Policy(task.agent, task.env, parameters)


def _path(folder: Path, fingerprint: str, seed: int) -> Path:
    return folder / store.PARAMETERS / fingerprint / f"{seed}.msgpack"
