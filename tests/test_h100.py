"""The engine's real programs, at their defaults, compiled for an H100: `make test-h100`."""

import jax
import pytest

import jaxrl_bias as jb
from benchmarks import h100
from jaxrl_bias.engine import plan

pytestmark = pytest.mark.h100

WIDE = {"actor_widths": [256, 256], "critic_widths": [256, 256]}
BREAKOUT, PENDULUM = "gymnax/Breakout-MinAtar", "gymnax/Pendulum-v1"
CASES = {
    "tabular": ("steps", 4_096, "meta_chain", {"EBQL": {"members": 10}}),
    "tabular by episodes": ("episodes", 4_096, "meta_chain", {"TQC": {}, "Sarsa": {}}),
    "dqn": ("steps", 128, BREAKOUT, {"DQN": {}}),
    "rainbow": ("steps", 32, "gymnax/CartPole-v1", {"Rainbow": {"update_period": 4}}),
    "sac": ("steps", 128, PENDULUM, {"SAC": WIDE}),
    "tqc": ("steps", 32, PENDULUM, {"TQC": WIDE | {"critic_widths": [512] * 3}}),
    "td3": ("steps", 8, PENDULUM, {"TD3": {"rule": "redq"}}),
    "crossq": ("steps", 8, PENDULUM, {"CrossQ": {"dropout": 0.01, "reset_period": 10_000}}),
    "truly_ppo": ("steps", 8, PENDULUM, {"TrulyPPO": {}}),
}


def assert_runs_in_chunks(program, least_cycle=1):
    """All but the work between chunks is in counted loops, inside which the host never waits."""
    training, measuring = [], []
    for chunk in program.chunks():
        (measuring if "jit(record)" in chunk.scope else training).append(chunk)
    assert training
    for chunk in training + measuring:
        assert chunk.waits == 0, chunk.scope
        assert chunk.turns * (least_cycle if chunk in training else 1) >= 32, chunk.scope
    return training, measuring


@pytest.mark.parametrize("name", CASES)
def test_the_engines_program(name):
    unit, seeds, env, agents = CASES[name]
    source = jb.Experiment(**{unit: 10**6}, seeds=seeds, env=env, agents=agents)
    program = h100.engine_program(source)
    operations = h100.operations(program.advance)

    period = program.groups[0].runnable.agent.update_schedule().period
    training, measuring = assert_runs_in_chunks(operations, period if period < 32 else 1)
    assert len(training) == len(agents)
    assert len(measuring) == (0 if env == "meta_chain" else 3)  # episodes, tails, continuations

    for state in program.state_shapes():
        agent = state.run.agent
        if hasattr(agent, "rows"):  # a replay's other arrays are multiples of its rewards
            buffers = [agent.rows.rewards, *jax.tree.leaves(getattr(agent, "priorities", ()))[:1]]
        else:
            buffers = [agent.updates, agent.acting] if hasattr(agent, "acting") else []
        copies = [o for chunk in training for o in chunk.walk() if o.is_copy and o.elements]
        assert not [o.name for o in copies for buffer in buffers if o.elements % buffer.size == 0]

    demands = (plan.demand_of(group, group.seeds) for group in program.groups)
    planned = sum(size.device for size in map(plan.wave_bytes, demands, program.shapes))
    assert program.needed_bytes() <= planned


@pytest.mark.parametrize(
    ("agent", "env", "length"),
    [
        (jb.agents.Tabular(), "chain", {"episodes": 10_000}),
        (jb.agents.DQN(), "gymnax/CartPole-v1", {"steps": 10_000}),
    ],
    ids=["tabular", "dqn"],
)
def test_train_under_the_users_own_vmap(agent, env, length):
    task, keys = jb.envs.make(env), jax.random.split(jax.random.key(0), 64)
    train = jax.vmap(lambda key: jb.train(agent, task, key, **length)[1])
    assert_runs_in_chunks(h100.operations(h100.compiled(train, keys)))


def test_a_wait_and_a_copy_would_be_seen():
    def waiting(x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, pair: (pair[1] + 1, pair[0]), (x, 2 * x))

    program = h100.operations(h100.compiled(waiting, jax.numpy.ones(999), jax.numpy.int32(0)))
    assert program.waits == 1
    assert any(o.is_copy and o.elements == 999 for o in program.walk())
