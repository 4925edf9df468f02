"""Partitioning a module's forward pass into a module per stage, so that the output of frozen stages can be cached.

Each stage module takes one tensor and returns one, with a row per sample. Where several values cross a stage boundary,
they are packed into one tensor.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module

from skdd._utils.object_state import is_same
from skdd._utils.rng import preserve_rng
from skdd._utils.snapshots import preserve_module_state
from skdd.backbones._staged_model import StagedModel, extract_logits, get_named_tensors, iter_prefixes
from skdd.backbones._tracing import (
    StageSpans,
    StageTracer,
    TraceRoot,
    get_leaves,
    get_storage_addresses,
    is_metadata_read,
    map_nested,
)


@dataclass(frozen=True)
class _TensorSlot:
    """How one tensor is stored in the columns of a packed tensor.

    `shape` is that of one sample's slice, or that of the entire tensor if it is `shared` by all samples.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    shared: bool
    channels_last: bool

    def flatten(self, tensor: Tensor, row_count: int) -> Tensor:
        size = math.prod(self.shape)
        # In storage order, which avoids two transpositions.
        tensor = tensor.permute(0, 2, 3, 1) if self.channels_last else tensor
        rows = tensor.reshape(1, size).expand(row_count, -1) if self.shared else tensor.reshape(row_count, size)
        return rows if rows.is_floating_point() else rows.float()

    def restore(self, rows: Tensor) -> Tensor:
        shape = (self.shape[0], *self.shape[2:], self.shape[1]) if self.channels_last else self.shape
        tensor = rows[0].reshape(shape) if self.shared else rows.reshape(-1, *shape[1:])
        tensor = tensor.permute(0, 3, 1, 2) if self.channels_last else tensor
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # A copy, because the stage may modify it in place.
        return tensor.to(tensor.dtype if self.dtype.is_floating_point else self.dtype, memory_format=layout, copy=True)


@dataclass(frozen=True)
class _BatchSizeMultiple:
    """An integer that is proportional to the batch size."""

    factor: int


class PackTensors(nn.Module):
    """Packs nested values into one tensor with a row per sample. Values other than tensors are not stored.

    The `schema` is inferred from `first` and `second`, the values for two batches of `batch_sizes`.
    """

    def __init__(self, first: Any, second: Any, batch_sizes: tuple[int, ...]) -> None:
        super().__init__()
        second_leaves = iter(get_leaves(second))
        self.schema = map_nested(lambda leaf: _create_slot(leaf, next(second_leaves), batch_sizes), first)
        self.slots = get_leaves(self.schema)
        self.widths = [math.prod(slot.shape) for slot in self.slots if isinstance(slot, _TensorSlot)]

    def forward(self, values: Any, row_count: int) -> Tensor:
        pairs = zip(self.slots, get_leaves(values), strict=True)
        return torch.cat(
            [slot.flatten(leaf, row_count) for slot, leaf in pairs if isinstance(slot, _TensorSlot)], dim=1
        )


class UnpackTensors(nn.Module):
    """The inverse of `packer`. It recomputes the values other than tensors from the schema."""

    def __init__(self, packer: PackTensors) -> None:
        super().__init__()
        self.schema, self.widths = packer.schema, packer.widths

    def forward(self, rows: Tensor) -> Any:
        columns = iter(rows.split(self.widths, dim=1))

        def restore(slot: Any) -> Any:
            if isinstance(slot, _TensorSlot):
                return slot.restore(next(columns))
            if isinstance(slot, _BatchSizeMultiple):
                return slot.factor * len(rows)
            return rows.device if isinstance(slot, torch.device) else slot

        return map_nested(restore, self.schema)


def _create_slot(first: Any, second: Any, batch_sizes: tuple[int, ...]) -> Any:
    """Return the schema entry for a value that is `first` and `second` for two batches of `batch_sizes`."""
    if isinstance(first, Tensor):
        is_channels_last = (
            first.ndim == 4 and first.is_contiguous(memory_format=torch.channels_last) and not first.is_contiguous()
        )
        if first.shape == second.shape and torch.equal(first, second):
            return _TensorSlot(tuple(first.shape), first.dtype, True, is_channels_last)
        if (
            first.ndim
            and first.shape[1:] == second.shape[1:]
            and _is_proportional(len(first), len(second), batch_sizes)
        ):
            return _TensorSlot((len(first) // batch_sizes[0], *first.shape[1:]), first.dtype, False, is_channels_last)
    elif isinstance(first, int | float | str | torch.dtype | torch.device | None) and first == second:
        return first
    elif isinstance(first, int) and _is_proportional(first, second, batch_sizes):
        return _BatchSizeMultiple(first // batch_sizes[0])
    raise ValueError(f"a {type(first).__name__} that crosses a stage boundary is neither per sample nor constant")


def _is_proportional(first: int, second: int, batch_sizes: tuple[int, ...]) -> bool:
    return first % batch_sizes[0] == 0 and first // batch_sizes[0] * batch_sizes[1] == second


class GraphPartitioner:
    """Copies a traced graph so that exactly one tensor passes from each stage to the next, and splits it there."""

    def __init__(self, tracer: StageTracer, n_stages: int) -> None:
        self.tracer, self.n_stages = tracer, n_stages
        self.graph = fx.Graph()
        self.submodules: dict[str, Any] = {}
        self.copies: dict[fx.Node, fx.Node] = {}
        #: The `PackTensors.schema` of each stage whose output is packed.
        self.schemas: dict[int, Any] = {}

    def partition(self) -> list[nn.Module]:
        """Return a module for each stage, and fill `schemas`."""
        input_node, *_, output_node = self.tracer.graph.nodes
        stage_indices = _assign_stages(self.tracer, self.n_stages)
        stage_input = self.copies[input_node] = self.graph.placeholder("x")
        crossing_nodes, packer = [input_node], None
        stages_by_copy: dict[fx.Node, int] = {}
        for stage in range(self.n_stages):
            self._add_stage_inputs(stage_input, crossing_nodes, packer)
            for node, index in stage_indices.items():
                if index == stage and node not in (input_node, output_node):
                    self.copies[node] = self.graph.node_copy(node, self._get_copy)
                    if node.op == "call_module":
                        self.submodules[str(node.target)] = self.tracer.root.get_submodule(str(node.target))
            if stage < self.n_stages - 1:
                crossing_nodes = [
                    node
                    for node, index in stage_indices.items()
                    if index <= stage and any(stage_indices[user] > stage for user in node.users)
                ]
                stage_input, packer = self._add_stage_outputs(stage_input, crossing_nodes, stage)
                if packer is not None:
                    later_nodes = [node for node, index in stage_indices.items() if index > stage]
                    self._check_aliases(crossing_nodes, later_nodes)
            stages_by_copy |= {node: stage for node in self.graph.nodes if node not in stages_by_copy}
        self.graph.output(self.copies[output_node.args[0]])
        graph_module = fx.GraphModule(self.submodules, self.graph)
        split = split_module(graph_module, graph_module, stages_by_copy.__getitem__, keep_original_order=True)
        return [split.get_submodule(f"submod_{stage}") for stage in range(self.n_stages)]

    def _add_stage_inputs(self, stage_input: fx.Node, nodes: list[fx.Node], packer: PackTensors | None) -> None:
        """Add nodes that recover the values of `nodes` from the stage's one input tensor."""
        if packer is None:
            # The input may be a cached feature, and the stage may modify it in place.
            self.copies[nodes[0]] = self.graph.call_method("clone", (stage_input,))
            return
        values = self._add_module_call(UnpackTensors(packer), stage_input)
        for i, node in enumerate(nodes):
            self.copies[node] = self.graph.call_function(operator.getitem, (values, i))

    def _add_stage_outputs(
        self, stage_input: fx.Node, nodes: list[fx.Node], stage: int
    ) -> tuple[fx.Node, PackTensors | None]:
        """Return the stage's one output node, and the packer of `nodes` unless they are one batched tensor."""
        if len(nodes) == 1 and (not self.tracer.evaluate_all or self._is_batched(nodes[0])):
            return self.copies[nodes[0]], None
        # In order, so that the values include the effect of in-place operations whose result is unused.
        for node in list(self.tracer.graph.nodes)[:-1]:
            self.tracer.evaluate(node)
        if not all(map(self.tracer.depends_only_on_shapes, nodes)):
            raise ValueError(f"a number that depends on the batch's values crosses the boundary after stage {stage}")
        first, second = zip(*map(self.tracer.evaluate, nodes), strict=True)
        packer = PackTensors(first, second, tuple(map(len, self.tracer.examples)))
        self.schemas[stage] = packer.schema
        row_count = self.graph.call_method("size", (stage_input, 0))
        return self._add_module_call(packer, tuple(self.copies[node] for node in nodes), row_count), packer

    def _check_aliases(self, crossing_nodes: list[fx.Node], later_nodes: list[fx.Node]) -> None:
        """Raise ValueError if a later stage modifies an aliased tensor, since unpacking gives it separate copies."""
        nodes = [*crossing_nodes, *self.tracer.graph.find_nodes(op="get_attr")]
        addresses = [get_storage_addresses(self.tracer.evaluate(node)[0]) for node in nodes]
        counts = Counter(chain.from_iterable(addresses))
        aliased = {address for address in chain.from_iterable(addresses[: len(crossing_nodes)]) if counts[address] > 1}
        if any(aliased.intersection(self.tracer.modified_storages.get(node, ())) for node in later_nodes):
            raise ValueError("a stage modifies in place a tensor that shares memory with another from an earlier stage")

    def _is_batched(self, node: fx.Node) -> bool:
        """Whether the node's value is a tensor with a row per sample."""
        pairs = zip(self.tracer.evaluate(node), self.tracer.examples, strict=True)
        return all(isinstance(value, Tensor) and value.shape[:1] == example.shape[:1] for value, example in pairs)

    def _get_copy(self, node: fx.Node) -> fx.Node:
        """Return the node's copy in the new graph. A tensor attribute is read again at each use."""
        if node.op != "get_attr":
            return self.copies[node]
        target = str(node.target)
        if target.startswith("inner."):
            return self._add_module_call(_TensorLookup(self.tracer.root, target))
        return self._add_module_call(_Constant(getattr(self.tracer.root, target)))

    def _add_module_call(self, module: nn.Module, *args: Any) -> fx.Node:
        name = f"module{len(self.submodules)}"
        self.submodules[name] = module
        return self.graph.call_module(name, args)


class _TensorLookup(nn.Module):
    """Reads a tensor from the module that owns it. Moving a module replaces its buffers, so none can be cached."""

    def __init__(self, root: nn.Module, target: str) -> None:
        super().__init__()
        owner, _, name = target.rpartition(".")
        # In a tuple, so that the owner does not become a submodule.
        self.location = (root.get_submodule(owner), name)

    def forward(self) -> Tensor:
        return getattr(*self.location)


class _Constant(nn.Module):
    """A tensor that the traced code creates independently of its input. As a buffer, it follows the device."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value)

    def forward(self) -> Tensor:
        # Its consumer may modify it in place.
        return self.value.clone()


def _assign_stages(tracer: StageTracer, n_stages: int) -> dict[fx.Node, int]:
    """Return the stage index of each node. A stage starts where one of its tensors is first used."""
    stage_indices: dict[fx.Node, int] = {}
    current_stage = 0
    for node in tracer.graph.nodes:
        if node.op == "get_attr":
            continue
        if is_metadata_read(node):
            # Read it in the stage that computes the tensor, so that the tensor need not pass to a later one.
            stage_indices[node] = max(
                (stage_indices.get(source, current_stage) for source in node.all_input_nodes), default=current_stage
            )
            continue
        for operand in (node, *(source for source in node.all_input_nodes if source.op == "get_attr")):
            if operand.op in ("call_module", "get_attr"):
                current_stage = max([current_stage, *tracer.spans.get(str(operand.target), ())])
        stage_indices[node] = n_stages - 1 if node.op == "output" else current_stage
    return stage_indices


class StageModule(nn.Module):
    """Computes one stage. Tracing turns `self.training` into a constant, so there is a trace for each mode."""

    def __init__(self, eval_trace: nn.Module, train_trace: nn.Module, tensorless_modules: set[nn.Module]) -> None:
        super().__init__()
        self.traces = nn.ModuleList([eval_trace, train_trace])
        self.tensorless_modules = [module for module in self.traces.modules() if module in tensorless_modules]

    def forward(self, x: Tensor) -> Tensor:
        # A frozen stage and a trainable one may share a dropout module, and need it in different modes.
        for module in self.tensorless_modules:
            module.training = self.training
        # Not through `__call__`, which would print any error to stderr, even one that is expected and handled.
        return self.traces[int(self.training)].forward(x)


class StagePartition:
    """The `stage_modules` of a module. Raises ValueError if they cannot reproduce its output for the batch `x`.

    `names_by_stage` has the names of each stage's tensors.
    """

    def __init__(self, module: nn.Module, names_by_stage: list[list[str]], x: Tensor) -> None:
        self._module, self._n_stages, self._x = module, len(names_by_stage), x
        tensors = get_named_tensors(module)
        self._spans: StageSpans = {}
        for i, names in enumerate(names_by_stage):
            for name in filter(tensors.__contains__, names):
                for prefix in iter_prefixes(f"inner.{name}"):
                    self._spans.setdefault(prefix, set()).add(i)
        submodules = module.named_modules(prefix="inner")
        self._inlined_modules = [submodule for name, submodule in submodules if len(self._spans.get(name, ())) > 1]
        # `requires_grad` distinguishes a value computed from a weight from a constant. `StagedModel.freeze` resets it.
        for weight in module.parameters():
            weight.requires_grad_(weight.is_floating_point())
        self.stage_modules = self._trace_stages()
        self._traced_attributes = {}
        for training in (True, False):
            module.train(training)
            self._traced_attributes[training] = self._get_inlined_attributes()

    def update_traces(self, training: bool) -> bool:
        """Trace again if an attribute that the traces hold as a constant has changed, and return whether it has.

        A callback may set such an attribute. The module must be in the mode `training`.
        """
        attributes = self._get_inlined_attributes()
        if is_same(attributes, self._traced_attributes[training]):
            return False
        self._traced_attributes[training] = attributes
        self._x = self._x.to(next(self._module.parameters()).device)
        for stage_module, retraced in zip(self.stage_modules, self._trace_stages(), strict=True):
            stage_module.traces, stage_module.tensorless_modules = retraced.traces, retraced.tensorless_modules
        return True

    def _get_inlined_attributes(self) -> list[Any]:
        return [value for module in self._inlined_modules for name, value in vars(module).items() if name != "training"]

    def _trace_stages(self) -> list[StageModule]:
        # Most modules can be traced without evaluating every node, which takes several more forward passes.
        for evaluate_all in (False, True):
            try:
                return _create_stage_modules(self._module, self._spans, self._n_stages, self._x, evaluate_all)
            except Exception as error:
                # Tracing runs the user's code on proxies, which can raise any exception.
                cause = error
            finally:
                self._module.eval()
        raise ValueError(f"The backbone cannot be run a stage at a time: {cause}") from cause


def _create_stage_modules(
    module: nn.Module, spans: StageSpans, n_stages: int, x: Tensor, evaluate_all: bool
) -> list[StageModule]:
    """Trace `module` in both modes, partition both graphs, and check the result against `module`."""
    # The tensorless modules that an inlined module calls directly.
    tensorless_modules = {
        submodule
        for name, child in module.named_modules(prefix="inner")
        if name not in spans and len(spans.get(name.rpartition(".")[0], ())) > 1
        for submodule in child.modules()
    }
    examples = x, torch.cat([1 - x, x[:1] / 2])
    traces, schemas = {}, {}
    for training in (True, False):
        tracer = StageTracer(TraceRoot(module).train(training), spans, examples, evaluate_all)
        partitioner = GraphPartitioner(tracer, n_stages)
        traces[training], schemas[training] = partitioner.partition(), partitioner.schemas
    if schemas[True] != schemas[False]:
        raise ValueError("the values that cross a stage boundary differ between training and evaluation mode")
    stage_modules = [StageModule(traces[False][i], traces[True][i], tensorless_modules).eval() for i in range(n_stages)]
    _check_stage_modules(module, stage_modules, x)
    return stage_modules


@torch.no_grad()
def _check_stage_modules(module: nn.Module, stage_modules: Sequence[Callable[[Tensor], Any]], x: Tensor) -> None:
    """Raise ValueError unless the chained `stage_modules` give the logits of `module`.

    The rows are reversed between stages, since batches of cached features are reordered too.
    """
    with preserve_module_state(module), preserve_rng():
        output = x
        for i, stage_module in enumerate(stage_modules[:-1]):
            output = stage_module(output)
            if not isinstance(output, Tensor) or len(output) != len(x):
                raise ValueError(f"stage {i} does not return a tensor with a row per sample")
            output = output.flip(0)
        logits = extract_logits(stage_modules[-1](output))
        expected = extract_logits(module((x if len(stage_modules) % 2 else x.flip(0)).clone()))
    if not torch.allclose(logits, expected, atol=1e-5 * max(1.0, float(expected.abs().max()))):
        raise ValueError("the stage modules do not reproduce the module's logits")


def split_partial_stage(network: StagedModel) -> float:
    """Split a partly frozen stage into `network.partial_stage_modules` if possible, and return the cache level."""
    stage, layer = network.boundary
    is_cacheable = (
        network.cache_level == stage
        and network.constant_names == network.frozen_names
        and network.stages[stage].forward
    )
    if not (layer and is_cacheable):
        return network.cache_level
    names_by_stage: list[list[str]] = [[] for _ in range(len(network.stages) + 1)]
    for name, position in network.positions.items():
        names_by_stage[min(position[0], network.top_level) + (position >= network.boundary)].append(name)
    requires_grad = {weight: weight.requires_grad for weight in network.module.parameters()}
    x = torch.rand(2, *network.shape, generator=torch.Generator().manual_seed(0)).to(next(iter(requires_grad)).device)
    x = x.contiguous(memory_format=torch.channels_last) if network.channels_last and x.ndim == 4 else x
    with suppress(ValueError, RuntimeError):
        frozen, trainable = StagePartition(network.module, names_by_stage, x).stage_modules[stage : stage + 2]
        network.module.eval()
        # The two modules must also be compatible with the network's existing stage modules.
        stage_modules = network.get_stage_modules()
        stage_modules[stage : stage + 1] = frozen, trainable
        _check_stage_modules(network.module, stage_modules, x)
        network.partial_stage_modules = frozen, trainable
    for weight, flag in requires_grad.items():
        weight.requires_grad_(flag)
    network.plan_modes()
    return stage + layer / len(network.stages[stage].layers) if network.partial_stage_modules else stage
