"""All code for the format versions 1 and 2. The keys that it computes must never change.

Runs of version 2 are reused under their old keys, and those of version 1 are moved to current ones. Neither version
verified runs by execution, so a run is found only if all of its code is from the libraries that skdd depends on.

A `describer` is the estimator's NetworkDescriber, and a `key_builder` the sweep's RunKeyBuilder. They have no type
annotations here, because those packages import this one.
"""

import functools
import inspect
import math
import sys
import types
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from sklearn.pipeline import Pipeline
from skorch.callbacks import Callback, ParamMapper
from torch import Tensor, nn

from skdd._config.callbacks import (
    get_state_attribute_names,
    is_known_callback,
    make_callbacks,
    name_callbacks,
    strip_callback_names,
)
from skdd._config.run_keys import (
    Description,
    compute_run_key,
    describe_settings,
    drop_defaults,
    get_changed_params,
    is_literal,
)
from skdd._config.run_spec import ResolvedSettings, RunSpec
from skdd._config.settings import Settings
from skdd._data.extraction import is_encoded_image
from skdd._storage.checkpoints import Checkpoints, unpack_record
from skdd._storage.model_file import SavedModel
from skdd._storage.records import RunRecord, RunResult, RunState
from skdd._storage.store import Store, read_manifest_file, write_manifest_file
from skdd._utils.compat import get_module_attributes
from skdd._utils.hashing import add_file_hashes, compute_content_hash, get_data_parts, hash_values, is_data
from skdd._utils.io import from_record
from skdd._utils.object_state import CODE_TYPES, get_public_name
from skdd._utils.snapshots import Snapshot
from skdd.backbones import ResizeTransform

_LIBRARIES = {"numpy", "pandas", "scipy", "skdd", "sklearn", "skorch", "timm", "torch", "torchvision"}
# The parameters of TransferClassifier in version 1, by whether its keys held them.
_NOT_KEYED = {"epochs", "device", "compile", "cache_size", "checkpoint", "warm_start", "verbose"}
_KEYED = {
    *("backbone", "source_weights", "freeze_level", "width", "stages", "lr", "optimizer", "weight_decay", "batch_size"),
    *("augment", "normalize", "image_shape", "head", "frozen_norm", "eval_every", "precision", "callbacks"),
    "random_state",
}


@dataclass(frozen=True)
class Version1Run:
    """A planned run of a sweep, with the key and the result that version 1 stored for it."""

    run: Any
    old_key: str
    result: RunResult


def describe_changed_behavior(describer: Any) -> Description:
    """A key's entry for a run that draws a new head beside a source, since earlier versions drew another one."""
    if describer.settings.source_weights is None or describer.head == "probe":
        return {}
    is_new = describer.head == "new" or not any(map(describer.network.is_output, describer.network.loaded_names))
    return {"head initialization": "independent"} if is_new else {}


def get_saved_transform(model: SavedModel, default: ResizeTransform) -> ResizeTransform:
    """A model's resize transform. Version 1 saved none, and scaled every image to fit, whatever its publisher does."""
    return model.resize_transform or ResizeTransform(default.interpolation)


def iter_checkpoint_descriptions(
    describer: Any,
    spec: RunSpec,
    params: dict[str, Any],
    data: dict[str, Any],
    checkpoints: Checkpoints,
    description: Description,
) -> Iterator[Description]:
    """Yield the descriptions under which a single fit's checkpoint from an earlier version may be found.

    Checkpoints of version 1 are first moved to the current `description`. `data` holds the fit's arrays.
    """
    settings, resolved = spec.settings, spec.resolved
    old_description = _describe_version2_network(describer, settings, checkpoints.directory)
    if old_description is None or not _has_same_result(describer, settings):
        return
    yield old_description
    if settings.precision == "auto" and (settings.device == "cpu" or not torch.cuda.is_available()):
        # In version 1, "auto" meant bf16 only on a GPU.
        resolved = replace(resolved, precision="float32")
    if any(checkpoints.directory.glob("*-*-*.safetensors")):
        key = compute_run_key(description, compute_content_hash(**data), resolved)
        for old_params in _list_version1_params(params, settings, resolved, spec.classes, resolved.precision):
            if old_key := _compute_version1_key(**old_params, **data):
                _move_version1_checkpoints(checkpoints, old_key, key, settings)
        yield description


def adopt_version2_key(key_builder: Any, run: Any, store: Store) -> Any:
    """A sweep's `run`, with its key of version 2 if the store has it only there and its result would be the same."""
    if store.has_curve(run.key):
        return run
    network: Description | None = {}
    if run.resolved:
        describer = key_builder.get_describer(run, run.resolved.head)
        network = _describe_version2_network(describer, key_builder.plan.get_settings(run), store.directory)
    with suppress(ValueError):
        if network is not None:
            key = key_builder.compute_key(run, network | key_builder.describe_estimator(run, _describe_version2_value))
            if store.has_curve(key) and _can_reuse(key_builder, run, store):
                return replace(run, key=key)
    return run


def find_version1_runs(key_builder: Any, runs: list[Any], store: Store) -> list[Version1Run]:
    """Those of a sweep's `runs` that version 1 stored. Nothing is written."""
    plan, matches = key_builder.plan, []
    settings_keys: dict[object, list[str | None]] = {}
    # Version 1 had no scorers, and no runs without validation samples.
    has_scorers = not all(name == scorer == "accuracy" for name, scorer in plan.scorers.items())
    for run in runs if plan.n_val and not has_scorers else ():
        if (run.candidate, run.resolved) not in settings_keys:
            settings_keys[run.candidate, run.resolved] = _list_version1_settings_keys(key_builder, run)
        samples = _get_version1_samples(plan, run)
        for settings_key in filter(None, settings_keys[run.candidate, run.resolved] if samples else []):
            subset_key = key_builder.compute_subset_key(run, key_builder.compute_data_key(run, samples=samples))
            key = compute_content_hash(settings=settings_key, subset=subset_key, repeat=run.repeat)
            result = store.read(key, None)
            if result and _can_reuse(key_builder, run, store) and _has_same_stages(key_builder, run, result):
                matches.append(Version1Run(run, key, result))
                break
    return matches


def migrate_store(store: Store, old_runs: list[Version1Run], plan: Any) -> None:
    """Move runs of version 1 to their current keys, and list the store's last grid before a sweep replaces it."""
    for old in old_runs:
        candidate = plan.candidates[old.run.candidate]
        store.write(old.run.key, candidate.epochs, old.result)
        if candidate.settings is not None:
            _move_version1_checkpoints(store.checkpoints, old.old_key, old.run.key, candidate.settings)
    new_keys = {old.old_key: old.run.key for old in old_runs}
    for path in [store.directory / "sweep.json", *store.directory.glob("grids/*.json")]:
        manifest, is_last = read_manifest_file(path), path.parent == store.directory
        if manifest and any(run.key in new_keys for run in manifest.runs):
            # A grid's name is a hash of its keys, so it changes with them.
            runs = [replace(run, key=new_keys.get(run.key, run.key)) for run in manifest.runs]
            manifest = replace(manifest, runs=runs, name="")
            named = manifest if is_last else manifest.assign_name()
            write_manifest_file(path if is_last else store.get_manifest_path(named), named)
            if not is_last:
                path.unlink(missing_ok=True)
    # Version 1 kept only the last sweep's grid, without a name.
    last = store.read_last_manifest()
    if last and not last.name and not (path := store.get_manifest_path(last.assign_name())).exists():
        write_manifest_file(path, last.assign_name())
    for old in old_runs:
        # The old key does not cover the user's code, so it would still match after an edit to that code.
        store.remove(old.old_key)


def _can_reuse(key_builder: Any, run: Any, store: Store) -> bool:
    """Whether an earlier version's result for a sweep's `run` is still valid."""
    describer = key_builder.get_describer(run, run.resolved.head) if run.resolved else None
    is_unchanged = describer is None or _has_same_result(describer, key_builder.plan.get_settings(run))
    return is_unchanged and not store.verification_records.has_mismatch


def _has_same_result(describer: Any, settings: Settings) -> bool:
    """Whether earlier versions trained this run identically. They ignored requires_grad, and left some dropout on."""
    is_module = not isinstance(settings.backbone, str)
    if describe_changed_behavior(describer):
        return False
    if not (is_module or settings.library_model):
        return True
    if describer.head == "new" and is_module:
        # A new head is now drawn again if it would equal the module's own.
        networks = (describer.build_network(settings, head) for head in (None, "new"))
        if len({compute_content_hash(**network.module.state_dict()) for network in networks}) > 1:
            return False
    return not describer.network.locked_names and (describer.network.is_partitioned or not settings.freeze_level)


def _describe_version2_network(describer: Any, settings: Settings, directory: Path) -> Description | None:
    """The description in version 2's keys. None if the run involves code that must be verified."""
    with suppress(ValueError):
        backbone = describer.backbone
        if not isinstance(settings.backbone, str):
            # A module was named after its only fingerprint file.
            text = _describe_version2_value("backbone", describer.network.module, describer.replaced_tensors.values())
            (path,) = (directory / "code" / text[1:]).glob("*.json")
            backbone = f"#{path.stem}"
        return describe_settings(settings, backbone, _describe_version2_value)
    return None


def _get_library_name(code: Any) -> str:
    """The name of a library's class or function. Raises TypeError for code whose runs must be trained again."""
    name = None if isinstance(code, types.ModuleType) else get_public_name(code)
    # Freezer's parameters were counted as trainable.
    is_freezer = isinstance(code, type) and issubclass(code, ParamMapper)
    if name is None or is_freezer or name.partition(".")[0] not in _LIBRARIES | sys.stdlib_module_names:
        raise TypeError("unverified code")
    return name


def _describe_version2_value(name: str, value: Any, replaced: Collection[Tensor] = ()) -> str:
    """The string for a parameter in version 2's keys. Raises ValueError for code that must be verified."""
    replaced_ids = {id(tensor) for tensor in replaced}
    visited: dict[int, tuple[int, Any]] = {}

    def get_parts(value: Any) -> list[Any]:
        if id(value) in replaced_ids:
            return ["replaced"]
        if not isinstance(value, CODE_TYPES) and is_data(value):
            return get_data_parts(value)
        if id(value) in visited:
            return ["again", visited[id(value)][0]]
        visited[id(value)] = len(visited), value
        return _get_version2_parts(value)

    return repr(value) if is_literal(value) else f"#{hash_values({name: value}, get_parts)}"


def _get_version2_parts(value: Any) -> list[Any]:
    kind = type(value)
    if isinstance(value, CODE_TYPES):
        owner = None if isinstance(value, type) else getattr(value, "__self__", None)
        if isinstance(value, types.MethodType):
            return [value.__func__, owner]
        return [_get_library_name(value), None if isinstance(owner, types.ModuleType | type) else owner]
    if isinstance(value, nn.Module):
        public = {name: part for name, part in get_module_attributes(value).items() if name[0] != "_"}
        members = value.named_parameters(recurse=False), value.named_buffers(recurse=False), value.named_children()
        return [kind, drop_defaults(kind, public), *map(list, members)]
    if isinstance(value, Callback):
        return [
            kind,
            drop_defaults(
                kind, {name: vars(value)[name] for name in vars(value).keys() - get_state_attribute_names(value)}
            ),
        ]
    if hasattr(kind, "get_params"):
        is_fitted = any(name.endswith("_") for name in vars(value))
        names = vars(value).keys() - inspect.signature(kind.__init__).parameters.keys() if is_fitted else ()
        return [kind, get_changed_params(value), {name: vars(value)[name] for name in names}]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [kind, reduced]
    return [kind, *(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])]


def _list_version1_params(
    params: dict[str, Any], settings: Settings, resolved: ResolvedSettings, classes: np.ndarray, auto_precision: str
) -> list[dict[str, Any]]:
    """Each set of parameters with which version 1 trained this run. `auto_precision` is what "auto" meant there."""
    later = params.keys() - _KEYED - _NOT_KEYED
    if any("__" in name or getattr(settings, name, None) != getattr(Settings, name, None) for name in later):
        return []
    if params["precision"] == "auto" and resolved.precision != auto_precision:
        return []
    if settings.library_model is not None or isinstance(resolved.head, tuple):
        # It neither cropped images as a library model's publisher does, nor reordered a kept head.
        return []
    source = settings.source_weights
    old = {name: params[name] for name in _KEYED} | {"source_weights": source}
    old |= {name: float(params[name]) for name in ("freeze_level", "lr", "weight_decay")}
    auto_head = "keep" if source is not None and source.about.get("classes") == classes.tolist() else "new"
    heads = {settings.head, resolved.head, "auto"} - ({"auto"} if resolved.head != auto_head else set())
    # "auto" meant the data's own, unless the source carried a normalization.
    if settings.normalize == "data":
        if source is not None and "normalize" in source.about:
            return []
        old["normalize"] = "auto"
    return [old | {"head": head} for head in sorted(heads)]


def _compute_version1_key(**values: Any) -> str | None:
    """The hash of `values` in version 1. None for values that it refused to store."""
    with suppress(ValueError):
        return hash_values(values, _get_version1_parts)
    return None


def _list_version1_settings_keys(key_builder: Any, run: Any) -> list[str | None]:
    """The keys under which version 1 may have stored the estimator of a sweep's `run`."""
    plan = key_builder.plan
    estimator = plan.make_estimator(RunRecord(0, run.candidate, 0, 0))
    if run.resolved is None:
        params = estimator.get_params()
        sources = [add_file_hashes([params[name]]) for name in params if name.rpartition("__")[2] == "source_weights"]
        return [_compute_version1_key(kind=type(estimator), sources=sources, **_get_version1_params(estimator))]
    steps, network = (estimator.steps[:-1], estimator[-1]) if isinstance(estimator, Pipeline) else ([], estimator)
    arguments = plan.get_settings(run), run.resolved, plan.classes, key_builder.auto_precision
    variants = _list_version1_params(network.get_params(deep=False), *arguments)
    return [_compute_version1_key(steps=steps, **params) for params in variants]


def _get_version1_samples(plan: Any, run: Any) -> tuple[Any, ...]:
    """X and X_val as version 1 hashed them: arrays as passed, and files as decoded. Empty if it read them otherwise."""
    data, loaded = plan.data, plan.loaded_samples[run.candidate]
    if loaded is None:
        return data.X, data.X_val
    pairs = (data.X, loaded.X), (data.X_val, loaded.X_val)
    samples = tuple(array if isinstance(X, list) and is_encoded_image(X[0]) else X for X, array in pairs)
    scale, shape = loaded.inputs.scale, getattr(samples[0], "shape", ())
    # It had no 12-bit range, read integers as 0-255, and neither resized arrays nor added channels to them.
    is_rescaled = scale is not None and (scale.max_value == 4095 or (scale.is_binary and "int" in scale.dtype))
    return () if is_rescaled or (shape and math.prod(shape) != loaded.X.size) else samples


def _has_same_stages(key_builder: Any, run: Any, result: RunResult) -> bool:
    """Whether a freeze level means what it did in version 1, which divided some modules into other stages."""
    settings = key_builder.plan.candidates[run.candidate].settings
    if settings is None or isinstance(settings.backbone, str) or not settings.freeze_level:
        return True
    network = key_builder.get_describer(run, run.resolved.head).build_network(settings)
    return network.summarize_stages()["n_trainable"].sum() == result.n_trainable_params


def _get_version1_params(estimator: Any) -> dict[str, Any]:
    params = estimator.get_params(deep=False)
    if isinstance(estimator, Pipeline) and params["transform_input"] == Pipeline([]).transform_input:
        # The default of the scikit-learn that version 1 ran with.
        params["transform_input"] = None
    later = {name for name in vars(Settings) if name not in _KEYED | _NOT_KEYED and params.keys() >= _KEYED}
    return {
        name: value
        for name, value in params.items()
        if name not in later or value not in (getattr(Settings, name), "all")
    }


def _get_version1_parts(value: Any) -> list[Any]:
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc):
        return _get_library_name(value).split(".", 1)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, torch.nn.Module):
        tensors = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
        return [type(value), get_module_attributes(value), tensors, list(value.named_children())]
    if isinstance(value, Callback):
        if not is_known_callback(value):
            raise TypeError("version 1 saved only part of its state")
        return [type(value), value.get_params(deep=False)]
    if hasattr(value, "get_params"):
        return [
            type(value),
            _get_version1_params(value),
            {name: part for name, part in vars(value).items() if name.endswith("_")},
        ]
    return get_data_parts(value)


def _move_version1_checkpoints(checkpoints: Checkpoints, old_key: str, key: str, settings: Settings) -> None:
    """Convert a run's checkpoints of version 1, which have no checksum, and store them under `key`."""
    for path in checkpoints.directory.glob(f"{old_key}-*-*.safetensors"):
        with suppress(SafetensorError, FileNotFoundError, KeyError, ValueError):
            record = unpack_record(safetensors.torch.load(path.read_bytes()))
            names, objects = name_callbacks(strip_callback_names(make_callbacks(settings.callbacks))), {}
            # It held a callback's attributes under skorch's name for the callback, and a scheduler as its state dict.
            for name, attributes in zip(names, record["callbacks"].values(), strict=True):
                objects[name] = SimpleNamespace(**attributes)
                if attributes.get("lr_scheduler_"):
                    objects[name].lr_scheduler_ = SimpleNamespace(**attributes["lr_scheduler_"])
            record = {name: record[name] for name in ("rows", "stopped", "weights", "moments", "groups")}
            record |= {"objects": Snapshot(objects, {}, torch.device("cpu")).trees, "finished": "finished" in path.name}
            state = from_record(RunState, record | {"auto_precision": settings.precision == "auto"})
            checkpoints.save(key, len(state.history), state)
        path.unlink(missing_ok=True)
