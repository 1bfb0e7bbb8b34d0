"""What `patch` did and did not do, and what the last forward pass made of it."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from nonlin.reports import table


class LeftAlone(Exception):
    """Says why something stays as it is."""


class Tally(dict[tuple[str, str], tuple[int, int]]):
    """For each action and detail, a count of tensors and their bytes."""

    def add(self, action: str, detail: str, size: int) -> None:
        count, total = self.get((action, detail), (0, 0))
        self[action, detail] = count + 1, total + size


@dataclass
class Status:
    """Shared by a module and the report, which so follows what its calls find."""

    detail: str
    is_left: bool = False
    tally: Tally = field(default_factory=Tally, compare=False)


@dataclass(repr=False)
class Report:
    """By module path: what each swapped part now runs, and why each skipped one was left."""

    statuses: dict[str, Status] = field(default_factory=dict)
    recomputed_in: list[str] = field(default_factory=list)
    passes: list[Status] = field(default_factory=list, compare=False)

    @property
    def swapped(self) -> dict[str, str]:
        return {path: each.detail for path, each in self.statuses.items() if not each.is_left}

    @property
    def skipped(self) -> dict[str, str]:
        return {path: each.detail for path, each in self.statuses.items() if each.is_left}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"statuses": {}, "passes": [], **state})
        for name in ("swapped", "skipped"):  # as release 0.1 stored them
            for path, detail in vars(self).pop(name, {}).items():
                self.statuses[path] = Status(detail, is_left=name == "skipped")

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for path, each in self.statuses.items():
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
            groups[pattern, "left" if each.is_left else "swapped", each.detail].append(path)
        rows = [
            (pattern if len(paths) > 1 else _shown(paths[0]), len(paths), *rest)
            for (pattern, *rest), paths in groups.items()
        ]
        lines = [table(("module", "count", "action", "detail"), rows), ""] if rows else []
        lines.append(f"{len(self.swapped)} swapped, {len(self.skipped)} left.")
        if self.recomputed_in:
            paths = ", ".join(map(_shown, self.recomputed_in))
            lines.append(f"Cheap tensors are recomputed in backward for calls of {paths}.")
        return "\n".join([*lines, *self._last_pass()])

    def _last_pass(self) -> list[str]:
        totals: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
        for status in self.passes:
            for key, amounts in status.tally.items():
                totals[key].append(amounts)
        rows = [
            (*key, sum(n for n, _ in amounts), f"{sum(size for _, size in amounts) / 2**20:.1f}")
            for key, amounts in sorted(totals.items())
        ]
        if not rows:
            return ["Print this again after a training pass, to see what it fused and dropped."]
        return ["", table(("last pass", "detail", "tensors", "MiB"), rows)]


def _shown(path: str) -> str:
    return path or "(model)"
