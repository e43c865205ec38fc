import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import PGD, Linf
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.utils.rng import private_rng
from tests.helpers import generate_images

X, Y = generate_images(shape=(8,))
RANDOM_FUNCTIONS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(9, x.shape),
    "randint_range": lambda x: torch.randint(3, 9, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 3, 9),
    "randperm": lambda x: torch.randperm(20),
    "normal": lambda x: torch.normal(x, 1.0),
    "uniform_": lambda x: x.clone().uniform_(),
    "bernoulli": torch.bernoulli,
    "poisson": torch.poisson,
    "multinomial": lambda x: torch.multinomial(x, 2),
    "dropout": F.dropout,
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "beta": lambda x: torch.distributions.Beta(x + 1, 2.0).sample(),
}


def run_in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize("draw", RANDOM_FUNCTIONS.values(), ids=RANDOM_FUNCTIONS)
def test_private_rng_depends_only_on_key(draw):
    def draw_twice(key):
        with private_rng(key):
            return torch.stack([draw(X), draw(X)])

    state = torch.get_rng_state()
    result = draw_twice(0)
    assert torch.equal(result, draw_twice(0))
    assert not torch.equal(result, draw_twice(1))
    assert not torch.equal(*result)
    assert torch.equal(torch.get_rng_state(), state)


def test_private_rng_keeps_explicit_generator():
    expected = torch.rand(4, generator=torch.Generator().manual_seed(1))
    with private_rng(0):
        assert torch.equal(torch.rand(4, generator=torch.Generator().manual_seed(1)), expected)


@pytest.mark.filterwarnings("ignore::lightning_adv.adapters.diagnostics.RandomModelWarning")
@pytest.mark.parametrize("noise", [lambda x: 0, torch.randn_like], ids=["deterministic", "random"])
def test_attack_neither_rewinds_nor_advances_another_threads_draws(noise):
    layer = nn.Linear(8, 3)
    draws = []

    def forward(x):
        run_in_thread(lambda: draws.append(torch.rand(())))
        return layer(x + noise(x))

    torch.manual_seed(3)
    PGD(steps=2).perturb(forward, X, Y, Linf(0.1))
    draws.append(torch.rand(()))
    torch.manual_seed(3)
    assert draws == [torch.rand(()) for _ in draws]


def test_model_that_seeds_itself_stays_deterministic():
    def forward(x):
        torch.manual_seed(7)
        return x @ torch.randn(8, 3)

    expected = forward(X)
    state = torch.manual_seed(1).get_state()
    assert torch.equal(ModelAdapter(nn.Sequential(), forward).bind((X, Y)).eval_logits(), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_lazy_initialization_does_not_make_model_random():
    assert not ModelAdapter(nn.LazyLinear(3)).bind((X, Y)).info.draws_random_numbers
