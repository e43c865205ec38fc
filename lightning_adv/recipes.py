"""Complete training recipes for `AdversarialClassifier(recipe=...)`, and their parts for other LightningModules."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lightning_adv.methods import AWP, Fast, Madry, Method
from lightning_adv.methods.formulas import validate_fraction

__all__ = ["RECIPES", "RelativeEMA", "TrainingRecipe"]

RecipeName = Literal["fast", "best"]


@dataclass(frozen=True)
class TrainingRecipe:
    """Defaults for the `AdversarialClassifier` arguments of the same names."""

    method: Method = field(default_factory=Madry)
    optimizer: str | dict[str, Any] = "Adam"
    scheduler: dict[str, Any] | None = None
    label_smoothing: float = 0.0
    ema_window: float = 0.0
    channels_last: bool = False


_OPTIMIZER = {"name": "OrthogonalSGD", "lr": 0.1, "weight_decay": 0.1}
_LINEAR_DECAY = {"name": "PolynomialLR", "power": 1.0, "interval": "step"}

RECIPES = {
    "fast": TrainingRecipe(Fast(), _OPTIMIZER, _LINEAR_DECAY, label_smoothing=0.2, channels_last=True),
    "best": TrainingRecipe(
        AWP(Fast(), gamma=0.005), _OPTIMIZER, _LINEAR_DECAY, label_smoothing=0.2, ema_window=0.05, channels_last=True
    ),
}
"""The recipes by name."""


def get_recipe(name: RecipeName | None) -> TrainingRecipe:
    """Return the recipe `name`, or the defaults for `None`."""
    if name is None:
        return TrainingRecipe()
    if name not in list(RECIPES):
        raise ValueError(f"Unknown recipe {name!r}. Use one of {list(RECIPES)}.")
    return RECIPES[name]


def get_run_length(trainer: Trainer, interval: str = "step") -> int:
    """Return the number of optimizer steps in the fit, or of epochs for `interval="epoch"`."""
    length = trainer.estimated_stepping_batches if interval == "step" else trainer.max_epochs
    if length is None or not 0 < length < float("inf"):
        limits = "max_epochs or max_steps" if interval == "step" else "max_epochs"
        raise ValueError(f"The schedule spans the run, but the number of {interval}s is unknown. Set {limits}.")
    return int(length)


class RelativeEMA(WeightAveraging):
    """An exponential moving average of the weights, with a decay that adapts to the length of the run.

    Validation, checkpoints and the trained module get the averaged weights.

    Args:
        window: The average's time constant as a fraction of the run: `decay = 1 - 1 / (window * optimizer_steps)`.
    """

    def __init__(self, window: float = 0.05) -> None:
        super().__init__(multi_avg_fn=self._update_averages)
        self.window = validate_fraction(window, "window")
        self.decay = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.decay = 1 - 1 / max(self.window * get_run_length(trainer), 1)

    def _update_averages(self, averages: list[Tensor], values: list[Tensor], update_count: Any) -> None:
        get_ema_multi_avg_fn(self.decay)(averages, values, update_count)
