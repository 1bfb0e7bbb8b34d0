"""Every kernel's text, run on the host, gives the CPU's bits."""

import numpy as np
import pytest
from support.arrays import SPECIALS, all_values, assert_same_bits, numpy_dtype, sample
from support.emulation import Emulator, on_cpu
from support.emulation.programs import DTYPES, every_program, programs_of

import nonlin
from nonlin import ops
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MASK

every_target = pytest.mark.parametrize("target", DTYPES)


def values_of(dtype):
    """Every 16-bit value; otherwise any bit pattern, the curved middle, the tails and the kinks."""
    if dtype.bits == 16:
        return all_values(dtype.name)
    random, kind = np.random.default_rng(0), numpy_dtype(dtype.name)
    kinks = np.array(SPECIALS, kind)
    return np.concatenate(
        [
            random.integers(0, 1 << dtype.bits, 4001, f"u{dtype.size}").view(kind),
            sample(4000, dtype.name),
            random.uniform(-dtype.bias, dtype.bias, 4000).astype(kind),
            kinks,
            np.nextafter(kinks, np.inf),
            np.nextafter(kinks, -np.inf),
        ]
    )


def assert_matches_cpu(emulator, program, scalars):
    random, inputs = np.random.default_rng(1), []
    count = max(values_of(each).size for each in program.input_dtypes if each is not MASK)
    for dtype in program.input_dtypes:
        if dtype is MASK:
            inputs.append(random.integers(0, 256, -(-count // 8), np.uint8))
        else:
            inputs.append(random.permutation(np.resize(values_of(dtype), count)))
    results = emulator.evaluate(program, inputs, scalars)
    for got, right in zip(results, on_cpu().evaluate(program, inputs, scalars), strict=True):
        try:
            assert_same_bits(got, right)
        except AssertionError as error:
            raise AssertionError(f"{program.name} in {program.dtype}: {error}") from None


@pytest.mark.parametrize(
    ("target", "dtype"), [(target, each) for target in DTYPES for each in DTYPES[target]], ids=str
)
def test_every_kernel(target, dtype):
    programs = every_program(dtype)
    emulator = Emulator(target, programs)
    for program, scalars in programs.items():
        assert_matches_cpu(emulator, program, scalars)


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
