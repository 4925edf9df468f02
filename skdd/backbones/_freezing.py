"""Choosing what trains in the stages that a freeze level leaves: by name, as a random fraction, or through LoRA."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skdd.backbones._staged_model import StagedModel, get_named_tensors

_CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# These separate the random streams of masks and adapters from a run's other streams, which have the same seed.
_MASK_STREAM, _ADAPTER_STREAM = 2, 3
_INTEGER_TYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def restrict_trainable(
    network: StagedModel, patterns: Sequence[str], fraction: float | None, lora_rank: int | None, seed: int
) -> set[str]:
    """Add masks or adapters to a frozen `network`. Returns the names of the parameters that must not train.

    It chooses among the parameters that are trainable now, apart from the head's.
    """
    parameters = network.get_trainable_parameters()
    candidates = [name for name in parameters if network.positions[name][0] < network.top_level]
    matches = _match_parameters(network.module, patterns)
    selected = [name for name in candidates if name in matches]
    if lora_rank is not None:
        adaptable = _list_adaptable_weights(network.module, candidates)
        adapted = [name for name in adaptable if name in matches] or adaptable
        if lora_rank and candidates and not adapted:
            raise ValueError(f"lora_rank={lora_rank} needs a linear or convolutional layer that is not frozen.")
        for name in adapted if lora_rank else ():
            _add_adapter(network, name, lora_rank, _create_rng(seed, _ADAPTER_STREAM, name))
        selected = [] if "all" in patterns else [name for name in selected if name not in adapted]
    elif fraction is not None:
        masks = _draw_masks({name: parameters[name] for name in selected}, fraction, seed)
        selected = [name for name, mask in masks.items() if mask.any()]
        for name in (name for name in selected if not masks[name].all()):
            bits = parameters[name].detach().view(_INTEGER_TYPES[parameters[name].element_size()])
            trainable_bits = torch.empty_like(bits).copy_(masks[name]).neg_()
            network.element_masks[name] = trainable_bits, bits & ~trainable_bits
    return set(candidates) - set(selected)


def _match_parameters(module: nn.Module, patterns: Sequence[str]) -> set[str]:
    """The names that match "all", "bias", "norm" or a glob pattern. Raises ValueError if a pattern matches none."""
    names, matches = [name for name, _ in module.named_parameters()], set()
    for pattern in patterns:
        if pattern == "norm":
            selected = [name for name in names if _is_normalization(module.get_submodule(name.rpartition(".")[0]))]
        else:
            selected = [
                name for name in names if fnmatchcase(name, {"all": "*", "bias": "*bias"}.get(pattern, pattern))
            ]
        if not selected:
            raise ValueError(
                f"trainable={pattern!r} matches no parameter of this backbone, whose names are like "
                f"{names[:: len(names) // 4 or 1]}. A pattern must match a whole name, as 'layer4.*' does."
            )
        matches.update(selected)
    return matches


def _is_normalization(layer: nn.Module) -> bool:
    """Libraries define their own normalization layers, so a base class's name is all that those have in common."""
    has_name = any("norm" in kind.__name__.lower() for kind in type(layer).__mro__)
    return has_name and not isinstance(layer, (nn.Linear, *_CONVOLUTION_TYPES))


def _create_rng(seed: int, stream: int, name: str) -> np.random.Generator:
    """A generator for the parameter `name`, so that its values do not depend on which other parameters train."""
    return np.random.default_rng([seed, zlib.crc32(name.encode()), stream])


def _draw_masks(parameters: dict[str, nn.Parameter], fraction: float, seed: int) -> dict[str, Tensor]:
    """Select `fraction` of all elements: those with the lowest random scores, so that selections are nested."""
    scores = {
        name: _create_rng(seed, _MASK_STREAM, name).random(tuple(each.shape)) for name, each in parameters.items()
    }
    # The last entry is the threshold at which every element is selected.
    ranked = np.concatenate([*map(np.ravel, scores.values()), [np.inf]])
    count = round(fraction * (len(ranked) - 1))
    ranked.partition(count)
    return {name: torch.as_tensor(values < ranked[count]) for name, values in scores.items()}


def _list_adaptable_weights(module: nn.Module, names: Collection[str]) -> list[str]:
    """Those of `names` that are the weight of a linear layer or an ungrouped convolution, and of no other layer."""
    use_counts = Counter(map(id, get_named_tensors(module).values()))
    layers = {name: module.get_submodule(name.rpartition(".")[0]) for name in names if name.endswith(".weight")}
    return [
        name
        for name, layer in layers.items()
        if isinstance(layer, (nn.Linear, *_CONVOLUTION_TYPES))
        and getattr(layer, "groups", 1) == 1
        and use_counts[id(layer.weight)] == 1
    ]


class _LoraLayer:
    """Makes a layer's `weight` the sum of its frozen parameter and ``lora_B @ lora_A`` (Hu et al., arXiv 2106.09685).

    It is mixed into the layer's class. A wrapper, as in peft, would have no effect where a network reads the weight and
    does not call the layer, as attention layers often do.
    """

    base_class: Any
    _parameters: dict[str, Any]
    lora_A: Tensor
    lora_B: Tensor
    bias: Tensor | None

    @property
    def weight(self) -> Tensor:
        base = self._parameters["weight"]
        return base + (self.lora_B @ self.lora_A.flatten(1)).view(base.shape)

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Two narrow products avoid the gradient of the full weight. Other layers may transform their weight.
        if torch.is_grad_enabled() and self.base_class.forward is nn.Linear.forward:
            update = functional.linear(functional.linear(x, self.lora_A), self.lora_B)
            return functional.linear(x, self._parameters["weight"], self.bias) + update
        return self.base_class.forward(self, x, *args, **kwargs)


@cache
def _get_lora_class(base_class: type) -> type:
    # The module's name tells the rest of skdd whether the layer is a library's.
    return type(
        base_class.__name__, (_LoraLayer, base_class), {"base_class": base_class, "__module__": base_class.__module__}
    )


def _add_adapter(network: StagedModel, weight_name: str, rank: int, rng: np.random.Generator) -> None:
    """Add an adapter with peft's default initialization, and with alpha equal to the rank."""
    layer_name = weight_name.removesuffix(".weight")
    layer: Any = network.module.get_submodule(layer_name)
    output_count, *input_shape = layer.weight.shape
    bound = math.prod(input_shape) ** -0.5
    layer.lora_A = nn.Parameter(torch.tensor(rng.uniform(-bound, bound, (rank, *input_shape)), dtype=torch.float32))
    layer.lora_B = nn.Parameter(torch.zeros(output_count, rank, dtype=torch.float32))
    layer.__class__ = _get_lora_class(layer.__class__)
    for name in (f"{layer_name}.lora_A", f"{layer_name}.lora_B"):
        network.positions[name] = network.positions[weight_name]
        network.adapter_names.add(name)


@torch.no_grad()
def merge_adapters(module: nn.Module) -> dict[str, Tensor]:
    """Add each adapter to its layer's weight, and remove it. Returns the unmerged weights and adapters, on the CPU."""
    unmerged = {}
    layers: list[Any] = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, _LoraLayer)]
    for layer_name, layer in layers:
        merged = layer.weight
        for name in ("weight", "lora_A", "lora_B"):
            unmerged[f"{layer_name}.{name}"] = layer._parameters[name].detach().to("cpu", copy=True)
        layer.__class__ = layer.base_class
        layer.weight.copy_(merged)
        del layer.lora_A, layer.lora_B
    return unmerged
