"""The commands and their arguments. Each imports what it needs, so that --help is instant."""

import os
import shutil
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxrl_bias.cli import startup
from jaxrl_bias.core.errors import TaskError, UserError, match_name, require

app = typer.Typer(
    help="Experiments on estimation bias in reinforcement learning, scored against the truth.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[str, Argument(help="A TOML file, or the name of a bundled experiment.")]
SeedsOption = Annotated[str | None, Option(metavar="N|A:B", help="Seeds 0..N-1, or A..B-1.")]
Length = Annotated[str | None, Option(metavar="N", help="The length of each run.")]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in agents.EBQL.members=5."),
]
Folder = Annotated[Path, Argument(metavar="DIR", help="A results folder.")]
Folders = Annotated[list[Path], Argument(metavar="DIR...", help="Results folders.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace earlier results; neither reuse nor keep them.")
]

Metric = Annotated[str | None, Option(help="By default, regret or eval_return.")]
Window = Annotated[str, Option(metavar="end|last_tenth|all")]
OutsideOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Scores from elsewhere: a CSV of agent, task and score."),
]
WidthOption = Annotated[
    str | None, Option(metavar="column|page|INCHES", help="The printed width of a figure.")
]
LabelsOption = Annotated[
    list[str] | None,
    Option(
        "--label", metavar="NAME=YOURS", help="Rename an agent, task, setting, metric or state."
    ),
]
Where = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="The value of a swept setting.")
]

_WRITERS: dict[str, Callable[[Any], str]] = {
    "table": str,
    "markdown": methodcaller("to_markdown"),
    "latex": methodcaller("to_latex"),
}


@app.command()
def run(
    experiment: Source,
    seeds: SeedsOption = None,
    steps: Length = None,
    episodes: Length = None,
    changes: Changes = None,
    out: Annotated[
        Path | None, Option(help="The results folder; results/<name> by default.")
    ] = None,
    overwrite: Overwrite = False,
    report: Annotated[bool, Option(help="Draw the figures and the page.")] = True,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write live curves into the folder's tensorboard/.")
    ] = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Be one of several hosts that run this command.")
    ] = False,
) -> None:
    """Run an experiment. A rerun resumes, and computes only what is new."""
    startup.start_jax(distributed)
    from jaxrl_bias import api
    from jaxrl_bias.cli.progress import showing_progress
    from jaxrl_bias.engine import devices

    chosen = api.prepare(
        experiment, _value(seeds), _value(steps), _value(episodes), _changes(changes)
    )
    folder = api.results_folder(chosen, out)
    with _stoppable(folder), showing_progress() as progress:
        dataset = api.run(
            chosen,
            out=folder,
            overwrite=overwrite,
            report=report,
            tensorboard=tensorboard,
            progress=progress,
        )
    if devices.is_leader():
        _show(dataset, folder, report)


@app.command()
def score(
    rules: Annotated[
        list[str] | None,
        Argument(metavar="[RULE]...", help="As mine:Rule, ebql, or LABEL=mine:Rule."),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Fewer settings and seeds, and no Q-network.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="By default results/score. Built-in rules' runs are reused there.")
    ] = None,
    first_seed: Annotated[int, Option(min=0, help="To repeat the sheet on other seeds.")] = 0,
    width: WidthOption = None,
) -> None:
    """Tune your rules and the built-in ones alike on the suite, and rank them all."""
    startup.start_jax()
    from jaxrl_bias.cli.progress import showing_rules
    from jaxrl_bias.report.figures.paper import on_paper
    from jaxrl_bias.results.directory import REPORT
    from jaxrl_bias.scoring import FOLDER, score

    out = out or FOLDER
    parts = (rule.rpartition("=") for rule in rules or [])
    given = [{label: rule} if label else rule for label, _, rule in parts]
    with on_paper(_value(width), None), _stoppable(out), showing_rules() as progress:
        sheet = score(*given, quick=quick, out=out, first_seed=first_seed, progress=progress)
    print(f"{sheet.to_text(_terminal_width())}\n\nReport: {out / REPORT}")


@app.command()
def plan(
    experiment: Source,
    seeds: SeedsOption = None,
    steps: Length = None,
    episodes: Length = None,
    changes: Changes = None,
    trial: Annotated[bool, Option("--trial", help="Train for a moment to judge the time.")] = False,
) -> None:
    """Show the configurations, groups, memory and waves of an experiment."""
    startup.start_jax()
    from jaxrl_bias import api

    chosen = api.prepare(
        experiment, _value(seeds), _value(steps), _value(episodes), _changes(changes)
    )
    print(api.plan(chosen, trial=trial))


@app.command()
def report(folder: Folder, width: WidthOption = None, labels: LabelsOption = None) -> None:
    """Draw the figures and the page again from stored results, finished or not."""
    from jaxrl_bias.report.figures.paper import on_paper
    from jaxrl_bias.report.page import write_report
    from jaxrl_bias.results import store

    dataset, folder = store.load(folder), store.results_file(folder).parent
    with on_paper(_value(width), _labels(labels), dataset["agent"].values.tolist()):
        write_report(dataset, folder)
    _show(dataset, folder, True)


@app.command()
def compare(
    folders: Folders,
    metric: Metric = None,
    baseline: Annotated[str | None, Option(help="An agent's label; by default the first.")] = None,
    window: Window = "last_tenth",
    reference: Annotated[
        Path | None, Option(help="A TOML file of each task's [low, high] score.")
    ] = None,
    outside: OutsideOption = None,
    form: Annotated[str, Option("--format", metavar="table|markdown|latex")] = "table",
) -> None:
    """Say which differences between agents are real."""
    writer = _WRITERS[match_name(form, _WRITERS, "format")]
    from jaxrl_bias.report.comparison import compare

    found = compare(
        *folders,
        metric=metric,
        baseline=baseline,
        window=window,
        reference=reference,
        outside=outside,
    )
    print(writer(found))


@app.command()
def table(
    folders: Folders,
    metric: Metric = None,
    window: Window = "last_tenth",
    each_setting: Annotated[
        bool, Option("--each-setting", help="A row for each swept setting, and not only the best.")
    ] = False,
    outside: OutsideOption = None,
    labels: LabelsOption = None,
    form: Annotated[str, Option("--format", metavar="table|markdown|latex|csv")] = "table",
) -> None:
    """Agents by tasks, with intervals and winning settings. As CSV, each run's score."""
    writers = _WRITERS | {
        "table": methodcaller("to_text", _terminal_width()),
        "csv": methodcaller("to_csv"),
    }
    writer = writers[match_name(form, writers, "format")]
    from jaxrl_bias.report.means import table

    found = table(
        *folders,
        metric=metric,
        window=window,
        each_setting=each_setting,
        outside=outside,
        labels=_labels(labels),
    )
    print(writer(found).rstrip())


@app.command()
def plot(
    folder: Folder,
    metric: str,
    out: Annotated[Path, Option(help="The file: .pdf, .svg or .png.")],
    against: Annotated[
        str | None, Option(help="Another metric or a swept setting, in the place of time.")
    ] = None,
    where: Where = None,
    width: WidthOption = None,
    labels: LabelsOption = None,
) -> None:
    """Draw one figure, for a paper."""
    match_name(out.suffix, (".pdf", ".svg", ".png"), "kind of file")
    os.environ.setdefault("MPLBACKEND", "agg")
    from jaxrl_bias.report.figures.plots import plot_any

    options = {"width": _value(width), "labels": _labels(labels)} | _changes(where, "--where")
    plot_any(folder, metric, against, **options).savefig(out)


@app.command()
def merge(
    folders: Folders,
    out: Annotated[Path, Option(help="The folder for the merged results.")],
    overwrite: Overwrite = False,
) -> None:
    """Join jobs that ran one experiment on different seeds."""
    from jaxrl_bias.api import merge

    _show(merge(*folders, out=out, overwrite=overwrite), out, True)


@app.command()
def play(
    folder: Folder,
    seed: Annotated[int | None, Option(help="Of the run; by default the first.")] = None,
    agent: Annotated[str | None, Option(help="Its label, if there are several.")] = None,
    env: Annotated[str | None, Option(help="Its name, if there are several.")] = None,
    where: Where = None,
    on: Annotated[str | None, Option(help="Play on this task, which has the same spaces.")] = None,
    steps: Annotated[int, Option(min=1, max=10_000, help="The most that are shown.")] = 1_000,
    out: Annotated[Path | None, Option(help="The file; DIR/play.gif by default.")] = None,
) -> None:
    """Write a GIF of one greedy episode. The run needs keep_parameters = true."""
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame would look for a screen
        os.environ.setdefault(driver, "dummy")
    from jaxrl_bias.report.film import write_film

    chosen = {"agent": agent, "env": env}
    which = {name: x for name, x in chosen.items() if x is not None} | _changes(where, "--where")
    print(write_film(folder, seed, which, on, steps, out))


@app.command("list")
def list_(environment: Annotated[str | None, Argument(help="Show only this one.")] = None) -> None:
    """List the experiments, rules, agents and environments, with their settings."""
    from jaxrl_bias.cli import catalogue

    print(catalogue.environment(environment) if environment else "\n".join(catalogue.catalogue()))


def main() -> None:
    startup.start_process()
    try:
        app(prog_name="jaxrl-bias")
    except TaskError as error:
        _fail(f"{error}\nFinished runs are stored in the results folder.", 1)
    except UserError as error:
        _fail(" ".join(str(error).split()), 2)
    except OSError as error:
        _fail(f"{error}. What was saved before is intact, and the same command goes on from it.", 1)


def _show(dataset: Any, folder: Path, has_report: bool) -> None:
    from jaxrl_bias.report.cautions import banners
    from jaxrl_bias.report.final import final_table
    from jaxrl_bias.report.tables import plain_table
    from jaxrl_bias.results.directory import CHECKPOINT, REPORT
    from jaxrl_bias.results.store import RESULTS

    unfinished = "" if dataset.attrs["complete"] else " (unfinished)"
    title = f"{dataset.attrs['name']}{unfinished}: last record, with 95% intervals"
    print(plain_table(title, final_table(dataset), _terminal_width()))
    for heading, detail in banners(dataset):
        print(f"\n{heading} {detail}")
    if (folder / CHECKPOINT / RESULTS).exists():
        print(
            f"\nA later sweep here is unfinished. Its results so far are in {folder / CHECKPOINT}"
        )
    print(f"\nReport: {folder / REPORT}" if has_report else f"\nResults: {folder}")


@contextmanager
def _stoppable(folder: Path) -> Iterator[None]:
    """Training that a signal stops has saved its work, and says so."""
    from jaxrl_bias.engine.pacing import Interrupted

    try:
        yield
    except Interrupted as stop:
        print(f"{folder}: {stop}", file=sys.stderr)
        sys.exit(128 + stop.signal)


def _terminal_width() -> int:
    return shutil.get_terminal_size().columns


def _fail(message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _changes(assignments: list[str] | None, option: str = "--set") -> dict[str, Any]:
    changes = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        require(equals and key.strip(), f"{option} takes KEY=VALUE, got {assignment!r}")
        changes[key.strip()] = _value(value)
    return changes


def _labels(assignments: list[str] | None) -> dict[str, str]:
    labels = {}
    for assignment in assignments or []:
        name, _, label = assignment.rpartition("=")  # a name may be "EBQL members=10"
        require(name.strip() and label, f"--label takes NAME=YOURS, got {assignment!r}")
        labels[name.strip()] = label.strip()
    return labels


def _value(text: str | None) -> Any:
    """A TOML value, or else the text itself, so that names need no quotes."""
    if text is None:
        return None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
    return text if hasattr(value, "isoformat") else value  # the seeds 10:20 are not a time of day
