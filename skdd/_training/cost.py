"""Estimates of a run's time and memory. Only the proportions of the times are used: the clock sets their scale."""

import copy
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from skdd._config.run_spec import ResolvedSettings, is_evaluation_epoch
from skdd._config.settings import MAX_EPOCHS, EvalEvery, Settings
from skdd._data.augmentation import CropAugmentation
from skdd._training.context import seed_generators
from skdd._training.devices import get_chunk_size
from skdd._training.run import Run
from skdd.backbones import LayerCost

# Seconds on one core of an AMD EPYC, for the paper's networks in float32.
_PER_MULTIPLY_ADD, _PER_OUTPUT, _PER_LAYER_AND_STEP = 2.5e-11, 1e-9, 3e-4
_TRAINING_PER_FORWARD = 3.5
# How much faster the arithmetic is, relative to the overhead of a layer. A GPU's is a guess.
_BF16_SPEEDUP, _GPU_SPEEDUP = 2, 50


@dataclass(frozen=True)
class Cost:
    """The seconds of one epoch's parts. `frozen` decays if all `variant_count` augmented variants are cached."""

    training: float = 1.0
    evaluation: float = 0.0
    frozen: float = 0.0
    eval_every: EvalEvery = 1
    variant_count: int | None = None

    def sum_until(self, epoch: int) -> float:
        """The seconds of epochs 1 to `epoch`."""
        passes = float(epoch)
        if self.variant_count:
            # Cache misses become rarer, but a batch also computes other variants. This averages the two bounds.
            passes = (min(epoch, self.variant_count) - self.variant_count * math.expm1(-epoch / self.variant_count)) / 2
        if self.eval_every == "log":
            evaluations = int(np.searchsorted(_get_logarithmic_epochs(), epoch, side="right"))
        else:
            evaluations = epoch // self.eval_every
        return epoch * self.training + evaluations * self.evaluation + passes * self.frozen


@cache
def _get_logarithmic_epochs() -> np.ndarray:
    return 1 + np.flatnonzero(is_evaluation_epoch(np.arange(1, MAX_EPOCHS + 1), "log"))


def estimate_cost(
    settings: Settings,
    resolved: ResolvedSettings,
    layer_costs: tuple[LayerCost, LayerCost],
    counts: tuple[int, int],
    image_size: tuple[int, ...],
    on_gpu: bool,
) -> Cost:
    """Estimate the seconds of an epoch's parts.

    `layer_costs` are those of all layers and of the trainable ones, and `counts` the training and validation samples.
    """
    (full, trained), (n_train, n_val) = layer_costs, counts
    speedup = (
        _GPU_SPEEDUP if on_gpu else torch.get_num_threads() * (_BF16_SPEEDUP if resolved.precision == "bf16" else 1)
    )

    def estimate_seconds(size: LayerCost) -> float:
        return (size.mac_count * _PER_MULTIPLY_ADD + size.outputs * _PER_OUTPUT) / speedup

    step = _PER_LAYER_AND_STEP * (trained.layers + 2)
    is_cached = settings.frozen_norm == "fixed"
    trained_seconds, frozen = estimate_seconds(trained), estimate_seconds(full) - estimate_seconds(trained)
    crops = CropAugmentation.from_name(settings.augment, image_size) if is_cached else None
    return Cost(
        n_train * (_TRAINING_PER_FORWARD * trained_seconds + frozen * (not is_cached))
        + step * math.ceil(n_train / resolved.batch_size),
        (n_train + n_val) * (trained_seconds + frozen * (not is_cached)) + step,
        n_train * frozen if settings.augment and is_cached else 0.0,
        settings.eval_every,
        crops.variant_count if crops and crops.should_cache(settings.epochs) else None,
    )


def estimate_run_bytes(run: Run) -> int:
    """The bytes that training adds: gradients, optimizer state and, on a GPU, activations and warm-up copies."""
    weights = 8 * sum(weight.nbytes for weight in run.network.get_trainable_parameters().values())
    if run.device.type == "cpu":
        # Runs step serially there, and keep no activations in between.
        return weights
    saved, largest = measure_activation_bytes(run)
    chunk_size = get_chunk_size(2**20, run.net.preprocessing.shape, run.device)
    # A run has graphs for a full and a short batch, and a pass without gradients holds about three layers' outputs.
    return weights + 2 * saved * run.spec.resolved.batch_size + 3 * largest * chunk_size


def measure_activation_bytes(run: Run) -> tuple[int, int]:
    """For one sample, the bytes that autograd saves for the backward pass, and those of the largest saved tensor."""
    # On a copy, since a forward pass may change a module.
    network, sample_count = copy.deepcopy(run.network), 2
    weights = {weight.untyped_storage().data_ptr() for weight in network.module.parameters()}
    saved: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    # Frozen stages need no gradient, so they keep nothing.
    x = torch.zeros(sample_count, *run.net.preprocessing.shape, device=run.device)
    # In float32, where autocast makes no copies of the weights, which would count as activations.
    with seed_generators(0), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda x: x):
        for stage in network.get_stage_modules():
            x = stage(x)
    sizes = [tensor.untyped_storage().nbytes() // (2 if run.bf16 else 1) // sample_count for tensor in saved.values()]
    return sum(sizes), max(sizes, default=0)
