"""The arrays that a store keeps for inspecting its runs: source weights, subsets and validation logits."""

import io
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skdd._storage.checkpoints import Checkpoints
from skdd._storage.records import Subset
from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import check_format, remove_partial_files, should_clean_up, write_bytes
from skdd.backbones import Weights

_FORMAT = 3
# A larger file is written among the checkpoints, and shares their disk budget.
_MAX_PERMANENT_BYTES = 10**6
# After this fraction of the writes, the directory is searched for partial files.
_CLEANUP_FRACTION = 1e-3


@dataclass(frozen=True)
class ArrayFiles:
    """Files of named arrays. A reader gets None for one that is missing or damaged, and must then recompute it."""

    directory: Path
    checkpoints: Checkpoints

    def write_source(self, source: Weights) -> None:
        if not self.touch_file(source.content_hash):
            arrays = {name: tensor.numpy() for name, tensor in source.items()}
            self._write(source.content_hash, arrays, source.about)

    def read_source(self, content_hash: str) -> Weights | None:
        content = self._read(content_hash)
        return content and Weights(content[0], **content[1])

    def write_subset(self, name: str, subset: Subset) -> None:
        arrays = vars(subset)
        # An array of objects would need pickle.
        converted = {field: np.array(array.tolist()) for field, array in arrays.items() if array.dtype.kind in "OT"}
        if all(array.dtype.kind != "O" for array in converted.values()):
            self._write(name, arrays | converted, {"objects": list(converted)}, compress=True)

    def read_subset(self, name: str) -> Subset | None:
        if (content := self._read(name)) is None:
            return None
        arrays, metadata = content
        return Subset(**arrays | {field: arrays[field].astype(object) for field in metadata["objects"]})

    def write_logits(self, key: str, epoch: int, logits: np.ndarray) -> None:
        self._write(compute_content_hash(logits=key, epoch=epoch), {"logits": logits}, {})

    def read_logits(self, key: str, epoch: int) -> np.ndarray | None:
        content = self._read(compute_content_hash(logits=key, epoch=epoch))
        return content and content[0]["logits"]

    def touch_file(self, name: str) -> bool:
        """Return whether a file exists. If it is subject to the disk budget, it becomes the last to be deleted."""
        permanent_path, prunable_path = self._get_paths(name)
        with suppress(OSError):
            os.utime(prunable_path)
        return permanent_path.exists() or prunable_path.exists()

    def _get_paths(self, name: str) -> list[Path]:
        return [self.directory / f"{Path(name).name}.npz", self.checkpoints.directory / f"{Path(name).name}-arrays.npz"]

    def _write(self, name: str, arrays: dict[str, np.ndarray], metadata: Any, compress: bool = False) -> None:
        max_bytes = max(_MAX_PERMANENT_BYTES, self.checkpoints.max_array_bytes)
        if not compress and sum(array.nbytes for array in arrays.values()) > max_bytes:
            return
        header = json.dumps({"format": _FORMAT, "key": name, "names": list(arrays), "metadata": metadata})
        buffer, (permanent_path, prunable_path) = io.BytesIO(), self._get_paths(name)
        (np.savez_compressed if compress else np.savez)(buffer, *arrays.values(), about=header, allow_pickle=False)
        if len(content := buffer.getvalue()) > _MAX_PERMANENT_BYTES:
            write_bytes(prunable_path, content)
            self.checkpoints.prune_if_due(prunable_path, len(content))
            return
        write_bytes(permanent_path, content)
        if should_clean_up(name, _CLEANUP_FRACTION):
            remove_partial_files(self.directory)

    def _read(self, name: str) -> tuple[dict[str, np.ndarray], Any] | None:
        for path in self._get_paths(name):
            try:
                content = path.read_bytes()
            except FileNotFoundError:
                continue
            try:
                # The archive has a checksum for each array.
                with np.load(io.BytesIO(content), allow_pickle=False) as file:
                    header = json.loads(file["about"].item())
                    arrays = {key: file[f"arr_{index}"] for index, key in enumerate(header["names"])}
            except MemoryError:
                raise
            except Exception:
                # Damage to a header can raise nearly any error, from zipfile, zlib or NumPy's parser.
                header = {}
            check_format(header.get("format", _FORMAT), _FORMAT, path)
            if header.get("key") == name:
                return arrays, header["metadata"]
            # The next fit writes a source or a subset again only if its file is missing.
            with suppress(OSError):
                path.unlink()
        return None
