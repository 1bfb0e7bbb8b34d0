"""Write the built-ins' signatures and docstrings where editors and type checkers can see them.

A built-in's signature is made at run time from its definition, so static tools need this stub.
"""

import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import nonlin

TARGET = Path(__file__).parents[1] / "src/nonlin/definitions/__init__.pyi"

HEAD = """# Written by scripts/write_stub.py.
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


if __name__ == "__main__":
    TARGET.write_text(render())
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", TARGET], check=True)
