"""The one call that Dynamo records. AOTAutograd then runs it on fake tensors, as plain Python."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nonlin.frontends.torch import torch_private
from nonlin.frontends.torch.rules import TorchRules
from nonlin.ir.definition import Definition, by_token
from nonlin.ir.text import digest, to_text

# A graph names a definition by what it computes, so that it means the same in tomorrow's cache.
_tokens: defaultdict[str, set[str]] = defaultdict(set)


def serve(action: str, definition: Definition, arrays: Any, parameters: Any, **options: Any) -> Any:
    name = _name(definition.token, definition.choices_in(parameters))
    # To Dynamo, a NumPy scalar is an array.
    parameters = tuple(torch.as_tensor(p) if isinstance(p, np.ndarray) else p for p in parameters)
    return opaque(action, name, arrays, parameters, **options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name(token: str, choices: tuple[int, ...]) -> str:
    definition = by_token[token]
    meaning = definition.is_builtin, definition.inputs, definition.parameters
    name = (
        f"{definition.name} {digest(repr(meaning) + to_text(definition.scalar_formula(choices)))}"
    )
    _tokens[name].add(token)
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def opaque(action: str, name: str, arrays: Any, parameters: Any, **options: Any) -> Any:
    torch_private.mark_cacheable(opaque, _source_digest())
    definition = next(filter(None, map(by_token.get, _tokens[name])))
    arrays, parameters = tuple(map(_settle, arrays)), tuple(map(_settle, parameters))
    settled = {key: _settle(value) for key, value in options.items()}
    return getattr(TorchRules(), action)(definition, arrays, parameters, **settled)


def _settle(value: Any) -> Any:
    """Parameters are worked on in float64 on the host, so the graph is specialised to them."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py*"))
    return digest(repr([each.read_bytes() for each in files if each.parent.name != "__pycache__"]))
