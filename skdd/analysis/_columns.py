"""What a table's columns hold (time, repeats, metrics or settings), inferred from their names and values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# The validation set size that noise estimates use with n_val=None.
ASSUMED_N_VAL = 1000
LOWER_IS_BETTER = {"error", "err", "loss", "mse", "rmse", "mae", "nll", "perplexity", "ppl"}
HIGHER_IS_BETTER = {
    "accuracy",
    "acc",
    "top1",
    "top5",
    "f1",
    "auc",
    "auroc",
    "precision",
    "recall",
    "map",
    "map50",
    "iou",
    "miou",
}
_ERROR_RATES = ("val_error", "train_error", "train_error_clean", "train_error_flipped")
_SPLIT_LABELS = {"val": "validation", "train": "training"}

TIME_COLUMNS = ("epoch", "step")
REPEAT_COLUMNS = ("repeat", "split", "seed", "fold", "random_state")
COUNT_COLUMN = "n_trainable_params"
# Settings that change the data set, so each of their values gets a separate recommendation.
DATA_AXES = ("train_size", "label_noise")
# The suffix of the column that records the origin of each value of an axis: "grid", "threshold" or "peak".
CHOSEN_FOR_SUFFIX = "_chosen_for"
# The key of DataFrame.attrs under which read_log lists the val_ columns that hold test scores.
TEST_COLUMNS_KEY = "test_columns"
TIMING_WORDS = {"second", "seconds", "time", "runtime", "timestamp", "duration", "throughput", "flos", "unnamed"}
# Tokens that mark a column as a setting despite a measurement token, as in "time_limit".
HYPERPARAMETER_WORDS = {"weight", "scale", "limit", "max", "min"}
_DECREASING_CAPACITY_AXES = ("freeze_level", *DATA_AXES, "weight_decay", "alpha", "n_neighbors", "min_samples_leaf")
_INCREASING_CAPACITY_AXES = ("width", "epochs", "trainable_fraction", "lora_rank", COUNT_COLUMN)


def tokenize_name(name: object) -> list[str]:
    """Split a column name into lowercase tokens: "valAcc (top-1, %)" gives val, acc, top1 and %."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", str(name)).lower()
    return re.findall(r"[^\W_]+|%", re.sub(r"(?:top[\W_]?|@|(?<=acc))(\d)\b", r" top\1", text))


@dataclass(frozen=True)
class Metric:
    """A metric column, with its direction and units.

    With `is_rate`, its values lie in [0, 1], and changes are reported in percentage points.
    """

    name: str
    greater_is_better: bool
    is_rate: bool
    # Whether a val_ column holds a log's test scores.
    is_test: bool = False

    @property
    def sign(self) -> int:
        """-1 if greater is better, and otherwise 1, so that `sign * values` is to be minimized."""
        return -1 if self.greater_is_better else 1

    @property
    def label(self) -> str:
        """The name for summaries and plots, such as "validation error"."""
        if self.name.startswith("train_error_"):
            return f"training error on {self.name.removeprefix('train_error_')} labels"
        split, _, suffix = self.name.partition("_")
        if split not in _SPLIT_LABELS or not suffix:
            return self.name
        return f"{'test' if self.is_test else _SPLIT_LABELS[split]} {suffix}"

    def format_change(self, change: float) -> str:
        """Format a difference between two values of the metric."""
        return f"{100 * change:.1f} points" if self.is_rate else f"{change:.3g}"

    def estimate_sampling_error(self, values: np.ndarray, n_val: int | None) -> np.ndarray:
        """Return the standard error of `values` over `n_val` validation samples.

        It is binomial for a rate. For a loss, the per-sample standard deviation is assumed to equal the mean.
        """
        magnitude = np.abs(values)
        return (np.sqrt(np.abs(magnitude * (1 - magnitude))) if self.is_rate else magnitude) / np.sqrt(
            n_val or ASSUMED_N_VAL
        )

    def get_min_change(self, values: np.ndarray) -> float:
        """Return the minimum effect size: 0.0025 for a rate, and otherwise 0.5% of the median of `values`."""
        return 0.0025 if self.is_rate else max(0.005 * float(np.nanmedian(np.abs(values))), 1e-100)


def resolve_metric(name: str, greater_is_better: bool | None, values: np.ndarray) -> Metric:
    """Return the `Metric` for a column. With greater_is_better=None, its direction is inferred from `name`."""
    if greater_is_better not in (None, True, False):
        raise ValueError(f"greater_is_better must be True, False or None; got {greater_is_better!r}.")
    if name in _ERROR_RATES:
        check_rates(values, name)
        return Metric(name, bool(greater_is_better), is_rate=True)
    tokens = set(tokenize_name(name))
    is_rate = bool(tokens & {*HIGHER_IS_BETTER, "error", "err", "jaccard"}) and _are_rates(values)
    return Metric(
        str(name), _infer_greater_is_better(name, tokens) if greater_is_better is None else greater_is_better, is_rate
    )


def _infer_greater_is_better(name: str, tokens: set[str]) -> bool:
    if name in ("val_loss", "train_loss"):
        return False
    # A lazy import: it takes a second, and the default metrics do not need it.
    from sklearn.metrics import get_scorer_names

    if re.sub("^(val|train|test)_", "", str(name)) in get_scorer_names() or "neg" in tokens:
        return True
    if bool(tokens & LOWER_IS_BETTER) == bool(tokens & HIGHER_IS_BETTER):
        raise ValueError(
            f"Cannot infer the direction of metric={name!r} from its name. Pass greater_is_better=True or False."
        )
    return bool(tokens & HIGHER_IS_BETTER)


def strip_step_prefix(key: str) -> str:
    """Return a parameter's name without its pipeline step: "lr" for "net__lr"."""
    return str(key).rpartition("__")[2]


def resolve_capacity(along: str, capacity: str = "auto") -> str:
    """Return "increasing" or "decreasing" for capacity="auto", from the name `along`, and otherwise `capacity`."""
    if capacity != "auto":
        return capacity
    return (
        "decreasing" if "_".join(tokenize_name(strip_step_prefix(along))) in _DECREASING_CAPACITY_AXES else "increasing"
    )


def is_capacity_known(along: str) -> bool:
    """Whether the name `along` determines the capacity direction. If not, "auto" assumes "increasing"."""
    return resolve_capacity(along) == "decreasing" or strip_step_prefix(along) in _INCREASING_CAPACITY_AXES


def is_numeric(values: pd.Series) -> bool:
    """Whether the dtype is numeric and not boolean."""
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def is_number(value: Any) -> bool:
    """Whether `value` is a real number and not a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_unset(value: Any) -> bool:
    """Whether a setting's value is missing, or is "None", which is how a sweep's results show None."""
    return value == "None" if isinstance(value, str) else pd.isna(value) is True


def is_seed_column(name: str) -> bool:
    """Whether `name` is random_state, of an estimator or of a pipeline's step."""
    return strip_step_prefix(name) == "random_state"


def is_repeat_column(name: str) -> bool:
    """Whether the column `name` distinguishes the repeats of a curve."""
    return name in REPEAT_COLUMNS or is_seed_column(name)


def select_axis_rows(table: pd.DataFrame, along: str) -> pd.DataFrame:
    """If the column `along` mixes numbers and "None", return the rows with a number, and that column as numeric."""
    if along not in table or table[along].dtype != object:
        return table
    values = [value for value in table[along].unique() if not is_unset(value)]
    if not values or not all(map(is_number, values)):
        return table
    rows = table[table[along].isin(values)]
    return rows.assign(**{along: pd.to_numeric(rows[along])})


def format_value(value: Any) -> str:
    """Return a setting's value as text, with at most 6 significant digits for a float."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_setting(setting: dict[str, Any]) -> str:
    """Format parameters as "lr=0.1, width=8"."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in setting.items())


def find_varying_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys whose values differ between `settings`."""
    return [key for key in settings[0] if len({str(setting[key]) for setting in settings}) > 1]


def group_settings(settings: Sequence[dict[str, Any]], ignored_keys: Sequence[str] = ()) -> list[list[int]]:
    """Group the indices of the `settings` that differ at most in `ignored_keys`."""
    groups: dict[str, list[int]] = {}
    for index, setting in enumerate(settings):
        groups.setdefault(repr([value for key, value in setting.items() if key not in ignored_keys]), []).append(index)
    return list(groups.values())


def check_table(table: pd.DataFrame, required_columns: Sequence[str] = ()) -> None:
    """Raise an error unless `table` is a DataFrame with `required_columns`."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must be a DataFrame; got {type(table).__name__}. For a file, call read_log first.")
    missing = [name for name in required_columns if name not in table]
    if missing:
        raise ValueError(f"The table has no column {missing[0]!r}. Its columns are {list(table.columns)}.")


def resolve_axis(table: pd.DataFrame, along: str) -> str:
    """Return the column for `along`. Without epochs, "epoch" means "step", or else the only varying numeric setting."""
    if along != "epoch" or along in table:
        return along
    if "step" in table:
        return "step"
    settings = [name for name in table if not is_repeat_column(name) and not is_measurement(name, table[name])]
    axes = [name for name in settings if is_numeric(table[name]) and table[name].nunique() > 1]
    if len(axes) != 1:
        raise ValueError(f"The table has no column 'epoch'. Choose an axis with along=, from {axes or settings}.")
    return axes[0]


def find_time_column(table: pd.DataFrame, along: str | None = None, keys: Sequence[str] = ()) -> str | None:
    """Return the column that counts training time: `along` if it is one, or else the first that is not in `keys`."""
    return (
        along
        if along in TIME_COLUMNS
        else next((name for name in TIME_COLUMNS if name in table and name not in keys), None)
    )


def is_measurement(name: str, values: pd.Series) -> bool:
    """Whether a column is a metric, timing or parameter count. A text column is not: "loss" may name the criterion."""
    tokens = set(tokenize_name(name))
    has_metric_word = tokens & {
        *LOWER_IS_BETTER,
        *HIGHER_IS_BETTER,
        "score",
        "neg",
        "r2",
        "jaccard",
        "corrcoef",
        "variance",
    }
    is_hyperparameter = tokens & HYPERPARAMETER_WORDS and not tokens & {"val", "train", "neg"}
    return is_numeric(values) and bool(
        ((has_metric_word or tokens & TIMING_WORDS) and not is_hyperparameter) or name == COUNT_COLUMN
    )


def find_setting_columns(
    table: pd.DataFrame, by: Sequence[str] | str | None, along: str | None = "epoch", metric: str = "val_error"
) -> list[str]:
    """Return the columns that identify a curve: `by`, or else those needed to make the rows unique.

    A column that is constant within each resulting curve is included as a label. One that varies within a curve, such
    as a parameter count along a width or a scheduled learning rate, is excluded. So is random_state, even
    in `by`, unless it is the axis.
    """
    axis = [along] if along is not None and along not in TIME_COLUMNS else []
    if by is not None:
        keys = list(dict.fromkeys([by, *axis] if isinstance(by, str) else [*by, *axis]))
        check_table(table, keys)
        keys = [key for key in keys if key == along or not is_seed_column(key)]
        return [key for key in keys if key != find_time_column(table, along, keys if along else ())]
    index_columns = [
        *axis,
        *filter(None, [find_time_column(table, along)]),
        *filter(is_repeat_column, table),
    ]
    names = [
        name
        for name in table
        if name not in (*index_columns, *TIME_COLUMNS, metric) and not is_measurement(name, table[name])
    ]
    names = [name for name in names if not str(name).endswith(CHOSEN_FOR_SUFFIX)]
    has_metric = table[metric].notna().to_numpy() if metric in table else slice(None)
    codes = pd.DataFrame(
        {name: _factorize_column(table[name]) for name in dict.fromkeys([*index_columns, *names])}, index=table.index
    )
    rows, unique_counts = codes[has_metric], codes.nunique()
    time_column = find_time_column(table, along)
    max_count = codes[time_column].value_counts().max() if time_column else len(table) / 2 if axis else len(table)
    # There are at most max_count settings, so a column with more distinct values is a measurement.
    # The limit is doubled for text, which may name runs whose epochs do not all overlap.
    margins = {name: 2 if time_column and not is_numeric(table[name]) else 1 for name in names}
    names = [name for name in names if unique_counts[name] <= margins[name] * max_count]
    preferred = sorted(
        names, key=lambda name: (unique_counts[name] > max_count, is_numeric(table[name]), unique_counts[name])
    )
    keys = _select_required_columns(rows, index_columns, preferred)
    if axis and not time_column:
        keys += [name for name in names if name not in keys and _is_interleaved(table[name], table[axis[0]])]
    curve_count = _count_distinct_rows(rows, keys)
    # With one row per curve, every column is constant within a curve, so treat float columns as measurements.
    labels = [name for name in names if curve_count < len(rows) or not pd.api.types.is_float_dtype(table[name])]
    labels = [name for name in labels if not (time_column and name == "lr")]
    keys += [name for name in labels if name not in keys and _count_distinct_rows(rows, [*keys, name]) == curve_count]
    return [name for name in table if name in (*keys, *axis)]


def _factorize_column(values: pd.Series) -> Any:
    try:
        return pd.factorize(values)[0]
    except TypeError as error:
        raise ValueError(f"Column {values.name!r} has unhashable values. Pass the setting columns as by=.") from error


def _count_distinct_rows(rows: pd.DataFrame, names: list[str]) -> int:
    return int((~rows.duplicated(names)).sum()) if names else min(len(rows), 1)


def _select_required_columns(rows: pd.DataFrame, index_columns: list[str], names: list[str]) -> list[str]:
    """Drop each column, last first, whose removal leaves the number of distinct rows unchanged."""
    keys, distinct_count = list(names), _count_distinct_rows(rows, [*index_columns, *names])
    for name in reversed(names):
        other_keys = [key for key in keys if key != name]
        keys = other_keys if _count_distinct_rows(rows, [*index_columns, *other_keys]) == distinct_count else keys
    return keys


def _is_interleaved(labels: pd.Series, axis: pd.Series) -> bool:
    """Whether the groups of `labels` cover overlapping ranges of `axis`, as the sizes of two architectures do."""
    if is_numeric(labels) or labels.hasnans or not is_numeric(axis):
        return False
    spans = axis.groupby(labels.to_numpy()).agg(["min", "max", "nunique"])
    return bool(len(spans) > 1 and spans["nunique"].min() >= 3 and spans["min"].max() < spans["max"].min())


def validate_curve(x: Any, values: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Validate one curve, and return `x` in ascending order with `values` as (repeats, points).

    Infinite values become NaN, which marks a missing value. `name` is the parameter's name in error messages.
    """
    x, values = np.asarray(x), np.atleast_2d(np.asarray(values, dtype=float))
    x = x if x.dtype.kind in "iuf" else x.astype(float)
    if x.ndim != 1 or values.ndim != 2 or values.shape[1] != len(x):
        raise ValueError(
            f"{name} must have shape (points,) or (repeats, points); got {values.shape} for x of {x.shape}."
        )
    if not np.isfinite(x).all():
        raise ValueError("x contains NaN or infinity.")
    order = np.argsort(x, kind="stable")
    if len(duplicates := x[order][1:][np.diff(x[order]) == 0]):
        raise ValueError(
            f"x contains the duplicate value {duplicates[0]:g}. For repeats, pass {name} with shape (repeats, points)."
        )
    if not np.isfinite(values).any():
        raise ValueError(f"{name} has no finite values.")
    return x[order], np.where(np.isfinite(values), values, np.nan)[:, order]


def _are_rates(values: np.ndarray) -> bool:
    return not ((values < -1e-9) | (values > 1 + 1e-9)).any()


def check_rates(values: np.ndarray, name: str) -> None:
    """Raise ValueError unless all `values` are in [0, 1] or NaN."""
    if not _are_rates(values):
        raise ValueError(
            f"{name} must contain rates in [0, 1]; got values from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}. "
            "Divide percentages by 100, or read the table with read_log."
        )


def get_capacity_direction(capacity: str) -> int:
    """Return the slice step, 1 or -1, that sorts an ascending axis by capacity."""
    if capacity not in ("increasing", "decreasing"):
        raise ValueError(f"capacity must be 'increasing' or 'decreasing'; got {capacity!r}.")
    return 1 if capacity == "increasing" else -1
