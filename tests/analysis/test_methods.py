"""The axis n_trainable_params, the results of a list of grids, and random_state as a repeat."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import ParameterGrid

from skdd.analysis import best_settings, extract_curves, summarize
from skdd.plot import ErrorCurveDisplay

COUNT = "n_trainable_params"
DEFAULTS = {"trainable_fraction": None, "lora_rank": None, "freeze_level": 4, "trainable": "all", "lr": 0.01}
DEFAULTS |= {"source": "a", "train_size": 100}
GRIDS = [
    {"trainable_fraction": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]},
    {"lora_rank": [1, 2, 4]},
    {"freeze_level": [4.25, 4.5, 5]},
    {"trainable": ["norm"]},
]


def count_params(trainable_fraction, lora_rank, freeze_level, trainable, source, **_):
    stages = (int(4 * (5 - freeze_level)) / 4) * (2 if source == "wide" else 1)
    size = 600 if trainable == "norm" else 4500 * lora_rank if lora_rank else 500_000
    return 1000 + round(stages * size * (trainable_fraction or 1))


def make_results(grids, epochs=(1, 2, 3), repeats=3):
    """Return a table labeled like a sweep's results, with a peak at 10,000 parameters, and the grid's keys."""
    grids = [grids] if isinstance(grids, dict) else grids
    keys, rows, rng = list(dict.fromkeys(key for grid in grids for key in grid)), [], np.random.default_rng(0)
    for params in {repr(DEFAULTS | params): DEFAULTS | params for params in ParameterGrid(grids)}.values():
        count = count_params(**params)
        labels = {key: "None" if params[key] is None else params[key] for key in keys}
        error = 0.2 + 0.1 * np.exp(-(np.log(count / 10_000) ** 2)) - 0.002 * np.log(count)
        rows += [
            labels
            | {"repeat": repeat, COUNT: count, "train_error": max(0, 0.4 * (1 - count / 9000))}
            | {"val_error": error + 0.01 * repeat + rng.normal(0, 0.001)}
            | ({"epoch": epoch} if epoch else {})
            for repeat in range(repeats)
            for epoch in epochs
        ]
    return pd.DataFrame(rows), keys


def list_lines(table, by):
    return [(curve.setting, curve.x.tolist()) for curve in extract_curves(table, COUNT, by=by).curves]


@pytest.mark.parametrize("epochs", [(1, 2, 3), (None,)])
@pytest.mark.parametrize("infers_keys", [False, True])
def test_a_list_of_grids_has_a_curve_per_method(epochs, infers_keys):
    table, keys = make_results(GRIDS, epochs)
    summary = summarize(table, COUNT, by=None if infers_keys else keys)
    assert summary["method"].tolist() == ["trainable_fraction", "lora_rank", "freeze_level", "trainable=norm"]
    np.testing.assert_array_equal(summary["threshold"], [16_000, 10_000, 251_000, np.nan])
    assert summary["shape"][:2].tolist() == ["double_descent"] * 2 and summary["peak"][1] == 10_000
    assert summary.recommendations[keys].equals(best_settings(table)[keys])
    assert "Use trainable_fraction=None, lora_rank=None, freeze_level=4.25, trainable=all" in summary.text


@pytest.mark.parametrize("setting", [{"lr": [0.1, 0.2]}, {"train_size": [50, 80]}, {"source": ["a", "wide"]}])
def test_other_settings_stay_separate_curves(setting):
    ((key, values),) = setting.items()
    lines = list_lines(*make_results([grid | setting for grid in GRIDS[:3]]))
    expected = {(method, value) for grid in GRIDS[:3] for method in grid for value in values}
    assert len(lines) == 6 and {(line["method"], line[key]) for line, _ in lines} == expected


def test_a_setting_of_one_method_is_part_of_its_name():
    lines = list_lines(*make_results([GRIDS[0] | {"lr": [0.1]}, GRIDS[1] | {"lr": [0.2]}]))
    assert [setting for setting, _ in lines] == [
        {"method": "trainable_fraction, lr=0.1"},
        {"method": "lora_rank, lr=0.2"},
    ]


def test_a_product_has_lines_along_its_longest_key():
    assert list_lines(*make_results({"freeze_level": [3, 4], "lora_rank": [1, 2, 4]})) == [
        ({"freeze_level": 3}, [10_000, 19_000, 37_000]),
        ({"freeze_level": 4}, [5500, 10_000, 19_000]),
    ]


def test_full_fine_tuning_is_on_the_lora_line_only_if_no_other_line_has_it():
    lines = list_lines(*make_results([{"lora_rank": [1, 2]}, {"freeze_level": [4, 5]}]))
    assert [x for _, x in lines] == [[5500, 10_000], [1000, 501_000]]
    assert list_lines(*make_results({"lora_rank": [None, 1, 2]})) == [({}, [5500, 10_000, 501_000])]


def test_settings_with_equal_counts_are_one_point():
    table, keys = make_results({"freeze_level": [4, 4.3, 4.4, 5]}, epochs=(None,))
    (curve,) = extract_curves(table, COUNT, by=keys).curves
    assert curve.x.tolist() == [1000, 251_000, 501_000]
    np.testing.assert_allclose(curve.values[:, 1], table[table[COUNT] == 251_000].groupby("repeat")["val_error"].mean())


def test_a_failed_run_without_a_count_is_reported():
    table, keys = make_results(GRIDS[1], epochs=(1,))
    table.loc[0, [COUNT, "val_error", "train_error"]] = np.nan
    assert extract_curves(table, COUNT, by=keys).curves[0].failed_run_count.tolist() == [1, 0, 0]


def test_refined_points_keep_their_purpose():
    table, keys = make_results(GRIDS[1])
    table["lora_rank_chosen_for"] = table["lora_rank"].map({1: "grid", 2: "peak", 4: "grid"})
    assert extract_curves(table, COUNT, by=keys).curves[0].added_points == {10_000: "peak"}


def test_columns_that_describe_a_setting_do_not_split_its_line():
    table, _ = make_results({"lora_rank": [1, 2, 4], "lr": [0.1, 0.2]})
    table["name"] = table["lora_rank"].astype(str) + "/" + table["lr"].astype(str)
    table = table.assign(alpha=2 * table["lora_rank"], regime=np.where(table["lora_rank"] > 1, "over", "under"))
    assert list_lines(table, None) == [({"lr": lr}, [5500, 10_000, 19_000]) for lr in (0.1, 0.2)]


@pytest.mark.parametrize("has_settings", [False, True])
def test_a_method_column_names_the_lines(has_settings):
    table, keys = make_results(GRIDS[1:3])
    table["method"] = np.where(table["lora_rank"] == "None", "freezing", "LoRA")
    lines = list_lines(table if has_settings else table.drop(columns=keys), None)
    assert [(setting["method"], len(x)) for setting, x in lines] == [("LoRA", 3), ("freezing", 3)]


AXES = {
    key: st.lists(st.sampled_from(values), min_size=1, unique=True)
    for key, values in {
        "lora_rank": [None, 1, 2],
        "freeze_level": [3, 4, 5],
        "trainable": ["all", "norm"],
        "lr": [0.01, 0.1],
    }.items()
}


@settings(max_examples=15)
@given(st.lists(st.fixed_dictionaries({}, optional=AXES).filter(len), min_size=1, max_size=3))
def test_every_setting_is_on_a_line_and_no_line_mixes_train_sizes(grids):
    table, keys = make_results([grid | {"train_size": [50, 80]} for grid in grids], epochs=(None,), repeats=1)
    lines = list_lines(table, keys)
    assert len({repr(setting) for setting, _ in lines}) == len(lines)
    for size in (50, 80):
        assert {count for setting, x in lines if setting["train_size"] == size for count in x} == set(table[COUNT])


@pytest.mark.parametrize("epochs", [(1, 2, 3), (None,)])
@pytest.mark.parametrize("index", range(3))
def test_a_key_of_one_grid_is_an_axis(index, epochs):
    ((key, values),) = GRIDS[index].items()
    table, keys = make_results(GRIDS[:3], epochs)
    (line,) = ErrorCurveDisplay.from_results(table, key, by=keys).lines_
    assert line.get_xdata().tolist() == values and len(summarize(table, key, by=keys)) == 1


@pytest.mark.parametrize("along", ["freeze_level", COUNT])
@pytest.mark.parametrize("other_grid", [GRIDS[3], {"source": [None]}])
def test_a_point_of_another_grid_does_not_continue_a_curve(other_grid, along):
    table, _ = make_results([GRIDS[2], other_grid])
    assert [len(curve.x) for curve in extract_curves(table, along).curves] == [3, 1]


def test_none_in_a_product_stays_a_category():
    display = ErrorCurveDisplay.from_results(make_results({"lora_rank": [None, 1, 2], "lr": [1, 2]})[0], "lora_rank")
    assert [label.get_text() for label in display.axes_[0, 1].get_xticklabels()] == ["None", "1", "2"]


def test_plot_has_a_log_axis_and_marks_each_threshold():
    table, keys = make_results([*GRIDS[:2], {"freeze_level": [4.25, 4.5]}])
    display = ErrorCurveDisplay.from_results(table, COUNT, by=keys)
    assert (display.ax_.get_xscale(), len(display.axes_), len(display.lines_)) == ("log", 1, 3)
    markers = [(marker.get_xdata()[0], marker.get_marker()) for marker in display.thresholds_]
    assert markers == [(16_000, "o"), (10_000, "o"), (251_000, "<")]


@pytest.mark.parametrize("seed_key", ["random_state", "net__random_state"])
@pytest.mark.parametrize("epochs", [(1, 2, 3), (None,)])
@pytest.mark.parametrize("infers_keys", [False, True])
def test_random_state_gives_repeats(seed_key, epochs, infers_keys):
    table, _ = make_results(GRIDS[1], epochs, repeats=6)
    table = table.assign(**{seed_key: table["repeat"] // 2, "repeat": table["repeat"] % 2})
    by = None if infers_keys else [seed_key, "lora_rank"]
    for along in ("lora_rank", COUNT):
        assert [curve.values.shape for curve in extract_curves(table, along, by=by).curves] == [(6, 3)]
    for along in ("epoch", "lora_rank", COUNT, seed_key):
        summary = summarize(table, along, by=by)
        assert seed_key not in summary.recommendations and f"{seed_key}=" not in summary.text
    assert seed_key not in best_settings(table, by=by)
    assert len(ErrorCurveDisplay.from_results(table, "lora_rank", by=by, hue=seed_key).lines_) == 3
