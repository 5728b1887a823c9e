"""From an experiment to its checked configurations. Every mistake in a file is found here."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_bias.agents import AGENTS, Agent
from jaxrl_bias.core.errors import located, match_name, require
from jaxrl_bias.core.settings import NonNegative, Positive, Settings, field_hints, field_values
from jaxrl_bias.core.validation import convert, convert_table, match_keys
from jaxrl_bias.envs import Environment, finite, registry
from jaxrl_bias.experiment import user_code
from jaxrl_bias.experiment.axes import (
    Entries,
    Entry,
    entries_of,
    partition,
    points,
    require_size,
    require_table,
)
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.objects import UNITS, Table, is_ours
from jaxrl_bias.experiment.reader import Reader, construct, spelt
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.rules import RULES, Rule
from jaxrl_bias.training import records
from jaxrl_bias.training.schedule import Schedule, make_schedule
from jaxrl_bias.training.task import Evaluation, Task, make_task


class Options(Settings):
    """The top-level keys that say how to run, and do not change a curve."""

    curves_megabytes: NonNegative = 128.0  # the most that per-seed curves may take
    memory_gigabytes: Positive | None = None  # of each device; by default, most of what is free
    checkpoint_seconds: NonNegative | None = None  # by default, as often as costs 2% of the time
    keep_parameters: bool = False


_PER_ENVIRONMENT = (*UNITS, "records", "evaluation", "env", "defaults", "agents")
_TOP_LEVEL = (
    *_PER_ENVIRONMENT,
    *("seeds", "when", "metrics", "name", "description", "kind", "code_folder"),
    *field_hints(Options),
)
DEFAULT_SEEDS = 5


@dataclass(frozen=True, eq=False)
class Configuration:
    label: str  # the agent's
    env_name: str
    swept: dict[tuple[str, str], Any]  # by owner ("env" or "agent") and setting
    env: Environment  # as it was given; the task holds its prepared form
    task: Task
    schedule: Schedule


class Grid(NamedTuple):
    configurations: list[Configuration]
    seeds: Seeds
    options: Options


def expand(experiment: Experiment) -> Grid:
    # A user's code may have changed since it was last read or traced, in a file or a notebook.
    user_code.forget_modules()
    records.record.clear_cache()  # type: ignore[attr-defined]
    with located(experiment.origin):
        document = match_keys(experiment.document, _TOP_LEVEL)
        with located("seeds"):
            seeds = Seeds.parse(document.get("seeds", DEFAULT_SEEDS))
        hints = field_hints(Options)
        options = Options(**convert_table({k: document[k] for k in hints if k in document}, hints))
        configurations = list(_Expansion(document, experiment.code_folder).configurations())
        units = {configuration.schedule.unit for configuration in configurations}
        require(len(units) == 1, "all environments must run by steps, or all by episodes")
    return Grid(configurations, seeds, options)


class _Expansion:
    def __init__(self, document: Table, folder: Path) -> None:
        self.document, self.reader = document, Reader(folder)
        self.metrics = self._metrics()
        self.defaults: Entries = {}  # of every environment so far
        self.offered: dict[str, None] = {}  # every setting of every agent so far
        self.taken: set[str] = set()  # the defaults that some agent has used
        self.size = 0

    def configurations(self) -> Iterator[Configuration]:
        require("env" in self.document, "needs an [env] table with a name")
        require(self.document.get("agents"), "needs at least one [agents.<label>] table")
        env = self.document["env"]
        entries = entries_of(env if isinstance(env, dict) else {"name": env}, "env")
        naming, entries = partition(entries, ["name"])
        require(naming, "env: needs a name")
        classes = [(point["name"], self._env_class(point["name"])) for point in points(naming)]
        special = self._special_cases([spelt(entry, cls) for entry, (cls, _) in classes])

        for entry, (cls, given) in classes:
            name = spelt(entry, cls)
            layers = [("", self.document), *([special[name]] if name in special else [])]
            own = entries | _layered(layers[1:], "env")
            yield from self._in_environment(name, cls, given, own, layers)
        for key, entry in self.defaults.items():
            with located(entry.table):
                match_name(entry.key, self.offered, "key")
                require(key in self.taken, f"{entry.key} applies to none of these agents")

    def _in_environment(
        self, name: str, cls: type[Environment], given: Table, entries: Entries, layers: list[Any]
    ) -> Iterator[Configuration]:
        schedule, evaluation = _timing(layers)
        defaults = _layered(layers, "defaults")
        self.defaults |= defaults
        tables = self._agent_tables(layers)
        envs = math.prod(len(entry.values) for entry in entries.values())
        agents: list[tuple[str, Table, Agent]] = []
        for point in points(entries):
            settings, swept = self.reader.settings(point, field_hints(cls))
            with located("env"):
                env = construct(cls, given | settings)
                prepared = env.prepare()
            agents = agents or [
                (label, *agent)
                for label, table in tables.items()
                for agent in self._agents(label, defaults, table, _default_type(prepared), envs)
            ]
            for label, agent_swept, agent in agents:
                with located(f"agents.{label}"):
                    task = make_task(
                        agent, prepared, schedule.unit, schedule.length, evaluation, self.metrics
                    )
                axes = {("env", key): value for key, value in swept.items()}
                axes |= {("agent", key): value for key, value in agent_swept.items()}
                yield Configuration(label, name, axes, env, task, schedule)

    def _agents(
        self, label: str, defaults: Entries, table: Entries, default_type: str, envs: int
    ) -> Iterator[tuple[Table, Agent]]:
        """The swept values and the agent, for each point of one agent's table."""
        kinds, _ = partition(defaults | table, ["type", "rule"])
        _, table = partition(table, kinds)
        self.taken |= set(kinds)
        for kind in points(kinds):
            cls = self.reader.subclass(kind.get("type"), AGENTS, Agent) or AGENTS[default_type]
            rule_class = self.reader.subclass(kind.get("rule"), RULES, Rule)
            rule_given = {} if rule_class else field_values(cls.rule)
            rule_class = rule_class or type(cls.rule)
            agent_hints = {k: hint for k, hint in field_hints(cls).items() if k != "rule"}
            rule_hints = field_hints(rule_class)
            shadowed = ", ".join(sorted(agent_hints.keys() & rule_hints.keys()))
            require(
                not shadowed, f"agents.{label}: the rule's field {shadowed} shadows the agent's"
            )
            hints = {"type": str, "rule": str} | agent_hints | rule_hints
            self.offered |= dict.fromkeys(hints)
            # SAC's and TD3's own rule is the minimum of two, whatever size other ensembles have.
            defining = {"type", "rule", *rule_class.defining, *({"members"} & rule_given.keys())}
            inherited, _ = partition(defaults, hints.keys() - defining)
            self.taken |= set(inherited)
            entries = inherited | table
            self.size += envs * math.prod(len(entry.values) for entry in entries.values())
            require_size(self.size)
            named = {"type": cls, "rule": rule_class}
            swept_kinds = {key: spelt(e, named[key]) for key, e in kind.items() if e.swept}
            for point in points(entries):
                settings, swept = self.reader.settings(point, hints)
                of_rule = {key: settings.pop(key) for key in rule_hints if key in settings}
                with located(f"agents.{label}"):
                    rule = construct(rule_class, rule_given | of_rule)
                    yield swept_kinds | swept, construct(cls, settings | {"rule": rule})

    def _agent_tables(self, layers: list[Any]) -> dict[str, Entries]:
        tables: dict[str, Entries] = {}
        for prefix, layer in layers:
            with located(f"{prefix}agents"):
                agents = require_table(layer.get("agents", {}))
                labels = [
                    match_name(label, tables, "agent") if prefix else label for label in agents
                ]
            later = entries_of(layer.get("defaults", {}), f"{prefix}defaults")
            for earlier in tables.values():  # a [when] table's defaults win over these
                earlier |= partition(later, earlier)[0]
            for label, table in zip(labels, agents.values(), strict=True):
                tables[label] = tables.get(label, {}) | entries_of(table, f"{prefix}agents.{label}")
        return tables

    def _special_cases(self, names: list[str]) -> dict[str, tuple[str, Table]]:
        """Each [when] table and its prefix in messages, by its environment's name."""
        with located("when"):
            cases = require_table(self.document.get("when", {}))
            cases = {match_name(name, names, "environment"): case for name, case in cases.items()}
        special = {}
        for name, case in cases.items():
            with located(f'when."{name}"'):
                special[name] = f'when."{name}".', match_keys(require_table(case), _PER_ENVIRONMENT)
        return special

    def _env_class(self, entry: Entry) -> tuple[type[Environment], Table]:
        with located("env.name"):
            cls, given = registry.lookup(self.reader.code(entry.values[0]))
        if not is_ours(cls):
            finite.forget_traces()
        return cls, given

    def _metrics(self) -> dict[str, Any]:
        metrics = {}
        with located("metrics"):
            for name, value in require_table(self.document.get("metrics", {})).items():
                with located(name):
                    require(name.isidentifier(), "a metric's name is letters, digits and _")
                    metrics[name] = convert(self.reader.code(value), Callable[..., Any] | None)
        return metrics


def _layered(layers: list[tuple[str, Table]], key: str) -> Entries:
    entries: Entries = {}
    for prefix, layer in layers:
        entries |= entries_of(layer.get(key, {}), prefix + key)
    return entries


def _timing(layers: list[tuple[str, Table]]) -> tuple[Schedule, Evaluation]:
    length: Table = {}
    evaluating: Table = {}
    times = None
    for prefix, layer in layers:
        length = {unit: layer[unit] for unit in UNITS if unit in layer} or length
        times = layer.get("records", times)
        with located(f"{prefix}evaluation"):
            table = require_table(layer.get("evaluation", {}))
            evaluating |= convert_table(table, field_hints(Evaluation))
    evaluation = Evaluation(**evaluating)
    schedule = make_schedule(length.get("steps"), length.get("episodes"), times, evaluation)
    return schedule, evaluation


def _default_type(env: Environment) -> str:
    if env.spaces.observations == "index":
        return "tabular"
    return "sac" if env.spaces.continuous else "dqn"
