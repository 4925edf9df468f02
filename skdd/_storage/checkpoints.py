"""A directory of checkpoints, which are named by run key, verified by checksum, and pruned to a disk budget."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from skdd._config.run_keys import add_epochs_to_key
from skdd._storage.records import RunState
from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import (
    check_format,
    from_record,
    open_tensors,
    remove_partial_files,
    should_clean_up,
    to_record,
    write_bytes,
)
from skdd._utils.snapshots import pack, unpack

DEFAULT_BUDGET_GB = 10.0
_FORMAT = 3
_FILE_NAME = re.compile(r"[0-9a-f]{32}(-\d+)?-(running|finished)\.safetensors")
_ARRAY_FILE_NAME = re.compile(r"[0-9a-f]{32}-arrays\.npz")
_ARRAY_BUDGET_FRACTION = 0.5
# The directory is pruned about once each time that this fraction of the budget has been written.
_PRUNE_INTERVAL_FRACTION = 0.01


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in `directory`. Over `budget_gb`, those of finished runs are deleted, the oldest first."""

    directory: Path
    budget_gb: float = DEFAULT_BUDGET_GB

    def _get_path(self, key: str, finished: bool) -> Path:
        return self.directory / f"{key}-{'finished' if finished else 'running'}.safetensors"

    def _iter_entries(self, key: str) -> Iterator[tuple[int, bool, Path]]:
        """Yield (epoch, finished, path) for each checkpoint of a run, from the file's header."""
        for finished in (False, True):
            path = self._get_path(key, finished)
            with suppress(OSError, SafetensorError, KeyError, ValueError), open_tensors(path) as file:
                yield int((file.metadata() or {})["epoch"]), finished, path

    def has_checkpoint(self, key: str, epochs: int) -> bool:
        return any(self._iter_entries(key)) or any(self._iter_entries(add_epochs_to_key(key, epochs)))

    def load(self, key: str, epochs: int) -> RunState | None:
        """The latest state on the way to `epochs`. An unfinished one must leave an epoch to evaluate."""
        entries = [*self._iter_entries(key), *self._iter_entries(add_epochs_to_key(key, epochs))]
        for epoch, finished, path in sorted(entries, reverse=True):
            if epoch + (not finished) <= epochs:
                state = _read_checkpoint(path)
                # Another process may have trained it further since its header was read.
                if state is not None and len(state.history) + (not finished) <= epochs:
                    return state
        return None

    def save(self, key: str, epochs: int, state: RunState) -> None:
        """Store the state of a run of `epochs` in place of its earlier ones. Those of a longer run stay."""
        epoch = len(state.history)
        if state.depends_on_max_epochs or any(other > epoch for other, _, _ in self._iter_entries(key)):
            key = add_epochs_to_key(key, epochs)
        path, (tree, tensors) = self._get_path(key, state.finished), pack(to_record(state) | {"format": _FORMAT})
        tensors_by_name = {str(i): tensor for i, tensor in enumerate(tensors)}
        tensors_by_name["tree"] = torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
        content = safetensors.torch.save(
            tensors_by_name, {"epoch": str(epoch), "checksum": _compute_checksum(path, tensors_by_name)}
        )
        write_bytes(path, content)
        self._get_path(key, not state.finished).unlink(missing_ok=True)
        if state.finished:
            self.prune_if_due(path, len(content))

    def remove(self, key: str) -> None:
        """Delete the checkpoint of a finished run. A read-only directory keeps it."""
        with suppress(OSError):
            self._get_path(key, finished=True).unlink()

    @property
    def max_array_bytes(self) -> float:
        """The part of the budget that a store's large arrays may take."""
        return _ARRAY_BUDGET_FRACTION * self.budget_gb * 1e9

    def prune_if_due(self, path: Path, written_bytes: int) -> None:
        """Prune the directory after a write to `path`, with a probability that is proportional to its size."""
        if not should_clean_up(path.name, written_bytes / max(1, _PRUNE_INTERVAL_FRACTION * self.budget_gb * 1e9)):
            return
        remove_partial_files(self.directory)
        # An array is small beside the checkpoints that need it, or that it makes unnecessary, so it has priority.
        array_bytes = self._delete_oldest(_ARRAY_FILE_NAME, self.max_array_bytes)
        self._delete_oldest(_FILE_NAME, self.budget_gb * 1e9 - array_bytes)

    def _delete_oldest(self, pattern: re.Pattern[str], max_bytes: float) -> int:
        """Delete files that match `pattern`, except those of running runs, and return the size of the others."""
        files = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):
                files += [(path.stat(), path)] if pattern.fullmatch(path.name) else []
        total_bytes = sum(stat.st_size for stat, _ in files)
        for stat, path in sorted(files, key=lambda file: file[0].st_mtime):
            if total_bytes > max_bytes and "running" not in path.name:
                path.unlink(missing_ok=True)
                total_bytes -= stat.st_size
        return total_bytes


def _compute_checksum(path: Path, tensors: dict[str, torch.Tensor]) -> str:
    """The checksum includes the file's name, so that a file that was renamed to another run is rejected."""
    return compute_content_hash(name=path.name, tensors=tensors)


def _read_checkpoint(path: Path) -> RunState | None:
    """The state in a file. None if the file is missing, or if it is damaged, in which case it is deleted."""
    try:
        with open_tensors(path) as file:
            tensors, header = file.get_tensors(), file.metadata() or {}
        is_intact = header.get("checksum") == _compute_checksum(path, tensors)
    except OSError:
        return None
    except (SafetensorError, TypeError, ValueError, RuntimeError):
        is_intact = False
    if is_intact:
        record = unpack_record(tensors)
        check_format(version := record.pop("format"), _FORMAT, path)
        # Version 2 hashed sealed state differently, so its snapshots are restored without the comparison.
        record["checked"] &= version > 2
        if header.get("epoch") == str(len(record["rows"])):
            return from_record(RunState, record)
    # Its header would keep checkpoints of earlier epochs from being saved under this key.
    with suppress(OSError):
        path.unlink()
    return None


def unpack_record(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    tree = json.loads(tensors.pop("tree").numpy().tobytes())
    return unpack(tree, [tensors[str(i)] for i in range(len(tensors))])
