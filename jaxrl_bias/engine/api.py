"""`jb.run` and `jb.plan`."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import xarray as xr

from jaxrl_bias.core.errors import located, require
from jaxrl_bias.engine import folder as folders
from jaxrl_bias.engine import machine
from jaxrl_bias.engine.experiment import Experiment
from jaxrl_bias.engine.forecast import Forecast, forecast
from jaxrl_bias.engine.runner import Progress, Record, Runner
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.results import store

Source = str | os.PathLike[str] | Experiment


def run(
    experiment: Source,
    *,
    seeds: int | str | range | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    report: bool = True,
    callback: Callable[[Record], None] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> xr.Dataset:
    """Run an experiment into `out`, by default results/<name>, and return its results.

    Only what the folder does not already hold is computed, and an interrupted run resumes.
    `callback` gets a `Record` each time that a wave of seeds passes one.
    """
    experiment = prepare(experiment, seeds, steps, episodes, set)
    folder = results_folder(experiment, out)
    sweep = Sweep(experiment)
    sweep.lay_out()  # refuses what cannot fit before anything is written
    with store.locked(folder) if machine.is_leader() else nullcontext():
        folders.take_over(sweep, folder, folders.adopt(sweep, folder, overwrite), overwrite)
        runner = Runner(sweep, folder, callback, progress)
        runner.run(runner.checkpoint.layouts() or sweep.lay_out())
        dataset = sweep.dataset(folder)
        if machine.is_leader():
            store.publish(folder, dataset)
            runner.checkpoint.clear()
    return dataset


def plan(
    experiment: Source,
    *,
    seeds: int | str | range | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    trial: bool = False,
) -> Forecast:
    """What a run would take, without training. With `trial`, a few seconds' training times it."""
    return forecast(Sweep(prepare(experiment, seeds, steps, episodes, set)), trial)


def prepare(
    source: Source, seeds: Any, steps: Any, episodes: Any, changes: Mapping[str, Any] | None
) -> Experiment:
    require(steps is None or episodes is None, "give steps or episodes, not both")
    given = {"seeds": seeds, "steps": steps, "episodes": episodes}
    given = {key: value for key, value in given.items() if value is not None}
    return Experiment.load(source).override({**(changes or {}), **given})


def results_folder(experiment: Experiment, out: str | os.PathLike[str] | None) -> Path:
    if out is not None:
        return Path(out).expanduser()
    name = experiment.name
    with located(experiment.origin):
        require(Path(name).name == name and name.strip("."), f"name: {name!r} cannot name a folder")
    return Path("results", name)
