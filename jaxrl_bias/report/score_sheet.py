"""The score sheet: where each rule stands on the suite, as tables and as a page."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from jaxrl_bias.analysis.final import ending
from jaxrl_bias.analysis.means import run_matrices, tabulate
from jaxrl_bias.analysis.ranking import RANKED
from jaxrl_bias.analysis.scores import describe_score
from jaxrl_bias.analysis.standings import OUTCOMES, Standings
from jaxrl_bias.core.errors import match_name
from jaxrl_bias.core.text import listing
from jaxrl_bias.experiment.suite import QUICK, VERSION, Budget
from jaxrl_bias.report.figures.standings import standings_figures
from jaxrl_bias.report.final import final_cells
from jaxrl_bias.report.labels import Labels
from jaxrl_bias.report.means import Table, runs_csv
from jaxrl_bias.report.page import write_page
from jaxrl_bias.report.tables import PAGE_LETTERS, Bold, Tabulated
from jaxrl_bias.results.directory import Directory
from jaxrl_bias.results.naming import value_text


@dataclass(frozen=True, repr=False, eq=False)
class ScoreSheet(Standings, Tabulated):
    budget: Budget
    seconds: dict[str, float]  # of training, by rule; NaN where it is not known
    remarks: list[str]  # on the user's own rules
    latex_letters = PAGE_LETTERS

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {f"Ranking by {describe_score(m, RANKED[m])}": self._ranking(m) for m in RANKED}
        for rule in self.scored:
            tables |= {f"{rule} against each rule, by {m}": self._contests(rule, m) for m in RANKED}
            tables[f"{rule}'s final bias, when tuned for regret"] = self._biases(rule)
        return tables

    def notes(self) -> list[str]:
        return [*self._method(), *self.remarks]

    def table(self, metric: str = "regret", labels: Labels | None = None) -> Table:
        """Rules by tasks, in the tasks' own units, with the winning settings."""
        metric = match_name(metric, RANKED, "metric")
        return Table.of(tabulate([self.runs[metric]], metric, RANKED[metric]), labels)

    def matrices(self, metric: str = "regret") -> dict[str, np.ndarray]:
        """By rule, its normalised scores [runs, tasks], as rliable takes them."""
        return run_matrices(self.scores[match_name(metric, RANKED, "metric")])

    def write(self, out: str | os.PathLike[str]) -> None:
        folder, tables = Path(out), [self.table(metric) for metric in RANKED]
        about = self.runs["regret"].attrs | {
            "name": f"Score sheet{': ' * bool(self.scored)}{', '.join(self.scored)}",
            "description": f"Version {VERSION} of the suite, {self.budget.name}.",
        }
        alerts = [("", remark) for remark in self.remarks]
        drawings = standings_figures(self)
        write_page(folder, "score", drawings, about, alerts=alerts, sheet=self, tables=tables)
        files = {  # under another name, so that they cannot come back in as raw scores
            f"{metric}.csv": runs_csv(scores.rename(columns={"score": "normalized_score"}))
            for metric, scores in self.scores.items()
        }
        files["tables.md"] = "\n".join(each.to_markdown() for each in (self, *tables))
        files["tables.tex"] = "\n".join(each.to_latex() for each in (self, *tables))
        Directory(folder).write({name: text.encode() for name, text in files.items()})

    def _ranking(self, metric: str) -> pd.DataFrame:
        rows = (
            {
                "rule": Bold(row.rule) if row.rule in self.scored else row.rule,
                "rank": "–".join(map(str, sorted({row.best_rank, row.worst_rank}))),
                "score": f"{row.score:z.3f} [{row.low:z.3f}, {row.high:z.3f}]",
                "time": self._time(row.rule),
            }
            for row in self.ranking[metric].itertuples()
        )
        return pd.DataFrame(rows, dtype=object)

    def _time(self, rule: str) -> str:
        seconds, times = self.seconds[rule], self.seconds[rule] / self.seconds["QL"]
        return "n/a" if np.isnan(times) else f"{seconds:.1f} s, {times:.1f} × QL"

    def _contests(self, rule: str, metric: str) -> pd.DataFrame:
        own = self.verdicts[metric].set_index(["rule", "rival", "task"])["verdict"].to_dict()
        tasks = self.scores[metric]["task"].unique()
        return pd.DataFrame(
            {"rival": rival, "overall": OUTCOMES[self.beats[metric].at[rule, rival]]}
            | {task: own[rule, rival, task] for task in tasks}
            for rival in self.ranking[metric]["rule"]
            if rival != rule
        )

    def _biases(self, rule: str) -> pd.DataFrame:
        runs = self.runs["regret"].isel(config=self.runs["regret"]["agent"].values == rule)
        settings = pd.DataFrame(
            tabulate([runs], "regret", RANKED["regret"]).cells["settings"].tolist()
        )
        shown = {"task": runs["env"].values.tolist()}
        shown |= {metric: final_cells(runs, metric) for metric in ("bias", "absolute_bias")}
        return pd.DataFrame(shown).join(settings.map(value_text))

    def _method(self) -> Iterator[str]:
        yield (
            f"Version {VERSION} of the suite. On each task, each rule tried "
            f"{self.budget.candidates} settings on {self.budget.seeds // 2} seeds, and its best "
            f"was judged on as many others, {self.runs['regret'].attrs['seeds']}."
        )
        if self.budget == QUICK:
            yield "This is the quick sheet: it tunes coarsely, and leaves out the Q-network's task."
        yield (
            "A score is a mean over tasks: 1 has no error, 0 learns nothing, and no run counts "
            "below −1. Its 95% interval includes the luck of tuning. A rank spans the rules that "
            "it ties with. Time is all of a rule's training, as measured when it ran."
        )
        if self.scored:
            yield (
                "A tie is a difference that these seeds cannot tell from zero. Signs cancel in "
                "bias where a task has several starts, and not in absolute_bias."
            )
        lost = (runs["agent"].values[ending(runs).diverged > 0] for runs in self.runs.values())
        if diverged := listing(np.concatenate(list(lost))):
            yield f"Runs diverged even at the best setting, and count as −1: {diverged}."
