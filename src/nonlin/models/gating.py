"""`activation(gate) * up` at run time: one kernel where that is the same, and two steps if not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from nonlin.definitions.gated import geglu, swiglu
from nonlin.frontends.torch import torch_private as private
from nonlin.models import recompute
from nonlin.models.swap import Swap, current_swap, safe_to_keep, supports

FUSED = {"silu": swiglu, "gelu": geglu}


class _Deferred:
    """A call of an activation that waits for its multiplication. No other code ever sees one."""

    def __init__(self, activation: Any, swap: Swap, gate: Tensor, version: int | None) -> None:
        self.activation = activation
        self.swap = swap
        self.gate = gate
        self.version = version  # of the gate, if other code can reach it in the meantime

    def check_gate(self) -> None:
        if self.version is not None and private.version_of(self.gate) != self.version:
            raise RuntimeError(
                "a fused activation's input has been modified by an inplace operation before its "
                "product: patch this model with fuse=False, or exclude this module"
            )

    def alone(self) -> Any:
        return self.activation(self.gate)

    def fits(self, up: Any) -> bool:
        gate = self.gate
        return (
            supports(up)
            and (gate.dtype, gate.device) == (up.dtype, up.device)
            and gate.shape == up.shape
            and gate.stride() == up.stride()
            # With a constant gate, PyTorch keeps one tensor where we would keep two.
            and (gate.requires_grad or not up.requires_grad)
        )

    def times(self, up: Tensor) -> Any:
        fused, parameters = FUSED[self.swap["activation"]], self.swap["parameters"]
        product = fused(safe_to_keep(self.swap, self.gate), up, **parameters)
        recompute.offer(product, fused, parameters)
        return product


def can_gate(swap: Swap) -> bool:
    return swap["activation"] in FUSED and not swap["inplace"]


def defer(activation: Any, gate: Any, exposed: tuple[Any, ...] | None = None) -> Any:
    """`activation(gate)`. If children run before `multiply`, `exposed` has what they are given."""
    swap = current_swap(activation, gate)
    if swap is None or not private.CAN_REWIRE or not can_gate(swap) or _is_observed(activation):
        return activation(gate)
    if exposed is None:
        return _Deferred(activation, swap, gate, None)
    # A child may overwrite a gate that autograd does not keep. A compiler drops an idle copy.
    is_kept = gate.requires_grad and torch.is_grad_enabled() and not swap["copies_input"]
    if is_dynamo_compiling() or not is_kept:
        return _Deferred(activation, swap, gate.clone(), None)
    if (
        recompute.is_transformed()
        or gate.is_inference()
        or any(_may_alias(gate, t) for t in exposed)
    ):
        return activation(gate)
    return _Deferred(activation, swap, gate, private.version_of(gate))


def multiply(left: Any, right: Any) -> Any:
    """`left * right`, either of which may come from `defer`."""
    if isinstance(left, _Deferred):
        left.check_gate()
        if left.fits(right):
            return left.times(right)
        left = left.alone()
    if isinstance(right, _Deferred):
        right.check_gate()
        if right.fits(left):
            return right.times(left)
        right = right.alone()
    return left * right


def _is_observed(activation: Any) -> bool:
    """Whether anything would notice that the module was not called."""
    return isinstance(activation, nn.Module) and (
        private.has_hooks(activation) or "forward" in activation.__dict__
    )


def _may_alias(gate: Tensor, value: Any) -> bool:
    if supports(value):
        return bool(private.is_alias_of(gate, value))
    return not (value is None or isinstance(value, int | float | str))
