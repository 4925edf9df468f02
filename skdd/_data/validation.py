"""Validation of samples, and their conversion to the arrays that the trainer takes.

The trainer takes flat float32 rows, or channels-last images. Pixels are uint8 where that is exact, and otherwise
float32 in [0, 1]. Images with any other values, such as standardized ones, are not scaled. Image files that
exceed the memory limit give a view with the same values, which must be read by index or in chunks.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from skdd._config.run_spec import InputSpec, Samples
from skdd._config.settings import Settings
from skdd._data.extraction import LazyImages, extract_samples, is_encoded_image
from skdd._data.image_files import decode_files
from skdd._data.pixels import (
    MaxValues,
    ValueRange,
    infer_pixel_range,
    measure_values,
    resolve_max_values,
    scale_pixels,
)
from skdd._data.sample_source import create_disk_view, is_on_disk, iter_chunks, map_samples
from skdd._data.transforms import Resizer, Shape
from skdd.backbones import ResizeTransform
from skdd.datasets import ImageBatch, MixedSizesError, decode_images

_MIN_SIZE_PIXELS = 8
# A JPEG that is decoded at a reduced scale keeps this many pixels per input pixel, along each side. The resizing filter
# then hides the decoder's own. Below the minimum side, reducing would save little time.
_MIN_OVERSAMPLING, _MIN_REDUCED_LENGTH = 3, 360
_SINGLE_IMAGE_MESSAGE = (
    "X has shape {}, which looks like one image. Pass a batch of them: X[None], or X[..., None] for grayscale ones."
)


def load_train_val_samples(X: Any, X_val: Any, settings: Settings, previous: InputSpec | None = None) -> Samples:
    """Read the training samples, and the validation samples in the same way. `previous` is as in `load_samples`."""
    if isinstance(X, pd.DataFrame) and isinstance(X_val, pd.DataFrame) and not X.columns.equals(X_val.columns):
        raise ValueError("X_val must have the columns of X, in the same order.")
    X, inputs = load_samples(X, settings, previous=previous)
    if X_val is not None:
        try:
            X_val, _ = load_samples(X_val, settings, inputs)
        except ValueError as error:
            raise ValueError(f"In X_val: {error}") from error
    return Samples(X, X_val, inputs)


def load_samples(
    X: Any,
    settings: Settings,
    fitted: InputSpec | None = None,
    resize_transform: ResizeTransform | None = None,
    previous: InputSpec | None = None,
    reduces_scale: bool = False,
) -> tuple[np.ndarray, InputSpec]:
    """Convert `X` to the trainer's array, and return that with its InputSpec.

    For prediction, `fitted` is the model's InputSpec, and `resize_transform` that of a library model. A warm start
    passes the last fit's InputSpec as `previous`, which fixes the pixel range and the resize mode.
    With `reduces_scale`, a large JPEG file is decoded at a reduced scale, which rounds its pixels differently.
    """
    X, model, image_shape = extract_samples(X).X, settings.library_model, settings.image_shape
    fitted_shape = fitted.shape if fitted else None
    has_files = isinstance(X, list) and is_encoded_image(X[0])
    has_array_list = isinstance(X, list) and isinstance(X[0], np.ndarray) and X[0].ndim > 1
    if has_files:
        shape = fitted_shape or (image_shape and _get_target_shape(image_shape, 3 if len(image_shape) == 3 else 1))
    else:
        arrays = [_check_numeric(item[None]) for item in X] if has_array_list else [_check_numeric(X)]
        takes_rows = settings.backbone == "mlp" or not isinstance(settings.backbone, str)
        if arrays[0].ndim == 2 and image_shape is None and takes_rows:
            X = _check_numeric(arrays[0], np.float32)
            _check_shape(X.shape[1:], fitted_shape, allows_any_size=False)
            return X, InputSpec(X.shape[1:], False)
        arrays = [_to_channels_last(array, image_shape, fitted_shape) for array in arrays]
        # Arrays are resized only where `image_shape` or a library model requires it.
        shape = image_shape and (fitted_shape or _get_target_shape(image_shape, arrays[0].shape[3]))

    resizer = (
        Resizer(model.shape[1:], resize_transform or model.resize_transform)
        if model
        else Resizer(shape and shape[:2], None)
    )
    reader = _ImageReader(resizer, settings.resize, fitted or previous, settings.cache_size, reduces_scale)
    if has_files:
        batches, inputs = reader.read_files(X)
        batches = _merge_equal_channels(batches) if not shape or shape[-1] == 1 else batches
    else:
        indices = np.arange(sum(map(len, arrays))).reshape(len(arrays), -1)
        # A library model resizes images of one size on the device.
        batches, inputs = reader.read_arrays(list(zip(indices, arrays, strict=True)), has_array_list or not model)
    images = _join_batches(batches)
    if image_shape and not fitted:
        images = _match_channels(images, image_shape, model.shape if model else None)
    _check_shape(images.shape[1:], fitted_shape, allows_any_size=model is not None)
    return images, replace(inputs, shape=images.shape[1:], is_8_bit=images.dtype == np.uint8)


def get_resize_transform(settings: Settings, inputs: InputSpec) -> ResizeTransform:
    """Return the transform that resizes stored images to the network's input size on the device.

    Images for any backbone but a library model are stored at that size, with `inputs.resize` already applied.
    """
    model = settings.library_model
    return model.resize_transform.replace_mode(inputs.resize) if model else ResizeTransform()


def _to_channels_last(X: np.ndarray, image_shape: Shape | None, fitted_shape: Shape | None) -> np.ndarray:
    """Return a view of shape (n, height, width, channels). `fitted_shape` is that of a fitted model's images."""
    if X.ndim == 2:
        X = _unflatten_rows(X, image_shape, fitted_shape)
    elif X.ndim == 3:
        has_color_last = (
            X.shape[2] in (1, 3)
            and X.shape[1] >= _MIN_SIZE_PIXELS
            and not (fitted_shape and fitted_shape[:2] == X.shape[1:])
        )
        has_bands_first = fitted_shape is not None and 1 < fitted_shape[-1] == len(X)
        if has_color_last or has_bands_first or (X.shape == fitted_shape and X.shape[:2] != X.shape[1:]):
            raise ValueError(_SINGLE_IMAGE_MESSAGE.format(X.shape))
    if X.ndim == 3:
        X = X[..., None]
    elif X.ndim != 4:
        raise ValueError(f"X has shape {X.shape}. Images need 3 or 4 axes, with samples along the first.")
    elif _has_channels_first(X.shape[1:], image_shape, fitted_shape):
        X = X.transpose(0, 2, 3, 1)
    if not X.size:
        raise ValueError(f"X has empty images, of shape {X.shape[1:]}.")
    return X


def _unflatten_rows(X: np.ndarray, image_shape: Shape | None, fitted_shape: Shape | None) -> np.ndarray:
    if image_shape is None:
        if (*X.shape, 1) == fitted_shape:
            raise ValueError(_SINGLE_IMAGE_MESSAGE.format(X.shape))
        raise ValueError(
            f"X has flat rows of {X.shape[1]} values, and this model takes images. Pass image_shape, such as "
            "(8, 8) or (3, 32, 32), or use backbone='mlp'."
        )
    if math.prod(image_shape) != X.shape[1]:
        raise ValueError(
            f"image_shape={image_shape} holds {math.prod(image_shape)} values; rows of X have {X.shape[1]}."
        )
    return X.reshape(len(X), *image_shape)


def _infer_channels_first(shape: Shape) -> bool | None:
    """Infer from `shape` alone whether the channels come first. None if that is ambiguous.

    The channel axis is the end axis that is too short for a height or width, or the one whose other two are equal.
    """
    is_first, is_last = shape[0] < min(shape[2], _MIN_SIZE_PIXELS), shape[2] < min(shape[0], _MIN_SIZE_PIXELS)
    if is_first or is_last:
        return is_first
    return shape[1] == shape[2] if shape[0] != shape[2] and shape[1] in (shape[0], shape[2]) else None


def _has_channels_first(shape: Shape, image_shape: Shape | None, fitted_shape: Shape | None) -> bool:
    """Whether images of `shape` have their channels first. Raises ValueError if that is ambiguous."""
    end_sizes = shape[0], shape[2]
    if fitted_shape is not None and end_sizes.count(fitted_shape[-1]) == 1 and _infer_channels_first(shape) is None:
        return shape[0] == fitted_shape[-1]
    if image_shape is not None and len(image_shape) == 3 and shape != image_shape:
        # If shape is image_shape with its first axis moved last, that axis holds the channels.
        if shape == (*image_shape[1:], image_shape[0]):
            return False
    elif image_shape is not None and len(image_shape) == 2 and (shape[1:] == image_shape) != (shape[:2] == image_shape):
        return shape[1:] == image_shape
    if (is_first := _infer_channels_first(shape)) is not None:
        return is_first
    if shape == image_shape and shape[0] <= shape[2]:
        return True
    raise ValueError(
        f"The channel axis of images of shape {shape} is ambiguous. Pass them with channels last, and "
        "image_shape=(channels, height, width)."
    )


def _get_target_shape(image_shape: Shape, channel_count: int) -> Shape:
    """Return `image_shape` as (height, width, channels), for images with `channel_count` channels."""
    if len(image_shape) == 2:
        return (*image_shape, channel_count)
    end_sizes = image_shape[0], image_shape[2]
    is_first = (
        image_shape[0] == channel_count
        if end_sizes.count(channel_count) == 1
        else _infer_channels_first(image_shape) is not False
    )
    return (*image_shape[1:], image_shape[0]) if is_first else image_shape


def _check_numeric(X: Any, dtype: Any = "numeric") -> np.ndarray:
    return check_array(X, dtype=dtype, allow_nd=True, input_name="X")


@dataclass(frozen=True)
class _ImageReader:
    """Scales and resizes images. `resize` is the setting, and `fitted_inputs` what an earlier fit has inferred."""

    resizer: Resizer
    resize: str
    fitted_inputs: InputSpec | None
    cache_size: float | Literal["auto"]
    reduces_scale: bool

    def read_arrays(self, batches: list[ImageBatch], should_resize: bool) -> tuple[list[ImageBatch], InputSpec]:
        """Return the scaled and optionally resized `batches`, and their InputSpec."""
        ranges = [image for _, array in batches for image in measure_values(array)]
        resizer = self._get_resizer([array.shape[1:3] for _, array in batches])
        inputs, max_values = self._resolve_inputs(ranges, resizer)
        batches = _scale_batches(batches, max_values)
        if should_resize:
            batches = [(indices, resizer.resize_images(array, inputs.pixels)) for indices, array in batches]
        return batches, inputs

    def read_files(self, sources: list[Any]) -> tuple[list[ImageBatch], InputSpec]:
        """Decode, scale and resize images. Each is resized as it is decoded, so that few are in memory at full size."""
        if self.resizer.size is None:
            return self._read_unresized(sources)
        first_size = decode_images(LazyImages(sources[:1]), np.asarray)[0][1].shape[1:3]
        # Small images of one size stay small, and a library model resizes them on the device.
        if self.resizer.publisher_transform and np.less_equal(first_size, self.resizer.size).all():
            with suppress(MixedSizesError):
                return self._read_unresized(sources)

        # The first pass assumes 8-bit pixels and the first image's resize mode. If that is wrong, a second one follows.
        assumed_resizer, ranges, image_sizes = self._get_resizer([first_size]), [], []

        def measure_image(image: np.ndarray) -> None:
            ranges.extend(measure_values(_check_finite(image[None])))
            image_sizes.append(image.shape[:2])

        min_length = max(_MIN_REDUCED_LENGTH, _MIN_OVERSAMPLING * max(self.resizer.size))
        decode = partial(decode_files, sources, self.cache_size, min_length=min_length if self.reduces_scale else None)
        batches = decode(assumed_resizer.resize_image, measure_image)
        resizer = self._get_resizer(image_sizes)
        inputs, max_values = self._resolve_inputs(ranges, resizer)
        if resizer == assumed_resizer and (max_values == {"uint8": 255} or not inputs.scales_before_resize):
            return _scale_batches(batches, max_values), inputs
        del batches
        scale_and_resize = partial(_scale_and_resize, resizer, max_values, inputs.pixels)
        return decode(scale_and_resize), inputs

    def _read_unresized(self, sources: list[Any]) -> tuple[list[ImageBatch], InputSpec]:
        batches = decode_files(sources, self.cache_size)
        for chunk in (chunk for _, array in batches if array.dtype.kind == "f" for chunk in iter_chunks(array)):
            _check_finite(chunk)
        return self.read_arrays(batches, should_resize=False)

    def _get_resizer(self, image_sizes: list[Shape]) -> Resizer:
        """Return the resizer with its mode resolved for images of `image_sizes`."""
        if self.resize != "auto":
            return replace(self.resizer, mode=self.resize)
        mode = self.fitted_inputs.resize if self.fitted_inputs else self.resizer.choose_mode(image_sizes)
        return replace(self.resizer, mode=mode)

    def _resolve_inputs(self, ranges: list[ValueRange], resizer: Resizer) -> tuple[InputSpec, MaxValues]:
        inputs = self.fitted_inputs or replace(infer_pixel_range(ranges), scales_before_resize=True)
        return replace(inputs, resize=resizer.mode), resolve_max_values(ranges, inputs)


def _check_finite(images: np.ndarray) -> np.ndarray:
    return _check_numeric(images) if images.dtype.kind == "f" else images


def _scale_and_resize(resizer: Resizer, max_values: MaxValues, are_pixels: bool, image: np.ndarray) -> np.ndarray:
    return resizer.resize_image(scale_pixels(image[None], max_values[image.dtype.name])[0], are_pixels)


def _scale_batches(batches: list[ImageBatch], max_values: MaxValues) -> list[ImageBatch]:
    return [(indices, scale_pixels(array, max_values[array.dtype.name])) for indices, array in batches]


def _merge_equal_channels(batches: list[ImageBatch]) -> list[ImageBatch]:
    """Reduce the images to one channel if all are grayscale, as the same images in an array would be."""
    is_grayscale = all(
        array.shape[3] == 3 and (chunk == chunk[..., :1]).all() for _, array in batches for chunk in iter_chunks(array)
    )
    get_first_channel = itemgetter(np.s_[..., :1])
    return [(indices, map_samples(get_first_channel, array)) for indices, array in batches] if is_grayscale else batches


def _join_batches(batches: list[ImageBatch]) -> np.ndarray:
    """Combine `batches` into one array, in the order of their indices."""
    if len(batches) == 1:
        return batches[0][1]
    shapes = {array.shape[1:] for _, array in batches}
    shape = max(shapes, key=lambda shape: shape[2])
    if shapes - {shape, (*shape[:2], 1)}:
        raise ValueError(
            f"X holds arrays of different shapes, {sorted(shapes)[:3]}. Convert them to one number of channels, and "
            "resize them or pass image_shape."
        )
    dtype = np.result_type(*{array.dtype for _, array in batches})
    sample_count = sum(len(indices) for indices, _ in batches)
    if any(is_on_disk(array) for _, array in batches):
        return create_disk_view(partial(_gather_images, batches, shape, dtype), sample_count)
    X = np.empty((sample_count, *shape), dtype)
    for indices, array in batches:
        X[indices] = _convert_dtype(array, dtype)
    return X


def _gather_images(batches: list[ImageBatch], shape: Shape, dtype: np.dtype, selected: np.ndarray) -> np.ndarray:
    """Return the images of `_join_batches` at the `selected` indices. The indices of each batch must be sorted."""
    X = np.empty((len(selected), *shape), dtype)
    for indices, array in batches:
        rows = indices.searchsorted(selected).clip(max=len(indices) - 1)
        is_in_batch = indices[rows] == selected
        X[is_in_batch] = _convert_dtype(array[rows[is_in_batch]], dtype)
    return X


def _convert_dtype(images: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return images if images.dtype == dtype else images / np.float32(255)


def _match_channels(images: np.ndarray, image_shape: Shape, model_shape: Shape | None) -> np.ndarray:
    """Return `images` with the channel count of `image_shape`, repeating a grayscale channel if necessary.

    For a library model, whose input is `model_shape`, `image_shape` must have that size or the size of `images`.
    """
    *size, channel_count = _get_target_shape(image_shape, images.shape[3])
    if model_shape is not None and tuple(size) not in (images.shape[1:3], model_shape[1:]):
        raise ValueError(
            f"image_shape={image_shape} cannot take effect: this backbone scales every image to {model_shape[1:]}. "
            "Leave it None. To change that size, pass input_size."
        )
    if channel_count != images.shape[3] and (images.shape[3], channel_count) != (1, 3):
        raise ValueError(
            f"image_shape={image_shape} has {channel_count} channels, and the images have {images.shape[3]}."
        )
    return images if channel_count == images.shape[3] else map_samples(partial(np.repeat, repeats=3, axis=3), images)


def _check_shape(actual: Shape, expected: Shape | None, allows_any_size: bool) -> None:
    """Raise ValueError unless a model fitted on samples of shape `expected` accepts those of shape `actual`."""
    if expected is None or actual == expected:
        return
    if len(actual) == len(expected) == 1:
        raise ValueError(
            f"X has {actual[0]} features, but TransferClassifier is expecting {expected[0]} features as input."
        )
    if len(actual) == len(expected) == 3:
        is_convertible = {actual[2], expected[2]} == {1, 3} and (allows_any_size or actual[2] == 1)
        if (actual[2] == expected[2] or is_convertible) and (allows_any_size or actual[:2] == expected[:2]):
            return
    raise ValueError(
        f"X has samples of shape {actual}, but the model was fitted on {expected} (height, width, channels). Resize "
        "them to that size, or pass PIL images or paths, which are resized automatically."
    )
