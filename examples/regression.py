"""Adversarial training of a regression model, with a LightningModule that knows nothing of this library.

    pip install "lightning-adv[examples]"
    python examples/regression.py

The data is the diabetes set of Efron, Hastie, Johnstone and Tibshirani, as scikit-learn ships it.
"""

from typing import Any

import lightning as L
import torch
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_adv import Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation

TRAIN_COUNT = 320


class ProgressionRegressor(L.LightningModule):
    """Predicts disease progression from raw measurements. It has no `forward`, and standardizes inside its steps."""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.mean = nn.Buffer(mean)
        self.std = nn.Buffer(std)
        self.network = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))

    def compute_loss(self, batch: Any) -> Tensor:
        x, y = batch
        return F.mse_loss(self.network((x - self.mean) / self.std).squeeze(1), y)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.compute_loss(batch)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("test/loss", self.compute_loss(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main() -> list[dict[str, float]]:
    L.seed_everything(0)
    table = load_diabetes(scaled=False)
    x = torch.tensor(table.data, dtype=torch.float32)
    y = torch.tensor(table.target, dtype=torch.float32)
    y = (y - y[:TRAIN_COUNT].mean()) / y[:TRAIN_COUNT].std()
    train_loader = DataLoader(TensorDataset(x[:TRAIN_COUNT], y[:TRAIN_COUNT]), 64, shuffle=True)
    test_loader = DataLoader(TensorDataset(x[TRAIN_COUNT:], y[TRAIN_COUNT:]), 128)
    std, mean = torch.std_mean(x[:TRAIN_COUNT], 0)

    # Epsilon is in the units of the batch: 0.3 standard deviations for each measurement, and 0 for age and sex.
    is_exact = torch.tensor([name in ("age", "sex") for name in table.feature_names])
    threat = Linf(torch.where(is_exact, 0, 0.3 * std), bounds=None)

    results = []
    for name, callbacks in (("Standard training", []), ("Adversarial training", [AdversarialTraining(threat)])):
        trainer = L.Trainer(
            callbacks=[*callbacks, RobustEvaluation(threat)],
            max_epochs=10,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        module = ProgressionRegressor(mean, std)
        trainer.fit(module, train_loader)
        metrics = dict(trainer.test(module, test_loader, verbose=False)[0])
        print(f"{name}: clean MSE {metrics['test/clean_mse']:.2f}, robust MSE {metrics['test/robust_mse']:.2f}")
        results.append(metrics)
    return results


if __name__ == "__main__":
    main()
