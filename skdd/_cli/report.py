"""`skdd report`: summarize and plot a sweep's store, or another framework's logs."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

HELP = "summarize and plot a sweep's store, also while the sweep runs, or any framework's logs"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="STORE_OR_LOG", help="a store= directory, or logs")
    parser.add_argument("--grid", type=_parse_grid, help="a store's grid: a number, or all (default: the last)")
    parser.add_argument("--along", help="epoch, step or a setting (default: for a store, each of them)")
    parser.add_argument(
        "--at-epoch",
        type=_parse_epoch,
        action="append",
        help="where to read runs along a setting: an epoch, best or last; may be repeated",
    )
    parser.add_argument(
        "--metric", help="the column to analyze (default: a sweep's first score, or the error, or the loss)"
    )
    parser.add_argument("--out", type=Path, help="directory for the plots (default: STORE/plots, or skdd-report)")
    logs = parser.add_argument_group("for logs")
    logs.add_argument(
        "--column", type=_parse_column, action="append", metavar="NAME=MEANING", help="a column's content"
    )
    logs.add_argument("--percent", action="append", metavar="NAME", help="a column that is in percent")
    logs.add_argument("--repeats", action="store_true", help="the logs are repeats of one setting")
    logs.add_argument("--restart", default="auto", help="if the epochs start again: continue, new_run or replace")
    logs.add_argument("--encoding", default="utf-8-sig", help="the encoding of text files (default: UTF-8)")
    logs.add_argument("--n-val", type=int, help="the number of validation samples")


def run(arguments: Namespace) -> None:
    """Print a report on a store if the only path is one, and otherwise on logs."""
    store, *other_paths = arguments.paths
    if other_paths or not any((store / name).exists() for name in ("sweep.json", "curves", "grids")):
        print(_report_on_logs(arguments))
        return
    from skdd.sweep import report_store

    options = {name: getattr(arguments, name) for name in ("along", "at_epoch", "metric")}
    print(report_store(store, arguments.out or store / "plots", arguments.grid, **options))


def _report_on_logs(arguments: Namespace) -> str:
    """Read the logs, save their plot, and return the text of their summary."""
    from skdd.analysis import read_log, resolve_axis, summarize
    from skdd.plot import ErrorCurveDisplay, get_figure_path, remove_stale_figures, save_figure

    paths = arguments.paths
    options = {name: getattr(arguments, name) for name in ("percent", "repeats", "restart", "encoding")}
    try:
        table = read_log(paths if len(paths) > 1 else paths[0], columns=dict(arguments.column or ()), **options)
    except (ValueError, FileNotFoundError) as error:
        if not paths[0].is_dir():
            raise
        raise ValueError(
            f"{paths[0]} is not a sweep store, as it has no sweep.json, nor a run's directory: {error}"
        ) from error
    metric = arguments.metric or ("val_loss" if "val_error" not in table and "val_loss" in table else "val_error")
    along = resolve_axis(table, arguments.along or "epoch")
    selection = {"along": along, "at_epoch": arguments.at_epoch, "metric": metric, "n_val": arguments.n_val}
    summary, figure = summarize(table, **selection), ErrorCurveDisplay.from_results(table, **selection).figure_
    directory, results_key = arguments.out or Path("skdd-report"), ascii([str(path.resolve()) for path in paths])
    remove_stale_figures(directory, results_key)
    path = save_figure(figure, get_figure_path(directory, "along", along), results_key)
    return f"{summary!r}\n\nSaved {path}"


def _parse_epoch(text: str) -> float | str:
    return text if text in ("best", "last") else float(text)


def _parse_grid(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise ArgumentTypeError(f"expected all, or a number that a report without --grid lists; got {text!r}")
    return text if text == "all" else int(text)


def _parse_column(text: str) -> tuple[str, str | None]:
    """Split NAME=MEANING. An empty meaning becomes None, which omits the column."""
    name, separator, meaning = text.rpartition("=")
    if not separator:
        raise ArgumentTypeError(f"expected NAME=MEANING (score=val_accuracy), or NAME= to omit a column; got {text!r}")
    return name, meaning or None
