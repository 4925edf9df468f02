"""Array operations on curves: window means, jitter estimation, spike removal and smoothing.

Jitter is the standard deviation from one point to the next. Lower values are better, and NaN marks a missing value.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import ndimage

# Peaks widen along a curve, so a bin's size is 1/16 of the number of points before it. A peak within one bin is a
# transient, and 8,000 points need only about 100 bins.
_BINS_PER_E_FOLD = 16

# The ratio of the standard deviation to the median absolute deviation of a normal distribution.
_MAD_TO_STD = 1.4826
# The number of values in the sliding window of the jitter estimate.
_LOCAL_WINDOW = 41


@dataclass(frozen=True)
class Windows:
    """The averaging windows of a curve, whose points are grouped into bins at `edges`.

    Window i covers `bin_count[i]` adjacent bins, a power of two, which are the points ``start[i]:stop[i]``.
    """

    edges: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    bin_count: np.ndarray


def interpolate_missing(x: np.ndarray, values: np.ndarray, fill_value: float | None = None) -> np.ndarray:
    """Interpolate over NaN. Outside the finite values, use `fill_value`, or else the nearest value."""
    is_finite = np.isfinite(values)
    return (
        values if is_finite.all() else np.interp(x, x[is_finite], values[is_finite], left=fill_value, right=fill_value)
    )


def compute_nanmean(runs: np.ndarray) -> np.ndarray:
    """Return the mean over repeats, ignoring NaN. Unlike `np.nanmean`, it does not warn for an all-NaN point."""
    with np.errstate(invalid="ignore"):
        return np.nansum(runs, axis=0) / np.isfinite(runs).sum(axis=0)


def find_true_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start index and the length of each sequence of consecutive True values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2] - edges[::2]


@lru_cache(maxsize=64)
def build_windows(point_count: int) -> Windows:
    """Return the windows of a curve with `point_count` points, sorted by `stop`."""
    bounds = [0]
    while bounds[-1] < point_count:
        bounds.append(bounds[-1] + max(1, min(bounds[-1] // _BINS_PER_E_FOLD, point_count // 32)))
    edges = np.minimum(bounds, point_count)
    total_bin_count = len(edges) - 1
    sizes = [2**power for power in range(6) if 2**power <= max(1, total_bin_count / 2)]
    last_bin, bin_count = np.array(
        [(last_bin, size) for last_bin in range(1, total_bin_count + 1) for size in sizes if size <= last_bin]
    ).T
    return Windows(edges, edges[last_bin - bin_count], edges[last_bin], bin_count)


def compute_window_means(values: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Return the mean of ``values[..., start:stop]`` for each pair of bounds."""
    # Sum from the end, so that a large initial loss does not cost the later values their floating-point precision.
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    sums[..., -2::-1] = np.cumsum(values[..., ::-1], axis=-1)
    return (sums[..., start] - sums[..., stop]) / (stop - start)


def compute_smoothing_radii(point_count: int) -> np.ndarray:
    """Return the moving mean's radius at each point: a quarter of the points up to it, and at most 4% of all."""
    return np.minimum(np.arange(1, point_count + 1) // 4, round(point_count / 25))


def compute_moving_mean(values: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return the centered moving mean along the last axis, with a `radius` for each point."""
    index = np.arange(values.shape[-1])
    return compute_window_means(values, np.maximum(index - radius, 0), np.minimum(index + radius + 1, len(index)))


def compute_prefix_argmin(values: np.ndarray) -> np.ndarray:
    """Return, for each index i on the last axis, the index of the minimum of ``values[..., : i + 1]``."""
    is_running_min = values == np.minimum.accumulate(values, axis=-1)
    return np.maximum.accumulate(is_running_min * np.arange(values.shape[-1]), axis=-1)


def compute_suffix_argmin(values: np.ndarray) -> np.ndarray:
    """Return, for each index i on the last axis, the index of the minimum of ``values[..., i:]``."""
    return values.shape[-1] - 1 - compute_prefix_argmin(values[..., ::-1])[..., ::-1]


def take_along_last_axis(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, index, axis=-1)


def _compute_local_percentile(values: np.ndarray, percentile: float = 50, size: int = _LOCAL_WINDOW) -> np.ndarray:
    """Return the percentile over a sliding window of `size` values."""
    if len(values) <= size:
        return np.full(len(values), np.percentile(values, percentile))
    return ndimage.percentile_filter(values, percentile, size, mode="reflect")


def estimate_jitter(values: np.ndarray) -> np.ndarray:
    """Return the local jitter at each point, from the median absolute second difference, which cancels a slope."""
    if len(values) < 3:
        return np.zeros(len(values))
    return np.pad(_MAD_TO_STD * _compute_local_percentile(np.abs(np.diff(values, 2)) / np.sqrt(6)), 1, mode="edge")


def remove_spikes(runs: np.ndarray, min_change: float) -> np.ndarray:
    """Replace outliers that neither the neighboring points nor the other repeats confirm.

    `runs` is (repeats, points), with each run's offset removed. Deviations up to `min_change` are never outliers.
    """
    (repeats, point_count), counts = runs.shape, np.isfinite(runs).sum(axis=0)
    if point_count < 5:
        return runs
    sorted_runs, index = np.sort(runs, axis=0), np.arange(point_count)
    median = (sorted_runs[(counts - 1) // 2, index] + sorted_runs[counts // 2, index]) / 2
    # The upper bound is the running median. The lower bound is the lowest neighbor or linear extrapolation from two
    # neighbors, which preserves a sharp valley. The first point has no predecessor, so it is its own lower bound.
    padded = np.pad(median, 2, constant_values=np.nan)
    extrapolations = [padded[1:-3], 2 * padded[1:-3] - padded[:-4], padded[3:-1], 2 * padded[3:-1] - padded[4:]]
    high, low = ndimage.median_filter(median, 5, mode="nearest"), np.fmin.reduce(extrapolations)
    high[-1], low[0] = max(extrapolations[0][-1], extrapolations[1][-1]), median[0]
    low = np.minimum(low, high)
    if repeats == 1:
        # On a coarse grid, a one-point peak raises the mean second difference enough not to count as an outlier.
        jitter = np.maximum(
            estimate_jitter(median), np.abs(np.diff(median, 2)).mean() / np.sqrt(6) * min(0.5, 5 / point_count)
        )
    else:
        has_repeats = counts > 1
        high = np.where(has_repeats, np.maximum(high, sorted_runs[0]), high)
        low = np.where(has_repeats, np.minimum(low, sorted_runs[counts - 1, index]), low)
        differences = np.abs(runs - np.roll(runs, 1, axis=0)).T.ravel() / np.sqrt(2)
        paired_indices = np.flatnonzero(np.isfinite(differences))
        if not len(paired_indices):
            return runs
        jitter = _MAD_TO_STD * np.interp(
            index, (paired_indices + 0.5) / repeats - 0.5, _compute_local_percentile(differences[paired_indices])
        )
    # The jitter estimate is less certain for few values.
    limit = np.maximum(3 * (1 + (10 / runs.size) ** 2) * jitter, min_change)
    return np.where(runs > high + limit, high, np.where(runs < low - limit, np.minimum(high, median.clip(low)), runs))


def smooth_curve(values: np.ndarray) -> np.ndarray:
    """Return a moving mean, clipped to a multiple of the local deviation, so that a noiseless curve is unchanged."""
    radius = compute_smoothing_radii(len(values))
    if not radius.any():
        return values
    deviation = _compute_local_percentile(np.abs(values - ndimage.median_filter(values, 5, mode="nearest")), 75)
    return np.clip(compute_moving_mean(values, radius), values - 4 * deviation, values + 4 * deviation)
