"""Fit the polynomials of src/nonlin/approx and write them to coefficients.py.

Each is a weighted minimax fit. Coefficients are rounded to the target type one at a time, lowest
first, and the rest are fitted again, so that later ones make up for the rounding of earlier ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

from nonlin.dtypes import FLOAT32, FLOAT64, DType

mp.mp.prec = 200
POINTS = 600
TARGET = Path(__file__).parents[1] / "src/nonlin/approx/coefficients.py"


@dataclass
class Fit:
    name: str
    meaning: str
    function: Callable
    weight: Callable  # turns the polynomial's error into the relative error of the result
    intervals: tuple  # for float32 and float64
    terms: tuple[int, ...]  # one number only, for the low-precision lowerings of 16-bit kernels


def mills(v):
    ratio = v + mp.mpf("0.375")
    a = 4 * ratio / (1 - ratio)
    return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + 4)


def low_precision_mills(v):
    """It also makes up for the rounding of the exponential's rate."""
    ratio, rate = v + mp.mpf("0.375"), 1 / mp.log(2)
    return mills(v) * 2 ** ((FLOAT32.round(float(rate)) - rate) * 8 * (ratio / (1 - ratio)) ** 2)


def curve_of_divisor(z):
    r = mp.sqrt(z)
    return (r / (2**r - 1) + r / 2 - 1 / mp.log(2)) / z


def root_of_erfc(v):
    return mp.root(mp.erfc(v + 1), 4)


FITS = [
    Fit(
        "EXP2",
        "(2^r - 1) / r, |r| <= 0.501",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        ((-0.501, 0.501),) * 2,
        (6, 11),
    ),
    Fit(
        "EXP2_DIVISOR",
        "(r / (2^r - 1) + r / 2 - 1 / ln 2) / r^2 in z = r^2, |r| <= 0.501",
        curve_of_divisor,
        lambda z: z / 1.2,
        ((0, 0.501**2),) * 2,
        (2, 5),
    ),
    Fit(
        "EXPM1",
        "(exp(r) - 1 - r) / r^2, |r| <= 0.347",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: abs(r * r / mp.expm1(r)),
        ((-0.347, 0.347),) * 2,
        (5, 10),
    ),
    Fit(
        "ATANH",
        "2 (atanh(s) - s) / s^3 in z = s^2, |s| <= 1/3",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        ((0, 1 / 9),) * 2,
        (4, 10),
    ),
    Fit(
        "ERF",
        "erf(x) / x - 1 in z = x^2, |x| <= 1",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        ((0, 1),) * 2,
        (7, 12),
    ),
    Fit(
        "ERFC_ROOT",
        "erfc(a)^(1/4) in v = a - 1, 1 <= a <= 4 or 6",
        root_of_erfc,
        lambda v: 4 * root_of_erfc(v) ** 3,
        ((0, 3), (0, 5)),
        (8, 20),
    ),
    Fit(
        "MILLS",
        "Phi(-a) exp(a^2 / 2) (a + 4) in v = a / (a + 4) - 0.375, a <= 15 or 39",
        mills,
        lambda v: 1 / mills(v),
        ((-0.375, 15 / 19 - 0.375), (-0.375, 39 / 43 - 0.375)),
        (10, 23),
    ),
    Fit(
        "LOW_PRECISION_MILLS",
        "MILLS, beside an exponential whose rate is one float",
        low_precision_mills,
        lambda v: 1 / mills(v),
        ((-0.375, 14 / 18 - 0.375),),
        (9,),
    ),
    Fit(
        "LOW_PRECISION_EXP2",
        "EXP2",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        ((-0.501, 0.501),),
        (5,),
    ),
    Fit(
        "TANH_REMAINDER",
        "(x - tanh(x)) / x^3 in z = x^2, |x| <= 1",
        lambda z: (1 - mp.tanh(mp.sqrt(z)) / mp.sqrt(z)) / z,
        lambda z: z / (1 - mp.tanh(mp.sqrt(z)) / mp.sqrt(z)),
        ((0, 1),) * 2,
        (8, 16),
    ),
    Fit(
        "SINE",
        "(sin(r) - r) / r^3 in z = r^2, |r| <= 1.59",
        lambda z: (mp.sin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.sin(mp.sqrt(z)),
        ((0, 1.59**2),) * 2,
        (4, 8),
    ),
    Fit(
        "SINE_SQUARED",
        "(sin(r)^2 - r^2) / r^4 in z = r^2, |r| <= 0.8",
        lambda z: (mp.sin(mp.sqrt(z)) ** 2 - z) / z**2,
        lambda z: z**2 / mp.sin(mp.sqrt(z)) ** 2,
        ((0, 0.64),) * 2,
        (4, 7),
    ),
    Fit(
        "ARCTANGENT",
        "(atan(t) - t) / t^3 in z = t^2, |t| <= 1",
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
        ((0, 1),) * 2,
        (9, 20),
    ),
    Fit(
        "ATANH_TAIL",
        "2 (atanh(s) - s - s^3 / 3) / s^5 in z = s^2, |s| <= 0.1716",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2 / 2,
        ((0, 0.1716**2),) * 2,
        (3, 8),
    ),
]


def minimax(basis: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Lawson's iteration: least squares, with ever more weight on the worst points."""
    scale = np.abs(basis).max(axis=0)
    emphasis = np.ones(len(residual))
    for _ in range(60):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis / scale * root[:, None], residual * root, rcond=1e-15)[0]
        emphasis *= np.abs(basis / scale @ solution - residual) + 1e-300
        emphasis = emphasis / emphasis.max() + 1e-9
    return solution / scale


def solve(fit: Fit, dtype: DType) -> tuple[list[float], float]:
    low, high = fit.intervals[dtype is FLOAT64]
    terms = fit.terms[dtype is FLOAT64]
    angles = np.pi * (np.arange(POINTS) + 0.5) / POINTS
    grid = (low + high) / 2 + (high - low) / 2 * np.cos(angles)
    samples = [(x, fit.function(x), fit.weight(x)) for x in map(mp.mpf, grid)]
    basis = np.vander(grid, terms, increasing=True) * np.array([[float(s[2])] for s in samples])
    coefficients = [mp.mpf(0)] * terms

    def residual() -> np.ndarray:
        highest_first = coefficients[::-1]
        return np.array([float((y - mp.polyval(highest_first, x)) * w) for x, y, w in samples])

    for first in range(terms):
        # The solver works in float64, so it is given only what is still missing.
        for _ in range(1 if first else 3):
            for index, change in enumerate(minimax(basis[:, first:], residual()), first):
                coefficients[index] += change
        coefficients[first] = mp.mpf(dtype.round(float(coefficients[first])))
    return [float(each) for each in coefficients], np.abs(residual()).max()


def render() -> str:
    lines = [
        '"""Polynomials, lowest power first. Written by scripts/fit_coefficients.py."""',
        "",
        "from nonlin.dtypes import FLOAT32, FLOAT64",
    ]
    for fit in FITS:
        lines += ["", f"# {fit.meaning}", f"{fit.name} = {{"]
        for dtype in (FLOAT32, FLOAT64)[: len(fit.terms)]:
            coefficients, error = solve(fit, dtype)
            lines.append(f"    {dtype.name.upper()}: (  # relative error {error:.1e}")
            lines += [f"        {each!r}," for each in coefficients]
            lines.append("    ),")
        lines.append("}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(render())
