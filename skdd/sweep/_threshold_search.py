"""`locate_threshold`, which evaluates the values that `ExponentialSearch` selects, and its result ThresholdSearch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from skdd._config.settings import is_number, resolve_seed
from skdd._storage.checkpoints import DEFAULT_BUDGET_GB
from skdd._storage.records import Manifest, RunResult, SearchRecord
from skdd._utils.io import StrPath, add_checksum
from skdd.analysis import (
    DATA_AXES,
    INTERPOLATION_TOLERANCE,
    Levels,
    format_setting,
    is_capacity_known,
    resolve_capacity,
    round_freeze_level,
    strip_step_prefix,
)
from skdd.plot import ThresholdDisplay
from skdd.sweep._evaluation import Evaluation, dry_run_plan, evaluate_plan, find_levels
from skdd.sweep._grid import (
    MAX_RUNS,
    Candidate,
    check_repeats,
    check_size_unit,
    derive_candidate,
    expand_grid,
    group_candidates,
    label_values,
    list_subgrids,
    make_data_grid,
    open_store,
)
from skdd.sweep._plan import Plan
from skdd.sweep._results import make_result_tables, read_grid
from skdd.sweep._threshold_policy import (
    ExponentialSearch,
    InterpolationStopCriterion,
    compute_train_error,
    is_within_tolerance,
)
from skdd.sweep._workers import Workers

_RESULT_COLUMNS = ["threshold", "bracket", "outside", "threshold_low", "threshold_high"]
# Part of the failure message of a run that diverged. Along lr, such a run counts as a training error of 1.
_DIVERGENCE_MESSAGE = "Training diverged"

# The label that the results show for a value, and the value.
LabeledValue = tuple[Any, Any]


class ThresholdSearch:
    """The result of :func:`~skdd.locate_threshold`. It prints the threshold as text.

    Attributes
    ----------
    table : DataFrame
        A row per candidate of ``param_grid``: its keys, then ``threshold``, ``bracket``, ``outside``, ``threshold_low``
        and ``threshold_high``, which are `value`, `bracket`, `outside` and `interval`. A value that is not a number
        appears by its name or as text.
    tried : DataFrame
        A row per value that was trained: the keys, the repeats' mean ``train_error``, whether that ``interpolates``,
        and ``n_trainable_params``.
    results : DataFrame
        A row per run and evaluated epoch, as in a sweep.
    param_name : str
        The searched parameter.
    n_runs, n_runs_trained : int
        The runs that the search used, and those of them that it had to train.
    """

    def __init__(
        self,
        manifest: Manifest,
        run_results: dict[int, RunResult],
        n_runs_trained: int,
        values: dict[Any, Any] | None = None,
    ) -> None:
        assert manifest.search is not None
        self._search, self._name = manifest.search, manifest.name
        self.param_name, self.n_runs, self.n_runs_trained = self._search.param_name, len(manifest.runs), n_runs_trained
        self._values = _read_values(manifest, self.param_name) if values is None else values
        self._keys = [key for key in manifest.keys if key != self.param_name]
        criterion = InterpolationStopCriterion(self._search.tol)
        truncated_results: dict[int, RunResult] = {}
        # Candidates with a failed run, or with an unfinished one in a loaded search.
        unfinished_candidates = set()
        for run in manifest.runs:
            candidate, run_result = manifest.candidates[run.candidate], run_results.get(run.index, RunResult())
            if run_result.history is not None:
                truncated_results[run.index] = criterion.truncate(run_result, candidate)
            if not criterion.is_finished(run_result, candidate.epochs):
                unfinished_candidates.add(run.candidate)
        finished_results: dict[int, list[RunResult]] = {}
        for run in manifest.runs:
            if run.candidate not in unfinished_candidates:
                finished_results.setdefault(run.candidate, []).append(truncated_results[run.index])
        self.results = make_result_tables(manifest, truncated_results, np.nan)[0]
        self.tried = self._make_tried_table(manifest, finished_results)
        rows = [row | {"bracket": tuple(row.get("bracket", (None, None)))} for row in self._search.rows]
        self.table = pd.DataFrame(rows, columns=[*self._keys, *_RESULT_COLUMNS])
        if not self._search.names:
            self.table = self.table.astype(dict.fromkeys(["threshold", "threshold_low", "threshold_high"], float))

    def _make_tried_table(self, manifest: Manifest, results_by_candidate: dict[int, list[RunResult]]) -> pd.DataFrame:
        rows = []
        for index, run_results in results_by_candidate.items():
            error = float(np.mean(list(map(compute_train_error, run_results))))
            scores = {"train_error": error, "interpolates": is_within_tolerance(error, self._search.tol)}
            param_count = run_results[0].n_trainable_params
            rows.append(manifest.candidates[index].labels | scores | {"n_trainable_params": param_count})
        names = self._search.names
        rows.sort(key=lambda row: names.index(row[self.param_name]) if names else row[self.param_name])
        return pd.DataFrame(rows, columns=[*manifest.keys, "train_error", "interpolates", "n_trainable_params"])

    @classmethod
    def load(cls, store: StrPath, grid: int | None = None) -> Self:
        """Read a store's last search, finished or not, or the one with this number in :func:`list_grids`."""
        manifest, run_results = read_grid(store, grid, "search")
        return cls(manifest, run_results, n_runs_trained=0)

    def _get_only_row(self) -> dict[str, Any]:
        """Return the table's row, or raise AttributeError if there are several or the search is unfinished."""
        if len(self.table) > 1:
            raise AttributeError(f"param_grid has {len(self.table)} candidates, each with a threshold: see table.")
        if "bracket" not in self._search.rows[0]:
            raise AttributeError("This search is unfinished. Run it again to resume it from the store.")
        return self._search.rows[0]

    @property
    def value(self) -> Any:
        """The first value of the range, in order of capacity, that interpolates. None if none does."""
        return self.bracket[1]

    @property
    def bracket(self) -> tuple[Any, Any]:
        """The value before `value`, and `value`. One of them is None if the threshold lies outside the range."""
        previous, value = self._get_only_row()["bracket"]
        return self._get_value(previous), self._get_value(value)

    @property
    def outside(self) -> str | None:
        """Whether the threshold lies ``"below"`` or ``"above"`` the range. None if it lies within."""
        return self._get_only_row()["outside"]

    @property
    def interval(self) -> tuple[Any, Any] | None:
        """The range of the repeats' own thresholds, open on one side if some never interpolate. None for one run."""
        row = self._get_only_row()
        if "threshold_low" not in row:
            return None
        return self._get_value(row["threshold_low"]), self._get_value(row["threshold_high"])

    def _get_value(self, label: Any) -> Any:
        return self._values.get(label, label)

    def plot(
        self, ax: Axes | None = None, *, against: str | None = "auto", figsize: tuple[float, float] | None = None
    ) -> ThresholdDisplay:
        """Plot the boundary against a numeric key of the grid or, with ``against=None``, the training errors."""
        options = {
            "param_name": self.param_name,
            "keys": self._keys,
            "tol": self._search.tol,
            "names": self._search.names,
        }
        return ThresholdDisplay(self.tried, self.table, **options).plot(ax, against=against, figsize=figsize)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        status = f"{len(self.tried)} value{'s' * (len(self.tried) != 1)} tried."
        if not all("bracket" in row for row in self._search.rows):
            status = f"This search is unfinished: {status} Run it again to resume it from the store."
        if len(self.table) == 1:
            return f"{self._describe_row(self._search.rows[0])} {status}".lstrip()
        display_table = self.table.assign(
            bracket=[" to ".join(map(_format_value, pair)) for pair in self.table["bracket"]]
        )
        display_table = display_table.dropna(axis=1, how="all").fillna(np.nan)
        table_text = display_table.to_string(index=False, na_rep="-", float_format="{:g}".format, max_rows=60)
        return f"Where training starts to interpolate, along {self.param_name}:\n\n{table_text}\n\n{status}"

    def _describe_row(self, row: dict[str, Any]) -> str:
        """Describe the threshold of a row of the table as text, which is empty while the search is unfinished."""
        if "bracket" not in row:
            return ""
        previous, value = row["bracket"]
        setting = format_setting({self.param_name: previous if value is None else value})
        text = f"Training interpolates at {setting}, and not at {_format_value(previous)}."
        if row["outside"]:
            verb = "does not interpolate" if value is None else "interpolates"
            text = f"The threshold lies {row['outside']} the range: training {verb} even at {setting}."
        if value is None and not self.tried.empty:
            best_row = self.tried.loc[self.tried["train_error"].idxmin()]
            if (self.tried["train_error"][self.tried[self.param_name] == previous] > best_row["train_error"]).all():
                setting = format_setting({self.param_name: best_row[self.param_name]})
                error = best_row["train_error"]
                text = f"Training interpolates at no value tried. Its lowest error is {error:.1%}, at {setting}."
        low, high = row.get("threshold_low"), row.get("threshold_high")
        if low != high:
            text += f" The repeats' own thresholds go from {_format_value(low)} to {_format_value(high)}."
        return text


def _read_values(manifest: Manifest, key: str) -> dict[Any, Any]:
    """Return the stored values of `key` by label."""
    return {each.labels[key]: each.get_value(key) for each in manifest.candidates if key in each.params}


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return "never" if np.isinf(value) else f"{value:g}"
    return "?" if value is None else str(value)


def locate_threshold(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    param_name: str,
    param_range: Any,
    param_grid: Any = None,
    repeats: int = 1,
    store: StrPath | None = None,
    train_size: int | float | None = None,
    label_noise: float | None = None,
    tol: float = INTERPOLATION_TOLERANCE,
    capacity: str = "auto",
    X_val: Any = None,
    y_val: Any = None,
    n_jobs: int | None = None,
    devices: str | Sequence[str] = "auto",
    random_state: int | None = 0,
    verbose: bool | str = "auto",
    checkpoint_gb: float = DEFAULT_BUDGET_GB,
) -> ThresholdSearch:
    """Find where training starts to interpolate, by training a few of a range's values.

    It runs an exponential search from the end that is cheapest to train, bisects the bracket, and confirms it with
    further values on each side. A run stops after several consecutive evaluations far below `tol`.

    Parameters
    ----------
    estimator : classifier
        A :class:`~skdd.TransferClassifier`, or any scikit-learn classifier or pipeline.
    X, y
        As the estimator takes them. Nothing is held out.
    param_name : str
        A parameter of the estimator, ``"train_size"`` or ``"label_noise"``.
    param_range : list or dict
        Up to 100,000 values. Numbers may be in any order; anything else must go from small to large.
    param_grid : dict or list of dicts, default=None
        Other keys, as in :class:`~skdd.DoubleDescentCurve`. Each of its candidates is searched separately.
    repeats : int, default=1
        Runs of each value. The threshold is that of their mean error, and each repeat's own is found too.
    store : path, default=None
        A directory that keeps every run, and may be a sweep's. A search resumes from it.
    train_size, label_noise : default=None
        One size and one noise rate for every run.
    tol : float, default=0.01
        The training error that counts as zero.
    capacity : {"auto", "increasing", "decreasing"}, default="auto"
        How capacity changes along the range. ``"auto"`` infers it from the name, as in :func:`skdd.analysis.summarize`,
        and otherwise from the training errors. If those fall and then rise, as along a learning rate, the
        threshold is where they first come within `tol`.
    X_val, y_val : default=None
        Optional, and without effect on the result. With them, the runs are those of a sweep with the same validation
        data, which then continues them.
    n_jobs, devices, random_state, verbose, checkpoint_gb
        As in :class:`~skdd.DoubleDescentCurve`. Spare workers try the values that may be needed next.

    Returns
    -------
    ThresholdSearch

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> search = locate_threshold(DecisionTreeClassifier(), X, y, param_name="max_depth", param_range=range(1, 101))
    >>> search.value, search.bracket
    (12, (11, 12))
    """
    _check_options(tol, capacity)
    check_repeats(repeats)
    run_store, workers = open_store(store, checkpoint_gb, random_state), Workers(n_jobs, devices, False, verbose)
    values = _sort_range(param_name, param_range)
    subgrids = _add_range_ends(param_grid, make_data_grid(train_size, label_noise), param_name, values)
    keys, ends = expand_grid(estimator, subgrids, repeats)
    plan = Plan.from_params(ends, (X, y, X_val, y_val), None, None, resolve_seed(random_state), {}, hold_out=False)
    levels = find_levels(param_name, plan, dry_run_plan(plan))
    searches = [
        _RangeSearch.from_range(
            [ends[index] for index in indices], param_name, values, levels.get(indices[0]), capacity, repeats, tol
        )
        for indices in group_candidates(ends, param_name)
    ]
    labels = [label for label, _ in values]
    scope = add_checksum(
        {"range": labels, "cells": [candidate.labels for candidate in ends], "options": [repeats, tol, capacity]}
    )
    record = SearchRecord(param_name, tol, scope["checksum"], [] if _are_numbers(labels) else labels, [])

    candidates: list[Candidate] = []
    evaluation, worker_count = None, workers.get_worker_count(plan)
    while True:
        unfinished = [search for search in searches if not search.is_finished]
        for search in unfinished:
            search.add_next_candidates(candidates, max(1, worker_count // (repeats * len(unfinished))))
        # The last round trains nothing, and stores the result.
        plan = replace(
            plan.replace_candidates(list(candidates)),
            search=replace(record, rows=[search.make_row() for search in searches]),
        )
        evaluation = evaluate_plan(plan, keys, repeats, run_store, workers, previous=evaluation)
        if not unfinished:
            return ThresholdSearch(evaluation.manifest, evaluation.run_results, evaluation.n_trained, dict(values))
        for search in unfinished:
            search.record_results(evaluation)


def _check_options(tol: Any, capacity: Any) -> None:
    if not is_number(tol, 0, 1) or tol == 1:
        raise ValueError(f"tol must be an error rate from 0 to 1, such as 0.01 for 1%; got {tol!r}.")
    if capacity not in ("auto", "increasing", "decreasing"):
        raise ValueError(f"capacity must be 'auto', 'increasing' or 'decreasing'; got {capacity!r}.")


def _are_numbers(labels: list[Any]) -> bool:
    return all(isinstance(label, int | float) and not isinstance(label, bool) for label in labels)


def _sort_range(key: str, param_range: Any) -> list[LabeledValue]:
    """Validate `param_range`, and return its distinct labeled values. They are sorted if the labels are numbers."""
    if isinstance(param_range, str) or not isinstance(param_range, Collection) or not len(param_range):
        raise ValueError(
            f"param_range must list the values to choose from, such as range(1, 100); got {param_range!r}."
        )
    if len(param_range) > MAX_RUNS:
        raise ValueError(
            f"param_range has {len(param_range):,} values, past the limit of {MAX_RUNS:,}. Use a larger step."
        )
    values = dict(label_values(param_range))
    if any(label != label for label in values):
        raise ValueError("param_range contains NaN, which cannot be sorted.")
    check_size_unit(key, list(values.values()))
    return sorted(values.items()) if _are_numbers(list(values)) else list(values.items())


def _add_range_ends(grid: Any, data_grid: dict[str, Any], key: str, values: list[LabeledValue]) -> list[dict[str, Any]]:
    """Return the subgrids with `data_grid` and the range's two ends, so that an invalid range fails before training."""
    subgrids = list_subgrids({} if grid is None else grid)
    for subgrid in subgrids:
        names = [*subgrid, *data_grid, key]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"{repeated[0]} is given twice. Pass it only as param_name, in param_grid, or as a keyword."
            )
    return [{**subgrid, **data_grid, key: dict([values[0], values[-1]])} for subgrid in subgrids]


@dataclass
class _RangeSearch:
    """The state of the search for one candidate of `param_grid`."""

    candidate: Candidate
    key: str
    #: In order of capacity. Each group holds the values that give the same run, in ascending order.
    value_groups: list[list[LabeledValue]]
    is_decreasing: bool
    policy: ExponentialSearch
    #: By index in `value_groups`: the index of its candidate in the plan, its repeats' training errors, or a failure.
    candidate_indices: dict[int, int] = field(default_factory=dict)
    errors: dict[int, np.ndarray] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    @classmethod
    def from_range(
        cls,
        ends: list[Candidate],
        key: str,
        values: list[LabeledValue],
        levels: Levels,
        capacity: str,
        repeats: int,
        tol: float,
    ) -> Self:
        """Create the search from the candidates at the range's `ends`. `levels` is None unless `key` is the level."""
        if len(ends) == 1 and key in ends[0].params:
            # A baseline without source weights has only freeze_level=0.
            values = [(ends[0].labels[key], ends[0].params[key])]
        groups: dict[int, list[LabeledValue]] = {}
        for index, (label, value) in enumerate(values):
            groups.setdefault(index if levels is None else round_freeze_level(value, levels), []).append((label, value))
        is_decreasing = resolve_capacity(key, capacity) == "decreasing"
        infers_direction = capacity == "auto" and not is_capacity_known(key)
        # Along the data axes, the end that is easiest to fit is the cheapest. Elsewhere, the least capacity is.
        policy = ExponentialSearch(len(groups), repeats, tol, key not in DATA_AXES, infers_direction)
        return cls(ends[0], key, list(groups.values())[:: -1 if is_decreasing else 1], is_decreasing, policy)

    @property
    def is_finished(self) -> bool:
        return not self.policy.get_next_indices(self.errors, 1)

    def add_next_candidates(self, candidates: list[Candidate], count: int) -> None:
        """Append the candidates of up to `count` values to try next. Raise if the next required value has failed."""
        indices = self.policy.get_next_indices(self.errors, count)
        if indices[0] in self.failures:
            labels = format_setting(candidates[self.candidate_indices[indices[0]]].labels)
            raise ValueError(f"The search needs the run with {labels}, which raised {self.failures[indices[0]]}")
        for index in (index for index in indices if index not in self.candidate_indices):
            self.candidate_indices[index] = len(candidates)
            candidates.append(derive_candidate(self.candidate, self.key, *self.value_groups[index][-1]))

    def record_results(self, evaluation: Evaluation) -> None:
        """Record the training errors, or the failure, of each value that was added since the last round."""
        repeats, criterion = self.policy.repeats, InterpolationStopCriterion(self.policy.tol)
        for index in self.candidate_indices.keys() - self.errors.keys():
            candidate_index = self.candidate_indices[index]
            runs = evaluation.runs[candidate_index * repeats : (candidate_index + 1) * repeats]
            run_results = [evaluation.run_results[run.index] for run in runs]
            failures = [run_result.failure for run_result in run_results if run_result.failure]
            if strip_step_prefix(self.key) == "lr":
                failures = [message for message in failures if _DIVERGENCE_MESSAGE not in message]
            if failures:
                self.failures[index] = failures[0]
            else:
                record = evaluation.manifest.candidates[candidate_index]
                errors = [
                    1.0 if run_result.failure else compute_train_error(criterion.truncate(run_result, record))
                    for run_result in run_results
                ]
                self.errors[index] = np.array(errors)

    def make_row(self) -> dict[str, Any]:
        """Return this search's row of the table. Until the search has finished, it has only the candidate's labels."""
        settings = {key: label for key, label in self.candidate.labels.items() if key != self.key}
        if not self.is_finished:
            return settings
        crossing = self.policy.find_crossing(self.errors)
        groups = self.value_groups[:: -1 if crossing.is_reversed else 1]
        is_decreasing = self.is_decreasing != crossing.is_reversed
        step = -1 if is_decreasing else 1
        # Each group's labels in order of capacity, between sentinels for "before the range" and "past it".
        labels = [[None], *([label for label, _ in group][::step] for group in groups), [None]]
        previous, value = labels[crossing.index][-1], labels[crossing.index + 1][0]
        outside = None if None not in (previous, value) else "below" if (previous is None) != is_decreasing else "above"
        row = settings | {"threshold": value, "bracket": [previous, value], "outside": outside}
        if self.policy.repeats == 1:
            return row
        indices = [crossing.index, *crossing.repeat_indices]
        first, last = (labels[index + 1][0] for index in (min(indices), max(indices)))
        interval = [step * np.inf if label is None else label for label in (first, last)][::step]
        return row | dict(zip(("threshold_low", "threshold_high"), interval, strict=True))
