"""Stratified subsets and label noise."""

import numpy as np
import pytest

from skdd.datasets import add_label_noise, stratified_subset


@pytest.mark.parametrize("seed", range(20))
def test_subsets_are_nested_and_stratified_and_noise_is_exact(seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(list("abcd"), 300, p=[0.5, 0.3, 0.15, 0.05])
    small_size, large_size = sorted(rng.integers(4, 301, 2))
    indices = stratified_subset(y, large_size, random_state=seed)
    assert (
        len(set(indices)) == large_size
        and (indices[:small_size] == stratified_subset(y, small_size, random_state=seed)).all()
    )
    assert all(
        abs((y[indices] == c).sum() - large_size * (y == c).mean()) < 2 and c in y[indices[:small_size]] for c in set(y)
    )
    rate = rng.random()
    noisy = add_label_noise(y, rate, random_state=seed)
    assert (noisy != y).sum() == round(300 * rate) and set(noisy) <= set(y)


def test_noisy_labels_are_uniform_over_the_other_classes():
    y = np.zeros(9000, int)
    assert np.bincount(add_label_noise(y, 1, classes=range(4), random_state=0)) == pytest.approx(
        [0, 3000, 3000, 3000], rel=0.05
    )
