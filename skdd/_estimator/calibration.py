"""Calibration of a classifier's probabilities: a temperature, and a bias that depends on each class's sample count."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

# The standard deviations of the normal priors on the log of the temperature and on the slope of the biases. They keep
# the fit finite if every held-out sample is classified correctly, and near the identity if there are few samples.
_PRIOR_STD = np.array([0.7, 0.7])
_MAX_ABSOLUTE_PARAMETER = 5.0


@dataclass(frozen=True)
class Calibration:
    """Maps logits to ``logits / temperature + biases``. `biases` has an entry for each class."""

    temperature: float
    biases: tuple[float, ...]

    def apply(self, logits: np.ndarray) -> np.ndarray:
        return logits / self.temperature + np.array(self.biases)


@dataclass(frozen=True)
class CalibrationFitter:
    """Fits two parameters: the log of the temperature, and the slope of the biases over the log of `class_counts`.

    A free bias for each class would overfit a small held-out set. With equal counts, the biases are 0.
    """

    #: The number of training samples of each class.
    class_counts: np.ndarray
    #: The weight of each class. "balanced" equalizes the held-out classes, and None weights all samples equally.
    class_weights: np.ndarray | Literal["balanced"] | None
    #: The fraction of held-out labels that are taken to be flipped at random.
    noise_rate: float = 0.0

    def make_calibration(self, parameters: np.ndarray) -> Calibration:
        log_counts = np.log(np.maximum(self.class_counts, 1))
        biases = parameters[1] * (log_counts - log_counts.mean())
        return Calibration(float(np.exp(parameters[0])), tuple(biases.tolist()))

    def fit_parameters(self, logits: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the posterior mode for held-out `logits`. `y` has class indices, and is negative for other labels."""
        logits, y = logits[y >= 0].astype(np.float64), y[y >= 0]
        if isinstance(self.class_weights, str):
            weights = 1 / np.bincount(y)[y]
        else:
            weights = np.ones(len(y)) if self.class_weights is None else self.class_weights[y]
        # Unequal weights carry less information, so scale them to sum to the effective sample count.
        weights = weights * weights.sum() / max(weights @ weights, 1e-30)
        flip_probability = self.noise_rate / (logits.shape[1] - 1)

        def compute_loss(parameters: np.ndarray) -> float:
            probabilities = softmax(self.make_calibration(parameters).apply(logits), axis=1)[np.arange(len(y)), y]
            likelihoods = (1 - self.noise_rate) * probabilities + flip_probability * (1 - probabilities)
            return np.square(parameters / _PRIOR_STD).sum() / 2 - weights @ np.log(likelihoods + 1e-300)

        bounds = [(-_MAX_ABSOLUTE_PARAMETER, _MAX_ABSOLUTE_PARAMETER)] * 2
        return minimize(compute_loss, np.zeros(2), method="L-BFGS-B", bounds=bounds).x
