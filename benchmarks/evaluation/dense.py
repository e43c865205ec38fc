"""The default dense evaluation against adversarial-library's segmentation attacks, on one thread.

    python -m benchmarks.evaluation.dense [CASE ...] [--examples N]

Those attacks minimize the perturbation that misclassifies a given fraction of the pixels, and take no radius. So each
is scored by its best iterate, after projection onto the threat model. That scoring is not timed.
"""

import argparse
import sys
import time
from collections.abc import Callable
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

from benchmarks.evaluation.cases import DENSE_CASES, load_model
from benchmarks.tables import format_row, format_table
from lightning_adv import PGD, Threat, evaluate

COLUMNS = ("Model", "Attack", "Pixel accuracy", "Seconds")
# Every iterate would double the benchmark's time.
SCORING_INTERVAL = 5


class IterateScorer(nn.Module):
    """Wraps a model, and tracks each image's lowest pixel accuracy over the projections of its inputs."""

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> None:
        super().__init__()
        self.model = model
        self.y = y
        self.region = threat.around(x)
        self.accuracies = torch.ones(len(x))
        self.scoring_seconds = 0.0
        self.call_count = 0

    def forward(self, x: Tensor) -> Tensor:
        if self.call_count % SCORING_INTERVAL == 0 and len(x) == len(self.y):
            self.score_inputs(x)
        self.call_count += 1
        return self.model(x)

    @torch.no_grad()
    def score_inputs(self, x: Tensor) -> None:
        start = time.process_time()
        predictions = self.model(self.region.project(x.detach())).argmax(1)
        self.accuracies = torch.minimum(self.accuracies, (predictions == self.y).float().mean((1, 2)))
        self.scoring_seconds += time.process_time() - start


def run_peer(
    attack: Callable[..., Tensor], model: nn.Module, x: Tensor, y: Tensor, threat: Threat
) -> tuple[float, float]:
    """Return the pixel accuracy and the processor time of one of adversarial-library's attacks at its defaults."""
    scorer = IterateScorer(model, x, y, threat)
    start = time.process_time()
    scorer.score_inputs(attack(scorer, x, y))
    return scorer.accuracies.mean().item(), time.process_time() - start - scorer.scoring_seconds


def main() -> None:
    # adversarial-library imports visdom only for its optional plots.
    sys.modules.setdefault("visdom", MagicMock())
    from adv_lib.attacks.segmentation import alma_prox, asma, dag, pdpgd

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(DENSE_CASES))
    parser.add_argument("--examples", type=int, default=6)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # ALMA prox compiles its proximity operator, which would take longer than the attack itself on so few images.
    torch.compiler.set_stance("force_eager")
    peers = {
        "ALMA prox": alma_prox,
        "PDPGD": lambda *inputs: pdpgd(*inputs, norm=torch.inf),
        "DAG": lambda *inputs: dag(*inputs, γ=0.003),  # Its default step of 0.5 assumes pixels from 0 to 255.
        "ASMA": asma,
    }
    print(format_table(COLUMNS))
    for name in arguments.cases:
        model = load_model(name).requires_grad_(False)
        x, y = (tensor[: arguments.examples] for tensor in DENSE_CASES[name].data(False))
        threat = DENSE_CASES[name].threat
        for label, attack in {
            "none": PGD(steps=0, random_start=False),
            "PGD-20": PGD(steps=20),
            "ensemble": "ensemble",
        }.items():
            start = time.process_time()
            accuracy = evaluate(model, (x, y), threat, attack, progress=False).robust_accuracy
            print(format_row([name, label, f"{100 * accuracy:.1f}", f"{time.process_time() - start:.1f}"]), flush=True)
        for label, peer in peers.items():
            accuracy, seconds = run_peer(peer, model, x, y, threat)
            print(format_row([name, label, f"{100 * accuracy:.1f}", f"{seconds:.1f}"]), flush=True)


if __name__ == "__main__":
    main()
