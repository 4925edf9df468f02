"""Reading source weights from the checkpoints that common trainers write."""

import argparse
import enum
import json
import sys
import types
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_same_weights, make_classifier
from hypothesis import given, settings
from hypothesis import strategies as st
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint
from torch import nn

from skdd.backbones import Weights, read_checkpoint

X, Y = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32), np.arange(8) % 2


class SmallNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.norm, self.relu = nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU()
        self.second, self.fc = nn.Linear(width, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.fc(self.second(self.relu(self.norm(self.first(x)))))


class AttributeDict(dict):
    """The class in which Lightning stores hyperparameters."""


class CfgNode(dict):
    """The class in which yacs stores a configuration."""


class Schedule(enum.IntEnum):
    COSINE = 1


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def make_optimizer_state():
    module = SmallNet()
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.tensor(X)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def make_state_dict(width=8):
    return SmallNet(width).state_dict()


def load_source(source, **settings):
    return make_classifier(SmallNet(), source, epochs=0, head="keep", normalize=None, **settings).fit(X, Y)


CHECKPOINT_FACTORIES = {
    "lightning.ckpt": lambda state: {
        "state_dict": add_prefix("backbone.", state) | {"criterion.weight": torch.ones(2)},
        "hyper_parameters": AttributeDict(lr=0.1, root=Path("data"), activation=nn.functional.gelu, kind=nn.ReLU),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
        "optimizer_states": [make_optimizer_state()],
    },
    "lightning_with_an_average.ckpt": lambda state: {
        "state_dict": add_prefix("model_ema.module.", make_state_dict()) | add_prefix("model._orig_mod.", state)
    },
    "timm.pth.tar": lambda state: {
        "arch": "small",
        "state_dict": state,
        "state_dict_ema": make_state_dict(),
        "optimizer": make_optimizer_state(),
        "args": argparse.Namespace(lr=0.1, schedule=Schedule.COSINE),
        "metric": np.float64(71.5),
    },
    "torchvision.pth": lambda state: {
        "model": state,
        "model_ema": add_prefix("module.", make_state_dict()) | {"n_averaged": torch.tensor(3)},
        "args": argparse.Namespace(epochs=90),
    },
    "metrics.pt": lambda state: {
        "weights": add_prefix("module.", state),
        "optimizer": make_optimizer_state(),
        "history": defaultdict(list, loss=[np.float32(0.5)]),
        "confusion": np.eye(2),
        "config": CfgNode(depth=3),
        "numpy_rng": np.random.RandomState(0).get_state(),
    },
    "nested.pt": lambda state: {"model": {"name": "small"}, "states": {"classifier": state}},
    "only_an_average.pt": lambda state: {"ema": add_prefix("module.", state) | {"n_averaged": torch.tensor(3)}},
    "flat.pt": lambda state: state | {"epoch": 3},
    "two_names.pt": lambda state: add_prefix("net.", state) | add_prefix("encoder.", state),
    "larger_teacher.pt": lambda state: add_prefix("teacher.", make_state_dict(16)) | add_prefix("student.", state),
    "pytorch_model.bin": lambda state: state,
}


@pytest.mark.parametrize("name", CHECKPOINT_FACTORIES)
def test_weights_are_extracted_from_each_checkpoint_layout(name, tmp_path):
    state = make_state_dict()
    torch.save(CHECKPOINT_FACTORIES[name](state), tmp_path / name)
    safe_globals = torch.serialization.get_safe_globals()
    assert_same_weights(load_source(tmp_path / name), state)
    assert_same_weights(load_source(tmp_path), state)
    assert set(torch.serialization.get_safe_globals()) == set(safe_globals)


def test_the_legacy_format_is_rejected_and_loads_after_the_suggested_conversion(tmp_path):
    state, legacy_path = make_state_dict(), tmp_path / "old.pth.tar"
    torch.save(CHECKPOINT_FACTORIES["timm.pth.tar"](state), legacy_path, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"before PyTorch 1\.6"):
        load_source(legacy_path)
    torch.save(torch.load(legacy_path, weights_only=False), tmp_path / "new.pth")
    assert_same_weights(load_source(tmp_path / "new.pth"), state)


def test_a_fastai_checkpoint_with_indexed_children_loads_without_its_head(tmp_path):
    module = SmallNet()
    learner = nn.Sequential(nn.Sequential(*list(module.children())[:-1]), nn.Sequential(nn.Linear(8, 5)))
    torch.save({"model": learner.state_dict(), "opt": {"state": [], "hypers": CfgNode()}}, tmp_path / "stage-1.pth")
    model = load_source(tmp_path / "stage-1.pth")
    assert model.stages_["loaded"].tolist() == [True, True, False]
    assert torch.equal(model.weights_["second.weight"], module.second.weight)


def test_a_skorch_checkpoint_directory_loads(tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path)
    net = NeuralNetClassifier(SmallNet, criterion=nn.CrossEntropyLoss, max_epochs=1, train_split=None, verbose=0)
    net.set_params(callbacks=[checkpoint]).fit(X, Y)
    assert_same_weights(load_source(tmp_path), net.module_.state_dict())


def test_a_sharded_checkpoint_loads(tmp_path):
    state = make_state_dict()
    weight_map = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(state)}
    for shard in set(weight_map.values()):
        safetensors.torch.save_file(
            {name: state[name] for name in state if weight_map[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same_weights(load_source(tmp_path), state)


@pytest.mark.parametrize(
    "make_checkpoint",
    [
        lambda a, b: {"teacher": a, "student": b, "args": argparse.Namespace()},
        lambda a, b: {"state_dict": add_prefix("teacher.", a) | add_prefix("student.", b)},
    ],
)
def test_a_checkpoint_with_two_networks_requires_the_part_parameter(make_checkpoint, tmp_path):
    states = {"teacher": make_state_dict(), "student": make_state_dict()}
    torch.save(make_checkpoint(*states.values()), tmp_path / "both.pt")
    with pytest.raises(ValueError, match=r"\['student', 'teacher'\].*read_checkpoint"):
        load_source(tmp_path / "both.pt")
    for part, state in states.items():
        assert_same_weights(load_source(read_checkpoint(tmp_path / "both.pt", part)), state)
    with pytest.raises(ValueError, match=r"no part 'missing'.*student"):
        read_checkpoint(tmp_path / "both.pt", "missing")


def test_two_networks_under_trainer_prefixes_are_not_merged():
    with pytest.raises(ValueError, match=r"\['model', 'net'\]"):
        load_source(add_prefix("model.", make_state_dict()) | add_prefix("net.", make_state_dict()))


def test_a_directory_with_several_checkpoints_or_none_is_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no file"):
        load_source(tmp_path)
    for name in ("best.ckpt", "last.ckpt"):
        torch.save(make_state_dict(), tmp_path / name)
    with pytest.raises(ValueError, match=r"best\.ckpt.*last\.ckpt"):
        load_source(tmp_path)


def test_a_deeper_network_under_a_prefix_is_rejected():
    with pytest.raises(ValueError, match=r"unexpected: third\.weight"):
        load_source(add_prefix("backbone.", make_state_dict() | {"third.weight": torch.ones(8, 8)}))


WRAPPERS = st.lists(
    st.sampled_from(["module.", "_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."]), max_size=2
).map("".join)


@settings(max_examples=25)
@given(st.sampled_from(["", "model.", "backbone."]), WRAPPERS, WRAPPERS, st.lists(WRAPPERS, min_size=4, max_size=4))
def test_wrappers_are_removed_at_any_depth(prefix, outer, inner, layer_wrappers):
    state, wrappers = make_state_dict(), dict(zip(["first", "norm", "second", "fc"], layer_wrappers, strict=True))
    wrapped = {name.replace(".", f".{wrappers[name.partition('.')[0]]}"): tensor for name, tensor in state.items()}
    assert_same_weights(load_source(add_prefix(outer + prefix + inner, wrapped)), state)


def test_the_width_is_inferred_from_wrapped_names():
    source = make_classifier("mlp", epochs=0, width=5).fit(X, Y)
    wrapped = {name.replace(".", ".module.", 1): tensor for name, tensor in source.weights_.items()}
    assert_same_weights(make_classifier("mlp", wrapped, epochs=0, head="keep").fit(X, Y), source)


def test_a_backbone_may_have_a_submodule_named_module():
    backbone, state = nn.Sequential(OrderedDict(module=nn.Linear(6, 8), fc=nn.Linear(8, 2))), make_state_dict()
    expected = {name.replace("first", "module"): state[name] for name in state if name.startswith(("first", "fc"))}
    for source in (expected, add_prefix("module.", expected)):
        assert_same_weights(make_classifier(backbone, source, epochs=0, head="keep").fit(X, Y), expected)


@pytest.mark.parametrize("prefix", ["", "module.", "encoder."])
@pytest.mark.parametrize(
    "extra_names",
    [
        ["mask_token", "decoder_pos_embed", "decoder_blocks.0.norm1.weight", "decoder_pred.bias"],
        ["mask_token", "proj.weight", "decoder.0.dwconv.weight", "pred.weight"],
        ["lm_head.weight", "encoder_to_decoder.weight"],
        ["projection_head.0.weight", "prototypes.weight", "predictor.0.weight"],
    ],
)
def test_pretraining_modules_are_dropped_and_other_tensors_must_match(extra_names, prefix):
    state, extra = make_state_dict(), dict.fromkeys(extra_names, torch.ones(8, 8))
    assert_same_weights(load_source(add_prefix(prefix, state | extra)), state)
    for name in ("register_tokens", "second.proj.weight"):
        with pytest.raises(ValueError, match=f"1 unexpected: {name}"):
            load_source(add_prefix(prefix, state | extra | {name: torch.ones(8)}))
    with pytest.raises(ValueError, match="another shape"):
        load_source(add_prefix(prefix, make_state_dict(16) | extra))


def test_other_checkpoint_entries_do_not_change_the_content_hash(tmp_path):
    state = add_prefix("module.", make_state_dict())
    torch.save(
        {"state_dict": state, "state_dict_ema": make_state_dict(), "args": argparse.Namespace()}, tmp_path / "a.pt"
    )
    assert read_checkpoint(tmp_path / "a.pt").content_hash == Weights(state).content_hash


def test_classes_that_a_file_names_are_neither_imported_nor_called(tmp_path, monkeypatch):
    calls = []

    class Settings:
        __module__, __qualname__ = "their_project", "Settings"

        def __reduce__(self):
            return Settings, (), {"lr": 0.1}

        def __setstate__(self, state):
            calls.append(state)

    state = make_state_dict()
    monkeypatch.setitem(sys.modules, "their_project", types.SimpleNamespace(Settings=Settings))
    torch.save({"model": state, "settings": Settings()}, tmp_path / "a.pt")
    assert_same_weights(load_source(tmp_path / "a.pt"), state)
    monkeypatch.delitem(sys.modules, "their_project")
    assert_same_weights(load_source(tmp_path / "a.pt"), state)
    assert not calls


def test_a_file_that_calls_a_function_or_pickles_the_model_is_rejected(tmp_path):
    class FileWriter:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"state_dict": make_state_dict(), "extra": FileWriter()}, tmp_path / "calls.pt")
    torch.save(SmallNet(), tmp_path / "module.pt")
    torch.save({"model": SmallNet(), "epoch": 3}, tmp_path / "nested.pt")
    for name in ("calls.pt", "module.pt", "nested.pt"):
        with pytest.raises(ValueError, match=r"run code.*state_dict\(\)"):
            load_source(tmp_path / name)
    assert not (tmp_path / "written").exists()
