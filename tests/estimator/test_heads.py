"""The initial values of the output layer: a new head's random stream, and a kept head's label order."""

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

X, Y = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8), np.arange(12) % 6


def create_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 6))


def get_head(model):
    return [weight for weight in model.module_.parameters() if weight.ndim > 1][-1].detach().flatten()


def assert_uncorrelated(first, second):
    count = min(len(first), len(second))
    assert abs(torch.cosine_similarity(first[:count], second[:count], 0)) < 4 / count**0.5


@pytest.mark.parametrize("name", ["mlp", "resnet18", "vit", "timm/test_resnet", "torchvision/squeezenet1_1", "module"])
def test_each_new_head_in_a_chain_of_transfers_is_independent(name):
    backbone = create_module() if name == "module" else name
    settings = {"epochs": 0, "head": "new", "normalize": None} | ({"input_size": 32} if "/" in name else {})
    models = [make_classifier(backbone, **settings).fit(X, Y)]
    # The hidden layers are all equal, and a bare state dict has no record of its origin.
    for labels in (Y, Y, Y % 3):
        models.append(make_classifier(backbone, models[-1].weights_.state_dict(), **settings).fit(X, labels))
        for earlier in models[:-1]:
            assert_uncorrelated(get_head(earlier), get_head(models[-1]))


def test_new_head_depends_on_the_seed_and_not_on_the_freeze_level():
    source = make_classifier("mlp", epochs=1).fit(X, Y)
    first, frozen, reseeded = (
        get_head(make_classifier("mlp", source, level, 0, head="new", random_state=seed).fit(X, Y))
        for level, seed in [(0, 0), (2, 0), (0, 1)]
    )
    assert torch.equal(first, frozen)
    assert_uncorrelated(first, reseeded)
    assert 0.9 * 16**-0.5 < first.abs().max() <= 16**-0.5


def test_new_head_is_independent_of_a_modules_original_head():
    module = create_module()
    model = make_classifier(module, epochs=1).fit(X, Y)
    assert_uncorrelated(get_head(model), module[-1].weight.flatten())
    assert_uncorrelated(get_head(make_classifier(model.module_, epochs=0).fit(X, Y)), get_head(model))


def test_new_head_does_not_depend_on_the_replaced_layer():
    module = create_module()
    expected = get_head(make_classifier(module, epochs=0).fit(X, Y))
    module[-1] = nn.Linear(64, 9)
    assert torch.equal(get_head(make_classifier(module, epochs=0).fit(X, Y)), expected)


CLASS_NAMES = ["ant", "bee", "cat", "dog"]
X_FLAT, CLASS_INDICES = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32), np.arange(8) % 4


def create_dataset(names):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X_FLAT), torch.tensor(CLASS_INDICES))
    dataset.classes = list(names)
    return dataset


@settings(max_examples=15)
@given(st.permutations(CLASS_NAMES), st.permutations(CLASS_NAMES), st.sampled_from(["auto", "keep"]), st.booleans())
def test_kept_head_preserves_the_logit_of_each_class_name(source_names, names, head, as_dataset):
    source = make_classifier("mlp", epochs=0).fit(create_dataset(source_names))
    data = (create_dataset(names),) if as_dataset else (X_FLAT, np.array(names)[CLASS_INDICES])
    logits = make_classifier("mlp", source, epochs=0, head=head).fit(*data).decision_function(X_FLAT)
    columns = [source_names.index(name) for name in (names if as_dataset else CLASS_NAMES)]
    np.testing.assert_allclose(logits, source.decision_function(X_FLAT)[:, columns], atol=1e-6)


@pytest.mark.parametrize(
    ("source_names", "labels", "expected_rows"),
    [
        (["Dog", "Cat", "Ant", "Bee"], CLASS_NAMES, [2, 3, 1, 0]),
        (["cat", "elk", "ant", "fox"], CLASS_NAMES, [2, 1, 0, 3]),
        (["1", "10", "2", "3"], [1, 2, 3, 10], [0, 2, 3, 1]),
        (["1", "2", "3", "4"], [2, 3, 4, 5], [0, 1, 2, 3]),
        (CLASS_NAMES[::-1], [0, 1, 2, 3], [0, 1, 2, 3]),
    ],
)
def test_keep_matches_the_labels_that_both_tasks_have(source_names, labels, expected_rows):
    source = make_classifier("mlp", epochs=0).fit(create_dataset(source_names))
    model = make_classifier("mlp", source, epochs=0, head="keep").fit(X_FLAT, np.array(labels)[CLASS_INDICES])
    assert torch.equal(model.weights_["head.weight"], source.weights_["head.weight"][expected_rows])


def test_sweep_reorders_a_kept_head_as_fit_does(tmp_path):
    estimator = make_classifier(
        "mlp", make_classifier("mlp", epochs=5).fit(create_dataset(CLASS_NAMES[::-1])), epochs=1
    )
    y = np.array(CLASS_NAMES)[CLASS_INDICES]
    results = run_sweep(estimator, {"head": ["keep"]}, (X_FLAT, y, X_FLAT + 1, y), store=tmp_path).results_
    history = estimator.fit(X_FLAT, y, X_val=X_FLAT + 1, y_val=y).history_
    assert results["val_loss"].tolist() == pytest.approx(history["val_loss"].tolist())


def test_keep_initializes_a_new_head_if_the_class_count_differs(source, digits):
    X, y = digits[0][:60], digits[1][:60] % 3
    with_keep, with_new = (
        make_classifier("resnet18", source, epochs=0, head=head).fit(X, y) for head in ("keep", "new")
    )
    assert_same_weights(with_keep, with_new)
