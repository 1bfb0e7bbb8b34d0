"""Tables, paired lanes and bit patterns give what float32 arithmetic gives, rounded once."""

import operator
import tracemalloc

import numpy as np
import pytest
from support.arrays import all_values, assert_same_bits, sample

import nonlin
from nonlin import ops
from nonlin.backends.cpu import strategy
from nonlin.backends.cpu.tables import tabulate
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nonlin.native.target import Target
from nonlin.tools.audit.inputs import special_values
from nonlin.tools.catalog import VARIANTS

narrow = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
AVX2 = Target("x86_64-unknown-linux-gnu", "x86-64-v3", frozenset(["avx2", "fma", "f16c"]))


def through_float32(function, *arrays):
    with np.errstate(all="ignore"):
        made = function(*(each.astype(np.float32) for each in arrays))
        return [t.astype(arrays[0].dtype) for t in (made if type(made) is tuple else [made])]


@narrow
@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * ops.erf(ops.tanh(ops.exp(a))) + b,
        lambda a, b: ops.tanh(a) * ops.erfc(b),
        lambda a, b: ops.where(ops.tanh(a) > 0.5, ops.sin(b), a * b),
        lambda a, b: ops.erfc(b),
        lambda a, b: a * b - a,
    ],
    ids=["one table", "one for each input", "a condition", "the second input alone", "none"],
)
def test_a_formula_of_two_arrays(formula, dtype):
    a = all_values(dtype.name)
    b, dy = np.random.default_rng(0).permutation(a), sample(a.size, dtype.name)
    own = nonlin.activation(formula)
    assert_same_bits(own(a, b), *through_float32(own, a, b))
    for pair in zip(own.backward(dy, a, b), through_float32(own.backward, dy, a, b), strict=True):
        assert_same_bits(*pair)
    with np.errstate(all="ignore"):
        wide = a.astype(np.float32), b.astype(np.float32)
    assert_same_bits(own(a, b, dtype=np.float32), own(*wide))
    assert_same_bits(own(wide[0], b), own(*wide))


@narrow
@pytest.mark.parametrize("test", [operator.lt, operator.le, operator.eq, operator.ne, operator.gt])
def test_comparisons_of_bit_patterns_are_numpys(test, dtype):
    a, b = np.meshgrid(all_values(dtype.name), special_values(dtype))
    pick = nonlin.activation(lambda a, b: ops.where(test(a, b) & ~(abs(a) == 2), -a, abs(b)))
    program = pick._definition.bind(()).formula.program(dtype, (dtype,) * 2, (dtype,))
    assert strategy.choose(program, AVX2).is_on_patterns
    for pair in ((a, b), (b, a)):
        wanted = through_float32(
            lambda a, b: np.where(test(a, b) & ~(abs(a) == 2), -a, abs(b)), *pair
        )
        assert_same_bits(pick(*pair), *wanted)


@narrow
def test_a_constant_that_the_dtype_lacks_is_not_rounded_before_it_is_compared(dtype):
    x = all_values(dtype.name)
    for own in (lambda x: ops.where(x <= 0.3, 0, x), lambda x, k=0.3: ops.where(x <= k, k, x)):
        own = nonlin.activation(own)
        assert_same_bits(own(x), *through_float32(own, x))


@narrow
def test_a_scheduled_parameter_keeps_its_bits_and_few_tables(dtype):
    own = nonlin.activation(lambda x, k=1.0: ops.tanh(k * x) * ops.erf(x))
    x = all_values(dtype.name)
    for step in range(1, 9):
        assert_same_bits(own(x, step / 3), *through_float32(lambda x, k=step / 3: own(x, k), x))
    tracemalloc.start()
    for step in range(100):
        own(x[:8], step / 7)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 10 * x.nbytes


def test_only_costly_arithmetic_on_16_bits_is_looked_up():
    def is_looked_up(name, dtype):
        return tabulate(VARIANTS[name].formula.program(dtype, (dtype,), (dtype,)), AVX2) is not None

    assert is_looked_up("sigmoid", BFLOAT16) and is_looked_up("gelu", FLOAT16)
    assert not is_looked_up("gelu", FLOAT32) and not is_looked_up("hardswish", BFLOAT16)


@narrow
def test_a_gradients_bits_do_not_depend_on_the_sum_beside_it(dtype):
    own = nonlin.activation(lambda x, bias: nonlin.silu(x + bias))
    x, dy, bias = (
        sample(shape, dtype.name, i) for i, shape in enumerate([(4096, 256)] * 2 + [256])
    )
    full = np.broadcast_to(bias, x.shape).copy()
    assert_same_bits(own.backward(dy, x, bias)[0], own.backward(dy, x, full)[0])
