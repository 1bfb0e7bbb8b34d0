"""What PyTorch itself makes of some steps, found once by running them on four elements."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from nonlin.models.calls import Args, Function, Kwargs, autocast_dtype, unobserved
from nonlin.models.capture.chains import Chain
from nonlin.models.capture.steps import Term
from nonlin.models.report import LeftAlone
from nonlin.utils.caching import remember


class StepResult(NamedTuple):
    """What one step gives."""

    dtype: torch.dtype
    requires_grad: bool
    keeps_layout: bool  # or else it is contiguous


class SavedTensorProfile(NamedTuple):
    """What PyTorch's backward needs of a chain."""

    reached: tuple[bool, ...]  # for each tensor, whether a gradient comes to it
    kept: tuple[bool, ...]  # and whether backward needs it
    held: int  # bytes an element that backward needs, beside parameters and the result


_results: dict[Hashable, StepResult] = {}
_profiles: dict[Hashable, SavedTensorProfile] = {}


def step_result(term: Term, device: torch.device) -> StepResult:
    """The term's operands are tensors."""
    has_grad = torch.is_grad_enabled()
    types = [(t.dtype, t.dim() > 0, t.requires_grad and has_grad) for t in term.operands]
    key = term.step, _setting(device), *types, *term.numbers  # PyTorch refuses some numbers
    if known := _results.get(key):
        return known
    with _trial():
        pairs = zip(term.operands, types, strict=True)
        samples = [_sample(t, device).requires_grad_(kind[2]).clone() for t, kind in pairs]
        made = term.step.call(term.step.function, samples, term.numbers)
    if not isinstance(made, Tensor):
        raise LeftAlone(f"not an elementwise formula: it uses {term.step.name}")
    found = StepResult(made.dtype, made.requires_grad, made.stride()[:1] != (2,))
    return remember(_results, key, found)


def cast_dtype(
    func: Function, args: Args, kwargs: Kwargs, device: torch.device
) -> torch.dtype | None:
    """None if the call does more than cast."""
    if kwargs.keys() & {"memory_format", "copy"} or any(arg is True for arg in args):
        return None
    with unobserved():
        made = func(*[_sample(t, device) if isinstance(t, Tensor) else t for t in args], **kwargs)
    return made.dtype if isinstance(made, Tensor) and made.device == device else None


def profile(chain: Chain, shape: Sequence[int], device: torch.device) -> SavedTensorProfile:
    """Without gradients, it is that of a call in which the full-sized tensors need one."""
    full, needs = [t.shape == shape for t in chain.leaves], [t.requires_grad for t in chain.leaves]
    needs = needs if any(needs) else full
    types = [(leaf.dtype, not leaf.shape) for leaf in chain.leaves]
    key = chain.lines, _setting(device), *full, *needs, *types
    return _profiles.get(key) or remember(_profiles, key, _try(chain, full, needs, device))


def _try(
    chain: Chain, full: list[bool], needs: list[bool], device: torch.device
) -> SavedTensorProfile:
    saved: list[Tensor] = []  # only what backward reads: it may never reach some nodes

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with _trial(note):
        leaves = [
            _sample(t, device, 2 if f else 1) for t, f in zip(chain.leaves, full, strict=True)
        ]
        given = [t.requires_grad_(need).clone() for t, need in zip(leaves, needs, strict=True)]
        values, supply = {~index: tensor for index, tensor in enumerate(given)}, iter(chain.numbers)
        for index, (step, _, operands) in enumerate(chain.lines):
            result = values[index] = step.call(step.function, map(values.get, operands), supply)
        if result.requires_grad:
            result.sum().backward()
        sizes = {t.data_ptr(): t.itemsize for t in saved if t.shape == result.shape}
        kept = tuple(t is not result and any(t.is_set_to(s) for s in saved) for t in given)
        sizes.pop(result.data_ptr(), None)
        reached = tuple(leaf.grad is not None for leaf in leaves)
    return SavedTensorProfile(reached, kept, sum(sizes.values()))


@cache
def clamps_as_we_do() -> bool:
    """Releases of PyTorch differ in clamp's gradient at a bound."""
    with _trial():
        x = torch.zeros((), requires_grad=True, device="cpu")
        return bool(torch.autograd.grad(x.clamp(0, 1), x)[0] == 1)


def _sample(like: Tensor, device: torch.device, side: int = 2) -> Tensor:
    """It is transposed, to show whether a result follows its operand's layout."""
    shape, strides = ((side, side), (1, side)) if like.shape else ((), ())
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=device).fill_(1)


@contextmanager
def _trial(unpack: Callable[[Tensor], Tensor] = Tensor.detach) -> Iterator[None]:
    try:
        with unobserved(), torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack):
                yield
    except (RuntimeError, TypeError) as error:
        raise LeftAlone(f"a trial of its steps raised: {error}") from error


def _setting(device: torch.device) -> tuple[object, ...]:
    return device.type, autocast_dtype(device), torch.get_default_dtype()
