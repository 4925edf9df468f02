"""Time a sweep over LoRA ranks beside a plain loop over peft, on the last three blocks of DINOv2-small.

Usage: python benchmarks/lora.py [--train-count N] [--val-count N] [--epochs N] [--size PIXELS]

Both train adapters on the same layers and a new head, and score the training and validation samples after every epoch.
Loading the model is not timed. It downloads facebook/dinov2-small once, and needs peft.
"""

import argparse
import copy
import time

import peft
import torch
from measuring import describe_hardware, make_images, measure_seconds
from torch.nn import functional

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._utils.compat import has_cpu_bf16

RANKS, BATCH_SIZE, LR, ADAPTED_BLOCK_COUNT = (1, 2, 4, 8), 16, 1e-3, 3


def train_with_peft(model, rank, data, epochs):
    """Train a copy of the fitted `model`'s module. Returns the number of trainable parameters."""
    module, (mean, std) = copy.deepcopy(model.module_), torch.tensor(model.normalize_)
    names = [
        name for name, layer in module.named_modules() if type(layer) is torch.nn.Linear and layer.weight.requires_grad
    ]
    head = module.get_submodule(names.pop())
    module = peft.get_peft_model(module, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names))
    head.requires_grad_()
    X, X_val = (((torch.from_numpy(images) / 255 - mean) / std).permute(0, 3, 1, 2) for images in data[::2])
    y, y_val = map(torch.from_numpy, data[1::2])
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, LR, fused=True)

    def compute_logits(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=has_cpu_bf16()):
            return module(x).float()

    for _ in range(epochs):
        module.train()
        for batch in torch.randperm(len(X)).split(BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(compute_logits(X[batch]), y[batch]).backward()
            optimizer.step()
        module.eval()
        with torch.no_grad():
            for images, labels in ((X, y), (X_val, y_val)):
                (torch.cat([*map(compute_logits, images.split(BATCH_SIZE))]).argmax(1) != labels).sum().item()
    return sum(weight.numel() for weight in weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--train-count": 64, "--val-count": 32, "--epochs": 5, "--size": 224}.items():
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    print(describe_hardware(), flush=True)
    X, y, X_val, y_val = data = make_images(arguments.train_count, arguments.val_count, 4, arguments.size)
    options = {"input_size": arguments.size, "batch_size": BATCH_SIZE, "lr": LR, "device": "cpu", "verbose": False}
    model = TransferClassifier("transformers/facebook/dinov2-small", "pretrained", epochs=0, **options).fit(
        X[:4], y[:4]
    )
    model.set_params(freeze_level=len(model.stages_) - 1 - ADAPTED_BLOCK_COUNT).fit(X[:4], y[:4])

    curve = DoubleDescentCurve(
        copy.copy(model).set_params(epochs=arguments.epochs), {"lora_rank": RANKS}, verbose=False
    )
    sweep_seconds = measure_seconds(lambda: curve.fit(X, y, X_val=X_val, y_val=y_val))
    start_time = time.perf_counter()
    counts = [train_with_peft(model, rank, data, arguments.epochs) for rank in RANKS]
    loop_seconds = time.perf_counter() - start_time
    print(
        f"trainable parameters: {curve.results_['n_trainable_params'].unique().tolist()} in skdd, {counts} in the loop"
    )
    print(
        f"skdd {sweep_seconds:.1f} s, the loop {loop_seconds:.1f} s: {loop_seconds / sweep_seconds:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
