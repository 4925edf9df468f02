"""Estimator factories, assertions and callbacks that the test directories share."""

from contextlib import contextmanager
from unittest import mock

import pandas as pd
import pytest
import torch
from skorch.callbacks import Callback

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._estimator.run_keys import _VerificationJob
from skdd._training.run import Run

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def make_classifier(backbone="resnet18", source=None, level=0, epochs=2, **settings):
    """Return a small `TransferClassifier` on the CPU, where results are reproducible bit for bit."""
    if source is None and isinstance(backbone, str) and "/" not in backbone:
        settings.setdefault("width", 16 if backbone in ("vit", "mlp") else 4)
    return TransferClassifier(
        backbone, source, level, epochs, **{"device": "cpu", "verbose": False, "lr": 1e-3} | settings
    )


def fit_estimator(estimator, data):
    X, y, X_val, y_val = data
    return estimator.fit(X, y, X_val=X_val, y_val=y_val)


def run_sweep(estimator, grid, data, **options):
    return fit_estimator(DoubleDescentCurve(estimator, grid, verbose=False, **options), data)


def assert_same_weights(actual, expected, atol=0.0):
    """Assert that two fitted estimators, or state dicts, have the same tensors to within `atol`."""
    actual, expected = (dict(getattr(model, "weights_", model)) for model in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def assert_weights_match_to_rounding(actual, expected):
    """Assert that 95% of the weights differ by less than 2e-4.

    Adam amplifies rounding noise to full-size updates for the few weights whose true gradient is zero.
    """
    actual, expected = (dict(getattr(model, "weights_", model)) for model in (actual, expected))
    differences = torch.cat([(actual[name] - expected[name]).abs().flatten().float() for name in actual])
    assert differences.quantile(0.95) < 2e-4


def assert_same_table(actual, expected):
    """Assert that two data frames are exactly equal, apart from the index and the `seconds` column."""
    actual, expected = (table.drop(columns="seconds").reset_index(drop=True) for table in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


@contextmanager
def call_before_each_epoch(function):
    """Call ``function(run)`` before each epoch of training, except in verification runs."""
    begin_epoch, measure = Run.begin_epoch, _VerificationJob.measure

    def call_and_begin(run):
        function(run)
        begin_epoch(run)

    def measure_without_patch(job):
        with mock.patch.object(Run, "begin_epoch", begin_epoch):
            return measure(job)

    with (
        mock.patch.object(Run, "begin_epoch", call_and_begin),
        mock.patch.object(_VerificationJob, "measure", measure_without_patch),
    ):
        yield


class InterruptCallback(Callback):
    """Raises KeyboardInterrupt at the start of epoch `InterruptCallback._epoch`. It is not part of the run key."""

    affects_results = False
    _epoch = None

    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == InterruptCallback._epoch:
            raise KeyboardInterrupt
