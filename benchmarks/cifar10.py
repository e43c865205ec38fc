"""A robust CIFAR-10 ResNet-18 through `Trainer.fit` and `trainer.test`: python -m benchmarks.cifar10

Trains with PGD-10 at 8/255 and runs the full evaluation. On a GPU, that covers all data, and `evaluate` is then timed
beside pyautoattack. Without one, the run is shortened to a few batches. The data is read from the image directories
`$DATA_ROOT/cifar10/{train,test}/<class>`.
"""

import argparse
import os
import time
from pathlib import Path

import lightning as L
import torch

from benchmarks.evaluation import compare
from benchmarks.speed import QUIET
from lightning_adv import PGD, AdversarialClassifier, Linf
from lightning_adv.data import ImageData

THREAT = Linf(8 / 255)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["auto", "eager", "compile"], default="compile")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--train-batches", type=int, help="per epoch; the default is all")
    parser.add_argument("--test-examples", type=int, default=10_000)
    parser.add_argument("--compared", type=int, default=1000, help="test examples that pyautoattack is run on")
    parser.add_argument("--workers", type=int, default=12)
    if not torch.cuda.is_available():
        parser.set_defaults(epochs=1, batch_size=16, train_batches=20, test_examples=16, compared=0, workers=0)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    L.seed_everything(0)
    directory = Path(os.environ.get("DATA_ROOT", "data")) / "cifar10"
    data = ImageData(
        "folder", str(directory), args.batch_size, held_out=0, augment=True, image_size=32, num_workers=args.workers
    )
    peak_rate = 0.2 * args.batch_size / 128
    module = AdversarialClassifier(
        {"name": "cifar_resnet18"},
        THREAT,
        PGD(steps=10, step_size=2 / 255),
        optimizer={"name": "SGD", "lr": peak_rate, "momentum": 0.9, "weight_decay": 5e-4},
        scheduler={"name": "OneCycleLR", "max_lr": peak_rate, "anneal_strategy": "linear", "cycle_momentum": False},
        backend=args.backend,
    )
    trainer = L.Trainer(devices=1, max_epochs=args.epochs, limit_train_batches=args.train_batches, **QUIET)
    start = time.perf_counter()
    trainer.fit(module, data)
    print(f"Training took {time.perf_counter() - start:.0f} s.", flush=True)

    test_set = data.test_dataloader().dataset
    indices = torch.randperm(len(test_set))[: args.test_examples].tolist()  # The directories are sorted by class.
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(test_set, indices), 250)
    start = time.perf_counter()
    trainer.test(module, loader)
    print(f"The evaluation took {time.perf_counter() - start:.0f} s.", flush=True)

    if args.compared:
        device = trainer.strategy.root_device
        x, y = (torch.cat(tensors)[: args.compared].to(device) for tensors in zip(*loader, strict=True))
        compare.compare_wall_clock(
            "resnet18", module.model.to(device).eval(), x, y, THREAT, ["ensemble", "pyautoattack"]
        )


if __name__ == "__main__":
    main()
