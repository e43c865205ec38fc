"""The audit against backdoors and label flips: python -m benchmarks.poisoning.detection PART... --root data

--root holds cifar10/{train,test}/<class>/, and torchvision stores Fashion-MNIST there. Networks are cached in --models.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.poisoning.trials import BACKDOOR_TRIALS, CLEAN_LABEL_TRIALS, LABEL_TRIALS, TRIGGERS, Trial, load_images
from benchmarks.tables import format_row, format_table
from lightning_adv.metrics import BackdoorSuccessRate
from lightning_adv.poisoning import audit

ART_FRACTION = 0.05


@torch.no_grad()
def compute_logits(network: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([network(batch) for batch in x.split(128)])


def find_art_suspects(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Run ART's spectral signature defense, which flags `ART_FRACTION` of every class."""
    from art.defences.detector.poison import SpectralSignatureDefense
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(network, nn.CrossEntropyLoss(), x.shape[1:], 10, device_type="cpu")
    defense = SpectralSignatureDefense(classifier, x.numpy(), np.eye(10)[y], expected_pp_poison=ART_FRACTION / 1.5)
    with torch.no_grad():
        return torch.tensor(list(defense.detect_poison()[0]))


def find_cleanlab_suspects(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Run confident learning on cross-validated logistic regression of the last convolution's pooled features.

    cleanlab requires out-of-sample probabilities. This provides them without retraining the network, like the audit.
    """
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    features = compute_logits(nn.Sequential(network[:-4], nn.AdaptiveAvgPool2d(2), nn.Flatten()), x)
    features = (features - features.mean(0)) / features.std(0).clamp(min=1e-6)
    model = LogisticRegression(alpha=20, max_iter=200, tol=1e-3)
    probabilities = cross_val_predict(model, features.numpy(), y.numpy(), cv=5, method="predict_proba")
    return torch.tensor(
        find_label_issues(y.numpy(), probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    )


def format_detection(suspects: Tensor, poisons: Tensor, example_count: int) -> str:
    """Return the percentage of the poisons that are detected, and of the data that is flagged."""
    recall = f"{100 * torch.isin(poisons, suspects).float().mean():.0f}" if len(poisons) else "-"
    return f"{recall} / {100 * len(suspects) / example_count:.1f}"


def measure_attack_success(network: nn.Module, trial: Trial, root: Path) -> str:
    """Return the backdoor's success rate in percent on 2,000 test images."""
    if trial.trigger is None:
        return "-"
    images, y = (values[:2000] for values in load_images(root, trial.data, "test"))
    x = images / 255
    triggered = torch.stack([TRIGGERS[trial.trigger](image) for image in x])
    source = None if trial.source == trial.target else trial.get_class_index(trial.source)
    metric = BackdoorSuccessRate(trial.get_class_index(trial.target), source)
    return f"{100 * metric(compute_logits(network, x), compute_logits(network, triggered), y):.0f}"


def benchmark_backdoors(trials: list[Trial], args: argparse.Namespace) -> None:
    columns = [
        "Trial",
        "Attack success",
        "Detected / flagged",
        "Separation",
        "False classes",
        "Label suspects",
        "CPU s",
    ]
    print(format_table(columns))
    for trial in trials:
        x, y, poisons = trial.build_training_set(args.root)
        network = trial.load_or_train(args.root, args.models)
        start = time.process_time()
        result = audit(network, (x, y))
        seconds = time.process_time() - start
        target = trial.get_class_index(trial.target)
        cells = [
            trial.name,
            measure_attack_success(network, trial, args.root),
            format_detection(result.suspects, poisons, len(y)),
            "-" if target is None else f"{result.signatures[target].separation:.1f}",
            len(set(result.poisoned_classes) - {target}),
            f"{100 * len(result.label_suspects) / len(y):.1f}",
            f"{seconds:.1f}",
        ]
        print(format_row(cells), flush=True)


def benchmark_labels(args: argparse.Namespace) -> None:
    print(format_table(["Trial", "Memorized", "`label_suspects`", "ART", "cleanlab", "cleanlab, top 5%", "`suspects`"]))
    for trial in LABEL_TRIALS:
        x, y, poisons = trial.build_training_set(args.root)
        network = trial.load_or_train(args.root, args.models)
        memorized = compute_logits(network, x[poisons]).argmax(1) == y[poisons] if len(poisons) else None
        result = audit(network, (x, y))
        cleanlab = find_cleanlab_suspects(network, x, y)
        suspects = result.label_suspects, find_art_suspects(network, x, y), cleanlab, cleanlab[: len(y) // 20]
        cells = [format_detection(indices, poisons, len(y)) for indices in (*suspects, result.suspects)]
        memorized_text = "-" if memorized is None else f"{100 * memorized.float().mean():.0f}"
        print(format_row([trial.name, memorized_text, *cells]), flush=True)


def benchmark_pretrained(args: argparse.Namespace) -> None:
    """Audit 3,000 CIFAR-10 images with a frozen ImageNet ResNet-18, which has never seen the poisons."""
    import timm

    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
    mean, std = (torch.tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    network = nn.Sequential(nn.Upsample(size=48, mode="bilinear"), backbone)
    print(format_table(["Trial", "`suspects`", "`label_suspects`"]))
    for trigger in ("patch", None):
        trial = Trial("cifar10", trigger, "automobile", "truck", size=3000)
        x, y, poisons = trial.build_training_set(args.root)
        result = audit(network, ((x - mean) / std, y))
        cells = [format_detection(indices, poisons, len(y)) for indices in (result.suspects, result.label_suspects)]
        print(format_row([f"automobile to truck, {trigger or 'flips'}", *cells]), flush=True)


def main() -> None:
    parts = {
        "backdoors": lambda args: benchmark_backdoors(BACKDOOR_TRIALS, args),
        "clean-label": lambda args: benchmark_backdoors(CLEAN_LABEL_TRIALS, args),
        "labels": benchmark_labels,
        "pretrained": benchmark_pretrained,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--root", type=Path, default=os.environ.get("LIGHTNING_ADV_DATA", "data"))
    parser.add_argument("--models", type=Path, default=Path("outputs/poisoning"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
