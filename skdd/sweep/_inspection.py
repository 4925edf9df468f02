"""SweepRun, the result of `get_run`, and RunReader, which reads a run's parts from a store or recomputes them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from skdd._config.settings import AutoPrecision, is_integer, is_number, resolve_seed
from skdd._storage.records import CandidateRecord, Manifest, RunRecord, RunResult, RunState, Subset
from skdd._storage.store import Store
from skdd._utils.progress import print_notice
from skdd.analysis import DATA_AXES, format_setting
from skdd.sweep._grid import Candidate, expand_grid, label_values, list_subgrids
from skdd.sweep._plan import Plan, PlannedRun
from skdd.sweep._replaying import Replay, replay_estimator, replay_network
from skdd.sweep._restoring import restore_estimator
from skdd.sweep._run_keys import RunKeyBuilder
from skdd.sweep._run_params import make_run_params

# Summaries print six digits, so a number that is copied from one is this close to its label.
_LABEL_TOLERANCE = 1e-5
_MAX_LISTED_VALUES = 12
# The entries of a run's description that determine its subset and flipped labels.
_SUBSET_INPUTS = {"the data", "cv", "random_state", "train_size", "label_noise"}
_ESTIMATOR_ADVICE = (
    "Pass the sweep's estimator, as in DoubleDescentCurve.load(store, estimator=estimator), and its param_grid if that "
    "holds objects, such as sources."
)
_DATA_ADVICE = (
    "Pass the sweep's estimator and data, as in DoubleDescentCurve.load(store, estimator=estimator, X=X, y=y), with "
    "any X_val, y_val, groups, cv and random_state that it had, and its param_grid if that holds objects, such as "
    "sources."
)


class SweepRun:
    """One run of a sweep, from :meth:`skdd.DoubleDescentCurve.get_run`. Its arrays and estimator load on first use.

    Attributes
    ----------
    params : dict
        Its value for each key of the grid, and its ``repeat`` and ``split``.
    history : DataFrame
        Its rows of ``results_``.
    """

    def __init__(self, reader: "RunReader", record: RunRecord) -> None:
        self._reader, self._record = reader, record
        self.params, self.history = reader.get_params(record), reader.select_history(record)

    @cached_property
    def estimator(self) -> Any:
        """The fitted estimator at the run's last epoch. Without a checkpoint, the run is trained again."""
        return self._reader.read_estimator(self._record)

    @cached_property
    def val_logits(self) -> np.ndarray:
        """The last epoch's logits, with a row for each of `y_val` and a column for each of `classes`."""
        if (logits := self._reader.read_val_logits(self._record)) is None and self._reader.has_samples():
            # This keeps the estimator, which may have had to be trained.
            _ = self.estimator
        return self._reader.get_val_logits(self._record) if logits is None else logits

    @cached_property
    def _subset(self) -> Subset:
        return self._reader.read_subset(self._record)

    @property
    def train_indices(self) -> np.ndarray:
        """The indices of the training samples in `X`, in ascending order."""
        return self._subset.train_indices

    @property
    def y_train(self) -> np.ndarray:
        """The labels that the run trained on. Those that differ from ``y[train_indices]`` were flipped."""
        return self._subset.y_train

    @property
    def val_indices(self) -> np.ndarray:
        """The indices of the validation samples in `X_val`, or in `X` if the sweep had no `X_val`."""
        return self._subset.val_indices

    @property
    def y_val(self) -> np.ndarray:
        """The labels of the validation samples."""
        return self._subset.y_val

    @property
    def classes(self) -> np.ndarray:
        """The labels of all of `y`, sorted."""
        return self._subset.classes

    def __repr__(self) -> str:
        return f"<SweepRun: {format_setting(self.params)}>"


class RunSummary(NamedTuple):
    """What RunReader needs from a run's result. `last_epoch` is 0 for an estimator without epochs."""

    is_complete: bool
    last_epoch: int
    depends_on_max_epochs: bool
    n_trainable_params: float
    failure: str | None


@dataclass(frozen=True)
class SuppliedInputs:
    """The arguments of a sweep and of its `fit`, as the user passed them to `load`."""

    estimator: Any
    param_grid: Any
    #: (X, y, X_val, y_val).
    fit_data: tuple[Any, Any, Any, Any]
    groups: Any
    cv: Any
    random_state: Any

    def make_plan(self, candidate: Candidate) -> Plan:
        return Plan.from_params([candidate], self.fit_data, self.cv, self.groups, resolve_seed(self.random_state), {})

    def make_candidate(self, record: CandidateRecord) -> Candidate:
        """Configure the estimator for a stored point of the grid. An object is found in `param_grid` by its label."""
        values = {key: record.labels[key] for key in DATA_AXES if record.labels.get(key, "all") != "all"}
        values |= {key: record.get_value(key) for key in record.params}
        for subgrid in list_subgrids(self.param_grid or {}):
            for key in subgrid.keys() & values.keys() & record.labels.keys():
                values[key] = dict(label_values(subgrid[key])).get(record.labels[key], values[key])
        try:
            (candidate,) = expand_grid(self.estimator, {key: [value] for key, value in values.items()}, 1)[1]
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"The run with {format_setting(record.labels)} cannot be configured: {error} {_ESTIMATOR_ADVICE}"
            ) from error
        if candidate.network is not None and candidate.settings is not None and record.epochs is not None:
            candidate.network.set_params(epochs=record.epochs)
            candidate = replace(candidate, settings=replace(candidate.settings, epochs=record.epochs))
        return replace(candidate, labels=record.labels)


@dataclass
class RunReader:
    """Reads the parts of a sweep's runs from `store`, and recomputes the others from `plan` or from `inputs`."""

    manifest: Manifest
    results: pd.DataFrame
    #: These two are by run index. The logits are those that no store holds.
    summaries: dict[int, RunSummary]
    val_logits: dict[int, np.ndarray]
    store: Store | None
    #: The plan of `fit`, without its loaded samples.
    plan: Plan | None = None
    inputs: SuppliedInputs | None = None
    auto_precision: AutoPrecision = "float32"
    #: None is the estimator's own.
    device: str | None = None
    #: The number of runs by which the trainer divided a CPU's cores, which affects rounding.
    sweep_run_count: int = 1
    # A plan with one candidate, whose loaded samples the next replay reuses.
    _last_plan: Plan | None = field(default=None, repr=False)

    @classmethod
    def from_results(
        cls, manifest: Manifest, results: pd.DataFrame, run_results: dict[int, RunResult], **options: Any
    ) -> Self:
        """Create a reader that keeps only a summary and any logits of each of `run_results`."""
        summaries = {}
        for run in manifest.runs:
            if (result := run_results.get(run.index)) is not None:
                epochs = manifest.candidates[run.candidate].epochs
                summaries[run.index] = RunSummary(
                    result.is_complete(epochs),
                    min(result.last_epoch, epochs or result.last_epoch),
                    result.depends_on_max_epochs,
                    result.n_trainable_params,
                    result.failure,
                )
        logits = {index: result.val_logits for index, result in run_results.items() if result.val_logits is not None}
        return cls(manifest, results, summaries, logits, **options)

    def __getstate__(self) -> dict[str, Any]:
        """The state without the samples, which a pickle of a fitted sweep must not contain."""
        return vars(self) | {"plan": None, "inputs": None, "_last_plan": None}

    def get_params(self, run: RunRecord) -> dict[str, Any]:
        return make_run_params(self.manifest.candidates[run.candidate].labels, run.repeat, run.split)

    def select_history(self, run: RunRecord) -> pd.DataFrame:
        is_selected = np.logical_and.reduce([self.results[key] == label for key, label in self.get_params(run).items()])
        return self.results[is_selected].reset_index(drop=True)

    def find_run(self, repeat: Any, split: Any, params: dict[str, Any], values: Sequence[dict[str, Any]]) -> RunRecord:
        """Return the run with these labels. `values` has each candidate's arguments for `set_params`."""
        index = _find_candidate(self.manifest, params, values)
        runs = {(run.repeat, run.split): run for run in self.manifest.runs if run.candidate == index}
        for name, number, highest in zip(("repeat", "split"), (repeat, split), max(runs), strict=True):
            if not is_integer(number, 0, highest):
                raise ValueError(f"{name} must be an integer from 0 to {highest}; got {number!r}.")
        run = runs[repeat, split]
        if (summary := self.summaries.get(run.index)) is None:
            raise ValueError(f"{self._describe(run)} has not saved a result yet.")
        if summary.failure:
            raise ValueError(f"{self._describe(run)} failed with {summary.failure}")
        return run

    def _describe(self, run: RunRecord) -> str:
        return f"The run with {format_setting(self.get_params(run))}"

    def read_subset(self, run: RunRecord) -> Subset:
        if self.plan is not None:
            return self.plan.make_subset(run)
        names = self.manifest.subsets
        if self.store and names and (subset := self.store.arrays.read_subset(names[run.index])):
            return subset
        plan, planned_run = self._prepare_run(run, "its subset of the samples")
        changed_inputs = self._list_changed_inputs(run, plan)
        if changed_inputs is None or _SUBSET_INPUTS.intersection(changed_inputs):
            # This raises unless the subset gives the run's results.
            self._replay_run(run)
        return plan.make_subset(planned_run)

    def read_val_logits(self, run: RunRecord) -> np.ndarray | None:
        """Return the logits if they are in memory or in the store."""
        if run.index in self.val_logits:
            return self.val_logits[run.index].copy()
        summary, epochs = self.summaries[run.index], self.manifest.candidates[run.candidate].epochs
        return self.store and self.store.read_val_logits(
            run.key, epochs, summary.last_epoch, summary.depends_on_max_epochs
        )

    def get_val_logits(self, run: RunRecord) -> np.ndarray:
        """Return the logits, and compute them from the run's estimator if they were not kept."""
        logits = self.read_val_logits(run)
        if logits is None and (logits := self._replay_run(run, "its validation logits").val_logits) is None:
            raise ValueError(f"{self._describe(run)} has no logits: its estimator failed to score the classes.")
        return logits

    def read_estimator(self, run: RunRecord) -> Any:
        self._check_complete(run)
        if self.has_samples():
            return self._replay_run(run).estimator
        epochs, state = self.manifest.candidates[run.candidate].epochs, self._load_state(run)
        if epochs is None:
            raise self._make_missing_error(run, "its fitted scikit-learn estimator", _DATA_ADVICE)
        if self.store is None or state is None or not self._is_last_epoch(run, state):
            raise self._make_missing_error(run, "a checkpoint of its last epoch", _DATA_ADVICE)
        if state.model is None:
            missing = "its preprocessing, or the steps or callbacks that are part of its model"
            raise self._make_missing_error(run, missing, _DATA_ADVICE)
        return restore_estimator(state, epochs, self.store, partial(self._get_supplied_param, run))

    def _check_complete(self, run: RunRecord) -> None:
        if not self.summaries[run.index].is_complete:
            raise ValueError(
                f"{self._describe(run)} is unfinished. Fit the sweep again, or wait for it and load again."
            )

    def has_samples(self) -> bool:
        return self.plan is not None or (self.inputs is not None and self.inputs.fit_data[0] is not None)

    def _load_state(self, run: RunRecord) -> RunState | None:
        epochs = self.manifest.candidates[run.candidate].epochs
        return self.store.load_state(run.key, epochs) if self.store and epochs else None

    def _is_last_epoch(self, run: RunRecord, state: RunState | None) -> bool:
        return state is not None and len(state.history) == self.summaries[run.index].last_epoch

    def _make_missing_error(self, run: RunRecord, missing: str, advice: str) -> ValueError:
        if self.store is None:
            return ValueError(
                "A pickled or copied sweep holds no samples. Call fit again, and set store= to keep runs."
            )
        return ValueError(f"{self._describe(run)} is stored without {missing}. {advice}")

    def _get_supplied_param(self, run: RunRecord, name: str) -> Any:
        if self.inputs is None:
            raise self._make_missing_error(run, f"its {name}", _ESTIMATOR_ADVICE)
        if (settings := self.inputs.make_candidate(self.manifest.candidates[run.candidate]).settings) is None:
            raise ValueError(f"estimator= must be a TransferClassifier, as in the sweep. {_ESTIMATOR_ADVICE}")
        return getattr(settings, name)

    def _prepare_run(self, run: RunRecord, missing: str) -> tuple[Plan, PlannedRun]:
        """Return a plan with only the run's candidate, and the run in it. `missing` says why they are needed."""
        if not self.has_samples():
            raise self._make_missing_error(run, missing, _DATA_ADVICE)
        if self.plan is not None:
            candidate = self.plan.candidates[run.candidate]
            plan = self._last_plan or replace(self.plan, candidates=[], loaded_samples=[])
        else:
            assert self.inputs is not None
            candidate = self.inputs.make_candidate(self.manifest.candidates[run.candidate])
            # Candidates with and without pipeline steps need X in different forms.
            is_reusable = self._last_plan and self._last_plan.candidates[0].has_steps == candidate.has_steps
            plan = self._last_plan if self._last_plan and is_reusable else self.inputs.make_plan(candidate)
            if len(plan.splits) != (split_count := 1 + self.manifest.runs[-1].split):
                raise ValueError(
                    f"The sweep had {split_count} splits, and cv= gives {len(plan.splits)}. {_DATA_ADVICE}"
                )
        self._last_plan = plan = plan.replace_candidates([candidate])
        return plan, PlannedRun(run.index, 0, run.repeat, run.split, run.key)

    def _list_changed_inputs(self, run: RunRecord, plan: Plan) -> dict[str, bool] | None:
        """Return the inputs that may differ from the sweep's, and whether each certainly does. None if unknown."""
        if self.plan is not None or self.store is None:
            return {}
        first_key = next(other.key for other in self.manifest.runs if other.candidate == run.candidate)
        last_manifest = self.store.read_last_manifest()
        if last_manifest is None or (stored := last_manifest.recent_runs.get(first_key)) is None:
            return None
        # A temporary store is described without verification, which would write to it.
        key_builder = RunKeyBuilder(plan, self.auto_precision, replace(self.store, is_temporary=True))
        supplied = key_builder.describe_inputs(key_builder.resolve_run(PlannedRun(0, 0, 0, 0)))
        names = (stored.keys() | supplied.keys()) - {"epochs", "scoring"}
        # Format version 2 has no subsets, and hashed code and duplicate samples differently. A hash starts with "#".
        return {
            name: bool(self.manifest.subsets) or "#" not in stored.get(name, "")[:2] + supplied.get(name, "")[:2]
            for name in sorted(names)
            if stored.get(name) != supplied.get(name)
        }

    def _replay_run(self, run: RunRecord, missing: str = "its estimator") -> Replay:
        """Restore or train the run with its samples, and compare the outcome with its last row of the results."""
        self._check_complete(run)
        plan, planned_run = self._prepare_run(run, missing)
        state, changed_inputs = self._load_state(run), self._list_changed_inputs(run, plan)
        if not self._is_last_epoch(run, state) and changed_inputs and any(changed_inputs.values()):
            raise self._make_mismatch_error(f"{self._describe(run)} cannot be trained again.", changed_inputs)
        if (settings := plan.candidates[0].settings) is None:
            replay = replay_estimator(plan, planned_run)
        else:
            planned_run = RunKeyBuilder(plan, self.auto_precision, None).resolve_run(planned_run)
            if state is None and self.store is not None:
                print_notice(f"{self._describe(run)} has no checkpoint, and is trained again.")
            replay = replay_network(plan, planned_run, state, self.device or settings.device, self.sweep_run_count)
        row = self.select_history(run).iloc[-1].to_dict()
        if plan.n_val != self.manifest.n_val:
            # Format version 2 also scored the validation samples that are identical to a training sample.
            row = {name: value for name, value in row.items() if not str(name).startswith("val_")}
        if mismatch := replay.describe_mismatch(row):
            message = f"{self._describe(run)} is not reproduced: {mismatch}."
            if changed_inputs != {}:
                raise self._make_mismatch_error(message, changed_inputs or {})
            # The inputs are the sweep's, so no closer estimator exists.
            warnings.warn(
                f"{message} Its samples or code have changed, it uses a generator that random_state does not seed, or "
                "it was trained with another device or thread count.",
                stacklevel=5,
            )
        if replay.val_logits is not None and self.read_val_logits(run) is None:
            self.val_logits[run.index] = replay.val_logits.copy()
        return replay

    def _make_mismatch_error(self, message: str, changed_inputs: dict[str, bool]) -> ValueError:
        names = [name for name, is_certain in changed_inputs.items() if is_certain] or list(changed_inputs)
        detail = f" These inputs differ from the stored run's: {', '.join(names)}." * bool(names)
        return ValueError(f"{message}{detail} {_DATA_ADVICE}")


def _find_candidate(manifest: Manifest, params: dict[str, Any], values: Sequence[dict[str, Any]]) -> int:
    """Return the index of the only candidate that has `params`, which are labels or values of the grid."""
    candidates, indices = manifest.candidates, list(range(len(manifest.candidates)))
    for key, value in params.items():
        if key not in manifest.keys:
            raise ValueError(f"{key} is not a key of the grid, whose keys are {manifest.keys}.")
        label, labels = label_values([value])[0][0], {index: candidates[index].labels[key] for index in indices}
        value = getattr(value, "weights_", value)
        indices = (
            [index for index in labels if labels[index] == label and is_integer(label) == is_integer(labels[index])]
            or [index for index in labels if _is_close(labels[index], label)]
            or [index for index in labels if key in values[index] and values[index][key] is value]
        )
        if not indices:
            choices = list(dict.fromkeys(labels.values()))[:_MAX_LISTED_VALUES]
            raise ValueError(f"No run has {format_setting(params)}. The values of {key} include {choices}.")
    open_keys = [key for key in manifest.keys if len({repr(candidates[index].labels[key]) for index in indices}) > 1]
    # In a list of grids, the keys of one grid select its candidate.
    exact = [index for index in indices if not any(key in candidates[index].params for key in open_keys)]
    if len(exact) != 1:
        raise ValueError(f"{len(indices)} candidates match. Also pass a value for {' and '.join(open_keys)}.")
    return exact[0]


def _is_close(first: Any, second: Any) -> bool:
    are_numbers = is_number(first, -np.inf) and is_number(second, -np.inf)
    return are_numbers and abs(first - second) <= _LABEL_TOLERANCE * abs(first) * (not is_integer(first, -np.inf))
