"""The synthetic digits, and the task from them to handwritten ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from skdd.datasets import load_task, make_digits


@settings(max_examples=15)
@given(st.sampled_from(["printed", "pen"]), st.integers(1, 25), st.integers(4, 64), st.integers(0, 2**32))
def test_smaller_set_is_a_prefix_of_a_larger_one_and_digits_fill_the_height(style, sample_count, size_pixels, seed):
    (X, y), (X_larger, _) = (
        make_digits(size, style=style, side=size_pixels, random_state=seed) for size in (sample_count, sample_count + 5)
    )
    assert (
        X.shape == (sample_count, size_pixels, size_pixels)
        and X.dtype == np.uint8
        and y.tolist() == [i % 10 for i in range(sample_count)]
    )
    np.testing.assert_array_equal(X, X_larger[:sample_count])
    assert X.any(axis=2)[:, [size_pixels // 8, -1 - size_pixels // 8]].all()


def test_pen_digits_predict_handwritten_ones_better_than_printed_digits():
    task = load_task("printed-digits", n_source=500)
    assert (len(task.y_source), len(task.y_related), len(task.y), len(task.y_test)) == (500, 500, 797, 1000)
    printed, pen = (
        KNeighborsClassifier().fit(X.reshape(-1, 64), y).score(task.X_test.reshape(-1, 64), task.y_test)
        for X, y in ((task.X_source, task.y_source), (task.X_related, task.y_related))
    )
    assert 0.5 < printed < pen - 0.1
    # Each handwritten digit is in one of the two sets, once.
    handwritten = np.concatenate([task.X, task.X_test]) / 255 * 16
    assert sorted(map(bytes, handwritten.round())) == sorted(map(bytes, load_digits().images))


def test_source_size_and_n_source_set_the_shape_of_the_sources():
    task = load_task("printed-digits", source_size=16, n_source=20)
    assert task.X_source.shape == task.X_related.shape == (20, 16, 16) and task.X.shape[1:] == (8, 8)
    subset_task, full_task = load_task("digits", n_source=50), load_task("digits")
    assert np.bincount(subset_task.y_source).tolist() == [10] * 5 and len(subset_task.X_related) == 50
    assert len(full_task.y_source) == 901 and np.array_equal(subset_task.X, full_task.X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_samples": 0}, "n_samples"),
        ({"n_samples": 10**9}, "1,000,000"),
        ({"side": 8.5}, "side"),
        ({"style": "x"}, "pen"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_digits(**options)
