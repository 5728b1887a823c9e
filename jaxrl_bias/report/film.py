"""One greedy episode of a policy, as a GIF."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from PIL import Image

from jaxrl_bias.core.control import reproducible, strongly_typed
from jaxrl_bias.core.errors import located
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.directory import Directory, atomically
from jaxrl_bias.results.policies import load_policy
from jaxrl_bias.simulators import pools
from jaxrl_bias.training.policy import Policy, task_for

_FILE = "play.gif"
_LARGEST = 480, 480  # pixels
_MILLISECONDS = 40  # of a frame
_SHORTEST_MILLISECONDS, _SLOWEST_MILLISECONDS = 3_000, 400  # a short episode is shown more slowly


class Film(NamedTuple):
    gif: bytes
    steps: int
    score: float


def write_film(
    source: Path,
    seed: int | None,
    which: dict[str, Any],
    on: str | None,
    steps: int,
    out: Path | None,
) -> str:
    """Of the stored run that `load_policy` picks. Returns what was written, in words."""
    folder, dataset = store.results_file(source).parent, store.load(source)
    seed = Seeds.stored(dataset.attrs["seeds"]).ranges[0].start if seed is None else seed
    act = load_policy(folder, seed, **which)
    with located(on or act.env.name or folder):
        made = film(act, task_for(act, on), steps, seed)
    if out is None:
        Directory(folder).write({_FILE: made.gif})
    else:
        with atomically(out) as file:
            file.write(made.gif)
    return f"{out or folder / _FILE}: {made.steps:,} steps, return {made.score:.6g}"


@reproducible()
def film(act: Policy, task: Environment, most_steps: int, seed: int) -> Film:
    env, (reset_key, key) = task.for_rendering(), jax.random.split(jax.random.key(seed))

    @jax.jit
    def step(state: Any, observation: Array, key: Array) -> Any:
        act_key, env_key = jax.random.split(key)
        action = act.agent.policy(act.parameters, env, observation, True, act_key).action
        return env.receive(env.send(state, action, env_key))

    with pools.released_after():
        state, observation = strongly_typed(jax.jit(env.reset)(reset_key))
        frames, score = [_picture(env, state, observation)], 0.0
        for t in range(min(most_steps, env.time_limit)):
            state, outcome = step(state, observation, jax.random.fold_in(key, t))
            observation, score = outcome.observation, score + float(outcome.score)
            frames.append(_picture(env, state, observation))
            if outcome.over:
                break
    each = min(max(_MILLISECONDS, _SHORTEST_MILLISECONDS // len(frames)), _SLOWEST_MILLISECONDS)
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=each, loop=0)
    return Film(file.getvalue(), len(frames) - 1, score)


def _picture(env: Environment, state: Any, observation: Array) -> Image.Image:
    jax.block_until_ready(state)
    pools.raise_failure()
    image = Image.fromarray(np.asarray(env.frame(state, observation), np.uint8))
    image.thumbnail(_LARGEST)
    return image.quantize(method=Image.Quantize.FASTOCTREE)
