"""The calibration of a classifier: how well the probability of its predicted class matches its accuracy."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from skdd.analysis._scores import estimate_accuracy

_BIN_COUNT = 15
_SIMULATION_COUNT = 2000


@dataclass(frozen=True, eq=False)
class CalibrationReport:
    """The calibration of a model's confidence, which is the probability of its predicted class.

    Attributes
    ----------
    error : float
        The expected calibration error: the mean distance between confidence and accuracy, over 15 equal-width bins.
    chance_error, max_chance_error : float
        The mean and the 95th percentile of `error` for a perfectly calibrated model with the same confidences.
    mean_confidence, accuracy : float
        Over all samples.
    bins : DataFrame
        A row per bin with samples: their ``count``, mean ``confidence`` and ``accuracy``, and the ``low`` and ``high``
        ends of its 95% interval.
    """

    error: float
    chance_error: float
    max_chance_error: float
    mean_confidence: float
    accuracy: float
    bins: pd.DataFrame

    def __repr__(self) -> str:
        gap = self.mean_confidence - self.accuracy
        if self.error <= self.max_chance_error:
            verdict = "no error beyond the noise"
        elif abs(gap) < self.error / 2:
            verdict = "too confident in some bins, and not enough in others"
        else:
            verdict = "overconfident" if gap > 0 else "underconfident"
        return (
            f"Calibration: {verdict}. Mean confidence is {self.mean_confidence:.3f} at accuracy {self.accuracy:.3f}. "
            f"The calibration error is {self.error:.3f}; on these samples, a calibrated model would show about "
            f"{self.chance_error:.3f} by chance, and up to {self.max_chance_error:.3f}."
        )


def measure_calibration(confidences: np.ndarray, is_correct: np.ndarray, groups: np.ndarray) -> CalibrationReport:
    """Compare `confidences` with `is_correct`. Samples with the same value in `groups` count as one observation."""
    bin_indices = np.searchsorted(np.linspace(0, 1, _BIN_COUNT + 1)[1:-1], confidences)
    rows, effective_counts = [], []
    for bin_index in np.unique(bin_indices):
        is_in_bin = bin_indices == bin_index
        count, bin_groups = int(is_in_bin.sum()), pd.factorize(groups[is_in_bin])[0]
        accuracy = estimate_accuracy(is_correct[is_in_bin], np.full(count, 1 / count), bin_groups)
        rows.append((count, confidences[is_in_bin].mean(), accuracy.score, accuracy.low, accuracy.high))
        effective_counts.append(round(count**2 / np.square(np.bincount(bin_groups)).sum()))
    bins = pd.DataFrame(rows, columns=["count", "confidence", "accuracy", "low", "high"])
    weights, bin_confidences = bins["count"].to_numpy() / len(confidences), bins["confidence"].to_numpy()
    # Each prediction of a calibrated model is correct with the probability that it states.
    correct_counts = np.random.default_rng(0).binomial(
        effective_counts, bin_confidences, (_SIMULATION_COUNT, len(bins))
    )
    chance_errors = np.abs(correct_counts / effective_counts - bin_confidences) @ weights
    return CalibrationReport(
        error=float(np.abs(bins["accuracy"].to_numpy() - bin_confidences) @ weights),
        chance_error=float(chance_errors.mean()),
        max_chance_error=float(np.quantile(chance_errors, 0.95)) + 1e-12,
        mean_confidence=float(confidences.mean()),
        accuracy=float(is_correct.mean()),
        bins=bins,
    )
