"""What a release stored opens whole, and its outdated figures are never taken for current ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jaxrl_bias as jb
from jaxrl_bias.report.cautions import banners
from jaxrl_bias.report.final import final_table
from jaxrl_bias.report.page import write_report
from jaxrl_bias.results import store
from jaxrl_bias.results.summary import summary_csv

STORED = Path(__file__).parent / "stored"
TABLES, DEEP = STORED / "format_1", STORED / "format_1_deep"


def test_tabular_results_of_format_one_open_as_they_were(tmp_path):
    dataset = jb.load(TABLES)
    assert dataset["agent"].values.tolist() == ["QL", "EBQL", "EBQL"]
    np.testing.assert_array_equal(dataset["members"], [np.nan, 2, 3])
    assert summary_csv(dataset) == (TABLES / "summary.csv").read_bytes()
    assert "EBQL" in write_report(dataset, tmp_path).read_text(encoding="utf-8")
    xr.testing.assert_equal(jb.merge(TABLES, out=tmp_path / "again", report=False), dataset)


@pytest.mark.parametrize("folder", [TABLES, DEEP], ids=lambda folder: folder.name)
def test_no_figure_of_format_one_is_lost(folder):
    raw, loaded = xr.load_dataset(folder / "results.nc"), jb.load(folder)
    is_deep = raw["env"].str.startswith("gymnax")
    for name, variable in raw.variables.items():
        renamed = loaded.variables.get(f"legacy_{name}")
        found = loaded.variables.get(name, renamed)
        if renamed is not None:
            found = renamed.where(is_deep.variable, found)
        assert found.equals(variable), name


def test_format_ones_deep_errors_go_by_other_names(tmp_path):
    dataset = jb.load(DEEP)
    for name in ("bias", "rmse", "value"):
        assert dataset[f"{name}_count"][:, -1].values.tolist() == [3, 3, 0, 0]
        assert dataset[f"legacy_{name}_count"][:, -1].values.tolist() == [0, 0, 3, 3]
    assert "normalized_bias" not in dataset
    assert "itself biased" in write_report(dataset, tmp_path).read_text(encoding="utf-8")
    assert "itself biased" in str(jb.compare(dataset, metric="bias"))
    with pytest.raises(jb.UserError, match=r"there is no normalized_bias.*run them again"):
        jb.plot(dataset, "normalized_bias")
    merged = jb.merge(DEEP, out=tmp_path / "merged", report=False)
    xr.testing.assert_identical(jb.load(tmp_path / "merged"), merged)
    assert "itself biased" in str(jb.compare(merged))


@pytest.mark.slow
def test_they_are_neither_reused_nor_pooled_with_new_ones(tmp_path):
    folder = Path(shutil.copytree(DEEP, tmp_path / "results"))
    new = jb.run(folder / "experiment.toml", out=folder, report=False)
    assert "legacy_bias" not in new and (new["bias_count"] == 3).all()
    assert (folder / "replaced/1/results.nc").read_bytes() == (DEEP / "results.nc").read_bytes()
    with pytest.raises(jb.UserError, match="different experiment"):
        jb.merge(DEEP, folder, out=tmp_path / "merged")
    scores = jb.compare(DEEP, folder, metric="bias").scores
    assert scores.query("task == 'gymnax/CartPole-v1'")["seeds"].tolist() == [0, 0, 3, 3]


def test_format_ones_bias_ranks_nothing_where_chains_cancel():
    assert "bias" not in final_table(jb.load(TABLES))
    assert "the report leaves them out" in str(list(banners(jb.load(TABLES))))
    with pytest.raises(jb.UserError, match="cancels between start states"):
        jb.compare(TABLES, metric="bias")
    assert jb.compare(TABLES).metric == "optimal_action"


def test_a_users_metric_is_not_taken_for_one_that_is_built_in_since(tmp_path):
    raw = xr.load_dataset(TABLES / "results.nc")
    raw = raw.rename({n: n.replace("target_rmse", "regret") for n in raw if "target_rmse" in n})
    raw.attrs["metrics"] = raw.attrs["metrics"].replace("target_rmse", "regret")
    (tmp_path / "results.nc").write_bytes(store.to_bytes(raw))
    assert "legacy_regret" in json.loads(jb.load(tmp_path).attrs["metrics"])
    assert jb.compare(tmp_path).metric == "optimal_action"


def test_format_ones_kept_parameters_act_as_they_did():
    act = jb.load_policy(DEEP, seed=1, agent="DQN", env="gymnax/CartPole-v1")
    actions = [int(act(x)) for x in 9 * np.r_[np.eye(4), -np.eye(4)]]
    assert actions == [1, 1, 1, 0, 0, 0, 0, 1]  # as that release gave them
