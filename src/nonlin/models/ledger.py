"""How a forward pass made each tensor, and so which of those that autograd saves can be dropped.

Hooks go on those saved tensors alone. Default hooks round the whole pass would be simpler, but
they switch off every tensor's version check, and make torch.func raise inside the model.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.frontends.torch import torch_private as private
from nonlin.models import remaking, stock
from nonlin.models.sources import Place, Source, Use
from nonlin.spellings import steps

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
        self.tally: list[tuple[str, str, int]] = []
        self.sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()

    def source(self, tensor: Tensor, *, is_new: bool = False) -> Source:
        old = found = self.sources.get(storage := tensor.untyped_storage())
        if found is None or is_new or not found.is_current():
            found = self.sources[storage] = Source(tensor)
            found.is_exposed = old is not None and old.is_exposed
        return found

    def hold(self, term: steps.Term) -> steps.Term | None:
        """The same term over what its tensors hold now. A small constant is copied."""
        found: list[Use | Tensor] = []
        count = max(each.numel() for each in term.operands)
        for each in term.operands:
            is_weight = isinstance(private.base_of(each), nn.Parameter)
            small = each.detach() if 4 * each.numel() <= count else None
            # A weight may be sharded or offloaded by the time that it is needed.
            if small is not None and each.dtype in steps.REALS and (is_weight or not each.grad_fn):
                found.append(small.clone())
            elif is_weight or each.is_inference():
                return None
            else:
                found.append(Use(self.source(each), Place.of(each), small is not None, small))
        return term.over(found)

    def note(self, result: Tensor, held: steps.Term | None, pads: Any = None) -> None:
        source = self.source(result, is_new=True)
        is_whole = result.nbytes == source.nbytes and 0 not in result.stride()
        if held and is_whole and held.step.can_give(result.dtype) and not source.is_exposed:
            held.dtype = result.dtype
            source.made, source.place, source.pads = held, Place.of(result), pads

    def before_write(self, tensor: Tensor) -> None:
        """Not every write changes a version. Recipes that start from it get a copy."""
        if source := self.sources.get(tensor.untyped_storage()):
            source.protect()
            source.storage = lambda: None

    def expose(self, tensor: Tensor) -> None:
        """From now on it may be written at any time."""
        if not tensor.is_inference():
            with stock.unseen():
                (source := self.source(tensor)).protect()
            source.made, source.is_exposed = None, True

    def keep_exact(self, tensor: Tensor) -> None:
        """An element that was picked out of it must stay equal to itself."""
        pending = list(filter(None, [self.sources.get(tensor.untyped_storage())]))
        for source in pending:
            operands = source.made.operands if source.made else ()
            pending += [each.source for each in operands if isinstance(each, Use)]
            source.made = source.recipe = None

    def settle(self, results: list[Tensor], first: int, operands: Any, name: str) -> None:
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
                is_open = slot.unpack_hook is None and type(saved) is Tensor
                if is_open and steps.is_dense(saved) and not _must_stay(saved):
                    if self.chains and not saved.is_meta:
                        self._note_autocast(private.base_of(saved), operands)
                    stub = self._decide(slot, saved, name)
                    if stub and getattr(node, "recipe", None) and name == OWN_KERNEL:
                        stub.read_through(node)

    def _note_autocast(self, copy: Tensor, operands: list[Tensor]) -> None:
        """Autocast makes its copy inside an operator, where no mode sees it."""
        node = copy.grad_fn if torch.is_autocast_enabled(copy.device.type) else None
        if node and node.name() == "ToCopyBackward0" and copy.untyped_storage() not in self.sources:
            for x in operands:
                if x.grad_fn and node.next_functions[0] == (x.grad_fn, x.output_nr):
                    self.note(copy, self.hold(steps.cast(x, copy.dtype)))

    def _decide(self, slot: Any, saved: Tensor, saver: str) -> remaking.Stub | None:
        if (source := self.source(saved)).is_kept:
            return None
        is_gate = source.made and source.made.step.is_activation and saver in PRODUCTS
        is_wanted = (self.chains or (self.products and is_gate)) and not source.is_exposed
        if is_wanted and source.recipe is None:
            source.recipe = remaking.recipe_for(source, may_copy=self.chains)
            if source.recipe:
                name = source.recipe.chain.name + ", pad" * bool(source.pads)
                self.tally.append(("dropped", name, source.nbytes))
        if not (is_wanted and source.recipe and saved.dtype is source.place.dtype):
            source.is_kept = True
            self.tally.append(("kept", f"for {saver}", source.nbytes))
            return None
        stub = remaking.Stub(source, Place.of(saved))
        slot.register_hooks(lambda _: stub, remaking.Stub.unpack)
        return stub


def _must_stay(saved: Tensor) -> bool:
    is_tiny = saved.untyped_storage().nbytes() < _LEAST_BYTES
    return is_tiny or isinstance(private.base_of(saved), nn.Parameter)
