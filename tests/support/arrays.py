"""Arrays for tests, and comparison by bits."""

import ml_dtypes
import numpy as np
import pytest
import torch

from nonlin.dtypes import FLOAT32
from nonlin.tools.audit.references import REFERENCES
from nonlin.tools.audit.truth import true_values
from nonlin.tools.catalog import UNARY, VARIANTS

DTYPES = ["float16", "bfloat16", "float32", "float64"]
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -0.5, 1, -1, 3, -3, 6, 20, -88, -100, 1e-30]

every_dtype = pytest.mark.parametrize("dtype", DTYPES)
every_unary = pytest.mark.parametrize("variant", UNARY.values(), ids=list(UNARY))
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=list(VARIANTS))


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def sample(shape, dtype="float32", seed=0, specials=False):
    """Values spread over the kinks and curves; with `specials`, also infinities, NaN and tails."""
    values = np.random.default_rng(seed).normal(0, 3, shape)
    if specials:
        count = min(values.size, len(SPECIALS))
        values.flat[:count] = SPECIALS[:count]
    return values.astype(numpy_dtype(dtype))


def all_values(dtype):
    """Every bit pattern of a 16-bit type."""
    return np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))


def to_torch(array, device="cpu"):
    signed = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return signed.view(getattr(torch, array.dtype.name)).to(device)


def to_numpy(array):
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    signed = array.detach().cpu().view(getattr(torch, f"int{8 * array.element_size()}"))
    return signed.numpy().view(numpy_dtype(str(array.dtype).removeprefix("torch.")))


def assert_same_bits(actual, expected):
    """Equal in shape, dtype and every bit, except that all NaNs are alike."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unsigned = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    differ = (actual.view(unsigned) != expected.view(unsigned)) & ~both_nan
    assert not differ.any(), (
        f"{differ.sum()} of {differ.size} differ, first at {np.argwhere(differ)[0]}: "
        f"{actual[differ][0]!r}, not {expected[differ][0]!r}"
    )


def assert_keeps_the_tails(variant, value_and_slope, rtol=3e-5):
    """A float32 fallback is relatively right wherever the result is normal, but near a root."""
    sizes = np.concatenate([np.geomspace(1e-11, 1, 300), np.linspace(1, 110, 2200), [1e10]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    reference = REFERENCES[variant.name]
    for got, expression in zip(value_and_slope(x), reference[:2], strict=True):
        right = true_values(expression, [x.astype(np.float64)], FLOAT32, variant.values).nearest
        # A framework may flush what is within a step or two of the subnormals.
        counted = abs(right) > 4 * FLOAT32.smallest_normal
        if variant.name == "gelu":
            counted &= abs(right) > 200 * FLOAT32.smallest_normal  # erfc itself is subnormal there
        if expression is reference.derivative and reference.root:
            counted &= abs(x - reference.root) > 0.5
        if expression is reference.value and reference.value_root:
            counted &= abs(x - reference.value_root) > 0.5
        if expression is reference.derivative and variant.record.gradient_bound is None:
            counted &= abs(right) > 0.01  # it has a root in every period
        np.testing.assert_allclose(to_numpy(got)[counted], right[counted], rtol=rtol, atol=0)
