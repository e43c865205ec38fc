"""Accuracy under common corruptions (Hendrycks and Dietterich, 2019)."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.data import iterate_batches, move_to_model_device
from lightning_adv.adapters.forward import Forward
from lightning_adv.adapters.function import as_module
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.evaluation.corruption_files import read_corruptions
from lightning_adv.evaluation.report_text import align_columns
from lightning_adv.tasks.base import TaskName
from lightning_adv.threats import Transformed
from lightning_adv.utils.batches import Key
from lightning_adv.utils.io import PathLike, write_text
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import create_keyed_generator, seed_model_rng
from lightning_adv.utils.validation import validate_int

Transform = Callable[[Tensor], Tensor]

Outcomes = Iterator[tuple[str | None, int, Tensor]]
"""Per batch: the corruption or `None` for clean inputs, the severity, and the mask of correct predictions."""


@dataclass(frozen=True, repr=False)
class CorruptionReport:
    """The result of `evaluate_corruptions`.

    Attributes:
        accuracies: The accuracy by corruption name and severity. Severities start at 1.
        clean_accuracy: The accuracy on uncorrupted inputs. `None` for stored benchmarks, which have none.
    """

    accuracies: dict[str, dict[int, float]]
    clean_accuracy: float | None = None

    @property
    def per_corruption(self) -> dict[str, float]:
        """Each corruption's mean accuracy over its severities."""
        return {name: fmean(by_severity.values()) for name, by_severity in self.accuracies.items()}

    @property
    def mean_accuracy(self) -> float:
        """The unweighted mean of `per_corruption`, which RobustBench reports."""
        return fmean(self.per_corruption.values())

    def save(self, path: PathLike) -> None:
        """Write the accuracies as JSON to a local path or fsspec URL."""
        names = ("mean_accuracy", "clean_accuracy", "per_corruption", "accuracies")
        write_text(path, json.dumps({name: getattr(self, name) for name in names}, indent=2) + "\n")

    def __repr__(self) -> str:
        severities = sorted({severity for by_severity in self.accuracies.values() for severity in by_severity})
        rows = [["corruption", *(f"severity {severity}" for severity in severities), "mean"]]
        for name, mean in self.per_corruption.items():
            values = [*map(self.accuracies[name].get, severities), mean]
            rows.append([name, *("" if value is None else f"{value:.2%}" for value in values)])
        for name, value in (("mean", self.mean_accuracy), ("clean", self.clean_accuracy)):
            if value is not None:
                rows.append([name, *[""] * len(severities), f"{value:.2%}"])
        return "\n".join(align_columns(rows))


def evaluate_corruptions(
    model: Callable[..., Any],
    data: Any,
    corruptions: Mapping[str, Transform | Sequence[Transform]] | Sequence[str] | None = None,
    *,
    mean: Any = None,
    std: Any = None,
    bounds: tuple[Any, Any] | None = (0.0, 1.0),
    preprocess: Transform | None = None,
    batch_size: int = 256,
    seed: int = 0,
    progress: bool = True,
    forward: Forward | None = None,
    input_key: Key | None = None,
    label_key: Key | None = None,
    task: TaskName | None = None,
) -> CorruptionReport:
    """Return a classifier's accuracy by corruption and severity.

    This is plain accuracy: unlike robust accuracy, it does not require a correct prediction on the clean input.
    The model runs in eval mode on its own device.

    Args:
        model: Maps a batch of inputs to logits.
        data: The local path or fsspec URL of a benchmark: CIFAR-10-C's `<corruption>.npy` files with `labels.npy`, or
            ImageNet-C's `<corruption>/<severity>/<class>/` directories. Or clean data, as for `evaluate`.
        corruptions: For a benchmark, the names to evaluate. The default is the 15 standard ones if all are present,
            and otherwise all. For clean data, per name a transform of one example or a list with one per severity.
        mean: With `std`, the normalization `(x - mean) / std` that the model expects, as for a `Threat`. Clean data
            arrives normalized and is corrupted before normalization. A benchmark's images are normalized after reading.
        std: See `mean`.
        bounds: The input range before normalization, to which the transforms' outputs are clipped, or `None`.
        preprocess: For a benchmark, a transform of each image, such as a resize. It receives a float tensor of shape
            (channels, height, width) with values in [0, 1].
        batch_size: Examples per forward pass, unless `data` is a loader.
        seed: The seed of random transforms and models.
        progress: Whether to show a progress bar.
        forward: As for `evaluate`. So are `input_key`, `label_key` and `task`.

    >>> x, y = torch.tensor([[0.9, 0.1], [0.4, 0.6]]), torch.tensor([0, 0])
    >>> evaluate_corruptions(torch.nn.Identity(), (x, y), {"invert": lambda x: 1 - x}, progress=False).accuracies
    {'invert': {1: 0.5}}
    """
    validate_int(batch_size, "batch_size", 1)
    domain = {"bounds": bounds, "mean": mean, "std": std}
    is_benchmark = isinstance(data, str | os.PathLike)
    if is_benchmark and isinstance(corruptions, Mapping | str):
        raise TypeError(f"corruptions must be a list of names for the benchmark at {data}, got {corruptions!r}.")
    if not is_benchmark and (preprocess is not None or not corruptions or not isinstance(corruptions, Mapping)):
        raise TypeError(
            "Clean data requires corruptions={name: transform or list of transforms} and preprocess=None, "
            f"got corruptions={corruptions!r} and preprocess={preprocess!r}."
        )
    counts: dict[str | None, dict[int, Tensor]] = {}
    with as_module(model) as module, preserve_model_state(module, torch.device("cpu")):
        seed_model_rng(seed)
        adapter = ModelAdapter(module, forward, input_key, label_key, task=task, check_gradient=False)
        if isinstance(corruptions, Mapping):
            outcomes = _run_transforms(adapter, iterate_batches(data, batch_size), corruptions, domain, seed)
        else:
            outcomes = _run_benchmark(adapter, data, corruptions, domain, preprocess, batch_size)
        for name, severity, correct in tqdm(outcomes, "Corruptions", unit=" batches", disable=not progress):
            by_severity = counts.setdefault(name, {})
            by_severity[severity] = by_severity.get(severity, 0) + torch.tensor([int(correct.sum()), len(correct)])
    accuracies: dict[Any, dict[int, float]] = {
        name: {severity: int(count[0]) / int(count[1]) for severity, count in by_severity.items()}
        for name, by_severity in counts.items()
    }
    clean_accuracy = accuracies.pop(None, {}).get(0)
    return CorruptionReport(accuracies, clean_accuracy)


def _run_transforms(
    adapter: ModelAdapter, batches: Iterator[Any], corruptions: Mapping[str, Any], domain: dict[str, Any], seed: int
) -> Outcomes:
    threats = {}
    for name, transforms in corruptions.items():
        transforms = transforms if isinstance(transforms, Sequence) else [transforms]
        if not transforms or not all(map(callable, transforms)):
            raise TypeError(f"corruptions[{name!r}] must be a transform or a list of them, got {transforms!r}.")
        for severity, transform in enumerate(transforms, 1):
            threats[str(name), severity] = Transformed(transform, **domain)
    for batch_index, batch in enumerate(batches):
        bound = adapter.bind(move_to_model_device(adapter, batch))
        yield None, 0, _is_correct(bound, bound.x)
        for (name, severity), threat in threats.items():
            generator = create_keyed_generator(bound.x.device, seed, batch_index, name, severity)
            region = threat.around(bound.x)
            yield name, severity, _is_correct(bound, region.as_input(region.sample(generator)))


def _run_benchmark(
    adapter: ModelAdapter,
    root: PathLike,
    names: Sequence[str] | None,
    domain: dict[str, Any],
    preprocess: Transform | None,
    batch_size: int,
) -> Outcomes:
    threat = Transformed(torch.clone, **domain)
    for name, severity, dataset in read_corruptions(root, names):
        for x, y in iterate_batches(_FloatImages(dataset, preprocess), batch_size):
            bound = adapter.bind(move_to_model_device(adapter, (threat.get_domain(x).normalize(x), y)))
            yield name, severity, _is_correct(bound, bound.x)


def _is_correct(bound: BoundBatch, x: Tensor) -> Tensor:
    """Return whether each prediction on `x` is correct, without the examples whose label is ignored."""
    task = bound.head
    if not task.is_classification:
        raise ValueError(f"evaluate_corruptions requires a classification task, got task={task.name!r}.")
    return task.is_correct(bound.eval_logits(x), bound.y)[task.count_labels(bound.y) > 0]


@dataclass(eq=False, repr=False)
class _FloatImages(Dataset[tuple[Tensor, Any]]):
    """Scales the uint8 images of `dataset` to [0, 1] and applies `preprocess`."""

    dataset: Any
    preprocess: Transform | None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        pixels, label = self.dataset[index]
        image = pixels.contiguous() / 255
        return image if self.preprocess is None else self.preprocess(image), label
