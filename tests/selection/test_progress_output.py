"""What a search prints: one bar on a terminal, a few lines in a file, and nothing with verbose=False."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from skdd import TransferClassifier, TransferClassifierCV
from skdd._utils import progress


def fit_search(verbose):
    X, y = load_digits(return_X_y=True)
    # The duplicates cause a notice.
    indices = np.r_[:80, :5]
    return TransferClassifierCV("mlp", max_epochs=6, device="cpu", verbose=verbose).fit(X[indices], y[indices])


def test_search_shows_one_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit_search(True)
    lines = [line for line in capsys.readouterr().err.split("\n") if "%|" in line]
    states = lines[-1].split("\r")
    assert "fit: 100%" in states[-1] and sum("100%" in line for line in lines) == 1
    assert all(state.startswith("fit: ") for line in lines for state in line.split("\r") if "%|" in state)


def test_search_is_silent_without_verbose(capfd):
    fit_search(False)
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize("epochs", [30, 120])
def test_redirected_output_gets_few_lines(epochs, capsys, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    X, y = load_digits(return_X_y=True)
    TransferClassifier("mlp", width=4, epochs=epochs, device="cpu", verbose=True).fit(X[:20], y[:20])
    stderr = capsys.readouterr().err
    assert "\r" not in stderr and 4 <= len(stderr.splitlines()) <= 10
    assert f" 0/{epochs} " in stderr and f" {epochs}/{epochs} " in stderr.splitlines()[-1]
