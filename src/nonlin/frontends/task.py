"""A formula with everything settled but its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nonlin.dtypes import DType
from nonlin.ir.formula import Formula
from nonlin.ir.interpret import Library
from nonlin.ir.lower import Program
from nonlin.utils.caching import remember


@dataclass(frozen=True, slots=True)
class Task:
    formula: Formula
    scalars: tuple[float, ...]
    dtype: DType  # of the inputs, promoted: it fixes the compute type and the thresholds
    output_dtypes: tuple[DType, ...]
    # For a gradient: the input whose shape each output has, being summed over the other axes.
    like: tuple[int, ...] = ()
    # A plan for each kind of arrays that it has run on. Equal tasks share them.
    plans: dict[Any, Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        key, recent = (self.scalars, self.dtype, self.output_dtypes, self.like), self.formula.recent
        plans = recent.get(key)
        object.__setattr__(self, "plans", remember(recent, key, {}) if plans is None else plans)

    def derive(
        self, formula: Formula, output_dtypes: Sequence[DType], like: Sequence[int] = ()
    ) -> Task:
        return Task(formula, self.scalars, self.dtype, tuple(output_dtypes), tuple(like))

    def giving(self, result: DType) -> Task:
        return Task(self.formula, self.scalars, self.dtype.giving(result), (result,))

    def gradient(self, wanted: tuple[int, ...], input_dtypes: Sequence[DType]) -> Task:
        """From the inputs, and then an incoming gradient for each output."""
        like = wanted if self.formula.arity > 1 else ()
        return self.derive(self.formula.vjp(wanted), [input_dtypes[i] for i in wanted], like)

    def terms(self, are_summed: Sequence[bool]) -> Task:
        """For a library that does the summing. Terms of a sum are not rounded first."""
        pairs = zip(self.output_dtypes, are_summed, strict=True)
        return self.derive(
            self.formula, [self.dtype.compute if summed else own for own, summed in pairs]
        )

    def program(self, input_dtypes: Sequence[DType]) -> Program:
        return self.formula.program(self.dtype, tuple(input_dtypes), self.output_dtypes)

    def replay(self, library: Library, arrays: Sequence[Any]) -> list[Any]:
        constants = self.formula.constants(self.scalars, self.dtype)
        return self.formula.replay(library, arrays, constants, self.dtype)
