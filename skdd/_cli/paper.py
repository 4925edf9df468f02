"""`skdd paper`: list or run the paper's experiments."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "list the paper's experiments, or run or resume some"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="experiments, or all; omit it to list them")
    parser.add_argument("--scale", help="smoke, digits, cpu, short or full (default: one that suits this machine)")
    parser.add_argument("--backbone", choices=["resnet18", "densenet121", "vit"], help="default: the scale's")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--task", help="a source-target pair (default: tiny40-cifar40, or digits at their scales)")
    data.add_argument("--data", type=Path, help="your own .npz with X_source, y_source, X, y, X_test and y_test")
    parser.add_argument("--root", type=Path, help="directory of the data sets (default: $SKDD_DATA or ~/.cache/skdd)")
    parser.add_argument("--out", type=Path, default=Path("skdd-paper"), help="default: %(default)s")
    parser.add_argument("--n-jobs", type=int, help="CPU processes, or the maximum number of GPUs")
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: %(default)s)")


def run(arguments: Namespace) -> None:
    """Run the named experiments, or list all of them if none is named."""
    from skdd.datasets import TASKS, Task
    from skdd.paper import EXPERIMENTS, run_experiments

    if not arguments.names:
        for name, experiment in EXPERIMENTS.items():
            print(f"{name:20}{experiment.section:5}{experiment.claim}")
        print(f"\nTasks: {', '.join(TASKS)}\nTry: skdd paper source-size")
        return
    names = [name for argument in arguments.names for name in (EXPERIMENTS if argument == "all" else [argument])]
    options = {name: getattr(arguments, name) for name in ("backbone", "out", "root", "n_jobs")}
    task = Task.load(arguments.data) if arguments.data else arguments.task
    run_experiments(names, arguments.scale, task=task, random_state=arguments.seed, **options)
