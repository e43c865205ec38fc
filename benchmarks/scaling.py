"""Throughput on several ranks, and communication per step: python -m benchmarks.scaling speed|traffic

`speed` starts each number of ranks in turn, with one thread per rank, and reports the median of the rounds. The
batch size per rank is constant. Start-up and the first two batches are not timed.
`traffic` records the collectives of one training step on two ranks.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.evaluation import cases
from benchmarks.models import MODELS
from benchmarks.peers import PEERS
from benchmarks.speed import EPS, STEPS, Module
from benchmarks.tables import format_table
from benchmarks.traffic import record_collectives
from lightning_adv import PGD, Linf, methods
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation

WARMUP_BATCHES = 2
# Each rank's batch size and timed batches.
SIZES = {"cpu": {"cnn": (128, 24), "resnet18": (32, 5)}, "cuda": {"cnn": (256, 200), "resnet18": (128, 100)}}
ENSEMBLE_CASE = "mnist-trades"
ENSEMBLE_EXAMPLES = {"cpu": 2000, "cuda": 10_000}
QUIET: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
TRAFFIC_CASES = [
    ("ddp", "no attack"),
    ("ddp", "Madry"),
    ("ddp", "TRADES"),
    ("ddp", "MMA"),
    ("ddp", "AWP"),
    ("fsdp2", "no attack"),
    ("fsdp2", "Madry"),
    ("fsdp2 on demand", "Madry"),
]


class ShardableModule(Module):
    """Under FSDP2 each residual block is a unit. A peer's attack is created once the network is on its device."""

    def __init__(self, net: torch.nn.Module, peer: Any = None) -> None:
        super().__init__(net)
        self.peer = peer

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            blocks = [item for item in self.network.modules() if type(item).__name__.endswith("Block")]
            for unit in (*blocks, self.network):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self) -> None:
        self.perturb = self.peer and self.peer(self.network)

    on_test_start = on_train_start


class LoopTimer(L.Callback):
    """Times the loop from the start of `first_batch`. With `records_traffic`, records that batch's collectives."""

    def __init__(self, first_batch: int, records_traffic: bool = False) -> None:
        self.first_batch = first_batch
        self.records_traffic = records_traffic
        self.context = ExitStack()

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, batch_idx: int, *_: Any) -> None:
        if batch_idx == self.first_batch:
            self.start = self.read_clock(trainer)
            self.collectives = self.context.enter_context(record_collectives()) if self.records_traffic else []
        else:
            self.context.close()

    def on_train_end(self, trainer: L.Trainer, module: Any) -> None:
        self.seconds = self.read_clock(trainer) - self.start

    on_test_batch_start = on_train_batch_start
    on_test_end = on_train_end

    def read_clock(self, trainer: L.Trainer) -> float:
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
        trainer.strategy.barrier()
        return time.perf_counter()


def build_trainer(args: Any, strategy: str, *callbacks: L.Callback) -> L.Trainer:
    distributed = "ddp" if strategy == "ddp" else ModelParallelStrategy(args.ranks, 1)
    options = {"strategy": distributed if args.ranks > 1 else "auto", "devices": args.ranks, "inference_mode": False}
    return L.Trainer(accelerator=args.accelerator, callbacks=list(callbacks), max_epochs=1, **options, **QUIET)


def build_workload(model: str, batch_size: int, batches: int) -> tuple[torch.nn.Module, DataLoader]:
    build, shape = MODELS[model]
    count = batch_size * batches
    torch.manual_seed(0)
    return build(), DataLoader(TensorDataset(torch.rand(count, *shape), torch.randint(10, (count,))), batch_size)


def measure_throughput(args: Any) -> Iterator[tuple[str, float]]:
    """Yield each job's examples per second, summed over the ranks."""
    threat = Linf(EPS)
    attack = PGD(steps=STEPS)
    jobs = [("Training", "ddp", None), ("Training", "fsdp2", None), ("Evaluation", "ddp", None)]
    jobs += [(job, "ddp", peer) for peer in args.peers for job in ("Training", "Evaluation")]
    for model in args.models:
        batch_size, batches = SIZES[args.accelerator][model]
        for job, strategy, peer in jobs:
            net, loader = build_workload(model, batch_size, (WARMUP_BATCHES + batches) * args.ranks)
            module = ShardableModule(
                net, peer and (lambda net, p=peer, m=model: PEERS[p](net, MODELS[m][1], EPS, STEPS))
            )
            callbacks = [] if peer else [AdversarialTraining(threat, attack), RobustEvaluation(threat, attack)]
            timer = LoopTimer(WARMUP_BATCHES)
            trainer = build_trainer(args, strategy, timer, *callbacks)
            if job == "Training":
                trainer.fit(module, loader)
            else:
                trainer.test(module, loader, verbose=False)
            name = f"{job}, PGD-{STEPS}{f' of {peer}' if peer else ''} | {model} | {strategy}"
            yield name, batch_size * batches * args.ranks / timer.seconds
    if "LIGHTNING_ADV_DATA" in os.environ:
        case = cases.CASES[ENSEMBLE_CASE]
        count = ENSEMBLE_EXAMPLES[args.accelerator]
        timer = LoopTimer(0)
        trainer = build_trainer(args, "ddp", timer, RobustEvaluation(case.threat))
        loader = DataLoader(TensorDataset(*(item[:count] for item in case.data(False))), 100)
        (metrics,) = trainer.test(ShardableModule(cases.load_model(ENSEMBLE_CASE)), loader, verbose=False)
        print(f"{args.ranks} rank(s): {round(metrics['test/robust_acc'] * count)} of {count} robust", file=sys.stderr)
        yield f"Full evaluation | {ENSEMBLE_CASE} | ddp", count / timer.seconds


def measure_traffic(args: Any) -> Iterator[tuple[str, Any]]:
    """Yield each case's collectives in one step, as pairs of an operation and this rank's bytes."""
    for strategy, name in TRAFFIC_CASES:
        options = {"gathered_gib": 0} if strategy.endswith("on demand") else {}
        callbacks = (
            [AdversarialTraining(Linf(EPS), method=getattr(methods, name)(), **options)] if name in dir(methods) else []
        )
        net, loader = build_workload("resnet18", 2, (WARMUP_BATCHES + 2) * args.ranks)
        timer = LoopTimer(WARMUP_BATCHES, records_traffic=True)
        build_trainer(args, strategy, timer, *callbacks).fit(ShardableModule(net), loader)
        yield f"{strategy} | {name}", timer.collectives


def launch_ranks(ranks: int) -> dict[str, Any]:
    """Rerun this command in a new process group of `ranks` ranks, and return its results."""
    command = [sys.executable, "-m", "benchmarks.scaling", *sys.argv[1:], "--ranks", str(ranks)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def report_speed(args: Any) -> None:
    max_ranks = args.devices or (torch.cuda.device_count() if args.accelerator == "cuda" else 2)
    results: dict[str, dict[int, list[float]]] = {}
    for _ in range(args.rounds):
        for ranks in sorted({1, max_ranks}):
            for name, rate in launch_ranks(ranks).items():
                results.setdefault(name, {1: [], max_ranks: []})[ranks].append(rate)
    rows = []
    for name, item in results.items():
        one, distributed = (statistics.median(item[ranks]) for ranks in (1, max_ranks))
        rounds = ", ".join(f"{b / a:.2f}" for a, b in zip(item[1], item[max_ranks], strict=True))
        rows.append([name, f"{one:.1f}", f"{distributed:.1f}", f"{distributed / one:.2f}x", rounds])
    print(format_table(["Job", "Model", "Strategy", "1 rank", f"{max_ranks} ranks", "Speedup", "By round"], rows))


def report_traffic(args: Any) -> None:
    rows = []
    for name, collectives in launch_ranks(2).items():
        # An all-gather's recorded size is this rank's half of the tensor.
        byte_count = sum(size * 2 if operation == "all_gather" else size for operation, size in collectives)
        rows.append([name, len(collectives), f"{byte_count / 1e6:.2f}"])
    print(format_table(["Strategy", "Method", "Collectives", "MB"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "traffic"])
    parser.add_argument("--accelerator", choices=list(SIZES), default="cpu")
    parser.add_argument("--devices", type=int, help="to compare with one; by default 2 CPU ranks, or all GPUs")
    parser.add_argument("--models", nargs="*", choices=list(SIZES["cpu"]), default=list(SIZES["cpu"]))
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=[])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if args.ranks is None:
        (report_speed if args.what == "speed" else report_traffic)(args)
        return
    results = dict((measure_throughput if args.what == "speed" else measure_traffic)(args))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(json.dumps(results))


if __name__ == "__main__":
    main()
