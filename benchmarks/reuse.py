"""The cost of running a finished sweep again, which verifies a user-defined module and then reuses every run.

Usage: python benchmarks/reuse.py
"""

import tempfile
import time

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from skdd import DoubleDescentCurve, TransferClassifier

GRID = {"freeze_level": [0, 1], "lr": np.geomspace(1e-4, 1e-2, 10), "train_size": [100]}
REPEAT_COUNT, EPOCH_COUNT = 5, 100


class UserModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 32), nn.Linear(32, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu())


def time_sweep(store):
    """Run the sweep, and return the number of runs trained, and the CPU seconds."""
    torch.manual_seed(0)
    X, y = load_digits(return_X_y=True)
    estimator = TransferClassifier(UserModule(), epochs=EPOCH_COUNT, device="cpu")
    start_time = time.process_time()
    curve = DoubleDescentCurve(estimator, GRID, repeats=REPEAT_COUNT, store=store, verbose=False).fit(X, y)
    return curve.n_runs_trained_, time.process_time() - start_time


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        (first_count, first_seconds), (second_count, second_seconds) = time_sweep(directory), time_sweep(directory)
    print(f"First call: {first_count} runs trained in {first_seconds:.1f} s.")
    print(f"Second call: {second_count} in {second_seconds:.2f} s, 1/{first_seconds / second_seconds:.0f} of that.")
