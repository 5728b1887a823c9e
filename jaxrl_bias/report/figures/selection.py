"""Which configurations a figure shows, in which panel and in which look."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxrl_bias.report.figures.style import Look, look
from jaxrl_bias.results.dataset import swept_by_agent, swept_names
from jaxrl_bias.results.naming import (
    config_labels,
    matching,
    panel_labels,
)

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
    agents = dataset["agent"].values.tolist()
    families = {labels[config]: agents[config] for config in configs}
    offered = list(dict.fromkeys(places[config] for config in configs))
    shown = _share_out(families, MOST_SERIES)
    panels: dict[str, dict[str, list[int]]] = {place: {} for place in spread(offered, most_panels)}
    for config in configs:
        if places[config] in panels and labels[config] in shown:
            panels[places[config]].setdefault(labels[config], []).append(config)
    note = showing(series=(len(shown), len(families)), environments=(len(panels), len(offered)))
    examples = {labels[config]: config for config in configs}
    key = looks(dataset, {label: examples[label] for label in shown}, without)
    return Selection({place: own for place, own in panels.items() if own}, key, note)


def looks(
    dataset: xr.Dataset, configs: Mapping[str, int], without: Collection[str]
) -> dict[str, Look]:
    """By each one's place in the whole experiment, so that no filter or selection changes it."""
    whole, swept = json.loads(dataset.attrs.get("series", "{}")), swept_names(dataset, "agent")
    for agent, axes in swept_by_agent(dataset).items():  # results may have been joined or renamed
        known = whole.setdefault(agent, {})
        known |= {n: list(dict.fromkeys([*known.get(n, ()), *own])) for n, own in axes.items()}

    def look_of(config: int) -> Look:
        agent, rank, size = str(dataset["agent"].values[config]), 0, 1
        for name, values in whole[agent].items():
            if (
                name in swept
                and name not in without
                and (own := dataset[name].values[config]) in values
            ):
                rank, size = rank * len(values) + values.index(own), size * len(values)
        return look(list(whole).index(agent), rank, size, is_alone=len(whole) == 1)

    return {label: look_of(config) for label, config in configs.items()}


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced from the first to the last."""
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(most, len(items)))]


def showing(**counts: tuple[int, int]) -> str:
    """As in "Showing 20 of 500 series.", or nothing if all are shown."""
    cut = [f"{some} of {total} {what}" for what, (some, total) in counts.items() if some < total]
    return f"Showing {' and '.join(cut)}." if cut else ""


def _share_out(families: dict[str, str], most: int) -> dict[str, str]:
    """Families take places in turn, so that one agent's large sweep cannot crowd out the rest."""
    labels: dict[str, list[str]] = {}
    for label, family in families.items():
        labels.setdefault(family, []).append(label)
    turns = [families[label] for label in chain(*zip_longest(*labels.values())) if label][:most]
    return {
        label: family
        for family, own in labels.items()
        for label in spread(own, turns.count(family))
    }
