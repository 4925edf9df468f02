"""Repeats: the bias-variance decomposition, seeds in a grid, and the `run_params` that tell runs apart."""

import json

import numpy as np
import pytest
from helpers import make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from skorch.callbacks import Callback

from skdd import DoubleDescentCurve, locate_threshold


def compute_brier_score(probabilities, classes, y):
    """Add a column for each label that `classes` lacks."""
    labels = np.union1d(classes, y)
    padded = np.zeros((len(y), len(labels)))
    padded[:, np.searchsorted(labels, classes)] = probabilities
    return np.square(padded - (y[:, None] == labels)).sum(axis=1).mean()


@settings(max_examples=12)
@given(
    data_seed=st.integers(0, 99),
    class_count=st.integers(2, 4),
    repeats=st.integers(1, 3),
    seed_count=st.integers(1, 2),
    cv=st.sampled_from([None, 2, 3]),
)
def test_squared_bias_and_variance_add_up_to_the_mean_brier_score(data_seed, class_count, repeats, seed_count, cv):
    rng, repeats = np.random.default_rng(data_seed), max(repeats, 3 - seed_count)
    X, y = rng.normal(size=(62, 3)), np.arange(62) % class_count
    # Without cv, some validation samples have a class that is not trained.
    data = (X, y, None, None) if cv else (X[:40], y[:40], X[40:], np.where(np.arange(22) < 3, 9, y[40:]))
    grid = {"max_depth": [4, 1], "random_state": list(range(seed_count)), "train_size": [20], "label_noise": [0.1]}
    curve = run_sweep(DecisionTreeClassifier(max_features=1), grid, data, repeats=repeats, cv=cv)
    table = curve.decompose_error("max_depth")
    assert table["max_depth"].tolist() == [1, 4] and "random_state" not in table
    for row in table.itertuples():
        rows, scores = curve.results_[curve.results_["max_depth"] == row.max_depth], []
        for params in rows[["max_depth", "random_state", "repeat", "split"]].to_dict("records"):
            run = curve.get_run(**params)
            probabilities = run.estimator.predict_proba((X if cv else data[2])[run.val_indices])
            scores.append(compute_brier_score(probabilities, run.estimator.classes_, run.y_val))
        assert row.n_runs == len(scores) and min(row.bias_squared, row.variance) >= 0
        assert row.bias_squared + row.variance == pytest.approx(np.mean(scores), abs=1e-6)
        assert row.brier_score == pytest.approx(np.mean(scores), abs=1e-6)
        assert row.val_error == pytest.approx(rows["val_error"].mean())


def test_loaded_sweep_is_decomposed_without_checkpoints(rows, tmp_path):
    grid = {"width": [8, 2], "train_size": [30]}
    curve = run_sweep(make_classifier("mlp"), grid, rows, repeats=3, store=tmp_path, checkpoint_gb=0)
    row = DoubleDescentCurve.load(tmp_path).decompose_error("n_trainable_params").iloc[1]
    runs = [curve.get_run(repeat, width=8) for repeat in range(3)]
    members = np.array([run.estimator.predict_proba(rows[2]) for run in runs])
    assert row["variance"] == pytest.approx(members.var(axis=0).sum(axis=1).mean(), rel=1e-4)
    assert row["bias_squared"] == pytest.approx(compute_brier_score(members.mean(0), runs[0].classes, rows[3]))
    assert row["ensemble_error"] == np.mean(runs[0].classes[members.mean(0).argmax(1)] != rows[3])


def test_decomposition_needs_repeats_and_a_setting_as_axis(rows):
    curve = run_sweep(RidgeClassifier(), {"alpha": [1, 2]}, rows)
    with pytest.raises(ValueError, match="at least two finished runs"):
        curve.decompose_error("alpha")
    with pytest.raises(ValueError, match=r"along must be one of \['alpha', 'n_trainable_params'\]"):
        curve.decompose_error("epoch")


@pytest.mark.parametrize("estimator", [RidgeClassifier(), SVC(decision_function_shape="ovo")], ids=repr)
@pytest.mark.parametrize("class_count", [2, 3])
def test_logits_without_probabilities_give_the_predictions(estimator, class_count, rows):
    X, y = rows[0], rows[1] % class_count
    # The fold trains on every class but the first, if that leaves two.
    cv = [(np.flatnonzero(y[:50] >= class_count - 2), np.arange(50, 70))]
    run = run_sweep(estimator, {}, (X, y, None, None), cv=cv).get_run()
    assert run.classes[softmax(run.val_logits, axis=1).argmax(1)].tolist() == run.estimator.predict(X[50:]).tolist()


def test_seeds_share_their_subset_and_are_not_chosen(rows):
    grid = {"random_state": [5, 6], "max_depth": [1, 6], "train_size": [40], "label_noise": [0.25]}
    curve = run_sweep(RandomForestClassifier(3), grid, rows, refit=True, random_state=2)
    first, second = (curve.get_run(random_state=seed, max_depth=6) for seed in (5, 6))
    assert np.array_equal(first.train_indices, second.train_indices) and np.array_equal(first.y_train, second.y_train)
    assert not np.array_equal(first.val_logits, second.val_logits)
    means = curve.results_.groupby("max_depth")["val_error"].mean()
    assert curve.best_params_ == {"max_depth": means.idxmin()} and curve.best_estimator_.random_state == 2
    assert curve.axes_ == ["max_depth"] and len(curve.summary()) == 1


def test_refinement_adds_each_value_for_every_seed(rows):
    ridge = make_pipeline(RBFSampler(gamma=0.1), RidgeClassifier(alpha=1e-8))
    grid = {"rbfsampler__random_state": [1, 2, 3], "rbfsampler__n_components": [5, 200]}
    curve = run_sweep(ridge, grid, rows, refine=2)
    assert curve.results_["rbfsampler__n_components"].value_counts().tolist() == [3] * 4
    assert len(curve.summary()) == 1 and list(curve.best_params_) == ["rbfsampler__n_components"]


class PrintParams(Callback):
    affects_results = False

    def on_train_begin(self, net, **kwargs):
        print(json.dumps(net.run_params))


class SlowDownByLabel(Callback):
    """Reads `run_params` from `first_epoch` on."""

    def __init__(self, first_epoch):
        self.first_epoch = first_epoch

    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) >= self.first_epoch and net.run_params["width"] == "slow":
            net.optimizer_.param_groups[0]["lr"] = 0.0


@pytest.mark.parametrize("callback", [PrintParams(), lambda: PrintParams()], ids=["instance", "factory"])
def test_logger_reads_run_params_and_keeps_runs_reusable(callback, rows, tmp_path, capsys):
    estimator = make_classifier("mlp", callbacks=[callback])
    curve = run_sweep(estimator, {"width": {"narrow": 2}}, rows, repeats=2, store=tmp_path, refit=True)
    _ = curve.get_run().estimator
    # The last is the refit.
    actual = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert actual == [{"width": "narrow", "repeat": repeat, "split": 0} for repeat in (0, 1, 0)]
    assert run_sweep(estimator, {"width": [2], "lr": [1e-3]}, rows, store=tmp_path).n_runs_trained_ == 0
    locate_threshold(estimator, *rows[:2], param_name="width", param_range=[3], verbose=False)
    assert json.loads(capsys.readouterr().out) == {"width": 3, "repeat": 0, "split": 0}


@pytest.mark.parametrize("first_epoch", [1, 5], ids=["during verification", "after verification"])
def test_result_that_depends_on_run_params_is_reused_only_for_equal_ones(first_epoch, rows, tmp_path):
    estimator = make_classifier("mlp", epochs=6, callbacks=[SlowDownByLabel(first_epoch)])
    assert run_sweep(estimator, {"width": {"fast": 4}}, rows, store=tmp_path).n_runs_trained_ == 1
    curve = run_sweep(estimator, {"width": {"slow": 4, "fast": 4}}, rows, store=tmp_path)
    slow, fast = (curve.get_run(width=label).history["train_loss"] for label in ("slow", "fast"))
    assert curve.n_runs_trained_ == 1 and slow[5] == slow[4] and fast[5] < fast[4]
