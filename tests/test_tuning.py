import json
import tomllib

import numpy as np
import pytest

import jaxrl_bias as jb
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.report.best import best
from jaxrl_bias.results.dataset import to_dataset
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.result import Label, Result

EPSILONS = """
[env]
name = "chain"
[agents.QL]
sweep.epsilon = [0.1, 0.2, 0.4]
"""


def tuned(text, score, metric="return", kept=4, diverged=lambda agent: 0):
    """What a run of four seeds would store, had they scored `score(agent, env)` by settings."""
    experiment = Experiment(name="tuning", steps=1, seeds="10:14", **tomllib.loads(text))
    grid, results, owners = expand(experiment), [], {}
    for configuration in grid.configurations:
        settings = configuration.settings
        swept = configuration.swept["env"] | configuration.swept["agent"]
        owners |= {name: owner for owner, own in configuration.swept.items() for name in own}
        label = Label(configuration.label, configuration.env_name, swept, json.dumps(settings))
        result = Result(label, np.array([1]), grid.seeds.first(kept), finished=grid.seeds)
        values = score(settings["agent"], settings["env"]), diverged(settings["agent"])
        for name, value in zip((metric, "diverged"), values, strict=True):
            curves = np.broadcast_to(value, 4).astype(float)[:, None]
            result.moments[name] = Moments(np.array([4.0]), curves.mean(0), 4 * curves.var(0))
            result.curves[name] = curves[:kept]
        results.append(result)
    attrs = {"experiment": experiment.to_toml(), "seeds": str(grid.seeds), "complete": 1}
    return to_dataset(results, "step", owners, attrs)


def by_epsilon(scores, **options):
    return tuned(EPSILONS, lambda agent, _: scores[agent["epsilon"]], **options)


def confirmed(found, *keys):
    """These settings of each configuration that the confirming experiment runs."""
    return [
        (c.env_name, c.label, *(c.settings["agent"][key] for key in keys))
        for c in expand(found.experiment).configurations
    ]


def winning_epsilon(found):
    ((_, _, epsilon),) = confirmed(found, "epsilon")
    return epsilon


@pytest.mark.parametrize(
    ("metric", "better", "epsilon", "edges"),
    [
        ("return", None, 0.4, ["epsilon"]),
        ("rmse", None, 0.1, ["epsilon"]),
        ("bias", None, 0.2, []),
        ("my_own", None, 0.4, ["epsilon"]),
        ("my_own", "lower", 0.1, ["epsilon"]),
    ],
)
def test_winner_follows_the_metric_and_edges_are_flagged(metric, better, epsilon, edges):
    found = best(by_epsilon({0.1: -3, 0.2: 1, 0.4: 2}, metric=metric), metric, better=better)
    assert winning_epsilon(found) == epsilon
    assert found.winners["edges"].tolist() == [edges]
    assert ("a better setting may lie beyond" in str(found)) == bool(edges)


def test_seeds_without_kept_curves_count():
    found = best(by_epsilon({0.1: [5, 5, 0, 0], 0.2: [1, 1, 9, 9], 0.4: 0}, kept=2))
    assert winning_epsilon(found) == 0.2
    assert found.winners["score"].tolist() == [5]


def test_biases_of_opposite_sign_do_not_cancel():
    dataset = by_epsilon({0.1: [5, -5, 5, -5], 0.2: 1, 0.4: 2}, metric="bias")
    assert winning_epsilon(best(dataset, "bias")) == 0.2


def test_survivors_do_not_win_for_a_setting_that_diverges():
    def diverged(agent):
        return [0, 0, 0, agent["epsilon"] == 0.4]

    found = best(by_epsilon({0.1: 1, 0.2: 2, 0.4: 9}, diverged=diverged))
    assert winning_epsilon(found) == 0.2
    assert "Runs diverged in QL epsilon=0.4 on chain" in str(found)


def test_each_environment_has_its_own_winners():
    text = """
    env.sweep.name = ["chain", "roulette"]
    defaults.sweep.epsilon = [0.1, 0.2, 0.4]
    agents.QL = {}
    agents."E.B" = { rule = "ebql", sweep.members = [3, 5] }
    when.Roulette.agents.QL.epsilon = 0.7
    when.Roulette.agents."E.B".sweep.members = [4, 6]
    """

    def score(agent, env):
        return (agent["epsilon"] + agent["members"]) * (1 if env["name"] == "chain" else -1)

    assert confirmed(best(tuned(text, score)), "epsilon", "members") == [
        ("chain", "QL", 0.4, 1),
        ("chain", "E.B", 0.4, 5),
        ("roulette", "QL", 0.7, 1),
        ("roulette", "E.B", 0.1, 4),
    ]


def test_an_environments_tasks_share_the_winner_on_average():
    scores = {1: {0.1: 5, 0.2: 4, 0.4: 0}, 2: {0.1: 0, 0.2: 4, 0.4: 5}}
    dataset = tuned(
        EPSILONS + "[env.sweep]\nstd = [1, 2]",
        lambda agent, env: scores[env["std"]][agent["epsilon"]],
    )
    assert confirmed(best(dataset), "epsilon") == [("chain", "QL", 0.2)] * 2


def test_a_losing_rule_takes_its_defaults_with_it():
    text = """
    env.name = "chain"
    defaults = { members = 3, epsilon = 0.3 }
    agents.A.sweep = { rule = ["ebql", "ql"], learners = ["one", "all"] }
    """
    found = best(tuned(text, lambda agent, _: (agent["learners"] == "all") - agent["members"]))
    assert confirmed(found, "rule", "learners", "epsilon") == [("chain", "A", "ql", "all", 0.3)]
    assert found.winners["edges"].tolist() == [[]]


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [(None, "14:18"), (100, "14:114"), ("0:10", "0:10"), (range(20, 22), "20:22")],
)
def test_confirming_seeds_are_fresh(seeds, expected):
    found = best(by_epsilon({0.1: 1, 0.2: 2, 0.4: 0}), seeds=seeds)
    assert str(expand(found.experiment).seeds) == expected


def test_refusals_name_their_cause():
    dataset = by_epsilon({0.1: 1, 0.2: 2, 0.4: 0})
    with pytest.raises(jb.UserError, match="seeds: 12:14 picked the winners"):
        best(dataset, seeds="12:20")
    with pytest.raises(jb.UserError, match="unfinished"):
        best(dataset.assign_attrs(complete=0))
    with pytest.raises(jb.UserError, match="a higher return is better"):
        best(dataset, better="lower")
    with pytest.raises(jb.UserError, match="no setting of QL has a score on chain"):
        best(tuned(EPSILONS, lambda *_: 0, diverged=lambda _: 1))
    with pytest.raises(jb.UserError, match="nothing to tune"):
        best(tuned('env.name = "chain"\nagents.QL = {}', lambda *_: 0))


@pytest.mark.slow
def test_confirmation_runs_the_users_rule_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/shifted.py").write_text(
        "import jaxrl_bias as jb\n"
        "class Shifted(jb.rules.Rule):\n"
        "    shift: float = 0.0\n"
        "    def evaluate(self, z, k, key): return z.mean(0) + self.shift\n"
    )
    (tmp_path / "lab/shift.toml").write_text(
        'episodes = 100\nseeds = 3\nrecords = 2\nenv.name = "chain"\n'
        'agents.Mine = { rule = "shifted:Shifted", sweep.shift = [-50, 0, 50] }'
    )
    jb.run("lab/shift.toml", out="some/deep/place", report=False)
    found = best("some/deep/place", "rmse")
    assert found.winners["settings"].tolist() == [{"shift": 0}]

    confirmation = jb.run(found.experiment, report=False)
    assert confirmation["seed"].values.tolist() == [3, 4, 5]
    assert (tmp_path / "results/shift_confirmation/results.nc").exists()


def test_the_confirming_experiment_says_which_settings_won():
    found = best(by_epsilon({0.1: 1, 0.2: 3, 0.4: 2}))
    again = Experiment(**tomllib.loads(found.experiment.to_toml()))
    assert expand(again).options.tuned == {"QL": ["epsilon"]}
