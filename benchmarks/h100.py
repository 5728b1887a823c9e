"""Programs compiled for an H100 on any machine, and what their loops ask of the card.

Nothing runs, so this gives launches, waits and memory, and never a speed. It needs JAX's CUDA
plugin, which `make test-h100` installs, and JAX_PLATFORMS=cpu.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

import jaxrl_bias as jb
from jaxrl_bias.core.control import reproducible
from jaxrl_bias.engine.plan import Shape
from jaxrl_bias.engine.program import Program
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.experiment.expansion import expand

# An H100 SXM with 80 GB, in the terms of XLA's GpuDeviceInfoProto.
_CARD = {
    "core_count": 132, "fpus_per_core": 128, "clock_rate_ghz": 1.98, "threads_per_warp": 32,
    "threads_per_block_limit": 1_024, "threads_per_core_limit": 2_048,
    "registers_per_block_limit": 2**16, "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10, "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10, "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072, "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 2**16 - 1, "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}  # fmt: skip
_OPTIONS = {"xla_gpu_autotune_level": 0}  # tuning would need the card
_NO_LAUNCH = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<op>[\w-]+)\((?P<rest>.*)"
)


class Operation(NamedTuple):
    name: str
    kind: str
    scope: str  # the traced names around it, such as "jit(record)/counted/while"
    elements: int  # of its largest result
    turns: int | None  # of a loop; None if the host has to ask the device, as for any branch
    bodies: list[list["Operation"]]  # of a loop, a call or each branch

    def walk(self) -> Iterator["Operation"]:
        yield self
        for inner in (operation for body in self.bodies for operation in body):
            yield from inner.walk()

    @property
    def launches(self) -> int:
        """In the longest branch, and with one turn of a loop whose length is not known."""
        inside = (sum(operation.launches for operation in body) for body in self.bodies)
        return (self.turns or 1) * max(inside, default=int(self.kind not in _NO_LAUNCH))

    @property
    def waits(self) -> int:
        """Of the host for the device, counted as launches are."""
        inside = max((sum(o.waits for o in body) for body in self.bodies), default=0)
        return self.turns * inside if self.turns else 1 + inside

    @property
    def is_copy(self) -> bool:
        return self.kind == "copy" or self.name.startswith(("copy_fusion", "wrapped_copy"))

    def chunks(self) -> Iterator["Operation"]:
        """The outermost of the loops that `core.control.repeat` made."""
        if self.kind == "while" and re.search(r"counted\)*/while$", self.scope):
            yield self
        else:
            for inner in (operation for body in self.bodies for operation in body):
                yield from inner.chunks()


@functools.cache
def device() -> Any:
    figures = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    config = (
        f'gpu_device_info {{ {figures} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    )
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices[
        0
    ]


def compiled(function: Any, *arguments: Any) -> Any:
    on_card = jax.sharding.SingleDeviceSharding(device())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), arguments
    )
    return jax.jit(function).lower(*shapes).compile(_OPTIONS)


@reproducible()
def engine_program(experiment: jb.Experiment) -> Program:
    """The engine's own program, for one wave that holds all the runs."""
    sweep = Sweep(expand(experiment))
    shapes = [Shape(len(group.indices), len(sweep.grid.seeds)) for group in sweep.groups]
    program = Program(sweep.groups, shapes, [device()], len(sweep.kept))
    program.compile(_OPTIONS)
    return program


def operations(executable: Any) -> Operation:
    """A compiled program, as a tree."""
    lines: dict[str, list[re.Match[str]]] = {}
    for text in executable.as_text().split("\n\n"):
        if header := re.match(r"\s*(ENTRY|%\S+)", text):
            lines[header[1]] = list(filter(None, map(_INSTRUCTION.match, text.splitlines())))

    def read(line: re.Match[str]) -> Operation:
        kind, rest = line["op"], line["rest"]
        attributes = rest.split("metadata=")[0].partition(")")[2]
        if kind == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            called, turns = re.findall(r"body=(%[\w.-]+)", attributes), known and int(known[1])
        else:
            called = re.findall(r"%[\w.-]+", attributes) if kind in ("conditional", "call") else []
            turns = None if kind == "conditional" else 1
        shapes = re.findall(r"\[([\d,]*)\]", line["type"])
        sizes = (math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
        scope = "".join(re.findall(r'op_name="(.*?)"', rest))
        bodies = [list(map(read, lines[name])) for name in called if name in lines]
        return Operation(line["name"], kind, scope, max(sizes, default=0), turns, bodies)

    return Operation("", "call", "", 0, 1, [list(map(read, lines["ENTRY"]))])
