"""An xarray selection gives what running only that part gives."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import jaxrl_bias as jb
from jaxrl_bias.experiment.expansion import expand

ENV = {"name": "meta_chain", "means": [-0.5, 0.25, 1.0], "sweep": {"std": [1, 2]}}
AGENTS = {"QL": {"sweep": {"epsilon": [0.1, 0.5]}}, "EBQL": {"rule": "ebql"}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(**changes):
        document = {"episodes": 40, "records": [10, 20, 30, 40], "seeds": 12, "env": ENV}
        source = jb.Experiment(**document | {"agents": AGENTS} | changes)
        return jb.run(source, out=tmp_path_factory.mktemp("results"), report=False)

    return run


@pytest.fixture(scope="module")
def whole(run):
    return run()


def drawn(plot, *arguments):
    """Each line's label and points, and the extent of each band or bar."""
    ax = plot(*arguments, ax=Figure().add_subplot())
    lines = [line for line in ax.lines if not line.get_label().startswith("_")]
    shapes = [path.vertices for shape in ax.collections for path in shape.get_paths()]
    numbers = [np.ravel(x) for x in (*(line.get_xydata() for line in ax.lines), *shapes)]
    return [line.get_label() for line in lines], np.concatenate(numbers)


def assert_alike(selected, alone, metrics=("regret", "bias")):
    for metric in metrics:
        for frame in ("scores", "differences"):
            pd.testing.assert_frame_equal(
                *(getattr(jb.compare(d, metric=metric), frame) for d in (selected, alone)),
                atol=1e-5,
            )
        ours, theirs = (jb.best(d, metric) for d in (selected, alone))
        pd.testing.assert_frame_equal(ours.winners, theirs.winners, atol=1e-6)
        assert confirmed(ours) == confirmed(theirs)
        for plot, *more in (
            (jb.plot,),
            (jb.plot_sweep, "epsilon"),
            (jb.plot_map, "epsilon", "std"),
        ):
            ours, theirs = (drawn(plot, d, metric, *more) for d in (selected, alone))
            assert ours[0] == theirs[0]
            np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)


def confirmed(best):
    grid = expand(best.experiment)
    return (
        str(grid.seeds),
        grid.configurations[0].schedule.length,
        [(c.label, c.env.std, c.runnable.agent.epsilon) for c in grid.configurations],
    )


@pytest.mark.slow
def test_seeds(run, whole):
    alone = run(seeds="6:12")
    for selected in (
        whole.sel(seed=slice(6, None)),
        whole.isel(seed=[11, 7, 6, 9, 8, 10, 7]),
        whole.where(whole["seed"] >= 6, drop=True),
        whole.where(whole["seed"] >= 6),
        whole.drop_sel(seed=range(6)).transpose("episode", ...),
    ):
        assert_alike(selected, alone)
    assert_alike(whole.sel(seed=[1, 2, 5, 9]), run(seeds="1:3,5:6,9:10"))


def test_one_seed_is_drawn_and_cannot_be_compared(whole):
    one = whole.sel(seed=3)
    (line, *_) = jb.plot(one, "rmse", Figure().add_subplot()).lines
    np.testing.assert_allclose(line.get_ydata(), whole["rmse"][0, 3])
    with pytest.raises(jb.UserError, match="has one finished seed"):
        jb.compare(one)


@pytest.mark.slow
def test_times(run, whole):
    alone = run(episodes=20, records=[10, 20])
    for selected in (
        whole.sel(episode=slice(20)),
        whole.isel(episode=[1, 0]),
        whole.where(whole["episode"] <= 20),
    ):
        assert_alike(selected, alone)
    assert_alike(whole.sel(episode=20), run(episodes=20, records=1))


def test_configurations(run, whole):
    alone = run(env=ENV | {"sweep": {"std": [2]}}, agents={"QL": AGENTS["QL"]})
    indexed = whole.set_index(config=["agent", "std", "epsilon"])
    for selected in (
        whole.isel(config=[3, 4]),
        whole.where((whole["agent"] == "QL") & (whole["std"] == 2), drop=True),
        whole.where((whole["agent"] == "QL") & (whole["std"] == 2)),
        indexed.sel(agent="QL", std=2),
        indexed.sel(agent="QL").isel(config=[2, 3]),
    ):
        assert_alike(selected, alone)
    assert drawn(jb.plot, whole.isel(config=2), "rmse")[0] == ["EBQL"]


def test_a_start_keeps_its_name(whole):
    for selected in (whole.isel(start=2, config=0), whole.isel(start=[2], config=[0])):
        ax = jb.plot(selected, "bias_by_start", Figure().add_subplot())
        assert ax.get_title() == "meta_chain std=1\nmean=1"
        np.testing.assert_allclose(ax.lines[0].get_ydata(), whole["bias_by_start_mean"][0, :, 2])


def test_some_variables_will_do(whole):
    selected = whole[["regret", "diverged", "recorded"]]
    assert str(jb.compare(selected)) == str(jb.compare(whole))
    ours, theirs = (
        drawn(jb.plot_sweep, d, "rmse", "std") for d in (whole.drop_dims("seed"), whole)
    )
    np.testing.assert_array_equal(ours[1], theirs[1])


@pytest.mark.slow
def test_seeds_whose_curves_were_not_kept_are_said_to_be_missing(run):
    selected = run(curves_megabytes=0.01).sel(seed=slice(4, None))
    for finding in (jb.compare(selected), jb.best(selected)):
        assert "Of the seeds 0:12, only 0:7 have their own curves" in str(finding)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda d: jb.compare(d[["regret"]]), "has dropped recorded, diverged"),
        (lambda d: jb.best(d[["bias", "diverged", "recorded"]], "bias"), "cancels between"),
        (lambda d: jb.best(d.isel(config=[0, 4])), "not all scored on the same tasks"),
        (lambda d: jb.plot(d.isel(start=1, drop=True), "bias_by_start"), "there is no"),
        (lambda d: jb.compare(d["regret"]), "got a DataArray"),
        (lambda d: jb.compare(d.sel(seed=slice(50, None))), "holds no run"),
        (lambda d: jb.compare(d.sel(episode=slice(50, None))), "holds no record"),
        (lambda d: jb.compare(d.mean("seed", keep_attrs=True)), "has dropped seed"),
        (
            lambda d: jb.compare(
                xr.concat([d, d.assign_coords(seed=d["seed"] + 12)], "seed", "all")
            ),
            "jb.merge",
        ),
        (lambda d: jb.plot(d.isel(seed=[0, 1]), "bias_by_start"), "a selection of seeds"),
        (lambda d: jb.plot_sweep(d.isel(config=[2]), "rmse", "epsilon"), "none of these"),
    ],
)
def test_what_cannot_be_right_is_refused(whole, use, cause):
    with pytest.raises(jb.UserError, match=cause):
        use(whole)
