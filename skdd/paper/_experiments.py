"""The definitions of the paper's experiments: what each one varies, its training protocol, and the named scales.

A scale's learning rates and epochs are tuned on training errors alone, with `benchmarks/pilot.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd

from skdd._estimator.classifier import TransferClassifier
from skdd._training.devices import list_usable_gpus
from skdd.backbones import resolve_width
from skdd.paper._claims import (
    MIN_SEED_COUNT,
    Verdict,
    check_freezing,
    check_freezing_wise,
    check_similarity,
    check_source_size,
    check_target_size,
)

# Fields of a Scale that are not compared with the paper's protocol.
_NON_PROTOCOL_FIELDS = ("task", "backbone")


@dataclass(frozen=True)
class Experiment:
    """One of the paper's claims, as a sweep over the scale's target sizes and a function that checks its results.

    Attributes
    ----------
    section, claim : str
        Where the paper makes the claim, and what it is.
    judge : callable
        Takes a results table and the number of test samples, and returns a :class:`Verdict`.
    judged_on : tuple of callable
        ``min``, ``max`` or both: the target sizes that are trained with ``verdict_only``.
    sources : {"one", "sizes", "similarity"}
        The full source data set; a subset for each of the scale's ``source_shares``; or the full source and the
        related source.
    scratch, noiseless, all_levels : bool
        Whether to add training from scratch, clean labels, and every freeze level.
    large_source : bool
        Whether the source's images have twice the target's height and width, and the head is new.
    width_shares : tuple of float
        The network widths, as fractions of the scale's width.
    along : str
        The axis of the summary and the figure.
    task, backbone : str
        The defaults, if neither the caller nor the scale sets them.
    """

    section: str
    claim: str
    judge: Callable[[pd.DataFrame, int], Verdict]
    judged_on: tuple[Callable[[list[int]], int], ...] = (max,)
    sources: str = "one"
    scratch: bool = False
    noiseless: bool = False
    all_levels: bool = False
    large_source: bool = False
    width_shares: tuple[float, ...] = (1.0,)
    along: str = "epoch"
    task: str = "tiny40-cifar40"
    backbone: str = "resnet18"


def _make_source_size_experiment(section: str, variant: str, **overrides: Any) -> Experiment:
    claim = f"A larger source delays interpolation, {variant}."
    return Experiment(section, claim, check_source_size, (min,), sources="sizes", scratch=True, **overrides)


#: The experiments, by name.
EXPERIMENTS = {
    "target-size": Experiment(
        "3.1",
        "Double descent needs a large target; transfer removes the peak that scratch shows on a small one.",
        check_target_size,
        judged_on=(min, max),
        scratch=True,
        noiseless=True,
    ),
    "source-size": _make_source_size_experiment("3.2", "with the head transferred"),
    "source-size-64": _make_source_size_experiment(
        "3.2", "from images of twice the side, with a new head", large_source=True
    ),
    "source-size-narrow": _make_source_size_experiment("C.2", "in narrower networks", width_shares=(0.25, 0.5)),
    "freezing": Experiment("4.2", "Heavy freezing removes the epoch-wise peak.", check_freezing, all_levels=True),
    "freezing-wise": Experiment(
        "4.3",
        "At a late epoch, the error peaks at the level where interpolation starts.",
        check_freezing_wise,
        all_levels=True,
        along="freeze_level",
        backbone="vit",
    ),
    "similarity": Experiment(
        "5",
        "Near the peak, the less related source can beat the more related one.",
        check_similarity,
        sources="similarity",
    ),
}


@dataclass(frozen=True)
class Scale:
    """How much of the paper's protocol to run. The defaults are all of it; change one with ``dataclasses.replace``.

    Attributes
    ----------
    width_share : float
        The fraction of the network's standard width.
    source_epochs, epochs : int
        The training epochs of sources and of targets.
    source_lr : float or None
        The learning rate of sources. None is the paper's rule: 1e-4 for up to 10 classes, else 5e-5.
    lr : float
        The learning rate of targets.
    target_sizes : tuple of int
        The numbers of training samples of the target.
    source_shares : tuple of float
        The source sizes that are compared, as fractions of the source's training set.
    max_source_size, max_test_size : int or None
        The maximum numbers of source samples and of test samples.
    label_noise : float
        The fraction of the target's training labels that is flipped.
    augment : str or None
        The augmentation of sources and targets.
    eval_every : int or "log"
        Which epochs are evaluated.
    repeats : int
        The number of seeds for each setting. A seed determines the target's samples, flipped labels and batches. All
        seeds share a source. A verdict needs three.
    side : int or None
        Larger images are downscaled to this height in pixels. None keeps their size.
    refine : int
        The number of freeze levels to add around the threshold, in an experiment along the freeze level.
    verdict_only : bool
        Whether to train only with noisy labels, and on one target size unless sizes are compared. A claim that may
        hold at any size is then checked only at the largest.
    task, backbone : str or None
        The task and the network that the scale was tuned for. None leaves the choice to each experiment.
    """

    width_share: float = 1.0
    source_epochs: int = 4000
    source_lr: float | None = None
    epochs: int = 8000
    lr: float = 1e-5
    target_sizes: tuple[int, ...] = (640, 4000, 8000)
    source_shares: tuple[float, ...] = (0.1, 0.5, 1.0)
    max_source_size: int | None = None
    max_test_size: int | None = None
    label_noise: float = 0.2
    augment: str | None = "crop_flip"
    eval_every: int | str = 1
    repeats: int = MIN_SEED_COUNT
    side: int | None = None
    refine: int = 0
    verdict_only: bool = False
    task: str | None = None
    backbone: str | None = None

    def departures(self) -> list[str]:
        """Return a line of text for each field that differs from the full protocol."""
        values = [
            (field, getattr(self, field.name)) for field in fields(self) if field.name not in _NON_PROTOCOL_FIELDS
        ]
        return [f"{field.name}: {value} (full: {field.default})" for field, value in values if value != field.default]

    def compute_width(self, backbone: str, fraction: float = 1.0) -> int:
        """Return `fraction` of this scale's network width, rounded to a value that `backbone` supports."""
        standard_width = resolve_width(backbone, None, None)
        if standard_width is None:
            raise ValueError(f"backbone must be 'resnet18', 'densenet121' or 'vit', as in the paper; got {backbone!r}.")
        step = 8 if backbone == "vit" else 1
        return step * max(1, round(standard_width * self.width_share * fraction / step))


_FULL_SCALE = Scale()
_REDUCED_SCALE = Scale(source_shares=(0.1, 1.0), eval_every="log", refine=3)
_CPU_SCALE = replace(_REDUCED_SCALE, width_share=1 / 4, verdict_only=True, backbone="resnet18")

#: ``"full"`` is the paper's protocol, and ``"short"`` is sized for one GPU. On a CPU, ``"digits"`` needs no
#: download, and ``"cpu"`` takes some hours on real images. ``"smoke"`` is only a smoke test.
SCALES = {
    "smoke": replace(
        _REDUCED_SCALE,
        width_share=1 / 8,
        source_epochs=3,
        source_lr=1e-3,
        epochs=8,
        lr=1e-3,
        target_sizes=(40, 160),
        max_source_size=400,
        max_test_size=200,
        repeats=1,
        refine=0,
        task="digits",
    ),
    "digits": replace(
        _CPU_SCALE,
        source_epochs=60,
        source_lr=1e-3,
        epochs=1600,
        lr=7e-4,
        target_sizes=(160, 640),
        max_source_size=5000,
        augment="crop",
        task="printed-digits",
    ),
    "cpu": replace(
        _CPU_SCALE,
        source_epochs=250,
        source_lr=3e-3,
        # The longer runs of target-size are evaluated at this epoch, so the other experiments reuse them.
        epochs=501,
        lr=1e-3,
        target_sizes=(160, 1000),
        max_source_size=10000,
        max_test_size=2000,
        side=16,
    ),
    "short": replace(
        _REDUCED_SCALE,
        source_epochs=100,
        source_lr=3e-4,
        epochs=500,
        lr=3e-5,
        target_sizes=(640, 4000),
        max_source_size=20000,
        max_test_size=4000,
    ),
    "full": _FULL_SCALE,
}
# Random crops of 8-pixel digits cause spikes in the training error for hundreds of epochs. They mask a delay of the
# threshold, and the ViT and DenseNet are too slow on a CPU to train past them.
_UNAUGMENTED_DIGITS: dict[str, Any] = {"augment": None, "source_epochs": 40}
_DIGIT_SOURCE_SIZE_OVERRIDES = _UNAUGMENTED_DIGITS | {"lr": 2e-4, "epochs": 550}
_DIGIT_BACKBONE_OVERRIDES = {
    "vit": _UNAUGMENTED_DIGITS | {"width_share": 1 / 8, "target_sizes": (160, 320), "lr": 5e-4, "epochs": 400},
    "densenet121": _UNAUGMENTED_DIGITS | {"target_sizes": (160, 320), "source_lr": 3e-3, "lr": 1e-3, "epochs": 150},
}


def scale_for(name: str, experiment: str, backbone: str) -> Scale:
    """Return ``SCALES[name]``, with the overrides that `experiment` and `backbone` need to follow the protocol.

    Examples
    --------
    >>> scale_for("digits", "freezing", "resnet18").augment, scale_for("digits", "freezing", "vit").augment
    ('crop', None)
    """
    definition = EXPERIMENTS[experiment]
    overrides: dict[str, dict[str, Any]] = {
        # On real images, training from scratch interpolates far later than a transfer.
        "cpu": {"epochs": 1100} if definition.scratch else {},
        "digits": _DIGIT_BACKBONE_OVERRIDES.get(
            backbone, _DIGIT_SOURCE_SIZE_OVERRIDES if definition.sources == "sizes" else {}
        ),
    }
    return replace(SCALES[name], **overrides.get(name, {}))


def choose_default_scale(task: Any) -> str:
    """Return the name of the scale that suits `task` and the available hardware."""
    is_digit_task = isinstance(task, str) and task.endswith("digits")
    return "digits" if is_digit_task else "short" if list_usable_gpus() else "digits" if task is None else "cpu"


def source_estimator(backbone: str, n_classes: int, scale: Scale = _FULL_SCALE, **changes: Any) -> TransferClassifier:
    """Return an estimator that trains a source as the paper does. `changes` are passed to its ``set_params``."""
    estimator = TransferClassifier(
        backbone,
        epochs=scale.source_epochs,
        width=scale.compute_width(backbone),
        lr=scale.source_lr or (1e-4 if n_classes <= 10 else 5e-5),
        batch_size=128,
        augment=scale.augment,
        eval_every=100,
    )
    return estimator.set_params(**changes)


def target_estimator(backbone: str, scale: Scale = _FULL_SCALE, **changes: Any) -> TransferClassifier:
    """Return an estimator that trains a target as the paper does. `changes` are passed to its ``set_params``.

    Examples
    --------
    >>> estimator = target_estimator("vit", freeze_level=6)
    >>> estimator.epochs, estimator.lr, estimator.batch_size, estimator.head
    (8000, 1e-05, 'paper', 'keep')
    """
    estimator = TransferClassifier(
        backbone,
        epochs=scale.epochs,
        width=scale.compute_width(backbone),
        lr=scale.lr,
        batch_size="paper",
        augment=scale.augment,
        head="keep",
        eval_every=scale.eval_every,
    )
    return estimator.set_params(**changes)
