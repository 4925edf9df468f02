"""Commands replace only their own files, and finish even if stdout or stderr is unusable."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from PIL import Image, PngImagePlugin

from skdd import TransferClassifier
from skdd._cli import demo, main
from skdd.plot import save_figure

FIT_ARGUMENTS = ["fit", "photos", "--backbone", "mlp", "--weights", "none", "--device", "cpu", "--time-limit", "0"]


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for label, gray_level in (("dark", 20), ("weiß", 200)):
        Path("photos", label).mkdir(parents=True)
        for index in range(4):
            Image.new("L", (4, 4), gray_level + index).save(f"photos/{label}/{index}.png")
    for name, axis in (("first", "epoch"), ("second", "epoch"), ("steps", "step")):
        Path(f"{name}.csv").write_text(f"{axis},val_loss\n1,0.9\n2,0.7\n3,0.6\n")


def list_figures(directory="."):
    return {path.name for path in Path(directory).glob("*.png")}


def test_fit_keeps_a_users_image_and_replaces_its_own_plot(capsys):
    shutil.copy("photos/dark/0.png", "cat.png")
    for _ in range(2):
        assert main([*FIT_ARGUMENTS, "--out", "cat.safetensors"]) == 0
        assert "cat.safetensors and cat.1.png" in capsys.readouterr().out
    assert Path("cat.png").read_bytes() == Path("photos/dark/0.png").read_bytes()
    assert list_figures() == {"cat.png", "cat.1.png", "cat-labels.png"}


def test_report_keeps_figures_that_it_did_not_write():
    assert main(["report", "steps.csv", "--out", "."]) == 0 and list_figures() == {"along-step.png"}
    assert main(["report", "first.csv", "--out", "."]) == 0
    shutil.copy("along-epoch.png", "along-copy.png")
    with Image.open("along-epoch.png") as image:
        # An image editor may preserve the metadata.
        metadata = PngImagePlugin.PngInfo()
        for field, text in image.text.items():
            metadata.add_text(field, text)
        image.rotate(180).save("along-epoch.png", pnginfo=metadata)
    Path("map-notes.png").write_text("not an image")
    save_figure(plt.figure(), Path("model.png"))
    expected = {name: Path(name).read_bytes() for name in list_figures() - {"along-step.png"}}

    assert main(["report", "second.csv", "--out", "."]) == 0
    assert list_figures() == {*expected, "along-epoch.1.png"}
    assert {name: Path(name).read_bytes() for name in expected} == expected


def test_demo_replaces_a_users_file_only_if_it_is_named(monkeypatch):
    monkeypatch.setattr(demo, "_N_SOURCE", 20)
    command = ["demo", "--epochs", "2", "--levels", "4", "5"]
    Path("skdd-demo.png").write_text("mine")
    assert main(command) == 0 and Path("skdd-demo.png").read_text() == "mine"
    assert main([*command, "--out", "skdd-demo.png"]) == 0 and Image.open("skdd-demo.png").width > 1000


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (FIT_ARGUMENTS, "model-runs/sweep.json"),
        ([*FIT_ARGUMENTS, "--store", "."], "sweep.json"),
        (["paper", "source-size", "--scale", "smoke", "--out", "."], "runs/sweep.json"),
        (["fit", "labels.csv", "--out", "labels.csv"], "labels.csv"),
        (["predict", "model.safetensors", "photos", "--out", "model.safetensors"], "model.safetensors"),
    ],
)
def test_command_refuses_to_replace_an_input_or_a_users_file(arguments, path, capsys):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("{}")
    assert main(arguments) == 1 and Path(path).name in capsys.readouterr().err
    assert Path(path).read_text() == "{}"


def test_fit_finishes_if_its_pipe_is_closed():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with os.fdopen(write_descriptor) as pipe:
        process = subprocess.run(
            [sys.executable, "-m", "skdd", *FIT_ARGUMENTS], stdout=pipe, stderr=pipe, env=environment
        )
    assert process.returncode == 0 and list_figures() == {"model.png", "model-labels.png"}
    assert TransferClassifier.load("model.safetensors").classes_.tolist() == ["dark", "weiß"]


@pytest.mark.parametrize("stream", [None, io.TextIOWrapper(io.BytesIO(), "ascii")], ids=["missing", "ascii"])
def test_commands_finish_without_a_usable_console(stream, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    for arguments in (FIT_ARGUMENTS, ["predict", "model.safetensors", "photos"], ["report", "first.csv", "--out", "."]):
        assert main(arguments) == 0
    assert list_figures() == {"model.png", "model-labels.png", "along-epoch.png"}
    assert "weiß" in Path("predictions.csv").read_text("utf-8")


def test_fit_writes_all_files_before_it_prints(monkeypatch):
    file_states = set()

    class FileStateRecorder(io.StringIO):
        def write(self, text):
            file_states.add(tuple(Path(f"model.{suffix}").exists() for suffix in ("safetensors", "png", "pt2")))

    monkeypatch.setattr(sys, "stdout", FileStateRecorder())
    assert main([*FIT_ARGUMENTS, "--export", "model.pt2"]) == 0 and file_states == {(True, True, True)}
