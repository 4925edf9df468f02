"""`skdd fit`: its options for the backbone and augmentation, and its files of suspect labels."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from photo_files import SMALL_MODEL_OPTIONS, write_photos
from PIL import Image

from skdd import TransferClassifierCV
from skdd._cli import main

FIT_OPTIONS = [*SMALL_MODEL_OPTIONS, "--time-limit", "0", "--out", "model.safetensors"]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"backbone": "auto", "source_weights": "pretrained", "augment": "auto", "input_size": "auto"}),
        ("--size 96 --augment photo", {"backbone": "auto", "input_size": 96, "image_shape": None, "augment": "photo"}),
        ("--backbone timm/a --backbone timm/b --size 96", {"backbone": ["timm/a", "timm/b"], "input_size": 96}),
        ("--backbone mlp --size 8 --augment none", {"backbone": "mlp", "image_shape": (8, 8), "augment": None}),
        ("--weights none", {"backbone": "timm/resnet18.a1_in1k", "source_weights": None}),
        ("--weights state.pt", {"backbone": "timm/resnet18.a1_in1k", "source_weights": "state.pt"}),
    ],
)
def test_options_become_parameters(options, expected, monkeypatch):
    def check_params(self, X, y, groups):
        assert {name: getattr(self, name) for name in expected} == expected
        raise KeyboardInterrupt

    write_photos("photos", 2)
    monkeypatch.setattr(TransferClassifierCV, "fit", check_params)
    assert main(["fit", "photos", *options.split()]) == 130


@pytest.mark.parametrize("data", ["photos", "photos.zip"])
def test_fit_lists_suspect_labels_and_duplicates(data, capsys):
    write_photos("photos", 12)
    shutil.move("photos/007/0.jpg", "photos/=1+1/wrong.jpg")
    shutil.copy("photos/007/1.jpg", "photos/007/copy.jpg")
    shutil.make_archive("photos", "zip", "photos")
    contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert main(["fit", data, *FIT_OPTIONS]) == 0
    assert "Saved model-labels.csv and model-labels.png" in capsys.readouterr().out

    table = pd.read_csv("model-labels.csv", dtype={"given_label": str, "predicted_label": str})
    first_row = table.loc[0, ["path", "given_label", "predicted_label", "is_issue"]]
    assert first_row.tolist() == [f"{data}/=1+1/wrong.jpg", "'=1+1", "007", True]
    assert len(table) == 37 and table["label_quality"].is_monotonic_increasing
    groups = table.set_index("path")["duplicate_group"]
    assert groups[f"{data}/007/1.jpg"] == groups[f"{data}/007/copy.jpg"] >= 1 and groups.isna().any()
    assert Image.open("model-labels.png").width > 300
    assert {path: path.read_bytes() for path in contents} == contents


def test_fit_replaces_neither_an_edited_csv_nor_a_users_image():
    write_photos("photos")
    Path("model-labels.png").write_text("mine")
    for _ in range(2):
        assert main(["fit", "photos", *FIT_OPTIONS]) == 0
    assert [path.name for path in Path().glob("*.csv")] == ["model-labels.csv"]
    original = Path("model-labels.csv").read_bytes()
    Path("model-labels.csv").write_bytes(edited := original.replace(b"007", b"008", 1))
    assert main(["fit", "photos", *FIT_OPTIONS]) == 0
    assert Path("model-labels.csv").read_bytes() == edited and Path("model-labels.1.csv").read_bytes() == original
    assert Path("model-labels.png").read_text() == "mine" and Image.open("model-labels.1.png").width > 300
