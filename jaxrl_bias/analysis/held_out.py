"""Tuning and judging in one sweep: half of its seeds pick the winners, and half measure them."""

import json
from collections.abc import Sequence
from dataclasses import replace

import xarray as xr

from jaxrl_bias.analysis.best import find_winners, tuned_after
from jaxrl_bias.analysis.scores import direction
from jaxrl_bias.analysis.sizes import size_name
from jaxrl_bias.core.errors import require
from jaxrl_bias.results.dataset import (
    swept_names,
    swept_owners,
    time_axis,
    to_dataset,
    to_results,
    tuned_names,
)
from jaxrl_bias.results.naming import config_labels, panel_labels
from jaxrl_bias.results.subsets import as_if_run


def held_out(dataset: xr.Dataset, metric: str, window: str) -> xr.Dataset:
    """The runs of each agent's best setting in each task, on the seeds that did not pick it."""
    swept, half = swept_names(dataset, "agent"), dataset.sizes["seed"] // 2
    obstacles = {
        "the sweep is unfinished": not dataset.attrs["complete"],
        "picking on some seeds and judging on others takes 4 or more": half < 2,
        f"it is not known whether more {metric} is better": direction(metric) is None,
    }
    for obstacle, holds in obstacles.items():
        require(not holds, f"no best setting can be picked: {obstacle}. Use --each-setting")
    needed = [name for name in (metric, size_name(metric), "diverged") if name in dataset]
    tuning = as_if_run(dataset[[*dict.fromkeys(needed), "recorded"]].isel(seed=slice(half)))
    # With no experiment to write, the tasks of one environment need not share a winner.
    tasks = panel_labels(dataset)
    winners = find_winners(tuning.assign_coords(env=("config", tasks)), metric, window)
    chosen = set(zip(winners["env"], winners["label"], strict=True))
    won = [pair in chosen for pair in zip(tasks, config_labels(dataset), strict=True)]
    judged = as_if_run(dataset.isel(config=won, seed=slice(half, None))).drop_vars(swept)
    owners = dict.fromkeys(swept_names(dataset, "env"), "env")
    return judged.assign_attrs(swept=json.dumps(owners), tuned=json.dumps(tuned_after(dataset)))


def side_by_side(datasets: Sequence[xr.Dataset], names: dict[str, str]) -> xr.Dataset:
    """The configurations of results on the same seeds, as one dataset. `names` renames tasks."""
    results = [
        replace(result, label=replace(result.label, env=names[result.label.env]))
        for dataset in datasets
        for result in to_results(dataset)
    ]
    first = datasets[0]
    shared = ("name", "kind", "versions", "device", "seeds", "complete")
    tuned = {agent: own for dataset in datasets for agent, own in tuned_names(dataset).items()}
    attrs = {key: first.attrs[key] for key in shared} | {"tuned": json.dumps(tuned)}
    return to_dataset(results, time_axis(first), swept_owners(first), attrs)
