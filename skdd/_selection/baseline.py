"""The start of a search: its folds, and each backbone's linear probe on them. The best probe decides the backbone."""

import math
import time
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from skdd._config.run_spec import RunSpec
from skdd._config.settings import MAX_EPOCHS, Settings, resolve_seed
from skdd._data.labels import merge_groups
from skdd._estimator.builder import prepare_network
from skdd._estimator.classifier import TransferClassifier
from skdd._estimator.linear_probe import LinearProbeFitter, ProbeFeatures
from skdd._estimator.single_fit import make_run_spec
from skdd._selection.candidates import (
    CandidateParams,
    SearchCandidate,
    SearchOptions,
    Trial,
    compute_probe_logits,
    find_smaller_input_size,
    make_probe_params,
    make_score_estimator,
)
from skdd._selection.duplicates import find_near_duplicates
from skdd._selection.scores import ScoreEstimator
from skdd._storage.provenance import find_training_images
from skdd._utils.progress import begin_job_step
from skdd.backbones import StagedModel
from skdd.sweep import Candidate, Plan, expand_grid, make_selection_splits

# The cheapest comes first, since only the first probe is certain to fit into `time_limit`.
AUTO_BACKBONES = ("timm/resnet18.a1_in1k", "transformers/facebook/dinov2-small")
# Used only if none of those is available. torchvision is always installed.
FALLBACK_BACKBONE = "torchvision/resnet18"


@dataclass(frozen=True)
class Baseline:
    """One backbone on the folds of `plan`, with its probe."""

    #: Has the parameters that all candidates share, and an integer seed.
    base: TransferClassifier
    #: A copy of `base` with its source weights read, which is evaluated only at the end of a round.
    template: TransferClassifier
    plan: Plan
    #: The group code of each sample of X, if the caller passed groups.
    groups: np.ndarray | None
    scoring: Any

    def make_full_spec(self, params: CandidateParams) -> RunSpec:
        """Return the specification of a run with `params` on all of X."""
        settings = Settings.from_params(self.template.get_params(deep=False) | {"verbose": self.base.verbose} | params)
        return make_run_spec(settings, self.plan.data, self.plan.loaded_samples[0])

    @cached_property
    def source_spec(self) -> RunSpec:
        """The run whose initial network gives the features."""
        return self.make_full_spec({"head": "probe"})

    @cached_property
    def network(self) -> StagedModel:
        return prepare_network(self.source_spec)[0]

    @cached_property
    def probe_params(self) -> CandidateParams:
        return make_probe_params(self.source_spec.settings, self.network)

    @cached_property
    def probe_spec(self) -> RunSpec:
        return self.make_full_spec(self.probe_params)

    @cached_property
    def timed_features(self) -> tuple[ProbeFeatures, float]:
        """The features of X, and the seconds that they took."""
        spec, start_time = self.source_spec, time.time()
        return self.plan.probes.get_features(spec, spec.samples.X), time.time() - start_time

    @cached_property
    def score_estimator(self) -> ScoreEstimator:
        """Scores the held-out samples of all folds."""
        return make_score_estimator(self.plan, self.scoring, self.groups)

    @cached_property
    def group_ids(self) -> np.ndarray:
        """An id for each sample of X, which is equal within a group and for copies."""
        sample_ids = self.plan.sample_ids[: len(self.plan.data.y)]
        return sample_ids if self.groups is None else merge_groups(self.groups, sample_ids)

    @cached_property
    def probe_logits(self) -> list[np.ndarray]:
        """The probe's held-out logits, for each fold of `plan`."""
        return self.compute_logits(self.plan)

    def reduce_input_size(self) -> "Baseline":
        """Return the baseline at the size that input_size="auto" selects."""
        if (input_size := find_smaller_input_size(self.source_spec, self.network)) is None:
            return self
        _, grid = expand_grid(self.template, {"input_size": [input_size]}, 1)
        base = clone(self.base).set_params(input_size=input_size)
        return replace(self, base=base, template=grid[0].estimator, plan=self.plan.replace_candidates(grid))

    def compute_logits(self, plan: Plan, fraction: float = 1.0) -> list[np.ndarray]:
        """Return the held-out logits of probes that are fitted on `fraction` of each training set of `plan`."""
        return compute_probe_logits(plan, self.probe_spec, self.timed_features[0], fraction)

    def score_probe(self, fold_logits: list[np.ndarray], rank: int = 0) -> Trial:
        """Return the trial of a probe with these logits on all folds."""
        candidate = SearchCandidate(rank, self.probe_params, self.probe_params)
        return Trial.from_logits(candidate, 0, np.concatenate(fold_logits), self.score_estimator)


@dataclass(frozen=True)
class BackboneChoice:
    baseline: Baseline
    #: `TransferClassifierCV.backbone_results_`.
    table: pd.DataFrame
    is_time_limited: bool


def describe_backbones(table: pd.DataFrame) -> str:
    """Return the summary's line on `backbone_results_`, or "" if there was one backbone."""
    if len(table) < 2:
        return ""
    scored, skipped = table[table["skipped"] == ""], table[table["skipped"] != ""]
    scores = ", ".join(f"{row.backbone} {row.score:.3f}" for row in scored.itertuples())
    causes = "".join(f" Skipped {row.backbone}: {row.skipped.rstrip('.')}." for row in skipped.itertuples())
    return f"Backbone: {table['backbone'][table['chosen']].item()}. The probes score: {scores}.{causes}"


def choose_backbone(
    base: TransferClassifier, options: SearchOptions, data: tuple[Any, Any, Any, Any], groups: Any
) -> BackboneChoice:
    """Score the probe of each of `options.backbones` on the same folds, and return the best one's baseline.

    `data` is X, y, X_val and y_val. Among several backbones, one that cannot be loaded is skipped with a warning.
    """
    best: tuple[float, Baseline, int] | None = None
    rows: list[dict[str, Any]] = []
    seconds_per_mac, is_time_limited = 0.0, False
    fallbacks = [(FALLBACK_BACKBONE, "pretrained")] * options.is_auto
    for index, (backbone, source) in enumerate([*options.backbones, *fallbacks]):
        if index == len(options.backbones) and best is not None:
            break
        name = backbone if isinstance(backbone, str) else type(backbone).__name__
        rows.append(row := {"backbone": name, "score": math.nan, "low": math.nan, "high": math.nan, "skipped": ""})
        estimator = clone(base).set_params(backbone=backbone, source_weights=source)
        if best is not None and options.deadline is not None and time.time() >= options.deadline:
            row["skipped"], is_time_limited = "no time was left", True
            continue
        try:
            _, grid = expand_grid(clone(estimator).set_params(eval_every=MAX_EPOCHS, verbose=False), {}, 1)
        except (ImportError, OSError) as error:
            if not options.compares_backbones:
                raise
            row["skipped"] = str(error)
            warnings.warn(f"The backbone {name} is skipped: {error}", stacklevel=2)
            continue
        if best is None:
            begin_job_step("reading samples", 0.02)
            plan = _make_plan(grid, options, data, groups, resolve_seed(base.random_state))
            group_codes = None if groups is None else pd.factorize(np.asarray(groups, dtype=object).ravel())[0]
        else:
            plan = best[1].plan.replace_candidates(grid)
        baseline = Baseline(estimator, grid[0].estimator, plan, group_codes, options.scoring)
        _check_source_is_new(baseline)
        if "input_size" in options.auto_params:
            baseline = baseline.reduce_input_size()
        mac_count = baseline.network.count_macs()
        if best is not None and options.deadline and time.time() + seconds_per_mac * mac_count > options.deadline:
            row["skipped"], is_time_limited = "its probe would exceed time_limit", True
            continue
        begin_job_step(f"probe of {name}", 0.1)
        trial = baseline.score_probe(baseline.probe_logits)
        seconds_per_mac = baseline.timed_features[1] / max(1, mac_count)
        row |= {field: getattr(trial.estimate, field) for field in ("score", "low", "high")}
        if best is None or trial.precise_estimate.score > best[0]:
            best = trial.precise_estimate.score, baseline, index
    if best is None:
        causes = "\n".join(f"{row['backbone']}: {row['skipped']}" for row in rows)
        raise OSError(f"None of the backbones could be loaded.\n{causes}")
    return BackboneChoice(best[1], pd.DataFrame(rows).assign(chosen=np.arange(len(rows)) == best[2]), is_time_limited)


def _check_source_is_new(baseline: Baseline) -> None:
    """Raise ValueError if the source weights were trained on samples that may be held out."""
    data, source = baseline.plan.data, baseline.source_spec.settings.source_weights
    if indices := find_training_images(source, data.X if data.X_val is None else data.X_val):
        raise ValueError(
            f"source_weights was trained on {len(indices):,} of the samples that would be held out, which would "
            "inflate the scores. Start from that model's own source, or pass samples that are new to it as X_val."
        )


def _make_plan(
    grid: list[Candidate], options: SearchOptions, data: tuple[Any, Any, Any, Any], groups: Any, seed: int
) -> Plan:
    """Load `data` and split it, with the copies of a sample in one fold."""
    uses_default_folds = options.cv is None and data[2] is None
    plan = Plan.from_params(grid, data, options.cv, groups, seed, {}, not uses_default_folds, find_near_duplicates)
    feature_directory = None if options.store.is_temporary else options.store.directory / "features"
    plan = replace(plan, probes=LinearProbeFitter(feature_directory))
    if not uses_default_folds:
        return plan
    splits, message = make_selection_splits(plan.data, groups, plan.random_state, plan.sample_ids)
    return replace(plan, splits=splits, overlap_message=message)
