"""Nodes are shared, rewrites change no bit, and walks do not recurse."""

import math

from nonlin.ir.graph import ONE, ZERO, fold, inputs, node, ordered, real, substitute

X, Y = inputs(2)


def test_equal_expressions_are_one_node():
    assert node("add", X, real(2)) is node("add", X, real(2.0))
    assert node("add", X, Y) is not node("add", Y, X)
    assert real(0.0) is not real(-0.0) and real(math.nan) is real(math.nan)


def test_only_rewrites_that_hold_for_every_float_are_made():
    assert node("mul", ONE, X) is X and node("neg", node("neg", X)) is X
    # These would lose a -0, or the NaN of an infinity.
    for op, other in [("add", ZERO), ("mul", ZERO), ("sub", X), ("div", X), ("eq", X)]:
        assert node(op, X, other).args == (X, other)


def test_a_walk_visits_each_node_once_however_deep_and_shared():
    top = X
    for _ in range(5000):
        top = node("add", top, top)
    assert len(ordered([top])) == 5001
    assert fold([top], lambda _, terms: sum(terms), {X: 1}) == [2**5000]


def test_substitution_is_simultaneous():
    assert substitute([node("sub", X, Y)], {X: Y, Y: X}) == [node("sub", Y, X)]
