"""The base classes of adversarial training methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.config import Configurable


@dataclass(frozen=True)
class Method(Configurable, ABC):
    """An adversarial training method. Instances are immutable settings; a subclass must define only `perturb`."""

    replaces_input: ClassVar[bool] = True
    """Whether `training_step` receives the adversarial examples instead of the clean batch."""
    adds_loss: ClassVar[bool] = False
    """Whether `extra_loss` is added to the loss that `training_step` returns."""
    needs_indices: ClassVar[bool] = False
    """Whether `Step.indices` is required."""

    @property
    def updates_per_batch(self) -> int:
        """The number of optimizer steps on each batch, each with its own call of `perturb`."""
        return 1

    def check(self, setup: Setup) -> None:
        """Raise a `ValueError` if the method would give wrong results in this run."""
        if self.adds_loss:
            setup.require_automatic_optimization(self, "adds a term to the loss that training_step returns")

    def prepare(self, model: nn.Module, optimizers: Sequence[Optimizer], state: dict[str, Any]) -> None:
        """Called once per fit, with the model on its device. `state` is restored from a checkpoint, or empty."""

    def twinned_layers(self, model: nn.Module) -> list[nn.Module]:
        """Return the layers that get auxiliary parameters and buffers, for use inside `step.twins.activate()`."""
        return []

    @abstractmethod
    def perturb(self, step: Step) -> Tensor:
        """Return adversarial examples with the shape of `step.batch.x`. Called once per update."""

    def before_step(self, step: Step, point: Tensor) -> None:
        """Called with the result of `perturb`, just before `training_step`. Run passes inside `step.precision()`."""

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        """Return the scalar to add to the loss. Called after `training_step`, in its train mode and precision.

        Args:
            step: As for `perturb`. `step.batch.logits(x)` runs another forward pass, with gradients.
            point: The result of `perturb`.
            logits: The model's logits on the input of `training_step`, with gradients.
        """
        raise NotImplementedError(f"{type(self).__name__} sets adds_loss=True but does not define extra_loss.")

    def after_backward(self, step: Step, point: Tensor) -> None:
        """Called after the backward pass, before the optimizer reads the gradients."""

    def _validate_fields(self, validate: Callable[[Any, str], Any], *names: str) -> None:
        """Replace each named field with `validate(value, name)`."""
        self._set_fields(**{name: validate(getattr(self, name), name) for name in names})


class MethodWrapper(Method):
    """A method that delegates the hooks that it does not override to its field `method`."""

    method: Method | dict[str, Any]

    @property
    def inner(self) -> Method:
        """The wrapped method."""
        return Method.from_config(self.method)

    @property
    def updates_per_batch(self) -> int:
        return self.inner.updates_per_batch

    def __post_init__(self) -> None:
        self._set_fields(method=self.inner, needs_indices=self.inner.needs_indices)

    def check(self, setup: Setup) -> None:
        self.inner.check(setup)
        super().check(setup)

    def prepare(self, model: nn.Module, optimizers: Sequence[Optimizer], state: dict[str, Any]) -> None:
        self.inner.prepare(model, optimizers, state)

    def twinned_layers(self, model: nn.Module) -> list[nn.Module]:
        return self.inner.twinned_layers(model)

    def before_step(self, step: Step, point: Tensor) -> None:
        self.inner.before_step(step, point)

    def after_backward(self, step: Step, point: Tensor) -> None:
        self.inner.after_backward(step, point)

    def _require_input_only(self) -> None:
        if self.inner.adds_loss or not self.inner.replaces_input:
            raise ValueError(
                f"{type(self).__name__} trains on the task's loss, but method={type(self.inner).__name__} has a loss "
                "of its own. Pass a method that only replaces the input, such as Madry()."
            )
