"""Tests that require a CUDA GPU. The replay tests in test_graphs.py also use one if it is available."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    assert_weights_match_to_rounding,
    fit_estimator,
    make_classifier,
    needs_gpu,
    run_sweep,
)
from skorch.callbacks import Callback
from test_trainer import BATCH_SIZE, STAGES, train_reference_loop
from torch import nn

pytestmark = needs_gpu


@pytest.mark.parametrize("augment", [None, "crop_flip"])
@pytest.mark.parametrize("cache_size", ["auto", 0])
def test_cuda_graph_weights_match_the_reference_loop(augment, cache_size, source, target):
    """With cache_size=0, the samples are streamed from the host."""
    X, y, *_ = target
    settings = {"augment": augment, "cache_size": cache_size, "device": "cuda", "precision": "float32"}
    trained = make_classifier("resnet18", source, 3, batch_size=BATCH_SIZE, **settings).fit(X, y)
    initial_model = make_classifier("resnet18", source, 3, 0).fit(X, y)
    assert_weights_match_to_rounding(trained, train_reference_loop(initial_model, STAGES[:3], X, y, 2, augment))
    assert all(torch.equal(trained.weights_[key], source.weights_[key]) for key in source.weights_ if "layer2" in key)


def test_random_state_determines_the_weights_and_global_state_is_preserved(target):
    original_state = torch.cuda.get_rng_state(), torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic
    assert_same_weights(*(fit_estimator(make_classifier(device="cuda"), target) for _ in range(2)))
    assert torch.equal(original_state[0], torch.cuda.get_rng_state())
    assert original_state[1:] == (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic)


@pytest.mark.parametrize("backbone", ["resnet18", "vit", "densenet121"])
def test_run_in_a_group_matches_a_single_fit(backbone, target):
    estimator = make_classifier(
        backbone, make_classifier(backbone, epochs=0).fit(*target[:2]), augment="crop", device="cuda"
    )
    results = run_sweep(estimator, {"freeze_level": range(6)}, target).results_
    for level, level_results in results.groupby("freeze_level"):
        expected = fit_estimator(estimator.set_params(freeze_level=level), target).history_
        np.testing.assert_allclose(level_results["val_loss"], expected["val_loss"], rtol=5e-3)


def test_bf16_differs_from_float32_no_more_than_two_seeds_differ(digits):
    X, y = digits
    data = X[:600], y[:600], X[600:], y[600:]

    def compute_val_errors(**settings):
        estimator = make_classifier(width=16, epochs=20, lr=1e-4, device="cuda", **settings)
        return fit_estimator(estimator, data).history_["val_error"]

    float32_errors = compute_val_errors(precision="float32")
    bf16_errors, reseeded_errors = compute_val_errors(), compute_val_errors(precision="float32", random_state=1)
    assert abs(bf16_errors - float32_errors).mean() <= abs(reseeded_errors - float32_errors).mean()


def test_pickled_estimator_predicts_without_a_gpu(target, tmp_path):
    estimator = fit_estimator(make_classifier(device="cuda", epochs=10), target)
    (tmp_path / "model").write_bytes(pickle.dumps((estimator, target[0])))
    code = f"import pickle; m, X = pickle.load(open({str(tmp_path / 'model')!r}, 'rb')); print(len(m.predict(X)))"
    cpu_only_env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=cpu_only_env, text=True).strip() == "70"


def test_float32_is_not_rounded_to_tf32(target):
    estimator = make_classifier(width=32, epochs=0, precision="float32", device="cuda").fit(*target[:2])
    on_gpu = estimator.decision_function(target[2])
    np.testing.assert_allclose(on_gpu, estimator.set_params(device="cpu").decision_function(target[2]), atol=5e-6)


class UncapturableModule(nn.Module):
    """Synchronizes the device during a CUDA graph capture, which invalidates the capture."""

    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return x


class ReservedMemoryRecorder(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("reserved", torch.cuda.memory_reserved())


def test_reserved_memory_is_bounded_after_a_failed_capture_and_released_after_fit():
    X, y = np.zeros((4096, 32, 32, 3), np.uint8), np.arange(4096) % 2
    module = nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), UncapturableModule(), nn.Linear(8, 2))
    estimator = make_classifier(module, epochs=30, device="cuda", callbacks=[ReservedMemoryRecorder()])
    with pytest.warns(match="cannot be captured"):
        reserved_bytes = estimator.fit(X, y).history_["reserved"]
    assert reserved_bytes.iloc[-1] < 1.5 * reserved_bytes.iloc[5]
    assert torch.cuda.memory_reserved() < reserved_bytes.max()
