"""`ContactSheetDisplay`: thumbnails of the samples whose labels are most likely wrong."""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from skdd.plot._common import escape_mathtext, get_colors
from skdd.plot._layout import FigureSize, check_figsize

_REQUIRED_COLUMNS = ("index", "given_label", "predicted_label", "label_quality", "is_issue")
_MAX_IMAGE_COUNT = 200
# The default width and height of a thumbnail with its caption, in inches.
_CELL_SIZE = (1.8, 2.3)
_MIN_COLUMN_COUNT, _TITLE_INCHES = 3, 0.3
# In points.
_FONT_SIZE, _MIN_FONT_SIZE = 8, 4
_MAX_TEXT_LENGTH = 60


class ContactSheetDisplay:
    """A grid of samples, each with its given label, its predicted label and its label quality.

    :meth:`skdd.TransferClassifierCV.plot_label_issues` makes one. A flagged sample has a frame and a bold caption.

    Parameters
    ----------
    images : sequence of ndarray
        An image for each row of `table`, of shape (height, width) or (height, width, channels). Three channels are
        shown as RGB, and any other number as their mean. Unless the images are uint8 or in [0, 1], they are scaled
        by their common minimum and maximum.
    table : DataFrame
        Rows of ``label_issues_``. With a ``path`` column, a caption has the file name instead of the index.

    Attributes
    ----------
    figure_ : matplotlib.figure.Figure
        The figure.
    axes_ : ndarray of shape (n_images,)
        The axes of each image.
    images_ : list of matplotlib.image.AxesImage
        The thumbnails.
    """

    def __init__(self, images: Sequence[np.ndarray], table: pd.DataFrame) -> None:
        self.images, self.table = images, table

    def plot(self, figsize: FigureSize = None) -> Self:
        """Draw in a new figure of `figsize` inches."""
        check_figsize(figsize, None)
        self._check_inputs()
        images, (cell_width, cell_height) = _convert_images(self.images), _CELL_SIZE
        aspect_ratio = 1.1 if figsize is None else figsize[0] / figsize[1]
        column_count = round(math.sqrt(len(images) * aspect_ratio * cell_height / cell_width))
        column_count = max(min(column_count, len(images)), _MIN_COLUMN_COUNT if figsize is None else 1)
        row_count = math.ceil(len(images) / column_count)
        default_size = (column_count * cell_width, row_count * cell_height + _TITLE_INCHES)
        self.figure_ = plt.figure(figsize=default_size if figsize is None else figsize, dpi=150, layout="constrained")
        font_size = max(_FONT_SIZE * min(1, *self.figure_.get_size_inches() / default_size), _MIN_FONT_SIZE)
        caption_width = 0.88 * 72 * self.figure_.get_figwidth() / column_count

        grid = self.figure_.add_gridspec(row_count, column_count)
        self.axes_, self.images_ = np.array([self.figure_.add_subplot(grid[i]) for i in range(len(images))]), []
        for ax, image, row in zip(self.axes_, images, self.table.to_dict("records"), strict=True):
            self.images_.append(ax.imshow(image, cmap="gray", vmin=0, vmax=1))
            _draw_caption(ax, row, font_size, caption_width)
        title = f"Lowest label quality: {self.table['is_issue'].sum()} of these {len(images)} flagged"
        self.figure_.suptitle(title, fontsize=1.3 * font_size)
        return self

    def _check_inputs(self) -> None:
        if missing_columns := [name for name in _REQUIRED_COLUMNS if name not in self.table]:
            raise ValueError(f"table lacks the columns {missing_columns}. Pass rows of label_issues_.")
        if len(self.images) != len(self.table):
            raise ValueError(f"images has {len(self.images)} images, but table has {len(self.table)} rows.")
        if not 1 <= len(self.table) <= _MAX_IMAGE_COUNT:
            raise ValueError(f"A contact sheet shows from 1 to {_MAX_IMAGE_COUNT} images; got {len(self.table)}.")
        for index, shape in enumerate(map(np.shape, self.images)):
            if len(shape) not in (2, 3) or 0 in shape:
                raise ValueError(
                    f"images[{index}] has shape {shape}; expected (height, width) or (height, width, channels)."
                )


def _convert_images(images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Convert `images` to grayscale or RGB in [0, 1]. They share one scale, so their brightness is comparable."""
    arrays = [np.atleast_3d(image) for image in images]
    arrays = [array.astype(np.float32) / (255 if array.dtype == np.uint8 else 1) for array in arrays]
    arrays = [array if array.shape[2] == 3 else array.mean(2) for array in arrays]
    low, high = min(array.min() for array in arrays), max(array.max() for array in arrays)
    # Values in a small part of [0, 1], such as 12-bit data in a 16-bit file, would be shown as black.
    if low >= 0 and 0.25 < high <= 1:
        return arrays
    return [(array - low) / (high - low) if high > low else array.clip(0, 1) for array in arrays]


def _draw_caption(ax: Axes, row: dict[str, Any], font_size: float, max_width: float) -> None:
    """Draw the caption of a `row` of the table below `ax`, within `max_width` points, and the frame of `ax`."""
    is_issue, issue_color = bool(row["is_issue"]), get_colors(["other", "issue"])[1]
    font = FontProperties(size=font_size, weight="bold" if is_issue else "normal")
    path = row.get("path")
    lines = [
        _truncate_text("", PurePath(path).name, font, max_width)
        if isinstance(path, str | PurePath)
        else f"index {row['index']}",
        _truncate_text("given: ", str(row["given_label"]), font, max_width),
        _truncate_text("predicted: ", str(row["predicted_label"]), font, max_width),
        f"quality: {row['label_quality']:.2f}",
    ]
    ax.set_xlabel(escape_mathtext("\n".join(lines)), fontproperties=font, color=issue_color if is_issue else "black")
    ax.set(xticks=[], yticks=[], anchor="S")
    ax.spines[:].set(color=issue_color if is_issue else "lightgrey", linewidth=2.5 if is_issue else 0.8)


def _truncate_text(prefix: str, text: str, font: FontProperties, max_width: float) -> str:
    """Return `prefix` and `text` as one line of at most `max_width` points.

    The ellipsis replaces the middle of `text`, since file names and labels often differ only at their end.
    """
    text = "".join(character if character.isprintable() else " " for character in text)
    length = min(len(text), _MAX_TEXT_LENGTH)
    while True:
        tail = text[len(text) - length // 2 :]
        line = prefix + (text if length == len(text) else f"{text[: length - len(tail)]}…{tail}")
        width = text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]
        if width <= max_width or length <= 2:
            return line
        length = max(2, min(length - 1, math.ceil(length * max_width / width)))
