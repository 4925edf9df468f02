"""Figure sizes, the font size that suits them, and legends that lie outside the axes."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.text import Text

FigureSize = tuple[float, float] | None

# In points. Most journals require at least this size.
_MIN_FONT_SIZE = 7
# A figure narrower than this many inches has no space for a legend beside its axes.
MIN_WIDE_INCHES = 5
_COMPACT_LEGEND: dict[str, Any] = {
    "frameon": False,
    "handlelength": 1.3,
    "handletextpad": 0.4,
    "columnspacing": 1,
    "labelspacing": 0.2,
    "borderpad": 0.1,
    "borderaxespad": 0.2,
}


def check_figsize(figsize: FigureSize, axes: Any) -> None:
    """Raise ValueError unless `figsize` is None, or is two positive numbers and no `axes` are given."""
    if figsize is None:
        return
    if axes is not None:
        raise ValueError(f"figsize={figsize!r} applies to a new figure only. Pass figsize or axes, not both.")
    size = np.asarray(figsize)
    if size.shape != (2,) or size.dtype.kind not in "iuf" or not ((size > 0) & (size < np.inf)).all():
        raise ValueError(f"figsize must be (width, height), two positive numbers of inches; got {figsize!r}.")


def scale_fonts(figure: Any, default_size: tuple[float, float]) -> None:
    """Reduce the font size of a figure that is smaller than `default_size`, in proportion, down to `_MIN_FONT_SIZE`."""
    scale = min(figure.get_size_inches() / default_size)
    if scale >= 1:
        return
    size = max(scale * mpl.rcParams["font.size"], _MIN_FONT_SIZE)
    for text in figure.findobj(Text):
        text.set_fontsize(min(text.get_fontsize(), size))
    for ax in figure.axes:
        # This also applies to the ticks that are created when the figure is drawn.
        ax.tick_params(which="both", labelsize=size, pad=2)


def draw_legend(ax: Axes, entries: list[tuple[Line2D, str]], *, owns_figure: bool, title: str | None = None) -> None:
    """Draw a legend of (handle, label) `entries` outside the axes, so that it covers no data.

    With `owns_figure`, it is to the right of a wide figure and above a narrow one. Otherwise it is above `ax`.
    """
    figure: Any = ax.get_figure(root=True)
    font_size = min(ax.xaxis.label.get_fontsize(), ax.yaxis.label.get_fontsize())
    fonts = {"fontsize": font_size, "title_fontsize": font_size, "title": title}
    if not owns_figure:
        _draw_legend_above_axes(ax, entries, title)
    elif figure.get_figwidth() < MIN_WIDE_INCHES:
        _draw_horizontal_legend(figure, entries, 0.98 * figure.bbox.width, loc="outside upper center", **fonts)
    else:
        # A row, with its spacing, is 1.6 times as high as the font. Two rows are reserved for the title and margins.
        row_count = max(int(72 * figure.get_figheight() / (1.6 * float(font_size))) - 2, 1)
        options = {"loc": "outside right upper", "frameon": False, "ncols": -(-len(entries) // row_count)}
        figure.legend(*zip(*entries, strict=True), **options, **fonts)


def draw_figure_legend(ax: Axes, entries: list[tuple[Line2D, str]]) -> None:
    """Draw a legend in one row below all axes of the figure."""
    options = {"loc": "outside lower center", "fontsize": ax.yaxis.label.get_fontsize()}
    _draw_horizontal_legend(ax.figure, entries, ax.figure.bbox.width, **options)


def _draw_horizontal_legend(parent: Any, entries: list[tuple[Line2D, str]], max_width: float, **options: Any) -> Legend:
    """Draw a legend on the figure or axes `parent`, with the most columns that fit in `max_width` pixels."""
    column_count = len(entries)
    while True:
        legend = parent.legend(*zip(*entries, strict=True), ncols=column_count, **_COMPACT_LEGEND, **options)
        width = legend.get_window_extent().width
        if width <= max_width or column_count == 1:
            return legend
        legend.remove()
        column_count = min(column_count - 1, int(column_count * max_width / width) + 1)


def _draw_legend_above_axes(ax: Axes, entries: list[tuple[Line2D, str]], title: str | None) -> None:
    """Draw a legend between the user's `ax` and its title, within the space that `ax` has in its figure."""
    figure: Any = ax.get_figure(root=True)
    font_size = "small" if ax.bbox.width >= 0.75 * MIN_WIDE_INCHES * figure.dpi else _MIN_FONT_SIZE
    previous_height = legend.get_window_extent().height if (legend := ax.get_legend()) else 0
    options = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "fontsize": font_size, "title_fontsize": font_size}
    height = _draw_horizontal_legend(ax, entries, ax.bbox.width, title=title, **options).get_window_extent().height
    pad = mpl.rcParams["axes.titlepad"] + 72 * height / figure.dpi
    ax.set_title(ax.get_title(), fontsize=ax.title.get_fontsize(), pad=pad)
    if not isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine | TightLayoutEngine):
        box, fraction = ax.get_position(), min((height - previous_height) / ax.bbox.height, 0.5)
        ax.set_position((box.x0, box.y0, box.width, box.height * (1 - fraction)))
        # set_position excludes the axes from a later tight_layout.
        ax.set_in_layout(True)
