"""The figures of a score sheet."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from jaxrl_bias.analysis.final import final_estimate
from jaxrl_bias.analysis.intervals import Estimate, mean_estimate
from jaxrl_bias.analysis.ranking import RANKED
from jaxrl_bias.analysis.scores import seed_scores
from jaxrl_bias.analysis.standings import Standings
from jaxrl_bias.report.figures.against import against_panels
from jaxrl_bias.report.figures.curves import curve_panels
from jaxrl_bias.report.figures.panels import draw_rows
from jaxrl_bias.report.figures.paper import paper
from jaxrl_bias.report.figures.selection import looks, select
from jaxrl_bias.report.figures.sheet import flowing, inches, set_ticks, set_words, sheet
from jaxrl_bias.report.figures.style import ReportFigure
from jaxrl_bias.results.naming import metric_title

_ROW_HEIGHT = 0.16  # inches


def standings_figures(found: Standings) -> Iterator[ReportFigure]:
    caption = "Mean normalised scores with 95% intervals: 1 has no error, and 0 learns nothing."
    yield ReportFigure("ranking", "The rankings", caption, _rankings(found))

    runs = found.runs["regret"]
    panels = against_panels(runs, "regret", "absolute_bias", selection := select(runs), _as_ranked)
    caption = "Regret over the whole run against the final bias, each rule tuned for regret."
    figure = draw_rows(flowing(panels), selection.note)
    yield ReportFigure("bias_and_regret", "Regret against bias", caption, figure)

    leader = found.ranking["regret"]["rule"][0]
    selection = select(runs, {"agent": [*found.scored, leader, "QL", "DQL"]})
    for metric in ("regret", "absolute_bias"):
        panels = [panel for (panel,) in curve_panels(runs, metric, selection).values()]
        caption = "Beside the leader, QL and DQL, each tuned for regret. Bands are 95% intervals."
        figure = draw_rows(flowing(panels), selection.note)
        yield ReportFigure(metric, f"{metric_title(metric)} during training", caption, figure)


def _rankings(found: Standings) -> Figure:
    runs = found.runs["regret"]
    rules = looks(runs, {rule: i for i, rule in enumerate(runs["agent"].values.tolist())}, ())
    names = max(inches(paper().relabel(rule)) for rule in rules)
    figure, [row] = sheet([len(RANKED)], {}, height=_ROW_HEIGHT * len(rules), left=names + 0.25)
    for ax, (metric, ranking) in zip(row, found.ranking.items(), strict=True):
        for place, own in enumerate(ranking.itertuples()):
            ax.hlines(place, own.low, own.high, color=rules[own.rule].color, linewidth=1)
            ax.plot(own.score, place, **rules[own.rule]._asdict())
        set_words(ax, f"By {metric}", "Normalised score")
        set_ticks(ax.yaxis, dict(enumerate(ranking["rule"])))
        for text, rule in zip(ax.get_yticklabels(), ranking["rule"], strict=True):
            text.set_fontweight("bold" if rule in found.scored else "normal")
        ax.set_ylim(len(rules) - 0.5, -0.5)
        ax.grid(axis="y", color="#eeeeee", linewidth=0.5)
        ax.set_axisbelow(True)
    return figure


def _as_ranked(runs: xr.Dataset, metric: str) -> Estimate:
    if metric not in RANKED:
        return final_estimate(runs, metric)
    each = [mean_estimate(own.values) for own in seed_scores(runs, metric, RANKED[metric])]
    return Estimate(*np.transpose(each))
