"""Compare each of a progress bar's estimates of the remaining time with the actual remaining time.

Usage: python benchmarks/time_left.py
"""

import io
import re
import tempfile
import time
from contextlib import redirect_stderr

import numpy as np
from measuring import describe_hardware, make_images

from skdd import DoubleDescentCurve, TransferClassifier


class EstimateRecorder(io.StringIO):
    """A text stream that records each remaining time in a progress bar's output, with a timestamp."""

    def __init__(self):
        super().__init__()
        self.estimates = []

    def write(self, text):
        for remaining in re.findall(r"<([\d:]+)", text):
            seconds = sum(int(part) * 60**i for i, part in enumerate(remaining.split(":")[::-1]))
            self.estimates.append((time.monotonic(), seconds))


def report_estimate_accuracy(name, model, train_count, size_pixels):
    """Fit `model`, and print the ratios of the estimated to the actual remaining time."""
    X, y, X_val, y_val = make_images(train_count, 300, 10, size_pixels)
    start_time = time.monotonic()
    with redirect_stderr(EstimateRecorder()) as recorder:
        model.fit(X, y, X_val=X_val, y_val=y_val)
    end_time = time.monotonic()
    # The bar has a resolution of one second, so exclude the last three.
    ratios = np.array(
        [remaining / (end_time - timestamp) for timestamp, remaining in recorder.estimates if end_time - timestamp > 3]
    )
    delay = recorder.estimates[0][0] - start_time
    print(
        f"{name}: {end_time - start_time:.0f} s; first shown after {delay:.0f} s, at {ratios[0]:.2f} times the actual "
        f"time; then from {ratios.min():.2f} to {ratios.max():.2f}",
        flush=True,
    )


if __name__ == "__main__":
    print(describe_hardware())
    source = TransferClassifier(width=16, epochs=0, device="cpu").fit(*make_images(40, 0, 10, 8)[:2])
    grid = {"width": [2, 4, 8, 32], "train_size": [50, 400], "lr": [1e-3, 1e-4]}
    report_estimate_accuracy(
        "widths and sizes", DoubleDescentCurve(TransferClassifier(epochs=10, device="cpu"), grid), 400, 8
    )
    with tempfile.TemporaryDirectory() as store:
        model = TransferClassifier(source_weights=source, epochs=15, eval_every="log", device="cpu")
        curve = DoubleDescentCurve(model, {"freeze_level": range(6)}, repeats=2, store=store)
        report_estimate_accuracy("levels and repeats", curve, 100, 8)
        report_estimate_accuracy("the same, extended", curve.set_params(estimator__epochs=40), 100, 8)
    model = TransferClassifier(source_weights=source, freeze_level=5, epochs=2500, augment="crop_flip", device="cpu")
    report_estimate_accuracy("a head, while its augmented features are cached", model, 100, 32)
