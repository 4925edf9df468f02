"""Measure each CPU optimization: the time of an epoch without it, as a multiple of the time with it.

Usage: python benchmarks/mechanisms.py [--only TEXT...] [--rounds N]

--only chooses workloads of speed.py by a part of their name. One sweep trains throughout, and each of its epochs
disables one optimization or none, in random order, so that a machine whose speed drifts affects all of them alike.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np
from measuring import describe_hardware
from speed import WORKLOADS

from skdd import DoubleDescentCurve
from skdd._training import trainer
from skdd._training.cpu import fusion, kernels, threads
from skdd.backbones import freeze_levels


def disable_convolution_algorithms(stack, group):
    for module in (fusion, kernels):
        stack.enter_context(mock.patch.object(module, "find_convolution_algorithm", lambda *_, **__: None))
    # Another key, so that the fused layers prepare their weights again.
    stack.enter_context(mock.patch.object(fusion.FusedConvolution, "_get_cache_key", lambda _, x: (x.shape[1:],)))


def disable_fusion(stack, group):
    stack.enter_context(mock.patch.object(fusion.FusedStage, "__call__", lambda fused, x: fused._stage(x)))


def disable_allocator_settings(stack, group):
    def apply_settings(settings):
        for setting in settings.items():
            threads._load_glibc().mallopt(*setting)

    apply_settings(threads._DEFAULT_SETTINGS)
    stack.callback(apply_settings, threads._TRAINING_SETTINGS)


def disable_run_threads(stack, group):
    stack.enter_context(mock.patch.dict(group._step_concurrency, dict.fromkeys(group._step_concurrency, 1)))


VARIANTS = {
    "default": lambda stack, group: None,
    "convolution algorithms": disable_convolution_algorithms,
    "fusion": disable_fusion,
    "allocator settings": disable_allocator_settings,
    "threads for runs": disable_run_threads,
}


def measure_epochs(workload, round_count):
    """Return the seconds of each variant's epochs."""
    rng, seconds, train_epoch = np.random.default_rng(0), defaultdict(list), trainer._RunGroup._train_epoch
    # The first epoch fuses the stages, and is not reported.
    order = ["warm-up", *(name for _ in range(round_count) for name in rng.permutation(list(VARIANTS)))]

    def train_variant(group, loader):
        if not order:
            raise KeyboardInterrupt
        with ExitStack() as stack:
            VARIANTS.get(name := order.pop(0), VARIANTS["default"])(stack, group)
            start_time = time.perf_counter()
            train_epoch(group, loader)
            seconds[name].append(time.perf_counter() - start_time)

    X, y, X_val, y_val = workload.make_data()
    grid = {"freeze_level": workload.levels or freeze_levels(workload.backbone)}
    curve = DoubleDescentCurve(
        workload.make_estimator("cpu", epochs=len(order) + 1), grid, devices="cpu", verbose=False
    )
    with mock.patch.object(trainer._RunGroup, "_train_epoch", train_variant), suppress(KeyboardInterrupt):
        curve.fit(X, y, X_val=X_val, y_val=y_val)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(describe_hardware(), flush=True)
    for workload in (each for each in WORKLOADS["cpu"] if any(text in str(each) for text in arguments.only)):
        seconds = measure_epochs(workload, arguments.rounds)
        print(f"{workload}: {1e3 * np.median(seconds['default']):.0f} ms")
        for name in list(VARIANTS)[1:]:
            median, low, high = np.percentile(np.divide(seconds[name], seconds["default"]), [50, 25, 75])
            print(f"  without {name}: {median:.2f} (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
