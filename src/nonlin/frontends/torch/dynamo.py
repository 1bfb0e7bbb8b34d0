"""The one call that Dynamo records. AOTAutograd then runs it on fake tensors, as plain Python."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from nonlin.frontends.request import Action, Request
from nonlin.frontends.torch import digests, torch_private
from nonlin.frontends.torch.rules import TorchRules

_name_of = torch.compiler.assume_constant_result(digests.name_of)


def serve(request: Request) -> object:
    action, definition, arrays, parameters, *options = request
    name = _name_of(definition.token, definition.choices_in(parameters))
    # To Dynamo, a NumPy scalar is an array.
    parameters = tuple(torch.as_tensor(p) if isinstance(p, np.ndarray) else p for p in parameters)
    return opaque(action.value, name, arrays, parameters, *options)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def opaque(action: str, name: str, *fields: object) -> object:
    torch_private.mark_cacheable(opaque, digests.source_digest())
    return TorchRules().serve(Request(Action(action), digests.named(name), *_specialize(fields)))


def _specialize(value: object) -> Any:
    """Parameters are worked on in float64 on the host, so the graph is specialised to them."""
    if isinstance(value, tuple):
        return tuple(map(_specialize, value))
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value
