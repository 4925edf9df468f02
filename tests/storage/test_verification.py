"""Before a stored run is reused, its external code is executed and the outputs are compared with a stored record."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_table, fit_estimator, make_classifier, run_sweep
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import Callback, Checkpoint
from torch import nn

from skdd import TransferClassifierCV, locate_threshold
from skdd._utils.io import add_checksum, verify_checksum


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_factor():
    return float(Path("factor.txt").read_text())


def write_factor(factor):
    Path("factor.txt").write_text(str(factor))


class ScaledNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(192, 8), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.hidden(x).tanh() * read_factor())


class ScaledGradient(ScaledNetwork):
    def forward(self, x):
        x = self.hidden(x)
        return self.head(x.detach() + (x - x.detach()) * read_factor())


class RateDecay(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.optimizer_.param_groups[0]["lr"] *= read_factor()


class ScaledMetric(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("metric", read_factor())
        net.history.record("timestamp", time.perf_counter() % 1)


def make_sgd(groups, lr):
    return torch.optim.SGD(groups, lr, momentum=read_factor() / 2)


def scale_features(X):
    return X ** read_factor()


def score_scaled(estimator, X, y):
    return read_factor() * np.mean(estimator.predict(X) == y)


def build_module(module_class):
    torch.manual_seed(0)
    return module_class()


# Each factory returns an estimator and sweep options, one of which reads factor.txt.
FILE_READING_CASES = {
    "module": lambda: (make_classifier(build_module(ScaledNetwork)), {}),
    "gradient": lambda: (make_classifier(build_module(ScaledGradient), optimizer="sgd"), {}),
    "optimizer": lambda: (make_classifier("mlp", optimizer=make_sgd), {}),
    "callback": lambda: (make_classifier("mlp", callbacks=[RateDecay()]), {}),
    "callback factory": lambda: (make_classifier("mlp", callbacks=[RateDecay]), {}),
    "recorded metric": lambda: (make_classifier("mlp", callbacks=[ScaledMetric()]), {}),
    "pipeline step": lambda: (make_pipeline(FunctionTransformer(scale_features), make_classifier("mlp")), {}),
    "other estimator": lambda: (make_pipeline(FunctionTransformer(scale_features), RidgeClassifier()), {}),
    "scorer": lambda: (make_classifier("mlp"), {"scoring": score_scaled}),
    "scorer of another estimator": lambda: (RidgeClassifier(), {"scoring": score_scaled}),
}


@pytest.mark.parametrize("make_case", FILE_READING_CASES.values(), ids=FILE_READING_CASES)
def test_changed_file_retrains_and_reverting_it_reuses_the_run(make_case, rows, capsys):
    counts, messages = [], []
    for factor in (1.0, 1.0, 0.9, 1.0):
        write_factor(factor)
        estimator, options = make_case()
        counts.append(run_sweep(estimator, {}, rows, store="runs", **options).n_runs_trained_)
        messages.append(capsys.readouterr().err)
    assert counts == [1, 0, 1, 0]
    assert ["computes other values" in message for message in messages] == [False, False, True, False]


def test_checkpoint_is_resumed_only_after_verification(rows, epochs_trained):
    for factor, epochs in ((1.0, 2), (1.0, 3), (0.9, 4)):
        write_factor(factor)
        fit_estimator(make_classifier("mlp", epochs=epochs, optimizer=make_sgd, checkpoint="checkpoints"), rows)
    assert epochs_trained == [0, 1, 2, 0, 1, 2, 3]


DROP_EPOCH = 5
OPTIONS = {"factor": 0.1, "unused": 0}
RECORDED_EPOCHS = []


class DelayedRateDrop(Callback):
    def on_epoch_end(self, net, **kwargs):
        RECORDED_EPOCHS.append(len(net.history))
        if len(net.history) == DROP_EPOCH:
            net.optimizer_.param_groups[0]["lr"] *= OPTIONS["factor"]


def test_globals_that_are_read_after_the_first_epochs_are_in_the_key(rows, monkeypatch):
    def count_trained():
        return run_sweep(
            make_classifier("mlp", epochs=7, callbacks=[DelayedRateDrop()]), {}, rows, store="runs"
        ).n_runs_trained_

    assert count_trained() == 1
    monkeypatch.setitem(OPTIONS, "unused", 1)
    assert count_trained() == 0
    monkeypatch.setitem(OPTIONS, "factor", 0.5)
    assert count_trained() == 1
    monkeypatch.setattr(sys.modules[__name__], "DROP_EPOCH", 6)
    assert count_trained() == 1


def test_verification_does_not_modify_globals_or_skorch_checkpoints(rows):
    RECORDED_EPOCHS.clear()
    callbacks = [DelayedRateDrop(), Checkpoint(monitor=None, dirname="weights")]
    for epochs in (4, 6):
        run_sweep(make_classifier("mlp", epochs=epochs, callbacks=callbacks), {}, rows, store="runs")
    expected = Path("weights/params.pt").read_bytes()
    assert run_sweep(make_classifier("mlp", epochs=6, callbacks=callbacks), {}, rows, store="runs").n_runs_trained_ == 0
    assert RECORDED_EPOCHS == [1, 2, 3, 4, 5, 6]
    assert Path("weights/params.pt").read_bytes() == expected


class FileLogger(Callback):
    affects_results = False

    def on_epoch_end(self, net, **kwargs):
        with Path("log.txt").open("a") as file:
            print(len(net.history), file=file)


def test_callback_with_affects_results_false_is_not_keyed_or_verified(rows):
    run_sweep(make_classifier("mlp"), {}, rows, store="runs")
    run_sweep(make_classifier("mlp", epochs=3, callbacks=[FileLogger()]), {}, rows, store="runs")
    assert Path("log.txt").read_text() == "3\n"


class LoggingRidge(ClassifierMixin, BaseEstimator):
    def __init__(self, alpha=1.0):
        self.alpha = alpha

    def fit(self, X, y):
        with Path("fits.txt").open("a") as file:
            print(len(X), file=file)
        self.model_ = RidgeClassifier(self.alpha).fit(X, y)
        self.classes_ = self.model_.classes_
        return self

    def predict(self, X):
        return self.model_.predict(X)


def test_one_small_fit_verifies_a_numeric_grid(rows):
    run_sweep(LoggingRidge(), {"alpha": [0.1, 1.0, 10.0]}, rows, store="runs", repeats=2)
    Path("fits.txt").unlink()
    assert run_sweep(LoggingRidge(), {"alpha": [10.0, 1.0]}, rows, store="runs", repeats=2).n_runs_trained_ == 0
    assert Path("fits.txt").read_text() == "64\n"


def test_verification_uses_more_samples_if_the_estimator_requires_them(rows, capsys):
    estimator = make_pipeline(PCA(68), RidgeClassifier())
    assert [run_sweep(estimator, {}, rows, store="runs").n_runs_trained_ for _ in range(2)] == [1, 0]
    assert not capsys.readouterr().err


def load_arrays(table):
    return np.stack([np.load(path) for path in table["file"]])


def load_arrays_by_id(ids):
    return np.stack([np.load(f"{sample_id}.npy") for sample_id in ids[:, 0]])


@pytest.mark.parametrize("load", [load_arrays, load_arrays_by_id])
def test_one_changed_sample_file_retrains(load, rows):
    X, y = rows[:2]
    for sample_id, sample in enumerate(X):
        np.save(f"{sample_id}.npy", sample)
    ids = np.arange(len(X))[:, None]
    samples = pd.DataFrame({"file": [f"{n}.npy" for n in ids[:, 0]], "age": 1}) if load is load_arrays else ids
    estimator, data = make_pipeline(FunctionTransformer(load), RidgeClassifier()), (samples, y, None, None)
    assert [run_sweep(estimator, {}, data, store="runs").n_runs_trained_ for _ in range(2)] == [1, 0]
    np.save("69.npy", 1 - X[69])
    assert run_sweep(estimator, {}, data, store="runs").n_runs_trained_ == 1


def test_verification_record_tolerates_rounding_differences(rows):
    write_factor(1.0)
    estimator = make_classifier(build_module(ScaledNetwork))
    expected = run_sweep(estimator, {}, rows, store="runs").results_
    (path,) = Path("runs").glob("verification/*/*.json")
    record = verify_checksum(json.loads(path.read_text()))
    vectors = {name: (np.array(vector) * (1 + 1e-5)).tolist() for name, vector in record["vectors"].items()}
    path.write_text(json.dumps(add_checksum(record | {"vectors": vectors})))
    rerun = run_sweep(estimator, {}, rows, store="runs")
    assert rerun.n_runs_trained_ == 0
    assert_same_table(rerun.results_, expected)


class RateAssertionCallback(Callback):
    def on_train_begin(self, net, **kwargs):
        assert net.lr == 0.5


def test_runs_that_cannot_be_verified_are_not_reused(rows, capsys):
    estimator = make_classifier("mlp", lr=0.5, callbacks=[RateAssertionCallback()])
    assert [run_sweep(estimator, {}, rows, store="runs").n_runs_trained_ for _ in range(2)] == [1, 1]
    assert "not reused" in capsys.readouterr().err


def test_edited_model_configuration_retrains(target):
    def count_trained(head_count):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        torch.manual_seed(0)
        config = transformers.ViTConfig(num_attention_heads=head_count, **sizes)
        transformers.ViTForImageClassification(config).save_pretrained("vit")
        transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
        return run_sweep(
            make_classifier("transformers/vit", "pretrained", epochs=1), {}, target, store="runs"
        ).n_runs_trained_

    transformers = pytest.importorskip("transformers")
    assert [count_trained(head_count) for head_count in (2, 2, 4)] == [1, 0, 1]


def test_changed_library_retrains_and_recomputes_stored_features(target, monkeypatch):
    timm = pytest.importorskip("timm")
    source, options = (
        timm.create_model("test_resnet").state_dict(),
        {"input_size": 16, "device": "cpu", "verbose": False},
    )

    def fit_sweep_and_probe(store):
        curve = run_sweep(make_classifier("timm/test_resnet", source, epochs=1, **options), {}, target, store=store)
        probe = TransferClassifierCV("timm/test_resnet", source, time_limit=0, store=store, **options).fit(*target[:2])
        return curve.n_runs_trained_, probe.predict_proba(target[2])

    assert [fit_sweep_and_probe("runs")[0] for _ in range(2)] == [1, 0]
    forward = timm.models.resnet.BasicBlock.forward
    monkeypatch.setattr(timm.models.resnet.BasicBlock, "forward", lambda block, x: forward(block, x).tanh())
    trained_count, probabilities = fit_sweep_and_probe("runs")
    assert trained_count == 1
    np.testing.assert_allclose(probabilities, fit_sweep_and_probe(None)[1], atol=1e-5)


def test_unrelated_sweep_json_is_not_overwritten(rows):
    Path("sweep.json").write_text('{"method": "grid"}')
    with pytest.raises(ValueError, match="is not a store"):
        run_sweep(make_classifier("mlp"), {}, rows, store=".")
    assert Path("sweep.json").read_text() == '{"method": "grid"}'


def test_threshold_search_reuses_sweep_runs_only_with_the_same_scoring_parameter(rows):
    options = {"param_name": "train_size", "param_range": [35, 70], "store": "runs", "verbose": False}
    stored = run_sweep(ScoringParameterClassifier("constant"), {"train_size": [35, 70]}, rows, store="runs").results_
    reused = locate_threshold(ScoringParameterClassifier("constant"), *rows[:2], **options).results
    assert set(reused["seconds"]) == set(stored["seconds"])
    assert locate_threshold(ScoringParameterClassifier(), *rows[:2], **options).results["train_error"].max() < 0.5


class ScoringParameterClassifier(ClassifierMixin, BaseEstimator):
    """Its `scoring` parameter affects the fit only above 64 samples, the number that verification uses."""

    def __init__(self, scoring=None):
        self.scoring = scoring

    def fit(self, X, y):
        self.model_ = (DummyClassifier() if self.scoring and len(X) > 64 else RidgeClassifier()).fit(X, y)
        self.classes_ = self.model_.classes_
        return self

    def predict(self, X):
        return self.model_.predict(X)
