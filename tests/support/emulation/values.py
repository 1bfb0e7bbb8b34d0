"""Inputs for any program, and the check that an emulated GPU gives the CPU's bits for them."""

import numpy as np

from nonlin.dtypes import MASK
from support.arrays import SPECIALS, all_values, assert_same_bits, numpy_dtype, sample
from support.emulation import on_cpu


def values_of(dtype):
    """Every 16-bit value; otherwise any bit pattern, the curved middle, the tails and the kinks."""
    if dtype.bits == 16:
        return all_values(dtype.name)
    random, kind = np.random.default_rng(0), numpy_dtype(dtype.name)
    kinks = np.array(SPECIALS, kind)
    return np.concatenate(
        [
            random.integers(0, 1 << dtype.bits, 4001, f"u{dtype.size}").view(kind),
            sample(4000, dtype.name),
            random.uniform(-dtype.bias, dtype.bias, 4000).astype(kind),
            kinks,
            np.nextafter(kinks, np.inf),
            np.nextafter(kinks, -np.inf),
        ]
    )


def assert_matches_cpu(emulator, program, scalars):
    random, inputs = np.random.default_rng(1), []
    count = max(values_of(each).size for each in program.input_dtypes if each is not MASK)
    for dtype in program.input_dtypes:
        if dtype is MASK:
            inputs.append(random.integers(0, 256, -(-count // 8), np.uint8))
        else:
            inputs.append(random.permutation(np.resize(values_of(dtype), count)))
    results = emulator.evaluate(program, inputs, scalars)
    for got, right in zip(results, on_cpu().evaluate(program, inputs, scalars), strict=True):
        try:
            assert_same_bits(got, right)
        except AssertionError as error:
            raise AssertionError(f"{program.name} in {program.dtype}: {error}") from None
