"""The one decision of a PyTorch call: a kernel, the custom operator, or the fallback."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nonlin.frontends.fastpath.dispatcher import Depth, Dispatcher, Plan, make_dispatcher
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, fallback, kernels, memory, operator
from nonlin.frontends.torch import torch_private as private
from nonlin.ir.formula import Formula


class Route(Enum):
    """A way to compute a task's values."""

    KERNEL = auto()  # a launch on the tensors' memory, which nothing in PyTorch sees
    OPERATOR = auto()  # the same launch inside an operator, for a dispatch mode or a compiler
    FALLBACK = auto()  # PyTorch's own operators
    EXPORT = auto()  # the fallback, for a recording that cannot hold an autograd node of ours


def choose_route(tensors: Sequence[Tensor], formula: Formula | None = None) -> Route:
    """Choose how to compute on these tensors now. The formula matters only to a compiler."""
    has_kernels = kernels.can_read(tensors)
    # A tracer that met a raw pointer would record an allocation and nothing else.
    if has_kernels and memory.native().is_unobserved() and not private.in_functorch():
        return Route.KERNEL
    if private.is_jit_tracing() or torch.compiler.is_exporting():
        return Route.EXPORT
    if private.CAN_TRANSFORM:
        # The batches of `is_grads_batched` lose the graph of any autograd.Function.
        if private.is_functionalizing() or any(map(private.is_legacy_batch, tensors)):
            return Route.EXPORT
    elif not has_kernels or private.in_functorch() or has_tangent(tensors):
        return Route.EXPORT
    # Under a compiler, a kernel pays only where arithmetic, not memory, is the cost.
    is_traced_on_cpu = all(type(t) in private.TRACED and t.device.type == "cpu" for t in tensors)
    if has_kernels or (is_traced_on_cpu and formula and formula.is_transcendental):
        return Route.OPERATOR
    return Route.FALLBACK


def compute(task: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The task's outputs. The caller handles autograd."""
    if outputs := fast_path()(task, None, False, *tensors):
        return outputs
    tensors = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]
    match choose_route(tensors, task.formula):
        case Route.KERNEL:
            return kernels.run(task, tensors)
        case Route.OPERATOR:
            return tuple(operator.call(task, tensors))
    return tuple(fallback.evaluate(task, tensors))


@cache
def fast_path() -> Dispatcher[Tensor]:
    """The dispatcher of tasks. It takes those that go straight to a kernel, with no gradient."""

    def build_plan(task: Task, out: object, inplace: bool, *tensors: Tensor) -> Plan[Tensor] | None:
        is_bare_kernel = choose_route(tensors) is Route.KERNEL and not needs_gradient(tensors)
        return kernels.plan_for(task, tensors) if is_bare_kernel else None

    reader = memory.native().reader
    return make_dispatcher(reader, build_plan, depth=Depth.GRADIENT, may_cache=may_cache)


def may_cache() -> bool:
    """Whether a route that is chosen now holds for later calls with the same cache key."""
    return devices.are_probed() and not private.in_functorch()


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def has_tangent(tensors: Sequence[Tensor]) -> bool:
    return private.in_forward_mode() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
