"""The names under which record fields are stored. A field may be added, and none may change its stored name."""

from dataclasses import fields

import pytest

from skdd._config.run_spec import InputSpec, PixelScale, ResolvedSettings
from skdd._config.settings import Settings
from skdd._storage.records import CandidateRecord, Manifest, RunRecord, RunState, SearchRecord
from skdd.backbones import ModelProvider, ResizeTransform

STORED_NAMES = {
    RunState: "rows stopped finished weights moments groups switched objects checked altered saw_total auto_precision",
    CandidateRecord: "labels params epochs eval_every",
    RunRecord: "number cell repeat split key",
    SearchRecord: "param_name tol scope names found",
    Manifest: "keys n_val cells runs scores recent name began ran training_keys levels refine refined chosen_for "
    "search",
    PixelScale: "white dtype masks dark",
    InputSpec: "shape pixels low high scale resize is_8_bit scales_before_resize",
    ResizeTransform: "interpolation mode crop_share crop_rounding fill",
    ModelProvider: "library name shape normalize framing config",
    ResolvedSettings: "batch_size head normalize precision",
    Settings: "backbone source_weights freeze_level width stages lr optimizer weight_decay batch_size augment "
    "normalize image_shape input_size resize head probe_C frozen_norm train_norm class_weight class_margin "
    "eval_every precision callbacks random_state criterion trainable trainable_fraction lora_rank transfer_level "
    "module_metrics",
}


@pytest.mark.parametrize("record_class", STORED_NAMES)
def test_fields_keep_their_stored_names(record_class):
    mapping = getattr(record_class, "STORED_NAMES", {})
    actual = {mapping.get(field.name, field.name) for field in fields(record_class)}
    assert set(STORED_NAMES[record_class].split()) <= actual
