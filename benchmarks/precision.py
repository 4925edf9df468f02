"""Does bf16 move thresholds and best errors more than a change of seed does?

Usage: SKDD_TEST_DATA=DIRECTORY python benchmarks/precision.py STORE

A ResNet-18 of width 16, from Tiny ImageNet to 160 CIFAR-10 images with 20% label noise, over five seeds. On a CPU
without bf16, convolutions and matrix products are emulated: they take and return bf16 values and sum in float32, as
the instructions do. Everything else runs as it would with them.
"""

import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import torch
from measuring import describe_hardware
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._utils.compat import has_cpu_bf16
from skdd.analysis import interpolation_threshold

# lr, freeze_level, epochs and eval_every. Every seed trains past its interpolation threshold.
SETTINGS = [(5e-4, 0, 30, 1), (1e-5, 3, 330, 3)]
SEED_COUNT = 5
aten = torch.ops.aten


class EmulatedBf16(TorchDispatchMode):
    """Computes bf16 convolutions and matrix products in float32, and rounds their results to bf16."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.overloadpacket in (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm)
        if not (is_product and args[0].dtype == torch.bfloat16):
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def summarize_run(run):
    """Return a run's interpolation threshold and its minimum validation error."""
    threshold = interpolation_threshold(run["epoch"], run["train_error"]).value
    return pd.Series({"threshold": threshold, "best error": run["val_error"].min()}, dtype=float)


def main(store):
    data_directory = Path(os.environ["SKDD_TEST_DATA"])
    load_images = runpy.run_path(str(data_directory / "data/sheets.py"))["load"]
    (X, y), (X_val, y_val) = load_images("cifar10", "train", 160), load_images("cifar10", "test", 500)
    source, is_emulated = data_directory / "checkpoints/resnet18_w16_tiny40.safetensors", not has_cpu_bf16()
    if is_emulated:
        # A dispatch mode is thread-local.
        torch.set_num_threads(1)
    print(describe_hardware(), "; bf16 is emulated" * is_emulated, sep="")
    for lr, level, epochs, eval_every in SETTINGS:
        summaries = {}
        for precision in ("float32", "bf16"):
            settings = {"lr": lr, "normalize": (0.47, 0.26), "eval_every": eval_every, "precision": precision}
            model = TransferClassifier("resnet18", source, level, epochs, device="cpu", **settings)
            curve = DoubleDescentCurve(model, {"label_noise": [0.2]}, repeats=SEED_COUNT, store=store, verbose=False)
            with EmulatedBf16() if is_emulated and precision == "bf16" else nullcontext():
                curve.fit(X, y, X_val=X_val, y_val=y_val)
            summaries[precision] = curve.results_.groupby("repeat").apply(summarize_run)
        float32_summary, bf16_summary = summaries["float32"], summaries["bf16"]
        seed_difference = pd.concat(
            [float32_summary - float32_summary.iloc[seed] for seed in range(SEED_COUNT)]
        ).abs().sum() / (SEED_COUNT**2 - SEED_COUNT)
        table = {
            "float32": float32_summary.mean(),
            "bf16": bf16_summary.mean(),
            "moved by bf16": (bf16_summary - float32_summary).abs().mean(),
        }
        print(f"\nrate {lr:g}, level {level}, {epochs} epochs\n{pd.concat(summaries, axis=1).round(3)}")
        print(pd.DataFrame(table | {"moved by the seed": seed_difference}).round(4), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
