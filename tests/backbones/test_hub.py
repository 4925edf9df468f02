"""Downloading models from the Hugging Face hub, which a local server mocks."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub as hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import assert_same_weights, make_classifier
from test_timm_torchvision import save_timm_model
from test_transformers import X, Y, make_squash_processor, make_vit, save_pretrained

from skdd import TransferClassifier


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves OWNER/NAME from the directory NAME. Each request needs a new connection, under a timeout of 47 years."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            parts = self.path.split("/")
            path = tmp_path / parts[2] / parts[-1]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header(
                *("ETag", hashlib.sha256(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound")
            )
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        endpoint = f"http://127.0.0.1:{http_server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(hub.constants, name, value)
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(directory=tmp_path, requests=requests)
        http_server.shutdown()


def save_sharded_model(directory):
    make_squash_processor().save_pretrained(directory)
    make_vit().save_pretrained(directory, max_shard_size="10KB")


@pytest.mark.parametrize(
    ("write", "backbone", "local_prefix"),
    [
        (save_timm_model, "timm/hf-hub:owner/model", "timm/local-dir:"),
        (
            lambda directory: save_pretrained(directory, make_vit(), make_squash_processor()),
            "transformers/owner/model",
            "transformers/",
        ),
        (save_sharded_model, "transformers/owner/model", "transformers/"),
    ],
)
def test_a_model_is_downloaded_once_and_a_saved_model_needs_no_cache(write, backbone, local_prefix, server):
    write(directory := server.directory / "model")
    hooks = list(hub.get_session().event_hooks["request"])
    model = make_classifier(backbone, "pretrained", epochs=0).fit(X, Y)
    assert server.requests and hub.get_session().event_hooks["request"] == hooks
    server.requests.clear()
    for other_backbone in (backbone, f"{local_prefix}{directory}"):
        assert_same_weights(make_classifier(other_backbone, "pretrained", epochs=0).fit(X, Y), model)
    model.save(server.directory / "saved")
    (server.directory / "cache").rename(server.directory / "old_cache")
    loaded = TransferClassifier.load(server.directory / "saved")
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert not server.requests


def test_the_weights_of_a_registered_timm_name_are_downloaded_once(server):
    state = timm.create_model("test_resnet").state_dict()
    (directory := server.directory / "test_resnet.r160_in1k").mkdir()
    safetensors.torch.save_file(state, directory / "model.safetensors")
    for _ in range(2):
        server.requests.clear()
        model = make_classifier("timm/test_resnet", "pretrained", epochs=0).fit(X, Y)
        assert torch.equal(model.weights_["conv1.0.weight"], state["conv1.0.weight"])
    assert not server.requests


@pytest.mark.parametrize("backbone", ["timm/hf-hub:owner/missing", "transformers/owner/missing"])
def test_a_missing_repository_raises_an_error_with_its_name(backbone, server):
    with pytest.raises(OSError, match=r"config\.json.*owner/missing"):
        make_classifier(backbone, "pretrained").fit(X, Y)
