"""Networks as sequences of stages, and the weights that they start from."""

from skdd.backbones._freezing import merge_adapters, restrict_trainable
from skdd.backbones._partition import split_partial_stage
from skdd.backbones._providers import SOURCE_MODEL_KEY, ModelProvider, get_module_labels
from skdd.backbones._registry import (
    build_network,
    check_input_size,
    find_model_provider,
    freeze_levels,
    read_checkpoint,
    resolve_source,
    resolve_width,
    restore_model_provider,
)
from skdd.backbones._resize_transform import ResizeTransform
from skdd.backbones._staged_model import LayerCost, Stage, StagedModel, extract_logits
from skdd.backbones._tracing import apply_in_place, trace_layers
from skdd.backbones._weights import MODEL_FORMAT, Weights, read_safetensors

__all__ = [
    "MODEL_FORMAT",
    "SOURCE_MODEL_KEY",
    "LayerCost",
    "ModelProvider",
    "ResizeTransform",
    "Stage",
    "StagedModel",
    "Weights",
    "apply_in_place",
    "build_network",
    "check_input_size",
    "extract_logits",
    "find_model_provider",
    "freeze_levels",
    "get_module_labels",
    "merge_adapters",
    "read_checkpoint",
    "read_safetensors",
    "resolve_source",
    "resolve_width",
    "restore_model_provider",
    "restrict_trainable",
    "split_partial_stage",
    "trace_layers",
]
