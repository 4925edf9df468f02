"""Reporting on a sweep, a search or a whole store: summaries as text, and plots as files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from skdd._utils.io import StrPath
from skdd.analysis import DATA_AXES, AtEpoch, strip_step_prefix
from skdd.plot import get_figure_path, remove_stale_figures, save_figure
from skdd.sweep._curve import NO_RESULTS_MESSAGE, DoubleDescentCurve
from skdd.sweep._results import get_manifest, make_grid_table, read_manifests
from skdd.sweep._threshold_search import ThresholdSearch

_PANELS_PER_PAGE = 12


def report_store(store: Path, output_directory: Path, grid: int | str | None, **options: Any) -> str:
    """Save the plots of a store's grids in `output_directory`, and return the report's text.

    `grid` is None for the grid that ran last. With a number or "all", each grid gets a subdirectory. The options are
    those of `write_report`.
    """
    manifests = read_manifests(store)
    last_manifest = max(manifests, key=lambda manifest: manifest.last_run_time)
    selected = manifests if grid == "all" else [last_manifest if grid is None else get_manifest(manifests, grid)]
    grid_table, sections = make_grid_table(manifests), []
    for manifest in selected:
        number = 1 + manifests.index(manifest)
        grid_directory = output_directory if grid is None else output_directory / f"grid-{number}"
        try:
            if manifest.search:
                text = _report_search(ThresholdSearch.load(store, number), grid_directory)
            else:
                text = write_report(DoubleDescentCurve.load(store, number), grid_directory, **options)
        except ValueError as error:
            # If one grid lacks the axis or the metric, the other grids are still reported.
            if len(selected) == 1:
                raise
            text = str(error)
        sections.append(f"Grid {number}: {grid_table['values'][number - 1]}\n{text}" if len(manifests) > 1 else text)
    if len(selected) < len(manifests):
        table_text = grid_table.to_string(index=False, max_rows=60)
        sections.append(
            f"The store holds {len(manifests)} grids. See another with --grid N, or --grid all.\n{table_text}"
        )
    return "\n\n".join(sections)


def _report_search(search: ThresholdSearch, directory: Path) -> str:
    """Save the search's plot, and return its result with the plot's path."""
    remove_stale_figures(directory, search._name)
    if search.tried.empty:
        return repr(search)
    path = save_figure(search.plot().figure_, get_figure_path(directory, "along", search.param_name), search._name)
    return f"{search!r}\n\nSaved {path}"


def write_report(
    curve: DoubleDescentCurve,
    output_directory: StrPath,
    along: str | None = None,
    at_epoch: AtEpoch = None,
    *,
    metric: str | None = None,
) -> str:
    """Save the plots of a sweep in `output_directory`, and return its summaries with the plots' paths.

    Without `along`, it covers the epochs and each numeric parameter with at least three values.
    """
    directory, grid_key = Path(output_directory), curve._grid_key
    remove_stale_figures(directory, grid_key)
    lines = [f"{curve.n_runs_finished_} of {curve.n_runs_} runs are finished."]
    if len(curve.failures_):
        lines += [f"{len(curve.failures_)} failed, the first with {curve.failures_['error'].iloc[0]}"]
    if curve.results_["val_error"].isna().all():
        return "\n".join([*lines, NO_RESULTS_MESSAGE])
    value_counts = {key: curve.results_[key].nunique() for key in curve._setting_keys}
    axes = [along] if along else [axis for axis in curve.axes_ if axis == "epoch" or value_counts[axis] >= 3]
    paths = []
    for axis in axes or curve.axes_:
        axis_epoch = None if axis == "epoch" else at_epoch
        lines += ["", repr(curve.summary(axis, axis_epoch, metric=metric))]
        rows = curve._make_axis_view(axis)._get_analysis_inputs(metric)[0]
        other_counts = {key: rows[key].nunique() for key in value_counts if key != axis}
        other_keys = sorted(
            other_counts, key=lambda key: (strip_step_prefix(key) != "freeze_level", -other_counts[key])
        )
        hue = other_keys[0] if other_keys and other_counts[other_keys[0]] > 1 else None
        for page, select in _iter_pages(rows, other_keys[1:]):
            figure = curve.plot(axis, axis_epoch, hue=hue, select=select, metric=metric).figure_
            paths.append(save_figure(figure, get_figure_path(directory, "along", axis, page), grid_key))
        if "epoch" in curve.axes_ and axis not in ("epoch", *DATA_AXES):
            for page, select in _iter_pages(rows, other_keys):
                figure = curve.plot_map(axis, select=select, metric=metric).figure_
                paths.append(save_figure(figure, get_figure_path(directory, "map", axis, page), grid_key))
    return "\n".join([*lines, "", *(f"Saved {path}" for path in paths)])


def _iter_pages(results: pd.DataFrame, keys: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a file name suffix and a selection per page. Leading keys are fixed until the other panels fit."""
    panels = results[keys].drop_duplicates()
    for fixed_count in range(len(keys) + 1):
        pages = [rows for _, rows in panels.groupby(keys[:fixed_count], sort=False)] if fixed_count else [panels]
        if not keys or max(map(len, pages)) <= _PANELS_PER_PAGE:
            break
    for number, rows in enumerate(pages, start=1):
        yield f"-{number}" if len(pages) > 1 else "", {key: [rows[key].iloc[0]] for key in keys[:fixed_count]}
