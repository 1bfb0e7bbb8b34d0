"""A picture of each function, its derivative, and the error of both beside PyTorch's."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nonlin.dtypes import FLOAT64, DType
from nonlin.frontends.ndarrays import TO_NUMPY
from nonlin.tools import plotting
from nonlin.tools.audit.own_check import check_of
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.catalog import Variant

_BINS = 200
_CEILING = 1e8


def plot(variants: Sequence[Variant], dtype: DType, device: str, path: Path) -> None:
    grid = plotting.panels(3 * len(variants), 3, 4, 3.2)
    libraries = ["torch", "nonlin"] if importlib.util.find_spec("torch") else ["nonlin"]
    by_mpmath = dtype is FLOAT64 or not all(variant.record for variant in variants)
    points = np.linspace(-20, 20, _BINS * (10 if by_mpmath else 500))
    x, centres = points.astype(TO_NUMPY[dtype]), points.reshape(_BINS, -1).mean(1)
    middle = np.abs(points) <= 5
    for index, variant in enumerate(variants):
        axes = grid[3 * index : 3 * index + 3]
        for backward, style in ((False, plotting.VALUE), (True, plotting.DERIVATIVE)):
            check, panel = check_of(variant, dtype, backward), axes[1 + backward]
            arrays = [x] + [np.ones_like(x)] * (variant.arity - 1)
            curve = Subject("nonlin", device).run(variant, arrays, backward=backward)[0]
            axes[0].plot(points[middle], curve[middle].astype(np.float64), **style)
            for library in libraries:
                errors = check.errors(x, check.run(Subject(library, device), x))[0]
                worst = np.clip(errors.reshape(_BINS, -1).max(1), 0.1, _CEILING)
                panel.semilogy(centres, worst, **plotting.style_of(library))
            panel.axhline(max(check.bounds[0], 0.1), label="bound", **plotting.REFERENCE)
            panel.set(title=f"{dtype} error of the {style['label']}", xlabel="x", ylabel="ULP")
            plotting.label_plainly(panel.yaxis)
        axes[0].set(title=variant.name, xlabel="x")
    plotting.save(grid, path)
