"""The directory of sweeps and searches: a manifest for each grid, a curve for each run, checkpoints and arrays."""

import io
import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from skdd._config.run_keys import add_epochs_to_key
from skdd._config.settings import AutoPrecision
from skdd._storage.array_files import ArrayFiles
from skdd._storage.checkpoints import Checkpoints
from skdd._storage.records import Manifest, RunResult, RunState
from skdd._storage.verification import VerificationRecords
from skdd._utils.io import (
    add_checksum,
    check_format,
    remove_partial_files,
    should_clean_up,
    to_record,
    verify_checksum,
    write_bytes,
)

FORMAT = 3
_CREATION_MARKER = "created-in-format-3"
# After this fraction of the writes of curves, their directory is searched for partial files.
_CLEANUP_FRACTION = 1e-3


@dataclass(frozen=True)
class Store:
    """A store. Its files are replaced atomically and named by key, so processes share it without locks."""

    directory: Path
    budget_gb: float = 0.0
    #: Whether it lasts for one fit only, so that its runs need no verification.
    is_temporary: bool = False

    def check_directory(self) -> None:
        """Refuse a directory in which a store would replace a user's sweep.json. Its other files have hashed names."""
        is_store = self.has_curves() or (self.directory / "grids").is_dir()
        if not is_store and (self.directory / "sweep.json").exists() and self.read_last_manifest() is None:
            raise ValueError(
                f"{self.directory} has a sweep.json but is not a store. Move it, or use another directory."
            )

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.directory / "checkpoints", self.budget_gb)

    @property
    def arrays(self) -> ArrayFiles:
        return ArrayFiles(self.directory / "arrays", self.checkpoints)

    @cached_property
    def verification_records(self) -> VerificationRecords:
        return VerificationRecords(self.directory / "verification")

    def read_auto_precision(self) -> AutoPrecision | None:
        """What precision="auto" resolved to on its first use in this store. A file's name records it."""
        return next((name for name in get_args(AutoPrecision) if (self.directory / f"auto-is-{name}").exists()), None)

    def write_auto_precision(self, precision: AutoPrecision) -> None:
        if self.read_auto_precision() is None:
            write_bytes(self.directory / f"auto-is-{precision}", b"")

    def has_curves(self) -> bool:
        return (self.directory / "curves").exists()

    def may_have_legacy_runs(self) -> bool:
        """Whether an earlier format version may have written some of the runs."""
        return self.has_curves() and not (self.directory / _CREATION_MARKER).exists()

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the manifest of a named grid. That of a sweep also becomes the store's last manifest."""
        if not self.has_curves():
            write_bytes(self.directory / _CREATION_MARKER, b"")
        now, previous = time.time(), read_manifest_file(self.get_manifest_path(manifest))
        manifest = replace(manifest, first_run_time=previous.first_run_time if previous else now, last_run_time=now)
        write_manifest_file(self.get_manifest_path(manifest), replace(manifest, recent_runs={}))
        if manifest.search is None:
            write_manifest_file(self.directory / "sweep.json", manifest)
        remove_partial_files(self.directory)

    def get_manifest_path(self, manifest: Manifest) -> Path:
        return self.directory / "grids" / f"{Path(manifest.name).name}.json"

    def read_last_manifest(self) -> Manifest | None:
        """The manifest of the sweep that ran last. None if it is missing or damaged."""
        return read_manifest_file(self.directory / "sweep.json")

    def list_manifests(self) -> list[Manifest]:
        """The manifests of all grids, in the order in which they first ran."""
        manifests = filter(
            None, [self.read_last_manifest(), *map(read_manifest_file, self.directory.glob("grids/*.json"))]
        )
        by_name = {manifest.name: manifest for manifest in map(Manifest.assign_name, manifests)}
        return sorted(by_name.values(), key=lambda manifest: (manifest.first_run_time, manifest.name))

    def read_manifest(self) -> Manifest:
        """As `read_last_manifest`, but raises where that returns None."""
        path = self.directory / "sweep.json"
        if not path.is_file():
            raise FileNotFoundError(
                f"{self.directory} is not a sweep store: it has no sweep.json. Pass the directory given as store=."
            )
        if (manifest := self.read_last_manifest()) is None:
            raise ValueError(f"{path} is damaged. Run the sweep again: it reuses the stored runs.")
        return manifest

    def _get_curve_path(self, key: str) -> Path:
        return self.directory / "curves" / f"{Path(key).name}.npz"

    def has_curve(self, key: str) -> bool:
        return self._get_curve_path(key).exists()

    def read(self, key: str, epochs: int | None) -> RunResult | None:
        """The stored result of a run of `epochs`. None if its curve is missing or damaged."""
        return (self._read_curve(add_epochs_to_key(key, epochs)) if epochs else None) or self._read_curve(key)

    def _read_curve(self, key: str) -> RunResult | None:
        try:
            content = self._get_curve_path(key).read_bytes()
        except FileNotFoundError:
            return None
        try:
            # The archive has a checksum for each array.
            with np.load(io.BytesIO(content), allow_pickle=False) as file:
                metadata, values = json.loads(file["about"].item()), file["values"]
                logits = {epoch: file[f"logits{epoch}"] for epoch in metadata.get("logits", ())}
        except Exception:
            # Damage to a header can raise nearly any error, from zipfile, zlib or NumPy's parser.
            return None
        check_format(metadata.get("format", 1), FORMAT, self._get_curve_path(key))
        if metadata.get("key", key) != key:
            return None
        history = pd.DataFrame(values.T, columns=metadata["columns"])
        history = history.astype({"epoch": int}) if "epoch" in history else history
        return RunResult(
            history,
            metadata["n_trainable_params"],
            metadata["stopped_early"],
            depends_on_max_epochs=metadata.get("saw_total", False),
            logits=logits,
        )

    def read_val_logits(
        self, key: str, epochs: int | None, last_epoch: int, depends_on_max_epochs: bool
    ) -> np.ndarray | None:
        """The validation logits of a run of `epochs` that ended at `last_epoch`. None if they were not kept."""
        return self.arrays.read_logits(_get_result_key(key, epochs, depends_on_max_epochs), last_epoch)

    def read_failure(self, key: str) -> RunResult | None:
        path = self._get_curve_path(key).with_suffix(".failed.txt")
        with suppress(FileNotFoundError):
            return RunResult(failure=path.read_text(encoding="utf-8", errors="replace"))
        return None

    def write(self, key: str, epochs: int | None, run_result: RunResult) -> None:
        """Merge a result into the stored one, so that a shorter run never replaces a longer one."""
        failure_path = self._get_curve_path(key).with_suffix(".failed.txt")
        if run_result.history is None:
            write_bytes(failure_path, str(run_result.failure).encode(errors="replace"))
            return
        if run_result.history.empty:
            return
        key = _get_result_key(key, epochs, run_result.depends_on_max_epochs)
        if run_result.val_logits is not None:
            # Before the curve, which marks the run as finished.
            self.arrays.write_logits(key, run_result.last_epoch, run_result.val_logits)
        history, stopped_early, stored = run_result.history, run_result.stopped_early, self._read_curve(key)
        if stored is not None and "epoch" in history:
            history = pd.concat([stored.history, history]).drop_duplicates("epoch").sort_values("epoch")
            stopped_early = stopped_early or stored.stopped_early
        logits = (stored.logits if stored else {}) | run_result.logits
        metadata = {
            "format": FORMAT,
            "key": key,
            "columns": list(history),
            "n_trainable_params": run_result.n_trainable_params,
            "stopped_early": stopped_early,
            "saw_total": run_result.depends_on_max_epochs,
        } | ({"logits": list(logits)} if logits else {})
        arrays: dict[str, Any] = {f"logits{epoch}": values for epoch, values in logits.items()}
        content = io.BytesIO()
        np.savez(content, about=json.dumps(metadata), values=history.to_numpy(dtype=float).T, **arrays)
        write_bytes(self._get_curve_path(key), content.getvalue())
        failure_path.unlink(missing_ok=True)
        if should_clean_up(key, _CLEANUP_FRACTION):
            remove_partial_files(self.directory / "curves")

    def remove(self, key: str) -> None:
        self._get_curve_path(key).unlink(missing_ok=True)

    def load_state(self, key: str, epochs: int) -> RunState | None:
        return self.checkpoints.load(key, epochs)

    def save_state(self, key: str, epochs: int, state: RunState) -> None:
        self.checkpoints.save(key, epochs, state)


def _get_result_key(key: str, epochs: int | None, depends_on_max_epochs: bool) -> str:
    return add_epochs_to_key(key, epochs) if depends_on_max_epochs and epochs else key


def write_manifest_file(path: Path, manifest: Manifest) -> None:
    write_bytes(path, json.dumps(add_checksum({"format": FORMAT} | to_record(manifest)), default=to_record).encode())


def read_manifest_file(path: Path) -> Manifest | None:
    """The manifest in a file. None if it is missing or damaged, which loses no result: it only lists runs."""
    try:
        record, modified_time = json.loads(path.read_bytes()), path.stat().st_mtime
        # Version 1 had no checksum.
        record = verify_checksum(record) if "checksum" in record or record["format"] in range(2, FORMAT + 1) else record
        version = record["format"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    check_format(version, FORMAT, path)
    with suppress(KeyError, TypeError):
        return Manifest.from_json({"began": modified_time, "ran": modified_time} | record)
    return None
