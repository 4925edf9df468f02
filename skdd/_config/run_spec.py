"""The full specification of a run: its settings, their resolved values, its samples, and its evaluation schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from skdd._config.settings import EvalEvery, Head, Normalization, Precision, Settings

# The label of a validation sample whose class is not trained: always an error, and left out of the loss.
UNKNOWN_CLASS = -100
# An epoch of skorch's history.
Row = dict[str, Any]
_EVALUATIONS_PER_DECADE = 40


@dataclass(frozen=True)
class PixelScale:
    """The pixel range [0, `max_value`] of the training images, which a saved model stores."""

    max_value: int
    #: NumPy's name. Format version 2 has "float" for every floating-point dtype.
    dtype: str
    #: Whether the images held only 0 and 1.
    is_binary: bool = False
    #: Whether some were floats so dark that they could also be in [0, 1].
    has_dark_floats: bool = False

    STORED_NAMES: ClassVar = {"max_value": "white", "is_binary": "masks", "has_dark_floats": "dark"}


@dataclass(frozen=True)
class InputSpec:
    """What a model was fitted on: a `shape` of (features,) or (height, width, channels), and the values' range.

    A saved model stores these fields by name, so a new one needs a default that does what skdd did before.
    """

    shape: tuple[int, ...]
    pixels: bool
    low: float = 0.0
    high: float = 1.0
    #: None for values that are not pixels, and in a model of format version 1.
    scale: PixelScale | None = None
    #: "crop", "pad" or "squash". None is the backbone's own crop, which `resize="auto"` takes where it can.
    resize: str | None = None
    #: Whether 8 bits hold the pixels exactly.
    is_8_bit: bool = True
    #: Whether files are scaled to [0, 1] before they are resized, as arrays are. Format versions 1 and 2 resized first.
    scales_before_resize: bool = False

    @property
    def channels_first(self) -> tuple[int, ...]:
        return (self.shape[-1], *self.shape[:-1])


@dataclass(frozen=True)
class Samples:
    """Training and validation samples as the trainer takes them. Runs with the same instance share their features.

    Each is an array or an `IndexView`, which may exceed the memory, and so must be read by index or in chunks.
    """

    X: np.ndarray
    X_val: np.ndarray | None
    inputs: InputSpec


class LinearHead(NamedTuple):
    """The values of an output layer, with a row for each class."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class ResolvedSettings:
    """The values of the settings with these names, for one run's data and machine. None of them is "auto".

    A new field needs a default that does what skdd did before, which stored keys then leave out.
    """

    batch_size: int
    head: Head
    #: "data" is the training samples' own mean and deviation.
    normalize: Normalization | Literal["data"] | None
    precision: Precision
    #: The initial values of each output layer, with head="probe". They follow from the rest, so no key holds them.
    probe: tuple[LinearHead, ...] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class RunSpec:
    """Everything that determines a run. `y` and `y_val` hold indices into `classes`."""

    settings: Settings
    resolved: ResolvedSettings
    samples: Samples
    classes: np.ndarray
    y: np.ndarray
    y_val: np.ndarray | None
    #: Which training labels are flipped, if any are.
    flipped: np.ndarray | None = None
    #: Further columns of the history, from the logits of the validation samples.
    score: Callable[[np.ndarray], dict[str, float]] | None = None
    #: Decides from the history whether to pause the run. A later call without it resumes the run.
    should_pause: Callable[[list[Row]], bool] | None = None
    #: The `time.time()` after which the run fails with a TimeoutError, within a few batches.
    deadline: float | None = None
    #: What callbacks read as `net.run_params`: the values that distinguish this run in its sweep.
    run_params: dict[str, Any] = field(default_factory=dict)


def resolve_batch_size(settings: Settings, n_samples: int, n_classes: int) -> int:
    if settings.batch_size == "auto":
        # Small sets get about 16 steps an epoch, and large ones saturate the device.
        size = int(np.clip(2 ** math.floor(math.log2(max(1, n_samples / 16))), 16, 128))
    elif settings.batch_size == "paper":
        per_class = n_samples / n_classes
        size = max(2, int(min((4.5 if n_classes == 100 else 2) * per_class, 128, n_samples / 4)))
    else:
        size = settings.batch_size
    return min(size, n_samples)


def is_evaluation_epoch(epochs: Any, eval_every: EvalEvery) -> Any:
    """Whether each epoch is evaluated. It does not depend on the total, so a longer run extends a shorter one."""
    if eval_every != "log":
        return epochs % eval_every == 0
    step = np.floor(_EVALUATIONS_PER_DECADE * np.log10(epochs + 0.5))
    return step > np.floor(_EVALUATIONS_PER_DECADE * np.log10(epochs - 0.5))


def select_evaluation_rows(frame: pd.DataFrame, eval_every: EvalEvery, last_epoch: int) -> pd.DataFrame:
    """The history of a run of `last_epoch` epochs, from a `frame` that may merge shorter and longer runs."""
    frame = frame[frame["epoch"] <= last_epoch]
    is_selected = is_evaluation_epoch(frame["epoch"], eval_every) | (frame["epoch"] == last_epoch)
    if not is_selected.all():
        elapsed = frame["seconds"].cumsum()[is_selected]
        frame = frame[is_selected].assign(seconds=elapsed.diff().fillna(elapsed))
    return frame.reset_index(drop=True)
