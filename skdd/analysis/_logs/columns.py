"""The columns of a log: the role that each name implies, and the parsing of their cells as numbers."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from skdd.analysis._columns import (
    DATA_AXES,
    HIGHER_IS_BETTER,
    HYPERPARAMETER_WORDS,
    LOWER_IS_BETTER,
    REPEAT_COLUMNS,
    TIME_COLUMNS,
    TIMING_WORDS,
    is_numeric,
    tokenize_name,
)

_MISSING_VALUES = [
    *("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"),
    *("-", "--", "\u2013", "\u2014", "?", "#div/0!", "#num!"),
]
# Neither "1,234" nor "1.234" shows whether its mark is the decimal mark or the thousands separator.
_GROUPED_DIGITS = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)? *%?")
_NUMBER_OR_PLACEHOLDER = re.compile(r"(?i)\d|^(?:nan|inf|n/?a|-)$")

SPLITS = {
    **dict.fromkeys(["train", "training", "trn", "tr"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev", "holdout"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# A standard metric's name consists of these words only, and contains one of _REQUIRED_WORDS.
_METRIC_WORDS = {
    "accuracy": {"accuracy", "acc", "accuracies", "top1", "prec", "categorical", "sparse", "binary", "multiclass"},
    "error": {"error", "err", "errors", "rate", "top1", "classification"},
    "loss": {"loss", "losses"},
}
_REQUIRED_WORDS = {"accuracy", "acc", "accuracies", "top1", "error", "err", "errors", "loss", "losses"}
# Tokens that mark a variant of a metric that is dropped, as in "best_val_acc".
_DERIVED_METRIC_WORDS = {"top5", "top3", "top", "hp", "best", "std", "vs"}
_PERCENT_WORDS = {"%", "percent", "pct", "percentage"}
_IGNORED_WORDS = {"epoch", "step", "batch", "avg", "average", "mean", "total", "final", "metrics", "set", "in", "on"}
_COUNTER_WORDS = {"global", "trainer", "number", "no", "num", "n", "current", "idx", "index"}
_STEP_WORDS = {"step", "steps", "iteration", "iterations", "iter", "updates"}
# The rank of a role that the caller assigned through `columns`.
_EXPLICIT_RANK = -1

type ColumnMapping = Mapping[str, str | None]


@dataclass(frozen=True)
class Role:
    """What a column of a log contains.

    `kind` is epoch, step, lr, accuracy, error, loss, score (any other metric), setting or unused. `split` is train,
    val, test, or None if the name has none.
    """

    kind: str
    name: str = ""
    split: str | None = None
    in_percent: bool = False
    # Of two columns with the same output name, the one with the lower rank is used.
    rank: int = 0

    @property
    def is_metric(self) -> bool:
        return self.kind in (*_METRIC_WORDS, "score")

    @property
    def output_name(self) -> str:
        """The column's name in the tidy table."""
        if self.kind in _METRIC_WORDS:
            return f"{self.split}_{'loss' if self.kind == 'loss' else 'error'}"
        return f"{self.split}_{self.name}" if self.split else self.name


UNUSED = Role("unused")


class RawLog:
    """The cells under the log's own column names, with epochs and steps parsed. The readers modify it in place.

    `first_epoch` is the number that the trainer gives its first epoch, or None if unknown. `restart` replaces
    restart="auto". `trainer` is set where the file's name or JSON structure identifies one.
    """

    def __init__(
        self, cells: pd.DataFrame, columns: ColumnMapping, percent: Collection[str] | None, trainer: str | None
    ) -> None:
        self.cells, self.trainer = cells.copy(), trainer
        self.first_epoch: int | None = None
        self.restart = "auto"
        self.roles: dict[str, Role] = {}
        self._columns, self._percent = columns, None if percent is None else set(percent)
        for name in cells:
            if _is_text_column(cells[name]):
                # A "loss" or "lr" column without digits names a criterion or a schedule.
                self.roles[name] = Role("setting", meaning) if (meaning := columns.get(name, name)) else UNUSED
            else:
                self.set_role(name, infer_role(name))
        self._decimal_marks = _find_decimal_marks(cells[[name for name in cells if self.roles[name] != UNUSED]])
        for name, role in self.roles.items():
            if role.kind in TIME_COLUMNS:
                self.cells[name] = self.parse_counter(name)

    def parse_counter(self, name: str) -> pd.Series:
        """Parse a column of epochs or steps, which may be written as "Epoch 3" or "3/10"."""
        cells = self.cells[name]
        if not is_numeric(cells):
            cells = cells.str.replace(r"(?i)^epoch\s*|\s*/\s*\d+$", "", regex=True)
        return _parse_numbers(cells, self._decimal_marks)

    def set_role(self, name: str, role: Role) -> None:
        """Set a column's role, unless `columns` has an entry for it."""
        if name in self._columns:
            explicit = _parse_explicit_role(self._columns[name])
            role = replace(explicit, in_percent=True) if explicit.is_metric and role.in_percent else explicit
        self.roles[name] = role

    def copy_column(self, source: str, name: str, role: Role, row_mask: pd.Series | None = None) -> None:
        """Add the column `name`, with the values of `source` in the rows of `row_mask`, or in all rows."""
        self.cells[name] = self.cells[source] if row_mask is None else self.cells[source].where(row_mask)
        self.set_role(name, role)
        if self._percent is not None and source in self._percent:
            self._percent.add(name)

    def find_column(self, normalized_name: str) -> str | None:
        """Return the first column for which `normalize_name` gives `normalized_name`, or None."""
        return next((name for name in self.cells if normalize_name(name) == normalized_name), None)

    def has_columns(self, *normalized_names: str) -> bool:
        return set(normalized_names) <= set(map(normalize_name, self.cells))

    def find_counter(self, kind: str) -> str | None:
        """Return the name of the column that is used as "epoch" or "step"."""
        names = [name for name in self.cells if self.roles[name].kind == kind]
        return min(names, key=lambda name: self.roles[name].rank, default=None)

    def list_metrics(self, *splits: str | None) -> list[str]:
        """Return the metric columns of `splits`, where None stands for a name without a split."""
        return [name for name in self.cells if self.roles[name].is_metric and self.roles[name].split in splits]

    def has_metrics(self, *splits: str | None) -> pd.Series:
        """Return a mask of the rows that have a metric of one of `splits`."""
        return self.cells[self.list_metrics(*splits)].notna().any(axis=1)

    def drop_rows(self, row_mask: pd.Series) -> None:
        """Drop the rows of `row_mask`, and the columns that become empty."""
        self.cells = self.cells[~row_mask].dropna(axis=1, how="all")

    def convert(self) -> tuple[pd.DataFrame, list[str], set[str]]:
        """Return the tidy columns, the names of the metrics among them, and the names of those with test scores."""
        cells = self.cells.dropna(axis=1, how="all")
        roles, test_columns = _select_columns(cells, self.roles)
        metrics = [role.output_name for role in roles.values() if role.is_metric]
        if not metrics:
            raise ValueError(
                f"None of its non-empty columns, {list(self.roles)}, is an accuracy, an error or a loss. Pass a "
                f"mapping such as columns={{{list(self.roles)[-1]!r}: 'val_accuracy'}}."
            )
        table, percent_columns, ambiguous_columns = {}, [], []
        for name, role in roles.items():
            values = (_parse_setting if role.kind == "setting" else _parse_numbers)(cells[name], self._decimal_marks)
            if role.kind in ("accuracy", "error"):
                in_percent = (role.in_percent or None) if self._percent is None else name in self._percent
                rates = _convert_to_rates(cells[name], values, in_percent)
                if (rates < values / 2).any():
                    percent_columns.append(name)
                # An accuracy below 1 is unlikely to be a percentage, but an error below 1 may be.
                elif role.kind == "error" and rates.any():
                    ambiguous_columns.append(name)
                # Without rounding, 1 - 0.99 exceeds the interpolation tolerance of 0.01.
                values = (rates if role.kind == "error" else 1 - rates).round(14)
            table[role.output_name] = values
        if self._percent is None and percent_columns and ambiguous_columns:
            raise ValueError(
                f"{percent_columns[0]!r} is in percent, and {ambiguous_columns[0]!r}, which never exceeds 1, may be "
                f"too. List the percent columns, as in percent={[*percent_columns, *ambiguous_columns]}."
            )
        return pd.DataFrame(table), metrics, test_columns


def normalize_name(column: str) -> str:
    """Return "val_acc" for "Val Acc" and "val/acc"."""
    return "_".join(tokenize_name(column))


def infer_role(column: str) -> Role:
    """Return the role that the name `column` implies. An unrecognized name is a setting."""
    tokens = tokenize_name(column)
    splits = {SPLITS[token] for token in tokens if token in SPLITS}
    remainder = [token for token in tokens if token not in SPLITS]
    keywords = set(remainder) - _COUNTER_WORDS
    if keywords in ({"epoch"}, {"epochs"}):
        return Role("epoch", "epoch", rank=keywords == {"epochs"})
    if len(keywords) == 1 and keywords <= _STEP_WORDS:
        return Role("step", "step", rank="global" not in remainder)
    if keywords == {"batch"} and set(remainder) & {"idx", "index", "number", "no", "global"}:
        return Role("step", "step", rank=2)
    is_lr = remainder[:1] == ["lr"] or {"learning", "rate"} <= keywords
    if is_lr and not keywords & {"decay", "scheduler", "schedule", "gamma", "momentum"}:
        return Role("lr", "lr")
    is_derived = keywords & {*LOWER_IS_BETTER, *HIGHER_IS_BETTER, "metric"} and keywords & _DERIVED_METRIC_WORDS
    if not tokens or is_derived or (keywords & TIMING_WORDS and not keywords & HYPERPARAMETER_WORDS):
        return UNUSED
    if len(splits) <= 1:
        split, metric_words = next(iter(splits), None), set(remainder) - _IGNORED_WORDS - _PERCENT_WORDS
        for kind, allowed_words in _METRIC_WORDS.items():
            if metric_words <= allowed_words and metric_words & _REQUIRED_WORDS:
                rank = 2 * bool({"step", "batch"} & keywords) + (kind == "accuracy")
                return Role(kind, kind, split, bool(_PERCENT_WORDS & keywords), rank)
        if metric_words & {*LOWER_IS_BETTER, *HIGHER_IS_BETTER, "neg", "score"}:
            return Role("score", "_".join(word for word in remainder if word != "metrics") if split else column, split)
    name = "_".join(tokens)
    return Role("setting", name if name in (*REPEAT_COLUMNS, *DATA_AXES, "freeze_level") else column)


def _parse_explicit_role(meaning: str | None) -> Role:
    """Return the role for a value of `columns`."""
    if meaning is None:
        return UNUSED
    role = infer_role(meaning)
    return replace(Role("setting", meaning) if role == UNUSED else role, rank=_EXPLICIT_RANK)


def _select_columns(cells: pd.DataFrame, roles: dict[str, Role]) -> tuple[dict[str, Role], set[str]]:
    """Select one column for each output name. Also return the output names that hold test scores."""
    roles = {name: roles[name] for name in cells if roles[name] != UNUSED}
    # Test scores are used as validation scores only in a log that has none, or on request.
    has_validation = any(role.split == "val" and role.rank != _EXPLICIT_RANK for role in roles.values())
    test_columns = {name for name, role in roles.items() if role.split == "test"}
    roles = {
        name: replace(role, split="val") if name in test_columns else role
        for name, role in roles.items()
        if name not in test_columns or not has_validation or role.rank == _EXPLICIT_RANK
    }
    roles = _assign_missing_splits(roles)
    selected: dict[str, str] = {}
    for name, role in sorted(roles.items(), key=lambda item: item[1].rank):
        other = selected.setdefault(role.output_name, name)
        # Each parameter group has a learning rate, and any one of them shows the schedule.
        if role.rank == roles[other].rank and role.kind not in ("lr", "step") and not cells[name].equals(cells[other]):
            raise ValueError(
                f"Both {other!r} and {name!r} could be {role.output_name}. Drop one, as in columns={{{name!r}: None}}."
            )
    roles = {name: role for name, role in roles.items() if selected[role.output_name] == name}
    return roles, {role.output_name for name, role in roles.items() if name in test_columns}


def _assign_missing_splits(roles: dict[str, Role]) -> dict[str, Role]:
    """Give a bare "accuracy" or "loss" the split that no other column has. For a loss, "train" comes first."""
    output_names = {role.output_name for role in roles.values() if role.split}
    assigned = dict(roles)
    for name, role in roles.items():
        if role.kind not in _METRIC_WORDS or role.split:
            continue
        free_splits = [
            split for split in ("train", "val") if replace(role, split=split).output_name not in output_names
        ]
        if not free_splits:
            del assigned[name]
        elif len(free_splits) == 1 or role.kind == "loss":
            assigned[name] = replace(role, split=free_splits[0])
        else:
            raise ValueError(
                f"Column {name!r} has no split in its name, so it may be a training or a validation metric. "
                f"Pass columns={{{name!r}: 'val_{role.kind}'}} or 'train_{role.kind}'."
            )
    return assigned


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def strip_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Strip text cells, and replace empty ones with NaN. "None" and "NA" stay, as they may be a setting's values."""

    def strip_column(cells: pd.Series) -> pd.Series:
        if pd.api.types.is_numeric_dtype(cells):
            return cells
        cells = cells.astype(str).str.strip().where(cells.notna())
        return cells.where(cells != "")

    return table.apply(strip_column) if table.size else table


def _is_text_column(cells: pd.Series) -> bool:
    """Whether no cell holds a digit or a placeholder for a number."""
    if is_numeric(cells):
        return False
    return not any(map(_NUMBER_OR_PLACEHOLDER.search, map(str, cells.dropna())))


def _normalize_numbers(cells: pd.Series) -> pd.Series:
    """Return the non-missing cells without "%", "tensor(...)", brackets and spaces between digits."""
    text = cells.dropna().astype(str).str.normalize("NFKC")
    text = text[~text.str.lower().isin(_MISSING_VALUES)].str.replace("\u2212", "-")
    text = text.str.replace(r"^(?:tensor\(|\[)([^,()\]]+)(?:, \w+=.*)?[)\]]$", r"\1", regex=True)
    return text.str.replace("(?<=\\d)[ '\u2019](?=\\d{3}\\b)|^'| *%$", "", regex=True)


def _join_cells(cells: pd.Series) -> str:
    return "" if is_numeric(cells) else "".join(cells.dropna().astype(str).tolist())


def _find_decimal_marks(table: pd.DataFrame) -> set[str]:
    """Return the marks that some cell uses unambiguously as its decimal mark. Without any comma, that is the point."""
    if not any("," in _join_cells(cells) for _, cells in table.items()):
        return {"."}
    return set().union(*(_find_column_marks(cells) for _, cells in table.items() if not is_numeric(cells)))


def _find_column_marks(cells: pd.Series) -> set[str]:
    """Return the marks, "." or ",", that some cell of the column uses unambiguously as its decimal mark."""
    text = _normalize_numbers(cells.drop_duplicates())
    return {
        mark
        for mark, other in (".,", ",.")
        if (
            text.str.fullmatch(rf"[-+]?[\d{other}]*[{mark}]\d+(?:[eE][-+]?\d+)?")
            & ~text.str.fullmatch(_GROUPED_DIGITS.format(f"[{mark}]"))
        ).any()
    }


def _parse_numbers(cells: pd.Series, file_marks: set[str]) -> pd.Series:
    """Parse a column, with NaN for infinities. Raise ValueError for a cell that is not a number. "%" is ignored."""
    if not is_numeric(cells):
        cells = _parse_text(cells, file_marks)
    return cells.replace([np.inf, -np.inf], np.nan)


def _parse_text(cells: pd.Series, file_marks: set[str]) -> pd.Series:
    """Parse text as floats. `file_marks` are the file's decimal marks, used if the column's are ambiguous."""
    # Unlike to_numeric, astype gives exactly the float that was written. But it also accepts "1_000".
    if file_marks != {","} and not pd.api.types.is_bool_dtype(cells) and "_" not in _join_cells(cells):
        with suppress(ValueError):
            return cells.astype(float)
    text, marks = _normalize_numbers(cells), _find_column_marks(cells) or file_marks
    is_grouped = {mark: text.str.fullmatch(_GROUPED_DIGITS.format(f"[{mark}]") + r"(?:[.,]\d+)?") for mark in ".,"}
    if len(marks) != 1 and is_grouped[","].any():
        raise ValueError(
            f"In {cells.name!r}, {text[is_grouped[',']].iloc[0]!r} may have a decimal comma or a thousands separator. "
            "Write it with a decimal point, or with no mark."
        )
    thousands = "." if marks == {","} else ","
    text = text.where(~is_grouped[thousands], text.str.replace(thousands, "", regex=False)).str.replace(",", ".")
    if (is_invalid := pd.to_numeric(text, errors="coerce").isna()).any():
        row = is_invalid.idxmax()
        raise ValueError(f"In {cells.name!r}, row {row} has {cells[row]!r}, which is not a number.")
    return text.astype(float).reindex(cells.index)


def _has_percent_sign(cells: pd.Series) -> pd.Series:
    return cells.astype(str).str.endswith("%") if "%" in _join_cells(cells) else pd.Series(False, cells.index)


def _convert_to_rates(cells: pd.Series, numbers: pd.Series, in_percent: bool | None) -> pd.Series:
    """Return rates from 0 to 1. With in_percent=None, a column is in percent if one of its values exceeds 1."""
    has_sign = _has_percent_sign(cells)
    unsigned = numbers[~has_sign].dropna()
    if in_percent is None:
        in_percent = bool((unsigned > 1 + 1e-6).any())
        # One typo, such as 85 among values like 0.85, must not divide all the others by 100.
        has_one_outlier = in_percent and len(unsigned) > 2 and (unsigned > 1).sum() == 1
        if has_one_outlier and unsigned.max() > 20 * unsigned.nlargest(2).iloc[1]:
            raise ValueError(
                f"In {cells.name!r}, row {unsigned.idxmax()} has {unsigned.max():g} among values up to 1. Correct it, "
                f"or pass percent=[{cells.name!r}]."
            )
    rates = numbers.where(~(has_sign | in_percent), numbers / 100)
    if (is_invalid := rates.notna() & ~rates.between(0, 1 + 1e-6)).any():
        row = is_invalid.idxmax()
        raise ValueError(
            f"In {cells.name!r}, row {row} has {cells[row]}, which is not a rate. If it is another metric, rename it, "
            f"as in columns={{{cells.name!r}: 'val_mae'}}."
        )
    return rates.clip(upper=1)


def _parse_setting(cells: pd.Series, file_marks: set[str]) -> pd.Series:
    """Return numbers if every cell is one, and otherwise the text."""
    try:
        numbers = _parse_numbers(cells, file_marks)
    except ValueError:
        labels = cells if pd.api.types.is_bool_dtype(cells) else cells.str.normalize("NFC")
        _check_spelling(labels)
        return labels
    numbers = numbers.where(~_has_percent_sign(cells), numbers / 100)
    return downcast_to_integers(numbers) if numbers.notna().any() else cells


def _check_spelling(labels: pd.Series) -> None:
    """Raise ValueError for a label that one row spells differently, as that row would become a separate run."""
    counts = labels.value_counts()
    normalized = counts.index.astype(str).str.normalize("NFKC").str.casefold().str.strip(". ")
    is_shared = normalized.duplicated(keep=False)
    for _, spellings in counts[is_shared].groupby(normalized[is_shared]):
        if spellings.iloc[0] > 1 and spellings.iloc[-1] == 1:
            common, rare = spellings.index[[0, -1]]
            row = (labels == rare).idxmax()
            raise ValueError(f"In {labels.name!r}, row {row} has {rare!r} and others have {common!r}.")


def downcast_to_integers(numbers: pd.Series) -> pd.Series:
    """Convert to int if every value is an integer."""
    return numbers.astype(int) if (numbers % 1 == 0).all() and numbers.abs().max() < 2**53 else numbers
