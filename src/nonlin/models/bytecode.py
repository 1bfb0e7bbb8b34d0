"""What a module's code could do that no trial would show, read from its instructions."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from nonlin.models.report import LeftAlone

CONSTANT = (bool, int, float, str, type(None))
_LIBRARIES = ("torch", "math")
_BUILTINS = (super, abs, bool, float, int, max, min, pow)


def methods(kind: type) -> list[FunctionType]:
    """Those that a call of the module may run, besides nn.Module's."""
    members = [
        member.__func__ if isinstance(member, staticmethod | classmethod) else member
        for base in kind.__mro__
        if base is not nn.Module
        for name, member in vars(base).items()
        if name not in ("__init__", "extra_repr")
    ]
    return [inspect.unwrap(each) for each in members if isinstance(each, FunctionType)]


def check_super_calls(kind: type) -> None:
    """In a subclass, `super(type(self), self)` finds the calling method again."""
    for method in methods(kind):
        code = method.__code__
        if "super" in code.co_names and code.co_argcount and _has_super_of_own_type(code):
            raise LeftAlone(f"{method.__qualname__} gives super a class that it finds at run time")


def check_identity_tests(kinds: Iterable[type], names: set[str]) -> None:
    """A stand-in fails `is`, which a method may ask of anything that it names."""
    for method in (each for kind in kinds for each in methods(kind)):
        steps = _instructions(method.__code__)
        if any(isinstance(each.argval, str) and each.argval in names for each in steps) and any(
            test.opname == "IS_OP" and operand.opname != "LOAD_CONST"
            for operand, test in pairwise(steps)
        ):
            raise LeftAlone(f"{method.__qualname__} tests which function it is")


def check_self_contained(module: nn.Module) -> None:
    """Its forward, and all that this calls, may use only its attributes, PyTorch and math."""
    kind, seen = type(module), set()
    members = [vars(module), *(vars(base) for base in kind.__mro__ if base is not nn.Module)]

    def follow(name: str) -> None:
        for value in (each[name] for each in members if name in each):
            if isinstance(value, staticmethod | classmethod):
                check(name, value.__func__)
            elif callable(value):
                check(name, value)

    def check(name: str, value: Any) -> None:
        if id(value) in seen or _is_fixed(value) or any(value is each for each in kind.__mro__):
            return
        seen.add(id(value))
        if type(value) is functools.partial:
            for each in (value.func, *value.args, *value.keywords.values()):
                if not isinstance(each, CONSTANT):
                    check(name, each)
        elif isinstance(value, MethodType) and value.__self__ is module:
            check(name, value.__func__)
        elif isinstance(value, FunctionType):
            for outer in _outer_values(value):
                check(*outer)
            for step in _instructions(value.__code__):
                if step.opname == "IMPORT_NAME" or step.argval == "__dict__":
                    raise _unnoticed(step.argval)
                if step.opname == "PUSH_EXC_INFO":
                    raise LeftAlone("its result depends on whether an exception is raised")
                if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                    follow(step.argval)
        else:
            raise _unnoticed(name)

    follow("forward")


def _unnoticed(name: str) -> LeftAlone:
    return LeftAlone(f"it uses {name}, whose answer could change unnoticed")


def _has_super_of_own_type(code: CodeType) -> bool:
    me = code.co_varnames[0]
    loaded = [
        name
        for step in _instructions(code)
        if "LOAD" in step.opname
        for name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
    ]
    classes = [["type", me], [me, "__class__"], *([local] for local in code.co_varnames[1:])]
    calls = [["super", *each, me] for each in classes]
    return any(loaded[at : at + len(call)] == call for call in calls for at in range(len(loaded)))


def _is_fixed(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_code = isinstance(value, ModuleType | type) or inspect.isroutine(value)
    return is_code and (str(home).partition(".")[0] in _LIBRARIES or value in _BUILTINS)


def _outer_values(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its globals, its closure and its mutable defaults, by name."""
    code = function.__code__
    for step in _instructions(code):
        if step.opname == "LOAD_GLOBAL":
            name = step.argval
            yield name, function.__globals__.get(name, getattr(builtins, name, None))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell, which the trial would have tripped on
            yield name, cell.cell_contents
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if not isinstance(default, CONSTANT):
            yield "a default argument", default


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    own = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return own + [step for each in inner for step in _instructions(each)]
