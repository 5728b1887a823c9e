"""The ranking's statistics on made-up scores, and `score` itself on a small field."""

from pathlib import Path

import numpy as np
import pytest

import jaxrl_bias as jb
from jaxrl_bias import scoring
from jaxrl_bias.analysis.ranking import Trials, rank, references
from jaxrl_bias.experiment import suite
from jaxrl_bias.rules import DQL, QL, Rule


def trials(random, levels, seeds=16):
    """Candidates at these true levels, with unit noise."""
    tuning, judged = np.add(np.array(levels)[:, None], random.normal(size=(2, len(levels), seeds)))
    return Trials(tuning, judged, judged[tuning.mean(1).argmax()])


def test_with_nothing_to_tune_the_interval_is_students():
    own = trials(np.random.default_rng(0), [0.0])
    ranking, _ = rank({"A": [own], "B": [own]})
    margin = 2.13145 * own.winner.std(ddof=1) / 4  # the quantile with 15 degrees of freedom
    assert ranking["score"][0] == pytest.approx(own.winner.mean())
    assert ranking["high"][0] - ranking["score"][0] == pytest.approx(margin, rel=0.05)


def test_a_rank_spans_the_rules_that_tie():
    random = np.random.default_rng(0)
    same = [trials(random, [0.0])]
    rules = {"low": [trials(random, [-9.0])], "A": same, "top": [trials(random, [9.0])], "B": same}
    ranking, beats = rank(rules)
    assert ranking[["rule", "best_rank", "worst_rank"]].to_numpy().tolist() == [
        ["top", 1, 1], ["A", 2, 3], ["B", 2, 3], ["low", 4, 4],
    ]  # fmt: skip
    assert beats.loc["A"].to_dict() == {"low": 1, "A": 0, "top": -1, "B": 0}


def test_intervals_hold_when_the_tuning_is_repeated_too():
    """Tuning is noisier here than judging, so an interval of the judging alone is too narrow."""
    random, levels = np.random.default_rng(0), np.linspace(0, 1, 8)

    def sheet():
        own = trials(random, levels)
        tuning = own.tuning + random.normal(0, 3, own.tuning.shape)
        own = Trials(tuning, own.judged, own.judged[tuning.mean(1).argmax()])
        row = rank({"A": [own], "B": [own]})[0].iloc[0]
        return row.score, row.high - row.score, 2.13145 * own.winner.std(ddof=1) / 4

    scores, margins, naive = np.transpose([sheet() for _ in range(300)])
    misses = np.abs(scores - scores.mean())
    assert (misses > margins).mean() <= 0.05 < 0.1 < (misses > naive).mean()


class Copy(Rule):
    members = 1


class Plus(Copy):
    def evaluate(self, z, k, key):
        return z.mean(0) + 1


class Explodes(Copy):
    def evaluate(self, z, k, key):
        return z.mean(0) / 0


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """The quick suite as it is, against two of the built-in rules. The second call adds a rule."""
    folder, trained = tmp_path_factory.mktemp("score"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suite, "RULES", {"ql": QL, "dql": DQL})
        first = jb.score(Copy, quick=True, out=folder)
        run = scoring.api.run

        def watched(experiment, progress, **options):
            labels = experiment.document["agents"]
            return run(
                experiment, progress=lambda p: (trained.extend(labels), progress(p)), **options
            )

        patch.setattr(scoring.api, "run", watched)
        sheet = jb.score(Copy, {"<b>+1": Plus}, Explodes, quick=True, out=folder)
    return first, sheet, folder, set(trained)


@pytest.mark.parametrize("metric", ["regret", "rmse"])
def test_a_copy_ties_and_a_constant_loses_to_all_but_a_rule_that_diverges(scored, metric):
    sheet = scored[1]
    ranking = sheet.ranking[metric].set_index("rule")
    assert ranking.loc["Copy"].equals(ranking.loc["QL"])
    assert set(sheet.verdicts[metric].query("rule == 'Copy' and rival == 'QL'").verdict) == {"tie"}
    assert ranking.loc["<b>+1", ["best_rank", "worst_rank"]].tolist() == [4, 4]
    assert ranking.loc["Explodes", ["score", "best_rank"]].tolist() == [-1, 5]


def test_a_further_rule_trains_only_itself_and_changes_no_other_score(scored):
    first, sheet, _, trained = scored
    assert trained == {"<b>+1", "Explodes"}
    before, after = (s.ranking["regret"].set_index("rule").loc["DQL"] for s in (first, sheet))
    assert before[["score", "low", "high"]].equals(after[["score", "low", "high"]])
    assert sheet.seconds["DQL"] == first.seconds["DQL"] > 0


def test_a_score_is_the_best_settings_regret_on_the_other_seeds(scored):
    _, sheet, folder, _ = scored
    sweep = jb.load(folder / "runs/v1-quick-0/dql/tables")
    regrets = sweep["regret"].values[sweep["env"] == "suite/pessimism-v1"].mean(-1)
    judged = regrets[regrets[:, :16].mean(1).argmin(), 16:]
    expected = 1 - judged / references("suite/pessimism-v1")["regret"]
    assert sheet.matrices()["DQL"][:, 1] == pytest.approx(np.maximum(expected, -1), abs=1e-6)
    score = sheet.ranking["regret"].set_index("rule")["score"]["DQL"]
    assert score == pytest.approx(sheet.matrices()["DQL"].mean())


def test_a_constant_wins_nowhere_by_being_wrong_and_its_bias_shows(scored):
    tables = scored[1].tables()
    against_ql = tables["<b>+1 against each rule, by regret"].set_index("rival").loc["QL"]
    assert (against_ql["overall"], against_ql["optimism"]) == ("loss", "loss")
    assert against_ql["pessimism"] != "loss"
    # Taking a gamble looks 1 too good, and leaving it is right.
    bias = tables["<b>+1's final bias, when tuned for regret"]["bias"][0]
    assert float(bias.split()[0]) == pytest.approx(0.5, abs=0.15)


def test_the_sheet_is_written_with_labels_as_text(scored):
    _, sheet, folder, _ = scored
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;+1 against each rule" in page and "<b>+1" not in page
    assert "count as −1: Explodes" in str(sheet)
    files = {"tables.md", "tables.tex", "regret.csv", "rmse.csv", "figures/ranking.png"}
    assert all((folder / name).stat().st_size for name in files)


def test_an_experiments_folder_is_not_taken_over(tmp_path):
    Path(tmp_path, "results.nc").touch()
    with pytest.raises(jb.UserError, match="holds an experiment's results"):
        jb.score(out=tmp_path)
