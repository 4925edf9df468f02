"""Export of a fitted model to ONNX or `torch.export`, as a graph from raw pixels to probabilities that needs no skdd.

The graph includes its own image resizing. `predict` uses Pillow's and torch's 8-bit kernels, which ONNX lacks, and
computes the crop in Python, which an export would fix at one image size. `resample` reproduces both with sizes as
tensors and a matrix product for each axis.
"""

import copy
import io
import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from skdd._config.run_spec import InputSpec
from skdd._data.pixels import LEVEL_TOLERANCE
from skdd._data.transforms import Preprocessing, Resizer
from skdd._estimator.calibration import Calibration
from skdd._utils.io import write_bytes
from skdd.backbones import ResizeTransform, extract_logits

_SUFFIXES = (".onnx", ".pt2")
# The size limit of a Protocol Buffers message.
_MAX_ONNX_BYTES = 2**31
# The 8-bit kernels use fixed-point weights, with at most this many fractional bits.
_MAX_FRACTION_BITS = 22
_INT16_LIMIT = 2**15
_IMAGE_AXES = (1, 2, 3)


def check_exportable(path: Path) -> None:
    """Raise if the suffix of `path` is no export format, or if the packages for that format are missing."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"The export path must end in {' or '.join(_SUFFIXES)}; got {path}.")
    if path.suffix.lower() == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise ImportError("ONNX files need skdd's onnx extra: run `pip install onnx onnxscript`.")


def export_model(
    path: Path,
    module: nn.Module,
    preprocessing: Preprocessing,
    inputs: InputSpec,
    classes: list,
    calibration: Calibration | None,
) -> None:
    """Write `module` with its preprocessing, calibration and labels to `path`, in the format of its suffix."""
    check_exportable(path)
    model = _ExportedModel(module, preprocessing, inputs, calibration or Calibration(1.0, (0.0,))).eval()
    metadata = {
        "classes": json.dumps(classes, default=str),
        "max_pixel_value": json.dumps(model.max_value if inputs.pixels else None),
    }
    # torch specializes dimensions of size 1, and assumes that equal sizes stay equal. Avoid both in the example.
    shape = (11, 13, inputs.shape[2]) if model.takes_any_size else inputs.shape
    example = torch.zeros(2, *shape, dtype=model.dtype)
    axes = ["batch", "height", "width"] if model.takes_any_size else ["batch"]
    try:
        program = torch.export.export(model, (example,), dynamic_shapes=[dict.fromkeys(range(len(axes)), Dim.DYNAMIC)])
        is_onnx = path.suffix.lower() == ".onnx"
        content = _serialize_onnx(program, axes, metadata) if is_onnx else _serialize_pt2(program, metadata)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"torch cannot export this network for any batch size, so {path} was not written. Most often its "
            f"forward pass branches on the data, or has len(x) in place of x.shape[0]. {error}"
        ) from error
    write_bytes(path, content)


def _serialize_pt2(program: ExportedProgram, metadata: dict[str, str]) -> bytes:
    # A node's stack trace holds the paths of local source files. Control flow has graphs of its own.
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes if isinstance(graph_module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=metadata)
    return file.getvalue()


def _serialize_onnx(program: ExportedProgram, axes: list[str], metadata: dict[str, str]) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    if sum(tensor.nbytes for tensor in program.state_dict.values()) >= _MAX_ONNX_BYTES:
        raise OSError("An ONNX file holds 2 GB at most, and this network is larger. Export it as .pt2.")
    converted = torch.onnx.export(
        program,
        input_names=["X"],
        output_names=["probabilities"],
        dynamic_shapes=[dict(enumerate(axes))],
        verbose=False,
    )
    assert converted is not None
    # The nodes' metadata holds stack traces, with the paths of local source files.
    ClearMetadataAndDocStringPass()(converted.model)
    converted.model.metadata_props.update(metadata)
    return converted.model_proto.SerializeToString()


class _ExportedModel(nn.Module):
    """Maps flat rows or channels-last images of `dtype`, with pixels in [0, `max_value`], to probabilities."""

    def __init__(
        self, module: nn.Module, preprocessing: Preprocessing, inputs: InputSpec, calibration: Calibration
    ) -> None:
        super().__init__()
        self.temperature, self.biases = calibration.temperature, nn.Buffer(torch.tensor(calibration.biases))
        self.network = copy.deepcopy(module).cpu().to(memory_format=torch.contiguous_format).requires_grad_(False)
        self.dtype, self.max_value = _get_input_type(inputs)
        self.has_masks = bool(inputs.scale and inputs.scale.is_binary)
        self.size, resize_transform = preprocessing.shape[1:], preprocessing.resize_transform
        self.resize_transform = (
            resize_transform
            if resize_transform.precedes_normalization
            else Resizer(self.size, None, inputs.resize).resize_transform
        )
        # A library model of format version 1 has neither a publisher's resize transform nor the samples' original size.
        self.takes_any_size = len(inputs.shape) == 3 and (
            resize_transform.precedes_normalization or self.size == inputs.shape[:2]
        )
        remaining_steps = replace(
            preprocessing,
            channels_last=False,
            resize_transform=ResizeTransform() if self.takes_any_size else resize_transform,
        )
        self.preprocess = remaining_steps.to_function(torch.device("cpu"))

    def forward(self, X: Tensor) -> Tensor:
        if self.has_masks:
            # As in `predict`, an image of only 0 and 1 is a mask, and any other is in [0, 255].
            values = X.float()
            X = torch.where(values.amax((1, 2, 3), keepdim=True) <= 1, values * 255, values).to(torch.uint8)
        if self.takes_any_size:
            levels = X if self.dtype == torch.uint8 else X.float() * (255 / self.max_value)
            X = resample(levels, self.size, self.resize_transform) / 255
        return (extract_logits(self.network(self.preprocess(X))) / self.temperature + self.biases).softmax(1)


def _get_input_type(inputs: InputSpec) -> tuple[torch.dtype, int]:
    """Return the narrowest dtype for the training samples, and the maximum pixel value (1 if they are not pixels)."""
    max_value = inputs.scale.max_value if inputs.scale else 1
    if max_value > 255:
        return torch.uint16, max_value
    # Format version 1 recorded no range.
    is_8_bit = inputs.pixels and (inputs.is_8_bit or inputs.scale is None)
    return (torch.uint8, 255) if is_8_bit else (torch.float32, max_value)


class _AxisSampling(NamedTuple):
    """The sampling of one image axis, at `position_count` positions that are `numerator / denominator` pixels apart.

    The positions are centered `shift` pixels past the image's center, and the crop begins at position `start`.
    """

    numerator: Tensor
    denominator: Tensor
    position_count: Tensor
    start: Tensor
    shift: Tensor | int = 0


def resample(images: Tensor, size: tuple[int, ...], resize_transform: ResizeTransform | None) -> Tensor:
    """Resize channels-last images to `size`, like `resize_transform`, or like `resize_and_crop` if that is None.

    `images` are uint8, or floats in [0, 255]. The result is float32 in [0, 255].
    """
    # Pillow's weights have 22 bits, so float32 would round some sums differently.
    x = images.permute(0, 3, 1, 2).to(torch.float32 if resize_transform else torch.float64)
    image_size = torch.stack([torch.full((), length) for length in images.shape[1:3]])
    axes = (
        _compute_transform_axes(image_size, size, resize_transform)
        if resize_transform
        else _compute_center_crop_axes(image_size, size)
    )
    interpolation = resize_transform.interpolation if resize_transform else "bicubic"
    (row_weights, is_row_inside), (column_weights, is_column_inside) = (
        _compute_weights(images.shape[1 + i], size[i], axes[i], interpolation) for i in (0, 1)
    )
    levels = x if images.dtype == torch.uint8 else _round_to_levels(x)
    # The 8-bit kernels round after each axis. torch's scales the width first.
    quantized_rows, quantized_columns = (
        _quantize_weights(weights, is_int16=bool(resize_transform))[:-2].to(x.dtype)
        for weights in (row_weights, column_weights)
    )
    resized = _round_to_levels(quantized_rows @ _round_to_levels(levels @ quantized_columns.T))
    if resize_transform is None:
        # Pillow scales the height first if it shrinks by over twice as many pixels as the width.
        reductions = image_size - torch.tensor(size)
        height_first = _round_to_levels(_round_to_levels(quantized_rows @ levels) @ quantized_columns.T)
        resized = torch.where(reductions[0] > (2 * reductions[1]).clamp(min=0), height_first, resized)
    if images.dtype != torch.uint8:
        unrounded = row_weights[:-2].to(x.dtype) @ (x @ column_weights[:-2].to(x.dtype).T)
        if resize_transform is None:
            unrounded = unrounded.maximum(x.amin(_IMAGE_AXES, True)).minimum(x.amax(_IMAGE_AXES, True))
        is_8_bit = (x - levels).abs().amax(_IMAGE_AXES, True) < LEVEL_TOLERANCE
        resized = torch.where(is_8_bit, resized, unrounded)
    fill = torch.tensor([float(round(255 * value)) for value in (resize_transform or ResizeTransform()).fill])
    return torch.where(
        (is_row_inside[:, None] & is_column_inside)[..., None], resized.float().permute(0, 2, 3, 1), fill
    )


def _compute_center_crop_axes(image_size: Tensor, size: tuple[int, ...]) -> list[_AxisSampling]:
    """Return the sampling of the crop box of `ImageOps.fit`, whose edges Pillow stores as float32."""
    target = torch.tensor(size)
    extents = (image_size.double() / target).min() * target
    starts = (image_size - extents) / 2
    extents, starts = ((starts + extents).float() - starts.float()).double(), starts.float().double()
    shifts = starts + (extents - image_size) / 2
    return [_AxisSampling(extents[i], target[i], target[i], torch.tensor(0), shifts[i]) for i in (0, 1)]


def _compute_transform_axes(
    image_size: Tensor, size: tuple[int, ...], resize_transform: ResizeTransform
) -> list[_AxisSampling]:
    """Return the sampling that reproduces the scaling and the crop of `resize_transform`."""
    uncropped_size = [round(length / resize_transform.crop_fraction) for length in size]
    uncropped, target = torch.tensor(uncropped_size), torch.tensor(size)
    if resize_transform.mode == "squash":
        scaled = uncropped
    elif resize_transform.mode == "cover" and uncropped_size[0] == uncropped_size[1]:
        scaled = uncropped * image_size // image_size.min()
    else:
        ratios = image_size.double() / uncropped
        ratio = ratios.min() if resize_transform.mode == "cover" else ratios.max()
        scaled = (image_size / ratio).round().long().clamp(min=1)
    stored_size = torch.maximum(uncropped, target)
    scaled = torch.where((image_size == stored_size).all(), stored_size, scaled)
    margin = (scaled - target).abs()
    centered_start = (margin / 2).round().long() if resize_transform.crop_rounding == "even" else margin // 2
    start = torch.where(scaled < target, -(margin // 2), centered_start)
    return [_AxisSampling(image_size[i], scaled[i], scaled[i], start[i]) for i in (0, 1)]


def _compute_weights(length: int, output_length: int, axis: _AxisSampling, interpolation: str) -> tuple[Tensor, Tensor]:
    """Return the interpolation matrix from `length` to `output_length` pixels, and a mask of outputs in the image.

    The matrix has two extra rows, for the image's two edges. Quantization depends on the largest weight, which is
    often in those.
    """
    cropped = torch.arange(output_length) + axis.start
    last = (axis.position_count - 1)[None]
    positions = torch.cat([torch.minimum(cropped.clamp(min=0), last), last * 0, last])
    if interpolation == "nearest":
        # In float32, as torch's kernel is: that decides a position halfway between two pixels.
        nearest = (
            ((positions.float() + 0.5) * (axis.numerator.float() / axis.denominator)).floor().clamp(max=length - 1)
        )
        weights = (torch.arange(length) == nearest[:, None]).double()
    else:
        pixel_centers = axis.denominator * (2 * torch.arange(length) + 1 - length - 2 * axis.shift)
        offsets = pixel_centers - axis.numerator * (2 * positions[:, None] + 1 - axis.position_count)
        distances = offsets.double().abs() / (2 * torch.maximum(axis.numerator, axis.denominator))
        weights = _evaluate_cubic(distances) if interpolation == "bicubic" else (1 - distances).clamp(min=0)
        weights = weights / weights.sum(1, keepdim=True)
    return weights, (cropped >= 0) & (cropped < axis.position_count)


def _quantize_weights(weights: Tensor, is_int16: bool) -> Tensor:
    """Round `weights` to fixed point: with the fractional bits that int16 allows, as torch does, or all, as Pillow."""
    units = torch.tensor([2.0**bits for bits in range(_MAX_FRACTION_BITS + 1)])
    unit = (units * (weights.max() * units + 0.5 < _INT16_LIMIT)).max() if is_int16 else units[-1]
    return weights.sign() * (weights.abs() * unit + 0.5).floor() / unit


def _evaluate_cubic(x: Tensor) -> Tensor:
    """Evaluate Keys' cubic kernel with a = -0.5, which Pillow uses."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))


def _round_to_levels(x: Tensor) -> Tensor:
    """Round half up to the nearest 8-bit value, without changing the dtype."""
    return (x + 0.5).floor().clamp(0, 255)
