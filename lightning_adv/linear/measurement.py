"""The margins of a model on a batch: exact if the model is affine, and otherwise from a minimum-norm attack."""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.attacks import FMN
from lightning_adv.linear.exact import margins
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.objective import compute_score_and_gradient
from lightning_adv.tasks import Multiclass
from lightning_adv.threats import NormBallRegion
from lightning_adv.threats.scaled_norm import ScaledNorm
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import create_keyed_generator

_PROBE_COUNT = 32


class MarginMeasurement(NamedTuple):
    """A signed margin for each example, on the CPU, and the model's weights from input to logits if it is linear."""

    margins: Tensor
    weights: Tensor | None


def measure_margins(bound: BoundBatch, attack: FMN) -> MarginMeasurement:
    """Return each example's distance to the decision boundary under `bound.threat`, negative if misclassified."""
    assert bound.threat is not None
    if not bound.head.is_classification:
        raise ValueError(f"Margins are defined for classifiers, but the task is {bound.head.name!r}.")
    if (bound.y < 0).any():
        raise ValueError("An example with an ignored label has no margin. Remove such examples from the data.")
    y = bound.head.to_hard_labels(bound.y)
    with preserve_model_state(bound.adapter.model, bound.x.device):
        logits = bound.logits(bound.x.clone())
        if not logits.isfinite().all():
            return MarginMeasurement(torch.full((len(bound),), torch.nan, dtype=torch.float64), None)
        affine = _fit_affine_map(bound, logits)
        if affine is None:
            return MarginMeasurement(_estimate_margins(bound.with_options(y=y), logits, attack).cpu().double(), None)
    weights, bias = affine
    if isinstance(bound.head, Multiclass):
        return MarginMeasurement(margins(bound.x, y, bound.threat, weights, bias), weights)
    label_margins = [
        margins(bound.x, label, bound.threat, *row) for label, *row in zip(y.T, weights, bias, strict=True)
    ]
    return MarginMeasurement(torch.stack(label_margins).amin(0), weights)


def _estimate_margins(bound: BoundBatch, logits: Tensor, attack: FMN) -> Tensor:
    """Return the distance to a misclassification or, for a misclassified example, minus the distance to its label."""
    correct = bound.head.is_correct(logits, bound.y)
    sign = torch.where(correct, 1, -1)

    def compute_crossing_score(point: Tensor) -> Score:
        new_logits = bound.logits(point)
        return Score(
            sign * bound.head.margin(new_logits, bound.y),
            bound.head.is_correct(new_logits.detach(), bound.y) != correct,
        )

    return sign * attack.minimize(compute_crossing_score, bound.region).distance


def _fit_affine_map(bound: BoundBatch, logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the weights and the bias that reproduce the logits on the batch and far from it, or `None`.

    Testing outputs instead of layer types covers normalization in `forward`, bare parameters and stacked layers.
    """
    region = cast(NormBallRegion, bound.region)
    generator = create_keyed_generator(bound.x.device)
    if bound.input_dtype.itemsize < 4:
        return None  # 16-bit rounding errors exceed the tolerance.
    radius = 100 * (1 + region.center.abs().max()) * (1 if region.scale is None else region.scale.max())
    wide_region = ScaledNorm(region).with_radius(radius)
    points = [bound.x, *(wide_region.sample(generator) for _ in range(-(-_PROBE_COUNT // len(bound))))]
    outputs = [logits, *(bound.logits(point.clone()) for point in points[1:])]
    # The midpoint test rejects nearly every network before the weights cost one backward pass per class.
    if not _are_close(bound.logits((points[0] + points[1]) / 2), (outputs[0] + outputs[1]) / 2):
        return None
    example = bound.take_first(1)
    gradients = [
        compute_score_and_gradient(partial(_compute_logit, example, index), example.x)[1][0]
        for index in range(logits.shape[1])
    ]
    weights = torch.stack(gradients).reshape(len(gradients), -1).cpu().double()
    products = [point.reshape(len(point), -1).cpu().double() @ weights.T for point in points]
    bias = (logits.cpu() - products[0]).mean(0)
    fits = all(_are_close(product + bias, output.cpu()) for product, output in zip(products, outputs, strict=True))
    return (weights, bias) if fits else None


def _compute_logit(bound: BoundBatch, index: int, point: Tensor) -> Tensor:
    return bound.logits(point)[:, index]


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())
