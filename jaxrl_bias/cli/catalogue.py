"""`jaxrl-bias list`: what there is to run, with its settings and their defaults."""

import dataclasses
import inspect
import json
import textwrap
from collections.abc import Iterator

from jaxrl_bias.agents import AGENTS
from jaxrl_bias.core.settings import Settings
from jaxrl_bias.envs import ENVIRONMENTS, registry
from jaxrl_bias.experiment.document import Experiment, bundled_names
from jaxrl_bias.rules import RULES

_LIBRARIES = {
    "gymnasium/<id>": "Such as gymnasium/Pendulum-v1. One with a table is solved exactly.",
    "gymnax/<id>": "Such as gymnax/CartPole-v1 or gymnax/Breakout-MinAtar.",
    "envpool/<id>": "Such as envpool/Hopper-v4, envpool/CheetahRun-v1 or envpool/Pong-v5.",
    "suite/<id>": "The tasks of `score`, such as suite/optimism-v1.",
    "<module>:<name>": "Your own class, or a function that makes a Gymnasium or gymnax task.",
}


def catalogue() -> Iterator[str]:
    yield "Experiments"
    for name in bundled_names():
        yield _entry(name, Experiment.load(name).document.get("description", ""))
    for title, classes in (("Rules", RULES), ("Agents", AGENTS), ("Environments", ENVIRONMENTS)):
        yield f"\n{title}"
        yield from (_described(name, cls) for name, cls in classes.items())
    yield from (_entry(name, text) for name, text in _LIBRARIES.items())
    yield "\n`jaxrl-bias list <environment>` shows one task's settings. A setting shown as"
    yield "auto depends on the task or is off; results.nc records the value that each run used."


def environment(name: str) -> str:
    cls = registry.lookup(name).for_settings({})
    return _described(cls.name or name, cls)


def _described(name: str, cls: type[Settings]) -> str:
    fields = [field for field in dataclasses.fields(cls) if field.name != "rule"]
    settings = " ".join(f"{field.name}={_default(field.default)}" for field in fields)
    return _entry(name, (inspect.getdoc(cls) or "").split("\n\n")[0], settings)


def _default(value: object) -> str:
    if value is dataclasses.MISSING:
        return "required"
    return "auto" if value is None else json.dumps(value, separators=(",", ":"))


def _entry(name: str, *paragraphs: str) -> str:
    indent = " " * 6
    lines = (
        textwrap.fill(p, 100, initial_indent=indent, subsequent_indent=indent) for p in paragraphs
    )
    return "\n".join([f"  {name}", *lines])
