"""Conversion of a tidy table to curves, and selection of the best settings and epoch from them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from skdd.analysis._columns import (
    CHOSEN_FOR_SUFFIX,
    COUNT_COLUMN,
    DATA_AXES,
    REPEAT_COLUMNS,
    TEST_COLUMNS_KEY,
    TIME_COLUMNS,
    Metric,
    check_rates,
    check_table,
    find_setting_columns,
    find_time_column,
    group_settings,
    is_number,
    is_numeric,
    is_repeat_column,
    is_seed_column,
    is_unset,
    resolve_axis,
    resolve_metric,
    select_axis_rows,
    strip_step_prefix,
)
from skdd.analysis._curves import Curve, CurveSet, find_common_end
from skdd.analysis._methods import METHOD_KEY, drop_derived_keys, join_settings
from skdd.analysis._recommendations import DETAIL_COLUMNS, select_recommendations
from skdd.analysis._smoothing import estimate_jitter

AtEpoch = float | str | Sequence[float | str] | None
# A run's jitter at an epoch is estimated from up to this many preceding evaluations, and at least half as many.
_JITTER_WINDOW = 20
# The runs of one setting may differ in their parameter count by this factor, as when a subset lacks a class.
_MAX_COUNT_RATIO = 1.25

_REFINEMENT_PURPOSES = ("threshold", "peak")
# The name of a constant column that serves as the axis of a table without a numeric setting.
_PLACEHOLDER_AXIS = "\0"


def extract_curves(
    table: pd.DataFrame,
    along: str = "epoch",
    at_epoch: AtEpoch = None,
    *,
    by: Sequence[str] | str | None = None,
    metric: str = "val_error",
    greater_is_better: bool | None = None,
    fixed_keys: Sequence[str] = (),
) -> CurveSet:
    """Return a curve for each combination of the settings other than `along`, and for each entry of `at_epoch`.

    Each of the columns `fixed_keys` separates curves, even if it is a seed or determines the parameter count.
    """
    check_table(table)
    along = resolve_axis(table, along)
    check_table(table, [along])
    resolved_metric = _resolve_table_metric(table, metric, greater_is_better)
    uses_counts = along == COUNT_COLUMN or (by is None and along not in TIME_COLUMNS and COUNT_COLUMN in table)
    count_keys = _find_count_keys(table, by, metric, fixed_keys) if uses_counts else []
    if along == COUNT_COLUMN and count_keys:
        return _extract_count_curves(table, count_keys, at_epoch, resolved_metric, fixed_keys)
    if along in count_keys:
        # Only the counts show that a row with trainable="norm" does not continue the curve of the other rows.
        fixed_keys = [*fixed_keys, *(key for key in count_keys if not is_numeric(table[key]))]
    fixed_keys = [*fixed_keys, *[METHOD_KEY] * (along == COUNT_COLUMN and by is None and METHOD_KEY in table)]
    keys = list(dict.fromkeys([*find_setting_columns(table, by, along, metric), *fixed_keys]))
    curve_set = _extract_curves_by_keys(_select_subgrid(table, along, keys), along, keys, at_epoch, resolved_metric)
    if is_seed_column(along):
        keys = [key for key in keys if key != along]
        return replace(curve_set, keys=keys, selection=_extract_selection_curves(table, keys, resolved_metric))
    return curve_set


def _select_subgrid(table: pd.DataFrame, along: str, keys: list[str]) -> pd.DataFrame:
    """In the results of a list of grids, drop the rows of the grids that do not vary `along`.

    A setting with one value of `along` is from such a grid if that value is "None", or if it has a number for a key
    that is "None" wherever `along` varies. In a full product, "None" remains as a category.
    """
    other_keys = [key for key in keys if key != along]
    if along not in keys or not other_keys or not any(table[key].dtype == object for key in keys):
        return table
    is_varying = table.groupby(other_keys, sort=False, dropna=False)[along].transform("nunique") > 1
    if is_varying.all():
        return table
    is_excluded = np.zeros(len(table), bool)
    for key in other_keys:
        if is_varying.any() and all(map(is_unset, table[key][is_varying].unique())):
            numbers = [value for value in table[key].dropna().unique() if is_number(value)]
            is_excluded |= table[key].isin(numbers).to_numpy()
    return select_axis_rows(table[~is_excluded], along)


def _extract_curves_by_keys(
    table: pd.DataFrame, along: str, keys: list[str], at_epoch: AtEpoch, metric: Metric
) -> CurveSet:
    """Return the curves of `extract_curves`, for the setting columns `keys`."""
    time = find_time_column(table, along, keys)
    if at_epoch is not None and along == time:
        raise ValueError(f"at_epoch={at_epoch!r} applies only along a parameter; got along={along!r}.")
    if time is None:
        check_table(table, ["epoch"] * (at_epoch is not None))
        curves = list(_split_curves(table, along, keys, metric))
        return CurveSet(along, None, keys, metric, _mark_added_points(curves, table, along), [])
    if not is_numeric(table[time]) and len(table):
        raise ValueError(
            f"Column {time!r} must be numeric; got dtype {table[time].dtype}. For a raw log, call read_log first."
        )
    in_time = list(_split_curves(table, time, keys, metric, is_time_axis=True))
    curves = in_time if along == time else _build_parameter_curves(in_time, along, at_epoch)
    return CurveSet(along, time, keys, metric, _mark_added_points(curves, table, along), in_time)


def _find_count_keys(
    table: pd.DataFrame, by: Sequence[str] | str | None, metric: str, fixed_keys: Sequence[str]
) -> list[str]:
    """Return the setting columns if they determine the parameter count, and otherwise an empty list."""
    keys = find_setting_columns(table, by, None, metric)
    if COUNT_COLUMN in keys or not is_numeric(table[COUNT_COLUMN]) or table[COUNT_COLUMN].isna().all():
        return []
    if by is None and keys:
        # The inferred keys lack lr if a name already identifies each setting. It is a setting unless it is scheduled.
        has_lr = (
            "lr" in table and table["lr"].nunique() > 1 and table.groupby(keys, dropna=False)["lr"].nunique().max() == 1
        )
        keys = drop_derived_keys(table, list(dict.fromkeys([*keys, *["lr"] * bool(has_lr)])))
    keys = list(dict.fromkeys([*keys, *fixed_keys]))
    if not keys:
        return []
    runs = table.dropna(subset=COUNT_COLUMN).drop_duplicates([*keys, *filter(is_repeat_column, table), COUNT_COLUMN])
    counts = runs.groupby(keys, sort=False, dropna=False, observed=True)[COUNT_COLUMN]
    has_one_count_per_run = not runs.duplicated([*keys, *filter(is_repeat_column, table)]).any()
    return keys if has_one_count_per_run and (counts.max() <= _MAX_COUNT_RATIO * counts.min()).all() else []


def _extract_count_curves(
    table: pd.DataFrame, keys: list[str], at_epoch: AtEpoch, metric: Metric, fixed_keys: Sequence[str]
) -> CurveSet:
    """Return the curves along the parameter count, which `keys` determine: one for each method and other setting."""
    selection = _extract_selection_curves(table, keys, metric)
    # A failed run has no count, so every run takes that of its setting.
    counts = table.groupby(keys, sort=False, dropna=False, observed=True)[COUNT_COLUMN].transform("max")
    table = table.assign(**{COUNT_COLUMN: counts}).dropna(subset=COUNT_COLUMN)
    check_table(table, ["epoch"] * (at_epoch is not None and selection.time is None))
    # Without epochs, each setting is treated as a curve along time that has one point.
    timed_table = table if selection.time else table.assign(**{_PLACEHOLDER_AXIS: 0})
    time = selection.time or _PLACEHOLDER_AXIS
    points = list(_split_curves(timed_table, time, [*keys, COUNT_COLUMN], metric, is_time_axis=True))
    settings = [{key: point.setting[key] for key in keys} for point in points]
    point_counts = [point.setting[COUNT_COLUMN] for point in points]
    purpose_column = next((name for name in table if str(name).endswith(CHOSEN_FOR_SUFFIX)), None)
    purposes = table.drop_duplicates(keys)[purpose_column].tolist() if purpose_column else ["grid"] * len(points)
    epochs, curves = _resolve_epochs(points, at_epoch), []
    for setting, indices in join_settings(settings, point_counts, fixed_keys):
        grid_counts = {point_counts[i] for i in indices if purposes[i] not in _REFINEMENT_PURPOSES}
        added_points = {point_counts[i]: purposes[i] for i in indices if point_counts[i] not in grid_counts}
        for epoch in epochs:
            curve = _join_curves([points[i] for i in indices], COUNT_COLUMN, epoch).merge_equal_points()
            curves.append(
                replace(
                    curve, setting=setting, epoch=curve.epoch if selection.time else None, added_points=added_points
                )
            )
    return CurveSet(COUNT_COLUMN, selection.time, keys, metric, curves, points if selection.time else [], selection)


def _resolve_table_metric(table: pd.DataFrame, metric: str, greater_is_better: bool | None) -> Metric:
    """Validate the columns `metric` and "train_error", and return the `Metric` for the former."""
    if metric not in table:
        raise ValueError(
            f"The table has no column {metric!r}. Its columns are {list(table.columns)}. Pass one as metric=, or "
            "call read_log to convert accuracies to errors."
        )
    for name in dict.fromkeys([metric, "train_error"]):
        if name in table and not is_numeric(table[name]) and table[name].notna().any():
            raise ValueError(f"Column {name!r} must be numeric; got the value {table[name].dropna().iloc[0]!r}.")
    if "train_error" in table:
        check_rates(_convert_to_floats(table["train_error"]), "train_error")
    resolved = resolve_metric(metric, greater_is_better, _convert_to_floats(table[metric]))
    return replace(resolved, is_test=metric in table.attrs.get(TEST_COLUMNS_KEY, ()))


def _convert_to_floats(values: pd.Series) -> np.ndarray:
    return values.to_numpy(dtype=float, na_value=np.nan)


def _split_curves(
    table: pd.DataFrame, along: str, keys: Sequence[str], metric: Metric, is_time_axis: bool = False
) -> Iterator[Curve]:
    """Yield a curve for each combination of the `keys` other than `along`. A run's point may span several rows."""
    group_keys = [key for key in keys if key != along]
    repeat_columns = [name for name in filter(is_repeat_column, table) if name != along and name not in group_keys]
    auxiliary_columns = [
        name for name in ("train_error", "train_loss", "lr") if name in table and is_numeric(table[name])
    ]
    auxiliary_columns = [name for name in auxiliary_columns if name != along and name not in group_keys]
    table = table[list(dict.fromkeys([along, *group_keys, *repeat_columns, metric.name, *auxiliary_columns]))]
    table = table[table[along].notna()] if table[along].hasnans else table
    if table.empty:
        raise ValueError(f"The table has no results with a value of {along!r}.")
    groups = table.groupby(group_keys, sort=False, dropna=False, observed=True) if group_keys else [((), table)]
    for setting, rows in groups:
        point_index, x = pd.factorize(rows[along], sort=is_numeric(rows[along]))
        run_index, labels = _group_runs(rows, repeat_columns)
        arrays: dict[str, Any] = {}
        for name in dict.fromkeys([metric.name, *auxiliary_columns]):
            values = _convert_to_floats(rows[name])
            is_finite = np.isfinite(values)
            arrays[name] = np.full((len(labels), len(x)), np.nan)
            arrays[name][run_index[is_finite], point_index[is_finite]] = values[is_finite]
            if name == metric.name and np.isfinite(arrays[name]).sum() < is_finite.sum():
                raise ValueError(
                    f"Several rows have the same {along} and settings {group_keys}. Pass the setting columns as "
                    f"by=, and name the repeat column one of {list(REPEAT_COLUMNS)}."
                )
        has_row, has_value = np.zeros((len(labels), len(x)), bool), np.isfinite(arrays[metric.name])
        has_row[run_index, point_index] = True
        failed_run_count = int((~has_value.any(axis=1)).sum()) if is_time_axis else (has_row & ~has_value).sum(axis=0)
        arrays = {name: array if np.isfinite(array).any() else None for name, array in arrays.items()}
        curve = Curve(
            dict(zip(group_keys, setting, strict=True)),
            np.asarray(x),
            metric,
            arrays[metric.name],
            is_time_axis=is_time_axis,
        )
        yield replace(
            curve,
            run_labels=labels,
            failed_run_count=failed_run_count,
            **{name: arrays[name] for name in auxiliary_columns},
        ).merge_unpaired_runs()


def _group_runs(rows: pd.DataFrame, repeat_columns: list[str]) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Return the run index of each row, and the label of each run."""
    if not repeat_columns:
        return np.zeros(len(rows), int), ((),)
    run_index = rows.groupby(repeat_columns, sort=False, dropna=False, observed=True).ngroup().to_numpy()
    first_rows = rows[repeat_columns].iloc[np.unique(run_index, return_index=True)[1]]
    return run_index, tuple(
        first_rows.astype(object).where(first_rows.notna(), None).itertuples(index=False, name=None)
    )


def parse_at_epoch(at_epoch: AtEpoch) -> list[Any]:
    """Validate `at_epoch`, and return it as a list without duplicates."""
    epochs = list(dict.fromkeys(at_epoch)) if pd.api.types.is_list_like(at_epoch) else [at_epoch]  # type: ignore[arg-type]
    if not epochs or not all(isinstance(epoch, Real) or epoch in (None, "best", "last") for epoch in epochs):
        raise ValueError(f"at_epoch must be an epoch, 'best', 'last' or a list of these; got {at_epoch!r}.")
    return epochs


def _resolve_epochs(time_curves: list[Curve], at_epoch: AtEpoch) -> list[Any]:
    """Return `at_epoch` as a list, and raise ValueError if an epoch is outside the range of `time_curves`."""
    epochs = parse_at_epoch(at_epoch)
    first, last = min(curve.x[0] for curve in time_curves), max(curve.x[-1] for curve in time_curves)
    for epoch in epochs:
        if isinstance(epoch, Real) and not first <= epoch <= last:
            raise ValueError(f"at_epoch={epoch} is outside the evaluated epochs, {first:g} to {last:g}.")
    return epochs


def _build_parameter_curves(time_curves: list[Curve], along: str, at_epoch: AtEpoch) -> list[Curve]:
    """Join the `time_curves` that differ only in `along`, once for each entry of `at_epoch`."""
    epochs = _resolve_epochs(time_curves, at_epoch)
    points = [curve for curve in time_curves if not pd.isna(curve.setting[along])]
    if not points:
        raise ValueError(f"The table has no results with a value of {along!r}.")
    groups = group_settings([point.setting for point in points], [along])
    return [_join_curves([points[i] for i in group], along, epoch) for group in groups for epoch in epochs]


def _get_default_epoch(curves: list[Curve], along: str) -> float | str:
    """Return an epoch that nearly all settings reach. A run that stopped before the others can cause a false peak."""
    trends = [curve.trend for curve in curves if curve.values is not None]
    ends = np.array([trend.end for trend in trends] or [curves[0].x[-1]])
    lengths_are_intended = strip_step_prefix(along) in ("epochs", "max_epochs") or all(
        len(trend.x) == 1 for trend in trends
    )
    return "last" if lengths_are_intended and np.ptp(ends) else find_common_end(ends, min_fraction=0.75)


def _join_curves(curves: list[Curve], along: str, epoch: float | str | None) -> Curve:
    """Return one curve along the parameter `along`, with a point from each of the time `curves` at `epoch`."""
    x = pd.Series([curve.setting[along] for curve in curves])
    x = x.sort_values() if is_numeric(x) else x
    curves = [curves[i] for i in x.index]
    epoch = _get_default_epoch(curves, along) if epoch is None else epoch
    row_by_label = {
        label: row for row, label in enumerate(dict.fromkeys(label for curve in curves for label in curve.run_labels))
    }
    arrays = {name: np.full((len(row_by_label), len(x)), np.nan) for name in ("values", "train_error", "train_loss")}
    jitters = []
    for column, curve in enumerate(curves):
        rows = [row_by_label[label] for label in curve.run_labels]
        max_epoch = np.inf if isinstance(epoch, str) else epoch
        if curve.values is not None:
            trend = curve.trend
            if not (isinstance(epoch, str) or trend.x[0] <= epoch <= trend.end):
                continue
            index = (
                curve.find_best_index()
                if epoch == "best"
                else int(np.searchsorted(trend.x, max_epoch, side="right")) - 1
            )
            arrays["values"][rows, column] = curve.metric.sign * trend.get_run_values(index)
            max_epoch = trend.x[index] if epoch == "best" else min(max_epoch, trend.end)
            recent = (run[np.isfinite(run)][-_JITTER_WINDOW:] for run in trend.runs[:, : index + 1])
            jitters += [estimate_jitter(run)[-1] for run in recent if 2 * len(run) >= _JITTER_WINDOW]
        for name in ("train_error", "train_loss"):
            if (runs := getattr(curve, name)) is not None:
                arrays[name][rows, column] = compute_final_train_error(runs[:, curve.x <= max_epoch])
    measurements: dict[str, Any] = {name: array if np.isfinite(array).any() else None for name, array in arrays.items()}
    return Curve(
        setting={key: value for key, value in curves[0].setting.items() if key != along},
        x=x.to_numpy(),
        metric=curves[0].metric,
        run_labels=tuple(row_by_label),
        failed_run_count=np.array([curve.failed_run_count for curve in curves]),
        epoch=epoch,
        jitter=float(np.median(jitters)) if jitters else 0.0,
        **measurements,
    ).merge_unpaired_runs()


def compute_final_train_error(runs: np.ndarray) -> np.ndarray:
    """Return each run's median-filtered minimum over the last quarter of the evaluations, ignoring a late burst.

    It is NaN for a run that stopped before that quarter.
    """
    runs = runs[:, np.isfinite(runs).any(axis=0)]
    recent = (run[np.isfinite(run)] for run in runs[:, -max(runs.shape[1] // 4, min(3, runs.shape[1] // 2), 1) :])
    return np.array([ndimage.median_filter(run, 3, mode="nearest").min() if len(run) else np.nan for run in recent])


def _mark_added_points(curves: list[Curve], table: pd.DataFrame, along: str) -> list[Curve]:
    """Return `curves` with `added_points` set to the points that refinement added."""
    if (column := f"{along}{CHOSEN_FOR_SUFFIX}") not in table:
        return curves
    added = table.loc[table[column].isin(_REFINEMENT_PURPOSES), [along, column, *curves[0].setting]]
    rows = added.drop_duplicates().to_dict("records")

    def get_added_points(curve: Curve) -> dict[float, str]:
        return {row[along]: row[column] for row in rows if curve.setting.items() <= row.items()}

    return [replace(curve, added_points=get_added_points(curve)) for curve in curves]


def best_settings(
    table: pd.DataFrame,
    *,
    by: Sequence[str] | str | None = None,
    metric: str = "val_error",
    greater_is_better: bool | None = None,
) -> pd.DataFrame:
    """Choose the settings and the epoch with the best metric, smoothed and averaged over repeats.

    It is the choice that :func:`summarize` recommends. A setting with a failed run ranks below any without one.

    Parameters
    ----------
    table, by, metric, greater_is_better
        As in :func:`summarize`.

    Returns
    -------
    DataFrame
        The settings, ``epoch`` and the metric, with a row for each ``train_size`` and ``label_noise``.
    """
    check_table(table)
    resolved_metric = _resolve_table_metric(table, metric, greater_is_better)
    curve_set = _extract_selection_curves(table, find_setting_columns(table, by, None, metric), resolved_metric)
    return select_recommendations(curve_set).drop(columns=DETAIL_COLUMNS)


def _extract_selection_curves(table: pd.DataFrame, keys: list[str], metric: Metric) -> CurveSet:
    """Return the curves to select settings from: along time, or else along the numeric key with the most values."""
    numeric_keys = [key for key in keys if key not in DATA_AXES and is_numeric(table[key]) and not table[key].hasnans]
    along = find_time_column(table, keys=keys) or max(numeric_keys, key=lambda key: table[key].nunique(), default=None)
    if along is None:
        table, along = table.assign(**{_PLACEHOLDER_AXIS: 0}), _PLACEHOLDER_AXIS
    return _extract_curves_by_keys(table, along, keys, None, metric)
