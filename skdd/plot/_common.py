"""What the displays share: row selection, panels, colors, labels and the saving of figures.

A checksum in each saved file identifies the figures that skdd may replace or delete.
"""

import hashlib
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter
from PIL import Image, PngImagePlugin

from skdd._utils.io import atomic_write
from skdd.analysis import (
    COUNT_COLUMN,
    Curve,
    check_table,
    find_varying_keys,
    format_setting,
    is_numeric,
    strip_step_prefix,
)

_MAX_PANELS = 48
_MAX_POINTS = 400
# The Okabe-Ito palette, which is distinguishable under the common kinds of color blindness.
_CATEGORICAL_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_AXIS_LABELS = {COUNT_COLUMN: "Trainable parameters", "lora_rank": "LoRA rank"}

RowFilter = dict[str, Any] | None

_RESULTS_FIELD, _CHECKSUM_FIELD = "skdd results", "skdd checksum"


class Display:
    """The base class of the displays that plot a table of results."""

    @classmethod
    def from_results(cls, table: pd.DataFrame, *args: Any, **options: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def from_sweep(cls, sweep: Any, *args: Any, **options: Any) -> Self:
        """Plot a fitted :class:`~skdd.DoubleDescentCurve`. The other arguments are those of `from_results`."""
        table, sweep_options = sweep._get_analysis_inputs(options.pop("metric", None))
        return cls.from_results(table, *args, **sweep_options | options)


def select_rows(table: pd.DataFrame, select: RowFilter) -> pd.DataFrame:
    """Return the rows in which each column of `select` has the requested value, or one of a list of values."""
    check_table(table)
    for key, requested in (select or {}).items():
        check_table(table, [key])
        row_mask = table[key].isin(list(requested) if pd.api.types.is_list_like(requested) else [requested])
        if not row_mask.any():
            raise ValueError(f"No results have {key}={requested!r}. Its values are {table[key].unique().tolist()}.")
        table = table[row_mask]
    return table


def group_into_panels(curves: list[Curve], within_key: str | None) -> dict[str, list[Curve]]:
    """Group the curves that differ only in `within_key`, by a title that names the other varying settings."""
    keys = [key for key in find_varying_keys([curve.setting for curve in curves]) if key != within_key]
    panels: dict[str, list[Curve]] = {}
    for curve in curves:
        panels.setdefault(format_setting({key: curve.setting[key] for key in keys}), []).append(curve)
    if len(panels) > _MAX_PANELS:
        raise ValueError(
            f"The curves need {len(panels)} panels, but the limit is {_MAX_PANELS}. Select fewer, as in "
            f"select={{{keys[0]!r}: {curves[0].setting[keys[0]]!r}}}."
        )
    return panels


def get_colors(values: Sequence[Any]) -> list[Any]:
    """Return a color per value: categorical for a few numbers or up to 7 categories, and otherwise sequential."""
    if len(values) <= (3 if is_numeric(pd.Series(values)) else len(_CATEGORICAL_COLORS)):
        return _CATEGORICAL_COLORS[: len(values)]
    return list(mpl.colormaps["viridis"](np.linspace(0, 0.9, len(values))))


def format_axis_label(key: str) -> str:
    """Return the label for a parameter: "Freeze level" for "net__freeze_level"."""
    name = strip_step_prefix(key)
    return _AXIS_LABELS.get(name) or format_label(name)


def format_label(text: str) -> str:
    """Capitalize `text`, replace underscores with spaces, and escape it for Matplotlib."""
    return escape_mathtext(text[:1].upper() + text[1:]).replace("_", " ")


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, so that Matplotlib does not parse `text` as mathtext."""
    return text.replace("$", r"\$")


def set_log_ticks(ax: Axes, low: float, high: float) -> None:
    """Label a logarithmic x axis without exponents, and also at 2 and 5 if `high / low` is less than 300."""
    if 0 < high < 300 * low:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())


def set_integer_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def set_frame_style(ax: Axes) -> None:
    """Hide the top and right spines, and show a light grid."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2)


def _downsample_curve(x: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average (repeats, points) `runs` over geometrically growing bins, if there are more than `_MAX_POINTS` points."""
    if len(x) <= _MAX_POINTS:
        return x, runs
    starts = np.unique(np.geomspace(1, len(x), _MAX_POINTS).round().astype(int))[:-1] - 1
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(runs, starts, axis=1) / sizes


def compute_mean_curve(x: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points at which all `runs` have a value, downsampled, with their mean and standard deviation."""
    is_finite = np.isfinite(runs).all(axis=0)
    x, runs = _downsample_curve(x[is_finite], runs[:, is_finite])
    return x, runs.mean(axis=0), runs.std(axis=0)


def save_figure(figure: Any, path: Path, results_key: str = "", *, overwrite: bool = False) -> Path:
    """Save a PNG file, close the figure, and return the file's path.

    Without `overwrite`, a file at `path` that skdd did not write is kept, and the figure is saved as NAME.1.png.
    `results_key` identifies the results in a report's figure, for `remove_stale_figures`.
    """
    figure.savefig(buffer := io.BytesIO(), format="png")
    plt.close(figure)
    path = path if overwrite else _find_replaceable_path(path)
    with Image.open(buffer) as image, atomic_write(path) as file:
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(_RESULTS_FIELD, results_key)
        metadata.add_text(_CHECKSUM_FIELD, _compute_checksum(image, path))
        image.save(file, "PNG", pnginfo=metadata, dpi=image.info["dpi"])
    return path


def get_figure_path(directory: Path, kind: str, axis: str, page: str = "") -> Path:
    """Return the path of a report's figure.

    `kind` is "along" or "map". `axis` is user input, so its path separators and punctuation are replaced.
    """
    name = re.sub(r"\W", "_", axis)
    return directory / f"{kind}-{name}{page}.png"


def remove_stale_figures(directory: Path, results_key: str) -> None:
    """Delete the figures that reports on other results wrote in `directory`."""
    for path in directory.glob("*.png"):
        if _read_results_key(path) not in (None, "", results_key):
            path.unlink(missing_ok=True)


def _find_replaceable_path(path: Path) -> Path:
    """Return the first of NAME.png, NAME.1.png, ... that does not exist or that `save_figure` wrote."""
    candidates = (path.with_suffix(f".{index}{path.suffix}") if index else path for index in count())
    return next(
        candidate
        for candidate in candidates
        if not candidate.exists(follow_symlinks=False) or _read_results_key(candidate) is not None
    )


def _read_results_key(path: Path) -> str | None:
    """Return the file's results key, or None unless `save_figure` wrote these pixels under this file name."""
    with suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as image:
        if _CHECKSUM_FIELD in image.info and image.info[_CHECKSUM_FIELD] == _compute_checksum(image, path):
            return image.info.get(_RESULTS_FIELD)
    return None


def _compute_checksum(image: Image.Image, path: Path) -> str:
    """Hash the pixels and the file name, so that a copy under another name counts as the user's file."""
    return hashlib.sha256(ascii(path.name).encode() + image.tobytes()).hexdigest()
