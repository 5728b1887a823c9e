"""The suite's tasks and references by hand, and what each rule gets to try."""

import jax
import numpy as np
import pytest

import jaxrl_bias as jb
from jaxrl_bias.analysis.ranking import references
from jaxrl_bias.envs.suite import TASKS
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.experiment.suite import PARTS, QUICK, WHOLE, entrants
from jaxrl_bias.experiment.tuning import Choice, Range, candidates, rule_space
from jaxrl_bias.rules import EBQL, RULES, Maxmin, Rule


def task(name):
    return jb.envs.make(f"suite/{name}-v1")


@pytest.mark.parametrize(
    ("name", "taking", "pairs"),
    [
        ("optimism", [-0.4, -0.2], 2 * (2 + 8)),
        ("pessimism", [0.2, 0.4], 2 * (2 + 8)),
        ("both", [-0.4, -0.2, 0.2, 0.4], 4 * (2 + 8)),
        ("actions", [-0.4, -0.2, 0.2, 0.4], 4 * (2 + 32)),
        ("noise", [-0.4, -0.2, 0.2, 0.4], 4 * (2 + 8)),
        ("skew", [-0.4, -0.2, 0.2, 0.4], 4 * (2 + 8)),
        ("horizon", [-2.2, 2.2], 2 * (2 + 11 * 4)),
        ("network", [-1.2, 1.2], 2 * (2 + 3 * 4)),
    ],
)
def test_a_gamble_is_worth_its_best_action_at_each_step(name, taking, pairs):
    q = np.asarray(task(name).q_star())
    assert q[: len(taking), :2] == pytest.approx(np.c_[taking, np.zeros(len(taking))], abs=1e-6)
    assert np.isfinite(q).sum() == pairs


def test_skewed_rewards_differ_from_gaussian_ones_only_in_their_shape():
    tables = task("skew").tables()
    chances, rewards = (np.asarray(x[4:8, 0]) for x in (tables.probability, tables.reward))
    means = (chances * rewards).sum(1)
    assert (chances * (rewards - means[:, None]) ** 2).sum(1) == pytest.approx(1)
    assert means == pytest.approx([-0.4, -0.2, 0.2, 0.4], abs=1e-6)
    assert chances[:, 0] == pytest.approx(0.1)
    assert rewards[:, 0] - means == pytest.approx([-3, -3, 3, 3])


def test_the_random_task_is_three_garnets():
    garnets = [jb.envs.Garnet(states=8, branching=2, discount=0.9, seed=i) for i in range(3)]
    expected = np.concatenate([garnet.q_star() for garnet in garnets])
    np.testing.assert_allclose(task("random").q_star()[:, :4], expected, rtol=1e-6)


def test_the_references_are_those_of_acting_at_random_and_of_guessing_zero():
    # At random, a gamble of mean m > 0 is taken half the time, and then pays (m − 7m) / 8.
    assert references("suite/pessimism-v1")["regret"] == pytest.approx(0.3 * (1 + 0.75 / 2))
    assert references("suite/optimism-v1")["regret"] == pytest.approx(0.3 / 2)
    # Of each gamble's ten pairs, nine are worth its mean.
    assert references("suite/optimism-v1")["rmse"] == pytest.approx(np.sqrt(0.9 * 0.1))


def test_every_task_is_in_a_file_and_all_tables_of_one_size_share_a_program():
    (ql,) = [entrant for entrant in entrants([], WHOLE, "0:4") if entrant.label == "QL"]
    tables, network = (expand(ql.experiments[part]).configurations for part in PARTS)
    assert {c.env_name for c in tables + network} == set(TASKS)
    assert len({c.structure for c in tables}) == 1
    assert len(tables) == 8 * len(network) == 8 * WHOLE.candidates


@pytest.mark.parametrize("budget", [QUICK, WHOLE], ids=["quick", "whole"])
def test_every_rule_tries_the_same_step_sizes_and_explorations(budget):
    field = entrants([], budget, "0:4")
    assert len(field) == len(RULES)
    for part in budget.parts:
        sweeps = [e.experiments[part].document["agents"][e.label]["sweep"] for e in field]
        tried = {(tuple(sweep["learning_rate"]), tuple(sweep["epsilon"])) for sweep in sweeps}
        ((rates, epsilons),) = tried
        assert len(set(rates)) == len(epsilons) == budget.candidates


class Mine(Rule):
    caution: float = 0.5
    ranges = {"caution": (0, 2)}  # noqa: RUF012


def test_a_range_is_covered_evenly_or_geometrically():
    points = candidates(Mine, {}, {"rate": Range(1e-4, 1)}, {"caution": Range(0, 2)}, 4)
    assert sorted(point["caution"] for point in points) == [0.25, 0.75, 1.2, 1.8]
    assert sorted(point["rate"] for point in points) == [0.00032, 0.0032, 0.032, 0.32]
    assert Range(0.99, 0.999).at(0.5) == pytest.approx(0.9945)  # two digits of the range's width


def test_a_subclass_inherits_ranges_except_for_the_fields_that_it_changes():
    class Three(Mine):
        members = 3

    class Repeats(Mine):
        members: int = 5

    class Wide(Rule):
        ranges = {"Members": (2, 50)}  # noqa: RUF012

    both = {"caution": Range(0, 2), "members": Choice([2, 5, 10])}
    assert rule_space(Mine, False) == rule_space(Repeats, False) == both
    assert rule_space(Three, False) == {"caution": Range(0, 2)}
    assert rule_space(Wide, False) == {"members": Choice([2, 10, 50])}
    assert rule_space(Maxmin, True) == {"members": Choice([2, 10])}


def test_version_1_fixes_what_the_built_in_rules_try():
    sizes, drop = {"members": Choice([2, 5, 10])}, {"drop": Range(0, 5)}
    tqc = drop | {"members": Choice([2]), "atoms": Choice([10])}
    sooner = {"observe_after": 200, "observe_every": 100, "observe_window": 500}
    assert {name: rule_space(cls, False) for name, cls in RULES.items()} == {
        **{name: {} for name in ("ql", "dql")},
        **dict.fromkeys(("ebql", "averaged", "maxmin", "redq", "adaptive_ebql"), sizes),
        **{name: {"inverse_temperature": Range(1, 100)} for name in ("softmax", "mellowmax")},
        "weighted_double": {"c": Range(0.1, 10)},
        "pessimistic": sizes | {"pessimism": Range(0, 1)},
        "tqc": tqc,
        "adaptive_tqc": tqc | {name: Choice([steps]) for name, steps in sooner.items()},
    }


def test_settings_that_contradict_each_other_cost_no_budget():
    class Split(EBQL):
        split = 3

    points = candidates(Split, {}, PARTS["tables"], rule_space(Split, False), 8)
    assert len(points) == 8 and {point["members"] for point in points} == {5, 10}


def test_an_objects_own_values_are_not_tuned_and_its_label_is_not_a_built_in_ones():
    mine, *rivals = entrants([EBQL(members=25)], QUICK, "0:4")
    section = mine.experiments["tables"].document["agents"]["EBQL (yours)"]
    assert section["members"] == 25 and "members" not in section["sweep"]
    assert "as they were given" in mine.remarks[0]
    labelled, plain, *_ = entrants([{"Five": EBQL(members=5)}, Mine()], QUICK, "0:4")
    assert labelled.experiments["tables"].document["agents"]["Five"]["members"] == 5
    assert "caution" in plain.experiments["tables"].document["agents"]["Mine"]["sweep"]
    assert "EBQL" in [rival.label for rival in rivals]


def test_the_user_is_told_what_holds_a_rule_back():
    class Late(Rule):
        drop: float = 0.1

        def observe(self, bias):
            return self

    untuned, late = entrants([Late], QUICK, "0:4")[0].remarks
    assert "Late's drop was not tuned" in untuned and "step 25,000" in late
    assert not entrants([Mine], QUICK, "0:4")[0].remarks


def rule_with(**members):
    return type("Bad", (Mine,), members)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([rule_with(ranges={"cauton": (0, 1)})], "Bad: ranges: .*Did you mean 'caution'"),
        ([rule_with(ranges={"caution": (1, 0)})], r"caution: expected \(low, high\)"),
        ([rule_with(ranges={"caution": ("a", "b")})], "caution: expected float"),
        ([rule_with(ranges=[0, 1])], "expected a dict"),
        ([type("Bad", (EBQL,), {"split": 20})], "too few settings .* must be below members"),
        ([rule_with(needs_double=True)], "needs selecting and evaluating to differ"),
        ([rule_with(evaluate=lambda self, z, k, key: z)], "must return a vector"),
        ([Mine, Mine()], "two rules are called Mine"),
        (["eqbl"], "Did you mean 'ebql'"),
        (["nowhere:Rule"], "cannot import"),
        ([jax.numpy.mean], "a subclass of Rule"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(rules, message, tmp_path):
    with pytest.raises(jb.UserError, match=message):
        jb.score(*rules, quick=True, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def points_of(**sweep):
    agents = {"EBQL": {"sweep": sweep}}
    grid = expand(
        jb.Experiment(steps=1, env="chain", defaults={"sweep": {"epsilon": [0, 1]}}, agents=agents)
    )
    return [tuple(c.swept["agent"].values()) for c in grid.configurations]


def test_lists_that_go_together_are_paired_and_still_crossed_with_other_sections():
    found = points_of(together=True, members=[3, 3, 9], split=[1, 2, 1])
    assert found == [(e, *pair) for e in (0, 1) for pair in [(3, 1), (3, 2), (9, 1)]]
    assert len(points_of(together=False, members=[3, 9], split=[1, 2])) == 8


def test_an_agent_that_takes_only_some_of_the_lists_runs_each_setting_once():
    sweep = {"together": True, "epsilon": [0.1, 0.1, 0.2], "members": [2, 5, 2]}
    experiment = jb.Experiment(
        steps=1, env="chain", defaults={"sweep": sweep}, agents={"QL": {}, "EBQL": {}}
    )
    assert [c.label for c in expand(experiment).configurations] == ["QL"] * 2 + ["EBQL"] * 3


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"members": [3, 9], "split": [1]}, "members has 2, split has 1"),
        ({"members": [3, 3], "split": [1, 1.0]}, "a combination twice"),
        ({"members": [3, 9], "rule": ["ebql", "maxmin"]}, "rule cannot go in step"),
    ],
)
def test_lists_that_cannot_go_together_are_refused(sweep, message):
    with pytest.raises(jb.UserError, match=message):
        points_of(together=True, **sweep)
