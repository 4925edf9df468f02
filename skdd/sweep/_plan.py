"""A sweep's plan: its candidates, its splits, and the samples and seed of each run."""

import copy
import json
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from skdd._config.run_keys import Description, get_sharing_key
from skdd._config.run_spec import ResolvedSettings, Samples
from skdd._config.settings import Settings, SettingScope
from skdd._data.labels import (
    CopyFinder,
    LabeledDataset,
    exclude_overlap,
    read_labeled_dataset,
)
from skdd._data.sample_source import is_memory_mapped, is_on_disk, select_samples
from skdd._data.validation import load_train_val_samples
from skdd._estimator.classifier import get_feature_attributes
from skdd._estimator.linear_probe import LinearProbeFitter
from skdd._storage.records import RunRecord, RunResult, RunState, SearchRecord, Subset
from skdd._utils.compat import take_rows
from skdd.analysis import is_seed_column
from skdd.datasets import flip_labels_in_order, stratified_subset
from skdd.sweep._grid import Candidate
from skdd.sweep._run_params import make_run_params
from skdd.sweep._splits import Split, make_splits
from skdd.sweep._threshold_policy import InterpolationStopCriterion


@dataclass(frozen=True)
class PlannedRun(RunRecord):
    """A run with the fields that `RunKeyBuilder.resolve_run` fills in."""

    #: The number of training samples.
    train_count: int = 0
    #: None unless the estimator ends in a TransferClassifier.
    resolved: ResolvedSettings | None = None
    #: The parameters and verification records that are hashed into `key`.
    description: Description = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Everything that a worker needs to train any run of a sweep or a search."""

    candidates: list[Candidate]
    data: LabeledDataset
    #: For each candidate whose network takes X directly, the whole data set as that network loads it. The pixel range
    #: and the layout are therefore inferred once, and not for each subset.
    loaded_samples: list[Samples | None]
    splits: list[Split]
    random_state: int
    #: Caches the features of linear probes across calls.
    probes: LinearProbeFitter = field(default_factory=LinearProbeFitter, kw_only=True)
    #: Whether each RunResult includes the validation logits.
    keeps_logits: bool = field(default=False, kw_only=True)
    #: The `time.time()` at which runs time out.
    deadline: float | None = field(default=None, kw_only=True)
    #: Whether the caller's X is a memory map. It is decided once, since joblib maps any large array for its workers.
    is_mapped: bool = field(default=False, kw_only=True)
    #: An id for each sample of X and then of X_val, equal for identical samples.
    sample_ids: np.ndarray = field(default_factory=lambda: np.empty(0, int), kw_only=True)
    #: Names the samples that the caller put in both training and validation.
    overlap_message: str = field(default="", kw_only=True)
    #: The indices of `data.X_val` in the caller's X_val, unless they are the same.
    remaining_val_indices: np.ndarray | None = field(default=None, kw_only=True)
    #: The attributes that describe the columns of X, for a network that takes X directly.
    feature_attributes: dict[str, Any] = field(default_factory=dict, kw_only=True)
    #: By the name of their column in the results.
    scorers: dict[str, Any]
    #: Set for a threshold search, which pauses runs by `stop_criterion`.
    search: SearchRecord | None = None
    #: The maximum number of values that refinement adds to each curve.
    refine: int = 0
    #: Each curve to refine: its grid key, and the indices of its candidates in the original grid.
    refined_curves: list[tuple[str, list[int]]] = field(default_factory=list)

    @classmethod
    def from_params(
        cls,
        candidates: list[Candidate],
        fit_data: tuple[Any, Any, Any, Any],
        cv: Any,
        groups: Any,
        seed: int,
        scorers: dict[str, Any],
        hold_out: bool = True,
        find_copies: CopyFinder | None = None,
    ) -> Self:
        """Load and split `fit_data`, which is (X, y, X_val, y_val).

        Without X_val and with ``hold_out=False``, runs have no validation samples. `find_copies` is as in
        `exclude_overlap`.
        """
        data = read_labeled_dataset(
            *fit_data, keep_container=any(_get_loading_id(candidate) is None for candidate in candidates)
        )
        first_network = [candidate for candidate in candidates if _get_loading_id(candidate) is not None][:1]
        plan = cls([], data, [], [(np.arange(len(data.y)), None)], seed, scorers).replace_candidates(first_network)
        unique = exclude_overlap(data, plan.loaded_samples[0] if first_network else None, find_copies)
        splits, message = make_splits(data, cv, groups, seed, unique.sample_ids) if hold_out else (plan.splits, "")
        if unique.samples is not None:
            # scikit-learn refuses column names of mixed types, which a sweep does not need.
            with suppress(TypeError):
                plan = replace(plan, feature_attributes=get_feature_attributes(data.X, unique.samples.inputs))
        return replace(
            plan,
            data=unique.data,
            remaining_val_indices=unique.val_indices,
            loaded_samples=[unique.samples] * len(first_network),
            splits=splits,
            is_mapped=is_memory_mapped(data.X),
            sample_ids=unique.sample_ids,
            overlap_message=unique.message or message,
        ).replace_candidates(candidates)

    def replace_candidates(self, candidates: list[Candidate]) -> Self:
        """Return the plan with other candidates, reusing the samples that are already loaded."""
        samples_by_id = {None: None} | dict(
            zip(map(_get_loading_id, self.candidates), self.loaded_samples, strict=True)
        )
        for candidate in candidates:
            if candidate.settings is not None and (loading_id := _get_loading_id(candidate)) not in samples_by_id:
                samples_by_id[loading_id] = load_train_val_samples(self.data.X, self.data.X_val, candidate.settings)
        samples = [samples_by_id[_get_loading_id(candidate)] for candidate in candidates]
        return replace(self, candidates=candidates, loaded_samples=samples)

    def drop_raw_samples(self) -> Self:
        """Return the plan without the caller's X and X_val, unless some run needs them."""
        return replace(self, data=replace(self.data, X=None, X_val=None)) if all(self.loaded_samples) else self

    def drop_caches(self) -> Self:
        """Return the plan for a fitted sweep to keep: without loaded samples and features, and with its own labels."""
        data = replace(self.data, y=self.data.y.copy(), y_val=copy.copy(self.data.y_val))
        return replace(self, data=data, loaded_samples=[], probes=LinearProbeFitter())

    @property
    def classes(self) -> np.ndarray:
        return self.data.classes

    @property
    def n_val(self) -> int:
        if self.data.y_val is not None:
            return len(self.data.y_val)
        return sum(len(indices) for _, indices in self.splits if indices is not None)

    @property
    def stop_criterion(self) -> InterpolationStopCriterion | None:
        return InterpolationStopCriterion(self.search.tol) if self.search else None

    def is_finished(self, run: RunRecord, run_result: RunResult) -> bool:
        """Whether the run needs no more training. A run that a search paused is unfinished for a sweep."""
        epochs = self.candidates[run.candidate].epochs
        if self.keeps_logits and epochs and min(epochs, run_result.last_epoch) not in run_result.logits:
            return False
        criterion = self.stop_criterion
        return criterion.is_finished(run_result, epochs) if criterion else run_result.is_complete(epochs)

    def can_resume(self, run: RunRecord, state: RunState) -> bool:
        """Whether the run can continue from `state`. That has no logits, so `keeps_logits` needs an epoch left."""
        return not (
            self.keeps_logits and (state.stopped or len(state.history) == self.candidates[run.candidate].epochs)
        )

    def get_run_params(self, run: RunRecord) -> dict[str, Any]:
        return make_run_params(self.candidates[run.candidate].labels, run.repeat, run.split)

    def describe_options(self, run: RunRecord) -> Description:
        """Return the run key's entries for stored logits, and for `net.run_params` if the result may depend on them."""
        description = {"logits": "kept"} if self.keeps_logits else {}
        if self.candidates[run.candidate].reads_run_params:
            description["run_params"] = json.dumps(self.get_run_params(run), sort_keys=True, default=str)
        return description

    def get_subset_id(self, run: RunRecord) -> tuple[Any, ...]:
        """Return a value that is equal for runs that train on the same samples."""
        return run.repeat, run.split, repr(self.candidates[run.candidate].train_size)

    def make_training_set(self, run: RunRecord) -> tuple[np.ndarray, np.ndarray]:
        """Return the run's sorted indices into X, and their noisy labels. The subsets of a repeat are nested."""
        candidate, (pool, _) = self.candidates[run.candidate], self.splits[run.split]
        subset_rng, noise_rng = np.random.default_rng([self.random_state, run.repeat, run.split]).spawn(2)
        size = 1.0 if candidate.train_size is None else candidate.train_size
        try:
            indices = pool[stratified_subset(self.data.y[pool], size, random_state=subset_rng)]
        except ValueError as error:
            raise ValueError(f"train_size={size} is invalid for {len(pool)} training samples. {error}") from error
        labels = flip_labels_in_order(self.data.y[indices], candidate.label_noise, self.classes, noise_rng)
        order = indices.argsort()
        return indices[order], labels[order]

    def make_subset(self, run: RunRecord) -> Subset:
        """Return copies of the run's indices and labels."""
        y_val, (_, val_indices) = self.get_validation_labels(run), self.splits[run.split]
        val_indices = self.remaining_val_indices if val_indices is None else val_indices
        val_indices = np.arange(len(y_val)) if val_indices is None else val_indices
        return Subset(*self.make_training_set(run), val_indices.copy(), y_val.copy(), self.classes.copy())

    def get_flip_mask(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """Return a mask of the `labels` that label noise flipped, or None if there are none."""
        is_flipped = labels != self.data.y[indices]
        return is_flipped if is_flipped.any() else None

    def get_training_set_id(self, run: RunRecord) -> Hashable:
        """Return a value that is equal for runs that train on the same samples with the same labels."""
        return self.get_subset_id(run), repr(self.candidates[run.candidate].label_noise)

    def get_sharing_id(self, run: RunRecord, scope: SettingScope) -> Hashable:
        """Return a value that is equal for runs with the same settings in `scope` and the same pipeline steps."""
        candidate = self.candidates[run.candidate]
        network_prefix = f"{candidate.estimator.steps[-1][0]}__" if candidate.has_steps else ""
        step_labels = {key: label for key, label in candidate.labels.items() if not key.startswith(network_prefix)}
        return get_sharing_key(self.get_settings(run), scope), repr(step_labels)

    def select_raw_samples(self, run: RunRecord, indices: np.ndarray) -> tuple[Any, Any]:
        """Return X at `indices` and the run's validation samples, in the form that the caller passed."""
        return self._select_split(run, indices, self.data, take_rows)

    def _select_split(
        self, run: RunRecord, indices: np.ndarray, data: Any, select: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """Return the training and validation samples from `data`, which has an X and an X_val."""
        _, val_indices = self.splits[run.split]
        X_train = data.X if np.array_equal(indices, np.arange(len(self.data.y))) else select(data.X, indices)
        return X_train, data.X_val if val_indices is None else select(data.X, val_indices)

    def load_samples(self, run: RunRecord, indices: np.ndarray, y: np.ndarray | None = None) -> Samples:
        """Return the inputs of the run's network for the training samples at `indices`.

        The steps of a pipeline are fitted on them with the labels `y`, by default those without noise.
        """
        if (loaded := self.loaded_samples[run.candidate]) is not None:
            # Callbacks and scoring functions may require an ndarray, so they get a view only of samples on disk.
            exposes_samples = self.get_settings(run).callbacks or any(map(callable, self.scorers.values()))
            is_in_memory = not (self.is_mapped or is_on_disk(loaded.X))
            select = take_rows if exposes_samples and is_in_memory else select_samples
            return Samples(*self._select_split(run, indices, loaded, select), loaded.inputs)
        _, X, X_val = self.fit_steps(run, indices, self.data.y[indices] if y is None else y)
        return load_train_val_samples(X, X_val, self.get_settings(run))

    def fit_steps(self, run: RunRecord, indices: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
        """Fit the steps before a pipeline's network. Return them, and their training and validation output."""
        (X, X_val), steps = self.select_raw_samples(run, indices), self.make_estimator(run)[:-1]
        return steps, steps.fit_transform(X, y), None if X_val is None else apply_steps(steps, X_val)

    def get_validation_labels(self, run: RunRecord) -> Any:
        _, val_indices = self.splits[run.split]
        return self.data.y_val if val_indices is None else self.data.y[val_indices]

    def make_estimator(self, run: RunRecord) -> Any:
        """Clone the run's estimator, and set each random_state that the grid does not set to the repeat's seed."""
        candidate = self.candidates[run.candidate]
        estimator = clone(candidate.estimator)
        names = [name for name in estimator.get_params() if is_seed_column(name)]
        return estimator.set_params(
            **{name: self.random_state + run.repeat for name in names if name not in candidate.params}
        )

    def get_settings(self, run: RunRecord) -> Settings:
        """Return the settings of the run's network, seeded as in `make_estimator`."""
        candidate = self.candidates[run.candidate]
        assert candidate.settings is not None
        prefix = "" if candidate.network is candidate.estimator else f"{candidate.estimator.steps[-1][0]}__"
        if f"{prefix}random_state" in candidate.params:
            return candidate.settings
        return replace(candidate.settings, random_state=self.random_state + run.repeat)

    def list_runs(self, repeats: int) -> list[PlannedRun]:
        """List an unresolved run for each candidate, repeat and split, in that order."""
        combinations = product(range(len(self.candidates)), range(repeats), range(len(self.splits)))
        return [PlannedRun(index, *combination) for index, combination in enumerate(combinations)]


def _get_loading_id(candidate: Candidate) -> Hashable:
    """Return a value that is equal for networks that load X in the same way. None if X goes to another estimator."""
    if candidate.has_steps or candidate.settings is None:
        return None
    return get_sharing_key(candidate.settings, SettingScope.SAMPLES)


def apply_steps(pipeline: Any, X: Any) -> Any:
    """Transform `X` by each fitted step. `Pipeline.transform` would reject a stateless last step as unfitted."""
    for _, step in pipeline.steps:
        X = step.transform(X) if hasattr(step, "transform") else X
    return X
