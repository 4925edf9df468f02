"""DoubleDescentCurve, the public interface of a sweep, and its one-parameter form `double_descent_curve`."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import ClassifierTags, Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdd._config.settings import is_integer, resolve_seed
from skdd._storage.checkpoints import DEFAULT_BUDGET_GB
from skdd._storage.records import Manifest, RunResult
from skdd._storage.store import Store
from skdd._utils.compat import copy_metadata_requests
from skdd._utils.io import StrPath, add_checksum
from skdd.analysis import AtEpoch, Summary, best_settings, format_setting, is_numeric, is_seed_column, summarize
from skdd.plot import ErrorCurveDisplay, ErrorMapDisplay
from skdd.sweep._decomposition import make_decomposition_table
from skdd.sweep._evaluation import evaluate_plan
from skdd.sweep._grid import check_repeats, expand_grid, make_data_grid, open_store
from skdd.sweep._inspection import RunReader, SuppliedInputs, SweepRun
from skdd.sweep._plan import Plan
from skdd.sweep._refinement import configure_refinement, refine_grid
from skdd.sweep._refit import check_refit, drop_seeds, fit_best_estimator
from skdd.sweep._results import make_result_tables, read_grid, select_candidate_rows
from skdd.sweep._scorers import ACCURACY, compute_score, get_metric_options, resolve_scorers
from skdd.sweep._workers import Workers

NO_RESULTS_MESSAGE = "No run has saved a result yet. Runs save about once a minute."


def _make_availability_check(name: str) -> Callable[[Any], bool]:
    """Return the `available_if` check for the method `name` of `best_estimator_`."""

    def check(sweep: Any) -> bool:
        if not sweep.refit:
            raise AttributeError(f"{name} needs best_estimator_, which is fitted only with refit=True.")
        return hasattr(getattr(sweep, "best_estimator_", sweep.estimator), name)

    return check


class DoubleDescentCurve(MetaEstimatorMixin, BaseEstimator):
    """Train over a grid, and find where training interpolates and whether the validation error peaks there.

    Within a repeat, all candidates share their subsets, flipped labels, batch order and augmentation.

    Parameters
    ----------
    estimator : classifier
        A :class:`~skdd.TransferClassifier`, or any scikit-learn classifier or pipeline.
    param_grid : dict or list of dicts
        Values for the estimator's parameters, and for ``train_size`` (counts, or fractions up to 1.0) and
        ``label_noise``. A dict in place of a list names the values. ``None`` among several sources is trained once, at
        level 0. Values of ``random_state`` are repeats on the same subset and flipped labels.
    scoring : str, callable, or list or dict of them, default=None
        scikit-learn scorers, measured on the validation samples at each evaluated epoch. Each is a column of
        `results_`, under its name, its key, or ``score``. The first replaces the error in `best_`, summaries and
        plots.
    refit : bool, default=False
        Whether to train the best settings, for the best number of epochs, on all of `X` without label noise. That gives
        `best_estimator_`, `predict` and the other prediction methods.
    refine : int, default=0
        The most values to add to each curve along the grid's ordered axis, which is its numeric key with the most
        values. They go first to the threshold, and then to the peak.
    cv : int or splitter, default=None
        Used when `fit` gets no validation data. None holds out a stratified fifth. With None or a number,
        identical samples are never split between training and validation.
    repeats : int, default=1
        Runs of each candidate, with other subsets, noise and seeds.
    store : path, default=None
        A directory that keeps every run. The sweep resumes from it, and trains only what it lacks.
    n_jobs : int, default=None
        CPU processes; with GPUs, the most to use. None spreads the runs over the cores of this process, and 1 trains
        them sequentially. Under ``joblib.parallel_config(backend="dask")`` the cluster is used.
    devices : "auto", str or list of str, default="auto"
        A worker for each. ``"auto"`` takes the estimator's device or, if that is ``"auto"``, every local GPU.
    error_score : "raise" or float, default=nan
        The error recorded for a run that fails.
    random_state : int, default=0
        Seeds the splits, subsets and noise. Repeat ``r`` trains with the seed ``random_state + r``.
    verbose : "auto" or bool, default="auto"
        Whether to show a progress bar. ``"auto"`` shows it after three seconds.
    checkpoint_gb : float, default=10
        The store's disk budget for checkpoints. Past it, those of finished runs are deleted, oldest first.

    Attributes
    ----------
    results_ : DataFrame
        A row per run and evaluated epoch: the grid's keys, ``repeat``, ``split``, ``n_trainable_params`` and the
        history's columns, the scores and, with label noise, ``train_error_clean`` and ``train_error_flipped``. With
        `refine`, a column such as ``freeze_level_chosen_for`` says ``"grid"``, ``"threshold"`` or ``"peak"``.
    best_estimator_ : classifier
        With ``refit=True``.
    failures_ : DataFrame
        A row per failed run, with its ``error``.
    keys_ : list of str
        The grid's keys.
    n_val_ : int
        The number of validation samples.
    n_runs_, n_runs_finished_, n_runs_trained_ : int
        The runs in the grid, those that are complete, and those that the last `fit` had to train.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skdd import TransferClassifier
    >>> estimator = TransferClassifier("mlp", epochs=10)
    >>> curve = DoubleDescentCurve(estimator, {"width": [2, 64], "train_size": [200]})
    >>> curve.fit(*load_digits(return_X_y=True)).best_params_
    {'width': 64}
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        refit: bool = False,
        refine: int = 0,
        cv: Any = None,
        repeats: int = 1,
        store: StrPath | None = None,
        n_jobs: int | None = None,
        devices: str | Sequence[str] = "auto",
        error_score: float | str = np.nan,
        random_state: int | None = 0,
        verbose: bool | str = "auto",
        checkpoint_gb: float = DEFAULT_BUDGET_GB,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.scoring = scoring
        self.refit = refit
        self.refine = refine
        self.cv = cv
        self.repeats = repeats
        self.store = store
        self.n_jobs = n_jobs
        self.devices = devices
        self.error_score = error_score
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint_gb = checkpoint_gb

    def fit(self, X: Any, y: Any = None, *, X_val: Any = None, y_val: Any = None, groups: Any = None) -> Self:
        """Train every run that the store lacks.

        Parameters
        ----------
        X, y
            As the estimator takes them.
        X_val, y_val : default=None
            Validation data, whose labels are never flipped. Without them, `cv` splits `X`. Validation samples that
            are identical to a training sample are named in a warning, and left out of the scores.
        groups : array-like, default=None
            No group has samples in both training and validation. With a number or None as `cv`, the folds are
            stratified as far as the groups allow.
        """
        self._check_options()
        store, fit_data = open_store(self.store, self.checkpoint_gb, self.random_state), (X, y, X_val, y_val)
        keys, candidates = expand_grid(
            self.estimator, self.param_grid, self.repeats * (self.cv if is_integer(self.cv) else 1)
        )
        check_refit(self.refit, candidates)
        scorers = resolve_scorers(self.scoring, keys)
        plan = Plan.from_params(candidates, fit_data, self.cv, groups, resolve_seed(self.random_state), scorers)
        workers = Workers(self.n_jobs, self.devices, self.error_score == "raise", self.verbose)
        plan = configure_refinement(plan, keys, self.refine, self.repeats)
        evaluation = evaluate_plan(plan, keys, self.repeats, store, workers)
        evaluation = refine_grid(evaluation, self.repeats, store, workers)
        candidates = evaluation.plan.candidates
        runs, run_results = evaluation.manifest.runs, evaluation.run_results
        if failed_runs := [run for run in runs if run_results[run.index].failure]:
            labels, failure = candidates[failed_runs[0].candidate].labels, run_results[failed_runs[0].index].failure
            detail = f"The first ({format_setting(labels)}) raised {failure}"
            if len(failed_runs) == len(runs):
                raise ValueError(f"All {len(runs)} runs failed. {detail}")
            message = f"{len(failed_runs)} of {len(runs)} runs failed; see failures_. {detail}"
            warnings.warn(message, FitFailedWarning, stacklevel=2)
        self._set_results(
            evaluation.manifest,
            run_results,
            [candidate.params for candidate in candidates],
            store=store,
            plan=evaluation.plan.drop_caches(),
            auto_precision=evaluation.key_builder.auto_precision,
            device=None if isinstance(self.devices, str) and self.devices == "auto" else str(np.ravel(self.devices)[0]),
        )
        self.n_runs_trained_ = evaluation.n_trained
        self.__dict__.pop("best_estimator_", None)
        if self.refit:
            self.best_estimator_ = fit_best_estimator(
                evaluation.plan, self._find_best_candidate(), self.best_epoch_, fit_data
            )
        return self

    def _check_options(self) -> None:
        check_repeats(self.repeats)
        if self.error_score != "raise" and not (isinstance(self.error_score, float | int) and not self.error_score < 0):
            raise ValueError(f"error_score must be 'raise', nan or an error rate; got {self.error_score!r}.")

    def _set_results(
        self, manifest: Manifest, run_results: dict[int, RunResult], params: list[dict[str, Any]], **reader_options: Any
    ) -> None:
        """Set the fitted attributes. `params` has each candidate's arguments for `set_params`."""
        error_score = np.nan if isinstance(self.error_score, str) else self.error_score
        self.results_, self.failures_ = make_result_tables(manifest, run_results, error_score)
        # A failed run's error_score is not a measurement, so summaries, plots and `best_` must ignore it.
        can_use_results = self.failures_.empty or np.isnan(error_score)
        self._analysis_table = None if can_use_results else make_result_tables(manifest, run_results, np.nan)[0]
        self._manifest, self._scores, self._levels = manifest, manifest.scores, manifest.levels
        self.keys_, self.n_val_, self.n_runs_ = manifest.keys, manifest.n_val, len(manifest.runs)
        # Equal for two sweeps of the same runs, so that a report can tell its own earlier plots from others.
        self._grid_key = add_checksum({"cells": manifest.candidates, "runs": manifest.runs})["checksum"]
        self._candidate_params = params
        # A shallow copy, so that the user's changes to `results_` do not reach the runs' histories.
        self._reader = RunReader.from_results(manifest, self.results_.copy(deep=False), run_results, **reader_options)
        self._reader.sweep_run_count = 1 if self.n_jobs == 1 else self.n_runs_
        summaries = [summary for summary in self._reader.summaries.values() if not summary.failure]
        self.n_runs_finished_ = sum(summary.is_complete for summary in summaries)
        # Runs of an unfinished sweep are compared at an epoch that all of them have reached.
        self._common_epoch = min((each.last_epoch for each in summaries if not each.is_complete), default=None)
        self._best: pd.DataFrame | None = None

    @classmethod
    def load(
        cls,
        store: StrPath,
        grid: int | None = None,
        *,
        estimator: Any = None,
        param_grid: Any = None,
        X: Any = None,
        y: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
        cv: Any = None,
        random_state: int = 0,
    ) -> Self:
        """Read a sweep from a store, finished or not. Nothing is trained.

        Parameters
        ----------
        store : path
            A directory that was passed as ``store=``.
        grid : int, default=None
            Its number in :func:`~skdd.list_grids`. None takes the sweep that ran last.
        estimator, param_grid, X, y, X_val, y_val, groups, cv, random_state
            As the sweep and its `fit` had them. They supply what `get_run` and `decompose_error` need and a store does
            not hold, such as your own module, or the samples on which to train a run again.
        """
        if estimator is None and any(value is not None for value in (param_grid, X, y, X_val, y_val, groups, cv)):
            raise ValueError("load needs estimator=, the sweep's estimator, to use its param_grid or its data.")
        inputs = SuppliedInputs(estimator, param_grid, (X, y, X_val, y_val), groups, cv, random_state)
        run_store = Store(Path(store).expanduser().absolute())
        manifest, run_results = read_grid(store, grid, "sweep")
        values = {
            key: list(dict.fromkeys(candidate.labels[key] for candidate in manifest.candidates))
            for key in manifest.keys
        }
        self = cls(None, values, repeats=1 + max(run.repeat for run in manifest.runs), store=store)
        self.scoring, self.refine = manifest.scores or None, manifest.refine
        self._set_results(
            manifest,
            run_results,
            [candidate.params for candidate in manifest.candidates],
            store=run_store,
            inputs=None if estimator is None else inputs,
            auto_precision=run_store.read_auto_precision() or "float32",
        )
        self.n_runs_trained_ = 0
        return self

    def get_run(self, repeat: int = 0, split: int = 0, **params: Any) -> SweepRun:
        """Return one run, with its fitted estimator, its samples and labels, its history and its validation logits.

        `params` are the run's values as `results_` shows them. They need only the keys that tell it from the others.
        """
        check_is_fitted(self, "results_")
        return SweepRun(self._reader, self._reader.find_run(repeat, split, params, self._candidate_params))

    def decompose_error(self, along: str) -> pd.DataFrame:
        """Split the last epoch's Brier score into squared bias and variance, over the repeats of each setting.

        Parameters
        ----------
        along : str
            A key of the grid, or ``"n_trainable_params"``, by which the rows are sorted.

        Returns
        -------
        DataFrame
            A row per setting: its keys, ``n_trainable_params``, ``n_runs``, ``bias_squared`` and ``variance``; the
            runs' mean ``brier_score``, which is their sum, and mean ``val_error``; and the ``ensemble_error`` of the
            runs' mean probabilities. Each split is decomposed separately, and the splits are averaged.
        """
        check_is_fitted(self, "results_")
        return make_decomposition_table(self._reader, along)

    @property
    def axes_(self) -> list[str]:
        """The axes along which a verdict can be given: the epochs, and each numeric key with several values."""
        check_is_fitted(self, "results_")
        columns = (select_candidate_rows(self.results_[[key]], self._manifest, key)[key] for key in self._setting_keys)
        keys = [column.name for column in columns if is_numeric(column) and column.nunique() > 1]
        return ["epoch"] * ("epoch" in self.results_) + keys

    @property
    def _setting_keys(self) -> list[str]:
        return [key for key in self.keys_ if not is_seed_column(key)]

    def _make_axis_view(self, along: str) -> Self:
        """Return a view for summaries and plots, without the candidates that have no value of `along`."""
        if along not in self.keys_:
            return self
        view = copy.copy(self)
        table = self.results_ if self._analysis_table is None else self._analysis_table
        view._analysis_table = select_candidate_rows(table, self._manifest, along)
        return view

    def _resolve_axis(self, along: str, at_epoch: AtEpoch) -> tuple[str, AtEpoch]:
        """Return `along` and `at_epoch`, with the defaults for estimators without epochs and for unfinished runs."""
        check_is_fitted(self, "results_")
        if self.results_.empty:
            raise ValueError(NO_RESULTS_MESSAGE)
        if along == "epoch" and "epoch" not in self.results_:
            if not self._setting_keys:
                raise ValueError(
                    "There is no axis: the estimator has no epochs, and the grid no settings. See results_."
                )
            along = (self.axes_ + self._setting_keys)[0]
        return along, self._common_epoch if at_epoch is None and along != "epoch" else at_epoch

    def _get_analysis_inputs(self, metric: str | None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the table that summaries and plots read, and their default options."""
        check_is_fitted(self, "results_")
        options = {"by": self._setting_keys} | get_metric_options(self._scores, metric)
        table = self.results_ if self._analysis_table is None else self._analysis_table
        return table, options

    def summary(
        self,
        along: str = "epoch",
        at_epoch: AtEpoch = None,
        capacity: str = "auto",
        *,
        metric: str | None = None,
        **options: Any,
    ) -> Summary:
        """Return a verdict on each curve, as a table that prints its findings as text.

        The arguments are those of :func:`skdd.analysis.summarize`. The default metric is the first of `scoring`, or
        else the error. For an estimator without epochs, the default axis is the grid's first numeric key.
        """
        along, at_epoch = self._resolve_axis(along, at_epoch)
        table, defaults = self._make_axis_view(along)._get_analysis_inputs(metric)
        options = defaults | {"n_val": self.n_val_, "levels": self._levels} | options
        return summarize(table, along, at_epoch, capacity, **options)

    def plot(self, along: str = "epoch", at_epoch: AtEpoch = None, **options: Any) -> ErrorCurveDisplay:
        """Plot a metric along an axis. The options are those of :meth:`skdd.plot.ErrorCurveDisplay.from_results`."""
        along, at_epoch = self._resolve_axis(along, at_epoch)
        if is_seed_column(options.get("hue") or ""):
            options = {"by": self.keys_} | options
        return ErrorCurveDisplay.from_sweep(self._make_axis_view(along), along, at_epoch, **options)

    def plot_map(self, along: str = "freeze_level", **options: Any) -> ErrorMapDisplay:
        """Plot a metric over a parameter and the epochs. See :meth:`skdd.plot.ErrorMapDisplay.from_results`."""
        check_is_fitted(self, "results_")
        return ErrorMapDisplay.from_sweep(self._make_axis_view(along), along, **options)

    @property
    def best_(self) -> pd.DataFrame:
        """The settings and the epoch with the best smoothed score or error, for each size and noise level.

        An error picked on validation data is optimistic.
        """
        table, options = self._get_analysis_inputs(None)
        if self._best is None:
            self._best = best_settings(table, **options)
            if self._scores[:1] == [ACCURACY]:
                self._best[ACCURACY] = 1 - self._best["val_error"]
        return self._best

    def _get_best_row(self) -> dict[str, Any]:
        if len(self.best_) > 1:
            raise AttributeError("Each train_size and label_noise in param_grid has its own best settings: see best_.")
        return self.best_.to_dict("records")[0]

    def _find_best_candidate(self) -> int:
        best = self._get_best_row()
        return next(
            i
            for i, candidate in enumerate(self._manifest.candidates)
            if all(best[key] == candidate.labels[key] for key in self._setting_keys)
        )

    @property
    def best_params_(self) -> dict[str, Any]:
        """The one row of `best_`, as arguments for ``set_params``, without a seed.

        After `load`, objects appear by their names.
        """
        check_is_fitted(self, "results_")
        return drop_seeds(self._candidate_params[self._find_best_candidate()])

    @property
    def best_epoch_(self) -> int | None:
        """The epoch of the one row of `best_`; None for an estimator without epochs."""
        epoch = self._get_best_row().get("epoch")
        return None if epoch is None else int(epoch)

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    @available_if(_make_availability_check("predict"))
    def predict(self, X: Any) -> np.ndarray:
        """Predict labels with `best_estimator_`. Like the other prediction methods, it needs ``refit=True``."""
        return self._get_best_estimator().predict(X)

    @available_if(_make_availability_check("predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict class probabilities with `best_estimator_`."""
        return self._get_best_estimator().predict_proba(X)

    @available_if(_make_availability_check("predict_log_proba"))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Predict class log-probabilities with `best_estimator_`."""
        return self._get_best_estimator().predict_log_proba(X)

    @available_if(_make_availability_check("decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the decision function of `best_estimator_`."""
        return self._get_best_estimator().decision_function(X)

    @available_if(_make_availability_check("score"))
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score `best_estimator_` with the first scorer of `scoring`, or else with its own `score`."""
        scorer = next(iter(resolve_scorers(self.scoring, []).values()), None)
        if scorer is not None:
            return compute_score(scorer, self._get_best_estimator(), X, y, sample_weight)
        return float(
            self._get_best_estimator().score(X, y, **{} if sample_weight is None else {"sample_weight": sample_weight})
        )

    @property
    def classes_(self) -> np.ndarray:
        """The classes of `best_estimator_`."""
        return self._get_best_estimator().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of features of `best_estimator_`, if its input is tabular."""
        return self._get_best_estimator().n_features_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.refit and is_classifier(self.estimator):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
            tags.input_tags, tags.target_tags.required = get_tags(self.estimator).input_tags, True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Clone every parameter except `param_grid`, whose fitted sources would lose their weights."""
        params = self.get_params(deep=False).items()
        cloned = type(self)(
            **{name: value if name == "param_grid" else clone(value, safe=False) for name, value in params}
        )
        copy_metadata_requests(self, cloned)
        return cloned


def double_descent_curve(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    param_name: str,
    param_range: Any,
    groups: Any = None,
    X_val: Any = None,
    y_val: Any = None,
    train_size: int | float | None = None,
    label_noise: float | None = None,
    **options: Any,
) -> DoubleDescentCurve:
    """Sweep one parameter, with the arguments of scikit-learn's ``validation_curve``.

    Parameters
    ----------
    estimator, X, y, groups, X_val, y_val
        As in :class:`~skdd.DoubleDescentCurve` and its ``fit``.
    param_name : str
        A parameter of the estimator, ``"train_size"`` or ``"label_noise"``.
    param_range : list or dict
        Its values.
    train_size, label_noise : default=None
        One size and one noise rate for every run.
    **options
        ``scoring``, ``cv``, ``n_jobs``, ``error_score``, ``verbose`` and the other options of
        :class:`~skdd.DoubleDescentCurve`.

    Returns
    -------
    DoubleDescentCurve
        Fitted.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> curve = double_descent_curve(DecisionTreeClassifier(), X, y, param_name="max_depth", param_range=[2, 5, 20])
    >>> curve.summary()["threshold"].tolist()
    [20.0]
    """
    curve = DoubleDescentCurve(
        estimator, make_data_grid(train_size, label_noise) | {param_name: param_range}, **options
    )
    return curve.fit(X, y, X_val=X_val, y_val=y_val, groups=groups)
