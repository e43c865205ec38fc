"""Clean and robust metrics in Lightning's validation and test loops."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_adv.adapters.forward import Forward
from lightning_adv.attacks import Attack
from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.callbacks import lightning_compat, loggers
from lightning_adv.callbacks.base import ClassifierCallback, RunState
from lightning_adv.callbacks.examples_table import COLUMNS, build_example_rows
from lightning_adv.callbacks.loaders import EvaluationLoaders, ExampleIndexer
from lightning_adv.evaluation.config import (
    AttackSpec,
    CurveSpec,
    EvaluationConfig,
    ThreatConfig,
    ThreatSpec,
    create_threat_config,
    resolve_threats,
    validate_targets,
)
from lightning_adv.evaluation.criteria import TargetSpec
from lightning_adv.evaluation.evaluator import Evaluator, RunnerCache
from lightning_adv.evaluation.recipes import AttackList
from lightning_adv.evaluation.report import Report
from lightning_adv.evaluation.results import UNION, ExampleResults, compute_metrics
from lightning_adv.evaluation.state import ChunkState
from lightning_adv.tasks.base import TaskName
from lightning_adv.tasks.objectives import ObjectiveName, validate_objective
from lightning_adv.utils.batches import Key
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.io import PathLike, append_to_stem, check_writable
from lightning_adv.utils.logging import logger
from lightning_adv.utils.validation import validate_int

_METRIC_PATTERN = r"(clean_|robust_|attack_success_rate)"
_PROGRESS_BAR_METRICS = ("clean_acc", "robust_acc", "clean_mse", "robust_mse")


@dataclass
class LoopState:
    """One run of a validation or test loop. The lists have one entry per loader."""

    config: EvaluationConfig
    loaders: EvaluationLoaders
    indexers: list[ExampleIndexer] = field(default_factory=list)
    evaluators: list[Evaluator] = field(default_factory=list)
    captured_indices: list[int] = field(default_factory=list)
    """The loaders whose batches wait for the end of the current step."""
    example_rows: dict[str, list[list[Any]]] = field(default_factory=lambda: defaultdict(list))
    """The rows of the W&B tables, by the suffix of their keys."""


@dataclass
class EvaluationState(RunState):
    """What `RobustEvaluation` holds between `setup` and `teardown`."""

    runners: RunnerCache = field(default_factory=dict)
    loop: LoopState | None = None
    """`None` outside a loop, and in one that `every_n_epochs` skips."""


class RobustEvaluation(ClassifierCallback[EvaluationState]):
    """Logs clean and robust metrics under `val/` and `test/`, such as `clean_acc`, `robust_acc` and `robust_loss`.

    An example is robust if it is classified correctly when clean and at every input that the attack tries. By default,
    validation runs one cheap attack. `test` runs the full evaluation of `evaluate`, and keeps the result as `report`.

    Args:
        threat: The threat model. For a `UnionThreat`, a list, or a dict by name, `robust_acc/<name>` is logged for each
            member, and `robust_acc` counts the examples that are robust under all of them.
        attack: For both loops: an attack, a list of attacks, `"ensemble"` or `"autoattack"`. The default is
            `PGD(steps=20)` in validation and `"ensemble"` in `test`.
        test_attack: For `test`, in place of `attack`.
        objective: What an attack that is given by itself or in a list maximizes: `"ce"`, `"margin"` or `"dlr"`.
        targets: Makes the evaluation targeted; see `evaluate`.
        max_examples: Evaluates only this many examples from the start of each loader, counted over all ranks.
        every_n_epochs: In `fit`, evaluates only in every n-th epoch.
        name: Follows the stage, as in `val/<name>/robust_acc`, to distinguish several of these callbacks.
        log_examples: How many inputs and their adversarial examples are uploaded to W&B after each loop.
        report_path: A JSON file or URL for the report of `test`. The names of members and loaders are appended to it.
        curve: In `test`, further values of `eps` at which to report the accuracy. `True` selects the eighths of `eps`.
        resume: A directory or URL for the progress of `test`. After an interruption, the same run continues from there.
        forward: The method or function that returns the outputs. This and the next five arguments default to those of
            the Trainer's `AdversarialTraining`, which describes them and the remaining ones.
        input_key: The position or name of the input in a batch.
        label_key: The position or name of the label in a batch.
        embedding: For token ids, the dotted name of the layer whose output is perturbed.
        task: The task, if the labels leave it open.
        ignore_index: A label to exclude, in addition to -100.
        precision: `"full"` rules out reduced precision in the attacks.
        backend: How the attacks call the model: `"auto"`, `"eager"` or `"compile"`.
        check_inputs: Whether to check that the step passes the network the same inputs as the attack does.
        seed: Seeds the attacks.
        gathered_gib: Under FSDP, the memory per device that the attack may fill with gathered weights, in GiB.

    Attributes:
        reports: The reports of the latest `test`, by the names of the member and the loader joined with `/`. The report
            over all threat models has no member name, so that of a single loader is under `""`.
    """

    _state_class = EvaluationState
    _supports_sharded_models = True

    def __init__(
        self,
        threat: ThreatSpec,
        attack: AttackSpec | None = None,
        *,
        test_attack: AttackSpec | None = None,
        objective: ObjectiveName = "ce",
        targets: TargetSpec | None = None,
        max_examples: int | None = None,
        every_n_epochs: int = 1,
        name: str | None = None,
        log_examples: int = 0,
        report_path: PathLike | None = None,
        curve: CurveSpec = False,
        resume: PathLike | None = None,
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
        self.threats = resolve_threats(threat)
        self.attack = attack
        self.test_attack = test_attack
        self.objective = validate_objective(objective)
        self.targets = validate_targets(targets)
        self.max_examples = None if max_examples is None else validate_int(max_examples, "max_examples", 1)
        self.every_n_epochs = validate_int(every_n_epochs, "every_n_epochs", 1)
        self.name = name
        self.log_examples = validate_int(log_examples, "log_examples", 0)
        self.report_path = report_path
        self.curve = curve
        self.resume = resume
        self.reports: dict[str, Report] = {}
        self._best: dict[str, float] = {}
        for is_test in (False, True):
            self._create_threat_configs(is_test)  # Raises for invalid arguments before a run starts.

    @property
    def report(self) -> Report:
        """The report of the latest `test` over all threat models. With several loaders, that of the first."""
        if not self.reports:
            raise AttributeError("There is no report before trainer.test() has run in this process.")
        return next(iter(self.reports.values()))

    @property
    def state_key(self) -> str:
        return f"RobustEvaluation{{'name': {self.name!r}}}"

    def state_dict(self) -> dict[str, Any]:
        return {"best": dict(self._best)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = dict(state_dict["best"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        super().setup(trainer, pl_module, stage)
        self._validate_trainer(trainer, pl_module, "test_step" if stage == "test" else "validation_step")
        if sum(callback.state_key == self.state_key for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("Two RobustEvaluation callbacks would log under the same keys. Give each its own name=.")
        if stage == "fit":
            self._validate_fit(trainer, pl_module)
            if trainer.global_step == 0:
                self._best = {}  # A checkpoint to resume from is loaded after this.
        if stage == "test":
            self.reports = {}
            if self.report_path is not None:
                check_writable(self.report_path)
        self._state.exit_stack.enter_context(lightning_compat.disable_inference_mode(trainer))
        self._log_settings(trainer, stage)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_due(trainer):
            return
        threats = self._create_threat_configs(trainer.testing)
        has_progress_bar = trainer.is_global_zero and getattr(trainer.progress_bar_callback, "is_enabled", False)
        config = EvaluationConfig(
            threats=threats,
            seed=self.seed,
            precision=self._get_precision(trainer),
            backend=self.backend,
            max_examples=self.max_examples,
            targets=self.targets,
            resume=self.resume if trainer.testing else None,
            show_progress=has_progress_bar and any(each.recipe.is_adaptive for each in threats.values()),
            is_final=trainer.testing,
            maximize_loss=trainer.testing,
        )
        loop = LoopState(config, EvaluationLoaders(trainer, self._get_adapter_options(trainer)["input_key"]))
        group = RankGroup(trainer.global_rank, trainer.world_size)
        logs_examples = self.log_examples and loggers.has_wandb_logger(trainer)
        for suffix, loader, *_ in loop.loaders:
            evaluator = Evaluator(
                pl_module,
                trainer.strategy.root_device,
                loader,
                config,
                group=group,
                pass_context=partial(self._enter_attack_context, trainer),
                runners=self._state.runners,
                on_chunk=partial(self._collect_example_rows, loop, suffix) if logs_examples else None,
            )
            loop.evaluators.append(evaluator)
            loop.indexers.append(ExampleIndexer(loader, group))
        self._state.loop = loop

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (loop := self._state.loop) is None:
            return
        for evaluator in loop.evaluators[:dataloader_idx]:
            evaluator.finish()
        # The attack waits for the step, which under DDP synchronizes the BatchNorm statistics.
        for index, part in loop.loaders.split_batch(batch, batch_idx, dataloader_idx).items():
            config = loop.config
            self._capture_batch(
                trainer, pl_module, part, config.first_threat, index, check_gradient=config.needs_gradient
            )
            loop.captured_indices.append(index)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if (loop := self._state.loop) is None:
            return
        captured = {index: self._release_batch() for index in reversed(loop.captured_indices)}
        loop.captured_indices.clear()
        for index, bound in captured.items():
            loop.evaluators[index].add_batch(bound, loop.indexers[index].assign_indices(len(bound)))
        # Not at the end of the loop, where weight averaging may already have restored other weights.
        for index in loop.loaders.get_finished_indices(trainer, batch_idx, dataloader_idx):
            loop.evaluators[index].finish()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (loop := self._state.loop) is None:
            return
        for evaluator in loop.evaluators:
            evaluator.finish()
        for index, evaluator in enumerate(loop.evaluators):
            results = evaluator.gather_results()
            suffix = loop.loaders[index].suffix
            self._log_metrics(trainer, pl_module, results, suffix)
            if trainer.testing and loop.loaders.is_evaluated(index):
                report = evaluator.build_report(results, **_describe_conditions(trainer, pl_module))
                for name, member in {UNION: report, **report.members}.items():
                    self._publish_report(trainer, member, _to_suffix(name) + suffix)
        if not trainer.sanity_checking:
            for suffix, rows in loop.example_rows.items():
                loggers.log_table(trainer, f"{self._get_prefix(trainer.testing)}examples{suffix}", COLUMNS, rows)
        for evaluator in loop.evaluators:
            evaluator.delete_checkpoint()
        self._state.loop = None

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # Lightning calls no hook of a loop without batches.
        if stage == "test" and trainer.limit_test_batches and not any(trainer.num_test_batches):
            raise ValueError("The test data is empty; at least 1 batch is required.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._state.loop is not None:
            for evaluator in self._state.loop.evaluators:
                evaluator.close_progress_bars()
        super().on_exception(trainer, pl_module, exception)

    def _get_prefix(self, is_test: bool) -> str:
        return ("test/" if is_test else "val/") + (f"{self.name}/" if self.name else "")

    def _create_threat_configs(self, is_test: bool) -> dict[str, ThreatConfig]:
        attack = self.test_attack if is_test and self.test_attack is not None else self.attack
        configs = {}
        for name, threat in self.threats.items():
            default = "ensemble" if is_test else Attack.from_config(threat.validation_attack)
            curve = self.curve if is_test else False
            configs[name] = create_threat_config(threat, default if attack is None else attack, self.objective, curve)
        return configs

    def _validate_fit(self, trainer: Trainer, pl_module: LightningModule) -> None:
        base = next(cls for cls in reversed(type(pl_module).__mro__) if cls.__name__ == "LightningModule")
        if lightning_compat.has_validation_data(trainer) and not is_overridden("validation_step", pl_module, base):
            raise ValueError(
                "Lightning skips validation for a module with no validation_step, so RobustEvaluation would log "
                "nothing. An empty one is enough: def validation_step(self, batch, batch_idx): pass"
            )
        for monitor in self._find_unaligned_monitors(trainer):
            if getattr(monitor, "save_top_k", 1) > 1:
                raise ValueError(
                    f"ModelCheckpoint(save_top_k={monitor.save_top_k}) would rank checkpoints by an earlier epoch's "
                    f"{monitor.monitor}. Give it every_n_epochs={self.every_n_epochs}, as RobustEvaluation has."
                )

    def _find_unaligned_monitors(self, trainer: Trainer) -> list[Any]:
        """Return the callbacks that read one of these metrics in epochs that `every_n_epochs` skips."""
        pattern = re.escape(self._get_prefix(is_test=False)) + _METRIC_PATTERN
        return [
            callback
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if re.match(pattern, str(getattr(callback, "monitor", None)))
            and (getattr(callback, "every_n_epochs", None) or 1) % self.every_n_epochs
        ]

    def _is_due(self, trainer: Trainer) -> bool:
        if (
            trainer.state.fn != "fit"
            or trainer.sanity_checking
            or (trainer.current_epoch + 1) % self.every_n_epochs == 0
        ):
            return True
        # A monitor raises for a metric that has never been logged.
        return any(each.monitor not in trainer.callback_metrics for each in self._find_unaligned_monitors(trainer))

    def _collect_example_rows(self, loop: LoopState, loader_suffix: str, name: str, state: ChunkState) -> None:
        if not state.criterion.has_success:
            return
        table = loop.example_rows[_to_suffix(name) + loader_suffix]
        rows = slice(min(self.log_examples - len(table), len(state.batches[0])))
        if rows.stop:
            x_adv = state.progress.x_adv[0][rows]
            table += build_example_rows(
                state.batches[0][rows], x_adv, state.clean_summary[rows], state.progress.summary[rows]
            )

    def _log_settings(self, trainer: Trainer, stage: str) -> None:
        """Record which attack produces the metrics, in the log and in every logger's hyperparameters."""
        settings: dict[str, Any] = {
            "threats": {name or "threat": threat.to_config() for name, threat in self.threats.items()},
            "objective": self.objective,
            "seed": self.seed,
        }
        for key, is_test in (("attack", False), ("test_attack", True)):
            recipe = next(iter(self._create_threat_configs(is_test).values())).recipe
            is_single = isinstance(recipe, AttackList) and len(recipe.attacks) == 1
            settings[key] = recipe.to_config()["attacks"][0] if is_single else recipe.to_config()
        loggers.log_hyperparams(trainer, {f"robust_evaluation{_to_suffix(self.name)}": settings})
        if not trainer.is_global_zero or (stage == "fit" and not lightning_compat.has_validation_data(trainer)):
            return
        for name, (_, recipe, _) in self._create_threat_configs(stage == "test").items():
            key = f"{self._get_prefix(stage == 'test')}robust_acc{_to_suffix(name)}"
            remark = "a full evaluation" if recipe.is_adaptive else "which can overestimate robustness"
            logger.info(f"{key} comes from {recipe.describe()}, {remark}.")

    def _log_metrics(
        self, trainer: Trainer, pl_module: LightningModule, results: dict[str, list[ExampleResults]], loader_suffix: str
    ) -> None:
        prefix = self._get_prefix(trainer.testing)
        for name, parts in results.items():
            suffix = _to_suffix(name) + loader_suffix
            for metric, value in compute_metrics(parts).items():
                if name != UNION and metric.startswith("clean_"):
                    continue
                # The value is already that of all ranks. The maximum keeps it exact, where a mean would round.
                options: dict[str, Any] = {"sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False}
                in_progress_bar = metric in _PROGRESS_BAR_METRICS and not suffix
                pl_module.log(prefix + metric + suffix, value, prog_bar=in_progress_bar, **options)
                if metric == "robust_acc" and trainer.state.fn == "fit" and not trainer.sanity_checking:
                    key = f"{prefix}best_robust_acc{suffix}"
                    self._best[key] = max(self._best.get(key, 0.0), value.item())
                    loggers.log_summary(trainer, {key: self._best[key]})

    def _publish_report(self, trainer: Trainer, report: Report, suffix: str) -> None:
        self.reports[suffix.removeprefix("/")] = report
        if not trainer.is_global_zero:
            return
        prefix = self._get_prefix(is_test=True)
        if self.report_path is not None:
            report.save(append_to_stem(self.report_path, re.sub(r"[^\w.-]", "-", suffix)))
        if not report.members:
            for finding in report.findings:
                logger.warning(f"{prefix}robust_acc{suffix}: {finding}")
        loggers.log_report(trainer, f"{prefix}report{suffix}", report)


def _to_suffix(name: str | None) -> str:
    return f"/{name}" if name else ""


def _describe_conditions(trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
    return {
        "model": type(pl_module).__name__,
        "checkpoint": None if trainer.ckpt_path is None else str(trainer.ckpt_path),
        "trainer_precision": str(trainer.precision),
        "world_size": trainer.world_size,
    }
