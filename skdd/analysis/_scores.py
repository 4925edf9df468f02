"""Scores of a classifier with their 95% intervals and chance levels, and the sentences that describe them.

`groups` has a non-negative integer for each sample. Samples of one group, such as copies, count as one observation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

Z_95 = 1.96
# With fewer independent samples, the 95% interval of a recall can be wider than 0.4.
MIN_RELIABLE_COUNT = 20
# In standard errors of the difference: a one-sided test at a significance level of 10%.
SIGNIFICANT_Z_SCORE = 1.28
_MAX_NAMED_CLASSES = 3


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score and its 95% interval. The Euclidean norm of `noise` is its standard error.

    Two estimates on the same samples have paired noise terms, so common noise cancels in their difference.
    """

    score: float
    low: float
    high: float
    noise: np.ndarray
    #: The score of the best constant prediction. NaN if it is undefined.
    chance: float = math.nan
    #: The number of independent samples of each class, if it is known.
    class_counts: np.ndarray | None = None

    def compute_difference_error(self, other: "Estimate") -> float:
        """Return the standard error of the difference between the two scores."""
        return float(np.linalg.norm(self.noise - other.noise))

    def is_better_than(self, other: "Estimate", z_score: float = SIGNIFICANT_Z_SCORE) -> bool:
        """Return whether this score is higher than `other` by more than `z_score` standard errors."""
        return self.score - other.score > z_score * self.compute_difference_error(other) + 1e-12

    def format_interval(self) -> str:
        return f"{self.score:.3f} (95% interval {self.low:.3f} to {self.high:.3f})"

    def is_at_chance(self, is_loss: bool = False) -> bool:
        """Return whether the interval includes `chance`, or lies on its worse side."""
        return self.high >= self.chance - 1e-12 if is_loss else self.low <= self.chance + 1e-12


def compute_sample_weights(y: np.ndarray, is_balanced: bool) -> np.ndarray:
    """Return weights that sum to 1, and are equal for all samples or, with `is_balanced`, in total for all classes."""
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    weights = 1 / counts[codes] if is_balanced else np.ones(len(codes))
    return weights / weights.sum()


def compute_chance_accuracy(codes: np.ndarray, weights: np.ndarray, class_count: int) -> float:
    """Return the highest weighted accuracy of a constant prediction, or NaN if all samples have one label.

    `codes` are class indices. One outside ``range(class_count)`` is a label that cannot be predicted.
    """
    is_known = (codes >= 0) & (codes < class_count)
    return float(np.bincount(codes[is_known], weights[is_known], 1).max()) if np.ptp(codes) else math.nan


def count_class_groups(codes: np.ndarray, groups: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of distinct groups in each class. Negative `codes` are ignored."""
    distinct_codes = np.unique(np.column_stack([codes, groups])[codes >= 0], axis=0)[:, 0]
    return np.bincount(distinct_codes, minlength=class_count)


def estimate_accuracy(is_correct: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the weighted accuracy with Wilson's interval, which has a nonzero width even at a perfect score."""
    score = min(1.0, float(weights @ is_correct))
    residuals = weights * (is_correct - score)
    noise = np.bincount(groups, residuals)
    # Unequal weights and correlation within groups reduce the effective sample count.
    if 0 < is_correct.sum() < len(is_correct):
        effective_count = min(1, residuals @ residuals / max(noise @ noise, 1e-30)) / (weights @ weights)
    else:
        effective_count = 1 / np.square(np.bincount(groups, weights)).sum()
    correction = Z_95**2 / float(effective_count)
    center = score + correction / 2
    half_width = math.sqrt(correction * score * (1 - score) + correction**2 / 4)
    low, high = (center - half_width) / (1 + correction), (center + half_width) / (1 + correction)
    return Estimate(score, max(0.0, min(score, low)), min(1.0, max(score, high)), noise)


def estimate_loss(losses: np.ndarray, groups: np.ndarray, max_loss: float = math.inf) -> Estimate:
    """Return the mean of non-negative `losses`, with Student's interval on a log scale, since losses are skewed."""
    score, group_count = float(losses.mean()), len(np.unique(groups))
    noise = np.bincount(groups, losses - score) / len(losses)
    if group_count < 2:
        return Estimate(score, 0.0, max_loss, noise)
    standard_error = float(np.linalg.norm(noise)) * math.sqrt(group_count / (group_count - 1))
    factor = math.exp(stdtrit(group_count - 1, 0.975) * standard_error / score) if score else 1.0
    return Estimate(score, score / factor, max(score, min(max_loss, score * factor)), noise)


def describe_weakest_classes(confusion: pd.DataFrame, class_counts: np.ndarray | None, sample_kind: str) -> str:
    """Name the classes with the lowest recall, and those that have too few samples for a reliable one.

    `confusion` is square. `class_counts` is the number of independent samples in each row, by default all of them.
    """
    counts, names = confusion.to_numpy(), confusion.index.tolist()
    totals, correct_counts = counts.sum(1), counts.diagonal()
    is_small = (totals > 0) & ((totals if class_counts is None else class_counts) < MIN_RELIABLE_COUNT)
    ranking = sorted(np.flatnonzero(correct_counts < totals), key=lambda i: (correct_counts[i] / totals[i], -totals[i]))
    # Small classes fill the lowest ranks by chance, so the weakest reliable class is always included.
    weakest = dict.fromkeys(ranking[:_MAX_NAMED_CLASSES] + [i for i in ranking if not is_small[i]][:1])

    def describe_class(index: int) -> str:
        error_counts = np.where(np.arange(len(names)) == index, 0, counts[index])
        return (
            f"{names[index]!r} ({correct_counts[index]} of {totals[index]} right, most often taken for "
            f"{names[error_counts.argmax()]!r}{'; too few to tell' if is_small[index] else ''})"
        )

    text = f"Weakest classes: {'; '.join(map(describe_class, weakest)) or f'none had a {sample_kind} error'}."
    if small_names := [names[i] for i in np.flatnonzero(is_small)]:
        text += (
            f" Too few samples to call {'any class' if is_small.all() else format_names(small_names)} weak or strong: "
            f"that needs {MIN_RELIABLE_COUNT} independent ones."
        )
    if absent_names := [names[i] for i in np.flatnonzero(totals == 0)]:
        text += f" Not measured, for want of {sample_kind} samples: {format_names(absent_names)}."
    return text


def format_names(names: Sequence[object]) -> str:
    """Return the first few `names`, and the number of the others."""
    other_count = len(names) - _MAX_NAMED_CLASSES
    return ", ".join(map(repr, names[:_MAX_NAMED_CLASSES])) + f" and {other_count:,} more" * (other_count > 0)
