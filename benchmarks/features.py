"""Time and memory of imports, of each attack and of each evaluation interface, on small and large inputs.

    python -m benchmarks.features [start-up] [attacks] [evaluation]

Each measurement runs in a separate process, on one thread. Times are processor times: of the first call, and the
minimum of the later ones.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import Mock

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_adv import APGD, FAB, FGSM, L2, PGD, AdversarialClassifier, Linf, Square, evaluate
from lightning_adv.attacks import FMN

EPS = 2 / 255
Job = Callable[[nn.Module, Tensor, Tensor], Any]


def build_case(count: int, width: int) -> tuple[nn.Module, Tensor, Tensor]:
    """Return a network and inputs that nothing was tuned on, with its own predictions as labels."""
    torch.manual_seed(0)
    widths = (3, width), (width, 2 * width)
    blocks = [part for a, b in widths for part in (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.SiLU())]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2 * width * 36, 10))
    y = torch.randint(10, (2000,))
    patterns = torch.rand(10, 3, 24, 24)
    x = 0.06 * patterns[y] + 0.94 * torch.rand(2000, 3, 24, 24)
    optimizer = torch.optim.Adam(model.parameters())
    for rows in torch.arange(1000, 2000).repeat(2).split(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval(), x[:count], model(x[:count]).argmax(1)


def build_peer_job(name: str, **options: Any) -> Job:
    import torchattacks

    return lambda model, x, y: getattr(torchattacks, name)(model, **{"eps": EPS} | options)(x, y)


def build_job(attack: Any, threat: Any = None, objective: str = "ce") -> Job:
    return lambda model, x, y: attack.perturb(model, x, y, threat or Linf(EPS), objective=objective)


def list_attack_jobs() -> dict[str, dict[str, Job]]:
    sys.modules.setdefault("visdom", Mock())  # adv-lib imports it for plots, and it no longer builds.
    from adv_lib.attacks import fmn

    def run_adv_lib_fmn(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        result = fmn(model, x, y, norm=2, steps=100)
        return torch.where(((result - x).flatten(1).norm(dim=1) <= 0.25).view(-1, 1, 1, 1), result, x)

    return {
        "FGSM": {"ours": build_job(FGSM()), "torchattacks": build_peer_job("FGSM")},
        "PGD-50": {"ours": build_job(PGD(steps=50)), "torchattacks": build_peer_job("PGD", alpha=EPS / 4, steps=50)},
        "APGD-100": {"ours": build_job(APGD()), "torchattacks": build_peer_job("APGD", steps=100)},
        "Square-500": {
            "ours": build_job(Square(steps=500), None, "margin"),
            "torchattacks": build_peer_job("Square", n_queries=500),
        },
        "FAB-20": {"ours": build_job(FAB(steps=20), None, "margin"), "torchattacks": build_peer_job("FAB", steps=20)},
        "FMN-100, L2": {"ours": build_job(FMN(), L2(0.25), "margin"), "adv-lib": run_adv_lib_fmn},
    }


def list_evaluation_jobs() -> dict[str, dict[str, Job]]:
    def run_evaluate(model: nn.Module, x: Tensor, y: Tensor) -> float:
        return evaluate(model, DataLoader(TensorDataset(x, y), 64), Linf(EPS)).robust_accuracy

    def run_trainer_test(model: nn.Module, x: Tensor, y: Tensor) -> float:
        module = AdversarialClassifier(model, Linf(EPS))
        data = DataLoader(TensorDataset(x, y), 64)
        return L.Trainer(accelerator="cpu", logger=False).test(module, data)[0]["test/robust_acc"]

    return {"full evaluation": {"evaluate": run_evaluate, "trainer.test": run_trainer_test}}


def measure_job(job: Job, model: nn.Module, x: Tensor, y: Tensor, results: Any) -> None:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds: list[float] = []
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        while len(seconds) < 2 or sum(seconds) < 3:
            start = time.process_time()
            result = job(model, x, y)
            seconds.append(time.process_time() - start)
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    robust_accuracy = (model(result).argmax(1) == y).float().mean().item() if isinstance(result, Tensor) else result
    results.put(f"{seconds[0]:6.3f} s, then {min(seconds[1:]):6.3f} s {peak:5.0f} MiB {robust_accuracy:6.1%} robust")


def compare_jobs(rows: dict[str, dict[str, Job]], sizes: list[tuple[int, int]]) -> None:
    context = multiprocessing.get_context("fork")
    for count, width in sizes:
        inputs = build_case(count, width)
        results = context.Queue()
        print(f"{count} examples, width {width}")
        for name, jobs in rows.items():
            print(f"{name:16}", end="")
            for tool, job in jobs.items():
                process = context.Process(target=measure_job, args=(job, *inputs, results))
                sys.stdout.flush()
                process.start()
                process.join()
                print(f" | {tool:12} {results.get(timeout=1)}", end="")
            print()


def measure_imports() -> None:
    programs = [f"import {name}" for name in ("torch", "lightning_adv", "torchattacks", "pyautoattack", "art.attacks")]
    programs += [f"import {name}" for name in ("lightning", "lightning_adv.callbacks")]
    programs += [f"import {name}" for name in ("sb3_contrib", "lightning_adv.rl_ext")]
    programs += ["from lightning_adv.cli import main; main(['test', '--help'])"]
    for program in programs:
        process = subprocess.Popen([sys.executable, "-W", "ignore", "-c", program], stdout=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        print(f"{program:62} {usage.ru_utime + usage.ru_stime:5.2f} s", flush=True)


def main() -> None:
    parts = {
        "start-up": measure_imports,
        "attacks": lambda: compare_jobs(list_attack_jobs(), [(32, 24), (320, 24), (64, 128)]),
        "evaluation": lambda: compare_jobs(list_evaluation_jobs(), [(100, 24), (1000, 24)]),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
