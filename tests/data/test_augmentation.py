"""`augment="photo"` and user transforms: their batches, their seeds, their errors and their run keys."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from helpers import assert_same_table, assert_same_weights, fit_estimator, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skorch.callbacks import Callback
from torchvision import transforms as v1
from torchvision.transforms import v2

from skdd import TransferClassifier
from skdd._data.augmentation import PhotoAugmentation
from skdd._data.transforms import Preprocessing
from skdd._training import cpu
from skdd.backbones import ResizeTransform

LIBRARY_MODEL = "timm/test_resnet.r160_in1k"
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
JITTER = v2.Compose([v2.RandomResizedCrop(8, scale=(0.5, 1)), v2.ColorJitter(0.3), v2.ToImage(), TO_FLOAT])
each_augmentation = pytest.mark.parametrize("augment", ["photo", JITTER], ids=["photo", "transform"])


def add_global_noise(image):
    return image / 255 + (random.random() + np.random.rand() + torch.rand(())) / 10  # noqa: NPY002


def record_batches(X, backbone="resnet18", **params):
    """Fit, and return the network's training inputs and its validation inputs."""
    batches = {True: [], False: []}

    class Recorder(Callback):
        def on_batch_begin(self, net, batch, training, **kwargs):
            batches[training].append(batch[0])

    model = make_classifier(backbone, callbacks=[Recorder()], normalize=None, **params)
    model.fit(X, np.arange(len(X)) % 2, X_val=make_images(2, 16, seed=1), y_val=[0, 1])
    return torch.cat(batches[True]), torch.cat(batches[False])


def make_images(count, size, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 3), dtype=np.uint8)


@settings(max_examples=50)
@given(st.lists(st.integers(0, 2**33 - 1), min_size=1, max_size=20))
def test_photo_crop_is_inside_the_image_and_independent_of_its_batch(indices):
    augmentation = PhotoAugmentation(Preprocessing((2, 40, 60), None, ResizeTransform(), True))
    coordinates = torch.meshgrid((torch.arange(40) + 0.5) / 40, (torch.arange(60) + 0.5) / 60, indexing="ij")
    images, indices = torch.stack(coordinates, -1).expand(len(indices), -1, -1, -1), torch.tensor(indices)
    crops = augmentation(images, indices)
    assert torch.equal(crops[-1:], augmentation(images[-1:], indices[-1:]))
    # The outermost pixels are clamped to the border.
    height = (crops[:, -2, 0, 0] - crops[:, 1, 0, 0]) * 40 / 37
    width = (crops[:, 0, -2, 1] - crops[:, 0, 1, 1]) * 60 / 57
    assert torch.equal(width < 0, indices >= 2**32)
    for values, low, high in [(height * width.abs(), 0.5, 1), (width.abs() / height, 3 / 4, 4 / 3), (height, 0, 1)]:
        assert low - 1e-4 < values.min() <= values.max() < high + 1e-4


@pytest.mark.parametrize("augment", ["photo", v2.GaussianNoise(), add_global_noise])
def test_each_sample_and_epoch_has_its_own_variant_and_evaluation_has_none(augment):
    X = np.repeat(make_images(1, 16), 12, axis=0)
    train_inputs, val_inputs = record_batches(X, augment=augment)
    assert len(train_inputs.unique(dim=0)) == 2 * 12
    assert torch.equal(val_inputs, record_batches(X)[1])
    assert torch.equal(train_inputs, record_batches(X, augment=augment)[0])
    assert not torch.equal(train_inputs, record_batches(X, augment=augment, random_state=1)[0])


@pytest.mark.parametrize("backbone", ["resnet18", LIBRARY_MODEL])
@pytest.mark.parametrize("augment", [v2.Identity(), TO_FLOAT, v2.RandomApply([TO_FLOAT]), v1.RandomHorizontalFlip(0)])
def test_identity_transform_gives_the_unaugmented_inputs(backbone, augment):
    X, params = make_images(12, 16), {"input_size": 32} if backbone == LIBRARY_MODEL else {}
    actual, expected = (record_batches(X, backbone, augment=value, **params)[0] for value in (augment, None))
    torch.testing.assert_close(actual, expected)


def test_output_at_the_network_input_size_is_not_resized_again():
    X = np.repeat(make_images(1, 16), 4, axis=0)
    inputs, _ = record_batches(X, LIBRARY_MODEL, input_size=32, augment=v2.Resize(32))
    torch.testing.assert_close(inputs[0], v2.Resize(32)(torch.tensor(X[0]).permute(2, 0, 1).contiguous()) / 255)


def test_photo_gives_files_and_arrays_the_same_crops(tmp_path):
    X = make_images(4, 48)
    paths = [tmp_path / f"{index}.png" for index in range(len(X))]
    for image, path in zip(X, paths, strict=True):
        Image.fromarray(image).save(path)
    actual, expected = (record_batches(each, LIBRARY_MODEL, input_size=32, augment="photo")[0] for each in (paths, X))
    assert torch.equal(actual, expected)


def test_transform_leaves_the_samples_and_the_global_generators_unchanged():
    X, random_values = make_images(8, 16), []
    for should_fit in (False, True):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)  # noqa: NPY002
        if should_fit:
            record_batches(X, augment=lambda image: add_global_noise(image.zero_()))
        random_values.append((torch.rand(()).item(), random.random(), np.random.rand()))  # noqa: NPY002
    assert random_values[0] == random_values[1]
    np.testing.assert_array_equal(X, make_images(8, 16))


def test_transform_runs_on_the_calling_thread_while_frozen_stages_use_a_pool(source, target, monkeypatch):
    monkeypatch.setattr(cpu, "should_fuse_per_epoch", lambda *_: True)
    X, y, threads = np.tile(target[0], (1, 8, 8, 1)), target[1], []
    model = make_classifier(source=source, level=3, augment=lambda x: threads.append(threading.get_ident()) or x)
    torch.set_num_threads(2)
    try:
        model.fit(X, y)
    finally:
        torch.set_num_threads(1)
    assert set(threads) == {threading.get_ident()}


@each_augmentation
def test_sweep_and_resumed_fit_equal_an_uninterrupted_fit(augment, source, target, tmp_path, epochs_trained):
    model = make_classifier(source=source, level=3, epochs=3, augment=augment)
    expected = fit_estimator(copy.copy(model), target)
    curve = run_sweep(model, {"freeze_level": [0, 3, 5]}, target, store=tmp_path / "store")
    assert_same_weights(curve.get_run(freeze_level=3).estimator, expected)
    fit_estimator(model.set_params(epochs=2, checkpoint=tmp_path / "checkpoints"), target)
    epochs_trained.clear()
    fit_estimator(model.set_params(epochs=3), target)
    assert epochs_trained == [2]
    assert_same_weights(model, expected)


@pytest.mark.parametrize("augment", [v2.RandomResizedCrop(8), v1.RandomCrop(8, padding=1)])
def test_transform_with_a_get_params_method_is_not_an_estimator(augment, target, tmp_path):
    model = make_classifier(epochs=1, augment=augment).set_params(lr=0.01)
    assert model.get_params()["augment"] is augment and type(augment).__name__ in repr(model)
    curve = run_sweep(model, {"augment": [None, augment]}, target, store=tmp_path)
    assert curve.results_["train_loss"].nunique() == 2


def test_runs_of_a_group_share_the_output_of_a_transform(source, target, monkeypatch):
    calls = []
    monkeypatch.setattr(v2.Identity, "forward", lambda self, image: calls.append(None) or image)
    run_sweep(make_classifier(source=source, augment=v2.Identity()), {"freeze_level": [0, 3, 4, 5]}, target)
    assert 2 * 70 <= len(calls) < 3 * 70


def test_worker_processes_give_the_same_result(source, target):
    model, grid = make_classifier(source=source, level=4), {"augment": ["photo", JITTER, add_global_noise]}
    actual, expected = (run_sweep(model, grid, target, n_jobs=n_jobs).results_ for n_jobs in (2, 1))
    assert_same_table(actual, expected)
    assert actual.query("epoch == 2")["train_loss"].nunique() == 3


def test_store_reuses_only_an_equal_transform(source, target, tmp_path, epochs_trained, monkeypatch):
    def count_epochs(augment):
        epochs_trained.clear()
        run_sweep(make_classifier(source=source, level=5, epochs=1, augment=augment), {}, target, store=tmp_path)
        return len(epochs_trained)

    def make_transform(fill=0, p=0.5):
        return v2.Compose([v2.RandomRotation(10, fill=fill), v2.RandomHorizontalFlip(p)])

    assert [count_epochs(make_transform()) for _ in range(2)] == [1, 0]
    assert count_epochs(make_transform(fill=1)) == count_epochs(make_transform(p=0.5001)) == 1
    # An upgrade of torchvision changes no attribute, so only verification detects it.
    monkeypatch.setattr(v2.RandomHorizontalFlip, "transform", lambda self, image, params: image)
    assert count_epochs(make_transform()) == 1


def test_transform_with_hidden_state_is_refused_only_with_a_checkpoint(target, tmp_path):
    counter = (index for index in range(1000))
    model = fit_estimator(make_classifier(epochs=1, augment=lambda image: image + next(counter) % 2), target)
    with pytest.raises(ValueError, match="augment cannot be keyed"):
        fit_estimator(model.set_params(checkpoint=tmp_path), target)


@each_augmentation
def test_saved_model_predicts_without_augmentation(augment, target, tmp_path):
    model = fit_estimator(make_classifier(augment=augment), target)
    model.save(tmp_path / "model.safetensors")
    loaded = TransferClassifier.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(target[2]), model.predict_proba(target[2]))
    assert 1 - loaded.score(*target[:2]) == pytest.approx(model.history_["train_error"].iloc[-1])
    if augment == "photo":
        assert loaded.augment == "photo"
    else:
        with pytest.raises(ValueError, match="does not hold its augment"):
            fit_estimator(loaded, target)


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (v2.Compose([TO_FLOAT, v2.Normalize([0.5], [0.5])]), "Remove Normalize"),
        (torch.nn.Sequential(v1.RandomApply([v1.Normalize([0.5], [0.5])])), "Remove Normalize"),
        (lambda image: (image / 255 - 0.5) / 0.2, "0-1 scale"),
        (v2.ToDtype(torch.float32), "scale=True"),
        (v2.RandomChoice([v2.MixUp(num_classes=5), v2.CutMix(num_classes=5)]), "Remove MixUp"),
        (v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()]), "needs no ToTensor"),
        (v2.Compose([v2.RandomResizedCrop(224)]), r"\(3, 224, 224\).*\(3, 8, 8\)"),
        (v2.Grayscale(), r"shape \(1, 8, 8\)"),
        (v2.ToPILImage(), "returned the type Image"),
        (v2.FiveCrop(4), "returned the type tuple"),
        (v2.ToDtype(torch.int64), "torch.int64"),
        ([v2.RandomHorizontalFlip()], "Compose"),
        (v2.RandomHorizontalFlip, "instance"),
    ],
)
def test_unsuitable_transform_raises_before_training(augment, message, target, epochs_trained):
    with pytest.raises(ValueError, match=message):
        run_sweep(make_classifier(), {"augment": [None, augment]}, target)
    assert not epochs_trained
