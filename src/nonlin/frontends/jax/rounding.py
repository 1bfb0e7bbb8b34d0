"""Operations that XLA will fuse with their neighbours, yet round as our kernels do."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from nonlin.ir.interpret import Library


def held_to_the_kernels(values: Sequence[float], dtype: str) -> tuple[Library, list[Array]]:
    """(operations, their constants), for one use of the fallback on the CPU."""
    # Given constants, XLA would regroup them, and drop the + 0 that mends a -0.
    constants = jax.lax.optimization_barrier([jnp.asarray(value, dtype) for value in values])
    known = {id(constant): value for constant, value in zip(constants, values, strict=True)}
    products: dict[int, Array] = {}

    def multiply(a: Array, b: Array) -> Array:
        product = a * b
        return products.setdefault(id(product), product)

    def rounded(a: Array) -> Array:
        """A product in a form that is not contracted with the next addition."""
        return jnp.where(a == a, a, jnp.nan) if id(a) in products else a

    def divide(a: Array, b: Array) -> Array:
        # XLA multiplies by the reciprocal of a divisor that is one number, and so rounds twice.
        if not 1 <= known.get(id(b), 0) < 2.0**64:
            return a / (b if b.ndim else jnp.where(a == a, b, a))
        # Nor does it fuse a true division. It contracts this correction into two multiply-adds.
        inverse = 1 / b
        estimate = a * inverse
        excess = estimate * b - rounded(a)
        return jnp.where(excess == excess, estimate - excess * inverse, estimate)

    operations: Library = {
        "real": lambda constant: constant,
        "mul": multiply,
        "div": divide,
        "add": lambda a, b: rounded(a) + rounded(b),
        "sub": lambda a, b: rounded(a) - rounded(b),
    }
    return operations, constants
