"""A store preserves its results, and reuses a run only for the same settings, data and weights."""

import errno
import json
import multiprocessing
import os
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import InterruptCallback, assert_same_table, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

from skdd import DoubleDescentCurve
from skdd._cli import main
from skdd._training import trainer


@pytest.mark.parametrize("eval_every", [1, 2, "log"])
def test_larger_grid_or_more_epochs_trains_only_the_missing_epochs(
    eval_every, source, target, tmp_path, epochs_trained
):
    def run_level_sweep(levels, epochs, store=tmp_path):
        epochs_trained.clear()
        estimator = make_classifier("resnet18", source, epochs=epochs, augment="crop", eval_every=eval_every)
        return run_sweep(estimator, {"freeze_level": levels}, target, store=store)

    initial = run_level_sweep([3], 3)
    extended = run_level_sweep([3, 4], 5)
    assert len(epochs_trained) == 2 + 5
    assert_same_table(extended.results_, run_level_sweep([3, 4], 5, store=None).results_)
    pd.testing.assert_frame_equal(DoubleDescentCurve.load(tmp_path).results_, extended.results_)
    assert_same_table(run_level_sweep([3], 3).results_, initial.results_)
    assert not epochs_trained and run_level_sweep([4.0, 3.0], 5).n_runs_trained_ == 0


def test_changed_data_or_weights_never_reuse_a_run(source, target, tmp_path):
    path = tmp_path / "source.pt"
    state = source.weights_.state_dict()

    def count_trained_runs(data=target, **options):
        torch.save(state, path)
        return run_sweep(
            make_classifier("resnet18", path, 5, 1, normalize="data"), {}, data, store=tmp_path / "runs", **options
        ).n_runs_trained_

    assert [count_trained_runs(), count_trained_runs(), count_trained_runs(random_state=1)] == [1, 0, 1]
    for i in range(4):
        data = [array.copy() for array in target]
        data[i].flat[0] ^= 3 if i % 2 else 1
        assert count_trained_runs(data) == 1
    state["conv1.weight"][0, 0, 0, 0] += 1e-3
    assert count_trained_runs() == 1


def read_files(paths):
    return np.array([np.fromfile(path, np.uint8) for path in paths])


def test_files_that_a_pipeline_reads_are_keyed_by_content(tmp_path):
    paths, y = [str(tmp_path / name) for name in "abcd"], [0, 1, 0, 1]
    pipeline = make_pipeline(FunctionTransformer(read_files), RidgeClassifier())

    def count_trained_runs(value):
        for path in paths:
            np.uint8([value]).tofile(path)
        return run_sweep(pipeline, {}, (paths, y, paths, y), store=tmp_path / "runs").n_runs_trained_

    assert [count_trained_runs(1), count_trained_runs(1), count_trained_runs(2)] == [1, 0, 1]


def test_truncated_files_are_retrained_and_no_file_is_a_pickle(target, tmp_path):
    estimator, grid = make_classifier("mlp"), {"width": [4, 8]}
    expected = run_sweep(estimator, grid, target, store=tmp_path).results_
    curve_paths = sorted(tmp_path.glob("curves/*"))
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".npz", ".safetensors"}
    assert zipfile.ZipFile(curve_paths[0]).namelist() == ["about.npy", "values.npy"]
    for path in (curve_paths[0], tmp_path / "sweep.json", *tmp_path.glob("checkpoints/*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    rerun = run_sweep(estimator, grid, target, store=tmp_path)
    assert rerun.n_runs_trained_ == 1
    assert_same_table(rerun.results_, expected)


@pytest.fixture(scope="module")
def complete_store(rows, tmp_path_factory):
    """A store with each type of file, a function that extends its run, and the expected results of the extension."""
    store = tmp_path_factory.mktemp("intact")
    estimator = make_classifier(nn.Sequential(nn.Linear(192, 2), nn.Linear(2, 5)))

    def extend_run(directory, epochs=4):
        return run_sweep(clone(estimator).set_params(epochs=epochs), {}, rows, store=directory).results_

    run_sweep(estimator, {}, rows, store=store)
    return store, extend_run, extend_run(None)


@pytest.mark.parametrize("pattern", ["sweep.json", "curves/*", "checkpoints/*", "verification/*/*"])
@settings(max_examples=25)
@given(
    relative_offset=st.floats(0, 1),
    corrupt_bytes=st.binary(min_size=1, max_size=40) | st.sampled_from([b"1", b"7", bytes(500)]),
)
def test_corrupted_file_does_not_change_the_result(pattern, complete_store, relative_offset, corrupt_bytes):
    store, extend_run, expected = complete_store
    with tempfile.TemporaryDirectory() as directory:
        (path,) = Path(shutil.copytree(store, directory, dirs_exist_ok=True)).glob(pattern)
        with path.open("r+b") as file:
            file.seek(int(relative_offset**3 * path.stat().st_size))
            file.write(corrupt_bytes)
        assert_same_table(extend_run(directory), expected)


def test_file_copied_to_the_name_of_another_run_is_not_reused(rows, tmp_path):
    grid = {"lr": [0.1, 0.001]}
    run_sweep(make_classifier("mlp"), grid, rows, store=tmp_path)
    for directory in ("curves", "checkpoints"):
        shutil.copy(*tmp_path.glob(f"{directory}/*"))
    longer_estimator = make_classifier("mlp", epochs=3)
    assert_same_table(
        run_sweep(longer_estimator, grid, rows, store=tmp_path).results_,
        run_sweep(longer_estimator, grid, rows).results_,
    )


def test_run_does_not_list_directories_that_grow_with_the_store(rows, tmp_path, monkeypatch):
    run_sweep(make_classifier("mlp"), {}, rows, store=tmp_path)
    listed_paths = []
    for name in ("scandir", "listdir"):
        original = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda path=".", original=original: (listed_paths.append(str(path)), original(path))[1]
        )
    run_sweep(make_classifier("mlp", epochs=3), {"lr": [1e-3, 0.1]}, rows, store=tmp_path)
    assert {Path(path) for path in listed_paths if path.startswith(str(tmp_path))} == {tmp_path}


@pytest.mark.parametrize("error_code", [errno.EROFS, errno.EACCES])
def test_complete_store_can_be_read_only(error_code, complete_store, rows, monkeypatch, epochs_trained):
    def open_read_only(path, mode="r", *args, original=Path.open, **kwargs):
        if "w" in mode:
            raise OSError(error_code, os.strerror(error_code))
        return original(path, mode, *args, **kwargs)

    store, extend_run, expected = complete_store
    monkeypatch.setattr(Path, "open", open_read_only)
    with pytest.raises(OSError, match=os.strerror(error_code)):
        extend_run(store)
    assert_same_table(extend_run(store, epochs=2), expected[:2])
    assert not epochs_trained


def test_report_removes_the_plots_of_a_previous_grid(rows, tmp_path):
    def report(grid, *options):
        run_sweep(make_classifier("mlp"), grid, rows, store=tmp_path)
        assert main(["report", str(tmp_path), *options]) == 0
        return {path.name for path in tmp_path.glob("plots/*")}

    assert "along-width.png" in report({"width": [2, 4, 8]}, "--along", "width")
    (tmp_path / "plots/user.png").touch()
    assert report({"lr": [0.1, 0.01]}, "--along", "lr") == {"along-lr.png", "map-lr.png", "user.png"}
    assert report({"lr": [0.1, 0.01]}) == {"along-epoch.png", "along-lr.png", "map-lr.png", "user.png"}


def test_full_disk_raises_a_clear_error_and_preserves_stored_files(target, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_sweep(make_classifier("mlp"), {}, target, store=tmp_path)
    stored = {path: path.read_bytes() for path in tmp_path.glob("c*/*")}
    fsync_functions = iter([os.fsync, raise_disk_full])
    monkeypatch.setattr(os, "fsync", lambda descriptor: next(fsync_functions)(descriptor))
    with pytest.raises(OSError, match="disk is full"):
        run_sweep(make_classifier("mlp", epochs=4), {}, target, store=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("c*/*")} == stored


def test_checkpoints_stay_within_checkpoint_gb(target, tmp_path):
    grid = {"lr": [0.1, 0.01, 0.001]}
    run_sweep(make_classifier("mlp"), grid, target, store=tmp_path, checkpoint_gb=6e-5)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*")) <= 6e4
    longer_estimator = make_classifier("mlp", epochs=3)
    assert_same_table(
        run_sweep(longer_estimator, grid, target, store=tmp_path).results_,
        run_sweep(longer_estimator, grid, target).results_,
    )


def test_store_with_a_newer_format_version_is_rejected(target, tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 4}))
    for action in (
        lambda: DoubleDescentCurve.load(tmp_path),
        lambda: run_sweep(make_classifier("mlp"), {}, target, store=tmp_path),
    ):
        with pytest.raises(ValueError, match="format version 4"):
            action()


def test_report_on_an_unfinished_sweep(source, target, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(InterruptCallback, "_epoch", 4)
    for interval, expected in [(60, "No run has saved"), (0, "Along freeze_level, at epoch 3")]:
        monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", interval)
        with pytest.raises(KeyboardInterrupt):
            run_sweep(
                make_classifier("resnet18", source, epochs=9, callbacks=[InterruptCallback()]),
                {"freeze_level": [3, 4, 5]},
                target,
                store=tmp_path,
            )
        assert main(["report", str(tmp_path)]) == 0
        stdout = capsys.readouterr().out
        assert "0 of 3 runs are finished" in stdout and expected in stdout
    assert {path.name for path in tmp_path.glob("plots/*")} == {
        "along-epoch.png",
        "along-freeze_level.png",
        "map-freeze_level.png",
    }
    assert main(["report", str(tmp_path / "plots")]) == 1 and "not a sweep store" in capsys.readouterr().err


def run_long_sweep(source, data, store, started_event=None):
    if started_event:
        trainer.SAVE_EVERY_SECONDS = 0.02
        started_event.set()
    estimator = make_classifier("resnet18", source, epochs=12, augment="crop_flip")
    return run_sweep(estimator, {"freeze_level": [1, 3, 5], "train_size": [30, 70]}, data, store=store, repeats=2)


@pytest.fixture(scope="module")
def expected_results(source, target):
    return run_long_sweep(source, target, None).results_


@pytest.fixture
def start_sweep_process(source, target, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["skdd.sweep", "torch._dynamo"])

    def start_process():
        started_event = context.Event()
        process = context.Process(target=run_long_sweep, args=(source.weights_, target, tmp_path, started_event))
        process.start()
        assert started_event.wait(120)
        return process

    return start_process


def test_sweep_killed_at_random_times_gives_the_same_results(
    start_sweep_process, expected_results, source, target, tmp_path
):
    for delay_seconds in np.random.default_rng(0).uniform(0, 0.4, 6):
        previous_checkpoints = set(tmp_path.glob("checkpoints/*.safetensors"))
        process = start_sweep_process()
        while process.is_alive() and set(tmp_path.glob("checkpoints/*.safetensors")) == previous_checkpoints:
            time.sleep(0.01)
        time.sleep(delay_seconds)
        process.kill()
        process.join()
    assert not DoubleDescentCurve.load(tmp_path).results_.empty
    assert_same_table(run_long_sweep(source, target, tmp_path).results_, expected_results)


def test_two_processes_can_share_a_store(start_sweep_process, expected_results, tmp_path):
    for process in [start_sweep_process(), start_sweep_process()]:
        process.join()
        assert process.exitcode == 0
    assert_same_table(DoubleDescentCurve.load(tmp_path).results_, expected_results)
