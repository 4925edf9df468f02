"""A run's losses and errors, from the logits of each chunk to the table that users see."""

import math
import threading
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from skdd._config.run_spec import UNKNOWN_CLASS, Row, RunSpec
from skdd._training.devices import upload

_HISTORY_COLUMNS = ["epoch", "train_loss", "train_error", "val_loss", "val_error", "seconds"]
_SKORCH_COLUMNS = {"batches", "dur", "valid_loss", "valid_acc", "train_batch_count", "valid_batch_count"}


class ScoreAccumulator:
    """Sums the losses and errors of the "train" split and of any "val" split.

    The sums stay on the device until `collect_scores`, so a GPU does not wait for the host. With `keep_logits`,
    `finish_split` returns a split's logits.
    """

    def __init__(self, spec: RunSpec, device: torch.device, keep_logits: bool) -> None:
        labels = {"train": spec.y} | ({} if spec.y_val is None else {"val": spec.y_val})
        self.labels = {split_name: upload(y, device) for split_name, y in labels.items()}
        self._labeled_counts = {split_name: int((y != UNKNOWN_CLASS).sum()) for split_name, y in labels.items()}
        self._spec, self._keep_logits = spec, keep_logits
        self._flipped = None if spec.flipped is None else upload(spec.flipped, device)
        # The current split's logits, and each chunk's summed loss, error count, and error count on flipped labels.
        # A small tensor for each chunk would fragment the heap, so that memory would grow with the sample count.
        self._logits: Tensor | None = None
        self._chunk_sums: Tensor | None = None
        # Threads add chunks in any order.
        self._lock = threading.Lock()
        #: The validation logits of the latest evaluation, on the device.
        self.val_logits: Tensor | None = None
        self._pending: list[tuple[Row, str, Tensor, Tensor | None]] = []

    def add_chunk(self, split_name: str, sample_slice: slice, logits: Tensor) -> None:
        """Score a chunk. All slices of a split have one length, so the last may extend past the split's end."""
        y = self.labels[split_name][sample_slice]
        loss = functional.cross_entropy(logits, y, reduction="sum", ignore_index=UNKNOWN_CLASS).double()
        is_wrong = logits.argmax(1) != y
        error_count = flipped_error_count = is_wrong.sum(dtype=torch.float64)
        if split_name == "train" and self._flipped is not None:
            flipped_error_count = (is_wrong & self._flipped[sample_slice]).sum(dtype=torch.float64)
        chunk_size, sample_count = sample_slice.stop - sample_slice.start, len(self.labels[split_name])
        with self._lock:
            if self._chunk_sums is None:
                self._chunk_sums = loss.new_empty((math.ceil(sample_count / chunk_size), 3))
                if self._keep_logits or split_name == "val":
                    self._logits = logits.new_empty((sample_count, logits.shape[1]))
        self._chunk_sums[sample_slice.start // chunk_size] = torch.stack([loss, error_count, flipped_error_count])
        if self._logits is not None:
            self._logits[sample_slice] = logits

    def finish_split(self, row: Row, split_name: str) -> Tensor | None:
        """Assign the chunks that were added since the last call to the history's `row`."""
        assert self._chunk_sums is not None
        sums, logits = self._chunk_sums.sum(0), self._logits
        self._pending.append((row, split_name, sums, logits if self._has_scorers(split_name) else None))
        self._chunk_sums = self._logits = None
        if split_name == "val":
            self.val_logits = logits
        return logits if self._keep_logits else None

    def _has_scorers(self, split_name: str) -> bool:
        return split_name == "val" and self._spec.score is not None

    def collect_scores(self, check_row: Callable[[Row], None]) -> None:
        """Write the pending scores into their rows. `check_row` is called once a row has its training scores."""
        totals = torch.stack([sums for _, _, sums, _ in self._pending]).tolist() if self._pending else []
        for (row, split_name, _, logits), total in zip(self._pending, totals, strict=True):
            (loss, error_count, flipped_error_count), sample_count = total, len(self.labels[split_name])
            row[f"{split_name}_loss"] = loss / self._labeled_counts[split_name]
            row[f"{split_name}_error"] = 1 - (sample_count - error_count) / sample_count
            if split_name == "train":
                check_row(row)
                if self._spec.flipped is not None:
                    row |= compute_flip_errors(error_count, flipped_error_count, self._spec.flipped)
            if logits is not None and self._spec.score is not None:
                row |= self._spec.score(logits.cpu().numpy())
        self._pending.clear()


def compute_flip_errors(error_count: float, flipped_error_count: float, is_flipped: np.ndarray) -> dict[str, float]:
    """The training error on clean labels, and that on flipped ones, which falls as the model memorizes them."""
    flipped_count, clean_count = int(is_flipped.sum()), int((~is_flipped).sum())
    clean_error = (error_count - flipped_error_count) / clean_count if clean_count else math.nan
    return {"train_error_clean": clean_error, "train_error_flipped": flipped_error_count / flipped_count}


def check_divergence(row: Row, spec: RunSpec, lr: float) -> None:
    """Raise ValueError for a loss that is not finite, or that is very large in the last epoch.

    In earlier epochs a large loss can be transient, while BatchNorm's statistics converge.
    """
    loss, n_classes, is_last = row["train_loss"], len(spec.classes), row["epoch"] == spec.settings.epochs
    is_near_chance = row["train_error"] > 0.5 * (1 - 1 / n_classes)
    if not math.isfinite(loss) or (is_last and is_near_chance and loss > 1000 * math.log(n_classes)):
        raise ValueError(
            f"Training diverged: the loss is {loss:.3g} at epoch {row['epoch']}. Lower the learning rate (lr={lr:g}), "
            "and check that the inputs are normalized."
        )


def make_history_frame(rows: list[Row], has_validation: bool) -> pd.DataFrame:
    """A row per evaluated epoch, with the scores that callbacks added. `seconds` is the time since the previous row."""
    records, seconds = [], 0.0
    for row in rows:
        seconds += row.get("seconds", 0.0)
        if "train_error" in row:
            scores = {name: value for name, value in row.items() if _is_score(name, value)}
            records.append(scores | {"seconds": seconds})
            seconds = 0.0
    frame = pd.DataFrame(records)
    leading = [name for name in _HISTORY_COLUMNS if has_validation or not name.startswith("val_")]
    frame = frame.reindex(columns=[*leading, *frame.columns.difference(leading, sort=False)])
    return frame.astype(float).astype({"epoch": int})


def _is_score(name: str, value: Any) -> bool:
    return name not in _SKORCH_COLUMNS and not name.endswith("_best") and isinstance(value, float | Real)


def compute_module_metric(name: str, metric: Callable[[Any], Any], module: torch.nn.Module) -> float:
    value = metric(module)
    if not isinstance(value, Real) and np.prod(getattr(value, "shape", 0)) != 1:
        raise ValueError(f"module_metrics[{name!r}] must return one number; got {value!r:.100}.")
    return float(value if isinstance(value, Real) else value.item())
