"""Forward plus backward of formulas whose parameters are learned."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nonlin.core import activation
from nonlin.definitions import activations
from nonlin.tools.bench.rows import Row, compare, label_of
from nonlin.tools.bench.timing import Call
from nonlin.utils.extras import require

if TYPE_CHECKING:
    from torch import Tensor


def learned(rounds: int) -> Iterable[Row]:
    torch = require("torch", extra="torch")
    from nonlin.tools.bench.allocator import allocations

    def dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor) -> object:
        return gamma * torch.tanh(alpha * x) + beta

    def bias_gelu(x: Tensor, bias: Tensor) -> object:
        return torch.nn.functional.gelu(x + bias)

    def snake(x: Tensor, alpha: Tensor) -> object:
        return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)

    cases: list[tuple[Callable[..., Any], Any, list[tuple[int, ...]]]] = [
        (dyt, activation(dyt), [(2048, 1024), (1,), (1024,), (1024,)]),
        (bias_gelu, activation(bias_gelu), [(2048, 1024), (1024,)]),
        (snake, activations["snake"], [(8, 256, 1024), (1, 256, 1)]),
    ]
    for name, (plain, fused, shapes) in itertools.product(("float32", "bfloat16"), cases):
        dtype = getattr(torch, name)
        x, grad_output = torch.randn(2, *shapes[0], dtype=dtype).unbind()
        parameters = [torch.rand(shape, dtype=dtype) + 0.5 for shape in shapes[1:]]
        tensors = [tensor.clone().requires_grad_() for tensor in (x, *parameters)]
        torch.compiler.reset()
        ours, eager, compiled = (
            _step(torch, function, tensors, grad_output)
            for function in (fused, plain, torch.compile(plain, dynamic=False))
        )
        label = label_of(plain.__name__, name, x.numel(), "both")
        row = compare(label, ours, {"torch": eager, "compile": compiled}, {}, rounds)
        calls = {"nonlin": ours, "torch": eager, "compile": compiled}
        row["peak_inputs"] = {
            k: round((allocations(v)[2] or 0) / x.nbytes, 2) for k, v in calls.items()
        }
        yield row


def _step(
    torch: Any, function: Callable[..., Any], tensors: list[Tensor], grad_output: Tensor
) -> Call:
    return lambda: torch.autograd.grad(function(*tensors), tensors, grad_output)[0]
