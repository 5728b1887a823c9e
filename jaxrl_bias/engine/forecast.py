"""What `plan` tells a user before they spend anything."""

import time
from dataclasses import dataclass

from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine import layout, pacing
from jaxrl_bias.engine import plan as planning
from jaxrl_bias.engine.groups import bytes_of
from jaxrl_bias.engine.plan import Layout, size_text
from jaxrl_bias.engine.progress import duration_text
from jaxrl_bias.engine.runner import waves_of
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.envs import simulators

_TRIAL_SECONDS = 3.0


@dataclass(frozen=True)
class GroupForecast:
    name: str  # of its first configuration
    configurations: int
    program: int
    state_bytes: int  # of one run
    run_bytes: int  # with its working memory
    runs_per_wave: int
    waves: int


@dataclass(frozen=True)
class Forecast:
    name: str
    seeds: int
    kept_seeds: int
    work: int
    unit: str
    groups: list[GroupForecast]
    devices: int
    machine: str
    peak_bytes: int  # of each accelerator, or of all of a host's CPU devices
    memory: int
    seconds: float | None

    def __str__(self) -> str:
        configurations = sum(group.configurations for group in self.groups)
        programs = len({group.program for group in self.groups})
        width = max(len(group.name) for group in self.groups)
        lines = [
            f"{self.name}: {configurations:,} configurations x {self.seeds:,} seeds, "
            f"{self.work:,} {self.unit}s in all",
            f"{len(self.groups)} groups in {programs} compiled program"
            + ("s, because one run of each group cannot fit together" if programs > 1 else ""),
            f"devices: {self.devices} of {self.machine}",
            f"memory: about {size_text(self.peak_bytes)} at once, "
            f"of {size_text(self.memory)} available",
            f"per-seed curves: kept for {self.kept_seeds:,} seeds; statistics cover all",
            "",
            f"{'group':{width}}  configurations  program  state a run  memory a run  "
            "runs a wave    waves",
            *(
                f"{g.name:{width}}  {g.configurations:14,}  {g.program:7}  "
                f"{size_text(g.state_bytes):>11}  {size_text(g.run_bytes):>12}  "
                f"{g.runs_per_wave:11,}  {g.waves:7,}"
                for g in self.groups
            ),
        ]
        if self.seconds is not None:
            lines += ["", f"time: about {duration_text(self.seconds)}, judged from a short trial"]
        return "\n".join(lines)


def forecast(sweep: Sweep, trial: bool) -> Forecast:
    memory = planning.memory_for(sweep.grid)
    layouts, remaining = sweep.lay_out(memory), sweep.remaining()
    rows, peaks = [], []
    for number, plan in enumerate(layouts, 1):
        groups = [sweep.groups[index] for index in plan.groups]
        demands = [planning.demand_of(group, remaining) for group in groups]
        peaks.append(planning.bytes_here(plan, sweep.groups, remaining))
        for group, demand, shape in zip(groups, demands, plan.shapes, strict=True):
            runs = min(shape.blocks * shape.width * plan.devices, sum(demand.seeds))
            waves = layout.count_waves(demand, shape, plan.devices)
            sizes = bytes_of(group.run), demand.run_bytes
            rows.append(GroupForecast(group.name, len(group.indices), number, *sizes, runs, waves))
    return Forecast(
        name=sweep.experiment.name,
        seeds=len(sweep.grid.seeds),
        kept_seeds=len(sweep.kept),
        work=sweep.work_left(),
        unit=sweep.unit,
        groups=rows,
        devices=layouts[0].devices,
        machine=machine.describe(),
        peak_bytes=max(peaks),
        memory=memory,
        seconds=sum(_timed(sweep, plan) for plan in layouts) if trial else None,
    )


def _timed(sweep: Sweep, plan: Layout) -> float:
    """Seconds for one program, by the speed of its first wave once every agent is learning."""
    wave = next(waves_of(sweep, plan))
    began = time.perf_counter()
    wave.compile()
    compiling = time.perf_counter() - began
    with simulators.released_after():
        wave.begin()
        wave.skip_warm_up()
        first, pace, began = wave.tick, pacing.Pace(), time.perf_counter()
        while not wave.done and time.perf_counter() - began < _TRIAL_SECONDS:
            start, clock = wave.tick, time.perf_counter()
            wave.advance(pace.ticks)
            pace.adjust(wave.tick - start, time.perf_counter() - clock)
        seconds = time.perf_counter() - began
    groups = [sweep.groups[index] for index in plan.groups]
    work = sum(len(group.indices) * group.schedule.length for group in groups) * len(
        sweep.grid.seeds
    )
    return compiling + seconds * (wave.ticks - first) / (wave.tick - first) * work / wave.work
