"""What each CPU kernel of the fusion backend saves: python -m benchmarks.ablation

Each cell is the processor time of a training step (PGD-10 and the weight update) without the kernel, as a multiple of
the time with it, on one thread. A dash marks a kernel that this model does not reach on this processor: int8, max-pool,
attention and GroupNorm need native bfloat16.
"""

import argparse
import logging
import multiprocessing
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F

from benchmarks.models import MODELS
from benchmarks.tables import format_row, format_table
from lightning_adv import PGD, Linf
from lightning_adv.backends import fusion, hardware
from lightning_adv.backends.cpu import attention, int8, narrow, pooling

# For each kernel, the functions that enable it by returning a true value.
SWITCHES: dict[str, list[tuple[Any, str]]] = {
    "int8": [(int8, "build_linear_backward"), (int8, "build_convolution")],
    "max-pool": [(pooling, "prefers_max_pool_2x2")],
    "attention": [(attention, "prefers_explicit_attention")],
    "GroupNorm": [(fusion, "_prefers_float32_group_norm")],
    "first layer": [(narrow, "build_convolution_backward")],
    "global mean": [(pooling, "is_global_mean")],
    "AMD products": [(hardware, "prefers_onednn_for")],
}


def build_training_step(model: str, batch_size: int) -> Callable[[], float]:
    """Return a function that takes one adversarial training step and returns its processor time."""
    build_network, shape = MODELS[model]
    torch.manual_seed(0)
    network = build_network()
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9)
    x, y = torch.rand(batch_size, *shape), torch.randint(10, (batch_size,))

    def take_step() -> float:
        start = time.process_time()
        x_adv = PGD().for_training().perturb(network, x, y, Linf(8 / 255))
        optimizer.zero_grad()
        F.cross_entropy(network(x_adv), y).backward()
        optimizer.step()
        return time.process_time() - start

    # With their initial BatchNorm statistics, deep networks have no gradient, and validation repeats on each batch.
    torch.optim.swa_utils.update_bn([x], network)
    take_step()
    return take_step


def find_reached_kernels(take_step: Callable[[], float]) -> dict[str, bool]:
    """Return, for each kernel, whether a step uses it."""
    reached = dict.fromkeys(SWITCHES, False)

    def wrap(name: str, function: Any) -> Any:
        def record(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            reached[name] |= bool(result)
            return result

        return record

    for name, switches in SWITCHES.items():
        for module, attribute in switches:
            mock.patch.object(module, attribute, wrap(name, getattr(module, attribute))).start()
    take_step()
    mock.patch.stopall()
    return reached


def measure_kernels(model: str, batch_size: int, rounds: int) -> list[str]:
    take_step = build_training_step(model, batch_size)
    names = [name for name, reached in find_reached_kernels(take_step).items() if reached]
    seconds: dict[str | None, float] = dict.fromkeys([None, *names], float("inf"))
    for _ in range(rounds):
        for name in seconds:
            for module, attribute in SWITCHES.get(name or "", []):
                mock.patch.object(module, attribute, return_value=None).start()
            seconds[name] = min(seconds[name], take_step())
            mock.patch.stopall()
    return [f"{seconds[name] / seconds[None]:.2f}" if name in seconds else "-" for name in SWITCHES]


def measure_allocator(model: str, batch_size: int, rounds: int, is_enabled: bool) -> float:
    if not is_enabled:
        mock.patch.object(hardware, "retain_freed_memory").start()
    take_step = build_training_step(model, batch_size)
    return min(take_step() for _ in range(rounds))


def run_in_process(function: Callable[..., Any], *args: Any) -> Any:
    """The allocator's state lasts as long as the process."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_rows = ["cnn:64", "mlp:64", "resnet18:8", "vit:8", "mobilenet:16", "efficientnet:16", "groupnorm:16"]
    parser.add_argument("rows", nargs="*", default=default_rows, help="model:batch size")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    print(format_table(["Model", "Batch", *SWITCHES, "allocator"]))
    for row in args.rows:
        model, batch_size = row.split(":")
        case = model, int(batch_size), args.rounds
        without, with_it = (run_in_process(measure_allocator, *case, is_enabled) for is_enabled in (False, True))
        cells = run_in_process(measure_kernels, *case)
        print(format_row([model, batch_size, *cells, f"{without / with_it:.2f}"]), flush=True)


if __name__ == "__main__":
    main()
