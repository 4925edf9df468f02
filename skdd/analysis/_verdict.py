"""The verdict on one curve: its shape, and whether its peak is at the interpolation threshold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skdd.analysis._columns import (
    ASSUMED_N_VAL,
    get_capacity_direction,
    resolve_capacity,
    resolve_metric,
    strip_step_prefix,
    validate_curve,
)
from skdd.analysis._curves import Curve
from skdd.analysis._peak_test import SIGNIFICANCE_LEVEL
from skdd.analysis._refinement import find_excluded_points
from skdd.analysis._shape import Shape, find_shape, interpolate_mean
from skdd.analysis._threshold import compute_threshold_range, interpolation_threshold

# With at least this many points, one run meets the error rates in docs/verdicts.md.
_MIN_RELIABLE_LENGTH = 50
# Real peaks are at least 1.5 percentage points high, which is 6 times the minimum effect size.
_SMALL_PEAK_FACTOR = 6


@dataclass(frozen=True)
class DoubleDescent:
    """A verdict on one curve. Its ``str`` is the `reason`.

    For a score, read "worse" for "higher": its peak is a dip.

    Attributes
    ----------
    shape : {"double_descent", "bump", "inconclusive", "overfitting", "monotone"}
        A peak that is not known to lie away from the interpolation threshold; a peak that does, or that ends at a
        change of the learning rate; a double descent that misses significance, with a `p_value` of at most 0.2; a
        rise with no fall after it; or no rise.
    valley : float or None
        Where the rise starts.
    peak : float or None
        Where a double descent, a bump or an inconclusive peak is highest.
    height : float
        The peak's prominence: the smaller of `rise` and `fall`. For overfitting it is the rise; otherwise 0.
    rise, fall : float
        Of the smoothed curve, from the valley and after the peak; 0 where there is none.
    threshold : float or None
        Where training starts to interpolate, if the training error was given and it does.
    near_interpolation : bool or None
        Whether the peak is near the interpolation threshold. None without a peak or a training error.
    best, best_error : float
        Where the smoothed curve is best, and its value there.
    noise : float
        The approximate height at which a peak becomes significant.
    reason : str
        The verdict in words, with its `caveats`.
    p_value : float
        The p-value of the null hypothesis that the curve has no peak. A peak requires 0.05 or less.
    height_interval : tuple or None
        An approximate 95% interval for `height`. None for a monotone curve.
    threshold_interval : tuple or None
        The range of the per-repeat thresholds, infinite on one side if some never interpolate. None for one run.
    tentative : bool
        Whether the verdict is based on one short run that cannot settle it.
    caveats : tuple of str
        What makes a peak a bump, and what the verdict could not take into account.
    required_repeats : int or None
        For an inconclusive peak, about how many repeats in all would detect a peak of that size with a probability
        of 80%. None for the other shapes.
    """

    shape: str
    valley: float | None
    peak: float | None
    height: float
    rise: float
    fall: float
    threshold: float | None
    near_interpolation: bool | None
    best: float
    best_error: float
    noise: float
    reason: str
    p_value: float
    height_interval: tuple[float, float] | None
    threshold_interval: tuple[float, float] | None
    tentative: bool
    caveats: tuple[str, ...]
    required_repeats: int | None = None

    def __str__(self) -> str:
        return self.reason


def find_double_descent(
    x: Any,
    val_error: Any,
    train_error: Any = None,
    *,
    n_val: int | None = None,
    capacity: str = "increasing",
    jitter: float = 0.0,
    lr: Any = None,
    metric: str = "val_error",
    greater_is_better: bool | None = None,
) -> DoubleDescent:
    """Classify the shape of a validation curve. The result is deterministic.

    Parameters
    ----------
    x : array-like of shape (points,)
        Epochs, widths, freeze levels or another axis, in any order.
    val_error : array-like of shape (points,) or (repeats, points)
        Error rates from 0 to 1, or the values of `metric`. NaN marks a missing one.
    train_error : array-like of shape (points,) or (repeats, points), default=None
        Error rates, used to locate the peak relative to the interpolation threshold.
    n_val : int, default=None
        The number of validation samples. It sets the prior noise of a curve that is too short to estimate it from.
    capacity : {"increasing", "decreasing"}, default="increasing"
        How the model's capacity changes as `x` grows. It decreases along a freeze level.
    jitter : float, default=0.0
        A lower bound on the standard deviation of one run's value, such as that between epochs.
    lr : array-like of shape (points,), default=None
        The learning rate at each epoch, to distinguish a bump that a schedule causes from a double descent.
    metric, greater_is_better
        What `val_error` holds, as in :func:`summarize`.

    Returns
    -------
    DoubleDescent

    Examples
    --------
    >>> errors = [0.652, 0.673, 0.675, 0.685, 0.609]
    >>> verdict = find_double_descent([2, 4, 5, 6, 7], errors, n_val=4000, capacity="decreasing")
    >>> verdict.shape, verdict.peak
    ('double_descent', 6)
    """
    points, values = validate_curve(x, val_error, metric)
    curve = Curve(
        setting={},
        x=points,
        metric=resolve_metric(metric, greater_is_better, values),
        values=values,
        train_error=None if train_error is None else validate_curve(x, train_error, "train_error")[1],
        lr=None if lr is None else validate_curve(x, lr, "lr")[1],
        is_time_axis=get_capacity_direction(capacity) == 1,
        jitter=jitter,
    )
    return classify_curve(curve, "", capacity, n_val)


def classify_curve(curve: Curve, along: str, capacity: str = "auto", n_val: int | None = None) -> DoubleDescent:
    """Return the verdict on `curve`, whose axis is named `along`. The parameters are as in `summarize`."""
    if n_val is not None and not n_val >= 1:
        raise ValueError(f"n_val must be None or >= 1; got {n_val!r}.")
    capacity, threshold, threshold_interval = resolve_capacity(along, capacity), None, None
    if curve.train_error is not None:
        threshold = interpolation_threshold(curve.x, curve.train_error, capacity=capacity).value
        threshold_interval = (
            None if threshold is None else compute_threshold_range(curve.x, curve.train_error, capacity)
        )
    direction, threshold_step = get_capacity_direction(capacity), curve.find_threshold_step(capacity)
    points = np.flatnonzero(~np.isin(curve.trend.x, find_excluded_points(curve, capacity, along)))
    shape = find_shape(curve, points[::direction], threshold_step, n_val)
    if shape.p_value > SIGNIFICANCE_LEVEL and strip_step_prefix(along) == "train_size":
        # A higher error with fewer samples is not overfitting, so test for a rise with increasing train_size.
        ascending_shape = find_shape(curve, points, threshold_step, n_val)
        if shape.name != "inconclusive" or ascending_shape.p_value <= SIGNIFICANCE_LEVEL:
            shape = ascending_shape

    has_peak, trend, best_index = shape.upper_half is not None, curve.trend, curve.find_best_index()
    height = min(shape.rise, shape.fall) if has_peak else shape.rise
    is_uncertain = (
        height < 2 * shape.critical_change
        if has_peak
        else shape.critical_change > _SMALL_PEAK_FACTOR * curve.metric.get_min_change(trend.raw)
    )
    tentative = len(trend.runs) == 1 and len(trend.x) < _MIN_RELIABLE_LENGTH and bool(is_uncertain or len(trend.x) < 3)
    caveats = _list_caveats(curve, shape, tentative, n_val)
    return DoubleDescent(
        shape=shape.name,
        valley=shape.valley,
        peak=shape.top if has_peak else None,
        height=height,
        rise=shape.rise,
        fall=shape.fall,
        threshold=threshold,
        near_interpolation=shape.cause not in ("early", "late") if has_peak and curve.train_error is not None else None,
        best=trend.x[best_index].item(),
        best_error=curve.metric.sign * float(curve.selection_values[best_index]),
        noise=shape.critical_change,
        reason=" ".join([_describe_shape(curve, shape, along), *caveats]),
        p_value=shape.p_value,
        height_interval=None if shape.top is None else (max(height - shape.margin, 0.0), height + shape.margin),
        threshold_interval=threshold_interval,
        tentative=tentative,
        caveats=caveats,
        required_repeats=shape.required_repeats,
    )


def format_axis_value(value: float, along: str) -> str:
    """Format a value of the axis `along`. A parameter count is an integer with thousands separators."""
    return format(value, ",.0f" if along == "n_trainable_params" else "g")


def _describe_shape(curve: Curve, shape: Shape, along: str) -> str:
    """Return the sentence that states the shape and its size."""
    metric, point_count = curve.metric, len(curve.trend.x)
    rise_verb, fall_verb, peak_noun = (
        ("falls", "rises", "dip") if metric.greater_is_better else ("rises", "falls", "peak")
    )
    noise, rise, fall = map(metric.format_change, (shape.critical_change, shape.rise, shape.fall))
    if shape.valley is None or shape.top is None:
        if point_count < 3:
            return f"No {peak_noun} can show on {point_count} point{'s' * (point_count - 1)}."
        return f"No {peak_noun}: the {metric.label} never {rise_verb} beyond its noise of {noise}."
    rise_text = f"the {metric.label} {rise_verb} by {rise} from {format_axis_value(shape.valley, along)}"
    if shape.upper_half is None:
        return f"Overfitting: {rise_text}, with no second descent beyond the noise of {noise}."
    p_value_text = "p < 0.001" if shape.p_value < 0.001 else f"p = {shape.p_value:.2g}"
    peak_text = f"{peak_noun} at {format_axis_value(shape.top, along)}, then {fall_verb} by {fall}"
    if shape.name == "inconclusive":
        return (
            f"Inconclusive: {rise_text} to a possible {peak_text}, which misses significance ({p_value_text}). "
            f"About {shape.required_repeats} repeats would settle it."
        )
    name = "Double descent" if shape.name == "double_descent" else "Bump"
    return f"{name}: {rise_text} to a {peak_text} ({p_value_text})."


def _list_caveats(curve: Curve, shape: Shape, tentative: bool, n_val: int | None) -> tuple[str, ...]:
    """Return the sentences on why a peak is a bump, and on the limits of the verdict."""
    trend, caveats, has_peak = curve.trend, [], shape.upper_half is not None
    if shape.cause == "schedule":
        caveats.append("The bump ends at a change of the learning rate.")
    elif shape.cause == "late":
        caveats.append("The bump is far from interpolation: training had fitted the data long before.")
    elif shape.cause == "early" and curve.train_error is not None and shape.top is not None:
        error = interpolate_mean(curve, curve.train_error, shape.top)
        caveats.append(f"The bump is far from interpolation: the training error there is still {error:.1%}.")
    elif has_peak and curve.train_error is None:
        caveats.append(
            "There is no training error, so the verdict cannot tell whether this is at the interpolation threshold: a "
            "learning-rate schedule or a transient cannot be ruled out."
        )
    if tentative and len(trend.x) >= 3:
        caveats.append(f"Tentative: one short run cannot rule out {'slow noise' if has_peak else 'a small peak'}.")
    if not (shape.is_noise_measured or n_val) and len(trend.runs) == 1 and 3 <= len(trend.x) < _MIN_RELIABLE_LENGTH:
        caveats.append(f"The noise is partly a guess, assuming {ASSUMED_N_VAL:,} validation samples: pass n_val.")
    if trend.has_unequal_lengths:
        caveats.append(f"The runs differ in length: the shape is judged up to {trend.end:g}, on those that get there.")
    return tuple(caveats)
