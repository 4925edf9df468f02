"""The experiments of "Frozen Overparameterization" (Dar, Luzi and Baraniuk), and checks of its claims."""

from skdd.paper._claims import Effect, Verdict
from skdd.paper._experiments import (
    EXPERIMENTS,
    SCALES,
    Experiment,
    Scale,
    scale_for,
    source_estimator,
    target_estimator,
)
from skdd.paper._runner import Result, run_experiment, run_experiments

__all__ = [
    "EXPERIMENTS",
    "SCALES",
    "Effect",
    "Experiment",
    "Result",
    "Scale",
    "Verdict",
    "run_experiment",
    "run_experiments",
    "scale_for",
    "source_estimator",
    "target_estimator",
]
