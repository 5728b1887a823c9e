"""Taking over a results folder: reuse what still holds, and set aside what would be lost."""

import logging
import shutil
from pathlib import Path

import xarray as xr

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine.checkpoint import Checkpoint
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.results import files, store

log = logging.getLogger("jaxrl_bias")


def _adopt(sweep: Sweep, folder: Path, overwrite: bool) -> bool:
    """Give `sweep` the stored work that it can use. Returns whether nothing would be lost."""
    finished = _read(Checkpoint(folder, sweep.identity).finished)
    published = _read(folder / files.RESULTS)
    if finished is not None and finished.attrs["identity"] == sweep.identity:
        sweep.reuse(finished)
        return True
    if overwrite:
        return False
    is_complete = published is not None and published.attrs["complete"]
    source = published if finished is None and is_complete else finished
    keeps_all = source is not None and sweep.reuse(source)
    is_same = published is not None and published.attrs["identity"] == sweep.identity
    return is_same or (keeps_all and source is published) or not store.occupied(folder)


def make_way(folder: Path, overwrite: bool) -> Path | None:
    """Clear what a run would replace. Returns where it was moved to, if anywhere."""
    if not store.occupied(folder):
        return None
    if overwrite and (folder / files.RESULTS).exists():
        for name in (files.RESULTS, files.SUMMARY, files.REPORT):
            (folder / name).unlink(missing_ok=True)
        for name in (files.FIGURES, files.PARAMETERS, files.CHECKPOINT):
            shutil.rmtree(folder / name, ignore_errors=True)
        return None
    place = store.set_aside(folder)
    log.warning("Earlier results were moved to %s", place)
    return place


def take_over(sweep: Sweep, folder: Path, overwrite: bool) -> None:
    """Make the folder this sweep's, and give the sweep the stored work that it can use."""
    loses_nothing = _adopt(sweep, folder, overwrite)
    machine.gather(0)  # every host has read what the leader is about to move
    if machine.is_leader():
        place = None if loses_nothing else make_way(folder, overwrite)
        reused = [result for result in sweep.results if result.finished]
        for own in (Path(files.PARAMETERS, result.label.fingerprint) for result in reused):
            if place and (place / own).exists():
                shutil.copytree(place / own, folder / own, dirs_exist_ok=True)
        if reused:
            log.info("Reusing %s finished runs", f"{sum(len(r.finished) for r in reused):,}")
        if reused and sweep.work_left():  # results.nc is about to hold unfinished runs
            Checkpoint(folder, sweep.identity).save_finished(sweep.dataset(folder))
    machine.gather(0)


def finish(folder: Path, dataset: xr.Dataset, report: bool) -> xr.Dataset:
    """Store complete results, and draw them."""
    dataset.encoding["source"] = str((folder / files.RESULTS).resolve())  # as `load` gives it
    if machine.is_leader():
        store.publish(folder, dataset)
        Checkpoint(folder, dataset.attrs["identity"]).clear()
        if report:
            from jaxrl_bias.report.page import write_report  # matplotlib is slow to import

            write_report(dataset, folder)
    return dataset


def holds(folder: Path, identity: str) -> bool:
    """Whether the folder's results are those of this very experiment."""
    published = _read(folder / files.RESULTS)
    return published is not None and published.attrs["identity"] == identity


def _read(path: Path) -> xr.Dataset | None:
    try:
        return store.load(path)
    except UserError:
        return None
