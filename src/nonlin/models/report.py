"""What `patch` did, and what it did not."""

from __future__ import annotations

from dataclasses import dataclass, field

from nonlin.reports import table


class LeftAlone(Exception):
    """Says why something stays as it is."""


@dataclass(repr=False)
class Report:
    """By module path: what each swapped part now runs, and why each skipped one was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    recomputed_in: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = [(_shown(path), "swapped", what) for path, what in self.swapped.items()]
        rows += [(_shown(path), "left", why) for path, why in self.skipped.items()]
        lines = [table(("module", "action", "detail"), rows), ""] if rows else []
        lines.append(f"{len(self.swapped)} swapped, {len(self.skipped)} left.")
        if self.recomputed_in:
            paths = ", ".join(map(_shown, self.recomputed_in))
            lines.append(f"Outputs are recomputed in backward for calls of {paths}.")
        lines.append("Calls written inside a forward, such as F.gelu(x), are out of patch's reach.")
        return "\n".join(lines)


def _shown(path: str) -> str:
    return path or "(model)"
