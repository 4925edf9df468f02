"""The one definition of an object's state, including the source text and the variables of user-defined code."""

import ast
import inspect
import io
import linecache
import logging
import os
import random
import socket
import sys
import sysconfig
import threading
import types
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skdd._utils.hashing import SCALAR_TYPES, compute_content_hash, get_data_parts, is_data

INSTALLED_PREFIXES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}{os.sep}",
    "<frozen",
)
CODE_TYPES = (type, types.FunctionType, types.ModuleType, types.MethodType, types.BuiltinFunctionType, np.ufunc)
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, deque, dict, OrderedDict, Counter)}
# The getter and the setter of each random generator's state.
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
    torch.Generator: (lambda g: g.get_state().numpy(), lambda g, state: g.set_state(torch.from_numpy(state))),
}
CONSTANT_TYPES = (*SCALAR_TYPES, np.number, np.bool_, torch.device)
_CONTAINER_TYPES = tuple(CONTAINERS.values())
_DESCRIPTOR_TYPES = (property, cached_property, staticmethod, classmethod)
# The trainer sets a module's mode, and EpochScoring keeps predictions only within an epoch.
_TRANSIENT_ATTRIBUTES = {"training", "y_trues_", "y_preds_"}
_LOGGING_TYPES = (logging.Logger, logging.Handler, type(threading.Lock()), type(threading.RLock()))
# `from random import uniform` gives a method of the global generator, which each run seeds for itself.
GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]

#: The dict, class or closure cell that holds a variable, and the variable's name.
Variable = tuple[Any, str]


def is_user_defined(value: Any) -> bool:
    """Whether a function, class or Python module comes from outside the installed packages."""
    if isinstance(value, types.FunctionType):
        file: str | None = value.__code__.co_filename
    else:
        name = value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name), "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
        if package == "__main__" or not file:
            return package not in sys.builtin_module_names
    return not (str(file).startswith(INSTALLED_PREFIXES) or "-packages" in str(file))


def get_public_name(value: Any) -> str | None:
    """The package and name of installed code. None for user-defined code and for closures."""
    if isinstance(value, types.FunctionType):
        module = sys.modules.get(value.__module__)
        if module is None or is_user_defined(module) or "<" in value.__qualname__:
            return None
    elif isinstance(value, type | types.ModuleType) and is_user_defined(value):
        return None
    # Without the submodule, because libraries move definitions between their files.
    return f"{str(getattr(value, '__module__', '')).partition('.')[0]}.{getattr(value, '__qualname__', value.__name__)}"


@lru_cache(4096)
def hash_source(code: types.CodeType) -> str:
    """Hash source text without docstrings, comments and layout; or the bytecode, if the file is gone or edited."""
    linecache.checkcache(code.co_filename)
    with suppress(SyntaxError):
        definitions, compiled = _parse_file("".join(linecache.getlines(code.co_filename)))
        matches = [node for line, node in definitions if line == code.co_firstlineno]
        if len(matches) == 1 and code in compiled:
            return compute_content_hash(source=ast.dump(matches[0]))
    constants = [hash_source(value) if inspect.iscode(value) else value for value in code.co_consts]
    return compute_content_hash(code=[code.co_code, code.co_names, constants])


@lru_cache(64)
def _parse_file(text: str) -> tuple[list[tuple[int, Any]], list[types.CodeType]]:
    """The functions of a file: as their first line and their syntax tree without docstrings, and as code objects."""
    compiled = [compile(text, "", "exec", dont_inherit=True)]
    for code in compiled:
        compiled += filter(inspect.iscode, code.co_consts)
    nodes: list[Any] = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    for node in (node for node in nodes if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None):
        del node.body[0]
    return [([*getattr(node, "decorator_list", ()), node][0].lineno, node) for node in nodes], compiled


def list_variables(code: Any) -> list[Variable]:
    """The globals and closure variables that a function names, or the members of a class or a Python module.

    Verification reaches only a run's first epochs. These cover, say, a global that sets when a learning rate drops.
    """
    if isinstance(code, types.ModuleType):
        return [(vars(code), name) for name in sorted(vars(code)) if not name.startswith("__")]
    if isinstance(code, type):
        return [
            (base, name)
            for base in filter(is_user_defined, code.__mro__)
            for name, value in sorted(vars(base).items())
            if inspect.isfunction(value) or not (name.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(value))
            # The attributes of a torch module show what its constructor did.
            if not (name == "__init__" and issubclass(code, nn.Module))
        ]
    variables: list[Variable] = [*zip(code.__closure__ or (), code.__code__.co_freevars, strict=True)]
    if not is_user_defined(code):
        # A library's decorator holds the user's function in its closure.
        return variables
    variables += [(code.__globals__, name) for name in _list_globals(code.__code__) if name in code.__globals__]
    names = sorted({*code.__code__.co_names, *(value for value in code.__code__.co_consts if isinstance(value, str))})
    # Of a configuration object, only the entries that the function names count.
    return [(os.environ, name) for name in names if name in os.environ] + [
        entry for variable in variables for entry in _select_entries(read_variable(variable), names) or [variable]
    ]


def _select_entries(value: Any, names: list[str]) -> list[Variable]:
    """The entries of a dict or an object that are in `names`. Empty for code, and if `names` has a method of it."""
    is_installed = isinstance(value, types.ModuleType) and not is_user_defined(value)
    if is_installed or callable(value) or any(hasattr(type(value), name) for name in names):
        return []
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [(entries, name) for name in names if name in entries]


@lru_cache(4096)
def _list_globals(code: types.CodeType) -> list[str]:
    """The names of the globals that a function and its inner functions read."""
    closure = tuple(types.CellType(None) for _ in code.co_freevars)
    names = inspect.getclosurevars(types.FunctionType(code, dict.fromkeys(code.co_names), closure=closure)).globals
    return sorted(
        {*names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in _list_globals(inner))}
    )


def read_variable(variable: Variable) -> Any:
    """The value of a variable, or None if it is not assigned."""
    holder, name = variable
    if isinstance(holder, types.CellType):
        with suppress(ValueError):
            return holder.cell_contents
        return None
    return (vars(holder) if isinstance(holder, type) else holder).get(name)


def write_variable(variable: Variable, value: Any) -> None:
    holder, name = variable
    if isinstance(holder, type | types.CellType):
        setattr(holder, name if isinstance(holder, type) else "cell_contents", value)
    else:
        holder[name] = value


def decompose(value: Any) -> tuple[str, Any]:
    """The kind of an object, and its children: a generator's state, a dict of items or attributes, or a list.

    Raises TypeError for an object that hides its state, such as a generator expression.
    """
    if isinstance(value, Tensor):
        return "tensor", ()
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return "array", ()
    if type(value) in GENERATORS:
        return "generator", GENERATORS[type(value)][0](value)
    if isinstance(value, _CONTAINER_TYPES):
        ordered = sorted(value, key=repr) if isinstance(value, set) else value
        return "items", dict(value) if isinstance(value, dict) else dict(enumerate(ordered))
    if _has_plain_attributes(value):
        return "object", _get_attributes(value)
    return "sealed", _get_code_parts(value) if isinstance(value, CODE_TYPES) else _get_opaque_parts(value)


def _get_attributes(value: Any) -> dict[str, Any]:
    """The attributes sorted by name, without a torch module's empty tables of hooks."""
    return {
        name: attribute
        for name, attribute in sorted(vars(value).items())
        if name not in _TRANSIENT_ATTRIBUTES
        and not (name[0] == "_" and type(attribute) in (OrderedDict, set) and not attribute)
    }


def _has_plain_attributes(value: Any) -> bool:
    """Whether ``vars(value)`` holds all of an object's state."""
    kind = type(value)
    if isinstance(value, nn.Module) or kind is types.SimpleNamespace:
        return True
    has_default_pickling = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_special = isinstance(value, (*CODE_TYPES, *_DESCRIPTOR_TYPES)) or is_data(value)
    return has_default_pickling and hasattr(value, "__dict__") and not (has_slots or is_special or _is_sink(value))


def _get_code_parts(code: Any) -> list[Any]:
    """What identifies code: the name of installed code, or the source and the variables of user-defined code."""
    owner = None if isinstance(code, type | types.ModuleType) else getattr(code, "__self__", None)
    if any(owner is generator for generator in GLOBAL_GENERATORS):
        return [code.__name__]
    if isinstance(code, types.MethodType):
        return [code.__func__, owner]
    if name := get_public_name(code):
        return [name, None if isinstance(owner, types.ModuleType | type) else owner]
    values = [(variable[1], read_variable(variable)) for variable in list_variables(code)]
    functions = [code] if inspect.isfunction(code) else [value for _, value in values if inspect.isfunction(value)]
    # A list that code appends to is a log, on which no result depends.
    appends = any({"append", "extend"}.intersection(function.__code__.co_names) for function in functions)
    inputs = [(name, value) for name, value in values if not (appends and type(value) is list)]
    if inspect.isfunction(code) and is_user_defined(code):
        return [hash_source(code.__code__), code.__defaults__, code.__kwdefaults__, inputs]
    return [[get_public_name(base) for base in getattr(code, "__mro__", ()) if not is_user_defined(base)][:1], inputs]


def _get_opaque_parts(value: Any) -> list[Any]:
    if is_data(value):
        return get_data_parts(value) if isinstance(value, Mapping) else [compute_content_hash(value=value)]
    if isinstance(value, weakref.ref):
        return [value()]
    if _is_sink(value):
        return ["output sink"]
    if isinstance(value, _DESCRIPTOR_TYPES):
        return [getattr(value, name, None) for name in ("fget", "fset", "func", "__func__")]
    if "__wrapped__" in getattr(value, "__dict__", ()):
        return [type(value), {name: part for name, part in vars(value).items() if name[:2] != "__"}, value.__wrapped__]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [type(value), reduced]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])]


def _is_sink(value: Any) -> bool:
    """Whether an object only receives output, as a log file or a library's writer does, so no result depends on it."""
    if isinstance(value, _LOGGING_TYPES) or _has_stream(value, depth=0):
        return True
    kind = type(value)
    is_third_party = not is_user_defined(kind) and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    # A callback, a module or an estimator may write a log, and still decides results.
    return is_third_party and not (callable(value) or hasattr(kind, "get_params")) and _has_stream(value, depth=3)


def _has_stream(value: Any, depth: int) -> bool:
    if isinstance(value, io.IOBase):
        return value.closed or value.writable()
    attributes = getattr(value, "__dict__", {}).values() if depth and not isinstance(value, CODE_TYPES) else ()
    return isinstance(value, socket.socket | threading.Thread) or any(
        _has_stream(attribute, depth - 1) for attribute in attributes
    )


def replace_items(container: Any, items: dict[Any, Any]) -> None:
    """The inverse of `decompose` for a mutable container."""
    container.clear()
    add = container.update if isinstance(container, dict | set) else container.extend
    add(items if isinstance(container, dict) else items.values())


def is_same(a: Any, b: Any) -> bool:
    """Compare constants, arrays and built-in containers by value, and other objects by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, dict | list | tuple):
        a, b = ([*a.items()], [*b.items()]) if isinstance(a, dict) else (a, b)
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, (*CONSTANT_TYPES, types.MethodType)) and bool(a == b)
