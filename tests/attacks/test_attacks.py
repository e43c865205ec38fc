import math
from dataclasses import replace

import pytest
import torch

from lightning_adv import APGD, FAB, FGSM, L0, L1, L2, PGD, Linf, PatchThreat, Spatial, Square, UnionThreat, WorstOf
from lightning_adv.attacks import FMN, Attack, Score
from tests.attacks.linear_models import build_linear_problem, compute_boundary_distances

NORMS = [Linf, L2, L1]


def compute_norms(point, x, threat):
    return (point - x).flatten(1).double().norm(threat.order, dim=1)


def get_class_name(value):
    return type(value).__name__


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("attack", "sufficient_factor"), [(APGD(), 1.02), (FAB(), 1.08), (Square(steps=1500), 1.35)], ids=get_class_name
)
def test_attack_succeeds_just_beyond_linear_boundary_distance(attack, sufficient_factor, norm):
    model = torch.nn.Sequential(torch.nn.Linear(12, 2))
    x = torch.randn(12, 12)[1:7]
    y = model(x).argmax(1)
    distances = compute_boundary_distances(model, x, y, norm.order)
    for factor in (0.99, sufficient_factor):
        threat = norm(factor * distances, None)
        x_adv = replace(attack, steps=attack.steps if factor > 1 else 50).perturb(
            model, x, y, threat, objective="margin"
        )
        assert (compute_norms(x_adv, x, threat) <= threat.eps * (1 + 1e-6)).all()
        assert (model(x_adv).argmax(1) != y).tolist() == [factor > 1] * 6


@pytest.mark.parametrize(
    "attack", [PGD(), FGSM().for_training(), APGD(steps=20), FAB(steps=20), FMN(steps=30)], ids=get_class_name
)
def test_union_attack_matches_closed_form_of_best_member(attack):
    model, x, y = build_linear_problem(12)
    # Each norm reaches the boundary for its own quarter of the examples, and none does for the last quarter.
    factors = torch.where(torch.arange(12) // 3 == torch.arange(3)[:, None], 1.1, 0.95)
    members = [
        norm(factor * compute_boundary_distances(model, x, y, norm.order), None, per="example")
        for norm, factor in zip(NORMS, factors, strict=True)
    ]
    x_adv = attack.perturb(model, x, y, UnionThreat(members), objective="margin")
    assert (model(x_adv).argmax(1) != y).tolist() == [True] * 9 + [False] * 3
    assert torch.stack([compute_norms(x_adv, x, each) <= each.eps * (1 + 1e-6) for each in members]).any(0).all()


def test_worst_of_searches_every_member_of_a_union():
    region = UnionThreat([Linf(0.01), L0(1), Spatial(0, 0)]).around(torch.zeros(2, 1, 1, 2))
    assert WorstOf(tries=1).maximize(lambda point: point.sum((1, 2, 3)), region).score.value.tolist() == [1, 1]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(1,), (7,), (2, 9), (3, 5, 8), (1, 1, 6), (2, 3, 4, 5)], ids=str)
def test_square_increases_objective_without_gradients_on_any_shape(shape, norm):
    x = torch.rand(3, *shape)
    weight = torch.randn(shape)
    threat = norm(0.2)

    def objective(point):
        return (point * weight).flatten(1).sum(1)

    result = Square(steps=150).maximize(lambda point: objective(point.detach()), threat.around(x))
    max_gain = PGD(steps=30).maximize(objective, threat.around(x)).score.value - objective(x)
    assert 0 <= result.point.min() <= result.point.max() <= 1
    assert compute_norms(result.point, x, threat).max() <= 0.2 + 1e-6
    assert (result.score.value - objective(x)).sum() > 0.15 * max_gain.sum()


def test_apgd_reduces_step_size_to_reach_interior_maximum():
    maximizer = torch.rand(4, 20) * 0.6 + 0.2
    region = Linf(0.5).around(torch.full((4, 20), 0.5))

    def compute_error(attack):
        return (
            (attack.maximize(lambda point: -(point - maximizer).square().sum(1), region).point - maximizer).abs().max()
        )

    assert compute_error(APGD()) < 0.02 < compute_error(PGD(steps=100, step_size=1))


def test_l1_apgd_takes_initial_sparsity_from_warm_start():
    queries = []

    def objective(point):
        queries.append(point.detach())
        return point @ torch.arange(100.0)

    region = L1(10, None).around(torch.zeros(2, 100))
    start = 1e-6 * (torch.arange(100) < torch.tensor([[6], [45]]))
    APGD(steps=1).maximize(objective, region, start=start)
    assert (queries[1] > 1e-3).sum(1).tolist() == [6 / 1.5, 45 / 1.5]


def test_targeted_apgd_reaches_target_class_with_dlr():
    model, x, y = build_linear_problem(30, class_count=5)
    x_adv = APGD(steps=20).perturb(model, x, (y + 2) % 5, Linf(3, None), objective="dlr", targeted=True)
    assert torch.equal(model(x_adv).argmax(1), (y + 2) % 5)


def test_fgsm_matches_its_formula_with_one_forward_pass():
    model, x, y = build_linear_problem(8, class_count=3)
    gradient = torch.func.grad(lambda x: torch.nn.functional.cross_entropy(model(x), y))(x)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    FGSM().perturb(model, x, y, Linf(0.1))  # The first call also inspects the model.
    calls.clear()
    torch.testing.assert_close(FGSM().perturb(model, x, y, Linf(0.1)), (x + 0.1 * gradient.sign()).clamp(0, 1))
    assert len(calls) == 1


def test_momentum_matches_mi_fgsm():
    network = torch.nn.Sequential(torch.nn.Linear(9, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
    x = torch.rand(5, 9, dtype=torch.float64)

    def objective(point):
        return network(20 * point)[:, 0]

    expected = x
    velocity = 0
    for _ in range(6):
        gradient = torch.func.grad(lambda point: objective(point).sum())(expected).detach()
        velocity = 0.9 * velocity + gradient / gradient.abs().sum(1, keepdim=True)
        expected = (expected + 0.05 * velocity.sign()).clamp(x - 0.2, x + 0.2).clamp(0, 1)
    attack = PGD(steps=6, step_size=0.05, random_start=False, keep_best=False, momentum=0.9)
    torch.testing.assert_close(attack.maximize(objective, Linf(0.2).around(x)).point, expected)
    assert not torch.allclose(replace(attack, momentum=0).maximize(objective, Linf(0.2).around(x)).point, expected)


def test_successful_example_leaves_batch():
    batch_sizes = []

    class ThresholdObjective:
        def __init__(self, thresholds):
            self.thresholds = thresholds

        def __getitem__(self, rows):
            return ThresholdObjective(self.thresholds[rows])

        def __call__(self, point):
            batch_sizes.append(len(point))
            return Score(point[:, 0], point[:, 0] >= self.thresholds)

    attack = PGD(steps=4, step_size=0.25, random_start=False, stop_at_win=True)
    result = attack.maximize(ThresholdObjective(torch.tensor([0.5, math.inf, 0.25])), Linf(1).around(torch.zeros(3, 1)))
    assert result.point[:, 0].tolist() == [0.5, 1, 0.25]
    assert batch_sizes == [3, 3, 2, 1, 1]


def test_eot_recovers_gradient_direction_of_noisy_objective():
    weight = torch.randn(12)
    region = Linf(0.3, None).around(torch.zeros(60, 12))

    def compute_gain_fraction(draws):
        result = PGD(steps=3, draws=draws).maximize(lambda x: (x * (1 + 3 * torch.randn_like(x))) @ weight, region)
        return (result.point @ weight).mean() / (0.3 * weight.abs().sum())

    assert compute_gain_fraction(1) < 0.5 < 0.9 < compute_gain_fraction(100)


@pytest.mark.parametrize(
    ("attack", "threat"),
    [
        *((attack, threat) for attack in (PGD(steps=6), Square(steps=12)) for threat in (L0(2), PatchThreat(2))),
        *((attack, L2(1)) for attack in (PGD(steps=2, momentum=1), Square(steps=3), FAB(steps=2), FMN(steps=2))),
        (PGD(steps=2), UnionThreat([Linf(0.1, bits=8), L1(1, bits=8)])),
    ],
    ids=get_class_name,
)
def test_attack_runs_without_reading_from_device(attack, threat):
    def move_to_meta(value):
        if isinstance(value, tuple):
            return tuple(map(move_to_meta, value))
        if hasattr(value, "__dataclass_fields__"):
            return replace(value, **{name: move_to_meta(field) for name, field in vars(value).items()})
        return value.to("meta") if isinstance(value, torch.Tensor) else value

    # A meta tensor has no values to read, and raises when it is combined with a CPU tensor.
    region = move_to_meta(threat.around(torch.zeros(3, 2, 5, 5)))
    result = attack.maximize(lambda point: point.sum((1, 2, 3)), region, torch.Generator())
    assert (result.point.device.type, result.point.shape) == ("meta", (3, 2, 5, 5))


@pytest.mark.parametrize("attack", [PGD(momentum=0.5), FGSM(), Square(horizon=9), FMN(steps=7)], ids=get_class_name)
def test_attack_survives_config(attack):
    assert Attack.from_config(attack.to_config()) == attack


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PGD().validate_threat(UnionThreat([Linf(1), Spatial()])), r"PGD cannot attack Spatial. Use WorstOf\("),
        (lambda: APGD().perturb(*build_linear_problem(2), L0(1)), r"APGD cannot attack L0. Use PGD\("),
        (lambda: FAB().maximize(torch.sum, L0(1).around(torch.zeros(1, 2))), "requires a NormBallRegion, not a L0"),
        (lambda: FMN().minimize(torch.sum, L0(1).around(torch.zeros(1, 2))), "requires the region of Linf, L2 or L1"),
        (lambda: PGD(tolerance=1).maximize(torch.sum, L0(1).around(torch.zeros(1, 2))), "tolerance=1.0 requires"),
        (lambda: PGD(step_size=1e300), r"step_size must be at most 1e\+15, not 1e\+300"),
        (lambda: PGD(momentum=2), "momentum must be at most 1"),
        (lambda: Square(area=0), "area must be above 0"),
        (lambda: FMN(steps=0), "steps must be .* at least 1"),
        (lambda: WorstOf(tries=0), "tries must be"),
    ],
)
def test_invalid_attack_setting_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
