"""`jb.compare`, and its verdicts as tables."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxrl_bias.analysis.compare import UNCLEAR, Verdicts, judge, verdict_words
from jaxrl_bias.analysis.outside import Outside
from jaxrl_bias.analysis.reference import Reference
from jaxrl_bias.analysis.scores import Source, describe_score, direction
from jaxrl_bias.report.numbers import interval_text, number_text
from jaxrl_bias.report.tables import Tabulated


class Comparison(Verdicts, Tabulated):
    def tables(self) -> dict[str, pd.DataFrame]:
        score = describe_score(self.metric, self.window)
        rows = self.scores.merge(self.differences, how="left", on=["task", "agent"])
        shown = pd.DataFrame(map(self._task_cells, rows.itertuples()))
        if not rows["diverged"].any():
            del shown["diverged"]
        tables = {
            f"{task}: {score}": table.reset_index(drop=True)
            for task, table in shown.groupby(rows["task"], sort=False)
        }
        if self.aggregate is not None:
            cells = map(self._aggregate_cells, self.aggregate.itertuples())
            tables[f"All tasks: normalised {score}"] = pd.DataFrame(cells)
        return tables

    def _task_cells(self, row: Any) -> dict[str, str]:
        cells = {"agent": row.agent, "mean": number_text(row.mean)}
        if direction(self.metric) == "nearer zero":
            cells["mean size"] = number_text(row.mean_size)
        used = row.seeds if pd.isna(row.pairs) else row.pairs
        cells["seeds"] = f"{used:,.0f}" + (f" of {row.runs:,}" if used < row.runs else "")
        cells["diverged"] = f"{row.diverged:,} of {row.runs:,}"
        cells |= self._verdict_cells(row)
        if row.diverged_pairs > 0:
            cells["verdict"] += " where neither diverged"
        if row.infinite_pairs > 0:
            cells["verdict"] += " where both are finite"
        if row.verdict == UNCLEAR and math.isfinite(row.seeds_needed):
            cells["verdict"] += f"; about {row.seeds_needed:,.0f} seeds would tell"
        return cells

    def _aggregate_cells(self, row: Any) -> dict[str, str]:
        iqm = interval_text(row.iqm, row.iqm_low, row.iqm_high)
        cells = {"agent": row.agent, "interquartile mean": iqm, "seeds": f"{row.seeds:,}"}
        return cells | self._verdict_cells(row)

    def _verdict_cells(self, row: Any) -> dict[str, str]:
        better, _ = verdict_words(self.metric)
        return {
            "difference": interval_text(row.difference, row.low, row.high, sign="+"),
            f"P({better})": "" if pd.isna(row.improvement) else f"{row.improvement:.2f}",
            "verdict": "baseline" if pd.isna(row.verdict) else row.verdict,
        }


def compare(
    *sources: Source | Sequence[Source],
    metric: str | None = None,
    baseline: str | None = None,
    window: str = "last_tenth",
    reference: Reference | None = None,
    confidence: float = 0.95,
    outside: Outside | None = None,
) -> Comparison:
    """Compare every agent with the baseline, by default the first, in each task.

    `sources` are datasets or results folders. A run's score is its mean of `metric` over `window`:
    "end", "last_tenth" or "all". `reference` gives each task's (low, high) scores, or names a TOML
    file of them, and adds a comparison across tasks. `outside` adds scores from elsewhere.
    """
    return Comparison(
        **vars(judge(sources, metric, baseline, window, reference, confidence, outside))
    )
