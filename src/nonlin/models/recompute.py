"""A mode round a forward pass, which tells the ledger of each call and swaps inline activations."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nonlin.frontends.torch import torch_private as private
from nonlin.models import fusing, ledger, norms
from nonlin.models.report import LeftAlone
from nonlin.spellings import steps
from nonlin.spellings.steps import tensors_in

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


@dataclass(eq=False)
class _Watcher(TorchFunctionMode):
    book: ledger.Ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, book = kwargs or {}, self.book
        name, kind = _kind_of(func)
        if kind == "query" or torch.compiler.is_compiling() or ledger.is_transformed():
            return func(*args, **kwargs)
        given = list(filter(steps.is_dense, tensors_in((*args, *kwargs.values()))))
        is_open, term = ledger.current() is book, None
        is_inplace = steps.writes(func, kwargs) and name != "requires_grad"
        is_wanted = is_open and bool(given) and (book.chains or func in steps.ACTIVATIONS)
        if is_wanted and name not in _JUMPS and len({each.device for each in given}) == 1:
            term = steps.read(func, args, kwargs, given[0].is_cpu)
        if is_wanted and (made := self._instead(func, term, args, kwargs)) is not None:
            return made
        is_picking = term.may_tie if term else kind == "picking"
        held = book.hold(term) if term and name != "detach" else None
        for each in tensors_in(args[0] if is_inplace and args else kwargs.get("out")):
            if steps.is_dense(each):
                book.before_write(each)
        for each in given if kind == "exposing" or is_picking else ():
            (book.expose if kind == "exposing" else book.keep_exact)(each)
        first, result = private.next_node_number(), func(*args, **kwargs)
        is_new = is_wanted and steps.is_dense(result) and (is_inplace or result is not given[0])
        if is_new and held:
            book.note(result, held)
        elif is_new and args and given[0] is args[0] and result.device == args[0].device:
            self._note_other(func, args, kwargs, result)
        is_product = name in ledger.PRODUCTS and len(given) == 2 and is_open
        is_product = is_product and given[0].shape == given[1].shape
        book.has_work |= is_product
        if (is_wanted or is_product) and private.next_node_number() != first:
            book.settle(tensors_in(result), first, given, name)
        return result

    def _instead(self, func: Any, term: Any, args: Any, kwargs: Any) -> Any:
        if func is functional.rms_norm and steps.is_dense(args[0]):
            with self:
                return norms.spelled_rms_norm(*args, **kwargs)
        if term and func in steps.ACTIVATIONS and term.operands[0].requires_grad:
            with suppress(LeftAlone), private.without_function_modes():
                made, _ = fusing.one_step(term, inplace=steps.writes(func, kwargs))
                if made is not None:
                    self.book.has_work = True
                    self.book.tally.append(("fused", f"a call of {term.step.name}", made.nbytes))
                return made
        return None

    def _note_other(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        pads = _constant_pads(*args, **kwargs) if func is functional.pad else None
        if pads or func in steps.CASTS:
            held = self.book.hold(steps.cast(args[0], result.dtype))
            self.book.note(result, held, pads if pads and any(pads[0]) else None)
        elif func in norms.AS_STEPS and result.grad_fn is not None:
            with torch.no_grad(), private.without_autocast():
                term = norms.AS_STEPS[func](result.grad_fn, *args, **kwargs)
            if term and all(map(steps.is_dense, term.operands)):
                self.book.note(result, self.book.hold(term))


def _constant_pads(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    is_plain = mode == "constant" and all(type(each) is int and each >= 0 for each in pad)
    return (tuple(pad), value or 0) if is_plain and not isinstance(value, Tensor) else None
