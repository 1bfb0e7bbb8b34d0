"""What PyTorch itself makes of some steps, found once by running them on four elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.caching import remember
from nonlin.frontends.torch import torch_private as private
from nonlin.models.report import LeftAlone
from nonlin.spellings.chains import Chain
from nonlin.spellings.steps import Term


class Habits(NamedTuple):
    reached: tuple[bool, ...]  # for each tensor, whether a gradient comes to it
    kept: tuple[bool, ...]  # and whether backward needs it
    held: int  # bytes an element that backward needs, beside parameters and the result
    keeps_layout: bool


_known: dict[Any, Any] = {}


def result_dtype(term: Term, device: torch.device) -> Any:
    key = term.step, _setting(device), *[(each.dtype, each.dim() > 0) for each in term.operands]
    if key in _known:
        return _known[key]
    with unseen(), torch.no_grad():
        samples = [_sample(each, device) for each in term.operands]
        result = term.step.call(term.step.function, samples, term.numbers)
    return remember(_known, key, getattr(result, "dtype", None))


def cast_dtype(func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    """None if the call does more than cast."""
    if kwargs.keys() & {"memory_format", "copy"} or any(each is True for each in args):
        return None
    with unseen():
        made = func(*[_sample(t, device) if isinstance(t, Tensor) else t for t in args], **kwargs)
    return made.dtype if isinstance(made, Tensor) and made.device == device else None


def habits(chain: Chain, shape: Any, device: torch.device) -> Habits:
    """Without gradients, they are those of a call in which the full-sized tensors need one."""
    full, needs = [t.shape == shape for t in chain.leaves], [t.requires_grad for t in chain.leaves]
    needs = needs if any(needs) else full
    key = (
        chain.lines,
        _setting(device),
        *full,
        *needs,
        *[(t.dtype, not t.shape) for t in chain.leaves],
    )
    found: Habits = _known.get(key) or remember(_known, key, _try(chain, full, needs, device))
    return found


def _try(chain: Chain, full: list[bool], needs: list[bool], device: torch.device) -> Habits:
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with _trial(note):
        leaves = [
            _sample(t, device, 2 if f else 1) for t, f in zip(chain.leaves, full, strict=True)
        ]
        given = [t.requires_grad_(need).clone() for t, need in zip(leaves, needs, strict=True)]
        values, supply = {~index: each for index, each in enumerate(given)}, iter(chain.numbers)
        for index, (step, _, operands) in enumerate(chain.lines):
            result = values[index] = step.call(step.function, map(values.get, operands), supply)
        sizes = {each.data_ptr(): each.itemsize for each in saved if each.shape == result.shape}
        kept = tuple(t is not result and any(t.is_set_to(s) for s in saved) for t in given)
        sizes.pop(result.data_ptr(), None)
        if result.requires_grad:
            result.sum().backward()
        reached = tuple(each.grad is not None for each in leaves)
    return Habits(reached, kept, sum(sizes.values()), result.stride()[:1] != (2,))


@cache
def clamps_as_we_do() -> bool:
    """Releases of PyTorch differ in clamp's gradient at a bound."""
    with _trial(Tensor.detach):
        x = torch.zeros((), requires_grad=True, device="cpu")
        return bool(torch.autograd.grad(x.clamp(0, 1), x)[0] == 1)


def _sample(like: Any, device: torch.device, side: int = 2) -> Tensor:
    """It is transposed, to show whether a result follows its operand's layout."""
    shape, strides = ((side, side), (1, side)) if like.shape else ((), ())
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=device).fill_(1)


@contextmanager
def unseen() -> Iterator[None]:
    """A checkpoint's two passes must show a mode the same operators."""
    modes = private.without_dispatch_modes() if private.dispatch_modes() else nullcontext()
    with private.without_function_modes(), modes:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            yield


@contextmanager
def _trial(pack: Callable[[Tensor], Tensor]) -> Iterator[None]:
    try:
        with unseen(), torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
                yield
    except RuntimeError as error:
        raise LeftAlone(f"a trial of its steps raised: {error}") from error


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _setting(device: torch.device) -> tuple[Any, ...]:
    return device.type, autocast_dtype(device), torch.get_default_dtype()
