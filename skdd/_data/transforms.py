"""Image transforms: resizing before images are stored, and preprocessing of batches on the device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skdd._config.settings import Normalization
from skdd._data.pixels import scale_pixels
from skdd.backbones import ResizeTransform
from skdd.datasets import resize_and_crop

Shape = tuple[int, ...]

# With resize="auto", a crop must keep this fraction of the median image. The tolerance lets exactly 2:1 pass.
_MIN_CROP_FRACTION = 0.5 - 1e-9


@dataclass(frozen=True)
class Preprocessing:
    """Converts flat rows, or channels-last images as uint8 or in [0, 1], to a network's input of `shape`."""

    shape: tuple[int, ...]
    normalize: Normalization | None
    resize_transform: ResizeTransform
    channels_last: bool

    def to_function(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return the preprocessing function. Its constants are copied to `device` once, since a copy synchronizes."""
        constants = torch.tensor(np.array(np.broadcast_arrays(*self.normalize or ((0,), (1,))), np.float32)).to(device)
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format

        def preprocess(x: Tensor) -> Tensor:
            if x.ndim == 4 and self.resize_transform.precedes_normalization:
                x = self.resize_transform(x.permute(0, 3, 1, 2), self.shape[1:]).permute(0, 2, 3, 1)
            x = x.float().div_(255) if x.dtype == torch.uint8 else x
            if x.ndim == 2:
                return (x - constants[0]) / constants[1]
            # The constants are repeated along a row of pixels, so that the arithmetic is vectorized.
            mean, std = constants[:, None].expand(2, x.shape[2], max(x.shape[3], constants.shape[1])).contiguous()
            x = (x - mean).div_(std)
            x = x.expand(-1, -1, -1, self.shape[0]).permute(0, 3, 1, 2)
            if not self.resize_transform.precedes_normalization:
                x = self.resize_transform(x, self.shape[1:])
            return x.contiguous(memory_format=memory_format)

        return preprocess


@dataclass(frozen=True)
class Resizer:
    """Resizes images to `size` (height, width), unless that is None. `publisher_transform` is a library model's."""

    size: Shape | None
    publisher_transform: ResizeTransform | None
    #: As in `InputSpec.resize`.
    mode: str | None = None

    @property
    def resize_transform(self) -> ResizeTransform | None:
        """The transform for `mode`. None is `resize_and_crop`, which format version 1 also used for library models."""
        if self.publisher_transform is not None and self.publisher_transform.precedes_normalization:
            return self.publisher_transform.replace_mode(self.mode)
        return None if self.mode in (None, "crop") else ResizeTransform("bicubic").replace_mode(self.mode)

    def choose_mode(self, image_sizes: Iterable[Shape]) -> str | None:
        """Return the mode that resize="auto" selects for training images of `image_sizes`. None is the default crop."""
        if self.size is None:
            return None
        crop = self.publisher_transform or ResizeTransform(mode="cover")
        crop_fractions = [crop.compute_retained_fraction(image_size, self.size) for image_size in image_sizes]
        return None if np.median(crop_fractions) >= _MIN_CROP_FRACTION else "squash"

    def resize_images(self, images: np.ndarray, are_pixels: bool) -> np.ndarray:
        """Resize each image of a 4-D array. `are_pixels` is false for other values, such as standardized ones."""
        if self.size is None or (self.publisher_transform is None and images.shape[1:3] == self.size):
            return images
        return np.stack([self.resize_image(image, are_pixels) for image in images])

    def resize_image(self, image: np.ndarray, are_pixels: bool = True) -> np.ndarray:
        """Resize an image of (height, width, channels), and keep its dtype."""
        assert self.size is not None
        is_16_bit, resize_transform = image.dtype == np.uint16, self.resize_transform
        if image.dtype != np.uint8 and are_pixels:
            # Resize 8-bit values as uint8, so that the rounding does not depend on the dtype.
            max_value = 65535 if is_16_bit else 1
            if (scaled := scale_pixels(image[None], max_value)[0]).dtype == np.uint8:
                return (self.resize_image(scaled) * (max_value / 255) + 0.5 * is_16_bit).astype(image.dtype)
        if resize_transform is None:
            return resize_and_crop(image, self.size)
        values = np.array(image, None if image.dtype == np.uint8 else np.float32)
        x = torch.from_numpy(values / np.float32(65535) if is_16_bit else values)
        resized = resize_transform.resize_to_frame(x.permute(2, 0, 1)[None], self.size)[0].permute(1, 2, 0).numpy()
        return np.rint(resized * 65535).clip(0, image.max()).astype(np.uint16) if is_16_bit else resized
