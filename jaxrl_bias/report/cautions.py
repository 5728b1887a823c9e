"""What a reader must be told before trusting a figure."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.final import ending, final_estimate, final_records, runs_begun
from jaxrl_bias.analysis.sizes import SIGNED, cancels, size_name
from jaxrl_bias.core.text import listing
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.dataset import has_values, infinite_runs, metric_names, time_axis
from jaxrl_bias.results.migration import legacy_note
from jaxrl_bias.results.naming import full_labels, metric_title
from jaxrl_bias.results.subsets import selection_note
from jaxrl_bias.training.regret import MOST_DENSE_STATES, MOST_SWEEPS
from jaxrl_bias.training.rollouts import MAX_TAIL

_MUCH_CLIPPED = 0.01  # of C51's target mass
_UNMEASURABLE = {
    "bias": f"A return was still not whole after {MAX_TAIL:,} steps, or the task could not be "
    "played on past a truncation. Lower the discount, or set finite_horizon if that is its end.",
    "regret": f"Above {MOST_DENSE_STATES:,} states it is limited to {MOST_SWEEPS:,} steps ahead. "
    "Lower the discount.",
}


def banners(dataset: xr.Dataset) -> Iterator[tuple[str, str]]:
    """A heading and its detail, for each thing that bears on the results as a whole."""
    if dataset.attrs["kind"] != "agents":
        return
    end = ending(dataset)
    if not dataset.attrs["complete"]:
        runs = len(Seeds.parse(dataset.attrs["seeds"])) * dataset.sizes["config"]
        finished = sum(len(Seeds.stored(text)) for text in dataset["finished_seeds"].values)
        unit = time_axis(dataset)
        furthest = dataset[unit].values[end.record[end.seeds > 0]].max(initial=0)
        yield (
            "This sweep is unfinished.",
            f"{finished:,} of {runs:,} runs are done, and the furthest has reached {unit} "
            f"{furthest:,}. The command that began it will finish it.",
        )
    if note := legacy_note(dataset):
        yield "Some metrics are out of date.", note
    if diverged := end.diverged.sum():
        yield (
            f"{diverged:,} of {end.seeds.sum():,} runs diverged.",
            "Each is left out of the means from then on, which flatters its agent. "
            "The table counts them.",
        )
    for metric in metric_names(dataset):
        if (infinite := infinite_runs(dataset, metric)).any():
            yield (
                f"{metric} is infinite in up to {infinite.sum(0).max():,} of "
                f"{runs_begun(dataset).sum():,} runs.",
                "They count in its mean, which is then not finite either.",
            )
    for metric, cause in _UNMEASURABLE.items():
        if dataset.attrs["complete"] and metric in dataset:
            is_due = dataset[f"{metric}_squares"].notnull().values.any(1) & (
                end.diverged < end.seeds
            )
            if lacking := _names(dataset, is_due & ~has_values(dataset, metric)):
                yield f"There is no {metric} for {lacking}.", cause
    if "clipped_share_mean" in dataset:
        is_clipped = final_estimate(dataset, "clipped_share").value > _MUCH_CLIPPED
        if clipped := _names(dataset, is_clipped):
            yield (
                f"C51 clips more than {_MUCH_CLIPPED:.0%} of its targets in {clipped}.",
                "Its values cannot leave its support, which is a bias of its own. Widen `support`.",
            )
    if restarts := int(dataset["restarts"].sum()):
        yield (
            f"Episodes cut short by a restart: {restarts:,}.",
            "Their simulators could not be saved, so those runs resumed on a fresh episode.",
        )


def figure_cautions(
    dataset: xr.Dataset, metric: str, configs: Sequence[int], final: bool = False
) -> tuple[str, ...]:
    """For a figure of these configurations' means: at every record, or only the `final` ones."""
    counts, infinite = dataset[f"{metric}_count"].values, infinite_runs(dataset, metric)
    runs = runs_begun(dataset)[configs]
    if final:
        counts, infinite = (x[final_records(dataset, metric)] for x in (counts, infinite))
    counts = counts[configs].reshape(len(configs), -1)
    fewest = np.where(counts > 0, counts, runs[:, None]).min(1)
    title, cautions = metric_title(metric), []
    if (fewest < runs).any():
        worst = (fewest / np.maximum(runs, 1) + (runs == 0)).argmin()
        cautions.append(
            f"{title}: some means cover as few as {fewest[worst]:,} of {runs[worst]:,} runs."
        )
    if most := infinite[configs].max():
        cautions.append(f"{title}: not drawn where it is infinite, as in up to {most:,} runs.")
    if metric in SIGNED and (cancels(dataset)[configs] & counts.any(1)).any():
        cautions.append(f"{title}: start states cancel in it, but not in {size_name(metric)}.")
    return (*cautions, *filter(None, [selection_note(dataset)]))


def _names(dataset: xr.Dataset, chosen: np.ndarray) -> str:
    return listing(np.array(full_labels(dataset), object)[chosen])
