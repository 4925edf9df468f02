"""A search reports suspect labels and duplicates, and trains without the suspects where that does better."""

import numpy as np
import pytest
from helpers import assert_same_weights
from PIL import Image
from sklearn.datasets import make_blobs
from torch import nn

from skdd import TransferClassifier, TransferClassifierCV
from skdd._selection import search
from skdd.datasets import add_label_noise

OPTIONS = {"device": "cpu", "verbose": False, "max_epochs": 3}


@pytest.fixture(scope="module")
def noisy_task():
    """A random module, separable samples, their true labels, and labels with a quarter flipped."""
    X, y = make_blobs(400, n_features=40, centers=5, cluster_std=7, random_state=0)
    module = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 5))
    return module, X.astype(np.float32), y, add_label_noise(y, 0.25, random_state=0)


def make_photos(count, size=48):
    coarse = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return [Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC) for image in coarse]


def test_flipped_labels_are_ranked_first_and_excluded(noisy_task):
    module, X, y, noisy = noisy_task
    model = TransferClassifierCV(module, param_grid={"lr": [1e-3]}, **OPTIONS).fit(X, noisy)
    table = model.label_issues_
    assert list(table) == ["index", "given_label", "predicted_label", "label_quality", "is_issue"]
    assert sorted(table["index"]) == list(range(400)) and table["label_quality"].is_monotonic_increasing
    assert (table["given_label"] == noisy[table["index"]]).all()
    flagged = table.query("is_issue")
    assert len(flagged) > 80 and (flagged["predicted_label"] == y[flagged["index"]]).mean() > 0.9
    np.testing.assert_array_equal(model.train_indices_, np.setdiff1d(np.arange(400), flagged["index"]))
    assert f"{len(flagged)} of 400 look wrong" in model.summary() and "left out of training" in model.summary()
    indices = model.train_indices_
    expected = TransferClassifier(module, device="cpu", **model.best_params_).fit(X[indices], noisy[indices])
    assert_same_weights(model.best_estimator_, expected, atol=1e-5)
    # The calibration allows for the wrong labels among the held-out samples.
    assert model.predict_proba(X).max(1).mean() > 0.9


@pytest.mark.parametrize(("exclude_issues", "is_noisy"), [(False, True), ("auto", False)])
def test_all_samples_train_on_request_or_with_clean_labels(noisy_task, exclude_issues, is_noisy):
    module, X, y, noisy = noisy_task
    model = TransferClassifierCV(module, exclude_issues=exclude_issues, time_limit=0, **OPTIONS)
    model.fit(X, noisy if is_noisy else y)
    assert len(model.train_indices_) == 400 and "left out" not in model.summary()
    assert (model.label_issues_["is_issue"].sum() > 80) == is_noisy
    with pytest.raises(ValueError, match="needs images"):
        model.plot_label_issues()


def test_run_without_suspects_is_restored_with_x_val(noisy_task, epochs_trained, monkeypatch):
    module, X, y, noisy = noisy_task
    # The probe alone would be chosen, and no run restored.
    monkeypatch.setattr(search, "_MIN_SUFFICIENT_ACCURACY", 2)
    model = TransferClassifierCV(module, exclude_issues=True, **OPTIONS)
    model.fit(X[:200], noisy[:200], X_val=X[200:], y_val=y[200:])
    assert len(model.train_indices_) < 170 and model.best_params_["epochs"] == 3
    assert len(epochs_trained) == 3 * model.results_.query("epochs > 0")["candidate"].nunique()
    assert model.best_score_ == pytest.approx(model.score(X[200:], y[200:]))


def test_recompressed_copies_are_grouped_and_never_scored_against_each_other(tmp_path):
    """With random labels, only a copy in the training set could make the score exceed chance."""
    paths = []
    for index, photo in enumerate(make_photos(40)):
        paths += [tmp_path / f"{index}.png", tmp_path / f"{index}.jpg"]
        photo.save(paths[-2])
        photo.resize((96, 96)).save(paths[-1], quality=70)
    y = np.repeat(np.arange(40) % 4, 2)
    model = TransferClassifierCV("mlp", width=256, image_shape=(3, 48, 48), time_limit=0, **OPTIONS).fit(paths, y)
    assert [group.tolist() for group in model.duplicates_] == np.arange(80).reshape(40, 2).tolist()
    assert model.best_score_ < 0.5 and "80 samples are copies of each other, in 40 groups" in model.summary()
    assert model.label_issues_["path"].tolist() == [str(paths[index]) for index in model.label_issues_["index"]]
    assert sum(len(ax.images) for ax in model.plot_label_issues(5).figure_.axes) == 5
    with pytest.warns(UserWarning, match="10 validation samples are .* left out of the scores"):
        model.fit(paths[:60:2], y[:60:2], X_val=paths[41::2], y_val=y[41::2])
    assert model.confusion_.to_numpy().sum() == 10


def test_search_refuses_to_hold_out_what_its_source_trained_on(target):
    X, y, X_val, y_val = target
    first = TransferClassifierCV("mlp", width=16, time_limit=0, **OPTIONS).fit(X, y)
    second = TransferClassifierCV("mlp", first.best_estimator_, time_limit=0, **OPTIONS)
    with pytest.raises(ValueError, match="trained on 70 of the samples"):
        second.fit(X, y)
    assert second.fit(X, y, X_val=X_val, y_val=y_val).best_score_ > 0.5
