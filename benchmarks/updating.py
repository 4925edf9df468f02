"""Ways to add images or a class to a fitted classifier: their held-out scores, and their accuracy on test images.

    SKDD_TEST_DATA=DIRECTORY python benchmarks/updating.py [--seeds 3]

The old model has 40 images of each of four CIFAR-10 classes. Its source is a ResNet-18 of width 16.
"""

import argparse
import copy
import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd

from skdd import TransferClassifierCV

IMAGES_PER_CLASS, OLD_CLASS_COUNT, EXTRA_EPOCHS = 40, 4, 5


def measure_updates(directory, seed):
    """Yield each way's name, its held-out score if it has one, and its report on the test images."""
    load_images = runpy.run_path(str(directory / "data" / "sheets.py"))["load"]
    X, y = load_images("cifar10", "train")
    X_test, y_test = load_images("cifar10", "test")
    # The classes alternate, so each row has one image of every class.
    rng = np.random.default_rng(seed)
    indices = rng.permutation(np.arange(len(y)).reshape(-1, 10))[:, rng.permutation(10)[: OLD_CLASS_COUNT + 1]]
    old = indices[:IMAGES_PER_CLASS, :-1].ravel()
    with_new_class = indices[:IMAGES_PER_CLASS].ravel()
    new_images = indices[IMAGES_PER_CLASS : 2 * IMAGES_PER_CLASS, 0]

    def search(source, subset):
        options = {"normalize": (0.47, 0.26), "max_epochs": 12, "random_state": seed, "verbose": False}
        return TransferClassifierCV("resnet18", source, **options).fit(X[subset], y[subset])

    def evaluate(model):
        is_known = np.isin(y_test, model.classes_)
        return getattr(model, "best_score_", np.nan), model.evaluate(X_test[is_known], y_test[is_known])

    source = directory / "checkpoints" / "resnet18_w16_tiny40.safetensors"
    old_search = search(source, old)
    old_model = old_search.best_estimator_
    yield "the old model", *evaluate(old_search)
    yield "new class: a rerun on all images", *evaluate(search(source, with_new_class))
    yield "new class: the old model as the source", *evaluate(search(old_model.weights_.state_dict(), with_new_class))

    with_new_images = np.r_[old, new_images]
    model = copy.deepcopy(old_model).set_params(warm_start=True, epochs=old_model.epochs + EXTRA_EPOCHS)
    yield "new images: warm_start on all images", *evaluate(model.fit(X[with_new_images], y[with_new_images]))
    model = copy.deepcopy(old_model).set_params(epochs=EXTRA_EPOCHS)
    yield "new images: partial_fit on those alone", *evaluate(model.partial_fit(X[new_images], y[new_images]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    rows = []
    for seed in range(parser.parse_args().seeds):
        for way, held_out_score, report in measure_updates(Path(os.environ["SKDD_TEST_DATA"]), seed):
            rows.append((way, held_out_score, report.calibration.accuracy, report.per_class["recall"].min()))
            print(seed, *rows[-1], flush=True)
    table = pd.DataFrame(rows, columns=["way", "held-out score", "test accuracy", "lowest recall"])
    print(table.groupby("way", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
