"""The stored data of runs and sweeps, as typed records. docs/formats.md describes their files."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from skdd._config.run_spec import Row, select_evaluation_rows
from skdd._config.settings import EvalEvery
from skdd._utils.io import add_checksum, from_record


@dataclass(frozen=True)
class RunState:
    """Everything that a run needs to resume exactly. Tensors are keyed by their names in the module."""

    history: list[Row]
    #: Whether a callback stopped the run, and whether the run has ended for any reason.
    stopped: bool = False
    finished: bool = False
    #: Without the frozen ones, which are loaded from the source again.
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The optimizer's settings.
    param_groups: list[dict[str, Any]] = field(default_factory=list)
    #: The `requires_grad` of each parameter for which a callback has changed it.
    requires_grad_overrides: dict[str, bool] = field(default_factory=dict)
    #: A snapshot of each object that holds state of its own, such as a callback.
    objects: dict[str, Any] = field(default_factory=dict)
    #: Whether `objects` is complete, and must therefore equal the snapshot of the restored run.
    is_complete: bool = False
    #: Whether a callback has changed the module, so that its frozen stages are no longer the source's.
    is_module_mutated: bool = False
    #: Whether a callback has read `max_epochs`.
    depends_on_max_epochs: bool = False
    #: Whether the precision was "auto" when the run began.
    auto_precision: bool = False
    #: For a finished run of a sweep: what is needed to build its estimator without the samples.
    model: dict[str, Any] | None = None

    STORED_NAMES: ClassVar = {
        "history": "rows",
        "optimizer_state": "moments",
        "param_groups": "groups",
        "requires_grad_overrides": "switched",
        "is_complete": "checked",
        "is_module_mutated": "altered",
        "depends_on_max_epochs": "saw_total",
    }


@dataclass(frozen=True)
class RunResult:
    """A run's errors so far, or why it failed. The history of an estimator without epochs has one row and no epoch."""

    history: pd.DataFrame | None = None
    n_trainable_params: float = float("nan")
    stopped_early: bool = False
    failure: str | None = None
    #: As in `RunState`.
    depends_on_max_epochs: bool = False
    #: The validation samples' logits by epoch, if the plan keeps them.
    logits: dict[int, np.ndarray] = field(default_factory=dict)
    #: Those of a finished run's last epoch. A store keeps them in a separate file, which `Store.read` does not open.
    val_logits: np.ndarray | None = None

    @property
    def last_epoch(self) -> int:
        return int(self.history["epoch"].iloc[-1]) if self.history is not None and "epoch" in self.history else 0

    def is_complete(self, epochs: int | None) -> bool:
        """Whether the history covers a run of `epochs`."""
        if self.history is None or epochs is None:
            return self.history is not None
        return epochs in self.history["epoch"].to_numpy() or (self.stopped_early and self.last_epoch <= epochs)

    def truncate(self, epochs: int | None, eval_every: EvalEvery) -> "RunResult":
        """The result of a run of `epochs` with this evaluation schedule."""
        if self.history is None or epochs is None:
            return self
        return replace(self, history=select_evaluation_rows(self.history, eval_every, min(epochs, self.last_epoch)))


@dataclass(frozen=True)
class Subset:
    """The samples of a run, as the attributes of SweepRun with these names. The fields' names are stored."""

    train_indices: np.ndarray
    y_train: np.ndarray
    val_indices: np.ndarray
    y_val: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class CandidateRecord:
    """A point of a grid. `labels` is what the results show for each key, and `params` what `set_params` takes."""

    labels: dict[str, Any]
    params: dict[str, Any]
    #: None for an estimator that is trained by its own `fit`.
    epochs: int | None
    eval_every: EvalEvery

    def get_value(self, key: str) -> Any:
        """The value in `params`. JSON has no tuples, so a list with a tuple as its label is converted."""
        value = self.params[key]
        return tuple(value) if isinstance(value, list) and self.labels.get(key) == str(tuple(value)) else value


@dataclass(frozen=True)
class RunRecord:
    """One run of a sweep. `index` and `candidate` are indices in the manifest. `key` is empty without a store."""

    index: int
    candidate: int
    repeat: int
    split: int
    key: str = ""

    STORED_NAMES: ClassVar = {"index": "number", "candidate": "cell"}


@dataclass(frozen=True)
class SearchRecord:
    """A threshold search's target, and its results so far."""

    param_name: str
    tol: float
    #: A checksum of the range and the grid, which distinguishes this search from another that starts with the same run.
    scope: str
    #: The parameter's values in order, if they are not numbers.
    names: list[Any]
    #: The rows of the search's table.
    rows: list[dict[str, Any]]

    STORED_NAMES: ClassVar = {"rows": "found"}


@dataclass(frozen=True)
class Manifest:
    """The index of a sweep or a search, from which its results load without the estimator or the data."""

    keys: list[str]
    n_val: int
    candidates: list[CandidateRecord]
    runs: list[RunRecord]
    #: The scorers' columns. The first decides which settings are best.
    scores: list[str] = field(default_factory=list)
    #: The settings and data of the store's latest runs, by key, to tell users why a run is not among them.
    recent_runs: dict[str, dict[str, str]] = field(default_factory=dict)
    #: The grid's name in the store. It stays the same while a search or a refinement adds candidates.
    name: str = ""
    #: When it first and last ran there, in seconds since 1970.
    first_run_time: float = 0.0
    last_run_time: float = 0.0
    #: For each run, the key that it would have without validation samples, or "" if those can change its training.
    training_keys: list[str] = field(default_factory=list)
    #: The freeze levels that all of the grid's networks have, if it varies the level.
    levels: list[float] | None = None
    #: How many values a sweep may add, along which key, and what each candidate was chosen for.
    refine: int = 0
    refined_key: str = ""
    chosen_for: list[str] = field(default_factory=list)
    search: SearchRecord | None = None
    #: For each candidate, the key along which refinement added it. "" or no entry means `refined_key`.
    refined_keys: list[str] = field(default_factory=list)
    #: For each run of a sweep, the name of its subset's file. Empty before format version 3.
    subsets: list[str] = field(default_factory=list)

    STORED_NAMES: ClassVar = {
        "candidates": "cells",
        "recent_runs": "recent",
        "first_run_time": "began",
        "last_run_time": "ran",
        "refined_key": "refined",
    }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Manifest":
        candidates = [from_record(CandidateRecord, candidate) for candidate in record["cells"]]
        runs = [from_record(RunRecord, run) for run in record["runs"]]
        search = record.get("search") and from_record(SearchRecord, record["search"])
        return from_record(cls, record | {"cells": candidates, "runs": runs, "search": search})

    def assign_name(self) -> "Manifest":
        """A copy named by a hash of its content or, for a search, of its first run, which n_jobs does not change."""
        if self.name:
            return self
        content: dict[str, Any] = {
            "cells": self.candidates,
            "runs": self.runs,
            "scores": self.scores,
            "refine": self.refine,
        }
        if self.search is not None:
            content = {"epochs": self.candidates[0].epochs, "run": self.runs[0].key, "scope": self.search.scope}
        return replace(self, name=add_checksum(content)["checksum"])
