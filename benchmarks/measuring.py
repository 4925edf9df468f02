"""Helpers for the benchmarks: random data, subprocesses, time and memory measurement, and a hardware description."""

import multiprocessing
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch


def make_images(train_count, val_count=0, class_count=40, size_pixels=32):
    """Return X, y, X_val and y_val with random pixels. Run time does not depend on an image's content."""
    X = np.random.default_rng(0).integers(
        256, size=(train_count + val_count, size_pixels, size_pixels, 3), dtype=np.uint8
    )
    y = np.arange(train_count + val_count) % class_count
    return X[:train_count], y[:train_count], X[train_count:], y[train_count:]


def run_in_new_process(function, *arguments):
    """Return the result of a call in a new process, which inherits no warm cache and no peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_on_each_core(function, *arguments):
    """Return the results of concurrent calls, in one single-threaded process per core."""
    core_count = torch.get_num_threads()
    with ProcessPoolExecutor(core_count, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return [future.result() for future in [pool.submit(function, *arguments) for _ in range(core_count)]]


def measure_seconds(function, repeats=1):
    """Return the median wall time of `repeats` calls."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return float(np.median(seconds))


def get_peak_megabytes(device="cpu"):
    """Return the peak reserved memory of the GPU, or the peak resident memory of this process (on Linux)."""
    if device == "cuda":
        return torch.cuda.max_memory_reserved() / 1e6
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def describe_hardware(device="cpu"):
    """Return one line that names the processor, the thread count, the memory and the torch version."""
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t: ")
    memory = psutil.virtual_memory().total / 2**30
    host = f"{cpu or platform.machine()}, {torch.get_num_threads()} threads, {memory:.0f} GiB"
    return f"{torch.cuda.get_device_name() + '; ' if device == 'cuda' else ''}{host}; torch {torch.__version__}"
