"""A list of backbones, or "auto", is decided by the backbones' probes."""

import sys

import numpy as np
import pytest
from helpers import assert_same_weights
from sklearn.base import clone

from skdd import TransferClassifier, TransferClassifierCV
from skdd._selection import baseline, candidates, classifier
from skdd.backbones import ModelProvider, Weights

OPTIONS = {"device": "cpu", "verbose": False, "max_epochs": 1}


@pytest.fixture
def tiny_auto_list(monkeypatch):
    """Make "auto" choose among tiny models with random weights. Returns the names whose download fails."""
    unavailable = set()

    def load_random_weights(provider):
        if provider.backbone in unavailable:
            raise OSError("the hub is unreachable")
        return Weights(provider.create_module().state_dict(), normalize=provider.normalize, pixels=True)

    monkeypatch.setattr(ModelProvider, "load_pretrained", load_random_weights)
    monkeypatch.setattr(classifier, "AUTO_BACKBONES", ("timm/test_resnet", "timm/test_vit"))
    monkeypatch.setattr(baseline, "FALLBACK_BACKBONE", "torchvision/squeezenet1_1")
    return unavailable


@pytest.mark.parametrize("order", [1, -1])
def test_backbone_with_the_best_probe_is_trained(digits, source, target, order):
    narrow = TransferClassifier("mlp", width=1, epochs=0, device="cpu").fit(digits[0][:50], digits[1][:50])
    model = TransferClassifierCV(["mlp", "resnet18"][::order], [narrow, source][::order], **OPTIONS)
    model = clone(model).fit(*target[:2])
    table = model.backbone_results_.set_index("backbone")
    assert table["chosen"].to_dict() == {"mlp": False, "resnet18": True} and table["score"].idxmax() == "resnet18"
    assert model.best_params_["backbone"] == "resnet18" and "Backbone: resnet18. The probes score" in model.summary()
    alone = TransferClassifierCV("resnet18", source, **OPTIONS).fit(*target[:2])
    assert_same_weights(model.best_estimator_, alone.best_estimator_)


def test_time_limit_leaves_the_first_backbone(source, target):
    model = TransferClassifierCV(["mlp", "resnet18"], [None, source], time_limit=0, **OPTIONS).fit(*target[:2])
    assert model.backbone_results_["chosen"].tolist() == [True, False]
    assert "Skipped resnet18: no time was left" in model.summary() and "More time may help" in model.summary()


def test_auto_skips_a_failed_download_and_tries_lora_within_its_budget(tiny_auto_list, target, monkeypatch, tmp_path):
    tiny_auto_list.add("timm/test_resnet")
    monkeypatch.setattr(candidates, "_CPU_MAC_BUDGET", 1)
    X, y = target[0][:20], target[1][:20]
    with pytest.warns(UserWarning, match="timm/test_resnet is skipped: the hub is unreachable"):
        model = TransferClassifierCV("auto", **OPTIONS).fit(X, y)
    assert model.best_estimator_.backbone == "timm/test_vit" and "Skipped timm/test_resnet" in model.summary()
    trained = model.results_.query("epochs > 0")
    assert set(trained["freeze_level"]) == {len(model.best_estimator_.stages_) - 2} and 8 in set(trained["lora_rank"])
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(TransferClassifier.load(tmp_path / "model").predict_proba(X), model.predict_proba(X))
    assert len(model.plot().bars_) == len(model.results_)


def test_auto_falls_back_to_torchvision_and_then_raises(tiny_auto_list, target, monkeypatch):
    tiny_auto_list.update(["timm/test_resnet", "timm/test_vit"])
    monkeypatch.setitem(sys.modules, "timm", None)
    model = TransferClassifierCV("auto", "pretrained", input_size=32, time_limit=0, **OPTIONS)
    with pytest.warns(UserWarning, match="is skipped"):
        assert model.fit(*target[:2]).best_params_["backbone"] == "torchvision/squeezenet1_1"
    tiny_auto_list.add("torchvision/squeezenet1_1")
    with pytest.warns(UserWarning, match="is skipped"), pytest.raises(OSError, match="None of the backbones"):
        model.fit(*target[:2])


@pytest.mark.parametrize(
    ("backbone", "weights", "message"),
    [("auto", "file.pt", "only source_weights='pretrained'"), ([], None, "got 0"), (["mlp"], [None] * 2, "1 and 2")],
)
def test_mismatched_sources_raise(target, backbone, weights, message):
    with pytest.raises(ValueError, match=message):
        TransferClassifierCV(backbone, weights).fit(*target[:2])
