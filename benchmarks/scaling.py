"""How time and memory grow with epochs, runs, samples and the size of a store.

Usage: python benchmarks/scaling.py
"""

import os
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from measuring import describe_hardware, get_peak_megabytes, make_images, measure_seconds, run_in_new_process

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._storage.records import CandidateRecord, Manifest, RunRecord, RunResult
from skdd._storage.store import Store


def make_source():
    """Return an untrained ResNet-18 of width 16, to use as `source_weights`."""
    return TransferClassifier(width=16, epochs=0, device="cpu").fit(*make_images(40)[:2])


def measure_late_epochs():
    """Report the time of the first and the last epochs of a long head-only fit."""
    # Steps this small gain nothing from a second thread, and its scheduling varies their time by a quarter.
    torch.set_num_threads(1)
    X, y, X_val, y_val = make_images(320, 1000)
    estimator = TransferClassifier("resnet18", make_source(), 5, 8000, verbose=False)
    seconds = estimator.fit(X, y, X_val=X_val, y_val=y_val).history_["seconds"]
    early, late = 1e3 * seconds[9:809].median(), 1e3 * seconds[-800:].median()
    return f"epochs 10-809 take {early:.2f} ms each, and the last 800 of 8,000 take {late:.2f} ms"


def measure_many_runs(repeats):
    """Report the time and peak memory of a sweep of five levels with `repeats` runs each."""
    X, y, X_val, y_val = make_images(160, 160)
    estimator = TransferClassifier("resnet18", make_source(), epochs=1, augment="crop_flip")
    curve = DoubleDescentCurve(estimator, {"freeze_level": range(1, 6)}, repeats=repeats, verbose=False)
    seconds = measure_seconds(lambda: curve.fit(X, y, X_val=X_val, y_val=y_val))
    return f"{5 * repeats} runs: {seconds:.1f} s, peak {get_peak_megabytes():.0f} MB"


def measure_many_samples(sample_count, level):
    """Report the time and additional memory of one epoch on `sample_count` images."""
    estimator = TransferClassifier(
        "resnet18", make_source(), level, 1, batch_size=128, augment="crop_flip", verbose=False
    )
    X, y, *_ = make_images(sample_count)
    initial_megabytes = get_peak_megabytes()
    seconds = measure_seconds(lambda: estimator.fit(X, y))
    added_megabytes = get_peak_megabytes() - initial_megabytes
    description = f"level {level}, {sample_count:,} images ({X.nbytes / 1e6:.0f} MB)"
    return f"{description}: {seconds:.1f} s, {added_megabytes:.0f} MB more"


def measure_run_in_store(stored_run_count):
    """Report the time of a sweep of a single one-epoch run, in a store of `stored_run_count` other runs."""
    X, y, X_val, y_val = make_images(40, 40, size_pixels=8)
    with tempfile.TemporaryDirectory() as directory:
        learning_rates = iter(np.geomspace(1e-4, 1e-2, 22))

        def run_sweep():
            curve = DoubleDescentCurve(
                TransferClassifier("mlp", epochs=1, width=8), {"lr": [next(learning_rates)]}, store=directory
            )
            curve.fit(X, y, X_val=X_val, y_val=y_val)

        run_sweep()
        for path in [*Path(directory).glob("curves/*"), *Path(directory).glob("checkpoints/*")]:
            for i in range(stored_run_count):
                os.link(path, path.with_name(f"{i:032x}{path.name[32:]}"))
        return f"a run in a store of {stored_run_count:,}: {1e3 * measure_seconds(run_sweep, 21):.1f} ms"


def write_large_store(directory):
    """Write 500 simulated runs of 8,000 epochs: 5 levels, 5 sizes, 4 noise rates and 5 repeats."""
    store, rng, epochs = Store(Path(directory)), np.random.default_rng(0), np.arange(1, 8001)
    grid = pd.MultiIndex.from_product([range(5), [250, 500, 1000, 2000, 4000], [0, 0.1, 0.2, 0.4]])
    keys = ["freeze_level", "train_size", "label_noise"]
    candidates = [CandidateRecord(dict(zip(keys, values, strict=True)), {}, 8000, 1) for values in grid]
    runs = [RunRecord(i, i // 5, i % 5, 0, f"{i:032x}") for i in range(500)]
    store.write_manifest(Manifest(keys, 4000, candidates, runs))
    for run in runs:
        level, size, noise = grid[run.candidate]
        t = epochs / (size / 50 * (1 + level))
        train = np.exp(-t)
        val = 0.5 + 0.3 / (1 + 5 * t) + 0.1 * noise * np.exp(-(np.log(t / 3) ** 2)) + rng.normal(0, 0.003, 8000)
        columns = {"train_loss": train, "train_error": train, "val_loss": val, "val_error": val, "seconds": 0.1}
        store.write(run.key, 8000, RunResult(pd.DataFrame({"epoch": epochs} | columns), 1000))


def measure_large_store(directory):
    """Report the time and peak memory of loading, summarizing and plotting the store in `directory`."""

    def load_and_plot():
        curve = DoubleDescentCurve.load(directory)
        repr(curve.summary()), repr(curve.summary("freeze_level"))
        curve.plot().figure_.savefig(Path(directory) / "plot.png")

    plt.switch_backend("agg")
    seconds, megabytes = measure_seconds(load_and_plot), get_peak_megabytes()
    return f"500 runs of 8,000 epochs loaded, summarized and plotted: {seconds:.1f} s, peak {megabytes:.0f} MB"


if __name__ == "__main__":
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as directory:
        write_large_store(directory)
        cases = [
            (measure_large_store, directory),
            (measure_late_epochs,),
            (measure_many_runs, 2),
            (measure_many_runs, 20),
        ]
        cases += [(measure_run_in_store, 0), (measure_run_in_store, 20_000)]
        for case in cases + [
            (measure_many_samples, sample_count, level) for level in (0, 4) for sample_count in (3000, 30_000)
        ]:
            print(run_in_new_process(*case), flush=True)
