"""Medians with distribution-free intervals, for figures too wild for a mean."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import bdtr

from jaxrl_bias.report import text as export


class Median(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def median(values: np.ndarray) -> Median:
    """Of the finite values, with the order statistics that hold it 95% of the time or more."""
    ordered = np.sort(values[np.isfinite(values)])
    count = len(ordered)
    rank = np.searchsorted(bdtr(np.arange(count), count, 0.5), 0.025, "right")
    ends = (ordered[rank - 1], ordered[-rank]) if rank else (np.nan, np.nan)
    return Median(*np.array([np.median(ordered) if count else np.nan, *ends]))


def row_medians(rows: np.ndarray) -> Median:
    return Median(*np.transpose([median(row) for row in rows]))


def last_medians(dataset: xr.Dataset, metric: str) -> Median:
    return row_medians(dataset[metric].values[:, :, -1])


def median_text(value: float, low: float, high: float) -> str:
    text = export.number_text(value, 3) if np.isnan(low) else export.interval_text(value, low, high)
    return text or export.MISSING
