"""Common failure modes of transfer learning code. Each test asserts the correct behavior."""

import copy
import pickle
import random
import signal

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from helpers import InterruptCallback, assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score, cross_validate, validation_curve
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import Callback, EarlyStopping, EpochScoring, TensorBoard
from torch import nn

from skdd import TransferClassifier
from skdd._training import trainer
from skdd.analysis import find_double_descent
from skdd.datasets import add_label_noise


@pytest.mark.parametrize(("backbone", "top_level"), [("resnet18", 5), ("densenet121", 5), ("vit", 7)])
def test_top_freeze_level_leaves_frozen_tensors_bit_identical(backbone, top_level, target):
    source = fit_estimator(make_classifier(backbone, epochs=1), target)
    tuned = fit_estimator(make_classifier(backbone, source, top_level), target)
    for name, value in source.weights_.items():
        assert torch.equal(tuned.weights_[name], value) != name.startswith(("linear", "mlp_head"))


def test_module_backbone_is_never_trained_in_place(target):
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 2))
    initial_state = copy.deepcopy(module.state_dict())
    X, y = target[0], np.random.default_rng(0).integers(2, size=70)
    estimator = make_classifier(module, epochs=100, lr=3e-3)
    first_weights = estimator.fit(X, y).weights_
    assert_same_weights(first_weights, estimator.fit(X, y))
    assert estimator.score(X, y) > 0.95
    assert cross_val_score(estimator, X, y, cv=3).mean() < 0.7
    assert_same_weights(initial_state, module.state_dict())


def test_every_fold_starts_from_the_fitted_source(source, digits):
    X, y = (array[digits[1] < 5][400:600] for array in digits)
    _, scores = validation_curve(
        make_classifier("resnet18", source, epochs=0), X, y, param_name="freeze_level", param_range=[0, 5], cv=2
    )
    assert (
        scores == [source.score(X[test_indices], y[test_indices]) for _, test_indices in StratifiedKFold(2).split(X, y)]
    ).all()


def test_grid_over_sources_accepts_weights_and_rejects_estimators(source, digits):
    X, y = (array[digits[1] < 5][400:600] for array in digits)
    search = GridSearchCV(
        make_classifier(epochs=0), {"source_weights": [None, source.weights_]}, cv=2, error_score="raise"
    )
    assert search.fit(X, y).best_params_["source_weights"] is source.weights_
    assert len(pd.DataFrame(search.cv_results_).to_string()) < 5000
    with pytest.raises(ValueError, match=r"unfitted.*source\.weights_"):
        search.set_params(param_grid={"source_weights": [source]}).fit(X, y)


@pytest.mark.parametrize("resume_method", ["warm_start", "checkpoint", "interrupt"])
def test_training_resumed_after_three_epochs_matches_six_uninterrupted_epochs(
    resume_method, source, target, tmp_path, monkeypatch
):
    estimator = make_classifier("resnet18", source, 3, 6, augment="crop_flip", callbacks=[InterruptCallback()])
    uninterrupted = fit_estimator(clone(estimator), target)
    estimator.set_params(**{"warm_start": True} if resume_method == "warm_start" else {"checkpoint": tmp_path})
    if resume_method == "interrupt":
        monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", 0)
        monkeypatch.setattr(InterruptCallback, "_epoch", 4)
        with pytest.raises(KeyboardInterrupt):
            fit_estimator(estimator, target)
    else:
        fit_estimator(estimator.set_params(epochs=3), target)
    monkeypatch.setattr(InterruptCallback, "_epoch", 2)
    assert_same_weights(fit_estimator(estimator.set_params(epochs=6), target), uninterrupted)


class SigintCallback(Callback):
    def on_epoch_end(self, net, **kwargs):
        signal.default_int_handler(signal.SIGINT, None)


def test_keyboard_interrupt_propagates_and_leaves_the_estimator_unfitted(target):
    estimator = make_classifier("mlp", callbacks=[EarlyStopping("train_loss"), SigintCallback()])
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(estimator, {"lr": [0.1]}, cv=2).fit(*target[:2])
    with pytest.raises(KeyboardInterrupt):
        fit_estimator(estimator, target)
    assert not [name for name in vars(estimator) if name.endswith("_")]


def test_key_prefixes_are_stripped_and_mismatched_architectures_are_rejected(source, target):
    prefixed = {f"module.{key}": value for key, value in source.weights_.items()}
    assert_same_weights(
        fit_estimator(make_classifier("resnet18", prefixed, epochs=0, head="keep", normalize=None), target), source
    )
    with pytest.raises(ValueError, match=r"missing: dense1\.0\.bn1\.weight.*unexpected: .*layer1"):
        fit_estimator(make_classifier("densenet121", prefixed), target)
    with pytest.raises(ValueError, match=r"another shape: conv1\.weight \(source \(4, 3, 3, 3\), here \(8,"):
        fit_estimator(make_classifier("resnet18", source, width=8), target)


def test_different_class_count_gets_a_new_head(source, target):
    X, y, *_ = target
    estimator = make_classifier("resnet18", source, head="keep").fit(X, y % 3)
    assert estimator.stages_["loaded"].tolist() == [True] * 5 + [False]
    assert estimator.predict_proba(X).shape == (70, 3)


def test_vit_position_embeddings_are_resampled():
    X, y = np.zeros((4, 64, 64, 3), np.uint8), [0, 1, 0, 1]
    state = dict(make_classifier("vit", epochs=0).fit(X, y).weights_)
    state["pos_embedding"][0, 1:, 0] = torch.arange(16.0).repeat_interleave(16)
    positions = make_classifier("vit", state, 1, 1, normalize="data").fit(X[:, :32, :32], y).weights_["pos_embedding"]
    assert torch.equal(positions[0, 0], state["pos_embedding"][0, 0])
    torch.testing.assert_close(
        positions[0, 1:, 0], (2 * torch.arange(8.0) + 0.5).repeat_interleave(8), atol=0.1, rtol=0
    )


class SampleCounter(Callback):
    def on_batch_begin(self, net, batch, training):
        net.history.record("sample_count", net.history[-1].get("sample_count", 0) + len(batch[1]))


@pytest.mark.parametrize(("n_samples", "batch_size"), [(33, 32), (10, "auto")])
def test_every_sample_is_trained_on(n_samples, batch_size, digits):
    estimator = make_classifier(batch_size=batch_size, callbacks=[SampleCounter()]).fit(
        digits[0][:n_samples], np.arange(n_samples) % 5
    )
    assert estimator.history_["sample_count"].tolist() == [n_samples, n_samples]


def test_labels_sorted_by_class_are_shuffled(digits):
    X, y = digits
    order = y[:500].argsort()
    assert make_classifier(epochs=10, width=8).fit(X[order], y[order]).score(X[500:800], y[500:800]) > 0.8


def test_train_error_is_measured_after_the_epoch(target):
    estimator = make_classifier(epochs=3, augment="crop_flip").fit(*target[:2])
    assert estimator.history_["train_error"].iloc[-1] == 1 - estimator.score(*target[:2])


@pytest.mark.parametrize("labels", [["cat", "dog"], [3, 7], [False, True], pd.Categorical(["b", "a"])])
def test_predict_returns_the_original_labels(labels, target):
    X = target[0]
    y = pd.Series(pd.Series(labels).take(target[1] % 2).array, index=np.arange(70)[::-1])
    predicted = make_classifier("mlp", epochs=30, lr=1e-2).fit(X, y).predict(X)
    assert predicted.tolist() == y.tolist()


def test_predict_accepts_another_pixel_range_and_rejects_another_image_size(target):
    X, y, *_ = target
    estimator = make_classifier().fit(X / 255, y)
    np.testing.assert_array_equal(estimator.predict_proba(X * 1.0), estimator.predict_proba(X / 255))
    with pytest.raises(ValueError, match=r"\(16, 8, 3\).*fitted on \(8, 8, 3\)"):
        estimator.predict(X.repeat(2, axis=1))
    with pytest.raises(ValueError, match=r"one image.*X\[None\]"):
        estimator.predict(X[0])


def test_normalization_is_inherited_from_the_source(source, target, tmp_path):
    source.save(tmp_path / "source.safetensors")
    for source_weights in (source, tmp_path / "source.safetensors"):
        assert (
            make_classifier("resnet18", source_weights).fit(target[0] // 2, target[1]).normalize_ == source.normalize_
        )


def test_nan_and_divergence_are_errors(target):
    X, y = target[0] / 255, target[1]
    for settings in ({"lr": 1e6}, {"lr": 1e6, "optimizer": "sgd"}):
        with pytest.raises(ValueError, match=r"diverged.*lr=1e\+06"):
            make_classifier("mlp", **settings).fit(X, y)
    X[3, 2, 1, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        make_classifier().fit(X, y)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_n_jobs_does_not_change_scores_or_global_rng_states(backend, target):
    def get_rng_states():
        return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))  # noqa: NPY002

    initial_states, source = get_rng_states(), fit_estimator(make_classifier("vit", epochs=0), target)
    search = GridSearchCV(make_classifier("vit", source), {"freeze_level": [0, 3]}, cv=2, scoring="neg_log_loss")
    with joblib.parallel_config(backend):
        serial_scores, parallel_scores = (
            search.set_params(n_jobs=n).fit(*target[:2]).cv_results_["mean_test_score"] for n in (1, 2)
        )
    np.testing.assert_array_equal(serial_scores, parallel_scores)
    assert get_rng_states() == initial_states


def test_folds_do_not_resume_from_each_other(target, tmp_path):
    expected_models, checkpointed_models = (
        cross_validate(make_classifier("mlp", checkpoint=directory), *target[:2], cv=2, return_estimator=True)[
            "estimator"
        ]
        for directory in (None, tmp_path)
    )
    for expected, actual in zip(expected_models, checkpointed_models, strict=True):
        assert_same_weights(expected, actual)
    assert len(list(tmp_path.iterdir())) == 2


def test_pickle_contains_no_training_data_and_requires_no_gpu(monkeypatch):
    X = np.random.default_rng(0).integers(256, size=(3000, 8, 8, 3), dtype=np.uint8)
    estimator = make_classifier("mlp", epochs=1, callbacks=[EpochScoring("accuracy", on_train=True)]).fit(
        X, np.arange(3000) % 2
    )
    content = pickle.dumps(estimator.set_params(device="cuda"))
    assert len(content) < X.nbytes / 4
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert len(pickle.loads(content).predict(X[:5])) == 5


def test_validation_data_pass_through_the_pipeline_scaler(target):
    X, y, X_val, y_val = data = [array.reshape(len(array), -1) * 50.0 if array.ndim > 1 else array for array in target]
    with sklearn.config_context(enable_metadata_routing=True):
        network = make_classifier("mlp", epochs=5, normalize=None).set_fit_request(X_val=True, y_val=True)
        pipeline = clone(Pipeline([("scale", StandardScaler()), ("net", network)], transform_input=["X_val"]))
        error = 1 - pipeline.fit(X, y, X_val=X_val, y_val=y_val).score(X_val, y_val)
    assert pipeline[-1].history_["val_error"].iloc[-1] == error
    assert run_sweep(pipeline, {"net__lr": [1e-3]}, data).results_["val_error"].iloc[-1] == error


def test_tensorboard_in_a_grid_through_a_factory(target, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def make_tensorboard_callback():
        return TensorBoard(SummaryWriter(tmp_path / str(len(list(tmp_path.iterdir())))))

    search = GridSearchCV(make_classifier("mlp", callbacks=[make_tensorboard_callback]), {"lr": [0.01]}, cv=2).fit(
        *target[:2]
    )
    logged = [event.value for event in EventAccumulator(str(tmp_path / "2")).Reload().Scalars("Loss/train_loss")]
    np.testing.assert_allclose(logged, search.best_estimator_.history_["train_loss"], rtol=1e-6)
    callback = make_tensorboard_callback()
    with pytest.raises(TypeError, match="function that makes it"):
        clone(TransferClassifier(callbacks=[callback]))
    callback.writer.close()


def test_label_noise_of_one_half_flips_half_of_the_labels():
    y = np.arange(1000) % 10
    assert (add_label_noise(y, 0.5, random_state=0) != y).sum() == 500


def test_interrupted_sweep_retrains_only_unfinished_runs(target, tmp_path, monkeypatch):
    estimator, grid = (
        make_classifier("mlp", callbacks=[InterruptCallback()]),
        {"epochs": [2, 5], "lr": [0.1, 0.01, 0.001]},
    )
    expected = run_sweep(estimator, grid, target).results_
    monkeypatch.setattr(InterruptCallback, "_epoch", 4)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(estimator, grid, target, store=tmp_path)
    monkeypatch.setattr(InterruptCallback, "_epoch", 1)
    resumed = run_sweep(estimator, grid, target, store=tmp_path)
    assert resumed.n_runs_trained_ == 3
    assert_same_table(resumed.results_, expected)


def test_monotone_curve_reports_no_peak_and_the_summary_gives_advice(source, target):
    summary = run_sweep(make_classifier("resnet18", source, 5, 30), {}, target).summary()
    assert summary["shape"].tolist() == ["monotone"] and summary["threshold"].isna().all()
    assert "Never interpolates" in summary.text and "freeze less" in summary["advice"][0]
    flat_curves = 0.3 + 0.01 * np.random.default_rng(0).standard_normal((10, 300))
    shapes = [find_double_descent(np.arange(1, 301), errors).shape for errors in flat_curves]
    assert shapes.count("monotone") >= 8 and set(shapes) <= {"monotone", "inconclusive"}
