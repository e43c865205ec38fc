import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv.adapters.model import ModelAdapter
from tests.adapters.linear_problem import assert_attack_is_exact, build_problem

MULTICLASS_ENDINGS = {
    "softmax": lambda z: z.softmax(1),
    "keyword": lambda z: torch.softmax(input=z, dim=1),
    "log_softmax": lambda z: z.log_softmax(1),
    "log": lambda z: z.softmax(1).log(),
    "log_with_epsilon": lambda z: torch.log(F.softmax(z, 1) + 1e-8),
    "clamped": lambda z: z.softmax(1).clamp(1e-3, 1 - 1e-3),
    "clamped_log_softmax": lambda z: z.log_softmax(1).clamp(min=-5),
    "renormalized": lambda z: (p := z.softmax(1).clamp_min(1e-4)) / p.sum(1, keepdim=True),
    "smoothed": lambda z: 0.9 * z.softmax(1) + 0.05,
    "percent": lambda z: z.softmax(1).mul_(100),
    "rounded": lambda z: (z.softmax(1) * 1000).round() / 1000,
    "half": lambda z: z.softmax(1).half(),
    "exp_of_log_softmax": lambda z: z.log_softmax(1).exp(),
    "double_softmax": lambda z: z.softmax(1).softmax(1),
    "hand_written": lambda z: (e := (z - z.amax(1, keepdim=True)).exp()) / e.sum(1, keepdim=True),
    "permuted": lambda z: z.flip(1).softmax(1)[:, [1, 0]],
    "ensemble": lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2,
    "stacked_ensemble": lambda z: torch.stack([z.softmax(1), (2 * z).softmax(1)]).mean(0).log(),
    "superclasses": lambda z: z.repeat(1, 2).softmax(1) @ torch.eye(2).repeat(2, 1),
    "two_columns": lambda z: torch.cat([1 - (p := (z[:, 1:] - z[:, :1]).sigmoid()), p], 1),
    "tanh": lambda z: (z - z.mean(1, keepdim=True)).tanh(),
}
BINARY_ENDINGS = {
    "sigmoid": lambda z: z.sigmoid(),
    "in_place": lambda z: z.clone().sigmoid_(),
    "in_place_statement": lambda z: [result := z.clone(), result.sigmoid_()][0],
    "maximum_instance": lambda z: torch.cat([z, z - 1], 1).sigmoid().max(1).values,
    "weighted_ensemble": lambda z: torch.cat([z, 2 * z], 1).sigmoid() @ torch.tensor([0.25, 0.75]),
    "squeezed": lambda z: torch.sigmoid(z).squeeze(),
    "hand_written": lambda z: 1 / (1 + torch.exp(-z)),
    "hand_written_tanh": lambda z: 0.5 * (1 + torch.tanh(z / 2)),
    "complement": lambda z: 1 - (-z).sigmoid(),
    "clamped": lambda z: z.sigmoid().clamp(0.01, 0.99),
    "hard_sigmoid": lambda z: F.hardsigmoid(z),
    "log_sigmoid": lambda z: F.logsigmoid(z),
    "log": lambda z: (z.sigmoid() + 1e-9).log(),
    "negative_softplus": lambda z: -F.softplus(-z),
    "percent": lambda z: 100 * z.sigmoid(),
    "centered": lambda z: z.sigmoid() - 0.5,
    "tanh": lambda z: z.tanh(),
    "softmax_column": lambda z: torch.cat([-z / 2, z / 2], 1).softmax(1)[:, 1],
    "log_softmax_column": lambda z: torch.cat([-z / 2, z / 2], 1).log_softmax(1)[:, 1],
    "ensemble": lambda z: torch.stack([z.sigmoid(), (2 * z).sigmoid()]).mean(0),
}


def bind(forward, x, y, **options):
    return ModelAdapter(nn.Sequential(), forward, check_gradient=False, **options).bind((x, y))


@pytest.mark.parametrize("ending", MULTICLASS_ENDINGS.values(), ids=MULTICLASS_ENDINGS)
def test_saturated_multiclass_output_does_not_weaken_attack(ending):
    layer, x, y = build_problem()
    assert_attack_is_exact(lambda x: ending(1e4 * layer(x)), layer, x, y)


@pytest.mark.parametrize("ending", BINARY_ENDINGS.values(), ids=BINARY_ENDINGS)
def test_saturated_binary_output_does_not_weaken_attack(ending):
    layer, x, y = build_problem(1)
    assert_attack_is_exact(lambda x: ending(1e4 * layer(x)), layer, x, y)


@pytest.mark.parametrize("ending", BINARY_ENDINGS.values(), ids=BINARY_ENDINGS)
@pytest.mark.parametrize("sign", [-1, 1])
def test_binary_threshold_is_found_from_one_class_only(ending, sign):
    layer, x, y = build_problem(1)
    x = x[(sign * y).argsort()]
    assert torch.equal(bind(lambda x: ending(layer(x)), x, y).eval_logits() > 0, layer(x) > 0)


@pytest.mark.parametrize("name", ["sigmoid", "hand_written", "hand_written_tanh", "log_sigmoid", "softmax_column"])
def test_recovered_binary_logit_has_original_value(name):
    layer, x, y = build_problem(1)
    torch.testing.assert_close(bind(lambda x: BINARY_ENDINGS[name](layer(x)), x, y).eval_logits(), layer(x))


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: torch.from_numpy(1 / (1 + np.exp(-z.numpy()))),
        lambda z: (z + 0.5).clamp(0, 1),
        lambda z: 0.5 * (1 + torch.erf(z)),
        lambda z: (0.5 * (1 + torch.erf(z))).log(),
        lambda z: (z > 0).float(),
        lambda z: 0.5 + 0.5 * z / (1 + z.abs()),
    ],
    ids=["numpy", "clamp", "probit", "log_probit", "threshold", "softsign"],
)
def test_untracked_probabilities_are_recognized_by_range(ending):
    layer, x, y = build_problem(1)
    assert torch.equal(bind(lambda x: ending(layer(x)), x, y).eval_logits() > 0, layer(x) > 0)


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z.softmax(1) * torch.tensor([1.0, 5.0, 0.2]),
        lambda z: z.softmax(1).round(decimals=1),
        lambda z: (z.softmax(1) + (-3 * z).roll(1, 1).softmax(1)) / 2,
        lambda z: (100 * z).sigmoid(),
    ],
    ids=["prior", "ties", "ensemble", "saturated_sigmoids"],
)
def test_recovered_logits_keep_predictions_that_post_processing_changes(ending):
    layer, x, y = build_problem(3)
    x = 0.5 + (x - 0.5) / 5
    expected = ending(layer(x)).argmax(1)
    assert not torch.equal(expected, layer(x).argmax(1))
    assert torch.equal(bind(lambda x: ending(layer(x)), x, y).eval_logits().argmax(1), expected)


def test_logits_in_unit_interval_stay_logits():
    _, x, y = build_problem()
    model = nn.Sequential(nn.Linear(20, 1), nn.Sigmoid(), nn.Linear(1, 1))
    model[-1].weight.data.fill_(0.5)
    model[-1].bias.data.fill_(0.1)
    assert torch.equal(bind(lambda x: model(x) / 2, x, y).eval_logits(), model(x) / 2)


def test_logits_that_sum_to_one_stay_logits():
    x = torch.tensor([[0.9, 0.1], [0.3, 0.7]])
    assert torch.equal(bind(lambda x: x, x, torch.tensor([0, 1])).eval_logits(), x)


def test_gated_logits_stay_logits():
    layer, x, y = build_problem(1)
    assert not bind(lambda x: layer(x) * x[:, :1].sigmoid(), x, y).info.outputs_probabilities


def test_regression_outputs_are_not_converted():
    layer, x, _ = build_problem(1)
    bound = bind(lambda x: layer(x).sigmoid(), x, torch.rand(48), task="regression")
    assert torch.equal(bound.eval_logits(), layer(x).sigmoid())


def test_model_may_return_logits_in_training_mode_only():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x) if self.training else self[0](x).softmax(1)

    layer, x, y = build_problem()
    bound = ModelAdapter(Model(layer)).bind((x, y))
    assert torch.equal(bound.logits(x), layer(x))
    assert torch.equal(bound.eval_logits(), layer(x))


def test_dense_probabilities_are_converted_to_logits():
    convolution = nn.Conv2d(2, 3, 1)
    x = torch.rand(5, 2, 4, 6)
    masks = torch.randint(2, (5, 4, 6))
    assert torch.equal(bind(lambda x: convolution(x).softmax(1), x, masks).eval_logits(), convolution(x))
    logits = bind(lambda x: convolution(x)[:, :1].sigmoid(), x, masks).eval_logits()
    assert torch.equal(logits.diff(dim=1), convolution(x)[:, :1])
