"""`get_run`: a run's estimator reproduces its results, from memory, from a store, and from earlier formats."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import InterruptCallback, assert_same_table, assert_same_weights, make_classifier, run_sweep
from scipy.special import softmax
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from skorch.callbacks import Callback, EarlyStopping, Freezer
from torch import nn

from skdd import DoubleDescentCurve, TransferClassifier, locate_threshold
from skdd._storage.array_files import ArrayFiles

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
NOISY_SUBSET = {"train_size": [40], "label_noise": [0.25]}


def load_with_inputs(store, estimator, data, **options):
    inputs = dict(zip(("X", "y", "X_val", "y_val"), data, strict=True))
    return DoubleDescentCurve.load(store, estimator=estimator, **inputs, **options)


def assert_reproduces_last_row(run, data):
    X, _, X_val, _ = data
    X_train, X_val = X[run.train_indices], (X if X_val is None else X_val)[run.val_indices]
    row, probabilities = run.history.iloc[-1], run.estimator.predict_proba(X_val)
    assert np.mean(run.estimator.predict(X_train) != run.y_train) == pytest.approx(row["train_error"])
    assert np.mean(run.estimator.predict(X_val) != run.y_val) == pytest.approx(row["val_error"])
    np.testing.assert_allclose(softmax(run.val_logits, axis=1), probabilities, atol=1e-5)
    if "val_loss" in row:
        assert log_loss(run.y_val, probabilities, labels=run.classes) == pytest.approx(row["val_loss"], rel=1e-4)


def build_module(hidden_count=6):
    return nn.Sequential(nn.Linear(192, hidden_count), nn.Tanh(), nn.Linear(hidden_count, 5))


@pytest.fixture(scope="module")
def transfer_sweep(source, target, tmp_path_factory):
    grid = {"source_weights": {"digits": source, "scratch": None}, "freeze_level": [3, 4.5]} | NOISY_SUBSET
    return run_sweep(make_classifier(), grid, target, repeats=2, store=tmp_path_factory.mktemp("store"))


@pytest.fixture
def store_copy(transfer_sweep, tmp_path):
    return shutil.copytree(transfer_sweep.store, tmp_path / "store")


@pytest.mark.parametrize("params", [{"freeze_level": 4.5}, {"source_weights": "scratch"}])
def test_stored_run_is_restored_without_training(params, transfer_sweep, target, epochs_trained):
    fitted, loaded = (
        each.get_run(1, **params) for each in (transfer_sweep, DoubleDescentCurve.load(transfer_sweep.store))
    )
    for run in (fitted, loaded):
        assert_reproduces_last_row(run, target)
        assert np.sum(run.y_train != target[1][run.train_indices]) == 10
        assert run.estimator.n_trainable_params_ == run.history["n_trainable_params"][0]
        assert run.estimator.random_state == 1 and run.history["epoch"].tolist() == [1, 2]
    assert_same_weights(fitted.estimator, loaded.estimator)
    assert_same_table(fitted.estimator.history_, loaded.estimator.history_)
    assert epochs_trained == []


def test_restored_estimator_is_saved_and_cloned(transfer_sweep, target, tmp_path):
    estimator = DoubleDescentCurve.load(transfer_sweep.store).get_run(freeze_level=3).estimator
    estimator.save(tmp_path / "model.safetensors")
    actual = TransferClassifier.load(tmp_path / "model.safetensors").predict_proba(target[2])
    np.testing.assert_allclose(actual, estimator.predict_proba(target[2]), atol=1e-6)
    assert clone(estimator).fit(*target[:2]).n_trainable_params_ == estimator.n_trainable_params_


def test_pruned_run_is_trained_again(transfer_sweep, store_copy, target, epochs_trained):
    shutil.rmtree(store_copy / "checkpoints")
    run = DoubleDescentCurve.load(store_copy).get_run(freeze_level=3)
    assert run.val_logits.shape == (80, 5) and len(run.train_indices) == 40
    with pytest.raises(ValueError, match=r"without a checkpoint.*estimator=estimator, X=X, y=y"):
        _ = run.estimator
    with pytest.raises(ValueError, match=r"source_weights=digits.*cannot be configured.*param_grid"):
        _ = load_with_inputs(store_copy, make_classifier(), target).get_run(freeze_level=3).estimator
    curve = load_with_inputs(store_copy, make_classifier(), target, param_grid=transfer_sweep.param_grid)
    assert_same_weights(curve.get_run(freeze_level=3).estimator, transfer_sweep.get_run(freeze_level=3).estimator)
    assert epochs_trained == [0, 1]


def test_other_inputs_than_the_sweeps_are_refused(store_copy, target):
    curve = load_with_inputs(store_copy, make_classifier(), (255 - target[0], *target[1:]))
    with pytest.raises(ValueError, match=r"not reproduced: its \w+_loss.*differ from the stored run's: the data\."):
        _ = curve.get_run(source_weights="scratch").estimator
    shutil.rmtree(store_copy / "checkpoints")
    curve = load_with_inputs(store_copy, make_classifier(lr=2e-3), target)
    with pytest.raises(ValueError, match=r"cannot be trained again.*differ from the stored run's: lr\."):
        _ = curve.get_run(source_weights="scratch").estimator
    with pytest.raises(ValueError, match="load needs estimator="):
        DoubleDescentCurve.load(store_copy, X=target[0], y=target[1])


def test_missing_and_damaged_arrays_are_recomputed(transfer_sweep, store_copy, target):
    for path in store_copy.glob("arrays/*"):
        path.write_bytes(path.read_bytes()[:-40])
    run, expected = (each.get_run(freeze_level=3) for each in (DoubleDescentCurve.load(store_copy), transfer_sweep))
    for name, missing in {"val_logits": "logits", "y_train": "subset", "estimator": "source_weights"}.items():
        with pytest.raises(ValueError, match=f"without its .*{missing}.*estimator=estimator"):
            getattr(run, name)
    curve = load_with_inputs(store_copy, make_classifier(), target, param_grid=transfer_sweep.param_grid)
    np.testing.assert_allclose(curve.get_run(freeze_level=3).val_logits, expected.val_logits, atol=1e-5)
    np.testing.assert_array_equal(curve.get_run(freeze_level=3).y_train, expected.y_train)


def test_results_load_without_reading_arrays(transfer_sweep, monkeypatch):
    monkeypatch.setattr(ArrayFiles, "_read", lambda *_: pytest.fail("An array file was read."))
    assert DoubleDescentCurve.load(transfer_sweep.store).results_.equals(transfer_sweep.results_)
    assert transfer_sweep.get_run(freeze_level=3)._reader.val_logits == {}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "3 candidates match. Also pass a value for source_weights and freeze_level"),
        ({"freeze_level": 2}, r"values of freeze_level include \[3, 4.5, 0\]"),
        ({"width": 2}, "width is not a key of the grid"),
        ({"freeze_level": 3, "repeat": 2}, "repeat must be an integer from 0 to 1; got 2"),
        ({"freeze_level": 3, "split": -1}, "split must be an integer from 0 to 0; got -1"),
    ],
)
def test_invalid_selection_is_named(params, message, transfer_sweep):
    with pytest.raises(ValueError, match=message):
        transfer_sweep.get_run(**params)


def test_run_is_selected_by_a_value_a_printed_number_or_its_own_grid(transfer_sweep, source, rows):
    assert transfer_sweep.get_run(source_weights=source, freeze_level=3.0).params["source_weights"] == "digits"
    grid = [{"max_features": [1 / 3, 0.5]}, {"max_depth": [2]}, {"max_depth": [2], "min_samples_leaf": [3]}]
    curve = run_sweep(RandomForestClassifier(2), grid, rows)
    assert curve.get_run(max_features=0.333333).estimator.max_features == 1 / 3
    assert curve.get_run(max_depth=2).estimator.min_samples_leaf == 1


@pytest.mark.parametrize(
    "estimator",
    [
        make_classifier("mlp", head="probe"),
        make_pipeline(PCA(4, svd_solver="randomized"), make_classifier("mlp")),
        make_pipeline(PCA(4), RandomForestClassifier(3)),
    ],
    ids=["network", "pipeline", "scikit-learn"],
)
@pytest.mark.parametrize("has_store", [False, True])
def test_each_estimator_type_is_reproduced_on_a_fold(estimator, has_store, rows, tmp_path):
    data, store = (rows[0], rows[1].astype(str).astype(object), None, None), tmp_path if has_store else None
    curves = [run_sweep(estimator, {"label_noise": [0.2]}, data, cv=2, repeats=2, random_state=3, store=store)]
    curves += [load_with_inputs(store, estimator, data, cv=2, random_state=3)] if has_store else []
    for run in (curve.get_run(repeat=1, split=1) for curve in curves):
        assert type(run.estimator) is type(estimator) and run.y_train.dtype == object
        assert sorted([*run.train_indices, *run.val_indices]) == list(range(70))
        assert_reproduces_last_row(run, data)
    if has_store and isinstance(estimator, TransferClassifier):
        assert_reproduces_last_row(DoubleDescentCurve.load(store).get_run(repeat=1, split=1), data)
    elif has_store:
        with pytest.raises(ValueError, match="estimator=estimator, X=X, y=y"):
            _ = DoubleDescentCurve.load(store).get_run().estimator


def test_column_names_and_excluded_duplicates_survive_loading(rows, tmp_path):
    X, y, X_val, y_val = rows
    X_val = np.concatenate([X[:1], X_val[1:]])
    X, X_val = (pd.DataFrame(array).add_prefix("pixel") for array in (X, X_val))
    with pytest.warns(UserWarning, match="identical"):
        run_sweep(make_classifier("mlp"), {}, (X, y, X_val, y_val), store=tmp_path)
    run = DoubleDescentCurve.load(tmp_path).get_run()
    assert run.val_indices.tolist() == list(range(1, 80))
    assert run.estimator.feature_names_in_.tolist() == list(X)
    assert 1 - run.estimator.score(X_val[1:], run.y_val) == pytest.approx(run.history["val_error"].iloc[-1])


def test_custom_module_is_supplied_through_the_estimator(rows, tmp_path):
    module, optimizer = build_module(), partial(torch.optim.SGD, momentum=0.5)
    estimator = make_classifier(module, optimizer=optimizer, optimizer__nesterov=True)
    run_sweep(estimator, {"freeze_level": [0, 1]}, rows, store=tmp_path)

    def get_run(backbone, level):
        return DoubleDescentCurve.load(tmp_path, estimator=TransferClassifier(backbone)).get_run(freeze_level=level)

    with pytest.raises(ValueError, match=r"without its backbone.*load\(store, estimator=estimator\)"):
        _ = DoubleDescentCurve.load(tmp_path).get_run(freeze_level=0).estimator
    assert_reproduces_last_row(get_run(build_module(), 0), rows)
    assert_reproduces_last_row(get_run(module, 1), rows)
    for backbone, level in (build_module(), 1), (build_module(7), 0):
        with pytest.raises(ValueError, match="backbone of estimator= is not this run's"):
            _ = get_run(backbone, level).estimator


class ScaleOutput(Callback):
    def on_train_begin(self, net, **kwargs):
        net.module_.register_forward_hook(lambda module, inputs, output: 3 * output)


@pytest.mark.parametrize("callback", [ScaleOutput(), Freezer("0.*")], ids=["hook", "freezer"])
def test_callback_that_changes_the_model_must_be_supplied(callback, rows, tmp_path):
    estimator = make_classifier(build_module(), callbacks=[callback])
    run_sweep(estimator, {}, rows, store=tmp_path)
    with pytest.raises(ValueError, match=r"callbacks.*X=X"):
        _ = DoubleDescentCurve.load(tmp_path, estimator=estimator).get_run().estimator
    assert_reproduces_last_row(load_with_inputs(tmp_path, estimator, rows).get_run(), rows)


def test_early_stopped_run_has_the_weights_of_its_last_epoch(rows, tmp_path):
    stopper = EarlyStopping(patience=2, threshold=0.9, load_best=True)
    curve = run_sweep(make_classifier("mlp", epochs=9, callbacks=[stopper]), {}, rows, store=tmp_path)
    for run in curve.get_run(), DoubleDescentCurve.load(tmp_path).get_run():
        assert len(run.history) == 3
        assert_reproduces_last_row(run, rows)


def test_shorter_sweep_keeps_its_logits_after_an_extension(rows, tmp_path, epochs_trained):
    short = run_sweep(make_classifier("mlp"), {}, rows, store=tmp_path)
    run_sweep(make_classifier("mlp", epochs=3), {}, rows, store=tmp_path)
    assert DoubleDescentCurve.load(tmp_path, 1).get_run().val_logits.shape == (80, 5)
    assert_reproduces_last_row(short.get_run(), rows)
    assert epochs_trained == [0, 1, 2, 0, 1]


def test_run_that_a_search_trained_is_restored(rows, tmp_path):
    X, y, X_val, y_val = rows
    options = {"X_val": X_val, "y_val": y_val, "store": tmp_path, "verbose": False}
    locate_threshold(make_classifier("mlp"), X, y, param_name="width", param_range=[2], **options)
    assert run_sweep(make_classifier("mlp"), {"width": [2]}, rows, store=tmp_path).n_runs_trained_ == 0
    assert_reproduces_last_row(DoubleDescentCurve.load(tmp_path).get_run(), rows)


def test_failed_and_unfinished_runs_have_no_estimator(rows, tmp_path, monkeypatch):
    with pytest.warns(match="1 of 2 runs failed"):
        curve = run_sweep(make_classifier("mlp", optimizer="sgd"), {"lr": [1e-3, 1e30]}, rows)
    with pytest.raises(ValueError, match="failed with ValueError: Training diverged"):
        curve.get_run(lr=1e30)
    monkeypatch.setattr("skdd._training.trainer.SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(InterruptCallback, "_epoch", 2)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(make_classifier("mlp", callbacks=[InterruptCallback()]), {}, rows, store=tmp_path)
    run = DoubleDescentCurve.load(tmp_path).get_run()
    assert len(run.history) == 1 and len(run.train_indices) == 70
    with pytest.raises(ValueError, match="is unfinished"):
        _ = run.estimator


def test_pickle_of_a_sweep_holds_no_samples(transfer_sweep, target):
    content = pickle.dumps(transfer_sweep)
    assert target[0][0].tobytes() not in content
    assert_reproduces_last_row(pickle.loads(content).get_run(freeze_level=3), target)


def test_samples_that_change_after_fit_give_a_warning(rows):
    X = rows[0].copy()
    curve = run_sweep(make_classifier("mlp"), {}, (X, *rows[1:]))
    X[:] = X[::-1]
    with pytest.warns(UserWarning, match="is not reproduced") as caught:
        _ = curve.get_run().estimator
    assert caught[0].filename == __file__


def test_large_source_shares_the_disk_budget(rows, tmp_path):
    source = make_classifier("mlp", epochs=0, width=600).fit(*rows[:2])
    for name, budget_bytes in {"small": 2e6, "large": 8e6}.items():
        store, grid = tmp_path / name, {"lr": [1e-3, 2e-3, 3e-3]}
        run_sweep(
            make_classifier("mlp", source, 1, epochs=1), grid, rows, store=store, checkpoint_gb=budget_bytes / 1e9
        )
        assert sum(path.stat().st_size for path in store.rglob("*") if path.is_file()) < budget_bytes + 1e5
        assert len(list(store.glob("checkpoints/*-arrays.npz"))) == (name == "large")
    assert len(list(store.glob("checkpoints/*.safetensors"))) == 1


def test_version_2_checkpoint_is_restored_with_supplied_inputs(tmp_path, epochs_trained):
    shutil.copytree(FORMATS_DIRECTORY / "2/assorted", tmp_path, dirs_exist_ok=True)
    X, y = (np.arange(12 * 64).reshape(12, 8, 8) * 37 % 251).astype(np.uint8), np.array(["a", "b", "c"] * 4)
    optimizer, data = partial(torch.optim.SGD, momentum=0.9), (X, y, X, y)
    estimator = make_classifier("mlp", FORMATS_DIRECTORY / "1/model.safetensors", lr=0.01, optimizer=optimizer)
    with pytest.raises(ValueError, match=r"without its subset.*X=X"):
        _ = DoubleDescentCurve.load(tmp_path).get_run().train_indices
    assert_reproduces_last_row(run_sweep(estimator, {}, data, store=tmp_path).get_run(), data)
    assert_reproduces_last_row(load_with_inputs(tmp_path, estimator, data).get_run(), data)
    assert epochs_trained == []


def test_version_1_run_is_trained_again_with_supplied_inputs():
    X, y = (np.arange(12 * 64).reshape(12, 8, 8) * 37 % 251).astype(np.uint8), np.array(["a", "b", "c"] * 4)
    estimator = make_classifier("mlp", FORMATS_DIRECTORY / "1/model.safetensors", lr=0.01)
    run = load_with_inputs(FORMATS_DIRECTORY / "1/store", estimator, (X, y, X, y)).get_run(freeze_level=1)
    assert np.sum(run.y_train != y) == 3
    assert_reproduces_last_row(run, (X, y, X, y))
