"""Launching a task's kernels on tensors, out of the sight of autograd, modes and tracers."""

from collections.abc import Sequence
from functools import cache, partial

from torch import Tensor

from nonlin.backends.protocol import Backend
from nonlin.dtypes import MASK, DType
from nonlin.frontends.base import shape_of
from nonlin.frontends.fastpath.dispatcher import Dispatcher, KernelPlan, Plan, make_dispatcher
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, memory, reduction
from nonlin.frontends.torch.memory import FROM_TORCH
from nonlin.utils.caching import cached_on_owner


def can_read(tensors: Sequence[Tensor]) -> bool:
    """Whether their values are just what their memory holds, on a device that has kernels."""
    is_plain = memory.native().is_plain
    return all(map(is_plain, tensors)) and devices.backend_for(tensors[0].device) is not None


def run(task: Task, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """Launch with no checks. The caller handles autograd and modes, and validates `outputs`."""
    return run_plan(plan_for(task, inputs), inputs, outputs)


def run_plan(
    plan: Plan[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """Run a plan that has been chosen for these tensors."""
    if isinstance(plan, KernelPlan):
        written = _launcher()(plan, tuple(outputs) or None, False, *inputs)
    else:
        written = plan(None, *inputs)
    if written is None:
        raise RuntimeError("a nonlin kernel was given a tensor with no memory, or of another shape")
    return written


@cache
def _launcher() -> Dispatcher[Tensor]:
    return make_dispatcher(memory.native().reader._replace(is_unobserved=0))


def plan_for(task: Task, tensors: Sequence[Tensor]) -> Plan[Tensor]:
    """The plan of the kernel route. A uint8 tensor is a mask, in the output's memory order."""
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors[1:]):
        raise RuntimeError(f"{task.formula.name}: its tensors are not all on {device}")
    backend, dtypes = devices.backend_for(device), tuple([FROM_TORCH[t.dtype] for t in tensors])
    assert backend is not None
    if task.like:
        return partial(_run_gradients, task, backend, dtypes)
    return _elementwise_plan(task, backend, dtypes)


@cached_on_owner
def _elementwise_plan(task: Task, backend: Backend, dtypes: tuple[DType, ...]) -> KernelPlan:
    first = 1 if dtypes[0] is MASK else 0  # of the inputs that have a shape
    return KernelPlan.of(
        backend.load(task.program(dtypes), task.scalars),
        dtypes,
        task.output_dtypes,
        lambda *tensors: tuple(memory.empty_outputs(task, tensors[first:])),
        first if set(task.output_dtypes) <= {dtypes[first], MASK} else -1,
    )


def _run_gradients(
    task: Task, backend: Backend, dtypes: tuple[DType, ...], out: None, *tensors: Tensor
) -> Sequence[Tensor] | None:
    """Run a task with `like`. Only the shapes of a call tell whether a gradient is a sum."""
    shape = shape_of(task.formula.name, tensors)
    if all(tensors[index].shape == shape for index in task.like):
        return _launcher()(_elementwise_plan(task, backend, dtypes), out, False, *tensors)
    outputs = memory.empty_outputs(task, tensors, shape)
    if not all(map(memory.native().is_plain, outputs)):  # torch.func has wrapped them
        return None
    return reduction.sum_into(task, shape, tensors, outputs)
