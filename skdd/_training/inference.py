"""Forward passes without gradients, over any number of samples."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skdd._data.transforms import Preprocessing
from skdd._training import cpu
from skdd._training.context import lock_torch_globals
from skdd._training.devices import StageModule, get_chunk_size, upload, use_autocast, use_deterministic_kernels


def apply_stages(stages: Sequence[StageModule], x: Tensor, bf16: bool) -> Any:
    """Pass one preprocessed batch through `stages`."""
    with lock_torch_globals(), torch.no_grad(), use_autocast(x.device, bf16):
        for stage in stages:
            x = stage(x)
    return x


def concatenate_chunks(chunks: Iterable[Tensor], row_count: int) -> Tensor:
    """Copy each chunk into one tensor as it arrives.

    In a list, each small chunk would keep the allocator from reusing the large block of memory that it lies in.
    """
    output, start = torch.empty(0), 0
    for chunk in chunks:
        output = output if start else chunk.new_empty((row_count, *chunk.shape[1:]))
        output[start : start + len(chunk)] = chunk
        start += len(chunk)
    return output


def infer_chunks(
    stages: Sequence[StageModule], preprocessing: Preprocessing, X: np.ndarray, device: torch.device, bf16: bool
) -> Iterator[Any]:
    """Yield the output of `stages`, which are in evaluation mode, for each chunk of `X` in order."""
    preprocess, chunk_size = preprocessing.to_function(device), get_chunk_size(len(X), preprocessing.shape, device)
    starts = range(0, len(X), chunk_size)

    def infer_chunk(start: int) -> Any:
        with use_deterministic_kernels(device):
            return apply_stages(stages, preprocess(upload(X[start : start + chunk_size], device)), bf16)

    if not cpu.should_fuse_once(preprocessing.shape, len(X), device):
        yield from map(infer_chunk, starts)
        return
    stages = cpu.fuse_stages(stages, preprocess(upload(X[:2], device)), bf16)
    with closing(cpu.ThreadPool()) as pool:
        thread_count = pool.get_threads_per_chunk(len(starts)) if all(map(cpu.is_library_code, stages)) else None
        # This bounds the outputs that the caller has not yet consumed.
        stride = 8 * pool.get_concurrency(thread_count)
        for first in range(0, len(starts), stride):
            yield from pool.run_tasks([partial(infer_chunk, start) for start in starts[first:][:stride]], thread_count)
