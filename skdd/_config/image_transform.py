"""A user's transform as the value of `augment`: its validation, and its identity in run keys."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from skdd._utils.hashing import compute_content_hash, describe_unhashable
from skdd._utils.snapshots import Snapshot

_MIXING_REASON = "it mixes the samples and labels of a batch, and augment gets one image without its label"
# torchvision's v1 and v2 classes, by name, so that torchvision is not imported.
_UNSUPPORTED_REASONS = {
    "Normalize": (
        "skdd normalizes after augment, and also in predict, where augment does not run. Pass its values as "
        "normalize=(mean, std) if they differ from the source's"
    ),
    "MixUp": _MIXING_REASON,
    "CutMix": _MIXING_REASON,
}


@dataclass(frozen=True)
class ImageTransform:
    """A function of one image tensor. Copies compare equal, so that the runs of a sweep share its output."""

    function: Callable[[Any], Any] = field(compare=False)
    #: A hash of the function's code and attributes, or a unique string if it hides its state.
    identity: str
    #: Why the function cannot be hashed. Only a store or a checkpoint requires that.
    hash_error: str | None = field(default=None, compare=False)

    @classmethod
    def from_function(cls, function: Callable[[Any], Any]) -> Self:
        """Wrap `function`. Raises ValueError if it contains a transform that cannot be an augmentation."""
        for kind in (kind for part in _iter_parts(function) for kind in type(part).__mro__):
            if kind.__module__.startswith("torchvision.") and (reason := _UNSUPPORTED_REASONS.get(kind.__name__)):
                raise ValueError(f"Remove {kind.__name__} from augment: {reason}.")
        try:
            # Private attributes count too, since torchvision keeps some parameters only in those.
            return cls(function, compute_content_hash(**Snapshot({"augment": function}, {}, None).trees))
        except (TypeError, ValueError) as error:
            return cls(function, uuid.uuid4().hex, str(error))

    @property
    def content_hash(self) -> str:
        if self.hash_error is not None:
            raise ValueError(describe_unhashable("augment", TypeError(self.hash_error)))
        return self.identity


def _iter_parts(transform: Any) -> Iterator[Any]:
    """Yield `transform`, and the transforms inside a container such as Compose, RandomApply or Sequential."""
    yield transform
    members = getattr(transform, "transforms", None)
    children = transform.children() if isinstance(transform, nn.Module) else ()
    for part in (*children, *(members if isinstance(members, list | tuple) else ())):
        yield from _iter_parts(part)
