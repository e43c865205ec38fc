"""The per-example results of an evaluation, and the metrics and reports that follow from them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_adv.evaluation.config import EvaluationConfig
from lightning_adv.evaluation.diagnostics import Diagnosis, describe_black_box_successes
from lightning_adv.evaluation.fingerprint import compute_fingerprints
from lightning_adv.evaluation.report import CLEAN, Report
from lightning_adv.evaluation.state import ChunkState
from lightning_adv.tasks import summarize_statistics
from lightning_adv.threats import NormBall

UNION = ""
"""The name of the results over all threat models, which is also the name of a single threat model."""

_MAX_CLEAN_EXAMPLES = 64
# Bounds the float64 copy that a fingerprint makes.
_FINGERPRINT_BATCH_SIZE = 64


@dataclass(frozen=True)
class ExampleResults:
    """What remains of a finished chunk, on the CPU. Each field has one row per example, or is `None`.

    Attributes:
        severity: Orders the results of one example under several threat models: the loss or, for dense and regression
            tasks, the error.
        losses: The larger of the clean and the adversarial loss.
        statistics: For dense and regression tasks, the task's statistics under `"clean"` and `"robust"`.
    """

    indices: Tensor
    broken_by: list[str | None]
    is_broken: Tensor
    severity: Tensor
    losses: Tensor
    statistics: dict[str, dict[str, Tensor]]
    labels: Tensor | None = None
    targets: Tensor | None = None
    predictions: Tensor | None = None
    broken_at: Tensor | None = None
    fingerprints: Tensor | None = None
    x_adv: list[Tensor] | None = None
    x: list[Tensor | None] | None = None

    def select_rows(self, rows: Tensor) -> ExampleResults:
        """Return the results at the indices `rows`."""
        return ExampleResults(*(_select_rows(getattr(self, field.name), rows) for field in fields(self)))


def extract_results(
    state: ChunkState, broken_at: Tensor | None, keep_examples: bool, with_fingerprints: bool
) -> ExampleResults:
    """Return the results of a finished chunk that has at least one row, without its padding."""
    criterion = state.criterion
    progress = state.progress
    losses = criterion.compute_losses(progress.summary, state.y)
    results = ExampleResults(
        indices=state.indices,
        broken_by=state.get_attack_names(),
        is_broken=progress.is_broken,
        severity=losses if criterion.has_success else progress.margins[:, 0],
        losses=torch.maximum(criterion.compute_losses(state.clean_summary, state.y), losses),
        statistics={
            "clean": criterion.get_statistics(state.clean_summary),
            "robust": criterion.get_statistics(progress.summary),
        },
        targets=state.classes[:, 0] if criterion.is_targeted else None,
        broken_at=broken_at,
    )
    if criterion.has_success:
        labels = _to_classes(criterion.task.to_hard_labels(state.y))
        predictions = _to_classes(criterion.task.predict(progress.summary)) if keep_examples else None
        results = replace(results, labels=labels, predictions=predictions)
    if with_fingerprints:
        inputs = (x for bound in state.batches for x in bound.get_model_input(bound.x).split(_FINGERPRINT_BATCH_SIZE))
        results = replace(results, fingerprints=torch.cat([compute_fingerprints(x, state.threat) for x in inputs]))
    if keep_examples:
        clean_rows = chain.from_iterable(bound.x for bound in state.batches)
        is_kept = (state.indices < _MAX_CLEAN_EXAMPLES).tolist()
        x = [row.to("cpu", copy=True) if keep else None for row, keep in zip(clean_rows, is_kept, strict=True)]
        results = replace(results, x=x, x_adv=[row for batch in progress.x_adv for row in batch.cpu()])
    return results.select_rows((state.indices >= 0).nonzero()[:, 0])


def select_worst_results(members: list[ExampleResults]) -> ExampleResults:
    """Return each example's worst result among several threat models: a success first, then the largest severity."""
    is_broken = torch.stack([results.is_broken for results in members])
    severity = torch.stack([results.severity for results in members]).nan_to_num(torch.inf)
    choice = severity.masked_fill(is_broken.any(0) & ~is_broken, -torch.inf).argmax(0)
    without_curves = [replace(results, broken_at=None) for results in members]
    return concatenate_results(without_curves).select_rows(choice * len(choice) + torch.arange(len(choice)))


def concatenate_results(parts: list[ExampleResults]) -> ExampleResults:
    """Return the rows of all `parts`, in their order."""
    columns = ([getattr(part, field.name) for part in parts] for field in fields(ExampleResults))
    return ExampleResults(*map(_concatenate_columns, columns))


def compute_metrics(parts: list[ExampleResults]) -> dict[str, Tensor]:
    """Return the metrics that `RobustEvaluation` logs, by name. Empty if there are no examples."""
    if not parts:
        return {}
    results = concatenate_results(parts)
    count = len(results.indices)
    metrics = _compute_task_metrics(results.statistics)
    if not metrics:
        correct_count = count - results.broken_by.count(CLEAN)
        robust_count = results.broken_by.count(None)
        metrics["clean_acc"] = correct_count / count
        metrics["robust_acc"] = robust_count / count
        metrics["attack_success_rate"] = (correct_count - robust_count) / correct_count if correct_count else torch.nan
    metrics["robust_loss"] = float(sum(part.losses.sum() for part in parts) / count)
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in metrics.items()}


def build_report(
    results: dict[str, list[ExampleResults]],
    config: EvaluationConfig,
    diagnosis: Diagnosis,
    class_names: list[str] | None,
    conditions: dict[str, Any],
    seconds: float,
) -> Report:
    """Return the report of `results`, which are by threat model. With several, it is the report of their union."""
    settings: dict[str, Any] = {
        "seed": int(config.seed),
        "seconds": seconds,
        "task": diagnosis.task.name,
        "class_names": class_names if len(class_names or ()) == max(diagnosis.output_count, 2) else None,
        "conditions": config.describe_conditions() | conditions,
    }
    members = {}
    for name, (threat, recipe, radii) in config.threats.items():
        findings = list(diagnosis.findings)
        # Under L0 and patches, random search often succeeds where gradients fail without any masking.
        expects_gradients = isinstance(threat, NormBall) and diagnosis.gradient_mode != "none"
        if recipe.is_adaptive and expects_gradients and diagnosis.task.is_classification:
            findings += describe_black_box_successes([attack for part in results[name] for attack in part.broken_by])
        description = {"threat": threat.to_config(), "attack": recipe.describe(), "radii": list(radii)}
        members[name] = _build_single_report(results[name], findings=findings, **description, **settings)
    if UNION in members:
        return members[UNION]
    return _build_single_report(
        results[UNION],
        threat={"name": "UnionThreat", "threats": [member.threat for member in members.values()]},
        attack=" and ".join(dict.fromkeys(member.attack for member in members.values())),
        findings=list(dict.fromkeys(finding for member in members.values() for finding in member.findings)),
        members=members,
        **settings,
    )


def _build_single_report(parts: list[ExampleResults], **settings: Any) -> Report:
    """Return the report of `parts` in the order of the data. `settings` are its other fields."""
    results = concatenate_results(parts)
    results = results.select_rows(results.indices.argsort())
    task_metrics = _compute_task_metrics(results.statistics)
    rows = torch.arange(len(results.indices)).split(1) if task_metrics else ()
    row_metrics = [_compute_task_metrics(_select_rows(results.statistics, row)) for row in rows]
    return Report(
        labels=results.labels,
        broken_by=results.broken_by,
        broken_at=results.broken_at,
        targets=results.targets,
        predictions=results.predictions,
        fingerprints=results.fingerprints,
        examples=_stack_examples(results.x_adv or []),
        clean_examples=_stack_examples(results.x or []),
        task_metrics=task_metrics,
        example_metrics={
            # The mean of per-image mIoU values is not the data set's mIoU.
            name: torch.tensor([metrics[name] for metrics in row_metrics], dtype=torch.float64)
            for name in task_metrics
            if not name.endswith("miou")
        },
        **settings,
    )


def _compute_task_metrics(statistics: dict[str, dict[str, Tensor]]) -> dict[str, float]:
    return {
        f"{prefix}_{name}": float(value)
        for prefix, columns in statistics.items()
        if columns
        for name, value in summarize_statistics(columns).items()
    }


def _to_classes(labels: Tensor) -> Tensor:
    """Return integer labels, with a binary task's single column as a vector."""
    return (labels[:, 0] if labels.shape[1:] == (1,) else labels).long()


def _stack_examples(rows: Iterable[Tensor | None]) -> Tensor | list[Tensor] | None:
    examples = [row for row in rows if row is not None]
    return torch.stack(examples) if len({example.shape for example in examples}) == 1 else examples or None


def _select_rows(column: Any, rows: Tensor) -> Any:
    if isinstance(column, dict):
        return {name: _select_rows(value, rows) for name, value in column.items()}
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return None if column is None else column[rows]


def _concatenate_columns(columns: list[Any]) -> Any:
    if isinstance(columns[0], dict):
        return {name: _concatenate_columns([column[name] for column in columns]) for name in columns[0]}
    if isinstance(columns[0], list):
        return list(chain.from_iterable(columns))
    return None if columns[0] is None else torch.cat(columns)
