"""A call of PyTorch's, read as one step of an elementwise formula."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nonlin.definitions import activations
from nonlin.dtypes import FLOATS
from nonlin.frontends.torch.plans import TO_TORCH
from nonlin.spellings.table import TORCH

REALS = {TO_TORCH[each]: each for each in FLOATS.values()}
_CASTS = "to", "type", "type_as", "float", "double", "half", "bfloat16"
CASTS = {getattr(Tensor, name) for name in _CASTS}
NAMES: dict[Any, str] = {
    getattr(library, spelled): "r" * ("__r{" in form) + name
    for library in (torch, torch.special, functional, Tensor)
    for name in (*sorted(TORCH.keys() - {"positive"}), "prelu", "glu")
    for form in ("{}", "{}_", "__{}__", "__i{}__", "__r{}__")
    if callable(getattr(library, spelled := form.format(name), None))
    and (library, name) != (Tensor, "where")  # which takes its arguments in another order
} | {Tensor.__invert__: "bitwise_not"}
ACTIVATIONS = {function for function, name in NAMES.items() if name in activations}

_TESTS = "[lg][te]|eq|ne|not_equal|less.*|greater.*"
_LOGICAL = re.compile(f"{_TESTS}|and|or|is.*|logical.*|bitwise.*")
# PyTorch rounds these functions' numbers to the tensor's dtype; those of sums on the CPU only.
_COMPARING = re.compile(f"{_TESTS}|m(in|ax)(imum)?|clamp.*|clip|hardtanh|hardshrink")
_SUMS = {"add", "sub", "subtract", "radd", "rsub"}
_WRITING = re.compile(r"__(set|setitem|i(?!nvert|nt|ndex|ter).*)__|(?!__).*_")


class Step(NamedTuple):
    """In `args` and `kwargs`, the types Tensor, float and int stand for what varies by call."""

    function: Any  # PyTorch's, or one of ours that takes traced values
    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    narrows: Any = None  # the dtype that its operands are rounded to first, if any is wider
    computes: Any = None  # the dtype that it works in, if it is a whole kernel

    def call(self, function: Any, tensors: Iterable[Any], numbers: Iterable[Any]) -> Any:
        supply = {Tensor: iter(tensors), float: (numbers := iter(numbers)), int: numbers}
        args = [next(supply[each]) if each in supply else each for each in self.args]
        named = {key: next(supply[each]) if each in supply else each for key, each in self.kwargs}
        return function(*args, **named)

    @property
    def is_activation(self) -> bool:
        return self.computes is not None or self.name in activations

    def can_give(self, dtype: Any) -> bool:
        return dtype in REALS or (dtype is torch.bool and bool(_LOGICAL.fullmatch(self.name)))


@dataclass(eq=False)
class Term:
    """A step with its operands: other terms, or whatever holds a tensor."""

    step: Step
    operands: Sequence[Any]
    numbers: Sequence[float] = ()
    dtype: Any = None
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def may_tie(self) -> bool:
        """Whether it compares with a value that may have been picked out of its own operand."""
        is_picked = len(self.operands) > 1 or any(256 * n % 1 > 0 for n in self.numbers)
        return is_picked and bool(_COMPARING.fullmatch(self.step.name))

    def over(self, operands: Sequence[Any]) -> Term:
        return Term(self.step, operands, self.numbers, self.dtype)


def own(function: Any, name: str, *operands: Any) -> Term:
    marks = tuple(Tensor if isinstance(each, Tensor) else each for each in operands)
    return Term(Step(function, name, marks), [t for t in operands if isinstance(t, Tensor)])


def cast(x: Tensor, dtype: torch.dtype) -> Term:
    return own(_cast, "cast", x, dtype)


def read(function: Any, args: Any, kwargs: Any, is_cpu: bool) -> Term | None:
    """None unless it is elementwise, on dense tensors and numbers."""
    name = NAMES.get(function)
    if name is None or "out" in kwargs:
        return None
    if name in ("glu", "prelu"):
        return _along_an_axis(name, *args, **kwargs)
    tensors, numbers, marks = [], [], []
    for each in (*args, *kwargs.values()):
        if is_dense(each) and (each.dtype in REALS or each.dtype is torch.bool):
            tensors.append(each)
            each = Tensor
        elif isinstance(each, float | int) and not isinstance(each, bool):
            if 1e18 < abs(each) < math.inf or 0 < abs(each) < 1e-18:  # products might overflow
                return None
            # A number is an argument of the kernel, so a schedule compiles nothing.
            if name != "round" and not (name == "pow" and float(2 * each).is_integer()):
                numbers.append(each)
                each = float if isinstance(each, float) else int
        elif not (each is None or isinstance(each, bool | str)):
            return None
        marks.append(each)
    if len(tensors) < (2 if name in ("max", "min") else 1):
        return None
    # The dtype of a tensor with axes wins over that of a number, or of a tensor with none.
    kinds, narrows = {each.dtype for each in tensors if each.dim()} & REALS.keys(), None
    is_sum = name in _SUMS or (name in ("mul", "div") and not tensors[0].dim())
    if len(kinds) == 1 and ((is_sum and is_cpu) or _COMPARING.fullmatch(name)):
        (dtype,) = kinds
        numbers = numbers if "alpha" in kwargs else list(map(REALS[dtype].round, numbers))
        narrows = dtype if any(each.itemsize > dtype.itemsize for each in tensors) else None
    named = tuple(zip(kwargs, marks[len(args) :], strict=True))
    return Term(Step(function, name, tuple(marks[: len(args)]), named, narrows), tensors, numbers)


def _along_an_axis(name: str, input: Any, *rest: Any, **named: Any) -> Term | None:
    (other,) = (*rest, *named.values()) or (-1,)
    if not (is_dense(input) and input.dtype in REALS and input.dim()) or input.is_meta:
        return None
    if name == "glu":
        return None if input.shape[other] % 2 else own(_glu, name, *input.chunk(2, other))
    fits = is_dense(other) and (other.numel() == 1 or other.shape == input.shape[1:2])
    if not fits or other.dtype is not input.dtype or other.is_meta:
        return None
    return own(_prelu, name, input, other.reshape(-1, *[1] * (input.dim() - 2)))


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, Tensor) else x


def _glu(first: Tensor, second: Tensor) -> Tensor:
    return first * second.sigmoid()


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, weight * x)


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return is_plain and not (value.is_nested or value.is_quantized or value.is_neg())


def name_of(function: Any) -> str:
    """A mode is shown the reading of an attribute as a `__get__`; this gives the attribute."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def writes(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call overwrites its first argument."""
    return bool(kwargs.get("inplace") or _WRITING.fullmatch(getattr(function, "__name__", "")))


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for each in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple, dict)):
            found += tensors_in([*each.values()] if isinstance(each, dict) else each)
    return found
