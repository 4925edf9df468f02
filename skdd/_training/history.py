"""The history that callbacks read, and the detection of their reads of scores, which decide what is evaluated."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from skorch.history import History

from skdd._config.run_spec import Row


class FastHistory(History):
    """A history whose lookup of one epoch takes constant time. skorch's copies every row at each lookup."""

    def __getitem__(self, index: Any) -> Any:
        epoch, *keys = index if isinstance(index, tuple) else (index,)
        if not isinstance(epoch, int):
            return super().__getitem__(index)
        row: dict[str, Any] = list.__getitem__(self, epoch)
        return History([row])[0, *keys] if keys else row


class MissingScoresError(BaseException):
    """A callback has read a score that can no longer be computed. Its own `except Exception` must not catch this."""


def has_scores(row: Row) -> bool:
    return dict.__contains__(row, "train_error")


class ScoreMonitor:
    """Detects whether a run's callbacks read scores, so that it can skip the evaluations that nothing reads.

    A read of the epoch that has just ended evaluates it on demand. A read of an earlier epoch without scores raises
    MissingScoresError. `metric_names` are the scores whose names have no prefix such as "train_".
    """

    def __init__(self, metric_names: Collection[str]) -> None:
        #: Whether every further epoch must be evaluated.
        self.reads_scores = False
        #: Whether some completed epoch has no scores.
        self.has_gaps = False
        #: The row of the epoch in training, which has no scores yet in any case.
        self.training_row: Row | None = None
        self._metric_names = {"batches", *metric_names}
        self._is_active = False
        self._evaluate_row: Callable[[Row], None] | None = None

    def track_row(self, row: Row) -> Row:
        """Return a copy of `row` that reports reads, or `row` itself if no read can change anything."""
        if self.reads_scores and not self.has_gaps:
            return row
        tracked_row = _TrackedRow(row)
        tracked_row.monitor = self
        return tracked_row

    @contextmanager
    def watch_reads(self, evaluate_row: Callable[[Row], None] | None = None) -> Iterator[None]:
        """Attribute the block's reads to callbacks. `evaluate_row` adds the scores to a row, if it still can."""
        previous = self._is_active, self._evaluate_row
        self._is_active, self._evaluate_row = True, evaluate_row
        try:
            yield
        finally:
            self._is_active, self._evaluate_row = previous

    def report_read(self, row: Row, key: Any = "batches") -> None:
        """Handle a read of `key` in `row`. The default stands for the whole row."""
        is_score = key in self._metric_names or str(key).startswith(("train_", "val_", "valid_"))
        if not (self._is_active and is_score) or row is self.training_row:
            return
        self.reads_scores = True
        if not has_scores(row) and self._evaluate_row is not None:
            self._is_active = False
            try:
                self._evaluate_row(row)
            finally:
                self._is_active = True
        # A flag such as "valid_loss_best" depends on all earlier epochs.
        if not has_scores(row) or (self.has_gaps and str(key).endswith("_best")):
            raise MissingScoresError


def _report_key(method: Any) -> Callable[..., Any]:
    def read_key(row: "_TrackedRow", key: Any, *default: Any) -> Any:
        row.monitor.report_read(row, key)
        return method(row, key, *default)

    return read_key


def _report_row(method: Any) -> Callable[..., Any]:
    def read_row(row: "_TrackedRow", *arguments: Any) -> Any:
        row.monitor.report_read(row)
        return method(row, *arguments)

    return read_row


class _TrackedRow(dict[str, Any]):
    """A row of the history that reports each read to its `monitor`. A copy is a plain dict."""

    __slots__ = ("monitor",)
    monitor: ScoreMonitor

    __getitem__, __contains__, get, pop = map(_report_key, (dict.__getitem__, dict.__contains__, dict.get, dict.pop))
    __iter__, __repr__, __or__ = map(_report_row, (dict.__iter__, dict.__repr__, dict.__or__))
    keys, values, items, copy = map(_report_row, (dict.keys, dict.values, dict.items, dict.copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)
