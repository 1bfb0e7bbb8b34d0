"""How a forward pass made each tensor, and so which of those that autograd saves can be dropped.

Hooks go on those saved tensors alone. Default hooks round the whole pass would be simpler, but
they switch off every tensor's version check, and make torch.func raise inside the model.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.frontends.torch import torch_private as private
from nonlin.models import remaking, steps
from nonlin.models.remaking import Made, Place, Source, Use
from nonlin.models.report import Tally

OWN_KERNEL = "an activation"
PRODUCTS = ("mul", "multiply", "imul")
_LEAST_BYTES = 1024  # below this, a recipe is as large as its tensor


class _Thread(threading.local):
    ledger: Ledger | None = None


thread = _Thread()


def current() -> Ledger | None:
    book = thread.ledger
    is_open = book and not book.is_paused and torch.is_grad_enabled()
    return book if is_open and not (is_overseen() or is_transformed()) else None


def is_overseen() -> bool:
    """A checkpoint's second pass has no ledger, and a tracer would not see a recipe."""
    return bool(private.has_saved_tensor_hooks() or private.dispatch_modes())


def is_transformed() -> bool:
    return bool(private.in_functorch() or private.in_forward_mode())


class Ledger:
    """For "products" it drops only an activation's output that one has saved; for "calls", none."""

    def __init__(self, watches: str) -> None:
        self.chains, self.products = watches == "chains", watches == "products"
        self.is_paused = self.has_work = False
        self.tally = Tally()
        self.exposed: weakref.WeakSet[Any] = weakref.WeakSet()
        self.sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()

    def source(self, tensor: Tensor) -> Source:
        found = self.sources.get(tensor.untyped_storage())
        if found is None or not found.is_current():
            return self._new_source(tensor)
        return found

    def _new_source(self, tensor: Tensor) -> Source:
        made = self.sources[storage := tensor.untyped_storage()] = Source(tensor)
        made.is_exposed = storage in self.exposed
        return made

    def uses(self, tensors: Sequence[Tensor], count: int) -> list[Use | Tensor] | None:
        """For the operands of a result that has `count` elements. A small constant is copied."""
        found: list[Use | Tensor] = []
        for each in tensors:
            if each.is_inference():
                return None
            is_weight = isinstance(private.base_of(each), nn.Parameter)
            is_small = 4 * each.numel() <= count
            # A weight may be sharded or offloaded by the time that it is needed.
            if is_small and each.dtype in steps.REALS and (is_weight or each.grad_fn is None):
                found.append(each.detach().clone())
            elif is_weight:
                return None
            else:
                found.append(
                    Use(self.source(each), Place.of(each), each.detach() if is_small else None)
                )
        return found

    def note(
        self, result: Tensor, lines: Any, uses: Any, numbers: Sequence[float], **more: Any
    ) -> None:
        source = self._new_source(result)
        if (
            uses
            and not source.is_exposed
            and result.nbytes == source.nbytes
            and 0 not in result.stride()
        ):
            source.made = Made(lines, uses, numbers, Place.of(result), **more)

    def note_step(self, result: Tensor, applied: steps.Applied, uses: Any, **more: Any) -> None:
        line = applied.step, result.dtype, tuple(~i for i in range(len(applied.operands)))
        self.note(result, (line,), uses, applied.numbers, **more)

    def before_write(self, tensor: Tensor, *, is_certain: bool = True) -> None:
        """Not every write changes a version. Recipes that start from it get a copy."""
        source = self.sources.get(storage := tensor.untyped_storage())
        if not is_certain:
            self.exposed.add(storage)
        if source is not None and is_certain:
            del self.sources[storage]
            source.retire()
        elif source is not None:
            source.made, source.is_exposed = None, True
            if source.pin:
                source.pin.copy()

    def keep_exact(self, tensor: Tensor) -> None:
        """An element that was picked out of it must stay equal to itself."""
        pending = list(filter(None, [self.sources.get(tensor.untyped_storage())]))
        for source in pending:
            pending += (
                [u.source for u in source.made.uses if isinstance(u, Use)] if source.made else []
            )
            source.made = source.recipe = None

    def settle(self, results: Sequence[Tensor], first: int, operands: Any, name: str) -> None:
        """Go through what the autograd nodes numbered from `first` have saved."""
        pending, seen = [each.grad_fn for each in results], set()
        while pending:
            node: Any = pending.pop()
            if node is None or node in seen or not first <= private.number_of(node) < 1 << 62:
                continue
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            for slot in private.saved_slots(node):
                saved = slot.data
                if slot.unpack_hook is None and type(saved) is Tensor and steps.is_dense(saved):
                    if (
                        self.chains
                        and not saved.is_meta
                        and torch.is_autocast_enabled(saved.device.type)
                    ):
                        self._note_autocast(saved, operands)
                    stub = self._decide(slot, saved, name)
                    if stub and getattr(node, "recipe", None) and name == OWN_KERNEL:
                        stub.read_through(node)

    def _note_autocast(self, saved: Tensor, operands: Sequence[Tensor]) -> None:
        """Autocast makes its copy inside an operator, where no mode sees it."""
        copy = private.base_of(saved)
        node = copy.grad_fn
        is_cast = node is not None and node.name() == "ToCopyBackward0"
        if is_cast and copy.untyped_storage() not in self.sources:
            for x in operands:
                if x.grad_fn and node.next_functions[0] == (x.grad_fn, x.output_nr):
                    self.note_step(copy, steps.cast(x, copy.dtype), self.uses([x], 0))

    def _decide(self, slot: Any, saved: Tensor, saver: str) -> remaking.Stub | None:
        is_tiny = saved.untyped_storage().nbytes() < _LEAST_BYTES
        if (
            is_tiny
            or isinstance(private.base_of(saved), nn.Parameter)
            or (source := self.source(saved)).is_kept
        ):
            return None
        is_gate = source.made is not None and source.made.is_activation and saver in PRODUCTS
        is_wanted = self.chains or (self.products and is_gate)
        if source.recipe is None and is_wanted:
            source.recipe = remaking.recipe_for(source, may_copy=self.chains)
            if source.recipe:
                self.tally.add("dropped", source.recipe.name, source.nbytes)
        if (
            not (source.recipe and is_wanted)
            or source.is_exposed
            or saved.dtype is not source.recipe.dtype
        ):
            source.is_kept = True
            self.tally.add("kept", f"for {saver}", source.nbytes)
            return None
        stub = remaking.Stub(source, Place.of(saved))
        slot.register_hooks(lambda _: stub, remaking.Stub.unpack)
        return stub
