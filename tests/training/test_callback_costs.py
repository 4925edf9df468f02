"""A callback forces evaluations only if it reads scores, and keeps the cache and the threads where it can."""

import json
import pickle
import threading

import pytest
import torch
from helpers import assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from skorch import callbacks

from skdd import StopTraining
from skdd._training import cpu, run
from skdd._training.run import Run


class EpochHook(callbacks.Callback):
    """Appends ``read(net)`` to `values` at the end of each epoch from `start` on, and scales the learning rate."""

    def __init__(self, read, start=1):
        self.read, self.start, self.values = read, start, []

    def on_epoch_end(self, net, **kwargs):
        self.values.append(self.read(net) if len(net.history) >= self.start else None)
        net.optimizer_.param_groups[0]["lr"] *= 0.9


class GradientRecorder(callbacks.Callback):
    """Records the shape of each batch, and calls ``mutate(net, images)`` at the fourth."""

    def __init__(self, mutate=None):
        self.mutate, self.shapes = mutate, []

    def on_grad_computed(self, net, named_parameters, batch, **kwargs):
        self.shapes.append(tuple(batch[0].shape[1:]))


class BatchMutator(GradientRecorder):
    def on_batch_begin(self, net, batch, **kwargs):
        if self.mutate and len(self.shapes) == 3:
            self.mutate(net, batch[0])


def compute_weight_norm(net):
    return net.history[-1]["epoch"] * next(net.module_.parameters()).norm().item()


def clip_weights_and_read_loss(net):
    for weight in net.module_.parameters():
        weight.data.clamp_(-0.05, 0.05)
    return net.history[-1, "valid_loss"]


@pytest.fixture
def evaluated_epochs(monkeypatch):
    epochs, end_evaluation = [], Run.end_evaluation
    monkeypatch.setattr(Run, "end_evaluation", lambda self: (epochs.append(self.epoch), end_evaluation(self))[1])
    return epochs


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (callbacks.LRScheduler("CosineAnnealingLR", T_max=7), [3, 6, 7]),
        (callbacks.LRScheduler("ExponentialLR", gamma=0.9, step_every="batch"), [3, 6, 7]),
        (callbacks.GradientNormClipping(1), [3, 6, 7]),
        (EpochHook(compute_weight_norm), [1, 3, 6, 7]),
        (GradientRecorder(), [1, 3, 6, 7]),
        (EpochHook(lambda net: net.history[-1, "train_loss"], start=5), [1, 3, 5, 6, 7]),
        (callbacks.LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.5), [*range(1, 8)]),
        (callbacks.EarlyStopping(patience=9), [*range(1, 8)]),
    ],
)
def test_only_a_read_of_a_score_forces_evaluations(callback, expected, target, evaluated_epochs):
    sparse = fit_estimator(make_classifier("mlp", epochs=7, eval_every=3, callbacks=[callback]), target)
    assert evaluated_epochs == expected and sparse.history_["epoch"].tolist() == [3, 6, 7]
    assert_same_weights(sparse, fit_estimator(make_classifier("mlp", epochs=7, callbacks=[callback]), target))
    assert pickle.loads(pickle.dumps(sparse.net_.history))[-1]["epoch"] == 7


@pytest.mark.parametrize(
    ("read", "restarts"),
    [
        (lambda net: net.history[-1, "valid_loss"], False),
        (lambda net: net.history[-1].get("val_error"), False),
        (lambda net: "valid_acc" in net.history[-1], False),
        (lambda net: json.loads(json.dumps(net.history[-1]))["train_loss"], False),
        (lambda net: net.history[-1, "batches", -1, "valid_loss"], False),
        (lambda net: net.history[-4]["valid_loss"], True),
        (lambda net: net.history[:, "train_loss"], True),
        (lambda net: net.history[-1, "valid_loss_best"], True),
        (clip_weights_and_read_loss, True),
    ],
)
def test_late_read_gets_the_scores_of_a_fit_that_evaluates_every_epoch(read, restarts, target, capsys):
    hooks = [EpochHook(read, start=5) for _ in range(2)]
    for hook, eval_every in zip(hooks, (1, 4), strict=True):
        fit_estimator(make_classifier("mlp", epochs=7, eval_every=eval_every, callbacks=[hook]), target)
    assert hooks[0].values == hooks[1].values and len(hooks[1].values) == 7
    assert ("training starts again" in capsys.readouterr().err) == restarts


def test_extended_sweep_restarts_from_a_checkpoint_that_lacks_a_score(target, tmp_path):
    hook, grid = EpochHook(lambda net: net.history[2, "train_loss"], start=7), {"width": [4, 8]}
    estimator = make_classifier("mlp", epochs=5, eval_every=4, callbacks=[hook])
    run_sweep(estimator, grid, target, store=tmp_path)
    extended = run_sweep(estimator.set_params(epochs=8), grid, target, store=tmp_path)
    assert_same_table(extended.results_, run_sweep(estimator, grid, target).results_)
    assert extended.results_["epoch"].tolist() == [4, 8, 4, 8]


def test_stopped_epoch_is_evaluated(target):
    def stop_training(net):
        raise StopTraining

    estimator = make_classifier("mlp", epochs=9, eval_every=4, callbacks=[EpochHook(stop_training, start=6)])
    assert fit_estimator(estimator, target).history_["epoch"].tolist() == [4, 6]


@pytest.fixture
def recorded_steps(monkeypatch):
    """The cache level of each training task, and whether it ran in a helper thread."""
    steps, train_batches, thread_count = set(), Run.train_batches, torch.get_num_threads()

    def record_step(self, group):
        train_batches(self, group)
        steps.add((self.cache_level, threading.current_thread() is not threading.main_thread()))

    monkeypatch.setattr(Run, "train_batches", record_step)
    monkeypatch.setattr(cpu, "is_compute_bound", lambda *_: True)
    monkeypatch.setattr(run, "_MIN_MACS_FOR_BATCH_DETECTION", 0)
    torch.set_num_threads(2)
    yield steps
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": [callbacks.GradientNormClipping(1), callbacks.LRScheduler("StepLR", step_size=1)]},
        {"callbacks": [EpochHook(compute_weight_norm)]},
        {"optimizer": torch.optim.RMSprop},
    ],
)
def test_cache_and_threads_stay_on(settings, recorded_steps, source, target):
    estimator = make_classifier("resnet18", source, epochs=3, **settings)
    run_sweep(estimator, {"freeze_level": [2, 3, 4, 4.5]}, target)
    assert recorded_steps == {(level, True) for level in (2, 3, 4, 4.5)}


@pytest.mark.parametrize(
    "mutate",
    [
        None,
        lambda net, images: images.data.mul_(0.5),
        lambda net, images: next(net.module_.parameters()).data.mul_(0.5),
    ],
)
def test_batch_callback_keeps_the_cache_until_it_changes_its_input(mutate, recorded_steps, source, target, monkeypatch):
    mutator = BatchMutator(mutate)
    cached = fit_estimator(make_classifier("resnet18", source, 3, callbacks=[mutator]), target)
    assert recorded_steps == {(0 if mutate else 3, False)} and set(mutator.shapes) == {(3, 8, 8)}
    monkeypatch.setattr(run, "_MIN_MACS_FOR_BATCH_DETECTION", float("inf"))
    uncached = fit_estimator(make_classifier("resnet18", source, 3, callbacks=[BatchMutator(mutate)]), target)
    assert_same_weights(cached, uncached, atol=1e-5)
