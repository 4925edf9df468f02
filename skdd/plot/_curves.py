"""`ErrorCurveDisplay`: a metric against epochs or a parameter."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from skdd.analysis import (
    COUNT_COLUMN,
    METHOD_KEY,
    TIME_COLUMNS,
    AtEpoch,
    Curve,
    classify_curve,
    extract_curves,
    find_varying_keys,
    format_epoch,
    format_value,
    interpolation_threshold,
    is_numeric,
    is_seed_column,
    resolve_capacity,
    strip_step_prefix,
)
from skdd.plot._common import (
    Display,
    RowFilter,
    compute_mean_curve,
    escape_mathtext,
    format_axis_label,
    format_label,
    get_colors,
    group_into_panels,
    select_rows,
    set_frame_style,
    set_integer_ticks,
    set_log_ticks,
)
from skdd.plot._layout import FigureSize, check_figsize, draw_legend, scale_fonts

_MARKER_STYLE: dict[str, Any] = {"linestyle": "none", "zorder": 4}
_THRESHOLD_STYLE: dict[str, Any] = _MARKER_STYLE | {"marker": "o", "markerfacecolor": "white", "markersize": 6}
_PEAK_STYLE: dict[str, Any] = _MARKER_STYLE | {"marker": "v", "markeredgecolor": "black", "markersize": 8, "zorder": 5}
_BUMP_STYLE: dict[str, Any] = _PEAK_STYLE | {"marker": "d", "markersize": 6}
_INCONCLUSIVE_STYLE: dict[str, Any] = _BUMP_STYLE | {"marker": "x"}
# Marks a first point that already interpolates, whose threshold lies at or to the left of it.
_BOUND_STYLE: dict[str, Any] = _THRESHOLD_STYLE | {"marker": "<"}
# The zoom never crops a run with fewer evaluations than this.
_MIN_ZOOM_POINTS = 50
_TRAINING_LABELS = {"train_error": "training error", "train_loss": "training loss"}


class ErrorCurveDisplay(Display):
    """A validation metric and the training error, along epochs or a parameter, with thresholds and peaks marked.

    Make one with `from_estimator`, `from_sweep` or `from_results`. A band spans one standard deviation over repeats.
    Runs that stopped early, or continued after the others, are thin lines. All panels share their axes.

    Attributes
    ----------
    curves : list
        Each has a ``setting``, ``x``, and ``train_error`` and the metric's ``values`` as (repeats, points).
    figure_ : matplotlib.figure.Figure
        The figure.
    axes_ : ndarray of shape (panels, 2)
        Each panel's validation and training axes. They are the same where only one of the two is drawn.
    ax_ : matplotlib.axes.Axes
        The first of them.
    lines_, train_lines_, bands_, thresholds_, peaks_, bumps_, inconclusive_peaks_ : list
        The artists. `peaks_` has the double descents only.

    Examples
    --------
    >>> table = pd.DataFrame({"epoch": [1, 10, 100], "train_error": [0.5, 0.1, 0], "val_error": [0.5, 0.3, 0.2]})
    >>> ErrorCurveDisplay.from_results(table).ax_.get_xscale()
    'log'
    """

    def __init__(
        self,
        curves: list[Curve],
        *,
        along: str,
        hue: str | None = None,
        capacity: str = "auto",
        n_val: int | None = None,
        time: str = "epoch",
    ) -> None:
        self.curves, self.along, self.hue, self.capacity, self.n_val = curves, along, hue, capacity, n_val
        self.time = time

    @classmethod
    def from_estimator(cls, estimator: Any, **options: Any) -> Self:
        """Plot a fitted estimator's ``history_``. The options are those of `from_results`."""
        final_step = estimator[-1] if hasattr(estimator, "steps") else estimator
        if not hasattr(final_step, "history_"):
            raise ValueError(f"This {type(final_step).__name__} has no history_. Call fit first.")
        return cls.from_results(final_step.history_, by=[], **options)

    @classmethod
    def from_sweep(cls, sweep: Any, *args: Any, **options: Any) -> Self:
        """Plot a fitted :class:`~skdd.DoubleDescentCurve`. The other arguments are those of `from_results`."""
        return super().from_sweep(sweep, *args, **{"n_val": sweep.n_val_, **options})

    @classmethod
    def from_results(
        cls,
        table: pd.DataFrame,
        along: str = "epoch",
        at_epoch: AtEpoch = None,
        *,
        hue: str | None = None,
        select: RowFilter = None,
        by: Sequence[str] | None = None,
        capacity: str = "auto",
        n_val: int | None = None,
        zoom: bool = True,
        ax: Axes | None = None,
        figsize: FigureSize = None,
        metric: str = "val_error",
        greater_is_better: bool | None = None,
    ) -> Self:
        """Plot a table of curves.

        Parameters
        ----------
        table, along, at_epoch, by, capacity, n_val, metric, greater_is_better
            As in :func:`skdd.analysis.summarize`.
        hue : str, default=None
            The key that colors the lines: by default the epoch if `at_epoch` is a list, the method, the freeze level,
            or else the key with the most values. Each combination of the other keys gets a panel.
        select : dict, default=None
            Keep only these values of some keys, as in ``{"train_size": [640, 4000]}``.
        zoom, ax, figsize
            As in `plot`.
        """
        table = select_rows(table, select)
        if metric == "val_error" and not any(str(name).startswith(("val", "test")) for name in table):
            # A fit without validation data still has its training curve.
            table = table.assign(val_error=np.nan)
        # A seed, or a setting that determines the parameter count, has separate lines only if it is the hue.
        is_fixed = hue in table and hue not in (along, *TIME_COLUMNS)
        fixed_keys = [hue] if hue and is_fixed and (is_seed_column(hue) or along == COUNT_COLUMN) else []
        curve_set = extract_curves(
            table, along, at_epoch, by=by, metric=metric, greater_is_better=greater_is_better, fixed_keys=fixed_keys
        )
        curves, time = curve_set.curves, curve_set.time or "epoch"
        if pd.api.types.is_list_like(at_epoch):
            curves = [replace(curve, setting=curve.setting | {time: curve.epoch}) for curve in curves]
        if hue is None:
            settings = [curve.setting for curve in curves]
            counts = {key: len({str(setting[key]) for setting in settings}) for key in find_varying_keys(settings)}
            hue = max(
                counts,
                key=lambda key: (key == time, key == METHOD_KEY, strip_step_prefix(key) == "freeze_level", counts[key]),
                default=None,
            )
        elif hue not in curves[0].setting:
            raise ValueError(f"hue must be one of {list(curves[0].setting)}; got {hue!r}.")
        display = cls(curves, along=curve_set.along, hue=hue, capacity=capacity, n_val=n_val, time=time)
        return display.plot(ax, zoom=zoom, figsize=figsize)

    def plot(self, ax: Axes | None = None, *, zoom: bool = True, figsize: FigureSize = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Draw one panel here, with the training curve dashed. None makes a figure.
        zoom : bool, default=True
            Crop the high errors of the first epochs of long runs, so that a small peak is visible.
        figsize : (float, float), default=None
            The new figure's width and height in inches. A small figure gets smaller fonts. None fits the panels.
        """
        check_figsize(figsize, ax)
        panels = group_into_panels(self.curves, self.hue)
        self._has_metric = any(curve.values is not None for curve in self.curves)
        self._training_name = self._select_training_metric(same_axes=ax is not None and self._has_metric)
        if not (self._has_metric or self._training_name):
            raise ValueError(f"metric={self.curves[0].metric.name!r} has no values to plot.")
        self._create_axes(len(panels), ax, figsize)
        self.lines_: list[Line2D] = []
        self.train_lines_: list[Line2D] = []
        self.bands_: list[Any] = []
        self.thresholds_: list[Line2D] = []
        self.peaks_: list[Line2D] = []
        self.bumps_: list[Line2D] = []
        self.inconclusive_peaks_: list[Line2D] = []
        hue_values = pd.Series([curve.setting.get(self.hue or "") for curve in self.curves]).drop_duplicates()
        hue_values = hue_values.sort_values() if is_numeric(hue_values) else hue_values
        palette = dict(zip(map(format_value, hue_values), get_colors(hue_values.tolist()), strict=True))
        points = pd.Series(np.concatenate([curve.x for curve in self.curves])).drop_duplicates()
        categories = None if is_numeric(points) else points.tolist()

        visible_values = []
        for (title, curves), (upper, lower) in zip(panels.items(), self.axes_, strict=True):
            for curve in curves:
                if categories is not None:
                    curve = replace(curve, x=np.array([categories.index(category) for category in curve.x]))
                color = palette[format_value(curve.setting.get(self.hue or ""))]
                visible_values += self._draw_curve(curve, color, upper, lower, is_numeric_axis=categories is None)
            upper.set_title(
                escape_mathtext("\n".join([*filter(None, title.split(", ")), *self._format_epoch_title(curves)])),
                fontsize="medium",
            )
        self._link_axes()
        self._set_ticks_and_labels(points, categories)
        if zoom and self.along in TIME_COLUMNS and visible_values and (ax is None or not self._training_name):
            self._set_zoom_limits(min(visible_values), max(visible_values))
        if ax is None:
            scale_fonts(self.figure_, self._default_size)
        self._draw_legend(palette, owns_figure=ax is None)
        return self

    def _select_training_metric(self, same_axes: bool) -> str | None:
        """Return "train_error", else "train_loss", or None. With `same_axes`, it must have the metric's units."""
        metric = self.curves[0].metric.name
        available = [
            name for name in _TRAINING_LABELS if any(getattr(curve, name) is not None for curve in self.curves)
        ]
        compatible = [
            name
            for name in available
            if not same_axes or (name.removeprefix("train") in metric and "neg" not in metric)
        ]
        return next((name for name in compatible if name != metric), None)

    def _format_epoch_title(self, curves: list[Curve]) -> list[str]:
        """Return the title line that names the epoch of `curves`, as a list. It is empty if the epoch is a setting."""
        epochs = dict.fromkeys(curve.epoch for curve in curves if curve.epoch is not None)
        if not epochs or self.time in find_varying_keys([curve.setting for curve in self.curves]):
            return []
        return [", ".join(format_epoch(epoch, self.time) for epoch in epochs)]

    def _create_axes(self, panel_count: int, ax: Axes | None, figsize: FigureSize) -> None:
        """Set `figure_`, `axes_` and `ax_`, from `ax` or else from a new figure with `panel_count` panels."""
        self._column_count = panel_count if panel_count <= 4 else math.ceil(math.sqrt(1.5 * panel_count))
        if ax is not None:
            if panel_count > 1:
                raise ValueError(f"The curves need {panel_count} panels, but ax is one. Pass select= or ax=None.")
            self.figure_: Any = ax.figure
            pairs = [(ax, ax)]
        else:
            row_count = math.ceil(panel_count / self._column_count)
            heights = [2, 1] if self._has_metric and self._training_name else [2]
            size = (1.9 + 3 * self._column_count + 1.2 * (panel_count == 1), (0.6 + 1.3 * sum(heights)) * row_count)
            self._default_size = size
            self.figure_ = plt.figure(
                figsize=size if figsize is None else figsize, layout="constrained", dpi=150 if panel_count <= 6 else 80
            )
            grid = self.figure_.add_gridspec(
                len(heights) * row_count, self._column_count, height_ratios=heights * row_count
            )
            stacks = [
                [self.figure_.add_subplot(grid[len(heights) * row + offset, column]) for offset in range(len(heights))]
                for row, column in (divmod(i, self._column_count) for i in range(panel_count))
            ]
            pairs = [(stack[0], stack[-1]) for stack in stacks]
        self.axes_ = np.array(pairs, dtype=object)
        self.ax_ = self.axes_[0, 0]

    def _link_axes(self) -> None:
        """Share the x and y axes between panels. Call it after drawing: each band on shared axes rescales them all."""
        for pair in self.axes_:
            for axes, first in dict(zip(pair, self.axes_[0], strict=True)).items():
                if axes is not self.ax_:
                    axes.sharex(self.ax_)
                if axes is not first:
                    axes.sharey(first)
        for first in self.axes_[0]:
            first.autoscale_view()

    def _draw_curve(self, curve: Curve, color: Any, upper: Axes, lower: Axes, is_numeric_axis: bool) -> list[float]:
        """Draw one curve's means, bands and markers, and return the metric's values that the zoom must keep visible."""
        mean_lines, single_run_lines = {}, []
        train_runs = getattr(curve, self._training_name or "", None)
        series = {"val": (curve.values, upper, self.lines_), "train": (train_runs, lower, self.train_lines_)}
        for name, (runs, axes, lines) in series.items():
            if runs is None:
                continue
            complete_runs, remainder = curve.split_complete_runs(runs)
            x, mean, std = compute_mean_curve(curve.x, complete_runs)
            mean_lines[name] = x, mean
            linestyle = "none"
            marker: str | None = "o"
            if is_numeric_axis:
                linestyle = "--" if name == "train" and upper is lower and self._has_metric else "-"
                marker = "." if len(x) == 1 or (self.along not in TIME_COLUMNS and len(x) <= 40) else None
            lines += axes.plot(x, mean, linestyle=linestyle, color=color, linewidth=1.3, marker=marker)
            if len(complete_runs) > 1 and is_numeric_axis:
                self.bands_.append(axes.fill_between(x, mean - std, mean + std, color=color, alpha=0.2, linewidth=0))
            elif len(complete_runs) > 1:
                self.bands_.append(axes.vlines(x, mean - std, mean + std, color=color, alpha=0.5))
            for run in remainder:
                line = compute_mean_curve(curve.x, run[None])[:2]
                axes.plot(*line, linestyle=linestyle, color=color, linewidth=0.6, alpha=0.6)
                single_run_lines += [line] * (name == "val")
        if not is_numeric_axis:
            return []
        marked_x = self._draw_markers(curve, color, mean_lines, upper, lower)
        if "val" not in mean_lines:
            return []
        return [
            value
            for line in (mean_lines["val"], *single_run_lines)
            for value in _get_visible_range(*line, marked_x, curve.metric.sign)
        ]

    def _draw_markers(
        self, curve: Curve, color: Any, mean_lines: dict[str, Any], upper: Axes, lower: Axes
    ) -> list[float]:
        """Mark the threshold and the peak on `mean_lines`, and return the x of the threshold and of the valley."""

        def draw_marker(axes: Axes, name: str, x: float, style: dict[str, Any]) -> list[Line2D]:
            is_on_line = name in mean_lines and mean_lines[name][0][0] <= x <= mean_lines[name][0][-1]
            return axes.plot([x], [np.interp(x, *mean_lines[name])], color=color, **style) if is_on_line else []

        marked_x, before, threshold = [], None, None
        if curve.train_error is not None:
            capacity = resolve_capacity(self.along, self.capacity)
            before, threshold = interpolation_threshold(curve.x, curve.train_error, capacity=capacity).bracket
        # If the first point interpolates, the threshold lies outside the grid. Methods are compared by that bound.
        if threshold is not None and (before is not None or self.along == COUNT_COLUMN):
            style = _BOUND_STYLE if before is None else _THRESHOLD_STYLE
            on_train = draw_marker(lower, "train", threshold, style)
            on_val = draw_marker(upper, "val", threshold, style)
            self.thresholds_ += (on_train + on_val)[:1]
            marked_x.append(threshold)
        if "val" in mean_lines:
            verdict = classify_curve(curve, self.along, self.capacity, self.n_val)
            if verdict.peak is not None:
                confirmed = {"double_descent": (self.peaks_, _PEAK_STYLE), "bump": (self.bumps_, _BUMP_STYLE)}
                markers, style = confirmed.get(verdict.shape, (self.inconclusive_peaks_, _INCONCLUSIVE_STYLE))
                markers += draw_marker(upper, "val", verdict.peak, self._orient_marker(style))
            marked_x += [] if verdict.valley is None else [verdict.valley]
        return marked_x

    def _orient_marker(self, style: dict[str, Any]) -> dict[str, Any]:
        """Return `style`, with the peak's triangle pointing up if greater is better, as the peak is then a dip."""
        return style | {"marker": "^"} if style is _PEAK_STYLE and self.curves[0].metric.greater_is_better else style

    def _set_zoom_limits(self, low: float, high: float) -> None:
        """Narrow the y limits to the range from `low` to `high` with a margin, if that crops the worst values."""
        metric, (bottom, top) = self.curves[0].metric, self.ax_.get_ylim()
        margin = 0.3 * (high - low) + 10 * metric.get_min_change(np.array([low, high]))
        if metric.greater_is_better and low - margin > bottom:
            self.ax_.set_ylim(low - margin, high + margin / 4)
        elif not metric.greater_is_better and high + margin < top:
            self.ax_.set_ylim(low - margin / 4, high + margin)

    def _set_ticks_and_labels(self, points: pd.Series, categories: list[Any] | None) -> None:
        """Choose the x scale and ticks for `points`, or for `categories` unless None, and label every panel."""
        # The panels share their x axis, so setting the ticks of one sets all.
        ax, metric = self.ax_, self.curves[0].metric
        if categories is not None:
            ax.set_xticks(range(len(categories)), [escape_mathtext(format_value(category)) for category in categories])
            ax.set_xlim(-0.5, len(categories) - 0.5)
        elif self.along == COUNT_COLUMN and points.min() > 0:
            ax.set_xscale("log")
            set_log_ticks(ax, points.min(), points.max())
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        elif points.min() > 0 and points.max() >= (30 if self.along in TIME_COLUMNS else 16) * points.min():
            ax.set_xscale("log")
            set_log_ticks(ax, points.min(), points.max())
        elif self.along in TIME_COLUMNS and points.min() == 0 and len(points) > 30:
            ax.set_xscale("symlog", linthresh=points[points > 0].min(), linscale=0.3)
            ax.set_xlim(0, 1.2 * points.max())
            set_log_ticks(ax, 0, points.max())
        elif len(points) <= 10 and (np.diff(np.sort(points)) >= np.ptp(points) / 12).all():
            ax.set_xticks(points, [format_value(point) for point in points])
        elif (points % 1 == 0).all():
            set_integer_ticks(ax)
        if len(self.axes_) > 6:
            # Minor ticks are invisible in small panels, and dominate the drawing time.
            ax.minorticks_off()
        training_label = _TRAINING_LABELS.get(self._training_name or "", "")
        # A y label is wrapped more in a low figure, so that those of stacked axes do not overlap.
        row_height = self.figure_.bbox.height / self.figure_.dpi / math.ceil(len(self.axes_) / self._column_count)
        label_width = 12 if self.ax_ is not self.axes_[0, 1] and row_height < 3.5 else 26
        for i, (upper, lower) in enumerate(self.axes_):
            lower.set_xlabel(format_axis_label(self.along))
            if upper is not lower:
                upper.tick_params(which="both", labelbottom=False)
                labels = [metric.label, training_label]
            elif self._has_metric and training_label:
                labels = [training_label.removeprefix("training ")] * 2
            else:
                labels = [training_label or metric.label] * 2
            for axes, label in zip((upper, lower), labels, strict=True):
                set_frame_style(axes)
                axes.tick_params(labelleft=i % self._column_count == 0)
                axes.set_ylabel(textwrap.fill(format_label(label), label_width) if i % self._column_count == 0 else "")
        self.figure_.align_ylabels(self.axes_.ravel().tolist())

    def _draw_legend(self, palette: dict[str, Any], owns_figure: bool) -> None:
        entries = [(Line2D([], [], color=color), escape_mathtext(name)) for name, color in palette.items() if self.hue]
        peak_label = "double descent" if any(curve.train_error is not None for curve in self.curves) else "peak"
        has_dashed_lines = not owns_figure and bool(self.lines_ and self.train_lines_)
        entries += [(Line2D([], [], color="0.3", linestyle="--"), "training")] * has_dashed_lines
        markers = {threshold.get_marker() for threshold in self.thresholds_}
        for style, label in ((_THRESHOLD_STYLE, "interpolates"), (_BOUND_STYLE, "interpolates at first point")):
            entries += [(Line2D([], [], color="0.3", **style), label)] * (style["marker"] in markers)
        entries += [(Line2D([], [], color="0.6", **self._orient_marker(_PEAK_STYLE)), peak_label)] * bool(self.peaks_)
        entries += [(Line2D([], [], color="0.6", **_BUMP_STYLE), "bump")] * bool(self.bumps_)
        entries += [(Line2D([], [], color="0.6", **_INCONCLUSIVE_STYLE), "inconclusive")] * bool(
            self.inconclusive_peaks_
        )
        if entries:
            draw_legend(
                self.ax_, entries, owns_figure=owns_figure, title=format_axis_label(self.hue) if self.hue else None
            )


def _get_visible_range(x: np.ndarray, values: np.ndarray, marked_x: list[float], sign: int) -> list[float]:
    """Return the minimum and maximum of the `values` that the zoom must keep visible.

    A long run is visible from its best point, the first of `marked_x` or a third of its length, whichever comes first.
    A short run is visible in full.
    """
    start = min(x[(sign * values).argmin()], x[-1] / 3, *marked_x) if len(x) >= _MIN_ZOOM_POINTS else x[0]
    visible = values[x >= start]
    return [visible.min(), visible.max()]
