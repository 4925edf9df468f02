"""Capturing a run's state between two epochs, and restoring it into a new run, which continues identically."""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from skorch.callbacks import Callback, EarlyStopping
from torch import Tensor

from skdd._config.callbacks import get_state_attribute_names, is_logging_callback, name_callbacks
from skdd._storage.records import RunState
from skdd._training.run import Run
from skdd._training.skorch_adapter import SkorchAdapter
from skdd._utils.compat import has_hooks
from skdd._utils.hashing import compute_content_hash
from skdd._utils.progress import print_notice
from skdd._utils.snapshots import MutationDetector, Restorer, Snapshot, pack, select_packable, unpack

# What an object raises if its state cannot be read, or if it has another structure than its snapshot.
_STATE_ERRORS = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)


def capture_state(run: Run) -> RunState | None:
    """A copy of the state on the CPU, for a checkpoint. None if some of it cannot be read or stored."""
    excluded = run.list_unchanged_tensors()
    weights = {name: value for name, value in run.network.module.state_dict().items() if name not in excluded}
    try:
        state = replace(_capture_progress(run), weights=weights, optimizer_state=get_optimizer_state(run.net))
        if run.spec.settings.has_user_code:
            state = replace(state, objects=_take_snapshot(run), is_complete=True)
        # A user-defined callback may read any part of the history.
        return _copy_state(replace(state, history=run.history_rows) if run.dispatcher.may_mutate_module else state)
    except _STATE_ERRORS as error:
        if run.resumable:
            print_notice(f"A run gets no checkpoints, and would start again if it were stopped: {error}.")
        run.resumable = False
        return None


def capture_warm_state(run: Run) -> RunState:
    """The state for a warm start, without weights and optimizer state, and without the callbacks' parameters."""
    roots, objects = _get_roots(run), {}
    for name in roots.keys() - {"optimizer", *([] if run.is_module_mutated else ["module"])}:
        with suppress(*_STATE_ERRORS):
            tree = Snapshot({name: roots[name]}, _get_named_objects(run) | roots, run.device).trees[name]
            if isinstance(roots[name], Callback):
                state_names = get_state_attribute_names(roots[name]) & tree[2].keys()
                tree = (*tree[:2], {key: tree[2][key] for key in state_names})
            objects[name] = tree
    return _copy_state(replace(_capture_progress(run), stopped=False, depends_on_max_epochs=False, objects=objects))


def get_optimizer_state(net: SkorchAdapter) -> dict[str, dict[str, Any]]:
    """The state of each parameter by its name, which stays valid at another freeze level."""
    state = net.optimizer_.state
    return {name: select_packable(state[weight]) for name, weight in net.module_.named_parameters() if weight in state}


def restore_state(run: Run, state: RunState) -> bool:
    """Restore `state` after ``on_train_begin``. If that is not exact, returns False, and `run` must be discarded."""
    state, roots = _copy_state(state), _get_roots(run)
    # The callbacks may be the user's instances, which a restarted run must get unchanged.
    detector = MutationDetector(run.dispatcher.callbacks, skipped=_get_named_objects(run).values())
    with suppress(*_STATE_ERRORS):
        _restore_training(run, state)
        restorer = Restorer(_get_named_objects(run) | roots, run.device)
        for name, tree in state.objects.items():
            with suppress(*() if state.is_complete else _STATE_ERRORS):
                restorer.restore(name, tree)
        run.net.__dict__.update(vars(roots["net attributes"]))
        if not state.is_complete or compute_content_hash(**_take_snapshot(run)) == compute_content_hash(
            **state.objects
        ):
            for callback in run.dispatcher.callbacks:
                if isinstance(callback, EarlyStopping) and not state.stopped and callback.misses_ >= callback.patience:
                    # A warm start after an early stop resets the patience.
                    callback.misses_ = 0
            return True
    detector.restore()
    return False


def _capture_progress(run: Run) -> RunState:
    """The part of the state that holds no tensors."""
    mask = {name: weight.requires_grad for name, weight in run.net.module_.named_parameters()}
    default_names = run.network.initially_trainable
    rows = [row | {"batches": [*map(select_packable, row["batches"][-1:])]} for row in run.history_rows]
    groups = [{key: group[key] for key in group if key != "params"} for group in run.net.optimizer_.param_groups]
    return RunState(
        history=[*map(select_packable, rows)],
        stopped=run.stopped,
        finished=run.is_done,
        param_groups=[*map(select_packable, groups)],
        requires_grad_overrides={name: mask[name] for name in mask if mask[name] != (name in default_names)},
        is_module_mutated=run.is_module_mutated,
        depends_on_max_epochs=run.net.depends_on_max_epochs,
        auto_precision=run.spec.settings.precision == "auto",
    )


def _copy_state(state: RunState) -> RunState:
    return RunState(**unpack(*pack(vars(state))))


def _get_roots(run: Run) -> dict[str, Any]:
    """The objects whose attributes are part of the state, by their stored names."""
    net, callbacks = run.net, name_callbacks(run.dispatcher.callbacks)
    roots = {"module": net.module_, "criterion": net.criterion_, "optimizer": net.optimizer_}
    roots |= {name: callback for name, callback in callbacks.items() if not is_logging_callback(callback)}
    roots["net attributes"] = SimpleNamespace(**net.get_mutable_attributes())
    return roots | {"has hooks": [has_hooks(net.optimizer_)]}


def _get_named_objects(run: Run) -> dict[str, Any]:
    """The objects that a snapshot refers to by name, because they are restored or rebuilt separately."""
    net, spec = run.net, run.spec
    objects = {"net": net, "history": net.history, "X": spec.samples.X, "y": spec.y, **run.dispatcher.datasets}
    objects |= {"X_val": spec.samples.X_val, "y_val": spec.y_val}
    objects |= {f"weight {name}": value for name, value in net.module_.state_dict(keep_vars=True).items()}
    for name, entries in get_optimizer_state(net).items():
        objects |= {f"{key} of {name}": value for key, value in entries.items() if isinstance(value, Tensor)}
    return {name: value for name, value in objects.items() if value is not None}


def _take_snapshot(run: Run) -> dict[str, Any]:
    return Snapshot(_get_roots(run), _get_named_objects(run), run.device).trees


def _restore_training(run: Run, state: RunState) -> None:
    """Restore the weights, the optimizer and the history."""
    optimizer, weights = run.net.optimizer_, dict(run.net.module_.named_parameters())
    run.net.module_.load_state_dict(state.weights, strict=False)
    for name, requires_grad in state.requires_grad_overrides.items():
        weights[name].requires_grad_(requires_grad)
    for group, options in zip(optimizer.param_groups, state.param_groups, strict=False):
        group.update(options)
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    for name, entries in state.optimizer_state.items():
        # A warm start may have frozen it.
        if (weight := weights[name]).requires_grad or name in state.requires_grad_overrides:
            # torch counts steps on the CPU, unless the update is fused or captured.
            is_step_on_device = any(groups.get(weight, {}).get(option) for option in ("fused", "capturable"))
            moved = (
                key for key in entries if isinstance(entries[key], Tensor) and (key != "step" or is_step_on_device)
            )
            optimizer.state[weight] = entries | {key: _match_layout(entries[key], weight) for key in moved}
    run.net.depends_on_max_epochs |= state.depends_on_max_epochs
    run.set_history(state.history)
    run.stopped = state.stopped
    if state.is_module_mutated:
        run.disable_shared_stages()


def _match_layout(tensor: Tensor, weight: Tensor) -> Tensor:
    """`tensor` on the device of `weight` and, for an equal shape, with its strides, which fused optimizers assume."""
    if tensor.shape != weight.shape:
        return tensor.to(weight.device)
    return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)
