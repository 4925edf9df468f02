"""The shape of one curve: testing it for a peak, measuring the peak, and relating it to the threshold."""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import stats

from skdd.analysis._curves import Curve, Step
from skdd.analysis._peak_test import (
    SIGNIFICANCE_LEVEL,
    THRESHOLD_TEST_WEIGHT,
    Noise,
    Significance,
    estimate_noise,
    find_peak_and_rise,
    find_peak_at_threshold,
)
from skdd.analysis._smoothing import compute_nanmean, compute_smoothing_radii, estimate_jitter, interpolate_missing
from skdd.analysis._threshold import INTERPOLATION_TOLERANCE

# A peak that is not significant is inconclusive up to this p-value, which bounds how often noise alone gives one.
_MAX_INCONCLUSIVE_P_VALUE = 0.2
# The published peaks in the tests have training errors of at most 15%.
_MAX_PEAK_TRAIN_ERROR = 0.15
# A peak is near the threshold if its upper half comes within this factor of it.
_MAX_THRESHOLD_RATIO = 3
# A curve is still on its starting plateau until it has moved by this fraction of its total decrease.
_PLATEAU_FRACTION = 0.03
# With no more points than this in a peak's upper half, the highest is its maximum and not a spike.
_MAX_COARSE_POINTS = 10
# Noise with the highest autocorrelation that the test allows rarely makes a peak of this many times its jitter.
_LARGE_PEAK_JITTERS = 18
# The same multiple for white noise.
_SIGNIFICANT_PEAK_JITTERS = 4


@dataclass(frozen=True)
class Shape:
    """The result of the peak test on a set of points.

    `valley` and `top` are values of x. `rise` and `fall` are changes of the smoothed curve, and `margin` is the
    half-width of the height's 95% interval. `upper_half` has the indices above half the height, or is None without a
    peak. `cause` is why a peak is a bump: "early" or "late" relative to the threshold, or "schedule".
    `required_repeats` is set only for an inconclusive peak.
    """

    name: str
    p_value: float
    critical_change: float
    is_noise_measured: bool
    valley: float | None = None
    top: float | None = None
    rise: float = 0.0
    fall: float = 0.0
    margin: float = 0.0
    upper_half: slice | None = None
    cause: str | None = None
    required_repeats: int | None = None


@dataclass(frozen=True)
class _TestResults:
    """The noise of a set of points, and the results of their tests for a peak and for a rise."""

    noise: Noise
    peak: Significance
    rise: Significance

    def build_shape(self, name: str, critical_change: float) -> Shape:
        return Shape(name, self.peak.p_value, critical_change, bool(self.noise.measured_fraction.item() == 1))


def find_shape(curve: Curve, points: np.ndarray, threshold_step: Step | None, n_val: int | None) -> Shape:
    """Classify the curve at the indices `points` of its trend, in their order: in full, and then in segments.

    A double descent in any segment takes precedence over a bump.
    """
    full_shape = _classify_shape(curve, points, threshold_step, n_val)
    if full_shape.name == "double_descent":
        return full_shape
    segments = _split_at_peaks(curve, points)
    if full_shape.name == "bump" and (upper_half := full_shape.upper_half):
        segments += [points[upper_half.stop :], points[: upper_half.stop - 1], points[: upper_half.start]]
    shapes = [
        full_shape,
        *(_classify_shape(curve, segment, threshold_step, n_val) for segment in segments if len(segment) >= 3),
    ]
    return next((shape for name in ("double_descent", "bump") for shape in shapes if shape.name == name), full_shape)


def _split_at_peaks(curve: Curve, points: np.ndarray) -> list[np.ndarray]:
    """Return a segment for each of several large peaks, which a single test would treat as autocorrelated noise."""
    smooth, jitter = curve.trend.smooth[points], estimate_jitter(curve.trend.raw[points])
    peak_indices, properties = scipy.signal.find_peaks(smooth, prominence=curve.metric.get_min_change(smooth))
    sizes = properties["prominences"] / np.maximum(jitter[peak_indices], 1e-100)
    large_peaks = peak_indices[sizes >= _LARGE_PEAK_JITTERS]
    bounds = [0, *large_peaks, len(points)]
    segments = (
        [points[start:stop] for start, stop in zip(bounds, bounds[2:], strict=False)] if len(large_peaks) > 1 else []
    )
    if curve.train_error is not None:
        # A peak at a high training error is no double descent, so test the points after it separately.
        is_early = (
            interpolate_mean(curve, curve.train_error, curve.trend.x[points[peak_indices]]) > _MAX_PEAK_TRAIN_ERROR
        ) & (sizes >= _SIGNIFICANT_PEAK_JITTERS)
        if is_early.any():
            segments.append(points[peak_indices[np.where(is_early, sizes, 0).argmax()] :])
    return segments


def _classify_shape(curve: Curve, points: np.ndarray, threshold_step: Step | None, n_val: int | None) -> Shape:
    """Return the shape of the curve at the indices `points`."""
    results = _run_tests(curve, points, threshold_step, n_val)
    if results.peak.p_value <= _MAX_INCONCLUSIVE_P_VALUE:
        shape = _classify_peak(curve, points, _find_turning_points(curve, points, results, has_peak=True))
        if results.peak.p_value <= SIGNIFICANCE_LEVEL:
            return shape
        if shape.name == "double_descent":
            required_repeats = results.peak.estimate_required_repeats(len(curve.trend.runs))
            return replace(shape, name="inconclusive", required_repeats=required_repeats)
    # The rise is a second test of the same curve and needs only one difference, so it uses half the level.
    if results.rise.p_value <= SIGNIFICANCE_LEVEL / 2:
        return _find_turning_points(curve, points, results, has_peak=False)
    return results.build_shape("monotone", (results.peak if len(points) > 2 else results.rise).critical_change)


def _classify_peak(curve: Curve, points: np.ndarray, shape: Shape) -> Shape:
    """Return the peak `shape` with its final position, and as a bump if it is not due to interpolation."""
    assert shape.upper_half is not None
    x, cause = curve.trend.x[points], None
    # The points just outside the upper half bound it, which matters on a coarse grid.
    first, last = shape.upper_half.start - 1, shape.upper_half.stop
    if curve.train_error is not None:
        cause = _compare_with_threshold(x, interpolate_mean(curve, curve.train_error, x), first, last)
    if curve.lr is not None and curve.is_time_axis and cause is None:
        cause = _compare_with_schedule(x, interpolate_mean(curve, curve.lr, x), int(np.argmax(x == shape.top)), last)
    shape = _refine_peak(curve, shape, np.setdiff1d(np.arange(*np.sort(points[[first, last]])), points))
    return shape if cause is None else replace(shape, name="bump", cause=cause)


def _refine_peak(curve: Curve, shape: Shape, untested: np.ndarray) -> Shape:
    """Move the peak to the highest of the `untested` indices within it, if that is higher than the tested maximum."""
    x, raw = curve.trend.x, curve.trend.raw
    candidates = np.array([np.argmax(x == shape.top), *untested])
    highest = candidates[raw[candidates].argmax()]
    increase = float(raw[highest] - raw[candidates[0]])
    return replace(shape, top=x[highest].item(), rise=shape.rise + increase, fall=shape.fall + increase)


def interpolate_mean(curve: Curve, runs: np.ndarray, x: np.ndarray | float) -> np.ndarray:
    """Return the mean of `runs`, which are measured at `curve.x`, interpolated at `x`."""
    return np.interp(x, curve.x, interpolate_missing(curve.x, compute_nanmean(runs)))


def _run_tests(curve: Curve, points: np.ndarray, threshold_step: Step | None, n_val: int | None) -> _TestResults:
    """Test the indices `points` for a peak and for a rise."""
    trend, point_count = curve.trend, len(points)
    x, runs, smooth = trend.x[points], trend.runs[:, points], trend.smooth[points]
    mean, repeats = compute_nanmean(runs), len(runs)
    min_change = max(curve.metric.get_min_change(mean), 2.5 / n_val if n_val and curve.metric.is_rate else 0)
    prior_std = curve.metric.estimate_sampling_error(mean, n_val)
    if point_count > 3:
        # A smooth curve has little noise, whatever its validation set. Few points are smooth by chance.
        prior_std = np.minimum(prior_std, (1 + 4 / (point_count - 3)) * estimate_jitter(mean) * np.sqrt(repeats))
    min_std = max(curve.jitter / np.sqrt(repeats), min_change / 100)
    noise = estimate_noise(runs[None], prior_std, min_std)
    threshold_peak = None
    if threshold_step and len(crossings := np.flatnonzero(np.diff(x < np.mean(threshold_step))) + 1):
        threshold_peak = find_peak_at_threshold(
            runs, crossings.item(), min_std * np.sqrt(repeats), min_change, _find_plateau_end(mean)
        )
    scan_weight = 1 - THRESHOLD_TEST_WEIGHT if threshold_peak else 1
    peak, rise = find_peak_and_rise(mean, noise, repeats, min_change, _find_plateau_end(smooth), scan_weight)
    if threshold_peak and threshold_peak.p_value <= max(peak.p_value, SIGNIFICANCE_LEVEL):
        # A peak at the threshold takes precedence over one that the scan finds elsewhere.
        peak = replace(threshold_peak, p_value=min(peak.p_value, threshold_peak.p_value))
    return _TestResults(noise, peak, rise)


def _find_plateau_end(values: np.ndarray) -> int:
    """Return the index at which learning starts. A fluctuation before it, as in grokking, is no peak and no rise."""
    return int(np.argmax(np.abs(values - values[0]) >= _PLATEAU_FRACTION * (values[0] - values.min())))


def _find_turning_points(curve: Curve, points: np.ndarray, results: _TestResults, has_peak: bool) -> Shape:
    """Locate and measure the valley and the top of a peak, or of overfitting, at the indices `points`."""
    trend, point_count, noise = curve.trend, len(points), results.noise
    x, smooth, mean = trend.x[points], trend.smooth[points], compute_nanmean(trend.runs[:, points])
    repeats, significance = len(trend.runs), results.peak if has_peak else results.rise
    window, span = significance.window, significance.neighborhood or slice(0, point_count)
    if significance.neighborhood:
        # The threshold test finds peaks that are narrower than the moving mean.
        smooth[span] = mean[span]
    valley = int(smooth[: window.start].argmin())
    end = window.stop + int(smooth[window.stop :].argmin()) if has_peak else point_count
    first_candidate = max(valley + 1, span.start)
    top = first_candidate + int(smooth[first_candidate : min(end, span.stop)].argmax())
    shape = replace(results.build_shape("overfitting", results.peak.critical_change), valley=x[valley].item())
    top_value, base = smooth[top], valley
    if has_peak:
        # The upper half reaches down to the middle of the smaller of the rise and the fall.
        base = valley if smooth[valley] > smooth[end] else end
        below_half = np.union1d(np.flatnonzero(smooth <= (top_value + smooth[base]) / 2), [valley, end])
        upper_half = slice(below_half[below_half < top].max() + 1, below_half[below_half > top].min())
        if upper_half.stop - upper_half.start <= _MAX_COARSE_POINTS:
            # With repeats, spikes have already been distinguished from the peak.
            unsmoothed = trend.raw[points] if repeats == 1 else mean
            top = upper_half.start + int(unsmoothed[upper_half].argmax())
            top_value = max(top_value, unsmoothed[top])
        shape = replace(shape, name="double_descent", fall=float(top_value - smooth[end]), upper_half=upper_half)
    height_indices = np.array([top, base])
    radius = compute_smoothing_radii(len(trend.x))[points[height_indices]]
    errors = noise.compute_standard_errors(
        np.maximum(height_indices - radius, 0), np.minimum(height_indices + radius + 1, point_count)
    )
    degrees_of_freedom = max(noise.flat_point_count.item() + (repeats - 1) * (point_count - 1), 8)
    margin = float(stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, degrees_of_freedom) * np.hypot(*errors[0]))
    # The turning points were chosen as the extremes, which the test's critical change corrects for.
    margin = max(margin, significance.critical_change)
    return replace(shape, top=x[top].item(), rise=float(top_value - smooth[valley]), margin=margin)


def _is_distant(x: np.ndarray, earlier: int, later: int) -> bool:
    """Whether index `later` follows `earlier`, and their x differ by more than a factor of `_MAX_THRESHOLD_RATIO`."""
    low, high = sorted(np.abs(x[[earlier, later]]))
    return bool(later > earlier and high > _MAX_THRESHOLD_RATIO * low)


def _compare_with_threshold(x: np.ndarray, train_error: np.ndarray, first: int, last: int) -> str | None:
    """Return "early" or "late" if the peak between indices `first` and `last` is far from the threshold, or None."""
    interpolating = np.flatnonzero(train_error <= INTERPOLATION_TOLERANCE + 1e-9).tolist()
    if train_error[first : last + 1].min() > _MAX_PEAK_TRAIN_ERROR and not (
        len(interpolating) and interpolating[0] < first
    ):
        return "early"
    if len(interpolating) and _is_distant(x, last, interpolating[0] - 1):
        return "early"
    if not len(interpolating) and _is_distant(x, last, len(x) - 1) and train_error[-1] > train_error[last] / 2:
        # Training continued long after the peak without halving its error.
        return "early"
    return "late" if len(interpolating) and _is_distant(x, interpolating[0], first) else None


def _compare_with_schedule(x: np.ndarray, lr: np.ndarray, top: int, last: int) -> str | None:
    """Return "schedule" if the fall from index `top` to `last` coincides with an `lr` decay or the end of warm-up."""
    start = max(top - 1 - top // 10, 0)
    peak_lr = lr[start : last + 1]
    # A rate that decays no faster than 1 / x is no cause: many published double descents use one.
    halves = peak_lr.max() > max(1.9, x[last] / max(x[start], 1e-12)) * peak_lr[-1]
    steps_down = (peak_lr[:-1] > 1.9 * peak_lr[1:]).any()
    warm_up_ends = lr[0] < 0.9 * lr.max() and start <= np.argmax(lr >= 0.99 * lr.max()) <= last
    return "schedule" if halves or steps_down or warm_up_ends else None
