"""Carrying out a checked experiment in its results folder."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import jax
import xarray as xr

from jaxrl_bias.core.errors import require
from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine import folder as folders
from jaxrl_bias.engine.progress import Progress, Record
from jaxrl_bias.engine.runner import Runner
from jaxrl_bias.engine.studies import Study
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import Grid
from jaxrl_bias.results import store


def run_sweep(
    experiment: Experiment,
    grid: Grid,
    folder: Path,
    overwrite: bool,
    report: bool,
    callback: Callable[[Record], None] | None,
    progress: Callable[[Progress], None] | None,
) -> xr.Dataset:
    sweep = Sweep(experiment, grid)
    sweep.lay_out()  # refuses what cannot fit before anything is written
    with store.locked(folder) if machine.is_leader() else nullcontext():
        folders.take_over(sweep, folder, overwrite)
        runner = Runner(sweep, folder, callback, progress)
        runner.run(sweep.lay_out_again(runner.checkpoint.layouts()))
        return folders.finish(folder, sweep.dataset(folder), report)


def run_study(
    experiment: Experiment,
    folder: Path,
    overwrite: bool,
    report: bool,
    progress: Callable[[Progress], None] | None,
) -> xr.Dataset:
    study = Study(experiment)
    require(
        jax.process_count() == 1, "a study runs on one host; split it with --seeds A:B and merge"
    )
    with store.locked(folder):
        dataset = study.compute(folder, progress)
        if not folders.holds(folder, study.identity):
            folders.make_way(folder, overwrite)
        return folders.finish(folder, dataset, report)
