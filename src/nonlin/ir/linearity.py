"""Whether a graph is linear in some of its leaves, judged from its operations alone."""

from collections.abc import Sequence
from enum import Enum, auto

from nonlin.ir.composite import has_lowering, inline
from nonlin.ir.graph import Node, fold, size_limit


class Degree(Enum):
    """The way that a value depends on the variables."""

    ZERO = auto()  # it is 0, and so both of the next two
    CONSTANT = auto()
    LINEAR = auto()
    OTHER = auto()


def is_linear(outputs: Sequence[Node], variables: Sequence[Node]) -> bool:
    """Whether each output is a sum of the variables, each times something that reads none."""
    known: dict[Node, Degree] = dict.fromkeys(variables, Degree.LINEAR)
    with size_limit():
        degrees = fold(inline(outputs, has_lowering), _step, known)
    return set(degrees) <= {Degree.ZERO, Degree.LINEAR}


def _step(current: Node, args: list[Degree]) -> Degree:
    match current.op, args:
        case "real", _ if current.attr == 0:
            return Degree.ZERO
        case ("add" | "sub" | "neg", terms) | ("select", [Degree.CONSTANT, *terms]):
            return _sum(terms)
        case "mul", [a, b]:
            return _product(a, b)
        case "fma", [a, b, c]:
            return _sum([_product(a, b), c])
        case "div", [a, Degree.CONSTANT]:
            return a
    return Degree.CONSTANT if set(args) <= {Degree.ZERO, Degree.CONSTANT} else Degree.OTHER


def _sum(terms: list[Degree]) -> Degree:
    kinds = set(terms) - {Degree.ZERO} or set(terms)
    return kinds.pop() if len(kinds) == 1 else Degree.OTHER


def _product(a: Degree, b: Degree) -> Degree:
    if Degree.ZERO in (a, b):
        return Degree.ZERO
    return b if a == Degree.CONSTANT else a if b == Degree.CONSTANT else Degree.OTHER
