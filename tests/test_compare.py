import json
import math
import tracemalloc

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from jaxrl_bias.analysis.scores import mean_scores, merit, seed_scores
from jaxrl_bias.core.errors import UserError
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.report.comparison import compare
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import to_dataset
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.result import Label, Result

NAN = math.nan


def moments_of(curves):
    values = np.ma.masked_invalid(curves)
    mean = values.mean(0).filled(0)
    return Moments(values.count(0) * 1.0, mean, np.square(values - mean).sum(0).filled(0))


def result(agent, scores, env="chain", metric="return", **options):
    """`scores` are [seeds] or [seeds, records]. The `diverged` rows do so at the last record."""
    curves = np.array(scores, float).reshape(len(scores), -1)
    diverged = np.zeros_like(curves)
    diverged[options.get("diverged", []), -1] = 1
    curves = {metric: np.where(diverged, NAN, curves), "diverged": diverged}
    first, swept = options.get("first", 0), options.get("swept", {})
    seeds = Seeds.parse(f"{first}:{first + len(scores)}")
    kept = seeds.first(options.get("kept", len(seeds)))
    return Result(
        Label(agent, env, swept, json.dumps({"env": {"name": env, "std": options.get("std")}})),
        np.array(options.get("times", range(1, diverged.shape[1] + 1))),
        kept,
        {name: moments_of(curve) for name, curve in curves.items()},
        {name: curve[: len(kept)] for name, curve in curves.items()},
        finished=seeds.first(options.get("finished", len(seeds))),
    )


def dataset(*results, swept=None, **attrs):
    return to_dataset(results, "step", swept or {}, {"kind": "agents"} | attrs)


def pair(metric="return", **options):
    """B exceeds A by 1, 2 and 3, though the seeds themselves differ by far more."""
    scores = {"A": [10, 20, 30], "B": [11, 22, 33]}
    return [result(agent, own, metric=metric, **options) for agent, own in scores.items()]


def only_row(frame):
    (row,) = frame.itertuples()
    return row


def noted(comparison, words):
    return any(words in note for note in comparison.notes())


@pytest.mark.parametrize(
    ("metric", "winner"),
    [("eval_return", 2), ("rmse", -3), ("critic_loss", -3), ("bias", 1), ("my_own", 2)],
)
def test_merit_picks_the_winner(metric, winner):
    values = [1, -3, 2]
    assert values[merit(metric, values).argmax()] == winner


@pytest.mark.parametrize(
    ("window", "expected"), [("end", [8, 5]), ("last_tenth", [6, 5]), ("all", [14 / 3, 3])]
)
def test_windows_follow_each_configurations_own_records(window, expected):
    data = dataset(
        result("long", [[NAN, 2, 4, 8]], times=[50, 90, 95, 100]),
        result("short", [[1, 5]], times=[9, 10]),
    )
    assert [own.values[0] for own in seed_scores(data, "return", window)] == pytest.approx(expected)
    assert mean_scores(data, "return", window) == pytest.approx(expected)


def test_difference_worked_by_hand():
    comparison = compare(dataset(*pair()))
    row, reach = only_row(comparison.differences), 4.3027 / math.sqrt(3)
    assert (row.difference, row.low, row.high) == pytest.approx((2, 2 - reach, 2 + reach), abs=1e-3)
    assert row.improvement == pytest.approx(6 / 9)
    assert comparison.tables()["chain: return over the last tenth"].to_numpy().tolist() == [
        ["A", "20", "3", "", "", "baseline"],
        [
            *("B", "22", "3", "+2 [-0.484, +4.48]", "0.67"),
            "no clear difference; about 5 seeds would tell",
        ],
    ]


@pytest.mark.parametrize(
    ("metric", "verdict"), [("return", "better"), ("rmse", "worse"), ("my_own", "higher")]
)
def test_verdict_follows_the_metric_and_the_difference_keeps_its_units(metric, verdict):
    row = only_row(compare(dataset(*pair(metric)), metric=metric, confidence=0.9).differences)
    assert (row.verdict, row.difference) == (verdict, 2)
    assert row.low == pytest.approx(2 - 2.92 / math.sqrt(3), abs=1e-3)


def test_a_bias_is_compared_by_its_size():
    scores = {"A": [1, 1.1, 0.9], "B": [-3, -3.2, -2.8]}
    data = dataset(*(result(agent, own, metric="bias") for agent, own in scores.items()))
    row = only_row(compare(data, metric="bias").differences)
    assert (row.verdict, row.difference, row.improvement) == ("worse", pytest.approx(2), 0)


def test_default_metric_is_one_that_every_configuration_has():
    def both(agent, env, metric):
        own = result(agent, [1, 2], env, metric)
        own.moments["return"], own.curves["return"] = own.moments[metric], own.curves[metric]
        return own

    finite = [both(agent, "chain", "optimal_action") for agent in "AB"]
    deep = [both(agent, "pong", "eval_return") for agent in "AB"]
    defaults = [compare(dataset(*results)).metric for results in (finite, deep, finite + deep)]
    assert defaults == ["optimal_action", "eval_return", "return"]


def test_intervals_are_corrected_for_all_tasks_and_agents():
    scores = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32)
    data = dataset(*(result(f"{j}", scores[i, j], f"{i}") for i, j in np.ndindex(2, 4)))
    expected = stats.ttest_rel(scores[1, 3], scores[1, 0]).confidence_interval(1 - 0.05 / 6)
    last = compare(data).differences.iloc[-1]
    assert (last.low, last.high) == pytest.approx(tuple(expected), abs=1e-5)


@pytest.mark.slow
def test_identical_agents_are_rarely_called_different():
    rng, alarms = np.random.default_rng(0), 0
    data = dataset(*(result(f"{j}", np.zeros(3), f"{i}") for i, j in np.ndindex(3, 5)))
    for _ in range(2000):
        data["return"].values[:] = rng.normal(size=data["return"].shape)
        alarms += (compare(data).differences["verdict"] != "no clear difference").any()
    assert alarms < 130  # 5% is 100, give or take 10; uncorrected, there would be some 800


def test_baseline_by_label_or_by_agent():
    swept = [result("B", [1, 2, n], swept={"members": n}) for n in (3, 5)]
    data = dataset(result("A", [0, 1, 0]), *swept, swept={"members": "agent"})
    for given, used in {None: "A", "b": "B members=3", "B members=5": "B members=5"}.items():
        assert set(compare(data, baseline=given).differences["baseline"]) == {used}


def test_diverged_runs_are_counted_and_lose():
    fragile = result("B", [[9, 5], [9, 6.5], [9, 7], [99, 0]], diverged=[3])
    comparison = compare(
        dataset(result("A", [[0, 1], [0, 2], [0, 3], [0, 4]]), fragile), window="all"
    )
    row = only_row(comparison.differences)
    assert (row.pairs, row.diverged_pairs, row.improvement) == (3, 1, 0.75)
    assert row.difference == pytest.approx(20 / 3 - 1 / 12)
    (table,) = comparison.tables().values()
    assert table.loc[1, ["diverged", "verdict"]].tolist() == [
        "1 of 4",
        "better where neither diverged",
    ]
    assert noted(comparison, "Runs diverged in B on chain")


def test_divergence_beyond_the_kept_seeds_is_reported():
    comparison = compare(
        dataset(result("A", [1, 2, 3, 4], kept=2), result("B", [2, 4, 5, 6], kept=2, diverged=[3]))
    )
    assert comparison.scores["diverged"].tolist() == [0, 1]
    assert noted(comparison, "Only 2 of 4 seeds are used")


def test_unfinished_and_missing_runs_are_left_out_aloud():
    results = result("A", [NAN, 2, 3, 4]), result("B", [1, 3, 6, 99], finished=3)
    comparison = compare(dataset(*results, seeds="0:4"))
    row = only_row(comparison.differences)
    assert (row.pairs, row.difference) == (2, 2)
    assert noted(comparison, "Unfinished runs are left out: 1")
    assert noted(comparison, "no return in the window are left out, in: A on chain")


def test_an_agent_without_scores_keeps_its_row():
    comparison = compare(dataset(*pair(), result("C", [1, 2, 3], diverged=[0, 1, 2])))
    assert comparison.differences["verdict"].tolist()[1] == "too few shared seeds"
    assert "3 of 3" in str(comparison)


def test_folders_are_pooled_on_shared_seeds(tmp_path):
    folders = tmp_path / "old", tmp_path / "new"
    results = result("A", [50, 1, 2, 3]), result("A", [2, 4, 6, 50], first=1, times=[7])
    for folder, own in zip(folders, results, strict=True):
        folder.mkdir(parents=True)
        (folder / store.RESULTS).write_bytes(store.to_bytes(dataset(own)))
    comparison = compare(*folders)
    row = only_row(comparison.differences)
    assert (row.agent, row.baseline, row.pairs, row.difference) == ("A (new)", "A (old)", 3, 2)
    assert noted(comparison, "scored at different times")


def test_pooled_tasks_are_matched_by_their_settings():
    sweep = [result("A", [1, 2, 4], std=std, swept={"std": std}) for std in (1, 2)]
    fixed = [dataset(result("B", [2, 4, 5], std=std), name=f"std{std}") for std in (2, 3, 4)]
    comparison = compare(dataset(*sweep, swept={"std": "env"}, name="sweep"), *fixed)
    assert only_row(comparison.differences).task == "chain std=2"
    assert noted(comparison, "the baseline was not run there: chain; chain (std4)")


def two_tasks(metric="return", **options):
    return dataset(
        result("A", [0, 2, 4, 6], "small", metric),
        result("B", [3, 5, 7, 90], "small", metric, **options),
        result("A", [110, 130, 150, 170], "large", metric),
        result("B", [140, 160, 180, 200], "large", metric),
    )


REFERENCE = {"small": (0, 10), "large": (100, 200)}


def test_across_tasks_worked_by_hand(tmp_path):
    # Normalised, A's middle half is .2 .3 .4 .5 and B's is .5 .6 .7 .8.
    file = tmp_path / "reference.toml"
    file.write_text("small = [0, 10]\nlarge = [100, 200]")
    aggregate = compare(two_tasks(), reference=file).aggregate
    assert aggregate["iqm"].tolist() == pytest.approx([0.35, 0.65])
    assert aggregate.loc[1, ["difference", "improvement"]].tolist() == pytest.approx([0.3, 13 / 16])
    assert compare(two_tasks()).aggregate is None


@pytest.mark.parametrize(
    "key", ["chain std=0.20", "Chain std=0.2", " chain  std = 2e-1 ", "CHAIN env.std=+.2"]
)
def test_a_references_key_is_matched_however_it_is_typed(key):
    data = dataset(*pair(swept={"std": 0.2}), swept={"std": "env"})
    aggregate = compare(data, reference={"chain": (0, 1), key: (0, 10)}).aggregate
    assert aggregate["iqm"].tolist() == pytest.approx([2, 2.2])


def test_across_tasks_one_is_the_better_end():
    aggregate = compare(two_tasks("rmse"), metric="rmse", reference=REFERENCE).aggregate
    assert aggregate["iqm"].tolist() == pytest.approx([0.65, 0.35])


def test_across_tasks_a_diverged_run_scores_zero():
    aggregate = compare(two_tasks(diverged=[3]), reference=REFERENCE).aggregate
    assert aggregate.loc[1, "iqm"] == pytest.approx(0.55)  # .4 .5 .6 .7


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (dataset(pair()[0]), {}, "no task has a second agent"),
        (dataset(result("A", [1]), result("B", [2])), {}, "A on chain has one finished seed"),
        (dataset(*pair(finished=0), seeds="0:3"), {}, "finish the run"),
        (dataset(*pair(kept=0)), {}, "raise curves_megabytes"),
        (dataset(*pair(diverged=[0, 1])), {}, "the runs of A on chain diverged"),
        (dataset(*pair(), kind="estimators"), {}, "has no agents to compare"),
        (dataset(*pair()), {"metric": "retrun"}, "Did you mean 'return'"),
        (dataset(*pair()), {"baseline": "C"}, "unknown baseline 'C'"),
        (dataset(*pair()), {"window": "start"}, "Allowed: end, last_tenth, all"),
        (dataset(*pair()), {"confidence": 95}, "between 0 and 1"),
        (dataset(*pair()), {"reference": {"pong": (0, 1)}}, "reference: unknown task 'chain'"),
        (two_tasks(), {"reference": REFERENCE | {"small std=2": (0, 1)}}, "task 'small std=2'"),
        (two_tasks(), {"reference": REFERENCE | {"Small": (0, 1)}}, "are the same task"),
        (dataset(*pair()), {"reference": {"chain": (1, 1)}}, "one better than the other"),
        (dataset(*pair()), {"reference": {"chain": 1}}, r"expected \[low, high\]"),
        (dataset(*pair()), {"reference": "absent.toml"}, "absent.toml: cannot be read"),
    ],
)
def test_refusals_name_their_cause(data, options, cause):
    with pytest.raises(UserError, match=cause):
        compare(data, **options)


def test_disjoint_seeds_are_refused():
    with pytest.raises(UserError, match="fewer than 2 shared seeds"):
        compare(dataset(result("A", [1, 2])), dataset(result("B", [1, 2], first=2)))


def test_markdown_renders_labels_as_text():
    label = r"a|b <i>_c_ *d* [e](f) \ &amp; `g`"
    markdown = compare(dataset(result(label, [1, 2]), result("B", [2, 5]))).to_markdown()
    html = MarkdownIt().enable("table").render(markdown)
    shown = r"a|b &lt;i&gt;_c_ *d* [e](f) \ &amp;amp; `g`"
    assert f"<td>{shown}</td>\n<td>1.5</td>" in html
    assert f"Differences are from {shown}," in html


def test_latex_escapes_labels():
    latex = compare(dataset(result("[a]_5% & \\b|<", [1, 2]), result("B", [2, 5]))).to_latex()
    label = r"{[}a{]}\_5\% \& \textbackslash{}b\textbar{}\textless{}"
    assert rf"{label} & 1.5 & 2 &  &  & baseline \\" in latex.splitlines()
    assert r"\begin{tabular}{llllll}" in latex
    assert r"95\% intervals" in latex


@pytest.mark.parametrize(("tasks", "agents", "seeds"), [(2, 3, 20_000), (100, 5, 10)])
def test_memory_stays_small(tasks, agents, seeds):
    scores = np.random.default_rng(0).normal(size=(tasks, agents, seeds))
    data = dataset(*(result(f"{j}", scores[i, j], f"{i}") for i, j in np.ndindex(tasks, agents)))
    tracemalloc.start()
    compare(data, reference={f"{i}": (0, 1) for i in range(tasks)})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6
