"""Time skdd's public API, at its default settings, beside an expert's script and inference runtimes, on equal work.

Usage: python benchmarks/speed.py [--device cpu|cuda] [--only TEXT...] [--without TEXT...] [--rounds N]
                                  [--quick] [--held-out]

--only and --without choose rows by a part of their name, which is that of the workload and the method.
--rounds is the number of measurements of each row. By default a row has up to three, and a slow one fewer.
--quick runs only the first workload, uncompiled, and the short calls. It downloads nothing.
--held-out runs other sizes and widths, on which no constant was tuned.
The rows for `predict` on a CPU need onnx, onnxruntime and openvino.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import peers
import torch
from measuring import (
    describe_hardware,
    get_peak_megabytes,
    make_images,
    measure_seconds,
    run_in_new_process,
    run_on_each_core,
)

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._utils.compat import has_cpu_bf16
from skdd.backbones import freeze_levels


class Workload(NamedTuple):
    """A network, a data size and the freeze levels to train."""

    backbone: str
    train_count: int
    batch_size: int
    width: int | None = None
    val_count: int = 4000
    size_pixels: int = 32
    #: None is all integer levels. A single level is measured with `fit`, without a sweep.
    levels: tuple[float, ...] | None = None
    epochs: int = 4

    def __str__(self):
        name = self.backbone + (f" width {self.width}" if self.width else "")
        kind = "all levels" if self.levels is None else "one fit" if len(self.levels) == 1 else "fine levels"
        return f"{kind}, {name}, {self.size_pixels} pixels, n={self.train_count}"

    @property
    def augment(self):
        """Whether to crop and flip. The 8-pixel digits are not augmented."""
        return self.size_pixels > 8

    def make_data(self):
        return make_images(self.train_count, self.val_count, 10, self.size_pixels)

    def make_estimator(self, device, **settings):
        """Return an estimator for this workload, with an untrained network as its source."""
        source = TransferClassifier(self.backbone, width=self.width, epochs=0, normalize=(0.47, 0.26), device="cpu")
        source.fit(*make_images(10, 0, 10, self.size_pixels)[:2])
        defaults = {"batch_size": self.batch_size, "lr": peers.LR, "augment": "crop_flip" if self.augment else None}
        return TransferClassifier(self.backbone, source, device=device, verbose=False, **defaults | settings)


BACKBONES = ("resnet18", "vit", "densenet121")
SMALL, LARGE = Workload("resnet18", 320, 32, 16, 1000), Workload("timm/resnet18", 64, 16, None, 32, 224, epochs=3)
WORKLOADS = {
    "cpu": [
        SMALL,
        Workload("resnet18", 2000, 128, 16, 1000, epochs=3),
        Workload("vit", 320, 32, 64, 1000),
        Workload("densenet121", 160, 32, 4, 250),
        # Digits: integer levels, and the sweep of `skdd demo`.
        Workload("resnet18", 300, 64, 8, 596, 8, epochs=30),
        Workload("resnet18", 200, 100, 16, 1000, 8, (0, 3, 4, 4.5, 4.75, 5), epochs=30),
        LARGE,
        SMALL._replace(levels=(0,), epochs=6),
    ],
    "cuda": [
        *(Workload(name, 640, 32) for name in BACKBONES),
        Workload("resnet18", 4000, 128),
        *(Workload(name, 640, 32, levels=(0,)) for name in BACKBONES),
        Workload("timm/resnet18", 640, 64, None, 640, 224, (0,)),
    ],
}
HELD_OUT = [
    Workload("resnet18", 150, 16, 40, 200, 24, epochs=3),
    Workload("resnet18", 700, 64, 6, 500, 16, epochs=6),
    Workload("vit", 200, 50, 128, 300, 16),
    Workload("densenet121", 100, 25, 12, 100, 16, epochs=3),
    Workload("resnet18", 100, 20, 24, 100, 48, (0,)),
]
# Results are medians over up to MAX_ROUND_COUNT rounds. No new round starts after the timeout.
MAX_ROUND_COUNT, ROUNDS_TIMEOUT_SECONDS = 3, 80
ON_EACH_CORE = ", a process on each core"


def get_baseline_methods(device):
    """Return the script's precisions on `device`. A CPU with bf16 gets both: the faster depends on the network."""
    return ["script, bf16"] * (device == "cuda" or has_cpu_bf16()) + ["script, float32"] * (device == "cpu")


def get_baseline_trainer(method):
    """Return the training script, with the options that the name `method` contains."""
    return partial(peers.train_baseline, use_bf16="bf16" in method, use_compile="compiled" in method)


def measure_training(method, workload, device):
    """Return the start-up seconds, the milliseconds of an epoch summed over the levels, and the peak memory."""
    X, y, X_val, y_val = data = workload.make_data()
    levels = workload.levels or freeze_levels(workload.backbone)
    # On a GPU, skdd times eight epochs together. compile="auto" compiles only far longer runs.
    epochs = (25 if "skdd" in method else 6) if device == "cuda" else workload.epochs
    if "skdd" in method:
        estimator = workload.make_estimator(device, epochs=epochs, compile="compiled" in method or "auto")
        model = DoubleDescentCurve(estimator, {"freeze_level": levels}, devices=device, verbose=False)
        model = model if len(levels) > 1 else estimator
        wall_seconds = measure_seconds(lambda: model.fit(X, y, X_val=X_val, y_val=y_val))
        seconds = (model.results_ if len(levels) > 1 else model.history_).groupby("epoch")["seconds"].sum().to_numpy()
    else:
        baseline_estimator = workload.make_estimator("cpu", epochs=0)
        modules = [baseline_estimator.set_params(freeze_level=level).fit(X[:10], y[:10]).module_ for level in levels]
        start_time, settings = time.perf_counter(), (workload.batch_size, epochs, device, workload.augment)
        seconds = np.sum([get_baseline_trainer(method)(modules.pop(), data, *settings) for _ in levels], axis=0)
        wall_seconds = time.perf_counter() - start_time
    epoch_seconds = np.median(seconds[1:])
    return {
        "start-up s": max(0, wall_seconds - epochs * epoch_seconds),
        "ms": 1e3 * epoch_seconds,
        "peak MB": get_peak_megabytes(device),
    }


def measure_training_in_subprocess(method, *arguments):
    """Call `measure_training` in a new process, or in one per core if `method` says so."""
    if not method.endswith(ON_EACH_CORE):
        return run_in_new_process(measure_training, method, *arguments)
    # Each process does all of the work, so dividing it among them would divide the time by their count.
    process_results = pd.DataFrame(run_on_each_core(measure_training, method, *arguments))
    return process_results.mean().to_dict() | {"ms": process_results["ms"].mean() / len(process_results)}


def measure_short_fit(method, device):
    """Return the milliseconds of a first fit of five epochs, including its start-up."""
    workload = Workload("resnet18", 640, 32, None if device == "cuda" else 16, 1000)
    X, y, X_val, y_val = data = workload.make_data()
    estimator = workload.make_estimator(device, epochs=5)
    if method == "skdd":
        return 1e3 * measure_seconds(lambda: estimator.fit(X, y, X_val=X_val, y_val=y_val))
    train = get_baseline_trainer(method)
    return 1e3 * measure_seconds(lambda: train(estimator.source_weights.module_, data, 32, 5, device))


def measure_prediction(method, workload, image_count, device):
    """Return the milliseconds to predict `image_count` images.

    For one image, also time the first call, and the first call after an epoch of training.
    """
    X = make_images(image_count, 0, 10, workload.size_pixels)[0]
    model = workload.make_estimator(device, epochs=0).fit(*workload.make_data()[:2])
    predict = partial(model.predict, X) if method == "skdd" else peers.build_predictor(method, model.module_, X)
    if image_count == 1:
        timings = {"first call ms": 1e3 * measure_seconds(predict), "ms": 1e3 * measure_seconds(predict, 100)}
        model.set_params(epochs=1).fit(*workload.make_data()[:2])
        return timings | {"after training ms": 1e3 * measure_seconds(predict)}
    return {
        "ms": 1e3 * measure_seconds(predict, 3 if workload.size_pixels == 32 else 1),
        "peak MB": get_peak_megabytes(device),
    }


def contains_any(name, substrings):
    return any(substring in name for substring in substrings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(WORKLOADS), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--without", nargs="+", default=[])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--held-out", action="store_true")
    device, only, without, rounds, quick, held_out = vars(parser.parse_args()).values()
    print(describe_hardware(device), flush=True)
    rows = []

    def run_rounds(name, methods, measure):
        """Append a row for each method and round. The methods alternate, since a shared CPU's speed drifts."""
        start_time, names = time.perf_counter(), {method: f"{name}, {method}" for method in methods}
        methods = [
            method
            for method in methods
            if contains_any(names[method], only) and not contains_any(names[method], without)
        ]
        for round_index in range(rounds or (1 if quick or device == "cuda" else MAX_ROUND_COUNT)):
            for method in methods:
                rows.append({"workload": name, "round": round_index, "method": method} | measure(method))
                print(f"  {names[method]}: {rows[-1]['ms']:.1f} ms", flush=True)
            if not rounds and time.perf_counter() - start_time > ROUNDS_TIMEOUT_SECONDS:
                break

    for workload in HELD_OUT if held_out else WORKLOADS[device][: 1 if quick else None]:
        methods = ["skdd", *get_baseline_methods(device)]
        if device == "cuda" and not quick:
            methods += [f"{method}, compiled" for method in methods]
        elif workload == SMALL and not quick:
            methods.append(methods[1] + ON_EACH_CORE)
        run_rounds(
            str(workload),
            methods,
            lambda method, workload=workload: measure_training_in_subprocess(method, workload, device),
        )
    if not held_out:
        run_rounds(
            "a 5-epoch fit",
            ["skdd", *get_baseline_methods(device)],
            lambda method: {"ms": run_in_new_process(measure_short_fit, method, device)},
        )
        runtimes = ["ONNX Runtime", "OpenVINO"] if device == "cpu" and not quick else []
        for workload, image_count in [(SMALL, 1), (SMALL, 4096), (LARGE, 1), (LARGE, 2048)][: 2 if quick else None]:
            measure = partial(
                run_in_new_process,
                partial(measure_prediction, workload=workload, image_count=image_count, device=device),
            )
            run_rounds(
                f"predict {image_count} at {workload.size_pixels} pixels",
                ["skdd", *runtimes * (image_count > 1)],
                measure,
            )

    if not rows:
        raise SystemExit(f"No row matches --only {only} and --without {without}.")
    table = pd.DataFrame(rows)
    table["times skdd's"] = table["ms"] / table.groupby(["workload", "round"])["ms"].transform("first")
    table = table.groupby(["workload", "method"], sort=False).median().drop(columns="round").reset_index()
    print(table.round(2).to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
