"""skorch's conventions: `criterion`, nested parameters, `partial_fit`, and the net's `infer` and `get_loss`."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNet, NeuralNetClassifier
from skorch.callbacks import EarlyStopping, LRScheduler
from torch import nn
from torch.optim.lr_scheduler import ConstantLR

from skdd import TransferClassifier


class FocalLoss(nn.Module):
    def __init__(self, gamma=2.0):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, y):
        log_probability = logits.log_softmax(1).gather(1, y[:, None])
        return -((1 - log_probability.exp()) ** self.gamma * log_probability).mean()


class TemperatureLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, y):
        return nn.functional.cross_entropy(logits * self.scale, y)


def make_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(192, 8), nn.Tanh(), nn.Linear(8, 5))


SKORCH_PARAMS = {
    "momentum": {"optimizer__momentum": 0.9, "optimizer__nesterov": True},
    "aliases": {"optimizer__lr": 0.2, "optimizer__weight_decay": 0.1},
    "groups": {"optimizer__param_groups": [("0.*", {"lr": 0.01})]},
    "other optimizer": {"optimizer": torch.optim.RMSprop, "optimizer__alpha": 0.5, "lr": 1e-3},
    "smoothing": {"criterion__label_smoothing": 0.3},
    "class weights": {"criterion__weight": torch.arange(1.0, 6)},
    "criterion class": {"criterion": FocalLoss, "criterion__gamma": 1.0},
    "criterion instance": {"criterion": nn.MultiMarginLoss(margin=2)},
    "criterion with a parameter": {"criterion": TemperatureLoss},
    "named callback": {"callbacks": [("decay", LRScheduler("StepLR", step_size=9))], "callbacks__decay__step_size": 1},
    "callback class": {"callbacks": [LRScheduler], "callbacks__LRScheduler__policy": ConstantLR},
    "removed callback": {"callbacks": [LRScheduler("StepLR", step_size=1)], "callbacks__LRScheduler": None},
}


@pytest.mark.parametrize("params", SKORCH_PARAMS.values(), ids=SKORCH_PARAMS)
def test_parameters_give_the_weights_of_a_skorch_net(params, rows):
    X, y = rows[0].astype(np.float32), rows[1] - 5
    params = {"optimizer": torch.optim.SGD, "lr": 0.1, "batch_size": len(X), "criterion": nn.CrossEntropyLoss} | params
    model = make_classifier(make_module(), epochs=3, head="keep", normalize=None).set_params(**params)
    clone(model).fit(X, y)
    model.fit(X, y)
    net = NeuralNetClassifier(make_module(), max_epochs=3, train_split=None, verbose=0, **params).fit(X, y)
    assert_same_weights(model, net.module_.state_dict(), atol=1e-4)


def test_nll_loss_gets_log_probabilities(rows):
    default, nll = (fit_estimator(make_classifier("mlp", criterion=kind), rows) for kind in (None, nn.NLLLoss))
    assert_same_weights(default, nll, atol=1e-5)


def test_each_step_calls_infer_and_get_loss_on_cached_features(source, target):
    with (
        mock.patch.object(NeuralNet, "infer", autospec=True, side_effect=NeuralNet.infer) as infer,
        mock.patch.object(NeuralNet, "get_loss", autospec=True, side_effect=NeuralNet.get_loss) as get_loss,
    ):
        make_classifier("resnet18", source, 3, batch_size=35, criterion=FocalLoss).fit(*target[:2])
    assert get_loss.call_count == 4 < infer.call_count
    assert {call.args[1].shape[1] for call in infer.call_args_list} == {8}


def test_nested_parameters_work_in_grids_and_pipelines(rows):
    pipeline = make_pipeline(StandardScaler(), make_classifier("mlp", optimizer="sgd"))
    search = GridSearchCV(pipeline, {"transferclassifier__optimizer__momentum": [0.5, 0.9]}, cv=2).fit(*rows[:2])
    momentum = search.best_estimator_[-1].net_.optimizer_.param_groups[0]["momentum"]
    assert [momentum] == list(search.best_params_.values())
    estimator = make_classifier("mlp", callbacks=[LRScheduler("StepLR", step_size=1, gamma=1.0)])
    grid = {"criterion__label_smoothing": [0.0, 0.5], "callbacks__LRScheduler__gamma": [0.1, 0.9]}
    results = run_sweep(estimator, grid, rows).results_
    assert results.query("epoch == 2")["val_loss"].nunique() == 4
    alone = fit_estimator(estimator.set_params(**{name: values[-1] for name, values in grid.items()}), rows)
    assert_same_table(results[alone.history_.columns].tail(2), alone.history_)


def test_stored_runs_are_keyed_by_nested_parameters(rows, tmp_path):
    def count_trained(**params):
        return run_sweep(make_classifier("mlp", **params), {}, rows, store=tmp_path).n_runs_trained_

    schedule = [LRScheduler("StepLR", step_size=1)]
    distinct = [
        {},
        {"optimizer__eps": 0.1},
        {"criterion__label_smoothing": 0.1},
        {"criterion__weight": torch.arange(1.0, 6)},
        {"criterion__weight": torch.arange(2.0, 7)},
        {"criterion": FocalLoss},
        {"criterion": FocalLoss, "criterion__gamma": 1.0},
        {"callbacks": schedule},
        {"callbacks": schedule, "callbacks__LRScheduler__step_size": 2},
    ]
    equivalent = [
        {"criterion": nn.CrossEntropyLoss, "optimizer__eps": 1e-8},
        {"lr": 0.5, "optimizer__lr": 1e-3},
        {"callbacks": [LRScheduler("StepLR", step_size=2)]},
        {"callbacks": schedule, "callbacks__LRScheduler": None},
    ]
    assert [count_trained(**params) for params in distinct] == [1] * len(distinct)
    assert not any(count_trained(**params) for params in distinct + equivalent)


class FileScaledLoss(nn.CrossEntropyLoss):
    def forward(self, logits, y):
        return super().forward(logits * float(Path("scale.txt").read_text()), y)


def test_a_custom_criterion_is_verified_before_reuse(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = []
    for scale in "112":
        Path("scale.txt").write_text(scale)
        counts.append(
            run_sweep(make_classifier("mlp", criterion=FileScaledLoss), {}, rows, store="runs").n_runs_trained_
        )
    assert counts == [1, 0, 1]


@pytest.mark.parametrize(
    "params",
    [{"optimizer": "sgd", "optimizer__momentum": 0.9}, {"criterion": TemperatureLoss, "optimizer__amsgrad": True}],
)
def test_a_checkpoint_resumes_exactly(params, rows, tmp_path, epochs_trained):
    for epochs in (2, 4):
        resumed = fit_estimator(make_classifier("mlp", epochs=epochs, checkpoint=tmp_path, **params), rows)
    assert epochs_trained == [0, 1, 2, 3]
    assert_same_weights(resumed, fit_estimator(make_classifier("mlp", epochs=4, **params), rows))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"optimizer__momentum": 0.9}, "optimizer__momentum is not a parameter of Adam"),
        ({"criterion__gamma": 2}, "criterion__gamma is not a parameter of CrossEntropyLoss"),
        ({"criterion": "focal"}, "criterion must be"),
        ({"criterion": FocalLoss, "class_weight": "balanced"}, "need the default criterion"),
        ({"callbacks": [EarlyStopping()], "callbacks__stop__patience": 1}, r"callbacks__stop.*\['EarlyStopping'\]"),
    ],
)
def test_an_invalid_parameter_is_named(params, message, rows):
    with pytest.raises(ValueError, match=message):
        fit_estimator(make_classifier("mlp", **params), rows)


def test_the_constructor_rejects_an_unknown_keyword():
    with pytest.raises(TypeError, match="momentum"):
        TransferClassifier(momentum=0.9)


def test_label_smoothing_combines_with_class_weight(rows):
    smoothed, weighted = (
        fit_estimator(make_classifier("mlp", criterion__label_smoothing=0.3, class_weight=weights), rows)
        for weights in (None, dict.fromkeys(range(5, 10), 2.0))
    )
    assert_same_weights(smoothed, weighted, atol=1e-5)


def test_a_custom_criterion_ignores_validation_samples_of_an_unknown_class(rows):
    X, y, X_val, y_val = rows
    estimator = make_classifier("mlp", criterion=FocalLoss, callbacks=[EarlyStopping()])
    assert len(estimator.fit(X, y, X_val=X_val, y_val=np.r_[0, y_val[1:]]).history_) == 2


def test_a_saved_model_keeps_its_nested_parameters(rows, tmp_path):
    params = {"optimizer__betas": (0.5, 0.9), "criterion": FocalLoss, "criterion__gamma": 1.0}
    model = fit_estimator(make_classifier("mlp", **params), rows)
    model.save(tmp_path / "model.safetensors")
    loaded = TransferClassifier.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(rows[2]), model.predict_proba(rows[2]))
    with pytest.raises(ValueError, match="does not hold its criterion"):
        fit_estimator(loaded, rows)
    assert_same_weights(fit_estimator(loaded.set_params(criterion=FocalLoss), rows), model)


def test_partial_fit_continues_like_one_longer_fit(source, target):
    def make_estimator(epochs):
        schedule = LRScheduler("StepLR", step_size=3)
        return make_classifier("resnet18", source, 3, epochs, augment="crop", callbacks=[schedule])

    estimator = make_estimator(2).fit(*target[:2]).partial_fit(*target[:2]).partial_fit(*target[:2])
    assert estimator.epochs == 2 and estimator.history_["epoch"].tolist() == [1, 2, 3, 4, 5, 6]
    assert_same_weights(estimator, make_estimator(6).fit(*target[:2]))


def test_partial_fit_takes_batches_that_lack_classes(rows):
    X, y = rows[:2]
    estimator = make_classifier("mlp", normalize="data").partial_fit(X[y < 8], y[y < 8], classes=np.unique(y))
    normalization, before = estimator.normalize_, estimator.predict_proba(X[y == 9])[:, -1].mean()
    estimator.partial_fit(X[y == 9], y[y == 9])
    assert estimator.classes_.tolist() == [5, 6, 7, 8, 9] and estimator.normalize_ == normalization
    assert estimator.predict_proba(X[y == 9])[:, -1].mean() > before
    with pytest.raises(ValueError, match=r"y has the labels \[0\]"):
        estimator.partial_fit(X[:2], [0, 5])


def test_changed_nested_parameters_apply_to_a_continued_fit(rows):
    estimator = make_classifier("mlp", callbacks=[("decay", LRScheduler("StepLR", step_size=1, gamma=1.0))])
    estimator.fit(*rows[:2]).set_params(callbacks__decay__gamma=0.5).partial_fit(*rows[:2])
    assert estimator.net_.optimizer_.param_groups[0]["lr"] == pytest.approx(1e-3 / 4)
    estimator.set_params(criterion__label_smoothing=0.2, optimizer__amsgrad=True).partial_fit(*rows[:2])
    assert estimator.net_.criterion_.label_smoothing == 0.2 and estimator.net_.optimizer_.param_groups[0]["amsgrad"]
