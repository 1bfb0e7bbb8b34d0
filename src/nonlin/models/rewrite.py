"""A class's methods, compiled again with their gated products handed to `gating`.

Every other line stays as it was written, so casts, branches and tracebacks are the original's.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

from nonlin.models import gating
from nonlin.models.products import Method, Product
from nonlin.models.report import LeftAlone

_GATING = "_nonlin_gating"


def fused_methods(owner: Any, gates: tuple[str, ...]) -> tuple[dict[str, Any], str | None]:
    """What a subclass needs in order to fuse, and why a likely method was left, if one was."""
    members = {name: each for base in owner.__mro__[::-1] for name, each in vars(base).items()}
    functions = tuple(pair for pair in members.items() if isinstance(pair[1], FunctionType))
    return _fused_methods(owner, gates, functions)


@functools.cache  # by the functions too, since other libraries replace a class's methods
def _fused_methods(
    owner: Any, gates: tuple[str, ...], functions: tuple[tuple[str, FunctionType], ...]
) -> tuple[dict[str, Any], str | None]:
    methods: dict[str, Any] = {}
    reason = None
    for name, function in functions:
        try:
            if name != "__init__" and (fused := _fuse(function, owner, gates)):
                methods[name] = fused
        except LeftAlone as why:
            reason = f"not fused: {why}"
    return methods, reason


def _fuse(function: FunctionType, owner: type, gates: tuple[str, ...]) -> FunctionType | None:
    code, closure = function.__code__, function.__closure__ or ()
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(wrapped, FunctionType):
        # A decorator's wrapper: give a copy of it the fused function to call.
        inner = _fuse(wrapped, owner, gates)
        holds = [cell.cell_contents is wrapped for cell in closure] if inner else []
        if not any(holds):
            return None
        closure = tuple(CellType(inner) if h else c for h, c in zip(holds, closure, strict=True))
    elif set(gates).isdisjoint(code.co_names) or not _multiplies(code):
        return None
    else:
        code = _fused_code(function, owner, gates)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(made, function)
    return made


def _multiplies(code: CodeType) -> bool:
    return any(each.argrepr in ("*", "*=") for each in dis.get_instructions(code))


def _fused_code(function: FunctionType, owner: type, gates: tuple[str, ...]) -> CodeType:
    # The whole file is compiled, because a function's code depends on what surrounds it.
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its import has already given them
        definition = None
        with suppress(SyntaxError):
            tree = ast.parse(source)
            if _compile(tree, code) == code:
                definition = next((each for each in ast.walk(tree) if _defines(each, code)), None)
        if not isinstance(definition, ast.FunctionDef):
            raise LeftAlone(f"the source of {code.co_qualname} is missing or has changed")
        products = Method(definition, owner, gates).products()
        if not products:
            raise LeftAlone("its activation's result is not shown to go only into a product")
        _Rewriter(products).visit(definition)
        # The method finds its helpers by itself, since a bound copy of it can outlive the patch.
        helpers = ast.Import([ast.alias(gating.__name__, _GATING)])
        definition.body.insert(0, ast.copy_location(helpers, definition.body[0]))
        fused = _compile(ast.fix_missing_locations(tree), code)
    assert fused is not None
    return fused


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return min([node.lineno, *(d.lineno for d in node.decorator_list)]) == code.co_firstlineno


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    def within(code: CodeType) -> Iterator[CodeType]:
        for each in code.co_consts:
            if isinstance(each, CodeType):
                yield each
                yield from within(each)

    place = like.co_qualname, like.co_firstlineno
    module = compile(tree, like.co_filename, "exec", dont_inherit=True)
    return next((c for c in within(module) if (c.co_qualname, c.co_firstlineno) == place), None)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, products: list[Product]) -> None:
        self.exposed = {each.call: each.exposed for each in products}
        self.multiplications = {each.multiplication for each in products}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if node not in self.exposed:
            return node
        args = [node.func, *node.args]
        if (names := self.exposed[node]) is not None:
            args.append(ast.Tuple([ast.Name(name, ast.Load()) for name in names], ast.Load()))
        return self._call("defer", args, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if node not in self.multiplications:
            return node
        return self._call("multiply", [node.left, node.right], node)

    def _call(self, helper: str, args: list[ast.expr], place: ast.AST) -> ast.AST:
        function = ast.Attribute(ast.Name(_GATING, ast.Load()), helper, ast.Load())
        return ast.copy_location(ast.Call(function, args, []), place)
