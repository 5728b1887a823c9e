"""The bias seen in recent training episodes, fed to an adaptive rule.

Returns are linear in rewards, so the sum over an episode of value minus return needs no storage
but a trace. At a time limit, the last pair's value stands in for the rewards that never came.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Transition
from jaxrl_bias.core.control import select, strongly_typed
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.rules import Rule


class Calibration(NamedTuple):
    rule: Rule  # as it now stands
    trace: Array  # the weight of this step's reward in the returns of the episode's earlier pairs
    episode: Array  # its summed error and its number of pairs so far
    recent: Array  # [periods, 2]: the same of finished episodes, newest period first

    @classmethod
    def start(cls, rule: Rule) -> "Calibration":
        periods = max(rule.observe_window // rule.observe_every, 1)
        return cls(strongly_typed(rule), jnp.zeros(()), jnp.zeros(2), jnp.zeros((periods, 2)))

    def forget_episode(self) -> "Calibration":
        return self._replace(trace=jnp.zeros(()), episode=jnp.zeros(2))

    def add(
        self, value: Array, bonus: Scalar, transition: Transition, discount: Scalar
    ) -> "Calibration":
        """Count one step, at which the agent valued its pair at `value`."""
        reward, ends = transition.reward, transition.terminated | transition.over
        cut = transition.over & ~transition.terminated
        earlier = self.trace * (bonus + jnp.where(cut, value, reward))
        own = jnp.where(cut, 0, jnp.stack([value - reward, 1]))
        episode = self.episode + own - jnp.stack([earlier, 0])
        going_on = self._replace(trace=discount * (self.trace + 1), episode=episode)
        ended = self.forget_episode()._replace(recent=self.recent.at[0].add(episode))
        return select(ends, ended, going_on)

    def adapt(self, steps: Array) -> "Calibration":
        """At the end of a period, show the rule its bias and open the next."""
        error, pairs = self.recent.sum(0)
        ready = (steps >= self.rule.observe_after) & (pairs > 0)
        rule = select(ready, self.rule.observe(error / pairs), self.rule)
        turned = self._replace(rule=rule, recent=jnp.roll(self.recent, 1, 0).at[0].set(0))
        return select(steps % self.rule.observe_every == 0, turned, self)
