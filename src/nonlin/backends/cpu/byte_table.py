"""A vector loop that maps each byte through a table of 256, passed as its arguments."""

from nonlin.backends.cpu.loop import module_of, wrap_loop
from nonlin.backends.cpu.vectors import Vector, VectorWriter
from nonlin.native.target import Target


def emit_lookup(target: Target) -> str:
    if "avx512vbmi" in target.features:
        lanes, piece, look_up = 64, 64, _by_permutes
    elif "avx2" in target.features:
        lanes, piece, look_up = 32, 16, _by_shuffles
    elif target.is_arm:
        lanes, piece, look_up = 16, 16, _by_neon_tables
    else:
        lanes, piece, look_up = 1, 0, _by_loads
    writer = VectorWriter(target, lanes)
    pieces = []
    for start in range(0, 256, piece) if piece else ():
        address = writer.scalar(f"getelementptr i8, ptr %arguments, i64 {start}")
        loaded = Vector("i8", piece, writer.scalar(f"load <{piece} x i8>, ptr {address}, align 1"))
        pieces.append(writer.shuffle(loaded, [lane % piece for lane in range(lanes)]))

    def body(addresses: list[str]) -> None:
        keys = writer.emit("i8", f"load <{lanes} x i8>, ptr {addresses[0]}, align 1")
        writer.lines.append(f"  store {look_up(writer, pieces, keys)}, ptr {addresses[1]}, align 1")

    return module_of(writer, wrap_loop(writer, "loop", [(0, 8), (1, 8)], body))


def _by_permutes(writer: VectorWriter, pieces: list[Vector], keys: Vector) -> Vector:
    low, high = (
        writer.call("llvm.x86.avx512.vpermi2var.qi.512", pieces[first], keys, pieces[first + 1])
        for first in (0, 2)
    )
    return writer.select(writer.binary("icmp slt", keys, 0), high, low)


def _by_shuffles(writer: VectorWriter, pieces: list[Vector], keys: Vector) -> Vector:
    # The shuffle gives 0 where its index has the top bit set, so that bit picks the half.
    def shuffled(piece: Vector, indices: Vector) -> Vector:
        return writer.call("llvm.x86.avx2.pshuf.b", piece, indices)

    flipped = writer.binary("xor", keys, 128)
    found = [
        writer.binary("or", shuffled(low, keys), shuffled(high, flipped))
        for low, high in zip(pieces[:8], pieces[8:], strict=True)
    ]
    for bit in (4, 5, 6):
        is_set = writer.binary("icmp slt", writer.binary("shl", keys, 7 - bit), 0)
        pairs = zip(found[::2], found[1::2], strict=True)
        found = [writer.select(is_set, odd, even) for even, odd in pairs]
    return found[0]


def _by_neon_tables(writer: VectorWriter, pieces: list[Vector], keys: Vector) -> Vector:
    # tbx leaves a lane alone when its index is past the 64 bytes that it is given.
    found = writer.constant("i8", 0)
    for first in range(0, 16, 4):
        indices = writer.binary("sub", keys, 16 * first)
        found = writer.call(
            "llvm.aarch64.neon.tbx4.v16i8", found, *pieces[first : first + 4], indices
        )
    return found


def _by_loads(writer: VectorWriter, pieces: list[Vector], keys: Vector) -> Vector:
    index = writer.scalar(f"extractelement {writer.cast('zext', keys, 'i64')}, i32 0")
    address = writer.scalar(f"getelementptr i8, ptr %arguments, i64 {index}")
    return writer.emit("i8", f"load <1 x i8>, ptr {address}, align 1")
