"""Time each feature that has no benchmark of its own, on a small and a large input, beside a plain way to do its job.

Usage: python benchmarks/features.py [--rounds N] [--only TEXT...]

A peer usually does less: it gives no intervals, verdicts or checks. Rows that start with "skdd" are whole commands.
docs/speed.md lists the benchmarks of the other features.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from jpeg_files import PREDICT_SCRIPT, make_estimator
from matplotlib.figure import Figure
from measuring import describe_hardware, make_images, measure_seconds
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.metrics import classification_report
from torchvision import transforms
from torchvision.datasets import ImageFolder

from skdd import DoubleDescentCurve, TransferClassifier
from skdd.analysis import compare_curves
from skdd.datasets import list_image_folder, load_image_folder

REPORT_SCRIPT = """
import sys, pandas, matplotlib.pyplot as plt
for path in sys.argv[2:]:
    plt.plot("epoch", "val_error", data=pandas.read_csv(path))
plt.savefig(sys.argv[1])
"""


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def list_model_features(directory, scale):
    """Yield the name, skdd's call and the peer's call for the methods of a fitted estimator."""
    X, y, _, _ = make_images(200 * scale, 0, 10)
    model = TransferClassifier("resnet18", width=8 if scale == 1 else 24, epochs=0, device="cpu").fit(X[:50], y[:50])
    module, inputs, path = model.module_, torch.from_numpy(X).permute(0, 3, 1, 2) / 255, directory / "model"

    def predict_plainly():
        with torch.inference_mode():
            return torch.cat([module(batch) for batch in inputs.split(64)]).argmax(1)

    def load_with_safetensors():
        safetensors.torch.save_file({name: value.contiguous() for name, value in module.state_dict().items()}, path)
        module.load_state_dict(safetensors.torch.load_file(path))

    yield "evaluate", lambda: str(model.evaluate(X, y)), lambda: classification_report(y, predict_plainly())
    yield "features", lambda: model.features(X), predict_plainly
    yield "save and load", lambda: (model.save(path), TransferClassifier.load(path)), load_with_safetensors
    yield (
        "export",
        lambda: model.export(directory / "model.pt2"),
        lambda: torch.export.save(torch.export.export(module, (inputs[:2],)), io.BytesIO()),
    )


def list_photo_features(directory, scale):
    """Yield the same for reading photos, and for evaluating a model on them."""
    for index in range(24 * scale):
        (path := directory / "photos" / f"class{index % 2}" / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(load_sample_images().images[index % 2][index % 24 :, index // 24 :]).save(path)
    photos, transform = directory / "photos", transforms.Compose([transforms.Resize(224), transforms.CenterCrop(224)])
    yield (
        "load_image_folder",
        lambda: load_image_folder(photos, 224, verbose=False),
        lambda: np.stack([image for image, _ in ImageFolder(photos, transform)]),
    )
    paths, labels = list_image_folder(photos)
    model = make_estimator(head="probe", epochs=0).fit([paths[0], paths[-1]], [labels[0], labels[-1]])
    model.save(directory / "model")
    torch.save(model.module_.state_dict(), directory / "weights.pt")
    yield (
        "skdd evaluate",
        partial(run_python, "-m", "skdd", "evaluate", directory / "model", photos, "--out", directory / "report.png"),
        partial(run_python, "-c", PREDICT_SCRIPT, directory / "weights.pt", photos, directory / "script.csv"),
    )


def list_analysis_features(directory, scale):
    """Yield the same for a finished sweep, and for its runs as logs."""
    X, y, X_val, y_val = make_images(32, 100, 4, 8)
    estimator = TransferClassifier("mlp", epochs=15 * scale, device="cpu")
    grid, store = {"width": [2, 4, 8, 16], "lr": [1e-3, 1e-2]}, directory / "store"
    curve = DoubleDescentCurve(estimator, grid, repeats=3, store=store, verbose=False)
    results = curve.fit(X, y, X_val=X_val, y_val=y_val).results_
    log_paths = []
    for repeat, rows in results.query("width == 16 and lr == 0.01").groupby("repeat"):
        log_paths.append(directory / f"log{repeat}.csv")
        rows[["epoch", "train_error", "val_error"]].to_csv(log_paths[-1], index=False)
    results.to_csv(directory / "results.csv")

    def read_means():
        return pd.read_csv(directory / "results.csv").pivot_table("val_error", "epoch", ["width", "lr"])

    def plot_plainly():
        figure = Figure()
        figure.subplots().plot(read_means())
        figure.savefig(io.BytesIO())

    yield "rerun of a stored sweep", lambda: curve.fit(X, y, X_val=X_val, y_val=y_val), read_means
    yield "load and summary", lambda: str(DoubleDescentCurve.load(store).summary()), read_means
    yield "plot", lambda: curve.plot().figure_.savefig(io.BytesIO()), plot_plainly
    yield "compare_curves", lambda: compare_curves(results.query("width == 16"), by="lr"), read_means
    yield "decompose_error", lambda: curve.decompose_error("width"), read_means
    yield "get_run", lambda: curve.get_run(width=16, lr=1e-2).estimator, lambda: estimator.fit(X, y)
    plot_logs = partial(run_python, "-c", REPORT_SCRIPT, directory / "logs.png", *log_paths)
    run_report = partial(run_python, "-m", "skdd", "report", "--out", directory / "plots")
    yield "skdd report, logs", partial(run_report, "--repeats", *log_paths), plot_logs
    yield "skdd report, store", partial(run_report, store), plot_logs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""])
    arguments, rows = parser.parse_args(), []
    print(describe_hardware(), flush=True)
    warnings.simplefilter("ignore")
    for size, scale in {"small": 1, "large": 10}.items():
        for list_features in (list_model_features, list_photo_features, list_analysis_features):
            with tempfile.TemporaryDirectory() as directory:
                for name, *functions in list_features(Path(directory), scale):
                    if any(text in name for text in arguments.only):
                        rows += [(name, size, *map(measure_seconds, functions)) for _ in range(arguments.rounds)]
                        print(*rows[-1], flush=True)
    table = pd.DataFrame(rows, columns=["feature", "size", "skdd", "peer"])
    print(table.pivot_table(["skdd", "peer"], "feature", "size", "median", sort=False).round(2).to_string())


if __name__ == "__main__":
    main()
