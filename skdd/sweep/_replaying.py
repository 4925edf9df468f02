"""Obtaining the fitted estimator of one run from the sweep's samples: by its checkpoint, or by training it again."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.pipeline import Pipeline

from skdd._config.callbacks import is_logging_callback, make_callbacks, strip_callback_names
from skdd._config.run_spec import UNKNOWN_CLASS, RunSpec
from skdd._data.validation import load_train_val_samples
from skdd._estimator.builder import start_run
from skdd._estimator.classifier import get_feature_attributes
from skdd._estimator.linear_probe import resolve_available_device
from skdd._storage.records import RunState
from skdd._training.run import Run
from skdd._training.trainer import Job, train_jobs
from skdd.sweep._plan import Plan, PlannedRun
from skdd.sweep._runners import NetworkRunner, SklearnRunner

# How far a loss may differ from the recorded one, relative to it. Prediction rounds differently from evaluation.
_LOSS_TOLERANCES = {"float32": 2e-3, "bf16": 5e-2}
_ABSOLUTE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Replay:
    """A run's fitted estimator, and what it measures on the run's samples."""

    estimator: Any
    val_logits: np.ndarray | None
    #: By the name of their column in the results.
    metrics: dict[str, float]
    relative_tolerance: float = 0.0

    def describe_mismatch(self, row: dict[str, Any]) -> str:
        """Describe the first metric that differs from its value in `row`. Empty if there is none."""
        for name in (name for name in self.metrics if name in row):
            if not np.isclose(self.metrics[name], row[name], self.relative_tolerance, _ABSOLUTE_TOLERANCE):
                return f"its {name} is {self.metrics[name]:.4g}, and results_ has {row[name]:.4g}"
        return ""


def replay_estimator(plan: Plan, run: PlannedRun) -> Replay:
    """Fit a scikit-learn estimator again."""
    estimator, run_result = SklearnRunner(plan).fit_and_score(run)
    assert run_result.history is not None
    metrics = run_result.history.iloc[-1].filter(["train_error", "val_error"]).to_dict()
    return Replay(estimator, run_result.val_logits, metrics)


def replay_network(plan: Plan, run: PlannedRun, state: RunState | None, device: str, sweep_run_count: int) -> Replay:
    """Train a TransferClassifier from `state` to its last epoch. A pipeline's steps are fitted again."""
    assert run.resolved is not None
    estimator, X, samples = plan.make_estimator(run), plan.data.X, None
    if plan.candidates[run.candidate].has_steps:
        steps, X, X_val = plan.fit_steps(run, *plan.make_training_set(run))
        estimator.steps[:-1], samples = steps.steps, load_train_val_samples(X, X_val, plan.get_settings(run))
    spec = NetworkRunner(plan).make_spec(run, str(resolve_available_device(device)), samples)
    callbacks = tuple(entry for entry in spec.settings.callbacks if not _is_logger(entry))
    spec = replace(spec, settings=replace(spec.settings, callbacks=callbacks, precision=run.resolved.precision))
    job = _ReplayJob(plan.probes.attach_probe(spec), state)
    with suppress(StopIteration):
        train_jobs([job], torch.device(spec.settings.device), sweep_run_count=sweep_run_count, keep_heap=True)
    network = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    columns = plan.feature_attributes if samples is None else get_feature_attributes(X, samples.inputs)
    net = network._adopt_run(job.run, plan.data, columns).net_
    val_logits = net.compute_logits(spec.samples.X_val)
    losses = {
        "train_loss": _compute_loss(net.compute_logits(spec.samples.X), spec.y),
        "val_loss": _compute_loss(val_logits, spec.y_val),
    }
    return Replay(estimator, val_logits, losses, _LOSS_TOLERANCES[run.resolved.precision])


def _is_logger(entry: Any) -> bool:
    """Whether a callback, or the one that a factory returns, only logs. It has already logged this run."""
    callbacks = strip_callback_names([entry])
    return is_logging_callback(callbacks[0]) or is_logging_callback(make_callbacks(callbacks)[0])


def _compute_loss(logits: np.ndarray, y: Any) -> float:
    return torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(y), ignore_index=UNKNOWN_CLASS).item()


class _ReplayJob(Job):
    """Raises StopIteration before ``on_train_end``, where a callback may save files or load an earlier epoch."""

    def __init__(self, spec: RunSpec, state: RunState | None) -> None:
        self._spec, self._states = spec, [state] if state else []

    def create_run(self) -> Run:
        self.run = start_run(self._spec, *filter(self.can_resume_from, self._states))
        return self.run

    def save_run(self, run: Run) -> None:
        if run.is_done:
            raise StopIteration
