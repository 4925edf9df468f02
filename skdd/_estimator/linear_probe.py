"""The initial weights of the output layer: a linear probe on the network's features, or the source's own head.

The probe is a logistic regression. The source's head is kept, and its rows reordered, if it matches the new labels.
"""

import hashlib
import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from skdd._config.run_keys import get_stages_key
from skdd._config.run_spec import LinearHead, RunSpec
from skdd._config.settings import Head, Settings, SettingScope, is_integer
from skdd._data.pixels import compute_mean_and_std
from skdd._data.sample_source import select_samples
from skdd._data.transforms import Preprocessing
from skdd._data.validation import get_resize_transform
from skdd._estimator.builder import make_net, prepare_network
from skdd._estimator.losses import compute_class_margins, compute_class_weights
from skdd._training.context import seed_generators
from skdd._training.devices import resolve_device
from skdd._training.inference import infer_chunks
from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import atomic_write, to_record
from skdd._utils.progress import ProgressBar
from skdd.backbones import StagedModel, get_module_labels

# Each output layer's number of inputs, and whether it has a bias.
_LayerShapes = list[tuple[int, bool]]

# The bias of a class without samples starts this far below the lowest other bias.
_ABSENT_CLASS_LOGIT_OFFSET = 10.0
# The relative tolerance between stored features and those recomputed in another batch or on another device.
_FEATURE_TOLERANCE = {"float32": 1e-3, "bf16": 0.05}
# High enough that the solver stops at its tolerance.
_MAX_ITERATIONS = 15_000
# For the test of whether the source's head predicts the new labels better than chance.
_HEAD_TEST_SAMPLE_COUNT = 256
_SIGNIFICANCE_LEVEL = 1e-3


def resolve_available_device(name: str) -> torch.device:
    """Resolve the device `name`, or return the CPU if there is no GPU.

    A model fitted on a GPU may be loaded on a machine without one, and a sweep's GPUs may be on its workers only.
    """
    return resolve_device(name if torch.cuda.is_available() else "cpu")


def compute_features(
    network: StagedModel,
    preprocessing: Preprocessing,
    X: np.ndarray,
    level: int | None,
    device: torch.device,
    bf16: bool,
    verbose: int | str,
) -> np.ndarray:
    """Return the output of the first `level` stages, or for None the concatenated inputs of the output layers."""
    stage_modules = network.get_stage_modules()
    if level is None:
        stage_modules[-1] = partial(_capture_layer_inputs, network.get_output_modules(), stage_modules[-1])
    elif not is_integer(level, 0, network.top_level):
        raise ValueError(f"level must be None or an integer from 0 to {network.top_level}; got {level!r}.")
    elif level and len(stage_modules) < len(network.stages):
        raise ValueError(f"level must be None or 0 for a backbone that cannot be split into stages; got {level!r}.")
    network.to(device)
    features, count = np.empty(0), 0
    with ProgressBar(len(X), verbose, "features", "sample") as bar:
        for chunk in infer_chunks(stage_modules[:level], preprocessing, X, device, bf16):
            features = features if count else np.empty((len(X), *chunk.shape[1:]), np.float32)
            features[count : count + len(chunk)] = chunk.float().numpy(force=True)
            count += len(chunk)
            bar.update(len(chunk))
    return features


def _capture_layer_inputs(layers: list[Any], last_stage: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """Run `last_stage` on `x`, and return the concatenated inputs of `layers`, averaged over positions or tokens."""
    layer_inputs: dict[nn.Module, Tensor] = {}

    def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        layer_inputs[layer] = values.float().reshape(len(x), -1, values.shape[-1]).mean(1)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_input))
        last_stage(x)
    if not layer_inputs:
        raise ValueError(
            "The backbone uses its output layer's weights without calling it, so its features are unknown."
        )
    # A second head may run only in training.
    return torch.cat(
        [layer_inputs.get(layer, x.new_zeros(len(x), layer.weight.shape[1]).float()) for layer in layers], 1
    )


@dataclass(frozen=True)
class ProbeFeatures:
    """The probe's inputs: a row of `values` for each sample, with the concatenated inputs of the output layers."""

    values: np.ndarray
    layers: _LayerShapes

    def take(self, indices: np.ndarray) -> "ProbeFeatures":
        return replace(self, values=self.values[indices])

    def _split_by_layer(self) -> list[np.ndarray]:
        return np.split(self.values, np.cumsum([width for width, _ in self.layers])[:-1], axis=1)

    def fit_heads(self, spec: RunSpec) -> tuple[LinearHead, ...]:
        """Fit a logistic regression for each output layer. The rows must correspond to `spec.y`."""
        pairs = zip(self._split_by_layer(), self.layers, strict=True)
        return tuple(_fit_regression(X, spec, has_bias) for X, (_, has_bias) in pairs)

    def compute_logits(self, heads: tuple[LinearHead, ...]) -> np.ndarray:
        """Return the mean of the logits of `heads`, as a model with several heads does."""
        return np.mean(
            [X @ head.weight.T + head.bias for X, head in zip(self._split_by_layer(), heads, strict=True)], 0
        )


def _fit_regression(X: np.ndarray, spec: RunSpec, has_bias: bool) -> LinearHead:
    """Fit a logistic regression on the features `X`, and return it as the weights of a linear layer.

    The features are scaled to a total variance of 1, so that `probe_C` means the same for every backbone.
    """
    weights = compute_class_weights(spec)
    weights = np.ones(len(X)) if weights is None else weights[spec.y]
    X, y, weights = X[weights > 0].astype(np.float64), spec.y[weights > 0], weights[weights > 0]
    center = X.mean(0) * has_bias
    X -= center
    scale, present_classes = np.linalg.norm(X) / np.sqrt(len(X)) or 1.0, np.unique(y)
    X /= scale
    weight, bias = np.zeros((len(spec.classes), X.shape[1])), np.zeros(len(spec.classes))
    if len(present_classes) > 1:
        # For two classes, scikit-learn fits the difference of the logits, which doubles the penalty.
        is_binary = len(present_classes) == 2
        penalty = 1 / (spec.settings.probe_C * (1 + is_binary))
        model = LogisticRegression(alpha=penalty, fit_intercept=has_bias, max_iter=_MAX_ITERATIONS)
        if (padding := 2 * len(present_classes) - len(y)) > 0:
            # scikit-learn warns about fewer than two samples per class on average. Pad with zero-weight samples.
            X, y, weights = (
                np.pad(X, ((0, padding), (0, 0))),
                np.pad(y, (0, padding), "edge"),
                np.pad(weights, (0, padding)),
            )
        model.fit(X, y, sample_weight=weights)
        logit_factors = np.array([-0.5, 0.5] if is_binary else [1.0])
        weight[present_classes], bias[present_classes] = (
            logit_factors[:, None] * model.coef_ / scale,
            logit_factors * model.intercept_,
        )
    # The loss subtracts the class margins, so training starts from the regression's own logits.
    bias += compute_class_margins(spec)
    bias[np.setdiff1d(np.arange(len(bias)), present_classes)] = bias[present_classes].min() - _ABSENT_CLASS_LOGIT_OFFSET
    return LinearHead(weight, (bias - weight @ center) * has_bias)


@dataclass
class _FeatureTable:
    """A cache of one network's features, keyed by the hash of each sample so that all folds and subsets share it."""

    path: Path | None
    layers: _LayerShapes = field(default_factory=list)
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    #: True for rows that a library's model computed in an earlier process. Its code may have changed since.
    needs_verification: bool = False

    def load(self) -> None:
        """Read the table from `path`. A missing or corrupt file leaves it empty."""
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            if self.path is not None:
                with np.load(self.path, allow_pickle=False) as file:
                    self.layers = [(width, bool(has_bias)) for width, has_bias in file["layers"].tolist()]
                    self.rows = dict(zip(file["samples"].tolist(), file["values"], strict=True))

    def save(self) -> None:
        if self.path is not None:
            with atomic_write(self.path) as file:
                np.savez(file, layers=self.layers, samples=list(self.rows), values=np.stack(list(self.rows.values())))


class LinearProbeFitter:
    """Fits the probes of any number of runs. It caches their features in memory, and in `directory` if that is set."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self._tables: dict[Hashable, _FeatureTable] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cache. Workers receive fitted heads, and need no features."""
        return LinearProbeFitter, ()

    def attach_probe(self, spec: RunSpec) -> RunSpec:
        """Return `spec` with its fitted probe if its head is "probe", and otherwise unchanged."""
        if spec.resolved.head != "probe":
            return spec
        heads = self.get_features(spec, spec.samples.X).fit_heads(spec)
        return replace(spec, resolved=replace(spec.resolved, probe=heads))

    def get_features(self, spec: RunSpec, X: np.ndarray) -> ProbeFeatures:
        """Return the features of `X` in the initial network of `spec`, and compute those that are not cached."""
        table, settings = self._get_table(spec), spec.settings
        hashes = [hashlib.sha256(sample.tobytes()).hexdigest()[:32] for sample in X]
        get_network = cache(lambda: prepare_network(spec))

        def compute_rows(samples: np.ndarray) -> np.ndarray:
            device, bf16 = resolve_available_device(settings.device), spec.resolved.precision == "bf16"
            return compute_features(*get_network(), samples, None, device, bf16, settings.verbose)

        if table.needs_verification and (indices := [i for i, key in enumerate(hashes) if key in table.rows][:2]):
            expected, table.needs_verification = np.stack([table.rows[hashes[i]] for i in indices]), False
            actual = compute_rows(X[indices])
            tolerance = _FEATURE_TOLERANCE[spec.resolved.precision] * np.linalg.norm(expected)
            if actual.shape != expected.shape or np.linalg.norm(actual - expected) > tolerance:
                table.rows.clear()
        if missing := {key: i for i, key in enumerate(hashes) if key not in table.rows}:
            values = compute_rows(X if len(missing) == len(X) else select_samples(X, np.array(list(missing.values()))))
            if not np.isfinite(values).all():
                raise ValueError("The features of X are not finite. Check that X is scaled like the source's inputs.")
            table.layers = [
                (layer.weight.shape[1], layer.bias is not None) for layer in get_network()[0].get_output_modules()
            ]
            table.rows |= zip(missing, values, strict=True)
            table.save()
        return ProbeFeatures(np.stack([table.rows[key] for key in hashes]), table.layers)

    def _get_table(self, spec: RunSpec) -> _FeatureTable:
        """Return the table for the network and the preprocessing of `spec`, which is loaded on first use."""
        settings, normalize = spec.settings, spec.resolved.normalize
        input_key = (
            compute_mean_and_std(spec.samples.X) if normalize == "data" else normalize,
            spec.resolved.precision,
            spec.samples.X.shape[1:],
            settings.random_state if settings.source_weights is None or settings.transfer_level is not None else None,
        )
        resize_transform = get_resize_transform(settings, spec.samples.inputs)
        if (table_key := (get_stages_key(spec), input_key, resize_transform)) not in self._tables:
            path = None
            # The features of a user's module are not stored, since its code may change.
            if self.directory is not None and isinstance(settings.backbone, str):
                model = settings.library_model
                model_key = model and (model.shape, model.config, to_record(resize_transform))
                name = compute_content_hash(
                    stages=settings.select_by_scope(SettingScope.STAGES), reading=input_key, framing=model_key
                )
                path = self.directory / f"{name}.npz"
            table = self._tables[table_key] = _FeatureTable(path)
            table.load()
            table.needs_verification = bool(table.rows and settings.library_model)
        return self._tables[table_key]


def resolve_head(
    settings: Settings, classes: np.ndarray, names: np.ndarray | None, make_trial_spec: Callable[[], RunSpec]
) -> Head:
    """Resolve the setting `head` to "new", "probe", "keep", or a permutation of the rows of the source's head.

    `make_trial_spec` returns a run with the source's head and without label noise. It is called only if the class
    names do not decide whether that head fits the task.
    """
    source, backbone = settings.source_weights, settings.backbone
    if settings.head not in ("auto", "keep"):
        return settings.head
    labels = (classes if names is None else names).tolist()
    if source is None:
        if settings.head == "auto" or isinstance(backbone, str):
            return "new"
        return _match_head_rows(get_module_labels(backbone) or [], labels)
    metadata = source.about
    source_labels = metadata.get("class_names") or metadata.get("classes") or []
    has_same_classes = metadata.get("classes") == classes.tolist()
    # As in `score`, the same classes are the same labels unless both tasks name them.
    are_both_named = names is not None and "class_names" in metadata
    head: Head = "keep" if has_same_classes and not are_both_named else _match_head_rows(source_labels, labels)
    if settings.head == "keep":
        return head
    has_same_labels = sorted(map(str, source_labels)) == sorted(map(str, labels))
    if _are_descriptive_names(source_labels) and _are_descriptive_names(labels):
        return head if has_same_labels else "new"
    return head if (has_same_classes or has_same_labels) and _is_head_predictive(make_trial_spec(), head) else "new"


def _match_head_rows(source_labels: list[Any], labels: list[Any]) -> Head:
    """Return the row of the source's head for each of `labels`, or "keep" if the order does not change.

    A label matches by its exact name, or else ignoring case, or else takes a remaining row. Numbers are matched only
    if both tasks have the same ones.
    """
    source_texts, texts = list(map(str, source_labels)), list(map(str, labels))
    are_descriptive = _are_descriptive_names(source_labels) and _are_descriptive_names(labels)
    if len(source_texts) != len(texts) or not (are_descriptive or sorted(source_texts) == sorted(texts)):
        return "keep"
    rows: dict[int, int] = {}
    for get_key in (str, lambda text: text.strip().casefold(), lambda text: ""):
        unmatched_rows: dict[str, deque[int]] = defaultdict(deque)
        for row in sorted(set(range(len(texts))).difference(rows.values())):
            unmatched_rows[get_key(source_texts[row])].append(row)
        for index, text in enumerate(texts):
            if index not in rows and unmatched_rows[get_key(text)]:
                rows[index] = unmatched_rows[get_key(text)].popleft()
    order = tuple(rows[index] for index in range(len(texts)))
    return "keep" if order == tuple(range(len(texts))) else order


def _are_descriptive_names(labels: list[object]) -> bool:
    """Return whether `labels` are strings that differ in more than a number, unlike "class_0" and "class_1"."""
    return (
        all(isinstance(label, str) for label in labels)
        and len({re.sub(r"[\d.+-]", "", str(label)) for label in labels}) > 1
    )


def _is_head_predictive(spec: RunSpec, head: Head) -> bool:
    """Return whether the source's head predicts `spec.y` better than chance, and as well as any permutation of it."""
    settings = replace(spec.settings, freeze_level=0.0, callbacks=(), precision="float32", optimizer=torch.optim.SGD)
    n_classes = len(spec.classes)
    indices = np.random.default_rng(0).permutation(len(spec.y))[:_HEAD_TEST_SAMPLE_COUNT]
    network, preprocessing = prepare_network(
        replace(spec, settings=settings, resolved=replace(spec.resolved, head=head))
    )
    net = make_net(settings, network, preprocessing, n_classes, torch.device("cpu"))
    with seed_generators(0):
        y, predicted = spec.y[indices], net.compute_logits(spec.samples.X[indices]).argmax(1)
    chance_accuracy = np.bincount(y, minlength=n_classes) @ np.bincount(predicted, minlength=n_classes) / len(y) ** 2
    correct_count = int((y == predicted).sum())
    # Find the best permutation on the even samples and score it on the odd ones, so that it cannot overfit.
    counts = np.eye(n_classes) / 2
    np.add.at(counts, (predicted[::2], y[::2]), 1)
    order = linear_sum_assignment(counts, maximize=True)[1]
    is_correct, is_permuted_correct = (predicted == y)[1::2], (order[predicted] == y)[1::2]
    gain_count, loss_count = (is_permuted_correct & ~is_correct).sum(), (is_correct & ~is_permuted_correct).sum()
    return bool(
        binom.sf(correct_count - 1, len(y), chance_accuracy) < _SIGNIFICANCE_LEVEL
        and gain_count <= loss_count + np.sqrt(gain_count + loss_count)
    )
