"""The interpolation threshold, and temporary losses of interpolation after it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skdd.analysis._columns import check_rates, get_capacity_direction, validate_curve
from skdd.analysis._smoothing import find_true_runs

# The training error that counts as zero.
INTERPOLATION_TOLERANCE = 0.01


@dataclass(frozen=True)
class Threshold:
    """The point from which the training error stays within the tolerance.

    Attributes
    ----------
    value : float or None
        The first such point in order of capacity, or None if there is none.
    bracket : tuple
        The point before `value`, and `value`: the true threshold lies between them. The first is None if the curve
        interpolates from its start. If it never does, the bracket is (the last point, None).
    """

    value: float | None
    bracket: tuple[float | None, float | None]


def interpolation_threshold(
    x: Any, train_error: Any, *, tol: float = INTERPOLATION_TOLERANCE, capacity: str = "increasing"
) -> Threshold:
    """Find the first point from which the training error stays within `tol`, ignoring brief spikes.

    Parameters
    ----------
    x : array-like of shape (points,)
        Epochs, widths, freeze levels or another axis, in any order.
    train_error : array-like of shape (points,) or (repeats, points)
        Error rates. Repeats are averaged.
    tol : float, default=0.01
        The error that counts as zero.
    capacity : {"increasing", "decreasing"}, default="increasing"
        How the model's capacity changes as `x` grows.

    Returns
    -------
    Threshold

    Examples
    --------
    >>> interpolation_threshold(range(6), [0, 0, 0, 0.004, 0.2, 0.6], capacity="decreasing")
    Threshold(value=3, bracket=(4, 3))
    """
    if not 0 <= tol < 1:
        raise ValueError(f"tol must be an error rate from 0 to 1; got {tol!r}.")
    x, errors = validate_curve(x, train_error, "train_error")
    check_rates(errors, "train_error")
    order = np.flatnonzero(np.isfinite(errors).any(axis=0))[:: get_capacity_direction(capacity)]
    x, errors = x[order], errors[:, order]
    is_above_tol = np.nanmean(errors, axis=0) > tol + 1e-9
    for start in find_true_runs(~is_above_tol)[0]:
        tail = is_above_tol[start:]
        spike_starts, lengths = find_true_runs(tail)
        # A spike is at most half as long as the points within tol before it, and spikes are at most 25% of the tail.
        if (2 * lengths <= np.cumsum(~tail)[spike_starts]).all() and tail.mean() <= 0.25:
            return Threshold(x[start].item(), (x[start - 1].item() if start else None, x[start].item()))
    return Threshold(None, (x[-1].item(), None))


def compute_threshold_range(x: np.ndarray, train_error: np.ndarray, capacity: str) -> tuple[float, float] | None:
    """Return the minimum and maximum of the per-repeat thresholds, or None for a single run.

    If a repeat never interpolates, the bound at the higher capacity is infinite.
    """
    runs = train_error[np.isfinite(train_error).any(axis=1)]
    if len(runs) < 2:
        return None
    thresholds = [interpolation_threshold(x, errors, capacity=capacity).value for errors in (*runs, runs)]
    values = [get_capacity_direction(capacity) * np.inf if value is None else value for value in thresholds]
    return min(values), max(values)


def find_bursts(train_error: np.ndarray) -> np.ndarray:
    """Return a mask of the bursts: brief increases of `train_error` after it had been within the tolerance.

    The mask also covers a recovery period of about the same length, which must not count as a second descent.
    """
    is_burst, interpolating_counts = np.zeros(len(train_error), bool), np.cumsum(train_error <= INTERPOLATION_TOLERANCE)
    for start, length in zip(*find_true_runs(train_error > 2 * INTERPOLATION_TOLERANCE), strict=True):
        if interpolating_counts[start] > 2 * length and length <= 0.2 * len(is_burst):
            is_burst[start : start + 2 * length + min(2, len(is_burst) // 20)] = True
    return is_burst
