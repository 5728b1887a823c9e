"""Print the tables of docs/performance.md. Run nothing else meanwhile."""

import argparse
import os
import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.harness import Speed, experiment_file, ours, python, rate_text, row, speed, table

BACKEND = python("benchmarks.backend").output.split()[-1]
ON_CPU = BACKEND == "cpu"
DECAYING = {"learning_rate": 1.0, "learning_rate_power": 0.8, "epsilon": 1.0, "epsilon_power": 0.5}
EBQL = {"rule": "ebql", "members": 10}
PEER_COLUMNS = (
    "work",
    "peer",
    "ours /s",
    "peer /s",
    "ratio",
    "must",
    "aim",
    "compile s, ours / peer",
)


def meta_chain(agent: dict[str, Any], seeds: int, **more: Any) -> dict[str, Any]:
    return {
        "seeds": seeds,
        "records": 10,
        "env": {"name": "meta_chain"},
        "agents": {"A": DECAYING | agent},
    } | more


def deep(env: str, agent: dict[str, Any], seeds: int, steps: int, **more: Any) -> dict[str, Any]:
    """The peers do not evaluate either. The first fifth of the steps holds the warm-up."""
    agent = {"warmup_steps": 8, "replay_capacity": 100_000} | agent
    return {
        "steps": steps,
        "seeds": seeds,
        "records": 5,
        "evaluation": {"episodes": 0},
        "env": {"name": env},
        "agents": {"A": agent},
    } | more


def against(
    work: str,
    peer: str,
    us: Speed,
    them: Speed,
    must: float | None = None,
    aim: float | None = None,
) -> None:
    ratio = us.rate / them.rate
    targets = (
        "" if t is None else f"{t:g}×{'' if ratio >= t else ' **missed**'}" for t in (must, aim)
    )
    row(
        work,
        peer,
        rate_text(us.rate),
        rate_text(them.rate),
        f"**{ratio:.2f}×**",
        *targets,
        f"{us.compile:.1f} / {them.compile:.1f}",
    )


def tabular() -> None:
    table("Tabular, in steps a second", *PEER_COLUMNS)
    many, few = (16_384, 64) if ON_CPU else (262_144, 4_096)
    cases = [
        (EBQL, many, 3_000, (4, 8) if ON_CPU else (2.5, 4)),
        (EBQL, few, 200_000 if ON_CPU else 20_000, (4, 8) if ON_CPU else (2, 8)),
        ({"rule": "ql", "members": 1}, many, 3_000, (2, 4) if ON_CPU else (1.5, 3)),
    ]
    for agent, seeds, steps, targets in cases:
        us, them = (
            ours(meta_chain(agent, seeds, steps=steps)),
            speed("plain_vmap", agent["members"], seeds, steps),
        )
        against(
            f"{agent['rule']} of {agent['members']}, {seeds:,} seeds",
            "plain vmap",
            us,
            them,
            *targets,
        )


def grid() -> None:
    table(
        "A grid of 20 settings, from the command to its report",
        "work",
        "ours s",
        "peer s",
        "ratio",
        "must",
        "aim",
    )
    epsilons, seeds, steps = [i / 20 for i in range(1, 21)], 1_024, 7_500
    document = meta_chain(EBQL, seeds, steps=steps)
    document["agents"]["A"] = {
        k: v for k, v in document["agents"]["A"].items() if k != "epsilon"
    } | {"sweep": {"epsilon": epsilons}}
    with experiment_file(document) as path:
        us = python("jaxrl_bias", "run", path, "--out", path.with_name("out")).seconds
    them = sum(
        python("benchmarks.plain_vmap", 10, seeds, steps, epsilon).seconds for epsilon in epsilons
    )
    targets = (f"{t}×{'' if them / us >= t else ' **missed**'}" for t in (5, 10))
    row(
        f"ebql of 10, {seeds:,} seeds, {steps:,} steps",
        f"{us:.1f}",
        f"{them:.1f}",
        f"**{them / us:.2f}×**",
        *targets,
    )


def agents() -> None:
    table("Deep agents, in updates a second", *PEER_COLUMNS)
    wide = {"actor_widths": [256, 256], "critic_widths": [256, 256]}
    cases = [
        ("dqn", "gymnax/Breakout-MinAtar", {}, 8 if ON_CPU else 128, 3 if ON_CPU else 4, 3),
        (
            "sac",
            "gymnax/Pendulum-v1",
            wide,
            4 if ON_CPU else 128,
            1.4 if ON_CPU else 1.5,
            None if ON_CPU else 2,
        ),
    ]
    for name, env, agent, seeds, must, aim in cases:
        us, work = (
            ours(deep(env, agent, seeds, 2_500), untimed=0.2),
            f"{name.upper()}, {env.split('/')[1]}, {seeds} seeds",
        )
        against(work, "rejax", us, speed("peers", f"rejax-{name}", seeds, 1_000), must)
        against(
            work,
            "rejax, sampling repaired",
            us,
            speed("peers", f"rejax-{name}", seeds, 1_000, "--fast-sample"),
            None,
            aim,
        )
    steps = 200 if ON_CPU else 5_000
    us = ours(
        deep(
            "gymnax/Pendulum-v1", wide | {"rule": "tqc", "critic_widths": [512] * 3}, 1, 2 * steps
        ),
        untimed=0.2,
    )
    against(
        "TQC 5×(3×512), 1 seed",
        "sb3-contrib",
        us,
        speed("peers", "sb3-tqc", 1, steps),
        *((2, 3) if ON_CPU else (40, 75)),
    )


def atari() -> None:
    table("Atari's network, in updates a second", *PEER_COLUMNS)
    seeds, steps = (4, 30) if ON_CPU else (16, 1_000)
    agent = {"update_period": 1, "replay_capacity": 1_000, "warmup_steps": 2}
    for way, name, must in (("train", "under one vmap", 2), ("command", "command line", None)):
        us, them = (
            ours(deep("benchmarks.screens:Screens", agent | torso, seeds, steps), way)
            for torso in ({}, {"torso": "benchmarks.screens:PlainTorso"})
        )
        against(f"DQN, {seeds} seeds, {name}", "the same with `nn.Conv`", us, them, must)


def capacity() -> None:
    table(
        "Step time against replay capacity, on MinAtar",
        "agent",
        "1,000 rows /s",
        "1,000,000 rows /s",
        "ratio",
    )
    for name in ("dqn", "rainbow"):
        small, large = (
            ours(
                deep("gymnax/Breakout-MinAtar", {"type": name, "replay_capacity": rows}, 2, 2_000),
                untimed=0.2,
            ).rate
            for rows in (1_000, 1_000_000)
        )
        row(name, rate_text(small), rate_text(large), f"{large / small:.2f}")


def ways_in() -> None:
    table(
        "The ways in: ebql of 10, in steps a second",
        "seeds",
        "command line",
        "`jb.run`",
        "`jb.train` under vmap",
    )
    for seeds, steps in ((1, 500_000), (100, 100_000), (100_000, 300)):
        document = meta_chain(EBQL, seeds, steps=steps, records=3)
        row(
            f"{seeds:,}",
            *(rate_text(ours(document, way).rate) for way in ("command", "run", "train")),
        )


def inputs() -> None:
    table(
        "Other inputs, beside ebql of 10 on the meta chain",
        "change",
        "steps/s",
        "time a step",
        "compile s",
    )
    sweep = {"sweep": {"learning_rate_power": [0.5 + i / 1_000 for i in range(500)]}}
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "none": (EBQL, {}),
        **{
            name: ({"rule": name, "members": 10}, {})
            for name in ("averaged", "maxmin", "redq", "adaptive_ebql")
        },
        "tqc, 2 × 10 atoms": ({"rule": "tqc", "members": 2, "atoms": 10}, {}),
        "adaptive_tqc, 2 × 10 atoms": ({"rule": "adaptive_tqc", "members": 2, "atoms": 10}, {}),
        "tqc, 5 × 25 atoms": ({"rule": "tqc"}, {"steps": 2_000}),
        "sarsa": ({"type": "sarsa"}, {}),
        "50 members": (EBQL | {"members": 50}, {}),
        "2 actions": (EBQL, {"env": {"name": "meta_chain", "actions": 2}}),
        "171 actions (roulette)": (EBQL, {"env": {"name": "roulette"}}),
        "Taxi": (EBQL, {"env": {"name": "gymnasium/Taxi-v4"}}),
        "1,000 records": (EBQL, {"records": 1_000}),
        "500 settings of 2 seeds": (EBQL, {"seeds": 2, "agents": {"A": EBQL | sweep}}),
    }
    base = None
    for change, (agent, more) in cases.items():
        measured = ours(meta_chain(agent, 512, steps=20_000) | more)
        base = base or measured
        row(
            change,
            rate_text(measured.rate),
            f"{base.rate / measured.rate:.1f}×",
            f"{measured.compile:.1f}",
        )
    # Acting at random, an episode takes one and a half steps.
    by_episodes = ours(meta_chain(EBQL | {"epsilon_power": 0.0}, 512, episodes=13_000))
    assert base
    row(
        "`episodes`",
        rate_text(1.5 * by_episodes.rate),
        f"{base.rate / 1.5 / by_episodes.rate:.1f}×",
        f"{by_episodes.compile:.1f}",
    )


def measuring() -> None:
    table(
        "What measuring costs, at defaults", "work", "steps/s", "time", "compile s, with / without"
    )
    off, once = {"episodes": 0}, {"every": 100}
    cases = [
        ("DQN, CartPole", "gymnax/CartPole-v1", 4, 50_000, off),
        ("SAC, Pendulum", "gymnax/Pendulum-v1", 2, 20_000, off),
        ("DQN, Breakout", "gymnax/Breakout-MinAtar", 2, 50_000, off),
        ("QL, Taxi", "gymnasium/Taxi-v4", 128, 100_000, once),
    ]
    for name, env, seeds, steps, least in cases:
        document = {"steps": steps, "seeds": seeds, "env": {"name": env}, "agents": {"A": {}}}
        default, bare = ours(document), ours(document | {"evaluation": least})
        row(
            f"{name}, {seeds} seeds, {steps:,} steps",
            rate_text(default.rate),
            f"{bare.rate / default.rate:.2f}×",
            f"{default.compile:.1f} / {bare.compile:.1f}",
        )


def commands() -> None:
    table("Whole commands", "command", "seconds", "peak MB")
    with tempfile.TemporaryDirectory() as folder:
        out = "--out", Path(folder, "out"), "--overwrite"
        cases = [
            ("`--help`", ("--help",), 0),
            ("a misspelt key", ("run", "demo", "--set", "agents.TQC.dorp=1"), 2),
            ("`run demo`", ("run", "demo", *out), 0),
            ("`run demo --overwrite`, compiled already", ("run", "demo", *out), 0),
            ("`report` of the demo", ("report", out[1]), 0),
            ("`run chain --seeds 100000`", ("run", "chain", "--seeds", 10**5, *out), 0),
            ("`run chain --seeds 1000000`", ("run", "chain", "--seeds", 10**6, *out), 0),
        ]
        for name, arguments, status in cases:
            process = python("jaxrl_bias", *arguments, cache=Path(folder, "cache"), status=status)
            row(name, f"{process.seconds:.1f}", f"{process.peak_bytes / 1e6:.0f}")


def main() -> None:
    every = (tabular, grid, agents, atari, capacity, ways_in, inputs, measuring, commands)
    tables = {f.__name__: f for f in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; all by default")
    chosen = parser.parse_args().tables or tables
    if unknown := set(chosen) - set(tables):
        parser.error(f"no table {', '.join(unknown)}")
    installed = {
        distribution.name.lower().replace("_", "-"): distribution.version
        for distribution in metadata.distributions()
    }
    versions = ", ".join(
        f"{name} {installed[name]}"
        for name in ("jax", "rejax", "sb3-contrib", "torch")
        if name in installed
    )
    print(
        f"{BACKEND}, {os.cpu_count()} {platform.machine()} cores, float32, "
        f"Python {platform.python_version()}, {versions}"
    )
    for name in chosen:
        tables[name]()


main()
