"""Worker processes and Dask clusters give the same results as one process, also when a worker is killed."""

import os
import select
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import joblib
import psutil
import pytest
import torch
from helpers import assert_same_table, make_classifier, run_sweep
from sklearn.linear_model import RidgeClassifier
from skorch.callbacks import Callback
from storage.test_resuming import UnrestorableStateCallback

from skdd import DoubleDescentCurve
from skdd._training import trainer
from skdd._training.cpu import threads
from skdd.sweep import _workers

GRID = {"freeze_level": [0, 3, 7], "train_size": [30, 70]}


class KillOnce(Callback):
    """Kills the first process that finds the file `marker` in the fourth epoch, which verification does not reach."""

    def __init__(self, marker):
        self.marker = marker

    def on_epoch_begin(self, net, **kwargs):
        net.history.record("threads", torch.get_num_threads())
        if len(net.history) == 4:
            try:
                Path(self.marker).unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def sweep_case(target, tmp_path_factory):
    marker = tmp_path_factory.mktemp("kill") / "marker"
    source = make_classifier("vit", epochs=0).fit(*target[:2])
    estimator = make_classifier("vit", source, epochs=4, augment="crop", callbacks=[KillOnce(str(marker))])
    return estimator, marker, run_sweep(estimator, GRID, target).results_


@pytest.mark.parametrize("kill", [False, True])
def test_two_worker_processes_match_one_process(kill, sweep_case, target, tmp_path):
    estimator, marker, expected = sweep_case
    if kill:
        marker.touch()
    assert_same_table(run_sweep(estimator, GRID, target, n_jobs=2, store=tmp_path if kill else None).results_, expected)
    assert not marker.exists()


@pytest.mark.parametrize("backend", ["multiprocessing", "threading", "sequential"])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_every_local_backend_gives_the_same_results(backend, n_jobs, rows):
    grid = {"alpha": [1, 10]}
    with joblib.parallel_config(backend=backend):
        results = run_sweep(RidgeClassifier(), grid, rows, n_jobs=n_jobs).results_
    assert_same_table(results, run_sweep(RidgeClassifier(), grid, rows).results_)


def test_a_worker_process_keeps_its_device_across_rounds(rows, monkeypatch, tmp_path):
    class DeviceRecordingClassifier(RidgeClassifier):
        def fit(self, X, y):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            device = next(frame.f_locals["device"] for frame in frames if frame.f_code.co_name == "train")
            self.n_trainable_params_ = 10 * os.getpid() + int(device[-1])
            # Wait until both workers have a run, so that each claims a device in the first round.
            (tmp_path / str(os.getpid())).touch()
            deadline = time.monotonic() + 300
            while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            return super().fit(X, y)

    monkeypatch.setattr(_workers.Workers, "_get_devices", lambda *_: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(_workers.Workers, "get_auto_precision", lambda *_: "float32")
    # With one run in a round, any worker that gets it would find the first device free.
    grids = [{"alpha": [1, 2]}, *[{}] * 8]
    tables = [run_sweep(DeviceRecordingClassifier(), grid, rows).results_ for grid in grids]
    claims = {divmod(count, 10) for table in tables for count in table["n_trainable_params"]}
    assert len(claims) == len({pid for pid, _ in claims}) == len({device for _, device in claims}) == 2


BLOCKING_SWEEP_SCRIPT = """
import time
from sklearn.dummy import DummyClassifier
from skdd import DoubleDescentCurve

class BlockingClassifier(DummyClassifier):
    def fit(self, X, y):
        print("started", flush=True)
        time.sleep(600)

DoubleDescentCurve(BlockingClassifier(), {}, n_jobs=2).fit([[0]] * 10, [0, 1] * 5)
"""


def test_busy_and_idle_workers_exit_when_their_parent_is_killed():
    with psutil.Popen(
        [sys.executable, "-c", BLOCKING_SWEEP_SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        assert parent.stdout.readline() == b"started\n"
        children = parent.children(recursive=True)
        parent.kill()
        # The workers inherit the pipe, so it closes when the last one exits.
        has_exited = select.select([parent.stdout], [], [], 60)[0] and parent.stdout.read() == b""
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    assert has_exited and len(children) >= 2


LOCAL_SWEEP_SCRIPT = """
import sys
from sklearn.dummy import DummyClassifier
from skdd import DoubleDescentCurve

DoubleDescentCurve(DummyClassifier(), {}).fit([[0]] * 10, [0, 1] * 5)
print(sorted({"dask", "distributed"} & sys.modules.keys()))
"""


def test_local_sweep_does_not_import_dask():
    assert subprocess.check_output([sys.executable, "-c", LOCAL_SWEEP_SCRIPT], text=True) == "[]\n"


@pytest.mark.filterwarnings("default")
def test_dask_cluster_matches_one_process_and_resumes_from_checkpoints(sweep_case, target, tmp_path):
    distributed = pytest.importorskip("distributed")
    estimator, marker, expected = sweep_case
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(**options) as client, joblib.parallel_config(backend="dask"):
        assert_same_table(run_sweep(estimator, GRID, target).results_, expected)
        assert not client.list_datasets()
        assert all(client.run(lambda: threads._load_glibc() is not None).values()) or sys.platform != "linux"
        # A task trains for a multiple of its setup time, however short the interval between saves.
        client.run(lambda: vars(trainer).update(SAVE_EVERY_SECONDS=0, TRAINING_PER_SETUP=10**6))
        with distributed.get_task_stream() as stream:
            run_sweep(estimator, {"freeze_level": [7]}, target, store=tmp_path / "long")
        assert sum("_train_group" in task["key"] for task in stream.data) == 1
        # Every epoch now ends a task, so runs resume from checkpoints that this process relays.
        client.run(lambda: vars(trainer).update(SAVE_EVERY_SECONDS=0, TRAINING_PER_SETUP=0))
        marker.touch()
        assert_same_table(run_sweep(estimator, GRID, target, store=tmp_path).results_, expected)
        assert not marker.exists()
        # A run whose state cannot be checkpointed must not restart in every task.
        unrestorable = make_classifier("mlp", epochs=3, callbacks=[UnrestorableStateCallback()])
        assert run_sweep(unrestorable, {}, target, store=tmp_path / "unrestorable").n_runs_finished_ == 1
    assert_same_table(DoubleDescentCurve.load(tmp_path).results_, expected)
    assert len(list(tmp_path.glob("checkpoints/*-finished.safetensors"))) == 6
