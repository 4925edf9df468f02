"""`trainable`, `trainable_fraction`, `lora_rank`, `transfer_level` and `module_metrics`."""

import copy
import pickle
import tempfile
from functools import partial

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
from skorch.callbacks import Callback, GradientNormClipping
from torch import nn

from skdd import TransferClassifier
from skdd.backbones import Weights

OPTIMIZERS = ["adamw", "sgd", partial(torch.optim.RMSprop, momentum=0.5)]
RESTRICTIONS = st.one_of(
    st.fixed_dictionaries({"trainable_fraction": st.floats(0, 1)}),
    st.fixed_dictionaries({"trainable": st.sampled_from(["bias", "norm", ["layer3.*", "*.bn2.weight"]])}),
    st.fixed_dictionaries({"trainable": st.just("*.conv1.weight"), "trainable_fraction": st.floats(0, 1)}),
)


def get_changed_elements(model, source):
    """For each parameter outside the head, which of its elements differ from the source's."""
    names = [name for name, _ in model.module_.named_parameters() if not name.startswith("linear")]
    return {name: model.weights_[name] != source[name] for name in names}


@pytest.fixture(scope="module")
def dense_source(source):
    """Weights without zeros, so that weight decay changes every one that trains, also one without a gradient."""
    state = {
        name: value + 0.01 * (value == 0) if value.is_floating_point() else value
        for name, value in source.weights_.items()
    }
    return Weights(state, **source.weights_.about)


@settings(max_examples=12)
@given(RESTRICTIONS, st.sampled_from([0, 2, 3.5]), st.sampled_from(OPTIMIZERS), st.integers(0, 9))
def test_exactly_the_counted_weights_change_also_after_resuming(
    dense_source, target, restriction, level, optimizer, seed
):
    options = {"optimizer": optimizer, "weight_decay": 0.5, "lr": 0.01, "random_state": seed} | restriction
    with tempfile.TemporaryDirectory() as directory:
        for epochs in (1, 2):
            model = make_classifier("resnet18", dense_source, level, epochs, checkpoint=directory, **options).fit(
                *target[:2]
            )
    changed_count = sum(int(mask.sum()) for mask in get_changed_elements(model, dense_source).values())
    assert changed_count + model.stages_["n_params"].iloc[-1] == model.n_trainable_params_
    assert_same_weights(model, make_classifier("resnet18", dense_source, level, 2, **options).fit(*target[:2]))


def test_fractions_are_exact_nested_and_drawn_by_the_seed(dense_source, target):
    def get_mask(fraction, seed=0):
        options = {"trainable_fraction": fraction, "optimizer": "adamw", "weight_decay": 0.5, "random_state": seed}
        model = make_classifier("resnet18", dense_source, 3, 1, **options).fit(*target[:2])
        changed = get_changed_elements(model, dense_source)
        return torch.cat([mask.flatten() for name, mask in changed.items() if name.startswith(("layer3", "layer4"))])

    masks = [get_mask(fraction) for fraction in (0, 0.001, 0.3, 1)]
    assert [int(mask.sum()) for mask in masks] == [round(each * len(masks[0])) for each in (0, 0.001, 0.3, 1)]
    assert masks[2][masks[1]].all() and not torch.equal(masks[2], get_mask(0.3, seed=1))


def test_frozen_elements_do_not_count_in_gradient_clipping(dense_source, target):
    options = {"optimizer": "sgd", "lr": 1.0, "batch_size": 70, "trainable_fraction": 0.05, "train_norm": "fixed"}
    before, after = (
        make_classifier("resnet18", dense_source, 0, epochs, callbacks=[GradientNormClipping(0.01)], **options).fit(
            *target[:2]
        )
        for epochs in (0, 1)
    )
    update = torch.cat([(after.weights_[name] - value).flatten() for name, value in before.weights_.items()])
    assert float(update.norm()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cache_level"),
    [
        ({"trainable": "layer4.*"}, 4),
        ({"trainable_fraction": 0}, 5),
        ({"lora_rank": 0}, 5),
        ({"level": 3.5, "lora_rank": 2}, 3.5),
        ({"level": 3, "trainable_fraction": 0.1, "module_metrics": {"one": lambda module: 1}}, 3),
    ],
)
def test_stages_in_which_nothing_trains_are_cached(options, cache_level, source, target):
    levels = set()
    with call_before_each_epoch(lambda run: levels.add(run.cache_level)):
        make_classifier("resnet18", source, epochs=1, **options).fit(*target[:2])
    assert levels == {cache_level}


class AdapterRecorder(Callback):
    def on_train_begin(self, net, **kwargs):
        self.initial_ = copy.deepcopy(net.module_.state_dict())


def test_lora_matches_a_loop_over_peft(source, target):
    peft = pytest.importorskip("peft")
    (X, y), recorder = target[:2], AdapterRecorder()
    options = {"lora_rank": 2, "optimizer": "sgd", "lr": 0.3, "batch_size": len(X), "train_norm": "fixed"}
    model = make_classifier("resnet18", source, 4, 4, callbacks=[recorder], **options).fit(X, y)

    module = make_classifier("resnet18", source, epochs=0).fit(X, y).module_.eval()
    names = [name.removesuffix(".lora_A") for name in recorder.initial_ if name.endswith("lora_A")]
    wrapped = peft.get_peft_model(module, peft.LoraConfig(r=2, lora_alpha=2, target_modules=names))
    for name in names:
        module.get_submodule(name).lora_A["default"].weight.data.copy_(recorder.initial_[f"{name}.lora_A"])
    module.linear.requires_grad_()
    assert sum(weight.numel() for weight in wrapped.parameters() if weight.requires_grad) == model.n_trainable_params_
    mean, std = torch.tensor(model.normalize_, dtype=torch.float32)
    inputs, optimizer = (
        ((torch.tensor(X) / 255 - mean) / std).permute(0, 3, 1, 2),
        torch.optim.SGD(wrapped.parameters(), 0.3),
    )
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs), torch.tensor(y - 5)).backward()
        optimizer.step()
    assert_same_weights(model, wrapped.merge_and_unload().state_dict(), atol=5e-6)
    assert (model.weights_["layer4.1.conv2.weight"] - source.weights_["layer4.1.conv2.weight"]).abs().max() > 1e-4


class AttentionNetwork(nn.Module):
    """Reads `projection.weight` without calling the layer, as torch's attention does with its own output layer."""

    def __init__(self):
        super().__init__()
        self.projection, self.attention = nn.Linear(24, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = nn.functional.linear(x.permute(0, 2, 3, 1).flatten(2), self.projection.weight)
        return self.head(self.attention(x, x, x)[0].mean(1))


def make_backbone(name, tmp_path):
    """Return a backbone and the options for it."""
    if name == "module":
        return AttentionNetwork(), {}
    if name == "transformers":
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
        transformers.ViTForImageClassification(transformers.ViTConfig(num_attention_heads=2, **sizes)).save_pretrained(
            tmp_path
        )
        transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
        return f"transformers/{tmp_path}", {}
    return name, {"input_size": 32} if "/" in name else {}


@pytest.mark.parametrize(
    "name", ["vit", "mlp", "module", "timm/test_efficientnet", "torchvision/squeezenet1_1", "transformers"]
)
def test_every_kind_of_backbone_trains_saves_and_exports_with_each_setting(name, target, tmp_path):
    backbone, options = make_backbone(name, tmp_path)
    source = make_classifier(backbone, epochs=0, **options).fit(*target[:2])
    make_estimator = partial(make_classifier, backbone, source, lr=0.01, epochs=1, **options)
    full_count = source.n_trainable_params_
    assert make_estimator(trainable_fraction=0.1).fit(*target[:2]).n_trainable_params_ < full_count
    assert make_estimator(transfer_level=1, epochs=0).fit(*target[:2]).stages_["loaded"].tolist()[:2] == [True, False]

    model = fit_estimator(make_estimator(lora_rank=2), target)
    assert model.weights_.state_dict().keys() == source.weights_.state_dict().keys()
    adapted = [name.removesuffix("lora_A") + "weight" for name in model._warm_state.weights if name.endswith("lora_A")]
    ranks = {
        int(torch.linalg.matrix_rank((model.weights_[n] - source.weights_[n]).flatten(1), atol=1e-5)) for n in adapted
    }
    assert ranks and ranks <= {1, 2}
    probabilities = model.predict_proba(target[2])
    assert 1 - model.score(*target[2:]) == pytest.approx(model.history_["val_error"].iloc[-1])
    model.save(tmp_path / "saved.safetensors")
    loaded = TransferClassifier.load(tmp_path / "saved.safetensors", backbone=backbone if name == "module" else None)
    np.testing.assert_array_equal(loaded.predict_proba(target[2]), probabilities)
    assert loaded.n_trainable_params_ == model.n_trainable_params_
    if name == "vit":
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(target[2]), probabilities)
        model.export(tmp_path / "model.pt2")
        exported = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(target[2]))
        np.testing.assert_allclose(exported.detach(), probabilities, atol=1e-3)


def test_a_lora_checkpoint_holds_only_what_trains_and_resumes(source, target, tmp_path):
    def make_estimator(epochs, **options):
        return make_classifier("resnet18", source, 1, epochs, lora_rank=1, train_norm="fixed", **options)

    for epochs in (1, 3):
        resumed = make_estimator(epochs, checkpoint=tmp_path).fit(*target[:2])
    expected = make_estimator(3).fit(*target[:2])
    assert_same_weights(resumed, expected)
    (path,) = tmp_path.glob("*.safetensors")
    # Each trainable value comes with Adam's two moments, and the whole network has four times as many values.
    assert path.stat().st_size < 3 * 4 * resumed.n_trainable_params_ + 50_000 < 4 * resumed.stages_["n_params"].sum()
    assert_same_weights(make_estimator(1).fit(*target[:2]).partial_fit(*target[:2]).partial_fit(*target[:2]), expected)


def test_a_warm_start_with_another_rank_continues_from_the_merged_weights(source, target):
    model = make_classifier("resnet18", source, 3, lora_rank=1, warm_start=True).fit(*target[:2])
    merged = model.weights_
    assert_same_weights(model.set_params(lora_rank=3).fit(*target[:2]), merged)
    assert len(model.set_params(epochs=3).fit(*target[:2]).history_) == 3


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(192, 8), nn.Linear(8, 5)
        self.average = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        x = self.hidden(x)
        if self.training:
            self.average.data.lerp_(x.detach().mean(0), 0.1)
        return self.head(x - self.average)


def test_a_checkpoint_keeps_a_parameter_that_changes_without_a_gradient(rows, tmp_path):
    module = MovingAverage()
    for epochs in (1, 2):
        resumed = make_classifier(module, epochs=epochs, checkpoint=tmp_path).fit(*rows[:2])
    assert_same_weights(resumed, make_classifier(module).fit(*rows[:2]))


def test_a_module_with_peft_adapters_trains_only_those(rows):
    peft = pytest.importorskip("peft")
    base = nn.Sequential(nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 5))
    module = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["2"]))
    model = make_classifier(module).fit(*rows[:2])
    changed = {
        name.split(".", 2)[2] for name, value in module.state_dict().items() if not value.equal(model.weights_[name])
    }
    assert changed == {"2.lora_A.default.weight", "2.lora_B.default.weight", "4.weight", "4.bias"}
    assert model.n_trainable_params_ == 2 * 16 + 45


@pytest.mark.parametrize("is_module", [False, True])
def test_stages_after_the_transfer_level_are_independent_of_the_source(is_module, source, target):
    # The source has the same seed, and its weights are still near their initial values.
    initial = make_classifier(epochs=0).fit(*target[:2])
    arguments = (copy.deepcopy(initial.module_), None) if is_module else ("resnet18", initial)
    level = 2 if is_module else 3
    model = make_classifier(*arguments, epochs=0, transfer_level=level).fit(*target[:2])
    assert model.stages_["loaded"].tolist() == [index < level for index in range(len(model.stages_))]
    assert torch.equal(model.weights_["layer1.0.conv1.weight"], initial.weights_["layer1.0.conv1.weight"])
    for name in ("layer4.1.conv2.weight", "linear.weight"):
        assert abs(np.corrcoef(model.weights_[name].flatten(), initial.weights_[name].flatten())[0, 1]) < 0.3
    trained = make_classifier("resnet18", source, epochs=0, transfer_level=3).fit(*target[:2])
    assert (
        not trained.weights_["layer3.0.bn1.running_mean"].any() and trained.weights_["layer2.0.bn1.running_mean"].any()
    )


def test_module_metrics_are_columns_at_evaluated_epochs_and_change_no_result(source, target, tmp_path):
    epochs_seen = []

    def compute_head_norm(module):
        epochs_seen.append(module.training)
        return module.linear.weight.norm()

    plain = make_classifier("resnet18", source, 3, 4, eval_every=2)
    measured = copy.copy(plain).set_params(module_metrics={"head_norm": compute_head_norm})
    history = fit_estimator(measured, target).history_
    assert epochs_seen == [False, False]
    assert history["head_norm"].iloc[-1] == pytest.approx(float(measured.weights_["linear.weight"].norm()))
    assert_same_table(history.drop(columns="head_norm"), fit_estimator(plain, target).history_)
    curves = [run_sweep(estimator, {}, target, store=tmp_path) for estimator in (plain, measured, measured)]
    assert [curve.n_runs_trained_ for curve in curves] == [1, 1, 0]
    assert curves[-1].results_["head_norm"].tolist() == history["head_norm"].tolist()


def test_a_run_in_a_sweep_equals_that_run_alone(source, target, tmp_path):
    estimator = make_classifier("resnet18", source, 3)
    grid = [
        {"trainable_fraction": [0.01, 1]},
        {"lora_rank": [1, 2]},
        {"trainable": ["norm"]},
        {"transfer_level": [2, 4]},
    ]
    results = run_sweep(estimator, grid, target, store=tmp_path).results_
    params = [{name: value} for part in grid for name, values in part.items() for value in values]
    for index, options in enumerate(params):
        alone = fit_estimator(copy.copy(estimator).set_params(**options), target)
        assert_same_table(results[alone.history_.columns].iloc[2 * index : 2 * index + 2], alone.history_)
        assert results["n_trainable_params"].iloc[2 * index] == alone.n_trainable_params_
    assert run_sweep(estimator, {}, target, store=tmp_path).n_runs_trained_ == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "layer9.*"}, r"trainable='layer9\.\*' matches no parameter"),
        ({"trainable_fraction": 5}, "trainable_fraction must be"),
        ({"lora_rank": 0.5}, "lora_rank must be"),
        ({"lora_rank": 1, "trainable_fraction": 0.5}, "exclude each other"),
        ({"transfer_level": 6}, "transfer_level=6.0 is out of range"),
        ({"transfer_level": 2, "head": "keep"}, "head cannot be 'keep'"),
        ({"module_metrics": {"val_error": len}}, "names that history_ does not use"),
        ({"module_metrics": {"weights": lambda module: module.linear.bias}}, "must return one number"),
    ],
)
def test_an_invalid_setting_is_named(options, message, source, target):
    with pytest.raises(ValueError, match=message):
        make_classifier("resnet18", source, **options).fit(*target[:2])
