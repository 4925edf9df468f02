"""Evaluating a plan in rounds: each reuses what the store holds and trains the rest, and refinement adds rounds.

A run's key covers its validation samples, so the runs of a search without any have other keys than a sweep's. Those
samples rarely affect training, so a sweep records each run's training key: the key that a search would give it. A
search can therefore reuse a sweep's runs. The reverse is impossible, because past epochs cannot be validated later.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from skdd._config.callbacks import is_logging_callback, strip_callback_names
from skdd._config.run_keys import Description
from skdd._config.settings import AutoPrecision
from skdd._storage import migrations
from skdd._storage.records import Manifest, RunResult
from skdd._storage.store import Store
from skdd._utils.hashing import compute_content_hash
from skdd._utils.progress import print_notice
from skdd.analysis import strip_step_prefix
from skdd.sweep._grid import Candidate
from skdd.sweep._plan import Plan, PlannedRun
from skdd.sweep._results import make_manifest
from skdd.sweep._run_keys import RunKeyBuilder
from skdd.sweep._runners import accepts_validation_data, list_candidate_levels, read_finished_runs, validate_runs
from skdd.sweep._workers import Workers

# A store keeps the descriptions of twice this many candidates, so that the size of its manifest is bounded.
_MAX_DESCRIBED_CANDIDATES = 200
# History columns that do not depend on validation samples, besides those that start with "train_".
_TRAINING_COLUMNS = ("epoch", "seconds", "dur", "batches")

# For each training key, the keys of the stored runs that also have validation samples.
EquivalentRunKeys = dict[str, list[str]]


@dataclass(frozen=True)
class Evaluation:
    """The results of all rounds so far, and the state that the next round reuses."""

    manifest: Manifest
    #: By run index.
    run_results: dict[int, RunResult]
    n_trained: int
    runs: list[PlannedRun]
    key_builder: RunKeyBuilder
    equivalent_keys: EquivalentRunKeys

    @property
    def plan(self) -> Plan:
        return self.key_builder.plan


def evaluate_plan(
    plan: Plan, keys: list[str], repeats: int, store: Store | None, workers: Workers, previous: Evaluation | None = None
) -> Evaluation:
    """Read the plan's finished runs from the store, and train the others. `keys` are the grid's.

    `previous` is an earlier round, whose candidates are the first of this plan's. The result includes its runs.
    """
    last_manifest = store.read_last_manifest() if store else None
    previous = previous or _make_initial_evaluation(plan, keys, store, workers)
    key_builder = replace(previous.key_builder, plan=plan)
    new_runs = [key_builder.resolve_run(run) for run in plan.list_runs(repeats)[len(previous.runs) :]]
    run_results, old_runs = dict(previous.run_results), []
    has_legacy_runs = store is not None and store.may_have_legacy_runs()
    if store is not None:
        if has_legacy_runs:
            new_runs = [migrations.adopt_version2_key(key_builder, run, store) for run in new_runs]
        run_results |= read_finished_runs(plan, store, new_runs)
        if has_legacy_runs:
            old_runs = migrations.find_version1_runs(key_builder, _list_missing(new_runs, run_results), store)
            run_results |= {old.run.index: old.result for old in old_runs if plan.is_finished(old.run, old.result)}
        run_results |= _copy_equivalent_runs(
            plan, _list_missing(new_runs, run_results), store, previous.equivalent_keys
        )
    runs, missing_runs = previous.runs + new_runs, _list_missing(new_runs, run_results)
    costs = validate_runs(plan, missing_runs)
    manifest = replace(
        make_manifest(plan, keys, runs),
        name=previous.manifest.name,
        training_keys=previous.manifest.training_keys + _compute_training_keys(key_builder, new_runs),
        subsets=previous.manifest.subsets + _compute_subset_names(key_builder, new_runs),
        levels=previous.manifest.levels if previous.runs or plan.search else _find_common_levels(plan, keys, runs),
    ).assign_name()

    if store is not None:
        stored_descriptions = last_manifest.recent_runs if last_manifest else {}
        recent_runs = _merge_descriptions(_describe_candidates(key_builder, runs), stored_descriptions)
        try:
            if _has_auto_precision(plan):
                store.write_auto_precision(key_builder.auto_precision)
            if has_legacy_runs:
                migrations.migrate_store(store, old_runs, plan)
            store.write_manifest(replace(manifest, recent_runs=recent_runs))
            _store_inputs(plan, manifest, store)
        except OSError:
            # A store that holds every run may be read-only.
            if missing_runs:
                raise
        _report_changed_inputs(key_builder, missing_runs, keys, stored_descriptions, store)
        _report_unvalidated_runs([manifest.training_keys[run.index] for run in missing_runs], store)
        if missing_runs and not previous.n_trained:
            _report_stored_precision(key_builder, workers)
    if missing_runs:
        run_results |= workers.train(plan, missing_runs, store, costs, len(new_runs))
        if store is not None:
            # The runs' logits may have displaced a large source from the disk budget.
            _store_inputs(plan, manifest, store)
    n_trained = previous.n_trained + len(missing_runs)
    return Evaluation(manifest, run_results, n_trained, runs, key_builder, previous.equivalent_keys)


def _make_initial_evaluation(plan: Plan, keys: list[str], store: Store | None, workers: Workers) -> Evaluation:
    """Return an evaluation without runs, in which precision="auto" is resolved for all rounds."""
    stored = store.read_auto_precision() if store else None
    precision: AutoPrecision = stored or (workers.get_auto_precision(plan) if _has_auto_precision(plan) else "float32")
    if precision == "bf16-if-large" and not stored and store and store.has_curves():
        # A store that records no precision may hold float32 runs from a CPU, which must keep their keys.
        precision = "float32"
    key_builder = RunKeyBuilder(plan, precision, store)
    equivalent_keys = _read_equivalent_keys(store) if store and not plan.n_val else {}
    return Evaluation(Manifest(keys, plan.n_val, [], []), {}, 0, [], key_builder, equivalent_keys)


def _has_auto_precision(plan: Plan) -> bool:
    return any(candidate.settings and candidate.settings.precision == "auto" for candidate in plan.candidates)


def _list_missing(runs: list[PlannedRun], run_results: dict[int, RunResult]) -> list[PlannedRun]:
    return [run for run in runs if run.index not in run_results]


def dry_run_plan(plan: Plan) -> list[PlannedRun]:
    """Raise any error that `evaluate_plan` would raise before training, and return the first repeat's runs."""
    key_builder = RunKeyBuilder(plan, "float32", None)
    runs = [key_builder.resolve_run(run) for run in plan.list_runs(1)]
    validate_runs(plan, runs)
    return runs


def find_levels(key: str, plan: Plan, runs: list[PlannedRun]) -> dict[int, list[float]]:
    """Return the distinct freeze levels by candidate index if `key` sets freeze_level, and otherwise nothing."""
    return list_candidate_levels(plan, runs) if strip_step_prefix(key) == "freeze_level" else {}


def _find_common_levels(plan: Plan, keys: list[str], runs: list[PlannedRun]) -> list[float] | None:
    """Return the freeze levels that all of a grid's networks have, or None if the grid does not vary the level."""
    varied_keys = [key for key in keys if len({str(candidate.labels[key]) for candidate in plan.candidates}) > 1]
    level_sets = [set(levels) for key in varied_keys for levels in find_levels(key, plan, runs).values()]
    return sorted(set.intersection(*level_sets)) if level_sets else None


def _compute_training_keys(key_builder: RunKeyBuilder, runs: list[PlannedRun]) -> list[str]:
    """Return each run's training key, or "" if no search can reuse the run."""
    plan = key_builder.plan
    # Without X_val, a sweep holds samples out, and so trains on other samples than any search does.
    if key_builder.store is None or plan.data.X_val is None:
        return [""] * len(runs)
    is_reusable = {index: _ignores_validation(plan.candidates[index]) for index in {run.candidate for run in runs}}
    return [key_builder.compute_training_key(run) if is_reusable[run.candidate] else "" for run in runs]


def _compute_subset_names(key_builder: RunKeyBuilder, runs: list[PlannedRun]) -> list[str]:
    """Return the name of each run's subset in the store. Only a sweep's runs can be inspected, and need one."""
    plan = key_builder.plan
    if key_builder.store is None or plan.search or plan.keeps_logits:
        return []
    # The data's key does not cover the samples that were removed from X_val, which shift the indices of the others.
    suffix = compute_content_hash(remaining=plan.remaining_val_indices)
    keys = [key_builder.compute_subset_key(run, key_builder.compute_data_key(run)) for run in runs]
    names = {key: compute_content_hash(subset=key + suffix) for key in set(keys)}
    return [names[key] for key in keys]


def _store_inputs(plan: Plan, manifest: Manifest, store: Store) -> None:
    """Write the subsets and the source weights that `get_run` needs after `load`, unless the store has them."""
    if not manifest.subsets:
        return
    for name, run in dict(zip(manifest.subsets, manifest.runs, strict=True)).items():
        if not store.arrays.touch_file(name):
            store.arrays.write_subset(name, plan.make_subset(run))
    networks = (candidate.settings for candidate in plan.candidates if candidate.settings and not candidate.has_steps)
    for source in {settings.source_weights for settings in networks if settings.source_weights is not None}:
        store.arrays.write_source(source)


def _ignores_validation(candidate: Candidate) -> bool:
    """Whether the validation samples cannot affect the candidate's training."""
    if candidate.settings is None:
        return not accepts_validation_data(candidate.estimator)
    return all(map(is_logging_callback, strip_callback_names(candidate.settings.callbacks)))


def _read_equivalent_keys(store: Store) -> EquivalentRunKeys:
    equivalent_keys: EquivalentRunKeys = {}
    for manifest in store.list_manifests():
        for run, training_key in zip(manifest.runs, manifest.training_keys, strict=False):
            if training_key and run.key not in equivalent_keys.setdefault(training_key, []):
                equivalent_keys[training_key].append(run.key)
    return equivalent_keys


def _copy_equivalent_runs(
    plan: Plan, runs: list[PlannedRun], store: Store, equivalent_keys: EquivalentRunKeys
) -> dict[int, RunResult]:
    """Copy the curves and checkpoints of sweeps to the keys of a search's `runs`, and return the finished results."""
    finished_results = {}
    for run in runs:
        epochs = plan.candidates[run.candidate].epochs
        stored = {key: result for key in equivalent_keys.get(run.key, ()) if (result := store.read(key, epochs))}
        if not stored:
            continue
        key = max(stored, key=lambda key: (plan.is_finished(run, stored[key]), stored[key].last_epoch))
        history = stored[key].history
        assert history is not None
        run_result = replace(stored[key], history=history[list(filter(_is_training_column, history))])
        # A store that holds every run may be read-only.
        with suppress(OSError):
            store.write(run.key, epochs, run_result)
        if plan.is_finished(run, run_result):
            finished_results[run.index] = run_result
        elif epochs and (state := store.load_state(key, epochs)):
            rows = [{name: row[name] for name in filter(_is_training_column, row)} for row in state.history]
            store.save_state(run.key, epochs, replace(state, history=rows))
    return finished_results


def _is_training_column(column: str) -> bool:
    return column in _TRAINING_COLUMNS or column.startswith("train_")


def _report_unvalidated_runs(training_keys: list[str], store: Store) -> None:
    """Print how many of the runs to be trained are stored, but by a search without validation samples."""
    if count := sum(store.has_curve(key) for key in training_keys if key):
        print_notice(
            f"A search trained {count} of these runs without validation samples, so they are trained again. Pass the "
            "same X_val and y_val to locate_threshold, so that a sweep can resume its runs."
        )


def _report_stored_precision(key_builder: RunKeyBuilder, workers: Workers) -> None:
    """Print a notice if precision="auto" has another value in the store than it would have on these workers."""
    plan, precision = key_builder.plan, key_builder.auto_precision
    if _has_auto_precision(plan) and precision != workers.get_auto_precision(plan):
        print_notice(f'precision="auto" stays {precision}, as for the stored runs. Set precision to override it.')


def _describe_candidates(key_builder: RunKeyBuilder, runs: list[PlannedRun]) -> dict[str, Description]:
    """Describe the inputs of each candidate's first run, by run key."""
    first_runs = islice((run for run in runs if run.repeat == run.split == 0), _MAX_DESCRIBED_CANDIDATES)
    return {run.key: key_builder.describe_inputs(run) for run in first_runs}


def _merge_descriptions(current: dict[str, Description], stored: dict[str, Description]) -> dict[str, Description]:
    """Return the descriptions to store: the `current` ones, followed by the most recent of the `stored` ones."""
    return dict(islice((current | stored | current).items(), 2 * _MAX_DESCRIBED_CANDIDATES))


def _report_changed_inputs(
    key_builder: RunKeyBuilder,
    missing_runs: list[PlannedRun],
    keys: list[str],
    stored_descriptions: dict[str, Description],
    store: Store,
) -> None:
    """Print each input that is the only difference between a missing run and a stored one, unless it is a grid key."""
    if not key_builder.plan.n_val:
        return
    # A key such as "step__callbacks__stop__patience" also changes the inputs that its parts name.
    grid_names, changes = {part for key in keys for part in key.split("__")}, []
    for new_key, new in _describe_candidates(key_builder, missing_runs).items():
        # A run that is stored under its own key is resumed, so similar runs are irrelevant.
        is_resumed = store.has_curve(new_key)
        for old_key, old in stored_descriptions.items():
            if is_resumed and old_key != new_key:
                continue
            name = _find_only_change(old, new)
            if name and strip_step_prefix(name.rpartition(" ")[2]) not in grid_names:
                run_result = store.read(old_key, int(old["epochs"]) if old["epochs"].isdigit() else None)
                if run_result is not None and (name != "epochs" or run_result.depends_on_max_epochs):
                    changes.append(_format_change(name, old.get(name, "the default"), new.get(name, "the default")))
                    break
    if changes:
        print_notice(
            f"Training again, because the stored runs differ in one input: {'; '.join(dict.fromkeys(changes))}."
        )


def _find_only_change(old: Description, new: Description) -> str | None:
    """Return the name of the entry that differs, or None unless there is exactly one."""
    names = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    # These count only if nothing else differs. More epochs normally resume a run, the folds depend on the seed, and
    # the loaded data depends on image_shape.
    for dependent_name in ("epochs", "cv", *(["the data"] if "image_shape" in names else [])):
        names = names - {dependent_name} or names
    return names.pop() if len(names) == 1 else None


def _format_change(name: str, old: str, new: str) -> str:
    if name == "epochs":
        return f"epochs, which a callback may read, was {old} and is now {new}"
    # A content hash starts with "#", and would mean nothing to the user.
    if "#" in old[:2] + new[:2]:
        return f"{name} changed" + ("" if name in ("the data", "cv", "source_weights") else ", in code or in content")
    return f"{name} was {old} and is now {new}"
