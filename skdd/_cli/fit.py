"""`skdd fit`: select, train and save a classifier for a directory of photos or a label file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skdd._cli.archives import ArchiveUnpacker
from skdd._cli.photos import add_data_arguments, drop_unreadable_photos, find_used_photos, list_photos

if TYPE_CHECKING:
    import pandas as pd

    from skdd._storage.model_file import SavedModel

HELP = "choose, train and save a classifier for a directory of photos, or for a label file"

# For source weights that do not name their backbone, and for none.
_DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, help="the model file; its plot is saved next to it (default: model.safetensors)")
    add("--export", type=Path, metavar="FILE", help="also write the model as .onnx or .pt2")
    add(
        "--backbone",
        action="append",
        help="auto, or a model's name; repeat it to compare several (default: auto; with --weights, the backbone of "
        f"that model, or else {_DEFAULT_BACKBONE})",
    )
    add("--weights", default="pretrained", help="source weights: pretrained, a file or none (default: %(default)s)")
    add("--size", type=int, metavar="PIXELS", help="the input size (default: the backbone's default size)")
    add("--resize", choices=["auto", "crop", "pad", "squash"], help="how to fit photos to that size (default: auto)")
    augment_choices = ["auto", "none", "crop", "crop_flip", "photo"]
    add("--augment", choices=augment_choices, default="auto", help="random changes in training (default: auto)")
    add("--time-limit", type=float, metavar="SECONDS", help="return the best model that this time allows")
    add("--scoring", default="balanced_accuracy", help="a scorer of scikit-learn (default: %(default)s)")
    add("--cv", type=int, metavar="FOLDS", help="compare on this many folds instead of one held-out split")
    add("--store", type=Path, help="directory from which a stopped fit resumes (default: the model's name + -runs)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: every GPU, or else the CPU)")


def run(arguments: Namespace) -> None:
    with ArchiveUnpacker() as unpacker:
        _fit_model(arguments, unpacker)


def _fit_model(arguments: Namespace, unpacker: ArchiveUnpacker) -> None:
    """Fit a TransferClassifierCV, save it with its plots, and print its summary and its report on the test photos."""
    from skdd._cli.label_issues import save_label_issues
    from skdd._cli.output import print_warnings, resolve_output_path
    from skdd._estimator.export import check_exportable
    from skdd._selection.classifier import TransferClassifierCV
    from skdd._storage.provenance import get_training_hashes
    from skdd._utils.progress import print_notice
    from skdd.plot import save_figure

    input_paths = [path.expanduser() for path in (arguments.data, arguments.root) if path]
    model_path = resolve_output_path(arguments.out, "model.safetensors", input_paths)
    if model_path.suffix.lower() in (".png", ".onnx", ".pt2"):
        example = model_path.with_suffix(".safetensors")
        raise ValueError(f"--out must name a skdd model file, such as {example}; got {model_path}. See --export.")
    if arguments.export:
        check_exportable(arguments.export)
        export_path = resolve_output_path(arguments.export, "model.onnx")
    source = _read_source_model(arguments.weights)
    source_hashes = get_training_hashes(source.weights if source else None)
    model = TransferClassifierCV(
        **_get_network_params(arguments, source),
        augment=None if arguments.augment == "none" else arguments.augment,
        store=(arguments.store or model_path.with_name(f"{model_path.stem}-runs")).expanduser(),
        random_state=arguments.seed,
        **{name: getattr(arguments, name) for name in ("scoring", "cv", "time_limit", "device")},
    )

    table = drop_unreadable_photos(list_photos(arguments, unpacker))
    train, val, test = (table[table["split"] == split] for split in ("train", "val", "test"))
    if train.empty:
        raise ValueError(f"{arguments.data} has no readable photos to train on.")
    used_test_photos = find_used_photos(test, table[table["split"] != "test"], source_hashes)
    for reason in used_test_photos:
        print_notice(f"Left out of the test score: {reason}")
    test = test.drop(used_test_photos.index)
    _check_test_labels(train, test)
    source_notes = _check_source_model(arguments.weights, source, train, val) if source else []
    class_count = train["label"].nunique()
    print_notice(
        f"Fitting {class_count} classes, such as {', '.join(train['label'].unique()[:3])}, on {len(train)} photos."
    )

    fit_params = {"X_val": list(val["path"]), "y_val": val["label"]} if len(val) else {"groups": train.get("group")}
    with print_warnings():
        model.fit(list(train["path"]), train["label"], **fit_params).save(model_path)
    figure_path = save_figure(model.plot().figure_, model_path.with_suffix(".png"))

    splits = {"train": train, "validate": val, "test": test}
    counts = ", ".join(f"{len(rows)} to {purpose}" for purpose, rows in splits.items() if len(rows))
    lines = [f"{class_count} classes. Photos: {counts}.", "", model.summary(), *source_notes, ""]
    saved_lines = [f"Saved {model_path} and {figure_path}"]
    # Nothing goes to stdout until all files are written. The summary is printed even if a later step fails.
    try:
        with print_warnings():
            paths = [unpacker.get_original_path(Path(path)) for path in train["path"]]
            saved_lines.append("Saved {} and {}".format(*save_label_issues(model, paths, model_path)))
        if arguments.export:
            model.export(export_path)
            saved_lines.append(f"Saved {export_path}")
        if duplicate_count := len(used_test_photos):
            consequence = "are not scored" if len(test) else "no test photo is left to score"
            lines += [
                f"{duplicate_count} test photos are identical to training or validation photos, and {consequence}.",
                "",
            ]
        if len(test):
            with print_warnings():
                report = model.evaluate(list(test["path"]), test["label"])
                lines += ["On the test photos:", str(report), ""]
                test_figure_path = model_path.with_name(f"{model_path.stem}-test.png")
                saved_lines.append(f"Saved {save_figure(report.plot().figure_, test_figure_path)}")
    finally:
        print(*lines, *saved_lines, sep="\n")


def _read_source_model(weights: str) -> SavedModel | None:
    """Return the model in the file that --weights names, or None if that is not a model that skdd saved."""
    from skdd._storage.model_file import read_model

    if weights != "pretrained" and weights.lower() != "none" and (path := Path(weights).expanduser()).is_file():
        # `fit` reads any other checkpoint, and reports a damaged one.
        with suppress(ValueError):
            return read_model(path)
    return None


def _get_network_params(arguments: Namespace, source: SavedModel | None) -> dict[str, Any]:
    """Return the estimator's parameters for the backbone, its weights and its input. `source` supplies defaults."""
    backbones = arguments.backbone or ["auto" if arguments.weights == "pretrained" else _DEFAULT_BACKBONE]
    params = {"backbone": backbones if len(backbones) > 1 else backbones[0]}
    if source and arguments.backbone in (None, [source.params["backbone"]]):
        if not isinstance(source.params["backbone"], str):
            raise ValueError(
                f"{arguments.weights} was made from a custom module. Pass --backbone, or fit it in Python."
            )
        names = ["backbone", "stages", "resize"] + ["image_shape", "input_size"] * (arguments.size is None)
        params = {name: source.params[name] for name in names if name in source.params}
        backbones = [params["backbone"]]
    if arguments.size is not None:
        # A library's model is not looked up here, since the search skips one that it cannot load.
        has_built_in = any(backbone != "auto" and "/" not in backbone for backbone in backbones)
        params |= {"image_shape": (arguments.size,) * 2} if has_built_in else {"input_size": arguments.size}
    if arguments.resize:
        params["resize"] = arguments.resize
    return params | {"source_weights": None if arguments.weights.lower() == "none" else arguments.weights}


def _check_source_model(name: str, source: SavedModel, train: pd.DataFrame, val: pd.DataFrame) -> list[str]:
    """Raise ValueError if `source` was trained on photos that would be held out. Return notes on it for the summary."""
    from skdd._storage.provenance import find_training_images, get_training_hashes
    from skdd.analysis import format_names

    held_out_paths = list((val if len(val) else train)["path"])
    if indices := find_training_images(source.weights, held_out_paths):
        raise ValueError(
            f"{name} was trained on {len(indices):,} of the photos that would be held out, such as "
            f"{held_out_paths[indices[0]]}, which would inflate the scores. Omit --weights to train on old and "
            "new photos together, or give the data a val split of photos that are new to that model."
        )
    source_classes = set(map(str, source.weights.about.get("class_names") or source.classes.tolist()))
    notes, missing_classes = [], sorted(source_classes - set(train["label"]))
    if missing_classes:
        notes.append(f"Not predicted, for want of photos: {name}'s classes {format_names(missing_classes)}.")
    if not get_training_hashes(source.weights) and len(missing_classes) < len(source_classes):
        notes.append(f"{name} does not record its training photos. If any were held out here, the score is optimistic.")
    return notes


def _check_test_labels(train: pd.DataFrame, test: pd.DataFrame) -> None:
    """Raise if a test label is not among the training labels."""
    if unknown := sorted(set(test["label"]) - set(train["label"])):
        raise ValueError(
            f"The test labels {unknown[:5]} match none of the training classes, such as "
            f"{sorted(set(train['label']))[:5]}. Rename them, or remove their photos."
        )
