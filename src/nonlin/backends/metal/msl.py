"""Metal with safe maths and no contraction, in version 3.0 of the language."""

from nonlin.backends.gpu import grid, signature
from nonlin.backends.gpu.dialect import Dialect
from nonlin.backends.gpu.element import bfloat16_by_integers
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nonlin.ir.lower import Program

_MAX_BUFFERS = 31

_FLOAT32 = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "metal::precise::divide({}, {})",
    "recip": "metal::precise::divide(1.0f, {})",
    "sqrt": "metal::precise::sqrt({})",
    "fma": "metal::fma({}, {}, {})",
    "abs": "metal::fabs({})",
    "floor": "metal::floor({})",
    "rint": "metal::rint({})",
    "bits": "unsigned int",
    "to_bits": "as_type<unsigned int>({})",
    "from_bits": "as_type<float>({})",
}


def scalar_arguments(program: Program) -> list[str]:
    return [f"scalars[{index}]" for index in range(len(program.uniform_nodes))]


def check_buffers(program: Program, count: int) -> None:
    if count > _MAX_BUFFERS:
        raise ValueError(
            f"{program.name}: the kernel needs {count} buffers and Metal has {_MAX_BUFFERS}; "
            "split the definition into some with fewer arrays"
        )


def _instructions(program: Program) -> list[str]:
    launching = f"Any threadgroup size will do; {grid.TILE} suits. Compile without fast math."
    if program.uniform_nodes:
        return ["The buffer scalars holds u0 onward.", launching]
    return [launching]


def _entry_points(program: Program) -> str:
    parts = []
    for kernel in signature.kernels(program):
        buffers = [
            *(operand.pointer("device ") for operand in signature.operands(program)),
            "constant long& count",
            "constant long& first_thread",
        ]
        if kernel is not signature.Kernel.CONTIGUOUS:
            buffers.append("constant long* layout")
        if program.uniform_nodes:
            buffers.append("constant float* scalars")
        check_buffers(program, len(buffers))
        parts.append(
            f"kernel void {signature.kernel_name(program, kernel)}(\n"
            + "".join(
                f"    {buffer} [[buffer({index})]],\n" for index, buffer in enumerate(buffers)
            )
            + "    uint position [[thread_position_in_grid]]) {\n"
            "  const long worker = first_thread + position;\n"
            f"  {signature.call(program, kernel, 'layout', scalar_arguments(program))}\n"
            "}"
        )
    return "\n\n".join(parts)


METAL = Dialect(
    title="Metal",
    preamble=(
        "#include <metal_stdlib>\n"
        "using namespace metal;\n"
        "#pragma METAL fp math_mode(safe)\n"
        "#pragma METAL fp contract(off)"
    ),
    function="inline",
    long_function="__attribute__((noinline))",
    memory="device ",
    index="long",
    operations={FLOAT32: _FLOAT32},
    helpers={},
    widen={FLOAT16: "  return static_cast<float>(as_type<half>(bits));"},
    narrow={
        FLOAT16: "  return as_type<unsigned short>(static_cast<half>(value));",
        # A cast to bfloat would flush subnormals.
        BFLOAT16: bfloat16_by_integers(_FLOAT32["to_bits"]),
    },
    wide_support=(
        "// A packed vector needs only its element's alignment.\n"
        "template <typename Pointer> inline bool is_aligned(Pointer) { return true; }"
    ),
    wide={"float": ("packed_float4", 4), "unsigned short": ("packed_ushort4", 4)},
    instructions=_instructions,
    entry_points=_entry_points,
)
