import pytest
import torch
from torch import nn

from lightning_adv import Linf
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.methods import Fast
from tests.helpers import PlainModule, build_loader, build_trainer

X = torch.full((64, 1), 0.5)
Y = torch.zeros(64, dtype=torch.long)


class NarrowBandModule(PlainModule):
    """Misclassifies only a narrow band of the ball, which large steps usually skip."""

    def __init__(self):
        super().__init__(nn.Linear(1, 1), lr=0)
        self.success_rates = []

    def forward(self, x):
        return torch.cat([0 * self.net(x), 0.026 - (x - 0.56).abs()], 1)

    def training_step(self, batch, batch_idx):
        self.success_rates.append((self(batch[0])[:, 1] > 0).float().mean().item())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("guard", [True, False])
def test_guard_increases_steps_after_catastrophic_overfitting_and_resumes(guard):
    module = NarrowBandModule()
    for epochs, path in [(3, None), (4, "last.ckpt")]:
        trainer = build_trainer(AdversarialTraining(Linf(0.1), method=Fast(guard=guard, warmup=0)), max_epochs=epochs)
        trainer.fit(module, build_loader(X, Y, batch_size=64), ckpt_path=path, weights_only=True)
        trainer.save_checkpoint("last.ckpt")
    assert module.success_rates[0] < 0.3
    assert [rate > 0.85 for rate in module.success_rates[2:]] == [guard, guard]


@pytest.mark.parametrize(
    ("eps", "expected"), [(0.2, [0.2] * 4), (0.3, [0.15, 0.225, 0.3, 0.3]), (0.5, [0, 0.25, 0.5, 0.5])]
)
def test_only_large_radius_warms_up(eps, expected):
    x = torch.tensor([[0.0], [1.0]]).repeat(8, 1)  # The standard deviation is 0.5, so the threshold is 0.2.
    distances = []

    class RecordingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            distances.append((batch[0] - x).abs().max().item())
            return super().training_step(batch, batch_idx)

    trainer = build_trainer(AdversarialTraining(Linf(eps, None), method=Fast(warmup=0.5)), max_epochs=4)
    trainer.fit(RecordingModule(nn.Linear(1, 2)), build_loader(x, Y[:16], batch_size=16))
    assert distances == pytest.approx(expected)
