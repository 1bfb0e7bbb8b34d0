"""Each activation as a user of NumPy and SciPy, or of JAX, would write it."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nonlin.tools.catalog import Variant

Functions = dict[str, Callable[..., Any]]


def find(variant: Variant, functions: Functions, library: Any) -> Callable[..., Any] | None:
    """From those functions, or else from the built-in's record."""
    if variant.record is None:
        return None
    if variant.name in functions or variant.record.factor == "gelu":  # which needs SciPy
        return functions.get(variant.name)
    return variant.written_out(SimpleNamespace(**{**vars(library), **functions}))


def in_numpy() -> Functions:
    functions = _written_out(np)
    try:
        special = importlib.import_module("scipy.special")
    except ImportError:
        return _with_products(functions)
    functions.update(
        sigmoid=special.expit, logsigmoid=special.log_expit, gelu=lambda x: x * special.ndtr(x)
    )
    return _with_products(functions)


def in_jax(jax: Any) -> Functions:
    nn = jax.nn
    functions = _written_out(jax.numpy)
    same = ("relu", "relu6", "leaky_relu", "sigmoid", "silu", "mish", "softplus", "elu", "celu")
    functions.update({name: getattr(nn, name) for name in (*same, "selu", "glu")})
    functions.update(
        hardtanh=nn.hard_tanh,
        hardsigmoid=nn.hard_sigmoid,
        hardswish=nn.hard_swish,
        logsigmoid=nn.log_sigmoid,
        softsign=nn.soft_sign,
        gelu=lambda x: nn.gelu(x, approximate=False),
        gelu_tanh=nn.gelu,
    )
    return _with_products(functions)


def _written_out(m: Any) -> Functions:
    def elu(x: Any, alpha: float = 1) -> Any:
        return m.where(x > 0, x, alpha * m.expm1(x))

    return {
        "relu": lambda x: m.maximum(x, 0),
        "relu6": lambda x: m.clip(x, 0, 6),
        "hardtanh": lambda x: m.clip(x, -1, 1),
        "leaky_relu": lambda x: m.maximum(x, 0.01 * x),
        "prelu": lambda x: m.maximum(x, 0.25 * x),
        "threshold": lambda x: m.where(x > 0.5, x, x.dtype.type(-2)),
        "hardshrink": lambda x: x * (abs(x) > 0.5),
        "softshrink": lambda x: x - m.clip(x, -0.5, 0.5),
        "hardsigmoid": lambda x: m.clip(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * m.clip(x + 3, 0, 6) / 6,
        "sigmoid": lambda x: 1 / (1 + m.exp(-x)),
        "tanh": m.tanh,
        "gelu_tanh": lambda x: x / 2 * (1 + m.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
        "mish": lambda x: x * m.tanh(m.log1p(m.exp(x))),
        "softplus": lambda x: m.log1p(m.exp(x)),
        "logsigmoid": lambda x: -m.log1p(m.exp(-x)),
        "elu": elu,
        "celu": elu,
        "selu": lambda x: 1.0507009874 * elu(x, 1.6732632424),
        "softsign": lambda x: x / (1 + abs(x)),
        "tanhshrink": lambda x: x - m.tanh(x),
    }


def _with_products(f: Functions) -> Functions:
    f.setdefault("silu", lambda x: x * f["sigmoid"](x))
    f.setdefault("glu", lambda x: x[: len(x) // 2] * f["sigmoid"](x[len(x) // 2 :]))
    gates = {"geglu": "gelu", "geglu_tanh": "gelu_tanh"}  # the record has PyTorch's keyword
    for name, gate in gates.items():
        if gate in f:
            f[name] = lambda x, up, gate=gate: f[gate](x) * up
    return f
