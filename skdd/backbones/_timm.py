"""Models from timm, by a registered name, a hub repository or a directory."""

import copy
import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skdd.backbones._providers import (
    ModelMetadata,
    ModelProvider,
    StateDict,
    check_model_name,
    fetch_file,
    import_extra,
    parse_labels,
    pin_revision,
    supports_shape,
)
from skdd.backbones._resize_transform import ResizeTransform
from skdd.backbones._staged_model import get_named_tensors
from skdd.backbones._weights import Weights, find_weights_file, read_config

_RESIZE_MODES = {"center": "cover", "squash": "squash", "border": "border"}
# timm's defaults for the entries that a `pretrained_cfg` leaves out.
_DATA_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
# The entries of a `pretrained_cfg` that timm passes to a model's constructor.
_CONSTRUCTOR_KEYS = ("input_size", "fixed_input_size", "num_classes")


class TimmProvider(ModelProvider):
    """A timm model.

    `config` is empty for a registered name. Otherwise it has `architecture`, `model_args` and `pretrained_cfg`.
    """

    @classmethod
    def from_name(cls, name: str) -> "TimmProvider":
        timm = import_extra("timm")
        try:
            directory, _ = _locate_files(name)
            config = None if directory is None else read_config(directory)
        except OSError as error:
            raise OSError(f"The config.json of timm/{name} could not be read: {error}") from error
        if config is None:
            return _find_registered_provider(name)
        if not is_timm_config(config):
            raise ValueError(
                f"timm/{name} is not a timm model: its config.json has no 'architecture' and 'pretrained_cfg'."
            )
        provider = parse_timm_config(name, config)
        check_model_name(provider.backbone, provider.get_architecture(), timm.list_models())
        return provider

    def create_module(self) -> nn.Module:
        return self.create_resized() if self.needs_resampling() else self.create_published()

    def needs_resampling(self) -> bool:
        return _needs_resampling(self)

    def create_published(self, pretrained: bool = False, overlay: Any = None, **arguments: Any) -> nn.Module:
        """Create the module for the publisher's input size. `overlay` replaces entries of its `pretrained_cfg`."""
        create_model = import_extra("timm").create_model
        # A configuration sets the constructor's arguments, and none of the factory's, such as `checkpoint_path`.
        reserved = {*inspect.signature(create_model).parameters, "device", "dtype"}
        model_args = {key: value for key, value in self.config.get("model_args", {}).items() if key not in reserved}
        pretrained_cfg = self.config.get("pretrained_cfg", {})
        return create_model(
            self.config.get("architecture", self.name),
            pretrained=pretrained,
            pretrained_cfg={key: pretrained_cfg[key] for key in _CONSTRUCTOR_KEYS if key in pretrained_cfg} or None,
            pretrained_cfg_overlay=overlay,
            **model_args | arguments,
        )

    def create_resized(self, **options: Any) -> nn.Module:
        """Create the module for the input size of `shape`."""
        height, width = self.shape[1:]
        return self.create_published(img_size=height if height == width else (height, width), **options)

    def get_pretrained_cfg(self) -> dict[str, Any]:
        return self.config.get("pretrained_cfg") or _get_registered_cfg(self.name)

    def get_architecture(self) -> str:
        return self.config.get("architecture", self.name).partition(".")[0]

    def read_pretrained(self) -> tuple[dict[str, Tensor], list[str] | None]:
        directory, repository = _locate_files(self.name)
        config = {"pretrained_cfg": _get_registered_cfg(self.name)} if directory is None else read_config(directory)
        pretrained_cfg = config.get("pretrained_cfg", config)
        overlay = {key: pretrained_cfg.get(key) for key in ("classifier", "first_conv")}
        overlay["label_offset"] = pretrained_cfg.get("label_offset") or 0
        if directory is None:
            repository = pretrained_cfg.get("hf_hub_id")
        if repository:
            filename = pretrained_cfg.get("hf_hub_filename") or "pytorch_model.bin"
            safe_filename = filename.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
            overlay["file"] = str(fetch_file(repository, [safe_filename, filename]))
            overlay["custom_load"] = directory is None and pretrained_cfg.get("custom_load") == "hf"
        elif directory is not None:
            overlay["file"] = str(find_weights_file(directory))
        return self.create_published(pretrained=True, overlay=overlay).state_dict(), parse_labels(config)

    def prepare_module(self, module: nn.Module, n_classes: int, source: Weights | None) -> ModelMetadata:
        metadata = prepare_timm_module(module, n_classes)
        if self.get_pretrained_cfg().get("fixed_input_size"):
            metadata.resample_state = partial(self.resample_state, n_classes)
        return metadata

    def resample_state(self, n_classes: int, state: StateDict) -> StateDict:
        """Return `state` with its position embeddings resampled by timm for `shape`."""
        create = self.create_resized if self.needs_resampling() else self.create_published
        with torch.random.fork_rng(devices=[]):
            return create(**_create_pretrained_options(state, n_classes)).state_dict()


def _create_pretrained_options(state: StateDict, n_classes: int) -> dict[str, Any]:
    """Return options that make timm load `state` as pretrained weights, which resamples its position embeddings."""
    overlay = {"state_dict": state, "num_classes": n_classes, "label_offset": 0, "custom_load": False}
    return {"pretrained": True, "overlay": overlay, "num_classes": n_classes}


@lru_cache(64)
def _needs_resampling(provider: TimmProvider) -> bool:
    """Whether the module must be constructed for `provider.shape`. Raises ValueError if timm cannot resample it."""
    pretrained_cfg = provider.get_pretrained_cfg()
    published_shape = tuple(pretrained_cfg["input_size"])
    if not pretrained_cfg.get("fixed_input_size") or published_shape == provider.shape:
        return False
    with torch.random.fork_rng(devices=[]):
        published: Any = provider.create_published()
        if supports_shape(published, provider.shape):
            return False
        options = _create_pretrained_options(published.state_dict(), published.num_classes)
        with suppress(RuntimeError, ValueError, AssertionError, TypeError):
            if supports_shape(provider.create_resized(**options), provider.shape):
                return True
    raise ValueError(
        f"{provider.backbone} cannot run at input_size={provider.shape[1]}: timm cannot resample its weights from "
        f"{published_shape[1]}x{published_shape[2]} pixels to that size."
    )


def _locate_files(name: str) -> tuple[Path | None, str | None]:
    """Return the directory with the model's config.json, and its hub repository. A registered name has neither."""
    prefix, _, location = name.partition(":")
    prefix = prefix.lower().replace("_", "-")
    if prefix == "hf-hub":
        config_path = fetch_file(location, ["config.json"])
        return config_path.parent, pin_revision(location, config_path)
    return (Path(location).expanduser() if prefix == "local-dir" else None), None


def _get_registered_cfg(name: str) -> dict[str, Any]:
    """Return the `pretrained_cfg` of a name in timm's registry."""
    timm = import_extra("timm")
    try:
        return (timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    except RuntimeError as error:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise ValueError(f"Unknown backbone 'timm/{name}'. timm has these weights for it: {tags}.") from error


@cache
def _find_registered_provider(name: str) -> TimmProvider:
    timm = import_extra("timm")
    check_model_name(f"timm/{name}", name.partition(".")[0], timm.list_models())
    return _create_provider(name, timm.data.resolve_data_config(pretrained_cfg=_get_registered_cfg(name)), {})


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Whether timm wrote this config.json. Older files have the entries of `pretrained_cfg` at the top level."""
    return isinstance(config.get("architecture"), str) and ("pretrained_cfg" in config or "first_conv" in config)


def parse_timm_config(name: str, config: Mapping[str, Any]) -> TimmProvider:
    """Return the provider that a config.json describes. timm is not imported, so this works for any backbone."""
    entries = config.get("pretrained_cfg", config)
    pretrained_cfg = _DATA_DEFAULTS | {key: value for key, value in entries.items() if value is not None}
    pretrained_cfg |= {"num_classes": config["num_classes"]} if "num_classes" in config else {}
    model_args = config.get("model_args") or {}
    # The arguments describe the weights, whereas `input_size` may be left over from the model that was fine-tuned.
    channels, *size = pretrained_cfg["input_size"]
    if pretrained_cfg.get("fixed_input_size") and (img_size := model_args.get("img_size")):
        size = [img_size] * 2 if isinstance(img_size, int) else img_size
    pretrained_cfg["input_size"] = [model_args.get("in_chans") or channels, *size]
    architecture = {
        "architecture": config["architecture"],
        "model_args": model_args,
        "pretrained_cfg": {key: pretrained_cfg[key] for key in _CONSTRUCTOR_KEYS if key in pretrained_cfg},
    }
    return _create_provider(name, pretrained_cfg, architecture)


def _create_provider(name: str, data_config: Mapping[str, Any], config: dict[str, Any]) -> TimmProvider:
    shape, mode = tuple(data_config["input_size"]), _RESIZE_MODES[data_config["crop_mode"]]
    mean, std = tuple(data_config["mean"]), tuple(data_config["std"])
    resize_transform = ResizeTransform(
        data_config["interpolation"],
        mode,
        crop_fraction=shape[1] / math.floor(shape[1] / data_config["crop_pct"]),
        fill=mean if mode == "border" else (0.0,),
    )
    return TimmProvider("timm", name, shape, (mean, std), resize_transform, config)


def is_timm_module(module: nn.Module) -> bool:
    return type(module).__module__.startswith("timm.") and hasattr(module, "reset_classifier")


def prepare_timm_module(module: Any, n_classes: int) -> ModelMetadata:
    """Add a head if the module was published without one, and return its output layers and parameter groups."""
    try:
        classifier = module.get_classifier()
        heads = classifier if isinstance(classifier, tuple | list) else [classifier]
        if not any(isinstance(head, nn.Module) and list(head.parameters()) for head in heads):
            # With one extra class, this random head is always replaced, and never kept as a trained one.
            module.reset_classifier(n_classes + 1)
        output_layers = _find_output_layers(module)
    except AttributeError:
        # The user has replaced the head that these methods expect.
        output_layers = []
    module.num_classes = n_classes
    return ModelMetadata(output_layers, _get_parameter_groups(module))


def _find_output_layers(module: Any) -> list[str]:
    """List the layers that `reset_classifier` resizes. `get_classifier` omits some, such as VOLO's second head."""
    tensors = get_named_tensors(module)
    # The copy shares the tensors, so it costs no memory.
    resized_module = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors.values()})
    with torch.random.fork_rng(devices=[]):
        resized_module.reset_classifier(module.num_classes + 1)
    new_weights = dict(resized_module.named_parameters())
    row_counts = {name: len(weight) for name, weight in module.named_parameters() if weight.ndim > 1}
    resized = [name for name, count in row_counts.items() if name in new_weights and len(new_weights[name]) != count]
    # RepViT's `reset_classifier` removes its second head.
    removed = [name for name, count in row_counts.items() if name not in new_weights and count == module.num_classes]
    return [name.rpartition(".")[0] for name in resized + removed] if resized else []


def _get_parameter_groups(module: Any) -> list[list[str]]:
    """Return the parameter names in each of timm's coarse groups."""
    try:
        matcher = module.group_matcher(coarse=True)
    except (AttributeError, AssertionError, NotImplementedError):
        # A few families, such as RDNet, have no coarse groups.
        return []
    return list(import_extra("timm").models.group_parameters(module, matcher).values())
