"""How often `skdd demo` reports a double descent: over its default levels, and over levels that all interpolate.

Usage: python benchmarks/demo_seeds.py [--seeds 0 1 2]
"""

import argparse
import contextlib
import io
import tempfile

from skdd._cli import main

SWEEPS = {"the default levels": [], "levels 0 to 3": ["--levels", "0", "1", "2", "3"]}


def is_peak_reported(seed, options):
    """Run the demo, print its verdict, and return whether that is a double descent."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()) as stdout:
        if main(["demo", "--seed", str(seed), "--out", f"{directory}/demo.png", *options]):
            raise SystemExit(1)
    verdict = stdout.getvalue().split("\n\n")[-2]
    print(f"seed {seed}: {' '.join(verdict.splitlines())}", flush=True)
    return "\nDouble descent" in verdict


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=range(10, 20),
        help="default: ten seeds that were not used to tune the demo",
    )
    seeds = parser.parse_args().seeds
    for name, options in SWEEPS.items():
        peak_count = sum(is_peak_reported(seed, options) for seed in seeds)
        print(f"Over {name}: a double descent for {peak_count} of {len(seeds)} seeds.", flush=True)
