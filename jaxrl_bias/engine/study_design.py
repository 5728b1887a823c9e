"""From a study's experiment to its checked cases. Every mistake in such a file is found here."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.settings import Count, Settings, field_hints
from jaxrl_bias.core.validation import convert, convert_table, match_keys
from jaxrl_bias.engine.plan import MAX_RUNS, size_text
from jaxrl_bias.experiment import user_code
from jaxrl_bias.experiment.axes import Entries, entries_of, partition, points, require_table
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.objects import Table
from jaxrl_bias.experiment.reader import Reader, construct, spelt
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.rules import QL, RULES, Rule
from jaxrl_bias.rules.shapes import check_shapes
from jaxrl_bias.studies import lab, one_state
from jaxrl_bias.training.schedule import make_schedule
from jaxrl_bias.training.task import Evaluation

MAX_CASES = 1_000
MAX_FOOTPRINT = 2**27  # numbers held by one run
MAX_KEPT = 2**22  # per-seed values of one metric

_Variables = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=100)]
_COMMON_KEYS = ("kind", "name", "description", "code_folder", "seeds", "agents")


class Kind(NamedTuple):
    problems: dict[str, type[Settings]]  # by the name of their table
    defaults: Table  # of the other top-level keys
    unit: str  # of the results' last axis


KINDS = {
    "estimators": Kind(
        {"gaussians": lab.Gaussians, "noise": lab.Noise},
        {"seeds": 10_000, "variables": [2, 4, 8, 16, 32], "splits": {}},
        "variables",
    ),
    "one_state": Kind(
        {"task": one_state.OneState}, {"seeds": 20, "steps": 3_000, "records": None}, "step"
    ),
}


class Case(NamedTuple):
    """One rule on one problem."""

    label: str  # the rule's
    table: str  # the problem's
    swept: dict[tuple[str, str], Any]  # by owner ("env" or "agent") and setting
    problem: Any
    rule: Rule
    footprint: int


class Design(NamedTuple):
    cases: list[Case]
    seeds: Seeds
    kept: Seeds  # the seeds whose own values are kept
    unit: str
    times: tuple[int, ...]  # the steps of the records, or the numbers of variables
    splits: lab.Splits | None


def read_design(experiment: Experiment) -> Design:
    user_code.forget_modules()
    with located(experiment.origin):
        with located("kind"):
            kind = KINDS.get(match_name(experiment.kind, ["agents", *KINDS], "kind"))
            if kind is None:
                raise UserError(f"a study is one of {', '.join(KINDS)}")
        keys = dict.fromkeys([*_COMMON_KEYS, *kind.defaults, *kind.problems])
        document = kind.defaults | match_keys(experiment.document, keys)
        with located("seeds"):
            seeds = Seeds.parse(document["seeds"])
        times = _times(document)
        cases = list(_cases(kind, document, times, Reader(experiment.code_folder)))
        kept = seeds.first(MAX_KEPT // (len(cases) * len(times)))
        require(
            len(cases) * len(seeds) <= MAX_RUNS,
            f"{len(cases):,} configurations x {len(seeds):,} seeds is over the limit of "
            f"{MAX_RUNS:,} runs; lower seeds",
        )
        require(
            kind.unit != "step" or kept == seeds,
            f"medians need every seed's curves, and there is room for {len(kept):,}; "
            "lower seeds or records",
        )
        return Design(cases, seeds, kept, kind.unit, times, _splits(document))


def _times(document: Table) -> tuple[int, ...]:
    if "steps" in document:
        return make_schedule(document["steps"], None, document["records"], Evaluation()).times
    with located("variables"):
        given = convert(document["variables"], Count | _Variables)
        return (given,) if isinstance(given, int) else tuple(sorted(set(given)))


def _splits(document: Table) -> lab.Splits | None:
    if "splits" not in document:
        return None
    with located("splits"):
        table = require_table(document["splits"])
        return lab.Splits(**convert_table(table, field_hints(lab.Splits)))


def _cases(kind: Kind, document: Table, times: tuple[int, ...], reader: Reader) -> Iterator[Case]:
    require(document.get("agents"), "needs at least one [agents.<label>] table")
    with located("agents"):
        agents = require_table(document["agents"])
    tables = {label: entries_of(table, f"agents.{label}") for label, table in agents.items()}
    problems = {name: entries_of(document.get(name, {}), name) for name in kind.problems}
    count = sum(map(_size, tables.values())) * sum(map(_size, problems.values()))
    require(
        count <= MAX_CASES,
        f"the sweeps make {count:,} configurations, and a study's limit is {MAX_CASES:,}; "
        "sweep fewer values",
    )
    rules = [(label, *rule) for label in tables for rule in _rules(label, tables[label], reader)]
    for name, cls in kind.problems.items():
        for point, (label, rule_swept, rule) in itertools.product(points(problems[name]), rules):
            settings, swept = reader.settings(point, field_hints(cls))
            problem = construct(cls, settings)
            with located(f"agents.{label} on [{name}]"):
                footprint = _checked_footprint(problem, rule, times)
            with located(f"agents.{label}"):
                check_shapes(rule)
            axes = {("env", key): value for key, value in swept.items()}
            axes |= {("agent", key): value for key, value in rule_swept.items()}
            yield Case(label, name, axes, problem, rule, footprint)


def _rules(label: str, table: Entries, reader: Reader) -> Iterator[tuple[Table, Rule]]:
    """The swept values and the rule, for each point of one table."""
    for point in points(table):
        naming, fields = partition(point, ["rule"])
        cls = reader.subclass(naming.get("rule"), RULES, Rule) or QL
        settings, swept = reader.settings(fields, {"rule": str} | field_hints(cls))
        with located(f"agents.{label}"):
            rule = construct(cls, settings)
        yield {key: spelt(entry, cls) for key, entry in naming.items() if entry.swept} | swept, rule


def _checked_footprint(problem: Any, rule: Rule, times: tuple[int, ...]) -> int:
    if isinstance(problem, lab.Values):
        problem.check_rule(rule)
        footprint, sizes = lab.footprint(rule, times), "variables"
    else:
        footprint, sizes = one_state.footprint(problem, rule), "widths, samples, grid"
    require(
        footprint <= MAX_FOOTPRINT,
        f"one run needs {size_text(4 * footprint)}, and the limit is "
        f"{size_text(4 * MAX_FOOTPRINT)}; lower one of {sizes}, members, atoms",
    )
    return footprint


def _size(entries: Entries) -> int:
    return math.prod(len(entry.values) for entry in entries.values())
