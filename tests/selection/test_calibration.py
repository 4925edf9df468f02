"""A search's probabilities are calibrated, and equally so in its saved and exported forms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from skdd import TransferClassifier, TransferClassifierCV
from skdd._estimator.calibration import CalibrationFitter


def make_overlapping_classes(counts, seed):
    y = np.repeat(np.arange(len(counts)), counts)
    return (np.random.default_rng(seed).normal(size=(len(y), 30)) + 1.5 * np.eye(30)[y]).astype(np.float32), y


@pytest.fixture(scope="module")
def overfitted_model():
    """A network that memorizes skewed classes."""
    options = {"width": 64, "param_grid": {"lr": [1e-2], "batch_size": [16]}, "max_epochs": 6, "cv": 3}
    model = TransferClassifierCV("mlp", exclude_issues=False, device="cpu", verbose=False, **options)
    return model.fit(*make_overlapping_classes([400, 150, 50], 0))


def test_confidence_matches_the_accuracy_on_new_samples(overfitted_model):
    X, y = make_overlapping_classes([500] * 3, 1)
    with torch.no_grad():
        mean, std = torch.tensor(overfitted_model.best_estimator_.normalize_)
        uncalibrated = overfitted_model.best_estimator_.module_((torch.from_numpy(X) - mean) / std).softmax(1).numpy()
    gaps = [
        probabilities.max(1).mean() - np.mean(probabilities.argmax(1) == y)
        for probabilities in (uncalibrated, overfitted_model.predict_proba(X))
    ]
    assert gaps[0] > 0.2 and abs(gaps[1]) < 0.06
    np.testing.assert_array_equal(overfitted_model.predict(X), overfitted_model.predict_proba(X).argmax(1))


def test_saved_and_exported_models_keep_the_calibration(overfitted_model, tmp_path):
    X, y = make_overlapping_classes([5] * 3, 1)
    expected = overfitted_model.predict_proba(X)
    overfitted_model.save(tmp_path / "model.safetensors")
    loaded = TransferClassifier.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(X), expected)
    overfitted_model.export(tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    np.testing.assert_allclose(exported(torch.from_numpy(X)).numpy(), expected, atol=1e-5)
    assert loaded.calibration_.temperature > 1.5 and loaded.partial_fit(X, y).calibration_ is None


@settings(max_examples=10)
@given(st.floats(0.3, 4), st.floats(-1, 1), st.sampled_from([0, 0.3]))
def test_fitter_recovers_a_temperature_and_a_bias(temperature, slope, noise_rate):
    rng, counts = np.random.default_rng(0), np.array([100, 30, 10, 5])
    true_logits = 2 * rng.normal(size=(8000, 4))
    y = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    y = np.where(rng.random(len(y)) < noise_rate, (y + rng.integers(1, 4, len(y))) % 4, y)
    logits, fitter = temperature * (true_logits + slope * np.log(counts)), CalibrationFitter(counts, None, noise_rate)
    calibrated = fitter.make_calibration(fitter.fit_parameters(logits, y)).apply(logits)
    assert np.abs(softmax(calibrated, axis=1) - softmax(true_logits, axis=1)).mean() < 0.02


def test_calibration_does_not_depend_on_the_class_frequencies_of_x_val():
    X, y = make_overlapping_classes([200, 25], 0)
    model = TransferClassifierCV("mlp", time_limit=0, exclude_issues=False, device="cpu", verbose=False)
    biases = []
    for counts in ([1000, 1000], [2000, 250]):
        X_val, y_val = make_overlapping_classes(counts, 1)
        biases.append(model.fit(X, y, X_val=X_val, y_val=y_val).best_estimator_.calibration_.biases)
    np.testing.assert_allclose(*biases, atol=0.15)
