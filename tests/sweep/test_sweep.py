"""Grid expansion, the pairing of runs within a repeat, and the results of a sweep."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_table, fit_estimator, make_classifier, run_sweep
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.datasets import load_digits
from sklearn.exceptions import FitFailedWarning
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline

from skdd import DoubleDescentCurve, double_descent_curve
from skdd._training.run import Run


def test_summary_and_best_params_agree_with_results(source, target):
    grid = {"freeze_level": [0, 4.5, 5], "label_noise": [0.1]}
    estimator = make_classifier("resnet18", source, epochs=6, lr=1e-2)
    curve = run_sweep(estimator, grid, target, repeats=2)
    assert list(curve.results_)[:6] == ["freeze_level", "label_noise", "repeat", "split", "n_trainable_params", "epoch"]
    assert len(curve.results_) == 36 and curve.n_runs_trained_ == 6
    means = curve.results_.groupby(["freeze_level", "epoch"])["val_error"].mean()
    assert (curve.best_params_["freeze_level"], curve.best_epoch_) == means.idxmin()
    assert clone(estimator).set_params(**curve.best_params_).freeze_level == means.idxmin()[0]
    summary = curve.summary(along="freeze_level", at_epoch=3)
    assert summary["epoch"].tolist() == [3] and summary["best_error"][0] == pytest.approx(means[:, 3].min())
    assert "optimistic" in repr(summary) and "use freeze_level=" in repr(summary)
    with pytest.raises(ValueError, match="outside the evaluated epochs"):
        curve.summary("freeze_level", at_epoch=7)


def test_scratch_baseline_trains_once_beside_named_sources(source, target):
    grid = {"source_weights": {"digits": source, "scratch": None}, "freeze_level": [0, 3], "train_size": [20, 40]}
    curve = run_sweep(make_classifier(width=None), grid, target)
    counts = curve.results_.groupby(["source_weights", "freeze_level"])["n_trainable_params"].first()
    assert counts.index.tolist() == [("digits", 0), ("digits", 3), ("scratch", 0)]
    assert counts["scratch", 0] == counts["digits", 0] and curve.n_runs_trained_ == 6
    assert curve.best_["train_size"].tolist() == [20, 40] and not hasattr(curve, "best_params_")
    assert len(curve.summary("freeze_level")) == 4
    assert_same_table(fit_estimator(clone(curve), target).results_, curve.results_)


class RecordingClassifier(ClassifierMixin, BaseEstimator):
    fit_calls = ()

    def __init__(self, option=0, random_state=None):
        self.option, self.random_state = option, random_state

    def fit(self, X, y):
        RecordingClassifier.fit_calls += ((self.random_state, dict(zip(X[:, 0], y, strict=True))),)
        return self

    def predict(self, X):
        return X[:, 0] % 4


@pytest.mark.parametrize("seed", range(3))
def test_candidates_of_a_repeat_share_subsets_and_label_noise(seed, monkeypatch):
    monkeypatch.setattr(RecordingClassifier, "fit_calls", ())
    X, y = np.arange(400)[:, None], np.arange(400) % 4
    grid = {"option": [0, 1], "train_size": [40, 0.5], "label_noise": [0.25]}
    results = run_sweep(RecordingClassifier(), grid, (X, y, X, y), repeats=2, random_state=seed).results_
    assert (results["train_error"] == 0.25).all() and (results["val_error"] == 0).all()
    subsets = []
    for repeat in (0, 1):
        small, small_copy, large, large_copy = sorted(
            (samples for state, samples in RecordingClassifier.fit_calls if state == seed + repeat), key=len
        )
        assert small == small_copy and large == large_copy and small.items() < large.items()
        assert np.bincount(np.array(list(small)) % 4).tolist() == [10] * 4 and len(large) == 200
        subsets.append(small)
    assert subsets[0] != subsets[1]


def test_head_size_is_constant_when_label_noise_empties_a_class(target):
    results = run_sweep(
        make_classifier("mlp"), {"train_size": [5], "label_noise": [0, 0.6]}, target, repeats=3
    ).results_
    assert results["n_trainable_params"].nunique() == 1


def test_cv_with_groups_and_the_default_holdout_set_n_val(target):
    X, y, *_ = target
    curve = double_descent_curve(
        make_classifier("mlp"), X, y, param_name="width", param_range=[4, 8], cv=GroupKFold(3), groups=np.arange(70) % 7
    )
    assert curve.results_["split"].unique().tolist() == [0, 1, 2] and curve.n_val_ == 70
    assert DoubleDescentCurve(make_classifier("mlp"), {}).fit(X, y).n_val_ == 14


def test_a_clone_keeps_its_metadata_requests(rows):
    with config_context(enable_metadata_routing=True):
        curve = DoubleDescentCurve(RidgeClassifier(), {}).set_fit_request(groups=True)
        assert clone(curve).get_metadata_routing().consumes("fit", ["groups"]) == {"groups"}
        assert clone(make_pipeline(curve)).fit(*rows[:2], groups=np.arange(70) // 35)[-1].n_val_ == 35


def test_ridge_on_random_features_peaks_where_features_equal_samples():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(RBFSampler(gamma=1e-3), RidgeClassifier(alpha=1e-8))
    for counts in ([25, 50, 100, 150, 200, 300, 400, 800], range(10, 610, 10)):
        grid = {"rbfsampler__n_components": counts, "train_size": [200], "label_noise": [0.2]}
        curve = DoubleDescentCurve(pipeline, grid, verbose=False).fit(X, y)
        assert curve.summary()[["shape", "peak"]].to_numpy().tolist() == [["double_descent", 200]]
        assert "epoch" not in curve.results_ and curve.best_epoch_ is None
        assert "far from" not in curve.summary().text and len(curve.plot().peaks_) == 1


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"freeze_levels": [0]}, "Invalid parameter 'freeze_levels'"),
        ({"freeze_level": [0, 6]}, "levels 0 to 5"),
        ({"freeze_level": 3}, "must be a list"),
        ({"freeze_level": []}, "is empty"),
        ({"lr": [0.1, -1]}, "lr must be"),
        ({"width": [4, 8]}, "do not fit"),
        ({"train_size": [20, 71]}, "70 training samples"),
        ({"label_noise": [0, 20]}, "0.2 for 20%"),
        ({"source_weights": [make_classifier()]}, "unfitted"),
        ({"lr": range(1, 1000), "epochs": range(1, 1000)}, "past the limit"),
    ],
)
def test_invalid_grid_raises_before_training(grid, message, source, target, monkeypatch):
    monkeypatch.setattr(Run, "begin_epoch", lambda self: pytest.fail("training began"))
    with pytest.raises(ValueError, match=message):
        run_sweep(make_classifier("resnet18", source), grid, target)


def test_invalid_sklearn_estimators_raise(target):
    with pytest.raises(ValueError, match="'alpha' parameter"):
        run_sweep(make_pipeline(RidgeClassifier()), {"ridgeclassifier__alpha": [1, -1]}, target)
    with pytest.raises(ValueError, match="classifier"):
        run_sweep(Ridge(), {}, target)


def test_failed_run_is_recorded_and_other_runs_continue(target, tmp_path):
    estimator, grid = make_classifier("mlp", optimizer="sgd"), {"lr": [1e9, 0.01]}
    with pytest.warns(FitFailedWarning, match="1 of 2 runs failed.*diverged"):
        curve = run_sweep(estimator, grid, target, store=tmp_path)
    expected = fit_estimator(estimator.set_params(lr=0.01), target).history_
    assert_same_table(curve.results_.query("lr < 1")[expected.columns], expected)
    assert curve.best_params_ == {"lr": 0.01} and "No verdict" in curve.summary().text and len(curve.plot().lines_) == 1
    pd.testing.assert_frame_equal(DoubleDescentCurve.load(tmp_path).failures_, curve.failures_)
    with pytest.raises(ValueError, match="diverged"):
        run_sweep(estimator, grid, target, error_score="raise")
    with pytest.raises(ValueError, match="All 1 runs failed"):
        run_sweep(estimator, {"lr": [1e9]}, target)
