"""One-bit masks: read by a kernel, or written and read by operators that a mode can see."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.backends import layout
from nonlin.backends.layout import Ints
from nonlin.frontends.task import Task
from nonlin.frontends.torch import kernels, memory, reduction
from nonlin.frontends.torch.routing import Route, choose_route, compute, fast_path


def pack(task: Task, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The result and its mask, by operators."""
    result, flags = compute(task.derive(task.formula, task.output_dtypes[:1] * 2), inputs)
    bits = flags.permute(layout.memory_order(result.shape, result.stride())).flatten()
    bits = torch.nn.functional.pad(bits.to(torch.uint8), (0, -bits.numel() % 8)).view(-1, 8)
    return result, (bits << _places(bits)).sum(1, dtype=torch.uint8)


def run_backward(
    task: Task, mask: Tensor, grad_output: Tensor, shape: Ints, strides: Ints, sums: Sequence[Ints]
) -> Sequence[Tensor] | None:
    """The gradients, if a kernel may make them.

    The shape and strides are the result's. If any gradient is a sum, `sums` has every shape.
    """
    if mask.dtype is not torch.uint8 or mask.numel() != (grad_output.numel() + 7) >> 3:
        raise RuntimeError("a saved-tensor hook changed the dtype or size of nonlin's uint8 mask")
    if torch.is_grad_enabled():
        return None
    inputs = mask.contiguous(), grad_output
    if not sums and grad_output.stride() == strides:
        return fast_path()(task, None, False, *inputs)
    if choose_route(inputs) is not Route.KERNEL:
        return None
    strides = layout.dense_strides(shape, strides)  # the order of the bits
    whole = grad_output.new_empty(()).expand
    pairs = zip(sums or [shape] * len(task.output_dtypes), task.output_dtypes, strict=True)
    made = [memory.empty_like(whole(own), memory.TO_TORCH[dtype]) for own, dtype in pairs]
    outputs = [t.as_strided_(shape, strides) if t.shape == shape else t for t in made]
    if sums:
        return reduction.sum_into(task, tuple(shape), inputs, outputs, strides)
    return kernels.run(task, inputs, outputs)


def unpack(mask: Tensor, shape: Ints, strides: Ints) -> Tensor:
    bits = (mask[:, None] >> _places(mask)) & 1
    return bits.as_strided(shape, layout.dense_strides(shape, strides))


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
