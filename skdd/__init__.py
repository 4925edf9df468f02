"""Transfer learning seen through double descent."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skdd._utils.processes import import_torch as _import_torch

if TYPE_CHECKING:
    from skdd._estimator.classifier import TransferClassifier
    from skdd._estimator.evaluation import EvaluationReport
    from skdd._selection.classifier import TransferClassifierCV
    from skdd._training.callbacks import StopTraining
    from skdd.sweep import DoubleDescentCurve, ThresholdSearch, double_descent_curve, list_grids, locate_threshold

__all__ = [
    "DoubleDescentCurve",
    "EvaluationReport",
    "StopTraining",
    "ThresholdSearch",
    "TransferClassifier",
    "TransferClassifierCV",
    "double_descent_curve",
    "list_grids",
    "locate_threshold",
]

# Imported on first use, so that `skdd.analysis` and `skdd --help` do not wait for torch.
_LAZY_IMPORTS = {
    "DoubleDescentCurve": "skdd.sweep",
    "EvaluationReport": "skdd._estimator.evaluation",
    "StopTraining": "skdd._training.callbacks",
    "ThresholdSearch": "skdd.sweep",
    "TransferClassifier": "skdd._estimator.classifier",
    "TransferClassifierCV": "skdd._selection.classifier",
    "double_descent_curve": "skdd.sweep",
    "list_grids": "skdd.sweep",
    "locate_threshold": "skdd.sweep",
}
_SUBPACKAGES = ["analysis", "backbones", "datasets", "paper", "plot"]


def __getattr__(name: str) -> Any:
    if name in _LAZY_IMPORTS:
        _import_torch()
        return getattr(import_module(_LAZY_IMPORTS[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"skdd.{name}")
    raise AttributeError(f"module 'skdd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
