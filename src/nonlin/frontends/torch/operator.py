"""`torch.ops.nonlin.evaluate`: a kernel that dispatch modes and compilers can see and record."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.dtypes import FLOATS
from nonlin.frontends.base import shape_of
from nonlin.frontends.task import Task
from nonlin.frontends.torch import kernels
from nonlin.frontends.torch.gradients import gradient_task, spread
from nonlin.ir.composite import has_lowering, inline
from nonlin.ir.formula import Formula
from nonlin.ir.graph import fold

_keys: weakref.WeakKeyDictionary[Formula, str] = weakref.WeakKeyDictionary()
_formulas: weakref.WeakValueDictionary[str, Formula] = weakref.WeakValueDictionary()


def arguments(task: Task, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What the operator takes for a task."""
    if task.formula not in _keys:
        _keys[task.formula] = _digest(task.formula)
    dtypes = " ".join(each.name for each in (task.dtype, *task.output_dtypes))
    return list(tensors), _keys[task.formula], list(task.scalars), dtypes


def call(task: Task, tensors: Sequence[Tensor]) -> list[Tensor]:
    outputs: list[Tensor] = torch.ops.nonlin.evaluate.default(*arguments(task, tensors))
    return outputs


def _digest(formula: Formula) -> str:
    """A name made from the content, so that it means the same in a compiler's cache tomorrow."""

    def step(current: Any, args: list[str]) -> str:
        attr = current.attr.name if current.op == "call" else current.attr
        return hashlib.sha256(repr((current.op, attr, args)).encode()).hexdigest()

    outputs = [*formula.outputs, *formula.vjp(tuple(range(formula.arity))).outputs]
    parts = "".join(fold(inline(outputs, has_lowering), step))
    name = "".join(filter(str.isascii, filter(str.isalnum, formula.name)))
    return f"{name}_{hashlib.sha256(parts.encode()).hexdigest()[:16]}"


def _task(key: str, scalars: Sequence[float], dtypes: str) -> Task:
    formula = _formulas.get(key) or next((f for f, k in list(_keys.items()) if k == key), None)
    if formula is None:
        raise RuntimeError(
            f"this graph calls the nonlin kernel {key}, which is not defined in this process; "
            "use torch.export for a graph that can be stored"
        )
    _formulas[key] = formula
    dtype, *output_dtypes = (FLOATS[name] for name in dtypes.split())
    return Task(formula, tuple(scalars), dtype, tuple(output_dtypes))


def _evaluate(tensors: list[Tensor], key: str, scalars: list[float], dtypes: str) -> list[Tensor]:
    return kernels.evaluate(_task(key, scalars, dtypes), tensors, shape_of(key, tensors))


def _fake(tensors: list[Tensor], key: str, scalars: list[float], dtypes: str) -> list[Tensor]:
    return kernels.empty_outputs(_task(key, scalars, dtypes), tensors, shape_of(key, tensors))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.task = _task(*inputs[1:])
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[0]
    gradients = call(gradient_task(ctx.task, tensors, needs), [*tensors, *incoming])
    return spread(gradients, needs), None, None if ctx.task.scalars else [], None


_library = torch.library.Library("nonlin", "DEF")
_library.define(
    "evaluate(Tensor[] tensors, str formula, float[] scalars, str dtypes) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
for _device in ("CPU", "CUDA", "MPS"):
    _library.impl("evaluate", _evaluate, _device)
torch.library.register_fake("nonlin::evaluate", _fake, lib=_library)
torch.library.register_autograd(
    "nonlin::evaluate", _backward, setup_context=_setup_context, lib=_library
)
