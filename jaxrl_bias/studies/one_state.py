"""TQC's one-state task: critics fit a few noisy rewards, and bootstrap from their own maximum.

There is no actor, replay or target copy, so whatever bias builds up is the rule's.
"""

from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from msgspec import Meta

from jaxrl_bias import losses
from jaxrl_bias.agents.networks import MLP
from jaxrl_bias.core.control import repeat_in_chunks, select
from jaxrl_bias.core.settings import MAX_COUNT, Count, NonNegative, Positive, Scalar, Settings
from jaxrl_bias.rules import Rule
from jaxrl_bias.training.runnable import Footprint, Metrics, Runnable

BEST_ACTION = 0.3313

Points = Annotated[int, Meta(ge=2, le=MAX_COUNT)]


class OneState(Settings):
    discount: Annotated[float, Meta(ge=0, lt=1)] = 0.99
    reward_std: NonNegative = 0.25
    samples: Points = 50  # evenly spaced actions, each with one reward that is drawn once
    grid: Points = 201  # evenly spaced actions to be greedy among, and to be scored on
    widths: Annotated[tuple[Count, ...], Meta(max_length=16)] = (50, 50)
    learning_rate: Positive = 3e-3

    def runnable(self, rule: Rule, length: int) -> Runnable:
        return Critics(task=self, rule=rule)


class Fit(NamedTuple):
    rewards: Array  # [samples]
    parameters: Any  # of all members
    optimizer: optax.OptState
    key: Array


def mean_reward(action: ArrayLike) -> Array:
    return (0.3 + 0.3 * (action + 1)) * jnp.sin(5 * action)


class Critics(Runnable):
    """An ensemble that learns the task with one rule."""

    task: OneState
    rule: Rule

    def start(self, key: Array) -> Fit:
        task, rule = self.task, self.rule
        reward_key, network_key, key = jax.random.split(key, 3)
        noise = task.reward_std * jax.random.normal(reward_key, (task.samples,))
        parameters = jax.vmap(MLP(task.widths, rule.atoms).init, (0, None))(
            jax.random.split(network_key, rule.members), jnp.zeros((1, 1))
        )
        rewards = mean_reward(_actions(task.samples)) + noise
        return Fit(rewards, parameters, optax.adam(task.learning_rate).init(parameters), key)

    def advance(self, state: Fit, amount: Scalar) -> Fit:
        def step(_: Array, active: Scalar, fit: Fit) -> Fit:
            return select(active, _step(self.task, self.rule, fit), fit)

        return repeat_in_chunks(amount, step, state)

    def measure(self, state: Fit, recorded: Scalar, evaluated: Scalar) -> tuple[Fit, Metrics]:
        """The acting values against the true Q of the policy that is greedy on them."""
        task, rule = self.task, self.rule
        actions = _actions(task.grid)
        values = jax.vmap(rule.act, 1)(_values(task, rule, state.parameters, task.grid))
        greedy = actions[values.argmax()]
        truth = mean_reward(actions) + task.discount * mean_reward(greedy) / (1 - task.discount)
        error = values - truth
        metrics = {
            "bias": error.mean(),
            "variance": error.var(),
            "action_error": jnp.abs(greedy - BEST_ACTION),
        }
        diverged = ~jnp.isfinite(metrics["variance"])
        metrics = {name: jnp.where(diverged, jnp.nan, x) for name, x in metrics.items()}
        return state, metrics | {"diverged": diverged.astype(float)}

    def footprint(self, state: Fit) -> Footprint:
        task, rule = self.task, self.rule
        widths = [1, *task.widths, rule.atoms]
        weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
        activations = (task.grid + 2 * task.samples) * sum(widths)
        pairs = (task.samples * rule.atoms + task.grid) * rule.members * rule.atoms
        numbers = rule.members * (4 * weights + activations + pairs)
        return Footprint(4 * numbers, (1, 1024), "widths, samples, grid, members, atoms")


def _step(task: OneState, rule: Rule, fit: Fit) -> Fit:
    key, rule_key = jax.random.split(fit.key)
    following = _values(task, rule, fit.parameters, task.grid)
    legal = jnp.ones(task.grid, bool)
    targets = jax.vmap(
        lambda r: losses.rule_target(rule, following, following, legal, r, task.discount, rule_key),
        out_axes=1,
    )(fit.rewards)

    def loss(parameters: Any) -> Array:
        predicted = _values(task, rule, parameters, task.samples)
        return losses.regression(predicted, targets, rule.masses(targets.shape[-1])).mean()

    gradients = jax.grad(loss)(fit.parameters)
    updates, optimizer = optax.adam(task.learning_rate).update(gradients, fit.optimizer)
    return Fit(fit.rewards, optax.apply_updates(fit.parameters, updates), optimizer, key)


def _values(task: OneState, rule: Rule, parameters: Any, points: int) -> Array:
    """[members, points, atoms], at evenly spaced actions."""
    network = jax.vmap(MLP(task.widths, rule.atoms).apply, (0, None))
    return jnp.asarray(network(parameters, _actions(points)[:, None]))


def _actions(points: int) -> Array:
    return jnp.asarray(np.linspace(-1, 1, points))
