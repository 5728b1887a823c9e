"""The contract that every agent keeps. Run it on your own with `check_agent`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias import envs
from jaxrl_bias.agents import hooks
from jaxrl_bias.agents.base import Agent, Transition, Update
from jaxrl_bias.core.control import reproducible, strongly_typed
from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.core.validation import validated
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules.shapes import check_shapes
from jaxrl_bias.training.task import Task

_LEARNING_STEPS = 40
_LONGEST_WAIT = 50  # steps


@reproducible()
def check_agent(agent: Agent, env: Any = None) -> None:
    """Raise `AssertionError` at the first duty that `agent` fails, in a few steps of `env`.

    By default that is the first of the chain, CartPole and Pendulum that the agent accepts.
    """
    require(isinstance(agent, Agent), f"expected an agent such as jb.agents.DQN(), got {agent!r}")
    task, key = _task(validated(agent), env), jax.random.key(0)
    schedule = task.agent.update_schedule()
    steps = schedule.first + max(_LEARNING_STEPS, schedule.period)
    start = jax.jit(lambda key: task.trimmed(task.start(key), steps + 1))
    first = start(key)
    problem = hooks.difference(first.agent, jax.eval_shape(lambda: _one_step(task, first, True)))
    _expect(not problem, task, problem)

    last = _advance(task, first, steps)
    before, after = (task.agent.parameters(run.agent) for run in (first, last))
    _expect(task.agent.is_finite(last.agent), task, "stay finite")
    _expect(not _same(before, after), task, "change its parameters as it learns")
    is_still = _same(jax.jit(_one_step)(task, last, jnp.bool(False)), last.agent)
    _expect(is_still, task, "change nothing in a step or update that is not `active`")
    paused = _advance(task, _advance(task, start(key), steps - 7), 7)
    _expect(_same(paused.agent, last.agent), task, "learn the same however a run is cut up")
    _expect_usable(task, last.agent)


def _task(agent: Agent, env: Any) -> Task:
    check_shapes(agent.rule)
    hooks.require_called(agent)
    usual = ["chain", "gymnax/CartPole-v1", "gymnax/Pendulum-v1"]
    refusals = []
    for name in usual if env is None else [env]:
        prepared = validated(envs.make(name)).prepare()
        require(prepared.is_pure, "env: expected a finite MDP or a gymnax task")
        try:
            return strongly_typed(Task(agent=_hurried(agent.resolve(prepared)), env=prepared))
        except UserError as error:
            refusals.append(str(error))
    raise UserError(f"the agent refuses each task; give one as env ({'; '.join(refusals)})")


def _hurried(agent: Agent) -> Agent:
    """So that a few steps hold updates, a copy of the target and a reset."""
    waits = {
        name: getattr(agent, name, None)
        for name in ("warmup_steps", "target_period", "reset_period")
    }
    return agent.replace(**{name: min(wait, _LONGEST_WAIT) for name, wait in waits.items() if wait})


@jax.jit
def _advance(task: Task, run: Any, steps: int) -> Any:
    return task.advance(run, steps)


def _one_step(task: Task, run: Any, active: Any) -> Any:
    """The agent's state after each of the methods that change it."""
    agent, env, state, key = task.agent, task.env, run.agent, jax.random.key(1)
    seen, step, no = run.episode.observation, run.steps, jnp.bool(False)
    decision = agent.act(state, env, seen, step, key)
    if agent.learns_in_updates:
        state, _ = agent.learn(state, env, Update(step, jnp.int32(0), key, active))
    transition = Transition(seen, decision.action, jnp.ones(()), seen, no, no, jnp.int32(0), active)
    state = agent.observe(state, env, transition, decision.memo, step, key)
    hooked = agent.after_step(state, env, transition, key)
    return hooked if active is True else state  # the loop masks that hook itself


def _expect_usable(task: Task, state: Any) -> None:
    """Kept parameters must act legally, and give the values that the whole state does."""
    agent, env = task.agent, task.env
    parameters = agent.parameters(state)

    def at_a_start(key: Array) -> tuple[Array, Array, Array]:
        _, seen = env.reset(key)
        action = agent.policy(parameters, env, seen, True, key).action
        values = (
            agent.value(own, env, seen, action) for own in (state, agent.restored(parameters))
        )
        return _is_legal(env, seen, action), *values  # type: ignore[return-value]

    is_legal, whole, kept = jax.jit(jax.vmap(at_a_start))(jax.random.split(jax.random.key(2), 64))
    _expect(is_legal.all(), task, "take only legal actions")
    _expect(np.allclose(whole, kept), task, "give the same values from its `parameters` alone")


def _is_legal(env: Environment, observation: Array, action: Array) -> Array:
    if env.spaces.continuous:
        return (jnp.abs(action) <= 1).all()
    return (action >= 0) & (action < env.spaces.actions) & env.legal(observation)[action]


def _same(a: Any, b: Any) -> bool:
    def numbers(x: Any) -> Any:
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.all(
        jax.tree.map(lambda x, y: np.array_equal(numbers(x), numbers(y), equal_nan=True), a, b)
    )


def _expect(holds: object, task: Task, duty: str) -> None:
    if not holds:
        raise AssertionError(f"{type(task.agent).__name__} must {duty}")
