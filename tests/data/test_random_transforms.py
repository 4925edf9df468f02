"""fit reads a Dataset once, so it raises ValueError for one whose items differ between reads."""

import random

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, make_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from torchvision.transforms import v2

from skdd import DoubleDescentCurve, TransferClassifierCV

X = torch.from_numpy(np.random.default_rng(0).integers(256, size=(12, 1, 8, 8), dtype=np.uint8))
Y = np.arange(12) % 2
MESSAGE = "random transform.*augment"


class TransformedDataset(Dataset):
    def __init__(self, transform):
        self.transform, self.read_count = transform, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read_count += 1
        return self.transform(X[index]), Y[index]


class ShuffledStream(IterableDataset):
    def __init__(self, dataset):
        self.dataset, self.rng = dataset, np.random.default_rng(0)

    def __iter__(self):
        return (self.dataset[index] for index in self.rng.permutation(len(self.dataset)))


def make_model():
    return make_classifier("mlp", epochs=1)


@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: lambda: torch.rand(()).item(),
        lambda: random.random,
        lambda: np.random.random,
        lambda: np.random.default_rng(0).random,
    ],
    ids=["torch", "python", "numpy", "local generator"],
)
def test_rare_random_transform_raises_for_every_generator(make_sampler):
    sample_uniform = make_sampler()
    with pytest.raises(ValueError, match=MESSAGE):
        make_model().fit(TransformedDataset(lambda image: image.flip(2) if sample_uniform() < 0.002 else image))


class FlippingConcatDataset(ConcatDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return v2.RandomHorizontalFlip()(image), label


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: Subset(dataset, range(8)),
        lambda dataset: Subset(ConcatDataset([dataset, dataset]), range(8)),
        ShuffledStream,
        lambda dataset: FlippingConcatDataset([TransformedDataset(torch.clone)]),
    ],
)
def test_random_transform_in_a_wrapper_dataset_raises(wrap):
    with pytest.raises(ValueError, match=MESSAGE):
        make_model().fit(wrap(TransformedDataset(v2.RandomHorizontalFlip())))


def test_random_transform_into_a_reused_buffer_raises():
    buffer = torch.empty(1, 8, 8)
    with pytest.raises(ValueError, match=MESSAGE):
        make_model().fit(TransformedDataset(lambda image: buffer.uniform_()))


def test_random_transform_raises_in_validation_data_sweeps_and_selection():
    dataset = TransformedDataset(v2.RandomHorizontalFlip())
    with pytest.raises(ValueError, match=MESSAGE):
        make_model().fit(X, Y, X_val=dataset)
    for estimator in (DoubleDescentCurve(make_model(), {}), TransferClassifierCV("mlp")):
        with pytest.raises(ValueError, match=MESSAGE):
            estimator.fit(dataset)


def test_predict_and_score_read_the_dataset_once_per_call():
    model, dataset = make_model().fit(X, Y), TransformedDataset(v2.RandomHorizontalFlip())
    assert not np.array_equal(model.predict_proba(dataset), model.predict_proba(dataset))
    model.score(dataset)
    assert dataset.read_count == 3 * len(dataset)


def test_deterministic_datasets_are_accepted():
    buffer, expected = torch.empty_like(X[0]), make_model().fit(X, Y)
    assert_same_weights(make_model().fit(TransformedDataset(buffer.copy_)), expected)
    shuffled = make_model().fit(ShuffledStream(TransformedDataset(torch.clone)))
    assert shuffled.normalize_[0] == pytest.approx(expected.normalize_[0])


def test_random_transform_raises_in_a_sweep_of_a_pipeline():
    pipeline = make_pipeline(FunctionTransformer(lambda items: np.stack([item[0] for item in items])), make_model())
    dataset = TransformedDataset(v2.RandomCrop(8, padding=2))
    with pytest.raises(ValueError, match=MESSAGE):
        DoubleDescentCurve(pipeline, {}, verbose=False).fit(dataset, Y)
