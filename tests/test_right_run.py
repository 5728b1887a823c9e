"""Whatever decides a run is in its identity, so stored results never stand in for other ones."""

import dataclasses
import importlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
import xarray as xr

import jaxrl_bias as jb
from jaxrl_bias.experiment.expansion import expand

# State 0 leads to state 1, which pays 1 and ends. So the start's value is what the rule makes of 1.
LINE = """
episodes = 2
records = 1
seeds = 1
agents.Mine = { rule = "mine:Mine", learning_rate = 1 }
[env]
name = "finite_mdp"
next_state = [[1], [1]]
reward = [0, 1]
terminated = [0, 1]
discount = 1
"""
RULE = """
import jax
import jaxrl_bias as jb
{imports}

class Mine(jb.rules.QL):
    def evaluate(self, z, k, key):
        {inside}
        return {target}
"""


def write_rule(write, folder, target, imports="", inside=""):
    write(f"{folder}/e.toml", LINE)
    write(f"{folder}/mine.py", RULE.format(target=target, imports=imports, inside=inside))


def value(source, **options):
    return jb.run(source, out="out", report=False, **options)["value"].item()


def test_the_module_beside_the_file_is_trained_and_the_users_import_is_left(write, monkeypatch):
    write_rule(write, "first", "SCALE * z[0]", "from scales import SCALE")
    write_rule(write, "second", "SCALE * z[0] + 10", "from scales import SCALE")
    write("first/scales.py", "SCALE = 2")
    write("second/scales.py", "SCALE = 3")
    monkeypatch.syspath_prepend("first")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    try:
        theirs = importlib.import_module("mine")
        assert [value("second/e.toml"), value("first/e.toml")] == [13, 2]
        written = Path("first/scales.py").stat().st_mtime
        os.utime(write("first/scales.py", "SCALE = 4"), (written, written))  # fools the bytecode
        assert value("first/e.toml") == 4
        assert sys.modules["mine"] is theirs and theirs.SCALE == 2
    finally:
        del sys.modules["mine"], sys.modules["scales"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("helper", "imports", "inside"),
    [
        ("lab/tools/deep/scale.py", "from tools.deep.scale import SCALE", ""),
        ("lab/late.py", "", "from late import SCALE"),
        ("elsewhere/far.py", "from far import SCALE", ""),
    ],
)
def test_an_edited_helper_counts_wherever_it_lies(
    write, monkeypatch, caplog, helper, imports, inside
):
    write_rule(write, "lab", "SCALE * z[0]", imports, inside)
    write(helper, "SCALE = 2")
    monkeypatch.syspath_prepend("elsewhere")
    assert value("lab/e.toml") == 2
    write(helper, "SCALE = 3")
    assert value("lab/e.toml") == 3
    assert "Training Mine on finite_mdp from the start: the code, or data" in caplog.text


@pytest.mark.slow
def test_what_runs_on_the_host_is_never_reused(write, caplog):
    call = 'jax.pure_callback(scaled, z[0], z[0], vmap_method="sequential")'
    scaled = "scaled = lambda z: z * float(open('scale.txt').read())"
    write_rule(write, "lab", call, scaled)
    for scale in (2, 5):
        write("scale.txt", str(scale))
        assert value("lab/e.toml") == scale
    assert "cannot be shown to be unchanged" in caplog.text
    assert jb.load("out/replaced/1")["value"].item() == 2
    assert not Path("out/states").exists()


@pytest.mark.slow
def test_printing_from_a_rule_does_not_stop_reuse(write):
    write_rule(write, "lab", "z[0]", inside="jax.debug.callback(lambda: None)")
    value("lab/e.toml")
    value("lab/e.toml", progress=pytest.fail)


def test_a_closure_counts_in_a_study_even_behind_the_users_own_jit(write):
    offset = [0.0]

    @jax.jit
    def shifted(x):
        return x + offset[0]

    class Shifted(jb.rules.QL):
        def evaluate(self, z, k, key):
            return shifted(z[0])

    study = jb.Experiment(kind="estimators", seeds=4, variables=2, agents={"A": {"rule": Shifted}})
    before = jb.run(study, report=False)
    offset[0] = 7.0
    np.testing.assert_allclose(jb.run(study, report=False)["bias"], before["bias"] + 7, rtol=1e-6)


class Paying(probes.Fleeting):
    def __init__(self, pay=1.0):
        self.pay = pay

    def step_env(self, key, state, action, params):
        observation, state, _, _, info = super().step_env(key, state, action, params)
        return observation, state, self.pay, True, info


@pytest.mark.slow
def test_an_environment_object_counts_with_its_own_attributes(write):
    def run(task):
        agents = {"DQN": {"widths": [4]}}
        options = {"steps": 3, "records": 1, "seeds": 1, "evaluation": {"episodes": 0}}
        experiment = jb.Experiment(env=jb.envs.make(task), agents=agents, **options)
        return jb.run(experiment, out="out", report=False)["return"].item()

    assert [run(Paying()), run(Paying(3.0))] == [1, 3]
    assert "cannot rerun" not in Path("out/replaced/1/experiment.toml").read_text()
    assert jb.run("out/replaced/1/experiment.toml", report=False)["return"].item() == 1
    first_line = Path("out/experiment.toml").read_text().splitlines()[0]
    assert "cannot rerun" in first_line and "Paying(pay=3.0)" in first_line
    with pytest.raises(jb.UserError, match=r"Paying\(pay=3.0\) was a Python object"):
        jb.run("out/experiment.toml")


@pytest.mark.parametrize("code", [{"torso": nn.Dense(3)}, {"learning_rate": lambda count: 0.1}])
def test_a_stored_experiment_says_when_it_has_lost_an_object(write, code):
    text = jb.Experiment(steps=1, env="chain", agents={"DQN": code}).to_toml()
    assert text.startswith("# This file cannot rerun")
    with pytest.raises(jb.UserError, match="was a Python object"):
        jb.plan(write("e.toml", text))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["precision", "back end", "setting"])
def test_the_run_says_what_has_changed(write, monkeypatch, caplog, change):
    experiment = jb.Experiment(episodes=2, seeds=1, env="chain", agents={"QL": {}})
    jb.run(experiment, report=False)
    trained = []
    if change == "back end":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if change == "precision":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    changes = {"env.std": 2} if change == "setting" else {}
    jb.run(experiment, set=changes, report=False, progress=trained.append)
    said = {
        "precision": "NVIDIA_TF32_OVERRIDE was unset and is 0",
        "back end": "back end was cpu and is gpu",
        "setting": "std was 1.0 and is 2.0",
    }
    assert trained and f"Training QL on chain from the start: {said[change]}" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "other"),
    [
        ("jax_default_prng_impl", "unsafe_rbg"),
        ("jax_threefry_partitionable", False),
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_numpy_dtype_promotion", "strict"),
    ],
)
def test_a_seed_means_one_run_whatever_jax_is_set_to(write, setting, other):
    agent = jb.agents.Tabular(initial_std=1.0)
    experiment = jb.Experiment(episodes=5, seeds=2, env="chain", agents={"A": agent})
    expected, before = jb.run(experiment, out="a", report=False), jax.config.values[setting]
    jax.config.update(setting, other)
    try:
        xr.testing.assert_equal(jb.run(experiment, out="b", report=False), expected)
        _, metrics = jb.train(agent, jb.envs.Chain(), jax.random.key(1), episodes=5)
    finally:
        jax.config.update(setting, before)
    np.testing.assert_allclose(metrics["rmse"], expected["rmse"][0, 1], rtol=1e-6)


def test_a_subclass_may_change_what_is_traced_and_keeps_the_ranges_that_it_only_repeats():
    class Soft(jb.rules.EBQL):
        members: int = 4
        split: float = 1.0

    agents = {"A": {"rule": Soft, "sweep": {"split": [1, 2.5]}}}
    experiment = jb.Experiment(episodes=1, env="chain", agents=agents)
    assert len(jb.plan(experiment).groups) == 1
    z = jnp.arange(4.0)[:, None]
    select = jax.vmap(lambda split: Soft(split=split).select(z, 0))
    assert select(jnp.array([1.0, 3.0])).tolist() == [0, 1]
    with pytest.raises(jb.UserError, match="members: expected int >= 1"):
        expand(experiment.override({"agents.A.members": 0}))


@pytest.mark.parametrize("decorate", [flax.struct.dataclass, dataclasses.dataclass(frozen=True)])
def test_a_rule_may_be_decorated_out_of_habit(decorate):
    @decorate
    class Lower(jb.rules.Maxmin):
        weight: float = 0.5

    jb.testing.check_rule(Lower(members=2, weight=0.1))
    assert jax.tree.leaves(Lower(weight=0.1)) == [0.1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        Lower().weight = 1


def test_flaxs_static_fields_are_static():
    @flax.struct.dataclass
    class Rule(jb.rules.QL):
        power: float = flax.struct.field(pytree_node=False, default=2.0)

    assert jax.tree.leaves(Rule()) == []


@pytest.mark.slow
def test_lists_folders_and_dicts_will_do_where_users_give_them(write):
    experiment = jb.Experiment(episodes=4, seeds=3, env="chain", agents={"QL": {}, "DQL": {}})
    datasets = [jb.run(experiment, out=out, report=False) for out in "ab"]
    assert str(jb.compare(("a", "b"))) == str(jb.compare("a", "b"))
    assert len(jb.compare(datasets).scores) == 4
    assert jb.plot(Path("a"), "regret").axes
    given = jb.agents.Tabular(), jb.envs.GridWorld(size=6), jax.random.key(0)
    _, metrics = jb.train(*given, steps=4, evaluation={"Every": 2})
    assert np.isnan(metrics["regret"]).tolist() == [True, False] * 2
    with pytest.raises(jb.UserError, match=r"evaluation: unknown key 'episode'"):
        jb.train(*given, steps=4, evaluation={"episode": 2})


class Weights(NamedTuple):
    scale: float


class Around(jb.rules.QL):
    inner: jb.rules.Rule = jb.rules.QL()
    weights_of: Weights = Weights(1.0)

    def evaluate(self, z, k, key):
        return self.weights_of.scale * self.inner.evaluate(z, k, key) + 100


class Shift(jb.rules.QL):
    by: float = 0.0

    def evaluate(self, z, k, key):
        return z[0] + self.by


@pytest.mark.slow
def test_settings_inside_settings_are_trained_and_told_apart(write):
    line = jb.Experiment.load(write("e.toml", LINE))
    rules = {
        101: Around(),
        103: Around(inner=Shift(by=2.0)),
        104: Around(inner=Shift(by=3.0)),
        108: Around(inner=Shift(by=3.0), weights_of=Weights(2.0)),
    }
    for expected, rule in rules.items():
        agent = jb.agents.Tabular(rule=rule, learning_rate=1.0)
        assert value(line.override({"agents.mine": agent})) == expected
    assert jb.load("out")["agent"].item() == "Mine"


def test_a_rules_field_may_not_hide_the_rule():
    class Hiding(jb.rules.QL):
        rule: jb.rules.Rule = jb.rules.QL()

    with pytest.raises(jb.UserError, match="Hiding: no field may be called rule"):
        jb.Experiment(agents={"A": {"rule": Hiding()}})


def test_a_helper_that_the_user_has_imported_from_elsewhere_is_read_anew(write, monkeypatch):
    write_rule(write, "lab", "SCALE * z[0]", "from afar import SCALE")
    write("elsewhere/afar.py", "SCALE = 2")
    monkeypatch.syspath_prepend("elsewhere")
    monkeypatch.setitem(sys.modules, "afar", importlib.import_module("afar"))
    write("elsewhere/afar.py", "SCALE = 30")
    assert value("lab/e.toml") == 30


@pytest.mark.slow
def test_a_library_outside_site_packages_is_imported_once(write, monkeypatch):
    write_rule(write, "lab", "z[0]", "import a_library")
    write("target/a_library-1.0.dist-info/METADATA", "")
    write("target/a_library.py", "print('imported', file=open('imports.txt', 'a'), flush=True)")
    monkeypatch.syspath_prepend(Path("target").resolve())
    assert value("lab/e.toml") == value("lab/e.toml") == 1
    assert Path("imports.txt").read_text() == "imported\n"


def test_a_policy_says_when_its_code_has_changed(write, caplog):
    write_rule(write, "lab", "z[0]")
    value("lab/e.toml", set={"keep_parameters": True})
    jb.load_policy("out")
    assert "has changed" not in caplog.text
    write_rule(write, "lab", "2 * z[0]")
    jb.load_policy("out")
    assert "has changed since Mine on finite_mdp was trained" in caplog.text
