"""The inputs of runs: the output of frozen stages, computed once for all runs and cached within a memory budget.

A cache level is the number of frozen stages whose output a run starts from. Level 0 is the preprocessed sample.
"""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from skdd._config.run_keys import get_batches_key
from skdd._data.augmentation import Augmentation, TransformAugmentation
from skdd._data.row_file import RowFile
from skdd._data.sample_source import is_on_disk
from skdd._training import cpu
from skdd._training.context import seed_generators
from skdd._training.devices import MemoryBudget, StageModule, get_chunk_size, upload
from skdd._training.inference import apply_stages
from skdd._training.run import BatchGroup, InputsByLevel, Run
from skdd.backbones import StagedModel

_CHUNKS_PER_BATCH_GROUP = 4


class FrozenPrefix:
    """The frozen stages that several runs share.

    For each fractional cache level, `branches` has the frozen layers of the stage in which that level lies.
    """

    def __init__(self, stages: Sequence[StageModule], branches: dict[float, StageModule], bf16: bool) -> None:
        self._stages, self._branches, self._bf16 = stages, branches, bf16
        self._fused: FrozenPrefix | None = None

    @classmethod
    def from_runs(cls, runs: list[Run]) -> "FrozenPrefix":
        """The prefix for `runs`, of which the first has the highest cache level."""
        deepest = runs[0]

        def get_network(run: Run) -> StagedModel:
            # A callback may change its run's network, and must not change the features of the other runs.
            needs_copy = run.dispatcher.may_mutate_module and run.cache_level and len(runs) > 1
            return copy.deepcopy(run.network) if needs_copy else run.network

        runs_by_level = {run.cache_level: run for run in runs if run.cache_level % 1}
        stage_pairs = {level: get_network(run).partial_stage_modules for level, run in runs_by_level.items()}
        branches: dict[float, StageModule] = {level: pair[0] for level, pair in stage_pairs.items() if pair}
        network = get_network(deepest)
        return cls(network.get_stage_modules()[: int(deepest.cache_level)], branches, deepest.bf16)

    @cached_property
    def is_thread_safe(self) -> bool:
        return all(map(cpu.is_library_code, [*self._stages, *self._branches.values()]))

    def get_fused(self, make_example: Callable[[], Tensor]) -> "FrozenPrefix":
        """The same prefix with fused stages. The first call fuses them, on the input from `make_example`."""
        if self._fused is None:
            example = make_example()
            stages = cpu.fuse_stages(self._stages, example, self._bf16)
            inputs = self.compute_outputs(example, {int(level) for level in self._branches})
            branches = {
                level: cpu.fuse_stages([branch], inputs[int(level)], self._bf16)[0]
                for level, branch in self._branches.items()
            }
            self._fused = FrozenPrefix(stages, branches, self._bf16)
        return self._fused

    def compute_outputs(self, x: Tensor, levels: Collection[float]) -> InputsByLevel:
        """The output at each of `levels`, from one forward pass."""
        outputs = {}
        for depth in range(int(max(levels, default=-1)) + 1):
            x = apply_stages(self._stages[depth - 1 : depth], x, self._bf16) if depth else x
            for level in (level for level in levels if int(level) == depth):
                outputs[level] = x if level == depth else apply_stages([self._branches[level]], x, self._bf16)
        return outputs


class _FileTable:
    """A table of features in a temporary file, with those methods of a CPU tensor that `FeatureCache` calls."""

    def __init__(self, file: RowFile, row_count: int, example: Tensor) -> None:
        self._file, self._row_count, self._row_shape, self._dtype = file, row_count, example.shape, example.dtype

    def __getitem__(self, rows: slice) -> Tensor:
        return self.index_select(0, torch.arange(*rows.indices(self._row_count)))

    def index_select(self, dim: Literal[0], indices: Tensor) -> Tensor:
        rows = torch.from_numpy(self._file.read_rows(indices.numpy()))
        # The copy has torch's memory alignment, on which the rounding of BLAS can depend.
        return rows.view(self._dtype).view(-1, *self._row_shape).clone()

    def index_copy_(self, dim: Literal[0], indices: Tensor, rows: Tensor) -> None:
        # As bytes, because NumPy has no bf16.
        self._file.write_rows(indices.numpy(), rows.reshape(len(rows), -1).view(torch.uint8).numpy())


class FeatureCache:
    """Looks up or computes the outputs of a `FrozenPrefix` for the samples `X`.

    A cache index is ``sample_index * variant_count + augmentation_index``. Every inference batch has `chunk_size`
    rows, so a sample's features are bitwise equal whether they are looked up or recomputed.
    """

    def __init__(
        self, X: np.ndarray, prefix: FrozenPrefix, deepest: Run, budget: MemoryBudget, pool: cpu.ThreadPool
    ) -> None:
        device, preprocessing = deepest.device, deepest.net.preprocessing
        self.X, self.device, self._budget, self._pool = X, device, budget, pool
        self.chunk_size = get_chunk_size(len(X), preprocessing.shape, device, budget.divisor)
        self._prefix, self._preprocess = prefix, preprocessing.to_function(device)
        self._preprocess_resized: Callable[[Tensor], Tensor] | None = None
        # Unaugmented samples are computed once, and augmented ones in every epoch.
        self._fuses_unaugmented = cpu.should_fuse_once(preprocessing.shape, len(X), device)
        self._fuses_augmented = cpu.should_fuse_per_epoch(deepest.cost, len(X), device)
        # If the samples do not fit on the GPU, each inference batch uploads its rows.
        self._device_samples = None
        if device.type == "cuda" and budget.try_reserve(X.nbytes):
            self._device_samples = upload(X[:1], device).new_empty(X.shape)
            for chunk in self.list_chunks():
                self._device_samples[chunk] = upload(X[chunk], device)
        self._is_on_disk = is_on_disk(X) or is_on_disk(deepest.spec.samples.X)
        self._tables: dict[tuple[float, Augmentation | None], Tensor | _FileTable] = {}
        self._is_filled: dict[Augmentation | None, np.ndarray] = {}
        self._is_channels_last: dict[float, bool] = {}

    def list_chunks(self) -> list[slice]:
        return [slice(start, start + self.chunk_size) for start in range(0, len(self.X), self.chunk_size)]

    def allocate_tables(self, levels: Collection[float], augmentation: Augmentation | None = None) -> None:
        """Allocate a table for each of `levels` that fits the budget, the highest first.

        Unaugmented samples are computed now. Augmented ones are computed on first use, so training starts at once.
        """
        missing = sorted(
            (level for level in levels if level and (level, augmentation) not in self._tables), reverse=True
        )
        if not missing:
            return
        row_count = len(self.X) * _count_variants(augmentation)
        indices = np.arange(min(self.chunk_size, row_count))
        (outputs,) = self._compute_chunks([indices], augmentation, [*missing, *self._list_cached_levels(augmentation)])
        tables = {(level, augmentation): self._allocate_table(row_count, outputs[level][0]) for level in missing}
        if all(table is None for table in tables.values()):
            return
        self._tables |= {key: table for key, table in tables.items() if table is not None}
        self._is_filled[augmentation] = np.zeros(row_count, bool)
        self._store_outputs(indices, outputs, augmentation)
        if augmentation is None:
            self._fill_tables(np.arange(row_count), None)

    def _allocate_table(self, row_count: int, example: Tensor) -> Tensor | _FileTable | None:
        """Allocate `row_count` rows like `example`. None if they exceed the budget or the free disk space."""
        byte_count = row_count * example.nbytes
        if not self._budget.try_reserve(byte_count):
            return None
        if self._is_on_disk and byte_count > self._budget.resident_bytes:
            if file := RowFile.create((row_count, example.nbytes), np.dtype(np.uint8)):
                return _FileTable(file, row_count, example)
            self._budget.available_bytes += byte_count
            return None
        self._budget.resident_bytes -= byte_count * self._is_on_disk
        return example.new_empty((row_count, *example.shape))

    def is_cached(self, level: float) -> bool:
        """Whether the unaugmented samples at `level` need no forward pass."""
        return not level or (level, None) in self._tables

    def get_chunks(self, chunks: Sequence[slice], levels: Collection[float]) -> list[InputsByLevel]:
        """The inputs at `levels` for each chunk of unaugmented samples."""
        cached_levels = set(levels) & set(self._list_cached_levels(None))
        indices = [np.arange(*chunk.indices(len(self.X))) for chunk in chunks]
        computed = self._compute_chunks(indices, None, set(levels) - cached_levels)
        return [
            self._restore_layout({level: self._tables[level, None][chunk] for level in cached_levels} | outputs)
            for chunk, outputs in zip(chunks, computed, strict=True)
        ]

    def iter_ranges(
        self, indices: np.ndarray, edges: Sequence[int], augmentation: Augmentation | None, levels: Collection[float]
    ) -> Iterator[InputsByLevel]:
        """Yield the inputs at `levels` for the cache `indices` between each two consecutive `edges`."""
        cached_levels = set(levels) & set(self._list_cached_levels(augmentation))
        # An inference batch may extend past an edge. Its remaining rows wait here for the next range.
        remainders: dict[float, list[Tensor]] = {level: [] for level in set(levels) - cached_levels}
        computed_count = 0
        stride = self.chunk_size * (self._get_concurrency(augmentation) if any(remainders) else 1)
        for start, stop in pairwise(edges):
            inputs = {}
            if cached_levels:
                self._fill_tables(indices[start:stop], augmentation)
                selected = upload(indices[start:stop], self.device)
                inputs = {level: self._tables[level, augmentation].index_select(0, selected) for level in cached_levels}
            end = min(len(indices), math.ceil(stop / stride) * stride)
            chunks = [indices[first : first + self.chunk_size] for first in range(computed_count, end, self.chunk_size)]
            computed, computed_count = self._compute_chunks(chunks, augmentation, remainders.keys()), end
            for level, remainder in remainders.items():
                tensors = remainder + [outputs[level] for outputs in computed]
                joined = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
                inputs[level], remainders[level] = joined[: stop - start], [joined[stop - start :]] * (end > stop)
            yield self._restore_layout(inputs)

    def _list_cached_levels(self, augmentation: Augmentation | None) -> list[float]:
        return [level for level, table_augmentation in self._tables if table_augmentation == augmentation]

    def _store_outputs(self, indices: np.ndarray, outputs: InputsByLevel, augmentation: Augmentation | None) -> None:
        device_indices = upload(indices, self.device)
        for level in self._list_cached_levels(augmentation):
            self._tables[level, augmentation].index_copy_(0, device_indices, outputs[level])
        self._is_filled[augmentation][indices] = True

    def _fill_tables(self, indices: np.ndarray, augmentation: Augmentation | None) -> None:
        """Compute and store those of the cache `indices` that the tables lack."""
        is_filled, stride = self._is_filled[augmentation], self._get_concurrency(augmentation) * self.chunk_size
        missing = indices[~is_filled[indices]]
        for start in range(0, len(missing), stride):
            selected = missing[start : start + stride]
            if len(selected) < stride:
                # An inference batch has a fixed size, so fill it with indices that will be needed later.
                first = is_filled.argmin()
                unfilled = first + np.flatnonzero(~is_filled[first : first + 64 * stride])
                selected = np.concatenate([selected, np.setdiff1d(unfilled, selected)])[:stride]
            chunks = [selected[i : i + self.chunk_size] for i in range(0, len(selected), self.chunk_size)]
            computed = self._compute_chunks(chunks, augmentation, self._list_cached_levels(augmentation))
            for chunk, outputs in zip(chunks, computed, strict=True):
                self._store_outputs(chunk, outputs, augmentation)

    def _select_prefix(self, augmentation: Augmentation | None) -> tuple[FrozenPrefix, int | None]:
        """The fused or the unfused prefix, and the thread count of each inference batch."""
        if not (self._fuses_augmented if augmentation else self._fuses_unaugmented):
            return self._prefix, None
        prefix = self._prefix.get_fused(lambda: self._preprocess(upload(self.X[:2], self.device)))
        chunk_count = math.ceil(len(self.X) / self.chunk_size)
        return prefix, self._pool.get_threads_per_chunk(chunk_count) if prefix.is_thread_safe else None

    def _get_concurrency(self, augmentation: Augmentation | None) -> int:
        return self._pool.get_concurrency(self._select_prefix(augmentation)[1])

    def _compute_chunks(
        self, chunks: list[np.ndarray], augmentation: Augmentation | None, levels: Collection[float]
    ) -> list[InputsByLevel]:
        if not levels:
            return [{} for _ in chunks]
        prefix, thread_count = self._select_prefix(augmentation) if any(levels) else (self._prefix, None)
        tasks = []
        for indices in chunks:
            padded = np.resize(indices, self.chunk_size) if any(levels) else indices
            sample_indices, augmentation_indices = np.divmod(padded, _count_variants(augmentation))
            if isinstance(augmentation, TransformAugmentation):
                # On the calling thread, since a transform draws from the global generators and may not be thread-safe.
                images = transform_images(augmentation, self.X[sample_indices], augmentation_indices)
                load_inputs = partial(self._preprocess_transformed, images, augmentation)
            else:
                load_inputs = partial(self._load_inputs, sample_indices, augmentation_indices, augmentation)
            tasks.append(partial(self._compute_chunk, prefix, load_inputs, len(indices), levels))
        return self._pool.run_tasks(tasks, thread_count)

    def _load_inputs(
        self, sample_indices: np.ndarray, augmentation_indices: np.ndarray, augmentation: Augmentation | None
    ) -> Tensor:
        """Read, augment and preprocess samples."""
        if self._device_samples is None:
            x = upload(self.X[sample_indices], self.device)
        else:
            x = self._device_samples[upload(sample_indices, self.device)]
        return self._preprocess(augmentation(x, upload(augmentation_indices, self.device)) if augmentation else x)

    def _preprocess_transformed(self, images: list[Tensor], augmentation: TransformAugmentation) -> Tensor:
        """Preprocess a transform's output. A branch such as RandomApply can give each image another shape or dtype."""
        if self._preprocess_resized is None:
            self._preprocess_resized = augmentation.preprocessing_without_resize.to_function(self.device)
        batches = []
        for (shape, _), group in groupby(images, lambda image: (image.shape, image.dtype)):
            preprocess = self._preprocess if shape[:2] == self.X.shape[1:3] else self._preprocess_resized
            batches.append(preprocess(upload(np.stack(list(group)), self.device)))
        return batches[0] if len(batches) == 1 else torch.cat(batches)

    @torch.no_grad()
    def _compute_chunk(
        self, prefix: FrozenPrefix, load_inputs: Callable[[], Tensor], row_count: int, levels: Collection[float]
    ) -> InputsByLevel:
        """Run one inference batch. The outputs' axes are in memory order, which makes gathering rows fast."""
        outputs = {}
        for level, output in prefix.compute_outputs(load_inputs(), levels).items():
            is_channels_last = self._is_channels_last.setdefault(level, output.ndim == 4 and not output.is_contiguous())
            outputs[level] = (output.permute(0, 2, 3, 1) if is_channels_last else output)[:row_count].contiguous()
        return outputs

    def _restore_layout(self, outputs: InputsByLevel) -> InputsByLevel:
        """Permute axes from memory order back to channels first."""
        return {level: x.permute(0, 3, 1, 2) if self._is_channels_last[level] else x for level, x in outputs.items()}


class SharedBatchLoader:
    """Supplies the batches of runs that train on the same samples, in the same order, with one `FrozenPrefix`."""

    def __init__(self, runs: list[Run], train: FeatureCache, validation: FeatureCache | None) -> None:
        self.runs = runs
        #: The cache of the "train" split, and of any "val" split.
        self.caches = {"train": train} | ({"val": validation} if validation else {})
        self.augmentation, self._seed = runs[0].augmentation, runs[0].spec.settings.random_state
        sample_count, batch_size = len(train.X), runs[0].spec.resolved.batch_size
        edges = [*range(0, sample_count, batch_size), sample_count]
        if len(edges) > 2 and edges[-1] - edges[-2] == 1 < batch_size:
            # BatchNorm cannot train on a single sample, so the previous batch takes it.
            del edges[-2]
        group_size = max(1, _CHUNKS_PER_BATCH_GROUP * train.chunk_size // batch_size)
        self._edges_by_group = [edges[i : i + group_size + 1] for i in range(0, len(edges) - 1, group_size)]

    def iter_batch_groups(self, epoch: int, levels: set[float]) -> Iterator[BatchGroup]:
        """Yield an epoch's batches. They depend only on the seed and `epoch`, so a run can resume at any epoch."""
        cache, variant_count = self.caches["train"], _count_variants(self.augmentation)
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(len(cache.X))
        indices = order * variant_count + rng.integers(variant_count, size=len(order))[order]
        group_edges = [0, *(edges[-1] for edges in self._edges_by_group)]
        inputs = cache.iter_ranges(indices, group_edges, self.augmentation, levels)
        for edges in self._edges_by_group:
            batches = [slice(start - edges[0], stop - edges[0]) for start, stop in pairwise(edges)]
            yield BatchGroup(upload(order[edges[0] : edges[-1]], cache.device), next(inputs), batches)


def create_batch_loaders(runs: list[Run], budget: MemoryBudget, pool: cpu.ThreadPool) -> list[SharedBatchLoader]:
    """Assign `runs` to loaders, and allocate their caches: for unaugmented samples first, then for augmented ones."""
    # Runs that share a prefix are keyed by the one with the highest cache level.
    runs_by_prefix: dict[Run, list[Run]] = {}
    runs_by_loader: dict[tuple[Run, Hashable], list[Run]] = {}
    for run in sorted(runs, key=lambda run: -run.cache_level):
        deepest = next((other for other in runs_by_prefix if run.can_share_prefix(other)), run)
        runs_by_prefix.setdefault(deepest, []).append(run)
        runs_by_loader.setdefault((deepest, get_batches_key(run.spec)), []).append(run)

    prefixes = {deepest: FrozenPrefix.from_runs(members) for deepest, members in runs_by_prefix.items()}
    caches: dict[tuple[Run, int], FeatureCache] = {}

    def get_cache(deepest: Run, X: np.ndarray) -> FeatureCache:
        if (deepest, id(X)) not in caches:
            caches[deepest, id(X)] = FeatureCache(X, prefixes[deepest], deepest, budget, pool)
        return caches[deepest, id(X)]

    loaders = []
    for (deepest, _), members in runs_by_loader.items():
        X, X_val = members[0].spec.samples.X, members[0].spec.samples.X_val
        train, validation = get_cache(deepest, X), None if X_val is None else get_cache(deepest, X_val)
        loaders.append(SharedBatchLoader(members, train, validation))
    for loader in loaders:
        for cache in loader.caches.values():
            cache.allocate_tables({run.cache_level for run in loader.runs})
    for loader in loaders:
        remaining_epochs = max(run.spec.settings.epochs - run.epoch for run in loader.runs)
        if loader.augmentation and loader.augmentation.should_cache(remaining_epochs):
            loader.caches["train"].allocate_tables({run.cache_level for run in loader.runs}, loader.augmentation)
    return loaders


@torch.no_grad()
def transform_images(augmentation: TransformAugmentation, images: np.ndarray, seeds: Iterable[int]) -> list[Tensor]:
    """Apply a user's transform to each image, with the global generators set to that image's seed."""
    outputs = []
    for image, seed in zip(images, seeds, strict=True):
        with seed_generators(int(seed)):
            outputs.append(augmentation.transform_image(image))
    return outputs


def _count_variants(augmentation: Augmentation | None) -> int:
    return augmentation.variant_count if augmentation else 1
