"""The record of the images that a model was trained on, by which those images are kept out of later scores.

The record is a list of content hashes in the metadata of the model's weights, so it is saved with them.
"""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from skdd._data.sample_source import hash_samples, to_sample_source
from skdd._utils.io import StrPath
from skdd.backbones import Weights

TRAINING_HASHES_KEY = "training_hashes"
# Among a million images, an accidental match with another million has a probability below 1e-7.
_HASH_BYTES = 8


def hash_images(X: Any) -> list[str]:
    """Return a content hash for each file in a list of paths, or each image in an array. Empty for any other `X`."""
    if isinstance(X, np.ndarray) and X.ndim > 2:
        return [digest[:_HASH_BYTES].hex() for digest in hash_samples(to_sample_source(X))]
    if not (isinstance(X, list) and all(isinstance(sample, str | os.PathLike) for sample in X)):
        return []
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return list(pool.map(_hash_file, X))


def _hash_file(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:_HASH_BYTES].hex()


def get_training_hashes(weights: Weights | None) -> set[str]:
    """Return the hashes of the images that `weights` were trained on. Empty if there is no record."""
    return set(weights.about.get(TRAINING_HASHES_KEY, ())) if weights is not None else set()


def add_training_hashes(weights: Weights, hashes: Iterable[str]) -> Weights:
    """Return weights with the same tensors, whose record also has `hashes`."""
    all_hashes = sorted(get_training_hashes(weights).union(hashes))
    return weights.replace_metadata(**weights.about | {TRAINING_HASHES_KEY: all_hashes}) if all_hashes else weights


def find_training_images(weights: Weights | None, X: Any) -> list[int]:
    """Return the indices of the images in `X` that `weights` were trained on, according to their record."""
    hashes = get_training_hashes(weights)
    return [index for index, each in enumerate(hash_images(X)) if each in hashes] if hashes else []
