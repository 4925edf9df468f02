"""Figure sizes, the position of legends, and the color limits of maps."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.legend import Legend

from skdd.analysis import classify_curve
from skdd.plot import ErrorCurveDisplay, ErrorMapDisplay, SelectionDisplay, ThresholdDisplay

COLUMN_SIZE = (3.3, 2.5)


def make_table(level_count=8):
    table = pd.MultiIndex.from_product([range(level_count), range(1, 61)], names=["freeze_level", "epoch"]).to_frame(
        False
    )
    return table.eval("train_error = exp(-epoch / (2 + 2 * freeze_level))").eval(
        "val_error = 0.3 + 0.005 * freeze_level + 0.05 * exp(-((epoch - 10 - 3 * freeze_level) / 6) ** 2)"
    )


def draw_threshold(**options):
    tried = pd.DataFrame({"width": [1, 4, 16], "train_error": [0.4, 0.1, 0], "interpolates": [False, False, True]})
    result = pd.DataFrame({"threshold": [16], "bracket": [(4, 16)]})
    return ThresholdDisplay(tried, result, param_name="width", keys=[], tol=0.01).plot(**options)


def draw_selection(**options):
    results = pd.DataFrame({"freeze_level": [5, 4], "candidate": [0, 1], "epochs": [0, 5], "chosen": [False, True]})
    results = results.assign(n_held_out=20, score=0.8, low=0.7, high=0.9)
    return SelectionDisplay(results, pd.DataFrame([[9, 1], [3, 7]], index=["cat", "dog"])).plot(**options)


DISPLAYS = {
    "curve": lambda **options: ErrorCurveDisplay.from_results(make_table(), **options),
    "threshold": draw_threshold,
    "map": lambda **options: ErrorMapDisplay.from_results(make_table(), **options),
    "selection": draw_selection,
}


def check_legends(figure, expected_count=1):
    """Assert that each legend is inside the figure, and overlaps no axes or title."""
    figure.draw_without_rendering()
    boxes = [legend.get_window_extent() for legend in figure.findobj(Legend)]
    assert len(boxes) == expected_count
    for box in boxes:
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
        assert not any(box.overlaps(ax.bbox) for ax in figure.axes)
        assert not any(box.overlaps(ax.title.get_window_extent()) for ax in figure.axes if ax.get_title())


@pytest.mark.parametrize("figsize", [COLUMN_SIZE, (7, 2)])
@pytest.mark.parametrize("name", DISPLAYS)
def test_figsize_is_exact_and_legends_cover_no_data(name, figsize):
    figure = DISPLAYS[name](figsize=figsize).figure_
    check_legends(figure, expected_count=name != "selection")
    assert tuple(figure.get_size_inches()) == figsize
    assert figure.axes[0].get_position().width > 0.25 and figure.axes[0].get_position().height > 0.2


@pytest.mark.parametrize("layout", [None, "constrained", "tight"])
@pytest.mark.parametrize("name", ["curve", "threshold"])
def test_a_legend_on_existing_axes_covers_no_data(name, layout):
    figure, ax = plt.subplots(figsize=COLUMN_SIZE, layout=layout)
    DISPLAYS[name](ax=ax)
    check_legends(figure)


def test_a_map_legend_on_existing_axes_covers_no_data():
    check_legends(DISPLAYS["map"](axes=plt.subplots(1, 2, layout="constrained")[1]).figure_)


@pytest.mark.parametrize("figsize", [3, (3, 0), (3, 2, 1), ("a", "b"), (3, np.nan)])
def test_an_invalid_figsize_raises(figsize):
    with pytest.raises(ValueError, match="figsize must be"):
        draw_threshold(figsize=figsize)


def test_figsize_with_axes_raises():
    with pytest.raises(ValueError, match="not both"):
        draw_threshold(figsize=COLUMN_SIZE, ax=plt.subplots()[1])


@pytest.mark.parametrize("metric", ["val_error", "val_accuracy"])
@pytest.mark.parametrize("peak_epochs", [(1, 60), (25, 35), (4, 7)])
def test_map_colors_reach_the_peak_and_not_the_first_errors(peak_epochs, metric):
    table = make_table(16).eval("val_error = 0.2 + 0.7 * (epoch == 1)")
    table.loc[(table["freeze_level"] == 9) & table["epoch"].between(*peak_epochs), "val_error"] = 0.35
    limits = (
        ErrorMapDisplay.from_results(table.eval("val_accuracy = 1 - val_error"), metric=metric).meshes_[1].get_clim()
    )
    assert limits == pytest.approx((0.2, 0.35) if metric == "val_error" else (0.65, 0.8))


def test_an_inconclusive_peak_is_not_marked_as_a_double_descent(monkeypatch):
    monkeypatch.setattr(
        "skdd.plot._curves.classify_curve", lambda *args: replace(classify_curve(*args), shape="inconclusive")
    )
    display = ErrorCurveDisplay.from_results(make_table(1))
    labels = [text.get_text() for text in display.figure_.legends[0].get_texts()]
    assert (len(display.peaks_), len(display.inconclusive_peaks_), labels) == (0, 1, ["interpolates", "inconclusive"])
