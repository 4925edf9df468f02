"""The labeled photos that `skdd fit` and `skdd evaluate` read: a directory, a .zip archive of one, or a label file."""

from __future__ import annotations

import os
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skdd._cli.archives import ArchiveUnpacker

if TYPE_CHECKING:
    import pandas as pd

# Conventional names of label files in an image directory, with the label column if the file has no header. They are
# those of Hugging Face (two), Roboflow and Tiny ImageNet.
_LABEL_FILES = {"metadata.csv": None, "metadata.jsonl": None, "_classes.csv": None, "val_annotations.txt": "2"}
_THREAD_COUNT = min(16, os.cpu_count() or 1)


def add_data_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `list_photos` reads."""
    data_help = "a subdirectory per class, also within train, val and test; a .zip archive of that; or a label file"
    parser.add_argument("data", type=Path, metavar="DIRECTORY_OR_CSV", help=data_help)
    add = parser.add_argument_group("for a label file").add_argument
    add("--root", type=Path, help="the directory or .zip archive that holds the photos (default: the file's directory)")
    add("--image", metavar="HEADER", help="the column of paths or IDs")
    add("--label", metavar="HEADER", action="append", help="the column of labels; repeat it for one-hot columns")
    add("--group", metavar="HEADER", help="a column such as the patient, which is never both trained and validated on")
    add("--encoding", default="utf-8-sig", help="default: UTF-8")


def list_photos(arguments: Namespace, unpacker: ArchiveUnpacker) -> pd.DataFrame:
    """Return a table of each photo's path, label and split, and its group if there are groups."""
    from skdd._cli.output import print_warnings

    csv_options = {name: getattr(arguments, name) for name in ("image", "label", "group", "encoding")}
    csv_options["root"] = arguments.root and unpacker.unpack(arguments.root.expanduser())
    with print_warnings():
        return _list_samples(unpacker.unpack(arguments.data.expanduser()), csv_options)


def _list_samples(data: Path, csv_options: dict[str, Any]) -> pd.DataFrame:
    """List a directory or a label file. `csv_options` are the keyword arguments of `read_image_csv`."""
    from skdd.datasets import read_image_csv

    if data.is_file():
        table = read_image_csv(data, **csv_options)
    elif not data.is_dir():
        raise FileNotFoundError(f"There is no directory or file {data}.")
    elif csv_options["root"]:
        raise ValueError(f"--root is for a label file, and {data} is a directory.")
    else:
        table = _list_directory(data, csv_options)
    table = table if "split" in table else table.assign(split="train")
    if "group" in table:
        is_train = table["split"] == "train"
        if is_train.any() and table["group"][is_train].isna().all():
            return table.drop(columns="group")
        if overlap := sorted(set(table["group"][is_train]) & set(table["group"][~is_train])):
            raise ValueError(f"The group {overlap[0]!r} is both trained on and held out. Keep it within one split.")
    return table


def _list_directory(directory: Path, csv_options: dict[str, Any]) -> pd.DataFrame:
    """List each split's photos, labeled by a label file if there is one and otherwise by their subdirectories."""
    import pandas as pd

    from skdd.datasets import list_image_splits

    tables, has_label_file = [], False
    for split, (paths, labels) in list_image_splits(directory).items():
        has_classes = labels is not None and len(set(labels)) > 1
        table = _read_label_file(directory, paths, has_classes, csv_options)
        has_label_file |= table is not None
        if table is None and labels is not None:
            table = pd.DataFrame({"path": paths, "label": labels})
        if table is not None:
            tables.append(table.assign(split=split) if split else table)
        elif split in (None, "train"):
            raise ValueError(
                f"The photos in {paths[0].parent} have no labels. Put each class in its own subdirectory, or pass a "
                "label file instead of the directory."
            )
        else:
            warnings.warn(f"{len(paths)} left out as having no labels: the photos in {paths[0].parent}", stacklevel=1)
    if not tables:
        raise ValueError(f"{directory} has no labeled photos. Put each class in its own subdirectory.")
    if not has_label_file and any(csv_options[name] for name in ("image", "label", "group")):
        raise ValueError(f"--image, --label and --group are for a label file, and {directory} is a directory.")
    return pd.concat(tables, ignore_index=True).drop_duplicates("path")


def _read_label_file(
    root: Path, paths: list[Path], has_classes: bool, csv_options: dict[str, Any]
) -> pd.DataFrame | None:
    """Return the rows for `paths` from the nearest label file above them, or None if there are none."""
    from skdd.datasets import MissingColumnError, read_image_csv

    common_directory = Path(os.path.commonpath([path.parent for path in paths]))
    directories = [path for path in (common_directory, *common_directory.parents) if path.is_relative_to(root)]
    file = next((path / name for path in directories for name in _LABEL_FILES if (path / name).is_file()), None)
    if file is None:
        return None
    # Beside class directories, a file may hold only captions. It overrides them if it has a column named "label".
    label: Any = csv_options["label"] or _LABEL_FILES[file.name] or ("label" if has_classes else None)
    try:
        table = read_image_csv(file, **csv_options | {"label": label})
    except MissingColumnError:
        if has_classes and not any(csv_options[name] for name in ("image", "label", "group")):
            return None
        raise
    is_in_split = table["path"].isin(set(paths))
    if not is_in_split.any():
        return None
    if unlisted := sorted(set(paths) - set(table["path"])):
        warnings.warn(f"{len(unlisted)} left out as not labeled in {file}, such as {unlisted[0]}", stacklevel=1)
    # The rows of missing files are kept, so that they are reported as unreadable.
    return table[is_in_split | ~table["path"].map(os.path.exists).astype(bool)]


def drop_unreadable_photos(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose files can be decoded, and print a notice for each of the others."""
    from skdd._utils.progress import ProgressBar, print_notice
    from skdd.datasets import read_image

    def find_error(path: Path) -> str | None:
        try:
            # The smallest scale is the fastest, and still decodes the whole file.
            read_image(path, min_size=(1,))
        except (ValueError, OSError) as error:
            return str(error)
        return None

    is_readable = []
    with ThreadPoolExecutor(_THREAD_COUNT) as pool, ProgressBar(len(table), "auto", "checking", "image") as bar:
        for error in pool.map(find_error, table["path"]):
            is_readable.append(error is None)
            bar.update()
            if error is not None:
                print_notice(f"Left out: {error}")
    return table.loc[is_readable]


def find_used_photos(scored: pd.DataFrame, fitted: pd.DataFrame, training_hashes: Collection[str]) -> pd.Series:
    """Return why each photo of `scored` is not held out, for those that are not. The index is that of `scored`.

    Such a photo has the content of one in `fitted`, or one of a model's `training_hashes`.
    """
    import pandas as pd

    from skdd._storage.provenance import hash_images

    reasons = dict.fromkeys(training_hashes, "a photo that the model was trained on")
    fitted_paths = list(filter(os.path.isfile, fitted["path"])) if len(scored) else []
    reasons |= zip(hash_images(fitted_paths), map(str, fitted_paths), strict=True)
    matches = {
        index: f"{path} is identical to {reasons[content_hash]}"
        for index, path, content_hash in zip(
            scored.index, scored["path"], hash_images(list(scored["path"])), strict=True
        )
        if content_hash in reasons
    }
    return pd.Series(matches, dtype=object)
