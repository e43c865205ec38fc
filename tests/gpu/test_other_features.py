"""Each function's result on a GPU equals that on the CPU. In float64, so that no result depends on rounding."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_adv import L1, L2, PGD, Linf, evaluate
from lightning_adv.attacks import APGD, FAB, FMN, Square
from lightning_adv.callbacks import AdversarialTraining, Margins, PoisonAudit, RobustEvaluation
from lightning_adv.certificates import SmoothedClassifier, verify
from lightning_adv.linear import gdat, robust_svm
from lightning_adv.poisoning import audit
from lightning_adv.stats import robust_mean
from lightning_adv.threats import Spatial
from tests.helpers import PlainModule, build_loader, build_trainer, generate_images


def build_linear_problem(device):
    net = nn.Linear(12, 2).double()
    x = torch.randn(100, 12).double()
    return net.to(device), x.to(device), net(x.to(device)).argmax(1)


@pytest.mark.parametrize(("threat", "dual"), [(Linf(0.1, None), 1), (L2(0.3, None), 2), (L1(0.6, None), torch.inf)])
@pytest.mark.parametrize("attack", [PGD(steps=30), APGD(steps=30), FAB(steps=10), FMN(), Square(steps=500)], ids=repr)
def test_attack_matches_the_closed_form(device, attack, threat, dual):
    net, x, y = build_linear_problem(device)
    relative_distances = net(x).diff(dim=1)[:, 0].abs() / (threat.eps * net.weight.diff(dim=0).norm(dual))
    success = net(attack.perturb(net, x, y, threat)).argmax(1) != y
    assert not success[relative_distances > 1].any()
    assert success[relative_distances < (0.5 if isinstance(attack, Square) else 0.9)].all()


@pytest.mark.parametrize("recipe", ["ensemble", "autoattack"])
def test_evaluation_matches_the_verifier(device, recipe):
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.ReLU(), nn.Linear(8, 4)).to(device)
    x = generate_images(12)[0].to(device)
    data = x, net(x).argmax(1)
    threat = Linf(0.03)
    verified = verify(net, data, threat, progress=False).robust
    assert evaluate(net, data, threat, recipe, progress=False).robust.tolist() == verified.tolist()


def test_certified_radius_is_at_most_the_distance_to_the_boundary(device):
    net, x, _ = build_linear_problem(device)
    distance = (net(x).diff(dim=1)[:10, 0].abs() / net.weight.diff(dim=0).norm()).cpu()
    radius = SmoothedClassifier(net, L2(0.25, None), sigma=0.5).certify(x[:10]).radius.cpu()
    assert (radius <= distance + 0.01).all()
    assert (radius[distance > 0.5] >= 0.25).all()


FUNCTIONS = {
    "robust_mean": lambda x, y: robust_mean(x, contamination=0.1).mean,
    "gdat": lambda x, y: gdat(x, y, Linf(0.001, None), steps=50).weights,
    "robust_svm": lambda x, y: robust_svm(x + 6 * y[:, None] - 3, y, Linf(0.1, None)).weights,
    "audit": lambda x, y: (
        audit(nn.Sequential(nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 2)).to(x), TensorDataset(x.cpu(), y.cpu())).scores
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_the_cpu(device, name):
    def compute_on(device_type):
        torch.manual_seed(0)
        _, x, y = build_linear_problem(device_type)
        return FUNCTIONS[name](x, y).cpu()

    torch.testing.assert_close(compute_on(device), compute_on("cpu"), rtol=1e-4, atol=1e-6)


def test_margins_and_audit_match_the_cpu(device):
    def compute_on(device_type):
        poison_audit = PoisonAudit(contamination=0.05)
        trainer = build_trainer(
            Margins(Linf(0.1)), poison_audit, accelerator=device_type, devices=1, precision="64-true"
        )
        trainer.fit(PlainModule(), build_loader(*generate_images(120)), build_loader())
        return trainer.callback_metrics["val/margin_median"].cpu(), poison_audit.result.scores

    torch.testing.assert_close(compute_on(device), compute_on("cpu"), rtol=1e-2, atol=1e-4)


def test_spatial_threat_lowers_robust_accuracy(device):
    threat = Spatial(degrees=30, shift=1)
    trainer = build_trainer(AdversarialTraining(threat), RobustEvaluation(threat), accelerator=device, devices=1)
    x = generate_images()[0]
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 3))
    data = build_loader(x, net(x).argmax(1))
    trainer.fit(PlainModule(net, lr=1e-3), data, data)
    assert trainer.callback_metrics["val/robust_acc"] < trainer.callback_metrics["val/clean_acc"]
