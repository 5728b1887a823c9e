"""Which configurations a figure shows, in which panel and in which look."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.report.figures.style import Look, looks
from jaxrl_bias.results.naming import (
    config_labels,
    matching,
    panel_labels,
)

T = TypeVar("T")
MOST_SERIES = 20
MOST_PANELS = 12


class Selection(NamedTuple):
    panels: dict[str, dict[str, list[int]]]  # configurations, by panel and then by series
    looks: dict[str, Look]  # by series
    note: str  # what was left out for want of room

    def configs(self) -> list[int]:
        return [config for own in self.panels.values() for config in chain(*own.values())]


def select(
    dataset: xr.Dataset,
    which: Mapping[str, Any] | None = None,
    without: Collection[str] = (),
    most_panels: int = MOST_PANELS,
) -> Selection:
    """Configurations that differ only in the settings `without` make one series."""
    configs = matching(dataset, which or {})
    labels, places = config_labels(dataset, without), panel_labels(dataset, without)
    agents = agent_numbers(dataset)
    families = {labels[config]: agents[config] for config in configs}
    offered = list(dict.fromkeys(places[config] for config in configs))
    shown = _share_out(families, MOST_SERIES)
    panels: dict[str, dict[str, list[int]]] = {place: {} for place in spread(offered, most_panels)}
    for config in configs:
        if places[config] in panels and labels[config] in shown:
            panels[places[config]].setdefault(labels[config], []).append(config)
    note = showing(series=(len(shown), len(families)), environments=(len(panels), len(offered)))
    return Selection({place: own for place, own in panels.items() if own}, looks(shown), note)


def agent_numbers(dataset: xr.Dataset) -> list[int]:
    """By order in the whole experiment, so that an agent has one hue in every figure."""
    return pd.factorize(dataset["agent"].values)[0].tolist()


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced from the first to the last."""
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(most, len(items)))]


def showing(**counts: tuple[int, int]) -> str:
    """As in "Showing 20 of 500 series.", or nothing if all are shown."""
    cut = [f"{some} of {total} {what}" for what, (some, total) in counts.items() if some < total]
    return f"Showing {' and '.join(cut)}." if cut else ""


def _share_out(families: dict[str, int], most: int) -> dict[str, int]:
    """Families take places in turn, so that one agent's large sweep cannot crowd out the rest."""
    labels: dict[int, list[str]] = {}
    for label, family in families.items():
        labels.setdefault(family, []).append(label)
    turns = [families[label] for label in chain(*zip_longest(*labels.values())) if label][:most]
    return {
        label: family
        for family, own in labels.items()
        for label in spread(own, turns.count(family))
    }
