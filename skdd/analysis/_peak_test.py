"""The significance test of the null hypothesis "this curve has no peak", and its noise model.

A curve without a peak decreases, increases, or decreases and then increases. On such a curve, no window's mean exceeds
both that of an earlier window and that of a later one. The statistic is the largest such excess, in standard errors.

The least favorable null is a significant increase followed by a constant mean, where only the decrease is random. So
the statistic is compared with the largest one-sided difference on simulated flat curves.

That scan pays for searching the whole curve. The training error locates the interpolation threshold without the
validation error, so a second, paired test looks for a peak only there. The two tests share the significance level.

The noise model takes a batch of (curves, repeats, points), so that simulated and real curves use the same code.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter

import numpy as np
import scipy
from scipy import stats
from scipy.optimize import isotonic_regression

from skdd.analysis._smoothing import (
    build_windows,
    compute_moving_mean,
    compute_prefix_argmin,
    compute_smoothing_radii,
    compute_suffix_argmin,
    compute_window_means,
    take_along_last_axis,
)

# The noise model. Its constants were tuned on seeds 0 and 1 of benchmarks/verdict_rates.py.
# A variance needs this many degrees of freedom. With fewer, it is shrunk toward the prior variance.
_MIN_DEGREES_OF_FREEDOM = 8
# The local variance is a Gaussian-weighted mean, whose standard deviation spans this many degrees of freedom.
_LOCAL_DEGREES_OF_FREEDOM = 30
# Real runs also drift more slowly than one autocorrelation describes, so this fraction of the variance is irreducible.
_DRIFT_FRACTION = 0.03

SIGNIFICANCE_LEVEL = 0.05
_BATCH_COUNT, _BATCH_SIZE = 40, 150
# Curves with more points or repeats are compared with simulated ones of this size, whose noise estimate is worse.
_MAX_POINTS, _MAX_REPEATS = 512, 4
# The following constants were tuned on seeds 0 to 2 of benchmarks/verdict_rates.py and on the tests' real curves.
_MAX_AUTOCORRELATION = 0.94
# In one run, noise with a correlation length above this fraction of the curve is indistinguishable from the mean.
_MAX_CORRELATION_LENGTH = 1 / 15
# There are more narrow windows than wide ones, so their extremes are larger. They get a penalty of this many
# standard errors times sqrt(2 log(curve's length / window's length)), as is standard for a multiscale test.
_SCALE_PENALTY = 1.5
# Real noise has heavier tails than Gaussian noise, which matters on long curves, where the test has excess power. So
# the white component of the variance is inflated by up to this fraction, which is reached at this many values.
_VARIANCE_INFLATION, _FULL_INFLATION_SIZE = 0.45, 600

# The fraction of the significance level that the threshold test gets where it applies. The scan gets the rest.
THRESHOLD_TEST_WEIGHT = 0.5
# The threshold test compares a point with up to this many points on each side.
_THRESHOLD_TEST_RADIUS = 3
# The probability with which the recommended number of repeats detects a peak of the observed size.
_TARGET_POWER = 0.8
# Fewer repeats give too few degrees of freedom to measure the noise.
_MIN_RECOMMENDED_REPEATS = 3

_get_p_value = attrgetter("p_value")


@dataclass(frozen=True)
class Noise:
    """The estimated noise of a batch of mean curves.

    `variance` is (curves, points). `autocorrelation` is at lag 1, and `measured_fraction` is the weight of the
    residuals in the variance, as opposed to the prior; both are (curves, 1). `flat_point_count` is the number of points
    that the isotonic fit pools with a neighbor, which excludes steep segments.
    """

    variance: np.ndarray
    autocorrelation: np.ndarray
    measured_fraction: np.ndarray
    flat_point_count: np.ndarray

    def compute_standard_errors(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Return the standard error of the mean over each window ``start:stop``, assuming AR(1) noise."""
        lengths, length_index = np.unique(stop - start, return_inverse=True)
        rho = np.clip(self.autocorrelation, 0, 0.99)
        variance_factor = ((1 + rho) / (1 - rho) - 2 * rho * (1 - rho**lengths) / (lengths * (1 - rho) ** 2)) / lengths
        variance = np.maximum(compute_window_means(self.variance, start, stop), np.finfo(float).tiny)
        return np.sqrt(variance * (_DRIFT_FRACTION + (1 - _DRIFT_FRACTION) * variance_factor)[:, length_index])


@dataclass(frozen=True)
class Significance:
    """The result of the test for a peak, or for a rise.

    `window` has the largest statistic. `change` is the limiting difference there, `standard_error` is its standard
    error, and `critical_change` is about the smallest significant one. `neighborhood` has the points that the
    threshold test used, and is None for the scan.
    """

    p_value: float
    window: slice
    change: float
    standard_error: float
    critical_change: float
    neighborhood: slice | None = None

    def estimate_required_repeats(self, repeats: int) -> int:
        """Return the total number of repeats that detects `change` with `_TARGET_POWER`, given `repeats` so far."""
        detectable_change = self.critical_change + stats.norm.ppf(_TARGET_POWER) * self.standard_error
        return max(math.ceil(repeats * (detectable_change / self.change) ** 2), repeats + 1, _MIN_RECOMMENDED_REPEATS)


def estimate_noise(runs: np.ndarray, prior_std: np.ndarray | float, min_std: np.ndarray | float = 0.0) -> Noise:
    """Estimate the noise from the residuals of the best fit with one peak, so that a real peak is not counted as noise.

    NaN marks a missing value. `prior_std` is a prior for one run's standard deviation, and `min_std` a lower limit on
    that of the mean curve.
    """
    is_finite = np.isfinite(runs)
    counts, point_count = is_finite.sum(axis=1), runs.shape[-1]
    fit, block_sizes = _fit_single_peak(np.where(is_finite, runs, 0).sum(axis=1) / counts)
    residuals = np.where(is_finite, runs - fit[:, None], 0)
    squares = np.square(residuals).sum(axis=1)
    # Each step of the fit uses a degree of freedom, and aligning the repeats uses repeats - 1.
    degrees_of_freedom = np.maximum(counts - 1 / block_sizes - (counts - 1) / point_count, 0)
    local_variance = _estimate_local_variance(squares, degrees_of_freedom, runs.shape[1])

    measured_fraction = np.minimum(degrees_of_freedom.sum(axis=-1, keepdims=True) / _MIN_DEGREES_OF_FREEDOM, 1)
    variance = measured_fraction * local_variance + (1 - measured_fraction) * np.maximum(
        local_variance, np.square(prior_std)
    )
    variance = np.maximum(variance / counts, np.square(min_std))
    scaled = residuals / np.sqrt(np.maximum(variance, np.finfo(float).tiny))[:, None]
    lag_products = (scaled[..., 1:] * scaled[..., :-1]).sum(axis=(1, 2))
    autocorrelation = lag_products / np.maximum(np.square(scaled).sum(axis=(1, 2)), 1e-9)
    return Noise(
        variance, measured_fraction * autocorrelation[:, None], measured_fraction, (1 - 1 / block_sizes).sum(axis=-1)
    )


def _fit_single_peak(means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares fit that falls, rises, falls and rises, and the size of each point's isotonic block.

    The turning points come from the smoothed curve: its most prominent peak, and the minimum on each side.
    """
    curve_count, point_count = means.shape
    smooth = compute_moving_mean(means, compute_smoothing_radii(point_count))
    left_valley, right_valley = compute_prefix_argmin(smooth), compute_suffix_argmin(smooth)
    height = smooth - np.maximum(take_along_last_axis(smooth, left_valley), take_along_last_axis(smooth, right_valley))
    peak_index = np.where(height.max(axis=1) > 0, height.argmax(axis=1), smooth.argmin(axis=1))[:, None]
    index = np.arange(point_count)
    segment = (
        (index > take_along_last_axis(left_valley, peak_index)).astype(int)
        + (index > peak_index)
        + (index > take_along_last_axis(right_valley, peak_index))
    )
    # Negating the decreasing segments and offsetting each above the previous one gives a single isotonic regression.
    sign, span = np.where(segment % 2, 1, -1), np.ptp(means, axis=1, keepdims=True) + np.finfo(float).tiny
    low, offset = means.min(axis=1, keepdims=True), 3 * (segment + 4 * np.arange(curve_count)[:, None])
    regression = isotonic_regression((sign * (means - low) / span + offset).ravel())
    sizes = np.diff(regression.blocks)
    return low + sign * span * (regression.x.reshape(curve_count, point_count) - offset), np.repeat(
        sizes, sizes
    ).reshape(curve_count, point_count)


def _estimate_local_variance(squares: np.ndarray, degrees_of_freedom: np.ndarray, repeats: int) -> np.ndarray:
    """Return the variance at each point, as a Gaussian-weighted mean over bins. Noise often decays in training."""
    edges = build_windows(squares.shape[-1]).edges
    sizes = np.diff(edges)
    # Cap each bin's width, so that the kernel always spans several bins: the points within one are correlated.
    position = np.cumsum(np.minimum(sizes * repeats, _LOCAL_DEGREES_OF_FREEDOM / 4)) / _LOCAL_DEGREES_OF_FREEDOM
    weights = (np.exp(-0.5 * np.square(position - position[:, None])) + 1e-6) / np.sqrt(sizes)[:, None]
    squares, degrees_of_freedom = (
        np.add.reduceat(values, edges[:-1], axis=1) @ weights for values in (squares, degrees_of_freedom)
    )
    return np.repeat(squares / np.maximum(degrees_of_freedom, 1e-12), sizes, axis=1)


def find_peak_and_rise(
    mean: np.ndarray, noise: Noise, repeats: int, min_change: float, min_start: int, peak_weight: float
) -> list[Significance]:
    """Scan the curve `mean` for a peak and for a rise, and return the two results.

    A window is eligible only if its change is at least `min_change` and it starts at or after index `min_start`.
    `peak_weight` is the peak test's fraction of the significance level, by which its p-value is divided.
    """
    point_count, windows = len(mean), build_windows(len(mean))
    # A steep segment gives neither false peaks nor noise estimates, so the effective length is that of the flat
    # part. The linear formula approximates the length of white noise with the same flat_point_count.
    length = min(point_count, round(8 + 1.15 * noise.flat_point_count.item()))
    null_scores = _get_null_distribution(noise, point_count, max(length, 2), repeats)
    inflation = (
        _VARIANCE_INFLATION * min(1, point_count * repeats / _FULL_INFLATION_SIZE) * (1 - noise.autocorrelation.clip(0))
    )
    noise = replace(noise, variance=noise.variance * (1 + inflation))
    rise, fall = (
        _score_windows(mean[None], noise, later, length_fraction=length / point_count)[:, 0] for later in (False, True)
    )
    results = []
    for comparisons, weight in ((np.stack([rise, fall], axis=1), peak_weight), (rise[:, None], 1)):
        critical_score = np.quantile(null_scores, 1 - weight * SIGNIFICANCE_LEVEL, method="higher")
        scores, (_, errors, penalties) = comparisons[0].min(axis=0), comparisons
        changes = comparisons[0] * errors + penalties
        eligible_scores = np.where((changes.min(axis=0) >= min_change) & (windows.start >= min_start), scores, -np.inf)
        best = eligible_scores.argmax() if eligible_scores.max() > -np.inf else scores.argmax()
        p_value = (1 + np.sum(null_scores >= eligible_scores[best])) / (1 + len(null_scores))
        limiting_index = changes[:, best].argmin(), best
        results.append(
            Significance(
                p_value=min(float(p_value / weight), 1.0),
                window=slice(windows.start[best], windows.stop[best]),
                change=float(changes[limiting_index]),
                standard_error=float(errors[limiting_index]),
                critical_change=float(
                    max(min_change, errors[limiting_index] * critical_score + penalties[limiting_index])
                ),
            )
        )
    return results


def find_peak_at_threshold(
    runs: np.ndarray, crossing: int, min_std: float, min_change: float, min_start: int
) -> Significance | None:
    """Test `runs` for a peak at index ``crossing - 1`` or `crossing`, between which the threshold lies.

    A peak must exceed a reference on both sides, so its p-value is the larger of two one-sided t-tests'. A side has
    two references: the adjacent point, and the mean of the next two. More distant points have no effect. The p-value
    has a Bonferroni correction for the references, the two positions and `THRESHOLD_TEST_WEIGHT`.

    `min_std` is a lower limit on one run's standard deviation, and `min_change` and `min_start` are as in
    `find_peak_and_rise`. Return None if the test does not apply: it needs two repeats, and a point on each side.
    """
    point_count, radius = runs.shape[1], _THRESHOLD_TEST_RADIUS
    neighborhood = slice(max(crossing - 1 - radius, 0), min(crossing + 1 + radius, point_count))
    runs = runs[np.isfinite(runs[:, neighborhood]).all(axis=1)]
    tops = [top for top in (crossing - 1, crossing) if 0 < top < point_count - 1]
    if (repeats := len(runs)) < 2 or not tops:
        return None
    # The residuals of a two-way analysis of variance, which exclude each point's mean and each repeat's offset.
    residuals = runs[:, neighborhood] - runs[:, neighborhood].mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    degrees_of_freedom = (repeats - 1) * (residuals.shape[1] - 1)
    pooled_variance = max(np.square(residuals).sum() / degrees_of_freedom, min_std**2)

    def compare_with_neighbors(top: int, neighbors: np.ndarray) -> Significance:
        """Return the better comparison of index `top` with `neighbors`, whose columns are nearest first."""
        references = [columns for columns in (neighbors[:, :1], neighbors[:, 1:radius]) if columns.size]
        correction, comparisons = len(references) * len(tops) / THRESHOLD_TEST_WEIGHT, []
        for reference in references:
            differences = runs[:, top] - reference.mean(axis=1)
            # Runs often vary most at the threshold, where the pooled variance alone would be too low.
            variance = max(pooled_variance * (1 + 1 / reference.shape[1]), differences.var(ddof=1))
            change, error = float(differences.mean()), math.sqrt(variance / repeats)
            is_eligible = change >= min_change and top >= min_start
            p_value = float(correction * stats.t.sf(change / error, degrees_of_freedom)) if is_eligible else 1.0
            critical_change = max(min_change, error * stats.t.isf(SIGNIFICANCE_LEVEL / correction, degrees_of_freedom))
            comparisons.append(
                Significance(
                    min(p_value, 1.0), slice(top, top + 1), change, error, float(critical_change), neighborhood
                )
            )
        return min(comparisons, key=_get_p_value)

    neighbors_by_top = {top: (runs[:, top - 1 :: -1], runs[:, top + 1 :]) for top in tops}
    return min(
        (
            max((compare_with_neighbors(top, neighbors) for neighbors in pair), key=_get_p_value)
            for top, pair in neighbors_by_top.items()
        ),
        key=_get_p_value,
    )


def _score_windows(means: np.ndarray, noise: Noise, compare_with_later: bool, length_fraction: float = 1) -> np.ndarray:
    """Compare each window with the one of lowest upper bound before it, or after it if `compare_with_later`.

    Return three arrays of (curves, windows): the score, which is (difference - penalty) / error, the standard error and
    the penalty. `length_fraction` is the effective length as a fraction of the curve's length.
    """
    windows = build_windows(means.shape[-1])
    window_mean = compute_window_means(means, windows.start, windows.stop)
    error = noise.compute_standard_errors(windows.start, windows.stop)
    penalty = (
        _SCALE_PENALTY
        * error
        * np.sqrt(2 * np.log(np.maximum(length_fraction * (len(windows.edges) - 1) / windows.bin_count, 1)))
    )
    starts, ends = (-windows.stop, -windows.start) if compare_with_later else (windows.start, windows.stop)
    order = np.argsort(ends, kind="stable")
    candidate_count = np.searchsorted(ends[order], starts, side="right")
    reference = order[
        compute_prefix_argmin((window_mean + penalty + error)[:, order])[:, np.maximum(candidate_count - 1, 0)]
    ]
    errors = np.sqrt(error**2 + take_along_last_axis(error, reference) ** 2)
    penalties = penalty + take_along_last_axis(penalty, reference)
    scores = np.where(
        candidate_count > 0, (window_mean - take_along_last_axis(window_mean, reference) - penalties) / errors, -np.inf
    )
    return np.stack([scores, errors, penalties])


def _get_null_distribution(noise: Noise, point_count: int, length: int, repeats: int) -> np.ndarray:
    """Return the statistic of simulated flat curves whose effective `length` and autocorrelation match this curve's."""
    max_autocorrelation = min(
        np.exp(-1 / (_MAX_CORRELATION_LENGTH * point_count)) if repeats == 1 else 1, _MAX_AUTOCORRELATION
    )
    # Rounding lets curves of about the same length share their simulation.
    steps_per_octave = 4 if length < 128 else 1
    rounded_length = round(2 ** (round(steps_per_octave * np.log2(length)) / steps_per_octave))
    simulated_length = length if length < 16 else min(rounded_length, _MAX_POINTS)
    autocorrelations, scores = _simulate_null_curves(
        simulated_length, min(repeats, _MAX_REPEATS), round(25 * max_autocorrelation) / 25
    )
    # The true autocorrelation is unknown, and its estimate is biased. Conditioning on the estimate, by using the
    # quarter of the simulated curves with the nearest one, corrects for both.
    return scores[
        np.argsort(np.abs(autocorrelations - noise.autocorrelation.item()), kind="stable")[: len(scores) // 4]
    ]


@lru_cache(maxsize=256)
def _simulate_null_curves(point_count: int, repeats: int, max_autocorrelation: float) -> np.ndarray:
    """Return the estimated autocorrelation and the statistic of flat curves, of which half are white noise."""
    rng, batches = np.random.default_rng([point_count, repeats]), []
    # The square root oversamples high autocorrelations, which cause false peaks.
    for rho in max_autocorrelation * np.sqrt(np.linspace(-1, 1, _BATCH_COUNT).clip(0)):
        innovations = rng.standard_normal((_BATCH_SIZE, repeats, point_count))
        innovations[..., 1:] *= np.sqrt(1 - rho**2)
        runs = scipy.signal.lfilter([1], [1, -rho], innovations)
        runs -= runs.mean(axis=-1, keepdims=True)
        # The prior is the standard deviation between consecutive points.
        noise = estimate_noise(runs, prior_std=np.sqrt(1 - rho))
        scores = _score_windows(runs.mean(axis=1), noise, compare_with_later=False)[0]
        batches.append([noise.autocorrelation[:, 0], scores.max(axis=1)])
    # Short curves tie on the autocorrelation, so shuffle them to keep the selection independent of rho.
    return rng.permutation(np.concatenate(batches, axis=1), axis=1)
