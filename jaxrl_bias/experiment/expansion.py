"""From an experiment to its checked configurations. Nothing later reads the file again."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from msgspec import Meta

from jaxrl_bias.agents import AGENTS, Agent
from jaxrl_bias.core.digests import array_digest
from jaxrl_bias.core.errors import located, match_name, require
from jaxrl_bias.core.settings import (
    NonNegative,
    Positive,
    Settings,
    field_hints,
    field_values,
)
from jaxrl_bias.core.validation import convert, convert_table, match_keys
from jaxrl_bias.envs import Environment, registry
from jaxrl_bias.experiment.arrays import LARGE
from jaxrl_bias.experiment.axes import (
    Entries,
    Section,
    count_points,
    entries_of,
    partition,
    points,
    require_section,
    require_size,
)
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.objects import (
    construct,
    is_code,
    read_class,
    read_code,
    read_settings,
    section_of,
    shown_name,
    storable,
    values_in,
)
from jaxrl_bias.experiment.precedence import DEFAULTS, UNITS, settled
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.rules import QL, RULES, Rule
from jaxrl_bias.rules.shapes import check_shapes
from jaxrl_bias.studies import lab, one_state
from jaxrl_bias.training.evaluation import Evaluation
from jaxrl_bias.training.runnable import Runnable
from jaxrl_bias.training.schedule import Schedule, make_schedule
from jaxrl_bias.training.task import make_task


class Options(Settings):
    """The top-level keys that say how to run, and do not change a curve."""

    curves_megabytes: NonNegative = 128.0  # the most that per-seed curves may take
    state_megabytes: NonNegative = 256.0  # the most that final states may take, for longer runs
    memory_gigabytes: Positive | None = None  # of each device; by default, most of what is free
    checkpoint_seconds: NonNegative | None = None  # by default, as often as costs 2% of the time
    keep_parameters: bool = False
    tuned: dict[str, list[str]] | None = None  # by agent: what `best` picked, for a table to show


class Kind(NamedTuple):
    keys: tuple[str, ...]  # at the top, beside those of every kind
    defaults: Section
    problems: dict[str, type[Settings]]  # a study's, by the name of their section


_COMMON_KEYS = ("kind", "name", "description", "code_folder", "seeds", "agents")
_PER_ENVIRONMENT = (*UNITS, "records", "evaluation", "env", "defaults", "agents")
_KINDS = {
    "agents": Kind((*_PER_ENVIRONMENT, "when", "metrics", "keep_parameters"), {"seeds": 5}, {}),
    "estimators": Kind(
        ("variables", "splits"),
        {"seeds": 10_000, "variables": [2, 4, 8, 16, 32], "splits": {}, "curves_megabytes": 34},
        {"gaussians": lab.Gaussians, "noise": lab.Noise},
    ),
    "one_state": Kind(
        ("steps", "records"), {"seeds": 20, "steps": 3_000}, {"task": one_state.OneState}
    ),
}
_Variables = Annotated[int, Meta(ge=1, le=2**27)]
_VariablesAxis = _Variables | Annotated[tuple[_Variables, ...], Meta(min_length=1, max_length=100)]


@dataclass(frozen=True, eq=False)
class Configuration:
    """One point of the grid, with every setting resolved."""

    label: str  # the agent's
    env_name: str
    swept: dict[str, Section]  # by owner: "env" or "agent"
    settings: Section  # all of them, defaults included, as they are stored
    has_users_code: bool
    env: Any  # as it was given; the runnable holds its prepared form
    runnable: Runnable
    schedule: Schedule

    @functools.cached_property
    def structure(self) -> Any:
        """Equal for configurations that can run under one vmap."""
        leaves, static = jax.tree.flatten(self.runnable)
        return static, tuple(map(np.shape, leaves)), self.schedule

    def __str__(self) -> str:
        return f"{self.label} on {self.env_name}"


class Grid(NamedTuple):
    experiment: Experiment
    configurations: list[Configuration]
    seeds: Seeds
    options: Options
    exact: lab.Splits | None  # exact curves to store beside the runs


def expand(experiment: Experiment) -> Grid:
    """Call it within `experiment.reading_code()`, and use the grid there."""
    hints = field_hints(Options)
    with located(experiment.location):
        with located("kind"):
            kind = _KINDS[match_name(experiment.kind, _KINDS, "kind")]
        keys = [*_COMMON_KEYS, *kind.keys, *kind.problems, *hints.keys() - {"keep_parameters"}]
        document = kind.defaults | match_keys(experiment.document, sorted(set(keys)))
        with located("seeds"):
            seeds = Seeds.parse(document["seeds"])
        options = Options(**convert_table({k: document[k] for k in hints if k in document}, hints))
        with located("agents"):
            labels = require_section(document.get("agents", {}))
        require(labels, "needs at least one [agents.<label>] table")
        if kind.problems:
            configurations = list(_study(document, kind))
        else:
            configurations = list(_Agents(document).configurations())
        units = {configuration.schedule.unit for configuration in configurations}
        require(len(units) == 1, "all environments must run by steps, or all by episodes")
        splits = document.get("splits")
        exact = None if splits is None else _fixed(lab.Splits, entries_of(splits, "splits"))
        return Grid(experiment, configurations, seeds, options, exact)


class _Builder(NamedTuple):
    """Makes agents of one type and rule, whose settings share a section."""

    agent: type[Agent]
    rule: type[Rule]
    has_own_rule: bool  # the agent's default one, as no section names another

    def hints(self) -> dict[str, Any]:
        of_agent, of_rule = field_hints(self.agent) | {"type": str}, field_hints(self.rule)
        shadowed = ", ".join(sorted(of_agent.keys() & of_rule.keys()))
        require(not shadowed, f"the rule's field {shadowed} shadows the agent's")
        return of_agent | {"rule": str} | of_rule

    def defining(self) -> set[str]:
        """The keys that [defaults] leave alone. SAC's own rule stays the minimum of two."""
        return {"type", "rule", *self.rule.defining, *["members"] * self.has_own_rule}

    def build(self, settings: Section) -> Agent:
        of_rule = {key: settings[key] for key in field_hints(self.rule) if key in settings}
        of_agent = {key: settings[key] for key in settings if key not in of_rule}
        given = field_values(self.agent.rule) if self.has_own_rule else {}
        return construct(self.agent, of_agent | {"rule": construct(self.rule, given | of_rule)})


class _Agents:
    """Expands an experiment of agents, and checks that each of its defaults is of some use."""

    def __init__(self, document: Section) -> None:
        self.document = document
        self.arrays: dict[str, Any] = {}  # the large ones of every MDP so far, by their content
        self.metrics = self._metrics()
        self.defaults: Entries = {}  # of every environment so far
        self.offered: dict[str, None] = {}  # every setting of every agent so far
        self.taken: set[str] = set()  # the defaults that some agent has used
        self.size = 0

    def configurations(self) -> Iterator[Configuration]:
        require("env" in self.document, "needs an [env] table with a name")
        naming, _ = partition(entries_of(self.document["env"], "env"), ["name"])
        require(naming, "env: needs a name")
        with located("env.name"):
            named = [point["name"] for point in points(naming)]
            found = [_environment(entry.values[0]) for entry in named]
        names = [shown_name(entry, cls) for entry, (cls, _) in zip(named, found, strict=True)]
        self.document["when"] = self._checked_cases(names)
        for name, (cls, given) in zip(names, found, strict=True):
            yield from self._in_environment(name, cls, given)
        for key, entry in self.defaults.items():
            with located(entry.section):
                match_name(entry.key, self.offered, "key")
                require(key in self.taken, f"{entry.key} applies to none of these agents")

    def _in_environment(
        self, name: str, named: type[Environment], given: Section
    ) -> Iterator[Configuration]:
        section = functools.partial(settled, self.document, env=name)
        evaluation = _fixed(Evaluation, section(("evaluation",)))
        top = {key: entry.values[0] for key, entry in section(()).items()}
        steps, episodes, records_at = map(top.get, (*UNITS, "records"))
        schedule = make_schedule(steps, episodes, records_at, evaluation.every)
        entries, defaults = section(("env",)), section(DEFAULTS)
        require(entries.pop("name").section == "env", f"when.{name}.env: cannot change the name")
        self.defaults |= defaults
        agents: dict[type[Agent], list[tuple[str, Section, Agent]]] = {}  # by the default type
        for point in points(entries):
            with located("env"):
                cls = named.for_settings(given | {e.key: e.values[0] for e in point.values()})
            settings, swept = read_settings(point, field_hints(cls))
            with located("env"):
                env = construct(cls, given | settings)
                prepared = jax.tree.map(self._deduplicated, env.prepare())
            shared, has_code = _described(env=env, evaluation=evaluation)
            shared |= {"implied": implied} if (implied := storable(env.implied())) else {}
            shared["metrics"], env = storable(self.metrics), env.replace()  # without its solution
            usual = _default_type(prepared)
            agents[usual] = agents.get(usual) or [
                (label, *agent)
                for label in self.document["agents"]
                for agent in self._agents(
                    label, defaults, section(("agents", label)), usual, count_points(entries)
                )
            ]
            for label, agent_swept, agent in agents[usual]:
                with located(f"agents.{label}"):
                    task = make_task(agent, prepared, schedule, evaluation, self.metrics)
                axes = {"env": swept, "agent": agent_swept}
                own, has_own_code = _described(agent=task.agent)
                is_users = has_code or has_own_code or env.has_users_code or bool(self.metrics)
                yield Configuration(label, name, axes, own | shared, is_users, env, task, schedule)

    def _deduplicated(self, leaf: Any) -> Any:
        """An equal array from an earlier task, as when only the discount is swept."""
        return self.arrays.setdefault(array_digest(leaf), leaf) if np.size(leaf) > LARGE else leaf

    def _agents(
        self, label: str, defaults: Entries, own: Entries, usual: type[Agent], copies: int
    ) -> Iterator[tuple[Section, Agent]]:
        """The swept values and the agent, for each point of one agent's section."""
        kinds, _ = partition(defaults | own, ["type", "rule"])
        _, own = partition(own, kinds)
        self.taken |= set(kinds)
        for kind in points(kinds):
            cls = read_class(kind.get("type"), AGENTS, Agent) or usual
            rule_class = read_class(kind.get("rule"), RULES, Rule)
            builder = _Builder(cls, rule_class or type(cls.rule), rule_class is None)
            with located(f"agents.{label}"):
                hints = builder.hints()
            inherited, _ = partition(defaults, hints.keys() - builder.defining())
            self.offered |= dict.fromkeys(hints)
            self.taken |= set(inherited)
            self.size += copies * count_points(inherited | own)
            require_size(self.size)
            named = {"type": cls, "rule": builder.rule}
            swept_kinds = {key: shown_name(e, named[key]) for key, e in kind.items() if e.swept}
            for point in points(inherited | own):
                settings, swept = read_settings(point, hints)
                with located(f"agents.{label}"):
                    yield swept_kinds | swept, builder.build(settings)

    def _checked_cases(self, names: list[str]) -> Section:
        """The [when] sections, with each environment, key and agent in its proper spelling."""
        with located("when"):
            cases = match_keys(require_section(self.document.get("when", {})), names, "environment")
        for name, case in cases.items():
            with located(f"when.{name}"):
                cases[name] = case = match_keys(require_section(case), _PER_ENVIRONMENT)
                agents = require_section(case.get("agents", {}))
                case["agents"] = match_keys(agents, self.document["agents"], "agent")
        return cases

    def _metrics(self) -> dict[str, Any]:
        metrics = {}
        with located("metrics"):
            for name, value in require_section(self.document.get("metrics", {})).items():
                with located(name):
                    require(name.isidentifier(), "a metric's name is letters, digits and _")
                    metrics[name] = convert(read_code(value), Callable[..., Any] | None)
        return metrics


def _study(document: Section, kind: Kind) -> Iterator[Configuration]:
    """Every rule on every point of each of a study's problems."""
    schedule = _study_schedule(document)
    agents = {label: entries_of(s, f"agents.{label}") for label, s in document["agents"].items()}
    problems = {name: entries_of(document.get(name, {}), name) for name in kind.problems}
    require_size(
        sum(map(count_points, agents.values())) * sum(map(count_points, problems.values()))
    )
    rules = [(label, *rule) for label in agents for rule in _rules(label, agents[label])]
    for name, cls in kind.problems.items():
        for point, (label, rule_swept, rule) in itertools.product(points(problems[name]), rules):
            settings, swept = read_settings(point, field_hints(cls))
            problem = construct(cls, settings)
            with located(f"agents.{label} on [{name}]"):
                runnable = problem.runnable(rule, schedule.length)
            axes = {"env": swept, "agent": rule_swept}
            described = _described(agent=rule, env=problem)
            yield Configuration(label, name, axes, *described, problem, runnable, schedule)


def _study_schedule(document: Section) -> Schedule:
    if "steps" in document:
        return make_schedule(document["steps"], None, document.get("records"))
    with located("variables"):
        counts = np.unique(convert(document["variables"], _VariablesAxis)).tolist()
    return make_schedule(counts[-1], None, counts)._replace(unit="variables")


def _rules(label: str, entries: Entries) -> Iterator[tuple[Section, Rule]]:
    """The swept values and the rule, for each point of one section of a study."""
    for point in points(entries):
        naming, fields = partition(point, ["rule"])
        cls = read_class(naming.get("rule"), RULES, Rule) or QL
        settings, swept = read_settings(fields, {"rule": str} | field_hints(cls))
        with located(f"agents.{label}"):
            rule = construct(cls, settings)
            check_shapes(rule)
            rule.require_one_set("a study")
        yield {key: shown_name(e, cls) for key, e in naming.items() if e.swept} | swept, rule


def _described(**parts: Settings) -> tuple[Section, bool]:
    """The settings of these objects as they are stored, and whether any is the user's code."""
    sections = {name: section_of(part) for name, part in parts.items()}
    return storable(sections), any(map(is_code, values_in(sections)))


def _fixed(cls: type[Settings], entries: Entries) -> Any:
    for entry in entries.values():
        require(not entry.swept, f"{entry.section}: {entry.key} cannot be swept")
    return cls(**read_settings(entries, field_hints(cls))[0])


def _environment(name: Any) -> tuple[type[Environment], Section]:
    """The class that a file names; or that of an object that it names, with the object's fields."""
    code = read_code(name)
    if isinstance(code, Environment):
        return type(code), field_values(code)
    return registry.lookup(code), {}


def _default_type(env: Environment) -> type[Agent]:
    if env.spaces.observations == "index":
        return AGENTS["tabular"]
    return AGENTS["sac" if env.spaces.continuous else "dqn"]
