"""No table, figure or verdict rests on errors that cancel, or on fewer runs than it claims."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from test_figures import NAN, around, dataset, result

import jaxrl_bias as jb
from jaxrl_bias.report.cautions import banners
from jaxrl_bias.report.figures.agents import agent_figures
from jaxrl_bias.report.figures.maps import find_leads
from jaxrl_bias.report.final import final_table
from jaxrl_bias.results.moments import Moments

DECAYING = {"learning_rate_power": 0.8, "epsilon": 1.0, "epsilon_power": 0.5}


@pytest.fixture(scope="module")
def with_a_frozen_agent(tmp_path_factory):
    source = jb.Experiment(
        episodes=5_000, seeds=32, records=10, env={"name": "meta_chain", "sweep": {"std": [1]}},
        defaults=DECAYING | {"rule": "ebql", "members": 10},
        agents={"EBQL": {"sweep": {"learning_rate": [1.0, 0.0]}}, "Frozen": {"learning_rate": 0}},
    )  # fmt: skip
    return jb.run(source, out=tmp_path_factory.mktemp("results"), report=False)


@pytest.mark.parametrize("metric", [None, "bias", "absolute_bias", "value_error", "target_bias"])
def test_an_agent_that_learns_nothing_loses(with_a_frozen_agent, metric):
    comparison = jb.compare(with_a_frozen_agent, metric=metric)
    assert comparison.metric == (metric or "regret")
    assert comparison.differences["verdict"].tolist() == ["worse"] * 2
    assert jb.best(with_a_frozen_agent, metric).winners["settings"][0] == {"learning_rate": 1}
    leads = find_leads(with_a_frozen_agent, comparison.metric, "learning_rate", "std")
    assert leads.facets["meta_chain"][0, 1].agent == "EBQL"


def test_values_that_hardly_move_are_not_called_unbiased(tmp_path):
    agents = {"EBQL": {"learning_rate": 1.0}, "Slow": {"learning_rate": 1e-9}}
    source = jb.Experiment(
        episodes=5_000, seeds=32, records=10, env="meta_chain", agents=agents,
        defaults=DECAYING | {"rule": "ebql", "members": 10},
    )  # fmt: skip
    comparison = jb.compare(jb.run(source, out=tmp_path, report=False), metric="bias")
    assert comparison.differences[["verdict", "improvement"]].values.tolist() == [["worse", 0]]


def test_the_report_shows_no_error_that_cancels_between_chains(with_a_frozen_agent):
    table = final_table(with_a_frozen_agent)
    assert list(table)[2:5] == ["regret", "absolute_bias", "rmse"] and "bias" not in table
    drawings = {drawing.name: drawing.figure for drawing in agent_figures(with_a_frozen_agent)}
    titles = [ax.get_ylabel() for name in ("overview", "diagnostics") for ax in drawings[name].axes]
    assert titles[:3] == ["Regret", "Absolute bias", "RMSE"]
    assert not {"Bias", "Value error", "Target bias"} & set(titles)
    assert "start states cancel" in note_of(jb.plot(with_a_frozen_agent, "bias", axes()))


def test_tuning_exploration_does_not_tune_the_metric(tmp_path):
    # Only an agent that explores much finds the better arm, but it then pulls the other too.
    env = jb.envs.FiniteMDP(next_state=0, reward=[[1, 2]], terminated=True)
    agent = {"sweep": {"epsilon": [0.0, 1.0]}}
    source = jb.Experiment(episodes=200, seeds=20, env=env, agents={"QL": agent})
    winners = jb.best(jb.run(source, out=tmp_path, report=False)).winners
    assert (winners["settings"][0], winners["score"][0]) == ({"epsilon": 1}, 0)


def test_maps_and_comparisons_agree_on_what_is_nearer_zero():
    swept = {"std": 1, "actions": 2}
    wild, steady = around(0, spread=30), around(1, spread=0.1)
    results = dataset(
        result("wild", swept=swept, bias=wild), result("steady", swept=swept, bias=steady)
    )
    assert find_leads(results, "bias", "std", "actions").facets["chain"][0, 0].agent == "steady"
    assert jb.compare(results, metric="bias").scores["mean_size"].tolist() == pytest.approx([20, 1])


def test_a_bias_does_not_cancel_over_time():
    results = dataset(result("swings", bias=around(-9, 9)), result("steady", bias=around(2, 2)))
    sizes = jb.compare(results, metric="bias", window="all").scores["mean_size"]
    assert sizes.tolist() == pytest.approx([9, 2])


def axes():
    return Figure().add_subplot()


def note_of(ax):
    return " ".join(ax.get_legend().get_title().get_text().split())


def test_a_figure_over_fewer_runs_says_how_many():
    def configuration(agent, members, last):
        curves = np.transpose([[1, 2, 3], last])
        return result(agent, swept={"members": members, "std": 1}, **{"return": curves})

    results = dataset(
        configuration("A", 2, [1, 2, 4]),
        configuration("B", 2, [NAN, 3, 5]),
        configuration("C", 3, [NAN] * 3),
    )
    assert final_table(results)["return"].tolist() == [
        "2 ± 4",
        "4 ± 13 (2 of 3 runs)",
        "2 ± 2 (at step 10)",
    ]
    for plot, *more in ((jb.plot,), (jb.plot_sweep, "members"), (jb.plot_map, "members", "std")):
        assert "as few as 2 of 3 runs" in note_of(plot(results, "return", *more, ax=axes()))
    assert not note_of(jb.plot(results, "return", axes(), agent="A"))
    overview = next(agent_figures(results)).figure
    assert "2 of 3" in " ".join(overview.legends[0].get_title().get_text().split())
    comparison = str(jb.compare(results, window="end"))
    assert "2 of 3" in comparison and "B members=2 on chain std=1 (1 of 3)" in comparison


@pytest.mark.slow
def test_infinite_values_are_counted_and_shown(tmp_path):
    def odds(agent, env, state):
        """Infinite unless the run has tried both of its first actions."""
        return 1 / jnp.min(state.updates[0, :2])

    def run(out, seeds):
        agents = {"A": {}, "B": {"sweep": {"epsilon": [0.5]}}}
        source = jb.Experiment(
            episodes=4, records=1, seeds=seeds, env="chain", agents=agents, metrics={"odds": odds}
        )
        return jb.run(source, out=tmp_path / out, report=out == "whole")

    results = run("whole", 20)
    infinite = np.isinf(results["odds"][0]).sum().item()
    assert 0 < infinite < 20
    assert final_table(results)["odds"][0] == f"inf ({infinite} infinite)"
    row = pd.read_csv(tmp_path / "whole/summary.csv").query("metric == 'odds'").iloc[0]
    assert (row["mean"], row["seeds"]) == (np.inf, 20)
    assert "odds is infinite in up to" in (tmp_path / "whole/report.html").read_text("utf-8")
    comparison = jb.compare(results, metric="odds")
    assert comparison.scores["mean"][0] == np.inf
    assert f"A on chain ({infinite} of 20)" in str(comparison)
    assert "where both are finite" in str(comparison)
    assert f"A on chain ({infinite} of 20)" in str(jb.best(results, "odds"))

    run("a", "0:9"), run("b", "9:20")
    merged = jb.merge(tmp_path / "a", tmp_path / "b", out=tmp_path / "merged", report=False)
    for part in ("mean", "count", "infinite"):
        np.testing.assert_array_equal(merged[f"odds_{part}"], results[f"odds_{part}"])


def test_infinite_values_of_both_signs_have_no_mean_and_stay_counted():
    up, down = (Moments.of(np.array([1, x, NAN]), 0) for x in (np.inf, -np.inf))
    both = up.merge(down).merge(Moments.of(np.ones(2), 0))
    assert (up.mean, down.mean, both.size, both.infinite) == (np.inf, -np.inf, 6, 2)
    assert np.isnan(both.mean)


def test_a_metric_that_no_run_has_is_announced():
    ((heading, _),) = banners(dataset(result("A", bias=[[NAN]]), result("B", bias=[[1.0]])))
    assert heading == "There is no bias for A on chain."


def test_clipping_is_announced():
    results = dataset(
        result("narrow", clipped_share=around(0.5, spread=0.1)),
        result("wide", clipped_share=around(0.0, spread=0.0)),
    )
    ((heading, _),) = banners(results)
    assert "narrow on chain" in heading and "wide" not in heading
