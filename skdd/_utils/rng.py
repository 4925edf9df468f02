"""Isolating code from the global random generators, which are accessed only if the calling thread draws from them."""

import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from skdd._utils.object_state import GLOBAL_GENERATORS, INSTALLED_PREFIXES

# A false positive costs only a copy of the generator's state.
_RANDOM_FUNCTION_NAME = re.compile(
    "attention|bernoulli|binomial|cauchy|dirichlet|dropout|exponential|fractional|gamma|geometric|gru|gumbel|lstm|"
    "multinomial|normal_?$|poisson|rand|rnn|rrelu|uniform"
)
_DROPOUT_ARGUMENT_INDEX = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}

_RNG_TYPES = (random.Random, np.random.RandomState)
# Plain functions of `np.random`, and not methods of that instance.
_NUMPY_FUNCTION_IDS = {id(getattr(np.random, name)) for name in ("seed", "sample", "ranf")}
# The tool IDs of `sys.monitoring` that are not reserved for debuggers, coverage tools, profilers and optimizers.
_TOOL_IDS = (4, 3)


class _ThreadState(threading.local):
    #: The innermost `PythonRng` that this thread has entered.
    rng: "PythonRng | None" = None


_THREAD = _ThreadState()


def _on_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
    """Run before a call, on the thread that makes it. DISABLE unsubscribes from that call site."""
    while type(function) is partial:
        function = function.func
    # A method arrives either bound, or as a function and its instance.
    is_bound = type(function) in (type(random.random), type(random.seed))
    owner = function.__self__ if is_bound and issubclass(type(function.__self__), _RNG_TYPES) else first_argument
    rng = _THREAD.rng
    if owner is GLOBAL_GENERATORS[0] or owner is GLOBAL_GENERATORS[1] or id(function) in _NUMPY_FUNCTION_IDS:
        if rng is not None:
            rng.record_draw()
        return None
    # A later call from here may use a global generator: a library accepts any generator, and user code any function.
    if issubclass(type(owner), _RNG_TYPES) or (rng and not code.co_filename.startswith(INSTALLED_PREFIXES)):
        return None
    return sys.monitoring.DISABLE


class _CallMonitor:
    """A reference-counted subscription to `sys.monitoring`, the only hook that reports calls of NumPy's functions."""

    def __init__(self) -> None:
        self.tool_id: int | None = None
        self._reference_count, self._lock = 0, threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self.tool_id is None and (free_ids := [i for i in _TOOL_IDS if sys.monitoring.get_tool(i) is None]):
                self.tool_id = free_ids[0]
                sys.monitoring.use_tool_id(self.tool_id, "skdd")
                sys.monitoring.register_callback(self.tool_id, sys.monitoring.events.CALL, _on_call)
                sys.monitoring.set_events(self.tool_id, sys.monitoring.events.CALL)

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count and self.tool_id is not None:
                sys.monitoring.set_events(self.tool_id, sys.monitoring.events.NO_EVENTS)
                sys.monitoring.free_tool_id(self.tool_id)
                self.tool_id = None


_MONITOR = _CallMonitor()


@contextmanager
def monitor_calls() -> Iterator[None]:
    """Keep the subscription across many `PythonRng.enter` blocks, since each new one re-instruments all code."""
    _MONITOR.acquire()
    try:
        yield
    finally:
        _MONITOR.release()


class PythonRng:
    """A seeded state for Python's and NumPy's global generators.

    Inside `enter`, the calling thread's first draw installs that state, and the exit restores the previous one. A block
    without a draw neither reads nor writes the generators, whatever other threads do with them.
    """

    def __init__(self, seed: int) -> None:
        self.draw_count = 0
        self._seed = seed
        self._state: tuple[Any, Any] | None = None
        self._outer_state: tuple[Any, Any] | None = None

    @contextmanager
    def enter(self) -> Iterator[None]:
        with monitor_calls():
            outer_rng, _THREAD.rng = _THREAD.rng, self
            try:
                if _MONITOR.tool_id is None:
                    # Other tools hold every ID, so any block has to count as one that draws.
                    self.record_draw()
                yield
            finally:
                # The calls that restore the state are not draws.
                _THREAD.rng = None
                if self._outer_state and outer_rng is not self:
                    self._state, self._outer_state = _swap_state(self._outer_state), None
                _THREAD.rng = outer_rng

    def record_draw(self) -> None:
        self.draw_count += 1
        if self._outer_state is None:
            _THREAD.rng = None
            self._outer_state = _swap_state(self._state or self._create_state())
            _THREAD.rng = self

    def _create_state(self) -> tuple[Any, Any]:
        bit_generator = np.random.get_bit_generator()
        # After `np.random.set_bit_generator`, the state must be one of that type.
        seed: Any = self._seed % 2**32 if type(bit_generator) is np.random.MT19937 else type(bit_generator)(self._seed)
        return random.Random(self._seed).getstate(), np.random.RandomState(seed).get_state(legacy=False)


def _swap_state(state: tuple[Any, Any]) -> tuple[Any, Any]:
    previous_state = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
    random.setstate(state[0])
    np.random.set_state(state[1])  # noqa: NPY002
    return previous_state


def get_python_draw_count() -> int:
    """The number of draws so far from the `PythonRng` that the calling thread has entered, or 0 outside any."""
    return _THREAD.rng.draw_count if _THREAD.rng else 0


def may_draw(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of a torch function may draw from torch's default generator."""
    name = getattr(func, "__name__", "")
    if not _RANDOM_FUNCTION_NAME.search(name) or kwargs.get("training") is False:
        return False
    index = _DROPOUT_ARGUMENT_INDEX.get(name)
    dropout_probability = None if index is None else args[index] if len(args) > index else kwargs.get("dropout_p", 0)
    return not (isinstance(dropout_probability, int | float) and dropout_probability == 0)


class RngGuard(TorchFunctionMode):
    """The draws of the calling thread inside `preserve_rng`."""

    def __init__(self) -> None:
        super().__init__()
        self.python_rng = PythonRng(0)
        self.torch_state: torch.Tensor | None = None

    def has_drawn(self) -> bool:
        has_torch_draws = self.torch_state is not None and not torch.equal(self.torch_state, torch.get_rng_state())
        return has_torch_draws or self.python_rng.draw_count > 0

    def restore_torch_state(self) -> None:
        if self.torch_state is not None:
            torch.set_rng_state(self.torch_state)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.torch_state is None and may_draw(func, args, kwargs or {}):
            self.torch_state = torch.get_rng_state()
        return func(*args, **(kwargs or {}))


@contextmanager
def preserve_rng() -> Iterator[RngGuard]:
    """Undo the calling thread's draws from the global generators of torch, Python and NumPy, if it makes any."""
    guard = RngGuard()
    with ExitStack() as stack:
        stack.callback(guard.restore_torch_state)
        stack.enter_context(guard.python_rng.enter())
        yield stack.enter_context(guard)
