"""A formula as text that says all that it computes, derivatives included, in any process.

The text is JSON. A node is `[op, attr, *places of its arguments]`. A composite with a lowering is
`[name, digest]`, and is looked up in the library. Any other is written out, as
`[name, arity, overrides, place of its body, places of its partials]`, with null for a derived one.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nonlin.dtypes import FLOAT32, FLOAT64, FLOATS
from nonlin.ir import composite
from nonlin.ir.composite import Composite, has_lowering
from nonlin.ir.formula import Formula
from nonlin.ir.graph import MAX_OPERATIONS, Node, node, ordered
from nonlin.ir.value import Value
from nonlin.utils.caching import cached_on_owner


@cached_on_owner
def to_text(formula: Formula) -> str:
    header = [formula.name, formula.arity, list(formula.scalar_names)]
    return _json([*header, *_Table(formula.outputs).rows])


@lru_cache(maxsize=256)
def from_text(text: str) -> Formula:
    try:
        name, arity, scalar_names, outputs, rows, described = json.loads(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a formula; trace this graph again") from None
    nodes: list[Node] = []

    def revive(name: str, arity: int, overrides: bool, body: int, partials: list[Any]) -> Composite:
        return Composite(
            name,
            arity=arity,
            overrides=overrides,
            meaning=lambda *_: Value(nodes[body]),
            partials=lambda *_: [None if each is None else Value(nodes[each]) for each in partials],
        )

    composites = [_look_up(*each) if len(each) == 2 else revive(*each) for each in described]
    decode: dict[str, Any] = {"call": composites.__getitem__, "real": float, "round": FLOATS.get}
    for op, attr, *args in rows:
        attr = decode[op](attr) if op in decode else attr
        nodes.append(node(op, *(nodes[each] for each in args), attr=attr))
    return Formula(name, arity, [nodes[each] for each in outputs], scalar_names)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class _Table:
    """`rows` is (places of the outputs, nodes, composites). `opened` writes out the library too."""

    def __init__(self, outputs: Sequence[Node], *, opened: bool = False) -> None:
        self._places: dict[Node, int] = {}
        self._nodes: list[list[Any]] = []
        self._composites: list[Composite] = []
        first = self._add(outputs)
        described: list[Any] = []
        for each in self._composites:  # which grows meanwhile
            if len(described) == MAX_OPERATIONS:
                raise ValueError(f"{each.name}: its derivatives define new ones without end")
            is_named = has_lowering(each) and not opened
            described.append([each.name, _digest_of(each)] if is_named else self._describe(each))
        self.rows = first, self._nodes, described

    def _describe(self, each: Composite) -> list[Any]:
        body = self._add([each.body])[0] if each.meaning else None
        derivatives = [derivative and self._add([derivative])[0] for derivative in each.derivatives]
        row = [each.name, len(each.symbols), each.overrides, body, derivatives]
        if each.lowering:
            symbols = list(map(Value, each.symbols))
            row += self._add([each.lowering(dtype, *symbols).node for dtype in (FLOAT32, FLOAT64)])
        return row

    def _add(self, outputs: Sequence[Node]) -> list[int]:
        for each in ordered(outputs, self._places.__contains__):
            if each not in self._places:
                self._places[each] = len(self._nodes)
                self._nodes.append([each.op, self._attr(each), *map(self._places.get, each.args)])
        return [self._places[each] for each in outputs]

    def _attr(self, each: Node) -> Any:
        if each.op == "rarely":
            return digest(_json(_Table([each.attr.result]).rows))
        if each.op != "call":
            return repr(each.attr) if each.op in ("real", "round") else each.attr
        if each.attr not in self._composites:
            self._composites.append(each.attr)
        return self._composites.index(each.attr)


@cached_on_owner
def _digest_of(composite: Composite) -> str:
    call = node("call", *composite.symbols, attr=composite)
    return digest(_json(_Table([call], opened=True).rows))


def _look_up(name: str, wanted: str) -> Composite:
    for each in list(composite.library):
        if each.name == name and _digest_of(each) == wanted:
            return each
    raise ValueError(
        f"this graph was traced with another nonlin, whose {name} differs; trace it again"
    )


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
