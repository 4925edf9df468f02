"""The validation error that each learning rate reaches with otherwise default settings.

Usage: python benchmarks/learning_rate.py DATA.npz SOURCE

DATA holds X, y, X_test and y_test, and SOURCE is a ResNet-18's weights, for pixels normalized by (0.47, 0.26).
"""

import sys

import numpy as np

from skdd import DoubleDescentCurve, TransferClassifier

if __name__ == "__main__":
    data, source = np.load(sys.argv[1]), sys.argv[2]
    grid = {"lr": [1e-4, 3e-4, 1e-3, 3e-3], "train_size": [320]}
    cases = {
        "your source": (TransferClassifier("resnet18", source, normalize=(0.47, 0.26)), [0, 4, 5]),
        "timm/resnet18.a1_in1k": (TransferClassifier("timm/resnet18.a1_in1k", "pretrained"), [5]),
    }
    for name, (estimator, levels) in cases.items():
        curve = DoubleDescentCurve(estimator.set_params(eval_every=100), grid | {"freeze_level": levels})
        curve.fit(data["X"], data["y"], X_val=data["X_test"][:1000], y_val=data["y_test"][:1000])
        print(name, curve.results_.pivot_table("val_error", "freeze_level", "lr").round(3), sep="\n", flush=True)
