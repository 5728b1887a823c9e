"""What a file means, and how its mistakes are told."""

import codecs

import pytest

import jaxrl_bias as jb
from jaxrl_bias.api import prepare
from jaxrl_bias.experiment.document import bundled_names
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.experiment.seeds import Seeds

BASE = """
episodes = 10
seeds = 2
[env]
name = "chain"
[agents.A]
"""


def configurations(path, seeds=None, steps=None, episodes=None, changes=None):
    return expand(prepare(path, seeds, steps, episodes, changes)).configurations


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "epsilom = 0.1", "agents.A: unknown key 'epsilom'. Did you mean 'epsilon'"),
        (BASE + 'rule = "ebq"', "agents.A.rule: unknown rule 'ebq'. Did you mean 'ebql'"),
        (BASE + 'epsilon = "high"', "agents.A.epsilon: expected float, got 'high'"),
        (BASE + "epsilon = true", "expected float, got True"),
        (BASE + "epsilon = [0.1, 0.2]", "agents.A.epsilon: expected float"),
        (BASE + "epsilon = 1.5", "agents.A.epsilon: expected float <= 1.0, got 1.5"),
        (BASE + "initial_value = nan", "finite"),
        (BASE + "sweep.epsilon = []", "agents.A: sweep.epsilon: the sweep is empty"),
        (BASE + "sweep.epsilon = 0.1", "expected a list"),
        (BASE + "sweep.epsilon = [1, 1.0]", "holds a value twice"),
        (BASE + "epsilon = 0.1\nsweep.epsilon = [0.2]", "both set and swept"),
        (BASE + 'rule = "ebql"\nmembers = 1', "agents.A: members must be at least 2"),
        (BASE + 'rule = "ebql"\nmembers = 2.5', "agents.A.members: expected int"),
        (
            BASE + 'rule = "tqc"\natoms = 4\nsweep.drop = [1, 4]',
            r"drop \(4\) must be below atoms \(4\)",
        ),
        (BASE + 'type = "dqn"', "episodes are for the tabular agents"),
        (BASE + 'rule = "missing:Rule"', "cannot import 'missing:Rule'"),
        (
            BASE + "[defaults]\nlearningrate = 1",
            "defaults: unknown key 'learningrate'. Did you mean 'learning_rate'",
        ),
        (BASE + "[when.chian]\nepisodes = 5", "Did you mean 'chain'"),
        (BASE + "[when.chain]\nagents.B.epsilon = 1", "unknown agent 'B'"),
        (BASE + "[when.CHAIN]\n[when.chain]", "when: chain is given twice"),
        (BASE + "[when.chain]\nagents.a = {}\nagents.A = {}", "when.chain: A is given twice"),
        (
            BASE.replace('"chain"', f'"meta_chain"\nmeans = {[0] * 50_000}\nactions = 9e4'),
            "9,000,000,000 .* entries; the limit",
        ),
        (BASE + "[agents.A]", "cannot be read as TOML"),
        ("steps = 5" + BASE, "exactly one of steps and episodes"),
        ("records = [5, 20]" + BASE, "records: 20 is past the run's end"),
        ("episode = 5" + BASE, "Did you mean 'episodes'"),
        (BASE.replace("seeds = 2", "seeds = 0"), "seeds: 0 holds no seed"),
        (BASE.replace("seeds = 2", 'seeds = "5:x"'), "seeds: expected a count or a range"),
        (BASE.replace("episodes = 10", "episodes = 1e10"), "episodes: expected int <= 2147483647"),
        (
            BASE.replace('"chain"', '"chains"'),
            "env.name: unknown environment 'chains'. Did you mean 'chain'",
        ),
        (BASE.replace('"chain"', '"gymnax/SimpleBandit-bsuite"'), "nothing to learn"),
        (
            BASE.replace('"chain"', '"finite_mdp"\nprobability = [[[0.9]]]\nreward = 1'),
            "do not sum to one",
        ),
        (
            BASE.replace('"chain"', '"finite_mdp"\nnext_state = [[0]]\nreward = 1\ndiscount = 1'),
            "no finite value",
        ),
        (BASE.replace('"chain"', '"finite_mdp"'), "needs a value for reward"),
        (
            BASE
            + "".join(
                f"sweep.{k} = {[i / 100 for i in range(100)]}\n"
                for k in ("epsilon", "learning_rate", "initial_std")
            ),
            "1,000,000 configurations",
        ),
        (
            BASE.replace('"chain"', '"chain"\nactions = 1e4')
            + 'rule = "tqc"\nmembers = 1e4\natoms = 100',
            r"one run of A on chain needs [\d.]+ GB.*members",
        ),
    ],
    ids=lambda value: value[:40] if "\n" not in value else "",
)
def test_a_mistake_is_named_before_anything_is_written(write, text, message):
    path = write("bad.toml", text)
    with pytest.raises(jb.UserError, match=f"^bad.toml: .*{message}"):
        jb.run("bad.toml")
    assert list(path.parent.iterdir()) == [path]


def test_a_file_as_people_type_and_save_it(write):
    clean = write("clean.toml", BASE + 'rule = "ebql"\nmembers = 10\nlearners = "all"')
    text = 'Episodes = 1e1\nseeds = 2.0\n[Env]\nName = "CHAIN"\n[Agents.A]\n'
    text += 'Rule = "EBQL"\nMembers = 1e1\nlearners = "ALL"'
    messy = write("messy.toml", "")
    messy.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    (a,), (b,) = configurations(clean), configurations(messy)
    assert (a.runnable.agent, a.env, a.schedule, a.env_name) == (
        b.runnable.agent,
        b.env,
        b.schedule,
        b.env_name,
    )


LAYERED = """
steps = 100
records = [10, 60, 100]
[env]
sweep.name = ["chain", "roulette"]
[defaults]
epsilon = 0.2
sweep.members = [3, 4]
[agents.QL]
[agents."E 1.0"]
rule = "ebql"
epsilon = 0.3
[when.Roulette]
steps = 200
env.discount = 0.5
agents."E 1.0" = { epsilon = 0.4, members = 7 }
"""


def summary(configuration):
    agent = configuration.runnable.agent
    return configuration.env_name, agent.rule.members, agent.epsilon, configuration.schedule.length


def test_later_tables_win_and_defaults_reach_only_those_that_have_the_setting(write):
    found = configurations(write("e.toml", LAYERED))
    assert list(map(summary, found)) == [
        ("chain", 1, 0.2, 100), ("chain", 3, 0.3, 100), ("chain", 4, 0.3, 100),
        ("roulette", 1, 0.2, 200), ("roulette", 7, 0.4, 200),
    ]  # fmt: skip
    assert [c.env.discount for c in found] == [1, 1, 1, 0.5, 0.5]


def test_the_command_line_has_the_last_word(write):
    changes = {"defaults.epsilon": 0.9, 'agents."e 1.0".members': 2}
    found = configurations(write("e.toml", LAYERED), episodes=50, changes=changes)
    assert list(map(summary, found)) == [
        (env, n, 0.9, 50) for env in ("chain", "roulette") for n in (1, 2)
    ]
    assert found[0].schedule[:3] == ("episode", 50, (10, 50))


def test_the_agent_and_rule_follow_the_environment(write):
    text = """
        steps = 1
        env.sweep.name = ["chain", "gymnax/CartPole-v1", "gymnax/Pendulum-v1"]
        agents.A = {}
    """
    agents = [c.runnable.agent for c in configurations(write("e.toml", text))]
    assert [(type(a).__name__, a.rule) for a in agents] == [
        ("Tabular", jb.rules.QL()), ("DQN", jb.rules.QL()), ("SAC", jb.rules.Maxmin(members=2)),
    ]  # fmt: skip


def test_python_objects_stand_in_for_tables(write):
    agent = jb.agents.Tabular(rule=jb.rules.TQC(atoms=4, drop=1.5), epsilon=0.3)
    experiment = jb.Experiment(
        episodes=5, seeds=range(3, 6), env=jb.envs.Chain(mean=0.5), agents={"A": agent}
    )
    for source in (experiment, write("e.toml", experiment.to_toml())):
        (only,) = configurations(source)
        assert (only.runnable.agent, only.env) == (agent, jb.envs.Chain(mean=0.5))
    assert experiment.document["seeds"] == "3:6"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.envpool] * ("envpool/" in repr(jb.Experiment.load(n))))
        for n in bundled_names()
    ],
)
def test_every_bundled_experiment_is_sound(name):
    experiment = jb.Experiment.load(name)
    assert experiment.document["description"]
    assert expand(experiment).configurations if experiment.kind == "agents" else jb.plan(name)


def test_sets_of_seeds():
    a, b = Seeds.parse("0:10,20:30"), Seeds.parse("5:25")
    assert [str(x) for x in (a | b, a & b, a - b, a.first(12))] == [
        "0:30",
        "5:10,20:25",
        "0:5,25:30",
        "0:10,20:22",
    ]
    assert len(Seeds.parse("1e6")) == len(Seeds.parse(1e6)) == 10**6


def test_a_later_default_wins_over_an_agents_own_table(write):
    text = BASE + "epsilon = 0.1\natoms = 20\n[agents.T]\nrule = 'tqc'\n"
    text += "[when.chain]\ndefaults.epsilon = 0.9"
    found = configurations(write("e.toml", text), changes={"defaults.atoms": 10})
    assert [(c.runnable.agent.epsilon, c.runnable.agent.rule.atoms) for c in found] == [
        (0.9, 10)
    ] * 2


def test_defaults_change_neither_an_object_nor_an_actors_own_rule():
    agents = {"SAC": {}, "Given": {"rule": jb.rules.EBQL(members=5)}, 3: {"rule": "ebql"}}
    experiment = jb.Experiment(
        steps=1, env="gymnax/Pendulum-v1", defaults={"members": 10}, agents=agents
    )
    found = {c.label: c.runnable.agent.rule.members for c in configurations(experiment)}
    assert found == {"SAC": 2, "Given": 5, "3": 10}


def test_one_environment_of_several_can_be_run_alone_and_shorter(write):
    path = write("e.toml", LAYERED + "records = [20, 200]")
    assert {c.env_name for c in configurations(path, changes={"env.name": "chain"})} == {"chain"}
    assert configurations(path, steps=50)[-1].schedule.times == (20, 50)


def test_the_users_own_file_comes_before_a_bundled_one(write):
    write("chain.toml", BASE)
    assert jb.Experiment.load("chain").document["episodes"] == 10
    with pytest.raises(jb.UserError, match="no such file"):
        jb.Experiment.load("./demo.toml")


SPECIAL = """
episodes = 10
env.sweep.name = ["chain", "roulette"]
agents.A = {}
agents.B.learning_rate = 0.3
when.roulette.defaults.sweep.learning_rate = [0.6, 0.7]
"""


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"agents.A.learning_rate": 0.9}, [0.9, 0.3, 0.9, 0.6, 0.7]),
        ({"agents.B": {"learning_rate": 0.9}}, [0.1, 0.9, 0.6, 0.7, 0.9]),
        ({"agents.A.sweep.learning_rate": [0.9]}, [0.9, 0.3, 0.9, 0.6, 0.7]),
        ({"agents.A.learning_rate": 0.9, "defaults.learning_rate": 0.2}, [0.9, 0.2, 0.9, 0.2]),
        (
            {"when.roulette.agents.A.learning_rate": 0.8, "defaults.learning_rate": 0.2},
            [0.2, 0.2, 0.8, 0.2],
        ),
    ],
)
def test_an_override_wins_everywhere_and_changes_no_other_agent(write, changes, rates):
    experiment = prepare(write("e.toml", SPECIAL), None, None, None, changes)
    for source in (experiment, write("stored.toml", experiment.to_toml())):
        assert [c.runnable.agent.learning_rate for c in configurations(source)] == rates


@pytest.mark.parametrize(
    ("table", "agent", "rule"),
    [
        ("[agents.Maxmin]", "DQN", "Maxmin"),
        ('[agents."Adaptive TQC"]\ntype = "dqn"', "DQN", "AdaptiveTQC"),
        ("[agents.rainbow]\nrule = 'ebql'", "Rainbow", "EBQL"),
        ("[agents.TQC]\nRule = 'dql'", "DQN", "DQL"),
        ("[agents.Sarsa]\nsweep.type = ['tabular']", "Tabular", "QL"),
        ("[agents.EBQL2]", "DQN", "QL"),
    ],
)
def test_a_label_that_names_a_rule_or_an_agent_means_it(write, table, agent, rule):
    text = f"steps = 1\nenv.name = 'chain'\ndefaults.type = 'dqn'\n{table}"
    (only,) = configurations(write("e.toml", text))
    found = only.runnable.agent
    assert (type(found).__name__, type(found.rule).__name__) == (agent, rule)


def test_a_label_means_its_rule_in_a_study_and_in_an_override_too():
    study = jb.Experiment(kind="estimators", agents={"DQN": {}}).override({"agents.REDQ": {}})
    assert [c.settings["agent"]["rule"] for c in configurations(study)] == ["ql", "redq"] * 2


def test_defaults_fill_no_field_of_an_object(write):
    experiment = jb.Experiment(
        steps=1,
        env="gymnax/Pendulum-v1",
        defaults={"learning_rate": 0.5, "max_gradient_norm": 3},
        agents={"Given": jb.agents.TD3(), "Typed": {"learning_rate": "Auto"}},
    )
    for source in (experiment, write("e.toml", experiment.to_toml())):
        agents = [c.runnable.agent for c in configurations(source)]
        assert [(a.learning_rate, a.max_gradient_norm) for a in agents] == [(1e-3, None), (1e-3, 3)]
