"""Refinement adds values near the threshold and the peak, and refit trains the best candidate."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from skorch.callbacks import EarlyStopping

from skdd import DoubleDescentCurve, locate_threshold
from skdd.analysis import summarize
from skdd.sweep import write_report

N_COMPONENTS = "rbfsampler__n_components"


def run_ridge_sweep(values, sizes=(200,), **options):
    pipeline = make_pipeline(RBFSampler(gamma=1e-3), RidgeClassifier(alpha=1e-8))
    grid = {N_COMPONENTS: values, "train_size": sizes, "label_noise": [0.2]}
    return DoubleDescentCurve(pipeline, grid, verbose=False, **options).fit(*load_digits(return_X_y=True))


def test_refinement_finds_a_peak_between_grid_values(tmp_path):
    values = [5, 10, 20, 40, 1000]
    coarse = run_ridge_sweep(values, store=tmp_path).summary()
    assert coarse["peak"].isna().all() and f"add {N_COMPONENTS} 80, 200, 400, or pass refine=3" in coarse["advice"][0]
    curve = run_ridge_sweep(values, refine=6, store=tmp_path)
    assert curve.results_[f"{N_COMPONENTS}_chosen_for"].tolist() == ["grid"] * 5 + ["threshold"] * 4 + ["peak"] * 2
    assert curve.n_runs_trained_ == 6 and curve.summary()[["shape", "peak"]].iloc[0].tolist() == ["double_descent", 200]
    assert run_ridge_sweep(values, refine=6, store=tmp_path).n_runs_trained_ == 0
    assert_same_table(run_ridge_sweep(values, refine=6).results_, curve.results_)
    curve.results_.to_csv(tmp_path / "results.csv", index=False)
    reloaded_summary = summarize(pd.read_csv(tmp_path / "results.csv"), N_COMPONENTS, n_val=curve.n_val_)
    assert reloaded_summary["reason"].tolist() == curve.summary()["reason"].tolist()


def test_each_curve_is_refined_independently(tmp_path):
    curve = run_ridge_sweep([10, 20, 640], sizes=(60, 300), refine=4)
    assert curve.results_.groupby("train_size").size().tolist() == [7, 7]
    assert (curve.summary(N_COMPONENTS)["threshold"] / [60, 300]).between(0.6, 1.1).all()
    assert len(curve.plot(N_COMPONENTS).lines_) == 2 and "Saved" in write_report(curve, tmp_path)


def test_added_freeze_levels_freeze_distinct_layers(source, target):
    estimator = make_classifier("resnet18", source, epochs=80, lr=0.03, batch_size=30, eval_every=10)
    data = {"train_size": [30], "label_noise": [0.2]}
    curve = run_sweep(estimator, {"freeze_level": [4, 5]} | data, target, refine=9)
    counts = curve.results_.groupby("freeze_level")["n_trainable_params"].first()
    assert counts.is_unique and {4, 4.5, 5} < set(counts.index) <= {4, 4.25, 4.5, 4.75, 5}
    expected = run_sweep(estimator, {"freeze_level": [4.5]} | data, target).results_
    assert_same_table(curve.results_.query("freeze_level == 4.5")[expected.columns], expected)


def test_refinement_skips_invalid_widths(target):
    curve = run_sweep(make_classifier("vit", epochs=1), {"width": [8, 16, 24]}, target, refine=3)
    assert set(curve.results_["width"]) == {8, 16, 24}


def test_failed_runs_do_not_stop_refinement(rows):
    grid = {"lr": [1e9, 0.1], "width": [1, 2, 64]}
    with pytest.warns(FitFailedWarning, match="3 of 8 runs failed"):
        run_sweep(make_classifier("mlp", epochs=30, optimizer="sgd"), grid, rows, refine=2)
    with pytest.raises(ValueError, match="All 3 runs failed"):
        run_sweep(make_classifier("mlp", optimizer="sgd"), grid | {"lr": [1e9]}, rows, refine=2)


def make_level_table(**columns):
    errors = {"train_error": [0, 0, 0, 0, 0, 0.3], "val_error": [0.2, 0.2, 0.21, 0.22, 0.23, 0.25]}
    return pd.DataFrame({"freeze_level": range(6)} | errors | columns)


def test_summary_reports_a_coarse_step_and_the_values_to_add(rows):
    advice_prefix = (
        "one coarse step, from freeze_level 5 (training error 30.0%) to 4, and a peak may lie within it: add freeze"
    )
    assert f"{advice_prefix}_level 4.25, 4.5, 4.75," in summarize(make_level_table(), "freeze_level")["advice"][0]
    thirds = summarize(make_level_table(), "freeze_level", levels=[4, 13 / 3, 14 / 3, 5])
    assert f"{advice_prefix}_level 4.34, 4.67, or" in thirds["advice"][0]
    fine = pd.DataFrame({"width": [98, 100, 102], "train_error": [0.03, 0.02, 0], "val_error": [0.3, 0.29, 0.28]})
    assert "coarse" not in summarize(fine, "width").text
    # The MLP has one layer per freeze level.
    source = fit_estimator(make_classifier("mlp", epochs=1), rows)
    curve = run_sweep(make_classifier("mlp", source, epochs=25, lr=0.01), {"freeze_level": range(3)}, rows)
    summary = curve.summary("freeze_level")
    assert summary["threshold"][0] < 2 and "coarse" not in summary.text


def test_values_chosen_for_the_peak_affect_its_position_but_not_its_significance():
    def find_peak(height, chosen_for):
        widths = [100, 200, 300, 400, 500, 600, 290, 295, 305, 310]
        errors = 0.3 + np.array([0.002, -0.002, height, 0.001, -0.001, 0, *(height + np.array([0, 1, 3, 2]) / 1000)])
        table = pd.DataFrame(
            {"width": widths, "val_error": errors, "width_chosen_for": ["grid"] * 6 + [chosen_for] * 4}
        )
        return summarize(table, "width", n_val=1000).query("shape == 'double_descent'")["peak"].max()

    assert find_peak(0.045, "grid") == 305 and np.isnan(find_peak(0.045, "peak")) and find_peak(0.2, "peak") == 305


def test_refinement_has_a_low_false_positive_rate():
    compute_rates = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/refinement_rates.py"))[
        "compute_detection_rates"
    ]
    false_positives = compute_rates(25, 1, counts=[9], repeats=[1], noises=["short"], peaks=[0]).iloc[0]
    assert false_positives["refine=9"] <= 6 < false_positives["naive 9"]


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"max_depth": [1, 2]}, {"refine": -1}, "refine must be"),
        ({"max_depth": [1, 2]}, {"refine": True}, "refine must be"),
        ({"max_depth": [1, None], "criterion": ["gini", "entropy"]}, {"refine": 1}, "all numbers"),
        ({"max_depth": {1: 5, 2: 9}}, {"refine": 1}, "all numbers"),
        ({"train_size": [20, 0.5]}, {"refine": 1}, "only counts or only fractions"),
        ({"max_depth": [1, 2]}, {"refine": 100, "repeats": 1000}, "past the limit"),
        ({"max_depth": [1, 2]}, {"refit": "f1"}, "True or False"),
        ({"train_size": [20, 40]}, {"refit": True}, "one best setting"),
    ],
)
def test_invalid_refine_or_refit_raises_before_training(grid, options, message, rows, monkeypatch):
    monkeypatch.setattr(DecisionTreeClassifier, "fit", lambda *_: pytest.fail("training began"))
    with pytest.raises(ValueError, match=message):
        run_sweep(DecisionTreeClassifier(), grid, rows, **options)


def test_refit_trains_the_best_candidate_on_all_samples_without_label_noise(rows):
    X, y, X_new, y_new = rows
    estimator = make_classifier("mlp", epochs=12, lr=0.05, callbacks=[EarlyStopping(patience=4)])
    grid = {"width": [1, 32], "train_size": [40], "label_noise": [0.3]}
    curve = DoubleDescentCurve(estimator, grid, refit=True, scoring="f1_macro", random_state=3).fit(X, y)
    assert curve.best_params_ == {"width": 32} and curve.best_epoch_ < 12
    expected = make_classifier("mlp", epochs=curve.best_epoch_, lr=0.05, width=32, random_state=3).fit(X, y)
    assert_same_weights(curve.best_estimator_, expected)
    for method in ("predict", "predict_proba", "decision_function"):
        np.testing.assert_array_equal(getattr(curve, method)(X_new), getattr(expected, method)(X_new))
    assert curve.score(X_new, y_new) == f1_score(y_new, expected.predict(X_new), average="macro")
    assert curve.classes_.tolist() == [5, 6, 7, 8, 9] and curve.n_features_in_ == X.shape[1]


def test_sweep_is_a_classifier_only_with_refit(rows):
    curve = DoubleDescentCurve(RidgeClassifier(), {"alpha": [1, 1e9]}, refit=True)
    with pytest.raises(NotFittedError):
        curve.predict(rows[0])
    assert is_classifier(curve) and not hasattr(curve, "predict_proba") and not hasattr(curve, "classes_")
    assert cross_val_score(curve, *rows[:2], cv=2).min() > 0.7
    without_refit = fit_estimator(fit_estimator(clone(curve), rows).set_params(refit=False), rows)
    assert not (
        is_classifier(without_refit) or hasattr(without_refit, "predict") or hasattr(without_refit, "best_estimator_")
    )


class CapacityClassifier(DecisionTreeClassifier):
    """A tree whose leaf count is set by either of the optional capacity settings of TransferClassifier."""

    def __init__(self, trainable_fraction=None, lora_rank=None, trainable="all"):
        super().__init__(random_state=0)
        self.trainable_fraction, self.lora_rank, self.trainable = trainable_fraction, lora_rank, trainable

    def fit(self, X, y):
        fraction = 1 if self.trainable_fraction is None else self.trainable_fraction
        self.max_leaf_nodes = 2 + (int(400 * fraction) if self.lora_rank is None else self.lora_rank)
        return super().fit(X, y)


@pytest.mark.parametrize(("fractions", "first_added"), [([0, 1], 0.1), ([0, 1e-4, 1], 0.01)])
def test_each_grid_of_a_list_is_refined_along_its_own_key(fractions, first_added, rows, tmp_path):
    grid = [{"trainable_fraction": fractions}, {"lora_rank": [None, 0, 64]}, {"trainable": [["*.bias", "head.*"]]}]
    run_sweep(CapacityClassifier(), grid, rows, refine=2, store=tmp_path)
    curve = DoubleDescentCurve.load(tmp_path)
    results = curve.results_
    for key, first_value in {"trainable_fraction": first_added, "lora_rank": 32}.items():
        added = results.loc[results[f"{key}_chosen_for"] != "grid", key].tolist()
        assert len(added) == 2 and added[0] == first_value and {*map(type, added)} == {type(first_value)}
        assert len(curve.summary(key)) == 1 and len(curve.plot(key).figure_.axes) <= 2
    assert curve.axes_ == ["trainable_fraction", "lora_rank"]
    assert curve.get_run(trainable=["*.bias", "head.*"]).params["trainable"] == "['*.bias', 'head.*']"


@pytest.mark.parametrize(("key", "values"), [("trainable_fraction", [0, 1e-3, 0.01, 0.1, 1]), ("lora_rank", range(40))])
def test_search_along_a_capacity_setting_matches_its_grid(key, values, rows):
    X, y = rows[:2]
    expected = next(value for value in values if CapacityClassifier(**{key: value}).fit(X, y).score(X, y) == 1)
    assert locate_threshold(CapacityClassifier(), X, y, param_name=key, param_range=values).value == expected
