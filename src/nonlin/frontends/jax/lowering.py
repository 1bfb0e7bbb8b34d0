"""What the primitive becomes in XLA: a call to our kernel, or JAX's own operations."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

from nonlin.backends.cpu import kernel, xla
from nonlin.backends.layout import Loops
from nonlin.backends.native.jit import Code
from nonlin.dtypes import FLOATS
from nonlin.frontends.task import Task
from nonlin.ir.interpret import FUNCTIONS, Library

# XLA runs asynchronously and never says when it is done with an address, so this code stays.
_handed_to_xla: set[Code] = set()

# The primitives that JAX tells their devices when it lowers them, as partitioning requires.
needs_devices = getattr(
    sys.modules.get("jax._src.dispatch"), "prim_requires_devices_during_lowering", None
)


@cache
def ffi_version() -> tuple[int, ...] | None:
    with suppress(OSError):
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
        return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    return None


def _is_known() -> bool:
    return ffi_version() in xla.KNOWN_VERSIONS and needs_devices is not None


def describe_path() -> str:
    if _is_known():
        return "CPU kernels through jax.ffi"
    return f"replayed as jax.numpy operations (this JAX, with FFI {ffi_version()}, is not known)"


def as_replay(ctx: Any, *operands: Any, task: Task) -> Any:
    return mlir.lower_fun(partial(_replay, task), multiple_results=True)(ctx, *operands)


def on_cpu(ctx: Any, *operands: Any, task: Task) -> Any:
    # An exported program must not hold an address of this process.
    if not _is_known() or ctx.module_context.lowering_parameters.for_export:
        return as_replay(ctx, *operands, task=task)
    dtypes = [FLOATS[each.dtype.name] for each in ctx.avals_in]
    loops = Loops.contiguous([*dtypes, *task.output_dtypes])
    job = kernel.prepare(task.program(dtypes), loops, task.scalars)
    _handed_to_xla.add(job.code)
    words = np.frombuffer(job.words + bytes(-len(job.words) % 8), np.int64)

    def call(*arrays: Any) -> tuple[Any, ...]:
        results = [jax.ShapeDtypeStruct(arrays[0].shape, each.name) for each in task.output_dtypes]
        return tuple(jax.ffi.ffi_call(_target(), results)(*arrays, job=words))

    rank = len(ctx.avals_in[0].shape)
    if rank and _is_partitioned(ctx.module_context.axis_context):
        call = _on_each_shard(call, rank, len(operands), len(task.output_dtypes))
    return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)


@cache
def _target() -> str:
    jax.ffi.register_ffi_target("nonlin", jax.ffi.pycapsule(xla.handler().addresses[0]), "cpu")
    return "nonlin"


def _is_partitioned(axis_context: Any) -> bool:
    """Whether XLA will split the program over devices. Inside shard_map, that is already done."""
    return bool(getattr(axis_context, "num_devices", 1) > 1)


def _on_each_shard(call: Callable[..., Any], rank: int, inputs: int, outputs: int) -> Any:
    """Left to itself, XLA would gather the arrays for a call that it knows nothing about."""

    def partition(mesh: Any, arguments: Any, results: Any) -> tuple[Any, ...]:
        sharding = results[0].sharding
        return mesh, call, (sharding,) * outputs, (sharding,) * inputs

    axes = " ".join(f"axis{index}" for index in range(rank))
    partitioned: Any = custom_partitioning(call)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, arguments, _: (arguments[0].sharding,) * outputs,
        sharding_rule=f"{', '.join([axes] * inputs)} -> {', '.join([axes] * outputs)}",
    )
    return partitioned


def _replay(task: Task, *arrays: Any) -> list[Any]:
    compute = task.dtype.compute.name
    library: Library = {
        **{name: getattr(jax.lax, name.replace("sigmoid", "logistic")) for name in FUNCTIONS},
        "real": lambda value: jnp.asarray(value, compute),
        "truth": jnp.asarray,
        "round": lambda array, dtype: array.astype(dtype.name).astype(compute),
        "select": jnp.where,
    }
    results = task.replay(library, [each.astype(compute) for each in arrays])
    return [
        jnp.broadcast_arrays(result, arrays[0])[0].astype(dtype.name)
        for result, dtype in zip(results, task.output_dtypes, strict=True)
    ]
