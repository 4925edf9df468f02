"""DataFrames of image paths and Hugging Face datasets as inputs, with their class names."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_weights, make_classifier
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from torch.utils.data import Subset
from torchvision.transforms import v2

from skdd import DoubleDescentCurve

NAMES = ["red", "green", "blue"]
Y = np.arange(9) % 3
X = np.random.default_rng(0).integers(40, size=(9, 8, 8, 3), dtype=np.uint8)
X[np.arange(9), :, :, Y] += 200


def make_model():
    return make_classifier("mlp", epochs=10, lr=1e-2)


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    paths = [directory / f"{index}.png" for index in range(len(X))]
    for image, path in zip(X, paths, strict=True):
        Image.fromarray(image).save(path)
    columns = {"id": range(9), "name": [path.name for path in paths], "file": list(map(str, paths))}
    return pd.DataFrame(columns | {"color": pd.Categorical.from_codes(Y, NAMES)}, index=range(20, 11, -1))


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def dataset(datasets):
    features = datasets.Features({"img": datasets.Image(), "color": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"img": list(map(Image.fromarray, X)), "color": Y}, features)


@pytest.mark.parametrize("columns", [["file", "color"], ["id", "name", "file", "color"]])
@pytest.mark.parametrize("is_column_name", [True, False])
def test_dataframe_of_paths_trains_like_the_array(frame, columns, is_column_name):
    table, y = frame[columns], "color" if is_column_name else frame["color"]
    model = make_model().fit(table, y, X_val=table, y_val=None if is_column_name else y)
    assert_same_weights(model, make_model().fit(X, np.array(NAMES)[Y]))
    assert model.predict(table).tolist() == frame["color"].tolist() and model.score(table, y) == 1
    curve = DoubleDescentCurve(make_model(), {}, cv=3, refit=True, verbose=False).fit(table, y)
    assert curve.results_["val_error"].iloc[-1] == 0 and curve.score(table, y) == 1


@pytest.mark.parametrize(
    ("transform", "y", "message"),
    [
        (lambda frame: frame.assign(mask=frame["file"]), "color", r"several columns of images: \['file', 'mask'\]"),
        (lambda frame: frame.drop(columns="file"), "color", "0.png.*none names existing files"),
        (lambda frame: frame.assign(file=[None, *frame["file"][1:]]), "color", "item 0 is"),
        (lambda frame: frame, "colour", "'colour', but X has only the columns"),
        (lambda frame: frame, None, "name of their column among.*'color'"),
        (lambda frame: X, "color", "is a column name"),
    ],
)
def test_invalid_dataframe_raises(frame, transform, y, message):
    with pytest.raises(ValueError, match=message):
        make_model().fit(transform(frame), y)


def test_column_name_as_y_is_rejected_for_other_estimators():
    with pytest.raises(ValueError, match="is a column name"):
        DoubleDescentCurve(RidgeClassifier(), {}).fit(pd.DataFrame({"size": range(9), "color": Y}), "color")


def add_pixel_values(batch):
    return batch | {"pixel_values": [v2.functional.pil_to_tensor(image) / 255 for image in batch["img"]]}


HUGGING_FACE_FORMS = {
    "encoded": lambda dataset, frame: dataset,
    "torch format": lambda dataset, frame: dataset.with_format("torch"),
    "subset": lambda dataset, frame: Subset(dataset.select(range(8, -1, -1)), range(8, -1, -1)),
    "transform": lambda dataset, frame: dataset.with_transform(add_pixel_values),
    "stream": lambda dataset, frame: dataset.to_iterable_dataset(),
    "text paths": lambda dataset, frame: dataset.remove_columns("img").add_column("file", frame["file"].tolist()),
    "image paths": lambda dataset, frame: HUGGING_FACE_FORMS["text paths"](dataset, frame).cast_column(
        "file", dataset.features["img"]
    ),
    "nested lists": lambda dataset, frame: dataset.remove_columns("img").add_column("pixels", X.tolist()),
}


@pytest.mark.parametrize("form", HUGGING_FACE_FORMS)
def test_hugging_face_dataset_trains_like_the_array(form, dataset, frame):
    data = HUGGING_FACE_FORMS[form](dataset, frame)
    model = make_model().fit(data)
    assert_same_weights(model, make_model().fit(X, Y))
    assert model.class_names_[model.predict(data)].tolist() == frame["color"].tolist() and model.score(data) == 1


def test_class_labels_are_matched_by_name(datasets, dataset, frame):
    features = dataset.features | {"color": datasets.ClassLabel(names=NAMES[::-1])}
    reordered = dataset.map(lambda row: {"color": 2 - row["color"]}, features=datasets.Features(features))
    model = make_model().fit(dataset, dataset["color"], X_val=reordered)
    assert model.history_["val_error"].iloc[-1] == 0 and model.score(reordered) == model.score(frame, "color") == 1
    curve = DoubleDescentCurve(make_model(), {}, verbose=False).fit(dataset, X_val=reordered)
    assert curve.results_["val_error"].iloc[-1] == 0


def test_transformed_labels_have_no_class_names(dataset):
    merged = dataset.with_transform(lambda batch: batch | {"color": [min(label, 1) for label in batch["color"]]})
    assert make_model().fit(merged).class_names_ is None


def test_withheld_labels_are_accepted_only_by_predict(dataset):
    model, test_split = make_model().fit(dataset), dataset.map(lambda row: {"color": -1})
    assert model.predict(test_split).tolist() == Y.tolist()
    for call in (model.score, model.fit, lambda split: model.fit(dataset, X_val=split)):
        with pytest.raises(ValueError, match=r"9 missing labels.*-1"):
            call(test_split)


def test_one_of_several_class_label_columns_must_be_named(datasets, dataset):
    two_labels = dataset.add_column("is_red", (Y == 0) * 1).cast_column("is_red", datasets.ClassLabel(names=["n", "y"]))
    with pytest.raises(ValueError, match=r"name of their column among.*'is_red'"):
        make_model().fit(two_labels)
    model = make_model().fit(two_labels, "is_red")
    assert model.class_names_.tolist() == ["n", "y"] and model.score(two_labels, "is_red") == 1


def test_invalid_hugging_face_input_raises(datasets, dataset):
    def flip_images(batch):
        return batch | {"img": list(map(v2.RandomHorizontalFlip(), batch["img"]))}

    encoded = dataset.cast_column("img", datasets.Image(decode=False))
    damaged = encoded.map(lambda row, i: {"img": row["img"] | {"bytes": b"text"}} if i == 4 else row, with_indices=True)
    for data, message in [
        (datasets.DatasetDict(train=dataset, test=dataset), r"splits \['train', 'test'\]. Pass one"),
        (dataset.with_transform(flip_images), "random transform"),
        (damaged, "Sample 4 of X cannot be read"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_model().fit(data)


def test_predict_needs_only_the_column_of_paths(frame):
    model = make_model().fit(frame, "color")
    assert model.predict(frame[["id", "file"]]).tolist() == frame["color"].tolist()


def test_label_column_is_excluded_from_features():
    table = pd.DataFrame(X[:, 0, 0], columns=NAMES).assign(color=Y)
    model = make_model().fit(table, "color")
    assert model.feature_names_in_.tolist() == NAMES and model.score(table, "color") == model.score(table[NAMES], Y)
