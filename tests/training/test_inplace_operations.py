"""Fused and cached stages reproduce a module that modifies tensors in place."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from skdd._training.cpu import fusion
from skdd.backbones import build_network

OPERATIONS = ["alias", "view", "+=", "*=", "add_", "relu_", "+", "block", "setitem"]


class RandomProgramModule(nn.Module):
    """Applies operations to three variables, of which any may be an alias of another."""

    def __init__(self, instructions):
        super().__init__()
        torch.manual_seed(0)
        self.instructions, self.stem = instructions, nn.Conv2d(2, 2, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)) for _ in instructions)
        self.head = nn.Linear(6, 2)
        # With a zero head, no check of the initial logits can reveal an error in the stages.
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        values = [self.stem(x)] * 3
        for block, (operation, i, j) in zip(self.blocks, self.instructions, strict=True):
            operand = values[j] if operation in ("alias", "view") else block(values[j])
            match operation:
                case "+=":
                    values[i] += operand
                case "*=":
                    values[i] *= operand
                case "add_":
                    values[i].add_(operand)
                case "setitem":
                    values[i][:, :1] = operand[:, 1:]
                case "relu_":
                    values[i] = values[i].relu_() + operand
                case "+":
                    values[i] = values[i] + operand
                case _:
                    values[i] = operand[:] if operation == "view" else operand
        return self.head(torch.cat(values, 1).mean((2, 3)))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=4))
@example([("+=", 0, 1)])
@example([("setitem", 0, 1), ("*=", 1, 2)])
@example([("view", 0, 1), ("+", 2, 2), ("add_", 0, 2)])
@torch.no_grad()
def test_stages_and_fused_stages_match_the_module(instructions):
    stages = ["stem", *(f"blocks.{i}" for i in range(len(instructions)))]
    network, shape = build_network(RandomProgramModule(instructions), (2, 3, 3), 2, stages=stages, keep_head=True)
    module, x = network.module, torch.randn(4, *shape).contiguous(memory_format=torch.channels_last)
    chains = [
        network.get_stage_modules(),
        fusion.fuse_stages(network.get_stage_modules(), x, False),
        fusion.fuse_stages([module], x, False),
    ]
    nn.init.normal_(module.head.weight)
    for chain in chains:
        output = x
        for stage in chain:
            output = stage(output)
        torch.testing.assert_close(output, module(x), atol=1e-4, rtol=1e-4)


class ConvNormModule(nn.Module):
    """A convolution and a batch norm, which can be fused, followed by `postprocess`."""

    def __init__(self, postprocess):
        super().__init__()
        self.conv, self.norm, self.postprocess = nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), postprocess

    def forward(self, x):
        return self.postprocess(self.norm(self.conv(x)))


def increment_size(x):
    size = larger_size = x.size(0)
    larger_size += 1
    return x * size / larger_size


def accumulate_mean(x):
    total = torch.zeros(2, 3, 3).to(x.device)
    total += x.mean(0)
    return x + total


def modify_attribute(x):
    transposed = x.mT
    transposed *= 2
    return x


@pytest.mark.parametrize("postprocess", [increment_size, accumulate_mean, modify_attribute])
@torch.no_grad()
def test_augmented_assignment_is_fused_exactly(postprocess):
    module, x = (
        ConvNormModule(postprocess).eval(),
        torch.randn(4, 2, 3, 3).contiguous(memory_format=torch.channels_last),
    )
    (fused,) = fusion.fuse_stages([module], torch.zeros_like(x), False)
    assert isinstance(fused, fusion.FusedStage)
    np.testing.assert_allclose([fused(x), fused(x)], [module(x)] * 2, atol=1e-5)


@torch.no_grad()
def test_incorrect_traced_graph_is_rejected_with_an_all_zero_example():
    module = ConvNormModule(lambda x: x.relu() if isinstance(x, torch.Tensor) else -x).eval()
    example_input = torch.zeros(2, 2, 3, 3).contiguous(memory_format=torch.channels_last)
    assert fusion.fuse_stages([module], example_input, False) == [module]
