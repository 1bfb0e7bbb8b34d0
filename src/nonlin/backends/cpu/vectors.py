"""Straight-line LLVM IR on vectors, and the conversions between storage and compute types."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from nonlin.backends.native.target import Target
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MASK, DType

ELEMENTS = {FLOAT16: "i16", BFLOAT16: "i16", FLOAT32: "float", FLOAT64: "double"}


class Vector(NamedTuple):
    element: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class VectorWriter:
    """Appends instructions to `lines`, each on `lanes` elements."""

    def __init__(self, target: Target, lanes: int, *, nans_fit_bfloat16: bool = False) -> None:
        self.target = target
        # Arithmetic passes on a NaN's payload or makes an empty one. So if every input is a
        # bfloat16, no NaN has low bits that rounding could carry into its exponent.
        self.nans_fit_bfloat16 = nans_fit_bfloat16
        self.lanes = lanes
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def scalar(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def label(self) -> str:
        return f"b{len(self.lines)}"

    def rarely(self, condition: Vector, usual: Vector, rare: Callable[[], Vector]) -> Vector:
        """A select whose chosen side is worked out only if some lane wants it."""
        label = self.label()
        self.lines += [f"  br label %{label}", f"{label}:"]
        self.declarations.add(
            f"declare i1 @llvm.vector.reduce.or.v{self.lanes}i1({condition.type})"
        )
        self.declarations.add('!0 = !{!"branch_weights", i32 1, i32 100000}')
        wanted = self.scalar(f"call i1 @llvm.vector.reduce.or.v{self.lanes}i1({condition})")
        self.lines += [
            f"  br i1 {wanted}, label %{label}.rare, label %{label}.on, !prof !0",
            f"{label}.rare:",
        ]
        mixed = self.select(condition, rare(), usual)
        self.lines += [f"  br label %{label}.on", f"{label}.on:"]
        return self.emit(
            usual.element,
            f"phi {usual.type} [{usual.name}, %{label}], [{mixed.name}, %{label}.rare]",
        )

    def emit(self, element: str, instruction: str) -> Vector:
        return Vector(element, self.lanes, self.scalar(instruction))

    def constant(self, element: str, value: float) -> Vector:
        literal = str(int(value)) if element[0] == "i" else f"0x{struct.pack('>d', value).hex()}"
        return Vector(element, self.lanes, f"splat ({element} {literal})")

    def table(self, element: str, values: list[int]) -> Vector:
        return Vector(element, len(values), f"<{', '.join(f'{element} {v}' for v in values)}>")

    def splat(self, element: str, scalar: str) -> Vector:
        one = self.scalar(f"insertelement <1 x {element}> poison, {element} {scalar}, i32 0")
        return self.shuffle(Vector(element, 1, one), [0] * self.lanes)

    def shuffle(self, a: Vector, picks: list[int]) -> Vector:
        name = self.scalar(f"shufflevector {a}, {a.type} poison, {self.table('i32', picks)}")
        return Vector(a.element, len(picks), name)

    def binary(self, op: str, a: Vector, b: Vector | float) -> Vector:
        b = b if isinstance(b, Vector) else self.constant(a.element, b)
        return self.emit("i1" if "cmp" in op else a.element, f"{op} {a}, {b.name}")

    def select(self, condition: Vector, chosen: Vector, other: Vector) -> Vector:
        return self.emit(chosen.element, f"select {condition}, {chosen}, {other}")

    def cast(self, op: str, a: Vector, element: str) -> Vector:
        return self.emit(element, f"{op} {a} to <{self.lanes} x {element}>")

    def call(self, function: str, *args: Vector) -> Vector:
        result = args[0]
        types = ", ".join(arg.type for arg in args)
        self.declarations.add(f"declare {result.type} @{function}({types})")
        name = self.scalar(f"call {result.type} @{function}({', '.join(map(str, args))})")
        return result._replace(name=name)

    def load(self, address: str, dtype: DType, compute: DType) -> Vector:
        if dtype is MASK:
            return self._load_mask(address, compute)
        element = ELEMENTS[dtype]
        stored = self.emit(element, f"load <{self.lanes} x {element}>, ptr {address}, align 1")
        return self._resize(self.widen(stored, dtype), compute)

    def store(self, address: str, value: Vector, dtype: DType) -> None:
        if dtype is MASK:
            stored = f"i{self.lanes} {self.scalar(f'bitcast {value} to i{self.lanes}')}"
        else:
            stored = str(self.narrow(self._resize(value, dtype.compute), dtype))
        self.lines.append(f"  store {stored}, ptr {address}, align 1")

    def widen(self, stored: Vector, dtype: DType) -> Vector:
        if dtype is BFLOAT16:
            wide = self.binary("shl", self.cast("zext", stored, "i32"), 16)
            return self.cast("bitcast", wide, "float")
        if dtype is FLOAT16 and self.target.converts_float16:
            return self.cast("fpext", self.cast("bitcast", stored, "half"), "float")
        return self._widen_in_software(stored) if dtype is FLOAT16 else stored

    def narrow(self, value: Vector, dtype: DType) -> Vector:
        if dtype is BFLOAT16:
            return self._narrow_to_bfloat16(value)
        if dtype is FLOAT16 and self.target.converts_float16:
            return self.cast("bitcast", self.cast("fptrunc", value, "half"), "i16")
        return self._narrow_in_software(value) if dtype is FLOAT16 else value

    def rounded(self, value: Vector, dtype: DType) -> Vector:
        """To the nearest value of a narrower dtype, in the type that it has."""
        narrow = self.widen(self.narrow(self._resize(value, dtype.compute), dtype), dtype)
        return narrow if narrow.element == value.element else self._resize(narrow, FLOAT64)

    def _resize(self, value: Vector, compute: DType) -> Vector:
        if value.element == ELEMENTS[compute]:
            return value
        return self.cast("fpext" if compute is FLOAT64 else "fptrunc", value, ELEMENTS[compute])

    def _load_mask(self, address: str, compute: DType) -> Vector:
        word = f"i{self.lanes}"
        packed = self.scalar(f"load {word}, ptr {address}, align 1")
        if self.target.has_mask_registers:
            return self.emit("i1", f"bitcast {word} {packed} to <{self.lanes} x i1>")
        # Elsewhere LLVM would unpack that bitcast bit by bit. Test one bit in each lane instead.
        element = f"i{compute.bits}"
        if word != element:
            packed = self.scalar(f"zext {word} {packed} to {element}")
        own_bit = self.table(element, [1 << lane for lane in range(self.lanes)])
        return self.binary(
            "icmp eq", self.binary("and", self.splat(element, packed), own_bit), own_bit
        )

    def _narrow_to_bfloat16(self, value: Vector) -> Vector:
        # The processors' own instructions flush subnormals. This works on 16-bit halves, which
        # fill a register with twice as many elements.
        if not self.nans_fit_bfloat16:
            nan = self.binary("fcmp uno", value, value)
            value = self.select(nan, self.constant("float", math.nan), value)
        count = 2 * self.lanes
        halves = Vector("i16", count, self.scalar(f"bitcast {value} to <{count} x i16>"))
        low, high = (self.shuffle(halves, list(range(first, count, 2))) for first in (0, 1))
        up = self.binary("icmp ugt", self.binary("or", low, self.binary("and", high, 1)), 0x8000)
        return self.binary("add", high, self.cast("zext", up, "i16"))

    def _drop_bits(self, pattern: Vector, count: int) -> Vector:
        """Shift right, rounding to nearest even."""
        odd = self.binary("and", self.binary("lshr", pattern, count), 1)
        bumped = self.binary("add", self.binary("add", pattern, (1 << count - 1) - 1), odd)
        return self.binary("lshr", bumped, count)

    def _widen_in_software(self, stored: Vector) -> Vector:
        wide = self.cast("zext", stored, "i32")
        moved = self.binary("shl", self.binary("and", wide, 0x7FFF), 13)
        scaled = self.binary("fmul", self.cast("bitcast", moved, "float"), 2.0**112)
        special = self.binary("icmp uge", moved, 0x7C00 << 13)
        magnitude = self.select(
            special, self.binary("or", moved, 0x7F800000), self.cast("bitcast", scaled, "i32")
        )
        sign = self.binary("shl", self.binary("and", wide, 0x8000), 16)
        return self.cast("bitcast", self.binary("or", magnitude, sign), "float")

    def _narrow_in_software(self, value: Vector) -> Vector:
        pattern = self.cast("bitcast", value, "i32")
        size = self.binary("and", pattern, 0x7FFFFFFF)
        # Adding 1/2 rounds at 2^-24, the spacing of float16's subnormals.
        lifted = self.binary("fadd", self.cast("bitcast", size, "float"), 0.5)
        result = self.binary("sub", self.cast("bitcast", lifted, "i32"), 0x3F000000)
        for start, piece in (
            (113 << 23, self._drop_bits(self.binary("sub", size, 112 << 23), 13)),
            (143 << 23, self.constant("i32", 0x7C00)),
            (0x7F800001, self.constant("i32", 0x7E00)),
        ):
            result = self.select(self.binary("icmp uge", size, start), piece, result)
        sign = self.binary("and", self.binary("lshr", pattern, 16), 0x8000)
        return self.cast("trunc", self.binary("or", result, sign), "i16")
