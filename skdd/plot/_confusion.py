"""The confusion matrix, which the displays of a search and of an evaluation share."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from skdd.plot._common import escape_mathtext

MAX_CLASSES = 40
_MAX_ANNOTATED_CLASSES = 20
_MAX_NAME_LENGTH = 24


def select_weakest_rows(confusion: pd.DataFrame) -> np.ndarray:
    """Return the sorted indices of the `MAX_CLASSES` rows with the lowest recall.

    Rows beyond the columns are labels that the model lacks. Rows without samples rank last, the most predicted first.
    """
    counts = confusion.to_numpy()
    totals, padding = counts.sum(1), (0, len(counts) - counts.shape[1])
    recalls = np.pad(counts.diagonal(), padding) / np.where(totals, totals, np.nan)
    return np.sort(np.lexsort((-np.pad(counts.sum(0), padding), -totals, recalls))[:MAX_CLASSES])


def draw_confusion(ax: Axes, confusion: pd.DataFrame, sample_kind: str) -> AxesImage:
    """Draw the rows of `select_weakest_rows`, each as fractions of its total. One column sums the omitted classes."""
    rows = select_weakest_rows(confusion)
    columns, all_counts = rows[rows < confusion.shape[1]], confusion.to_numpy()
    counts, totals = all_counts[np.ix_(rows, columns)], all_counts[rows].sum(1, keepdims=True)
    column_names = format_class_names(confusion.columns[columns])
    if len(columns) < confusion.shape[1]:
        counts, column_names = np.hstack([counts, totals - counts.sum(1, keepdims=True)]), [*column_names, "(others)"]
    fractions = counts / np.where(totals, totals, np.nan)
    image = ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    ax.set_xticks(range(len(column_names)), column_names, rotation=45, ha="right", rotation_mode="anchor", fontsize=8)
    ax.set_yticks(range(len(rows)), format_class_names(confusion.index[rows]), fontsize=8)
    for i, j in np.argwhere(counts).tolist() if len(rows) <= _MAX_ANNOTATED_CLASSES else ():
        color = "white" if fractions[i, j] > 0.5 else "black"
        ax.text(j, i, str(counts[i, j]), ha="center", va="center", fontsize=8, color=color)
    subset_text = f", weakest {len(rows)} of {len(confusion):,} classes" * (len(rows) < len(confusion))
    ax.set(xlabel="Predicted", ylabel="True", title=f"{all_counts.sum():,} {sample_kind} samples{subset_text}")
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label="Share of the true class")
    return image


def format_class_names(labels: Iterable[object]) -> list[str]:
    """Shorten each label to `_MAX_NAME_LENGTH` characters, and escape it for Matplotlib."""
    return [
        escape_mathtext(name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…")
        for name in map(str, labels)
    ]
