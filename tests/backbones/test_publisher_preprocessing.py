"""A library model gets the same input as from its publisher's preprocessing."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional
from torchvision import models

from skdd._data.transforms import Preprocessing
from skdd.backbones import ResizeTransform, find_model_provider

IMAGE_SIZES = [(300, 401), (353, 290), (224, 224), (256, 256), (31, 40), (500, 123)]


def list_timm_variants():
    """List the first of timm's pretrained models for each way of scaling and cropping."""
    names_by_variant = {}
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name)
        _, height, width = config.input_size
        names_by_variant.setdefault(
            (config.crop_mode, config.interpolation, height == width, np.sign(config.crop_pct - 1)), name
        )
    return [f"timm/{name}" for name in names_by_variant.values()]


BACKBONES = [*list_timm_variants(), "torchvision/resnet50", "torchvision/swin_t", "torchvision/inception_v3"]


def make_photo(size):
    coarse = torch.from_numpy(np.random.default_rng(0).integers(256, size=(1, 3, 30, 30), dtype=np.uint8))
    return functional.interpolate(coarse, size, mode="bicubic")


def compute_network_input(backbone, images):
    provider = find_model_provider(backbone)
    preprocess = Preprocessing(provider.shape, provider.normalize, provider.resize_transform, False).to_function(
        torch.device("cpu")
    )
    return preprocess(images.permute(0, 2, 3, 1))


def get_publisher_transform(backbone):
    library, _, name = backbone.partition("/")
    if library == "torchvision":
        return models.get_model_weights(name).DEFAULT.transforms()
    config = timm.data.resolve_data_config(pretrained_cfg=timm.models.get_pretrained_cfg(name).to_dict())
    return timm.data.create_transform(**config)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_input_matches_the_publisher_transform(backbone):
    provider, transform = find_model_provider(backbone), get_publisher_transform(backbone)
    # Where the publisher pads, an image of the network's own size is taken as already padded.
    for size in (
        size for size in IMAGE_SIZES if provider.resize_transform.crop_fraction <= 1 or size != provider.shape[1:]
    ):
        expected = transform(Image.fromarray(make_photo(size)[0].permute(1, 2, 0).numpy()))
        pixel_errors = (
            (compute_network_input(backbone, make_photo(size))[0] - expected).abs() * 255 * max(provider.normalize[1])
        )
        assert pixel_errors.max() < 2.5 and pixel_errors.mean() < 0.25


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x[:, :1], lambda x: x / 255, lambda x: (x + 0.3) / 256])
def test_stored_images_have_one_size_and_give_the_same_input(backbone, convert):
    provider, shapes = find_model_provider(backbone), set()
    for images in (convert(make_photo(size)) for size in IMAGE_SIZES):
        stored = provider.resize_transform.resize_to_frame(images, provider.shape[1:])
        shapes.add(stored.shape)
        assert stored.dtype == images.dtype
        assert torch.equal(compute_network_input(backbone, stored), compute_network_input(backbone, images))
    assert len(shapes) == 1


def test_float_pixels_match_uint8_and_higher_precision_is_preserved():
    pixels = make_photo((50, 70))
    inputs = compute_network_input("timm/resnet18", torch.cat([pixels / 255, pixels / 255 / 256]))
    assert torch.equal(inputs[:1], compute_network_input("timm/resnet18", pixels))
    assert len(inputs[1].unique()) > 1000


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_default_transform_scales_the_largest_centered_crop(interpolation):
    resize_transform, pixels = ResizeTransform(interpolation), make_photo((40, 61))
    for length in (16, 64):
        expected = functional.interpolate(pixels[..., 10:50] / 255, length, mode=interpolation, antialias=length < 40)
        assert torch.equal(resize_transform(pixels / 255, (length, length)), expected)
        assert torch.equal(resize_transform.resize_to_frame(pixels / 255, (length, length)), expected)
        assert (resize_transform.resize_to_frame(pixels, (length, length)) / 255 - expected).abs().mean() < 0.01


def test_a_resize_transform_round_trips_through_json():
    for resize_transform in (find_model_provider(backbone).resize_transform for backbone in BACKBONES):
        assert {ResizeTransform(**json.loads(json.dumps(asdict(resize_transform))))} == {resize_transform}
