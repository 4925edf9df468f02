import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import fit_estimator, make_classifier, run_sweep

from skdd.plot import ErrorCurveDisplay, ErrorMapDisplay


@pytest.fixture
def table():
    epochs = np.arange(1, 101)
    return pd.concat(
        pd.DataFrame({"source": source, "freeze_level": level, "repeat": repeat, "epoch": epochs}).assign(
            train_error=np.exp(-epochs / (5 + 30 * level**2)),
            val_error=0.3 + 0.01 * (repeat + level) + 0.05 * (level == 0) * np.exp(-(((epochs - 20) / 6) ** 2)),
        )
        for source in ("$x^$", "_b")
        for level in range(3)
        for repeat in range(2)
    )


def make_decaying_run(epochs, floor=0.2, **columns):
    epoch = np.arange(1, epochs + 1)
    return pd.DataFrame(columns | {"epoch": epoch, "val_error": floor + 0.6 / epoch})


def test_lines_bands_and_markers(table):
    display = ErrorCurveDisplay.from_results(table)
    display.figure_.canvas.draw()
    assert display.axes_.shape == (2, 2) and display.ax_.get_xscale() == "log"
    assert (len(display.lines_), len(display.train_lines_), len(display.bands_)) == (6, 6, 12)
    np.testing.assert_allclose(display.lines_[1].get_ydata(), 0.315)
    assert [marker.get_xdata()[0] for marker in display.peaks_ + display.thresholds_] == [20, 20, 24, 24]


def test_parameter_axis_on_existing_axes(table):
    ax = plt.subplots()[1]
    display = ErrorCurveDisplay.from_results(table, "freeze_level", 20, ax=ax)
    ax.figure.canvas.draw()
    np.testing.assert_allclose(display.lines_[0].get_xydata(), [[0, 0.355], [1, 0.315], [2, 0.325]])
    assert "_b" in [text.get_text() for text in ax.get_legend().get_texts()]
    with pytest.raises(ValueError, match="2 panels"):
        ErrorCurveDisplay.from_results(table, ax=ax)


def test_epochs_counted_from_zero(table):
    assert ErrorCurveDisplay.from_results(table.assign(epoch=table["epoch"] - 1)).ax_.get_xlim()[0] == 0


def test_categorical_axis(table):
    display = ErrorCurveDisplay.from_results(table, "source", select={"freeze_level": [1]})
    assert [label.get_text() for label in display.axes_[0, 1].get_xticklabels()] == [r"\$x^\$", "_b"]


def test_map_values_and_contour(table):
    display = ErrorMapDisplay.from_results(table, select={"source": "_b"})
    assert display.meshes_[1].get_array().shape == (3, 100)
    np.testing.assert_allclose(display.meshes_[1].get_array()[2], 0.325)
    contour_x = display.contours_[0].get_xdata()
    assert contour_x[0] == 24 and contour_x[2] > display.axes_[0, 0].get_xlim()[1]


def test_panels_share_axis_limits_and_maps_share_color_limits(table):
    table["val_error"] += 0.2 * (table["source"] == "_b")
    left, right = ErrorCurveDisplay.from_results(table).axes_
    assert [(ax.get_xlim(), ax.get_ylim()) for ax in left] == [(ax.get_xlim(), ax.get_ylim()) for ax in right]
    meshes = ErrorMapDisplay.from_results(table).meshes_
    assert meshes[1].get_clim() == meshes[3].get_clim()


def test_zoom_crops_only_long_runs():
    def get_upper_limit(*runs, **options):
        return ErrorCurveDisplay.from_results(pd.concat(runs), **options).ax_.get_ylim()[1]

    assert get_upper_limit(make_decaying_run(500)) < 0.3 and get_upper_limit(make_decaying_run(500), zoom=False) > 0.8
    assert (
        get_upper_limit(make_decaying_run(12)) > 0.8
        and get_upper_limit(make_decaying_run(500, model="a"), make_decaying_run(12, model="b")) > 0.8
    )


def test_early_stopped_run_causes_no_step_in_the_mean():
    runs = [
        make_decaying_run(40, 0.1, seed=0),
        make_decaying_run(100, 0.3, seed=1),
        make_decaying_run(100, 0.3, seed=2),
    ]
    display = ErrorCurveDisplay.from_results(pd.concat(runs))
    assert (np.diff(display.lines_[0].get_ydata()) < 0).all()
    assert [line.get_xdata()[-1] for line in display.ax_.lines] == [100, 40]


def test_a_threshold_outside_the_grid_is_not_marked(table):
    assert not ErrorCurveDisplay.from_results(table.assign(train_error=0.0), "freeze_level").thresholds_
    display = ErrorMapDisplay.from_results(table.assign(train_error=0.0))
    assert display.contours_[0].get_xdata().max() < display.axes_[0, 0].get_xlim()[0]


def test_several_epochs_along_a_parameter(table):
    display = ErrorCurveDisplay.from_results(table, "freeze_level", [20, 100, "best"], select={"source": "_b"})
    assert [text.get_text() for text in display.figure_.legends[0].get_texts()][:3] == ["20", "100", "best"]
    assert [line.get_ydata()[0] for line in display.lines_] == pytest.approx([0.355, 0.305, 0.305])


def test_bump_has_a_separate_marker(table):
    display = ErrorCurveDisplay.from_results(table.assign(train_error=0.5))
    assert (len(display.bumps_), len(display.peaks_)) == (2, 0)


@pytest.mark.parametrize(
    ("metric", "label"), [("f1_macro", "F1 macro"), ("train_error_flipped", "Training error on flipped labels")]
)
def test_custom_metric(metric, label, table):
    table[metric] = 1 - table["val_error"]
    display = ErrorCurveDisplay.from_results(table, metric=metric)
    assert display.ax_.get_ylabel().replace("\n", " ") == label and len(display.peaks_) == 2 * (metric == "f1_macro")
    np.testing.assert_allclose(display.lines_[1].get_ydata(), 0.685)
    np.testing.assert_allclose(ErrorMapDisplay.from_results(table, metric=metric).meshes_[1].get_array()[1], 0.685)


def test_from_an_estimator_and_a_sweep(target):
    estimator = make_classifier("mlp", epochs=3).fit(*target[:2])
    display = ErrorCurveDisplay.from_estimator(estimator)
    assert not display.lines_
    np.testing.assert_array_equal(display.train_lines_[0].get_ydata(), estimator.history_["train_error"])
    assert len(ErrorCurveDisplay.from_estimator(fit_estimator(estimator, target)).lines_) == 1
    curve = run_sweep(estimator, {"width": [2, 4, 64]}, target)
    assert len(curve.plot().lines_) == 3 and curve.plot("width").ax_.get_xscale() == "log"
    assert curve.plot_map("width").axes_.shape == (1, 2)
    displays = curve.plot("n_trainable_params", figsize=(3.3, 2.5)), curve.plot_map("width", figsize=(3.3, 2.5))
    assert len(displays[0].lines_) == 1 and [display.figure_.get_figwidth() for display in displays] == [3.3, 3.3]
