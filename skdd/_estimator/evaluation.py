"""`evaluate`: the scores, per-class results and calibration of a fitted classifier on labeled samples."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import entr, softmax
from sklearn.utils.validation import check_is_fitted

from skdd._config.run_spec import UNKNOWN_CLASS
from skdd._data.extraction import ExtractedSamples, extract_samples
from skdd._data.labels import LabeledDataset, encode_labels, exclude_overlap, match_labels
from skdd._storage.provenance import find_training_images
from skdd.analysis import (
    CalibrationReport,
    Estimate,
    compute_chance_accuracy,
    compute_sample_weights,
    count_class_groups,
    describe_weakest_classes,
    estimate_accuracy,
    estimate_loss,
    format_names,
    measure_calibration,
)

if TYPE_CHECKING:
    from skdd.plot import EvaluationDisplay

#: Takes the logits, the labels and the group of each sample. Returns further scores by name, and a sentence on them.
ExtraScorer = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Mapping[str, Estimate], str]]

_LOSS_NAMES = ("log_loss", "brier_score")


@dataclass(frozen=True, eq=False)
class EvaluationReport:
    """The result of `evaluate`. Printing it gives a short summary.

    Attributes
    ----------
    scores : DataFrame
        A row per metric: its ``score``, the ``low`` and ``high`` ends of its 95% interval, and ``chance``, the score of
        the best constant prediction.
    per_class : DataFrame
        A row per class, and then per label that the model lacks: the ``count`` of samples and ``distinct_count``,
        ``recall`` with ``low`` and ``high``, and ``precision``. An undefined value is NaN.
    confusion : DataFrame
        Counts, with the rows of `per_class` and a column per predicted class.
    calibration : skdd.analysis.CalibrationReport
        The calibration error, its chance level, and the bins of the reliability diagram.
    predictions : DataFrame
        A row per sample: ``true_label``, ``predicted_label``, ``confidence``, ``is_correct``, and any ``path``.
    probabilities : ndarray
        The result of `predict_proba`.
    """

    scores: pd.DataFrame
    per_class: pd.DataFrame
    confusion: pd.DataFrame
    calibration: CalibrationReport
    predictions: pd.DataFrame
    probabilities: np.ndarray
    _text: str = field(repr=False)

    def __repr__(self) -> str:
        return self._text

    def plot(self, axes: Any = None, *, figsize: tuple[float, float] | None = None) -> "EvaluationDisplay":
        """Plot the recalls, the confusion matrix and the reliability diagram, on three `axes` or a new figure."""
        # Imported here, so that prediction does not wait for matplotlib.
        from skdd.plot import EvaluationDisplay

        return EvaluationDisplay(self.per_class, self.confusion, self.calibration).plot(axes, figsize=figsize)


def evaluate_classifier(model: Any, X: Any, y: Any, extra_scorer: ExtraScorer | None = None) -> EvaluationReport:
    """Evaluate a fitted TransferClassifier, with one forward pass."""
    check_is_fitted(model)
    data, classes = extract_samples(X, y), model.classes_
    y = match_labels(data, classes, model.class_names_)
    codes, names = _encode_all_labels(data, y, classes, model.class_names_)
    logits = model._compute_logits(data.X)
    if not np.isfinite(logits).all():
        raise ValueError("The model's logits for X are not finite. Check that X is scaled like the training samples.")
    groups = exclude_overlap(LabeledDataset(data.X, y, None, None, classes, None), None).sample_ids
    probabilities, predicted_codes = softmax(logits, axis=1), logits.argmax(1)
    is_correct, confidences = predicted_codes == codes, probabilities.max(1)

    extra_estimates, extra_text = extra_scorer(logits, y, groups) if extra_scorer else ({}, "")
    estimates = _estimate_scores(probabilities, is_correct, codes, groups) | dict(extra_estimates)
    scores = pd.DataFrame(
        [(estimate.score, estimate.low, estimate.high, estimate.chance) for estimate in estimates.values()],
        pd.Index(list(estimates), name="metric"),
        ["score", "low", "high", "chance"],
    )
    counts: np.ndarray = np.zeros((len(names), len(classes)), int)
    np.add.at(counts, (codes, predicted_codes), 1)
    confusion = pd.DataFrame(counts, names.rename("true"), names[: len(classes)].rename("predicted"), copy=False)
    per_class = _make_class_table(confusion, is_correct, codes, groups)
    calibration = measure_calibration(confidences, is_correct, groups)
    columns = {"true_label": names[codes], "predicted_label": names[predicted_codes], "confidence": confidences}
    predictions = pd.DataFrame(columns | {"is_correct": is_correct})
    if isinstance(data.X, list) and all(isinstance(sample, str | os.PathLike) for sample in data.X):
        predictions["path"] = list(map(os.fspath, data.X))
    trained_count = len(find_training_images(model.weights_, data.X))
    lines = [
        _describe_samples(per_class, len(classes), groups),
        f"The model was trained on {trained_count:,} of them, which inflates the scores." * (trained_count > 0),
        *_describe_scores(estimates),
        extra_text,
        describe_weakest_classes(
            confusion[: len(classes)], per_class["distinct_count"].to_numpy()[: len(classes)], "test"
        ),
        repr(calibration),
    ]
    text = "\n".join(filter(None, lines))
    return EvaluationReport(scores, per_class, confusion, calibration, predictions, probabilities, text)


def _encode_all_labels(
    data: ExtractedSamples, y: np.ndarray, classes: np.ndarray, class_names: np.ndarray | None
) -> tuple[np.ndarray, pd.Index]:
    """Return an index for each label, and the indexed names: the model's classes, and then the unknown labels."""
    names, codes = classes if class_names is None else class_names, encode_labels(y, classes)
    is_unknown = codes == UNKNOWN_CLASS
    # `y` has integers in place of class names, also for the unknown ones.
    unknown_names, unknown_codes = np.unique(match_labels(data, names, None)[is_unknown], return_inverse=True)
    if is_unknown.all():
        raise ValueError(
            f"None of the labels ({format_names(unknown_names.tolist())}) is a class of the model "
            f"({format_names(names.tolist())}). Label the samples as the training samples were."
        )
    codes[is_unknown] = len(classes) + unknown_codes
    return codes, pd.Index(names.tolist() + unknown_names.tolist())


def _estimate_scores(
    probabilities: np.ndarray, is_correct: np.ndarray, codes: np.ndarray, groups: np.ndarray
) -> dict[str, Estimate]:
    """Return the four standard scores, as scikit-learn defines them. The losses exclude samples of unknown labels."""
    class_count, estimates = probabilities.shape[1], {}
    for name, is_balanced in (("accuracy", False), ("balanced_accuracy", True)):
        weights = compute_sample_weights(codes, is_balanced)
        chance = compute_chance_accuracy(codes, weights, class_count)
        estimates[name] = replace(estimate_accuracy(is_correct, weights, groups), chance=chance)

    indices = np.flatnonzero(codes < class_count)
    true_probabilities = probabilities[indices, codes[indices]]
    log_losses = 0 - np.log(np.maximum(true_probabilities, np.finfo(float).eps))
    squared_norms = np.einsum("ij,ij->i", probabilities, probabilities)[indices]
    squared_errors = np.maximum(0, squared_norms - true_probabilities**2) + (1 - true_probabilities) ** 2
    brier_scale = 0.5 if class_count == 2 else 1.0
    # The class frequencies are the constant prediction that minimizes both losses.
    frequencies = np.bincount(codes[indices]) / len(indices)
    chances = (entr(frequencies).sum(), brier_scale * (1 - frequencies @ frequencies))
    losses = (
        estimate_loss(log_losses, groups[indices]),
        estimate_loss(brier_scale * squared_errors, groups[indices], 2 * brier_scale),
    )
    for name, estimate, chance in zip(_LOSS_NAMES, losses, chances, strict=True):
        estimates[name] = replace(estimate, chance=float(chance) if frequencies.max() < 1 else math.nan)
    return estimates


def _make_class_table(
    confusion: pd.DataFrame, is_correct: np.ndarray, codes: np.ndarray, groups: np.ndarray
) -> pd.DataFrame:
    """Return `EvaluationReport.per_class`."""
    counts = confusion.to_numpy()
    recalls, precisions = np.full((len(counts), 3), np.nan), np.full(len(counts), np.nan)
    for code, indices in pd.Series(codes).groupby(codes).indices.items():
        weights = np.full(len(indices), 1 / len(indices))
        recall = estimate_accuracy(is_correct[indices], weights, pd.factorize(groups[indices])[0])
        recalls[code] = is_correct[indices].mean(), recall.low, recall.high
    predicted_counts = counts.sum(0)
    precisions[: counts.shape[1]] = counts.diagonal() / np.where(predicted_counts, predicted_counts, np.nan)
    columns = {"count": counts.sum(1), "distinct_count": count_class_groups(codes, groups, len(counts))}
    columns |= dict(zip(("recall", "low", "high"), recalls.T, strict=True))
    return pd.DataFrame(columns | {"precision": precisions}, confusion.index.rename("label"))


def _describe_samples(per_class: pd.DataFrame, class_count: int, groups: np.ndarray) -> str:
    """Count the samples, the duplicates among them, and those whose label is not among the first `class_count` rows."""
    counts = per_class["count"]
    label_count, unknown_counts = (counts > 0).sum(), counts.iloc[class_count:]
    text = f"Samples: {len(groups):,}, of {label_count:,} class{'es' * int(label_count > 1)}."
    if label_count == 1:
        text += " With one class, the scores are that class's alone, and have no chance level."
    if (distinct_count := groups.max() + 1) < len(groups):
        text += f" Distinct samples: {distinct_count:,}. Identical ones count once towards the intervals."
    if len(unknown_counts):
        text += (
            f" Labels that the model lacks: {format_names(unknown_counts.index.tolist())}. Their samples "
            f"({unknown_counts.sum():,}) count as errors, and are left out of the losses."
        )
    return text


def _describe_scores(estimates: Mapping[str, Estimate]) -> list[str]:
    """Return an aligned line for each score, with its interval and its chance level."""
    lines, width = [], max(map(len, estimates))
    for name, estimate in estimates.items():
        line = f"  {name:{width}}  {estimate.format_interval()}"
        if estimate.is_at_chance(is_loss=name in _LOSS_NAMES):
            line += f", no better than chance, which gives {estimate.chance:.3f}"
        elif not math.isnan(estimate.chance):
            line += f"; chance gives {estimate.chance:.3f}"
        lines.append(line)
    return lines
