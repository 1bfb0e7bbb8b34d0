"""PyTorch tensors: kernels where there is plain memory, and the graph for whatever traces it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nonlin.frontends.fastpath import vectorcall
from nonlin.frontends.fastpath.dispatcher import CONSTANTS, Depth, Entry, make_entry
from nonlin.frontends.torch import autograd, devices, kernels, memory
from nonlin.frontends.torch.rules import TorchRules, can_overwrite
from nonlin.ir.definition import Definition
from nonlin.utils.caching import cached_property


class TorchFrontend(TorchRules):
    """The rules, behind the three ways in: the short path, Dynamo and torch.fx."""

    @cached_property
    def _entries(self) -> dict[type, Entry]:
        reader = memory.native().reader
        CONSTANTS.add(torch.dtype)
        entry = make_entry(
            reader,
            self._learn,
            depth=Depth.GRADIENT,
            claim=_claim,
            keeps=devices.are_probed,
            is_public=True,
        )
        return {Tensor: entry, torch.nn.Parameter: entry}

    def _learn(self, definition: Definition, out: Any, inplace: bool, *values: Any) -> Any:
        tensors = [each for each in values if isinstance(each, Tensor)]
        task, target = self.direct_task(definition, values), values[0] if inplace else out
        if task is None or not kernels.has_kernels(tensors):
            return None
        kind = kernels.TO_TORCH[task.output_dtypes[0]], tensors[0].device
        if target is not None and (getattr(target, "dtype", None), target.device) != kind:
            return None
        if not kernels.needs_gradient(tensors if out is None else [*tensors, out]):
            serve: Any = kernels.plan(task, tensors)
        elif target is None:
            recipe = autograd.recipe_for(task, tensors)
            serve = partial(autograd.record if recipe.is_masked else autograd.apply, recipe)
        else:
            return partial(_overwrite, autograd.recipe_for(task, tensors)) if inplace else None
        may_cast = target is None and kind[1].type in definition.autocast
        return partial(_unless_autocast, kind[1].type, task) if may_cast else serve

    def serve(self, action: str, definition: Definition, *call: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            # Imported only now, because loading Dynamo takes seconds.
            from nonlin.frontends.torch import dynamo

            return dynamo.serve(action, definition, *call, **options)
        vectorcall.open_short_path(definition, self._entries)
        return super().serve(action, definition, *call, **options)

    def recorder(self, values: Sequence[Any]) -> Callable[..., Any] | None:
        if not is_dynamo_compiling() and "torch.fx" in sys.modules:
            for each in values:
                if isinstance(each, torch.fx.Proxy):
                    return partial(each.tracer.create_proxy, "call_function")
        return None


def _claim(out: Tensor) -> bool:
    if out.is_inference():
        return torch.is_inference_mode_enabled()
    torch.autograd.graph.increment_version(out)
    return True


def _overwrite(recipe: Any, target: Tensor, *tensors: Tensor) -> Tensor | None:
    return autograd.record(recipe, target, *tensors) if can_overwrite(target, tensors) else None


def _unless_autocast(device: str, task: Any, out: None, *tensors: Tensor) -> Tensor | None:
    return None if torch.is_autocast_enabled(device) else autograd.evaluate(task, tensors)[0]


FRONTEND = TorchFrontend()
