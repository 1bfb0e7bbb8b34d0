"""One-bit masks in PyTorch's own operations, for when a kernel may not write or read them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.backends import layout
from nonlin.backends.layout import Ints
from nonlin.frontends.recipe import Recipe
from nonlin.frontends.torch import operator


def watched_forward(recipe: Recipe, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of the recipe's forward task, by operators that a mode can see."""
    task = recipe.forward
    if not recipe.is_masked:
        return operator.values(task, inputs)
    result, flags = operator.values(task.derive(task.formula, [task.dtype] * 2), inputs)
    bits = flags.permute(layout.memory_order(result.shape, result.stride())).flatten()
    bits = torch.nn.functional.pad(bits.to(torch.uint8), (0, -bits.numel() % 8)).view(-1, 8)
    return result, (bits << _places(bits)).sum(1, dtype=torch.uint8)


def unpack(mask: Tensor, shape: Ints, strides: Ints) -> Tensor:
    bits = (mask[:, None] >> _places(mask)) & 1
    return bits.as_strided(shape, layout.dense_strides(shape, strides))


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
