"""A module is patched by giving the instance a `forward`, which calls the one that it had."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from nonlin.frontends.torch import devices
from nonlin.frontends.torch import torch_private as private
from nonlin.models import capture, ledger, recompute
from nonlin.models.report import Status
from nonlin.spellings import steps

# Without gradients, a kernel repays the cost of capture only from this many elements.
_LEAST_FOR_INFERENCE = 1 << 18
_INNER = "_nonlin_inner"  # the forward that the instance already had, if any
_HANDLE = "_nonlin_forward"  # finds it again if someone wraps it in turn


class Forward:
    """`watches` says what a ledger drops in its calls. "nothing" pauses a caller's ledger."""

    module: nn.Module
    __call__: Callable[..., Any]  # see `attach`

    def start(self, captures: bool, watches: str | None, status: Status) -> None:
        self.captures, self.watches, self.status = captures, watches, status
        self.infers: Any = captures  # whether capture pays without gradients
        # Each is by `training`: the first such call's steps, or 0, and if it had nothing to watch.
        self.verdicts: dict[bool, int] = {}
        self.idle: set[bool] = set()

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        forward, book = _stock(module), ledger.thread.ledger
        if _must_stand_aside():
            return forward(*args, **kwargs)
        if self.captures and self.verdicts.get(module.training, True):
            return self._captured(module.training, forward, args, kwargs)
        is_idle = book is None and (self.watches == "nothing" or module.training in self.idle)
        if is_idle or not (self.watches and is_grad_enabled()) or ledger.is_overseen():
            return forward(*args, **kwargs)
        if book is not None:
            was_paused, book.is_paused = book.is_paused, self.watches == "nothing"
            try:
                return forward(*args, **kwargs)
            finally:
                book.is_paused = was_paused
        book = ledger.Ledger(self.watches)
        self.status.tally, result = book.tally, recompute.watch(book, forward, args, kwargs)
        if not (book.chains or book.has_work):
            self.idle.add(module.training)
        return result

    def _captured(self, training: bool, forward: Any, args: Any, kwargs: Any) -> Any:
        with private.without_function_modes():
            inputs = steps.tensors_in([args, kwargs])
            is_served = bool(inputs) and all(map(steps.is_dense, inputs)) and inputs[0].numel() > 0
            is_served = is_served and inputs[0].dtype in steps.REALS
            is_served = is_served and devices.backend_for(inputs[0].device) is not None
            tape = is_served and capture.Tape(inputs, self.verdicts.get(training))
        if not tape:
            return forward(*args, **kwargs)
        result, chain = tape.run(forward, args, kwargs), tape.fused
        if not is_grad_enabled():  # then only arithmetic can repay a capture
            self.infers = chain and (len(chain.names) > 1 or chain.task.formula.is_transcendental)
        # The first verdict stands, since a checkpoint's two passes must save the same tensors.
        if training not in self.verdicts and (chain or tape.left):
            self.verdicts[training] = max(len(tape.promises), 1) if chain else 0
            if chain or not any(self.verdicts.values()):
                what = chain and f"{type(self.module).__name__} -> one kernel for {chain.name}"
                self.status.say(what or str(tape.left), is_left=not chain)
        return result

    # Libraries read a forward's signature, and Accelerate wraps its function.
    @property
    def __wrapped__(self) -> Any:
        return vars(self.module).get(_INNER) or MethodType(type(self.module).forward, self.module)

    @property
    def __func__(self) -> Callable[..., Any]:
        @functools.wraps(type(self.module).forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return (self if module is self.module else _stock(module))(*args, **kwargs)

        return forward

    def __getattr__(self, name: str) -> Any:
        if name in ("module", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return attach, (self.module, self.captures, self.watches)

    def reduce_module(self, protocol: Any) -> tuple[Any, ...]:
        """So that every copy of the module, even a shallow one, gets a forward of its own."""
        state = self.module.__getstate__()
        state = self._without_us(state) if isinstance(state, dict) else state
        return blank, (type(self.module), self.captures, self.watches), state

    def replicate(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), private.REPLICATE)(self.module)
        replica.__dict__ = self._without_us(vars(replica))
        attach(replica, self.captures, self.watches).verdicts = self.verdicts
        return replica

    def refuse_script(self) -> None:
        raise RuntimeError("torch.jit.script cannot compile nonlin: call nonlin.unpatch first")

    def _without_us(self, state: dict[str, Any]) -> dict[str, Any]:
        own = {_HANDLE, *_METHODS, "forward" if state.get("forward") is self else ""}
        return {key: value for key, value in state.items() if key not in own}


_kinds: weakref.WeakKeyDictionary[type, type[Forward]] = weakref.WeakKeyDictionary()
_METHODS = {
    "__reduce_ex__": "reduce_module",
    "__prepare_scriptable__": "refuse_script",
    private.REPLICATE: "replicate",
}


def attach(module: nn.Module, captures: bool, watches: Any, status: Any = None) -> Forward:
    """Pickles name it, where another library has wrapped our forward."""
    kind, held = type(module), vars(module)
    if kind not in _kinds:

        def call(self: Forward, /, *args: Any, **kwargs: Any) -> Any:
            module = self.module
            # Every microsecond here counts against generating a token.
            if not is_dynamo_compiling() and (
                is_grad_enabled() or (self.infers and _is_large(args))
            ):
                return self.run(module, args, kwargs)
            if _INNER in module.__dict__:
                return module.__dict__[_INNER](*args, **kwargs)
            return type(module).forward(module, *args, **kwargs)

        # Dynamo limits the compilations of each code object, so classes must not share one.
        call.__code__ = call.__code__.replace()
        _kinds[kind] = type("Forward", (Forward,), {"__call__": call})
    if _HANDLE not in held:
        if "forward" in held:
            held[_INNER] = held["forward"]
        held["forward"] = held[_HANDLE] = made = _kinds[kind]()
        made.module = module
        held.update({name: getattr(made, own) for name, own in _METHODS.items()})
    ours: Forward = held[_HANDLE]
    ours.start(captures, watches, status or Status())
    return ours


def detach(module: nn.Module) -> None:
    held = vars(module)
    if _HANDLE in held:
        held[_HANDLE].start(False, None, Status())
        if held.get("forward", held[_HANDLE]) is held[_HANDLE]:  # or else a wrapper still calls it
            for name in ("forward", _HANDLE, *_METHODS):
                held.pop(name, None)
            if _INNER in held:
                held["forward"] = held.pop(_INNER)
    held.pop("_nonlin_swap", None)
    held.update({k: v.original for k, v in held.items() if isinstance(v, SwappedFunction)})


def blank(kind: type[nn.Module], captures: bool, watches: str | None) -> nn.Module:
    """An empty patched module, for pickle to fill."""
    return attach(object.__new__(kind), captures, watches).module


class SwappedFunction:
    """Where a module that release 0.1 pickled holds an activation function, `original`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (_must_stand_aside() or ledger.is_overseen() or ledger.thread.ledger):
            return recompute.watch(ledger.Ledger("calls"), self.original, args, kwargs)
        return self.original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Copying asks for special methods, and does so before `original` is set.
        if name == "original" or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.original == getattr(other, "original", other))

    def __hash__(self) -> int:
        return hash(self.original)


def _is_large(args: tuple[Any, ...]) -> bool:
    count = args[0].numel() if args and type(args[0]) is Tensor else 0
    return type(count) is int and count >= _LEAST_FOR_INFERENCE  # a tracer's is a tensor


def _stock(module: nn.Module) -> Any:
    # Dynamo would rebuild a bound method as `module.forward`, which is ours.
    return module.__dict__.get(_INNER) or functools.partial(type(module).forward, module)


def _must_stand_aside() -> bool:
    is_traced = not private.CAN_REWIRE or is_compiling() or private.is_jit_tracing()
    return bool(is_traced or ledger.is_transformed() or private.is_dynamo_active())
