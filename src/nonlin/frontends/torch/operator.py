"""`torch.ops.nonlin.evaluate`: a kernel that dispatch modes and compilers can see and record.

It holds its formula as text, so a graph needs nothing of the activation or process that made it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.dtypes import PRECISIONS
from nonlin.frontends.task import Task
from nonlin.frontends.torch import kernels, torch_private
from nonlin.frontends.torch.autograd_plan import spread, wanted_by
from nonlin.frontends.torch.fallback import replay
from nonlin.ir.text import from_text, to_text


def values(task: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs, where autograd has been seen to: by a kernel, this operator or a replay."""
    tensors = [each.resolve_neg() if each.is_neg() else each for each in tensors]
    if kernels.has_kernels(tensors):
        return _run(task, tensors) if kernels.may_run(tensors) else _call(task, tensors)
    # Under a compiler, a kernel pays only where arithmetic, not memory, is the cost.
    is_traced = all(
        type(each) in torch_private.TRACED and each.device.type == "cpu" for each in tensors
    )
    if is_traced and task.formula.is_transcendental:
        return _call(task, tensors)
    return replay(task, tensors)


def arguments(task: Task, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    dtypes = " ".join(each.name for each in (task.dtype, *task.output_dtypes))
    return (
        list(tensors),
        to_text(task.formula),
        list(task.scalars),
        f"{dtypes};{' '.join(map(str, task.like))}",
    )


def _call(task: Task, tensors: Sequence[Tensor]) -> list[Tensor]:
    outputs: list[Tensor] = torch.ops.nonlin.evaluate.default(*arguments(task, tensors))
    return outputs


def _task(text: str, scalars: Sequence[float], outputs: str) -> Task:
    names, like = (each.split() for each in outputs.split(";"))
    dtype, *output_dtypes = (PRECISIONS[name] for name in names)
    return Task(from_text(text), tuple(scalars), dtype, tuple(output_dtypes), tuple(map(int, like)))


def _run(task: Task, tensors: Sequence[Tensor]) -> list[Tensor]:
    return kernels.run(task, tensors) if kernels.has_kernels(tensors) else replay(task, tensors)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.task = _task(*inputs[1:])
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[0]
    task = ctx.task.gradient(wanted_by(needs), [kernels.FROM_TORCH[t.dtype] for t in tensors])
    gradients = spread(_call(task, [*tensors, *incoming]), needs)
    return gradients, None, None if ctx.task.scalars else [], None


_library = torch.library.Library("nonlin", "DEF")
_library.define(
    "evaluate(Tensor[] tensors, str formula, float[] scalars, str outputs) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("evaluate", lambda t, *task: _run(_task(*task), t), "CompositeExplicitAutograd")
torch.library.register_fake(
    "nonlin::evaluate", lambda t, *task: kernels.empty_outputs(_task(*task), t), lib=_library
)
torch.library.register_autograd(
    "nonlin::evaluate", _backward, setup_context=_setup_context, lib=_library
)
