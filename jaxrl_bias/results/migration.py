"""Results in an older format, as the present one. No figure is lost or changed."""

import json

import numpy as np
import xarray as xr

from jaxrl_bias.results.dataset import swept_owners, time_axis, to_dataset, to_results
from jaxrl_bias.results.result import Result

LEGACY = "legacy_"
# Format 1 averaged these over whole episodes, which gave short ones too much weight.
_MISESTIMATED = {"value", "bias", "normalized_bias", "rmse"}
# In format 1, a metric with one of these names was the user's own.
_TAKEN_SINCE = {
    "regret", "absolute_bias", "absolute_value_error", "absolute_target_bias", "return_rmse",
    "member_correlation", "clipped_share",
}  # fmt: skip
_ONE_START = ("chain", "grid_world", "roulette", "gymnasium/FrozenLake", "gymnasium/CliffWalking")


def from_format_1(dataset: xr.Dataset) -> xr.Dataset:
    """A metric whose name now means something else is renamed, so that the two cannot be mixed."""
    if dataset.attrs["kind"] != "agents":
        return dataset.assign_attrs(format_version=2)
    results, legacy = to_results(dataset), set()
    for result in results:
        is_finite = "v_star" in result.truth
        was_evaluated = "eval_return" in result.moments and not is_finite
        renamed = result.moments.keys() & (
            _TAKEN_SINCE | (_MISESTIMATED if was_evaluated else set())
        )
        result.moments = {LEGACY * (n in renamed) + n: x for n, x in result.moments.items()}
        result.curves = {LEGACY * (n in renamed) + n: x for n, x in result.curves.items()}
        legacy |= renamed
        if is_finite:
            result.truth["several_starts"] = np.array(_may_have_several_starts(result), float)
    attrs = {k: v for k, v in dataset.attrs.items() if k not in ("format_version", "metrics")}
    attrs["legacy"] = json.dumps(sorted(legacy))
    migrated = to_dataset(results, time_axis(dataset), swept_owners(dataset), attrs)
    migrated.encoding = dataset.encoding
    return migrated


def legacy_note(dataset: xr.Dataset) -> str:
    """What a reader must know of results from format 1; empty for others."""
    if "legacy" not in dataset.attrs:
        return ""
    renamed = set(json.loads(dataset.attrs["legacy"]))
    ours, own = (
        ", ".join(LEGACY + name for name in sorted(renamed & names))
        for names in (_MISESTIMATED, _TAKEN_SINCE)
    )
    several_starts = dataset.get("several_starts", xr.DataArray(np.nan))
    remarks = {
        f"{ours} came from an estimator that was itself biased.": ours,
        f"The user's own {own} had a name that is now built in.": own,
        "There is no regret, and optimal_action favours exploring least.": several_starts.count(),
        "Signed errors may cancel between start states, so the report leaves them out.": (
            several_starts.sum()
        ),
    }
    said = [remark for remark, holds in remarks.items() if holds]
    return " ".join(["These results are from version 0.1; run them again.", *said]) if said else ""


def _may_have_several_starts(result: Result) -> bool:
    env, name = json.loads(result.label.settings)["env"], result.label.env
    if name == "meta_chain":
        return len(env["means"]) > 1
    if name == "finite_mdp":
        return bool(np.count_nonzero(env.get("start", 1)) > 1)
    return ":" in name or not name.startswith(_ONE_START)
