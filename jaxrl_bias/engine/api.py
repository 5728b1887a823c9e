"""`jb.run` and `jb.plan`."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxrl_bias.core.errors import located, require
from jaxrl_bias.engine import folder as folders
from jaxrl_bias.engine import machine
from jaxrl_bias.engine.experiment import Experiment
from jaxrl_bias.engine.forecast import Forecast, forecast
from jaxrl_bias.engine.runner import Progress, Record, Runner
from jaxrl_bias.engine.studies import Study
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
    if experiment.kind != "agents":
        return _run_study(Study(experiment), folder, overwrite, report, progress)
    sweep = Sweep(experiment)
    sweep.lay_out()  # refuses what cannot fit before anything is written
    with store.locked(folder) if machine.is_leader() else nullcontext():
        folders.take_over(sweep, folder, overwrite)
        runner = Runner(sweep, folder, callback, progress)
        runner.run(runner.checkpoint.layouts() or sweep.lay_out())
        return folders.finish(folder, sweep.dataset(folder), report)


def _run_study(
    study: Study,
    folder: Path,
    overwrite: bool,
    report: bool,
    progress: Callable[[Progress], None] | None,
) -> xr.Dataset:
    require(
        jax.process_count() == 1, "a study runs on one host; split it with --seeds A:B and merge"
    )
    with store.locked(folder):
        dataset = study.compute(folder, progress)
        if not folders.holds(folder, study.identity):
            folders.make_way(folder, overwrite)
        return folders.finish(folder, dataset, report)


def plan(
    experiment: Source,
    *,
    seeds: int | str | range | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    trial: bool = False,
) -> Forecast | Study:
    """What a run would take, without training. With `trial`, a few seconds' training times it."""
    experiment = prepare(experiment, seeds, steps, episodes, set)
    return forecast(Sweep(experiment), trial) if experiment.kind == "agents" else Study(experiment)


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
