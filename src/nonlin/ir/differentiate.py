"""Symbolic differentiation, forward from one input.

Going forward, `select` picks between two finished derivatives, so a branch that was not chosen
cannot leak a NaN. Each derivative also carries the condition under which it is not identically
zero, so that a flat piece gives 0 whatever it is later multiplied by.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nonlin.ir.composite import Composite
from nonlin.ir.graph import ONE, TRUE, ZERO, Kind, Node, fold, node
from nonlin.ir.value import Operand, Value, as_real, sign


class Slope(NamedTuple):
    """A derivative: `value` where `live` holds, and exactly zero elsewhere."""

    live: Node
    value: Node

    def times(self, factor: Operand) -> Slope:
        return Slope(self.live, node("mul", self.value, as_real(factor)))

    def over(self, divisor: Node) -> Slope:
        return Slope(self.live, node("div", self.value, divisor))

    def negated(self) -> Slope:
        return Slope(self.live, node("neg", self.value))


def settle(slope: Slope | None) -> Node:
    """The derivative as one expression."""
    return ZERO if slope is None else node("select", slope.live, slope.value, ZERO)


def total(slopes: Iterable[Slope | None]) -> Slope | None:
    result = None
    for slope in filter(None, slopes):
        if result is None:
            result = slope
        elif result.live is slope.live:
            result = Slope(slope.live, node("add", result.value, slope.value))
        else:
            either = node("or", result.live, slope.live)
            result = Slope(either, node("add", settle(result), settle(slope)))
    return result


def differentiate(outputs: Sequence[Node], variable: Node) -> list[Slope | None]:
    """The derivative of each output; None where it is zero everywhere."""
    partials: dict[tuple[Composite, int], Slope | None] = {}

    def step(current: Node, slopes: list[Slope | None]) -> Slope | None:
        if current.kind is not Kind.REAL or current.op in ("floor", "rint") or not any(slopes):
            return None
        if current.op == "select":
            return _choose(current.args[0], slopes[1], slopes[2])
        terms = []
        for index, slope in enumerate(slopes):
            if slope and current.op == "call":
                key = (current.attr, index)
                if key not in partials:
                    partials[key] = _partial(*key)
                terms.append(_chain(current, partials[key], slope))
            elif slope:
                terms.append(_primitive(current, index, slope))
        return total(terms)

    return fold(outputs, step, {variable: Slope(TRUE, ONE)})


def _primitive(current: Node, index: int, slope: Slope) -> Slope:
    """What argument `index`, whose derivative is `slope`, adds to the derivative of a node."""
    args = current.args
    match current.op, index:
        case ("add" | "threshold" | "round", _) | ("sub", 0) | ("fma", 2):
            return slope
        case ("neg" | "sub", _):
            return slope.negated()
        case ("mul" | "fma", _):
            return slope.times(Value(args[1 - index]))
        case ("div", 0):
            return slope.over(args[1])
        case ("div", 1):
            # Not a / b^2, whose square overflows long before the derivative does.
            return slope.over(args[1]).times(-Value(current))
        case ("abs", _):
            return slope.times(sign(Value(args[0])))
        case ("sqrt", _):
            return slope.over(node("add", current, current))
    raise NotImplementedError(f"no derivative rule for {current.op}")


def _choose(condition: Node, chosen: Slope | None, other: Slope | None) -> Slope | None:
    otherwise = node("not", condition)
    if chosen and other:
        live = chosen.live
        if live is not other.live:
            live = node("or", node("and", condition, live), node("and", otherwise, other.live))
        return Slope(live, node("select", condition, chosen.value, other.value))
    if chosen:
        return Slope(node("and", condition, chosen.live), chosen.value)
    return other and Slope(node("and", otherwise, other.live), other.value)


def _partial(composite: Composite, index: int) -> Slope | None:
    """A composite's derivative in one argument, over its own symbols."""
    given = composite.slopes[index] if index < len(composite.slopes) else None
    if given is not None:
        return _find_flat_pieces(given)
    return differentiate([composite.body], composite.symbols[index])[0]


def _find_flat_pieces(derivative: Node) -> Slope | None:
    def step(current: Node, slopes: list[Slope | None]) -> Slope | None:
        if current.op == "select":
            return _choose(current.args[0], slopes[1], slopes[2])
        return None if current is ZERO else Slope(TRUE, current)

    return fold([derivative], step)[0]


def _chain(call: Node, partial: Slope | None, inner: Slope) -> Slope | None:
    if partial is None:
        return None
    live, value = (call.attr.bind(part, call.args) for part in partial)
    return Slope(node("and", inner.live, live), node("mul", inner.value, value))
