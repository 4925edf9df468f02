"""What depends on the device: its selection, precision, kernels, batch sizes for inference, and memory."""

import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

import joblib
import numpy as np
import psutil
import torch
from torch import Tensor

from skdd._config.settings import AutoPrecision, Precision
from skdd._utils.compat import has_cpu_bf16
from skdd._utils.progress import print_notice

# Multiply-adds for one image. ResNet-18 at width 16 has 35 million at 32 pixels, and 2 million at 8.
_MIN_MACS_FOR_BF16 = 8e6
_FLAGS_LOCK = threading.Lock()
_FLAG_REFERENCES: list[torch.device] = []
_RESTORE_FLAGS = ExitStack()
_MAX_CPU_CACHE_BYTES = 4 * 2**30
_MAX_RESIDENT_FEATURE_BYTES = 64 * 2**20
# A container's memory limit is in these files, for versions 2 and 1 of cgroups.
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_CGROUP_LIMIT_FILES = ("memory.max", "memory.high", "memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes")
_WORKER_COUNT: ContextVar[int | None] = ContextVar("worker_count", default=None)
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "ALLOC_FAILED",
    # cuDNN, when no algorithm's workspace fits.
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)

#: A module or a function that computes one stage of a network.
StageModule = Callable[[Tensor], Any]


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        gpus = list_usable_gpus()
        name = "cpu" if not gpus else "cuda" if torch.cuda.current_device() in gpus else f"cuda:{gpus[0]}"
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise ValueError(f"device={str(name)!r}, but torch sees {count} CUDA GPUs here. Pass device='auto' or 'cpu'.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def list_usable_gpus() -> list[int]:
    """The GPUs that this build of torch has kernels for. It also detects older ones, and would fail on them."""
    if not torch.cuda.is_available():
        return []
    builds, indices = tuple(torch.cuda.get_arch_list()), range(torch.cuda.device_count())
    return [i for i in indices if _has_kernels(tuple(torch.cuda.get_device_capability(i)), builds)]


@cache
def _has_kernels(capability: tuple[int, ...], builds: tuple[str, ...]) -> bool:
    """Whether one of torch's `builds` runs on a GPU. If none does, this prints a notice.

    Machine code ("sm_86") runs on later GPUs of its generation, and portable code ("compute_86") on any later GPU.
    """
    named = (build.split("_") for build in builds if "_" in build)
    architectures = [(kind, divmod(int(number.rstrip("af")), 10)) for kind, number in named]
    if not architectures or any(
        built <= capability and (kind == "compute" or built[0] == capability[0]) for kind, built in architectures
    ):
        return True
    print_notice(
        f"A GPU of compute capability {capability[0]}.{capability[1]} is skipped, and the CPU is used if there is "
        f"no other: this torch has kernels only for {', '.join(builds)}. Install a build that supports the GPU."
    )
    return False


def get_auto_precision(device: torch.device) -> AutoPrecision:
    """What precision="auto" means on `device`."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float32"
    return "bf16-if-large" if has_cpu_bf16() else "float32"


def should_use_bf16(shape: tuple[int, ...], mac_count: int) -> bool:
    """Whether a CPU with bf16 gains from it, for inputs of `shape`. In small networks the casts cost more."""
    return len(shape) == 3 and mac_count >= _MIN_MACS_FOR_BF16


def should_use_channels_last(precision: Precision, device: torch.device) -> bool:
    """Whether that layout is faster. On a GPU it needs the tensor cores, which exact float32 does not use."""
    return device.type == "cpu" or precision == "bf16"


def use_autocast(device: torch.device, bf16: bool) -> AbstractContextManager[Any]:
    # A cached cast would not be redone when a graph is replayed.
    return torch.autocast(device.type, torch.bfloat16 if bf16 else None, enabled=bf16, cache_enabled=False)


@contextmanager
def disable_outer_modes() -> Iterator[None]:
    """Suspend the calling thread's `torch.inference_mode` and `torch.autocast` blocks, and keep its gradient mode."""
    is_grad_enabled = torch.is_grad_enabled()
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def use_deterministic_kernels(device: torch.device) -> Iterator[None]:
    """On a GPU, select cuDNN's deterministic kernels, and do not round float32 to TF32.

    The flags are process-wide, so the last thread to exit restores them.
    """
    if device.type != "cuda":
        yield
        return
    with _FLAGS_LOCK:
        if not _FLAG_REFERENCES:
            _set_exact_flags(_RESTORE_FLAGS)
        _FLAG_REFERENCES.append(device)
    try:
        yield
    finally:
        with _FLAGS_LOCK:
            _FLAG_REFERENCES.pop()
            if not _FLAG_REFERENCES:
                _RESTORE_FLAGS.close()


def _set_exact_flags(undo: ExitStack) -> None:
    """Set the flags for `use_deterministic_kernels`, and push their restoration onto `undo`."""
    cudnn: Any = torch.backends.cudnn
    for name, value in {"benchmark": False, "deterministic": True}.items():
        undo.callback(setattr, cudnn, name, getattr(cudnn, name))
        setattr(cudnn, name, value)
    # Each of these has a legacy flag and per-operation flags. Writing the legacy one overwrites those, and reading it
    # raises while they disagree with it.
    operations = [cudnn.conv, cudnn.rnn]
    if any(operation.fp32_precision == "tf32" for operation in operations):
        _disable_reduced_precision(operations, undo)
        undo.callback(setattr, cudnn, "allow_tf32", _get_legacy_cudnn_tf32())
        cudnn.allow_tf32 = False
        _disable_reduced_precision(operations, ExitStack())
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        _disable_reduced_precision([torch.backends.cuda.matmul, torch.backends.mkldnn.matmul], undo)  # type: ignore[attr-defined]
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")


def _disable_reduced_precision(operations: list[Any], undo: ExitStack) -> None:
    for operation in operations:
        undo.callback(_restore_precision, operation, operation.fp32_precision)
        operation.fp32_precision = "ieee"


def _restore_precision(operation: Any, precision: str) -> None:
    """Set the flag to `precision`, preferably as "none", with which it keeps following its parent's value."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


def _get_legacy_cudnn_tf32() -> bool:
    """Read `allow_tf32` while the per-operation flags are "ieee". torch then raises if it is True."""
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return True


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def get_chunk_size(n_rows: int, shape: tuple[int, ...], device: torch.device, divisor: int = 1) -> int:
    """The size of equal inference batches that fit a CPU's cache, or saturate a GPU. `divisor` shrinks them."""
    if len(shape) == 1:
        max_rows = max(64, 2**18 // max(256, shape[0])) * (1 if device.type == "cpu" else 16)
    elif device.type == "cpu":
        max_rows = max(8, 2**16 // (shape[1] * shape[2]))
    else:
        max_rows = max(64, 2**21 // (shape[1] * shape[2]))
    chunk_count = math.ceil(n_rows / max(2, max_rows // divisor))
    # Each core takes a chunk, and core counts are even.
    return math.ceil(n_rows / (chunk_count + (chunk_count % 2 if chunk_count > 1 and device.type == "cpu" else 0)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY_MESSAGES)
    )


@dataclass
class MemoryBudget:
    """The bytes that a group of runs may allocate. After an out-of-memory error, `divisor` also shrinks its batches."""

    available_bytes: float
    divisor: int = 1
    #: How much of the features of samples on disk may stay in memory. The rest of the budget is in temporary files.
    resident_bytes: float = math.inf

    @classmethod
    def from_free_memory(cls, device: torch.device) -> Self:
        """The budget for the runs' weights, gradients and activations."""
        return cls(_get_free_bytes(device) / 2)

    @classmethod
    def from_cache_sizes(cls, sizes: Collection[float | Literal["auto"]], device: torch.device, divisor: int) -> Self:
        """The budget for the feature cache: the smallest of the runs' `cache_size`, divided by `divisor`."""
        free_bytes = _get_free_bytes(device)
        auto_bytes = min(free_bytes / 3, _MAX_CPU_CACHE_BYTES) if device.type == "cpu" else free_bytes / 2
        byte_count = min(auto_bytes if size == "auto" else size * 2**20 for size in sizes) / divisor
        is_auto_on_cpu = device.type == "cpu" and "auto" in sizes
        return cls(byte_count, divisor, _MAX_RESIDENT_FEATURE_BYTES if is_auto_on_cpu else math.inf)

    def try_reserve(self, byte_count: int) -> bool:
        """Deduct `byte_count` if it is available, and return whether it was."""
        if is_available := byte_count <= self.available_bytes:
            self.available_bytes -= byte_count
        return is_available


def _get_free_bytes(device: torch.device) -> float:
    """The memory that this process may still allocate."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    worker_count = _get_worker_count()
    below_limit = _read_memory_limit() / worker_count - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available / worker_count, below_limit)


def _read_memory_limit() -> float:
    """The limit in bytes of a container or a Slurm job, or infinity. psutil reports the whole machine's memory."""
    limits = [int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20]
    for name in _CGROUP_LIMIT_FILES:
        # Without a limit, the file is missing or holds "max".
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUP_DIRECTORY / name).read_text()))
    if hasattr(psutil, "RLIMIT_RSS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_RSS)[1])
    return min((limit for limit in limits if limit > 0), default=math.inf)


@contextmanager
def divide_memory(worker_count: int | None) -> Iterator[None]:
    """Give the calling thread's budgets an equal part of the machine's memory. None infers the number of workers."""
    token = _WORKER_COUNT.set(worker_count)
    try:
        yield
    finally:
        _WORKER_COUNT.reset(token)


def _get_worker_count() -> float:
    """The number of workers that share this machine's memory."""
    if (worker_count := _WORKER_COUNT.get()) is not None:
        return worker_count
    if multiprocessing.parent_process() is None or (parent := psutil.Process().parent()) is None:
        return 1
    # A worker of another library's pool, such as GridSearchCV's, which divides the cores among its processes.
    return max(1, min(len(parent.children()), joblib.cpu_count() / torch.get_num_threads()))
