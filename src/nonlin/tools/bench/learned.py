"""Forward plus backward of formulas whose parameters are learned."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from nonlin.core import activation
from nonlin.definitions import activations
from nonlin.tools.bench.rows import Row, compare, label_of
from nonlin.tools.bench.timing import Call
from nonlin.utils.extras import require


def learned(rounds: int) -> Iterable[Row]:
    torch = require("torch", extra="torch")
    from nonlin.tools.bench.allocator import allocations

    def dyt(x: Any, alpha: Any, gamma: Any, beta: Any) -> Any:
        return gamma * torch.tanh(alpha * x) + beta

    def bias_gelu(x: Any, bias: Any) -> Any:
        return torch.nn.functional.gelu(x + bias)

    def snake(x: Any, alpha: Any) -> Any:
        return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)

    cases: list[tuple[Callable[..., Any], Any, list[tuple[int, ...]]]] = [
        (dyt, activation(dyt), [(2048, 1024), (1,), (1024,), (1024,)]),
        (bias_gelu, activation(bias_gelu), [(2048, 1024), (1024,)]),
        (snake, activations["snake"], [(8, 256, 1024), (1, 256, 1)]),
    ]
    for name, (plain, fused, shapes) in itertools.product(("float32", "bfloat16"), cases):
        dtype = getattr(torch, name)
        x, incoming = torch.randn(2, *shapes[0], dtype=dtype).unbind()
        parameters = [torch.rand(each, dtype=dtype) + 0.5 for each in shapes[1:]]
        tensors = [each.clone().requires_grad_() for each in (x, *parameters)]
        torch.compiler.reset()
        ours, eager, compiled = (
            _step(torch, each, tensors, incoming)
            for each in (fused, plain, torch.compile(plain, dynamic=False))
        )
        label = label_of(plain.__name__, name, x.numel(), "both")
        row = compare(label, ours, {"torch": eager, "compile": compiled}, {}, rounds)
        calls = {"nonlin": ours, "torch": eager, "compile": compiled}
        row["peak_inputs"] = {
            k: round((allocations(v)[2] or 0) / x.nbytes, 2) for k, v in calls.items()
        }
        yield row


def _step(torch: Any, function: Callable[..., Any], tensors: list[Any], incoming: Any) -> Call:
    return lambda: torch.autograd.grad(function(*tensors), tensors, incoming)[0]
