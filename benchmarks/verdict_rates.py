"""How often simulated curves are classified as having a peak: the false positive rate and the detection rate.

Usage: python benchmarks/verdict_rates.py [--curves 500] [--seed 0] [--real LOG.csv ...] [--threshold]
           [--repeats 3 1] [--max-points 8000]

Each `--real` file is a table of real runs that `read_log` takes. Their residuals are one more kind of noise.
With `--threshold`, the curves have a training error, whose threshold is near the peak or the turn of a null curve.
"""

import argparse
from copy import deepcopy
from itertools import product

import numpy as np
import pandas as pd
from scipy.signal import lfilter, savgol_filter

from skdd.analysis import extract_curves, find_double_descent, read_log

NOISE_KINDS = ("white", "autocorrelated", "spikes", "fading")
PEAK_SHAPES = ("double_descent", "bump")
LENGTHS = ((6, 11), (12, 19), (20, 49), (50, 199), (200, 999), (1000, 8000))


def load_real_residuals(paths):
    """Return each long run's standardized residuals about a local quadratic, without its first quarter."""
    real_residuals = []
    for table in map(read_log, paths):
        for curve in extract_curves(table).curves:
            for run in (run[np.isfinite(run)] for run in curve.values):
                if len(run) >= 100:
                    residuals = (run - savgol_filter(run, len(run) // 4 | 1, 2))[len(run) // 4 :]
                    real_residuals.append(residuals / residuals.std())
    return real_residuals


def sample_noise(rng, kind, repeats, point_count, real_residuals=()):
    """Return noise of shape (repeats, point_count) whose standard deviation, excluding spikes, is 1."""
    if kind == "real":
        # Each repeat is another segment of one real run, which is mirrored where it is too short.
        source = real_residuals[rng.integers(len(real_residuals))]
        source = np.concatenate([source, -source[::-1]])
        starts = rng.integers(len(source)) + np.arange(repeats) * (len(source) // repeats + 1)
        return source.take(starts[:, None] + np.arange(point_count), mode="wrap")
    autocorrelation = rng.uniform(0.3, 0.9) if kind == "autocorrelated" else 0
    noise = lfilter(
        [np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], rng.standard_normal((repeats, point_count + 100))
    )[:, 100:]
    if kind == "spikes":
        noise += (rng.random(noise.shape) < 0.03) * rng.uniform(4, 12, noise.shape)
    if kind == "fading":
        amplitude = np.geomspace(rng.uniform(2, 6), 1, point_count)
        noise *= amplitude / np.sqrt(np.mean(amplitude**2))
    return noise


def simulate_curve(rng, length, noise, peak, repeats=1, real_residuals=(), has_threshold=False):
    """Return x, errors of shape (repeats, points), the training error or None, and the peak's height.

    The height is `peak` times one run's jitter. Each repeat has its own offset.
    """
    point_count = round(np.exp(rng.uniform(*np.log(length))))
    x = np.arange(1, point_count + 1) if rng.random() < 0.5 else np.geomspace(1, rng.uniform(100, 8000), point_count)
    jitter = rng.uniform(0.002, 0.01)
    # Shapes are laid out over the points or, on a long linear axis, over log x as real ones are.
    t = np.log(x) / np.log(x[-1]) if point_count >= 200 and rng.random() < 0.5 else np.linspace(0, 1, point_count)
    valley = rng.uniform(0.2, 0.4)
    top = valley + rng.uniform(0.15, 0.3)
    end = min(1, top + rng.uniform(0.15, 0.4))

    def compute_ramp(start, stop):
        """Return a cosine ramp from 0 at `start` to 1 at `stop`."""
        return (1 - np.cos(np.pi * np.clip((t - start) / (stop - start), 0, 1))) / 2

    # The start is flat, or falls by up to 200 times the jitter, gradually or within the first few points.
    descent = rng.choice([0, rng.uniform(0.05, 0.4)], p=[0.2, 0.8])
    if peak:
        start = descent * np.clip(1 - t / valley, 0, 1) ** rng.choice([2, 8])
        shape = start + peak * jitter * (compute_ramp(valley, top) - compute_ramp(top, end))
    else:
        overfitting = rng.choice([0, rng.uniform(2, 15)], p=[0.7, 0.3])
        start = descent * np.exp(-t / np.exp(rng.uniform(*np.log([0.01, 0.3]))))
        shape = start + overfitting * jitter * compute_ramp(valley, top)
        if has_threshold:
            # The least favorable nulls: a steep rise up to the threshold, or a steep fall from it, beside a plateau.
            width, height = rng.uniform(0.02, 0.3), rng.uniform(2, 15) * jitter
            rise, fall = compute_ramp(top - width, top), 1 - compute_ramp(top, top + width)
            shape = [shape, start + height * rise, height * fall][rng.integers(3)]
    train_error, noise_scale = None, 1
    if has_threshold:
        threshold = top + rng.normal(0, 0.05)
        train_error = np.clip(0.01 + 0.5 * (threshold - t), 0, 0.9)
        if noise == "peaked":
            noise_scale = 1 + rng.uniform(1, 3) * np.exp(-0.5 * np.square((t - threshold) / 0.05))
            noise_scale /= np.sqrt(np.mean(noise_scale**2))
    offsets = rng.normal(0, 0.01, (repeats, 1))
    errors = (
        0.25 + shape + offsets + jitter * noise_scale * sample_noise(rng, noise, repeats, point_count, real_residuals)
    )
    return x, errors, train_error, peak * jitter


def classify_simulated_curves(
    curves, seed, real=(), lengths=LENGTHS, noises=NOISE_KINDS, repeats=(3, 1), threshold=False
):
    """Classify `curves` simulated curves for each combination of the other parameters, and return a row per curve."""
    rng, real_residuals, rows = np.random.default_rng(seed), load_real_residuals(real), []
    # Peaked noise is larger at the threshold, so it needs one.
    noises = [*noises, *["real"] * bool(real_residuals), *["peaked"] * threshold]
    for repeat_count, length, noise, peak, _ in product(repeats, lengths, noises, (0, 5), range(curves)):
        initial_rng = deepcopy(rng)
        *curve, height = simulate_curve(rng, length, noise, peak, repeat_count, real_residuals, threshold)
        verdict, settled = find_double_descent(*curve), np.nan
        if peak and verdict.required_repeats:
            # The same generator state gives the same true curve, here with the recommended number of repeats.
            *curve, _ = simulate_curve(
                initial_rng, length, noise, peak, verdict.required_repeats, real_residuals, threshold
            )
            settled = float(find_double_descent(*curve).shape in PEAK_SHAPES)
        has_peak = verdict.shape in PEAK_SHAPES
        low, high = verdict.height_interval or (np.nan, np.nan)
        rows.append(
            {
                "repeats": repeat_count,
                "points": "{}-{}".format(*length),
                "noise": noise,
                "kind": "found" if peak else "false",
            }
            | {"called": has_peak, "firm": has_peak and not verdict.tentative}
            | {"inconclusive": verdict.shape == "inconclusive", "settled": settled}
            | {"covered": float(low <= height <= high) if has_peak and peak else np.nan}
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--curves", type=int, default=500, help="for each cell of the table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real", nargs="*", default=[], help="logs of real runs, to take noise from")
    parser.add_argument("--threshold", action="store_true", help="give the curves a training error")
    parser.add_argument("--repeats", type=int, nargs="+", default=[3, 1])
    parser.add_argument("--max-points", type=int, default=8000, help="omit the rows of longer curves")
    options = vars(parser.parse_args())
    max_points = options.pop("max_points")
    table = classify_simulated_curves(**options, lengths=[length for length in LENGTHS if length[1] <= max_points])
    titles = {
        "called": "Called a peak, %",
        "firm": "Called a peak and not marked tentative, %",
        "inconclusive": "Called inconclusive, %",
        "covered": "The interval for the height contains the true height, %",
    }
    for column, title in titles.items():
        fractions = table.pivot_table(column, ["repeats", "points"], ["kind", "noise"], sort=False).dropna(axis=1)
        print(f"{title}\n{(100 * fractions).sort_index(axis=1, level=0, sort_remaining=False).round(1).to_string()}\n")
    settled = table["settled"].dropna()
    print(f"The recommended repeats detect {settled.mean():.1%} of {len(settled)} true peaks called inconclusive.")
