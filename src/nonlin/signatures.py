"""Methods with a definition's own signature, so that Python binds the arguments, and quickly."""

from __future__ import annotations

import inspect
from typing import Any

from nonlin import frontends
from nonlin.ir.definition import Definition

# Every name of ours starts with {me}, which no argument's name does.
_METHODS = """
def make({me}type, {me}frontends, {me}defaults):
    def __call__({me}, {call}):
        if {is_unary} and out is None and inplace is False:
            if {me}type({first}).__module__ == "torch":
                {me}y = {me}frontends.torch.shortcut({me}._definition, {first}, {parameters})
                if {me}y is not None:
                    return {me}y
        return {me}._apply({inputs}, {parameters}, out, inplace)

    def _sort({me}, {own}):
        return {inputs}, {parameters}

    return {{"__call__": __call__, "_sort": _sort}}
"""


def specialise(base: type, definition: Definition, positional_inplace: bool) -> Any:
    """A subclass with `__call__`, and with `_sort`, which gives (inputs, parameters)."""
    own = list(definition.signature.parameters.values())
    inputs = [each.name for each in definition.inputs]
    if definition.is_builtin:  # its formula says x, and torch.nn.functional says input
        own[0], inputs[0] = own[0].replace(name="input"), "input"
    positional = [each for each in own if each.kind is not each.KEYWORD_ONLY]
    keyword = own[len(positional) :]
    out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
    inplace = out.replace(name="inplace", default=False)
    if positional_inplace:
        call = [*positional, inplace.replace(kind=own[0].kind), *keyword, out]
    else:
        call = [*own, out, inplace]

    me = "self"
    while any(each.name.startswith(me) for each in own):
        me += "_"
    source = _METHODS.format(
        me=me,
        call=_declare(call, me),
        own=_declare(own, me),
        first=own[0].name,
        is_unary=len(definition.inputs) == 1,
        inputs=_tuple(inputs),
        parameters=_tuple([each.name for each in definition.parameters]),
    )
    defaults = {each.name: each.default for each in call}
    scope: dict[str, Any] = {}
    exec(source, globals(), scope)
    methods = scope["make"](type, frontends, defaults)
    for method in methods.values():
        method.__qualname__ = definition.name  # Python's own errors then name the activation
    methods["__call__"].__doc__ = definition.function.__doc__
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__})


def _declare(parameters: list[inspect.Parameter], me: str) -> str:
    parts = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        has_default = each.default is not each.empty
        parts.append(f"{each.name}={me}defaults[{each.name!r}]" if has_default else each.name)
    return ", ".join(parts)


def _tuple(names: list[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
