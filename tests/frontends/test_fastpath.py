"""The fast path: which calls take it, and that it agrees with the path through Python."""

import functools
import gc
import inspect
import sys
import typing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import assert_same_bits, sample

import nonlin


def python_calls(call):
    """The functions of ours that run, once the call has been made a few times."""
    call(), call()
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [f.f_code.co_name for f in seen if f.f_globals["__name__"].startswith("nonlin")]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_ordinary_calls_run_little_python(wrap):
    x, out = wrap(sample((6, 8))), wrap(sample((6, 8)))
    for call, most in [
        (lambda: nonlin.gelu(x.T, approximate="tanh"), 0),
        (lambda: nonlin.elu(input=x, alpha=x[0]), 0),
        (lambda: nonlin.sigmoid(0.5), 0),
        (lambda: nonlin.hardshrink(x[:, ::2], 0.3, out=out[:, :4]), 1),
        (lambda: nonlin.relu(out, True), 1),
        (lambda: nonlin.swiglu(x, x[0]), 0),
    ]:
        assert len(python_calls(call)) <= most


def test_training_runs_little_python():
    x, weight = torch.randn(2, 3, 4, requires_grad=True), torch.ones(3, requires_grad=True)
    assert len(python_calls(lambda: nonlin.gelu(x.mT).sum().backward())) <= 4
    assert len(python_calls(lambda: nonlin.prelu(x, weight).sum().backward())) <= 40


def test_a_plain_array_does_not_go_through_the_ufunc_protocols():
    x = sample((6, 8))
    for call in (lambda: nonlin.sigmoid.backward(x, x), lambda: nonlin.swiglu(x)):
        assert "_hand_over" not in python_calls(call) and len(python_calls(call)) <= 60


def test_a_call_inside_a_transform_leaves_no_slow_plan_behind():
    own, x = nonlin.activation(lambda x: x * 3), torch.randn(4)
    own(x.double())
    torch.func.grad(lambda y: (own(x) * y).sum())(x)
    assert not python_calls(lambda: own(x))


def test_one_plan_serves_every_size_and_layout(device):
    own = nonlin.activation(lambda x, y: x * y + 1)
    for n in range(2, 30):
        x = torch.randn(n, n + 1, device=device)
        for a, b in [(x, x), (x.T, x.T), (x[:, ::2], x[:, :1]), (x[0], x)]:
            assert torch.equal(own(a, b), a * b + 1)
    assert len(own._definition.plans) == 1


@settings(max_examples=300)
@given(st.lists(st.sampled_from([0, 1, 1, 2, 3]), max_size=4), st.data())
def test_results_lie_as_empty_like_would_lay_them(shape, data):
    strides = [data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 9])) for _ in shape]
    x = torch.randn(100).as_strided(shape, strides)
    nonlin.tanh(x)
    y = nonlin.tanh(x)
    assert y.stride() == torch.empty_like(x).stride()
    assert_same_bits(y, nonlin.tanh(x.numpy()))
    nonlin.tanh(x).resize_(200)


def test_results_are_ordinary_tensors():
    x = torch.randn(3)
    nonlin.tanh(x)
    with torch.inference_mode():
        assert nonlin.tanh(x).is_inference()
    assert not nonlin.tanh(x).is_inference() and nonlin.tanh(x).device == x.device


def test_arguments_bind_as_in_python():
    own = nonlin.activation(lambda x, gain=2.0, *, y: x * gain + y)
    x = np.ones(2)
    for _ in range(2):
        assert own(x, y=x)[0] == own(y=x, x=x)[0] == own(x, 3, y=0 * x)[0] == 3
        for args, kwargs in [
            ((x,), {}),
            ((x, 1, x), {}),
            ((x,), {"x": x, "y": x}),
            ((x,), {"y": x, "z": 1}),
            ((), {}),
        ]:
            with pytest.raises(TypeError, match="argument"):
                own(*args, **kwargs)
    assert list(inspect.signature(own).parameters)[:3] == ["x", "gain", "y"]


def test_an_activation_can_be_inspected_and_dressed_as_another_function():
    own = functools.wraps(sample)(nonlin.activation(lambda x: x + 1))
    assert [own(1.0) for _ in range(3)] == [2, 2, 2]
    assert typing.get_type_hints(nonlin.gelu).keys() <= {"__name__", "__qualname__"}


def test_a_scalar_is_never_overwritten():
    for value in (0.5, np.float32(0.5)):
        nonlin.sigmoid(value), nonlin.sigmoid(value)
        with pytest.raises(TypeError, match="must be an array"):
            nonlin.sigmoid(value, inplace=True)
        assert value == 0.5


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_no_reference_is_leaked_or_lost(wrap):
    x, out, slope = wrap(sample(9)), wrap(sample(9)), float("0.123")

    def work():
        for _ in range(200):
            nonlin.elu(x, slope), nonlin.elu(x, slope, out=out), nonlin.swiglu(x[:1], x)
            nonlin.gelu(x, "tanh"), nonlin.elu.backward(x, x, slope)
            for bad in (lambda: nonlin.elu(x[1:], out=x[:-1]), lambda: nonlin.swiglu(x, x[:2])):
                with pytest.raises(ValueError):
                    bad()
        gc.collect()
        return np.array(
            [sys.getallocatedblocks(), *map(sys.getrefcount, (x, out, slope, None, True, False))]
        )

    work()
    assert (abs(work() - work()) < [150, 1, 1, 1, 50, 50, 50]).all()


@pytest.mark.parametrize(
    "change", [torch.Tensor.bfloat16, torch.nn.Parameter, lambda t: t.flatten()[:1]]
)
def test_a_function_mode_has_no_say_in_what_a_kernel_writes(change):
    class Meddler(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return change(result) if "empty" in function.__name__ else result

    x = torch.randn(8, 64)
    calls = [lambda: nonlin.tanh(x[:, ::2]), lambda: nonlin.swiglu.backward(1.0, x)]
    for call in calls * 2:
        with Meddler():
            found = call()
        assert_same_bits(found, call())
