"""Detecting gradient masking and other model properties that make attacks overestimate robustness."""

import sys
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lightning_adv.adapters import diagnostics as checks
from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.outputs import look_like_probabilities
from lightning_adv.evaluation.batch_size import BatchSizeLimit, estimate_batch_size
from lightning_adv.maximization.objective import compute_score_and_gradient
from lightning_adv.tasks import Multilabel, Task

GradientMode = Literal["exact", "bpda", "both", "none"]
"""Which input gradients are informative: the model's own, the BPDA approximation, each of the two, or neither."""

_MAX_SAMPLE_SIZE = 16
_MAX_SAMPLE_VALUES = 1 << 22
# Above this fraction of the examples, successes of Square after failed gradient attacks indicate gradient masking.
_BLACK_BOX_FRACTION = 0.002
_MASKED_FEATURE_FRACTION = 0.1

SOFTMAX_FINDING = "The model ends in a softmax or sigmoid, which saturates gradients. The attacks used its logits."
BPDA_FINDING = (
    "The model rounds, thresholds or detaches its input, which masks the gradient. The attacks used BPDA, which "
    "differentiates those operations as the identity."
)
NO_GRADIENT_FINDING = (
    "No gradient reaches the input, so only black-box attacks ran. They are weaker, and robustness is likely "
    "overestimated. Evaluate a differentiable version of the model."
)
ZERO_GRADIENT_FINDING = "The input gradient is zero or NaN for some examples, where gradient attacks cannot progress."
RANDOM_FINDING = "The model is random in eval mode. The attacks used EOT, and one new sample decided each result."
UNCORRECTED_RANDOM_FINDING = "The model is random in eval mode, and the given attacks were not adapted to that."
BATCH_DEPENDENT_FINDING = (
    "An example's outputs depend on the rest of its batch, so batches were attacked whole. The result holds for these "
    "batches only."
)
TRANSFER_FINDING = "The attacks ran on a surrogate model. A white-box attack can find more adversarial examples."


@dataclass(frozen=True)
class Diagnosis:
    """The model properties that an evaluation adapts to. Equal on all ranks.

    Attributes:
        output_count: The number of classes or outputs.
        batch_size: The most examples per pass, or `None` if the model accepts its batches only whole.
        has_masked_features: Whether the gradient is exactly zero for many input features.
        uses_eot: Whether the model is random and the recipe adapts to that.
        findings: Sentences for the report.
    """

    task: Task
    output_count: int
    batch_size: int | None
    gradient_mode: GradientMode = "exact"
    has_masked_features: bool = False
    is_random: bool = False
    uses_eot: bool = False
    findings: tuple[str, ...] = ()


def require_whole_batch(bound: BoundBatch) -> BoundBatch:
    """Return a copy of `bound` that no attack splits."""
    return bound.with_options(info=replace(bound.info, supports_any_batch_size=False))


def create_default_diagnosis(bound: BoundBatch) -> Diagnosis:
    """Return what the adapter already knows, without a pass through the model."""
    info = bound.info
    batch_size = sys.maxsize if info.supports_any_batch_size else None
    findings = (SOFTMAX_FINDING,) if info.outputs_probabilities else ()
    output_count = bound.y.shape[1] if info.task.name == "regression" else info.class_count
    return Diagnosis(info.task, output_count, batch_size, findings=findings)


def diagnose_model(bound: BoundBatch, is_adaptive: bool, batch_size: int | None) -> Diagnosis:
    """Test the model on a few examples of `bound`.

    Args:
        bound: The first batch.
        is_adaptive: Whether the recipe adapts to gradient masking and randomness.
        batch_size: The user's limit, or `None` to estimate one.
    """
    sample_size = min(max(_MAX_SAMPLE_VALUES // bound.x[0].numel(), 2), _MAX_SAMPLE_SIZE, len(bound))
    limit = BatchSizeLimit(batch_size or sys.maxsize)
    while True:
        # The test for batch dependence makes a pass of 2 * sample_size + 1 examples.
        sample_size = min(sample_size, max((limit.size - 1) // 2, 1))
        try:
            return _diagnose_sample(bound, sample_size, is_adaptive, batch_size)
        except RuntimeError as error:
            limit.halve_size(error, 2 * sample_size - 1)


def merge_diagnoses(diagnoses: list[Diagnosis]) -> Diagnosis:
    """Return the diagnosis that covers what any rank has found."""
    sizes = [diagnosis.batch_size or 0 for diagnosis in diagnoses]
    modes = [diagnosis.gradient_mode for diagnosis in diagnoses if diagnosis.gradient_mode != "exact"]
    return replace(
        diagnoses[0],
        batch_size=min(sizes) or None,
        gradient_mode=modes[0] if modes else "exact",
        has_masked_features=any(diagnosis.has_masked_features for diagnosis in diagnoses),
        is_random=any(diagnosis.is_random for diagnosis in diagnoses),
        uses_eot=any(diagnosis.uses_eot for diagnosis in diagnoses),
        findings=tuple(dict.fromkeys(finding for diagnosis in diagnoses for finding in diagnosis.findings)),
    )


def describe_black_box_successes(broken_by: list[str | None]) -> list[str]:
    """Return a finding if Square succeeded on many examples after the gradient attacks had failed."""
    success_count = broken_by.count("Square")
    if success_count <= max(_BLACK_BOX_FRACTION * len(broken_by), 1):
        return []
    return [
        f"The black-box Square attack succeeded on {success_count:,} examples where gradient attacks failed. This "
        "indicates gradient masking, so PGD overestimates robustness. A larger effort may find more."
    ]


def validate_binary_logits(diagnosis: Diagnosis, logits: Tensor) -> None:
    """Raise for binary or multilabel outputs that look like probabilities, although no sigmoid was detected."""
    is_binary = isinstance(diagnosis.task, Multilabel)
    if is_binary and SOFTMAX_FINDING not in diagnosis.findings and look_like_probabilities(logits):
        raise ValueError(
            "All of the model's outputs lie between 0 and 1, but they are read as logits with a threshold of 0. If "
            "they are probabilities, pass their logits: lambda x: torch.logit(model(x), 1e-7)."
        )


def _diagnose_sample(bound: BoundBatch, sample_size: int, is_adaptive: bool, batch_size: int | None) -> Diagnosis:
    diagnosis = create_default_diagnosis(bound)
    findings = list(diagnosis.findings)
    sample = bound.take_first(sample_size)
    is_random = checks.is_random(sample)
    if is_random:
        findings.append(RANDOM_FINDING if is_adaptive else UNCORRECTED_RANDOM_FINDING)
    can_split = checks.accepts_other_batch_sizes(sample)
    if not is_random and (checks.depends_on_batch(sample) if can_split else _depends_on_other_rows(sample)):
        findings.append(BATCH_DEPENDENT_FINDING)
        can_split = False
    if not can_split:
        sample = require_whole_batch(bound)
    if is_adaptive:
        gradient = checks.diagnose_gradient(sample)
        diagnosis = replace(diagnosis, gradient_mode=gradient.kind, uses_eot=is_random)
        if gradient.kind != "exact":
            findings.append(NO_GRADIENT_FINDING if gradient.kind == "none" else BPDA_FINDING)
        if gradient.kind != "none" and gradient.has_zero_rows:
            findings.append(ZERO_GRADIENT_FINDING)
        if gradient.kind in ("exact", "both"):
            diagnosis = replace(diagnosis, has_masked_features=_has_masked_features(sample))
    batch_size = (batch_size or estimate_batch_size(sample)) if can_split else None
    return replace(diagnosis, batch_size=batch_size, is_random=is_random, findings=tuple(findings))


def _depends_on_other_rows(sample: BoundBatch) -> bool:
    """Test for batch dependence without changing the batch size."""
    changed = torch.cat([sample.x[:1], sample.x[1:] / 4])
    return checks.logits_differ_widely(sample.eval_logits()[:1], sample.eval_logits(changed)[:1])


def _has_masked_features(sample: BoundBatch) -> bool:
    _, gradient = compute_score_and_gradient(lambda x: sample.head.margin(sample.logits(x), sample.y), sample.x)
    return bool((gradient == 0).float().mean() > _MASKED_FEATURE_FRACTION)
