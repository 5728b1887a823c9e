"""Every bundled experiment to its end, shortened but otherwise unchanged: `make test-bundled`.

Each runs through the command line in a process of its own, where a crash of the compiler shows.
"""

import pytest

import jaxrl_bias as jb
from jaxrl_bias.experiment.document import bundled_names

pytestmark = pytest.mark.bundled

# Most go just past their warm-up. Atari's warm-up and episodes are shortened too.
SHORTENED = {
    "atari": "--seeds 1 --steps 40 --set records=1 --set defaults.warmup_steps=20 "
    "--set evaluation.max_steps=300 --set evaluation.episodes=2",
    "cartpole": "--steps 1500",
    "dm_control": "--seeds 2 --steps 1020 --set records=1",
    "ebql_controls": "--seeds 8 --steps 600",
    "estimators": "--seeds 1000",
    "hopper": "--steps 1020 --set records=1",
    "minatar": "--seeds 4 --steps 5100 --set records=2",
    "mujoco": "--seeds 2 --steps 1020 --set records=1",
    "pendulum": "--steps 1100",
    "tqc_toy": "--seeds 4 --steps 30",
    "tqc_truncation": "--steps 1100 --set records=2",
}


@pytest.mark.parametrize("name", bundled_names())
def test_it_runs_to_its_report(name, spawn, tmp_path):
    length = "--episodes 100" if "episodes" in jb.Experiment.load(name).document else "--steps 500"
    options = SHORTENED.get(name, f"--seeds 8 {length}").split()
    process = spawn("-m", "jaxrl_bias", "run", name, *options, "--out", "out")
    output, _ = process.communicate()
    assert process.returncode == 0, output
    dataset = jb.load(tmp_path / "out")
    assert dataset.attrs["complete"] and (tmp_path / "out/report.html").exists()
    assert dataset["bias_mean"][:, -1].notnull().all(), output
