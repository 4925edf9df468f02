"""TransferClassifierCV: the estimator's parameters, their validation, and its scikit-learn interface."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdd._config.settings import MAX_EPOCHS, is_integer, is_number, resolve_seed
from skdd._estimator.classifier import TransferClassifier
from skdd._estimator.evaluation import EvaluationReport
from skdd._selection.baseline import AUTO_BACKBONES, choose_backbone, describe_backbones
from skdd._selection.candidates import SearchOptions
from skdd._selection.findings import MAX_SHEET_SIZE
from skdd._selection.scores import SummaryText, evaluate_with_scoring
from skdd._selection.search import CandidateSearch
from skdd._storage.checkpoints import DEFAULT_BUDGET_GB
from skdd._storage.store import Store
from skdd._utils.compat import copy_metadata_requests, get_params_with_opaque
from skdd._utils.io import StrPath
from skdd._utils.progress import track_job
from skdd.plot import ContactSheetDisplay, SelectionDisplay
from skdd.sweep import Workers, compute_score, resolve_scorers

# Parameters that are passed on to every candidate.
_SHARED_PARAMS = (
    "width",
    "stages",
    "augment",
    "normalize",
    "image_shape",
    "input_size",
    "resize",
    "device",
    "precision",
)
_SEARCH_PARAMS = ("cv", "param_grid", "exclude_issues", "max_epochs", "time_limit")
# These weight all samples equally, so balanced class weights would lower them.
_PER_SAMPLE_METRICS = (
    "accuracy",
    "top_k_accuracy",
    "neg_log_loss",
    "neg_brier_score",
    "d2_log_loss_score",
    "d2_brier_score",
)


class TransferClassifierCV(ClassifierMixin, BaseEstimator):
    """A :class:`TransferClassifier` that chooses its freeze level, its training settings and its epochs.

    It scores a probe on the frozen features, compares a few candidates on held-out samples, and refits the best on
    all samples. A later candidate replaces an earlier, more conservative one only if it is significantly better.

    Parameters
    ----------
    backbone : str, torch.nn.Module, list of those, or "auto", default="resnet18"
        As in :class:`TransferClassifier`. Of a list, the backbone with the best probe is trained. ``"auto"`` is a short
        list of pretrained models, and on a CPU trains only as many of the winner's stages as is quick.
    source_weights : default=None
        As in :class:`TransferClassifier`; for a list of backbones, one value for all or a list. Without a source, the
        network is trained from scratch, except with ``backbone="auto"``.
    scoring : str or callable, default="balanced_accuracy"
        A scikit-learn scorer. It receives precomputed predictions, and None as ``X``.
    cv : int or splitter, default=None
        The folds on which every candidate trains. None scores the probe on four folds, and the others on one
        of them, or on more where the scores are close.
    param_grid : dict or list of dicts, default=None
        Candidates in place of the built-in ones, in order of preference. Parameters that they do not set are those of
        the first built-in candidate.
    time_limit : float, default=None
        Seconds for all of `fit`, which returns the best model that they allow. The probe is always finished.
    store : path, default=None
        A directory from which a fit resumes, or continues with a higher `time_limit`.
    max_epochs : int, default=96
        The maximum for any candidate. Past epoch 6, a candidate continues only while it improves.
    class_weight : "auto", "balanced", dict or None, default="auto"
        ``"auto"`` is ``"balanced"``, unless `scoring` names a score that weights all samples equally, like accuracy.
    exclude_issues : "auto" or bool, default="auto"
        Whether to train without the samples whose label looks wrong. ``"auto"`` does if that is significantly better
        on held-out samples. They are scored either way.
    augment : "auto", or as in :class:`TransferClassifier`, default="auto"
        ``"auto"`` is ``"crop"`` for images of up to 64 by 64 pixels, and None for anything else.
    input_size : "auto", int or None, default="auto"
        As in :class:`TransferClassifier`. With ``"auto"``, a convolutional model trains on small images at less than
        its publisher's size: four times their size, and at least 128 pixels.
    width, stages, normalize, image_shape, resize, device, precision
        As in :class:`TransferClassifier`, for every candidate.
    n_jobs : int, default=None
        As in :class:`DoubleDescentCurve`.
    random_state : int, RandomState or None, default=0
        Seeds the folds and the training.
    verbose : "auto" or bool, default="auto"
        Whether to show a progress bar and notices. ``"auto"`` shows the bar after three seconds.

    Attributes
    ----------
    best_estimator_ : TransferClassifier
        The model, trained on the samples at `train_indices_`, and calibrated on the held-out ones.
    best_params_ : dict
        The chosen parameters of a TransferClassifier. ``epochs=0`` is the probe.
    best_score_ : float
        Its score on the held-out samples of every fold on which it was scored.
    results_ : DataFrame
        A row per candidate and round: its settings, ``epochs``, ``n_held_out``, the ``score`` with the ``low`` and
        ``high`` ends of its 95% interval, ``train_error``, ``val_loss``, and whether it was ``chosen``.
    confusion_ : DataFrame
        Counts of the held-out samples, with a row per true class and a column per predicted one.
    label_issues_ : DataFrame
        A row per sample of `X`, most suspect first: its ``index``, ``given_label``, ``predicted_label``,
        ``label_quality`` (low is suspect) and ``is_issue``, and its ``path`` if `X` has paths.
    duplicates_ : list of ndarray
        The indices into `X` of each group of identical samples, or of resized or recompressed copies of an image.
    train_indices_ : ndarray
        The indices of the samples that the model was trained on: all, unless suspects were excluded.
    backbone_results_ : DataFrame
        A row per ``backbone``: its probe's ``score``, ``low`` and ``high``, why it was ``skipped`` if it was, and
        whether it was ``chosen``.
    classes_ : ndarray
        The labels, sorted.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> source = TransferClassifier("mlp", epochs=5).fit(X[y < 5], y[y < 5])
    >>> model = TransferClassifierCV("mlp", source).fit(X[y >= 5][:200], y[y >= 5][:200])
    >>> model.best_score_ > 0.9
    True
    """

    def __init__(
        self,
        backbone: str | torch.nn.Module | Sequence[str | torch.nn.Module] = "resnet18",
        source_weights: Any = None,
        *,
        scoring: Any = "balanced_accuracy",
        cv: Any = None,
        param_grid: Any = None,
        time_limit: float | None = None,
        store: StrPath | None = None,
        max_epochs: int = 96,
        class_weight: str | Mapping[Any, float] | None = "auto",
        exclude_issues: bool | str = "auto",
        width: int | None = None,
        stages: Sequence[str | Sequence[str]] | None = None,
        augment: Any = "auto",
        normalize: str | tuple[Any, Any] | None = "auto",
        image_shape: tuple[int, ...] | None = None,
        input_size: int | str | None = "auto",
        resize: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.backbone = backbone
        self.source_weights = source_weights
        self.scoring = scoring
        self.cv = cv
        self.param_grid = param_grid
        self.time_limit = time_limit
        self.store = store
        self.max_epochs = max_epochs
        self.class_weight = class_weight
        self.exclude_issues = exclude_issues
        self.width = width
        self.stages = stages
        self.augment = augment
        self.normalize = normalize
        self.image_shape = image_shape
        self.input_size = input_size
        self.resize = resize
        self.device = device
        self.precision = precision
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, as scikit-learn's estimators do."""
        if deep and hasattr(self.augment, "get_params"):
            return get_params_with_opaque(self, "augment")
        return super().get_params(deep)

    def fit(self, X: Any, y: Any = None, *, X_val: Any = None, y_val: Any = None, groups: Any = None) -> Self:
        """Select the training parameters on held-out samples, and refit with them on all of `X`.

        Parameters
        ----------
        X, y
            As :class:`TransferClassifier` takes them.
        X_val, y_val : default=None
            The validation samples, which are never trained on. Without them, some of `X` is held out.
            Those that are identical to a sample of `X` are named in a warning, and excluded from the scores.
        groups : array-like, default=None
            No group has samples in both training and validation, and a group counts as one observation.
        """
        (metric, scoring), backbones = self._check_params(), self._list_backbones()
        class_weight = self.class_weight
        if _is_auto(class_weight):
            is_per_sample = metric in _PER_SAMPLE_METRICS or metric.endswith(("_micro", "_weighted"))
            class_weight = None if is_per_sample else "balanced"
        auto_params = [name for name in ("backbone", "augment", "input_size") if _is_auto(getattr(self, name))]
        base = TransferClassifier(
            **{name: getattr(self, name) for name in _SHARED_PARAMS if name not in auto_params},
            class_weight=class_weight,
            random_state=resolve_seed(self.random_state),
            verbose=self.verbose,
        )
        with ExitStack() as stack:
            stack.enter_context(track_job(self.verbose, "fit"))
            # Each round resumes from the checkpoints of the previous one, so a store is always needed.
            directory = self.store or stack.enter_context(tempfile.TemporaryDirectory(prefix="skdd-"))
            store = Store(Path(directory).expanduser().absolute(), DEFAULT_BUDGET_GB, is_temporary=not self.store)
            store.check_directory()
            workers = Workers(self.n_jobs, "auto", False, self.verbose)
            options = SearchOptions(
                metric=metric,
                scoring=scoring,
                backbones=backbones,
                auto_params=auto_params,
                store=store,
                workers=workers,
                **{name: getattr(self, name) for name in _SEARCH_PARAMS},
            )
            choice = choose_backbone(base, options, (X, y, X_val, y_val), groups)
            result = CandidateSearch(choice, options).run()
        self.backbone_results_, self._findings = choice.table, result.findings
        self.label_issues_, self.duplicates_ = result.findings.label_issues, result.findings.duplicates
        self.train_indices_ = result.findings.train_indices
        self.best_estimator_, self.best_params_, self.results_ = result.estimator, result.params, result.table
        self.best_score_, self.confusion_ = result.summary.chosen.score, result.summary.confusion
        self._summary = result.summary
        return self

    def _check_params(self) -> tuple[str, Any]:
        """Validate the search parameters, and return the scorer's name and the scorer."""
        if self.time_limit is not None and not is_number(self.time_limit):
            raise ValueError(f"time_limit must be None or a number of seconds; got {self.time_limit!r}.")
        if not is_integer(self.max_epochs, 1, MAX_EPOCHS):
            raise ValueError(f"max_epochs must be an integer from 1 to {MAX_EPOCHS:,}; got {self.max_epochs!r}.")
        if not (isinstance(self.exclude_issues, bool | np.bool_) or _is_auto(self.exclude_issues)):
            raise ValueError(f"exclude_issues must be 'auto', True or False; got {self.exclude_issues!r}.")
        if self.store is not None and not is_integer(self.random_state):
            raise ValueError(f"store needs an integer random_state to reuse runs; got {self.random_state!r}.")
        if not (isinstance(self.scoring, str) or callable(self.scoring)):
            raise ValueError(f"scoring must be one scorer, or its name; got {self.scoring!r}.")
        return resolve_scorers(self.scoring, []).popitem()

    def _list_backbones(self) -> list[tuple[Any, Any]]:
        """Return each backbone to compare, with its source weights."""
        source = self.source_weights
        if _is_auto(self.backbone):
            if not (source is None or (isinstance(source, str) and source == "pretrained")):
                raise ValueError(
                    "backbone='auto' takes only source_weights='pretrained'. Name these weights' backbone."
                )
            return [(backbone, "pretrained") for backbone in AUTO_BACKBONES]
        backbones = self.backbone if isinstance(self.backbone, list | tuple) else [self.backbone]
        sources = source if isinstance(source, list | tuple) else [source] * len(backbones)
        if not backbones or len(sources) != len(backbones):
            raise ValueError(
                "backbone needs at least one entry, and a list of source_weights one for each; "
                f"got {len(backbones)} and {len(sources)}."
            )
        return list(zip(backbones, sources, strict=True))

    def summary(self) -> str:
        """Describe the choice and its score, the weakest classes, suspect labels, and whether time or data helps."""
        check_is_fitted(self)
        findings = self._findings.describe_labels(), self._findings.describe_duplicates()
        lines = describe_backbones(self.backbone_results_), self._summary.format_text(), *findings
        return SummaryText("\n".join(filter(None, lines)))

    def plot_label_issues(
        self, max_images: int = 24, *, figsize: tuple[float, float] | None = None
    ) -> ContactSheetDisplay:
        """Show the images of the first `max_images` rows of `label_issues_`, at most 100, with their labels."""
        check_is_fitted(self)
        if not is_integer(max_images, 1, MAX_SHEET_SIZE):
            raise ValueError(f"max_images must be an integer from 1 to {MAX_SHEET_SIZE}; got {max_images!r}.")
        if (images := self._findings.images) is None:
            raise ValueError("plot_label_issues needs images, and X had flat rows. Read label_issues_ instead.")
        return ContactSheetDisplay(images[:max_images], self._findings.label_issues[:max_images]).plot(figsize=figsize)

    def plot(self, axes: Any = None, *, figsize: tuple[float, float] | None = None) -> SelectionDisplay:
        """Plot the candidates' scores and the confusion matrix, on two `axes` or in a new figure."""
        check_is_fitted(self)
        return SelectionDisplay.from_estimator(self, axes=axes, figsize=figsize)

    def _get_best_estimator(self) -> TransferClassifier:
        check_is_fitted(self)
        return self.best_estimator_

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the logits, a column per class; for two classes, their difference."""
        return self._get_best_estimator().decision_function(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, a column per class."""
        return self._get_best_estimator().predict_proba(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most likely label of each sample."""
        return self._get_best_estimator().predict(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the score of `scoring` on `X`, as LogisticRegressionCV does."""
        model = self._get_best_estimator()
        X, y = model._extract_labeled_samples(X, y)
        return compute_score(self.scoring, model, X, y, sample_weight)

    def evaluate(self, X: Any, y: Any = None) -> EvaluationReport:
        """Return the report of :meth:`TransferClassifier.evaluate`, with a further row for `scoring`."""
        return evaluate_with_scoring(self._get_best_estimator(), self.scoring, X, y)

    def save(self, path: StrPath) -> None:
        """Save `best_estimator_`, which :meth:`TransferClassifier.load` opens."""
        self._get_best_estimator().save(path)

    def export(self, path: StrPath) -> None:
        """Export `best_estimator_`. See :meth:`TransferClassifier.export`."""
        self._get_best_estimator().export(path)

    @property
    def classes_(self) -> np.ndarray:
        return self._get_best_estimator().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of columns, of a model that was fitted on rows."""
        return self._get_best_estimator().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of those columns, if they had any."""
        return self._get_best_estimator().feature_names_in_

    def __sklearn_clone__(self) -> Self:
        """Clone all but the parameters that may hold modules, whose weights `clone` would discard."""
        shared = {"backbone": self.backbone, "param_grid": self.param_grid, "augment": self.augment}
        source = self.source_weights
        if isinstance(source, list | tuple):
            shared["source_weights"] = [getattr(entry, "weights_", entry) for entry in source]
        else:
            shared["source_weights"] = getattr(source, "weights_", source)
        params = {name: value for name, value in self.get_params(deep=False).items() if name not in shared}
        copy = type(self)(**{name: clone(value, safe=False) for name, value in params.items()}, **shared)
        copy_metadata_requests(self, copy)
        return copy

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
