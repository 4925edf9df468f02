"""How often a refined sweep is classified as having a peak: the false positive rate and the detection rate.

Usage: python benchmarks/refinement_rates.py [--sweeps 300] [--seed 0]

Each simulated sweep is a grid of 5 to 8 widths, refined as `DoubleDescentCurve(refine=k)` refines it. It is classified
three times: unrefined, as skdd classifies it, and naively, with every added point counted as evidence.
"""

import argparse
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from skdd.analysis import classify_curve, extract_curves, select_next_values

# The correlation length of each kind of noise, in grid steps. Runs share their samples and their seed, so the noise at
# nearby values is correlated.
CORRELATION_LENGTHS = {"white": 0, "short": 0.25, "long": 1}
_POINTS_PER_STEP = 64


def simulate_sweep(rng, noise, peak_height, repeats):
    """Return a grid of widths, the validation sample count, and a function from a width to its runs' result rows."""
    step_count, n_val = rng.integers(4, 8), round(np.exp(rng.uniform(*np.log([300, 5000]))))
    t = np.arange(step_count * _POINTS_PER_STEP + 1) / _POINTS_PER_STEP
    threshold = rng.uniform(1, step_count - 1)
    # From a third of the validation set's sampling error to all of it.
    jitter = rng.uniform(1 / 3, 1) * np.sqrt(0.3 * 0.7 / n_val)
    descent = rng.choice([0, rng.uniform(0.02, 0.3)], p=[0.4, 0.6]) * np.exp(-t / rng.uniform(0.2, 0.6))
    if peak_height:
        shape = peak_height * jitter * np.exp(-0.5 * np.square((t - threshold) / rng.uniform(0.15, 0.5)))
    else:
        # The least favorable null: an increase up to the threshold, followed by a constant mean.
        shape = rng.choice([0, rng.uniform(2, 15)]) * jitter * np.clip(t - threshold + 1, 0, 1)
    autocorrelation = np.exp(-1 / (_POINTS_PER_STEP * CORRELATION_LENGTHS[noise])) if CORRELATION_LENGTHS[noise] else 0
    innovations = rng.standard_normal((repeats, 2 * len(t)))
    run_noise = lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], innovations)[:, len(t) :]
    errors = 0.3 + descent + shape + rng.normal(0, 0.01, (repeats, 1)) + jitter * run_noise
    train_errors = np.clip(0.3 * (threshold - t), 0, 0.6) * rng.uniform(0.8, 1.2, errors.shape)

    def get_rows(width, chosen_for):
        index = round(_POINTS_PER_STEP * np.log2(width / 128))
        params = {"width": width, "width_chosen_for": chosen_for}
        return [
            params | {"repeat": r, "train_error": train_errors[r, index], "val_error": errors[r, index]}
            for r in range(repeats)
        ]

    return (128 * 2 ** np.arange(step_count + 1)).tolist(), n_val, get_rows


def build_curve(rows):
    return extract_curves(pd.DataFrame(rows), "width", by=[]).curves[0]


def classify_sweep(rng, noise, peak, repeats, counts):
    """Return whether a peak is detected in one simulated sweep: unrefined, and with each of `counts` added values."""
    grid, n_val, get_rows = simulate_sweep(rng, noise, peak, repeats)
    grid_rows = [row for width in grid for row in get_rows(width, "grid")]
    grid_curve = build_curve(grid_rows)

    def has_peak(curve):
        return classify_curve(curve, "width", n_val=n_val).peak is not None

    verdicts = {"grid": has_peak(grid_curve)}
    for count in counts:
        rows, curve = list(grid_rows), grid_curve
        for iteration in range(count):
            if values := select_next_values(curve, "increasing", iteration, count, is_integer=True):
                rows += get_rows(*values[0])
                curve = build_curve(rows)
        verdicts |= {f"refine={count}": has_peak(curve), f"naive {count}": has_peak(replace(curve, added_points={}))}
    return verdicts


def compute_detection_rates(sweeps, seed, counts=(3, 12), repeats=(3, 1), noises=CORRELATION_LENGTHS, peaks=(0, 8)):
    """Return the percentage of sweeps with a detected peak, by kind. `peaks` are heights, in units of a run's noise."""
    rng = np.random.default_rng(seed)
    rows = [
        {"kind": "found" if peak else "false", "repeats": repeat_count, "noise": noise}
        | classify_sweep(rng, noise, peak, repeat_count, counts)
        for peak, repeat_count, noise, _ in product(peaks, repeats, noises, range(sweeps))
    ]
    return 100 * pd.DataFrame(rows).groupby(["kind", "repeats", "noise"], sort=False).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=300, help="for each row of the table")
    parser.add_argument("--seed", type=int, default=0)
    print(compute_detection_rates(**vars(parser.parse_args())).round(1).to_string())
