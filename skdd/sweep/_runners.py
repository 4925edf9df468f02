"""Training a group of a sweep's runs in the current process, with skdd's trainer or with scikit-learn's `fit`."""

import copy
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from skdd._config.run_keys import get_sharing_key
from skdd._config.run_spec import LinearHead, RunSpec, Samples
from skdd._config.settings import SettingScope
from skdd._data.labels import encode_labels
from skdd._estimator.builder import prepare_network, start_run, summarize_library_model
from skdd._storage.records import RunRecord, RunResult, RunState
from skdd._training.cost import Cost, estimate_cost
from skdd._training.devices import resolve_device
from skdd._training.metrics import compute_flip_errors
from skdd._training.run import Run
from skdd._training.state import capture_state
from skdd._training.trainer import Job, train_jobs
from skdd.sweep._plan import Plan, PlannedRun
from skdd.sweep._restoring import make_model_record
from skdd.sweep._scorers import LogitScorer, compute_logits, compute_scores, exclude_accuracy


class RunStorage(Protocol):
    """Where runs are saved: a Store, or an in-memory replacement on a machine that cannot reach it."""

    def read(self, key: str, epochs: int | None) -> RunResult | None: ...

    def write(self, key: str, epochs: int | None, run_result: RunResult) -> None: ...

    def load_state(self, key: str, epochs: int) -> RunState | None: ...

    def save_state(self, key: str, epochs: int, state: RunState) -> None: ...


@dataclass
class Runner:
    """The base class of the runners, which records results and failures."""

    plan: Plan
    storage: RunStorage | None = None
    raise_errors: bool = False
    #: Called with a run and the number of epochs that it has trained.
    report_epoch: Callable[[RunRecord, int], None] = lambda run, epochs: None
    #: The number of runs in the whole sweep, which decides how they share a CPU's cores.
    sweep_run_count: int = 1
    run_results: dict[int, RunResult] = field(default_factory=dict)

    def train(self, runs: list[PlannedRun], device: str, stop_at_first_save: bool = False) -> dict[int, RunResult]:
        """Train `runs`, and return the results of those that ended. `stop_at_first_save` pauses the others."""
        if self.storage is not None:
            # Another process, or a worker that was killed since, may have finished some runs.
            self.run_results |= read_finished_runs(self.plan, self.storage, runs)
        if missing_runs := [run for run in runs if run.index not in self.run_results]:
            self._train(missing_runs, device, stop_at_first_save)
        return self.run_results

    def _train(self, runs: list[PlannedRun], device: str, stop_at_first_save: bool) -> None:
        raise NotImplementedError

    def store_result(self, run: RunRecord, run_result: RunResult) -> None:
        if self.storage is not None:
            self.storage.write(run.key, self.plan.candidates[run.candidate].epochs, run_result)

    def finish(self, run: RunRecord, run_result: RunResult) -> None:
        """Record a run's result. Its validation logits stay in memory only for a sweep that has no store."""
        keeps_val_logits = self.storage is None and self.plan.search is None
        self.run_results[run.index] = run_result if keeps_val_logits else replace(run_result, val_logits=None)

    def fail(self, run: RunRecord, error: Exception) -> None:
        """Record `error` as the run's result or, with `raise_errors`, raise it."""
        if self.raise_errors:
            raise error
        self.run_results[run.index] = RunResult(failure=f"{type(error).__name__}: {error}")
        self.store_result(run, self.run_results[run.index])


def get_runner_class(plan: Plan, group: list[PlannedRun]) -> type[Runner]:
    return SklearnRunner if plan.candidates[group[0].candidate].settings is None else NetworkRunner


def read_finished_runs(plan: Plan, storage: RunStorage, runs: list[PlannedRun]) -> dict[int, RunResult]:
    """Return the stored results of the runs that need no more training, by run index."""
    run_results = {}
    for run in runs:
        run_result = storage.read(run.key, plan.candidates[run.candidate].epochs)
        if run_result is not None and plan.is_finished(run, run_result):
            run_results[run.index] = run_result
    return run_results


def accepts_validation_data(estimator: Any) -> bool:
    """Whether to pass X_val to `fit`. scikit-learn's estimators would stop early on it, which biases their score."""
    return has_fit_parameter(estimator, "X_val") and not type(estimator).fit.__module__.startswith("sklearn.")


def get_validation_arguments(estimator: Any, X_val: Any, y_val: Any) -> dict[str, Any]:
    """Return the keyword arguments that pass validation data to the estimator's `fit`, if it accepts any."""
    return {"X_val": X_val, "y_val": y_val} if X_val is not None and accepts_validation_data(estimator) else {}


class SklearnRunner(Runner):
    """Fits any classifier, one run after another."""

    def _train(self, runs: list[PlannedRun], device: str, stop_at_first_save: bool) -> None:
        for run in runs:
            try:
                run_result = self.fit_and_score(run)[1]
            except Exception as error:
                self.fail(run, error)
            else:
                self.store_result(run, run_result)
                self.finish(run, run_result)

    def fit_and_score(self, run: RunRecord) -> tuple[Any, RunResult]:
        """Return the run's fitted estimator and its result."""
        plan = self.plan
        estimator, (indices, y) = plan.make_estimator(run), plan.make_training_set(run)
        (X, X_val), y_val = plan.select_raw_samples(run, indices), plan.get_validation_labels(run)
        start_time = time.perf_counter()
        estimator.fit(X, y, **get_validation_arguments(estimator, X_val, y_val))
        seconds = time.perf_counter() - start_time
        final_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
        history = getattr(final_step, "history_", None)
        # Only the fitted estimator is available, so these scores belong to its last epoch.
        scores = compute_scores(exclude_accuracy(plan.scorers), estimator, X_val, y_val)
        # The masks of misclassified samples are computed lazily, since a history may already have the errors.
        get_train_mask = cache(lambda: np.asarray(estimator.predict(X) != y))
        if (is_flipped := plan.get_flip_mask(indices, y)) is not None:
            scores = (
                compute_flip_errors(get_train_mask().sum(), get_train_mask()[is_flipped].sum(), is_flipped) | scores
            )
        mask_getters: dict[str, Callable[[], np.ndarray]] = {"train_error": get_train_mask}
        if y_val is not None:
            mask_getters["val_error"] = lambda: estimator.predict(X_val) != y_val
        if not (isinstance(history, pd.DataFrame) and {"epoch", *mask_getters} <= set(history)):
            errors = {name: np.mean(get_mask()) for name, get_mask in mask_getters.items()}
            history = pd.DataFrame([errors | {"seconds": seconds}])
        history = history.assign(**{name: pd.Series(value, history.index[-1:]) for name, value in scores.items()})
        param_count = getattr(final_step, "n_trainable_params_", None)
        if param_count is None and hasattr(final_step, "coef_"):
            param_count = np.size(final_step.coef_) + np.size(getattr(final_step, "intercept_", ()))
        param_count, val_logits = float("nan") if param_count is None else int(param_count), None
        # No result depends on the logits, so a method other than `predict` must not fail the run.
        with suppress(Exception):
            val_logits = None if y_val is None else compute_logits(estimator, X_val, plan.classes)
        return estimator, RunResult(history.select_dtypes("number"), param_count, val_logits=val_logits)


@dataclass
class NetworkRunner(Runner):
    """Trains TransferClassifiers concurrently. Runs on the same samples get the same arrays, and so share features."""

    _samples: dict[Hashable, Samples] = field(default_factory=dict)

    def _train(self, runs: list[PlannedRun], device: str, stop_at_first_save: bool) -> None:
        jobs: list[Job] = [_SweepJob(self, run, device) for run in runs]
        train_jobs(jobs, resolve_device(device), stop_at_first_save, self.sweep_run_count)

    def _get_samples(self, run: RunRecord) -> Samples:
        cache_key = self.plan.get_subset_id(run), self.plan.get_sharing_id(run, SettingScope.SAMPLES)
        if cache_key not in self._samples:
            self._samples[cache_key] = self.plan.load_samples(run, *self.plan.make_training_set(run))
        return self._samples[cache_key]

    def make_spec(self, run: PlannedRun, device: str, samples: Samples | None = None) -> RunSpec:
        assert run.resolved is not None
        plan, settings = self.plan, self.plan.get_settings(run)
        settings = replace(settings, device=device, callbacks=copy.deepcopy(settings.callbacks))
        (indices, y), y_val = plan.make_training_set(run), plan.get_validation_labels(run)
        samples, scorers = samples or self._get_samples(run), exclude_accuracy(plan.scorers)
        scorer = LogitScorer(scorers, plan.classes, samples.X_val, y_val, [] if plan.keeps_logits else None)
        return RunSpec(
            settings,
            run.resolved,
            samples,
            plan.classes,
            encode_labels(y, plan.classes),
            None if y_val is None else encode_labels(y_val, plan.classes),
            plan.get_flip_mask(indices, y),
            scorer if scorers or plan.keeps_logits else None,
            deadline=plan.deadline,
            should_pause=plan.stop_criterion,
            run_params=plan.get_run_params(run),
        )


@dataclass(eq=False)
class _SweepJob(Job):
    """Connects one run of a sweep to the trainer's events."""

    runner: NetworkRunner
    planned_run: PlannedRun
    device: str

    def create_run(self) -> Run:
        spec, storage = self.runner.make_spec(self.planned_run, self.device), self.runner.storage
        state = storage.load_state(self.planned_run.key, spec.settings.epochs) if storage else None
        if state and self.can_resume_from(state) and self.runner.plan.can_resume(self.planned_run, state):
            return start_run(spec, state)
        return start_run(spec)

    def report_progress(self, run: Run) -> None:
        self.runner.report_epoch(self.planned_run, run.epoch)

    def save_run(self, run: Run) -> None:
        if storage := self.runner.storage:
            self.runner.store_result(self.planned_run, _make_run_result(run))
            if state := capture_state(run):
                if run.is_done and not self.runner.plan.keeps_logits:
                    state = replace(state, model=make_model_record(self.runner.plan, self.planned_run, run, state))
                storage.save_state(self.planned_run.key, run.spec.settings.epochs, state)

    def finish_run(self, run: Run) -> None:
        self.runner.finish(self.planned_run, _make_run_result(run))

    def handle_error(self, error: Exception) -> None:
        self.runner.fail(self.planned_run, error)


def _make_run_result(run: Run) -> RunResult:
    param_count = int(run.network.summarize_stages()["n_trainable"].sum())
    history, logit_history = run.get_history(), getattr(run.spec.score, "logit_history", None) or []
    # A resumed run has logits only for its latest epochs.
    logits = dict(zip(history["epoch"].tolist()[::-1], logit_history[::-1], strict=False))
    val_logits = run.get_val_logits() if run.is_done and not logits else None
    return RunResult(history, param_count, run.stopped, None, run.net.depends_on_max_epochs, logits, val_logits)


def validate_runs(plan: Plan, runs: list[PlannedRun]) -> dict[int, Cost]:
    """Build each distinct network at its highest freeze level and call the scorers, to raise errors before training.

    Returns the estimated cost of each run of a network, by run index.
    """
    scope = SettingScope.SAMPLES | SettingScope.STAGES | SettingScope.BATCHES
    groups: dict[Hashable, list[PlannedRun]] = {}
    for run in runs:
        if settings := plan.candidates[run.candidate].settings:
            # An invalid pattern, or LoRA without a suitable layer, shows only in the network that has it.
            masks = settings.trainable, bool(settings.lora_rank)
            groups.setdefault((get_sharing_key(settings, scope), masks), []).append(run)
    runner, costs = NetworkRunner(plan), {}
    for group in groups.values():
        spec = runner.make_spec(max(group, key=lambda run: plan.get_settings(run).freeze_level), "cpu")
        get_layer_cost, image_size = cache(prepare_network(spec)[0].get_cost), spec.samples.inputs.shape[:2]
        for run in group:
            settings, resolved = plan.get_settings(run), run.resolved or spec.resolved
            layer_costs = get_layer_cost(0), get_layer_cost(settings.freeze_level)
            sample_counts = run.train_count, plan.n_val // len(plan.splits)
            on_gpu = settings.device != "cpu" and torch.cuda.is_available()
            costs[run.index] = estimate_cost(settings, resolved, layer_costs, sample_counts, image_size, on_gpu)
        if spec.score is not None and spec.y_val is not None:
            # Correct predictions, so that no metric warns of a class that is never predicted.
            spec.score(np.equal.outer(spec.y_val, np.arange(len(spec.classes))).astype(float))
    return costs


def list_candidate_levels(plan: Plan, runs: list[PlannedRun]) -> dict[int, list[float]]:
    """Return the levels that freeze different layers, by the index of each candidate in `runs` that has a network."""
    runner, cached_levels, levels = NetworkRunner(plan), {}, {}
    for run in runs:
        if settings := plan.candidates[run.candidate].settings:
            if (architecture := (settings.backbone, settings.stages)) not in cached_levels:
                summary = summarize_library_model(settings, len(plan.classes))
                cached_levels[architecture] = (
                    summary.levels if summary else prepare_network(runner.make_spec(run, "cpu"))[0].list_levels()
                )
            levels[run.candidate] = cached_levels[architecture]
    return levels


def attach_probes(plan: Plan, runs: list[PlannedRun]) -> list[PlannedRun]:
    """Return the runs with their linear probes fitted, so that no worker computes the probes' features again.

    Runs that differ only in how they are fine-tuned share one probe.
    """
    probes: dict[Hashable, tuple[LinearHead, ...] | None] = {}

    def attach_probe(run: PlannedRun) -> PlannedRun:
        if run.resolved is None or run.resolved.head != "probe":
            return run
        settings = plan.get_settings(run)
        cache_key = (
            plan.get_training_set_id(run),
            plan.get_sharing_id(run, SettingScope.SAMPLES | SettingScope.STAGES),
            (settings.class_weight, settings.class_margin, settings.probe_C, settings.random_state),
        )
        if cache_key not in probes:
            spec = NetworkRunner(plan).make_spec(run, settings.device)
            probes[cache_key] = plan.probes.attach_probe(spec).resolved.probe
        return replace(run, resolved=replace(run.resolved, probe=probes[cache_key]))

    return list(map(attach_probe, runs))
