"""Gymnasium tasks that have a transition table, read into finite MDPs."""

import functools
import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.finite import Finite, few_starts
from jaxrl_bias.envs.settings_class import given_options, with_options
from jaxrl_bias.envs.tables import Tables, make_tables

_NOT_IN_THE_TABLE = ("fickle_passenger", "fickle_probability")  # Taxi applies them in `step`


class GymnasiumTable(Finite):
    """A Gymnasium task with a transition table `P`. Its constructor's options are settings."""

    def tables(self) -> Tables:
        return make_tables(**self._arrays())

    def start_states(self) -> tuple[int, ...]:
        return few_starts(self._arrays()["start"])

    def _arrays(self) -> dict[str, np.ndarray]:
        options = given_options(self, GymnasiumTable)
        return _read(self.name.removeprefix("gymnasium/"), tuple(options.items()))


def gymnasium_class(task: str) -> type[Environment]:
    return _class_of(match_name(task, gymnasium.registry, "Gymnasium task"))


@functools.cache
def _class_of(task: str) -> type[Environment]:
    spec = gymnasium.spec(task)
    try:
        entry = spec.entry_point
        creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
    except (ImportError, gymnasium.error.Error) as error:
        raise UserError(f"{task} has no transition table that can be read: {error}") from error
    defaults = {name: p.default for name, p in inspect.signature(creator).parameters.items()}
    options = {k: v for k, v in (defaults | spec.kwargs).items() if k not in _NOT_IN_THE_TABLE}
    return with_options(
        GymnasiumTable,
        f"gymnasium/{task}",
        options,
        traced=False,
        time_limit=spec.max_episode_steps or Environment.time_limit,
        discount=1.0 if task.startswith("CliffWalking") else Environment.discount,
    )


@functools.cache
def _read(task: str, options: tuple[tuple[str, Any], ...]) -> dict[str, np.ndarray]:
    try:
        env: Any = gymnasium.make(task, **dict(options)).unwrapped
    except Exception as error:
        raise UserError(f"Gymnasium could not make {task}: {error!r}") from error
    require(
        hasattr(env, "P") and hasattr(env, "initial_state_distrib"),
        f"{task} has no transition table (P and initial_state_distrib); try gymnax/ or envpool/",
    )
    states, actions = env.observation_space.n, env.action_space.n
    pairs = list(np.ndindex(states, actions))
    outcomes = np.zeros((states, actions, max(len(env.P[s][a]) for s, a in pairs), 4))
    for s, a in pairs:
        outcomes[s, a, : len(env.P[s][a])] = env.P[s][a]
    columns = ("probability", "next_state", "reward", "terminated")
    arrays = dict(zip(columns, np.moveaxis(outcomes, -1, 0), strict=True))
    return arrays | {"start": np.asarray(env.initial_state_distrib)}
