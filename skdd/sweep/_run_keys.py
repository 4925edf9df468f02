"""Resolving the settings of each run of a sweep, verifying its estimators and scorers, and computing its key."""

import ast
import math
import os
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from skdd._config.run_keys import (
    SPEED_PARAMETERS,
    Description,
    ValueDescriber,
    compute_run_key,
    describe_estimator,
    describe_value,
)
from skdd._config.run_spec import ResolvedSettings, RunSpec
from skdd._config.settings import AutoPrecision, Head, SettingScope
from skdd._data.extraction import extract_samples
from skdd._data.labels import encode_labels
from skdd._data.sample_source import iter_chunks
from skdd._data.validation import load_train_val_samples
from skdd._estimator.builder import LazySamples, make_head_trial_spec, resolve_precision, resolve_settings
from skdd._estimator.linear_probe import resolve_head
from skdd._estimator.run_keys import NetworkDescriber, execute_on_subset
from skdd._storage.store import Store
from skdd._storage.verification import REPORTED, VerificationRecords
from skdd._training.context import seed_generators
from skdd._utils.compat import take_rows
from skdd._utils.hashing import add_file_hashes, compute_content_hash
from skdd._utils.snapshots import MutationDetector
from skdd.analysis import strip_step_prefix
from skdd.sweep._plan import Plan, PlannedRun, apply_steps
from skdd.sweep._runners import NetworkRunner, accepts_validation_data, get_validation_arguments
from skdd.sweep._scorers import compute_scores, exclude_accuracy


@dataclass
class RunKeyBuilder:
    """Resolves the settings of runs, with precision="auto" as `auto_precision`. With a `store`, also computes keys."""

    plan: Plan
    auto_precision: AutoPrecision
    store: Store | None
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    def _memoize[T](self, cache_key: Hashable, compute: Callable[[], T]) -> T:
        if cache_key not in self._cache:
            self._cache[cache_key] = compute()
        return self._cache[cache_key]

    def resolve_run(self, run: PlannedRun) -> PlannedRun:
        """Fill in the run's size, resolved settings and key. An invalid train_size or label_noise raises here."""
        plan = self.plan
        size = self._memoize(("size", plan.get_training_set_id(run)), lambda: len(plan.make_training_set(run)[0]))
        run = replace(run, train_count=size)
        if plan.candidates[run.candidate].settings is not None:
            run = replace(run, resolved=self._resolve_settings(run))
        if self.store is None:
            return run
        description = self._describe_run(run, self.store)
        return replace(run, description=description, key=self.compute_key(run, description))

    def _resolve_settings(self, run: PlannedRun) -> ResolvedSettings:
        """Resolve the "auto" settings. The head is chosen on the whole split, for all sizes and noise rates alike."""
        plan, settings, classes = self.plan, self.plan.get_settings(run), self.plan.classes
        samples, (indices, _) = self._make_loader(run), plan.splits[run.split]
        network_id = plan.get_sharing_id(run, SettingScope.STAGES)

        def make_trial_spec() -> RunSpec:
            return make_head_trial_spec(settings, plan.load_samples(run, indices), plan.data.y[indices], classes)

        head = self._memoize(
            ("head", network_id, settings.head, run.split),
            lambda: resolve_head(settings, classes, plan.data.class_names, make_trial_spec),
        )
        precision = self._memoize(
            ("precision", network_id), lambda: resolve_precision(settings, samples, len(classes), self.auto_precision)
        )
        return resolve_settings(settings, samples, run.train_count, len(classes), head, precision)

    def _make_loader(self, run: PlannedRun) -> LazySamples:
        """Return a function that loads samples with the same shape and pixel range as the run's."""
        return lambda: (
            self.plan.loaded_samples[run.candidate] or self.plan.load_samples(run, *self.plan.make_training_set(run))
        )

    def compute_key(self, run: PlannedRun, description: Description, validates: bool = True) -> str:
        # An estimator may use a generator that none of its parameters seeds, so each repeat has a different key.
        seed = "" if run.resolved else f" {self.plan.random_state + run.repeat}"
        subset_key = self.compute_subset_key(run, self.compute_data_key(run, validates))
        return compute_run_key(description, subset_key + seed, run.resolved)

    def compute_training_key(self, run: PlannedRun) -> str:
        """Compute the key that a run with X_val would have without it."""
        # Without scorers of the sweep, an entry "scoring" is a parameter of the estimator.
        excluded = ("scoring", "verified scoring") if exclude_accuracy(self.plan.scorers) else ()
        description = {name: text for name, text in run.description.items() if name not in excluded}
        return self.compute_key(run, description, validates=False)

    def compute_data_key(self, run: PlannedRun, validates: bool = True, samples: tuple[Any, ...] = ()) -> str:
        """Hash the data set and its labels. `samples` overrides X and X_val with other objects that the plan holds."""
        data = self.plan.loaded_samples[run.candidate] or self.plan.data
        X, X_val = samples or (data.X, data.X_val if validates else None)
        y, y_val = self.plan.data.y, None if X_val is None else self.plan.data.y_val
        return self._memoize(
            ("data", id(X), id(X_val)),
            lambda: compute_content_hash(X=add_file_hashes(X), y=y, X_val=add_file_hashes(X_val), y_val=y_val),
        )

    def compute_subset_key(self, run: PlannedRun, data_key: str) -> str:
        """Hash the indices and labels that a run trains and validates on."""
        plan, (_, val_indices) = self.plan, self.plan.splits[run.split]
        return self._memoize(
            ("subset", plan.get_training_set_id(run), data_key),
            lambda: compute_content_hash(data=data_key, train=plan.make_training_set(run), validation=val_indices),
        )

    def get_describer(self, run: PlannedRun, head: Head) -> NetworkDescriber:
        arguments = self.plan.get_settings(run), head, self._make_loader(run), self.plan.data.y
        network_id = self.plan.get_sharing_id(run, SettingScope.STAGES)
        return self._memoize(("describer", network_id, head), lambda: NetworkDescriber(*arguments))

    def describe_estimator(self, run: PlannedRun, describe: ValueDescriber) -> Description:
        """Describe the run's estimator and scorers, except for a TransferClassifier that the trainer trains."""
        plan, scorers = self.plan, dict(sorted(exclude_accuracy(self.plan.scorers).items()))
        description = {} if run.resolved else describe_estimator(plan.make_estimator(run), describe)
        if plan.candidates[run.candidate].has_steps:
            description = describe_estimator(plan.make_estimator(run)[:-1], describe, "pipeline ")
        if scorers:
            description["scoring"] = self._memoize(("scoring", describe), lambda: describe("scoring", scorers))
        return description | plan.describe_options(run)

    def _describe_run(self, run: PlannedRun, store: Store) -> Description:
        """Describe the run's parameters, and add the names of the verification records that its code matches."""
        plan, description = self.plan, self.describe_estimator(run, describe_value)
        if run.resolved:
            describer, settings = self.get_describer(run, run.resolved.head), plan.get_settings(run)
            description |= describer.describe(settings)
        if store.is_temporary:
            return description
        records, data_key = store.verification_records, self.compute_data_key(run, validates=False)
        steps = {name: text for name, text in description.items() if "pipeline" in name}
        if run.resolved is None or plan.candidates[run.candidate].has_steps:
            record = self._memoize((run.candidate, run.split), lambda: self._verify_estimator(run, records, data_key))
            description["verified estimator"] = steps["verified estimator"] = record
        if run.resolved:
            arguments = partial(plan.load_samples, run), plan.n_val > 0, description.get("run_params", "")
            description |= describer.verify(settings, records, (data_key, steps), *arguments)
            if any(map(callable, plan.scorers.values())):
                description["verified scoring"] = self._verify_scorers(run, records)
        return description

    def _verify_estimator(self, run: PlannedRun, records: VerificationRecords, data_key: str) -> str:
        """Fit the scikit-learn estimator or pipeline steps on a few samples, and verify their output on all samples.

        One fit verifies all runs that differ only in numeric parameters. It uses the values of the first such run.
        """
        plan = self.plan
        estimator = plan.make_estimator(run)[:-1] if run.resolved else plan.make_estimator(run)
        X, y, params = plan.data.X, plan.data.y, estimator.get_params()
        numbers = {
            name: min(value, 3) if strip_step_prefix(name) in ("epochs", "max_epochs") else value
            for name, value in params.items()
            if _is_numeric(value) and strip_step_prefix(name) not in SPEED_PARAMETERS
        }
        scorers = {} if run.resolved else {name: scorer for name, scorer in plan.scorers.items() if callable(scorer)}
        validates = bool(plan.n_val) and accepts_validation_data(estimator)

        def measure(model: Any, indices: np.ndarray) -> dict[str, Any]:
            X_fit, y_fit = take_rows(X, indices), y[indices]
            model.fit(X_fit, y_fit, **get_validation_arguments(model, X_fit if validates else None, y_fit))
            if run.resolved:
                outputs = extract_samples(apply_steps(model, X)).X
                samples = load_train_val_samples(outputs, None, plan.get_settings(run)).X
                if isinstance(outputs, list) and isinstance(outputs[0], str | os.PathLike):
                    # The pixels of files may exceed the memory, and their means identify them.
                    samples = np.concatenate([chunk.mean(axis=(1, 2)) for chunk in iter_chunks(samples)])
                return {"outputs": samples}
            method = next((name for name in ("decision_function", "predict_proba") if hasattr(model, name)), None)
            outputs = getattr(model, method)(X) if method else encode_labels(np.asarray(model.predict(X)), plan.classes)
            X_val, y_val = plan.select_raw_samples(run, indices)[1], plan.get_validation_labels(run)
            scores = compute_scores(scorers, model, X_val, y_val)
            return {"outputs": outputs} | {f"{REPORTED} {name}": score for name, score in scores.items()}

        def execute(arguments: str) -> dict[str, Any]:
            serial = {name: None for name in params if strip_step_prefix(name) == "n_jobs"}
            model = clone(estimator).set_params(**ast.literal_eval(arguments) | serial)
            sample_count = max(64, 4 * len(plan.classes))
            with MutationDetector([model, scorers]), seed_generators(0):
                return execute_on_subset(y, sample_count, lambda indices: measure(clone(model), indices))

        template = describe_estimator(clone(estimator).set_params(**dict.fromkeys(numbers)), describe_value)
        scoring = scorers and [describe_value("scoring", scorers), plan.splits[run.split][1]]
        subject = [template, sorted(numbers), data_key, validates, scoring]
        return records.verify("estimator", subject, execute, repr(numbers))

    def _verify_scorers(self, run: PlannedRun, records: VerificationRecords) -> str:
        """Verify the scores of fixed logits against the run's validation labels."""

        def execute(_: str) -> dict[str, Any]:
            spec: Any = NetworkRunner(self.plan).make_spec(run, "cpu")
            with MutationDetector([self.plan.scorers]), seed_generators(0):
                scores = spec.score(np.random.default_rng(0).normal(size=(len(spec.y_val), len(spec.classes))))
            return {f"{REPORTED} {name}": score for name, score in scores.items()}

        scoring, split = describe_value("scoring", self.plan.scorers), self.plan.splits[run.split]
        return records.verify("scoring", [scoring, self.compute_data_key(run), split], execute)

    def describe_inputs(self, run: PlannedRun) -> Description:
        """Describe everything that a user can change about a run, for the message that explains retraining."""
        plan, candidate = self.plan, self.plan.candidates[run.candidate]
        texts = {name: text for name, text in run.description.items() if not re.search("random_state$|^verified", name)}
        texts |= {"precision": repr(run.resolved.precision)} if run.resolved else {}
        return texts | {
            "the data": f"#{self.compute_data_key(run)}",
            "cv": self._memoize("cv", lambda: f"#{compute_content_hash(splits=plan.splits)}"),
            "train_size": repr(candidate.train_size),
            "label_noise": repr(float(candidate.label_noise)),
            "random_state": repr(plan.random_state),
            "epochs": repr(candidate.epochs),
        }


def _is_numeric(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(map(_is_numeric, value))
    return type(value) in (int, float) and math.isfinite(value)
