"""Calling a run's callbacks as skorch's training loop would, and what each kind of callback needs from the run."""

from typing import Any

import numpy as np
import torch
from skorch import callbacks
from skorch.dataset import Dataset
from skorch.utils import TeeGenerator
from torch import Tensor

from skdd._config.callbacks import has_side_effects, is_known_callback
from skdd._config.run_spec import UNKNOWN_CLASS, Row
from skdd._training.history import ScoreMonitor
from skdd._training.skorch_adapter import SkorchAdapter

_LOWER_IS_BETTER = ("train_loss", "train_error", "val_loss", "val_error", "valid_loss")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_grad_computed")
# These give the same result from one batch that holds a whole split.
_FULL_BATCH_TYPES = (callbacks.EpochScoring, callbacks.TensorBoard)
_INPUT_INDEPENDENT_TYPES = (
    callbacks.GradientNormClipping,
    callbacks.LRScheduler,
    callbacks.ProgressBar,
)


class StopTraining(Exception):
    """Raise this in a callback's ``on_epoch_end`` to end the fit there, as ``EarlyStopping`` does.

    skorch uses ``KeyboardInterrupt`` for that, which skdd always treats as the user's Ctrl-C.
    """


class CallbackDispatcher:
    """Calls a net's callbacks with the arguments and the history entries of skorch's training loop.

    `batch_callbacks` receive every batch. `step_callbacks` are called in each training step, and need no batch. The
    other callbacks receive each split as one full batch after an evaluation.
    """

    def __init__(self, net: SkorchAdapter, train: Dataset, validation: Dataset | None, monitor: ScoreMonitor) -> None:
        self.net, self._monitor = net, monitor
        self.callbacks = [callback for _, callback in net.callbacks_]
        self.batch_callbacks = [callback for callback in self.callbacks if _needs_batches(callback)]
        self.step_callbacks = []
        if all(map(_is_step_callback, self.batch_callbacks)):
            self.step_callbacks, self.batch_callbacks = self.batch_callbacks, []
        #: Whether a learning rate may change after each step.
        self.has_step_scheduler = any(type(callback) is callbacks.LRScheduler for callback in self.step_callbacks)
        monitor.reads_scores = any(map(_always_reads_scores, self.callbacks))
        for callback in self.callbacks if validation is None else ():
            score_name = getattr(callback, "monitor", None)
            if isinstance(score_name, str) and score_name.startswith(("valid_", "val_")):
                raise ValueError(
                    f"{type(callback).__name__} monitors {score_name!r}, and there is no validation data. Pass X_val "
                    "and y_val to fit, or monitor a training score."
                )
        #: Whether a callback may read a batch, which must then hold images and not cached features.
        self.needs_inputs = any(map(_needs_inputs, self.callbacks))
        #: Whether a callback may change the module or read any part of the history.
        self.may_mutate_module = not all(map(is_known_callback, self.callbacks))
        #: Whether that may happen between two batches.
        self.may_mutate_per_batch = self.needs_inputs and self.may_mutate_module
        self._train = train
        self.datasets = {"dataset_train": train, "dataset_valid": validation}
        self._best_scores: dict[str, float] = {}

    def may_mutate_in(self, hook_name: str) -> bool:
        """Whether a callback that may change the module has this hook."""
        return any(_has_hook(callback, hook_name) and not is_known_callback(callback) for callback in self.callbacks)

    def begin_training(self) -> None:
        self.net.notify("on_train_begin", X=self._train.X, y=self._train.y)

    def restore_best_scores(self) -> None:
        """Recover the best scores so far from the history of a resumed run."""
        for row in self.net.history:
            self._update_best_scores(row)

    def begin_epoch(self) -> Row:
        """Add a row to the history, call ``on_epoch_begin``, and return that row."""
        history = self.net.history
        self.net.on_epoch_begin(self.net, **self.datasets)
        if self.callbacks:
            history[-1] = self._monitor.training_row = self._monitor.track_row(history[-1])
        self._notify(self.callbacks, "on_epoch_begin", **self.datasets)
        return self.net.history[-1]

    def _notify(self, recipients: list[Any], hook_name: str, **arguments: Any) -> None:
        if recipients:
            with self._monitor.watch_reads():
                for callback in recipients:
                    getattr(callback, hook_name)(self.net, **arguments)

    def begin_batch(self, batch: tuple[Tensor, Tensor], training: bool) -> None:
        self.net.history.new_batch()
        self._notify(self.batch_callbacks, "on_batch_begin", batch=batch, training=training)

    def notify_grad_computed(self, batch: tuple[Tensor, Tensor]) -> None:
        if recipients := self.batch_callbacks or self.step_callbacks:
            parameters = TeeGenerator(self.net.get_all_learnable_params())
            self._notify(recipients, "on_grad_computed", named_parameters=parameters, batch=batch, training=True)

    def end_batch(self, batch: tuple[Tensor, Tensor], logits: Tensor, training: bool) -> None:
        self._notify_batch_end(self.batch_callbacks, batch, logits, training, record=True)
        self._count_batch("train_batch_count" if training else "valid_batch_count")

    def step_schedulers(self) -> None:
        """Call ``on_batch_end`` of the `step_callbacks`."""
        self.net.history.new_batch()
        self._notify(self.step_callbacks, "on_batch_end", training=True)
        self._count_batch("train_batch_count")

    def _count_batch(self, column: str) -> None:
        self.net.history.record(column, self.net.history[-1].get(column, 0) + 1)

    def notify_full_batch(self, batch: tuple[Any, Tensor], logits: Tensor, training: bool) -> None:
        """Pass a whole split to ``on_batch_end`` of the callbacks that do not receive every batch."""
        recipients = [callback for callback in self.callbacks if not _needs_batches(callback)]
        if not self.batch_callbacks:
            self.net.history.new_batch()
        self._notify_batch_end(recipients, batch, logits, training, record=not self.batch_callbacks)

    def _notify_batch_end(
        self, recipients: list[Any], batch: tuple[Any, Tensor], logits: Tensor, training: bool, record: bool
    ) -> None:
        X, y = batch
        # A criterion cannot score a validation sample whose class is not trained.
        has_class = slice(None) if training else y != UNKNOWN_CLASS
        loss = self.net.get_loss(logits[has_class], y[has_class], X=X, training=training)
        if record:
            phase = "train" if training else "valid"
            self.net.history.record_batch(f"{phase}_loss", loss.item())
            self.net.history.record_batch(f"{phase}_batch_size", len(logits))
        self._notify(recipients, "on_batch_end", batch=batch, training=training, loss=loss, y_pred=logits)

    def add_skorch_scores(self, row: Row) -> None:
        """Add the scores of `row` under skorch's names."""
        if "val_loss" in row:
            row.update(valid_loss=row["val_loss"], valid_acc=1 - row["val_error"])
        if not self._monitor.has_gaps:
            row.update(self._update_best_scores(row))

    def end_epoch(self) -> bool:
        """Call ``on_epoch_end``, and return whether training must stop."""
        should_stop = False
        for callback in self.callbacks:
            try:
                callback.on_epoch_end(self.net, **self.datasets)
            except StopTraining:
                should_stop = True
            except KeyboardInterrupt:
                if not (isinstance(callback, callbacks.EarlyStopping) and callback.misses_ >= callback.patience):
                    raise
                should_stop = True
        return should_stop

    def _update_best_scores(self, row: dict[str, Any]) -> dict[str, bool]:
        """Record the scores in `row` that are the best so far. Returns skorch's ``*_best`` flags for the row."""
        scores = {name: row[name] for name in _LOWER_IS_BETTER if name in row}
        scores |= {"valid_acc": -row["valid_acc"]} if "valid_acc" in row else {}
        improved = {name: score for name, score in scores.items() if score < self._best_scores.get(name, np.inf)}
        self._best_scores |= improved
        return {f"{name}_best": name in improved for name in scores}

    def end_training(self) -> None:
        # Callbacks read the last epoch, and a fit with epochs=0 has none.
        if self.net.history:
            self._notify(self.callbacks, "on_train_end", X=self._train.X, y=self._train.y)


def _has_hook(callback: callbacks.Callback, hook_name: str) -> bool:
    return getattr(getattr(callback, hook_name), "__func__", None) is not getattr(callbacks.Callback, hook_name)


def _needs_batches(callback: callbacks.Callback) -> bool:
    """Whether a callback must be called for every batch."""
    if type(callback) is callbacks.LRScheduler:
        return callback.step_every == "batch"
    return any(_has_hook(callback, name) for name in _BATCH_HOOKS) and type(callback) not in _FULL_BATCH_TYPES


def _is_step_callback(callback: callbacks.Callback) -> bool:
    """Whether a callback's batch hooks read no batch and no score, and run only torch's code."""
    if type(callback) is not callbacks.LRScheduler:
        return type(callback) is callbacks.GradientNormClipping
    policy, options = callback.policy_, callback.kwargs
    is_builtin = getattr(policy, "__module__", "").startswith("torch.optim") and "lr_lambda" not in options
    is_builtin = is_builtin and not any(map(callable, options.values()))
    return is_builtin and policy is not torch.optim.lr_scheduler.ReduceLROnPlateau


def _always_reads_scores(callback: callbacks.Callback) -> bool:
    """Whether a callback receives the validation batches, or is one of skorch's that log or save the history."""
    if type(callback) is callbacks.LRScheduler:
        return False
    is_recorder = has_side_effects(callback) and type(callback).__module__.startswith("skorch.")
    return is_recorder or _has_hook(callback, "on_batch_begin") or _has_hook(callback, "on_batch_end")


def _needs_inputs(callback: callbacks.Callback) -> bool:
    """Whether a callback may read the samples of a batch."""
    return _needs_batches(callback) and type(callback) not in _INPUT_INDEPENDENT_TYPES
