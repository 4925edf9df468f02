"""A module as a sequence of stages: which parameters train, which modules run in training mode, and what it costs."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, fx, nn

# With fewer input channels, oneDNN's channels-last weight gradient of a strided 1x1 convolution overruns a buffer: it
# is wrong, or the process crashes. See https://github.com/uxlfoundation/oneDNN/issues/6035.
MIN_STRIDED_CHANNELS = 16
_COSTED_LAYER_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_LOGIT_NAMES = ("logits", "logit", "out", "output")

#: The index of a stage, and the index of a layer within it. Positions compare in forward order.
Position = tuple[int, int]


@dataclass
class Stage:
    """The consecutive layers that one integer freeze level adds to the frozen part of a network.

    `layers` lists, in forward order, the names of the modules or tensors in each layer; a fractional level freezes
    some of the layers. `forward` computes the stage alone, and is None if the forward pass cannot be partitioned.
    """

    name: str
    layers: list[list[str]]
    forward: Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class LayerCost:
    """The number of layers, multiply-accumulates and output values in one sample's forward pass.

    Only convolutions and linear layers are counted.
    """

    layers: int = 0
    mac_count: int = 0
    outputs: int = 0

    def __add__(self, other: "LayerCost") -> "LayerCost":
        return LayerCost(self.layers + other.layers, self.mac_count + other.mac_count, self.outputs + other.outputs)


class StagedModel:
    """A module with its stages, the last of which is the head. Every tensor is in exactly one stage.

    `output_layers` names the layers in the head whose size depends on the number of classes. A distilled model has
    several, and combines their logits itself.
    """

    def __init__(
        self,
        module: nn.Module,
        stages: list[Stage],
        output_layers: Sequence[str],
        channels_last: bool = True,
        locked: Collection[str] = (),
    ) -> None:
        self.module, self.stages, self.output_layers = module, stages, tuple(output_layers)
        self.channels_last = channels_last
        #: The parameters that the module's author set to ``requires_grad=False``. The output layers always train.
        self.locked_names = {name for name in locked if not self.is_output(name)}
        #: The tensors whose values come from the source or from the user's module.
        self.loaded_names: set[str] = set()
        #: Per partly frozen parameter: integers with all bits set at its trainable elements, and the bits of its frozen
        #: ones. Bitwise operations apply these exactly, and over ten times as fast as `where` does on a CPU.
        self.element_masks: dict[str, tuple[Tensor, Tensor]] = {}
        #: The parameters of the LoRA adapters that skdd has added.
        self.adapter_names: set[str] = set()
        #: The shape of one input, channels first.
        self.shape: tuple[int, ...] = ()
        #: The cost for one input, by layer name.
        self.layer_costs: dict[str, LayerCost] = {}
        #: For traced stages, `StagePartition.update_traces`.
        self.update_traces: Callable[[bool], bool] | None = None
        self._layer_positions = {
            name: (i, j) for i, stage in enumerate(stages) for j, layer in enumerate(stage.layers) for name in layer
        }
        self.positions = {name: self._get_position(name) for name in get_named_tensors(module)}
        self.freeze(0)

    # Structure

    @property
    def top_level(self) -> int:
        """The freeze level at which only the head trains."""
        return len(self.stages) - 1

    @property
    def is_partitioned(self) -> bool:
        """Whether each stage can be computed alone."""
        return all(stage.forward is not None for stage in self.stages)

    def is_output(self, name: str) -> bool:
        """Whether the tensor `name` belongs to an output layer."""
        return any(prefix in self.output_layers for prefix in iter_prefixes(name))

    def get_output_modules(self) -> list[Any]:
        return [self.module.get_submodule(name) for name in self.output_layers]

    def get_stage_modules(self) -> list[Callable[[Tensor], Any]]:
        """Return the callables that make up the forward pass: one per stage, or one for the entire module."""
        return [stage.forward for stage in self.stages if stage.forward is not None] or [self.forward]

    def list_levels(self) -> list[float]:
        """List the lowest freeze level that freezes each number of layers."""
        counts = [max(1, len(stage.layers)) for stage in self.stages[:-1]]
        return [*(i + j / count for i, count in enumerate(counts) for j in range(count)), float(self.top_level)]

    def get_cost(self, level: float = 0) -> LayerCost:
        """Return the total cost of the layers that train at `level`."""
        boundary = self._get_boundary(level)
        return sum(
            (cost for name, cost in self.layer_costs.items() if self._get_position(f"{name}.weight") >= boundary),
            LayerCost(),
        )

    def count_macs(self) -> int:
        """Count the multiply-accumulates of one input's forward pass."""
        return sum(cost.mac_count for cost in self.layer_costs.values())

    def has_same_prefix(self, other: "StagedModel", level: float) -> bool:
        """Whether two networks of one architecture have equal values in every tensor that `level` freezes."""
        boundary = self._get_boundary(level)
        tensors, other_tensors = get_named_tensors(self.module), get_named_tensors(other.module)
        names = [name for name, position in self.positions.items() if position < boundary]
        return all(torch.equal(tensors[name], other_tensors[name]) for name in names)

    def summarize_stages(self) -> pd.DataFrame:
        """Return a row per stage: its parameter counts, and whether all its parameters are loaded, and frozen."""
        rows = []
        for i, stage in enumerate(self.stages):
            weights = {name: weight for name, weight in self.module.named_parameters() if self.positions[name][0] == i}
            base_names = weights.keys() - self.adapter_names
            trainable_names = [name for name, weight in weights.items() if weight.requires_grad]
            masked_count = sum(
                int((self.element_masks[name][0] == 0).sum()) for name in trainable_names & self.element_masks.keys()
            )
            rows.append(
                {
                    "stage": stage.name,
                    "n_params": sum(weights[name].numel() for name in base_names),
                    "n_trainable": sum(weights[name].numel() for name in trainable_names) - masked_count,
                    "loaded": base_names <= self.loaded_names,
                    "frozen": not trainable_names,
                }
            )
        return pd.DataFrame(rows)

    def list_tensors_after(self, transfer_level: float) -> list[str]:
        """List the tensors that are not in the first `transfer_level` stages."""
        self._check_level("transfer_level", transfer_level)
        return [name for name, position in self.positions.items() if position >= self._get_boundary(transfer_level)]

    def _check_level(self, parameter: str, level: float) -> None:
        if not 0 <= level <= self.top_level:
            names = ", ".join(stage.name for stage in self.stages[:-1])
            raise ValueError(
                f"{parameter}={level} is out of range: this backbone has levels 0 to {self.top_level} ({names})."
            )

    def _get_position(self, name: str) -> Position:
        """Return the position of a tensor or module. One that no stage lists is positioned after the head."""
        positions = self._layer_positions
        return next((positions[prefix] for prefix in iter_prefixes(name) if prefix in positions), (len(self.stages), 0))

    def _get_boundary(self, level: float) -> Position:
        """Return the position of the first layer that `level` does not freeze."""
        stage_index = int(level)
        return stage_index, math.floor((level - stage_index) * len(self.stages[stage_index].layers) + 1e-9)

    # Freezing

    def freeze(
        self, level: float, adapt_norm: bool = False, fix_norm: bool = False, excluded: Collection[str] = ()
    ) -> None:
        """Set each parameter's `requires_grad`, and derive the module modes and `cache_level` from that.

        A parameter trains unless it is `locked`, `excluded`, or in the first `level` stages. Leading stages in which
        nothing trains count as frozen. With `adapt_norm`, frozen layers update their running statistics. With
        `fix_norm`, trainable layers do not.
        """
        self._check_level("freeze_level", level)
        # Tensors are compared by identity, so that one which is tied to a frozen tensor is frozen too.
        tensors = get_named_tensors(self.module)
        masked_ids = {id(tensors[name]) for name in (*self.locked_names, *excluded)}
        #: The position of the first layer that is not frozen.
        self.boundary = self._find_trainable_boundary(level, masked_ids)
        frozen_ids = {id(tensor) for name, tensor in tensors.items() if self.positions[name] < self.boundary}
        #: The tensors of the frozen layers.
        self.frozen_names = {name for name, tensor in tensors.items() if id(tensor) in frozen_ids}
        #: The frozen tensors that training does not change: all of them, or with `adapt_norm` only the parameters.
        self.constant_names = self.frozen_names - {name for name, _ in self.module.named_buffers() if adapt_norm}
        masked_ids |= frozen_ids
        for parameter in self.module.parameters():
            parameter.requires_grad_(id(parameter) not in masked_ids and parameter.is_floating_point())
        #: The parameters that train, unless a callback changes `requires_grad` later.
        self.initially_trainable = set(self.get_trainable_parameters())
        #: The number of leading stages whose output can be precomputed.
        self.cache_level = self.boundary[0] if self.is_partitioned and self.constant_names == self.frozen_names else 0
        #: The frozen and the trainable part of a partly frozen stage, if `split_partial_stage` has split it.
        self.partial_stage_modules: tuple[nn.Module, nn.Module] | None = None
        self._adapt_norm, self._fix_norm = adapt_norm, fix_norm
        self._named_parameters = dict(self.module.named_parameters())
        self.plan_modes()

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    @torch.no_grad()
    def mask_gradients(self) -> None:
        """Zero the gradients of frozen elements, which would count in clipping and in an optimizer's norms."""
        for name, (mask, _) in self.element_masks.items():
            if (gradient := self._named_parameters[name].grad) is not None:
                gradient.view(mask.dtype).bitwise_and_(mask)

    def restore_frozen_elements(self) -> None:
        """Undo what an optimizer did to frozen elements without a gradient, such as weight decay."""
        for name, (mask, frozen_bits) in self.element_masks.items():
            self._named_parameters[name].detach().view(mask.dtype).bitwise_and_(mask).bitwise_or_(frozen_bits)

    def _find_trainable_boundary(self, level: float, masked_ids: set[int]) -> Position:
        """Return the boundary of `level`, moved past the stages whose parameters are all in `masked_ids`."""
        boundary = self._get_boundary(level)
        if not masked_ids:
            return boundary
        trainable_stage_indices = [
            self.positions[name][0]
            for name, parameter in self.module.named_parameters()
            if id(parameter) not in masked_ids and self.positions[name] >= boundary
        ]
        if not trainable_stage_indices:
            raise ValueError(f"Freezer and freeze_level={level} leave no parameter to train. Keep the head trainable.")
        return max(boundary, (min(*trainable_stage_indices, self.top_level), 0))

    def plan_modes(self) -> None:
        """Precompute the mode that `set_mode(True)` gives each module, then enter evaluation mode."""
        stage_index = self.boundary[0]
        stage_modules = [(i, s.forward) for i, s in enumerate(self.stages) if isinstance(s.forward, nn.Module)]
        stage_modules += enumerate(self.partial_stage_modules or (), start=stage_index - 1)
        for i, stage_module in stage_modules:
            stage_module.train(i >= stage_index)
        self.module.train()
        frozen_prefixes = {prefix for name in self.frozen_names for prefix in iter_prefixes(name)}
        unfrozen_prefixes = {
            prefix for name in self.positions.keys() - self.frozen_names for prefix in iter_prefixes(name)
        }
        for name, module in self.module.named_modules():
            if name not in unfrozen_prefixes and (name in frozen_prefixes or self._get_position(name) < self.boundary):
                module.eval()
        self._find_boundary_modules(frozen_prefixes, unfrozen_prefixes)
        modes = {
            module: (not self._fix_norm if module.training else self._adapt_norm)
            if getattr(module, "track_running_stats", False)
            else module.training
            for root in [self.module, *(stage_module for _, stage_module in stage_modules)]
            for module in root.modules()
        }
        self._planned_modes = [(vars(module), mode) for module, mode in modes.items()]
        # An override of `train` may clear values that it derived from the weights, and the weights can change within
        # one mode, as when the best epoch is restored. So the override of a trainable module is called at every
        # `set_mode`, except in the head's ancestors, where that would be too slow.
        head_ancestors = {self.module, *map(self.module.get_submodule, list(iter_prefixes(self.output_layers[0]))[1:])}
        self._train_overrides = [
            (module, mode, mode and module not in head_ancestors)
            for module, mode in modes.items()
            if getattr(module.train, "__func__", None) is not nn.Module.train
        ]
        self.set_mode(False)

    def _find_boundary_modules(self, frozen_prefixes: set[str], unfrozen_prefixes: set[str]) -> None:
        """Store the modules whose mode `forward` switches at the boundary, and those whose call triggers the switch.

        A module with frozen and unfrozen tensors runs before and after the boundary. So may its tensorless children.
        """
        self._spanning_modules: list[nn.Module] = []
        self._first_trainable_modules: list[nn.Module] = []
        for parent_name in ["", *sorted(frozen_prefixes & unfrozen_prefixes)] if self.frozen_names else []:
            self._spanning_modules.append(parent := self.module.get_submodule(parent_name))
            for child_name, child in parent.named_children():
                name = f"{parent_name}.{child_name}".lstrip(".")
                if name not in frozen_prefixes:
                    modules = self._first_trainable_modules if name in unfrozen_prefixes else self._spanning_modules
                    # With its descendants, since a container such as ModuleList is never called itself.
                    modules.extend(child.modules())

    # Execution

    @property
    def has_train_overrides(self) -> bool:
        """Whether a submodule overrides `train`, as those do that keep a cache in evaluation mode."""
        return bool(self._train_overrides)

    def set_mode(self, training: bool) -> None:
        """Enter training or evaluation mode. Frozen modules stay in evaluation mode."""
        self._apply_modes(training)
        if self.update_traces and self.update_traces(training):
            self._apply_modes(training)

    def _apply_modes(self, training: bool) -> None:
        # Parents come first, so a frozen child that its parent's `train` has switched is switched back.
        for module, planned_mode, always_call in self._train_overrides:
            if always_call or module.training != (training and planned_mode):
                module.train(training and planned_mode)
        # `Module.train` would take longer than a step that trains only the head.
        for attributes, planned_mode in self._planned_modes:
            attributes["training"] = training and planned_mode

    def forward(self, x: Tensor) -> Any:
        """Run the module's own forward pass, in evaluation mode until it calls the first trainable submodule."""
        # Other runs read the same input, and the module may modify it in place.
        x = x.clone()
        if not (self.module.training and self._spanning_modules):
            return self.module(x)
        with ExitStack() as hooks:

            def set_training(training: bool) -> None:
                for module in self._spanning_modules:
                    module.training = training

            for module in self._first_trainable_modules:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: set_training(True)))
            hooks.callback(set_training, True)
            set_training(False)
            return self.module(x)

    def to(self, device: torch.device) -> None:
        """Move the module, its masks, and the constants of its traced stages to `device`."""
        self.element_masks = {
            name: (mask.to(device), initial.to(device)) for name, (mask, initial) in self.element_masks.items()
        }
        for module in (self.module, *self.get_stage_modules()):
            if isinstance(module, nn.Module):
                module.to(device)


def iter_prefixes(name: str) -> Iterator[str]:
    """Yield a dotted name and then its prefixes, longest first: ``a.b.c``, ``a.b``, ``a``."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A tied tensor appears under each of its names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def extract_logits(output: Any) -> Tensor:
    """Return the logits in a module's output: a tensor, a tuple that starts with them, a dict or an output object."""
    if isinstance(output, Tensor | fx.Proxy):
        return output  # type: ignore[return-value]
    if hasattr(output, "logits"):
        return extract_logits(output.logits)
    if isinstance(output, tuple | list) and output:
        return extract_logits(output[0])
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    field_names = [name for name, value in fields.items() if value is not None]
    matches = field_names if len(field_names) == 1 else [name for name in _LOGIT_NAMES if name in field_names]
    if not matches:
        raise ValueError(
            f"The backbone returns a {type(output).__name__} with the fields {field_names}, so the logits are "
            "ambiguous. Return them alone, or under the name 'logits'."
        )
    return extract_logits(fields[matches[0]])


def compute_layer_costs(
    module: nn.Module, output_shapes: Mapping[str, torch.Size], n_samples: int
) -> dict[str, LayerCost]:
    """Compute each layer's cost for one sample, from the shapes of the layers' outputs for `n_samples`."""
    costs = {}
    for name, layer in module.named_modules():
        if name in output_shapes and isinstance(layer, _COSTED_LAYER_TYPES):
            output_count = output_shapes[name].numel() // n_samples
            costs[name] = LayerCost(1, output_count * layer.weight.shape[1:].numel(), output_count)
    return costs


@torch.no_grad()
def measure_layer_costs(module: nn.Module, shape: tuple[int, ...]) -> dict[str, LayerCost]:
    """Measure each layer's cost on an empty batch. `module` must be in evaluation mode and keep samples on axis 0."""
    output_shapes: dict[str, torch.Size] = {}

    def record_shape(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        output_shapes[name] = output.shape[1:]

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if isinstance(layer, _COSTED_LAYER_TYPES):
                hooks.enter_context(layer.register_forward_hook(partial(record_shape, name)))
        module(torch.zeros(0, *shape))
    return compute_layer_costs(module, output_shapes, 1)


def supports_channels_last(module: nn.Module) -> bool:
    """Whether no convolution has the bug described at `MIN_STRIDED_CHANNELS`. Channels last is about twice as fast."""
    return not any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.weight.shape[1] < MIN_STRIDED_CHANNELS
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d)
    )


def set_memory_format(module: nn.Module, memory_format: torch.memory_format) -> None:
    """Convert the module's four-dimensional parameters to `memory_format`."""
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=memory_format)
