"""Stratified subsets and label noise. With one seed, a smaller subset is a prefix of a larger one."""

from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

type Seed = int | np.random.Generator | np.random.RandomState | None


def _make_generator(random_state: Seed) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31))
    return np.random.default_rng(random_state)


def stratified_subset(y: Any, size: int | float, *, random_state: Seed = None) -> np.ndarray:
    """Draw samples with the classes in proportion, and at least one of each.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        Labels.
    size : int or float
        A number of samples, or a fraction of them up to 1.0.
    random_state : int, Generator or RandomState, default=None
        With one seed, a smaller subset is a prefix of a larger one.

    Returns
    -------
    indices : ndarray

    Examples
    --------
    >>> y = np.repeat(["cat", "dog"], [60, 30])
    >>> np.unique(y[stratified_subset(y, 9, random_state=0)], return_counts=True)[1]
    array([6, 3])
    """
    _, codes, counts = np.unique(column_or_1d(y), return_inverse=True, return_counts=True)
    count = round(size * len(codes)) if isinstance(size, float | np.floating) and 0 < size <= 1 else size
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not len(counts) <= count <= len(codes):
        raise ValueError(
            f"A subset size must be a fraction up to 1.0, or an integer from {len(counts)} (one sample of each class) "
            f"to {len(codes)} (all the samples); got {size!r}."
        )
    rng = _make_generator(random_state)
    by_class = np.lexsort((rng.random(len(codes)), codes))
    rank = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    # Each class is spread evenly from 0 to 1, and ties are broken at random.
    position = np.where(rank == 0, 0, (rank + 0.5) / np.repeat(counts, counts))
    return by_class[np.lexsort((rng.random(len(codes)), position))][:count]


def add_label_noise(y: Any, rate: float, *, classes: Any = None, random_state: Seed = None) -> np.ndarray:
    """Give an exact fraction of the samples a wrong label, drawn uniformly from the other classes.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        Labels. They are not changed.
    rate : float
        The fraction, from 0 to 1. The count is rounded to the nearest integer.
    classes : array-like, default=None
        The classes to draw from, if `y` lacks some.
    random_state : int, Generator or RandomState, default=None
        The seed.

    Returns
    -------
    y_noisy : ndarray of shape (n_samples,)

    Examples
    --------
    >>> y = np.arange(100) % 10
    >>> int((add_label_noise(y, 0.5, random_state=0) != y).sum())
    50
    """
    y, rng = column_or_1d(y), _make_generator(random_state)
    order = rng.permutation(len(y))
    return flip_labels_in_order(y[order], rate, np.unique(y if classes is None else classes), rng)[order.argsort()]


def flip_labels_in_order(y: np.ndarray, rate: float, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Flip evenly spaced labels of a shuffled `y`, so that every prefix has the same flips, at `rate`."""
    if isinstance(rate, bool) or not isinstance(rate, int | float | np.number) or not 0 <= rate <= 1:
        raise ValueError(f"The label noise rate must be from 0 to 1, such as 0.2 for 20%; got {rate!r}.")
    if len(classes) < 2 or not np.isin(y, classes).all():
        raise ValueError(
            f"Label noise needs at least two classes, which include every label of y; got classes={classes}."
        )
    is_flipped = np.diff(np.rint(rate * np.arange(len(y) + 1))) > 0
    shifts = 1 + (rng.random(len(y)) * (len(classes) - 1)).astype(int)
    return classes[(np.searchsorted(classes, y) + shifts * is_flipped) % len(classes)]
