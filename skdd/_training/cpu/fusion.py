"""Fusing a stage for inference: torch.fx traces it, and each chain of layers is replaced by one layer.

The fused layers prepare their weights once, and not at each call.
"""

import inspect
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from skdd._training.context import TORCH_GLOBALS
from skdd._training.cpu.kernels import find_convolution_algorithm
from skdd._training.cpu.threads import is_library_code
from skdd._training.devices import StageModule, disable_outer_modes, use_autocast
from skdd._utils.compat import has_custom_forward
from skdd._utils.object_state import is_same
from skdd._utils.rng import preserve_rng
from skdd._utils.snapshots import preserve_module_state
from skdd.backbones import LayerCost, apply_in_place, extract_logits, trace_layers

_RELUS = (functional.relu, torch.relu, torch.relu_, "relu", "relu_")
_SUMS = (operator.add, torch.add, "add", "add_")
# The largest error of a fused stage, relative to the norm of the output, in float32 and in bf16.
_TOLERANCE = {False: 1e-3, True: 0.1}
# Fusing takes a few milliseconds a layer, and a few forward passes of two samples. These amounts amortize that.
_MIN_MACS_PER_LAYER = 3e7
_MIN_SAMPLES, _MIN_PIXELS = 64, 2**20


def should_fuse_per_epoch(cost: LayerCost, n_samples: int, device: torch.device) -> bool:
    """Whether fusing is faster for samples that are evaluated in every epoch.

    The number of epochs does not count, so that a long run extends a short one exactly.
    """
    is_amortized = cost.mac_count * n_samples > _MIN_MACS_PER_LAYER * cost.layers
    return device.type == "cpu" and n_samples >= _MIN_SAMPLES / 2 and is_amortized


def should_fuse_once(shape: tuple[int, ...], n_samples: int, device: torch.device) -> bool:
    """Whether fusing is faster for one pass over samples of `shape`."""
    pixel_count = shape[1] * shape[2] if len(shape) == 3 else 0
    return device.type == "cpu" and n_samples >= _MIN_SAMPLES and n_samples * pixel_count >= _MIN_PIXELS


@dataclass(frozen=True)
class NormParameters:
    """A BatchNorm that uses its running statistics. The tensors are the module's own, so they follow training."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def compute_affine(self) -> tuple[Tensor, Tensor]:
        """The scale and the shift that it is equivalent to."""
        scale = (self.variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return scale, (0 if self.bias is None else self.bias) - self.mean * scale


class CachingLayer(nn.Module):
    """Caches what it derives from the weights, until `clear_cache`. Several threads may call it."""

    def __init__(self) -> None:
        super().__init__()
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get_prepared(self, x: Tensor) -> Any:
        with self._lock:
            if (key := self._get_cache_key(x)) not in self._cache:
                self._cache[key] = self._prepare(x)
            return self._cache[key]

    def clear_cache(self) -> None:
        self._cache.clear()

    def _get_cache_key(self, x: Tensor) -> Hashable:
        return x.shape[1:]

    def _prepare(self, x: Tensor) -> Any:
        raise NotImplementedError


class FusedConvolution(CachingLayer):
    """A convolution with the norm after it fused in, then an optional sum with another tensor, and a ReLU."""

    def __init__(self, conv: nn.Conv2d, norm: NormParameters | None, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv, self.norm, self.relu, self.dtype = conv, norm, relu, dtype
        self.geometry: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups
        self._stride_slices: Any = None
        if conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.stride != (1, 1):
            # oneDNN takes half as long again to skip pixels itself.
            self._stride_slices = (..., *(slice(None, None, stride) for stride in conv.stride))
            self.geometry = (1, 1), *self.geometry[1:]

    def get_weights(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, with the norm in them."""
        weight: Tensor = self.conv.weight
        bias: Tensor | None = self.conv.bias
        if self.norm is not None:
            scale, shift = self.norm.compute_affine()
            weight, bias = weight * scale[:, None, None, None], shift if bias is None else shift + bias * scale
        return weight.detach(), None if bias is None else bias.detach()

    def _prepare(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The convolution with its bias, as a function of inputs like `x`."""
        weight, bias = self.get_weights()
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        if not (algorithm := find_convolution_algorithm(x, weight, self.geometry)):
            return lambda x: functional.conv2d(x, weight, bias, *self.geometry)
        prepared_weight = algorithm.prepare(weight)

        def convolve(x: Tensor) -> Tensor:
            y = algorithm.apply(x, prepared_weight)
            return y if bias is None else y.add_(bias[:, None, None])

        return convolve

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        x = (x if self._stride_slices is None else x[self._stride_slices]).to(self.dtype)
        x = x.contiguous(memory_format=torch.channels_last)
        y = self.get_prepared(x)(x)
        if added is not None:
            y = y.add_(added) if _matches_dtype_and_shape(added, y) else y + added
        return apply_relu(y) if self.relu else y


def _matches_dtype_and_shape(added: Any, y: Tensor) -> bool:
    """Whether their sum neither broadcasts nor changes a type."""
    return isinstance(added, Tensor) and (added.dtype, added.shape) == (y.dtype, y.shape)


class PooledConvolution(CachingLayer):
    """The mean over the map of a convolution plus another tensor. Taking the mean first leaves one product."""

    def __init__(self, convolution: FusedConvolution) -> None:
        super().__init__()
        self.convolution = convolution

    def _prepare(self, x: Tensor) -> list[Any]:
        conv, (weight, bias) = self.convolution.conv, self.convolution.get_weights()
        axes = zip(x.shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation, strict=True)
        rows, columns = (_compute_tap_fractions(*axis) for axis in axes)
        with torch.autocast("cpu", enabled=False):
            matrix = torch.einsum("oikl,kh,lw->ohwi", weight, rows, columns).flatten(1)
        return [part if part is None else part.to(self.convolution.dtype) for part in (matrix, bias)]

    def forward(self, x: Tensor, added: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1).flatten(1).to(self.convolution.dtype)
        return functional.linear(pixels, *self.get_prepared(x))[..., None, None] + added.mean((2, 3), keepdim=True)


def _compute_tap_fractions(length: int, kernel_size: int, stride: int, padding: Any, dilation: int) -> Tensor:
    """Along one axis, for each of the kernel's taps and each pixel: the fraction of the outputs in which they meet."""
    starts = torch.arange(-padding, length + padding - dilation * (kernel_size - 1), stride)
    indices = starts + dilation * torch.arange(kernel_size)[:, None]
    return (indices[..., None] == torch.arange(length)).float().mean(1)


def apply_relu(x: Tensor) -> Tensor:
    """ReLU, in place."""
    if x.dtype != torch.bfloat16:
        return x.relu_()
    # A negative number's bits are a negative integer too, and integers need no conversion: four times as fast.
    x.view(torch.int16).clamp_min_(0)
    return x


class AffineNorm(CachingLayer):
    """A norm that follows no convolution, in float32. torch's own kernel takes twice as long on few channels."""

    def __init__(self, norm: NormParameters) -> None:
        super().__init__()
        self.norm = norm

    def _prepare(self, x: Tensor) -> list[Tensor]:
        # Repeated for a whole row of pixels, so that the vector units are full.
        return [part.repeat(x.shape[3]).view(-1, len(part)).T[:, None] for part in self.norm.compute_affine()]

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.get_prepared(x)
        return torch.addcmul(shift, x, scale)


class CastLinear(CachingLayer):
    """A linear layer whose weights are cast to `dtype` once."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear, self.dtype = linear, dtype

    def _get_cache_key(self, x: Tensor) -> Hashable:
        return None

    def _prepare(self, x: Tensor) -> list[Any]:
        return [part if part is None else part.to(self.dtype) for part in (self.linear.weight, self.linear.bias)]

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, *self.get_prepared(x))


@disable_outer_modes()
def fuse_stages(stages: Sequence[StageModule], example: Tensor, bf16: bool) -> list[StageModule]:
    """Fuse a chain of stages in evaluation mode. A stage whose fused form gives another result stays as it is."""
    results, x = list(stages), torch.cat([example[:1], example[:1]])
    # A real sample may be one, such as a black image, for which a wrong graph gives the right result.
    x[1] = torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    fusable = {i: stage for i, stage in enumerate(stages) if isinstance(stage, nn.Module) and _is_fusable(stage, bf16)}
    # Third-party code runs on noise and on symbolic values here, and can raise any error.
    with TORCH_GLOBALS, preserve_rng(), torch.no_grad(), use_autocast(example.device, bf16), suppress(Exception):
        for i, stage in enumerate(stages[: max(fusable, default=-1) + 1]):
            # A user's module may count its forward passes.
            with (
                preserve_module_state(stage)
                if isinstance(stage, nn.Module) and not is_library_code(stage)
                else nullcontext()
            ):
                output = stage(x.clone())
                with suppress(Exception):
                    results[i] = FusedStage(fusable[i], x, extract_logits(output), bf16) if i in fusable else stage
            x = output
    return results


class FusedStage:
    """A fused stage. It reads the stage's weights, at its first call and at the first after each `clear_cache`."""

    def __init__(self, stage: nn.Module, x: Tensor, expected: Tensor, bf16: bool) -> None:
        traced = trace_layers(stage, (x, torch.cat([x, x[:1]])))
        self._layers = _GraphFuser(traced, bf16).fuse_graph()
        actual = traced.forward(x.clone())
        # The next stage may depend on the memory layout.
        has_same_layout = (actual.shape, actual.is_contiguous()) == (expected.shape, expected.is_contiguous())
        if not has_same_layout or not (actual - expected).norm() <= _TOLERANCE[bf16] * expected.norm():
            raise ValueError("the fused stage gives another result")
        self.module: nn.Module = traced
        self._modes = [vars(submodule) for submodule in traced.modules()]
        self._stage, self._traced_attributes = stage, _get_attributes(stage)
        # Training may change the weights before the first call.
        self.clear_cache()

    def __call__(self, x: Tensor) -> Any:
        # A trained stage may share one of these, such as a dropout, and have set it to training mode.
        for attributes in self._modes:
            attributes["training"] = False
        return self.module.forward(x)

    def clear_cache(self) -> None:
        for layer in self._layers:
            layer.clear_cache()

    def is_current(self) -> bool:
        """Whether the stage's attributes, which the trace holds as constants, are unchanged."""
        now = _get_attributes(self._stage)
        return len(now) == len(self._traced_attributes) and all(map(is_same, now, self._traced_attributes))


def _get_attributes(stage: nn.Module) -> list[Any]:
    """The attribute values of every submodule, and the members of those that are containers."""
    values = [value for submodule in stage.modules() for value in vars(submodule).values()]
    containers = [
        value.values() if isinstance(value, dict) else value for value in values if isinstance(value, dict | list)
    ]
    return values + [member for container in containers for member in container]


def _is_fusable(stage: nn.Module, bf16: bool) -> bool:
    kinds = (nn.Conv2d, nn.Linear) if bf16 else (nn.BatchNorm2d,)
    return any(isinstance(submodule, kinds) and not has_custom_forward(submodule) for submodule in stage.modules())


class _GraphFuser:
    """Replaces chains of nodes in a traced module by fused layers."""

    def __init__(self, traced: fx.GraphModule, bf16: bool) -> None:
        self._traced, self._graph, self._bf16 = traced, traced.graph, bf16
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        self._fused_layers: dict[fx.Node, CachingLayer] = {}

    def fuse_graph(self) -> list[CachingLayer]:
        """Rewrite the graph in place, and return its new layers."""
        for node in self._find_module_nodes(nn.Identity, nn.Dropout):
            if not self._get_module(node).training:
                self._bypass_node(node)
        for node in self._find_module_nodes(nn.Conv2d):
            self._fuse_convolution(node)
        if self._bf16:
            for node in self._find_module_nodes(nn.Linear):
                self._replace_nodes([node], CastLinear(self._get_module(node), self._dtype))
            for node in list(self._graph.nodes):
                if _is_call_of(node, ("relu_",)) or (type(relu := self._get_module(node)) is nn.ReLU and relu.inplace):
                    node.op, node.target = "call_function", apply_relu
        for node in list(self._graph.nodes):
            # In bf16 a scale and a shift would be rounded, which torch's own kernel avoids.
            if (
                not self._bf16
                and isinstance(self._get_module(node), nn.BatchNorm2d)
                and (norm := self._find_norm(node))
            ):
                self._replace_nodes([node], AffineNorm(norm))
        for node in self._graph.find_nodes(op="call_method", target="clone"):
            # A stage copies its input in case a layer works in place, which fused layers do not.
            if node.all_input_nodes[0].op == "placeholder" and node.users.keys() <= self._fused_layers.keys():
                self._bypass_node(node)
        self._traced.recompile()
        return list(self._fused_layers.values())

    def _fuse_convolution(self, node: fx.Node) -> None:
        """Fuse a convolution with the norm, addition, ReLU or global pooling that follows it."""
        conv, chain = self._get_module(node), [node]
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return
        if norm := self._find_norm(next_node := _find_sole_user(node)):
            chain.append(next_node)
        added = self._find_addend(next_node := _find_sole_user(chain[-1]), chain[-1])
        if added:
            chain.append(next_node)
        next_node = _find_sole_user(chain[-1])
        if relu := next_node is not None and (
            _is_call_of(next_node, _RELUS) or type(self._get_module(next_node)) is nn.ReLU
        ):
            chain.append(next_node)
        layer = FusedConvolution(conv, norm, relu, self._dtype)
        pool = None if next_node is None else self._get_module(next_node)
        if added and conv.groups == 1 and type(pool) is nn.AdaptiveAvgPool2d and pool.output_size in (1, (1, 1)):
            self._replace_nodes([*chain, next_node], PooledConvolution(layer), *added)
        else:
            self._replace_nodes(chain, layer, *added)

    def _find_addend(self, node: fx.Node | None, source: fx.Node) -> list[fx.Node]:
        """The operand that `node` adds to `source`, if `node` is a plain addition."""
        if node is None or node.kwargs:
            return []
        is_augmented = node.target is apply_in_place and node.args[2] == "iadd"
        if not (is_augmented or (_is_call_of(node, _SUMS) and len(node.args) == 2)):
            return []
        others = [other for other in node.all_input_nodes if other is not source]
        modifies_other = (is_augmented or node.target == "add_") and node.args[0] is not source
        # The fused layer does not modify the other tensor, so that one must have no alias and no further use.
        is_temporary = all(other in self._fused_layers and len(other.users) == 1 for other in others)
        return others if is_temporary or not modifies_other else []

    def _find_norm(self, node: fx.Node | None) -> NormParameters | None:
        if node is None:
            return None
        if type(module := self._get_module(node)) is nn.BatchNorm2d:
            arguments = vars(module) | {name: getattr(module, name) for name in ("weight", "bias")}
            arguments |= {"running_mean": module.running_mean, "running_var": module.running_var}
        elif node.target is functional.batch_norm and all(each.op == "get_attr" for each in node.all_input_nodes[1:]):
            # timm's norms with an activation inside.
            bound = inspect.signature(functional.batch_norm).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            arguments = {name: self._get_value(value) for name, value in bound.arguments.items()}
        else:
            return None
        if arguments["training"] or arguments["running_mean"] is None:
            return None
        return NormParameters(*(arguments[name] for name in ("running_mean", "running_var", "weight", "bias", "eps")))

    def _get_value(self, argument: Any) -> Any:
        is_tensor = isinstance(argument, fx.Node) and argument.op == "get_attr"
        return operator.attrgetter(argument.target)(self._traced) if is_tensor else argument

    def _get_module(self, node: fx.Node) -> Any:
        """The module that a node calls with one argument, unless hooks need the call to stay."""
        if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
            return None
        module = self._traced.get_submodule(str(node.target))
        return None if has_custom_forward(module) else module

    def _find_module_nodes(self, *kinds: type) -> list[fx.Node]:
        return [node for node in self._graph.nodes if type(self._get_module(node)) in kinds]

    def _bypass_node(self, node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        self._graph.erase_node(node)

    def _replace_nodes(self, chain: list[fx.Node], layer: CachingLayer, *extra_inputs: fx.Node) -> None:
        name = f"prepared{len(self._fused_layers)}"
        self._traced.add_submodule(name, layer)
        with self._graph.inserting_after(chain[-1]):
            node = self._graph.call_module(name, (chain[0].args[0], *extra_inputs))
        chain[-1].replace_all_uses_with(node)
        for old in reversed(chain):
            self._graph.erase_node(old)
        self._fused_layers[node] = layer


def _is_call_of(node: fx.Node, targets: tuple[Any, ...]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def _find_sole_user(node: fx.Node) -> Any:
    """The one use of a node's value, if nothing that could work in place comes between the two. Otherwise None."""
    next_node = node.next
    while next_node.op == "get_attr":
        next_node = next_node.next
    return next_node if list(node.users) == [next_node] else None
