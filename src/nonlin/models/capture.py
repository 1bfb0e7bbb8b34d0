"""Run a module's own forward, putting off its elementwise steps so that one kernel can do them.

Each step gives a stand-in: a meta tensor of the right shape and dtype. At the first thing that is
no such step, PyTorch runs those so far, the stand-ins become their results, and forward goes on.
No mode sees an autograd.Function or an extension coming, so a profile hook watches the first call.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nonlin.backends.layout import broadcast_shape
from nonlin.frontends.torch import torch_private as private
from nonlin.models import fusing, stock
from nonlin.models.report import LeftAlone
from nonlin.spellings import steps
from nonlin.spellings.chains import Chain
from nonlin.spellings.steps import Term, tensors_in

_VIEWS = re.compile(r"(view|reshape|expand)(_as)?|(un)?(flatten|squeeze)|contiguous|chunk|split")
_SHAPE = {"shape", "size", "dim", "ndim", "numel", "dtype", "is_floating_point", "__len__"}
_PLACE = {"device", "is_cuda", "is_cpu", "is_mps", "is_meta"}
_CONSTANTS = {torch.tensor, torch.zeros, torch.ones, torch.full}
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # it is native from 2.14
_HARMLESS = {"torch", "None", *sys.stdlib_module_names}
_VIEW = steps.Step(None, "view", ())


class _Escaped(BaseException):
    """A stand-in has gone where no mode can follow, so forward has to start again."""


class _Promise(Term):
    """A tensor that a call on the tape will make."""

    is_from_input = False

    def __init__(self, term: Term, stand_in: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        operands = list(map(_promised, term.operands))
        super().__init__(term.step, operands, term.numbers, stand_in.dtype)
        self.func, self.args = func, list(map(_promised, args))
        self.kwargs = {key: _promised(each) for key, each in kwargs.items()}
        needs = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        self.shape, self.requires_grad = stand_in.shape, needs and stand_in.is_floating_point()
        self.stand_in: Any = weakref.ref(stand_in)
        self.value: Any = None

    def run(self, *, is_in_order: bool = False) -> None:
        args, writes = list(map(_value_of, self.args)), steps.writes(self.func, self.kwargs)
        if writes and not is_in_order:  # an earlier step that reads it may not have run yet
            args[0] = args[0].clone()
        made = self.func(*args, **{key: _value_of(each) for key, each in self.kwargs.items()})
        self.value = made.view_as(made) if not writes and any(made is t for t in args) else made


def _promised(value: Any) -> Any:
    return vars(value).get("promise", value) if isinstance(value, Tensor) else value


def _value_of(value: Any) -> Any:
    if isinstance(value, _Promise) and value.value is None:
        value.run()
    return value.value if isinstance(value, _Promise) else value


def _holds_stray(value: Any) -> bool:
    """Whether it has a tensor that was made from a stand-in out of our sight."""
    return any(each.is_meta and _promised(each) is each for each in tensors_in(value))


class Tape(TorchFunctionMode):
    """`earlier` is how many steps the module's first call had, or None if this is that call."""

    def __init__(self, inputs: list[Tensor], earlier: int | None) -> None:
        super().__init__()
        self.inputs, self.device = inputs, inputs[0].device  # their views are added
        self.is_watched = earlier is None and sys.getprofile() is None
        self.is_single, self.is_busy = earlier == 1, False
        self.promises: list[_Promise] = []
        self.setting = self._setting()
        self.left: str | None = None  # why PyTorch has taken over
        self.fused: Chain | None = None

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with self:
                if self.is_watched:
                    sys.setprofile(self._before_call)
                try:
                    result = _promised(forward(*args, **kwargs))
                finally:
                    if self.is_watched:
                        sys.setprofile(None)
            if self.promises and _holds_stray(result):
                raise _Escaped
        except (Exception, _Escaped):
            if not self.promises:
                raise
            with stock.unseen(), torch.no_grad():  # for any stand-in that forward has kept
                self._hand_over("it runs code that nonlin cannot follow")
            result = _Escaped
        if result is _Escaped:
            return forward(*args, **kwargs)
        if not self.promises:
            self.left = self.left or "it computes nothing from its input"
        elif isinstance(result, _Promise) and all(p.stand_in() is None for p in self.promises):
            self._fuse(result)
        else:
            self._hand_over("it keeps or returns more than its result")
        return _value_of(result)

    def _before_call(self, frame: Any, event: str, callee: Any) -> None:
        if self.left is None and not self.is_busy:
            is_apply = event == "c_call" and callee.__name__ == "apply"
            if is_apply or (event == "call" and frame.f_code is _APPLY):
                self._interrupt("it uses an autograd.Function")
            elif event == "c_call" and str(callee.__module__).split(".")[0] not in _HARMLESS:
                self._interrupt(f"it calls {callee.__name__}, of an extension")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, steps.name_of(func)
        if self.left is not None or name in _SHAPE or func in _CONSTANTS:
            return func(*args, **kwargs)
        if name in _PLACE:
            return func(args[0] if _promised(args[0]) is args[0] else self.inputs[0])
        setting = self._setting()
        if self.promises and (setting[:2] != self.setting[:2] or _holds_stray([args, kwargs])):
            raise _Escaped
        reason, self.is_busy = f"not an elementwise formula: it uses {name.strip('_')}", True
        try:
            with private.without_function_modes():
                made = self._put_off(func, name, args, kwargs) if setting == self.setting else None
        except LeftAlone as why:
            made, reason = None, str(why)
        finally:
            self.is_busy = False
        if made is None or self.fused:  # once a kernel has run, there is no starting again
            self._interrupt(reason)
        return func(*args, **kwargs) if made is None else made

    def _setting(self) -> tuple[Any, ...]:
        mixed = stock.autocast_dtype(self.device)
        return torch.is_grad_enabled(), private.has_saved_tensor_hooks(), mixed

    def _put_off(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        real = [each for each in given if _promised(each) is each]
        is_here = all(steps.is_dense(t) and t.device == self.device for t in real)
        if not (args and given and is_here and len(given) == len(tensors_in([args, kwargs]))):
            return None
        is_inplace, term = steps.writes(func, kwargs), None
        if _VIEWS.fullmatch(name) or (name == "__getitem__" and _only_slices(args[1])):
            return self._view(func, args, kwargs)
        if func in steps.CASTS and (dtype := stock.cast_dtype(func, args, kwargs, self.device)):
            if dtype is args[0].dtype:
                return args[0]
            term = steps.cast(args[0], dtype)
        term = term or steps.read(func, args, kwargs, self.inputs[0].is_cpu)
        is_whole = is_inplace or self.is_single  # the latter saves the time that a stand-in takes
        if term and is_whole and func in steps.ACTIVATIONS and not self.promises:
            made, self.fused = fusing.one_step(term, inplace=is_inplace)
            return made
        if term is None or (is_inplace and not self._is_unshared(_promised(given[0]))):
            return None
        dtype = stock.result_dtype(term, self.device)
        shape = broadcast_shape(term.step.name, [each.shape for each in term.operands])
        if not term.step.can_give(dtype) or (is_inplace and shape != given[0].shape):
            return None
        made = given[0] if is_inplace else torch.empty(shape, dtype=dtype, device="meta")
        return self._record(_Promise(term, made, func, args, kwargs), made)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        if all(_promised(each) is each for each in tensors_in([args, kwargs])):
            made = func(*args, **kwargs)  # it saves nothing, so it need not wait
            self.inputs += tensors_in(made) * self._is_from_input(args[0])
            return made
        with stock.unseen():
            made = func(args[0].detach(), *args[1:], **kwargs)
            parts = [torch.empty_like(each, device="meta") for each in tensors_in(made)]
        for index, part in enumerate(parts):
            pick = partial(lambda i, *a, **k: tensors_in(func(*a, **k))[i], index)
            self._record(_Promise(Term(_VIEW, args[:1]), part, pick, args, kwargs), part)
        return parts[0] if isinstance(made, Tensor) else tuple(parts)

    def _is_from_input(self, value: Any) -> bool:
        return getattr(value, "is_from_input", False) or any(value is x for x in self.inputs)

    def _record(self, promise: _Promise, stand_in: Tensor) -> Tensor:
        self.promises.append(promise)
        promise.is_from_input = any(map(self._is_from_input, [*promise.operands, *promise.args]))
        vars(stand_in)["promise"] = promise
        # So that an autograd.Function which passes it through, unwatched, returns a stray.
        return stand_in.requires_grad_(promise.requires_grad and not self.is_watched)

    def _is_unshared(self, target: Any) -> bool:
        """Whether it is a promise whose memory nothing else would have."""
        views = [each for each in self.promises if each.step.name in ("view", "detach")]
        is_own = isinstance(target, _Promise) and target.is_from_input
        return is_own and not any(v is target or v.operands[0] is target for v in views)

    def _interrupt(self, reason: str) -> None:
        alive = [each.stand_in() for each in self.promises]
        if any(each is not None and private.is_held_natively(each) for each in alive):
            raise _Escaped
        self._hand_over(reason)

    def _hand_over(self, reason: str) -> None:
        self.left = self.left or reason
        promises, self.promises, mixed = self.promises, [], self.setting[2]
        for promise in promises:
            with torch.autocast(self.device.type, mixed, mixed is not None):
                promise.run(is_in_order=True)
            if (stand_in := promise.stand_in()) is not None:
                for each in [each for each in promises if each.stand_in() is stand_in]:
                    each.stand_in = lambda: None  # a weak reference would prevent the swap
                del vars(stand_in)["promise"]
                private.become(stand_in, promise.value)
                promise.value = stand_in

    def _fuse(self, last: Any) -> None:
        """All that can refuse comes first, so that PyTorch's steps are never run out of order."""
        while last.step is _VIEW and isinstance(last.operands[0], _Promise):
            last = last.operands[0]
        try:
            if last.step is _VIEW or not last.is_from_input or last.dtype not in steps.REALS:
                raise LeftAlone("it computes no floats from its input")
            # PyTorch does the steps on parameters alone.
            chain = Chain(last, lambda each: each.step is not _VIEW and each.is_from_input)
            with private.without_function_modes():
                kernel = fusing.Kernel(chain, last.shape, self.device)
        except LeftAlone as why:
            return self._hand_over(str(why))
        tensors = list(map(_value_of, chain.leaves))
        with private.without_function_modes():
            if (made := kernel.run(tensors)) is not None:
                last.value, self.fused = made, chain


def _only_slices(key: Any) -> bool:
    parts = key if type(key) is tuple else [key]
    return all(each is None or each is ... or type(each) in (int, slice) for each in parts)
