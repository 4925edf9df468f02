"""An exported model gives the probabilities of `predict_proba`, from raw pixels and without skdd."""

import json
import logging
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_classifier
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from skdd import TransferClassifier
from skdd._estimator.export import resample
from skdd.backbones import ResizeTransform
from skdd.datasets import resize_and_crop

CLASS_NAMES = np.array(["007", "café", "=1+1"])
METADATA_KEYS = ("classes", "max_pixel_value")


def make_images(count, height, width):
    """Return smooth random images, which differ enough to get different probabilities."""
    coarse = np.random.default_rng(count).integers(256, size=(count, 5, 5, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC) for image in coarse])


def load_export(path):
    """Load an export as the docs do. Return a function from samples to probabilities, and the metadata."""
    if path.suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        metadata = session.get_modelmeta().custom_metadata_map
        return lambda X: session.run(None, {"X": X})[0], {name: json.loads(metadata[name]) for name in METADATA_KEYS}
    extra_files = dict.fromkeys(METADATA_KEYS, "")
    program = torch.export.load(path, extra_files=extra_files).module()
    return lambda X: program(torch.from_numpy(X)).numpy(), {
        name: json.loads(text) for name, text in extra_files.items()
    }


def make_backbone(kind, directory):
    if kind == "timm":
        return "timm/test_resnet.r160_in1k"
    if kind == "transformers":
        import transformers as hf

        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        hf.Dinov2Model(hf.Dinov2Config(**sizes)).save_pretrained(directory)
        hf.BitImageProcessor(size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}).save_pretrained(
            directory
        )
        return f"transformers/{directory}"
    return kind


@pytest.mark.parametrize(
    ("kind", "suffix"), [("resnet18", ".onnx"), ("vit", ".pt2"), ("timm", ".pt2"), ("transformers", ".onnx")]
)
def test_export_matches_predict_proba_for_any_batch_and_image_size(kind, suffix, tmp_path):
    model = make_classifier(make_backbone(kind, tmp_path / "model"), epochs=0, head="probe", precision="float32")
    model.fit(make_images(12, 16, 16), CLASS_NAMES[np.arange(12) % 3]).export(tmp_path / f"model{suffix}")
    predict_proba, metadata = load_export(tmp_path / f"model{suffix}")
    assert metadata["classes"] == model.classes_.tolist()
    for X in (make_images(1, 16, 16), make_images(7, 200, 301), make_images(3, 13, 9)):
        expected = model.predict_proba(list(map(Image.fromarray, X)))
        np.testing.assert_allclose(predict_proba(X), expected, atol=1e-3)
    assert np.ptp(expected, axis=0).max() > 0.05


def test_export_of_a_loaded_tabular_model_takes_floats(rows, tmp_path):
    X, y, *_ = rows
    model = make_classifier("mlp").fit(X, y)
    model.save(tmp_path / "saved")
    TransferClassifier.load(tmp_path / "saved").export(tmp_path / "model.pt2")
    predict_proba, metadata = load_export(tmp_path / "model.pt2")
    np.testing.assert_allclose(predict_proba(X.astype(np.float32)), model.predict_proba(X), atol=1e-5)
    assert metadata == {"classes": [5, 6, 7, 8, 9], "max_pixel_value": None}


@settings(max_examples=60)
@given(
    st.sampled_from(["bilinear", "bicubic", "nearest"]),
    st.sampled_from(["cover", "squash", "border"]),
    st.sampled_from([0.875, 1.0, 1.15]),
    st.sampled_from(["even", "down"]),
    st.tuples(st.integers(2, 90), st.integers(2, 90)),
    st.sampled_from([(28, 28), (21, 35)]),
)
def test_resample_matches_resize_transform(interpolation, mode, crop_fraction, rounding, image_size, size):
    resize_transform = ResizeTransform(interpolation, mode, crop_fraction, rounding, (0.1, 0.5, 0.9))
    X = torch.from_numpy(make_images(2, *image_size))
    expected = resize_transform(X.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1)
    differences = (resample(X, size, resize_transform).int() - expected).abs()
    assert (differences > 0).float().mean() < 0.01 and differences.max() <= 2


@settings(max_examples=60)
@given(st.tuples(st.integers(2, 90), st.integers(2, 90)), st.sampled_from([(28, 28), (21, 35)]))
def test_resample_matches_pillows_center_crop(image_size, size):
    X = make_images(1, *image_size)
    differences = np.abs(resample(torch.from_numpy(X), size, None)[0].numpy() - resize_and_crop(X[0], size))
    assert (differences > 0).mean() < 0.01 and differences.max() <= 2


# A conversion from values in [0, 1], and the dtype and the max_pixel_value that the export then takes.
PIXEL_RANGES = {
    "mask": (lambda X: X > 0.5, np.uint8, 255),
    "0-16": (lambda X: np.rint(X * 16), np.uint8, 255),
    "12 bits": (lambda X: np.rint(X * 4095).astype(np.uint16), np.uint16, 4095),
    "16 bits": (lambda X: np.rint(X * 65535).astype(np.int32), np.uint16, 65535),
    "floats in [0, 1]": (lambda X: X, np.float32, 1),
    "floats in [0, 255]": (lambda X: X * 255, np.float32, 255),
    "standardized": (lambda X: X * 4 - 2, np.float32, None),
}


@pytest.mark.parametrize(
    ("pixel_range", "backbone", "resize", "suffix"),
    [
        ("mask", "mlp", "crop", ".onnx"),
        ("0-16", "mlp", "pad", ".pt2"),
        ("12 bits", "timm/test_resnet.r160_in1k", "auto", ".pt2"),
        ("16 bits", "mlp", "crop", ".onnx"),
        ("floats in [0, 1]", "mlp", "auto", ".pt2"),
        ("floats in [0, 255]", "timm/test_resnet.r160_in1k", "pad", ".pt2"),
        ("standardized", "mlp", "crop", ".pt2"),
    ],
)
def test_export_matches_predict_proba_for_each_pixel_range_and_resize_mode(
    pixel_range, backbone, resize, suffix, tmp_path
):
    convert, dtype, max_value = PIXEL_RANGES[pixel_range]
    rng, size = np.random.default_rng(0), {"image_shape": (10, 12)} if backbone == "mlp" else {"input_size": 32}
    model = make_classifier(backbone, epochs=0, head="probe", precision="float32", resize=resize, **size)
    model.fit(convert(rng.random((12, 14, 50, 3))), np.arange(12) % 3).save(tmp_path / "saved")
    TransferClassifier.load(tmp_path / "saved").export(tmp_path / f"model{suffix}")
    predict_proba, metadata = load_export(tmp_path / f"model{suffix}")
    assert metadata["max_pixel_value"] == max_value
    spreads = []
    for image_size in [(14, 50), (10, 12), (70, 19), (9, 8)]:
        X = convert(rng.random((5, *image_size, 3)))
        expected = model.predict_proba(X)
        np.testing.assert_allclose(predict_proba(X.astype(dtype)), expected, atol=1e-3)
        spreads.append(np.ptp(expected, axis=0).max())
    assert max(spreads) > 0.01
    if pixel_range == "mask":
        np.testing.assert_allclose(predict_proba(X * np.uint8(255)), expected, atol=1e-3)


def test_export_takes_uint8_after_training_on_scaled_8_bit_pixels(tmp_path):
    X = make_images(6, 8, 8)
    model = make_classifier("mlp").fit(X / 255, np.arange(6) % 2)
    model.export(tmp_path / "model.pt2")
    predict_proba, _ = load_export(tmp_path / "model.pt2")
    np.testing.assert_allclose(predict_proba(X), model.predict_proba(X / 255), atol=1e-5)


def get_logging_state():
    return [logging.getLogger(name).level for name in ("torch.onnx", "onnxscript", "onnx_ir")], warnings.filters[:1]


class RecordingLinear(nn.Linear):
    """Records the process-wide state while it runs, and has a subgraph."""

    states = ()

    def forward(self, x):
        RecordingLinear.states += (get_logging_state(),)
        with torch.no_grad():
            scale = x.abs().mean(1, keepdim=True)
        return super().forward(x) * scale


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_export_contains_no_local_path_and_preserves_logging_state(suffix, rows, tmp_path, monkeypatch):
    path = tmp_path / f"model{suffix}"
    model = make_classifier(nn.Sequential(RecordingLinear(192, 8), nn.Linear(8, 2)), epochs=0).fit(*rows[:2])
    monkeypatch.setattr(RecordingLinear, "states", ())
    expected_levels, _ = get_logging_state()
    model.export(path)
    assert RecordingLinear.states
    for levels, (first_filter,) in RecordingLinear.states:
        assert levels == expected_levels and first_filter[:3] != ("ignore", None, Warning)
    content = path.read_bytes()
    if suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    directories = [Path(sys.modules[name].__file__).parent for name in ("torch", "skdd", __name__)]
    assert [directory for directory in (*directories, tmp_path) if bytes(directory) in content] == []
    assert b".py" not in content


class BranchingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_failed_export_raises_and_writes_no_file(rows, tmp_path):
    model = make_classifier(nn.Sequential(BranchingLinear(192, 8), nn.Linear(8, 2)), epochs=0).fit(*rows[:2])
    with pytest.raises(ValueError, match=r"must end in \.onnx or \.pt2"):
        model.export(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="branches on the data"):
        model.export(tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())
