"""Samples that are read by index, so that a split copies nothing and a data set need not fit in memory."""

import hashlib
import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np

from skdd._utils.hashing import LazyArray

#: One sample's digest. 128 bits make an accidental collision negligible.
DIGEST_DTYPE: np.dtype = np.dtype("S16")
_CHUNK_VALUE_COUNT = 2**17


class SampleSource(Protocol):
    """Samples of one shape and dtype, along the first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Read the samples at the non-negative `indices`, of which there is at least one, into memory."""

    @property
    def is_on_disk(self) -> bool:
        """Whether the samples come from files that exceed the memory limit, and so must never be read at once."""
        return False

    @property
    def content_hash(self) -> str:
        """A hash of the samples, which does not depend on how they are stored."""
        return hash_bytes(self.dtype.str.encode(), hash_samples(self).tobytes()).hex()

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(frozen=True, eq=False)
class ArraySource(SampleSource):
    """An array or a memory map."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def take(self, indices: Any) -> np.ndarray:
        return self.array[indices]


@dataclass(frozen=True, eq=False)
class _ComputedSource(SampleSource):
    """Samples that `compute` derives from those of other sources, given their indices. `example` is one of them."""

    compute: Callable[[np.ndarray], np.ndarray]
    sample_count: int
    example: np.ndarray

    is_on_disk = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample_count, *self.example.shape

    @property
    def dtype(self) -> np.dtype:
        return self.example.dtype

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self.compute(indices)


@dataclass(frozen=True, eq=False)
class IndexView(SampleSource, LazyArray):
    """The samples of `source` at `indices`. It is indexed like a read-only array; `np.asarray` copies all of it."""

    source: SampleSource
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.source.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def is_on_disk(self) -> bool:
        return self.source.is_on_disk

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def take(self, indices: Any) -> np.ndarray:
        """Read the samples that an integer, a slice, a mask or an array of `indices` selects."""
        selected = self.indices[indices]
        samples = self.source.take(np.ravel(selected)) if selected.size else np.empty(0, self.dtype)
        return samples.reshape(selected.shape + self.shape[1:])

    def __getitem__(self, key: Any) -> np.ndarray:
        if not isinstance(key, tuple):
            return self.take(key)
        return self.take(key[0])[key[1:]] if isinstance(key[0], int | np.integer) else np.asarray(self)[key]

    def __iter__(self) -> Iterator[np.ndarray]:
        return chain.from_iterable(iter_chunks(self)) if len(self) else iter(())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An IndexView cannot be converted to an array with copy=False.")
        return np.asarray(self[:], dtype)


def to_sample_source(X: np.ndarray | SampleSource) -> SampleSource:
    return ArraySource(X) if isinstance(X, np.ndarray) else X


def select_samples(X: np.ndarray | SampleSource, indices: np.ndarray) -> Any:
    """Return a view of `X[indices]`, which the trainer accepts instead of an array."""
    return IndexView(to_sample_source(X), indices)


def create_disk_view(compute: Callable[[np.ndarray], np.ndarray], sample_count: int) -> Any:
    """Return a view of `sample_count` samples, which `compute` derives from samples on disk, given their indices."""
    example = compute(np.zeros(1, int))[0]
    return IndexView(_ComputedSource(compute, sample_count, example), np.arange(sample_count))


def map_samples(function: Callable[[np.ndarray], np.ndarray], X: Any) -> Any:
    """Return ``function(X)``. For samples on disk, return a view that applies `function` to each batch that is read."""
    return create_disk_view(partial(_apply_at_indices, function, X), len(X)) if is_on_disk(X) else function(X)


def _apply_at_indices(function: Callable[[np.ndarray], np.ndarray], X: IndexView, indices: np.ndarray) -> np.ndarray:
    return function(X[indices])


def iter_chunks(X: Any) -> Iterator[np.ndarray]:
    """Yield slices of a few megabytes, so that no temporary array is as large as X."""
    chunk_size = max(1, 2**20 // math.prod(X.shape[1:]))
    return (X[start : start + chunk_size] for start in range(0, len(X), chunk_size))


def is_on_disk(X: Any) -> bool:
    """Whether `X` is a view of image files that exceed the memory limit."""
    return isinstance(X, IndexView) and X.is_on_disk


def is_memory_mapped(X: Any) -> bool:
    while isinstance(X, np.ndarray):
        X = X.base
    return isinstance(X, mmap.mmap)


def hash_bytes(*buffers: Any) -> bytes:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()[: DIGEST_DTYPE.itemsize]


def hash_samples(source: SampleSource, dtype: np.dtype | None = None) -> np.ndarray:
    """Return a digest of each sample's shape and values, after conversion to `dtype`. Reads `source` in chunks."""
    digests, shape = np.empty(len(source), DIGEST_DTYPE), repr(source.shape[1:]).encode()
    chunk_size = max(1, _CHUNK_VALUE_COUNT // max(1, math.prod(source.shape[1:])))
    for start in range(0, len(source), chunk_size):
        indices = np.arange(start, min(start + chunk_size, len(source)))
        chunk = np.asarray(source.take(indices), dtype)
        if chunk.dtype.kind == "f":
            # -0.0 equals 0.0 but has other bits, as NaNs of either sign do.
            chunk = np.where(np.isnan(chunk), np.nan, chunk + 0)
        digests[indices] = [hash_bytes(shape, sample.tobytes()) for sample in chunk]
    return digests
