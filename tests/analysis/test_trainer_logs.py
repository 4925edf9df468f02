"""Logs in the layouts that each trainer writes with its common options."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skdd.analysis import read_log

NAN = np.nan


@pytest.fixture
def read_file(tmp_path):
    """Write text, or records as JSON Lines, and read the directory."""

    def write_and_read(name, content, **options):
        text = content if isinstance(content, str) else "".join(f"{json.dumps(record)}\n" for record in content)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return read_log(tmp_path, **options)

    return write_and_read


def assert_columns(table, **expected):
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected), check_dtype=False, check_like=True)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    steps_per_epoch=st.integers(2, 7),
    log_interval=st.sampled_from([1, 3, 50]),
    validation_interval=st.integers(1, 3),
    monitors_lr=st.booleans(),
    evaluates_afterwards=st.booleans(),
)
def test_lightning_gives_the_validated_epochs(
    steps_per_epoch, log_interval, validation_interval, monitors_lr, evaluates_afterwards
):
    records = []
    for epoch in range(6):
        steps = range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch)
        if monitors_lr:
            records.append({"step": steps[0], "lr-SGD": 0.1, "lr-SGD-momentum": 0.9 - epoch / 100})
        records += [{"epoch": epoch, "step": step, "train_loss": 1} for step in steps if (step + 1) % log_interval == 0]
        if (epoch + 1) % validation_interval == 0:
            records.append({"epoch": epoch, "step": steps[-1], "val_loss": 10.0 - epoch})
    if evaluates_afterwards:
        records += [{"epoch": 6, "step": 6 * steps_per_epoch, name: 99} for name in ("val_loss", "test_loss")]
    table = read_log(pd.DataFrame(records))
    epochs = np.arange(validation_interval, 7, validation_interval)
    np.testing.assert_array_equal(table[["epoch", "val_loss"]].dropna(), np.transpose([epochs, 11 - epochs]))
    assert set(table) <= {"epoch", "train_loss", "val_loss", "lr"} and table["epoch"].max() == 6


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(
            "lr-Adam,step,epoch,val_loss\n0.1,0,,\n,9,0,1\n0.05,10,,\n,19,1,0.8\n0.01,20,,\n",
            {"epoch": [1, 2], "val_loss": [1, 0.8], "lr": [0.1, 0.05]},
            id="learning rate without an epoch",
        ),
        pytest.param(
            "epoch,step,train_loss,val_loss\n0,0,,9\n0,0,3,\n0,1,1,\n0,1,,2\n1,3,,1\n",
            {"epoch": [0, 1, 2], "train_loss": [NAN, 2, NAN], "val_loss": [9, 2, 1]},
            id="validate before fit",
        ),
        pytest.param(
            "epoch,step,train_loss,val_loss\n0,0,3,\n0,0,,4\n1,1,1,\n1,1,,2\n2,2,,9\n",
            {"epoch": [1, 2], "train_loss": [3, 1], "val_loss": [4, 2]},
            id="one step per epoch",
        ),
        pytest.param(
            "epoch,step,train_loss,test_loss\n0,49,2,\n1,99,1,\n2,120,,3\n",
            {"epoch": [1, 2], "train_loss": [2, 1], "val_loss": [NAN, 3]},
            id="only a final test",
        ),
        pytest.param(
            "epoch,step,val_loss\n1,100,3\n2,200,2\n3,300,1\n",
            {"epoch": [1, 2, 3], "val_loss": [3, 2, 1]},
            id="another program's metrics.csv",
        ),
    ],
)
def test_lightning_layouts(text, expected, read_file):
    assert_columns(read_file("metrics.csv", text), **expected)


def test_lightning_first_dataloader_is_the_validation_set(read_file):
    text = "epoch,step,val_acc/dataloader_idx_0,val_acc/dataloader_idx_1\n0,4,0.5,0.25\n1,9,0.75,0.5\n"
    table = read_file("metrics.csv", text)
    assert table["val_error"].tolist() == [0.5, 0.25] and table["val_acc_dataloader_idx_1"].tolist() == [0.25, 0.5]
    table = read_file("metrics.csv", text, columns={"val_acc/dataloader_idx_1": "val_accuracy"})
    assert table["val_error"].tolist() == [0.75, 0.5]


SUMMARY = {"epoch": 2.0, "step": 20, "train_loss": 9.0, "train_runtime": 60, "total_flos": 1e9}


@pytest.mark.parametrize("as_frame", [False, True])
def test_hugging_face_drops_the_summary_and_later_evaluations(as_frame, read_file):
    history = [
        {"epoch": 0, "step": 0, "eval_accuracy": 0.1},
        {"epoch": 1.0, "step": 10, "eval_accuracy": 0.75},
        {"epoch": 2.0, "step": 20, "loss": 2.0, "learning_rate": 0.1},
        {"epoch": 2.0, "step": 20, "eval_accuracy": 0.5, "eval_runtime": 3},
        SUMMARY,
        {"epoch": 2.0, "step": 20, "eval_accuracy": 0.75},
    ]
    table = read_log(pd.DataFrame(history)) if as_frame else read_file("trainer_state.json", [{"log_history": history}])
    assert_columns(table, epoch=[0, 1, 2], val_error=[0.9, 0.25, 0.5], train_loss=[NAN, NAN, 2], lr=[NAN, NAN, 0.1])


def test_hugging_face_keeps_a_final_evaluation_that_is_the_only_one(read_file):
    history = [SUMMARY, {"epoch": 2.0, "step": 20, "eval_loss": 0.5}]
    assert_columns(read_file("trainer_state.json", [{"log_history": history}]), epoch=[2], val_loss=[0.5])


@pytest.mark.parametrize("validation_name", ["val", "clean", "cifar_10"])
def test_hugging_face_evaluation_sets(validation_name, read_file):
    scores = {"train": 0.9, "test": 0.1, validation_name: 0.75, "noisy": 0.5}
    history = [{"loss": 2.0}, *({f"eval_{name}_accuracy": x, f"eval_{name}_loss": x} for name, x in scores.items())]
    table = read_file("trainer_state.json", [{"log_history": [row | {"epoch": 1.0, "step": 5} for row in history]}])
    expected = {"train_error": 0.1, "val_error": 0.25, "train_loss": 2, "val_loss": 0.75, "val_noisy_accuracy": 0.5}
    assert table[list(expected)].to_dict("records") == [expected]


def test_hugging_face_event_files(tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    scalars = [("eval/loss", 1, 5), ("eval/loss", 2, 10), ("train/train_runtime", 60, 10), ("train/train_loss", 9, 10)]
    with SummaryWriter(tmp_path) as writer:
        for scalar in [*scalars, ("eval/loss", 1, 10)]:
            writer.add_scalar(*scalar)
    assert_columns(read_log(tmp_path), step=[5, 10], val_loss=[1, 2])


def test_keras_csv_from_a_later_initial_epoch(read_file):
    table = read_file("history.csv", "epoch,accuracy,loss,val_accuracy,val_loss\n3,0.9,1,NA,NA\n4,1,0.5,0.75,2\n")
    assert_columns(
        table, epoch=[4, 5], train_error=[0.1, 0], val_error=[NAN, 0.25], train_loss=[1, 0.5], val_loss=[NAN, 2]
    )


def test_keras_history_with_validation_freq(tmp_path):
    path = tmp_path / "history.json"
    path.write_text(json.dumps({"loss": [1] * 7, "dice": [1] * 7, "val_loss": [3, 2], "val_dice": [0.5, 0.6]}))
    table = read_log(path).dropna()
    assert table[["epoch", "val_loss", "val_dice"]].to_numpy().tolist() == [[3, 3, 0.5], [6, 2, 0.6]]
    # validation_freq=4 and validation_freq=5 both give two values.
    path.write_text(json.dumps({"loss": [1] * 10, "val_loss": [3, 2]}))
    with pytest.raises(ValueError, match="'val_loss' has 2 values for 10 epochs"):
        read_log(path)


def test_timm_with_val_interval_and_accuracy_below_one_percent(read_file):
    table = read_file("summary.csv", "epoch,train_loss,eval_top1,eval_top5\n1,7,0.5,2\n3,6,1.0,4\n")
    assert_columns(table, epoch=[2, 4], val_error=[0.995, 0.99], train_loss=[7, 6])


def test_ultralytics_epochs_without_validation(read_file):
    table = read_file("results.csv", "epoch,train/loss,metrics/accuracy_top1,val/loss\n1,2,0,0\n2,1,0.75,3\n")
    assert_columns(table, epoch=[1, 2], val_error=[NAN, 0.25], train_loss=[2, 1], val_loss=[NAN, 3])


def test_fastai_fine_tune_is_one_run(read_file):
    header = "epoch,train_loss,valid_loss,accuracy,error_rate,time\n"
    table = read_file("history.csv", f"{header}0,2,3,0.5,0.5,00:12\n{header}0,1,3.1,0.75,0.25,00:12\n")
    assert_columns(table, epoch=[1, 2], val_error=[0.5, 0.25], train_loss=[2, 1], val_loss=[3, 3.1])


def test_mmengine_by_epoch(read_file):
    records = [
        {"base_lr": 0.2, "lr": 0.1, "loss": step, "memory": 7, "epoch": (step + 1) // 2, "iter": step, "step": step}
        for step in range(1, 5)
    ]
    records.append({"accuracy/top1": 0.5, "accuracy/top5": 3.0, "aAcc": 60.0, "data_time": 0.1, "step": 2})
    table = read_file("20250101/vis_data/scalars.json", records)
    assert_columns(table, epoch=[1, 2], val_error=[NAN, 0.995], train_loss=[1.5, 3.5], lr=0.1, val_aacc=[NAN, 60])


def test_mmengine_by_iteration(read_file):
    records = [{"lr": 0.1, "loss": 2.0, "iter": 6, "step": 6}, {"mIoU": 40.0, "loss": 3.0, "step": 8}]
    table = read_file("scalars.json", records)
    assert_columns(table, step=[6, 8], train_loss=[2, NAN], val_loss=[NAN, 3], lr=[0.1, NAN], val_miou=[NAN, 40])


@pytest.mark.parametrize(
    ("iterations", "expected"),
    [
        ([10, 20, 10, 20], {"epoch": [1, 2], "val_error": [0.5, 0.25], "train_loss": [3.5, 1.5]}),
        ([10, 20, 30, 40], {"step": [10, 20, 30, 40], "val_error": [NAN, 0.5, NAN, 0.25], "train_loss": [4, 3, 2, 1]}),
    ],
    ids=["by epoch", "by iteration"],
)
def test_mmcv(iterations, expected, read_file):
    records = [{"env_info": "sys.platform: linux", "seed": 0}]
    for index, iteration in enumerate(iterations):
        common = {"epoch": index // 2 + 1, "lr": 0.1}
        records.append(common | {"mode": "train", "iter": iteration, "memory": 7, "loss": 4 - index})
        if index % 2:
            records.append(common | {"mode": "val", "iter": 3, "accuracy_top-1": 25 * (index // 2 + 2)})
    assert_columns(read_file("20220101_120000.log.json", records), **expected, lr=0.1)


def test_directory_with_several_logs_raises(read_file):
    read_file("1.log.json", [{"mode": "val", "epoch": 1, "iter": 3, "loss": 1}])
    with pytest.raises(ValueError, match=r"2 logs that match \*.log.json"):
        read_file("2.log.json", "{}")
