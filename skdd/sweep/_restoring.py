"""Restoring a fitted TransferClassifier from a sweep's checkpoint, without the samples.

The checkpoint's model record holds what `fit` would derive from the samples, and the parameters that are plain data.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from skorch.callbacks import Freezer

from skdd._config.callbacks import is_known_callback, is_logging_callback
from skdd._config.run_spec import InputSpec, LinearHead, PixelScale, ResolvedSettings, RunSpec, Samples
from skdd._config.settings import NESTED_PREFIXES, NotSaved, Settings
from skdd._data.labels import LabeledDataset
from skdd._estimator.builder import start_run
from skdd._estimator.classifier import TransferClassifier
from skdd._estimator.linear_probe import resolve_available_device
from skdd._storage.records import RunRecord, RunState
from skdd._storage.store import Store
from skdd._training.run import Run
from skdd._training.state import restore_state
from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import from_record, to_record
from skdd._utils.snapshots import select_packable
from skdd.backbones import restore_model_provider
from skdd.sweep._plan import Plan

_MODULE_MISMATCH_MESSAGE = (
    "The backbone of estimator= is not this run's: its parameters' names or shapes, or the values of its frozen "
    "parameters, differ. Pass the module that the sweep had."
)


def make_model_record(plan: Plan, run_record: RunRecord, run: Run, state: RunState) -> dict[str, Any] | None:
    """Return the record for a finished run's checkpoint. None if the model depends on code other than a module's."""
    estimator, settings = plan.candidates[run_record.candidate].estimator, run.spec.settings
    are_harmless = all(is_known_callback(each) or is_logging_callback(each) for each in run.dispatcher.callbacks)
    if (
        type(estimator) is not TransferClassifier
        or (state.is_module_mutated and not are_harmless)
        or any(isinstance(callback, Freezer) for callback in run.dispatcher.callbacks)
    ):
        return None
    params = estimator.get_params(deep=False) | {"random_state": settings.random_state, "source_weights": None}
    saved, names = select_packable(params), plan.data.class_names
    record = {
        "settings": saved,
        "not_saved": {name: f"a {type(value).__name__}" for name, value in params.items() if name not in saved},
        "source": None if settings.source_weights is None else settings.source_weights.content_hash,
        "frozen": None if isinstance(settings.backbone, str) else _hash_frozen_tensors(run, state),
        "library_model": settings.published_model and settings.published_model.to_record(),
        "resolved": to_record(run.spec.resolved) | {"normalize": run.net.preprocessing.normalize},
        "input": to_record(run.spec.samples.inputs),
        "classes": plan.classes.tolist(),
        "class_dtype": "O" if plan.classes.dtype.kind == "T" else plan.classes.dtype.str,
        "class_names": None if names is None else names.tolist(),
        "columns": {name: np.asarray(value).tolist() for name, value in plan.feature_attributes.items()},
    }
    return select_packable({"model": record}).get("model")


def _hash_frozen_tensors(run: Run, state: RunState) -> str:
    """Hash the tensors that the checkpoint omits."""
    tensors = run.network.module.state_dict()
    return compute_content_hash(frozen={name: tensors[name] for name in tensors.keys() - state.weights.keys()})


def restore_estimator(
    state: RunState, epochs: int, store: Store, get_supplied: Callable[[str], Any]
) -> TransferClassifier:
    """Return the estimator of a finished `state` that has a model record.

    `get_supplied` returns the user's value for "backbone" or "source_weights", if the store lacks it.
    """
    assert state.model is not None
    record = state.model
    params = record["settings"] | {name: NotSaved(description) for name, description in record["not_saved"].items()}
    params["epochs"] = epochs
    if isinstance(params["backbone"], NotSaved):
        params["backbone"] = get_supplied("backbone")
        if isinstance(params["backbone"], str):
            raise ValueError(_MODULE_MISMATCH_MESSAGE)
    if record["source"]:
        params["source_weights"] = source = store.arrays.read_source(record["source"]) or get_supplied("source_weights")
        if source is None or source.content_hash != record["source"]:
            raise ValueError("The source_weights of estimator= are not this run's. Pass those that the sweep had.")
    run = start_run(_make_placeholder_spec(params, record))
    # The other objects in the state are the optimizer, the criterion and callbacks, which predictions do not need.
    objects = {name: tree for name, tree in state.objects.items() if name == "module" and record["frozen"]}
    try:
        is_restored = (
            state.weights.keys() <= run.network.module.state_dict().keys()
            and restore_state(
                run, replace(state, optimizer_state={}, param_groups=[], objects=objects, is_complete=False)
            )
            and (not record["frozen"] or record["frozen"] == _hash_frozen_tensors(run, state))
        )
    finally:
        run.close()
    if not is_restored:
        raise ValueError(_MODULE_MISMATCH_MESSAGE)
    run.net.preprocessing = replace(run.net.preprocessing, normalize=record["resolved"]["normalize"])
    classes, names = run.spec.classes, record["class_names"]
    data = LabeledDataset(None, classes, None, None, classes, names and np.array(names))
    columns = {
        name: np.array(value, object) if isinstance(value, list) else value for name, value in record["columns"].items()
    }
    return TransferClassifier(**params)._adopt_run(run, data, columns)


def _make_placeholder_spec(params: dict[str, Any], record: dict[str, Any]) -> RunSpec:
    """Return the run's specification with a blank sample for each class, and without normalization."""
    resolved = from_record(ResolvedSettings, record["resolved"] | {"normalize": None})
    resolved = replace(resolved, probe=resolved.probe and tuple(LinearHead(*head) for head in resolved.probe))
    # A nested parameter may refer to an object that the record does not hold.
    params = {
        name: value
        for name, value in params.items()
        if not (isinstance(value, NotSaved) or name.startswith(NESTED_PREFIXES))
    }
    params |= {"device": str(resolve_available_device(params["device"])), "precision": resolved.precision}
    settings = Settings.from_params(
        params | {"compile": False}, record["library_model"] and restore_model_provider(record["library_model"])
    )
    scale, classes = record["input"]["scale"], np.array(record["classes"], record["class_dtype"])
    inputs = from_record(InputSpec, record["input"] | {"scale": scale and from_record(PixelScale, scale)})
    X, y = np.broadcast_to(np.float32(0), (len(classes), *inputs.shape)), np.arange(len(classes))
    return RunSpec(settings, resolved, Samples(X, X, inputs), classes, y, y)
