"""TransferClassifierCV on small photo tasks: its accuracy, its time, and its adherence to `time_limit`.

    SKDD_TEST_DATA=DIRECTORY python benchmarks/choosing.py accuracy [--backbone transformers/facebook/dinov2-small]
    SKDD_TEST_DATA=DIRECTORY python benchmarks/choosing.py time      # against the search at commit e79bdd1
    SKDD_TEST_DATA=DIRECTORY python benchmarks/choosing.py auto      # backbone="auto" against ResNet-18 at e79bdd1
    SKDD_TEST_DATA=DIRECTORY python benchmarks/choosing.py limits    # time_limit, and ten times the images
    SKDD_TEST_DATA=DIRECTORY python benchmarks/choosing.py recipes --tasks other_digits

Each measurement runs in a separate process and is cached in --out, so an interrupted command resumes.
`recipes` shows every candidate on tasks that share no training image with the five of TASKS, and uses no test image.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import describe_hardware, get_peak_megabytes
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

ROOT = Path(__file__).resolve().parents[1]
# The measurements that run an earlier commit.
COMMITS = {"old_search": "e79bdd1"}
TASKS = ("cifar10", "food10", "digits", "ants_bees", "cifar10_skewed")
OTHER_TASKS = ("other_digits", "cifar40", "tiny40_first")


def load_task(task, train_count=150):
    """Return X, y, X_test and y_test. `train_count` applies only to OTHER_TASKS."""
    sys.path.insert(0, str(Path(os.environ["SKDD_TEST_DATA"]) / "data"))
    import photos
    import sheets

    if task in TASKS:
        return photos.task(task)
    if task == "other_digits":
        digits, indices = load_digits(), np.random.default_rng(0).permutation(1797)[150:]
        X, y = np.rint(digits.images * 255 / 16).astype("uint8")[indices], digits.target[indices]
    else:
        # Every fourth of its 40 classes.
        X, y = (part[::4] for part in sheets.load(task, "train", 4 * (train_count + 300)))
    return X[:train_count], y[:train_count], X[train_count : train_count + 300], y[train_count : train_count + 300]


def measure_cv(backbone, task, seed=0, n=150, time_limit=None):
    """Return the time, peak memory, test scores and best parameters of TransferClassifierCV, fitted on `n` images."""
    from skdd import TransferClassifierCV

    X, y, X_test, y_test = load_task(task, n)
    model = TransferClassifierCV(backbone, "pretrained", time_limit=time_limit, random_state=seed, verbose=False)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    model.fit(X, y)
    cost = {"seconds": time.perf_counter() - start_time, "CPU seconds": time.process_time() - start_cpu_time}
    cost["megabytes"] = get_peak_megabytes()
    names = ("backbone", "freeze_level", "lora_rank", "train_norm", "epochs")
    choice = " ".join(str(model.best_params_[name]) for name in names if name in model.best_params_)
    probabilities = model.predict_proba(X_test)
    confidence, is_correct = probabilities.max(1), model.classes_[probabilities.argmax(1)] == y_test
    # The expected calibration error, with 15 bins of equal width.
    gaps = np.bincount(np.minimum(confidence * 15, 14).astype(int), confidence - is_correct)
    cost["trials"] = " ".join(
        f"{row.candidate}:{row.epochs}:{row.score:.2f}/{row.n_held_out}" for row in model.results_.itertuples()
    )
    return cost | {"accuracy": is_correct.mean(), "ECE": np.abs(gaps).sum() / len(y_test), "choice": choice}


def measure_regression(backbone, task):
    """Return the test accuracy of logistic regression on the backbone's features."""
    from skdd import TransferClassifier

    X, y, X_test, y_test = load_task(task)
    source = TransferClassifier(backbone, "pretrained", epochs=0, precision="float32", verbose=False).fit(X, y)
    model = LogisticRegression(class_weight="balanced", max_iter=5000).fit(source.features(X), y)
    return {"accuracy": model.score(source.features(X_test), y_test)}


def evaluate_candidates(backbone, task):
    """Return the `results_` table of TransferClassifierCV, as text."""
    from skdd import TransferClassifierCV

    X, y, X_val, y_val = load_task(task)
    model = TransferClassifierCV(backbone, "pretrained", verbose=False).fit(X, y, X_val=X_val, y_val=y_val)
    return {"table": model.results_.round(6).to_string(index=False)}


# The keys identify the measurements in the results file and on the command line of a subprocess.
MEASUREMENTS = {
    "chosen": measure_cv,
    "regression": measure_regression,
    "old_search": measure_cv,
    "candidates": evaluate_candidates,
}


class MeasurementRunner:
    """Runs each measurement in a subprocess, and caches its result in `output_directory`."""

    def __init__(self, output_directory, backbone):
        self.output_directory, self.backbone = output_directory, backbone
        self.results_path = output_directory / "measured.jsonl"
        output_directory.mkdir(parents=True, exist_ok=True)

    def __call__(self, name, **arguments):
        """Return the arguments and the result of `MEASUREMENTS[name]`, as one dict."""
        call = {"function": name, "backbone": self.backbone} | arguments
        records = map(json.loads, self.results_path.read_text().splitlines()) if self.results_path.exists() else ()
        if (result := next((record["found"] for record in records if record["call"] == call), None)) is None:
            root = self._extract_commit(COMMITS[name]) if name in COMMITS else ROOT
            environment = os.environ | {"PYTHONPATH": str(root)}
            command = [sys.executable, __file__, "--call", json.dumps(call)]
            result = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
            with self.results_path.open("a") as file:
                print(json.dumps({"call": call, "found": result}), file=file)
        return call | result

    def _extract_commit(self, commit):
        directory = (self.output_directory / commit).resolve()
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as tar:
            tar.extractall(directory, filter="data")
        return directory


def report_accuracy(measure, tasks, seed_count):
    """Print the accuracy of TransferClassifierCV and of logistic regression on each task."""
    rows = pd.DataFrame(measure("chosen", task=task, seed=seed) for seed in range(seed_count) for task in tasks)
    table = rows.groupby("task", sort=False).agg({"accuracy": "mean", "ECE": "mean", "choice": " | ".join})
    table.insert(0, "regression", [measure("regression", task=task)["accuracy"] for task in tasks])
    print(table.round(3).to_string(), table[["regression", "accuracy", "ECE"]].mean().round(3).to_string(), sep="\n")
    print(f"Minimum gain over the regression: {(table['accuracy'] - table['regression']).min():+.3f}")


def report_time(measure, tasks, seed_count, **new_arguments):
    """Print the scores and times of the search and of that at e79bdd1. They alternate, so both have the same load."""
    rows = pd.DataFrame(
        row
        for seed in range(seed_count)
        for task in tasks
        for row in (
            measure("old_search", task=task, seed=seed),
            measure("chosen", task=task, seed=seed, **new_arguments),
        )
    )
    table = rows.pivot_table(["accuracy", "ECE", "seconds", "CPU seconds"], "task", "function")
    print(table.round(3).to_string(), table.mean().round(3).to_string(), sep="\n")
    for column in ("seconds", "CPU seconds"):
        print(f"Ratio of {column}: {table[column, 'chosen'].sum() / table[column, 'old_search'].sum():.2f}")


def report_time_limits(measure, tasks, seed_count):
    """Print the fit time with three values of `time_limit`, and with ten times the images."""
    small, large = (measure("chosen", task="cifar40", n=n) for n in (150, 1500))
    fractions = (0.15, 0.3, 0.6)
    limited = [
        measure("chosen", task="cifar40", n=150, time_limit=round(fraction * small["seconds"]))
        for fraction in fractions
    ]
    table = pd.DataFrame([small, large, *limited]).drop(columns=["function", "backbone"])
    print(table.assign(fraction_of_limit=table["seconds"] / table["time_limit"]).round(2).to_string(index=False))
    print(f"Ten times the images: {large['seconds'] / small['seconds']:.1f} times as long")


def report_candidates(measure, tasks, seed_count):
    """Print every candidate's scores on each task."""
    for task in tasks:
        print(task, measure("candidates", task=task)["table"], sep="\n")


if __name__ == "__main__":
    reports = {
        "accuracy": report_accuracy,
        "time": report_time,
        "auto": partial(report_time, backbone="auto"),
        "limits": report_time_limits,
        "recipes": report_candidates,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", nargs="?", choices=reports, default="accuracy")
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    parser.add_argument("--tasks", nargs="+", choices=TASKS + OTHER_TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("skdd-choosing"))
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "SKDD_TEST_DATA" not in os.environ:
        parser.error("set SKDD_TEST_DATA to the directory of reference data")
    if options.call:
        print(json.dumps(MEASUREMENTS[options.call.pop("function")](**options.call)))
    else:
        print(describe_hardware())
        default_tasks = OTHER_TASKS if options.check == "recipes" else TASKS
        reports[options.check](
            MeasurementRunner(options.out, options.backbone), options.tasks or default_tasks, options.seeds
        )
