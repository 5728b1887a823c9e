"""Time an experiment's training, with every metric on, through one of the ways in.

python -m benchmarks.ours command|run|train EXPERIMENT [UNTIMED_SHARE]

`command` is the command line's own path, `run` is `jb.run` in a plain Python process, and `train`
is `jb.train` under the user's own jit and vmap.
"""

import json
import sys
import tempfile
import time
from typing import Any

import jaxrl_bias as jb
from jaxrl_bias.cli import startup


def through_the_engine(path: str, untimed: float) -> dict[str, float]:
    marks = [(0.0, 0.0)]
    began = []

    def note(progress: Any) -> None:
        began.append(time.perf_counter() - progress.seconds)
        marks.append((progress.done, progress.seconds))

    run, called = jb.run, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        run(path, out=folder, report=False, progress=note)
    work, seconds = marks[-1]
    skipped, after = next(mark for mark in marks if mark[0] >= untimed * work)
    return {"rate": (work - skipped) / (seconds - after), "compile": began[0] - called}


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
    way, path, untimed = [*sys.argv[1:], "0"][:3]
    if way == "command":
        startup.start_process()
        startup.start_jax()
    print(
        json.dumps(
            through_train(path) if way == "train" else through_the_engine(path, float(untimed))
        )
    )
