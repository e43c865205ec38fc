"""Randomized smoothing (Cohen et al., 2019): the most probable class under noise is constant near an input."""

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from scipy.special import bdtr
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.data import iterate_batches
from lightning_adv.adapters.forward import Forward
from lightning_adv.backends.base import Precision, validate_precision
from lightning_adv.certificates.noise import add_gaussian_noise, validate_sigma
from lightning_adv.certificates.sampling import Counts, SamplingPlan
from lightning_adv.certificates.smoothing_report import ABSTAIN, Certificate, SmoothingReport
from lightning_adv.certificates.validation import bind_batch, create_adapter, validate_batch_independence
from lightning_adv.certificates.voting import VoteCounter
from lightning_adv.threats import L2, Threat
from lightning_adv.utils.batches import Key
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import create_keyed_generator, seed_model_rng
from lightning_adv.utils.torch_compat import force_eager
from lightning_adv.utils.validation import parse_number, validate_int, validate_non_negative

_SELECTION_SAMPLES = 100


class SmoothedClassifier:
    """Predicts the class that `model` returns most often under Gaussian noise. Certificates are for this prediction.

    Args:
        model: A multiclass or binary classifier, preferably trained with `GaussianNoise(sigma)`. It is not modified.
        threat: An `L2` threat: the radius to certify, the normalization, and the input bounds.
        sigma: The noise's standard deviation, in the units of the radius.
        samples: The largest number of noisy samples per certificate.
        alpha: For each example, the largest probability that its prediction or its radius is wrong.
        radii: Further radii to decide. An example's sampling stops once these and the threat's are decided. `"all"`
            draws every sample, for the largest radius of each example.
        batch_size: Noisy samples per forward pass. The default holds about 130,000 input values.
        precision: `"full"` disables the float32 fusion backend.
        seed: The seed of the noise. The default is secret, since an adversary who knows the noise can exploit it.
        forward: The method, submodule or function that returns the logits, if calling `model` on the input does not.
        input_key: The index or key of the input in a batch, if it is not first or under a common key.
        label_key: The same for the label.

    Examples:
        >>> from lightning_adv import L2
        >>> smoothed = SmoothedClassifier(torch.nn.Identity(), L2(0.25), sigma=0.25, seed=0)
        >>> result = smoothed.certify(torch.tensor([[1.0, 0.0], [0.4, 0.6], [0.5, 0.5]]))
        >>> result.prediction.tolist(), (result.radius > 0.25).tolist()
        ([0, 1, -1], [True, False, False])
    """

    def __init__(
        self,
        model: nn.Module,
        threat: Threat | dict[str, Any],
        sigma: float | str,
        *,
        samples: int = 100_000,
        alpha: float = 0.001,
        radii: Sequence[float] | Literal["all"] = (),
        batch_size: int | None = None,
        precision: Precision = "auto",
        seed: int | None = None,
        forward: Forward | None = None,
        input_key: Key | None = None,
        label_key: Key | None = None,
    ) -> None:
        threat = Threat.from_config(threat).for_any_batch()
        if not isinstance(threat, L2):
            raise ValueError(
                f"Gaussian smoothing certifies an L2 radius, but the threat is {type(threat).__name__}. "
                "An L2 radius r covers L1 up to r, and Linf up to r / sqrt(values per input)."
            )
        alpha = parse_number(alpha, "alpha")
        if not 0 < alpha < 0.5:
            raise ValueError(f"alpha, the probability of a false certificate, must be in (0, 0.5), not {alpha}.")
        eps = parse_number(threat.eps, "eps")
        self.threat = threat
        self.plan = SamplingPlan(
            validate_sigma(sigma), validate_int(samples, "samples", 1), alpha, _parse_radii(eps, radii)
        )
        self.plan.validate_radius(max(self.plan.radii or [eps]))
        self.batch_size = None if batch_size is None else validate_int(batch_size, "batch_size", 1)
        self.precision = validate_precision(precision)
        self.seed = secrets.randbits(63) if seed is None else validate_int(seed, "seed", 0)
        self._labeled_adapter = create_adapter(model, forward=forward, input_key=input_key, label_key=label_key)
        self._unlabeled_adapter = create_adapter(model, forward=forward)
        self._batch_count = 0

    def predict(self, x: Tensor, samples: int = 1000) -> Tensor:
        """Return each example's class, or -1 where a binomial test cannot separate the two most frequent classes."""
        min_samples = math.ceil(math.log2(2 / self.plan.alpha))
        if validate_int(samples, "samples", 1) < min_samples:
            raise ValueError(
                f"With samples={samples}, not even a unanimous vote is significant at alpha={self.plan.alpha:g}. "
                f"Use at least {min_samples} samples."
            )
        with self._create_counter(self._bind_inputs(x)) as counter:
            top = counter.count_votes(samples).topk(2)
        first, second = top.values.numpy().T
        significant = torch.from_numpy(2 * bdtr(second, first + second, 0.5) <= self.plan.alpha)
        return torch.where(significant, top.indices[:, 0], ABSTAIN).to(x.device)

    def certify(self, x: Tensor) -> Certificate:
        """Return each example's class, and a radius within which the smoothed classifier predicts it."""
        # Radius 0 is decided too, or an example that cannot reach the requested radii would have no class.
        plan = self.plan if self.plan.radii is None else replace(self.plan, radii=(0.0, *self.plan.radii))
        with self._create_counter(self._bind_inputs(x)) as counter:
            classes = counter.count_votes(_SELECTION_SAMPLES).argmax(1)
            radius, _ = _certify_classes(plan, counter, classes)
        prediction = torch.where(radius > 0, classes, ABSTAIN)
        if not x.is_cpu:  # Not every accelerator has float64. Rounding down keeps the radius valid.
            radius = radius.float().nextafter(torch.zeros(len(radius), dtype=torch.float32))
        return Certificate(prediction.to(x.device), radius.to(x.device), counter.class_count, plan.radii)

    def evaluate(self, data: Any, progress: bool | None = None) -> SmoothingReport:
        """Certify each example's label. `data` is a loader or one batch. By default a terminal gets a progress bar."""
        results = []
        with tqdm(desc="Certifying", unit=" examples", disable=None if progress is None else not progress) as bar:
            for batch in iterate_batches(data):
                bound = bind_batch(self._labeled_adapter, batch)
                labels = bound.head.to_hard_labels(bound.y).reshape(len(bound), -1)
                if labels.shape[1] > 1:
                    raise ValueError("Smoothing certifies one class per example, but these labels are multilabel.")
                with self._create_counter(bound) as counter:
                    # Only the label can count as correct, so no samples are spent on selecting a class.
                    results.append(_certify_classes(self.plan, counter, labels[:, 0].long().cpu()))
                bar.update(len(labels))
        radius, draws = (torch.cat(column) for column in zip(*results, strict=True))
        return SmoothingReport(radius, draws, self.threat, self.plan, self.seed)

    def _bind_inputs(self, x: Tensor) -> BoundBatch:
        if not isinstance(x, Tensor) or x.ndim == 0:
            raise TypeError(f"x must be a tensor with a row for each input, not a {type(x).__name__}.")
        return bind_batch(self._unlabeled_adapter, (x, x.new_zeros(len(x), dtype=torch.long)))

    @contextmanager
    def _create_counter(self, bound: BoundBatch) -> Iterator[VoteCounter]:
        self._batch_count += 1
        device = bound.x.device
        add_noise = partial(add_gaussian_noise, sigma=self.plan.sigma, std=self.threat.around(bound.x).scale)
        with preserve_model_state(bound.adapter.model, device), force_eager():
            validate_batch_independence(bound, partial(add_noise, generator=create_keyed_generator(device)))
            seed_model_rng(self.seed, self._batch_count)
            generator = create_keyed_generator(device, "smoothing", self.seed, self._batch_count)
            yield VoteCounter(bound, partial(add_noise, generator=generator), self.batch_size, self.precision)


def certify(
    model: nn.Module,
    data: Any,
    threat: Threat | dict[str, Any],
    sigma: float | str,
    *,
    seed: int | None = 0,
    progress: bool | None = None,
    **options: Any,
) -> SmoothingReport:
    """Measure the certified accuracy of the smoothed `model` on `data`. `options` go to `SmoothedClassifier`.

    Examples:
        >>> from lightning_adv import L2
        >>> x, y = torch.tensor([[1.0, 0.0], [0.4, 0.6]]), torch.tensor([0, 1])
        >>> certify(torch.nn.Identity(), (x, y), L2(0.25), sigma=0.25).certified_accuracy
        0.5
    """
    return SmoothedClassifier(model, threat, sigma, seed=seed, **options).evaluate(data, progress)


def _parse_radii(eps: float, radii: Any) -> tuple[float, ...] | None:
    if isinstance(radii, str) and radii == "all":
        return None
    if isinstance(radii, str) or not hasattr(radii, "__len__"):
        raise ValueError(f"radii must be a list of radii or 'all', not {radii!r}.")
    return tuple(sorted({eps, *(validate_non_negative(radius, "Each of radii") for radius in radii)}))


def _certify_classes(plan: SamplingPlan, counter: VoteCounter, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each example's certified radius for its entry of `classes`, and its sample count, on the CPU."""

    def count_class_votes(rows: Counts, sample_count: int) -> Counts:
        indices = torch.from_numpy(rows)
        return counter.count_votes(sample_count, indices).gather(1, classes[indices, None])[:, 0].numpy()

    radius, sample_counts = plan.certify_examples(count_class_votes, len(classes))
    return torch.from_numpy(radius), torch.from_numpy(sample_counts)
