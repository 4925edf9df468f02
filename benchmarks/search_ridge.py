"""`locate_threshold` against the full grid, for ridge regression on 1 to 5,000 random features.

Usage: python benchmarks/search_ridge.py [--seeds 0 1 2] [--grid-to 5000]

The full grid takes minutes per seed. `--grid-to` shortens it: all models with far over 200 features interpolate.
"""

import argparse

import pandas as pd
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

from skdd import double_descent_curve, locate_threshold


def compare_methods(seed, max_feature_count):
    """Return the grid's threshold, the search's threshold, and the search's fit count."""
    X, y = load_digits(return_X_y=True)
    ridge = make_pipeline(RBFSampler(gamma=1e-3), RidgeClassifier(alpha=1e-8))
    shared_params = {
        "param_name": "rbfsampler__n_components",
        "train_size": 200,
        "label_noise": 0.2,
        "random_state": seed,
    }
    result = locate_threshold(ridge, X, y, param_range=range(1, 5001), **shared_params)
    # With separate validation samples, the grid trains on the search's subset. Their errors are not used.
    curve = double_descent_curve(
        ridge, X, y, param_range=range(1, max_feature_count + 1), X_val=X[:10], y_val=y[:10], **shared_params
    )
    return {"seed": seed, "grid": curve.summary()["threshold"].item(), "search": result.value, "fits": result.n_runs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--grid-to", type=int, default=5000)
    arguments = parser.parse_args()
    table = pd.DataFrame([compare_methods(seed, arguments.grid_to) for seed in arguments.seeds])
    distances = (table["grid"] - table["search"]).abs()
    print(table.to_string(index=False))
    print(
        f"The same in {(distances == 0).sum()} of {len(table)}, and at most {distances.max():g} features apart.",
        end=" ",
    )
    print(f"Fits: {table['fits'].median():g} in the median, and at most {table['fits'].max()}.")
