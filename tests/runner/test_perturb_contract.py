import gc
import gzip
import math
import weakref

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn
from torch.nn import functional as F

from lightning_adv import FGSM, L1, L2, PGD, Linf, Square, WorstOf
from lightning_adv.attacks import Score
from tests.helpers import assert_same_weights, build_conv_net, copy_state_dict, generate_images, run_reference_pgd

THREAT_CLASSES = [Linf, L2, L1]
ATTACKS = [PGD(), FGSM(), PGD(steps=3, restarts=2)]
X, Y = generate_images()


def build_linear_problem():
    model = nn.Linear(20, 2)
    x = torch.rand(16, 20)
    y = torch.randint(2, (16,))
    return model, x, y, (model.weight[1 - y] - model.weight[y]).detach()


@pytest.mark.parametrize(("threat_class", "dual_order"), [(Linf, 1), (L2, 2), (L1, math.inf)])
@pytest.mark.parametrize("objective", ["ce", "margin"])
@pytest.mark.parametrize("attack", [PGD(), PGD(steps=50), FGSM()], ids=["10", "50", "fgsm"])
def test_linear_model_margin_grows_by_radius_times_dual_norm(threat_class, dual_order, objective, attack):
    model, x, y, gradient = build_linear_problem()
    x_adv = attack.perturb(model, x, y, threat_class(0.3, None), objective=objective)
    torch.testing.assert_close(
        ((x_adv - x) * gradient).sum(1), 0.3 * gradient.norm(dual_order, dim=1), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("threat_class", THREAT_CLASSES)
def test_linear_model_reaches_optimum_within_bounds(threat_class):
    model, x, y, gradient = build_linear_problem()
    max_delta = torch.where(gradient > 0, 1 - x, x).double()
    magnitudes = gradient.abs().double()
    if threat_class is Linf:
        expected = (magnitudes * max_delta.clamp_max(0.8)).sum(1)
    elif threat_class is L1:
        rows = zip(magnitudes, max_delta, strict=True)
        expected = torch.tensor(
            [
                -linprog(-s.numpy(), [[1] * 20], [0.8], bounds=[(0, r) for r in limits.tolist()]).fun
                for s, limits in rows
            ]
        )
    else:
        deltas = torch.minimum(torch.logspace(-1, 2, 20000).view(-1, 1, 1) * magnitudes, max_delta)
        expected = ((deltas * magnitudes).sum(2) * (deltas.norm(dim=2) <= 0.8)).amax(0)
    x_adv = PGD(steps=100).perturb(model, x, y, threat_class(0.8))
    torch.testing.assert_close(((x_adv - x) * gradient).sum(1), expected.float(), rtol=5e-3, atol=0)


def test_last_iterate_matches_reference_pgd():
    model = build_conv_net().eval()
    x_adv = PGD(steps=4, step_size=0.0625, random_start=False, keep_best=False).perturb(model, X, Y, Linf(0.1))
    torch.testing.assert_close(x_adv, run_reference_pgd(lambda x: F.cross_entropy(model(x), Y), X, 0.1, 4))


def test_default_schedule_beats_fixed_step_size_and_respects_certified_accuracy(data_dir):
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))
    model.load_state_dict({k: torch.tensor(v) for k, v in np.load(data_dir / "models/mnist-certified.npz").items()})
    images, labels = (gzip.decompress(path.read_bytes()) for path in sorted((data_dir / "mnist").glob("t10k-*.gz")))
    x = torch.tensor(list(images[16:][:784000])).view(-1, 1, 28, 28) / 255
    y = torch.tensor(list(labels[8:1008]))

    def count_robust(attack, eps):
        return (model(attack.perturb(model, x, y, Linf(eps))).argmax(1) == y).sum()

    assert 942 <= count_robust(PGD(), 0.1) <= 958  # AutoAttack leaves 953 of these 1,000.
    assert count_robust(PGD(), 0.15) < count_robust(PGD(relative_step_size=0.25), 0.15) - 50


def test_best_iterate_is_kept_and_success_outranks_value():
    region = Linf(1, None).around(torch.zeros(1, 1))
    attack = PGD(steps=2, step_size=0.5, random_start=False)
    assert attack.maximize(lambda x: x[:, 0] - 9 * (x[:, 0] > 0.75), region).point.item() == 0.5
    assert attack.maximize(lambda x: Score(x[:, 0], x[:, 0] < 0.25), region).point.item() == 0


def test_restarts_find_global_maximum():
    def objective(x):
        return x[:, 0].abs() + 0.1 * x[:, 0]

    region = Linf(1, None).around(torch.zeros(200, 1))
    fractions = [(PGD(restarts=count).maximize(objective, region).point == 1).float().mean() for count in (1, 12)]
    assert fractions[0] == pytest.approx(0.5, abs=0.12)
    assert fractions[1] == 1


@pytest.mark.parametrize("objective", ["ce", "margin"])
def test_targeted_attack_reaches_targets(objective):
    model = build_conv_net().eval()
    targets = (model(X).argmax(1) + 1) % 3
    x_adv = PGD(steps=20).perturb(model, X, targets, Linf(0.5), targeted=True, objective=objective)
    assert torch.equal(model(x_adv).argmax(1), targets)


@pytest.mark.parametrize("threat_class", THREAT_CLASSES)
@pytest.mark.parametrize("attack", ATTACKS)
def test_zero_radius_returns_input_exactly(threat_class, attack):
    x = (X - 0.45) / 0.23
    assert torch.equal(attack.perturb(build_conv_net(), x, Y, threat_class(0, mean=0.45, std=0.23)), x)


@pytest.mark.parametrize("threat_class", THREAT_CLASSES)
@pytest.mark.parametrize("attack", ATTACKS)
def test_threat_normalization_equals_model_normalization(threat_class, attack):
    mean = torch.tensor([0.4, 0.6]).view(2, 1, 1)
    std = torch.tensor([0.2, 0.5]).view(2, 1, 1)
    x = X.double()
    model = build_conv_net().double().eval()

    def run_attack(forward, x, threat):
        return attack.perturb(forward, x, Y, threat, generator=torch.Generator().manual_seed(0))

    model_normalized = run_attack(lambda x: model((x - mean) / std), x, threat_class(0.3))
    threat_normalized = run_attack(model, (x - mean) / std, threat_class(0.3, mean=mean.flatten(), std=std.flatten()))
    torch.testing.assert_close(threat_normalized * std + mean, model_normalized)


def test_result_is_independent_of_batch():
    # In float32, kernels round differently for each batch size, and the steps amplify the difference.
    attack = PGD(random_start=False)
    model = build_conv_net().double()
    x = X.double()
    separate_results = [attack.perturb(model, x[i : i + 1], Y[i : i + 1], L2(0.5)) for i in range(3)]
    torch.testing.assert_close(torch.cat(separate_results), attack.perturb(model, x, Y, L2(0.5))[:3])


def test_model_state_and_global_rng_are_unchanged():
    model = build_conv_net(dropout=0.5)
    F.cross_entropy(model(X), Y).backward()
    model[3].eval()
    weights = copy_state_dict(model)
    gradients = [weight.grad.clone() for weight in model.parameters()]
    flags = [module.training for module in model.modules()]
    rng_state = torch.get_rng_state()
    x_adv = PGD().perturb(model, X, Y, Linf(0.1))
    assert_same_weights(model, weights, 0)
    torch.testing.assert_close([weight.grad for weight in model.parameters()], gradients, rtol=0, atol=0)
    assert flags == [module.training for module in model.modules()]
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not x_adv.requires_grad


def test_no_reference_to_model_is_retained():
    model = build_conv_net()
    PGD().perturb(model, X, Y, Linf(0.1))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_random_starts_follow_global_seed_and_differ_between_batches():
    model = build_conv_net()

    def get_start_noise(seed, x):
        torch.manual_seed(seed)
        return PGD(steps=0).perturb(model, x, Y, Linf(0.1, None)) - x

    assert torch.equal(get_start_noise(0, X), get_start_noise(0, X))
    assert (
        (get_start_noise(0, X) - get_start_noise(1, X)).abs().mean()
        > 0.05
        < (get_start_noise(0, X) - get_start_noise(0, X / 2)).abs().mean()
    )


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_perturb_works_with_gradients_disabled(context):
    model = build_conv_net()
    expected = PGD().perturb(model, X, Y, Linf(0.1))
    with context():
        assert torch.equal(PGD().perturb(model, X.clone(), Y.clone(), Linf(0.1)), expected)


def test_all_weights_receive_gradients_under_outer_autocast():
    model = build_conv_net()
    with torch.autocast("cpu"):
        F.cross_entropy(model(PGD().perturb(model, X, Y, Linf(0.1))), Y).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_float16_gradient_does_not_underflow_in_large_batch():
    model = nn.Linear(8, 3)
    x, y = generate_images(4096, shape=(8,))
    model.weight.data *= 1e-4
    with torch.autocast("cpu", torch.float16):
        assert (FGSM(keep_best=False).perturb(model, x, y, Linf(0.1, None)) != x).any(1).all()


@pytest.mark.parametrize("threat_class", THREAT_CLASSES)
def test_nan_gradient_entries_are_ignored(threat_class):
    model = build_conv_net().eval()
    x = X.round()

    def forward(x):
        return model(torch.where(x > 0, x.sqrt(), x))

    x_adv = PGD(random_start=False).perturb(forward, x, Y, threat_class(0.3))
    assert (x_adv - x).flatten(1).norm(threat_class.order, dim=1).max() <= 0.3 + 1e-6
    assert F.cross_entropy(forward(x_adv), Y) > F.cross_entropy(forward(x), Y)


@pytest.mark.parametrize("shape", [(), (5,), (2, 5), (2, 2, 3, 3, 2)])
@pytest.mark.parametrize("threat_class", THREAT_CLASSES)
def test_inputs_may_have_any_rank(threat_class, shape):
    x, y = generate_images(shape=shape)
    layer = nn.Linear(math.prod(shape), 3)
    x_adv = PGD().perturb(lambda x: layer(x.reshape(len(x), -1)), x, y, threat_class(0.1, None))
    torch.testing.assert_close((x_adv - x).reshape(24, -1).norm(threat_class.order, dim=1).max(), torch.tensor(0.1))


def test_model_may_modify_input_in_place():
    model = build_conv_net().eval()
    attack = PGD(random_start=False)
    expected = attack.perturb(lambda x: model(x - 0.5), X, Y, Linf(0.1))
    assert torch.equal(attack.perturb(lambda x: model(x.sub_(0.5)), X, Y, Linf(0.1)), expected)


def test_model_may_require_fixed_batch_size():
    layer = nn.Linear(72, 3)
    attack = PGD(random_start=False)
    expected = attack.perturb(layer, X.flatten(1), Y, Linf(0.1))
    assert torch.equal(attack.perturb(lambda x: layer(x.view(24, 72)), X, Y, Linf(0.1)).flatten(1), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PGD(steps=-1), "steps must be"),
        (lambda: PGD(restarts=0), "restarts must be"),
        (lambda: PGD(step_size=math.nan), "step_size must be finite"),
        (lambda: PGD(step_size=1, relative_step_size=1), "not both"),
        (lambda: PGD().maximize(torch.sum, Linf(1).around(X)), "one value per example"),
        (lambda: PGD().perturb(build_conv_net(), X, Y, Linf(1), objective="kl"), "objective must be one of"),
        (lambda: PGD().perturb(build_conv_net(), X, Y, Linf(1), precision="fp32"), "precision must be one of"),
        (lambda: PGD().perturb(build_conv_net(1), X, Y.sign() * 2 - 1, Linf(1)), "Map labels of -1"),
        (lambda: PGD().perturb(build_conv_net(), X, X[:, 0, 0], Linf(1)), "do not fit logits"),
        (lambda: PGD().perturb(build_conv_net()[0], X, Y, Linf(1)), "do not fit logits"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_one_hot_labels_equal_class_indices():
    model = build_conv_net().eval()
    attack = PGD(random_start=False)
    model[-1].weight.data *= 1e4
    x_adv = [attack.perturb(model, X, labels, Linf(0.01)) for labels in (Y, F.one_hot(Y).float())]
    assert torch.equal(*x_adv)


@pytest.mark.parametrize("attack", [Square(steps=200), WorstOf(tries=200)], ids=["Square", "WorstOf"])
def test_gradient_free_attack_accepts_masked_gradient(attack):
    x = torch.tensor([[0.6, 0.4], [0.9, 0.1]])
    y = torch.tensor([0, 0])
    x_adv = attack.perturb(lambda x: (x * 20).round(), x, y, Linf(0.2))
    assert x_adv.argmax(1).tolist() == [1, 0]
