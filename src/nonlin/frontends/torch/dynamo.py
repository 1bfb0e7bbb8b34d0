"""The one call that Dynamo records. AOTAutograd then runs it on fake tensors, as plain Python."""

from __future__ import annotations

from typing import Any

import torch

from nonlin.frontends.torch.frontend import FRONTEND
from nonlin.ir.definition import by_token


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def opaque(
    action: str, token: str, arrays: tuple[Any, ...], parameters: tuple[Any, ...], **options: Any
) -> Any:
    # Parameters are worked on in float64 on the host, so the graph is specialised to their values.
    def settle(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return int(value)
        return float(value) if isinstance(value, torch.SymFloat) else value

    settled = {name: settle(value) for name, value in options.items()}
    return getattr(FRONTEND, action)(
        by_token[token], tuple(map(settle, arrays)), tuple(map(settle, parameters)), **settled
    )
