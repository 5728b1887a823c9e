"""Gymnasium's environments: as finite MDPs where they have a table, and else as simulators."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from contextlib import closing
from importlib import import_module, metadata
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from jax import Array

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.settings import MAX_COUNT, field_values
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.finite import Finite, few_starts
from jaxrl_bias.envs.foreign import Adapted, Foreign, Signature, Source, signature_of
from jaxrl_bias.envs.hosted import Hosted
from jaxrl_bias.envs.tables import Tables, make_tables
from jaxrl_bias.simulators import pools
from jaxrl_bias.simulators.gymnasium_pool import GymnasiumPool, Recipe
from jaxrl_bias.simulators.trials import is_drawn_when_made, is_slow
from jaxrl_bias.simulators.wrappers import (
    HARMLESS,
    rendering,
    time_limits,
    without_time_limit,
    wrappers_of,
)

Maker = Callable[..., Any]

_UNDISCOUNTED = ("gymnasium.envs.toy_text.cliffwalking", "gymnasium.envs.toy_text.blackjack")
_ENGINES = ("box2d", "box2d-py", "mujoco")  # that Gymnasium's own tasks run on
_WORKER_BYTES = 10**8
# Gymnasium's own advice names a package that has no build for this Python.
_NO_BOX2D = "it needs Box2D; install swig, then run `make setup-box2d` or `pip install box2d-py`"


class Gymnasium(Hosted):
    """A Gymnasium environment. Its constructor's arguments are settings."""

    workers: bool | None = None  # whether to step in other processes; by default, if it is slow

    _make: ClassVar[Maker]
    _can_render: ClassVar[bool]
    _takes_render_mode: ClassVar[bool]
    may_truncate = True

    def check(self) -> None:
        super().check()
        require(
            not (self.has_users_code and _is_drawn_when_made(type(self)._make)),
            "its constructor draws the task at random, so evaluation would meet another than "
            "training did. Draw it from a seed that is an argument, or in reset",
        )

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
            make = functools.partial(rendering, make, self._takes_render_mode)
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
        source = Source(self.name, Signature({}), lambda _: Adapted(Gymnasium, self._simulator))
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
        cause = _NO_BOX2D if "Box2D is not installed" in str(error) else error
        raise UserError(f"cannot make gymnasium/{task}: {cause}") from error
    name = f"gymnasium/{module}{colon}{spec.id}"
    if creator.__module__.startswith("gymnasium.") and not colon and not spec.additional_wrappers:
        return _own_source(name, repr(spec), creator).unmade
    return _source(name, spec, creator, is_users=True).unmade


def copies_of(env: gymnasium.Env) -> Maker:
    """Each run needs a simulator of its own, and the user's object is left as it is."""
    require(
        not isinstance(env.unwrapped, gymnasium.utils.EzPickle),
        f"a copy of {type(env.unwrapped).__name__} would lose any change made to it. Give its id, "
        "or a function that makes it",
    )
    return functools.partial(copy.deepcopy, env)


def adapt(env: Any, make: Maker, takes_render_mode: bool) -> Adapted:
    """`env` is one that `make` made."""
    wrappers, inner = wrappers_of(env), env.unwrapped
    for wrapper in wrappers:
        is_normalizing = isinstance(wrapper, NormalizeObservation | NormalizeReward)
        require(
            not (is_normalizing and wrapper.update_running_mean),
            f"{type(wrapper).__name__} learns statistics that evaluation would not have. Leave it "
            "out, and give the agent normalize_observations or reward_scale",
        )
    limit = min((wrapper._max_episode_steps for wrapper in time_limits(env)), default=None)
    is_plain = all(type(wrapper) in HARMLESS for wrapper in wrappers)
    shared = {"observation_space": env.observation_space, "action_space": env.action_space}
    if type(inner).__module__.startswith(_UNDISCOUNTED):
        shared["discount"] = 1.0
    simulator = shared | {
        "time_limit": limit or MAX_COUNT,
        "_make": functools.partial(without_time_limit, make),
        "_can_render": "rgb_array" in env.metadata.get("render_modes", ()),
        "_takes_render_mode": takes_render_mode,
    }
    if not (is_plain and _follows_a_table(inner)):
        return Adapted(Gymnasium, simulator)
    table = {"time_limit": limit or Environment.time_limit, "_arrays": _read_table(inner)}
    return Adapted(GymnasiumTable, shared | table | {"_simulator": simulator})


_is_slow, _is_drawn_when_made = map(functools.lru_cache, (is_slow, is_drawn_when_made))


@functools.cache
def _own_source(name: str, registration: str, creator: Any) -> Source:
    """One for as long as the id's `registration` stays the same, so that traces are reused."""
    return _source(name, gymnasium.spec(name.removeprefix("gymnasium/")), creator, is_users=False)


def _source(name: str, spec: EnvSpec, creator: Any, is_users: bool) -> Source:
    signature = signature_of(creator, **spec.kwargs)

    def adapt_with(changed: dict[str, Any]) -> Adapted:
        # With the creator itself, since a user's module can be imported only while a file is read.
        own = dataclasses.replace(spec, entry_point=creator, kwargs=spec.kwargs | changed)
        make = functools.partial(gymnasium.make, own, disable_env_checker=True)
        with closing(make()) as env:
            return adapt(env, make, signature.takes_render_mode)

    return Source(name, signature, adapt_with, is_users=is_users)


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
