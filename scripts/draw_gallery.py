"""Draw docs/images/gallery.png: each one-input built-in and its derivative."""

from pathlib import Path

import numpy as np

from nonlin.tools import plotting
from nonlin.tools.catalog import UNARY

x = np.linspace(-5, 7, 1201)
grid = plotting.panels(len(UNARY), 6, 2, 1.7)
for axes, (name, variant) in zip(grid, UNARY.items(), strict=True):
    axes.plot(x, variant(x), **plotting.VALUE)
    axes.plot(x, variant.backward(1, x), **plotting.DERIVATIVE)
    axes.set_title(name)
plotting.save(grid, Path(__file__).parents[1] / "docs/images/gallery.png")
