"""A term and those that it is made from, as the task of one kernel."""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from nonlin.frontends.task import task_of
from nonlin.ir.formula import Formula
from nonlin.ir.graph import inputs, node, size_limit
from nonlin.ir.value import Value, as_real
from nonlin.models.capture.steps import NAMES, REALS, Step, Term
from nonlin.tracing.binding import FUNCTIONS, translate

# For each step: its result's dtype, and its operands, as earlier lines or ~i for the ith leaf.
Lines = tuple[tuple[Step, torch.dtype, tuple[int, ...]], ...]


class Chain:
    """Some terms as one task, which is None if the table of spellings lacks a step's option."""

    def __init__(self, last: Term, joins: Callable[[Any], bool] = lambda term: True) -> None:
        terms = [last]
        for term in terms:
            for operand in term.operands:
                if isinstance(operand, Term) and operand not in terms and joins(operand):
                    terms.append(operand)
        terms.sort(key=lambda term: term.number)
        places = {id(term): index for index, term in enumerate(terms)}
        leaves = {id(leaf): leaf for t in terms for leaf in t.operands if id(leaf) not in places}
        places |= {key: ~index for index, key in enumerate(leaves)}
        self.leaves = list(leaves.values())
        self.lines: Lines = tuple(
            (t.step, t.dtype, tuple([places[id(operand)] for operand in t.operands])) for t in terms
        )
        self.names = [term.step.name for term in terms]
        self.name = ", ".join(dict.fromkeys(self.names))
        self.numbers = [number for term in terms for number in term.numbers]
        is_double = any(term.dtype is torch.float64 for term in terms)
        compute = torch.float64 if is_double else torch.float32
        formula, scalars = formula_of(self.lines, compute), tuple(map(float, self.numbers))
        self.task: Any = formula and task_of(formula, scalars, REALS[compute], (REALS[last.dtype],))


@lru_cache(maxsize=512)
def formula_of(lines: Lines, compute: torch.dtype) -> Formula | None:
    """Every step is rounded to its own dtype, as PyTorch rounds it."""
    arity, count = -min(min(operands) for _, _, operands in lines), itertools.count()
    numbers = (Value(node("parameter", attr=index)) for index in count)
    nodes = {~index: symbol for index, symbol in enumerate(inputs(arity))}
    try:
        with size_limit():
            for index, (step, dtype, operands) in enumerate(lines):
                given = [nodes[operand] for operand in operands]
                if step.narrows:
                    given = [node("round", operand, attr=REALS[step.narrows]) for operand in given]
                function = partial(_spelled, step.name) if step.function in NAMES else step.function
                result = step.call(function, map(Value, given), numbers)
                nodes[index] = made = as_real(result) if dtype in REALS else result.node
                if dtype in REALS and dtype is not compute:
                    nodes[index] = node("round", made, attr=REALS[dtype])
    except (TypeError, ValueError):  # the latter is for too many steps
        return None
    return Formula("captured", arity, [made], [f"number{i}" for i in range(next(count))])


def _spelled(name: str, *args: object, inplace: bool = False, **kwargs: object) -> Value:
    return translate(FUNCTIONS, f"__{name}__", args, kwargs)
