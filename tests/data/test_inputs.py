"""Input formats of images, which must all give the same result, and validation of parameters and data."""

import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_weights, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset

from skdd import DoubleDescentCurve
from skdd._training.run import Run


def make_memory_map(X, directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r")


def write_images(X, directory):
    for i, image in enumerate(X):
        Image.fromarray(image).save(directory / f"{i}.png")
    return [directory / f"{i}.png" for i in range(len(X))]


class Reiterable:
    """An iterable without `__len__` or `__getitem__`."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


FORMS = {
    "channels first": lambda X, _: X.transpose(0, 3, 1, 2).copy(),
    "int64": lambda X, _: X.astype(int),
    "uint16": lambda X, _: X.astype(np.uint16) * 257,
    "float 0-255": lambda X, _: X.astype(np.float32),
    "float64 0-1": lambda X, _: X / 255,
    "flipped view": lambda X, _: X[:, ::-1].copy()[:, ::-1],
    "tensor": lambda X, _: torch.tensor(X / 255, requires_grad=True).permute(0, 3, 1, 2),
    "list of arrays": lambda X, _: list(X),
    "list of tensors": lambda X, _: list(torch.tensor(X)),
    "nested lists": lambda X, _: X.tolist(),
    "PIL": lambda X, _: [Image.fromarray(image) for image in X],
    "paths": write_images,
    "Series of paths": lambda X, directory: pd.Series(map(str, write_images(X, directory)), index=range(5, 5 + len(X))),
    "generator of paths": lambda X, directory: Reiterable(write_images(X, directory)),
    "column of paths": lambda X, directory: pd.DataFrame({"file": write_images(X, directory)}),
    "memory map": make_memory_map,
    "Dataset": lambda X, _: TensorDataset(torch.tensor(X)),
}


@pytest.fixture(scope="module")
def reference_model(target):
    return make_classifier(epochs=1).fit(*target[:2])


@pytest.mark.parametrize("form", FORMS)
def test_every_input_format_gives_the_same_weights_and_predictions(form, reference_model, target, tmp_path):
    X, y, *_ = target
    formatted = FORMS[form](X, tmp_path)
    assert_same_weights(make_classifier(epochs=1).fit(formatted, y), reference_model)
    np.testing.assert_array_equal(reference_model.predict_proba(formatted), reference_model.predict_proba(X))


MODELS = {
    "fixed size": lambda: make_classifier(epochs=0, normalize=(0.5, 0.25)),
    "resizing": lambda: make_classifier(epochs=0, normalize=(0.5, 0.25), image_shape=(10, 8)),
    "library model": lambda: make_classifier("timm/test_resnet.r160_in1k", epochs=0),
}


@cache
def fit_model(model, form):
    X = np.random.default_rng(0).integers(256, size=(2, 9, 12, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        return MODELS[model]().fit(FORMS[form](X, Path(directory)), [0, 1])


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=60)
@given(
    forms=st.tuples(
        st.sampled_from(["PIL", "int64", "uint16", "float 0-255", "float64 0-1"]), st.sampled_from(list(FORMS))
    ),
    max_values=st.lists(st.sampled_from([0, 1, 2, 15, 16, 40, 254, 255]), min_size=1, max_size=5),
    is_binary=st.booleans(),
    width=st.sampled_from([12, 200]),
    data=st.data(),
)
def test_predictions_are_independent_of_input_format_and_batch(model, forms, max_values, is_binary, width, data):
    """An error is allowed only if all images are so dark, or binary, that their pixel range is ambiguous."""
    rng, shape = np.random.default_rng(sum(max_values)), (9, 12 if model == "fixed size" else width, 3)
    X = np.stack(
        [
            rng.integers(2, size=shape) * max_value if is_binary else rng.integers(max_value + 1, size=shape)
            for max_value in max_values
        ]
    )
    X, indices = X.astype(np.uint8), data.draw(st.lists(st.integers(0, len(max_values) - 1), min_size=1, max_size=4))
    expected = fit_model(model, "PIL").decision_function(X)[indices]
    with tempfile.TemporaryDirectory() as directory:
        try:
            actual = fit_model(model, forms[0]).decision_function(FORMS[forms[1]](X[indices], Path(directory)))
        except ValueError as error:
            # Floats of only 0 and 1 are also how a black-and-white image looks in [0, 1].
            assert "pixel range" in str(error) and (
                forms[0] != forms[1] or (forms[0] == "float 0-255" and X[indices].max() == 1)
            )
            assert forms[0] == "uint16" or is_binary or min(max_values[i] for i in indices) <= 16
            return
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("model", ["resizing", "library model"])
def test_batch_of_mixed_sizes_and_bit_depths_equals_single_predictions(model, tmp_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=shape, dtype=np.uint8) for shape in [(9, 12, 3), (300, 211, 3), (40, 33)]]
    estimator = fit_model(model, "PIL")
    expected = [estimator.decision_function(image[None])[0] for image in images]
    files = [*write_images(images[:2], tmp_path), tmp_path / "16_bit.png"]
    Image.fromarray(images[2].astype(np.uint16) * 257).save(files[2])
    for form in (images, [image / 255 for image in images], map(Image.fromarray, images), iter(files)):
        np.testing.assert_allclose(estimator.decision_function(form), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "max_brightness"), [("uint16", 60_000), ("uint16", 4000), ("float64", 255), ("int32", 255)]
)
def test_dark_images_use_the_fitted_pixel_range(dtype, max_brightness, target):
    is_dark = np.arange(70) % 2 == 0
    X = np.rint(
        target[0] / 255 * np.where(is_dark, max(1, max_brightness // 255), max_brightness)[:, None, None, None]
    ).astype(dtype)
    estimator = make_classifier("mlp").fit(X, is_dark)
    np.testing.assert_allclose(estimator.predict_proba(X[is_dark]), estimator.predict_proba(X)[is_dark], atol=1e-6)
    max_value = 255 if max_brightness == 255 else 4095 if max_brightness == 4000 else 65535
    assert estimator.normalize_[0] == pytest.approx(X.mean((0, 1, 2)) / max_value)


def test_12_bit_model_accepts_overshoot_and_rejects_16_bit_values(target):
    X = target[0].astype(np.uint16) * 16
    estimator = make_classifier("mlp").fit(X, target[1])
    np.testing.assert_allclose(estimator.predict_proba(X + 100), estimator.predict_proba((X + 100) / 4095), atol=1e-6)
    with pytest.raises(ValueError, match="pixel range is ambiguous"):
        estimator.predict(X * 16)


@pytest.mark.parametrize("training_dtype", [bool, np.uint8, int, float])
def test_binary_masks_scale_equally_in_every_dtype(training_dtype, target):
    masks = target[0][..., 0] > 128
    estimator = make_classifier("mlp").fit(masks.astype(training_dtype), target[1])
    expected = make_classifier("mlp").fit(masks * np.uint8(255), target[1]).predict_proba(masks)
    for form in (masks, masks.astype(np.uint8), masks.astype(int), masks * 1.0, masks * np.uint8(255)):
        np.testing.assert_array_equal(estimator.predict_proba(form), expected)


def test_sweep_uses_one_pixel_range_for_all_subsets(target):
    X, y = target[0].astype(np.uint16) * 4, target[1]
    X[0] *= 60
    curves = (
        run_sweep(make_classifier("mlp", normalize=None), {"train_size": [10]}, (images, y, images, y), repeats=3)
        for images in (X, X / 65535)
    )
    np.testing.assert_allclose(*(curve.results_["val_loss"] for curve in curves), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "image_shape"),
    [
        ((16, 16, 13), None),
        ((13, 16, 16), None),
        ((16, 16, 13), (16, 16, 13)),
        ((13, 10, 20), (13, 10, 20)),
        ((10, 20, 13), (13, 10, 20)),
        ((10, 20, 13), (10, 20)),
    ],
)
def test_multispectral_channel_axis_is_inferred(shape, image_shape):
    X = np.random.default_rng(0).integers(10_000, size=(4, *shape), dtype=np.uint16)
    estimator = make_classifier(epochs=0, image_shape=image_shape).fit(X, [0, 1, 0, 1])
    assert estimator.module_.conv1.in_channels == 13
    other = np.moveaxis(X, *((1, 3) if shape[0] == 13 else (3, 1)))
    np.testing.assert_array_equal(estimator.predict_proba(other), estimator.predict_proba(X))


@pytest.mark.parametrize("form", ["channels first", "PIL"])
def test_image_shape_takes_effect_in_a_grid(form, target):
    X, y = FORMS[form](target[0].repeat(2, axis=1).repeat(2, axis=2), None), target[1]
    results = (
        DoubleDescentCurve(make_classifier("mlp", epochs=1), {"image_shape": [(8, 8), (3, 12, 12), (16, 16, 3)]})
        .fit(X, y)
        .results_
    )
    assert np.diff(results["n_trainable_params"]).tolist() == [16 * 3 * (144 - 64), 16 * 3 * (256 - 144)]


@pytest.mark.parametrize("shape", [(8, 8, 3), (3, 8, 8)])
def test_flat_dataframe_rows_are_reshaped_by_image_shape(shape, reference_model, target):
    X, y, *_ = target
    rows = pd.DataFrame((X if shape[2] == 3 else X.transpose(0, 3, 1, 2)).reshape(len(X), -1))
    estimator = make_classifier(epochs=1, image_shape=shape).fit(rows, y)
    assert_same_weights(estimator, reference_model)
    np.testing.assert_array_equal(estimator.predict(rows), estimator.predict(X))


def test_labels_are_read_from_a_dataset(reference_model, target):
    data = TensorDataset(torch.tensor(target[0]), torch.tensor(target[1]))
    estimator = make_classifier(epochs=1).fit(data, X_val=data)
    assert_same_weights(estimator, reference_model)
    assert estimator.history_["val_error"].iloc[-1] == 1 - estimator.score(data)


def test_grayscale_formats_are_equivalent_and_accept_an_rgb_source(source, target):
    gray, y = target[0][..., 0], target[1]
    expected = make_classifier(epochs=1).fit(gray, y)
    for form in (gray[..., None], gray[:, None], [Image.fromarray(image) for image in gray]):
        assert_same_weights(make_classifier(epochs=1).fit(form, y), expected)
    repeated = np.repeat(gray[..., None], 3, axis=-1)
    assert_same_weights(*(make_classifier("resnet18", source).fit(X, y) for X in (gray, repeated)))


def test_fractional_and_overshooting_pixels_scale_equally_in_both_ranges(reference_model, target):
    X = target[0] + np.random.default_rng(0).uniform(-3, 3, target[0].shape)
    np.testing.assert_allclose(reference_model.predict_proba(X), reference_model.predict_proba(X / 255), atol=1e-5)


def test_standardized_images_pass_unchanged_and_do_not_mix_with_pixels(reference_model, source, target):
    X, y, *_ = target
    standardized = (X - X.mean()) / X.std()
    estimator = make_classifier(epochs=1).fit(standardized, y)
    np.testing.assert_allclose(
        estimator.predict_proba(standardized[:1]), estimator.predict_proba(standardized)[:1], atol=1e-5
    )
    for model, mismatched in [
        (estimator, X),
        (estimator, X / 255),
        (estimator, X * 1.0),
        (reference_model, standardized),
    ]:
        with pytest.raises(ValueError, match="X has values from"):
            model.predict(mismatched)
    with pytest.raises(ValueError, match="normalize=None"):
        make_classifier("resnet18", source).fit(standardized, y)


def test_nonstandard_pixel_range_does_not_mix_with_the_unit_range(target):
    X, y = target[0] // 16, target[1]
    for X_train, X_test in [(X * 1.0, X / 15), (X / 15, X * 1.0)]:
        with pytest.raises(ValueError, match=r"of the pixel range|pixel range is ambiguous"):
            make_classifier(epochs=0).fit(X_train, y).predict(X_test)


class CodeExecutingPickle:
    """Creates the file at `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(Run, "begin_epoch", lambda self: pytest.fail("training began"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet19"}, "Unknown backbone.*resnet18"),
        ({"backbone": "timm/resnet19", "width": None}, "closest.*resnet18"),
        ({"backbone": "timm/resnet18.nope", "width": None}, "a1_in1k"),
        ({"backbone": "torchvision/ResNet18", "width": None}, "closest.*resnet18"),
        ({"freeze_level": 6}, "levels 0 to 5"),
        ({"freeze_level": -1}, "freeze_level must be"),
        ({"epochs": 10**9}, "from 0 to 1,000,000"),
        ({"width": 10**5}, "past the limit"),
        ({"backbone": "vit", "width": 12}, "multiple of 8"),
        ({"image_shape": (1, 8, 8)}, "1 channels, and the images have 3"),
        ({"backbone": "timm/resnet18", "width": None, "image_shape": (64, 64)}, "cannot take effect"),
        ({"augment": "flip"}, "crop_flip"),
        ({"normalize": (120, 60)}, "by 255"),
        ({"normalize": ((0.5, 0.5), 0.2)}, "2 values, for 3 channels"),
        ({"source_weights": "pretrained"}, "timm/NAME"),
        ({"device": "cuda:99"}, "device='auto'"),
        ({"callbacks": ["early"]}, "skorch callbacks"),
        ({"checkpoint": "directory", "random_state": None}, "integer random_state"),
    ],
)
def test_invalid_parameters_raise_before_training(settings, message, target, forbid_training):
    with pytest.raises(ValueError, match=message):
        make_classifier().set_params(**settings).fit(*target[:2])


@pytest.mark.parametrize(
    ("get_overrides", "message"),
    [
        (lambda X, y: {"y": y[1:]}, "X has 70 and y has 69"),
        (lambda X, y: {"y": 0 * y}, "one class"),
        (lambda X, y: {"y": [None, *y[1:]]}, "no label"),
        (lambda X, y: {"X": X[:0], "y": y[:0]}, "0 sample"),
        (lambda X, y: {"X": np.where(X == 0, np.inf, X)}, "infinity"),
        (lambda X, y: {"X": X[:, :4, :4]}, "at least 8x8"),
        (lambda X, y: {"X": X.reshape(70, -1)}, "Pass image_shape"),
        (lambda X, y: {"X": np.zeros((70, 8, 8, 8))}, "ambiguous"),
        (lambda X, y: {"X": [X[0], X[1, :5]], "y": [0, 1]}, "different shapes"),
        (lambda X, y: {"X": np.zeros((70, 20, 30, 13))}, "ambiguous"),
        (lambda X, y: {"X": ["a.png", np.nan], "y": [0, 1]}, "item 1 is nan"),
        (lambda X, y: {"X": Path().glob("*.none")}, "0 samples.*pattern"),
        (lambda X, y: {"X": "photos"}, "load_image_folder"),
        (lambda X, y: {"X": torch.utils.data.DataLoader(X)}, "Pass its dataset"),
        (lambda X, y: {"X_val": X}, "together"),
        (lambda X, y: {"X_val": X, "y_val": y.astype(str)}, "do not match the training labels.*100% of y_val"),
        (lambda X, y: {"X_val": X.repeat(2, axis=1), "y_val": y}, "In X_val.*Resize"),
    ],
)
def test_invalid_data_raises_before_training(get_overrides, message, target, forbid_training):
    X, y, *_ = target
    with pytest.raises(ValueError, match=message):
        make_classifier().fit(**{"X": X, "y": y} | get_overrides(X, y))


def test_invalid_weight_files_raise_without_executing_code(source, target, tmp_path, forbid_training):
    source.save(tmp_path / "partial.safetensors")
    torch.save(source.module_.state_dict(), tmp_path / "partial.pt")
    for path in list(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:5000])
    torch.save({"weight": CodeExecutingPickle(tmp_path / "ran")}, tmp_path / "code.pt")
    torch.save([1], tmp_path / "list.pt")
    cases = {
        "partial.safetensors": "truncated",
        "partial.pt": "truncated",
        "code.pt": "run code",
        "list.pt": "not a state dict",
    }
    for name, message in (cases | {"none.pt": "no file"}).items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            make_classifier("resnet18", tmp_path / name).fit(*target[:2])
    assert not (tmp_path / "ran").exists()


def test_column_names_of_mixed_types_raise(forbid_training):
    with pytest.raises(TypeError, match="Feature names"):
        make_classifier("mlp").fit(pd.DataFrame({0: [1, 2], "a": [3, 4]}), [0, 1])


def test_unwritable_checkpoint_directory_raises_before_training(target, tmp_path, forbid_training):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        make_classifier(checkpoint=tmp_path / "file").fit(*target[:2])


def test_missing_optional_dependency_or_gpu_raises(target, monkeypatch, forbid_training):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match="pip install timm"):
        make_classifier("timm/resnet34").fit(*target[:2])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="0 CUDA GPUs"):
        make_classifier(device="cuda").fit(*target[:2])
