"""The defaults of Q-networks, which depend on what they observe."""

from typing import Any

from jaxrl_bias.envs.base import Spaces

# Ours for small tasks, Young and Tian's for MinAtar, and the EBQL authors' for Atari.
_DQN: dict[str, tuple[Any, Any, Any]] = {
    "widths":            ((64, 64),  (128,),             (512,)),
    "optimizer":         ("adam",    "centered_rmsprop", "rmsprop"),
    "learning_rate":     (1e-3,      2.5e-4,             2.5e-4),
    "loss":              ("squared", "huber",            "huber"),
    "max_gradient_norm": (None,      None,               10.0),
    "batch_size":        (64,        32,                 32),
    "replay_capacity":   (50_000,    100_000,            1_000_000),
    "warmup_steps":      (1_000,     5_000,              50_000),
    "random_warmup":     (True,      True,               False),
    "update_period":     (1,         1,                  4),
    "target_period":     (250,       1_000,              10_000),
    "epsilon_start":     (1.0,       1.0,                1.0),
    "epsilon":           (0.05,      0.1,                0.1),
    "epsilon_steps":     (1e4,       1e5,                1e6),
    "eval_epsilon":      (0.0,       0.001,              0.001),
    "support":           ((-100.0, 100.0), (-25.0, 25.0), (-10.0, 10.0)),
    "importance_steps":  (1e5,       5e6,                5e7),
}  # fmt: skip
_COLUMNS = {"index": 0, "vector": 0, "grid": 1, "frames": 2}

# These two are dqn_zoo's.
QUANTILES_ON_ATARI = {"optimizer": "adam", "learning_rate": 5e-5, "optimizer_epsilon": 0.01 / 32}
RAINBOW_ON_ATARI = {"learning_rate": 6.25e-5, "warmup_steps": 20_000, "target_period": 8_000}
BY_NOISE_ALONE = {
    "epsilon_start": 0.0,
    "epsilon": 0.0,
    "epsilon_steps": 1.0,
    "random_warmup": False,
}


def usual(spaces: Spaces) -> dict[str, Any]:
    return {name: row[_COLUMNS[spaces.observations]] for name, row in _DQN.items()}
