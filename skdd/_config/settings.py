"""A TransferClassifier's parameters as one frozen, validated record, with the scope of each one's effect."""

import copy
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from skorch.callbacks import Callback

from skdd._config.callbacks import strip_callback_names
from skdd._config.image_transform import ImageTransform
from skdd.backbones import ModelProvider, Weights, check_input_size, find_model_provider, resolve_source, resolve_width

MAX_EPOCHS = 1_000_000
OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
#: As in skorch, a parameter with one of these prefixes is passed to that object.
NESTED_PREFIXES = ("optimizer__", "criterion__", "callbacks__")
_RESERVED_COLUMN = re.compile(r"epoch|seconds|dur|batches|.*_best|(train|val|valid)_(loss|error.*|acc|batch_count)")

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
Precision = Literal["bf16", "float32"]
# What precision="auto" means on a machine or in a store. On a CPU, only networks of some size gain from bf16.
AutoPrecision = Literal["bf16", "float32", "bf16-if-large"]
# A tuple is a kept head whose source orders its labels differently. It has the source's row for each class.
Head = Literal["keep", "new", "probe"] | tuple[int, ...]
EvalEvery = int | Literal["log"]


class SettingScope(Flag):
    """What a setting affects. Two runs share a computation if their settings in its scope are equal."""

    #: Only how long a run lasts, where it runs, or how fast. Such a setting is no part of a stored key.
    NO_RESULT = 0
    #: How X is read into arrays.
    SAMPLES = auto()
    #: Which samples make a batch, and how they are augmented.
    BATCHES = auto()
    #: What the frozen stages compute.
    STAGES = auto()
    #: Anything else about the result.
    TRAINING = auto()


@dataclass(frozen=True)
class NotSaved:
    """In a loaded model, the placeholder for a parameter that a file cannot hold. A refit with it raises."""

    description: str


@dataclass(frozen=True)
class _Constraint:
    """The values that a parameter accepts, their description for an error, and their conversion to one form."""

    accepts: Callable[[Any], bool]
    description: str
    convert: Callable[[Any], Any] = lambda value: value


def is_integer(value: Any, low: float = 0, high: float = math.inf) -> bool:
    return isinstance(value, Integral) and is_number(value, low, high)


def is_number(value: Any, low: float = 0, high: float = math.inf) -> bool:
    return (
        isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and low <= float(value) <= high
    )


def to_normalization(value: Any) -> Normalization:
    mean, std = (tuple(np.atleast_1d(np.asarray(part, dtype=float)).tolist()) for part in value)
    return mean, std


def _is_normalization(value: Any) -> bool:
    try:
        mean, std = map(np.array, to_normalization(value))
    except (TypeError, ValueError):
        return False
    return mean.ndim == std.ndim == 1 and bool(np.isfinite([*mean, *std]).all() and (std > 0).all())


def _make_choice(*options: Any, otherwise: _Constraint | None = None) -> _Constraint:
    """A constraint that accepts each of `options`, and what `otherwise` accepts."""

    def is_listed(value: Any) -> bool:
        return (value is None or isinstance(value, str | bool | np.bool_)) and value in options

    return _Constraint(
        lambda value: is_listed(value) or bool(otherwise and otherwise.accepts(value)),
        " or ".join([*map(repr, options), *([otherwise.description] if otherwise else [])]),
        lambda value: otherwise.convert(value) if otherwise and not is_listed(value) else options[options.index(value)],
    )


def _draw_seed(random_state: int | np.random.RandomState | None) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return int(np.random.default_rng().integers(2**31) if random_state is None else random_state)


def _to_stage_names(stages: Any) -> tuple[str | tuple[str, ...], ...]:
    return tuple(entry if isinstance(entry, str) else tuple(entry) for entry in stages)


def _to_weight_pairs(weights: Mapping[Any, float]) -> tuple[tuple[Any, float], ...]:
    pairs = ((key.item() if isinstance(key, np.generic) else key, float(value)) for key, value in weights.items())
    return tuple(sorted(pairs, key=repr))


_ANY = _Constraint(lambda v: True, "")
_COUNT = _Constraint(lambda v: is_integer(v, 1), "a positive integer", int)
_BACKBONE = _Constraint(lambda v: isinstance(v, str | torch.nn.Module), "a name or an nn.Module instance")
_LEVEL = _Constraint(is_number, "a number from 0 to the backbone's top level", float)
_EPOCHS = _Constraint(lambda v: is_integer(v, 0, MAX_EPOCHS), f"an integer from 0 to {MAX_EPOCHS:,}", int)
_STAGES = _Constraint(
    lambda v: isinstance(v, list | tuple) and all(isinstance(entry, str | list | tuple) for entry in v),
    "a list of module names",
    _to_stage_names,
)
_POSITIVE = _Constraint(lambda v: is_number(v) and v > 0, "a positive number", float)
_OPTIMIZER = _Constraint(
    lambda v: v in OPTIMIZERS if isinstance(v, str) else callable(v),
    f"one of {list(OPTIMIZERS)} or a torch optimizer",
    lambda v: OPTIMIZERS[v] if isinstance(v, str) else v,
)
_CRITERION = _Constraint(
    lambda v: v is None or isinstance(v, torch.nn.Module) or (isinstance(v, type) and issubclass(v, torch.nn.Module)),
    "None, or a torch loss module or its class",
    lambda v: None if v is torch.nn.CrossEntropyLoss else v,
)
_PATTERNS = _Constraint(
    lambda v: isinstance(v, str) or (isinstance(v, list | tuple) and all(isinstance(entry, str) for entry in v)),
    "'all', 'bias', 'norm', a glob pattern of parameter names, or a list of those",
    lambda v: (v,) if isinstance(v, str) else tuple(sorted(set(map(str, v)))),
)
_FRACTION = _Constraint(lambda v: is_number(v, 0, 1), "a number from 0 to 1", float)
_RANK = _Constraint(lambda v: is_integer(v, 0, 4096), "an integer from 0 to 4,096", int)
_METRICS = _Constraint(
    lambda v: (
        isinstance(v, Mapping)
        and all(isinstance(name, str) and callable(v[name]) and not _RESERVED_COLUMN.fullmatch(name) for name in v)
    ),
    "a dict of functions of the module, under names that history_ does not use",
    lambda v: tuple(sorted(v.items(), key=lambda item: item[0])) or None,
)
_NON_NEGATIVE = _Constraint(is_number, "a number of at least 0", float)
_TRANSFORM = _Constraint(
    lambda v: callable(v) and not isinstance(v, type),
    "one transform instance, such as torchvision.transforms.v2.Compose([...])",
    ImageTransform.from_function,
)
_NORMALIZATION = _Constraint(_is_normalization, "(mean, std > 0)", to_normalization)
_SHAPE = _Constraint(
    lambda v: isinstance(v, tuple | list) and len(v) in (2, 3) and all(is_integer(length, 1) for length in v),
    "a shape such as (8, 8) or (3, 32, 32)",
    lambda v: tuple(map(int, v)),
)
_PIXEL_COUNT = _Constraint(lambda v: is_integer(v, 8, 4096), "a number of pixels from 8 to 4,096", int)
_CLASS_WEIGHTS = _Constraint(
    lambda v: isinstance(v, Mapping) and all(map(is_number, v.values())),
    "a dict of a weight of at least 0 for each label",
    _to_weight_pairs,
)
_MEGABYTES = _Constraint(is_number, "a number of megabytes", float)
_CALLBACKS = _Constraint(
    lambda v: v is None or isinstance(v, list | tuple), "None or a list of skorch callbacks", lambda v: tuple(v or ())
)
_DIRECTORY = _Constraint(
    lambda v: isinstance(v, str | os.PathLike), "the path of a directory", lambda v: Path(v).expanduser()
)
_SEED = _Constraint(
    lambda v: v is None or is_integer(v) or isinstance(v, np.random.RandomState),
    "None, an integer of at least 0 or a RandomState",
    _draw_seed,
)
_VERBOSITY = _Constraint(is_integer, "an integer", int)


def _define_setting(default: Any, scope: SettingScope, constraint: _Constraint) -> Any:
    return field(default=default, metadata={"scope": scope, "constraint": constraint})


@dataclass(frozen=True)
class Settings:
    """A field for each parameter of TransferClassifier, which explains them.

    A stored key leaves out the fields that are at their default here. So a new field keeps every stored run if its
    default does what skdd did before, and a default here must never change, even if the estimator's does.
    """

    backbone: str | torch.nn.Module = _define_setting("resnet18", SettingScope.SAMPLES | SettingScope.STAGES, _BACKBONE)
    source_weights: Weights | None = _define_setting(None, SettingScope.STAGES, _ANY)
    freeze_level: float = _define_setting(0.0, SettingScope.TRAINING, _LEVEL)
    epochs: int = _define_setting(100, SettingScope.NO_RESULT, _EPOCHS)
    width: int | None = _define_setting(None, SettingScope.STAGES, _make_choice(None, otherwise=_COUNT))
    stages: tuple[str | tuple[str, ...], ...] | None = _define_setting(
        None, SettingScope.STAGES, _make_choice(None, otherwise=_STAGES)
    )
    lr: float = _define_setting(3e-4, SettingScope.TRAINING, _POSITIVE)
    optimizer: Callable[..., torch.optim.Optimizer] = _define_setting(
        torch.optim.Adam, SettingScope.TRAINING, _OPTIMIZER
    )
    weight_decay: float = _define_setting(0.0, SettingScope.TRAINING, _NON_NEGATIVE)
    batch_size: int | Literal["auto", "paper"] = _define_setting(
        "auto", SettingScope.BATCHES, _make_choice("auto", "paper", otherwise=_COUNT)
    )
    augment: Literal["crop", "crop_flip", "photo"] | ImageTransform | None = _define_setting(
        None, SettingScope.BATCHES, _make_choice(None, "crop", "crop_flip", "photo", otherwise=_TRANSFORM)
    )
    normalize: Normalization | Literal["auto", "data"] | None = _define_setting(
        "auto", SettingScope.STAGES, _make_choice("auto", "data", None, otherwise=_NORMALIZATION)
    )
    image_shape: tuple[int, ...] | None = _define_setting(
        None, SettingScope.SAMPLES | SettingScope.STAGES, _make_choice(None, otherwise=_SHAPE)
    )
    input_size: int | None = _define_setting(
        None, SettingScope.SAMPLES | SettingScope.STAGES, _make_choice(None, otherwise=_PIXEL_COUNT)
    )
    resize: Literal["auto", "crop", "pad", "squash"] = _define_setting(
        "auto", SettingScope.SAMPLES | SettingScope.STAGES, _make_choice("auto", "crop", "pad", "squash")
    )
    head: Head | Literal["auto"] = _define_setting(
        "auto", SettingScope.TRAINING, _make_choice("auto", "keep", "new", "probe")
    )
    probe_C: float = _define_setting(10.0, SettingScope.TRAINING, _POSITIVE)
    frozen_norm: Literal["fixed", "adapt"] = _define_setting(
        "fixed", SettingScope.TRAINING, _make_choice("fixed", "adapt")
    )
    train_norm: Literal["adapt", "fixed"] = _define_setting(
        "adapt", SettingScope.TRAINING, _make_choice("adapt", "fixed")
    )
    class_weight: tuple[tuple[Any, float], ...] | Literal["balanced"] | None = _define_setting(
        None, SettingScope.TRAINING, _make_choice(None, "balanced", otherwise=_CLASS_WEIGHTS)
    )
    class_margin: float = _define_setting(0.0, SettingScope.TRAINING, _NON_NEGATIVE)
    eval_every: EvalEvery = _define_setting(1, SettingScope.TRAINING, _make_choice("log", otherwise=_COUNT))
    device: str = _define_setting("auto", SettingScope.NO_RESULT, _Constraint(_ANY.accepts, "", str))
    precision: Precision | Literal["auto"] = _define_setting(
        "auto", SettingScope.STAGES, _make_choice("auto", "bf16", "float32")
    )
    compile: bool | Literal["auto"] = _define_setting("auto", SettingScope.NO_RESULT, _make_choice("auto", True, False))
    cache_size: float | Literal["auto"] = _define_setting(
        "auto", SettingScope.NO_RESULT, _make_choice("auto", otherwise=_MEGABYTES)
    )
    callbacks: tuple[Any, ...] = _define_setting((), SettingScope.TRAINING, _CALLBACKS)
    warm_start: bool = _define_setting(False, SettingScope.NO_RESULT, _make_choice(True, False))
    checkpoint: Path | None = _define_setting(None, SettingScope.NO_RESULT, _make_choice(None, otherwise=_DIRECTORY))
    random_state: int = _define_setting(0, SettingScope.BATCHES, _SEED)
    verbose: int | Literal["auto"] = _define_setting(
        "auto", SettingScope.NO_RESULT, _make_choice("auto", True, False, otherwise=_VERBOSITY)
    )
    criterion: Any = _define_setting(None, SettingScope.TRAINING, _CRITERION)
    trainable: tuple[str, ...] = _define_setting(("all",), SettingScope.TRAINING, _PATTERNS)
    trainable_fraction: float | None = _define_setting(
        None, SettingScope.TRAINING, _make_choice(None, otherwise=_FRACTION)
    )
    lora_rank: int | None = _define_setting(None, SettingScope.TRAINING, _make_choice(None, otherwise=_RANK))
    transfer_level: float | None = _define_setting(None, SettingScope.STAGES, _make_choice(None, otherwise=_LEVEL))
    module_metrics: tuple[tuple[str, Any], ...] | None = _define_setting(
        None, SettingScope.TRAINING, _make_choice(None, otherwise=_METRICS)
    )
    #: The ``optimizer__*`` and ``criterion__*`` parameters, as sorted pairs without their prefix.
    optimizer_params: tuple[tuple[str, Any], ...] = _define_setting((), SettingScope.TRAINING, _ANY)
    criterion_params: tuple[tuple[str, Any], ...] = _define_setting((), SettingScope.TRAINING, _ANY)
    #: Not a parameter: a library's backbone as `from_params` found it, so later edits of its files have no effect.
    published_model: ModelProvider | None = _define_setting(None, SettingScope.NO_RESULT, _ANY)

    @classmethod
    def from_params(cls, params: Mapping[str, Any], fitted_model: ModelProvider | None = None) -> Self:
        """Validate an estimator's parameters, read its source and draw its seed. A subclass's additions are ignored.

        `fitted_model` is the `published_model` of an earlier fit, which replaces a new lookup of the same backbone.
        """
        for name in (name for name, value in params.items() if isinstance(value, NotSaved)):
            raise ValueError(
                f"This model was loaded from a file, which does not hold its {name} ({params[name].description}). Set "
                f"{name} again before fitting"
                + (", or continue with warm_start=True." * (name == "source_weights") or ".")
            )
        values = {}
        for setting in fields(cls):
            name, constraint = setting.name, setting.metadata["constraint"]
            value = params.get(f"optimizer__{name}" if _is_alias(params, name) else name, setting.default)
            if not constraint.accepts(value):
                raise ValueError(f"{name} must be {constraint.description}; got {value!r}.")
            values[name] = constraint.convert(value)
        settings = cls(**values)._add_nested_params(params)
        if settings.checkpoint is not None and not is_integer(params.get("random_state", 0)):
            raise ValueError("checkpoint needs an integer random_state: only a run with the same seed can be resumed.")
        settings = replace(settings, published_model=fitted_model)
        model = settings._find_published_model()  # Raises for an unknown name.
        check_input_size(model, settings.input_size)
        source = resolve_source(settings.backbone, settings.source_weights)
        if model is not None and model is not fitted_model:
            model = model.adopt_source_config(source)
        width = resolve_width(settings.backbone, settings.width, source)
        return replace(settings, source_weights=source, width=width, published_model=model)._normalize_capacity()

    def _normalize_capacity(self) -> Self:
        """Check the combination of the settings that limit capacity, and give equivalent ones the same form."""
        fraction = None if self.trainable_fraction == 1 else self.trainable_fraction
        if fraction is not None and self.lora_rank is not None:
            raise ValueError(f"trainable_fraction={fraction:g} and lora_rank={self.lora_rank} exclude each other.")
        if self.transfer_level is None or (self.source_weights is None and isinstance(self.backbone, str)):
            return replace(self, trainable_fraction=fraction, transfer_level=None)
        if self.head == "keep":
            raise ValueError(f"transfer_level={self.transfer_level:g} transfers no head, so head cannot be 'keep'.")
        return replace(self, trainable_fraction=fraction, head="new" if self.head == "auto" else self.head)

    def remove_masks(self) -> Self:
        """The same settings without `trainable`, `trainable_fraction` and `lora_rank`."""
        return replace(self, trainable=Settings.trainable, trainable_fraction=None, lora_rank=None)

    def _add_nested_params(self, params: Mapping[str, Any]) -> Self:
        """Apply the ``optimizer__*``, ``criterion__*`` and ``callbacks__*`` entries of `params`."""
        optimizer_params, criterion_params, callback_params = (
            {name.removeprefix(prefix): params[name] for name in sorted(params) if name.startswith(prefix)}
            for prefix in NESTED_PREFIXES
        )
        optimizer_params = {name: value for name, value in optimizer_params.items() if not _is_alias(params, name)}
        # skorch itself interprets `param_groups`.
        _check_arguments("optimizer", self.optimizer, optimizer_params.keys() - {"param_groups"})
        criterion = self.criterion or torch.nn.CrossEntropyLoss
        _check_arguments("criterion", criterion if isinstance(criterion, type) else type(criterion), criterion_params)
        has_class_weights = self.class_weight is not None or self.class_margin
        if has_class_weights and (self.criterion is not None or criterion_params.keys() - {"label_smoothing"}):
            raise ValueError(
                "class_weight and class_margin need the default criterion, with no criterion__* parameter other than "
                "label_smoothing. For another criterion, pass its own weights as criterion__weight."
            )
        return replace(
            self,
            optimizer_params=tuple(optimizer_params.items()),
            criterion_params=tuple(criterion_params.items()),
            callbacks=_apply_callback_params(self.callbacks, callback_params) if callback_params else self.callbacks,
        )

    def _find_published_model(self) -> ModelProvider | None:
        if self.published_model is not None and self.published_model.backbone == self.backbone:
            return self.published_model
        return find_model_provider(self.backbone)

    @property
    def library_model(self) -> ModelProvider | None:
        """The backbone with its preprocessing, if it is one of timm, torchvision or transformers."""
        model = self._find_published_model()
        return model and model.resize_input(self.input_size)

    @property
    def has_user_code(self) -> bool:
        """Whether training executes objects from the user, which may have state."""
        has_custom_parts = self.has_custom_optimizer or self.has_custom_criterion or self.has_transform
        return bool(self.callbacks) or not isinstance(self.backbone, str) or has_custom_parts

    @property
    def has_transform(self) -> bool:
        return isinstance(self.augment, ImageTransform)

    @property
    def has_masks(self) -> bool:
        return self.trainable != Settings.trainable or (self.trainable_fraction, self.lora_rank) != (None, None)

    @property
    def has_custom_optimizer(self) -> bool:
        return self.optimizer not in OPTIMIZERS.values()

    @property
    def has_custom_criterion(self) -> bool:
        """Whether the criterion comes from outside torch."""
        return self.criterion is not None and not getattr(self.criterion, "__module__", "").startswith("torch.nn.")

    def select_by_scope(self, scope: SettingScope) -> dict[str, Any]:
        """The settings that affect any part of `scope`, by name."""
        return {
            setting.name: getattr(self, setting.name) for setting in fields(self) if setting.metadata["scope"] & scope
        }


def _apply_callback_params(entries: tuple[Any, ...], params: Mapping[str, Any]) -> tuple[Any, ...]:
    """The callbacks with skorch's ``callbacks__NAME`` and ``callbacks__NAME__PARAMETER`` applied to copies of them.

    The keys of `params` lack the prefix. As in skorch, a callback without a name has that of its class, with a
    number if the class occurs twice, and None removes a callback.
    """
    names = [
        entry[0] if isinstance(entry, tuple) else getattr(entry, "__name__", type(entry).__name__) for entry in entries
    ]
    names = [f"{name}_{names[:i].count(name) + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
    for key in (key for key in params if key.partition("__")[0] not in names):
        raise ValueError(f"callbacks__{key} names no callback. The names in callbacks are {names}.")
    callbacks = []
    for name, callback in zip(names, strip_callback_names(entries), strict=True):
        callback = params.get(name, callback)
        options = {key.partition("__")[2]: value for key, value in params.items() if key.startswith(f"{name}__")}
        if options and isinstance(callback, Callback):
            callback = copy.copy(callback)
            callback.set_params(**options)
        elif options and isinstance(callback, type):
            callback = callback(**options)
        elif options:
            raise ValueError(f"callbacks__{name}__* needs a callback or its class; got {callback!r}.")
        callbacks += [] if callback is None else [(name, callback)]
    return tuple(callbacks)


def _is_alias(params: Mapping[str, Any], name: str) -> bool:
    """Whether `params` sets `lr` or `weight_decay` under the optimizer's prefix, which takes precedence.

    A custom optimizer gets its weight decay directly, because a value of 0 must override that of a partial.
    """
    is_standard = isinstance(params.get("optimizer"), str) or params.get("optimizer") in OPTIMIZERS.values()
    return f"optimizer__{name}" in params and (name == "lr" or (name == "weight_decay" and is_standard))


def _check_arguments(prefix: str, factory: Callable[..., Any], names: Collection[str]) -> None:
    """Raise ValueError unless `factory` accepts keyword arguments with these `names`."""
    for name in sorted(names):
        try:
            inspect.signature(factory).bind_partial(**{name: None})
        except TypeError:
            raise ValueError(
                f"{prefix}__{name} is not a parameter of {getattr(factory, '__name__', factory)}."
            ) from None


def resolve_seed(random_state: Any) -> int:
    if not _SEED.accepts(random_state):
        raise ValueError(f"random_state must be {_SEED.description}; got {random_state!r}.")
    return _draw_seed(random_state)
