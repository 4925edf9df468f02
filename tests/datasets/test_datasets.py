"""The loaders, on small archives in the real layouts, served on loopback."""

import hashlib
import http.server
import io
import json
import pickle
import shutil
import tarfile
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100

from skdd.datasets import (
    TASKS,
    _public,
    load_cifar10,
    load_cifar100,
    load_food101,
    load_task,
    load_tiny_imagenet,
)


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def build_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = server.files[self.path[1:]]
            server.request_count += 1
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if server.should_truncate else content)

        def log_message(self, *args):
            pass

    def add_file(name, content):
        server.files[name] = content
        return {"url": f"http://127.0.0.1:{server.server_port}/{name}", "md5": compute_md5(content)}

    monkeypatch.setenv("SKDD_DATA", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.request_count, server.should_truncate, server.add_file = {}, 0, False, add_file
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def serve_cifar(dataset_class, server, monkeypatch):
    X = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
    labels = "labels" if dataset_class is CIFAR10 else "fine_labels"
    batch = pickle.dumps({"data": X.transpose(0, 3, 1, 2).reshape(6, -1), labels: [0, 1, 2, 2, 1, 0]})
    meta = pickle.dumps({dataset_class.meta["key"]: ["ant", "bee", "cat"]})
    files = {name: batch for name, _ in dataset_class.train_list + dataset_class.test_list} | {
        dataset_class.meta["filename"]: meta
    }
    download_info = server.add_file(
        dataset_class.filename,
        build_tar({f"{dataset_class.base_folder}/{name}": content for name, content in files.items()}),
    )
    for name in ("train_list", "test_list"):
        monkeypatch.setattr(
            dataset_class, name, [[file, compute_md5(batch)] for file, _ in getattr(dataset_class, name)]
        )
    for name, value in {
        "meta": dataset_class.meta | {"md5": compute_md5(meta)},
        "url": download_info["url"],
        "tgz_md5": download_info["md5"],
    }.items():
        monkeypatch.setattr(dataset_class, name, value)
    return X


@pytest.mark.parametrize(
    ("dataset_class", "load", "batch_count"), [(CIFAR10, load_cifar10, 5), (CIFAR100, load_cifar100, 1)]
)
def test_cifar_is_downloaded_once_and_cached(dataset_class, load, batch_count, server, monkeypatch, tmp_path):
    X = serve_cifar(dataset_class, server, monkeypatch)
    np.testing.assert_array_equal(load()[0], np.tile(X, (batch_count, 1, 1, 1)), strict=True)
    assert load("test", classes=2)[1].tolist() == ["ant", "bee", "bee", "ant"]
    np.testing.assert_array_equal(load("test", classes=["cat"])[0], X[2:4])
    for cache in (tmp_path / "home").glob("*.npz"):
        cache.write_bytes(cache.read_bytes()[:100])
    assert len(load("test")[0]) == 6 and server.request_count == 1
    with pytest.raises(ValueError, match=r"no classes \['dog'\]"):
        load(classes=["dog"])


def test_failed_download_leaves_no_file_and_the_error_names_the_url(server, monkeypatch, tmp_path):
    serve_cifar(CIFAR10, server, monkeypatch)
    archive_path = tmp_path / "home" / CIFAR10.filename
    server.should_truncate = True
    with pytest.raises(ConnectionError, match="checksum"):
        load_cifar10()
    assert not list(archive_path.parent.iterdir())
    server.shutdown()
    server.server_close()
    for download in (True, False):
        with pytest.raises(OSError, match=f"Download {CIFAR10.url} and put it at {archive_path}"):
            load_cifar10(download=download)
    archive_path.write_bytes(server.files[CIFAR10.filename][:-9])
    with pytest.raises(ValueError, match="incomplete or damaged"):
        load_cifar10()
    archive_path.write_bytes(server.files[CIFAR10.filename])
    assert len(load_cifar10()[0]) == 30


def test_food101_is_decoded_with_its_class_names(server, monkeypatch):
    files = {}
    for split, mode, size in [("train", "RGB", (64, 48)), ("test", "L", (40, 90))]:
        files[f"food-101/meta/{split}.json"] = json.dumps(
            {n: [f"{n}/{split}"] for n in ("waffles", "baklava")}
        ).encode()
        for name, color in [("waffles", "white"), ("baklava", "black")]:
            Image.new(mode, size, color).save(buffer := io.BytesIO(), "JPEG")
            files[f"food-101/images/{name}/{split}.jpg"] = buffer.getvalue()
    monkeypatch.setattr(
        _public, "FOOD101", replace(_public.FOOD101, **server.add_file("food-101.tar.gz", build_tar(files)))
    )
    X, y = load_food101()
    assert dict(zip(y, X.mean(axis=(1, 2, 3)), strict=True)) == {"waffles": 255, "baklava": 0}
    X, y = load_food101("test", classes=1)
    assert X.shape == (1, 32, 32, 3) and y.tolist() == ["baklava"]


def test_tiny_imagenet_loads_from_a_download_and_from_a_directory(reference, server, monkeypatch, tmp_path):
    sample = reference / "data/tiny-imagenet-200-sample.zip"
    download_info = server.add_file("tiny-imagenet-200.zip", sample.read_bytes())
    monkeypatch.setattr(_public, "TINY_IMAGENET", replace(_public.TINY_IMAGENET, **download_info))
    X, y = load_tiny_imagenet(size=64)
    assert X.shape == (48, 64, 64, 3) and (np.ptp(X, axis=3) == 0).all(axis=(1, 2)).sum() == 8
    X_test, y_test = load_tiny_imagenet("test")
    assert X_test.shape == (20, 32, 32, 3) and set(y_test) == set(y)
    assert set(load_tiny_imagenet(classes=2)[1]) == set(sorted(set(y))[:2])

    shutil.unpack_archive(sample, tmp_path / "unpacked")
    directory = tmp_path / "unpacked" / "tiny-imagenet-200"
    for root in (directory.parent, directory):
        np.testing.assert_array_equal(load_tiny_imagenet("test", root=root, download=False)[0], X_test)
    assert server.request_count == 1
    next(directory.glob("train/*/images/*.JPEG")).unlink()
    with pytest.raises(ValueError, match="incomplete"):
        load_tiny_imagenet(size=16, root=directory)


def test_the_six_pairs_have_the_papers_classes(reference, monkeypatch):
    class_lists = json.loads((reference / "data/paper_classes.json").read_text())
    for name in ("cifar10", "cifar100", "food101", "tiny_imagenet"):

        def load(split, classes, name=name, **options):
            return name, sorted(classes) if isinstance(classes, list) else classes

        monkeypatch.setattr(_public, f"load_{name}", load)
    tasks = [load_task(name) for name in TASKS[:6]]
    similar, cifar40 = (
        sorted(class_lists["tiny_imagenet_similar_40"]),
        sorted(class_lists["cifar100_target_40_reconstructed"]),
    )
    assert len(set(similar)) == len(set(cifar40)) == 40
    assert [(task.X_source, task.y_source, task.X, task.y) for task in tasks] == [
        ("cifar10", None, "food101", 10),
        ("tiny_imagenet", 40, "cifar100", cifar40),
        ("tiny_imagenet", similar, "cifar100", cifar40),
        ("tiny_imagenet", 100, "cifar100", None),
        ("tiny_imagenet", 100, "food101", 100),
        ("tiny_imagenet", None, "cifar10", None),
    ]
    assert [task.y_related for task in tasks] == [None, similar, None, None, None, None]
