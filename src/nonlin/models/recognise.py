"""Which of our activations a module or function computes, and whether swapping it is safe."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import nonlin.nn
from nonlin.catalog import UNARY
from nonlin.definitions import activations
from nonlin.models import bytecode
from nonlin.models.report import LeftAlone
from nonlin.models.swap import Swap
from nonlin.models.trial import Observation, Result, observe, trial_points

_NAMES = {
    getattr(library, name): name
    for library in (functional, torch)
    for name in activations.keys() - {"glu", "prelu"}
    if hasattr(library, name)
}
# These depend on the input's shape, so they are known by their class and not by a trial.
_SHAPED = {nn.PReLU.forward: ("prelu", "weight"), nn.GLU.forward: ("glu", "dim")}
_TORCH_CLASSES = tuple(getattr(nn, name) for name in nonlin.nn.__all__ if hasattr(nn, name))
_EFFECTS = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "POP_TOP"}
_MODULE_ATTRIBUTES = vars(nn.Module()).keys()
# Well below float32's rounding, yet loose enough for a constant that is written to nine digits.
_TOLERANCE = 1e-8


def may_be_activation(module: nn.Module) -> bool:
    if isinstance(module, _TORCH_CLASSES) or _is_ours(module):
        return True
    forward = type(module).forward
    if module._modules or module._parameters or module._buffers:
        return False
    if not isinstance(forward, FunctionType | MethodType) or forward.__module__.startswith(
        "torch."
    ):
        return False
    try:
        bound = inspect.getattr_static(type(module), "forward").__get__(module)
        inspect.signature(bound).bind("input")
    except TypeError:
        return False
    return True


def is_activation_function(value: object) -> bool:
    function = value.func if type(value) is functools.partial else value
    return inspect.isroutine(function) and function in _NAMES


def recognise_module(module: nn.Module) -> Swap:
    kind = type(module)
    if _is_ours(module):
        raise LeftAlone("it already runs nonlin's kernels")
    if kind.__call__ is not nn.Module.__call__:
        raise LeftAlone("it has a __call__ of its own")
    if kind.forward in _SHAPED:
        name, live = _SHAPED[kind.forward]
        return {**_plain_swap(name, {}), "live": (live,)}
    if module._modules:
        raise LeftAlone("it has modules of its own")
    if any(each.opname in _EFFECTS for each in dis.get_instructions(inspect.unwrap(kind.forward))):
        raise LeftAlone("its forward does more than compute a result")
    attributes, before = _attributes_read(module), dict(vars(module))

    def in_mode(training: bool) -> Callable[..., Any]:
        def call(x: torch.Tensor) -> Any:
            vars(module)["training"] = training
            return module.forward(x)

        return call

    try:
        swap = _recognise(in_mode(True), in_mode(False))
        now = {**vars(module), "training": before["training"]}
        if now.keys() != before.keys() or any(now[key] is not before[key] for key in now):
            raise LeftAlone("its forward changes its attributes")
    finally:
        vars(module).clear()
        vars(module).update(before)
    bytecode.check_self_contained(module)
    return {**swap, "attributes": attributes}


def recognise_attribute(module: nn.Module, name: str, kinds: Iterable[type]) -> Swap:
    """`kinds` are the classes of the whole model, any of which may look at the attribute."""
    function = vars(module)[name]
    bytecode.check_identity_tests(kinds, {name, getattr(function, "func", function).__name__})
    attributes = {"keywords": dict(function.keywords)} if hasattr(function, "keywords") else {}
    return {**_recognise(function), "attributes": attributes}


def _is_ours(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__module__", None) == nonlin.nn.__name__


def _attributes_read(module: nn.Module) -> dict[str, Any]:
    kind, found = type(module), {}
    names = {name for method in bytecode.methods(kind) for name in method.__code__.co_names}
    for name in sorted(names - _MODULE_ATTRIBUTES):
        if name in module._parameters or name in module._buffers:
            raise LeftAlone(f"its tensor {name} could change unnoticed")
        if name in vars(module) or (hasattr(kind, name) and not callable(getattr(kind, name))):
            found[name] = value = getattr(module, name)
            is_function = inspect.isroutine(value) or type(value) is functools.partial
            if not is_function and not isinstance(value, bytecode.CONSTANT):
                raise LeftAlone(f"its attribute {name} could change unnoticed")
    return found


def _recognise(*modes: Callable[..., Any]) -> Swap:
    """`modes` are one function, in each of the states in which it may be called."""
    with torch.inference_mode(False):
        steps = observe(modes[0], trial_points(), tracked=False).steps
        points = trial_points(steps)
        seen, *others = [observe(f, points, tracked=t) for f in modes for t in (True, False)]
        if any(each.steps != seen.steps for each in others):
            raise LeftAlone("it computes one thing in training and another in inference")
        name, parameters = _named_call(seen) or _equal_formula(seen, points)
        transposed = points.view(2, -1).T
        strides = observe(modes[0], transposed, tracked=False).values.stride()
    if seen.keeps_only_output:
        raise LeftAlone(f"PyTorch's {name} keeps only its output, which the next layer can share")
    definition = activations[name]._definition
    try:
        formula = definition.bind(definition.defaults(**parameters)).formula
    except (TypeError, ValueError) as error:
        raise LeftAlone(f"nonlin refuses its parameters: {error}") from error
    needs_copy = not (seen.keeps_input or seen.is_inplace or formula.masked((0,)))
    return {
        **_plain_swap(name, parameters),
        "inplace": seen.is_inplace,
        "copies_input": needs_copy,
        "needs_contiguous": strides != transposed.stride(),
    }


def _plain_swap(name: str, parameters: dict[str, Any]) -> Swap:
    return Swap(
        activation=name,
        parameters=parameters,
        live=(),
        inplace=False,
        copies_input=False,
        attributes={},
    )


def _named_call(seen: Observation) -> tuple[str, dict[str, Any]] | None:
    """The activation and its parameters, if the formula is one call of PyTorch's namesake."""
    function, args, kwargs = seen.steps[0]
    if len(seen.steps) > 1 or function not in _NAMES or args[:1] != (Result(0),):
        return None
    name = _NAMES[function]
    given = inspect.signature(activations[name]).bind(*args, **kwargs).arguments
    return name, {key: value for key, value in list(given.items())[1:] if key != "inplace"}


def _equal_formula(seen: Observation, points: torch.Tensor) -> tuple[str, dict[str, Any]]:
    def agree(found: Any, expected: Any) -> bool:
        return torch.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE)

    for variant in UNARY.values():
        reference = variant.in_torch()
        if variant.parameters == variant.choices and agree(seen.values, reference(points)):
            if agree(seen.slopes, observe(reference, points).slopes):
                return variant.activation.__name__, dict(variant.choices)
            raise LeftAlone(f"it has the values of {variant.name}, but another gradient")
    raise LeftAlone("it computes none of nonlin's activations")
