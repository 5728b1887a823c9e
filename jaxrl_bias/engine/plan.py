"""The plan of a sweep: what is kept, and what runs together on which devices."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend

from jaxrl_bias.agents.base import DeepAgent
from jaxrl_bias.core.errors import require
from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine import layout
from jaxrl_bias.engine.groups import Group, bytes_of
from jaxrl_bias.engine.layout import Demand, Shape
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.experiment.expansion import Grid
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import moments
from jaxrl_bias.training import regret
from jaxrl_bias.training.task import Task

LEGS_PER_CALL = 128  # records that one call of the program may cross
MAX_STATISTICS_BYTES = 2 * 10**9
MAX_RUNS = 10**11
_USABLE_SHARE = 0.7

# A CPU is fastest when the runs in hand stay in its cache, and are enough to share a call's cost.
_CPU_CACHE_BYTES = 24 * 10**6
_CPU_TABULAR_RUNS, _CPU_DEEP_RUNS = (128, 1024), (1, 32)
_ACCELERATOR_RUNS = 2**20
_MATERIALISED = ("dot_general", "conv_general_dilated", "concatenate", "gather")


class Layout(NamedTuple):
    """One compiled program."""

    groups: list[int]
    shapes: list[Shape]  # on each device
    devices: int

    def whole_shapes(self) -> list[Shape]:
        return [Shape(shape.blocks * self.devices, shape.width) for shape in self.shapes]

    def devices_here(self) -> int:
        """A layout made for other devices runs on as many as divide it."""
        common = math.gcd(*(shape.blocks for shape in self.whole_shapes()))
        most = min(self.devices, jax.device_count())
        return max(count for count in range(1, most + 1) if common % count == 0)


def kept_seeds(grid: Grid, groups: Sequence[Group]) -> Seeds:
    """The first seeds, as many as have room for their own curves. Refuses an absurd grid."""
    count = len(grid.configurations)
    runs = count * len(grid.seeds)
    require(
        runs <= MAX_RUNS,
        f"{count:,} configurations x {len(grid.seeds):,} seeds is {runs:,} runs, and the limit is "
        f"{MAX_RUNS:,}; lower seeds",
    )
    cells = count * len({time for group in groups for time in group.schedule.times})
    columns = {name: math.prod(shape) for group in groups for name, shape in group.metrics.items()}
    statistics = 32 * cells * sum(columns.values())
    require(
        statistics <= MAX_STATISTICS_BYTES,
        f"the statistics alone would take {size_text(statistics)}, and the limit is "
        f"{size_text(MAX_STATISTICS_BYTES)}; lower records, or sweep fewer values",
    )
    scalars = {name for group in groups for name in group.scalars}
    return grid.seeds.first(seeds_with_room(grid.options.curves_megabytes, cells * len(scalars)))


def seeds_with_room(megabytes: float, values_per_seed: int) -> int:
    return int(megabytes * 1e6 // (4 * values_per_seed))


def demand_of(group: Group, remaining: Sequence[Seeds]) -> Demand:
    task, state = group.first.task, bytes_of(group.run)
    curves = 2 * 4 * legs_per_call(group) * len(group.scalars)
    if isinstance(task.agent, DeepAgent):
        busy, (low, high) = _update_bytes(group), _CPU_DEEP_RUNS
        run_bytes = state + busy + _simulator_bytes(task)
    else:
        busy, (low, high) = state, _CPU_TABULAR_RUNS
        run_bytes = 2 * state  # measuring takes as much again
    run_bytes += _measuring_bytes(group)
    most = min(max(_CPU_CACHE_BYTES // busy, low), high)
    return Demand(
        seeds=[len(remaining[index]) for index in group.indices],
        run_bytes=run_bytes + curves,
        block_bytes=bytes_of(group.tasks) // len(group.indices)
        + 2 * 4 * moments.ROWS * legs_per_call(group) * group.columns,
        most_runs=most if machine.on_cpu() else _ACCELERATOR_RUNS,
    )


def legs_per_call(group: Group) -> int:
    return min(len(group.schedule.times), LEGS_PER_CALL) + 1


def memory_for(grid: Grid) -> int:
    given = grid.options.memory_gigabytes
    return int(given * 1e9 if given else _USABLE_SHARE * machine.free_memory())


def make_layouts(groups: Sequence[Group], remaining: Sequence[Seeds], memory: int) -> list[Layout]:
    """Lay out the `remaining` seeds of each configuration within `memory` bytes."""
    demands = {i: demand_of(group, remaining) for i, group in enumerate(groups)}
    demands = {i: demand for i, demand in demands.items() if any(demand.seeds)}
    if not demands:
        return []
    # CPU devices share their host's memory; and the least that a host can use is one device.
    for i, demand in demands.items():
        _require_room(groups[i], layout.least_bytes(demand) * _sharers(_fewest_devices()), memory)
    largest = max(map(layout.least_bytes, demands.values()))
    devices = max(
        _fewest_devices(), min(jax.device_count(), max(sum(d.seeds) for d in demands.values()))
    )
    while largest * _sharers(devices) > memory:
        devices -= 1
    memory //= _sharers(devices)
    indices = list(demands)
    programs = [[indices[i] for i in part] for part in layout.pack(list(demands.values()), memory)]
    return [
        Layout(part, layout.fit([demands[i] for i in part], devices, memory), devices)
        for part in programs
    ]


def bytes_here(plan: Layout, groups: Sequence[Group], remaining: Sequence[Seeds]) -> int:
    """What a wave takes of the memory that `memory_for` counts."""
    demands = [demand_of(groups[index], remaining) for index in plan.groups]
    devices = plan.devices_here()
    return sum(map(layout.wave_bytes, demands, plan.whole_shapes())) // devices * _sharers(devices)


def size_text(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 5)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


@functools.lru_cache(maxsize=256)
def _update_bytes(group: Group) -> int:
    """About what an update takes beside the state: twice the arrays that XLA cannot fuse away."""

    def computed(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            if equation.primitive.name in _MATERIALISED:
                yield from (variable.aval for variable in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from computed(inner)

    task = group.first.task
    assert isinstance(task.agent, DeepAgent)
    traced = jax.make_jaxpr(task.agent.learn)(group.run.agent, task.env, 0, 0, jax.random.key(0))
    return 2 * bytes_of(list(computed(traced.jaxpr)))


def _simulator_bytes(task: Task) -> int:
    """Host simulators, for training and evaluation, compete for memory only with CPU devices."""
    _, parts = task.evaluation.rollout(task.env)
    return (1 + task.evaluation.episodes * (1 + parts)) * task.env.host_bytes * machine.on_cpu()


def _measuring_bytes(group: Group) -> int:
    """For `regret`, or for the states that an evaluation keeps to play on from."""
    task = group.first.task
    if isinstance(task.env, Solved):
        return regret.working_bytes(task.env)
    pairs = task.evaluation.episodes * math.prod(task.evaluation.rollout(task.env))
    return 2 * pairs * bytes_of(group.run.episode) * task.env.is_pure


def _fewest_devices() -> int:
    """Every host of a distributed run must take part."""
    return jax.device_count() if jax.process_count() > 1 else 1


def _sharers(devices: int) -> int:
    return min(devices, jax.local_device_count()) if machine.on_cpu() else 1


def _require_room(group: Group, needed: int, memory: int) -> None:
    agent = group.first.task.agent
    sizes = ["replay_capacity", "batch_size"] if isinstance(agent, DeepAgent) else []
    advice = ", ".join([*(name for name in sizes if hasattr(agent, name)), "members", "atoms"])
    require(
        needed <= memory,
        f"one run of {group.name} needs {size_text(needed)}, and {size_text(memory)} is available; "
        f"lower one of {advice}, or raise memory_gigabytes",
    )
