"""The state of Python objects: as snapshots to hash, store and restore, and as records that detect and undo changes.

A snapshot is a tree of constants and of tuples that start with a kind. What cannot be restored, such as a function or
the globals that it reads, is "sealed": only its hash is kept. So a restored object is correct if its snapshot is equal.
"""

import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skdd._utils.hashing import compute_content_hash
from skdd._utils.object_state import (
    CODE_TYPES,
    CONSTANT_TYPES,
    CONTAINERS,
    GENERATORS,
    decompose,
    get_public_name,
    is_same,
    is_user_defined,
    list_variables,
    read_variable,
    replace_items,
    write_variable,
)

_JSON_TYPES = (type(None), bool, int, float, str)
# A larger array is a data set, which is not worth a copy.
_MAX_ARRAY_SIZE = 2**20
_ENTROPY_SOURCES = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "time"}


class Snapshot:
    """The state of the `roots`, in `trees`. An object in `named_objects` is referred to by its name, and not entered.

    With a `device`, the trees hold tensors and arrays, and can be restored. Without one, they hold only hashes.
    `select_attributes` chooses the attributes of an object that count. Raises TypeError for hidden state.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        named_objects: Mapping[str, Any],
        device: torch.device | None,
        select_attributes: Callable[[Any, dict[str, Any]], dict[str, Any]] = lambda value, attributes: attributes,
    ) -> None:
        self._device, self._select_attributes = device, select_attributes
        # The path of each visited object, by `hash_only`. The objects are held, so their ids stay unique.
        self._visited: dict[bool, dict[int, tuple[str, Any]]] = {False: {}, True: {}}
        for name, value in {**named_objects, **roots}.items():
            self._visited[False].setdefault(id(value), (name, value))
        # The first path of each tensor's storage. It shows whether a restored tensor shares memory as the original did.
        self._storage_paths = {_get_address(value): name for name, value in named_objects.items() if device}
        self.trees = {name: self._encode_object(value, name, hash_only=device is None) for name, value in roots.items()}

    def _encode(self, value: Any, path: str, hash_only: bool) -> Any:
        if type(value) is int and value in self._visited[False]:
            # A callback may key its state by id(weight), which differs in the next process.
            return "id", self._visited[False][value][0]
        if type(value) in _JSON_TYPES or isinstance(value, np.number | np.bool_):
            return value
        if isinstance(value, CONSTANT_TYPES):
            return "sealed", repr(value)
        hash_only |= isinstance(value, CODE_TYPES)
        if visited := self._visited[False].get(id(value)) or self._visited[hash_only].get(id(value)):
            return "sealed" if hash_only else "same", visited[0]
        if not isinstance(value, tuple):
            self._visited[hash_only][id(value)] = path, value
        return self._encode_object(value, path, hash_only)

    def _encode_object(self, value: Any, path: str, hash_only: bool) -> Any:
        kind, children = decompose(value)
        if kind in ("tensor", "array") and hash_only:
            return "sealed", compute_content_hash(value=value)
        if kind == "tensor":
            memory = self._storage_paths.setdefault(_get_address(value), path), value.storage_offset()
            return kind, value.detach(), value.stride(), value.device == self._device, value.requires_grad, *memory
        if kind == "array":
            return kind, value
        if kind == "generator":
            return kind, type(value).__name__, self._encode(children, path, hash_only)
        if kind == "items":
            items = [
                (self._encode(key, f"{path}/key {i}", hash_only), self._encode(item, f"{path}/{i}", hash_only))
                for i, (key, item) in enumerate(children.items())
            ]
            return kind, type(value).__name__, getattr(value, "maxlen", None), items
        if kind == "object":
            selected = self._select_attributes(value, children).items()
            attributes = {name: self._encode(child, f"{path}.{name}", hash_only) for name, child in selected}
            return kind, self._encode(type(value), f"{path}.class", hash_only), attributes
        parts = [self._encode(child, f"{path}/{i}", hash_only=True) for i, child in enumerate(children)]
        return kind, compute_content_hash(tree=parts)


class Restorer:
    """Writes snapshots into the objects of a new run, in place, so that references to them stay valid."""

    def __init__(self, named_objects: Mapping[str, Any], device: torch.device) -> None:
        self._objects, self._device = dict(named_objects), device
        self._known_paths = {_get_address(value): name for name, value in named_objects.items()}

    def restore(self, name: str, tree: Any) -> None:
        """Write `tree` into the object `name`. Raises if that object has another structure."""
        self._decode(tree, self._objects[name], name)

    @torch.no_grad()
    def _decode(self, tree: Any, current: Any, path: str) -> Any:
        if not isinstance(tree, tuple):
            return tree
        kind, *content = tree
        if kind == "sealed":
            return current
        if kind in ("same", "id"):
            return self._objects[content[0]] if kind == "same" else id(self._objects[content[0]])
        value = self._objects[path] = self._get_destination(kind, content, current)
        if kind == "tensor":
            value.copy_(content[0])
        elif kind == "array" and not np.array_equal(value, content[0]):
            np.copyto(value, content[0])
        elif kind == "generator":
            GENERATORS[type(value)][1](value, self._decode(content[1], None, path))
        elif kind == "object":
            for name, child in content[1].items():
                vars(value)[name] = self._decode(child, vars(value).get(name), f"{path}.{name}")
        elif kind == "items":
            return self._decode_items(content[2], value, path)
        return value

    def _get_destination(self, kind: str, content: list[Any], current: Any) -> Any:
        """`current` if it can hold the stored value, and otherwise a new object."""
        if kind in ("tensor", "array"):
            saved, owner = content[0], self._known_paths.get(_get_address(current))
            is_alike = isinstance(current, type(saved)) and (current.shape, current.dtype) == (saved.shape, saved.dtype)
            # A view of a weight must not receive other values.
            if is_alike and owner in (None, *content[4:5]):
                return current
            if kind == "array":
                return saved.copy()
            return saved.new_empty_strided(saved.shape, content[1], device=self._device if content[2] else "cpu")
        if kind == "items" and (type(current).__name__, getattr(current, "maxlen", None)) != tuple(content[:2]):
            return deque(maxlen=content[1]) if content[0] == "deque" else CONTAINERS[content[0]]()
        return current

    def _decode_items(self, items: list[tuple[Any, Any]], container: Any, path: str) -> Any:
        current, decoded = decompose(container)[1], {}
        for i, (key, item) in enumerate(items):
            key = self._decode(key, None, f"{path}/key {i}")
            decoded[key] = self._decode(item, current.get(key), f"{path}/{i}")
        if isinstance(container, tuple):
            return tuple.__new__(type(container), decoded.values())
        replace_items(container, decoded)
        return container


def _get_address(value: Any) -> int:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) else -id(value)


class MutationDetector:
    """Records the state of everything that `roots` refer to, except the `skipped` objects.

    Tensors on `device` are compared by address, and listed in `tensors`. As a context manager, it restores on exit.
    """

    def __init__(self, roots: Iterable[Any], skipped: Iterable[Any] = (), device: torch.device | None = None) -> None:
        self.tensors: list[Tensor] = []
        #: Why the record is incomplete, if an object hides its state or code reads the clock or fresh entropy.
        self.limitation: str | None = None
        self._device = device
        # An object, a function that reads its state, that state, and a function that writes it back.
        self._records: list[tuple[Any, Callable[[], Any], Any, Callable[[Any], Any]]] = []
        # The objects are held, so that their ids stay unique.
        visited, pending = {id(value): value for value in skipped}, list(roots)
        while pending:
            if not isinstance(value := pending.pop(), CONSTANT_TYPES) and id(value) not in visited:
                visited[id(value)] = value
                try:
                    pending += self._visit(value)
                except (TypeError, ValueError) as error:
                    self.limitation = str(error)

    def has_changed(self) -> bool:
        return not all(is_same(read(), state) for _, read, state, _ in self._records)

    def restore(self, excluded_ids: Collection[int] = ()) -> None:
        """Undo the changes in place, so that every reference stays valid."""
        for value, read, state, write in self._records:
            if id(value) not in excluded_ids and not is_same(read(), state):
                write(state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _record(self, value: Any, read: Callable[[], Any], write: Callable[[Any], Any] = lambda state: None) -> None:
        self._records.append((value, read, read(), write))

    def _visit(self, value: Any) -> Iterable[Any]:
        """Record an object, and return its children."""
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            variables = [] if get_public_name(value) else list_variables(value)
            for variable in variables:
                self._record(value, partial(read_variable, variable), partial(write_variable, variable))
            code = getattr(value, "__code__", None) if is_user_defined(value) else None
            if code and _ENTROPY_SOURCES.intersection(code.co_names):
                self.limitation = f"{code.co_qualname} reads the clock or creates a random generator"
            return map(read_variable, variables)
        kind, children = decompose(value)
        if kind == "tensor" and value.device == self._device:
            self.tensors.append(value)
            self._record(value, lambda: (value.data_ptr(), value.shape))
        elif kind == "tensor" and not nn.parameter.is_lazy(value) and value.layout == torch.strided:
            copy = value.detach().clone()
            self._record(value, lambda: _has_values(value, copy), lambda _: setattr(value, "data", copy))
        elif kind == "array" and value.size <= _MAX_ARRAY_SIZE:
            self._record(value, value.copy, partial(np.copyto, value))
        elif kind not in ("tensor", "array"):
            self._record(value, lambda: decompose(value)[1], _make_writer(value, kind))
        return (
            [type(value), *children.values()] if kind in ("items", "object") else children if kind == "sealed" else ()
        )


def _has_values(tensor: Tensor, expected: Tensor) -> bool:
    return tensor.shape == expected.shape and torch.equal(tensor.detach().nan_to_num(), expected.nan_to_num())


def _make_writer(value: Any, kind: str) -> Callable[[Any], Any]:
    if kind == "generator":
        return partial(GENERATORS[type(value)][1], value)
    if kind != "object":
        return partial(replace_items, value) if kind == "items" and not isinstance(value, tuple) else lambda state: None
    attributes = dict(vars(value))

    def write_attributes(state: dict[str, Any]) -> None:
        # The state leaves out the tables of hooks that were empty.
        empty_tables = {name for name in attributes.keys() - state.keys() if type(attributes[name]) is OrderedDict}
        replace_items(vars(value), attributes | {name: OrderedDict() for name in empty_tables})

    return write_attributes


def record_state(root: Any, net: Any, summarize: Callable[[], Any]) -> Callable[[], bool]:
    """Return a function that tells whether `root`, a part of `net`, or `summarize()` may have changed since."""
    detector, summary = MutationDetector([root], [net], torch.device(net.device)), summarize()
    return lambda: bool(detector.limitation) or detector.has_changed() or not is_same(summarize(), summary)


@contextmanager
def preserve_module_state(module: nn.Module) -> Iterator[MutationDetector]:
    """Undo what the block does to the attributes and buffers of `module`, and to the variables that its code names."""
    structures = {submodule: _get_structure(submodule) for submodule in module.modules()}
    detector = MutationDetector([module], skipped=module.parameters())
    try:
        yield detector
    finally:
        # A lazy module creates its weights on the first input, and must keep them.
        initialized = [submodule for submodule, before in structures.items() if _get_structure(submodule) != before]
        detector.restore({id(value) for submodule in initialized for value in (submodule, *vars(submodule).values())})


def _get_structure(module: nn.Module) -> list[tuple[int, type]]:
    tensors = (*module.parameters(recurse=False), *filter(nn.parameter.is_lazy, module.buffers(recurse=False)))
    return [(id(member), type(member)) for member in (*tensors, *module.children())]


def pack(value: Any) -> tuple[Any, list[Tensor]]:
    """Nested values, arrays and tensors as JSON data and CPU tensors. Raises TypeError for any other object."""
    tensors: list[Tensor] = []
    tree = _pack(value, tensors)
    return tree, [tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for tensor in tensors]


def _pack(value: Any, tensors: list[Tensor]) -> Any:
    """JSON in which every object is ``{kind: content}``."""
    if isinstance(value, np.integer | np.floating | np.bool_):
        return {"scalar": [value.dtype.str, value.item()]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_pack(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _pack(list(value), tensors)}
    if isinstance(value, dict):
        items = [[_pack(key, tensors), _pack(item, tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, Tensor | np.ndarray):
        tensors.append(value if isinstance(value, Tensor) else torch.tensor(value.copy()))
        return {"tensor" if isinstance(value, Tensor) else "array": len(tensors) - 1}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def unpack(tree: Any, tensors: list[Tensor]) -> Any:
    if isinstance(tree, list):
        return [unpack(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    items = unpack(content, tensors)
    return tuple(items) if kind == "tuple" else Counter(dict(items)) if kind == "counter" else dict(items)


def select_packable(values: dict[str, Any]) -> dict[str, Any]:
    """The entries that can be packed."""
    packable = {}
    for name, value in values.items():
        with suppress(TypeError):
            _pack(value, [])
            packable[name] = value
    return packable
