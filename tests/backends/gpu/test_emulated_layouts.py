"""The kernels touch exactly the bytes that the CPU back end does, in every layout."""

import ctypes
import mmap
from functools import cache

import numpy as np
import pytest
from support.arrays import assert_same_bits, sample
from support.emulation import Emulator, on_cpu
from support.emulation.programs import DTYPES, programs_of

import nonlin
from nonlin.backends import metal
from nonlin.backends.cuda import launch as cuda_launch
from nonlin.backends.gpu import grid, signature
from nonlin.backends.loops import Loops
from nonlin.dtypes import FLOAT16, MASK
from nonlin.frontends.ndarrays import TO_NUMPY

GUARD = 64  # bytes on each side of every operand


def whole(array):
    return array


def columns(start, stop, step=1):
    return lambda array: array[..., start:stop:step]


# For the first input, the other inputs and the outputs: the shape to allocate and a view of it.
# Where there are fewer than three, the last is repeated.
LAYOUTS = {
    **{f"{n} elements": [((n,), whole)] for n in (0, 1, 7, 8, 9, 2047, 2048, 4096, 4097, 9001)},
    "no axes": [((), whole)],
    "no rows": [((0, 9), columns(0, 4))],
    "all unaligned": [((5000,), columns(1, None))],
    "one input unaligned": [((5001,), columns(1, None)), ((5000,), whole)],
    "outputs unaligned": [((5000,), whole), ((5000,), whole), ((5003,), columns(3, None))],
    "aligned halves": [((70, 64), columns(0, 32)), ((70, 64), columns(32, 64)), ((70, 32), whole)],
    "odd halves": [((70, 66), columns(0, 33)), ((70, 66), columns(33, 66)), ((70, 33), whole)],
    "packed outputs": [((70, 40), whole), ((70, 40), whole), ((70, 80), columns(40, 80))],
    "short rows": [((900, 4), columns(0, 3)), ((900, 3), whole)],
    "every other": [((5000,), columns(0, None, 2))],
    "reversed": [((300,), columns(None, None, -1)), ((300,), whole)],
    "transposed": [((37, 50), np.transpose), ((50, 37), whole)],
    "transposed outputs": [((50, 37), whole), ((50, 37), whole), ((37, 50), np.transpose)],
    "channels last": [((1, 7, 4, 3), lambda a: a.transpose(0, 3, 1, 2)), ((1, 3, 7, 4), whole)],
    "a row broadcast": [((24,), whole), ((50, 24), whole)],
    "a column broadcast": [((50, 24), whole), ((50, 1), whole), ((50, 24), whole)],
    "a scalar broadcast": [((), whole), ((3001,), whole)],
    "twelve axes": [((2,) * 12, np.transpose), ((2,) * 12, whole)],
}
every_target = pytest.mark.parametrize("target", DTYPES)


def programs_for(target):
    """Several inputs and outputs, scalars, masks both ways, and mixed sizes."""
    found = {}
    for dtype in DTYPES[target]:
        gated, shrink = nonlin.reglu._definition, nonlin.softshrink._definition
        found.update(dict.fromkeys(programs_of(gated.generic_formula(), dtype)[:2], ()))
        found.update(dict.fromkeys(programs_of(shrink.generic_formula(), dtype)[2:], (1.5,)))
    widest = DTYPES[target][-1]
    found[gated.generic_formula().program(widest, (FLOAT16, widest), (widest,))] = ()
    return found


@cache
def emulator_for(target):
    return Emulator(target, programs_for(target))


def guarded(values):
    """(bytes that are 16-aligned and hold the values between guards, the values among them)."""
    spare = np.full(values.nbytes + 2 * GUARD + 16, 0xA5, np.uint8)
    memory = spare[-spare.ctypes.data % 16 :][: values.nbytes + 2 * GUARD]
    array = memory[GUARD:-GUARD].view(values.dtype).reshape(values.shape)
    array[...] = values
    return memory, array


def memory_after(runner, program, scalars, layout, *, inplace=False):
    first, others, last = [*layout, layout[-1], layout[-1]][:3]
    count = last[1](np.empty(last[0])).size
    memories, arrays = [], []
    for seed, operand in enumerate(signature.operands(program)):
        shape, view = last if not operand.is_input else others if seed else first
        if operand.is_mask:
            values = np.random.default_rng(seed).integers(0, 256, -(-count // 8), np.uint8)
        else:
            values = sample(shape, operand.dtype.name, seed)
        memory, array = guarded(values)
        memories.append(memory)
        arrays.append(array if operand.is_mask else view(array))
    inputs, outputs = arrays[: len(program.input_dtypes)], arrays[len(program.input_dtypes) :]
    if inplace:
        outputs[0] = inputs[-1]
    runner.run(program, inputs, outputs, scalars)
    return np.concatenate(memories)


def assert_same_memory(target, layout, **options):
    for program, scalars in programs_for(target).items():
        np.testing.assert_array_equal(
            memory_after(emulator_for(target), program, scalars, layout, **options),
            memory_after(on_cpu(), program, scalars, layout, **options),
            err_msg=f"{program.name} in {program.dtype}",
        )


@every_target
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(target, name):
    assert_same_memory(target, LAYOUTS[name])


@every_target
@pytest.mark.parametrize("name", ["9001 elements", "all unaligned", "every other", "odd halves"])
def test_in_place(target, name):
    assert_same_memory(target, LAYOUTS[name], inplace=True)


def before_a_hole(values):
    """A copy whose last byte is the last that can be read."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    hole = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(hole, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = memory[size - values.nbytes : size].view(values.dtype)
    array[...] = values
    return array


@every_target
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("count", [1, 8, 2056, 4099])
def test_nothing_is_read_past_the_end(target, count, step):
    for program, scalars in programs_for(target).items():
        inputs = [
            before_a_hole(np.full(-(-count // 8), 0x5C, np.uint8))
            if dtype is MASK
            else before_a_hole(sample((count - 1) * step + 1, dtype.name))[::step]
            for dtype in program.input_dtypes
        ]
        got = emulator_for(target).evaluate(program, inputs, scalars)
        assert_same_bits(got[0], on_cpu().evaluate(program, inputs, scalars)[0])


@every_target
@pytest.mark.parametrize("row", [None, 4096], ids=["contiguous", "strided"])
def test_the_end_of_an_array_of_more_than_2_to_the_32_elements(target, row, monkeypatch):
    """Only the last threads are launched, so only the last elements need to exist."""
    program = programs_of(nonlin.softshrink._definition.generic_formula(), FLOAT16)[2]
    skipped, present = 2**36, 8192
    step = 1 if row is None else 2  # of rows in the input
    x = sample((present // 4096 * step, 4096), "float16")
    y, mask = np.zeros(present, TO_NUMPY[FLOAT16]), np.zeros(present // 8, np.uint8)
    shape = (skipped + present,) if row is None else (row, (skipped + present) // row)
    strides = [(2, 2 * 4096 * step), (2, 2 * 4096), (0, 0)]
    before = [2 * skipped * step, 2 * skipped, skipped // 8]
    addresses = [a.ctypes.data - gap for a, gap in zip((x, y, mask), before, strict=True)]
    loops = Loops(
        shape, tuple(each[: len(shape)] for each in strides), (2, 2, 0), addresses
    ).words()
    kernel = signature.Kernel.CONTIGUOUS if row is None else signature.Kernel.STRIDED
    first = grid.thread_count(program, kernel, skipped)
    assert first >= 2**32

    emulator = Emulator(target, [program])
    monkeypatch.setattr(metal, "MAX_THREADS", 2**31)
    monkeypatch.setattr(cuda_launch, "MAX_BLOCKS", 2**31 // grid.TILE)
    name = signature.kernel_name(program, kernel)
    for each in (emulator.gpu, *(getattr(own, name) for own in emulator.libraries.values())):
        each.skip = first >> 31
    buffers = [Pointer(at, a.itemsize) for at, a in zip(addresses, (x, y, mask), strict=True)]
    emulator.backend.load(program, (1.5,))(ctypes.addressof(loops), *buffers)
    right = on_cpu().evaluate(program, [x[::step].ravel()], (1.5,))
    assert_same_bits(y, right[0])
    assert_same_bits(mask, right[1])


class Pointer:
    def __init__(self, address, itemsize):
        self.itemsize = itemsize
        self.data_ptr = lambda: address


@every_target
def test_a_layout_too_long_for_the_arguments_is_refused(target):
    def wide(a, b, c, d, e, f, g, h, i, j, k, m, n, o):
        return a + b + c + d + e + f + g + h + i + j + k + m + n + o

    program = programs_of(nonlin.activation(wide)._definition.generic_formula(), FLOAT16)[0]
    loops = Loops((2,) * 29, ((4,) * 29,) * 15, (2,) * 15, (0,) * 15).words()
    with pytest.raises(ValueError, match="15 arrays with 29 axes"):
        Emulator(target, [program]).backend.load(program, ())(ctypes.addressof(loops))
