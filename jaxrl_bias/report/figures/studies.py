"""The figures of the estimator lab and the one-state task."""

from collections.abc import Iterator

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl_bias.analysis.intervals import medians
from jaxrl_bias.report.figures.curves import curve_panels
from jaxrl_bias.report.figures.panels import Panel, draw_rows
from jaxrl_bias.report.figures.selection import Selection, select
from jaxrl_bias.report.figures.sheet import (
    FULL_WIDTH,
    in_rows,
    set_ticks,
    set_words,
    sheet,
    starts_row,
)
from jaxrl_bias.report.figures.style import PALETTE, TRUTH, Look, ReportFigure, look
from jaxrl_bias.results.naming import metric_title

# The one-state task's metrics, and the size below which each one's axis is linear.
_LINEAR_BELOW = {"bias": 10.0, "variance": 0.01, "action_error": 0.01}
_MOST_TASKS = 6
_MEANS = "Means over trials, with 95% bands. Where rules coincide, the first hides the others."
_MEDIANS = "Medians over the seeds that did not diverge, with 95% intervals from 6 seeds up."


def study_figures(dataset: xr.Dataset) -> Iterator[ReportFigure]:
    """The figures of a study, from its stored results."""
    if dataset.attrs["kind"] == "estimators":
        yield from _sampling_and_noise(dataset)
        yield _mse_by_split(dataset)
        yield _best_split(dataset)
    else:
        yield from _one_state(dataset)


def _sampling_and_noise(dataset: xr.Dataset) -> Iterator[ReportFigure]:
    def panels(selection: Selection, metric: str) -> list[Panel]:
        ticks = {count: str(count) for count in dataset["variables"].values.tolist()}
        return [
            panel._replace(logarithmic=True, ticks=ticks)
            for (panel,) in curve_panels(dataset, metric, selection).values()
        ]

    for name, table, title, caption in (
        ("sampling", "gaussians", "Sampling error", "Every rule shares out equally many samples."),
        ("noise", "noise", "Approximation error alone", "Equal values with uniform errors."),
    ):
        selection = select(dataset, {"env": table})
        biases, mses = (in_rows(panels(selection, metric), 4) for metric in ("bias", "mse"))
        rows = [row for pair in zip(biases, mses, strict=True) for row in pair]
        if len(selection.panels) == 1:
            rows = [biases[0] + mses[0]]
        figure = draw_rows(rows, selection.note)
        for ax in figure.axes:  # rules often coincide exactly, and the baselines come first
            for rank, line in enumerate(ax.lines):
                line.set_zorder(3 - rank / len(ax.lines))
        yield ReportFigure(name, title, f"{caption} {_MEANS}", figure)


def _mse_by_split(dataset: xr.Dataset) -> ReportFigure:
    splits = dataset["split"].values
    samples = len(splits) + 1
    labels = [f"SNR {snr:g}" for snr in dataset["shown_snr"].values]
    styles = {label: look(i) for i, label in enumerate(labels)}
    figure, [[ax]] = sheet([1], styles | {"DE": TRUTH})
    mses = samples * dataset["split_mse"].values
    for label, mse in zip(labels, mses, strict=True):
        ax.plot(splits, mse, **styles[label]._asdict(), markevery=[int(mse.argmin())])
    ax.axvline(samples / 2, **TRUTH._asdict(), linewidth=0.8)
    ax.set_ylim(0, 2.5 * mses.min(1).max())  # the far larger ends would hide the minima
    set_words(ax, x=f"Samples that select, of {samples}", y="MSE, in units of σ²/N")
    caption = "W-DE on two Gaussians, exactly. SNR is their gap over σ/√N. A mark is the least MSE."
    return ReportFigure("mse_by_split", "MSE against the split", caption, figure)


def _best_split(dataset: xr.Dataset) -> ReportFigure:
    samples, best = dataset.sizes["split"] + 1, Look(PALETTE[1])
    figure, [[ax]] = sheet([1], {f"W-DE of {samples} samples": best, "DE": TRUTH})
    shares = dataset["best_split"].values / samples
    ax.plot(dataset["snr"].values, shares, **best._asdict(), drawstyle="steps-mid")
    ax.axhline(0.5, **TRUTH._asdict(), linewidth=0.8)
    ax.set(xscale="log", ylim=(0, None))
    ax.xaxis.set_major_formatter("{x:g}")
    set_words(ax, x="SNR", y="Best share that selects")
    caption = "Two Gaussians, exactly. EE with K members selects with a share of 1/K."
    return ReportFigure("best_split", "The best split against SNR", caption, figure)


def _one_state(dataset: xr.Dataset) -> Iterator[ReportFigure]:
    selection = select(dataset, most_panels=_MOST_TASKS)
    for number, (place, own) in enumerate(selection.panels.items(), 1):
        suffix, where = (f"_{number}", f": {place}") if len(selection.panels) > 1 else ("", "")
        configs = {label: config for label, (config, *_) in own.items()}
        caption = f"The acting values less the greedy policy's true Q, at the end. {_MEDIANS}"
        figure = _comparison(dataset, configs, selection)
        yield ReportFigure(f"comparison{suffix}", f"The rules compared{where}", caption, figure)
        figure = _course(dataset, configs, selection)
        yield ReportFigure(f"course{suffix}", f"Bias during training{where}", _MEDIANS, figure)


def _comparison(dataset: xr.Dataset, configs: dict[str, int], selection: Selection) -> Figure:
    """A row for each metric, and a column for each agent with its swept settings along it."""
    families = _families(dataset, configs)
    lengths = [len(families)] * len(_LINEAR_BELOW)
    figure, axes = sheet(lengths, {}, width=FULL_WIDTH, note=selection.note, share_y=True)
    for row, metric in zip(axes, _LINEAR_BELOW, strict=True):
        last = medians(dataset[metric].values[:, :, -1])
        _symmetric_log(row[0], metric)
        for ax, (agent, labels) in zip(row, families.items(), strict=True):
            value, low, high = last[:, [configs[label] for label in labels]]
            color = selection.looks[labels[len(labels) // 2]].color
            ax.vlines(range(len(labels)), low, high, color=color, linewidth=0.8)
            ax.plot(value, color=color, marker="o")
            ax.axhline(0, **TRUTH._asdict(), linewidth=0.8)
            setting, ticks = _setting_axis([label.removeprefix(agent).strip() for label in labels])
            set_ticks(ax.xaxis, dict(enumerate(ticks)))
            ax.set_xlim(-0.5, len(labels) - 0.5)
            set_words(ax, agent, setting, metric_title(metric) if starts_row(ax) else "")
    return figure


def _course(dataset: xr.Dataset, configs: dict[str, int], selection: Selection) -> Figure:
    families, steps = _families(dataset, configs), dataset["step"].values
    figure, [row] = sheet(
        [len(families)], selection.looks, width=FULL_WIDTH, note=selection.note, share_y=True
    )
    _symmetric_log(row[0], "bias")
    for ax, (agent, labels) in zip(row, families.items(), strict=True):
        for label in labels:
            own = selection.looks[label]
            value, low, high = medians(dataset["bias"].values[configs[label]].T)
            ax.fill_between(steps, low, high, color=own.color, alpha=0.1, linewidth=0)
            ax.plot(steps, value, **own._asdict(), markevery=max(len(steps) // 5, 1))
        ax.axhline(0, **TRUTH._asdict(), linewidth=0.8)
        set_words(ax, agent, "Step", "Bias" if starts_row(ax) else "")
    return figure


def _families(dataset: xr.Dataset, configs: dict[str, int]) -> dict[str, list[str]]:
    """The labels of each agent's configurations."""
    families: dict[str, list[str]] = {}
    for label, config in configs.items():
        families.setdefault(str(dataset["agent"].values[config]), []).append(label)
    return families


def _setting_axis(texts: list[str]) -> tuple[str, list[str]]:
    """From "drop=0", "drop=2", the axis's name and its ticks. Several settings stay spelt out."""
    names = {text.partition("=")[0] for text in texts}
    if len(names) > 1 or any(text.count("=") > 1 for text in texts):
        return "", texts
    return names.pop(), [text.partition("=")[2] for text in texts]


def _symmetric_log(ax: Axes, metric: str) -> None:
    ax.set_yscale("symlog", linthresh=_LINEAR_BELOW[metric], linscale=0.7)
    ax.locator_params("y", numticks=9)
    ax.minorticks_off()
