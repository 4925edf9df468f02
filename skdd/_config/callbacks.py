"""The properties of skorch's callbacks that training and keys depend on, and the forms in which users pass them."""

import inspect
from collections.abc import Iterable
from typing import Any

from skorch import callbacks as cb
from skorch.callbacks import Callback

# These only report what happens, so no result depends on them.
_LOGGING_TYPES = (cb.EpochTimer, cb.PrintLog, cb.ProgressBar, cb.TensorBoard)
_TRACKER_TYPES = (cb.MlflowLogger, cb.NeptuneLogger, cb.SacredLogger, cb.WandbLogger)
_SAVING_TYPES = (cb.Checkpoint, cb.TrainEndCheckpoint)
# These change neither the module nor the criterion, and read only the current epoch of the history.
_KNOWN_TYPES = (
    *_SAVING_TYPES,
    cb.BatchScoring,
    cb.EarlyStopping,
    cb.EpochScoring,
    cb.GradientNormClipping,
    cb.LRScheduler,
    cb.PassthroughScoring,
)


def is_logging_callback(callback: Any) -> bool:
    """Whether no result can depend on a callback: skorch's loggers, and one with ``affects_results = False``."""
    return type(callback) in (*_LOGGING_TYPES, *_TRACKER_TYPES) or getattr(callback, "affects_results", True) is False


def is_known_callback(callback: Any) -> bool:
    """Whether a callback is known to change neither the module nor the criterion."""
    return type(callback) in _KNOWN_TYPES or (is_logging_callback(callback) and type(callback) not in _TRACKER_TYPES)


def has_side_effects(callback: Callback) -> bool:
    """Whether a callback logs or saves, which a run that is executed only for verification must not do."""
    return is_logging_callback(callback) or isinstance(callback, (*_LOGGING_TYPES, *_TRACKER_TYPES, *_SAVING_TYPES))


def strip_callback_names(entries: Iterable[Any]) -> list[Any]:
    """Callbacks and factories, without the names that some are paired with."""
    return [entry[-1] if isinstance(entry, tuple) else entry for entry in entries]


def make_callbacks(entries: Iterable[Any]) -> list[Any]:
    """Call the factories among a list of callbacks and (name, callback) pairs."""
    created = []
    for entry in entries:
        *name, callback = entry if isinstance(entry, tuple) else (entry,)
        if callable(callback) and not isinstance(callback, Callback):
            callback = callback()
        if not isinstance(callback, Callback):
            raise ValueError(f"callbacks must hold skorch callbacks, or functions that return one; got {callback!r}.")
        if isinstance(callback, cb.Unfreezer):
            raise ValueError("Unfreezer cannot unfreeze a stage. Lower freeze_level, and fit with warm_start=True.")
        created.append((*name, callback) if name else callback)
    return created


def get_state_attribute_names(callback: Callback) -> set[str]:
    """The attributes that a fit resets, which are a callback's state. The others are its parameters."""
    constructor = type(callback).__init__
    reset = _list_names(callback.initialize) | _list_names(callback.on_train_begin)
    reset -= _list_names(constructor) | inspect.signature(constructor).parameters.keys()
    return {name for name in vars(callback) if name.endswith("_") or name in reset}


def _list_names(method: Any) -> set[str]:
    return set(getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ()))


def name_callbacks(callbacks: list[Any]) -> dict[str, Any]:
    """The callbacks by their names in a checkpoint: the class, and a number among those of that class."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kind} {kinds[:i].count(kind) + 1}": callbacks[i] for i, kind in enumerate(kinds)}
