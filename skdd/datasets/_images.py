"""Decoding of image files and PIL images to arrays, with all their bits and bands.

The file's signature selects a decoder, which returns a StoredImage. `_render_pixels` then applies polarity, alpha and
orientation in the same way for every format and bit depth.
"""

import io
import os
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import gcd, prod
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from skdd._utils.io import StrPath
from skdd._utils.prefetching import prefetch_results
from skdd._utils.progress import ProgressBar

_MAX_BYTES = 64 * 10**9
_MAX_12_BIT, _MAX_16_BIT = 4095, 65535
_MAX_LISTED_ERRORS = 10
# Pillow's own limit refuses the 200-megapixel photos of phones, and can only be raised for the whole process.
_MAX_PIXELS = 300_000_000
# At full scale, each decoding thread would need gigabytes for such a photo.
_HUGE_JPEG_PIXELS = 180_000_000

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Pillow's libtiff decompresses these: none, CCITT (3 kinds), LZW, JPEG (2), Deflate (2) and PackBits.
_LIBTIFF_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32946, 32773)
# Values of the PhotometricInterpretation tag.
_MIN_IS_WHITE, _RGB, _PALETTE, _CMYK, _YCBCR, _CIELAB = 0, 2, 3, 5, 6, 8
_TIFF_COLOR_COUNTS = {_RGB: 3, _CMYK: 4, _YCBCR: 3, _CIELAB: 3}
# Values of the ExtraSamples tag. Any other extra sample is a band of data.
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2
_SEPARATE_PLANES = 2

# A marker that is followed by a length, and those that start a frame.
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}

# Pillow has no mode for 16-bit color. For each PNG layout, the raw modes that together unpack every byte.
_PNG_16_BIT_RAW_MODES = {"RGB;16B": ("RGB;16B", "RGB;16L"), "RGBA;16B": ("RGBA;16B", "RGBA;16L"), "LA;16B": ("RGBA",)}

# For each value of the orientation tag: whether to transpose, and then the step along the rows and the columns.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}

Source = StrPath | Image.Image
# Resizes an image of shape (height, width, channels) to a fixed size, and keeps its dtype.
Resize = Callable[[np.ndarray], np.ndarray]
# Returns a container for images of a shape and dtype, which any thread may assign by index; or None for an array.
Allocate = Callable[[tuple[int, ...], np.dtype], Any]
# The indices of some images in their list, and those images as one array.
ImageBatch = tuple[np.ndarray, np.ndarray]
# The error of each unreadable image, by its index.
ReadErrors = dict[int, Exception]


class MixedSizesError(ValueError):
    """The images differ in size, and no size to resize them to was passed."""


@dataclass(frozen=True)
class StoredImage:
    """An image as its file stores it. `samples` is (height, width, bands), or (height, width, pages, bands)."""

    samples: np.ndarray
    # The value of the EXIF or TIFF tag.
    orientation: int = 1
    alpha_index: int | None = None
    is_premultiplied: bool = False
    is_inverted: bool = False
    # None if the samples use all bits of their dtype.
    bit_count: int | None = None


def read_image(
    source: Source, min_size: Sequence[int] | None = None, will_resize: bool = False, min_length: int | None = None
) -> np.ndarray:
    """Return an image as (height, width, channels), upright, and with transparency composited over white.

    A JPEG is decoded at a reduced scale if it is much larger than `min_size`, or huge and `will_resize` is set.
    `min_length` also reduces it, but only by a factor that divides both sides, so that no pixel shifts.
    """
    try:
        if isinstance(source, Image.Image):
            return _render_pixels(_convert_pil_image(source))
        # Unlike Path.expanduser, this leaves a file name such as "~copy.png" unchanged.
        path = Path(os.path.expanduser(source))  # noqa: PTH111
        return _render_pixels(_decode_file(path, min_size, will_resize, min_length))
    except (FileNotFoundError, MemoryError):
        raise
    except ImportError as error:
        raise ValueError(f"{_get_name(source)} cannot be read: {error}.") from error
    except Exception as error:
        # Damaged data raises nearly any exception from a decoder, such as struct.error, zlib.error or IndexError.
        raise ValueError(
            f"{_get_name(source)} cannot be read as an image ({error}). Repair, convert or remove it."
        ) from error


def read_images(sources: Sequence[Source], size: int | Sequence[int] | None) -> np.ndarray:
    """Return an array of (n, height, width, channels). Its dtype is the images', or uint8 if they differ."""
    X, errors = read_available_images(sources, size, "auto")
    raise_read_errors(errors)
    return X


def read_available_images(
    sources: Sequence[Source], size: int | Sequence[int] | None, verbose: bool | str
) -> tuple[np.ndarray, ReadErrors]:
    """Return the array of `read_images` without the unreadable images, and their errors. Raises if none is readable."""
    shape = None if size is None else tuple(int(length) for length in np.broadcast_to(size, 2))
    if shape is not None and min(shape) < 1:
        raise ValueError(f"size must be positive; got {size}.")
    if shape is not None:
        _check_byte_count((len(sources), *shape, 3), np.dtype(np.uint8))
    batches, errors = _decode_available(
        sources, partial(resize_and_crop, size=shape) if shape else None, verbose, shape
    )
    if not batches:
        raise_read_errors(errors)
    if len(batches) == 1:
        return batches[0][1], errors
    readable_indices = np.delete(np.arange(len(sources)), list(errors))
    X = np.empty((len(readable_indices), *batches[0][1].shape[1:]), np.uint8)
    for indices, images in batches:
        X[readable_indices.searchsorted(indices)] = _convert_to_8_bits(images, sources[indices[0]])
    return X, errors


def decode_images(
    sources: Sequence[Source],
    resize: Resize | None,
    allocate: Allocate | None = None,
    verbose: bool | str = "auto",
    min_length: int | None = None,
) -> list[ImageBatch]:
    """Decode and resize `sources`, and return a batch for each dtype. Grayscale is repeated to three channels.

    A batch whose container comes from `allocate` has a row for each source, of which only its indices are assigned.
    `min_length` is as in `read_image`.
    """
    batches, errors = _decode_available(sources, resize, verbose, allocate=allocate, min_length=min_length)
    raise_read_errors(errors)
    return batches


def raise_read_errors(errors: ReadErrors) -> None:
    """Raise one error that names several unreadable files, so that they can be fixed together."""
    if len(errors) == 1:
        raise next(iter(errors.values()))
    if errors:
        first_errors = [errors[index] for index in sorted(errors)[:_MAX_LISTED_ERRORS]]
        heading = f"{len(errors)} images cannot be read, including:"
        raise type(first_errors[0])("\n".join([heading, *map(str, first_errors)])) from first_errors[0]


def resize_and_crop(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Scale an image to cover `size` (height, width), and crop its center. The dtype and the value range are kept."""
    if pixels.shape[:2] == tuple(size):
        return pixels

    def resize_plane(plane: np.ndarray) -> np.ndarray:
        return np.asarray(ImageOps.fit(Image.fromarray(plane), (size[1], size[0]), Image.Resampling.BICUBIC))

    if pixels.dtype == np.uint8:
        return (
            resize_plane(pixels)
            if pixels.shape[2] == 3
            else np.dstack([resize_plane(plane) for plane in np.moveaxis(pixels, 2, 0)])
        )
    planes = np.dstack([resize_plane(plane) for plane in np.moveaxis(pixels, 2, 0).astype(np.float32)])
    planes = planes.clip(pixels.min(), pixels.max())
    return (planes if pixels.dtype.kind == "f" else np.rint(planes)).astype(pixels.dtype)


def _convert_to_8_bits(images: np.ndarray, example: Source) -> np.ndarray:
    """Scale `images` to [0, 255]. `example` is the one that an error names."""
    if images.dtype == np.uint8:
        return images
    max_value = 1 if images.dtype.kind in "fb" else _MAX_12_BIT if images.max() <= _MAX_12_BIT else _MAX_16_BIT
    if images.min() < 0 or images.max() > max_value:
        raise ValueError(
            f"{_get_name(example)} has values outside 0-{max_value}, unlike the other images. Load it separately."
        )
    return np.rint(images * np.float32(255 / max_value))


def _decode_available(
    sources: Sequence[Source],
    resize: Resize | None,
    verbose: bool | str = "auto",
    min_size: Sequence[int] | None = None,
    allocate: Allocate | None = None,
    min_length: int | None = None,
) -> tuple[list[ImageBatch], ReadErrors]:
    """Decode `sources` in threads. Return a batch for each dtype, and the errors of the unreadable images."""
    errors: ReadErrors = {}
    arrays: dict[np.dtype, Any] = {}
    lock = Lock()

    def read_pixels(index: int) -> np.ndarray | None:
        try:
            pixels = read_image(sources[index], min_size, resize is not None, min_length)
        except (ValueError, FileNotFoundError) as error:
            # The traceback would keep the file's content in memory.
            errors[index] = type(error)(str(error))
            return None
        pixels = resize(pixels) if resize else pixels
        return np.broadcast_to(pixels, (*pixels.shape[:2], 3)) if pixels.shape[2] == 1 else pixels

    # The first readable image sets the shape.
    first_index = 0
    while (first_pixels := read_pixels(first_index)) is None:
        if (first_index := first_index + 1) == len(sources):
            return [], errors
    shape = (len(sources), *first_pixels.shape)

    def store_pixels(index: int) -> np.dtype | None:
        if (pixels := first_pixels if index == first_index else read_pixels(index)) is None:
            return None
        if pixels.shape != shape[1:]:
            _raise_shape_mismatch(sources[first_index], shape[1:], sources[index], pixels.shape)
        with lock:
            if pixels.dtype not in arrays:
                if (array := allocate(shape, pixels.dtype) if allocate else None) is None:
                    _check_byte_count(shape, pixels.dtype)
                    array = np.empty(shape, pixels.dtype)
                arrays[pixels.dtype] = array
        arrays[pixels.dtype][index] = pixels
        return pixels.dtype

    # An opened PIL image is not safe to read from two threads.
    thread_count = 1 if any(isinstance(source, Image.Image) for source in sources) else min(16, os.cpu_count() or 1)
    indices_by_dtype: dict[np.dtype, list[int]] = {}
    with (
        prefetch_results(store_pixels, range(first_index, len(sources)), thread_count, 64 * thread_count) as dtypes,
        ProgressBar(len(sources), verbose, "images", "image") as bar,
    ):
        for index, dtype in enumerate(dtypes, first_index):
            if dtype is not None:
                indices_by_dtype.setdefault(dtype, []).append(index)
            bar.update()
    batches = []
    for dtype, indices in indices_by_dtype.items():
        should_select = len(indices) < len(sources) and isinstance(arrays[dtype], np.ndarray)
        batches.append((np.array(indices), arrays[dtype][indices] if should_select else arrays[dtype]))
    return batches, errors


def _raise_shape_mismatch(first: Source, first_shape: Sequence[int], other: Source, other_shape: Sequence[int]) -> None:
    shapes = f"{_get_name(first)} is {first_shape} and {_get_name(other)} is {other_shape}"
    if first_shape[2] != other_shape[2]:
        raise ValueError(f"The images differ in their number of bands: {shapes}.")
    raise MixedSizesError(
        f"The images differ in size: {shapes}. Pass size to load_image_folder, or image_shape to the estimator."
    )


def _check_byte_count(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if np.prod(shape, dtype=float) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"Images of shape {shape} exceed the limit of {_MAX_BYTES // 10**9} GB. Pass a smaller size.")


def _get_name(source: Source) -> str:
    return str(getattr(source, "filename", "") or "a PIL image" if isinstance(source, Image.Image) else source)


def _render_pixels(image: StoredImage) -> np.ndarray:
    """Return (height, width, channels) in the stored dtype: upright, with 0 as black, and composited over white."""
    pixels, dtype = image.samples, image.samples.dtype
    bit_count = image.bit_count or 8 * dtype.itemsize
    max_value = 1 if dtype.kind in "fb" else 2 ** (bit_count - (dtype.kind == "i")) - 1
    if image.alpha_index is not None:
        float_dtype = np.float32 if dtype.itemsize == 1 else np.float64
        opacity = np.divide(pixels[..., image.alpha_index, None], max_value, dtype=float_dtype)
        pixels = np.delete(pixels, image.alpha_index, axis=-1)
        background = 0 if image.is_inverted else max_value
        blended = pixels * (1 if image.is_premultiplied else opacity) + background * (1 - opacity)
        pixels = (blended if dtype.kind == "f" else np.rint(blended.clip(max=max_value))).astype(dtype)
    if image.is_inverted:
        pixels = ~pixels if dtype.kind in "bi" else max_value - pixels
    is_transposed, row_step, column_step = _ORIENTATIONS.get(image.orientation, (False, 1, 1))
    pixels = (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]
    return np.ascontiguousarray(pixels.reshape(*pixels.shape[:2], -1))


def _decode_file(path: Path, min_size: Sequence[int] | None, will_resize: bool, min_length: int | None) -> StoredImage:
    """Decode a file by its signature. The other arguments let a JPEG be reduced, as in `read_image`."""
    with path.open("rb") as file:
        header = file.read(64)
    if header.startswith(_TIFF_SIGNATURES):
        return _decode_tiff(path)
    if header.startswith(b"\x89PNG"):
        return _decode_png(path)
    if header.startswith(b"\xff\xd8\xff"):
        with _JpegImageFile(io.BytesIO(path.read_bytes())) as jpeg:
            _check_pixel_count(jpeg.size)
            if min_size is not None:
                jpeg.draft(None, (2 * max(min_size),) * 2)
            elif will_resize and prod(jpeg.size) > _HUGE_JPEG_PIXELS:
                jpeg.draft(None, (jpeg.width // 4 or 1, jpeg.height // 4 or 1))
            elif min_length is not None:
                factor = gcd(*jpeg.size, 8)
                while factor > 1 and min(jpeg.size) < factor * min_length:
                    factor //= 2
                jpeg.draft(None, (jpeg.width // factor, jpeg.height // factor))
            return _convert_pil_image(jpeg)
    is_heif = header[4:8] == b"ftyp" and not re.search(rb"avi[fs]", header)
    with _open_heif(path) if is_heif else Image.open(path) as image:
        _check_pixel_count(image.size)
        return _convert_pil_image(image)


def _convert_pil_image(image: Image.Image) -> StoredImage:
    """Return the samples and the metadata of a PIL image. Modes of up to 8 bits become RGB or RGBA."""
    # Loading a TIFF applies its orientation and removes the tag, so it precedes reading the tag.
    image.load()
    orientation = _read_orientation(image)
    if image.mode.startswith("I") or image.mode == "F":
        # `convert` would clip these at 255. Pillow widens some 16-bit files to 32 bits, and keeps their byte order.
        samples = np.asarray(image)[..., None]
        is_16_bit = image.mode != "F" and samples.min() >= 0 and samples.max() < 2**16
        # Pillow applies a TIFF's MinIsWhite only up to 8 bits.
        is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _MIN_IS_WHITE
        return StoredImage(samples.astype(np.uint16 if is_16_bit else np.float32), orientation, is_inverted=is_inverted)
    mode, alpha_index = ("RGBA", 3) if image.has_transparency_data else ("RGB", None)
    return StoredImage(np.asarray(image if image.mode == mode else image.convert(mode)), orientation, alpha_index)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. A damaged EXIF block is ignored, because the pixels are intact."""
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        return _parse_orientation(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _parse_orientation(tag: Any) -> int:
    """Convert an orientation tag to an integer. Some writers store it as a byte or as text."""
    with suppress(ValueError, TypeError):
        return ord(tag) if isinstance(tag, bytes) else int(tag)
    return 1


def _check_pixel_count(size: Sequence[int]) -> None:
    pillow_limit = Image.MAX_IMAGE_PIXELS
    if pillow_limit is not None and prod(size) > (limit := max(_MAX_PIXELS, 2 * pillow_limit)):
        raise ValueError(f"it has {prod(size):,} pixels, and the limit is {limit:,}")


class _JpegImageFile(JpegImagePlugin.JpegImageFile):
    """A JPEG reader without Pillow's pixel limit: Pillow parses a copy of the frame header whose size is 1x1."""

    def _open(self) -> None:
        file: Any = self.fp
        content = file.getvalue()
        offset = _find_jpeg_size_offset(content)
        height, width = struct.unpack_from(">HH", content, offset)
        self.fp = io.BytesIO(content[:offset] + struct.pack(">HH", 1, 1) + content[offset + 4 :])
        super()._open()
        self.fp, self._size = file, (width, height)
        self.tile = [self.tile[0]._replace(extents=self.tile[0].extents and (0, 0, width, height))]


def _find_jpeg_size_offset(content: bytes) -> int:
    """Return the byte offset of the height and width in the frame header."""
    offset = 0
    while marker := _JPEG_MARKER.search(content, offset):
        if marker[1][0] in _JPEG_FRAME_MARKERS:
            return marker.end() + 3
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
    raise ValueError("it has no JPEG frame header")


def _open_heif(path: Path) -> Image.Image:
    """Open a HEIF file without registering the plugin, which would change Pillow for the whole process."""
    if find_spec("pillow_heif"):
        return import_module("pillow_heif").HeifImageFile(path)
    if "HEIF" not in Image.OPEN:
        raise ImportError("HEIC files need skdd's images extra: run `pip install pillow-heif`")
    return Image.open(path)


def _decode_png(path: Path) -> StoredImage:
    with PngImagePlugin.PngImageFile(path) as image:
        _check_pixel_count(image.size)
        raw_mode = str(image.tile[0].args)
        if ";16" not in raw_mode:
            return _convert_pil_image(image)
        if raw_mode in _PNG_16_BIT_RAW_MODES:
            byte_planes = np.stack([_unpack_png(path, mode) for mode in _PNG_16_BIT_RAW_MODES[raw_mode]], axis=-1)
            samples = byte_planes.reshape(image.height, image.width, -1).view(">u2").astype(np.uint16)
        else:
            samples = np.asarray(image, np.uint16)[..., None]
        if (color_key := image.info.get("transparency")) is not None:
            samples = np.dstack([samples, (samples != color_key).any(axis=2) * np.uint16(2**16 - 1)])
        alpha_index = samples.shape[2] - 1 if samples.shape[2] in (2, 4) else None
        return StoredImage(samples, _read_orientation(image), alpha_index)


def _unpack_png(path: Path, raw_mode: str) -> np.ndarray:
    """Decode a PNG with Pillow's `raw_mode` instead of the default one."""
    with PngImagePlugin.PngImageFile(path) as image:
        image.tile = [image.tile[0]._replace(args=raw_mode)]
        return np.asarray(image)


def _decode_tiff(path: Path) -> StoredImage:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page = series.keyframe
        _check_pixel_count((page.imagelength, page.imagewidth))
        if series.size == page.size and _is_baseline_tiff(page):
            with path.open("rb") as stream, TiffImagePlugin.TiffImageFile(stream) as image:
                return _convert_pil_image(image)
        try:
            array = series.asarray()
        except (ValueError, KeyError, NotImplementedError) as error:
            if "imagecodecs" not in str(error):
                raise
            raise ImportError(f"{error}, which is in skdd's images extra: run `pip install imagecodecs`") from error
        array, axes = (array, series.axes) if "S" in series.axes else (array[..., None], f"{series.axes}S")
        samples = _convert_tiff_colors(np.moveaxis(array, [axes.index(axis) for axis in "YXS"], [0, 1, -1]), page)
        alpha_kind = next((kind for kind in page.extrasamples if kind in (_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA)), 0)
        return StoredImage(
            samples,
            _parse_orientation(page.tags.valueof(ExifTags.Base.Orientation)),
            samples.shape[-1] - len(page.extrasamples) + page.extrasamples.index(alpha_kind) if alpha_kind else None,
            is_premultiplied=alpha_kind == _ASSOCIATED_ALPHA,
            is_inverted=page.photometric == _MIN_IS_WHITE,
            bit_count=page.bitspersample if isinstance(page.bitspersample, int) else None,
        )


def _is_baseline_tiff(page: Any) -> bool:
    """Whether Pillow decodes every bit and band. tifffile would need imagecodecs for LZW, JPEG and CCITT."""
    bit_count, band_count, extra_kinds = page.bitspersample, page.samplesperpixel, page.extrasamples
    prefix = b"II" if page.parent.byteorder == "<" else b"MM"
    layout = (prefix, page.photometric, (page.sampleformat,), page.fillorder, (bit_count,) * band_count, extra_kinds)
    return (
        page.compression in _LIBTIFF_COMPRESSIONS
        and layout in TiffImagePlugin.OPEN_INFO
        and bit_count <= (16 if band_count == 1 else 8)
        and page.dtype != np.int8
        and all(extra_kinds)
        and not (extra_kinds and page.planarconfig == _SEPARATE_PLANES)
        and band_count == _TIFF_COLOR_COUNTS.get(page.photometric, 1) + len(extra_kinds)
    )


def _convert_tiff_colors(samples: np.ndarray, page: Any) -> np.ndarray:
    """Convert palette indices and CMYK to RGB."""
    if page.photometric == _PALETTE and page.samplesperpixel == 1:
        return page.colormap.T[samples[..., 0]]
    if page.photometric == _CMYK and page.samplesperpixel == 4 and samples.dtype.kind == "u":
        max_value = 2**page.bitspersample - 1
        return np.rint((max_value - samples[..., :3]) * (1 - samples[..., 3:] / max_value)).astype(samples.dtype)
    return samples
