"""Records how each tensor of a forward pass was made, and drops saved ones that can be recomputed.

Hooks go on those saved tensors alone. Default hooks round the whole pass would be simpler, but
they switch off every tensor's version check, and make torch.func raise inside the model.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import Node

from nonlin.frontends.torch import torch_private as private
from nonlin.models.calls import autocast_dtype, is_dense, unobserved
from nonlin.models.recompute.plan import DroppedTensor, Planner
from nonlin.models.recompute.sources import (
    Operand,
    Origin,
    Place,
    Source,
    exact_copy,
    span_of,
)
from nonlin.models.report import Outcome, Tally
from nonlin.models.settings import Settings

PRODUCTS = ("mul", "multiply", "imul")
_LEAST_BYTES = 1024  # below this, a plan is as large as its tensor


class Scope(StrEnum):
    """What is done in a module's calls. Pickles hold these values."""

    EVERYTHING = "chains"  # every saved tensor that is cheap to recompute is dropped
    GATES = "products"  # an activation's output is dropped where a product has saved it
    FUNCTIONS = "calls"  # activation functions get kernels, as in the two above
    EXCLUDED = "nothing"  # a caller's tracker is paused


class _Thread(threading.local):
    """A thread's tracker, while it runs a patched forward pass."""

    tracker: Tracker | None = None


thread = _Thread()


def current() -> Tracker | None:
    """This thread's tracker, if it may record now."""
    tracker = thread.tracker
    is_open = tracker and not tracker.is_paused and torch.is_grad_enabled()
    return tracker if is_open and not (has_other_owner() or in_transform()) else None


def has_other_owner() -> bool:
    """Whether hooks or a dispatch mode have charge of saved tensors, as under a checkpoint."""
    return bool(private.saved_tensor_hooks() or private.dispatch_modes())


def in_transform() -> bool:
    return bool(private.in_functorch() or private.in_forward_mode())


class Tracker:
    """The saved-tensor tracker of one forward pass."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.is_paused = scope, False
        self.has_work = False  # whether the pass had a product or an activation function
        self.gates = 0  # how many products were given an activation's output
        self.fused: list[str] = []  # the name of each activation function that got a kernel
        self.tally: Tally = []
        self._planner = Planner(may_copy=scope is Scope.EVERYTHING)
        self._sources: WeakKeyDictionary[UntypedStorage, Source] = WeakKeyDictionary()
        self._exposed: WeakSet[UntypedStorage] = WeakSet()

    def _source(self, tensor: Tensor) -> Source:
        source = self._sources.get(storage := tensor.untyped_storage())
        if source is None or not source.is_current():
            source = self._sources[storage] = Source(tensor)
        return source

    def operands(self, tensors: Sequence[Tensor]) -> list[Operand] | None:
        """What a call is about to read, or None if backward could not read the same."""
        operands, count = [], max(tensor.numel() for tensor in tensors)
        for tensor in tensors:
            content: Source | Tensor
            if 4 * span_of(tensor) <= count:
                content = exact_copy(tensor)
            elif (
                isinstance(private.base_of(tensor), nn.Parameter)  # it may be sharded or offloaded
                or tensor.is_inference()
                or tensor.untyped_storage() in self._exposed
            ):
                return None
            else:
                content = self._source(tensor)
            operands.append(Operand(content, Place.of(tensor), tensor.requires_grad))
        return operands

    def record(
        self,
        result: Tensor,
        run: Callable[[Sequence[Tensor]], Tensor],
        name: str,
        operands: Sequence[Operand] | None,
        *,
        is_inplace: bool = False,
        is_activation: bool = False,
    ) -> None:
        """Note that `run` has just made the result from these operands."""
        storage = result.untyped_storage()
        is_whole = result.nbytes == storage.nbytes() and 0 not in result.stride()
        if operands and is_whole and storage not in self._exposed:
            source, settings = self._source(result), Settings.now(result.device)
            place, source.is_external = Place.of(result), not storage.resizable()
            source.origin = Origin(run, name, is_inplace, is_activation, operands, settings, place)

    def record_copy(self, copy: Tensor, operands: Sequence[Operand] | None) -> None:
        """Note that it is its one operand, cast or cloned."""
        self.record(copy, partial(_copy_as, copy.dtype), "cast", operands)

    def before_write(self, tensor: Tensor) -> None:
        """Not every write changes a version."""
        if source := self._sources.get(tensor.untyped_storage()):
            with unobserved():
                source.retire()

    def expose(self, tensor: Tensor) -> None:
        """From now on it may be written at any time, unseen."""
        self.before_write(tensor)
        self._exposed.add(tensor.untyped_storage())

    def is_gate(self, tensor: Tensor) -> bool:
        source = self._sources.get(tensor.untyped_storage())
        return bool(source and source.origin and source.origin.is_activation)

    def review(
        self, results: Sequence[Tensor], first_node: int, inputs: Sequence[Tensor], saver: str
    ) -> None:
        """Keep or drop each tensor that a call's autograd nodes, from this number on, saved."""
        for node in _nodes_from(results, first_node):
            for slot in private.saved_slots(node):
                saved = slot.data
                if slot.unpack_hook is None and is_dense(saved) and not _must_stay(saved):
                    if self.scope is Scope.EVERYTHING:
                        self._record_autocast(private.base_of(saved), inputs)
                    if dropped := self._drop(saved, saver):
                        slot.register_hooks(lambda _, made=dropped: made, DroppedTensor.unpack)

    def release(self, operands: Sequence[Operand] | None) -> None:
        """After a call. What is external can be read later only if autograd relies on it too."""
        for content, _, _ in operands or ():
            if isinstance(content, Source) and content.is_external and not content.is_kept:
                content.retire()

    def _record_autocast(self, copy: Tensor, inputs: Sequence[Tensor]) -> None:
        """Autocast makes its copy inside an operator, where no mode sees it."""
        node = copy.grad_fn if autocast_dtype(copy.device) is copy.dtype else None
        if (
            node
            and node.name() == "ToCopyBackward0"
            and copy.untyped_storage() not in self._sources
        ):
            for x in inputs:
                if x.grad_fn and node.next_functions[0] == (x.grad_fn, x.output_nr):
                    self.record_copy(copy, operands := self.operands([x]))
                    self.release(operands)

    def _drop(self, saved: Tensor, saver: str) -> DroppedTensor | None:
        """What is to stand for a saved tensor, or None if it stays."""
        if (source := self._source(saved)).is_kept:
            return None
        is_gate = self.scope is Scope.GATES and saver in PRODUCTS and self.is_gate(saved)
        is_wanted = (self.scope is Scope.EVERYTHING or is_gate) and saved.is_floating_point()
        if plan := is_wanted and self._planner.plan_for(source):
            if not plan.has_savers:
                self.tally.append((Outcome.DROPPED, plan.describe(), source.nbytes))
            return DroppedTensor(saved, plan, source.version)
        source.is_kept = True
        self.tally.append((Outcome.KEPT, f"for {saver}", source.nbytes))
        return None


def _nodes_from(results: Sequence[Tensor], first: int) -> Iterator[Node]:
    pending, seen = [result.grad_fn for result in results], set()
    while pending:
        node = pending.pop()
        # The node that accumulates a leaf's gradient has the highest number there is.
        if node is not None and node not in seen and first <= private.number_of(node) < 1 << 62:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def _copy_as(dtype: torch.dtype, tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].to(dtype, copy=True)


def _must_stay(saved: Tensor) -> bool:
    is_tiny = saved.is_meta or saved.untyped_storage().nbytes() < _LEAST_BYTES
    return is_tiny or isinstance(private.base_of(saved), nn.Parameter)
