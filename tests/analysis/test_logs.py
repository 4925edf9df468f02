"""read_log on generic layouts, file formats and invalid logs."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from skdd.analysis import read_log, summarize

TIDY_TABLE = pd.DataFrame({"epoch": [1, 2, 3], "val_error": [0.5, 0.25, 0.125], "train_loss": [2.0, 1.0, 0.5]})


@pytest.fixture
def read_text_log(tmp_path):
    def write_and_read(text, name="log.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_log(tmp_path / name, **options)

    return write_and_read


def assert_table_equal(table, expected):
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected), check_dtype=False)


SINGLE_RUN_LOGS = {
    "keras": "epoch,loss,val_sparse_categorical_accuracy\n0,2,0.5\n1,1,0.75\n2,0.5,0.875\n",
    "timm": "epoch,train_loss,eval_top1,eval_top5\n0,2,50,80\n1,1,75,90\n2,0.5,87.5,99\n",
    "ultralytics": " epoch, time, train/loss, metrics/accuracy_top1\n 1,9, 2, 0.5\n 2,18, 1, 0.75\n 3,27, 0.5, 0.875\n",
    "lightning": "epoch,step,train_loss_step,val_acc,test_acc\n0,4,2.5,,\n0,9,1.5,,\n0,9,,0.5,\n1,14,1,,\n1,19,,0.75,\n"
    "2,24,0.5,,\n2,29,,0.875,\n3,30,,0.99,\n3,30,,,0.9\n",
    "wandb history": "_step,_runtime,epoch,train/loss,val/acc\n0,1,,2,\n1,2,0,,0.5\n2,3,,1,\n3,4,1,,0.75\n4,5,,0.5,\n"
    "5,6,2,,0.875\n",
    "wandb chart": "epoch,a-1 - val_acc,a-1 - val_acc__MIN,a-1 - loss,a-1 - _step\n0,0.5,0.5,2,1\n1,0.75,0.75,1,2\n"
    "2,0.875,0.875,0.5,3\n",
    "phases": "epoch,phase,loss,acc\n1,train,2,\n1,val,,0.5\n2,train,1,\n2,val,,0.75\n3,train,0.5,\n3,val,,0.875\n",
    "tags": "epoch,tag,value\n1,loss,2\n2,loss,1\n3,loss,0.5\n1,val_acc,0.5\n2,val_acc,0.75\n3,val_acc,0.875\n",
    "spreadsheet": "\ufeffMy run: validation accuracy;;\n\nEpoch;Training loss;Test accuracy\n1;2,0;50%\n"
    "2;1,0;75 %\n;;\n3;0,5;87,5%\nMean;1,2;71%\n",
    "markdown": "| Epoch | Train loss | Val error (%) |\n|---|---|---|\n"
    "| 1/3 | 2 | 50 |\n| 2/3 | 1 | 25 |\n| 3/3 | 0.5 | 12.5 |",
    "newest first": "epoch\tloss\tval_acc\n3\t0.5\t0.875\n2\t1\t0.75\n1\t2\t0.5\n",
    "numpy.savetxt": "# epoch loss val_acc\n1 2 0.5\n2 1 0.75\n3 0.5 0.875\n",
    "resumed": "epoch,loss,val_acc\n0,2,0.5\n1,9,0.1\n2,9,0.1\n3,9,0.1\nepoch,val_acc,loss\n1,0.75,1\n2,0.875,0.5\n",
    "fine-tuned": "epoch,loss,val_acc\n0,2,0.5\nepoch,loss,val_acc\n0,1,0.75\n1,0.5,0.875\n",
    "still running": "epoch,loss,val_acc\n0,2,0.5\n1,1,0.75\n2,0.5,0.875\n3,0.",
    "json lines": "\n".join(
        json.dumps({"epoch": i, "train_loss": 2 / 2**i, "test_acc1": 100 - 50 / 2**i}) for i in range(3)
    ),
    "json lines, still running": '{"epoch": 1, "loss": 2, "val_acc": 0.5}\n\n{"epoch": 2, "loss": 1, "val_acc": 0.75}\n'
    '{"epoch": 3, "loss": 0.5, "val_acc": 0.875}\n{"epoch": 4, "lo',
    "keras history": json.dumps({"loss": [2, 1, 0.5], "val_accuracy": [0.5, 0.75, 0.875]}),
}


@pytest.mark.parametrize("text", SINGLE_RUN_LOGS.values(), ids=SINGLE_RUN_LOGS)
def test_every_layout_gives_the_same_tidy_table(text, read_text_log):
    assert_table_equal(read_text_log(text), TIDY_TABLE)


def test_several_validations_per_epoch_use_step_axis(read_text_log):
    table = read_text_log("epoch,step,val_acc\n0,10,0.5\n0,20,0.6\n1,30,0.7\n1,40,0.8\n")
    assert_table_equal(table, {"step": [10, 20, 30, 40], "val_error": [0.5, 0.4, 0.3, 0.2]})
    assert "Use 40 steps" in summarize(table).text


def test_epoch_counter_reset(read_text_log):
    def make_log(loss):
        return f"epoch,val_loss\n0,4\n1,2\n2,1\n0,{loss}\n1,0.5\n"

    assert read_text_log(make_log(1.1))["epoch"].tolist() == [1, 2, 3, 4, 5]
    assert read_text_log(make_log(3.9))["attempt"].tolist() == [1, 1, 1, 2, 2]
    assert read_text_log(make_log(2.5), restart="replace")["val_loss"].tolist() == [2.5, 0.5]
    with pytest.raises(ValueError, match=r"resets at row 5.*restart="):
        read_text_log(make_log(2.5))


def test_runs_in_one_file(read_text_log):
    expected = {"model": list("aabb"), "epoch": [1, 2, 1, 2], "val_error": [0.5, 0.4, 0.3, 0.2]}
    assert_table_equal(read_text_log("model,epoch,val_acc,notes\na,1,0.5,\n,2,0.6,slow\nb,1,0.7,\n,2,0.8,\n"), expected)
    chart = read_text_log("epoch,a - val_acc,b - val_acc\n1,0.5,0.7\n2,0.6,0.8\n")
    assert_table_equal(chart.rename(columns={"run": "model"}), expected)
    assert len(summarize(read_text_log("lr,epoch,val_acc\n0.1,1,0.5\n0.1,2,0.6\n0.01,1,0.7\n0.01,2,0.8\n"))) == 2


def test_lr_schedule_and_measurements_are_not_settings(read_text_log):
    table = read_text_log(
        "epoch,lr,grad_norm,val_acc\n0,0.1,3.1,0.5\n1,0.1,2.2,0.6\n2,0.1,2.5,0.6\n2,0.01,1.9,0.7\n3,0.01,1.8,0.8\n"
    )
    assert table["val_error"].tolist() == [0.5, 0.4, 0.3, 0.2]
    assert summarize(table).columns[0] == "threshold"


def test_a_setting_named_like_a_measurement_is_kept(read_text_log):
    table = read_text_log("top_k,noise_std,time_limit,best_val_acc,val_acc\n1,0.1,60,0.9,0.5\n2,0.2,90,0.9,0.6\n")
    assert list(table) == ["top_k", "noise_std", "time_limit", "val_error"]


def test_automatic_restart_warns_about_dropped_rows(read_text_log):
    text = "epoch,val_loss\n0,4\n1,3.9\n0,4.1\n1,2\n2,1\n"
    with pytest.warns(UserWarning, match="dropped 2 of the log's rows, from row 2") as caught:
        assert read_text_log(text)["val_loss"].tolist() == [4.1, 2, 1]
    assert caught[0].filename == __file__
    assert len(read_text_log(text, restart="replace")) == 3


def test_summary_identifies_test_scores(read_text_log):
    table = read_text_log("epoch,test_acc\n1,0.5\n2,0.7\n3,0.6\n")
    for variant in (table, table.query("epoch > 0"), read_log(table)):
        text = summarize(variant).text
        assert "test error" in text and "holds test scores" in text and "validation error" not in text
    validated = read_text_log("epoch,val_acc,test_acc\n1,0.5,0.1\n2,0.7,0.1\n3,0.6,0.1\n")
    assert "test scores" not in summarize(validated).text


@pytest.mark.parametrize(
    ("text", "errors"),
    [
        pytest.param("pool,val_err\nmean,0.1\nsum,0.2\n3x3,0.3\n", [0.1, 0.2, 0.3], id="settings named like totals"),
        pytest.param("depth,val_err\n1,0.1\n2,0.2\nmax,0.3\n", [0.1, 0.2, 0.3], id="max among numbers"),
        pytest.param("depth,val_err\n1,0.1\n2,0.3\nMean,0.2\n", [0.1, 0.3], id="mean among numbers"),
        pytest.param("run,epoch,val_err\na,1,0.1\na,2,0.2\nTotal,3,0.3\n", [0.1, 0.2], id="sum of the epochs"),
        pytest.param("run,epoch,val_err\nmax,1,0.1\nmax,2,0.2\nmax,,0.2\n", [0.1, 0.2], id="no epoch"),
        pytest.param("run,epoch,val_err\n#1,1,0.1\n#a note, too\n#2,1,0.2\n", [0.1, 0.2], id="hash sign"),
        pytest.param("epoch,val_err,notes\n1,0.1,1st\n2,0.2", [0.1, 0.2], id="last row without a note"),
        pytest.param("epoch,val_err\n1,0.1\nepoch,val_err,lr\n2,0.2,1\n", [0.1, 0.2], id="longer second header"),
        pytest.param("run,epoch,val_err\nx,1,0.5\na,2,0.2\na,3,0.1\nb,2,0.3\n", [0.5, 0.2, 0.1, 0.3], id="short runs"),
    ],
)
def test_only_totals_and_notes_are_dropped(text, errors, read_text_log):
    table = read_text_log(text)
    assert table["val_error"].tolist() == errors and "attempt" not in table


def test_final_score_without_an_epoch_joins_the_last_epoch(read_text_log):
    table = read_text_log("epoch,train_loss,test_err\n1,2,\n2,1,\n,,0.25\n")
    assert_table_equal(table, {"epoch": [1, 2], "val_error": [np.nan, 0.25], "train_loss": [2, 1]})


@pytest.mark.parametrize("counter", ["batch", "batch_idx", "step", "i"])
@pytest.mark.parametrize("epoch_count", [2, 3])
def test_rows_of_batches_are_averaged(counter, epoch_count, read_text_log):
    rows = "".join(f"{e},1,{e},\n{e},2,{e},\n{e},3,{e + 3},0.{e}\n" for e in range(1, epoch_count + 1))
    expected = pd.DataFrame({"epoch": [1, 2, 3], "val_error": [0.1, 0.2, 0.3], "train_loss": [2, 3, 4]})
    table = read_text_log(f"epoch,{counter},train_loss,val_err\n{rows}")
    assert_table_equal(table[list(expected)], expected.head(epoch_count))


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3]], ids=["consecutive", "interleaved"])
def test_runs_that_share_no_steps(order):
    table = pd.DataFrame({"batch_size": [8, 8, 4, 4], "epoch": [1, 2, 1, 2], "val_error": [0.4, 0.3, 0.2, 0.1]})
    assert_table_equal(read_log(table.assign(step=[7, 14, 13, 26]).iloc[order]), table)


def test_batch_size_and_an_empty_baseline_are_settings(read_text_log):
    table = read_text_log("batch,epoch,val_err\n32,1,0.4\n32,2,0.3\n64,1,0.2\n64,2,0.1\n")
    assert table["batch"].tolist() == [32, 32, 64, 64]
    for rows in (",1,0.4\n,2,0.3\n8,1,0.2\n8,2,0.1\n", ",1,0.4\n8,1,0.2\n,2,0.3\n8,2,0.1\n"):
        assert summarize(read_text_log(f"rank,epoch,val_err\n{rows}"))["best_error"].notna().tolist() == [True, True]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.sampled_from([0.9, "saved"]), st.sampled_from(["x", "seed"]))
def test_sparse_column_is_never_a_setting(is_filled, value, name):
    assume(not all(is_filled))
    losses = {"train_loss": [2, None, 1, None, 0.5, None], "val_error": [None, 0.5, None, 0.25, None, 0.125]}
    sparse = {name: [value if filled else None for filled in is_filled]}
    assert_table_equal(read_log(pd.DataFrame({"epoch": [1, 1, 2, 2, 3, 3]} | losses | sparse)), TIDY_TABLE)


def test_several_paths_become_runs_or_repeats(tmp_path):
    for version in (0, 1):
        (tmp_path / f"version_{version}").mkdir()
        (tmp_path / f"version_{version}" / "metrics.csv").write_text(SINGLE_RUN_LOGS["lightning"])
    assert summarize(read_log(sorted(tmp_path.glob("*/*.csv"))))["run"].tolist() == ["version_0", "version_1"]
    assert len(summarize(read_log(tmp_path.iterdir(), repeats=True))) == 1
    assert read_log({"first": TIDY_TABLE, "second": tmp_path / "version_0"})["run"].unique().tolist() == [
        "first",
        "second",
    ]


def test_tensorboard_downloads(tmp_path):
    files = {
        "run-fit_train-tag-epoch_loss.csv": TIDY_TABLE["train_loss"],
        "run-fit_validation-tag-epoch_accuracy.csv": 1 - TIDY_TABLE["val_error"],
    }
    for name, values in files.items():
        pd.DataFrame({"Wall time": 1.7e9, "Step": range(3), "Value": values}).to_csv(tmp_path / name, index=False)
    assert_table_equal(read_log(tmp_path / name for name in files), TIDY_TABLE)


def test_tensorboard_event_files(tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_text("notes", "not a number")
        for step, error, loss in TIDY_TABLE.itertuples(index=False):
            writer.add_scalar("Loss/train", loss, step)
            writer.add_scalars("Accuracy", {"val": 1 - error}, step)
    assert_table_equal(read_log(tmp_path), TIDY_TABLE.rename(columns={"epoch": "step"}))


def test_excel_workbook(tmp_path):
    pytest.importorskip("openpyxl")
    TIDY_TABLE.to_excel(tmp_path / "runs.xlsx", startrow=2, startcol=1, index=False)
    assert_table_equal(read_log(tmp_path / "runs.xlsx"), TIDY_TABLE)


@pytest.mark.parametrize(
    ("text", "message", "options", "errors"),
    [
        ("epoch,accuracy\n1,0.75\n", "'accuracy' has no split", {"columns": {"accuracy": "val_accuracy"}}, [0.25]),
        ("epoch,hits\n1,0.75\n", "No header names", {"columns": {"hits": "val_accuracy"}}, [0.25]),
        ("Wall time,Step,Value\n9,1,0.25\n", "'Value' has no metric name", {"columns": {"Value": "val_error"}}, [0.25]),
        ("epoch,val_acc,dev_acc\n1,0.75,0.5\n", "Both 'val_acc' and 'dev_acc'", {"columns": {"dev_acc": None}}, [0.25]),
        ("epoch,train_err,val_err\n1,5,0.5\n", "may be too", {"percent": ["train_err", "val_err"]}, [0.005]),
    ],
)
def test_ambiguous_column_raises_until_an_option_resolves_it(text, message, options, errors, read_text_log):
    with pytest.raises(ValueError, match=message):
        read_text_log(text)
    assert read_text_log(text, **options)["val_error"].tolist() == errors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("epoch,val_acc\n", "no rows"),
        ("epoch,val_acc\n1,0.5\n2,about 0.6\n", "row 3 has 'about 0.6'"),
        ("epoch,val_acc\n1,0.5\n2,60\n3,0.7\n", "row 3 has 60 among"),
        ("epoch,val_acc\n1,150\n", "not a rate"),
        ("epoch,val_acc\n1,0,5\n", "Line 2 has 3 cells"),
        ("step;val_acc\n1,000;50\n", "decimal comma or a thousands"),
        ("epoch,val_acc\n1,0.5\n1,0.4\n2,0.6\n2,0.5\n3,0.7\n3,0.6\n", "no column distinguishes them"),
        ("run,epoch,val_acc\na,1,0.5\nA,2,0.6\na,3,0.7\n", "row 3 has 'A'"),
        ('epoch,val_acc,notes\n1,0.5,"slow\n2,0.6,\n', "Line 2 has a quote"),
        ("epoch,val_acc\n1,0.5\n,0.6\n", "Row 3 has results but no epoch"),
        ("1,0.5\nepoch,val_acc\n2,0.6\n", "No header"),
        ("epoch,batch,val_acc\n1,32,0.5\n1,64,0.6\n2,32,0.7\n2,64,0.8\n", "a batch index or a batch size"),
        ('{"epoch": 1, "loss": 1}\n{"epoch": 2,\n{"epoch": 3, "loss": 1}\n', "Line 2 is not valid JSON"),
        ('{"log_history": [}', "not valid JSON"),
    ],
)
def test_invalid_log_error_names_the_file_and_cause(text, message, read_text_log):
    with pytest.raises(ValueError, match=f"log.csv.*{message}"):
        read_text_log(text)


def test_encoding_parameter(tmp_path):
    (tmp_path / "log.txt").write_text(SINGLE_RUN_LOGS["newest first"], encoding="utf-16")
    with pytest.raises(ValueError, match="pass its encoding"):
        read_log(tmp_path / "log.txt")
    assert_table_equal(read_log(tmp_path / "log.txt", encoding="utf-16"), TIDY_TABLE)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.lists(st.integers(2, 100), min_size=1, max_size=8), st.sampled_from([",.", ";,", "\t."]), st.booleans())
def test_csv_round_trip_for_any_separator_and_unit(tmp_path_factory, percentages, separators, in_percent):
    path, accuracy = tmp_path_factory.mktemp("log") / "log.csv", np.array(percentages) / (1 if in_percent else 100)
    pd.DataFrame({"epoch": range(len(percentages)), "val_acc": accuracy}).to_csv(
        path, sep=separators[0], decimal=separators[1]
    )
    table = read_log(path)
    assert_table_equal(table, {"epoch": range(1, len(percentages) + 1), "val_error": 1 - np.array(percentages) / 100})
    assert_table_equal(read_log(table), table)


@pytest.mark.parametrize(
    ("name", "epochs", "last_error", "columns"),
    [
        ("hf_trainer_state.json", 13, 0.00752, "train_loss val_loss lr"),
        ("keras_mobilenetv2.csv", 22, 0.1753, "train_error train_loss val_loss lr"),
        ("lightning_metrics.csv", 5, 0.0132, "train_loss val_loss"),
        ("timm_summary_res50_100.csv", 110, 0.2193, "train_loss val_loss"),
        ("timm_summary_vit_s_resumed.csv", 160, 0.2041, "train_loss val_loss"),
        ("ultralytics_results.csv", 20, 0.03774, "train_loss val_loss lr"),
    ],
)
def test_real_logs(name, epochs, last_error, columns, reference):
    table = read_log(reference / "logs" / name)
    assert set(table) == {"epoch", "val_error", *columns.split()} and len(table) == epochs
    assert name.startswith("hf") or table["epoch"].tolist() == list(range(1, epochs + 1))
    assert table["val_error"].dropna().iloc[-1] == pytest.approx(last_error, abs=1e-5)
    (verdict,) = summarize(table).to_dict("records")
    assert "cannot tell" in verdict["reason"] if "res50" in name else verdict["shape"] == "monotone"
