"""The built-in networks: the paper's ResNet-18, DenseNet-121 and ViT, and a multilayer perceptron.

The state dict keys are those of pytorch-cifar and vit-pytorch (2021), so that their checkpoints load. The names of the
classes and of their attributes are hashed into run keys when such a module is passed as `backbone`.
"""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from skdd.backbones._staged_model import MIN_STRIDED_CHANNELS, Stage, StagedModel

# The ViT's hyperparameters.
_PATCH_SIZE = 4
_HEAD_COUNT = 8
_BLOCK_COUNT = 6
_DROPOUT = 0.1

#: A stage's top-level modules by name, and its `Stage.layers`.
_StageDefinition = tuple[dict[str, nn.Module], list[list[str]]]


def _create_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


def _assemble_convnet(
    definitions: dict[str, _StageDefinition], channels: int, map_size: tuple[int, int], n_classes: int
) -> StagedModel:
    """Chain the stages' modules, pool the final feature map of `channels` by `map_size`, and add the linear head."""
    height, width = (max(1, length // 4) for length in map_size)
    last_modules, _ = list(definitions.values())[-1]
    last_modules.update(pool=nn.AdaptiveAvgPool2d((height, width)), flatten=nn.Flatten())
    definitions = definitions | {"head": ({"linear": nn.Linear(channels * height * width, n_classes)}, [["linear"]])}
    module = nn.Sequential(OrderedDict(item for modules, _ in definitions.values() for item in modules.items()))
    stages = [Stage(name, layers, nn.Sequential(*modules.values())) for name, (modules, layers) in definitions.items()]
    return StagedModel(module, stages, ["linear"])


class ResidualUnit(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _create_conv(in_channels, out_channels, 3, stride)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.conv2 = _create_conv(out_channels, out_channels, 3)
        # Subsampling the input by `skip` equals a strided 1x1 convolution, which is unsafe with few channels.
        self.skip = stride if in_channels < MIN_STRIDED_CHANNELS else 1
        self.shortcut = (
            nn.Sequential(_create_conv(in_channels, out_channels, 1, stride // self.skip)) if stride > 1 else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu_()
        # The shortcut freezes with the first convolution, so it has to run before the second.
        shortcut = x if self.shortcut is None else self.shortcut(activated[..., :: self.skip, :: self.skip])
        return self.conv2(self.bn2(self.conv1(activated)).relu_()).add_(shortcut)


def build_resnet18(shape: tuple[int, ...], n_classes: int, width: int) -> StagedModel:
    definitions: dict[str, _StageDefinition] = {"stem": ({"conv1": _create_conv(shape[0], width, 3)}, [["conv1"]])}
    channels = width
    for index in range(4):
        name, out_channels = f"layer{index + 1}", width * 2**index
        units = nn.Sequential(
            ResidualUnit(channels, out_channels, 2 if index else 1), ResidualUnit(out_channels, out_channels, 1)
        )
        halves = (("bn1", "conv1", "shortcut"), ("bn2", "conv2"))
        layers = [[f"{name}.{unit}.{member}" for member in half] for unit in (0, 1) for half in halves]
        definitions[name], channels = ({name: units}, layers), out_channels
    return _assemble_convnet(definitions, channels, (math.ceil(shape[1] / 8), math.ceil(shape[2] / 8)), n_classes)


class DenseLayer(nn.Module):
    """A bottleneck layer that prepends `growth_rate` channels to its input."""

    def __init__(self, in_channels: int, growth_rate: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _create_conv(in_channels, 4 * growth_rate, 1)
        self.bn2 = nn.BatchNorm2d(4 * growth_rate)
        self.conv2 = _create_conv(4 * growth_rate, growth_rate, 3)

    def forward(self, x: Tensor) -> Tensor:
        bottleneck = self.conv1(self.bn1(x).relu_())
        return torch.cat([self.conv2(self.bn2(bottleneck).relu_()), x], dim=1)


def build_densenet121(shape: tuple[int, ...], n_classes: int, growth_rate: int) -> StagedModel:
    channels = 2 * growth_rate
    definitions: dict[str, _StageDefinition] = {"stem": ({"conv1": _create_conv(shape[0], channels, 3)}, [["conv1"]])}
    for number, depth in enumerate((6, 12, 24, 16), start=1):
        name = f"dense{number}"
        block = nn.Sequential(*(DenseLayer(channels + i * growth_rate, growth_rate) for i in range(depth)))
        layers = [[f"{name}.{i}"] for i in range(depth)]
        channels += depth * growth_rate
        tail: OrderedDict[str, nn.Module] = OrderedDict(bn=nn.BatchNorm2d(channels), relu=nn.ReLU(inplace=True))
        if number < 4:
            tail.update(conv=_create_conv(channels, channels // 2, 1), pool=nn.AvgPool2d(2))
            tail, channels = OrderedDict({f"trans{number}": nn.Sequential(tail)}), channels // 2
        layers[-1] += tail
        definitions[name] = ({name: block, **tail}, layers)
    return _assemble_convnet(definitions, channels, (shape[1] // 8, shape[2] // 8), n_classes)


def _compute_patch_grid(image_size: tuple[int, ...]) -> tuple[int, int]:
    return math.ceil(image_size[0] / _PATCH_SIZE), math.ceil(image_size[1] / _PATCH_SIZE)


class Patches(nn.Module):
    """Turns images into sequences of flattened patches, padding them to a multiple of the patch size."""

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (0, -x.shape[3] % _PATCH_SIZE, 0, -x.shape[2] % _PATCH_SIZE))
        patches = x.unflatten(3, (-1, _PATCH_SIZE)).unflatten(2, (-1, _PATCH_SIZE))
        return patches.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


class Attention(nn.Module):
    """Multi-head self-attention. With `class_token_only`, only the first token's output is computed."""

    def __init__(self, width: int, class_token_only: bool) -> None:
        super().__init__()
        self.class_token_only = class_token_only
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Sequential(nn.Linear(width, width), nn.Dropout(_DROPOUT))

    def forward(self, x: Tensor) -> Tensor:
        if self.class_token_only:
            to_q, to_kv = self.to_qkv.weight.tensor_split([x.shape[-1]])
            qkv = [functional.linear(x[:, :1], to_q), *functional.linear(x, to_kv).chunk(2, dim=-1)]
        else:
            qkv = self.to_qkv(x).chunk(3, dim=-1)
        q, k, v = (tensor.unflatten(-1, (_HEAD_COUNT, -1)).transpose(1, 2) for tensor in qkv)
        return self.to_out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Dropout(_DROPOUT), nn.Linear(width, width), nn.Dropout(_DROPOUT)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class Residual(nn.Module):
    """A pre-norm residual connection around `fn`, which may return only the leading tokens."""

    def __init__(self, width: int, fn: nn.Module) -> None:
        super().__init__()
        self.norm, self.fn = nn.LayerNorm(width), fn

    def forward(self, x: Tensor) -> Tensor:
        update = self.fn(self.norm(x))
        return x[:, : update.shape[1]] + update


class VisionTransformer(nn.Module):
    def __init__(self, shape: tuple[int, ...], n_classes: int, width: int) -> None:
        super().__init__()
        self.grid = _compute_patch_grid(shape[1:])
        self.pos_embedding = nn.Parameter(torch.randn(1, math.prod(self.grid) + 1, width))
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.to_patch_embedding = nn.Sequential(Patches(), nn.Linear(shape[0] * _PATCH_SIZE**2, width))
        self.dropout = nn.Dropout(_DROPOUT)
        # The head reads only the class token, so the last block computes only that.
        blocks = [
            nn.Sequential(Residual(width, Attention(width, i == _BLOCK_COUNT - 1)), Residual(width, FeedForward(width)))
            for i in range(_BLOCK_COUNT)
        ]
        blocks[-1].append(nn.Flatten())
        self.transformer = nn.ModuleDict({"layers": nn.Sequential(*blocks)})
        self.mlp_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, n_classes))

    def embed_patches(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), self.to_patch_embedding(x)], dim=1)
        return self.dropout(tokens + self.pos_embedding)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp_head(self.transformer["layers"](self.embed_patches(x)))

    def resample_positions(self, positions: Tensor, source_size: tuple[int, ...] | None) -> Tensor:
        """Interpolate a source's position embeddings to this grid. Without `source_size`, a square is assumed."""
        count = positions.shape[1] - 1
        grid = _compute_patch_grid(source_size) if source_size else (math.isqrt(count),) * 2
        if grid == self.grid or math.prod(grid) != count:
            return positions
        position_map = positions[:, 1:].transpose(1, 2).unflatten(2, grid)
        position_map = functional.interpolate(position_map, self.grid, mode="bicubic", antialias=True)
        return torch.cat([positions[:, :1], position_map.flatten(2).transpose(1, 2)], dim=1)


def build_vit(shape: tuple[int, ...], n_classes: int, width: int) -> StagedModel:
    if width % _HEAD_COUNT:
        raise ValueError(f"width={width} must be a multiple of {_HEAD_COUNT}, the ViT's number of attention heads.")
    module = VisionTransformer(shape, n_classes, width)
    stages = [
        Stage("embedding", [["pos_embedding", "cls_token", "to_patch_embedding", "dropout"]], module.embed_patches)
    ]
    for i, block in enumerate(module.transformer["layers"].children()):
        stages.append(Stage(f"block{i + 1}", [[f"transformer.layers.{i}.{half}"] for half in (0, 1)], block))
    return StagedModel(module, [*stages, Stage("head", [["mlp_head"]], module.mlp_head)], ["mlp_head.1"])


def build_mlp(shape: tuple[int, ...], n_classes: int, width: int) -> StagedModel:
    """Build a perceptron with two hidden layers of `width` units."""
    modules: OrderedDict[str, nn.Module] = OrderedDict(
        hidden1=nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU()),
        hidden2=nn.Sequential(nn.Linear(width, width), nn.ReLU()),
        head=nn.Linear(width, n_classes),
    )
    stages = [Stage(name, [[name]], module) for name, module in modules.items()]
    return StagedModel(nn.Sequential(modules), stages, ["head"], channels_last=False)
