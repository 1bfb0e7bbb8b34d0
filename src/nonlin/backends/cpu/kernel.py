"""Compiled loops, and the jobs that apply them to a layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from nonlin.backends.cpu.lookup import emit_lookup
from nonlin.backends.cpu.loop import emit_loop
from nonlin.backends.cpu.runtime import runtime
from nonlin.backends.cpu.runtime.job import pack_job
from nonlin.backends.cpu.runtime.walk import CACHE_LINE, TILE_WIDTH
from nonlin.backends.layout import Loops
from nonlin.backends.native.jit import Code, compile_lock
from nonlin.backends.native.target import host
from nonlin.ir.lower import Program


class Job:
    """A launch that lacks only its addresses. It keeps its machine code alive."""

    __slots__ = ("code", "launch", "words")

    def __init__(self, code: Code, grain: int, inputs: int, loops: Loops, arguments: bytes) -> None:
        self.code = code
        self.words = pack_job(code.addresses[0], grain, inputs, loops, arguments)
        self.launch = runtime().launch

    def run(self, team: int, elements: int, addresses: Sequence[int]) -> None:
        """`team` is a number of our own threads, or the address of a framework's parallel-for."""
        if self.launch(team, self.words, elements, *addresses):
            raise RuntimeError("a nonlin kernel could not run: an array has no memory behind it")


def prepare(program: Program, loops: Loops, scalars: Sequence[float]) -> Job:
    """Compile if need be. A job of one loop serves any number of elements."""
    arguments = b"".join(map(program.compute.encode, program.uniforms(scalars)))
    with compile_lock:
        if "cpu" not in program.compiled:
            program.compiled["cpu"] = Code(emit_loop(program, host()), host(), "loop")
    grain = 16 if len(program.nodes) < 20 else 8
    return Job(program.compiled["cpu"], grain, len(program.input_dtypes), _tiled(loops), arguments)


def prepare_lookup(table: bytes, loops: Loops) -> Job:
    return Job(_lookup_code(), 64, 1, loops, table)


def _tiled(loops: Loops) -> Loops:
    """Cut long rows short if an operand lies across them, so that its cache lines are used up."""
    length, width = loops.shape[0], TILE_WIDTH
    across = [
        strides.index(size)
        for strides, size in zip(loops.strides, loops.sizes, strict=True)
        if size in strides and abs(strides[0]) >= CACHE_LINE
    ]
    if (
        length % width or length == width or not across or 0 in loops.sizes
    ):  # a mask's bits fix the order
        return loops
    rest = [axis for axis in range(1, len(loops.shape)) if axis != across[0]]

    def arranged(values: Sequence[int], inner: int, outer: int) -> tuple[int, ...]:
        return inner, values[across[0]], outer, *(values[axis] for axis in rest)

    strides = tuple(arranged(each, each[0], each[0] * width) for each in loops.strides)
    return Loops(arranged(loops.shape, width, length // width), strides, loops.sizes)


@cache
def _lookup_code() -> Code:
    return Code(emit_lookup(host()), host(), "loop")
