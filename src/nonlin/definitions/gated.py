"""An activation of one array times another, in one pass each way."""

from typing import Any, Literal

from nonlin.definitions.piecewise import relu
from nonlin.definitions.registry import builtin
from nonlin.definitions.shapes import Gated, GatedWithChoice, Halved
from nonlin.definitions.smooth import gelu, sigmoid, silu
from nonlin.ir.value import Value


@builtin(kind=Gated)
def swiglu(gate: Value, up: Value) -> Any:
    """silu(gate) * up. Given one array, its first half along `dim` gates its second."""
    return up * silu(gate)


@builtin(kind=GatedWithChoice)
def geglu(gate: Value, up: Value, approximate: Literal["none", "tanh"] = "none") -> Any:
    """gelu(gate) * up. Given one array, its first half along `dim` gates its second."""
    return up * gelu(gate, approximate)


@builtin(kind=Gated)
def reglu(gate: Value, up: Value) -> Any:
    """relu(gate) * up. Given one array, its first half along `dim` gates its second."""
    return up * relu(gate)


@builtin(kind=Halved)
def glu(first: Value, second: Value) -> Any:
    """The first half of x along `dim`, times the sigmoid of the second half."""
    return first * sigmoid(second)
