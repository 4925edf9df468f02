"""`compare_curves`: its estimates, intervals, pairing and error rate."""

import numpy as np
import pandas as pd
import pytest
from comparison_rates import NULL_CASES, measure_rate, simulate_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.tree import DecisionTreeClassifier

from skdd import DoubleDescentCurve
from skdd.analysis import compare_curves


def make_arm(arm, height=0.1, position=6, threshold=6, along="width", x=range(1, 13), repeats=range(3), gain=0.0):
    """Return runs with a triangular peak. With `gain`, each repeat's peak is that much higher than the last one's."""
    x, rng = np.array(x), np.random.default_rng(ord(arm))
    triangle = (1 - abs(x - position) / 3).clip(0)
    return pd.concat(
        pd.DataFrame({"arm": arm, "repeat": repeat, along: x, "train_error": 0.1 * (x < threshold)}).assign(
            val_error=0.3 + (height + gain * repeat) * triangle + rng.normal(0, 2e-4, len(x))
        )
        for repeat in repeats
    )


def compare_arms(*arms, **options):
    return compare_curves(pd.concat(arms), "arm", **options).set_index("quantity")


@pytest.mark.parametrize("along", ["width", "epoch"])
def test_differences_have_the_true_values(along):
    table = compare_arms(make_arm("a", 0.1, 4, 4, along), make_arm("b", 0.15, 8, 9, along))
    assert table["difference"].tolist() == pytest.approx([0.05, 4, 5], rel=0.02) and table["significant"].all()
    assert (table["low"] < [0.05, 4, 5]).all() and (table["high"] > [0.05, 4, 5]).all()
    assert table["reference_value"].tolist() == pytest.approx([0.1, 4, 4], rel=0.02)


def test_repeats_are_paired_by_label():
    first = make_arm("a", gain=0.03)
    assert compare_arms(first, make_arm("b", 0.11, gain=0.03, repeats=[2, 0, 1]))["significant"]["height"]
    unpaired = make_arm("b", 0.11, gain=0.03).eval("repeat = repeat + 10")
    assert not compare_arms(first, unpaired)["significant"]["height"]


def test_a_peak_in_one_arm_differs_in_height_and_has_no_position():
    table = compare_arms(make_arm("a"), make_arm("b", height=0))
    assert table["significant"].tolist() == [True, False, False] and table["note"]["peak"] == "arm: no significant peak"


def test_a_threshold_beyond_the_axis_gives_a_bound():
    row = compare_arms(make_arm("a"), make_arm("b", threshold=99)).loc["threshold"]
    assert 0 < row["low"] < 6 and row["high"] == np.inf and np.isnan(row["difference"]) and row["significant"]
    assert not compare_arms(make_arm("a", threshold=99, x=range(1, 8)), make_arm("b", threshold=12))["significant"][
        "threshold"
    ]


def test_different_grids_and_lengths_are_no_difference():
    options = {"threshold": 4.5, "repeats": range(30)}
    assert not compare_arms(make_arm("a", **options), make_arm("b", x=[2, 4, 6, 9, 12], **options))["significant"].any()
    long_arm, short_arm = make_arm("a", along="epoch"), make_arm("b", along="epoch", x=range(1, 9))
    assert not compare_arms(long_arm, short_arm)["significant"].any()


def test_a_point_that_only_one_arm_has_at_the_tip_is_no_difference_in_height():
    coarse_arm = make_arm("b", x=[1, 3, 5, 7, 9, 12])
    assert compare_arms(make_arm("a"), coarse_arm)["difference"]["height"] == pytest.approx(0, abs=0.001)


def test_each_arm_is_compared_with_the_reference_within_each_setting():
    arms = [
        make_arm(arm, height * size).assign(train_size=size, lr=height)
        for arm, height in {"a": 0.05, "b": 0.1, "c": 0.2}.items()
        for size in (1, 2)
    ]
    heights = compare_arms(*arms, along="width", reference="b").loc["height"]
    assert heights[["train_size", "arm"]].to_numpy().tolist() == [[1, "a"], [1, "c"], [2, "a"], [2, "c"]]
    assert heights["difference"].tolist() == pytest.approx([-0.05, 0.1, -0.1, 0.2], abs=0.001)


def test_methods_are_arms_along_the_parameter_count():
    first, second = make_arm("a", 0.1, along="rank"), make_arm("b", 0.2, along="fraction")
    table = pd.concat([first.eval("n_trainable_params = rank"), second.eval("n_trainable_params = fraction")])
    row = compare_curves(table.drop(columns="arm"), "method", "n_trainable_params").iloc[0]
    assert (row["reference"], row["method"], row["difference"]) == ("rank", "fraction", pytest.approx(0.1, abs=0.001))


def test_a_sweep_is_compared_like_its_results():
    grid = {"max_depth": [1, 3, 20], "criterion": ["gini", "entropy"], "random_state": [0, 1], "train_size": [60]}
    sweep = DoubleDescentCurve(DecisionTreeClassifier(), grid, verbose=False).fit(*load_digits(return_X_y=True))
    table = compare_curves(sweep, "criterion")
    assert table["value"][2] == pytest.approx(20) and not table["significant"].any()
    assert table.equals(compare_curves(sweep.results_, "criterion", keys=sweep.keys_, n_val=sweep.n_val_))


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from(list(NULL_CASES)))
def test_exchanging_the_arms_negates_the_difference(seed, case):
    table = simulate_table(np.random.default_rng(seed), "width", 3, {"position": 0.3}, NULL_CASES[case])
    forward, backward = (compare_curves(table, "arm", "width", reference=arm) for arm in "ab")
    np.testing.assert_allclose(forward["difference"], -backward["difference"])
    assert forward["significant"].equals(backward["significant"])


def test_error_rate_and_power():
    rng = np.random.default_rng(0)
    assert np.mean([measure_rate(rng, 12, "width", 3, params, params) for params in NULL_CASES.values()]) <= 0.06
    assert measure_rate(rng, 10, "width", 8, {}, {"height": 0.1}, "height") >= 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "model"}, "no column 'model'"),
        ({"reference": "c"}, "reference must be one of"),
        ({"along": "arm"}, "must differ"),
        ({"by": "width", "along": "arm"}, "ordered axis"),
        ({"at_epoch": [1, 2]}, "one epoch"),
        ({}, "at least 2 repeats"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        compare_curves(pd.concat([make_arm("a", repeats=[0]), make_arm("b")]), **{"by": "arm"} | options)
