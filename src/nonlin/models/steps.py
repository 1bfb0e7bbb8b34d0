"""A call of PyTorch's as one step of an elementwise formula, and a list of steps as a task."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nonlin import ops
from nonlin.definitions import activations
from nonlin.dtypes import FLOAT32, FLOAT64, FLOATS
from nonlin.frontends.task import Task
from nonlin.frontends.torch.plans import TO_TORCH
from nonlin.ir.formula import Formula
from nonlin.ir.graph import inputs, node, size_limit
from nonlin.ir.value import Value, as_real
from nonlin.spellings import translate
from nonlin.spellings.table import TORCH

REALS = {TO_TORCH[each]: each for each in FLOATS.values()}
CASTS = {
    getattr(Tensor, name)
    for name in ("to", "type", "type_as", "float", "double", "half", "bfloat16")
}
# Steps that the table of spellings has no use for.
_OWN: dict[str, Callable[..., Any]] = {
    "cast": lambda x, dtype: x,
    "prelu": lambda x, weight: ops.where(x > 0, x, weight * x),
    "glu": lambda first, second: first * ops.sigmoid(second),
    "batch_norm": ops.fma,
    "layer_norm": lambda x, mean, scale, weight, bias: ops.fma((x - mean) * scale, weight, bias),
}
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "not_equal"}
_TESTS |= {name for name in TORCH if name.startswith(("less", "greater"))}
_LOGICAL = {*_TESTS, "and", "or", *(n for n in TORCH if n.startswith(("is", "logical", "bitwise")))}
# PyTorch rounds these functions' numbers to the tensor's dtype; those of sums on the CPU only.
_SUMS = {"add", "sub", "subtract", "radd", "rsub"}
_COMPARING = {
    *_TESTS,
    "min",
    "max",
    "minimum",
    "maximum",
    "clamp",
    "clamp_min",
    "clamp_max",
    "clip",
    "hardtanh",
    "hardshrink",
}

NAMES: dict[Any, str] = {
    getattr(library, spelled): "r" * ("__r{" in form) + name
    for library in (torch, torch.special, functional, Tensor)
    for name in (*sorted(TORCH.keys() - {"positive"}), "prelu", "glu")
    for form in ("{}", "{}_", "__{}__", "__i{}__", "__r{}__")
    if callable(getattr(library, spelled := form.format(name), None))
    and (library, name) != (Tensor, "where")  # which takes its arguments in another order
} | {Tensor.__invert__: "bitwise_not"}
ACTIVATIONS = {function for function, name in NAMES.items() if name in activations}


class Step(NamedTuple):
    """In `args` and `kwargs`, the types Tensor, float and int stand for what varies by call."""

    function: Any
    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    narrows: Any = None  # the dtype that its operands are rounded to first, if any is wider

    def call(self, function: Any, tensors: Iterable[Any], numbers: Iterable[Any]) -> Any:
        supply = {Tensor: iter(tensors), float: (numbers := iter(numbers)), int: numbers}
        args = [next(supply[each]) if each in supply else each for each in self.args]
        named = {key: next(supply[each]) if each in supply else each for key, each in self.kwargs}
        return function(*args, **named)


class Applied(NamedTuple):
    step: Step
    operands: list[Any]
    numbers: list[float]


# A step, the dtype of its result, and its operands: earlier lines, or ~i for the ith tensor.
Line = tuple[Step, torch.dtype, tuple[int, ...]]


def is_dense(value: Any) -> bool:
    return (
        (type(value) is Tensor or type(value) is nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_neg())
    )


def name_of(function: Any) -> str:
    """A mode is shown the reading of an attribute as a `__get__`; this gives the attribute."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def writes(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call overwrites its first argument."""
    name = getattr(function, "__name__", "")
    if name.startswith("__"):
        return name in ("__setitem__", "__set__") or (name[2] == "i" and name not in _READS)
    return name.endswith("_") or bool(kwargs.get("inplace"))


_READS = ("__invert__", "__int__", "__index__", "__iter__")


def cast(x: Any, dtype: torch.dtype) -> Applied:
    return Applied(Step(Tensor.to, "cast", (Tensor, dtype)), [x], [])


def read(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], like: Any = None
) -> Applied | None:
    """None unless it is elementwise, on dense tensors and numbers. `like` gives their device."""
    name = NAMES.get(function)
    if name is None or "out" in kwargs:
        return None
    if name in ("glu", "prelu"):
        return _along_an_axis(name, *args, **kwargs)
    tensors, numbers, marks = [], [], []
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            if not is_dense(each) or not (each.dtype in REALS or each.dtype is torch.bool):
                return None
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
    if len(kinds) == 1 and (
        name in _COMPARING or (is_sum and (tensors[0] if like is None else like).is_cpu)
    ):
        (dtype,) = kinds
        if "alpha" not in kwargs:
            numbers = [REALS[dtype].round(each) for each in numbers]
        narrows = dtype if any(each.itemsize > dtype.itemsize for each in tensors) else None
    named = tuple(zip(kwargs, marks[len(args) :], strict=True))
    step = Step(function, name, tuple(marks[: len(args)]), named, narrows)
    return Applied(step, tensors, numbers)


def _along_an_axis(name: str, input: Any, *rest: Any, **named: Any) -> Applied | None:
    (other,) = (*rest, *named.values()) or (-1,)
    if not is_dense(input) or input.is_meta or input.dtype not in REALS:
        return None
    if name == "glu":
        halves = list(input.chunk(2, other)) if input.shape[other] % 2 == 0 else None
        return halves and Applied(Step(_glu, name, (Tensor, Tensor)), halves, [])  # type: ignore[return-value]
    fits = other.numel() == 1 or other.shape == input.shape[1:2]
    if not (is_dense(other) and other.dtype is input.dtype and fits and input.dim()):
        return None
    weight = other.reshape(-1, *[1] * (input.dim() - 2))
    return Applied(Step(_prelu, name, (Tensor, Tensor)), [input, weight], [])


def _glu(first: Tensor, second: Tensor) -> Tensor:
    return first * second.sigmoid()


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, weight * x)


def can_give(step: Step, dtype: torch.dtype) -> bool:
    return dtype in REALS or (dtype is torch.bool and step.name in _LOGICAL)


def task_of(lines: tuple[Line, ...], arity: int, numbers: Sequence[float]) -> Task | None:
    formula = formula_of(lines, arity)
    if formula is None:
        return None
    compute = FLOAT64 if any(dtype is torch.float64 for _, dtype, _ in lines) else FLOAT32
    return Task(formula, tuple(map(float, numbers)), compute, (REALS[lines[-1][1]],))


@lru_cache(maxsize=512)
def formula_of(lines: tuple[Line, ...], arity: int) -> Formula | None:
    """Every step is rounded to its own dtype, as PyTorch rounds it."""
    is_double = any(dtype is torch.float64 for _, dtype, _ in lines)
    count = itertools.count()
    numbers = (Value(node("parameter", attr=index)) for index in count)
    nodes = {~index: each for index, each in enumerate(inputs(arity))}
    try:
        with size_limit():
            for index, (step, dtype, operands) in enumerate(lines):
                given = [nodes[each] for each in operands]
                if step.narrows:
                    given = [node("round", each, attr=REALS[step.narrows]) for each in given]
                result = step.call(_meaning(step), map(Value, given), numbers)
                made = as_real(result) if dtype in REALS else result.node
                is_narrow = dtype in REALS and dtype.itemsize < (8 if is_double else 4)
                if is_narrow and index < len(lines) - 1:
                    made = node("round", made, attr=REALS[dtype])
                nodes[index] = made
    except (TypeError, ValueError):  # an option that the table lacks, or too many steps
        return None
    return Formula("captured", arity, [made], [f"number{i}" for i in range(next(count))])


def _meaning(step: Step) -> Callable[..., Any]:
    def spelled(*args: Any, inplace: bool = False, **kwargs: Any) -> Value:
        return translate(f"__{step.name}__", *args, **kwargs)

    return _OWN.get(step.name, spelled)
