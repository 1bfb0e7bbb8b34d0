"""The one call that Dynamo records. AOTAutograd then runs it on fake tensors, as plain Python."""

from __future__ import annotations

import numpy as np
import torch

from nonlin.frontends import Action
from nonlin.frontends.torch import digests, torch_private
from nonlin.frontends.torch.rules import TorchRules
from nonlin.ir.definition import Definition

Values = tuple[object, ...]

_name_of = torch.compiler.assume_constant_result(digests.name_of)


def serve(
    action: Action, definition: Definition, arrays: Values, parameters: Values, **options: object
) -> object:
    name = _name_of(definition.token, definition.choices_in(parameters))
    # To Dynamo, a NumPy scalar is an array.
    parameters = tuple(torch.as_tensor(p) if isinstance(p, np.ndarray) else p for p in parameters)
    return opaque(action.value, name, arrays, parameters, **options)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def opaque(action: str, name: str, arrays: Values, parameters: Values, **options: object) -> object:
    torch_private.mark_cacheable(opaque, digests.source_digest())
    arrays, parameters = tuple(map(_specialize, arrays)), tuple(map(_specialize, parameters))
    fixed = {key: _specialize(value) for key, value in options.items()}
    return getattr(TorchRules(), action)(digests.named(name), arrays, parameters, **fixed)


def _specialize(value: object) -> object:
    """Parameters are worked on in float64 on the host, so the graph is specialised to them."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value
