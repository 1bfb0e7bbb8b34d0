"""The error of each result, in units in the last place of the true value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nonlin.dtypes import FLOAT64, DType
from nonlin.tools.audit.inputs import other_factor
from nonlin.tools.audit.references import PRODUCTS, REFERENCES, Library, Real
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.audit.truth import Truth, true_values
from nonlin.tools.catalog import Variant

_EXPONENT = np.uint64(0x7FF << 52)


@dataclass(frozen=True)
class Check:
    """One activation, dtype and direction."""

    variant: Variant
    dtype: DType
    backward: bool

    @property
    def bounds(self) -> list[float]:
        """For each result of `run`."""
        record = self.variant.record
        assert record is not None
        value, derivative = record.bound, record.gradient_bound or 0
        wide = [derivative, value][: self.variant.arity] if self.backward else [value]
        if self.dtype.bits > 16:
            return wide
        scale = 2.0 ** (self.dtype.digits - 24)
        return [0.5 + bound * scale if record.factor else 0.501 for bound in wide]

    def arrays(self, x: np.ndarray) -> list[np.ndarray]:
        return [x, *(other_factor(x, place) for place in range(1, self.variant.arity))]

    def run(self, subject: Subject, x: np.ndarray, step: int = 1) -> list[np.ndarray]:
        return subject.run(self.variant, self.arrays(x), backward=self.backward, step=step)

    def errors(self, x: np.ndarray, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each result of `run`. A NaN where none belongs, or none where one does, is inf."""
        with np.errstate(all="ignore"):
            arrays = [array.astype(np.float64) for array in self.arrays(x)]
            return [
                self._error(arrays, result.astype(np.float64), index if self.backward else None)
                for index, result in enumerate(results)
            ]

    def notes(self) -> list[str]:
        """What it has seen that a row of numbers does not say."""
        return []

    def accepts(self, wrong_limits: list[float]) -> bool:
        """Whether it passes, given that its errors are within the bounds."""
        return not wrong_limits

    def _error(
        self, arrays: list[np.ndarray], result: np.ndarray, derivative_in: int | None
    ) -> Real:
        record, name = self.variant.record, self.variant.name.partition("(")[0]
        assert record is not None
        reference, other = PRODUCTS.get(name) or (REFERENCES[name], None)
        x, is_derivative, compute = arrays[0], derivative_in == 0, self.dtype.compute
        values = self.variant.values.items()
        given = {key: compute.round(value) for key, value in values if not isinstance(value, str)}
        first = reference.derivative if is_derivative else reference.value
        second = other and (other.derivative if derivative_in == 1 else other.value)

        def formula(m: Library, x: Real, up: Real = None) -> Real:
            return first(m, x) * second(m, up) if second else first(m, x)

        nan = np.isnan(x)
        inputs = [np.where(nan, 0, x) if nan.any() else x, *arrays[1:]]
        truth = true_values(formula, inputs, self.dtype, given)
        distance, unit = distance_and_unit(result, truth, self.dtype)
        factor = true_values(second, arrays[1:], compute, given).nearest if second else 1.0
        scale = np.abs(factor)
        forgive_vanishing(distance, truth, compute.smallest_normal * np.maximum(scale, 1))

        is_absolute = is_derivative and record.gradient_bound is None
        root = reference.root if is_derivative else reference.value_root
        near = is_absolute if root is None else np.abs(x - root) <= 0.5
        if np.any(near):
            allowed = near * (4 * compute.epsilon * scale)
            if self.dtype.bits == 16:
                distance = np.maximum(distance - allowed, 0)
            else:
                distance[distance <= allowed] = 0
        errors = distance / unit
        if is_absolute:  # the derivative of a ripple has no limit, so it takes its mean
            errors[np.isinf(x)] = np.where(result == 1, 0, np.inf)[np.isinf(x)]
        if nan.any():
            at_nan = reference.derivative_at_nan if is_derivative else np.nan
            expected = self.dtype.round(at_nan) * factor
            right = np.isnan(result) if np.isnan(expected).all() else result == expected
            if derivative_in == 1:  # no gradient passes a clamp, whatever it multiplies
                right |= (factor == 0) & (result == 0)
            errors[nan] = np.where(right, 0, np.inf)[nan]
        errors[np.isnan(errors)] = np.inf
        return errors


def forgive_vanishing(distance: np.ndarray, truth: Truth, floor: float | np.ndarray) -> None:
    """Below the smallest normal number, anything within that distance is right."""
    vanishing = np.abs(truth.nearest) < floor
    if vanishing.any():
        distance *= ~vanishing | (distance > floor)


def distance_and_unit(
    result: np.ndarray, truth: Truth, dtype: DType
) -> tuple[np.ndarray, np.ndarray]:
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
