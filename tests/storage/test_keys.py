"""A stored run is reused exactly when training it again would give the same result."""

import importlib
import sys
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_table, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import f1_score, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import Callback, EarlyStopping, EpochScoring, LRScheduler, PrintLog
from torch import nn

from skdd import TransferClassifier
from skdd.sweep import _workers

# For each parameter, groups of equivalent values. Two values must share a key if and only if they are in one group.
# The `make_estimator` fixture replaces the strings in angle brackets.
EQUIVALENT_VALUES = {
    "backbone": [["resnet18"]],
    "source_weights": [["<source>", "<source weights>", "<source path>"], ["<other source>"]],
    "freeze_level": [[3, 3.0, np.int64(3)], [4], [4.5]],
    "epochs": [[2]],
    "trainable": [["all", ["all"]]],
    "trainable_fraction": [[None, 1]],
    "lora_rank": [[None]],
    "transfer_level": [[None]],
    "module_metrics": [[None, {}]],
    "width": [[None, 4]],
    "stages": [[None]],
    "lr": [[1e-3, np.float64(1e-3)], [2e-3]],
    "optimizer": [["adam", torch.optim.Adam], ["sgd"], [partial(torch.optim.Adam, betas=(0.5, 0.9))]],
    "weight_decay": [[0, 0.0], [0.5]],
    "criterion": [[None, torch.nn.CrossEntropyLoss]],
    "batch_size": [["auto", 16], [70, 1000]],
    "augment": [[None], ["crop"], ["crop_flip"], ["photo"]],
    "normalize": [["auto", "<source normalize_>"], [None], ["data"], [(0.5, 0.25), [[0.5], [0.25]]]],
    "image_shape": [[None], [(12, 12)]],
    "input_size": [[None]],
    "resize": [["auto"]],
    "head": [["auto", "new"], ["keep"], ["probe"]],
    "probe_C": [[10, 10.0]],
    "frozen_norm": [["fixed"], ["adapt"]],
    "train_norm": [["adapt"], ["fixed"]],
    "class_weight": [[None], ["balanced"], [{5: 3, 6: 2}, {np.int64(6): 2.0, 5: 3.0}]],
    "class_margin": [[0, 0.0], [2]],
    "eval_every": [[1], [2]],
    "device": [["cpu", torch.device("cpu")]],
    "precision": [["auto", "float32"], ["bf16"]],
    "compile": [["auto", False]],
    "cache_size": [["auto", 0]],
    "callbacks": [[None, [], [PrintLog(sink=len)]], [[LRScheduler("StepLR", step_size=1)]]],
    "warm_start": [[False, True]],
    "checkpoint": [[None, "unused"]],
    "random_state": [[0, 5]],
    "verbose": [[False, 0]],
}
# For each parameter, its (group index, value) pairs.
INDEXED_VALUES = {
    name: [(group_index, value) for group_index, group in enumerate(groups) for value in group]
    for name, groups in EQUIVALENT_VALUES.items()
}


@pytest.fixture(scope="module")
def make_estimator(source, digits, tmp_path_factory):
    """A function that builds a classifier from {parameter name: (group index, value)}."""
    path = tmp_path_factory.mktemp("source") / "source.safetensors"
    source.save(path)
    other_source = (
        clone(source).set_params(epochs=1, normalize=source.normalize_).fit(digits[0][:50], digits[1][:50] % 5)
    )
    placeholders = {
        "<source>": source,
        "<source weights>": source.weights_,
        "<source path>": path,
        "<other source>": other_source,
        "<source normalize_>": source.normalize_,
    }
    return lambda indexed_params: TransferClassifier(
        **{
            name: placeholders.get(value, value) if isinstance(value, str) else value
            for name, (_, value) in indexed_params.items()
        }
    )


def test_every_parameter_is_covered():
    assert EQUIVALENT_VALUES.keys() == TransferClassifier().get_params().keys()


@settings(max_examples=25)
@given(st.data())
def test_key_changes_if_and_only_if_the_result_changes(make_estimator, target, data):
    first = {name: data.draw(st.sampled_from(choices), label=name) for name, choices in INDEXED_VALUES.items()}
    changed_name = data.draw(
        st.sampled_from([None, *(name for name in EQUIVALENT_VALUES if len(EQUIVALENT_VALUES[name]) > 1)])
    )
    second = {
        name: data.draw(
            st.sampled_from([choice for choice in choices if (choice[0] != first[name][0]) == (name == changed_name)])
        )
        for name, choices in INDEXED_VALUES.items()
    }
    small_target = [array[:20] if i > 1 else array for i, array in enumerate(target)]
    # class_margin has an effect only if the class sizes differ.
    small_target[1] = np.where(np.arange(70) < 5, 5, small_target[1])
    with tempfile.TemporaryDirectory() as store:
        before, after = (run_sweep(make_estimator(params), {}, small_target, store=store) for params in (first, second))
    assert after.n_runs_trained_ == (changed_name is not None)
    retrained = after if changed_name else run_sweep(make_estimator(second), {}, small_target)
    assert retrained.results_["val_loss"].equals(before.results_["val_loss"]) == (changed_name is None)


@pytest.mark.parametrize("name", [name for name in EQUIVALENT_VALUES if len(INDEXED_VALUES[name]) > 1])
def test_equivalent_values_share_a_key_and_other_values_do_not(name, make_estimator, target, tmp_path):
    base_params = {name: choices[0] for name, choices in INDEXED_VALUES.items()}
    base_params |= {"freeze_level": (0, 4.75), "epochs": (0, 1)}
    for group in EQUIVALENT_VALUES[name]:
        trained_counts = [
            run_sweep(make_estimator(base_params | {name: (0, value)}), {}, target, store=tmp_path).n_runs_trained_
            for value in group
        ]
        assert trained_counts == [1] + [0] * (len(group) - 1)


def test_new_library_parameter_at_its_default_does_not_change_the_key(rows, tmp_path, monkeypatch):
    assert run_sweep(RidgeClassifier(alpha=2.0), {}, rows, store=tmp_path).n_runs_trained_ == 1
    original_init = RidgeClassifier.__init__

    def initialize_with_new_parameter(self, alpha=1.0, new_parameter="default", random_state=None):
        original_init(self, alpha, random_state=random_state)
        self.new_parameter = new_parameter

    monkeypatch.setattr(RidgeClassifier, "__init__", initialize_with_new_parameter)
    monkeypatch.setitem(RidgeClassifier._parameter_constraints, "new_parameter", "no_validation")
    trained_counts = [
        run_sweep(RidgeClassifier(2.0, value), {}, rows, store=tmp_path).n_runs_trained_ for value in ("default", 1)
    ]
    assert trained_counts == [0, 1]


def test_store_keeps_its_initial_auto_precision(rows, tmp_path, monkeypatch, capsys, epochs_trained):
    grid = {"lr": [0.1, 0.01]}
    with monkeypatch.context() as patch:
        patch.setattr(_workers, "get_auto_precision", lambda *_: "bf16")
        run_sweep(make_classifier("mlp"), {"lr": [0.1]}, rows, store=tmp_path)
    (tmp_path / "sweep.json").unlink()
    extended = run_sweep(make_classifier("mlp", epochs=3), grid, rows, store=tmp_path)
    assert len(epochs_trained) == 2 + 1 + 3 and '"auto" stays bf16' in capsys.readouterr().err
    assert_same_table(
        extended.results_, run_sweep(make_classifier("mlp", epochs=3, precision="bf16"), grid, rows).results_
    )
    assert run_sweep(make_classifier("mlp", precision="float32"), grid, rows, store=tmp_path).n_runs_trained_ == 2
    assert "precision was 'bf16' and is now 'float32'" in capsys.readouterr().err


USER_CODE = '''
import functools, os, torch, my_config
from sklearn.base import BaseEstimator, TransformerMixin
from skorch.callbacks import Callback
from torch import nn

FACTOR_LOG = []

def multiply_by(factor):
    return lambda f: functools.wraps(f)(lambda *args: f(*args) * factor)

class FactorMixin:
    """Every kind of user-defined code reads the same values."""
    _gain = 1.0

    @multiply_by(1.0)
    def get_factor(self):
        from my_config import LAZY_FACTOR
        factor = self._gain * my_config.SCALE * LAZY_FACTOR  # A comment.
        FACTOR_LOG.append(factor)
        return factor * float(os.environ.get("MY_SCALE", 1))

class Net(FactorMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(192, 8), nn.Linear(8, 5)

    def forward(self, x):
        return self.fc2(nn.functional.dropout(self.fc1(x).tanh(), 0.1, self.training) * self.get_factor())

class DelayedReluNet(Net):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x).relu() if self.step_count > 70 else super().forward(x)

class RateDecay(FactorMixin, Callback):
    def on_epoch_end(self, net, **kwargs):
        net.optimizer_.param_groups[0]["lr"] *= self.get_factor() / 2

class Scaler(FactorMixin, TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X * self.get_factor()

def make_optimizer(groups, lr):
    return torch.optim.SGD(groups, lr * FactorMixin().get_factor())
'''
USER_CODE_ESTIMATORS = {
    "module": lambda code: make_classifier(code.Net()),
    "callback": lambda code: make_classifier("mlp", callbacks=[code.RateDecay()]),
    "step": lambda code: make_pipeline(code.Scaler(), make_classifier("mlp", normalize=None)),
    "optimizer": lambda code: make_classifier("mlp", optimizer=code.make_optimizer),
    "other estimator": lambda code: make_pipeline(code.Scaler(), RidgeClassifier()),
}


@pytest.fixture
def count_trained_runs(rows, tmp_path, monkeypatch):
    """A function that applies (old, new) text edits to the user's code and returns the number of runs trained."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit_and_run(build_estimator, *edits):
        for name, text in {"my_config": "SCALE = 1.0\nLAZY_FACTOR = 1.0\nUNUSED = 1.0", "my_code": USER_CODE}.items():
            for old, new in edits:
                text = text.replace(old, new)
            (tmp_path / f"{name}.py").write_text(text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        torch.manual_seed(0)
        estimator = build_estimator(importlib.import_module("my_code"))
        counts = [run_sweep(estimator, {}, rows, store=tmp_path / "runs").n_runs_trained_ for _ in range(2)]
        assert counts[1] == 0
        return counts[0]

    return edit_and_run


@pytest.mark.parametrize("build_estimator", USER_CODE_ESTIMATORS.values(), ids=USER_CODE_ESTIMATORS)
def test_user_code_is_retrained_only_after_an_edit_that_affects_results(
    build_estimator, count_trained_runs, monkeypatch
):
    assert count_trained_runs(build_estimator) == 1
    neutral_edits = [
        ("Every kind", "Each kind"),
        ("# A comment.", "\n\n"),
        ("UNUSED = 1.0", "UNUSED = 2"),
    ]
    assert count_trained_runs(build_estimator, *neutral_edits) == 0
    for edit in ("_gain = 1.0", "multiply_by(1.0", "SCALE = 1.0", "LAZY_FACTOR = 1.0"):
        assert count_trained_runs(build_estimator, (edit, edit + "1")) == 1
    assert count_trained_runs(build_estimator, ("* LAZY_FACTOR ", "+ LAZY_FACTOR ")) == 1
    monkeypatch.setenv("MY_SCALE", "2")
    assert count_trained_runs(build_estimator) == 1


def test_edit_to_code_that_verification_does_not_execute_is_detected(count_trained_runs):
    build_estimator = lambda code: make_classifier(code.DelayedReluNet())  # noqa: E731
    assert [count_trained_runs(build_estimator), count_trained_runs(build_estimator, (".relu()", ".abs()"))] == [1, 1]


@pytest.mark.parametrize("has_source", [True, False])
def test_replaced_weights_are_not_part_of_the_key(has_source, rows, tmp_path):
    body = nn.Linear(192, 4)
    source = nn.Sequential(body, nn.Linear(4, 5)).state_dict() if has_source else None

    def count_trained():
        module = nn.Sequential(nn.Linear(192, 4) if has_source else body, nn.Linear(4, 5))
        return run_sweep(make_classifier(module, source, normalize=None), {}, rows, store=tmp_path).n_runs_trained_

    assert [count_trained(), count_trained()] == [1, 0]
    body.weight.data[0, 0] += 1e-6
    assert count_trained() == 1


class HalvingTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X / 2


class EmbeddingModule(nn.Module):
    def __init__(self, max_index):
        super().__init__()
        self.table, self.head = (
            nn.Embedding(1 + max_index, 1).apply(lambda table: nn.init.ones_(table.weight)),
            nn.Linear(192, 5),
        )

    def forward(self, x):
        return self.head(self.table(x.long()).flatten(1) * x)


PARAMETRIZED_FACTORIES = {
    "module that takes no negative input": lambda n: make_classifier(EmbeddingModule(n), normalize=None),
    "stateless step": lambda n: make_pipeline(*[HalvingTransformer() for _ in range(n)], make_classifier("mlp")),
    "lambda step": lambda n: make_pipeline(FunctionTransformer(lambda X: X[:, n:]), RidgeClassifier()),
    "factory": lambda n: make_classifier("mlp", callbacks=[lambda: EarlyStopping(patience=n)]),
    "schedule": lambda n: make_classifier(
        "mlp", callbacks=[LRScheduler("LambdaLR", lr_lambda=lambda epoch: n**-epoch)]
    ),
    "scorer": lambda n: make_classifier(
        "mlp", callbacks=[EpochScoring(make_scorer(f1_score, average=["macro", "micro"][n - 1]))]
    ),
}


@pytest.mark.parametrize("build_estimator", PARAMETRIZED_FACTORIES.values(), ids=PARAMETRIZED_FACTORIES)
def test_lambdas_scorers_and_factories_are_keyed_by_value(build_estimator, rows, tmp_path):
    assert [run_sweep(build_estimator(n), {}, rows, store=tmp_path).n_runs_trained_ for n in (1, 1, 2, 1)] == [
        1,
        0,
        1,
        0,
    ]


def test_unkeyable_closure_value_raises_and_an_open_log_file_does_not(rows, tmp_path):
    def build_estimator(captured):
        class ClosureCallback(Callback):
            def on_epoch_end(self, net, **kwargs):
                net.history.record("captured", id(captured) > 0)

        return make_classifier("mlp", callbacks=[ClosureCallback()])

    with pytest.raises(ValueError, match=r"callbacks cannot be keyed.*generator"):
        run_sweep(build_estimator(rate for rate in (1, 2)), {}, rows, store=tmp_path)
    for name, expected in (("a", 1), ("b", 0)):
        with (tmp_path / name).open("w") as log:
            assert run_sweep(build_estimator(log), {}, rows, store=tmp_path).n_runs_trained_ == expected


def test_sweep_reports_how_its_settings_differ_from_stored_runs(rows, tmp_path, capsys, count_trained_runs):
    def capture_notice(data=rows, widths=(4, 8), **changes):
        run_sweep(make_classifier("mlp", **changes), {"width": widths}, data, store=tmp_path)
        return capsys.readouterr().err

    for changes in ({}, {"widths": [4, 8, 16]}, {"epochs": 3}, {"lr": 0.5, "weight_decay": 0.5}):
        assert capture_notice(**changes) == ""
    assert capture_notice(lr=0.01).count("lr was 0.001 and is now 0.01") == 1
    assert capture_notice(lr=0.01, epochs=4) == "", "The stored runs with lr=0.01 are extended, so no notice is due."
    assert "optimizer changed" in capture_notice(optimizer="sgd")
    assert "the data changed" in capture_notice(data=(rows[0] * 2, *rows[1:]))
    count_trained_runs(USER_CODE_ESTIMATORS["module"])
    count_trained_runs(USER_CODE_ESTIMATORS["module"], ("_gain = 1.0", "_gain = 2.0"))
    assert "backbone changed" in capsys.readouterr().err
