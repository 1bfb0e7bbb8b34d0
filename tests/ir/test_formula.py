"""Derivatives, masks, lowering and text, on graphs alone. mpmath is the reference."""

import math

import mpmath
import numpy as np
import pytest

from nonlin import ops
from nonlin.dtypes import FLOAT32, FLOAT64
from nonlin.ir.formula import Formula
from nonlin.ir.graph import inputs, node
from nonlin.ir.linearity import is_linear
from nonlin.ir.text import from_text, to_text
from nonlin.ir.value import Value

NUMPY = {**vars(np), "real": np.float64, "truth": np.bool_, "select": np.where}
FORMULAS = {
    "quotient": lambda m, x, y: x * y / (1 + x * x),
    "nested": lambda m, x, y: m.tanh(m.exp(x) - y) * m.sqrt(y),
    "shared": lambda m, x, y: m.sin(x * y) * m.log(x * y),
}


def formula_of(function, arity=2):
    return Formula("f", arity, [function(*map(Value, inputs(arity))).node], ())


def values(formula, *point):
    constants = formula.constants((), FLOAT64)
    return formula.evaluate_with(NUMPY, list(map(np.float64, point)), constants, FLOAT64)


@pytest.mark.parametrize("function", FORMULAS.values(), ids=list(FORMULAS))
def test_first_and_second_derivatives(function):
    def true(*orders):
        return float(mpmath.diff(lambda x, y: function(mpmath, x, y), (0.7, 1.3), orders))

    formula = formula_of(lambda x, y: function(ops, x, y))
    backward = formula.vjp((0, 1))
    assert values(backward, 0.7, 1.3, 2) == pytest.approx([2 * true(1, 0), 2 * true(0, 1)])
    assert values(formula.jvp((0, 1)), 0.7, 1.3, 2, 3) == pytest.approx(
        [2 * true(1, 0) + 3 * true(0, 1)]
    )
    second = backward.only((0,)).vjp((0, 1))
    assert values(second, 0.7, 1.3, 1, 1) == pytest.approx([true(2, 0), true(1, 1)])


def test_a_flat_piece_has_a_gradient_of_zero_whatever_multiplies_it():
    formula = formula_of(lambda x: ops.where(x > 0, ops.sqrt(x), 3), 1)
    with np.errstate(invalid="ignore"):
        assert values(formula.vjp((0,)), -1, math.inf) == [0]


@pytest.mark.parametrize(
    ("function", "is_masked"),
    [
        (lambda x: ops.where(x > 0, x, 0.25 * x), True),
        (lambda x: ops.where((x > 0) & (x < 6), x, 0), True),
        (lambda x: ops.where(x > 0, x * x, 0), False),
        (lambda x: ops.where(x > 1, 3 * x, ops.where(x > 0, 2 * x, x)), False),
    ],
)
def test_one_bit_is_saved_only_where_it_gives_the_gradient(function, is_masked):
    formula = formula_of(function, 1)
    pair = formula.masked((0,))
    assert (pair is not None) == is_masked
    for x in (-2, 0, 2, 7) if pair else ():
        _, bit = values(pair.forward, x)
        assert values(pair.backward, bit, 5) == values(formula.vjp((0,)), x, 5)


def test_lowering_leaves_primitives_and_hoists_the_parameters():
    scale = Value(node("parameter", attr=0))
    result = ops.tanh(Value(inputs(1)[0]) * ops.exp(scale))
    program = Formula("f", 1, [result.node], ["scale"]).program(FLOAT32, (FLOAT32,), (FLOAT32,))
    assert not {each.op for each in program.nodes} & {"call", "parameter", "over"}
    assert program.uniforms([2.0]) == [np.float32(math.exp(2))]


@pytest.mark.parametrize("function", FORMULAS.values(), ids=list(FORMULAS))
def test_text_gives_back_the_same_graph(function):
    formula = formula_of(lambda x, y: function(ops, x, y)).vjp((0, 1))
    assert from_text(to_text(formula)).outputs == formula.outputs


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, dy: ops.where(x > 0, dy * ops.exp(x), 0) - dy / x, True),
        (lambda x, dy: dy + 1, False),
        (lambda x, dy: dy * dy, False),
        (lambda x, dy: ops.where(dy > 0, dy, 0), False),
    ],
)
def test_linearity(function, expected):
    assert is_linear(formula_of(function).outputs, inputs(1, 1)) == expected
