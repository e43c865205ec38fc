import math

import pytest
import torch

from lightning_adv import L1, L2, Linf
from lightning_adv.attacks import FMN, Score
from lightning_adv.linear import margins

each_norm = pytest.mark.parametrize("norm", [Linf, L2, L1])


def build_problem(scale=1.0):
    """Return inputs, a linear objective that is negative on all of them, and a function for the exact distances."""
    x = torch.rand(16, 20) * scale
    weight = torch.randn(20)
    bias = -(x @ weight).max() - 0.1 * scale
    return (
        x,
        lambda point: point @ weight + bias,
        lambda threat: margins(x, torch.zeros(16), threat, weight, bias).float(),
    )


@each_norm
@pytest.mark.parametrize("options", [{"bounds": None}, {}, {"mean": 0.25, "std": torch.linspace(0.1, 0.7, 20)}])
def test_minimize_matches_linear_margins(norm, options):
    x, objective, compute_distances = build_problem()
    threat = norm(0.01, **options)
    result = FMN().minimize(objective, threat.around(x))
    torch.testing.assert_close(result.distance, compute_distances(threat), rtol=2e-3, atol=0)
    assert (objective(result.point) > 0).all()
    delta = threat.denormalise(result.point) - threat.denormalise(x)
    torch.testing.assert_close(delta.norm(norm.order, 1), result.distance)
    threat.around(result.point)  # Raises outside the bounds.


@each_norm
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_minimize_is_scale_invariant(norm, scale):
    x, objective, compute_distances = build_problem(scale)
    threat = norm(1, bounds=None)
    result = FMN(steps=30).minimize(objective, threat.around(x))
    torch.testing.assert_close(result.distance, compute_distances(threat), rtol=2e-3, atol=0)


def test_per_feature_radii_scale_proportionally():
    region = Linf([0.2, 0.1, 0.0], bounds=None).around(torch.zeros(1, 3))
    result = FMN().minimize(lambda x: x.sum(1) - 3, region)
    torch.testing.assert_close(result.point, torch.tensor([[2.0, 1.0, 0.0]]), rtol=1e-3, atol=0)
    assert result.distance.item() == pytest.approx(2, rel=1e-3)


def test_minimize_recovers_from_overestimate_on_saturated_objective():
    region = L2(1, bounds=None).around(torch.zeros(1, 2))
    assert FMN().minimize(lambda x: torch.tanh(x[:, 0] - 6), region).distance.item() == pytest.approx(6, rel=1e-3)


def test_minimize_follows_curved_boundary():
    region = L2(1, bounds=None).around(torch.tensor([[0.0, 0.01]]))
    result = FMN().minimize(lambda x: (x[:, 0] + 0.1) ** 2 + (x[:, 1] / 3) ** 2 - 1, region)
    assert result.distance.item() == pytest.approx(0.9, rel=2e-3)


@each_norm
def test_distance_is_zero_for_misclassified_input_and_infinite_without_success(norm):
    x = torch.full((2, 3), 0.5)
    result = FMN(steps=10).minimize(lambda point: point.sum(1) - torch.tensor([1.0, 4.0]), norm(0.1).around(x))
    assert result.distance.tolist() == [0, math.inf]
    assert torch.equal(result.point, x)


def test_warm_start_and_success_mask_handle_zero_gradient():
    def objective(x):
        return Score(0 * x[:, 0] - 1, x[:, 0] > 0.75)

    region = Linf(0.1).around(torch.full((1, 1), 0.5))
    assert FMN().minimize(objective, region).distance.item() == math.inf
    assert FMN().minimize(objective, region, start=torch.ones(1, 1)).distance.item() == pytest.approx(0.25, rel=2e-3)


@each_norm
def test_maximize_stays_within_radius_and_succeeds_where_possible(norm):
    x, objective, compute_distances = build_problem()
    distances = compute_distances(norm(0))
    radius = distances.sort().values[7:9].mean().item()

    def checked_objective(point):
        assert (point - x).norm(norm.order, 1).max() <= radius * (1 + 1e-6)
        return objective(point)

    result = FMN(steps=50).maximize(checked_objective, norm(radius).around(x))
    assert torch.equal(result.score.value > 0, distances < radius)
    assert torch.equal(result.score.value, objective(result.point))


def test_minimize_is_independent_of_batch_and_inference_mode():
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    x = torch.rand(6, 4).double()
    threshold = network(x).max().item() + 0.05

    def compute_distances(batch):
        region = L2(1, None).around(batch)
        return FMN(steps=20).minimize(lambda point: network(point)[:, 0] - threshold, region).distance

    distances = compute_distances(x)
    with torch.inference_mode():
        torch.testing.assert_close(compute_distances(x[2:3].clone()), distances[2:3])
    assert distances.isfinite().all()
    assert all(parameter.grad is None for parameter in network.parameters())
