"""A file that another process replaces or deletes concurrently is read completely or not at all."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same_weights, make_classifier, run_sweep

from skdd import DoubleDescentCurve, TransferClassifier
from skdd._storage import checkpoints
from skdd._utils import io

X, Y = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32), np.arange(8) % 2
REPLACE_LOOP_SCRIPT = """
import os, sys
path, *versions = sys.argv[1:]
print(flush=True)
while True:
    for version in versions:
        os.link(version, path + ".new")
        os.replace(path + ".new", path)
    os.unlink(path)
"""


@contextmanager
def replace_continuously(path, *versions):
    """Run a process that replaces `path` with each of `versions` and then deletes it, in a loop."""
    with subprocess.Popen(
        [sys.executable, "-c", REPLACE_LOOP_SCRIPT, path, *versions], stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def write_checkpoint(directory, epochs):
    make_classifier("mlp", epochs=epochs, checkpoint=directory).fit(X, Y)
    (path,) = directory.glob("*.safetensors")
    return path


def test_model_that_is_replaced_concurrently_loads_as_one_complete_version(tmp_path):
    models = [make_classifier("mlp", width=width).fit(X, Y) for width in (4, 8)]
    for model in models:
        model.save(tmp_path / f"{model.width}.safetensors")
    path, loaded = tmp_path / "model.safetensors", []
    with replace_continuously(path, *tmp_path.iterdir()) as writer:
        while len(loaded) < 40:
            assert writer.poll() is None
            with suppress(FileNotFoundError):
                loaded.append(TransferClassifier.load(path))
    for model in loaded:
        assert_same_weights(model, models[model.width == 8])


def test_checkpoint_that_is_replaced_concurrently_is_missing_or_complete(tmp_path):
    versions = [write_checkpoint(tmp_path / str(epochs), epochs) for epochs in (1, 2)]
    checkpoint_store, key, epoch_counts = checkpoints.Checkpoints(tmp_path), versions[0].name.split("-")[0], []
    with replace_continuously(tmp_path / versions[0].name, *versions) as writer:
        while len(epoch_counts) < 100:
            assert writer.poll() is None
            epoch_counts += [len(state.history)] if (state := checkpoint_store.load(key, 5)) else []
    assert set(epoch_counts) <= {1, 2}


@pytest.mark.parametrize("epochs", [2, 5])
def test_checkpoint_that_advances_during_load_is_not_deleted(epochs, tmp_path, monkeypatch):
    path, newer_path = write_checkpoint(tmp_path / "shared", 1), write_checkpoint(tmp_path / "other", 3)
    read, content = checkpoints._read_checkpoint, newer_path.read_bytes()
    monkeypatch.setattr(checkpoints, "_read_checkpoint", lambda _: read(newer_path.replace(path)))
    state = checkpoints.Checkpoints(path.parent).load(path.name.split("-")[0], epochs)
    assert path.read_bytes() == content
    assert (state and len(state.history)) == (3 if epochs > 3 else None)


def test_failure_record_that_is_deleted_during_load_is_ignored(tmp_path, monkeypatch):
    with pytest.warns(match="failed"):
        run_sweep(make_classifier("mlp"), {"lr": [1e-3, 1e30]}, (X, Y, X, Y), store=tmp_path)
    (failure_path,) = tmp_path.glob("curves/*.failed.txt")
    read_text = Path.read_text

    def delete_and_read(path, **options):
        if path == failure_path:
            failure_path.unlink(missing_ok=True)
        return read_text(path, **options)

    monkeypatch.setattr(Path, "read_text", delete_and_read)
    assert set(DoubleDescentCurve.load(tmp_path).results_["lr"]) == {1e-3}


@pytest.mark.parametrize("failure_count", [3, 1000])
def test_replacing_a_file_that_another_process_has_open_is_retried_for_a_bounded_time(
    failure_count, tmp_path, monkeypatch
):
    model, path, delays, replace = make_classifier("mlp").fit(X, Y), tmp_path / "model.safetensors", [], os.replace
    path.write_text("previous")

    def replace_unless_open(source, destination):
        if len(delays) < failure_count:
            raise PermissionError(13, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(io, "time", SimpleNamespace(sleep=delays.append))
    if failure_count == 3:
        model.save(path)
        assert_same_weights(TransferClassifier.load(path), model)
    else:
        with pytest.raises(PermissionError):
            model.save(path)
        assert path.read_text() == "previous" and 1 < sum(delays) < 10
    assert list(tmp_path.iterdir()) == [path]
