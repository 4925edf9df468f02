"""Running experiments: fitting their sources and sweeps, and writing their reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from skdd._config.settings import is_integer
from skdd._utils.io import StrPath, write_bytes
from skdd.datasets import Task, load_task
from skdd.paper._claims import SECOND_DESCENT_EPOCH_RATIO, Verdict, select_runs, summarize_curves
from skdd.paper._design import Design, estimate_seconds, make_design
from skdd.paper._experiments import EXPERIMENTS, SCALES, Scale, choose_default_scale, scale_for
from skdd.plot import save_figure
from skdd.sweep import DoubleDescentCurve

_TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60}


@dataclass(frozen=True)
class Result:
    """The result of one experiment.

    Attributes
    ----------
    verdict : Verdict
        Whether the claim was reproduced, with the effect sizes.
    curve : DoubleDescentCurve
        The fitted sweep.
    folder : Path
        The directory of ``figure.png``, ``results.csv``, ``summary.csv`` and ``verdict.txt``.
    protocol : tuple of str
        Each source's training error, and how far past its threshold each unfrozen target trained. These depend on
        training errors alone.
    """

    verdict: Verdict
    curve: DoubleDescentCurve
    folder: Path
    protocol: tuple[str, ...] = ()


def run_experiment(name: str, scale: str | Scale | None = None, **options: Any) -> Result:
    """Run one of the paper's experiments, or resume it. The options are those of :func:`run_experiments`."""
    return run_experiments([name], scale, **options)[name]


def run_experiments(
    names: Sequence[str] = tuple(EXPERIMENTS),
    scale: str | Scale | None = None,
    *,
    task: str | Task | None = None,
    backbone: str | None = None,
    out: StrPath = "skdd-paper",
    root: StrPath | None = None,
    n_jobs: int | None = None,
    random_state: int = 0,
    verbose: bool = True,
) -> dict[str, Result]:
    """Run some of the paper's experiments in turn, or resume them.

    Parameters
    ----------
    names : list of str, default=all
        Keys of :data:`EXPERIMENTS`.
    scale : str or Scale, default=None
        A key of :data:`SCALES`, or your own. None is ``"short"`` with a GPU. Without one it is ``"digits"``, or
        ``"cpu"`` if you name a task of other images.
    task : str or Task, default=None
        A name from :data:`skdd.datasets.TASKS`, or your own arrays. None is the scale's, or else the experiment's.
    backbone : {"resnet18", "densenet121", "vit"}, default=None
        None is the scale's, or else the experiment's.
    out : path, default="skdd-paper"
        Experiments with the same `out` share their sources and runs.
    root : path, default=None
        The directory of the data sets, as in :func:`skdd.datasets.load_cifar10`.
    n_jobs : int, default=None
        As in :class:`~skdd.DoubleDescentCurve`.
    random_state : int, default=0
        The seed of the sources, and the first of the targets' seeds.
    verbose : bool, default=True
        Whether to print an estimate of the total time, the steps and the verdicts.

    Returns
    -------
    dict of str to Result
    """
    names, out = [names] if isinstance(names, str) else list(dict.fromkeys(names)), Path(out).expanduser()
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        raise ValueError(f"Unknown experiment {unknown[0]!r}. The experiments are {list(EXPERIMENTS)}.")
    if not (scale is None or isinstance(scale, Scale) or scale in SCALES):
        raise ValueError(f"Unknown scale {scale!r}. The scales are {list(SCALES)}.")
    if not is_integer(random_state, 0):
        raise ValueError(f"random_state must be a non-negative integer; got {random_state!r}.")

    # Build all designs before any training, so that invalid input to a later experiment fails at once.
    designs = _make_designs(names, scale or choose_default_scale(task), task, backbone, root, random_state)
    if verbose and designs:
        scale_name, duration = designs[0].labels[3], _format_duration(estimate_seconds(designs))
        print(f"At the scale {scale_name!r} this takes {duration} here, less what {out} already holds.", flush=True)
    results = {
        name: _run_design(design, out, n_jobs, random_state, verbose)
        for name, design in zip(names, designs, strict=True)
    }
    if len(results) > 1:
        _print_if(verbose, "", *(f"{name:20}{result.verdict.outcome}" for name, result in results.items()))
    return results


def _make_designs(
    names: list[str], scale: str | Scale, task: str | Task | None, backbone: str | None, root: StrPath | None, seed: int
) -> list[Design]:
    """Return each experiment's design. `task` and `backbone` default to the scale's, and then to the experiment's."""
    base_scale = scale if isinstance(scale, Scale) else SCALES[scale]

    @cache
    def load_cached_task(name: str, source_size: int | None) -> Task:
        n_source = base_scale.max_source_size if name == "printed-digits" else None
        return load_task(name, source_size=source_size, n_source=n_source, root=root)

    def make_named_design(name: str) -> Design:
        network = backbone or base_scale.backbone or EXPERIMENTS[name].backbone
        data = task or base_scale.task or EXPERIMENTS[name].task
        task_name, scale_name = data if isinstance(data, str) else "own", scale if isinstance(scale, str) else "custom"
        return make_design(
            name,
            scale if isinstance(scale, Scale) else scale_for(scale, name, network),
            network,
            lambda source_size: load_cached_task(data, source_size) if isinstance(data, str) else data,
            [name, network, task_name, scale_name] + [f"seed{seed}"] * bool(seed),
            seed,
        )

    return [make_named_design(name) for name in names]


def _run_design(design: Design, output_directory: Path, n_jobs: int | None, seed: int, verbose: bool) -> Result:
    """Fit the sources and the target's sweep, check the claim, and write the report."""
    _print_if(verbose, "", design.format_heading())
    step_count, protocol, fit_verbose = len(design.sources) + 1, [], verbose and "auto"
    for step, source in enumerate(design.sources, start=1):
        name = f"source, {source.label}, width {source.width}"
        _print_if(verbose, f"Step {step} of {step_count}: {name}.")
        source.estimator.set_params(checkpoint=output_directory / "sources", verbose=fit_verbose)
        source.estimator.fit(source.X, source.y)
        protocol.append(f"{name}: training error {source.estimator.history_['train_error'].iloc[-1]:.1%}")

    _print_if(verbose, f"Step {step_count} of {step_count}: the target's runs.")
    shared_grid: dict[str, Any] = {"train_size": design.train_sizes, "label_noise": design.noise_levels}
    shared_grid |= {"freeze_level": design.freeze_levels} if design.experiment.all_levels else {}
    grids = [
        {"source_weights": {label: source and source.estimator.weights_ for label, source in sources.items()}}
        | {"width": [width]}
        | shared_grid
        for width, sources in design.group_sources_by_width()
    ]
    curve = DoubleDescentCurve(
        design.target_estimator, grids, refine=design.refinement_count, repeats=design.scale.repeats
    )
    curve.set_params(
        store=output_directory / "runs", n_jobs=n_jobs, error_score="raise", random_state=seed, verbose=fit_verbose
    )
    curve.fit(*design.train_data, X_val=design.test_data[0], y_val=design.test_data[1])

    verdict = design.experiment.judge(curve.results_, curve.n_val_)
    protocol += _describe_training_lengths(curve)
    report = "\n".join([str(verdict), "", "The protocol:", *(f"- {line}" for line in protocol)])
    report_directory = output_directory / "_".join(design.labels)
    _write_report(report_directory, design, curve, report)
    _print_if(verbose, "", report, "", f"Saved the figure, the tables and the verdict in {report_directory}")
    return Result(verdict, curve, report_directory, tuple(protocol))


def _describe_training_lengths(curve: DoubleDescentCurve) -> list[str]:
    """Return a line for each unfrozen curve with noisy labels, with its epochs as a multiple of its threshold."""
    unfrozen_runs = select_runs(curve.results_, **({"freeze_level": 0} if "freeze_level" in curve.keys_ else {}))
    epochs, lines = unfrozen_runs["epoch"].max(), []
    for _, row in summarize_curves(unfrozen_runs, curve.n_val_).iterrows():
        ratio = epochs / row["threshold"]
        text = "ended before its threshold" if pd.isna(ratio) else f"trained for {ratio:.1f} times its threshold"
        if ratio < SECOND_DESCENT_EPOCH_RATIO:
            text += f", under the {SECOND_DESCENT_EPOCH_RATIO} that a second descent may need"
        lines.append(f"{row['source_weights']}, width {row['width']}, {row['train_size']} samples: {text}")
    return lines


def _write_report(directory: Path, design: Design, curve: DoubleDescentCurve, report: str) -> None:
    """Write the figures, the tables and the text of `report` to `directory`."""
    experiment = design.experiment
    hue = None if experiment.all_levels else "source_weights"
    save_figure(curve.plot(experiment.along, hue=hue).figure_, directory / "figure.png")
    if experiment.all_levels:
        save_figure(curve.plot_map().figure_, directory / "map.png")
    write_bytes(directory / "results.csv", curve.results_.to_csv(index=False).encode())
    write_bytes(directory / "summary.csv", curve.summary(experiment.along).to_csv(index=False).encode())
    write_bytes(directory / "verdict.txt", f"{design.format_heading()}\n\n{report}\n".encode())


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds >= 45 else "under a minute"
    unit = next(unit for unit, unit_seconds in _TIME_UNITS.items() if seconds >= 1.5 * unit_seconds)
    return f"about {seconds / _TIME_UNITS[unit]:.0f} {unit}"


def _print_if(verbose: bool, *lines: str) -> None:
    if verbose:
        print(*lines, sep="\n", flush=True)
