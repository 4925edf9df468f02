"""Run keys: the key under which a run is stored, and the keys of the computations that runs share."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from sklearn.pipeline import Pipeline
from skorch.callbacks import Callback
from torch import nn

from skdd._config.callbacks import get_state_attribute_names, is_logging_callback, strip_callback_names
from skdd._config.run_spec import ResolvedSettings, RunSpec
from skdd._config.settings import Settings, SettingScope
from skdd._utils.hashing import add_file_hashes, compute_content_hash, describe_unhashable
from skdd._utils.object_state import is_user_defined
from skdd._utils.snapshots import Snapshot

SPEED_PARAMETERS = {"n_jobs", "verbose"}
_SPEED_SETTINGS = {each.name for each in fields(Settings) if not each.metadata["scope"]} - {"epochs"}
_MODULE_MEMBERS = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_DEFAULTS = Settings().select_by_scope(~SettingScope.NO_RESULT)

# A string for each setting that is not at its default. With the data, it identifies a run.
Description = dict[str, str]
# Returns the string for a parameter, from its name and value.
ValueDescriber = Callable[[str, Any], str]


def describe_value(name: str, value: Any, ignored: Mapping[str, Any] | None = None) -> str:
    """The repr of a literal, or else a hash of `value`. The `ignored` objects in it count by name, not by content."""
    if is_literal(value):
        return repr(value)
    with suppress(ValueError):
        return f"#{compute_content_hash(**{name: value})}"
    try:
        return f"#{compute_content_hash(**Snapshot({name: value}, ignored or {}, None, _select_attributes).trees)}"
    except TypeError as error:
        raise ValueError(describe_unhashable(name, error)) from error


def is_literal(value: Any) -> bool:
    return all(map(is_literal, value)) if type(value) is tuple else type(value) in (type(None), bool, int, float, str)


def _select_attributes(value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that can change a result."""
    kind = type(value)
    if isinstance(value, nn.Module):
        # A table of hooks is keyed by a process-wide counter.
        attributes = {name: [*part.values()] if "_hooks" in name else part for name, part in attributes.items()}
        is_relevant = {name: is_user_defined(kind) or name[0] != "_" or name in _MODULE_MEMBERS for name in attributes}
        return drop_defaults(kind, {name: part for name, part in attributes.items() if is_relevant[name]})
    if isinstance(value, Callback):
        state_names = get_state_attribute_names(value)
        return drop_defaults(kind, {name: part for name, part in attributes.items() if name not in state_names})
    # A frozen estimator keeps its fitted attributes through `clone`, so those count beside its parameters.
    params = value.get_params(deep=False) if hasattr(kind, "get_params") else {}
    return (params and get_changed_params(value)) | {
        name: attributes[name] for name in attributes if name not in params
    }


def get_changed_params(estimator: Any) -> dict[str, Any]:
    """An estimator's own parameters that can change its result, and are not at their defaults."""
    params = estimator.get_params(deep=False)
    ignored = SPEED_PARAMETERS | (_SPEED_SETTINGS if "source_weights" in params else set())
    params = drop_defaults(type(estimator), {name: params[name] for name in sorted(params.keys() - ignored)})
    if "source_weights" in params:
        params["source_weights"] = add_file_hashes([params["source_weights"]])
    return params


def drop_defaults(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    """`values` without the defaults of a library's class, so that a parameter that it adds changes no key."""
    if is_user_defined(kind):
        return values
    defaults = _get_defaults(kind.__init__)  # type: ignore[misc]

    def is_default(value: Any, default: Any) -> bool:
        return value is default or (is_literal(value) and repr(value) == repr(default))

    return {name: value for name, value in values.items() if not is_default(value, defaults.get(name))}


@lru_cache(4096)
def _get_defaults(constructor: Any) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(constructor).parameters.items()}


def describe_settings(settings: Settings, backbone: str, describe: ValueDescriber) -> Description:
    """Describe the settings that affect the result. `backbone` is the string for the backbone."""
    may_freeze = settings.freeze_level or settings.has_user_code or settings.has_masks
    effective = replace(
        settings,
        backbone=backbone,
        callbacks=tuple(filterfalse(is_logging_callback, strip_callback_names(settings.callbacks))),
        frozen_norm=settings.frozen_norm if may_freeze else "fixed",
        probe_C=settings.probe_C if settings.head == "probe" else Settings.probe_C,
    )
    values = effective.select_by_scope(~SettingScope.NO_RESULT)
    for prefix, owner in {
        "optimizer": settings.optimizer,
        "criterion": settings.criterion or nn.CrossEntropyLoss,
    }.items():
        params = dict(values.pop(f"{prefix}_params"))
        params = drop_defaults(owner, params) if params and isinstance(owner, type) else params
        values |= {f"{prefix}__{name}": value for name, value in params.items()}
    return {name: describe(name, value) for name, value in values.items() if "__" in name or value != _DEFAULTS[name]}


def describe_estimator(estimator: Any, describe: ValueDescriber, prefix: str = "") -> Description:
    """Describe any scikit-learn estimator. A pipeline's steps are numbered, since their names change no result."""
    description = {f"{prefix}class": describe("estimator", type(estimator))}
    params = get_changed_params(estimator)
    if isinstance(estimator, Pipeline):
        params.pop("memory", None)
        for number, (_, step) in enumerate(params.pop("steps"), start=1):
            name = f"{prefix}step {number}"
            description |= (
                describe_estimator(step, describe, f"{name} ") if hasattr(step, "fit") else {name: repr(step)}
            )
    elif any(name.endswith("_") for name in vars(estimator)):
        params = {"fitted state": estimator}
    return description | {prefix + name: describe(name, value) for name, value in params.items()}


def compute_run_key(description: Description, data: str, resolved: ResolvedSettings | None = None) -> str:
    """The key of a run, from the hash of its `data`. A `resolved` value replaces the setting of its name."""
    run: dict[str, Any] = dict(description)
    for each in fields(resolved) if resolved else ():
        run.pop(each.name, None)
        if each.compare and getattr(resolved, each.name) != each.default:
            run[each.name] = getattr(resolved, each.name)
    return compute_content_hash(run=run, data=data)


def add_epochs_to_key(key: str, epochs: int) -> str:
    """The key of a run whose callbacks read `max_epochs`, which makes it differ from runs of other lengths."""
    return compute_content_hash(run=key, epochs=epochs)


def get_sharing_key(settings: Settings, scope: SettingScope) -> Hashable:
    """A value that is equal for settings that agree within `scope`. It is valid in one process only."""
    return tuple(settings.select_by_scope(scope).values())


def get_stages_key(spec: RunSpec) -> Hashable:
    """A key that is equal for runs whose frozen stages are built alike and get their input in the same way."""
    settings = replace(spec.settings, precision=spec.resolved.precision)
    return get_sharing_key(settings, SettingScope.STAGES)


def get_batches_key(spec: RunSpec) -> Hashable:
    """A key that is equal for runs that see the same samples in the same order."""
    settings = replace(spec.settings, batch_size=spec.resolved.batch_size)
    return get_sharing_key(settings, SettingScope.BATCHES), id(spec.samples)
