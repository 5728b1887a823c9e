"""Print the tables of docs/performance.md. Run nothing else meanwhile."""

import argparse
import re
import tempfile
import tomllib
from pathlib import Path

import numpy as np

from benchmarks.cases import BREAKOUT, EBQL, PENDULUM, SAC, TQC, Document, deep, meta_chain
from benchmarks.harness import (
    ROOT,
    Speed,
    at_least,
    at_most,
    experiment_file,
    heading,
    machine,
    ours,
    python,
    rate_text,
    row,
    speed,
    table,
    verdict,
)

ON_CPU = machine()["backend"] == "cpu"
PEER_COLUMNS = "work", "peer", "ours /s", "peer /s", "ratio", "must", "aim", "compile s"
ON_THE_HOST = "gymnasium/Pendulum-v1"
HOPPER = "envpool/Hopper-v4"
SCREENS = "benchmarks.screens:Screens"


def against(work: str, peer: str, us: Speed, them: Speed, *targets: float | None) -> None:
    rates, compiling = (
        map(rate_text, (us.rate, them.rate)),
        f"{us.compile:.1f} / {them.compile:.1f}",
    )
    row(work, peer, *rates, *at_least(us.rate / them.rate, *targets), compiling)


def tabular() -> None:
    table("Tabular, in steps a second", *PEER_COLUMNS)
    many, few = (4_096, 64) if ON_CPU else (262_144, 4_096)
    cases = [
        (EBQL, many, 20_000, (7, 11) if ON_CPU else (2.5, 4)),
        (EBQL, few, 200_000, (None, None) if ON_CPU else (2, 8)),
        ({"rule": "ql", "members": 1}, many, 20_000, (None, None)),
    ]
    for agent, seeds, steps, targets in cases:
        us = ours(meta_chain(agent, seeds, steps=steps))
        them = speed("plain_vmap", agent["members"], seeds, steps // 4)
        work = f"{agent['rule']} of {agent['members']}, {seeds:,} seeds, {steps:,} steps"
        against(work, "plain vmap", us, them, *targets)


def grid() -> None:
    table(
        "A grid of 20 settings, from the command to its report", "work", "ours s", "peer s", "ratio"
    )
    epsilons, seeds, steps = [i / 20 for i in range(1, 21)], 1_024, 7_500
    document = meta_chain(EBQL | {"sweep": {"epsilon": epsilons}}, seeds, steps=steps)
    del document["agents"]["A"]["epsilon"]
    with experiment_file(document) as path:
        us = python("jaxrl_bias", "run", path, "--out", path.with_name("out")).seconds
    them = sum(python("benchmarks.plain_vmap", 10, seeds, steps, e).seconds for e in epsilons)
    work = f"ebql of 10, {seeds:,} seeds, {steps:,} steps"
    row(work, f"{us:.1f}", f"{them:.1f}", f"**{them / us:.2f}×**")


def agents() -> None:
    table("Deep agents, in updates a second", *PEER_COLUMNS)
    seeds = 4 if ON_CPU else 128
    cases = [
        ("dqn", BREAKOUT, {}, 40_000, (4.5, 6) if ON_CPU else (4, None), None if ON_CPU else 3),
        ("sac", PENDULUM, SAC, 10_000, (1.4 if ON_CPU else 1.5, None), None if ON_CPU else 2),
    ]
    for name, env, agent, steps, targets, aim in cases:
        us = ours(deep(env, agent, seeds, steps))
        work, peer = (
            f"{name.upper()}, {seeds} seeds, {steps:,} steps",
            ("peers", f"rejax-{name}", seeds, 1_000),
        )
        them = speed(*peer)
        against(work, "rejax", us, them, *targets)
        against(work, "rejax, sampling repaired", us, speed(*peer, "--fast-sample"), None, aim)
    us = ours(deep(PENDULUM, SAC | {"precision": "bfloat16"}, seeds, steps))
    against("the same in bfloat16", "rejax", us, them, *((None, 2) if ON_CPU else (2, None)))
    steps, targets = (1_000, (None, None)) if ON_CPU else (50_000, (40, 75))
    us, them = ours(deep(PENDULUM, TQC, 1, steps)), speed("peers", "sb3-tqc", 1, 200)
    against(f"TQC 5×(3×512), 1 seed, {steps:,} steps", "sb3-contrib", us, them, *targets)


def hopper() -> None:
    """No peer trains so many runs of this size at once, so the targets are rates."""
    table("TQC 5×(3×512) on Hopper", "work", "updates/s", "must", "aim", "compile s")
    seeds, steps, targets = (1, 300, (None, None)) if ON_CPU else (32, 10_000, (9_000, 16_000))
    # Evaluations of the paper's run are 150,000 steps apart, so one is already more than its share.
    agent = {"rule": "tqc", "precision": "bfloat16"}
    us = ours(deep(HOPPER, agent, seeds, steps, evaluation={"every": 100}))
    cells = (verdict(target, us.rate >= (target or 0), unit="") for target in targets)
    work = f"bfloat16, {seeds} × {steps:,} steps, one evaluation"
    row(work, rate_text(us.rate), *cells, f"{us.compile:.1f}")


def gymnasium() -> None:
    table("Gymnasium's Pendulum, in steps a second", *PEER_COLUMNS)
    us, them = ours(deep(ON_THE_HOST, SAC, 4, 10_000)), speed("peers", "sb3-sac", 4, 500)
    against("SAC, 4 seeds, 10,000 steps", "Stable-Baselines3", us, them, 1.5, 2.5)


def baselines() -> None:
    table("DroQ and CrossQ on Pendulum, in steps a second", *PEER_COLUMNS)
    cases = [
        ("DroQ", 256, 1_500, "sbx-droq", 60),
        ("CrossQ", 256, 6_000, "sbx-crossq-256", 400),
        ("CrossQ", 1_024, 1_000, "sbx-crossq-1024", 80),
    ]
    for name, width, steps, peer, peers_steps in cases:
        agent = SAC | {"type": name, "critic_widths": [width] * 2}
        us, them = ours(deep(PENDULUM, agent, 4, steps)), speed("peers", peer, 4, peers_steps)
        against(f"{name} 2×{width:,}, 4 seeds, {steps:,} steps", "SBX", us, them, 1.3, 2)


def other_agents() -> None:
    table("Other agents, in steps a second", "work", "steps/s", "compile s")
    cases = {
        "Rainbow, Breakout, 2 seeds": deep(BREAKOUT, {"type": "rainbow"}, 2, 6_000),
        "TD3, Pendulum, 6 seeds": deep(PENDULUM, {"type": "td3"}, 6, 6_000),
        "TrulyPPO, Pendulum, 6 seeds": deep(PENDULUM, {}, 6, 300_000)
        | {"agents": {"TrulyPPO": {}}},
    }
    for work, document in cases.items():
        us = ours(document)
        row(f"{work}, {document['steps']:,} steps", rate_text(us.rate), f"{us.compile:.1f}")


def ensemble_sizes() -> None:
    table("Compiling EBQL", "work", "seconds", "against 1 size", "must", "aim")
    one, fifty = (
        ours(meta_chain({"rule": "ebql", "sweep": {"members": sizes}}, 64, steps=100)).compile
        for sizes in ([2], list(range(2, 52)))
    )
    row("50 ensemble sizes", f"{fifty:.0f}", *at_most(fifty / one, None, 12))


def atari() -> None:
    table("Atari's network, in updates a second, with no evaluation", *PEER_COLUMNS)
    seeds, steps = (4, 30) if ON_CPU else (16, 1_000)
    us, them = (
        ours(deep(SCREENS, {"update_period": 1} | torso, seeds, steps, evaluation={"episodes": 0}))
        for torso in ({}, {"torso": "benchmarks.screens:PlainTorso"})
    )
    against(f"DQN, {seeds} seeds", "the same with `nn.Conv`", us, them, None, None)


def ways_in() -> None:
    table("The ways in, in steps a second", "work", "against", "/s", "/s", "ratio", "must", "aim")

    def compared(work: str, base: str, rate: float, other: float, *targets: float | None) -> None:
        row(work, base, rate_text(rate), rate_text(other), *at_least(rate / other, *targets))

    many, one = meta_chain(EBQL, 1_000, steps=50_000), meta_chain(EBQL, 1, steps=3_000_000)
    command, cores = ours(many).rate, int(machine()["devices"].split()[0])
    compared(
        "`jb.run`, ebql of 10, 1,000 seeds", "the command", ours(many, "run").rate, command, 0.9, 1
    )
    compared(
        "`jb.train` under vmap, the same",
        "the command",
        ours(many, "train").rate,
        command,
        None,
        None,
    )
    compared(
        "the command, 1 seed", "1,000 seeds, a device", ours(one).rate, command / cores, 0.3, 0.5
    )
    compared("`jb.run`, 1 seed", "the same", ours(one, "run").rate, command / cores, None, None)
    short = {"evaluation": {"episodes": 0}}  # which on envpool has no continuations to play
    host, pure = (
        ours(deep(env, SAC, 2, 4_000, **short)).rate for env in ("envpool/Pendulum-v1", PENDULUM)
    )
    compared("SAC on envpool, 2 seeds, no evaluation", "gymnax", host, pure, 0.9, 0.97)


def inputs() -> None:
    title = "Other inputs, beside ebql of 10 on the meta chain with 512 seeds"
    table(title, "change", "steps/s", "time a step", "must", "aim", "compile s")
    sweep = {"sweep": {"learning_rate_power": [0.5 + i / 1_000 for i in range(500)]}}
    cases: dict[str, tuple[Document, Document]] = {
        "none": (EBQL, {}),
        "redq": ({"rule": "redq"}, {}),
        "adaptive_ebql": ({"rule": "adaptive_ebql", "members": 10}, {}),
        "tqc, 2 × 10 atoms": ({"rule": "tqc", "members": 2, "atoms": 10}, {}),
        "tqc, 5 × 25 atoms": ({"rule": "tqc"}, {"steps": 10_000}),
        "50 members": (EBQL | {"members": 50}, {}),
        "171 actions (roulette)": (EBQL, {"env": {"name": "roulette"}}),
        "500 states (Taxi)": (EBQL, {"env": {"name": "gymnasium/Taxi-v4"}, "seeds": 128}),
        "1,000 records": (EBQL, {"records": 1_000}),
        "500 settings of 2 seeds": (EBQL, {"seeds": 2, "agents": {"A": EBQL | sweep}}),
    }
    base = None
    for change, (agent, more) in cases.items():
        measured = ours(meta_chain(agent, 512, steps=50_000) | more)
        base = base or measured
        targets = (26, 13) if change == "tqc, 5 × 25 atoms" else (None, None)
        cells = at_most(base.rate / measured.rate, *targets)
        row(change, rate_text(measured.rate), *cells, f"{measured.compile:.1f}")


def measuring() -> None:
    title = "Bundled experiments against themselves with no evaluation"
    table(title, "experiment", "steps", "steps/s", "time", "must", "aim", "compile s")
    # The first records of each, so that evaluations are as far apart as in the whole of it.
    for name, records in (("cartpole", 5), ("pendulum", 3), ("tqc_truncation", 1)):
        document = tomllib.loads((ROOT / "experiments" / f"{name}.toml").read_text("utf-8"))
        steps = document["steps"] * records // document["records"]
        document |= {"steps": steps, "records": records, "seeds": 2}
        document["defaults"] = {"warmup_steps": 100}  # or most of so short a run would not learn
        default, bare = ours(document), ours(document | {"evaluation": {"episodes": 0}})
        cells = at_most(bare.rate / default.rate, 1.15, 1.05)
        row(
            name,
            f"{steps:,}",
            rate_text(default.rate),
            *cells,
            f"{default.compile:.1f} / {bare.compile:.1f}",
        )


def memory() -> None:
    table("Peak memory, with checkpoints", "work", "plan GB", "peak GB", "ratio", "must", "aim")
    filling = {
        "warmup_steps": 10**6,
        "replay_capacity": 10**6,
        "torso": "benchmarks.screens:Corner",
    }
    options = {"evaluation": {"episodes": 0}, "state_megabytes": 4_000}
    probability = np.random.default_rng(0).dirichlet(np.ones(500), (500, 2)).round(6)
    dense = {"name": "finite_mdp", "probability": probability.tolist(), "reward": [[0, 1]] * 500}
    epsilons = {"sweep": {"epsilon": [i / 20 for i in range(20)]}}
    cases = {
        "2 GB of Atari's frames": deep(SCREENS, filling, 2, 142_000, **options),
        "the same read back, for a run that goes on": deep(SCREENS, filling, 2, 143_420, **options)
        | {"records": 101, "evaluation": {"episodes": 0, "every": 1}},
        "a dense MDP of 500 states, 20 settings": {
            "steps": 1_000,
            "env": dense,
            "agents": {"QL": epsilons},
        },
    }
    with tempfile.TemporaryDirectory() as out:
        for name, document in cases.items():
            with experiment_file(document) as path:
                planned = _planned_bytes(python("jaxrl_bias", "plan", path).output)
                peak = python("jaxrl_bias", "run", path, "--out", out).peak_bytes
            row(
                name,
                f"{planned / 1e9:.2f}",
                f"{peak / 1e9:.2f}",
                *at_most(peak / planned, 1.2, None),
            )


def _planned_bytes(plan: str) -> float:
    """The host's, which on an accelerator is the later figure."""
    size, unit = re.findall(r"(?:memory: about|on the host,) ([\d.]+) ([MG])B", plan)[-1]
    return float(size) * {"M": 1e6, "G": 1e9}[unit]


def commands() -> None:
    table("Whole commands", "command", "seconds", "peak MB")
    with tempfile.TemporaryDirectory() as folder:
        out = "--out", Path(folder, "out"), "--overwrite"
        cases = [
            ("`--help`", ("--help",), 0),
            ("a misspelt key", ("run", "demo", "--set", "agents.TQC.dorp=1"), 2),
            ("`plan cartpole`", ("plan", "cartpole"), 0),
            ("`plan minatar`", ("plan", "minatar"), 0),
            ("`run demo`", ("run", "demo", *out), 0),
            ("`run demo --overwrite`, compiled already", ("run", "demo", *out), 0),
            ("`report` of the demo", ("report", out[1]), 0),
            ("`run chain --seeds 100000`", ("run", "chain", "--seeds", 10**5, *out), 0),
        ]
        for name, arguments, status in cases:
            process = python("jaxrl_bias", *arguments, cache=Path(folder, "cache"), status=status)
            row(name, f"{process.seconds:.1f}", f"{process.peak_bytes / 1e6:.0f}")


def main() -> None:
    every = (
        tabular, grid, agents, hopper, gymnasium, baselines, other_agents, atari, ways_in, inputs,
        ensemble_sizes, measuring, memory, commands,
    )  # fmt: skip
    tables = {f.__name__: f for f in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; all by default")
    chosen = parser.parse_args().tables or tables
    if unknown := set(chosen) - set(tables):
        parser.error(f"no table {', '.join(unknown)}")
    print(heading())
    for name in chosen:
        tables[name]()


main()
