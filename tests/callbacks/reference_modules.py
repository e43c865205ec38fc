"""Modules that do adversarial training by hand, as references for the callback."""

import torch
from torch.nn import functional as F

from lightning_adv import PGD, Linf
from lightning_adv.utils.rng import create_keyed_generator
from tests.helpers import PlainModule, build_loader, build_trainer, run_reference_pgd

EPS = 0.1
THREAT = Linf(EPS)
DETERMINISTIC_PGD = PGD(steps=3, random_start=False)


def fit_module(module, *callbacks, data=None, **trainer_options):
    build_trainer(*callbacks, **trainer_options).fit(module, build_loader() if data is None else data)
    return module


class ReferenceMadry(PlainModule):
    def compute_logits(self, x):
        return self(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.eval()
        x_adv = run_reference_pgd(
            lambda candidate: F.cross_entropy(self.compute_logits(candidate).to(x.dtype), y, reduction="sum"), x, EPS, 3
        )
        self.train()
        return F.cross_entropy(self.compute_logits(x_adv), y)


class ReferenceTrades(ReferenceMadry):
    def compute_divergence(self, x_adv, clean_logits):
        log_probabilities = self.compute_logits(x_adv).log_softmax(1)
        return F.kl_div(log_probabilities, clean_logits.log_softmax(1), log_target=True, reduction="sum")

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.eval()
        target = self.compute_logits(x).detach()
        generator = create_keyed_generator("cpu", 0, 0, "train", self.current_epoch, batch_idx)
        start = (x + 0.001 * torch.randn(x.shape, generator=generator, dtype=x.dtype)).clamp(0, 1)
        x_adv = run_reference_pgd(lambda candidate: self.compute_divergence(candidate, target), x, EPS, 3, start)
        self.train()
        logits = self.compute_logits(x)
        return self.compute_clean_loss(logits, y) + 6 * self.compute_divergence(x_adv, logits) / len(x)

    def compute_clean_loss(self, logits, y):
        return F.cross_entropy(logits, y)


class InputRecorder(PlainModule):
    def __init__(self, net=None):
        super().__init__(net)
        self.inputs = []

    def training_step(self, batch, batch_idx):
        self.inputs.append(batch[0].detach().clone())
        return super().training_step(batch, batch_idx)


class ManualModule(PlainModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
