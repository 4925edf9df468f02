"""`compare_curves`: paired differences of the peak's height, its position and the threshold between two arms.

Each quantity is measured on every run, and the runs' differences give a t interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from skdd.analysis._columns import (
    COUNT_COLUMN,
    check_table,
    get_capacity_direction,
    group_settings,
    resolve_axis,
    resolve_capacity,
    select_axis_rows,
)
from skdd.analysis._curves import Curve, select_complete_runs
from skdd.analysis._methods import METHOD_KEY
from skdd.analysis._smoothing import smooth_curve
from skdd.analysis._tables import AtEpoch, extract_curves
from skdd.analysis._threshold import interpolation_threshold
from skdd.analysis._verdict import classify_curve

_QUANTITIES = ("height", "peak", "threshold")
_COLUMNS = ["reference_value", "value", "difference", "low", "high", "significant", "note"]
# The nominal probability that any interval of a table misses its true difference. It is below 0.05 because the runs'
# differences are not normal: at 0.05, benchmarks/comparison_rates.py measured up to 6.7%.
_FAMILY_ERROR_RATE = 0.03
# A peak's position is the centroid of this top fraction of its height, which varies less than its highest point.
_TIP_FRACTION = 1 / 3
# Positions are compared on a logarithmic scale if the axis spans at least this factor.
_MIN_LOG_SPAN = 16
_TOO_FEW_REPEATS = "fewer than 2 repeats"


@dataclass(frozen=True)
class _Sample:
    """One quantity of one arm: its value for each run label, or a `note` on why it has none.

    `resolution` is the distance between the values that can be measured. `unbounded_signs` has 1 if some run's true
    value lies above the end of the axis, and -1 if it lies below its start.
    """

    values: dict[Any, float] = field(default_factory=dict)
    resolution: float = 0.0
    note: str = ""
    unbounded_signs: frozenset[int] = frozenset()


def compare_curves(
    results: Any,
    by: str,
    along: str = "epoch",
    at_epoch: float | str | None = None,
    *,
    reference: Any = None,
    keys: Sequence[str] | None = None,
    capacity: str = "auto",
    n_val: int | None = None,
    metric: str | None = None,
    greater_is_better: bool | None = None,
) -> pd.DataFrame:
    """Compare the peak's height, its position and the threshold between the arms of a setting.

    Runs with the same repeat, fold or seed are paired. All intervals of the table hold together with at least 95%
    confidence.

    Parameters
    ----------
    results : DataFrame or DoubleDescentCurve
        A table as in :func:`summarize`, or a fitted sweep. Each arm needs at least two repeats.
    by : str
        The setting whose values are the arms. Along ``n_trainable_params`` it may be ``"method"``.
    along, at_epoch, capacity, n_val, metric, greater_is_better
        As in :func:`summarize`, with one `at_epoch` at most. The default metric is ``val_error``, or the sweep's.
    reference : default=None
        The value of `by` that the other arms are compared with. None takes the first in the table.
    keys : list of str, default=None
        The columns that identify a curve. None infers them. Each combination of them is compared separately.

    Returns
    -------
    DataFrame
        A row for each other setting, arm and ``quantity`` (``"height"``, ``"peak"`` or ``"threshold"``), with
        ``reference``, ``reference_value``, ``value``, their ``difference``, its interval from ``low`` to ``high``,
        whether it is ``significant``, and a ``note`` on a value that is missing or only a bound.

    Examples
    --------
    >>> errors = {"a": [0.3, 0.4, 0.3, 0.2], "b": [0.3, 0.35, 0.3, 0.2]}
    >>> table = pd.concat(
    ...     pd.DataFrame({"model": model, "seed": seed, "width": [1, 2, 3, 4], "val_error": errors[model]})
    ...     for model in errors
    ...     for seed in range(3)
    ... )
    >>> compare_curves(table, by="model").round(3).loc[0, ["quantity", "difference", "significant"]].tolist()
    ['height', np.float64(-0.05), np.True_]
    """
    options: dict[str, Any] = {"metric": metric or "val_error"}
    if hasattr(results, "_get_analysis_inputs"):
        sweep = results
        results, options = sweep._get_analysis_inputs(metric)
        n_val = n_val or sweep.n_val_
    options |= {
        name: value for name, value in {"by": keys, "greater_is_better": greater_is_better}.items() if value is not None
    }
    along, curves = _extract_arms(results, by, along, at_epoch, options)
    reference = curves[0].setting[by] if reference is None else reference
    pairs = _find_arm_pairs(curves, by, reference)
    # Bonferroni's correction, over every row of the table.
    level = _FAMILY_ERROR_RATE / (len(_QUANTITIES) * len(pairs))
    rows = [
        arm.setting | {"reference": reference, "quantity": quantity} | row
        for first, arm in pairs
        for quantity, row in _compare_pair(first, arm, along, capacity, n_val, level).items()
    ]
    if all(row["note"] == _TOO_FEW_REPEATS for row in rows if row["quantity"] == "height"):
        raise ValueError(f"compare_curves needs at least 2 repeats with results in each arm of by={by!r}.")
    table = pd.DataFrame(rows)
    return table.reindex(columns=[*table.columns.difference(_COLUMNS, sort=False), *_COLUMNS])


def _extract_arms(
    table: pd.DataFrame, by: str, along: str, at_epoch: AtEpoch, options: dict[str, Any]
) -> tuple[str, list[Curve]]:
    """Validate the arguments, and return the axis and the curves, all at the same epoch."""
    if not isinstance(by, str):
        raise TypeError(f"by must be the name of one column; got {by!r}.")
    if pd.api.types.is_list_like(at_epoch):
        raise ValueError(f"at_epoch must be one epoch, 'best', 'last' or None; got {at_epoch!r}.")
    check_table(table, [] if (by, along) == (METHOD_KEY, COUNT_COLUMN) else [by])
    along = resolve_axis(table.drop(columns=by, errors="ignore"), along)
    if by == along:
        raise ValueError(f"by and along must differ; both are {by!r}.")
    table, options = select_axis_rows(table, along), options | {"fixed_keys": [by] * (by in table)}
    curves = extract_curves(table, along, at_epoch, **options).curves
    if curves[0].x.dtype.kind not in "iuf":
        raise ValueError(f"along={along!r} must be an ordered axis, but its values are not all numbers.")
    if by not in curves[0].setting:
        raise ValueError(f"by={by!r} must have at least 2 values; the curves along {along} have one.")
    epochs = {curve.epoch for curve in curves if curve.values is not None}
    if len(epochs) > 1:
        common_epoch = min(epoch for epoch in epochs if epoch is not None and not isinstance(epoch, str))
        curves = extract_curves(table, along, common_epoch, **options).curves
    return along, curves


def _find_arm_pairs(curves: list[Curve], by: str, reference: Any) -> list[tuple[Curve, Curve]]:
    """Return (the reference's curve, another arm's curve) for each pair that agrees in the other settings."""
    settings = [curve.setting for curve in curves]
    arms = list(dict.fromkeys(setting[by] for setting in settings))
    if reference not in arms:
        raise ValueError(f"reference must be one of the values of {by}, {arms}; got {reference!r}.")
    # A setting with one value per arm, such as each model's own lr, is part of the arm.
    arm_keys = [
        key for key in settings[0] if len({(str(setting[by]), str(setting[key])) for setting in settings}) == len(arms)
    ]
    is_reference = [arms.index(setting[by]) == arms.index(reference) for setting in settings]
    pairs = [
        (curves[first], curves[other])
        for group in group_settings(settings, arm_keys)
        for first in group
        for other in group
        if is_reference[first] and not is_reference[other]
    ]
    if not pairs:
        raise ValueError(
            f"No curve differs from one with {by}={reference!r} in {by} only. The values of {by} are {arms}, and the "
            f"settings are {list(settings[0])}."
        )
    return pairs


def _compare_pair(
    first: Curve, second: Curve, along: str, capacity: str, n_val: int | None, level: float
) -> dict[str, dict[str, Any]]:
    """Return the row of each quantity, for `second` minus `first`, with intervals of coverage 1 - `level`."""
    if first.values is None or second.values is None:
        return dict.fromkeys(_QUANTITIES, _compute_interval(_Sample(), _Sample(), level))
    min_change = first.metric.get_min_change(first.values)
    if first.is_time_axis:
        # The fall after a peak grows with the training length, so compare over the epochs that both arms have.
        end = max(min(first.trend.end, second.trend.end), first.trend.x[0], second.trend.x[0])
        first, second = first.select_points(first.x <= end), second.select_points(second.x <= end)
    capacity, points = resolve_capacity(along, capacity), np.union1d(first.x, second.x)
    is_log = bool(0 < _MIN_LOG_SPAN * points[0] <= points[-1])
    arms, has_same_points = (first, second), np.array_equal(first.x, second.x)
    heights, peaks = zip(*(_measure_peak(arm, along, capacity, n_val, is_log) for arm in arms), strict=True)
    # An arm with more points, as after refinement, gets closer to the tip, so compare heights at the shared points.
    common_x = np.intersect1d(first.trend.x, second.trend.x)
    has_common_points = 2 * len(common_x) >= max(min(len(first.x), len(second.x)), 6)
    if has_common_points and not has_same_points:
        shared_arms = (arm.select_points(np.isin(arm.x, common_x)) for arm in arms)
        heights = tuple(_measure_peak(arm, along, capacity, n_val, is_log)[0] for arm in shared_arms)
    rows = {"height": _compute_interval(heights[0], heights[1], level, min_margin=min_change)}
    if not (has_common_points or has_same_points or rows["height"]["note"]):
        rows["height"]["note"] = "measured at different points"
    thresholds = [_measure_threshold(arm, capacity, is_log) for arm in arms]
    for quantity, (a, b) in {"peak": peaks, "threshold": thresholds}.items():
        # On different grids, equal positions can be measured one step apart in every repeat.
        bias = 0.0 if has_same_points else max(a.resolution, b.resolution)
        rows[quantity] = _compute_interval(a, b, level, bias=bias, is_log=is_log)
    return rows


def _scale_axis(x: Any, is_log: bool) -> np.ndarray:
    return np.log(x) if is_log else np.asarray(x, dtype=float)


def _measure_peak(curve: Curve, along: str, capacity: str, n_val: int | None, is_log: bool) -> tuple[_Sample, _Sample]:
    """Return the runs' peak heights and positions. Without a significant peak, there are no positions."""
    assert curve.values is not None
    is_complete = select_complete_runs(curve.values, curve.is_time_axis)[0]
    labels = [label for label, is_included in zip(curve.run_labels, is_complete, strict=True) if is_included]
    runs = np.array([smooth_curve(run) for run in curve.trend.filled_runs[is_complete]])
    mean, verdict = runs.mean(axis=0), classify_curve(curve, along, capacity, n_val)
    has_peak = verdict.shape in ("double_descent", "bump")
    prominences = mean - np.maximum(np.minimum.accumulate(mean), np.minimum.accumulate(mean[::-1])[::-1])
    top = int(np.argmax(curve.trend.x == verdict.peak) if has_peak else prominences.argmax())
    left, right = int(mean[: top + 1].argmin()), top + int(mean[top:].argmin())
    # Every run is measured at the mean curve's turning points. Its own extremes would count its noise as height.
    heights = runs[:, top] - runs[:, left if mean[left] >= mean[right] else right]
    # An error rate is a multiple of 1 / n_val.
    resolution = 2 / n_val if n_val and curve.metric.is_rate else curve.metric.get_min_change(mean)
    height_sample = _Sample(dict(zip(labels, heights, strict=True)), resolution)
    if not has_peak or heights.mean() <= 0:
        return height_sample, _Sample(note="no significant peak")
    x = _scale_axis(curve.trend.x, is_log)
    inner, steps = slice(left + 1, right), np.gradient(x)
    excess = runs[:, inner] - runs[:, inner].max(axis=1, keepdims=True) + _TIP_FRACTION * heights.mean()
    weights = excess.clip(0) * steps[inner]
    positions = weights @ x[inner] / weights.sum(axis=1)
    return height_sample, _Sample(dict(zip(labels, positions, strict=True)), steps[top])


def _measure_threshold(curve: Curve, capacity: str, is_log: bool) -> _Sample:
    """Return the runs' thresholds. One that lies outside the axis is replaced by that end, as a bound."""
    if curve.train_error is None:
        return _Sample(note="no training error")
    direction, values, steps, unbounded_signs = get_capacity_direction(capacity), {}, [], set()
    for label, run in zip(curve.run_labels, curve.train_error, strict=True):
        if np.isfinite(run).any():
            before, threshold = interpolation_threshold(curve.x, run, capacity=capacity).bracket
            bracket = _scale_axis([x for x in (before, threshold) if x is not None], is_log)
            values[label] = bracket[-1]
            steps.append(np.ptp(bracket))
            if len(bracket) == 1:
                unbounded_signs.add(direction if threshold is None else -direction)
    notes = {direction: "a run never interpolates", -direction: "a run interpolates from the first point"}
    note = ", ".join(notes[sign] for sign in sorted(unbounded_signs))
    return _Sample(values, max(steps, default=0.0), note, frozenset(unbounded_signs))


def _compute_interval(
    first: _Sample, second: _Sample, level: float, min_margin: float = 0.0, bias: float = 0.0, is_log: bool = False
) -> dict[str, Any]:
    """Return the `_COLUMNS` for `second` minus `first`, with a two-sided t interval of coverage 1 - `level`.

    Its half-width is at least `min_margin`, plus `bias`. With `is_log`, the samples hold logarithms.
    """
    note = "; ".join(f"{name}: {arm.note}" for name, arm in {"reference": first, "arm": second}.items() if arm.note)
    if min(len(first.values), len(second.values)) < 2:
        return {"significant": False, "note": note or _TOO_FEW_REPEATS}
    shared_labels = [label for label in first.values if label in second.values]
    is_paired = len(shared_labels) >= 2
    a, b = (
        np.array([sample.values[label] for label in (shared_labels if is_paired else sample.values)])
        for sample in (first, second)
    )
    error, run_count = stats.sem(b - a) if is_paired else np.hypot(stats.sem(a), stats.sem(b)), min(len(a), len(b))
    if not bias:
        # A few rounded differences are often equal by chance, so the error is at least that of the rounding.
        error = max(error, np.hypot(first.resolution, second.resolution) / np.sqrt(12 * run_count))
    margin = max(stats.t.isf(level / 2, run_count - 1) * error, min_margin) + bias
    reference_value, value, low, high = a.mean(), b.mean(), b.mean() - margin, b.mean() + margin
    if is_log:
        with np.errstate(over="ignore"):
            reference_value, value, low, high = np.exp([reference_value, value, low, high])
    open_signs = second.unbounded_signs | {-sign for sign in first.unbounded_signs}
    low, high = (
        -np.inf if -1 in open_signs else low - reference_value,
        np.inf if 1 in open_signs else high - reference_value,
    )
    reference_value, value = (
        np.nan if first.unbounded_signs else reference_value,
        np.nan if second.unbounded_signs else value,
    )
    row = [reference_value, value, value - reference_value, low, high, bool(low > 0 or high < 0), note]
    return dict(zip(_COLUMNS, row, strict=True))
