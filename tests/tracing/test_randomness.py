"""A definition that draws random numbers is refused, since a kernel would keep one draw."""

import itertools
import random
import threading
from random import gauss

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import nonlin

rng, own_random, generator = np.random.default_rng(0), random.Random(0), torch.Generator()
counter = itertools.count()


@pytest.fixture(autouse=True)
def _seed_the_others():
    random.seed(0)
    np.random.seed(0)


def coin():
    return np.random.rand() < 0.2


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        (lambda x: x + torch.randn(()), "torch.randn"),
        (lambda x: -x if torch.rand(()) < 1e-9 else x, "torch.rand"),
        (lambda x: x * torch.randint(2, (), generator=generator), "torch.randint"),
        (lambda x: x + torch.empty(()).uniform_(), "torch.uniform_"),
        (lambda x: x + torch.distributions.Normal(0.0, 1.0).sample(), "torch.normal"),
        (lambda x: x + torch.randn_like(x), "randn_like"),
        (lambda x: F.dropout(x), "dropout"),
        (lambda x: x.bernoulli(), "bernoulli"),
        (lambda x: x + np.random.normal(), "np.random.normal"),
        (lambda x: x + rng.uniform(), "rng.uniform"),
        (lambda x: -x if rng.random() < 0.1 else x, "rng.random"),
        (lambda x: x + np.random.default_rng().normal(), "np.random"),
        (lambda x: -x if coin() else x, "np.random"),
        (lambda x: x + random.random(), "random.random"),
        (lambda x: x * random.choice([1, 1, 1, 2]), "random.choice"),
        (lambda x: x + gauss(0, 1), "gauss"),
        (lambda x: x * own_random.randint(0, 1), "own_random.randint"),
        (lambda x: x + random.SystemRandom().random(), "random"),
        (lambda x: x + next(counter), "changes"),
    ],
)
def test_it_is_refused_by_name(formula, name):
    with pytest.raises((TypeError, AttributeError), match=rf"\b{name}\b"):
        nonlin.activation(formula)(1.0)


def test_so_is_a_derivative_that_draws():
    noisy = nonlin.activation(lambda x: x)
    noisy.derivative(lambda x: random.random())
    with pytest.raises(TypeError, match=r"random\.random"):
        noisy.backward(1.0, 1.0)


def seeds_pytorch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return torch.rand(())


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(3).normal(),
        lambda: random.Random(3).random(),
        lambda: torch.rand((), generator=torch.Generator().manual_seed(3)),
        lambda: np.random.seed(3) or np.random.rand(),
        seeds_pytorch,
    ],
)
def test_a_draw_from_a_generator_that_it_seeds_is_a_constant(draw):
    assert nonlin.activation(lambda x: x + draw())(0.0) == float(draw())


def test_another_threads_draws_do_not_count():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()), rng.random()

    def formula(x):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return x + np.random.default_rng(0).integers(2, 3)

    assert nonlin.activation(formula)(1.0) == 3
