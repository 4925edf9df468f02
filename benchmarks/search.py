"""`locate_threshold` against the full fine grid: whether it finds the same threshold, and in what fraction of the time.

Usage: python benchmarks/search.py DIRECTORY [--only digits] [--seed 0] [--clock wall]

A second call with the same DIRECTORY resumes the first. The tasks on real images take hours on a CPU.
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
from measuring import describe_hardware
from search_tasks import CLOCKS, NOISE_GRID, TASKS, load_or_compute, make_scratch_estimator, track_elapsed_time

from skdd import DoubleDescentCurve, locate_threshold
from skdd.analysis import resolve_capacity


def locate_by_grid(task, store, seed):
    """Return the threshold and the run count of the full grid."""
    X, y, X_val, y_val = task.data
    curve = DoubleDescentCurve(
        task.estimator, NOISE_GRID | {task.param_name: task.param_range}, **_get_sweep_options(store, seed)
    )
    curve.fit(X, y, X_val=X_val, y_val=y_val)
    return curve.summary(task.param_name)["threshold"].item(), curve.n_runs_


def locate_by_search(task, store, seed):
    """Return the threshold and the run count of `locate_threshold`."""
    search_params = {"param_name": task.param_name, "param_range": task.param_range, "param_grid": NOISE_GRID}
    result = locate_threshold(task.estimator, *task.data[:2], **search_params, **_get_sweep_options(store, seed))
    return result.table["threshold"].item(), result.n_runs


def _get_sweep_options(store, seed):
    return {"store": store, "random_state": seed, "checkpoint_gb": 0}


def measure_method(method, task, directory, seed, clock):
    """Return the threshold, run count and time of `method`. Each has a separate store, so none reuses runs."""
    with track_elapsed_time(directory / "seconds.json", clock) as get_elapsed_seconds:
        threshold, run_count = method(task, directory / "store", seed)
        return {"threshold": threshold, "runs": run_count, "seconds": get_elapsed_seconds()}


def compare_methods(name, directory, seed, clock):
    """Return the table row that compares the search with the grid on the task `name`."""
    task, row = TASKS[name](directory), {"task": name}
    for label, method in {"grid": locate_by_grid, "search": locate_by_search}.items():
        method_directory = directory / f"{name}-seed{seed}-{clock}" / label
        result = load_or_compute(
            method_directory / "result.json", partial(measure_method, method, task, method_directory, seed, clock)
        )
        row |= {f"{label} {key}": value for key, value in result.items()}
    thresholds = row["grid threshold"], row["search threshold"]
    # If even the smallest capacity interpolates, the threshold may lie outside the range, which counts as no success.
    interior_values = (
        task.param_range[1:] if resolve_capacity(task.param_name) == "increasing" else task.param_range[:-1]
    )
    is_inside = all(threshold in interior_values for threshold in thresholds)
    step_distance = abs(pd.Series(map(task.param_range.index, thresholds)).diff()[1]) if is_inside else None
    return row | {"steps apart": step_distance, "time share": row["search seconds"] / row["grid seconds"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="the tasks whose names contain one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu is for one thread on a shared machine")
    arguments = parser.parse_args()
    # Warm up, so that neither time includes torch's lazy imports.
    make_scratch_estimator("mlp", epochs=1).fit([[0.0], [1.0]], [0, 1])
    names = [name for name in TASKS if any(part in name for part in arguments.only)]
    table = pd.DataFrame(
        [compare_methods(name, arguments.output_directory, arguments.seed, arguments.clock) for name in names]
    )
    print(f"{describe_hardware()}\n{table.round(2).to_string(index=False)}")
    print(f"Within one step in {(table['steps apart'] <= 1).sum()} of {len(table)}.", end=" ")
    print(f"Median share of the grid's time: {table['time share'].median():.2f}.")
