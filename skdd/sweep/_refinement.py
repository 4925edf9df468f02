"""Refining a grid: choosing each curve's axis, and evaluating the rounds that add values along it."""

from dataclasses import replace
from typing import Any

import numpy as np

from skdd._config.settings import is_integer, is_number
from skdd._storage.store import Store
from skdd.analysis import (
    DATA_AXES,
    Levels,
    extract_curves,
    is_seed_column,
    resolve_capacity,
    select_next_values,
    strip_step_prefix,
)
from skdd.sweep._evaluation import Evaluation, dry_run_plan, evaluate_plan, find_levels
from skdd.sweep._grid import MAX_RUNS, Candidate, check_size_unit, derive_candidate, is_on_axis
from skdd.sweep._plan import Plan
from skdd.sweep._results import make_result_tables
from skdd.sweep._scorers import get_metric_options
from skdd.sweep._workers import Workers

MAX_REFINE = 100
# The order of preference among grid keys with equally many values.
_PREFERRED_KEYS = ("freeze_level", "width", "train_size")


def configure_refinement(plan: Plan, keys: list[str], refine: Any, repeats: int) -> Plan:
    """Validate `refine`, and return the plan set to refine the numeric key that has the most values.

    In a list of grids, the same rule is applied again to the candidates that lie on no curve along that key.
    """
    if not is_integer(refine, 0, MAX_REFINE):
        raise ValueError(f"refine must be an integer from 0 to {MAX_REFINE}; got {refine!r}.")
    if not refine:
        return plan
    curves: list[tuple[str, list[int]]] = []
    remaining = dict(enumerate(plan.candidates))
    while groups := {key: key_groups for key in keys if (key_groups := _list_curves(remaining, key))}:
        ranks = {
            key: (
                max(_count_values(plan, indices, key) for indices in key_groups),
                [strip_step_prefix(key) == name for name in _PREFERRED_KEYS],
            )
            for key, key_groups in groups.items()
        }
        key = max(ranks, key=ranks.__getitem__)
        check_size_unit(key, [remaining.pop(index).labels[key] for indices in groups[key] for index in indices])
        curves += [(key, indices) for indices in groups[key]]
    if not curves:
        raise ValueError(
            f"refine={refine} needs a key in param_grid with at least two values, all numbers, such as "
            "'freeze_level': range(6)."
        )
    added_count = refine * sum(len(_select_one_per_seed(plan, indices)) for _, indices in curves)
    if (run_count := (len(plan.candidates) + added_count) * repeats * len(plan.splits)) > MAX_RUNS:
        raise ValueError(f"refine={refine} can grow the grid to {run_count:,} runs, past the limit of {MAX_RUNS:,}.")
    return replace(plan, refine=int(refine), refined_curves=curves)


def _list_curves(candidates: dict[int, Candidate], key: str) -> list[list[int]]:
    """Group the indices of the candidates that differ only in `key` and their seeds, if they have several values."""
    candidates = {index: candidate for index, candidate in candidates.items() if is_on_axis(candidate, key)}
    if is_seed_column(key) or not all(_has_numeric_value(candidate, key) for candidate in candidates.values()):
        return []
    groups: dict[str, list[int]] = {}
    for index, candidate in candidates.items():
        labels = [label for name, label in candidate.labels.items() if name != key and not is_seed_column(name)]
        groups.setdefault(repr(labels), []).append(index)
    return [indices for indices in groups.values() if len({candidates[index].labels[key] for index in indices}) > 1]


def _has_numeric_value(candidate: Candidate, key: str) -> bool:
    """Whether the value of `key` is a number. A numeric label of another value does not count."""
    value = getattr(candidate, key) if key in DATA_AXES else candidate.estimator.get_params().get(key)
    return is_number(value, -np.inf) and value == candidate.labels[key]


def _count_values(plan: Plan, indices: list[int], key: str) -> int:
    return len({plan.candidates[index].labels[key] for index in indices})


def _select_one_per_seed(plan: Plan, indices: list[int]) -> list[Candidate]:
    """Return the first of the candidates at `indices` for each combination of the grid's seeds."""
    by_seeds: dict[str, Candidate] = {}
    for candidate in (plan.candidates[index] for index in indices):
        by_seeds.setdefault(repr([label for key, label in candidate.labels.items() if is_seed_column(key)]), candidate)
    return list(by_seeds.values())


def refine_grid(evaluation: Evaluation, repeats: int, store: Store | None, workers: Workers) -> Evaluation:
    """Evaluate up to `plan.refine` further rounds, each of which adds one value to every curve."""
    curves = [(key, list(indices)) for key, indices in evaluation.plan.refined_curves]
    levels = {key: find_levels(key, evaluation.plan, evaluation.runs) for key in dict(curves)}
    for round_index in range(evaluation.plan.refine):
        candidates = list(evaluation.plan.candidates)
        for key, indices in curves:
            added = _make_next_candidates(evaluation, key, indices, round_index, levels[key].get(indices[0]))
            indices.extend(range(len(candidates), len(candidates) + len(added)))
            candidates += added
        if len(candidates) == len(evaluation.plan.candidates):
            break
        plan = evaluation.plan.replace_candidates(candidates)
        evaluation = evaluate_plan(plan, evaluation.manifest.keys, repeats, store, workers, evaluation)
    return evaluation


def _make_next_candidates(
    evaluation: Evaluation, key: str, indices: list[int], round_index: int, levels: Levels
) -> list[Candidate]:
    """Return the next value's candidates, one per seed, for the curve at `indices`. Empty if no valid value is left."""
    plan, manifest = evaluation.plan, evaluation.manifest
    curve_manifest = replace(manifest, runs=[run for run in manifest.runs if run.candidate in indices])
    table = make_result_tables(curve_manifest, evaluation.run_results, np.nan)[0]
    (curve,) = extract_curves(table, key, by=[], **get_metric_options(manifest.scores)).curves
    # A grid of fractions may be [0, 1].
    is_integral = strip_step_prefix(key) != "trainable_fraction" and all(
        is_integer(plan.candidates[index].labels[key], -np.inf) for index in indices
    )
    proposals = select_next_values(curve, resolve_capacity(key), round_index, plan.refine, is_integral, levels, key)
    for value, chosen_for in proposals:
        try:
            candidates = [
                replace(derive_candidate(template, key, value, value), chosen_for=chosen_for, refined_key=key)
                for template in _select_one_per_seed(plan, indices)
            ]
            dry_run_plan(plan.replace_candidates(candidates[:1]))
        except ValueError:
            # Not every number between two valid ones is valid: a ViT's width is a multiple of its heads.
            continue
        return candidates
    return []
