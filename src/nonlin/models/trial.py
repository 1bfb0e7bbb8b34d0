"""Running an unknown function under watch, to see that it is one fixed elementwise formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nonlin.definitions import activations
from nonlin.frontends.torch import torch_private
from nonlin.models.report import LeftAlone

# Without the underscores of operators and in-place forms. Anything else ends the run before it has
# any effect: a cast, a random number, or a look at the shape, the dtype or a value.
_ELEMENTWISE = {
    *activations.keys() - {"glu", "prelu"},
    *("add", "sub", "mul", "div", "truediv", "pow", "neg", "abs", "square", "sqrt", "reciprocal"),
    *("radd", "rsub", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"),
    *("exp", "expm1", "log", "log1p", "erf", "erfc", "log_sigmoid", "special_expit"),
    *("clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum"),
    *("where", "lt", "le", "gt", "ge"),
}


class Result(NamedTuple):
    """Stands for a tensor in a step: 0 is the input, and n the result of the nth step."""

    number: int


class Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Observation(NamedTuple):
    steps: list[Step]
    values: Tensor
    slopes: Tensor | None
    is_inplace: bool
    keeps_input: bool
    keeps_only_output: bool


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.tensors = [x]
        self.steps: list[Step] = []
        self.is_tracked = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name not in _ELEMENTWISE:
            raise LeftAlone(f"not a fixed elementwise formula: it uses {name}")
        if torch.is_grad_enabled() != self.is_tracked:
            raise LeftAlone("it has a backward pass of its own")
        named = {key: self._operand(value) for key, value in (kwargs or {}).items()}
        self.steps.append(Step(func, tuple(map(self._operand, args)), named))
        self.tensors.append(func(*args, **(kwargs or {})))
        return self.tensors[-1]

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        for number, each in enumerate(self.tensors):
            if each is value:
                return Result(number)
        raise LeftAlone("it reads a tensor other than its input")


def observe(function: Callable[..., Any], points: Tensor, *, tracked: bool = True) -> Observation:
    kept: set[int] = set()

    def note(saved: Tensor) -> Tensor:
        if saved.dim():
            kept.add(saved.data_ptr())
        return saved.detach()

    with torch.set_grad_enabled(tracked):
        leaf = points.clone().requires_grad_(tracked)
        x = leaf.clone()
        try:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), _Recorder(x) as seen:
                y = function(x)
            if (
                not seen.steps
                or y is not seen.tensors[-1]
                or (torch_private.version_of(x) and y is not x)
            ):
                raise LeftAlone("it does not return one new function of its input")
            slopes = torch.autograd.grad(y, leaf, torch.ones_like(y))[0] if tracked else None
        except LeftAlone:
            raise
        except Exception as error:
            raise LeftAlone(f"it raised {type(error).__name__} on a trial input") from error
    return Observation(
        seen.steps, y.detach(), slopes, y is x, x.data_ptr() in kept, kept <= {y.data_ptr()}
    )


def trial_points(steps: Sequence[Step] = ()) -> Tensor:
    """Every usual kink, both tails, and the neighbourhood of each constant in a formula."""
    operands = [each for step in steps for each in (*step.args, *step.kwargs.values())]
    constants = [each for each in operands if type(each) in (int, float) and abs(each) < 1e38]
    near = [each * factor for each in constants for factor in (0.999, 1, 1.001)]
    sizes = [*(n / 16 for n in range(400)), *(2.0**n for n in range(-40, 128)), *near]
    positive = torch.tensor(sizes, dtype=torch.float64, device="cpu")
    return torch.cat([positive, -positive])
