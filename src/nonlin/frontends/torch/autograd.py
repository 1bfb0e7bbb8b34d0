"""Any task on any tensors, differentiable to any order and under every transform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nonlin.frontends.base import halves
from nonlin.frontends.task import Task
from nonlin.frontends.torch import kernels, masks, memory, operator
from nonlin.frontends.torch import torch_private as private
from nonlin.frontends.torch.autograd_plan import Recipe, spread, wanted_by
from nonlin.frontends.torch.fallback import replay_for_export
from nonlin.frontends.torch.kernels import FROM_TORCH, entry, needs_gradient


def evaluate(task: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    outputs: Sequence[Tensor] | None = entry()(task, None, False, *tensors)
    if outputs is not None:
        return outputs
    if (
        len(task.output_dtypes) == 1
        and not task.like
        and needs_gradient(tensors)
        and can_train(tensors)
    ):
        return [train(task, tensors)]
    if _wants_standard_operators(tensors):
        return replay_for_export(task, tensors)
    # A compiler's tensors may carry tangents although no transform is to be seen.
    is_traced = any(type(each) in private.TRACED for each in tensors)
    if needs_gradient(tensors) or is_traced or private.in_functorch() or _has_tangent(tensors):
        outputs = TransformedActivation.apply(task, *tensors)
    return outputs or operator.values(task, tensors)


def can_train(tensors: Sequence[Tensor]) -> bool:
    """Whether `train` serves them. No mode has a say: a checkpoint must save the same twice."""
    if private.is_jit_tracing() or (private.in_functorch() and not private.outside_functorch):
        return False
    return kernels.has_kernels(tensors) and not _has_tangent(tensors)


def train(task: Task, tensors: Sequence[Tensor], axis: int | None = None) -> Tensor:
    """With an axis, the one tensor holds the task's two inputs."""
    with private.outside_functorch() if private.in_functorch() else nullcontext():
        return record(recipe_for(task, tensors, axis), None, *tensors)


def recipe_for(task: Task, tensors: Sequence[Tensor], axis: int | None = None) -> Recipe:
    inputs = tensors if axis is None else [*tensors] * 2
    dtypes = tuple([FROM_TORCH[each.dtype] for each in inputs])
    return Recipe.of(task, dtypes, tuple([each.requires_grad for each in inputs]), axis)


def record(recipe: Recipe, target: Tensor | None, *tensors: Tensor) -> Tensor:
    """A target is the first tensor, which is neither a leaf nor a view, and is overwritten."""
    if recipe.is_masked:
        return _apply_masked(recipe, target, *tensors)[0]
    if target is not None:
        before = target.clone()
        tensors = tuple([before if each is target else each for each in tensors])
    return apply(recipe, target, *tensors)


class TrainedActivation(torch.autograd.Function):
    """The ordinary training step, on plain tensors. It keeps the inputs."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, target: Tensor | None, *tensors: Tensor) -> Tensor:
        task, inputs = (
            recipe.forward,
            tensors if recipe.axis is None else halves(tensors[0], recipe.axis),
        )
        if target is None:
            (result,) = entry()(task, None, False, *inputs) or operator.values(task, inputs)
        else:
            ctx.mark_dirty(target)
            (result,) = kernels.run(task, inputs, [target])
        ctx.recipe = recipe
        ctx.save_for_backward(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        recipe = ctx.recipe
        if recipe.axis is not None:
            (packed,) = ctx.saved_tensors
            given = [*halves(packed, recipe.axis), incoming]
            return None, None, packed_gradient(recipe.backward, given, packed, recipe.axis)
        task, tensors = recipe.backward, (*ctx.saved_tensors, incoming)
        gradients = entry()(task, None, False, *tensors) or evaluate(task, tensors)
        return None, None, *(gradients if recipe.needs_all else spread(gradients, recipe.needs))


class MaskedActivation(torch.autograd.Function):
    """The training step that keeps one bit for each element.

    Its second output, `link`, is empty. A gradient is tied to it, and so to the inputs, so that a
    second derivative is 0 and not an error although no input was kept.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, target: Tensor | None, *tensors: Tensor) -> Any:
        task = recipe.forward
        if target is None:
            result, mask = entry()(task, None, False, *tensors) or masks.watched(task, tensors)
        else:
            ctx.mark_dirty(target)
            result, mask = kernels.run(
                task, tensors, [target, memory.empty_like(target, torch.uint8)]
            )
        link, shape = result.new_empty(0), result.shape
        wanted = [tensors[index].shape for index in recipe.wanted] if len(tensors) > 1 else ()
        sums = wanted if wanted.count(shape) < len(wanted) else ()
        ctx.kept = recipe, shape, result.stride(), sums
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(mask, link)
        return result, link

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None, through_link: Tensor | None) -> Any:
        recipe, shape, strides, sums = ctx.kept
        if incoming is None:
            zeros = None if through_link is None else through_link.new_zeros(shape)
            return None, None, *spread([zeros] * len(recipe.wanted), recipe.needs)
        task, (mask, link) = recipe.backward, ctx.saved_tensors
        gradients = masks.run_backward(task, mask, incoming, shape, strides, sums)
        if gradients is None:
            flags = masks.unpack(mask, shape, strides).to(incoming.dtype)
            if sums:  # autograd then sums and casts the terms
                task = task.terms([each != shape for each in sums])
            # Subtracting +0 changes no bit, not even the sign of a zero.
            gradients = [each - link.sum() for each in evaluate(task, [flags, incoming])]
        return None, None, *(gradients if recipe.needs_all else spread(gradients, recipe.needs))


apply: Callable[..., Tensor] = private.bare_apply(TrainedActivation)
_apply_masked: Callable[..., tuple[Tensor, Tensor]] = private.bare_apply(MaskedActivation)


def packed_gradient(task: Task, tensors: Sequence[Tensor], packed: Tensor, axis: int) -> Tensor:
    if needs_gradient(tensors) or not kernels.may_run(tensors):
        return torch.cat(list(evaluate(task, tensors)), axis)
    gradient = memory.empty_like(packed)
    kernels.run(task, tensors, halves(gradient, axis))
    return gradient


class TransformedActivation(torch.autograd.Function):
    """For torch.func, forward mode, compilers and higher derivatives. It keeps the inputs."""

    @staticmethod
    def forward(task: Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(operator.values(task, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.task = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kept = wanted_by([each is not None for each in incoming])
        if not kept:
            return (None,) * (1 + len(needs))
        task = ctx.task.derive(ctx.task.formula.only(kept), ())
        task = task.gradient(wanted_by(needs), [FROM_TORCH[each.dtype] for each in tensors])
        given = [each for each in incoming if each is not None]
        return None, *spread(evaluate(task, [*tensors, *given]), needs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        wanted = wanted_by([each is not None for each in tangents])
        task = ctx.task.derive(ctx.task.formula.jvp(wanted), ctx.task.output_dtypes, ctx.task.like)
        given = [each for each in tangents if each is not None]
        # Forward mode is off in here, which would turn an outer jvp into silent zeros.
        with private.forward_mode(True):
            primals = [forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors]
            return tuple(evaluate(task, [*primals, *given]))

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], task: Task, *tensors: Tensor) -> Any:
        pairs: list[tuple[Tensor, Any]] = list(zip(tensors, dims[1:], strict=True))
        rank = max(each.dim() - (dim is not None) for each, dim in pairs)

        def batch_first(tensor: Tensor, dim: int) -> Tensor:
            return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

        # Each sample has sums of its own, even for an input that they share.
        shared = {index for index in task.like if pairs[index][1] is None}
        pairs = [
            (t.expand(info.batch_size, *t.shape), 0) if i in shared else (t, dim)
            for i, (t, dim) in enumerate(pairs)
        ]
        outputs = list(
            evaluate(task, [t if dim is None else batch_first(t, dim) for t, dim in pairs])
        )
        for output, index in enumerate(task.like):
            outputs[output] = outputs[output].reshape(
                pairs[index][0].movedim(pairs[index][1], 0).shape
            )
        return tuple(outputs), (0,) * len(outputs)


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    return private.in_forward_mode() and any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


def _wants_standard_operators(tensors: Sequence[Tensor]) -> bool:
    """Whether the recording must run without nonlin, or cannot hold an autograd.Function."""
    if private.is_jit_tracing() or torch.compiler.is_exporting():
        return True
    if not private.CAN_TRANSFORM:
        return not kernels.has_kernels(tensors) or private.in_functorch() or _has_tangent(tensors)
    # The batches of `is_grads_batched` lose the graph of any autograd.Function.
    return private.is_functionalizing() or any(map(private.is_legacy_batch, tensors))
