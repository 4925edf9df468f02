"""Faster replacements for some of torch's CPU kernels. No module is changed.

In float32, oneDNN's convolutions already run at a core's peak rate, so only less arithmetic is faster. The algorithms
here are plain torch operations, and autograd gives their gradients with the same saving. The bounds on their use were
measured on two AMD EPYCs, with AVX2 and with AVX-512.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skdd._training.context import Interceptor

# Winograd's method (Lavin and Gray, arXiv 1509.09308) gets 4x4 outputs from 6x6 inputs in 36 products, not 144.
_OUT, _IN = 4, 6
# These points round about twice as much as a direct sum does.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# Samples times weights. Below this, the further calls of a training step cost more than they save.
_MIN_DENSE_MACS = 3e6
# Attention holds the scores of all pairs of tokens at once. A 224-pixel image has 197 to 261 tokens.
_MAX_TOKENS = 320


@dataclass(frozen=True)
class ConvolutionAlgorithm:
    """A convolution without its bias is `apply(x, prepare(weight))`."""

    prepare: Callable[[Tensor], Tensor]
    apply: Callable[[Tensor, Tensor], Tensor]


def find_convolution_algorithm(
    x: Tensor, weight: Tensor, geometry: tuple[Any, ...], training: bool = False
) -> ConvolutionAlgorithm | None:
    """An algorithm that is faster than oneDNN's, or None. `geometry` is the stride, padding, dilation and groups."""
    stride, *rest = geometry
    is_supported = x.ndim == 4 and x.dtype == weight.dtype == torch.float32 and weight.shape[2:] == (3, 3)
    if not is_supported or rest != [(1, 1), (1, 1), 1] or stride not in ((1, 1), (2, 2)):
        return None
    channels, (height, width) = min(weight.shape[:2]), x.shape[2:]
    if max(height, width) <= 2 and channels >= 32:
        is_amortized = not training or len(x) * weight.numel() > _MIN_DENSE_MACS
        return _make_dense_algorithm(height, width, stride[0]) if is_amortized else None
    # The transforms' cost grows with the side, and the saving with the channels.
    max_length = 32 if channels >= 128 else channels // 6
    is_faster = stride == (1, 1) and min(height, width) >= 4 and max(height, width) <= max_length
    # In training, the weights are transformed at each step.
    is_amortized = not training or len(x) * math.ceil(height / _OUT) * math.ceil(width / _OUT) >= channels / 4
    return _WINOGRAD if is_faster and is_amortized and _is_matmul_fast() else None


@cache
def _is_matmul_fast() -> bool:
    """Whether a matrix product runs at a convolution's rate. With AVX-512 it can run at less than half."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


@cache
def _make_dense_algorithm(height: int, width: int, stride: int) -> ConvolutionAlgorithm:
    """A 3x3 convolution as one matrix product. On a map of at most 2x2, most of the kernel falls on the padding."""
    tops, lefts = range(0, height, stride), range(0, width, stride)
    output_size = len(tops), len(lefts)

    def prepare(weight: Tensor) -> Tensor:
        """For each output pixel, the part of the kernel that lies on the map."""
        taps = weight.permute(0, 2, 3, 1)
        parts = [taps[:, 1 - top : 1 - top + height, 1 - left : 1 - left + width] for top in tops for left in lefts]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1)

    def apply(x: Tensor, matrix: Tensor) -> Tensor:
        y = functional.linear(x.permute(0, 2, 3, 1).flatten(1), matrix)
        return y.unflatten(1, (*output_size, -1)).permute(0, 3, 1, 2)

    return ConvolutionAlgorithm(prepare, apply)


def _make_vandermonde(degree: int) -> np.ndarray:
    """The matrix that maps a polynomial's coefficients to its values at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, degree + 1, increasing=True), np.eye(degree + 1)[-1]])


@cache
@torch.inference_mode(False)
def _make_tile_transforms(length: int) -> tuple[Tensor, Tensor]:
    """The matrices from the pixels along one axis to (point, tile), and back, for all tiles at once."""
    tiles = math.ceil(length / _OUT)
    forward, inverse = np.zeros((_IN, tiles, tiles * _OUT + 2)), np.zeros((tiles * _OUT, _IN, tiles))
    for tile in range(tiles):
        forward[:, tile, tile * _OUT : tile * _OUT + _IN] = np.linalg.inv(_make_vandermonde(_IN - 1)).T
        inverse[tile * _OUT : (tile + 1) * _OUT, :, tile] = _make_vandermonde(_OUT - 1).T
    # The padding is zero, so its columns are left out.
    parts = forward[..., 1 : length + 1].reshape(-1, length), inverse[:length].reshape(length, -1)
    return torch.tensor(parts[0], dtype=torch.float32), torch.tensor(parts[1], dtype=torch.float32)


_KERNEL_TRANSFORM = np.kron(_make_vandermonde(2), _make_vandermonde(2)).astype(np.float32)


def _transform_weights(weight: Tensor) -> Tensor:
    """A matrix of input by output channels for each of the 36 points."""
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (torch.from_numpy(_KERNEL_TRANSFORM) @ taps).view(-1, weight.shape[1], len(weight))


def _convolve_winograd(x: Tensor, weights: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    (rows_forward, rows_inverse), (columns_forward, columns_inverse) = (
        _make_tile_transforms(height),
        _make_tile_transforms(width),
    )
    outputs = weights.shape[2]

    def multiply_each(matrix: Tensor, stack: Tensor) -> Tensor:
        return torch.bmm(matrix.expand(len(stack), -1, -1), stack)

    x = multiply_each(rows_forward, x.permute(0, 2, 3, 1).reshape(n, height, -1))
    x = multiply_each(
        columns_forward, x.view(n, _IN, -1, width, channels).permute(1, 3, 0, 2, 4).reshape(_IN, width, -1)
    )
    # The points now come first, so each is one product over all samples and tiles.
    x = torch.bmm(x.view(_IN**2, -1, channels), weights)
    x = multiply_each(columns_inverse, x.view(_IN, columns_inverse.shape[1], -1))
    x = multiply_each(
        rows_inverse, x.view(_IN, width, n, -1, outputs).permute(2, 0, 3, 1, 4).reshape(n, -1, width * outputs)
    )
    return x.view(n, height, width, outputs).permute(0, 3, 1, 2)


_WINOGRAD = ConvolutionAlgorithm(_transform_weights, _convolve_winograd)


class KernelInterceptor(Interceptor):
    """Redirects the convolutions and the attention of a training step to the faster forms."""

    def intercept_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func is torch.conv2d and len(args) == 7:
            return (_run_depthwise if torch.is_autocast_enabled("cpu") else _run_convolution)(*args)
        if func is functional.scaled_dot_product_attention and torch.is_autocast_enabled("cpu"):
            return _run_attention(*args, **kwargs)
        return None


def _run_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor | None:
    if not (algorithm := find_convolution_algorithm(x, weight, geometry, training=True)):
        return None
    y = algorithm.apply(x, algorithm.prepare(weight))
    return y if bias is None else y + bias[:, None, None]


def _run_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor | None:
    """A depthwise convolution in float32. oneDNN's bf16 gradients for it would slow a MobileNet down."""
    if geometry[-1] == 1 or weight.shape[1] > 1:
        return None
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(x.float(), weight.float(), bias if bias is None else bias.float(), *geometry).bfloat16()


def _run_attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, scale: float | None = None, **options: Any
) -> Tensor | None:
    """Attention as two matrix products. In bf16 they train in at most a third of the time of torch's fused kernel."""
    has_default_options = not any(isinstance(value, Tensor) or value for value in (*args, *options.values()))
    if not has_default_options or max(query.shape[-2], key.shape[-2]) > _MAX_TOKENS:
        return None
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-1, -2)
    return scores.softmax(-1) @ value
