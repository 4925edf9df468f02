"""Synthetic source data for scikit-learn's handwritten digits: digits rendered in fonts, or drawn as pen strokes."""

from functools import cache
from numbers import Integral
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.interpolate import make_interp_spline

_MAX_SAMPLE_COUNT, _MAX_SIZE_PIXELS = 1_000_000, 64
# The size of the square on which a digit is drawn before it is scaled down.
_CANVAS_PIXELS = 64
# The text fonts that matplotlib ships.
_FONTS = (
    *(f"DejaVuSans{mono}{face}" for mono in ("", "Mono") for face in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSerif{face}" for face in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{face}" for face in ("", "Bol", "Italic", "BolIta")),
    *("cmr10", "cmb10", "cmss10", "cmtt10"),
)
# The variants of each digit. Spaces separate the strokes. Each pair of characters is the (x, y) of a point on the
# stroke, on a grid from 0 to 9 whose origin is at the top left.
_STROKES = (
    ("5021042759878371 7150", "401205284978858250"),
    ("4049", "1460 6069", "2350 5059 2989"),
    ("1230707356281919 1999", "2140626538 3899"),
    ("1140715434 34748749 4918", "20607244 447587 875919"),
    ("501406 0696 7369", "3015 1585 8069"),
    ("8020 2014 14548659 5918", "9030 3024 2464775929"),
    ("60231749876526", "5033285988755536"),
    ("1080 8039 1595", "2080 8049 2585", "1080 8039"),
    ("70301254774917447260", "5021447749274471 7150"),
    ("71301235 357471 7186782919", "7030224473 707579", "714012347482 82875929"),
)


def make_digits(
    n_samples: int = 5000, *, style: str = "printed", side: int = 8, random_state: int | None = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Draw digits, cropped and scaled like the handwritten ones of :func:`sklearn.datasets.load_digits`.

    Parameters
    ----------
    n_samples : int, default=5000
        Up to a million. The labels cycle from 0 to 9, and with one seed a smaller set is a prefix of a larger one.
    style : {"printed", "pen"}, default="printed"
        Rendered in matplotlib's fonts, or drawn as jittered pen strokes, which are more like handwriting.
    side : int, default=8
        The height and width in pixels, up to 64.
    random_state : int or None, default=0
        Seeds each digit's font or strokes, and its weight, slant, width and position.

    Returns
    -------
    X : ndarray of shape (n_samples, side, side)
        uint8, white on black.
    y : ndarray of shape (n_samples,)
        The digits.

    Examples
    --------
    >>> X, y = make_digits(12)
    >>> X.shape, y[-3:]
    ((12, 8, 8), array([9, 0, 1]))
    """
    styles = {"printed": _draw_printed, "pen": _draw_pen_strokes}
    if style not in styles:
        raise ValueError(f"style must be one of {list(styles)}; got {style!r}.")
    for name, value, limit in (("n_samples", n_samples, _MAX_SAMPLE_COUNT), ("side", side, _MAX_SIZE_PIXELS)):
        if not isinstance(value, Integral) or not 1 <= value <= limit:
            raise ValueError(f"{name} must be an integer from 1 to {limit:,}; got {value!r}.")
    rng, y = np.random.default_rng(random_state), np.arange(n_samples) % 10
    X = np.empty((n_samples, side, side), np.uint8)
    for index, digit in enumerate(y.tolist()):
        X[index] = _distort_and_resize(styles[style](digit, rng), side, rng)
    return X, y


def _draw_printed(digit: int, rng: np.random.Generator) -> Image.Image:
    return _render_glyph(digit, _FONTS[rng.integers(len(_FONTS))], int(rng.integers(3)))


@cache
def _render_glyph(digit: int, font: str, outline_width: int) -> Image.Image:
    # Imported here, so that reading images does not wait for it.
    import matplotlib as mpl

    face = ImageFont.truetype(Path(mpl.get_data_path(), "fonts", "ttf", f"{font}.ttf"), 0.65 * _CANVAS_PIXELS)
    canvas = Image.new("L", (_CANVAS_PIXELS, _CANVAS_PIXELS))
    ImageDraw.Draw(canvas).text(
        (_CANVAS_PIXELS / 2, _CANVAS_PIXELS / 2), str(digit), 255, face, anchor="mm", stroke_width=outline_width
    )
    return canvas


def _draw_pen_strokes(digit: int, rng: np.random.Generator) -> Image.Image:
    variants = _STROKES[digit]
    # Each point of the grid is jittered once, so that strokes which share it still meet.
    jitter, pen_width = rng.normal(0, 0.55, (10, 10, 2)), int(rng.integers(5, 10))
    canvas = Image.new("L", (_CANVAS_PIXELS, _CANVAS_PIXELS))
    draw = ImageDraw.Draw(canvas)
    for stroke in variants[rng.integers(len(variants))].split():
        points = np.array(list(stroke), int).reshape(-1, 2)
        path = _build_spline_matrix(len(points)) @ (points + jitter[*points.T])
        for x, y in ((path - 4.5) * (0.04, 0.055) + 0.5) * _CANVAS_PIXELS:
            draw.ellipse((x - pen_width / 2, y - pen_width / 2, x + pen_width / 2, y + pen_width / 2), 255)
    return canvas


@cache
def _build_spline_matrix(point_count: int) -> np.ndarray:
    """Return the matrix that maps `point_count` points to closely spaced ones on a spline through them."""
    spline = make_interp_spline(np.arange(point_count), np.eye(point_count), k=min(2, point_count - 1))
    return spline(np.linspace(0, point_count - 1, 16 + 4 * point_count))


def _distort_and_resize(canvas: Image.Image, size_pixels: int, rng: np.random.Generator) -> np.ndarray:
    """Shear and rotate a digit at random, and scale it to the full height, as the handwritten digits are."""
    slant, rotation = rng.uniform(-0.3, 0.3), rng.uniform(-0.2, 0.2)
    affine_coefficients = (1, slant, -slant * _CANVAS_PIXELS / 2, rotation, 1, -rotation * _CANVAS_PIXELS / 2)
    canvas = canvas.transform(canvas.size, Image.Transform.AFFINE, affine_coefficients, Image.Resampling.BILINEAR)
    width = round(rng.uniform(0.5, 0.8) * _CANVAS_PIXELS)
    left = round((_CANVAS_PIXELS - width) / 2 + rng.uniform(-0.06, 0.06) * _CANVAS_PIXELS)
    frame = Image.new("L", canvas.size)
    frame.paste(canvas.resize((width, _CANVAS_PIXELS), Image.Resampling.BILINEAR, canvas.getbbox()), (left, 0))
    return np.asarray(frame.resize((size_pixels, size_pixels), Image.Resampling.BOX))
