"""The CPU optimizations. Each changes only speed and rounding; docs/speed.md gives its measured gain.

Their use depends on sizes alone, never on a clock or on the number of epochs, so that a seed fixes the result.
"""

from skdd._training.cpu.fusion import FusedStage, fuse_stages, should_fuse_once, should_fuse_per_epoch
from skdd._training.cpu.kernels import KernelInterceptor
from skdd._training.cpu.threads import (
    ThreadPool,
    is_compute_bound,
    is_library_code,
    retain_freed_memory,
    return_freed_memory,
)

__all__ = [
    "FusedStage",
    "KernelInterceptor",
    "ThreadPool",
    "fuse_stages",
    "is_compute_bound",
    "is_library_code",
    "retain_freed_memory",
    "return_freed_memory",
    "should_fuse_once",
    "should_fuse_per_epoch",
]
