"""Zip archives as inputs of the commands."""

import lzma
import shutil
import tempfile
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path

_MAX_UNPACKED_GB = 200
_MAX_ENTRY_COUNT = 2_000_000


class ArchiveUnpacker(ExitStack):
    """A context manager that unpacks archives into temporary directories, and deletes those on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._archives_by_directory: dict[Path, Path] = {}

    def unpack(self, path: Path) -> Path:
        """Return a directory with the content of `path` if that is a .zip file, and otherwise `path` itself."""
        if path.suffix.lower() != ".zip" or not path.is_file():
            return path
        # Messages about its files then contain the archive's name.
        directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="skdd-")), path.name)
        directory.mkdir()
        try:
            _extract_archive(path, directory)
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError) as error:
            raise ValueError(f"{path} cannot be unpacked: {error}") from error
        self._archives_by_directory[directory] = path
        return directory

    def get_original_path(self, path: Path) -> Path:
        """Return ARCHIVE.zip/NAME for an unpacked file, and otherwise `path` itself."""
        for directory, archive in self._archives_by_directory.items():
            if path.is_relative_to(directory):
                return archive / path.relative_to(directory)
        return path


def _extract_archive(path: Path, directory: Path) -> None:
    """Check the limits, and extract the archive.

    zipfile keeps every entry inside `directory`, creates no links, and reads no more than an entry's declared size.
    """
    try:
        # macOS writes UTF-8 names without the flag that declares them.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)
    with archive:
        entries = archive.infolist()
        size_gb = sum(entry.file_size for entry in entries) / 1e9
        if size_gb > _MAX_UNPACKED_GB or len(entries) > _MAX_ENTRY_COUNT:
            raise ValueError(
                f"{path} holds {size_gb:,.1f} GB in {len(entries):,} entries, and the limits are {_MAX_UNPACKED_GB} GB "
                f"and {_MAX_ENTRY_COUNT:,}. Unpack it, and pass the directory."
            )
        if size_gb > (free_gb := shutil.disk_usage(directory).free / 1e9):
            raise ValueError(
                f"{path} holds {size_gb:,.1f} GB, and {tempfile.gettempdir()} has {free_gb:,.1f} GB free. Set TMPDIR "
                "to another directory, or unpack the archive and pass its directory."
            )
        for entry in entries:
            # Windows PowerShell writes backslashes as separators.
            entry.filename = entry.filename.replace("\\", "/")
        archive.extractall(directory, entries)
