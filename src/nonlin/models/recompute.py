"""A mode round a forward pass, which tells the ledger of each call and swaps inline activations."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nonlin.frontends.torch import torch_private as private
from nonlin.models import fusing, ledger, norms, steps
from nonlin.models.capture import tensors_in
from nonlin.models.report import LeftAlone

# A difference in the last place of what these are given would be a whole step in their result.
_JUMPS = {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside"}
# These pick out elements, which backward or the model may then look for by their value.
_PICKING = re.compile(
    r"a?(min|max)|aminmax|.*sort|topk|kthvalue|mode|.*(median|quantile|_reduce)|cumm..|unique.*"
    r"|(linalg_)?(vector_|matrix_)?norm|normalize|renorm|.*dist(ance)?"
)
_EXPOSING = {"data", "data_ptr", "numpy", "storage", "untyped_storage", "__array__", "__dlpack__"}
_QUERIES = {"size", "dim", "numel", "stride", "storage_offset", "is_contiguous", "is_neg"}
# Collectives, custom operators and the like are defined elsewhere.
_OWN_MODULES = re.compile(r"None|torch(\.(functional|nn\.functional|_tensor|_C\..*))?")


def watch(book: ledger.Ledger, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    ledger.thread.ledger = book
    try:
        with _Watcher(book):
            return forward(*args, **kwargs)
    finally:
        ledger.thread.ledger = None


@lru_cache(maxsize=4096)
def _kind_of(func: Any) -> tuple[str, str]:
    """Its name, and whether it is a query, picks elements, or may write where no version shows."""
    name, is_getter = steps.name_of(func), getattr(func, "__name__", "") == "__get__"
    if name in _EXPOSING or not _OWN_MODULES.fullmatch(str(getattr(func, "__module__", None))):
        return name, "exposing"
    if _PICKING.fullmatch(name.strip("_")):
        return name.strip("_"), "picking"
    return name.strip("_"), "query" if is_getter or name in _QUERIES else "operator"


class _Watcher(TorchFunctionMode):
    def __init__(self, book: ledger.Ledger) -> None:
        super().__init__()
        self.book = book

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, book = kwargs or {}, self.book
        name, kind = _kind_of(func)
        if kind == "query" or torch.compiler.is_compiling() or ledger.is_transformed():
            return func(*args, **kwargs)
        given = list(filter(steps.is_dense, tensors_in((*args, *kwargs.values()))))
        is_open = ledger.current() is book
        is_inplace = steps.writes(func, kwargs) and name != "requires_grad"
        is_wanted = is_open and (book.chains or func in steps.ACTIVATIONS)
        applied = steps.read(func, args, kwargs) if is_wanted and name not in _JUMPS else None
        if (
            is_open
            and (made := self._in_another_way(func, applied, is_inplace, args, kwargs)) is not None
        ):
            return made
        uses = book.uses(applied.operands, given[0].numel()) if applied and is_inplace else None
        for each in tensors_in(args[0] if is_inplace and args else kwargs.get("out")):
            if steps.is_dense(each):
                book.before_write(each)
        for each in given if kind == "exposing" else ():
            book.before_write(each, is_certain=False)
        for each in given if kind == "picking" and not applied else ():
            book.keep_exact(each)
        first = private.next_node_number()
        result = func(*args, **kwargs)
        if is_open:
            is_new = is_inplace or all(result is not each for each in given)
            if is_wanted and is_new and steps.is_dense(result):
                self._note(func, args, kwargs, result, applied, uses, is_inplace)
            is_product = name in ledger.PRODUCTS and len(given) == 2
            is_product = is_product and given[0].shape == given[1].shape
            book.has_work |= is_product
            if (is_wanted or is_product) and private.next_node_number() != first:
                book.settle(tensors_in(result), first, given, name)
        return result

    def _in_another_way(
        self, func: Any, applied: Any, is_inplace: bool, args: Any, kwargs: Any
    ) -> Any:
        if func is functional.rms_norm and self.book.chains and steps.is_dense(args[0]):
            with self:
                return norms.spelled_rms_norm(*args, **kwargs)
        if applied and func in steps.ACTIVATIONS and applied.operands[0].requires_grad:
            with suppress(LeftAlone), private.without_function_modes():
                made = fusing.one_step(applied, inplace=is_inplace)
                if made is not None:
                    self.book.has_work = True
                    self.book.tally.add("fused", f"a call of {applied.step.name}", made.nbytes)
                return made
        return None

    def _note(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        result: Tensor,
        applied: Any,
        uses: Any,
        is_inplace: bool,
    ) -> None:
        more: dict[str, Any] = {"is_activation": func in steps.ACTIVATIONS}
        if not (applied or func in norms.AS_STEPS or func in steps.CASTS or func is functional.pad):
            return
        with torch.no_grad(), private.without_autocast():
            if func in norms.AS_STEPS and result.grad_fn is not None:
                applied = norms.AS_STEPS[func](result.grad_fn, *args, **kwargs)
            elif func in steps.CASTS and steps.is_dense(args[0]):
                applied = steps.cast(args[0], result.dtype)
            elif func is functional.pad and (pads := _constant_pads(*args, **kwargs)):
                applied, more = (
                    steps.cast(args[0], result.dtype),
                    {"pads": pads if any(pads[0]) else None},
                )
            if not applied or not steps.can_give(applied.step, result.dtype):
                return
            is_alias = applied.step.name == "detach"
            if not is_alias and all(each.device == result.device for each in applied.operands):
                count = max(each.numel() for each in applied.operands)
                uses = uses if is_inplace else self.book.uses(applied.operands, count)
                self.book.note_step(result, applied, uses, **more)


def _constant_pads(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    is_plain = steps.is_dense(input) and mode == "constant" and not isinstance(value, Tensor)
    is_plain = is_plain and all(type(each) is int and each >= 0 for each in pad)
    return (tuple(pad), value or 0) if is_plain else None
