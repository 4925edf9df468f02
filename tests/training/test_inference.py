"""Fused stages and optimized CPU kernels match the unfused module."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_same_table, fit_estimator, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from skorch.callbacks import LRScheduler
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from skdd._training.cpu import fusion, kernels


@pytest.fixture
def fused_layer_types(monkeypatch):
    """The types of the fused layers that have been called. Fusion is enabled for any workload size."""
    for name in ("_MIN_MACS_PER_LAYER", "_MIN_SAMPLES", "_MIN_PIXELS"):
        monkeypatch.setattr(fusion, name, 1)
    layer_types, original_call = set(), fusion.FusedStage.__call__

    def record_and_call(self, x):
        layer_types.update(type(layer) for layer in self.module.modules() if isinstance(layer, fusion.CachingLayer))
        return original_call(self, x)

    monkeypatch.setattr(fusion.FusedStage, "__call__", record_and_call)
    return layer_types


def compute_unfused_probabilities(model, X):
    x = model.net_.preprocessing.to_function(torch.device("cpu"))(torch.tensor(X))
    with torch.no_grad():
        return model.module_(x).softmax(1).numpy()


@settings(max_examples=25)
@given(st.integers(1, 11), st.integers(1, 11), st.sampled_from([1, 2]), st.booleans(), st.booleans())
def test_optimized_convolution_matches_torch_values_and_gradients(height, width, stride, bias, channels_last):
    layer = nn.Conv2d(66, 70, 3, stride, 1, bias=bias)
    x = torch.randn(18, 66, height, width)
    x = (x.contiguous(memory_format=torch.channels_last) if channels_last else x).requires_grad_()
    expected = layer(x)
    with pytest.MonkeyPatch.context() as patch, kernels.KernelInterceptor():
        patch.setattr(kernels, "_is_matmul_fast", lambda: True)
        patch.setattr(kernels, "_MIN_DENSE_MACS", 0)
        actual = layer(x)
    is_optimized = max(height, width) <= 2 or (stride == 1 and min(height, width) >= 4)
    assert ("Convolution" not in actual.grad_fn.name()) == is_optimized
    output_gradient = torch.randn_like(expected)
    for actual_tensor, expected_tensor in zip(
        *([y, *torch.autograd.grad(y, [x, *layer.parameters()], output_gradient)] for y in (actual, expected)),
        strict=True,
    ):
        assert (actual_tensor - expected_tensor).norm() <= 1e-5 * expected_tensor.norm()


@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(9).bool()}])
def test_optimized_attention_matches_torch_values_and_gradients(options):
    inputs = torch.randn(3, 2, 4, 9, 8, requires_grad=True)
    expected = functional.scaled_dot_product_attention(*inputs, **options)
    with torch.autocast("cpu"), kernels.KernelInterceptor():
        actual = functional.scaled_dot_product_attention(*inputs, **options)
    assert ("Attention" not in actual.grad_fn.name()) == (options.keys() <= {"scale"})
    for actual_tensor, expected_tensor in zip(
        *([y, *torch.autograd.grad(y.sum(), inputs)] for y in (actual, expected)), strict=True
    ):
        assert (actual_tensor - expected_tensor).norm() <= 0.02 * expected_tensor.norm()


def test_depthwise_convolution_computes_in_float32_under_bf16_autocast():
    layer, x = nn.Conv2d(6, 12, 3, 2, groups=6), torch.randn(2, 6, 9, 9).bfloat16()
    with torch.autocast("cpu"), kernels.KernelInterceptor():
        actual = layer(x)
    assert torch.equal(actual, layer(x.float()).bfloat16())


class GradientCheckpointingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 256, 4, 4), nn.Conv2d(256, 256, 3, padding=1)
        self.head = nn.Linear(256, 5)

    def forward(self, x):
        return self.head(checkpoint(self.second, self.first(x), use_reentrant=False).mean((2, 3)))


def test_module_with_gradient_checkpointing_trains(target):
    losses = fit_estimator(
        make_classifier(GradientCheckpointingModule(), epochs=3, batch_size=35, precision="float32"), target
    ).history_["train_loss"]
    assert losses.iloc[-1] < losses.iloc[0]


class GlobalPoolingModule(nn.Module):
    def __init__(self, *geometry):
        super().__init__()
        self.conv, self.skip = nn.Conv2d(3, 4, *geometry), nn.Conv2d(3, 4, *geometry)
        self.norm, self.pool, self.head = nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.pool(self.skip(x) + self.norm(self.conv(x))).flatten(1))


@pytest.mark.parametrize("geometry", [(3, 1, 1), (1, 2), ((2, 3), (2, 1), (0, 2), (3, 1))])
def test_pooling_before_the_last_convolution_preserves_predictions(geometry, target, fused_layer_types):
    model = fit_estimator(make_classifier(GlobalPoolingModule(*geometry), epochs=1), target)
    np.testing.assert_allclose(
        model.predict_proba(target[2]), compute_unfused_probabilities(model, target[2]), atol=1e-5
    )
    assert fusion.PooledConvolution in fused_layer_types


class FusionEdgeCaseModule(nn.Module):
    """Layer sequences that resemble a fusable chain, but whose fusion would change the result."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(6 if i else 3, 6, 3, padding=1) for i in range(5))
        self.norms = nn.ModuleList([*(nn.BatchNorm2d(6, affine=bool(i)) for i in range(3)), nn.BatchNorm2d(6)])
        self.reflect_conv, self.offset = (
            nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"),
            nn.Parameter(torch.ones(1)),
        )
        self.head = nn.Linear(6, 5)

    def forward(self, x):
        used_twice = self.convs[0](x)
        x = self.norms[0](used_twice).relu() + used_twice
        modified_in_place = self.convs[1](x)
        modified_in_place.add_(self.norms[1](self.convs[2](x)))
        x = (self.convs[3](modified_in_place) + modified_in_place.mean((2, 3), keepdim=True)).relu()
        x = self.norms[2](self.convs[4](x)) + self.offset
        return self.head(self.norms[3](self.reflect_conv(x)).mean((2, 3)))


def make_backbone(name):
    if name == "edge_cases":
        return FusionEdgeCaseModule()
    return pytest.importorskip("timm").create_model(name, num_classes=5) if name.startswith("test_") else name


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "edge_cases", "test_resnet", "test_efficientnet"])
def test_fused_scores_and_predictions_match_the_unfused_module(name, target, fused_layer_types):
    model = fit_estimator(make_classifier(make_backbone(name), epochs=2, lr=1e-2), target)
    assert fusion.FusedConvolution in fused_layer_types
    expected = compute_unfused_probabilities(model, target[2])
    assert model.history_["val_loss"].iloc[-1] == pytest.approx(log_loss(target[3], expected), rel=1e-4)
    fused_layer_types.clear()
    np.testing.assert_allclose(model.predict_proba(target[2]), expected, atol=1e-5)
    assert fusion.FusedConvolution in fused_layer_types


@pytest.mark.parametrize(
    ("backbone", "layer_type"), [("resnet18", fusion.FusedConvolution), ("vit", fusion.CastLinear)]
)
def test_fused_bf16_predictions_are_close_to_float32(backbone, layer_type, target, fused_layer_types):
    model = fit_estimator(make_classifier(backbone, epochs=1, precision="bf16"), target)
    max_difference = np.abs(model.predict_proba(target[2]) - compute_unfused_probabilities(model, target[2])).max()
    assert 0 < max_difference < 0.02 and layer_type in fused_layer_types


def test_predict_reflects_module_mutation_and_calls_forward_hooks(source, target, fused_layer_types):
    model, X = copy.deepcopy(source), target[2]
    before = model.predict_proba(X)
    model.module_.layer1[0].conv1.weight.data.mul_(2)
    batch_sizes = []
    model.module_.layer2[0].bn2.register_forward_hook(lambda _, x, y: batch_sizes.append(len(y)))
    after = model.predict_proba(X)
    assert batch_sizes[-1] == len(X) and np.abs(after - before).max() > 1e-3
    np.testing.assert_allclose(after, compute_unfused_probabilities(model, X), atol=1e-5)


class GainWarmupModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gain = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), 1.0

    def forward(self, x):
        self.gain += 0.2 * self.training
        return self.gain * self.norm(self.conv(x)).relu()


def test_attribute_that_training_mutates_is_not_traced_as_a_constant(target, fused_layer_types):
    model = fit_estimator(
        make_classifier(nn.Sequential(GainWarmupModule(), nn.Flatten(), nn.Linear(144, 5)), epochs=3), target
    )
    expected = log_loss(target[3], compute_unfused_probabilities(model, target[2]))
    assert fused_layer_types and model.history_["val_loss"].iloc[-1] == pytest.approx(expected, rel=1e-4)


def test_fused_runs_are_independent_of_the_group_and_cache_size(source, target, fused_layer_types):
    estimator, levels = make_classifier("resnet18", source, augment="crop"), [1, 3.25, 3.75, 5]
    results = run_sweep(estimator, {"freeze_level": levels}, target).results_
    for level in levels:
        expected = fit_estimator(estimator.set_params(freeze_level=level, cache_size=0), target).history_
        assert_same_table(results.loc[results["freeze_level"] == level, expected.columns], expected)


@pytest.mark.parametrize(
    ("name", "level"),
    [("resnet18", 4.25), ("resnet18", 4.75), ("densenet121", 1.5), ("vit", 6.5), ("test_resnet", 4.5)],
)
def test_fractional_freeze_level_computes_frozen_layers_once(name, level, target):
    backbone = make_backbone(name)
    source = make_classifier(backbone, epochs=1).fit(*target[:2])

    def count_frozen_samples(epochs):
        batch_sizes = []

        def record_batch_size(module, inputs, output):
            if isinstance(module, nn.Conv2d | nn.Linear) and not module.weight.requires_grad:
                batch_sizes.append(len(output))

        with nn.modules.module.register_module_forward_hook(record_batch_size):
            model = fit_estimator(make_classifier(backbone, source, level, epochs), target)
        return sum(batch_sizes), model

    (one_epoch_count, _), (three_epoch_count, model) = count_frozen_samples(1), count_frozen_samples(3)
    assert one_epoch_count == three_epoch_count > 0
    expected = log_loss(target[3], compute_unfused_probabilities(model, target[2]))
    assert model.history_["val_loss"].iloc[-1] == pytest.approx(expected, rel=1e-4)


def test_split_partial_stage_trains_like_the_unsplit_stage(source, target, monkeypatch):
    estimator = make_classifier("resnet18", source, 3.25, 3, batch_size=35)
    split_history = fit_estimator(copy.deepcopy(estimator), target).history_
    monkeypatch.setattr("skdd._training.run.split_partial_stage", lambda network: network.cache_level)
    np.testing.assert_allclose(
        split_history["val_loss"], fit_estimator(estimator, target).history_["val_loss"], rtol=1e-4
    )


def test_failing_or_incorrect_kernel_falls_back_to_the_unfused_module(source, target, fused_layer_types, monkeypatch):
    expected = compute_unfused_probabilities(source, target[2])
    for get_weights in (lambda _: 1 / 0, lambda layer: (layer.conv.weight + 1, None)):
        monkeypatch.setattr(fusion.FusedConvolution, "get_weights", get_weights)
        np.testing.assert_allclose(source.predict_proba(target[2]), expected, atol=1e-6)
    assert not fused_layer_types


class ContiguousLayoutModule(nn.Module):
    """Calls `Tensor.view`, which requires the contiguous memory format."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.conv, self.head = nn.Conv2d(4, 4, 3), nn.Linear(64, 5)

    def forward(self, x):
        return self.head(self.conv(self.body(x)).view(-1, 64))


def test_cached_features_keep_the_memory_layout_that_later_stages_require(target, fused_layer_types):
    model = fit_estimator(make_classifier(ContiguousLayoutModule(), level=1, stages=["body", "conv"]), target)
    expected = log_loss(target[3], compute_unfused_probabilities(model, target[2]))
    assert model.history_["val_loss"].iloc[-1] == pytest.approx(expected, rel=1e-4)


class SharedDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)) for _ in range(2))
        self.drop, self.head = nn.Dropout2d(0.5), nn.Linear(48, 5)

    def forward(self, x):
        return self.head(self.drop(self.second(self.drop(self.first(x)))).flatten(1))


def test_dropout_shared_with_a_trainable_stage_is_disabled_in_a_frozen_stage(target, fused_layer_types, monkeypatch):
    # Use several batch groups per epoch, so that the frozen stage runs after training steps.
    monkeypatch.setattr("skdd._training.feature_cache.get_chunk_size", lambda *_: 4)
    estimator = make_classifier(SharedDropout(), level=1, stages=["first", "second"], augment="crop", batch_size=14)
    fused_losses = fit_estimator(estimator, target).history_["val_loss"]
    assert fused_layer_types
    monkeypatch.setattr(fusion, "_MIN_MACS_PER_LAYER", np.inf)
    np.testing.assert_allclose(fused_losses, fit_estimator(estimator, target).history_["val_loss"], rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_fused_relus_do_not_mask_divergence(fused_layer_types, target, precision):
    """Fused ReLUs map some NaNs to 0. `lr` increases only after the first epoch, when the network is already fused."""
    scheduler = LRScheduler("StepLR", step_size=1, gamma=1e30)
    model = make_classifier(precision=precision, optimizer="sgd", batch_size=len(target[1]), callbacks=[scheduler])
    with pytest.raises(ValueError, match=r"diverged.*epoch 2"):
        model.fit(*target[:2])
    assert fusion.FusedConvolution in fused_layer_types
