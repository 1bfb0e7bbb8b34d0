"""A result never depends on where its input lies, and nothing else is written."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import (
    DTYPES,
    assert_same_bits,
    every_dtype,
    every_unary,
    sample,
    to_numpy,
    to_torch,
)
from support.layouts import FILL, GUARD, assert_only_view_written, layouts, shapes

import nonlin
from nonlin.dtypes import FLOATS, MASK
from nonlin.frontends.task import Task
from nonlin.frontends.torch.kernels import run
from nonlin.tools.catalog import UNARY

variants = st.sampled_from(list(UNARY.values()))
dtypes = st.sampled_from(DTYPES)


def as_tensor(view, memory, device):
    """The same layout on a device."""
    flat = to_torch(memory[: memory.size // 8 * 8].view(view.dtype), device)
    offset = (view.ctypes.data - memory.ctypes.data) // view.itemsize
    return flat.as_strided(view.shape, [each // view.itemsize for each in view.strides], offset)


@settings(max_examples=300)
@given(variants, dtypes, shapes(), st.data())
def test_numpy_layouts(variant, dtype, shape, data):
    x, _ = data.draw(layouts(shape, broadcast=True)).place(sample(shape, dtype, specials=True))
    dy, _ = data.draw(layouts(shape, broadcast=True)).place(sample(shape, dtype, seed=1))
    out, memory = data.draw(layouts(shape)).place(np.zeros_like(x))
    expected = variant(x.copy())
    assert_same_bits(variant(x), expected)
    assert_same_bits(variant.backward(dy, x), variant.backward(dy.copy(), x.copy()))
    assert variant(x, out=out) is out
    assert_same_bits(out, expected)
    out[...] = x
    assert variant(out, inplace=True) is out
    assert_same_bits(out, expected)
    assert_only_view_written(out, memory)


@settings(max_examples=200)
@given(variant=variants, shape=shapes(), data=st.data())
def test_torch_layouts(variant, shape, data, device):
    dtype = data.draw(st.sampled_from(DTYPES[:3] if device == "mps" else DTYPES))
    placed = [
        data.draw(layouts(shape, broadcast=True, for_torch=True)).place(sample(shape, dtype, seed))
        for seed in (0, 1)
    ]
    x, dy = (as_tensor(*each, device) for each in placed)
    y = variant(x.requires_grad_())
    assert_same_bits(y, variant(placed[0][0]))
    assert_same_bits(torch.autograd.grad(y, x, dy)[0], variant.backward(placed[1][0], placed[0][0]))

    out, memory = data.draw(layouts(shape, for_torch=True)).place(np.zeros_like(placed[0][0]))
    tensor = variant(x.detach(), out=as_tensor(out, memory, device))
    out[...] = to_numpy(y)
    assert (
        bytes(tensor.untyped_storage().cpu().tolist()) == memory[: memory.size // 8 * 8].tobytes()
    )


@settings(max_examples=100)
@given(shapes(), st.data())
def test_two_inputs_broadcast_in_any_layouts(shape, data):
    def operand(seed):
        own = tuple(n if data.draw(st.booleans()) else 1 for n in shape)
        own = own[data.draw(st.integers(0, len(own))) :] if seed else own
        return data.draw(layouts(own)).place(sample(own, seed=seed))[0]

    gate, up = operand(0), operand(1)
    full = [each.copy() for each in np.broadcast_arrays(gate, up)]
    assert_same_bits(nonlin.swiglu(gate, up), nonlin.swiglu(*full))


@every_dtype
@pytest.mark.parametrize("count", [1, 7, 8, 9, 63, 64, 65, 1023, 70_001])
def test_a_mask_stays_inside_its_bytes(count, dtype, device):
    formula, scalars = UNARY["hardshrink"].bound()
    task = Task(formula.masked((0,)).forward, scalars, FLOATS[dtype], (FLOATS[dtype], MASK))
    x = to_torch(sample(count, dtype), device)
    memory = torch.full((-(-count // 8) + 2 * GUARD,), FILL, dtype=torch.uint8, device=device)
    run(task, [x], [torch.empty_like(x), memory[GUARD:-GUARD]])
    packed = np.packbits((x.abs() <= 0.5).cpu().numpy(), bitorder="little")
    assert memory.tolist() == [FILL] * GUARD + packed.tolist() + [FILL] * GUARD


@every_unary
def test_output_keeps_the_memory_order(variant, device):
    x = torch.randn(1, 7, 4, 3, device=device).permute(0, 3, 1, 2).requires_grad_()
    y = variant(x)
    dy = torch.randn(y.shape, device=device)
    assert y.is_contiguous(memory_format=torch.channels_last)
    (gradient,) = torch.autograd.grad(y, x, dy)
    assert gradient.is_contiguous(memory_format=torch.channels_last)
    assert_same_bits(gradient, variant.backward(dy, x.detach().contiguous()))
    assert variant(np.asfortranarray(sample((5, 6, 7)))[::2]).flags.f_contiguous


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_thread_count_changes_no_bit(threads, monkeypatch):
    x = sample((611, 733), specials=True)[:, 2:]
    expected = np.stack([nonlin.gelu(row) for row in x])
    monkeypatch.setattr("nonlin.backends.threads.cell.value", 0)
    nonlin.set_num_threads(threads)
    assert nonlin.get_num_threads() == threads
    assert_same_bits(nonlin.gelu(x), expected)
    assert_same_bits(nonlin.gelu(torch.from_numpy(x)), expected)


def test_strided_input_is_not_copied():
    x = sample((1024, 2048))
    out = np.empty((1024, 1024), np.float32)
    calls = [
        lambda: nonlin.sigmoid(x[::-1, ::2], out=out),
        lambda: nonlin.sigmoid(x[:, :1024].T, out=out),
        lambda: nonlin.swiglu(x, out=out),
    ]
    for call in calls:
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < out.nbytes / 100


def test_more_than_two_to_the_31_elements(device):
    row = to_torch(sample(1 << 16, "float16"), device)
    x = row.expand((1 << 15) + 1, -1).requires_grad_()
    y = nonlin.hardshrink(x)
    assert y.numel() > 1 << 31
    assert_same_bits(y[-1], nonlin.hardshrink(row))
    mask = y.grad_fn.saved_tensors[0].view(len(y), -1)
    assert torch.equal(mask[-1], mask[0])
    nonlin.sigmoid(y.detach(), inplace=True)
    assert_same_bits(y[-1], nonlin.sigmoid(nonlin.hardshrink(row)))


@every_dtype
@pytest.mark.parametrize("shape", [(8, 8), (19, 24), (37, 64), (3, 21, 256), (300, 1024)])
def test_operands_in_opposite_orders(shape, dtype):
    x, across = sample(shape, dtype), np.swapaxes(sample(shape, dtype, 1), -1, -2).copy()
    across = np.swapaxes(across, -1, -2)
    assert_same_bits(nonlin.swiglu(x, across), nonlin.swiglu(x, across.copy()))
    tensor = to_torch(x).requires_grad_()
    nonlin.relu(tensor).backward(to_torch(across))
    assert_same_bits(tensor.grad, nonlin.relu.backward(across.copy(), x))
