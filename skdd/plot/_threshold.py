"""`ThresholdDisplay`: the values that a threshold search evaluated, and its thresholds."""

from collections.abc import Iterator
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from skdd.analysis import format_setting, format_value, is_numeric, strip_step_prefix
from skdd.plot._common import (
    escape_mathtext,
    format_axis_label,
    get_colors,
    set_frame_style,
    set_integer_ticks,
    set_log_ticks,
)
from skdd.plot._layout import FigureSize, check_figsize, draw_legend, scale_fonts

_POINT_STYLE: dict[str, Any] = {"linestyle": "none", "marker": "o", "markersize": 4.5, "markeredgewidth": 0.9}
_MAX_TICKS = 12
_DEFAULT_SIZE = (7, 4)


class ThresholdDisplay:
    """The values that a search tried, filled where they interpolate, and its thresholds.

    With a numeric key in the search's grid, such as the freeze level, it draws that key against the searched parameter,
    and the boundary of the region that interpolates. Otherwise it draws the training error, with the
    bracket shaded. Make one with :meth:`skdd.ThresholdSearch.plot`.

    Parameters
    ----------
    tried, table : DataFrame
        As in :class:`~skdd.ThresholdSearch`.
    param_name : str
        The searched parameter.
    keys : list of str
        The keys of the search's grid.
    tol : float
        The training error that counts as zero.
    names : list, default=None
        The parameter's values in order, if they are not numbers.

    Attributes
    ----------
    figure_, ax_
        The figure and the axes.
    points_, lines_, boundaries_, intervals_ : list
        The artists: tried values, training errors, thresholds, and brackets or the repeats' ranges.
    """

    def __init__(
        self,
        tried: pd.DataFrame,
        table: pd.DataFrame,
        *,
        param_name: str,
        keys: list[str],
        tol: float,
        names: list[Any] | None = None,
    ) -> None:
        self.tried, self.table, self.param_name = tried, table, param_name
        self.keys, self.tol, self.names = keys, tol, names

    def plot(self, ax: Axes | None = None, *, against: str | None = "auto", figsize: FigureSize = None) -> Self:
        """Draw on `ax`, or in a new figure of `figsize` inches.

        `against` is the key on the vertical axis, or None for the error.
        """
        check_figsize(figsize, ax)
        if self.tried.empty:
            raise ValueError("There are no results to plot: tried is empty.")
        numeric_keys = [key for key in self.keys if is_numeric(self.table[key]) and self.table[key].nunique() > 1]
        if against == "auto":
            against = max(numeric_keys, key=lambda key: strip_step_prefix(key) == "freeze_level", default=None)
        elif against is not None and against not in numeric_keys:
            raise ValueError(
                f"against must be None or one of the varying numeric keys {numeric_keys}; got {against!r}."
            )
        figsize = _DEFAULT_SIZE if figsize is None else figsize
        self.ax_: Any = ax or plt.subplots(figsize=figsize, dpi=150, layout="constrained")[1]
        self.figure_: Any = self.ax_.figure
        self.points_: list[Line2D] = []
        self.lines_: list[Line2D] = []
        self.boundaries_: list[Line2D] = []
        self.intervals_: list[Any] = []
        entries, groups = [], list(self._iter_groups(against))
        for index, (name, color, tried, table) in enumerate(groups):
            # The points of two or three groups can coincide, so those drawn first are larger.
            size = 4.5 + 3 * (len(groups) - 1 - index) * (against is not None and len(groups) <= 3)
            if against is None:
                self._draw_errors(tried, table.iloc[0], color)
            else:
                self._draw_boundary(tried, table.sort_values(against), against, color)
            for interpolates, face_color in ((True, color), (False, "white")):
                rows = tried[tried["interpolates"] == interpolates]
                x, y = self._get_x_positions(rows[self.param_name]), rows[against or "train_error"]
                style: dict[str, Any] = _POINT_STYLE | {
                    "color": color,
                    "markerfacecolor": face_color,
                    "markersize": size,
                }
                self.points_ += self.ax_.plot(x, y, clip_on=False, **style)
            entries += [(Line2D([], [], color=color), escape_mathtext(name))] * bool(name)
        self._set_ticks_and_labels(against)
        if ax is None:
            scale_fonts(self.figure_, _DEFAULT_SIZE)
        self._draw_legend(entries, against, owns_figure=ax is None)
        return self

    def _iter_groups(self, against: str | None) -> Iterator[tuple[str, Any, pd.DataFrame, pd.DataFrame]]:
        """Yield a label, a color and the rows of `tried` and `table`, for each combination of the keys on no axis."""
        keys = [key for key in self.keys if key != against and self.table[key].nunique() > 1]
        tried_labels, table_labels = (
            np.array([format_setting({key: row[key] for key in keys}) for row in rows.to_dict("records")])
            for rows in (self.tried, self.table)
        )
        names = list(dict.fromkeys(table_labels.tolist()))
        color_values = self.table[keys[0]].unique().tolist() if len(keys) == 1 else names
        for name, color in zip(names, get_colors(color_values), strict=True):
            yield name, color, self.tried[tried_labels == name], self.table[table_labels == name]

    def _get_x_positions(self, values: Any) -> np.ndarray:
        """Return `values` of the searched parameter as floats, or their indices in `names` if they are categories."""
        indices = {name: index for index, name in enumerate(self.names or ())}
        return np.array([indices.get(value) for value in values] if self.names else list(values), dtype=float)

    def _draw_errors(self, tried: pd.DataFrame, result: pd.Series, color: Any) -> None:
        """Draw the training error of one search, with the bracket and the threshold from its row `result`."""
        self.lines_ += self.ax_.plot(
            self._get_x_positions(tried[self.param_name]), tried["train_error"], color=color, lw=1
        )
        if None not in result["bracket"]:
            bracket = self._get_x_positions(result["bracket"])
            self.intervals_.append(self.ax_.axvspan(*bracket, color=color, alpha=0.15, linewidth=0))
            self.boundaries_.append(self.ax_.axvline(bracket[1], color=color, linewidth=1.5))

    def _draw_boundary(self, tried: pd.DataFrame, table: pd.DataFrame, against: str, color: Any) -> None:
        """Draw the threshold at each value of `against`, with the repeats' range and a caret if it is out of range."""
        is_bracketed = np.array([None not in bracket for bracket in table["bracket"]])
        y, x = table[against].to_numpy(), np.where(is_bracketed, self._get_x_positions(table["threshold"]), np.nan)
        self.boundaries_ += self.ax_.plot(x, y, color=color, linewidth=2, marker="|", markersize=11, mew=2)
        for row in table.to_dict("records"):
            tried_x = self._get_x_positions(tried[self.param_name][tried[against] == row[against]])
            threshold_range = self._get_x_positions([row["threshold_low"], row["threshold_high"]])
            if len(tried_x) and not np.isnan(threshold_range).any():
                span = threshold_range.clip(tried_x.min(), tried_x.max())
                self.intervals_.append(self.ax_.hlines(row[against], *span, color=color, alpha=0.25, linewidth=7))
            if row["outside"] in ("below", "above"):
                end, marker = (tried_x.min(), 8) if row["outside"] == "below" else (tried_x.max(), 9)
                # Matplotlib's carets 8 and 9 have their base at the point, and their tip to the left and to the right.
                self.ax_.plot(end, row[against], color=color, marker=marker, markersize=12, clip_on=False)

    def _set_ticks_and_labels(self, against: str | None) -> None:
        ax, x = self.ax_, self._get_x_positions(self.tried[self.param_name])
        if self.names:
            indices = np.unique(x).astype(int)
            ax.set_xticks(indices, [escape_mathtext(format_value(self.names[index])) for index in indices])
        elif x.min() > 0 and x.max() >= 16 * x.min():
            ax.set_xscale("log")
            set_log_ticks(ax, x.min(), x.max())
        elif (x % 1 == 0).all():
            set_integer_ticks(ax)
        if against is None:
            ax.axhline(self.tol, color="0.3", linestyle=":", linewidth=1)
            # Errors around the tolerance decide the search, and a linear scale would not resolve them.
            ax.set_yscale("symlog", linthresh=self.tol or 0.01, linscale=0.5)
            ax.set_ylim(0, min(1, 2 * max(self.tried["train_error"].max(), self.tol or 0.01)))
            ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0 if self.tol >= 0.01 else 1))
        else:
            values = np.unique(self.table[against])
            if values[0] > 0 and values[-1] >= 16 * values[0]:
                ax.set_yscale("log")
                ax.tick_params(axis="y", which="minor", left=False, labelleft=False)
            if len(values) <= _MAX_TICKS:
                ax.set_yticks(values, [f"{value:g}" for value in values])
        ax.set(xlabel=format_axis_label(self.param_name), ylabel=format_axis_label(against or "training error"))
        set_frame_style(ax)

    def _draw_legend(self, entries: list[tuple[Line2D, str]], against: str | None, owns_figure: bool) -> None:
        """Draw a legend of the groups in `entries`, followed by the markers and lines in use."""

        def create_handle(**style: Any) -> Line2D:
            return Line2D([], [], color="0.3", **style)

        entries += [
            (create_handle(**_POINT_STYLE), "interpolates"),
            (create_handle(markerfacecolor="white", **_POINT_STYLE), "does not"),
        ]
        entries += [(create_handle(linewidth=2), "threshold")] * bool(self.boundaries_)
        entries += [(create_handle(linewidth=7, alpha=0.25), "repeats" if against else "bracket")] * bool(
            self.intervals_
        )
        if against is None:
            entries.append((create_handle(linestyle=":", linewidth=1), "tolerance"))
        elif self.table["outside"].notna().any():
            entries.append((create_handle(linestyle="none", marker=">"), "outside the range"))
        draw_legend(self.ax_, entries, owns_figure=owns_figure)
