"""What NVRTC makes of the kernels. It needs no GPU."""

import re

import pytest
from support.emulation.programs import programs_of
from support.tools import need_module

import nonlin
from nonlin.backends.cuda.compiler import architectures, compile_for
from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.gpu import signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.backends.protocol import KernelError
from nonlin.catalog import VARIANTS
from nonlin.dtypes import FLOAT16, FLOAT64, FLOATS, MASK

need_module("cuda.bindings.nvrtc")

WIDE = r"\.global\.(?:v4\.[bfu]32|v2\.[bfu]64)\b"


def assert_well_compiled(program, architecture):
    source = print_kernels(program, CUDA)
    image, ptx, log = compile_for(source, architecture, ["--ptxas-options=-v", "--no-cache"])
    where = f"{program.name} in {program.dtype}"
    assert image.startswith(b"\x7fELF"), where
    assert "warning" not in log, log
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
    assert len(reports) >= 2, log
    assert set(reports) == {("0", "0", "0")}, log
    assert ".local" not in ptx, where
    assert program.dtype is FLOAT64 or ".f64" not in ptx, where
    # An operation without a rounding mode may be fused or approximated.
    assert not re.findall(r"\b(?:add|sub|mul|mad|div|rcp|sqrt)\.(?!rn\.f)\S*f(?:32|64)", ptx), where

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
    for dtype in FLOATS.values():
        for program in programs_of(variant.formula, dtype):
            assert_well_compiled(program, 90)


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
    compiled = compile_for(print_kernels(program, CUDA), 90)
    assert compiled.ptx.count("fma.rn") <= sum(each.op == "fma" for each in program.nodes)
    assert ".local" not in compiled.ptx


def test_a_failure_carries_the_compilers_message():
    with pytest.raises(KernelError, match=r"(?s)nvrtcCompileProgram failed.*nonsense"):
        compile_for("nonsense;", 90)
