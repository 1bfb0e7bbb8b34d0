"""What NVRTC makes of the kernels. It needs no GPU."""

import re
import runpy
from pathlib import Path

import pytest
from support.emulation import Emulator, compiled
from support.emulation.programs import programs_of
from support.emulation.values import assert_matches_cpu
from support.tools import IS_STRESS, need_module

import nonlin
from nonlin.backends.cuda.compiler import architectures, compile_for
from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.gpu import signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT64, FLOATS, MASK
from nonlin.tools.catalog import VARIANTS
from nonlin.utils.errors import KernelError

need_module("cuda.bindings.nvrtc")

COUNTING = runpy.run_path(str(Path(__file__).parents[3] / "scripts/count_gpu_instructions.py"))
WIDE = r"\.global\.(?:v4\.[bfu]32|v2\.[bfu]64)\b"


def assert_well_compiled(program, architecture):
    source = print_kernels(program, CUDA)
    image, ptx, log = compiled(source, architecture)
    where = f"{program.name} in {program.dtype}"
    assert image.startswith(b"\x7fELF"), where
    assert "warning" not in log, log
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
    assert len(reports) >= 2, log
    assert set(reports) == {("0", "0", "0")}, log
    assert ".local" not in ptx, where
    assert program.dtype is FLOAT64 or ".f64" not in ptx, where
    # An operation without a rounding mode may be fused or approximated.
    loose = re.findall(r"\b(?:add|sub|mul|mad|div|rcp|sqrt)\.(?!rn\.f)\S*f(?:32|64)", ptx)
    assert set(loose) <= {"rcp.approx.ftz.f32" for each in program.nodes if each.op == "recip"}, (
        where
    )

    read = {each.attr for each in program.nodes if each.op == "input"}
    written = sum(each is not MASK for each in program.output_dtypes)
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)^}", ptx, re.S | re.M))
    for kernel, accesses in (("contiguous", 2), ("strided", 1)):
        body = entries[signature.kernel_name(program, kernel)]
        assert len(re.findall("st" + WIDE, body)) >= accesses * written, where
        # In the contiguous kernel no branch or store comes between the loads: all are in flight.
        runs = re.split(r"\bbra\b|st\.global", body) if kernel == "contiguous" else [body]
        assert max(len(re.findall("ld" + WIDE, run)) for run in runs) >= accesses * len(read), where


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=list(VARIANTS))
def test_every_kernel_for_sm_90(variant):
    """It is well compiled, its PTX gives the CPU's bits, and it can keep up with memory."""
    formula, scalars = variant.bound()
    sampled = list(FLOATS.values())[list(VARIANTS).index(variant.name) % len(FLOATS)]
    for dtype in FLOATS.values():
        for program in programs_of(formula, dtype):
            assert_well_compiled(program, 90)
            if IS_STRESS or dtype is sampled:
                assert_matches_cpu(Emulator("cuda", [program]), program, scalars)
            if dtype is BFLOAT16 or (IS_STRESS and dtype is not FLOAT64):  # the first is tightest
                image = compiled(print_kernels(program, CUDA), 90).image
                assert COUNTING["count"](program, image)[1] <= 0.9, f"{program.name} in {dtype}"


def test_the_count_sees_each_operation_and_a_whole_division():
    def count(definition):
        program = programs_of(nonlin.activation(definition)._definition.generic_formula(), FLOAT16)[
            0
        ]
        return COUNTING["count"](program, compiled(print_kernels(program, CUDA), 90).image)[0]

    base = count(lambda x: x * x)
    assert count(lambda x: ((x * x + 1) * x + 2) * x) - base == pytest.approx(4, abs=0.3)
    assert 8 < count(lambda x: x / (x * x)) - base < 12


@pytest.mark.parametrize("architecture", [80, 90])
def test_our_reciprocal_is_nvidias_without_its_range_check(architecture):
    """That it rounds correctly rests on this, since the estimate's bits are not published."""

    def steps(expression):
        body = f'extern "C" __global__ void one(float* x) {{ *x = {expression}(*x); }}'
        image = compiled(f"{CUDA.helpers['recip']}\n{body}", architecture).image
        lines = COUNTING["disassemble"](image, "one")
        start = next(at for at, line in enumerate(lines) if "MUFU.RCP" in line)
        return [line for line in lines[start : start + 5] if re.match("MUFU|FFMA|FADD", line)]

    for lines in map(steps, ("reciprocal", "__frcp_rn")):
        (y, x), (e, *factors, one), *negations, (_, *terms) = (
            re.findall(r"-?R?\d+|RZ", each) for each in lines
        )
        assert sorted(factors) == sorted([x, y]) and one == "-1", lines
        assert all(each[1] == f"-{e}" for each in negations), lines
        assert terms == [y, negations[0][0] if negations else f"-{e}", y], lines


@pytest.mark.parametrize("architecture", [75, 80, "newest"])
def test_a_sample_for_other_architectures(architecture):
    architecture = max(architectures()) if architecture == "newest" else architecture
    for index, dtype in enumerate(FLOATS.values()):
        assert_well_compiled(
            programs_of(VARIANTS["hardsigmoid"].formula, dtype)[index], architecture
        )
        assert_well_compiled(programs_of(VARIANTS["geglu"].formula, dtype)[index % 2], architecture)


def test_a_long_definition_is_not_copied_into_every_lane():
    @nonlin.activation
    def deep(x):
        for _ in range(30):
            x = nonlin.ops.tanh(x) + 0.25
        return x

    program = programs_of(deep._definition.generic_formula(), FLOAT16)[0]
    ptx = compile_for(print_kernels(program, CUDA), 90).ptx
    assert ptx.count("fma.rn") <= sum(each.op == "fma" for each in program.nodes)
    assert ".local" not in ptx


def test_a_failure_carries_the_compilers_message():
    with pytest.raises(KernelError, match=r"(?s)nvrtcCompileProgram failed.*nonsense"):
        compile_for("nonsense;", 90)
