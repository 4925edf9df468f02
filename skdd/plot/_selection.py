"""`SelectionDisplay`: the candidates of a TransferClassifierCV, and the confusion matrix of the selected one."""

from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from skdd.analysis import format_value
from skdd.plot._common import escape_mathtext, format_label, get_colors
from skdd.plot._confusion import MAX_CLASSES, draw_confusion
from skdd.plot._layout import MIN_WIDE_INCHES, FigureSize, check_figsize, scale_fonts

_NON_SETTING_COLUMNS = (
    "n_held_out",
    "candidate",
    "epochs",
    "score",
    "low",
    "high",
    "train_error",
    "val_loss",
    "chosen",
)


class SelectionDisplay:
    """The score of each candidate in each round, beside the chosen one's confusion matrix.

    Make one with `from_estimator`. Of more than 40 classes, the matrix shows the 40 with the lowest recall.

    Attributes
    ----------
    results, confusion : DataFrame
        The estimator's ``results_`` and ``confusion_``.
    figure_ : matplotlib.figure.Figure
        The figure.
    axes_ : ndarray of shape (2,)
        The axes of the candidates and of the matrix.
    bars_ : list
        The error bar of each row of `results`.
    image_ : matplotlib.image.AxesImage
        The matrix, as fractions of each true class.
    """

    def __init__(self, results: pd.DataFrame, confusion: pd.DataFrame, *, metric: str = "score") -> None:
        self.results, self.confusion, self.metric = results, confusion, metric

    @classmethod
    def from_estimator(cls, estimator: Any, *, axes: Any = None, figsize: FigureSize = None) -> Self:
        """Plot a fitted :class:`~skdd.TransferClassifierCV`."""
        metric = estimator.scoring if isinstance(estimator.scoring, str) else "score"
        return cls(estimator.results_, estimator.confusion_, metric=metric).plot(axes, figsize=figsize)

    def plot(self, axes: Any = None, *, figsize: FigureSize = None) -> Self:
        """Draw on two `axes`, or in a new figure of `figsize` inches. In a narrow figure, they are stacked."""
        check_figsize(figsize, axes)
        height = max(4.5, 1.2 + 0.2 * min(len(self.confusion), MAX_CLASSES), min(30, 0.3 * len(self.results)))
        default_size = (7.5 + min(height, 9), height)
        if owns_figure := axes is None:
            size = default_size if figsize is None else figsize
            shape = (2, 1) if size[0] < MIN_WIDE_INCHES else (1, 2)
            _, axes = plt.subplots(*shape, figsize=size, dpi=150, layout="constrained")
        self.axes_ = np.reshape(axes, 2)
        self.figure_ = self.axes_[0].figure
        self._draw_candidates(self.axes_[0])
        self.image_ = draw_confusion(self.axes_[1], self.confusion, "held-out")
        if owns_figure:
            scale_fonts(self.figure_, default_size)
        return self

    def _draw_candidates(self, ax: Axes) -> None:
        """Draw the score of each row of `results` with its interval, and a vertical line at the linear probe's."""
        table, (default_color, chosen_color) = self.results, get_colors(["tried", "chosen"])
        settings = [name for name in table if name not in _NON_SETTING_COLUMNS]
        trained = table[table["epochs"] > 0]
        label_columns = [name for name in settings if trained[name].nunique() > 1] or settings[:1]
        # A gap separates the rounds of consecutive candidates.
        positions = np.arange(len(table)) + 0.6 * pd.factorize(table["candidate"])[0]
        self.bars_, labels = [], []
        for position, row in zip(positions, table.to_dict("records"), strict=True):
            error_bar = [[row["score"] - row["low"]], [row["high"] - row["score"]]]
            style: dict[str, Any] = (
                {"color": chosen_color, "marker": "D"} if row["chosen"] else {"color": default_color, "marker": "o"}
            )
            self.bars_.append(ax.errorbar(row["score"], position, xerr=error_bar, **style))
            setting_text = ", ".join(
                f"{name.replace('freeze_', '')} {format_value(row[name])}" for name in label_columns
            )
            sample_count_text = f", on {row['n_held_out']}" if row["n_held_out"] > table["n_held_out"].min() else ""
            labels.append(
                (escape_mathtext(f"{setting_text}: {row['epochs']} ep.") if row["epochs"] else "probe")
                + sample_count_text
            )
        for score in table["score"][table["epochs"] == 0].tail(1):
            ax.axvline(score, color="grey", linestyle=":", zorder=0)
        ax.set_yticks(positions, labels, fontsize=8)
        ax.set_ylim(positions[-1] + 0.8, -0.8)
        for label, chosen in zip(ax.get_yticklabels(), table["chosen"], strict=True):
            label.set(**{"fontweight": "bold", "color": chosen_color} if chosen else {})
        ax.set(xlabel=f"{format_label(self.metric)}, with 95% interval", title="Candidates, the safest first")
