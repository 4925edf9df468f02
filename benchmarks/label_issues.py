"""skdd beside cleanlab on 600 images with flipped labels: how well each finds them, and its test accuracy.

    pip install cleanlab
    SKDD_TEST_DATA=DIRECTORY python benchmarks/label_issues.py quick   # the audit alone, on cached features
    SKDD_TEST_DATA=DIRECTORY python benchmarks/label_issues.py full    # a fit of TransferClassifierCV

Features and results are cached in --out, so an interrupted command resumes. The defaults use the first training
images. The audit's constants were chosen on later ones, which `--offset 600` selects.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import describe_hardware
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score

from skdd import TransferClassifier, TransferClassifierCV
from skdd._config.settings import Settings
from skdd._selection.audit import audit_labels

BACKBONE, INPUT_SIZE, SAMPLE_COUNT = "timm/resnet18.a1_in1k", 128, 600


def load_task(task, offset):
    """Return X, y, X_test and y_test, with class indices. With an `offset`, the test images follow the others."""
    sys.path.insert(0, str(Path(os.environ["SKDD_TEST_DATA"]) / "data"))
    import sheets

    X, y = (part[offset:] for part in sheets.load(task, "train", offset + 2 * SAMPLE_COUNT))
    X_test, y_test = (X[SAMPLE_COUNT:], y[SAMPLE_COUNT:]) if offset else sheets.load(task, "test", SAMPLE_COUNT)
    classes = np.unique(y)
    return X[:SAMPLE_COUNT], classes.searchsorted(y[:SAMPLE_COUNT]), X_test, classes.searchsorted(y_test)


def load_features(path, X, y, X_test):
    """Return the frozen features of X and X_test, which are computed unless `path` has them."""
    if not path.exists():
        options = {"epochs": 0, "input_size": INPUT_SIZE, "precision": "float32", "verbose": False}
        model = TransferClassifier(BACKBONE, "pretrained", **options).fit(X, y)
        np.save(path, model.features(np.concatenate([X, X_test])))
    return np.split(np.load(path), [len(X)])


def flip_labels(y, noise, seed):
    """Change a fifth of the labels: to any other class for "uniform", and within fixed pairs of classes for "pairs"."""
    rng, class_count, noisy_y = np.random.default_rng(seed), y.max() + 1, y.copy()
    indices = rng.choice(len(y), 0 if noise == "none" else len(y) // 5, replace=False)
    offsets = rng.integers(1, class_count, len(indices))
    noisy_y[indices] = y[indices] ^ 1 if noise == "pairs" else (y[indices] + offsets) % class_count
    return noisy_y


def score_issues(is_flipped, quality, is_issue):
    """Return the number of flags and, if any label is flipped, the average precision and the F1 score."""
    scores = {"flagged": int(is_issue.sum())}
    if is_flipped.any():
        scores |= {"AP": average_precision_score(is_flipped, -quality), "F1": f1_score(is_flipped, is_issue)}
    return scores


def measure_cleanlab(data, features, noisy_y, seed):
    """Score `CleanLearning` with a logistic regression on the raw features."""
    from cleanlab.classification import CleanLearning

    model = CleanLearning(LogisticRegression(max_iter=1000), seed=seed, find_label_issues_kwargs={"n_jobs": 1})
    issues = model.fit(features[0], noisy_y).get_label_issues()
    scores = score_issues(noisy_y != data[1], issues["label_quality"], issues["is_label_issue"])
    return scores | {"accuracy": model.score(features[1], data[3])}


def measure_audit(data, features, noisy_y, seed):
    """Score `audit_labels`, and a linear probe with several treatments of the suspect samples."""
    audit = audit_labels(features[0], noisy_y, noisy_y.max() + 1, np.arange(len(noisy_y)), seed)
    train_features, test_features = (part - features[0].mean(0) for part in features)
    scale = np.sqrt(train_features.var(0).sum())

    def score_probe(sample_weight=None, probe_C=Settings.probe_C):
        model = LogisticRegression(alpha=1 / probe_C, max_iter=1000)
        return model.fit(train_features / scale, noisy_y, sample_weight).score(test_features / scale, data[3])

    return score_issues(noisy_y != data[1], audit.quality, audit.is_issue) | {
        "accuracy": score_probe(~audit.is_issue),
        "all samples": score_probe(),
        "weighted": score_probe(audit.quality),
        "all, C=1": score_probe(probe_C=1),
    }


def measure_search(data, features, noisy_y, seed):
    """Score the `label_issues_` and the predictions of TransferClassifierCV."""
    X, y, X_test, y_test = data
    model = TransferClassifierCV(BACKBONE, "pretrained", random_state=seed, verbose=False).fit(X, noisy_y)
    issues = model.label_issues_.set_index("index").sort_index()
    scores = score_issues(noisy_y != y, issues["label_quality"], issues["is_issue"])
    return scores | {"accuracy": np.mean(model.predict(X_test) == y_test)}


MEASUREMENTS = {"cleanlab": measure_cleanlab, "skdd, probe": measure_audit, "skdd, search": measure_search}


def iter_results(options):
    """Yield a dict for each task, noise, seed and method. Those that the results file lacks are measured and added."""
    methods = ["cleanlab", "skdd, probe" if options.mode == "quick" else "skdd, search"]
    noises = options.noise or (["uniform", "pairs", "none"] if options.mode == "quick" else ["uniform"])
    results_path = options.out / "results.jsonl"
    results_path.touch()
    records = [json.loads(line) for line in results_path.read_text().splitlines()]
    for task in options.tasks:
        data = load_task(task, options.offset)
        features = load_features(options.out / f"{task}-{options.offset}.npy", *data[:3])
        for noise, seed, method in pd.MultiIndex.from_product([noises, range(options.seeds), methods]):
            call = {"task": task, "offset": options.offset, "noise": noise, "seed": seed, "method": method}
            if (record := next((record for record in records if call.items() <= record.items()), None)) is None:
                record = call | MEASUREMENTS[method](data, features, flip_labels(data[1], noise, seed), seed)
                with results_path.open("a") as file:
                    print(json.dumps(record), file=file)
            yield record


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=("quick", "full"), default="quick")
    parser.add_argument("--tasks", nargs="+", default=["cifar10", "food10"])
    parser.add_argument("--noise", nargs="+", choices=("uniform", "pairs", "none"))
    parser.add_argument("--offset", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("skdd-label-issues"))
    options = parser.parse_args()
    if "SKDD_TEST_DATA" not in os.environ:
        parser.error("set SKDD_TEST_DATA to the directory of reference data")
    options.out.mkdir(parents=True, exist_ok=True)
    print(describe_hardware())
    table = pd.DataFrame(iter_results(options)).drop(columns=["offset", "seed"])
    print(table.groupby(["task", "noise", "method"], sort=False).mean().round(3).to_string(na_rep=""))
