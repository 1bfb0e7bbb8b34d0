"""`patch` and `unpatch`: which parts of a model change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from nonlin.models import gating, recognise
from nonlin.models.classes import Changes, check_movable, patched_class, stock_class
from nonlin.models.report import LeftAlone, Report
from nonlin.models.rewrite import fused_methods
from nonlin.models.swap import Swap, SwappedFunction


def patch(
    model: nn.Module,
    *,
    recompute: bool = False,
    fuse: bool = True,
    exclude: str | Iterable[str] = (),
) -> Report:
    """Give this model's activations nonlin's kernels, in place, and report what changed.

    `fuse` turns `activation(gate) * up` into one kernel. `recompute` frees activations' outputs
    and computes them again in backward. `exclude` takes module paths or glob patterns, each of
    which covers all that lies below it. On a model that is already patched, these options replace
    the earlier ones.
    """
    paths = _paths_by_module("patch", model)
    for name, value in (("recompute", recompute), ("fuse", fuse)):
        if not isinstance(value, bool):
            raise TypeError(f"patch: {name} must be True or False, not {value!r}")
    job = _Patch(paths, _patterns(exclude, paths))
    unpatch(model)
    for module in paths:
        job.swap(module)
    if fuse:
        for module in paths:
            job.fuse(module)
    if recompute:
        job.recompute(model)
    for module, changes in job.changes.items():
        module.__class__ = patched_class(type(module), changes)
    return job.report


def unpatch(model: nn.Module) -> None:
    """Undo `patch` on this model and everything in it."""
    for module in _paths_by_module("unpatch", model):
        _restore(module)


class _Patch:
    def __init__(self, paths: dict[nn.Module, list[str]], patterns: list[str]) -> None:
        self.paths = paths
        self.patterns = patterns
        self.changes: dict[nn.Module, Changes] = {}
        self.report = Report()

    def is_excluded(self, module: nn.Module, attribute: str = "") -> bool:
        return any(
            above == pattern or fnmatchcase(above, pattern)
            for path in self.paths[module]
            for above in ("", *accumulate(_join(path, attribute).split("."), _join))
            for pattern in self.patterns
        )

    def swap(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            if not module._modules:
                self._note(self.report.skipped, module, "it is compiled by TorchScript")
            return
        if recognise.may_be_activation(module) and self._swap(module):
            return
        for name in _function_attributes(module):
            self._swap(module, name)

    def fuse(self, module: nn.Module) -> None:
        gates = {name: swap for name, swap in _swaps_held(module) if gating.can_gate(swap)}
        if not gates or self.is_excluded(module):
            return
        methods, reason = fused_methods(type(module), tuple(gates))
        if methods:
            try:
                check_movable(module)
            except LeftAlone as why:
                reason = f"not fused: {why}"
            else:
                self.changes[module] = Changes(gates=tuple(gates))
                fused = sorted({gating.FUSED[s["activation"]].__name__ for s in gates.values()})
                what = f"{type(module).__name__} -> fused nonlin.{', nonlin.'.join(fused)}"
                self._note(self.report.swapped, module, what)
                return
        if reason:
            self._note(self.report.skipped, module, reason)

    def recompute(self, module: nn.Module) -> None:
        """Mark the outermost modules that can be called and hold a swapped activation."""
        if self.is_excluded(module) or not any(any(_swaps_held(m)) for m in module.modules()):
            return
        try:
            check_movable(module)
            is_callable = type(module).forward is not nn.Module.forward
        except LeftAlone as why:
            is_callable = False
            earlier = self.report.skipped.get(self.paths[module][0])
            reasons = filter(None, (earlier, f"not recomputed: {why}"))
            self._note(self.report.skipped, module, "; ".join(reasons))
        if is_callable:
            self.changes[module] = self.changes.get(module, Changes())._replace(recomputes=True)
            self.report.recomputed_in.append(self.paths[module][0])
        else:
            for child in module.children():
                self.recompute(child)

    def _swap(self, module: nn.Module, attribute: str = "") -> bool:
        held = vars(module)
        try:
            if self.is_excluded(module, attribute):
                raise LeftAlone("excluded")
            if attribute:
                kinds = dict.fromkeys(map(type, self.paths))
                swap = recognise.recognise_attribute(module, attribute, kinds)
                function = held[attribute]
                held[attribute] = SwappedFunction(function, swap)
                before = getattr(function, "func", function).__name__
            else:
                check_movable(module)
                held["_nonlin_swap"] = swap = recognise.recognise_module(module)
                self.changes[module] = Changes(is_swapped=True)
                before = type(module).__name__
        except LeftAlone as why:
            self._note(self.report.skipped, module, str(why), attribute)
            return False
        self._note(self.report.swapped, module, f"{before} -> {_describe(swap)}", attribute)
        return True

    def _note(
        self, rows: dict[str, str], module: nn.Module, text: str, attribute: str = ""
    ) -> None:
        rows.update((_join(path, attribute), text) for path in self.paths[module])


def _paths_by_module(caller: str, model: nn.Module) -> dict[nn.Module, list[str]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: expected a torch.nn.Module, got {type(model).__name__}")
    paths: dict[nn.Module, list[str]] = {}

    # named_modules gives a shared module's first path only, or else never leaves a cycle.
    def visit(module: nn.Module, path: str, above: tuple[nn.Module, ...]) -> None:
        paths.setdefault(module, []).append(path)
        for name, child in module._modules.items():
            if child is not None and child not in (*above, module):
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


def _restore(module: nn.Module) -> None:
    held = vars(module)
    held.pop("_nonlin_swap", None)
    for name, value in held.items():
        if isinstance(value, SwappedFunction):
            held[name] = value.original
    if (stock := stock_class(type(module))) is not type(module):
        module.__class__ = stock


def _function_attributes(module: nn.Module) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if name != "forward"
        and (isinstance(value, SwappedFunction) or recognise.is_activation_function(value))
    ]


def _swaps_held(module: nn.Module) -> Iterator[tuple[str, Swap]]:
    for name, held in (*module._modules.items(), *vars(module).items()):
        if isinstance(held, nn.Module | SwappedFunction) and "_nonlin_swap" in vars(held):
            yield name, vars(held)["_nonlin_swap"]


def _describe(swap: Swap) -> str:
    arguments = [f"{name}={value!r}" for name, value in swap["parameters"].items()]
    arguments += ["inplace=True"] * swap["inplace"]
    return f"nonlin.{swap['activation']}({', '.join(arguments)})".removesuffix("()")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
