"""Which stored work still holds for a sweep, and in words, why the rest does not."""

import json
import logging
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import xarray as xr

from jaxrl_bias.core.text import listing
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.engine.states import StateFile
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.experiment import identity
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.dataset import to_results
from jaxrl_bias.results.naming import value_text
from jaxrl_bias.results.result import Result
from jaxrl_bias.training.schedule import Schedule

log = logging.getLogger("jaxrl_bias")

_UNCHECKED = "the program calls your code on the host, and that cannot be shown to be unchanged"


def adopt_results(
    sweep: Sweep, datasets: Sequence[xr.Dataset], has_parameters: Callable[[Result], bool]
) -> None:
    """Give each configuration the most stored runs that it can use."""
    usable: dict[str, Result] = {}
    for dataset in datasets:
        wants_more = sweep.grid.options.curves_megabytes > dataset.attrs.get("curves_megabytes", 0)
        for old in to_results(dataset):
            rival = usable.get(old.label.fingerprint)
            if (
                _is_reusable(sweep, old)
                and not (wants_more and _lacking_curves(sweep, old))
                and (not sweep.grid.options.keep_parameters or has_parameters(old))
                and len(old.finished) > len(rival.finished if rival else ())
            ):
                usable[old.label.fingerprint] = old
    lacking = filter(None, (_lacking_curves(sweep, old) for old in usable.values()))
    if gaps := [seeds.ranges[0].start for seeds in lacking]:
        # A smaller grid has room for more curves, but they are not worth running again for.
        sweep.kept &= Seeds.of([range(min(gaps))])
        sweep.results = [result.blank(sweep.kept) for result in sweep.results]
    for result in sweep.results:
        if result.label.fingerprint in usable:
            result.absorb(usable[result.label.fingerprint])


def adopt_states(sweep: Sweep, files: Sequence[StateFile]) -> None:
    """Split each group by the final states that its runs go on from, the latest first."""
    held = _seeds_with_states(files)
    schedules = sorted({file.schedule for file in files}, key=lambda s: (-s.length, s))
    groups = []
    for group in sweep.groups:
        left = group.seeds
        for shorter in (schedule for schedule in schedules if _covers_records(schedule, group)):
            stored = (held[sweep.identities[i].fingerprint(shorter)] for i in group.indices)
            found = [seeds & own for seeds, own in zip(left, stored, strict=True)]
            if any(found):
                groups.append(replace(group, seeds=found, shorter=shorter))
                left = [seeds - own for seeds, own in zip(left, found, strict=True)]
        groups.append(group if left is group.seeds else replace(group, seeds=left))
    sweep.groups = groups


def supersedes(sweep: Sweep, dataset: xr.Dataset) -> bool:
    """Whether the finished sweep holds all that a stored dataset does."""
    exact = sweep.exact_variables
    return all(
        _is_reusable(sweep, old) and not (old.finished & old.kept) - sweep.kept
        for old in to_results(dataset)
    ) and all(name in dataset and dataset[name].equals(exact[name]) for name in exact.data_vars)


def explain(sweep: Sweep, datasets: Sequence[xr.Dataset], files: Sequence[StateFile]) -> None:
    """Say what is reused, what goes on, and why anything that was stored is trained again."""
    if reused := sum(len(result.finished) for result in sweep.results):
        log.info("Reusing %s finished runs", f"{reused:,}")
    earlier = {_name(old): (old, d) for d in datasets for old in to_results(d) if old.finished}
    with_states = _seeds_with_states(files)
    reasons: dict[str, list[str]] = {}
    for group in sweep.groups:
        remaining = sweep.remaining(group)
        if group.shorter and (runs := sum(map(len, remaining))):
            where = f"{group.shorter.unit} {group.shorter.length:,}"
            log.info("%s runs of %s go on from %s", f"{runs:,}", group.first, where)
        for index, seeds in zip(group.indices, remaining, strict=True):
            old, dataset = earlier.get(_name(sweep.results[index]), (None, xr.Dataset()))
            if old and not group.shorter and seeds & old.finished:
                reason = _changes(sweep.results[index], old, dataset)
                has_states = bool(seeds & with_states[old.label.fingerprint])
                reason = reason or _obstacle(sweep, index, old, has_states)
                reasons.setdefault(reason, []).append(str(sweep.grid.configurations[index]))
    for reason, names in reasons.items():
        log.warning("Training %s from the start: %s", listing(names), reason)
    if unchecked := [str(group.first) for group in sweep.groups if not sweep.can_resume([group])]:
        log.warning("If this is stopped, %s will start again: %s", listing(unchecked), _UNCHECKED)


def _seeds_with_states(files: Sequence[StateFile]) -> dict[str, Seeds]:
    """By fingerprint."""
    held: dict[str, Seeds] = defaultdict(Seeds)
    for file in files:
        for fingerprint, seeds in file.run_sets:
            held[fingerprint] |= seeds
    return held


def _is_reusable(sweep: Sweep, old: Result) -> bool:
    """Statistics cannot be taken apart, so all of a result's seeds must still be wanted."""
    return old.label.fingerprint in sweep.reusable and not old.finished - sweep.grid.seeds


def _lacking_curves(sweep: Sweep, old: Result) -> Seeds:
    return (old.finished & sweep.kept) - old.kept


def _covers_records(earlier: Schedule, group: Group) -> bool:
    """Whether a shorter run took every record that the group's runs take in that time."""
    schedule, taken = group.schedule, dict(zip(earlier.times, earlier.evaluated, strict=True))
    matters = bool(group.runnable.evaluated_metrics())
    return earlier.length < schedule.length and all(
        time in taken and (taken[time] or not (evaluated and matters))
        for time, evaluated in zip(schedule.times, schedule.evaluated, strict=True)
        if time <= earlier.length
    )


def _name(result: Result) -> tuple[str, ...]:
    """What a user would call the same configuration, whatever else has changed."""
    swept = sorted(result.label.swept.items())
    return result.label.agent, result.label.env, *(value_text(value) for _, value in swept)


def _changes(new: Result, old: Result, dataset: xr.Dataset) -> str:
    """What differs in how the two were trained; empty if nothing does."""
    if identity.training_of(new.label.fingerprint) == identity.training_of(old.label.fingerprint):
        return ""
    before, now = json.loads(old.label.settings), json.loads(new.label.settings)
    pairs = [(before.get(owner, {}), now[owner]) for owner in now]
    pairs.append((json.loads(dataset.attrs["versions"]), identity.library_versions()))
    if "arithmetic" in dataset.attrs:
        pairs.append((json.loads(dataset.attrs["arithmetic"]), identity.arithmetic()))
    changes = [change for pair in pairs for change in _differences(*pair)]
    return listing(changes) or "the code, or data that it reads, has changed"


def _differences(before: dict, now: dict) -> Iterable[str]:
    for key in before | now:
        if before.get(key) != now.get(key):
            texts = (textwrap.shorten(str(side.get(key, "unset")), 60) for side in (before, now))
            yield "{} was {} and is {}".format(key, *texts)


def _obstacle(sweep: Sweep, index: int, old: Result, has_states: bool) -> str:
    """Why runs that were trained in the same way cannot be used."""
    new, runnable = sweep.results[index], sweep.grid.configurations[index].runnable
    if not sweep.identities[index].is_complete:
        return _UNCHECKED
    if new.label.fingerprint == old.label.fingerprint:
        if not _is_reusable(sweep, old):
            return "the stored statistics include seeds that are no longer wanted"
        return "the curves or the parameters that are now wanted were not kept"
    if new.times[-1] <= old.times[-1]:
        return "the run is shorter, or has other records"
    if not runnable.is_pure:
        return "a simulator on the host cannot be saved, so a longer run cannot go on"
    if not runnable.can_extend:
        return "this study makes all its draws at the start, so a longer one cannot go on"
    if not has_states:
        return "the final states were not kept; state_megabytes says how many are"
    return (
        "the stored records and evaluations are not at the times that this run needs. "
        "A whole multiple of the length, with as many records, has those"
    )
