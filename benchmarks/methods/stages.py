"""Training one run, and evaluating the result."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks import peers
from benchmarks.methods import experiments
from benchmarks.methods.experiments import (
    OPTIMIZER,
    PEER,
    QUIET,
    ROTATIONS,
    SCHEDULER,
    Run,
    ScheduledModule,
    build_loader,
)
from lightning_adv import FGSM, PGD, AdversarialClassifier, Linf, Spatial, Threat, WorstOf, evaluate

SUBSET_SIZE = 1000


def train_network(run: Run, x: Tensor, y: Tensor) -> tuple[nn.Module, float]:
    """Return the trained network and the process time of the fit, in seconds."""
    L.seed_everything(run.seed, verbose=False)
    net = experiments.build_strided_cnn(run.data)
    settings = experiments.SETTINGS.get(run.method, {})
    module: L.LightningModule
    if run.method == PEER:
        module = ScheduledModule(net, peers.build_torchattacks(net, x.shape[1:], run.threat.eps, 10))
    else:
        optimization: dict[str, Any] = {"optimizer": OPTIMIZER, "scheduler": SCHEDULER}
        module = AdversarialClassifier(net, run.threat, seed=run.seed, **optimization, **settings)
    # A replay counts as an epoch, so that all methods make the same number of updates.
    epochs = experiments.EPOCHS[run.data] // settings.get("method", {}).get("replays", 1)
    trainer = L.Trainer(max_epochs=epochs, accelerator="cpu", **QUIET)
    count = experiments.TRAINING_IMAGES[run.data]
    start = time.process_time()
    trainer.fit(module, build_loader(x[:count], y[:count], shuffle=True))
    return net, time.process_time() - start


def get_measurements(run: Run) -> dict[str, Callable[[nn.Module, Tensor, Tensor], float]]:
    """Return the run's metrics, in percent. Those ending in "all" use all test images, the rest `SUBSET_SIZE`."""
    bind_accuracy = partial(partial, _measure_accuracy, threat=run.threat)
    if run.radius == ROTATIONS:
        return {
            "clean all": bind_accuracy(),
            "average all": bind_accuracy(attack=WorstOf(tries=1), includes_clean=False),
            "worst of 10": bind_accuracy(attack=WorstOf(tries=10)),
            "worst of 100": bind_accuracy(attack=WorstOf(tries=100)),
        } | {f"angle {degrees}": partial(_measure_rotated_accuracy, degrees) for degrees in experiments.ANGLES}
    metrics: dict[str, Any] = {}
    if run.method in ("Madry", "Fast", PEER) or run in experiments.BETA_SWEEP + experiments.RADIUS_SWEEP:
        metrics |= {"clean all": bind_accuracy(), "pgd all": bind_accuracy(attack=PGD(steps=20, stop_at_win=True))}
    if run in experiments.RADIUS_SWEEP and run.radius != "0.1":
        metrics["pgd at 0.1 all"] = partial(metrics["pgd all"], threat=Linf(0.1))
    if run in experiments.TABLES:
        metrics |= {
            "clean": bind_accuracy(),
            "fgsm": bind_accuracy(attack=FGSM()),
            "pgd": bind_accuracy(attack=PGD(steps=20)),
        }
        metrics |= {
            "cw": bind_accuracy(attack=PGD(steps=20), objective="margin"),
            "full": partial(_measure_robust_accuracy, run.threat),
        }
    return metrics


def _measure_accuracy(
    net: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    attack: Any = None,
    includes_clean: bool = True,
    **options: Any,
) -> float:
    correct_count = 0
    for batch, labels in build_loader(x, y, batch_size=250):
        points = [] if attack is None else [attack.perturb(net, batch, labels, threat, **options)]
        with torch.no_grad():
            predictions = torch.stack([net(point).argmax(1) for point in points + [batch] * includes_clean])
        correct_count += int((predictions == labels).all(0).sum())
    return 100 * correct_count / len(x)


def _measure_rotated_accuracy(degrees: int, net: nn.Module, x: Tensor, y: Tensor) -> float:
    return _measure_accuracy(net, v2.functional.rotate(x, degrees, v2.InterpolationMode.BILINEAR), y, Spatial())


def _measure_robust_accuracy(threat: Threat, net: nn.Module, x: Tensor, y: Tensor) -> float:
    return 100 * evaluate(net, (x, y), threat, progress=False).robust_accuracy
