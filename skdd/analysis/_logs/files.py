"""Loading of a log's file or directory, and conversion of its layout to a column per metric.

Cells are not parsed yet, and columns keep the log's own names.
"""

import json
import re
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from skdd._utils.tables import Rows, Table, build_table, parse_table, read_text
from skdd.analysis._columns import TIME_COLUMNS, is_numeric, tokenize_name
from skdd.analysis._logs.columns import SPLITS, ColumnMapping, infer_role, is_number, normalize_name
from skdd.analysis._logs.trainers import align_keras_history

# The logs that a run's directory may hold, in order of precedence, and the trainer that each name suggests.
_LOG_PATTERNS = {
    "metrics.csv": "lightning",
    "results.csv": None,
    "summary.csv": None,
    "history.csv": None,
    "trainer_state.json": None,
    "scalars.json": "mmengine",
    "vis_data/scalars.json": "mmengine",
    "*/vis_data/scalars.json": "mmengine",
    "*.log.json": "mmcv",
}
_EVENT_PATTERN = "*tfevents*"
# A file downloaded from TensorBoard holds one tag, which only its name records.
_DOWNLOAD_NAME = re.compile(r"run[-_](?P<run>.*?)[-_/]?(?P<split>train|validation)?-tag-(?P<tag>.+)")

_TOTAL_LABELS = {"total", "totals", "subtotal", "sum", "mean", "average"}
# These are also common values of settings, such as pooling.
_STATISTIC_LABELS = {"avg", "best", "max", "min", "std"}


def get_run_name(path: Path) -> str:
    """Return the name of the run that `path` belongs to. TensorBoard's downloads of one run's tags share a name."""
    download = _DOWNLOAD_NAME.fullmatch(path.stem)
    return str(path.with_name(download["run"] or "run") if download else path)


def load_cells(path: Path, columns: ColumnMapping, encoding: str) -> tuple[pd.DataFrame, str | None]:
    """Return the cells, and the trainer that the file's name or JSON structure suggests."""
    if path.is_dir():
        for pattern in _LOG_PATTERNS:
            if len(matches := sorted(filter(Path.is_file, path.glob(pattern)))) > 1:
                raise ValueError(
                    f"The directory contains {len(matches)} logs that match {pattern}. Pass one, or a list of them."
                )
            if matches:
                return load_cells(matches[0], columns, encoding)
        return _load_events(path, sorted(path.rglob(_EVENT_PATTERN))), None
    if not path.is_file():
        raise FileNotFoundError(f"There is no log at {path}.")
    if not path.stat().st_size:
        raise ValueError("The file is empty.")
    if path.match(_EVENT_PATTERN):
        return _load_events(path.parent, [path]), None
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _load_workbook(path, columns), None
    text = read_text(path, encoding)
    trainer = next((name for pattern, name in _LOG_PATTERNS.items() if path.match(pattern, case_sensitive=False)), None)
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith("{"):
        content = _parse_json(text)
        if isinstance(content, dict) and "log_history" in content:
            content, trainer = content["log_history"], "hugging_face"
        cells = _convert_json(content)
    else:
        cells = _convert_table(parse_table(text, partial(_find_header, columns=columns)), columns)
    if (download := _DOWNLOAD_NAME.fullmatch(path.stem)) and "Value" not in columns:
        tag = "/".join(filter(None, [download["split"], download["tag"]]))
        cells = cells.rename(columns={"Value": tag, "Step": _get_counter_name([download["tag"]])})
    return cells, trainer


def _get_counter_name(tags: list[str]) -> str:
    """Return "epoch" if a tag has Keras's prefix "epoch_", as its steps are then epochs, and otherwise "step"."""
    return "epoch" if any(tag.startswith("epoch_") for tag in tags) else "step"


def _parse_json(text: str) -> Any:
    """Parse one JSON value, or JSON Lines as a list. An incomplete last line is skipped."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"The file is not valid JSON: {error}.") from error
    lines, records = text.split("\n"), []
    for line_number, line in enumerate(lines, start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            if line_number < len(lines) or not records:
                raise ValueError(f"Line {line_number} is not valid JSON: {error.msg}.") from error
    return records


def _convert_json(content: Any) -> pd.DataFrame:
    """Convert parsed JSON to a table: a Keras history, a dict of columns, records, or a TensorBoard download."""
    if isinstance(content, dict):
        content = content.get("history", content)
    if isinstance(content, dict) and content:
        if not all(isinstance(value, list | dict) for value in content.values()):
            return _convert_json([content])
        if any(infer_role(name).kind in ("epoch", "step") for name in content):
            return pd.DataFrame(content)
        is_history = all(isinstance(value, list) for value in content.values())
        table = align_keras_history(content) if is_history else pd.DataFrame(content)
        # Keras pairs each metric with a val_ one. An unpaired name that is not a known metric is the axis.
        paired = {variant for name in table if f"val_{name}" in table for variant in (name, f"val_{name}")}
        has_axis = any(infer_role(name).kind == "setting" for name in table if name not in paired)
        return table if has_axis else table.assign(epoch=range(1, len(table) + 1))
    if isinstance(content, list) and content and all(isinstance(record, dict) for record in content):
        is_nested = any(isinstance(value, dict) for record in content for value in record.values())
        table = pd.json_normalize(content, sep="/") if is_nested else pd.DataFrame(content)
        return table.set_axis(range(1, len(table) + 1))
    if isinstance(content, list) and content and all(isinstance(row, list) and len(row) == 3 for row in content):
        return pd.DataFrame(content, columns=["Wall time", "Step", "Value"])
    raise ValueError("The JSON has neither a log_history, a list of records, nor a list of values for each metric.")


def _load_events(directory: Path, files: list[Path]) -> pd.DataFrame:
    """Return the scalars in one run's TensorBoard event `files`, with a column per tag."""
    runs = sorted({file.parent for file in files if not set(tokenize_name(file.parent.name)) & set(SPLITS)})
    if not files or len(runs) > 1:
        raise ValueError(
            f"A directory must contain one run: TensorBoard's event files, or one of {', '.join(_LOG_PATTERNS)}. For "
            "several runs, pass a list of their directories."
        )
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise ImportError("Reading event files requires TensorBoard: pip install tensorboard") from error
    scalars: dict[str, dict[int, float]] = {}
    final_step = None
    for file in files:
        # Keras and add_scalars write each split to a directory of that name, under the same tag.
        prefix = "" if file.parent in (directory, *runs) else f"{file.parent.name}/"
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                # Hugging Face's Trainer logs its summary, and any later evaluate(), at the last step.
                final_step = event.step if value.tag == "train/train_runtime" else final_step
                if event.step == final_step and (value.tag in scalars or value.tag.startswith("train/")):
                    continue
                if not value.tensor.tensor_shape.dim and (number := make_ndarray(value.tensor)).dtype.kind in "fi":
                    scalars.setdefault(prefix + value.tag, {})[event.step] = float(number)
    counter = _get_counter_name([tag.rpartition("/")[2] for tag in scalars])
    scalars = {tag: values for tag, values in scalars.items() if counter == "step" or "epoch_" in tag}
    return pd.DataFrame(scalars).sort_index().rename_axis(counter).reset_index()


def _load_workbook(path: Path, columns: ColumnMapping) -> pd.DataFrame:
    """Return the rows of the only sheet that has a header of metrics."""
    find_header = partial(_find_header, columns=columns)
    tables = {
        name: build_table(enumerate(sheet.fillna("").astype(str).to_numpy().tolist(), start=1), find_header)
        for name, sheet in pd.read_excel(path, sheet_name=None, header=None, dtype=object).items()
    }
    names = [name for name, table in tables.items() if table.header]
    if len(names) > 1:
        raise ValueError(f"The sheets {names} all contain results. Pass one, as pd.read_excel(path, {names[0]!r}).")
    return _convert_table(tables[(names or list(tables))[0]], columns)


def _score_header(row: tuple[str, ...], columns: ColumnMapping) -> int:
    """Count the metrics and counters that a row names. Return 0 unless it has a metric, two names and no number."""
    names = list(filter(None, row))
    if len(names) < 2 or any(map(is_number, names)):
        return 0
    metric_count = sum(name in columns or infer_role(name).is_metric or name.lower() == "value" for name in names)
    return metric_count and metric_count + sum(infer_role(name).kind in ("epoch", "step", "lr") for name in names)


def _find_header(rows: Rows, columns: ColumnMapping) -> int | None:
    """Return the header's line number, or None.

    It is the first line that scores over half the maximum and precedes a number, or else the highest scoring line.
    """
    scores = {line_number: _score_header(row, columns) for line_number, row in rows.items()}
    if not (max_score := max(scores.values(), default=0)):
        return None
    candidates = (
        line_number
        for line_number, next_line in pairwise(rows)
        if scores[line_number] > max_score / 2 and any(map(is_number, rows[next_line]))
    )
    header_line = next(candidates, max(scores, key=scores.__getitem__))
    # Data directly above it means that the file lacks its first header. Those rows are not titles.
    previous = rows.get(header_line - 1, ())
    return None if len(previous) == len(rows[header_line]) and all(map(is_number, previous)) else header_line


def _convert_table(table: Table, columns: ColumnMapping) -> pd.DataFrame:
    """Return the rows, indexed by line number. A resumed run may write another header, with other columns."""
    if table.header is None:
        raise ValueError(
            "No header names an accuracy, an error or a loss above the data; the file starts with "
            f"{' '.join(next(iter(table.rows.values()), ()))[:100]!r}. Pass a mapping such as "
            "columns={'score': 'val_accuracy'}."
        )
    # numpy.savetxt writes "# " before the header, which is not a column.
    has_prefix = table.header[0] == "#" and all(len(row) < len(table.header) for row in table.rows.values())
    header = table.header[has_prefix:]
    spellings = {normalize_name(name): name for name in header}
    header_score, sections = _score_header(header, columns), [Table(header, {})]
    incomplete_line = _find_incomplete_line(table)
    for line_number, row in table.rows.items():
        if not any(map(is_number, row)):
            if _score_header(row, columns) > header_score / 2:
                sections.append(Table(tuple(spellings.get(normalize_name(name), name) for name in row), {}))
                continue
            # Text without a number is a note if it is one cell or starts with "#".
            if len(row) - row.count("") == 1 or row[0].startswith("#"):
                continue
        if line_number != incomplete_line:
            sections[-1].rows[line_number] = row
    return pd.concat([clean_column_names(section.to_frame()) for section in sections])


def _find_incomplete_line(table: Table) -> int | None:
    """Return the last line's number if the run is still writing it: it has no newline and lacks numeric cells."""
    if table.ends_with_newline or len(table.rows) < 2:
        return None
    (last_line, last_row), (_, previous_row) = islice(reversed(table.rows.items()), 2)
    return last_line if any(is_number(cell.replace(":", "")) for cell in previous_row[len(last_row) :]) else None


def clean_column_names(table: pd.DataFrame) -> pd.DataFrame:
    """Strip the names, and drop exact copies of a column and unnamed columns, such as a saved index."""
    table = table.set_axis([str(name).strip() for name in table], axis=1)
    table = table.loc[:, table.columns != ""]
    for name in table.columns[table.columns.duplicated()]:
        copies = table[name]
        if not all(cells.equals(copies.iloc[:, 0]) for _, cells in copies.items()):
            raise ValueError(f"Several columns are named {name!r}. Give each a unique name.")
    return table.loc[:, ~table.columns.duplicated()]


def normalize_layout(table: pd.DataFrame, columns: ColumnMapping) -> pd.DataFrame:
    """Return a column per metric and a row per measurement, without empty rows, repeated headers and totals."""
    table = table.dropna(how="all")
    # pandas reads the second header of a resumed run as a row.
    table = table[(table == table.columns).sum(axis=1) <= table.shape[1] / 2]
    if table.empty:
        raise ValueError("The log has no rows of results.")
    table = _drop_totals(table.dropna(axis=1, how="all"), columns)
    return _pivot_tags(_stack_chart_runs(table), columns).dropna(axis=1, how="all")


def _drop_totals(table: pd.DataFrame, columns: ColumnMapping) -> pd.DataFrame:
    """Drop each row that is labeled "Total", "Mean" or the like where that label cannot be a setting's value."""
    counters = [name for name in table if infer_role(columns.get(name) or name).kind in TIME_COLUMNS]
    is_total = pd.Series(False, table.index)
    for name in dict.fromkeys([table.columns[0], *counters]):
        if is_numeric(table[name]):
            continue
        labels = table[name].dropna().astype(str).str.lower().str.strip(":")
        if counters:
            statistics = table.loc[labels.index[labels.isin(_TOTAL_LABELS | _STATISTIC_LABELS)], counters]
            is_total[statistics.index[~statistics.map(str).map(is_number).any(axis=1)]] = True
        totals, others = labels[labels.isin(_TOTAL_LABELS)], labels[~labels.isin(_TOTAL_LABELS)]
        if len(totals) and len(others):
            # A run has a row for each of several epochs.
            is_summary_row = bool(counters) and totals.is_unique and not others.is_unique
            is_total[totals.index] |= is_summary_row or others.map(is_number).all()
    return table[~is_total]


def _stack_chart_runs(table: pd.DataFrame) -> pd.DataFrame:
    """Convert a W&B chart export to a column per metric and a column "run". Other tables are unchanged.

    The export has a column "RUN - METRIC" for each line, and copies of it that end in __MIN and __MAX.
    """
    parsed = {name: match.groups() for name in table if (match := re.fullmatch(r"(.+) - (.+)", name))}
    # "Train - loss" beside "Val - loss" is one run.
    if all(run.lower() in SPLITS or not infer_role(metric).is_metric for run, metric in parsed.values()):
        return table
    shared_columns = [name for name in table if name not in parsed]
    runs = dict.fromkeys(run for run, _ in parsed.values())
    tables = []
    for run in runs:
        metrics = {
            name: metric
            for name, (column_run, metric) in parsed.items()
            if column_run == run and metric not in shared_columns and not metric.endswith(("__MIN", "__MAX"))
        }
        rows = table[[*shared_columns, *metrics]].dropna(subset=list(metrics), how="all").rename(columns=metrics)
        tables.append(rows.assign(run=run) if len(runs) > 1 else rows)
    return pd.concat(tables, ignore_index=True)


def _pivot_tags(table: pd.DataFrame, columns: ColumnMapping) -> pd.DataFrame:
    """Convert a table with a tag column and a value column, as from TensorBoard or MLflow, to a column per tag."""
    names = {name.lower(): name for name in table}
    value, tag = names.get("value"), next((names[name] for name in ("tag", "metric", "key") if name in names), None)
    if value is None or value in columns:
        return table
    if tag is not None:
        pivoted = {str(name): table[value].where(table[tag] == name) for name in table[tag].dropna().unique()}
        return table.drop(columns=[value, tag]).assign(**pivoted)
    if not any(infer_role(name).is_metric for name in table):
        raise ValueError(
            f"Column {value!r} has no metric name. Pass a mapping such as columns={{{value!r}: 'val_accuracy'}}."
        )
    return table
