"""Whether a raw pointer may be used: what a tensor is, and who is watching the call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MASK

TO_TORCH = {
    FLOAT16: torch.float16,
    BFLOAT16: torch.bfloat16,
    FLOAT32: torch.float32,
    FLOAT64: torch.float64,
    MASK: torch.uint8,
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}

dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing  # type: ignore[attr-defined]
in_functorch = torch._C._are_functorch_transforms_active

_HARMLESS_KEYS = ("ADInplaceOrView", "Autograd", "Autocast")
_plain_key_sets: dict[int, bool] = {}


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are just what its memory holds."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    keys = torch._C._dispatch_keys(tensor)
    plain = _plain_key_sets.get(keys.raw_repr())
    if plain is None:
        names = str(keys).removeprefix("DispatchKeySet(").removesuffix(")").split(", ")
        rest = [name for name in names if not name.startswith(_HARMLESS_KEYS)]
        plain = _plain_key_sets[keys.raw_repr()] = rest in (["CPU"], ["CUDA"], ["MPS"])
    return plain


def is_watched() -> bool:
    """Whether something is recording operations, and would see only an allocation."""
    if dispatch_modes() or is_jit_tracing():
        return True
    return bool(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch))


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return in_functorch() or forward_ad._current_level >= 0


def wants_standard_operators() -> bool:
    """Whether the recording must run without nonlin, or cannot hold an autograd.Function."""
    if is_jit_tracing() or torch.compiler.is_exporting():
        return True
    levels = torch._C._functorch.get_interpreter_stack() if in_functorch() else ()
    return any(level.key() == torch._C._functorch.TransformType.Functionalize for level in levels)


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
