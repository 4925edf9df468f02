"""Models from torchvision."""

from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from torch import Tensor, hub, nn

from skdd._utils.compat import bind_state_dict
from skdd.backbones._providers import AUXILIARY_HEADS, ModelMetadata, ModelProvider, check_model_name
from skdd.backbones._resize_transform import ResizeTransform
from skdd.backbones._weights import Weights, load_legacy_checkpoint


class TorchvisionProvider(ModelProvider):
    @classmethod
    @cache
    def from_name(cls, name: str) -> "TorchvisionProvider":
        models = _import_models()
        check_model_name(f"torchvision/{name}", name, models.list_models(models))
        preset = models.get_model_weights(name).DEFAULT.transforms()
        size, normalize = preset.crop_size[0], (tuple(preset.mean), tuple(preset.std))
        resize_transform = ResizeTransform(preset.interpolation.value, "cover", size / preset.resize_size[0])
        return cls("torchvision", name, (3, size, size), normalize, resize_transform)

    def create_module(self) -> nn.Module:
        options: dict[str, Any] = {}
        if self.name.startswith("vit_"):
            # Without weights, torchvision builds a ViT for 224 pixels, whatever its default weights take.
            options["image_size"] = self.shape[1]
            if self.shape[1] % (patch_size := int(self.name.rpartition("_")[2])):
                raise ValueError(f"input_size={self.shape[1]} must be a multiple of {patch_size} for {self.backbone}.")
        elif self.name in ("googlenet", "inception_v3"):
            # This is the default, but both models warn unless it is passed.
            options["init_weights"] = True
        return _import_models().get_model(self.name, **options)

    def get_architecture(self) -> str:
        return self.name

    def read_pretrained(self) -> tuple[dict[str, Tensor], None]:
        # torchvision would unpickle the file without restriction. So it is read here, and torchvision renames old keys.
        weights = _import_models().get_model_weights(self.name).DEFAULT
        weights = bind_state_dict(weights, _read_published_state(weights))
        return _import_models().get_model(self.name, weights=weights).state_dict(), None

    def prepare_module(self, module: Any, n_classes: int, source: Weights | None) -> ModelMetadata:
        if hasattr(module, "transform_input") and not _is_saved_with_auxiliary_heads(source):
            # The published weights of Inception and GoogLeNet expect the module to rescale its input.
            module.transform_input, module.aux_logits = True, False
            for name in AUXILIARY_HEADS:
                if hasattr(module, name):
                    setattr(module, name, None)
        if not self.name.startswith("vit_"):
            return ModelMetadata()
        interpolate = _import_models().vision_transformer.interpolate_embeddings
        return ModelMetadata(resample_state=partial(interpolate, module.image_size, module.patch_size))


def _read_published_state(weights: Any) -> dict[str, Tensor]:
    """Download the file of a torchvision weights enum if necessary, and read it without unrestricted pickle."""
    try:
        return weights.get_state_dict(check_hash=True, weights_only=True)
    except UnpicklingError:
        # The file has been downloaded by now, and may only be too old for torch's safe loader.
        return load_legacy_checkpoint(Path(hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2]))


def _is_saved_with_auxiliary_heads(source: Weights | None) -> bool:
    """Whether `source` was saved by skdd 0.1, which kept the auxiliary heads and did not rescale the input."""
    if source is None or "classes" not in source.about:
        return False
    return any(name.partition(".")[0] in AUXILIARY_HEADS for name in source)


def _import_models() -> Any:
    # Imported on first use, because it takes a second.
    from torchvision import models

    return models
