"""`summarize`: the verdicts and recommendations for a table of curves, and their text."""

import html
import textwrap
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from skdd.analysis._advice import format_advice
from skdd.analysis._columns import (
    DATA_AXES,
    check_table,
    find_varying_keys,
    format_setting,
    is_numeric,
    resolve_axis,
    resolve_capacity,
    select_axis_rows,
)
from skdd.analysis._curves import Curve
from skdd.analysis._smoothing import compute_nanmean
from skdd.analysis._tables import AtEpoch, CurveSet, extract_curves, parse_at_epoch, select_recommendations
from skdd.analysis._threshold import INTERPOLATION_TOLERANCE
from skdd.analysis._verdict import DoubleDescent, classify_curve, format_axis_value

_NO_RESULT = "No verdict: its runs have no result, as when they fail."
_MAX_LINES, _MAX_NAMES = 12, 6
_MIN_RELIABLE_N_VAL = 100
_SHAPE_LABELS = {
    "double_descent": "double descent",
    "bump": "a bump",
    "inconclusive": "inconclusive",
    "overfitting": "overfitting",
    "monotone": "no peak",
}

Verdicts = list[DoubleDescent | None]

_VERDICT_COLUMNS = ["threshold", "shape", "valley", "peak", "height", "best", "best_error", "reason"]
_INTERVAL_COLUMNS = ["height_low", "height_high", "threshold_low", "threshold_high"]
_COLUMNS = [*_VERDICT_COLUMNS, "advice", "p_value", *_INTERVAL_COLUMNS, "tentative", "required_repeats"]


class Summary(pd.DataFrame):
    """A DataFrame with a row per curve. It prints the conclusions first, then the table and its caveats.

    Attributes
    ----------
    text : str
        The conclusions and caveats, without the table.
    recommendations : DataFrame
        The rows of :func:`best_settings`, with ``at_last_epoch``, and lists of the other settings that are
        ``within_noise`` of the best or were ``passed_over`` because a run failed.
    """

    _metadata: ClassVar[list[str]] = ["_along", "_answer", "_notes", "recommendations"]
    _along: str = ""
    _answer: str = ""
    _notes: str = ""
    recommendations: Any = None

    @property
    def text(self) -> str:
        return f"{self._answer}\n\n{self._notes}"

    def _get_brief_table(self) -> pd.DataFrame:
        """Return the columns to print: no sentences, intervals or empty columns."""
        brief = pd.DataFrame(self).drop(columns=["reason", "advice", "tentative", *_INTERVAL_COLUMNS], errors="ignore")
        brief = brief.dropna(axis=1, how="all")
        if self._along == "n_trainable_params":
            for name in brief.columns.intersection(["threshold", "valley", "peak", "best"]):
                brief[name] = [
                    "-" if pd.isna(value) else format_axis_value(value, self._along) for value in brief[name]
                ]
        return brief

    def __repr__(self) -> str:
        if len(self) == 1:
            # The text for a single curve already contains every value of its row.
            return self.text
        formatters = {"p_value": "{:.3f}".format, "height": "{:.3g}".format, "best_error": "{:.4g}".format}
        table = self._get_brief_table().to_string(
            index=False, na_rep="-", formatters=formatters, float_format="{:g}".format, max_rows=60
        )
        return f"{self._answer}\n\n{table}\n\n{self._notes}"

    def _repr_html_(self) -> str:
        table = self._get_brief_table().to_html(max_rows=60, na_rep="-")
        return f"<pre>{html.escape(self._answer)}</pre>{table}<pre>{html.escape(self._notes)}</pre>"


def summarize(
    table: pd.DataFrame,
    along: str = "epoch",
    at_epoch: AtEpoch = None,
    capacity: str = "auto",
    *,
    by: Sequence[str] | str | None = None,
    n_val: int | None = None,
    metric: str = "val_error",
    greater_is_better: bool | None = None,
    levels: Sequence[float] | None = None,
) -> Summary:
    """Classify each curve in a table, and recommend settings.

    Parameters
    ----------
    table : DataFrame
        A row per run and point, with the columns `along`, `metric` and, if known, ``train_error`` and ``lr``. Runs
        that differ only in ``repeat``, ``split``, ``seed`` or ``fold`` are repeats of one curve.
    along : str, default="epoch"
        The axis. In a table without epochs, the default is ``step``, or else the only numeric setting.
    at_epoch : int, "best", "last" or list of these, default=None
        Along a parameter, the epoch at which the smoothed runs are compared: a fixed one, or each setting's best or
        last. None uses the latest epoch that the settings have in common.
    capacity : {"auto", "increasing", "decreasing"}, default="auto"
        ``"auto"`` is decreasing for ``freeze_level``, ``train_size``, ``label_noise``, ``weight_decay``, ``alpha``,
        ``n_neighbors`` and ``min_samples_leaf``.
    by : list of str, default=None
        The columns that identify a curve. None infers them, excluding measurements.
    n_val : int, default=None
        The number of validation samples.
    metric : str, default="val_error"
        The numeric column to analyze.
    greater_is_better : bool, default=None
        None infers it from the name: False for errors and losses, True for accuracies and scikit-learn's scorers.
    levels : list of float, default=None
        The network's distinct freeze levels, in order, from which the advice suggests values. None uses quartiles.

    Returns
    -------
    Summary
        The settings, then ``threshold``, ``shape``, ``valley``, ``peak``, ``height``, ``best``, ``best_error`` (the
        metric at ``best``), ``reason``, ``advice``, ``p_value``, ``height_low``, ``height_high``, ``threshold_low``,
        ``threshold_high``, ``tentative`` and ``required_repeats``.

    Examples
    --------
    >>> table = pd.DataFrame({"width": [1, 2, 4, 8, 16], "val_error": [0.4, 0.3, 0.38, 0.28, 0.25]})
    >>> summarize(table, along="width", n_val=2000)["peak"].tolist()
    [4.0]
    """
    check_table(table)
    along = resolve_axis(table, along)
    table = select_axis_rows(table, along)
    if along in table and len(table) and not is_numeric(table[along]):
        raise ValueError(
            f"along={along!r} must be an ordered axis, but its values are not all numbers. Plot it, or call "
            "best_settings."
        )
    curve_set = extract_curves(table, along, at_epoch, by=by, metric=metric, greater_is_better=greater_is_better)
    capacity = resolve_capacity(along, capacity)
    verdicts = [
        None if curve.values is None else classify_curve(curve, along, capacity, n_val) for curve in curve_set.curves
    ]
    rows = []
    for curve, verdict in zip(curve_set.curves, verdicts, strict=True):
        row = curve.setting | ({} if curve.epoch is None else {str(curve_set.time): curve.epoch})
        if verdict is None:
            rows.append(row | {"reason": _NO_RESULT})
        else:
            advice = format_advice(table, curve_set, curve, verdict, capacity, levels)
            rows.append(row | _get_verdict_fields(verdict) | {"advice": advice})
    results = pd.DataFrame(rows)
    results = results.reindex(columns=[*results.columns.difference(_COLUMNS, sort=False), *_COLUMNS])
    optional_columns = ["threshold", "valley", "peak", *_INTERVAL_COLUMNS, "required_repeats"]
    summary = Summary(results.astype(dict.fromkeys(optional_columns, float)))
    summary._along = along

    max_epoch = max(float(epoch) if isinstance(epoch, Real) else np.inf for epoch in parse_at_epoch(at_epoch))
    summary.recommendations = select_recommendations(curve_set, max_epoch, n_val)
    summary._answer = _format_answer(curve_set, verdicts, summary.recommendations)
    summary._notes = _format_notes(curve_set, verdicts, summary["advice"].tolist(), summary.recommendations, n_val)
    return summary


def _get_verdict_fields(verdict: DoubleDescent) -> dict[str, Any]:
    """Return the summary columns that come from `verdict`."""
    bounds = [*(verdict.height_interval or (None, None)), *(verdict.threshold_interval or (None, None))]
    fields = {name: getattr(verdict, name) for name in (*_VERDICT_COLUMNS, "p_value", "tentative", "required_repeats")}
    return fields | dict(zip(_INTERVAL_COLUMNS, bounds, strict=True))


def _format_answer(curve_set: CurveSet, verdicts: Verdicts, recommendations: pd.DataFrame) -> str:
    """Return the text before the table: the shapes of the curves, and the recommended settings."""
    first = verdicts[0]
    if len(verdicts) == 1 and first is not None:
        epoch = curve_set.curves[0].epoch
        epoch_text = "" if epoch is None else f", at {format_epoch(epoch, str(curve_set.time))}"
        lines = [f"Along {curve_set.along}{epoch_text}. {first.reason}{_format_intervals(curve_set, first)}"]
    else:
        counts = Counter(verdict.shape for verdict in verdicts if verdict)
        counts_text = ", ".join(
            f"{phrase} in {counts[shape]}" for shape, phrase in _SHAPE_LABELS.items() if counts[shape]
        )
        lines = [
            f"Along {curve_set.along}, of {len(verdicts)} curves of the {curve_set.metric.label}: "
            f"{counts_text or 'no verdict'}."
        ]
    rows = recommendations.to_dict("records")
    if curve_set.along in DATA_AXES and curve_set.time is None and len(verdicts) == 1:
        # The data axis is the only setting, so recommend its best value.
        best = min(rows, key=lambda row: curve_set.metric.sign * row[curve_set.metric.name])
        recommendation_lines = [_format_recommendation(curve_set, best, fixed_keys=[])]
    else:
        recommendation_lines = [
            _format_recommendation(curve_set, row, fixed_keys=[key for key in curve_set.keys if key in DATA_AXES])
            for row in rows
        ]
    return _wrap_lines([*lines, *_truncate_lines(recommendation_lines, "recommendations")])


def format_epoch(epoch: float | str, time: str = "epoch") -> str:
    """Format a value of `at_epoch`, as in "epoch 20" or "each setting's best epoch"."""
    return f"each setting's {epoch} {time}" if isinstance(epoch, str) else f"{time} {epoch:g}"


def _format_intervals(curve_set: CurveSet, verdict: DoubleDescent) -> str:
    """Return the sentences on the height's interval and on the threshold."""
    text = ""
    if verdict.peak is not None and verdict.height_interval:
        low, high = map(curve_set.metric.format_change, verdict.height_interval)
        text += f" The 95% interval for the height is {low.removesuffix(' points')} to {high}."
    if verdict.threshold is not None:
        threshold, first, last = (
            format_axis_value(value, curve_set.along) if np.isfinite(value) else "never"
            for value in (verdict.threshold, *(verdict.threshold_interval or (0, 0)))
        )
        range_text = f" ({first} to {last} over the repeats)" * (first != last)
        text += f" Interpolation starts at {curve_set.along} {threshold}{range_text}."
    return text


def _format_recommendation(curve_set: CurveSet, row: dict[str, Any], fixed_keys: list[str]) -> str:
    """Return the text for one row of the recommendations. `fixed_keys` are stated as conditions, not as choices."""
    fixed_settings = format_setting({key: row[key] for key in fixed_keys})
    choice = _format_choice({key: row[key] for key in curve_set.varying_keys if key not in fixed_keys})
    length = f"{row[curve_set.time]:.10g} {curve_set.time}{'s' * (row[curve_set.time] != 1)}" if curve_set.time else ""
    action = " for ".join(filter(None, [choice, length])) or "these settings"
    value = format(row[curve_set.metric.name], ".3f" if curve_set.metric.is_rate else ".4g")
    text = f"{f'With {fixed_settings}, use' if fixed_settings else 'Use'} {action}: {curve_set.metric.label} {value}."
    if row["at_last_epoch"]:
        text += f" That is the last {curve_set.time}, so longer training may do better."
    if row["within_noise"]:
        text += f" Within its noise: {_format_list(list(map(_format_choice, row['within_noise'])))}."
    if row["passed_over"]:
        text += f" Passed over, as a run failed: {_format_list(list(map(_format_choice, row['passed_over'])))}."
    return text


def _format_choice(setting: dict[str, Any]) -> str:
    """Format `setting` as `format_setting` does, with thousands separators in a parameter count."""
    return format_setting(
        {key: format_axis_value(value, key) if key == "n_trainable_params" else value for key, value in setting.items()}
    )


def _format_notes(
    curve_set: CurveSet, verdicts: Verdicts, advice: list[str], recommendations: pd.DataFrame, n_val: int | None
) -> str:
    """Return the text after the table. Each note appears once, after the settings of the curves that it applies to."""
    settings = [curve.setting | {str(curve_set.time): curve.epoch} for curve in curve_set.curves]
    keys = find_varying_keys(settings)
    curves_by_note: dict[str, list[str]] = {}
    for curve, setting, verdict, curve_advice in zip(curve_set.curves, settings, verdicts, advice, strict=True):
        notes = [_NO_RESULT]
        if verdict is not None:
            interpolation_note = " ".join(
                filter(None, [_describe_interpolation(curve, verdict, len(verdicts) == 1), curve_advice])
            )
            notes = [
                *verdict.caveats * (len(verdicts) > 1),
                _describe_missing_runs(curve, curve_set.along),
                interpolation_note,
            ]
        for note in filter(None, notes):
            curves_by_note.setdefault(note, []).append(format_setting({key: setting[key] for key in keys}))
    lines = [
        text if len(names) == len(verdicts) else f"[{_format_list(names)}] {text}"
        for text, names in curves_by_note.items()
    ]
    lines = _truncate_lines(lines, "the columns reason and advice")
    verdict_epochs = {curve.epoch for curve in curve_set.curves} - {None, "last"}
    if verdict_epochs and not verdict_epochs & {"best", *recommendations[curve_set.time]}:
        lines.append(f"The recommendation is for another {curve_set.time} than the verdict: see at_epoch='best'.")
    if curve_set.metric.is_test:
        lines.append(
            f"{curve_set.metric.name} holds test scores, not validation scores. A result picked on them is "
            "optimistic and no longer a test result: measure the chosen model on fresh data."
        )
    else:
        lines.append("A result picked on validation data is optimistic: measure the chosen model on fresh test data.")
    if n_val is not None and n_val < _MIN_RELIABLE_N_VAL:
        lines.append(
            f"There are only {n_val} validation samples, so this choice may be luck: use cv=5 or more samples."
        )
    return _wrap_lines(lines)


def _describe_interpolation(curve: Curve, verdict: DoubleDescent, include_min_error: bool) -> str:
    """Return a note if the curve has a training error but no threshold, and otherwise ""."""
    if curve.train_error is None or verdict.threshold is not None:
        return ""
    min_error = np.nanmin(compute_nanmean(curve.train_error))
    if min_error <= INTERPOLATION_TOLERANCE + 1e-9:
        return "Interpolates in places, but not for good."
    return f"Never interpolates{f' (lowest training error {min_error:.1%})' * include_min_error}."


def _describe_missing_runs(curve: Curve, along: str) -> str:
    """Return a note on failed runs and on runs that stopped before `curve.epoch`, or ""."""
    notes = ["Failed runs are left out."] * bool(np.any(curve.failed_run_count))
    if curve.epoch is not None and curve.values is not None:
        unreached = curve.x[np.isnan(curve.values).all(axis=0) & (curve.failed_run_count == 0)]
        values_text = ", ".join(format_axis_value(x, along) for x in unreached)
        notes += [f"No run reaches that epoch at {along} {values_text}."] * bool(len(unreached))
    return " ".join(notes)


def _format_list(names: list[str]) -> str:
    """Join the first `_MAX_NAMES` names, and count the others."""
    return "; ".join(names[:_MAX_NAMES]) + f"; and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)


def _truncate_lines(lines: list[str], reference: str) -> list[str]:
    """Keep the first `_MAX_LINES` lines, and refer to `reference` for the others."""
    return [
        *lines[:_MAX_LINES],
        *[f"... and {len(lines) - _MAX_LINES} more: see {reference}."] * (len(lines) > _MAX_LINES),
    ]


def _wrap_lines(lines: list[str]) -> str:
    return "\n".join(textwrap.fill(line, 116, subsequent_indent="    ", break_on_hyphens=False) for line in lines)
