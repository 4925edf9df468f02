"""Making the manifest and the result tables of a sweep or a search, and reading them back from a store."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skdd._config.settings import is_integer
from skdd._storage.records import CandidateRecord, Manifest, RunRecord, RunResult
from skdd._storage.store import Store
from skdd._utils.io import StrPath
from skdd.analysis import CHOSEN_FOR_SUFFIX
from skdd.sweep._grid import is_on_axis
from skdd.sweep._plan import Plan, PlannedRun
from skdd.sweep._run_params import make_run_params
from skdd.sweep._scorers import ACCURACY

_MAX_LISTED_VALUES = 6
_LOADER_NAMES = {"sweep": "DoubleDescentCurve.load", "search": "ThresholdSearch.load"}


def make_manifest(plan: Plan, keys: list[str], runs: list[PlannedRun]) -> Manifest:
    candidates = [
        CandidateRecord(
            candidate.labels,
            {key: _to_json_value(value, candidate.labels.get(key)) for key, value in candidate.params.items()},
            candidate.epochs,
            candidate.settings.eval_every if candidate.settings else 1,
        )
        for candidate in plan.candidates
    ]
    records = [RunRecord(run.index, run.candidate, run.repeat, run.split, run.key) for run in runs]
    manifest = Manifest(keys, plan.n_val, candidates, records, list(plan.scorers), search=plan.search)
    if not plan.refine:
        return manifest
    return replace(
        manifest,
        refine=plan.refine,
        refined_key=plan.refined_curves[0][0],
        chosen_for=[candidate.chosen_for for candidate in plan.candidates],
        refined_keys=[candidate.refined_key for candidate in plan.candidates],
    )


def _to_json_value(value: Any, label: Any) -> Any:
    """Return `value` as it would be read back from JSON, or `label` if it is not serializable."""
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        return label


def make_result_tables(
    manifest: Manifest, run_results: dict[int, RunResult], error_score: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the results, with a row per run and evaluated epoch, and the failures, with a row per failed run."""
    run_rows, histories, failures = [], [], []
    error_columns = ["train_error", *["val_error"] * bool(manifest.n_val)]
    refined_keys = [key or manifest.refined_key for key in manifest.refined_keys or [""] * len(manifest.chosen_for)]
    chosen_for_columns = {key + CHOSEN_FOR_SUFFIX: key for key in refined_keys}
    for run in manifest.runs:
        candidate, run_result = manifest.candidates[run.candidate], run_results.get(run.index)
        if run_result is None:
            continue
        run_labels = make_run_params(candidate.labels, run.repeat, run.split)
        history = run_result.truncate(candidate.epochs, candidate.eval_every).history
        if history is None:
            failures.append(run_labels | {"error": run_result.failure})
            epoch = {"epoch": candidate.epochs} if candidate.epochs else {}
            history = pd.DataFrame([epoch | dict.fromkeys(error_columns, error_score)])
        chosen_for = {
            column: manifest.chosen_for[run.candidate] if key == refined_keys[run.candidate] else "grid"
            for column, key in chosen_for_columns.items()
        }
        run_rows.append(run_labels | {"n_trainable_params": run_result.n_trainable_params} | chosen_for)
        histories.append(history)
    columns = [*manifest.keys, "repeat", "split"]
    settings = pd.DataFrame(run_rows, columns=[*columns, "n_trainable_params", *chosen_for_columns])
    settings = settings.take(np.repeat(np.arange(len(run_rows)), [len(history) for history in histories]))
    scores = pd.concat(histories, ignore_index=True) if run_rows else pd.DataFrame(columns=error_columns)
    if histories:
        column_order = max(histories, key=lambda history: history.shape[1]).columns
        scores = scores[[*column_order, *scores.columns.difference(column_order, sort=False)]]
    results = pd.concat(
        [settings.reset_index(drop=True), scores.drop(columns=settings.columns, errors="ignore")], axis=1
    )
    if "train_error_clean" in results and "label_noise" in results:
        is_noiseless = results["label_noise"] == 0
        results["train_error_clean"] = results["train_error_clean"].mask(is_noiseless, results["train_error"])
    for name in (name for name in manifest.scores if name not in results):
        results[name] = 1 - results["val_error"] if name == ACCURACY else np.nan
    return results, pd.DataFrame(failures, columns=[*columns, "error"])


def select_candidate_rows(table: pd.DataFrame, manifest: Manifest, key: str) -> pd.DataFrame:
    """Return the rows that have a value of the grid key `key`, so that its column is numeric if those values are."""
    is_included = [is_on_axis(candidate, key) for candidate in manifest.candidates]
    if all(is_included) or not any(is_included):
        return table
    rows = table[table[key] != "None"]
    return rows.assign(**{key: rows[key].infer_objects()})


def list_grids(store: StrPath) -> pd.DataFrame:
    """List every sweep and search that has run in a store.

    Parameters
    ----------
    store : path
        A directory that was passed as ``store=``.

    Returns
    -------
    DataFrame
        A row for each, in the order in which they first ran: its number, ``grid``, for ``load`` and ``skdd report``;
        its ``kind``; its ``values``; its number of ``runs``; and when it ``last_ran``, in UTC.
    """
    return make_grid_table(read_manifests(store))


def read_manifests(store: StrPath) -> list[Manifest]:
    run_store = Store(Path(store).expanduser())
    # If there is none, `read_manifest` raises an error that gives the reason.
    return run_store.list_manifests() or [run_store.read_manifest()]


def make_grid_table(manifests: Sequence[Manifest]) -> pd.DataFrame:
    """Return the table of `list_grids`."""
    rows = [
        (
            number,
            get_grid_kind(manifest),
            _format_grid_values(manifest),
            len(manifest.runs),
            pd.Timestamp(int(manifest.last_run_time), unit="s"),
        )
        for number, manifest in enumerate(manifests, start=1)
    ]
    return pd.DataFrame(rows, columns=["grid", "kind", "values", "runs", "last_ran"])


def get_grid_kind(manifest: Manifest) -> str:
    return "search" if manifest.search else "sweep"


def _format_grid_values(manifest: Manifest) -> str:
    """Summarize a grid as text, such as "width=2, 4; epochs=10"."""
    columns: dict[str, list[Any]] = {
        key: [candidate.labels[key] for candidate in manifest.candidates] for key in manifest.keys
    }
    columns.setdefault("epochs", [candidate.epochs for candidate in manifest.candidates if candidate.epochs])
    parts = [f"along {manifest.search.param_name}"] if manifest.search else []
    for key, labels in columns.items():
        texts = list(dict.fromkeys(f"{label:g}" if isinstance(label, float) else str(label) for label in labels))
        texts = texts if len(texts) <= _MAX_LISTED_VALUES else [*texts[:2], "...", texts[-1]]
        if texts and not (manifest.search and key == manifest.search.param_name):
            parts.append(f"{key}={', '.join(texts)}")
    return "; ".join(parts)


def get_manifest(manifests: Sequence[Manifest], grid: Any) -> Manifest:
    """Return the manifest with the number `grid`, which counts from 1."""
    if not is_integer(grid, 1, len(manifests)):
        raise ValueError(f"grid must be an integer from 1 to {len(manifests)}, as in list_grids; got {grid!r}.")
    return manifests[grid - 1]


def read_grid(store: StrPath, grid: int | None, kind: str) -> tuple[Manifest, dict[int, RunResult]]:
    """Read the manifest and the results so far of the grid numbered `grid`, or else of the last one of that `kind`."""
    run_store = Store(Path(store).expanduser())
    manifest = run_store.read_last_manifest() if grid is None and kind == "sweep" else None
    if manifest is None:
        manifests = read_manifests(store)
        last_manifest = max(manifests, key=lambda manifest: (get_grid_kind(manifest) == kind, manifest.last_run_time))
        manifest = last_manifest if grid is None else get_manifest(manifests, grid)
    if (actual_kind := get_grid_kind(manifest)) != kind:
        subject = f"{store} holds no {kind}, only a" if grid is None else f"Grid {grid} of {store} is a"
        raise ValueError(f"{subject} {actual_kind}. Load it with {_LOADER_NAMES[actual_kind]}.")
    run_results = {}
    for run in manifest.runs:
        epochs = manifest.candidates[run.candidate].epochs
        run_result = run_store.read(run.key, epochs)
        if run_result is None or not run_result.is_complete(epochs):
            run_result = run_store.read_failure(run.key) or run_result
        if run_result is not None:
            run_results[run.index] = run_result
    return manifest, run_results
