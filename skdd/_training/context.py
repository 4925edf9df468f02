"""Isolating runs that share a device: each has its random generators and, on CUDA, a stream and a memory pool."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skdd._training.devices import disable_outer_modes
from skdd._utils.compat import end_broken_capture
from skdd._utils.rng import PythonRng, may_draw, monitor_calls

# Held to run, build or trace a module, all of which may use the global random generators.
TORCH_GLOBALS = threading.RLock()
# torch allocates 32 streams round-robin, so a new one could be one that is in use.
_IDLE_STREAMS: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
# The number of tasks that the host may queue for a stream: a few epochs, so that none is idle while the host waits for
# another. A task holds its inputs until it has run, so past the minimum they get a fraction of the GPU's memory.
_MIN_QUEUED, _MAX_QUEUED, _QUEUED_MEMORY_FRACTION = 4, 32, 1 / 64
_GENERATOR_LOCK = threading.Lock()


class Interceptor(TorchFunctionMode):
    """Replaces calls of torch functions in one run's forward passes, at a cost of a few microseconds a call.

    It is for library code, which makes the same calls at every step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_needed: bool | None = None

    @contextmanager
    def intercept_forward_pass(self) -> Iterator[None]:
        """Intercept the calls in the block. If the first block has none to replace, later ones are skipped."""
        if self._is_needed is False:
            yield
            return
        with self:
            yield
        self._is_needed = bool(self._is_needed)

    def intercept_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of the call, or None to leave it to torch."""
        raise NotImplementedError

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (result := self.intercept_call(func, args, kwargs := kwargs or {})) is None:
            return func(*args, **kwargs)
        self._is_needed = True
        return result


@contextmanager
def use_generator(generator: torch.Generator) -> Iterator[None]:
    """Give torch's default generator the state of `generator` for the block, and then restore it."""
    outer_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer_state)


class RngInterceptor(Interceptor):
    """Redirects random calls to a run's generator. Only those calls take a lock, so runs can step in threads."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def intercept_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not may_draw(func, args, kwargs):
            return None
        with _GENERATOR_LOCK, use_generator(self._generator):
            return func(*args, **kwargs)


class _ThreadState(threading.local):
    #: Whether it runs tasks for another thread, which holds TORCH_GLOBALS meanwhile.
    is_helper = False


_THREAD = _ThreadState()


def mark_helper_thread() -> None:
    _THREAD.is_helper = True


def is_helper_thread() -> bool:
    return _THREAD.is_helper


def lock_torch_globals() -> AbstractContextManager[Any]:
    """Hold `TORCH_GLOBALS`, unless this is a helper thread, whose caller holds it."""
    return nullcontext() if _THREAD.is_helper else TORCH_GLOBALS


class ExecutionContext:
    """Code inside `enter` draws from this context's generators, and leaves the global ones unchanged."""

    supports_graphs = False

    def __init__(self) -> None:
        self.host_generator = self.generator = torch.Generator()
        self._interceptor = RngInterceptor(self.host_generator)
        self._python_rng: PythonRng | None = None
        self._resources = ExitStack()

    def seed(self, seed: int, python: bool = False) -> None:
        """Seed torch's generators and, with `python`, Python's and NumPy's, which only user-defined code uses."""
        self.host_generator.manual_seed(seed)
        self.generator.manual_seed(seed)
        if python:
            if self._python_rng is None:
                self._resources.enter_context(monitor_calls())
            self._python_rng = PythonRng(seed)

    @contextmanager
    def enter(self, *inputs: Tensor) -> Iterator[None]:
        """Run the block with this context's generators. `inputs` are the tensors that the block reads."""
        if _THREAD.is_helper:
            # The generator cannot stay swapped while other runs step. See `intercept_rng`.
            yield
            return
        python_rng = self._python_rng.enter() if self._python_rng else nullcontext()
        with TORCH_GLOBALS, use_generator(self.host_generator), python_rng:
            yield

    def intercept_rng(self) -> AbstractContextManager[Any]:
        """On a helper thread, redirect the random calls in the block to this context's generator."""
        return self._interceptor.intercept_forward_pass() if _THREAD.is_helper else nullcontext()

    def synchronize(self) -> None:
        """Wait for the work that is queued on the device."""

    def close(self) -> None:
        self._resources.close()


class CudaExecutionContext(ExecutionContext):
    """Adds a CUDA stream, a generator on the GPU, and a memory pool for graphs."""

    supports_graphs = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.stream = _IDLE_STREAMS[device].pop() if _IDLE_STREAMS[device] else torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.generator = torch.Generator(device)
        # The event that ends each task, and the bytes of its inputs.
        self._queued: deque[tuple[torch.cuda.Event, int]] = deque()
        self._max_queued_bytes = _QUEUED_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory

    @contextmanager
    def enter(self, *inputs: Tensor) -> Iterator[None]:
        """Queue work on this context's stream, after the work that produces `inputs`."""
        while self._is_queue_full():
            self._queued.popleft()[0].synchronize()
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in inputs:
            tensor.record_stream(self.stream)
        with super().enter(), torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            default = torch.cuda.default_generators[self.device.index]
            outer_state = default.graphsafe_get_state()
            default.graphsafe_set_state(self.generator)
            try:
                yield
            finally:
                default.graphsafe_set_state(outer_state)
        self._queued.append((self.stream.record_event(), sum(tensor.nbytes for tensor in inputs)))

    def _is_queue_full(self) -> bool:
        count = len(self._queued)
        return count >= _MAX_QUEUED or (
            count >= _MIN_QUEUED and sum(size for _, size in self._queued) > self._max_queued_bytes
        )

    def capture(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record `function` without running it. Returns the replay, and the tensor that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        state = self.generator.get_state()
        try:
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                output = function()
        except Exception:
            end_broken_capture(self.device.index, self.pool)
            # A broken capture can leave the generator marked as capturing.
            self.generator = torch.Generator(self.device)
            self.generator.set_state(state)
            torch.cuda.default_generators[self.device.index].graphsafe_set_state(self.generator)
            raise
        return graph.replay, output

    def synchronize(self) -> None:
        self.stream.synchronize()

    def close(self) -> None:
        super().close()
        self.synchronize()
        _IDLE_STREAMS[self.device].append(self.stream)


def create_execution_context(device: torch.device) -> ExecutionContext:
    return CudaExecutionContext(device) if device.type == "cuda" else ExecutionContext()


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the random numbers of host code in the block, such as a module's initialization."""
    with closing(ExecutionContext()) as context, disable_outer_modes():
        context.seed(seed, python=True)
        with context.enter():
            yield
