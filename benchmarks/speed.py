"""Throughput with PGD-10 beside the peers: python -m benchmarks.speed

Each contender starts a run of `--run-length` batches from fresh weights, of which the first few are measured. The
start-up time is what the warm-up batches take beyond the later ones, which includes validation and compilation.
Contenders take turns, and each throughput is the best of the rounds.
"""

import argparse
import gc
import logging
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.models import MODELS
from benchmarks.peers import PEERS
from benchmarks.tables import format_row, format_table
from lightning_adv import PGD, AdversarialClassifier, Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation

EPS = 8 / 255
STEPS = 10
OURS = "lightning-adv"
CLEAN = "clean"
WARMUP_BATCHES = {"cpu": 1, "cuda": 3}
# Each row is model:batch size:measured batches.
DEFAULT_ROWS = {
    "cpu": ["cnn:32:20", "cnn:256:4", "resnet18:32:3", "vit:32:3", "mlp:64:12", "mlp:256:5", "mobilenet:32:4"],
    "cuda": ["cnn:128:100", "resnet18:128:100", "resnet18:512:30", "wrn:128:20", "vit-s16:64:15", "resnet50:64:15"],
}
QUIET: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Measurement(NamedTuple):
    examples_per_second: float
    startup_seconds: float
    peak_bytes: int


class Module(L.LightningModule):
    """An ordinary module, which calls a peer's attack in its step if it is given one."""

    def __init__(self, network: nn.Module, perturb: Any = None) -> None:
        super().__init__()
        self.network = network
        self.perturb = perturb

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        if self.perturb is not None:
            self.network.eval()
            x = self.perturb(x, y)
            self.network.train()
        return F.cross_entropy(self(x), y)

    def test_step(self, batch: list[Tensor]) -> None:
        if self.perturb is not None:
            x, y = batch
            with torch.enable_grad():
                x_adv = self.perturb(x, y)
            self.log("robust", ((self(x).argmax(1) == y) & (self(x_adv).argmax(1) == y)).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


@dataclass
class TimedLoader:
    """Yields batches that are already on the device, and reads the clock after the warm-up and after the last one."""

    x: Tensor
    y: Tensor
    warmup_count: int
    times: list[float]

    def __len__(self) -> int:
        return len(self.x)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index in range(len(self)):
            if index == self.warmup_count:
                self.record_time()
            yield self.x[index], self.y[index]

    def record_time(self) -> None:
        torch.get_device_module(self.x.device).synchronize()
        self.times.append(time.perf_counter())


class StopAfterEpoch(L.Callback):
    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        trainer.should_stop = True


def run_contender(contender: str, network: nn.Module, loader: TimedLoader, args: argparse.Namespace) -> None:
    """Process all batches through `args.interface`. The contender `CLEAN` trains without an attack."""
    threat = Linf(EPS)
    attack = PGD(steps=STEPS)
    perturb = PEERS[contender](network, loader.x.shape[2:], EPS, STEPS) if contender in PEERS else None
    if args.interface == "perturb":
        loader.record_time()
        for x, y in loader:
            perturb(x, y) if perturb else attack.perturb(network, x, y, threat, backend=args.backend)
        return
    module: Any = Module(network, perturb)
    callbacks: list[L.Callback] = [StopAfterEpoch()]
    if contender == OURS and args.interface == "module":
        optimizer = {"name": "SGD", "lr": 0.01, "momentum": 0.9}
        module = AdversarialClassifier(network, threat, optimizer=optimizer, backend=args.backend)
    elif contender == OURS and args.interface == "test":
        callbacks.append(RobustEvaluation(threat, attack, backend=args.backend))
    elif contender == OURS:
        callbacks.append(AdversarialTraining(threat, backend=args.backend))
    trainer = L.Trainer(
        callbacks=callbacks,
        max_epochs=max(args.run_length // len(loader), 1),
        accelerator=args.device,
        devices=1,
        precision=args.precision,
        inference_mode=contender == OURS,
        **QUIET,
    )
    loader.record_time()
    if args.interface == "test":
        trainer.test(module, loader, verbose=False)
    else:
        trainer.fit(module.train(), loader)


def measure(contender: str, row: str, args: argparse.Namespace) -> Measurement:
    model, *sizes = row.split(":")
    batch_size, batch_count = map(int, sizes)
    build_network, shape = MODELS[model]
    warmup_count = WARMUP_BATCHES[args.device]
    torch.manual_seed(0)
    x = torch.rand(warmup_count + batch_count, batch_size, *shape, device=args.device)
    loader = TimedLoader(x, torch.randint(10, x.shape[:2], device=args.device), warmup_count, [])
    gc.collect()
    is_cuda = args.device == "cuda"
    if is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    reserved_bytes = torch.cuda.memory_reserved() if is_cuda else 0
    network = build_network().to(args.device)
    # With their initial BatchNorm statistics, deep networks have no input gradient in eval mode.
    torch.optim.swa_utils.update_bn([x[0, :8]], network)
    run_contender(contender, network.eval(), loader, args)
    loader.record_time()
    start, warm, end = loader.times
    batch_seconds = (end - warm) / batch_count
    peak_bytes = torch.cuda.max_memory_reserved() - reserved_bytes if is_cuda else 0
    return Measurement(batch_size / batch_seconds, max(warm - start - warmup_count * batch_seconds, 0), peak_bytes)


def measure_row(row: str, args: argparse.Namespace) -> list[object]:
    # First, while no CUDA graph holds memory.
    clean = measure(CLEAN, row, args) if args.device == "cuda" and args.interface == "fit" else None
    rounds = [{name: measure(name, row, args) for name in (OURS, *args.peers)} for _ in range(args.rounds)]
    rates = {name: max(results[name].examples_per_second for results in rounds) for name in rounds[0]}
    ratio = rates[OURS] / max(rates[name] for name in args.peers)
    first = rounds[0][OURS]
    memory = "" if clean is None else f"{first.peak_bytes / clean.peak_bytes:.2f}x"
    cells = [f"{rate:,.1f}" for rate in rates.values()]
    return [*row.split(":")[:2], *cells, f"{ratio:.2f}x", f"{first.startup_seconds:.1f}", memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"model:batch size:batches, with a model from {list(MODELS)}")
    parser.add_argument("--device", choices=list(DEFAULT_ROWS), default="cpu")
    parser.add_argument("--precision", default="32-true", help="the Trainer's")
    parser.add_argument("--backend", choices=["auto", "eager", "compile"], default="auto")
    parser.add_argument("--interface", choices=["fit", "module", "test", "perturb"], default="fit")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--run-length", type=int, default=10_000, help="the batches of the whole run")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="lightning")
    logging.disable(logging.INFO)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}, {args.precision}, backend={args.backend}\n")
    print(format_table(["Model", "Batch", OURS, *args.peers, "Against the fastest peer", "Start-up, s", "Memory"]))
    for row in args.rows or DEFAULT_ROWS[args.device]:
        print(format_row(measure_row(row, args)), flush=True)


if __name__ == "__main__":
    main()
