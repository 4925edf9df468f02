"""The runs of one setting along an axis, and their mean without bias from stopped or failed runs.

Arrays of runs are (repeats, points), with NaN for a missing value.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from skdd.analysis._columns import Metric, find_varying_keys
from skdd.analysis._smoothing import (
    compute_moving_mean,
    compute_nanmean,
    compute_smoothing_radii,
    interpolate_missing,
    remove_spikes,
    smooth_curve,
)
from skdd.analysis._threshold import INTERPOLATION_TOLERANCE, find_bursts, interpolation_threshold

# Two adjacent values of an axis.
Step = tuple[float, float]


@dataclass(frozen=True)
class Trend:
    """The runs of a curve, aligned and averaged. Lower values are better.

    Attributes
    ----------
    x : ndarray of shape (points,)
        The points that the verdict uses.
    end : float
        The last point that all included runs reach. It exceeds `x[-1]` if they end in a burst of the training error.
    has_unequal_lengths : bool
        Whether some run stopped before `end`, or continued after it.
    runs : ndarray of shape (included runs, points)
        The distinct runs that reach `end`, aligned and without spikes. The peak test uses only these.
    raw, smooth : ndarray of shape (points,)
        Their mean before spike removal, and their smoothed mean after it.
    smooth_all : ndarray of shape (points,)
        The smoothed mean of all runs, which equals `smooth` unless some stopped early. Used for selection.
    filled_runs : ndarray of shape (repeats, points)
        Every run with its missing values filled. A failed run is all NaN.
    """

    x: np.ndarray
    end: float
    has_unequal_lengths: bool
    runs: np.ndarray
    raw: np.ndarray
    smooth: np.ndarray
    smooth_all: np.ndarray
    filled_runs: np.ndarray

    def get_run_values(self, index: int) -> np.ndarray:
        """Return each run's smoothed value at `index`. Their mean is ``smooth_all[index]``."""
        radius = compute_smoothing_radii(len(self.x))[index]
        run_values = self.filled_runs[:, max(index - radius, 0) : index + radius + 1].mean(axis=1)
        return self.smooth_all[index] + run_values - np.nanmean(run_values)


@dataclass(frozen=True, eq=False)
class Curve:
    """The runs of one setting along an axis.

    Each measurement is (repeats, points), with NaN for a missing value, or None if it has no values.

    Attributes
    ----------
    setting : dict
        The settings that distinguish this curve.
    x : ndarray
        The axis: numbers in ascending order, or categories.
    metric, values
        The metric and its values.
    train_error, train_loss, lr
        Used to relate a peak to interpolation and to the schedule.
    is_time_axis : bool
        Whether the axis is training time, along which runs can stop early.
    run_labels : tuple
        A label for each repeat, which is the same for the same fold or seed of another curve.
    failed_run_count : ndarray or int
        The number of failed runs: per point along a parameter, or in total along time.
    epoch : float, "best", "last" or None
        Along a parameter, the epoch that the values are from.
    jitter : float
        The standard deviation of a run's value between consecutive epochs, around `epoch`.
    added : dict
        The points that refinement added, each with its purpose: "threshold" or "peak".
    """

    setting: dict[str, Any]
    x: np.ndarray
    metric: Metric
    values: np.ndarray | None
    train_error: np.ndarray | None = None
    train_loss: np.ndarray | None = None
    lr: np.ndarray | None = None
    is_time_axis: bool = False
    run_labels: tuple[Any, ...] = ()
    failed_run_count: np.ndarray | int = 0
    epoch: float | str | None = None
    jitter: float = 0.0
    added_points: dict[float, str] = field(default_factory=dict)

    def merge_unpaired_runs(self) -> "Curve":
        """Return a curve with relabeled runs if each has one point only, as when seeds differ between points."""
        if (
            self.is_time_axis
            or self.values is None
            or len(self.x) < 2
            or np.isfinite(self.values).sum(axis=1).max() > 1
        ):
            return self
        order = np.argsort(np.isnan(self.values), axis=0, kind="stable")[: np.isfinite(self.values).sum(axis=0).max()]
        reordered: dict[str, Any] = {
            name: np.take_along_axis(runs, order, axis=0) for name, runs in self._get_measurements().items()
        }
        return replace(self, run_labels=tuple(range(len(order))), **reordered)

    def merge_equal_points(self) -> "Curve":
        """Return a curve that averages each run over equal values of x, such as two settings with one weight count."""
        x, point_index = np.unique(self.x, return_inverse=True)
        if len(x) == len(self.x):
            return self
        merged: dict[str, Any] = {
            name: np.column_stack([compute_nanmean(runs.T[point_index == i]) for i in range(len(x))])
            for name, runs in self._get_measurements().items()
        }
        failure_counts = np.bincount(point_index, np.broadcast_to(self.failed_run_count, self.x.shape)).astype(int)
        return replace(self, x=x, failed_run_count=failure_counts, **merged)

    def select_points(self, mask: np.ndarray) -> "Curve":
        """Return a curve with the points of `x` at which `mask` is True."""
        selected: dict[str, Any] = {name: runs[:, mask] for name, runs in self._get_measurements().items()}
        if isinstance(self.failed_run_count, np.ndarray):
            selected["failed_run_count"] = self.failed_run_count[mask]
        return self if mask.all() else replace(self, x=self.x[mask], **selected)

    def _get_measurements(self) -> dict[str, np.ndarray]:
        """Return the (repeats, points) arrays that are not None, by attribute name."""
        names = ("values", "train_error", "train_loss", "lr")
        return {name: runs for name in names if (runs := getattr(self, name)) is not None}

    @cached_property
    def trend(self) -> Trend:
        """The combined runs, multiplied by the metric's sign so that lower is better."""
        assert self.values is not None
        min_change = self.metric.get_min_change(self.values)
        return _combine_runs(self.x, self.metric.sign * self.values, self.train_error, self.is_time_axis, min_change)

    @property
    def selection_values(self) -> np.ndarray:
        """The values to minimize at each point of `trend`. Values that were smoothed along epochs are used as is."""
        return self.trend.smooth_all if self.epoch is None else self.trend.raw

    @property
    def failure_counts(self) -> np.ndarray:
        """The number of failed runs at each point of `trend`."""
        return np.broadcast_to(self.failed_run_count, self.x.shape)[np.searchsorted(self.x, self.trend.x)]

    def find_threshold_step(self, capacity: str) -> Step | None:
        """Return the last point that does not interpolate and the first that does, or None if either is missing."""
        if self.train_error is None:
            return None
        before, threshold = interpolation_threshold(self.x, self.train_error, capacity=capacity).bracket
        return None if before is None or threshold is None else (before, threshold)

    def split_complete_runs(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split `runs` into the runs to average, with missing values filled, and the remainder.

        The remainder has the runs that stopped early, and the tails of those that continued past the common end.
        """
        is_complete, points = select_complete_runs(runs, self.is_time_axis)
        complete, remainder = np.full((is_complete.sum(), len(self.x)), np.nan), runs.copy()
        values = runs[np.ix_(is_complete, points)]
        offsets = estimate_offsets(values, self.x[points])[:, None]
        complete[:, points] = np.where(np.isfinite(values), values, compute_nanmean(values - offsets) + offsets)
        remainder[is_complete, : points[-1]] = np.nan
        return complete, remainder[np.isfinite(remainder).sum(axis=1) > is_complete]

    def find_best_index(self, max_x: float = np.inf) -> int:
        """Return the index in `trend` of the best point with x <= `max_x`.

        Points with fewer failed runs take precedence, because a failure may have removed the hardest fold.
        """
        return int(np.lexsort([self.selection_values, self.failure_counts, self.trend.x > max_x])[0])


@dataclass(frozen=True)
class CurveSet:
    """The curves of a table along the column `along`, identified by the setting columns `keys`.

    `time` is the epoch or step column, if any. `time_curves` are along it, and `curves` are derived from them.
    `selection` has the curves to recommend settings from, if `along` is a seed or a parameter count and no setting.
    """

    along: str
    time: str | None
    keys: list[str]
    metric: Metric
    curves: list[Curve]
    time_curves: list[Curve]
    selection: "CurveSet | None" = None

    @property
    def varying_keys(self) -> list[str]:
        """The `keys` that a recommendation chooses a value for."""
        source = self.selection or self
        varying_keys = find_varying_keys([curve.setting for curve in source.curves])
        return [key for key in source.keys if key == source.along or key in varying_keys]


def find_common_end(ends: np.ndarray, min_fraction: float) -> float:
    """Return the end that keeps the most values and at least `min_fraction` of the runs, dropping shorter runs."""
    sorted_ends = np.sort(ends)[::-1]
    run_counts = np.arange(1, len(ends) + 1)
    value_counts = np.where(run_counts >= min_fraction * len(ends), run_counts * sorted_ends, -np.inf)
    return sorted_ends[len(ends) - 1 - value_counts[::-1].argmax()].item()


def estimate_offsets(runs: np.ndarray, x: np.ndarray | None = None) -> np.ndarray:
    """Return each run's constant offset from the mean curve, such as a hard fold's, or 0 where it is undetermined.

    With `x`, runs that were measured at different points are compared by interpolation.
    """
    is_finite = np.isfinite(runs)
    if x is not None and is_finite.all(axis=0).mean() < 0.5:
        runs = np.array([interpolate_missing(x, run, np.nan) for run in runs])
        is_finite = np.isfinite(runs)
    counts = is_finite.sum(axis=0)
    deviations = (runs - compute_nanmean(runs))[:, counts == counts.max()]
    medians = np.array(
        [
            np.median(deviation[np.isfinite(deviation)]) if np.isfinite(deviation).any() else 0.0
            for deviation in deviations
        ]
    )
    return medians - medians.mean()


def select_complete_runs(values: np.ndarray, is_time_axis: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the runs to average, and the indices of the points to average them at.

    The same runs are used at every point, so an early stop causes no step in the mean. With `is_time_axis`, trailing
    missing values mean that the run stopped early.
    """
    has_values, points = np.isfinite(values).any(axis=1), np.flatnonzero(np.isfinite(values).any(axis=0))
    ends = len(points) - np.isfinite(values[:, points])[:, ::-1].argmax(axis=1)
    # A run that lacks only the last point did not stop early.
    ends[(ends == len(points) - 1) | (not is_time_axis)] = len(points)
    length = int(find_common_end(ends[has_values], min_fraction=0.5))
    return has_values & (ends >= length), points[:length]


def _combine_runs(
    x: np.ndarray, values: np.ndarray, train_error: np.ndarray | None, is_time_axis: bool, min_change: float
) -> Trend:
    """Align the runs, remove bursts and spikes, and return their `Trend`. Lower `values` are better."""
    has_values, (is_included, points) = np.isfinite(values).any(axis=1), select_complete_runs(values, is_time_axis)
    end = x[points[-1]].item()
    has_unequal_lengths = bool((has_values != is_included).any() or np.isfinite(values[:, x > end]).any())

    values = _remove_bursts(x, values, train_error) if is_time_axis else values
    # remove_spikes treats the first and last points differently, so pass the points in order of capacity.
    mean_train_error = np.full(len(x), np.nan) if train_error is None else compute_nanmean(train_error)
    direction = -1 if not is_time_axis and _is_increasing(mean_train_error) else 1
    is_near_threshold = _find_points_near_threshold(mean_train_error[::direction])[::direction]
    points = points[np.isfinite(values[np.ix_(is_included, points)]).any(axis=0)]
    run_values = np.array(
        [
            interpolate_missing(x, run, np.nan) if is_valid else run
            for run, is_valid in zip(values, has_values, strict=True)
        ]
    )
    x, values, run_values = x[points], values[:, points], run_values[:, points]
    offsets = estimate_offsets(values[is_included], x)[:, None]
    aligned = values[is_included] - offsets
    # Runs that differ only by a constant, as those of a deterministic estimator do, count as one sample.
    distinct_indices = list(
        {(np.round(run / min_change, 5) + 0.0).tobytes(): i for i, run in enumerate(aligned)}.values()
    )
    runs = remove_spikes(aligned[distinct_indices, ::direction], min_change)[:, ::direction]
    runs = np.where(is_near_threshold[points], aligned[distinct_indices], runs)
    mean = compute_nanmean(runs)

    filled_runs = np.full(values.shape, np.nan)
    filled_runs[is_included] = np.where(np.isfinite(aligned), aligned, mean) + offsets
    for run in np.flatnonzero(~is_included & np.isfinite(run_values).any(axis=1)):
        filled_runs[run] = _extrapolate_run(run_values[run], mean)
    smooth_all = smooth = smooth_curve(mean)
    if len(stopped_runs := filled_runs[~is_included & np.isfinite(filled_runs[:, 0])]):
        smooth_all = smooth_curve(
            (is_included.sum() * mean + stopped_runs.sum(axis=0)) / (is_included.sum() + len(stopped_runs))
        )
    return Trend(x, end, has_unequal_lengths, runs, compute_nanmean(aligned), smooth, smooth_all, filled_runs)


def _remove_bursts(x: np.ndarray, values: np.ndarray, train_error: np.ndarray | None) -> np.ndarray:
    """Return `values` with NaN wherever the run's training error has a burst."""
    if train_error is None:
        return values
    if len(train_error) != len(values):
        train_error = np.broadcast_to(compute_nanmean(train_error), values.shape)
    values = values.copy()
    for run, run_train_error in zip(values, train_error, strict=True):
        if np.isfinite(run_train_error).any():
            is_burst = find_bursts(interpolate_missing(x, run_train_error, np.nan))
            if np.isfinite(run[~is_burst]).any():
                run[is_burst] = np.nan
    return values


def _is_increasing(values: np.ndarray) -> bool:
    """Whether the last finite value exceeds the first."""
    finite = values[np.isfinite(values)]
    return bool(len(finite) and finite[-1] > finite[0])


def _find_points_near_threshold(train_error: np.ndarray) -> np.ndarray:
    """Return a mask of the points next to the threshold, in either direction, where a peak can be 1 point wide."""
    is_near = np.zeros(point_count := len(train_error), bool)
    if len(interpolating := np.flatnonzero(train_error <= INTERPOLATION_TOLERANCE)):
        is_near[max(interpolating[0] - 2, 0) : interpolating[0] + 1] = interpolating[0] > 0
        is_near[interpolating[-1] : interpolating[-1] + 3] |= interpolating[-1] < point_count - 1
    # Along epochs, the last point is often the start of a burst.
    is_near[-1] = False
    return is_near


def _extrapolate_run(run: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Extend a stopped run at its last offset from `reference`.

    A run that had stopped improving is not extended below its minimum.
    """
    finite = np.flatnonzero(np.isfinite(run))
    extrapolated = reference + np.mean((run - reference)[finite[-max(1, len(finite) // 10) :]])
    run_values = compute_moving_mean(run[finite], compute_smoothing_radii(len(finite)))
    return np.where(
        np.isfinite(run),
        run,
        np.maximum(extrapolated, run_values.min()) if run_values.min() < run_values[-1] else extrapolated,
    )
