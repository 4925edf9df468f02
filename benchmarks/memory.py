"""The peak resident memory of a call on few and on many JPEG files, each in a new process.

    python benchmarks/memory.py [--tasks fit frozen predict search] [--counts 5000 50000] [--limit-mb 512]

The files are 224x224 pixels, and are written to a temporary directory. With the default counts they take 1 GB, and
their decoded pixels 7.5 GB of temporary disk space. "fit" also trains on the larger set as one array, which needs that
much memory, and compares the weights. The exit status is 1 if they differ, or if a ratio exceeds 1.3.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

SIZE_PIXELS, CLASS_COUNT, MAX_RATIO = 224, 4, 1.3


def write_images(directory, count):
    """Write `count` distinct crops of a texture, whose tint depends on the class. Return their paths."""
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(192, size=(128, 128, 3), dtype=np.uint8))
    texture = np.asarray(noise.resize((1024, 1024), Image.Resampling.BICUBIC)).clip(max=191)
    textures = [Image.fromarray(texture + tint) for tint in rng.integers(64, size=(CLASS_COUNT, 3), dtype=np.uint8)]
    paths = [str(directory / f"{index}.jpg") for index in range(count)]
    for index, (path, offset) in enumerate(zip(paths, rng.choice(800**2, count, replace=False).tolist(), strict=True)):
        top, left = divmod(offset, 800)
        textures[index % CLASS_COUNT].crop((left, top, left + SIZE_PIXELS, top + SIZE_PIXELS)).save(path)
    return paths


def run_task(task, paths, limit_mb):
    """Run `task`, and return the process's peak memory in MB, its CPU seconds, and a hash of the model's weights."""
    # The parent stays small without these imports, and a child's peak starts at its parent's size.
    import torch
    from torch import nn

    from skdd import TransferClassifier, TransferClassifierCV
    from skdd._data import image_files

    if limit_mb is not None:
        image_files.AUTO_MEMORY_LIMIT_BYTES = limit_mb * 2**20
    torch.manual_seed(0)
    backbone = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 16, 8, stride=8), nn.ReLU()),
        nn.Sequential(nn.Conv2d(16, 16, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(16, CLASS_COUNT),
    )
    X, y = paths, np.arange(len(paths)) % CLASS_COUNT
    params = {"image_shape": (SIZE_PIXELS, SIZE_PIXELS, 3), "device": "cpu", "verbose": False}
    model = TransferClassifier(backbone, epochs=1, batch_size=64, **params)
    if task == "array":
        X = np.empty((len(paths), SIZE_PIXELS, SIZE_PIXELS, 3), np.uint8)
        for index, path in enumerate(paths):
            with Image.open(path) as image:
                X[index] = image
    if task == "predict":
        model.fit(X[:64], y[:64]).predict(X)
    elif task == "search":
        search = TransferClassifierCV(backbone, max_epochs=1, normalize=(0.5, 0.25), **params)
        model = search.fit(X, y).best_estimator_
    else:
        model.set_params(freeze_level=int(task == "frozen"), stages=["0", "1"]).fit(X, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return peak, time.process_time(), model.weights_.content_hash


def measure_task(task, paths, limit_mb):
    """Run `task` in a new process, print its row, and return its peak memory and its hash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak, seconds, weights_hash = pool.submit(run_task, task, paths, limit_mb).result()
    print(f"{task:8} {len(paths):7,} images: peak {peak:6,.0f} MB, {seconds:4.0f} CPU seconds", flush=True)
    return peak, weights_hash


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=["fit"], choices=["fit", "frozen", "predict", "search"])
    parser.add_argument("--counts", nargs=2, type=int, default=[5_000, 50_000])
    parser.add_argument("--limit-mb", type=float, help='replaces the memory limit of cache_size="auto"')
    arguments, has_passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as directory:
        paths = write_images(Path(directory), max(arguments.counts))
        for task in arguments.tasks:
            (small_peak, _), (large_peak, weights_hash) = (
                measure_task(task, paths[:count], arguments.limit_mb) for count in sorted(arguments.counts)
            )
            print(f"{task}: the peak grows by a factor of {large_peak / small_peak:.2f}")
            has_passed &= large_peak / small_peak <= MAX_RATIO
            if task == "fit":
                is_equal = measure_task("array", paths, arguments.limit_mb)[1] == weights_hash
                print(f"fit: the weights {'equal' if is_equal else 'differ from'} those of a fit on the array")
                has_passed &= is_equal
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
