"""What the callbacks share: both Lightning namespaces, access to the user's module, and per-run state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.forward import Forward, get_parameters
from lightning_adv.backends.base import BackendName, Precision, validate_backend_name, validate_precision
from lightning_adv.callbacks import lightning_compat
from lightning_adv.callbacks.lightning_compat import DeferredInputCast, is_instance_by_name
from lightning_adv.callbacks.replay.evaluation_step import EvaluationStepReader
from lightning_adv.callbacks.replay.observer import fill_options
from lightning_adv.callbacks.replay.trace import iterate_tensors
from lightning_adv.callbacks.sigterm import synchronize_sigterm
from lightning_adv.callbacks.strategies import create_strategy_adapter, is_sharded
from lightning_adv.callbacks.strategies.base import StrategyAdapter
from lightning_adv.data.splits import write_split_state
from lightning_adv.tasks.base import TaskName, validate_task_name
from lightning_adv.threats import Threat
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Key
from lightning_adv.utils.validation import validate_non_negative

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    DualNamespaceCallback = Callback
else:
    import pytorch_lightning

    class DualNamespaceCallback(Callback, pytorch_lightning.Callback):
        """A callback for the Trainers of both `lightning` and `pytorch_lightning`."""


_ADAPTER_OPTIONS = ("forward", "input_key", "label_key", "embedding", "task", "ignore_index")
_HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
# These strategies store the weights and hook the gradients in their own ways, which the tests cannot run.
_UNSUPPORTED_STRATEGIES = ("DeepSpeedStrategy", "XLAFSDPStrategy")
_MAX_OUTLIER_FRACTION = 0.25
_MAX_OUTLIER_DISTANCE = 6.0
_OUTLIER_MARGIN = 0.1


@dataclass
class _CapturedBatch:
    trainer: Trainer
    batch: Any
    threat: Threat
    reader: EvaluationStepReader
    step_patch: ExitStack


@dataclass
class RunState:
    """What a callback holds between `setup` and `teardown`. Subclasses add fields with defaults."""

    exit_stack: ExitStack = field(default_factory=ExitStack)
    """Removes the patches that were installed for this run."""
    strategy_adapter: StrategyAdapter | None = None
    input_cast: DeferredInputCast | None = None
    """Set under a true 16-bit precision."""
    step_readers: dict[tuple[str, int], EvaluationStepReader] = field(default_factory=dict)
    captured_batches: list[_CapturedBatch] = field(default_factory=list)


class ClassifierCallback[State: RunState](DualNamespaceCallback):
    """Base class of the callbacks that run the user's module on its batches.

    Of the first six options, those left `None` come from the Trainer's `AdversarialTraining` if it has one, and are
    otherwise inferred from the batch and the step.

    Args:
        forward: What returns the logits: the name of a method or submodule, or a function of `(module, batch)`.
        input_key: The index or name of the input in a batch, or a tuple of those for a nested batch.
        label_key: The same for the label.
        embedding: For token models, the dotted name of the layer whose output is perturbed.
        task: `"multiclass"`, `"binary"`, `"multilabel"`, `"regression"` or `"dense"`.
        ignore_index: A label to exclude, in addition to -100.
        precision: `"full"` keeps the attack in the model's own precision, on the eager backend.
        backend: How the attack runs the model: `"auto"`, `"eager"` or `"compile"`.
        check_inputs: Whether to raise if the attack cannot follow the step. If false, it attacks `forward` instead.
        seed: Together with the epoch, the batch index and the rank, it determines the random starts.
        gathered_gib: Under FSDP, the memory per device, in GiB, that the attack may fill with gathered parameters. A
            model that fits is gathered once per batch, and a larger one unit by unit in each pass. The default is
            1/16 of the device's memory.
    """

    _state_class: type[State] = RunState  # type: ignore[assignment]
    _supports_sharded_models: ClassVar[bool] = False
    """Whether all of the callback's passes are inside `_enter_attack_context`."""

    def __init__(
        self,
        *,
        forward: Forward | None = None,
        input_key: Key | None = None,
        label_key: Key | None = None,
        embedding: str | None = None,
        task: TaskName | None = None,
        ignore_index: int | None = None,
        precision: Precision = "auto",
        backend: BackendName = "auto",
        check_inputs: bool = True,
        seed: int = 0,
        gathered_gib: float | None = None,
    ) -> None:
        super().__init__()
        self.forward = forward
        self.input_key = input_key
        self.label_key = label_key
        self.embedding = embedding
        self.task = validate_task_name(task)
        self.ignore_index = ignore_index
        self.precision = validate_precision(precision)
        self.backend = validate_backend_name(backend)
        self.check_inputs = check_inputs
        self.seed = seed
        self.gathered_gib = None if gathered_gib is None else validate_non_negative(gathered_gib, "gathered_gib")
        self._state = self._state_class()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self._state_class()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._state.exit_stack.enter_context(synchronize_sigterm(trainer))
        lightning_compat.restore_fsdp_root(trainer)
        if trainer.precision in _HALF_DTYPES and stage != "predict":
            self._state.input_cast = self._state.exit_stack.enter_context(lightning_compat.defer_input_cast(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Lightning does not call `teardown` after an exception.
        self._end_run()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for reader in self._state.step_readers.values():
            reader.clear_bindings()

    on_train_epoch_start = on_validation_start

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # ImageData applies the split of release 0.3 to a checkpoint without this entry.
        write_split_state(checkpoint, {})

    def _end_run(self) -> None:
        for captured in self._state.captured_batches:
            captured.step_patch.close()
        self._state.exit_stack.close()
        self._state = self._state_class()

    def _validate_trainer(self, trainer: Trainer, pl_module: LightningModule, step_name: str) -> None:
        """Raise `ValueError` if the callback cannot work with this strategy or step."""
        name = type(self).__name__
        strategy: Any = trainer.strategy
        if is_instance_by_name(strategy, *_UNSUPPORTED_STRATEGIES) or (
            is_sharded(strategy) and not self._supports_sharded_models
        ):
            alternatives = ", FSDPStrategy or ModelParallelStrategy" if self._supports_sharded_models else ""
            raise ValueError(f"{name} does not support {type(strategy).__name__}. Use strategy='ddp'{alternatives}.")
        if (
            is_instance_by_name(strategy, "ModelParallelStrategy")
            and strategy.device_mesh["tensor_parallel"].size() > 1
        ):
            raise ValueError(
                f"{name} does not support tensor parallelism, where ranks share each pass and have to agree on every "
                f"step of the attack. Use ModelParallelStrategy(data_parallel_size={trainer.world_size}, "
                "tensor_parallel_size=1) with fully_shard."
            )
        if "dataloader_iter" in get_parameters(getattr(pl_module, step_name)):
            raise ValueError(f"{name} needs the batch, but {step_name} takes dataloader_iter. Take batch instead.")

    def _get_strategy_adapter(self, trainer: Trainer) -> StrategyAdapter:
        """Return this run's access to the parameters. All ranks have to make the first call together."""
        if self._state.strategy_adapter is None:
            self._state.strategy_adapter = create_strategy_adapter(trainer, self.gathered_gib)
        return self._state.strategy_adapter

    @contextmanager
    def _enter_attack_context(self, trainer: Trainer, on_demand: bool = False) -> Iterator[None]:
        """Return a context for passes through the module, in the precision of its step.

        Every rank enters it equally often, outside the step, and then makes any number of passes. With `on_demand`,
        a sharded model is gathered only if a pass is made.
        """
        with self._get_strategy_adapter(trainer).gather_parameters(on_demand), get_step_context(trainer):
            yield

    def _get_precision(self, trainer: Trainer) -> Precision:
        """Return the attack's precision. A reduced one keeps a copy of every weight, so the model has to fit."""
        return self.precision if self._get_strategy_adapter(trainer).has_full_weights else "full"

    def _get_input_dtype(self, trainer: Trainer) -> torch.dtype | None:
        """Return the dtype that the strategy or the precision plugin casts a batch to."""
        return self._get_strategy_adapter(trainer).input_dtype or _HALF_DTYPES.get(trainer.precision)

    def _get_own_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `ModelAdapter` as the user gave them."""
        return {name: getattr(self, name) for name in _ADAPTER_OPTIONS}

    def _get_adapter_options(self, trainer: Trainer) -> dict[str, Any]:
        """Return the keyword arguments of `ModelAdapter`, completed by those of the Trainer's `AdversarialTraining`."""
        training = _find_training_callback(trainer)
        return fill_options(self._get_own_options(), {} if training is None else training._get_adapter_options(trainer))

    def _restore_uncast_batch(self, batch: Any) -> Any:
        """Return `batch` with the tensors that the precision plugin rounded to 16 bits as the loader gave them."""
        if self._state.input_cast is None:
            return batch
        originals = list(iterate_tensors(self._state.input_cast.uncast_batch))

        def find_original(tensor: Tensor) -> Tensor:
            # By value, since another callback can have changed the batch after the cast.
            candidates = (original for original in originals if original.shape == tensor.shape)
            return next((original for original in candidates if torch.equal(original.to(tensor), tensor)), tensor)

        return batches.map_tensors(
            batch, lambda tensor: find_original(tensor) if tensor.is_floating_point() else tensor
        )

    def _capture_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        threat: Threat,
        dataloader_idx: int = 0,
        *,
        check_gradient: bool = True,
    ) -> None:
        """Keep a copy of `batch` until `_release_batch`, since the step can change it in place."""
        step_name = "training_step" if trainer.training else "test_step" if trainer.testing else "validation_step"
        state = self._state
        if (step_name, dataloader_idx) not in state.step_readers:
            state.step_readers[step_name, dataloader_idx] = EvaluationStepReader(
                pl_module,
                step_name,
                self._get_input_dtype(trainer),
                has_own_forward=self.forward is not None,
                reads_training_step=self.check_inputs and (trainer.training or bool(_find_training_callback(trainer))),
                check_gradient=check_gradient,
            )
        reader = state.step_readers[step_name, dataloader_idx]
        # FSDP can keep weights gathered after a training step, with AWP's perturbation in them. This frees them.
        with self._enter_attack_context(trainer, on_demand=True):
            pass
        step_patch = ExitStack()
        if self.check_inputs and reader.needs_trace and not trainer.training:
            record_step = partial(reader.record_step, self._get_adapter_options(trainer)["embedding"], batch)
            step_patch.enter_context(
                lightning_compat.wrap_strategy_methods(trainer.strategy, **{step_name: record_step})
            )
        copy = batches.map_tensors(self._restore_uncast_batch(batch), torch.clone)
        state.captured_batches.append(_CapturedBatch(trainer, copy, threat, reader, step_patch))

    def _release_batch(self) -> BoundBatch:
        """Return the batch that was captured last, bound to the function that the step evaluated. Collective."""
        captured = self._state.captured_batches.pop()
        captured.step_patch.close()
        with self._enter_attack_context(captured.trainer, on_demand=True):
            bound = captured.reader.bind(captured.batch, self._get_adapter_options(captured.trainer))
        return attach_threat(bound, captured.threat, allow_outliers=captured.trainer.training)


def get_step_context(trainer: Trainer) -> AbstractContextManager[None]:
    """Return the precision context of the running loop's step."""
    plugin = trainer.precision_plugin
    if trainer.training:
        return plugin.train_step_context()
    return plugin.test_step_context() if trainer.testing else plugin.val_step_context()


def attach_threat(bound: BoundBatch, threat: Threat, allow_outliers: bool) -> BoundBatch:
    """Return `bound` with the allowed region of `threat`.

    With `allow_outliers`, the inputs may exceed the bounds as far as random erasing or bicubic resizing explains.
    """
    bound = bound.with_options(threat=threat)
    try:
        region = bound.region
    except ValueError:
        if not allow_outliers or not _has_only_outliers(bound.x, threat):
            raise
        region = threat.around(bound.x, check_bounds=False)
    return bound.with_options(region=region)


def _has_only_outliers(x: Tensor, threat: Threat) -> bool:
    """Return whether few values are clearly out of bounds, and none far. Data in other units fails one of the two."""
    if threat.bounds is None or not all(isinstance(bound, float) for bound in threat.bounds):
        return False
    low, high = (float(bound) for bound in threat.bounds)  # type: ignore[arg-type]
    values = threat.denormalise(x)
    distances = (values - values.clamp(low, high)).abs() / (high - low)
    outlier_fraction = (distances > _OUTLIER_MARGIN).float().mean()
    return bool(outlier_fraction <= _MAX_OUTLIER_FRACTION and distances.max() <= _MAX_OUTLIER_DISTANCE)


def _find_training_callback(trainer: Any) -> ClassifierCallback[Any] | None:
    return next(
        (callback for callback in trainer.callbacks if is_instance_by_name(callback, "AdversarialTraining")), None
    )
