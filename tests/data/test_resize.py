"""`resize` is resolved once at fit, and gives the same network input for every form of the same images."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_classifier, run_sweep
from PIL import Image, ImageOps

from skdd import TransferClassifier
from skdd._config.settings import Settings
from skdd._data.validation import get_resize_transform, load_samples
from skdd.backbones import ResizeTransform

LIBRARY_MODEL = "timm/test_resnet.r160_in1k"
SIZE_PARAMS = {"mlp": {"image_shape": (16, 16)}, LIBRARY_MODEL: {"input_size": 16}}


def make_model(backbone="mlp", **params):
    return make_classifier(backbone, **{"epochs": 0, "normalize": None} | SIZE_PARAMS[backbone] | params)


def make_images(sizes):
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]


def fit_model(model, X):
    return model.fit(X, np.arange(len(X)) % 2)


def get_network_input(model, X):
    return model.features(X, level=0).transpose(0, 2, 3, 1)


def write_images(X, directory):
    paths = [directory / f"{index}.png" for index in range(len(X))]
    for image, path in zip(X, paths, strict=True):
        Image.fromarray(image).save(path)
    return paths


@pytest.mark.parametrize("backbone", SIZE_PARAMS)
def test_crop_pad_and_squash_give_the_expected_pixels(backbone):
    X = np.full((2, 16, 64, 3), 100, np.uint8)
    X[:, :, :16] = 200
    inputs = {
        resize: np.rint(255 * get_network_input(fit_model(make_model(backbone, resize=resize), X), X))[0, ..., 0]
        for resize in ("crop", "pad", "squash", "auto")
    }
    assert (inputs["crop"] == 100).all()
    assert (inputs["squash"][:, 0] == 200).all() and (inputs["squash"][:, -1] == 100).all()
    assert inputs["pad"][:, 0].tolist() == [0] * 6 + [200] * 4 + [0] * 6 and inputs["pad"][8, -1] == 100
    np.testing.assert_array_equal(inputs["auto"], inputs["squash"])


@pytest.mark.parametrize("form", [list, lambda X: list(map(Image.fromarray, X))])
@pytest.mark.parametrize(
    ("backbone", "sizes", "expected"),
    [
        ("mlp", [(20, 40)] * 3, "crop"),
        ("mlp", [(20, 41)] * 3, "squash"),
        ("mlp", [(20, 90), (20, 20), (25, 20)], "crop"),
        ("mlp", [(20, 20), (20, 90), (70, 20)], "squash"),
        # This publisher's crop also discards a margin, of 10% of the area.
        (LIBRARY_MODEL, [(20, 35)] * 3, "crop"),
        (LIBRARY_MODEL, [(20, 38)] * 3, "squash"),
    ],
)
def test_auto_crops_unless_that_discards_over_half_of_the_median_image(backbone, sizes, expected, form):
    X = form(make_images(sizes))
    automatic, explicit = (fit_model(make_model(backbone, resize=resize), X) for resize in ("auto", expected))
    np.testing.assert_array_equal(get_network_input(automatic, X), get_network_input(explicit, X))


@pytest.mark.parametrize("backbone", SIZE_PARAMS)
@pytest.mark.parametrize(("training_size", "expected"), [((20, 20), "crop"), ((20, 80), "squash")])
def test_later_calls_use_the_mode_of_fit(backbone, training_size, expected, tmp_path):
    X, X_val = make_images([training_size] * 4), make_images([(24, 100), (30, 30), (24, 100), (24, 100)])
    automatic, explicit = (
        make_model(backbone, epochs=1, resize=resize).fit(X, [0, 1, 0, 1], X_val=X_val, y_val=[0, 1, 1, 0])
        for resize in ("auto", expected)
    )
    automatic.save(tmp_path / "model.safetensors")
    assert automatic.history_["val_loss"].equals(explicit.history_["val_loss"])
    for model in (automatic, TransferClassifier.load(tmp_path / "model.safetensors")):
        np.testing.assert_array_equal(model.predict_proba(X_val), explicit.predict_proba(X_val))


@pytest.mark.parametrize("backbone", SIZE_PARAMS)
@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize(("dtype", "max_value"), [("uint8", 255), ("uint8", 1), ("uint16", 4095), ("uint16", 65535)])
def test_arrays_and_files_give_the_same_input(backbone, resize, dtype, max_value, tmp_path):
    X = np.random.default_rng(0).integers(max_value + 1, size=(2, 13, 40), dtype=dtype)
    forms = X, list(X), list(map(Image.fromarray, X)), write_images(X, tmp_path)
    models = [fit_model(make_model(backbone, resize=resize), form) for form in (list(X), forms[3])]
    expected = get_network_input(models[0], X)
    for model in models:
        for form in forms:
            np.testing.assert_allclose(get_network_input(model, form), expected, atol=1e-5)


def test_a_library_model_of_format_1_crops_files_with_pillow():
    model = fit_model(make_model(LIBRARY_MODEL), make_images([(16, 16)] * 2))
    model.net_.preprocessing = replace(model.net_.preprocessing, resize_transform=ResizeTransform("bicubic"))
    image = Image.fromarray(make_images([(30, 50)])[0])
    expected = ImageOps.fit(image, (16, 16), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(np.rint(255 * get_network_input(model, [image])[0]), expected)


def test_sweep_resolves_auto_on_all_training_images_and_can_vary_the_mode():
    X, y = make_images([(20, 80)] * 5 + [(20, 20)] * 3), np.arange(8) % 2
    grid = {"resize": ["auto", "squash", "crop"], "train_size": [2]}
    results = run_sweep(make_model(epochs=1), grid, (X, y, X, y), repeats=3).results_
    losses = {resize: rows["val_loss"].tolist() for resize, rows in results.groupby("resize")}
    assert losses["auto"] == losses["squash"] != losses["crop"]


@pytest.mark.parametrize(("size", "is_default_transform"), [((20, 24), True), ((20, 80), False)])
def test_resize_transform_has_the_mode_when_the_stored_array_is_not_resized(size, is_default_transform):
    X, settings = np.stack(make_images([size] * 2)), Settings(backbone=LIBRARY_MODEL)
    stored, inputs = load_samples(X, settings)
    assert np.shares_memory(stored, X)
    assert (get_resize_transform(settings, inputs) == settings.library_model.resize_transform) == is_default_transform


@pytest.mark.parametrize("backbone", SIZE_PARAMS)
def test_a_warm_start_keeps_the_mode_and_the_pixel_range(backbone):
    wide = [image * np.uint16(257) for image in make_images([(20, 80), (20, 70)])]
    dark_squares = [image.astype(np.uint16) for image in make_images([(20, 20), (24, 24)])]
    model = fit_model(make_model(backbone, warm_start=True), wide)
    expected = get_network_input(model, wide)
    fit_model(model.set_params(epochs=1), dark_squares)
    np.testing.assert_array_equal(get_network_input(model, wide), expected)
