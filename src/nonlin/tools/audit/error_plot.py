"""A picture of each function, its derivative, and the error of both beside PyTorch's."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nonlin.catalog import Variant
from nonlin.dtypes import FLOAT64, DType
from nonlin.extras import require
from nonlin.frontends.direct.ndarrays import TO_NUMPY
from nonlin.tools.audit.own_check import check_of
from nonlin.tools.audit.subjects import Subject

_BINS = 200
_CEILING = 1e8


def plot(variants: Sequence[Variant], dtype: DType, device: str, path: Path) -> None:
    figure = require("matplotlib.figure", extra="plot").Figure(
        figsize=(12, 2.8 * len(variants)), layout="constrained"
    )
    libraries = ["torch", "nonlin"] if importlib.util.find_spec("torch") else ["nonlin"]
    by_mpmath = dtype is FLOAT64 or not all(each.record for each in variants)
    grid = np.linspace(-20, 20, _BINS * (10 if by_mpmath else 500))
    x, centres = grid.astype(TO_NUMPY[dtype]), grid.reshape(_BINS, -1).mean(1)
    middle = np.abs(grid) <= 5
    for variant, axes in zip(
        variants, figure.subplots(len(variants), 3, squeeze=False), strict=True
    ):
        for backward, label in ((False, "value"), (True, "derivative")):
            check, panel = check_of(variant, dtype, backward), axes[1 + backward]
            arrays = [x] + [np.ones_like(x)] * (variant.arity - 1)
            curve = Subject("nonlin", device).run(variant, arrays, backward=backward)[0]
            axes[0].plot(grid[middle], curve[middle].astype(np.float64), label=label)
            for library in libraries:
                errors = check.errors(x, check.run(Subject(library, device), x))[0]
                worst = np.clip(errors.reshape(_BINS, -1).max(1), 0.1, _CEILING)
                panel.semilogy(
                    centres, worst, label=library, color="C0" if library == "nonlin" else "C3"
                )
            panel.axhline(check.bounds[0], color="grey", linestyle=":", label="bound")
            panel.set(title=f"{dtype} error of the {label}", xlabel="x", ylabel="ULP")
        axes[0].set(title=variant.name, xlabel="x")
        for panel in axes:
            panel.legend()
    figure.savefig(path, dpi=80)
