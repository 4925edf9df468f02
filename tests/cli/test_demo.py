"""`skdd demo`. benchmarks/demo_seeds.py measures how often the full-length demo shows the peak."""

import re

import pytest
from PIL import Image

from skdd._cli import demo, main


@pytest.fixture(autouse=True)
def _use_small_source_and_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "_N_SOURCE", 200)


def run_demo(capsys, *options):
    assert main(["demo", *options]) == 0
    return capsys.readouterr().out


def test_short_run_is_reproducible_and_reports_no_peak(capsys):
    first, repeated, reseeded = (run_demo(capsys, "--epochs", "2", "--seed", seed) for seed in "001")
    assert first == repeated != reseeded and len(first.splitlines()) <= 25
    assert re.findall(r"^ +([\d.]+) +[\d,]+ ", first, re.MULTILINE) == ["5", "4.75", "4.5", "4", "3", "0"]
    assert "At no level" in first and "No double descent" in first and "<-" not in first
    assert Image.open("skdd-demo.png").width > 1000


def test_no_threshold_is_crossed_if_all_levels_interpolate(capsys):
    printed = run_demo(capsys, "--epochs", "40", "--levels", "2", "3")
    assert "At every level" in printed and "No double descent" in printed


@pytest.mark.parametrize(
    "options", [["--out", "."], ["--epochs", "0"], ["--levels", "6"]], ids=lambda options: options[0]
)
def test_invalid_option_fails_before_any_training(options, capsys):
    assert main(["demo", *options]) == 1
    out, err = capsys.readouterr()
    assert options[0] in err and not out
