"""Hashing data by content. Stored runs are named by these keys, so the encoding must never change."""

import enum
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from PIL import Image

SCALAR_TYPES = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    enum.Enum,
    torch.dtype,
    np.dtype,
)
# Returns the components of a compound value. Raises TypeError for one that it cannot read.
PartsGetter = Callable[[Any], list[Any]]


class LazyArray:
    """The base class of objects with a `shape`, a `dtype` and slicing, whose hash is that of an equal array."""

    shape: Any
    dtype: Any


def compute_content_hash(**values: Any) -> str:
    """Hash named data: numbers, text, arrays, tables, images and containers of them."""
    return hash_values(values, get_data_parts)


def hash_values(values: Mapping[str, Any], get_parts: PartsGetter) -> str:
    """Hash named values, which `get_parts` decomposes. Raises ValueError with the name of one that it cannot read."""
    digest = hashlib.sha256()
    for name, value in sorted(values.items()):
        try:
            for chunk in _iter_chunks((name, value), (), get_parts):
                data = chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk
                digest.update(len(data).to_bytes(8, "little"))
                digest.update(data)
        except TypeError as error:
            raise ValueError(describe_unhashable(name, error)) from error
    return digest.hexdigest()[:32]


def describe_unhashable(name: str, error: TypeError) -> str:
    return (
        f"{name} cannot be keyed by its content ({error}), so a stored run could be reused for something else. "
        "Replace that part with plain data, or omit store= and checkpoint=."
    )


def _iter_chunks(value: Any, ancestor_ids: tuple[int, ...], get_parts: PartsGetter) -> Iterator[str | bytes]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, SCALAR_TYPES):
        yield repr(value)
    elif id(value) in ancestor_ids:
        yield f"parent {ancestor_ids.index(id(value))}"
    elif isinstance(value, np.ndarray | LazyArray) and value.dtype.kind not in "OUT":
        yield f"{value.dtype.str}{value.shape}"
        rows: Any = value if value.shape else np.atleast_1d(value)
        step = max(1, 2**24 // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), step):
            yield rows[start : start + step].tobytes()
    else:
        children = get_parts(value)
        yield f"({len(children)}"
        for part in children:
            yield from _iter_chunks(part, (*ancestor_ids, id(value)), get_parts)


def is_data(value: Any) -> bool:
    """Whether `get_data_parts` can decompose this value."""
    containers = (list, tuple, set, frozenset, Mapping, np.ndarray, torch.Tensor, pd.DataFrame, pd.Series)
    others = (os.PathLike, np.random.RandomState, Image.Image)
    return (
        isinstance(value, containers + others) or scipy.sparse.issparse(value) or hasattr(type(value), "content_hash")
    )


def get_data_parts(value: Any) -> list[Any]:
    if not is_data(value):
        raise TypeError(f"it holds a {type(value).__name__}")
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, np.ndarray):
        return [value.shape, value.ravel().tolist()]
    if isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value):
            return ["lazy"]
        tensor = value.detach().cpu()
        return [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()]
    if isinstance(value, pd.DataFrame):
        return [list(value.columns), pd.util.hash_pandas_object(value, index=False).to_numpy()]
    if isinstance(value, pd.Series):
        return [value.to_numpy()]
    if isinstance(value, np.random.RandomState):
        return [value.get_state()]
    if isinstance(value, Image.Image):
        return [value.mode, value.getpalette(), np.asarray(value)]
    if scipy.sparse.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices, rows.indptr]
    return [value.content_hash]


def add_file_hashes(X: Any) -> Any:
    """`X` with a hash of each file that it lists, as a list of paths or in a table's column. Otherwise `X` itself."""
    if isinstance(X, pd.DataFrame) or (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OUT"):
        columns = [column.dropna() for _, column in pd.DataFrame(X).items() if column.dtype.kind in "OUT"]
        files = [entries for column in columns if (entries := add_file_hashes(column)) is not column]
        return [X, files] if files else X
    is_column = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    if not (is_column and all(isinstance(item, str | os.PathLike) and os.path.isfile(item) for item in X)):  # noqa: PTH113
        return X
    return [(item, compute_content_hash(file=np.fromfile(item, np.uint8))) for item in X]
