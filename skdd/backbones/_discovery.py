"""Finding the stages and the output layers of a third-party module, from its structure and one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skdd._utils.snapshots import preserve_module_state
from skdd.backbones._partition import StagePartition
from skdd.backbones._providers import ModelMetadata
from skdd.backbones._staged_model import (
    Stage,
    StagedModel,
    compute_layer_costs,
    extract_logits,
    get_named_tensors,
    iter_prefixes,
    set_memory_format,
    supports_channels_last,
)

_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

#: An estimator's `stages`: for each stage, the name of one module or of several.
StageNames = Sequence[str | Sequence[str]]
#: A stage's name, and the modules that start it. Whatever runs after them is in that stage, until the next one starts.
StageSpec = tuple[str, list[str]]


@dataclass
class ForwardPassRecord:
    """What one forward pass on the batch `x` shows about a module."""

    x: Tensor
    channels_last: bool
    output: Any = None
    #: An ordered set of the names of tensors and of tensorless modules, by first use.
    use_order: dict[str, None] = field(default_factory=dict)
    output_shapes: dict[str, torch.Size] = field(default_factory=dict)
    #: The two-dimensional outputs of linear layers, one of which may be the logits.
    linear_outputs: dict[str, Tensor] = field(default_factory=dict)


def build_staged_model(
    module: nn.Module,
    shape: tuple[int, ...],
    n_classes: int,
    metadata: ModelMetadata,
    stage_names: StageNames | None,
    keep_head: bool,
) -> StagedModel:
    """Divide `module` into stages. The output layers are replaced, unless `keep_head` and they match `n_classes`."""
    record = _record_module(module, shape)
    # Read before tracing, which resets `requires_grad`.
    parameters = module.named_parameters(remove_duplicate=False)
    locked = [name for name, parameter in parameters if parameter.is_floating_point() and not parameter.requires_grad]
    output_layers = metadata.output_layers or [_find_output_layer(module, record, stage_names)]
    candidates = _list_stage_candidates(module, record, output_layers, stage_names, metadata)
    keep_head = keep_head and all(len(module.get_parameter(f"{name}.weight")) == n_classes for name in output_layers)
    if not keep_head:
        for name in output_layers:
            module.set_submodule(name, _create_output_layer(module.get_submodule(name), n_classes))
    for stages in candidates:
        stages[-1].layers[-1] += output_layers
    stages, partition = _partition_first_candidate(module, candidates, record.x)
    network = StagedModel(module, stages, output_layers, record.channels_last, locked)
    network.layer_costs = compute_layer_costs(module, record.output_shapes, len(record.x))
    network.update_traces = partition.update_traces if partition else None
    network.loaded_names = {name for name in network.positions if keep_head or not network.is_output(name)}
    return network


def get_input_channels(module: nn.Module) -> int | None:
    """Return `in_channels` of the module's first convolution. None if it has none, or a lazy one."""
    return next((layer.in_channels or None for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)


@torch.no_grad()
def _record_module(module: nn.Module, shape: tuple[int, ...]) -> ForwardPassRecord:
    """Run `module` on two random inputs of `shape`. It is left in evaluation mode, in its fastest memory format."""
    module.eval()
    try:
        record = _record_in_fastest_format(module, torch.rand(2, *shape))
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        message, channels = f"The backbone fails on a batch of shape {(2, *shape)}: {error}", get_input_channels(module)
        if len(shape) == 3 and channels not in (None, shape[0]):
            message += f" Its first convolution takes {channels} channels, and X has {shape[0]}."
        raise ValueError(message) from error
    record.output = extract_logits(record.output)
    return record


def _record_in_fastest_format(module: nn.Module, x: Tensor) -> ForwardPassRecord:
    """Record a forward pass with channels last if the module supports that, else in the contiguous format."""
    if any(nn.parameter.is_lazy(tensor) for tensor in get_named_tensors(module).values()):
        with preserve_module_state(module):
            module(x.clone())
    set_memory_format(module, torch.contiguous_format)
    if x.ndim == 4 and supports_channels_last(module):
        try:
            set_memory_format(module, torch.channels_last)
            return _record_forward_pass(module, x.contiguous(memory_format=torch.channels_last), channels_last=True)
        except RuntimeError:
            # `view` after a convolution needs the contiguous format.
            set_memory_format(module, torch.contiguous_format)
    return _record_forward_pass(module, x, channels_last=False)


def _record_forward_pass(module: nn.Module, x: Tensor, channels_last: bool) -> ForwardPassRecord:
    record = ForwardPassRecord(x, channels_last)

    def record_call(name: str, *_: Any) -> None:
        record.use_order.setdefault(name)

    def record_output(name: str, layer: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            record.output_shapes[name] = output.shape
            if isinstance(layer, nn.Linear) and output.ndim == 2:
                record.linear_outputs[name] = output.clone()

    parameter_names = dict(module.named_parameters()).keys()
    names_by_id = {id(tensor): name for name, tensor in reversed(get_named_tensors(module).items())}
    with preserve_module_state(module), ExitStack() as hooks:
        for name, submodule in module.named_modules():
            hooks.enter_context(submodule.register_forward_hook(partial(record_output, name)))
            if not list(submodule.children()) and not get_named_tensors(submodule):
                hooks.enter_context(submodule.register_forward_pre_hook(partial(record_call, name)))
        with _FirstUseRecorder(names_by_id, record.use_order):
            record.output = module(x.clone())
    if parameter_names != dict(module.named_parameters()).keys():
        # The module created layers in this call, and those had no hooks.
        return _record_forward_pass(module, x, channels_last)
    return record


class _FirstUseRecorder(TorchFunctionMode):
    """Adds a tensor's name to `use_order` when a torch function first computes a tensor from it."""

    def __init__(self, names_by_id: dict[int, str], use_order: dict[str, None]) -> None:
        super().__init__()
        self.names_by_id, self.use_order = names_by_id, use_order

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Reading a tensor's dtype or shape does not count as a use.
        if isinstance(result[0] if type(result) is tuple and result else result, Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                for tensor in argument if isinstance(argument, list | tuple) else [argument]:
                    if id(tensor) in self.names_by_id:
                        self.use_order.setdefault(self.names_by_id[id(tensor)])
        return result


def _find_output_layer(module: nn.Module, record: ForwardPassRecord, stage_names: StageNames | None) -> str:
    """Return the last layer with a weight matrix if it computes the logits, else the last of `stage_names`."""
    tensors, modules, output = get_named_tensors(module), dict(module.named_modules()), record.output
    matrix_names = [name for name in record.use_order if name in tensors and tensors[name].ndim > 1]
    last_name = matrix_names[-1].rpartition(".")[0] if matrix_names else ""
    if isinstance(output, Tensor) and output.ndim == 2:
        logits = record.linear_outputs.get(last_name)
        if last_name and logits is not None and _are_equivalent_logits(logits, output):
            return last_name
        layer = modules[last_name]
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.out_channels == output.shape[1]:
            return last_name
        if stage_names and isinstance(stage_names[-1], str) and isinstance(modules.get(stage_names[-1]), nn.Linear):
            return stage_names[-1]
    raise ValueError(
        "The backbone's head cannot be found: the module must return the logits of a final nn.Linear, with no softmax "
        "or sigmoid after it. For a feature extractor, pass backbone=nn.Sequential(module, nn.Flatten(), "
        "nn.LazyLinear(2)); its size is adjusted. Otherwise pass stages=[..., 'name of the final Linear']."
    )


def _are_equivalent_logits(logits: Tensor, output: Tensor) -> bool:
    """Whether both give the same softmax. A single column, whose softmax is constant, must itself be equal."""
    return (
        logits.shape == output.shape
        and torch.allclose(logits.log_softmax(1), output.log_softmax(1), atol=1e-5)
        and (logits.shape[1] > 1 or torch.allclose(logits, output, atol=1e-5))
    )


def _create_output_layer(template: nn.Module, n_classes: int) -> nn.Module:
    """Create a layer of the type and input size of `template`, with `n_classes` outputs."""
    assert isinstance(template, nn.Linear | nn.Conv2d)
    in_features, has_bias = template.weight.shape[1], template.bias is not None
    if isinstance(template, nn.Linear):
        return nn.Linear(in_features, n_classes, has_bias)
    return nn.Conv2d(in_features, n_classes, 1, bias=has_bias)


def _list_stage_candidates(
    module: nn.Module,
    record: ForwardPassRecord,
    output_layers: list[str],
    stage_names: StageNames | None,
    metadata: ModelMetadata,
) -> list[list[Stage]]:
    """List ways to divide the module, best first: by `stage_names`, or else by its library and by its structure."""
    if stage_names is not None:
        groupings = [_group_by_names(module, stage_names)]
    elif isinstance(module, nn.Sequential) and not metadata.parameter_groups:
        groupings = [[(name, [name]) for name, child in module.named_children() if list(child.parameters())]]
    else:
        by_library = _group_by_library(module, record, output_layers, metadata.parameter_groups)
        by_structure = _group_by_structure(module, record, output_layers, metadata.wrapper_names)
        groupings = [by_library, by_structure] if by_library else [by_structure]
    candidates = []
    for specs in groupings:
        ends_in_head = bool(specs) and any(name in iter_prefixes(output_layers[0]) for name in specs[-1][1])
        head_names = (specs.pop()[1] if ends_in_head else []) + _list_head_modules(module, output_layers)
        candidates.append(_create_stages(module, record, [*specs, ("head", head_names)]))
    return candidates


def _list_head_modules(module: nn.Module, output_layers: list[str]) -> list[str]:
    """List the modules that start the head. Parallel output layers each include the normalization layer before them."""
    if len(output_layers) == 1:
        return output_layers
    matrix_names = [name for name, weight in module.named_parameters() if weight.ndim > 1]
    body_names = [name for name in matrix_names if name.rpartition(".")[0] not in output_layers]
    body_prefixes = {prefix for name in body_names for prefix in iter_prefixes(name)}
    return [prefix for layer in output_layers for prefix in iter_prefixes(layer) if prefix not in body_prefixes]


def _group_by_names(module: nn.Module, stage_names: StageNames) -> list[StageSpec]:
    """Validate the user's `stages`, and return a stage for each entry."""
    groups = [[entry] if isinstance(entry, str) else list(entry) for entry in stage_names]
    names = [name for group in groups for name in group]
    valid_names = dict(module.named_modules()).keys() | get_named_tensors(module).keys()
    invalid_names = [name for name in names if not name or name not in valid_names or names.count(name) > 1]
    if invalid_names or not all(groups):
        children = [name for name, _ in module.named_children()]
        raise ValueError(
            f"stages must name modules or tensors of the backbone, each once; got {invalid_names or stage_names}. "
            f"The backbone's children are {children}."
        )
    return [("+".join(group), group) for group in groups]


def _group_by_library(
    module: nn.Module, record: ForwardPassRecord, output_layers: list[str], parameter_groups: list[list[str]]
) -> list[StageSpec]:
    """Return a stage per parameter group of the library. Empty if the groups are interleaved, or fewer than three."""
    tensors = get_named_tensors(module)
    group_indices = {name: i for i, group in enumerate(parameter_groups) for name in group}
    used_names = [n for n in record.use_order if n in group_indices and n.rpartition(".")[0] not in output_layers]
    groups = [(index, list(names)) for index, names in groupby(used_names, group_indices.__getitem__)]
    if len(dict(groups)) < len(groups):
        return []
    specs: list[StageSpec] = [("stem", [])]
    for index, names in groups[1:]:
        other_names = [name for name in used_names if group_indices[name] != index]
        other_prefixes = {prefix for name in other_names for prefix in iter_prefixes(name)}
        first_module = [prefix for prefix in iter_prefixes(names[0]) if prefix not in other_prefixes][-1]
        # A single layer, or the neck that a library groups with the head, joins the previous stage.
        is_neck = any(name.rpartition(".")[0] in output_layers for name in parameter_groups[index])
        if sum(tensors[name].ndim > 1 for name in names) > 1 and not is_neck:
            specs.append((first_module, [first_module]))
    return specs if len(specs) > 2 else []


def _group_by_structure(
    module: nn.Module, record: ForwardPassRecord, output_layers: list[str], wrapper_names: list[str]
) -> list[StageSpec]:
    """Return a stem and a stage per container of blocks. A single container is divided by resolution, else by block."""
    used_names = list(dict.fromkeys(prefix for name in record.use_order for prefix in iter_prefixes(name)))
    is_block = dict(_iter_weighted_modules(module, "", _count_parameters(module), wrapper_names))
    head_prefixes = {prefix for layer in output_layers for prefix in iter_prefixes(layer)}
    names = [name for name in used_names if name in is_block and name not in head_prefixes]
    blocks = [name for name in names if is_block[name]]
    if not blocks:
        return [(name, [name]) for name in names]
    parents = [name.rpartition(".")[0] for name in blocks]
    heights = [record.output_shapes.get(name, ())[2:3] for name in blocks]
    keys = next((keys for keys in (parents, heights) if len(set(keys)) > 1), blocks)
    start_indices = [i for i in range(len(blocks)) if i == 0 or keys[i] != keys[i - 1]]
    stem: list[StageSpec] = [("stem", [])] if names[0] != blocks[0] else []
    return stem + [((parents if keys is parents else blocks)[i], [blocks[i]]) for i in start_indices]


def _iter_weighted_modules(
    module: nn.Module, prefix: str, total_count: int, wrapper_names: list[str]
) -> Iterator[tuple[str, bool]]:
    """Yield the name of each outermost module with a weight matrix, apart from wrappers, and whether it is a block.

    A block is a container's child with several weight matrices. A wrapper is a container, one of `wrapper_names`, or
    a composite module with over half of the network's `total_count` parameters.
    """
    in_container = isinstance(module, _CONTAINER_TYPES)
    for name, child in module.named_children():
        matrix_count = sum(parameter.ndim > 1 for parameter in child.parameters())
        is_composite = any(map(_count_parameters, child.children()))
        wraps_network = not in_container and is_composite and _count_parameters(child) > total_count / 2
        if isinstance(child, _CONTAINER_TYPES) or wraps_network or prefix + name in wrapper_names:
            yield from _iter_weighted_modules(child, f"{prefix}{name}.", total_count, wrapper_names)
        elif matrix_count:
            yield prefix + name, in_container and matrix_count > 1


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _create_stages(module: nn.Module, record: ForwardPassRecord, specs: list[StageSpec]) -> list[Stage]:
    """Assign every tensor to one stage, and start a new layer at each weight matrix."""
    tensors = get_named_tensors(module)
    stage_indices = {name: i for i, (_, names) in enumerate(specs) for name in names}
    stages = [Stage(name, [[]], None) for name, _ in specs]
    layers_by_prefix: dict[str, list[str]] = {}
    stages_with_matrix, stage_index = set(), 0

    def get_stage_index(name: str, default: int) -> int:
        return next((stage_indices[prefix] for prefix in iter_prefixes(name) if prefix in stage_indices), default)

    for name in record.use_order:
        stage_index = get_stage_index(name, stage_index)
        layers = stages[stage_index].layers
        if name in tensors and tensors[name].ndim > 1:
            if stage_index in stages_with_matrix:
                layers.append([])
            stages_with_matrix.add(stage_index)
        layers[-1].append(name)
        for prefix in iter_prefixes(name):
            layers_by_prefix.setdefault(prefix, layers[-1])
    # An unused tensor, such as `num_batches_tracked`, joins the layer with which it shares the longest prefix.
    for name in tensors:
        if name not in record.use_order:
            default_layer = stages[get_stage_index(name, max(0, len(stages) - 2))].layers[-1]
            matches = (layers_by_prefix[prefix] for prefix in iter_prefixes(name) if prefix in layers_by_prefix)
            next(matches, default_layer).append(name)
    return stages


def _partition_first_candidate(
    module: nn.Module, candidates: list[list[Stage]], x: Tensor
) -> tuple[list[Stage], StagePartition | None]:
    """Return the first candidate at whose stages the forward pass can be partitioned, with each `forward` set.

    If there is none, the first candidate still defines the freeze levels, and the module runs unpartitioned.
    """
    for stages in candidates:
        names_by_stage = [[name for layer in stage.layers for name in layer] for stage in stages]
        with suppress(ValueError):
            partition = StagePartition(module, names_by_stage, x)
            for stage, stage_module in zip(stages, partition.stage_modules, strict=True):
                stage.forward = stage_module
            return stages, partition
    return candidates[0], None
