"""CUDA's PTX and Metal's text, run on the host, give the CPU's bits."""

import re

import numpy as np
import pytest
from support.emulation import Emulator, ptx
from support.emulation.programs import DTYPES, every_program, programs_of
from support.emulation.values import assert_matches_cpu

import nonlin
from nonlin import ops
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from nonlin.tools.catalog import VARIANTS

every_target = pytest.mark.parametrize("target", DTYPES)


@pytest.mark.parametrize("dtype", DTYPES["metal"], ids=str)
def test_every_metal_kernel(dtype):
    """CUDA's are run where they are compiled, in test_cuda_compiler.py."""
    programs = every_program(dtype)
    emulator = Emulator("metal", programs)
    for program, scalars in programs.items():
        assert_matches_cpu(emulator, program, scalars)


@pytest.mark.parametrize(
    ("pattern", "fault", "error", "message"),
    [
        (r"fma\.rn\.f32(\s+\S+ \S+ \S+), \S+;", r"mul.rn.f32\1;", AssertionError, "gelu in"),
        (r"cvt\.f32\.f16", "cvt.f32.bf16", AssertionError, "gelu in"),
        (r"(ld\.global\.v4\S+\s+\{.*?\}, \[%rd\d+)\]", r"\1+2]", ptx.Fault, "misaligned"),
        (r"(ld\.global\.v4\S+\s+\{.*?\}, \[%rd\d+)\]", r"\1+-16]", ptx.Fault, "load is out of"),
        (r"(st\.global\.v4\S+\s+\[%rd\d+)\+4096", r"\1+4112", ptx.Fault, "store is out of"),
    ],
    ids=["a lost addend", "a wrong conversion", "alignment", "a read before", "a write after"],
)
def test_the_ptx_interpreter_catches_a_planted_fault(pattern, fault, error, message):
    program, emulator = programs_of(VARIANTS["gelu"].formula, FLOAT16)[0], Emulator("cuda", [])
    emulator.gpu.edit = lambda text: re.sub(pattern, fault, text)
    with pytest.raises(error, match=message):
        assert_matches_cpu(emulator, program, ())


def test_bfloat16_without_its_instruction():
    program = programs_of(nonlin.swiglu._definition.generic_formula(), BFLOAT16)[0]
    assert_matches_cpu(Emulator("cuda", [program], architecture=75), program, ())


@every_target
def test_each_operand_has_its_own_dtype(target):
    @nonlin.activation
    def gated(x, limit: nonlin.Threshold = 0.3):
        return ops.where(x > limit, x * 1.37, limit)

    formula = gated._definition.bind([np.ones(1)]).formula  # the threshold is rounded on the device
    widest = DTYPES[target][-1]
    programs = [
        formula.program(FLOAT16, (FLOAT16, FLOAT32), (FLOAT16,)),
        formula.program(BFLOAT16, (BFLOAT16, widest), (FLOAT32,)),
        formula.program(widest, (widest, BFLOAT16), (FLOAT16,)),
        formula.program(widest, (widest, FLOAT16), (BFLOAT16,)),
        formula.program(FLOAT32, (FLOAT32, widest), (widest,)),
    ]
    emulator = Emulator(target, programs)
    for program in programs:
        assert_matches_cpu(emulator, program, ())


@every_target
def test_awkward_constants_and_scalars(target):
    constants = [np.inf, -np.inf, np.nan, -0.0, 1e-42, -5e-324, 3e38, 1e22, 1 / 3, -(2.0**31)]

    @nonlin.activation
    def steps(x, scale=1e-41, shift=-2.0):
        y = ops.where(scale > shift, -(x * scale), shift)
        for index, constant in enumerate(constants):
            y = ops.where((x > index) & (x < index + 1), constant, y)
        return y

    formula, _, scalars = steps._definition.bind(steps._definition.defaults())
    programs = [programs_of(formula, each)[0] for each in DTYPES[target] if each.bits > 16]
    emulator = Emulator(target, programs)
    for program in programs:
        assert_matches_cpu(emulator, program, scalars)


@every_target
def test_the_longest_definition(target):
    @nonlin.activation
    def long(x):
        for _ in range(990):
            x = x * 0.999 + 0.125
        return x

    program = programs_of(long._definition.generic_formula(), FLOAT32)[0]
    assert_matches_cpu(Emulator(target, [program]), program, ())


def test_metal_refuses_float64_anywhere():
    formula = nonlin.swiglu._definition.generic_formula()
    with pytest.raises(ValueError, match="Metal has no float64"):
        Emulator("metal", [formula.program(FLOAT32, (FLOAT32, FLOAT64), (FLOAT32,))])
