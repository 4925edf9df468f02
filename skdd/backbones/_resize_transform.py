"""Scaling and cropping images of any size to a network's input size."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

# How far from an integer a value times 255 may be, and still be an 8-bit pixel. A 16-bit step is 0.004.
_UINT8_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ResizeTransform:
    """How images are scaled and cropped. Every field is a JSON value, which a saved model records.

    Attributes
    ----------
    interpolation : {"bilinear", "bicubic", "nearest"}
    mode : {"fit", "cover", "squash", "border"}
        ``"fit"`` crops the largest centered region with the network's aspect ratio, and scales that. The other modes
        follow the publishers: they scale the image to a frame, which is the input size divided by `crop_fraction`, and
        crop the center. ``"cover"`` keeps the aspect ratio and fills the frame, ``"border"`` keeps it and stays inside
        the frame, and ``"squash"`` stretches the image to the frame.
    crop_fraction : float
        The network's input size divided by the size before cropping.
    crop_rounding : {"even", "down"}
        How the start of a crop is rounded: as in torchvision and timm, or as in transformers.
    fill : tuple of float
        The color around an image that is smaller than the crop, on the 0-1 scale.
    """

    interpolation: str = "bilinear"
    mode: str = "fit"
    crop_fraction: float = 1.0
    crop_rounding: str = "even"
    fill: tuple[float, ...] = (0.0,)

    STORED_NAMES: ClassVar = {"crop_fraction": "crop_share"}

    def __post_init__(self) -> None:
        # JSON decodes it as a list, which is not hashable.
        object.__setattr__(self, "fill", tuple(self.fill))

    @property
    def precedes_normalization(self) -> bool:
        """Whether it must run before normalization, because it rounds to 8-bit pixels as the publishers do."""
        return self.mode != "fit"

    def replace_mode(self, resize: str | None) -> "ResizeTransform":
        """Return the transform for an estimator's `resize`. None keeps this one; "pad" and "squash" do not crop."""
        if resize in ("pad", "squash"):
            return ResizeTransform(self.interpolation, "border" if resize == "pad" else "squash")
        return replace(self, mode="cover") if resize == "crop" else self

    def compute_retained_fraction(self, image_size: tuple[int, ...], size: tuple[int, ...]) -> float:
        """Compute the fraction of an image's area that remains after the crop to `size`. Mode "fit" is excluded."""
        ratios = [image_length / length for image_length, length in zip(image_size, size, strict=True)]
        scale = max(ratios) if self.mode == "border" else min(ratios)
        return math.prod(
            min(1, self.crop_fraction * (1 if self.mode == "squash" else scale / ratio)) for ratio in ratios
        )

    def __call__(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        """Resize channels-first images to `size`."""
        if self.mode == "fit":
            return self._crop_and_scale(x, size)
        x = self.resize_to_frame(x, size)
        starts = [
            self._compute_crop_start(image_length, crop_length)
            for image_length, crop_length in zip(x.shape[2:], size, strict=True)
        ]
        return self._crop_or_pad(x, starts, size)

    def resize_to_frame(self, images: Tensor, size: tuple[int, ...]) -> Tensor:
        """Resize `images` to one fixed size for storage, such that the network's input stays the same.

        `images` are channels first, and uint8 or on the 0-1 scale. Their dtype is kept, and so are their channels,
        except that a colored border turns grayscale into color. With ``"fit"``, the input is the same up to rounding.
        """
        if self.mode == "fit":
            return self._crop_and_scale(images, size)
        height, width = images.shape[2:]
        if images.shape[1] == 1:
            images = images.expand(-1, len(self.fill), -1, -1)
        # The entire frame is kept, since an image of the network's input size would be scaled and cropped again.
        frame_size = [round(length / self.crop_fraction) for length in size]
        stored_size = [max(lengths) for lengths in zip(frame_size, size, strict=True)]
        if [height, width] == stored_size:
            return images
        scaled_size = self._compute_scaled_size(height, width, frame_size)
        starts = [
            self._compute_crop_start(length, n) - self._compute_crop_start(stored, n)
            for length, stored, n in zip(scaled_size, stored_size, size, strict=True)
        ]
        return self._crop_or_pad(_resize_images(images, scaled_size, self.interpolation), starts, stored_size)

    def _crop_and_scale(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        """Apply the mode "fit"."""
        height, width = x.shape[2:]
        if (height, width) == size:
            return x
        scale = min(height / size[0], width / size[1])
        crop_height, crop_width = (max(1, round(length * scale)) for length in size)
        x = x.narrow(2, (height - crop_height) // 2, crop_height).narrow(3, (width - crop_width) // 2, crop_width)
        mode = "bicubic" if self.interpolation == "bicubic" else "bilinear"
        return functional.interpolate(x, size, mode=mode, antialias=scale > 1)

    def _compute_scaled_size(self, height: int, width: int, frame_size: list[int]) -> tuple[int, ...]:
        if self.mode == "squash":
            return tuple(frame_size)
        if self.mode == "cover" and frame_size[0] == frame_size[1]:
            # torchvision's Resize rounds the longer side down; timm's own, below, to the nearest.
            return tuple(frame_size[0] * length // min(height, width) for length in (height, width))
        ratio = (min if self.mode == "cover" else max)(height / frame_size[0], width / frame_size[1])
        return tuple(max(1, round(length / ratio)) for length in (height, width))

    def _compute_crop_start(self, image_length: int, crop_length: int) -> int:
        """Return the offset of a centered crop. It is negative if the image has to be padded."""
        if image_length < crop_length:
            return -((crop_length - image_length) // 2)
        margin = image_length - crop_length
        return round(margin / 2) if self.crop_rounding == "even" else margin // 2

    def _crop_or_pad(self, x: Tensor, starts: list[int], size: tuple[int, ...] | list[int]) -> Tensor:
        """Return the region of `size` at the offsets `starts`, padded with `fill` outside the image."""
        (top, left), (crop_height, crop_width) = starts, size
        x = x[:, :, max(0, top) : top + crop_height, max(0, left) : left + crop_width]
        if x.shape[2:] == (crop_height, crop_width):
            return x
        pad_top, pad_left = max(0, -top), max(0, -left)
        padding = (pad_left, crop_width - pad_left - x.shape[3], pad_top, crop_height - pad_top - x.shape[2])
        fill_values = [round(255 * value) / (1 if x.dtype == torch.uint8 else 255) for value in self.fill]
        padded = [functional.pad(x[:, i], padding, value=fill_values[i % len(fill_values)]) for i in range(x.shape[1])]
        return torch.stack(padded, dim=1)


def _resize_images(x: Tensor, size: tuple[int, ...], interpolation: str) -> Tensor:
    """Scale as Pillow does. An 8-bit image is rounded in the same way, whether its dtype is uint8 or float."""
    if x.shape[2:] == size:
        return x
    if interpolation == "nearest":
        return functional.interpolate(x, size, mode="nearest-exact")
    if x.dtype == torch.uint8:
        return _resize_uint8(x, size, interpolation)
    values = x if x.dtype == torch.float64 else x.float()
    uint8_values = (values * 255).round().clamp(0, 255)
    is_8_bit = ((values * 255 - uint8_values).abs() < _UINT8_TOLERANCE).flatten(1).all(1)
    rounded = _resize_uint8(uint8_values.byte(), size, interpolation).to(values.dtype) / 255
    unrounded = functional.interpolate(values, size, mode=interpolation, antialias=True)
    return torch.where(is_8_bit[:, None, None, None], rounded, unrounded).to(x.dtype)


def _resize_uint8(x: Tensor, size: tuple[int, ...], interpolation: str) -> Tensor:
    if x.device.type == "cpu":
        return functional.interpolate(x, size, mode=interpolation, antialias=True)
    # Only the CPU has a kernel for uint8. It scales the width and then the height, and rounds after each.
    for step_size in ((x.shape[2], size[1]), size):
        x = functional.interpolate(x.float(), step_size, mode=interpolation, antialias=True).round().clamp(0, 255)
    return x.byte()
