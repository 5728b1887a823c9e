"""summary.csv: one row for each configuration, record and metric."""

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.results.dataset import metric_names, swept_names, time_axis

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def summary_csv(dataset: xr.Dataset) -> bytes:
    """Vector metrics get a row for each element, as in `bias_by_start[2]`."""
    unit = time_axis(dataset)
    names, columns = [], []
    for metric in metric_names(dataset):
        parts = np.stack([dataset[f"{metric}_{part}"].values for part in ("mean", "sem", "count")])
        is_vector = parts.ndim == 4
        names += [f"{metric}[{i}]" for i in range(parts.shape[3])] if is_vector else [metric]
        columns.append(parts if is_vector else parts[..., None])
    mean, sem, count = np.concatenate(columns, axis=3)
    config, time, metric_index = at = np.nonzero(count)
    about = {
        name: np.array(
            [spreadsheet_cell(value) for value in dataset[name].values.tolist()], object
        )[config]
        for name in ("agent", "env", *swept_names(dataset))
    }
    figures = {
        unit: dataset[unit].values[time],
        "metric": np.array(names, object)[metric_index],
        "mean": mean[at],
        "sem": sem[at],
        "seeds": count[at].astype(np.int64),
    }
    return pd.DataFrame(about | figures).to_csv(index=False, lineterminator="\n").encode()


def spreadsheet_cell(value: object) -> str:
    if isinstance(value, str):  # a spreadsheet must not take a label for a formula
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return "" if pd.isna(value) else f"{value:.15g}"
