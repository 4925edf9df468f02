"""Inference and scaling of the pixel range [0, max_value].

`fit` infers the range once. A later call is scaled by it, or raises ValueError if its own range is ambiguous.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from skdd._config.run_spec import InputSpec, PixelScale
from skdd._config.settings import Normalization
from skdd._data.sample_source import is_on_disk, iter_chunks, map_samples

_INTEGER_MAX_VALUES = (1, 255, 4095, 65535)
# The fraction of max_value by which resampling or noise may take non-integer values past either end of a range.
_OVERSHOOT = 0.25
# In multiples of max_value. A later image from the same camera may be brighter than any training image.
_MAX_BRIGHTNESS = 2
# Values up to this could also be in a smaller range than [0, 255], such as the [0, 16] of scikit-learn's digits.
_MAX_AMBIGUOUS_8_BIT_VALUE = 32
# How far from an integer a value in [0, 255] may be, and still be an 8-bit pixel.
LEVEL_TOLERANCE = 1e-3
_ADVICE = "Pass X in the dtype and the range of the training images, or as uint8."

# The max_value of the images of each dtype, by the dtype's name. None leaves their values unscaled.
MaxValues = dict[str, int | None]


class ValueRange(NamedTuple):
    """The dtype and the extreme values of one image, or of several together."""

    dtype: str
    low: float
    high: float
    is_integer: bool

    def __str__(self) -> str:
        return f"X has values from {self.low:.4g} to {self.high:.4g}"


def measure_values(images: np.ndarray) -> list[ValueRange]:
    """Return the ValueRange of each image of a 4-D array."""
    ranges, axes, dtype = [], (1, 2, 3), images.dtype.name
    for chunk in iter_chunks(images):
        is_integer = (chunk == np.rint(chunk)).all(axes) if chunk.dtype.kind == "f" else np.ones(len(chunk), bool)
        columns = chunk.min(axes).tolist(), chunk.max(axes).tolist(), is_integer.tolist()
        ranges += [ValueRange(dtype, *row) for row in zip(*columns, strict=True)]
    return ranges


def _merge_ranges(ranges: list[ValueRange]) -> ValueRange:
    dtypes, lows, highs, is_integer = zip(*ranges, strict=True)
    return ValueRange(np.result_type(*set(dtypes)).name, float(min(lows)), float(max(highs)), all(is_integer))


def _infer_max_value(values: ValueRange) -> int | None:
    """Return the maximum of the smallest standard range that holds `values`, or None if they are not pixels."""
    if values.is_integer and values.low >= 0:
        return next((limit for limit in _INTEGER_MAX_VALUES if values.high <= limit), None) if values.high else 255
    for max_value in (1, 255):
        margin = _OVERSHOOT * max_value
        is_inside = -margin <= values.low and values.high <= max_value + margin
        if is_inside and (values.high > margin or (max_value == 1 and values.low >= 0)):
            return max_value
    return None


def infer_pixel_range(ranges: list[ValueRange]) -> InputSpec:
    """Return the InputSpec of training images, with an empty shape. uint8 images count only if there are no others."""
    decisive_ranges = [image for image in ranges if image.dtype != "uint8"] or ranges
    values = _merge_ranges(decisive_ranges)
    if (max_value := _infer_max_value(values)) is None:
        if any(not image.dtype.startswith("float") and image.dtype != values.dtype for image in ranges):
            dtypes = sorted({image.dtype for image in ranges})
            raise ValueError(f"X mixes the dtypes {dtypes}, and no pixel range holds them all. Convert X to one dtype.")
        return InputSpec((), False, values.low, values.high)
    # If all brighter images hold integers, an image of fractions up to 1 is in the range [0, 1] instead of dark.
    allows_fractions = any(not image.is_integer for image in decisive_ranges if image.high > 1 + _OVERSHOOT)
    has_dark = any(
        0 < image.high <= 1 + _OVERSHOOT and (image.is_integer or allows_fractions) for image in decisive_ranges
    )
    is_dark_ambiguous = max_value > 1 and values.dtype.startswith("float")
    scale = PixelScale(max_value, values.dtype, max_value == 1 and values.is_integer, is_dark_ambiguous and has_dark)
    return InputSpec((), True, high=values.high / max_value, scale=scale)


def resolve_max_values(ranges: list[ValueRange], inputs: InputSpec) -> MaxValues:
    """Return the max_value of each dtype, for a model fitted on `inputs`. Raises ValueError if one is ambiguous."""
    by_dtype: dict[str, list[ValueRange]] = {}
    for image in ranges:
        by_dtype.setdefault(image.dtype, []).append(image)
    if not inputs.pixels:
        _check_preprocessed(ranges, inputs)
        return dict.fromkeys(by_dtype)
    return {dtype: _resolve_max_value(images, inputs) for dtype, images in by_dtype.items()}


def _resolve_max_value(ranges: list[ValueRange], inputs: InputSpec) -> int:
    """Return the max_value of images of one dtype. An ambiguous image takes that of the others, which must agree."""
    values, scale = _merge_ranges(ranges), inputs.scale
    if values.low == values.high == 0 or (values.dtype == "uint8" and not (scale and scale.is_binary)):
        return 255
    if scale is None:
        # Format version 1 recorded no range, and read each call by its dtype and its maximum.
        is_int = "int" in values.dtype
        matches = {(255 if values.high <= 255 else 65535) if is_int else (1 if values.high <= 1.5 else 255)}
        matches = matches if values.low >= 0 or _infer_max_value(values) else set()
    else:
        matches = {match for image in set(ranges) if (match := _match_max_value(image, scale))}
    if len(matches) > 1:
        raise ValueError(
            f"X mixes the pixel ranges [0, {min(matches)}] and [0, {max(matches)}], so its pixel range is ambiguous. "
            f"{_ADVICE}"
        )
    if not matches and scale and _infer_max_value(values):
        raise ValueError(
            f"{values} as {values.dtype}, so its pixel range is ambiguous: the model was fitted on {scale.dtype} "
            f"in the pixel range [0, {scale.max_value}]. {_ADVICE}"
        )
    max_value = min(matches, default=0)
    if not -_OVERSHOOT * max_value <= values.low <= values.high <= _MAX_BRIGHTNESS * max_value:
        raise ValueError(f"{values}, but the model was fitted on pixels. Pass values in [0, 1] or in [0, 255].")
    # Training values in [0, 16] are read in [0, 255], so the same images divided by 16 would be 16 times as bright.
    if max_value != (scale.max_value if scale else 255) and 0 < 8 * inputs.high < values.high / max_value:
        raise ValueError(
            f"{values}, which reach {values.high / max_value:.0%} of the pixel range, but the training images "
            f"reached {inputs.high:.0%}. {_ADVICE}"
        )
    return max_value


def _match_max_value(image: ValueRange, scale: PixelScale) -> int | None:
    """Return the max_value of one image, given the training `scale`, or None if it is ambiguous."""
    inferred, training_max = _infer_max_value(image), scale.max_value
    has_training_dtype = image.dtype.startswith(scale.dtype)
    if image.low == image.high == 0:
        return None
    if inferred == 1 and not image.is_integer:
        return None if scale.has_dark_floats else 1
    if inferred == 1:
        # Only 0 and 1: black and white, or nearly black.
        if scale.is_binary or image.dtype == "bool":
            return 1
        could_be_rescaled = image.dtype.startswith("float") and training_max > 1 and not scale.has_dark_floats
        return training_max if has_training_dtype and not could_be_rescaled else None
    # In another dtype, a dark 12- or 16-bit image is indistinguishable from an 8-bit one.
    limit = _MAX_BRIGHTNESS * training_max if has_training_dtype else 255 if training_max == 255 else 0
    if inferred == training_max or (training_max > 1 and image.low >= 0 and image.high <= limit):
        return training_max
    is_8_bit = inferred == 255 and training_max == 1 and image.high > _MAX_AMBIGUOUS_8_BIT_VALUE
    is_16_bit = inferred == 65535 and training_max <= 255 and not has_training_dtype
    return inferred if is_8_bit or is_16_bit else None


def _check_preprocessed(ranges: list[ValueRange], inputs: InputSpec) -> None:
    """For a model fitted on values that are not pixels, raise ValueError if X clearly lacks their preprocessing."""
    values = _merge_ranges(ranges)
    is_far_wider = values.high - values.low > 20 * (inputs.high - inputs.low)
    # A small batch of standardized images can lack negative values.
    lacks_training_range = len(ranges) >= 8 and (
        inputs.low < -_OVERSHOOT < 0 <= values.low or inputs.high > 255 > 1 >= values.high
    )
    if values.dtype == "uint8" or is_far_wider or (_infer_max_value(values) and lacks_training_range):
        raise ValueError(
            f"{values}, but the model was fitted on values from {inputs.low:.4g} to {inputs.high:.4g}. Apply the "
            "preprocessing that the training images had."
        )


def scale_pixels(X: np.ndarray, max_value: int | None) -> np.ndarray:
    """Convert pixels to uint8 if that is exact, or else to float32 in [0, 1]. Other values become float32, unscaled."""
    if max_value is None:
        return map_samples(partial(_divide_values, max_value=1), X)
    if X.dtype == np.uint8 and max_value == 255:
        return X
    if is_on_disk(X):
        is_exact = all(scale_pixels(chunk, max_value).dtype == np.uint8 for chunk in iter_chunks(X))
        return map_samples(partial(scale_pixels if is_exact else _divide_values, max_value=max_value), X)
    X_uint8 = np.empty(X.shape, np.uint8)
    for chunk, output_chunk in zip(iter_chunks(X), iter_chunks(X_uint8), strict=True):
        levels = chunk.astype(np.float32) * np.float32(255 / max_value)
        output_chunk[...] = np.rint(levels).clip(0, 255)
        if np.abs(levels - output_chunk).max() > LEVEL_TOLERANCE:
            return _divide_values(X, max_value)
    return X_uint8


def _divide_values(X: np.ndarray, max_value: int) -> np.ndarray:
    return X.astype(np.float32, copy=False) if max_value == 1 else np.divide(X, max_value, dtype=np.float32)


def compute_mean_and_std(X: np.ndarray) -> Normalization:
    """Return the mean and standard deviation of each channel or feature. uint8 is scaled to [0, 1]."""
    scale, count = (255 if X.dtype == np.uint8 else 1), X.size // X.shape[-1]
    origin = X[(0,) * (X.ndim - 1)].astype(np.float64)
    sums = np.zeros((2, X.shape[-1]))
    for chunk in iter_chunks(X):
        # Relative to the first value, so that a large offset costs no precision.
        values = np.ascontiguousarray(chunk.reshape(-1, X.shape[-1]).T, dtype=np.float64) - origin[:, None]
        sums += values.sum(axis=1), np.square(values, out=values).sum(axis=1)
    shift, std = sums[0] / count, np.sqrt(np.maximum(sums[1] / count - (sums[0] / count) ** 2, 0))
    return tuple(((origin + shift) / scale).tolist()), tuple(np.where(std > 1e-30, std / scale, 1.0).tolist())
