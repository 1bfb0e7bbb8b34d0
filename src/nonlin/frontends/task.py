"""A formula with everything settled but its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

    def derive(self, formula: Formula, output_dtypes: Sequence[DType]) -> Task:
        return Task(formula, self.scalars, self.dtype, tuple(output_dtypes))

    def gradient_dtype(self, dtype: DType, *, is_broadcast: bool) -> DType:
        """What a kernel writes for an input's gradient: terms of a sum are not rounded first."""
        return self.dtype.compute if is_broadcast else dtype

    def program(self, input_dtypes: Sequence[DType]) -> Program:
        return self.formula.program(self.dtype, tuple(input_dtypes), self.output_dtypes)

    def replay(self, library: Library, arrays: Sequence[Any]) -> list[Any]:
        return self.formula.replay(library, arrays, self.scalars, self.dtype)
