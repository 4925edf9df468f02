"""Scores on held-out samples: their standard errors, significance tests between them, and their summary as text."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from skdd._data.labels import encode_labels
from skdd._estimator.evaluation import EvaluationReport, evaluate_classifier
from skdd.analysis import (
    Z_95,
    compute_chance_accuracy,
    compute_sample_weights,
    count_class_groups,
    describe_weakest_classes,
    estimate_accuracy,
    format_setting,
)
from skdd.analysis import Estimate as Estimate
from skdd.sweep import LogitScorer, find_positive_label

_RESAMPLE_COUNT = 100
_INVERSE_TEMPERATURES = np.geomspace(1 / 8, 8, 25)
# These are weighted fractions of correct predictions, whose noise needs no resampling.
_ACCURACY_METRICS = ("accuracy", "balanced_accuracy")
# The chance level tries a constant prediction of this many of the most frequent classes.
_MAX_CONSTANT_CLASSES = 10
_MIN_PROBABILITY = 1e-12
# The summary omits these parameters, since the others identify each default candidate.
_OMITTED_PARAMS = ("batch_size", "probe_C", "class_margin", "augment", "epochs")


@dataclass(frozen=True)
class ScoreEstimator:
    """Scores logits of the held-out samples, whose labels are `y`. Errors within one of `groups` may be correlated."""

    scoring: Any
    classes: np.ndarray
    y: np.ndarray
    groups: np.ndarray

    def estimate_score(self, logits: np.ndarray) -> Estimate:
        """Return the score with its interval, which comes from a bootstrap unless the score is an accuracy."""
        if self.scoring in _ACCURACY_METRICS:
            estimate = estimate_accuracy(logits.argmax(1) == self._codes, self._sample_weights, self.groups)
        else:
            estimate = self._estimate_by_bootstrap(logits)
        return replace(estimate, chance=self._chance_score, class_counts=self._class_counts)

    def _estimate_by_bootstrap(self, logits: np.ndarray) -> Estimate:
        score = self._compute_score(logits, np.arange(len(self.y)))
        if not math.isfinite(score):
            raise ValueError(f"scoring={self.scoring!r} gives {score} on the held-out samples. Change scoring or cv.")
        scores = np.full(_RESAMPLE_COUNT, score)
        for i, indices in enumerate(self._resamples):
            # A resample of groups may lack a class that the scorer needs. It then keeps the full sample's score.
            if len(np.unique(self.y[indices])) >= min(2, len(np.unique(self.y))):
                with suppress(ValueError):
                    scores[i] = np.nan_to_num(self._compute_score(logits, indices), nan=score)
        margin = Z_95 * float(scores.std())
        # Most scores are bounded by 0 and 1, or are losses with a minus sign.
        low, high = (
            (0, 1) if 0 <= scores.min() <= scores.max() <= 1 else (-math.inf, 0 if scores.max() <= 0 else math.inf)
        )
        noise = (scores - scores.mean()) / math.sqrt(_RESAMPLE_COUNT)
        return Estimate(score, max(low, score - margin), min(high, score + margin), noise)

    def estimate_brier_score(self, logits: np.ndarray) -> Estimate | None:
        """Return the negative Brier score as a less noisy proxy for an accuracy, or None for other scorers.

        It is computed at the best temperature, so that scaling the logits does not change it.
        """
        if self.scoring not in _ACCURACY_METRICS:
            return None
        one_hot = self._codes[:, None] == np.arange(len(self.classes))
        scores_by_temperature = (
            -np.square(softmax(logits * factor, axis=1) - one_hot).sum(1) for factor in _INVERSE_TEMPERATURES
        )
        sample_scores = max(scores_by_temperature, key=lambda scores: self._sample_weights @ scores)
        score = float(self._sample_weights @ sample_scores)
        noise = np.bincount(self.groups, self._sample_weights * (sample_scores - score))
        margin = Z_95 * float(np.linalg.norm(noise))
        return Estimate(score, score - margin, score + margin, noise)

    @cached_property
    def _codes(self) -> np.ndarray:
        return encode_labels(self.y, self.classes)

    @cached_property
    def _sample_weights(self) -> np.ndarray:
        return compute_sample_weights(self.y, is_balanced=self.scoring != "accuracy")

    @cached_property
    def _class_counts(self) -> np.ndarray:
        return count_class_groups(self._codes, self.groups, len(self.classes))

    @cached_property
    def _chance_score(self) -> float:
        """The best score of a constant prediction: the class frequencies, or certainty of one class."""
        class_count = len(self.classes)
        chance_accuracy = compute_chance_accuracy(self._codes, self._sample_weights, class_count)
        if self.scoring in _ACCURACY_METRICS or math.isnan(chance_accuracy):
            return chance_accuracy
        frequencies = np.bincount(self._codes[self._codes >= 0], minlength=class_count) / len(self.y)
        one_hot = np.argsort(-frequencies)[:_MAX_CONSTANT_CLASSES, None] == np.arange(class_count)
        scores = []
        for logits in np.log(np.maximum([frequencies, *one_hot], _MIN_PROBABILITY)):
            # A scorer may be undefined for a constant prediction.
            with suppress(ValueError, ZeroDivisionError):
                scores.append(self._compute_score(np.tile(logits, (len(self.y), 1)), np.arange(len(self.y))))
        return max(filter(math.isfinite, scores), default=math.nan)

    def _compute_score(self, logits: np.ndarray, indices: np.ndarray) -> float:
        return LogitScorer({"score": self.scoring}, self.classes, None, self.y[indices])(logits[indices])["score"]

    @cached_property
    def _resamples(self) -> list[np.ndarray]:
        """The sample indices of each bootstrap resample. Groups are drawn stratified by their first sample's class."""
        _, first_indices, group_indices = np.unique(self.groups, return_index=True, return_inverse=True)
        strata = [np.flatnonzero(self.y[first_indices] == label) for label in np.unique(self.y[first_indices])]
        rng = np.random.default_rng(0)
        resamples = (
            np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata]) for _ in range(_RESAMPLE_COUNT)
        )
        return [
            np.repeat(np.arange(len(self.y)), np.bincount(resample, minlength=len(first_indices))[group_indices])
            for resample in resamples
        ]


def evaluate_with_scoring(model: Any, scoring: Any, X: Any, y: Any) -> EvaluationReport:
    """Evaluate a fitted TransferClassifier, with `scoring` in addition to the standard scores."""
    name, classes = scoring if isinstance(scoring, str) else "score", model.classes_

    def estimate_scoring(logits: np.ndarray, y: np.ndarray, groups: np.ndarray) -> tuple[dict[str, Estimate], str]:
        try:
            estimate = ScoreEstimator(scoring, classes, y, groups).estimate_score(logits)
        except ValueError as error:
            # The other scores remain valid, for example if a ranking metric has samples of one class only.
            return {}, f"{name} is undefined on these samples: {error}"
        names = classes if model.class_names_ is None else model.class_names_
        positive_names = names[classes == find_positive_label(scoring, classes)].tolist()
        return {name: estimate}, "".join(f"The positive class of {name} is {label!r}." for label in positive_names)

    return evaluate_classifier(model, X, y, None if scoring in _ACCURACY_METRICS else estimate_scoring)


class SummaryText(str):
    """A string whose repr is the text itself, so that a notebook shows it without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class SearchSummary:
    """The scores and the choice of a search, which `TransferClassifierCV.summary` formats."""

    metric: str
    #: None unless the scorer is binary.
    positive_class: object
    #: The chosen candidate's parameters, as the results show them.
    labels: dict[str, object]
    epochs: int
    n_candidates: int
    n_samples: int
    is_from_scratch: bool
    #: The chosen candidate's score and confusion matrix, on `n_held_out` samples.
    chosen: Estimate
    confusion: pd.DataFrame
    n_held_out: int
    #: The scores of the probe and of the best other candidate, if any was evaluated, on `n_compared` samples.
    probe: Estimate
    best_trained: Estimate | None
    n_compared: int
    #: The probe's scores when fitted on all and on half of the training samples, on `n_all_folds` samples.
    probe_all_folds: Estimate
    probe_half_data: Estimate
    n_all_folds: int
    #: Names the samples that are in both the training and the validation data, or is empty.
    overlap_message: str
    #: Whether training was skipped, because the held-out samples could not show a gain over the probe.
    is_probe_sufficient: bool
    is_time_limited: bool
    #: Whether the chosen candidate was still improving at its `max_epochs`.
    is_improving: bool

    def format_text(self) -> SummaryText:
        lines = [
            self._describe_choice(),
            self._describe_score(),
            self._describe_probe_comparison(),
            describe_weakest_classes(self.confusion, self.chosen.class_counts, "held-out"),
            self._describe_time_advice(),
            self._describe_data_advice(),
        ]
        return SummaryText("\n".join(filter(None, [*lines, self.overlap_message])))

    def _describe_choice(self) -> str:
        description = format_setting(
            {name: value for name, value in self.labels.items() if name not in _OMITTED_PARAMS}
        )
        choice = f"{description}, for {self.epochs} epoch{'s' * (self.epochs > 1)}" if self.epochs else "the probe"
        origin = " from scratch, with no source_weights," if self.is_from_scratch else ""
        candidates_text = f"one of {self.n_candidates} candidates" if self.n_candidates > 1 else "the only candidate"
        return f"Chosen: {choice}; {candidates_text}. Trained{origin} on {self.n_samples:,} samples."

    def _describe_score(self) -> str:
        text = f"Score: {self.metric} is {self.chosen.format_interval()} on {self.n_held_out:,} held-out samples."
        subject = "They" if self.n_compared == self.n_held_out else "Some of them"
        text += f" {subject} also made the choice, so that is a little optimistic." * (self.n_candidates > 1)
        if self.chosen.is_at_chance():
            text += f" It is no better than chance: a constant prediction has {self.chosen.chance:.3f}."
        return text + f" The positive class is {self.positive_class!r}." * (self.positive_class is not None)

    def _describe_probe_comparison(self) -> str:
        text = "The probe, a logistic regression on the frozen features, "
        if self.is_probe_sufficient:
            text += "makes so few errors that halving them would be within the noise, so no stage was trained."
        elif self.best_trained is None:
            text += "is all that was tried."
        else:
            difference, error = (
                self.best_trained.score - self.probe.score,
                self.best_trained.compute_difference_error(self.probe),
            )
            is_significant = self.best_trained.is_better_than(self.probe) or self.probe.is_better_than(
                self.best_trained
            )
            scope = "there" if self.n_compared == self.n_held_out else f"on the {self.n_compared:,} that were compared"
            text += (
                f"has {self.probe.score:.3f} {scope}. Training changes that by {difference:+z.3f} "
                f"(standard error {error:.3f}), {'beyond' if is_significant else 'within'} the noise."
            )
            if self.epochs and difference <= 0:
                text += " Training usually helps, so it is kept."
        if self.n_all_folds > self.n_held_out:
            text += f" Over all folds the probe has {self.probe_all_folds.format_interval()}."
        return text

    def _describe_time_advice(self) -> str:
        if self.is_time_limited:
            return "More time may help: the time limit ended the search early."
        if self.is_probe_sufficient:
            return "More time is unlikely to show a gain. To train the stages anyway, pass cv=4."
        if self.is_improving:
            return "More time may help: training was still improving at its last epoch. Raise max_epochs."
        return "More time is unlikely to help: no candidate that had a chance was still improving."

    def _describe_data_advice(self) -> str:
        drop = self.probe_all_folds.score - self.probe_half_data.score
        if self.probe_all_folds.is_better_than(self.probe_half_data):
            return f"More data is likely to help: with half of it, the probe loses {drop:.3f}."
        return f"More data shows no clear gain: with half of it, the probe changes by {-drop:+z.3f}, within the noise."
