"""The commands and their arguments. Each imports what it needs, so that --help is instant."""

import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxrl_bias.cli import startup
from jaxrl_bias.core.errors import UserError, require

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
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace earlier results; neither reuse nor keep them.")
]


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
    distributed: Annotated[
        bool, Option("--distributed", help="Be one of several hosts that run this command.")
    ] = False,
) -> None:
    """Run an experiment. A rerun resumes, and computes only what is new."""
    startup.start_jax(distributed)
    from jaxrl_bias.engine import api

    chosen = api.prepare(experiment, *map(_value, (seeds, steps, episodes)), _changes(changes))
    folder = api.results_folder(chosen, out)
    from jaxrl_bias.cli.progress import showing_progress

    with showing_progress() as progress:
        dataset = api.run(chosen, out=folder, overwrite=overwrite, report=report, progress=progress)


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
    from jaxrl_bias.engine import api

    chosen = api.prepare(experiment, *map(_value, (seeds, steps, episodes)), _changes(changes))
    print(api.plan(chosen, trial=trial))


def main() -> None:
    startup.start_logging()
    try:
        app(prog_name="jaxrl-bias")
    except UserError as error:
        _fail(" ".join(str(error).split()), 2)
    except OSError as error:
        _fail(f"{error}. What was saved before is intact, and the same command goes on from it.", 1)


def _fail(message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _changes(assignments: list[str] | None) -> dict[str, Any]:
    changes = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        require(equals and key.strip(), f"--set takes KEY=VALUE, got {assignment!r}")
        changes[key.strip()] = _value(value)
    return changes


def _value(text: str | None) -> Any:
    """A TOML value, or else the text itself, so that names need no quotes."""
    if text is None:
        return None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
    return text if hasattr(value, "isoformat") else value  # the seeds 10:20 are not a time of day
