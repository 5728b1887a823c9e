"""Any xarray selection of a dataset, as the dataset that running only that part would give.

xarray knows nothing of what ties the variables together. Selecting seeds leaves the statistics
of all seeds behind; a single label drops its dimension; `where` pads with NaN and adds dimensions.
"""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.core.errors import require
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.dataset import (
    STATISTICS,
    TABLE,
    TABLE_AXES,
    TRUTHS,
    element_axis,
    metric_names,
    statistics_of_curves,
    swept_names,
    time_axis,
    users_metrics,
)

_LABELS = ("agent", "env", "settings", "fingerprint", "finished_seeds", "restarts")


def as_if_run(selected: xr.Dataset) -> xr.Dataset:
    """With seeds selected, what is not kept seed by seed is left out: vector metrics and `q`."""
    has_curves = any(name in selected for name in metric_names(selected))
    if "diverged_count" in selected and "settings" in selected.coords and not has_curves:
        selected = _with_no_curves(selected)
    dataset = _without_empty_parts(_in_stored_dimensions(selected))
    kept = Seeds.stored(dataset.attrs["kept_seeds"]).array()
    is_masked = "seed" in selected["recorded"].dims
    if is_masked or not np.array_equal(dataset["seed"], kept) or "diverged_count" not in dataset:
        require(np.isin(dataset["seed"], kept).all(), "to join results' seeds, use jb.merge")
        dataset = _of_these_seeds(dataset, is_masked)
    parts = ("mean", "sem", "count")
    whole = [m for m in metric_names(dataset) if all(f"{m}_{part}" in dataset for part in parts)]
    return dataset.assign_attrs(metrics=json.dumps(whole))


def selection_note(dataset: xr.Dataset) -> str:
    """Says so if a selection of seeds may have been meant to hold more of them."""
    return str(dataset.attrs.get("selection_note", ""))


def _with_no_curves(selected: xr.Dataset) -> xr.Dataset:
    """Statistics alone, as a run that keeps no curves has them."""
    empty = xr.DataArray(np.zeros(0), {"seed": np.arange(0)})
    scalars = [name for name, axes in _element_axes(selected).items() if not axes]
    selected = selected.drop_vars("seed", errors="ignore").assign_attrs(kept_seeds="")
    return selected.assign(dict.fromkeys(scalars, empty * selected["recorded"]))


def _element_axes(dataset: xr.Dataset) -> dict[str, tuple[str, ...]]:
    """By metric: a vector's one axis, or none."""
    users = users_metrics(dataset)
    axes: dict[str, tuple[str, ...]] = {}
    for metric in metric_names(dataset):
        axis = element_axis(metric, users)
        is_vector = axis in dataset.coords if metric in users else "_by_" in metric
        axes[metric] = (axis,) if is_vector else ()
    return axes


def _in_stored_dimensions(selected: xr.Dataset) -> xr.Dataset:
    unit, labels = time_axis(selected), [*_LABELS, *swept_names(selected)]
    needed = (*labels, "seed", unit, "recorded", "diverged")
    lacking = ", ".join(name for name in needed if name not in selected.variables)
    require(not lacking, f"the selection has dropped {lacking}; select again, and keep them")
    require(
        all(selected[name].ndim <= 1 for name in ("settings", "seed", unit)),
        "the configurations must lie along one dimension; select without unstacking them",
    )
    # `set_index`, `swap_dims` and `sel` may have given a dimension another name.
    names = {
        own: axis
        for axis, by in (("config", "settings"), ("seed", "seed"), (unit, unit))
        for own in selected[by].dims
    }

    def arranged(name: str, axes: Sequence[str]) -> xr.Variable:
        given = selected.variables[name]
        variable = xr.Variable([names.get(own, own) for own in given.dims], given.values)
        if added := [axis for axis in variable.dims if axis not in axes]:
            variable = variable.reduce(np.fmax.reduce, added)  # they hold copies, and NaN
        if name.endswith(("_count", "_infinite")) and "seed" not in axes:
            variable = variable.fillna(0).astype(int)
        return variable.set_dims(axes)

    variables = {name: arranged(name, axes) for name, axes in _stored_axes(selected).items()}
    variables["recorded"] = arranged("recorded", ("config", unit)) == 1
    configs = selected["settings"].size
    coords = {name: ("config", np.broadcast_to(selected[name].values, configs)) for name in labels}
    axes = {str(axis) for variable in variables.values() for axis in variable.dims} - {"config"}
    coords |= {
        axis: (axis, selected[axis].values.ravel()) for axis in axes if axis in selected.coords
    }
    dataset = xr.Dataset(variables, coords, selected.attrs)
    dataset.encoding = selected.encoding
    return dataset


def _stored_axes(dataset: xr.Dataset) -> dict[str, tuple[str, ...]]:
    unit = time_axis(dataset)
    axes = {name: ("config", *own) for name, own in TRUTHS.items()}
    axes |= {f"{TABLE}_{part}": ("config", *TABLE_AXES) for part in STATISTICS}
    for metric, element in _element_axes(dataset).items():
        if element and element[0] not in dataset.coords:
            continue  # it no longer says which start or member it is
        axes[metric] = "config", "seed", unit
        axes |= {f"{metric}_{part}": ("config", unit, *element) for part in STATISTICS}
    return {name: own for name, own in axes.items() if name in dataset}


def _without_empty_parts(dataset: xr.Dataset) -> xr.Dataset:
    """Each configuration, seed and time once, the last two in order, and none that was masked."""
    unit, recorded = time_axis(dataset), dataset["recorded"].values
    require(recorded.any(), "the selection holds no record of any configuration")
    labels = pd.DataFrame(
        {name: dataset[name].values for name in ("agent", "env", "settings", *swept_names(dataset))}
    )
    seeds, times = (np.unique(dataset[axis], return_index=True)[1] for axis in ("seed", unit))
    places = {
        "config": np.flatnonzero(recorded.any(1) & ~labels.duplicated()),
        "seed": seeds,
        unit: times[recorded[:, times].any(0)],
    }
    changed = {a: p for a, p in places.items() if not np.array_equal(p, range(dataset.sizes[a]))}
    return dataset.isel(changed)


def _of_these_seeds(dataset: xr.Dataset, is_masked: bool) -> xr.Dataset:
    """The statistics and the lists of seeds, worked out again from the runs' own curves."""
    has_run = dataset["diverged"].notnull().any(time_axis(dataset))
    require(
        has_run.any(),
        "the selection holds no run; only seeds whose curves were kept can be selected",
    )
    if is_masked:
        present = {"seed": has_run.any("config").values, "config": has_run.any("seed").values}
        dataset, has_run = dataset.isel(present), has_run.isel(present)
    seeds, finished = dataset["seed"].values, []
    for text, own in zip(dataset["finished_seeds"].values, has_run.values, strict=True):
        places, _ = Seeds.stored(text).locate(seeds[own])
        finished.append(str(Seeds.of_array(seeds[own][places])))
    curves = [name for name in metric_names(dataset) if name in dataset]
    chosen = str(Seeds.of_array(seeds))
    kept, run = (Seeds.stored(dataset.attrs.get(name, "")) for name in ("kept_seeds", "seeds"))
    if len(kept) < len(run):
        note = f"Of the seeds {run}, only {kept} have their own curves and could be selected."
        dataset = dataset.assign_attrs(selection_note=note)
    dataset = dataset[[name for name in (*curves, *TRUTHS, "recorded") if name in dataset]]
    for name in curves:
        dataset = dataset.assign(statistics_of_curves(name, dataset[name]))
    dataset = dataset.assign_coords(finished_seeds=("config", finished))
    return dataset.assign_attrs(seeds=chosen, kept_seeds=chosen)
