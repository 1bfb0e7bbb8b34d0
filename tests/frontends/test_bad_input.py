"""A mistake gets an error that names it, before anything is written."""

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, every_unary, sample, to_numpy

import nonlin

either_library = pytest.mark.parametrize(
    "wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"]
)


def refused(error, message, call, *untouched):
    before = [to_numpy(each).copy() for each in untouched]
    with pytest.raises(error, match=message):
        call()
    for array, original in zip(untouched, before, strict=True):
        assert_same_bits(array, original)


@either_library
def test_wrong_destination(wrap):
    x = wrap(sample((4, 6)))
    for out, error, message in [
        (sample((6, 4)), ValueError, r"shape \(6, 4\)"),
        (sample((2, 4, 6)), ValueError, "shape"),
        (sample((4, 6), "float64"), TypeError, "dtype float64"),
    ]:
        out = wrap(out)
        refused(error, message, lambda out=out: nonlin.sigmoid(x, out=out), out)
    refused(ValueError, "not both", lambda: nonlin.relu(x, True, out=x), x)
    refused(TypeError, "must be an array", lambda: nonlin.relu(x, out=[0.0]))
    refused(TypeError, "inplace must be True or False", lambda: nonlin.hardsigmoid(x, 0.2), x)
    integers = wrap(np.arange(4))
    refused(TypeError, "dtype int64", lambda: nonlin.relu(integers, True))


@either_library
def test_overlap(wrap):
    x = wrap(sample(100))
    square = x.reshape(10, 10)
    refused(ValueError, "partly overlaps", lambda: nonlin.tanh(x[:-1], out=x[1:]), x)
    refused(ValueError, "partly overlaps", lambda: nonlin.tanh(square, out=square.T), x)
    refused(
        ValueError, "partly overlaps", lambda: nonlin.swiglu(square, square[0], inplace=True), x
    )
    expected = nonlin.tanh(x[::2])
    assert_same_bits(nonlin.tanh(x[::2], out=x[1::2]), expected)  # interleaved, but apart


@either_library
@pytest.mark.parametrize("strides", [(0, 4), (4, 4)])
def test_destination_that_overlaps_itself(wrap, strides):
    memory = sample(16)
    out = wrap(np.lib.stride_tricks.as_strided(memory, (4, 4), strides))
    refused(ValueError, "overlaps itself", lambda: nonlin.relu(out, True), memory)


def test_read_only_destination():
    x = sample(8)
    x.flags.writeable = False
    refused(ValueError, "read-only", lambda: nonlin.relu(x, True), x)
    with torch.inference_mode():
        frozen = torch.randn(8)
    refused(RuntimeError, "inference", lambda: nonlin.relu(frozen, True), frozen)


def test_mixed_devices_and_libraries():
    x, meta = torch.ones(3), torch.ones(3, device="meta")
    refused(ValueError, "on cpu, not .* meta", lambda: nonlin.relu(x, out=meta))
    refused(ValueError, "cpu and meta", lambda: nonlin.swiglu(x, meta))
    for call in (
        lambda: nonlin.swiglu(x, x.numpy()),
        lambda: nonlin.relu(x.numpy(), out=x),
        lambda: nonlin.elu(x.numpy(), x),
        lambda: nonlin.relu.backward(x.numpy(), x),
    ):
        refused(TypeError, "both (torch and numpy|numpy and torch)", call)


@either_library
@every_unary
def test_complex_is_a_type_error(variant, wrap):
    refused(TypeError, "complex", lambda: variant(wrap(np.ones(3, np.complex64))))


@either_library
@pytest.mark.parametrize(
    ("name", "parameters", "error", "message"),
    [
        ("hardshrink", {"lambd": float("nan")}, ValueError, "lambd is NaN"),
        ("hardshrink", {"lambd": 1e5}, ValueError, "beyond the range of float16"),
        ("threshold", {"threshold": 0, "value": 1e5}, ValueError, "beyond the range"),
        ("leaky_relu", {"negative_slope": 1e39}, ValueError, "beyond the range of float32"),
        ("hardsigmoid", {"alpha": 1e-40}, ValueError, "beyond the range of float32"),
        ("softshrink", {"lambd": -1}, ValueError, "must not be negative"),
        ("hardtanh", {"min_val": 2, "max_val": 1}, ValueError, "greater than max_val"),
        ("hardsigmoid", {"alpha": 0}, ValueError, "alpha must be finite and not 0"),
        ("celu", {"alpha": 0}, ValueError, "alpha"),
        ("gelu", {"approximate": "fast"}, ValueError, "one of .*'none', 'tanh'"),
        ("elu", {"alpha": "1"}, TypeError, "real number"),
        ("elu", {"alpha": None}, TypeError, "real number"),
        ("elu", {"alpha": 1j}, TypeError, "real number"),
        ("elu", {"beta": 1}, TypeError, "elu.* 'beta'"),
    ],
)
def test_bad_parameters(name, parameters, error, message, wrap):
    x = wrap(sample(8, "float16"))
    for inplace in (False, True):
        call = getattr(nonlin, name)
        refused(error, message, lambda c=call, i=inplace: c(x, **parameters, inplace=i), x)


@either_library
def test_bad_shapes(wrap):
    x = wrap(sample((2, 3)))
    refused(ValueError, "do not broadcast", lambda: nonlin.swiglu(x, x.T))
    refused(ValueError, "odd size 3", lambda: nonlin.glu(x))
    refused(ValueError, "out of range", lambda: nonlin.swiglu(x, dim=2))
    refused(ValueError, "drop inplace", lambda: nonlin.swiglu(x, dim=0, inplace=True), x)
    refused(TypeError, "write dim=0", lambda: nonlin.swiglu(x, 0))
    refused(ValueError, "1 weight or 3", lambda: nonlin.prelu(x, x[:, 0]))
    refused(ValueError, "grad_output has shape", lambda: nonlin.relu.backward(x, x[0]))


WIDER = [np.ones(2, np.longdouble)] * (np.dtype(np.longdouble).itemsize > 8)  # not on every system


@pytest.mark.parametrize("value", ["1", None, {}, [1, "a"], *WIDER])
def test_not_real_numbers(value):
    refused(TypeError, "expected real numbers", lambda: nonlin.relu(value))


def test_device_array_of_an_unknown_library():
    class OnGpu:
        def __dlpack_device__(self):
            return (2, 0)

    refused(TypeError, "OnGpu is a device array", lambda: nonlin.relu(OnGpu()))


def test_tensor_whose_storage_was_freed():
    for x in (torch.ones(64), torch.ones(64)[8:], torch.ones(8, 8)[1:].T):
        nonlin.relu(x)
        x.untyped_storage().resize_(0)
        refused(RuntimeError, "no memory", lambda x=x: nonlin.relu(x))


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError)])
def test_bad_thread_count(count, error):
    refused(error, "threads|integer", lambda: nonlin.set_num_threads(count))
