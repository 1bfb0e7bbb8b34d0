"""The one call that Dynamo records. AOTAutograd then runs it on fake tensors, as plain Python."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from nonlin.frontends.torch import digests, torch_private
from nonlin.frontends.torch.rules import TorchRules
from nonlin.ir.definition import Definition

_name_of = torch.compiler.assume_constant_result(digests.name_of)


def serve(action: str, definition: Definition, arrays: Any, parameters: Any, **options: Any) -> Any:
    name = _name_of(definition.token, definition.choices_in(parameters))
    # To Dynamo, a NumPy scalar is an array.
    parameters = tuple(torch.as_tensor(p) if isinstance(p, np.ndarray) else p for p in parameters)
    return opaque(action, name, arrays, parameters, **options)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def opaque(action: str, name: str, arrays: Any, parameters: Any, **options: Any) -> Any:
    torch_private.mark_cacheable(opaque, digests.source_digest())
    arrays, parameters = tuple(map(_settle, arrays)), tuple(map(_settle, parameters))
    settled = {key: _settle(value) for key, value in options.items()}
    return getattr(TorchRules(), action)(digests.named(name), arrays, parameters, **settled)


def _settle(value: Any) -> Any:
    """Parameters are worked on in float64 on the host, so the graph is specialised to them."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value
