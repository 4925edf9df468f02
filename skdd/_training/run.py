"""One training run, which the trainer advances an epoch at a time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from skorch.dataset import Dataset
from torch import Tensor

from skdd._config.run_keys import get_stages_key
from skdd._config.run_spec import Row, RunSpec, is_evaluation_epoch
from skdd._data.augmentation import create_augmentation
from skdd._training import cpu
from skdd._training.callbacks import CallbackDispatcher
from skdd._training.context import create_execution_context
from skdd._training.history import FastHistory, ScoreMonitor, has_scores
from skdd._training.metrics import ScoreAccumulator, check_divergence, compute_module_metric, make_history_frame
from skdd._training.skorch_adapter import SkorchAdapter
from skdd._training.steps import StepExecutor, is_torch_optimizer, should_compile
from skdd._utils.compat import has_hooks
from skdd._utils.snapshots import record_state
from skdd.backbones import StagedModel, split_partial_stage

# Detecting a callback's changes at each batch takes as long as a tenth of this many multiply-adds in frozen stages.
_MIN_MACS_FOR_BATCH_DETECTION = 1e9

# The input tensor for each cache level.
InputsByLevel = dict[float, Tensor]


@dataclass
class BatchGroup:
    """Consecutive training batches. Each slice in `batches` selects one batch from `sample_indices` and `inputs`."""

    sample_indices: Tensor
    inputs: InputsByLevel
    batches: list[slice]


class Run:
    """The state of one run during training.

    `cache_level` is the number of frozen stages whose output `SharedBatchLoader` precomputes. The run's forward pass
    starts there. The trainer calls `begin_epoch`, `train_batches`, the evaluation methods and `collect_scores` in turn.
    """

    def __init__(self, spec: RunSpec, net: SkorchAdapter, network: StagedModel) -> None:
        self.spec, self.net, self.network = spec, net, network
        settings, samples = spec.settings, spec.samples
        self.device, self.bf16 = torch.device(net.device), spec.resolved.precision == "bf16"
        self.augmentation = create_augmentation(settings.augment, samples.inputs, net.preprocessing)
        validation = None if samples.X_val is None else Dataset(samples.X_val, spec.y_val)
        self.score_monitor = ScoreMonitor([name for name, _ in settings.module_metrics or ()])
        self.dispatcher = dispatcher = CallbackDispatcher(
            net, Dataset(samples.X, spec.y), validation, self.score_monitor
        )
        self.score_monitor.reads_scores |= settings.eval_every == 1
        self.cost = network.get_cost()
        # Steps change no Python state of such a module, so one record of it serves all of a run's callbacks.
        self._has_static_module = (
            dispatcher.may_mutate_module and cpu.is_library_code(network.module) and not network.has_train_overrides
        )
        self._has_module_changed: Callable[[], bool] | None = None
        frozen_macs = (self.cost.mac_count - network.get_cost(network.cache_level).mac_count) * spec.resolved.batch_size
        is_cached = not dispatcher.may_mutate_per_batch or (
            self._has_static_module and frozen_macs >= _MIN_MACS_FOR_BATCH_DETECTION
        )
        self.cache_level: float = split_partial_stage(network) if is_cached else 0
        self.is_compute_bound = cpu.is_compute_bound(self.cost, spec.resolved.batch_size, self.device)
        self.history_rows: list[Row] = []
        self.stopped = self.paused = False
        #: Whether a callback has changed the module.
        self.is_module_mutated = False
        #: False once it is known that a checkpoint cannot restore this run.
        self.resumable = True

        self._scores = ScoreAccumulator(spec, self.device, keep_logits=bool(dispatcher.callbacks))
        self._pending_rows: list[Row] = []
        self._initial_checksums = {
            name: _compute_checksum(weight)
            for name, weight in network.module.named_parameters()
            if not weight.requires_grad and name not in network.constant_names
        }
        self.context = create_execution_context(self.device)
        is_head_only = self.cache_level == network.top_level
        compiles = settings.compile is True or (
            settings.compile == "auto"
            and not is_head_only
            and should_compile(spec, net.preprocessing.shape, self.device)
        )
        self.steps = StepExecutor(dispatcher, network, spec.resolved, self.context, compiles, self.is_compute_bound)
        stages = network.get_stage_modules()[int(self.cache_level) :]
        partial_stage = network.partial_stage_modules
        self.steps.set_stages([partial_stage[1], *stages[1:]] if partial_stage else stages)
        # Fused layers and threads would hide the module's calls from callbacks that receive each batch.
        self._allows_cpu_optimizations = not (dispatcher.batch_callbacks or compiles or self.context.supports_graphs)
        evaluated_count = len(spec.y) + (0 if spec.y_val is None else len(spec.y_val))
        self._should_fuse = self._allows_cpu_optimizations and cpu.should_fuse_per_epoch(
            self.cost, evaluated_count, self.device
        )
        #: The size of the weights that are fused for each evaluation.
        self.fused_bytes = self._should_fuse * sum(
            weight.nbytes for weight in network.get_trainable_parameters().values()
        )
        #: Whether several threads may score the chunks of the current evaluation.
        self.evaluates_in_threads = False
        if not is_cached:
            # Such a callback may change the module between any two batches, where no detector runs.
            self.disable_shared_stages()

    @property
    def epoch(self) -> int:
        """The number of epochs that have begun."""
        return len(self.history_rows)

    @property
    def is_done(self) -> bool:
        return self.stopped or self.paused or self.epoch >= self.spec.settings.epochs

    @property
    def needs_evaluation(self) -> bool:
        """Whether the current epoch is evaluated.

        The first epoch shows whether a user-defined callback reads scores, before any of them are skipped.
        """
        if self.is_done or is_evaluation_epoch(self.epoch, self.spec.settings.eval_every):
            return True
        is_first_observed = self.epoch == 1 and self.dispatcher.may_mutate_module
        return bool(self.dispatcher.callbacks) and (self.score_monitor.reads_scores or is_first_observed)

    @property
    def input_levels(self) -> set[float]:
        """The cache levels of the inputs that the run needs. Level 0 is for callbacks that may read a batch."""
        return {self.cache_level, 0} if self.dispatcher.needs_inputs else {self.cache_level}

    @property
    def pending_epoch_count(self) -> int:
        """The number of epochs whose scores have not been read from the device."""
        return len(self._pending_rows)

    def evaluate_every_epoch(self) -> None:
        """Evaluate all further epochs. The scores that an earlier fit skipped stay missing, without an error."""
        rows = [dict(row) for row in self.history_rows]
        self.history_rows, self.net.history = rows, FastHistory(rows)
        self.score_monitor.reads_scores, self.score_monitor.has_gaps = True, False

    def can_train_in_thread(self) -> bool:
        """Whether the steps gain from a dedicated thread, and are safe to overlap with other runs' steps."""
        net = self.net
        return (
            self.is_compute_bound
            and self._allows_cpu_optimizations
            and is_torch_optimizer(net.optimizer_)
            and not has_hooks(net.optimizer_)
            and cpu.is_library_code(net.criterion_)
            and cpu.is_library_code(self.network.module)
        )

    def can_share_prefix(self, other: "Run") -> bool:
        """Whether the frozen stages of `other`, whose cache level is at least as high, give this run's input."""
        return (
            get_stages_key(self.spec) == get_stages_key(other.spec)
            and self.net.preprocessing == other.net.preprocessing
            and self.network.has_same_prefix(other.network, self.cache_level)
        )

    def list_unchanged_tensors(self) -> set[str]:
        """The tensors that still have their initial values. A new run has them too, so a checkpoint omits them."""
        weights, checksums = dict(self.network.module.named_parameters()), self._initial_checksums
        unchanged = {
            name for name in checksums if name in weights and _compute_checksum(weights[name]) == checksums[name]
        }
        return unchanged if self.is_module_mutated else unchanged | self.network.constant_names

    def get_history(self) -> pd.DataFrame:
        return make_history_frame(self.history_rows, self.spec.y_val is not None)

    def get_val_logits(self) -> np.ndarray | None:
        """The validation logits of the latest evaluation. None if the run has had none since it was created."""
        self.context.synchronize()
        return None if self._scores.val_logits is None else self._scores.val_logits.cpu().numpy()

    def begin_training(self) -> None:
        self._seed_epoch(0)
        with self.context.enter(), self._detect_callback_changes("on_train_begin"):
            self.dispatcher.begin_training()
        # Restoring a checkpoint would make the record out of date.
        self._has_module_changed = None
        # Later work on the default stream, such as restoring a checkpoint, must follow the callbacks' work.
        self.context.synchronize()
        # A callback such as LoadInitState may have loaded a history, whose epochs count toward the total.
        self.set_history(list(self.net.history))

    def set_history(self, rows: list[Row]) -> None:
        """Make `rows` the completed epochs, so that training continues after them."""
        monitor, eval_every = self.score_monitor, self.spec.settings.eval_every
        # With eval_every=1, only an earlier fit can have skipped scores, and no restart would recover them.
        if self.dispatcher.callbacks and eval_every != 1:
            monitor.has_gaps = not all(map(has_scores, rows))
            # Apart from the first and the last, an unscheduled epoch has scores only if a callback reads them.
            if len(rows) > 2 and not is_evaluation_epoch(len(rows) - 1, eval_every):
                monitor.reads_scores |= has_scores(rows[-2])
            rows = list(map(monitor.track_row, rows))
        self.history_rows, self.net.history = rows, FastHistory(rows)
        self.dispatcher.restore_best_scores()
        self._update_paused()

    def begin_epoch(self) -> None:
        self._seed_epoch(self.epoch + 1)
        with self.context.enter():
            with self._detect_callback_changes("on_epoch_begin"):
                row = self.dispatcher.begin_epoch()
            self.steps.upload_learning_rates()
        self.history_rows.append(row)
        self._pending_rows.append(row)

    def train_batches(self, group: BatchGroup) -> None:
        """Take an optimizer step for each batch of `group`."""
        if self.spec.deadline is not None and time.time() > self.spec.deadline:
            raise TimeoutError(f"Training exceeded time_limit at epoch {self.epoch}.")
        inputs = {level: group.inputs[level] for level in self.input_levels}
        with self.context.enter(*inputs.values(), group.sample_indices):
            labels = self._scores.labels["train"][group.sample_indices]
            for batch in group.batches:
                if self.dispatcher.batch_callbacks:
                    self._notify_batch({level: x[batch] for level, x in inputs.items()}, labels[batch], training=True)
                else:
                    self.steps.train_batch(inputs[self.cache_level][batch], labels[batch])
            if self.is_compute_bound and not self.dispatcher.callbacks:
                # Free the gradients, so that the next run reuses their memory.
                self.net.optimizer_.zero_grad()

    def _notify_batch(self, inputs: InputsByLevel, y: Tensor, training: bool) -> Tensor:
        """Execute a step between the hooks of the batch callbacks, and return its logits."""
        # Other runs read the same tensors, and a callback may modify a batch in place.
        original = inputs[min(inputs)]
        batch = x, y = original.clone(), y.clone()
        self.dispatcher.begin_batch(batch, training)
        if self.cache_level and self.dispatcher.needs_inputs:
            if not x.equal(original) or (self._has_module_changed and self._has_module_changed()):
                self.disable_shared_stages()
            else:
                x = inputs[self.cache_level]
        logits = self.steps.train_batch(x, y, batch) if training else self.steps.evaluate_batch(x, y)
        self.dispatcher.end_batch(batch, logits, training)
        return logits

    def begin_evaluation(self, first_chunk: InputsByLevel) -> None:
        """Enter evaluation mode, and fuse the stages if that is worthwhile."""
        with self.context.enter():
            self.steps.begin_evaluation(first_chunk[self.cache_level] if self._should_fuse else None)
        is_worthwhile = self._should_fuse or (self._allows_cpu_optimizations and self.is_compute_bound)
        self.evaluates_in_threads = is_worthwhile and self.steps.is_evaluation_thread_safe()

    def evaluate_chunk(self, split_name: str, sample_slice: slice, chunk: InputsByLevel) -> None:
        """Score the samples in `sample_slice` of the "train" or the "val" split."""
        inputs = {level: chunk[level] for level in self.input_levels}
        labels = self._scores.labels[split_name][sample_slice]
        with self.context.enter(*inputs.values()):
            if split_name == "val" and self.dispatcher.batch_callbacks:
                logits = self._notify_batch(inputs, labels, training=False)
            else:
                logits = self.steps.evaluate_batch(inputs[self.cache_level], labels)
            self._scores.add_chunk(split_name, sample_slice, logits)

    def end_split(self, split_name: str) -> None:
        """Sum the scores of a split's chunks, and pass its logits to the callbacks."""
        with self.context.enter():
            if (logits := self._scores.finish_split(self.history_rows[-1], split_name)) is not None:
                X = self.spec.samples.X if split_name == "train" else self.spec.samples.X_val
                batch = X, self._scores.labels[split_name]
                self.dispatcher.notify_full_batch(batch, logits, training=split_name == "train")

    def end_evaluation(self) -> None:
        """Discard the fused weights, and add the `module_metrics` to the epoch's row."""
        self.steps.end_evaluation()
        if metrics := self.spec.settings.module_metrics:
            with self.context.enter(), torch.no_grad():
                self.history_rows[-1] |= {
                    name: compute_module_metric(name, metric, self.net.module_) for name, metric in metrics
                }

    def collect_scores(self, seconds_per_epoch: float, evaluate: Callable[[], None]) -> None:
        """Read the scores of the pending epochs from the device, and call ``on_epoch_end`` for the latest.

        `evaluate` evaluates the run. It is called if a callback reads a score that the epoch lacks, or stops the run.
        """
        with self.context.enter():
            self._read_scores()
            for row in self._pending_rows:
                row["seconds"] = seconds_per_epoch
            if self.dispatcher.callbacks:
                self._notify_epoch_end(evaluate)
        self._pending_rows.clear()
        self._update_paused()

    def _read_scores(self) -> None:
        self._scores.collect_scores(lambda row: check_divergence(row, self.spec, self.net.lr))
        if self.dispatcher.callbacks and has_scores(self.history_rows[-1]):
            self.dispatcher.add_skorch_scores(self.history_rows[-1])

    def _notify_epoch_end(self, evaluate: Callable[[], None]) -> None:
        row, monitor = self.history_rows[-1], self.score_monitor
        row["dur"], monitor.training_row = row["seconds"], None
        # Callbacks find the module in the same mode after every epoch.
        self.network.set_mode(False)
        may_change_weights = not has_scores(row) and self.dispatcher.may_mutate_in("on_epoch_end")
        tensors = [*self.net.module_.parameters(), *self.net.module_.buffers()] if may_change_weights else []
        sums = _sum_tensors(tensors)

        def evaluate_row(requested_row: Row) -> None:
            # The scores are those of the weights before the callbacks.
            if requested_row is row and _sum_tensors(tensors) == sums:
                evaluate()
                self._read_scores()

        with self._detect_callback_changes("on_epoch_end"), monitor.watch_reads(evaluate_row):
            self.stopped = self.dispatcher.end_epoch()
        if self.stopped:
            with monitor.watch_reads(evaluate_row):
                monitor.report_read(row)
        monitor.has_gaps |= not has_scores(row)

    def _update_paused(self) -> None:
        rows, should_pause = self.history_rows, self.spec.should_pause
        self.paused = bool(should_pause and rows and has_scores(rows[-1]) and should_pause(rows))

    def end_training(self) -> None:
        with self.context.enter():
            self.dispatcher.end_training()

    def close(self) -> None:
        """Release the graphs, the stream and the gradients, and leave the module in evaluation mode."""
        self.steps.graphs.disable()
        self.context.close()
        self.net.optimizer_.zero_grad()
        # Some modules clear their caches only on entering training mode, and a callback may have loaded weights.
        self.network.set_mode(True)
        self.network.set_mode(False)

    def disable_shared_stages(self) -> None:
        """Switch to the module's full forward pass, because cached features and traced stages are out of date."""
        self.is_module_mutated, self.cache_level = True, 0
        self._should_fuse = self._allows_cpu_optimizations = False
        self.steps.set_stages([self.network.forward])
        self.steps.graphs.disable("a callback changed the module")

    def _seed_epoch(self, epoch: int) -> None:
        settings = self.spec.settings
        seed = int(np.random.SeedSequence([settings.random_state, epoch, 1]).generate_state(1)[0])
        self.context.seed(seed, python=settings.has_user_code)

    @contextmanager
    def _detect_callback_changes(self, hook_name: str) -> Iterator[None]:
        """Disable the graphs or the shared stages if the block's calls of this hook change what they depend on."""
        net, graphs, has_step_changed = self.net, self.steps.graphs, None
        if self.dispatcher.callbacks and graphs.is_in_use:
            has_step_changed = record_state(net.criterion_, net, net.summarize_step_settings)
        # The record also serves the batch hooks.
        is_watched = self.dispatcher.may_mutate_per_batch or self.dispatcher.may_mutate_in(hook_name)
        is_watched = is_watched and not self.is_module_mutated
        if is_watched and not (self._has_static_module and self._has_module_changed):
            self._has_module_changed = self._record_module()
        yield
        if is_watched and self._has_module_changed and self._has_module_changed():
            self.disable_shared_stages()
        if has_step_changed and has_step_changed():
            graphs.disable("a callback changed more than the learning rate")

    def _record_module(self) -> Callable[[], bool]:
        """Record the module's Python state, and the values and `requires_grad` of its constant tensors."""
        net, names = self.net, self.network.constant_names
        tensors = [value for name, value in net.module_.state_dict(keep_vars=True).items() if name in names]
        return record_state(
            net.module_, net, lambda: (net.module_, _sum_tensors(tensors), [value.requires_grad for value in tensors])
        )


@torch.no_grad()
def _sum_tensors(tensors: list[Tensor]) -> list[float]:
    return torch.stack([tensor.sum().float() for tensor in tensors]).tolist() if tensors else []


def _compute_checksum(weight: Tensor) -> list[float]:
    """Two sums that reveal a change to a parameter without gradients, such as a moving average of another."""
    values = weight.detach().double()
    return torch.stack([values.sum(), values.square().sum()]).tolist()
