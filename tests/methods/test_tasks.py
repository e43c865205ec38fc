"""Methods on regression, dense labels, ignored labels and token embeddings."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import L2, PGD, AdversarialClassifier, Linf, methods
from tests.helpers import assert_same_weights, build_batch_loader, build_conv_net, build_trainer, generate_images

EPS = 0.1
LR = 0.1
GENERAL_METHODS = ["Madry", "Fast", "RandomFGSM", "NFGSM", "DynamicAT", "TRADES", "SMART", "FreeLB", "Free", "AWP"]
CLASSIFICATION_METHODS = ["MART", "MMA", "ATES", "InstanceAdaptive", "NuAT", "DAJAT"]


def fit_one_batch(net, batch, method, threat=None, attack=None, **options):
    """Return a copy of `net` after one SGD step."""
    net = copy.deepcopy(net)
    threat = threat or Linf(EPS, bounds=None)
    module = AdversarialClassifier(net, threat, attack, method, optimizer={"name": "SGD", "lr": LR}, **options)
    build_trainer().fit(module, build_batch_loader(batch))
    return net


def apply_sgd_step(net, loss):
    loss.backward()
    torch.optim.SGD(net.parameters(), LR).step()
    return net


def build_problem(task):
    x, _ = generate_images(8)
    if task == "regression":
        return nn.Sequential(nn.Flatten(), nn.Linear(72, 2)), (x, 3 * torch.randn(8, 2), torch.arange(8))
    return nn.Conv2d(2, 3, 1), (x, torch.randint(3, (8, 6, 6)), torch.arange(8))


def test_regression_trains_on_exact_worst_case_of_linear_model():
    net = nn.Linear(5, 1)
    x = torch.rand(8, 5)
    y = 5 + torch.rand(8, 1)
    actual = fit_one_batch(net, (x, y), methods.Madry())
    worst_errors = (net(x) - y).abs() + EPS * net.weight.abs().sum()
    assert_same_weights(actual, apply_sgd_step(net, worst_errors.square().mean()))


def test_smart_on_regression_has_gradient_of_worst_squared_change():
    net = nn.Linear(5, 1)
    x = torch.rand(8, 5)
    y = 5 + torch.rand(8, 1)
    actual = fit_one_batch(net, (x, y), methods.SMART(weight=3), attack=PGD(steps=1))
    loss = F.mse_loss(net(x), y) + 3 * (EPS * net.weight.abs().sum()).square()
    assert_same_weights(actual, apply_sgd_step(net, loss))


def test_dense_loss_matches_cross_entropy_with_ignore_index_and_label_smoothing():
    net, (x, y, _) = build_problem("dense")
    y[0, :4] = 255
    actual = fit_one_batch(net, (x, y), methods.Madry(), Linf(0), ignore_index=255, label_smoothing=0.2)
    assert_same_weights(actual, apply_sgd_step(net, F.cross_entropy(net(x), y, ignore_index=255, label_smoothing=0.2)))


@pytest.mark.parametrize("task", ["regression", "dense"])
@pytest.mark.parametrize("name", GENERAL_METHODS)
def test_general_method_reduces_loss_and_differs_from_clean_training(name, task):
    net, batch = build_problem(task)
    compute_loss = F.mse_loss if task == "regression" else F.cross_entropy
    x = batch[0] / 4
    batch = x, batch[1]
    # On inputs this small, the warm-up of Fast would start at a radius of 0.
    trained = fit_one_batch(net, batch, methods.Fast(warmup=0) if name == "Fast" else getattr(methods, name)())
    initial_loss = compute_loss(net(x), batch[1])
    assert compute_loss(trained(x), batch[1]) < initial_loss
    clean = apply_sgd_step(net, initial_loss)
    assert not torch.allclose(next(trained.parameters()), next(clean.parameters()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("task", ["regression", "dense"])
@pytest.mark.parametrize("name", CLASSIFICATION_METHODS)
def test_classification_method_rejects_other_tasks(name, task):
    net, batch = build_problem(task)
    with pytest.raises(ValueError, match=f"{name} needs a .*classification task.*task='{task}'"):
        fit_one_batch(net, batch, getattr(methods, name)(), index_key=2)


@pytest.mark.parametrize("method", [methods.MART(), methods.MMA(), methods.GroupDRO(2, group_key=3)], ids=repr)
def test_ignored_examples_do_not_affect_label_based_terms(method):
    net = build_conv_net().eval()
    x, y = generate_images(8)
    y[6:] = -100
    batch = x, y, torch.arange(8), torch.arange(8) % 2
    options = {"attack": PGD(steps=2, random_start=False), "index_key": 2}
    expected = fit_one_batch(net, [tensor[:6] for tensor in batch], method, **options)
    assert_same_weights(fit_one_batch(net, batch, method, **options), expected, 1e-4)


def test_smart_regularizes_unlabeled_examples():
    net = nn.Linear(5, 3)
    batch = torch.rand(8, 5), torch.full((8,), -100)
    assert_same_weights(fit_one_batch(net, batch, methods.SMART(weight=0)), net, 0)
    assert fit_one_batch(net, batch, methods.SMART(weight=10)).weight.norm() < net.weight.norm()


class MeanPoolingClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask):
        return self.classify(self.embedding(input_ids), attention_mask)

    def classify(self, embeddings, attention_mask):
        return self.head((embeddings.tanh() * attention_mask[..., None]).sum(1))


def test_freelb_on_embeddings_matches_gradient_accumulation_loop():
    starts = []

    class RecordingFreeLB(methods.FreeLB):
        def perturb(self, step):
            point = super().perturb(step)
            starts.append(step.scratch["freelb"][0] - step.batch.x)
            return point

    net = MeanPoolingClassifier()
    ids = torch.randint(9, (6, 5))
    mask = (torch.arange(5) < torch.tensor([1, 2, 3, 4, 5, 5])[:, None]).long()
    y = torch.randint(3, (6,))
    batch = {"input_ids": ids, "attention_mask": mask, "labels": y}
    actual = fit_one_batch(net, batch, RecordingFreeLB(), L2(0.5, bounds=None), embedding="embedding")

    (delta,) = starts
    assert not delta[mask == 0].any()
    relative_noise = delta.abs().amax((1, 2)) / (0.5 / (4 * mask.sum(1)).sqrt())
    assert 0.5 < relative_noise.min() <= relative_noise.max() <= 1 + 1e-5
    for _ in range(3):
        delta.requires_grad_()
        (F.cross_entropy(net.classify(net.embedding(ids) + delta, mask), y) / 3).backward()
        ascent = F.normalize(delta.grad.flatten(1)).view_as(delta)
        delta = (delta.detach() + 0.25 * ascent).renorm(2, 0, 0.5)
    torch.optim.SGD(net.parameters(), LR).step()
    assert_same_weights(actual, net, 1e-5)


def test_label_smoothing_adds_its_term_to_mart():
    net = nn.Linear(5, 3)
    x = torch.rand(8, 5)
    y = torch.randint(3, (8,))
    plain, smoothed = (fit_one_batch(net, (x, y), methods.MART(), Linf(0), label_smoothing=value) for value in (0, 0.2))
    difference = F.cross_entropy(net(x), y, label_smoothing=0.2) - F.cross_entropy(net(x), y)
    torch.testing.assert_close(plain.weight - smoothed.weight, LR * torch.autograd.grad(difference, net.weight)[0])
