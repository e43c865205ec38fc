"""Reports with known per-example results, built without an attack."""

import math

import torch

from lightning_adv import L2, Linf, Report

CLASS_NAMES = ["$a_{b$", "=1+1", "two\nlines", "größe", "<script>alert(1)</script>"]
THREAT = Linf(8 / 255, (-math.inf, 50), mean=[0.485, 0.456, 0.406], std=0.225)
SETTINGS = {"threat": THREAT.to_config(), "attack": "Ensemble()", "seed": 3, "findings": [], "seconds": 1.5}


def build_report(**fields):
    """Return a report of 20 examples, 4 per class: 4 misclassified, 6 attacked successfully and 10 robust."""
    defaults = {
        "labels": torch.arange(20) // 4,
        "broken_by": ["clean"] * 4 + ["PGD"] * 5 + ["Square"] + [None] * 10,
        "class_names": CLASS_NAMES,
        "fingerprints": torch.linspace(1, 2, 20, dtype=torch.float64),
    }
    return Report(**SETTINGS | defaults | fields)


def build_curve_report(**fields):
    broken_at = torch.tensor([0] * 4 + [4 / 255] * 2 + [8 / 255] * 4 + [math.inf] * 10, dtype=torch.float64)
    return build_report(radii=[4 / 255, 8 / 255], broken_at=broken_at, **fields)


def build_union_report(**fields):
    members = {"linf": build_report(), "l2": build_report(threat=L2(0.5).to_config(), broken_by=[None] * 20)}
    threat = {"name": "UnionThreat", "threats": [member.threat for member in members.values()]}
    return build_report(threat=threat, members=members, **fields)


def build_regression_report(robust_errors=(1.0, 2.0, 3.0, 6.0)):
    errors = {"clean_mse": torch.tensor([0.0, 1, 1, 2]).double(), "robust_mse": torch.tensor(robust_errors).double()}
    metrics = {name: values.mean().item() for name, values in errors.items()}
    fields = {"task": "regression", "task_metrics": metrics, "example_metrics": errors}
    return Report(labels=None, broken_by=["APGD"] * 4, fingerprints=torch.ones(4).double(), **SETTINGS, **fields)


def build_dense_report():
    accuracies = torch.tensor([0.5, math.nan, 1.0], dtype=torch.float64)
    metrics = {"clean_acc": 0.75, "robust_acc": 0.375, "clean_miou": 0.6, "robust_miou": 0.2}
    example_metrics = {"clean_acc": accuracies, "robust_acc": accuracies / 2}
    fields = {"task": "dense", "task_metrics": metrics, "example_metrics": example_metrics}
    return Report(labels=None, broken_by=["APGD", None, "APGD"], **SETTINGS, **fields)
