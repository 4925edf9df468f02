"""One mask decides which parameters train. The counts, the optimizer and the feature cache follow it."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, fit_estimator, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from skorch.callbacks import Freezer
from torch import nn
from torch.nn import functional


def build_module():
    torch.manual_seed(0)
    stages = [nn.Sequential(nn.Linear(size, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)) for size in (192, 8)]
    return nn.Sequential(*stages, nn.Linear(8, 5))


BODY_NAMES = [name for name, _ in build_module()[:2].named_parameters()]


@settings(max_examples=12)
@given(
    masked_names=st.sets(st.sampled_from(BODY_NAMES), min_size=1), level=st.integers(0, 2), uses_freezer=st.booleans()
)
def test_exactly_the_unmasked_parameters_train_and_are_counted(masked_names, level, uses_freezer, rows):
    module = build_module()
    for name in () if uses_freezer else masked_names:
        module.get_parameter(name).requires_grad_(False)
    callbacks = [Freezer(sorted(masked_names))] if uses_freezer else None
    model = fit_estimator(
        make_classifier(module, level=level, weight_decay=0.1, head="keep", callbacks=callbacks), rows
    )

    weights = dict(module.named_parameters())
    expected = {name for name in weights if name not in masked_names and int(name[0]) >= level}
    assert {name for name in weights if not torch.equal(model.weights_[name], weights[name])} == expected
    optimized = [weight for group in model.net_.optimizer_.param_groups for weight in group["params"]]
    counts = model.n_trainable_params_, model.stages_["n_trainable"].sum(), sum(map(torch.numel, optimized))
    assert set(counts) == {sum(weights[name].numel() for name in expected)}


def test_leading_stage_without_trainable_parameters_is_frozen(rows):
    module, batch_sizes = build_module(), []
    expected = fit_estimator(make_classifier(module, level=1), rows)
    module[0].requires_grad_(False)
    module[0].register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    model = fit_estimator(make_classifier(module), rows)
    assert_same_weights(model, expected)
    assert model.stages_["frozen"].tolist() == [True, False, False]
    # The stage runs once on the training set and once on the validation set. Stage discovery uses smaller batches.
    assert [size for size in batch_sizes if size > 3] == [70, 80]


def test_head_trains_even_if_the_entire_module_is_frozen(rows):
    assert (
        fit_estimator(make_classifier(build_module().requires_grad_(False), head="keep"), rows).n_trainable_params_
        == 45
    )


def test_mask_is_in_the_key_and_in_the_results(rows, tmp_path):
    module = build_module()
    masked = copy.deepcopy(module)
    masked[1][0].weight.requires_grad_(False)
    estimators = (
        make_classifier(module),
        make_classifier(masked),
        make_classifier(module, epochs=3, callbacks=[Freezer("1.0.w*", at=2)]),
    )
    counts = [
        run_sweep(estimator, {}, rows, store=tmp_path).results_["n_trainable_params"].iloc[-1]
        for estimator in estimators
    ]
    assert counts == [1693, 1693 - 64, 1693 - 64]


def test_masked_run_resumes_exactly(rows, tmp_path, epochs_trained):
    module = build_module()
    module[1][0].weight.requires_grad_(False)
    for epochs in (2, 4):
        resumed = fit_estimator(make_classifier(module, epochs=epochs, checkpoint=tmp_path), rows)
    assert epochs_trained == [0, 1, 2, 3]
    assert_same_weights(resumed, fit_estimator(make_classifier(module, epochs=4), rows))


def test_freezing_everything_is_an_error(rows):
    with pytest.raises(ValueError, match="no parameter to train"):
        fit_estimator(make_classifier("mlp", callbacks=[Freezer("*")]), rows)


class DropoutChain(nn.Module):
    """Applies dropout after each layer, through `functional.dropout` and through one shared `nn.Dropout`."""

    def __init__(self, is_traceable):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.head = nn.ModuleList([nn.Linear(192, 8), nn.Linear(8, 8), nn.Linear(8, 8)]), nn.Linear(8, 5)
        self.dropout, self.is_traceable = nn.Dropout(0.3), is_traceable

    def forward(self, x):
        assert self.is_traceable or x.isfinite().all()
        for layer in self.layers:
            x = self.dropout(functional.dropout(layer(x), 0.3, self.training))
        return self.head(x)


@pytest.mark.parametrize("level", [1, 2, 3])
def test_dropout_is_disabled_in_frozen_stages_of_an_untraceable_module(level, rows):
    options = {"level": level, "stages": ["layers.0", "layers.1", "layers.2", "head"]}
    traced, untraced = (
        fit_estimator(make_classifier(DropoutChain(is_traceable), **options), rows) for is_traceable in (True, False)
    )
    np.testing.assert_allclose(untraced.predict_proba(rows[0]), traced.predict_proba(rows[0]), atol=1e-5)
