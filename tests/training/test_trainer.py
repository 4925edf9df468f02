"""The trainer matches a reference PyTorch loop, for single runs and for run groups."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    InterruptCallback,
    assert_same_table,
    assert_same_weights,
    fit_estimator,
    make_classifier,
    run_sweep,
)
from sklearn.base import clone
from sklearn.metrics import log_loss
from skorch.callbacks import Callback
from torch import nn

from skdd._training import run

# With 70 samples the last batch has 16. For smaller batches, torch selects kernels that round differently.
BATCH_SIZE = 27
STAGES = ["conv1", "layer1", "layer2", "layer3", "layer4"]


def train_reference_loop(initial_model, frozen_stages, X, y, epochs, augment, seed=0):
    """Train with a standard PyTorch loop and the documented shuffling and augmentation. Return the state dict."""
    module = copy.deepcopy(initial_model.module_).cpu()
    optimizer = torch.optim.Adam([p for p in module.parameters() if p.requires_grad], 1e-3, fused=True)
    mean, std = (torch.tensor(statistic) for statistic in initial_model.normalize_)
    labels = torch.tensor(np.searchsorted(initial_model.classes_, y))
    for epoch in range(1, epochs + 1):
        rng = np.random.default_rng([seed, epoch])
        order, images = rng.permutation(len(X)), X.copy()
        for i, augmentation_index in enumerate(rng.integers(18, size=len(X)) if augment else []):
            top, left = augmentation_index % 3, augmentation_index // 3 % 3
            crop = np.pad(X[i], ((1, 1), (1, 1), (0, 0)))[top : top + 8, left : left + 8]
            images[i] = crop[:, ::-1] if augmentation_index >= 9 else crop
        inputs = ((torch.tensor(images) / 255 - mean) / std).permute(0, 3, 1, 2)
        module.train()
        for name in frozen_stages:
            module.get_submodule(name).eval()
        for batch_indices in torch.tensor(order).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(inputs[batch_indices]), labels[batch_indices]).backward()
            optimizer.step()
    return module.state_dict()


@pytest.mark.parametrize("augment", [None, "crop_flip"])
@pytest.mark.parametrize("cache_size", ["auto", 0])
@pytest.mark.parametrize(("level", "epochs"), [(0, 2), (3, 3), (5, 30)])
def test_weights_match_the_reference_loop(level, epochs, cache_size, augment, source, target):
    X, y, *_ = target
    initial_model = make_classifier("resnet18", source, level, 0).fit(X, y)
    settings = {"augment": augment, "cache_size": cache_size, "batch_size": BATCH_SIZE}
    trained = make_classifier("resnet18", source, level, epochs, **settings).fit(X, y)
    assert_same_weights(trained, train_reference_loop(initial_model, STAGES[:level], X, y, epochs, augment), atol=1e-6)
    for name, value in source.weights_.items():
        assert torch.equal(trained.weights_[name], value) or not name.startswith(tuple(STAGES[:level]))


@pytest.mark.parametrize("backbone", ["resnet18", "vit"])
def test_random_state_determines_the_weights_and_evaluation_does_not_change_them(backbone, target):
    first = fit_estimator(make_classifier(backbone, epochs=3, augment="crop"), target)
    assert_same_weights(first, make_classifier(backbone, epochs=3, augment="crop", eval_every=2).fit(*target[:2]))
    reseeded = fit_estimator(make_classifier(backbone, epochs=3, augment="crop", random_state=1), target)
    assert not np.array_equal(first.history_["train_loss"], reseeded.history_["train_loss"])


@pytest.mark.parametrize("backbone", ["resnet18", "vit", "densenet121"])
def test_run_in_a_group_matches_a_single_fit(backbone, target):
    estimator = make_classifier(backbone, make_classifier(backbone, epochs=0).fit(*target[:2]), augment="crop_flip")
    levels = [0, 2.5, 4, 5]
    results = run_sweep(estimator, {"freeze_level": levels}, target).results_
    for level in levels:
        expected = fit_estimator(estimator.set_params(freeze_level=level), target).history_
        assert_same_table(results.loc[results["freeze_level"] == level, expected.columns], expected)


@pytest.mark.parametrize(("epochs", "augmentations_per_image"), [(3, 3), (60, 18)])
def test_frozen_stages_are_computed_once_for_a_group(epochs, augmentations_per_image, source, target):
    batch_sizes = []

    def record_batch_size(module, inputs, output):
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            batch_sizes.append(len(output))

    with nn.modules.module.register_module_forward_hook(record_batch_size):
        estimator = make_classifier(
            "resnet18", source, epochs=epochs, augment="crop_flip", eval_every=30, batch_size=70
        )
        run_sweep(estimator, {"freeze_level": [4, 5], "label_noise": [0, 0.2]}, target)
    assert sum(batch_sizes) == 70 * augmentations_per_image + 70 + 80


def test_long_run_starts_without_precomputing_every_augmentation(source, target, monkeypatch):
    batch_sizes = []
    monkeypatch.setattr(InterruptCallback, "_epoch", 2)
    hook_handle = nn.modules.module.register_module_forward_hook(
        lambda module, _, output: batch_sizes.append(len(output)) if getattr(module, "in_channels", 0) == 3 else None
    )
    with hook_handle, pytest.raises(KeyboardInterrupt):
        make_classifier("resnet18", source, 5, 1000, augment="crop_flip", callbacks=[InterruptCallback()]).fit(
            *target[:2]
        )
    # The unaugmented images, the forward pass that sizes the cache, and the first epoch's augmented images.
    assert sum(batch_sizes) == 3 * 70


def test_frozen_norm_adapt_updates_only_running_statistics(source, target):
    adapted = fit_estimator(make_classifier("resnet18", source, 5, frozen_norm="adapt"), target)
    changed_names = {
        key.rpartition(".")[2]
        for key in source.weights_
        if key.startswith("layer") and not torch.equal(source.weights_[key], adapted.weights_[key])
    }
    assert changed_names == {"running_mean", "running_var", "num_batches_tracked"}


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("out of memory"), RuntimeError("GET was unable to find an engine to execute this")]
)
def test_out_of_memory_reduces_the_group_size(error, source, target, monkeypatch):
    estimator, grid = make_classifier("resnet18", source), {"freeze_level": range(6)}
    expected = run_sweep(estimator, grid, target).results_
    active_runs, train, close = set(), run.Run.train_batches, run.Run.close

    def train_or_raise(self, batch_group):
        active_runs.add(self)
        if len(active_runs) > 2:
            raise error
        train(self, batch_group)

    monkeypatch.setattr(run.Run, "train_batches", train_or_raise)
    monkeypatch.setattr(run.Run, "close", lambda self: (active_runs.discard(self), close(self)))
    assert_same_table(run_sweep(estimator, grid, target).results_, expected)


def test_out_of_memory_reduces_the_inference_batch_size_and_then_fails_one_run(source, target, monkeypatch):
    evaluate = run.Run.evaluate_chunk

    def evaluate_or_raise(self, name, sample_slice, inputs):
        if len(inputs[self.cache_level]) > 20 or self.cache_level == 1:
            raise torch.OutOfMemoryError("out of memory")
        evaluate(self, name, sample_slice, inputs)

    monkeypatch.setattr(run.Run, "evaluate_chunk", evaluate_or_raise)
    with pytest.warns(match="1 of 2 runs failed.*Lower batch_size"):
        curve = run_sweep(make_classifier("resnet18", source), {"freeze_level": [1, 4]}, target)
    assert curve.results_.groupby("freeze_level")["val_error"].count().to_dict() == {1: 0, 4: 2}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")
def test_compiled_stages_are_called_and_match_the_eager_losses(target):
    grad_modes = []

    def compile_with_recording(graph, inputs):
        return lambda *tensors: (grad_modes.append(torch.is_grad_enabled()), graph(*tensors))[1]

    estimator = make_classifier("mlp", batch_size=35)
    with torch.compiler.set_stance(force_backend=compile_with_recording):
        eager = fit_estimator(estimator, target).history_
        assert not grad_modes
        compiled = fit_estimator(estimator.set_params(compile=True), target).history_
    # Three stages and two epochs, each with two training batches and two evaluation sets.
    assert sorted(grad_modes) == [False] * 12 + [True] * 12
    np.testing.assert_allclose(compiled["val_loss"], eager["val_loss"], rtol=1e-4)


def test_bf16_keeps_float32_weights_and_tracks_float32(target):
    bf16_model, float32_model = (
        fit_estimator(make_classifier("mlp", precision=precision), target) for precision in ("bf16", "float32")
    )
    assert {weight.dtype for weight in bf16_model.module_.parameters()} == {torch.float32}
    assert 0 < abs(bf16_model.history_["val_loss"] - float32_model.history_["val_loss"]).max() < 0.02


class GainModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(192, 8), nn.Linear(8, 5), 1.0

    def forward(self, x):
        return self.second(self.first(x) * self.gain)


class ModuleMutator(Callback):
    """Calls ``mutate(module)`` at the start of the second epoch."""

    def __init__(self, mutate):
        self.mutate = mutate

    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == 2:
            self.mutate(net.module_)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda module: setattr(module, "gain", 3.0),
        lambda module: module.first.weight.data.mul_(3),
        lambda module: module.first.register_forward_hook(lambda _, x, output: 3 * output),
    ],
)
def test_callback_mutation_of_a_frozen_stage_affects_only_its_run(mutate, rows):
    estimator = make_classifier(GainModule(), level=1, epochs=3, cache_size=0)
    mutated = fit_estimator(clone(estimator).set_params(callbacks=[ModuleMutator(mutate)], cache_size="auto"), rows)
    assert mutated.history_["val_loss"].iloc[-1] == pytest.approx(log_loss(rows[3], mutated.predict_proba(rows[2])))
    results = run_sweep(estimator, {"callbacks": {"mutator": [ModuleMutator(mutate)], "none": None}}, rows).results_
    assert results["val_loss"].tolist() == pytest.approx(
        [*mutated.history_["val_loss"], *fit_estimator(estimator, rows).history_["val_loss"]]
    )
