"""A final metric against one swept setting."""

from itertools import chain

import numpy as np
import xarray as xr

from jaxrl_bias.results.figures.curves import blank_panel
from jaxrl_bias.results.figures.panels import Panel, Series
from jaxrl_bias.results.figures.selection import Selection
from jaxrl_bias.results.final import final_estimate
from jaxrl_bias.results.naming import setting_texts, swept_values

_LOGARITHMIC_RANGE = 20


def sweep_panels(
    dataset: xr.Dataset, metric: str, setting: str, selection: Selection
) -> list[Panel]:
    """A panel for each environment. An agent without the setting is a level across it."""
    final, texts = final_estimate(dataset, metric), setting_texts(dataset, setting)
    positions = _positions(dataset, setting)
    low, high = min(positions.values()), max(positions.values())
    logarithmic = low > 0 and high >= _LOGARITHMIC_RANGE * low
    ticks = {position: text for text, position in positions.items()}

    def series(label: str, configs: list[int]) -> Series:
        look = selection.looks[label]
        if not texts[configs[0]]:
            return Series(label, look, None, final.at(configs[0]))
        configs = sorted(configs, key=lambda config: positions[texts[config]])
        x = np.array([positions[texts[config]] for config in configs])
        return Series(label, look, x, final.at(configs), separate=True)

    return [
        blank_panel(dataset, metric, list(chain(*own.values())), place, setting)._replace(
            series=list(map(series, own, own.values())), ticks=ticks, logarithmic=logarithmic
        )
        for place, own in selection.panels.items()
    ]


def _positions(dataset: xr.Dataset, setting: str) -> dict[str, float]:
    """Where each value goes: a number at itself, and anything else at its place in the sweep."""
    is_number = dataset[setting].dtype.kind in "iuf"
    values = swept_values(dataset, setting)
    return {text: float(text) if is_number else i for i, text in enumerate(values)}
