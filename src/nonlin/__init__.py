"""Activation kernels for CPU, CUDA and Metal, each from one short Python function."""

import importlib
from typing import TYPE_CHECKING, Any

from nonlin import ops
from nonlin.backends.cpu.threads import get_num_threads, set_num_threads
from nonlin.core import Activation, activation
from nonlin.definitions import activations
from nonlin.definitions.gated import geglu, glu, reglu, swiglu
from nonlin.definitions.piecewise import (
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    prelu,
    relu,
    relu6,
    softshrink,
    squared_relu,
    threshold,
)
from nonlin.definitions.smooth import (
    celu,
    elu,
    gelu,
    logsigmoid,
    mish,
    quick_gelu,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    tanh,
    tanhshrink,
)
from nonlin.ir.definition import Scalar, Threshold

if TYPE_CHECKING:
    from nonlin import nn as nn
    from nonlin.models import patch as patch
    from nonlin.models import unpatch as unpatch

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "Scalar",
    "Threshold",
    "activation",
    "activations",
    "celu",
    "elu",
    "geglu",
    "gelu",
    "get_num_threads",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "ops",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "swiglu",
    "tanh",
    "tanhshrink",
    "threshold",
]


def __getattr__(name: str) -> Any:
    # These need PyTorch, which `import nonlin` must not load.
    if name == "nn":
        return importlib.import_module("nonlin.nn")
    if name in ("patch", "unpatch"):
        return getattr(importlib.import_module("nonlin.models"), name)
    raise AttributeError(f"module 'nonlin' has no attribute {name!r}")
