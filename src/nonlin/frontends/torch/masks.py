"""One-bit masks: read by a kernel, or written and read by operators that a mode can see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.backends import layout
from nonlin.backends.layout import Ints
from nonlin.frontends.recipe import Recipe
from nonlin.frontends.task import Task
from nonlin.frontends.torch import memory, operator, plans


def watched_forward(recipe: Recipe, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    task = recipe.forward
    if not recipe.is_masked:
        return operator.values(task, inputs)
    result, flags = operator.values(task.derive(task.formula, [task.dtype] * 2), inputs)
    bits = flags.permute(layout.memory_order(result.shape, result.stride())).flatten()
    bits = torch.nn.functional.pad(bits.to(torch.uint8), (0, -bits.numel() % 8)).view(-1, 8)
    return result, (bits << _places(bits)).sum(1, dtype=torch.uint8)


def run_backward(task: Task, mask: Tensor, incoming: Tensor, strides: Ints) -> Any:
    """The gradients, if a kernel may make them. `strides` are those of the forward result."""
    if mask.dtype is not torch.uint8 or mask.numel() != (incoming.numel() + 7) >> 3:
        raise RuntimeError("a saved-tensor hook changed the dtype or size of nonlin's uint8 mask")
    if torch.is_grad_enabled():
        return None
    outputs = None
    if incoming.stride() != strides:
        if not plans.may_run([mask, incoming]):
            return None
        # The gradients must lie in the order of the bits.
        first = memory.empty_like(incoming, plans.TO_TORCH[task.output_dtypes[0]])
        first = first.as_strided_(incoming.shape, layout.dense_strides(incoming.shape, strides))
        others = (memory.empty_like(first, plans.TO_TORCH[each]) for each in task.output_dtypes[1:])
        outputs = (first, *others)
    return plans.entry()(task, outputs, False, mask.contiguous(), incoming)


def unpack(mask: Tensor, shape: Ints, strides: Ints) -> Tensor:
    bits = (mask[:, None] >> _places(mask)) & 1
    return bits.as_strided(shape, layout.dense_strides(shape, strides))


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
