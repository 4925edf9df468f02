"""What callbacks read as `net.run_params`, and whether a run's result may depend on it."""

import inspect
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from skorch.callbacks import Callback

from skdd._config.callbacks import is_logging_callback
from skdd._utils.snapshots import Snapshot

_ATTRIBUTE_NAME = "run_params"


def make_run_params(labels: dict[str, Any], repeat: int, split: int) -> dict[str, Any]:
    """Return the values that identify a run in its sweep's results."""
    return labels | {"repeat": repeat, "split": split}


def depends_on_run_params(callbacks: Iterable[Any]) -> bool:
    """Whether the code of a callback that may change results names `run_params`.

    Verification cannot decide this, since it executes only the first epochs.
    """
    names: set[Any] = set()

    class NameCollector(Snapshot):
        """Visits the code that a run key covers, and the methods of installed callbacks."""

        def _encode_object(self, value: Any, *args: Any, **kwargs: Any) -> Any:
            if is_logging_callback(value):
                return None
            is_callback_class = isinstance(value, type) and issubclass(value, Callback)
            members = [member for _, member in inspect.getmembers_static(value)] if is_callback_class else [value]
            for function in filter(inspect.isfunction, members):
                names.update(_list_names(function.__code__))
            return super()._encode_object(value, *args, **kwargs)

    # Computing the key reports an object that hides its state.
    with suppress(TypeError):
        NameCollector({"callbacks": list(callbacks)}, {}, None)
    return _ATTRIBUTE_NAME in names


def _list_names(code: types.CodeType) -> list[Any]:
    """Return the attribute names and constants of a function and of its inner functions."""
    inner_names = (name for inner in filter(inspect.iscode, code.co_consts) for name in _list_names(inner))
    return [*code.co_names, *(value for value in code.co_consts if isinstance(value, str)), *inner_names]
