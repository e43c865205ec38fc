"""`PGD` and `Square` under `L0` and `PatchThreat`."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from lightning_adv import FGSM, L0, PGD, Ensemble, PatchThreat, Square, evaluate
from lightning_adv.callbacks import AdversarialTraining
from tests.attacks.linear_models import build_linear_problem
from tests.helpers import PlainModule, build_loader, build_trainer

THREATS = {"pixel": L0(3), "feature": L0(3, unit="feature"), "patch": PatchThreat((2, 3))}
each_threat = pytest.mark.parametrize("name", THREATS)
each_attack = pytest.mark.parametrize("attack", [PGD(steps=12), Square(steps=40)], ids=["PGD", "Square"])


def compute_max_gain(name, weight, x):
    """Return the largest increase of the linear function `weight` under `THREATS[name]`."""
    gains = torch.maximum(weight * (1 - x), -weight * x)
    if name == "patch":
        return F.avg_pool2d(gains.sum(1), (2, 3), stride=1, divisor_override=1).flatten(1).amax(1)
    return (gains.sum(1) if name == "pixel" else gains).flatten(1).topk(3).values.sum(1)


def assert_allowed(name, point, x):
    assert 0 <= point.min() <= point.max() <= 1
    for is_changed in point != x:
        indices = (is_changed if name == "feature" else is_changed.any(0)).nonzero()
        if name != "patch":
            assert len(indices) <= 3
        elif len(indices):
            assert (indices.amax(0) - indices.amin(0) < torch.tensor([2, 3])).all()


@each_threat
@pytest.mark.parametrize(
    ("attack", "min_fraction"),
    [(FGSM(), 1), (PGD(), 1), (PGD(steps=2), 1), (PGD().for_training(), 0.8), (Square(steps=600), 0.85)],
    ids=["FGSM", "PGD", "PGD-2", "training", "Square"],
)
def test_attack_reaches_closed_form_of_linear_objective(attack, min_fraction, name):
    x = torch.rand(8, 2, 5, 6)
    weight = torch.randn(2, 5, 6)
    threat = replace(THREATS[name], mean=[0.5, 0.25], std=[0.5, 0.125])
    region = threat.around(threat.get_domain(x).normalize(x))

    def compute_gain(point):
        return ((threat.denormalise(point) - x) * weight).sum((1, 2, 3))

    fractions = compute_gain(attack.maximize(compute_gain, region).point) / compute_max_gain(name, weight, x)
    assert fractions.max() <= 1 + 1e-4
    assert fractions.mean() >= min_fraction - 1e-4


@each_threat
def test_perturb_succeeds_exactly_where_closed_form_does(name):
    model, x, y = build_linear_problem(40, (2, 5, 6))
    model[1].bias.data[0] += 0.5 + model(x).diff().mean().item()
    y = model(x).argmax(1)
    weight = (model[1].weight[1 - y] - model[1].weight[y]).view_as(x)
    expected = compute_max_gain(name, weight, x) > model(x).diff().abs()[:, 0]
    assert expected.any()
    assert not expected.all()
    assert torch.equal(model(PGD().perturb(model, x, y, THREATS[name])).argmax(1) != y, expected)


def test_evaluate_matches_closed_form_on_multiclass_linear_model():
    model, x, y = build_linear_problem(30, (2, 5, 6), class_count=6)
    with torch.no_grad():
        model[1].weight += 0.6 * (x[:6].flatten(1).round() - 0.5)
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        y = torch.arange(30) % 6
        x = x.lerp(x[y].round(), torch.linspace(0.05, 0.7, 30).view(-1, 1, 1, 1))
        weights = (model[1].weight - model[1].weight[y, None]).transpose(0, 1).reshape(6, *x.shape)
        margins = (model(x) - model(x).gather(1, y[:, None])).T
    expected = {
        name: (margins + torch.stack([compute_max_gain(name, weight, x) for weight in weights])).amax(0) <= 0
        for name in THREATS
    }
    report = evaluate(model, (x, y), THREATS, Ensemble(effort=0.05), progress=False)
    assert [member.robust.tolist() for member in report.members.values()] == [
        each.tolist() for each in expected.values()
    ]
    assert torch.equal(report.robust, torch.stack(list(expected.values())).all(0))
    assert 0 < report.robust.sum() < expected["feature"].sum() < 30


@each_threat
@each_attack
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_query_is_allowed_and_warm_start_is_never_lost(attack, name, dtype):
    x = torch.rand(4, 2, 5, 6).to(dtype)
    weight = torch.randn(2, 5, 6)

    def objective(point):
        assert_allowed(name, point.detach(), x)
        return (9 * point * weight).sin().sum((1, 2, 3))

    region = THREATS[name].around(x)
    first = attack.maximize(objective, region)
    second = replace(attack, steps=5).maximize(objective, region, start=first.point)
    assert first.score.value.sum() > objective(x).sum()
    assert (second.score.value >= first.score.value).all()


@each_threat
@each_attack
def test_result_with_noise_keys_is_independent_of_batch(attack, name):
    weight = torch.randn(2, 5, 6, dtype=torch.float64)
    region = replace(THREATS[name].around(torch.rand(4, 2, 5, 6, dtype=torch.float64)), noise_keys=torch.arange(4))

    def run_attack(region):
        generator = torch.Generator().manual_seed(0)
        return attack.maximize(lambda point: (point * weight).sin().sum((1, 2, 3)), region, generator).point

    torch.testing.assert_close(run_attack(region[2:3]), run_attack(region)[2:3])


@each_attack
@pytest.mark.parametrize(
    ("threat", "shape", "changed_count"),
    [
        (L0(0), (7,), 0),
        (L0(7), (7,), 7),
        (PatchThreat(0), (1, 3, 3), 0),
        (PatchThreat(3), (1, 3, 3), 9),
        (PatchThreat([4]), (2, 9), 8),
        (PatchThreat([1, 2, 2]), (1, 3, 3, 3), 4),
    ],
)
def test_empty_and_full_budgets_on_any_rank(attack, threat, shape, changed_count):
    result = attack.maximize(lambda point: point.flatten(1).sum(1), threat.around(torch.zeros(2, *shape)))
    assert result.score.value.tolist() == [changed_count] * 2


@pytest.mark.parametrize("attack", [PGD(steps=60), Square(steps=200)], ids=["PGD", "Square"])
def test_patch_search_finds_location_that_gradient_ranks_low(attack):
    def objective(point):
        return point[:, 0, :2, :2].sum((1, 2)) + 0.5 * point.sum((1, 2, 3)) + 9 * point[:, 0, 4, 4] ** 4

    result = attack.maximize(objective, PatchThreat(2).around(torch.zeros(3, 1, 6, 6)))
    assert result.score.value.tolist() == [11] * 3


@each_threat
def test_training_step_receives_closed_form_worst_case(name):
    model, x, y = build_linear_problem(8, (2, 5, 6))
    weight = (model[1].weight[1 - y] - model[1].weight[y]).detach().view_as(x)
    inputs = []

    class RecordingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            inputs.append(batch[0].detach())
            return super().training_step(batch, batch_idx)

    build_trainer(AdversarialTraining(THREATS[name])).fit(RecordingModule(model, lr=0), build_loader(x, y))
    assert_allowed(name, inputs[-1], x)
    gain = ((inputs[-1] - x) * weight).sum()
    assert 0.9 <= gain / compute_max_gain(name, weight, x).sum() <= 1 + 1e-4
