"""`skdd predict`: write a saved model's predictions for photos to a CSV file."""

import csv
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from skdd._cli.archives import ArchiveUnpacker

HELP = "label photos, or directories of them, with a saved model, and write a CSV file"

_MAX_PENDING_BATCHES = 4
# Paths with their samples, or one path with its error.
_LoadedPhotos = tuple[list[Path], Any]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `skdd fit`, or from a model's save()")
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="PHOTO_OR_DIRECTORY", help="or a .zip archive; searched at any depth"
    )
    parser.add_argument("--out", type=Path, help="the file to write (default: predictions.csv)")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(arguments: Namespace) -> None:
    with ArchiveUnpacker() as unpacker:
        _predict_photos(arguments, unpacker)


def _predict_photos(arguments: Namespace, unpacker: ArchiveUnpacker) -> None:
    """Predict in batches, and write a row for each photo with its probabilities or its error."""
    from skdd._cli.output import format_path_cell, print_warnings, resolve_output_path
    from skdd._data.validation import get_resize_transform, load_samples
    from skdd._estimator.classifier import PREFETCH_BATCH_SIZE, TransferClassifier
    from skdd._storage.migrations import get_saved_transform
    from skdd._training.cpu import retain_freed_memory
    from skdd._utils.prefetching import prefetch_results, split_batches
    from skdd._utils.progress import ProgressBar, hide_progress_bars

    # Unlike Path.expanduser, this leaves a file name such as "~copy.png" unchanged.
    named_paths = list(dict.fromkeys(Path(os.path.expanduser(path)) for path in arguments.inputs))  # noqa: PTH111
    inputs = list(map(unpacker.unpack, named_paths))
    with print_warnings():
        paths = _list_photos(inputs)
    output_path = resolve_output_path(
        arguments.out, "predictions.csv", [arguments.model.expanduser(), *named_paths, *paths]
    )
    base_directory = inputs[0] if len(inputs) == 1 and inputs[0].is_dir() else None

    def format_path(path: Path) -> str:
        return format_path_cell(
            path.relative_to(base_directory) if base_directory else unpacker.get_original_path(path)
        )

    model, saved, settings = TransferClassifier._read_file(arguments.model)
    transform = get_saved_transform(saved, get_resize_transform(settings, saved.inputs))
    load = partial(load_samples, settings=settings, fitted=saved.inputs, resize_transform=transform, reduces_scale=True)
    path_batches = split_batches(paths, PREFETCH_BATCH_SIZE)
    with (
        ProgressBar(len(paths), "auto", "predict", "image") as bar,
        hide_progress_bars(),
        retain_freed_memory(),
        prefetch_results(partial(_load_photos, load), path_batches, 1, _MAX_PENDING_BATCHES) as batches,
    ):
        # The other cores decode photos while this one imports the backbone's library and builds the network.
        model._restore_network(saved, settings).set_params(device=arguments.device)
        failure_count = _write_rows(output_path, model, chain.from_iterable(batches), format_path, bar)
    if failure_count == len(paths):
        raise ValueError(f"None of the {len(paths)} photos could be labeled. {output_path} has the reason for each.")
    print(f"Labeled {len(paths) - failure_count} of {len(paths)} photos. Saved {output_path}")


def _write_rows(
    output_path: Path, model: Any, batches: Iterable[_LoadedPhotos], format_path: Callable[[Path], str], bar: Any
) -> int:
    """Write the CSV file, and return the number of photos that could not be read."""
    from scipy.special import softmax

    from skdd._cli.output import escape_formula
    from skdd._utils.progress import print_notice

    class_names = [str(name) for name in (model.classes_ if model.class_names_ is None else model.class_names_)]
    failure_count = 0
    with output_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["path", "label", "probability", *(f"p({name})" for name in class_names), "error"])
        for paths, samples in batches:
            if isinstance(samples, Exception):
                failure_count += 1
                print_notice(f"No label for {paths[0]}: {samples}")
                writer.writerow([format_path(paths[0]), *[""] * (len(class_names) + 2), escape_formula(str(samples))])
            else:
                for path, row in zip(paths, softmax(model._apply_network(samples), axis=1), strict=True):
                    probabilities = [round(probability, 6) for probability in row.tolist()]
                    label_cell = escape_formula(class_names[row.argmax()])
                    writer.writerow([format_path(path), label_cell, max(probabilities), *probabilities, ""])
            file.flush()
            bar.update(len(paths))
    return failure_count


def _list_photos(inputs: list[Path]) -> list[Path]:
    """List each photo once, in the order of `inputs`."""
    from skdd.datasets import find_images

    if missing := [path for path in inputs if not path.exists()]:
        raise FileNotFoundError(f"There is no directory or file {missing[0]}.")
    return list(dict.fromkeys(photo for path in inputs for photo in (find_images(path) if path.is_dir() else [path])))


def _load_photos(load: Callable[[list[Path]], Any], paths: list[Path]) -> list[_LoadedPhotos]:
    """Load `paths` in as few parts as possible. A part that fails is bisected to isolate the cause."""
    try:
        return [(paths, load(paths)[0])]
    except (ValueError, OSError) as error:
        if len(paths) == 1:
            return [(paths, error)]
    middle = len(paths) // 2
    return _load_photos(load, paths[:middle]) + _load_photos(load, paths[middle:])
