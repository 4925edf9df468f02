"""`skdd evaluate`: report a saved model's scores on labeled photos."""

import unicodedata
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from skdd._cli.archives import ArchiveUnpacker
from skdd._cli.photos import add_data_arguments, drop_unreadable_photos, find_used_photos, list_photos

HELP = "score a saved model on labeled photos, with intervals, each class's recall and the calibration"

_DEFAULT_FIGURE = "evaluation.png"
# In order of preference.
_SPLIT_DESCRIPTIONS = {
    "test": "Scored the test split of {}.",
    "val": "Scored the val split of {}, as it has no test split. If `skdd fit` chose and calibrated the model on "
    "it, the scores are a little optimistic.",
    "train": "Scored {}, which has no test or val split.",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `skdd fit`, or from a model's save()")
    add_data_arguments(parser)
    parser.add_argument("--out", type=Path, help=f"the figure, a .png file (default: {_DEFAULT_FIGURE})")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(arguments: Namespace) -> None:
    """Score the test split, or else val, or else all photos. Save the report's figure, and print its text."""
    from skdd._cli.output import print_warnings, resolve_output_path
    from skdd._estimator.classifier import TransferClassifier
    from skdd._storage.model_file import read_model
    from skdd._storage.provenance import get_training_hashes
    from skdd._utils.io import check_writable
    from skdd.plot import save_figure

    if arguments.out and arguments.out.suffix.lower() != ".png":
        raise ValueError(f"--out must name a .png file; got {arguments.out}.")
    model_path = arguments.model.expanduser()
    model = TransferClassifier.load(model_path).set_params(device=arguments.device)
    with ArchiveUnpacker() as unpacker, print_warnings():
        table = list_photos(arguments, unpacker)
        if arguments.out:
            figure_path = resolve_output_path(arguments.out, _DEFAULT_FIGURE, [model_path, *map(Path, table["path"])])
        else:
            check_writable((figure_path := Path(_DEFAULT_FIGURE)).parent)
        split = next(split for split in _SPLIT_DESCRIPTIONS if (table["split"] == split).any())
        scored = drop_unreadable_photos(table[table["split"] == split])
        if scored.empty:
            raise ValueError(f"{arguments.data} has no readable photos to score.")
        lines = [_SPLIT_DESCRIPTIONS[split].format(arguments.data)]
        training_hashes = get_training_hashes(read_model(model_path).weights)
        used = find_used_photos(scored, table[table["split"] != split], training_hashes)
        if len(used) == len(scored):
            lines.append(f"These are training scores, since no photo is new to the model: {used.iloc[0]}.")
        elif len(used):
            scored = scored.drop(used.index)
            lines.append(f"Left out, as not new to the model: {len(used):,} of the photos. {used.iloc[0]}.")
        report = model.evaluate(list(scored["path"]), _match_class_names(model, scored["label"]))
        figure_path = save_figure(report.plot().figure_, figure_path, overwrite=arguments.out is not None)
    print(*lines, "", report, "", f"Saved {figure_path}", sep="\n")


def _match_class_names(model: Any, labels: Iterable[str]) -> list[str]:
    """Return the name of the class that each of `labels` refers to, or the label itself if that is none or several.

    The labels are text, so this names the classes of a model that was fitted on numbers or booleans.
    """
    import numpy as np

    is_numeric = model.class_names_ is None and not isinstance(model.classes_[0], str)
    if is_numeric:
        model.class_names_ = np.array(list(map(str, model.classes_.tolist())))
    names_by_key: dict[object, list[str]] = {}
    for name in (model.classes_ if model.class_names_ is None else model.class_names_).tolist():
        names_by_key.setdefault(_normalize_label(name, is_numeric), []).append(name)
    matches = ((label, names_by_key.get(_normalize_label(label, is_numeric), [])) for label in labels)
    return [names[0] if len(names) == 1 else label for label, names in matches]


def _normalize_label(label: str, is_numeric: bool) -> object:
    """Return a key that ignores letter case, outer spaces, the encoding of accents and, if `is_numeric`, notation."""
    key = unicodedata.normalize("NFC", label).strip().casefold()
    with suppress(ValueError):
        if is_numeric:
            return float({"true": "1", "false": "0"}.get(key, key))
    return key
