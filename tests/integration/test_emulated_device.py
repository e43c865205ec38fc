"""The public API on an emulated MPS device, which takes the same branches as any other accelerator."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_adv import APGD, FAB, FGSM, L1, L2, PGD, Ensemble, Linf, Spatial, Square, evaluate, methods
from lightning_adv.attacks import FMN
from lightning_adv.callbacks import AdversarialTraining, Margins, PoisonAudit, RobustEvaluation
from lightning_adv.certificates import certify, verify
from lightning_adv.poisoning import audit
from lightning_adv.stats import coordinate_median, robust_mean
from tests.helpers import PlainModule, build_conv_net, build_loader, build_trainer, generate_images
from tests.integration.emulated_mps import EmulationError, emulate_mps

NORMS = {"Linf": (Linf(0.1, None), 1), "L2": (L2(0.3, None), 2), "L1": (L1(0.6, None), torch.inf)}
METHODS = ["Madry", "TRADES", "MART", "MMA", "InstanceAdaptive", "DynamicAT", "ATES", "AdvProp", "AWP"]
METHODS_WITHOUT_ATTACK = ["RandomFGSM", "NFGSM", "Fast", "Free"]


@pytest.fixture(autouse=True)
def emulation():
    with emulate_mps() as emulation:
        yield emulation


def build_linear_problem(count=40):
    model = nn.Linear(12, 2).to("mps")
    x = torch.randn(count, 12).to("mps")
    return model, x, model(x).argmax(1)


def compute_relative_distances(model, x, threat, dual_order):
    """Return each example's distance to the decision boundary, as a multiple of the radius."""
    return model(x).diff(dim=1)[:, 0].abs() / (threat.eps * model.weight.diff(dim=0).norm(dual_order))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x: x + torch.ones(2), "both devices"),
        (lambda x: torch.ones(2)[x > 0], "host tensor was indexed"),
        (lambda x: x.uniform_(generator=torch.Generator()), "generator on cpu"),
        (lambda x: torch.rand(2, generator=torch.Generator("mps")), "generator on mps"),
        (lambda x: x.double(), "float64"),
        (lambda x: torch.ones(2).to(x, non_blocking=True), "non_blocking"),
        (lambda x: torch.special.ndtri(x), "no MPS kernel"),
        (lambda x: x.numpy(), "NumPy"),
    ],
)
def test_emulation_detects_each_kind_of_error(operation, message):
    with pytest.raises(EmulationError, match=message):
        operation(torch.ones(2, device="mps"))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "attack",
    [PGD(), APGD(steps=10), FAB(steps=5), FMN(steps=20), Square(steps=40)],
    ids=lambda attack: type(attack).__name__,
)
def test_attack_agrees_with_the_closed_form(attack, norm):
    threat, dual_order = NORMS[norm]
    model, x, y = build_linear_problem()
    distances = compute_relative_distances(model, x, threat, dual_order)
    x_adv = attack.perturb(model, x, y, threat)
    success = model(x_adv).argmax(1) != y
    assert x_adv.is_mps
    assert not success[distances > 1].any()
    assert success[distances < (0.2 if isinstance(attack, Square) else 0.8)].all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("attack_class", [PGD, FGSM, APGD, Square])
def test_attack_loop_reads_the_device_only_to_drop_finished_examples(emulation, attack_class, norm):
    model, x, y = build_linear_problem()
    for stop_at_win, expected in ((False, 0), (True, 3)):
        counts = []
        for steps in (4, 4, 16):  # The first call also checks the model.
            emulation.host_read_count = 0
            attack = attack_class(steps=steps, stop_at_win=stop_at_win)
            attack.perturb(lambda x: model(x), x, y, NORMS[norm][0])
            counts.append(emulation.host_read_count)
        assert counts[2] - counts[1] == expected


def test_finished_examples_leave_the_batch():
    def count_rows(device):
        torch.manual_seed(0)
        model = nn.Linear(12, 2).to(device)
        x = (torch.randn(128, 12) / 8).to(device)
        y = model(x).argmax(1)
        batch_sizes = []
        model.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
        Square(steps=100).perturb(model, x, y, Linf(0.2, None))
        return sum(batch_sizes)

    assert count_rows("mps") < min(2 * count_rows("cpu"), 128 * 100 / 4)


@pytest.mark.parametrize("norm", NORMS)
def test_evaluate_finds_the_exact_robust_accuracy(norm):
    threat, dual_order = NORMS[norm]
    model, x, y = build_linear_problem()
    report = evaluate(model, (x.cpu(), y.cpu()), threat, Ensemble(effort=0.1), progress=False, keep_examples=True)
    assert report.robust.tolist() == (compute_relative_distances(model, x, threat, dual_order) > 1).tolist()


@pytest.mark.parametrize("name", METHODS + METHODS_WITHOUT_ATTACK)
def test_method_trains(name):
    module = PlainModule()
    callback = AdversarialTraining(L2(0.5), PGD(steps=2) if name in METHODS else None, getattr(methods, name)())
    build_trainer(callback, accelerator="mps").fit(module, build_loader(*generate_images(16)))
    assert not torch.equal(module.net[0].weight.cpu(), build_conv_net()[0].weight)


@pytest.mark.parametrize("threat", [L2(0.5), Spatial(10, 1)], ids=["L2", "Spatial"])
def test_callbacks_run_in_fit_and_test(threat):
    evaluation = RobustEvaluation(threat, test_attack=PGD() if isinstance(threat, L2) else None)
    callbacks = AdversarialTraining(threat), evaluation, Margins(L2(0.5), attack=FMN(steps=3)), PoisonAudit()
    trainer = build_trainer(*callbacks, accelerator="mps", limit_train_batches=1, num_sanity_val_steps=0)
    module = PlainModule()
    trainer.fit(module, build_loader(*generate_images(90), batch_size=30), build_loader(*generate_images(8)))
    (metrics,) = trainer.test(module, build_loader(*generate_images(8)), verbose=False)
    assert metrics["test/robust_acc"] == evaluation.report.robust_accuracy <= metrics["test/clean_acc"]


def test_certificates_agree_with_the_closed_form():
    model, x, y = build_linear_problem(6)
    threat, dual_order = NORMS["L2"]
    is_robust = compute_relative_distances(model, x, threat, dual_order) > 1
    assert 0 < certify(model, (x, y), threat, sigma=0.5, samples=500).certified_accuracy <= is_robust.float().mean()
    is_robust = compute_relative_distances(model, x, *NORMS["Linf"]) > 1
    assert verify(model, (x, y), NORMS["Linf"][0], progress=False).robust.tolist() == is_robust.tolist()


@pytest.mark.parametrize("estimate", [lambda x: robust_mean(x, contamination=0.1).mean, coordinate_median])
def test_statistics_match_the_cpu(estimate):
    x = torch.randn(100, 4)
    torch.testing.assert_close(estimate(x.to("mps")).cpu(), estimate(x), rtol=1e-4, atol=1e-5)


def test_audit_matches_the_cpu():
    model = nn.Sequential(nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 2))
    dataset = TensorDataset(torch.randn(100, 12), torch.arange(100) % 2)
    expected = audit(model, dataset, progress=False).scores
    torch.testing.assert_close(audit(model.to("mps"), dataset, progress=False).scores, expected, rtol=1e-3, atol=1e-4)
