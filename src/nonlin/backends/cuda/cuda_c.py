"""CUDA C++ that needs no header and no compiler option."""

from nonlin.backends.gpu import grid, signature
from nonlin.backends.gpu.dialect import Dialect
from nonlin.backends.gpu.element import bfloat16_by_integers, scalar_parameters
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from nonlin.ir.lower import Program

_FUNCTION = "__device__ __forceinline__"


def _rounded(letter: str) -> dict[str, str]:
    # Unlike the operators, these are never fused or approximated, whatever the options.
    binary = {op: f"__{letter}{op}_rn({{}}, {{}})" for op in ("add", "sub", "mul", "div")}
    return {**binary, "sqrt": f"__{letter}sqrt_rn({{}})"}


_FLOAT32 = {
    **_rounded("f"),
    "fma": "__fmaf_rn({}, {}, {})",
    "recip": "reciprocal({})",
    "abs": "fabsf({})",
    "floor": "floorf({})",
    "rint": "rintf({})",
    "bits": "unsigned int",
    "to_bits": "__float_as_uint({})",
    "from_bits": "__uint_as_float({})",
}
_FLOAT64 = {
    **_rounded("d"),
    "fma": "__fma_rn({}, {}, {})",
    "abs": "fabs({})",
    "floor": "floor({})",
    "rint": "rint({})",
    "bits": "unsigned long long",
    "to_bits": "__double_as_longlong({})",
    "from_bits": "__longlong_as_double({})",
}

_RECIPROCAL = f"""\
// What __frcp_rn does once it has found that the value and the result are both normal.
{_FUNCTION} float reciprocal(float value) {{
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
  return __fmaf_rn(estimate, -__fmaf_rn(value, estimate, -1.0f), estimate);
}}"""

_WIDE_SUPPORT = f"""\
template <typename T> struct alignas(16) Wide {{
  T lane[16 / sizeof(T)];
  {_FUNCTION} T& operator[](int i) {{ return lane[i]; }}
}};

{_FUNCTION} bool is_aligned(const void* pointer) {{
  return (reinterpret_cast<unsigned long long>(pointer) & 15) == 0;
}}"""


def _narrow(kind: str) -> str:
    return (
        "  unsigned short bits;\n"
        f'  asm("cvt.rn.{kind}.f32 %0, %1;" : "=h"(bits) : "f"(value));\n'
        "  return bits;"
    )


def _instructions(program: Program) -> list[str]:
    return [
        f"Use blocks of {grid.TILE} threads and no shared memory. Pass layout by value, as",
        f"{grid.layout_capacity(program)} 64-bit words of which the unused are ignored.",
        "Compile with NVRTC or nvcc for sm_75 or later, without --use_fast_math or --ftz=true.",
    ]


def _entry_points(program: Program) -> str:
    layout = f"{signature.namespace(program)}_layout"
    parts = [f"struct {layout} {{ long long words[{grid.layout_capacity(program)}]; }};"]
    for kernel in signature.kernels(program):
        parameters = [
            *(operand.pointer("") for operand in signature.operands(program)),
            "long long count",
            "long long first_thread",
        ]
        if kernel is not signature.Kernel.CONTIGUOUS:
            parameters.append(f"const __grid_constant__ {layout} layout")
        parameters += scalar_parameters(program)
        name, listed = signature.kernel_name(program, kernel), ",\n    ".join(parameters)
        parts.append(
            f'extern "C" __global__ void __launch_bounds__({grid.TILE}) {name}(\n    {listed}) {{\n'
            "  const long long block = blockIdx.x;\n"
            "  const long long worker = first_thread + block * blockDim.x + threadIdx.x;\n"
            f"  {signature.call(program, kernel, 'layout.words', signature.uniforms(program))}\n"
            "}"
        )
    return "\n\n".join(parts)


CUDA = Dialect(
    title="CUDA",
    preamble="",
    function=_FUNCTION,
    long_function="__device__ __noinline__",
    memory="",
    index="long long",
    operations={FLOAT32: _FLOAT32, FLOAT64: _FLOAT64},
    helpers={"recip": _RECIPROCAL},
    widen={
        FLOAT16: (
            '  float value;\n  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));\n'
            "  return value;"
        )
    },
    narrow={
        FLOAT16: _narrow("f16"),
        BFLOAT16: (
            f"#if __CUDA_ARCH__ >= 800\n{_narrow('bf16')}\n"
            f"#else\n{bfloat16_by_integers(_FLOAT32['to_bits'])}\n#endif"
        ),
    },
    wide_support=_WIDE_SUPPORT,
    wide={
        name: (f"Wide<{name}>", 16 // dtype.size)
        for dtype, name in signature.STORAGE.items()
        if dtype.size
    },
    instructions=_instructions,
    entry_points=_entry_points,
)
