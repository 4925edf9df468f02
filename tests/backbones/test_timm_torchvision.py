"""Models from timm and torchvision."""

import json
import os
import shutil
from hashlib import sha256
from urllib.request import urlopen

import families
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import make_classifier
from PIL import Image
from torch import nn
from torchvision import models

from skdd import DoubleDescentCurve, TransferClassifier
from skdd.backbones import Weights, find_model_provider

X, Y = np.random.default_rng(0).integers(256, size=(6, 20, 24, 3), dtype=np.uint8), np.arange(6) % 3


@pytest.mark.parametrize("name", [name for name in models.list_models(models) if name.startswith("vit")])
def test_torchvision_vits_are_built_for_their_input_size(name):
    model = find_model_provider(f"torchvision/{name}")
    # On the meta device, since the largest has 630 million parameters.
    with torch.device("meta"):
        assert model.create_module().eval()(torch.empty(1, *model.shape)).shape == (1, 1000)


@pytest.mark.parametrize(
    "backbone",
    [
        "timm/levit_128s",  # two heads, each with a norm
        "timm/pit_ti_distilled_224",  # two streams of tokens
        "timm/vit_tiny_patch16_dinov3_qkvb",  # no head, and rotary positions that every block reads
        "timm/efficientvit_m0",  # attention biases that are cached between evaluations
        "torchvision/googlenet",  # auxiliary heads
        "torchvision/mnasnet0_5",  # checks the version of a state dict
        "torchvision/squeezenet1_1",  # a convolution for a head
    ],
)
def test_unusual_architectures_have_stages_and_cache_features(backbone):
    top_level, is_cached = families.check_backbone(backbone)
    assert top_level >= 3 and is_cached


def test_a_loaded_model_runs_at_the_requested_input_size(tmp_path):
    model = make_classifier("timm/test_resnet", epochs=1, input_size=48).fit(X, Y)
    model.save(tmp_path / "model.safetensors")
    loaded, input_sizes = TransferClassifier.load(tmp_path / "model.safetensors"), []
    stem = next(layer for layer in loaded.module_.modules() if isinstance(layer, nn.Conv2d))
    stem.register_forward_pre_hook(lambda _, inputs: input_sizes.append(inputs[0].shape[2:]))
    np.testing.assert_allclose(loaded.predict_proba(X), model.predict_proba(X), atol=1e-6)
    assert set(input_sizes) == {(48, 48)}


def test_runs_of_two_sizes_share_neither_features_nor_a_key(tmp_path):
    source = make_classifier("timm/test_resnet", epochs=0).fit(X, Y)
    estimator = make_classifier("timm/test_resnet", source, 2, 1, head="probe")

    def compute_val_losses(sizes, store=None):
        curve = DoubleDescentCurve(estimator, {"input_size": sizes}, store=store).fit(X, Y, X_val=X, y_val=Y)
        return curve.results_["val_loss"].tolist()

    separate_losses = [*compute_val_losses([32], tmp_path), *compute_val_losses([64], tmp_path)]
    assert compute_val_losses([32, 64]) == pytest.approx(separate_losses) and separate_losses[0] != pytest.approx(
        separate_losses[1]
    )


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("timm/mixer_s32_224", "cannot run at input_size=48"),
        ("torchvision/vit_b_32", "input_size=48 must be a multiple of 32"),
        ("resnet18", "input_size applies to"),
    ],
)
def test_an_unsupported_input_size_is_rejected(backbone, message):
    with pytest.raises(ValueError, match=message):
        make_classifier(backbone, input_size=48).fit(X, Y)


@pytest.mark.parametrize(("name", "size"), [("test_vit", 64), ("deit_tiny_distilled_patch16_224", 48)])
def test_timm_resamples_the_positions_of_a_vit(name, size, tmp_path):
    state, images = timm.create_model(name, num_classes=3).state_dict(), torch.rand(2, 3, size, size)
    overlay = {"state_dict": state, "num_classes": 3}
    expected = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, img_size=size).eval()
    model = make_classifier(f"timm/{name}", state, 1, 0, head="keep", input_size=size).fit(X, Y)
    torch.testing.assert_close(model.module_(images), expected(images))
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(TransferClassifier.load(tmp_path / "model").predict_proba(X), model.predict_proba(X))


def test_a_vit_accepts_a_source_of_another_input_size_but_not_of_another_patch_size():
    source = make_classifier("timm/test_vit", epochs=0, input_size=64).fit(X, Y)
    assert make_classifier("timm/test_vit", source, epochs=0).fit(X, Y).weights_["pos_embed"].shape == (1, 101, 64)
    with pytest.raises(ValueError, match=r"another shape.*patch_embed"):
        make_classifier("timm/test_vit", timm.create_model("test_vit", patch_size=8), epochs=0).fit(X, Y)


def test_torchvision_resamples_the_positions_of_a_vit(monkeypatch):
    def create_small_vit(name, image_size=224):
        return models.VisionTransformer(image_size, 32, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=16)

    monkeypatch.setattr(models, "get_model", create_small_vit)
    state = create_small_vit("vit_b_32").state_dict()
    model = make_classifier("torchvision/vit_b_32", state, epochs=0, input_size=96).fit(X, Y)
    expected = models.vision_transformer.interpolate_embeddings(96, 32, state)["encoder.pos_embedding"]
    assert expected.shape == (1, 10, 16) and torch.equal(model.weights_["encoder.pos_embedding"], expected)


def save_timm_model(directory, **model_args):
    """Save a model whose architecture, preprocessing and label order all differ from the registered ones."""
    module = timm.create_model("test_vit", num_classes=3, img_size=32, **model_args).eval()
    nn.init.normal_(module.head.weight)
    pretrained_cfg = module.pretrained_cfg | {"mean": [0.2, 0.3, 0.4], "std": [0.5, 0.25, 0.1], "crop_pct": 0.8}
    config = {"architecture": "test_vit", "num_classes": 3, "label_names": ["rose", "tulip", "daisy"]}
    config |= {"model_args": model_args | {"img_size": 32}, "pretrained_cfg": pretrained_cfg}
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(module.state_dict(), directory / "model.safetensors")


@pytest.mark.parametrize(
    ("backbone", "source"),
    [("timm/local-dir:model", "pretrained"), ("timm/test_vit", "model"), ("timm/test_vit", "model/model.safetensors")],
)
def test_outputs_from_a_timm_directory_match_timm(backbone, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_timm_model(tmp_path / "model", act_layer="relu")
    published = timm.create_model("local-dir:model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(published))
    expected = published(torch.stack([transform(Image.fromarray(image)) for image in X])).detach()[:, [2, 0, 1]]
    labels = np.array(["daisy", "rose", "tulip"])[Y]
    model = make_classifier(backbone, source, epochs=0, precision="float32").fit(X, labels)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-3)
    model.save("saved")
    # A saved model passes the configuration on to the next transfer.
    chained = make_classifier(backbone, "saved", epochs=0, precision="float32").fit(X, labels)
    shutil.rmtree("model")
    for restored in (chained, TransferClassifier.load("saved")):
        np.testing.assert_array_equal(restored.decision_function(X), model.decision_function(X))


def test_a_module_uses_the_normalization_of_a_timm_directory(tmp_path):
    save_timm_model(tmp_path)
    model = make_classifier(timm.create_model("test_vit", img_size=32), tmp_path, epochs=0, image_shape=(32, 32)).fit(
        X, Y
    )
    assert model.normalize_ == ((0.2, 0.3, 0.4), (0.5, 0.25, 0.1))


def test_config_depends_on_the_architecture_and_not_on_the_directory(tmp_path):
    configs = []
    for name, act_layer in [("a", "relu"), ("b", "relu"), ("a", "silu")]:
        save_timm_model(tmp_path / name, act_layer=act_layer)
        configs.append(json.dumps(find_model_provider(f"timm/local-dir:{tmp_path / name}").config))
    assert configs[0] == configs[1] != configs[2]
    assert find_model_provider("timm/test_vit").config == find_model_provider("torchvision/resnet18").config == {}


def test_an_invalid_timm_directory_is_rejected_with_the_cause(tmp_path):
    with pytest.raises(OSError, match=r"config\.json of timm/local-dir:"):
        find_model_provider(f"timm/local-dir:{tmp_path}")
    for content, cause in [("{", "not a JSON object"), ('{"model_type": "vit"}', "not a timm model")]:
        (tmp_path / "config.json").write_text(content)
        with pytest.raises(ValueError, match=cause):
            find_model_provider(f"timm/local-dir:{tmp_path}")


def test_weights_published_without_a_head_get_a_linear_head():
    source = timm.create_model("convnextv2_atto.fcmae").state_dict()
    model = make_classifier("timm/convnextv2_atto.fcmae", source, 5, 1).fit(X, Y)
    assert all(torch.equal(model.weights_[name], tensor) for name, tensor in source.items())
    assert model.n_trainable_params_ == 3 * (320 + 1)


@pytest.mark.parametrize("as_module", [False, True])
def test_both_heads_of_a_distilled_model_are_kept_or_replaced(as_module):
    name = "deit_tiny_distilled_patch16_224"
    module, images = timm.create_model(name, num_classes=3).eval(), torch.rand(3, 3, 224, 224)
    arguments = (module, None) if as_module else (f"timm/{name}", module)
    with_kept_head, with_new_head = (
        make_classifier(*arguments, 13, 0, head=head).fit(images, [0, 1, 2]) for head in ("keep", "new")
    )
    torch.testing.assert_close(with_kept_head.module_(images), module(images))
    changed = {
        name for name, tensor in module.state_dict().items() if not torch.equal(with_new_head.weights_[name], tensor)
    }
    assert changed == {"head.weight", "head.bias", "head_dist.weight", "head_dist.bias"}


def test_a_replaced_head_of_a_timm_module_is_found():
    module = timm.create_model("convnext_atto")
    module.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(320, 7))
    assert make_classifier(module, level=5).fit(torch.rand(3, 3, 32, 32), [0, 1, 2]).n_trainable_params_ == 3 * 321


def test_googlenet_rescales_its_input_unless_skdd_saved_it_with_auxiliary_heads():
    state = models.googlenet(init_weights=False).state_dict()
    published = models.googlenet(init_weights=False, transform_input=True).eval()
    published.load_state_dict(state)
    images, stem_inputs = torch.rand(1, 3, 224, 224), []
    for source in (state, Weights(state, classes=[0, 1, 2])):
        module = make_classifier("torchvision/googlenet", source, epochs=0).fit(X, Y).module_
        module.conv1.register_forward_pre_hook(lambda _, inputs: stem_inputs.append(inputs[0]))
        module(images)
    published.conv1.register_forward_pre_hook(lambda _, inputs: stem_inputs.append(inputs[0]))
    published(images)
    assert torch.equal(stem_inputs[0], stem_inputs[2]) and torch.equal(stem_inputs[1], images)


def test_the_channel_count_must_match_the_first_convolution():
    bands = np.random.default_rng(0).random((4, 5, 32, 32), dtype=np.float32)
    with pytest.raises(ValueError, match=r"3 channels; X has 5.*in_chans=5"):
        make_classifier("timm/resnet10t").fit(bands, Y[:4])
    with pytest.raises(ValueError, match="first convolution takes 4 channels, and X has 5"):
        make_classifier(timm.create_model("resnet10t", in_chans=4)).fit(bands, Y[:4])
    model = make_classifier(timm.create_model("resnet10t", in_chans=5), level=3).fit(bands, Y[:4])
    assert model.stages_["frozen"].tolist() == [True] * 3 + [False] * 3


@pytest.fixture
def get_cache_path(tmp_path, monkeypatch):
    """A function that returns the path of a model's weights in torch's cache. A download fails the test."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "urlopen", lambda request: pytest.fail(f"{request.full_url} was requested"))
    (directory := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    return lambda name: directory / models.get_model_weights(name).DEFAULT.url.rpartition("/")[2]


@pytest.mark.parametrize("zipped", [True, False])
def test_torchvision_weights_load_from_zip_and_legacy_files(get_cache_path, zipped):
    state = models.squeezenet1_1().state_dict(keep_vars=True)
    torch.save(state, get_cache_path("squeezenet1_1"), _use_new_zipfile_serialization=zipped)
    actual = (
        make_classifier("torchvision/squeezenet1_1", "pretrained", epochs=0).fit(X, Y).module_.features.state_dict()
    )
    assert all(torch.equal(tensor, state[f"features.{name}"]) for name, tensor in actual.items())


def test_torchvision_weights_are_downloaded_once_and_hash_checked(get_cache_path, monkeypatch, tmp_path):
    torch.save(models.squeezenet1_1().state_dict(), served_path := tmp_path / "served")
    monkeypatch.setattr(torch.hub, "urlopen", lambda _: urlopen(served_path.as_uri()))
    estimator = make_classifier("torchvision/squeezenet1_1", "pretrained", epochs=0)
    with pytest.raises(OSError, match="invalid hash"):
        estimator.fit(X, Y)
    digest = sha256(served_path.read_bytes()).hexdigest()[:8]
    monkeypatch.setattr(models.SqueezeNet1_1_Weights.DEFAULT.value, "url", (tmp_path / f"net-{digest}.pth").as_uri())
    expected = estimator.fit(X, Y).predict_proba(X)
    served_path.unlink()
    assert np.array_equal(estimator.fit(X, Y).predict_proba(X), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torchvision_download_cannot_run_code(get_cache_path, zipped, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": DirectoryCreator()}, get_cache_path("squeezenet1_1"), _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"could run code.*mkdir"):
        make_classifier("torchvision/squeezenet1_1", "pretrained", epochs=0).fit(X, Y)
    assert not (tmp_path / "made").exists()
