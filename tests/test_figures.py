"""Labels, final figures and plots, on results made up by hand."""

import json

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.report.figures import plot, plot_map, plot_sweep
from jaxrl_bias.report.figures.maps import Lead, find_leads
from jaxrl_bias.report.figures.selection import select
from jaxrl_bias.report.figures.values import value_panels
from jaxrl_bias.report.final import final_table
from jaxrl_bias.report.numbers import margin_text
from jaxrl_bias.results.dataset import to_dataset
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.naming import config_labels, panel_labels
from jaxrl_bias.results.result import Label, Result

NAN = np.nan
T_3_SEEDS = 4.302653  # Student's 97.5% quantile with two degrees of freedom
OWNERS = {"members": "agent", "drop": "agent", "env.mean": "env", "std": "env", "actions": "env"}


def moments(runs):
    runs = np.ma.masked_invalid(np.asarray(runs, float))
    squares = np.square(runs - runs.mean(0)).sum(0)
    return Moments(runs.count(0).astype(float), runs.mean(0).filled(0), squares.filled(0))


def result(agent, env="chain", swept=None, settings=None, **metrics):
    """Each metric is [seeds, records, ...], and records are ten steps apart."""
    seeds, records = np.shape(next(iter(metrics.values())))[:2]
    metrics = {"diverged": np.zeros((seeds, records))} | metrics
    return Result(
        Label(agent, env, swept or {}, json.dumps(settings or {"env": {}, "agent": {}})),
        10 * np.arange(1, records + 1),
        kept=Seeds.parse(seeds),
        moments={name: moments(runs) for name, runs in metrics.items()},
        curves={name: np.array(runs) for name, runs in metrics.items() if np.ndim(runs) == 2},
        finished=Seeds.parse(seeds),
    )


def dataset(*results, **attrs):
    about = {"name": "made up", "kind": "agents", "description": "", "experiment": "steps = 20"}
    about |= {"versions": '{"jax": "1.2"}', "device": "1 x cpu", "complete": 1}
    about["seeds"] = str(results[0].kept)
    swept = {name: OWNERS[name] for result in results for name in result.label.swept}
    return to_dataset(results, "step", swept, about | attrs)


def around(*means, spread=1.0):
    """Three seeds, whose standard error is spread / √3."""
    return np.add.outer([-spread, 0, spread], means)


def lines(ax):
    return {line.get_label(): line for line in ax.lines if not line.get_label().startswith("_")}


def references(ax):
    return [line.get_ydata()[0] for line in ax.lines if line.get_label().startswith("_")]


def legend_labels(legend):
    return [text.get_text() for text in legend.get_texts()]


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(autouse=True)
def no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def grid():
    agents = [("QL", {}, 3), ("EBQL", {"members": 10}, 1), ("EBQL", {"members": 3}, 2)]
    return dataset(*[
        result(agent, swept=swept | {"env.mean": mean}, bias=around(0, level + mean))
        for mean in (-0.5, 0.5)
        for agent, swept, level in agents
    ])  # fmt: skip


def test_labels_name_only_the_settings_that_apply(grid):
    assert config_labels(grid) == ["QL", "EBQL members=10", "EBQL members=3"] * 2
    assert panel_labels(grid) == ["chain mean=-0.5"] * 3 + ["chain mean=0.5"] * 3


@pytest.mark.parametrize(
    ("mean", "margin", "text"),
    [
        (0.12345, 0.0042, "0.123 ± 0.004"),
        (0.12345, 0.0012, "0.1235 ± 0.0012"),
        (3251.7, 212.2, "3252 ± 212"),
        (-0.0001, 0.3, "0.0 ± 0.3"),
        (1.0, 0.0, "1 ± 0"),
        (2.5, NAN, "2.5"),
        (1.234e20, 5.6e19, "1.23e+20 ± 5.6e+19"),
        (NAN, NAN, "n/a"),
    ],
)
def test_intervals_show_the_meaningful_digits(mean, margin, text):
    assert margin_text(mean, margin) == text


def test_final_table_counts_diverged_runs_and_never_shows_their_earlier_values():
    table = final_table(
        dataset(
            result("steady", bias=around(9, 2)),
            result("shaky", bias=[[9, 1], [9, 3], [9, NAN]], diverged=[[0, 0], [0, 0], [0, 1]]),
            result("lost", bias=[[9, NAN]] * 3, diverged=[[0, 1]] * 3),
        )
    )
    assert table.to_dict("list") == {
        "agent": ["steady", "shaky", "lost"],
        "env": ["chain"] * 3,
        "bias": ["2 ± 2", "2 ± 13", "n/a"],  # 4.30 / √3, and 12.7 × 1
        "seeds": ["3"] * 3,
        "diverged": ["0", "1", "3"],
    }


def test_final_table_says_when_configurations_end_at_different_times():
    table = final_table(dataset(result("A", bias=[[1.0]]), result("B", bias=[[1.0, 2.0]])))
    assert table[["step", "bias"]].to_numpy().tolist() == [["10", "1"], ["20", "2"]]


def test_plot_draws_the_mean_its_student_band_and_the_truth(ax):
    assert plot(dataset(result("QL", bias=around(1, 2))), "Bias", ax) is ax
    assert lines(ax)["QL"].get_xydata().tolist() == [[10, 1], [20, 2]]
    band = ax.collections[0].get_paths()[0].get_extents()
    margin = T_3_SEEDS / np.sqrt(3)
    assert (band.ymin, band.ymax) == pytest.approx((1 - margin, 2 + margin))
    assert references(ax) == [0]


@pytest.mark.parametrize(
    ("metric", "truth"), [("value", [0.2]), ("optimal_action", [1]), ("x", [])]
)
def test_each_metric_has_its_own_truth(ax, metric, truth):
    run = result("QL", **{metric: around(0, 1)})
    run.truth["v_star"] = np.array(0.2)
    assert references(plot(dataset(run), metric, ax)) == truth


def test_curves_join_the_records_that_have_a_value(ax):
    plot(dataset(result("SAC", eval_return=around(NAN, 1, NAN, 3))), "eval_return", ax)
    assert lines(ax)["SAC"].get_xydata().tolist() == [[20, 1], [40, 3]]


def test_plot_has_a_panel_for_each_environment_and_changes_no_setting(grid):
    before = dict(mpl.rcParams)
    figure = plot(grid, "bias")
    assert pyplot.gcf() is figure
    assert [ax.get_title("left") for ax in figure.axes] == ["chain mean=-0.5", "chain mean=0.5"]
    assert legend_labels(figure.legends[0]) == ["QL", "EBQL members=10", "EBQL members=3", "truth"]
    assert dict(mpl.rcParams) == before


def test_one_axes_takes_every_environment_under_full_labels(grid, ax):
    drawn = lines(plot(grid, "bias", ax, agent="ql"))
    assert list(drawn) == ["QL, chain mean=-0.5", "QL, chain mean=0.5"]
    assert len({line.get_linestyle() for line in drawn.values()}) == 2


def test_filtering_by_a_setting_keeps_the_agents_that_lack_it(grid, ax):
    assert list(lines(plot(grid, "bias", ax, members=3, mean=0.5))) == ["QL", "EBQL members=3"]


def test_starts_are_named_by_their_chains():
    by_start = np.broadcast_to([0.4, -0.3], (3, 2, 2))
    run = result("QL", settings={"env": {"means": [-0.2, 0.2]}}, bias_by_start=by_start)
    left, right = plot(dataset(run), "bias_by_start").axes
    assert right.get_title("left").strip() == "mean=0.2"
    assert lines(left)["QL"].get_ydata() == pytest.approx([0.4, 0.4])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda d: plot(d, "bais"), "Did you mean 'bias'"),
        (lambda d: plot(d, "bias", member=3), "Did you mean 'members'"),
        (lambda d: plot(d, "bias", members=4), "Allowed: 3, 10"),
        (lambda d: plot(d.assign_attrs(kind="estimators"), "bias"), "its report"),
        (lambda d: plot_sweep(d, "bias", "drop"), "unknown swept setting"),
        (lambda d: plot_map(d, "bias", "members", "members"), "two different"),
    ],
)
def test_mistakes_are_explained(grid, draw, message):
    with pytest.raises(UserError, match=message):
        draw(grid)


def test_labels_are_drawn_as_they_were_typed(ax):
    labels = ["_hidden", r"$\nonsense$"]
    plot(dataset(*[result(label, env="$^$", x=around(1, 2)) for label in labels]), "x", ax)
    ax.figure.draw_without_rendering()
    assert legend_labels(ax.get_legend()) == labels


def test_a_large_sweep_is_sampled_and_crowds_out_no_other_agent():
    sweep = [result("EBQL", swept={"members": n}, bias=[[0.0]]) for n in range(2, 101)]
    selection = select(dataset(*sweep, result("QL", bias=[[0.0]])))
    assert {"EBQL members=2", "EBQL members=100", "QL"} <= selection.looks.keys()
    assert len({look[1:] for look in selection.looks.values()}) >= 19  # even without colour
    assert selection.note == "Showing 20 of 100 series."


def test_a_series_that_blows_up_does_not_flatten_the_rest(ax):
    plot(dataset(result("A", bias=around(1, 2)), result("B", bias=around(1, 1e12))), "bias", ax)
    assert ax.get_yscale() == "symlog"


def test_sweep_orders_its_points_and_draws_other_agents_as_levels(grid, ax):
    drawn = lines(plot_sweep(grid, "bias", "members", ax, mean=0.5))
    assert drawn["EBQL"].get_xydata().tolist() == [[3, 2.5], [10, 1.5]]
    assert list(drawn["QL"].get_ydata()) == [3.5, 3.5]


def test_learnt_values_leave_out_illegal_pairs():
    run = result("QL", bias=[[0.0]])
    run.q_values = moments([[[1, 9], [2, 3]]])
    run.truth["q_star"] = np.array([[0.5, NAN], [2, 2]])
    results = dataset(run)
    learnt, truth = value_panels(results, select(results))[0].series
    assert learnt.y.value.tolist() == [1, 2, 3]
    assert learnt.x == pytest.approx([0, 0.79, 1.21])
    assert set(truth.y.value) == {0.5, 2}


def test_map_gives_each_cell_to_the_bias_nearest_zero_and_doubts_small_leads(ax):
    biases = {(1, 2): (0.1, -5), (1, 10): (5, -0.1), (2, 2): (0.1, -0.2), (2, 10): (NAN, 7)}
    results = dataset(*[
        result(agent, swept={"std": std, "actions": actions}, bias=around(bias, spread=0.1))
        for (std, actions), pair in biases.items()
        for agent, bias in zip(("QL", "DQL"), pair, strict=True)
    ])  # fmt: skip
    assert find_leads(results, "bias", "actions", "std").facets["chain"] == {
        (0, 0): Lead("QL", pytest.approx(0.1), True),
        (0, 1): Lead("DQL", pytest.approx(-0.1), True),
        (1, 0): Lead("QL", pytest.approx(0.1), False),
        (1, 1): Lead("DQL", pytest.approx(7), True),
    }
    plot_map(results, "bias", "actions", "std", ax)
    crosses = [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "x"]
    assert crosses == [[[0, 1]]]


def test_map_of_one_agent_shows_the_metric(grid, ax):
    plot_map(grid, "bias", "members", "mean", ax, agent="EBQL")
    assert ax.collections[0].get_array().tolist() == [[1.5, 0.5], [2.5, 1.5]]
