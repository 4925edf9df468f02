"""The stateless policies of a threshold search: which values it tries, and when it pauses a run.

An index is a value's position in the range, from the least capacity to the most. An index whose training error is
within `tol` is a fit, and any other is a failure. The search is written as if every training error were known. It
restarts after each round of training, and stops at the first index that is still untried. Its result therefore depends
neither on the contents of a store nor on the number of workers.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from skdd._config.run_spec import Row
from skdd._storage.records import CandidateRecord, RunResult
from skdd.analysis import compute_final_train_error

# A fit is exact if its error is within this fraction of `tol`: at 1%, no error in fewer than 400 samples. Further
# training would hardly change the mean of the repeats, and a few contradictory labels do not prevent a pause.
_EXACT_FIT_FRACTION = 1 / 4
# A run pauses after this many consecutive exact evaluations, if they cover this fraction of its epochs so far.
_MIN_EVALUATION_COUNT, _MIN_EPOCH_FRACTION = 3, 0.05
# The first step as a fraction of the range, so that at most six steps reach its far end.
_FIRST_STEP_FRACTION = 1 / 32
# In a range this long, noise spans several indices. So four fits confirm a threshold, not two, while the search has
# tried fewer than `_EXTRA_TRIAL_COUNT` indices more than bisection alone would.
_LONG_RANGE_SIZE, _EXTRA_TRIAL_COUNT = 100, 5
# How many sequences of results are simulated for each index that is tried speculatively.
_SCENARIOS_PER_INDEX = 8

#: Whether training interpolates at an index.
Predicate = Callable[[int], bool]
#: Each repeat's training error, by index.
Errors = Mapping[int, np.ndarray]


def is_within_tolerance(error: float, tol: float) -> bool:
    """Whether ``error <= tol``, allowing for rounding."""
    return error <= tol + 1e-9


@dataclass(frozen=True)
class InterpolationStopCriterion:
    """Called with a run's history, it returns whether the last evaluations are all exact fits."""

    tol: float

    def __call__(self, rows: list[Row]) -> bool:
        evaluated = (row for row in reversed(rows) if "train_error" in row)
        for count, row in enumerate(evaluated, start=1):
            if not self._is_exact(row):
                break
            if count >= _MIN_EVALUATION_COUNT and row["epoch"] <= (1 - _MIN_EPOCH_FRACTION) * rows[-1]["epoch"]:
                return True
        return False

    def _is_exact(self, row: Row) -> bool:
        return is_within_tolerance(row["train_error"], _EXACT_FIT_FRACTION * self.tol)

    def find_pause_epoch(self, run_result: RunResult, epochs: int | None) -> int | None:
        """Return the first epoch up to `epochs` that meets the criterion. Without `epochs`, a run cannot pause."""
        history = run_result.history
        if history is None or epochs is None:
            return None
        rows = history.loc[history["epoch"] <= epochs, ["epoch", "train_error"]].to_dict("records")
        return next((row["epoch"] for i, row in enumerate(rows) if self._is_exact(row) and self(rows[: i + 1])), None)

    def is_finished(self, run_result: RunResult, epochs: int | None) -> bool:
        """Whether a search needs no more of the run: it is complete, or meets the criterion."""
        return run_result.is_complete(epochs) or self.find_pause_epoch(run_result, epochs) is not None

    def truncate(self, run_result: RunResult, candidate: CandidateRecord) -> RunResult:
        """Truncate a result at the epoch where a search pauses the run, even if more epochs are stored."""
        return run_result.truncate(
            self.find_pause_epoch(run_result, candidate.epochs) or candidate.epochs, candidate.eval_every
        )


def compute_train_error(run_result: RunResult) -> float:
    """Return the run's final training error, computed as in a summary."""
    assert run_result.history is not None
    return float(compute_final_train_error(run_result.history["train_error"].to_numpy()[None])[0])


@dataclass(frozen=True)
class Crossing:
    """The first index that interpolates: on the mean of the repeats, and in each. It is past the last if none does.

    If `is_reversed`, capacity falls along the range, and these indices count from its other end.
    """

    index: int
    repeat_indices: list[int]
    is_reversed: bool


class _UntriedIndexError(Exception):
    """Interrupts the search at an index whose training error is not known yet."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(frozen=True)
class ExponentialSearch:
    """An exponential search over `size` indices, from the first if `is_first_cheapest` and otherwise from the last.

    With `infers_direction`, the errors may rise along the range, or fall and then rise.
    """

    size: int
    repeats: int
    tol: float
    is_first_cheapest: bool
    infers_direction: bool

    def find_crossing(self, errors: Errors) -> Crossing:
        """Run the search on `errors`. It raises `_UntriedIndexError` unless `get_next_indices` is empty."""
        mean_errors: dict[int, float] = {}

        def get_error(index: int, repeats: slice = slice(None)) -> float:
            if index not in errors:
                raise _UntriedIndexError(index)
            mean_errors[index] = float(errors[index].mean())
            return float(errors[index][repeats].mean())

        def search(repeats: slice, size: int, is_reversed: bool) -> int:
            def is_fit(index: int) -> bool:
                return is_within_tolerance(get_error(size - 1 - index if is_reversed else index, repeats), self.tol)

            index = _find_confirmed_crossing(is_fit, size, self.is_first_cheapest != is_reversed)
            return self.size if index == size else index

        size, is_reversed = self.size, False
        if (index := search(slice(None), size, False)) in (0, size) and self.infers_direction:
            first, last = get_error(0), get_error(size - 1)
            best = (
                0 if index == 0 or is_within_tolerance(first, self.tol) else self._find_minimum(get_error, mean_errors)
            )
            if 0 < best < size - 1 and is_within_tolerance(mean_errors[best], self.tol):
                # Only an inner part of the range interpolates, as along a learning rate. Find its start.
                size = best + 1
            else:
                # The errors rise if the first is nearer to the lowest than to the last.
                is_reversed = first - mean_errors[best] < last - first
            index = search(slice(None), size, is_reversed)
        return Crossing(index, [search(slice(i, i + 1), size, is_reversed) for i in range(self.repeats)], is_reversed)

    def _find_minimum(self, get_error: Callable[[int], float], mean_errors: dict[int, float]) -> int:
        """Return the tried index with the lowest error. While it is an inner index, bisect the gaps beside it.

        `get_error` adds to `mean_errors`. An error within the tolerance is low enough.
        """
        while True:
            tried = sorted(mean_errors)
            best = min([tried[0], tried[-1], *tried], key=mean_errors.__getitem__)
            if best in (tried[0], tried[-1]) or is_within_tolerance(mean_errors[best], self.tol):
                return best
            position = tried.index(best)
            neighbor = max(tried[position - 1], tried[position + 1], key=lambda index: abs(index - best))
            if abs(neighbor - best) == 1:
                return best
            get_error((best + neighbor) // 2)

    def get_next_indices(self, errors: Errors, count: int) -> list[int]:
        """Return the index that the search needs next, and up to `count - 1` that it may need later, soonest first."""
        indices: dict[int, None] = {}
        scenarios = deque([dict(errors)])
        for _ in range(_SCENARIOS_PER_INDEX * count):
            if not scenarios or len(indices) == count:
                break
            scenario = scenarios.popleft()
            try:
                self.find_crossing(scenario)
            except _UntriedIndexError as untried:
                indices[untried.index] = None
                # Crossing the threshold leads back toward the cheap end, so that case is simulated first.
                simulated_errors = (0.0, 1.0) if self.is_first_cheapest else (1.0, 0.0)
                scenarios += (scenario | {untried.index: np.full(self.repeats, error)} for error in simulated_errors)
        return list(indices)


def _find_confirmed_crossing(predicate: Predicate, size: int, is_ascending: bool) -> int:
    """Return the first index that interpolates and whose neighbors confirm it, as in `interpolation_threshold`.

    One isolated fit is noise, and so is one failure that follows two fits. Each correction narrows the bracket.
    """
    tried: dict[int, bool] = {}

    def is_fit(index: int) -> bool:
        return tried.setdefault(index, predicate(index))

    def find_next_failure(start: int) -> int | None:
        """Return the failure that ends the fits from `start`, if too few of them precede it for it to be noise."""
        fit_count, failure_count = 1, 0
        for index in range(start + 1, high):
            is_thorough = size >= _LONG_RANGE_SIZE and len(tried) < math.log2(size) + _EXTRA_TRIAL_COUNT
            if fit_count >= (4 if is_thorough else 2):
                break
            fit_count, failure_count = (fit_count + 1, 0) if is_fit(index) else (fit_count, failure_count + 1)
            if 2 * failure_count > fit_count:
                return index
        return None

    def find_earlier_fit(start: int) -> int | None:
        """Return the first of two consecutive fits that only isolated failures separate from `start`, if any."""
        for index in range(start - 2, low, -1):
            if is_fit(index) == is_fit(index + 1):
                return index if is_fit(index) else None
        return None

    low, high = -1, size
    index = _find_crossing(is_fit, low, high, is_ascending, max(1, int(size * _FIRST_STEP_FRACTION)))
    while True:
        if (fit := find_earlier_fit(index)) is not None:
            high = fit
            below = max((other for other in tried if low < other < high and not tried[other]), default=low)
            index = _find_crossing(is_fit, below, high, False, (high - below) // 2)
        elif (failure := find_next_failure(index)) is not None:
            low = failure
            index = _find_crossing(is_fit, low, high, True, 1)
        else:
            return index


def _find_crossing(predicate: Predicate, low: int, high: int, is_ascending: bool, step: int) -> int:
    """Return an index at which `predicate` becomes true, given that it is false at `low` and true at `high`.

    The step from one end doubles until the search has crossed. Then it bisects.
    """
    start, has_crossed = low if is_ascending else high, False
    while high - low > 1:
        if has_crossed:
            index = (low + high + (not is_ascending)) // 2
        else:
            index = min(start + step, high - 1) if is_ascending else max(start - step, low + 1)
        is_fit = predicate(index)
        low, high = (low, index) if is_fit else (index, high)
        has_crossed, step = has_crossed or is_fit == is_ascending, 2 * step
    return high
