"""Resolving an estimator's `backbone`, `source_weights` and `width`, and building the network that they specify."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from skdd._utils.rng import preserve_rng
from skdd.backbones._discovery import StageNames, build_staged_model, get_input_channels
from skdd.backbones._networks import build_densenet121, build_mlp, build_resnet18, build_vit
from skdd.backbones._providers import (
    SOURCE_MODEL_KEY,
    ModelMetadata,
    ModelProvider,
    create_label_metadata,
    get_module_labels,
    parse_labels,
)
from skdd.backbones._staged_model import StagedModel, get_named_tensors, measure_layer_costs, set_memory_format
from skdd.backbones._timm import TimmProvider, is_timm_config, is_timm_module, parse_timm_config, prepare_timm_module
from skdd.backbones._torchvision import TorchvisionProvider
from skdd.backbones._transfer import (
    draw_later_stages,
    has_correlated_head,
    initialize_head,
    reorder_head,
    transfer_weights,
)
from skdd.backbones._transformers import TransformersProvider, describe_transformers_directory
from skdd.backbones._weights import WEIGHT_FILENAMES, Weights, extract_weights, read_config, read_weights

_MIN_IMAGE_SIZE = 8
_PROVIDER_CLASSES: dict[str, type[ModelProvider]] = {
    "timm": TimmProvider,
    "torchvision": TorchvisionProvider,
    "transformers": TransformersProvider,
}
_LIBRARY_BACKBONES = ", ".join(f"'{library}/NAME'" for library in _PROVIDER_CLASSES)
# The functions that return the default dtype unless `dtype` is passed.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.eye, torch.linspace, torch.logspace)


@dataclass(frozen=True)
class _BuiltInSpec:
    """How to build a built-in network, and how to infer its width and input channels from source weights.

    The first two axes of the tensor `input_weight_name` have the sizes ``width * outputs_per_width`` and
    ``channels * inputs_per_channel``.
    """

    build: Callable[[tuple[int, ...], int, int], StagedModel]
    default_width: int
    max_width: int
    input_weight_name: str
    outputs_per_width: int = 1
    inputs_per_channel: int = 1


_BUILT_IN_SPECS = {
    "resnet18": _BuiltInSpec(build_resnet18, 64, 512, "conv1.weight"),
    "densenet121": _BuiltInSpec(build_densenet121, 12, 256, "conv1.weight", outputs_per_width=2),
    "vit": _BuiltInSpec(build_vit, 512, 4096, "to_patch_embedding.1.weight", inputs_per_channel=16),
    "mlp": _BuiltInSpec(build_mlp, 256, 32768, "hidden1.1.weight"),
}


def find_model_provider(backbone: str | nn.Module, input_size: int | None = None) -> ModelProvider | None:
    """Return the provider of a ``LIBRARY/NAME`` backbone at `input_size`. None for a built-in one or a module."""
    if isinstance(backbone, nn.Module) or backbone in _BUILT_IN_SPECS:
        check_input_size(None, input_size)
        return None
    library, _, name = backbone.partition("/")
    if library not in _PROVIDER_CLASSES:
        raise ValueError(
            f"Unknown backbone {backbone!r}. Pass one of {list(_BUILT_IN_SPECS)}, {_LIBRARY_BACKBONES} or an nn.Module."
        )
    return _PROVIDER_CLASSES[library].from_name(name).resize_input(input_size)


def check_input_size(provider: ModelProvider | None, input_size: int | None) -> None:
    """Raise ValueError if `input_size` is set for a backbone that has no provider."""
    if provider is None and input_size is not None:
        raise ValueError(
            f"input_size applies to {_LIBRARY_BACKBONES}; got input_size={input_size} with another backbone. "
            "Use image_shape to resize the images."
        )


def restore_model_provider(record: Mapping[str, Any]) -> ModelProvider:
    """Restore a provider from the result of `ModelProvider.to_record`, without reading a file or the hub."""
    return _PROVIDER_CLASSES[record["library"]].from_record(record)


def resolve_source(backbone: str | nn.Module, source: Any) -> Weights | None:
    """Convert any accepted form of `source_weights` to `Weights`."""
    if source is None or isinstance(source, Weights):
        return source
    if isinstance(source, str) and source == "pretrained":
        provider = find_model_provider(backbone)
        if provider is None:
            raise ValueError(
                f"source_weights='pretrained' needs a {_LIBRARY_BACKBONES} backbone. For this one, pass a "
                "fitted estimator, a state dict or a file."
            )
        return provider.load_pretrained()
    if isinstance(source, str | os.PathLike):
        return read_checkpoint(source)
    if isinstance(source, Mapping):
        return extract_weights(source)
    if isinstance(source, nn.Module):
        return Weights(source.state_dict(), **create_label_metadata(get_module_labels(source)))
    if hasattr(source, "weights_"):
        return source.weights_
    if hasattr(source, "source_weights"):
        raise ValueError(
            "source_weights is an unfitted estimator. Fit it first. In a parameter grid, scikit-learn clones an "
            "estimator without its fitted state: pass source.weights_ there."
        )
    raise ValueError(
        "source_weights must be None, a fitted TransferClassifier or its weights_, a state dict, a path or "
        f"'pretrained'; got a {type(source).__name__}."
    )


def read_checkpoint(path: str | os.PathLike[str], part: str | None = None) -> Weights:
    """Read weights from a file or a directory, without unrestricted pickle.

    `source_weights` does this for any path. Call it yourself to choose between the networks in one file.

    Parameters
    ----------
    path : path
        A safetensors file, a file written by ``torch.save``, or a directory that holds one. A directory written by
        timm or transformers also gives its labels, its preprocessing and its configuration.
    part : str, default=None
        The key that the network is stored under, or the prefix of its tensors' names, such as ``"state_dict_ema"`` or
        ``"teacher.backbone"``.
    """
    path = Path(path).expanduser()
    weights = read_weights(path, part)
    directory = path.parent if path.name in WEIGHT_FILENAMES else path
    metadata = {} if weights.about else _read_directory_metadata(directory)
    return weights.replace_metadata(**metadata) if metadata else weights


def _read_directory_metadata(directory: Path) -> dict[str, Any]:
    """Read entries for `Weights.about` from the directory's config.json, if timm or transformers wrote it."""
    config, record = {}, {}
    # Other programs write files of that name too.
    with suppress(OSError, ValueError):
        config = read_config(directory)
    if is_timm_config(config):
        record = parse_timm_config("", config).to_record()
    elif "model_type" in config:
        record = describe_transformers_directory(directory)
    else:
        return {}
    metadata = create_label_metadata(parse_labels(config)) | ({SOURCE_MODEL_KEY: record} if record else {})
    return metadata | ({"normalize": record["normalize"], "pixels": True} if "normalize" in record else {})


def resolve_width(backbone: str | nn.Module, width: int | None, source: Weights | None) -> int | None:
    """Return `width`, else the source's width, else the default. None if `backbone` is not built in."""
    spec = _BUILT_IN_SPECS.get(backbone) if isinstance(backbone, str) else None
    if spec is None:
        if width is not None:
            raise ValueError(f"width applies to {list(_BUILT_IN_SPECS)}; got width={width} with another backbone.")
        return None
    if width is None:
        weight_shape = source.find_shape(spec.input_weight_name) if source else None
        width = max(1, weight_shape[0] // spec.outputs_per_width) if weight_shape else spec.default_width
    if width > spec.max_width:
        raise ValueError(f"width={width} is past the limit of {spec.max_width} for {backbone!r}.")
    return int(width)


class _Float32Factories(TorchFunctionMode):
    """Makes float32 the default dtype of `_FACTORIES`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)


@contextmanager
def _use_float32_factories() -> Iterator[None]:
    """Create tensors in float32 in this thread, whatever torch's default dtype is.

    Casting afterwards is not equivalent, since a seed gives other values in float64.
    """
    with nullcontext() if torch.get_default_dtype() == torch.float32 else _Float32Factories():
        yield


@_use_float32_factories()
def build_network(
    backbone: str | nn.Module,
    shape: tuple[int, ...],
    n_classes: int,
    *,
    width: int | None = None,
    library_model: ModelProvider | None = None,
    stages: StageNames | None = None,
    source: Weights | None = None,
    keep_head: bool = False,
    head_seed: int | None = None,
    head_rows: Sequence[int] | None = None,
    transfer_level: float | None = None,
) -> tuple[StagedModel, tuple[int, ...]]:
    """Build a network for data of `shape` (channels first), drawing from torch's global generator.

    `library_model` is the backbone's provider, if it has been looked up. With `head_seed`, a new head is independent of
    the source's head, or of a module's own. `head_rows` has, for each class, its row index in a kept head.
    With `transfer_level`, the stages from that level on keep or get random values.

    Returns the network and its input shape, which differs from `shape` if it has a fixed input size or needs RGB.
    """
    provider = library_model or find_model_provider(backbone)
    width = resolve_width(backbone, width, source)
    metadata = ModelMetadata()
    if isinstance(backbone, nn.Module):
        shape = _expand_to_rgb(shape, get_input_channels(backbone))
        module = copy.deepcopy(backbone).float().cpu()
        metadata = prepare_timm_module(module, n_classes) if is_timm_module(module) else metadata
        network = build_staged_model(module, shape, n_classes, metadata, stages, keep_head and source is None)
    elif provider is not None:
        if _expand_to_rgb(shape, provider.shape[0])[0] != provider.shape[0]:
            raise ValueError(
                f"{backbone} takes images with {provider.shape[0]} channels; X has {shape[0]}. Select that many, or "
                f"pass a module for all of them, such as timm.create_model(NAME, pretrained=True, in_chans={shape[0]})."
            )
        shape, module = provider.shape, provider.create_module().float()
        metadata = provider.prepare_module(module, n_classes, source)
        network = build_staged_model(module, shape, n_classes, metadata, stages, keep_head=False)
        network.loaded_names = set()
    else:
        if stages is not None:
            raise ValueError(f"stages={stages!r} does not apply to the built-in {backbone!r}. Leave stages=None.")
        if backbone != "mlp" and min(shape[1:]) < _MIN_IMAGE_SIZE:
            raise ValueError(f"backbone={backbone!r} needs images of at least 8x8 pixels; got {shape[1]}x{shape[2]}.")
        spec = _BUILT_IN_SPECS[backbone]
        weight_shape = source.find_shape(spec.input_weight_name) if source else None
        if weight_shape and len(weight_shape) > 1:
            shape = _expand_to_rgb(shape, weight_shape[1] // spec.inputs_per_channel)
        network = spec.build(shape, n_classes, width or spec.default_width)
        set_memory_format(network.module, torch.channels_last)
        network.layer_costs = measure_layer_costs(network.module, shape)
    network.shape = shape
    random_tensors = {}
    if transfer_level is not None:
        random_tensors = draw_later_stages(network, transfer_level, needs_reset=isinstance(backbone, nn.Module))
    if source is not None:
        transfer_weights(network, source, keep_head, head_seed, metadata)
    elif head_seed is not None and isinstance(backbone, nn.Module) and has_correlated_head(network, backbone):
        # The module was initialized from the same seed, so the new head repeats the values of the one it replaces.
        initialize_head(network, head_seed, (p for p in backbone.parameters() if not nn.parameter.is_lazy(p)))
    if head_rows and any(map(network.is_output, network.loaded_names)):
        reorder_head(network, head_rows)
    with torch.no_grad():
        tensors = get_named_tensors(network.module)
        for name, value in random_tensors.items():
            tensors[name].copy_(value)
    network.loaded_names -= random_tensors.keys()
    return network, shape


def freeze_levels(
    backbone: str | nn.Module, shape: tuple[int, ...] = (3, 32, 32), *, stages: StageNames | None = None
) -> range:
    """Return the integer freeze levels of a backbone. The last trains only the head.

    Parameters
    ----------
    backbone, stages
        As in :class:`~skdd.TransferClassifier`.
    shape : tuple of int
        The shape of one input, channels first. It matters only for your own module, which is run once.

    Examples
    --------
    >>> freeze_levels("resnet18")
    range(0, 6)
    """
    with preserve_rng():
        return range(build_network(backbone, shape, 2, stages=stages)[0].top_level + 1)


def _expand_to_rgb(shape: tuple[int, ...], channels: int | None) -> tuple[int, ...]:
    """Return `shape` with three channels if it is grayscale and the network takes three `channels`."""
    return (3, *shape[1:]) if len(shape) == 3 and shape[0] == 1 and channels == 3 else shape
