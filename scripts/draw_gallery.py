"""Draw docs/images/gallery.png: each one-input built-in and its derivative."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nonlin.catalog import UNARY

x = np.linspace(-5, 7, 1201)
figure = Figure(figsize=(11, 8), layout="constrained")
for index, (name, variant) in enumerate(UNARY.items(), 1):
    axes = figure.add_subplot(-(-len(UNARY) // 5), 5, index)
    axes.plot(x, variant.backward(1, x), color="C1", linewidth=1, label="derivative")
    axes.plot(x, variant(x), color="C0", label="value")
    axes.set_title(name, fontsize=10)
    axes.tick_params(labelsize=7)
    axes.grid(alpha=0.25)
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
figure.savefig(Path(__file__).parents[1] / "docs/images/gallery.png", dpi=80)
