"""Listing and loading the images in a directory tree, whose subdirectories are classes, splits or wrappers.

A wrapper is a directory whose only subdirectory holds the data set, such as the one that unpacking an archive creates.
"""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skdd._utils.io import StrPath
from skdd.datasets._images import raise_read_errors, read_available_images

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Only these affixes need no separator, so that "contest" and "valley" are not splits.
_JOINED_AFFIX = "data|dataset|images?|imgs?|pics|photos|files|dir|folder|split|seg|my"
_SPLIT_TOKEN = re.compile(f"({_JOINED_AFFIX})?({'|'.join(_SPLIT_WORDS)})(?:set|({_JOINED_AFFIX}))?")

_IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
# Annotations and metadata, which are expected beside images.
_SIDECAR_SUFFIXES = (
    *(".aae", ".csv", ".db", ".html", ".ini", ".json", ".jsonl", ".md", ".tsv", ".txt", ".xml", ".xmp"),
    *(".yaml", ".yml"),
)
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")

UNLABELED_NAMES = {"unlabelled", "unlabeled", "unsorted"}
# Beside a split, a directory with one of these words is not a class.
_AUXILIARY_WORDS = UNLABELED_NAMES | {"extra", "holdout", "heldout", "inference", "pred", "predict", "predictions"}
# A directory with one of these names and no siblings is not a class.
_CONTAINER_NAMES = {"data", "image", "images", "img", "imgs", "photos", "unknown"}
# Among more siblings than this, a directory with a split's name is a class.
_MAX_AMBIGUOUS_SIBLING_COUNT = 3

# Image paths, and their labels if they have any.
Listing = tuple[list[Path], np.ndarray | None]


class SplitName(NamedTuple):
    """A parsed name. `split` is "train", "val" or "test", and `affix` the other words. `is_exact` excludes "train2"."""

    split: str
    affix: tuple[str, ...]
    is_exact: bool


@dataclass(frozen=True, eq=False)
class ImageDirectory:
    """A directory's own images, and its subdirectories that have images at any depth. Both are sorted by name.

    Image paths are `str`, because millions of `Path` objects slow down the garbage collector.
    """

    path: Path
    name: str
    images: list[str] = field(default_factory=list)
    subdirectories: list["ImageDirectory"] = field(default_factory=list)
    empty_subdirectories: list[Path] = field(default_factory=list)

    def iter_images(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        """Yield each image at any depth: its normalized path relative to this directory, and its actual path."""
        for path in self.images:
            yield prefix + normalize_name(os.path.basename(path)), path  # noqa: PTH119
        for subdirectory in self.subdirectories:
            yield from subdirectory.iter_images(f"{prefix}{subdirectory.name}/")


@dataclass
class Layout:
    """The structure of a data set's directory tree."""

    # The directory inside all wrappers.
    root: ImageDirectory
    # The directories beside and including the splits, by name. Empty if `root` holds classes or only images.
    parts: dict[str, ImageDirectory] = field(default_factory=dict)
    # The split that a wrapper is named after, as in a data set that has only train/.
    wrapper_split: str | None = None
    # Images outside `root` or outside `parts`.
    unassigned_images: list[str] = field(default_factory=list)
    # Set if the parts could also be classes.
    ambiguity: str | None = None

    @property
    def splits(self) -> set[str]:
        return {split for name in self.parts if (split := get_split(name))}

    def get_part_names(self, split: str) -> list[str]:
        """Return the parts of `split`. A name without an affix has precedence, so train/ excludes train_masks/."""
        names = {name: parsed for name in self.parts if (parsed := parse_split_name(name)) and parsed.split == split}
        exact_names = [name for name, parsed in names.items() if parsed.is_exact]
        if len(names) > 1 and not exact_names:
            raise ValueError(
                f"{self.root.path} has several directories for the split {split!r}: {list(names)}. Rename one to "
                f"{split!r}, or pass its name as split."
            )
        return exact_names or list(names)


def load_image_folder(
    path: StrPath, size: int | tuple[int, int] | None = None, *, split: str | None = None, verbose: bool | str = "auto"
) -> tuple[np.ndarray, np.ndarray | None]:
    """Read a directory that has a subdirectory of images for each class, or only images.

    EXIF rotation is applied, and transparency is composited over white. Hidden files, and text files such as notes and
    annotations, are ignored. Anything else that is omitted is named in a warning, and so is an unreadable image.
    Without labels, an unreadable image is an error.

    Parameters
    ----------
    path : path
        The directory. Images may be at any depth within a class, and the classes may be inside a single outer
        directory, as unpacking an archive leaves them.
    size : int or (height, width), default=None
        Each image is scaled to cover this size and cropped about its center. None needs images of one size.
    split : {"train", "val", "test"}, default=None
        The split to read, if there are splits above or within the classes. A directory's own name also works.
    verbose : "auto" or bool, default="auto"
        Whether to show a progress bar.

    Returns
    -------
    X : ndarray of shape (n_images, height, width, channels)
        In order of class and file name. It is uint8 RGB, unless all files have more bits or other bands, which stay.
    y : ndarray of shape (n_images,) or None
        The subdirectories' names. None if there are no subdirectories.
    """
    paths, y = list_image_folder(path, split=split)
    X, errors = read_available_images(paths, size, verbose)
    if y is None:
        # Callers match these rows to `list_image_folder` by index, so none can be omitted.
        raise_read_errors(errors)
        return X, None
    for index in sorted(errors):
        warnings.warn(f"Left out: {errors[index]}", stacklevel=2)
    return X, np.delete(y, list(errors))


def list_image_folder(path: StrPath, *, split: str | None = None) -> tuple[list[Path], np.ndarray | None]:
    """List the paths and the labels of the images that :func:`load_image_folder` reads, in its order.

    An estimator takes the paths as `X`, and then scales each image as its backbone's publisher does.
    """
    layout = _find_layout(_scan_images(path))
    if not layout.parts:
        if split is not None and (layout.wrapper_split is None or get_split(split) != layout.wrapper_split):
            raise ValueError(f"{path} has no directories such as train and val, so there is no split {split!r}.")
        _warn_omitted_paths({"in no class's directory": layout.unassigned_images})
        return _list_classes([layout.root])
    if split is None and layout.ambiguity:
        raise ValueError(layout.ambiguity)
    names = [split] if split in layout.parts else layout.get_part_names(get_split(split or "") or "")
    if not names:
        raise ValueError(
            f"{path} holds splits, not classes. Pass one of {sorted(layout.parts)} as split; got {split!r}."
        )
    other_splits = [name for name in layout.parts if get_split(name) not in (None, get_split(names[0]))]
    _warn_unused_parts(layout, names + other_splits)
    return _list_classes([layout.parts[name] for name in names])


def list_image_splits(path: StrPath) -> dict[str | None, Listing]:
    """List each of "train", "val" and "test" that a directory has. If it has none, the only key is None."""
    layout = _find_unambiguous_layout(_scan_images(path))
    if not layout.parts:
        _warn_omitted_paths({"in no class's directory": layout.unassigned_images})
        return {None: _list_classes([layout.root])}
    names = {split: layout.get_part_names(split) for split in sorted(layout.splits)}
    _warn_unused_parts(layout, [name for split in names for name in names[split]])
    return {split: _list_classes([layout.parts[name] for name in names[split]]) for split in names}


def folder_splits(path: StrPath) -> set[str]:
    """Return which of "train", "val" and "test" a directory has."""
    layout = _find_unambiguous_layout(scan_directory(Path(path).expanduser())[0])
    return layout.splits or set(filter(None, [layout.wrapper_split]))


def find_images(path: StrPath) -> list[Path]:
    """Return every image in a directory, at any depth, regardless of classes and splits."""
    return [Path(image) for _, image in sorted(_scan_images(path).iter_images(), key=lambda item: item[0].split("/"))]


def _find_unambiguous_layout(tree: ImageDirectory) -> Layout:
    layout = _find_layout(tree)
    if layout.ambiguity:
        raise ValueError(layout.ambiguity)
    return layout


def _scan_images(path: StrPath) -> ImageDirectory:
    """Scan a directory, and warn about the paths that are omitted. Raises ValueError if it has no images."""
    root = Path(path).expanduser()
    tree, omitted = scan_directory(root)
    _warn_omitted_paths(omitted)
    if not (tree.images or tree.subdirectories):
        raise ValueError(
            f"{root} has no images, and no subdirectory with images. Put each class in its own, such as {root / 'cat'}."
        )
    return tree


def _list_classes(directories: Sequence[ImageDirectory]) -> Listing:
    """List the directories of one split, in order of class and relative path."""
    labeled: list[tuple[str, str, str]] = []
    unlabeled: list[tuple[str, str]] = []
    unassigned_images, empty_classes = [], []
    for outer_directory in directories:
        directory, wrapper_images = _unwrap_directory(outer_directory)
        unassigned_images += wrapper_images
        empty_classes += directory.empty_subdirectories
        unlabeled += replace(directory, subdirectories=[]).iter_images()
        for child in directory.subdirectories:
            if child.name.casefold() in UNLABELED_NAMES:
                unlabeled += child.iter_images(f"{child.name}/")
            else:
                labeled += ((child.name, *image) for image in child.iter_images())
    if not labeled:
        return [Path(path) for _, path in sorted(unlabeled)] + list(map(Path, unassigned_images)), None
    unassigned_images += [path for _, path in unlabeled]
    _warn_omitted_paths({"in no class's directory": unassigned_images})
    _warn_omitted_paths({"without images": empty_classes}, max_listed=None)
    labeled.sort()
    return [Path(path) for _, _, path in labeled], np.array([label for label, _, _ in labeled])


def _warn_unused_parts(layout: Layout, used_names: Sequence[str]) -> None:
    unused = [directory.path for name, directory in layout.parts.items() if name not in used_names]
    empty_splits = [path for path in layout.root.empty_subdirectories if get_split(path.name)]
    _warn_omitted_paths({"in no split's directory": layout.unassigned_images})
    _warn_omitted_paths({"not the train, val or test split": unused, "without images": empty_splits}, max_listed=None)


def _warn_omitted_paths(paths_by_reason: Mapping[str, Sequence[StrPath]], max_listed: int | None = 3) -> None:
    for reason, paths in paths_by_reason.items():
        if paths:
            names = ", ".join(map(str, paths[:max_listed])) + ", ..." * (len(paths) > (max_listed or len(paths)))
            warnings.warn(
                f"{len(paths)} left out as {reason}: {names}", skip_file_prefixes=(str(Path(__file__).parent),)
            )


def _tokenize_name(name: str) -> list[str]:
    """Split at digits, punctuation and camelCase boundaries, into lowercase words."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).casefold())


def parse_split_name(name: str) -> SplitName | None:
    """Parse the name of a split. Return None unless `name` has a token of exactly one. "train_val" counts as train."""
    splits: set[str] = set()
    affix: list[str] = []
    for token in [name.casefold()] if _SPLIT_TOKEN.fullmatch(name.casefold()) else _tokenize_name(name):
        if match := _SPLIT_TOKEN.fullmatch(token):
            splits.add(_SPLIT_WORDS[match[2]])
            affix += filter(None, match.group(1, 3))
        elif token != "set":
            affix.append(token)
    if len(splits) != 1 and splits != {"train", "val"}:
        return None
    is_exact = len(splits) == 1 and not affix and "trainval" not in name.casefold() and not re.search(r"\d", name)
    return SplitName(min(splits), tuple(affix), is_exact)


@lru_cache(maxsize=1024)
def get_split(name: str) -> str | None:
    """Return "train", "val" or "test", or None if `name` is not the name of a split."""
    split_name = parse_split_name(name)
    return split_name.split if split_name else None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def normalize_name(name: str) -> str:
    """Compose accents (NFC). macOS stores them decomposed, and people type them composed."""
    return unicodedata.normalize("NFC", name)


def scan_directory(root: Path) -> tuple[ImageDirectory, dict[str, list[Path]]]:
    """Return the tree, and the paths that it omits, by reason. Hidden files and sidecar files are not reported."""
    unknown_files: list[Path] = []
    unreadable_directories: list[Path] = []

    def scan_subtree(path: Path, ancestors: frozenset[Path]) -> ImageDirectory:
        directory = ImageDirectory(path, normalize_name(path.name))
        # Symbolic links are followed, unless they form a cycle.
        if (real_path := path.resolve()) in ancestors:
            return directory
        try:
            entries = sorted(os.scandir(path), key=lambda entry: normalize_name(entry.name))
        except PermissionError:
            unreadable_directories.append(path)
            return directory
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir():
                subdirectory = scan_subtree(path / entry.name, ancestors | {real_path})
                if subdirectory.images or subdirectory.subdirectories:
                    directory.subdirectories.append(subdirectory)
                else:
                    directory.empty_subdirectories.append(subdirectory.path)
            elif is_image_name(entry.name):
                directory.images.append(entry.path)
            elif not entry.name.lower().endswith(_SIDECAR_SUFFIXES):
                unknown_files.append(path / entry.name)
        return directory

    if not root.is_dir():
        raise FileNotFoundError(f"There is no directory {root}.")
    tree = scan_subtree(root, frozenset())
    return tree, {"not known as images": unknown_files, "not readable": unreadable_directories}


def _find_layout(tree: ImageDirectory) -> Layout:
    """Determine the wrappers and the splits of `tree`. Splits may be above or within the classes."""
    layout = Layout(tree)
    while (child := _get_wrapped_directory(layout.root)) is not None:
        layout.unassigned_images += layout.root.images
        layout.root, layout.wrapper_split = child, get_split(child.name) or layout.wrapper_split
    root, children = layout.root, layout.root.subdirectories
    if _are_splits(children):
        layout.parts = {child.name: child for child in children}
    elif ambiguous_name := _find_ambiguous_name(children):
        layout.parts = {child.name: child for child in children}
        siblings = [name for name in layout.parts if name != ambiguous_name][:5]
        layout.ambiguity = (
            f"{root.path / ambiguous_name} could be a split or a class, beside {siblings}. If it is a split, pass its "
            "path. If it is a class, rename it or put an image directly in it."
        )
    elif _has_inner_splits(root):
        for class_directory in children:
            layout.unassigned_images += class_directory.images
            for child in class_directory.subdirectories:
                part = layout.parts.setdefault(child.name, ImageDirectory(root.path / "*" / child.name, child.name))
                part.subdirectories.append(replace(child, name=class_directory.name))
    if layout.parts:
        layout.unassigned_images += root.images
    return layout


def _unwrap_directory(directory: ImageDirectory) -> tuple[ImageDirectory, list[str]]:
    """Return the directory inside all wrappers, and the images in those wrappers."""
    unassigned_images = []
    while (child := _get_wrapped_directory(directory)) is not None:
        unassigned_images += directory.images
        directory = child
    return directory, unassigned_images


def _get_wrapped_directory(directory: ImageDirectory) -> ImageDirectory | None:
    """Return the only subdirectory, unless it is a class."""
    if len(directory.subdirectories) != 1:
        return None
    (child,) = directory.subdirectories
    is_container = child.name == directory.name or child.name.casefold() in _CONTAINER_NAMES
    is_wrapper = not child.images or _has_split_pair(child.subdirectories)
    return child if is_wrapper or (is_container and not directory.images) else None


def _has_split_pair(directories: Iterable[ImageDirectory]) -> bool:
    """Whether two names differ only in their split, as seg_train and seg_test do."""
    names = {(name.affix, name.split) for directory in directories if (name := parse_split_name(directory.name))}
    return len({affix for affix, _ in names}) < len(names)


def _is_auxiliary(directory: ImageDirectory) -> bool:
    """Whether `directory` has a name such as "unlabeled" or "holdout"."""
    return not _AUXILIARY_WORDS.isdisjoint(_tokenize_name(directory.name))


def _has_classes(directory: ImageDirectory) -> bool:
    """Whether `directory` has no images of its own, and several subdirectories inside its wrappers."""
    inner_directory, _ = _unwrap_directory(directory)
    return not directory.images and len(inner_directory.subdirectories) > 1


def _are_splits(directories: list[ImageDirectory]) -> bool:
    """Whether the sibling `directories` are splits instead of classes."""
    if _has_split_pair(directories):
        return True
    names = {directory: name for directory in directories if (name := parse_split_name(directory.name))}
    if not all(directory in names or _is_auxiliary(directory) for directory in directories):
        return False
    # Two classes such as freight_train and steam_train meet none of these conditions.
    return len({name.split for name in names.values()}) > 1 or any(
        name.is_exact or _has_classes(directory) for directory, name in names.items()
    )


def _find_ambiguous_name(directories: list[ImageDirectory]) -> str | None:
    """Find a directory with a split's name and structure, among siblings that could be classes."""
    names = {directory.name for directory in directories}
    for directory in directories:
        if get_split(directory.name) and _has_classes(directory) and not _has_split_pair(directory.subdirectories):
            repeats_siblings = any(child.name in names - {directory.name} for child in directory.subdirectories)
            if repeats_siblings or len(directories) - 1 <= _MAX_AMBIGUOUS_SIBLING_COUNT:
                return directory.name
    return None


def _has_inner_splits(root: ImageDirectory) -> bool:
    """Whether each class holds splits, as in cat/train. Raises ValueError if only some do."""
    classes = [child for child in root.subdirectories if not _is_auxiliary(child)]
    paired = [child for child in classes if _has_split_pair(_unwrap_directory(child)[0].subdirectories)]
    if paired and not all(any(get_split(inner.name) for inner in child.subdirectories) for child in classes):
        others = [child.name for child in root.subdirectories if child is not paired[0]][:5]
        raise ValueError(
            f"{paired[0].path} holds splits, beside {others}, which do not all. Pass the directory of one data set."
        )
    names = [parse_split_name(inner.name) for child in classes for inner in child.subdirectories]
    has_only_splits = all(name and name.is_exact for name in names) and not any(child.images for child in classes)
    return bool(paired or (classes and has_only_splits))
