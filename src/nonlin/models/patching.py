"""`patch` and `unpatch`: which parts of a model change."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import nonlin.nn
from nonlin.frontends.torch import torch_private as private
from nonlin.models import forwards, steps
from nonlin.models.report import Report, Status

_TORCH_CLASSES = tuple(getattr(nn, name) for name in nonlin.nn.__all__ if hasattr(nn, name))
_KEEP_OUTPUT = (
    nn.ReLU,
    nn.Sigmoid,
    nn.Tanh,
    nn.functional.relu,
    torch.relu,
    torch.sigmoid,
    torch.tanh,
)
_KEEP_OUTPUT_IN_PLACE = (nn.ELU, nn.CELU, nn.SELU, nn.LeakyReLU)
_KEEPS = "PyTorch keeps only its output, which the next layer can share"


def patch(
    model: nn.Module,
    *,
    recompute: bool = False,
    fuse: bool = True,
    exclude: str | Iterable[str] = (),
) -> Report:
    """Give this model's activations nonlin's kernels, in place, and report what changed.

    `fuse` drops the activation's output in `activation(gate) * up`. `recompute` drops every saved
    tensor that is a cheap function of others, and makes it again in backward. `exclude` takes
    module paths or glob patterns, each of which covers all that lies below it. On a model that is
    already patched, these options replace the earlier ones.
    """
    paths = _paths_by_module("patch", model)
    for name, value in (("recompute", recompute), ("fuse", fuse)):
        if not isinstance(value, bool):
            raise TypeError(f"patch: {name} must be True or False, not {value!r}")
    job = _Patch(paths, _patterns(exclude, paths))
    unpatch(model)
    for module in paths:
        job.swap(module)
    for module in paths:
        job.watch_products(module, fuse)
    if recompute:
        job.watch_chains(model, set())
    job.install()
    return job.report


def unpatch(model: nn.Module) -> None:
    """Undo `patch` on this model and everything in it."""
    for module in _paths_by_module("unpatch", model):
        forwards.detach(module)


class _Patch:
    def __init__(self, paths: dict[nn.Module, list[str]], patterns: list[str]) -> None:
        self.paths = paths
        self.patterns = patterns
        self.captured: set[nn.Module] = set()
        self.watches: dict[nn.Module, str] = {}
        self.report = Report()

    def is_excluded(self, module: nn.Module, attribute: str = "") -> bool:
        return any(
            above == pattern or fnmatchcase(above, pattern)
            for path in self.paths[module]
            for above in ("", *accumulate(_join(path, attribute).split("."), _join))
            for pattern in self.patterns
        )

    def swap(self, module: nn.Module) -> None:
        if not _may_be_activation(module):
            return
        reason = "excluded" if self.is_excluded(module) else _why_left(module)
        if reason is None:
            self.captured.add(module)
        doubt = "" if type(module) in _TORCH_CLASSES else ", if its first call is elementwise"
        detail = reason or f"{type(module).__name__} -> one kernel{doubt}"
        self._note(module, Status(detail, is_left=reason is not None))

    def watch_products(self, module: nn.Module, fuse: bool) -> None:
        """Watch a module that holds an activation function, or may multiply by a child's output."""
        functions = {name: vars(module)[name] for name in _function_attributes(module)}
        for name, function in functions.items():
            function = getattr(function, "func", function)
            reason = "excluded" if self.is_excluded(module, name) else _why_unwrappable(module)
            reason = reason or (_KEEPS if function in _KEEP_OUTPUT else None)
            self._note(
                module, Status(reason or f"{function.__name__} -> one kernel", bool(reason)), name
            )
            if reason == "excluded":
                self.watches[module] = "nothing"
            elif reason is None:
                self.watches.setdefault(module, "products" if fuse else "calls")
        gates = [
            name
            for name, child in private.children_of(module)
            if child in self.captured and not [*child.parameters(), *child.buffers()]
        ]
        is_own = not type(module).__module__.startswith("torch.")
        if fuse and gates and is_own and not (self.is_excluded(module) or _why_unwrappable(module)):
            self.watches.setdefault(module, "products")
            what = "a product with its activation keeps what swiglu would"
            self._note(module, Status(f"{type(module).__name__} -> {what}"))

    def watch_chains(self, module: nn.Module, seen: set[nn.Module]) -> None:
        """Watch the outermost modules that can be called."""
        if module in seen or self.is_excluded(module):
            return
        seen.add(module)
        if _why_unwrappable(module) is None and self.watches.get(module) != "nothing":
            self.watches[module] = "chains"
            self.report.recomputed_in.append(self.paths[module][0])
        else:
            for child in module.children():
                self.watch_chains(child, seen)

    def install(self) -> None:
        for module, paths in self.paths.items():
            watches = self.watches.get(module)
            if self.watches and self.is_excluded(module) and not _why_unwrappable(module):
                watches = "nothing"
            if watches or module in self.captured:
                status = self.report.statuses.get(paths[0]) or Status("")
                forwards.attach(module, module in self.captured, watches).status = status
                self.report.passes.append(status)

    def _note(self, module: nn.Module, status: Status, attribute: str = "") -> None:
        self.report.statuses.update((_join(path, attribute), status) for path in self.paths[module])


def _may_be_activation(module: nn.Module) -> bool:
    if isinstance(module, _TORCH_CLASSES):
        return not private.children_of(module)
    home = (
        getattr(type(module), "__module__", "")
        if not isinstance(module, torch.jit.ScriptModule)
        else ""
    )
    is_layer = any(
        kind.__module__.startswith("torch.") for kind in type(module).__mro__[:-2] if home
    )
    return not (is_layer or private.children_of(module))


def _why_left(module: nn.Module) -> str | None:
    kind = type(module)
    if kind.__module__ == nonlin.nn.__name__:
        return "it already runs nonlin's kernels"
    if kind in _KEEP_OUTPUT or (kind in _KEEP_OUTPUT_IN_PLACE and module.inplace):
        return _KEEPS
    return _why_unwrappable(module)


def _why_unwrappable(module: nn.Module) -> str | None:
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    if (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        return "it has a way of its own to be copied"
    forward = inspect.getattr_static(kind, "forward")
    if "forward" not in vars(module) and (
        forward is nn.Module.forward or not inspect.isfunction(forward)
    ):
        return "it has no ordinary forward method"
    return None


def _paths_by_module(caller: str, model: nn.Module) -> dict[nn.Module, list[str]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: expected a torch.nn.Module, got {type(model).__name__}")
    paths: dict[nn.Module, list[str]] = {}

    # named_modules gives a shared module's first path only, or else never leaves a cycle.
    def visit(module: nn.Module, path: str, above: tuple[nn.Module, ...]) -> None:
        paths.setdefault(module, []).append(path)
        for name, child in private.children_of(module):
            if child not in (*above, module):
                visit(child, _join(path, name), (*above, module))

    visit(model, "", ())
    return paths


def _patterns(exclude: Any, paths: dict[nn.Module, list[str]]) -> list[str]:
    is_several = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    patterns = list(exclude) if is_several else [exclude]
    known = {
        _join(path, attribute)
        for module in paths
        for path in paths[module]
        for attribute in ("", *_function_attributes(module))
    }
    for pattern in patterns:
        if not isinstance(pattern, str):
            kind = type(pattern).__name__
            raise TypeError(f"patch: exclude takes module paths or glob patterns, not {kind}")
        if pattern not in known and set(pattern).isdisjoint("*?["):
            raise ValueError(
                f"patch: cannot exclude {pattern!r}, which is no module's path; "
                f"for that name at any depth, write '*.{pattern}'"
            )
    return patterns


def _function_attributes(module: nn.Module) -> list[str]:
    def is_activation(value: Any) -> bool:
        value = value.original if isinstance(value, forwards.SwappedFunction) else value
        function = value.func if type(value) is functools.partial else value
        return inspect.isroutine(function) and any(function is each for each in steps.ACTIVATIONS)

    return [
        name for name, each in vars(module).items() if name != "forward" and is_activation(each)
    ]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
