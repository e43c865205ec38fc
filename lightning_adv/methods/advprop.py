"""AdvProp (Xie et al., 2020)."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from lightning_adv.methods.base import Method, MethodWrapper
from lightning_adv.methods.madry import Madry
from lightning_adv.methods.step import Step
from lightning_adv.utils.torch_compat import is_batch_norm


@dataclass(frozen=True)
class AdvProp(MethodWrapper):
    """Trains on the clean batch, and adds the loss on adversarial examples that pass through auxiliary BatchNorms.

    The attack also uses the auxiliary BatchNorms. They are stored with the callback, so the module's `state_dict` does
    not change. The goal is clean accuracy: the trained module is not robust.

    Args:
        method: Generates the adversarial examples.
    """

    method: Method | dict[str, Any] = field(default_factory=Madry)

    replaces_input: ClassVar[bool] = False
    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_input_only()

    def twinned_layers(self, model: nn.Module) -> list[nn.Module]:
        layers = list(filter(is_batch_norm, model.modules()))
        if not layers:
            raise ValueError(
                f"AdvProp duplicates the model's BatchNorm layers, but {type(model).__name__} has none. "
                "Use Madry(clean_fraction=0.5) to train on both clean and adversarial examples."
            )
        return layers

    def perturb(self, step: Step) -> Tensor:
        with step.twins.activate():
            return self.inner.perturb(step)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        with step.twins.activate():
            return step.batch.head.mean_loss(step.batch.logits(point.clone()), step.batch.y)
