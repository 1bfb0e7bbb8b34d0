"""What the audit and the benchmark share in their output: the machine, tables and JSON."""

from __future__ import annotations

import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nonlin.backends.native.target import host

JSON_FORMAT = 1


@dataclass(frozen=True, repr=False)
class Outcome:
    """What a command found. It prints as the command's table, and `rows` are those of its JSON."""

    _text: str
    rows: list[dict[str, Any]]
    passed: bool

    def __repr__(self) -> str:
        return self._text


def show(outcome: Outcome) -> int:
    """Print it, and give the exit status."""
    print(outcome)
    return int(not outcome.passed)


def machine(device: str, packages: Sequence[str]) -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    versions = {"python": platform.python_version()}
    for name in ("nonlin", "llvmlite", "numpy", *packages):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if device == "cuda":
        device = sys.modules["torch"].cuda.get_device_name()
    return {
        "processor": f"{processor} ({host().cpu}, {host().instruction_set})",
        "system": platform.system(),
        "device": device,
        "versions": versions,
    }


def describe(facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['processor']}, {facts['system']}, device {facts['device']}\n{versions}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_json(kind: str, content: dict[str, Any]) -> str:
    """Strict JSON: infinities and NaN are the strings "inf", "-inf" and "nan"."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [strict(each) for each in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict({"format": JSON_FORMAT, "kind": kind, **content}), indent=1)
