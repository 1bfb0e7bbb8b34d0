"""A patched module's Python runs once, and gets what it would get unpatched."""

import copy
import cProfile
import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import numpy as np
import pytest
import torch
from support.models import assert_identical, assert_matches, kernel_inputs, patched_copy
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.tools.bench.allocator import held_after

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Leaf(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.calls = body, 0
        self.alpha = nn.Parameter(torch.rand(4) + 0.5)
        self.register_buffer("buffer", torch.rand(4))

    def forward(self, x):
        self.calls += 1
        return self.body(self, x)


def swish(self, x):
    return x * torch.sigmoid(self.alpha * x)


class Doubles(torch.autograd.Function):
    """Reads its input through a raw pointer, as an extension would."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        memory = (ctypes.c_float * x.numel()).from_address(x.contiguous().data_ptr())
        return 2 * torch.tensor(memory[:]).view(x.shape)

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


class ReplacesGradient(torch.autograd.Function):
    """It makes no call that a mode would see."""

    @staticmethod
    def forward(ctx, value, donor):
        return value

    @staticmethod
    def backward(ctx, dy):
        return None, dy


class AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)

    @staticmethod
    def backward(ctx, dy):
        return 3 * dy


def in_inference_mode(self, x):
    y = x.sin() * self.alpha
    with torch.inference_mode():
        top = y.max().item()
    return y.cos() * top


def under_autocast(self, x):
    y = x.sin() * self.alpha
    with torch.autocast("cpu"):
        return (y @ y.T).float().sum(1, True) * y


def changes_a_shape(self, x):
    shape = [4, -1]
    y = (x.sin() * x).view(shape)
    shape.reverse()
    return y


def changes_a_shape_midway(self, x):
    return changes_a_shape(self, x).sum(0)


def writes_a_buffer_with_out(self, x):
    y = (x * self.buffer.clone()).sin() * x + self.buffer
    torch.ones(4, out=self.buffer)
    return y


def writes_a_buffer_unseen(self, x):
    y = x.sin() * x + self.buffer
    SCRIPTED_BUMP(self.buffer)
    return y


def writes_through_a_view(self, x):
    y = x.sin() * self.alpha
    row = y[0]
    z = ReplacesGradient.apply(x, y)
    row.mul_(2)
    return y.cos() + z


def reshapes_in_place(self, x):
    y = x.sin() * self.alpha
    z = torch.vmap(torch.neg)(y)
    return y.unsqueeze_(0).sum(0) * z


def exports(self, x):
    y = x.sin() * self.alpha
    z = torch.vmap(torch.cos)(y)
    again = pickle.loads(pickle.dumps(y)).detach() + torch.tensor(y.tolist())
    return z * again * y * ("Lazy" not in repr(y)) + torch.from_numpy(y.detach().numpy())


def asks_about_it(self, x):
    y = x.sin() * x
    facts = isinstance(y, torch.FloatTensor), y.requires_grad, not y.is_meta, y.device == x.device
    return y if all(facts) else -y


def in_a_thread(self, x):
    y = x.sin() * self.alpha
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.cos, y).result() * y


def hooks_an_earlier_tensor(self, x):
    h = x.sin()
    y = ReplacesGradient.apply(x, h * self.alpha)
    h.register_hook(lambda gradient: 5 * gradient)
    return y + h


def sets_attributes(self, x):
    y = x * x.sigmoid()
    y.value, y.tape = 3, 5
    y.sum()
    return y * y.value * y.tape


def bump(buffer):
    return buffer.add_(1)


SCRIPTED_BUMP = torch.jit.trace(bump, torch.ones(4))
SCRIPTED = torch.jit.trace(lambda x: x.sin() * x, torch.ones(2))


def compiled(**options):
    function = torch.compile(lambda y: y.cos() * y, backend="aot_eager", **options)
    return lambda self, x: function(x.sin() * self.alpha).exp()


BODIES = {
    "checkpoint": lambda self, x: checkpoint(torch.cos, x.sin() * x, use_reentrant=False),
    "reentrant": lambda self, x: checkpoint(torch.cos, x.sin() * x, use_reentrant=True),
    "vmap": lambda self, x: torch.vmap(lambda row: row.cos() * self.alpha)(x.sin() * x),
    "vmap of a closure": lambda self, x: (y := x.sin() * x, torch.vmap(lambda r: r * y[0])(x))[1],
    "func.grad": lambda self, x: torch.func.grad(lambda y: y.sin().sum())(x.exp() * x),
    "func.jvp": lambda self, x: torch.func.jvp(torch.sin, (y := x.exp() * x,), (y,))[1],
    "inference_mode": in_inference_mode,
    "autocast": under_autocast,
    "a list that changes": changes_a_shape,
    "a list that changes midway": changes_a_shape_midway,
    "out": writes_a_buffer_with_out,
    "an unseen write": writes_a_buffer_unseen,
    "isinstance": asks_about_it,
    "a raw pointer": lambda self, x: Doubles.apply(x.sin() * self.alpha),
    "a Function with no calls": lambda self, x: ReplacesGradient.apply(x, x.sin() * x).sin() * x,
    "a Function in place": lambda self, x: (AddsInPlace.apply(y := x.sin() * x), y.cos())[1],
    "a write through a view": writes_through_a_view,
    "in place after in place": lambda self, x: SCRIPTED(
        (x * self.alpha).sigmoid_().clone().mul_(x)
    ),
    "a new shape in place": reshapes_in_place,
    "exports": exports,
    "attributes": sets_attributes,
    "as_subclass": lambda self, x: (x.sin() * x).as_subclass(torch.Tensor) * x,
    "a thread": in_a_thread,
    "a hook": hooks_an_earlier_tensor,
    "TorchScript": lambda self, x: SCRIPTED(x.sin() * self.alpha),
    "compiled": compiled(),
    "compiled whole": compiled(fullgraph=True),
}


def results(module, x, call=lambda module, x: module(x), order=1):
    x = x.clone().requires_grad_()
    y = call(module, x * 1)
    loss = y.square().sum()
    if order == 2:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    module.zero_grad()
    loss.backward()
    return [
        y.detach(),
        x.grad,
        *(each.grad for each in module.parameters() if each.grad is not None),
    ]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("is_later", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize("name", BODIES)
def test_anything_may_follow_a_deferred_step(name, is_later, recompute):
    torch.compiler.reset()
    stock, x = nn.Sequential(Leaf(swish)), torch.randn(80, 4)
    model = patched_copy(stock, recompute=recompute)
    if is_later:
        assert kernel_inputs(model(x.clone().requires_grad_()))
    for each in (model, stock):
        each[0].body, each[0].calls = BODIES[name], 0
    for count in (1, 2):
        assert_matches(results(model, x), results(stock, x))
        assert model[0].calls == count
    assert torch.equal(model[0].buffer, stock[0].buffer)


@pytest.mark.parametrize(
    "name", ["vmap", "checkpoint", "a raw pointer", "TorchScript", "a write through a view"]
)
@pytest.mark.parametrize("is_later", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize("how", ["second order", "checkpointed", "profiled"])
def test_a_lazy_tensor_that_stays_has_the_stock_gradients(name, is_later, how):
    def call(module, x):
        if how == "profiled":
            return cProfile.Profile().runcall(module, x)
        if how == "checkpointed":  # TorchScript does not let an early stop through
            return checkpoint(module, x, use_reentrant=False, early_stop=name != "TorchScript")
        return module(x)

    stock, x = Leaf(swish), torch.randn(8, 4)
    model, order = patched_copy(stock), 1 + (how == "second order")
    if is_later:
        results(model, x)
    model.body = stock.body = BODIES[name]
    assert_matches(results(model, x, call, order), results(stock, x, call, order))


@pytest.mark.parametrize("name", ["checkpoint", "vmap", "inference_mode", "TorchScript"])
def test_an_exception_that_is_raised_once_is_not_lost(name):
    def body(self, x):
        self.kept = BODIES[name](self, x) * x
        if self.calls == 1:
            raise KeyError("once")
        return self.kept

    model, x = patched_copy(Leaf(body)), torch.randn(8, 4, requires_grad=True)
    with pytest.raises(KeyError, match="once"):
        model(x)
    assert model.calls == 1 and type(model.kept) is torch.Tensor


def test_an_exception_leaves_real_tensors_behind():
    def body(self, x):
        self.kept = x.sin() * x
        raise KeyError

    model, x = patched_copy(Leaf(body)), torch.randn(8, 4, requires_grad=True)
    with pytest.raises(KeyError):
        model(x)
    assert type(model.kept) is torch.Tensor and model.kept.grad_fn.name() == "MulBackward0"
    assert torch.equal(model.kept, x.sin() * x)


def test_an_extension_gets_memory_at_the_first_call():
    def body(self, x):
        return x * torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach().sin()))

    stock, x = Leaf(body), torch.randn(8, 4)
    model = patched_copy(stock)
    for _ in range(2):
        assert_identical(results(model, x), results(stock, x))


def test_an_extension_that_a_later_call_first_reaches_gets_an_error_with_the_way_round():
    model = patched_copy(Leaf(swish))
    results(model, torch.randn(8, 4))
    model.body = lambda self, x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.sin()))
    with pytest.raises(RuntimeError) as caught:
        results(model, torch.randn(8, 4))
    assert "in patch's exclude" in caught.value.__notes__[0]


def test_a_lazy_tensor_that_stays_holds_little_and_backward_frees_it():
    def stock_and_patched(measure):
        return [measure(module) / x.nbytes for module in (stock, model)]

    def after_backward(module):
        y = module(x)
        torch.autograd.grad(y.sum(), x)
        return y

    stock, x = Leaf(swish), torch.randn(1024, 4, requires_grad=True)
    model = patched_copy(stock)
    model(x)
    model.body = stock.body = lambda self, x: ReplacesGradient.apply(x, swish(self, x)) * 1
    theirs, ours = stock_and_patched(lambda module: held_after(lambda: module(x))[1])
    assert ours < theirs + 3.1  # a copy of each of x, alpha * x and its sigmoid
    theirs, ours = stock_and_patched(lambda module: held_after(lambda: after_backward(module))[1])
    assert ours < theirs + 0.1
    with pytest.raises(RuntimeError, match="a second time"):
        after_backward(model).sum().backward()


def test_a_result_keeps_its_attributes():
    def body(self, x):
        (y := swish(self, x)).scale = 3
        return y

    assert vars(patched_copy(Leaf(body))(torch.randn(8, 4))) == {"scale": 3}


def test_a_constant_that_needs_a_gradient():
    model = patched_copy(
        Leaf(lambda self, x: x.sin() * x + torch.zeros_like(x, requires_grad=True))
    )
    assert model(torch.randn(8, 4)).requires_grad


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: torch.where(x.abs() > 1, x.sigmoid(), x.tanh()),
        lambda self, x: (x + 1).sin() * F.softplus(x).detach(),
    ],
)
def test_an_input_that_only_an_unreached_node_saved_may_be_overwritten(body):
    stock, x = Leaf(body), torch.randn(8, 4)
    found = [results(each, x, lambda m, h: h.add_(m(h))) for each in (patched_copy(stock), stock)]
    assert_matches(*found)


def test_a_wrapped_forward_in_a_class_that_copies_itself():
    class Copying(Leaf):
        def __deepcopy__(self, memo):
            twin = memo[id(self)] = object.__new__(type(self))
            for name, value in vars(self).items():
                vars(twin)[name] = copy.deepcopy(value, memo)
            return twin

    model, x = Copying(swish), torch.randn(8, 4)
    nonlin.patch(model)
    model.inner, model.forward = model.forward, MethodType(lambda m, x: 2 * m.inner(x), model)
    twin = copy.deepcopy(model)
    twin.alpha.data += 1
    torch.testing.assert_close(twin(x), 2 * swish(twin, x))


def test_a_forward_that_is_bound_to_another_module():
    model, other, x = patched_copy(Leaf(swish)), Leaf(swish), torch.randn(8, 4)
    other.forward = MethodType(model.forward.__func__, other)
    nonlin.patch(other)
    torch.testing.assert_close(other(x), swish(other, x))


def test_a_class_with_its_own_setattr():
    class Forwarding(Leaf):
        def __setattr__(self, name, value):
            assert not name.startswith("__")
            super().__setattr__(name, value)

    stock, x = Forwarding(swish), torch.randn(8, 4)
    model = copy.deepcopy(patched_copy(stock))
    assert kernel_inputs(model(x))
    nonlin.unpatch(model)
    assert_identical(results(model, x), results(stock, x))


def test_an_input_that_torchscript_overwrites_is_an_error_and_not_a_wrong_result():
    model = patched_copy(Leaf(lambda self, x: (y := (x + 1).sin() * 2, SCRIPTED_BUMP(x), y)[2]))
    with pytest.raises((RuntimeError, SystemError)) as caught:  # TorchScript may wrap it
        results(model, torch.randn(4))
    assert "in patch's exclude" in str(caught.value.__cause__ or caught.value)


def test_an_input_that_numpy_overwrites():
    def body(self, x):
        y = (x + self.alpha).sin() * 2
        array[:] = 0
        return y

    stock, found = Leaf(body), []
    for module in (patched_copy(stock), stock):
        array = np.arange(4, dtype=np.float32)
        found.append(module(torch.from_numpy(array)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_part_that_is_compiled_whole(recompute):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.part = nn.SiLU(), nn.Sequential(nn.Linear(4, 4), nn.GELU())

        def forward(self, x):
            return self.part(self.act(x) * x)

    torch.compiler.reset()
    stock, x = Parent(), torch.randn(80, 4)
    model = patched_copy(stock, recompute=recompute)
    model.part.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_matches(results(model, x), results(stock, x))


@pytest.mark.parametrize("count", [15, 16, 31, 70])
def test_many_learned_coefficients(count):
    def polynomial(self, x):
        y = x * self.alpha[0]
        for coefficient in self.alpha[1:].chunk(count - 1):
            y = y * x + coefficient
        return y

    stock, x = Leaf(polynomial), torch.rand(8, 4)
    stock.alpha = nn.Parameter(torch.randn(count))
    for order in (1, 2):
        assert_matches(results(patched_copy(stock), x, order=order), results(stock, x, order=order))


@pytest.mark.parametrize("act", [nn.GELU(), Leaf(swish)], ids=["one step", "several"])
def test_enable_grad_inside_inference_mode(act):
    stock, x = nn.Sequential(nn.Linear(4, 4), act, nn.Linear(4, 4)), torch.randn(80, 4)
    model = patched_copy(stock, recompute=True)
    with torch.inference_mode(), torch.enable_grad():
        torch.testing.assert_close(model(x), stock(x))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda self, x: x.sin() + x[:, :3], RuntimeError),
        (lambda self, x: x[:, :3] * self.alpha, RuntimeError),
        (lambda self, x: x[:1].sin().add_(x), RuntimeError),
        (lambda self, x: F.prelu(x[:, :3], self.alpha), RuntimeError),
        (lambda self, x: x.sin().view(7), RuntimeError),
        (lambda self, x: x.sin().T.view(-1), RuntimeError),
        (lambda self, x: x.sin()[99], IndexError),
        (lambda self, x: F.glu(x, 5), IndexError),
        (lambda self, x: -(x > 0), RuntimeError),
        (lambda self, x: F.softshrink(x.sin(), -1.0), RuntimeError),
        (lambda self, x: F.hardtanh(x, 2.0, 1.0), ValueError),
    ],
)
@pytest.mark.parametrize("is_later", [False, True], ids=["first call", "later call"])
def test_an_error_is_the_stock_one(body, error, is_later):
    stock, x = Leaf(lambda self, x: F.softshrink(x.sin(), 1.0)), torch.randn(8, 4)
    model = patched_copy(stock)
    if is_later:
        results(model, x)
    messages = []
    for module in (model, stock):
        module.body = body
        with pytest.raises(error) as caught:
            results(module, x)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("act", [nn.PReLU(), nn.PReLU(4), nn.Softplus(), Leaf(swish)], ids=str)
def test_autocast_gives_the_stock_dtype(act, recompute):
    model, x = patched_copy(nn.Sequential(act), recompute=recompute), torch.randn(80, 4)
    for is_mixed in (False, True, False):
        with torch.autocast("cpu", enabled=is_mixed):
            torch.testing.assert_close(model(x.requires_grad_()), act(x))


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_older_backward_hook_sees_the_stock_node(is_global, recompute):
    def guided(module, grad_input, grad_output):
        return tuple(each.clamp(min=0) for each in grad_input) if type(module) is Leaf else None

    def saliency(model):
        results(model, x)
        register = nn.modules.module.register_module_backward_hook
        with (register if is_global else model[1].register_backward_hook)(guided):
            return results(model, x)

    act = Leaf(lambda self, x: x * torch.sigmoid(x))
    stock, x = nn.Sequential(nn.Linear(4, 4), act, nn.Linear(4, 1)), torch.randn(80, 4)
    try:
        assert_matches(saliency(patched_copy(stock, recompute=recompute)), saliency(stock))
    finally:
        nn.modules.module._global_is_full_backward_hook = None


COPIES = {
    "copy": lambda attributes: attributes.copy(),
    "dict": dict,
    "copy.copy": copy.copy,
    "unpacked": lambda attributes: {**attributes},
    "items": lambda attributes: dict(attributes.items()),
    "by key": lambda attributes: {key: attributes[key] for key in attributes},
    "union": lambda attributes: {} | attributes,
    "union from the left": lambda attributes: attributes | {},
}


def clone_module(module, copy_attributes):
    clone = module.__new__(type(module))
    clone.__dict__ = copy_attributes(vars(module))
    clone._parameters = {name: each.clone() for name, each in module._parameters.items()}
    clone._modules = {k: clone_module(m, copy_attributes) for k, m in module._modules.items()}
    return clone


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("act", [nn.GELU(), nn.PReLU()], ids=str)
def test_a_clone_of_the_attributes_runs_its_own_weights(how, act):
    def meta_gradients(model):
        clone = clone_module(model, COPIES[how])
        before = F.mse_loss(clone(x), x.sin())
        for module in clone.children():
            for name, weight in module._parameters.items():
                (gradient,) = torch.autograd.grad(before, weight, create_graph=True)
                module._parameters[name] = weight - 0.05 * gradient
        after = F.mse_loss(clone.forward(x), x.sin())
        assert after < 0.9 * before
        return [after.detach(), *torch.autograd.grad(after, list(model.parameters()))]

    stock, x = nn.Sequential(nn.Linear(1, 16), act, nn.Linear(16, 1)), torch.randn(64, 1)
    model = patched_copy(stock, recompute=True)
    assert_matches(meta_gradients(model), meta_gradients(stock))
    assert kernel_inputs(model(x))
