"""Fit, save and load the smallest member of every timm and torchvision family, at a middle freeze level.

    python benchmarks/families.py [--side PIXELS] [BACKBONE ...]

A family is one of the library's model files. The weights are random, so nothing is downloaded. --side reduces the input
size of timm's models, for the few that take minutes per image on a CPU.
"""

import argparse
import gc
import hashlib
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torchvision import models

from skdd import TransferClassifier
from skdd.backbones import Weights, find_model_provider, freeze_levels


def create_model(backbone):
    """Build the model with its library's own constructor."""
    library, _, name = backbone.partition("/")
    # Two of torchvision's models warn about their default initialization.
    with warnings.catch_warnings(action="ignore"):
        return timm.create_model(name) if library == "timm" else models.get_model(name)


def count_parameters(backbone):
    try:
        with torch.device("meta"):
            module = create_model(backbone)
    except (NotImplementedError, RuntimeError):
        # Its constructor reads the values of a tensor.
        module = create_model(backbone)
    return sum(parameter.numel() for parameter in module.parameters())


def find_smallest_members():
    """Return the backbone with the fewest parameters in each family."""
    families = defaultdict(list)
    for family in timm.list_modules():
        # The "test_" models exist only for timm's tests.
        families["timm", family] = [
            f"timm/{name}" for name in timm.list_models(module=family, exclude_filters="test_*")
        ]
    for name in models.list_models(models):
        families["torchvision", models.get_model_builder(name).__module__].append(f"torchvision/{name}")
    return [min(members, key=count_parameters) for members in families.values() if members]


@torch.no_grad()
def make_random_weights(backbone, X):
    """Return a random state dict that resembles a trained one.

    No parameter is all zeros, which would disable a residual branch, and the BatchNorm statistics are those of `X`.
    """
    torch.manual_seed(0)
    module, provider = create_model(backbone), find_model_provider(backbone)
    for parameter in module.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        mean, std = (torch.tensor(part)[:, None, None] for part in provider.normalize)
        module((provider.resize_transform(torch.tensor(X).permute(0, 3, 1, 2), provider.shape[1:]) / 255 - mean) / std)
    return module.state_dict()


def hash_tensors(state):
    """Return a digest of each tensor. Copies of the largest models' weights would not fit in memory."""
    return {name: hashlib.sha256(tensor.contiguous().numpy()).digest() for name, tensor in state.items()}


def check_backbone(backbone):
    """Fit, save and load `backbone`, and assert that freezing, training and prediction are correct.

    Returns the top freeze level, and whether the frozen features were cached.
    """
    X, y = np.random.default_rng(0).integers(256, size=(4, 40, 48, 3), dtype=np.uint8), np.arange(4) % 2
    top_level = freeze_levels(backbone)[-1]
    level = (top_level + 1) // 2
    settings = {"optimizer": "sgd", "lr": 1e-4, "device": "cpu", "verbose": False, "precision": "float32"}
    model = TransferClassifier(backbone, Weights(make_random_weights(backbone, X)), level, 2, **settings)
    forward_calls, batch_shape = [], (len(X), *find_model_provider(backbone).shape)

    def record_forward_call(module, inputs):
        """Record each module that is called on the training images, which alone have `batch_shape`."""
        forward_calls.extend(module for x in inputs[:1] if isinstance(x, torch.Tensor) and x.shape == batch_shape)

    with nn.modules.module.register_module_forward_pre_hook(record_forward_call):
        model.fit(X, y)
    is_cached = len(set(forward_calls)) == len(forward_calls)

    stages, source, weights = model.stages_, hash_tensors(model.source_weights), hash_tensors(model.weights_)
    assert stages["frozen"].tolist() == [i < level for i in range(top_level + 1)], "the wrong stages are frozen"
    assert stages["loaded"][:-1].all() and stages["n_params"].all(), "a stage is empty or was not loaded"
    frozen = {name for name, parameter in model.module_.named_parameters() if not parameter.requires_grad}
    trained = {name for name, _ in model.module_.named_parameters()} - frozen
    frozen_modules = {name.rpartition(".")[0] for name in frozen} - {name.rpartition(".")[0] for name in trained}
    changed = {name for name in weights if name in source and weights[name] != source[name]}
    assert frozen <= source.keys(), "a frozen tensor is not the source's"
    assert not [name for name in changed if name in frozen or name.rpartition(".")[0] in frozen_modules], (
        "frozen tensors changed"
    )
    assert changed & trained or level == top_level, "nothing but the head was trained"

    scores = model.decision_function(X)
    loss = np.logaddexp(0, np.where(y, -scores, scores)).mean()
    assert np.isclose(loss, model.history_["train_loss"].iloc[-1], rtol=1e-3, atol=1e-5), (
        "predict differs from training"
    )
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model.safetensors"))
        del model, forward_calls[:]
        gc.collect()
        loaded = TransferClassifier.load(Path(directory, "model.safetensors"))
    assert np.array_equal(loaded.decision_function(X), scores), "the loaded model gives different scores"
    return top_level, is_cached


def main(backbones):
    """Check each backbone and print a summary. Return True, a failing exit status, if any fails or under 95% work."""
    counts = Counter()
    for backbone in backbones:
        try:
            top_level, is_cached = check_backbone(backbone)
            status, detail = "works", f"levels 0-{top_level}, {'cached' if is_cached else 'NOT CACHED'}"
            counts["cached"] += is_cached
        except Exception as error:
            is_refusal = isinstance(error, ValueError) and "diverged" not in str(error)
            status, detail = "refused" if is_refusal else "FAILS", repr(error)
        counts[status] += 1
        print(f"{backbone:52} {status}: {detail}", flush=True)
    print(
        f"Of {len(backbones)} families, {counts['works']} work ({counts['cached']} with cached features), "
        f"{counts['refused']} are refused and {counts['FAILS']} fail. "
        f"timm {timm.__version__}, torch {torch.__version__}"
    )
    return counts["FAILS"] > 0 or counts["works"] < 0.95 * len(backbones)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*")
    parser.add_argument("--side", type=int)
    options = parser.parse_args()
    if options.side:
        timm.data.resolve_data_config = partial(timm.data.resolve_data_config, {"img_size": options.side})
    sys.exit(main(options.backbones or find_smallest_members()))
