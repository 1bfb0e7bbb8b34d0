"""Throughput against size."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from nonlin.extras import require
from nonlin.tools.bench.rows import Row


def plot(rows: Sequence[Row], path: Path) -> None:
    panels: dict[str, list[Row]] = {}
    for row in rows:
        title = " ".join(row[key] for key in ("activation", "dtype", "direction", "layout"))
        panels.setdefault(title.removesuffix(" contiguous"), []).append(row)
    columns = min(len(panels), 3)
    lines = -(-len(panels) // columns)
    figure = require("matplotlib.figure", extra="plot").Figure(
        figsize=(4.4 * columns, 3.4 * lines), layout="constrained"
    )
    for index, (title, group) in enumerate(panels.items(), 1):
        axes, sizes = figure.add_subplot(lines, columns, index), [row["size"] for row in group]
        for name in group[0]["seconds"]:
            rates = [row["size"] / row["seconds"][name]["median"] / 1e9 for row in group]
            axes.loglog(sizes, rates, ":" if name == "copy" else ".-", label=name)
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="elements", ylabel="billion elements per second")
        axes.legend()
    figure.savefig(path, dpi=80)
