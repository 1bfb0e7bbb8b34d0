"""A norm's result as an elementwise step over the statistics that PyTorch has saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin import ops
from nonlin.frontends.torch import torch_private as private
from nonlin.spellings.steps import Term, own


def _batch_norm(node: Any, x: Tensor, *running: Any, **given: Any) -> Term | None:
    is_known = node.name() in ("NativeBatchNormBackward0", "CudnnBatchNormBackward0")
    if not is_known or (given["training"] and x.is_mps):  # other kernels may save a variance
        return None
    wide, weight, bias = torch.promote_types(x.dtype, torch.float32), given["weight"], given["bias"]
    statistics = private.saved_statistics(node) if given["training"] else running
    if len(statistics) < 2:  # this PyTorch saves them under other names
        return None
    mean, scale = (each.to(wide) for each in statistics)
    # In the order of PyTorch's CPU kernel, so that a kink is crossed by the same elements.
    scale = scale if given["training"] else 1 / (scale + given["eps"]).sqrt()
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else torch.addcmul(bias.to(wide), mean, scale, value=-1)
    shape = -1, *[1] * (x.dim() - 2)
    return own(ops.fma, "batch_norm", x, scale.view(shape), shift.view(shape))


def _layer_norm(node: Any, x: Tensor, last: Any, weight: Any, eps: Any, bias: Any = None) -> Any:
    if node.name() not in ("NativeLayerNormBackward0", "FusedRmsNormBackward0"):
        return None
    found, axes = private.saved_statistics(node), len(last)
    if len(found) < 1 + (node.name() == "NativeLayerNormBackward0"):
        return None
    if len(found) == 2 == found[0].itemsize:  # they were rounded after the result was made
        variance, centre = torch.var_mean(x.float(), list(range(-axes, 0)), correction=0)
        found = [centre, (variance + eps).rsqrt()]
    mean, scale = [0, *(each.reshape(*x.shape[:-axes], *[1] * axes) for each in found)][-2:]
    affine = 1 if weight is None else weight, 0 if bias is None else bias
    return own(_normalized, "layer_norm", x, mean, scale, *affine)


def _normalized(x: Any, mean: Any, scale: Any, weight: Any, bias: Any) -> Any:
    return ops.fma((x - mean) * scale, weight, bias)


# These functions give a mode their optional arguments by name, and all of them.
AS_STEPS: dict[Any, Any] = {
    functional.batch_norm: _batch_norm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _layer_norm,
}


def spelled_rms_norm(x: Tensor, last: Any, weight: Any, eps: Any) -> Any:
    """The operators that PyTorch runs on the CPU, where it has no fused kernel. None if unsure."""
    fits = all(t is None or t.shape[-len(last) :] == tuple(last) for t in (x, weight))
    if not (x.is_cpu and x.is_floating_point() and x.is_contiguous() and fits):
        return None
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    y = wide * torch.rsqrt(wide.pow(2).mean(tuple(range(-len(last), 0)), keepdim=True) + eps)
    return (y if weight is None else y * weight).to(x.dtype)
