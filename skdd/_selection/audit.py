"""The probability that each label is correct, from a backbone's frozen features.

A nearest-mean classifier on partly whitened features scores each sample without its group. The labels are modelled
as a mixture: most follow that classifier, and a fraction `noise_rate` is drawn at random from the class frequencies.
The rate is fitted together with the classifier's temperature, and a label's quality is its posterior probability.
Errors between two particular classes also shift their means, so each often confused pair gets a second, binary model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.utils.extmath import randomized_svd

# Principal components with more than this fraction of the variance are scaled down. Later ones are left unchanged.
_WHITENING_VARIANCE, _COMPONENT_COUNT = 0.02, 128
# A fold costs one subtraction from the class sums, so there are enough to approximate leave-one-out.
_FOLD_COUNT = 128
# A class mean is shrunk as if the class had this many more samples at the center.
_MEAN_PRIOR_COUNT = 3
# The noise rate has a prior of this many correct labels, so that it stays low if the features are uninformative, and
# of one wrong label. Without that, a high temperature would explain a single wrong label among few samples as well.
_NOISE_PRIOR_COUNT = 5
_NOISE_RATE_BOUNDS = (0.005, 0.8)
_COEFFICIENT_PENALTY = 0.01
# A pair of classes is tested if it has this many confusions, and this many per sample of the predicted class.
_MIN_CONFUSION_COUNT, _MIN_CONFUSION_FRACTION = 5, 0.05
# The log-likelihood by which a pair's model with wrong labels must exceed the one without. Margins are not exactly
# Gaussian, which gives clean labels a gain in proportion to their number.
_MIN_GAIN, _MIN_GAIN_PER_SAMPLE = 4.0, 0.03
_MAX_PAIR_NOISE_RATE, _PAIR_ITERATION_COUNT = 0.45, 40
# The F1 score is highest with a threshold on the probability of an error of about half that score.
_MAX_ISSUE_QUALITY = 0.7
# The whitening and the mixture are fitted on a random subset, and samples are scored in chunks.
_MAX_SUBSET_SIZE, _CHUNK_VALUE_COUNT = 8192, 2**21


class LabelAudit(NamedTuple):
    """The result of `audit_labels`, with an entry for each sample."""

    #: The probability that the label is correct.
    quality: np.ndarray
    #: The most likely class, without the labels of the sample's group.
    predicted: np.ndarray
    is_issue: np.ndarray


def audit_labels(features: np.ndarray, y: np.ndarray, class_count: int, group_ids: np.ndarray, seed: int) -> LabelAudit:
    """Rate the labels `y`, which are class indices. No sample is scored with the labels of its own group.

    Fewer than half of the samples of a class are flagged, since the others define what the class is.
    """
    rng, sample_count = np.random.default_rng(seed), len(y)
    priors, sample_order = np.bincount(y, minlength=class_count) / sample_count, rng.permutation(sample_count)
    group_codes = pd.factorize(group_ids)[0]
    fold_ids = rng.permutation(group_codes.max() + 1)[group_codes] % _FOLD_COUNT
    whitening = _Whitening.fit(features[sample_order[:_MAX_SUBSET_SIZE]], seed)
    scorer = _HeldOutScorer(features, y, class_count, fold_ids, whitening)

    subset = sample_order[: min(_MAX_SUBSET_SIZE, 1 + _CHUNK_VALUE_COUNT // class_count)]
    chunks = list(zip(*scorer.iter_terms(subset), strict=True))
    mixture = _Mixture.fit(np.concatenate(chunks[1], axis=1), y[np.hstack(chunks[0])], np.hstack(chunks[2]), priors)

    quality, predicted = np.empty(sample_count), np.empty(sample_count, np.int64)
    for indices, terms, prior_weights in scorer.iter_terms(np.arange(sample_count)):
        probabilities, labels = mixture.predict_proba(terms), y[indices]
        label_probabilities = probabilities[np.arange(len(labels)), labels]
        label_probabilities = (1 - prior_weights) * label_probabilities + prior_weights * priors[labels]
        quality[indices] = mixture.compute_posterior(label_probabilities, labels)
        predicted[indices] = probabilities.argmax(1)
    for indices, pair_quality in _iter_pair_qualities(scorer, predicted, mixture.noise_rate):
        quality[indices] = np.minimum(quality[indices], pair_quality)

    class_ranks = pd.Series(quality).groupby(y).rank(method="first", pct=True).to_numpy()
    # With a high noise rate, the prior alone is below the threshold, so the features must also count against a label.
    threshold = np.minimum(_MAX_ISSUE_QUALITY, mixture.compute_posterior(priors[y] / 2, y))
    return LabelAudit(quality, predicted, (quality < threshold) & (predicted != y) & (class_ranks < 0.5))


@dataclass(frozen=True)
class _Whitening:
    """Centers features, scales their leading principal components down, and normalizes them to unit length."""

    center: np.ndarray
    components: np.ndarray
    #: The fraction of each component that is removed.
    reductions: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, seed: int) -> Self:
        center = features.mean(0, dtype=np.float64)
        rows = _normalize_rows(features - center).astype(np.float32)
        _, singular_values, components = randomized_svd(rows, min(_COMPONENT_COUNT, *rows.shape), random_state=seed)
        return cls(center, components, 1 - (1 + singular_values**2 / (len(rows) * _WHITENING_VARIANCE)) ** -0.5)

    def transform(self, features: np.ndarray) -> np.ndarray:
        rows = _normalize_rows(features - self.center).astype(np.float32)
        return _normalize_rows(rows - (rows @ self.components.T * self.reductions) @ self.components)


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


class _HeldOutScorer:
    """Compares each sample with the class means of the other folds. It holds no copy of all features."""

    def __init__(
        self, features: np.ndarray, y: np.ndarray, class_count: int, fold_ids: np.ndarray, whitening: _Whitening
    ) -> None:
        self.features, self.y, self.class_count, self.whitening = features, y, class_count, whitening
        self.folds = list(pd.Series(fold_ids).groupby(fold_ids).indices.values())
        self.class_sums, self.class_sizes = self._sum_by_class(np.arange(len(y)))

    def iter_terms(self, requested_indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield chunks of `requested_indices`, their terms, and their prior weights.

        The terms have shape (2, sample_count, class_count): the product of the sample and the class mean, and minus
        half the squared norm of that mean. Their sum is the logit of linear discriminant analysis.
        A class with few samples in the other folds may have no representative one. So a label's probability is
        averaged with the frequency of its class, whose weight falls from 1 as that class grows.
        """
        is_requested = np.zeros(len(self.y), bool)
        is_requested[requested_indices] = True
        for fold in self.folds:
            fold_sums, fold_sizes = self._sum_by_class(fold)
            class_sizes = self.class_sizes - fold_sizes
            means = ((self.class_sums - fold_sums) / (class_sizes[:, None] + _MEAN_PRIOR_COUNT)).astype(np.float32)
            for indices, rows in self._iter_rows(fold[is_requested[fold]]):
                terms = np.stack(np.broadcast_arrays(rows @ means.T, -(means**2).sum(1) / 2))
                yield indices, terms, (1 + class_sizes[self.y[indices]] / _MEAN_PRIOR_COUNT) ** -3

    def _iter_rows(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of `indices` with their whitened features."""
        chunk_size = 1 + _CHUNK_VALUE_COUNT // (self.class_count + self.features.shape[1])
        for start in range(0, len(indices), chunk_size):
            chunk = indices[start : start + chunk_size]
            yield chunk, self.whitening.transform(self.features[chunk])

    def _sum_by_class(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of the whitened features and the sample count of each class, among `indices`."""
        sums = np.zeros((self.class_count, self.features.shape[1]))
        for chunk, rows in self._iter_rows(indices):
            coordinates = self.y[chunk], np.arange(len(chunk))
            sums += csr_array((np.ones(len(chunk)), coordinates), shape=(self.class_count, len(chunk))) @ rows
        return sums, np.bincount(self.y[indices], minlength=self.class_count)


@dataclass(frozen=True)
class _Mixture:
    """A label follows a softmax of the weighted terms, or with probability `noise_rate` the class frequencies."""

    noise_rate: float
    coefficients: np.ndarray
    priors: np.ndarray

    @classmethod
    def fit(cls, terms: np.ndarray, y: np.ndarray, prior_weights: np.ndarray, priors: np.ndarray) -> Self:
        """Maximize the posterior probability of the noise rate and the coefficients, given held-out `terms`."""
        scale, row_indices = max(float(terms[0][:, priors > 0].std()), 1e-6), np.arange(len(y))

        def compute_loss(params: np.ndarray) -> tuple[float, np.ndarray]:
            noise_rate, coefficients = params[0], params[1:]
            probabilities = cls(noise_rate, coefficients / scale, priors).predict_proba(terms)
            weighted_probabilities = (1 - prior_weights) * probabilities[row_indices, y]
            label_probabilities = weighted_probabilities + prior_weights * priors[y]
            likelihoods = (1 - noise_rate) * label_probabilities + noise_rate * priors[y]
            residuals = (terms[:, row_indices, y] - np.einsum("tsc,sc->ts", terms, probabilities)) / scale
            loss = _COEFFICIENT_PENALTY * (coefficients @ coefficients)
            loss -= _NOISE_PRIOR_COUNT * np.log1p(-noise_rate) + np.log(noise_rate)
            noise_gradient = _NOISE_PRIOR_COUNT / (1 - noise_rate) - 1 / noise_rate
            gradient = np.r_[noise_gradient, 2 * _COEFFICIENT_PENALTY * coefficients]
            gradient[0] -= ((priors[y] - label_probabilities) / likelihoods).sum()
            gradient[1:] -= residuals @ ((1 - noise_rate) * weighted_probabilities / likelihoods)
            return loss - np.log(likelihoods).sum(), gradient

        bounds = [_NOISE_RATE_BOUNDS, (0, None), (0, None)]
        params = minimize(compute_loss, [0.1, 1.0, 1.0], jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(params[0], params[1:] / scale, priors)

    def predict_proba(self, terms: np.ndarray) -> np.ndarray:
        """Return the probabilities of the true classes. A class without samples has probability 0."""
        log_priors = np.log(self.priors, out=np.full(len(self.priors), -np.inf), where=self.priors > 0)
        return softmax(np.tensordot(self.coefficients, terms, 1) + log_priors, axis=1)

    def compute_posterior(self, label_probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the probability that each label is correct, from its probability in `predict_proba`."""
        random_likelihoods = self.noise_rate * self.priors[y]
        correct_likelihoods = label_probabilities * (1 - self.noise_rate + random_likelihoods)
        return correct_likelihoods / (correct_likelihoods + (1 - label_probabilities) * random_likelihoods)


def _iter_pair_qualities(
    scorer: _HeldOutScorer, predicted: np.ndarray, noise_rate: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the sample indices and the label quality of each class that has many samples of one other class."""
    y, confusions = scorer.y, pd.DataFrame({"given": scorer.y, "source": predicted})[scorer.y != predicted]
    pairs = confusions.value_counts().reset_index().drop_duplicates("given")
    min_counts = np.maximum(_MIN_CONFUSION_COUNT, _MIN_CONFUSION_FRACTION * scorer.class_sizes[pairs["source"]])
    if (pairs := pairs[pairs["count"] >= min_counts].to_numpy()[:, :2]).size == 0:
        return
    tables = []
    for indices, terms, _ in scorer.iter_terms(np.flatnonzero(np.isin(y, pairs))):
        rows, pair_indices, _ = np.nonzero(y[indices, None, None] == pairs)
        given, source = pairs[pair_indices].T
        tables.append((given, indices[rows], (terms[:, rows, given] - terms[:, rows, source]).sum(0)))
    labels, sample_indices, margins = map(np.concatenate, zip(*tables, strict=True))
    for label, rows in pd.Series(labels).groupby(labels).indices.items():
        has_label = y[sample_indices[rows]] == label
        # The null model has only the errors that random labels explain.
        null_loss, _ = _fit_pair(margins[rows], has_label, min(noise_rate * has_label.mean(), _MAX_PAIR_NOISE_RATE))
        loss, quality = _fit_pair(margins[rows], has_label, _MAX_PAIR_NOISE_RATE)
        if (excess_gain := null_loss - loss - _MIN_GAIN - _MIN_GAIN_PER_SAMPLE * len(rows)) > 0:
            # A small gain may be chance, and must not rank these samples before the clear errors.
            null_weight = np.exp(-excess_gain / 2)
            yield sample_indices[rows][has_label], null_weight + (1 - null_weight) * quality[has_label]


def _fit_pair(margins: np.ndarray, has_label: np.ndarray, max_noise_rate: float) -> tuple[float, np.ndarray]:
    """Fit a Gaussian to the `margins` of the other class and one to those of the label's, by expectation-maximization.

    Returns the negative log-likelihood, and each sample's probability of being in the label's class.
    `max_noise_rate` bounds the fraction of the other class that has the label.
    """
    margins, posteriors = margins / (margins.std() or 1), np.where(has_label, [[0.15], [0.85]], [[0.85], [0.15]])
    for _ in range(_PAIR_ITERATION_COUNT):
        sizes = posteriors.sum(1, keepdims=True) + 1e-9
        squared_errors = (margins - posteriors @ margins[:, None] / sizes) ** 2
        variance = (posteriors * squared_errors).sum() / len(margins) + 1e-3
        label_rates = np.clip(
            posteriors @ has_label[:, None] / sizes, [[0], [1 - _MAX_PAIR_NOISE_RATE]], [[max_noise_rate], [1]]
        )
        densities = np.exp(-squared_errors / (2 * variance)) / np.sqrt(variance)
        likelihoods = sizes / len(margins) * np.where(has_label, label_rates, 1 - label_rates) * densities + 1e-300
        posteriors = likelihoods / likelihoods.sum(0)
    return -np.log(likelihoods.sum(0)).sum(), posteriors[1]
