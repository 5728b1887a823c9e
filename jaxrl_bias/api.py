"""`jb.run` and `jb.plan`. They check an experiment first, and only then import the engine."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl_bias.core.control import in_float32
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.engine.progress import Progress, Record
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import expand

if TYPE_CHECKING:
    import xarray as xr

    from jaxrl_bias.engine.forecast import Forecast
    from jaxrl_bias.engine.studies import Study

Source = str | os.PathLike[str] | Experiment


@in_float32()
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
) -> "xr.Dataset":
    """Run an experiment into `out`, by default results/<name>, and return its results.

    Only what the folder does not already hold is computed, and an interrupted run resumes.
    `callback` gets a `Record` each time that a wave of seeds passes one.
    """
    experiment = prepare(experiment, seeds, steps, episodes, set)
    folder = results_folder(experiment, out)
    grid = expand(experiment) if experiment.kind == "agents" else None
    from jaxrl_bias.engine import execution

    if grid is None:
        return execution.run_study(experiment, folder, overwrite, report, progress)
    return execution.run_sweep(experiment, grid, folder, overwrite, report, callback, progress)


@in_float32()
def plan(
    experiment: Source,
    *,
    seeds: int | str | range | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    trial: bool = False,
) -> "Forecast | Study":
    """What a run would take, without training. With `trial`, a few seconds' training times it."""
    experiment = prepare(experiment, seeds, steps, episodes, set)
    grid = expand(experiment) if experiment.kind == "agents" else None
    from jaxrl_bias.engine import forecast, studies, sweep

    return (
        forecast.forecast(sweep.Sweep(experiment, grid), trial)
        if grid
        else studies.Study(experiment)
    )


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
