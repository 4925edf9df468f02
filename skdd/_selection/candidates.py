"""The candidates of a search: their default parameters, and their evaluation on held-out samples.

The probe is fitted on cached features, and the other candidates train as runs of a sweep.
`benchmarks/choosing.py recipes` compares the defaults.
"""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import FitFailedWarning
from torch.nn import BatchNorm2d

from skdd._config.run_spec import RunSpec
from skdd._config.settings import Settings
from skdd._data.labels import encode_labels
from skdd._estimator.builder import summarize_library_model
from skdd._estimator.linear_probe import ProbeFeatures, resolve_available_device
from skdd._selection.scores import Estimate, ScoreEstimator
from skdd._storage.store import Store
from skdd._utils.progress import begin_job_step
from skdd.analysis import format_setting
from skdd.backbones import StagedModel
from skdd.datasets import stratified_subset
from skdd.sweep import Candidate, Plan, Workers, evaluate_plan

CandidateParams = dict[str, Any]

#: With this many held-out samples, a difference that is not significant is too small to matter.
SUFFICIENT_HELD_OUT_COUNT = 200
# Adam changes a weight by about the learning rate at each step, and the scale of the weights differs 15-fold between
# sources. So learning rates are multiples of that scale.
_LOW_LR_FACTOR, _HIGH_LR_FACTOR = 8e-4, 4e-3
# A strongly regularized probe makes the stages change more, which helps only on images unlike the source's.
_LOW_PROBE_C = 0.5
# Values of `class_margin` for class_weight="balanced". Fine-tuning fits its samples more closely, so it needs more.
_PROBE_MARGIN, _FINE_TUNING_MARGIN = 3.0, 5.0
_SCRATCH_LEARNING_RATES = (1e-3, 3e-3, 3e-4)
_LORA_RANK, _LORA_LEARNING_RATE = 8, 3e-4
# The most multiply-accumulates of a sample's forward pass through the stages that train, for backbone="auto" on a CPU.
_CPU_MAC_BUDGET = 1.0e9
_MAX_SMALL_IMAGE_SIZE = 64
# On small images, a ResNet-18 fine-tuned at 128 pixels is as accurate as at 224, in 40% of the time. At 96 it is not.
_MIN_INPUT_SIZE, _UPSCALE_FACTOR = 128, 4


@dataclass(frozen=True)
class SearchOptions:
    """The validated search parameters of a TransferClassifierCV."""

    metric: str
    scoring: Any
    cv: Any
    param_grid: Any
    #: Each backbone to compare, with its source weights.
    backbones: list[tuple[Any, Any]]
    #: The names of the parameters that are "auto", which the search sets.
    auto_params: list[str]
    exclude_issues: bool | str
    max_epochs: int
    time_limit: float | None
    store: Store
    workers: Workers
    start_time: float = field(default_factory=lambda: time.time())

    @property
    def is_auto(self) -> bool:
        return "backbone" in self.auto_params

    @property
    def compares_backbones(self) -> bool:
        return len(self.backbones) > 1

    @property
    def deadline(self) -> float | None:
        return None if self.time_limit is None else self.start_time + self.time_limit


@dataclass(frozen=True, eq=False)
class SearchCandidate:
    """One set of parameters that the search compares."""

    #: The order of preference. A candidate must be significantly better to replace one of lower rank.
    rank: int
    params: CandidateParams
    #: The values of `params` as the results show them.
    labels: CandidateParams
    max_epochs: int = 0
    #: What the sweep trains. None for the probe.
    grid_candidate: Candidate | None = None


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate's results on the held-out samples after `epochs` epochs."""

    candidate: SearchCandidate
    epochs: int
    #: The logits of the held-out samples, concatenated over the folds.
    logits: np.ndarray
    estimate: Estimate
    #: The result of `ScoreEstimator.estimate_brier_score`.
    brier_estimate: Estimate | None
    train_error: float = np.nan
    val_loss: float = np.nan
    #: The duration of one of its latest epochs, summed over the folds.
    epoch_seconds: float = 0.0
    #: The store's key for its run on each fold.
    run_keys: Sequence[str] = ()
    #: The mean number of epochs that its runs completed. A callback may have stopped them before `epochs`.
    trained_epochs: int = 0

    @classmethod
    def from_logits(
        cls, candidate: SearchCandidate, epochs: int, logits: np.ndarray, score_estimator: ScoreEstimator, *details: Any
    ) -> Self:
        """Score `logits`. `details` are the fields from `train_error` on."""
        estimates = score_estimator.estimate_score(logits), score_estimator.estimate_brier_score(logits)
        return cls(candidate, epochs, logits, *estimates, *details)

    @property
    def precise_estimate(self) -> Estimate:
        """The estimate with the least noise."""
        return self.brier_estimate or self.estimate

    def is_better_than(self, other: "Trial") -> bool:
        """Return whether the score is significantly higher, or is higher with a significantly better Brier score."""
        brier, other_brier = self.brier_estimate, other.brier_estimate
        has_better_brier = brier is not None and other_brier is not None and brier.is_better_than(other_brier)
        return self.estimate.is_better_than(other.estimate) or (
            has_better_brier and self.estimate.is_better_than(other.estimate, z_score=0)
        )


def has_source(settings: Settings) -> bool:
    """Return whether training may start from trained weights: `source_weights`, or those of a user's module."""
    return settings.source_weights is not None or not isinstance(settings.backbone, str)


def make_probe_params(settings: Settings, network: StagedModel) -> CandidateParams:
    level = network.top_level if has_source(settings) else 0
    margin = _resolve_class_margin(settings, _PROBE_MARGIN)
    return {"freeze_level": level, "head": "probe", "epochs": 0, "class_margin": margin}


def make_default_candidates(
    spec: RunSpec, network: StagedModel, options: SearchOptions, held_out_count: int
) -> list[CandidateParams]:
    """Return the parameters of the default candidates other than the probe, in order of preference."""
    # A random crop shifts an image by at most 4 pixels, which does little for a large one.
    settings, is_cropped = spec.settings, "augment" in options.auto_params and _has_small_images(spec)
    image_params = {"augment": "crop"} if is_cropped else {}
    if not has_source(settings):
        scratch_params = {"freeze_level": 0, "head": "new"}
        return [scratch_params | {"lr": lr, "class_margin": 0.0} | image_params for lr in _SCRATCH_LEARNING_RATES]
    top_level = network.top_level
    early_level, late_level = round(0.4 * top_level), max(0, min(round(0.8 * top_level), top_level - 1))
    if options.is_auto and resolve_available_device(settings.device).type == "cpu":
        levels = range(early_level, top_level)
        level = next((level for level in levels if network.get_cost(level).mac_count <= _CPU_MAC_BUDGET), levels[-1])
        if level > early_level:
            # Augmentation would recompute the frozen stages in every epoch.
            early_level, late_level, image_params = level, level, {}
    weight_scale = _compute_weight_scale(network, early_level)
    # The search trains for few epochs, so use small batches to get more steps.
    batch_size = int(np.clip(2 ** math.floor(math.log2(len(spec.y) / 32)), 8, 128))

    def make_params(
        level: int, train_norm: str, lr_factor: float, probe_C: float = Settings.probe_C
    ) -> CandidateParams:
        return {
            "freeze_level": level,
            "head": "probe",
            "train_norm": train_norm,
            "lr": float(f"{lr_factor * weight_scale:.2g}"),
            "batch_size": batch_size,
            "probe_C": probe_C,
            "class_margin": _resolve_class_margin(settings, _FINE_TUNING_MARGIN),
        } | image_params

    candidates = [make_params(early_level, "fixed", _LOW_LR_FACTOR)]
    # This one lies between the first candidate and the probe. Few samples cannot show that it beats both.
    if late_level != early_level and held_out_count >= SUFFICIENT_HELD_OUT_COUNT:
        candidates.append(make_params(late_level, "fixed", _LOW_LR_FACTOR))
    if _supports_lora(settings, network):
        candidates.append(candidates[0] | {"lr": _LORA_LEARNING_RATE, "lora_rank": _LORA_RANK})
    # A high learning rate suits images unlike the source's, and a user's module that is in fact untrained.
    high_lr_level = 0 if settings.source_weights is None else early_level
    return [*candidates, make_params(high_lr_level, "adapt", _HIGH_LR_FACTOR, _LOW_PROBE_C)]


def _supports_lora(settings: Settings, network: StagedModel) -> bool:
    """Return whether the backbone is a library's transformer. A user's module may have adapters of its own."""
    has_attention = any("Attention" in type(module).__name__ for module in network.module.modules())
    return has_attention and settings.library_model is not None


def _resolve_class_margin(settings: Settings, margin: float) -> float:
    """Return `margin` for a transfer with balanced class weights, and otherwise 0."""
    return margin if settings.class_weight == "balanced" and has_source(settings) else 0.0


def _compute_weight_scale(network: StagedModel, level: int) -> float:
    """Return the median root mean square of the weight matrices that train at freeze level `level`.

    The output layers count only if no other matrix trains.
    """
    scales = {
        name: float(weight.detach().square().mean().sqrt())
        for name, weight in network.module.named_parameters()
        if weight.ndim > 1 and network.positions[name][0] >= level and weight.any()
    }
    hidden_scales = [scale for name, scale in scales.items() if not network.is_output(name)]
    return float(np.median(hidden_scales or list(scales.values())))


def _has_small_images(spec: RunSpec) -> bool:
    inputs = spec.samples.inputs
    return inputs.pixels and len(inputs.shape) == 3 and max(inputs.shape[:2]) <= _MAX_SMALL_IMAGE_SIZE


def find_smaller_input_size(spec: RunSpec, network: StagedModel) -> int | None:
    """Return the value for input_size="auto": a size below the publisher's for small images, or else None."""
    input_size = max(_MIN_INPUT_SIZE, _UPSCALE_FACTOR * max(spec.samples.inputs.shape[:2]))
    return input_size if _has_small_images(spec) and _supports_smaller_input(spec, network, input_size) else None


def _supports_smaller_input(spec: RunSpec, network: StagedModel, input_size: int) -> bool:
    """Return whether `input_size` is below a library model's default size, and needs no change to its weights."""
    model = spec.settings.library_model
    # BatchNorm indicates a convolutional model, which has no size-dependent position embeddings.
    is_convolutional = any(isinstance(module, BatchNorm2d) for module in network.module.modules())
    if model is None or input_size >= min(model.shape[1:]) or not is_convolutional:
        return False
    try:
        summarize_library_model(replace(spec.settings, input_size=input_size), len(spec.classes))
        # A hybrid model also has attention over a fixed number of positions.
        return not model.resize_input(input_size).needs_resampling()
    except ValueError:
        return False


def make_score_estimator(plan: Plan, scoring: Any, groups: np.ndarray | None) -> ScoreEstimator:
    """Return the ScoreEstimator for the held-out samples of `plan`.

    Identical samples count as one observation, as do a group and a sample that several folds hold out.
    """
    if plan.data.y_val is not None:
        return ScoreEstimator(scoring, plan.classes, plan.data.y_val, plan.sample_ids[len(plan.data.y) :])
    indices = np.concatenate([val_indices for _, val_indices in plan.splits if val_indices is not None])
    group_ids = plan.sample_ids if groups is None else groups
    return ScoreEstimator(scoring, plan.classes, plan.data.y[indices], group_ids[indices])


def compute_probe_logits(plan: Plan, full_spec: RunSpec, features: ProbeFeatures, fraction: float) -> list[np.ndarray]:
    """Return each fold's held-out logits, from a probe fitted on `fraction` of that fold's training samples.

    `full_spec` specifies the probe on all of X, and `features` are those of X.
    """
    logits = []
    for train_indices, val_indices in plan.splits:
        y = encode_labels(plan.data.y[train_indices], plan.classes)
        subset = stratified_subset(y, max(len(np.unique(y)), round(fraction * len(y))), random_state=plan.random_state)
        heads = features.take(train_indices[subset]).fit_heads(replace(full_spec, y=y[subset]))
        if val_indices is not None:
            logits.append(features.take(val_indices).compute_logits(heads))
        elif full_spec.samples.X_val is not None:
            logits.append(plan.probes.get_features(full_spec, full_spec.samples.X_val).compute_logits(heads))
    return logits


@dataclass(frozen=True)
class CandidateEvaluator:
    """Trains and scores candidates on the folds of `plan`. Each call resumes their runs from `store`."""

    plan: Plan
    #: The names of the parameters that vary between candidates.
    grid_keys: list[str]
    store: Store
    workers: Workers
    score_estimator: ScoreEstimator

    def evaluate(self, candidates: Sequence[SearchCandidate], epochs: int, deadline: float | None) -> list[Trial]:
        """Return a trial for each candidate that reaches `epochs`, or its `max_epochs`, on every fold.

        A candidate that fails is dropped with a warning, and one that reaches `deadline` without one.
        """
        begin_job_step(f"candidates to epoch {epochs}", 0.35)
        grid = [_make_grid_candidate(candidate, min(epochs, candidate.max_epochs)) for candidate in candidates]
        plan = replace(
            self.plan,
            candidates=grid,
            loaded_samples=self.plan.loaded_samples[:1] * len(grid),
            keeps_logits=True,
            deadline=deadline,
        )
        evaluation, trials = evaluate_plan(plan, self.grid_keys, 1, self.store, self.workers), []
        for index, candidate in enumerate(candidates):
            runs = [run for run in evaluation.manifest.runs if run.candidate == index]
            failures = [failure for run in runs if (failure := evaluation.run_results[run.index].failure)]
            if not failures:
                trials.append(self._read_trial(candidate, min(epochs, candidate.max_epochs), [run.key for run in runs]))
            elif not failures[0].startswith(TimeoutError.__name__):
                message = f"The candidate {format_setting(candidate.labels)} is dropped. It raised {failures[0]}"
                warnings.warn(message, FitFailedWarning, stacklevel=2)
        return trials

    def _read_trial(self, candidate: SearchCandidate, epochs: int, run_keys: list[str]) -> Trial:
        """Read each fold's stored run at `epochs`, and combine them into a trial."""
        fold_logits, last_rows, epoch_seconds = [], [], 0.0
        for run_key in run_keys:
            result = self.store.read(run_key, epochs)
            assert result is not None and result.history is not None
            # A callback may have stopped the run earlier, and an earlier fit may have trained it for longer.
            history = result.history[result.history["epoch"] <= epochs]
            last_rows.append(history.iloc[-1])
            fold_logits.append(result.logits[int(last_rows[-1]["epoch"])])
            epoch_seconds += history["seconds"].iloc[-1] / np.diff(history["epoch"], prepend=0)[-1]
        logits = np.concatenate(fold_logits)
        train_error, val_loss, mean_epochs = (
            float(np.mean([row[name] for row in last_rows])) for name in ("train_error", "val_loss", "epoch")
        )
        details = train_error, val_loss, epoch_seconds, run_keys, round(mean_epochs)
        return Trial.from_logits(candidate, epochs, logits, self.score_estimator, *details)


def _make_grid_candidate(candidate: SearchCandidate, epochs: int) -> Candidate:
    """Return a copy of `candidate.grid_candidate` that trains for `epochs`."""
    original = candidate.grid_candidate
    assert original is not None and original.settings is not None
    return replace(original, settings=replace(original.settings, epochs=epochs))
