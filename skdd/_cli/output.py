"""The commands' output: checks of the paths that they write to, and their standard streams."""

import errno
import io
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from skdd._utils.io import check_writable
from skdd._utils.progress import print_notice

# A closed pipe (EINVAL on Windows), a closed terminal, and a closed file descriptor.
_DISCONNECTED_ERRNOS = (errno.EPIPE, errno.EINVAL, errno.EIO, errno.EBADF)
# A spreadsheet evaluates a cell that starts like this as a formula, even if it is quoted. A number is harmless.
_FORMULA_PATTERN = re.compile(r"(?![-+]?[\d.]*$)\s*[-+=@]")


def resolve_output_path(argument: Path | None, default_name: str, input_paths: Iterable[Path] = ()) -> Path:
    """Return the path for --out. An existing file is accepted only if `argument` names it and it is not an input."""
    path = Path(default_name) if argument is None else argument.expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Pass --out a file, such as {path / default_name}.")
    if argument is None and path.exists(follow_symlinks=False):
        raise ValueError(f"{path} exists. Pass --out {path} to replace it, or --out with another name.")
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise ValueError(f"{path} is an input of this command. Pass --out another file.")
    check_writable(path.parent)
    return path


def escape_formula(cell: str, prefix: str = "'") -> str:
    """Prepend `prefix` if a spreadsheet would evaluate `cell` as a formula."""
    return prefix + cell if _FORMULA_PATTERN.match(cell) else cell


def format_path_cell(path: Path) -> str:
    """Return `path` as a CSV cell that is no formula, and still leads to the file."""
    return escape_formula(path.as_posix(), "./")


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct warning to stderr once, without its source line."""
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            yield
        finally:
            for message in dict.fromkeys(str(record.message) for record in records):
                print_notice(message)


@contextmanager
def guard_standard_streams() -> Iterator[None]:
    """Let a command finish if stdout or stderr is missing, is disconnected, or cannot encode a character."""
    stdout: Any = _GuardedStream(sys.stdout)
    stderr: Any = _GuardedStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _GuardedStream:
    """Wraps a text stream. It escapes what the stream cannot encode, and discards output after a disconnection."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = io.StringIO() if stream is None or stream.closed else stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            if not isinstance(error, BrokenPipeError) and error.errno not in _DISCONNECTED_ERRNOS:
                raise
            # Python flushes the original stream at exit, and a failure there would set the exit status to 120.
            with suppress(OSError), Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            self._stream = io.StringIO()
        return len(text)
