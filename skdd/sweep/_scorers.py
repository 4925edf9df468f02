"""Applying scikit-learn's scorers to a fitted estimator, or to logits that a run has already computed.

Scorers are adapted to samples that lack a class, and to labels that do not include the default positive label.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import average_precision_score, balanced_accuracy_score, get_scorer, recall_score, roc_auc_score

from skdd._data.labels import encode_labels
from skdd._estimator.classifier import to_decision_values

# These compare each class with the others, and are undefined for a class without samples.
_RANKING_METRICS = (roc_auc_score, average_precision_score)
# This score is derived from the error, so it needs no scorer call, and is available for every stored run.
ACCURACY = "accuracy"
_RESERVED_COLUMNS = {
    "epoch",
    "repeat",
    "split",
    "seconds",
    "n_trainable_params",
    "dur",
    "batches",
    "valid_loss",
    "valid_acc",
    *(f"{split}_{name}" for split in ("train", "val") for name in ("error", "loss", "error_clean", "error_flipped")),
}


def compute_score(scoring: Any, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Call a scorer, with the arguments of its metric completed from the estimator's classes."""
    scorer, classes = get_scorer(scoring), getattr(estimator, "classes_", None)
    if _has_metric(scorer) and classes is not None:
        scorer = _adapt_scorer(scorer, np.asarray(classes), np.unique(y))
    return float(scorer(estimator, X, y, **{} if sample_weight is None else {"sample_weight": sample_weight}))


def find_positive_label(scoring: Any, classes: np.ndarray) -> Any:
    """Return a binary metric's positive label: its `pos_label` if that is a class, else the later class.

    None if the scorer has no positive label.
    """
    scorer = get_scorer(scoring)
    if not _has_metric(scorer) or len(classes) != 2:
        return None
    arguments = _get_arguments(scorer)
    is_averaged = not _uses_class_scores(scorer) and arguments.get("average", "binary") != "binary"
    if "pos_label" not in arguments or is_averaged:
        return None
    label = arguments["pos_label"]
    return label if label in classes.tolist() or scorer._kwargs.get("pos_label") is not None else classes.tolist()[-1]


def _has_metric(scorer: Any) -> bool:
    """Whether it is a named scorer or one from `make_scorer`, which offer no public access to their metric."""
    return all(hasattr(scorer, name) for name in ("_score_func", "_kwargs", "_response_method"))


def _uses_class_scores(scorer: Any) -> bool:
    """Whether the scorer takes probabilities or decision values, and not predicted labels."""
    return "predict" not in np.atleast_1d(scorer._response_method)[:1]


def _get_arguments(scorer: Any) -> dict[str, Any]:
    """Return the keyword arguments of the scorer's metric, including its defaults."""
    parameters = inspect.signature(scorer._score_func).parameters
    return {name: parameter.default for name, parameter in parameters.items()} | scorer._kwargs


def _adapt_scorer(scorer: Any, classes: np.ndarray, present_classes: np.ndarray) -> Any:
    """Return a copy of `scorer` for an estimator with `classes`, and samples of only the `present_classes`."""
    metric, arguments, overrides = scorer._score_func, _get_arguments(scorer), {}
    if (label := find_positive_label(scorer, classes)) is not None:
        overrides["pos_label"] = label
    if arguments.get("zero_division") == "warn":
        # The same value, without a warning at each epoch in which some class is never predicted.
        overrides["zero_division"] = 0
    if present_classes.tolist() != classes.tolist():
        if metric is balanced_accuracy_score and not arguments["adjusted"]:
            # The same value, without a warning that the predictions include other classes.
            metric = partial(_compute_mean_recall, present_classes)
        elif _uses_class_scores(scorer) and (metric in _RANKING_METRICS or arguments.get("labels", ()) is None):
            metric = partial(_score_all_classes, metric, classes)
    adapted_scorer = copy.copy(scorer)
    adapted_scorer._score_func, adapted_scorer._kwargs = metric, scorer._kwargs | overrides
    return adapted_scorer


def _compute_mean_recall(labels: np.ndarray, y_true: Any, y_pred: Any, sample_weight: Any = None, **_: Any) -> float:
    return recall_score(y_true, y_pred, labels=labels, average="macro", sample_weight=sample_weight)


def _score_all_classes(
    metric: Callable[..., float], classes: np.ndarray, y_true: Any, scores: np.ndarray, **arguments: Any
) -> float:
    """Apply `metric` to `scores`, which has a column per class, or only the positive class's if there are two.

    Samples of a class that the estimator lacks have no column, and are left out, as they are from the validation loss.
    """
    is_class = np.equal.outer(np.ravel(y_true).astype(object), classes.astype(object))
    has_column, is_present = is_class.any(axis=1), is_class.any(axis=0)
    y_true, scores, is_class = np.ravel(y_true)[has_column], scores[has_column], is_class[has_column]
    if arguments.get("sample_weight") is not None:
        arguments["sample_weight"] = np.asarray(arguments["sample_weight"])[has_column]
    if scores.ndim == 1 and metric in _RANKING_METRICS:
        return metric(y_true, scores, **arguments)
    if metric not in _RANKING_METRICS or arguments.get("multi_class") == "ovo":
        return metric(y_true, scores, **arguments | {"labels": classes})
    if is_present.sum() < 2:
        return np.nan
    return metric(is_class[:, is_present].astype(int), scores[:, is_present], **arguments)


def resolve_scorers(scoring: Any, keys: list[str]) -> dict[str, Any]:
    """Validate `scoring`, and return each scorer or scorer name by its column name. `keys` are the grid's."""
    if isinstance(scoring, Mapping):
        scorers = dict(scoring)
    elif isinstance(scoring, list | tuple | set):
        if not all(isinstance(name, str) for name in scoring):
            raise ValueError(f"A list as scoring must contain only names; got {scoring!r}. Pass callables in a dict.")
        scorers = {name: name for name in (sorted(scoring) if isinstance(scoring, set) else scoring)}
    else:
        scorers = {} if scoring is None else {scoring if isinstance(scoring, str) else "score": scoring}
    for name, scorer in scorers.items():
        if not (isinstance(scorer, str) or callable(scorer)):
            raise ValueError(f"scoring must be a scorer, its name, or a list or dict of them; got {scorer!r}.")
        if getattr(scorer, "__module__", "").startswith("sklearn.metrics._") and hasattr(scorer, "__name__"):
            raise ValueError(f"{scorer.__name__} is a metric, not a scorer. Pass make_scorer({scorer.__name__}).")
        get_scorer(scorer)
        if not isinstance(name, str) or name in {*_RESERVED_COLUMNS, *keys} or name.endswith("_best"):
            raise ValueError(f"scoring cannot name a score {name!r}. Use a string that is not a column of the results.")
    return scorers


def exclude_accuracy(scorers: dict[str, Any]) -> dict[str, Any]:
    """Return the scorers that have to be called. Accuracy is derived from the error."""
    return {name: scorer for name, scorer in scorers.items() if not name == scorer == ACCURACY}


def get_metric_options(scores: list[str], metric: str | None = None) -> dict[str, Any]:
    """Return the `metric` and `greater_is_better` options of the analysis. The default metric is the first score."""
    # Accuracy is equivalent to the error, and verdicts are worded for the error.
    metric = metric or ("val_error" if scores[:1] in ([], [ACCURACY]) else scores[0])
    return {"metric": metric, "greater_is_better": True if metric in scores else None}


def compute_scores(scorers: dict[str, Any], estimator: Any, X: Any, y: np.ndarray) -> dict[str, float]:
    return {name: compute_score(scorer, estimator, X, y) for name, scorer in scorers.items()}


def compute_logits(estimator: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    """Return a column for each of `classes`: log-probabilities, or else decision values, or else the log of one-hot.

    A class that the estimator was not fitted on gets -inf.
    """
    fitted_classes, scores = np.asarray(getattr(estimator, "classes_", classes)), np.empty((0, 0))
    with np.errstate(divide="ignore"):
        if hasattr(estimator, "predict_proba"):
            scores = np.log(estimator.predict_proba(X))
        elif hasattr(estimator, "decision_function") and not _has_pairwise_decisions(estimator):
            scores = np.asarray(estimator.decision_function(X))
            scores = np.column_stack([np.zeros(len(scores)), scores]) if scores.ndim == 1 else scores
        if scores.shape[1] != len(fitted_classes):
            scores = np.log((np.reshape(estimator.predict(X), (-1, 1)) == fitted_classes).astype(float))
    logits = np.full((len(scores), len(classes)), -np.inf, np.float32)
    logits[:, encode_labels(fitted_classes, classes)] = scores
    return logits


def _has_pairwise_decisions(estimator: Any) -> bool:
    return any(
        name.endswith("decision_function_shape") and value == "ovo" for name, value in estimator.get_params().items()
    )


@dataclass(frozen=True)
class LogitScorer:
    """Scores the logits of the samples `X` against their original, unencoded labels `y`."""

    scorers: dict[str, Any]
    classes: np.ndarray
    X: Any
    y: np.ndarray
    #: If it is a list, the logits of each call are appended to it.
    logit_history: list[np.ndarray] | None = None

    def __call__(self, logits: np.ndarray) -> dict[str, float]:
        if self.logit_history is not None:
            self.logit_history.append(logits)
        classifier = _PrecomputedClassifier(self.X, logits.astype(np.float64), self.classes)
        return compute_scores(self.scorers, classifier, self.X, self.y)


class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that derives its predictions for `X` from precomputed `logits`."""

    def __init__(self, X: Any, logits: np.ndarray, classes: np.ndarray) -> None:
        self.X, self.logits, self.classes = X, logits, classes
        self.classes_ = classes

    def _get_logits(self, X: Any) -> np.ndarray:
        if X is not self.X:
            raise ValueError(
                "A scorer in a sweep must pass its X argument to the estimator unchanged. Index the predictions."
            )
        return self.logits

    def decision_function(self, X: Any) -> np.ndarray:
        return to_decision_values(self._get_logits(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._get_logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[self._get_logits(X).argmax(axis=1)]
