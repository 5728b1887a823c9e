"""What configurations, settings and metrics are called, and how users pick them."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.core.errors import match_name, require
from jaxrl_bias.results.dataset import swept_names

_METRIC_TITLES = {
    "return": "Training return",
    "eval_return": "Evaluation return",
    "optimal_action": "Optimal first action",
    "rmse": "RMSE",
    "return_rmse": "RMSE against returns",
    "legacy_rmse": "Legacy RMSE",
    "mse": "MSE",
    "variance": "Variance over actions",
    "action_error": "Distance to the best action",
    "q": "Q(s, a)",
    "target_rmse": "Target RMSE",
    "diverged": "Share diverged",
}


def config_labels(dataset: xr.Dataset, without: Collection[str] = ()) -> list[str]:
    """Each configuration's agent and the swept settings that it has, as in "EBQL members=10"."""
    return _labels(dataset, "agent", without)


def panel_labels(dataset: xr.Dataset, without: Collection[str] = ()) -> list[str]:
    """Each configuration's environment and its swept settings, as in "chain mean=-0.2"."""
    return _labels(dataset, "env", without)


def full_labels(dataset: xr.Dataset) -> list[str]:
    """As in "EBQL members=10 on chain mean=-0.2"."""
    return list(map("{} on {}".format, config_labels(dataset), panel_labels(dataset)))


def setting_texts(dataset: xr.Dataset, setting: str) -> list[str]:
    """Each configuration's value of a setting; empty where it has no such setting."""
    return [value_text(value) for value in dataset[setting].values.tolist()]


def swept_values(dataset: xr.Dataset, setting: str) -> list[str]:
    """A setting's distinct values: numbers ascending, and others in the order given."""
    texts = list(filter(None, dict.fromkeys(setting_texts(dataset, setting))))
    return sorted(texts, key=float) if dataset[setting].dtype.kind in "iuf" else texts


def value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value)
    return "" if pd.isna(value) else f"{value:.12g}"


def setting_title(setting: str) -> str:
    """Without the owner that the dataset puts before a name that it has another use for."""
    return setting.removeprefix("env.").removeprefix("agent.")


def match_setting(name: str, settings: Sequence[str]) -> str:
    """A setting by its name in the dataset, or by its title if no other has that."""
    titled = [setting for setting in settings if setting_title(setting) == name]
    return titled[0] if len(titled) == 1 else match_name(name, settings, "swept setting")


def matching(dataset: xr.Dataset, which: Mapping[str, Any], exact: bool = False) -> list[int]:
    """The configurations with these values of `agent`, `env` and swept settings, or one of a list.

    Those that do not have a setting match too, unless `exact`.
    """
    kept = np.ones(dataset.sizes["config"], bool)
    for key, wanted in which.items():
        setting = match_setting(key, ["agent", "env", *swept_names(dataset)])
        texts, known = setting_texts(dataset, setting), swept_values(dataset, setting)
        is_several = isinstance(wanted, list | tuple) and value_text(wanted) not in known
        values = map(value_text, wanted if is_several else [wanted])
        kept &= np.isin(texts, [""] * (not exact) + [match_name(v, known, setting) for v in values])
    require(kept.any(), f"no configuration matches {dict(which)}")
    return np.flatnonzero(kept).tolist()


def metric_title(metric: str) -> str:
    name = metric.removesuffix("_by_start")
    return _METRIC_TITLES.get(name, name.replace("_", " ").capitalize())


def start_label(dataset: xr.Dataset, config: int, place: int) -> str:
    """Of the start at this `place` on its axis: a chain goes by its mean, and others by number."""
    start = int(dataset["start"].values[place])
    means = json.loads(dataset["settings"].values[config]).get("env", {}).get("means")
    is_chain = isinstance(means, list) and start < len(means)
    return f"mean={value_text(means[start])}" if is_chain else f"start {start}"


def state_name(dataset: xr.Dataset, config: int, state: int) -> str:
    """What a built-in task calls a state; empty if it has only numbers."""
    env = json.loads(dataset["settings"].values[config]).get("env", {})
    match env.get("name"):
        case "chain":
            return "AB"[state]
        case "meta_chain":
            stage, chain = divmod(state, len(env["means"]))
            return f"{'AB'[stage]} {value_text(env['means'][chain])}"
        case "grid_world":
            ends = {0: "start", env["size"] ** 2 - 1: "goal"}
            return ends.get(state, "({}, {})".format(*divmod(state, env["size"])))
    return ""


def _labels(dataset: xr.Dataset, owner: str, without: Collection[str]) -> list[str]:
    columns = [setting_texts(dataset, owner)]
    for name in swept_names(dataset, owner):
        if name not in without:
            prefix = setting_title(name)
            columns.append([text and f"{prefix}={text}" for text in setting_texts(dataset, name)])
    return [" ".join(filter(None, words)) for words in zip(*columns, strict=True)]
