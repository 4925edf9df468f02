"""Readers that correct the roles, counters and rows of a `RawLog` for the trainer that wrote it.

Each `_read_*` function returns whether the log has its trainer's signature, and modifies the log only if so.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from skdd.analysis._columns import is_numeric, tokenize_name
from skdd.analysis._logs.columns import SPLITS, UNUSED, RawLog, Role, infer_role, normalize_name

_RATES = ("accuracy", "error")


def apply_readers(log: RawLog) -> None:
    """Apply the first trainer's reader whose signature matches, if any, and then the phase and batch columns."""
    for read in (
        _read_hugging_face,
        _read_mmengine,
        _read_mmcv,
        _read_ultralytics,
        _read_timm,
        _read_lightning,
        _read_fastai,
        _read_keras,
    ):
        if read(log):
            break
    _apply_phase_column(log)
    _apply_batch_column(log)


def _drop_final_evaluations(log: RawLog, row_mask: pd.Series) -> None:
    """Drop evaluations after training, which may be of the best checkpoint or of other data, unless none precedes."""
    if (log.has_metrics("val", "test") & ~row_mask).any():
        log.drop_rows(row_mask)


def _copy_first_evaluation_set(log: RawLog, metrics: dict[str, str]) -> None:
    """Copy one set's columns, the keys of `metrics`, to the validation scores, unless the log already has those."""
    if all(log.roles[name].kind == "score" for name in log.list_metrics("val")):
        for source, metric in metrics.items():
            if log.roles[source] != UNUSED:
                log.copy_column(source, f"val {metric}", infer_role(f"val {metric}"))


def _read_hugging_face(log: RawLog) -> bool:
    """Read a Trainer's log: a log_history, or steps with *_runtime and total_flos or *_samples_per_second."""
    step, names = log.find_counter("step"), {name: normalize_name(name) for name in log.cells}
    is_summary = (
        log.cells[[name for name in names if re.fullmatch("(train_)+runtime", names[name])]].notna().any(axis=1)
    )
    has_signature = not is_summary.all() and all(
        any(name.endswith(suffixes) for name in names.values())
        for suffixes in ("_runtime", ("total_flos", "samples_per_second"))
    )
    if step is None or not (log.trainer == "hugging_face" or has_signature):
        return False
    log.first_epoch = 1
    # The summary record has the mean loss of the whole run. Later records of the same step come from evaluate().
    is_final = is_summary.groupby((log.cells[step].diff() != 0).cumsum()).cummax()
    log.drop_rows(is_summary)
    _drop_final_evaluations(log, is_final[~is_summary])

    # With a dict as eval_dataset, the keys are eval_<set>_<metric>.
    names = {name: names[name] for name in log.cells}
    evaluation_sets = []
    for name, normalized in names.items():
        if normalized == "loss":
            log.set_role(name, infer_role("train_loss"))
        elif match := re.fullmatch(r"eval_([^_]+)_(.+)", normalized):
            if SPLITS.get(match[1]) == "train" and match[2] == "loss":
                log.set_role(name, Role("score", "eval_loss", "train"))
            elif SPLITS.get(match[1]) in ("train", "test"):
                log.set_role(name, infer_role(normalized.removeprefix("eval_")))
            elif normalized.endswith("_loss"):
                evaluation_sets.append(normalized.removesuffix("loss"))
    for prefix in evaluation_sets[:1]:
        _copy_first_evaluation_set(
            log, {name: key.removeprefix(prefix) for name, key in names.items() if key.startswith(prefix)}
        )
    return True


def _read_lightning(log: RawLog) -> bool:
    """Read a Lightning log: it has a column that Lightning names itself, or epochs and steps that both count from 0."""
    epoch_name, step_name = log.find_counter("epoch"), log.find_counter("step")
    if epoch_name is None or step_name is None or (log.cells[epoch_name] % 1).any():
        return False
    epoch, step = log.cells[epoch_name], log.cells[step_name]
    last_steps = step.groupby(epoch).max()
    # Epoch e ends at step k * (e + 1) - 1. If epochs counted from 1, no two of them would give the same k.
    steps_per_epoch = (last_steps + 1) / (last_steps.index + 1)
    has_lightning_column = any(
        re.search(r"^lr-[A-Z]|^hp_metric$|^trainer/|/dataloader_idx_", name) for name in log.cells
    )
    if not (
        has_lightning_column
        or steps_per_epoch[(steps_per_epoch > 1) | (0 in last_steps.index)].duplicated().any()
        or (log.trainer == "lightning" and last_steps.get(0, 0) > 0)
    ):
        return False
    log.first_epoch = 0
    for name in log.cells:
        if re.fullmatch(r"lr_.+_(momentum|weight_decay)", normalize_name(name)):
            log.set_role(name, UNUSED)

    is_evaluation = log.has_metrics("val", "test") & ~log.has_metrics("train", None)
    # validate() before fit() scores the untrained model. It gets an epoch of its own if the axis is epochs.
    is_initial = is_evaluation & (epoch == 0) & (step == 0) & (last_steps.get(0, 0) > 0)
    is_final = _find_lightning_final_rows(log, epoch, step)
    if step[is_evaluation & ~is_initial].groupby(epoch).nunique().max() == 1:
        log.cells.loc[is_initial, [epoch_name, step_name]] = -1
    log.cells.loc[is_final, epoch_name] -= 1
    _drop_final_evaluations(log, is_final)
    matches = {name: re.fullmatch(r"(.+)_dataloader_idx_0", normalize_name(name)) for name in log.list_metrics("val")}
    _copy_first_evaluation_set(log, {name: match[1] for name, match in matches.items() if match})
    return True


def _find_lightning_final_rows(log: RawLog, epoch: pd.Series, step: pd.Series) -> pd.Series:
    """Return a mask of the rows of validate() and test() after fit(). They are logged under one more epoch."""
    flags = {"trained": log.has_metrics("train", None), "validated": log.has_metrics("val")}
    rows = pd.DataFrame({"epoch": epoch, "step": step, "tested": log.has_metrics("test"), **flags})[epoch.notna()]
    group = (rows["epoch"].diff() != 0).cumsum()
    epochs = rows.groupby(group).max()
    ratio = (epochs["step"] + 1) / (epochs["epoch"] + 1)
    # An epoch without a validation may end after its last logged step.
    steps_per_epoch = np.fmax(ratio.shift(), ratio.where(epochs["validated"]).ffill().shift())
    took_no_step = (epochs["step"].diff() > 0) & (epochs["step"] <= steps_per_epoch * epochs["epoch"] + 1e-6)
    # With one step per epoch, that holds for every epoch.
    took_no_step &= (steps_per_epoch > 1) | epochs["tested"] | epochs["trained"].cummin().shift(fill_value=False)
    is_test_only = epochs["tested"] & ~epochs["validated"] & ~epochs["tested"].cummax().shift(fill_value=False)
    is_last = (epochs["epoch"].diff() > 0) & ~(epochs["epoch"].shift(-1) > epochs["epoch"])
    is_final = is_last & ~epochs["trained"] & (took_no_step | is_test_only)
    return group.map(is_final).reindex(log.cells.index, fill_value=False)


def _read_mmengine(log: RawLog) -> bool:
    """Read an MMEngine log: step and lr, with an iter that equals step, or with data_time in scalars.json."""
    step, iteration = log.find_column("step"), log.find_column("iter")
    lr_columns = [name for name in log.cells if tokenize_name(name)[-1:] == ["lr"]]
    if step is None or log.roles[step].kind != "step" or not lr_columns:
        return False
    is_training = log.cells[[*lr_columns, *filter(None, [iteration])]].notna().any(axis=1)
    has_signature = iteration is not None and log.cells[iteration].equals(log.cells[step].where(is_training))
    if not (has_signature or (log.trainer == "mmengine" and log.has_columns("data_time"))):
        return False
    # A validation record has no epoch, and by default its "step" is the epoch. It follows that epoch's training.
    training_step = log.cells[step].where(is_training).ffill()
    if epoch := log.find_counter("epoch"):
        log.cells[epoch] = log.cells[epoch].ffill().fillna(log.cells[step])
    log.cells[step] = np.fmax(log.cells[step], training_step)
    if iteration is not None:
        log.set_role(iteration, UNUSED)
    _assign_openmmlab_roles(log, is_training)
    return True


def _read_mmcv(log: RawLog) -> bool:
    """Read an MMCV log: mode, epoch and iter, with data_time or in a *.log.json file."""
    mode, epoch, iteration = log.find_column("mode"), log.find_counter("epoch"), log.find_column("iter")
    if mode is None or epoch is None or iteration is None or log.roles[iteration].kind != "step":
        return False
    if not (log.trainer == "mmcv" or log.has_columns("data_time")):
        return False
    # The first record describes the environment.
    log.drop_rows(log.cells[mode].isna())
    log.set_role(mode, UNUSED)
    is_training = log.cells[mode].str.lower() == "train"
    # In a validation record, "iter" is the number of validation batches.
    log.cells[iteration] = log.cells[iteration].where(is_training).ffill().fillna(0)
    increments = log.cells.loc[is_training, [epoch, iteration]].diff()
    at_new_epoch = increments.loc[increments[epoch] > 0, iteration]
    if not is_training.any():
        log.set_role(iteration, UNUSED)
    elif len(at_new_epoch) and (at_new_epoch > 0).all():
        # IterBasedRunner validates in the middle of an epoch.
        log.set_role(epoch, UNUSED)
    _assign_openmmlab_roles(log, is_training)
    return True


def _assign_openmmlab_roles(log: RawLog, is_training: pd.Series) -> None:
    """Assign splits by `is_training`. Any numeric column that only validation records have becomes a metric."""
    for name, cells in log.cells.items():
        role = log.roles[name]
        if role.kind == "accuracy" and normalize_name(name) == "accuracy_top1":
            log.roles[name] = replace(role, in_percent=True)
        elif role == infer_role(name) and role.kind == "setting" and cells.hasnans:
            is_metric = cells[is_training].isna().all() and pd.to_numeric(cells, errors="coerce").notna().any()
            log.set_role(name, Role("score", normalize_name(name)) if is_metric else UNUSED)
    _split_metrics_by_phase(log, is_training.map({True: "train", False: "val"}))


def _read_ultralytics(log: RawLog) -> bool:
    """Read an Ultralytics log: it has columns named metrics/..., which are of the validation data."""
    metrics = [name for name in log.list_metrics(None) if tokenize_name(name)[:1] == ["metrics"]]
    if not metrics:
        return False
    for name in metrics:
        log.set_role(name, infer_role(f"val {name}"))
    # With val=False, every epoch but the last has 0 for each validation metric and loss.
    validation_columns = log.list_metrics("val")
    if any("loss" in tokenize_name(name) for name in validation_columns):
        is_skipped = (log.cells[validation_columns].apply(pd.to_numeric, errors="coerce") == 0).all(axis=1)
        log.cells[validation_columns] = log.cells[validation_columns].mask(is_skipped, axis=0)
    return True


def _read_timm(log: RawLog) -> bool:
    """Read a timm log: train_loss, eval_top1 and eval_top5. The accuracy is in percent, even if never above 1."""
    top1 = log.find_column("eval_top1")
    if top1 is None or not log.has_columns("epoch", "train_loss", "eval_top5"):
        return False
    log.first_epoch = 0
    log.set_role(top1, replace(infer_role(top1), in_percent=True))
    return True


def _read_fastai(log: RawLog) -> bool:
    """Read a fastai log: it has train_loss and valid_loss. Its other metrics are of the validation data."""
    if not log.has_columns("train_loss", "valid_loss"):
        return False
    if not any(log.roles[name].kind in _RATES for name in log.list_metrics("val")):
        for name in log.list_metrics(None):
            if log.roles[name].kind in _RATES:
                log.set_role(name, replace(log.roles[name], split="val"))
    # fine_tune() trains the head for one epoch, and then counts from 0 again.
    if (epoch := log.find_counter("epoch")) and np.flatnonzero(log.cells[epoch] == 0).tolist() == [0, 1]:
        log.restart = "continue"
    return True


def _read_keras(log: RawLog) -> bool:
    """Read a Keras log: consecutive epochs from any initial_epoch, then sorted columns with loss and val_loss."""
    epoch, *names = log.cells.columns
    if epoch != log.find_counter("epoch") or names != sorted(names) or not {"loss", "val_loss"} <= set(names):
        return False
    if log.cells[epoch].min() == 1 or len(log.cells) < 2 or not (log.cells[epoch].diff().iloc[1:] == 1).all():
        return False
    log.first_epoch = 0
    return True


def align_keras_history(history: dict[str, list[float]]) -> pd.DataFrame:
    """Return a row per epoch. With validation_freq=k, the validation lists have a value for every k-th epoch."""
    epoch_count = max(map(len, history.values()))
    table = pd.DataFrame(index=pd.RangeIndex(1, epoch_count + 1))
    for name, values in history.items():
        if 0 < len(values) < epoch_count:
            frequency = epoch_count // len(values)
            matches = [k for k in (frequency - 1, frequency) if k and epoch_count // k == len(values)]
            if not any(SPLITS.get(word) in ("val", "test") for word in tokenize_name(name)) or matches != [frequency]:
                raise ValueError(
                    f"{name!r} has {len(values)} values for {epoch_count} epochs, which does not determine their "
                    "epochs. Insert null for each epoch without a value, or read CSVLogger's file."
                )
            table[name] = pd.Series(values, frequency * np.arange(1, len(values) + 1))
        elif values:
            table[name] = values
    return table


def _apply_phase_column(log: RawLog) -> None:
    """Split the metrics by a column such as "phase", if one gives the split of each row."""
    for name in log.cells if log.list_metrics(None) else []:
        if log.roles[name].kind == "setting" and not is_numeric(log.cells[name]):
            phases = log.cells[name].dropna().astype(str).str.lower()
            if phases.isin(list(SPLITS)).all():
                log.roles[name] = UNUSED
                _split_metrics_by_phase(log, phases.reindex(log.cells.index))
                return


def _split_metrics_by_phase(log: RawLog, phases: pd.Series) -> None:
    """Replace each metric without a split by a column for each value of `phases`, which are keys of SPLITS."""
    for name in log.list_metrics(None):
        role = log.roles[name]
        for phase in phases.dropna().unique():
            split_role = infer_role(f"{phase} {role.name}") if role.kind == "score" else role
            if not split_role.is_metric:
                split_role = role
            log.copy_column(name, f"{phase} {name}", replace(split_role, split=SPLITS[phase]), phases == phase)
        log.roles[name] = UNUSED


def _apply_batch_column(log: RawLog) -> None:
    """Make a "batch" column the step counter if it changes within an epoch. Otherwise it is the batch size."""
    batch, epoch = log.find_column("batch"), log.find_counter("epoch")
    if batch is None or epoch is None or log.roles[batch] != infer_role(batch):
        return
    batches = log.cells[batch]
    previous = batches.shift()
    is_change = batches.notna() & previous.notna() & (batches != previous) & (log.cells[epoch].diff() == 0)
    if not is_change.any():
        return
    if log.has_metrics("val", "test").all():
        raise ValueError(
            f"The column {batch!r} may be a batch index or a batch size. Pass "
            f"columns={{{batch!r}: 'step'}} or 'batch_size'."
        )
    log.cells[batch] = log.parse_counter(batch)
    log.set_role(batch, Role("step", "step", rank=2))
