"""Image files that exceed the memory limit are read in chunks, and give the results of the same images in memory."""

import gc
import os
import pickle
import shutil
import sys
import tempfile
from types import SimpleNamespace

import joblib
import numpy as np
import psutil
import pytest
from helpers import assert_same_table, assert_same_weights, call_before_each_epoch, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import EpochScoring

from skdd import TransferClassifier, TransferClassifierCV
from skdd._config.settings import Settings
from skdd._data import image_files, row_file
from skdd._data.row_file import RowFile
from skdd._data.sample_source import IndexView, is_on_disk
from skdd._data.validation import load_samples
from skdd._training import devices, feature_cache
from skdd._utils.hashing import compute_content_hash
from skdd.datasets import _images

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def write_images(directory, images, suffix="png"):
    paths = [directory / f"{index}.{suffix}" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return paths


@pytest.fixture
def files(target, tmp_path):
    """The `target` fixture with paths in place of images."""
    paths = write_images(tmp_path, np.concatenate([target[0], target[2]]))
    return paths[:70], target[1], paths[70:], target[3]


@pytest.fixture
def no_memory(monkeypatch):
    """Sets the limits of cache_size="auto" to zero, and fails the test if a large view is converted to an array."""
    monkeypatch.setattr(image_files, "AUTO_MEMORY_LIMIT_BYTES", 0)
    monkeypatch.setattr(devices, "_MAX_RESIDENT_FEATURE_BYTES", 0)
    to_array = IndexView.__array__

    def convert_small_view(view, *args, **kwargs):
        if view.is_on_disk and len(view) > 64:
            pytest.fail("A whole set was read into memory.")
        return to_array(view, *args, **kwargs)

    monkeypatch.setattr(IndexView, "__array__", convert_small_view)


@pytest.fixture
def no_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))


@pytest.fixture
def decoded_paths(monkeypatch):
    """The path of each file that is decoded during the test."""
    paths, decode = [], _images._decode_file
    monkeypatch.setattr(_images, "_decode_file", lambda path, *args: paths.append(path) or decode(path, *args))
    return paths


def make_image(kind, size, rng):
    values = rng.integers(256, size=(*size, 3), dtype=np.uint8)
    gray = values[..., 0]
    return {
        "color": values,
        "gray": gray,
        "16-bit": gray.astype(np.uint16) * 200,
        "8 of 16 bits": gray.astype(np.uint16) * 257,
        "float": gray / np.float32(300),
        "standardized": gray / np.float32(50) - 3,
    }[kind]


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["color", "gray", "16-bit", "8 of 16 bits", "float", "standardized"]), min_size=1, max_size=2
    ),
    st.lists(st.sampled_from([(16, 16), (20, 24), (10, 40)]), min_size=1, max_size=2),
    st.sampled_from(
        [
            {},
            {"image_shape": (12, 12)},
            {"image_shape": (3, 16, 16)},
            {"backbone": "torchvision/resnet18", "input_size": 16},
        ]
    ),
    st.booleans(),
)
def test_view_has_the_values_and_hash_of_the_array(tmp_path_factory, kinds, sizes, params, has_disk):
    rng = np.random.default_rng(0)
    images = [make_image(kinds[index % len(kinds)], sizes[index // 3 % len(sizes)], rng) for index in range(5)]
    paths = write_images(tmp_path_factory.mktemp("images"), images, "tiff")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_file, "_MAX_FREE_SPACE_FRACTION", 0.5 * has_disk)
        try:
            expected, expected_inputs = load_samples(paths, Settings(**params))
        except ValueError as error:
            with pytest.raises(type(error)):
                load_samples(paths, Settings(**params, cache_size=0))
            return
        view, inputs = load_samples(paths, Settings(**params, cache_size=0))
    assert is_on_disk(view) and type(expected) is np.ndarray and inputs == expected_inputs
    assert compute_content_hash(X=view) == compute_content_hash(X=expected)
    for key in (3, slice(1, 4), slice(0, 0), [4, 0, 0, -1]):
        np.testing.assert_array_equal(view[key], expected[key], strict=True)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=20), st.permutations(range(10)))
def test_row_file_returns_the_rows_that_were_written(indices, order):
    rows, file = np.arange(60, dtype=np.float32).reshape(10, 2, 3), RowFile.create((10, 2, 3), np.dtype(np.float32))
    file.write_rows(np.array(order), rows[order])
    np.testing.assert_array_equal(file.read_rows(np.array(indices)), rows[indices], strict=True)


@pytest.mark.parametrize("params", [{"augment": "photo", "normalize": "data"}, {"head": "probe", "precision": "bf16"}])
def test_fit_and_predict_equal_those_on_arrays(params, source, target, files, no_memory, decoded_paths):
    actual, expected = (make_classifier(source=source, level=3, **params) for _ in range(2))
    actual.fit(*files[:2], X_val=files[2], y_val=files[3])
    expected.fit(*target[:2], X_val=target[2], y_val=target[3])
    # The first file of X_val is also decoded to find its size.
    assert len(decoded_paths) <= 70 + 80 + 1
    assert_same_weights(actual, expected)
    assert_same_table(actual.history_, expected.history_)
    np.testing.assert_array_equal(actual.predict_proba(files[2]), expected.predict_proba(target[2]))


def test_checkpoints_and_stores_have_the_keys_of_arrays(source, target, files, no_memory, tmp_path, epochs_trained):
    model = make_classifier(source=source, level=4, checkpoint=tmp_path / "checkpoints")
    for data in (target, files):
        epochs_trained.clear()
        model.fit(*data[:2])
        run_sweep(model, {"train_size": [30, 70]}, data, store=tmp_path / "store")
        assert bool(epochs_trained) == (data is target)


def test_sweep_with_callbacks_and_duplicates_equals_one_on_arrays(source, target, files, no_memory):
    model = make_classifier(source=source, level=4, callbacks=[EpochScoring("f1_macro", name="f1")])
    results = []
    for X, y, X_val, y_val in (files, target):
        data = X, y, np.array([X[0], *X_val]), np.array([y[0], *y_val])
        with pytest.warns(UserWarning, match="1 validation sample is identical"):
            results.append(run_sweep(model, {"train_size": [30, 70]}, data).results_)
    assert_same_table(*results)


def test_pipeline_that_returns_paths_is_verified_in_chunks(source, files, no_memory, tmp_path, epochs_trained):
    pipeline = make_pipeline(FunctionTransformer(list), make_classifier(source=source, level=5, epochs=1))
    for _ in range(2):
        run_sweep(pipeline, {}, files, store=tmp_path / "store")
    assert epochs_trained == [0]


def test_search_equals_one_on_arrays(source, target, files, no_memory):
    actual, expected = (
        TransferClassifierCV("resnet18", source, max_epochs=1, device="cpu", verbose=False).fit(*data[:2])
        for data in (files, target)
    )
    assert (actual.best_params_, actual.best_score_) == (expected.best_params_, expected.best_score_)
    assert_same_weights(actual.best_estimator_, expected.best_estimator_)


@pytest.mark.parametrize(("cache_size", "is_in_file"), [("auto", True), (0.01, False)])
def test_auto_feature_cache_is_in_a_file(cache_size, is_in_file, source, files, no_memory, monkeypatch):
    caches, allocate = [], feature_cache.FeatureCache.allocate_tables
    monkeypatch.setattr(feature_cache.FeatureCache, "allocate_tables", lambda *a: caches.append(a[0]) or allocate(*a))
    make_classifier(source=source, level=5, cache_size=cache_size).fit(*files[:2])
    assert is_on_disk(caches[0].X)
    assert [isinstance(table, feature_cache._FileTable) for table in caches[0]._tables.values()] == [is_in_file]


def test_fit_without_disk_space_decodes_again(source, target, files, no_memory, no_disk, capsys):
    actual, expected = (make_classifier(source=source, level=3).fit(*data[:2]) for data in (files, target))
    assert_same_weights(actual, expected)
    assert "Set TMPDIR" in "".join(capsys.readouterr())


def test_temporary_directory_in_memory_is_not_used(tmp_path, monkeypatch):
    (disk_directory := tmp_path / "disk").mkdir()
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in [(tmp_path, "tmpfs"), ("/", "ext4")]]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(row_file, "_FALLBACK_DIRECTORY", str(disk_directory))
    assert RowFile.create((1, 1), np.dtype(np.uint8)) is None
    mounts.append(SimpleNamespace(mountpoint=disk_directory, fstype="ext4"))
    file = RowFile.create((1, 1), np.dtype(np.uint8))
    assert file is not None and not list(disk_directory.iterdir())


def change_file(path, change):
    if change == "delete":
        path.unlink(missing_ok=True)
    else:
        Image.new("RGB", (8, 8) if change == "overwrite" else (9, 9)).save(path)


@pytest.mark.parametrize("change", ["overwrite", "delete"])
def test_file_that_changes_after_it_was_stored_has_no_effect(change, target, files, no_memory):
    with call_before_each_epoch(lambda run: change_file(files[0][5], change)):
        actual = make_classifier().fit(*files[:2])
    assert_same_weights(actual, make_classifier().fit(*target[:2]))


@pytest.mark.parametrize("change", ["overwrite", "resize", "delete"])
def test_file_that_changes_before_it_is_decoded_again_raises(change, files, no_memory, no_disk):
    with (
        call_before_each_epoch(lambda run: change_file(files[0][5], change)),
        pytest.raises(ValueError, match="has changed since it was first read") as error,
    ):
        make_classifier().fit(*files[:2])
    assert str(files[0][5]) in str(error.value)


def test_copy_that_cannot_open_the_temporary_file_decodes_each_image_once(target, files, monkeypatch, decoded_paths):
    monkeypatch.chdir(files[0][0].parent)
    data = pickle.dumps(load_samples([path.name for path in files[0]], Settings(cache_size=0))[0])
    gc.collect()
    monkeypatch.chdir("..")
    decoded_paths.clear()
    view = pickle.loads(data)
    for indices in ([3, 1, 3], [1, 2]):
        np.testing.assert_array_equal(view[indices], target[0][indices])
    assert len(decoded_paths) == 3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(view))[:], target[0])


@needs_proc
def test_fit_closes_its_temporary_files(source, files, no_memory):
    gc.collect()
    descriptor_count = psutil.Process().num_fds()
    model = make_classifier(source=source, level=3).fit(*files[:2])
    gc.collect()
    assert model.classes_.size and psutil.Process().num_fds() == descriptor_count


@needs_proc
def test_worker_processes_share_the_temporary_file(source, target, files, monkeypatch):
    def load_and_delete(*args, **kwargs):
        batches = image_files.decode_files(*args, **kwargs)
        for path in args[0]:
            path.unlink()
        return batches

    monkeypatch.setattr("skdd._data.validation.decode_files", load_and_delete)
    model, grid = make_classifier(source=source, cache_size=0), {"freeze_level": [3, 4]}
    assert_same_table(run_sweep(model, grid, files, n_jobs=2).results_, run_sweep(model, grid, target).results_)


@pytest.mark.filterwarnings("default")
def test_dask_workers_read_the_files_or_receive_the_pixels(source, target, files, capsys):
    distributed = pytest.importorskip("distributed")
    model, grid = make_classifier(source=source, cache_size=0), {"freeze_level": [3, 4]}
    expected = run_sweep(model, grid, target).results_

    def hide_temporary_file():
        from skdd._data import row_file

        row_file._get_file_identity = lambda file: os.getpid()

    def hide_image_files():
        from skdd.datasets import _images

        _images._decode_file = lambda path, *args: path.with_suffix(".missing").read_bytes()

    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(**options) as client, joblib.parallel_config(backend="dask"):
        for hide_files in (hide_temporary_file, hide_image_files):
            client.run(hide_files)
            assert_same_table(run_sweep(model, grid, files).results_, expected)
            assert ("shared disk" in "".join(capsys.readouterr())) == (hide_files is hide_image_files)


@pytest.mark.parametrize(("size", "is_reduced"), [((1600, 1200), True), ((1601, 1200), False), ((640, 480), False)])
def test_predict_decodes_a_large_jpeg_at_a_reduced_scale_only_if_no_pixel_shifts(size, is_reduced, tmp_path):
    paths = [tmp_path / f"{index}.jpg" for index in range(2)]
    for path, image in zip(paths, load_sample_images().images, strict=True):
        Image.fromarray(image).resize(size).save(path, quality=95)
    model = TransferClassifier("timm/test_resnet", input_size=64, epochs=2, device="cpu").fit(paths, [0, 1])
    actual, expected = model.predict_proba(paths), model.predict_proba([np.asarray(Image.open(path)) for path in paths])
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert np.array_equal(actual, expected) != is_reduced


def test_predict_of_many_paths_keeps_their_order_and_names_an_unreadable_one(tmp_path):
    X = np.random.default_rng(0).integers(256, size=(300, 8, 8, 3), dtype=np.uint8)
    paths = [tmp_path / f"{index}.png" for index in range(len(X))]
    for path, image in zip(paths, X, strict=True):
        Image.fromarray(image).save(path)
    model = TransferClassifier("mlp", epochs=1, device="cpu").fit(X, np.arange(len(X)) % 3)
    np.testing.assert_allclose(model.predict_proba(paths), model.predict_proba(X), atol=1e-6)
    paths[250].write_text("not an image")
    with pytest.raises(ValueError, match=r"250\.png cannot be read"):
        model.predict(paths)
