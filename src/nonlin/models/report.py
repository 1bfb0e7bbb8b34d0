"""What `patch` did and did not do, and what the last forward pass made of it."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from nonlin.printing import table

KEEPS_OUTPUT = "PyTorch keeps only its output, which the next layer can share"


class LeftAlone(Exception):
    """Says why something stays as it is."""


@dataclass
class Status:
    """Shared by a module and the report, which so follows what its calls find."""

    detail: str
    is_left: bool = False
    # For each tensor of the last pass: the action, a detail and its bytes.
    tally: list[tuple[str, str, int]] = field(default_factory=list, compare=False)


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
            (pattern if len(paths) > 1 else paths[0] or "(model)", len(paths), *rest)
            for (pattern, *rest), paths in groups.items()
        ]
        lines = [table(("module", "count", "action", "detail"), rows), ""] if rows else []
        lines.append(f"{len(self.swapped)} swapped, {len(self.skipped)} left.")
        if self.recomputed_in:
            paths = ", ".join(path or "(model)" for path in self.recomputed_in)
            lines.append(f"Cheap tensors are recomputed in backward for calls of {paths}.")
        return "\n".join([*lines, *self._last_pass()])

    def _last_pass(self) -> list[str]:
        sizes = defaultdict(list)
        for action, detail, size in sorted(each for s in self.passes for each in s.tally):
            sizes[action, detail].append(size / 2**20)
        rows = [(*key, len(each), f"{sum(each):.1f}") for key, each in sizes.items()]
        if not rows:
            return ["Print this again after a training pass, to see what it fused and dropped."]
        return ["", table(("last pass", "detail", "tensors", "MiB"), rows)]
