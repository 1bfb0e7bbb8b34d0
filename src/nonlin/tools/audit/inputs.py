"""The inputs that an audit covers, a block at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nonlin.dtypes import FLOAT32, FLOAT64, DType
from nonlin.frontends.ndarrays import TO_NUMPY

BLOCK = 1 << 15  # small enough for the references' temporaries to stay in cache
_KINKS = (0, 0.5, 1, 3, 6, 20)


class Inputs(NamedTuple):
    """A set of inputs to audit, made a block at a time."""

    description: str
    blocks: int
    block: Callable[[int], np.ndarray]


def special_values(dtype: DType) -> np.ndarray:
    """NaN, the infinities, the extremes, and each kink with its neighbours."""
    kinds = TO_NUMPY[dtype]
    points = np.array([*_KINKS, dtype.smallest_normal, dtype.largest]).astype(kinds)
    patterns = points.view(f"u{dtype.size}")
    around = np.concatenate([patterns, patterns + 1, patterns[1:] - 1]).view(kinds)
    return np.concatenate([around, -around, np.array([np.nan]).astype(kinds)])


def inputs_for(dtype: DType, samples: int | None = None, *, exhaustive: bool = False) -> Inputs:
    if dtype.bits == 16 or (exhaustive and dtype is FLOAT32):

        def patterns(index: int) -> np.ndarray:
            counted = np.arange(index * BLOCK, (index + 1) * BLOCK, dtype=f"u{dtype.size}")
            return counted.view(TO_NUMPY[dtype])

        return Inputs(f"all 2^{dtype.bits}", (1 << dtype.bits) // BLOCK, patterns)

    return sampled(dtype, samples or (4096 if dtype is FLOAT64 else 1 << 22))


def sampled(dtype: DType, count: int) -> Inputs:
    size = min(count, 512 if dtype is FLOAT64 else BLOCK)
    blocks = -(-count // size)
    return Inputs(f"{blocks * size} sampled", blocks, lambda index: _sample(dtype, size, index))


def _sample(dtype: DType, size: int, seed: int) -> np.ndarray:
    """Any bit pattern, small values, the curved middle, and the tails up to where they vanish."""
    random, part = np.random.default_rng(seed), -(-size // 8)
    tail = 0.75 * dtype.bias
    values = [
        random.integers(0, 1 << dtype.bits, part, f"u{dtype.size}").view(TO_NUMPY[dtype]),
        random.choice([-1, 1], part) * 2 ** random.uniform(-dtype.digits - 4, 0, part),
        random.normal(0, 2, 3 * part),
        random.uniform(-40, 40, part),
        random.uniform(-(tail**0.5) * 1.5, 0, part),
        random.uniform(-tail, tail, part),
    ]
    return np.concatenate([value.astype(TO_NUMPY[dtype]) for value in values])


def other_factor(x: np.ndarray, place: int = 1) -> np.ndarray:
    """A further input, such as a product's: of either sign, from 2^-6 to 2^6, fixed by x."""
    mixed = x.view(f"u{x.itemsize}").astype(np.uint64)
    for _ in range(place):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
    spread = (mixed >> np.uint64(11)) * 2.0**-52 - 1
    return np.asarray(np.copysign(2 ** (12 * np.abs(spread) - 6), spread), x.dtype)
