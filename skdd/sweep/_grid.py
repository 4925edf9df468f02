"""Expanding a parameter grid into candidates, and validating the options that sweeps and searches share."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from skdd._config.settings import Settings, is_integer, is_number
from skdd._estimator.classifier import TransferClassifier
from skdd._storage.records import CandidateRecord
from skdd._storage.store import Store
from skdd._utils.compat import check_sklearn_parameters
from skdd._utils.io import StrPath
from skdd.analysis import DATA_AXES, strip_step_prefix
from skdd.backbones import Weights, resolve_source
from skdd.sweep._run_params import depends_on_run_params

MAX_RUNS = 100_000
# For these settings, None means that the method is not used. Elsewhere it is a value, as for a tree's max_depth.
_OPTIONAL_METHODS = ("trainable_fraction", "lora_rank")


@dataclass(frozen=True)
class Candidate:
    """One combination of the values of a grid, with the estimator configured for it."""

    #: The value that the results show for each grid key.
    labels: dict[str, Any]
    #: The arguments for `set_params`.
    params: dict[str, Any]
    estimator: Any
    train_size: int | float | None
    label_noise: float
    #: The settings of `network`, or None without one.
    settings: Settings | None = None
    #: "threshold" or "peak" for a candidate that refinement added.
    chosen_for: str = "grid"
    #: The key along which refinement added it.
    refined_key: str = ""

    @property
    def network(self) -> TransferClassifier | None:
        return get_final_network(self.estimator)

    @property
    def epochs(self) -> int | None:
        return self.settings.epochs if self.settings else None

    @property
    def has_steps(self) -> bool:
        """Whether the estimator is a pipeline with steps before the network."""
        return self.network not in (None, self.estimator) and len(self.estimator) > 1

    @cached_property
    def reads_run_params(self) -> bool:
        """Whether a result may depend on `net.run_params`, which are then part of the run key."""
        return self.settings is not None and depends_on_run_params(self.settings.callbacks)


def get_final_network(estimator: Any) -> TransferClassifier | None:
    """Return the estimator or a pipeline's last step if it has TransferClassifier's `fit`, and otherwise None."""
    final_step = estimator[-1] if type(estimator) is Pipeline else estimator
    return final_step if type(final_step).fit is TransferClassifier.fit else None


def list_subgrids(grid: Any) -> list[Mapping[str, Any]]:
    """Return a dict, a list of dicts or a ParameterGrid as a list of dicts."""
    subgrids = [grid] if isinstance(grid, Mapping) else list(getattr(grid, "param_grid", grid))
    if not subgrids or not all(isinstance(subgrid, Mapping) for subgrid in subgrids):
        raise ValueError(
            f"param_grid must be a dict of lists, such as {{'width': [2, 4]}}, or a list of them; got {grid!r}."
        )
    return subgrids


def make_data_grid(train_size: float | None, label_noise: float | None) -> dict[str, list[float]]:
    """Return a grid with one value for each argument that is not None."""
    values = {"train_size": train_size, "label_noise": label_noise}
    return {key: [value] for key, value in values.items() if value is not None}


def expand_grid(estimator: Any, grid: Any, runs_per_candidate: int) -> tuple[list[str], list[Candidate]]:
    """Return the grid's keys and candidates, after every validation that needs no data."""
    if not hasattr(estimator, "__sklearn_tags__") or not is_classifier(estimator):
        raise ValueError(f"estimator must be a scikit-learn classifier; got {estimator!r}.")
    subgrids = list_subgrids(grid)
    for key, values in (item for subgrid in subgrids for item in subgrid.items()):
        if isinstance(values, str | Weights) or not isinstance(values, Collection):
            raise ValueError(f"param_grid[{key!r}] must be a list, or a dict of named values; got {values!r}.")
        if not len(values):
            raise ValueError(f"param_grid[{key!r}] is empty. Add a value, or remove the key.")
        if strip_step_prefix(key) == "device":
            raise ValueError(f"param_grid must not contain {key!r}. Pass devices= to choose where runs train.")
    run_count = runs_per_candidate * sum(math.prod(map(len, subgrid.values())) for subgrid in subgrids)
    if run_count > MAX_RUNS:
        raise ValueError(f"param_grid gives {run_count:,} runs, past the limit of {MAX_RUNS:,}. Split the grid.")

    keys = list(dict.fromkeys(key for subgrid in subgrids for key in subgrid))
    sources: dict[tuple[Any, int], Any] = {}
    candidates = []
    for subgrid in subgrids:
        labeled_values = [label_values(values) for values in subgrid.values()]
        for combination in product(*labeled_values):
            labels = {key: label for key, (label, _) in zip(subgrid, combination, strict=True)}
            values = {key: value for key, (_, value) in zip(subgrid, combination, strict=True)}
            candidates.append(_make_candidate(estimator, keys, labels, values, sources))

    by_labels: dict[str, Candidate] = {}
    for candidate in _configure_scratch_baselines(candidates, keys):
        first = by_labels.setdefault(repr(candidate.labels), candidate)
        if any(
            first.params.get(key) is not value and _get_label(value) is None for key, value in candidate.params.items()
        ):
            raise ValueError(f"Two candidates have the labels {candidate.labels}. Name their values with a dict.")
    return keys, [replace(candidate, settings=_make_settings(candidate)) for candidate in by_labels.values()]


def derive_candidate(candidate: Candidate, key: str, label: Any, value: Any) -> Candidate:
    """Return a copy of `candidate` with `key` set to `value`. The source weights are shared, and not read again."""
    values = {"train_size": candidate.train_size, "label_noise": candidate.label_noise, key: value}
    derived = _make_candidate(candidate.estimator, list(candidate.labels), candidate.labels | {key: label}, values, {})
    return replace(derived, params=candidate.params | derived.params, settings=_make_settings(derived))


def _make_settings(candidate: Candidate) -> Settings | None:
    if candidate.network is None:
        return None
    settings = Settings.from_params(candidate.network.get_params(deep=False))
    if settings.epochs < 1:
        raise ValueError(f"epochs must be at least 1 in a sweep; got {settings.epochs}.")
    return settings


def _get_label(value: Any) -> Any:
    """Return the form in which the results show a scalar, a path or a sequence of them. None for other objects."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | Real):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or (isinstance(value, tuple | list) and all(_get_label(item) is not None for item in value)):
        return str(value)
    return None


def label_values(values: Any) -> list[tuple[Any, Any]]:
    """Return a (label, value) pair for each value of a grid key. The keys of a dict are its labels."""
    if isinstance(values, Mapping):
        return [
            (_get_label(name) if _get_label(name) is not None else str(name), value) for name, value in values.items()
        ]
    pairs = [(_get_label(value), value.item() if isinstance(value, np.generic) else value) for value in values]
    return [
        (f"{type(value).__name__} {i}" if label is None else label, value) for i, (label, value) in enumerate(pairs)
    ]


def _make_candidate(
    base: Any, keys: list[str], labels: dict[str, Any], values: dict[str, Any], sources: dict[Any, Any]
) -> Candidate:
    """Clone `base` with `values`. `sources` caches the resolved source weights across candidates."""
    params = {key: value for key, value in values.items() if key not in DATA_AXES}
    params |= {
        key: getattr(value, "weights_", value)
        for key, value in params.items()
        if strip_step_prefix(key) == "source_weights"
    }
    steps = {
        key: clone(value)
        for key, value in params.items()
        if hasattr(value, "fit") and strip_step_prefix(key) != "source_weights"
    }
    estimator = clone(base).set_params(**params | steps)
    network = get_final_network(estimator)
    if network is not None:
        network.set_params(checkpoint=None)
        # A file is read once, here, so that workers need no shared disk.
        source = network.source_weights
        cache_key = (network.backbone if isinstance(source, str) and source == "pretrained" else None, id(source))
        if cache_key not in sources:
            sources[cache_key] = (source, resolve_source(network.backbone, source))
        network.source_weights = sources[cache_key][1]
    check_sklearn_parameters(estimator)
    defaults = {"train_size": "all", "label_noise": 0.0} | estimator.get_params()
    labels = {key: labels[key] if key in labels else label_values([defaults.get(key)])[0][0] for key in keys}
    return Candidate(labels, params, estimator, values.get("train_size"), values.get("label_noise", 0.0))


def _configure_scratch_baselines(candidates: list[Candidate], keys: list[str]) -> list[Candidate]:
    """If the grid has source weights, give the candidates without any the sources' width and freeze_level=0."""
    source_key = next((key for key in keys if strip_step_prefix(key) == "source_weights"), None)
    networks = [network for candidate in candidates if (network := candidate.network) is not None]
    transferred = [network for network in networks if network.source_weights is not None]
    if source_key is None or not transferred:
        return candidates
    prefix = source_key.removesuffix("source_weights")

    @cache
    def get_source_widths(backbone: Any) -> set[int | None]:
        return {
            Settings.from_params(other.get_params(deep=False)).width
            for other in transferred
            if other.backbone == backbone
        }

    for candidate in candidates:
        network = candidate.network
        if network is None or network.source_weights is not None:
            continue
        baseline: dict[str, Any] = {"freeze_level": 0}
        widths = get_source_widths(network.backbone)
        if network.width is None and len(widths) > 1:
            raise ValueError(
                f"{source_key}=None takes its width from the other sources, but they have the widths {widths}. "
                "Use a separate grid for each width."
            )
        if network.width is None and widths - {None}:
            baseline["width"] = next(iter(widths))
        network.set_params(**baseline)
        candidate.params.update({prefix + name: value for name, value in baseline.items()})
        if f"{prefix}freeze_level" in candidate.labels:
            candidate.labels[f"{prefix}freeze_level"] = 0
    return candidates


def group_candidates(candidates: Sequence[Candidate], key: str) -> list[list[int]]:
    """Group the indices of the candidates that differ only in `key`. Each group is one curve along that key."""
    groups: dict[str, list[int]] = {}
    for index, candidate in enumerate(candidates):
        other_labels = [label for other_key, label in candidate.labels.items() if other_key != key]
        groups.setdefault(repr(other_labels), []).append(index)
    return list(groups.values())


def is_on_axis(candidate: Candidate | CandidateRecord, key: str) -> bool:
    """Whether a candidate has a value along `key`, which it lacks if the key belongs to another grid of a list."""
    is_value = key in candidate.params and strip_step_prefix(key) not in _OPTIONAL_METHODS
    return candidate.labels[key] != "None" or is_value


def check_size_unit(key: str, values: Sequence[Any]) -> None:
    """Raise if `values` are train sizes that cannot be sorted, because some are counts and some are fractions."""
    if key == "train_size" and len({isinstance(value, Integral) for value in values}) > 1:
        raise ValueError(
            "train_size mixes integers and floats, which cannot be sorted. Pass only counts or only fractions."
        )


def check_repeats(repeats: Any) -> None:
    if not is_integer(repeats, 1, MAX_RUNS):
        raise ValueError(f"repeats must be an integer from 1 to {MAX_RUNS:,}; got {repeats!r}.")


def open_store(directory: StrPath | None, checkpoint_gb: Any, random_state: Any) -> Store | None:
    """Validate the options and return the store in `directory`, if any, without writing to it."""
    if not (is_number(checkpoint_gb) or checkpoint_gb == np.inf):
        raise ValueError(f"checkpoint_gb must be a number of at least 0; got {checkpoint_gb!r}.")
    if directory is None:
        return None
    if not is_integer(random_state):
        raise ValueError(f"store needs an integer random_state, so that runs can be reused; got {random_state!r}.")
    store = Store(Path(directory).expanduser().absolute(), checkpoint_gb)
    store.check_directory()
    return store
