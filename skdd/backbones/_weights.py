"""Source weights: the immutable `Weights`, and reading them from the checkpoints that common trainers write.

A file written by `torch.save` is read without importing or calling the classes and functions that it names.
"""

import json
import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import check_format, open_tensors, verify_checksum

MODEL_FORMAT = 3
# The attributes under which DataParallel, torch.compile, FSDP and activation checkpointing hold the module they wrap.
_WRAPPER_ATTRIBUTE = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "net", "model")
_AVERAGED_MODEL_WORD = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
_TRAINER_STATE_KEY = re.compile(r"opt$|optim|sched|scaler|criterion|loss|callbacks|loops|rng|metric", re.IGNORECASE)
# The names of the weights file in a directory from Hugging Face, timm or skorch, in order of preference.
WEIGHT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "params.pt",
)
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar")

_SAVE_ADVICE = "Pass a file written by torch.save(model.state_dict(), path) or by TransferClassifier.save."
_LEGACY_FORMAT_ADVICE = (
    "A file from before PyTorch 1.6 cannot be read safely. If it is one, and you trust it, convert it with "
    "torch.save(torch.load(path, weights_only=False), new_path)."
)

# Trainers store settings and metrics beside the weights. Each of those is an instance of a class, or is made by one of
# these functions. A file that calls any other function is rejected.
_DATA_CONSTRUCTOR = re.compile(
    r"(.*\.[A-Z]\w*"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct)|random\._pickle\.\w+)"
    r"|builtins\.(dict|list|tuple|int|float|bool|str|bytes|object|frozenset|range|slice|getattr)"
    r"|collections\.(defaultdict|deque)|datetime\.\w+|functools\.partial|copyreg\._reconstructor"
    r"|_operator\.getitem)"
)
_TENSOR_CONSTRUCTOR = re.compile(
    r"collections\.OrderedDict|torch\.(Size|nn\.parameter\.Parameter|_utils\._rebuild_(tensor|tensor_v2|parameter))"
)
# torch has one list of safe globals for the entire process.
_SAFE_GLOBALS_LOCK = threading.Lock()


def strip_wrappers(name: str) -> str:
    """Remove the attributes of wrappers such as DataParallel from a tensor's name, at any depth."""
    return _WRAPPER_ATTRIBUTE.sub("", name)


class Weights:
    """An immutable snapshot of a network's tensors, which ``clone`` and ``deepcopy`` pass through.

    Index it by name, or take its `state_dict`. Every tensor that it returns is a copy.

    Parameters
    ----------
    state : mapping of str to tensor
        The tensors, which are copied.
    **about
        Metadata of the network: ``classes``, ``normalize``, the ``shape`` of an input (channels first), and
        whether inputs were ``pixels``.
    """

    # Not a Mapping, which pandas would print in full in a grid search's results.

    def __init__(self, state: Mapping[str, Any], **about: Any) -> None:
        # Stored as arrays, which joblib shares between processes without copying.
        self._arrays = {name: _to_array(name, value) for name, value in state.items()}
        self._about = json.dumps(about, sort_keys=True, default=str)

    @property
    def about(self) -> dict[str, Any]:
        return json.loads(self._about)

    @cached_property
    def content_hash(self) -> str:
        return compute_content_hash(arrays=self._arrays, about=self._about)

    def replace_metadata(self, **metadata: Any) -> Self:
        """Return weights that share these tensors, with `metadata` as their `about`."""
        other = type(self)({}, **metadata)
        other._arrays = self._arrays
        return other

    def find_shape(self, suffix: str) -> tuple[int, ...] | None:
        """Return the shape of the tensor with the shortest name that ends in `suffix`."""
        names = [name for name in self if f".{strip_wrappers(name)}".endswith(f".{suffix}")]
        return self._arrays[min(names, key=len)].shape if names else None

    def __getitem__(self, name: str) -> Tensor:
        return torch.from_numpy(np.array(self._arrays[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def keys(self) -> Iterator[str]:
        return iter(self)

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self[name]) for name in self)

    def state_dict(self) -> dict[str, Tensor]:
        """Return copies of the tensors, as ``load_state_dict`` takes them."""
        return dict(self.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weights) and self.content_hash == other.content_hash

    def __hash__(self) -> int:
        return hash(self.content_hash)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Weights: {len(self._arrays)} tensors, {sum(array.size for array in self._arrays.values()):,} values>"


def _to_array(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, Tensor | np.ndarray):
        raise ValueError(f"source_weights is not a state dict: {name!r} holds a {type(value).__name__}, not a tensor.")
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.array(value, order="C")


def read_safetensors(path: Path) -> tuple[Weights, dict[str, Any] | None]:
    """Return the weights in a file, and skdd's record of the model if it has one. Checksums are verified."""
    try:
        with open_tensors(path) as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            record = json.loads((file.metadata() or {}).get("skdd", "null"))
        # Version 1 had no checksum.
        if record and ("checksum" in record or record.get("format") in range(2, MODEL_FORMAT + 1)):
            record = verify_checksum(record)
    except (SafetensorError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated or damaged, or is not a safetensors file ({error}). Copy it again."
        ) from error
    if record is None:
        return Weights(state), None
    check_format(record.get("format"), MODEL_FORMAT, path)
    weights = Weights(state, **record["about"])
    if "weights" in record and record["weights"] != weights.content_hash:
        raise ValueError(f"{path} is damaged: its weights do not match their checksum. Copy it again.")
    return weights, record


def read_weights(path: Path, part: str | None = None) -> Weights:
    """Read the tensors in a file or a directory. See `read_checkpoint`."""
    content = _read_file(find_weights_file(path) if path.is_dir() else path)
    if not isinstance(content, Mapping | Weights):
        raise ValueError(f"{path} is not a state dict, or a checkpoint that holds one. {_SAVE_ADVICE}")
    if part is not None:
        return Weights(_select_part(content.state_dict() if isinstance(content, Weights) else content, part))
    return content if isinstance(content, Weights) else extract_weights(content)


def extract_weights(checkpoint: Mapping[str, Any]) -> Weights:
    """Return the network's tensors in a state dict, or in a checkpoint such as ``{"net": ..., "epoch": 7}``."""
    for outer_key in _STATE_DICT_KEYS:
        if isinstance(checkpoint.get(outer_key), Mapping) and _contains_tensors(checkpoint[outer_key]):
            return extract_weights(checkpoint[outer_key])
    if checkpoint and all(isinstance(value, Tensor | np.ndarray) for value in checkpoint.values()):
        return Weights(checkpoint)
    state_dicts = dict(_find_state_dicts(checkpoint, ""))
    if state_dicts:
        return Weights(state_dicts[choose_part(state_dicts)])
    raise ValueError(
        f"source_weights is not a state dict, and none is under its keys {list(checkpoint)[:8]}. Pickled objects, "
        f"such as an entire model, could run code and are not loaded. {_SAVE_ADVICE}"
    )


def choose_part(parts: Collection[str]) -> str:
    """Return the key of a checkpoint's only network. An EMA or SWA copy is chosen only if there is no other."""
    choices = [part for part in parts if not _AVERAGED_MODEL_WORD.search(part)] or list(parts)
    if len(choices) > 1:
        raise ValueError(
            f"source_weights holds several networks: {sorted(parts)}. Choose one, as in "
            f"source_weights=skdd.backbones.read_checkpoint(path, part={choices[0]!r})."
        )
    return choices[0]


def _contains_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_contains_tensors, value.values()))
    return isinstance(value, Tensor | np.ndarray)


def _find_state_dicts(checkpoint: Mapping[Any, Any], key_path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each mapping that holds a weight matrix, with the dotted keys that lead to it."""
    tensors = {key: value for key, value in checkpoint.items() if isinstance(value, Tensor | np.ndarray)}
    if any(isinstance(key, str) and key.endswith("weight") and value.ndim > 1 for key, value in tensors.items()):
        yield key_path, tensors
    for key, value in checkpoint.items():
        if isinstance(key, str) and isinstance(value, Mapping) and not _TRAINER_STATE_KEY.match(key):
            yield from _find_state_dicts(value, f"{key_path}.{key}" if key_path else key)


def _select_part(checkpoint: Mapping[str, Any], part: str) -> dict[str, Any]:
    """Return the tensors under the prefix `part`, at the top level or under one of `_STATE_DICT_KEYS`."""
    state_dicts = dict(_find_state_dicts(checkpoint, ""))
    tensors = {
        f"{key_path}.{key}".lstrip("."): value
        for key_path, state in state_dicts.items()
        for key, value in state.items()
    }
    for start in (f"{part}.", *(f"{outer_key}.{part}." for outer_key in _STATE_DICT_KEYS)):
        selected = {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}
        if selected:
            return selected
    choices = sorted(
        {f"{key_path}.{key.partition('.')[0]}".lstrip(".") for key_path in state_dicts for key in state_dicts[key_path]}
    )
    raise ValueError(f"The checkpoint has no part {part!r}. Its names start with {choices[:12]}.")


def find_weights_file(directory: Path) -> Path:
    """Return the first of `WEIGHT_FILENAMES` in `directory`, or else its only checkpoint."""
    standard_files = [directory / name for name in WEIGHT_FILENAMES if (directory / name).is_file()]
    files = standard_files[:1] or sorted(
        file for file in directory.iterdir() if file.name.lower().endswith(_CHECKPOINT_SUFFIXES)
    )
    if not files:
        raise FileNotFoundError(
            f"source_weights: the directory {directory} holds no file that ends in one of {_CHECKPOINT_SUFFIXES}."
        )
    if len(files) > 1:
        raise ValueError(f"{directory} holds several checkpoints: {[file.name for file in files]}. Pass one of them.")
    return files[0]


def list_shards(path: Path) -> list[Path]:
    """List the files that the index of a sharded checkpoint names. Empty if `path` is not an index."""
    if not path.name.endswith(".index.json"):
        return []
    return [path.with_name(name) for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def _read_file(path: Path) -> Any:
    """Read a safetensors file, a `torch.save` file, or the shards of an index."""
    if not path.is_file():
        raise FileNotFoundError(f"source_weights: there is no file {path}. Pass a checkpoint or its directory.")
    if shards := list_shards(path):
        return {name: tensor for shard in shards for name, tensor in _read_file(shard).items()}
    with path.open("rb") as file:
        # `save` accepts any name, and the ninth byte of a safetensors file opens its header.
        is_safetensors = path.suffix.lower() == ".safetensors" or file.read(9)[8:] == b"{"
    return read_safetensors(path)[0] if is_safetensors else _load_torch_checkpoint(path)


class _ForbiddenCallError(Exception):
    """A pickle calls a function that is not allowed. The argument is the function's name."""


class _ObjectPlaceholder:
    """A placeholder for an object that is not unpickled."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _MappingPlaceholder:
    """A placeholder for an object with items. torch's safe loader sets items only on the built-in dict types."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def _load_torch_checkpoint(path: Path) -> Any:
    """Load the tensors, numbers, strings and containers in a file. Other objects become empty placeholders."""
    try:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            if not zipfile.is_zipfile(path):
                raise
            return _load_with_placeholders(path)
    except _ForbiddenCallError as error:
        raise ValueError(f"{path} could run code, so it was not loaded: it calls {error}. {_SAVE_ADVICE}") from None
    except pickle.UnpicklingError as error:
        reason = "is damaged, or holds pickled objects that could run code, so it was not loaded"
        raise ValueError(
            f"{path} {reason}. {_SAVE_ADVICE if zipfile.is_zipfile(path) else _LEGACY_FORMAT_ADVICE}"
        ) from error
    except Exception as error:
        raise ValueError(f"{path} is truncated or is not a PyTorch checkpoint. {_SAVE_ADVICE}") from error


class _TensorUnpickler(pickle.Unpickler):
    """Allows only the globals that a state dict needs."""

    def find_class(self, module: str, name: str) -> Any:
        if not _TENSOR_CONSTRUCTOR.fullmatch(f"{module}.{name}"):
            raise _ForbiddenCallError(f"{module}.{name}")
        return super().find_class(module, name)


def load_legacy_checkpoint(path: Path) -> Any:
    """Load a state dict in the format from before PyTorch 1.6, which torch's safe loader rejects.

    This limits what a file may call, but lacks that loader's other checks. Use it only for a file whose hash has been
    checked against its publisher's.
    """
    restricted = SimpleNamespace(
        __name__=__name__,
        Unpickler=_TensorUnpickler,
        load=lambda file, **options: _TensorUnpickler(file, **options).load(),
    )
    try:
        return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
    except _ForbiddenCallError as error:
        raise ValueError(f"{path} could run code, so it was not loaded: it calls {error}. Delete it.") from None


def _load_with_placeholders(path: Path) -> Any:
    """Load a file with torch's safe loader, replacing each global that it does not allow by a placeholder."""

    def load(mapping_names: set[str]) -> Any:
        with torch.serialization.safe_globals([(_create_placeholder(n, n in mapping_names), n) for n in names]):
            return torch.load(path, map_location="cpu", weights_only=True)

    with _SAFE_GLOBALS_LOCK:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        try:
            # Most objects either are dicts, or keep their attributes in one.
            return load({name for name in names if not name.startswith("numpy.")})
        except (pickle.UnpicklingError, TypeError, ValueError):
            return load({name for name in names if name.lower().endswith("dict")})


def _create_placeholder(name: str, is_mapping: bool) -> Any:
    """Return the class or function that the unpickler gets instead of the global `name`."""

    def reject_call(*args: Any) -> None:
        raise _ForbiddenCallError(name)

    # A file may name a function without calling it, such as an activation among the hyperparameters.
    if not _DATA_CONSTRUCTOR.fullmatch(name):
        return reject_call
    return _MappingPlaceholder if is_mapping else _ObjectPlaceholder
