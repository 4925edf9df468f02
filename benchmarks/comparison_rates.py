"""How often `compare_curves` finds a difference between two simulated arms: its false positive rate and its power.

Usage: python benchmarks/comparison_rates.py [--simulations 500] [--seed 0]
"""

import argparse

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from skdd.analysis import compare_curves

AXES = {"width": np.geomspace(1, 512, 10), "epoch": np.arange(1, 101)}
# The parameters of `simulate_arm` that both arms share, in each case without a difference.
NULL_CASES = {
    "peak": {},
    "small peak": {"height": 0.01},
    "no peak": {"height": 0},
    "never interpolates": {"min_train_error": 0.1},
    "threshold at the end": {"position": 0.97},
    "two equal peaks": {"has_second_peak": True},
    "spikes": {"spike_rate": 0.03},
    "100 validation samples": {"n_val": 100},
}
# The parameters in which the second arm differs, and the quantity that should show it.
EFFECTS = {
    "height doubled": ({"height": 0.1}, "height"),
    "peak moved": ({"position": 0.7}, "peak"),
    "threshold moved": ({"position": 0.7}, "threshold"),
}


def simulate_arm(
    rng, x, shared, height=0.05, position=0.5, min_train_error=0.0, has_second_peak=False, spike_rate=0.0, n_val=None
):
    """Return one arm's validation and training errors, as (repeats, points).

    `position` is that of the peak and the threshold, as a fraction of the logarithmic axis. `shared` has each repeat's
    effect on the error, the height and the position, which both arms have. Each run adds an effect of the same size.
    """
    t, shape = np.log(x) / np.log(x[-1]), (shared.shape[1], len(x))
    offset, height_effect, position_effect = shared + rng.standard_normal(shared.shape)
    position = position + 0.02 * position_effect
    peaks = sum(np.exp(-(((t - center) / 0.12) ** 2)) for center in [position, *[position + 0.33] * has_second_peak])
    autocorrelation = rng.uniform(0, 0.8)
    noise = lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], rng.standard_normal(shape))
    noise += (rng.random(shape) < spike_rate) * rng.uniform(4, 12, shape)
    val_error = (
        0.3 + 0.2 * np.exp(-t / 0.07) + 0.01 * offset + height * (1 + 0.1 * height_effect) * peaks + 0.005 * noise
    )
    train_error = min_train_error + (0.01 + 0.6 * (position - t)).clip(0) * np.exp(0.1 * rng.standard_normal(shape))
    return (np.round(val_error * n_val) / n_val if n_val else val_error), train_error.clip(0, 1)


def simulate_table(rng, along, repeats, first, second):
    """Return the results of two arms, "a" and "b", with the parameters `first` and `second` of `simulate_arm`."""
    x, shared = AXES[along], rng.standard_normal((3, repeats, 1))
    val_error, train_error = np.stack([simulate_arm(rng, x, shared, **params) for params in (first, second)], axis=1)
    table = pd.MultiIndex.from_product([["a", "b"], range(repeats), x], names=["arm", "repeat", along]).to_frame(False)
    return table.assign(val_error=val_error.ravel(), train_error=train_error.ravel())


def measure_rate(rng, simulations, along, repeats, first, second, quantity=None):
    """Return the fraction of simulations with a significant difference in `quantity`, or in any quantity if None."""
    positive_count = 0
    for _ in range(simulations):
        comparison = compare_curves(simulate_table(rng, along, repeats, first, second), "arm", along, keys=["arm"])
        positive_count += comparison["significant"][(comparison["quantity"] == quantity) | (quantity is None)].any()
    return positive_count / simulations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulations", type=int, default=500, help="for each cell of the table")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, columns = np.random.default_rng(arguments.seed), [(along, repeats) for along in AXES for repeats in (3, 8)]
    cases = {f"false: {name}": (params, params) for name, params in NULL_CASES.items()}
    cases |= {f"found: {name}": ({}, *effect) for name, effect in EFFECTS.items()}
    print("| % of simulations |", " | ".join(f"{along}, {repeats} repeats" for along, repeats in columns), "|")
    for name, case in cases.items():
        rates = [measure_rate(rng, arguments.simulations, *column, *case) for column in columns]
        print(f"| {name} |", " | ".join(f"{100 * rate:.1f}" for rate in rates), "|", flush=True)
