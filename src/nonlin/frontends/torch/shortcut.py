"""The commonest calls, on plain tensors of one dtype with numbers for parameters.

Each check costs a twentieth of PyTorch's whole call on a small tensor, so all that can be is
settled once per dtype and parameters. Both functions give None for a call that is unusual in any
way, mistakes included, and leave it to the front end.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from nonlin.backends.cpu import pages
from nonlin.caching import remember
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, eager, kernels
from nonlin.frontends.torch.context import FROM_TORCH, needs_gradient
from nonlin.frontends.torch.contiguous import Prepared, address_of, apply, apply_masked
from nonlin.ir.definition import Definition

_SMALL = pages.WORTHWHILE // 8  # elements of any dtype
_has_torch_function = torch._C._has_torch_function_unary
_in_autocast = torch._C._is_any_autocast_enabled


def shortcut(definition: Definition, x: Tensor, parameters: tuple[Any, ...]) -> Any:
    """One contiguous CPU tensor, and a fresh result."""
    if is_dynamo_compiling() or _has_torch_function(x) or not (address := address_of(x)):
        return None
    try:
        prepared = definition.recent[x.dtype, parameters]
    except (KeyError, TypeError):
        prepared = _prepare(definition, x.dtype, parameters)
    if prepared is None or (definition.autocast and _in_autocast()):
        return None
    if x.requires_grad and is_grad_enabled():
        return apply_masked(x, prepared)[0] if prepared.masking else apply(x, prepared)
    y, count, job = empty_like(x), x.numel(), prepared.forward
    if count >= _SMALL:
        kernels.fresh(y)
    team = devices.parallel_for or devices.cpu_team()
    return None if job.launch(team, job.words, count, address, y.data_ptr()) else y


def wider_shortcut(
    definition: Definition,
    inputs: tuple[Any, ...],
    parameters: tuple[Any, ...],
    out: Any,
    inplace: Any,
) -> Any:
    """Tensors of one shape, in any layout and on any device; or one with a destination."""
    x = inputs[0]
    if is_dynamo_compiling() or _has_torch_function(x) or (definition.autocast and _in_autocast()):
        return None
    if out is not None or inplace is not False:
        is_simple = len(inputs) == 1 and inplace is (out is None)
        return _into(definition, x, parameters, x if inplace else out) if is_simple else None
    if len(inputs) == 1 and (y := shortcut(definition, x, parameters)) is not None:
        return y
    if not kernels.can_run(inputs):
        return None
    kind = x.dtype, x.shape, x.device
    prepared = _prepare(definition, x.dtype, parameters)
    if prepared is None or any((t.dtype, t.shape, t.device) != kind for t in inputs[1:]):
        return None
    if needs_gradient(inputs):
        return eager.train(prepared.task, inputs)
    return kernels.evaluate(prepared.task, inputs, x.shape)[0]


def _into(definition: Definition, x: Tensor, parameters: tuple[Any, ...], out: Any) -> Any:
    source = address_of(x)
    target = source if out is x else address_of(out)
    if not (source and target) or (x.dtype, x.shape) != (out.dtype, out.shape):
        return None
    prepared = _prepare(definition, x.dtype, parameters)
    if prepared is None or 0 < abs(source - target) < x.nbytes:
        return None
    if needs_gradient((x, out)) or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return None
    prepared.forward.run(devices.cpu_team(), x.numel(), (source, target))
    torch.autograd.graph.increment_version(out)
    return out


def _prepare(definition: Definition, dtype: torch.dtype, parameters: tuple[Any, ...]) -> Any:
    if any(type(each) not in (float, int, str, bool) for each in parameters):
        return None
    prepared = definition.recent.get((dtype, parameters))
    if prepared is None and dtype.is_floating_point and dtype in FROM_TORCH:
        formula, _, scalars = definition.bind(parameters)
        task = Task(formula, scalars, FROM_TORCH[dtype], (FROM_TORCH[dtype],))
        prepared = remember(definition.recent, (dtype, parameters), Prepared(task))
    return prepared
