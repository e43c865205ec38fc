"""The result of a robustness evaluation."""

from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor
lazy from matplotlib.axes import Axes
lazy from scipy.special import stdtrit

from lightning_adv.evaluation.report_html import render_html
from lightning_adv.evaluation.report_storage import CLEAN, deserialize_report, serialize_report
from lightning_adv.evaluation.report_text import format_report
from lightning_adv.stats import binomial
from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.io import PathLike, read_json, write_text
from lightning_adv.utils.wandb_keys import shorten_media_key

__all__ = ["CLEAN", "ClassMetrics", "Report", "get_versions"]


def get_versions() -> dict[str, str]:
    """Return the versions of the libraries that a result depends on."""
    return {"lightning-adv": version("lightning-adv"), "torch": str(torch.__version__)}


class ClassMetrics(NamedTuple):
    """Accuracies over the examples of one class or, for a multilabel task, the examples that have one label."""

    index: int  # type: ignore[assignment]
    name: str
    examples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """The result of `evaluate`. Per-example values are in the order of the data, which has `count` examples.

    Attributes:
        labels: True classes of shape (count,), or 0/1 rows of shape (count, num_labels) for a multilabel task.
            `None` for dense and regression tasks.
        broken_by: Per example, the name of the successful attack, `"clean"` if the example is misclassified without
            an attack, or `None` if it is robust. For dense and regression tasks, the attack that found the worst case.
        threat: The threat model's config, including `bounds`, `mean` and `std`. `Threat.from_config` reads it.
        attack: The recipe or attack, formatted as its constructor call.
        seed: The seed of the attacks.
        findings: Signs of gradient masking and other causes of overestimated robustness, with the countermeasures.
        seconds: Wall-clock duration.
        versions: Library versions by package name.
        class_names: The name of each class index, if the data set has `classes`.
        radii: The epsilon values of the curve, ascending. Empty without `curve=`.
        broken_at: Per example, the smallest of `radii` at which an attack succeeds: 0 if the example is misclassified
            without an attack, and infinity if none succeeds. Shape: (count,).
        examples: With `keep_examples`, the adversarial examples; a list if their shapes differ. Not saved.
        conditions: Further settings of the run, such as the model class, checkpoint, precision and surrogate model.
        task: `"multiclass"`, `"binary"`, `"multilabel"`, `"dense"` or `"regression"`.
        task_metrics: The values of `metrics` for dense and regression tasks.
        example_metrics: For those tasks, per-example values of shape (count,) by metric name. NaN marks an example
            whose labels are all ignored.
        members: For a union of threat models, the report of each member by name.
        targets: The target classes of a targeted evaluation. Shape: (count,).
        fingerprints: One number per clean input, with which `compare_reports` detects different data. Shape: (count,).
        clean_examples: With `keep_examples`, the clean inputs of the first examples, for `save_html`. Not saved.
        predictions: With `keep_examples`, the predicted class of each adversarial example. Not saved.
    """

    labels: Tensor | None
    broken_by: list[str | None]
    threat: dict[str, Any]
    attack: str
    seed: int
    findings: list[str]
    seconds: float
    versions: dict[str, str] = field(default_factory=get_versions)
    class_names: list[str] | None = None
    radii: list[float] = field(default_factory=list)
    broken_at: Tensor | None = None
    examples: Tensor | list[Tensor] | None = None
    conditions: dict[str, Any] = field(default_factory=dict)
    task: str = "multiclass"
    task_metrics: dict[str, float] = field(default_factory=dict)
    example_metrics: dict[str, Tensor] = field(default_factory=dict)
    members: dict[str, Report] = field(default_factory=dict)
    targets: Tensor | None = None
    fingerprints: Tensor | None = None
    clean_examples: Tensor | list[Tensor] | None = None
    predictions: Tensor | None = None

    @property
    def count(self) -> int:
        """The number of examples."""
        return len(self.broken_by)

    @property
    def correct(self) -> Tensor:
        """Boolean mask of the examples that are classified correctly without an attack. Shape: (count,)."""
        self._require_classification("correct")
        return torch.tensor([name != CLEAN for name in self.broken_by])

    @property
    def robust(self) -> Tensor:
        """Boolean mask of the correct examples on which no attack succeeded. Shape: (count,)."""
        self._require_classification("robust")
        return torch.tensor([name is None for name in self.broken_by])

    @property
    def metrics(self) -> dict[str, float]:
        """The task's metrics by name.

        `clean_acc` and `robust_acc` for classification; those per pixel or token, `clean_miou` and `robust_miou` for
        dense tasks; `clean_mse`, `robust_mse`, `clean_mae` and `robust_mae` for regression.
        """
        if self.task_metrics:
            return dict(self.task_metrics)
        return {"clean_acc": _compute_fraction(self.correct), "robust_acc": _compute_fraction(self.robust)}

    @property
    def clean_accuracy(self) -> float:
        """The accuracy without an attack."""
        return self._get_metric("clean_acc")

    @property
    def robust_accuracy(self) -> float:
        """The accuracy under attack: an upper bound, since a stronger attack can only lower it."""
        return self._get_metric("robust_acc")

    def get_example_values(self, metric: str) -> Tensor | None:
        """Return the per-example values of `metric`, of shape (count,), or `None` if it has none, as for mIoU."""
        self._get_metric(metric)
        if self.task_metrics:
            return self.example_metrics.get(metric)
        return self.correct if metric == "clean_acc" else self.robust

    def compute_interval(self, metric: str, confidence: float = 0.95) -> tuple[float, float] | None:
        """Return a confidence interval of `metric`. It covers the sampling of examples, not a weak attack.

        The interval is Clopper-Pearson for classification. For other tasks it is Student's t interval with the
        standard error of the per-example values, and `None` if there are fewer than two.
        """
        values = self.get_example_values(metric)
        if values is None:
            return None
        if values.dtype == torch.bool:
            return _compute_binomial_interval(values, confidence)
        values = values[~values.isnan()].double()
        if len(values) < 2:
            return None
        quantile = stdtrit(len(values) - 1, (1 + binomial.validate_confidence(confidence)) / 2)
        half_width = float(quantile * values.std().item() / len(values) ** 0.5)
        value = self.metrics[metric]
        maximum = 1.0 if metric.endswith("_acc") else torch.inf
        return max(value - half_width, 0.0), min(value + half_width, maximum)

    def clean_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval of `clean_accuracy`. See `compute_interval`."""
        return self.compute_interval("clean_acc", confidence) or (0.0, 1.0)

    def robust_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval of `robust_accuracy`. See `compute_interval`."""
        return self.compute_interval("robust_acc", confidence) or (0.0, 1.0)

    @property
    def broken(self) -> dict[str, int]:
        """The number of examples per attack name in `broken_by`, in descending order."""
        return dict(Counter(name for name in self.broken_by if name is not None and name != CLEAN).most_common())

    @property
    def per_class(self) -> list[ClassMetrics]:
        """The accuracies of each class that has examples. Empty for dense and regression tasks."""
        if self.labels is None:
            return []
        rows, classes = self.labels.nonzero().T if self.labels.ndim > 1 else (slice(None), self.labels)
        indices, inverse, counts = classes.unique(return_inverse=True, return_counts=True)
        clean = inverse.bincount(self.correct[rows].double()) / counts
        robust = inverse.bincount(self.robust[rows].double()) / counts
        columns = (column.tolist() for column in (indices, counts, clean, robust))
        return [ClassMetrics(index, self.get_class_name(index), *rest) for index, *rest in zip(*columns, strict=True)]

    def get_class_name(self, index: int) -> str:
        """Return the name of class `index`, or the index as text if the data set has no names."""
        return self.class_names[index] if self.class_names else str(index)

    def curve(self) -> tuple[list[float], list[float]]:
        """Return the epsilon values, starting at 0, and the robust accuracy at each."""
        return [0.0, *self.radii], [_compute_fraction(mask) for mask in self._get_curve_masks()]

    def compute_curve_intervals(self, confidence: float = 0.95) -> list[tuple[float, float]]:
        """Return the Clopper-Pearson interval of each accuracy of `curve`."""
        return [_compute_binomial_interval(mask, confidence) for mask in self._get_curve_masks()]

    def plot(self, axes: Axes | None = None, label: str | None = None) -> Any:
        """Plot `curve` with its 95% interval on `axes` or a new figure, and return the figure."""
        with require_extra("plots"):
            from matplotlib.figure import Figure

        radii, accuracies = self.curve()
        if axes is None:
            axes = Figure(figsize=(5.5, 3.5), layout="constrained").subplots()
        (line,) = axes.plot(radii, accuracies, marker="o", markersize=4, clip_on=False, label=label)
        lower, upper = zip(*self.compute_curve_intervals(), strict=True)
        axes.fill_between(radii, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel=f"{self.threat['name']} epsilon", ylabel="robust accuracy", ylim=(0, 1))
        axes.set_xlim(0, 1.03 * axes.dataLim.x1)
        axes.grid(alpha=0.3)
        if label:
            for text in axes.legend().get_texts():
                text.set_parse_math(False)
        return axes.figure

    def summary(self) -> dict[str, Any]:
        """Return the metrics and settings in built-in types."""
        summary: dict[str, Any] = {"count": self.count, "task": self.task, "metrics": self.metrics}
        if "robust_acc" in self.metrics:
            summary["clean_accuracy"] = self.clean_accuracy
            summary["clean_interval"] = list(self.clean_interval())
            summary["robust_accuracy"] = self.robust_accuracy
            summary["robust_interval"] = list(self.robust_interval())
        if self.members:
            summary["member_metrics"] = {name: member.metrics for name, member in self.members.items()}
        names = ("broken", "findings", "threat", "attack", "conditions", "seed", "versions", "seconds")
        return summary | {name: getattr(self, name) for name in names}

    def save(self, path: PathLike) -> None:
        """Write the report, without inputs, as JSON to a local path or fsspec URL. The write is atomic."""
        write_text(path, serialize_report(self))

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read a report that `save` of this or an earlier release wrote. Raises `ValueError` if it is inconsistent."""
        content = read_json(path)
        try:
            return deserialize_report(cls, content)
        except ValueError as error:
            raise ValueError(f"Cannot load the report {path}: {error}") from None

    def save_html(self, path: PathLike, max_examples: int = 0) -> None:
        """Write a self-contained HTML page with the metrics, conditions, findings, curve and classes.

        Args:
            path: A local path or fsspec URL.
            max_examples: The number of adversarial images to embed, successful attacks first. Requires
                `keep_examples=True` in the evaluation. By default the page holds no inputs.
        """
        write_text(path, render_html(self, max_examples))

    def to_wandb(self, run: Any = None, key: str = "report", *, step: int | None = None) -> None:
        """Log `summary`, `per_class` and `curve` to W&B under `key`. No inputs are uploaded.

        Args:
            run: The W&B run. The default is the active run.
            key: The prefix of all logged keys.
            step: The value of `trainer/global_step` for the tables.
        """
        with require_extra("wandb"):
            import wandb

        run = run or wandb.run
        if run is None:
            raise ValueError("run is None and no W&B run is active. Call wandb.init() first, or pass run=.")
        panels: dict[str, Any] = {}
        if self.labels is not None:
            panels["classes"] = wandb.Table(list(ClassMetrics._fields), [list(row) for row in self.per_class])
        if self.radii:
            table = wandb.Table(["radius", "robust accuracy"], [list(row) for row in zip(*self.curve(), strict=True)])
            panels["curve"] = wandb.plot.line(table, "radius", "robust accuracy")
        media = {shorten_media_key(f"{key}/{name}", run.id): panel for name, panel in panels.items()}
        run.log(media if step is None else media | {"trainer/global_step": step})
        run.summary.update({f"{key}/{name}": value for name, value in self.summary().items()})

    def __repr__(self) -> str:
        return format_report(self)

    def _get_metric(self, name: str) -> float:
        metrics = self.metrics
        if name not in metrics:
            raise ValueError(f"A report with task={self.task!r} has no metric {name!r}. Its metrics: {list(metrics)}.")
        return metrics[name]

    def _require_classification(self, attribute: str) -> None:
        if self.task_metrics:
            raise ValueError(f"Report.{attribute} is undefined for task={self.task!r}. Use example_metrics.")

    def _get_curve_masks(self) -> list[Tensor]:
        if self.broken_at is None:
            raise ValueError("This report has one epsilon only. Evaluate with curve=True or a list of epsilon values.")
        return [self.broken_at > radius for radius in (0.0, *self.radii)]


def _compute_fraction(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def _compute_binomial_interval(mask: Tensor, confidence: float) -> tuple[float, float]:
    lower, upper = binomial.compute_interval(int(mask.sum()), len(mask), confidence)
    return float(lower), float(upper)
