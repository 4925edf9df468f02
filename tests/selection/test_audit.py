import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score

from skdd._selection.audit import audit_labels


def make_clusters(class_sizes, spread=1.2, feature_count=64):
    """Return Gaussian features around a random center for each class, and their classes."""
    rng, y = np.random.default_rng(0), np.repeat(np.arange(len(class_sizes)), class_sizes)
    centers = rng.normal(size=(len(class_sizes), feature_count))
    return (centers[y] + rng.normal(0, spread, (len(y), feature_count))).astype(np.float32), y


def flip_labels(y, fraction):
    rng, noisy_y = np.random.default_rng(1), y.copy()
    indices = rng.choice(len(y), round(fraction * len(y)), replace=False)
    noisy_y[indices] = (y[indices] + rng.integers(1, y.max() + 1, len(indices))) % (y.max() + 1)
    return noisy_y


def run_audit(features, y, group_ids=None):
    return audit_labels(features, y, y.max() + 1, np.arange(len(y)) if group_ids is None else group_ids, 0)


@pytest.mark.parametrize("class_sizes", [[100, 100], [40] * 10, [150, 60, 30, 20]])
@pytest.mark.parametrize("fraction", [0.01, 0.2])
def test_flipped_labels_are_flagged_and_corrected(class_sizes, fraction):
    features, y = make_clusters(class_sizes)
    noisy_y = flip_labels(y, fraction)
    audit = run_audit(features, noisy_y)
    assert average_precision_score(noisy_y != y, -audit.quality) > 0.97
    assert f1_score(noisy_y != y, audit.is_issue) > 0.9
    assert np.mean(audit.predicted == y) > 0.97


def test_quality_estimates_the_number_of_wrong_labels():
    features, y = make_clusters([100] * 10, spread=3)
    assert np.sum(1 - run_audit(features, flip_labels(y, 0.2)).quality) == pytest.approx(200, rel=0.2)


def test_misclassified_samples_with_correct_labels_are_not_flagged():
    features, y = make_clusters([60] * 10, spread=4)
    audit = run_audit(features, y)
    assert np.mean(audit.predicted != y) > 0.2 and audit.is_issue.mean() < 0.02


def test_labels_swapped_within_one_pair_of_classes_are_flagged():
    features, y = make_clusters([80] * 10, spread=2)
    is_swapped = (y < 2) & (np.arange(len(y)) % 10 < 3)
    assert f1_score(is_swapped, run_audit(features, np.where(is_swapped, 1 - y, y)).is_issue) > 0.8


@pytest.mark.parametrize("class_sizes", [[30, 30], [50] * 8, [200, 20, 5]])
def test_uninformative_features_flag_almost_nothing(class_sizes):
    features, y = make_clusters(class_sizes, spread=1000)
    assert run_audit(features, y).is_issue.mean() < 0.01
    assert not run_audit(np.ones_like(features), y).is_issue.any()


@pytest.mark.parametrize("rare_count", [1, 2, 3, 12])
def test_rare_class_that_resembles_others_is_not_flagged_entirely(rare_count):
    features, y = make_clusters([100] * 4)
    noisy_y = flip_labels(y, 0.2)
    noisy_y[33 * np.arange(rare_count)] = 4
    assert run_audit(features, noisy_y).is_issue[noisy_y == 4].mean() < 0.5


def test_copies_do_not_confirm_their_shared_label():
    features, y = make_clusters([10] * 4, spread=3, feature_count=256)
    noisy_y, group_ids = flip_labels(y, 0.1), np.arange(len(y)).repeat(4)
    grouped = run_audit(features[group_ids], noisy_y[group_ids], group_ids)
    ungrouped = run_audit(features[group_ids], noisy_y[group_ids])
    is_flipped = (noisy_y != y)[group_ids]
    assert grouped.is_issue[is_flipped].mean() > 0.7 and not ungrouped.is_issue.any()


def test_class_within_one_group_is_not_flagged():
    features, y = make_clusters([50] * 4)
    noisy_y = np.r_[flip_labels(y[:150], 0.2), y[150:]]
    audit = run_audit(features, noisy_y, np.minimum(np.arange(len(y)), 150))
    assert audit.is_issue.sum() > 20 and not audit.is_issue[150:].any()


def test_result_is_independent_of_feature_scale_and_offset():
    features, y = make_clusters([40] * 4, spread=3)
    noisy_y = flip_labels(y, 0.2)
    expected = run_audit(features, noisy_y).quality
    np.testing.assert_array_equal(run_audit(features, noisy_y).quality, expected)
    np.testing.assert_allclose(run_audit(1e-6 * (features + 50), noisy_y).quality, expected, atol=0.01)


def test_memory_is_less_than_a_matrix_of_all_scores(monkeypatch):
    monkeypatch.setattr("skdd._selection.audit._CHUNK_VALUE_COUNT", 2**16)
    features, y = make_clusters([40] * 500, spread=0.5, feature_count=16)
    noisy_y = flip_labels(y, 0.1)
    tracemalloc.start()
    try:
        audit, peak_bytes = run_audit(features, noisy_y, np.arange(len(y)) % 3), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(y) * 500 and f1_score(noisy_y != y, audit.is_issue) > 0.9


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=40), st.integers(1, 6))
def test_any_labels_and_groups_give_a_valid_audit(samples, feature_count):
    y, group_ids = np.array(samples).T
    features = np.random.default_rng(len(y)).integers(3, size=(len(y), feature_count)).astype(np.float32)
    audit = audit_labels(features, y, 5, group_ids, 0)
    assert audit.quality.shape == y.shape and ((audit.quality >= 0) & (audit.quality <= 1)).all()
    assert np.isin(audit.predicted, y).all() and (audit.predicted != y)[audit.is_issue].all()
    assert all(audit.is_issue[y == label].mean() < 0.5 for label in set(y))
