"""Where a later layer has saved an activation's output, keep a recipe for it instead.

The hooks go on those saved tensors alone, which are found by walking the autograd graph during
and after the forward pass. Default hooks around the whole pass would be simpler, but they switch
off every tensor's version check, and make torch.func raise inside the model.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling

from nonlin.core import Activation
from nonlin.frontends.torch import torch_private as private


class _Origin(NamedTuple):
    """Left on an activation's autograd node. It holds no tensor: a node outlives its backward."""

    activation: Activation
    parameters: dict[str, Any]
    version: int  # of the output
    address: int


class _Recipe:
    """Stands for a saved tensor that is an activation's output, or a view of it."""

    def __init__(self, origin: _Origin, inputs: tuple[Tensor, ...], saved: Tensor) -> None:
        self.origin = origin
        self.inputs = [each.detach() for each in inputs]
        self.versions = [private.version_of(each) for each in inputs]
        self.view = saved.shape, saved.stride(), saved.storage_offset()

    def evaluate(self) -> Tensor:
        activation, parameters = self.origin.activation, self.origin.parameters
        if [private.version_of(each) for each in self.inputs] != self.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: the input of nonlin.{activation.__name__}, from which its "
                "output is recomputed"
            )
        with private.without_autocast():
            output: Tensor = activation(*self.inputs, **parameters)
        return output.as_strided(*self.view)


class _Pass:
    """One forward pass, and the nodes of it that have been looked at."""

    def __init__(self) -> None:
        self.first = private.next_node_number()
        self.seen: set[int] = set()  # by number, so that no abandoned branch is kept alive

    def release_behind(self, nodes: list[Any]) -> None:
        while nodes:
            node = nodes.pop()
            if node is None:
                continue
            number = private.number_of(node)
            if number < self.first or number in self.seen:
                continue
            self.seen.add(number)
            nodes.extend([each for each, _ in node.next_functions])
            # An activation's own inputs are what its recipes start from.
            if not hasattr(node, "nonlin_origin"):
                for slot in _saved_slots(node):
                    _release(slot)


class _State(threading.local):
    current: _Pass | None = None


_state = _State()


def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a model's forward, with recomputation unless something else has charge of the graph."""
    if is_compiling() or _state.current or _must_stand_aside():
        return forward(*args, **kwargs)
    _state.current = current = _Pass()
    try:
        result = forward(*args, **kwargs)
    finally:
        _state.current = None
    current.release_behind([each.grad_fn for each in _tensors_in(result)])
    return result


def offer(output: Tensor, activation: Activation, parameters: dict[str, Any]) -> None:
    """Note how an output was made, and release the earlier ones that led up to it."""
    if is_compiling():
        return
    current = _state.current
    if current is None or _must_stand_aside():
        return
    node: Any = output.grad_fn
    # A learned parameter may be sharded or offloaded by the time that the output is needed.
    is_learned = any(isinstance(each, Tensor) for each in parameters.values())
    if isinstance(node, BackwardCFunction) and not is_learned:
        origin = _Origin(activation, parameters, private.version_of(output), output.data_ptr())
        node.nonlin_origin = origin  # type: ignore[attr-defined]
        current.release_behind([node])


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return private.in_functorch() or private.in_forward_mode()


def _must_stand_aside() -> bool:
    can_start = private.CAN_REWIRE and torch.is_grad_enabled()
    return not can_start or is_transformed() or private.others_have_the_graph()


def _release(slot: Any) -> None:
    saved = slot.data
    if type(saved) is not Tensor or slot.unpack_hook is not None:
        return
    output = private.base_of(saved)
    origin: _Origin | None = getattr(output.grad_fn, "nonlin_origin", None)
    if origin is None or (origin.version, origin.address) != (
        private.version_of(output),
        output.data_ptr(),
    ):
        return
    try:
        inputs = output.grad_fn.saved_tensors  # type: ignore[union-attr]
    except RuntimeError:  # overwritten or freed; autograd says so if they are needed
        return
    is_reinterpreted = saved.dtype is not output.dtype or saved.is_neg()
    if not is_reinterpreted and _can_remake(output, inputs):
        recipe = _Recipe(origin, inputs, saved)
        slot.register_hooks(lambda _: recipe, _Recipe.evaluate)


def _can_remake(output: Tensor, inputs: tuple[Tensor, ...]) -> bool:
    first = inputs[0]
    if first.dtype is not output.dtype:  # the activation kept a mask
        return False
    if any(isinstance(private.base_of(t), torch.nn.Parameter) for t in inputs):
        return False
    # Written in place, an output has the layout of its input, and the kept copy may have another.
    return private.version_of(output) == 0 or (first.stride(), 0) == (
        output.stride(),
        output.storage_offset(),
    )


def _saved_slots(node: Any) -> Iterator[Any]:
    for name in _slot_names(node.__class__):
        try:
            found = getattr(node, name)
        except RuntimeError:  # the model has already run backward through this node
            return
        yield from filter(None, found if type(found) is tuple else (found,))


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(private.SAVED_PREFIX)]


def _tensors_in(result: Any) -> Iterator[Tensor]:
    seen, pending = set(), [result]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Mapping):
            pending.extend(value.values())
        elif isinstance(value, list | tuple):
            pending.extend(value)
        elif dataclasses.is_dataclass(value):
            pending.extend(getattr(value, each.name, None) for each in dataclasses.fields(value))
