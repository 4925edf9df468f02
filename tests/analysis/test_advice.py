"""Advice for each kind of axis, the values that refinement adds, and the formatting of parameter counts."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skdd.analysis import extract_curves, select_next_values, summarize

FLAT = [0.3] * 4


def summarize_axis(along, values, train_error, val_error=FLAT, columns=None, **options):
    table = pd.DataFrame({along: values, "train_error": train_error, "val_error": val_error} | (columns or {}))
    return summarize(table, along, n_val=100_000, **options)


def get_actions(*arguments, **options):
    """Return the part of the advice after its last colon."""
    return summarize_axis(*arguments, **options)["advice"].item().rpartition(": ")[2].removesuffix(".")


@pytest.mark.parametrize(
    ("along", "values", "expected"),
    [
        ("width", [1, 2, 4, 8], "add higher values of width"),
        ("freeze_level", [2, 3, 4, 5], "add lower values of freeze_level"),
        ("net__freeze_level", [0, 1, 2, 3], "use fewer samples"),
        ("train_size", [10, 20, 40, 80], "add lower values of train_size"),
        ("label_noise", [0.1, 0.2, 0.3, 0.4], "add lower values of label_noise"),
        ("label_noise", [0, 0.1, 0.2, 0.3], "use fewer samples"),
        ("trainable_fraction", [0, 0.001, 0.01, 0.1], "add higher values of trainable_fraction"),
        ("trainable_fraction", [0, 0.01, 0.1, 1], "use fewer samples"),
        ("lora_rank", [0, 1, 2, 4], "add higher values of lora_rank"),
        ("n_trainable_params", [10, 20, 40, 80], "add settings that train more parameters"),
        ("epoch", [1, 2, 3, 4], "train longer, raise lr, or freeze less if anything is frozen"),
    ],
)
def test_advice_without_interpolation_adds_capacity_within_the_range_of_the_axis(along, values, expected):
    assert get_actions(along, values, 0.2) == expected


@pytest.mark.parametrize(
    ("along", "values", "levels", "expected"),
    [
        ("width", [2, 4, 8, 16], None, "add lower values of width, or use more samples"),
        ("width", [1, 2, 4, 8], None, "use more samples"),
        ("freeze_level", [1, 2, 3, 4], range(6), "add higher values of freeze_level, or use more samples"),
        ("freeze_level", [2, 3, 4, 5], range(6), "use more samples"),
        ("train_size", [10, 20, 40, 80], None, "add higher values of train_size, or add label noise"),
        ("trainable_fraction", [0, 0.01, 0.1, 1], None, "use more samples"),
        ("lora_rank", [1, 2, 4, 8], None, "add lower values of lora_rank, or use more samples"),
        ("lora_rank", [0, 1, 2, 4], None, "use more samples"),
        ("transfer_level", [0, 1, 2, 3], None, "use more samples"),
        ("epoch", [1, 2, 3, 4], None, "evaluate earlier, lower lr, or use more samples"),
    ],
)
def test_advice_when_every_point_interpolates_stays_within_the_range_of_the_axis(along, values, levels, expected):
    assert get_actions(along, values, 0.0, levels=levels) == expected


@pytest.mark.parametrize(
    ("along", "train_error", "expected"),
    [
        ("lr", [0.5, 0.4, 0.3, 0.2], "add higher values of lr"),
        ("lr", [0.2, 0.3, 0.4, 0.5], "add lower values of lr"),
        ("lr", [0.5, 0.2, 0.3, 0.9], "use fewer samples"),
        ("lr", [0, 0, 0.3, 0.9], "pass capacity='decreasing'"),
        ("transfer_level", [0.2, 0.3, 0.4, 0.5], "add lower values of transfer_level"),
        ("transfer_level", [0.5, 0.4, 0.3, 0.2], "add higher values of transfer_level if the network has more stages"),
    ],
)
def test_advice_follows_the_training_error_if_the_capacity_direction_is_unknown(along, train_error, expected):
    assert get_actions(along, [1, 2, 3, 4], train_error) == expected


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"freeze_level": 0}, "use fewer samples"),
        ({"freeze_level": 3}, "freeze less"),
        ({"freeze_level": 0, "trainable_fraction": 0.1}, "raise trainable_fraction"),
        ({"freeze_level": 0, "lora_rank": 2}, "raise lora_rank"),
    ],
)
def test_advice_along_epochs_names_the_setting_that_limits_capacity(columns, expected):
    assert get_actions("epoch", [1, 2, 3, 4], 0.2, columns=columns) == f"train longer, raise lr, or {expected}"


@pytest.mark.parametrize("train_error", [np.nan, 0.0, 0.2, [0, 0, 0.2, 0.3]])
def test_error_that_rises_with_train_size_advises_larger_sizes(train_error):
    actions = get_actions("train_size", [10, 20, 40, 80], train_error, [0.5, 0.3, 0.35, 0.4])
    assert actions == "add higher values of train_size"


@pytest.mark.parametrize(
    ("fractions", "at_epoch", "expected"),
    [
        ([0.01, 0.1, 0.2, 0.5], None, "add higher values of trainable_fraction, or train longer"),
        ([0.01, 0.1, 0.2, 1], None, "use fewer samples, or train longer"),
        ([0.01, 0.1, 0.2, 1], 1, "use fewer samples, or pass at_epoch='last'"),
    ],
)
def test_advice_on_overfitting_along_a_parameter(fractions, at_epoch, expected):
    options = {"columns": {"epoch": np.repeat([1, 2], 4)}, "at_epoch": at_epoch}
    assert get_actions("trainable_fraction", fractions * 2, np.nan, [0.3, 0.2, 0.3, 0.4] * 2, **options) == expected


@pytest.mark.parametrize(
    ("along", "values", "expected"),
    [
        ("trainable_fraction", [0, 0.0001, 0.01, 1], "0.00032, 0.001, 0.0032"),
        ("trainable_fraction", [0.1, 0.4, 0.8, 1], "0.477, 0.57, 0.68"),
        ("lora_rank", [0.0, 1.0, 16.0, 32.0], "2, 4, 8"),
    ],
)
def test_coarse_step_advice_uses_the_spacing_of_the_axis(along, values, expected):
    assert get_actions(along, values, [0.3, 0.2, 0, 0]) == f"add {along} {expected}, or pass refine=3"


def test_refine_is_not_advised_if_it_would_refine_another_axis():
    columns = {"lr": np.repeat([1, 2, 3, 4, 5], 4)}
    summary = summarize_axis("width", [1, 2, 32, 64] * 5, [0.3, 0.2, 0, 0] * 5, FLAT * 5, columns)
    assert summary["advice"].str.endswith("add width 4, 8, 16.").all()


def select_threshold_value(along, low, high, is_integer):
    table = pd.DataFrame({along: [low, high], "train_error": [0.3, 0], "val_error": 0.3})
    (curve,) = extract_curves(table, along, by=[]).curves
    return [value for value, _ in select_next_values(curve, "increasing", 0, 3, is_integer, along=along)]


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.floats(1e-6, 0.9), st.floats(1.1, 100), st.integers(0, 64), st.integers(2, 64))
def test_added_fractions_are_geometric_means_and_added_ranks_are_integers(fraction, ratio, rank, rank_step):
    high = min(fraction * ratio, 1)
    (value,) = select_threshold_value("net__trainable_fraction", fraction, high, False)
    assert np.log(value / fraction) / np.log(high / fraction) == pytest.approx(0.5, abs=0.03)
    (value,) = select_threshold_value("lora_rank", float(rank), float(rank + rank_step), False)
    assert isinstance(value, int) and rank < value < rank + rank_step


def test_fraction_between_the_integers_0_and_1_is_added():
    assert select_threshold_value("trainable_fraction", 0, 1, True) == [0.1]


def test_advice_along_parameter_count_names_values_of_the_method():
    columns = {"lora_rank": [0, 1, 16, 32]}
    arguments = "n_trainable_params", [1290, 5834, 73_994, 146_698], [0.3, 0.2, 0, 0]
    assert get_actions(*arguments, columns=columns) == "add lora_rank 2, 4, 8"
    assert (
        get_actions(*arguments[:2], 0.2, columns={"freeze_level": [5, 4, 3, 2]}) == "add lower values of freeze_level"
    )
    assert get_actions(*arguments[:2], 0.2, columns={"trainable_fraction": [0, 0.1, 0.5, 1]}) == "use fewer samples"


@pytest.mark.parametrize("curve_count", [1, 2])
def test_parameter_counts_print_with_thousands_separators(curve_count):
    counts, columns = [1290, 54_000, 1_526_474, 11_171_146], {"model": np.repeat(["a", "b"][:curve_count], 4)}
    train_error, val_error = [0.3, 0.1, 0, 0] * curve_count, [0.3, 0.4, 0.5, 0.2] * curve_count
    summary = summarize_axis("n_trainable_params", counts * curve_count, train_error, val_error, columns, by=["model"])
    assert summary["peak"].tolist() == [1_526_474] * curve_count
    for text in (repr(summary), summary._repr_html_()):
        assert all(count in text for count in ("1,290", "1,526,474", "11,171,146")) and "e+0" not in text


def test_inconclusive_verdict_advises_its_repeat_count():
    table = pd.DataFrame({"width": [1, 2, 3, 4], "val_error": [0.508, 0.562, 0.571, 0.530]})
    row = summarize(table, "width", n_val=1000).iloc[0]
    assert row["shape"] == "inconclusive" and row["advice"] == f"Run {row['required_repeats']:g} repeats in all."
