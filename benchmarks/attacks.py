"""The sparse attacks against their peers, and the cost of one `perturb` call on a tiny network.

python -m benchmarks.attacks l0|patch|overhead [--models NAME ...] [--examples N] [--first INDEX]

`l0` and `patch` read MNIST and the published models from LIGHTNING_ADV_DATA. Times are CPU seconds on one thread.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

from benchmarks.evaluation.cases import CASES, load_model
from benchmarks.tables import format_row, format_table
from lightning_adv import FGSM, L0, PGD, Linf, PatchThreat, Square, Threat, evaluate

L0_BUDGETS = (5, 10, 15)
PATCH_SIZES = (4,)
# Offsets from the image center, in pixels. They share ART's default of 500 iterations.
ART_OFFSETS = ((0, 0), (-4, -4), (-4, 4), (4, -4), (4, 4))
Rows = Iterator[list[object]]


def measure_cpu_time(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    result = function()
    return result, time.process_time() - start


def count_changed_features(x_adv: Tensor, x: Tensor) -> Tensor:
    return (x_adv != x).flatten(1).sum(1)


def compute_patch_sides(x_adv: Tensor, x: Tensor) -> Tensor:
    """Return the side of the smallest square that contains each example's perturbation."""
    indices = [is_changed.any(0).nonzero() for is_changed in x_adv != x]
    return torch.tensor([(each.amax(0) - each.amin(0)).max() + 1 if len(each) else 0 for each in indices])


def run_evaluation(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> tuple[Tensor, float]:
    """Return the adversarial examples of `evaluate` with its defaults, and its time."""
    report, seconds = measure_cpu_time(partial(evaluate, model, (x, y), threat, keep_examples=True, progress=False))
    assert 0 <= report.examples.min() <= report.examples.max() <= 1
    return report.examples, seconds


def find_robust(model: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor, is_allowed: Tensor) -> Tensor:
    """Return the mask of robust examples, computed the same way for every tool."""
    return (model(x).argmax(1) == y) & ((model(x_adv).argmax(1) == y) | ~is_allowed)


def format_results(robust: Tensor, seconds: float, peer_robust: Tensor, peer_seconds: float) -> list[object]:
    counts = [int(mask.sum()) for mask in (robust, peer_robust, robust & ~peer_robust)]
    return [*counts, f"{seconds:.1f}", f"{peer_seconds:.1f}", f"{seconds / peer_seconds:.2f}"]


def compare_l0(model: nn.Module, x: Tensor, y: Tensor) -> Rows:
    sys.modules.setdefault("visdom", MagicMock())  # adv-lib imports it for an optional logger.
    from adv_lib.attacks import sigma_zero

    peer_adv, peer_seconds = measure_cpu_time(partial(sigma_zero, model, x, y))
    for k in L0_BUDGETS:
        x_adv, seconds = run_evaluation(model, x, y, L0(k, unit="feature"))
        robust = find_robust(model, x, y, x_adv, count_changed_features(x_adv, x) <= k)
        peer_robust = find_robust(model, x, y, peer_adv, count_changed_features(peer_adv, x) <= k)
        yield [k, *format_results(robust, seconds, peer_robust, peer_seconds)]


def run_art_patch(model: nn.Module, x: Tensor, y: Tensor, size: int) -> Tensor:
    """Optimize one ART patch per example and location, until the first that succeeds."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu")
    x_adv = x.clone()
    for index in range(len(x)):
        image = x[index : index + 1].numpy()
        for offsets in ART_OFFSETS:
            left, top = ((x.shape[-1] - size) // 2 + offset for offset in offsets)
            attack = AdversarialPatchPyTorch(
                classifier,
                rotation_max=0.0,
                learning_rate=0.1,
                max_iter=500 // len(ART_OFFSETS),
                patch_shape=(x.shape[1], size, size),
                patch_location=(left, top),
                patch_type="square",
                targeted=False,
                verbose=False,
            )
            attack.generate(image, y[index : index + 1].numpy())
            x_adv[index] = torch.from_numpy(attack.apply_patch(image, scale=size / x.shape[-1]))[0]
            if model(x_adv[index : index + 1]).argmax() != y[index]:
                break
    return x_adv


def compare_patch(model: nn.Module, x: Tensor, y: Tensor) -> Rows:
    for size in PATCH_SIZES:
        peer_adv, peer_seconds = measure_cpu_time(partial(run_art_patch, model, x, y, size))
        x_adv, seconds = run_evaluation(model, x, y, PatchThreat(size))
        robust = find_robust(model, x, y, x_adv, compute_patch_sides(x_adv, x) <= size)
        # ART resamples its patch, which can widen it. Every one of its successes counts nevertheless.
        peer_robust = find_robust(model, x, y, peer_adv, torch.tensor(True))
        yield [size, *format_results(robust, seconds, peer_robust, peer_seconds)]


def compare_overhead() -> Rows:
    import torchattacks

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).eval()
    x = torch.rand(32, 1, 8, 8)
    y = model(x).argmax(1)
    eps = 1e-4  # Too small to succeed, so no example stops early.
    threat = Linf(eps)
    pairs = {
        "FGSM": (FGSM(), torchattacks.FGSM(model, eps)),
        "PGD-10": (PGD(step_size=eps / 4), torchattacks.PGD(model, eps, eps / 4, steps=10)),
        "Square-100": (Square(steps=100), torchattacks.Square(model, eps=eps, n_queries=100)),
    }
    for name, (attack, peer) in pairs.items():
        calls = partial(attack.perturb, model, x, y, threat), partial(peer, x, y)
        times = torch.tensor([[measure_cpu_time(call)[1] for call in calls] for _ in range(30)])
        seconds, peer_seconds = times.median(0).values.tolist()
        yield [name, f"{1000 * seconds:.2f}", f"{1000 * peer_seconds:.2f}", f"{seconds / peer_seconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["l0", "patch", "overhead"])
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=["mnist-certified", "mnist-trades"])
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="The index of the first test example.")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.benchmark == "overhead":
        print(format_table(["Attack", "lightning-adv (ms)", "torchattacks (ms)", "Ratio"], compare_overhead()))
        return
    columns = ["Model", "Budget", "Robust", "Robust, peer", "Missed", "Seconds", "Seconds, peer", "Ratio"]
    print(format_table(columns))
    compare = compare_l0 if arguments.benchmark == "l0" else compare_patch
    rows = slice(arguments.first, arguments.first + arguments.examples)
    for name in arguments.models:
        x, y = CASES[name].data(False)
        for row in compare(load_model(name).requires_grad_(False), x[rows], y[rows]):
            print(format_row([name, *row]), flush=True)


if __name__ == "__main__":
    main()
