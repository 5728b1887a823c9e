"""The deep peers' steady training speed, in steps a second summed over seeds.

python -m benchmarks.peers PEER SEEDS STEPS [--fast-sample]

PEER is rejax-dqn, rejax-sac, sb3-sac, sb3-tqc, sbx-droq, or sbx-crossq-<the critics' width>.
"""

import importlib
import json
import sys
import time
from typing import Any

CAPACITY = 100_000
_DROPOUT = {"dropout_rate": 0.01, "layer_norm": True}


class OlderGymnax:
    """rejax expects the `step` of gymnax 0.0.9, with one flag for both ways of ending."""

    def __init__(self, task: Any) -> None:
        self.task = task

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "task"), name)

    def __deepcopy__(self, memo: Any) -> "OlderGymnax":
        return self

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        *outcome, terminated, truncated, info = self.task.step(*arguments)
        return *outcome, terminated | truncated, info


def rejax_speed(name: str, seeds: int, steps: int, fast_sample: bool) -> dict[str, float]:
    import jax
    from rejax.buffers import ReplayBuffer

    def sample_uniformly(buffer: Any, count: int, key: Any) -> Any:
        rows = jax.random.randint(key, (count,), 0, buffer.num_entries)
        return jax.tree.map(lambda column: column[rows], buffer.data)

    if fast_sample:  # as released, sampling takes time in proportion to the capacity
        ReplayBuffer.sample = sample_uniformly
    clock = []

    def note_the_time(algorithm: Any, state: Any, key: Any) -> Any:
        jax.debug.callback(
            lambda _: clock.append(time.perf_counter()), state.global_step[None].sum()
        )
        return state.global_step

    # The first of three equal stretches fills the replay, and is not timed.
    algorithm = rejax_algorithm(name, steps // 2).replace(eval_callback=note_the_time)

    def train(key: Any) -> Any:
        state, _ = algorithm.train(key)
        return (
            state.q_ts.params
            if name == "rejax-dqn"
            else (state.actor_ts.params, state.critic_ts.params)
        )

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    began = time.perf_counter()
    compiled = jax.jit(jax.vmap(train)).lower(keys).compile()
    compiling = time.perf_counter() - began
    jax.block_until_ready(compiled(keys))
    jax.effects_barrier()
    return {"rate": seeds * steps / (clock[-1] - clock[0]), "compile": compiling}


def rejax_algorithm(name: str, stretch: int) -> Any:
    import flax.linen as nn
    import gymnax
    import rejax
    from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

    class MinAtarNetwork(DiscreteQNetwork):
        @nn.compact
        def __call__(self, grids: Any) -> Any:
            features = nn.relu(nn.Conv(16, (3, 3), padding="VALID")(grids)).reshape(len(grids), -1)
            return nn.Dense(self.action_dim)(nn.relu(nn.Dense(128)(features)))

    task, params = gymnax.make("Pendulum-v1" if name == "rejax-sac" else "Breakout-MinAtar")
    batch = 256 if name == "rejax-sac" else 32
    assert stretch > batch, "the first stretch must hold the warm-up"
    shared = {
        "env": OlderGymnax(task), "env_params": params, "num_envs": 1, "num_epochs": 1,
        "total_timesteps": 3 * stretch, "eval_freq": stretch, "skip_initial_evaluation": True,
        "buffer_size": CAPACITY, "fill_buffer": batch, "batch_size": batch,
    }  # fmt: skip
    if name == "rejax-sac":
        return rejax.SAC.create(hidden_layer_sizes=[256, 256], polyak=0.995, **shared)
    network = EpsilonGreedyPolicy(MinAtarNetwork)((), nn.relu, action_dim=task.num_actions)
    return rejax.DQN.create(ddqn=False, target_update_freq=1_000, polyak=0.0, **shared).replace(
        agent=network
    )


def one_at_a_time(name: str, seeds: int, steps: int) -> dict[str, float]:
    """Stable-Baselines3 and SBX train one seed a run, on Gymnasium's Pendulum."""
    seconds, compiling = 0.0, []
    for seed in range(seeds):
        began, model = time.perf_counter(), _model(name, seed)
        model.learn(256 + 10)
        ready = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        model.predict(model.observation_space.sample())  # waits for a GPU
        seconds += time.perf_counter() - ready
        compiling.append(ready - began)
    return {"rate": seeds * steps / seconds, "compile": compiling[0] * name.startswith("sbx")}


def _model(name: str, seed: int) -> Any:
    _, agent, *width = name.split("-")
    module = {"sb3-sac": "stable_baselines3", "sb3-tqc": "sb3_contrib"}.get(name, "sbx")
    kind, critics, policy, options = {
        "sac": ("SAC", [256] * 2, {}, {}),
        "tqc": ("TQC", [512] * 3, {"n_critics": 5, "n_quantiles": 25}, {}),
        "droq": ("SAC", [256] * 2, _DROPOUT, {"gradient_steps": 20, "policy_delay": 20}),
        "crossq": ("CrossQ", list(map(int, width)) * 2, {}, {}),
    }[agent]
    policy = policy | {"net_arch": {"pi": [256] * 2, "qf": critics}}
    return getattr(importlib.import_module(module), kind)(
        "MlpPolicy", "Pendulum-v1", policy_kwargs=policy, buffer_size=CAPACITY, learning_starts=256,
        seed=seed, **options,
    )  # fmt: skip


if __name__ == "__main__":
    peer, seeds, steps = sys.argv[1], *map(int, sys.argv[2:4])
    if peer.startswith("rejax"):
        print(json.dumps(rejax_speed(peer, seeds, steps, "--fast-sample" in sys.argv)))
    else:
        print(json.dumps(one_at_a_time(peer, seeds, steps)))
