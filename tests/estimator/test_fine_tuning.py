"""The probe as a head, fixed BatchNorm statistics, class weights, and features."""

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, fit_estimator, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch import nn

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._estimator import linear_probe
from skdd.sweep import _runners


def compute_reference_probabilities(features, y, C=10, **options):
    """Return the training probabilities of the logistic regression that the docs define as the probe."""
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    model = LogisticRegression(alpha=(0.5 if len(set(y)) == 2 else 1) / C, max_iter=1000, **options)
    return model.fit(scaled, y).predict_proba(scaled)


@pytest.mark.parametrize(
    ("class_count", "C", "class_weight"), [(5, 10, None), (2, 1, "balanced"), (3, 100, "balanced")]
)
def test_probe_matches_logistic_regression_on_the_features(source, target, class_count, C, class_weight):
    X, y = target[0], np.minimum(target[1], 4 + class_count)
    model = make_classifier("resnet18", source, 2, 0, head="probe", probe_C=C, class_weight=class_weight).fit(X, y)
    expected = compute_reference_probabilities(model.features(X).astype(float), y, C, class_weight=class_weight)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=2e-3)


class BranchingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(192, 32), nn.Linear(32, 2, bias=False)

    def forward(self, x):
        # The data-dependent branch prevents splitting the module into stages.
        return self.head(self.body(x if x.isfinite().all() else x.nan_to_num()).relu())


def test_probe_fits_a_head_without_bias_in_an_unsplittable_module(rows):
    X, y, *_ = rows
    model = make_classifier(BranchingModule(), epochs=0, head="probe", probe_C=1000).fit(X, y)
    assert model.score(X, y) > 0.95
    with pytest.raises(ValueError, match="cannot be split into stages"):
        model.features(X, level=1)


def test_probe_fits_each_head_of_a_distilled_model(target):
    timm = pytest.importorskip("timm")
    options = {"img_size": 8, "patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 2}
    module, (X, y, *_) = timm.create_model("deit_tiny_distilled_patch16_224", **options), target
    model = make_classifier(module, epochs=0, head="probe").fit(X, y)
    logits = [
        np.log(compute_reference_probabilities(part.astype(float), y))
        for part in np.split(model.features(X), 2, axis=1)
    ]
    np.testing.assert_allclose(model.predict_proba(X), torch.tensor(np.mean(logits, 0)).softmax(1), atol=2e-3)


def test_sweep_computes_probe_features_once(source, target, monkeypatch):
    sample_counts, compute_features = [], linear_probe.compute_features
    monkeypatch.setattr(
        linear_probe, "compute_features", lambda *a: (sample_counts.append(len(a[2])), compute_features(*a))[1]
    )
    grid = {"freeze_level": [4, 5], "class_weight": [None, "balanced"], "label_noise": [0, 0.2]}
    estimator = make_classifier("resnet18", source, epochs=1, head="probe")
    curve = DoubleDescentCurve(estimator, grid, cv=3, verbose=False).fit(*target[:2])
    assert curve.n_runs_trained_ == 24 and sum(sample_counts) == len(target[0])


def test_probe_in_a_sweep_uses_only_its_runs_labels(source, target, monkeypatch):
    specs, start_run = [], _runners.start_run
    monkeypatch.setattr(_runners, "start_run", lambda spec: (specs.append(spec), start_run(spec))[1])
    estimator = make_classifier("resnet18", source, 4, 1, head="probe", class_weight="balanced")
    results = run_sweep(estimator, {"train_size": [30, 70], "label_noise": [0, 0.4]}, target).results_
    expected_losses = [
        fit_estimator(estimator, (spec.samples.X, spec.classes[spec.y], *target[2:])).history_["val_loss"][0]
        for spec in specs
    ]
    np.testing.assert_allclose(sorted(results["val_loss"]), sorted(expected_losses), rtol=1e-3)
    assert results["val_loss"].nunique() == 4


def test_class_absent_from_a_training_fold_is_not_predicted(source, target):
    X, y, *_ = target
    folds = [(np.flatnonzero(y < 9), np.flatnonzero(y == 9))]
    estimator = make_classifier("resnet18", source, 5, 1, head="probe", class_weight="balanced")
    results = DoubleDescentCurve(estimator, {}, cv=folds, verbose=False).fit(X, y).results_
    assert results["val_error"][0] == 1 and results["train_error"][0] < 0.4


@pytest.mark.parametrize("train_norm", ["adapt", "fixed"])
def test_train_norm_controls_the_running_statistics(source, target, train_norm):
    model = make_classifier("resnet18", source, 2, train_norm=train_norm).fit(*target[:2])
    is_unchanged = {name: value.equal(source.weights_[name]) for name, value in model.weights_.items()}
    assert is_unchanged["layer3.0.bn1.running_mean"] == (train_norm == "fixed")
    assert is_unchanged["layer1.0.bn1.running_mean"] and not is_unchanged["layer3.0.bn1.weight"]


@settings(max_examples=8)
@given(st.integers(1, 20), st.floats(0.1, 10), st.integers(3, 40))
def test_class_weight_is_equivalent_to_repeating_samples(rare_count, weight, batch_size):
    """With constant features, the optimal probability is a class's fraction of the total weight, at any batch size."""
    y = np.repeat([0, 1], [40, rare_count])
    options = {
        "optimizer": "sgd",
        "lr": 0.1 * batch_size / 40,
        "batch_size": batch_size,
        "normalize": None,
        "eval_every": 99,
    }
    model = make_classifier(
        nn.Sequential(nn.Linear(1, 2)), None, 0, 30, head="probe", class_weight={1: weight}, **options
    )
    probability = model.fit(np.zeros((len(y), 1)), y).predict_proba([[0.0]])[0, 1]
    assert probability == pytest.approx(weight * rare_count / (40 + weight * rare_count), abs=0.05)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_class_margin_only_offsets_the_logits_of_rare_classes(rows, class_weight):
    X, y, *_ = rows
    is_selected = (y != 5) | (np.cumsum(y == 5) <= 4)
    settings = {"head": "probe", "class_weight": class_weight, "optimizer": "sgd", "lr": 0.05}
    without_margin, with_margin = (
        make_classifier("mlp", class_margin=margin, **settings).fit(X[is_selected], y[is_selected]) for margin in (0, 3)
    )
    offsets, margins = (
        with_margin.decision_function(X) - without_margin.decision_function(X),
        3 / np.sqrt(np.bincount(y[is_selected])[5:]),
    )
    np.testing.assert_allclose(offsets, np.tile(margins - margins.min(), (len(X), 1)), atol=1e-3)


def test_class_weight_is_saved_and_can_change_in_a_warm_start(rows, tmp_path):
    X, y, *_ = rows
    model = make_classifier("mlp", class_weight={np.int64(5): 0.0, 6: 2}).fit(X, y)
    model.save(tmp_path / "model")
    assert_same_weights(TransferClassifier.load(tmp_path / "model").fit(X, y), model)
    assert 5 not in model.set_params(warm_start=True, epochs=10, lr=1e-2).fit(X, y).predict(X)
    assert 5 in model.set_params(class_weight="balanced", epochs=20).fit(X, y).predict(X)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ({"5": 2}, r"names \['5'\]"),
        ({5: -1}, "at least 0"),
        (dict.fromkeys(range(5, 10), 0), "0 for every"),
        ("auto", "'balanced'"),
    ],
)
def test_invalid_class_weight_raises(rows, class_weight, message):
    with pytest.raises(ValueError, match=message):
        make_classifier("mlp", class_weight=class_weight).fit(*rows[:2])


def test_features_match_the_outputs_of_the_trained_stages(source, target):
    X, y, *_ = target
    model = make_classifier("resnet18", source, 1).fit(X, y)
    with torch.no_grad():
        inputs = torch.from_numpy(model.features(X, level=0))
        torch.testing.assert_close(torch.from_numpy(model.features(X, level=3)), model.module_[:3](inputs))
        logits = model.module_.linear(torch.from_numpy(model.features(X)))
    np.testing.assert_allclose(logits, model.decision_function(X), atol=1e-5)
    np.testing.assert_array_equal(model.features(X), model.features(X, level=5))
    with pytest.raises(ValueError, match="integer from 0 to 5"):
        model.features(X, level=6)
