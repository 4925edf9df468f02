"""The tasks on which searches and refined sweeps are compared with full grids, and a resumable timer.

Real images, their source networks and the printed digits come from the directory named by SKDD_TEST_DATA.
"""

import json
import os
import runpy
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from skdd import TransferClassifier

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
NOISE_GRID = {"label_noise": [0.2]}


@dataclass(frozen=True)
class Task:
    """An estimator, its data, and the parameter along which the threshold is located."""

    estimator: Any
    #: X, y, X_val and y_val.
    data: tuple
    param_name: str
    param_range: list


def get_data_directory():
    if not os.environ.get("SKDD_TEST_DATA"):
        raise SystemExit("Set SKDD_TEST_DATA to the directory of reference data.")
    return Path(os.environ["SKDD_TEST_DATA"])


def load_digit_split(train_count, val_count):
    """Return X, y, X_val and y_val from scikit-learn's digits, as uint8."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    X, y = np.rint(data.images[order] * 255 / 16).astype(np.uint8), data.target[order]
    return X[:train_count], y[:train_count], X[-val_count:], y[-val_count:]


def load_cifar10_split(train_count, val_count):
    load_images = runpy.run_path(str(get_data_directory() / "data/sheets.py"))["load"]
    return *load_images("cifar10", "train", train_count), *load_images("cifar10", "test", val_count)


@cache
def train_printed_source(directory, backbone, width):
    """Train a network on printed digits and return its path. An existing file is reused, so a restart resumes."""
    path = directory / f"printed-{backbone}-{width}.safetensors"
    if not path.exists():
        X, y = runpy.run_path(str(get_data_directory() / "data/printed.py"))["printed"](4000)
        TransferClassifier(backbone, width=width, epochs=8, lr=1e-3, eval_every=8).fit(X, y).save(path)
    return path


def make_digit_estimator(directory, backbone, width, **settings):
    """Return an estimator that transfers from printed digits."""
    source = train_printed_source(directory, backbone, width)
    return TransferClassifier(backbone, source, **{"lr": 3e-3, "batch_size": 100, "epochs": 300} | settings)


def make_image_estimator(**settings):
    """Return a ResNet-18 estimator that transfers from Tiny ImageNet."""
    source = get_data_directory() / "checkpoints/resnet18_w16_tiny40.safetensors"
    defaults = {"lr": 5e-4, "batch_size": 128, "augment": "crop_flip", "epochs": 600, "normalize": (0.47, 0.26)}
    return TransferClassifier("resnet18", source, **defaults | settings)


def make_scratch_estimator(backbone, **settings):
    """Return an estimator without source weights."""
    return TransferClassifier(backbone, **{"lr": 3e-3, "batch_size": 100, "epochs": 300} | settings)


def make_range(first, last, step):
    """Return the values from `first` to `last` inclusive, in the type of `step`."""
    return np.arange(first, last + step / 2, step).astype(type(step)).tolist()


# Every level that freezes a distinct set of layers. The first stage is one layer, so its fractions equal level 0.
QUARTER_LEVELS, HALF_LEVELS = [0.0, *make_range(1, 5, 0.25)], [0.0, *make_range(1, 7, 0.5)]
# The grid validates on a quarter as many samples as it trains on, as it does when it holds them out itself. The
# ResNet's levels also serve to show a peak, which takes more validation samples, so they are evaluated less often.
TASKS = {
    "digits-mlp-widths": lambda _: Task(
        make_scratch_estimator("mlp"), load_digit_split(300, 75), "width", make_range(2, 64, 2)
    ),
    "digits-mlp-sizes": lambda _: Task(
        make_scratch_estimator("mlp", width=16), load_digit_split(800, 200), "train_size", make_range(25, 800, 25)
    ),
    "digits-resnet-levels": lambda directory: Task(
        make_digit_estimator(directory, "resnet18", 16, epochs=400, eval_every=20),
        load_digit_split(300, 1000),
        "freeze_level",
        QUARTER_LEVELS,
    ),
    "digits-resnet-widths": lambda _: Task(
        make_scratch_estimator("resnet18", epochs=40), load_digit_split(200, 50), "width", make_range(1, 16, 1)
    ),
    "digits-resnet-sizes": lambda directory: Task(
        make_digit_estimator(directory, "resnet18", 16, freeze_level=4.75),
        load_digit_split(500, 125),
        "train_size",
        make_range(25, 500, 25),
    ),
    "digits-vit-levels": lambda directory: Task(
        make_digit_estimator(directory, "vit", 32), load_digit_split(200, 50), "freeze_level", HALF_LEVELS
    ),
    "digits-vit-sizes": lambda directory: Task(
        make_digit_estimator(directory, "vit", 32, freeze_level=6.5),
        load_digit_split(500, 125),
        "train_size",
        make_range(25, 500, 25),
    ),
    "images-resnet-levels": lambda _: Task(
        make_image_estimator(eval_every=20), load_cifar10_split(1000, 2000), "freeze_level", QUARTER_LEVELS
    ),
    "images-mlp-widths": lambda _: Task(
        make_scratch_estimator("mlp", lr=1e-3), load_cifar10_split(1000, 250), "width", make_range(2, 64, 2)
    ),
    "images-mlp-sizes": lambda _: Task(
        make_scratch_estimator("mlp", lr=1e-3, width=8),
        load_cifar10_split(2000, 500),
        "train_size",
        make_range(100, 2000, 100),
    ),
}


def load_or_compute(path, compute):
    """Return the JSON value cached at `path`. If there is none, call `compute` and cache its result."""
    if not path.exists():
        _write_json(path, compute())
    return json.loads(path.read_text())


@contextmanager
def track_elapsed_time(path, clock):
    """Yield a function that returns the elapsed seconds, including those that interrupted calls saved at `path`."""
    start_time, stop_event = CLOCKS[clock]() - (json.loads(path.read_text()) if path.exists() else 0), threading.Event()

    def get_elapsed_seconds():
        return CLOCKS[clock]() - start_time

    def save_periodically():
        while not stop_event.wait(5):
            _write_json(path, get_elapsed_seconds())

    threading.Thread(target=save_periodically, daemon=True).start()
    try:
        yield get_elapsed_seconds
    finally:
        stop_event.set()


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(value))
    path.with_suffix(".partial").replace(path)
