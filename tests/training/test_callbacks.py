"""skorch's callbacks and user-defined callbacks during training."""

import numpy as np
import pytest
import torch
from helpers import InterruptCallback, assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from sklearn.metrics import f1_score
from skorch import callbacks

from skdd import StopTraining
from skdd._training import trainer


def test_early_stopping_stops_and_loads_the_best_weights(target):
    X, y, X_val, y_val = target
    early_stopping = callbacks.EarlyStopping(patience=2, load_best=True)
    estimator = fit_estimator(
        make_classifier("mlp", epochs=500, lr=3e-2, callbacks=[early_stopping]), (X, np.roll(y, 1), X_val, y_val)
    )
    history = estimator.history_
    assert len(history) == history["val_loss"].idxmin() + 3 < 500
    assert 1 - estimator.score(X_val, y_val) == history["val_error"][history["val_loss"].idxmin()]


@pytest.mark.parametrize(("step_every", "step_count"), [("epoch", 3), ("batch", 15)])
def test_lr_scheduler_steps_per_epoch_or_per_batch(step_every, step_count, target):
    scheduler = callbacks.LRScheduler("ExponentialLR", gamma=0.5, step_every=step_every)
    estimator = fit_estimator(make_classifier("mlp", epochs=3, callbacks=[scheduler]), target)
    assert estimator.net_.optimizer_.param_groups[0]["lr"] == pytest.approx(1e-3 * 0.5**step_count)
    assert (
        estimator.history_["train_loss"].iloc[-1]
        > fit_estimator(make_classifier("mlp", epochs=3), target).history_["train_loss"].iloc[-1]
    )


def test_checkpoint_callback_restores_the_best_epoch(target, tmp_path):
    checkpoint = callbacks.Checkpoint(dirname=str(tmp_path), load_best=True)
    estimator = fit_estimator(make_classifier(epochs=8, lr=3e-2, callbacks=[checkpoint]), target)
    best_epoch = int(estimator.history_["val_loss"].idxmin()) + 1
    assert_same_weights(estimator, fit_estimator(make_classifier(epochs=best_epoch, lr=3e-2), target))
    assert_same_weights(estimator, torch.load(tmp_path / "params.pt", weights_only=True))


@pytest.mark.parametrize("use_caching", [True, False])
@pytest.mark.parametrize("other_callbacks", [[], [callbacks.GradientNormClipping(100)]])
def test_epoch_scoring_matches_the_metric(use_caching, other_callbacks, source, target):
    X, y, X_val, y_val = target
    scoring_callbacks = [
        callbacks.EpochScoring("f1_macro", on_train=on_train, name=name, use_caching=use_caching)
        for name, on_train in (("f1", False), ("train_f1", True))
    ]
    estimator = fit_estimator(
        make_classifier("resnet18", source, 3, callbacks=scoring_callbacks + other_callbacks), target
    )
    assert estimator.history_["f1"].iloc[-1] == f1_score(y_val, estimator.predict(X_val), average="macro")
    assert estimator.history_["train_f1"].iloc[-1] == f1_score(y, estimator.predict(X), average="macro")
    assert_same_weights(estimator, fit_estimator(make_classifier("resnet18", source, 3), target))


def test_gradient_clipping_bounds_each_step(target):
    initial_weights = make_classifier("mlp", epochs=0).fit(*target[:2]).weights_
    clipped = fit_estimator(
        make_classifier("mlp", epochs=1, optimizer="sgd", lr=1, callbacks=[callbacks.GradientNormClipping(1e-3)]),
        target,
    )
    assert (
        0
        < torch.cat([(clipped.weights_[key] - initial_weights[key]).flatten() for key in initial_weights]).norm()
        <= 5e-3
    )


class BatchRecorder(callbacks.Callback):
    """Records the mode and shapes of each batch, and stops training after two epochs."""

    def initialize(self):
        self.batches_ = []

    def on_batch_end(self, net, batch, training, y_pred, loss):
        self.batches_.append((training, tuple(batch[0].shape), len(y_pred)))

    def on_epoch_end(self, net, **kwargs):
        if len(net.history) == 2:
            raise StopTraining


def test_user_defined_callback_receives_input_batches_and_can_stop_training(source, target):
    recorder, scoring = BatchRecorder(), callbacks.BatchScoring("accuracy", name="accuracy")
    estimator = fit_estimator(
        make_classifier("resnet18", source, 4, epochs=9, batch_size=27, callbacks=[recorder, scoring]), target
    )
    expected_batches = [(True, 27), (True, 27), (True, 16), (False, 80)]
    assert recorder.batches_ == 2 * [
        (training, (batch_size, 3, 8, 8), batch_size) for training, batch_size in expected_batches
    ]
    np.testing.assert_allclose(estimator.history_["accuracy"], 1 - estimator.history_["val_error"])
    assert_same_weights(
        estimator, fit_estimator(make_classifier("resnet18", source, 4, batch_size=27), target), atol=1e-6
    )


@pytest.mark.parametrize(
    "scheduler_params",
    [
        {"policy": "MultiStepLR", "milestones": [2, 5]},
        {"policy": "ReduceLROnPlateau", "patience": 1, "threshold": 0.5},
        {"policy": torch.optim.lr_scheduler.OneCycleLR, "max_lr": 0.01, "total_steps": 50, "step_every": "batch"},
    ],
)
def test_callbacks_resume_with_their_state(scheduler_params, target, tmp_path, monkeypatch):
    def make_estimator(**settings):
        early_stopping = callbacks.EarlyStopping(patience=5, threshold=0.9)
        return make_classifier(
            "mlp",
            epochs=9,
            callbacks=[callbacks.LRScheduler(**scheduler_params), early_stopping, InterruptCallback()],
            **settings,
        )

    uninterrupted = fit_estimator(make_estimator(), target)
    monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(InterruptCallback, "_epoch", 4)
    with pytest.raises(KeyboardInterrupt):
        fit_estimator(make_estimator(checkpoint=tmp_path), target)
    monkeypatch.setattr(InterruptCallback, "_epoch", 2)
    resumed = fit_estimator(make_estimator(checkpoint=tmp_path), target)
    assert len(uninterrupted.history_) == 6
    assert_same_weights(resumed, uninterrupted)
    assert_same_table(resumed.history_, uninterrupted.history_)


def test_early_stopped_runs_are_stored_as_finished(target, tmp_path):
    estimator = make_classifier(
        "mlp", epochs=50, eval_every=4, callbacks=[callbacks.EarlyStopping(patience=2, threshold=0.9)]
    )
    first, second = (run_sweep(estimator, {"width": [4, 8]}, target, store=tmp_path) for _ in range(2))
    assert first.results_["epoch"].tolist() == [3, 3]
    assert second.n_runs_trained_ == 0
    assert_same_table(first.results_, second.results_)


def test_history_from_load_init_state_counts_toward_epochs(target, tmp_path):
    checkpoint = callbacks.Checkpoint(monitor=None, dirname=str(tmp_path))
    fit_estimator(make_classifier("mlp", epochs=2, callbacks=[checkpoint]), target)
    resumed = fit_estimator(make_classifier("mlp", epochs=4, callbacks=[callbacks.LoadInitState(checkpoint)]), target)
    assert resumed.history_["epoch"].tolist() == [1, 2, 3, 4]
    assert_same_weights(resumed, fit_estimator(make_classifier("mlp", epochs=4), target))


def test_monitoring_validation_scores_requires_validation_data(target):
    with pytest.raises(ValueError, match=r"EarlyStopping monitors 'valid_loss'.*Pass X_val"):
        make_classifier("mlp", callbacks=[callbacks.EarlyStopping()]).fit(*target[:2])
