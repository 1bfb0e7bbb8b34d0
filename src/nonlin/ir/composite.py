"""Operations that are differentiated whole, and only afterwards broken into primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from nonlin.ir.graph import Node, fold, inputs, node, rebuild, size_limit, substitute
from nonlin.ir.value import Operand, Value, as_real


class Composite:
    """A function of reals, described in up to three ways.

    meaning    the plain formula, for replay and for derivatives that `partials` leaves out.
               Without one, every framework has the function under `name`.
    partials   stable derivatives: one per leading argument.
    lowering   `(compute dtype, *arguments)` in primitives, accurate in the tails. Without one,
               the meaning is compiled.

    `overrides` says that the partials need not be those of the meaning, as in a straight-through
    estimator.
    """

    def __init__(
        self,
        name: str,
        *,
        arity: int = 1,
        meaning: Callable[..., Operand] | None = None,
        partials: Callable[..., Sequence[Operand]] | None = None,
        lowering: Callable[..., Value] | None = None,
        overrides: bool = False,
    ) -> None:
        self.overrides = overrides
        self.name = name
        self.symbols = inputs(arity)
        self.meaning = meaning
        self.partials = partials
        self.lowering = lowering

    def __call__(self, *operands: Operand) -> Value:
        return Value(node("call", *map(as_real, operands), attr=self))

    @cached_property
    def body(self) -> Node:
        """The meaning, as a graph over `symbols`."""
        assert self.meaning is not None
        with size_limit():
            return as_real(self.meaning(*map(Value, self.symbols)))

    def bind(self, graph: Node, args: Sequence[Node]) -> Node:
        """A graph over `symbols`, moved onto other arguments."""
        return substitute([graph], dict(zip(self.symbols, args, strict=True)))[0]


def inline(outputs: Sequence[Node], keep: Callable[[Composite], bool]) -> list[Node]:
    """Replace each composite that `keep` does not pick by its meaning."""
    bodies: dict[Composite, Node] = {}

    def step(current: Node, args: list[Node]) -> Node:
        if current.op != "call" or keep(current.attr):
            return rebuild(current, args)
        composite: Composite = current.attr
        if composite not in bodies:
            bodies[composite] = fold([composite.body], step)[0]
        return composite.bind(bodies[composite], args)

    return fold(outputs, step)


def has_lowering(composite: Composite) -> bool:
    return composite.lowering is not None


def is_elementary(composite: Composite) -> bool:
    return composite.meaning is None
