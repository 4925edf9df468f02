"""Loaders of CIFAR, Food-101 and Tiny ImageNet, and the source-target pairs that are built from them and from digits.

An archive is downloaded and decoded once, and its uint8 arrays are cached. The pairs are those of the paper's Table
B.1.
"""

import hashlib
import http.client
import json
import os
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from skdd._utils.io import StrPath, atomic_write, remove_partial_files
from skdd._utils.progress import ProgressBar
from skdd.datasets._images import read_images
from skdd.datasets._labels import stratified_subset
from skdd.datasets._synthetic import make_digits

_TIMEOUT_SECONDS = 60

#: The names that :func:`load_task` takes, as ``source-target``. The last two need no download.
TASKS = (
    "cifar10-food10",
    "tiny40-cifar40",
    "tiny40_similar-cifar40",
    "tiny100-cifar100",
    "tiny100-food100",
    "tiny200-cifar10",
    "digits",
    "printed-digits",
)

Classes = int | Sequence[str] | None
# Takes a directory, a split and a size. Returns the images, their class indices, and the class names.
Reader = Callable[[Path, str, int], tuple[np.ndarray, Sequence[int], Sequence[str]]]

_PARAMETERS = """

    Parameters
    ----------
    split : {"train", "test"}, default="train"
        Which part to load.
    size : int, default=32
        The images' height and width, in pixels.
    classes : int or list of str, default=None
        The number of leading classes, or their names. None takes all.
    root : path, default=None
        A directory that holds the archive or what it unpacks to. None is ``$SKDD_DATA``, or else ``~/.cache/skdd``,
        where the decoded arrays are cached in either case.
    download : bool, default=True
        Whether to download a missing archive into `root`.

    Returns
    -------
    X : ndarray of shape (n_images, size, size, 3)
        uint8 RGB.
    y : ndarray of shape (n_images,)
        Class names.
    """


@dataclass(frozen=True)
class Archive:
    """A downloadable archive. `directory` is the name of its top-level directory."""

    url: str
    md5: str
    directory: str

    @property
    def filename(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Task:
    """A source task and a target task. Build one to run the paper's experiments on your own arrays.

    Attributes
    ----------
    X_source, y_source : ndarray
        The source's training set.
    X, y, X_test, y_test : ndarray
        The target's training and test sets.
    X_related, y_related : ndarray or None
        A source that is more related to the target, for the similarity experiment.
    """

    X_source: np.ndarray
    y_source: np.ndarray
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    X_related: np.ndarray | None = None
    y_related: np.ndarray | None = None

    @classmethod
    def load(cls, path: StrPath) -> "Task":
        """Read a file written by ``numpy.savez``, whose arrays have the names of the attributes."""
        names = [field.name for field in fields(cls)]
        try:
            with np.load(path, allow_pickle=False) as file:
                return cls(**{name: file[name] for name in names if name in file})
        except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path} must be an .npz file of numbers and strings named {names[:6]} ({error})."
            ) from error


TINY_IMAGENET = Archive(
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de", "tiny-imagenet-200"
)
FOOD101 = Archive("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "85eeb15f3717b99a5da872d97d918f87", "food-101")


def _get_data_home() -> Path:
    """Return the directory for downloads and caches."""
    return Path(os.environ.get("SKDD_DATA") or "~/.cache/skdd").expanduser()


@contextmanager
def _unpack_archive(archive: Archive, root: Path, download: bool) -> Iterator[Path]:
    """Yield a directory that contains `archive.directory`, after downloading and unpacking the archive if necessary.

    The archive is unpacked to a temporary directory, so that an interruption leaves no incomplete data set.
    """
    if root.name == archive.directory and root.is_dir():
        root = root.parent
    if (root / archive.directory).is_dir():
        yield root
        return
    path = root / archive.filename
    advice = f"Download {archive.url} and put it at {path}, or pass the directory that holds it as root."
    if path.is_file():
        with path.open("rb") as file:
            if hashlib.file_digest(file, _create_md5).hexdigest() != archive.md5:
                raise ValueError(f"{path} is incomplete or damaged: its MD5 is not {archive.md5}. Delete it. {advice}")
    elif not download:
        raise FileNotFoundError(f"{root} has neither {archive.filename} nor {archive.directory}. {advice}")
    else:
        try:
            _download(archive, path)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            raise ConnectionError(f"The download failed ({error}). {advice}") from error
    _get_data_home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=_get_data_home()) as directory:
        shutil.unpack_archive(path, directory, **({} if path.suffix == ".zip" else {"filter": "data"}))  # type: ignore[arg-type]
        yield Path(directory)


def _create_md5() -> Any:
    return hashlib.md5(usedforsecurity=False)


def _download(archive: Archive, path: Path) -> None:
    """Download `archive` to `path`, which is written only if the checksum matches."""
    remove_partial_files(path.parent)
    digest = _create_md5()
    with (
        urllib.request.urlopen(archive.url, timeout=_TIMEOUT_SECONDS) as response,
        atomic_write(path) as file,
        ProgressBar(response.length, "auto", archive.filename, "B") as bar,
    ):
        while chunk := response.read(2**20):
            file.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
        if digest.hexdigest() != archive.md5:
            raise ConnectionError("the file is truncated or altered, and fails its checksum")


def _make_loader(
    name: str, summary: str, get_archive_and_reader: Callable[[], tuple[Archive, Reader]]
) -> Callable[..., Any]:
    """Return the public function `load_<name>`, whose docstring starts with `summary`."""

    def load(
        split: str = "train",
        *,
        size: int = 32,
        classes: Classes = None,
        root: StrPath | None = None,
        download: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        if split not in ("train", "test"):
            raise ValueError(f"split must be 'train' or 'test'; got {split!r}.")
        directory = _get_data_home() if root is None else Path(root).expanduser()
        root_suffix = "" if root is None else "-" + hashlib.sha256(bytes(directory.resolve())).hexdigest()[:8]
        cache_paths = {
            split_name: _get_data_home() / f"{name}-{int(size)}-{split_name}{root_suffix}.npz"
            for split_name in ("train", "test")
        }
        with suppress(FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError):
            arrays = _read_cache(cache_paths[split])
            cache_paths.clear()
        if cache_paths:
            archive, read = get_archive_and_reader()
            with _unpack_archive(archive, directory, download) as contents:
                for split_name, path in cache_paths.items():
                    X, codes, names = read(contents, split_name, size)
                    with atomic_write(path) as file:
                        np.savez(file, X=X, codes=codes, names=names)
            arrays = _read_cache(cache_paths[split])
        return _select_classes(*arrays, classes)

    load.__name__ = load.__qualname__ = f"load_{name}"
    load.__doc__ = summary + _PARAMETERS
    return load


def _read_cache(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
        return file["X"], file["codes"], file["names"]


def _select_classes(
    X: np.ndarray, codes: np.ndarray, names: np.ndarray, classes: Classes
) -> tuple[np.ndarray, np.ndarray]:
    """Return the images of `classes` and their class names. `codes` are indices into `names`."""
    if classes is None:
        return X, names[codes]
    if isinstance(classes, int) and not 1 <= classes <= len(names):
        raise ValueError(f"classes={classes} must be from 1 to {len(names)}, the class count of this data set.")
    requested = names[:classes].tolist() if isinstance(classes, int) else list(classes)
    if unknown := sorted(set(requested) - set(names)):
        raise ValueError(f"This data set has no classes {unknown}. Its names look like {names[:3].tolist()}.")
    indices = np.isin(names[codes], requested)
    return X[indices], names[codes[indices]]


def _get_cifar_reader(class_name: str) -> tuple[Archive, Reader]:
    """Return the archive and the reader of the torchvision Dataset `class_name`."""
    from torchvision import datasets

    dataset_class = getattr(datasets, class_name)

    def read(root: Path, split: str, size: int) -> Any:
        # torchvision checks each file's MD5 before it unpickles it.
        try:
            data = dataset_class(root, train=split == "train")
        except RuntimeError as error:
            raise ValueError(
                f"{root / dataset_class.base_folder} is incomplete or damaged. Delete it and try again."
            ) from error
        X = data.data if size == 32 else read_images([Image.fromarray(image) for image in data.data], size)
        return X, data.targets, data.classes

    return Archive(dataset_class.url, dataset_class.tgz_md5, dataset_class.base_folder), read


def _read_food101(root: Path, split: str, size: int) -> Any:
    from torchvision.datasets import Food101

    data = Food101(root, split, loader=lambda path: path)
    paths, codes = zip(*(data[i] for i in range(len(data))), strict=True)
    return read_images(paths, size), codes, data.classes


def _read_tiny_imagenet(root: Path, split: str, size: int) -> Any:
    root = root / TINY_IMAGENET.directory
    names = sorted((root / "wnids.txt").read_text().split())
    if split == "train":
        files = [(file, name) for name in names for file in sorted((root / "train" / name).rglob(f"{name}_*.JPEG"))]
    else:
        # The archive's own test images have no labels. Many recipes move val's images into a directory per class.
        paths_by_name = {file.name: file for file in (root / "val").rglob("val_*.JPEG")}
        lines = [line.split() for line in (root / "val" / "val_annotations.txt").read_text().splitlines()]
        files = [(paths_by_name.get(line[0], root / "val" / "images" / line[0]), line[1]) for line in lines if line]
    codes = np.searchsorted(names, [name for _, name in files])
    counts = np.bincount(codes, minlength=len(names))
    if not counts.min() == counts.max() > 0:
        raise ValueError(f"{root} is incomplete: its classes differ in size. Delete it and try again.")
    return read_images([file for file, _ in files], size), codes, names


load_cifar10 = _make_loader("cifar10", "Load CIFAR-10 (Krizhevsky, 2009).", lambda: _get_cifar_reader("CIFAR10"))
load_cifar100 = _make_loader("cifar100", "Load CIFAR-100 (Krizhevsky, 2009).", lambda: _get_cifar_reader("CIFAR100"))
load_food101 = _make_loader(
    "food101", "Load Food-101 (Bossard et al., 2014), cropped to squares.", lambda: (FOOD101, _read_food101)
)
load_tiny_imagenet = _make_loader(
    "tiny_imagenet",
    "Load Tiny ImageNet (Stanford CS231N). Classes are sorted WordNet ids, and the test split is the archive's val.",
    lambda: (TINY_IMAGENET, _read_tiny_imagenet),
)


def load_task(
    name: str,
    *,
    source_size: int | None = None,
    n_source: int | None = None,
    source_classes: Classes = None,
    target_classes: Classes = None,
    root: StrPath | None = None,
    download: bool = True,
) -> Task:
    """Load a source-target pair by name.

    The 40 CIFAR-100 classes are a reconstruction: the last two of each row of the paper's Table B.2.

    Parameters
    ----------
    name : str
        One of :data:`TASKS`. ``"tiny40-cifar40"`` also loads the 40 similar classes, as the related source.
        ``"printed-digits"`` goes from the printed digits of :func:`make_digits` to scikit-learn's handwritten ones, 797
        for training and 1,000 for testing; its related source is the pen-drawn digits. ``"digits"`` goes from the
        handwritten 0-4 to 5-9, always at 8 pixels.
    source_size : int, default=None
        The height and width of the source's images. None is the target's: 32 pixels, or 8 for digits.
    n_source : int, default=None
        The number of images in each source. None is all of them, or 5,000 drawn digits.
    source_classes, target_classes : int or list of str, default=None
        Classes that replace the pair's default ones.
    root, download
        As in :func:`load_cifar10`.

    Examples
    --------
    >>> np.unique(load_task("digits").y)
    array([5, 6, 7, 8, 9])
    """
    if name not in TASKS:
        raise ValueError(f"Unknown task {name!r}. The tasks are {list(TASKS)}.")
    if name == "printed-digits":
        if source_classes is not None or target_classes is not None:
            raise ValueError("The task 'printed-digits' always has all ten digits. Select classes from its arrays.")
        return _load_printed_digits_task(
            5000 if n_source is None else n_source, 8 if source_size is None else source_size
        )
    source_pixels = 32 if source_size is None else source_size
    task = (
        _load_digits_task()
        if name == "digits"
        else _load_pair(name, source_pixels, source_classes, target_classes, root, download)
    )
    if n_source is None:
        return task

    def subsample(X: Any, y: Any) -> tuple[Any, Any]:
        indices = None if y is None else np.sort(stratified_subset(y, n_source, random_state=0))
        return (None, None) if indices is None else (X[indices], y[indices])

    target = task.X, task.y, task.X_test, task.y_test
    return Task(*subsample(task.X_source, task.y_source), *target, *subsample(task.X_related, task.y_related))


def _load_pair(
    name: str, source_size: int, source_classes: Classes, target_classes: Classes, root: StrPath | None, download: bool
) -> Task:
    """Load the task `name`, which is the names of two public data sets joined by "-"."""
    class_lists = json.loads(resources.files("skdd.datasets").joinpath("classes.json").read_text())
    loaders: dict[str, tuple[Any, Classes]] = {
        "cifar10": (load_cifar10, None),
        "cifar40": (load_cifar100, class_lists["cifar40"]),
        "cifar100": (load_cifar100, None),
        "food10": (load_food101, 10),
        "food100": (load_food101, 100),
        "tiny40": (load_tiny_imagenet, 40),
        "tiny40_similar": (load_tiny_imagenet, list(class_lists["tiny40_similar"])),
        "tiny100": (load_tiny_imagenet, 100),
        "tiny200": (load_tiny_imagenet, None),
    }

    def load(dataset_name: str, split: str, size: int, classes: Classes) -> tuple[np.ndarray, np.ndarray]:
        loader, default_classes = loaders[dataset_name]
        return loader(
            split, size=size, classes=default_classes if classes is None else classes, root=root, download=download
        )

    source, target = name.split("-")
    has_related = source == "tiny40" and source_classes is None
    return Task(
        *load(source, "train", source_size, source_classes),
        *load(target, "train", 32, target_classes),
        *load(target, "test", 32, target_classes),
        *(load("tiny40_similar", "train", source_size, None) if has_related else (None, None)),
    )


def _load_handwritten() -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    return np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target


def _load_printed_digits_task(n_source: int, size_pixels: int) -> Task:
    X, y = _load_handwritten()
    test, train = np.split(stratified_subset(y, 1.0, random_state=0), [1000])
    printed, pen_drawn = (make_digits(n_source, style=style, side=size_pixels) for style in ("printed", "pen"))
    return Task(*printed, X[train], y[train], X[test], y[test], *pen_drawn)


def _load_digits_task() -> Task:
    """Return the task from the handwritten digits 0-4 to 5-9. The related source is other images of 5-9."""
    X, y = _load_handwritten()
    indices = np.flatnonzero(y >= 5)
    train, test, related = np.split(indices[stratified_subset(y[indices], 1.0, random_state=0)], [300, 750])
    return Task(X[y < 5], y[y < 5], X[train], y[train], X[test], y[test], X[related], y[related])
