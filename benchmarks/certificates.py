"""The measurements of docs/benchmarks/certificates.md.

python -m benchmarks.certificates train --root data     # small CNNs on Fashion-MNIST, with and without noise
python -m benchmarks.certificates curve --root data     # their certified accuracy, and its plot
python -m benchmarks.certificates speed --root data     # against ART, which needs statsmodels
python -m benchmarks.certificates stopping --root data  # how many samples one radius needs
python -m benchmarks.certificates verify --data DIR     # DIR has models/mnist-certified.npz and mnist/t10k-*.gz
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.datasets import FashionMNIST

from benchmarks.evaluation.cases import build_strided_cnn, load_published_weights, read_mnist
from lightning_adv import L2, Linf
from lightning_adv.certificates import GaussianNoise, SmoothedClassifier, certify, verify

RADIUS = 0.5
SIGMA = 0.25
# The noise in training and in certification.
NOISE_LEVELS = [(0.0, 0.25), (0.25, 0.25), (0.5, 0.5)]


def load_fashion(root: str, train: bool, count: int | None = None) -> tuple[Tensor, Tensor]:
    data = FashionMNIST(root, train, download=True)
    return data.data[:count, None] / 255, data.targets[:count]


def load_model(directory: Path, noise: float) -> nn.Module:
    model = build_strided_cnn()
    model.load_state_dict(torch.load(directory / f"noise-{noise}.pt"))
    return model.eval()


def train_models(options: argparse.Namespace) -> None:
    import lightning as L

    from lightning_adv import AdversarialClassifier
    from lightning_adv.methods import Madry

    data = torch.utils.data.TensorDataset(*load_fashion(options.root, train=True))
    options.out.mkdir(parents=True, exist_ok=True)
    for noise, _ in NOISE_LEVELS:
        L.seed_everything(0)
        model = build_strided_cnn()
        method = GaussianNoise(noise) if noise else Madry(clean_fraction=1)
        module = AdversarialClassifier(
            model, L2(RADIUS), method=method, scheduler={"name": "OneCycleLR", "max_lr": 5e-3}
        )
        trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(module, torch.utils.data.DataLoader(data, 256, shuffle=True))
        torch.save(model.state_dict(), options.out / f"noise-{noise}.pt")


def plot_curves(options: argparse.Namespace) -> None:
    data = load_fashion(options.root, False, options.examples or 200)
    axes = None
    for noise, sigma in NOISE_LEVELS:
        report = certify(load_model(options.out, noise), data, L2(RADIUS), sigma, samples=5000, radii="all")
        label = f"sigma {sigma}" + ("" if noise else ", trained without noise")
        print(label, {radius: report.accuracy_at(radius) for radius in (0, 0.25, 0.5, 0.75, 1, 1.25)})
        figure = report.plot(axes, label)
        axes = figure.axes[0]
    figure.savefig(options.out / "certified-accuracy.png", dpi=120)


def benchmark_speed(options: argparse.Namespace) -> None:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    from lightning_adv.networks import small_cnn

    def compare_with_art(model: nn.Module, examples: int, samples: int, with_early_stopping: bool) -> None:
        x, y = load_fashion(options.root, False, examples)
        peer = PyTorchRandomizedSmoothing(
            model, nn.CrossEntropyLoss(), (1, 28, 28), 10, device_type="cpu", sample_size=100, scale=SIGMA
        )
        create_classifier = partial(SmoothedClassifier, model, L2(RADIUS), SIGMA, seed=0)
        create_classifier(samples=500).certify(x[:1])
        np.random.seed(0)
        size = min((32, 128, 512), key=lambda size: measure_time(partial(peer.certify, x[:1].numpy(), 2048, size))[0])
        implementations = {
            f"ART, batch {size}": lambda: map(torch.tensor, peer.certify(x.numpy(), samples, size)),
            "all radii": lambda: create_classifier(samples=samples, radii="all").certify(x)[:2],
        }
        if with_early_stopping:
            implementations[f"radius {RADIUS}"] = lambda: create_classifier(samples=samples).certify(x)[:2]
        for name, implementation in implementations.items():
            seconds, (classes, radii) = measure_time(implementation)
            certified = int(((classes == y) & (radii > RADIUS)).sum())
            print(f"  {name:15} {seconds:6.2f} s  certified {certified} of {examples}  mean radius {radii.mean():.4f}")

    torch.manual_seed(0)
    print("strided CNN, 100,000 samples")
    compare_with_art(load_model(options.out, SIGMA), options.examples or 6, 100_000, with_early_stopping=True)
    print("small_cnn with random weights, 10,000 samples")
    compare_with_art(small_cnn().eval(), 2, 10_000, with_early_stopping=False)


def benchmark_early_stopping(options: argparse.Namespace) -> None:
    model = load_model(options.out, SIGMA)
    data = load_fashion(options.root, False, options.examples or 200)
    seconds, report = measure_time(lambda: certify(model, data, L2(RADIUS), SIGMA))
    print(report, f"{seconds:.1f} s, median {report.draws.median()} samples", sep="\n")


def benchmark_verification(options: argparse.Namespace) -> None:
    model = load_published_weights(build_strided_cnn(), options.data, "mnist-certified")
    x, y = (column[: options.examples] for column in read_mnist(options.data))
    start = time.process_time()
    report = verify(model, zip(x.split(500), y.split(500), strict=True), Linf(options.eps), time_limit=options.limit)
    print(report, f"{time.process_time() - start:.0f} s of CPU time", sep="\n")
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [f"{index},{verdict.status},{verdict.step}\n" for index, verdict in enumerate(report.verdicts)]
    (options.out / f"verdicts-{options.eps}.csv").write_text("".join(["index,status,step\n", *rows]))


def measure_time(function: Callable[[], object]) -> tuple:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def main() -> None:
    parts = {
        "train": train_models,
        "curve": plot_curves,
        "speed": benchmark_speed,
        "stopping": benchmark_early_stopping,
        "verify": benchmark_verification,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--root", default="data", help="where torchvision stores Fashion-MNIST")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the published model and the MNIST test set")
    parser.add_argument("--out", type=Path, default=Path("outputs/certificates"))
    parser.add_argument("--examples", type=int, help="how many of the first test images to take")
    parser.add_argument("--eps", type=float, default=0.1, help="the verifier's radius")
    parser.add_argument("--limit", type=float, default=60, help="the verifier's seconds per example")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
