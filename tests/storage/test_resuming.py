"""Stopping at any epoch does not change the result: a run's state is restored exactly, or the run restarts."""

import copy
import itertools
import random
import tempfile
from collections import deque
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_table,
    assert_same_weights,
    call_before_each_epoch,
    fit_estimator,
    make_classifier,
    run_sweep,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from skorch.callbacks import Callback, EarlyStopping, Freezer, LRScheduler
from torch import nn

from skdd._training import trainer


class EpochEndCallback(Callback):
    """Calls ``action(self, net, epoch)`` after each epoch. `attributes` become attributes of the callback."""

    def __init__(self, action, **attributes):
        self.action = action
        vars(self).update(attributes)

    def on_epoch_end(self, net, **kwargs):
        self.action(self, net, len(net.history))


def scale_lr(net, factor):
    net.optimizer_.param_groups[0]["lr"] *= factor


class CounterCallback(Callback):
    def initialize(self):
        self.count = 0
        return self

    def on_epoch_end(self, net, **kwargs):
        self.count += 1
        scale_lr(net, 0.5 if self.count % 2 else 1)


class WeightAveragingCallback(Callback):
    """Holds a copy of the module, and references to the module's weight tensors."""

    def on_train_begin(self, net, **kwargs):
        self.averaged_module = copy.deepcopy(net.module_)
        self.weights = [weight.data for weight in net.module_.parameters()]

    def on_epoch_end(self, net, **kwargs):
        for average, current in zip(self.averaged_module.parameters(), self.weights, strict=True):
            current.lerp_(average.data.lerp_(current, 0.5), 0.5)


class LazyStateCallback(Callback):
    """Creates its state after the first epoch: a deque, and a dict keyed by the `id` of each weight."""

    def on_epoch_end(self, net, **kwargs):
        if len(net.history) == 1:
            self.losses_ = deque(maxlen=2)
            self.initial_weights_ = {id(w): w.detach().clone() for w in net.module_.parameters()}
        self.losses_.append(np.float32(net.history[-1, "train_loss"]))
        for weight in net.module_.parameters():
            weight.data.lerp_(self.initial_weights_.get(id(weight), weight.data), float(sum(self.losses_)) / 50)


class BatchHistoryCallback(Callback):
    def on_batch_end(self, net, **kwargs):
        pass

    def on_epoch_end(self, net, **kwargs):
        scale_lr(net, 1 / sum(net.history[0, "batches", :, "train_loss"]) ** 0.1)


class UnreadableStateCallback(Callback):
    """Holds a generator, whose state cannot be read."""

    def on_train_begin(self, net, **kwargs):
        self.factors_ = (1 / n for n in itertools.count(1))

    def on_epoch_end(self, net, **kwargs):
        scale_lr(net, next(self.factors_))


class UnrestorableStateCallback(Callback):
    """Holds an `itertools.count`, whose state can be read but not restored."""

    def __init__(self):
        self.epochs = 0

    def on_train_begin(self, net, **kwargs):
        self.factors_ = itertools.count(1)

    def on_epoch_end(self, net, **kwargs):
        self.epochs += 1
        scale_lr(net, 1 / (self.epochs + next(self.factors_)))


def make_adam_with_reordered_groups(groups, **options):
    weights = list(groups[0]["params"] if isinstance(groups[0], dict) else groups)
    groups_by_ndim = [{"params": [w for w in weights if w.ndim == n][::-1], "eps": 10.0**-n} for n in (1, 2)]
    return torch.optim.Adam(groups_by_ndim, **options)


class WarmupSGD(torch.optim.SGD):
    def __init__(self, groups, lr):
        super().__init__(groups, lr, momentum=0.9)
        self.step_count = 0

    def step(self):
        self.step_count += 1
        self.param_groups[0]["lr"] = 1e-3 * self.step_count
        return super().step()


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer, shares its groups, and skips torch's `__init__`."""

    def __init__(self, groups, lr):
        self.inner, self.state, self.step_count = torch.optim.Adam(groups, lr), {}, 0
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.step_count += 1
        for weight in self.param_groups[0]["params"]:
            slow = self.state.setdefault(weight, {"slow": weight.data.clone()})["slow"]
            if self.step_count % 3 == 0:
                weight.data.copy_(slow.lerp_(weight.data, 0.5))


class StatefulModule(nn.Module):
    """Counts its steps, rebinds a buffer, and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(192, 8), nn.Linear(8, 5)
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.step_count, self.generator = 0, np.random.default_rng(0)

    def forward(self, x):
        x = self.fc1(x)
        if self.training:
            self.step_count += 1
            self.scale = 0.9 * self.scale + 0.1 * x.detach().std()
            x = x * (random.random() + np.random.rand() + self.generator.random())  # noqa: NPY002
        return self.fc2(x / self.scale * min(1, 0.5 + self.step_count / 40))


def smooth_labels(self, net, epoch):
    net.criterion_.label_smoothing = 0.3 * (epoch >= 2) if epoch <= 2 else net.criterion_.label_smoothing


def unfreeze_first_layer(self, net, epoch):
    if epoch == 2:
        net.optimizer_.add_param_group({"params": list(net.module_.hidden1.requires_grad_().parameters())})


def make_mlp_factory(*callbacks, **settings):
    return lambda: make_classifier("mlp", callbacks=copy.deepcopy(callbacks), **settings)


RESUMABLE_CASES = {
    "no callbacks": make_mlp_factory(eval_every=4),
    "schedule and early stop": make_mlp_factory(
        LRScheduler("LambdaLR", lr_lambda=lambda n: 0.8**n), EarlyStopping(threshold=0.9, patience=4)
    ),
    "freezer": make_mlp_factory(Freezer("hidden1*", at=3)),
    "set_params": make_mlp_factory(EpochEndCallback(lambda self, net, epoch: net.set_params(lr=net.lr * 0.7))),
    "criterion": make_mlp_factory(EpochEndCallback(smooth_labels)),
    "counter": make_mlp_factory(CounterCallback()),
    "generator": make_mlp_factory(
        EpochEndCallback(lambda self, net, _: scale_lr(net, self.random.random()), random=random.Random(0))
    ),
    "average": make_mlp_factory(WeightAveragingCallback()),
    "lazy state": make_mlp_factory(LazyStateCallback()),
    "batch history": make_mlp_factory(BatchHistoryCallback()),
    "optimizer groups": make_mlp_factory(optimizer=make_adam_with_reordered_groups),
    "user-defined optimizer": make_mlp_factory(optimizer=WarmupSGD),
    "wrapped optimizer": make_mlp_factory(optimizer=Lookahead),
    "rmsprop": make_mlp_factory(optimizer=partial(torch.optim.RMSprop, momentum=0.5)),
    "module": lambda: make_classifier(torch.manual_seed(0) and StatefulModule()),
}
# These runs may have to restart from epoch 0.
RESTARTABLE_CASES = {
    "max_epochs": make_mlp_factory(
        EpochEndCallback(lambda self, net, epoch: scale_lr(net, 1 - epoch / (net.max_epochs + 1)))
    ),
    "unreadable": make_mlp_factory(UnreadableStateCallback()),
    "unrestorable": make_mlp_factory(UnrestorableStateCallback()),
    "new group": lambda: make_classifier(
        "mlp",
        make_classifier("mlp", epochs=0).fit(np.eye(192), np.arange(192) % 2),
        1,
        callbacks=[EpochEndCallback(unfreeze_first_layer)],
    ),
    "new optimizer": make_mlp_factory(
        EpochEndCallback(
            lambda self, net, epoch: (
                epoch == 2 and setattr(net, "optimizer_", WarmupSGD(list(net.module_.parameters()), 1))
            )
        )
    ),
}
CASES, EPOCHS = RESUMABLE_CASES | RESTARTABLE_CASES, 6


def train_with_stops(train, stops):
    """Call ``train(epochs)`` once per stop, then to `EPOCHS`. Return the last call's result and its start epoch.

    A stop is (epoch, is_interrupted). Training ends at that epoch by KeyboardInterrupt, or by a lower `epochs`.
    """
    epoch_indices = []
    for epoch, is_interrupted in [*stops, (EPOCHS, False)]:
        epoch_indices.clear()

        def record_or_interrupt(run, interrupt_epoch=epoch if is_interrupted else None):
            epoch_indices.append(run.epoch)
            if run.epoch == interrupt_epoch:
                raise KeyboardInterrupt

        with call_before_each_epoch(record_or_interrupt), mock.patch.object(trainer, "SAVE_EVERY_SECONDS", 0):
            try:
                result = train(EPOCHS if is_interrupted else epoch)
            except KeyboardInterrupt:
                assert is_interrupted
    return result, epoch_indices[0] if epoch_indices else EPOCHS


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=4)
@given(
    stops=st.lists(st.tuples(st.integers(1, EPOCHS - 1), st.booleans()), min_size=1, max_size=2).map(sorted),
    is_single_fit=st.booleans(),
)
def test_stopping_at_any_epoch_does_not_change_the_result(name, rows, stops, is_single_fit):
    def train(epochs, directory):
        estimator = CASES[name]().set_params(epochs=epochs, lr=1e-2)
        return (
            fit_estimator(estimator.set_params(checkpoint=directory), rows)
            if is_single_fit
            else run_sweep(estimator, {}, rows, store=directory)
        )

    uninterrupted = train(EPOCHS, None)
    with tempfile.TemporaryDirectory() as directory:
        resumed, start_epoch = train_with_stops(partial(train, directory=directory), stops)
    if is_single_fit:
        assert_same_weights(resumed, uninterrupted)
    assert_same_table(*(model.history_ if is_single_fit else model.results_ for model in (resumed, uninterrupted)))
    assert start_epoch >= stops[-1][0] or name in RESTARTABLE_CASES


def test_run_that_reads_max_epochs_resumes_and_is_not_reused_for_other_epochs(rows, tmp_path, capsys):
    def train(epochs, store=tmp_path):
        return run_sweep(RESTARTABLE_CASES["max_epochs"]().set_params(epochs=epochs), {}, rows, store=store)

    assert train_with_stops(train, [(3, True)])[1] == 3
    assert_same_table(train(4).results_, train(4, None).results_)
    assert "epochs, which a callback may read, was 6 and is now 4" in capsys.readouterr().err
    assert [train(epochs).n_runs_trained_ for epochs in (4, 6)] == [0, 0]


@pytest.mark.parametrize("name", ["unreadable", "unrestorable"])
def test_restart_from_epoch_zero_prints_a_notice(name, rows, tmp_path, capsys):
    for epochs in (2, 3):
        run_sweep(RESTARTABLE_CASES[name]().set_params(epochs=epochs), {}, rows, store=tmp_path)
    assert "again" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["freezer", "set_params", "criterion", "counter", "average", "optimizer groups"])
def test_warm_start_preserves_callback_and_optimizer_state(name, rows):
    estimator = fit_estimator(RESUMABLE_CASES[name]().set_params(epochs=3, warm_start=True), rows)
    assert_same_weights(
        fit_estimator(estimator.set_params(epochs=6), rows),
        fit_estimator(RESUMABLE_CASES[name]().set_params(epochs=6), rows),
    )


def test_shorter_run_does_not_overwrite_the_checkpoint_of_a_longer_run(rows, tmp_path, epochs_trained):
    for epochs in (6, 3, 7):
        epochs_trained.clear()
        run_sweep(make_classifier("mlp", epochs=epochs, eval_every=2), {}, rows, store=tmp_path)
    assert epochs_trained == [6]
