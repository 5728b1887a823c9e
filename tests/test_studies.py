import io

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl_bias as jb
from jaxrl_bias import estimators, rules
from jaxrl_bias.analysis.intervals import medians
from jaxrl_bias.core.errors import UserError
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.report.figures.studies import study_figures
from jaxrl_bias.report.figures.style import styled
from jaxrl_bias.report.final import final_table
from jaxrl_bias.results import store
from jaxrl_bias.studies import one_state

LAB = """
kind = "estimators"
seeds = 20_000
variables = [2, 5]
gaussians = { samples = 12, std = 2, sweep.gap = [0, 1] }
noise.size = 3
splits = { samples = 12, snrs = [0, 4] }

[agents.SE]
[agents.EE]
rule = "ebql"
members = 4

[agents.'$\\mine$']
rule = "mine:Shifted"
members = 1
sweep.gap = [0.5, 2]
"""
MINE = """
import jaxrl_bias as jb

class Shifted(jb.rules.Rule):
    gap: float = 0.0

    def evaluate(self, z, k, key):
        return z.mean(0) - self.gap
"""


def write_lab(folder, code=MINE):
    (folder / "mine.py").write_text(code)
    (folder / "lab.toml").write_text(LAB)
    return Experiment.load(folder / "lab.toml")


def drawn(dataset):
    """The names of the drawings, each of which has been rendered."""
    with styled():
        drawings = list(study_figures(dataset))
        for drawing in drawings:
            drawing.figure.savefig(io.BytesIO(), format="svg")
    return [drawing.name for drawing in drawings]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def lab(folder):
    jb.run(write_lab(folder), out=folder, report=False)
    return store.load(folder)


def rows(lab, agent, env):
    return lab.isel(config=(lab["agent"] == agent) & (lab["env"] == env))


@pytest.mark.parametrize(("agent", "split"), [("SE", None), ("EE", 3)])
def test_the_lab_agrees_with_the_exact_errors(lab, agent, split):
    found = rows(lab, agent, "gaussians").sel(variables=5)
    exact = estimators.exact_errors([[0] * 5, [1, 0, 0, 0, 0]], 2, 12, split)
    for metric, expected in (("bias", exact.bias), ("mse", exact.mse)):
        gaps = (found[f"{metric}_mean"].values - expected) / found[f"{metric}_sem"].values
        assert np.abs(gaps).max() < 4


def test_approximation_noise_lifts_the_maximum_by_thrun_and_schwartzs_amount(lab):
    np.testing.assert_allclose(rows(lab, "SE", "noise")["bias_mean"], [[1, 2]], atol=0.03)


def test_a_users_rule_is_swept_on_the_same_draws_and_its_field_may_share_a_name(lab):
    mine, single = rows(lab, "$\\mine$", "noise"), rows(lab, "SE", "noise")
    assert mine["agent.gap"].values.tolist() == [0.5, 2]
    assert rows(lab, "SE", "gaussians")["env.gap"].values.tolist() == [0, 1]
    expected = single["bias"].values - np.array([0.5, 2])[:, None, None]
    np.testing.assert_allclose(mine["bias"], expected, atol=1e-6)


def test_the_splits_are_stored(lab):
    np.testing.assert_allclose(lab["split_mse"].sel(shown_snr=0), 1 / np.arange(11, 0, -1), 1e-5)
    assert lab["best_split"].values[[0, -1]].tolist() == [1, 1]
    assert 1 < lab["best_split"].max() < 6


def test_a_seed_is_the_same_alone_and_in_padded_waves(lab, folder, tmp_path):
    changes = {"seeds": "7:10,500:502", "agents": {"SE": {}}, "gaussians.gap": 1}
    progress = []
    study = Experiment.load(folder / "lab.toml").override(changes | {"memory_gigabytes": 1.5e-6})
    assert jb.plan(study).groups[0].waves > 1
    few = rows(jb.run(study, out=tmp_path, report=False, progress=progress.append), "SE", "noise")
    expected = rows(lab, "SE", "noise")["bias"].sel(seed=[7, 8, 9, 500, 501])
    np.testing.assert_array_equal(few["bias"], expected)
    np.testing.assert_allclose(few["bias_mean"], expected.mean("seed"), 1e-5)
    np.testing.assert_allclose(few["bias_sem"], expected.std("seed", ddof=1) / 5**0.5, 1e-5)
    assert progress[-1].done == progress[-1].total == 10


@pytest.mark.slow
def test_the_identity_follows_seeds_settings_and_the_users_code(tmp_path):
    def identity(changes, code=MINE):
        agents = {"mine": {"rule": "mine:Shifted", "members": 1}}
        study = write_lab(tmp_path, code).override({"agents": agents, "seeds": 2} | changes)
        return jb.run(study, out=tmp_path / "out", report=False).attrs["identity"]

    changed = [identity({key: 3}) for key in ("seeds", "splits.samples", "gaussians.std")]
    assert identity({}) == identity({"description": "other words"})
    assert len({identity({}), identity({}, MINE.replace("- self", "+ self")), *changed}) == 5


def test_the_labs_summary_table_and_figures(lab, folder):
    summary = pd.read_csv(folder / "summary.csv")
    assert len(summary) == 4 * 3 * 2 * 2
    assert set(summary["seeds"]) == {20_000}
    table = final_table(lab).set_index(["agent", "env"])
    assert table.loc[("SE", "noise"), "bias"][:4] in ("1.99", "2.00", "2.01")
    assert drawn(lab) == ["sampling", "noise", "mse_by_split", "best_split"]


def test_one_state_scores_against_the_greedy_policys_true_values():
    task, rule = one_state.OneState(widths=(), grid=3, discount=0.5), rules.Maxmin(members=2)
    lines = {"kernel": np.ones((2, 1, 1)), "bias": np.array([[10.0], [20.0]])}
    fit = one_state.Fit(None, {"params": {"Dense_0": lines}}, None, None)
    # The acting values are 9, 10 and 11, so the last action is greedy.
    rewards = np.array([-0.3, 0, 0.9]) * np.sin(5)
    error = np.array([9, 10, 11]) - (rewards + rewards[-1])
    expected = {"bias": error.mean(), "variance": error.var(), "action_error": 0.6687}
    found = jax.tree.map(float, task.runnable(rule, 1).measure(fit, True, True)[1])
    assert found == pytest.approx(expected | {"diverged": 0}, rel=1e-5)


def test_the_best_action():
    actions = np.linspace(-1, 1, 2001)
    best = actions[one_state.mean_reward(actions).argmax()]
    assert best == pytest.approx(one_state.BEST_ACTION, abs=1e-3)


def test_one_state_learns_an_easy_task_and_counts_divergence(tmp_path):
    task = {"discount": 0.5, "reward_std": 0, "widths": [32, 32], "grid": 41}
    experiment = Experiment(
        kind="one_state",
        steps=1500,
        records=2,
        seeds=3,
        task=task | {"sweep": {"learning_rate": [5e-3, 1e30]}},
        agents={"_QL": {}},
    )
    progress = []
    jb.run(experiment, out=tmp_path, report=False, progress=progress.append)
    dataset = store.load(tmp_path)
    end = dataset.sel(step=1500)
    assert np.abs(end["bias"][0]).max() < 0.1  # and it would be -0.7 without bootstrapping
    assert end["action_error"][0].max() < 0.1
    assert end["diverged_mean"].values.tolist() == [0, 1]
    assert progress[-1].done == progress[-1].total == 2 * 3 * 1500
    assert final_table(dataset).loc[1, ["median bias", "diverged"]].tolist() == ["n/a", "3"]
    assert drawn(dataset) == ["comparison_1", "course_1", "comparison_2", "course_2"]


def test_a_medians_interval_is_the_sign_tests():
    def median(values):
        return medians(np.array([values], float))[:, 0].tolist()

    assert median(range(1, 21)) == [10.5, 6, 15]
    assert median([np.nan, *range(1, 7)]) == [3.5, 1, 6]
    assert np.isnan(median(range(5))[1:]).all()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("estimators", {"kind": "estimator"}, "kind: unknown kind .* Did you mean 'estimators'"),
        ("estimators", {"steps": 10}, "unknown key 'steps'"),
        ("estimators", {"gaussians.sdt": 1}, "gaussians: unknown key 'sdt'. Did you mean 'std'"),
        ("estimators", {"noise.size": -1}, "noise.size: expected float >= 0"),
        ("estimators", {"splits.samples": 1e9}, "splits.samples: expected int <= 2000"),
        ("estimators", {"variables": []}, "variables: expected"),
        ("estimators", {"variables": [1e9]}, "variables: expected int <= 134217728"),
        ("estimators", {"agents": {}}, "needs at least one"),
        ("estimators", {"agents.EE.members": 7}, r"agents.EE on \[gaussians\]: 120 samples"),
        ("estimators", {"agents.EE.members": 1}, "agents.EE: members must be at least 2"),
        ("estimators", {"agents.SE.rule": "qll"}, "agents.SE.rule: .* Did you mean 'ql'"),
        ("estimators", {"noise.sweep.size": list(range(50_000))}, "limit is 100,000"),
        ("tqc_toy", {"task.discount": 1}, "task.discount: expected float < 1"),
        ("tqc_toy", {"task.widths": [1e5, 1e5]}, "lower one of widths"),
        ("tqc_toy", {"agents.TQC.drop": 25}, "must be below atoms"),
        ("tqc_toy", {"steps": 0}, "steps: expected int >= 1"),
        ("tqc_toy", {"seeds": 10**6}, "lower seeds or records"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(name, changes, message):
    with pytest.raises(UserError, match=rf"{name}\.toml: .*{message}"):
        jb.plan(name, set=changes)


def test_the_bundled_studies_are_planned_without_being_run():
    assert "40 configurations x 1,000,000 seeds" in str(jb.plan("estimators", seeds=1e6))
    assert "15 configurations x 40 seeds" in str(jb.plan("tqc_toy"))


@pytest.mark.learning
def test_truncation_removes_the_overestimation_of_the_mean(tmp_path):
    agents = {
        "Mean": {"rule": "averaged", "members": 3},
        "TQC": {"rule": "tqc", "members": 2, "sweep": {"drop": [0, 5, 10, 16]}},
    }
    dataset = jb.run("tqc_toy", set={"agents": agents}, out=tmp_path, report=False)
    mean_of_3, drop_0, *truncated = dataset["bias"].sel(step=3000).median("seed").values
    assert min(mean_of_3, drop_0) > 100
    assert np.abs(truncated).max() < 20
