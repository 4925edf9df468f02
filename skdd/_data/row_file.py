"""An array in an unlinked temporary file, which the operating system frees however the process ends.

Rows are copied with system calls. The file's pages then stay in the page cache, which the kernel reclaims at need,
whereas the pages that a memory map touches would count as the process's resident memory.
"""

import io
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

# The usual directory for large temporary files, where /tmp is small or in memory.
_FALLBACK_DIRECTORY = "/var/tmp"
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_MAX_FREE_SPACE_FRACTION = 0.5


class RowFile:
    """Rows of one shape and dtype, which any thread may read and write by index.

    A pickled instance is restored as a read-only view of the same file, or as None if that is out of reach: on another
    machine, or without Linux's /proc.
    """

    def __init__(self, file: io.FileIO, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file, self._row_shape, self._dtype = file, row_shape, dtype
        self._row_bytes, self._lock = math.prod(row_shape) * dtype.itemsize, threading.Lock()
        weakref.finalize(self, file.close)

    @classmethod
    def create(cls, shape: tuple[int, ...], dtype: np.dtype) -> "RowFile | None":
        """Create a file for an array of `shape`. None if no temporary directory is on a disk with enough space."""
        byte_count = math.prod(shape) * dtype.itemsize
        for get_directory in (tempfile.gettempdir, lambda: _FALLBACK_DIRECTORY):
            with suppress(OSError):
                if not _has_disk_space(directory := get_directory(), byte_count):
                    continue
                file: Any = tempfile.TemporaryFile(buffering=0, prefix="skdd-", dir=directory)  # noqa: SIM115
                row_file = cls(file, shape[1:], dtype)
                if hasattr(os, "posix_fallocate"):
                    # Concurrent fits then see the space as used.
                    os.posix_fallocate(file.fileno(), 0, byte_count)
                return row_file
        return None

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self._row_shape), self._dtype)
        self._transfer_rows(self._file.readinto, indices, rows)
        return rows

    def write_rows(self, indices: np.ndarray, rows: np.ndarray) -> None:
        self._transfer_rows(self._file.write, indices, np.ascontiguousarray(rows, self._dtype))

    def _transfer_rows(self, transfer: Callable[[Any], Any], indices: np.ndarray, rows: np.ndarray) -> None:
        """Call `transfer` on the bytes of each run of consecutive `indices`, at their offset in the file."""
        buffer = rows.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
        for start, stop in pairwise([*starts, len(indices)]):
            remaining = buffer[start * self._row_bytes : stop * self._row_bytes]
            with self._lock:
                self._file.seek(int(indices[start]) * self._row_bytes)
                while remaining:
                    if not (byte_count := transfer(remaining)):
                        raise OSError(f"A temporary file ends before its row {indices[stop - 1]}.")
                    remaining = remaining[byte_count:]

    def __reduce__(self) -> tuple[Any, ...]:
        descriptor = self._file.fileno()
        path, identity = f"/proc/{os.getpid()}/fd/{descriptor}", _get_file_identity(descriptor)
        return _reopen_file, (path, identity, self._row_shape, self._dtype)


def _reopen_file(path: str, identity: tuple[int, ...], row_shape: tuple[int, ...], dtype: np.dtype) -> RowFile | None:
    with suppress(OSError):
        # On another machine, or after that process has closed the file, `path` may name any other file.
        if _get_file_identity(path) == identity:
            return RowFile(io.FileIO(path), row_shape, dtype)
    return None


def _get_file_identity(file: int | str) -> tuple[int, ...]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _has_disk_space(directory: str, byte_count: int) -> bool:
    """Whether `directory` is not in memory, and `byte_count` leaves enough of its space to other programs."""
    path = Path(directory).resolve()
    # A later mount hides an earlier one at the same mount point.
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    file_system = next((file_systems[parent] for parent in (path, *path.parents) if parent in file_systems), None)
    is_on_disk = file_system not in _MEMORY_FILE_SYSTEMS
    return is_on_disk and byte_count <= _MAX_FREE_SPACE_FRACTION * shutil.disk_usage(path).free
