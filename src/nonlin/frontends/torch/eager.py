"""The ordinary training step: plain tensors, real kernels, and the least kept for backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.backends import layout
from nonlin.backends.layout import Ints
from nonlin.dtypes import MASK
from nonlin.frontends.base import halves, shape_of
from nonlin.frontends.task import Task
from nonlin.frontends.torch import general, kernels
from nonlin.frontends.torch.context import TO_TORCH, needs_gradient
from nonlin.frontends.torch.gradients import gradient_dtypes, gradient_task, spread, wanted_by


def keeps_mask(task: Task, tensors: Sequence[Tensor]) -> bool:
    return task.formula.masked(wanted_by([each.requires_grad for each in tensors])) is not None


def train(task: Task, tensors: Sequence[Tensor], *, inplace: bool = False) -> Tensor:
    """In place, the first tensor must be neither a leaf nor a view."""
    if keeps_mask(task, tensors):
        result: Tensor = MaskedActivation.apply(task, inplace, *tensors)[0]
    elif inplace:
        before = tensors[0].clone()
        kept = [before if each is tensors[0] else each for each in tensors]
        result = InplaceActivation.apply(task, tensors[0], *kept)
    else:
        result = Activation.apply(task, *tensors)
    return result


def input_gradients(
    task: Task, tensors: Sequence[Tensor], needs: Sequence[bool], incoming: Tensor
) -> list[Tensor | None]:
    backward = gradient_task(task, tensors, needs)
    return spread(general.evaluate(backward, [*tensors, incoming]), needs)


class Activation(torch.autograd.Function):
    """Keeps the inputs, and nothing else."""

    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: Tensor) -> Tensor:
        ctx.task = task
        ctx.save_for_backward(*tensors)
        return kernels.evaluate(task, tensors, shape_of(task.formula.name, tensors))[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *input_gradients(
            ctx.task, ctx.saved_tensors, ctx.needs_input_grad[1:], incoming
        )


class InplaceActivation(torch.autograd.Function):
    """Overwrites `target`, a copy of which is the first of the inputs that it keeps."""

    @staticmethod
    def forward(ctx: Any, task: Task, target: Tensor, *tensors: Tensor) -> Tensor:
        ctx.task = task
        ctx.save_for_backward(*tensors)
        ctx.mark_dirty(target)
        kernels.launch(task, tensors, [target])
        return target

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        return None, None, *input_gradients(ctx.task, ctx.saved_tensors, needs, incoming)


class MaskedActivation(torch.autograd.Function):
    """Keeps one bit per element.

    Its second output, `link`, is empty. A gradient is tied to it, and through it to the inputs,
    so that a second derivative is 0 and not an error although no input was kept.
    """

    @staticmethod
    def forward(ctx: Any, task: Task, inplace: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        wanted = wanted_by(ctx.needs_input_grad[2:])
        pair = task.formula.masked(wanted)
        assert pair is not None
        if inplace:
            result = tensors[0]
            ctx.mark_dirty(result)
        else:
            shape = shape_of(task.formula.name, tensors)
            result = kernels.fresh(kernels.empty_outputs(task, tensors, shape)[0])
        mask = kernels.fresh(result.new_empty((result.numel() + 7) // 8, dtype=torch.uint8))
        kernels.launch(task.derive(pair.forward, (task.dtype, MASK)), tensors, [result, mask])
        link = result.new_empty(0)
        ctx.task = task.derive(pair.backward, gradient_dtypes(task, tensors, wanted))
        ctx.shape, ctx.strides = result.shape, result.stride()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(mask, link)
        return result, link

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None, through_link: Tensor | None) -> Any:
        saved = () if incoming is None else ctx.saved_tensors
        gradients = masked_gradients(
            ctx.task, saved, ctx.shape, ctx.strides, incoming, through_link
        )
        return None, None, *spread(gradients, ctx.needs_input_grad[2:])


def checked_mask(mask: Tensor, elements: int) -> Tensor:
    if mask.dtype is not torch.uint8 or mask.numel() != (elements + 7) >> 3:
        raise RuntimeError("a saved-tensor hook changed the dtype or size of nonlin's uint8 mask")
    return mask


def masked_gradients(
    task: Task,
    saved: Sequence[Tensor],
    shape: Ints,
    strides: Ints,
    incoming: Tensor | None,
    through_link: Tensor | None,
) -> Sequence[Any]:
    """The backward pass of a node that saved (mask, link) for a result of this layout."""
    if incoming is None:
        zeros = None if through_link is None else through_link.new_zeros(shape)
        return [zeros] * len(task.output_dtypes)
    mask, link = checked_mask(saved[0], incoming.numel()), saved[1]
    strides = layout.dense_strides(shape, strides)
    if not torch.is_grad_enabled() and kernels.can_run([mask, incoming]):
        gradients = [
            kernels.fresh(incoming.new_empty_strided(shape, strides, dtype=TO_TORCH[dtype]))
            for dtype in task.output_dtypes
        ]
        kernels.launch(task, [mask.contiguous(), incoming], gradients)
        return gradients
    bits = (mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device)) & 1
    flags = bits.to(incoming.dtype).as_strided(shape, strides)
    # Subtracting +0 changes no bit, not even the sign of a zero.
    return [each - link.sum() for each in general.evaluate(task, [flags, incoming])]


class PackedActivation(torch.autograd.Function):
    """Takes its two inputs from the halves of one tensor, and writes one packed gradient."""

    @staticmethod
    def forward(ctx: Any, task: Task, axis: int, packed: Tensor) -> Tensor:
        ctx.task, ctx.axis = task, axis
        ctx.save_for_backward(packed)
        tensors = halves(packed, axis)
        return kernels.evaluate(task, tensors, tensors[0].shape)[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, None, Tensor]:
        (packed,) = ctx.saved_tensors
        tensors = halves(packed, ctx.axis)
        task = gradient_task(ctx.task, tensors, (True, True))
        return None, None, packed_gradient(task, [*tensors, incoming], packed, ctx.axis)


def packed_gradient(task: Task, tensors: Sequence[Tensor], packed: Tensor, axis: int) -> Tensor:

    if needs_gradient(tensors) or not kernels.can_run(tensors):
        return torch.cat(list(general.evaluate(task, tensors)), axis)
    gradient = kernels.fresh(torch.empty_like(packed))
    kernels.launch(task, tensors, halves(gradient, axis))
    return gradient
