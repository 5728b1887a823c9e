"""One metric against another, with a point for each configuration."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.final import final_estimate
from jaxrl_bias.analysis.intervals import Estimate
from jaxrl_bias.analysis.sizes import SIGNED
from jaxrl_bias.report.cautions import figure_cautions
from jaxrl_bias.report.figures.curves import blank_panel
from jaxrl_bias.report.figures.panels import Panel, Series
from jaxrl_bias.report.figures.selection import Selection
from jaxrl_bias.results.naming import metric_title


def against_panels(
    dataset: xr.Dataset,
    y: str,
    x: str,
    selection: Selection,
    estimate: Callable[[xr.Dataset, str], Estimate] = final_estimate,
) -> list[Panel]:
    """A panel for each environment. `estimate` gives each configuration's figure for a metric."""
    across, up = estimate(dataset, x), estimate(dataset, y)

    def point(label: str, configs: list[int]) -> Series:
        look, own = selection.looks[label]._replace(linestyle="none"), across.at(configs)
        return Series(label, look, own.value, up.at(configs), separate=True, x_margin=own.margin())

    shown = selection.configs()
    cautions = [c for m in (y, x) for c in figure_cautions(dataset, m, shown, final=True)]
    return [
        blank_panel(dataset, y, np.concatenate([*own.values()]).tolist(), place, metric_title(x))
        ._replace(
            series=list(map(point, own, own.values())),
            x_truths=[0.0] if x in SIGNED else [],
            cautions=cautions,
        )
        for place, own in selection.panels.items()
    ]  # fmt: skip
