"""Models from Hugging Face's transformers. They are tiny ones in local directories, so nothing is downloaded."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from helpers import assert_same_weights, make_classifier
from PIL import Image
from torch import nn

from skdd import TransferClassifier
from skdd._utils.io import add_checksum
from skdd.backbones import extract_logits, find_model_provider, freeze_levels, read_safetensors

X, Y = np.random.default_rng(0).integers(256, size=(6, 45, 58, 3), dtype=np.uint8), np.arange(6) % 3
ENCODER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VIT_CONFIG = ENCODER_CONFIG | {"image_size": 32, "patch_size": 8}
SQUARE_SIZE = {"height": 32, "width": 32}


def make_squash_processor():
    return hf.ViTImageProcessor(size=SQUARE_SIZE)


def make_crop_processor():
    return hf.BitImageProcessor(size={"shortest_edge": 37}, crop_size=SQUARE_SIZE)


def make_vit(**overrides):
    return hf.ViTForImageClassification(hf.ViTConfig(**VIT_CONFIG | overrides, num_labels=3))


def compute_class_token(model, pixels):
    return model.base_model(pixels).last_hidden_state[:, 0]


# The factories of a model and of its processor. For a model without a head, also the function that computes features.
MODEL_CASES = {
    "vit": (make_vit, make_squash_processor, None),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3)
        ),
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875),
        None,
    ),
    "distilled": (
        lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**VIT_CONFIG, num_labels=3)),
        make_crop_processor,
        None,
    ),
    "swin": (
        lambda: hf.SwinForImageClassification(
            hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4, num_labels=3)
        ),
        make_squash_processor,
        None,
    ),
    "blue_first": (
        make_vit,
        lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=SQUARE_SIZE),
        None,
    ),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**VIT_CONFIG)), make_crop_processor, compute_class_token),
    "fused_weights": (
        lambda: hf.Dinov2Model(hf.Dinov2Config(**VIT_CONFIG, use_swiglu_ffn=True)),
        make_crop_processor,
        compute_class_token,
    ),
    "no_pooler": (
        lambda: hf.ViTModel(hf.ViTConfig(**VIT_CONFIG), add_pooling_layer=False),
        make_squash_processor,
        compute_class_token,
    ),
    "mae": (
        lambda: hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**VIT_CONFIG, decoder_num_hidden_layers=1)),
        make_squash_processor,
        lambda model, pixels: setattr(model.config, "mask_ratio", 0.0) or compute_class_token(model, pixels),
    ),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=ENCODER_CONFIG, vision_config=VIT_CONFIG)),
        lambda: hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE_SIZE),
        lambda model, pixels: model.vision_model(pixels).pooler_output,
    ),
}


def save_pretrained(directory, model, processor):
    """Save both to `directory`, and return the backbone name for it."""
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return f"transformers/{directory}"


@pytest.mark.parametrize("case", MODEL_CASES)
def test_outputs_match_transformers(case, tmp_path):
    make_model, make_processor, compute_features = MODEL_CASES[case]
    published, processor = make_model().eval(), make_processor()
    backbone = save_pretrained(tmp_path, published, processor)
    pixels = processor(images=[Image.fromarray(image) for image in X], return_tensors="pt")["pixel_values"]
    model = make_classifier(backbone, "pretrained", epochs=0, head="keep").fit(X, Y)
    assert model.stages_["loaded"].tolist() == [True] * 3 + [compute_features is None]
    with torch.no_grad():
        expected = (
            model.module_.classifier(compute_features(published, pixels))
            if compute_features
            else published(pixels).logits
        )
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)
    assert_same_weights(make_classifier(backbone, tmp_path, epochs=0, head="keep").fit(X, Y), model)


@pytest.mark.parametrize("case", MODEL_CASES)
def test_frozen_stages_are_cached_and_a_saved_model_loads(case, tmp_path):
    backbone = save_pretrained(tmp_path / "model", MODEL_CASES[case][0](), MODEL_CASES[case][1]())
    batch_sizes = []

    def record_batch_size(module, inputs):
        batch_sizes.append(len(inputs[0]) if isinstance(module, nn.Conv2d) and module.in_channels == 3 else 0)

    initial = make_classifier(backbone, "pretrained", 2, 0).fit(X, Y)
    with nn.modules.module.register_module_forward_pre_hook(record_batch_size):
        # Count a second fit, since the first builds the model an extra time for its summary.
        initial.fit(X, Y)
        build_image_count = sum(batch_sizes)
        model = make_classifier(backbone, "pretrained", 2, 3).fit(X, Y)
    assert sum(batch_sizes) == 2 * build_image_count + len(X)
    for name, weight in model.module_.named_parameters():
        assert weight.requires_grad or torch.equal(weight, initial.weights_[name])
    assert model.weights_ != initial.weights_
    model.save(tmp_path / "saved.safetensors")
    for copy in (TransferClassifier.load(tmp_path / "saved.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("case", ["vit", "distilled", "no_pooler", "mae", "clip"])
def test_input_size_interpolates_the_positions(case, tmp_path):
    published, images = MODEL_CASES[case][0]().eval(), torch.rand(2, 3, 48, 48)
    backbone = save_pretrained(tmp_path, published, MODEL_CASES[case][1]())
    model = make_classifier(backbone, "pretrained", 2, 0, head="keep", input_size=48).fit(X, Y)
    published.config.mask_ratio = 0.0
    if MODEL_CASES[case][2] is None:
        expected = published(images, interpolate_pos_encoding=True).logits
    elif case == "clip":
        expected = model.module_.classifier(published.vision_model(images, interpolate_pos_encoding=True).pooler_output)
    else:
        expected = model.module_.classifier(published.base_model(images, interpolate_pos_encoding=True)[0][:, 0])
    torch.testing.assert_close(extract_logits(model.module_(images)), expected)
    # Only a network that can be partitioned has intermediate features.
    assert len(model.features(X, level=2)) == len(X)
    model.save(tmp_path / "saved")
    np.testing.assert_array_equal(TransferClassifier.load(tmp_path / "saved").predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("head", ["auto", "keep"])
@pytest.mark.parametrize("form", ["pretrained", "directory", "module"])
def test_a_kept_head_follows_id2label(form, head, tmp_path):
    published = make_vit(id2label={0: "tulip", 1: "daisy", 2: "rose"})
    published.classifier.bias.data = torch.tensor([20.0, 0.0, 10.0])
    backbone = save_pretrained(tmp_path, published, make_squash_processor())
    source = {"pretrained": "pretrained", "directory": tmp_path, "module": published}[form]
    model = make_classifier(backbone, source, epochs=0, head=head).fit(X, np.array(["daisy", "rose", "tulip"])[Y])
    assert model.weights_["classifier.bias"].tolist() == [0, 10, 20]


def test_a_module_keeps_its_own_head_in_the_order_of_its_id2label():
    module = make_vit(id2label={0: "tulip", 1: "daisy", 2: "rose"})
    model = make_classifier(module, epochs=0, head="keep").fit(torch.rand(3, 3, 32, 32), ["daisy", "rose", "tulip"])
    assert torch.equal(model.weights_["classifier.weight"], module.classifier.weight[[1, 2, 0]])


def test_a_checkpoint_directory_overrides_the_backbone_configuration(tmp_path):
    base = save_pretrained(tmp_path / "base", make_vit(), make_squash_processor())
    module = make_vit(num_attention_heads=4, initializer_range=0.5)
    tuned = save_pretrained(
        tmp_path / "tuned", module, hf.ViTImageProcessor(size=SQUARE_SIZE, image_mean=[0.1, 0.2, 0.3])
    )
    module.save_pretrained(tmp_path / "no_processor")
    expected, actual, without_processor = (
        make_classifier(*arguments, epochs=0, head="keep").fit(X, Y)
        for arguments in [(tuned, "pretrained"), (base, tmp_path / "tuned"), (base, tmp_path / "no_processor")]
    )
    np.testing.assert_array_equal(actual.decision_function(X), expected.decision_function(X))
    assert without_processor.module_.config.num_attention_heads == 4
    assert without_processor.normalize_ == ((0.5,) * 3,) * 2


def test_a_fitted_model_does_not_read_its_directory_again(tmp_path):
    directory = tmp_path / "published"
    backbone = save_pretrained(directory, make_vit(initializer_range=0.5), make_squash_processor())
    model, longer = (make_classifier(backbone, "pretrained", 1, epochs).fit(X, Y) for epochs in (1, 2))
    probabilities, features = model.predict_proba(X), model.features(X)
    model.save(tmp_path / "saved")
    continued = TransferClassifier.load(tmp_path / "saved").set_params(warm_start=True, epochs=2).fit(X, Y)
    pickled = pickle.dumps(model)
    assert str(tmp_path) not in json.dumps(find_model_provider(backbone).config)

    save_pretrained(directory, make_vit(num_attention_heads=4), make_crop_processor())
    assert make_classifier(backbone, "pretrained", epochs=0).fit(X, Y).module_.config.num_attention_heads == 4
    for _ in ("edited", "deleted"):
        loaded, unpickled = TransferClassifier.load(tmp_path / "saved"), pickle.loads(pickled)
        for other in (model, loaded, unpickled):
            np.testing.assert_array_equal(other.predict_proba(X), probabilities)
            np.testing.assert_array_equal(other.features(X), features)
        assert_same_weights(loaded.set_params(warm_start=True, epochs=2).fit(X, Y), continued)
        assert_same_weights(unpickled.set_params(warm_start=True, epochs=2).fit(X, Y), longer)
        shutil.rmtree(directory, ignore_errors=True)


def test_a_model_of_format_2_is_self_contained_once_saved_again(tmp_path):
    model = make_classifier(
        save_pretrained(tmp_path / "published", make_vit(), make_crop_processor()), "pretrained", epochs=1
    ).fit(X, Y)
    model.save(path := tmp_path / "saved")
    record = read_safetensors(path)[1]
    assert record["format"] == 3
    del record["library_model"]
    safetensors.torch.save_file(dict(model.weights_), path, {"skdd": json.dumps(add_checksum(record | {"format": 2}))})
    TransferClassifier.load(path).save(path)
    shutil.rmtree(tmp_path / "published")
    np.testing.assert_array_equal(TransferClassifier.load(path).predict_proba(X), model.predict_proba(X))


def test_loading_pretrained_weights_prints_nothing(tmp_path, capfd, caplog):
    backbone = save_pretrained(tmp_path, MODEL_CASES["mae"][0](), make_squash_processor())
    capfd.readouterr()
    make_classifier(backbone, "pretrained", epochs=0).fit(X, Y)
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_transformers_module_as_the_backbone_keeps_its_logits():
    module, images = make_vit().eval(), torch.rand(6, 3, 32, 32)
    model = make_classifier(module, level=3, epochs=0, head="keep", normalize=None).fit(images, Y)
    np.testing.assert_allclose(model.decision_function(images), module(images).logits.detach(), atol=1e-5)


def test_a_pickle_file_loads_and_mismatched_weights_are_rejected(tmp_path):
    backbone = save_pretrained(tmp_path / "a", make_vit(), make_squash_processor())
    expected = make_classifier(backbone, "pretrained", epochs=0).fit(X, Y)
    state = safetensors.torch.load_file(tmp_path / "a/model.safetensors")
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_same_weights(make_classifier(backbone, tmp_path / "pytorch_model.bin", epochs=0).fit(X, Y), expected)

    save_pretrained(tmp_path / "deeper", make_vit(num_hidden_layers=3), make_squash_processor())
    with pytest.raises(ValueError, match=r"deeper|unexpected"):
        make_classifier(backbone, tmp_path / "deeper").fit(X, Y)
    del state["vit.layernorm.weight"]
    safetensors.torch.save_file(state, tmp_path / "a/model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"missing: vit\.layernorm\.weight"):
        make_classifier(backbone, "pretrained").fit(X, Y)


def test_an_encoder_under_a_trainer_prefix_loads(tmp_path):
    backbone = save_pretrained(tmp_path, MODEL_CASES["no_pooler"][0](), make_squash_processor())
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    checkpoint = {f"encoder.{name}": tensor for name, tensor in state.items()} | {"head.weight": torch.ones(5, 16)}
    assert_same_weights(
        *(make_classifier(backbone, source, epochs=0).fit(X, Y) for source in (checkpoint, "pretrained"))
    )


def test_an_overwritten_directory_is_read_again(tmp_path):
    for depth in (2, 3):
        assert freeze_levels(
            save_pretrained(tmp_path, make_vit(num_hidden_layers=depth), make_squash_processor())
        ) == range(depth + 2)


def test_unsupported_models_are_rejected_with_the_cause(tmp_path, monkeypatch):
    hf.BertConfig().save_pretrained(tmp_path / "text")
    save_pretrained(tmp_path / "any_size", make_vit(), hf.BitImageProcessor(do_center_crop=False))
    save_pretrained(tmp_path / "documents", make_vit(), hf.DonutImageProcessor(size=SQUARE_SIZE))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "code/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.A"}}))
    make_vit().save_pretrained(tmp_path / "no_processor")
    causes = {
        "text": "neither an image classifier nor",
        "any_size": "one fixed size",
        "documents": "more than scale, crop",
        "code": "never run",
        "no_processor": r"preprocessor_config\.json",
        "moved": "or a directory",
    }
    for name, cause in causes.items():
        with pytest.raises((ValueError, OSError), match=cause):
            find_model_provider(f"transformers/{tmp_path / name}")
    assert not (tmp_path / "ran").exists()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        find_model_provider(f"transformers/{tmp_path}")
