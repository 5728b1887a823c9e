"""`jb.score`: every rule through the suite's experiments, and from their results to the sheet."""

import functools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

from jaxrl_bias import api
from jaxrl_bias.analysis.standings import standings, tuned
from jaxrl_bias.core.control import reproducible
from jaxrl_bias.core.errors import require
from jaxrl_bias.engine.runner import Progress
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.experiment.seeds import MAX_SEED
from jaxrl_bias.experiment.suite import QUICK, VERSION, WHOLE, entrants
from jaxrl_bias.report.score_sheet import ScoreSheet
from jaxrl_bias.results.directory import Directory
from jaxrl_bias.results.store import RESULTS

FOLDER = Path("results", "score")
_TIMES = "times.json"


@reproducible()
def score(
    *rules: Any,
    quick: bool = False,
    out: str | os.PathLike[str] | None = None,
    first_seed: int = 0,
    progress: Callable[[str, float], None] | None = None,
) -> ScoreSheet:
    """Tune these rules and every built-in one alike on the suite, and rank them on fresh seeds.

    A rule is a class, an object, a name such as "ebql" or "mine:Rule", or a dict of them by label.
    Runs are kept in `out`, by default results/score, so a further rule trains only itself.
    `progress` gets the rule in training and the share of all the experiments that is done.
    """
    budget, folder = QUICK if quick else WHOLE, Path(out or FOLDER).expanduser()
    require(
        isinstance(first_seed, int) and 0 <= first_seed <= MAX_SEED - budget.seeds,
        f"first_seed: expected a whole number from 0 to {MAX_SEED - budget.seeds:,}",
    )
    require(
        not (folder / RESULTS).exists(),
        f"{folder} holds an experiment's results; give another --out",
    )
    field = entrants(rules, budget, f"{first_seed}:{first_seed + budget.seeds}")
    for entrant in filter(lambda entrant: entrant.is_scored, field):
        for experiment in entrant.experiments.values():  # a mistake shows before any training
            with experiment.reading_code():
                expand(experiment)

    runs = folder / "runs" / f"v{VERSION}-{budget.name}-{first_seed}"
    jobs = [(entrant, *part) for entrant in field for part in entrant.experiments.items()]
    results: dict[str, list[Any]] = {entrant.label: [] for entrant in field}
    seconds = dict.fromkeys(results, 0.0)

    def announce(label: str, done: int, share: float) -> None:
        if progress:
            progress(label, (done + share) / len(jobs))

    with Directory(folder).locked():
        for number, (entrant, part, experiment) in enumerate(jobs):
            shown = functools.partial(announce, entrant.label, number)
            sweep, took = _timed_run(experiment, runs / entrant.folder / part, shown)
            results[entrant.label].append(tuned(sweep))
            seconds[entrant.label] += took
        found = standings(results, [entrant.label for entrant in field if entrant.is_scored])
        remarks = [remark for entrant in field for remark in entrant.remarks]
        sheet = ScoreSheet(**vars(found), budget=budget, seconds=seconds, remarks=remarks)
        sheet.write(folder)
    return sheet


def _timed_run(
    experiment: Experiment, folder: Path, announce: Callable[[float], None]
) -> tuple[xr.Dataset, float]:
    """The results, and the seconds that training them took, now or when they were stored."""
    calls: list[Progress] = []

    def follow(progress: Progress) -> None:
        calls.append(progress)
        announce(progress.done / progress.total)

    announce(0)
    dataset = api.run(experiment, out=folder, report=False, progress=follow)
    # Beside the results and not among them, since a rerun clears what it did not write itself.
    times, identity = Directory(folder / "time"), dataset.attrs["identity"]
    if calls:  # a resumed run has timed only a part of the work
        steps = dataset.sizes["config"] * dataset.sizes["seed"] * dataset.attrs["last_time"]
        times.write(
            {_TIMES: json.dumps({identity: calls[-1].seconds * steps / calls[-1].done}).encode()}
        )
    stored = json.loads((times.path / _TIMES).read_bytes()) if times.is_ours(_TIMES) else {}
    return dataset, stored.get(identity, math.nan)
