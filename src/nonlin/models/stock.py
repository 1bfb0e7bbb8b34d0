"""What PyTorch itself makes of some steps, found once by running them on four elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.caching import remember
from nonlin.frontends.torch import torch_private as private
from nonlin.models.report import LeftAlone
from nonlin.models.steps import Applied, Line


class Habits(NamedTuple):
    reached: tuple[bool, ...]  # for each tensor, whether a gradient comes to it
    kept: tuple[bool, ...]  # and whether backward needs it
    held: int  # bytes an element that backward needs, beside parameters and the result
    keeps_layout: bool


_dtypes: dict[Any, Any] = {}
_known: dict[Any, Habits] = {}


def result_dtype(applied: Applied, device: torch.device) -> Any:
    step, operands, numbers = applied
    key = step, _setting(device), *[(each.dtype, each.dim() > 0) for each in operands]
    if key not in _dtypes:
        with unseen(), torch.no_grad():
            result = step.call(step.function, [sample(t, device) for t in operands], numbers)
        return remember(_dtypes, key, getattr(result, "dtype", None))
    return _dtypes[key]


def habits(
    lines: tuple[Line, ...], tensors: Sequence[Tensor], numbers: Sequence[float], shape: Any
) -> Habits:
    """Without gradients, they are those of a call in which the full-sized tensors need one."""
    device, is_training = tensors[0].device, any(each.requires_grad for each in tensors)
    full = [each.shape == shape for each in tensors]
    needs = [each.requires_grad for each in tensors] if is_training else full
    key = lines, _setting(device), *full, *needs, *[(t.dtype, t.dim() > 0) for t in tensors]
    if key in _known:
        return _known[key]
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with _trial(note):
        leaves = [
            (sample(each, device) if is_full else each.new_ones([1] * (each.dim() > 0)))
            for each, is_full in zip(tensors, full, strict=True)
        ]
        given = [t.requires_grad_(need).clone() for t, need in zip(leaves, needs, strict=True)]
        values, supply = {~index: each for index, each in enumerate(given)}, iter(numbers)
        for index, (step, _, operands) in enumerate(lines):
            result = values[index] = step.call(step.function, map(values.get, operands), supply)
        sizes = {each.data_ptr(): each.itemsize for each in saved if each.shape == result.shape}
        kept = tuple(t is not result and any(t.is_set_to(s) for s in saved) for t in given)
        sizes.pop(result.data_ptr(), None)
        if result.requires_grad:
            result.sum().backward()
        reached = tuple(each.grad is not None for each in leaves)
    return remember(
        _known, key, Habits(reached, kept, sum(sizes.values()), result.stride()[:1] != (2,))
    )


@cache
def clamps_as_we_do() -> bool:
    """Releases of PyTorch differ in clamp's gradient at a bound."""
    with _trial(Tensor.detach):
        x = torch.zeros((), requires_grad=True, device="cpu")
        return bool(torch.autograd.grad(x.clamp(0, 1), x)[0] == 1)


def sample(like: Tensor, device: torch.device) -> Tensor:
    """It is transposed, to show whether a result follows its operand's layout."""
    shape, strides = ((2, 2), (1, 2)) if like.dim() else ((), ())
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
