"""Whether `range(6)` with `refine=3` finds the freezing-wise peak of the full fine grid.

Usage: python benchmarks/refinement.py DIRECTORY [--only digits] [--grids refined fine]

A second call with the same DIRECTORY resumes the first. The task on real images takes hours on a CPU,
most of it for levels 0 to 2, which the "late-fine" grid leaves out. Each grid's figure is saved in DIRECTORY.
"""

import argparse
from pathlib import Path

from search_tasks import NOISE_GRID, QUARTER_LEVELS, TASKS

from skdd import DoubleDescentCurve
from skdd.plot import save_figure

TASKS_WITH_PEAKS, REPEAT_COUNT = ("digits", "images"), 3
# The freeze levels and the value of `refine`.
GRIDS = {
    "coarse": (range(6), 0),
    "refined": (range(6), 3),
    "fine": (QUARTER_LEVELS, 0),
    "late-fine": ([3, *QUARTER_LEVELS[-5:]], 0),
}


def compare_grids(name, output_directory, grids):
    """Sweep each of `grids` on one task, print its verdict, and save its figure."""
    task = TASKS[f"{name}-resnet-levels"](output_directory)
    estimator, (X, y, X_val, y_val) = task.estimator, task.data
    for label in grids:
        levels, refine = GRIDS[label]
        # The grids share a store, so each run is trained once.
        options = {
            "refine": refine,
            "repeats": REPEAT_COUNT,
            "store": output_directory / f"peak-{name}",
            "checkpoint_gb": 0,
        }
        curve = DoubleDescentCurve(estimator, NOISE_GRID | {"freeze_level": levels}, **options)
        verdict = curve.fit(X, y, X_val=X_val, y_val=y_val).summary("freeze_level").iloc[0]
        save_figure(curve.plot("freeze_level").figure_, output_directory / f"{name}-{label}.png")
        added_levels = sorted(set(curve.results_["freeze_level"].tolist()) - set(levels))
        print(f"{name}, {label}: threshold {verdict['threshold']:g}, peak {verdict['peak']:g}, added {added_levels}")
        print(f"    {verdict['reason']} {verdict['advice']}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--only", nargs="*", choices=TASKS_WITH_PEAKS, default=TASKS_WITH_PEAKS)
    parser.add_argument("--grids", nargs="*", choices=GRIDS, default=GRIDS)
    arguments = parser.parse_args()
    for name in arguments.only:
        compare_grids(name, arguments.output_directory, arguments.grids)
