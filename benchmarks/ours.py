"""Time an experiment's training, with every metric on, through one of the ways in.

python -m benchmarks.ours command|run|train EXPERIMENT SECONDS

`command` is the command line's own path, `run` is `jb.run` in a plain Python process, and `train`
is `jb.train` under the user's own jit and vmap. The first two stop after SECONDS, which may be inf.
"""

import json
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import jaxrl_bias as jb
from jaxrl_bias.cli import startup


class Enough(Exception):
    """Training has been timed for as long as was asked."""


def through_the_engine(path: str, limit: float) -> dict[str, float]:
    marks, began = [], []

    def note(progress: Any) -> None:
        began.append(time.perf_counter() - progress.seconds)
        marks.append(progress)
        if progress.seconds > limit:
            raise Enough

    run, called = jb.run, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, suppress(Enough):
        run(path, out=folder, report=False, progress=note)
    return {"rate": marks[-1].done / marks[-1].seconds, "compile": began[0] - called}


def through_train(path: str) -> dict[str, float]:
    import jax

    from jaxrl_bias.experiment.expansion import expand

    experiment = jb.Experiment.load(path)
    with experiment.reading_code():
        grid = expand(experiment)
    (only,) = grid.configurations
    options = {
        f"{only.schedule.unit}s": only.schedule.length,
        "records": only.schedule.times,
        "evaluation": only.runnable.evaluation,
    }

    def train(seed: Any) -> Any:
        return jb.train(only.runnable.agent, only.env, jax.random.key(seed), **options)[1]

    seeds, began = grid.seeds.array(), time.perf_counter()
    compiled = jax.jit(jax.vmap(train)).lower(seeds).compile()
    ready = time.perf_counter()
    jax.block_until_ready(compiled(seeds))
    return {
        "rate": len(seeds) * only.schedule.length / (time.perf_counter() - ready),
        "compile": ready - began,
    }


if __name__ == "__main__":
    way, path, seconds = sys.argv[1:]
    if way == "command":
        startup.start_process()
        startup.start_jax()
    print(
        json.dumps(
            through_train(path) if way == "train" else through_the_engine(path, float(seconds))
        )
    )
