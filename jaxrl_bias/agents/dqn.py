"""Deep Q-learning with any rule."""

import functools
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from msgspec import Meta

from jaxrl_bias import losses
from jaxrl_bias.agents import categorical, dqn_defaults, exploration, modules
from jaxrl_bias.agents.base import Decision, Diagnostics, Transition, Update
from jaxrl_bias.agents.deep import Code, Trained, Widths
from jaxrl_bias.agents.exploration import Exploration
from jaxrl_bias.agents.networks import Convolutions
from jaxrl_bias.agents.priorities import Priorities
from jaxrl_bias.agents.q_network import CONVOLUTIONS, Head, QNetwork, Trunk, only_members
from jaxrl_bias.agents.replay import Batch
from jaxrl_bias.agents.replay_agent import ReplayAgent
from jaxrl_bias.agents.scale import Scale, normalized
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import branch, child, epsilon_greedy, greedy, integer
from jaxrl_bias.core.settings import AUTO, Fraction, NonNegative, Positive, Scalar
from jaxrl_bias.envs.base import Environment, Spaces
from jaxrl_bias.rules.shapes import is_linear


class DQNState(NamedTuple):
    online: Trained
    target: Any = None  # several snapshots lie along a leading axis, the newest first
    rows: Any = None
    observations: Scale | None = None
    priorities: Priorities | None = None
    member: Array | None = None  # the one that acts in this episode
    extra: Any = ()


class DQN(ReplayAgent):
    """Q-networks that regress to the rule's target. Several atoms make them quantile networks."""

    widths: Widths = AUTO  # the last is each head's own
    torso: Code | None = None  # a Flax module from a batch of observations to features
    shared_trunk: bool = True
    learners: Literal["one", "all"] = "all"
    double: bool = AUTO  # online values select; on by default for dql and ebql
    snapshots: Annotated[int, Meta(ge=1, le=1_000)] = 1  # the target is the mean of so many copies
    loss: Literal["squared", "huber"] = AUTO

    exploration: Exploration = "epsilon"
    ucb_scale: float = 1.0
    random_warmup: bool = AUTO  # ε is 1 in the warm-up, and begins to fall only after it
    epsilon_start: Fraction = AUTO
    epsilon: Fraction = AUTO
    epsilon_steps: Positive = AUTO
    eval_epsilon: Fraction = AUTO

    dueling: bool = False
    noisy: bool = False
    noise_scale: NonNegative = 0.5
    categorical: bool = False
    categories: Annotated[int, Meta(ge=2, le=10_000)] = 51
    support: tuple[float, float] = AUTO
    prioritized: bool = False
    priority_exponent: NonNegative = 0.5
    importance_exponent: Fraction = 0.4  # rises to 1 over `importance_steps`
    importance_steps: Positive = AUTO

    _state = DQNState

    def check(self) -> None:
        super().check()
        exploration.check(self.exploration, self.rule)
        if self.double is False:
            self.rule.require_one_set("dqn without double")
        require(self.snapshots == 1 or self.polyak is None, "snapshots are copies; unset polyak")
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
        defaults, rule = self._defaults(env.spaces), self.rule
        target_period = defaults.pop("target_period")
        if self.categorical and self.support is None:
            defaults["support"] = categorical.widened(defaults["support"], env, self.reward_scale)
        agent = self.with_defaults(**defaults)
        agent = agent.with_defaults(
            double=rule.agent_defaults.get("double", rule.needs_double),
            optimizer_epsilon=0.01 if agent.optimizer in ("rmsprop", "centered_rmsprop") else 1e-8,
        )
        return agent._resolved(env, target_period=target_period)

    def network(self, env: Environment) -> QNetwork:
        spaces, noise = env.spaces, self.noise_scale if self.noisy else None
        torso = None if self.torso is None else modules.build(self.torso)
        if torso is None and spaces.observations in CONVOLUTIONS:
            torso = Convolutions(CONVOLUTIONS[spaces.observations], self.activate, self.precision)
        outputs = self.categories if self.categorical else self.rule.atoms
        stream = functools.partial(self.mlp, self.widths[-1:], noise=noise, dropout=self.dropout)
        baseline = stream(outputs) if self.dueling else None
        head = Head(spaces.actions, stream(spaces.actions * outputs), baseline)
        trunk = Trunk(spaces, torso, self.mlp(self.widths[:-1], dropout=self.dropout))
        return QNetwork(trunk, head, self.rule.members, self.shared_trunk)

    def init(self, env: Environment, key: Array) -> DQNState:
        state = super().init(env, key)
        return state._replace(
            priorities=Priorities.empty(self.replay_capacity) if self.prioritized else None,
            member=exploration.first_member(self.exploration, self.rule, child(key, 0)),
        )

    def trimmed(self, state: DQNState, env: Environment, steps: int) -> DQNState:
        rows = steps + self.replay(env).depth  # `observe` clears a priority that far ahead
        priorities = state.priorities and state.priorities.trimmed(rows)
        return super().trimmed(state, env, steps)._replace(priorities=priorities)

    def parameters(self, state: DQNState) -> Any:
        return self._with_scale(state, state.online.parameters)

    def restored(self, parameters: Any) -> DQNState:
        return DQNState(Trained(parameters, None), observations=parameters.get("observations"))

    def act(
        self, state: DQNState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        elapsed = step - self.warmup_steps * self.random_warmup
        decayed = jnp.minimum(elapsed / self.epsilon_steps, 1)
        epsilon = self.epsilon_start + decayed * (self.epsilon - self.epsilon_start)
        noise, key, explore_key = branch(key, 3)
        z = self._values(state, env, observation[None], noise)[0]
        scores = self.explore(state, env, observation, z, explore_key)
        epsilon = jnp.where(elapsed < 0, 1.0, epsilon)
        return Decision(exploration.action(scores, env.legal(observation), epsilon, key))

    def explore(
        self, state: Any, env: Environment, observation: Array, z: Array, key: Array
    ) -> Array:
        """Scores [actions] that training is ε-greedy on, from `z` [members, actions, atoms]."""
        return exploration.scores(self.exploration, self.rule, z, state.member, self.ucb_scale, key)

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        z = self._values(self.restored(parameters), env, observation[None])[0]
        acting = jax.vmap(self.rule.act, 1)(z)
        return Decision(epsilon_greedy(acting, env.legal(observation), self.eval_epsilon, key))

    def atoms(self, state: DQNState, env: Environment, observation: Array, action: Array) -> Array:
        return self._values(state, env, observation[None])[0, :, action]

    def table(self, state: DQNState, env: Environment) -> Array:
        return self._values(state, env, jnp.arange(env.spaces.shape[0]))

    def observe(
        self,
        state: DQNState,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> DQNState:
        state, replay = super().observe(state, env, transition, memo, step, key), self.replay(env)
        return state._replace(
            priorities=state.priorities
            and state.priorities.after_writing(replay, step, transition.active),
            member=exploration.next_member(state.member, self.rule, transition, child(key, 2)),
        )

    def learn(
        self, state: DQNState, env: Environment, update: Update
    ) -> tuple[DQNState, Diagnostics]:
        keys, active = branch(update.key(update.number), 7), update.active
        sample_key, target_key, noise, member_key, dropout, before_key, after_key = keys
        steps, importance = self._sample(state, env, update.step, sample_key)
        batch = self._batch(state, env, steps, before_key)
        targets, following, of_targets = self._targets(state, env, batch, target_key)
        learns = self._learning_members(member_key)

        def loss(parameters: Any) -> tuple[Array, Any]:
            forward = self.network(env).forward
            outputs, moved = forward(parameters, batch.observation, noise=noise, dropout=dropout)
            # A sum over a mask, because the gradient of a gather is a slow scatter.
            is_taken = jnp.arange(env.spaces.actions) == batch.action[:, None]
            taken = jnp.where(is_taken[:, None, :, None], outputs, 0).sum(2)
            each, errors = self._losses(taken, targets)
            total = batch.weight * importance * (self._masked(batch, each) * learns).sum(1)
            return total.mean(), (taken, errors.mean(1), moved)

        with_gradients = jax.value_and_grad(loss, has_aux=True)
        (total, (taken, errors, moved)), gradients = with_gradients(state.online.parameters)
        online = self.apply_gradients(state.online, gradients, active, moved=moved)
        if self.learners == "one":
            online = only_members(learns, online, state.online)
        priorities = state.priorities and state.priorities.set(
            steps % self.replay_capacity,
            jnp.maximum(errors, 1e-6) ** self.priority_exponent,
            active,
        )
        state = self._after_gradients(state._replace(online=online, priorities=priorities), active)
        state = self._after_update(state, env, batch, after_key, active)
        of_ensemble = self._ensemble_diagnostics(self._atoms(taken), following)
        return state, {"loss": total} | of_targets | of_ensemble

    def _defaults(self, spaces: Spaces) -> dict[str, Any]:
        is_qr_dqn = (
            spaces.observations == "frames"
            and self.rule.atoms > 1
            and self.optimizer in (None, "adam")
        )
        return dqn_defaults.usual(spaces) | (dqn_defaults.QUANTILES_ON_ATARI if is_qr_dqn else {})

    def _networks(self, env: Environment, key: Array) -> dict[str, Any]:
        target = parameters = self.network(env).init(key)
        if self.snapshots > 1:
            target = jax.tree.map(lambda x: x[None].repeat(self.snapshots, 0), parameters)
        return {"online": self.with_optimizer(parameters), "target": target}

    def _move_targets(self, state: DQNState) -> DQNState:
        online = state.online.parameters
        if self.snapshots == 1:
            return state._replace(target=self._followed(online, state.target))
        shifted = jax.tree.map(
            lambda x, old: jnp.concatenate([x[None], old[:-1]]), online, state.target
        )
        return state._replace(target=shifted)

    def _learning_members(self, key: Array) -> Array:
        members = self.rule.members
        if self.learners == "all":
            return jnp.ones(members, bool)
        return jnp.arange(members) == integer(key, members)

    def _sample(
        self, state: DQNState, env: Environment, written: Array, key: Array
    ) -> tuple[Array, Scalar]:
        """Steps, and their importance weights."""
        if state.priorities is None:
            return self.replay(env).draw(written, self.batch_size, key), 1.0
        left = jnp.maximum(1 - written / self.importance_steps, 0)
        exponent = 1 - left * (1 - self.importance_exponent)
        rows, importance = state.priorities.draw(self.batch_size, exponent, key)
        return written - 1 - (written - 1 - rows) % self.replay_capacity, importance

    def _targets(
        self, state: DQNState, env: Environment, batch: Batch, key: Array
    ) -> tuple[Array, Array, Diagnostics]:
        """Each member's target [batch, members, n], the best next action's values, and figures."""
        rule_key, target_key, online_key = branch(key, 3)

        def at_next(parameters: Any, key: Array) -> Array:
            dropout = modules.unless_statistics(parameters, key)
            return self.network(env)(parameters, batch.next_observation, noise=key, dropout=dropout)

        def at_best(selecting: Array, outputs: Array, legal: Array) -> Array:
            best = greedy(jax.vmap(self.rule.act, 1)(selecting), legal, rule_key)
            return self._atoms(outputs)[:, best]

        if self.snapshots == 1:
            outputs = at_next(state.target, target_key)
        else:
            keys = jax.random.split(target_key, self.snapshots)
            outputs = self._averaged(jax.vmap(at_next)(state.target, keys))
        online = at_next(state.online.parameters, online_key) if self.double else outputs
        selecting = self._in_task_units(self._atoms(online))
        given = selecting, outputs, jax.vmap(env.legal)(batch.next_observation)
        target = functools.partial(self._target, rule_key)
        targets, figures = jax.vmap(target)(*given, batch.reward, batch.discount)
        return targets, jax.vmap(at_best)(*given), jax.tree.map(jnp.mean, figures)

    def _values(
        self, state: DQNState, env: Environment, observations: Array, noise: Array | None = None
    ) -> Array:
        """[batch, members, actions, atoms], of observations and in units as the task has them."""
        seen = normalized(state.observations, observations)
        outputs = self.network(env)(state.online.parameters, seen, noise=noise)
        return self._in_task_units(self._atoms(outputs))

    # A network's outputs are atoms, or under C51 the logits of a distribution.

    def _atoms(self, outputs: Array) -> Array:
        return categorical.expected(outputs, self._support()) if self.categorical else outputs

    def _averaged(self, outputs: Array) -> Array:
        if self.categorical:
            return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0)
        return outputs.mean(0)

    def _target(
        self,
        key: Array,
        selecting: Array,
        outputs: Array,
        legal: Array,
        reward: Array,
        discount: Array,
    ) -> tuple[Array, Diagnostics]:
        if self.categorical:
            return categorical.target(
                self.rule, self._support(), selecting, outputs, legal, reward, discount, key
            )
        evaluating, discount = self._in_task_units(outputs), self._scaled(discount)
        return losses.rule_target(
            self.rule, selecting, evaluating, legal, reward, discount, key
        ), {}

    def _losses(self, taken: Array, targets: Array) -> tuple[Array, Array]:
        """The loss and the size of the error, each [batch, members]."""
        if self.categorical:
            divergence = optax.losses.kl_divergence(jax.nn.log_softmax(taken), targets)
            return divergence, divergence
        each = losses.regression(taken, targets, self.rule.masses(targets.shape[-1]), self.loss)
        # Summed over quantiles: a mean's gradients would be lost beside RMSprop's ε.
        return self.rule.atoms * each, jnp.abs(self.rule.expectation(targets) - taken.mean(-1))

    def _support(self) -> Array:
        return jnp.linspace(self.support[0], self.support[1], self.categories)
