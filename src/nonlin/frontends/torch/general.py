"""Any task on any tensors, differentiable to any order and under every transform.

It keeps its inputs for backward. The ordinary training step takes `eager` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from nonlin.frontends.base import shape_of
from nonlin.frontends.task import Task
from nonlin.frontends.torch import context, devices, kernels
from nonlin.frontends.torch.gradients import gradient_task, spread, wanted_by
from nonlin.frontends.torch.replay import replay, replay_for_export


def evaluate(task: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    # The batches of `is_grads_batched` lose the graph of any autograd.Function.
    if context.wants_standard_operators() or any(map(is_legacy_batchedtensor, tensors)):
        return replay_for_export(task, tensors)
    # A compiler's tensors may carry tangents although no transform is to be seen.
    if context.needs_gradient(tensors) or context.is_transformed() or any(map(_is_traced, tensors)):
        outputs: Sequence[Tensor] = Activation.apply(task, *tensors)
        return outputs
    return _values(task, tensors)


def _values(task: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    tensors = [each.resolve_neg() if each.is_neg() else each for each in tensors]
    plain = all(map(context.is_plain, tensors))
    if plain and not context.is_watched() and devices.has_kernels(tensors[0].device):
        return kernels.evaluate(task, tensors, shape_of(task.formula.name, tensors))
    if (plain and devices.has_kernels(tensors[0].device)) or _beats_fusion(task, tensors):
        from nonlin.frontends.torch import operator

        return operator.call(task, tensors)
    return replay(task, tensors)


def _is_traced(tensor: Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def _beats_fusion(task: Task, tensors: Sequence[Tensor]) -> bool:
    """Under a compiler, a kernel pays only where arithmetic, not memory, is the cost."""
    return task.formula.is_transcendental and all(
        _is_traced(each) and each.device.type == "cpu" for each in tensors
    )


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(task: Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_values(task, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.task = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kept = tuple(index for index, each in enumerate(incoming) if each is not None)
        if not kept:
            return (None,) * (1 + len(needs))
        task = ctx.task.derive(ctx.task.formula.only(kept), ())
        given = [each for each in incoming if each is not None]
        return None, *spread(
            evaluate(gradient_task(task, tensors, needs), [*tensors, *given]), needs
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        wanted = wanted_by([each is not None for each in tangents])
        task = ctx.task.derive(ctx.task.formula.jvp(wanted), ctx.task.output_dtypes)
        given = [each for each in tangents if each is not None]
        # Forward mode is off in here, which would turn an outer jvp into silent zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors]
            return tuple(evaluate(task, [*primals, *given]))

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], task: Task, *tensors: Tensor) -> Any:
        pairs = list(zip(tensors, dims[1:], strict=True))
        rank = max(each.dim() - (dim is not None) for each, dim in pairs)

        def batch_first(tensor: Tensor, dim: int) -> Tensor:
            return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

        outputs = evaluate(task, [t if dim is None else batch_first(t, dim) for t, dim in pairs])
        return tuple(outputs), (0,) * len(outputs)
