"""Training and validation splits. None has identical samples in both its training and its validation indices."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import column_or_1d

from skdd._config.settings import is_integer
from skdd._data.labels import (
    LabeledDataset,
    match_samples,
    merge_groups,
    report_overlap,
)
from skdd.datasets import stratified_subset

# The training indices, and the validation indices or None for X_val.
Split = tuple[np.ndarray, np.ndarray | None]
Fold = tuple[np.ndarray, np.ndarray]

_HOLDOUT_FOLD_COUNT = 5
_SELECTION_FOLD_COUNT = 4


def make_splits(
    data: LabeledDataset, cv: Any, groups: Any, seed: int, sample_ids: np.ndarray
) -> tuple[list[Split], str]:
    """Return the splits, and a message that names the validation samples which `cv` also puts in training.

    `sample_ids` are equal for identical samples.
    """
    y = data.y
    if data.X_val is not None:
        if groups is not None:
            raise ValueError("groups cannot be used with X_val, whose groups are unknown. Pass only one of them.")
        return [(np.arange(len(y)), None)], ""
    if groups is not None:
        folds = _split_groups(data, cv, _encode_groups(groups, len(y)), seed, sample_ids)
    elif cv is None:
        folds = _split_distinct(y, sample_ids, lambda labels: [_make_holdout(labels, seed)])
        folds = [_move_missing_classes_to_training(folds[0], y, sample_ids)]
    elif is_integer(cv):
        folds = _split_distinct(y, sample_ids, lambda labels: _run_splitter(cv, labels, labels, None, seed))
    else:
        folds = _run_splitter(cv, data.X, y, None, seed)
    if not folds or any(not len(val_indices) for _, val_indices in folds):
        raise ValueError(
            f"X has too few samples for a validation split{_describe_distinct(sample_ids)}. Pass X_val and y_val."
        )
    return _exclude_fold_overlap(folds, data.X, sample_ids)


def make_selection_splits(
    data: LabeledDataset, groups: Any, seed: int, sample_ids: np.ndarray
) -> tuple[list[Split], str]:
    """Return TransferClassifierCV's default folds, in the form that `make_splits` returns.

    They are shuffled and stratified. Every class stays in training, and the fold that holds out most classes is first.
    """
    y = data.y
    if groups is None:
        groups, labels = sample_ids, y[np.unique(sample_ids, return_index=True)[1]]
    else:
        groups, labels = _join_duplicate_groups(_encode_groups(groups, len(y)), sample_ids, 2), y
    fold_count = int(min(_SELECTION_FOLD_COUNT, np.unique(labels, return_counts=True)[1].max(), groups.max() + 1))
    if fold_count < 2:
        folds = []
    elif groups is sample_ids:
        folds = _split_distinct(y, groups, lambda y: _make_shuffled_folds(y, fold_count, seed))
    else:
        folds = _make_shuffled_group_folds(y, groups, fold_count, seed)
    folds = [_move_missing_classes_to_training(fold, y, groups) for fold in folds]
    if not (folds := [fold for fold in folds if len(fold[1])]):
        raise ValueError(
            f"No sample can be held out without removing its class from training{_describe_distinct(sample_ids)}. "
            "Some class needs two distinct samples, in two groups if groups is set. Pass X_val and y_val, or fit "
            "TransferClassifier(head='probe', epochs=0), which needs no validation data."
        )
    folds.sort(key=lambda fold: -len(np.unique(y[fold[1]])))
    return _exclude_fold_overlap(folds, data.X, sample_ids)


def _encode_groups(groups: Any, sample_count: int) -> np.ndarray:
    """Encode `groups` as integers in sorted order, which is how scikit-learn's splitters order them."""
    groups = column_or_1d(np.asarray(groups, dtype=object))
    if len(groups) != sample_count or pd.isna(groups).any():
        raise ValueError(
            f"groups needs a group for each of the {sample_count} samples; it has {pd.notna(groups).sum()}."
        )
    return pd.factorize(groups, sort=True)[0]


def _join_duplicate_groups(groups: np.ndarray, sample_ids: np.ndarray, min_group_count: int) -> np.ndarray:
    """Join the groups that share a sample, unless that leaves too few. Unjoined groups keep their codes."""
    merged = merge_groups(groups, sample_ids)
    return merged if min_group_count <= merged.max() + 1 <= groups.max() else groups


def _describe_distinct(sample_ids: np.ndarray) -> str:
    """Return a clause for error messages that counts the distinct samples. It is empty without duplicates."""
    distinct_count = sample_ids.max() + 1
    clause = f" (of the {len(sample_ids)} samples in X, {distinct_count} are distinct)"
    return clause if distinct_count < len(sample_ids) else ""


def _split_distinct(y: np.ndarray, sample_ids: np.ndarray, split: Callable[[np.ndarray], list[Fold]]) -> list[Fold]:
    """Apply `split` to the labels of the first occurrences. Each copy follows its first occurrence."""
    first_indices = np.unique(sample_ids, return_index=True)[1]
    try:
        folds = split(y[first_indices])
    except ValueError as error:
        if len(first_indices) == len(y):
            raise
        raise ValueError(f"X cannot be split{_describe_distinct(sample_ids)}: {error}") from error
    return [_make_fold(np.isin(sample_ids, val_ids)) for _, val_ids in folds]


def _move_missing_classes_to_training(fold: Fold, y: np.ndarray, groups: np.ndarray) -> Fold:
    """Move to training the validation groups with a class that training lacks."""
    train_indices, val_indices = fold
    val_groups = groups[val_indices]
    is_moved = np.isin(val_groups, val_groups[~np.isin(y[val_indices], y[train_indices])])
    return np.union1d(train_indices, val_indices[is_moved]), val_indices[~is_moved]


def _make_shuffled_folds(y: np.ndarray, fold_count: int, seed: int) -> list[Fold]:
    """Return the folds of a shuffled StratifiedKFold, without its warning about classes smaller than `fold_count`."""
    codes, generator = pd.factorize(y)[0], np.random.RandomState(seed)
    fold_indices: np.ndarray = np.empty(len(y), int)
    round_robin = np.arange(len(y)) % fold_count
    boundaries = np.bincount(codes).cumsum()[:-1]
    members = np.split(np.argsort(codes, kind="stable"), boundaries)
    for indices, class_folds in zip(members, np.split(round_robin, boundaries), strict=True):
        fold_indices[indices] = generator.permutation(np.sort(class_folds))
    return [_make_fold(fold_indices == index) for index in range(fold_count)]


def _make_shuffled_group_folds(y: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> list[Fold]:
    """Return the folds of a shuffled StratifiedGroupKFold, without its warning about small classes."""
    # The splitter compares class proportions, which repeating every sample a power of two times leaves exact.
    repeat_count = 1 if np.unique(y, return_counts=True)[1].min() >= fold_count else 2 ** fold_count.bit_length()
    labels, splitter = np.tile(y, repeat_count), StratifiedGroupKFold(fold_count, shuffle=True)
    folds = _run_splitter(splitter, labels, labels, np.tile(groups, repeat_count), seed)
    return [(train[train < len(y)], val[val < len(y)]) for train, val in folds]


def _make_fold(is_validation: np.ndarray) -> Fold:
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)


def _make_holdout(y: np.ndarray, seed: int) -> Fold:
    """Hold out a stratified fifth of the samples."""
    train_count = max(len(np.unique(y)), round((1 - 1 / _HOLDOUT_FOLD_COUNT) * len(y)))
    return _make_fold(~np.isin(np.arange(len(y)), stratified_subset(y, train_count, random_state=seed)))


def _run_splitter(cv: Any, X: Any, y: np.ndarray, groups: np.ndarray | None, seed: int) -> list[Fold]:
    """Return the folds of `cv` as index arrays. A splitter without a random_state gets `seed`."""
    if getattr(cv, "random_state", 0) is None:
        # Otherwise a restarted sweep would get other folds, and reuse no stored run.
        cv = copy.copy(cv)
        cv.random_state = seed
    if type(cv).__module__.startswith("sklearn.") and not cv.get_metadata_routing().consumes("split", ["groups"]):
        # Such a splitter would only warn that it ignores them.
        groups = None
    indices = np.arange(len(y))
    return [(indices[train], indices[val]) for train, val in check_cv(cv, y, classifier=True).split(X, y, groups)]


def _split_groups(data: LabeledDataset, cv: Any, groups: np.ndarray, seed: int, sample_ids: np.ndarray) -> list[Fold]:
    """Return folds in which no group has samples in both training and validation."""
    y, group_count, fold_count = data.y, groups.max() + 1, cv if is_integer(cv) else 2
    if group_count < fold_count:
        raise ValueError(f"groups has {group_count} groups, too few to keep each within one of {fold_count} folds.")
    if cv is None or is_integer(cv):
        groups = _join_duplicate_groups(groups, sample_ids, fold_count)
    if cv is None:
        folds = _make_shuffled_group_folds(y, groups, min(_HOLDOUT_FOLD_COUNT, int(groups.max()) + 1), seed)
        # Prefer a fold with validation samples, and then the one with the most classes in training.
        return [max(folds, key=lambda fold: (len(fold[1]) > 0, len(np.unique(y[fold[0]]))))]
    folds = _run_splitter(StratifiedGroupKFold(cv) if is_integer(cv) else cv, data.X, y, groups, seed)
    if any(np.intersect1d(groups[train], groups[val]).size for train, val in folds):
        raise ValueError(
            f"cv, a {type(cv).__name__}, puts samples of one group in both training and validation. With groups, pass "
            "a number of folds, or a splitter such as StratifiedGroupKFold."
        )
    return folds


def _exclude_fold_overlap(folds: list[Fold], X: Any, sample_ids: np.ndarray) -> tuple[list[Split], str]:
    """Remove each fold's validation samples that are identical to one of its training samples, and report them."""
    pairs: dict[int, int] = {}
    splits: list[Split] = []
    for train_indices, val_indices in folds:
        matches = match_samples(sample_ids, train_indices, val_indices)
        pairs |= zip(val_indices[matches >= 0].tolist(), matches[matches >= 0].tolist(), strict=True)
        if (matches < 0).any():
            splits.append((train_indices, val_indices[matches < 0]))
    if splits:
        return splits, report_overlap(pairs, X)
    if all(np.isin(val_indices, train_indices).all() for train_indices, val_indices in folds):
        return list(folds), report_overlap({index: index for index in pairs}, X, is_excluded=False)
    index, other = next(iter(pairs.items()))
    raise ValueError(
        f"In every fold, each validation sample is identical to a training sample, as X[{index}] is to X[{other}]. "
        "Remove the duplicates, or pass a number of folds as cv, and no groups: those folds keep duplicates together."
    )
