"""What the audit and the benchmark share in their output: the transcript, the machine and JSON."""

import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tqdm import tqdm

from nonlin.native.target import host

JSON_FORMAT = 1

Json: TypeAlias = dict[str, Any]  # a result as it is stored


@dataclass(frozen=True, repr=False)
class Outcome:
    """What a command found. It prints as the command's table, and `rows` are those of its JSON."""

    _text: str
    rows: list[Json]
    passed: bool

    def __repr__(self) -> str:
        return self._text


class Transcript:
    """A command's output. The heading waits for the first line, so a refusal comes alone."""

    def __init__(self, heading: str, *, is_live: bool) -> None:
        self._heading, self._is_live = heading, is_live
        self._lines: list[str] = []

    def say(self, text: str) -> None:
        self._lines.append(text if self._lines else f"{self._heading}\n\n{text}")
        if self._is_live:
            tqdm.write(self._lines[-1], sys.stdout)  # above any progress bar
            sys.stdout.flush()

    def __str__(self) -> str:
        return "\n".join(self._lines)


def outcome(kind: str, content: Json, said: Transcript, *, as_json: bool, passed: bool) -> Outcome:
    return Outcome(_to_json(kind, content) if as_json else str(said), content["rows"], passed)


def machine(device: str, packages: Sequence[str]) -> Json:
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


def describe(facts: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['processor']}, {facts['system']}, device {facts['device']}\n{versions}"


def _to_json(kind: str, content: Json) -> str:
    """Strict JSON: infinities and NaN are the strings "inf", "-inf" and "nan"."""

    def strict(value: object) -> object:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict({"format": JSON_FORMAT, "kind": kind, **content}), indent=1)
