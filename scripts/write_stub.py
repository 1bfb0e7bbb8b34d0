"""Write the built-ins' signatures and docstrings where editors and type checkers can see them.

A built-in's signature is made at run time from its definition, so static tools need this stub.
"""

import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import nonlin

TARGET = Path(__file__).parents[1] / "src/nonlin/definitions/__init__.pyi"

MODULES_TARGET = TARGET.parents[1] / "nn/__init__.pyi"

MODULES_HEAD = """# Written by scripts/write_stub.py.
# ruff: noqa: RUF022
from typing import Any

import torch

from nonlin.nn.modules import ActivationModule as ActivationModule
"""

HEAD = """# Written by scripts/write_stub.py.
# ruff: noqa: E501
# mypy: disable-error-code="override"
from collections.abc import Mapping
from typing import Literal, TypeVar

from nonlin.core import Activation

_Array = TypeVar("_Array")

activations: Mapping[str, Activation]
"""


def annotated(parameter: inspect.Parameter, first: bool, choices: dict[str, tuple]) -> str:
    kinds = {
        "inplace": "bool",
        "where": "object",
        "dtype": "object",
        "dim": "int" if parameter.default == -1 else "int | None",
    }
    kind = "_Array" if first else kinds.get(parameter.name, "float | _Array")
    if parameter.name in choices:
        kind = f"Literal{list(choices[parameter.name])}"
    elif parameter.default is None and parameter.name != "dim":
        kind = f"{'_Array' if parameter.name == 'out' else kind} | None"
    default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
    return f"{parameter.name}: {kind}{default}"


def declaration(name: str, activation: nonlin.Activation) -> str:
    choices = {
        each.name: each.choices for each in activation._definition.parameters if each.choices
    }
    parts = ["self"]
    for index, parameter in enumerate(inspect.signature(activation).parameters.values()):
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        parts.append(annotated(parameter, index == 0, choices))
    doc = inspect.cleandoc(activation.__doc__)
    doc = textwrap.indent(f'"""{doc}{chr(10) * (chr(10) in doc)}"""', " " * 8)
    kind = "_" + name.title().replace("_", "")
    return (
        f"\nclass {kind}(Activation):\n"
        f"    def __call__({', '.join(parts)}) -> _Array:\n{doc}\n\n{name}: {kind}\n"
    )


def render() -> str:
    body = "".join(declaration(name, each) for name, each in nonlin.activations.items())
    return f"{HEAD}{body}\n__all__ = {sorted(['activations', *nonlin.activations])}\n"


def module_declaration(name: str) -> str:
    module = getattr(nonlin.nn, name)
    namesake = f", torch.nn.{name}" if hasattr(torch.nn, name) else ""
    parts = ["self"]
    for parameter in inspect.signature(module).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parts.append(f"{parameter.name}: Any{default}")
    start = f"    def __init__({', '.join(parts)}) -> None: ..."
    return f"\nclass {name}(ActivationModule{namesake}):\n{'    ...' if namesake else start}\n"


def render_modules() -> str:
    body = "".join(map(module_declaration, nonlin.nn.__all__))
    return f"{MODULES_HEAD}{body}\n__all__ = {nonlin.nn.__all__}\n"


if __name__ == "__main__":
    for path, text in ((TARGET, render()), (MODULES_TARGET, render_modules())):
        path.write_text(text)
        subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
