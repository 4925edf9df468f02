"""Tracing a module with torch.fx, without affecting other threads.

`fx.Tracer.trace` patches `nn.Module` for the entire process. The tracer here intercepts only one thread's use of one
module tree, and raises ValueError for code whose behavior a graph would not reproduce.
"""

import inspect
import operator
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from skdd._utils.compat import has_custom_forward
from skdd._utils.rng import preserve_rng
from skdd._utils.snapshots import preserve_module_state
from skdd.backbones._staged_model import extract_logits

# `nn.Module.__call__` prefers this instance attribute, which `Module.compile` sets and copies and pickles omit.
_CALL_OVERRIDE = "_compiled_call_impl"
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor")

#: Takes the module, a function that runs its hooks and `forward`, and the call's `args` and `kwargs`.
CallHandler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
#: Takes the name and the value of a parameter or buffer, and returns the value that the caller gets.
TensorHandler = Callable[[str, Any], Any]
#: For each module and tensor under a `TraceRoot`, the indices of the stages that its tensors are in.
StageSpans = dict[str, set[int]]


class _TensorTable(dict[str, Any]):
    """Replaces a module's `_parameters` or `_buffers`, and passes the creating thread's lookups to `handler`."""

    def __init__(self, tensors: dict[str, Any], handler: TensorHandler) -> None:
        super().__init__(tensors)
        self._handler, self._thread_id = handler, threading.get_ident()

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        return self._handler(name, tensor) if threading.get_ident() == self._thread_id else tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


@contextmanager
def _intercept_modules(modules: Iterable[nn.Module], on_call: CallHandler, on_tensor: TensorHandler) -> Iterator[None]:
    """Pass the calling thread's calls of `modules`, and its reads of their tensors, to the handlers."""
    thread_id = threading.get_ident()

    def dispatch_call(module: nn.Module, original_call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original_call(*args, **kwargs)
        return on_call(module, module._call_impl, args, kwargs)

    with ExitStack() as stack:
        for module in modules:
            attributes = vars(module)
            compiled_call = attributes.get(_CALL_OVERRIDE)
            if _CALL_OVERRIDE in attributes:
                stack.callback(attributes.__setitem__, _CALL_OVERRIDE, compiled_call)
            else:
                stack.callback(attributes.pop, _CALL_OVERRIDE, None)
            attributes[_CALL_OVERRIDE] = partial(dispatch_call, module, compiled_call or module._call_impl)
            for name in ("_parameters", "_buffers"):
                # A scripted module has wrappers of C++ objects here.
                if isinstance(table := attributes[name], dict) and table:
                    stack.callback(_restore_table, attributes, name, table)
                    attributes[name] = _TensorTable(table, on_tensor)
        yield


def _restore_table(attributes: dict[str, Any], name: str, table: dict[str, Any]) -> None:
    """Put the original table back, with any assignments of the traced code, so that the caller can detect them."""
    table.update(attributes[name].items())
    attributes[name] = table


def _is_inside_other_module(modules: Container[nn.Module], outermost_frame: FrameType | None) -> bool:
    """Whether the call stack, up to `outermost_frame`, has a call of a module that is not among `modules`."""
    frame = inspect.currentframe()
    while frame is not None and frame is not outermost_frame:
        if frame.f_code is nn.Module._call_impl.__code__ and frame.f_locals["self"] not in modules:
            return True
        frame = frame.f_back
    return False


class TraceRoot(nn.Module):
    """Calls the module with one argument, so that its other parameters keep their defaults in the trace."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module

    def forward(self, x: Tensor) -> Tensor:
        return extract_logits(self.inner(x))


def is_metadata_read(node: fx.Node) -> bool:
    """Whether a node reads only a tensor's shape, dtype or device."""
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel")
    return node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to every leaf of nested tuples, lists and dicts. The returned lists are mutable."""
    if isinstance(value, tuple | list):
        items = [map_nested(function, member) for member in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, slice):
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    if type(value) in (dict, fx.immutable_collections.immutable_dict):
        return {key: map_nested(function, member) for key, member in value.items()}
    return function(value)


def get_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_nested(leaves.append, value)
    return leaves


def get_storage_addresses(value: Any) -> list[int]:
    """Return the storage address of each dense tensor in a nested value. Equal addresses mean shared memory."""
    tensors = (leaf for leaf in get_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return [tensor.untyped_storage().data_ptr() for tensor in tensors]


def apply_in_place(target: Any, operand: Any, operator_name: str) -> Any:
    """Apply an augmented assignment. The code that torch.fx generates for `operator.iadd` would rebind an int."""
    return getattr(operator, operator_name)(target, operand)


class _Proxy(fx.Proxy):
    """A symbolic value that supports `len`, conversion to a number, and in-place assignment."""

    tracer: "StageTracer"

    def __len__(self) -> int:
        return self.tracer.get_length(self.node)

    def __int__(self) -> int:
        return int(self.tracer.get_constant(self.node))

    def __float__(self) -> float:
        return float(self.tracer.get_constant(self.node))

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_method", "__setitem__", (self, index, value), {})

    def _record_in_place(self, operator_name: str, operand: Any) -> Any:
        return self.tracer.create_proxy("call_function", apply_in_place, (self, operand, operator_name), {})


class _Attribute(fx.proxy.Attribute, _Proxy):
    """An attribute of a symbolic value, such as `x.shape` or `x.T`."""


# Without these, `x += y` is recorded as `x = x + y`, which leaves the aliases of `x` unchanged.
for _name in _IN_PLACE_OPERATORS:
    setattr(_Proxy, f"__{_name}__", partialmethod(_Proxy._record_in_place, _name))


class StageTracer(fx.Tracer):
    """Records the `graph` of `root` in its current mode. Only the modules that span several stages are inlined.

    Where the traced code needs a concrete value, such as a tensor's number of axes, the graph so far is evaluated on
    `examples`: two batches of different sizes. The value is returned only if it cannot depend on the batch.
    With `evaluate_all`, every node is evaluated, since a comparison with None cannot be intercepted.
    """

    # Otherwise whatever is computed from a buffer would become a constant.
    proxy_buffer_attributes = True

    def __init__(self, root: TraceRoot, spans: StageSpans, examples: tuple[Tensor, Tensor], evaluate_all: bool) -> None:
        super().__init__(autowrap_modules=())
        self.root, self.graph = root, fx.Graph()
        self.spans, self.examples, self.evaluate_all = spans, examples, evaluate_all
        self._is_evaluating = False
        #: For each evaluated node, the addresses of the storages that it modifies in place.
        self.modified_storages: dict[fx.Node, set[int]] = {}
        self._values: dict[fx.Node, tuple[Any, Any]] = {}
        self._module_paths = {module: name for name, module in root.named_modules()}
        self._tensor_proxies: dict[str, fx.Proxy] = {}
        self.submodule_paths = self._module_paths
        self.tensor_attrs = {
            value: f"{path}.{name}"
            for module, path in self._module_paths.items()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        with preserve_module_state(root.inner) as module_state, preserve_rng() as rng_guard, torch.enable_grad():
            self._record_graph()
            if module_state.has_changed() or rng_guard.has_drawn():
                raise ValueError("the traced code modifies the module's state or draws random numbers")
        for node in self.find_constants():
            methods = (user.target for user in node.users if user.op == "call_method" and user.args[0] is node)
            if any(map(_is_in_place_method, map(str, methods))) or getattr(root, str(node.target)).requires_grad:
                raise ValueError("a constant of the graph is modified in place, or requires a gradient")

    def _record_graph(self) -> None:
        """Run the root on a proxy. `fx.Tracer.trace` would patch `nn.Module` and `math` for every thread."""
        self._grad_context, self._outermost_frame = _get_grad_context(), inspect.currentframe()
        try:
            x = self.create_proxy("placeholder", "x", (), {})
            with _intercept_modules(self._module_paths, self.call_module, self._get_tensor_proxy):
                output = self.root.forward(x)
            self.create_node("output", "output", (self.create_arg(output),), {})
        finally:
            self._outermost_frame = None

    def find_constants(self) -> list[fx.Node]:
        """Return the nodes of tensors that do not belong to the module, such as those that the traced code created."""
        return [node for node in self.graph.find_nodes(op="get_attr") if not str(node.target).startswith("inner.")]

    def evaluate(self, requested_node: fx.Node) -> tuple[Any, Any]:
        """Return the value of a node for each of the examples, running it and its inputs if necessary."""
        missing_nodes, pending_nodes = set(), [requested_node]
        while pending_nodes:
            node = pending_nodes.pop()
            if node not in missing_nodes and node not in self._values:
                missing_nodes.add(node)
                pending_nodes += node.all_input_nodes
        if missing_nodes:
            self._is_evaluating = True
            try:
                with torch.no_grad():
                    for node in filter(missing_nodes.__contains__, self.graph.nodes):
                        self._evaluate_node(node)
            finally:
                self._is_evaluating = False
        return self._values[requested_node]

    def _evaluate_node(self, node: fx.Node) -> None:
        """Run a node on both examples, and record its values and the storages that it modifies."""
        inputs = get_leaves([self._values[source][0] for source in node.all_input_nodes])
        versions = [(tensor, tensor._version) for tensor in inputs if isinstance(tensor, Tensor)]
        self._values[node] = self._run_node(node, 0), self._run_node(node, 1)
        modified = [tensor for tensor, version in versions if tensor._version != version]
        self.modified_storages[node] = set(get_storage_addresses(modified))

    # Both examples get the same random numbers, so that a tensor which all samples share is equal for them.
    @preserve_rng()
    def _run_node(self, node: fx.Node, example_index: int) -> Any:
        args, kwargs = map_nested(
            lambda leaf: self._values[leaf][example_index] if isinstance(leaf, fx.Node) else leaf,
            (node.args, node.kwargs),
        )
        if node.op == "placeholder":
            return self.examples[example_index].clone()
        if callable(node.target):
            return node.target(*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        member = operator.attrgetter(node.target)(self.root)
        if node.op == "get_attr":
            # The traced code may modify it in place.
            return member.clone()
        with preserve_module_state(member):
            return member(*args, **kwargs)

    def depends_only_on_shapes(self, node: fx.Node) -> bool:
        """Whether the non-tensor values in a node derive from the shapes of tensors, and not from their elements."""
        if is_metadata_read(node) or node.op == "call_module" or isinstance(self.evaluate(node)[0], Tensor):
            return True
        return all(
            not isinstance(self.evaluate(source)[0], Tensor) and self.depends_only_on_shapes(source)
            for source in node.all_input_nodes
        )

    def get_constant(self, node: fx.Node) -> Any:
        """Return the value of a node. Raises ValueError if it can depend on the batch."""
        first, second = self.evaluate(node)
        if not self._is_static(node) or first != second:
            raise ValueError("the traced code branches on a value that depends on the batch")
        return first

    def _is_static(self, node: fx.Node) -> bool:
        """Whether a value derives from fixed sizes and dtypes alone. A module's output may differ at each call."""
        value = self.evaluate(node)[0]
        if isinstance(value, Tensor | torch.device) or node.op == "call_module":
            return False
        # One axis may be indexed from a shape that includes the batch size. But `batch_size > 16` is not static, though
        # it is the same for both examples.
        is_indexing = node.target is operator.getitem
        return is_metadata_read(node) or all(
            self._is_static(source) and (is_indexing or operator.eq(*self.evaluate(source)))
            for source in node.all_input_nodes
        )

    def get_length(self, node: fx.Node) -> int:
        first, second = self.evaluate(node)
        if isinstance(first, Mapping) or len(first) != len(second):
            raise ValueError("the traced code iterates over a batch or a mapping")
        return len(first)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return len(self.spans.get(module_qualified_name, ())) <= 1

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _get_grad_context() != self._grad_context:
            raise ValueError("a graph would lose a no_grad or autocast block, or a custom gradient")
        if _is_inside_other_module(self._module_paths, self._outermost_frame):
            raise ValueError("the traced code calls a module that is not registered as a submodule")
        return super().create_node(*args, **kwargs)

    def create_proxy(self, *args: Any, **kwargs: Any) -> Any:
        proxy = super().create_proxy(*args, **kwargs)
        return None if self.evaluate_all and self.evaluate(proxy.node)[0] is None else proxy

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        return bool(self.get_constant(obj.node))

    def iter(self, obj: Any) -> Iterator[Any]:
        items = self.evaluate(obj.node)[0]
        return (None if items[i] is None else obj[i] for i in range(self.get_length(obj.node)))

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs) if self._is_evaluating else super().call_module(m, forward, args, kwargs)

    def _get_tensor_proxy(self, name: str, tensor: Any) -> Any:
        return tensor if self._is_evaluating else self.getattr(name, tensor, self._tensor_proxies)


class _LayerTracer(StageTracer):
    """Inlines every composite module that contains a convolution, a linear layer or a batch normalization."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_composite = isinstance(m, nn.Sequential) or not type(m).__module__.startswith("torch.nn.")
        has_layers = any(isinstance(child, nn.Conv2d | nn.Linear | nn.BatchNorm2d) for child in m.modules())
        return has_custom_forward(m) or not (is_composite and has_layers)


def trace_layers(module: nn.Module, examples: tuple[Tensor, Tensor]) -> fx.GraphModule:
    """Trace `module` in its current mode, down to torch's own layers, which the result shares with it.

    This runs the module's code on proxies, so it can raise any exception.
    """
    root = TraceRoot(module)
    tracer = _LayerTracer(root, {}, examples, evaluate_all=False)
    for constant in tracer.find_constants():
        # The traced code creates this tensor in each call, and may modify it through an alias.
        with tracer.graph.inserting_after(constant):
            clone = tracer.graph.call_method("clone", (constant,))
        for user in constant.users.keys() - {clone}:
            user.replace_input_with(constant, clone)
    return fx.GraphModule(root, tracer.graph)


def _is_in_place_method(name: str) -> bool:
    return name.strip("_") in (*_IN_PLACE_OPERATORS, "setitem") or (name.endswith("_") and not name.endswith("__"))


def _get_grad_context() -> tuple[bool, ...]:
    """Return whether gradients and autocast are enabled."""
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
