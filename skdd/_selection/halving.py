"""Successive halving: each round doubles the epochs of about half of the candidates, while they improve."""

import math
import time
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby

from skdd._selection.candidates import CandidateEvaluator, SearchCandidate, Trial
from skdd.analysis import SIGNIFICANT_Z_SCORE

_FIRST_ROUND_EPOCHS = 3
# From this epoch on, a candidate continues only while it improves.
_MIN_EPOCHS = 6
# A candidate that is this many standard errors below the best one is pruned.
_PRUNING_Z_SCORE = 2.5
# A run with a higher training error counts as underfitted.
_UNDERFIT_ERROR = 0.1


@dataclass
class SuccessiveHalving:
    """Runs the rounds of successive halving, and schedules them so that the refit ends by `deadline`."""

    evaluator: CandidateEvaluator
    #: The probe's trial, followed by those of every round so far.
    trials: list[Trial]
    #: A value of `time.time()`, or None for no limit.
    deadline: float | None
    #: The duration of an epoch of the refit, divided by that of a candidate's epoch on all of its folds.
    refit_cost_ratio: float
    #: Whether the deadline has prevented any training.
    is_time_limited: bool = False
    # Measured in the latest round, per candidate: the time of an epoch, and that of building and saving its runs.
    _epoch_seconds: float = field(default=0.0, init=False)
    _setup_seconds: float = field(default=0.0, init=False)

    def run(self, active_candidates: list[SearchCandidate], forward_seconds: float) -> None:
        """Run rounds until no candidate or no time remains.

        `forward_seconds` is the duration of one forward pass over the samples, which cannot be interrupted.
        """
        epochs, completed_epochs = _FIRST_ROUND_EPOCHS, 0
        if self.deadline is not None:
            # Measure the epoch time with one epoch of the first candidate, and reserve the time to refit that epoch.
            available_seconds = (self.deadline - time.time()) / (1 + self.refit_cost_ratio)
            self.is_time_limited = available_seconds <= forward_seconds
            if not self.is_time_limited:
                self._run_round(active_candidates[:1], 1, time.time() + available_seconds)
            if self.is_time_limited:
                return
        while active_candidates:
            count, round_epochs = self._schedule_round(len(active_candidates), completed_epochs, epochs)
            self.is_time_limited |= (count, round_epochs) != (len(active_candidates), epochs)
            deadline = self.deadline and self.deadline - self._estimate_refit_seconds(completed_epochs)
            if not count or not (new_trials := self._run_round(active_candidates[:count], round_epochs, deadline)):
                return
            if round_epochs == epochs:
                active_candidates, epochs = self._select_next_candidates(new_trials), 2 * epochs
            else:
                # The first timings include one-time work, so there may be time to finish a shortened round.
                active_candidates = active_candidates[:1]
            completed_epochs = round_epochs

    def evaluate_extra_fold(
        self, compared_trials: list[Trial], evaluator: CandidateEvaluator, probe: Trial, sample_ratio: float
    ) -> list[Trial]:
        """Repeat an inconclusive comparison on the folds of `evaluator` and `probe`, which have one more.

        `sample_ratio` is the fraction of the available held-out samples that `compared_trials` cover.
        Return the new trials, with `probe` first, or an empty list if there is no such comparison or no time for it.
        """
        pair = _find_inconclusive_pair(
            compared_trials, sample_ratio, is_first_comparison=compared_trials is self.trials
        )
        trained_trials = [trial for trial in pair if trial.epochs]
        refit_seconds = self._estimate_refit_seconds(max((trial.epochs for trial in trained_trials), default=0))
        fold_seconds = sum(self._setup_seconds + trial.epochs * self._epoch_seconds for trial in trained_trials)
        deadline = self.deadline and self.deadline - refit_seconds
        if pair and deadline is not None and time.time() + fold_seconds > deadline:
            self.is_time_limited = True
            return []
        new_trials = []
        for epochs in sorted({trial.epochs for trial in trained_trials}):
            candidates = [trial.candidate for trial in trained_trials if trial.epochs == epochs]
            new_trials += evaluator.evaluate(candidates, epochs, deadline)
        return [probe, *new_trials] if pair and len(new_trials) == len(trained_trials) else []

    def _run_round(self, candidates: list[SearchCandidate], epochs: int, deadline: float | None) -> list[Trial]:
        """Train `candidates` up to `epochs`, update the timings, and record and return the new trials."""
        start_time, previous_epochs = time.time(), {trial.candidate: trial.epochs for trial in self.trials}
        new_trials = self.evaluator.evaluate(candidates, epochs, deadline)
        self.is_time_limited |= deadline is not None and len(new_trials) < len(candidates) and time.time() > deadline
        # Drop the one-epoch timing trial, so that a time limit that is never reached does not change the choice.
        continued = {trial.candidate for trial in new_trials}
        self.trials = [trial for trial in self.trials if trial.epochs != 1 or trial.candidate not in continued]
        self.trials += new_trials
        if new_trials:
            training_seconds = sum(
                trial.epoch_seconds * (trial.epochs - previous_epochs.get(trial.candidate, 0)) for trial in new_trials
            )
            self._epoch_seconds = max(trial.epoch_seconds for trial in new_trials)
            self._setup_seconds = max(0.0, time.time() - start_time - training_seconds) / len(candidates)
        return new_trials

    def _estimate_refit_seconds(self, epochs: int) -> float:
        return self._setup_seconds + epochs * self._epoch_seconds * self.refit_cost_ratio

    def _schedule_round(self, max_count: int, completed_epochs: int, max_epochs: int) -> tuple[int, int]:
        """Return the candidate count and the epochs of the largest round that leaves time for the refit.

        The count is reduced first. Only a single candidate may train for fewer than `max_epochs`.
        """
        if self.deadline is None:
            return max_count, max_epochs
        schedules = [(count, max_epochs) for count in range(max_count, 0, -1)]
        schedules += [(1, epochs) for epochs in range(max_epochs - 1, max(completed_epochs, 1), -1)]
        remaining_seconds = self.deadline - time.time()
        for count, epochs in schedules:
            round_seconds = count * (self._setup_seconds + (epochs - completed_epochs) * self._epoch_seconds)
            if round_seconds + self._estimate_refit_seconds(epochs) <= remaining_seconds:
                return count, epochs
        return 0, completed_epochs

    def _select_next_candidates(self, round_trials: list[Trial]) -> list[SearchCandidate]:
        """Return the candidates of the next round: the best, the preferred one, and then the others by score."""
        best = select_best(round_trials)
        others = [
            trial
            for trial in round_trials
            if trial is not best and not best.estimate.is_better_than(trial.estimate, _PRUNING_Z_SCORE)
        ]
        min_rank = min(trial.candidate.rank for trial in round_trials)
        others.sort(key=lambda trial: (trial.candidate.rank != min_rank, -trial.estimate.score, trial.val_loss))
        selected = [best, *others][: max(2, math.ceil(len(round_trials) / 2))]
        if max(trial.epochs for trial in round_trials) >= _MIN_EPOCHS:
            selected = [
                trial
                for trial in selected
                if is_improving(trial, self.trials) and not best.estimate.is_better_than(trial.estimate)
            ]
        return [trial.candidate for trial in selected if trial.epochs < trial.candidate.max_epochs]


def select_best(trials: list[Trial]) -> Trial:
    """Return the best trial. In order of rank, a candidate replaces the current best only if significantly better."""
    return reduce(lambda best, trial: trial if trial.is_better_than(best) else best, _select_best_per_candidate(trials))


def _select_best_per_candidate(trials: list[Trial]) -> list[Trial]:
    """Return each candidate's best trial, in order of rank."""
    ordered = sorted(trials, key=lambda trial: (trial.candidate.rank, -trial.epochs))
    # More epochs are usually better, so a trial with fewer must pass the stricter threshold.
    return [
        reduce(
            lambda best, trial: trial if trial.estimate.is_better_than(best.estimate, _PRUNING_Z_SCORE) else best,
            candidate_trials,
        )
        for _, candidate_trials in groupby(ordered, lambda trial: trial.candidate)
    ]


def _find_inconclusive_pair(trials: list[Trial], sample_ratio: float, is_first_comparison: bool) -> list[Trial]:
    """Return the trials of the preferred candidate and the best other one, if more folds could decide between them.

    That needs a lead which is inconclusive, and which would become decisive if it persisted on all held-out samples.
    """
    preferred, *others = _select_best_per_candidate(trials)
    alternative = max(others, key=lambda trial: trial.precise_estimate.score, default=preferred)
    min_z_score = SIGNIFICANT_Z_SCORE * math.sqrt(sample_ratio)
    if not alternative.precise_estimate.is_better_than(preferred.precise_estimate, min_z_score):
        return []
    # In the first comparison, the alternative is the maximum of several, so it must pass the stricter threshold.
    is_conclusive = (
        alternative.precise_estimate.is_better_than(preferred.precise_estimate, _PRUNING_Z_SCORE)
        if is_first_comparison
        else alternative.is_better_than(preferred)
    )
    return [] if is_conclusive else [preferred, alternative]


def is_improving(trial: Trial, trials: list[Trial]) -> bool:
    """Return whether `trial` improves on its candidate's previous one: significantly, or at all if it underfits."""
    earlier_trials = [other for other in trials if other.candidate is trial.candidate and other.epochs < trial.epochs]
    if not earlier_trials:
        return trial.epochs > 0
    previous = earlier_trials[-1]
    has_improved = trial.val_loss < previous.val_loss or trial.estimate.score > previous.estimate.score
    return trial.estimate.is_better_than(previous.estimate) or (has_improved and trial.train_error > _UNDERFIT_ERROR)
