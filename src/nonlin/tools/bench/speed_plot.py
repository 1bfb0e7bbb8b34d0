"""Throughput against size, or for one size, each function's speed against its peers'."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nonlin.tools import plotting
from nonlin.tools.bench.rows import Row
from nonlin.utils.printing import short_count


def plot(rows: Sequence[Row], path: Path) -> None:
    has_sizes = len({row["size"] for row in rows}) > 1
    plotting.save(_against_size(rows) if has_sizes else _against_peers(rows), path)


def _grouped(rows: Sequence[Row], *keys: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        words = [row[key] for key in (*keys, "dtype", "direction", "layout")]
        title = ", ".join(words).removesuffix(", contiguous")
        groups.setdefault(title.replace(", both", ", forward plus backward"), []).append(row)
    return groups


def _against_size(rows: Sequence[Row]) -> list[Any]:
    groups = _grouped(rows, "activation")
    grid = plotting.panels(len(groups), 3, 4, 4, sharey=True)
    for axes, (title, group) in zip(grid, groups.items(), strict=True):
        group.sort(key=lambda row: row["size"])
        for name in dict.fromkeys(name for row in group for name in row["seconds"]):
            timed = [row for row in group if name in row["seconds"]]
            rates = [row["size"] / row["seconds"][name]["median"] / 1e9 for row in timed]
            axes.loglog(
                [row["size"] for row in timed], rates, marker=".", **plotting.style_of(name)
            )
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="elements")
    for axes in grid[::3]:
        axes.set_ylabel("billion elements per second")
    plotting.label_plainly(grid[0].yaxis)
    return grid


def _against_peers(rows: Sequence[Row]) -> list[Any]:
    if not any(row["fastest_peer"] for row in rows):
        raise ValueError("no peer ran these rows, so there is nothing to plot; give several sizes")
    groups = _grouped(rows)
    lead = {row["activation"]: min(row["speedup"].values(), default=1) for row in reversed(rows)}
    names = sorted(lead, key=lead.__getitem__)
    grid = plotting.panels(len(groups), 2, 5.6, 1.5 + 0.2 * len(names), sharex=True, sharey=True)
    for axes, (title, group) in zip(grid, groups.items(), strict=True):
        for peer in dict.fromkeys(peer for row in group for peer in row["speedup"]):
            timed = [row for row in group if peer in row["speedup"].keys() - row["disagree"]]
            places = [names.index(row["activation"]) for row in timed]
            ratios = [row["speedup"][peer] for row in timed]
            axes.plot(ratios, places, "o", markersize=5, alpha=0.9, **plotting.style_of(peer))
        axes.axvline(1, **plotting.style_of("nonlin"))
        axes.set(xscale="log", title=f"{title}, {short_count(rows[0]['size'])} elements")
        axes.set_xlabel("the peer's time over nonlin's: further right, nonlin is faster")
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(-0.7, len(names) - 0.3)
    plotting.label_plainly(grid[0].xaxis, "x")
    return grid
