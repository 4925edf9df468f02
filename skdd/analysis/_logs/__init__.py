"""`read_log`: from training logs to one tidy table, merging the rows of sparse, resumed and restarted runs."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skdd.analysis._columns import (
    REPEAT_COLUMNS,
    TEST_COLUMNS_KEY,
    TIME_COLUMNS,
    find_setting_columns,
    is_measurement,
    is_numeric,
    tokenize_name,
)
from skdd.analysis._logs.columns import SPLITS, ColumnMapping, RawLog, downcast_to_integers, strip_cells
from skdd.analysis._logs.files import clean_column_names, get_run_name, load_cells, normalize_layout
from skdd.analysis._logs.trainers import apply_readers

_RESTART_MODES = ("auto", "continue", "new_run", "replace")
# In order of preference, the metrics that show whether a restarted run continued.
_RESTART_METRICS = ("val_loss", "val_error", "train_loss", "train_error")

type Source = str | os.PathLike[str] | pd.DataFrame
_STANDARD_COLUMNS = (*TIME_COLUMNS, "train_error", "val_error", "train_loss", "val_loss", "lr")


def read_log(
    path_or_table: Source | Iterable[Source] | Mapping[Any, Source],
    *,
    columns: ColumnMapping | None = None,
    percent: Collection[str] | None = None,
    repeats: bool = False,
    restart: str = "auto",
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read training logs into the tidy table that :func:`summarize` and the displays take.

    It reads the logs of Lightning, Keras, timm, fastai, Ultralytics, OpenMMLab and Hugging Face's Trainer, W&B's and
    TensorBoard's exports, TensorBoard's event files, and tables typed in a spreadsheet.

    Parameters
    ----------
    path_or_table : path, DataFrame, or a list or dict of them
        A file, or a run's directory. Several become runs, named in the column ``run`` by their paths or dict keys.
    columns : dict, default=None
        Maps a column to its standard name, as in ``{"score": "val_accuracy"}``, or to None to drop it.
    percent : list of str, default=None
        The accuracies and errors that are in percent. None infers it from a ``%`` or a value above 1.
    repeats : bool, default=False
        Whether several logs are repeats of one setting, to be averaged. They are then named in ``repeat``.
    restart : {"auto", "continue", "new_run", "replace"}, default="auto"
        How to treat an epoch counter that resets to its first value. ``"auto"`` compares the loss before and after,
        and warns if it drops rows.
    encoding : str, default="utf-8-sig"
        The encoding of text files.

    Returns
    -------
    DataFrame
        The settings, ``epoch`` (counted from 1) or ``step``, whichever of ``train_error``, ``val_error``,
        ``train_loss``, ``val_loss`` and ``lr`` the log has, and its other metrics. In a log without validation scores,
        test scores fill the ``val_`` columns, and ``attrs["test_columns"]`` lists those.

    Examples
    --------
    >>> read_log(pd.DataFrame({"Epoch": [0, 1], "Val acc (%)": [60, 75]}))
       epoch  val_error
    0      1       0.40
    1      2       0.25
    """
    if restart not in _RESTART_MODES:
        raise ValueError(f"restart must be one of {_RESTART_MODES}; got {restart!r}.")
    columns = {str(name).strip(): meaning for name, meaning in (columns or {}).items()}
    percent = [percent] if isinstance(percent, str) else percent
    runs, tables = _group_sources(path_or_table), []
    source_columns: set[str] = set()
    test_columns: set[str] = set()
    for name, sources in runs.items():
        try:
            log = _load_log(sources, columns, percent, encoding)
            table, metrics, run_test_columns = log.convert()
            table = _merge_rows(table, metrics, log.restart if restart == "auto" else restart, log.first_epoch)
        except ValueError as error:
            description = "the table" if isinstance(sources[0], pd.DataFrame) else sources[0]
            raise ValueError(f"Cannot read {description}. {error}") from error
        source_columns.update(log.roles)
        test_columns.update(run_test_columns)
        if isinstance(sources[0], pd.DataFrame):
            test_columns.update(sources[0].attrs.get(TEST_COLUMNS_KEY, ()))
        if len(runs) > 1:
            label = "repeat" if repeats else "run"
            table[label] = f"{name}/" + table[label].astype(str) if label in table else name
        tables.append(table)
    if unknown := [name for name in (*columns, *(percent or [])) if name not in source_columns]:
        raise ValueError(f"The log has no non-empty column {unknown[0]!r}. Its columns are {sorted(source_columns)}.")
    table = _concatenate_runs(tables)
    table.attrs = {TEST_COLUMNS_KEY: sorted(test_columns)} if test_columns else {}
    return table


def _group_sources(sources: Any) -> dict[Any, list[Source]]:
    """Return the files or tables of each run, by the run's name."""
    if isinstance(sources, Mapping):
        if not sources or not all(isinstance(source, str | os.PathLike | pd.DataFrame) for source in sources.values()):
            raise TypeError(
                "A dict as path_or_table must map run names to paths or DataFrames. Convert a history to a DataFrame."
            )
        return {name: [source] for name, source in sources.items()}
    runs: dict[Any, list[Source]] = {}
    for index, source in enumerate([sources] if isinstance(sources, str | os.PathLike | pd.DataFrame) else sources):
        is_table = isinstance(source, pd.DataFrame)
        runs.setdefault(index if is_table else get_run_name(Path(source).expanduser().absolute()), []).append(source)
    if not runs:
        raise ValueError("path_or_table is empty.")
    if not all(isinstance(name, str) for name in runs):
        return runs
    # A run is named by the parts of its path that the others lack.
    common_parts = set.intersection(*(set(Path(name).parts) for name in runs))
    names = ["/".join(part for part in Path(name).parts if part not in common_parts) for name in runs]
    return dict(zip(names, runs.values(), strict=True)) if all(names) and len(set(names)) == len(runs) else runs


def _load_log(sources: list[Source], columns: ColumnMapping, percent: Collection[str] | None, encoding: str) -> RawLog:
    """Load the files or tables of one run, and apply the matching trainer's reader."""
    tables, trainer = [], None
    for source in sources:
        if isinstance(source, pd.DataFrame):
            cells = source.reset_index(drop=not any(source.index.names))
        else:
            cells, trainer = load_cells(Path(source).expanduser(), columns, encoding)
        tables.append(strip_cells(clean_column_names(cells)))
    log = RawLog(normalize_layout(pd.concat(tables, ignore_index=len(tables) > 1), columns), columns, percent, trainer)
    apply_readers(log)
    return log


def _concatenate_runs(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return one table with the settings first, then the standard columns, then the other metrics."""
    if len({tuple(name for name in TIME_COLUMNS if name in table) for table in tables}) > 1:
        raise ValueError("The logs have different time columns (epoch, step or neither). Read them separately.")
    table = pd.concat(tables, ignore_index=True)
    for name in table.columns.intersection(TIME_COLUMNS):
        table[name] = downcast_to_integers(table[name])
    # Text that only some rows have is an annotation, unless it is needed to distinguish them.
    sparse_text = [name for name in table if not is_numeric(table[name]) and table[name].hasnans]
    annotations = set(sparse_text) - set(find_setting_columns(table, None)) if sparse_text else set()
    other_columns = [name for name in table if name not in (*_STANDARD_COLUMNS, *annotations)]
    scores = [name for name in other_columns if name.startswith(("train_", "val_")) and name != "train_size"]
    standard = [name for name in _STANDARD_COLUMNS if name in table]
    return table[[*(name for name in other_columns if name not in scores), *standard, *scores]]


def _merge_rows(table: pd.DataFrame, metrics: list[str], restart: str, first_epoch: int | None) -> pd.DataFrame:
    """Return a row per run and point, with epochs from 1. `table` has tidy columns, and its rows in logging order."""
    metrics = [name for name in table if name in metrics or is_measurement(name, table[name])]
    counters = [name for name in TIME_COLUMNS if name in table]
    if not counters:
        return table.dropna(how="all")
    if len(counters) == 2 and table["step"].hasnans and not table["epoch"].hasnans:
        table, counters = table.drop(columns="step"), ["epoch"]
    main_metric = min(
        metrics, key=lambda name: (name not in _RESTART_METRICS[:2], name[:3] != "val", name != "val_loss")
    )
    table = _drop_rows_without_time(table, counters[-1], metrics)
    # Equal rows without a step or a validation score may be different batches.
    is_identifiable = "step" in table or (table[main_metric].notna() & main_metric.startswith("val"))
    candidates = table[table[counters[-1]].duplicated(keep=False) & is_identifiable]
    table = table.drop(candidates.index[candidates.duplicated()])
    is_zero_based = _is_zero_based(table) if first_epoch is None else first_epoch == 0

    time = _compute_time_index(table, counters)
    table = _fill_run_labels(table, time, metrics)
    keys = _find_run_keys(table, time, metrics, main_metric)
    sparse = [name for name in table if name not in (*metrics, *TIME_COLUMNS, *keys, "lr") and table[name].hasnans]
    table = table.drop(columns=[name for name in sparse if _is_annotation(table[name])])
    value_columns = [name for name in table if name in (*metrics, *sparse, "lr")]

    runs = []
    for _, rows in table.groupby(keys, sort=False, dropna=False) if keys else [((), table)]:
        attempts = _split_attempts(_make_steps_global(rows) if len(counters) == 2 else rows, counters, restart)
        for number, attempt in enumerate(attempts, start=1):
            run = _merge_by_time(attempt, counters, metrics, main_metric)
            if (has_value := run[value_columns].notna().any(axis=1)).any():
                run = run[has_value]
            runs.append(run.assign(attempt=number) if len(attempts) > 1 else run)
    if len(counters) == 2:
        # Only steps distinguish several validations in one epoch.
        by_step = any(
            run["epoch"].hasnans or run.loc[run[main_metric].notna(), "epoch"].duplicated().any() for run in runs
        )
        by_step &= main_metric.startswith("val") or all(run["epoch"].nunique() <= 1 for run in runs)
        runs = [run.drop(columns="epoch") if by_step else _aggregate_epochs(run, metrics) for run in runs]
    table = pd.concat(runs, ignore_index=True)
    if "attempt" in table:
        table["attempt"] = table["attempt"].fillna(1).astype(int)
    return table.assign(epoch=table["epoch"] + 1) if is_zero_based and "epoch" in table else table


def _drop_rows_without_time(table: pd.DataFrame, counter: str, metrics: list[str]) -> pd.DataFrame:
    """Drop rows with neither `counter` nor a metric. A last row of otherwise absent metrics joins the last point."""
    is_orphan = table[counter].isna() & table[metrics].notna().any(axis=1)
    rows_with_time = table[table[counter].notna()].copy()
    if is_orphan.iloc[-1] and len(rows_with_time):
        final_scores = table[metrics].iloc[-1].dropna()
        if rows_with_time[final_scores.index].isna().all(axis=None):
            rows_with_time.loc[rows_with_time.index[-1], final_scores.index] = final_scores
            is_orphan = is_orphan.iloc[:-1]
    if is_orphan.any():
        raise ValueError(f"Row {is_orphan.idxmax()} has results but no {counter}. Add it, or remove the row.")
    if rows_with_time.empty:
        raise ValueError("The log has no rows of results.")
    return rows_with_time


def _is_zero_based(table: pd.DataFrame) -> bool:
    """Whether there is an epoch 0, unless fractional epochs or its step 0 show that it precedes the training."""
    if "epoch" not in table or not (is_first := table["epoch"] == 0).any() or (table["epoch"].dropna() % 1).any():
        return False
    return not ("step" in table and table["step"][is_first].max() == 0 and (table["step"] > table["epoch"]).any())


def _compute_time_index(table: pd.DataFrame, counters: list[str]) -> pd.Series:
    """Return a number for each row that orders it by epoch, and then by step."""
    if len(counters) == 1:
        return table[counters[0]]
    epoch_rank = pd.factorize(table["epoch"].bfill().ffill(), sort=True)[0]
    return epoch_rank * (table["step"].max() - table["step"].min() + 1) + table["step"]


def _fill_run_labels(table: pd.DataFrame, time: pd.Series, metrics: list[str]) -> pd.DataFrame:
    """Forward-fill the columns that have a value only in each run's first row, as is common in spreadsheets."""
    is_start = ~(time.diff() >= 0)
    if is_start.sum() < 2:
        return table
    labels = [name for name in table if name not in (*metrics, *TIME_COLUMNS) and table[name].notna().equals(is_start)]
    return table.assign(**{name: table[name].ffill() for name in labels})


def _find_run_keys(table: pd.DataFrame, time: pd.Series, metrics: list[str], main_metric: str) -> list[str]:
    """Return the columns that distinguish the runs in one table."""
    is_scored, is_start = table[main_metric].notna(), ~(time.diff() >= 0)
    keys, candidates = set(), []
    for name in table.columns.difference([*metrics, *TIME_COLUMNS], sort=False):
        codes = pd.Series(pd.factorize(table[name])[0], table.index)
        if codes.nunique() < 2:
            continue
        # If it changes only where time goes back, it labels consecutive runs, unless the rows are in reverse order.
        is_constant_within_runs = (is_start | (codes.diff() == 0)).all()
        if is_constant_within_runs and is_start.mean() <= 0.5:
            keys.add(name)
        # Of interleaved runs, empty cells count as a value only if they form a complete run.
        spans = time[is_scored].groupby(codes[is_scored]).agg(["min", "max"])
        if is_constant_within_runs or (
            len(spans) > 1 and not (table[name].hasnans and len(spans.drop_duplicates()) > 1)
        ):
            candidates.append(name)
    if not candidates:
        return []
    keys.update(name for name in REPEAT_COLUMNS if name in candidates)
    points = table[[*candidates, main_metric]]
    keys.update(find_setting_columns(points.assign(step=time), None, "step", main_metric))
    epoch = table["epoch"].bfill().ffill() if "epoch" in table else time
    if "epoch" in table and "step" in table:
        # Runs with different batch sizes share epochs but no steps.
        epoch_keys = find_setting_columns(points.assign(epoch=epoch), None, "epoch", main_metric)
        if not points.assign(epoch=epoch)[is_scored].duplicated(["epoch", *epoch_keys]).any():
            keys.update(epoch_keys)
    # A learning rate that changed when the run was resumed is part of its schedule.
    if "lr" in keys and epoch[is_scored].groupby(table["lr"][is_scored]).min().nunique() > 1:
        keys.remove("lr")
    return [name for name in candidates if name in keys]


def _is_annotation(sparse_column: pd.Series) -> bool:
    """Whether a sparse column would be mistaken for a setting: it is text, or a constant without a split's name."""
    return not is_numeric(sparse_column) or (
        sparse_column.nunique() <= 1 and SPLITS.keys().isdisjoint(tokenize_name(sparse_column.name))
    )


def _make_steps_global(rows: pd.DataFrame) -> pd.DataFrame:
    """Make the step counter cumulative if it resets at each epoch."""
    increments = rows[["epoch", "step"]].dropna().diff()
    if not ((increments["epoch"] > 0) & (increments["step"] <= 0)).any():
        return rows
    epoch, step = rows["epoch"].bfill().ffill(), rows["step"]
    return rows.assign(step=step + (step.max() + (step.min() == 0)) * (epoch.rank(method="dense") - 1))


def _split_attempts(rows: pd.DataFrame, counters: list[str], restart: str) -> list[pd.DataFrame]:
    """Split one run's rows where the counter returns to its first value, and apply `restart` to each segment."""
    metric = next((name for name in _RESTART_METRICS if name in rows and rows[name].notna().any()), None)
    if metric is None:
        return [rows]
    time, scored_indices = rows[counters[-1]].to_numpy(), np.flatnonzero(rows[metric].notna())
    restarts = np.flatnonzero(time[scored_indices] == time[scored_indices[0]])[1:]
    if not len(restarts) or _is_mostly_repeated(np.sum(np.diff(time[scored_indices]) == 0), len(scored_indices)):
        return [rows]
    # Training rows may precede the first score after a restart.
    last_decrease = np.maximum.accumulate(np.where(np.diff(time, prepend=-np.inf) < 0, np.arange(len(time)), 0))
    boundaries = last_decrease[scored_indices[restarts]]
    boundaries = np.where(boundaries > scored_indices[restarts - 1], boundaries, scored_indices[restarts])

    attempts: list[list[pd.DataFrame]] = []
    scores: list[float] = []
    is_zero_based, dropped_rows = rows[counters].min() == 0, []
    for start, stop in zip([0, *boundaries], [*boundaries, len(rows)], strict=True):
        segment = rows.iloc[start:stop]
        action = (
            "new_run" if not attempts else restart if restart != "auto" else _infer_restart(scores, segment[metric])
        )
        if action == "continue":
            offsets = attempts[-1][-1][counters].max() + is_zero_based
            attempts[-1].append(segment.assign(**{name: segment[name] + offsets[name] for name in counters}))
        else:
            if action == "replace":
                dropped_rows += [row for replaced in attempts.pop() for row in replaced.index]
            attempts.append([segment])
            scores = []
        scores += segment[metric].dropna().tolist()
    if dropped_rows and restart == "auto":
        warnings.warn(
            f"restart='auto' dropped {len(dropped_rows)} of the log's rows, from row {dropped_rows[0]}: the "
            f"counter resets after them, and {metric} is not 10% lower. Pass restart='continue' or 'new_run' to keep "
            "them, or 'replace' to drop them without this warning.",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )
    return [pd.concat(segments) for segments in attempts]


def _is_mostly_repeated(repeat_count: int, value_count: int) -> bool:
    """Whether the log has several values per point throughout, as opposed to repeating a few after a resume."""
    return repeat_count >= max(value_count / 2, 2)


def _infer_restart(previous_scores: list[float], scores: pd.Series) -> str:
    """Return "continue" if `scores` start near the last of `previous_scores`, or "new_run" near the first.

    After fewer than 3 scores, a run that did not continue gives "replace".
    """
    first, current = previous_scores[0], scores.dropna().iloc[0]
    if len(previous_scores) < 3:
        return "continue" if current < 0.9 * first else "replace"
    improvement = first - previous_scores[-1]
    if improvement > 0 and not 1 / 3 < (first - current) / improvement < 2 / 3:
        return "continue" if first - current > improvement / 2 else "new_run"
    raise ValueError(
        f"The counter resets at row {scores.index[0]}, and {scores.name} does not show whether the run "
        "continued. Pass restart='continue', 'new_run' or 'replace'."
    )


def _merge_by_time(rows: pd.DataFrame, counters: list[str], metrics: list[str], main_metric: str) -> pd.DataFrame:
    """Return a row per value of the finest counter. A resumed run replaces everything from its checkpoint on."""
    counter, merged = counters[-1], {}
    for name, column in rows.set_index(counter).items():
        values = column.dropna()
        time, is_repeat = values.index.to_numpy(dtype=float), values.index.duplicated()
        is_repeated = name in metrics and _is_mostly_repeated(is_repeat.sum(), len(values))
        if is_repeated and name == main_metric and not name.startswith("train"):
            raise ValueError(
                f"Several rows have {name} at {counter} {time[is_repeat][0]:g}, and no column distinguishes them. "
                "Add one, such as 'run' or 'seed'."
            )
        resume_times = np.where((np.diff(time, prepend=-np.inf) < 0) & is_repeat, time, np.inf)
        later_resume_time = np.minimum.accumulate(np.append(resume_times, np.inf)[::-1])[::-1][1:]
        values = values[time < later_resume_time]
        merged[name] = values.groupby(level=0).agg("mean" if is_repeated else "last") if is_repeat.any() else values
    table = pd.DataFrame(merged).sort_index().rename_axis(counter).reset_index()
    # A row without an epoch, such as a learning rate's, precedes the other rows of its epoch.
    return table.assign(epoch=table["epoch"].bfill().ffill()) if len(counters) == 2 else table


def _aggregate_epochs(run: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Average the training metrics over each epoch's steps."""
    functions = {
        name: "mean" if name in metrics and name.startswith("train") else "last"
        for name in run.columns.drop(["epoch", "step"])
    }
    # A learning rate is logged when it takes effect, so the last one of a run may never have been used.
    return run.groupby("epoch").agg(functions | ({"lr": "first"} if "lr" in functions else {})).reset_index()
