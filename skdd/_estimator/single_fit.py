"""Training one estimator: a single run with a progress bar and an optional checkpoint directory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from skdd._config.run_keys import Description, compute_run_key
from skdd._config.run_spec import RunSpec, Samples
from skdd._config.settings import Settings
from skdd._data.labels import LabeledDataset, encode_labels
from skdd._data.sample_source import select_samples
from skdd._data.validation import load_train_val_samples
from skdd._estimator.builder import make_head_trial_spec, resolve_precision, resolve_settings, start_run
from skdd._estimator.linear_probe import resolve_head
from skdd._estimator.run_keys import NetworkDescriber
from skdd._storage.checkpoints import Checkpoints
from skdd._storage.migrations import iter_checkpoint_descriptions
from skdd._storage.records import RunState
from skdd._storage.verification import VerificationRecords
from skdd._training.cost import estimate_cost
from skdd._training.devices import get_auto_precision, resolve_device
from skdd._training.run import Run
from skdd._training.state import capture_state
from skdd._training.trainer import Job, train_jobs
from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import check_writable
from skdd._utils.progress import WeightedProgressBar
from skdd._utils.snapshots import MutationDetector


def make_run_spec(settings: Settings, data: LabeledDataset, samples: Samples | None = None) -> RunSpec:
    """The specification of the run for a call of `fit`. Pass `samples` if `data` has been loaded."""
    auto = get_auto_precision(resolve_device(settings.device))
    samples, classes = samples or load_train_val_samples(data.X, data.X_val, settings), data.classes
    head = resolve_head(
        settings, classes, data.class_names, lambda: make_head_trial_spec(settings, samples, data.y, classes)
    )
    precision = resolve_precision(settings, lambda: samples, len(classes), auto)
    resolved = resolve_settings(settings, lambda: samples, len(data.y), len(classes), head, precision)
    y_val = None if data.y_val is None else encode_labels(data.y_val, classes)
    return RunSpec(settings, resolved, samples, classes, encode_labels(data.y, classes), y_val)


def train_single_run(spec: RunSpec, params: dict[str, Any], warm_state: RunState | None) -> Run:
    """Train a run to its end, from `warm_state` if there is one. `params` are the estimator's parameters."""
    job = _SingleFitJob(spec, warm_state)
    if spec.settings.checkpoint is not None:
        job.open_checkpoints(spec.settings.checkpoint, params)
    try:
        train_jobs([job], resolve_device(spec.settings.device), keep_heap=True)
    finally:
        job.close()
    return job.run


class _SingleFitJob(Job):
    """The trainer's job for a single fit."""

    def __init__(self, spec: RunSpec, warm_state: RunState | None) -> None:
        self.spec, self.warm_state = spec, warm_state
        self.checkpoints: Checkpoints | None = None
        self.key = ""
        self.bar: Any = None
        # The callbacks are the user's instances, which a run that restarts for a skipped score must get unchanged.
        self._initial_callbacks = MutationDetector(spec.settings.callbacks if spec.settings.eval_every != 1 else ())

    def open_checkpoints(self, directory: Path, params: dict[str, Any]) -> None:
        """Find the key of this fit's checkpoints in `directory`."""
        check_writable(directory)
        spec, settings, samples = self.spec, self.spec.settings, self.spec.samples
        checkpoints = self.checkpoints = Checkpoints(directory)
        describer = NetworkDescriber(settings, spec.resolved.head, lambda: samples, spec.classes[spec.y])
        data = {"X": samples.X, "y": spec.y, "X_val": samples.X_val, "y_val": spec.y_val, "classes": spec.classes}
        data_key, records = compute_content_hash(**data), VerificationRecords(directory / "verification")
        description = describer.describe(settings) | describer.verify(
            settings,
            records,
            data_key,
            lambda indices: replace(samples, X=select_samples(samples.X, indices)),
            spec.y_val is not None,
        )
        self.key = compute_run_key(description, data_key, spec.resolved)
        if self._adopt_checkpoint(description, data_key) or records.has_mismatch:
            return
        if any(directory.glob("*.safetensors")):
            for old in iter_checkpoint_descriptions(describer, spec, params, data, checkpoints, description):
                if self._adopt_checkpoint(old, data_key):
                    return

    def _adopt_checkpoint(self, description: Description, data_key: str) -> bool:
        """Adopt the key of a checkpoint with this description, and return whether there is one.

        With precision="auto", a run that began on another machine keeps the precision that it had there.
        """
        assert self.checkpoints is not None
        settings, resolved = self.spec.settings, self.spec.resolved
        if not self.checkpoints.has_checkpoint(
            key := compute_run_key(description, data_key, resolved), settings.epochs
        ):
            resolved = replace(resolved, precision="float32" if resolved.precision == "bf16" else "bf16")
            key = compute_run_key(description, data_key, resolved)
            state = self.checkpoints.load(key, settings.epochs) if settings.precision == "auto" else None
            if state is None or not state.auto_precision:
                return False
        self.spec, self.key = replace(self.spec, resolved=resolved), key
        return True

    def create_run(self) -> Run:
        self.close()
        settings = self.spec.settings
        checkpoint = self.checkpoints.load(self.key, settings.epochs) if self.checkpoints else None
        checkpoint = checkpoint if checkpoint and self.can_resume_from(checkpoint) else None
        if self.needs_every_score:
            self._initial_callbacks.restore()
        run = start_run(self.spec, *(state for state in (checkpoint, self.warm_state) if state))
        self.bar = WeightedProgressBar(settings.epochs, settings.verbose, "fit", "epoch", done=run.epoch)
        layer_costs, samples = (run.cost, run.network.get_cost(settings.freeze_level)), self.spec.samples
        counts = len(samples.X), 0 if samples.X_val is None else len(samples.X_val)
        on_gpu = run.device.type == "cuda"
        self.estimate_seconds = estimate_cost(
            settings, self.spec.resolved, layer_costs, counts, samples.inputs.shape[:2], on_gpu
        ).sum_until
        return run

    def report_progress(self, run: Run) -> None:
        errors = {
            name: f"{run.history_rows[-1][name]:.3f}"
            for name in ("train_error", "val_error")
            if name in run.history_rows[-1]
        }
        if errors:
            self.bar.set_postfix(errors, refresh=False)
        done = self.estimate_seconds(run.epoch)
        self.bar.advance(run.epoch, done, self.estimate_seconds(run.spec.settings.epochs) - done)

    def save_run(self, run: Run) -> None:
        if self.checkpoints and (state := capture_state(run)):
            self.checkpoints.save(self.key, self.spec.settings.epochs, state)

    def finish_run(self, run: Run) -> None:
        self.run = run

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
