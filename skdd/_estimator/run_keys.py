"""The part of a run key that describes the network, and the execution that verifies code from outside skdd.

Verification runs on the CPU in float32, on a few of the real samples, so it gives the same values on any machine.
"""

import copy
import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import Any

import numpy as np
import torch

from skdd._config.callbacks import has_side_effects, make_callbacks, strip_callback_names
from skdd._config.run_keys import Description, describe_settings, describe_value
from skdd._config.run_spec import RunSpec, Samples
from skdd._config.settings import Head, Settings
from skdd._data.augmentation import TransformAugmentation
from skdd._data.labels import encode_labels
from skdd._data.sample_source import is_on_disk
from skdd._data.validation import get_resize_transform
from skdd._estimator.builder import LazySamples, build_model, resolve_settings, start_run
from skdd._storage.migrations import describe_changed_behavior
from skdd._storage.verification import REPORTED, VerificationRecords
from skdd._training.feature_cache import transform_images
from skdd._training.run import Run
from skdd._training.trainer import Job, train_jobs
from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import to_record
from skdd._utils.snapshots import MutationDetector
from skdd.backbones import ResizeTransform, StagedModel, extract_logits

# A change that a callback makes after one epoch shows in the next, and an optimizer's momentum from the second step.
_EPOCH_COUNT = 3
_MAX_SAMPLE_COUNT = 256
# A larger learning rate would amplify the rounding differences between machines.
_FIXED_SETTINGS = {"lr": 1e-4, "device": "cpu", "precision": "float32", "compile": False, "verbose": False}
_DEFAULT_SETTINGS = ("epochs", "batch_size", "augment", "class_weight", "class_margin", "eval_every", "random_state")


def list_external_code(settings: Settings) -> list[str]:
    """The names of the settings that hold code or configuration from outside skdd, and can change a result."""
    is_external = {
        "backbone": not isinstance(settings.backbone, str) or settings.library_model is not None,
        "optimizer": settings.has_custom_optimizer,
        "criterion": settings.has_custom_criterion,
        "augment": settings.has_transform,
        "module_metrics": bool(settings.module_metrics),
        "callbacks": not all(map(has_side_effects, strip_callback_names(settings.callbacks))),
    }
    return [name for name in is_external if is_external[name]]


def get_verification_settings(settings: Settings, head: Head) -> Settings:
    """The settings to execute. They are equal for runs that differ only in settings that skdd's own code applies."""
    fixed: dict[str, Any] = _FIXED_SETTINGS | {name: getattr(Settings, name) for name in _DEFAULT_SETTINGS}
    if settings.has_transform:
        del fixed["augment"]
    if list_external_code(settings) == ["backbone"]:
        # Level 0 exercises all of a module, and SGD's updates show its gradients.
        fixed |= {"freeze_level": 0.0, "optimizer": torch.optim.SGD, "optimizer_params": ()}
        settings = settings.remove_masks()
    head, weight_decay = "new" if head in ("new", "probe") else "keep", 0.1 * bool(settings.weight_decay)
    return replace(settings, **fixed, head=head, weight_decay=weight_decay)


def execute_on_subset[T](y: np.ndarray, sample_count: int, execute: Callable[[np.ndarray], T]) -> T:
    """Call `execute` with the indices of a few samples from each class in turn, and with more if it raises."""
    order = np.argsort(y, kind="stable")
    order = order[np.argsort(np.arange(len(y)) - np.searchsorted(y[order], y[order]), kind="stable")]
    for count in sorted(count for count in {sample_count, _MAX_SAMPLE_COUNT} if count < len(y)):
        with suppress(Exception):
            return execute(np.sort(order[:count]))
    return execute(np.arange(len(y)))


def measure_first_steps(
    settings: Settings,
    shape: tuple[int, ...],
    y: np.ndarray,
    get_samples: Callable[[Any], Samples],
    validates: bool,
    run_params: dict[str, Any],
) -> dict[str, Any]:
    """Train on a few samples of `shape`, which `get_samples` loads by index, and return named arrays to compare."""

    def measure(indices: np.ndarray) -> dict[str, Any]:
        subset, classes = get_samples(indices), np.unique(y)
        X = subset.X if is_on_disk(subset.X) and len(indices) > _MAX_SAMPLE_COUNT else np.asarray(subset.X)
        labels = encode_labels(y[indices], classes)
        samples = Samples(X, X if validates else None, subset.inputs)
        two_steps: Any = replace(settings, batch_size=min(128, (len(X) + 1) // 2))
        resolved = resolve_settings(two_steps, lambda: samples, len(X), len(classes), two_steps.head, "float32")
        spec = RunSpec(
            settings, resolved, samples, classes, labels, labels if validates else None, run_params=run_params
        )
        # A library's model has no code that depends on the epoch.
        epoch_count = _EPOCH_COUNT if settings.has_user_code else 1
        return _VerificationJob(replace(spec, should_pause=lambda rows: len(rows) >= epoch_count)).measure()

    return execute_on_subset(y, min(max(2**15 // math.prod(shape), 8), 64), measure)


class _VerificationJob(Job):
    """Records what a run computes. It raises StopIteration before ``on_train_end``, where callbacks save files."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._arrays = spec, dict[str, Any]()

    def measure(self) -> dict[str, Any]:
        settings = self._spec.settings
        user_objects = [settings.backbone, settings.optimizer, settings.callbacks]
        with MutationDetector([*user_objects, getattr(settings.augment, "function", None)]), suppress(StopIteration):
            train_jobs([self], torch.device("cpu"), keep_heap=True)
        return self._arrays

    def create_run(self) -> Run:
        settings = self._spec.settings
        callbacks = list(filterfalse(has_side_effects, strip_callback_names(settings.callbacks)))
        # A factory may return a callback with side effects too.
        callbacks = list(filterfalse(has_side_effects, make_callbacks(copy.deepcopy(callbacks))))
        run = start_run(replace(self._spec, settings=replace(settings, callbacks=tuple(callbacks))))
        self._arrays["initial logits"] = run.net.compute_logits(self._spec.samples.X)
        if isinstance(run.augmentation, TransformAugmentation):
            # A few small updates hardly depend on the augmentation, so its output is compared too.
            images = self._spec.samples.X[:_MAX_SAMPLE_COUNT]
            outputs = transform_images(run.augmentation, images, range(len(images)))
            self._arrays["augmented samples"] = np.concatenate([output.numpy().ravel() for output in outputs])
        weights = list(run.network.get_trainable_parameters().values())
        # The gradient of a bias before a normalization layer is rounding noise, which Adam turns into whole steps.
        matrices = [weight for weight in weights if weight.ndim > 1]
        self._initial_weights = {weight: weight.detach().clone() for weight in matrices or weights}
        return run

    def report_progress(self, run: Run) -> None:
        scores = run.get_history().iloc[-1].drop(["epoch", "seconds"]).filter(regex="^(?!(train|val)_(loss|error)$)")
        arrays: dict[str, Any] = {f"{REPORTED} {name}": score for name, score in scores.items()}
        arrays["updates"] = [float((now.detach() - before).norm()) for now, before in self._initial_weights.items()]
        for index, group in enumerate(run.net.optimizer_.param_groups):
            options = group | {"params": sum(weight.numel() for weight in group["params"] if weight.requires_grad)}
            arrays |= {f"{name} {index}": value for name, value in options.items() if type(value) in (int, float)}
        self._arrays |= {f"{name} at epoch {run.epoch}": array for name, array in arrays.items()}

    def save_run(self, run: Run) -> None:
        if run.is_done:
            # In training mode, where that noise cancels.
            run.network.set_mode(True)
            with run.context.enter(), torch.no_grad():
                inputs = run.net.preprocessing.to_function(run.device)(
                    torch.tensor(run.spec.samples.X[:_MAX_SAMPLE_COUNT])
                )
                logits = extract_logits(run.network.forward(inputs))
                loss = run.net.get_loss(logits, torch.tensor(run.spec.y[:_MAX_SAMPLE_COUNT]))
            self._arrays |= {"logits": logits.numpy(), "loss": loss.item()}
            raise StopIteration


class NetworkDescriber:
    """Describes the runs that share the backbone and source of `settings`, the `head`, and the form of `samples`."""

    def __init__(self, settings: Settings, head: Head, samples: LazySamples, y: np.ndarray) -> None:
        self.settings, self.head, self.samples, self.y = settings, head, samples, y

    @cached_property
    def network(self) -> StagedModel:
        return self.build_network(replace(self.settings.remove_masks(), freeze_level=0.0, random_state=0, callbacks=()))

    def build_network(self, settings: Settings, head: Head | None = None) -> StagedModel:
        keep_head = self.head not in ("new", "probe")
        return build_model(settings, self.samples().inputs, len(np.unique(self.y)), keep_head, head)[0]

    @property
    def replaced_tensors(self) -> dict[str, Any]:
        """The tensors of the user's module that training does not start from, because of a source or a new head."""
        has_source, tensors = self.settings.source_weights is not None, self.network.module.state_dict(keep_vars=True)
        return {name: tensors[name] for name in tensors if has_source or name not in self.network.loaded_names}

    @cached_property
    def backbone(self) -> str:
        settings, model = self.settings, self.settings.library_model
        if not isinstance(settings.backbone, str):
            return describe_value("backbone", [self.network.module, self.network.locked_names], self.replaced_tensors)
        if model is None:
            return settings.backbone
        # Fields at their defaults are left out, so that one can be added.
        fields, defaults = map(to_record, (get_resize_transform(settings, self.samples().inputs), ResizeTransform()))
        transform = {name: value for name, value in fields.items() if value != defaults[name]}
        config = f" #{compute_content_hash(config=model.config)}" if model.config else ""
        return f"{settings.backbone} at {model.shape[1:]} with {transform}{config}"

    def describe(self, settings: Settings) -> Description:
        return describe_settings(settings, self.backbone, describe_value) | describe_changed_behavior(self)

    def verify(
        self,
        settings: Settings,
        records: VerificationRecords,
        data: Any,
        get_samples: Callable[[Any], Samples],
        validates: bool,
        run_params: str = "",
    ) -> Description:
        """Execute any external code, and return the key's entry for it. `data` identifies the samples.

        `run_params` is JSON. Callbacks get those of the first run that was verified, so that all runs share a record.
        """
        if not (names := list_external_code(settings)):
            return {}
        # Only a callback sees the validation samples during training.
        settings, validates = get_verification_settings(settings, self.head), validates and "callbacks" in names

        def execute(arguments: str) -> dict[str, Any]:
            shape = (settings.library_model or self.samples().inputs).shape
            return measure_first_steps(settings, shape, self.y, get_samples, validates, json.loads(arguments or "{}"))

        subject = [self.describe(settings), data, validates]
        return {"verified network": records.verify(" or ".join(names), subject, execute, run_params)}
