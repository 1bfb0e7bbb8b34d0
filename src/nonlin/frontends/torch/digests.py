"""Names for definitions that say what they compute, and so mean the same in tomorrow's cache."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from pathlib import Path

from nonlin.ir.definition import Definition, by_token
from nonlin.ir.text import digest, to_text

_tokens: defaultdict[str, set[str]] = defaultdict(set)


def name_of(token: str, choices: tuple[int, ...]) -> str:
    definition = by_token[token]
    arguments = repr((definition.is_builtin, definition.inputs, definition.parameters))
    name = f"{definition.name} {digest(arguments + to_text(definition.scalar_formula(choices)))}"
    _tokens[name].add(token)
    return name


def named(name: str) -> Definition:
    """Any living definition of that name, since they all compute the same."""
    return next(filter(None, map(by_token.get, _tokens[name])))


@cache
def source_digest() -> str:
    """Of nonlin itself, which decides what a definition becomes."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return digest(repr([file.read_bytes() for file in files]))
