"""PyTorch tensors: kernels where there is plain memory, and the graph for whatever traces it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from nonlin.frontends.torch.frontend import FRONTEND
from nonlin.frontends.torch.shortcut import shortcut, wider_shortcut
from nonlin.ir.definition import Definition

__all__ = ["FRONTEND", "enter", "shortcut", "wider_shortcut"]


def enter(
    action: str,
    definition: Definition,
    arrays: tuple[Any, ...],
    parameters: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    if is_dynamo_compiling():
        # Imported only now, because loading Dynamo takes seconds.
        from nonlin.frontends.torch.dynamo import opaque

        # To Dynamo, a NumPy scalar is an array.
        parameters = tuple(
            torch.as_tensor(p) if isinstance(p, np.ndarray) else p for p in parameters
        )
        return opaque(action, definition.token, arrays, parameters, **options)
    return getattr(FRONTEND, action)(definition, arrays, parameters, **options)
