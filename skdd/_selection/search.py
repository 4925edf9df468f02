"""The search behind TransferClassifierCV: the audit, the comparison of candidates, the refit and its calibration."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from skdd._config.run_spec import UNKNOWN_CLASS, RunSpec
from skdd._data.labels import LabeledDataset, encode_labels
from skdd._data.sample_source import select_samples
from skdd._estimator.calibration import Calibration, CalibrationFitter
from skdd._estimator.classifier import TransferClassifier
from skdd._estimator.losses import compute_class_weights
from skdd._selection.baseline import BackboneChoice
from skdd._selection.candidates import (
    SUFFICIENT_HELD_OUT_COUNT,
    CandidateEvaluator,
    CandidateParams,
    SearchCandidate,
    SearchOptions,
    Trial,
    has_source,
    make_default_candidates,
    make_score_estimator,
)
from skdd._selection.findings import DataFindings, audit_data
from skdd._selection.halving import SuccessiveHalving, is_improving, select_best
from skdd._selection.scores import ScoreEstimator, SearchSummary
from skdd._storage.provenance import add_training_hashes, hash_images
from skdd._utils.progress import begin_job_step
from skdd.sweep import expand_grid, find_positive_label, select_refit_callbacks

# Training is skipped only if the probe's 95% interval lies above this accuracy, where little is left to gain.
_MIN_SUFFICIENT_ACCURACY = 0.875
# The refit is scheduled to end at `time_limit`. At this multiple of it, the probe replaces the refit.
_TIME_LIMIT_TOLERANCE = 1.1
# Parameters that `param_grid` must not vary.
_FIXED_PARAMS = (
    *("backbone", "image_shape", "input_size", "resize", "train_size", "label_noise"),
    *("random_state", "warm_start", "checkpoint"),
)


@dataclass(frozen=True)
class SearchResult:
    estimator: TransferClassifier
    params: CandidateParams
    table: pd.DataFrame
    summary: SearchSummary
    findings: DataFindings


class CandidateSearch:
    """One fit of a TransferClassifierCV, after its backbone has been chosen."""

    def __init__(self, choice: BackboneChoice, options: SearchOptions) -> None:
        self.choice, self.baseline, self.options = choice, choice.baseline, options
        #: The probe is scored on every fold. With the default folds, the other candidates start on the first alone.
        self.initial_fold_count = 1 if options.cv is None else len(self.baseline.plan.splits)
        self.grid_keys, self.probe, self.candidates = self._make_candidates()
        #: The training sets of `plan` lack the excluded samples. `probe_logits` has an entry for each of its folds.
        self.findings, self.plan, self.probe_logits = audit_data(self.baseline, options.exclude_issues)

    def run(self) -> SearchResult:
        """Compare the candidates, then refit and calibrate the best one."""
        baseline, options, data = self.baseline, self.options, self.plan.data
        evaluator, probe = self._prepare_folds(self.initial_fold_count)
        train_count = sum(len(train_indices) for train_indices, _ in evaluator.plan.splits)
        # With X_val, the chosen run has trained on all of X already.
        refit_cost_ratio = 0 if data.y_val is not None else len(self.findings.train_indices) / train_count
        halving = SuccessiveHalving(evaluator, [probe], options.deadline, refit_cost_ratio)
        if not (is_probe_sufficient := self._is_probe_sufficient()):
            halving.run(self.candidates, baseline.timed_features[1])
        compared_trials, extra_trials = halving.trials, []
        for fold_count in range(self.initial_fold_count + 1, len(self.probe_logits) + 1):
            if is_probe_sufficient or len(probe.logits) >= SUFFICIENT_HELD_OUT_COUNT:
                break
            next_evaluator, next_probe = self._prepare_folds(fold_count)
            sample_ratio = len(probe.logits) / min(SUFFICIENT_HELD_OUT_COUNT, sum(map(len, self.probe_logits)))
            new_trials = halving.evaluate_extra_fold(compared_trials, next_evaluator, next_probe, sample_ratio)
            if not new_trials:
                break
            evaluator, probe = next_evaluator, next_probe
            compared_trials = extra_trials = new_trials
        best = select_best(compared_trials)
        best_rounds = [trial for trial in halving.trials if trial.candidate is best.candidate]
        try:
            estimator, params, spec = self._refit(best)
        except TimeoutError:
            best, halving.is_time_limited = probe, True
            estimator, params, spec = self._refit(best)

        trials, score_estimator = halving.trials + extra_trials, evaluator.score_estimator
        full_probe = Trial.from_logits(self.probe, 0, np.concatenate(self.probe_logits), baseline.score_estimator)
        is_probe = best is probe
        if is_probe and len(full_probe.logits) > len(probe.logits):
            # The probe was compared on some folds only. Report its score on all of them.
            best, score_estimator = full_probe, baseline.score_estimator
            trials.append(best)
        estimator.weights_ = add_training_hashes(estimator.weights_, hash_images(data.X))
        estimator.calibration_ = self._fit_calibration(spec, best.logits, full_probe.logits)
        logits = estimator.calibration_.apply(best.logits)
        chosen = replace(best, logits=logits, estimate=score_estimator.estimate_score(logits))
        trained_trials = [trial for trial in compared_trials if trial is not probe]
        best_trained = chosen if not is_probe else select_best(trained_trials) if trained_trials else None
        summary = SearchSummary(
            metric=options.metric,
            positive_class=_find_positive_class(options.scoring, data),
            labels=chosen.candidate.labels,
            epochs=chosen.trained_epochs,
            n_candidates=len({trial.candidate for trial in halving.trials}),
            n_samples=len(spec.y),
            is_from_scratch=not has_source(spec.settings),
            chosen=chosen.estimate,
            confusion=_make_confusion_matrix(score_estimator, chosen.logits, data.class_names),
            n_held_out=len(chosen.logits),
            probe=probe.estimate,
            best_trained=best_trained.estimate if best_trained else None,
            n_compared=len(probe.logits),
            probe_all_folds=full_probe.estimate,
            probe_half_data=baseline.score_probe(baseline.compute_logits(self.plan, 0.5)).estimate,
            n_all_folds=len(full_probe.logits),
            overlap_message=self.plan.overlap_message,
            is_probe_sufficient=is_probe_sufficient,
            is_time_limited=halving.is_time_limited or self.choice.is_time_limited,
            is_improving=best.epochs == best.candidate.max_epochs and is_improving(best_rounds[-1], best_rounds),
        )
        table = _make_results_table([chosen if trial is best else trial for trial in trials], chosen)
        if not halving.is_time_limited:
            self._remove_checkpoints(trials, best)
        return SearchResult(estimator, params, table, summary, self.findings)

    def _is_probe_sufficient(self) -> bool:
        """Return whether the probe is so accurate that halving its errors would be within the held-out noise."""
        options, baseline = self.options, self.baseline
        if options.param_grid is not None or options.cv is not None or not has_source(baseline.source_spec.settings):
            return False
        scorer = replace(baseline.score_estimator, scoring="balanced_accuracy")
        estimate = scorer.estimate_score(np.concatenate(self.probe_logits))
        return estimate.low >= _MIN_SUFFICIENT_ACCURACY and (1 - estimate.score) / 2 <= estimate.score - estimate.low

    def _remove_checkpoints(self, trials: list[Trial], best: Trial) -> None:
        """Remove the checkpoints that a later fit does not need, because their runs ended before `max_epochs`.

        With X_val, the run of `best` is the final model, so its checkpoint stays.
        """
        kept_trials = [trial for trial in trials if trial.epochs == trial.candidate.max_epochs]
        kept_keys = {
            key for trial in kept_trials + [best] * (self.plan.data.y_val is not None) for key in trial.run_keys
        }
        for key in {key for trial in trials for key in trial.run_keys} - kept_keys:
            self.options.store.checkpoints.remove(key)

    def _prepare_folds(self, fold_count: int) -> tuple[CandidateEvaluator, Trial]:
        """Return an evaluator for the first `fold_count` folds, and the probe's trial on them."""
        plan, options = replace(self.plan, splits=self.plan.splits[:fold_count]), self.options
        score_estimator = make_score_estimator(plan, options.scoring, self.baseline.groups)
        evaluator = CandidateEvaluator(plan, self.grid_keys, options.store, options.workers, score_estimator)
        return evaluator, Trial.from_logits(
            self.probe, 0, np.concatenate(self.probe_logits[:fold_count]), score_estimator
        )

    def _make_candidates(self) -> tuple[list[str], SearchCandidate, list[SearchCandidate]]:
        """Return the keys of the grid, the probe, and the other candidates."""
        baseline, param_grid = self.baseline, self.options.param_grid
        held_out_count = sum(map(len, baseline.probe_logits[: self.initial_fold_count]))
        defaults = make_default_candidates(baseline.source_spec, baseline.network, self.options, held_out_count)
        default_grid = [{name: [value] for name, value in params.items()} for params in defaults]
        grid_keys, grid = expand_grid(
            clone(baseline.template).set_params(**defaults[0]),
            default_grid if param_grid is None else param_grid,
            self.initial_fold_count,
        )
        if param_grid is not None and (fixed_keys := [key for key in grid_keys if key in _FIXED_PARAMS]):
            raise ValueError(f"param_grid cannot vary {fixed_keys[0]}: the candidates share it with the probe.")
        # The first default candidate precedes the probe: it usually gains too little for a small test to detect.
        # A user's grid follows the probe. Without a source, the probe has random features and comes last.
        probe_rank = len(grid) if not has_source(baseline.source_spec.settings) else 1 if param_grid is None else 0
        candidates = [
            SearchCandidate(
                index + (index >= probe_rank),
                defaults[0] | candidate.params,
                defaults[0] | candidate.labels,
                candidate.params.get("epochs", self.options.max_epochs),
                candidate,
            )
            for index, candidate in enumerate(grid)
        ]
        return grid_keys, SearchCandidate(probe_rank, baseline.probe_params, baseline.probe_params), candidates

    def _refit(self, trial: Trial) -> tuple[TransferClassifier, CandidateParams, RunSpec]:
        """Fit the candidate of `trial` on X without the excluded samples. Return it, its parameters and its run."""
        begin_job_step("final model", 0.95)
        base, options, store = self.baseline.base, self.options, self.options.store
        params: CandidateParams = trial.candidate.params | {
            "epochs": trial.trained_epochs,
            "class_weight": trial.candidate.params.get("class_weight", base.class_weight),
        }
        params |= {"backbone": base.backbone} if options.compares_backbones else {}
        params |= {"input_size": base.input_size} if "input_size" in options.auto_params and base.input_size else {}
        # With X_val, the chosen run is restored as it is, with its callbacks.
        if params.get("callbacks") and self.plan.data.y_val is None:
            params["callbacks"] = select_refit_callbacks(params["callbacks"], has_validation=False)
        run_params = {"eval_every": max(1, trial.epochs)} | params
        estimator, spec, state = clone(base).set_params(**run_params), self.baseline.make_full_spec(run_params), None
        if len(indices := self.findings.train_indices) < len(spec.y):
            samples = replace(spec.samples, X=select_samples(spec.samples.X, indices))
            spec = replace(spec, samples=samples, y=spec.y[indices])
        if trial.epochs and spec.y_val is not None:
            state = store.load_state(trial.run_keys[0], trial.epochs)
        if trial.epochs and state is None and not store.is_temporary:
            spec = replace(spec, settings=replace(spec.settings, checkpoint=store.directory / "refits"))
        if trial.epochs and options.time_limit is not None:
            spec = replace(spec, deadline=options.start_time + _TIME_LIMIT_TOLERANCE * options.time_limit)
        spec = self.plan.probes.attach_probe(spec)
        return estimator._fit_run(spec, estimator.get_params(deep=False), self.plan.data, state), params, spec

    def _fit_calibration(self, spec: RunSpec, logits: np.ndarray, probe_logits: np.ndarray) -> Calibration:
        """Fit the calibration of the run `spec`, whose candidate has `logits` on the first held-out samples.

        Those few samples are by chance easier or harder than the rest. The probe, which has `probe_logits` on all of
        them, serves as a control variate: its parameters on all samples, minus those on the few, are added.
        """
        y, count = encode_labels(self.baseline.score_estimator.y, spec.classes), len(logits)
        # Held-out samples of X have as many wrong labels as the training samples had.
        noise_rate = 1 - len(spec.y) / len(self.plan.data.y) if spec.y_val is None else 0.0
        class_counts = np.bincount(spec.y, minlength=len(spec.classes))
        is_balanced = spec.settings.class_weight == "balanced"
        fitter = CalibrationFitter(class_counts, "balanced" if is_balanced else compute_class_weights(spec), noise_rate)
        parameters = fitter.fit_parameters(logits, y[:count])
        if count < len(y) and has_source(spec.settings):
            parameters += fitter.fit_parameters(probe_logits, y) - fitter.fit_parameters(
                probe_logits[:count], y[:count]
            )
        return fitter.make_calibration(parameters)


def _find_positive_class(scoring: Any, data: LabeledDataset) -> Any:
    """Return the name of a binary scorer's positive class, or None."""
    label = find_positive_label(scoring, data.classes)
    names = data.classes if data.class_names is None else data.class_names
    return dict(zip(data.classes.tolist(), names.tolist(), strict=True)).get(label)


def _make_confusion_matrix(
    score_estimator: ScoreEstimator, logits: np.ndarray, names: np.ndarray | None
) -> pd.DataFrame:
    """Return the counts, with a row for each true class and a column for each predicted one."""
    y = encode_labels(score_estimator.y, score_estimator.classes)
    labels = (score_estimator.classes if names is None else names).tolist()
    counts: np.ndarray = np.zeros((len(labels), len(labels)), int)
    np.add.at(counts, (y[y != UNKNOWN_CLASS], logits.argmax(1)[y != UNKNOWN_CLASS]), 1)
    return pd.DataFrame(counts, pd.Index(labels, name="true"), pd.Index(labels, name="predicted"))


def _make_results_table(trials: list[Trial], chosen: Trial) -> pd.DataFrame:
    """Return `TransferClassifierCV.results_`, with a row for each trial."""
    rows = []
    for trial in sorted(trials, key=lambda trial: (trial.candidate.rank, trial.epochs)):
        scores = {name: getattr(trial.estimate, name) for name in ("score", "low", "high")}
        errors = {"train_error": trial.train_error, "val_loss": trial.val_loss, "chosen": trial is chosen}
        counts = {"epochs": trial.trained_epochs, "n_held_out": len(trial.logits)}
        rows.append({"candidate": trial.candidate.rank} | trial.candidate.labels | counts | scores | errors)
    # Candidates differ in which parameters they set. All parameters precede the results.
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    result_names = [*counts, *scores, *errors]
    return pd.DataFrame(rows, columns=[name for name in names if name not in result_names] + result_names)
