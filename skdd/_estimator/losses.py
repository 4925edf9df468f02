"""A run's criterion, with the class weights and margins that it applies."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skdd._config.run_spec import RunSpec


class WeightedLoss(torch.nn.CrossEntropyLoss):
    """The mean weighted cross-entropy of the logits minus their classes' margins.

    torch divides by the batch's total weight instead, which cancels most of the weight of a class that few batches
    have. Checkpoints hash this class's name.
    """

    def __init__(self, weight: Tensor | None, margins: Tensor, label_smoothing: float = 0.0) -> None:
        super().__init__(weight, label_smoothing=label_smoothing)
        self.margins = torch.nn.Buffer(margins)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options: dict[str, Any] = {"reduction": "sum", "label_smoothing": self.label_smoothing}
        return functional.cross_entropy(input - self.margins, target, self.weight, **options) / len(target)


def get_criterion_options(spec: RunSpec) -> dict[str, Any]:
    """The skorch net's `criterion` and ``criterion__*`` arguments. They are copies, since training may change them."""
    criterion, params = copy.deepcopy((spec.settings.criterion, dict(spec.settings.criterion_params)))
    if (weights := compute_class_weights(spec)) is not None or spec.settings.class_margin:
        criterion = WeightedLoss
        params |= {"weight": weights, "margins": torch.tensor(compute_class_margins(spec), dtype=torch.float32)}
    if params.get("weight") is not None:
        params["weight"] = torch.as_tensor(params["weight"], dtype=torch.float32)
    options = {f"criterion__{name}": value for name, value in params.items()}
    return options | {"criterion": torch.nn.CrossEntropyLoss if criterion is None else criterion}


def compute_class_margins(spec: RunSpec) -> np.ndarray:
    """A margin for each class that falls with its sample count, after Cao et al. (arXiv 1906.07413)."""
    counts = np.bincount(spec.y, minlength=len(spec.classes))
    margins = spec.settings.class_margin / np.sqrt(np.maximum(counts, 1)) * (counts > 0)
    return margins - margins[counts > 0].min()


def compute_class_weights(spec: RunSpec) -> np.ndarray | None:
    """A weight for each class, from the run's own labels. Their mean over its samples is 1."""
    class_weight, classes = spec.settings.class_weight, spec.classes.tolist()
    if class_weight is None:
        return None
    counts = np.bincount(spec.y, minlength=len(classes))
    if class_weight == "balanced":
        weights = 1 / np.maximum(counts, 1)
    else:
        weights_by_label = dict(class_weight)
        # As in scikit-learn, a fold may lack a class that is named, if all of its own are.
        if (
            unknown := [label for label in weights_by_label if label not in classes]
        ) and not weights_by_label.keys() >= set(classes):
            raise ValueError(f"class_weight names {unknown[:3]}, and the labels are {classes[:10]}. Use those as keys.")
        weights = np.array([weights_by_label.get(label, 1.0) for label in classes])
    if not weights @ counts:
        raise ValueError("class_weight is 0 for every training sample. Give some class a positive weight.")
    return weights * len(spec.y) / (weights @ counts)
