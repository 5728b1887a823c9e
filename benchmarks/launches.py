"""What one training step asks of an H100, for us and for the peers. These are not speeds."""

import functools
from typing import Any

import jax

import jaxrl_bias as jb
from benchmarks import h100, peers, plain_vmap
from benchmarks.cases import BREAKOUT, EBQL, PENDULUM, SAC, TQC, Document, deep, meta_chain
from benchmarks.harness import row, table

STEPS = 777  # of a peer's loop, by which it is found


def ours(name: str, document: Document) -> None:
    program = h100.operations(h100.engine_program(jb.Experiment(**document)).advance)
    (chunk,) = (chunk for chunk in program.chunks() if "jit(record)" not in chunk.scope)
    around = next(o for o in program.walk() if any(chunk in body for body in o.bodies))
    row(name, "ours", f"{around.launches / chunk.turns:.0f}", f"{around.waits / chunk.turns:.2f}")


def theirs(name: str, peer: str, train: Any, keys: Any) -> None:
    program = h100.operations(h100.compiled(jax.vmap(train), keys))
    loop = max((o for o in program.walk() if o.turns == STEPS), key=lambda o: o.launches)
    row(name, peer, f"{loop.launches / STEPS:.0f}", f"{loop.waits / STEPS:.2f}")


def rejax(name: str, peer: str) -> None:
    algorithm = peers.rejax_algorithm(peer, STEPS).replace(eval_callback=lambda *_: 0)
    theirs(name, "rejax", algorithm.train, jax.random.split(jax.random.PRNGKey(0), 128))


if __name__ == "__main__":
    table(f"A training step, compiled by jax {jax.__version__}", "work", "by", "launches", "waits")
    ours("tabular EBQL", meta_chain(EBQL, 4_096, steps=10**6))
    train = functools.partial(plain_vmap.train, members=10, steps=STEPS)
    theirs("tabular EBQL", "plain vmap", train, jax.random.split(jax.random.key(0), 4_096))
    ours("DQN", deep(BREAKOUT, {}, 128, 10**6))
    rejax("DQN", "rejax-dqn")
    ours("SAC", deep(PENDULUM, SAC, 128, 10**6))
    rejax("SAC", "rejax-sac")
    ours("TQC", deep(PENDULUM, TQC, 32, 10**6))
