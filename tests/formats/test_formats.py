"""Files of each released format version still load. Never regenerate those in tests/formats: add a new version."""

import copy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import EarlyStopping, LRScheduler
from torch import nn

from skdd import DoubleDescentCurve, TransferClassifier

FORMATS_DIRECTORY = Path(__file__).parent
X = (np.arange(12 * 64).reshape(12, 8, 8) * 37 % 251).astype(np.uint8)
Y = np.array(["a", "b", "c"] * 4)


def make_transfer_classifier(epochs, estimator_class=TransferClassifier, **settings):
    """Return an MLP classifier whose source is the saved model of format version 1."""
    return estimator_class(
        "mlp", FORMATS_DIRECTORY / "1/model.safetensors", epochs=epochs, lr=0.01, device="cpu", **settings
    )


def build_module():
    network = nn.Sequential(nn.Linear(64, 3), nn.Tanh(), nn.Linear(3, 3))
    for weight in network.parameters():
        weight.data = torch.arange(weight.numel()).view_as(weight) % 7 / 16 - 0.125
    return network


def make_scheduled_classifier(epochs):
    return make_transfer_classifier(
        epochs, callbacks=[LRScheduler("StepLR", step_size=3, gamma=0.1), EarlyStopping(patience=50)]
    )


# The estimator factories and samples with which the stores in formats/VERSION/assorted were fitted, for two epochs.
ASSORTED_ESTIMATORS = {
    "callbacks": (make_scheduled_classifier, X),
    "optimizer": (lambda epochs: make_transfer_classifier(epochs, optimizer=partial(torch.optim.SGD, momentum=0.9)), X),
    "module": (lambda epochs: TransferClassifier(build_module(), epochs=epochs, device="cpu"), X.reshape(12, -1)),
    "pipeline": (
        lambda epochs: make_pipeline(StandardScaler(), TransferClassifier("mlp", epochs=epochs, width=3, device="cpu")),
        X.reshape(12, -1),
    ),
    "ridge": (lambda epochs: make_pipeline(StandardScaler(), RidgeClassifier(alpha=2.0)), X.reshape(12, -1)),
}


def run_sweep(estimator, store, X=X, grid=()):
    return DoubleDescentCurve(estimator, dict(grid), store=store, verbose=False).fit(X, Y, X_val=X, y_val=Y)


def run_level_sweep(estimator, store):
    """Run the sweep over freeze levels that formats/1/store contains."""
    return run_sweep(estimator, store, grid={"freeze_level": [1, 2], "label_noise": [0.25]})


class ExtraParameterClassifier(TransferClassifier):
    """Simulates a later release that adds a constructor parameter."""

    def __init__(self, backbone, source_weights, *, epochs, lr, device, extra="default"):
        super().__init__(backbone, source_weights, epochs=epochs, lr=lr, device=device)
        self.extra = extra

    def get_params(self, deep=True):
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __sklearn_clone__(self):
        return copy.copy(self)


@pytest.mark.parametrize("version", sorted(path.parent.name for path in FORMATS_DIRECTORY.glob("*/model.safetensors")))
def test_saved_model_reproduces_its_final_training_loss(version):
    model = TransferClassifier.load(FORMATS_DIRECTORY / version / "model.safetensors")
    assert model.classes_.tolist() == ["a", "b", "c"] and len(model.history_) == 3
    loss = -np.log(model.predict_proba(X)[np.arange(12), np.arange(12) % 3]).mean()
    assert loss == pytest.approx(model.history_["train_loss"].iloc[-1], rel=1e-5)


@pytest.mark.parametrize("estimator_class", [TransferClassifier, ExtraParameterClassifier])
def test_version_1_store_loads_and_its_runs_are_reused_and_extended(estimator_class, tmp_path, epochs_trained):
    shutil.copytree(FORMATS_DIRECTORY / "1/store", tmp_path, dirs_exist_ok=True)
    stored = DoubleDescentCurve.load(tmp_path).results_
    assert stored["epoch"].tolist() == [1, 2, 1, 2]
    assert run_level_sweep(make_transfer_classifier(2, estimator_class), tmp_path).results_.equals(stored)
    assert DoubleDescentCurve.load(tmp_path).results_.equals(stored)
    extended = run_level_sweep(make_transfer_classifier(3, estimator_class), tmp_path).results_
    assert epochs_trained == [2, 2]
    np.testing.assert_allclose(
        extended["val_loss"], run_level_sweep(make_transfer_classifier(3), None).results_["val_loss"], rtol=1e-4
    )


@pytest.mark.parametrize("version", sorted(path.parent.name for path in FORMATS_DIRECTORY.glob("*/assorted")))
@pytest.mark.parametrize("name", ASSORTED_ESTIMATORS)
def test_stored_runs_of_each_estimator_type_are_reused_and_extended(name, version, tmp_path, epochs_trained):
    shutil.copytree(FORMATS_DIRECTORY / version / "assorted", tmp_path, dirs_exist_ok=True)
    make_estimator, samples = ASSORTED_ESTIMATORS[name]
    assert run_sweep(make_estimator(2), tmp_path, samples).n_runs_trained_ == 0
    extended = run_sweep(make_estimator(5), tmp_path, samples).results_
    assert epochs_trained == ([] if name == "ridge" else [2, 3, 4])
    column = "val_error" if name == "ridge" else "val_loss"
    np.testing.assert_allclose(
        extended[column], run_sweep(make_estimator(5), None, samples).results_[column], rtol=1e-4
    )


@pytest.mark.parametrize("version", sorted(path.parent.name for path in FORMATS_DIRECTORY.glob("*/checkpoints")))
def test_fit_resumes_from_a_stored_checkpoint(version, tmp_path, epochs_trained):
    shutil.copytree(FORMATS_DIRECTORY / version / "checkpoints", tmp_path, dirs_exist_ok=True)
    extended = make_transfer_classifier(4, checkpoint=tmp_path).fit(X, Y).history_
    assert epochs_trained == [2, 3]
    np.testing.assert_allclose(
        extended["train_loss"], make_transfer_classifier(4).fit(X, Y).history_["train_loss"], rtol=1e-4
    )


@pytest.mark.parametrize("version", ["1", "2"])
def test_stored_run_that_ignored_requires_grad_loads_and_is_not_reused(version, tmp_path):
    """Versions 1 and 2 trained every parameter, regardless of its `requires_grad`."""
    shutil.copytree(FORMATS_DIRECTORY / version / "assorted", tmp_path, dirs_exist_ok=True)
    expected = DoubleDescentCurve.load(tmp_path).results_
    masked = build_module()
    masked[0].bias.requires_grad_(False)
    assert (
        run_sweep(TransferClassifier(masked, epochs=2, device="cpu"), tmp_path, X.reshape(12, -1)).n_runs_trained_ == 1
    )
    assert DoubleDescentCurve.load(tmp_path, grid=1).results_.equals(expected)
