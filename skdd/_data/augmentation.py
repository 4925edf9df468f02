"""Augmentation of training images. An integer, the augmentation index, determines the variant of each image."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skdd._config.image_transform import ImageTransform
from skdd._config.run_spec import InputSpec
from skdd._data.transforms import Preprocessing
from skdd.backbones import ResizeTransform

# Evaluation sees the whole image, and a short fine-tuning cannot compensate for crops that miss the subject. A crop of
# half the area always includes the center.
_MIN_AREA_FRACTION = 0.5
# The number of values of each of a crop's area, aspect ratio, left edge and top edge.
_LEVEL_COUNT = 256
# The mean of a transformed image on the 0-1 scale. Noise takes single values further out, but not the mean.
_MIN_MEAN, _MAX_MEAN = -0.25, 1.5


class Augmentation:
    """An `augmentation_index` below `variant_count` selects one variant of an image."""

    @property
    def variant_count(self) -> int:
        raise NotImplementedError

    def should_cache(self, epochs: int) -> bool:
        """Whether variants recur often enough in `epochs` to justify the memory for caching their features."""
        return epochs > 1.5 * self.variant_count

    def __call__(self, images: Tensor, augmentation_indices: Tensor) -> Tensor:
        """Return the variants of a batch of channels-last images, on their device and before preprocessing."""
        raise NotImplementedError


@dataclass(frozen=True)
class CropAugmentation(Augmentation):
    """Crops of a zero-padded image, and flips."""

    padding: int
    flip: bool

    @classmethod
    def from_name(cls, name: Any, image_size: tuple[int, ...]) -> "CropAugmentation | None":
        """Create "crop" or "crop_flip" for images of `image_size` (height, width). None for any other `name`."""
        if name not in ("crop", "crop_flip"):
            return None
        # The usual padding of 4 pixels could crop away half of an 8-pixel image.
        return cls(int(np.clip(min(image_size) // 8, 1, 4)), name == "crop_flip")

    @property
    def variant_count(self) -> int:
        return (2 * self.padding + 1) ** 2 * (1 + self.flip)

    def __call__(self, images: Tensor, augmentation_indices: Tensor) -> Tensor:
        image_count, height, width, _ = images.shape
        offset_count, variants = 2 * self.padding + 1, augmentation_indices[:, None]
        rows = variants % offset_count + torch.arange(height, device=images.device)
        columns = variants // offset_count % offset_count + torch.arange(width, device=images.device)
        columns = torch.where(variants >= offset_count**2, columns.flip(1), columns)
        padded = functional.pad(images, (0, 0, *[self.padding] * 4))
        image_indices = torch.arange(image_count, device=images.device)
        return padded[image_indices[:, None, None], rows[:, :, None], columns[:, None, :]]


@dataclass(frozen=True)
class PhotoAugmentation(Augmentation):
    """Random resized crops and horizontal flips. The index's digits in base `_LEVEL_COUNT` are the parameters.

    The parameters use only correctly rounded operations, so that they do not depend on an image's index in its batch.
    """

    preprocessing: Preprocessing

    @property
    def variant_count(self) -> int:
        return 2 * _LEVEL_COUNT**4

    def __call__(self, images: Tensor, augmentation_indices: Tensor) -> Tensor:
        x, resize_transform = images.permute(0, 3, 1, 2), self.preprocessing.resize_transform
        if resize_transform.precedes_normalization:
            # Files are stored at this size. Arrays must give the same crops, and small ones would be blurred.
            x = resize_transform.resize_to_frame(x, self.preprocessing.shape[1:])
        area, ratio, left, top = (
            (augmentation_indices[:, None] // _LEVEL_COUNT**digit % _LEVEL_COUNT).float() / (_LEVEL_COUNT - 1)
            for digit in range(4)
        )
        # The aspect ratio is from 3/4 to 4/3 of the image's, and is as likely as its inverse.
        area, ratio = _MIN_AREA_FRACTION + (1 - _MIN_AREA_FRACTION) * area, (3 + ratio) / (4 - ratio)
        width = (area * ratio).sqrt().clamp(area, torch.ones_like(area))
        rows = _compute_coordinates(x.shape[2], area / width, top)
        columns = _compute_coordinates(x.shape[3], width, left)
        columns = torch.where(augmentation_indices[:, None] >= _LEVEL_COUNT**4, columns.flip(1), columns)
        grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
        x = x.float().div_(255) if x.dtype == torch.uint8 else x
        return functional.grid_sample(x, grid, padding_mode="border", align_corners=False).permute(0, 2, 3, 1)


def _compute_coordinates(pixel_count: int, length_fraction: Tensor, position: Tensor) -> Tensor:
    """Return the pixel centers of each crop along one axis, from -1 to 1. `position` is from 0 (start) to 1 (end)."""
    centers = (torch.arange(pixel_count, device=position.device) + 0.5) / pixel_count
    return 2 * (position * (1 - length_fraction) + centers * length_fraction) - 1


@dataclass(frozen=True)
class TransformAugmentation(Augmentation):
    """A user's transform, which runs on the host for one image at a time. The index seeds the global generators."""

    transform: ImageTransform
    preprocessing: Preprocessing
    are_pixels: bool

    @property
    def variant_count(self) -> int:
        return 2**32

    @property
    def preprocessing_without_resize(self) -> Preprocessing:
        """The preprocessing of images that the transform has resized to the network's input size."""
        return replace(self.preprocessing, resize_transform=ResizeTransform())

    def transform_image(self, image: np.ndarray) -> Tensor:
        """Transform a channels-last image, and return it as uint8 or float32. Raises ValueError for other output."""
        x = torch.from_numpy(np.array(image.transpose(2, 0, 1), order="C"))
        shape, network_shape = tuple(x.shape), self.preprocessing.shape
        try:
            output = self.transform.function(x)
        except Exception as error:
            if isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"augment raised {type(error).__name__} for a {x.dtype} tensor of shape {shape}: {error}. It must take "
                "a tensor, as torchvision.transforms.v2 does, so it needs no ToTensor."
            ) from error
        if not (isinstance(output, Tensor) and (output.dtype == torch.uint8 or output.is_floating_point())):
            actual = f"a {output.dtype} tensor" if isinstance(output, Tensor) else f"the type {type(output).__name__}"
            raise ValueError(f"augment must return one uint8 or floating-point tensor; it returned {actual}.")
        channel_counts, sizes = {(shape[0],), (network_shape[0],)}, {shape[1:], network_shape[1:]}
        if output.shape[:1] not in channel_counts or output.shape[1:] not in sizes:
            raise ValueError(
                f"augment returned the shape {tuple(output.shape)}. It must keep the image's shape {shape}, or resize "
                f"it to the network's input shape {network_shape}."
            )
        output = output.detach().as_subclass(Tensor).cpu()
        if output.is_floating_point():
            output = output.float()
            if self.are_pixels and not _MIN_MEAN <= (mean := output.mean().item()) <= _MAX_MEAN:
                raise ValueError(
                    f"augment must return floats on the 0-1 scale; it returned an image with a mean of {mean:.3g}. "
                    "Pass scale=True to ToDtype, and do not normalize in augment: skdd normalizes afterwards."
                )
        # A transform may reuse its output buffer.
        return output.permute(1, 2, 0).clone(memory_format=torch.contiguous_format)


def create_augmentation(
    augment: str | ImageTransform | None, inputs: InputSpec, preprocessing: Preprocessing
) -> Augmentation | None:
    """Create the augmentation for the setting `augment`, for stored images that `inputs` describes."""
    if isinstance(augment, ImageTransform):
        return TransformAugmentation(augment, preprocessing, inputs.pixels)
    if augment == "photo":
        return PhotoAugmentation(preprocessing)
    return CropAugmentation.from_name(augment, inputs.shape[:2])
