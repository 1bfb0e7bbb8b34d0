"""A formula with everything fixed but its arrays."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nonlin.dtypes import DType
from nonlin.ir.formula import Formula
from nonlin.ir.lower import Program
from nonlin.utils.caching import cached_on_owner


@dataclass(frozen=True)
class Task:
    """What a front end runs: a formula, its parameters' values and its dtypes. See `task_of`."""

    formula: Formula
    scalars: tuple[float, ...]
    dtype: DType  # of the inputs, promoted: it fixes the compute type and the thresholds
    output_dtypes: tuple[DType, ...]
    # For a gradient: the input whose shape each output has, being summed over the other axes.
    like: tuple[int, ...] = ()
    # The fast path's cache, which only `fastpath/dispatcher.py` reads and writes.
    plans: dict[Hashable, object] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def derive(
        self, formula: Formula, output_dtypes: Sequence[DType], like: Sequence[int] = ()
    ) -> Task:
        return task_of(formula, self.scalars, self.dtype, tuple(output_dtypes), tuple(like))

    def gradient(self, wanted: tuple[int, ...], input_dtypes: Sequence[DType]) -> Task:
        """The task that gives these inputs' gradients, from the inputs and the grad_outputs."""
        like = wanted if self.formula.arity > 1 else ()
        return self.derive(self.formula.vjp(wanted), [input_dtypes[i] for i in wanted], like)

    def terms(self, are_summed: Sequence[bool]) -> Task:
        """The task for a library that does the summing. Terms of a sum are not rounded first."""
        pairs = zip(self.output_dtypes, are_summed, strict=True)
        return self.derive(
            self.formula, [self.dtype.compute if summed else own for own, summed in pairs]
        )

    def program(self, input_dtypes: Sequence[DType]) -> Program:
        return self.formula.program(self.dtype, tuple(input_dtypes), self.output_dtypes)

    def constants(self) -> list[float]:
        return self.formula.constants(self.scalars, self.dtype)


task_of = cached_on_owner(Task)  # so that equal tasks share their plans
