"""`TransferClassifier`: scikit-learn compatibility, source weights, saving and loading, and warm starts."""

import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from sklearn.base import clone
from sklearn.model_selection import learning_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

from skdd import TransferClassifier


@pytest.mark.filterwarnings("default")
def test_scikit_learn_estimator_checks_pass():
    results = check_estimator(make_classifier("mlp", epochs=15, lr=1e-2), on_fail=None, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) >= 50
    assert [result for result in results if result["status"] not in ("passed", "skipped")] == []


def test_pipeline_clone_and_learning_curve_on_images(source, target):
    X, y, *_ = target
    pipeline = make_pipeline(FunctionTransformer(np.flip, kw_args={"axis": 2}), make_classifier("resnet18", source, 5))
    assert_same_weights(clone(pipeline).fit(X, y)[-1], make_classifier("resnet18", source, 5).fit(X[:, :, ::-1], y))
    assert clone(pipeline)[-1].source_weights is source.weights_
    assert np.isfinite(learning_curve(pipeline, X, y, train_sizes=[0.6, 1.0], cv=2)[2]).all()


def test_history_columns_evaluation_epochs_and_interpolation_epoch(target):
    X, y, X_val, y_val = target
    estimator = fit_estimator(make_classifier("mlp", epochs=45, eval_every=2, lr=5e-3), target)
    history = estimator.history_
    assert list(history) == ["epoch", "train_loss", "train_error", "val_loss", "val_error", "seconds"]
    assert history["epoch"].tolist() == [*range(2, 45, 2), 45]
    assert history["val_error"].iloc[-1] == 1 - estimator.score(X_val, y_val)
    assert estimator.interpolation_epoch_ == history["epoch"][history["train_error"] == 0].iloc[0]
    log_epochs = (
        make_classifier("mlp", epochs=100, eval_every="log", batch_size=70).fit(X, y).history_["epoch"].tolist()
    )
    assert log_epochs[:10] == list(range(1, 11)) and log_epochs[-1] == 100 and len(log_epochs) < 60


def test_validation_samples_of_an_unknown_class_count_as_errors(target):
    X, y, X_val, y_val = target
    estimator = make_classifier("mlp").fit(X[y < 9], y[y < 9], X_val=X_val, y_val=y_val)
    assert estimator.history_["val_error"].iloc[-1] == 1 - estimator.score(X_val, y_val)
    assert np.isfinite(estimator.history_["val_loss"]).all()


CLASS_NAMES = np.array(["zero", "one", "two", "three", "four"])


@pytest.mark.parametrize(
    ("head", "digit_shift", "relabel", "is_head_kept"),
    [
        ("auto", 0, lambda y: y, True),
        ("auto", 5, lambda y: y, False),
        ("auto", 0, lambda y: y + 5, False),
        ("auto", 0, lambda y: np.array([1, 0, 2, 3, 4])[y], False),
        ("keep", 5, lambda y: y + 5, True),
        ("new", 0, lambda y: y, False),
    ],
)
def test_head_with_integer_classes_is_kept_if_it_predicts_the_labels(
    head, digit_shift, relabel, is_head_kept, source, digits
):
    X, y = (array[digits[1] // 5 == digit_shift // 5][500:700] for array in digits)
    estimator = make_classifier("resnet18", source, epochs=0, head=head).fit(X, relabel(y - digit_shift))
    assert torch.equal(estimator.weights_["linear.weight"], source.weights_["linear.weight"]) == is_head_kept
    assert estimator.stages_["loaded"].tolist() == [True] * 5 + [is_head_kept]


@pytest.mark.parametrize(
    ("labels", "is_head_kept"), [(CLASS_NAMES, True), (np.char.add("class_", list("01234")), False)]
)
def test_head_is_kept_for_matching_class_names_but_not_for_numbered_names(labels, is_head_kept, target):
    X, y = target[0], labels[target[1] - 5]
    untrained = make_classifier(epochs=0).fit(X, y)
    assert make_classifier("resnet18", untrained, epochs=0).fit(X, y).stages_["loaded"].iloc[-1] == is_head_kept


def test_sweep_resolves_head_auto_once_for_all_train_sizes(source, digits):
    X, y = (array[digits[1] < 5][500:700] for array in digits)
    grid = {"train_size": [5, 100], "label_noise": [0.6], "head": ["auto", "keep"]}
    results = run_sweep(make_classifier("resnet18", source, 5, 1), grid, (X, y, X, y)).results_
    assert results.groupby("train_size")["val_loss"].nunique().tolist() == [1, 1]


@pytest.mark.parametrize("backbone", ["resnet18", "densenet121", "vit"])
def test_state_dict_source_requires_explicit_normalization(backbone, target):
    X, y, *_ = target
    source = make_classifier(backbone, epochs=0, normalize=(0.1, 0.9)).fit(X, y)
    estimator = make_classifier(backbone, source.weights_.state_dict(), epochs=0)
    with pytest.raises(ValueError, match=r"bare tensors.*normalize=\(mean, std\).*'data'"):
        estimator.fit(X, y)
    data_statistics = np.ravel(estimator.set_params(normalize="data").fit(X, y).normalize_)
    np.testing.assert_allclose(data_statistics, [*(X / 255).mean((0, 1, 2)), *(X / 255).std((0, 1, 2))])
    assert make_classifier(backbone, source, epochs=0, normalize="data").fit(X, y).normalize_ == estimator.normalize_


@pytest.mark.parametrize(
    ("n_samples", "n_classes", "expected_batch_size"), [(640, 40, 32), (4000, 40, 128), (80, 4, 20), (1000, 100, 45)]
)
def test_batch_size_paper_follows_the_published_rule(n_samples, n_classes, expected_batch_size):
    estimator = make_classifier("mlp", epochs=0, batch_size="paper").fit(
        np.zeros((n_samples, 1)), np.arange(n_samples) % n_classes
    )
    assert estimator.net_.batch_size == expected_batch_size


def test_every_source_format_gives_the_same_initial_weights(source, target, tmp_path):
    state = source.module_.state_dict()
    source.save(tmp_path / "saved")
    torch.save(
        {"net": {f"module._orig_mod.{key}": value for key, value in state.items()}, "acc": 1}, tmp_path / "a.PTH"
    )
    safetensors.torch.save_file(dict(source.weights_), tmp_path / "b.safetensors")
    source_variants = [
        source.weights_,
        source.module_,
        state,
        {"state_dict": state},
        *tmp_path.iterdir(),
        str(tmp_path / "a.PTH"),
    ]
    for source_weights in source_variants:
        assert_same_weights(
            make_classifier("resnet18", source_weights, epochs=0, head="keep", normalize=None).fit(*target[:2]), source
        )


@pytest.mark.parametrize("name", ["mlp", "resnet18", "vit", "timm/test_vit", "module"])
def test_default_dtype_does_not_change_the_result(name, target):
    X, y = target[0][:10], np.arange(10) % 3
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.LazyLinear(2)) if name == "module" else name
    estimator = make_classifier(backbone, epochs=1, augment="crop", class_weight="balanced")
    expected = clone(estimator).fit(X, y)
    torch.set_default_dtype(torch.float64)
    try:
        probabilities = estimator.fit(X, y).predict_proba(X)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert {weight.dtype for weight in estimator.module_.parameters()} == {torch.float32}
    np.testing.assert_allclose(probabilities, expected.predict_proba(X), atol=1e-5)


def test_weights_are_immutable(source):
    source.weights_["linear.bias"].zero_()
    assert source.weights_["linear.bias"].any()
    with pytest.raises(TypeError):
        source.weights_["linear.bias"] = 0


def test_freezing_random_stages_warns(target):
    with pytest.warns(match="freezes random weights"):
        make_classifier(level=2, epochs=0).fit(*target[:2])


@pytest.mark.parametrize("labels", [np.array(list("abcdé")), np.arange(5) * 3, np.array(list("abcde"), dtype=object)])
def test_save_and_load(labels, source, target, tmp_path):
    X, y, X_val, y_val = target
    data = X, labels[y - 5], X_val, labels[y_val - 5]
    saved = fit_estimator(make_classifier("resnet18", source, 2.5, augment="crop"), data)
    saved.save(tmp_path / "model.safetensors")
    loaded = TransferClassifier.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(X), saved.predict_proba(X))
    np.testing.assert_array_equal(loaded.classes_, saved.classes_, strict=True)
    pd.testing.assert_frame_equal(loaded.history_, saved.history_)
    pd.testing.assert_frame_equal(loaded.stages_, saved.stages_)
    assert (loaded.freeze_level, loaded.augment, loaded.normalize_) == (2.5, "crop", saved.normalize_)
    with pytest.raises(ValueError, match="does not hold its source_weights"):
        clone(loaded).fit(*data[:2])
    assert fit_estimator(loaded.set_params(warm_start=True, epochs=3), data).history_["epoch"].tolist() == [1, 2, 3]


def test_save_and_load_with_a_user_defined_module_and_a_data_frame(target, tmp_path):
    X, y = pd.DataFrame(target[0].reshape(70, -1)).add_prefix("p"), target[1]
    module = nn.Sequential(nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 2))
    saved = make_classifier(module, optimizer=partial(torch.optim.SGD, momentum=0.9)).fit(X, y)
    saved.save(tmp_path / "model")
    with pytest.raises(ValueError, match="backbone=module"):
        TransferClassifier.load(tmp_path / "model")
    loaded = TransferClassifier.load(tmp_path / "model", backbone=module)
    np.testing.assert_array_equal(loaded.predict_proba(X), saved.predict_proba(X))
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(X[X.columns[::-1]])


def test_file_with_a_newer_format_version_is_rejected(tmp_path):
    safetensors.torch.save_file({"a": torch.zeros(1)}, tmp_path / "m", {"skdd": json.dumps({"format": 99})})
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        TransferClassifier.load(tmp_path / "m")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-9] + bytes(9),
        lambda content: content.replace(b'normalize\\": [[0.', b'normalize\\": [[1.'),
    ],
)
def test_corrupted_model_file_is_rejected(corrupt, source, tmp_path):
    source.save(path := tmp_path / "model.safetensors")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        TransferClassifier.load(path)


@pytest.mark.parametrize("backbone", ["resnet18", "vit"])
def test_warm_start_continues_exactly_after_pickling(backbone, target):
    uninterrupted = fit_estimator(make_classifier(backbone, epochs=4, augment="crop"), target)
    resumed = pickle.loads(
        pickle.dumps(fit_estimator(make_classifier(backbone, epochs=2, augment="crop", warm_start=True), target))
    )
    fit_estimator(resumed.set_params(epochs=4), target)
    assert_same_weights(resumed, uninterrupted)
    assert_same_table(resumed.history_, uninterrupted.history_)


def test_warm_start_accepts_a_new_freeze_level_and_lr(source, target):
    estimator = fit_estimator(make_classifier("resnet18", source, 5, warm_start=True), target)
    fit_estimator(estimator.set_params(freeze_level=4, lr=1e-4, epochs=3), target)
    assert estimator.net_.optimizer_.param_groups[0]["lr"] == 1e-4
    assert not torch.equal(estimator.weights_["layer4.0.conv1.weight"], source.weights_["layer4.0.conv1.weight"])
    with pytest.raises(ValueError, match="epochs is the total"):
        fit_estimator(estimator.set_params(epochs=2), target)


def test_verbose_controls_the_progress_bar(target, capsys):
    fit_estimator(make_classifier("mlp", verbose="auto"), target)
    assert capsys.readouterr().err == ""
    fit_estimator(make_classifier("mlp", verbose=True), target)
    assert "2/2" in capsys.readouterr().err


def test_pretrained_model_with_default_settings_matches_a_linear_probe(reference_module):
    load = reference_module("data/sheets.py").load
    estimator = TransferClassifier("timm/resnet18.a1_in1k", "pretrained", 5, verbose=False)
    assert estimator.fit(*load("cifar10", "train", 150)).score(*load("cifar10", "test", 200)) >= 0.68 - 0.04
    assert estimator.normalize_ == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
