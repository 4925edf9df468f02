"""Matching of labels by class name, validation of labels, and group-aware splits."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import make_classifier, run_sweep
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import GroupShuffleSplit, KFold, LeaveOneGroupOut
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from skdd import DoubleDescentCurve, TransferClassifier
from skdd.datasets import load_image_folder

COLORS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30), "amber": (200, 200, 30)}


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("colors")
    splits = {"train": ["blue", "green", "red"], "val": ["green", "red"], "more": ["amber", "green", "red"]}
    for split_index, (split, names) in enumerate(splits.items()):
        for name, index in product(names, range(4)):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            color = tuple(value + index + 4 * split_index for value in COLORS[name])
            Image.new("RGB", (8, 8), color).save(root / split / name / f"{index}.png")
    return root


def make_model():
    return make_classifier("mlp", epochs=20, lr=1e-2)


@pytest.mark.parametrize(
    "wrap", [ImageFolder, lambda path: Subset(ImageFolder(path, ToTensor()), range(1, len(ImageFolder(path))))]
)
def test_datasets_are_matched_by_class_name(wrap, root_directory, tmp_path):
    train, val, more = (wrap(root_directory / split) for split in ("train", "val", "more"))
    model = make_model().fit(train, X_val=val)
    assert model.history_["val_error"].iloc[-1] == 0
    assert DoubleDescentCurve(make_model(), {}).fit(train, X_val=val).results_["val_error"].iloc[-1] == 0
    model.save(tmp_path / "model")
    for estimator in (model, TransferClassifier.load(tmp_path / "model")):
        assert estimator.classes_.tolist() == [0, 1, 2] and estimator.class_names_[estimator.predict(val)][-1] == "red"
        assert estimator.score(val) == 1 and estimator.score(more) == 8 / len(more)


def test_dataset_labels_passed_as_y_keep_their_class_names(root_directory):
    train, val = (ImageFolder(root_directory / split) for split in ("train", "val"))
    model = make_model().fit(train, train.targets, X_val=val, y_val=val.targets)
    assert model.history_["val_error"].iloc[-1] == 0 and model.score(val, val.targets) == 1


def test_string_labels_match_dataset_class_names_in_both_directions(root_directory):
    assert (
        make_model().fit(*load_image_folder(root_directory / "train")).score(ImageFolder(root_directory / "val")) == 1
    )
    assert (
        make_model().fit(ImageFolder(root_directory / "train")).score(*load_image_folder(root_directory / "val")) == 1
    )


def test_concatenated_datasets_are_merged_by_class_name(root_directory):
    model = make_model().fit(ConcatDataset([ImageFolder(root_directory / split) for split in ("val", "train", "more")]))
    assert sorted(model.class_names_) == sorted(COLORS) and model.score(ImageFolder(root_directory / "more")) == 1


def test_source_head_is_loaded_only_if_class_names_match(root_directory):
    source = make_model().fit(ImageFolder(root_directory / "train"))
    is_head_loaded = [
        make_classifier("mlp", source, epochs=0).fit(ImageFolder(root_directory / split)).stages_["loaded"].iloc[-1]
        for split in ("train", "more")
    ]
    assert is_head_loaded == [True, False]


@pytest.mark.parametrize(
    "container", [list, pd.Series, lambda y: pd.Series(y, dtype="category"), lambda y: np.array(y, dtype=object)]
)
@pytest.mark.parametrize("missing", [float("nan"), None, "", " "])
def test_missing_label_raises(missing, container):
    X, y = np.eye(4), container(["a", "b", missing, "a"])
    with pytest.raises(ValueError, match=r"y has 1 missing.*sample 2"):
        make_model().fit(X, y)
    with pytest.raises(ValueError, match="y_val has 1 missing"):
        run_sweep(make_model(), {}, (X, list("abab"), X, y))


@pytest.mark.parametrize(
    ("y_val", "expected_label"),
    [(list("axyz"), "'x'"), (list("abaB"), "'B'"), (["a", "b ", "a", "a"], "'b '"), ([0, 1, 0, 1], "0")],
)
def test_mostly_unknown_or_misspelled_validation_labels_raise(y_val, expected_label):
    with pytest.raises(ValueError, match=f"validation labels, such as \\[{expected_label}"):
        make_model().fit(np.eye(4), list("abab"), X_val=np.eye(4), y_val=y_val)


class GroupLookupClassifier(ClassifierMixin, BaseEstimator):
    """X is the group, and the prediction is wrong exactly for a group that was not trained on."""

    def fit(self, X, y):
        self.labels_ = dict(zip(X[:, 0], y, strict=True))
        return self

    def predict(self, X):
        return np.array([self.labels_.get(group, -1) for group in X[:, 0]])


GROUPS = np.tile(np.arange(12), 5)


@pytest.mark.parametrize("cv", [None, 3, GroupShuffleSplit(2), LeaveOneGroupOut()])
@pytest.mark.parametrize("groups", [GROUPS, pd.Series(GROUPS).map("patient {}".format)])
def test_no_group_spans_training_and_validation(cv, groups):
    results = (
        DoubleDescentCurve(GroupLookupClassifier(), {}, cv=cv).fit(GROUPS[:, None], GROUPS % 2, groups=groups).results_
    )
    assert (results["val_error"] == 1).all() and (results["train_error"] == 0).all()


@pytest.mark.parametrize(
    ("cv", "overrides", "message"),
    [
        (KFold(3), {}, "both training and validation"),
        ([(np.arange(30), np.arange(30, 60))], {}, "both training and validation"),
        (None, {"X_val": GROUPS[:, None], "y_val": GROUPS % 2}, "with X_val"),
        (13, {}, "12 groups, too few"),
        (None, {"groups": 0 * GROUPS}, "too few"),
        (None, {"groups": GROUPS[1:]}, "each of the 60"),
        (None, {"groups": [None, *GROUPS[1:]]}, "each of the 60"),
    ],
)
def test_invalid_groups_or_incompatible_cv_raise(cv, overrides, message):
    with pytest.raises(ValueError, match=message):
        DoubleDescentCurve(GroupLookupClassifier(), {}, cv=cv).fit(
            GROUPS[:, None], GROUPS % 2, **{"groups": GROUPS} | overrides
        )
