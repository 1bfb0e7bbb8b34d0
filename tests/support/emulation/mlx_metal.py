"""A stand-in for `mx.fast.metal_kernel`: MLX writes the signature, and the host runs the text."""

from functools import cache

import mlx.core as mx
import numpy as np

from support.emulation.build import CompileError, build
from support.emulation.shaders import device_buffer, dispatch

real_metal_kernel = mx.fast.metal_kernel
_TO_NUMPY = {mx.uint16: np.uint16, mx.float32: np.float32}


def generated_source(kernel, inputs, **call):
    """What MLX would compile for this call. Exporting builds the call without running it."""
    records = []
    mx.export_function(
        records.append, lambda *given: kernel(inputs=list(given), stream=mx.gpu, **call), *inputs
    )
    (record,) = (each for each in records if each.get("name") == "CustomKernel")
    return record["arguments"][1]


@cache
def _built(source):
    try:
        (kernel,) = build([source])[0].values()
    except CompileError as error:
        raise RuntimeError(f"Unable to build metal library from source\n{error}") from None
    return kernel


def metal_kernel(*, input_names, source, ensure_row_contiguous, **options):
    assert not ensure_row_contiguous  # it would copy
    real = real_metal_kernel(
        input_names=input_names, source=source, ensure_row_contiguous=False, **options
    )

    def call(*, inputs, output_shapes, output_dtypes, grid, threadgroup):
        shapes = {"output_shapes": output_shapes, "output_dtypes": output_dtypes}
        # In eager code an export's inputs may be anything of the right shape and dtype.
        blanks = [mx.zeros(each.shape, each.dtype) for each in inputs]
        kernel = _built(
            generated_source(real, blanks, grid=grid, threadgroup=threadgroup, **shapes)
        )
        buffers, kept = [], []
        for name, array in zip(input_names, map(np.asarray, inputs), strict=True):
            address, pattern = device_buffer(array)
            buffers.append((address, pattern.replace("device", "(device|constant)")))
            strides = [each // array.itemsize for each in array.strides]
            for part, kind, numbers in (
                ("shape", "int", np.array(array.shape, np.int32)),
                ("strides", "int64_t", np.array(strides, np.int64)),
            ):
                if f"{name}_{part}" in source:
                    kept.append(numbers)
                    buffers.append((numbers.ctypes.data, rf"const constant {kind}\*"))
        pairs = zip(output_shapes, output_dtypes, strict=True)
        outputs = [np.full(shape, 12345, _TO_NUMPY[dtype]) for shape, dtype in pairs]
        assert max(grid) < 2**31
        assert grid[2] == 1
        dispatch(kernel, [*buffers, *map(device_buffer, outputs)], *grid[:2])
        return list(map(mx.array, outputs))

    return call
