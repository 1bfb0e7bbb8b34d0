"""Operations that XLA will fuse with their neighbours, yet round as our kernels do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nonlin.ir.interpret import Library


def held_to_the_kernels(values: Sequence[float], dtype: str) -> tuple[Library, list[Any]]:
    """(operations, the constants to replay with), for one replay on the CPU."""
    # Given constants, XLA would regroup them, and drop the + 0 that mends a -0.
    constants = jax.lax.optimization_barrier([jnp.asarray(each, dtype) for each in values])
    known = {id(constant): value for constant, value in zip(constants, values, strict=True)}
    products: dict[int, Any] = {}

    def multiply(a: Any, b: Any) -> Any:
        product = a * b
        return products.setdefault(id(product), product)

    def rounded(a: Any) -> Any:
        """A product in a form that is not contracted with the next addition."""
        return jnp.where(a == a, a, jnp.nan) if id(a) in products else a

    def divide(a: Any, b: Any) -> Any:
        # XLA multiplies by the reciprocal of a divisor that is one number, and so rounds twice.
        if not 1 <= known.get(id(b), 0) < 2.0**64:
            return a / (b if b.ndim else jnp.where(a == a, b, a))
        # Nor does it fuse a true division. It contracts this correction into two multiply-adds.
        inverse = 1 / b
        rough = a * inverse
        excess = rough * b - rounded(a)
        return jnp.where(excess == excess, rough - excess * inverse, rough)

    operations: Library = {
        "real": lambda constant: constant,
        "mul": multiply,
        "div": divide,
        "add": lambda a, b: rounded(a) + rounded(b),
        "sub": lambda a, b: rounded(a) - rounded(b),
    }
    return operations, constants
