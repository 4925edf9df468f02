"""A user's module trains as its own `forward` specifies, whether or not it is partitioned into stages."""

import copy
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, make_classifier
from skorch.callbacks import Callback, EarlyStopping
from torch import nn

from skdd.backbones import build_network

_GENERATOR = random.Random()


@pytest.fixture
def tabular_data():
    X = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)
    return X, (X[:, 0] > 0).astype(int)


class CachingLinear(nn.Linear):
    """Caches its weight for evaluation until `train` is called, as timm's attention layers cache their biases."""

    cached_weight = None

    def train(self, mode=True):
        self.cached_weight = None
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cached_weight is None:
            self.cached_weight = self.weight.detach().clone()
        return nn.functional.linear(x, self.weight if self.training else self.cached_weight, self.bias)


class SequentialWithTrainOverride(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode)


@pytest.mark.parametrize("container", [nn.Sequential, SequentialWithTrainOverride])
@pytest.mark.parametrize("callbacks", [None, [EarlyStopping("train_loss", 2, lower_is_better=False, load_best=True)]])
def test_an_overridden_train_method_is_called(container, callbacks, tabular_data):
    fitted = []
    for layer in (CachingLinear, nn.Linear):
        torch.manual_seed(0)
        module = container(nn.Sequential(layer(6, 8), nn.BatchNorm1d(8)), layer(8, 8), nn.Linear(8, 2))
        fitted.append(make_classifier(module, level=1, epochs=4, lr=0.05, callbacks=callbacks).fit(*tabular_data))
    assert fitted[0].history_["train_loss"].tolist() == fitted[1].history_["train_loss"].tolist()
    np.testing.assert_array_equal(*(model.predict_proba(tabular_data[0]) for model in fitted))
    assert fitted[0].weights_["0.1.num_batches_tracked"] == 0


class ThreeLayerNet(nn.Module):
    """Three layers, whose top-level `forward` calls `transform_hidden` before the last one."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.register_buffer("scale", torch.ones(()))
        self.step_count, self.calls, self.generator = 0, [], np.random.default_rng(0)

    def transform_hidden(self, x):
        return x

    def forward(self, x):
        return self.out(self.transform_hidden(self.second(self.first(x).tanh())).tanh())


class UpdatesBuffer(ThreeLayerNet):
    def transform_hidden(self, x):
        if self.training:
            self.scale.add_(x.detach().abs().mean())
        return x / self.scale


def test_stage_modules_share_the_buffers_after_a_dtype_conversion():
    network, _ = build_network(UpdatesBuffer(), (6,), 2)
    network.to(torch.float64)
    network.set_mode(True)
    x = torch.ones(4, 6, dtype=torch.float64)
    for stage_module in network.get_stage_modules():
        x = stage_module(x)
    assert len(network.get_stage_modules()) == 3 and network.module.scale > 1


class UsesPythonRng(ThreeLayerNet):
    def transform_hidden(self, x):
        return -x if self.training and random.random() < 0.5 else x


class UsesNumpyRng(ThreeLayerNet):
    def transform_hidden(self, x):
        return x * np.random.rand() if self.training else x  # noqa: NPY002


class UsesTorchRng(ThreeLayerNet):
    def transform_hidden(self, x):
        return x * torch.rand(()) if self.training else x


class UsesAttributeRng(ThreeLayerNet):
    def transform_hidden(self, x):
        return x * self.generator.random() if self.training else x


class UsesGlobalRng(ThreeLayerNet):
    def transform_hidden(self, x):
        return x * _GENERATOR.random() if self.training else x


class CountsSteps(ThreeLayerNet):
    def transform_hidden(self, x):
        self.step_count += self.training
        return x / (1 + self.step_count)


class AppendsToList(ThreeLayerNet):
    def transform_hidden(self, x):
        self.calls.append(1)
        return x * min(len(self.calls) / 10, 1)


class RebindsBuffer(ThreeLayerNet):
    def transform_hidden(self, x):
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * x.detach().var()
        return x / self.scale


class DerivesFromBuffer(ThreeLayerNet):
    def transform_hidden(self, x):
        return x * (self.scale + 1)


class StopsGradients(ThreeLayerNet):
    def transform_hidden(self, x):
        with torch.no_grad():
            norm = x.norm(dim=1, keepdim=True)
        return x / norm


class StepScaler(nn.Module):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return x / (1 + self.step_count)


class CallsStatefulSubmodule(ThreeLayerNet):
    def __init__(self):
        super().__init__()
        self.scaler = StepScaler()

    def transform_hidden(self, x):
        return self.scaler(x)


class UpdatesTensorAttribute(ThreeLayerNet):
    def __init__(self):
        super().__init__()
        self.total = torch.ones(())

    def transform_hidden(self, x):
        if self.training:
            self.total.add_(x.detach().abs().mean())
        return x / self.total


class ModifiesConstantTensor(ThreeLayerNet):
    def transform_hidden(self, x):
        return x + torch.zeros(8).add_(x.detach().mean(0)) if self.training else x


class IteratesOverParameters(ThreeLayerNet):
    def transform_hidden(self, x):
        return x * sum(weight.abs().mean() for weight in self.second.parameters())


class RandomGate(nn.Module):
    def forward(self):
        return not self.training or random.random() < 0.5


class BranchesOnSubmodule(ThreeLayerNet):
    def __init__(self):
        super().__init__()
        self.gate = RandomGate()

    def transform_hidden(self, x):
        return x if self.gate() else -x


class BranchesOnBatchSize(ThreeLayerNet):
    def transform_hidden(self, x):
        return x if x.shape[0] < 8 or not self.training else 2 * x


def make_untraceable(module_class):
    """Return a subclass with a data-dependent branch, which prevents partitioning."""

    class Untraceable(module_class):
        def forward(self, x):
            return super().forward(x if x.sum() > -1e9 else -x)

    return Untraceable


def seed_globals():
    random.seed(0)
    _GENERATOR.seed(0)
    np.random.seed(0)  # noqa: NPY002


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("module_class", [ThreeLayerNet, *ThreeLayerNet.__subclasses__()])
def test_partitioned_training_matches_unpartitioned_training(module_class, level, tabular_data):
    source = module_class().state_dict() | {"scale": torch.tensor(2.0)}
    fitted = []
    for module in (module_class(), make_untraceable(module_class)()):
        seed_globals()
        fitted.append(make_classifier(module, source, level, 3, lr=0.05, normalize=None).fit(*tabular_data))
    assert_same_weights(*fitted, atol=1e-5)
    np.testing.assert_allclose(*(model.predict_proba(tabular_data[0]) for model in fitted), atol=1e-5)


def test_stage_discovery_preserves_module_and_rng_state(tabular_data):
    class MutatesState(ThreeLayerNet):
        def transform_hidden(self, x):
            self.step_count += 1
            self.calls.append(random.random() + np.random.rand() + self.generator.random())  # noqa: NPY002
            self.scale = self.scale.add_(1) + 1
            return x

    module = MutatesState()
    seed_globals()
    fitted_module = make_classifier(module, epochs=0).fit(*tabular_data).module_
    next_values = random.random(), np.random.rand(), fitted_module.generator.random()  # noqa: NPY002
    seed_globals()
    assert next_values == (random.random(), np.random.rand(), copy.deepcopy(module.generator).random())  # noqa: NPY002
    assert (fitted_module.step_count, fitted_module.calls, fitted_module.scale) == (0, [], 1)


class TemperatureScaled(ThreeLayerNet):
    temperature = 1.0

    def transform_hidden(self, x):
        return x / self.temperature


class TemperatureSchedule(Callback):
    def on_epoch_begin(self, net, **kwargs):
        net.module_.temperature = 1 / len(net.history)


@pytest.mark.parametrize("level", [0, 1])
def test_an_attribute_that_a_callback_sets_takes_effect(level, tabular_data):
    source = TemperatureScaled().state_dict()
    fitted = [
        make_classifier(
            module_class(), source, level, 3, lr=0.05, normalize=None, callbacks=[TemperatureSchedule()]
        ).fit(*tabular_data)
        for module_class in (TemperatureScaled, make_untraceable(TemperatureScaled))
    ]
    assert_same_weights(*fitted, atol=1e-5)
    np.testing.assert_allclose(*(model.history_["train_loss"] for model in fitted), atol=1e-5)


class MultipleStageOutputs(ThreeLayerNet):
    """Two batched tensors, one that all samples share, and two integers cross its stage boundaries."""

    def forward(self, x):
        count, width = x.shape
        shared = self.first.bias.tanh()
        left, right = self.first(x).chunk(2, dim=1)
        if left.ndim == 2:
            left = left.relu()
        hidden = self.second(torch.cat([left, right], dim=1)) * shared
        return self.out(hidden.view(count, -1) + torch.cat([right, left], dim=1) / width)


@pytest.mark.parametrize("level", [1, 2])
def test_stages_with_several_outputs_are_cached(level, tabular_data):
    module, batch_sizes = MultipleStageOutputs(), []
    module.first.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    cached, unpartitioned = (
        make_classifier(level=level, epochs=3, lr=0.05, normalize=None, width=None) for _ in range(2)
    )
    cached.set_params(backbone=module, source_weights=module).fit(*tabular_data)
    # Stage discovery uses batches of two and three samples.
    assert [count for count in batch_sizes if count > 3] == [32]
    unpartitioned.set_params(backbone=make_untraceable(MultipleStageOutputs)(), source_weights=module).fit(
        *tabular_data
    )
    assert_same_weights(cached, unpartitioned, atol=1e-5)


@dataclass
class Output:
    features: torch.Tensor
    logits: torch.Tensor


def make_module_with_output(wrap):
    class WrapsOutput(ThreeLayerNet):
        def forward(self, x):
            return wrap(x, super().forward(x))

    torch.manual_seed(0)
    return WrapsOutput()


@pytest.mark.parametrize(
    "wrap",
    [
        Output,
        namedtuple("Fields", ["features", "logits"]),
        lambda x, logits: {"features": x, "logits": logits},
        lambda x, logits: {"loss": None, "scores": logits},
        lambda x, logits: {"aux": x, "out": logits},
        lambda x, logits: [logits, x],
    ],
)
def test_logits_are_extracted_from_an_object_or_a_dict(wrap, tabular_data):
    wrapped, unwrapped = (
        make_classifier(make_module_with_output(function), level=1).fit(*tabular_data)
        for function in (wrap, lambda x, logits: logits)
    )
    np.testing.assert_array_equal(wrapped.predict_proba(tabular_data[0]), unwrapped.predict_proba(tabular_data[0]))
    assert len(build_network(make_module_with_output(wrap), (6,), 2)[0].get_stage_modules()) == 3


def test_a_dict_with_ambiguous_logits_is_rejected(tabular_data):
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*'logits'"):
        make_classifier(make_module_with_output(lambda x, logits: {"a": x, "b": logits})).fit(*tabular_data)
