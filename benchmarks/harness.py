"""Each measurement is a fresh process with an empty compilation cache."""

import functools
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

ROOT = Path(__file__).parents[1]


class Process(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


class Speed(NamedTuple):
    rate: float
    compile: float  # seconds from the call to the first step


def python(*arguments: Any, cache: Path | None = None, status: int = 0) -> Process:
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache or empty)}
        began = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
        )
        _, code, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(code)
        output.seek(0)
        text = output.read()
    if child.returncode != status:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{text}")
    return Process(text, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def speed(module: str, *arguments: Any) -> Speed:
    lines = python(f"benchmarks.{module}", *arguments).output.splitlines()
    return Speed(**json.loads(next(line for line in reversed(lines) if line.startswith("{"))))


@contextmanager
def experiment_file(document: dict[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "experiment.toml")
        path.write_text(tomli_w.dumps(document), encoding="utf-8")
        yield path


def ours(document: dict[str, Any], way: str = "command", seconds: float = math.inf) -> Speed:
    with experiment_file(document) as path:
        return speed("ours", way, path, seconds)


@functools.cache
def machine() -> dict[str, str]:
    """JAX's back end and devices."""
    return json.loads(python("benchmarks.backend").output.splitlines()[-1])


def heading() -> str:
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    names = "jaxrl-bias", "jax", "rejax", "sb3-contrib", "sbx-rl", "torch"
    versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    return f"{machine()['devices']}, {_processor()}, Python {platform.python_version()}, {versions}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(
        r"(?:model name|cpu family)\s*: (.*)", info.read_text() if info.exists() else ""
    )
    return ", family ".join(names[1::-1]) or platform.processor()


def verdict(target: float | None, is_met: bool, unit: str = "×") -> str:
    return "" if target is None else f"{target:,g}{unit}{'' if is_met else ' **missed**'}"


def at_least(ratio: float, must: float | None, aim: float | None) -> list[str]:
    """The cells of a ratio and its two targets."""
    return [f"**{ratio:.2f}×**", *(verdict(t, ratio >= (t or 0)) for t in (must, aim))]


def at_most(ratio: float, must: float | None, aim: float | None) -> list[str]:
    return [f"**{ratio:.2f}×**", *(verdict(t, ratio <= (t or 0)) for t in (must, aim))]


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def rate_text(rate: float) -> str:
    return f"{rate / 1e6:.3g}M" if rate >= 1e6 else f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
