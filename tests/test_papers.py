"""Tables and figures for a paper, and scores that go out and come in, on made-up results."""

import shutil
import subprocess

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats
from test_figures import NAN, around, dataset, legend_labels, lines, no_windows, result  # noqa: F401
from typer.testing import CliRunner

import jaxrl_bias as jb
from jaxrl_bias.cli.commands import app
from jaxrl_bias.report.figures.agents import agent_figures
from jaxrl_bias.report.figures.paper import on_paper
from jaxrl_bias.results import store


def runs(agent, scores, env="chain", **more):
    return result(agent, env, regret=np.array(scores, float)[:, None], **more)


@pytest.fixture
def two_tasks():
    return dataset(
        runs("A", [1, 2, 3]), runs("B", [1.5, 1.5, 3.5]), runs("C", [11, 12.1, 13]),
        runs("A", [7, 8, 9], "grid"), runs("B", [0, 1.1, 2], "grid"), runs("C", [7, 8, 9], "grid"),
    )  # fmt: skip


def test_a_table_has_each_interval_and_marks_all_that_may_be_best(two_tasks):
    assert jb.table(two_tasks, labels={"A": "Ours", "grid": "Grid"}).to_markdown().splitlines()[
        2:7
    ] == [
        "| agent | chain | Grid |",
        "| --- | --- | --- |",
        "| Ours | **2 ± 2** | 8 ± 2 |",  # 4.30 / √3
        "| B | **2 ± 3** | **1 ± 2** |",
        "| C | 12 ± 2 | 8 ± 2 |",
    ]


def test_a_setting_is_picked_on_half_the_seeds_and_measured_on_the_rest():
    def tried(members, scores):
        settings = {"env": {}, "agent": {"members": members}}
        return runs("EBQL", scores, swept={"members": members}, settings=settings)

    sweep = dataset(tried(3, [1, 1, 8, 9]), tried(10, [2, 2, 0, 0]), runs("QL", [9, 9, 4, 5]))
    table = jb.table(sweep)
    assert table.cells[["agent", "mean", "settings"]].to_numpy().tolist() == [
        ["EBQL", 8.5, {"members": 3}], ["QL", 4.5, {}],
    ]  # fmt: skip
    assert list(table.tables().values())[1].to_numpy().tolist() == [["EBQL", "members", "3"]]
    assert jb.table(sweep, each_setting=True).cells["mean"].tolist() == [4.75, 1, 6.75]
    with pytest.raises(jb.UserError, match="takes 4 or more"):
        jb.table(sweep.isel(seed=slice(3)))


def test_each_task_of_an_environment_has_its_own_winner():
    sweep = dataset(*[
        runs("EBQL", [abs(members - std)] * 4, swept={"members": members, "std": std})
        for std in (2, 3)
        for members in (2, 3)
    ])  # fmt: skip
    assert jb.table(sweep).cells["mean"].tolist() == [0, 0]
    with pytest.raises(jb.UserError, match="not known whether more x is better"):
        jb.table(dataset(result("A", swept={"members": 2}, x=np.ones((4, 1)))), metric="x")


@pytest.mark.parametrize("score", [-100, 100])
def test_a_single_published_figure_neither_leads_nor_unseats_the_leader(two_tasks, score):
    cells = jb.table(two_tasks, outside={"Paper": [[score, score]]}).cells
    assert cells.query("task == 'grid' and leads")["agent"].tolist() == ["B"]


def test_a_label_leaves_other_agents_names_whole(two_tasks):
    table = jb.table(two_tasks, outside={"A": [[1, 1]]}, labels={"A": "Ours"})
    assert table.tables().popitem()[1]["agent"].tolist() == ["Ours", "B", "C", "A (outside)"]


def test_an_agent_that_lost_runs_says_so_and_does_not_lead():
    lost = runs("A", [0, 0.1, NAN], diverged=[[0], [0], [1]])
    table = jb.table(dataset(lost, runs("B", [5, 6, 7]), runs("C", [9, 10.1, 11])))
    assert table.cells["leads"].tolist() == [False, True, False]
    assert "(2 of 3)" in str(table)
    with pytest.raises(jb.UserError, match="A lacks a score for some runs on chain"):
        table.matrices()


def test_a_table_of_bias_cannot_cancel_between_starts():
    run = result("A", bias=around(0), absolute_bias=around(5))
    run.truth["several_starts"] = np.array(1.0)
    table = jb.table(dataset(run), metric="bias")
    assert (table.metric, table.cells["mean"][0]) == ("absolute_bias", 5)


def test_scores_go_out_as_runs_by_tasks_and_come_back_in_either_form(two_tasks, tmp_path):
    table = jb.table(two_tasks)
    assert table.tasks == ["chain", "grid"]
    assert table.matrices()["A"].tolist() == [[1, 7], [2, 8], [3, 9]]
    (tmp_path / "out.csv").write_text(table.to_csv())
    for outside in (table.matrices(), table.runs, tmp_path / "out.csv"):
        both = jb.table(two_tasks, outside=outside).matrices()
        assert both["B (outside)"] == pytest.approx(both["B"])


def test_outside_runs_are_compared_unpaired_and_all_of_ours_count():
    ours, theirs = np.arange(10.0), np.array([20.0, 23, 21])
    found = jb.compare(dataset(runs("A", ours)), outside={"Theirs": theirs}).differences.iloc[0]
    error = (theirs.mean() - ours.mean()) / stats.ttest_ind(theirs, ours, equal_var=False).statistic
    assert found["difference"] == pytest.approx(theirs.mean() - 4.5)
    assert found["high"] - found["difference"] == pytest.approx(4.302653 * error)
    assert (found["verdict"], found["improvement"]) == ("worse", 0)


def test_outside_runs_join_the_comparison_across_tasks(two_tasks):
    reference, outside = {"chain": [10, 0], "grid": [10, 0]}, {"X": [[1, 1], [1, 1], [1, 1]]}
    found = jb.compare(two_tasks, reference=reference, outside=outside).aggregate
    assert found.set_index("agent")["iqm"]["X"] == pytest.approx(0.9)


@pytest.mark.parametrize(
    "text",
    [
        "agent,task,score\nX,chain,1\nX,chain,-2.5\n",
        "\ufeffScore, Task ,Agent,note\r\n1, Chain, X,\r\n,,,\r\n\r\n−2.5,chain ,X,fine",
        "agent;task;score\nX;chain;1\nX;chain;-2.5\n",
        'agent\ttask\tscore\n"X"\tchain\t1\nX\tchain\t-25e-1\n',
    ],
)
def test_a_file_of_scores_is_read_as_people_save_it(two_tasks, tmp_path, text):
    (tmp_path / "x.csv").write_bytes(text.encode())
    found = jb.table(two_tasks, outside=tmp_path / "x.csv").runs.query("agent == 'X'")
    assert found[["task", "score"]].to_numpy().tolist() == [["chain", 1], ["chain", -2.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot be read as CSV"),
        ("agent,task,score\n", "holds no scores"),
        ("agent,env,score\nX,chain,1", "needs one column each of agent, task and score"),
        ("agent,task,score\nX,chian,1", "Did you mean 'chain'"),
        ('agent,task,score\nX,chain,"3,250"', "'3,250' is not a number"),
        ("agent,task,score\nX,chain,3,250", "cannot be read as CSV"),
        ("agent,task,score\n,chain,1", "a row has no agent"),
        ("agent,task,seed,step,score\nX,chain,0,1,1\nX,chain,0,2,1", "a seed has several rows"),
    ],
)
def test_a_bad_file_of_scores_is_explained(two_tasks, tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(jb.UserError, match=f"x.csv: .*{message}"):
        jb.table(two_tasks, outside=tmp_path / "x.csv")


def test_a_matrix_of_the_wrong_shape_is_explained(two_tasks):
    with pytest.raises(jb.UserError, match=r"\[runs, 2\] numbers, for chain; grid in turn"):
        jb.compare(two_tasks, outside={"X": np.ones((2, 5))})


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("preamble", [r"\usepackage{booktabs}", ""])
def test_latex_compiles_and_fits_the_page(preamble, tmp_path):
    labels = ["[a]_5% & \\b|<", "λ=−1, Δ×ε≥é ϵ≈∞", *(f"agent {i}" for i in range(45))]
    scores = np.random.default_rng(0).normal(-1234, 1, (len(labels), 9, 3))
    each = [runs(labels[i], scores[i, j], f"task_{j}") for i, j in np.ndindex(scores.shape[:2])]
    body = jb.table(dataset(*each)).to_latex()
    document = rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "a.tex").write_text(document, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "a"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout
    assert b"Overfull" not in done.stdout and b"too large" not in done.stdout


@pytest.fixture
def sweep():
    agents = [("QL", {}), *(("EBQL", {"members": n}) for n in (2, 5, 10, 25)), ("TQC", {})]
    return dataset(*[
        result(agent, swept=swept | {"std": std}, bias=around(i, 2 * i), rmse=around(1, 9 - i))
        for std in (1, 2, 3)
        for i, (agent, swept) in enumerate(agents)
    ])  # fmt: skip


def looks(figure):
    drawn = (pair for ax in figure.axes for pair in lines(ax).items())
    return {
        (label, line.get_color(), line.get_marker(), str(line._unscaled_dash_pattern))
        for label, line in drawn
    }


def test_a_series_keeps_its_look_across_panels_filters_and_selections(sweep):
    whole = looks(jb.plot(sweep, "bias"))
    assert len(whole) == len({look[1:] for look in whole}) == 6
    assert looks(jb.plot(sweep, "bias", agent="EBQL", members=[5, 25])) < whole
    assert looks(jb.plot(sweep.isel(config=[17, 3]), "rmse")) < whole


@pytest.mark.parametrize(
    ("width", "inches", "across"), [("column", 3.25, 1), ("page", 6.75, 3), (5, 5, 2)]
)
def test_a_figure_has_its_printed_width_and_holds_all_its_words(sweep, width, inches, across):
    figure = jb.plot(sweep, "bias", width=width, labels={"TQC": "a very long name " * 4})
    figure.draw_without_rendering()
    assert figure.get_figwidth() == inches
    assert len({ax.bbox.x0 for ax in figure.axes}) == across
    box, legend = figure.get_tightbbox(), figure.legends[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= inches and box.y1 <= figure.get_figheight()
    assert not any(legend.overlaps(ax.get_tightbbox()) for ax in figure.axes)


def test_nine_panels_fit_a_column():
    nine = dataset(*[result("QL", swept={"std": std}, bias=around(0, 1)) for std in range(9)])
    assert jb.plot(nine, "bias", width="column").get_figheight() < 9


def test_labels_rename_whole_names_wherever_they_stand(sweep):
    labels = {
        "QL": "Q-learning",
        "members": "K",
        "bias": "Q − Q*",
        "chain std=1": "Easy",
        "step": "t",
    }
    figure = jb.plot(sweep, "bias", labels=labels, members=5, std=1)
    (ax,) = figure.axes
    assert legend_labels(figure.legends[0]) == ["Q-learning", "EBQL K=5", "TQC", "truth"]
    assert (ax.get_title("left"), ax.get_xlabel(), ax.get_ylabel()) == ("Easy", "t", "Q − Q*")


def test_a_legend_on_the_users_axes_covers_no_data(sweep):
    ax = jb.plot(sweep, "rmse", Figure().add_subplot(), std=1)
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_window_extent().y0 > ax.transData.transform((0, ax.dataLim.y1))[1]


def test_one_metric_against_another_has_both_intervals(sweep):
    (ax,) = jb.plot_against(sweep, "rmse", "bias", agent="TQC", std=1).axes
    assert lines(ax)["TQC"].get_xydata().tolist() == [[10, 4]]
    upright, level = (bar.get_segments()[0] for bar in ax.collections)
    assert np.ptp(upright[:, 1]) == np.ptp(level[:, 0]) == pytest.approx(2 * 4.302653 / np.sqrt(3))


def test_a_saved_figure_has_fonts_that_publishers_accept(sweep, tmp_path):
    jb.plot(sweep, "bias", std=1).savefig(tmp_path / "a.pdf")
    assert b"/Type3" not in (tmp_path / "a.pdf").read_bytes()


def test_states_go_by_the_tasks_names_or_the_users():
    run = result("QL", settings={"env": {"name": "meta_chain", "means": [-0.2]}}, bias=[[0.0]])
    run.q_values, run.truth["q_star"] = (
        result("QL", q=np.ones((1, 2, 2))).moments["q"],
        np.ones((2, 2)),
    )
    with on_paper(None, {"state 1": "Casino"}):
        (values,) = [d.figure for d in agent_figures(dataset(run)) if d.name == "values"]
    assert [text.get_text() for text in values.axes[0].get_xticklabels()] == ["A -0.2", "Casino"]


def test_the_commands_write_tables_and_figures(sweep, tmp_path):
    (tmp_path / "results.nc").write_bytes(store.to_bytes(sweep))

    def command(name, *arguments):
        return (
            CliRunner()
            .invoke(app, [name, str(tmp_path), *arguments], catch_exceptions=False)
            .output
        )

    options = "--metric", "rmse", "--each-setting", "--label", "TQC=Cut Q"
    assert "\nQL,chain std=1,0,8\n" in command("table", *options, "--format", "csv")
    assert r"Cut Q & \textbf{4 $\pm$ 2}" in command("table", *options, "--format", "latex")
    for against in ("bias", "members"):
        command(
            "plot",
            "rmse",
            "--against",
            against,
            "--where",
            "std=2",
            "--width",
            "column",
            "--out",
            str(tmp_path / "a.png"),
        )
        assert pyplot.imread(tmp_path / "a.png").shape[1] == 3.25 * 300
    command("report", "--width", "5")
    assert pyplot.imread(tmp_path / "figures/overview.png").shape[1] == 5 * 300
