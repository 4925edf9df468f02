"""An experiment's design: its data and estimators at one scale, and their estimated training time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torchvision.transforms.v2.functional import resize

from skdd._config.run_spec import is_evaluation_epoch, resolve_batch_size
from skdd._config.settings import Settings
from skdd._data.validation import load_samples, load_train_val_samples
from skdd._estimator.classifier import TransferClassifier
from skdd.backbones import freeze_levels
from skdd.datasets import Task, stratified_subset
from skdd.paper._claims import LESS_RELATED, MORE_RELATED, SCRATCH, TRANSFER
from skdd.paper._experiments import EXPERIMENTS, Experiment, Scale, source_estimator, target_estimator

_ImagesAndLabels = tuple[np.ndarray, np.ndarray]
# Takes the size of the source's images in pixels, or None for the target's size.
_TaskLoader = Callable[[int | None], Task]

# The time to evaluate an image, divided by the time to train on it, as measured on the ResNet.
_EVALUATION_COST_RATIO = 0.15
_TIMED_BATCH_COUNT, _TIMED_EPOCH_COUNT = 2, 3


@dataclass(frozen=True)
class Source:
    """A source network's estimator, not yet fitted, and its training data."""

    label: str
    width: int
    estimator: TransferClassifier
    X: np.ndarray
    y: np.ndarray

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the same network on the same images, which experiments train once under any label."""
        return self.estimator.backbone, self.width, self.X.shape, self.label == MORE_RELATED


@dataclass(frozen=True)
class Design:
    """Everything that one experiment trains: its sources, and the data and the grid of its target."""

    experiment: Experiment
    scale: Scale
    #: The names of the experiment, backbone, task and scale, and a nonzero seed. They name the output directory.
    labels: list[str]
    #: A line for each difference from the full protocol.
    departures: list[str]
    sources: list[Source]
    target_estimator: TransferClassifier
    train_data: _ImagesAndLabels
    test_data: _ImagesAndLabels
    train_sizes: list[int]

    @property
    def noise_levels(self) -> list[float]:
        has_clean_labels = self.experiment.noiseless and not self.scale.verdict_only
        return sorted({self.scale.label_noise, *[0.0] * has_clean_labels})

    @property
    def freeze_levels(self) -> range:
        return freeze_levels(self.target_estimator.backbone) if self.experiment.all_levels else range(1)

    @property
    def refinement_count(self) -> int:
        """The number of freeze levels that the sweep adds around the threshold."""
        return self.scale.refine * (self.experiment.along == "freeze_level")

    def group_sources_by_width(self) -> Iterator[tuple[int, dict[str, Source | None]]]:
        """Yield each width with its sources by label. None stands for training from scratch."""
        for width in sorted({source.width for source in self.sources}):
            sources = {source.label: source for source in self.sources if source.width == width}
            yield width, sources | ({SCRATCH: None} if self.experiment.scratch else {})

    def format_heading(self) -> str:
        lines = [f"Section {self.experiment.section}: {self.experiment.claim}", f"Run as {', '.join(self.labels)}."]
        if self.departures:
            lines += ["It differs from the full protocol in:", *(f"- {line}" for line in self.departures)]
        return "\n".join(lines)


def make_design(name: str, scale: Scale, backbone: str, load_task: _TaskLoader, labels: list[str], seed: int) -> Design:
    """Load, subsample and resize the data of the experiment `name`, and create its estimators."""
    experiment, departures, task = EXPERIMENTS[name], scale.departures(), load_task(None)
    widths = sorted({scale.compute_width(backbone, fraction) for fraction in experiment.width_shares})
    target = load_train_val_samples(task.X, task.X_test, Settings())
    target_height = min(target.X.shape[1], scale.side or target.X.shape[1])
    train_data = _resize_images(target.X, target_height), np.asarray(task.y)
    X_test, y_test = _limit_samples(target.X_val, task.y_test, scale.max_test_size)
    test_data = _resize_images(X_test, target_height), y_test

    train_sizes = sorted({min(size, len(task.y)) for size in scale.target_sizes})
    if train_sizes != sorted(scale.target_sizes):
        departures.append(f"target sizes: {train_sizes}, as the target has {len(task.y)} samples")
    if scale.verdict_only:
        train_sizes = sorted({select(train_sizes) for select in experiment.judged_on})

    native_height = _load_images(task.X_source[:1]).shape[1]
    source_height = 2 * target_height if experiment.large_source else min(native_height, scale.side or native_height)
    if native_height < source_height:
        task = load_task(source_height)
        if (native_height := _load_images(task.X_source[:1]).shape[1]) < source_height:
            departures.append(
                f"source images: scaled up from {native_height} to {source_height} pixels, with no added detail"
            )
    sources = []
    for label, (X, y) in _select_source_data(experiment, task, scale).items():
        images = _resize_images(_load_images(X), source_height)
        for width in widths:
            estimator = source_estimator(backbone, len(set(y)), scale, width=width, random_state=seed)
            sources.append(Source(label, width, estimator, images, y))
    estimator = target_estimator(backbone, scale, **({"head": "new"} if experiment.large_source else {}))
    return Design(experiment, scale, labels, departures, sources, estimator, train_data, test_data, train_sizes)


def _load_images(X: Any) -> np.ndarray:
    return load_samples(X, Settings())[0]


def _resize_images(X: np.ndarray, height: int) -> np.ndarray:
    """Resize channels-last images to `height`, keeping their aspect ratio."""
    if X.shape[1] == height:
        return X
    size = [height, round(height * X.shape[2] / X.shape[1])]
    return resize(torch.tensor(X).permute(0, 3, 1, 2), size).permute(0, 2, 3, 1).contiguous().numpy()


def _limit_samples(X: Any, y: Any, max_count: int | None) -> _ImagesAndLabels:
    """Return a stratified subset of `max_count` samples, with at least one of each class. None keeps all."""
    X, y = np.asarray(X), np.asarray(y)
    if max_count is None or max_count >= len(y):
        return X, y
    indices = np.sort(stratified_subset(y, max(max_count, len(np.unique(y))), random_state=0))
    return X[indices], y[indices]


def _select_source_data(experiment: Experiment, task: Task, scale: Scale) -> dict[str, _ImagesAndLabels]:
    """Return the training data of each source, by the source's label in the results."""
    X, y = _limit_samples(task.X_source, task.y_source, scale.max_source_size)
    if experiment.sources == "sizes":
        subsets = (_limit_samples(X, y, round(fraction * len(y))) for fraction in scale.source_shares)
        return {f"{len(subset[1])} source images": subset for subset in subsets}
    if experiment.sources == "one":
        return {TRANSFER: (X, y)}
    if task.X_related is None or task.y_related is None:
        raise ValueError(
            "The similarity experiment needs a second source. Use task='tiny40-cifar40' or 'printed-digits', or a "
            "Task with X_related and y_related."
        )
    return {LESS_RELATED: (X, y), MORE_RELATED: _limit_samples(task.X_related, task.y_related, scale.max_source_size)}


def estimate_seconds(designs: list[Design]) -> float:
    """Estimate the total training time of `designs`, from a few timed steps of each network.

    Sources and runs that several designs share count once. Runs that are already stored are not subtracted.
    """
    timer = _FitTimer()
    seconds: dict[tuple[Any, ...], float] = {}
    for design in designs:
        X, y = design.train_data
        top_level, added_count = len(design.freeze_levels) - 1, design.refinement_count
        # Assume that refinement adds its levels within the last stage, and that all stages cost the same.
        levels = [*design.freeze_levels, *(top_level - 1 + (i + 1) / (added_count + 1) for i in range(added_count))]
        for width, sources in design.group_sources_by_width():
            target = clone(design.target_estimator).set_params(width=width)
            # Runs that differ only in their epochs are trained once, for the larger number.
            params_key = repr(clone(target).set_params(epochs=0))
            for source in filter(None, sources.values()):
                seconds[source.key] = timer.estimate_seconds(source.estimator, source.X, source.y, len(source.y), 0)
            for size in design.train_sizes:
                fit_seconds = timer.estimate_seconds(target, X, y, size, len(design.test_data[1]))
                for source, noise, level in product(sources.values(), design.noise_levels, levels):
                    run_key = source and source.key, params_key, size, noise, level
                    run_seconds = design.scale.repeats * fit_seconds * (1 - level / (top_level + 0.5))
                    seconds[run_key] = max(seconds.get(run_key, 0), run_seconds)
    return sum(seconds.values())


class _FitTimer:
    """Extrapolates the duration of fits from one cached measurement per network, image shape and batch size."""

    def __init__(self) -> None:
        self._seconds_per_image: dict[tuple[Any, ...], float] = {}

    def estimate_seconds(
        self, estimator: TransferClassifier, X: np.ndarray, y: np.ndarray, n_train: int, n_val: int
    ) -> float:
        settings = Settings.from_params(estimator.get_params(deep=False))
        batch_size = resolve_batch_size(settings, n_train, len(set(y)))
        if (key := (estimator.backbone, estimator.width, X.shape[1:], batch_size)) not in self._seconds_per_image:
            self._seconds_per_image[key] = _measure_seconds_per_image(estimator, X, batch_size)
        evaluation_count = np.sum(is_evaluation_epoch(np.arange(1, settings.epochs + 1), settings.eval_every))
        image_count = estimator.epochs * n_train + _EVALUATION_COST_RATIO * evaluation_count * (n_train + n_val)
        return self._seconds_per_image[key] * float(image_count)


def _measure_seconds_per_image(estimator: TransferClassifier, X: np.ndarray, batch_size: int) -> float:
    """Return the training time per image in the fastest of a few short epochs, which excludes the warm-up."""
    indices = np.arange(_TIMED_BATCH_COUNT * batch_size)
    params = {"batch_size": batch_size, "epochs": _TIMED_EPOCH_COUNT, "eval_every": 1, "verbose": False, "head": "new"}
    history = clone(estimator).set_params(**params).fit(X[indices % len(X)], indices % 2).history_
    return float(history["seconds"].min()) / len(indices) / (1 + _EVALUATION_COST_RATIO)
