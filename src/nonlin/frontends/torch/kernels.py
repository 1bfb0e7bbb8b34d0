"""The plan of a task on tensors of certain dtypes and one device, out of autograd's sight."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nonlin.backends.layout import Ints, View
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MASK, DType
from nonlin.frontends.base import shape_of
from nonlin.frontends.fastpath.dispatcher import Depth, Entry, Plan, make_entry
from nonlin.frontends.reduction import Summation, summation
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, memory, torch_private
from nonlin.utils.caching import remember

Tensors = Sequence[Tensor]

TO_TORCH = {
    FLOAT16: torch.float16,
    BFLOAT16: torch.bfloat16,
    FLOAT32: torch.float32,
    FLOAT64: torch.float64,
    MASK: torch.uint8,
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


@cache
def entry(*, is_guarded: bool = True) -> Entry:
    """For tasks. A guarded one declines if anyone is watching, or if a gradient is needed."""

    def learn(task: Task, out: Any, inplace: bool, *tensors: Tensor) -> Any:
        return None if is_guarded and needs_gradient(tensors) else plan(task, tensors)

    reader = memory.native().reader
    if is_guarded:
        return make_entry(reader, learn, depth=Depth.GRADIENT, keeps=devices.are_probed)
    return make_entry(reader._replace(is_unwatched=0), learn, keeps=devices.are_probed)


def run(
    what: Task | Plan, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """For a caller who has seen to autograd, to whoever is watching, and to any outputs."""
    written = entry(is_guarded=False)(what, tuple(outputs) or None, False, *inputs)
    if written is None:
        raise RuntimeError("a nonlin kernel was given a tensor with no memory, or of another shape")
    return list(written)


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def has_kernels(tensors: Sequence[Tensor]) -> bool:
    is_plain = memory.native().is_plain
    return all(map(is_plain, tensors)) and devices.backend_for(tensors[0].device) is not None


def may_run(tensors: Sequence[Tensor]) -> bool:
    """Whether `run` may be called now. torch.func would wrap the outputs."""
    return (
        has_kernels(tensors) and memory.native().is_unwatched() and not torch_private.in_functorch()
    )


def plan(task: Task, tensors: Sequence[Tensor]) -> Any:
    """A uint8 tensor is a mask: one bit for each element of the first output, in memory order."""
    device = tensors[0].device
    if any(each.device != device for each in tensors):
        raise RuntimeError(f"{task.formula.name}: its tensors are not all on {device}")
    backend, dtypes = devices.backend_for(device), [FROM_TORCH[each.dtype] for each in tensors]
    if backend is None:
        return None
    first = int(dtypes[0] is MASK)
    model = first if set(task.output_dtypes) <= {dtypes[first], MASK} else -1

    @cache
    def elementwise() -> Plan:
        launch = backend.load(task.program(dtypes), task.scalars)
        return Plan.of(
            launch,
            dtypes,
            task.output_dtypes,
            lambda *t: tuple(empty_outputs(task, t[first:])),
            model,
        )

    # By the tensors' shapes and strides: the launches, and the tensor that each output is like.
    recent: dict[Any, tuple[Summation, list[int]]] = {}
    kinds = [TO_TORCH[each] for each in task.output_dtypes]

    def maybe_summed(out: None, *tensors: Tensor) -> Any:
        key = tuple([(each.shape, each.stride()) for each in tensors])
        if known := recent.get(key):
            outputs = list(map(memory.empty_like, map(tensors.__getitem__, known[1]), kinds))
        else:
            shape = shape_of(task.formula.name, tensors)
            if all(tensors[index].shape == shape for index in task.like):
                return entry(is_guarded=False)(elementwise(), out, False, *tensors)
            outputs = empty_outputs(task, tensors)
        if not all(map(memory.native().is_plain, outputs)):  # torch.func has wrapped them
            return None
        if known:
            return _run_sums(known[0], tensors, outputs)
        views = list(map(view_of, tensors))
        if 0 in shape:
            return sum_into(task, shape, tensors, outputs, views)
        full = [index for index, each in enumerate(tensors) if each.shape == shape]
        launches = _summation(task, shape, tensors, outputs, views)
        remember(recent, key, (launches, [full[0] if i in full else i for i in task.like]))
        return _run_sums(launches, tensors, outputs)

    return maybe_summed if task.like else elementwise()


def sum_into(
    task: Task, shape: Ints, inputs: Tensors, outputs: Tensors, views: Sequence[View]
) -> Tensors:
    """Write outputs that broadcast to `shape`. `views` are those of the inputs."""
    if 0 in shape:
        return [each.zero_() for each in outputs]
    return _run_sums(_summation(task, shape, inputs, outputs, views), inputs, outputs)


def _summation(
    task: Task, shape: Ints, inputs: Tensors, outputs: Tensors, views: Sequence[View]
) -> Summation:
    dtypes = tuple([FROM_TORCH[each.dtype] for each in (*inputs, *outputs)])
    backend = devices.backend_for(inputs[0].device)
    return summation(task, backend, shape, (*views, *map(view_of, outputs)), dtypes)


def _run_sums(launches: Summation, inputs: Tensors, outputs: Tensors) -> Tensors:
    def empty(count: int, dtype: DType) -> Tensor:
        return outputs[0].new_empty(count, dtype=TO_TORCH[dtype])

    with torch_private.without_function_modes():
        launches.run([*inputs, *outputs], Tensor.data_ptr, empty)
    return outputs


def view_of(tensor: Tensor) -> View:
    size = tensor.itemsize
    return View(tuple(tensor.shape), tuple([each * size for each in tensor.stride()]), size)


def empty_outputs(task: Task, tensors: Sequence[Tensor]) -> list[Tensor]:
    """In the memory order of the first tensor that has the full shape, unless they are sums."""
    shape = shape_of(task.formula.name, tensors)
    full = [each for each in tensors if each.shape == shape]
    model = full[0] if full else tensors[0].new_empty(()).expand(shape)
    models = [model if tensors[i].shape == shape else tensors[i] for i in task.like]
    pairs = zip(models or [model] * len(task.output_dtypes), task.output_dtypes, strict=True)
    return [memory.empty_like(each, TO_TORCH[dtype]) for each, dtype in pairs]
