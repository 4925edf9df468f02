"""Atomic writes, and the validation of what was written."""

import errno
import hashlib
import json
import os
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import safe_open

StrPath = str | os.PathLike[str]

_PARTIAL_SUFFIX = ".skdd-partial"
_ABANDONED_AFTER_SECONDS = 3600
_REPLACE_DELAYS_SECONDS = tuple(0.01 * 2**attempt for attempt in range(9))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial, path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = f"The disk is full, so {path} was not written. What was stored is intact: free some space and rerun"
        raise OSError(error.errno, message) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_file(source: Path, destination: Path) -> None:
    """Rename a file, retrying for about five seconds, since Windows refuses while either file is open."""
    for delay_seconds in _REPLACE_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay_seconds)
    source.replace(destination)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def open_tensors(path: Path) -> safe_open:
    """Open a safetensors file. The default backend opens it twice, and could mix it with a replacement."""
    return safe_open(path, "pt", backend="pread")


def check_writable(directory: Path) -> None:
    """Raise now if `directory` cannot be written, and not after the work that it would store."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()


def should_clean_up(name: str, fraction: float) -> bool:
    """Select `fraction` of all names, so that a cleanup that lists a directory has a constant mean cost."""
    return zlib.crc32(name.encode()) < fraction * 2**32


def remove_partial_files(directory: Path) -> None:
    """Delete the partial files of killed processes. A recent partial file may belong to a live process."""
    for partial in directory.glob(f".*{_PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()


def check_format(version: object, supported: int, path: Path) -> None:
    if version not in range(1, supported + 1):
        raise ValueError(f"{path} has format version {version}, and this skdd reads up to {supported}. Upgrade skdd.")


def to_record(value: Any) -> dict[str, Any]:
    """The fields of a dataclass instance, and of those nested in it, as a dict for a file or a key.

    The class's `STORED_NAMES` maps a field to its name in stored data, where the two differ.
    """
    record = {name: getattr(value, field) for name, field in _get_stored_fields(type(value)).items()}
    return {name: to_record(item) if is_dataclass(item) else item for name, item in record.items()}


def from_record[T](cls: type[T], record: Mapping[str, Any]) -> T:
    """The inverse of `to_record`, except for nested dataclasses. A field that `record` lacks has its default."""
    return cls(**{field: record[name] for name, field in _get_stored_fields(cls).items() if name in record})


def _get_stored_fields(cls: Any) -> dict[str, str]:
    return {getattr(cls, "STORED_NAMES", {}).get(field.name, field.name): field.name for field in fields(cls)}


def add_checksum(record: dict[str, Any]) -> dict[str, Any]:
    """A JSON record with its checksum."""
    return record | {"checksum": hashlib.sha256(json.dumps(record, default=to_record).encode()).hexdigest()[:32]}


def verify_checksum(record: Any) -> dict[str, Any]:
    """The record that `add_checksum` was given. Raises ValueError if it has changed since."""
    content = {name: value for name, value in record.items() if name != "checksum"} if isinstance(record, dict) else {}
    if not content or add_checksum(content)["checksum"] != record.get("checksum"):
        raise ValueError("its checksum does not match")
    return content
