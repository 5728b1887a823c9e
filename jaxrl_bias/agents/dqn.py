"""Deep Q-learning with any rule, and Rainbow, which is the same with every switch on."""

import functools
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from msgspec import Meta

from jaxrl_bias import losses
from jaxrl_bias.agents.base import Decision, Diagnostics, Transition, Update, UpdateSchedule
from jaxrl_bias.agents.deep import Code, Optimizer, ReplayAgent, Trained, Widths, build
from jaxrl_bias.agents.networks import Convolutions
from jaxrl_bias.agents.priorities import Priorities
from jaxrl_bias.agents.q_network import CONVOLUTIONS, Head, QNetwork, Trunk
from jaxrl_bias.agents.replay import Batch, Replay, Rows
from jaxrl_bias.agents.support import clipped_share, widened
from jaxrl_bias.core import randomness
from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import AUTO, Count, Fraction, NonNegative, Positive, Scalar
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules.shapes import is_linear

# Ours for small tasks, Young and Tian's for MinAtar, and the EBQL authors' for Atari.
_DEFAULTS: dict[str, tuple[Any, Any, Any]] = {
    "widths":            ((64, 64),  (128,),             (512,)),
    "optimizer":         ("adam",    "centered_rmsprop", "rmsprop"),
    "learning_rate":     (1e-3,      2.5e-4,             2.5e-4),
    "loss":              ("squared", "huber",            "huber"),
    "max_gradient_norm": (None,      None,               10.0),
    "batch_size":        (64,        32,                 32),
    "replay_capacity":   (50_000,    100_000,            1_000_000),
    "warmup_steps":      (1_000,     5_000,              50_000),
    "update_period":     (1,         1,                  4),
    "target_period":     (250,       1_000,              10_000),
    "epsilon":           (0.05,      0.1,                0.1),
    "epsilon_steps":     (1e4,       1e5,                1e6),
    "eval_epsilon":      (0.0,       0.001,              0.001),
    "support":           ((-100.0, 100.0), (-25.0, 25.0), (-10.0, 10.0)),
    "importance_steps":  (1e5,       5e6,                5e7),
}  # fmt: skip
_COLUMNS = {"index": 0, "vector": 0, "grid": 1, "frames": 2}


class DQNState(NamedTuple):
    online: Trained
    target: Any
    rows: Rows
    priorities: Priorities | None


class DQN(ReplayAgent):
    """Q-networks that regress to the rule's target. Several atoms make them quantile networks."""

    widths: Widths = AUTO  # the last is each head's own
    torso: Code | None = None  # a Flax module from a batch of observations to features
    shared_trunk: bool = True
    learners: Literal["one", "all"] = "all"
    double: bool = AUTO  # online values select; on by default for dql and ebql
    loss: Literal["squared", "huber"] = AUTO
    update_period: Count = AUTO
    target_period: Count = AUTO  # in environment steps
    epsilon_start: Fraction = 1.0
    epsilon: Fraction = AUTO
    epsilon_steps: Positive = AUTO
    eval_epsilon: Fraction = AUTO

    dueling: bool = False
    noisy: bool = False
    noise_scale: NonNegative = 0.5
    n_step: Annotated[int, Meta(ge=1, le=1_000)] = 1
    categorical: bool = False
    categories: Annotated[int, Meta(ge=2, le=10_000)] = 51
    support: tuple[float, float] = AUTO
    prioritized: bool = False
    priority_exponent: NonNegative = 0.5
    importance_exponent: Fraction = 0.4  # rises to 1 over `importance_steps`
    importance_steps: Positive = AUTO

    def check(self) -> None:
        require(
            self.support is None or self.support[0] < self.support[1], "support must be [low, high]"
        )
        require(
            not self.categorical or (self.rule.atoms == 1 and is_linear(self.rule)),
            "C51 needs a rule with one atom whose evaluate is a mean of members, as ql's, "
            f"ebql's and averaged's are; for {type(self.rule).__name__}, set categorical = false",
        )

    def resolve(self, env: Environment) -> Self:
        require(not env.spaces.continuous, "dqn needs discrete actions; use sac or td3")
        column = _COLUMNS[env.spaces.observations]
        agent = self.with_defaults(**{name: row[column] for name, row in _DEFAULTS.items()})
        if self.categorical and self.support is None:
            agent = agent.replace(support=widened(agent.support, env))
        epsilon = 0.01 if agent.optimizer in ("rmsprop", "centered_rmsprop") else 1e-8
        double = self.rule.agent_defaults.get("double", False)
        agent = agent.with_defaults(double=double, optimizer_epsilon=epsilon)
        agent.require_room(env)
        return agent

    def replay(self, env: Environment) -> Replay:
        return Replay(env.spaces, self.replay_capacity, env.time_limit, self.n_step)

    def network(self, env: Environment) -> QNetwork:
        spaces, noise = env.spaces, self.noise_scale if self.noisy else None
        torso = None if self.torso is None else build(self.torso)
        if torso is None and spaces.observations in CONVOLUTIONS:
            torso = Convolutions(CONVOLUTIONS[spaces.observations], self.activate, self.precision)
        outputs = self.categories if self.categorical else self.rule.atoms
        head = Head(
            spaces.actions,
            self.mlp(self.widths[-1:], spaces.actions * outputs, noise=noise),
            self.mlp(self.widths[-1:], outputs, noise=noise) if self.dueling else None,
        )
        trunk = Trunk(spaces, torso, self.mlp(self.widths[:-1]))
        return QNetwork(trunk, head, self.rule.members, self.shared_trunk)

    def init(self, env: Environment, key: Array) -> DQNState:
        parameters = self.network(env).init(key)
        priorities = Priorities.empty(self.replay_capacity) if self.prioritized else None
        return DQNState(
            self.with_optimizer(parameters), parameters, self.replay(env).init(), priorities
        )

    def trimmed(self, state: DQNState, env: Environment, steps: int) -> DQNState:
        rows = steps + self.replay(env).depth  # `observe` clears a priority that far ahead
        priorities = state.priorities and state.priorities.trimmed(rows)
        return super().trimmed(state, env, steps)._replace(priorities=priorities)

    def parameters(self, state: DQNState) -> Any:
        return state.online.parameters

    def act(
        self, state: DQNState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        decayed = jnp.clip((step - self.warmup_steps) / self.epsilon_steps, 0, 1)
        epsilon = self.epsilon_start + decayed * (self.epsilon - self.epsilon_start)
        epsilon = jnp.where(step < self.warmup_steps, 1.0, epsilon)
        noise, key = randomness.branch(key, 2)
        acting = self._acting(self.parameters(state), env, observation, noise)
        return Decision(randomness.epsilon_greedy(acting, env.legal(observation), epsilon, key))

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        acting, legal = self._acting(parameters, env, observation), env.legal(observation)
        return Decision(randomness.epsilon_greedy(acting, legal, self.eval_epsilon, key))

    def atoms(self, state: DQNState, env: Environment, observation: Array, action: Array) -> Array:
        outputs = self.network(env)(self.parameters(state), observation[None])
        return self._atoms(outputs[0])[:, action]

    def table(self, state: DQNState, env: Environment) -> Array:
        states = jnp.arange(env.spaces.shape[0])
        return self._atoms(self.network(env)(self.parameters(state), states))

    def observe(
        self,
        state: DQNState,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> DQNState:
        state = super().observe(state, env, transition, memo, step, key)
        if state.priorities is None:
            return state
        # One step has just come within the span that can be sampled, and one is about to leave it.
        replay = self.replay(env)
        entering, leaving = step - self.n_step, step + replay.depth - 1
        fresh = jnp.where(entering >= 0, state.priorities.largest, 0)
        rows = jnp.stack([entering, leaving]) % replay.capacity
        priorities = state.priorities.set(rows, jnp.stack([fresh, 0]), transition.active)
        return state._replace(priorities=priorities)

    def update_schedule(self) -> UpdateSchedule:
        first = max(self.warmup_steps, self.n_step + 1)
        return UpdateSchedule(first, self.update_period, target_period=self.target_period)

    def copy_target(self, state: DQNState, is_due: Array) -> DQNState:
        return state._replace(target=select(is_due, self.parameters(state), state.target))

    def learn(
        self, state: DQNState, env: Environment, update: Update
    ) -> tuple[DQNState, Diagnostics]:
        sample_key, target_key, noise_key, member_key = randomness.branch(
            update.key(update.number), 4
        )
        steps, batch = self._sample(state, env, update.step, sample_key)
        targets, following, of_targets = self._targets(state, env, batch, target_key)
        learns = self._learning_members(member_key)

        def loss(parameters: Any) -> tuple[Array, tuple[Array, Array]]:
            outputs = self.network(env)(parameters, batch.observation, noise_key)
            # A sum over a mask, because the gradient of a gather is a slow scatter.
            is_taken = jnp.arange(env.spaces.actions) == batch.action[:, None]
            taken = jnp.where(is_taken[:, None, :, None], outputs, 0).sum(2)
            each, errors = self._losses(taken, targets)
            return (batch.weight * (each * learns).sum(1)).mean(), (taken, errors.mean(1))

        parameters = self.parameters(state)
        (total, (taken, errors)), gradients = jax.value_and_grad(loss, has_aux=True)(parameters)
        online = self.apply_gradients(state.online, gradients, update.active)
        if self.learners == "one":
            online = _only(learns, online, state.online)
        priorities = state.priorities and state.priorities.set(
            steps % self.replay_capacity,
            jnp.maximum(errors, 1e-6) ** self.priority_exponent,
            update.active,
        )
        state = state._replace(online=online, priorities=priorities)
        of_ensemble = self.ensemble_diagnostics(self._atoms(taken), following)
        return state, {"loss": total} | of_targets | of_ensemble

    def _learning_members(self, key: Array) -> Array:
        members = self.rule.members
        if self.learners == "all":
            return jnp.ones(members, bool)
        return jnp.arange(members) == randomness.integer(key, members)

    def _sample(
        self, state: DQNState, env: Environment, written: Array, key: Array
    ) -> tuple[Array, Batch]:
        replay, importance = self.replay(env), jnp.ones(())
        if state.priorities is None:
            steps = replay.draw(written, self.batch_size, key)
        else:
            left = jnp.maximum(1 - written / self.importance_steps, 0)
            exponent = 1 - left * (1 - self.importance_exponent)
            rows, importance = state.priorities.draw(self.batch_size, exponent, key)
            steps = written - 1 - (written - 1 - rows) % replay.capacity
        batch = replay.batch(state.rows, steps, env.discount)
        return steps, batch._replace(weight=batch.weight * importance)

    def _targets(
        self, state: DQNState, env: Environment, batch: Batch, key: Array
    ) -> tuple[Array, Array, Diagnostics]:
        """Each member's target [batch, members, n], the best next action's values, and figures."""
        rule_key, target_noise, online_noise = randomness.branch(key, 3)
        network, following = self.network(env), batch.next_observation
        outputs = network(state.target, following, target_noise)
        selecting = self._atoms(
            network(self.parameters(state), following, online_noise) if self.double else outputs
        )
        legal = jax.vmap(env.legal)(following)

        def at_best(selecting: Array, outputs: Array, legal: Array) -> Array:
            best = randomness.greedy(jax.vmap(self.rule.act, 1)(selecting), legal, rule_key)
            return self._atoms(outputs)[:, best]

        target = functools.partial(self._target, key=rule_key)
        targets, figures = jax.vmap(target)(selecting, outputs, legal, batch.reward, batch.discount)
        best = jax.vmap(at_best)(selecting, outputs, legal)
        return targets, best, jax.tree.map(jnp.mean, figures)

    def _target(
        self,
        selecting: Array,
        outputs: Array,
        legal: Array,
        reward: Array,
        discount: Array,
        key: Array,
    ) -> tuple[Array, Diagnostics]:
        if not self.categorical:
            atoms = losses.rule_target(self.rule, selecting, outputs, legal, reward, discount, key)
            return atoms, {}
        # The rule mixes the members' probabilities, and the reward moves their support.
        mixed = losses.rule_target(self.rule, selecting, jax.nn.softmax(outputs), legal, 0, 1, key)
        support = self._support()
        moved = reward + discount * support
        clipped = {"clipped_share": clipped_share(moved, mixed, support)}
        return losses.categorical_projection(moved, mixed, support), clipped

    def _losses(self, taken: Array, targets: Array) -> tuple[Array, Array]:
        """The loss and the size of the error, each [batch, members]."""
        if self.categorical:
            divergence = optax.losses.kl_divergence(jax.nn.log_softmax(taken), targets)
            return divergence, divergence
        each = losses.regression(taken, targets, self.rule.masses(targets.shape[-1]), self.loss)
        return each, jnp.abs(self.rule.expectation(targets) - taken.mean(-1))

    def _acting(
        self, parameters: Any, env: Environment, observation: Array, noise: Array | None = None
    ) -> Array:
        z = self._atoms(self.network(env)(parameters, observation[None], noise)[0])
        return jax.vmap(self.rule.act, 1)(z)

    def _atoms(self, outputs: Array) -> Array:
        """What a rule sees of a network's outputs: under C51, the expected value alone."""
        if not self.categorical:
            return outputs
        return (jax.nn.softmax(outputs) * self._support()).sum(-1, keepdims=True)

    def _support(self) -> Array:
        return jnp.linspace(self.support[0], self.support[1], self.categories)


class Rainbow(DQN):
    """Double selection, duelling, noisy layers, C51, three-step returns and prioritised replay."""

    double: bool = True
    dueling: bool = True
    noisy: bool = True
    categorical: bool = True
    prioritized: bool = True
    n_step: int = 3
    optimizer: Optimizer = "adam"

    def resolve(self, env: Environment) -> Self:
        agent = self
        if self.noisy and env.spaces.observations in CONVOLUTIONS:
            agent = agent.with_defaults(epsilon=0.0, epsilon_steps=1.0)
        if env.spaces.observations == "frames":
            agent = agent.with_defaults(
                learning_rate=6.25e-5, warmup_steps=20_000, target_period=8_000
            )
        return DQN.resolve(agent.with_defaults(optimizer_epsilon=1.5e-4), env)


def _only(learns: Array, new: Trained, old: Trained) -> Trained:
    """Leave unchanged the members that do not learn. The optimiser's momentum would move them."""

    def keep(path: Any, new: Array, old: Array) -> Array:
        if jax.tree_util.DictKey("members") not in path or new.shape[:1] != learns.shape:
            return new
        return jnp.where(jnp.expand_dims(learns, range(1, new.ndim)), new, old)

    return jax.tree.map_with_path(keep, new, old)
