"""A saved model: safetensors, with a JSON record of its settings, classes, preprocessing and history."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch

from skdd._config.run_spec import InputSpec, PixelScale
from skdd._config.settings import NotSaved
from skdd._utils.io import add_checksum, from_record, to_record, write_bytes
from skdd.backbones import (
    MODEL_FORMAT,
    ModelProvider,
    ResizeTransform,
    Weights,
    read_safetensors,
    restore_model_provider,
)


@dataclass(frozen=True)
class SavedModel:
    """The content of a model file. `params` are the estimator's, with `NotSaved` for those that it cannot hold."""

    weights: Weights
    params: dict[str, Any]
    classes: np.ndarray
    inputs: InputSpec
    history: pd.DataFrame
    stages: pd.DataFrame
    feature_names: np.ndarray | None
    n_features: int | None
    #: None in format version 1.
    resize_transform: ResizeTransform | None
    #: None for other backbones, and before format version 3, where `load` looks the backbone up by its name.
    published_model: ModelProvider | None
    #: The temperature and each class's bias, if the model is calibrated.
    calibration: tuple[float, tuple[float, ...]] | None


def write_model(path: Path, model: SavedModel) -> None:
    saved, not_saved = {}, {}
    for name, value in model.params.items():
        # JSON would turn labels that are keys into text.
        value = list(value.items()) if name == "class_weight" and isinstance(value, Mapping) else value
        try:
            saved[name] = json.loads(json.dumps(value, default=_to_json_value))
        except TypeError:
            not_saved[name] = value.description if isinstance(value, NotSaved) else f"a {type(value).__name__}"
    record = {
        "format": MODEL_FORMAT,
        "about": model.weights.about,
        "settings": saved,
        "not_saved": not_saved,
        "class_dtype": model.classes.dtype.str,
        "input": to_record(model.inputs),
        "framing": model.resize_transform and to_record(model.resize_transform),
        "library_model": model.published_model and model.published_model.to_record(),
        "calibration": model.calibration,
        "feature_names": model.feature_names,
        "n_features": model.n_features,
        "history": model.history.to_dict("list"),
        "stages": model.stages.to_dict("list"),
    }
    # Through JSON first, so that the checksum is that of what a reader gets.
    record = add_checksum(
        json.loads(json.dumps(record | {"weights": model.weights.content_hash}, default=_to_json_value))
    )
    write_bytes(path, safetensors.torch.save(model.weights.state_dict(), {"skdd": json.dumps(record)}))


def read_model(path: Path) -> SavedModel:
    weights, record = read_safetensors(path)
    if record is None:
        raise ValueError(
            f"{path} holds weights, but was not written by TransferClassifier.save. Pass it as source_weights."
        )
    # JSON has no tuples.
    params = {
        name: _to_tuples(value) if name in ("normalize", "image_shape") or "__" in name else value
        for name, value in record["settings"].items()
    }
    if isinstance(params.get("class_weight"), list):
        params["class_weight"] = dict(params["class_weight"])
    names, inputs = record["feature_names"], {name: _to_tuples(value) for name, value in record["input"].items()}
    scale = inputs.pop("scale", None)
    return SavedModel(
        weights,
        params | {name: NotSaved(description) for name, description in record["not_saved"].items()},
        np.array(weights.about["classes"], dtype=record["class_dtype"]),
        InputSpec(**inputs, scale=scale and from_record(PixelScale, scale)),
        pd.DataFrame(record["history"], dtype=float).astype({"epoch": int}),
        pd.DataFrame(record["stages"]),
        None if names is None else np.array(names, dtype=object),
        record["n_features"],
        from_record(ResizeTransform, record["framing"]) if "framing" in record else None,
        restore_model_provider(record["library_model"]) if record.get("library_model") else None,
        _to_tuples(record.get("calibration")),
    )


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value)


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
