"""Adversarial training of a tabular model with a separate epsilon per feature, including immutable features.

    pip install "lightning-adv[examples]"
    python examples/tabular.py

The data is Breast Cancer Wisconsin (Wolberg, Mangasarian, Street and Street), as scikit-learn ships it.
"""

import math

import lightning as L
import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_adv import AdversarialClassifier, Linf, Report, evaluate

TRAIN_COUNT = 400


def main() -> list[Report]:
    L.seed_everything(0)
    table = load_breast_cancer()
    order = torch.randperm(len(table.data))
    features = torch.tensor(table.data, dtype=torch.float32)[order]
    std, mean = torch.std_mean(features[:TRAIN_COUNT], 0)
    x_train, x_test = ((features - mean) / std).tensor_split([TRAIN_COUNT])
    y_train, y_test = torch.tensor(table.target)[order].tensor_split([TRAIN_COUNT])

    # Epsilon is in unnormalized units: half a standard deviation, and 0 for texture features. No feature is negative.
    is_immutable = torch.tensor(["texture" in name for name in table.feature_names])
    threat = Linf(torch.where(is_immutable, 0, 0.5 * std), bounds=(0, math.inf), mean=mean, std=std)

    reports = []
    for name, training_threat in (("Standard training", threat.scaled(0)), ("Adversarial training", threat)):
        model = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))
        module = AdversarialClassifier(model, training_threat, optimizer={"name": "Adam", "lr": 0.01})
        trainer = L.Trainer(max_epochs=20, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(module, DataLoader(TensorDataset(x_train, y_train), 50, shuffle=True))
        report = evaluate(model, (x_test, y_test), threat, keep_examples=True, progress=False)
        is_perturbed = (report.examples != x_test).any(0)
        print(f"{name}\n{report}\nPerturbed immutable features: {int(is_perturbed[is_immutable].sum())}\n")
        reports.append(report)
    return reports


if __name__ == "__main__":
    main()
