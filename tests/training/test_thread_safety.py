"""Other threads are unaffected by skdd, and skdd is unaffected by the calling thread's torch modes."""

import copy
import math
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from scipy import stats
from skorch.callbacks import Callback, EarlyStopping, LRScheduler
from torch import nn

from skdd import TransferClassifier, TransferClassifierCV
from skdd._training.cpu import fusion

# ruff: noqa: NPY002


@pytest.fixture(autouse=True)
def always_fuse(monkeypatch):
    for name in ("_MIN_MACS_PER_LAYER", "_MIN_SAMPLES", "_MIN_PIXELS"):
        monkeypatch.setattr(fusion, name, 1)


@contextmanager
def interleave(function, module_type=nn.Module):
    """Call `function` in another thread at each `forward` call of the calling thread. Yields the results."""
    results = []
    with ThreadPoolExecutor(1) as pool:

        def on_event(frame, event, _):
            is_forward = event == "call" and frame.f_code.co_name == "forward"
            if is_forward and isinstance(frame.f_locals.get("self"), module_type):
                results.append(pool.submit(function))
                results[-1].exception()

        sys.setprofile(on_event)
        try:
            yield results
        finally:
            sys.setprofile(None)
    results[:] = [future.result() for future in results]
    assert results


class ConvNet(nn.Module):
    def __init__(self, sample_noise=None):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.dropout = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.1)
        self.head, self.sample_noise = nn.Linear(4, 5), sample_noise

    def forward(self, x):
        x = self.dropout(self.norm(self.conv(x))).flatten(2)
        x = x.sum(2) / math.sqrt(x.shape[2])
        return self.head(x + self.sample_noise() if self.training and self.sample_noise else x)


def test_tracing_does_not_affect_modules_or_math_in_another_thread(target):
    other_module, x, sqrt = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2), math.sqrt

    def is_unaffected():
        return (
            type(other_module(x)) is torch.Tensor and type(other_module[0].bias) is nn.Parameter and math.sqrt is sqrt
        )

    with interleave(is_unaffected, ConvNet) as results:
        fit_estimator(make_classifier(ConvNet(), level=1), target).predict(target[2])
    assert all(results)


def test_another_thread_can_call_and_copy_the_module_that_predict_traces(target):
    model, x = fit_estimator(make_classifier(ConvNet()), target), torch.rand(1, 3, 8, 8)
    expected = model.module_(x)

    def call_copies():
        copies = copy.deepcopy(model.module_), pickle.loads(pickle.dumps(model.module_))
        return [module(x) for module in (model.module_, *copies)]

    with interleave(call_copies, ConvNet) as results:
        model.predict(target[2])
    assert all(torch.equal(output, expected) for outputs in results for output in outputs)
    assert isinstance(fusion.fuse_stages([model.module_], x, False)[0], fusion.FusedStage)


class LocalRngCallback(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("noise", random.Random(0).uniform(0, 1) + np.random.RandomState(0).rand())


TASKS = {
    "built-in": lambda data: fit_estimator(
        make_classifier("mlp", callbacks=[LRScheduler("StepLR", step_size=1), EarlyStopping()]), data
    ),
    "torchvision": lambda data: fit_estimator(
        make_classifier("torchvision/squeezenet1_1", epochs=1, input_size=32), data
    ),
    "module": lambda data: fit_estimator(
        make_classifier(ConvNet(), level=1, callbacks=[LocalRngCallback()]), data
    ).predict(data[2]),
    "sweep": lambda data: run_sweep(make_classifier(ConvNet()), {"freeze_level": [0, 1]}, data),
    "cv": lambda data: TransferClassifierCV(ConvNet(), max_epochs=1, time_limit=0, verbose=False).fit(*data[:2]),
}


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_global_rng_sequences_in_another_thread_are_unaffected(task, target):
    random.seed(5)
    np.random.seed(5)
    with interleave(lambda: (random.random(), np.random.rand())) as results:
        task(target)
    python_rng, numpy_rng = random.Random(5), np.random.RandomState(5)
    assert results == [(python_rng.random(), numpy_rng.rand()) for _ in results]


@pytest.mark.parametrize("backbone", ["resnet18", ConvNet])
def test_predict_does_not_use_the_default_torch_generator(backbone, target):
    model = fit_estimator(make_classifier(backbone() if callable(backbone) else backbone, epochs=0), target)
    generator = torch.Generator().set_state(torch.get_rng_state())
    with interleave(lambda: torch.rand(()).item()) as results:
        model.predict(target[2])
    assert results == [torch.rand((), generator=generator).item() for _ in results]


def test_sampling_in_another_thread_does_not_change_a_fit(target):
    expected = fit_estimator(make_classifier(ConvNet(), level=1), target)
    with interleave(lambda: (random.random(), np.random.rand())):
        assert_same_weights(fit_estimator(make_classifier(ConvNet(), level=1), target), expected)


SAMPLERS = {
    "random": lambda: random.random(),
    "random.uniform": lambda: random.uniform(0, 1),
    "np.random.rand": lambda: np.random.rand(),
    "np.random.sample": lambda: np.random.sample(),
    "unpacked arguments": lambda: np.random.uniform(*[0, 1], **{"size": None}),
    "partial": lambda: partial(np.random.uniform, 0)(1),
    "shared call site": lambda: sum(sample() for sample in (float, np.random.rand)),
    "scipy": lambda: stats.norm.rvs(random_state=0) + stats.norm.rvs(),
}


class DelayedSamplingCallback(Callback):
    def __init__(self, sample):
        self.sample = sample

    def on_epoch_end(self, net, **kwargs):
        net.history.record("noise", self.sample() if len(net.history) > 1 else 0)


@pytest.mark.parametrize("sample", SAMPLERS.values(), ids=SAMPLERS)
def test_sampling_that_starts_in_a_later_epoch_is_seeded_by_random_state(sample, rows):
    def get_global_state():
        return pickle.dumps((random.getstate(), np.random.get_state()))

    def get_noise(random_state):
        random.seed()
        np.random.seed()
        state = get_global_state()
        model = fit_estimator(
            make_classifier("mlp", epochs=3, callbacks=[DelayedSamplingCallback(sample)], random_state=random_state),
            rows,
        )
        assert get_global_state() == state
        return model.net_.history[1:, "noise"]

    noise = get_noise(0)
    assert noise == get_noise(0) != get_noise(1) and noise[0] != noise[1]
    assert "skdd" not in map(sys.monitoring.get_tool, range(6))


def test_sampling_is_seeded_when_all_monitoring_tool_ids_are_in_use(target):
    expected = fit_estimator(make_classifier(ConvNet(SAMPLERS["np.random.rand"])), target)
    with ExitStack() as stack:
        for tool_id in (i for i in range(6) if sys.monitoring.get_tool(i) is None):
            sys.monitoring.use_tool_id(tool_id, "other")
            stack.callback(sys.monitoring.free_tool_id, tool_id)
        assert_same_weights(fit_estimator(make_classifier(ConvNet(SAMPLERS["np.random.rand"])), target), expected)


def test_import_leaves_the_environment_unchanged_and_limits_the_spin_count():
    script = (
        "import os; env = dict(os.environ); import skdd; assert os.environ == env; skdd.StopTraining; print(os.environ)"
    )
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name} | {"OMP_DISPLAY_ENV": "verbose"}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert "GOMP_SPINCOUNT" not in result.stdout
    assert sys.platform != "linux" or "GOMP_SPINCOUNT = '10000'" in result.stderr


@contextmanager
def remove_stderr():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        yield


@pytest.mark.parametrize(
    "enter_mode", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu"), remove_stderr]
)
def test_results_do_not_depend_on_the_callers_mode(enter_mode, target, tmp_path):
    def compute_results(directory):
        module = ConvNet()
        source = fit_estimator(make_classifier(module, epochs=1, verbose=True), target)
        source.save(directory / "model.safetensors")
        loaded = TransferClassifier.load(directory / "model.safetensors", backbone=module)
        curve = run_sweep(
            make_classifier(module, source, epochs=1), {"freeze_level": [0.5, 1]}, target, store=directory / "runs"
        )
        model = TransferClassifierCV(module, source, max_epochs=1, time_limit=0, verbose=True).fit(*target[:2])
        resumed = fit_estimator(source.set_params(warm_start=True, epochs=2), target)
        outputs = [estimator.predict_proba(target[2]) for estimator in (loaded, model, resumed)]
        return curve.results_, [*outputs, loaded.features(target[2])]

    expected_table, expected_outputs = compute_results(tmp_path / "expected")
    with enter_mode():
        table, outputs = compute_results(tmp_path / "actual")
    assert_same_table(table, expected_table)
    np.testing.assert_equal(outputs, expected_outputs)
