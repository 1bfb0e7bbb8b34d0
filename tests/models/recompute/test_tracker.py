"""Recomputation frees outputs, keeps every bit, and is never silently wrong."""

import gc

import pytest
import torch
from support.models import (
    HIDDEN,
    WIDTH,
    GatedMLP,
    assert_identical,
    batch,
    held,
    loss_of,
    mlp,
    patched_copy,
    step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from nonlin.tools.bench.allocator import held_after
from nonlin.utils.locks import without_collection

OUTPUT_BYTES = 32 * HIDDEN * 4


class Block(nn.Module):
    """Runs `body(self, h)` on the result of its first layer."""

    def __init__(self, body, act=None):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.act, self.body = act or nn.GELU(), body

    def forward(self, x):
        return self.body(self, self.first(x))

    def rest(self, h):
        return self.last(self.act(h))


def pair(model):
    return patched_copy(model), patched_copy(model, recompute=True)


def saving(model, x):
    """The bytes that recomputation frees, once it is seen to change no bit."""
    plain, recomputing = pair(model)
    assert_identical(step(recomputing, x), step(plain, x))
    return held(plain, x) - held(recomputing, x)


def change_output(self, h):
    return self.last(self.act(h).mul_(2))


def change_output_unseen(self, h):
    y = self.act(h)
    with torch.no_grad():
        y[:, ::2] = 1
    return self.last(y)


def replace_output_data(self, h):
    y = self.act(h)
    y.data = y.data.round()
    return self.last(y)


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        (mlp(nn.GELU()), 1),
        (mlp(nn.Hardswish(inplace=True)), 1),
        (mlp(nn.Tanhshrink()), 1),
        (GatedMLP(), 1),
        (nn.Sequential(mlp(nn.ELU(0.5)), GatedMLP(nn.GELU()), mlp(nn.Mish())), 3),
        (mlp(nn.ReLU6()), 0),
        (mlp(nn.PReLU()), 1),
        (Block(lambda self, h: self.last(self.act(self.act(h)))), 2),
        (Block(lambda self, h: self.act(h)[3:, 1::2].T.square().sum(0).log1p()), 1),
        (Block(lambda self, h: self.last(self.act(h.T).T)), 1),
        (Block(lambda self, h: self.last(self.act(h.view(4, 8, -1)))), 1),
        (Block(lambda self, h: self.last(y := self.act(h)) + self.last(y * y)), 2),
        (Block(lambda self, h: self.last(self.act(h[1:])), nn.SiLU(inplace=True)), 0),
        (Block(change_output), 1),
        (Block(change_output_unseen), 0),
        (Block(replace_output_data), 0),
    ],
)
def test_outputs_are_freed_and_no_bit_changes(model, outputs):
    assert 0 <= outputs * OUTPUT_BYTES - saving(model, batch()) <= 4  # a copy of PReLU's weight


def test_an_output_is_freed_before_the_forward_pass_ends():
    def body(self, h):
        y = self.act(h)
        with torch._C.DisableTorchFunction():  # a tensor that shows its storage is kept
            storage = torch.multiprocessing.reductions.StorageWeakRef(y.untyped_storage())
        y = self.act(self.first(self.last(y)))
        return y, storage.expired()

    assert [model(batch())[1] for model in pair(Block(body))] == [False, True]


def test_a_root_without_a_forward_passes_the_job_to_its_children():
    plain, recomputing = pair(nn.ModuleDict({"net": mlp(nn.GELU())}))
    assert held(plain.net, batch()) - held(recomputing.net, batch()) == OUTPUT_BYTES


def test_under_autocast():
    plain, recomputing = pair(GatedMLP())
    x, results = batch(), []
    for model in (plain, recomputing):
        loss, size = held_after(torch.autocast("cpu")(lambda model=model: loss_of(model, x)))
        results.append((size, torch.autograd.grad(loss, list(model.parameters()))))
    assert results[0][0] - results[1][0] == OUTPUT_BYTES // 2
    assert_identical(results[1][1], results[0][1])


def test_retain_graph_and_double_backward():
    def gradients(model):
        loss, parameters = loss_of(model, x), list(model.parameters())
        first = torch.autograd.grad(loss, parameters, retain_graph=True)
        again = torch.autograd.grad(loss, parameters, create_graph=True)
        return [
            *first,
            *again,
            *torch.autograd.grad(sum(g.square().sum() for g in again), parameters),
        ]

    x = batch()
    assert_identical(*map(gradients, pair(nn.Sequential(GatedMLP(), mlp(nn.GELU())))))


def test_a_second_head_can_run_backward_after_the_first():
    def gradients(model):
        one, two = model(x)
        one.backward()
        return torch.autograd.grad(two, model.last.weight)

    x, model = batch(), Block(lambda self, h: ((y := self.act(h)).sum(), self.last(y).sum()))
    assert_identical(*map(gradients, pair(model)))


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_a_later_change_to_what_backward_needs_raises(changed):
    model = patched_copy(Block(lambda self, h: (h, self.rest(h))), recompute=True)
    h, y = model(batch())
    with torch.no_grad():
        (h if changed == "input" else model.last.weight).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), model.last.weight if changed == "input" else h)


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "output"])
def test_a_change_during_forward_raises_as_it_does_without(changed):
    def body(self, h):
        y = self.act(h)
        result = self.last(y)
        (h, y)[changed].add_(1)
        return result

    for model in pair(Block(body)):
        loss = loss_of(model, batch())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_users_saved_tensor_hooks_see_what_they_saw_before():
    def run(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.append(t.shape) or t.detach().clone(), lambda t: t
        ):
            return step(model, x), shapes

    x = batch()
    (expected, seen_before), (found, seen) = map(run, pair(mlp(nn.GELU())))
    assert seen == seen_before
    assert_identical(found, expected)


def test_a_users_hooks_inside_the_model_are_left_in_charge():
    def body(self, h):
        y = self.act(h)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: 2 * t):
            return self.last(y)

    assert saving(Block(body), batch()) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    inner = Block(lambda self, h: checkpoint(self.rest, h, use_reentrant=reentrant))
    assert saving(inner, batch()) == 0

    def around(model):
        x = leaf.clone().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
        return [x.grad, *(each.grad for each in model.parameters())]

    leaf = batch()
    assert_identical(*map(around, pair(GatedMLP())))


def test_torch_func_around_the_model_and_inside_it():
    def per_sample(model):
        return [torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)]

    x = batch()
    assert_identical(*map(per_sample, pair(GatedMLP())))
    force = Block(lambda self, h: torch.func.grad(lambda t: self.rest(t).sin().sum())(h))
    assert saving(force, x) == 0


def test_backward_inside_the_forward_pass():
    def body(self, h):
        (slope,) = torch.autograd.grad(self.rest(h).sum(), h)
        return self.rest(h + slope)

    assert saving(Block(body), batch()) == OUTPUT_BYTES


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_nothing_behind(error):
    def body(self, h):
        self.rest(h)
        raise error

    with pytest.raises(error):
        patched_copy(Block(body), recompute=True)(batch())
    assert saving(nn.Sequential(GatedMLP(), GatedMLP()), batch()) == 2 * OUTPUT_BYTES


@pytest.mark.parametrize("backward", [True, False], ids=["trained", "abandoned"])
def test_a_thousand_steps_leak_nothing(backward):
    def run(count):
        for _ in range(count):
            loss = model(x).sum()
            if backward:
                loss.backward()

    model = patched_copy(nn.Sequential(GatedMLP(), mlp(nn.GELU())), recompute=True)
    x = batch(2)
    run(5)
    with without_collection():  # a cycle would count as a leak
        before = len(gc.get_objects())
        run(1000)
        assert len(gc.get_objects()) - before < 100
        assert held_after(lambda: run(10))[1] == 0


def test_a_kept_loss_holds_no_activation_after_backward():
    def loss_only(model):
        loss = loss_of(model, x)
        loss.backward()
        model.zero_grad()
        return loss

    model, x = patched_copy(GatedMLP(), recompute=True), batch()
    assert held_after(lambda: loss_only(model))[1] == 4
