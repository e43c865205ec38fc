"""Diverse augmentation-based joint adversarial training (Addepalli et al., 2022)."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
lazy from torchvision.transforms import v2

from lightning_adv.attacks import PGD
from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import compute_ramp, maximize_divergence
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.threats import Threat, Transformed
from lightning_adv.utils.torch_compat import is_batch_norm
from lightning_adv.utils.validation import validate_int, validate_non_negative


@dataclass(frozen=True)
class DAJAT(Method):
    """TRADES on the batch and on strongly augmented views of it, with a radius that rises linearly over the run.

    The loss is the mean of the views' TRADES losses, plus `consistency` times the Jensen-Shannon divergence of their
    clean predictions. The augmented views pass through auxiliary BatchNorms, which are stored with the callback.
    `training_step` receives the clean batch and should return the mean cross-entropy, since the added term replaces
    part of it. The authors' full recipe is `AWP(DAJAT(), gamma=0.005)` with weight averaging.

    Args:
        beta: The weight of the KL term in each TRADES loss.
        consistency: The weight of the Jensen-Shannon divergence.
        steps: The number of attack steps, each of the current radius.
        views: The number of augmented views. 0 gives the authors' ACAT.
        augmentation: A threat model to sample the views from, such as `Transformed` or `Spatial`, with the bounds and
            normalization of the training threat model. The default is AutoAugment's CIFAR-10 policy.
    """

    beta: float | str = 11.0
    consistency: float | str = 2.0
    steps: int = 2
    views: int = 2
    augmentation: Threat | dict[str, Any] | None = None

    replaces_input: ClassVar[bool] = False
    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "beta", "consistency")
        validate_int(self.steps, "steps", 1)
        validate_int(self.views, "views", 0)
        if self.augmentation is not None:
            self._set_fields(augmentation=Threat.from_config(self.augmentation))

    def check(self, setup: Setup) -> None:
        super().check(setup)
        setup.require_no_attack(self)
        setup.require_end(self)

    def twinned_layers(self, model: nn.Module) -> list[nn.Module]:
        return list(filter(is_batch_norm, model.modules())) if self.views else []

    def perturb(self, step: Step) -> Tensor:
        if step.batch.head.name != "multiclass":
            raise ValueError(f"DAJAT needs a multiclass classification task, got task={step.batch.head.name!r}.")
        x_adv = self._attack_view(step)
        step.scratch["dajat"] = []
        with step.twins.activate():
            for _ in range(self.views):
                view = self._sample_view(step)
                view_adv = self._attack_view(replace(step, batch=replace(step.batch, x=view)))
                step.scratch["dajat"].append((view, view_adv))
        return x_adv

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        batch = step.batch
        task = batch.head
        pairs = [(logits, batch.logits(point.clone()))]
        with step.twins.activate():
            for view, view_adv in step.scratch["dajat"]:
                pairs.append((batch.logits(view.clone()), batch.logits(view_adv.clone())))
        mixture = torch.stack([clean.log_softmax(1) for clean, _ in pairs]).logsumexp(0) - math.log(len(pairs))
        losses = [
            task.mean_loss(clean, batch.y)
            + float(self.beta) * task.divergence(adversarial, clean).mean()
            + float(self.consistency) * task.divergence(mixture, clean).mean()
            for clean, adversarial in pairs
        ]
        return torch.stack(losses).mean() - task.mean_loss(logits, batch.y)

    def _attack_view(self, step: Step) -> Tensor:
        attack = PGD(steps=self.steps, relative_step_size=1.0)
        return maximize_divergence(step.within(compute_ramp(step.progress, 0, 1)).using(attack))

    def _sample_view(self, step: Step) -> Tensor:
        x = step.batch.x
        if self.augmentation is not None:
            return Threat.from_config(self.augmentation).around(x).sample(step.generator)
        threat = step.batch.threat
        assert threat is not None
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ValueError(
                f"DAJAT's default AutoAugment needs images of shape (batch_size, 1 or 3, height, width), got "
                f"{tuple(x.shape)}. Pass augmentation=, or views=0."
            )
        autoaugment = Transformed(v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10), mean=threat.mean, std=threat.std)
        return autoaugment.around(x).sample(step.generator)
