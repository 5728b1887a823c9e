"""Gymnasium's environments: as finite MDPs where they have a table, and else as simulators."""

import copy
import functools
from collections.abc import Callable
from contextlib import closing
from importlib import import_module, metadata
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from jax import Array

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.settings import MAX_COUNT, field_values
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.finite import Finite, few_starts
from jaxrl_bias.envs.foreign import Adapted, Foreign, Source, defaults_of
from jaxrl_bias.envs.hosted import Hosted
from jaxrl_bias.envs.tables import Tables, make_tables
from jaxrl_bias.simulators import pools
from jaxrl_bias.simulators.gymnasium_pool import GymnasiumPool, Recipe, is_slow

Maker = Callable[..., Any]

_HARMLESS_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)  # which change no transition
_UNDISCOUNTED = ("CliffWalking", "Blackjack")
_ENGINES = ("box2d", "mujoco")  # that Gymnasium's own tasks run on
_WORKER_BYTES = 10**8


class Gymnasium(Hosted):
    """A Gymnasium environment. Its constructor's arguments are settings."""

    workers: bool | None = None  # a process for each simulator; by default, if its steps are slow

    _make: ClassVar[Maker]
    _can_render: ClassVar[bool]
    _takes_render_mode: ClassVar[bool]
    may_truncate = True

    def host_bytes(self) -> int:
        return _WORKER_BYTES if self._in_workers() else super().host_bytes()

    def simulator_version(self) -> str | None:
        installed = (d for name in _ENGINES for d in metadata.distributions(name=name))
        return None if self.has_users_code else " ".join(d.version for d in installed)

    def for_rendering(self) -> Environment:
        require(self._can_render, "the task cannot be rendered: it has no render mode rgb_array")
        return Hosted.for_rendering(self.replace(workers=False))

    def _opener(self) -> pools.Opener:
        make = type(self)._make
        if self._renders:
            make = functools.partial(_rendering, make, self._takes_render_mode)
        spaces = self.observation_space, self.action_space, self._factors()
        recipe = Recipe(make, *spaces, self.time_limit, self.finite_horizon)
        return functools.partial(GymnasiumPool, recipe, self._in_workers())

    def _in_workers(self) -> bool:
        return _is_slow(type(self)._make) if self.workers is None else self.workers


class GymnasiumTable(Finite, Foreign):
    """A Gymnasium task with a transition table `P`. Its constructor's arguments are settings."""

    observation_space: ClassVar[Any]
    action_space: ClassVar[Any]
    _arrays: ClassVar[dict[str, np.ndarray]]
    _simulator: ClassVar[dict[str, Any]]  # the members of its class as a simulator

    def tables(self) -> Tables:
        return make_tables(**self._arrays)

    def start_states(self) -> tuple[int, ...]:
        return few_starts(self._arrays["start"])

    def native_action(self, action: Array) -> Array:
        return action + int(self.action_space.start)

    def for_rendering(self) -> Environment:
        source = Source(self.name, {}, lambda _: Adapted(Gymnasium, self._simulator))
        shared = {name: field_values(self)[name] for name in ("discount", "time_limit")}
        return source.class_for({})(**shared).for_rendering()


def gymnasium_class(task: str) -> type[Environment]:
    """`task` is an id, or `module:id` for one that the module registers."""
    module, colon, registered = task.rpartition(":")
    try:
        if colon:
            import_module(module)
        spec = gymnasium.spec(match_name(registered, gymnasium.registry, "Gymnasium task"))
        entry = spec.entry_point
        creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
    except (ImportError, gymnasium.error.Error) as error:
        raise UserError(f"cannot make gymnasium/{task}: {error}") from error
    name = f"gymnasium/{module}{colon}{spec.id}"
    if creator.__module__.startswith("gymnasium.") and not colon and not spec.additional_wrappers:
        return _own_source(name, repr(spec), creator).unmade
    return _source(name, spec, creator, is_users=True).unmade


def copies_of(env: gymnasium.Env) -> Maker:
    """Each run needs a simulator of its own, and the user's object is left as it is."""
    return functools.partial(copy.deepcopy, env)


def adapt(env: Any, make: Maker, takes_render_mode: bool, limit: int | None = None) -> Adapted:
    """`env` is one that `make` made. The time `limit` is one that `make` leaves out."""
    wrappers, inner = [], env
    while isinstance(inner, gymnasium.Wrapper):
        wrappers.append(inner)
        inner = inner.env
    is_plain = all(type(wrapper) in _HARMLESS_WRAPPERS for wrapper in wrappers)
    if is_plain and not limit:  # another wrapper might take several steps at once
        limit = min((w._max_episode_steps for w in wrappers if type(w) is TimeLimit), default=None)
    shared = {"observation_space": env.observation_space, "action_space": env.action_space}
    if type(inner).__name__.startswith(_UNDISCOUNTED):
        shared["discount"] = 1.0
    simulator = shared | {
        "time_limit": limit or MAX_COUNT,
        "_make": make,
        "_can_render": "rgb_array" in env.metadata.get("render_modes", ()),
        "_takes_render_mode": takes_render_mode,
    }
    if not (is_plain and _follows_a_table(inner)):
        return Adapted(Gymnasium, simulator)
    table = {"time_limit": limit or Environment.time_limit, "_arrays": _read_table(inner)}
    return Adapted(GymnasiumTable, shared | table | {"_simulator": simulator})


_is_slow = functools.lru_cache(is_slow)


@functools.cache
def _own_source(name: str, registration: str, creator: Any) -> Source:
    """One for as long as the id's `registration` stays the same, so that traces are reused."""
    return _source(name, gymnasium.spec(name.removeprefix("gymnasium/")), creator, is_users=False)


def _source(name: str, spec: EnvSpec, creator: Any, is_users: bool) -> Source:
    defaults = defaults_of(creator) | spec.kwargs
    takes_render_mode = "render_mode" in defaults
    defaults.pop("render_mode", None)
    # The loop applies the time limit, unless a wrapper outside it may count steps otherwise.
    limit = None if spec.additional_wrappers else spec.max_episode_steps
    options: Any = {"disable_env_checker": True, "max_episode_steps": -1 if limit else None}

    def adapt_with(changed: dict[str, Any]) -> Adapted:
        make = functools.partial(gymnasium.make, spec, **options, **changed)
        with closing(make()) as env:
            return adapt(env, make, takes_render_mode, limit)

    return Source(name, defaults, adapt_with, is_users=is_users)


def _rendering(make: Maker, takes_render_mode: bool) -> gymnasium.Env:
    env = make(render_mode="rgb_array") if takes_render_mode else make()
    env.unwrapped.render_mode = "rgb_array"
    return env


def _follows_a_table(env: Any) -> bool:
    """A subclass that overrides `step` may depart from the table that it inherits, as Taxi can."""
    spaces = env.observation_space, env.action_space
    bases = type(env).__mro__[: type(env).__mro__.index(gymnasium.Env)]
    return (
        hasattr(env, "P")
        and hasattr(env, "initial_state_distrib")
        and all(isinstance(space, gymnasium.spaces.Discrete) for space in spaces)
        and all(sum(method in vars(base) for base in bases) <= 1 for method in ("step", "reset"))
        and not getattr(env, "fickle_passenger", False)
    )


def _read_table(env: Any) -> dict[str, np.ndarray]:
    states, actions = env.observation_space, env.action_space
    pairs = list(np.ndindex(states.n, actions.n))
    rows = [env.P[s + states.start][a + actions.start] for s, a in pairs]
    outcomes = np.zeros((states.n, actions.n, max(map(len, rows)), 4))
    for (s, a), row in zip(pairs, rows, strict=True):
        outcomes[s, a, : len(row)] = np.subtract(row, (0, states.start, 0, 0))
    columns = ("probability", "next_state", "reward", "terminated")
    arrays = dict(zip(columns, np.moveaxis(outcomes, -1, 0), strict=True))
    return arrays | {"start": np.asarray(env.initial_state_distrib)}
