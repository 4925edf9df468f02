"""The CSV file and the contact sheet of suspect labels, which `skdd fit` writes next to its model."""

import csv
import io
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from skdd._cli.output import escape_formula, format_path_cell
from skdd._utils.io import write_bytes
from skdd.plot import save_figure


def save_label_issues(model: Any, paths: Sequence[Path], model_path: Path) -> tuple[Path, Path]:
    """Write the audit of a fitted TransferClassifierCV, and return both paths. `paths` has one for each sample of X."""
    csv_path = _write_new_file(model_path.with_name(f"{model_path.stem}-labels.csv"), _format_csv(model, paths))
    figure_path = model_path.with_name(f"{model_path.stem}-labels.png")
    return csv_path, save_figure(model.plot_label_issues().figure_, figure_path)


def _format_csv(model: Any, paths: Sequence[Path]) -> bytes:
    group_numbers = {index: number for number, group in enumerate(model.duplicates_, 1) for index in group.tolist()}
    writer = csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    # "group" would be read back as the groups of a label file.
    writer.writerow(["path", "index", "given_label", "predicted_label", "label_quality", "is_issue", "duplicate_group"])
    for row in model.label_issues_.to_dict("records"):
        index, labels = row["index"], (escape_formula(str(row[name])) for name in ("given_label", "predicted_label"))
        results = round(row["label_quality"], 6), str(row["is_issue"]), group_numbers.get(index, "")
        writer.writerow([format_path_cell(paths[index]), index, *labels, *results])
    return buffer.getvalue().encode(errors="surrogateescape")


def _write_new_file(path: Path, content: bytes) -> Path:
    """Return the first of NAME.csv, NAME.1.csv, ... that has `content` or does not exist, and create it if needed.

    No file is replaced, since the user may have edited one that an earlier fit wrote.
    """
    for index in count():
        candidate = path.with_suffix(f".{index}{path.suffix}") if index else path
        if not candidate.exists(follow_symlinks=False):
            write_bytes(candidate, content)
            break
        if candidate.is_file() and candidate.stat().st_size == len(content) and candidate.read_bytes() == content:
            break
    return candidate
