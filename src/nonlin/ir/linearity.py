"""Whether a graph is linear in some of its leaves, judged from its operations alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from nonlin.ir.composite import has_lowering, inline
from nonlin.ir.graph import Node, fold, size_limit

# "free" reads none of the variables. "zero" is both that and linear.
Dependence = Literal["zero", "free", "linear", "other"]


def is_linear(outputs: Sequence[Node], variables: Sequence[Node]) -> bool:
    """Whether each output is a sum of the variables, each times something that reads none."""
    known: dict[Node, Dependence] = dict.fromkeys(variables, "linear")
    with size_limit():
        return set(fold(inline(outputs, has_lowering), _step, known)) <= {"zero", "linear"}


def _step(current: Node, args: list[Dependence]) -> Dependence:
    match current.op, args:
        case "real", _ if current.attr == 0:
            return "zero"
        case ("add" | "sub" | "neg", terms) | ("select", ["free", *terms]):
            return _sum(terms)
        case "mul", [a, b]:
            return _product(a, b)
        case "fma", [a, b, c]:
            return _sum([_product(a, b), c])
        case "div", [a, "free"]:
            return a
    return "free" if set(args) <= {"zero", "free"} else "other"


def _sum(terms: list[Dependence]) -> Dependence:
    kinds = set(terms) - {"zero"} or set(terms)
    return kinds.pop() if len(kinds) == 1 else "other"


def _product(a: Dependence, b: Dependence) -> Dependence:
    if "zero" in (a, b):
        return "zero"
    return b if a == "free" else a if b == "free" else "other"
