"""A final metric against one swept setting."""

from itertools import chain

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.final import final_estimate
from jaxrl_bias.core.errors import require
from jaxrl_bias.report.cautions import figure_cautions
from jaxrl_bias.report.figures.curves import blank_panel
from jaxrl_bias.report.figures.panels import Panel, Series
from jaxrl_bias.report.figures.selection import Selection
from jaxrl_bias.results.naming import setting_texts, setting_title, swept_values

_TICK_GAP = 0.12  # of the axis


def sweep_panels(
    dataset: xr.Dataset, metric: str, setting: str, selection: Selection
) -> list[Panel]:
    """A panel for each environment. An agent without the setting is a level across it."""
    final, texts = final_estimate(dataset, metric), setting_texts(dataset, setting)
    x_label, values = setting_title(setting), swept_values(dataset, setting)
    is_number = dataset[setting].dtype.kind in "iuf" and not np.isinf(dataset[setting]).any()
    positions = {text: float(text) if is_number else i for i, text in enumerate(values)}
    require(values, f"none of these configurations has the setting {setting}")
    numbers = np.array(list(positions.values()))
    logarithmic = bool(numbers[0] > 0 and _closest(np.log(numbers)) > 1.5 * _closest(numbers))
    named = _apart(np.log(numbers) if logarithmic else numbers)
    ticks = {float(numbers[i]): values[i] for i in (named if is_number else range(len(values)))}

    def series(label: str, configs: list[int]) -> Series:
        look = selection.looks[label]
        if not texts[configs[0]]:
            return Series(label, look, None, final.at(configs[0]))
        configs = sorted(configs, key=lambda config: positions[texts[config]])
        x = np.array([positions[texts[config]] for config in configs])
        return Series(label, look, x, final.at(configs), separate=True)

    cautions = figure_cautions(dataset, metric, selection.configs(), final=True)
    return [
        blank_panel(dataset, metric, list(chain(*own.values())), place, x_label)._replace(
            series=list(map(series, own, own.values())),
            ticks=ticks,
            logarithmic=logarithmic,
            cautions=cautions,
        )
        for place, own in selection.panels.items()
    ]


def _closest(places: np.ndarray) -> float:
    """The smallest gap between ascending places, as a share of their range."""
    return np.diff(places).min() / np.ptp(places) if len(places) > 1 else 1.0


def _apart(places: np.ndarray) -> list[int]:
    """Which of these ascending places are far enough from the last to be named."""
    named = [0]
    for i in range(1, len(places)):
        if places[i] - places[named[-1]] >= _TICK_GAP * np.ptp(places):
            named.append(i)
    return named
