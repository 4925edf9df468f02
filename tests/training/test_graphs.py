"""A CUDA graph is replayed only if it matches the eager step. On the CPU, recorded operations simulate the graph."""

import copy
import random
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, assert_weights_match_to_rounding, fit_estimator, make_classifier, needs_gpu
from skorch.callbacks import Callback, EarlyStopping, Freezer, GradientNormClipping, LRScheduler
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skdd._training import context, run


class OperationRecorder(TorchDispatchMode):
    """Records ATen operations, and replays them into their original output tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            with torch.no_grad():
                for recorded, replayed_result in zip(
                    tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
                ):
                    if isinstance(recorded, torch.Tensor) and isinstance(replayed_result, torch.Tensor):
                        recorded.data.copy_(replayed_result)


class SimulatedGraphContext(context.ExecutionContext):
    """Simulates CUDA graphs on the CPU: a replay repeats the kernels on the same memory, and skips the Python code."""

    supports_graphs = True
    replay_count = 0

    @contextmanager
    def enter(self, *inputs):
        with super().enter():
            self.generator = torch.default_generator
            try:
                yield
            finally:
                self.generator = self.host_generator

    def capture(self, step):
        with OperationRecorder() as recorder:
            output = step()

        def replay():
            SimulatedGraphContext.replay_count += 1
            recorder.replay()

        return replay, output


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=needs_gpu)])
def assert_matches_eager(request, monkeypatch):
    """A function that fits an estimator with and without graphs on one device, and compares the results."""
    device = "cuda" if request.param == "cuda" else "cpu"

    def fit_and_compare(estimator, data, expect_replay=True):
        estimator.set_params(device=device, precision="float32", lr=2**-10)
        with monkeypatch.context() as patch:
            patch.setattr(context.CudaExecutionContext, "supports_graphs", False)
            eager = copy.copy(fit_estimator(estimator, data))
        with monkeypatch.context() as patch:
            if device == "cpu":
                patch.setattr(run, "create_execution_context", lambda device: SimulatedGraphContext())
                patch.setattr(SimulatedGraphContext, "replay_count", 0)
            with nullcontext() if expect_replay else pytest.warns(match="without CUDA graphs"):
                fit_estimator(estimator, data)
            assert device == "cuda" or SimulatedGraphContext.replay_count or not expect_replay
        (assert_same_weights if device == "cpu" else assert_weights_match_to_rounding)(estimator, eager)
        np.testing.assert_allclose(estimator.history_["val_loss"], eager.history_["val_loss"], rtol=1e-2)

    return fit_and_compare


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"level": 3, "augment": "crop_flip"},
        {"optimizer": "sgd", "weight_decay": 0.1},
        {"callbacks": [LRScheduler("StepLR", step_size=1, gamma=0.5), EarlyStopping()]},
        {"callbacks": [LRScheduler("StepLR", step_size=2, gamma=0.5, step_every="batch"), GradientNormClipping(0.01)]},
        {"trainable_fraction": 0.1, "optimizer": "adamw", "weight_decay": 0.5},
        {"lora_rank": 2, "level": 3, "module_metrics": {"norm": lambda module: module.linear.weight.norm()}},
        {"optimizer": "sgd", "optimizer__momentum": 0.9, "criterion__label_smoothing": 0.1, "level": 3},
        {"optimizer__param_groups": [("linear.*", {"lr": 2**-8})], "criterion": nn.NLLLoss},
    ],
)
def test_replay_matches_the_eager_weights(settings, assert_matches_eager, source, target):
    assert_matches_eager(make_classifier("resnet18", source, epochs=3, **settings), target)


@needs_gpu
@pytest.mark.parametrize("optimizer", ["RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta"])
@pytest.mark.parametrize("assert_matches_eager", ["cuda"], indirect=True)
def test_replay_of_an_unfused_optimizer_matches_the_eager_weights(optimizer, assert_matches_eager, target):
    assert_matches_eager(make_classifier("mlp", epochs=3, optimizer=getattr(torch.optim, optimizer)), target)


def test_replay_matches_the_eager_dropout_masks(assert_matches_eager, target):
    assert_matches_eager(
        make_classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.Dropout(), nn.Linear(32, 5))), target
    )


class StatefulModule(nn.Module):
    """Calls ``transform(module, x)`` between its layers."""

    def __init__(self, transform):
        super().__init__()
        self.fc1, self.fc2, self.transform = nn.Linear(192, 8), nn.Linear(8, 5), transform
        self.register_buffer("var", torch.ones(8))
        self.gain, self.step_count, self.generator, self.cache = 1.0, 0, np.random.default_rng(0), {}

    def forward(self, x):
        return self.fc2(self.transform(self, self.fc1(x.flatten(1))) * self.gain)


def rebind_buffer(module, x):
    if module.training:
        module.var = 0.9 * module.var + 0.1 * x.detach().var(0)
    return x / module.var.sqrt()


def update_buffer_in_place(module, x):
    if module.training:
        module.var.lerp_(x.detach().var(0), 0.1)
    return x / module.var.sqrt()


def count_steps(module, x):
    module.step_count += module.training
    return x * (1 if module.step_count < 8 else 2)


PYTHON_SIDE_EFFECTS = {
    "rebound buffer": rebind_buffer,
    "step counter": count_steps,
    "Python's generator": lambda module, x: x.relu() if module.training and random.random() < 0.1 else x,
    "NumPy's generator": lambda module, x: x.relu() if module.training and np.random.rand() < 0.1 else x,  # noqa: NPY002
    "generator attribute": lambda module, x: x.relu() if module.training and module.generator.random() < 0.1 else x,
    "cache": lambda module, x: (
        x if module.training else x + module.cache.setdefault("bias", module.fc1.bias.detach().clone())
    ),
}


@pytest.mark.parametrize("transform", PYTHON_SIDE_EFFECTS.values(), ids=PYTHON_SIDE_EFFECTS)
def test_step_with_a_python_side_effect_runs_eagerly_and_warns(transform, assert_matches_eager, target):
    assert_matches_eager(make_classifier(StatefulModule(transform), epochs=4), target, expect_replay=False)


def test_in_place_buffer_update_is_replayed(assert_matches_eager, target):
    assert_matches_eager(make_classifier(StatefulModule(update_buffer_in_place), epochs=4), target)


class NetMutator(Callback):
    """Calls ``mutate(net)`` at the end of the second epoch."""

    def __init__(self, mutate):
        self.mutate = mutate

    def on_epoch_end(self, net, **kwargs):
        if len(net.history) == 2:
            self.mutate(net)


MUTATING_CALLBACKS = {
    "criterion": NetMutator(lambda net: setattr(net.criterion_, "label_smoothing", 0.5)),
    "new criterion": NetMutator(lambda net: setattr(net, "criterion_", nn.MultiMarginLoss())),
    "attribute": NetMutator(lambda net: setattr(net.module_, "gain", 3.0)),
    "buffer": NetMutator(lambda net: setattr(net.module_, "var", 2 * net.module_.var)),
    "hook": NetMutator(lambda net: net.module_.fc2.weight.register_hook(torch.neg)),
    "optimizer state": NetMutator(lambda net: net.optimizer_.state.clear()),
    "betas": NetMutator(lambda net: net.set_params(optimizer__betas=(0.5, 0.5))),
    "freezer": Freezer("fc1.*", at=3),
}


@pytest.mark.parametrize("callback", MUTATING_CALLBACKS.values(), ids=MUTATING_CALLBACKS)
def test_callback_mutation_disables_graphs_and_takes_effect(callback, assert_matches_eager, target):
    assert_matches_eager(
        make_classifier(StatefulModule(update_buffer_in_place), epochs=4, callbacks=[callback]),
        target,
        expect_replay=False,
    )


def test_callback_that_changes_only_lr_keeps_graphs_enabled(assert_matches_eager, target):
    callback = NetMutator(lambda net: net.set_params(lr=2**-12))
    assert_matches_eager(
        make_classifier(StatefulModule(update_buffer_in_place), epochs=4, callbacks=[callback]), target
    )
