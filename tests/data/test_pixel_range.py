"""Inference of the pixel range: each combination of dtype and range is scaled correctly, or raises ValueError."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_classifier

from skdd import TransferClassifier

# Conversions of 8-bit images to each dtype and range.
FORMS = {
    "uint8": lambda X: X,
    "int64": lambda X: X.astype(np.int64),
    "uint16": lambda X: X.astype(np.uint16) * 257,
    "float32 0-255": lambda X: X.astype(np.float32),
    "float64 0-1": lambda X: X / 255,
}
LABELS = [0, 1, 0, 1]


def make_images(maximum, is_binary=False):
    """Return four uint8 images, each of which reaches `maximum`."""
    X = np.random.default_rng(maximum).integers(2 if is_binary else maximum + 1, size=(4, 8, 8), dtype=np.uint8)
    X = X * maximum if is_binary else X
    X[:, 0, 0] = maximum
    return X


def fit_model(X):
    return make_classifier("mlp", epochs=0, normalize=None).fit(X, np.resize(LABELS, len(X)))


@pytest.mark.parametrize("training_form", FORMS)
def test_each_format_is_scaled_correctly_or_raises(training_form):
    reference, model = (fit_model(FORMS[form](make_images(255))) for form in ("uint8", training_form))
    for maximum in (0, 1, 2, 15, 16, 32, 33, 255):
        for X in (make_images(maximum), make_images(maximum, is_binary=True)):
            for form, convert in FORMS.items():
                try:
                    actual = model.decision_function(convert(X))
                except ValueError as error:
                    converted = convert(X)
                    is_8_bit_for_16_bit_model = (training_form, form) in [
                        ("uint16", "int64"),
                        ("uint16", "float32 0-255"),
                    ]
                    assert "ambiguous" in str(error) and form != "uint8"
                    assert form != training_form or (form, maximum) == ("float32 0-255", 1)
                    assert maximum <= 32 or np.isin(converted, (0, 1)).all() or is_8_bit_for_16_bit_model
                else:
                    np.testing.assert_allclose(actual, reference.decision_function(X), atol=1e-6)


@pytest.mark.parametrize("training_form", ["uint8", "float64 0-1"])
def test_zeros_and_ones_in_a_new_dtype_need_a_brighter_image_in_the_batch(training_form):
    model, X = fit_model(FORMS[training_form](make_images(255))), np.concatenate([make_images(1), make_images(200)])
    with pytest.raises(ValueError, match="as int64, so its pixel range is ambiguous"):
        model.predict(X[:4].astype(np.int64))
    np.testing.assert_array_equal(model.predict_proba(X.astype(np.int64)), model.predict_proba(X))


def test_format_2_model_treats_any_float_dtype_as_the_training_dtype(tmp_path):
    model, X = fit_model(make_images(255) / 255), make_images(255, is_binary=True)
    model._inputs = replace(model._inputs, scale=replace(model._inputs.scale, dtype="float"))
    model.save(tmp_path / "model.safetensors")
    loaded = TransferClassifier.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(X / np.float32(255)), model.predict_proba(X))


def test_array_with_two_pixel_ranges_raises():
    X = make_images(255)
    mixed = np.concatenate([X / 255, X * 1.0])
    for call in (fit_model, fit_model(X).predict):
        with pytest.raises(ValueError, match=r"mixes the pixel ranges \[0, 1\] and \[0, 255\]"):
            call(mixed)


def test_list_of_mixed_dtypes_is_scaled_per_dtype_or_raises():
    X = make_images(255)
    mixed = [X[0], X[1] / 255, X[2].astype(np.int64), X[3]]
    assert make_classifier("mlp", epochs=0).fit(mixed, LABELS).normalize_[0] == pytest.approx([X.mean() / 255])
    for other in (X[1] / 100 - 1, X[1] / 255):
        with pytest.raises(ValueError, match="mixes the dtypes"):
            fit_model([X[0].astype(np.uint16) * 257, other])
