"""Advice: the change to an experiment that would make its verdict more conclusive.

It names only parameters that can be set, and never extends an axis beyond its range.
"""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from skdd.analysis._columns import (
    COUNT_COLUMN,
    TIME_COLUMNS,
    get_capacity_direction,
    is_capacity_known,
    is_numeric,
    strip_step_prefix,
)
from skdd.analysis._curves import Curve, CurveSet
from skdd.analysis._refinement import Levels, compute_quartile_values, round_freeze_level
from skdd.analysis._smoothing import compute_nanmean
from skdd.analysis._threshold import INTERPOLATION_TOLERANCE
from skdd.analysis._verdict import DoubleDescent, format_axis_value

# A step from a training error above this value to interpolation is coarse, regardless of its length.
_COARSE_TRAIN_ERROR = 0.05
# The valid range of an axis. Any other axis is assumed to end at 0 if none of its values is negative.
_AXIS_RANGES = {"trainable_fraction": (0, 1), "label_noise": (0, 1), "width": (1, np.inf), "n_neighbors": (1, np.inf)}
# Axes that end at the network's last stage.
_LEVEL_AXES = ("freeze_level", "transfer_level")


@dataclass(frozen=True)
class _Axis:
    """The parameter that moves a run along a curve.

    `values` has its value at each point of the curve. `direction` is 1 if capacity increases with it, and else -1.
    `levels` are the network's freeze levels, if they are known.
    """

    key: str
    values: np.ndarray
    direction: int
    is_direction_known: bool
    levels: Levels

    @property
    def name(self) -> str:
        return strip_step_prefix(self.key)

    def describe_extension(self, direction: int) -> str:
        """Return the advice to add higher values for `direction` 1, or lower ones for -1, or "" if there are none."""
        if self.key == COUNT_COLUMN:
            return f"add settings that train {'more' if direction == 1 else 'fewer'} parameters"
        low, high = _AXIS_RANGES.get(self.name, (0 if self.values.min() >= 0 else -np.inf, np.inf))
        if direction == -1:
            return f"add lower values of {self.key}" * bool(self.values.min() > low)
        text = f"add higher values of {self.key}"
        if self.name not in _LEVEL_AXES:
            return text * bool(self.values.max() < high)
        if self.levels is None:
            return f"{text} if the network has more stages"
        return text * (round_freeze_level(self.values.max(), self.levels) < len(self.levels) - 1)


def format_advice(
    table: pd.DataFrame, curve_set: CurveSet, curve: Curve, verdict: DoubleDescent, capacity: str, levels: Levels
) -> str:
    """Return the advice on `curve`, one of the `curve_set` of `table`, or ""."""
    if verdict.shape == "double_descent":
        return "Add repeats to confirm it." * verdict.tentative
    axis = _resolve_axis(table, curve_set, curve, capacity, levels)
    coarse_step_advice = _describe_coarse_step(curve, axis, capacity, _can_refine(table, curve_set))
    if verdict.shape == "inconclusive":
        return f"Run {verdict.required_repeats} repeats in all. {coarse_step_advice}".rstrip()
    if len(curve.trend.x) < 3:
        return f"A verdict takes at least three values of {axis.key}. {coarse_step_advice}".rstrip()
    if verdict.shape == "overfitting" and axis.name == "train_size":
        # The rise is measured toward larger training sets, which is toward lower capacity.
        return _join_actions("A second descent may lie further on", axis.describe_extension(1))
    if coarse_step_advice:
        return coarse_step_advice

    if curve.train_error is not None and verdict.threshold is None:
        return _describe_missing_threshold(curve_set, curve, axis)
    if curve.train_error is not None and curve.find_threshold_step(capacity) is None:
        return _describe_early_threshold(axis)
    if verdict.shape == "bump":
        return ""
    if verdict.shape == "overfitting" and axis.key in TIME_COLUMNS:
        return "A second descent may come later: train longer."
    if verdict.shape == "overfitting":
        extension, longer_training = (
            axis.describe_extension(axis.direction),
            _describe_longer_training(curve_set, curve, axis),
        )
        return _join_actions("A second descent may lie further on", extension or "use fewer samples", longer_training)
    causes = {"label_noise": "label noise", "train_size": "more samples"}
    causes_text = " and ".join(text for name, text in causes.items() if name != axis.name)
    return f"A smaller peak would need more repeats to show; {causes_text} can make peaks larger."


def _resolve_axis(table: pd.DataFrame, curve_set: CurveSet, curve: Curve, capacity: str, levels: Levels) -> _Axis:
    """Return the curve's axis. A parameter count cannot be set, so return the numeric setting that alone varies it."""
    along = curve_set.along
    if along == COUNT_COLUMN and len(curve.x) > 1:
        keys = [key for key in table if key != along and (key in curve_set.keys or is_capacity_known(key))]
        rows = table.drop_duplicates([*keys, along]).reset_index(drop=True)
        for key in (key for key in keys if key not in curve.setting):
            other_values = [rows[other] for other in keys if other != key] or np.zeros(len(rows))
            for _, group in rows.groupby(other_values, sort=False, dropna=False, observed=True):
                numbers = pd.to_numeric(group[key], errors="coerce").groupby(group[along]).first()
                values = numbers.reindex(curve.x).to_numpy(float)
                if np.isfinite(values).all() and values[0] != values[-1]:
                    return _Axis(key, values, 1 if values[0] < values[-1] else -1, True, levels)
    return _Axis(along, curve.x, get_capacity_direction(capacity), is_capacity_known(along), levels)


def _can_refine(table: pd.DataFrame, curve_set: CurveSet) -> bool:
    """Whether `refine` would add values along the axis, which requires that no numeric setting has more values."""
    counts = [table[key].nunique() for key in curve_set.keys if key in table and is_numeric(table[key])]
    return curve_set.along != COUNT_COLUMN and table[curve_set.along].nunique() >= max(counts, default=0)


def _join_actions(finding: str, *actions: str) -> str:
    """Return a sentence with `finding` and the alternative `actions` that are not empty."""
    *others, last = filter(None, actions)
    return f"{finding}: {', '.join(others)}{', or ' * bool(others)}{last}."


def _describe_longer_training(curve_set: CurveSet, curve: Curve, axis: _Axis) -> str:
    """Return how to compare the runs of a curve along a parameter at a later epoch, or "" if they have no epochs."""
    if curve.epoch is None or axis.name in ("epochs", "max_epochs"):
        return ""
    common_end = min(other.x[-1] for other in curve_set.time_curves)
    has_later_epochs = curve.epoch == "best" if isinstance(curve.epoch, str) else curve.epoch < common_end
    return "pass at_epoch='last'" if has_later_epochs else "train longer"


def _describe_missing_threshold(curve_set: CurveSet, curve: Curve, axis: _Axis) -> str:
    """Return the advice on a curve whose training error does not stay within the tolerance."""
    assert curve.train_error is not None
    train_error = compute_nanmean(curve.train_error)
    finding, min_error = "A peak is not ruled out", np.nanmin(train_error)
    has_interpolated = min_error <= INTERPOLATION_TOLERANCE + 1e-9
    if axis.key in TIME_COLUMNS:
        if has_interpolated:
            return _join_actions(finding, "train longer", "lower lr")
        return _join_actions(finding, "train longer", "raise lr", _describe_unfreezing(curve_set, curve))

    direction = axis.direction
    if not axis.is_direction_known:
        # The direction of an axis such as lr is only assumed, so follow the training error.
        end_errors = train_error[np.isfinite(train_error)][:: axis.direction][[0, -1]]
        if end_errors[0] <= INTERPOLATION_TOLERANCE + 1e-9:
            extreme, capacity = ("lowest", "decreasing") if direction == 1 else ("highest", "increasing")
            return f"Training interpolates at the {extreme} value of {axis.key}: pass capacity={capacity!r}."
        direction *= 1 if end_errors[1] == min_error else -1 if end_errors[0] == min_error else 0
    extension = axis.describe_extension(direction) if direction else ""
    longer_training = _describe_longer_training(curve_set, curve, axis)
    if extension:
        return _join_actions(finding, extension, longer_training)
    higher_lr = "raise lr" * (curve.epoch is not None and axis.name != "lr" and not has_interpolated)
    return _join_actions(finding, longer_training, higher_lr, "use fewer samples")


def _describe_unfreezing(curve_set: CurveSet, curve: Curve) -> str:
    """Return the advice to train more weights, or to use fewer samples if there is already a run at freeze_level 0."""
    values = {strip_step_prefix(key): float(value) for key, value in curve.setting.items() if isinstance(value, Real)}
    if values.get("trainable_fraction", 1) < 1:
        return "raise trainable_fraction"
    if values.get("lora_rank", -1) >= 0:
        return "raise lora_rank"
    level_key = next((key for key in curve.setting if strip_step_prefix(key) == "freeze_level"), None)
    if level_key is None:
        return "freeze less if anything is frozen"
    return "use fewer samples" if any(other.setting[level_key] == 0 for other in curve_set.curves) else "freeze less"


def _describe_early_threshold(axis: _Axis) -> str:
    """Return the advice on a curve that interpolates from its first point."""
    finding = "Every point interpolates, so the threshold lies outside"
    if axis.key in TIME_COLUMNS:
        return _join_actions(finding, "evaluate earlier", "lower lr", "use more samples")
    harder_data = "add label noise" if axis.name == "train_size" else "use more samples"
    return _join_actions(finding, axis.describe_extension(-axis.direction), harder_data)


def _describe_coarse_step(curve: Curve, axis: _Axis, capacity: str, can_refine: bool) -> str:
    """Return advice on the values to add if the threshold lies within a large step of the grid, and otherwise ""."""
    if axis.key in TIME_COLUMNS or curve.train_error is None or not (step := curve.find_threshold_step(capacity)):
        return ""
    indices = np.searchsorted(curve.x, step)
    before, threshold = axis.values[indices].tolist()
    error, (low, high) = compute_nanmean(curve.train_error)[indices[0]], sorted((before, threshold))
    is_freeze_level = axis.name == "freeze_level"
    is_integer = axis.name not in ("freeze_level", "label_noise") and not (axis.values % 1).any()
    values = compute_quartile_values(low, high, is_integer, axis.levels if is_freeze_level else None, axis.key)
    is_long = high - low >= 1 if axis.name in _LEVEL_AXES else high >= 2 * low
    if not values or not (error > _COARSE_TRAIN_ERROR or is_long):
        return ""
    finding = (
        f"The threshold is crossed in one coarse step, from {axis.key} {format_axis_value(before, axis.key)} "
        f"(training error {error:.1%}) to {format_axis_value(threshold, axis.key)}, and a peak may lie within it"
    )
    if axis.key == COUNT_COLUMN:
        return _join_actions(finding, "add settings whose parameter counts lie between these")
    refinement = ("raise refine" if curve.added_points else "pass refine=3") * can_refine
    return _join_actions(finding, f"add {axis.key} {', '.join(f'{value:.10g}' for value in values)}", refinement)
