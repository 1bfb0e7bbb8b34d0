"""Evaluating MLX arrays so that their memory can be read, without harming a transform.

`mx.eval` drops the graph behind an array. Inside a transform it spares the arrays that are marked
as traced, but an inner `grad` or `jvp` takes those marks off, and the outer one then finds zeros.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import mlx.core as mx

from nonlin.frontends.private_api import PrivateApi

PRIVATE_API = PrivateApi("MLX")
# Older releases run mx.vmap through a custom function's own graph, whatever rules it has.
VMAP_KEEPS_OUT = tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) >= (0, 32, 5)  # type: ignore[attr-defined]
_latest = threading.local()


def evaluate(arrays: Sequence[mx.array]) -> bool:
    """False for the placeholders of mx.compile or mx.vmap, or if a transform would be harmed."""
    marked = _marked_array()
    try:
        if marked is not None and not _in_transform(marked):
            mx.eval(*arrays)
        elif _can_keep_graphs():
            _keeping_graphs(lambda: mx.eval(*arrays))
        else:
            return False
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def may_be_vmapped(arrays: Sequence[mx.array]) -> bool:
    """Whether they hang on a placeholder, as under mx.vmap or mx.compile. Nothing is evaluated."""
    marked = _marked_array()
    if marked is not None and not _in_transform(marked):
        return False
    # Inside a vjp rule every placeholder is refused alike, so the forward pass's answer stands.
    if not _meets_live_placeholder([]):
        _latest.answer = _meets_live_placeholder(arrays)
    return getattr(_latest, "answer", True)


def _meets_live_placeholder(arrays: Sequence[mx.array]) -> bool:
    try:  # the last has no value either, and is refused in other words
        mx.eval(*arrays, mx.stop_gradient(_spent_placeholder()))
    except (ValueError, RuntimeError) as error:
        return "function transformations" in str(error)
    return True


@cache
def _spent_placeholder() -> mx.array:
    kept = []

    def keep(x: mx.array) -> mx.array:
        kept.append(x)
        return -x

    mx.vmap(keep)(mx.zeros(1))
    return kept[0]


def _keeping_graphs(action: Callable[[], object]) -> None:
    """MLX drops no graph while a vjp rule runs, so run the action as one."""

    def rule(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        action()
        return cotangent

    identity: Any = mx.custom_function(lambda x: x)
    identity.vjp(rule)
    mx.vjp(identity, [mx.array(0.0)], [mx.array(0.0)])


@cache
def _can_keep_graphs() -> bool:
    """Whether a second derivative survives `_keeping_graphs`, as MLX does not say that it will."""

    def first_derivative(x: mx.array) -> mx.array:
        result: mx.array = mx.grad(lambda x: x * x * x)(x)
        _keeping_graphs(lambda: mx.eval(result))
        return result

    survives = mx.grad(first_derivative)(mx.array(2.0)).item() == 12
    if not survives:
        cost = "inside a transform, activations on the CPU fall back to MLX operations"
        PRIVATE_API.lacks("a way to evaluate an array and keep its graph", cost)
    return bool(survives)


def _in_transform(marked: mx.array) -> bool:
    try:
        mx.async_eval(mx.stop_gradient(marked))  # refused for a marked array, in a transform only
    except ValueError:
        return True
    return False


@cache
def _marked_array() -> mx.array | None:
    """An array that stays marked, since its transform never finished. None if MLX unmarks it."""
    kept, seen = [], []

    def abandon(x: mx.array) -> mx.array:
        kept.append(x)
        raise LookupError

    def look(x: mx.array) -> mx.array:
        seen.append(_in_transform(kept[0]))
        return x

    with suppress(LookupError):
        mx.grad(abandon)(mx.array(0.0))
    mx.grad(look)(mx.array(0.0))
    return kept[0] if all(seen) else None
