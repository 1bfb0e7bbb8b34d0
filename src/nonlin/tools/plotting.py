"""The one style of every plot: a library has one colour, and the legend lies outside the data."""

from pathlib import Path
from typing import Any

from nonlin.utils.extras import require

# By contender: its label and its colour, from Okabe and Ito's palette for colour-blind readers.
_CONTENDERS = {
    "nonlin": ("nonlin", "#0072B2"),
    "nonlin out=": ("nonlin, out=", "#56B4E9"),
    "nonlin contiguous": ("nonlin, contiguous", "#003050"),
    "torch": ("PyTorch eager", "#D55E00"),
    "compile": ("torch.compile", "#E69F00"),
    "jax": ("JAX", "#009E73"),
    "onnxruntime": ("ONNX Runtime", "#CC79A7"),
    "numpy": ("NumPy, SciPy", "#7F7F7F"),
    "copy": ("a plain copy", "#000000"),
}
VALUE = {"color": _CONTENDERS["nonlin"][1], "label": "value"}
DERIVATIVE = {"color": _CONTENDERS["nonlin out="][1], "linestyle": "--", "label": "derivative"}
REFERENCE = {"color": "#000000", "linestyle": ":", "linewidth": 1.2}


def style_of(contender: str) -> dict[str, Any]:
    label, colour = _CONTENDERS[contender]
    return {"label": label, "color": colour, **(REFERENCE if contender == "copy" else {})}


def panels(count: int, columns: int, width: float, height: float, **options: Any) -> list[Any]:
    """The axes of a new figure, each of that size in inches."""
    columns = min(columns, count)
    lines = -(-count // columns)
    figure = require("matplotlib.figure", extra="plot").Figure(
        figsize=(max(width * columns, 7), height * lines + 0.5), layout="constrained"
    )
    grid = list(figure.subplots(lines, columns, squeeze=False, **options).flat)
    for axes in grid:
        axes.grid(alpha=0.25)
        axes.tick_params(labelbottom=True)  # even where the axis is shared
        axes.spines[["top", "right"]].set_visible(False)
    for unused in grid[count:]:
        unused.remove()
    return grid[:count]


def label_plainly(axis: Any, suffix: str = "") -> None:
    """Label a logarithmic axis that holds its data: 0.5, 1, 2, or over a wide range, 10^k."""
    ticker = require("matplotlib.ticker", extra="plot")
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high / low > 1000 else (1, 2, 5) if high / low > 6 else range(1, 10)

    def text(value: float, _: int) -> str:
        return f"{value:,g}{suffix}" if value < 1e4 else f"$10^{{{len(f'{value:.0f}') - 1}}}$"

    axis.set_major_locator(ticker.LogLocator(subs=steps if high < 1e4 else (1,)))
    axis.set_major_formatter(ticker.FuncFormatter(text))
    axis.set_minor_locator(ticker.NullLocator())


def save(grid: list[Any], path: Path) -> None:
    handles: dict[str, Any] = {}
    for axes in grid:
        handles.update(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure = grid[0].figure
    columns = int(figure.get_figwidth() // 1.7)
    figure.legend(
        handles.values(), handles, loc="outside upper center", ncols=columns, frameon=False
    )
    figure.savefig(path, dpi=130)
