"""The interface to models from timm, torchvision and transformers, and the code that its implementations share."""

import difflib
import importlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from skdd._utils.io import from_record, to_record
from skdd._utils.snapshots import preserve_module_state
from skdd.backbones._resize_transform import ResizeTransform
from skdd.backbones._weights import Weights, list_shards

# The auxiliary heads of Inception and GoogLeNet, which only add a term to the loss of their original training.
AUXILIARY_HEADS = ("AuxLogits", "aux1", "aux2")
# The key in `Weights.about` for the record of the model that a checkpoint directory's configuration describes.
SOURCE_MODEL_KEY = "library_model"
_MAX_TIMEOUT_SECONDS = 24 * 3600
_REQUEST_HOOKS_LOCK = threading.Lock()

StateDict = dict[str, Tensor]
StateConverter = Callable[[StateDict], StateDict]


@dataclass
class ModelMetadata:
    """What a library reports about one of its modules. Empty output layers or groups are found by running it."""

    #: The layers whose size depends on the number of classes.
    output_layers: list[str] = field(default_factory=list)
    #: The names of each stage's parameters.
    parameter_groups: list[list[str]] = field(default_factory=list)
    #: The modules that only contain blocks.
    wrapper_names: list[str] = field(default_factory=list)
    #: Converts a source's tensors from the library's file layout to the module's.
    convert_state: StateConverter | None = None
    #: Resamples the position embeddings in a complete state dict to the module's input size.
    resample_state: StateConverter | None = None


@dataclass(frozen=True)
class ModelProvider(ABC):
    """Creates one named model of a library, and describes the preprocessing that its weights were trained with.

    Only `from_name` and `load_pretrained` read a file or the hub. `config` is JSON data with whatever determines the
    architecture besides `name`, without paths or library versions.
    """

    library: str
    name: str
    shape: tuple[int, ...]
    normalize: tuple[tuple[float, ...], tuple[float, ...]]
    resize_transform: ResizeTransform
    config: dict[str, Any] = field(default_factory=dict, hash=False)

    STORED_NAMES: ClassVar = {"resize_transform": "framing"}

    @classmethod
    @abstractmethod
    def from_name(cls, name: str) -> "ModelProvider":
        """Look up the model of the backbone ``LIBRARY/name``."""

    @abstractmethod
    def create_module(self) -> nn.Module:
        """Create the module, with random weights."""

    @abstractmethod
    def prepare_module(self, module: nn.Module, n_classes: int, source: Weights | None) -> ModelMetadata:
        """Modify a created module to return one set of logits, and return its metadata."""

    @abstractmethod
    def read_pretrained(self) -> tuple[dict[str, Tensor], list[str] | None]:
        """Return the publisher's weights under the module's names, and the label of each output if there is one."""

    @abstractmethod
    def get_architecture(self) -> Any:
        """Return a value that is equal for two models of one library if their configurations are interchangeable."""

    @property
    def backbone(self) -> str:
        return f"{self.library}/{self.name}"

    def load_pretrained(self) -> Weights:
        """Return the publisher's weights with their normalization and labels, downloading them if necessary."""
        try:
            with torch.random.fork_rng(devices=[]):
                state, labels = self.read_pretrained()
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"The pretrained weights of {self.backbone} could not be loaded ({error}). Check the "
                "connection, or pass the path of a downloaded file as source_weights."
            ) from error
        return Weights(state, normalize=self.normalize, pixels=True, **create_label_metadata(labels))

    def needs_resampling(self) -> bool:
        """Whether timm must resample the publisher's position embeddings for `shape`."""
        return False

    def resize_input(self, input_size: int | None) -> Self:
        """Return the provider for square inputs of `input_size` pixels. None keeps the size."""
        return self if input_size is None else replace(self, shape=(self.shape[0], input_size, input_size))

    def to_record(self) -> dict[str, Any]:
        """Return JSON data from which `from_record` restores the provider."""
        return to_record(self)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        mean, std = map(tuple, record["normalize"])
        resize_transform = from_record(ResizeTransform, record["framing"])
        return cls(
            record["library"], record["name"], tuple(record["shape"]), (mean, std), resize_transform, record["config"]
        )

    def adopt_source_config(self, source: Weights | None) -> Self:
        """Return the provider from the source's checkpoint directory if it has this architecture, else `self`."""
        record = source.about.get(SOURCE_MODEL_KEY) if source else None
        if record is None or record["library"] != self.library:
            return self
        # A directory without an image processor describes only the architecture.
        defaults = self.to_record()
        adopted = self.from_record(defaults | record | {"name": self.name, "config": self.config | record["config"]})
        return adopted if adopted.get_architecture() == self.get_architecture() else self


def create_label_metadata(labels: list[str] | None) -> dict[str, Any]:
    """Return the entry of `Weights.about` for a publisher's labels."""
    return {"class_names": labels} if labels else {}


def parse_labels(config: Mapping[str, Any]) -> list[str] | None:
    """Return the label of each output in a timm or transformers configuration. None unless all are named."""
    pretrained_cfg = config.get("pretrained_cfg") or {}
    labels = config.get("label_names") or pretrained_cfg.get("label_names") or config.get("id2label") or []
    if isinstance(labels, Mapping):
        labels_by_index = {str(index): label for index, label in labels.items()}
        labels = [labels_by_index.get(str(index)) for index in range(len(labels))]
    # transformers fills in LABEL_0, LABEL_1 and so on.
    if None in labels or all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        return None
    return [str(label) for label in labels]


def get_module_labels(module: nn.Module) -> list[str] | None:
    """Return the label of each output of a timm or transformers module. None unless all are named."""
    id2label = getattr(getattr(module, "config", None), "id2label", None)
    return parse_labels({"id2label": id2label, "pretrained_cfg": getattr(module, "pretrained_cfg", None)})


@torch.no_grad()
def supports_shape(module: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether the module runs on an input of `shape`. It is left in evaluation mode."""
    try:
        with torch.random.fork_rng(devices=[]), preserve_module_state(module.eval()):
            module(torch.zeros(1, *shape))
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True


def check_model_name(backbone: str, name: str, valid_names: list[str]) -> None:
    """Raise ValueError, with the closest matches, if `name` is not in `valid_names`."""
    if name not in valid_names:
        matches = difflib.get_close_matches(name.lower(), valid_names, cutoff=0.3)
        raise ValueError(f"Unknown backbone {backbone!r}. The closest names in that library are {matches}.")


def import_extra(library: str) -> Any:
    """Import an optional dependency, or raise an ImportError that says how to install it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f"{library} backbones need skdd's {library} extra: run `pip install {library}`.") from error


def fetch_file(repository: str, filenames: Sequence[str]) -> Path:
    """Return the local path of a file in a Hugging Face repository, and fetch any shards that it lists.

    The file is the first of `filenames` that is cached, which takes no request, or else the first that can be
    downloaded. `repository` is ``OWNER/NAME`` or ``OWNER/NAME@REVISION``. Raises OSError if there is no such file.
    """
    hub = import_extra("huggingface_hub")
    repository_id, _, revision = repository.partition("@")

    def download_first_file() -> str:
        for filename in filenames:
            try:
                with _limit_timeouts(hub):
                    return hub.hf_hub_download(repository_id, filename, revision=revision or None)
            except hub.errors.EntryNotFoundError as error:
                cause = error
        raise FileNotFoundError(f"None of {list(filenames)} could be fetched from {repository}: {cause}") from cause

    try:
        cached = [hub.try_to_load_from_cache(repository_id, name, revision=revision or None) for name in filenames]
        path = Path(next((path for path in cached if isinstance(path, str)), None) or download_first_file())
    except hub.errors.HFValidationError as error:
        raise FileNotFoundError(f"{repository!r} is not a repository name: {error}") from error
    for shard in list_shards(path):
        fetch_file(pin_revision(repository, path), [shard.name])
    return path


def pin_revision(repository: str, cached_file: Path) -> str:
    """Return ``OWNER/NAME@COMMIT`` for a cached top-level file, so that a model's files come from one commit."""
    return f"{repository.partition('@')[0]}@{cached_file.parent.name}"


@contextmanager
def _limit_timeouts(hub: Any) -> Iterator[None]:
    """Cap the timeouts of this thread's requests, since opening a connection overflows on one of over 24 days.

    HF_HUB_ETAG_TIMEOUT overrides the `etag_timeout` argument, so only a request hook can do it.
    """
    if max(hub.constants.HF_HUB_ETAG_TIMEOUT, hub.constants.HF_HUB_DOWNLOAD_TIMEOUT) <= _MAX_TIMEOUT_SECONDS:
        yield
        return
    thread_id, hooks = threading.get_ident(), hub.get_session().event_hooks

    def limit_request_timeouts(request: Any) -> None:
        if threading.get_ident() == thread_id:
            timeouts = request.extensions["timeout"].items()
            request.extensions["timeout"] = {key: value and min(value, _MAX_TIMEOUT_SECONDS) for key, value in timeouts}

    # The list is replaced and not changed, since another thread may be iterating over it.
    with _REQUEST_HOOKS_LOCK:
        hooks["request"] = [*hooks["request"], limit_request_timeouts]
    try:
        yield
    finally:
        with _REQUEST_HOOKS_LOCK:
            hooks["request"] = [hook for hook in hooks["request"] if hook is not limit_request_timeouts]
