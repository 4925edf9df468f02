"""Decoding image files within a memory limit.

A set that fits the limit is an array. A larger one is decoded once into a temporary file. Without disk space for that,
and on a worker that cannot open the file, images are decoded again and compared with the checksums of the first read.
"""

import math
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from skdd._data.extraction import LazyImages
from skdd._data.row_file import RowFile
from skdd._data.sample_source import SampleSource, select_samples
from skdd._utils.progress import print_notice
from skdd.datasets import ImageBatch, decode_images

# For cache_size="auto". It holds about 3,500 color images of 224 pixels.
AUTO_MEMORY_LIMIT_BYTES = 512 * 2**20

ImageFunction = Callable[[np.ndarray], np.ndarray]


def decode_files(
    sources: list[Any],
    cache_size: float | Literal["auto"],
    resize: ImageFunction | None = None,
    inspect: Callable[[np.ndarray], None] = lambda image: None,
    min_length: int | None = None,
) -> list[ImageBatch]:
    """Decode and resize paths, PIL images or encoded images, and return a batch for each dtype.

    A batch of paths that exceeds `cache_size` megabytes is a view of `DecodedFiles`, which may call `resize` again.
    With `resize`, `inspect` is called once for each image before that. `min_length` is as in `read_image`.
    """

    def inspect_and_resize(image: np.ndarray) -> np.ndarray:
        inspect(image)
        return resize(image) if resize else image

    def allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> "DecodedFiles | None":
        limit = AUTO_MEMORY_LIMIT_BYTES if cache_size == "auto" else cache_size * 2**20
        are_paths = all(isinstance(source, str | os.PathLike) for source in sources)
        exceeds_limit = math.prod(shape) * dtype.itemsize > limit
        return DecodedFiles(sources, resize, shape, dtype, min_length) if are_paths and exceeds_limit else None

    batches = decode_images(LazyImages(sources), resize and inspect_and_resize, allocate_array, min_length=min_length)
    return [
        (indices, array if isinstance(array, np.ndarray) else select_samples(array, indices))
        for indices, array in batches
    ]


class DecodedFiles(SampleSource):
    """The images at `paths` after `resize`. Only those that have been assigned by index can be read."""

    is_on_disk = True

    def __init__(
        self,
        paths: Sequence[Any],
        resize: ImageFunction | None,
        shape: tuple[int, ...],
        dtype: np.dtype,
        min_length: int | None = None,
    ) -> None:
        # The working directory may change, or differ on a worker.
        self._paths = [os.path.abspath(os.path.expanduser(path)) for path in paths]  # noqa: PTH100, PTH111
        self._resize, self._shape, self._dtype, self._min_side = resize, shape, dtype, min_length
        self._checksums, self._lock = np.zeros(len(paths), np.uint32), threading.Lock()
        #: On a worker that fills its own file, the images that this lacks.
        self._is_missing: np.ndarray | None = None
        self._file = self._create_file()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def __setitem__(self, index: int, image: np.ndarray) -> None:
        image = np.ascontiguousarray(image)
        self._checksums[index] = zlib.crc32(image.data)
        if self._file is not None:
            self._file.write_rows(np.array([index]), image[None])

    def take(self, indices: np.ndarray) -> np.ndarray:
        if self._is_missing is not None:
            with self._lock:
                self._store_missing(indices)
        return self._decode_again(indices) if self._file is None else self._file.read_rows(indices)

    def _create_file(self) -> RowFile | None:
        if (file := RowFile.create(self.shape, self.dtype)) is None:
            print_notice(
                f"{len(self):,} images are decoded again whenever they are read, which is slow: their "
                f"{math.prod(self.shape) * self.dtype.itemsize / 2**20:,.0f} MB exceed cache_size, and no temporary "
                "directory is on a disk with twice that much free space. Set TMPDIR, or raise cache_size."
            )
        return file

    def _store_missing(self, indices: np.ndarray) -> None:
        """Write the images at `indices` to this worker's own file, which is created at the first call."""
        if self._is_missing is None:
            return
        self._file = self._file or self._create_file()
        if self._file is None:
            self._is_missing = None
        elif len(missing := np.unique(indices[self._is_missing[indices]])):
            self._file.write_rows(missing, self._decode_again(missing))
            self._is_missing[missing] = False

    def _decode_again(self, indices: np.ndarray) -> np.ndarray:
        """Decode the images at `indices`. Raises ValueError unless they equal those of the first read."""
        paths = [self._paths[index] for index in indices]
        advice = "Keep the files unchanged until the call returns, and give every worker the same files and libraries."
        try:
            batches = decode_images(paths, self._resize, verbose=False, min_length=self._min_side)
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(f"An image file has changed since it was first read. {advice} {error}") from error
        for positions, images in batches:
            for position, image in zip(positions, images, strict=True):
                has_same_layout = (image.shape, image.dtype) == (self.shape[1:], self.dtype)
                if not has_same_layout or zlib.crc32(image.data) != self._checksums[indices[position]]:
                    raise ValueError(f"{paths[position]} has changed since it was first read. {advice}")
        return batches[0][1]

    def __getstate__(self) -> dict[str, Any]:
        """The state without pixels, and without a file that is incomplete."""
        return vars(self) | {"_lock": None, "_file": self._file if self._is_missing is None else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
        self._is_missing = np.ones(len(self), bool) if self._file is None else None
