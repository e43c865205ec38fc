"""Wall time of Fast, TRADES and MART beside their peers: python -m benchmarks.methods.speed

The contenders alternate, and each time is the best of the rounds. Every fit has new callbacks, so this library's times
include its first-batch validation. Networks are briefly pretrained on clean data, since an untrained network's logits
change too little for bfloat16 to resolve the TRADES divergence.
"""

import argparse
import copy
import logging
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torchattacks
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import peers
from benchmarks.methods.experiments import (
    CIFAR,
    FASHION,
    QUIET,
    ScheduledModule,
    build_loader,
    build_strided_cnn,
    load_images,
)
from benchmarks.speed import EPS, STEPS, Module
from benchmarks.tables import format_row, format_table
from lightning_adv import Linf
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.methods import MART, TRADES, Fast, Method
from lightning_adv.networks import cifar_resnet18, small_cnn

STEP_SIZE = 2.5 * EPS / STEPS
# The network, its data, the batch size, and the batches of a fit with ten steps.
CASES = {
    FASHION: (partial(build_strided_cnn, FASHION), FASHION, 128, 25),
    CIFAR: (partial(build_strided_cnn, CIFAR), CIFAR, 128, 20),
    "small_cnn": (small_cnn, FASHION, 128, 12),
    "resnet18": (cifar_resnet18, CIFAR, 64, 2),
}


class PeerMethodModule(Module):
    """A method's published loss, on the adversarial examples of a peer's attack."""

    def __init__(self, net: nn.Module, perturb: Any, loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__(net, perturb)
        self.loss = loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        self.network.eval()
        point = self.perturb(x, y)
        self.network.train()
        return self.loss(self(x).log_softmax(1), self(point).log_softmax(1), y)


def compute_trades_loss(clean: Tensor, perturbed: Tensor, y: Tensor) -> Tensor:
    return F.nll_loss(clean, y) + 6 * F.kl_div(perturbed, clean, reduction="batchmean", log_target=True)


def compute_mart_loss(clean: Tensor, perturbed: Tensor, y: Tensor) -> Tensor:
    wrong_probability = perturbed.exp().scatter(1, y[:, None], 0).amax(1)
    true_probability = clean.exp().gather(1, y[:, None])[:, 0]
    divergence = F.kl_div(perturbed, clean, reduction="none", log_target=True).sum(1)
    return (
        F.nll_loss(perturbed, y) + (5 * divergence * (1 - true_probability) - (1.0001 - wrong_probability).log()).mean()
    )


def prepare_fit(module: Module, data: Any, *callbacks: L.Callback) -> Callable[[], Any]:
    return partial(L.Trainer(callbacks=list(callbacks), max_epochs=1, accelerator="cpu", **QUIET).fit, module, data)


def prepare_method(method: Method, net: nn.Module, data: Any) -> Callable[[], Any]:
    return prepare_fit(Module(net), data, AdversarialTraining(Linf(EPS), method=method))


def prepare_peer_pgd(net: nn.Module, data: Any) -> Callable[[], Any]:
    return prepare_fit(Module(net, peers.build_torchattacks(net, (), EPS, STEPS)), data)


def prepare_peer_trades(net: nn.Module, data: Any) -> Callable[[], Any]:
    return prepare_fit(PeerMethodModule(net, torchattacks.TPGD(net, EPS, STEP_SIZE, STEPS), compute_trades_loss), data)


def prepare_peer_mart(net: nn.Module, data: Any) -> Callable[[], Any]:
    return prepare_fit(PeerMethodModule(net, peers.build_torchattacks(net, (), EPS, STEPS), compute_mart_loss), data)


def prepare_art_trades(net: nn.Module, data: Any) -> Callable[[], Any]:
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.defences.trainer import AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    x = data.dataset.x.numpy()
    y = F.one_hot(data.dataset.y, 10).numpy()
    size = data.batch_size
    module = Module(net)  # ART's trainer would take a Sequential's first layer for its output.
    optimizer = module.configure_optimizers()
    model = PyTorchClassifier(module, nn.CrossEntropyLoss(), x.shape[1:], 10, optimizer, clip_values=(0, 1))
    attack = ProjectedGradientDescentPyTorch(
        model, eps=EPS, eps_step=STEP_SIZE, max_iter=STEPS, num_random_init=1, batch_size=size, verbose=False
    )
    return partial(AdversarialTrainerTRADESPyTorch(model, attack, beta=6).fit, x, y, batch_size=size, nb_epochs=1)


CONTENDERS: dict[str, Callable[[nn.Module, Any], Callable[[], Any]]] = {
    "Fast": partial(prepare_method, Fast()),
    "PGD-10, torchattacks": prepare_peer_pgd,
    "TRADES": partial(prepare_method, TRADES()),
    "TRADES, torchattacks": prepare_peer_trades,
    "TRADES, ART": prepare_art_trades,
    "MART": partial(prepare_method, MART()),
    "MART, torchattacks": prepare_peer_mart,
}


@cache
def pretrain_network(case: str, root: Path, store: Path) -> tuple[nn.Module, Tensor, Tensor]:
    build, data, size, batches = CASES[case]
    torch.manual_seed(0)
    net = build()
    x, y = load_images(data, "train", root, store)
    count = 4 * size * batches
    prepare_fit(ScheduledModule(net), build_loader(x[-count:], y[-count:], batch_size=size))()
    return net, x, y


def time_batch(contender: str, size: int, batches: int, net: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the wall time per batch, in milliseconds."""
    run = CONTENDERS[contender](
        copy.deepcopy(net), build_loader(x[: size * batches], y[: size * batches], batch_size=size)
    )
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start) / batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--root", type=Path, default="data", help="the torchvision data directory")
    parser.add_argument("--store", type=Path, default="outputs/methods")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in CONTENDERS:  # Imports, and torch's own start-up.
        time_batch(name, 128, 1, *pretrain_network(FASHION, args.root, args.store))
    columns = ["Network", *CONTENDERS, "Fast / PGD-10", "TRADES speedup", "MART speedup"]
    print(f"Milliseconds a batch. torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print(format_table(columns))
    for case in args.cases:
        *_, size, batches = CASES[case]
        network_and_data = pretrain_network(case, args.root, args.store)
        # Fast's guard runs once per 50 batches, which a shorter fit would overweight.
        lengths = dict.fromkeys(CONTENDERS, batches) | {"Fast": max(4 * batches, 48)}
        rounds = [
            [time_batch(name, size, lengths[name], *network_and_data) for name in CONTENDERS]
            for _ in range(args.rounds)
        ]
        times = fast, pgd, trades, peer_trades_time, art, mart, peer_mart_time = list(
            map(min, zip(*rounds, strict=True))
        )
        ratios = f"{fast / pgd:.3f}", f"{min(peer_trades_time, art) / trades:.2f}x", f"{peer_mart_time / mart:.2f}x"
        print(format_row([case, *(f"{value:.1f}" for value in times), *ratios]), flush=True)


if __name__ == "__main__":
    main()
