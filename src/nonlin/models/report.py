"""What `patch` did and did not do, and what the last forward pass made of it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nonlin.locks import fork_safe_lock
from nonlin.printing import table

KEEPS_OUTPUT = "PyTorch keeps only its output, which the next layer can share"
_LOCK = fork_safe_lock()


class LeftAlone(Exception):
    """Says why something stays as it is."""


@dataclass(repr=False)
class Report:
    """By module path: what each swapped part now runs, and why each skipped one was left."""

    # Programs log and store its fields, so the live statuses stay out of `vars` and of copies.
    __slots__ = ("__dict__", "__weakref__", "_statuses")

    swapped: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    recomputed_in: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._statuses: list[Status] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._statuses = []

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for action, details in (("swapped", self.swapped), ("left", self.skipped)):
            for path, detail in details.items():
                groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", path), action, detail].append(path)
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
        for action, detail, size in sorted(each for s in self._statuses for each in s.tally):
            sizes[action, detail].append(size / 2**20)
        rows = [(*key, len(each), f"{sum(each):.1f}") for key, each in sizes.items()]
        if not rows:
            hint = "Print this again after a training pass, to see what it fused and dropped."
            return [hint] if self._statuses else []
        return ["", table(("last pass", "detail", "tensors", "MiB"), rows)]


class Status:
    """What is known of the part at these paths. The report follows what its calls find."""

    def __init__(self, report: Report | None = None, paths: Sequence[str] = ()) -> None:
        self.report, self.paths = report or Report(), paths
        # For each tensor of the last pass: the action, a detail and its bytes.
        self.tally: list[tuple[str, str, int]] = []
        self.report._statuses.append(self)

    def say(self, detail: str, *, is_left: bool) -> None:
        """In new dicts, since a loop or a copy may hold the old ones."""
        report = self.report
        with _LOCK:
            swapped, skipped = report.swapped.copy(), report.skipped.copy()
            for path in self.paths:
                (swapped if is_left else skipped).pop(path, None)
                (skipped if is_left else swapped)[path] = detail
            report.swapped, report.skipped = swapped, skipped
