"""Any Gymnasium environment: its own rewards and endings, its errors, and what is refused."""

import multiprocessing
from pathlib import Path

import gym_probes
import gymnasium
import numpy as np
import probes
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv
from scipy import stats
from test_evaluation import Preset

import jaxrl_bias as jb
from jaxrl_bias.envs import make
from jaxrl_bias.report.cautions import banners

OFF = {"episodes": 0}


@pytest.fixture
def run(write):
    def run(env, agent, **document):
        given = {"steps": 1, "seeds": 1, "env": env, "agents": {"A": agent}} | document
        return jb.run(
            jb.Experiment(**{k: v for k, v in given.items() if v is not None}),
            out="out",
            report=False,
        )

    return run


def last(dataset, metric):
    return dataset[metric].values[0, :, -1]


@pytest.mark.slow
def test_a_task_reads_the_same_as_gymnaxs_class_and_as_gymnasiums(run):
    q = 1 / (1 - 0.9 * 0.95)
    found = [
        run(make(cls, discount=0.95, noise=1.0), Preset(level=q + 0.5), seeds=40)
        for cls in (probes.Fleeting, gym_probes.Fleeting)
    ]
    for dataset in found:
        bias = last(dataset, "bias")
        assert abs(bias.mean() - 0.5) < 3 * stats.sem(bias) < 0.25
    for metric in ("value", "return_rmse", "eval_return"):
        a, b = (last(dataset, metric) for dataset in found)
        assert abs(a.mean() - b.mean()) <= 3 * np.hypot(stats.sem(a), stats.sem(b)) + 1e-5


def test_its_own_truncation_ends_the_scored_pairs_and_not_their_returns(run):
    # Q^π is 10 at every step. The errors are 3, −1, −1 and −3 up to the truncation, and 0 after it.
    env = make(gym_probes.Clock, discount=0.9, ending=0, length=4)
    dataset = run(env, Preset(level=10.0, weights=((3.0, -1.0, -1.0, -3.0),)), steps=8, records=1)
    found = [
        last(dataset, name).item() for name in ("bias", "return_rmse", "eval_return", "return")
    ]
    assert found == pytest.approx([-0.5, 5**0.5, 4, 4], abs=2e-3)


@pytest.mark.slow
def test_episodes_that_end_and_that_it_truncates_weigh_as_in_training(run):
    # Q^π is 2. The four steps are visited 8 : 4 : 2 : 1, and the last is wrong by 15.
    env = make(gym_probes.Clock, discount=1.0, ending=0.5, length=4)
    bias = last(run(env, Preset(level=2.0, weights=((0.0, 0.0, 0.0, 15.0),)), seeds=64), "bias")
    assert abs(bias.mean() - 1) < 3 * stats.sem(bias) < 0.15


@pytest.mark.slow
def test_its_own_truncation_is_bootstrapped_through_from_the_real_observation(run):
    # Q is 1 at the start and 0 after it. A reset's observation would raise both.
    agent = {"warmup_steps": 20, "learning_rate": 0.01, "target_period": 20, "widths": [8]}
    env = make(gym_probes.RichStart, discount=0.8, ending=0, length=2)
    assert last(run(env, agent, steps=600, records=1), "return_rmse") < 0.05
    # Every step pays 1 and is truncated, so Q is 2. A termination would make it 1.
    env = make(gym_probes.Fleeting, discount=0.5, ending=0, length=1)
    assert last(run(env, agent, steps=600, records=1), "value") == pytest.approx(2, abs=0.05)


@pytest.mark.slow
def test_a_task_that_cannot_be_played_on_has_no_bias_unless_that_is_its_real_end(run):
    env = make(gym_probes.Clock, discount=1.0, ending=0, length=3, strict=True)
    agent = Preset(weights=((6.0, 2.0, 1.0, 0.0),))  # the returns are 3, 2 and 1
    dataset = run(env, agent)
    assert np.isnan(last(dataset, "bias")) and last(dataset, "eval_return") == 3
    assert "finite_horizon" in str(list(banners(dataset)))
    assert last(run(env.replace(finite_horizon=True), agent), "bias") == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_slow_simulator_gets_a_process_and_each_seed_stands_alone(run):
    def returns(seeds, **options):
        env = make(gym_probes.Slow, noise=1.0, discount=0.5, **options)
        evaluation = {"episodes": 1, "pairs": 5}
        dataset = run(env, Preset(), steps=60, records=2, seeds=seeds, evaluation=evaluation)
        return np.hstack([dataset[name].values[0] for name in ("return", "bias")])

    together = returns(2)
    assert len(list(Path().glob("*.pid"))) > 2 and not multiprocessing.active_children()
    np.testing.assert_allclose(returns("1:2", workers=False)[0], together[1], rtol=1e-5)
    assert (together[0] != together[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["false", "true"])
def test_an_exception_comes_with_its_traceback_and_finished_work_is_kept(write, command, workers):
    write("mine.py", Path(gym_probes.__file__).read_text(encoding="utf-8"))
    write(
        "e.toml",
        f"""
        steps = 100
        seeds = 1
        evaluation.episodes = 0
        env = {{ name = "mine:Fragile", workers = {workers}, sweep.breaks = [false, true] }}
        agents.DQN.widths = []
        """,
    )
    output = command("run", "e.toml", "--out", "out", status=1)
    assert 'mine.py", line' in output and "KeyError: 'wheel'" in output
    assert "jaxrl_bias/" not in output
    assert jb.load("out")["finished_seeds"].values.tolist() == ["0:1", ""]


@pytest.mark.slow
def test_an_edited_class_is_trained_again_under_the_id_that_its_module_registers(write):
    source = """
        import gymnasium, gym_probes
        class Mine(gym_probes.Fleeting):
            def reward(self, action):
                return {}
        gymnasium.registry.pop("Mine-v0", None)
        gymnasium.register("Mine-v0", "own:Mine", max_episode_steps=3, kwargs={{"ending": 0}})
        """
    write(
        "e.toml",
        'steps=6\nseeds=1\nevaluation.episodes=0\nenv="gymnasium/own:Mine-v0"\n[agents.DQN]',
    )
    for pay in (1, 2):
        write("own.py", source.format(pay))
        assert (
            last(jb.run("e.toml", set={"keep_parameters": True}, report=False), "return") == 3 * pay
        )
    assert jb.evaluate(jb.load_policy("results/e"), episodes=1, pairs=1)["eval_return"] == 6
    del gymnasium.registry["Mine-v0"]


@pytest.mark.slow
def test_a_table_learns_discrete_observations_by_episodes(run):
    env = make(gym_probes.Corridor, size=2, discount=1.0)
    agent, options = {"learning_rate": 1.0}, {"episodes": 60, "steps": None, "records": 2}
    together = run(env, agent, seeds=4, keep_parameters=True, **options)
    assert last(together, "eval_return").tolist() == [-2] * 4 and not last(together, "bias").any()
    assert "regret" not in together
    act = jb.load_policy("out", seed=3)
    assert act({"place": -1, "goal": [0]}) == -1
    assert act.values({"place": 1, "goal": [1]})[2] == -1
    # A run that waits for the others at a record must not move its simulator.
    alone = run(env, agent, seeds="3:4", **options)
    np.testing.assert_array_equal(alone["return"][0, 0], together["return"][0, 3])


@pytest.mark.slow
def test_a_table_beats_sticking_at_blackjack(run):
    # Always sticking earns −0.18, and the best play −0.04.
    agent = {"learning_rate": 1.0, "learning_rate_power": 1.0, "epsilon": 0.5}
    run("gymnasium/Blackjack-v1", agent, steps=30_000, records=1, keep_parameters=True)
    act, env, total = jb.load_policy("out"), gymnasium.make("Blackjack-v1"), 0
    for seed in range(3_000):
        (observation, _), terminated = env.reset(seed=seed), False
        while not terminated:
            observation, reward, terminated, _, _ = env.step(act(observation))
        total += reward
    assert total / 3_000 > -0.12
    assert act([(20, 5, 0), (12, 10, 0)]).shape == (2,)


@pytest.mark.slow
def test_a_constructors_arguments_are_settings_of_a_table(run):
    lake = {"name": "gymnasium/FrozenLake-v1", "is_slippery": False}
    dataset = run(lake | {"sweep": {"desc": [["SFF", "FHG"], ["SG"]]}}, {})
    np.testing.assert_allclose(dataset["v_star"], [0.9801, 1], rtol=1e-6)
    assert jb.run("out/experiment.toml", out="out", report=False, progress=pytest.fail)


@pytest.mark.slow
def test_what_departs_from_its_table_is_simulated(run):
    class Windy(gymnasium.envs.toy_text.FrozenLakeEnv):
        def step(self, action):
            return super().step(0)

    assert isinstance(make(gymnasium.make("FrozenLake-v1")), jb.envs.Finite)
    assert not make(Windy).is_pure and not make("gymnasium/Taxi-v4", fickle_passenger=True).is_pure
    dataset = run({"name": gym_probes.doubled_lake}, {"epsilon": 1}, steps=300, records=1)
    assert last(dataset, "eval_return") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["Acrobot-v1", "Pendulum-v1", "LunarLander-v3", "BipedalWalker-v3"]
)
def test_gymnasiums_own_tasks_train_with_their_own_rewards(run, task):
    if "box2d" in gymnasium.spec(task).entry_point:
        pytest.importorskip("Box2D")
    env = make(f"gymnasium/{task}", time_limit=20)
    widths = {"critic_widths": [], "actor_widths": []} if env.spaces.continuous else {"widths": []}
    agent = {"warmup_steps": 50, "batch_size": 4} | widths
    ours = run(env, agent, steps=60, records=3, seeds=8, evaluation=OFF)["return"].values[0, :, :2]
    theirs, simulator = np.zeros(100), gymnasium.make(task)
    simulator.action_space.seed(0)
    for seed in range(100):
        simulator.reset(seed=seed)
        theirs[seed] = sum(simulator.step(simulator.action_space.sample())[1] for _ in range(20))
    assert abs(ours.mean() - theirs.mean()) <= theirs.std()  # four standard errors


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        ("observation_space", spaces.Text(5), "hold a Text"),
        ("observation_space", spaces.Box(0, 255, (96, 96, 3), np.uint8), "are images"),
        ("action_space", spaces.MultiDiscrete([2, 2]), "they are MultiDiscrete"),
        ("action_space", spaces.Box(-np.inf, np.inf, (1,)), "must be bounded"),
        ("observation_space", spaces.Box(0, 1, (2,)), "is not in its space"),
        ("observation_space", spaces.MultiDiscrete([2], start=[1]), "is not in its space"),
    ],
)
def test_what_is_unsupported_or_untrue_is_refused(run, space, value, message):
    with pytest.raises(jb.UserError, match=message):
        run(type("Odd", (gym_probes.Fleeting,), {space: value}), {}, evaluation=OFF)


def test_mistakes_in_arguments_are_named():
    with pytest.raises(jb.UserError, match="needs a value for size"):
        make(gym_probes.Corridor)
    with pytest.raises(jb.UserError, match="Did you mean 'length'"):
        make(gym_probes.Fragile, lenght=3)
    with pytest.raises(jb.UserError, match="strict: expected bool"):
        make(gym_probes.Fleeting, strict="yes")


@pytest.mark.slow
def test_any_argument_is_a_setting_and_each_simulator_gets_its_own_copy(run):
    def paying(config=None, weights=np.ones(2), cap=np.inf, **others):  # noqa: B008
        pay = config.pop("pay") * weights.sum() + others["Bonus"]
        return gym_probes.Fleeting(min(pay, cap), ending=1)

    env = {"name": paying, "weights": [1, 2], "cap": 20, "Bonus": 1}
    dataset = run(
        env | {"sweep": {"config": [{"pay": 2}, {"pay": 7}]}}, Preset(), seeds=2, evaluation=OFF
    )
    assert dataset["return"].values[..., -1].tolist() == [[7, 7], [20, 20]]
    assert jb.plot(dataset, "return")


@pytest.mark.slow
def test_a_ready_made_object_has_its_limit_as_a_setting_and_its_policy_can_be_loaded(run):
    task = gymnasium.make("Pendulum-v1", max_episode_steps=2)
    assert make(task).time_limit == 2
    agent, env = {"replay_capacity": 9}, {"name": task, "time_limit": 5}
    dataset = run(env, agent, steps=5, evaluation=OFF, keep_parameters=True)
    assert np.isnan(dataset["return"][0, 0]).values.tolist() == [True] * 4 + [False]
    assert task.action_space.contains(jb.load_policy("out", env=task)(np.zeros(3)))


class Maze(gym_probes.Fleeting):
    def __init__(self):
        super().__init__(pay=np.random.rand())


class OldStyle(gym_probes.Fleeting):
    def step(self, action):
        return super().step(action)[:4]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Maze, "draws the task at random"),
        (lambda: gymnasium.wrappers.NormalizeReward(gym_probes.Fleeting()), "reward_scale"),
        (OldStyle, "step must return"),
    ],
)
def test_a_task_that_would_be_misread_is_refused(run, task, message):
    with pytest.raises(jb.UserError, match=message):
        run({"name": task}, Preset(), evaluation=OFF)


def test_an_object_that_copies_would_not_equal_is_refused():
    pytest.importorskip("Box2D")
    with pytest.raises(jb.UserError, match="would lose any change"):
        make(gymnasium.make("LunarLander-v3"))


def test_a_missing_box2d_is_named_with_a_package_that_installs(spawn):
    script = """if True:
        import sys, jaxrl_bias.envs
        sys.modules["Box2D"] = None  # so that importing it fails
        jaxrl_bias.envs.make("gymnasium/LunarLander-v3")
    """
    error = spawn("-c", script).communicate()[0].splitlines()[-1]
    assert "UserError" in error and "pip install box2d-py" in error


def test_a_constructors_annotations_are_not_evaluated():
    class Hinted(PendulumEnv):
        def __init__(self, g: OnlyForTypeCheckers = 9.0):  # noqa: F821
            super().__init__(g=g)

    assert make(Hinted).g == 9 and make(Hinted, g=3).g == 3
