"""The error of each result, in units in the last place of the true value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin.catalog import Variant
from nonlin.dtypes import FLOAT64, DType
from nonlin.tools.audit.inputs import other_factor
from nonlin.tools.audit.references import FACTORS, REFERENCES, Expression, Reference
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.audit.truth import Truth, true_values

_EXPONENT = np.uint64(0x7FF << 52)


class Check(NamedTuple):
    """One activation, dtype and direction."""

    variant: Variant
    dtype: DType
    backward: bool

    @property
    def reference(self) -> Reference:
        return REFERENCES[FACTORS.get(self.variant.name, self.variant.name)]

    @property
    def bounds(self) -> list[float]:
        """For each result of `run`."""
        value, slope = self.reference.bound, self.reference.slope_bound
        if self.variant.arity == 1:
            return [0.501 if self.dtype.bits == 16 else slope if self.backward else value]
        wide = [2 * each + 2 for each in ([slope, value] if self.backward else [value])]
        scale = 2.0 ** (self.dtype.digits - 24)
        return [0.5 + each * scale for each in wide] if self.dtype.bits == 16 else wide

    def run(self, subject: Subject, x: np.ndarray, step: int = 1) -> list[np.ndarray]:
        arrays = [x] if self.variant.arity == 1 else [x, other_factor(x)]
        return subject.run(self.variant, arrays, backward=self.backward, step=step)

    def errors(self, x: np.ndarray, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each result of `run`. A NaN where none belongs, or none where one does, is inf."""
        reference = self.reference
        with np.errstate(all="ignore"):
            factor = None if self.variant.arity == 1 else other_factor(x).astype(np.float64)
            x = x.astype(np.float64)
            if not self.backward:
                return [self._error(reference.value, x, results[0], factor)]
            found = [self._error(reference.slope, x, results[0], factor, is_slope=True)]
            return found + [self._error(reference.value, x, each, None) for each in results[1:]]

    def _error(
        self,
        formula: Expression,
        x: np.ndarray,
        result: np.ndarray,
        factor: Any,
        *,
        is_slope: bool = False,
    ) -> np.ndarray:
        nan, compute = np.isnan(x), self.dtype.compute
        truth = true_values(formula, np.where(nan, 0, x) if nan.any() else x, self.dtype, factor)
        result = result.astype(np.float64)
        distance, unit = distance_and_unit(result, truth, self.dtype)
        scale = 1.0 if factor is None else np.abs(factor)

        # Below the smallest normal number, anything within that distance is right.
        floor = compute.smallest_normal * np.maximum(scale, 1)
        vanishing = np.abs(truth.nearest) < floor
        if vanishing.any():
            distance *= ~vanishing | (distance > floor)
        root = self.reference.root if is_slope else None
        if root is not None and (near := np.abs(x - root) <= 0.5).any():
            allowed = near * (4 * compute.epsilon * scale)
            if self.dtype.bits == 16:
                distance = np.maximum(distance - allowed, 0)
            else:
                distance[distance <= allowed] = 0
        errors: np.ndarray = distance / unit
        if nan.any():
            expected = self.reference.slope_at_nan if is_slope else np.nan
            expected = self.dtype.round(expected) * (1.0 if factor is None else factor)
            right = np.isnan(result) if np.isnan(expected).all() else result == expected
            errors[nan] = np.where(right, 0, np.inf)[nan]
        errors[np.isnan(errors)] = np.inf
        return errors


def distance_and_unit(result: np.ndarray, truth: Truth, dtype: DType) -> tuple[Any, Any]:
    """|result - truth| and the spacing of the dtype at the truth."""
    nearest = truth.nearest
    if dtype is FLOAT64:
        distance = np.abs(np.where(result == nearest, 0, result - nearest) - truth.rest)
    else:
        # An infinity counts as the power of two after the largest number.
        top = 2.0 ** (dtype.bias + 1)
        nearest = np.clip(nearest, -top, top)
        distance = np.abs(np.clip(result, -top, top) - nearest)
    binade = (nearest.view(np.uint64) & _EXPONENT).view(np.float64)
    return distance, np.clip(binade, dtype.smallest_normal, 2.0**dtype.bias) * dtype.epsilon
