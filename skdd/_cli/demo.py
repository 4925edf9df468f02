"""`skdd demo`: a double descent along the freeze level, on digits, with no download.

The parameters were chosen to show the effect. The verdict is computed from the results.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

HELP = "show a double descent along the freeze level, on digits, in about a minute"

_N_SOURCE, _N_TARGET, _LABEL_NOISE = 4000, 200, 0.2
_FREEZE_LEVELS = (0, 3, 4, 4.5, 4.75, 5)
_FIGURE_NAME = "skdd-demo.png"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="seeds the samples and the weights (default: %(default)s)")
    parser.add_argument("--out", type=Path, help=f"the figure's path (default: {_FIGURE_NAME})")
    parser.add_argument("--epochs", type=int, default=300, help="epochs at each level (default: %(default)s)")
    parser.add_argument(
        "--levels", type=float, nargs="+", default=_FREEZE_LEVELS, help="from 0 to 5 (default: %(default)s)"
    )


def run(arguments: Namespace) -> None:
    """Train a source, sweep the freeze level, save the figure, and print the errors and the verdict."""
    import matplotlib.pyplot as plt

    from skdd._cli.output import resolve_output_path
    from skdd._estimator.classifier import TransferClassifier
    from skdd.datasets import load_task
    from skdd.plot import save_figure
    from skdd.sweep import DoubleDescentCurve

    # An existing file at the default path is no error, because `save_figure` then chooses another name.
    figure_path, seed = resolve_output_path(arguments.out or Path(_FIGURE_NAME), _FIGURE_NAME), arguments.seed
    if arguments.epochs < 1:
        raise ValueError(f"--epochs must be at least 1; got {arguments.epochs}.")
    if not all(0 <= level <= 5 for level in arguments.levels):
        raise ValueError(f"--levels must be from 0 to 5; got {arguments.levels}.")

    print(f"1. Training a small ResNet-18, the source, on {_N_SOURCE:,} printed digits.", flush=True)
    task = load_task("printed-digits", n_source=_N_SOURCE)
    source = TransferClassifier("resnet18", width=16, epochs=8, lr=1e-3, eval_every=8, random_state=seed)
    source.fit(task.X_source, task.y_source)

    print(f"2. Training it further on {_N_TARGET} handwritten digits, {_LABEL_NOISE:.0%} of them with a wrong label,")
    print("   at several freeze levels: level 0 trains every layer, and level 5 only the last.", flush=True)
    estimator = TransferClassifier(
        "resnet18", source, epochs=arguments.epochs, lr=3e-3, batch_size=100, eval_every="log"
    )
    grid = {"freeze_level": sorted(set(arguments.levels)), "train_size": [_N_TARGET], "label_noise": [_LABEL_NOISE]}
    curve = DoubleDescentCurve(estimator, grid, random_state=seed, error_score="raise")
    curve.fit(task.X, task.y, X_val=task.X_test, y_val=task.y_test)

    figure, (curve_ax, *map_axes) = plt.subplots(1, 3, figsize=(13, 3.8), dpi=130, layout="constrained")
    (errors,) = curve.plot("freeze_level", ax=curve_ax).curves
    curve_ax.set_title(f"Errors after {arguments.epochs} epochs", fontsize="medium")
    curve.plot_map(axes=map_axes)
    figure_path = save_figure(figure, figure_path, overwrite=arguments.out is not None)

    verdict = curve.summary("freeze_level").iloc[0]
    parameter_counts = curve.results_.groupby("freeze_level")["n_trainable_params"].first()
    table, explanation = _format_table(errors, parameter_counts, verdict), _describe_verdict(verdict, errors.x)
    print("", *table, "", *explanation, "", f"Saved {figure_path}", sep="\n")


def _format_table(errors: Any, parameter_counts: Any, verdict: Any) -> list[str]:
    """Return a header and a line for each freeze level, from the fewest trainable parameters to the most."""
    lines = ["freeze level   trained weights   error on its training labels   error on new digits"]
    rows = list(zip(errors.x, errors.train_error[0], errors.values[0], strict=True))
    for level, train_error, test_error in reversed(rows):
        marker = " and ".join(name for name in ("threshold", "peak") if verdict[name] == level)
        marker = f"  <- {marker}" * (bool(marker) and verdict["shape"] == "double_descent")
        lines.append(f"{level:12g}{parameter_counts[level]:18,}{train_error:31.1%}{test_error:22.1%}{marker}")
    return lines


def _describe_verdict(verdict: Any, levels: Any) -> list[str]:
    """Return sentences on the interpolation threshold and the peak. `verdict` is a row of a sweep's summary."""
    threshold = verdict["threshold"]
    if threshold < max(levels):
        text = f"From level {threshold:g} down, the network fits even the wrong labels: the interpolation threshold."
    elif threshold == max(levels):
        text = "At every level the network fits even the wrong labels, so the sweep does not cross that threshold."
    else:
        text = "At no level does the network fit all of its labels. More epochs or a lower level may."
    if verdict["shape"] == "inconclusive":
        return [
            text,
            f"Inconclusive: the error on new digits peaks at level {verdict['peak']:g}, but not significantly.",
        ]
    if verdict["shape"] != "double_descent":
        return [text, "No double descent: the error on new digits shows no peak at such a threshold, beyond its noise."]
    return [
        text,
        f"Double descent: the error on new digits peaks at level {verdict['peak']:g}, where it can only just do so.",
        f"Freezing more, or freezing less, can lower it by {100 * verdict['height']:.1f} points or more.",
    ]
