"""Adversarial training of an unchanged LightningModule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.forward import Forward
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.attacks import Attack
from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.callbacks import lightning_compat, loggers
from lightning_adv.callbacks.auxiliary_parameters import AuxiliaryParameterManager
from lightning_adv.callbacks.base import ClassifierCallback, RunState, attach_threat, get_step_context
from lightning_adv.callbacks.indices import IndexReader, add_indices
from lightning_adv.callbacks.lightning_compat import is_instance_by_name
from lightning_adv.callbacks.replay.observer import StepObserver, fill_options
from lightning_adv.callbacks.replay.replayed_batch import UnsupportedStepError
from lightning_adv.callbacks.replay.step_loss import StepLoss
from lightning_adv.callbacks.step_validation import StepChanged
from lightning_adv.callbacks.step_wrapper import TrainingStepWrapper
from lightning_adv.callbacks.strategies import is_sharded
from lightning_adv.methods import Madry, Method, Setup, Step
from lightning_adv.methods.weight_perturbation import WeightPerturbation
from lightning_adv.runner.attack_runner import AttackRunner
from lightning_adv.tasks.base import TaskName
from lightning_adv.threats import Threat
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Key
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import validate_int, validate_non_negative


@dataclass
class _FitComponents:
    """The collaborators that exist once the strategy has set the model up."""

    observer: StepObserver
    step_wrapper: TrainingStepWrapper
    index_reader: IndexReader
    weight_perturbation: WeightPerturbation
    auxiliary_manager: AuxiliaryParameterManager


@dataclass
class TrainingState(RunState):
    """The state of one fit."""

    components: _FitComponents | None = None
    runners: dict[int, AttackRunner] = field(default_factory=dict)
    """One runner for each member of the threat."""
    batch_index: int = 0
    is_first_batch: bool = True
    """Whether no batch of this epoch has been attacked yet. After a resume, its index need not be 0."""
    attack_result: tuple[Step, Tensor] | None = None
    """The current batch and its adversarial examples."""
    scratch: dict[str, Any] = field(default_factory=dict)
    stepped_optimizer: Optimizer | None = None
    """Under FSDP, the optimizer whose gradients are still those of the previous update."""


class AdversarialTraining(ClassifierCallback[TrainingState]):
    """Attacks each training batch and trains the module on the adversarial examples, with no change to the module.

    The attack maximizes what `training_step` really computes, including any augmentation, normalization or MixUp
    between the batch and the network. `ClassifierCallback` describes the options from `forward` on.

    Args:
        threat: The threat model, in the units of the batch. The members of a `UnionThreat` alternate by batch.
        attack: The inner maximizer. The default is the threat's: `PGD(steps=10)`, or `WorstOf(tries=10)` for
            transformations.
        method: The training method. The default is `Madry()`.
        warmup_epochs: The number of epochs, possibly fractional, over which epsilon grows linearly to its full size.
        warmup_steps: The same in optimizer steps, for data of unknown length.
        index_key: For a method that stores a value per example, the index or name of the dataset indices in a batch.
            Only needed where the loader's sampler cannot provide them.
        replay: Whether the attack replays `training_step` instead of calling `forward`. By default it does so only if
            the two differ. `False` never runs the step a second time, and does not check it.
    """

    _state_class = TrainingState
    _supports_sharded_models = True

    def __init__(
        self,
        threat: Threat | dict[str, Any],
        attack: Attack | dict[str, Any] | None = None,
        method: Method | dict[str, Any] | None = None,
        *,
        warmup_epochs: float = 0.0,
        warmup_steps: int = 0,
        index_key: Key | None = None,
        replay: bool | None = None,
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
        super().__init__(
            forward=forward,
            input_key=input_key,
            label_key=label_key,
            embedding=embedding,
            task=task,
            ignore_index=ignore_index,
            precision=precision,
            backend=backend,
            check_inputs=check_inputs,
            seed=seed,
            gathered_gib=gathered_gib,
        )
        self.threat = Threat.from_config(threat).for_any_batch()
        self._member_attacks = [
            Attack.from_config(member.training_attack if attack is None else attack).for_training()
            for member in self.threat.members
        ]
        self.attack = self._member_attacks[0]
        self.method = Method.from_config(Madry() if method is None else method)
        self.warmup_epochs = validate_non_negative(warmup_epochs, "warmup_epochs")
        self.warmup_steps = validate_int(warmup_steps, "warmup_steps", 0)
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError(f"Pass warmup_epochs={warmup_epochs} or warmup_steps={warmup_steps}, not both.")
        if replay not in (None, True, False):
            raise ValueError(f"replay must be None, True or False, not {replay!r}.")
        self.index_key = index_key
        self.replay = replay
        self._method_state: dict[str, Any] = {}
        self._auxiliary_optimizer_state: dict[str, Any] = {}
        self._inferred_options: tuple[int, dict[str, Any]] = 0, {}
        """The id of the module that was trained last, and the task and `ignore_index` of its loss."""

    def bound_batch(self, pl_module: LightningModule, batch: Any) -> BoundBatch:
        """Return the batch of the running `training_step`, bound to `forward`. It also works outside a fit."""
        if self._state.components is None or not pl_module.trainer.training:
            return ModelAdapter(pl_module, **self._get_own_options(), check_gradient=False).bind(batch)
        bound = self._components.observer.bind_forward()
        # This leaves `y` unchanged, and shows a trace of the step that it derives from the batch's labels.
        y, _ = torch.broadcast_tensors(bound.y, batches.get_entry(batch, bound.label_path).flatten()[0])
        return replace(bound, y=y)

    def state_dict(self) -> dict[str, Any]:
        if self._state.components is not None:
            self._auxiliary_optimizer_state = self._components.auxiliary_manager.get_optimizer_state()
        # Never empty: Lightning would skip loading it, and the state from the Tuner's trials would remain.
        state = {"method": self._method_state}
        if self._auxiliary_optimizer_state:
            state["twin_optimizer"] = self._auxiliary_optimizer_state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        previous_state = self._method_state
        self._method_state = dict(state_dict["method"])
        self._auxiliary_optimizer_state = state_dict.get("twin_optimizer", {})
        if self._state.components is None:
            return
        # During a fit, as after the Tuner's trials, the existing tensors are on their device and in the optimizer.
        for key, loaded in self._method_state.items():
            existing = previous_state.get(key)
            if isinstance(existing, Tensor) and existing.shape == loaded.shape:
                existing.data.copy_(loaded)
                self._method_state[key] = existing
        self._components.auxiliary_manager.load_state(self._method_state, self._auxiliary_optimizer_state)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        super().setup(trainer, pl_module, stage)
        self._validate_trainer(trainer, pl_module, "training_step")
        if sum(isinstance(callback, AdversarialTraining) for callback in _get_callbacks(trainer)) > 1:
            raise ValueError(
                "The Trainer has two AdversarialTraining callbacks, so each batch would be perturbed twice. Keep one. "
                "An AdversarialClassifier brings its own."
            )
        # Whether a sharded model fits in memory is only known once the strategy has set it up.
        self._validate_method(trainer, has_full_weights=True)
        if trainer.global_step == 0:
            self._method_state = {}  # A checkpoint to resume from is loaded after this.
        self._auxiliary_optimizer_state = {}  # Each fit creates new optimizers.
        # The strategy's methods, because the Tuner removes callbacks, the attack has to run outside DDP's forward
        # pass, and a copy of the module that is made during the fit must not carry a patch.
        patches = lightning_compat.wrap_strategy_methods(
            trainer.strategy,
            setup=partial(self._set_up_strategy, trainer),
            process_dataloader=partial(self._process_dataloader, trainer),
            on_train_batch_start=self._start_batch,
            optimizer_step=partial(self._step_optimizer, trainer),
            training_step=partial(self._run_training_step, trainer),
            backward=self._run_backward,
        )
        self._state.exit_stack.enter_context(patches)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.warmup_epochs and trainer.num_training_batches == float("inf"):
            raise ValueError("warmup_epochs needs the length of an epoch, but the data has none. Use warmup_steps.")
        if self.method.needs_indices:
            self._components.index_reader.validate_loader(trainer.train_dataloader)
        settings = {
            "threat": self.threat.to_config(),
            "attack": self.attack.to_config(),
            "method": self.method.to_config(),
            "warmup_epochs": self.warmup_epochs,
            "warmup_steps": self.warmup_steps,
        }
        loggers.log_hyperparams(trainer, {"adversarial_training": settings})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._state.attack_result = None

    @property
    def _components(self) -> _FitComponents:
        assert self._state.components is not None
        return self._state.components

    def _end_run(self) -> None:
        if self._state.components is not None:
            self.state_dict()  # Keeps the auxiliary optimizer state for a checkpoint after the fit.
        super()._end_run()

    def _get_adapter_options(self, trainer: Trainer) -> dict[str, Any]:
        module_id, inferred = self._inferred_options
        return fill_options(self._get_own_options(), inferred if module_id == id(trainer.lightning_module) else {})

    def _validate_method(self, trainer: Trainer, has_full_weights: bool) -> None:
        has_accumulation_schedule = any(
            is_instance_by_name(callback, "GradientAccumulationScheduler") for callback in _get_callbacks(trainer)
        )
        for threat, attack in zip(self.threat.members, self._member_attacks, strict=True):
            setup = Setup(
                threat,
                attack,
                automatic_optimization=trainer.lightning_module.automatic_optimization,
                accumulates_gradients=trainer.accumulate_grad_batches > 1 or has_accumulation_schedule,
                shards_weights=is_sharded(trainer.strategy),
                has_end=_compute_progress(trainer, 0) is not None,
                gathers_weights=has_full_weights,
            )
            self.method.check(setup)
            attack.validate_threat(threat)

    def _set_up_strategy(self, trainer: Trainer, original: Callable[..., Any], *args: Any) -> None:
        original(*args)
        pl_module = trainer.lightning_module
        exit_stack = self._state.exit_stack
        strategy_adapter = self._get_strategy_adapter(trainer)
        self._validate_method(trainer, strategy_adapter.has_full_weights)
        weight_perturbation = strategy_adapter.create_weight_perturbation()
        exit_stack.callback(weight_perturbation.restore_weights)
        save_checkpoint = partial(weight_perturbation.call_unperturbed, trainer.save_checkpoint)
        exit_stack.enter_context(patch_attribute(trainer, "save_checkpoint", save_checkpoint))
        self.method.prepare(pl_module, trainer.optimizers, self._method_state)
        auxiliary_manager = AuxiliaryParameterManager(trainer, strategy_adapter, self.method.twinned_layers(pl_module))
        auxiliary_manager.load_state(self._method_state, self._auxiliary_optimizer_state)
        exit_stack.enter_context(auxiliary_manager.install())
        observer = StepObserver(
            pl_module,
            self._get_own_options(),
            self._get_input_dtype(trainer),
            replay=self.replay,
            is_strict=self.check_inputs,
            has_full_weights=strategy_adapter.has_full_weights,
            averages_draws=getattr(self.attack, "draws", 1) > 1,
        )
        self._inferred_options = id(pl_module), observer.inferred_options
        self._state.components = _FitComponents(
            observer,
            TrainingStepWrapper(observer, self.method),
            IndexReader(self.index_key, type(self.method).__name__),
            weight_perturbation,
            auxiliary_manager,
        )

    def _process_dataloader(self, trainer: Trainer, original: Callable[..., Any], loader: Any) -> Any:
        needs_sampler_indices = self.method.needs_indices and self.index_key is None and trainer.training
        return original(add_indices(loader) if needs_sampler_indices else loader)

    def _start_batch(self, original: Callable[..., Any], batch: Any, batch_index: int) -> None:
        state = self._state
        state.batch_index = batch_index
        state.attack_result = None
        if batch_index == 0:
            # A run that resumes here then takes the same path as one that was never interrupted.
            state.is_first_batch = True
            state.scratch = {}
            for runner in state.runners.values():
                runner.invalidate_backends()
        original(batch, batch_index)

    def _step_optimizer(
        self, trainer: Trainer, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        for update_index in range(self.method.updates_per_batch):
            if update_index:
                self._state.attack_result = None
            output = original(optimizer, *args, **kwargs)
            if (
                is_instance_by_name(trainer.strategy, "FSDPStrategy")
                and trainer.lightning_module.automatic_optimization
            ):
                self._state.stepped_optimizer = optimizer
        return output

    def _run_training_step(self, trainer: Trainer, original: Callable[..., Any], batch: Any, *step_args: Any) -> Any:
        state = self._state
        if state.stepped_optimizer is not None:
            # Lightning drops the previous gradients only after the step, and torch.compile fails on an FSDP
            # parameter that has one.
            trainer.lightning_module.optimizer_zero_grad(
                trainer.current_epoch, state.batch_index, state.stepped_optimizer
            )
            state.stepped_optimizer = None
        output = None
        try:
            with self._get_strategy_adapter(trainer).gather_parameters():
                # An optimizer such as L-BFGS evaluates the step several times on one batch, and needs the same loss.
                result = state.attack_result = state.attack_result or self._attack_batch(trainer, batch, step_args)
                # Without a backward pass, as in SWA's BatchNorm epoch, nothing would undo a weight perturbation.
                if result is not None and not lightning_compat.is_backward_skipped(trainer):
                    self.method.before_step(*result)
            if result is None:
                return _require_skipped_step(original(batch, *step_args))
            with self._components.step_wrapper.install(*result):
                output = original(batch, *step_args)
        except StepChanged:
            state.attack_result = None
        else:
            return output
        finally:
            if output is None:
                self._components.weight_perturbation.restore_weights()
        return self._run_training_step(trainer, original, batch, *step_args)

    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            loss = original(*args, **kwargs)
        finally:
            self._components.weight_perturbation.restore_weights()
        if self._state.attack_result is not None:
            self.method.after_backward(*self._state.attack_result)
        return loss

    def _attack_batch(self, trainer: Trainer, batch: Any, step_args: Sequence[Any]) -> tuple[Step, Tensor] | None:
        """Return the step and its adversarial examples, or `None` if `training_step` skips the batch."""
        with get_step_context(trainer):
            observer = self._components.observer
            bound = observer.bind(self._restore_uncast_batch(batch), step_args, self._state.is_first_batch)
            if bound is None:
                return None
            if self._state.is_first_batch and self.replay is None and not is_sharded(trainer.strategy):
                # A dry run on only some ranks would unbalance any collective call in the step.
                observer.is_replaying = trainer.strategy.reduce_boolean_decision(observer.is_replaying, all=False)
            self._state.is_first_batch = False
            step = self._create_step(trainer, bound)
            self._components.step_wrapper.prepare_capture(step.batch)
            x_adv = self.method.perturb(step)
        for function in step.afterwards:
            function()
        return step, x_adv

    def _create_step(self, trainer: Trainer, bound: BoundBatch) -> Step:
        state = self._state
        components = self._components
        member_index = (trainer.current_epoch + state.batch_index) % len(self._member_attacks)
        threat = self.threat.members[member_index]
        attack = self._member_attacks[member_index]
        if isinstance(bound.head, StepLoss) and not attack.needs_gradient:
            raise UnsupportedStepError(
                f"its loss is not one value per example, which {type(attack).__name__} needs to choose among "
                "candidates. Move MixUp into the dataset, or pass replay=False to attack forward()."
            )
        # The Tuner's short trials stand for the run at its full strength, and not for its first steps.
        is_tuning = self not in _get_callbacks(trainer)
        if (self.warmup_epochs or self.warmup_steps) and not is_tuning:
            fraction = self._compute_warmup_fraction(trainer)
            threat = threat.scaled(fraction)
            trainer.lightning_module.log("train/radius_share", fraction)
        if member_index not in state.runners:
            state.runners[member_index] = self._create_runner(trainer)
        indices = None
        if self.method.needs_indices:
            indices = components.index_reader.read_indices(bound, trainer.train_dataloader)
        rank_key = self.seed, trainer.global_rank
        return Step(
            attach_threat(bound, threat, allow_outliers=True),
            attack,
            state.runners[member_index],
            create_keyed_generator(bound.x.device, *rank_key, "train", trainer.current_epoch, state.batch_index),
            self._method_state,
            sum_over_ranks=partial(self._call_collective, trainer, trainer.strategy.reduce, reduce_op="sum"),
            gather=partial(self._call_collective, trainer, RankGroup(trainer.global_rank, trainer.world_size).gather),
            ranks=trainer.world_size,
            number=state.batch_index,
            progress=1.0 if is_tuning else _compute_progress(trainer, state.batch_index),
            indices=indices,
            scratch=state.scratch,
            displacement=components.weight_perturbation,
            precision=partial(get_step_context, trainer),
            twins=components.auxiliary_manager.layers,
        )

    def _create_runner(self, trainer: Trainer) -> AttackRunner:
        limits = []
        if trainer.max_epochs is not None and trainer.max_epochs > 0:
            limits.append((trainer.max_epochs - trainer.current_epoch) * trainer.num_training_batches)
        if trainer.max_steps > 0:
            limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        return AttackRunner(
            self._get_precision(trainer),
            "The training attack" if trainer.is_global_zero else None,
            backend=self.backend,
            expected_batches=min(limits, default=float("inf")) / len(self._member_attacks),
        )

    def _compute_warmup_fraction(self, trainer: Trainer) -> float:
        if self.warmup_steps:
            return min((trainer.global_step + 1) / self.warmup_steps, 1.0)
        epochs = trainer.current_epoch + (self._state.batch_index + 1) / trainer.num_training_batches
        return min(epochs / self.warmup_epochs, 1.0)

    def _call_collective(self, trainer: Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._get_strategy_adapter(trainer).synchronize_ranks()
        return function(*args, **kwargs)


def _get_callbacks(trainer: Any) -> list[Any]:
    return trainer.callbacks


def _require_skipped_step(output: Any) -> None:
    if output is not None:
        raise UnsupportedStepError("it skipped a batch in the dry run, and returned a loss for it in the real step.")


def _compute_progress(trainer: Trainer, batch_index: int) -> float | None:
    """Return the fraction of the run before this epoch's `batch_index`, by the nearer of its two limits."""
    epochs = trainer.current_epoch + (batch_index and batch_index / trainer.num_training_batches)
    limits = (epochs, trainer.max_epochs or -1), (trainer.global_step, trainer.max_steps)
    return max((done / limit for done, limit in limits if limit > 0), default=None)
