"""How a built-in is declared."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from nonlin.core import Activation
from nonlin.ir.definition import Definition

BUILTINS: dict[str, Activation] = {}


def builtin(
    *,
    kind: type[Activation] = Activation,
    positional_inplace: bool = False,
    complaint: Callable[..., str | None] | None = None,
    autocast: Mapping[str, str] | None = None,
    quantized_range: tuple[float, int] | None = None,
) -> Callable[[Callable[..., Any]], Activation]:
    """`nonlin.activation`, plus what it takes to stand in for `torch.nn.functional`'s function."""

    def declare(function: Callable[..., Any]) -> Activation:
        definition = Definition(function)
        definition.is_builtin = True
        definition.complaint = complaint
        definition.autocast = autocast or {}
        definition.quantized_range = quantized_range
        made = BUILTINS[definition.name] = kind(definition, positional_inplace=positional_inplace)
        made.__module__ = "nonlin"  # the name that pickles hold
        return made

    return declare


def seal() -> None:
    """From here on, a built-in's derivative cannot be replaced."""
    for each in BUILTINS.values():
        each._definition.is_sealed = True
