"""The labeled data of a fit: validated and encoded labels, and a validation set without copies of training samples."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch.utils.data import Dataset

from skdd._config.run_spec import UNKNOWN_CLASS, InputSpec, Samples
from skdd._data.extraction import ExtractedSamples, extract_samples, read_items, to_array
from skdd._data.sample_source import (
    DIGEST_DTYPE,
    SampleSource,
    hash_bytes,
    hash_samples,
    is_memory_mapped,
    is_on_disk,
    select_samples,
    to_sample_source,
)
from skdd._utils.compat import take_rows
from skdd._utils.hashing import compute_content_hash
from skdd._utils.progress import print_notice

# What a missing label becomes when its column is turned into text.
_MISSING_TEXT = ("", "nan", "NaN", "<NA>", "NaT")
# Equal rows are independent if chance alone would produce the median repeated row this often in a table.
_MIN_EXPECTED_COUNT = 0.1
_MAX_TABLE_COLUMNS = 256
_MAX_LISTED_PAIRS = 5

#: Returns an id for each image of the concatenated sources, which is equal for copies.
CopyFinder = Callable[[list[SampleSource], InputSpec], np.ndarray]


@dataclass(frozen=True)
class LabeledDataset:
    """Extracted samples with validated labels. `class_names` are the names of `classes`, if a Dataset had any."""

    X: Any
    y: np.ndarray
    X_val: Any
    y_val: np.ndarray | None
    classes: np.ndarray
    class_names: np.ndarray | None


@dataclass(frozen=True)
class DeduplicatedData:
    """Data without the samples of X_val that are in X. `sample_ids` are those of X and of the remaining X_val."""

    data: LabeledDataset
    samples: Samples | None
    sample_ids: np.ndarray
    message: str = ""
    #: The indices of the remaining samples in the original X_val. None if all remain.
    val_indices: np.ndarray | None = None


def read_labeled_dataset(
    X: Any, y: Any, X_val: Any, y_val: Any, keep_container: bool = False, classes: Any = None
) -> LabeledDataset:
    """Extract the training and validation samples, and validate their labels.

    With `keep_container`, the samples stay in their container, for an estimator that reads them itself. `classes`
    lists all labels, if `y` may lack some.
    """
    if isinstance(y, str) and X_val is not None and y_val is None:
        y_val = y
    pairs = (X, y), (X_val, y_val)
    for dataset in (samples for samples in (X, X_val) if keep_container and isinstance(samples, Dataset)):
        # A sweep selects rows by reading each item once, so a random transform would be applied only once here too.
        read_items(dataset, range(len(dataset)), require_deterministic=True)  # type: ignore[arg-type]
    train, val = (
        ExtractedSamples(*pair) if keep_container else extract_samples(*pair, require_deterministic=True)
        for pair in pairs
    )
    if (val.X is None) != (val.y is None):
        raise ValueError("Pass X_val and y_val together.")
    y = _read_labels(train)
    classes = np.unique(y if classes is None else classes)
    if not len(y):
        raise ValueError("X and y hold 0 samples.")
    if unknown := np.unique(y[encode_labels(y, classes) == UNKNOWN_CLASS]).tolist():
        raise ValueError(f"y has the labels {unknown[:3]}, which are not among the classes {classes[:10].tolist()}.")
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}. Pass samples of at least two classes.")
    names = np.array(train.names)[classes] if train.names else None
    if val.X is None:
        return LabeledDataset(train.X, y, None, None, classes, names)
    y_val = match_labels(val, classes, names, "y_val")
    reported_labels = np.array(val.names)[val.y] if val.names else _read_labels(val, "y_val")
    _check_validation_labels(
        reported_labels, encode_labels(y_val, classes) != UNKNOWN_CLASS, classes if names is None else names
    )
    return LabeledDataset(train.X, y, val.X, y_val, classes, names)


def _read_labels(data: ExtractedSamples, name: str = "y") -> np.ndarray:
    """Return `data.y` as a 1-D array with a class label for each sample. `name` is the parameter to cite in errors."""
    if data.y is None:
        advice = (
            f" Pass the labels, or the name of their column among {data.column_names}." if data.column_names else ""
        )
        raise ValueError(f"TransferClassifier requires {name} to be passed, but the target {name} is None.{advice}")
    if isinstance(data.y, str):
        raise ValueError(
            f"{name}={data.y!r} is a column name, which needs a DataFrame or a Hugging Face dataset that is passed "
            "directly to a TransferClassifier. Pass the labels themselves."
        )
    y, count = column_or_1d(data.y, warn=True), data.X.shape[0] if hasattr(data.X, "shape") else _count_samples(data.X)
    if len(y) != count:
        raise ValueError(
            f"Found inconsistent numbers of samples: {name.replace('y', 'X')} has {count} and {name} has {len(y)}. "
            "Pass one label per sample."
        )
    missing = pd.isna(y) | (
        np.isinf(y) if y.dtype.kind == "f" else np.ma.getmaskarray(data.y).ravel() if np.ma.isMA(data.y) else False
    )
    if y.dtype.kind in "OUT":
        missing |= np.isin(np.char.strip(y.astype(str)), _MISSING_TEXT)
    if missing.any():
        raise ValueError(
            f"{name} has {missing.sum()} missing labels (NaN, None, infinity, empty, or -1 as a ClassLabel), the first "
            f"at sample {missing.argmax()}. Drop the samples that have no label."
        )
    if y.dtype.kind not in "Uiub":
        check_classification_targets(y)
    return y


def _count_samples(X: Any) -> int:
    return len(X if hasattr(X, "__len__") else np.asarray(X))


def match_labels(data: ExtractedSamples, classes: np.ndarray, names: np.ndarray | None, name: str = "y") -> np.ndarray:
    """Return the labels of `data` as values of `classes`, whose class names are `names`.

    Two Datasets number their classes independently, so labels are matched by name where both have names.
    """
    y = _read_labels(data, name)
    if data.names and (names is not None or classes.dtype.kind in "OUT"):
        y = np.array(data.names)[y]
    if names is None or y.dtype.kind not in "OUT":
        return y
    label_by_name = dict(zip(names.tolist(), classes.tolist(), strict=True))
    for unknown in sorted(set(y.tolist()) - label_by_name.keys()):
        label_by_name[unknown] = max(label_by_name.values()) + 1
    return np.array([label_by_name[label] for label in y.tolist()])


def _check_validation_labels(labels: np.ndarray, is_training_class: np.ndarray, training_labels: np.ndarray) -> None:
    """Raise ValueError if most validation labels are not training classes, or one is a misspelled training class."""
    unknown = np.unique(labels[~is_training_class]).tolist()
    spellings = {label.strip().casefold() for label in training_labels.tolist() if isinstance(label, str)}
    misspelled = [label for label in unknown if isinstance(label, str) and label.strip().casefold() in spellings]
    # In a set that has both "a" and "A", a difference of case is intended.
    if is_training_class.mean() < 0.5 or (misspelled and len(spellings) == len(training_labels)):
        raise ValueError(
            f"The validation labels, such as {(misspelled or unknown)[:3]}, do not match the training labels, such as "
            f"{training_labels[:3].tolist()}, in {(~is_training_class).mean():.0%} of y_val. Label both sets in the "
            "same way."
        )


def encode_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each label's index in `classes`, or UNKNOWN_CLASS."""
    index = {label: code for code, label in enumerate(classes.tolist())}
    return np.array([index.get(label, UNKNOWN_CLASS) for label in y.tolist()], dtype=np.int64)


def exclude_overlap(
    data: LabeledDataset, samples: Samples | None, find_copies: CopyFinder | None = None
) -> DeduplicatedData:
    """Remove from X_val the samples that are in X, unless none would remain, and report them.

    Images that `find_copies` groups count as the same sample.
    """
    sample_ids, train_count = _compute_sample_ids(data, samples), len(data.y)
    if find_copies is not None and samples is not None and len(samples.inputs.shape) == 3:
        sources = [to_sample_source(X) for X in (samples.X, samples.X_val) if X is not None]
        sample_ids = merge_groups(sample_ids, find_copies(sources, samples.inputs))
    if data.y_val is None:
        return DeduplicatedData(data, samples, sample_ids)
    train_indices, val_indices = np.split(np.arange(len(sample_ids)), [train_count])
    is_prefix = np.array_equal(sample_ids[train_indices[: len(val_indices)]], sample_ids[val_indices])
    matches = train_indices[: len(val_indices)] if is_prefix else match_samples(sample_ids, train_indices, val_indices)
    remaining = np.flatnonzero(matches < 0)
    pairs = {index: other for index, other in enumerate(matches.tolist()) if other >= 0}
    message = report_overlap(pairs, data.X, data.X_val, is_excluded=len(remaining) > 0)
    if pairs and len(remaining):
        data = replace(data, X_val=_take_samples(data.X_val, remaining), y_val=data.y_val[remaining])
        if samples is not None and samples.X_val is not None:
            samples = replace(samples, X_val=_take_samples(samples.X_val, remaining))
        sample_ids = np.concatenate([sample_ids[train_indices], sample_ids[val_indices[remaining]]])
        return DeduplicatedData(data, samples, sample_ids, message, remaining)
    return DeduplicatedData(data, samples, sample_ids, message)


def _take_samples(X: Any, indices: np.ndarray) -> Any:
    """Return `X[indices]`, as a view if `X` is memory-mapped or on disk."""
    return select_samples(X, indices) if is_memory_mapped(X) or is_on_disk(X) else take_rows(X, indices)


def match_samples(sample_ids: np.ndarray, train_indices: np.ndarray, val_indices: np.ndarray) -> np.ndarray:
    """Return, for each of `val_indices`, one of `train_indices` with the same sample ID, or -1."""
    index_by_id = np.full(sample_ids.max() + 1, -1)
    index_by_id[sample_ids[train_indices]] = train_indices
    return index_by_id[sample_ids[val_indices]]


def report_overlap(pairs: Mapping[int, int], X: Any, X_val: Any = None, is_excluded: bool = True) -> str:
    """Show and return a message that names the first few `pairs`, or "" if there are none.

    `pairs` maps an index into `X_val`, or into `X` without one, to the index of an identical training sample.
    """
    if not pairs:
        return ""
    count, (val_name, val_samples) = len(pairs), ("X", X) if X_val is None else ("X_val", X_val)
    examples = ", ".join(
        f"{_format_sample(val_name, val_samples, index)} = {_format_sample('X', X, other)}"
        for index, other in islice(pairs.items(), _MAX_LISTED_PAIRS)
    )
    examples += f" and {count - _MAX_LISTED_PAIRS:,} more" * (count > _MAX_LISTED_PAIRS)
    if is_excluded:
        subject = "1 validation sample is" if count == 1 else f"{count:,} validation samples are"
        message = f"{subject} identical to a training sample or a copy of one, and left out of the scores: {examples}."
    else:
        message = f"Every validation sample is also a training sample, so the scores are training scores: {examples}."
    if not is_excluded and all(index == other for index, other in pairs.items()):
        # Validating on X itself, or on its first samples, is deliberate.
        print_notice(message)
    else:
        warnings.warn(message, UserWarning, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))
    return message


def _format_sample(name: str, X: Any, index: int) -> str:
    """Return text such as "X[3]", followed by the sample's path if it is one."""
    sample = take_rows(X, index) if isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1 else None
    return f"{name}[{index}]" + (f" ({sample!s:.200})" if isinstance(sample, str | os.PathLike) else "")


def _compute_sample_ids(data: LabeledDataset, samples: Samples | None) -> np.ndarray:
    """Return an ID for each sample of X and then of X_val. Identical samples share one, regardless of their labels.

    IDs are in order of first occurrence. `samples` are the same data as a network reads them, with decoded files and
    one array layout. Samples are identical if they are equal in either representation.
    """
    representations: list[LabeledDataset | Samples] = [] if samples is None else [samples]
    if samples is None or isinstance(data.X, list):
        representations.append(data)
    inputs = [
        [_normalize_container(X) for X in (representation.X, representation.X_val) if X is not None]
        for representation in representations
    ]
    sample_ids = merge_groups(*(np.unique(_hash_inputs(parts), return_inverse=True)[1] for parts in inputs))
    return np.arange(len(sample_ids)) if _are_repeats_independent(inputs[0], sample_ids) else sample_ids


def merge_groups(groups: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Join the samples that share a group in any argument. The result is numbered in order of first occurrence."""
    for other in others:
        offset = groups.max() + 1
        shape = (offset + other.max() + 1,) * 2
        graph = scipy.sparse.coo_array((np.ones(len(groups), bool), (groups, offset + other)), shape=shape)
        groups = connected_components(graph, directed=False)[1][groups]
    return pd.factorize(groups)[0]


def _normalize_container(X: Any) -> Any:
    """Convert `X` to a numeric array, a CSR matrix, a DataFrame, or a list of samples. A view of files stays one."""
    if is_on_disk(X):
        return X
    X = to_array(X)
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        return X
    if isinstance(X, pd.DataFrame):
        return X
    if hasattr(X, "__array__") or (isinstance(X, Sequence) and _is_nested_table(X)):
        array = np.asarray(X, None if hasattr(X, "__array__") else object)
        if array.dtype.kind in "biufc":
            return array
        return pd.DataFrame(array).infer_objects() if array.ndim == 2 else list(array)
    return [X[index] for index in range(len(X))]


def _is_nested_table(X: Sequence[Any]) -> bool:
    return all(isinstance(row, list | tuple) and len(row) == len(X[0]) and all(map(np.isscalar, row)) for row in X)


def _hash_inputs(parts: list[Any]) -> np.ndarray:
    """Return a digest of each sample of `parts`, which are X and X_val. Digests do not depend on the numeric dtype."""
    if all(isinstance(X, np.ndarray) or is_on_disk(X) for X in parts):
        dtype = np.result_type(*(X.dtype for X in parts))
        return np.concatenate([hash_samples(to_sample_source(X), dtype) for X in parts])
    if all(getattr(X, "ndim", 1) == 2 for X in parts) and len({X.shape[1] for X in parts}) == 1:
        if any(map(scipy.sparse.issparse, parts)):
            return np.concatenate([_hash_sparse_rows(scipy.sparse.csr_array(X, dtype=np.float64)) for X in parts])
        return _hash_table_rows(parts)
    return _hash_objects([sample for X in parts for sample in (X.to_numpy() if hasattr(X, "to_numpy") else X)])


def _hash_sparse_rows(X: Any) -> np.ndarray:
    indices = X.indices.astype(np.int64)
    digests = (hash_bytes(indices[start:stop], X.data[start:stop]) for start, stop in pairwise(X.indptr))
    return np.fromiter(digests, DIGEST_DTYPE)


def _hash_table_rows(parts: list[Any]) -> np.ndarray:
    """Return an integer per row that is equal for equal rows. Stops at the column that makes all rows distinct."""
    row_ids: np.ndarray = np.zeros(sum(map(len, parts)), np.int64)
    for codes in _encode_columns(parts):
        row_ids = pd.factorize(row_ids * (codes.max() + 1) + codes)[0]
        if row_ids[-1] == len(row_ids) - 1:
            break
    return row_ids


def _encode_columns(parts: list[Any]) -> Iterator[np.ndarray]:
    """Yield, for each column of the stacked tables, an integer per row that is equal for equal values."""
    for index in range(parts[0].shape[1]):
        values = np.concatenate([_get_column(X, index) for X in parts])
        yield pd.factorize(_hash_objects(values) if values.dtype.kind == "O" else values, use_na_sentinel=False)[0]


def _get_column(X: Any, index: int) -> np.ndarray:
    if scipy.sparse.issparse(X):
        return X[:, [index]].toarray()[:, 0]
    return X.iloc[:, index].to_numpy() if isinstance(X, pd.DataFrame) else X[:, index]


def _hash_objects(samples: Any) -> np.ndarray:
    """Return a digest of each sample. If every sample is the path of a file, the files' contents are hashed."""
    are_files = all(isinstance(sample, str | os.PathLike) and os.path.isfile(sample) for sample in samples)  # noqa: PTH113
    return np.fromiter(map(hash_bytes, map(_hash_file if are_files else _serialize, samples)), DIGEST_DTYPE)


def _hash_file(path: Any) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _serialize(sample: Any) -> bytes:
    """Return bytes that are equal for samples of equal content."""
    if isinstance(sample, str):
        return b"text " + sample.encode(errors="surrogatepass")
    try:
        return compute_content_hash(sample=sample).encode()
    except ValueError:
        pass
    try:
        return str(joblib.hash(sample)).encode()
    except Exception:
        # Pickling can raise any error. An object without readable content equals only itself.
        return b"object %d" % id(sample)


def _are_repeats_independent(parts: list[Any], sample_ids: np.ndarray) -> bool:
    """Whether the samples are rows of a table with so few possible rows that chance explains the equal ones.

    A row's expected count is the row count times the product of its values' frequencies. A rare value that occurs in
    no other row is an identifier or a measurement, and makes the product zero.
    """
    _, first_indices, counts = np.unique(sample_ids, return_index=True, return_counts=True)
    shapes: set[tuple[int, ...]] = {getattr(X, "shape", ())[1:] for X in parts}
    shape = shapes.pop()
    if counts.max() == 1 or shapes or len(shape) != 1 or shape[0] > _MAX_TABLE_COLUMNS:
        return False
    first_indices, counts, row_count = first_indices[counts > 1], counts[counts > 1], len(sample_ids)
    expected_counts = np.full(len(counts), float(row_count))
    for codes in _encode_columns(parts):
        value_counts = np.bincount(codes)[codes[first_indices]]
        expected_counts *= value_counts / row_count * ((value_counts > counts) | (counts > math.sqrt(row_count)))
        if np.median(expected_counts) < _MIN_EXPECTED_COUNT:
            return False
    return True
