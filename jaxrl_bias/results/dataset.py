"""Results as an xarray dataset, and back. docs/results.md describes the format."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.core.errors import require
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.moments import Moments
from jaxrl_bias.results.result import Label, Result

FORMAT_VERSION = 2
TABLE = "q"
TABLE_AXES = ("state", "action")
TRUTHS = {"v_star": (), "q_star": TABLE_AXES, "several_starts": ()}
STATISTICS = ("mean", "sem", "count", "squares", "infinite")  # the last only if any value is
# The names that the dataset and summary.csv use themselves, which a swept setting may not take.
RESERVED = frozenset({
    "agent", "env", "config", "seed", "seeds", "step", "episode", "metric", "mean", "sem", "start",
    "member", "settings", "fingerprint", "finished_seeds", "restarts", "recorded", *TRUTHS,
    *TABLE_AXES,
})  # fmt: skip
_STUDY_NAMES = {"variables", "split", "snr", "shown_snr", "split_mse", "best_split"}


def time_axis(dataset: xr.Dataset) -> str:
    return str(dataset.attrs["unit"])


def metric_names(dataset: xr.Dataset) -> list[str]:
    """Every metric, vectors included."""
    return list(json.loads(dataset.attrs["metrics"]))


def users_metrics(dataset: xr.Dataset) -> list[str]:
    return list(json.loads(dataset["settings"].values.flat[0]).get("metrics", ()))


def element_axis(metric: str, users: Collection[str]) -> str:
    """Of a vector metric. Each of the `users` own has one to itself, as it may be of any length."""
    return f"{metric}_element" if metric in users else metric.rpartition("_by_")[2]


def swept_owners(dataset: xr.Dataset) -> dict[str, str]:
    """Whose each swept setting is: "env" or "agent"."""
    return json.loads(dataset.attrs["swept"])


def has_values(dataset: xr.Dataset, metric: str) -> np.ndarray:
    """[config]: whether any run has a value of the metric at any record."""
    if f"{metric}_count" not in dataset:
        return np.zeros(dataset.sizes["config"], bool)
    return dataset[f"{metric}_count"].values.reshape(dataset.sizes["config"], -1).sum(1) > 0


def swept_names(dataset: xr.Dataset, owner: str | None = None) -> list[str]:
    return [name for name, of in swept_owners(dataset).items() if owner in (None, of)]


def tuned_names(dataset: xr.Dataset) -> dict[str, list[str]]:
    """By agent: the settings that an earlier sweep picked."""
    return json.loads(dataset.attrs.get("tuned", "{}"))


def swept_by_agent(dataset: xr.Dataset) -> dict[str, dict[str, list[Any]]]:
    """Each agent's swept settings with their values, in the order of the experiment."""
    found: dict[str, dict[str, list[Any]]] = {a: {} for a in dataset["agent"].values.tolist()}
    for name in swept_names(dataset, "agent"):
        pairs = zip(dataset["agent"].values.tolist(), dataset[name].values.tolist(), strict=True)
        for agent, value in dict.fromkeys(pairs):
            if value != "" and not pd.isna(value):
                found[agent].setdefault(name, []).append(value)
    return found


def infinite_runs(dataset: xr.Dataset, metric: str) -> np.ndarray:
    """How many of the runs in each of a metric's means have an infinite value."""
    counts = dataset[f"{metric}_count"]
    return dataset.get(f"{metric}_infinite", xr.zeros_like(counts)).values


def statistics_of_curves(name: str, curves: xr.DataArray | xr.Variable) -> dict[str, xr.Variable]:
    """A metric's statistics, over just the seeds of its `curves` [config, seed, time]."""
    moments = [Moments.of(own, axis=0) for own in curves.values]
    return _statistics(name, (str(curves.dims[2]),), moments)


def column_names(
    axes: Iterable[tuple[str, str]], metrics: set[str], kind: str
) -> dict[tuple[str, str], str]:
    """Each (owner, setting) goes by the setting's name, or by `owner.setting` if that is taken."""
    taken = RESERVED | {
        f"{name}_{part}" for name in (*metrics, TABLE) for part in (*STATISTICS, "element")
    }
    clashes = ", ".join(metrics & (taken | {TABLE}))
    require(not clashes, f"metrics: the name {clashes} is taken")
    taken |= metrics | (set() if kind == "agents" else _STUDY_NAMES)
    axes = dict.fromkeys(axes)
    uses = Counter(name for _, name in axes)
    return {
        (owner, name): f"{owner}.{name}" if name in taken or uses[name] > 1 else name
        for owner, name in axes
    }


def seeds_with_room(megabytes: float, values_per_seed: int) -> int:
    return int(megabytes * 1e6 // (4 * values_per_seed))


def to_dataset(
    results: Sequence[Result], unit: str, swept: Mapping[str, str], attrs: Mapping[str, Any]
) -> xr.Dataset:
    """`swept` gives each swept setting's owner. What a configuration lacks is NaN."""
    times = np.unique(np.concatenate([result.times for result in results]))
    columns = [np.searchsorted(times, result.times) for result in results]
    kept = results[0].kept
    metrics = list(dict.fromkeys(name for result in results for name in result.moments))
    users = json.loads(results[0].label.settings).get("metrics", ())
    variables: dict[str, Any] = {}
    for name in metrics:
        moments = [result.moments.get(name) for result in results]
        vector = any(m is not None and m.size.ndim > 1 for m in moments)
        axes = (unit, element_axis(name, users)) if vector else (unit,)
        variables |= _statistics(name, axes, moments, columns, len(times))
        if not vector:
            curves = np.full((len(results), len(kept), len(times)), np.nan, np.float32)
            for stacked, result, column in zip(curves, results, columns, strict=True):
                stacked[:, column] = result.curves.get(name, np.nan)
            variables[name] = ("config", "seed", unit), curves
    if any(result.q_values for result in results):
        variables |= _statistics(TABLE, TABLE_AXES, [result.q_values for result in results])
    for name, own_axes in TRUTHS.items():
        truths = [result.truth.get(name) for result in results]
        if any(truth is not None for truth in truths):
            variables[name] = ("config", *own_axes), _stack(truths)
    variables["recorded"] = ("config", unit), np.stack([np.isin(times, r.times) for r in results])

    labels = [result.label for result in results]
    about = {
        "agent": [label.agent for label in labels],
        "env": [label.env for label in labels],
        **{name: _coordinate([label.swept.get(name) for label in labels]) for name in swept},
        "settings": [label.settings for label in labels],
        "fingerprint": [label.fingerprint for label in labels],
        "finished_seeds": [str(result.finished) for result in results],
        "restarts": [result.restarts for result in results],
    }
    coords: dict[str, Any] = {"config": np.arange(len(results)), "seed": kept.array(), unit: times}
    # Numbered, so that a selection of starts or states still says which they are.
    sizes = xr.Dataset(variables).sizes
    coords |= {str(axis): np.arange(size) for axis, size in sizes.items() if axis not in coords}
    header = {
        "format_version": FORMAT_VERSION,
        "unit": unit,
        "metrics": json.dumps(metrics),
        "swept": json.dumps(dict(swept)),
        "kept_seeds": str(kept),
        "last_time": int(times[-1]),
    }
    coords |= {name: ("config", values) for name, values in about.items()}
    if "several_starts" in variables:  # a coordinate, so that no selection of variables drops it
        coords["several_starts"] = variables.pop("several_starts")
    dataset = xr.Dataset(variables, coords, header | dict(attrs))
    # A selection keeps this, and by it each series keeps its look in a figure.
    return dataset.assign_attrs(series=json.dumps(swept_by_agent(dataset)))


def to_results(dataset: xr.Dataset) -> list[Result]:
    """The inverse of `to_dataset`."""
    arrays = {str(name): variable.values for name, variable in dataset.variables.items()}
    kept = Seeds.stored(dataset.attrs["kept_seeds"])
    metrics, swept = metric_names(dataset), swept_names(dataset)
    results = []
    for i, recorded in enumerate(arrays["recorded"]):
        values = {name: arrays[name][i] for name in swept}
        label = Label(
            agent=str(arrays["agent"][i]),
            env=str(arrays["env"][i]),
            swept={name: x for name, x in values.items() if not pd.isna(x) and x != ""},
            settings=str(arrays["settings"][i]),
            fingerprint=str(arrays["fingerprint"][i]),
        )
        result = Result(label, arrays[time_axis(dataset)][recorded], kept)
        for name in metrics:
            if moments := _own_moments(arrays, name, (i, recorded)):
                result.moments[name] = moments
                if name in arrays:
                    result.curves[name] = arrays[name][i][:, recorded]
        result.q_values = _own_moments(arrays, TABLE, i)
        truths = {name: arrays[name][i] for name in TRUTHS if name in arrays}
        result.truth = {name: x for name, x in truths.items() if not np.isnan(x).all()}
        result.finished = Seeds.stored(arrays["finished_seeds"][i])
        result.restarts = int(arrays["restarts"][i])
        results.append(result)
    return results


def _statistics(
    name: str,
    axes: tuple[str, ...],
    moments: Sequence[Moments | None],
    columns: Sequence[np.ndarray] | None = None,
    length: int = 0,
) -> dict[str, Any]:
    parts = {
        "mean": Moments.shown_mean,
        "sem": Moments.sem,
        "count": lambda m: m.size,
        "squares": lambda m: m.squares,
    }
    if any(m is not None and np.any(m.infinite) for m in moments):
        parts["infinite"] = lambda m: m.infinite + 0 * m.size
    variables = {}
    for statistic, part in parts.items():
        stacked = _stack([m and part(m) for m in moments], columns, length)
        if statistic in ("count", "infinite"):
            stacked = np.nan_to_num(stacked).astype(np.int64)
        variables[f"{name}_{statistic}"] = xr.Variable(("config", *axes), stacked)
    return variables


def _stack(
    arrays: Sequence[np.ndarray | None],
    columns: Sequence[np.ndarray] | None = None,
    length: int = 0,
) -> np.ndarray:
    """Arrays of unequal shapes, padded with NaN; `columns` place them along the first axis."""
    shape = np.max([np.shape(array) for array in arrays if array is not None], axis=0).astype(int)
    stacked = np.full((len(arrays), *(shape if columns is None else (length, *shape[1:]))), np.nan)
    for i, array in enumerate(arrays):
        if array is not None:
            place: list[Any] = [slice(size) for size in np.shape(array)]
            stacked[i, *(place if columns is None else [columns[i], *place[1:]])] = array
    return stacked


def _own_moments(arrays: Mapping[str, np.ndarray], name: str, index: Any) -> Moments | None:
    """One configuration's moments without their padding, which is where `squares` is NaN."""
    if f"{name}_squares" not in arrays:
        return None
    count, mean, squares = (
        arrays[f"{name}_{part}"][index] for part in ("count", "mean", "squares")
    )
    own = np.argwhere(~np.isnan(squares))
    if not len(own):
        return None
    corner = tuple(slice(last + 1) for last in own[-1])
    infinite = arrays[f"{name}_infinite"][index] if f"{name}_infinite" in arrays else 0
    return Moments(count.astype(np.float64), np.where(count, mean, 0), squares, infinite).at(corner)


def _coordinate(values: list[Any]) -> np.ndarray:
    """Numbers stay numbers, with NaN where a setting does not apply. All else becomes text."""
    given = [value for value in values if value is not None]
    if all(isinstance(v, int | float | np.number) and not isinstance(v, bool) for v in given):
        return np.array([np.nan if value is None else value for value in values])
    texts = ("" if v is None else v if isinstance(v, str) else json.dumps(v) for v in values)
    return np.array(list(texts))
