"""TransferClassifierCV: its candidates, its choice, its time limit and its summary."""

import time
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import balanced_accuracy_score, make_scorer, roc_auc_score
from sklearn.model_selection import ShuffleSplit
from sklearn.utils.estimator_checks import check_estimator
from skorch.callbacks import EarlyStopping
from torchvision.transforms import v2

from skdd import TransferClassifier, TransferClassifierCV
from skdd._estimator import linear_probe
from skdd._selection.scores import ScoreEstimator
from skdd._training.run import Run
from skdd.sweep import _runners

# Without a source, the probe is the least preferred candidate.
SCRATCH_PARAMS = {"width": 16, "param_grid": {"lr": [1e-2, 3e-3]}}


@pytest.fixture(scope="module")
def flat_task(digits):
    """An MLP trained on the digits 0-4, and X and y of the digits 5-9 as flat features."""
    X, y = digits[0][..., 0].reshape(-1, 64) / 255, digits[1]
    source = TransferClassifier("mlp", width=32, epochs=4, lr=3e-3, device="cpu").fit(X[y < 5][:300], y[y < 5][:300])
    return source, X[y >= 5], y[y >= 5]


def make_cv_classifier(source, backbone="mlp", **options):
    return TransferClassifierCV(backbone, source, **{"device": "cpu", "verbose": False, "max_epochs": 6} | options)


@pytest.fixture(scope="module")
def fitted_model(flat_task):
    _, X, y = flat_task
    return make_cv_classifier(None, **SCRATCH_PARAMS).fit(X[:120], y[:120])


@pytest.mark.filterwarnings("default")
def test_passes_scikit_learn_estimator_checks():
    estimator = make_cv_classifier(None, width=16, max_epochs=1, param_grid={"head": ["probe"], "batch_size": [256]})
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) >= 50
    assert [result for result in results if result["status"] not in ("passed", "skipped")] == []


def test_best_estimator_equals_a_fit_of_best_params_on_all_samples(flat_task, fitted_model, tmp_path):
    source, X, y = flat_task
    assert fitted_model.best_params_["epochs"] > 0
    assert_same_weights(
        fitted_model.best_estimator_,
        TransferClassifier("mlp", width=16, **fitted_model.best_params_).fit(X[:120], y[:120]),
    )
    assert fitted_model.score(X[120:], y[120:]) == balanced_accuracy_score(y[120:], fitted_model.predict(X[120:])) > 0.7
    fitted_model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        TransferClassifier.load(tmp_path / "model").predict_proba(X), fitted_model.predict_proba(X)
    )
    assert clone(make_cv_classifier(source)).source_weights is source.weights_


def test_default_search_computes_image_features_once(source, target, monkeypatch):
    sample_counts, compute_features = [], linear_probe.compute_features
    monkeypatch.setattr(
        linear_probe, "compute_features", lambda *a: (sample_counts.append(len(a[2])), compute_features(*a))[1]
    )
    model = make_cv_classifier(source, "resnet18").fit(*target[:2])
    assert sample_counts == [70] and model.best_params_["class_weight"] == "balanced"
    assert set(model.results_.query("epochs > 0")["augment"]) == {"crop"}
    rounds = model.results_.query("n_held_out == 18").groupby("epochs")["freeze_level"].agg(list)
    assert rounds[0] == [5] and rounds[3] == [2, 2] and 1 <= len(rounds[6]) <= 2


def test_late_level_is_a_candidate_with_many_held_out_samples(source, digits):
    X, y = digits[:2]
    model = make_cv_classifier(source, "resnet18", max_epochs=1).fit(X[:30], y[:30], X_val=X[30:230], y_val=y[30:230])
    assert model.results_.query("epochs > 0")["freeze_level"].tolist() == [2, 4, 2]


@pytest.mark.parametrize(
    ("sample_count", "options", "is_trained"),
    [(120, {}, False), (16, {}, True), (120, {"cv": 2}, True), (120, {"param_grid": {"lr": [1e-3]}}, True)],
)
def test_nothing_trains_if_the_probe_leaves_no_measurable_gain(sample_count, options, is_trained, flat_task):
    y = np.arange(sample_count) % 2
    X = np.random.default_rng(0).random((sample_count, 64)) / 4 + y[:, None] / 2
    model = make_cv_classifier(flat_task[0], max_epochs=1, **options).fit(X, y)
    assert model.best_score_ > 0.99 and model.results_["epochs"].any() == is_trained
    assert ("no stage was trained" in model.summary()) != is_trained


def test_finished_search_keeps_only_checkpoints_that_can_continue(flat_task, tmp_path, epochs_trained):
    source, X, y = flat_task
    model = make_cv_classifier(source, param_grid={"lr": [1e-9, 2e-9]}, store=tmp_path, max_epochs=3)
    model.fit(X[:60], y[:60])
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2
    expected = model.set_params(max_epochs=96).fit(X[:60], y[:60]).predict_proba(X)
    assert not list(tmp_path.glob("checkpoints/*"))
    epochs_trained.clear()
    np.testing.assert_array_equal(model.fit(X[:60], y[:60]).predict_proba(X), expected)
    assert not epochs_trained


@pytest.mark.parametrize(
    ("backbone", "image_size", "options", "expected"),
    [
        ("test_resnet", 12, {}, 128),
        ("test_resnet", 36, {}, 144),
        ("test_resnet", 48, {}, None),  # its default size is 160
        ("test_resnet", 12, {"input_size": None}, None),
        ("test_vit", 12, {}, None),
        ("levit_128s", 12, {}, None),  # BatchNorm, and attention over a fixed number of positions
    ],
)
def test_auto_input_size_depends_on_the_images_and_the_model(backbone, image_size, options, expected):
    X, y = np.random.default_rng(0).integers(256, size=(8, image_size, image_size, 3), dtype=np.uint8), np.arange(8) % 2
    model = make_cv_classifier(None, f"timm/{backbone}", max_epochs=1, param_grid={"lr": [1e-3]}, **options)
    model.fit(X, y, X_val=X, y_val=y)
    assert model.best_estimator_.input_size == model.best_params_.get("input_size") == expected


def test_transform_is_passed_to_every_candidate(source, target):
    transform = v2.RandomResizedCrop(8)
    model = clone(make_cv_classifier(source, "resnet18", augment=transform)).set_params(max_epochs=1)
    assert isinstance(model.fit(*target[:2]).best_estimator_.augment, v2.RandomResizedCrop)


def test_resize_is_passed_to_the_best_estimator(target):
    model = make_cv_classifier(None, width=4, resize="pad", time_limit=0).fit(*target[:2])
    assert model.best_estimator_.resize == "pad"


def test_only_a_significantly_better_candidate_replaces_a_preferred_one(flat_task):
    source, X, y = flat_task
    ineffective, effective = {"lr": [1e-9], "probe_C": [10]}, {"freeze_level": [0], "lr": [1e-2]}
    assert make_cv_classifier(source, param_grid=ineffective).fit(X[:200], y[:200]).best_params_["epochs"] == 0
    model = make_cv_classifier(source, param_grid=[ineffective, effective], cv=2).fit(X[:300], y[:300])
    assert model.best_params_["lr"] == 1e-2 and "beyond the noise" in model.summary()


def test_only_an_inconclusive_comparison_gets_an_extra_fold(flat_task, epochs_trained):
    source, X, y = flat_task
    model = make_cv_classifier(source, param_grid={"lr": [1e-3]}).fit(X[:160], y[:160])
    extra_fold_rows = model.results_.query("n_held_out == 80")
    assert extra_fold_rows["epochs"].tolist() == [0, 6]
    assert extra_fold_rows["chosen"].sum() == 1 == model.results_["chosen"].sum()
    assert len(epochs_trained) == 6 + 6 + model.best_params_["epochs"] and "on 80 held-out" in model.summary()
    worse = make_cv_classifier(source, param_grid={"head": ["new"], "lr": [1e-9]}).fit(X[:160], y[:160])
    assert set(worse.results_.query("epochs > 0")["n_held_out"]) == {40}


@pytest.mark.parametrize("options", [{"time_limit": 0}, {"param_grid": {"head": ["new"], "lr": [1e-9]}}])
def test_chosen_probe_is_scored_on_every_fold(flat_task, options):
    source, X, y = flat_task
    model = make_cv_classifier(source, scoring="accuracy", **options).fit(X[:160], y[:160])
    chosen = model.results_.query("chosen").squeeze()
    assert chosen["n_held_out"] == model.confusion_.to_numpy().sum() == 160
    assert chosen["score"] == model.best_score_ == pytest.approx(np.trace(model.confusion_) / 160)
    assert f"{chosen.score:.3f} (95% interval {chosen.low:.3f} to {chosen.high:.3f}) on 160" in model.summary()


def test_pruned_and_failed_candidates_train_no_further_epochs(flat_task, epochs_trained):
    source, X, y = flat_task
    grid = [{"lr": [1e-3]}, {"head": ["new"], "lr": [1e-9]}, {"optimizer": ["sgd"], "lr": [1e30]}]
    model = make_cv_classifier(source, param_grid=grid, cv=ShuffleSplit(1, test_size=40, random_state=0))
    with pytest.warns(FitFailedWarning, match="lr=1e.30.*diverged"):
        model.fit(X[:160], y[:160])
    assert model.results_.groupby("candidate")["epochs"].max().tolist() == [0, 6, 3]
    assert len(epochs_trained) == 6 + 3 + 3 + model.best_params_["epochs"]


def test_training_continues_while_it_improves(flat_task):
    _, X, y = flat_task
    options = {"param_grid": {"lr": [1e-3]}, "width": 16}
    short, long = (make_cv_classifier(None, max_epochs=epochs, **options).fit(X[:160], y[:160]) for epochs in (6, 96))
    assert short.results_["epochs"].max() == 6 < long.results_["epochs"].max() < 96
    assert "from scratch" in long.summary()


def test_auto_class_weight_follows_scoring():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1], [190, 10])
    X, X_rare = rng.normal(size=(200, 2)) + y[:, None], rng.normal(size=(200, 2)) + 1
    balanced, unweighted = (
        make_cv_classifier(None, width=8, scoring=name).fit(X, y) for name in ("balanced_accuracy", "accuracy")
    )
    assert balanced.predict(X_rare).mean() > 0.5 > 0.25 > unweighted.predict(X_rare).mean()


@settings(max_examples=6)
@given(st.integers(0, 100), st.booleans())
def test_default_folds_train_on_every_class_and_split_no_group(flat_task, seed, has_groups):
    source, X, y = flat_task
    rng = np.random.default_rng(seed)
    X, y = X[:40], np.concatenate([y[:37], [20, 21, 21]])
    groups = rng.integers(9, size=40) if has_groups else np.arange(40)
    with pytest.MonkeyPatch.context() as patch:
        specs, start_run = [], _runners.start_run
        patch.setattr(_runners, "start_run", lambda spec, *state: (specs.append(spec), start_run(spec, *state))[1])
        model = make_cv_classifier(source, max_epochs=1, random_state=seed)
        model.fit(X, y, groups=groups if has_groups else None)
    group_by_sample = {row.tobytes(): group for row, group in zip(X.astype(np.float32), groups, strict=True)}
    train_groups, val_groups = (
        {group_by_sample[row.tobytes()] for row in part} for part in (specs[0].samples.X, specs[0].samples.X_val)
    )
    assert val_groups and not train_groups & val_groups and len(set(specs[0].y)) == len(model.classes_)
    assert "Not measured" in model.summary() and model.confusion_.loc[20].sum() == 0


def test_best_candidate_is_not_refitted_with_x_val(flat_task, epochs_trained):
    source, X, y = flat_task
    model = make_cv_classifier(source, param_grid={"freeze_level": [0], "lr": [1e-2]})
    model.fit(X[:200], y[:200], X_val=X[200:500], y_val=y[200:500])
    assert model.best_params_["epochs"] == len(epochs_trained) == 6
    assert model.best_score_ == pytest.approx(model.score(X[200:500], y[200:500]))


def make_early_stopping():
    """No change of the loss passes this threshold, so training stops at epoch 2."""
    return EarlyStopping(patience=1, threshold=1e9, threshold_mode="abs")


@pytest.mark.parametrize("callback", [make_early_stopping(), ("stop", make_early_stopping()), make_early_stopping])
def test_early_stopped_candidate_is_refitted_for_its_trained_epochs(flat_task, callback):
    _, X, y = flat_task
    grid = {"callbacks": [[callback]], "lr": [3e-2]}
    model = make_cv_classifier(None, width=16, param_grid=grid).fit(X[:120], y[:120])
    assert model.best_params_["callbacks"] == [] and model.best_params_["epochs"] == 2
    assert model.best_estimator_.history_["epoch"].iloc[-1] == model.results_.query("chosen")["epochs"].item() == 2
    model.fit(X[:120], y[:120], X_val=X[120:200], y_val=y[120:200])
    assert model.best_params_["epochs"] == 2 and model.best_score_ == pytest.approx(model.score(X[120:200], y[120:200]))


def test_interrupted_fit_resumes_from_the_store(flat_task, fitted_model, tmp_path, monkeypatch, epochs_trained):
    _, X, y = flat_task
    model, begin_epoch = make_cv_classifier(None, **SCRATCH_PARAMS, store=tmp_path), Run.begin_epoch

    def raise_at_epoch_4(run):
        if run.epoch == 4:
            raise KeyboardInterrupt
        begin_epoch(run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "begin_epoch", raise_at_epoch_4)
        model.fit(X[:120], y[:120])
    assert not hasattr(model, "classes_")
    monkeypatch.setattr(linear_probe, "compute_features", None)
    for retrained_epochs in ({3, 4, 5}, set()):
        epochs_trained.clear()
        assert_same_weights(model.fit(X[:120], y[:120]).best_estimator_, fitted_model.best_estimator_)
        pd.testing.assert_frame_equal(model.results_, fitted_model.results_)
        refit_epochs = fitted_model.best_params_["epochs"] * bool(retrained_epochs)
        assert set(epochs_trained[: len(epochs_trained) - refit_epochs]) == retrained_epochs


@pytest.mark.parametrize("callbacks", [None, [make_early_stopping()]])
def test_corrupt_curve_files_are_recomputed(flat_task, callbacks, tmp_path):
    _, X, y = flat_task
    model = make_cv_classifier(None, width=8, param_grid={"callbacks": [callbacks]}, store=tmp_path)
    expected = model.fit(X[:60], y[:60]).results_
    for path in (tmp_path / "curves").iterdir():
        path.write_bytes(b"damaged")
    for _ in range(2):
        pd.testing.assert_frame_equal(model.fit(X[:60], y[:60]).results_, expected)


@pytest.fixture
def clock(monkeypatch):
    """A fake clock that advances only in training steps, by `seconds_per_sample` for each sample."""
    clock, train = SimpleNamespace(now=0.0, seconds_per_sample=1.0), Run.train_batches

    def train_and_advance(run, batches):
        train(run, batches)
        clock.now += len(batches.sample_indices) * clock.seconds_per_sample

    monkeypatch.setattr(Run, "train_batches", train_and_advance)
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    return clock


@pytest.mark.parametrize(("limit", "epochs"), [(0, 0), (250, 1), (550, 2), (1000, 3), (1600, 3), (2100, 6)])
def test_search_uses_the_time_limit_without_exceeding_it(flat_task, clock, limit, epochs):
    source, X, y = flat_task
    model = make_cv_classifier(source, time_limit=limit).fit(X[:120], y[:120])
    assert clock.now <= limit and model.results_["epochs"].max() >= epochs
    assert "time limit" in model.summary() or limit > 1500
    assert model.score(X[120:], y[120:]) > 0.6


def test_search_recovers_from_a_slow_first_epoch(flat_task, clock, monkeypatch):
    source, X, y = flat_task
    clock.seconds_per_sample, collect = 3.0, Run.collect_scores
    monkeypatch.setattr(Run, "collect_scores", lambda *a: (setattr(clock, "seconds_per_sample", 1.0), collect(*a))[1])
    model = make_cv_classifier(source, time_limit=1700).fit(X[:120], y[:120])
    assert clock.now <= 1700 and model.results_["epochs"].max() == 6


def test_unreached_time_limit_does_not_change_the_results(flat_task, fitted_model, clock):
    _, X, y = flat_task
    pd.testing.assert_frame_equal(
        make_cv_classifier(None, **SCRATCH_PARAMS, time_limit=1e6).fit(X[:120], y[:120]).results_, fitted_model.results_
    )


def test_refit_timeout_falls_back_to_the_probe(flat_task, clock, monkeypatch):
    _, X, y = flat_task
    fit_run = TransferClassifier._fit_run
    monkeypatch.setattr(
        TransferClassifier, "_fit_run", lambda *a: (setattr(clock, "seconds_per_sample", 10.0), fit_run(*a))[1]
    )
    model = make_cv_classifier(None, **SCRATCH_PARAMS, time_limit=4000).fit(X[:120], y[:120])
    assert model.best_params_["epochs"] == 0 and 4400 < clock.now < 4400 + 1200 and "time limit" in model.summary()


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", make_scorer(balanced_accuracy_score)])
@pytest.mark.parametrize("copy_count", [1, 4])
def test_interval_coverage_and_false_positive_rate(scoring, copy_count):
    """Two classifiers with an accuracy of 75%, on groups of `copy_count` equal samples."""
    rng, y = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 20, 10]).repeat(copy_count)
    score_estimator = ScoreEstimator(scoring, np.arange(3), y, np.arange(60).repeat(copy_count))
    count = 400 if isinstance(scoring, str) else 2
    predictions = [(y + (rng.random(60) > 0.75).repeat(copy_count)) % 3 for _ in range(count)]
    estimates = [score_estimator.estimate_score(np.eye(3)[predicted]) for predicted in predictions]
    assert np.mean([np.linalg.norm(estimate.noise) for estimate in estimates]) == pytest.approx(0.058, abs=0.012)
    if isinstance(scoring, str):
        assert np.mean([estimate.low <= 0.75 <= estimate.high for estimate in estimates]) > 0.92
        pairs = zip(estimates[::2], estimates[1::2], strict=True)
        assert 0.04 < np.mean([first.is_better_than(second) for first, second in pairs]) < 0.16


def test_brier_score_detects_small_gains_and_ignores_the_logit_scale():
    rng, y = np.random.default_rng(0), np.arange(40) % 4
    score_estimator = ScoreEstimator("accuracy", np.arange(4), y, np.arange(40))
    estimate_accuracy, estimate_brier = score_estimator.estimate_score, score_estimator.estimate_brier_score
    logits = rng.normal(size=(40, 4)) + 2 * np.eye(4)[y]
    better_logits = logits + 0.1 * np.eye(4)[y]
    assert estimate_brier(better_logits).is_better_than(estimate_brier(logits))
    assert not estimate_accuracy(better_logits).is_better_than(estimate_accuracy(logits))
    assert estimate_brier(2 * logits).score == pytest.approx(estimate_brier(logits).score)


def test_scoring_with_probabilities(flat_task):
    source, X, y = flat_task
    model = make_cv_classifier(source, scoring="roc_auc", max_epochs=1).fit(
        X[:99], y[:99] > 6, X_val=X[99:200], y_val=y[99:200] > 6
    )
    assert model.best_score_ == pytest.approx(roc_auc_score(y[99:200] > 6, model.predict_proba(X[99:200])[:, 1]))
    assert model.results_.eval("0.5 < low < score < high <= 1").all()


def test_fit_does_not_replace_the_warning_filters(flat_task):
    """`catch_warnings` replaces the list for all threads, so overlapping fits would restore each other's."""
    source, X, y = flat_task
    filters, observed = warnings.filters, set()

    def score(estimator, X, y):
        observed.add(warnings.filters is filters)
        return np.mean(estimator.predict(X) == y)

    make_cv_classifier(source, scoring=score, time_limit=0).fit(X[:40], y[:40])
    assert observed == {True}


def test_summary_and_plot_match_the_results(fitted_model):
    text, chosen = fitted_model.summary(), fitted_model.results_.query("chosen").squeeze()
    assert f"{chosen.score:.3f} (95% interval {chosen.low:.3f} to {chosen.high:.3f})" in text
    recalls = pd.Series(np.diag(fitted_model.confusion_), fitted_model.classes_) / fitted_model.confusion_.sum(axis=1)
    assert recalls.mean() == pytest.approx(fitted_model.best_score_)
    assert f"Weakest classes: {recalls.idxmin()} (" in text
    assert "More time" in text and "More data" in text and len(text.splitlines()) == 7
    display = fitted_model.plot()
    assert [bar[0].get_xdata()[0] for bar in display.bars_] == fitted_model.results_["score"].tolist()
    np.testing.assert_allclose(display.image_.get_array().diagonal(), recalls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_limit": "5 min"}, "time_limit must be"),
        ({"max_epochs": 0}, "max_epochs must be"),
        ({"scoring": ["accuracy"]}, "one scorer"),
        ({"scoring": balanced_accuracy_score}, "not a scorer"),
        ({"param_grid": {"train_size": [10]}}, "cannot vary train_size"),
        ({"param_grid": {"input_size": [None]}}, "cannot vary input_size"),
        ({"param_grid": {"resize": ["pad"]}}, "cannot vary resize"),
        ({"resize": "stretch"}, "resize must be"),
        ({"param_grid": {"freeze_level": [7]}}, "out of range"),
        ({"store": "runs", "random_state": None}, "integer random_state"),
    ],
)
def test_invalid_parameters_raise_before_any_training(flat_task, options, message, epochs_trained):
    source, X, y = flat_task
    with pytest.raises(ValueError, match=message):
        make_cv_classifier(source, **options).fit(X[:40], y[:40])
    assert not epochs_trained


def test_one_sample_per_class_raises(flat_task):
    with pytest.raises(ValueError, match="head='probe', epochs=0"):
        make_cv_classifier(flat_task[0]).fit(flat_task[1][:3], [0, 1, 2])
