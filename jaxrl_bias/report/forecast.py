"""What `plan` tells a user before they spend anything."""

from dataclasses import dataclass

import pandas as pd

from jaxrl_bias.core.text import duration_text, size_text
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.engine import devices, plan
from jaxrl_bias.engine.runner import estimate_seconds
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.report.tables import plain_table


@dataclass(frozen=True)
class GroupForecast:
    name: str  # of its first configuration
    configurations: int
    program: int
    state_bytes: int  # of one run
    run_bytes: int  # with its working memory
    final_bytes: int  # of all its runs' final states
    keeps_states: bool
    runs_per_wave: int
    waves: int

    def cells(self) -> dict[str, str]:
        return {
            "group": self.name,
            "configurations": f"{self.configurations:,}",
            "program": str(self.program),
            "state a run": size_text(self.state_bytes),
            "memory a run": size_text(self.run_bytes),
            "final states": size_text(self.final_bytes)
            + ("" if self.keeps_states else ", not kept"),
            "runs a wave": f"{self.runs_per_wave:,}",
            "waves": f"{self.waves:,}",
        }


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
    host_bytes: int  # of the whole process, which on a CPU is the same figure
    memory: int
    state_megabytes: float
    seconds: float | None

    def __str__(self) -> str:
        configurations = sum(group.configurations for group in self.groups)
        programs = len({group.program for group in self.groups})
        kept = sum(group.final_bytes for group in self.groups if group.keeps_states)
        host = f"; on the host, {size_text(self.host_bytes)}"
        lines = [
            f"{self.name}: {configurations:,} configurations x {self.seeds:,} seeds, "
            f"{self.work:,} {self.unit}s in all",
            f"{len(self.groups)} groups in {programs} compiled program"
            + ("s, because the groups do not fit in memory together" if programs > 1 else ""),
            f"devices: {self.devices} of {self.machine}",
            f"memory: about {size_text(self.peak_bytes)} at once, "
            f"of {size_text(self.memory)} available"
            + (host if self.host_bytes != self.peak_bytes else ""),
            f"per-seed curves: kept for {self.kept_seeds:,} seeds; statistics cover all",
            f"final states, for a longer run to go on from: {size_text(kept)} are kept, "
            f"of at most {size_text(self.state_megabytes * 1e6)} (state_megabytes)",
            "",
            plain_table("", pd.DataFrame(group.cells() for group in self.groups)),
        ]
        if self.seconds is not None:
            lines += ["", f"time: about {duration_text(self.seconds)}, judged from a short trial"]
        return "\n".join(lines)


def forecast(sweep: Sweep, trial: bool) -> Forecast:
    layouts, demands, rows = sweep.lay_out(), sweep.demands(), []
    for number, layout in enumerate(layouts, 1):
        for index, shape in zip(layout.groups, layout.shapes, strict=True):
            group, demand = sweep.groups[index], demands[index]
            runs = min(shape.blocks * shape.width * layout.devices, sum(demand.seeds))
            waves = plan.count_waves(demand, shape, layout.devices)
            sizes = (
                bytes_of(group.state),
                int(demand.run.device),
                group.final_bytes,
                group.keeps_states,
            )
            rows.append(
                GroupForecast(str(group.first), len(group.indices), number, *sizes, runs, waves)
            )
    sizes_of_waves = [plan.layout_bytes(layout, demands) for layout in layouts]
    on_device = max(size.device for size in sizes_of_waves)
    on_host = max(size.host for size in sizes_of_waves) + sweep.process_bytes()
    on_host += on_device if devices.on_cpu() else 0
    return Forecast(
        name=sweep.grid.experiment.name,
        seeds=len(sweep.grid.seeds),
        kept_seeds=len(sweep.kept),
        work=sweep.work_left(),
        unit=sweep.work_unit,
        groups=rows,
        devices=layouts[0].devices,
        machine=devices.describe(),
        peak_bytes=int(on_host if devices.on_cpu() else on_device),
        host_bytes=int(on_host),
        memory=int(sweep.memory.device),
        state_megabytes=sweep.grid.options.state_megabytes,
        seconds=sum(estimate_seconds(sweep, layout) for layout in layouts) if trial else None,
    )
