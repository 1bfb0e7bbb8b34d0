"""Tables on 8-bit tensors, and PyTorch's own quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.backends import layout
from nonlin.dtypes import BYTE
from nonlin.frontends.base import dtype_name
from nonlin.frontends.fastpath.dispatcher import Plan
from nonlin.frontends.quantized import make_table
from nonlin.frontends.torch import devices, kernels, memory, torch_private
from nonlin.ir.definition import Definition

_CODES = {"quint8": torch.uint8, "qint8": torch.int8}


def look_up(table: np.ndarray, codes: Tensor, out: Tensor | None) -> Tensor:
    tensors = [codes] if out is None else [codes, out]
    if not codes.is_cpu or not kernels.may_run(tensors):
        entries = torch.tensor(table.tolist(), dtype=codes.dtype, device=codes.device)
        found = entries[codes.to(torch.int32) & 255]
        return found if out is None else out.copy_(found)
    if out is None:
        out = memory.empty_like(codes)
    else:
        torch.autograd.graph.increment_version(out)
    plan = Plan.of(devices.CPU.load_table(table.tobytes()), [BYTE], [BYTE])
    kernels.run(plan, [codes], [out])
    return out


def on_quantized_tensor(
    definition: Definition, x: Tensor, parameters: Sequence[Any], out: Tensor | None
) -> Tensor:
    memory.has_met_quantized.value = 1
    name = definition.name
    if dtype_name(x) not in _CODES or x.qscheme() != torch.per_tensor_affine or not x.is_cpu:
        raise TypeError(
            f"{name}: a quantized tensor must be quint8 or qint8, on the CPU, with one scale for "
            f"the whole tensor; got {x.dtype} with {x.qscheme()} on {x.device}"
        )
    if out is not None and (getattr(out, "dtype", None) != x.dtype or out.shape != x.shape):
        raise ValueError(f"{name}: the destination must have the quantized input's dtype and shape")
    codes = _codes(x)
    table = make_table(
        definition, parameters, dtype_name(codes), scale=x.q_scale(), zero_point=x.q_zero_point()
    )
    kind: Any = {"scale": table.scale, "zero_point": table.zero_point, "dtype": x.dtype}
    if torch_private.empty_quantized:
        result: Tensor = torch_private.empty_quantized([x.numel()], **kind, device="cpu")
    else:
        result = torch.quantize_per_tensor(torch.zeros(x.numel(), device="cpu").float(), **kind)
    result = result.as_strided(x.shape, layout.dense_strides(x.shape, x.stride()))
    look_up(table.entries, codes, _codes(result))
    return result if out is None else out.copy_(result)


def _codes(x: Tensor) -> Tensor:
    """Its integers where they lie: `int_repr` would copy them."""
    codes = torch.empty(0, dtype=_CODES[dtype_name(x)], device="cpu")
    return codes.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
