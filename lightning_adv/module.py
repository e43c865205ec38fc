"""A LightningModule that trains and evaluates a plain `nn.Module`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn

from lightning_adv import optim
from lightning_adv.adapters.forward import ForwardAdapter
from lightning_adv.attacks import Attack
from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.callbacks.lightning_compat import restricted_classmethod
from lightning_adv.callbacks.strategies import is_sharded
from lightning_adv.data.splits import read_split_state, write_split_state
from lightning_adv.evaluation.config import AttackSpec
from lightning_adv.methods import Method
from lightning_adv.methods.formulas import validate_fraction
from lightning_adv.networks import build_network
from lightning_adv.recipes import RecipeName, RelativeEMA, get_recipe, get_run_length
from lightning_adv.tasks.base import TaskName
from lightning_adv.threats import Threat
from lightning_adv.utils import factories
from lightning_adv.utils.batches import Key, find_input
from lightning_adv.utils.config import Configurable, is_builtin, to_builtin
from lightning_adv.utils.factories import FactorySpec
from lightning_adv.utils.io import check_archive_complete

_OPTIMIZER_LIBRARIES = torch.optim, optim
_AVERAGING_CALLBACKS = WeightAveraging, StochasticWeightAveraging
# The layers of these packages accept any memory format. Other code may call `view` on a convolution's output.
_CHANNELS_LAST_PACKAGES = "torch", "torchvision", "timm", "lightning_adv"


class _BuiltInCallback(Callback):
    """A callback that `AdversarialClassifier` adds. It removes itself when the Trainer runs another module."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, AdversarialClassifier):
            super().setup(trainer, pl_module, stage)
        else:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]


# `state_key` is a callback's key in stored checkpoints and must not change. `RobustEvaluation` defines its own.
class _BuiltInTraining(_BuiltInCallback, AdversarialTraining):
    state_key = "_OwnTraining"


class _BuiltInEvaluation(_BuiltInCallback, RobustEvaluation):
    pass


class _BuiltInAveraging(_BuiltInCallback, RelativeEMA):
    state_key = "RelativeEMA"


class AdversarialClassifier(LightningModule):
    """Trains `model` on its task's loss, and adds `AdversarialTraining` and `RobustEvaluation` to the Trainer.

    The loss is the cross-entropy, or the mean squared error for regression. A checkpoint stores all settings but no
    code: `load_from_checkpoint(path)` rebuilds a model that was specified by name, and any other model must be passed
    again, as in `load_from_checkpoint(path, model=net)`.

    Args:
        model: Any module that returns logits, or `{"name": ..., ...}` for `lightning_adv.networks.build_network`.
        threat: The threat model.
        attack: The training attack. The default is `PGD(steps=10)`, or `WorstOf(tries=10)` for transformations.
        method: The training method. The default is `Madry()`.
        recipe: `"fast"` or `"best"`, from `lightning_adv.recipes.RECIPES`. It replaces the defaults of `method`,
            `optimizer`, `scheduler`, `label_smoothing`, `ema_window` and `channels_last`.
        eval_attack: The `attack` of `RobustEvaluation`, unless the Trainer has its own such callback.
        test_attack: The same for its `test_attack`.
        optimizer: A class name from `torch.optim` or `lightning_adv.optim`, a dict such as
            `{"name": "SGD", "lr": 0.1}`, or a callable that takes the parameters. The default is `"Adam"`.
        scheduler: The same for `torch.optim.lr_scheduler`. It steps once per epoch, or per batch if it is cyclic or
            the dict has `"interval": "step"`. `OneCycleLR` and `CosineAnnealingLR` span the run if given no length.
        label_smoothing: The probability mass that the loss spreads uniformly over the classes. The default is 0. The
            attack and a method's added terms use the original labels.
        ema_window: If positive, the weights are averaged by `lightning_adv.recipes.RelativeEMA(ema_window)`, unless
            the Trainer has its own averaging callback. The default is 0.
        channels_last: Whether to store `Conv2d` weights in the channels-last memory format. A recipe enables it for
            models that consist of torch, torchvision, timm and this library's modules only.
        warmup_epochs: The radius grows linearly to its full size over this many epochs.
        warmup_steps: The same in optimizer steps, for data of unknown length.
        input_key: The position or name of the input in a batch, unless it is first or has a common name.
        label_key: The same for the label, unless it is second or has a common name.
        index_key: The same for the examples' indices, if the method needs them and the sampler cannot provide them.
        embedding: For token models, the dotted name within `model` of the layer whose output is perturbed.
        task: The prediction task, if the shapes and labels leave it ambiguous.
        ignore_index: A label that is excluded from the loss and the metrics, in addition to -100.
        precision: `"full"` runs the attacks in the model's own precision.
        backend: The attack backend: `"auto"`, `"eager"` or `"compile"`.
        seed: The seed of the attacks' random starts.
    """

    def __init__(
        self,
        model: nn.Module | dict[str, Any] | None,
        threat: Threat | dict[str, Any],
        attack: Attack | dict[str, Any] | None = None,
        method: Method | dict[str, Any] | None = None,
        *,
        recipe: RecipeName | None = None,
        eval_attack: AttackSpec | None = None,
        test_attack: AttackSpec | None = None,
        optimizer: FactorySpec | None = None,
        scheduler: FactorySpec | None = None,
        label_smoothing: float | None = None,
        ema_window: float | None = None,
        channels_last: bool | None = None,
        warmup_epochs: float = 0.0,
        warmup_steps: int = 0,
        input_key: Key | None = None,
        label_key: Key | None = None,
        index_key: Key | None = None,
        embedding: str | None = None,
        task: TaskName | None = None,
        ignore_index: int | None = None,
        precision: Precision = "auto",
        backend: BackendName = "auto",
        seed: int = 0,
    ) -> None:
        super().__init__()
        if model is None:
            raise ValueError(
                "model is None: a checkpoint stores the network's weights but not its code. Build the network and pass "
                "it, as in AdversarialClassifier.load_from_checkpoint(path, model=net)."
            )
        defaults = get_recipe(recipe)
        self._recipe_name = recipe
        self.model = build_network(to_builtin(model)) if isinstance(model, Mapping) else model
        if not _supports_channels_last(self.model):
            defaults = replace(defaults, channels_last=False)
        # A NumPy scalar here would reach the optimizer state, and make the checkpoint fail a weights-only load.
        overrides = to_builtin({"optimizer": optimizer, "scheduler": scheduler, "channels_last": channels_last})
        overrides |= {"method": method, "label_smoothing": label_smoothing, "ema_window": ema_window}
        self._recipe = replace(defaults, **{name: value for name, value in overrides.items() if value is not None})
        self._label_smoothing = validate_fraction(self._recipe.label_smoothing, "label_smoothing")
        if self._recipe.channels_last:
            _convert_to_channels_last(self.model)

        shared_options: dict[str, Any] = {
            "input_key": input_key,
            "label_key": label_key,
            "task": task,
            "ignore_index": to_builtin(ignore_index),
            "precision": precision,
            "backend": backend,
            "seed": to_builtin(seed),
        }
        training_options: dict[str, Any] = {
            "warmup_epochs": float(warmup_epochs),
            "warmup_steps": warmup_steps,
            "index_key": index_key,
        }
        options: dict[str, Any] = shared_options | {"forward": "model", "embedding": embedding and f"model.{embedding}"}
        self._training = _BuiltInTraining(threat, attack, self._recipe.method, **training_options, **options)
        self._evaluation = _BuiltInEvaluation(self.threat, eval_attack, test_attack=test_attack, **options)
        scheduler = self._recipe.scheduler
        settings = {
            "model": _serialize_network(model),
            "threat": self.threat.to_config(),
            "attack": self._training.attack.to_config(),
            "method": self._training.method.to_config(),
            "recipe": recipe,
            "eval_attack": eval_attack.to_config() if isinstance(eval_attack, Configurable) else eval_attack,
            "test_attack": test_attack.to_config() if isinstance(test_attack, Configurable) else test_attack,
            "optimizer": factories.serialize_spec(self._recipe.optimizer, *_OPTIMIZER_LIBRARIES),
            "scheduler": scheduler and factories.serialize_spec(scheduler, torch.optim.lr_scheduler),
            "label_smoothing": self._label_smoothing,
            "ema_window": validate_fraction(self._recipe.ema_window, "ema_window"),
            "channels_last": self._recipe.channels_last,
            "embedding": embedding,
        }
        self.save_hyperparameters(to_builtin(settings | training_options | shared_options))
        self.data_split_state: dict[str, Any] = {}
        """The loaded checkpoint's data split, which `ImageData` reads to keep training images out of its test set."""

    @restricted_classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a module as Lightning does. A truncated file raises a `ValueError` that says so."""
        try:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except Exception:
            if isinstance(checkpoint_path, str | os.PathLike):
                check_archive_complete(checkpoint_path)
            raise

    @property
    def threat(self) -> Threat:
        """The threat model of training and evaluation."""
        return self._training.threat

    @property
    def evaluation(self) -> RobustEvaluation:
        """The module's evaluation callback. Its `report` is available after `test`."""
        return self._evaluation

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        bound = self._training.bound_batch(self, batch)
        loss = bound.head.mean_loss(bound.compute_batch_logits(batch), bound.y, self._label_smoothing)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(bound))
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Do nothing: `RobustEvaluation` computes the metrics."""

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Do nothing: `RobustEvaluation` computes the metrics."""

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return the model's output for a batch, with or without labels."""
        batch = (batch,) if isinstance(batch, Tensor) else batch
        return ForwardAdapter(self.model, None)(batch, find_input(batch, self._training.input_key))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.data_split_state = read_split_state(checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        write_split_state(checkpoint, self.data_split_state)

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        user_callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, _BuiltInCallback)]
        built_in: list[Callback] = [self._training]
        if not any(isinstance(callback, RobustEvaluation) and callback.name is None for callback in user_callbacks):
            built_in.append(self._evaluation)
        has_averaging = any(isinstance(callback, _AVERAGING_CALLBACKS) for callback in user_callbacks)
        if self._recipe.ema_window and trainer.state.fn == "fit" and not has_averaging:
            self._require_unsharded("ema_window", "ema_window=0")
            built_in.append(_BuiltInAveraging(self._recipe.ema_window))
        # Lightning would drop the user's callbacks of the same classes if these were returned.
        trainer.callbacks = built_in + user_callbacks
        return []

    def configure_optimizers(self) -> Any:
        if self._recipe_name and not self.automatic_optimization:
            raise ValueError(f"recipe={self._recipe_name!r} does not support manual optimization.")
        factory = factories.resolve_factory(self._recipe.optimizer, _OPTIMIZER_LIBRARIES, "optimizer")
        optimizer = factory([parameter for parameter in self.parameters() if parameter.requires_grad])
        if isinstance(optimizer, optim.OrthogonalSGD):
            self._require_unsharded("OrthogonalSGD", "another optimizer=")
        if self._recipe.scheduler is None:
            return optimizer
        scheduler = factories.build_scheduler(self._recipe.scheduler, optimizer, partial(get_run_length, self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _require_unsharded(self, feature: str, remedy: str) -> None:
        if is_sharded(self.trainer.strategy):
            strategy_name = type(self.trainer.strategy).__name__
            raise ValueError(f"{feature} does not support {strategy_name}. Use strategy='ddp', or pass {remedy}.")


def _supports_channels_last(model: nn.Module) -> bool:
    return all(type(module).__module__.partition(".")[0] in _CHANNELS_LAST_PACKAGES for module in model.modules())


def _convert_to_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _serialize_network(model: nn.Module | Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a network's name and arguments, or `None` if building it takes code, such as a `norm_layer` class."""
    if not isinstance(model, Mapping):
        return None
    config = to_builtin(model)
    return config if all(isinstance(value, Tensor) or is_builtin(value) for value in config.values()) else None
