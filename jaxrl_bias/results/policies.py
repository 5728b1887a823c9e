"""Trained parameters: kept beside the results, and loaded to act with."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxrl_bias.agents import Agent
from jaxrl_bias.core.control import reproducible
from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.core.settings import field_values
from jaxrl_bias.core.validation import validated
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import Configuration, expand
from jaxrl_bias.experiment.identity import identities, training_of
from jaxrl_bias.experiment.objects import is_code, storable, values_in
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import swept_names
from jaxrl_bias.results.directory import CHECKPOINT, EXPERIMENT, PARAMETERS, atomically
from jaxrl_bias.results.naming import matching
from jaxrl_bias.training.policy import Policy

log = logging.getLogger("jaxrl_bias")


def save(folder: Path, fingerprint: str, seeds: Seeds, stacked: Any) -> None:
    """`stacked` holds the parameters of each of the `seeds`, along its first axis."""
    for row, seed in enumerate(seeds.array()):
        own = jax.tree.map(lambda leaf, row=row: np.asarray(leaf[row]), stacked)
        with atomically(folder / _name(fingerprint, seed)) as file:
            file.write(serialization.to_bytes({"parameters": own}))


def find(folder: Path, fingerprint: str, seed: int) -> Path | None:
    """A run's parameters. Those of an unfinished sweep are still in its checkpoint."""
    places = (place / _name(fingerprint, seed) for place in (folder, folder / CHECKPOINT))
    return next(filter(Path.is_file, places), None)


@reproducible()
def load_policy(folder: str | os.PathLike[str], seed: int = 0, **which: Any) -> Policy:
    """The greedy policy of a run trained with `keep_parameters = true`.

    `which` picks the configuration by `agent`, `env` and swept settings, as far as is needed. If
    the task was a Python object that no file can name, give that object as `env`.
    """
    folder, dataset = store.results_file(folder).parent, store.load(folder)
    task_object = None if isinstance(which.get("env", ""), str) else which["env"]
    which |= {} if task_object is None else {"env": storable(task_object)}
    index, *others = matching(dataset, which, exact=True)
    names = ", ".join(["agent", "env", *swept_names(dataset)])
    require(not others, f"{1 + len(others)} configurations match {which}; pick one by {names}")
    fingerprint = str(dataset["fingerprint"].values[index])
    path = find(folder, fingerprint, seed)
    if path is None:
        raise UserError(f"{folder} has no parameters for seed {seed}; set keep_parameters = true")
    experiment = Experiment.stored(dataset.attrs["experiment"], folder / EXPERIMENT)
    place = index
    if task_object is not None:  # the other tasks drop out of the grid
        experiment = experiment.override({"env.name": task_object})
        place = int((dataset["env"].values[:index] == dataset["env"].values[index]).sum())
    with experiment.reading_code():
        configuration = expand(experiment).configurations[place]
        _warn_if_edited(configuration, fingerprint)
        task: Any = configuration.runnable
        task = task.replace(agent=_as_trained(task.agent, dataset["settings"].values[index]))
        template = task.agent.parameters(
            jax.eval_shape(task.agent.init, task.env, jax.random.key(0))
        )
        stored = serialization.msgpack_restore(path.read_bytes())["parameters"]
        if isinstance(template, dict):  # format 1 kept less of TrulyPPO
            template = {name: part for name, part in template.items() if name in stored}
        parameters = serialization.from_state_dict(template, stored)
        return Policy(task.agent, configuration.env, parameters)


def _warn_if_edited(configuration: Configuration, fingerprint: str) -> None:
    """Parameters are stored, but code is not. An upgrade changes the hash too, so do not refuse."""
    if configuration.has_users_code:
        (identity,) = identities([configuration])
        if identity.training != training_of(fingerprint):
            log.warning(
                "Your code, a library or the back end has changed since %s was trained. "
                "The policy runs today's code on the stored parameters",
                configuration,
            )


def _as_trained(agent: Agent, settings: str) -> Agent:
    """With the stored values of its settings, since a default may have changed in a release."""
    stored = json.loads(settings)["agent"]

    def restored(owner: Any) -> Any:
        fields = field_values(owner).items()
        plain = (n for n, x in fields if n in stored and not any(map(is_code, values_in(x))))
        return owner.replace(**{name: stored[name] for name in plain})

    return validated(restored(agent).replace(rule=restored(agent.rule)))


def _name(fingerprint: str, seed: int) -> str:
    return f"{PARAMETERS}/{fingerprint}/{seed}.msgpack"
