"""`evaluate`: its scores, intervals, chance levels, calibration, text and plot."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_classifier
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.exceptions import NotFittedError

from skdd import TransferClassifier, TransferClassifierCV
from skdd._storage.provenance import add_training_hashes, hash_images
from skdd.plot import EvaluationDisplay


def make_identity_model(classes):
    """Return a fitted model whose logits are its input rows."""
    module = torch.nn.Sequential(torch.nn.Linear(len(classes), len(classes), bias=False))
    torch.nn.init.eye_(module[0].weight)
    return make_classifier(module, epochs=0, head="keep", normalize=None).fit(np.eye(len(classes)), classes)


def draw_calibrated_samples(sample_count, class_count, seed=0):
    """Return logits, and class indices that are drawn from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(sample_count, class_count))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.fixture(scope="module")
def models():
    return {class_count: make_identity_model(np.arange(class_count)) for class_count in (2, 3, 5)}


@settings(max_examples=25)
@given(st.sampled_from([2, 3, 5]), st.integers(1, 80), st.integers(0, 100))
def test_scores_match_scikit_learn(models, class_count, sample_count, seed):
    model, (X, y) = models[class_count], draw_calibrated_samples(sample_count, class_count, seed)
    report, probabilities, labels = model.evaluate(X, y), model.predict_proba(X), model.classes_
    predicted = probabilities.argmax(1)
    expected = [
        model.score(X, y),
        metrics.recall_score(y, predicted, labels=np.unique(y), average="macro"),
        metrics.log_loss(y, probabilities, labels=labels),
        metrics.brier_score_loss(y, probabilities, labels=labels),
    ]
    assert report.scores["score"].tolist() == pytest.approx(expected)
    assert report.scores.eval("0 <= low <= score <= high").all()
    np.testing.assert_array_equal(report.probabilities, probabilities)
    np.testing.assert_array_equal(report.confusion, metrics.confusion_matrix(y, predicted, labels=labels))
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(
        y, predicted, labels=labels, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose(report.per_class[["precision", "recall", "count"]].T, [precisions, recalls, counts])
    assert report.predictions["predicted_label"].tolist() == predicted.tolist()
    assert str(report).startswith(f"Samples: {sample_count}")


def test_recall_has_wilsons_interval(models):
    report = models[3].evaluate(*draw_calibrated_samples(60, 3))
    for label, row in report.per_class.iterrows():
        expected = binomtest(report.confusion.loc[label, label], int(row["count"])).proportion_ci(method="wilson")
        assert (row["low"], row["high"]) == pytest.approx(tuple(expected), abs=1e-4)


def test_intervals_cover_and_a_calibrated_model_is_seldom_called_miscalibrated(models):
    population_scores = models[3].evaluate(*draw_calibrated_samples(20_000, 3, 1000)).scores["score"]
    reports = [models[3].evaluate(*draw_calibrated_samples(60, 3, seed)) for seed in range(100)]
    coverage = np.mean([population_scores.between(each.scores["low"], each.scores["high"]) for each in reports], axis=0)
    assert coverage.min() >= 0.88
    assert np.mean(["no error beyond the noise" in str(report) for report in reports]) >= 0.88
    errors = np.array([(report.calibration.error, report.calibration.chance_error) for report in reports]).mean(0)
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


@pytest.mark.parametrize(("factor", "verdict"), [(4, "overconfident"), (0.25, "underconfident")])
def test_calibration_error_has_15_equal_width_bins(models, factor, verdict):
    logits, y = draw_calibrated_samples(500, 5)
    confidences, is_correct = softmax(factor * logits, axis=1).max(1), logits.argmax(1) == y
    bin_gaps = np.histogram(confidences, 15, (0, 1), weights=confidences - is_correct)[0]
    report = models[5].evaluate(factor * logits, y)
    assert report.calibration.error == pytest.approx(np.abs(bin_gaps).sum() / 500, abs=1e-6)
    assert f"Calibration: {verdict}" in str(report)


def test_chance_level_depends_on_the_metric(models):
    y = np.repeat([0, 1, 2], [160, 20, 20])
    noise = np.random.default_rng(0).normal(size=(200, 3))
    majority = models[3].evaluate(np.log([0.8, 0.1, 0.1]) + noise / 100, y)
    frequencies = np.tile([0.8, 0.1, 0.1], (200, 1))
    expected = [0.8, 1 / 3, metrics.log_loss(y, frequencies), metrics.brier_score_loss(y, frequencies)]
    assert majority.scores["chance"].tolist() == pytest.approx(expected)
    assert str(majority).count("no better than chance") == 4
    assert "no better than chance" not in str(models[3].evaluate(6 * np.eye(3)[y] + noise, y))


def test_small_classes_are_called_neither_weak_nor_strong(models):
    y = np.repeat([0, 1, 2, 3, 4], [100, 2, 2, 2, 30])
    predicted = np.r_[[0] * 60, [4] * 76]
    X = 5 * np.eye(5)[predicted] + np.random.default_rng(0).normal(size=(136, 5)) / 10
    text = str(models[5].evaluate(X, y))
    assert "1 (0 of 2 right, most often taken for 4; too few to tell)" in text
    assert "0 (60 of 100 right, most often taken for 4)" in text and "to call 1, 2, 3 weak or strong" in text
    text = str(models[5].evaluate(np.eye(5), np.arange(5)))
    assert "none had a test error. Too few samples" in text and "any class" in text


def test_duplicates_do_not_narrow_the_intervals(models):
    X, y = draw_calibrated_samples(30, 3)
    original, repeated = models[3].evaluate(X, y), models[3].evaluate(np.tile(X, (8, 1)), np.tile(y, 8))
    pd.testing.assert_frame_equal(repeated.scores, original.scores)
    pd.testing.assert_frame_equal(repeated.per_class.drop(columns="count"), original.per_class.drop(columns="count"))
    assert repeated.calibration.max_chance_error == pytest.approx(original.calibration.max_chance_error)
    assert "Distinct samples: 30" in str(repeated) and "any class" in str(repeated)


def test_unknown_labels_are_errors_and_absent_classes_are_not_measured():
    model, X = make_identity_model(["ant", "bee", "fly"]), 3 * np.array([[1, 0, 0], [0, 1, 0], [0, 2, 0], [2, 0, 0]])
    report = model.evaluate(X, ["ant", "bee", "$wasp^$", "ant"])
    assert report.scores["score"][:2].tolist() == pytest.approx([3 / 4, 2 / 3])
    assert report.scores["score"]["log_loss"] == pytest.approx(-np.log(report.probabilities.max(1)[[0, 1, 3]]).mean())
    assert report.confusion.loc["$wasp^$"].to_dict() == {"ant": 0, "bee": 1, "fly": 0}
    assert report.per_class["recall"].tolist() == pytest.approx([1, 1, math.nan, 0], nan_ok=True)
    assert "model lacks: '$wasp^$'" in str(report) and "want of test samples: 'fly'" in str(report)
    report.plot().figure_.canvas.draw()
    with pytest.raises(ValueError, match=r"None of the labels \(0, 1\) is a class of the model \('ant'"):
        model.evaluate(X, [0, 1, 1, 0])


def test_one_class_has_no_chance_level(models):
    report = models[3].evaluate(draw_calibrated_samples(30, 3)[0], np.zeros(30, int))
    assert report.scores["chance"].isna().all() and "With one class" in str(report)
    assert "chance gives" not in str(report) and "no better than chance" not in str(report)


def test_text_and_plot_stay_small_with_1000_classes():
    model, (X, y) = make_identity_model(np.arange(1000)), draw_calibrated_samples(1500, 1000)
    report = model.evaluate(X, y)
    assert report.confusion.shape == (1000, 1000) and len(str(report)) < 1200
    fractions = report.plot().image_.get_array()
    assert fractions.shape == (40, 41) and fractions.sum(1).tolist() == pytest.approx([1] * 40)


def test_every_input_form_gives_the_same_report_in_one_forward_pass(target, tmp_path, monkeypatch):
    X, y = target[0][:20], target[1][:20]
    make_classifier("mlp").fit(X, y).save(tmp_path / "model")
    model, paths = TransferClassifier.load(tmp_path / "model"), [str(tmp_path / f"{i}.png") for i in range(20)]
    for image, path in zip(X, paths, strict=True):
        Image.fromarray(image).save(path)
    expected, sample_counts, compute_logits = str(model.evaluate(X, y)), [], model.net_.compute_logits
    monkeypatch.setattr(model.net_, "compute_logits", lambda X: (sample_counts.append(len(X)), compute_logits(X))[1])
    forms = [
        (torch.tensor(X), torch.tensor(y)),
        (map(Image.fromarray, X), list(y)),
        (torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y)),),
        (pd.DataFrame({"file": paths, "digit": y}, index=range(100, 120)), "digit"),
    ]
    reports = [model.evaluate(*form) for form in forms]
    assert list(map(str, reports)) == [expected] * 4 and sample_counts == [20] * 4
    assert reports[-1].predictions["path"].tolist() == paths
    assert str(pickle.loads(pickle.dumps(reports[0]))) == expected
    with pytest.raises(NotFittedError):
        TransferClassifier().evaluate(X, y)


def test_recorded_training_images_are_counted(target):
    X, y = target[:2]
    model = make_classifier("mlp").fit(X[:20], y[:20])
    model.weights_ = add_training_hashes(model.weights_, hash_images(X[:20]))
    assert "was trained on 5 of them" in str(model.evaluate(X[15:], y[15:]))
    assert "was trained on" not in str(model.evaluate(X[20:], y[20:]))


def test_dataset_labels_are_matched_and_reported_by_name(target):
    def make_dataset(classes):
        dataset = torch.utils.data.TensorDataset(torch.tensor(target[0][:6]), torch.arange(6) % len(classes))
        dataset.classes = classes
        return dataset

    model, test_dataset = make_classifier("mlp").fit(make_dataset(["cat", "dog"])), make_dataset(["ant", "dog", "cat"])
    report = model.evaluate(test_dataset)
    assert report.predictions["true_label"].tolist() == ["ant", "dog", "cat"] * 2
    assert report.per_class.index.tolist() == ["cat", "dog", "ant"]
    assert report.scores["score"]["accuracy"] == pytest.approx(model.score(test_dataset))


@pytest.mark.parametrize(
    ("scoring", "chance"), [("accuracy", 0.75), ("balanced_accuracy", 0.5), ("f1", 0.4), ("roc_auc", 0.5)]
)
def test_search_reports_its_scoring_and_its_chance_level(scoring, chance):
    rng, y = np.random.default_rng(0), np.repeat(["no", "yes"], [60, 20])
    noise, test_noise = rng.normal(size=(2, 80, 4))
    model = TransferClassifierCV("mlp", width=16, scoring=scoring, time_limit=0, device="cpu")
    assert f"no better than chance: a constant prediction has {chance:.3f}" in model.fit(noise, y).summary()

    signal = 5 * (y == "yes")[:, None]
    assert "no better than chance" not in model.fit(noise + signal, y).summary()
    report = model.evaluate(test_noise + signal / 2, y)
    expected = [model.score(test_noise + signal / 2, y), chance]
    assert report.scores.loc[scoring, ["score", "chance"]].tolist() == pytest.approx(expected)
    assert ("positive class of f1 is 'yes'" in str(report)) == (scoring == "f1")
    assert EvaluationDisplay.from_estimator(model, test_noise, y).confusion.sum(axis=1).tolist() == [60, 20]


def test_search_summary_counts_a_group_once_towards_a_class():
    y = np.arange(80) % 2
    X = np.random.default_rng(0).normal(size=(80, 4)) + 5 * y[:, None]
    model = TransferClassifierCV("mlp", width=16, time_limit=0, device="cpu")
    assert "Too few samples" not in model.fit(X, y).summary()
    assert "Too few samples" in model.fit(X, y, groups=np.arange(80) % 16).summary()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_undefined_scoring_leaves_the_other_scores():
    X, y = np.random.default_rng(0).normal(size=(24, 4)), np.arange(24) % 2
    model = TransferClassifierCV("mlp", width=16, scoring="roc_auc", time_limit=0, device="cpu").fit(X, y)
    report = model.evaluate(X[y == 0], y[y == 0])
    assert "roc_auc is undefined" in str(report) and len(report.scores) == 4
