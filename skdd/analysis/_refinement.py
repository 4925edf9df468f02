"""Grid refinement: the values to add around a threshold or a peak, and which of them the peak test may use."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from skdd.analysis._columns import strip_step_prefix
from skdd.analysis._curves import Curve, Step

# A network's distinct freeze levels in ascending order, or None for another axis.
Levels = Sequence[float] | None


# An added point is tested if it is this fraction of a grid step from the others: halves and quarters, not eighths.
_MIN_RELATIVE_DISTANCE = 1 / 6

_GEOMETRIC_AXES = ("trainable_fraction",)
_INTEGER_AXES = ("lora_rank",)
# On a geometric axis, a step from 0 is divided as if it spanned this factor.
_ZERO_STEP_RATIO = 100


def round_freeze_level(value: float, levels: Sequence[float]) -> int:
    """Return the index in a network's distinct freeze `levels` that freezes the same layers as `value`."""
    return bisect_right(levels, value + 1e-9) - 1


def _find_logarithmic_start(low: float, high: float, along: str) -> float | None:
    """Return the start of the step from `low` to `high` on a logarithmic scale, or None if its scale is linear.

    A step is logarithmic on a geometric axis, and on any axis if it spans more than a factor of 2.
    """
    if strip_step_prefix(along) in _GEOMETRIC_AXES:
        return low or high / _ZERO_STEP_RATIO
    return low if 0 < 2 * low < high else None


def _compute_midpoint(a: float, b: float, is_integer: bool, levels: Levels, along: str) -> float | None:
    """Return the midpoint of `a` and `b`, or None if no value between them gives a different run.

    It is one of `levels` unless that is None. Otherwise it is rounded to an integer, or to a few digits. For a known
    axis `along`, its type overrides `is_integer`.
    """
    low, high = sorted((a, b))
    if levels is not None:
        inner_indices = range(round_freeze_level(low, levels) + 1, round_freeze_level(high, levels))
        # Of two central levels, take the higher, which is cheaper to train.
        return _round_level(levels, inner_indices[len(inner_indices) // 2]) if inner_indices else None
    start, name = _find_logarithmic_start(low, high, along), strip_step_prefix(along)
    midpoint = math.sqrt(start * high) if start else (low + high) / 2
    if name in _INTEGER_AXES or (is_integer and name not in _GEOMETRIC_AXES):
        # A common factor may be needed, as a transformer's width must be a multiple of its heads.
        factor = math.gcd(int(low), int(high))
        unit = factor if high - low > factor else 1
        midpoint = int(min(max(unit * round(midpoint / unit), low + unit), high - unit))
    else:
        midpoint = round(midpoint, 1 - math.floor(math.log10((midpoint - low) or 1)))
    return midpoint if low < midpoint < high else None


def _round_level(levels: Sequence[float], index: int) -> float:
    """Round ``levels[index]`` up to the fewest decimals that freeze the same layers. 4.33 freezes fewer than 13/3."""
    rounded = (math.ceil(levels[index] * 10**digits - 1e-6) / 10**digits for digits in (2, 3, 4))
    return next((value for value in rounded if round_freeze_level(value, levels) == index), levels[index])


def compute_quartile_values(a: float, b: float, is_integer: bool, levels: Levels, along: str) -> list[float]:
    """Return up to three values that divide the step from `a` to `b` evenly, in ascending order."""
    if (midpoint := _compute_midpoint(a, b, is_integer, levels, along)) is None:
        return []
    outer_values = (_compute_midpoint(midpoint, end, is_integer, levels, along) for end in (a, b))
    return sorted([midpoint, *(value for value in outer_values if value is not None)])


def select_next_values(
    curve: Curve,
    capacity: str,
    round_index: int,
    round_count: int,
    is_integer: bool,
    levels: Levels = None,
    along: str = "",
) -> list[tuple[float, str]]:
    """Return the values to add in this refinement round, best first, each with its purpose: "threshold" or "peak".

    The peak lies at the threshold, so the threshold has priority in the first two thirds of the rounds. `along` is the
    name of the axis, which may fix the type and the spacing of its values.
    """
    threshold_step = curve.find_threshold_step(capacity)
    steps = {"threshold": [threshold_step] if threshold_step else [], "peak": _find_peak_steps(curve)}
    purposes = list(steps)[:: 1 if round_index < round_count - round_count // 3 else -1]
    values = (
        (_compute_midpoint(*step, is_integer, levels, along), purpose)
        for purpose in purposes
        for step in steps[purpose]
    )
    # A value whose runs failed is in curve.x but bounds no step, so it would be proposed again.
    return [(value, purpose) for value, purpose in values if value is not None and value not in curve.x]


def _find_peak_steps(curve: Curve) -> list[Step]:
    """Return the steps on both sides of the most prominent point, the relatively longer one first."""
    if curve.values is None:
        return []
    x, values = curve.trend.x.tolist(), curve.trend.raw
    heights = values - np.maximum(np.minimum.accumulate(values), np.minimum.accumulate(values[::-1])[::-1])
    peak_index = int(heights.argmax())
    steps = [(x[peak_index - 1], x[peak_index]), (x[peak_index], x[peak_index + 1])] if heights[peak_index] > 0 else []
    return sorted(steps, key=lambda step: (step[0] - step[1]) / (abs(step[0]) + abs(step[1])))


def find_excluded_points(curve: Curve, capacity: str, along: str) -> list[float]:
    """Return the added points to exclude from the peak test, as runs at close values have correlated noise.

    Points added for a peak were selected by the metric, so they are always excluded. Points added for the threshold
    depend only on the training error: the nearest to it is tested, as are those far enough from other tested points.
    """
    grid = curve.trend.x[~np.isin(curve.trend.x, list(curve.added_points))]
    if not curve.added_points or len(grid) < 2:
        return []
    tested, pending = list(grid), {x for x, purpose in curve.added_points.items() if purpose == "threshold"}

    def compute_relative_distance(x: float) -> float:
        """Return the distance to the nearest tested point, as a fraction of the grid step around `x`."""
        after = np.searchsorted(grid, x).clip(1, len(grid) - 1)
        low, high = grid[after - 1 : after + 1]
        start = _find_logarithmic_start(low, high, along) if x > 0 else None
        neighbors = np.array([other for other in tested if low <= other <= high])
        if start:
            return np.abs(np.log(neighbors[neighbors > 0] / x)).min() / np.log(high / start)
        return np.abs(neighbors - x).min() / (high - low)

    # Add the most distant points first, so that further refinement never removes a tested point.
    while (
        pending
        and compute_relative_distance(farthest := max(sorted(pending), key=compute_relative_distance))
        >= _MIN_RELATIVE_DISTANCE
    ):
        tested.append(farthest)
    if pending and (step := curve.find_threshold_step(capacity)):
        tested.append(min(sorted(pending), key=lambda x: abs(x - step[1])))
    return [x for x in curve.added_points if x not in tested]
