"""`ErrorMapDisplay`: a heat map of the error over a parameter and the epochs, as in the paper's Fig. 6."""

from collections.abc import Sequence
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from skdd.analysis import (
    Curve,
    check_table,
    classify_curve,
    extract_curves,
    format_value,
    interpolation_threshold,
    is_numeric,
)
from skdd.plot._common import (
    Display,
    RowFilter,
    compute_mean_curve,
    escape_mathtext,
    format_axis_label,
    format_label,
    group_into_panels,
    select_rows,
    set_log_ticks,
)
from skdd.plot._layout import MIN_WIDE_INCHES, FigureSize, check_figsize, draw_figure_legend, draw_legend, scale_fonts

_MAX_LABELS = 14
_LABELS_PER_INCH = 5
_CONTOUR_STYLE: dict[str, Any] = {
    "color": "white",
    "linewidth": 1.5,
    "path_effects": [withStroke(linewidth=3, foreground="k")],
}


class ErrorMapDisplay(Display):
    """Training and validation error by freeze level and epoch, with the contour where interpolation starts.

    Make one with `from_sweep` or `from_results`. Each combination of the other keys gets a row of two panels.
    The rows share their color scales.

    Attributes
    ----------
    curves : list
        The curves along epochs, as in :class:`ErrorCurveDisplay`.
    figure_ : matplotlib.figure.Figure
        The figure.
    axes_ : ndarray of shape (rows, 2)
        The training and the validation axes.
    meshes_, contours_ : list
        The artists, in the order of the axes.
    """

    def __init__(self, curves: list[Curve], *, along: str, time: str = "epoch") -> None:
        self.curves, self.along, self.time = curves, along, time

    @classmethod
    def from_results(
        cls,
        table: pd.DataFrame,
        along: str = "freeze_level",
        *,
        select: RowFilter = None,
        by: Sequence[str] | None = None,
        axes: Any = None,
        figsize: FigureSize = None,
        metric: str = "val_error",
        greater_is_better: bool | None = None,
    ) -> Self:
        """Plot a table of curves.

        Parameters
        ----------
        table, by, metric, greater_is_better
            As in :func:`skdd.analysis.summarize`.
        along : str, default="freeze_level"
            The parameter on the vertical axis.
        select : dict, default=None
            Keep only these values of some keys.
        axes : array of matplotlib.axes.Axes, default=None
            Two for each row. None makes a figure.
        figsize : (float, float), default=None
            The new figure's width and height in inches. In a narrow figure, the two panels of a row are stacked.
        """
        check_table(table, [along, "train_error"])
        curve_set = extract_curves(
            select_rows(table, select), along, by=by, metric=metric, greater_is_better=greater_is_better
        )
        if curve_set.time is None or curve_set.time == along:
            raise ValueError(
                f"A map needs a column 'epoch' or 'step', and another column as along; got along={along!r}."
            )
        curves = [
            curve for curve in curve_set.time_curves if curve.train_error is not None and curve.values is not None
        ]
        if not curves:
            raise ValueError(f"There are no results to plot: no curve has both train_error and {metric}.")
        return cls(curves, along=along, time=curve_set.time).plot(axes, figsize=figsize)

    def plot(self, axes: Any = None, *, figsize: FigureSize = None) -> Self:
        """Draw the maps, on `axes` or in a new figure of `figsize` inches."""
        check_figsize(figsize, axes)
        panels = group_into_panels(self.curves, self.along)
        default_size, is_stacked = (9.5, 0.3 + 3 * len(panels)), False
        if owns_figure := axes is None:
            size, dpi = default_size if figsize is None else figsize, 150 if len(panels) <= 6 else 60
            is_stacked = size[0] < MIN_WIDE_INCHES
            shape = (2 * len(panels), 1) if is_stacked else (len(panels), 2)
            _, axes = plt.subplots(*shape, figsize=size, dpi=dpi, layout="constrained")
        self.axes_ = np.reshape(axes, (len(panels), 2))
        self.figure_ = self.axes_[0, 0].figure
        self.meshes_: list[Any] = []
        self.contours_: list[Line2D] = []
        metric = self.curves[0].metric
        means = {
            name: {
                curve: compute_mean_curve(curve.x, curve.split_complete_runs(getattr(curve, name))[0])[:2]
                for curve in self.curves
            }
            for name in ("train_error", "values")
        }
        epochs = max((x for lines in means.values() for x, _ in lines.values()), key=lambda x: (x[-1], len(x)))
        epochs = epochs[epochs > 0]
        if not len(epochs):
            raise ValueError(f"A map needs results after {self.time} 0.")
        midpoints = np.sqrt(epochs[:-1] * epochs[1:]).tolist()
        edges = np.array([0.9 * float(epochs[0]), *midpoints, 1.02 * float(epochs[-1])])
        row_values = {
            name: {curve: np.interp(epochs, *line, left=np.nan, right=np.nan) for curve, line in lines.items()}
            for name, lines in means.items()
        }
        styles = {
            "train_error": ("training error", _get_training_color_scale(row_values["train_error"])),
            "values": (metric.label, _get_metric_color_scale(row_values["values"], epochs)),
        }
        max_labels = min(_MAX_LABELS, max(int(_LABELS_PER_INCH * self.axes_[0, 0].bbox.height / self.figure_.dpi), 3))
        contour_axes = []
        for (title, curves), pair in zip(panels.items(), self.axes_, strict=True):
            if is_ordered := is_numeric(pd.Series([curve.setting[self.along] for curve in curves])):
                curves = sorted(curves, key=lambda curve: curve.setting[self.along])
            brackets = [interpolation_threshold(curve.x, curve.train_error).bracket for curve in curves]
            # A threshold before the first epoch or after the last puts the contour outside the x limits.
            thresholds = [
                10 * edges[-1] if threshold is None else edges[0] / 10 if before is None else threshold
                for before, threshold in brackets
            ]
            tick_labels = [escape_mathtext(format_value(curve.setting[self.along])) for curve in curves]
            tick_step = 1 + len(tick_labels) // max_labels if is_ordered else 1
            for ax, (name, (label, scale)) in zip(pair, styles.items(), strict=True):
                self._draw_map(ax, edges, np.array([row_values[name][curve] for curve in curves]), thresholds, **scale)
                ax.set_yticks(range(len(curves))[::tick_step], tick_labels[::tick_step])
                ax.set_title("\n".join(filter(None, [format_label(label), escape_mathtext(title)])), fontsize="medium")
            if any(edges[0] < epoch < edges[-1] for epoch in thresholds):
                contour_axes.append(pair[0])
        for ax in self.axes_.ravel()[:-1] if is_stacked else ():
            ax.set_xlabel("")
            ax.tick_params(labelbottom=False)
        if owns_figure:
            scale_fonts(self.figure_, default_size)
        entries = [(self.contours_[0], "interpolation")]
        if contour_axes and owns_figure:
            draw_figure_legend(contour_axes[0], entries)
        elif contour_axes:
            draw_legend(contour_axes[0], entries, owns_figure=False)
        return self

    def _draw_map(
        self, ax: Any, edges: np.ndarray, values: np.ndarray, thresholds: list[Any], extend: str, **scale: Any
    ) -> None:
        """Draw (rows, epochs) `values` with a color bar, and the contour through each row's threshold."""
        row_edges = np.arange(len(values) + 1) - 0.5
        self.meshes_.append(ax.pcolormesh(edges, row_edges, values, rasterized=True, **scale))
        ax.figure.colorbar(self.meshes_[-1], ax=ax, extend=extend)
        self.contours_ += ax.plot(np.repeat(thresholds, 2), np.repeat(row_edges, 2)[1:-1], **_CONTOUR_STYLE)
        ax.set(xscale="log", xlim=edges[[0, -1]], ylim=row_edges[[0, -1]])
        ax.set(xlabel=format_axis_label(self.time), ylabel=format_axis_label(self.along))
        set_log_ticks(ax, edges[0], edges[-1])


def _get_training_color_scale(row_values: dict[Curve, np.ndarray]) -> dict[str, Any]:
    """Return the color limits, the colormap and the color bar's `extend` for the training error."""
    return {"vmin": 0, "vmax": max(np.nanmax([*row_values.values()]), 0.01), "cmap": "viridis", "extend": "neither"}


def _get_metric_color_scale(row_values: dict[Curve, np.ndarray], epochs: np.ndarray) -> dict[str, Any]:
    """Return the color limits, the colormap and the color bar's `extend` for the metric. Darker is better.

    The high errors of the first epochs would hide a small peak, so the limits cover 90% of the later epochs' values.
    They also cover each row's last value, where a peak along the parameter is, and every rise along the epochs.
    """
    metric = next(iter(row_values)).metric
    values = metric.sign * np.array([*row_values.values()])
    late_values = values[:, epochs >= np.sqrt(epochs[0] * epochs[-1])]
    worst = np.nanquantile(late_values if np.isfinite(late_values).any() else values, 0.9)
    for curve, row in zip(row_values, values, strict=True):
        is_finite, valley = np.isfinite(row), classify_curve(curve, "epoch").valley
        is_covered = epochs >= min(epochs[is_finite].max(initial=0), np.inf if valley is None else valley)
        worst = row[is_finite & is_covered].max(initial=worst)
    if metric.greater_is_better:
        return {"vmin": -worst, "vmax": -np.nanmin(values), "cmap": "viridis_r", "extend": "min"}
    return {"vmin": np.nanmin(values), "vmax": worst, "cmap": "viridis", "extend": "max"}
