"""The programs that a formula gives rise to."""

from nonlin.dtypes import FLOAT64, FLOATS, MASK
from nonlin.tools.catalog import VARIANTS

DTYPES = {
    "cuda": list(FLOATS.values()),
    "metal": [each for each in FLOATS.values() if each is not FLOAT64],
}


def programs_of(formula, dtype):
    """Forward and backward, then the masked pair if there is one."""
    wanted, arrays = tuple(range(formula.arity)), (dtype,) * formula.arity
    found = [
        formula.program(dtype, arrays, (dtype,)),
        formula.vjp(wanted).program(dtype, (*arrays, dtype), arrays),
    ]
    if pair := formula.masked(wanted):
        found.append(pair.forward.program(dtype, arrays, (dtype, MASK)))
        found.append(pair.backward.program(dtype, (MASK, dtype), arrays))
    return found


def every_program(dtype):
    """Each built-in program, with values for its scalars."""
    bound = [variant.bound() for variant in VARIANTS.values()]
    return {each: scalars for formula, scalars in bound for each in programs_of(formula, dtype)}
