"""Where, in a method's syntax tree, an activation's result goes only into a multiplication."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeGuard

# Nodes that run once and in order, and that change no tensor themselves.
_STRAIGHT = (
    *(ast.Assign, ast.Return, ast.Call, ast.keyword, ast.Name, ast.Constant, ast.Attribute),
    *(ast.Subscript, ast.Slice, ast.Tuple, ast.BinOp, ast.UnaryOp),
    *(ast.operator, ast.unaryop, ast.expr_context),
)
# With these, a name could be read from somewhere that the search below does not follow.
_ESCAPES = (ast.Global, ast.Nonlocal, ast.Try, ast.Yield, ast.YieldFrom)


class Product(NamedTuple):
    call: ast.Call
    multiplication: ast.BinOp
    exposed: list[str] | None  # variables within reach of the children that run between, if any do


class Method:
    def __init__(self, tree: ast.FunctionDef, owner: type, gates: Collection[str]) -> None:
        """`gates` are the attributes that hold activations."""
        self.nodes = list(ast.walk(tree))
        self.owner = owner
        self.gates = gates
        self.me = next((each.arg for each in (*tree.args.posonlyargs, *tree.args.args)), "")

    def products(self) -> list[Product]:
        arguments = [each.arg for each in self.nodes if isinstance(each, ast.arg)]
        if arguments.count(self.me) != 1 or _uses(self.me, self.nodes, ast.Store):
            return []
        return [
            Product(call, multiplication, self._exposed(between))
            for call, multiplication, between in (*self._direct(), *self._through_variable())
            if all(map(self._is_harmless, between))
        ]

    def _direct(self) -> Iterator[tuple[ast.Call, ast.BinOp, list[ast.AST]]]:
        for node in self.nodes:
            if _is_product(node):
                if self._is_gate_call(node.right):
                    yield node.right, node, []
                elif self._is_gate_call(node.left):
                    yield node.left, node, _in_order(node.right)

    def _through_variable(self) -> Iterator[tuple[ast.Call, ast.BinOp, list[ast.AST]]]:
        if any(isinstance(node, _ESCAPES) for node in self.nodes):
            return
        blocks = [getattr(node, field, None) for node in self.nodes for field in ("body", "orelse")]
        for block in (each for each in blocks if isinstance(each, list)):
            for index, statement in enumerate(block):
                match statement:
                    case ast.Assign([ast.Name(name)], call) if self._is_gate_call(call):
                        for multiplication, between in self._sole_use(name, block[index + 1 :]):
                            yield call, multiplication, between

    def _sole_use(
        self, name: str, following: Sequence[ast.stmt]
    ) -> Iterator[tuple[ast.BinOp, list[ast.AST]]]:
        steps: list[ast.AST] = []
        for statement in following:
            steps += _in_order(statement)
            if reads := _uses(name, steps, ast.Load):
                break
        else:
            return
        ends_here = _uses(name, _in_order(statement), ast.Store)
        if len(reads if ends_here else _uses(name, self.nodes, ast.Load)) > 1:
            return
        if all(isinstance(each, _STRAIGHT) for each in steps):
            for index, step in enumerate(steps):
                if _is_product(step) and reads[0] in (step.left, step.right):
                    yield step, [each for each in steps[:index] if each is not reads[0]]

    def _is_harmless(self, node: ast.AST) -> bool:
        """Whether it can change the gate only by calling a child."""
        if isinstance(node, ast.Call):
            return bool(self._called_child(node))
        if isinstance(node, ast.Attribute | ast.Subscript):
            return not isinstance(node.ctx, ast.Store)
        return isinstance(node, _STRAIGHT)

    def _exposed(self, between: Sequence[ast.AST]) -> list[str] | None:
        exposed, known = [], {self.me}
        for node in between:
            if isinstance(node, ast.Name) and node.id not in known:
                known.add(node.id)
                exposed += [node.id] * isinstance(node.ctx, ast.Load)
        return exposed if any(isinstance(node, ast.Call) for node in between) else None

    def _called_child(self, call: ast.Call) -> str | None:
        match call.func:
            case ast.Attribute(ast.Name(self.me), name) if not hasattr(self.owner, name):
                return name
        return None

    def _is_gate_call(self, node: ast.AST) -> TypeGuard[ast.Call]:
        return (
            isinstance(node, ast.Call)
            and self._called_child(node) in self.gates
            and (len(node.args), node.keywords) == (1, [])
            and not isinstance(node.args[0], ast.Starred)
        )


def _is_product(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)


def _uses(name: str, nodes: Sequence[ast.AST], kind: type[ast.expr_context]) -> list[ast.Name]:
    return [n for n in nodes if isinstance(n, ast.Name) and n.id == name and type(n.ctx) is kind]


def _in_order(node: ast.AST) -> list[ast.AST]:
    """The nodes of straight code, in the order in which Python finishes them."""
    is_assignment = isinstance(node, ast.Assign)
    children = list(ast.iter_child_nodes(node))
    ordered = [children[-1], *children[:-1]] if is_assignment else children
    return [*(each for child in ordered for each in _in_order(child)), node]
