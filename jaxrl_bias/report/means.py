"""`jb.table`: agents by tasks, as a paper shows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxrl_bias.analysis.means import Means, tabulate
from jaxrl_bias.analysis.outside import Outside
from jaxrl_bias.analysis.scores import Source, describe_score
from jaxrl_bias.core.errors import require
from jaxrl_bias.report.labels import Labels, relabeller
from jaxrl_bias.report.numbers import margin_text
from jaxrl_bias.report.tables import PAGE_LETTERS, Bold, Tabulated
from jaxrl_bias.results.naming import value_text
from jaxrl_bias.results.summary import spreadsheet_cell


@dataclass(frozen=True, repr=False, eq=False)
class Table(Means, Tabulated):
    relabel: Callable[[str], str] = str
    latex_letters = PAGE_LETTERS

    @classmethod
    def of(cls, means: Means, labels: Labels | None) -> "Table":
        unswept = [agent for agent in means.cells["agent"].unique() if "=" not in agent]
        return cls(**vars(means), relabel=relabeller(labels, unswept))

    def tables(self) -> dict[str, pd.DataFrame]:
        rows = list(self.cells.itertuples())
        means = {((row.agent,), row.task): _mean_text(row) for row in rows}
        settings = {
            ((row.agent, name), row.task): value_text(value)
            for row in rows
            for name, value in row.settings.items()
        }
        title = self.relabel(describe_score(self.metric, self.window))
        tables = {title: self._by_task(means, ["agent"])}
        if settings:
            tables[f"Winning settings, by {title}"] = self._by_task(settings, ["agent", "setting"])
        return tables

    def to_csv(self) -> str:
        names = {name: self.runs[name].map(self.relabel) for name in ("agent", "task")}
        return runs_csv(self.runs.assign(**names))

    def _by_task(self, cells: dict[tuple[Any, str], str], headings: list[str]) -> pd.DataFrame:
        agents = self.cells["agent"].unique().tolist()
        names = sorted(dict.fromkeys(name for name, _ in cells), key=lambda n: agents.index(n[0]))
        rows = [
            [*map(self.relabel, name), *(cells.get((name, task), "") for task in self.tasks)]
            for name in names
        ]
        columns = [*headings, *map(self.relabel, self.tasks)]
        require(len(set(columns)) == len(columns), "labels: two columns would have the same name")
        return pd.DataFrame(rows, columns=columns, dtype=object)


def table(
    *sources: Source | Sequence[Source],
    metric: str | None = None,
    window: str = "last_tenth",
    each_setting: bool = False,
    outside: Outside | None = None,
    labels: Labels | None = None,
) -> Table:
    """Each agent's mean in each task, with its interval, from datasets or results folders.

    An agent with swept settings is shown at its best: the first half of the seeds pick that, and
    the second half measure it. With `each_setting`, every setting has a row, over all seeds.
    """
    means = tabulate(sources, metric, window, each_setting, outside)
    return Table.of(means, labels)


def runs_csv(runs: pd.DataFrame) -> str:
    return runs.map(spreadsheet_cell).to_csv(index=False, lineterminator="\n")


def _mean_text(row: Any) -> str:
    text = margin_text(row.mean, row.margin)
    text += f" ({row.seeds:,} of {row.runs:,})" if 0 < row.seeds < row.runs else ""
    return Bold(text) if row.leads else text
