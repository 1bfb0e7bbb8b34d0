"""The contenders. Each gives a call that does the workload, or None if it has no way to."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nonlin.backends.threads import get_num_threads
from nonlin.dtypes import BFLOAT16, FLOAT64
from nonlin.tools.bench import formulas
from nonlin.tools.bench.timing import Call
from nonlin.tools.bench.workload import Workload
from nonlin.tools.own import in_torch
from nonlin.utils.extras import require


def with_autograd(work: Workload, function: Callable[..., Any]) -> Call:
    """A forward call, or with backward one that gives the first input's gradient."""
    tensors, grad = work.tensors, require("torch", extra="torch").autograd.grad
    if not work.backward:
        return _forward(function, tensors)
    grad_output = work.to_tensor(work.grad_output)
    return lambda: grad(function(*tensors), tensors, grad_output)[0]


def _forward(function: Callable[..., Any], arrays: Sequence[object]) -> Call:
    x = arrays[0]
    return (lambda: function(x)) if len(arrays) == 1 else lambda: function(*arrays)


def _under_jit(work: Workload, function: Callable[..., Any]) -> Call | None:
    jax = require("jax", extra="jax")
    if work.layout != "contiguous":
        return None
    if work.dtype is FLOAT64:
        jax.config.update("jax_enable_x64", True)
    arrays = [jax.numpy.asarray(array) for array in work.inputs]
    if not work.backward:
        forward = jax.jit(function)
        return lambda: forward(*arrays).block_until_ready()
    # Two steps, as in a model, where other layers run between them.
    grad_output, forward = jax.numpy.asarray(work.grad_output), jax.jit(function)
    backward = jax.jit(lambda dy, *xs: jax.vjp(function, *xs)[1](dy))
    return lambda: jax.block_until_ready((forward(*arrays), backward(grad_output, *arrays)))[1][0]


def ours(work: Workload, library: str) -> Call | None:
    """The public call, on arrays of that library."""
    variant = work.variant
    activation, parameters = variant.activation, variant.parameters
    function = partial(activation, **parameters) if parameters else activation
    if library == "torch":
        return with_autograd(work, function)
    if library == "jax":
        return _under_jit(work, function)
    forward = _forward(function, work.inputs)
    if not work.backward:
        return forward

    def both() -> object:
        forward()
        gradients = variant.backward(work.grad_output, *work.inputs)
        return gradients[0] if isinstance(gradients, tuple) else gradients

    return both


def into_buffer(work: Workload, library: str) -> dict[str, Call]:
    """Our call with `out=`, and a plain copy of as many elements, which no kernel can beat."""
    out, source = np.ones_like(work.grad_output), work.grad_output
    if library != "torch":
        calls: dict[str, Call] = {"copy": lambda: np.copyto(out, source)}
        arrays = work.inputs
    else:
        out, source, arrays = work.to_tensor(out), work.to_tensor(source), work.tensors
        calls = {"copy": lambda: out.copy_(source)}  # type: ignore[attr-defined]
    if not work.backward and library != "jax":
        function = partial(work.variant.activation, *arrays, **work.variant.parameters)
        calls["nonlin out="] = partial(function, out=out)
    return calls


def _torch(work: Workload) -> Call:
    return with_autograd(work, in_torch(work.variant))


def _compiled(work: Workload) -> Call:
    torch, function = require("torch", extra="torch"), in_torch(work.variant)
    torch.compiler.reset()
    return with_autograd(work, torch.compile(lambda *xs: function(*xs), dynamic=False))


def _jax(work: Workload) -> Call | None:
    jax = require("jax", extra="jax")
    function = formulas.find(work.variant, formulas.in_jax(jax), jax.numpy)
    return function and _under_jit(work, function)


def _numpy(work: Workload) -> Call | None:
    function = formulas.find(work.variant, formulas.in_numpy(), np)
    return None if work.backward or function is None else _forward(function, work.inputs)


def _onnxruntime(work: Workload) -> Call | None:
    runtime, torch = require("onnxruntime", extra="peers"), require("torch", extra="torch")
    require("onnxscript", extra="peers")
    if work.backward or work.dtype is BFLOAT16 or work.layout != "contiguous":
        return None
    module = torch.nn.Module()
    function = in_torch(work.variant)
    module.forward = lambda *xs: function(*xs)
    feed = {f"x{index}": array for index, array in enumerate(work.inputs)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        arguments = {"input_names": list(feed), "opset_version": 20, "verbose": False}
        model = torch.onnx.export(module.eval(), tuple(work.tensors), **arguments).model_proto
    options, errors = runtime.SessionOptions(), runtime.capi.onnxruntime_pybind11_state
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):  # no kernel for this dtype
        return None
    return lambda: session.run(None, feed)[0]


PEERS: dict[str, Callable[[Workload], Call | None]] = {
    "torch": _torch,
    "compile": _compiled,
    "jax": _jax,
    "onnxruntime": _onnxruntime,
    "numpy": _numpy,
}
