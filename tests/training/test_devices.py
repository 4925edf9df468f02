"""The selection of device, precision and memory budget, on mocked hardware."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import torch
from helpers import fit_estimator, make_classifier, run_sweep
from hypothesis import example, given
from hypothesis import strategies as st

from skdd._training import cost, devices
from skdd._training.cuda_graphs import SyncGuard
from skdd._training.run import Run
from skdd.sweep import _runners, _workers

CUDA = torch.device("cuda", 0)


@pytest.fixture
def mock_gpus(monkeypatch):
    """A function that mocks one GPU per compute capability, and a torch build for Turing and later."""

    def set_capabilities(*capabilities):
        cuda_functions = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "current_device": lambda: 0,
            "get_device_capability": lambda device: capabilities[getattr(device, "index", device)],
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"],
        }
        for name, function in cuda_functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        devices._has_kernels.cache_clear()

    return set_capabilities


@pytest.mark.parametrize(
    ("capabilities", "expected_device"),
    [([(7, 0)], "cpu"), ([(6, 0), (8, 9)], "cuda:1"), ([(7, 5)], "cuda:0"), ([(10, 0)], "cpu"), ([(13, 0)], "cuda:0")],
)
def test_auto_device_skips_a_gpu_that_torch_has_no_kernels_for(capabilities, expected_device, mock_gpus, capsys):
    mock_gpus(*capabilities)
    assert str(devices.resolve_device("auto")) == expected_device
    assert ("compute capability" in capsys.readouterr().err) == (expected_device != "cuda:0")


def test_sweep_threads_get_distinct_gpus_and_one_precision(mock_gpus, rows, monkeypatch):
    mock_gpus((8, 0), (7, 5))
    barrier, assignments = threading.Barrier(2, timeout=60), []

    def record_device(self, runs, device, stop_at_first_save):
        assignments.append((device, runs[0].resolved.precision))
        barrier.wait()
        self.fail(runs[0], RuntimeError("not trained"))

    monkeypatch.setattr(_runners.NetworkRunner, "_train", record_device)
    with joblib.parallel_config(backend="threading"), pytest.raises(ValueError, match="not trained"):
        run_sweep(make_classifier("mlp", device="auto"), {"lr": [0.1, 0.01]}, rows)
    # The second GPU does not support bf16, and all runs of a sweep use the same precision.
    assert sorted(assignments) == [("cuda:0", "float32"), ("cuda:1", "float32")]


def test_replacement_worker_claims_the_released_device(tmp_path):
    device_names, claim_device = ("cuda:0", "cuda:1"), _workers._claim_device.__wrapped__
    claims = [claim_device(device_names, tmp_path, 0) for _ in device_names]
    assert [device for device, _ in claims] == list(device_names)
    claims[0][1].release()
    assert claim_device(device_names, tmp_path, 0)[0] == "cuda:0"


@pytest.mark.parametrize(
    "expression", ["x.sum().item()", "bool(x[0])", "x[x > 0]", "x.nonzero()", "x.cpu()", "x.new_ones(2).copy_(host)"]
)
def test_sync_guard_rejects_synchronization_only_on_the_calling_thread(expression):
    # The meta device simulates a GPU.
    variables = {"x": torch.ones(2, device="meta"), "host": torch.ones(2)}
    with SyncGuard("meta"):
        with pytest.raises(RuntimeError, match="synchronizes the host"):
            eval(expression, variables)
        assert eval("x[x.long()].double().shape, host.sum().item()", variables) == ((2,), 2)
        with ThreadPoolExecutor(1) as pool:
            assert "synchronizes the host" not in str(pool.submit(eval, expression, variables).exception())


MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
PRECISION_OWNERS = [torch.backends, MATMUL, torch.backends.mkldnn.matmul, CUDNN.conv, CUDNN.rnn]
PRECISION_SETTERS = [
    *(partial(torch.set_float32_matmul_precision, name) for name in ("highest", "high", "medium")),
    *(partial(setattr, owner, "allow_tf32", value) for owner in (MATMUL, CUDNN) for value in (False, True)),
    *(partial(setattr, owner, "fp32_precision", name) for owner in PRECISION_OWNERS for name in ("tf32", "ieee")),
]


def get_precision_flags():
    """Return every precision flag, with RuntimeError for a legacy flag that conflicts with the per-operation flags."""
    flags = [owner.fp32_precision for owner in PRECISION_OWNERS]
    for get_flag in (torch.get_float32_matmul_precision, lambda: MATMUL.allow_tf32, lambda: CUDNN.allow_tf32):
        try:
            flags.append(get_flag())
        except RuntimeError:
            flags.append(RuntimeError)
    return flags


@given(st.lists(st.sampled_from(PRECISION_SETTERS), max_size=4))
@example([PRECISION_SETTERS[2]])
def test_any_combination_of_precision_flags_is_restored(setters):
    try:
        for set_flag in setters:
            set_flag()
        expected = get_precision_flags()
        with devices.use_deterministic_kernels(CUDA):
            assert "tf32" not in [owner.fp32_precision for owner in (MATMUL, CUDNN.conv, CUDNN.rnn)]
            assert RuntimeError in expected or RuntimeError not in get_precision_flags()
        assert get_precision_flags() == expected
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner in PRECISION_OWNERS:
            owner.fp32_precision = "none"
        CUDNN.allow_tf32 = True


def test_memory_budget_is_divided_by_the_worker_count(rows, monkeypatch):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    monkeypatch.setattr(devices, "_read_memory_limit", lambda: 2**40)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    budgets, create_budget = [], devices.MemoryBudget.from_free_memory
    monkeypatch.setattr(
        devices.MemoryBudget,
        "from_free_memory",
        lambda device: budgets.append(create_budget(device)) or create_budget(device),
    )
    fit_estimator(make_classifier("mlp"), rows)
    with joblib.parallel_config(backend="threading"):
        run_sweep(make_classifier("mlp"), {"lr": [0.1, 0.01]}, rows, n_jobs=2)
    assert [budget.available_bytes for budget in budgets] == [2**29, 2**28, 2**28]


def test_deterministic_kernels_disable_tf32_and_cudnn_benchmark_and_restore_them(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)

    def get_cudnn_flags():
        return cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, cudnn.conv.fp32_precision

    original_flags = get_cudnn_flags()
    with devices.use_deterministic_kernels(CUDA):
        with devices.use_deterministic_kernels(CUDA):
            pass
        assert get_cudnn_flags() == (False, True, False, "ieee")
    assert get_cudnn_flags() == original_flags == (True, False, True, "tf32")


@pytest.mark.parametrize("limit_source", ["memory.max", "memory/memory.limit_in_bytes", "slurm"])
def test_cache_budget_respects_the_job_memory_limit(limit_source, monkeypatch, tmp_path):
    def count_reservations():
        budget = devices.MemoryBudget.from_cache_sizes(["auto"], torch.device("cpu"), 1)
        return sum(budget.try_reserve(100 * 2**20) for _ in range(10))

    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    monkeypatch.setattr(devices.psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=2**30))
    monkeypatch.setattr(devices, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    assert count_reservations() == 10
    if limit_source == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    else:
        (tmp_path / limit_source).write_text(f"{2**31}\n")
    assert count_reservations() == 3


def test_activation_bytes_exclude_the_stages_below_cache_level(monkeypatch):
    X, y, bytes_by_level = np.zeros((2, 224, 224, 3), np.uint8), [0, 1], {}
    monkeypatch.setattr(
        Run, "end_training", lambda run: bytes_by_level.update({run.cache_level: cost.measure_activation_bytes(run)[0]})
    )
    source = make_classifier("torchvision/resnet18", epochs=0, precision="float32").fit(X, y)
    for level in (4, 5):
        make_classifier("torchvision/resnet18", source, level, 0, precision="float32").fit(X, y)
    assert (
        20e6 < bytes_by_level[0] < 26e6
        and bytes_by_level[4] < bytes_by_level[0] / 10
        and bytes_by_level[5] < bytes_by_level[4] / 5
    )


@pytest.fixture
def precisions(monkeypatch):
    """The precision of each run that begins, on a mocked CPU that uses bf16 from ResNet-18 at width=4 upward."""
    monkeypatch.setattr(devices, "has_cpu_bf16", lambda: True)
    monkeypatch.setattr(devices, "_MIN_MACS_FOR_BF16", 1e5)
    run_precisions, begin = [], Run.begin_training
    monkeypatch.setattr(
        Run, "begin_training", lambda run: (run_precisions.append(run.spec.resolved.precision), begin(run))
    )
    return run_precisions


class Float32OnlyModule(torch.nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[1](x.flatten(1) / abs(x.detach().numpy()).max())


def test_auto_precision_on_a_bf16_cpu_is_bf16_only_for_large_compatible_networks(target, rows, precisions):
    run_sweep(make_classifier(epochs=1), {"width": [4, 2]}, target)
    assert sorted(precisions) == ["bf16", "float32"]
    precisions.clear()
    layers = torch.nn.Conv2d(3, 128, 3), torch.nn.Linear(128 * 36, 5)
    make_classifier(torch.nn.Sequential(layers[0], torch.nn.Flatten(), layers[1]), epochs=1).fit(*target[:2])
    make_classifier(Float32OnlyModule(*layers), epochs=1).fit(*target[:2])
    make_classifier("mlp", width=512, epochs=1).fit(*rows[:2])
    assert precisions == ["bf16", "float32", "float32"]


@pytest.mark.parametrize("initial_precision", ["auto", "float32"])
def test_store_created_without_bf16_support_continues_in_float32(
    initial_precision, target, precisions, monkeypatch, tmp_path
):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "has_cpu_bf16", lambda: False)
        run_sweep(make_classifier(epochs=1, precision=initial_precision), {"lr": [0.01]}, target, store=tmp_path)
    assert run_sweep(make_classifier(epochs=1), {"lr": [0.01, 0.02]}, target, store=tmp_path).n_runs_trained_ == 1
    assert precisions == ["float32", "float32"]


def test_store_created_with_bf16_support_continues_in_bf16(target, precisions, monkeypatch, tmp_path):
    run_sweep(make_classifier(epochs=1), {"width": [4, 2]}, target, store=tmp_path)
    monkeypatch.setattr(devices, "has_cpu_bf16", lambda: False)
    assert run_sweep(make_classifier(epochs=1), {"width": [4, 2, 5]}, target, store=tmp_path).n_runs_trained_ == 1
    assert precisions[-1] == "bf16"


def test_predict_uses_float32_for_few_images_and_bf16_for_many(source, digits, precisions, monkeypatch):
    X = digits[0][:100]
    float32_probabilities = source.predict_proba(X)
    monkeypatch.setattr("skdd._training.cpu.fusion._MIN_PIXELS", 100 * 8 * 8)
    np.testing.assert_allclose(source.predict_proba(X[:99]), float32_probabilities[:99], atol=1e-6)
    assert 1e-4 < np.abs(source.predict_proba(X) - float32_probabilities).max() < 0.1
