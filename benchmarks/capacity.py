"""Sweep fractions of the weights, LoRA ranks and freeze levels on the digits, and print each method's threshold.

Usage: python benchmarks/capacity.py [--out DIRECTORY]

A ResNet-18 of width 8 is transferred from printed to 150 handwritten digits with 20% label noise, with three repeats.
The directory gets the figure, and a store from which an interrupted command resumes.
"""

import argparse
from pathlib import Path

from skdd import DoubleDescentCurve, TransferClassifier
from skdd.datasets import load_task

METHODS = {
    "trainable_fraction": [0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1],
    "lora_rank": [0, 1, 2, 4, 16],
    "freeze_level": [4, 4.5, 4.75, 5],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("skdd-capacity"))
    directory = parser.parse_args().out
    task = load_task("printed-digits")
    source = TransferClassifier("resnet18", width=8, epochs=8, lr=1e-3, eval_every=8, checkpoint=directory / "source")
    source.fit(task.X_source, task.y_source)
    estimator = TransferClassifier(
        "resnet18", source, freeze_level=4, epochs=1200, lr=3e-3, batch_size=150, train_norm="fixed", eval_every=400
    )
    grid = [{key: values, "train_size": [150], "label_noise": [0.2]} for key, values in METHODS.items()]
    curve = DoubleDescentCurve(estimator, grid, repeats=3, store=directory / "runs")
    curve.fit(task.X, task.y, X_val=task.X_test, y_val=task.y_test)
    errors = curve.results_.query("epoch == 1200").groupby(list(METHODS), sort=False)
    print(errors[["n_trainable_params", "train_error", "val_error"]].mean().round(3).to_string())
    print(curve.summary("n_trainable_params"))
    curve.plot("n_trainable_params").figure_.savefig(directory / "capacity.png", dpi=130)


if __name__ == "__main__":
    main()
