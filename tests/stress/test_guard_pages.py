"""Random layouts set against unreadable pages, so that one byte too far is a fault."""

import ctypes
import mmap
import random

import numpy as np
import torch
from support.arrays import DTYPES, assert_same_bits, numpy_dtype, sample
from support.layouts import FILL, Layout
from support.tools import IS_STRESS

import nonlin
from nonlin.dtypes import FLOATS, MASK
from nonlin.frontends.task import Task
from nonlin.frontends.torch.plans import run

CASES = 100_000 if IS_STRESS else 2_000
ROOM = 1 << 25


class Fenced:
    """Memory with a page on either side that cannot be touched."""

    def __init__(self):
        whole = np.frombuffer(mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE), np.uint8)
        for start in (0, ROOM + mmap.PAGESIZE):
            address = ctypes.c_void_p(whole.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
        self.memory = whole[mmap.PAGESIZE : -mmap.PAGESIZE]

    def hold(self, rng, layout, values, inset=0):
        """(view, its span of bytes), with the view's first or last byte against a fence."""
        span = layout.extent(values.itemsize)[1]
        start = rng.choice([inset, ROOM - span - inset])
        self.memory[start : start + span] = FILL
        view = layout.view(self.memory, values.dtype, start)
        view[...] = values
        return view, self.memory[start : start + span]


def random_shape(rng):
    shape = [rng.choice([0, *[1, 2, 3, 5, 9] * 4]) for _ in range(rng.randrange(4))]
    if rng.random() < 0.8:
        long = rng.choice(
            [
                rng.randrange(1, 400),
                8 * rng.randrange(1, 9),
                64 * rng.randrange(1, 6),
                rng.randrange(40_000),
            ]
        )
        shape = shape[: 2 if long < 400 else 0]
        shape.insert(rng.randint(0, len(shape)), long)
    return tuple(shape)


def random_layout(rng, shape, steps):
    order = rng.sample(range(len(shape)), len(shape))
    gaps = [rng.choice([0, 0, 0, 1, 7]) for _ in shape]
    return Layout(shape, order, [rng.choice([1, 1, 1, *steps]) for _ in shape], gaps, 0)


def test_strided_calls():
    rng, fences = random.Random(0), [Fenced() for _ in range(3)]
    pools = {dtype: sample(1 << 17, dtype, specials=True) for dtype in DTYPES}
    pools["uint8"] = np.random.default_rng(0).integers(0, 256, 1 << 17, np.uint8)

    def operand(fence, shape, dtype, steps):
        start = rng.randrange(1 << 16)
        values = pools[dtype][start : start + int(np.prod(shape))].reshape(shape)
        return fence.hold(rng, random_layout(rng, shape, steps), values, rng.choice([0, 0, 0, 1]))

    for _ in range(CASES):
        shape, dtype = random_shape(rng), rng.choice(list(pools))
        x, _ = operand(fences[0], shape, dtype, [2, 3, -1, -2, 0])
        out, span = operand(fences[1], shape, dtype, [2, 3, -1, -2])
        if dtype == "uint8":
            call, inputs = lambda q, **kw: nonlin.silu.quantized(q, 0.1, 99, **kw), [x]
        elif rng.random() < 0.5:
            call, inputs = rng.choice([nonlin.relu, nonlin.sigmoid]), [x]
        else:
            call = nonlin.swiglu
            inputs = [x, operand(fences[2], shape[rng.randrange(2) :], dtype, [2, -1, 0])[0]]
        expected = call(*(each.copy() for each in inputs))
        assert_same_bits(call(*inputs, out=out), expected)
        out[...] = np.full(out.itemsize, FILL, np.uint8).view(out.dtype)[0]
        assert (span == FILL).all()


def test_overlaps_are_right_or_refused():
    rng, fence = random.Random(1), Fenced()
    refusals = 0
    for _ in range(CASES // 4):
        shape, dtype = random_shape(rng), rng.choice(DTYPES)
        first, second = (random_layout(rng, shape, [2, -1, 0]) for _ in range(2))
        x = first.view(fence.memory, numpy_dtype(dtype), 0)
        x[...] = sample(shape, dtype)
        shift = rng.choice([0, 0, 1, x.itemsize, 64, first.extent(x.itemsize)[1]])
        out = rng.choice([first, second]).view(fence.memory, x.dtype, shift)
        before, expected = out.copy(), nonlin.tanh(x.copy())
        try:
            nonlin.tanh(x, out=out)
        except ValueError as error:
            assert "overlaps" in str(error)
            expected, refusals = before, refusals + 1
        assert_same_bits(out, expected)
    assert 0.1 < refusals / (CASES // 4) < 0.9


def test_masks():
    rng, fences = random.Random(2), [Fenced() for _ in range(3)]
    formula, _, scalars = nonlin.hardshrink._definition.bind([0.5])
    pair = formula.masked((0,))
    for _ in range(CASES // 4):
        shape, name = random_shape(rng), rng.choice(["float16", "float32", "float64"])
        values, dtype = sample(shape, name), FLOATS[name]
        bits = np.zeros(-(-values.size // 8), np.uint8)
        x, y, mask = (
            torch.from_numpy(fence.hold(rng, random_layout(rng, each.shape, steps), each)[0])
            for fence, each, steps in zip(
                fences, (values, values, bits), ([2, 3], [2], []), strict=True
            )
        )
        run(Task(pair.forward, scalars, dtype, (dtype, MASK)), [x], [y, mask])
        y.fill_(7)
        run(Task(pair.backward, scalars, dtype, (dtype,)), [mask, x], [y])
        assert_same_bits(y, np.where(np.abs(values) <= 0.5, values.dtype.type(0), values))
