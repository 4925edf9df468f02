"""Refitting the best settings of a sweep on all of its samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from skorch.callbacks import Callback, EarlyStopping

from skdd._config.callbacks import strip_callback_names
from skdd._storage.records import RunRecord
from skdd.analysis import is_seed_column
from skdd.sweep._grid import Candidate
from skdd.sweep._plan import Plan
from skdd.sweep._runners import get_validation_arguments


def check_refit(refit: Any, candidates: list[Candidate]) -> None:
    if not isinstance(refit, bool | np.bool_):
        raise ValueError(f"refit must be True or False; got {refit!r}.")
    if refit and len({(repr(candidate.train_size), candidate.label_noise) for candidate in candidates}) > 1:
        raise ValueError(
            "refit=True needs one best setting, so param_grid may have only one train_size and one label_noise."
        )


def fit_best_estimator(plan: Plan, candidate_index: int, epoch: int | None, fit_data: tuple[Any, Any, Any, Any]) -> Any:
    """Fit a candidate for `epoch` epochs on (X, y, X_val, y_val), with the first repeat's seed and no label noise."""
    X, y, X_val, y_val = fit_data
    candidate, run = plan.candidates[candidate_index], RunRecord(0, 0, 0, 0)
    seeds = {key: plan.random_state for key in candidate.labels if is_seed_column(key)}
    candidate = replace(candidate, labels=candidate.labels | seeds, params=drop_seeds(candidate.params))
    plan = replace(plan, candidates=[candidate])
    estimator = plan.make_estimator(run)
    final_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    params = final_step.get_params(deep=False)
    if epoch is not None and "epochs" in params:
        final_step.set_params(epochs=epoch)
        if callbacks := params.get("callbacks"):
            final_step.set_params(callbacks=select_refit_callbacks(callbacks, X_val is not None))
    if candidate.network is not None:
        final_step._run_params = plan.get_run_params(run)
    estimator = estimator.fit(X, y, **get_validation_arguments(estimator, X_val, y_val))
    vars(final_step).pop("_run_params", None)
    return estimator


def drop_seeds(params: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if not is_seed_column(key)}


def select_refit_callbacks(callbacks: Sequence[Any], has_validation: bool) -> list[Any]:
    """Drop EarlyStopping, since the epoch count is fixed, and callbacks that monitor a missing validation score."""

    def is_dropped(entry: Any) -> bool:
        (callback,) = strip_callback_names([entry])
        callback = callback() if callable(callback) and not isinstance(callback, Callback) else callback
        monitor = getattr(callback, "monitor", None)
        needs_validation = isinstance(monitor, str) and monitor.startswith(("valid_", "val_"))
        return isinstance(callback, EarlyStopping) or (needs_validation and not has_validation)

    return [entry for entry in callbacks if not is_dropped(entry)]
