"""Extraction of samples and labels from tensors, torch Datasets, Hugging Face datasets, tables and other iterables."""

import io
import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from skdd._utils.hashing import compute_content_hash, get_data_parts, hash_values, is_data

_LABEL_COLUMNS = ("label", "labels")
# Where a Hugging Face transform puts its result, beside the original image.
_TRANSFORMED_COLUMN = "pixel_values"
# How many of a column's first values are inspected to determine whether it holds images.
_INSPECTED_ROW_COUNT = 10
# After one full second read, items are read again up to this many reads or seconds, to detect a rare transform.
_REREAD_LIMITS = 5_000, 2.0
# The same, if reading advanced a global generator. That alone is inconclusive: another thread may have advanced it.
_REREAD_LIMITS_WITH_GLOBAL_RNG = 50_000, 60.0


class EncodedImage(bytes):
    """The content of an image file."""


class ClassLabelColumn(NamedTuple):
    """A Hugging Face ClassLabel column. Its `values` are indices into `names`, or -1 where a label is withheld."""

    values: np.ndarray
    names: list[str]


class LazyImages(Sequence):
    """A sequence that opens an EncodedImage at each access, so that its pixels are freed after it is resized."""

    def __init__(self, sources: list[Any]) -> None:
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: Any) -> Any:
        source = self._sources[index]
        if not isinstance(source, EncodedImage):
            return source
        try:
            image = Image.open(io.BytesIO(source))
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"Sample {index} of X cannot be read as an image. Repair or remove it.") from error
        image.filename = f"Sample {index} of X"
        return image


@dataclass(frozen=True)
class ExtractedSamples:
    """Samples and labels, independent of their container.

    `X` is an array or a table of numbers, or a list of image sources, or of arrays that differ in shape or dtype.
    `names` is the class name of each integer in `y`, if `y` came from a Dataset that names its classes.
    """

    X: Any
    y: Any
    names: list[str] | None = None
    #: The names of the columns that `X` had, if it had any.
    column_names: list[Any] | None = None


def extract_samples(X: Any, y: Any = None, require_deterministic: bool = False) -> ExtractedSamples:
    """Extract the samples and labels from `X` and `y`, which may be the name of a column of `X`.

    With `require_deterministic`, a Dataset whose items differ between reads raises ValueError.
    """
    if isinstance(X, str | os.PathLike):
        raise ValueError(
            f"X is one path, {X}. Pass a list of image paths, or read a directory with load_image_folder or "
            "list_image_folder."
        )
    if isinstance(X, Image.Image):
        raise ValueError("X is one image. Pass a list of them: [X].")
    if isinstance(X, DataLoader):
        raise ValueError("X is a DataLoader. Pass its dataset: skdd does its own batching.")
    if isinstance(X, Mapping) and any(map(_is_hugging_face_dataset, X.values())):
        raise ValueError(f"X is a {type(X).__name__} of the splits {list(X)}. Pass one, such as X[{next(iter(X))!r}].")
    data = ExtractedSamples(to_array(X), to_array(y))
    if isinstance(X, pd.DataFrame):
        data = _extract_from_table(X, data.y, {})
    elif isinstance(X, Dataset) or _is_hugging_face_dataset(X):
        data = _extract_from_dataset(X, y if isinstance(y, str) else None, require_deterministic)
        # Keep the class names if `y` equals the Dataset's own labels.
        if not (y is None or isinstance(y, str) or np.array_equal(to_array(y), data.y)):
            data = replace(data, y=to_array(y), names=None)
    return replace(data, X=_collect_samples(data.X))


def is_encoded_image(item: Any) -> bool:
    """Whether `item` is an image that has to be decoded."""
    return isinstance(item, Image.Image | str | os.PathLike | EncodedImage)


def to_array(value: Any) -> Any:
    """Convert a tensor to a NumPy array. Any other value is returned unchanged."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value


def _collect_samples(X: Any) -> Any:
    """Convert an iterable of samples to a list, or to one array if they are arrays of one shape and dtype."""
    if isinstance(X, np.ndarray) and X.shape[1:] == (1,) and len(X) and is_encoded_image(X[0, 0]):
        X = X[:, 0]
    is_column = isinstance(X, Iterable) and getattr(X, "ndim", 1) == 1 and not isinstance(X, Mapping)
    if not is_column or scipy.sparse.issparse(X):
        return X
    items = list(X)
    if not items:
        raise ValueError("X holds 0 samples. If it is a search for files, check the directory and the pattern.")
    if any(map(is_encoded_image, items)):
        if invalid := [index for index, item in enumerate(items) if not is_encoded_image(item)]:
            raise ValueError(f"X holds paths or PIL images, but its item {invalid[0]} is {items[invalid[0]]!r:.60}.")
        return items
    if isinstance(items[0], torch.Tensor | np.ndarray) and items[0].ndim:
        items = [np.asarray(to_array(item)) for item in items]
        is_uniform = len({(item.shape, item.dtype if item.ndim > 1 else None) for item in items}) == 1
        return np.stack(items) if is_uniform else items
    return X if hasattr(X, "ndim") else items


def _extract_from_table(table: pd.DataFrame, y: Any, class_labels: Mapping[str, ClassLabelColumn]) -> ExtractedSamples:
    """Split a table into samples and labels. `y` holds the labels, or is the name of their column."""
    column_names = list(table.columns)
    if isinstance(y, str):
        if y not in table:
            raise ValueError(f"The labels are in the column {y!r}, but X has only the columns {column_names}.")
        y, table = table[y].to_numpy(), table.drop(columns=y)
    names = next((column.names for column in class_labels.values() if np.array_equal(column.values, y)), None)
    if names is not None and (y < 0).any():
        y, names = np.where(y < 0, None, y), None
    return ExtractedSamples(_select_sample_column(table), y, names, column_names)


def _extract_from_dataset(dataset: Any, label_column: str | None, require_deterministic: bool) -> ExtractedSamples:
    """Read a torch Dataset or a Hugging Face dataset into memory."""
    indices: Any = None
    # A subclass with its own `__getitem__` may transform the items, so it is read as any other Dataset.
    while _has_getitem_of(dataset, Subset):
        subset_indices = range(len(dataset)) if indices is None else indices
        indices, dataset = [int(dataset.indices[index]) for index in subset_indices], dataset.dataset
    if _has_getitem_of(dataset, ConcatDataset):
        data = _concatenate(
            [_extract_from_dataset(part, label_column, require_deterministic) for part in dataset.datasets]
        )
        if indices is None:
            return data
        return replace(data, X=[data.X[index] for index in indices], y=None if data.y is None else data.y[indices])
    is_subset = indices is not None
    if not is_subset and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        indices = range(len(dataset))
    if _is_hugging_face_dataset(dataset) and _has_readable_columns(dataset):
        table = _read_columns(dataset.select(indices) if is_subset else dataset)
    else:
        is_path_list = _is_default_image_dataset(dataset)
        items = read_items(
            dataset.samples if is_path_list else dataset, indices, require_deterministic and not is_path_list
        )
        if not (items and isinstance(items[0], Mapping)):
            return _extract_from_items(items, dataset, label_column)
        table = _build_frame({name: [item[name] for item in items] for name in items[0]})
    class_labels = _read_class_labels(dataset, table, indices)
    return _extract_from_table(table, label_column or _find_label_column(table, class_labels), class_labels)


def _extract_from_items(items: list[Any], dataset: Any, label_column: str | None) -> ExtractedSamples:
    """Split a Dataset's `items`, each a sample or a tuple of a sample and its label, into samples and labels."""
    if label_column is not None:
        raise ValueError(f"The labels are in the column {label_column!r}, but the items of X have no named columns.")
    if not (items and isinstance(items[0], tuple)):
        return ExtractedSamples(items, None)
    X, y = [item[0] for item in items], np.array([to_array(item[1]) for item in items]) if len(items[0]) > 1 else None
    names = getattr(dataset, "classes", None) if getattr(dataset, "target_transform", None) is None else None
    if y is None or names is None or not (y.dtype.kind in "iu" and 0 <= y.min() <= y.max() < len(names)):
        return ExtractedSamples(X, y)
    return ExtractedSamples(X, y, [str(name) for name in names])


def _has_getitem_of(dataset: Any, base_class: Any) -> bool:
    """Whether `dataset` is an instance of `base_class` that does not override `__getitem__`."""
    return isinstance(dataset, base_class) and type(dataset).__getitem__ is base_class.__getitem__


def _is_default_image_dataset(dataset: Any) -> bool:
    """Whether `dataset` is a torchvision ImageFolder with no transform and the default loader.

    skdd decodes its files itself, because that loader clips 16-bit values and keeps every photo at full size.
    """
    if type(dataset).__name__ != "ImageFolder":
        return False
    from torchvision.datasets.folder import ImageFolder, default_loader

    has_no_transform = dataset.transform is dataset.target_transform is None
    return type(dataset) is ImageFolder and has_no_transform and dataset.loader is default_loader


def _concatenate(parts: list[ExtractedSamples]) -> ExtractedSamples:
    """Concatenate the parts of a ConcatDataset. Each numbers its classes independently, so they are matched by name."""
    X = [item for part in parts for item in (part.X.to_numpy() if isinstance(part.X, pd.DataFrame) else part.X)]
    if any(part.y is None for part in parts):
        return ExtractedSamples(X, None)
    if not all(part.names for part in parts):
        return ExtractedSamples(X, np.concatenate([part.y for part in parts]))
    names = list(dict.fromkeys(name for part in parts for name in part.names or ()))
    labels = [np.array([names.index(name) for name in part.names or ()])[part.y] for part in parts]
    return ExtractedSamples(X, np.concatenate(labels), names)


def _is_hugging_face_dataset(X: Any) -> bool:
    """Detect a Hugging Face dataset by its interface, so that `datasets` is never imported."""
    return all(hasattr(type(X), name) for name in ("with_format", "features", "select_columns"))


def _has_readable_columns(dataset: Any) -> bool:
    """Whether a Hugging Face dataset's stored columns equal its items: it has no stream or transform."""
    if not hasattr(dataset, "__len__") or dataset.format["type"] == "custom":
        return False
    return not any(getattr(feature, "mode", None) for feature in dataset.features.values())


def _read_columns(dataset: Any) -> pd.DataFrame:
    """Read a Hugging Face dataset's columns. Images stay encoded, so that they are never all held at full size."""
    table, columns = dataset.with_format("arrow")[:], {}
    for name, feature in dataset.features.items():
        has_arrays = hasattr(feature, "shape") or hasattr(feature, "feature")
        arrays = dataset.select_columns(name).with_format("numpy") if has_arrays else None
        columns[name] = table[name].to_pylist() if arrays is None else arrays[:][name]
    return _build_frame(columns)


def _build_frame(columns: Mapping[str, Iterable[Any]]) -> pd.DataFrame:
    """Build a DataFrame with one cell per value, even if that is an array or an image."""
    arrays = {
        name: np.fromiter((value[()] if isinstance(value, np.ndarray) else value for value in values), object)
        for name, values in columns.items()
    }
    return pd.DataFrame(arrays).infer_objects()


def _read_class_labels(dataset: Any, table: pd.DataFrame, indices: Sequence[int] | None) -> dict[str, ClassLabelColumn]:
    """Read the stored ClassLabel columns of the rows at `indices`. A transform may have changed those in `table`."""
    features = (dataset.features or {}) if _is_hugging_face_dataset(dataset) else {}
    columns = {}
    for name, feature in features.items():
        if hasattr(feature, "int2str") and (indices is not None or name in table):
            values = table[name] if indices is None else np.asarray(dataset.with_format("arrow")[:][name])[indices]
            columns[name] = ClassLabelColumn(np.asarray(values), list(feature.names))
    return columns


def _find_label_column(table: pd.DataFrame, class_labels: Mapping[str, ClassLabelColumn]) -> str | None:
    """Return the name of the label column: a standard name, or else that of the only ClassLabel column."""
    matches = [name for name in _LABEL_COLUMNS if name in table][:1] or [name for name in class_labels if name in table]
    return matches[0] if len(matches) == 1 else None


def _select_sample_column(table: pd.DataFrame) -> Any:
    """Return the only column of images or paths, as a list. A table of numbers is returned unchanged."""
    previews = {
        name: column.tolist()
        for name, column in table.head(_INSPECTED_ROW_COUNT).select_dtypes(exclude="number").items()
    }
    matches = (
        [name for name in previews if name == _TRANSFORMED_COLUMN]
        or [name for name, preview in previews.items() if any(map(_is_image, preview))]
        or [name for name, preview in previews.items() if any(map(_is_file, preview))]
        or [name for name, preview in previews.items() if table.shape[1] == 1 and not all(map(np.isscalar, preview))]
    )
    if len(matches) > 1:
        raise ValueError(f"X has several columns of images: {matches}. Pass only one of them.")
    if matches:
        return [
            _unpack_image_record(value) if _is_image_record(value) else value for value in table[matches[0]].tolist()
        ]
    if text_values := {name: preview[0] for name, preview in previews.items() if preview and _is_text(preview[0])}:
        raise ValueError(
            f"X has text columns that begin with {text_values}, and none names existing files. Paths must be absolute "
            "or relative to the working directory, and features must be numbers."
        )
    return table


def _is_image(value: Any) -> bool:
    is_nested_list = isinstance(value, list) and any(isinstance(row, list) for row in value[:1])
    return isinstance(value, Image.Image) or _is_image_record(value) or is_nested_list or getattr(value, "ndim", 0) > 1


def _is_image_record(value: Any) -> bool:
    """Whether `value` is an image as Hugging Face stores it."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _is_file(value: Any) -> bool:
    # Unlike Path's methods, these do not raise for text that is not a valid path.
    return isinstance(value, str | os.PathLike) and os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113


def _is_text(value: Any) -> bool:
    """Whether `value` is a string that is not a number."""
    return isinstance(value, str) and pd.isna(pd.to_numeric(value, errors="coerce"))


def _unpack_image_record(record: Mapping[str, Any]) -> Any:
    return record["path"] if record["bytes"] is None else EncodedImage(record["bytes"])


def read_items(dataset: Any, indices: Sequence[int] | None, require_deterministic: bool) -> list[Any]:
    """Return the items at `indices`, or all items of an iterable Dataset if `indices` is None."""
    if type(dataset) is TensorDataset and indices is not None:
        return [dataset[index] for index in indices]
    # A Dataset may reuse a buffer, or transform its data in place.
    items = [_copy_arrays(item) for item in _iter_items(dataset, indices)]
    if require_deterministic and items:
        _check_deterministic(dataset, indices, items)
    return items


def _iter_items(dataset: Any, indices: Iterable[int] | None) -> Iterator[Any]:
    """Yield the items at `indices`. A tuple is truncated to its sample and its label."""
    for item in dataset if indices is None else (dataset[index] for index in indices):
        yield tuple(item[:2]) if isinstance(item, tuple | list) else item


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_copy_arrays, value))
    if isinstance(value, Mapping):
        return {name: _copy_arrays(part) for name, part in value.items()}
    return np.array(to_array(value)) if isinstance(value, torch.Tensor | np.ndarray) else value


def _check_deterministic(dataset: Any, indices: Sequence[int] | None, items: list[Any]) -> None:
    """Raise ValueError if reading `dataset` again gives other values than `items`."""
    expected = [_hash_item(item) for item in items]
    expected_set, generator_states = set(expected), _hash_generator_states()

    def iter_comparisons() -> Iterator[bool]:
        """Reread all items, and yield whether each is unchanged. An iterable Dataset may shuffle or be exhausted."""
        for index, item in enumerate(_iter_items(dataset, indices)):
            actual = _hash_item(_copy_arrays(item))
            yield actual in expected_set if indices is None else actual == expected[index]

    is_deterministic = all(iter_comparisons())
    uses_global_rng = generator_states != _hash_generator_states()
    max_reads, timeout = _REREAD_LIMITS_WITH_GLOBAL_RNG if uses_global_rng else _REREAD_LIMITS
    deadline = time.monotonic() + timeout
    rereads = (is_equal for _ in range(max_reads // len(items)) for is_equal in iter_comparisons())
    while is_deterministic and time.monotonic() < deadline and (is_equal := next(rereads, None)) is not None:
        is_deterministic = is_equal
    if not is_deterministic:
        raise ValueError(
            f"This {type(dataset).__name__} returns different items on a second read, which suggests a random "
            "transform. fit reads a Dataset once, so every epoch would reuse the same random output. Remove the random "
            "transforms from the training and validation Datasets, and pass augment to the estimator."
        )


def _hash_item(item: Any) -> str:
    def get_parts(value: Any) -> list[Any]:
        return get_data_parts(value) if is_data(value) else [np.asarray(value)] if hasattr(value, "__array__") else []

    return hash_values({"item": item}, get_parts)


def _hash_generator_states() -> str:
    return compute_content_hash(torch=torch.get_rng_state(), numpy=np.random.get_state(), python=random.getstate())  # noqa: NPY002
