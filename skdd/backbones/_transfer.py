"""Loading source weights into a network: matching the tensors' names, checking them, and initializing the head."""

import copy
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from scipy.special import stdtr
from torch import Tensor, nn

from skdd.backbones._networks import VisionTransformer
from skdd.backbones._providers import AUXILIARY_HEADS, ModelMetadata, StateConverter, StateDict
from skdd.backbones._staged_model import StagedModel, get_named_tensors
from skdd.backbones._weights import Weights, choose_part, strip_wrappers

# This many values of each tensor distinguish sources. Hashing all of them would take longer than building the network.
_HASHED_VALUE_COUNT = 16
_CORRELATION_SIGNIFICANCE_LEVEL = 1e-4
# A top-level module or tensor that serves only a pretraining objective has one of these words in its name.
_PRETRAINING_WORD = re.compile(
    r"(?<![a-z])(decoder|mask_token|lm_head|pred(ictor|iction)?|proj(ector|ection)?|prototypes)(?![a-z])", re.IGNORECASE
)
_TRAINER_PREFIX = re.compile(r"^(model|net)\.")
_OLD_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")


def transfer_weights(
    network: StagedModel, source: Weights, keep_head: bool, head_seed: int | None, metadata: ModelMetadata
) -> None:
    """Load `source` into `network`. The output layers are loaded only with `keep_head`, and if their shapes match.

    With `head_seed`, the output layers are first reinitialized by `initialize_head`.
    """
    target = network.module.state_dict()
    state = _match_names(source.state_dict(), network, metadata.convert_state)
    if head_seed is not None:
        names = [name for name, _ in network.module.named_parameters() if name in state]
        initialize_head(network, head_seed, (state[name] for name in names))
    positions = state.get("pos_embedding")
    if isinstance(network.module, VisionTransformer) and positions is not None and positions.ndim == 3:
        state["pos_embedding"] = network.module.resample_positions(positions, source.about.get("shape", [])[1:])

    head_names = {name for name in target.keys() | state.keys() if network.is_output(name)}
    is_head_compatible = all(n in state and n in target and state[n].shape == target[n].shape for n in head_names)
    if not (keep_head and is_head_compatible):
        state = {name: tensor for name, tensor in state.items() if name not in head_names}
    if metadata.resample_state:
        state |= _resample_positions(state, target, metadata.resample_state)
    _check_state(state, target, head_names)
    # `target` carries the version metadata of the layers, without which MNASNet loads nothing.
    target.update(state)
    network.module.load_state_dict(target, strict=False)
    network.loaded_names = set(state)


def _check_state(state: StateDict, target: StateDict, head_names: set[str]) -> None:
    """Raise ValueError for tensors that are missing, unexpected, of another shape, or not finite."""
    required_names = [name for name in target if name not in head_names and not name.endswith("num_batches_tracked")]
    common_names = [name for name in target if name in state]
    errors = {
        "missing": [name for name in required_names if name not in state],
        "unexpected": [name for name in state if name not in target],
        "of another shape": [
            f"{name} (source {tuple(state[name].shape)}, here {tuple(target[name].shape)})"
            for name in common_names
            if state[name].shape != target[name].shape
        ],
        "not finite": [name for name in common_names if _has_invalid_values(name, state[name])],
    }
    if any(errors.values()):
        summary = "; ".join(f"{len(names)} {kind}: {_format_names(names)}" for kind, names in errors.items() if names)
        raise ValueError(
            f"source_weights do not fit this backbone. Keys {summary}. Check the backbone, its width, and the number "
            "of channels or features."
        )


def _has_invalid_values(name: str, tensor: Tensor) -> bool:
    """Whether a tensor has NaN, or a weight or bias has an infinity. An attention mask may hold infinities."""
    return bool(tensor.isnan().any() or (name.endswith(("weight", "bias")) and tensor.isinf().any()))


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")


def _resample_positions(state: StateDict, target: StateDict, resample: StateConverter) -> StateDict:
    """Resample the tensors whose shape differs from `target`. Empty if `state` is of another architecture."""
    mismatched = [name for name in target if name in state and state[name].shape != target[name].shape]
    # Position embeddings are bare parameters. A layer's weight or bias of another shape means another architecture.
    if mismatched and not any(name.endswith((".weight", ".bias")) for name in mismatched):
        with suppress(RuntimeError, ValueError):
            resampled = resample({name: state.get(name, tensor) for name, tensor in target.items()})
            return {name: resampled[name] for name in mismatched}
    return {}


def _match_names(source: StateDict, network: StagedModel, convert: StateConverter | None) -> StateDict:
    """Return the source's tensors under the network's names. Unmatched ones are included, to be reported."""
    target = network.module.state_dict()
    body_names = [name for name in target if not network.is_output(name) and not name.endswith("num_batches_tracked")]
    renamed = _rename_tensors(source, target)
    matched = _drop_training_tensors(renamed, target)
    unexpected = [name for name in matched if name not in target and not network.is_output(name)]
    is_complete = all(name in matched for name in body_names)
    # Removing the prefixes of two networks gives both the same names, so one overwrites the other.
    has_collision = len(renamed) < len(source)
    if not body_names or (is_complete and not unexpected and not has_collision):
        return matched
    parts = dict(_find_parts(source, network, target, body_names))
    if not parts and convert and not is_complete:
        matched = convert(matched)
        if not all(name in matched for name in body_names):
            parts = {prefix: convert(part) for prefix, part in _group_by_child(source).items()}
            parts = {prefix: part for prefix, part in parts.items() if all(name in part for name in body_names)}
    parts = _select_distinct_parts(parts, target, body_names)
    return parts[choose_part(parts)] if parts else matched


def _group_by_child(source: StateDict) -> dict[str, StateDict]:
    """Split a state dict into one per top-level module."""
    children: dict[str, StateDict] = {}
    for name, tensor in _rename_tensors(source, ()).items():
        child, _, suffix = name.partition(".")
        children.setdefault(child, {})[suffix] = tensor
    return children


def _rename_tensors(source: StateDict, target: Collection[str]) -> StateDict:
    """Undo wrappers, trainers' prefixes and torchvision's old DenseNet names. The target may have wrappers too."""
    target_names = {strip_wrappers(name): name for name in target}

    def find_target_name(name: str) -> str:
        while name not in target:
            name = _OLD_DENSENET_NAME.sub(r"\1\2.", strip_wrappers(name))
            if name in target_names or not _TRAINER_PREFIX.match(name):
                return target_names.get(name, name)
            name = _TRAINER_PREFIX.sub("", name)
        return name

    return {find_target_name(name): tensor for name, tensor in source.items()}


def _drop_training_tensors(state: StateDict, target: Collection[str]) -> StateDict:
    """Drop the auxiliary heads and pretraining modules, such as a decoder, that the target does not have."""
    extra_roots = {name.partition(".")[0] for name in state} - {name.partition(".")[0] for name in target}
    dropped_roots = {root for root in extra_roots if root in AUXILIARY_HEADS or _PRETRAINING_WORD.search(root)}
    return {name: tensor for name, tensor in state.items() if name.partition(".")[0] not in dropped_roots}


def _find_parts(
    source: StateDict, network: StagedModel, target: StateDict, body_names: list[str]
) -> Iterator[tuple[str, StateDict]]:
    """Yield each prefix under which `source` has all of `body_names`, and the tensors under that prefix."""
    # fastai keeps the body as a Sequential of its children, which turns their names into indices.
    names_by_index = {str(i): name for i, (name, _) in enumerate(network.module.named_children())}
    child, dot, suffix = body_names[0].partition(".")
    indexed_names = [index + dot + suffix for index, name in names_by_index.items() if name == child]
    for child_names, first_name in [({}, body_names[0]), *((names_by_index, name) for name in indexed_names)]:
        for name in source:
            prefix = _find_prefix(name, first_name)
            if prefix is None:
                continue
            part = {}
            for key in source:
                if key.startswith(prefix):
                    child, dot, suffix = key.removeprefix(prefix).partition(".")
                    part[child_names.get(child, child) + dot + suffix] = source[key]
            part = _rename_tensors(part, target)
            if all(key in part for key in body_names):
                yield prefix.rstrip("."), _drop_training_tensors(part, target)


def _find_prefix(name: str, target_name: str) -> str | None:
    """Return the longest prefix of `name` that is followed by `target_name`, apart from wrappers."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    expected = strip_wrappers(target_name)
    return next((name[:start] for start in reversed(starts) if strip_wrappers(name[start:]) == expected), None)


def _select_distinct_parts(
    parts: dict[str, StateDict], target: StateDict, body_names: list[str]
) -> dict[str, StateDict]:
    """Drop the parts with other shapes than `target`, such as a larger teacher, and the duplicates of another."""
    compatible = {
        key: part for key, part in parts.items() if all(part[name].shape == target[name].shape for name in body_names)
    }
    distinct: dict[str, StateDict] = {}
    for key, part in sorted((compatible or parts).items(), key=lambda item: -len(item[1].keys() & target.keys())):
        if not any(all(torch.equal(part[name], other[name]) for name in body_names) for other in distinct.values()):
            distinct[key] = part
    return distinct


@torch.no_grad()
def draw_later_stages(network: StagedModel, transfer_level: float, needs_reset: bool) -> StateDict:
    """Return random values for the tensors from `transfer_level` on, apart from the output layers.

    A network that skdd has just created holds such values. With `needs_reset`, as for a user's module, they come from
    each layer's `reset_parameters`.
    """
    names = [name for name in network.list_tensors_after(transfer_level) if not network.is_output(name)]
    module = copy.deepcopy(network.module) if needs_reset else network.module
    tensors = get_named_tensors(module)
    if needs_reset:
        # NaN reveals the parameters that no layer resets.
        parameters = {name: tensors[name].fill_(torch.nan) for name in names if isinstance(tensors[name], nn.Parameter)}
        # Children come first, since a parent may override their initialization. torch's attention has the second name.
        for layer in reversed(list(module.modules())):
            if reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
                reset()
        if missing := [name for name, parameter in parameters.items() if parameter.isnan().any()]:
            raise ValueError(
                f"transfer_level={transfer_level:g} needs random values for {_format_names(missing)}. Give the modules "
                "that own them a reset_parameters method, or pass the backbone by its name."
            )
    return {name: tensors[name].detach().clone() for name in names}


@torch.no_grad()
def initialize_head(network: StagedModel, seed: int, source_tensors: Iterable[Tensor]) -> None:
    """Draw the output layers from torch's default distribution, with a generator seeded by `seed` and the source.

    With `seed` alone, a source that was itself trained from a new head would pass its initial values on.
    """
    digest = hashlib.sha256(f"head {seed}".encode())
    for tensor in source_tensors:
        digest.update(tensor.detach().flatten()[:_HASHED_VALUE_COUNT].float().numpy(force=True).tobytes())
    generator = torch.Generator().manual_seed(int.from_bytes(digest.digest()[:8], "little"))
    for layer in network.get_output_modules():
        bound = layer.weight[0].numel() ** -0.5
        for parameter in layer.parameters():
            values = torch.empty(parameter.shape, dtype=torch.float32)
            parameter.copy_(values.uniform_(-bound, bound, generator=generator))


def has_correlated_head(network: StagedModel, module: nn.Module) -> bool:
    """Whether an output layer's weights correlate significantly with the same layer's in `module`."""
    module_weights = dict(module.named_parameters())
    for name, layer in zip(network.output_layers, network.get_output_modules(), strict=True):
        weight = module_weights.get(f"{name}.weight")
        if weight is None or nn.parameter.is_lazy(weight):
            continue
        count = min(weight.numel(), layer.weight.numel())
        first, second = (tensor.detach().flatten()[:count].cpu().double() for tensor in (weight, layer.weight))
        cosine = torch.cosine_similarity(first, second, 0)
        t_statistic = cosine * ((count - 1) / (1 - cosine**2).clamp(min=1e-12)).sqrt()
        if stdtr(count - 1, -float(t_statistic)) < _CORRELATION_SIGNIFICANCE_LEVEL:
            return True
    return False


@torch.no_grad()
def reorder_head(network: StagedModel, source_rows: Sequence[int]) -> None:
    """Give class `i` the row `source_rows[i]` of each output layer."""
    for layer in network.get_output_modules():
        for parameter in layer.parameters():
            parameter.copy_(parameter[list(source_rows)])
