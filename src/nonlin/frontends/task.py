"""A formula with everything settled but its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nonlin.caching import remember
from nonlin.dtypes import DType
from nonlin.ir.formula import Formula
from nonlin.ir.interpret import Library
from nonlin.ir.lower import Program


@dataclass(frozen=True, slots=True)
class Task:
    formula: Formula
    scalars: tuple[float, ...]
    dtype: DType  # of the activation's result: it fixes the compute type and the thresholds
    output_dtypes: tuple[DType, ...]
    # A plan for each kind of arrays that it has run on. Equal tasks share them.
    plans: dict[Any, Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        key, recent = (self.scalars, self.dtype, self.output_dtypes), self.formula.recent
        plans = recent.get(key)
        object.__setattr__(self, "plans", remember(recent, key, {}) if plans is None else plans)

    def derive(self, formula: Formula, output_dtypes: Sequence[DType]) -> Task:
        return Task(formula, self.scalars, self.dtype, tuple(output_dtypes))

    def gradient_dtype(self, dtype: DType, *, is_broadcast: bool) -> DType:
        """What a kernel writes for an input's gradient: terms of a sum are not rounded first."""
        return self.dtype.compute if is_broadcast else dtype

    def program(self, input_dtypes: Sequence[DType]) -> Program:
        return self.formula.program(self.dtype, tuple(input_dtypes), self.output_dtypes)

    def replay(self, library: Library, arrays: Sequence[Any]) -> list[Any]:
        constants = self.formula.constants(self.scalars, self.dtype)
        return self.formula.replay(library, arrays, constants, self.dtype)
