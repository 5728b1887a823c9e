"""However an experiment is edited and interrupted in one folder, each result is a fresh run's."""

import os
import random
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
import xarray as xr

import jaxrl_bias as jb

RULE = """
import jaxrl_bias as jb
from helpers.scale import SCALE

class Scaled(jb.rules.QL):
    def evaluate(self, z, k, key):
        return SCALE * z[0]
"""
AGENTS = {"QL": {}, "Mine": {"rule": "mine:Scaled"}}
# Each edit picks another of these values. The first is where a sequence begins.
CHOICES = {
    "seeds": ["0:2", "0:3", "1:3"],
    "agents": [["QL"], ["QL", "Mine"], ["Mine"]],
    "epsilons": [[0.3], [0.3, 0.6], [0.6]],
    "episodes": [20, 40, 80, 30],
    "scale": [0.5, 0.25],
    "changes": [{}, {"env.std": 2}, {"defaults.learning_rate": 0.5}, {"state_megabytes": 0}],
}
EDITS = [*CHOICES, "episodes"]


def write_experiment(write, now):
    document = {
        "seeds": now["seeds"],
        "episodes": now["episodes"],
        "records": 4,
        "env": {"name": "chain", "actions": 3},
        "defaults": {"sweep": {"epsilon": now["epsilons"]}},
        "agents": {label: AGENTS[label] for label in now["agents"]},
    }
    write("lab/e.toml", tomli_w.dumps(document))
    write("lab/mine.py", RULE)
    write("lab/helpers/scale.py", f"SCALE = {now['scale']}")


def stopping_after(calls):
    left = iter(range(calls))
    return lambda _: next(left, None) is None and os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEQUENCES", 3))))
def test_random_edits(write, seed):
    rng, now = random.Random(seed), {name: values[0] for name, values in CHOICES.items()}
    earlier = None
    for step, edit in enumerate([None, *rng.sample(EDITS, len(EDITS))]):
        if edit:
            now[edit] = rng.choice([value for value in CHOICES[edit] if value != now[edit]])
        write_experiment(write, now)
        options = {"set": now["changes"], "report": False}
        if rng.random() < 0.4:
            with suppress(KeyboardInterrupt):
                jb.run(
                    "lab/e.toml", out="out", progress=stopping_after(rng.randrange(2)), **options
                )
            if rng.random() < 0.3:
                continue  # the next edit finds this one unfinished
        result = jb.run("lab/e.toml", out="out", **options)
        fresh = jb.run("lab/e.toml", out=f"fresh{step}", **options)
        xr.testing.assert_allclose(result, fresh, atol=1e-6)
        xr.testing.assert_equal(jb.load("out"), result)
        if earlier is not None:
            assert_not_lost(earlier)
        earlier = result


def assert_not_lost(earlier):
    """Every run is still in the results, or in some that were moved aside."""
    stored = [jb.load(file) for file in Path("out").glob("**/results.nc")]
    runs = {(str(f), int(s)) for d in stored for f in d["fingerprint"].values for s in d["seed"]}
    assert {
        (str(f), int(s)) for f in earlier["fingerprint"].values for s in earlier["seed"]
    } <= runs
