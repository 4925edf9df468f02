"""The stages, freeze levels and outputs of built-in, library and user-defined backbones."""

import json

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, make_classifier
from torch import nn

from skdd.backbones import freeze_levels

TRAINABLE_COUNTS = {
    "resnet18": [11171146, 11169418, 11021450, 10496266, 8397322, 5130],
    "densenet121": [1000618, 999970, 947290, 796714, 314698, 3850],
    "vit": [9523722, 9464842, 7888394, 6311946, 4735498, 3159050, 1582602, 6154],
}
TOP_LEVELS = {
    "timm/resnet18": 5,
    "timm/densenet121": 5,
    "timm/vit_tiny_patch16_224": 13,
    "timm/convnext_atto": 5,
    "timm/efficientnet_b0": 8,
    "timm/mobilenetv3_small_050": 6,
    "torchvision/resnet18": 5,
    "torchvision/densenet121": 5,
    "torchvision/vit_b_32": 13,
    "torchvision/convnext_tiny": 5,
    "torchvision/efficientnet_b0": 8,
    "torchvision/mobilenet_v3_small": 5,
}


def make_noise_images(n_samples, *shape, n_classes=2):
    return np.random.default_rng(0).integers(256, size=(n_samples, *shape), dtype=np.uint8), np.arange(
        n_samples
    ) % n_classes


def list_frozen_names(estimator):
    return [name for name, weight in estimator.module_.named_parameters() if not weight.requires_grad]


@pytest.mark.parametrize("name", TRAINABLE_COUNTS)
def test_trainable_parameter_counts_match_the_paper(name):
    X, y = make_noise_images(10, 32, 32, 3, n_classes=10)
    source = make_classifier(name, epochs=0, width=None).fit(X, y)
    counts = [make_classifier(name, source, level, 0).fit(X, y).n_trainable_params_ for level in freeze_levels(name)]
    assert counts == TRAINABLE_COUNTS[name]


@pytest.mark.parametrize("name", TRAINABLE_COUNTS)
def test_outputs_match_the_public_implementations(name, reference, reference_module):
    synthetic = reference_module("checkpoints/synthetic.py")
    X = synthetic.images(0)
    estimator = make_classifier(name, synthetic.state_dict(name, 0), epochs=0, head="keep", normalize=None)
    expected = json.loads((reference / "checkpoints/logits.json").read_text())[name]
    np.testing.assert_allclose(estimator.fit(X, np.arange(10)).decision_function(X), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("width", "error"), [(64, 0.4905), (16, 0.506)])
def test_trained_checkpoints_reproduce_their_test_errors(width, error, reference, reference_module):
    X, y = reference_module("data/sheets.py").load("tiny40_first", "test")
    path = reference / f"checkpoints/resnet18_w{width}_tiny40.safetensors"
    estimator = make_classifier("resnet18", path, epochs=0, head="keep", normalize=(0.47, 0.26)).fit(X, y)
    # Where the default is bf16, a few nearly tied predictions change.
    assert 1 - estimator.score(X, y) == pytest.approx(error, abs=3e-3)
    assert 1 - estimator.set_params(precision="float32").fit(X, y).score(X, y) == pytest.approx(error, abs=6e-4)


@pytest.mark.parametrize("name", [*TRAINABLE_COUNTS, "mlp"])
@pytest.mark.parametrize("shape", [(8, 8), (9, 13, 3), (1, 28, 28), (64, 64, 3)])
def test_built_in_networks_accept_any_size_in_grayscale_or_rgb(name, shape):
    X, y = make_noise_images(5, *shape)
    estimator = make_classifier(name, epochs=1, augment="crop_flip").fit(X, y)
    assert estimator.predict_proba(X).shape == (5, 2)
    assert estimator.stages_["n_params"].sum() == sum(weight.numel() for weight in estimator.module_.parameters())


@pytest.mark.parametrize("name", TOP_LEVELS)
def test_library_models_keep_frozen_weights_and_cache_features(name):
    X, y = make_noise_images(2, 20, 20, 3)
    source = make_classifier(name, epochs=0).fit(X, y)
    assert len(source.stages_) - 1 == TOP_LEVELS[name]
    assert (source.stages_["n_params"] > 0).all()
    stem_calls = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: (
            stem_calls.append(1) if getattr(module, "in_channels", 0) == 3 and isinstance(module, nn.Conv2d) else None
        )
    ):
        make_classifier(name, source, TOP_LEVELS[name], epochs=0).fit(X, y)
        build_call_count = len(stem_calls)
        tuned = make_classifier(name, source, TOP_LEVELS[name], epochs=4).fit(X, y)
    assert len(stem_calls) == 2 * build_call_count + 1
    changed = {key for key, value in tuned.weights_.items() if not torch.equal(value, source.weights_[key])}
    assert 1 <= len(changed) <= 2 and changed.isdisjoint(list_frozen_names(tuned))
    assert tuned.history_["train_error"].iloc[-1] == 1 - tuned.score(X, y)


def test_fractional_levels_freeze_a_fraction_of_the_next_stage(source, target):
    X, y, *_ = target
    half_frozen = make_classifier("resnet18", source, 4.5).fit(X, y)
    unchanged = {key for key, value in half_frozen.weights_.items() if torch.equal(value, source.weights_[key])}
    assert all(key in unchanged for key in source.weights_ if key.startswith("layer4.0."))
    assert not any(key.startswith("layer4.1.") for key in unchanged)
    counts = [
        make_classifier("resnet18", source, level, 0).fit(X, y).n_trainable_params_ for level in np.arange(1, 5.1, 0.25)
    ]
    assert (np.diff(counts) < 0).all()


class ConvNet(nn.Module):
    """Uses `view`, functional dropout and an in-place operation on its input."""

    def __init__(self):
        super().__init__()
        self.fc2, self.fc1 = nn.Linear(12, 7), nn.Linear(4 * 36, 12)
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.norm(self.conv(x.mul_(2))).relu()
        x = nn.functional.dropout(x.view(x.size(0), -1), 0.3, self.training)
        return self.fc2(self.fc1(x).relu())


class BranchingConvNet(ConvNet):
    def forward(self, x):
        return super().forward(x if x.sum() > -1e9 else -x)


class RecurrentNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(24, 16, batch_first=True), nn.Linear(16, 2)

    def forward(self, x):
        return self.out(self.rnn(x.transpose(1, 2).flatten(2))[0][:, -1])


def make_sequential():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.LazyLinear(3))


@pytest.mark.parametrize(
    ("make_backbone", "stages", "names"),
    [
        (make_sequential, None, ["0", "1", "head"]),
        (ConvNet, None, ["conv", "fc1", "head"]),
        (RecurrentNet, None, ["rnn", "head"]),
        (BranchingConvNet, None, ["conv", "fc1", "head"]),
        (ConvNet, [["conv", "norm", "fc1"], "fc2"], ["conv+norm+fc1", "head"]),
    ],
)
def test_custom_modules_are_divided_into_stages_and_cached(make_backbone, stages, names, target):
    X, y, *_ = target
    module = make_backbone()
    initial = make_classifier(module, epochs=0, stages=stages).fit(X, y)
    assert initial.stages_["stage"].tolist() == names
    assert initial.stages_["loaded"].tolist() == [True] * (len(names) - 1) + [False]
    cached, uncached = (
        make_classifier(module, level=len(names) - 1, stages=stages, cache_size=size).fit(X, y) for size in ("auto", 0)
    )
    assert_same_weights(cached, uncached)
    changed = [key for key, value in cached.weights_.items() if not torch.equal(value, initial.weights_[key])]
    assert len(changed) == 2
    assert cached.history_["train_error"].iloc[-1] == 1 - cached.score(X, y)


@pytest.mark.parametrize("last_layers", [[nn.Flatten()], [nn.Flatten(), nn.Linear(144, 5), nn.Softmax(1)]])
def test_a_missing_head_raises_an_error_that_suggests_stages(last_layers, target):
    with pytest.raises(ValueError, match=r"head cannot be found.*stages="):
        make_classifier(nn.Sequential(nn.Conv2d(3, 4, 3), *last_layers)).fit(*target[:2])


def make_strided_convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 8, 1, 2), nn.Flatten(), nn.LazyLinear(2))


@pytest.mark.parametrize(
    ("make_backbone", "width"), [(lambda: "resnet18", 4), (lambda: "resnet18", 8), (make_strided_convnet, None)]
)
def test_narrow_strided_convolutions_have_correct_gradients(make_backbone, width):
    X, y = make_noise_images(5, 64, 64, 3)
    settings = {"width": width, "optimizer": "sgd", "lr": 1, "normalize": None, "precision": "float32"}
    backbone = make_backbone()
    initial, stepped = (make_classifier(backbone, epochs=epochs, **settings).fit(X, y) for epochs in (0, 1))
    float64_module = initial.module_.double().train()
    nn.functional.cross_entropy(float64_module(torch.tensor(X / 255).permute(0, 3, 1, 2)), torch.tensor(y)).backward()
    for name, weight in float64_module.named_parameters():
        assert (weight - stepped.weights_[name] - weight.grad).norm() < 0.02 * weight.grad.norm() + 1e-5
