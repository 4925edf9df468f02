"""Building a run: resolving the "auto" settings for its data, and creating its network and its skorch net."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from skorch.callbacks import Freezer
from skorch.utils import freeze_parameter

from skdd._config.callbacks import make_callbacks, strip_callback_names
from skdd._config.run_spec import InputSpec, ResolvedSettings, RunSpec, Samples, resolve_batch_size
from skdd._config.settings import AutoPrecision, Head, Normalization, Precision, Settings, to_normalization
from skdd._data.augmentation import TransformAugmentation, create_augmentation
from skdd._data.labels import encode_labels
from skdd._data.pixels import compute_mean_and_std
from skdd._data.transforms import Preprocessing
from skdd._data.validation import get_resize_transform
from skdd._estimator.losses import get_criterion_options
from skdd._storage.records import RunState
from skdd._training.context import seed_generators
from skdd._training.devices import resolve_device, should_use_bf16, should_use_channels_last
from skdd._training.feature_cache import transform_images
from skdd._training.run import Run
from skdd._training.skorch_adapter import SkorchAdapter
from skdd._training.state import restore_state
from skdd._utils.hashing import compute_content_hash
from skdd._utils.progress import print_notice
from skdd.backbones import ModelProvider, StagedModel, build_network, extract_logits, restrict_trainable

_PAPER_NETWORKS = ("resnet18", "densenet121", "vit")
# Reading samples may mean fitting a pipeline's steps, so it is deferred until they are needed.
LazySamples = Callable[[], Samples]


@dataclass(frozen=True)
class ModelSummary:
    """What planning needs from a library's model, which is slow to build: its input shape, cost and freeze levels."""

    shape: tuple[int, ...]
    mac_count: int
    levels: list[float]


def summarize_library_model(settings: Settings, n_classes: int) -> ModelSummary | None:
    """The cached summary of a timm, torchvision or transformers backbone. None for any other."""
    model = settings.library_model
    return None if model is None else _compute_summary(model, n_classes, settings.stages)


@lru_cache(256)
def _compute_summary(model: ModelProvider, n_classes: int, stages: Any) -> ModelSummary:
    with seed_generators(0):
        network, shape = build_network(model.backbone, model.shape, n_classes, library_model=model, stages=stages)
    return ModelSummary(shape, network.count_macs(), network.list_levels())


def start_run(spec: RunSpec, *states: RunState) -> Run:
    """Create a run that resumes from the first of `states` that can be restored exactly, or else is at epoch 0."""
    run = _create_run(spec)
    for state in states:
        if restore_state(run, state):
            break
        run.close()
        print_notice(
            f"A run cannot resume at epoch {len(state.history)}, and is trained again: its callbacks, optimizer or "
            "module hold state that a checkpoint cannot restore."
        )
        run = _create_run(spec)
        run.resumable = False
    return run


def _create_run(spec: RunSpec) -> Run:
    settings, device = spec.settings, resolve_device(spec.settings.device)
    network, preprocessing = prepare_network(spec)
    if (
        network.frozen_names
        and settings.freeze_level
        and settings.source_weights is None
        and isinstance(settings.backbone, str)
    ):
        warnings.warn(
            f"freeze_level={settings.freeze_level:g} without source_weights freezes random weights.", stacklevel=5
        )
    if spec.resolved.head == "probe":
        _load_probe(network, spec)
    if not should_use_channels_last(spec.resolved.precision, device):
        network.module.to(memory_format=torch.contiguous_format)
        preprocessing = replace(preprocessing, channels_last=False)
    net = make_net(settings, network, preprocessing, len(spec.classes), device, get_criterion_options(spec))
    net.batch_size = spec.resolved.batch_size
    net.run_params.update(spec.run_params)
    run = Run(spec, net, network)
    run.begin_training()
    return run


@torch.no_grad()
def _load_probe(network: StagedModel, spec: RunSpec) -> None:
    """Copy the linear probe's weights into the output layers."""
    assert spec.resolved.probe is not None, "LinearProbeFitter.attach_probe sets it."
    for layer, head in zip(network.get_output_modules(), spec.resolved.probe, strict=True):
        layer.weight.copy_(torch.tensor(head.weight).reshape_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(torch.tensor(head.bias))


def prepare_network(spec: RunSpec) -> tuple[StagedModel, Preprocessing]:
    """A run's transferred and frozen network, on the CPU, and its preprocessing."""
    if spec.settings.augment and spec.samples.X.ndim == 2:
        raise ValueError("augment needs images, and X has flat rows. Pass image_shape, or augment=None.")
    head = spec.resolved.head
    keep_head = head not in ("new", "probe")
    network, preprocessing = build_model(spec.settings, spec.samples.inputs, len(spec.classes), keep_head, head)
    augmentation = create_augmentation(spec.settings.augment, spec.samples.inputs, preprocessing)
    if isinstance(augmentation, TransformAugmentation):
        # A sweep then reports an unsuitable transform before it trains any run.
        transform_images(augmentation, spec.samples.X[:1], [0])
    return network, replace(preprocessing, normalize=_compute_normalization(spec, preprocessing.shape[0]))


def _compute_normalization(spec: RunSpec, channels: int) -> Normalization | None:
    """The mean and the standard deviation. Raises ValueError if they do not suit the run's samples."""
    normalize, inputs, source = spec.resolved.normalize, spec.samples.inputs, spec.settings.source_weights
    if normalize == "data":
        return compute_mean_and_std(spec.samples.X)
    if normalize is None:
        return None
    expects_pixels = source.about.get("pixels", True) if source and spec.settings.normalize == "auto" else True
    if len(inputs.shape) == 3 and expects_pixels != inputs.pixels:
        actual = "X holds pixels" if inputs.pixels else f"X has values from {inputs.low:.4g} to {inputs.high:.4g}"
        expected = "pixels on the 0-1 or the 0-255 scale" if expects_pixels else "images scaled as the source's were"
        raise ValueError(f"{actual}, but the normalization is for {expected}. Pass those, or set normalize=None.")
    mean, std = normalize
    if not {len(mean), len(std)} <= {1, channels}:
        raise ValueError(f"normalize has {max(len(mean), len(std))} values, for {channels} channels or features.")
    if inputs.pixels and max(mean) > 1:
        raise ValueError(f"normalize is on the 0-1 scale, and its mean is {mean}. Divide mean and std by 255.")
    return normalize


def build_model(
    settings: Settings, inputs: InputSpec, n_classes: int, keep_head: bool, head: Head | None = None
) -> tuple[StagedModel, Preprocessing]:
    """Build the network, and its preprocessing without normalization. Pass `head` if the network will train."""
    # A kept head is new too if the source's does not fit.
    may_draw_head = head == "new" or (head not in (None, "probe") and settings.source_weights is not None)
    seed = settings.random_state
    if settings.transfer_level is not None:
        # With the source's seed, random stages would repeat its initial weights, which resemble its trained ones.
        seed = int(compute_content_hash(seed=seed, source=settings.source_weights)[:8], 16)
    with seed_generators(seed):
        network, shape = build_network(
            settings.backbone,
            inputs.channels_first,
            n_classes,
            width=settings.width,
            library_model=settings.library_model,
            stages=settings.stages,
            source=settings.source_weights,
            keep_head=keep_head,
            head_seed=settings.random_state if may_draw_head else None,
            transfer_level=settings.transfer_level,
            head_rows=head if isinstance(head, tuple) else None,
        )
    apply_freezing(network, settings)
    return network, Preprocessing(shape, None, get_resize_transform(settings, inputs), network.channels_last)


def apply_freezing(network: StagedModel, settings: Settings) -> None:
    """Set the trainable mask and the modes of the normalization layers."""
    norms = {"adapt_norm": settings.frozen_norm == "adapt", "fix_norm": settings.train_norm == "fixed"}
    excluded = _find_freezer_parameters(settings.callbacks, network.module)
    network.freeze(settings.freeze_level, **norms, excluded=excluded)
    if settings.has_masks:
        choice = settings.trainable, settings.trainable_fraction, settings.lora_rank
        excluded |= restrict_trainable(network, *choice, settings.random_state)
        network.freeze(settings.freeze_level, **norms, excluded=excluded)


def _find_freezer_parameters(entries: Iterable[Any], module: torch.nn.Module) -> set[str]:
    """The names of the parameters that skorch's Freezer freezes before the first step."""
    names: set[str] = set()
    for freezer in strip_callback_names(entries):
        if type(freezer) is Freezer and freezer.fn is freeze_parameter:
            # `initialize` wraps `at` in a partial, and sets `schedule` to a method of the freezer.
            epoch = getattr(freezer.at, "keywords", {"epoch": freezer.at}).get("epoch")
            if epoch == 1 and (not freezer.schedule or getattr(freezer.schedule, "__self__", None) is freezer):
                patterns = freezer.patterns if isinstance(freezer.patterns, list | tuple) else [freezer.patterns]
                names |= {name for name, _ in freezer.filter_parameters(patterns, module.named_parameters())}
    return names


def make_net(
    settings: Settings,
    network: StagedModel,
    preprocessing: Preprocessing,
    n_classes: int,
    device: torch.device,
    criterion_options: dict[str, Any] | None = None,
) -> SkorchAdapter:
    """Move the network to `device`, and wrap it in an initialized skorch net."""
    network.to(device)
    params = dict(settings.optimizer_params)
    if not (settings.has_custom_optimizer or params.get("foreach") or params.get("differentiable")):
        params.setdefault("fused", True)
    # AdamW decays by default. A partial keeps its own value unless weight_decay is set.
    if settings.weight_decay or settings.optimizer is torch.optim.AdamW:
        params.setdefault("weight_decay", settings.weight_decay)
    options = {f"optimizer__{name}": value for name, value in params.items()}
    options |= criterion_options or {"criterion": torch.nn.CrossEntropyLoss}
    net = SkorchAdapter(
        network.module,
        optimizer=settings.optimizer,
        lr=settings.lr,
        max_epochs=settings.epochs,
        callbacks=make_callbacks(settings.callbacks),
        classes=list(range(n_classes)),
        train_split=None,
        device=str(device),
        verbose=0 if settings.verbose == "auto" else int(settings.verbose),
        **options,
    )
    net.preprocessing, net.precision, net.mac_count = preprocessing, settings.precision, network.count_macs()
    net.run_params = {}
    return net.initialize()


def resolve_settings(
    settings: Settings,
    samples: LazySamples,
    n_samples: int,
    n_classes: int,
    head: Head,
    precision: Precision,
) -> ResolvedSettings:
    """Resolve the batch size and normalization, and add the results of `resolve_head` and `resolve_precision`."""
    return ResolvedSettings(
        batch_size=resolve_batch_size(settings, n_samples, n_classes),
        head=head,
        normalize=_resolve_normalization(settings, samples, n_classes),
        precision=precision,
    )


def resolve_precision(settings: Settings, samples: LazySamples, n_classes: int, auto: AutoPrecision) -> Precision:
    """Resolve precision="auto", independently of the freeze level and the sample count, which a sweep may vary."""
    if settings.precision != "auto":
        return settings.precision
    if auto != "bf16-if-large":
        return auto
    if summary := summarize_library_model(settings, n_classes):
        return "bf16" if should_use_bf16(summary.shape, summary.mac_count) else "float32"
    network, _ = build_model(
        replace(settings.remove_masks(), freeze_level=0.0), samples().inputs, n_classes, keep_head=False
    )
    is_faster = should_use_bf16(network.shape, network.count_macs())
    return "bf16" if is_faster and (isinstance(settings.backbone, str) or _can_train_in_bf16(network)) else "float32"


def _can_train_in_bf16(network: StagedModel) -> bool:
    """Try a training step in bf16, since a user's module may call an operation that lacks it."""
    network.set_mode(True)
    try:
        with seed_generators(0), torch.enable_grad():
            with torch.autocast("cpu", torch.bfloat16):
                logits = extract_logits(network.forward(torch.rand(2, *network.shape)))
            logits.sum().backward()
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False
    return True


def make_head_trial_spec(settings: Settings, samples: Samples, y: np.ndarray, classes: np.ndarray) -> RunSpec:
    """The run on which `resolve_head` tries the source's head."""
    resolved = resolve_settings(settings, lambda: samples, len(y), len(classes), "keep", "float32")
    return RunSpec(settings, resolved, samples, classes, encode_labels(y, classes), None)


def _resolve_normalization(
    settings: Settings, samples: LazySamples, n_classes: int
) -> Normalization | Literal["data"] | None:
    if settings.normalize != "auto":
        return settings.normalize
    source, model = settings.source_weights, settings.library_model
    if source is not None and "normalize" in source.about:
        return source.about["normalize"] and to_normalization(source.about["normalize"])
    if model is not None and (source is not None or samples().inputs.pixels):
        return to_normalization(model.normalize)
    if source is not None and settings.backbone in _PAPER_NETWORKS:
        # This raises for weights that do not fit the backbone, which is the more useful error.
        build_model(settings, samples().inputs, n_classes, keep_head=False)
        raise ValueError(
            "These source_weights are bare tensors, which do not say how their inputs were scaled, and a guess can "
            "cost most of their accuracy. Pass the normalize=(mean, std) that they were trained with, on the 0-1 "
            "scale; normalize=None if they took plain pixels; or normalize='data' for this training set's own."
        )
    return "data"
