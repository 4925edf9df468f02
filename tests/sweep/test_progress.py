"""Estimates of the remaining time, and the per-run seconds column, on a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_classifier, run_sweep
from torch.utils.flop_counter import FlopCounterMode

from skdd._training import cost, trainer
from skdd._training.cost import Cost
from skdd._training.run import Run
from skdd._utils import progress
from skdd.sweep._workers import EpochRange, _ProgressMonitor


@pytest.fixture
def measure_estimates(monkeypatch):
    """Fit on a clock that counts torch's floating-point operations. Returns the estimated and the actual total."""
    # The operation count has no per-layer overhead, so remove it from the cost model.
    for name in ("_PER_OUTPUT", "_PER_LAYER_AND_STEP"):
        monkeypatch.setattr(cost, name, 0)
    totals = []
    monkeypatch.setattr(
        progress.WeightedProgressBar, "advance", lambda _, count, done, left: totals.append(done + left)
    )

    def measure(train_size=64, val_size=2, **params):
        X, y = np.random.default_rng(0).random((train_size + val_size, 64)), np.arange(train_size + val_size) % 2
        source = make_classifier("mlp", epochs=0, width=params.pop("width", 64)).fit(X, y)
        estimator = make_classifier("mlp", source, head="new", **{"epochs": 8} | params)
        with FlopCounterMode(display=False) as counter:
            estimator.fit(X[:train_size], y[:train_size], X_val=X[train_size:], y_val=y[train_size:])
        return np.array([totals[-1], counter.get_total_flops()])

    return measure


@pytest.mark.parametrize(
    "params",
    [{"width": 256}, {"train_size": 256}, {"val_size": 1000}, {"val_size": 1000, "eval_every": 4}, {"level": 1}],
)
def test_estimated_cost_is_proportional_to_the_flop_count(params, measure_estimates):
    estimated_ratio, actual_ratio = measure_estimates(**params) / measure_estimates()
    assert not 0.7 < actual_ratio < 1.4
    assert estimated_ratio == pytest.approx(actual_ratio, rel=0.25)


def simulate_sweep(runs, setup_seconds, monkeypatch):
    """Simulate `runs` sequentially. Return the displayed and the actual remaining seconds after each epoch."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    ranges = [epoch_range for epoch_range, _ in runs]
    counts, displayed = np.zeros(len(runs), np.int64), {}
    total, done = sum(epochs.end for epochs in ranges), sum(epochs.start for epochs in ranges)
    with progress.WeightedProgressBar(total, True, "sweep", "epoch", done) as bar:
        monitor = _ProgressMonitor(bar, counts, [{index: epochs} for index, epochs in enumerate(ranges)], 1)
        for index, (epoch_range, get_epoch_seconds) in enumerate(runs):
            clock.now += setup_seconds
            for epoch in range(epoch_range.start + 1, epoch_range.end + 1):
                clock.now += get_epoch_seconds(epoch)
                counts[index] = epoch
                monitor.update_bar()
                if (remaining := bar.format_dict["left"]) != "?":
                    displayed[clock.now] = sum(int(part) * 60**i for i, part in enumerate(remaining.split(":")[::-1]))
    return np.array([(remaining, clock.now - time) for time, remaining in displayed.items() if clock.now - time > 30]).T


@pytest.mark.parametrize(
    ("runs", "setup_seconds"),
    [
        ([(EpochRange(Cost(1), 0, 1000), lambda _: 0.3)], 60),
        ([(EpochRange(Cost(1), start, 1000), lambda _: 0.3) for start in (700, 0)], 1),
        ([(EpochRange(Cost(30), 0, 100), lambda _: 9), (EpochRange(Cost(1), 0, 1000), lambda _: 0.4)], 1),
        ([(EpochRange(Cost(1), 0, 10), lambda _: 0.3)] * 40, 20),
        ([(EpochRange(Cost(1, 40, eval_every=10), 0, 1000), lambda epoch: 0.3 + 12 * (epoch % 10 == 0))], 1),
    ],
    ids=["long setup", "resumed", "unequal runs", "mostly setup", "sparse evaluations"],
)
def test_remaining_time_is_accurate_to_a_factor_of_two(runs, setup_seconds, monkeypatch):
    displayed, actual = simulate_sweep(runs, setup_seconds, monkeypatch)
    assert len(displayed) > 50 and (displayed / actual).min() >= 0.5 and (displayed / actual).max() <= 2


def test_progress_bar_of_a_resumed_sweep_starts_at_the_stored_epoch_count(rows, tmp_path, capsys):
    grid = {"lr": [1e-3, 1e-2]}
    curve = run_sweep(make_classifier("mlp", epochs=3), grid, rows, store=tmp_path)
    curve.set_params(estimator__epochs=5, verbose=True).fit(rows[0], rows[1], X_val=rows[2], y_val=rows[3])
    stderr = capsys.readouterr().err
    assert " 6/10 " in stderr and "10/10" in stderr and " 0/10 " not in stderr


def test_seconds_are_measured_per_run(source, target, monkeypatch):
    clock, train = SimpleNamespace(seconds=0.0), Run.train_batches
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))

    def train_with_delay(self, batches):
        clock.seconds += 5 - self.cache_level
        train(self, batches)

    monkeypatch.setattr(Run, "train_batches", train_with_delay)
    results = run_sweep(make_classifier("resnet18", source), {"freeze_level": [1, 4]}, target).results_
    assert results["seconds"].tolist() == [4, 4, 1, 1]
