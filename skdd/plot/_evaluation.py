"""`EvaluationDisplay`: the recall of each class, the confusion matrix and the reliability diagram of a classifier."""

from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from skdd.analysis import MIN_RELIABLE_COUNT, CalibrationReport
from skdd.plot._common import get_colors, set_frame_style
from skdd.plot._confusion import MAX_CLASSES, draw_confusion, format_class_names, select_weakest_rows
from skdd.plot._layout import MIN_WIDE_INCHES, FigureSize, check_figsize, scale_fonts

_UNIT_LIMITS = (-0.04, 1.04)
_HOLLOW_NOTE = f"\nHollow: under {MIN_RELIABLE_COUNT} samples"


class EvaluationDisplay:
    """Each class's recall, the confusion matrix, and accuracy against confidence.

    Make one with `from_estimator`, or with a report's `plot`. Of more than 40 classes, it shows the 40 with the lowest
    recall. A hollow marker stands for fewer than 20 samples.

    Attributes
    ----------
    per_class, confusion, calibration
        As in :class:`~skdd.EvaluationReport`.
    figure_ : matplotlib.figure.Figure
        The figure.
    axes_ : ndarray of shape (3,)
        The axes of the recalls, the matrix and the reliability diagram.
    image_ : matplotlib.image.AxesImage
        The matrix, as fractions of each true class.
    """

    def __init__(self, per_class: pd.DataFrame, confusion: pd.DataFrame, calibration: CalibrationReport) -> None:
        self.per_class, self.confusion, self.calibration = per_class, confusion, calibration

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any = None, *, axes: Any = None, figsize: FigureSize = None
    ) -> Self:
        """Evaluate a fitted :class:`~skdd.TransferClassifier` or :class:`~skdd.TransferClassifierCV`, and plot that."""
        report = estimator.evaluate(X, y)
        return cls(report.per_class, report.confusion, report.calibration).plot(axes, figsize=figsize)

    def plot(self, axes: Any = None, *, figsize: FigureSize = None) -> Self:
        """Draw on three `axes`, or in a new figure of `figsize` inches. In a narrow figure, they are stacked."""
        check_figsize(figsize, axes)
        height = max(4.5, 1.6 + 0.16 * min(len(self.confusion), MAX_CLASSES))
        widths = (3.8, height + 0.6, 4.4)
        default_size = (sum(widths), height)
        if owns_figure := axes is None:
            size = default_size if figsize is None else figsize
            grid: dict[str, Any] = {"nrows": 3} if size[0] < MIN_WIDE_INCHES else {"ncols": 3, "width_ratios": widths}
            _, axes = plt.subplots(**grid, figsize=size, dpi=150, layout="constrained")
        self.axes_ = np.reshape(axes, 3)
        self.figure_ = self.axes_[0].figure
        self._draw_recalls(self.axes_[0])
        self.image_ = draw_confusion(self.axes_[1], self.confusion, "test")
        self._draw_reliability(self.axes_[2])
        if owns_figure:
            scale_fonts(self.figure_, default_size)
        return self

    def _draw_recalls(self, ax: Axes) -> None:
        table = self.per_class.iloc[select_weakest_rows(self.confusion)]
        positions, is_small = np.arange(len(table)), table["distinct_count"] < MIN_RELIABLE_COUNT
        ax.hlines(positions, table["low"], table["high"], color=get_colors(["recall"])[0])
        _draw_markers(ax, table["recall"], positions, is_small)
        names = format_class_names(table.index)
        labels = [f"{name} ({count:,})" for name, count in zip(names, table["count"], strict=True)]
        ax.set_yticks(positions, labels, fontsize=8)
        note = _HOLLOW_NOTE * bool((is_small & (table["count"] > 0)).any())
        ax.set(xlim=_UNIT_LIMITS, ylim=(len(table) - 0.5, -0.5), title="Recall of each class")
        ax.set(xlabel=f"Recall, with 95% interval{note}", ylabel="Class (samples)")
        set_frame_style(ax)

    def _draw_reliability(self, ax: Axes) -> None:
        """Draw each bin's accuracy against its confidence, above bars of its fraction of the samples."""
        calibration, bins = self.calibration, self.calibration.bins
        ax.bar(bins["confidence"], bins["count"] / bins["count"].sum(), 0.025, color="0.85")
        ax.plot([0, 1], [0, 1], color="grey", linestyle=":")
        ax.vlines(bins["confidence"], bins["low"], bins["high"], color=get_colors(["accuracy"])[0], linewidth=1)
        is_small = bins["count"] < MIN_RELIABLE_COUNT
        _draw_markers(ax, bins["confidence"], bins["accuracy"], is_small)
        ax.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS, ylabel="Accuracy, with 95% interval")
        ax.set_xlabel(f"Confidence\nBars: fraction of samples{_HOLLOW_NOTE * bool(is_small.any())}")
        ax.set_title(f"Calibration error {calibration.error:.3f}\n(up to {calibration.max_chance_error:.3f} by chance)")
        set_frame_style(ax)


def _draw_markers(ax: Axes, x: Any, y: Any, is_hollow: pd.Series) -> None:
    color = get_colors(["marker"])[0]
    ax.scatter(x, y, facecolors=np.where(is_hollow, "white", color), edgecolors=color, zorder=3)
