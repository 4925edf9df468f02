"""`skdd --help`, `skdd fit` and `skdd predict`."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from photo_files import COLORS, SMALL_MODEL_OPTIONS, write_photos
from PIL import Image

from skdd import TransferClassifier, TransferClassifierCV
from skdd._cli import main


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "skdd", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "skdd._cli.fit" in modules and not modules & {"numpy", "pandas", "sklearn", "torch"}


def test_fit_and_predict_skip_corrupt_photos(capsys):
    write_photos("photos")
    Path("photos/007/truncated.jpg").write_bytes(Path("photos/007/0.jpg").read_bytes()[:-30])
    assert main(["fit", "photos", *SMALL_MODEL_OPTIONS]) == 0
    printed = capsys.readouterr()
    assert "truncated.jpg" in printed.err and "12 to train" in printed.out and "Chosen:" in printed.out
    assert Image.open("model.png").width > 1000

    expected = {path.removeprefix("new/"): label for path, label in write_photos("new", 30).items()}
    Path("new/007/empty.png").touch()
    assert main(["predict", "model.safetensors", "new"]) == 0
    assert "empty.png" in capsys.readouterr().err
    with Path("predictions.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["path"]: row for row in csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)}
    corrupt_row = rows.pop("007/empty.png")
    assert corrupt_row["label"] == "" and "cannot be read" in corrupt_row["error"]
    # No cell starts a formula, and the paths still lead to the photos.
    assert {Path(path).as_posix(): row["label"].lstrip("'") for path, row in rows.items()} == expected
    assert not any(str(cell).startswith("=") for row in rows.values() for cell in row.values())
    probabilities = TransferClassifier.load("model.safetensors").predict_proba([Path("new", path) for path in rows])
    np.testing.assert_allclose(
        [[row[f"p({name})"] for name in COLORS] for row in rows.values()], probabilities, atol=1e-5
    )

    for command in (["fit", "photos", *SMALL_MODEL_OPTIONS], ["predict", "model.safetensors", "new"]):
        assert main(command) == 1 and "exists. Pass --out" in capsys.readouterr().err


def test_directory_splits_and_csv_splits_give_the_same_model(capsys):
    splits = {
        "Train": write_photos("data/Train"),
        "valid": write_photos("data/valid", 2),
        "test": write_photos("data/test", 1),
    }
    rows = [(path, label, split) for split, labels in splits.items() for path, label in labels.items()]
    pd.DataFrame(rows, columns=["File", "Class", "Set"]).to_csv("data.csv", sep=";")
    for data, out in (("data", "a"), ("data.csv", "b")):
        assert main(["fit", data, "--out", out, *SMALL_MODEL_OPTIONS]) == 0
        printed = capsys.readouterr().out
        assert "12 to train, 6 to validate, 3 to test" in printed
        assert "On the test photos:\nSamples: 3," in printed and "balanced_accuracy  1.000" in printed
        assert Image.open(f"{out}-test.png").width > 1000
    assert TransferClassifier.load("a").weights_ == TransferClassifier.load("b").weights_


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere"], "no directory or file nowhere"),
        (["fit", "photos/007"], "have no labels"),
        (["fit", "photos", "--export", "model.tflite"], ".onnx or .pt2"),
        (["fit", "photos", "--out", "model.onnx"], "See --export"),
        (["fit", "leak.csv"], "'ann' is both trained on and held out"),
        (["fit", "photos", "--label", "kind"], "are for a label file"),
        (["fit", "unknown.csv"], "test labels ['c'] match none of the training classes"),
        (["predict", "leak.csv", "photos", "none.jpg"], "no directory or file none.jpg"),
        (["predict", "leak.csv", "photos"], "not a safetensors file"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, capsys):
    write_photos("photos", 2)
    Path("leak.csv").write_text("path,label,group,split\nphotos/007/0.jpg,a,ann,train\nphotos/007/1.jpg,b,ann,val\n")
    Path("unknown.csv").write_text("path,label,split\nphotos/007/0.jpg,a,train\nphotos/007/1.jpg,c,test\n")
    assert main(arguments) == 1 and message in capsys.readouterr().err


def test_predict_accepts_files_and_directories():
    paths, labels = zip(*write_photos("photos", 2).items(), strict=True)
    TransferClassifier("mlp", epochs=0, image_shape=(4, 4), device="cpu").fit(paths, labels).save("model")
    shutil.copy(paths[0], "~scan")
    for inputs, expected in [
        (["~scan"], ["~scan"]),
        (["photos/007"], ["0.jpg", "1.jpg"]),
        ([paths[5], "photos/007", paths[0]], [paths[5], *paths[:2]]),
    ]:
        assert main(["predict", "model", *inputs, "--out", "out.csv"]) == 0
        table = pd.read_csv("out.csv")
        assert table["path"].tolist() == expected and table["error"].isna().all()


@pytest.mark.parametrize("has_new_photos", [True, False])
def test_test_files_identical_to_other_splits_are_not_scored(has_new_photos, capsys):
    for split in ("train", "val", "test") if has_new_photos else ("train", "val"):
        write_photos(f"data/{split}", 2)
    # Under a wrong label, a scored copy would lower the score.
    Path("data/test/=1+1").mkdir(parents=True, exist_ok=True)
    for split in ("train", "val"):
        shutil.copy(f"data/{split}/007/0.jpg", f"data/test/=1+1/{split}.jpg")
    assert main(["fit", "data", *SMALL_MODEL_OPTIONS]) == 0
    out, err = capsys.readouterr()
    assert all(f"{split}.jpg is identical to {Path('data', split, '007/0.jpg')}" in err for split in ("train", "val"))
    assert "2 test photos are identical" in out
    assert ("balanced_accuracy  1.000" in out) == has_new_photos
    assert ("no test photo is left to score" in out) != has_new_photos


def test_resize_option_is_saved_in_the_model():
    write_photos("photos")
    assert main(["fit", "photos", "--resize", "pad", "--time-limit", "0", *SMALL_MODEL_OPTIONS]) == 0
    assert TransferClassifier.load("model.safetensors").resize == "pad"


PUBLIC_LAYOUTS = {
    "intel": ("seg_{split}/seg_{split}/{label}/{name}", None, None, None),
    "roboflow": ("{split}/{name}", "{split}/_classes.csv", "filename, cat, dog\n", "{name}, {is_cat}, {is_dog}\n"),
    "hugging face": (
        "{split}/shard{is_dog}/{name}",
        "{split}/metadata.jsonl",
        "",
        '{{"file_name": "shard{is_dog}/{name}", "label": "{label}"}}\n',
    ),
    "hugging face, one file": ("{split}/{name}", "metadata.csv", "file_name,label\n", "{split}/{name},{label}\n"),
    "captions": ("{split}/{label}/{name}", "{split}/metadata.csv", "file_name,text\n", "{label}/{name},A pet\n"),
    "tiny imagenet": ("{split}/images/{name}", "{split}/val_annotations.txt", "", "{name}\t{label}\t0\t1\t8\t9\n"),
}


@pytest.mark.parametrize("layout", PUBLIC_LAYOUTS)
def test_fit_reads_labels_and_splits_of_public_layouts(layout, monkeypatch, capsys):
    image_pattern, table_pattern, header, row_pattern = PUBLIC_LAYOUTS[layout]
    expected = {}
    for index, (split, label) in enumerate((split, label) for split in ("train", "valid") for label in ("cat", "dog")):
        fields = {"split": split, "label": label, "name": f"{index}.png", "is_cat": 1 - index % 2, "is_dog": index % 2}
        path = Path("data", image_pattern.format(**fields))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(path)
        expected.setdefault(split, []).append((path, label))
        if table_pattern:
            with Path("data", table_pattern.format(**fields)).open("a") as file:
                file.write(header * (file.tell() == 0) + row_pattern.format(**fields))
    Path("data/test/images").mkdir(parents=True)
    Image.new("L", (4, 4)).save("data/test/images/new.png")

    def check_samples(self, X, y, X_val, y_val):
        assert {"train": list(zip(X, y, strict=True)), "valid": list(zip(X_val, y_val, strict=True))} == expected
        raise KeyboardInterrupt

    monkeypatch.setattr(TransferClassifierCV, "fit", check_samples)
    assert main(["fit", "data", *SMALL_MODEL_OPTIONS]) == 130
    assert f"no labels: the photos in {Path('data/test/images')}" in capsys.readouterr().err
