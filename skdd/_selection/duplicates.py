"""Detection of identical samples, and of resized or recompressed copies of an image, from pixels alone.

Two images are copies if their thumbnails are much nearer to each other than to the rest of the set, and if they
differ neither in color nor in one small region. The first test is relative, so that a set of similar images, such as
X-rays, is not merged. `benchmarks/duplicates.py --tuning` has the data on which the thresholds were chosen.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from skdd._config.run_spec import InputSpec
from skdd._data.sample_source import SampleSource, hash_samples, to_sample_source

# In pixels: the smallest image that is compared, the thumbnail for the neighbor search, and that for verification.
_MIN_IMAGE_SIZE, _DESCRIPTOR_SIZE, _MAX_DETAIL_SIZE = 16, 8, 64
# JPEG keeps this combination of red, green and blue more precisely than the colors.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_COPY_COUNT = 32
# The distance to an image's farthest copy, divided by the distance to the next image.
_MAX_DISTANCE_RATIO = 0.35
# The distance to an image's only copy, divided by the standard deviation of the thumbnail.
_MAX_RELATIVE_DISTANCE = 0.4
# As fractions of the pixel range.
_MAX_COLOR_DIFFERENCE, _NOISE_LEVEL = 0.1, 0.05
# The largest local difference, divided by the difference at `_PEAK_QUANTILE` of the pixels, weighted by contrast.
_MAX_PEAK_RATIO, _PEAK_QUANTILE = 8.0, 0.9
_TREE_COUNT, _MAX_LEAF_SIZE = 6, 512
_CHUNK_VALUE_COUNT = 2**21


def find_near_duplicates(sources: Sequence[SampleSource], inputs: InputSpec) -> np.ndarray:
    """Return an ID for each sample of the concatenated `sources`, numbered in order of first occurrence.

    Identical samples have equal IDs, as do an image and its resized or recompressed copies. Flat rows, and images
    smaller than `_MIN_IMAGE_SIZE`, must be identical. Each sample is read once, and a suspected copy twice.
    """
    image_size = min(min(source.shape[1:3]) if len(source.shape) == 4 else 0 for source in sources)
    should_compare, has_mixed_dtypes = image_size >= _MIN_IMAGE_SIZE, len({source.dtype for source in sources}) > 1
    digests, descriptors = [], []
    for chunk in _iter_chunks(sources, np.arange(sum(map(len, sources)))):
        digests.append(hash_samples(to_sample_source(_convert_to_float(chunk) if has_mixed_dtypes else chunk)))
        if should_compare:
            descriptors.append(_compute_luma(_make_thumbnails(chunk, _DESCRIPTOR_SIZE)).flatten(1).numpy())
    sample_ids = pd.factorize(np.unique(np.concatenate(digests), return_inverse=True)[1])[0]
    first_indices = np.unique(sample_ids, return_index=True)[1]
    if not should_compare or len(first_indices) < 3:
        return sample_ids

    pairs = _find_candidate_pairs(np.concatenate(descriptors)[first_indices])
    is_copy, value_range = np.zeros(len(pairs), bool), (inputs.high - inputs.low) or 1.0
    components = _label_components(pairs, len(first_indices))
    for pair_indices in pd.DataFrame(pairs).groupby(components[pairs[:, 0]]).indices.values():
        members, local_pairs = np.unique(pairs[pair_indices], return_inverse=True)
        # A larger component is a chain of similar images.
        if len(members) <= _MAX_COPY_COUNT + 1:
            chunks = _iter_chunks(sources, first_indices[members])
            thumbnails = [_make_thumbnails(chunk, min(image_size, _MAX_DETAIL_SIZE)) / value_range for chunk in chunks]
            is_copy[pair_indices] = _verify_pairs(thumbnails, local_pairs)
    return pd.factorize(_label_components(pairs[is_copy], len(first_indices))[sample_ids])[0]


def _iter_chunks(sources: Sequence[SampleSource], indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the samples at the sorted `indices` of the concatenated `sources`, a few megabytes at a time."""
    for source in sources:
        source_indices, indices = indices[indices < len(source)], indices[indices >= len(source)] - len(source)
        chunk_size = max(1, _CHUNK_VALUE_COUNT // math.prod(source.shape[1:]))
        for start in range(0, len(source_indices), chunk_size):
            yield source.take(source_indices[start : start + chunk_size])


def _convert_to_float(samples: np.ndarray) -> np.ndarray:
    return np.divide(samples, 255 if samples.dtype == np.uint8 else 1, dtype=np.float32)


def _make_thumbnails(images: np.ndarray, size_pixels: int) -> Tensor:
    """Resize channels-last `images` to channels-first float32 squares."""
    x = torch.from_numpy(_convert_to_float(images)).permute(0, 3, 1, 2)
    return functional.interpolate(x, (size_pixels, size_pixels), mode="bilinear", antialias=True)


def _compute_luma(x: Tensor) -> Tensor:
    """Return the brightness of channels-first images, as one channel. Unless they are RGB, it is the channels' mean."""
    if x.shape[1] != len(_LUMA_WEIGHTS):
        return x.mean(1, keepdim=True)
    return (x * x.new_tensor(_LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)


def _find_candidate_pairs(descriptors: np.ndarray) -> np.ndarray:
    """Return the pairs of row indices, of shape (pair_count, 2), in which each row is among the other's copies.

    A row's copies are its neighbors before the last gap in their sorted distances.
    """
    neighbors, distances = _find_neighbors(descriptors, min(_MAX_COPY_COUNT + 1, len(descriptors) - 1))
    ranks = np.arange(1, neighbors.shape[1], dtype=np.int8)
    copy_counts = ((distances[:, :-1] < _MAX_DISTANCE_RATIO * distances[:, 1:]) * ranks).max(1)
    # A small class of similar images is also followed by a gap, so the limit is lower for more neighbors.
    limits = _MAX_RELATIVE_DISTANCE * descriptors.std(1) / np.sqrt(copy_counts.clip(1), dtype=np.float32)
    rows, columns = np.nonzero((ranks <= copy_counts[:, None]) & (distances[:, :-1] <= limits[:, None]))
    pairs, counts = np.unique(np.sort(np.c_[rows, neighbors[rows, columns]]), axis=0, return_counts=True)
    return pairs[counts == 2]


def _find_neighbors(descriptors: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row's nearest rows and their root-mean-square distances, the nearest first.

    The search is exact within each leaf of several random projection trees, so its time is O(n log n).
    """
    row_count, rng = len(descriptors), np.random.default_rng(0)
    neighbors = np.full((row_count, neighbor_count), -1, np.int32)
    distances = np.full((row_count, neighbor_count), np.inf, np.float32)
    leaf_positions = np.full(row_count + 1, -1)
    for _ in range(_TREE_COUNT if row_count > _MAX_LEAF_SIZE else 1):
        for leaf in _iter_leaves(descriptors, np.arange(row_count), rng):
            # In float32, cancellation would hide the small distances between copies.
            points = torch.from_numpy(descriptors[leaf]).double()
            leaf_distances = torch.cdist(points, points).float().div_(math.sqrt(points.shape[1]))
            leaf_distances.fill_diagonal_(torch.inf)
            # The neighbors from earlier trees compete with the leaf's rows, unless they are among them.
            leaf_positions[leaf] = np.arange(len(leaf))
            previous_distances = np.where(leaf_positions[neighbors[leaf]] < 0, distances[leaf], np.inf)
            leaf_positions[leaf] = -1
            nearest = torch.hstack([leaf_distances, torch.from_numpy(previous_distances)]).topk(
                neighbor_count, largest=False
            )
            candidates = np.hstack([np.broadcast_to(leaf.astype(np.int32), leaf_distances.shape), neighbors[leaf]])
            neighbors[leaf] = np.take_along_axis(candidates, nearest.indices.numpy(), 1)
            distances[leaf] = nearest.values.numpy()
    return neighbors, distances


def _iter_leaves(descriptors: np.ndarray, indices: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve `indices` recursively, along the line through two random rows, and yield the parts."""
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    start, end = descriptors[rng.choice(indices, 2, replace=False)]
    for half in np.array_split(indices[np.argsort(descriptors[indices] @ (end - start))], 2):
        yield from _iter_leaves(descriptors, half, rng)


def _verify_pairs(thumbnails: list[Tensor], pairs: np.ndarray) -> np.ndarray:
    """Return whether each of `pairs`, which index the concatenated `thumbnails`, has equal colors and no local defect.

    Resampling and compression change an image wherever it has contrast. A defect changes one region much more.
    """
    channel_count = max(chunk.shape[1] for chunk in thumbnails)
    images = torch.cat([chunk.expand(-1, channel_count, -1, -1) for chunk in thumbnails])
    luma, (first, second) = _compute_luma(images), torch.from_numpy(pairs.T)
    colors = functional.adaptive_avg_pool2d(images - luma, 4).flatten(1)
    has_equal_colors = (colors[first] - colors[second]).abs().amax(1) <= _MAX_COLOR_DIFFERENCE
    contrast = functional.max_pool2d(luma, 3, 1, 1) + functional.max_pool2d(-luma, 3, 1, 1)
    contrast = contrast[first].minimum(contrast[second]).flatten(1).numpy()
    differences = (luma[first] - luma[second]).abs().flatten(1).numpy() / (contrast + _NOISE_LEVEL)
    typical_differences = np.quantile(differences, _PEAK_QUANTILE, 1, weights=contrast + 1e-9, method="inverted_cdf")
    peak_limits = _MAX_PEAK_RATIO * (typical_differences + _NOISE_LEVEL)
    return has_equal_colors.numpy() & (differences.max(1) <= peak_limits)


def _label_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component of each node, in the graph whose edges are `pairs`."""
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]
