"""The suite as experiments: a rule and its candidate settings, put into each bundled file."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_bias.core.digests import digest
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.settings import field_values
from jaxrl_bias.experiment import user_code
from jaxrl_bias.experiment.axes import TOGETHER, Entry, Section
from jaxrl_bias.experiment.document import BUNDLED, Experiment
from jaxrl_bias.experiment.objects import is_ours, name_of, read_class
from jaxrl_bias.experiment.tuning import Range, Space, candidates, rule_space
from jaxrl_bias.rules import RULES, Rule

VERSION = 1
# Each file in experiments/suite, and the step sizes and explorations that are tried in it.
PARTS: dict[str, Space] = {
    "tables": {"learning_rate": Range(0.01, 0.5), "epsilon": Range(0.1, 1.0)},
    "network": {"learning_rate": Range(1e-3, 3e-2), "epsilon": Range(0.1, 1.0)},
}


class Budget(NamedTuple):
    """What every rule gets."""

    name: str
    parts: tuple[str, ...]
    candidates: int  # a power of two
    ends_only: bool  # of a range of whole numbers, such as `members`
    seeds: int  # half of them tune, and half judge


WHOLE = Budget("whole", ("tables", "network"), candidates=32, ends_only=False, seeds=64)
QUICK = Budget("quick", ("tables",), candidates=8, ends_only=True, seeds=32)


class Entrant(NamedTuple):
    label: str
    is_scored: bool  # the user asked about it. The others are its rivals
    folder: str  # within the runs of one budget
    experiments: dict[str, Experiment]  # by part
    remarks: list[str]


def entrants(rules: Sequence[Any], budget: Budget, seeds: str) -> list[Entrant]:
    """The user's rules, and then every built-in one that is not among them."""
    given = [
        pair
        for rule in rules
        for pair in (rule.items() if isinstance(rule, Mapping) else [(None, rule)])
    ]
    found: dict[str, Entrant] = {}
    for label, rule in given:
        with located(label or (rule if isinstance(rule, str) else _class_of(rule).__name__)):
            entrant = _entrant(label, rule, budget, seeds)
        require(
            entrant.label.casefold() not in found,
            f"two rules are called {entrant.label}; rename one, or label them as in NAME=RULE",
        )
        found[entrant.label.casefold()] = entrant
    for name, cls in RULES.items():
        if cls.__name__.casefold() not in found:
            found[cls.__name__] = _entrant(None, name, budget, seeds)._replace(is_scored=False)
    return list(found.values())


def _entrant(label: str | None, rule: Any, budget: Budget, seeds: str) -> Entrant:
    code_folder, rule = _with_folder(rule)
    with user_code.modules_from(code_folder):
        cls = read_class(Entry("rule", [_class_of(rule)], False, "score"), RULES, Rule)
        is_as_given = isinstance(rule, Rule) and (label is not None or not _is_default(rule))
        fixed = field_values(rule) if is_as_given else {}
        space = {n: x for n, x in rule_space(cls, budget.ends_only).items() if n not in fixed}
        tried = {
            part: candidates(cls, fixed, PARTS[part], space, budget.candidates)
            for part in budget.parts
        }
        first = cls(**fixed | {name: tried[budget.parts[0]][0][name] for name in space})
    is_built_in = is_ours(cls) and not fixed and label is None
    label = cls.__name__ if is_built_in else _own_label(label, cls)
    section = {"rule": name_of(cls) if is_ours(cls) else _class_of(rule)} | fixed
    experiments = {}
    for part, points in tried.items():
        document = Experiment.load(BUNDLED / "suite" / f"{part}.toml").document
        agent = section | {"type": document["defaults"]["type"]} | _swept(points)
        document |= {"name": part, "seeds": seeds, "agents": {label: agent}}
        experiments[part] = Experiment(**document, code_folder=str(code_folder))
    if is_built_in:
        return Entrant(label, True, name_of(cls), experiments, [])
    steps = min(experiment.document["steps"] for experiment in experiments.values())
    remarks = _remarks(label, first, space, is_as_given, steps)
    return Entrant(label, True, f"own/{_file_name(label)}", experiments, remarks)


def _class_of(rule: Any) -> Any:
    return rule if isinstance(rule, str | type) else type(rule)


def _is_default(rule: Rule) -> bool:
    defaults = ((x, getattr(type(rule), name, np.nan)) for name, x in field_values(rule).items())
    return all(np.array_equal(value, default) for value, default in defaults)


def _with_folder(rule: Any) -> tuple[Path, Any]:
    """`ideas/mine.py:Rule` is `mine:Rule` in that folder."""
    if not isinstance(rule, str) or ":" not in rule:
        return Path.cwd(), rule
    file, _, name = rule.rpartition(":")
    path = Path(file).expanduser()
    return path.parent.resolve(), f"{path.name.removesuffix('.py')}:{name}"


def _own_label(label: str | None, cls: type) -> str:
    label = " ".join(str(label or "").split()) or cls.__name__
    is_taken = label.casefold() in (known.__name__.casefold() for known in RULES.values())
    return f"{label} (yours)" if is_taken else label


def _file_name(label: str) -> str:
    safe = re.sub(r"\W", "_", label)[:40]
    return safe if safe == label else f"{safe}-{digest(label.encode())[:6]}"


def _swept(points: list[Section]) -> Section:
    lists = {name: [point[name] for point in points] for name in points[0]}
    fixed = {name: own[0] for name, own in lists.items() if own.count(own[0]) == len(own)}
    return fixed | {"sweep": {TOGETHER: True} | {n: x for n, x in lists.items() if n not in fixed}}


def _remarks(label: str, rule: Rule, space: Space, is_as_given: bool, steps: int) -> list[str]:
    """What may hold the user's rule back, and is theirs to mend."""
    classes = [cls for cls in type(rule).__mro__ if cls is not Rule and not is_ours(cls)]
    own = [name for name in field_values(rule) if any(name in vars(cls) for cls in classes)]
    untuned = ", ".join(name for name in own if name not in (*space, "members", "atoms"))
    never_adapts = rule.overrides("observe") and rule.observe_after >= steps
    remarks = {
        f"{label}'s {untuned} was not tuned. To tune a field, give the class "
        'ranges = {"<field>": (low, high)}.': untuned and not is_as_given,
        f"{label}'s own settings are as they were given. To have them tuned, give its class.": (
            is_as_given
        ),
        f"{label} begins to adapt at step {rule.observe_after:,}, and some runs end at {steps:,}. "
        "Lower its observe_after, observe_every and observe_window.": never_adapts,
    }
    return [remark for remark, holds in remarks.items() if holds]
