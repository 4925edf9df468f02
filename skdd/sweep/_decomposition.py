"""The bias-variance decomposition of the Brier score, over the repeats of each setting of a sweep."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import softmax

from skdd._config.run_spec import UNKNOWN_CLASS
from skdd._data.labels import encode_labels
from skdd._storage.records import RunRecord
from skdd.analysis import is_numeric, is_seed_column
from skdd.sweep._grid import is_on_axis
from skdd.sweep._inspection import RunReader

_TERMS = ["bias_squared", "variance", "brier_score", "val_error", "ensemble_error"]


def make_decomposition_table(reader: RunReader, along: str) -> pd.DataFrame:
    """Return the table of `DoubleDescentCurve.decompose_error`."""
    manifest = reader.manifest
    keys = [key for key in manifest.keys if not is_seed_column(key)]
    if along not in (axes := [*keys, "n_trainable_params"]):
        raise ValueError(f"along must be one of {axes}; got {along!r}. Only the last epoch's logits are kept.")
    # The finished runs of each setting, by split. Only runs of one split have the same validation samples.
    groups: dict[str, dict[int, list[RunRecord]]] = {}
    for run in manifest.runs:
        candidate, summary = manifest.candidates[run.candidate], reader.summaries.get(run.index)
        if summary and summary.is_complete and (along not in keys or is_on_axis(candidate, along)):
            groups.setdefault(repr([candidate.labels[key] for key in keys]), {}).setdefault(run.split, []).append(run)
    rows = []
    for runs_by_split in groups.values():
        first_run = next(iter(runs_by_split.values()))[0]
        ensembles = [runs for runs in runs_by_split.values() if len(runs) > 1]
        counts = [len(runs) for runs in ensembles]
        split_terms = [_decompose_split(reader, runs) for runs in ensembles]
        terms = np.average(split_terms, axis=0, weights=counts) if counts else [np.nan] * len(_TERMS)
        labels = manifest.candidates[first_run.candidate].labels
        sizes = {"n_trainable_params": reader.summaries[first_run.index].n_trainable_params, "n_runs": sum(counts)}
        rows.append({key: labels[key] for key in keys} | sizes | dict(zip(_TERMS, terms, strict=True)))
    if not any(row["n_runs"] for row in rows):
        raise ValueError(
            "decompose_error needs at least two finished runs of one setting and split. Set repeats to 2 or more, or "
            "add random_state to param_grid."
        )
    table = pd.DataFrame(rows)
    return table.sort_values(along, kind="stable", ignore_index=True) if is_numeric(table[along]) else table


def _decompose_split(reader: RunReader, runs: list[RunRecord]) -> list[float]:
    subset = reader.read_subset(runs[0])
    return _compute_terms(map(reader.get_val_logits, runs), encode_labels(subset.y_val, subset.classes))


def _compute_terms(member_logits: Iterable[np.ndarray], y: np.ndarray) -> list[float]:
    """Return the `_TERMS` of an ensemble. One member is in memory at a time, so the variance is Welford's."""
    mean, squared_deviations, member_scores = np.zeros(1), 0.0, []
    for count, logits in enumerate(member_logits, start=1):
        probabilities = softmax(logits.astype(np.float64), axis=1)
        member_scores.append(_compute_brier_and_error(probabilities, y))
        deviation = probabilities - mean
        mean = mean + deviation / count
        squared_deviations += float((deviation * (probabilities - mean)).sum())
    bias_squared, ensemble_error = _compute_brier_and_error(mean, y)
    variance = squared_deviations / (len(member_scores) * len(y))
    return [bias_squared, variance, *np.mean(member_scores, axis=0), ensemble_error]


def _compute_brier_and_error(probabilities: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """A sample of a class that was not trained counts as one of a further class, whose probability is 0."""
    residuals = probabilities - np.equal.outer(y, np.arange(probabilities.shape[1]))
    brier_scores = np.square(residuals).sum(axis=1) + (y == UNKNOWN_CLASS)
    return float(brier_scores.mean()), float((probabilities.argmax(axis=1) != y).mean())
