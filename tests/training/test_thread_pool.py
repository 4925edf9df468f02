"""Training a sweep's runs concurrently in a thread pool."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers import InterruptCallback, assert_same_table, fit_estimator, make_classifier, run_sweep
from skorch.callbacks import LRScheduler
from torch import nn
from torchvision.ops import StochasticDepth

from skdd._training.cpu import fusion, threads
from skdd._training.run import Run
from skdd._utils.rng import may_draw

FREEZE_LEVEL_GRID = {"freeze_level": [0, 1, 2.5, 4]}


@pytest.fixture
def training_threads(monkeypatch):
    """The set of (is the main thread, torch's thread count) over all calls of `Run.train_batches`.

    torch gets two threads, and every run counts as compute-bound.
    """
    monkeypatch.setattr(threads, "_MIN_COMPUTE_BOUND_MACS", 1)
    monkeypatch.setattr(fusion, "_MIN_MACS_PER_LAYER", 1)
    thread_states, train = set(), Run.train_batches

    def record_and_train(self, batch_group):
        thread_states.add((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        train(self, batch_group)

    monkeypatch.setattr(Run, "train_batches", record_and_train)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield thread_states
    torch.set_num_threads(original_thread_count)


def build_stochastic_module():
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), StochasticDepth(0.3, "row"), nn.Dropout2d(0.2)) for _ in "abc"
    ]
    return nn.Sequential(nn.Conv2d(3, 4, 1), *blocks, nn.Flatten(), nn.Linear(256, 5))


@pytest.mark.parametrize("backbone", ["resnet18", "vit", build_stochastic_module])
def test_concurrent_runs_match_single_threaded_runs(backbone, target, training_threads):
    backbone = backbone() if callable(backbone) else backbone
    source = make_classifier(backbone, epochs=0).fit(*target[:2])
    estimator = make_classifier(backbone, source, augment="crop", callbacks=[LRScheduler("ExponentialLR", gamma=0.5)])
    rng_state = torch.get_rng_state()
    concurrent_results = run_sweep(estimator, FREEZE_LEVEL_GRID, target).results_
    assert training_threads == {(False, 1)} and torch.equal(rng_state, torch.get_rng_state())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("skdd")]
    new_thread_counts = []
    (thread := threading.Thread(target=lambda: new_thread_counts.append(torch.get_num_threads()))).start()
    thread.join()
    assert new_thread_counts == [2] == [torch.get_num_threads()]
    torch.set_num_threads(1)
    assert_same_table(concurrent_results, run_sweep(estimator, FREEZE_LEVEL_GRID, target).results_)


def test_extending_a_stored_sweep_by_one_run_keeps_the_thread_allocation(source, target, training_threads, tmp_path):
    estimator, grid = make_classifier("resnet18", source), {"freeze_level": [1, 2, 3, 4, 0]}
    run_sweep(estimator, {"freeze_level": [1, 2, 3, 4]}, target, store=tmp_path)
    extended = run_sweep(estimator, grid, target, store=tmp_path)
    assert extended.n_runs_trained_ == 1 and training_threads == {(False, 1)}
    assert_same_table(extended.results_, run_sweep(estimator, grid, target).results_)


def test_n_jobs_1_matches_fit_on_the_calling_thread(source, target, training_threads):
    estimator = make_classifier("resnet18", source)
    results = run_sweep(estimator, FREEZE_LEVEL_GRID, target, n_jobs=1).results_
    expected = fit_estimator(estimator, target).history_
    assert training_threads == {(True, 2)}
    assert_same_table(results.loc[results["freeze_level"] == 0, expected.columns], expected)


class UserDefinedSequential(nn.Sequential):
    pass


def test_user_defined_module_trains_on_the_calling_thread(target, training_threads):
    run_sweep(
        make_classifier(UserDefinedSequential(*build_stochastic_module())), {"lr": [1e-4, 2e-4, 3e-4, 4e-4]}, target
    )
    assert training_threads == {(True, 2)}


def test_failure_in_a_worker_thread_affects_only_its_run(source, target, training_threads, monkeypatch):
    train = Run.train_batches
    monkeypatch.setattr(
        Run, "train_batches", lambda self, batch_group: 1 / 0 if self.cache_level == 1 else train(self, batch_group)
    )
    with pytest.warns(match="1 of 4 runs failed.*ZeroDivisionError"):
        curve = run_sweep(make_classifier("resnet18", source), FREEZE_LEVEL_GRID, target)
    assert curve.results_.groupby("freeze_level")["val_error"].count().tolist() == [2, 0, 2, 2]


def test_keyboard_interrupt_shuts_down_the_worker_threads(source, target, training_threads, monkeypatch):
    monkeypatch.setattr(InterruptCallback, "_epoch", 2)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(make_classifier("resnet18", source, callbacks=[InterruptCallback()]), FREEZE_LEVEL_GRID, target)
    assert training_threads == {(False, 1)}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("skdd")]


def test_may_draw_detects_every_random_torch_operation():
    public_names = {
        name for namespace in (torch, torch.Tensor, nn.functional) for name in dir(namespace) if name[0] != "_"
    }
    packets = {
        name: getattr(torch.ops.aten, name)
        for name in public_names
        if hasattr(getattr(torch.ops.aten, name, None), "overloads")
    }
    random_names = {
        name
        for name, packet in packets.items()
        if any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in packet.overloads())
    }
    assert "bernoulli_" in random_names and not [
        name for name in random_names if not may_draw(SimpleNamespace(__name__=name), (), {"dropout_p": 0.5})
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU OpenMP only on Linux")
@pytest.mark.parametrize(
    ("variables", "spin_count"), [({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_user_openmp_wait_settings_are_preserved(variables, spin_count):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name} | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", "from skdd._utils.processes import import_torch; import_torch()"]
    stderr = subprocess.run(command, env=env | variables, capture_output=True, text=True, check=True).stderr
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in stderr


def test_default_thread_count_for_new_threads_is_preserved(source, target, training_threads):
    def call_in_new_thread(function, *args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    call_in_new_thread(torch.set_num_threads, 3)
    run_sweep(make_classifier("resnet18", source, epochs=1), FREEZE_LEVEL_GRID, target)
    assert training_threads == {(False, 1)} and call_in_new_thread(torch.get_num_threads) == 3
