"""`skdd evaluate`, archives as inputs, and `skdd fit` from a saved model."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from helpers import make_classifier
from photo_files import COLORS, SMALL_MODEL_OPTIONS, write_photos
from PIL import Image

from skdd import TransferClassifier
from skdd._cli import archives, main

PROBE_OPTIONS = [*SMALL_MODEL_OPTIONS, "--time-limit", "0"]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))


@pytest.fixture
def run_command(capsys):
    """A function that runs a command, asserts its exit status, and returns its stdout, or its stderr on failure."""

    def run(*arguments, status=0):
        actual_status, output = main(arguments), capsys.readouterr()
        assert actual_status == status, output.err
        return output.err if status else output.out

    return run


def save_probe(labels_by_path, backbone="mlp"):
    model = make_classifier(backbone, epochs=0, head="probe", image_shape=(4, 4))
    model.fit(list(labels_by_path), list(labels_by_path.values())).save("model")
    return model


def test_evaluate_scores_test_or_else_val_or_else_all(run_command):
    model = save_probe(write_photos("old"))
    splits = {name: write_photos(f"data/{name}", count) for name, count in (("test", 1), ("val", 2), ("train", 3))}
    Path("data/val/007/empty.jpg").touch()
    for name, expected in (("test", "the test split"), ("val", "the val split"), ("train", "no test or val split")):
        output = run_command("evaluate", "model", "data")
        assert expected in output and str(model.evaluate(list(splits[name]), list(splits[name].values()))) in output
        shutil.rmtree(f"data/{name}")
    assert [path.name for path in Path().glob("*.png")] == ["evaluation.png"]


def test_evaluate_replaces_a_users_file_only_if_it_is_named_and_no_input(run_command):
    save_probe(write_photos("photos"))
    Image.new("RGB", (9, 9)).save("photos/007/black.png")
    Path("evaluation.png").write_text("mine")
    assert "Saved evaluation.1.png" in run_command("evaluate", "model", "photos")
    assert Path("evaluation.png").read_text() == "mine"
    run_command("evaluate", "model", "photos", "--out", "evaluation.png")
    assert Image.open("evaluation.png").width > 1000
    assert "is an input" in run_command("evaluate", "model", "photos", "--out", "photos/007/black.png", status=1)
    assert ".png file" in run_command("evaluate", "model", "photos", "--out", "report.pdf", status=1)


@pytest.mark.parametrize(
    ("classes", "cells"),
    [
        ([2, 10, 33], ["02", "10.0", "33"]),
        ([False, True, True], ["FALSE", "1", "True"]),
        (["cat", "dog", "grün"], ["Cat", "DOG", "gru\u0308n"]),
        (["a", "A", "007"], ["a", "A", "007"]),
    ],
)
def test_evaluate_matches_text_labels_to_the_models_classes(classes, cells, run_command):
    index_by_label = {label: index for index, label in enumerate(COLORS)}
    save_probe({path: classes[index_by_label[label]] for path, label in write_photos("old").items()})
    rows = [(path, cells[index_by_label[label]]) for path, label in write_photos("new", 2).items()]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv("labels.csv", index=False)
    assert "  accuracy           1.000" in run_command("evaluate", "model", "labels.csv")
    pd.DataFrame([(rows[0][0], "7"), *rows[1:]], columns=["path", "label"]).to_csv("labels.csv", index=False)
    output = run_command("evaluate", "model", "labels.csv")
    assert "  accuracy           0.833" in output and "model lacks: '7'" in output


def test_evaluate_leaves_out_the_training_photos(run_command):
    write_photos("photos")
    run_command("fit", "photos", *PROBE_OPTIONS)
    assert "These are training scores" in run_command("evaluate", "model.safetensors", "photos")
    write_photos("new", 2)
    shutil.copy("photos/007/0.jpg", "new/007/renamed.jpg")
    output = run_command("evaluate", "model.safetensors", "new")
    assert "renamed.jpg is identical to a photo that the model was trained on" in output and "Samples: 6," in output


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_archive_gives_the_results_of_its_directory(separator, run_command):
    with zipfile.ZipFile("Data.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in write_photos("data/train") | write_photos("data/test", 2):
            archive.writestr(path.replace("/", separator), Path(path).read_bytes())
        archive.writestr("__MACOSX/data/._0.jpg", "resource fork")
    reports = []
    for data, name in (("data", "a"), ("Data.ZIP", "b")):
        run_command("fit", data, "--out", name, *PROBE_OPTIONS)
        reports.append(run_command("evaluate", name, data).partition("\n")[2])
        run_command("predict", name, data, "--out", f"{name}.csv")
    assert reports[0] == reports[1] and TransferClassifier.load("a").weights_ == TransferClassifier.load("b").weights_
    expected = pd.read_csv("a.csv").assign(path=lambda table: "data/" + table["path"])
    pd.testing.assert_frame_equal(pd.read_csv("b.csv"), expected)
    run_command("predict", "a", "Data.ZIP", "data/test/007/0.jpg", "--out", "both.csv")
    assert pd.read_csv("both.csv")["path"].tolist() == [*("Data.ZIP/" + expected["path"]), "data/test/007/0.jpg"]
    assert "is an input" in run_command("predict", "a", "Data.ZIP", "--out", "Data.ZIP", status=1)
    assert not list(Path("temporary").glob("skdd-*"))


def test_label_file_takes_an_archive_as_its_root(run_command):
    labels = write_photos("photos", 2)
    save_probe(labels)
    pd.DataFrame(labels.items(), columns=["path", "label"]).to_csv("labels.csv", index=False)
    shutil.make_archive("photos", "zip", base_dir="photos")
    shutil.rmtree("photos")
    assert "Samples: 6," in run_command("evaluate", "model", "labels.csv", "--root", "photos.zip")


def test_archive_entries_stay_in_the_temporary_directory(run_command, tmp_path):
    save_probe(write_photos("photos", 2))
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for name in ("../../a.jpg", "..\\..\\b.jpg", f"{tmp_path}/c.jpg", "gr??n.jpg"):
            archive.writestr(name, Path("photos/007/0.jpg").read_bytes())
    # A UTF-8 name without the flag that declares it, as macOS writes it.
    Path("photos.zip").write_bytes(Path("photos.zip").read_bytes().replace(b"gr??n", "grün".encode()))
    assert "Labeled 4 of 4" in run_command("predict", "model", "photos.zip")
    assert "grün.jpg" in pd.read_csv("predictions.csv")["path"].tolist() and not list(tmp_path.rglob("[abc].jpg"))


def test_damaged_or_oversized_archive_is_refused(run_command, monkeypatch):
    write_photos("photos", 2)
    Path("truncated.zip").write_bytes(Path(shutil.make_archive("photos", "zip", "photos")).read_bytes()[:-100])
    assert "truncated.zip cannot be unpacked" in run_command("fit", "truncated.zip", *PROBE_OPTIONS, status=1)
    monkeypatch.setattr(zipfile.ZipFile, "extractall", lambda *arguments: pytest.fail("Nothing must be unpacked."))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert "Set TMPDIR" in run_command("fit", "photos.zip", *PROBE_OPTIONS, status=1)
    for name, limit in (("_MAX_UNPACKED_GB", 1e-6), ("_MAX_ENTRY_COUNT", 5)):
        with monkeypatch.context() as patch:
            patch.setattr(archives, name, limit)
            assert "the limits are" in run_command("fit", "photos.zip", *PROBE_OPTIONS, status=1)


def test_fit_from_a_model_takes_its_backbone_and_never_holds_out_its_photos(run_command):
    write_photos("data/train")
    run_command("fit", "data", "--out", "old", "--resize", "pad", *PROBE_OPTIONS)
    new_class = {"white": (220, 220, 220)}
    write_photos("data/train", colors=new_class)
    command = ["fit", "data", "--weights", "old", "--out", "new", "--time-limit", "0", "--device", "cpu"]
    assert "old was trained on 12 of the photos that would be held out" in run_command(*command, status=1)

    write_photos("data/val", 2, COLORS | new_class)
    shutil.rmtree("data/train/007")
    shutil.rmtree("data/val/007")
    assert "old's classes '007'" in run_command(*command)
    model = TransferClassifier.load("new")
    assert (model.backbone, model.image_shape, model.resize) == ("mlp", (4, 4), "pad")
    assert model.classes_.tolist() == ["=1+1", "grüne, ä", "white"]
    assert model.weights_["hidden1.1.weight"].equal(TransferClassifier.load("old").weights_["hidden1.1.weight"])
    # These are the deleted training photos of the old model, whose record the new one inherits.
    write_photos("data/train", colors={"007": COLORS["007"]})
    shutil.rmtree("data/val")
    assert "These are training scores" in run_command("evaluate", "new", "data")


def test_fit_from_a_model_without_a_record_says_so(run_command):
    labels = write_photos("photos")
    save_probe(labels)
    command = ["fit", "photos", "--weights", "model", "--out", "new", "--time-limit", "0", "--device", "cpu"]
    assert "does not record its training photos" in run_command(*command)
    save_probe(labels, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3)))
    assert "custom module" in run_command(*command, status=1)
