"""Selection of the best settings and epoch from a table's curves, and of the settings within their noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from skdd.analysis._columns import DATA_AXES
from skdd.analysis._curves import Curve, CurveSet, estimate_offsets
from skdd.analysis._smoothing import compute_smoothing_radii, estimate_jitter

DETAIL_COLUMNS = ["at_last_epoch", "within_noise", "passed_over"]


@dataclass(frozen=True)
class _Candidate:
    """A setting at its best epoch. Lower is better, and `runs` maps each run's label to its value."""

    setting: dict[str, Any]
    epoch: dict[str, float]
    value: float
    runs: dict[Any, float]
    failed_run_count: int
    at_last_epoch: bool = False
    standard_error: float = 0.0
    mean_over_epochs: float = 0.0


def select_recommendations(curve_set: CurveSet, max_epoch: float = np.inf, n_val: int | None = None) -> pd.DataFrame:
    """Return the best candidate for each train_size and label_noise, with the `DETAIL_COLUMNS`."""
    curve_set = curve_set.selection or curve_set
    groups: dict[str, list[_Candidate]] = {}
    for candidate in _generate_candidates(curve_set, max_epoch):
        groups.setdefault(repr([candidate.setting.get(axis) for axis in DATA_AXES]), []).append(candidate)
    if not groups:
        raise ValueError(f"metric={curve_set.metric.name!r} has no values to select settings by.")
    rows = []
    for candidates in groups.values():
        runs = pd.DataFrame([candidate.runs for candidate in candidates]).to_numpy(dtype=float)
        # Correct for the folds that a setting has not run yet, so that missing a hard fold is no advantage.
        fold_offsets = np.nanmean(np.where(np.isfinite(runs), estimate_offsets(runs.T), np.nan), axis=1)
        values = np.array([candidate.value for candidate in candidates]) - fold_offsets
        # A small validation set gives ties. They are broken by the mean over all epochs.
        order = np.lexsort(
            [
                [other.mean_over_epochs for other in candidates],
                values.round(12),
                [other.failed_run_count for other in candidates],
            ]
        )
        best, others = candidates[order[0]], [candidates[i] for i in order[1:]]
        sampling_error = curve_set.metric.estimate_sampling_error(np.array(best.value), n_val).item()
        tied = [
            other
            for other in others
            if other.failed_run_count == best.failed_run_count and _is_within_noise(best, other, sampling_error, n_val)
        ]
        passed_over = [
            other for other in others if other.failed_run_count > best.failed_run_count and other.value <= best.value
        ]
        details = [
            best.at_last_epoch,
            *([_get_differing_settings(other, best) for other in group] for group in (tied, passed_over)),
        ]
        rows.append(
            {key: best.setting[key] for key in curve_set.keys}
            | best.epoch
            | {curve_set.metric.name: curve_set.metric.sign * best.value}
            | dict(zip(DETAIL_COLUMNS, details, strict=True))
        )
    table = pd.DataFrame(rows)
    return table.sort_values([key for key in curve_set.keys if key in DATA_AXES], kind="stable", ignore_index=True)


def _generate_candidates(curve_set: CurveSet, max_epoch: float) -> Iterator[_Candidate]:
    """Yield each setting at its best epoch up to `max_epoch`, or each point of the curves if there are no epochs."""
    for curve in curve_set.time_curves or curve_set.curves:
        if curve.values is None:
            continue
        trend, point_count = curve.trend, len(curve.trend.x)
        # Jitter cannot be estimated from fewer than 10 points.
        errors = estimate_jitter(trend.raw) / np.sqrt(1 + compute_smoothing_radii(point_count)) * (point_count >= 10)
        if curve_set.time is None:
            # Each value of a data axis gets its own recommendation, so do not smooth along that axis.
            values = trend.raw if curve_set.along in DATA_AXES else trend.smooth_all
            for index, (x, failed_run_count) in enumerate(zip(trend.x.tolist(), curve.failure_counts, strict=True)):
                setting = curve.setting | {curve_set.along: x}
                yield _Candidate(
                    setting,
                    {},
                    values[index],
                    _get_run_values(curve, index),
                    failed_run_count,
                    standard_error=errors[index],
                )
        elif trend.x[0] <= max_epoch:
            index, last_index = curve.find_best_index(max_epoch), np.searchsorted(trend.x, max_epoch, side="right") - 1
            yield _Candidate(
                setting=curve.setting,
                epoch={curve_set.time: trend.x[index].item()},
                value=trend.smooth_all[index],
                runs=_get_run_values(curve, index),
                failed_run_count=curve.failure_counts[index],
                at_last_epoch=bool(0 < index == last_index),
                standard_error=errors[index],
                mean_over_epochs=trend.smooth_all[: last_index + 1].mean(),
            )


def _get_run_values(curve: Curve, index: int) -> dict[Any, float]:
    """Return the finite values of the runs at `index`, by the repr of their labels."""
    values = curve.trend.get_run_values(index)
    return {repr(label): value for label, value in zip(curve.run_labels, values, strict=True) if np.isfinite(value)}


def _is_within_noise(best: _Candidate, other: _Candidate, sampling_error: float, n_val: int | None) -> bool:
    """Whether the 95% interval for the difference contains 0. Repeats with the same fold or seed are paired."""
    differences = np.array([other.runs[label] - value for label, value in best.runs.items() if label in other.runs])
    samples = (
        [differences]
        if len(differences) > 1
        else [np.array(list(candidate.runs.values())) for candidate in (best, other)]
    )
    samples = [sample for sample in samples if len(sample) > 1]
    repeat_margin = np.hypot.reduce(
        [stats.t.ppf(0.975, len(sample) - 1) * sample.std(ddof=1) / np.sqrt(len(sample)) for sample in samples]
    )
    margin = max(repeat_margin, 1.96 * np.hypot(best.standard_error, other.standard_error))
    # Repeats share one validation set, so add its sampling error. Assume its size only if the margin is 0.
    return bool(other.value - best.value <= np.hypot(margin, 1.96 * sampling_error if n_val or not margin else 0))


def _get_differing_settings(candidate: _Candidate, best: _Candidate) -> dict[str, Any]:
    """Return the settings in which `candidate` differs from `best`."""
    return {key: value for key, value in candidate.setting.items() if repr(value) != repr(best.setting[key])}
