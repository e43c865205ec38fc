"""A callback that logs margins, the weight norm and the alignment with a reference."""

from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_adv.adapters.forward import Forward
from lightning_adv.attacks import FMN
from lightning_adv.backends.base import Precision
from lightning_adv.callbacks import lightning_compat, loggers
from lightning_adv.callbacks.base import ClassifierCallback, RunState
from lightning_adv.callbacks.loaders import EvaluationLoaders, ExampleIndexer
from lightning_adv.linear.descent import compute_alignment
from lightning_adv.linear.measurement import MarginMeasurement, measure_margins
from lightning_adv.linear.problem import Data, to_finite_tensor
from lightning_adv.tasks import TaskName
from lightning_adv.threats import NormBall, Threat
from lightning_adv.utils.batches import Key
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.validation import validate_int

_STEPS_BY_STAGE = {"fit": ["training_step", "validation_step"], "validate": ["validation_step"], "test": ["test_step"]}


@dataclass
class MarginsState(RunState):
    """The run state of `Margins`. The lists have one entry per evaluation loader."""

    due_step: int | None = None
    """The `global_step` from which the captured training batch is measured, or `None` if none is captured."""
    loaders: EvaluationLoaders | None = None
    indexers: list[ExampleIndexer] = field(default_factory=list)
    measurements: list[list[MarginMeasurement]] = field(default_factory=list)
    captured_loaders: list[int] = field(default_factory=list)
    """The indices of the loaders whose batches are captured during the current step."""


class Margins(ClassifierCallback[MarginsState]):
    """Logs `margin_min`, `margin_median`, `weight_norm` and `alignment` under `train/`, `val/` and `test/`.

    A margin is a clean example's distance to the decision boundary, negative if it is misclassified. It is invariant
    to the scale of the logits. It is exact for a linear model, and for a network its magnitude is an upper bound.
    Validation and test metrics cover the whole loader, and training metrics one batch after its update.

    Args:
        threat: Defines the norm, the bounds and the units. Its radius does not limit the margins.
        reference: Enables `alignment`: the cosine with a linear model's weights from input to logits (for two logits,
            also their difference), or with all of a network's parameters in one vector.
        attack: The minimum-norm attack for a network's margins. The default is `FMN(steps=50)`.
        every_n_steps: How often a training batch is measured, or 0 for never. By default as often as the Trainer logs.
        name: Follows the stage, as in `val/<name>/margin_min`, to distinguish several of these callbacks.
        forward: See `AdversarialTraining`, as for the remaining arguments.
    """

    _state_class = MarginsState
    _supports_sharded_models = True

    def __init__(
        self,
        threat: Threat | dict[str, Any],
        reference: Data | None = None,
        *,
        attack: FMN | dict[str, Any] | None = None,
        every_n_steps: int | None = None,
        name: str | None = None,
        forward: Forward | None = None,
        input_key: Key | None = None,
        label_key: Key | None = None,
        embedding: str | None = None,
        task: TaskName | None = None,
        precision: Precision = "auto",
        check_inputs: bool = True,
        seed: int = 0,
        gathered_gib: float | None = None,
    ) -> None:
        super().__init__(
            forward=forward,
            input_key=input_key,
            label_key=label_key,
            embedding=embedding,
            task=task,
            precision=precision,
            check_inputs=check_inputs,
            seed=seed,
            gathered_gib=gathered_gib,
        )
        self.threat = Threat.from_config(threat).for_any_batch()
        if not isinstance(self.threat, NormBall):
            raise ValueError(f"threat must be Linf, L2 or L1 to define a margin, not {type(self.threat).__name__}.")
        self.reference = None if reference is None else to_finite_tensor(reference, "reference").clone()
        self.attack = FMN.from_config(FMN(steps=50) if attack is None else attack)
        self.every_n_steps = None if every_n_steps is None else validate_int(every_n_steps, "every_n_steps", 0)
        self.name = name

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if sum(isinstance(other, Margins) and other.name == self.name for other in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError(f"Two Margins callbacks have name={self.name!r} and equal keys. Give each its own name=.")
        if stage in _STEPS_BY_STAGE:
            for step_name in _STEPS_BY_STAGE[stage]:
                self._validate_trainer(trainer, pl_module, step_name)
            self._state.exit_stack.enter_context(lightning_compat.disable_inference_mode(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        interval = trainer.log_every_n_steps if self.every_n_steps is None else self.every_n_steps  # type: ignore[attr-defined]
        # Each optimizer increments global_step, so one batch can skip a multiple of the interval.
        if interval and interval - trainer.global_step % interval <= len(trainer.optimizers):
            self._state.due_step = trainer.global_step + interval - trainer.global_step % interval
            self._capture_batch(trainer, pl_module, batch, self.threat)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        due_step = self._state.due_step
        if due_step is None:
            return
        self._state.due_step = None
        if trainer.global_step < due_step:
            self._release_batch()
            return
        metrics = self._compute_metrics(trainer, [self._measure_captured_batch(trainer)], "train")
        # Directly to the loggers, since the Trainer drops values that are logged between its own intervals.
        pl_module.log_dict(metrics, logger=False)
        loggers.log_metrics(trainer, metrics)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = RankGroup(trainer.global_rank, trainer.world_size)
        self._state.loaders = EvaluationLoaders(trainer, self._get_adapter_options(trainer)["input_key"])
        self._state.indexers = [ExampleIndexer(entry.loader, ranks) for entry in self._state.loaders]
        self._state.measurements = [[] for _ in self._state.loaders]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        assert self._state.loaders is not None
        for index, loader_batch in self._state.loaders.split_batch(batch, batch_idx, dataloader_idx).items():
            self._capture_batch(trainer, pl_module, loader_batch, self.threat, index)
            self._state.captured_loaders.append(index)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        while self._state.captured_loaders:
            index = self._state.captured_loaders.pop()
            margins, weights = self._measure_captured_batch(trainer)
            is_example = self._state.indexers[index].assign_indices(len(margins)) >= 0
            measurements = self._state.measurements[index]
            # The weights are the same for every batch, so they are stored once.
            measurements.append(MarginMeasurement(margins[is_example], None if measurements else weights))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._state.loaders is not None
        for entry, measurements in zip(self._state.loaders, self._state.measurements, strict=True):
            metrics = self._compute_metrics(trainer, measurements, "test" if trainer.testing else "val")
            for key, value in metrics.items():
                pl_module.log(key + entry.suffix, value, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _measure_captured_batch(self, trainer: Trainer) -> MarginMeasurement:
        bound = self._release_batch()
        strategy = self._get_strategy_adapter(trainer)
        # Outside autocast, whose rounding hides that a model is linear, unless FSDP casts the weights anyway.
        with strategy.gather_parameters() if strategy.input_dtype is None else self._enter_attack_context(trainer):
            return measure_margins(bound, self.attack)

    def _read_parameters(self, trainer: Trainer) -> tuple[Tensor, list[Tensor]]:
        """Return the norm of all parameters and, if there is a reference, the parameters in the module's order."""
        module_indices = {module: index for index, module in enumerate(trainer.lightning_module.modules())}
        norms = []
        indexed_values = []
        for parameter in self._get_strategy_adapter(trainer).get_full_parameters(list(module_indices)):
            norms.append(torch.linalg.vector_norm(parameter.value))
            if self.reference is not None:
                indexed_values.append((module_indices[parameter.refs[0][0]], parameter.value.cpu()))
        indexed_values.sort(key=lambda pair: pair[0])
        return torch.nn.utils.get_total_norm(norms), [value for _, value in indexed_values]

    def _compute_metrics(self, trainer: Trainer, measurements: list[MarginMeasurement], stage: str) -> dict[str, float]:
        local_margins = torch.cat([torch.zeros(0), *(measurement.margins.float() for measurement in measurements)])
        margins = RankGroup(trainer.global_rank, trainer.world_size).gather_sorted(local_margins)
        if not len(margins):
            return {}
        norm, parameters = self._read_parameters(trainer)
        metrics = {"margin_min": margins.min(), "margin_median": margins.median(), "weight_norm": norm}
        if self.reference is not None and margins.isnan().any():
            metrics["alignment"] = torch.tensor(torch.nan)  # A model that has diverged is not recognized as linear.
        elif self.reference is not None:
            weights = measurements[0].weights if measurements else None
            metrics["alignment"] = _compute_reference_alignment(weights, parameters, self.reference)
        prefix = f"{stage}/{self.name}/" if self.name else f"{stage}/"
        return {prefix + key: value.item() for key, value in metrics.items()}


def _compute_reference_alignment(weights: Tensor | None, parameters: list[Tensor], reference: Tensor) -> Tensor:
    """Return the cosine with the vector of the reference's size. A network with a zero head also appears linear."""
    vectors = []
    if weights is not None:
        vectors.append(weights.flatten())
        if len(weights) == 2:
            vectors.append(weights[1] - weights[0])
    vectors.append(torch.cat([parameter.flatten().double() for parameter in parameters]))
    vector = next((vector for vector in vectors if len(vector) == reference.numel()), vectors[0])
    return compute_alignment(vector, reference)
