"""Run a module's own forward, putting off its elementwise steps so that one kernel can do them.

Each step gives a stand-in: a meta tensor of the right shape and dtype. At the first thing that is
no such step, PyTorch runs those so far, the stand-ins become their results, and forward goes on.
No mode sees an autograd.Function or an extension coming, so a profile hook watches the first call.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nonlin.backends.layout import broadcast_shape
from nonlin.frontends.torch import torch_private as private
from nonlin.models import fusing, steps, stock
from nonlin.models.report import LeftAlone

_VIEWS = {
    getattr(library, name, None)
    for library in (torch, Tensor)
    for name in (
        *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous"),
        *("squeeze", "unsqueeze", "expand", "expand_as", "__getitem__", "chunk", "split"),
    )
}
_SHAPE = {"shape", "size", "dim", "ndim", "numel", "dtype", "is_floating_point", "__len__"}
_PLACE = {"device", "is_cuda", "is_cpu", "is_mps", "is_meta"}
_CONSTANTS = {torch.tensor, torch.zeros, torch.ones, torch.full}


_CONTAINERS = list, tuple, dict
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # it is native from 2.14
_HARMLESS = {"torch", "None", *sys.stdlib_module_names}


class _Escaped(BaseException):
    """A stand-in has gone where no mode can follow, so forward has to start again."""


class _Promise:
    """A tensor that a call on the tape will make."""

    def __init__(self, call: _Call, stand_in: Tensor, is_from_input: bool, needs: bool) -> None:
        self.call, self.shape, self.dtype = call, stand_in.shape, stand_in.dtype
        self.is_from_input, self.needs = is_from_input, needs and stand_in.is_floating_point()
        self.stand_in: Any = weakref.ref(stand_in)
        self.value: Any = None
        vars(stand_in)["promise"] = self

    @property
    def is_fused(self) -> bool:
        return self.is_from_input and self.call.applied is not None


class _Call:
    def __init__(self, function: Any, args: Any, kwargs: Any, applied: Any) -> None:
        self.function, self.args = function, list(map(_promised, args))
        self.kwargs = {key: _promised(value) for key, value in kwargs.items()}
        self.applied = applied and applied._replace(operands=list(map(_promised, applied.operands)))
        self.results: list[_Promise] = []

    def run(self, value_of: Callable[[Any], Any]) -> None:
        args = list(map(value_of, self.args))
        if value_of is _evaluate and steps.writes(self.function, self.kwargs):
            args[0] = args[0].clone()  # an earlier step that reads it may not have run yet
        made = self.function(*args, **{key: value_of(each) for key, each in self.kwargs.items()})
        for promise, each in zip(
            self.results, made if type(made) is tuple else [made], strict=True
        ):
            is_given = any(each is given for given in args)
            is_alias = is_given and not steps.writes(self.function, self.kwargs)
            promise.value = each.view_as(each) if is_alias else each


def _promised(value: Any) -> Any:
    return vars(value).get("promise", value) if isinstance(value, Tensor) else value


class Tape(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], is_first: bool, is_single: bool) -> None:
        super().__init__()
        self.inputs, self.device = inputs, inputs[0].device
        self.is_watched = is_first and sys.getprofile() is None
        self.calls: list[_Call] = []
        self.setting = self._setting()
        self.left: str | None = None  # why PyTorch has taken over
        self.fused: list[str] = []
        self.is_busy, self.is_single = False, is_single  # the latter needs no stand-ins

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
            if self.calls and _holds_stray(result):
                raise _Escaped
        except (Exception, _Escaped):
            if not self.calls:
                raise
            with stock.unseen(), torch.no_grad():  # for any stand-in that forward has kept
                self._hand_over("it runs code that nonlin cannot follow")
            result = _Escaped
        if result is _Escaped:
            return forward(*args, **kwargs)
        promises = [each for call in self.calls for each in call.results]
        if not isinstance(result, _Promise) or any(p.stand_in() is not None for p in promises):
            self._hand_over("it keeps or returns more than its result")
        else:
            self._fuse(result)
        for each in promises:  # they and their calls refer to each other
            each.call.results = []
        return result.value if isinstance(result, _Promise) else result

    def _before_call(self, frame: Any, event: str, callee: Any) -> None:
        if self.left is None and not self.is_busy:
            is_apply = event == "c_call" and callee.__name__ == "apply"
            if is_apply or (event == "call" and frame.f_code is _APPLY):
                self._interrupt("it uses an autograd.Function")
            elif event == "c_call" and str(callee.__module__).split(".")[0] not in _HARMLESS:
                self._interrupt(f"it calls {callee.__name__}, of an extension")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.left is not None:
            return func(*args, **kwargs)
        name = steps.name_of(func)
        if name in _SHAPE or func in _CONSTANTS:
            return func(*args, **kwargs)
        if name in _PLACE:
            return func(self.inputs[0] if _promised(args[0]) is not args[0] else args[0])
        setting = self._setting()
        if self.calls and (setting[:2] != self.setting[:2] or _holds_stray([args, kwargs])):
            raise _Escaped
        reason, self.is_busy = f"not an elementwise formula: it uses {name.strip('_')}", True
        try:
            with private.without_function_modes():
                made = self._put_off(func, args, kwargs) if setting == self.setting else None
        except LeftAlone as why:
            made, reason = None, str(why)
        finally:
            self.is_busy = False
        if made is None or self.fused:  # once anything has really run, there is no starting again
            self._interrupt(reason)
        return func(*args, **kwargs) if made is None else made

    def _setting(self) -> tuple[Any, ...]:
        mixed = stock.autocast_dtype(self.device)
        return torch.is_grad_enabled(), private.has_saved_tensor_hooks(), mixed

    def _put_off(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        real = [each for each in given if _promised(each) is each]
        if not given or not all(steps.is_dense(t) and t.device == self.device for t in real):
            return None
        if any(
            tensors_in(each) for each in (*args, *kwargs.values()) if not isinstance(each, Tensor)
        ):
            return None
        is_inplace = steps.writes(func, kwargs)
        if func is Tensor.contiguous and real and real[0].is_contiguous(**kwargs):
            return real[0]
        if func in _VIEWS:
            return self._view(func, args, kwargs, given)
        if (
            not self.calls
            and func in steps.ACTIVATIONS
            and (is_inplace or self.is_single or steps.NAMES[func] in ("glu", "prelu"))
        ):
            applied = steps.read(func, args, kwargs)
            made = applied and fusing.one_step(applied, inplace=is_inplace)
            self.fused += [steps.NAMES[func]] * (made is not None)
            return made
        applied = self._cast(func, args, kwargs) if func in steps.CASTS else None
        if applied and applied.step.args[1] is given[0].dtype:
            return given[0]
        if steps.NAMES.get(func) not in ("glu", "prelu"):
            applied = applied or steps.read(func, args, kwargs, self.inputs[0])
        if applied is None or (is_inplace and not self._is_unshared(given[0])):
            return None
        dtype = stock.result_dtype(applied, self.device)
        shape = broadcast_shape(applied.step.name, [each.shape for each in applied.operands])
        if not steps.can_give(applied.step, dtype) or (is_inplace and shape != given[0].shape):
            return None
        made = given[0] if is_inplace else torch.empty(shape, dtype=dtype, device="meta")
        self._record(_Call(func, args, kwargs, applied), [made], applied.operands)
        return made

    def _cast(self, func: Any, args: Any, kwargs: Any) -> steps.Applied | None:
        if "memory_format" in kwargs or not args or any(each is True for each in args):
            return None
        with stock.unseen():
            samples = [stock.sample(t, self.device) if isinstance(t, Tensor) else t for t in args]
            made = func(*samples, **kwargs)
        stays = isinstance(made, Tensor) and made.device == self.device
        return steps.cast(args[0], made.dtype) if stays and not kwargs.get("copy") else None

    def _view(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        if not args or (func is Tensor.__getitem__ and len(given) > 1):
            return None
        with stock.unseen():
            made = func(args[0].detach(), *args[1:], **kwargs)
            parts = [torch.empty_like(each, device="meta") for each in tensors_in(made)]
            self._record(_Call(func, args, kwargs, None), parts, given[:1])
        return tuple(parts) if type(made) is tuple else parts[0]

    def _record(self, call: _Call, stand_ins: list[Tensor], operands: list[Tensor]) -> None:
        is_from_input = any(
            getattr(_promised(each), "is_from_input", False) or any(each is x for x in self.inputs)
            for each in operands
        )
        needs = self.setting[0] and any(
            getattr(_promised(t), "needs", t.requires_grad) for t in operands
        )
        for each in stand_ins:
            call.results.append(promise := _Promise(call, each, is_from_input, needs))
            # So that an autograd.Function which passes it through, unwatched, returns a stray.
            each.requires_grad_(promise.needs and not self.is_watched)
        self.calls.append(call)

    def _is_unshared(self, target: Tensor) -> bool:
        """Whether it is a stand-in whose memory nothing else would have."""
        promise = _promised(target)
        views = [c for c in self.calls if c.applied is None or c.applied.step.name == "detach"]
        return getattr(promise, "is_fused", False) and not any(
            call is promise.call or (call.args and call.args[0] is promise) for call in views
        )

    def _interrupt(self, reason: str) -> None:
        alive = [each.stand_in() for call in self.calls for each in call.results]
        if any(each is not None and private.is_held_natively(each) for each in alive):
            raise _Escaped
        self._hand_over(reason)

    def _hand_over(self, reason: str) -> None:
        self.left = self.left or reason
        calls, self.calls, mixed = self.calls, [], self.setting[2]
        promises = [each for call in calls for each in call.results]
        for call in calls:
            with torch.autocast(self.device.type, mixed, mixed is not None):
                call.run(lambda each: each.value if isinstance(each, _Promise) else each)
            for promise in call.results:
                if (stand_in := promise.stand_in()) is not None and stand_in is not promise.value:
                    for each in [each for each in promises if each.stand_in() is stand_in]:
                        each.stand_in = lambda: None  # a weak reference would prevent the swap
                    del vars(stand_in)["promise"]
                    private.become(stand_in, promise.value)
                    promise.value = stand_in
            call.results = []

    def _fuse(self, result: _Promise) -> None:
        """All that can refuse comes first, so that PyTorch's steps are never run out of order."""
        last = result
        while last.call.applied is None and isinstance(last.call.args[0], _Promise):
            last = last.call.args[0]
        try:
            if not last.is_fused:
                raise LeftAlone("it computes nothing from its input")
            lines, leaves, numbers = self._lines(last)
            with private.without_function_modes():
                tensors = [_stand_for(each, self.device) for each in leaves]
                kernel = fusing.Kernel(lines, tensors, numbers, last.shape)
        except LeftAlone as why:
            return self._hand_over(str(why))
        values = list(map(_evaluate, leaves))
        with private.without_function_modes():
            if kernel.suits(values):
                last.value = kernel.run(values)
                self.fused += [step.name for step, _, _ in lines]
        _evaluate(result)

    def _lines(self, last: _Promise) -> tuple[tuple[steps.Line, ...], list[Any], list[float]]:
        needed = {last}
        for call in reversed(self.calls):
            if call.results[0] in needed and call.applied:
                needed.update(t for t in call.applied.operands if getattr(t, "is_fused", False))
        lines: list[steps.Line] = []
        places, leaves, numbers = {}, [], []  # type: ignore[var-annotated]
        for promise in (call.results[0] for call in self.calls if call.results[0] in needed):
            step, operands, own = promise.call.applied
            for each in operands:
                if id(each) not in places:
                    places[id(each)] = ~len(leaves)
                    leaves.append(each)
            lines.append((step, promise.dtype, tuple(places[id(each)] for each in operands)))
            places[id(promise)] = len(lines) - 1
            numbers += own
        return tuple(lines), leaves, numbers


def _evaluate(value: Any) -> Any:
    if not isinstance(value, _Promise):
        return value
    if value.value is None:
        value.call.run(_evaluate)
    return value.value


def _stand_for(leaf: Any, device: torch.device) -> Tensor:
    if not isinstance(leaf, _Promise):
        return leaf  # type: ignore[no-any-return]
    with stock.unseen():
        made = torch.empty((), dtype=leaf.dtype, device=device).expand(leaf.shape)
        return made.requires_grad_(leaf.needs)


def tensors_in(values: Any) -> list[Tensor]:
    found = [values] if isinstance(values, Tensor) else []
    if isinstance(values, _CONTAINERS):
        for each in values.values() if isinstance(values, dict) else values:
            if isinstance(each, Tensor):
                found.append(each)
            elif isinstance(each, _CONTAINERS):
                found += tensors_in(each)
    return found


def _holds_stray(value: Any) -> bool:
    """Whether it has a tensor that was made from a stand-in out of our sight."""
    return any(each.is_meta and _promised(each) is each for each in tensors_in(value))
