"""Scorers in sweeps, and their use in summaries, plots, reports and the best settings."""

import itertools

import numpy as np
import pytest
from helpers import fit_estimator, make_classifier, run_sweep
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, get_scorer, log_loss, make_scorer, recall_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from skdd import DoubleDescentCurve, TransferClassifierCV, double_descent_curve
from skdd._cli import main

CLASS_NAMES = np.array(["five", "six", "seven", "eight", "nine"])
SCORING = {
    "sevens": make_scorer(recall_score, labels=["seven"], average="macro"),
    "f1": "f1_macro",
    "likelihood": "neg_log_loss",
    "auc": "roc_auc_ovr",
    "custom": lambda estimator, X, y: np.mean(estimator.predict(X) == "six"),
}


@pytest.fixture(scope="module")
def text_labeled_data(rows):
    X, y, X_val, y_val = rows
    return X, CLASS_NAMES[y - 5], X_val, CLASS_NAMES[y_val - 5]


@pytest.mark.parametrize("estimator", [make_classifier("mlp", epochs=3), LogisticRegression()])
def test_scores_match_the_fitted_estimator_on_the_original_labels(estimator, text_labeled_data, tmp_path):
    curves = [run_sweep(estimator, {}, text_labeled_data, scoring=SCORING, store=tmp_path) for _ in range(2)]
    model = estimator.fit(*text_labeled_data[:2])
    expected = {name: get_scorer(scorer)(model, *text_labeled_data[2:]) for name, scorer in SCORING.items()}
    for curve in (*curves, DoubleDescentCurve.load(tmp_path)):
        assert curve.results_[list(SCORING)].iloc[-1].to_dict() == pytest.approx(expected)
        assert curve.results_[list(SCORING)].notna().all(axis=None) and "sevens" in curve.best_
    assert curves[1].n_runs_trained_ == 0
    assert run_sweep(estimator, {}, text_labeled_data, scoring={"f1": "f1_micro"}, store=tmp_path).n_runs_trained_ == 1


def test_binary_scorer_uses_the_positive_class(text_labeled_data):
    data = [part == "seven" if part.ndim == 1 else part for part in text_labeled_data]
    actual = (
        run_sweep(make_classifier("mlp"), {}, data, scoring="average_precision").results_["average_precision"].iloc[-1]
    )
    assert actual == pytest.approx(
        get_scorer("average_precision")(fit_estimator(make_classifier("mlp"), data), *data[2:])
    )


def test_scorers_add_no_forward_pass(text_labeled_data):
    def count_forward_samples(scoring):
        batch_sizes = []
        with nn.modules.module.register_module_forward_hook(lambda module, x, output: batch_sizes.append(len(x[0]))):
            run_sweep(make_classifier("mlp"), {}, text_labeled_data, scoring=scoring)
        return sum(batch_sizes)

    assert count_forward_samples(SCORING) == count_forward_samples(None)


def test_first_score_selects_the_best_params_and_metric_accepts_any_column(text_labeled_data, tmp_path, capsys):
    scoring = {"error_rate": lambda estimator, X, y: np.mean(estimator.predict(X) != y), "f1": "f1_macro"}
    curve = run_sweep(
        make_classifier("mlp", epochs=8), {"lr": [1e-6, 1e-2]}, text_labeled_data, scoring=scoring, store=tmp_path
    )
    assert curve.best_params_ == DoubleDescentCurve.load(tmp_path).best_params_ == {"lr": 1e-6}
    assert curve.summary().recommendations["lr"].tolist() == [1e-6]
    for metric in ("f1", "val_error", "val_loss"):
        assert curve.summary(metric=metric).recommendations["lr"].tolist() == [1e-2]
    assert len(curve.summary("lr", at_epoch=[2, "best"])) == 2
    assert "F1" in curve.plot(metric="f1").figure_.axes[0].get_ylabel()
    assert main(["report", str(tmp_path), "--along", "lr", "--metric", "val_loss", "--at-epoch", "best"]) == 0
    assert "validation loss" in capsys.readouterr().out


def test_accuracy_scoring_reuses_unscored_runs(text_labeled_data, tmp_path):
    X, y, X_val, y_val = text_labeled_data
    options = {"param_name": "width", "param_range": [4, 8], "X_val": X_val, "y_val": y_val, "store": tmp_path}
    unscored, scored = (
        double_descent_curve(make_classifier("mlp"), X, y, scoring=scoring, **options) for scoring in (None, "accuracy")
    )
    assert scored.n_runs_trained_ == 0 and scored.results_["accuracy"].equals(1 - unscored.results_["val_error"])
    assert scored.best_.drop(columns="accuracy").equals(unscored.best_)


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        ("f2", "not a valid scoring"),
        (f1_score, "make_scorer"),
        ("roc_auc", "multi_class"),
        ({"val_error": "f1_macro"}, "cannot name"),
        ([len], "dict"),
    ],
)
def test_invalid_scoring_raises_before_training(scoring, message, text_labeled_data, epochs_trained):
    with pytest.raises(ValueError, match=message):
        run_sweep(make_classifier("mlp"), {}, text_labeled_data, scoring=scoring)
    assert not epochs_trained


@pytest.mark.parametrize("estimator", [make_classifier("mlp", epochs=5, lr=1e-2), KNeighborsClassifier(5)])
def test_training_error_is_split_into_clean_and_flipped_labels(estimator, text_labeled_data):
    results = run_sweep(estimator, {"label_noise": [0, 0.2]}, text_labeled_data).results_.groupby("label_noise").last()
    clean, noisy = results.loc[0], results.loc[0.2]
    assert clean["train_error_clean"] == clean["train_error"] and np.isnan(clean["train_error_flipped"])
    assert 0.8 * noisy["train_error_clean"] + 0.2 * noisy["train_error_flipped"] == pytest.approx(noisy["train_error"])
    assert noisy["train_error_clean"] < 0.2 < 0.6 < noisy["train_error_flipped"]


@pytest.mark.parametrize("error_score", [0.0, 1.0])
def test_error_score_affects_neither_best_params_nor_the_verdict(error_score, text_labeled_data):
    grid = {"lr": [1e-4, 0.1, 1e9]}
    with pytest.warns(match="1 of 3 runs failed"):
        curve = run_sweep(
            make_classifier("mlp", epochs=6, optimizer="sgd"), grid, text_labeled_data, error_score=error_score
        )
    assert curve.results_["val_error"].iloc[-1] == error_score
    assert curve.best_params_["lr"] == 0.1 and curve.summary("lr")["shape"].tolist() == ["monotone"]


def test_report_command_reads_a_log_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [f"{epoch};{90 - 50 / (epoch + 1):.2f};{1 / (epoch + 1):.3f}" for epoch in range(30)]
    (tmp_path / "log.csv").write_text("\n".join(["Epoch;score;val_loss", *rows]))
    assert main(["report", "log.csv", "--column", "score=val_accuracy"]) == 0
    stdout = capsys.readouterr().out
    assert "30 epochs" in stdout and "0.11" in stdout and (tmp_path / "skdd-report/along-epoch.png").exists()
    assert main(["report", "none.csv"]) == 1 and "none.csv" in capsys.readouterr().err


def compute_expected_scores(probabilities, y):
    is_class = np.equal.outer(y, np.arange(probabilities.shape[1]))
    present = np.unique(y)
    true_class_probabilities = probabilities[is_class]
    pair_aucs = [
        roc_auc_score(y[mask] == a, probabilities[mask, a])
        for a, b in itertools.permutations(present, 2)
        for mask in [np.isin(y, (a, b))]
    ]
    aucs = [roc_auc_score(y == label, probabilities[:, label]) for label in present]
    return {
        "neg_log_loss": np.log(true_class_probabilities).mean(),
        "neg_brier_score": -np.square(probabilities - is_class).sum(axis=1).mean(),
        "top_k_accuracy": np.mean((probabilities > true_class_probabilities[:, None]).sum(axis=1) < 2),
        "roc_auc_ovr": np.mean(aucs),
        "roc_auc_ovr_weighted": np.average(aucs, weights=np.bincount(y)[present]),
        "roc_auc_ovo": np.mean(pair_aucs),
        "balanced_accuracy": np.mean([np.mean(probabilities[y == label].argmax(1) == label) for label in present]),
    }


@pytest.mark.parametrize("estimator", [make_classifier("mlp"), LogisticRegression()])
@pytest.mark.parametrize("present", [[0, 3], [0, 2, 4]])
def test_scorers_work_when_validation_lacks_a_class(estimator, present, rows):
    X, y, X_val, y_val = rows[0], rows[1] - 5, rows[2], rows[3] - 5
    X_val, y_val = X_val[np.isin(y_val, present)], y_val[np.isin(y_val, present)]
    expected = compute_expected_scores(estimator.fit(X, y).predict_proba(X_val), y_val)
    scoring = {name: name for name in expected} | {"loss": make_scorer(log_loss, response_method="predict_proba")}
    curve = run_sweep(estimator, {}, (X, y, X_val, y_val), scoring=scoring, refit=True)
    expected["loss"] = -expected["neg_log_loss"]
    assert curve.results_[list(scoring)].iloc[-1].to_dict() == pytest.approx(expected, rel=1e-5)


def test_log_loss_omits_a_class_missing_from_training_like_val_loss(text_labeled_data):
    X, y, X_val, y_val = text_labeled_data
    data = X[y != "six"], y[y != "six"], X_val[y_val != "nine"], y_val[y_val != "nine"]
    results = run_sweep(make_classifier("mlp"), {}, data, scoring="neg_log_loss").results_
    np.testing.assert_allclose(-results["neg_log_loss"], results["val_loss"], rtol=1e-5)


@pytest.mark.parametrize("scoring", ["roc_auc_ovr", "average_precision", "top_k_accuracy", "precision_macro"])
def test_selection_scores_a_class_that_is_never_held_out(scoring, text_labeled_data):
    X, y = text_labeled_data[0], np.array([*text_labeled_data[1][:-1], "ten"])
    model = TransferClassifierCV("mlp", width=8, scoring=scoring, time_limit=0, verbose=False).fit(X, y)
    assert 0 < model.best_score_ <= 1 and 0 < model.score(*text_labeled_data[2:]) <= 1


@pytest.mark.parametrize("scoring", ["f1", "recall", "precision", "jaccard", "average_precision", "neg_brier_score"])
def test_last_sorted_string_label_is_the_positive_class(scoring, text_labeled_data):
    data = [np.where(part == "seven", "seven", "other") if part.ndim == 1 else part for part in text_labeled_data]
    curve = run_sweep(LogisticRegression(alpha=0.1), {}, data, scoring=scoring, refit=True)
    reference = LogisticRegression(alpha=0.1).fit(data[0], data[1] == "seven")
    expected = get_scorer(scoring)(reference, data[2], data[3] == "seven")
    assert curve.results_[scoring].item() == pytest.approx(expected) == curve.score(*data[2:])


@pytest.mark.parametrize(
    ("labels", "scoring", "positive"),
    [
        (["cat", "dog"], "recall", "dog"),
        ([1, 2], "recall", 1),
        (["a", "b"], make_scorer(recall_score, pos_label="a"), "a"),
    ],
)
def test_summary_names_the_positive_class(labels, scoring, positive, rows):
    X, y = rows[0], np.array(labels)[rows[1] % 2]
    model = TransferClassifierCV("mlp", width=4, scoring=scoring, time_limit=0, verbose=False).fit(X, y)
    assert f"The positive class is {positive!r}." in model.summary()
    assert model.best_score_ == model.confusion_.loc[positive, positive] / model.confusion_.loc[positive].sum()
    assert model.score(X, y) == recall_score(y, model.predict(X), pos_label=positive)


@pytest.mark.parametrize("scoring", [None, "accuracy"])
def test_score_accepts_sample_weight(scoring, text_labeled_data):
    curve = run_sweep(make_classifier("mlp"), {}, text_labeled_data, scoring=scoring, refit=True)
    is_correct = curve.predict(text_labeled_data[2]) == text_labeled_data[3]
    assert curve.score(*text_labeled_data[2:]) < curve.score(*text_labeled_data[2:], sample_weight=is_correct) == 1
