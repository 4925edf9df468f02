"""Dividing a CPU's threads among tasks, and tuning glibc's allocator for them.

A core for each task is faster than parallelizing each small operation. The tasks run in threads, which start quickly
and share cached features. torch releases the GIL while it computes.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from skdd._training.context import TORCH_GLOBALS, mark_helper_thread
from skdd._utils.compat import has_custom_forward
from skdd.backbones import LayerCost

# The multiply-adds of a batch's forward pass. Below the first, a step spends most of its time in Python. Below the
# second, more than two threads would mostly wait for the GIL.
_MIN_COMPUTE_BOUND_MACS, _MIN_MACS_FOR_MANY_THREADS = 3e7, 3e8
# With at least two runs for each, the threads have about equal loads. A group has at most eight runs.
_RUNS_PER_THREAD, _MAX_STEP_CONCURRENCY = 2, 4
# The activations that additional concurrent steps may hold. A larger step keeps all cores busy by itself.
_MAX_EXTRA_BYTES = 512 * 2**20
# A step saves between two and three float32 values for each output of a convolution or a linear layer.
_BYTES_PER_OUTPUT = 10
# Each inference batch holds its activations, and needs the GIL between two operations.
_MAX_CHUNK_CONCURRENCY = 8
_LIBRARIES = ("skdd", "timm", "torch", "torchvision", "transformers")
# With one of these set, the backward pass repeats the forward pass by rewinding torch's default generator.
_CHECKPOINTING_FLAGS = ("grad_checkpointing", "gradient_checkpointing", "memory_efficient")

# The numbers of mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MB = 2**20
# A thread's heaps have 64 MB each. With as much padding, an empty one is kept.
_TRAINING_SETTINGS = {_TRIM_THRESHOLD: 1024 * _MB, _TOP_PAD: 64 * _MB, _MMAP_THRESHOLD: 32 * _MB}
# The values cannot be read. glibc adjusts them to these by itself, once a large array has been freed.
_DEFAULT_SETTINGS = {_TRIM_THRESHOLD: 64 * _MB, _TOP_PAD: _MB // 8, _MMAP_THRESHOLD: 32 * _MB}
# Dask sets this for every worker by default, so it is not the user's choice.
_DASK_VARIABLE = ("MALLOC_TRIM_THRESHOLD_", "65536")

_LOCK = threading.Lock()
_REFERENCES: list[None] = []


def is_compute_bound(cost: LayerCost, batch_size: int, device: torch.device) -> bool:
    """Whether a training step runs on a CPU, and spends most of its time on arithmetic."""
    return device.type == "cpu" and cost.mac_count * batch_size >= _MIN_COMPUTE_BOUND_MACS


def is_library_code(stage: Any) -> bool:
    """Whether a module, its wrapper or its method runs no user-defined code, which may not be thread-safe."""
    owner = getattr(stage, "__self__", stage)
    module = owner if isinstance(owner, nn.Module) else getattr(owner, "module", None)
    return isinstance(module, nn.Module) and all(
        type(part).__module__.partition(".")[0] in _LIBRARIES
        and not has_custom_forward(part)
        and not any(map(vars(part).get, _CHECKPOINTING_FLAGS))
        for part in module.modules()
    )


class ThreadPool:
    """Divides the calling thread's torch threads among concurrent tasks.

    A task's thread count of None stands for all threads, on the calling thread.
    """

    def __init__(self) -> None:
        self._total = torch.get_num_threads()
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def get_step_concurrency(self, cost: LayerCost, batch_size: int, sweep_run_count: int) -> int:
        """How many runs of this `cost` take their training steps at the same time.

        Sums round differently with another thread count. So this depends on the size of the whole sweep and not on the
        runs that remain, and is the same after a restart.
        """
        return min(
            self._total,
            _MAX_STEP_CONCURRENCY if cost.mac_count * batch_size > _MIN_MACS_FOR_MANY_THREADS else 2,
            sweep_run_count // _RUNS_PER_THREAD,
            1 + _MAX_EXTRA_BYTES // max(1, _BYTES_PER_OUTPUT * cost.outputs * batch_size),
        )

    def get_threads_per_step(self, concurrency: int) -> int | None:
        return self._total // concurrency if concurrency > 1 else None

    def get_threads_per_chunk(self, chunk_count: int) -> int:
        """The thread count for each of `chunk_count` inference batches."""
        return max(1, self._total // min(chunk_count, _MAX_CHUNK_CONCURRENCY))

    def get_chunk_stride(self) -> int:
        """How many inference batches to submit together, so that threads seldom wait for each other."""
        return 4 * self.get_concurrency(self.get_threads_per_chunk(self._total))

    def get_concurrency(self, thread_count: int | None) -> int:
        """How many tasks of `thread_count` threads run at the same time."""
        return max(1, self._total // (thread_count or self._total))

    def run_tasks[T](self, tasks: Sequence[Callable[[], T]], thread_count: int | None) -> list[T]:
        """Run the tasks concurrently with `thread_count` threads each, and return their results in order."""
        if thread_count is None or self.get_concurrency(thread_count) == 1 or not tasks:
            return [task() for task in tasks]
        # The lock is held on behalf of the tasks, which must not acquire it.
        with TORCH_GLOBALS:
            futures = [self._get_pool(thread_count).submit(task) for task in tasks]
            try:
                return [future.result() for future in futures]
            finally:
                # After an error or Ctrl-C, no task may continue to use a run that is being closed.
                wait([future for future in futures if not future.cancel()])

    def _get_pool(self, thread_count: int) -> ThreadPoolExecutor:
        if thread_count not in self._pools:
            size = self.get_concurrency(thread_count)
            pool, barrier = ThreadPoolExecutor(size, "skdd"), threading.Barrier(size)
            self._pools[thread_count] = pool

            def initialize_thread(_: int) -> None:
                # A thread's first query sets its count to torch's default, which would overwrite ours.
                torch.get_num_threads()
                torch.set_num_threads(thread_count)
                mark_helper_thread()
                barrier.wait()

            # The count is per thread, but setting it also sets the default for new threads. A temporary thread reads
            # and restores that default, which may differ from the calling thread's count.
            with ThreadPoolExecutor(1, "skdd") as temporary:
                default_count = temporary.submit(torch.get_num_threads).result()
                try:
                    list(pool.map(initialize_thread, range(size)))
                finally:
                    temporary.submit(torch.set_num_threads, default_count).result()
        return self._pools[thread_count]

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown()


@cache
def _load_glibc() -> ctypes.CDLL | None:
    """glibc, or None for another C library and where the user has tuned the allocator."""
    names = (name for name, value in os.environ.items() if (name, value) != _DASK_VARIABLE)
    is_tuned = any(name.startswith("MALLOC_") and "ARENA" not in name for name in names)
    if is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None)


def return_freed_memory() -> None:
    """Return freed memory to the system. Threads cannot reuse each other's heaps, so it would otherwise stay idle."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep glibc from returning a step's memory to the system, which would zero and map it again at the next step.

    The settings are process-wide, so the last thread to exit resets them.
    """
    if (libc := _load_glibc()) is None:
        yield
        return
    with _LOCK:
        _REFERENCES.append(None)
        for setting in _TRAINING_SETTINGS.items():
            libc.mallopt(*setting)
    try:
        yield
    finally:
        with _LOCK:
            _REFERENCES.pop()
            if not _REFERENCES:
                for setting in _DEFAULT_SETTINGS.items():
                    libc.mallopt(*setting)
                # The heap shrinks when a large block is next freed. Free one now, or the next call waits for that.
                bytearray(_MB)
