"""Running the user's `training_step` on the perturbed batch, and adding the method's term to its loss."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.callbacks.logit_capture import LogitCapture
from lightning_adv.callbacks.replay.dry_run import get_loss
from lightning_adv.callbacks.replay.observer import StepObserver
from lightning_adv.callbacks.replay.replayed_batch import ReplayedBatch
from lightning_adv.callbacks.step_validation import StepMonitor
from lightning_adv.methods import Method, Step
from lightning_adv.utils.patching import patch_attribute


class TrainingStepWrapper:
    """Replaces a module's `training_step` for one call, inside autocast and DDP's forward pass."""

    def __init__(self, observer: StepObserver, method: Method) -> None:
        self._module = observer.pl_module
        self._method = method
        self._monitor = StepMonitor(observer)
        self._capture: LogitCapture | None = None

    def prepare_capture(self, bound: BoundBatch) -> None:
        """Make the passes that `LogitCapture` needs, which have to be outside DDP's forward pass."""
        if self._method.adds_loss and self._capture is None and not isinstance(bound, ReplayedBatch):
            self._capture = LogitCapture(bound)

    def install(self, step: Step, x_adv: Tensor) -> AbstractContextManager[None]:
        """Return a context in which the module's `training_step` trains on `step.batch` and `x_adv`."""
        wrapper = partial(self._run_step, self._module.training_step, step, x_adv)
        return patch_attribute(self._module, "training_step", wrapper)

    def _run_step(self, user_step: Callable[..., Any], step: Step, x_adv: Tensor, _batch: Any, *step_args: Any) -> Any:
        bound = step.batch
        x = x_adv if self._method.replaces_input else bound.x
        captured_logits: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(patch_attribute(self._module, "training_step", user_step))
            # A copy, since the step can change its input in place.
            batch = stack.enter_context(bound.substitute_input(x.clone()))
            if self._capture is not None and not isinstance(bound, ReplayedBatch):
                captured_logits = stack.enter_context(self._capture.capture_logits(bound, batch))
            output, network_outputs = self._monitor.run_step(user_step, bound, batch, step_args)
        if output is None or not self._method.adds_loss:
            return output
        if not isinstance(get_loss(output), Tensor):
            raise ValueError(
                f"{type(self._method).__name__} adds a term to the loss, so training_step must return a tensor or a "
                f"dict with the key 'loss', not {type(output).__name__}."
            )
        if isinstance(bound, ReplayedBatch) and network_outputs:
            captured_logits = [bound.read_output(bound.join_outputs(network_outputs))]
        logits = captured_logits[0] if captured_logits else bound.logits(x.clone())
        extra_loss = self._method.extra_loss(step, x_adv, logits)
        self._module.log("train/extra_loss", extra_loss.detach(), batch_size=len(bound))
        loss = get_loss(output) + extra_loss
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss
