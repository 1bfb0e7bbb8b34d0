"""A norm's result as an elementwise step over the statistics that PyTorch has saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.frontends.torch import torch_private as private
from nonlin.models.steps import Applied, Step, is_dense


def _step(name: str, *operands: Any) -> Applied | None:
    tensors = [each for each in operands if isinstance(each, Tensor)]
    marks = tuple(Tensor if isinstance(each, Tensor) else each for each in operands)
    return Applied(Step(None, name, marks), tensors, []) if all(map(is_dense, tensors)) else None


def _batch_norm(
    node: Any,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Applied | None:
    if node.name() not in ("NativeBatchNormBackward0", "CudnnBatchNormBackward0") or (
        training and input.is_mps
    ):
        return None  # other kernels may save a variance instead
    wide = torch.promote_types(input.dtype, torch.float32)
    if training:
        mean, scale = (each.to(wide) for each in private.saved_statistics(node))
    else:
        mean, scale = running_mean.to(wide), 1 / (running_var.to(wide) + eps).sqrt()
    # In the order of PyTorch's CPU kernel, so that a kink is crossed by the same elements.
    scale = scale.clone() if weight is None else scale * weight
    shift = -mean * scale if bias is None else torch.addcmul(bias.to(wide), mean, scale, value=-1)
    shape = -1, *[1] * (input.dim() - 2)
    return _step("batch_norm", input, scale.view(shape), shift.view(shape))


def _layer_norm(
    node: Any,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Applied | None:
    if node.name() not in ("NativeLayerNormBackward0", "FusedRmsNormBackward0"):
        return None
    axes = len(normalized_shape)
    shape = *input.shape[:-axes], *[1] * axes
    found = private.saved_statistics(node)
    if len(found) == 2 == found[0].itemsize:  # they were rounded after the result was made
        variance, centre = torch.var_mean(input.float(), list(range(-axes, 0)), correction=0)
        found = [centre, (variance + eps).rsqrt()]
    mean, scale = [0, *(each.reshape(shape) for each in found)][-2:]
    affine = 1 if weight is None else weight, 0 if bias is None else bias
    return _step("layer_norm", input, mean, scale, *affine)


def _rms_norm(
    node: Any, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    return _layer_norm(node, input, normalized_shape, weight)


AS_STEPS: dict[Any, Any] = {
    functional.batch_norm: _batch_norm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
}


def spelled_rms_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    """The operators that PyTorch runs on the CPU, where it has no fused kernel. None if unsure."""
    axes = len(normalized_shape)
    shapes = {
        tuple(normalized_shape),
        input.shape[-axes:],
        (input if weight is None else weight).shape[-axes:],
    }
    if not (input.is_cpu and input.is_floating_point()) or len(shapes) > 1:
        return None
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    y = x * torch.rsqrt(x.pow(2).mean(tuple(range(-axes, 0)), keepdim=True) + eps)
    return (y if weight is None else y * weight).to(input.dtype)
