"""The work that is timed. Whatever is not set here is at its default, evaluation included."""

from typing import Any

Document = dict[str, Any]

DECAYING = {"learning_rate": 1.0, "learning_rate_power": 0.8, "epsilon": 1.0, "epsilon_power": 0.5}
EBQL = {"rule": "ebql", "members": 10}
BREAKOUT, PENDULUM = "gymnax/Breakout-MinAtar", "gymnax/Pendulum-v1"
SAC = {"actor_widths": [256, 256], "critic_widths": [256, 256]}
TQC = SAC | {"rule": "tqc", "critic_widths": [512] * 3}


def meta_chain(agent: Document, seeds: int, **more: Any) -> Document:
    return {"seeds": seeds, "env": {"name": "meta_chain"}, "agents": {"A": DECAYING | agent}} | more


def deep(env: str, agent: Document, seeds: int, steps: int, **more: Any) -> Document:
    """With the peers' replay. With no warm-up, all but the first two steps are updates."""
    agent = {"warmup_steps": 0, "replay_capacity": 100_000} | agent
    return {"steps": steps, "seeds": seeds, "env": {"name": env}, "agents": {"A": agent}} | more
