import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import OptimizeResult, linprog
from torch import nn
from torch.nn import functional as F

from benchmarks.evaluation.cases import build_strided_cnn, load_published_weights, read_mnist
from lightning_adv import L2, PGD, Linf
from lightning_adv.attacks import FMN
from lightning_adv.certificates import UnsupportedModel, program, verify
from lightning_adv.certificates.bounds import ReducedNetwork
from lightning_adv.certificates.network import Network
from lightning_adv.certificates.tracing import trace
from lightning_adv.certificates.validation import bind_batch, create_adapter
from tests.helpers import assert_same_weights, build_conv_net, build_loader, copy_state_dict, generate_images


class Function(nn.Module):
    """A module whose forward pass is `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def build_mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight)
    return nn.Sequential(*layers)


def label_with_predictions(model, x):
    return x, model.eval()(x).argmax(1)


def get_statuses(report):
    return [verdict.status for verdict in report.verdicts]


def assert_confirmed(report, model, x, y, eps):
    points = torch.stack([verdict.counterexample for verdict in report.verdicts if verdict.status == "counterexample"])
    assert ((points - x[report.broken]).abs() <= eps).all()
    assert 0 <= points.min() <= points.max() <= 1
    assert (model(points).argmax(1) != y[report.broken]).all()


def compute_worst_margin(model, x, label, eps):
    """Return the largest margin over all activation patterns, on each of which it is a linear program."""
    layers = [(layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy()) for layer in model[::2]]
    box = list(zip((x - eps).clamp_min(0).tolist(), (x + eps).clamp_max(1).tolist(), strict=True))
    worst = -math.inf
    for pattern in itertools.product(*(itertools.product((-1, 1), repeat=len(bias)) for _, bias in layers[:-1])):
        matrix, offset, rows, limits = np.eye(len(x)), np.zeros(len(x)), [], []
        for (weight, bias), signs in zip(layers, map(np.array, pattern), strict=False):
            matrix, offset = weight @ matrix, weight @ offset + bias
            rows, limits = [*rows, *-signs[:, None] * matrix], [*limits, *signs * offset]
            matrix, offset = matrix * (signs > 0)[:, None], offset * (signs > 0)
        margin_weights, shift = (values[1 - label] - values[label] for values in layers[-1])
        if (best := linprog(-margin_weights @ matrix, rows, limits, bounds=box)).status == 0:
            worst = max(worst, margin_weights @ offset + shift - best.fun)
    return worst


@pytest.mark.parametrize("seed", range(4))
def test_verdict_changes_at_brute_force_worst_margin(seed):
    torch.manual_seed(seed)
    model = build_mlp(3, 3, 3, 2)
    x = torch.rand(1, 3)
    y = torch.tensor([0])
    model[0].bias.data = -model[0].weight.data @ x[0] + torch.randn(3) / 10
    model[2].bias.data = -model[2].weight.data @ model[:2](x)[0].detach() + torch.randn(3) / 10
    model[-1].bias.data[1] -= compute_worst_margin(model, x[0], 0, 0.3) + 1e-3
    assert get_statuses(verify(model, (x, y), Linf(0.3), attack=None)) == ["robust"]
    model[-1].bias.data[1] += 2e-3
    assert_confirmed(verify(model, (x, y), Linf(0.3), attack=None), model, x, y, 0.3)


@pytest.mark.parametrize("per", ["feature", "example"])
def test_linear_model_matches_closed_form_with_normalization_bounds_and_tensor_eps(per):
    mean = torch.tensor([0.5, 0.1, 0.3, 0.7])
    std = torch.tensor([0.1, 2.0, 0.5, 0.3])
    raw = torch.rand(30, 4)
    eps = torch.tensor([0.05, 0.5, 0.0, 0.2]) if per == "feature" else torch.rand(30, 1) / 4
    model = build_mlp(4, 3)
    x, y = label_with_predictions(model, (raw - mean) / std)
    weight, bias = (values[None] - values[y, None] for values in (model[0].weight, model[0].bias))
    low, high = ((((raw + delta).clamp(0, 1) - mean) / std)[:, None] for delta in (-eps, eps))
    robust = (torch.maximum(weight * low, weight * high).sum(2) + bias <= 0).all(1)
    report = verify(model, (x, y), Linf(eps, mean=mean, std=std), attack=None)
    assert 3 < robust.sum() < 27
    assert report.robust.tolist() == robust.tolist() == (~report.broken).tolist()
    points = torch.stack([verdict.counterexample for verdict in report.verdicts if verdict.step == "solver"])
    assert ((points * std + mean - raw[~robust]).abs() <= eps.expand(30, 4)[~robust] + 1e-6).all()


def test_per_example_and_per_feature_radii_apply_to_large_batch():
    x, y = torch.tensor([[0.6, 0.4]]).repeat(258, 1), torch.zeros(258)
    y[1:-1] = 1
    report = verify(nn.ReLU(), (x, y), Linf(torch.linspace(0.2, 0, 258)))
    assert report.robust.tolist() == [False] * 257 + [True]
    assert verify(nn.ReLU(), (x, y), Linf([0.15, 0])).robust.nonzero().tolist() == [[0], [257]]


@pytest.mark.parametrize(("outputs", "activation"), [(1, nn.Identity()), (1, nn.Sigmoid()), (3, nn.Identity())])
def test_binary_and_multilabel_models_match_closed_form(outputs, activation):
    linear, x = nn.Linear(4, outputs), torch.randn(20, 4)
    data = x, (linear(x) > 0).float()
    report = verify(nn.Sequential(linear, activation), data, Linf(0.2, None), task="multilabel")
    robust = (linear(x).abs() > 0.2 * linear.weight.abs().sum(1)).all(1)
    assert 0 < robust.sum() < 20
    assert report.robust.tolist() == robust.tolist() == (~report.broken).tolist()


def test_attacks_fail_on_verified_examples():
    model = build_mlp(6, 10, 10, 3)
    x, y = label_with_predictions(model, torch.rand(24, 6))
    report = verify(model, build_loader(x, y), Linf(0.12), attack=None)
    assert {("robust", "bounds"), ("robust", "solver"), ("counterexample", "solver")} == {
        v[:2] for v in report.verdicts
    }
    assert_confirmed(report, model, x, y, 0.12)
    for attack in (PGD(steps=30), FMN(steps=30)):
        is_correct = model(attack.perturb(model, x, y, Linf(0.12), objective="margin")).argmax(1) == y
        assert is_correct[report.robust].all()
        assert not is_correct.all()
    assert verify(model, (x, y), Linf(0.12)).robust.tolist() == report.robust.tolist()
    assert f"exactly {report.robust.float().mean():.2%}" in repr(report)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_solver_finds_narrow_peak_without_gradient_at_any_scale(scale):
    def compute_peak_logits(x):
        height = F.relu(1 - 1000 * (x - 0.5371).abs().sum(1))
        return scale * torch.stack([0.5 + 0 * height, height], 1)

    model = Function(compute_peak_logits)
    x = torch.tensor([[0.5, 0.5], [0.3, 0.5]])
    y = torch.tensor([0, 0])
    report = verify(model, (x, y), Linf(0.1))
    assert [verdict.status for verdict in report.verdicts] == ["counterexample", "robust"]
    assert report.verdicts[0].step == "solver"
    assert_confirmed(report, model, x, y, 0.1)


def build_batch_norm(cls, channels):
    norm = cls(channels)
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


def build_hooked_layers():
    layer = nn.Conv2d(2, 2, 3)
    layer.register_forward_hook(lambda module, inputs, output: 1 - 3 * output.relu())
    return [layer]


HIDDEN_LAYERS = {
    "convolutions": lambda: [nn.Conv2d(2, 4, (3, 2), 2, 2, 2, groups=2), nn.ReLU(True), nn.ConvTranspose2d(4, 1, 2, 2)],
    "padding": lambda: [nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), nn.ConstantPad2d(1, 0.3)],
    "one dimension": lambda: [nn.Flatten(2), nn.Conv1d(2, 3, 5), build_batch_norm(nn.BatchNorm1d, 3), nn.MaxPool1d(3)],
    "norm and dropout": lambda: [build_batch_norm(nn.BatchNorm2d, 2), nn.Dropout(), nn.LeakyReLU(0.2)],
    "max-pools": lambda: [nn.Conv2d(2, 2, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool2d(3)],
    "means": lambda: [nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(3), nn.AdaptiveAvgPool2d(1)],
    "clips": lambda: [
        Function(lambda x: F.relu6(16 * x - 4) + F.hardtanh(4 * x - 2) + x.clamp(max=0.4).clamp_min(0.2))
    ],
    "residual": lambda: [Function(lambda x, conv: conv((x - 0.5) / 0.2).relu_().add_(x), nn.Conv2d(2, 2, 3, 1, 1))],
    "branches": lambda: [Function(lambda x: torch.cat([x.mT.flip(1)[..., ::2], (0.5 - x).relu().amax(3, True)], 3))],
    "hook": build_hooked_layers,
    "weight norm": lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))],
}


@pytest.mark.parametrize("name", HIDDEN_LAYERS)
def test_traced_network_matches_model_and_bounds_hold(name):
    layers, (x, _) = nn.Sequential(*HIDDEN_LAYERS[name](), nn.Flatten()).eval(), generate_images(1)
    model = nn.Sequential(layers, nn.Linear(layers(x).shape[1], 3)).eval()
    with torch.no_grad():
        network = Network(trace(bind_batch(create_adapter(model), (x, torch.tensor([0])))))
        random_inputs = torch.randn(50, *x.shape[1:])
        corners = x + 0.1 * torch.randn(500, *x.shape[1:]).sign()
        np.testing.assert_allclose(network(random_inputs.flatten(1).double().numpy()), model(random_inputs), atol=1e-5)
        center = x.flatten().double().numpy()
        reduced = ReducedNetwork(network, center - 0.1, center + 0.1, math.inf, 0)
        assert (model(corners).numpy() <= reduced.compute_upper_bound(reduced.logits) + 1e-5).all()
        assert (-model(corners).numpy() <= reduced.compute_upper_bound(reduced.logits * -1.0) + 1e-5).all()


@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_final_softmax_does_not_change_verdicts(activation):
    model = build_mlp(4, 6, 3)
    data = label_with_predictions(model, torch.rand(8, 4))
    report = verify(nn.Sequential(model, activation), data, Linf(0.2))
    assert get_statuses(report) == get_statuses(verify(model, data, Linf(0.2)))
    assert 0 < report.verified_accuracy < 1


def modify_through_view(x):
    x = x + 0
    x[:, :2].relu_()
    return x


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GELU(), "GELU '1'.*gelu"),
        (nn.Tanh(), "Tanh '1'"),
        (nn.LayerNorm(4), "LayerNorm '1'"),
        (nn.Sigmoid(), "Sigmoid or Softmax"),
        (Function(lambda x: x * x), "Function '1'.*mul in a way"),
        (Function(lambda x: torch.ones(4) / x), "div in a way"),
        (Function(lambda x: x.div(0.01, rounding_mode="floor")), "div in a way"),
        (Function(lambda x: x if x.sum() < 100 else -x), "applies lt"),
        (Function(lambda x: x if x.tolist()[0][0] < 100 else -x), "tolist"),
        (Function(lambda x: x + 0 * torch.tensor(x.detach().numpy())), "numpy"),
        (Function(lambda x: x + 1e-9 * torch.randn(4)), "random numbers"),
        (Function(lambda x: x.half().float()), "float16"),
        (Function(lambda x: x - x.mean(0)), "rest of the batch"),
        (Function(modify_through_view), "in place"),
    ],
)
def test_unsupported_operation_is_named(layer, message):
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3))
    with pytest.raises(UnsupportedModel, match=message):
        verify(model, generate_images(6, shape=(4,)), Linf(0.1))


def test_other_batch_entry_is_not_treated_as_constant():
    x, y = generate_images(4, shape=(3,))
    with pytest.raises(UnsupportedModel, match="another entry"):
        verify(nn.ReLU(), (x, y, torch.ones(4, 3)), Linf(0.1), forward=lambda model, batch: model(batch[0] * batch[2]))


def test_large_network_is_rejected():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(UnsupportedModel, match="21,632 values"):
        verify(model, generate_images(2, shape=(1, 28, 28)), Linf(0.1))


def test_timeout_and_tie_are_not_robust():
    model = build_mlp(6, 10, 10, 3)
    report = verify(model, label_with_predictions(model, torch.rand(2, 6)), Linf(0.5), time_limit=1e-9)
    assert get_statuses(report) == ["out of time"] * 2
    assert "between 0.00% and 100.00%" in repr(report)
    tie = torch.tensor([[0.75, 0.25]]), torch.tensor([0])
    assert get_statuses(verify(nn.Identity(), tie, Linf(0.25))) == ["borderline"]


def test_zero_radius_gives_clean_accuracy_and_model_is_unchanged():
    model = build_conv_net(dropout=0.5)
    x, y = generate_images(8)
    before = copy_state_dict(model)
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        report = verify(model, (x, y), Linf(0))
        attacked = verify(model, (x, y), Linf(0.3))
    assert "attack" in {verdict.step for verdict in attacked.verdicts}
    assert model.training
    assert torch.equal(rng_state, torch.get_rng_state())
    assert_same_weights(before, model, atol=0)
    assert report.robust.tolist() == (model.eval()(x).argmax(1) == y).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": []}, "empty|0 batches"),
        ({"data": (torch.rand(0, 3), torch.zeros(0))}, "batch is empty"),
        ({"data": (torch.rand(2, 3), torch.tensor([0, 3]))}, "abel 3"),
        ({"data": (torch.rand(2, 3) - 2, torch.tensor([0, 1]))}, "outside the threat's bounds"),
        ({"model": Function(lambda x: x * torch.tensor([1, math.nan, 1]))}, "NaN logit"),
        ({"model": Function(lambda x: x + torch.tensor([math.inf, 0, 0]))}, "infinite logit"),
        ({"model": nn.BatchNorm1d(3, track_running_stats=False)}, "no running statistics"),
        ({"threat": L2(0.1)}, "requires a Linf threat"),
        ({"time_limit": 0}, "time_limit"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        verify(**{"model": nn.ReLU(), "data": generate_images(4, shape=(3,)), "threat": Linf(0.1)} | change)


def test_published_model_is_fully_decided(data_dir):
    model = load_published_weights(build_strided_cnn(), data_dir, "mnist-certified")
    x, y = (column[230:260] for column in read_mnist(data_dir))
    report = verify(model, (x, y), Linf(0.1))
    assert ("robust", "solver") in {verdict[:2] for verdict in report.verdicts}
    assert report.verified_accuracy == report.upper_bound
    assert_confirmed(report, model, x, y, 0.1)
    x_adv = PGD(steps=20).perturb(model, x, y, Linf(0.1))
    assert (model(x_adv).argmax(1) == y)[report.robust].all()


@pytest.mark.parametrize("seed", range(24))
def test_badly_scaled_network_with_known_counterexample_is_never_verified(seed):
    """The margin is slightly positive at a corner of the box, and a unit with a huge weight is inactive there."""
    torch.manual_seed(seed)
    feature_count = (4, 30, 1000)[seed % 3]
    unit_count = 6
    x = torch.full((1, feature_count), 0.5)
    x_adv = x + 0.0999 * torch.randn_like(x).sign()
    model = build_mlp(feature_count, unit_count, unit_count, 2).requires_grad_(False)
    for index in (0, 2):
        model[index].weight *= 10 ** torch.empty(unit_count, 1).uniform_(-6, 6)
        scale = model[: index + 1](x_adv)[0].abs()
        model[index].bias -= model[: index + 1](x_adv)[0] - scale * torch.randn(unit_count)
        model[index + 2].weight /= scale
    inactive = model[:3](x_adv)[0] < 0
    model[4].weight[1, inactive] = -model[4].weight[1, inactive].abs() * 10 ** (5 + seed % 7)
    model[4].bias[1] -= model(x_adv).diff().item() - 0.01
    assert model(x_adv).argmax() == 1
    report = verify(model, (x, torch.tensor([0])), Linf(0.1), attack=None, time_limit=0.5)
    assert get_statuses(report) != ["robust"]


@pytest.mark.parametrize("penalty", [1e8, 1e10, 1e16])
def test_many_terms_below_solver_resolution_are_not_discarded(penalty):
    def compute_logits(x):
        gain = (x[:, 1:] - 0.5).relu().mean(1)
        return torch.stack([0 * gain + 0.05, gain - penalty * (x[:, 0] - 0.599).relu()], 1)

    x = torch.full((1, 2000), 0.5, dtype=torch.float64)
    assert compute_logits(x + 0.09).argmax() == 1
    report = verify(Function(compute_logits), (x, torch.tensor([0])), Linf(0.1), attack=None, time_limit=2)
    assert get_statuses(report) != ["robust"]


def test_float32_cancellation_away_from_sampled_points_prevents_proof():
    def compute_logits(x):
        large = 1e12 * (x - 0.5999).relu()
        return torch.cat([(large + 1).relu() - large.relu(), 0 * x + 0.5], 1)

    x = torch.tensor([[0.5]])
    assert compute_logits(x + 0.1).argmax() == 1
    assert get_statuses(verify(Function(compute_logits), (x, torch.tensor([0])), Linf(0.1))) != ["robust"]


def test_solver_model_error_is_not_read_as_infeasibility(monkeypatch):
    error = OptimizeResult(status=2, x=None, message="The problem is infeasible. (HiGHS Status 2: Model error)")
    monkeypatch.setattr(program, "milp", lambda *args, **kwargs: error)
    with pytest.raises(RuntimeError, match="Model error"):
        verify(nn.ReLU(), (torch.tensor([[0.55, 0.4]]), torch.tensor([0])), Linf(0.1), attack=None)


def test_clamped_probability_is_not_verified_as_logit():
    model = Function(lambda x: (x[:, :1] - 0.2).clamp(0.01, 1))
    with pytest.raises(UnsupportedModel, match="probabilities"):
        verify(model, (torch.full((2, 3), 0.4), torch.ones(2)), Linf(0.01))


def test_undecomposed_linear_is_traced():
    model = build_mlp(4, 5, 3).requires_grad_(False)
    x = torch.rand(8, 4)
    bound = bind_batch(create_adapter(model), label_with_predictions(model, x))[:1]
    with torch.inference_mode():  # Like MPS, this mode dispatches aten::linear itself.
        nodes = trace(bound)
    assert "linear" in {node.name for node in nodes}
    np.testing.assert_allclose(Network(nodes)(x.double().numpy()), model(x), atol=1e-5)
