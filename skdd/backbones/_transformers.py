"""Image models from Hugging Face's transformers, by their name on the hub or their directory.

A model's image processor is replaced by a `ResizeTransform` and a normalization, which can run on the device. Each
processor interprets its settings differently, so the equivalent is found by comparing outputs on test images.

The names of `PooledClassifier` and of the two forward hooks are hashed into run keys when such a module is passed as
`backbone`.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from skdd._utils.io import to_record
from skdd.backbones._providers import (
    ModelMetadata,
    ModelProvider,
    StateDict,
    fetch_file,
    import_extra,
    parse_labels,
    pin_revision,
    supports_shape,
)
from skdd.backbones._resize_transform import ResizeTransform
from skdd.backbones._weights import WEIGHT_FILENAMES, Weights, read_config, read_weights

# Portrait and landscape. For some a centered crop starts at an integer offset, and for others it must be rounded.
_TEST_IMAGE_SIZES = ((300, 401), (353, 290), (280, 333), (311, 270), (240, 427), (150, 131))
# A mean absolute error on the 0-255 scale. A one-pixel shift gives over 4, and bicubic instead of Lanczos gives 1.
_MAX_PIXEL_ERROR = 2.0
# Entries of a configuration that say where it came from or how to load it. Some can name code to download.
_LOADING_KEY = re.compile(
    r"_.*|.*_implementation|transformers_.*|auto_map|custom_pipelines|(torch_)?dtype|id2label|label2id"
)
_SIZE_KEYS = ("num_hidden_layers", "hidden_size", "depths", "hidden_sizes", "embed_dim")
_INTERPOLATE_ARGUMENT = "interpolate_pos_encoding"


class PooledClassifier(nn.Module):
    """A linear head on a model that was published without one."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.classifier = nn.LazyLinear(2)
        self.has_class_token = any("cls_token" in name for name, _ in base.named_parameters())

    def forward(self, x: Tensor) -> Tensor:
        config, options = self.base.config, {}
        if config.model_type == "vit_mae":
            # MAE sorts its patches by this noise, which is otherwise random even when none is masked.
            patch_count = (x.shape[2] // config.patch_size) * (x.shape[3] // config.patch_size)
            options["noise"] = torch.arange(patch_count, device=x.device).expand(x.shape[0], -1)
        output = self.base(x, **options)
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            states = output.last_hidden_state
            if states.ndim == 4:
                pooled = states.mean((2, 3))
            else:
                pooled = states[:, 0] if self.has_class_token else states.mean(1)
        return self.classifier(pooled.flatten(1))


class TransformersProvider(ModelProvider):
    """A transformers model. `config` has `config_class`, its `arguments`, `has_head`, and `blue_first` for BGR."""

    @classmethod
    def from_name(cls, name: str) -> "TransformersProvider":
        import_extra("transformers")
        try:
            directory = _locate_files(name, ("preprocessor_config.json", "processor_config.json"))
            record = _read_record(directory, with_processor=True)
        except OSError as error:
            raise OSError(
                f"transformers/{name} could not be read. It must be a model on the Hugging Face hub, or a directory "
                f"with its config.json and preprocessor_config.json. {error}"
            ) from error
        except ValueError as error:
            cause = (
                "it needs code from its repository, which is never run" if "trust_remote_code" in str(error) else error
            )
            raise ValueError(f"transformers/{name} cannot be used: {cause}.") from error
        return cls.from_record(record | {"name": name})

    def create_module(self) -> nn.Module:
        model = self._create_model()
        module = model if self.config["has_head"] else PooledClassifier(model)
        if self.config["blue_first"]:
            module.register_forward_pre_hook(_reverse_channels)
        if getattr(model.config, "image_size", None) != self.shape[1]:
            resizable = [
                submodule
                for submodule in model.modules()
                if _INTERPOLATE_ARGUMENT in inspect.signature(submodule.forward).parameters
            ]
            if resizable and not supports_shape(model.float(), self.shape):
                resizable[0].register_forward_pre_hook(_interpolate_positions, with_kwargs=True)
        return module

    def _create_model(self) -> Any:
        """Create the library's own model, without the head and the hooks that `create_module` adds."""
        library = import_extra("transformers")
        config_class: Any = getattr(library, self.config["config_class"], None)
        if library.PreTrainedConfig not in getattr(config_class, "__mro__", ()):
            raise ValueError(f"{self.backbone} needs {self.config['config_class']}. Upgrade transformers.")
        config = config_class.from_dict(_drop_loading_keys(self.config["arguments"]))
        config.return_dict, config.output_hidden_states = True, False
        auto_class = library.AutoModelForImageClassification if self.config["has_head"] else library.AutoModel
        # With a dtype, the library would change torch's default dtype for the whole process.
        model = auto_class.from_config(config, dtype=None, trust_remote_code=False)
        pooler = getattr(model, "pooler", None)
        is_optional = not self.config["has_head"] and "add_pooling_layer" in inspect.signature(type(model)).parameters
        if is_optional and pooler is not None and any(weight.ndim > 1 for weight in pooler.parameters()):
            # ViT's dense pooler is left out by the library's own classifier, and most checkpoints do not hold it.
            model.pooler = None
        return model

    def get_architecture(self) -> list[Any]:
        sizes = map(self.config["arguments"].get, _SIZE_KEYS)
        return [self.config["config_class"], self.config["has_head"], *sizes]

    def read_pretrained(self) -> tuple[dict[str, Tensor], list[str] | None]:
        directory = _locate_files(self.name, WEIGHT_FILENAMES[:4])
        with torch.device("meta"):
            model = self._create_model()
        labels = parse_labels(read_config(directory)) if self.config["has_head"] else None
        return self._convert_state(model, read_weights(directory).state_dict()), labels

    def prepare_module(self, module: Any, n_classes: int, source: Weights | None) -> ModelMetadata:
        model = module if self.config["has_head"] else module.base
        wrapper_names = [
            name
            for name, submodule in module.named_modules()
            if submodule is model.base_model or name.endswith("encoder")
        ]
        metadata = ModelMetadata(
            ["classifier"], wrapper_names=wrapper_names, convert_state=partial(self._convert_state, model)
        )
        if self.config["has_head"]:
            body = set(model.base_model.modules())
            metadata.output_layers = [
                name
                for name, layer in model.named_modules()
                if isinstance(layer, nn.Linear) and layer not in body and layer.out_features == model.config.num_labels
            ]
            model.num_labels = model.config.num_labels = n_classes
        return metadata

    def _convert_state(self, model: Any, state: StateDict) -> StateDict:
        """Return the tensors of `state` that `model` has, under the module's names."""
        state, target = _apply_conversion_mapping(model, state), model.state_dict()
        # Another task's head or decoder may be left over, but an extra block of this model is an error.
        patterns = {_strip_indices(key) for key in target}
        prefix = f"{model.base_model_prefix}."
        for key in sorted(state.keys() - target.keys()):
            if {_strip_indices(name) for name in (key, key.removeprefix(prefix), prefix + key)} & patterns:
                raise ValueError(f"source_weights are of a deeper model than {self.backbone}: they hold {key}.")
        return {key if self.config["has_head"] else f"base.{key}": state[key] for key in target if key in state}


def _apply_conversion_mapping(model: Any, state: StateDict) -> StateDict:
    """Convert tensors from the names and layout that a model was published with to the library's current ones.

    `from_pretrained` does that too, but logs a report and shows a progress bar that only process-wide settings hide.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms, target = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converted: StateDict = {}
    pending: dict[str, Any] = {}
    for key in sorted(state, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, target)
        if name not in target and key in target:
            converted[key] = state[key]
        elif pattern is None or name not in target:
            converted[name] = state[key]
        else:
            # A converter splits or joins tensors.
            converter = next(transform for transform in converters if pattern in transform.source_patterns)
            pending.setdefault(name, copy.deepcopy(converter)).add_tensor(name, key, pattern, state[key])
    for name, converter in pending.items():
        outputs = converter.convert(name, model=model, config=model.config)
        converted |= {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}
    return converted


def _strip_indices(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)


def _reverse_channels(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A forward pre-hook that converts RGB to BGR."""
    return (inputs[0].flip(1), *inputs[1:])


def _interpolate_positions(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A forward pre-hook that makes the module interpolate its position embeddings."""
    return args, kwargs | {_INTERPOLATE_ARGUMENT: True}


def describe_transformers_directory(directory: Path) -> dict[str, Any]:
    """Return the entries of a provider's record that a checkpoint directory defines, which may be none."""
    for with_processor in (True, False):
        with suppress(ImportError, OSError, ValueError):
            return _read_record(directory, with_processor)
    return {}


def _locate_files(name: str, filenames: tuple[str, ...]) -> Path:
    """Return the model's directory. For a hub repository, fetch its config.json and one of `filenames`."""
    directory = Path(name).expanduser()
    if name and directory.is_dir():
        return directory
    return fetch_file(pin_revision(name, fetch_file(name, ["config.json"])), filenames).parent


def _read_record(directory: Path, with_processor: bool) -> dict[str, Any]:
    """Return a provider's record, without its name. The preprocessing is included only `with_processor`."""
    contents = tuple((file.name, file.read_bytes()) for file in sorted(directory.glob("*config.json")))
    return json.loads(_parse_directory(str(directory.resolve()), contents, with_processor))


@lru_cache(64)
def _parse_directory(directory: str, contents: tuple[tuple[str, bytes], ...], with_processor: bool) -> str:
    """Return the record as JSON. The files' `contents` are in the cache key, so an edited directory is read again."""
    library = import_extra("transformers")
    config = library.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    has_head = any("ForImageClassification" in name for name in config.architectures or ())
    config = _select_image_config(library, config, has_head)
    arguments = _drop_loading_keys(config.to_diff_dict()) | {"num_labels": config.num_labels}
    architecture = {"config_class": type(config).__name__, "arguments": arguments, "has_head": has_head}
    record: dict[str, Any] = {"library": "transformers", "config": architecture}
    if with_processor:
        processor = library.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
        preprocessing, architecture["blue_first"] = _describe_processor(processor)
        record |= preprocessing
    return json.dumps(record, sort_keys=True)


def _drop_loading_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _drop_loading_keys(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for key, value in config.items()
        if not _LOADING_KEY.fullmatch(str(key))
    }


def _select_image_config(library: Any, config: Any, has_head: bool) -> Any:
    """Return the configuration of the image classifier or encoder, with random masking disabled."""
    if config.model_type == "timm_wrapper":
        raise ValueError("it is a timm model, so pass it as 'timm/hf-hub:NAME' or 'timm/local-dir:PATH'")
    if not has_head:
        config = getattr(config, "vision_config", None) or config
        classes = library.MODEL_MAPPING.get(type(config), ())
        model_class = classes[0] if isinstance(classes, tuple) and classes else classes
        takes_images = getattr(model_class, "main_input_name", None) == "pixel_values"
        if not takes_images or getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"a {config.model_type!r} model is neither an image classifier nor an image encoder")
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
    return config


def _describe_processor(processor: Any) -> tuple[dict[str, Any], bool]:
    """Return the entries of a provider's record that reproduce `processor`, and whether it converts RGB to BGR.

    Raises ValueError if it does more than scale, crop and normalize.
    """
    images = [_create_test_image(size) for size in _TEST_IMAGE_SIZES]
    outputs = [_run_processor(processor, pixels) for pixels in images]
    shape = tuple(outputs[0].shape)
    if len(shape) != 3 or shape[0] != 3 or any(output.shape != shape for output in outputs):
        raise ValueError(
            f"its image processor, {type(processor).__name__}, does not return RGB images of one fixed size"
        )

    def process_color(rgb: tuple[int, int, int]) -> Tensor:
        """Return the processor's output at the center of an image of one color."""
        image = torch.tensor(rgb, dtype=torch.uint8).view(3, 1, 1).expand(3, 64, 64)
        return _run_processor(processor, image).double()[:, shape[1] // 2, shape[2] // 2]

    min_output, max_output, red_output = map(process_color, [(0, 0, 0), (255, 255, 255), (255, 0, 0)])
    blue_first = bool((red_output - min_output).abs().argmax() == 2)
    order = [2, 1, 0] if blue_first else [0, 1, 2]
    std = 1 / (max_output - min_output)[order]
    mean = -min_output[order] * std
    expected_images = [255 * (output[order] * std[:, None, None] + mean[:, None, None]) for output in outputs]

    def compute_error(resize_transform: ResizeTransform) -> float:
        pairs = zip(images, expected_images, strict=True)
        return max(
            float((resize_transform(pixels[None], shape[1:])[0] - expected).abs().mean()) for pixels, expected in pairs
        )

    resize_transform = min(_list_resize_transforms(processor, shape[1]), key=compute_error)
    if compute_error(resize_transform) > _MAX_PIXEL_ERROR:
        raise ValueError(f"its image processor, {type(processor).__name__}, does more than scale, crop and normalize")
    normalize = _round_values(mean), _round_values(std)
    return {"shape": shape, "normalize": normalize, "framing": to_record(resize_transform)}, blue_first


def _list_resize_transforms(processor: Any, crop_size: int) -> Iterator[ResizeTransform]:
    """Yield each transform that the processor's settings could specify."""
    settings = [*dict(processor.size or {}).values(), *processor.to_dict().values()]
    configured_sizes = {
        value for value in settings if isinstance(value, int) and crop_size / 2 < value < crop_size * 2
    } | {crop_size}
    # LeViT's processor has the usual crop fraction of 0.875 written into its code.
    crop_fractions = {1.0, getattr(processor, "crop_pct", None) or 0.875}
    frame_sizes = sorted({int(value / fraction) for value in configured_sizes for fraction in crop_fractions})
    interpolation = {Image.Resampling.NEAREST: "nearest", Image.Resampling.BILINEAR: "bilinear"}.get(
        getattr(processor, "resample", Image.Resampling.BILINEAR), "bicubic"
    )
    for frame_size, mode, rounding in product(frame_sizes, ("cover", "squash"), ("down", "even")):
        yield ResizeTransform(interpolation, mode, crop_size / frame_size, rounding)


def _create_test_image(size: tuple[int, int]) -> Tensor:
    """Create an RGB image of smooth noise, with features a few pixels wide."""
    coarse = torch.from_numpy(np.random.default_rng(0).integers(256, size=(1, 3, 48, 48), dtype=np.uint8))
    return functional.interpolate(coarse, size, mode="bilinear")[0]


def _run_processor(processor: Any, pixels: Tensor) -> Tensor:
    image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
    output = processor(images=image, return_tensors="pt")
    if "pixel_values" not in output:
        raise ValueError(f"its image processor returns {list(output)}, not pixel_values")
    return output["pixel_values"][0]


def _round_values(values: Tensor) -> tuple[float, ...]:
    """Round to five significant digits, so that rounding noise does not reach run keys."""
    # Adding zero turns -0.0 into 0.0.
    return tuple(float(f"{value:.5g}") + 0.0 for value in values.tolist())
