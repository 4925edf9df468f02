import os
import runpy
from pathlib import Path
from types import SimpleNamespace

# One thread per test process. A sweep's worker processes then have the same thread count as their parent.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import call_before_each_epoch
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_digits

from skdd import TransferClassifier

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_modules_and_close_figures():
    torch.manual_seed(0)
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def digits():
    """uint8 8x8 images with three distinct channels, and their labels."""
    data = load_digits()
    gray = np.rint(data.images * 255 / 16).astype(np.uint8)
    X = np.stack([gray, gray // 2, 255 - gray], axis=-1)
    X.flags.writeable = False
    return X, data.target


@pytest.fixture(scope="session")
def source(digits):
    """A small ResNet-18 fitted on the digits 0-4."""
    X, y = digits
    return TransferClassifier(width=4, epochs=3, lr=1e-2, device="cpu").fit(X[y < 5][:400], y[y < 5][:400])


@pytest.fixture(scope="session")
def target(digits):
    """(X, y, X_val, y_val) of the digits 5-9, with 70 training and 80 validation samples."""
    X, y = digits
    X, y = X[y >= 5], y[y >= 5]
    return X[:70], y[:70], X[70:150], y[70:150]


@pytest.fixture(scope="session")
def reference():
    """The directory of real images, checkpoints and curves."""
    if not os.environ.get("SKDD_TEST_DATA"):
        pytest.skip("SKDD_TEST_DATA does not name the directory of reference data")
    return Path(os.environ["SKDD_TEST_DATA"])


@pytest.fixture(scope="session")
def reference_module(reference):
    """A function that executes a Python file in the reference directory and returns its namespace."""
    return lambda name: SimpleNamespace(**runpy.run_path(str(reference / name)))


@pytest.fixture
def epochs_trained():
    """The zero-based index of each epoch that is trained during the test."""
    epoch_indices = []
    with call_before_each_epoch(lambda run: epoch_indices.append(run.epoch)):
        yield epoch_indices


@pytest.fixture(scope="session")
def rows(target):
    """The `target` fixture with each image flattened to 192 features in [0, 1]."""
    return tuple(array.reshape(len(array), -1) / 255 if array.ndim > 1 else array for array in target)
