"""Tracing `training_step` or `forward` once, without side effects."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.callbacks.replay.recorder import ModuleIndex, Recorder, has_running_statistics
from lightning_adv.callbacks.replay.snapshot import RandomState, Snapshot
from lightning_adv.callbacks.replay.trace import Trace, Value, iterate_tensors, map_leaves
from lightning_adv.utils import batches
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.torch_compat import force_eager


class _MutedLogger(DummyLogger):
    """Discards what is logged, and reports the name, version and directories of `logger`."""

    def __init__(self, logger: Logger) -> None:
        super().__init__()
        self._logger = logger

    name = property(attrgetter("_logger.name"))
    version = property(attrgetter("_logger.version"))
    root_dir = property(attrgetter("_logger.root_dir"))
    log_dir = property(attrgetter("_logger.log_dir"))
    save_dir = property(attrgetter("_logger.save_dir"))


def trace_training_step(
    pl_module: LightningModule,
    index: ModuleIndex,
    batch: Any,
    step_args: Sequence[Any],
    output_templates: dict[Hashable, Any] | None = None,
) -> tuple[Trace, RandomState]:
    """Trace `training_step` on a copy of `batch`, then restore the module's state and the random generators.

    Logging, backward passes and optimizer steps are skipped. Normalization layers run in eval mode, so that
    `SyncBatchNorm` makes no collective call. Dropout stays on, so that the random draws match those of the real step.
    `output_templates` is passed to `Recorder`.

    Returns:
        The trace, and the random state from which the step repeats it.
    """
    snapshot = Snapshot(index.modules, index.external_state, pl_module.device)
    random_state = snapshot.random_state
    batch = batches.map_tensors(batch, torch.clone)
    losses: list[Any] = []

    def collect_loss(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        losses.append(loss)

    recorder = Recorder(
        index,
        batch,
        is_replayable=True,
        is_reversible=True,
        random_state=random_state,
        on_backward=collect_loss,
        output_templates=output_templates,
    )
    with ExitStack() as stack:
        stack.callback(snapshot.restore)
        stack.callback(recorder.undo_writes)
        for module in filter(has_running_statistics, index.modules):
            stack.enter_context(patch_attribute(module, "training", False))
        for owner, name, replacement in _list_stubs(pl_module, collect_loss):
            stack.enter_context(patch_attribute(owner, name, replacement))
        stack.callback(setattr, pl_module.trainer, "loggers", pl_module.trainer.loggers)
        pl_module.trainer.loggers = [_MutedLogger(logger) for logger in pl_module.trainer.loggers]
        try:
            with force_eager(), torch.enable_grad(), recorder.record():
                output = pl_module.training_step(batch, *step_args)
            if pl_module.automatic_optimization:
                losses.append(get_loss(output))
        except Exception:
            # Code after a skipped backward pass can fail on the missing gradients.
            if not losses:
                raise
    recorder.trace.losses = [value for value in map(recorder.get_value, losses) if value and value.is_activation]
    recorder.trace.is_skipped = all(loss is None for loss in losses)
    recorder.trace.release_graph()
    return recorder.trace, random_state


def trace_forward(bound: BoundBatch, index: ModuleIndex) -> tuple[Trace, list[Value]]:
    """Trace the adapter's call of the model in eval mode. Return the trace, and its logits if they were traced."""
    with (
        preserve_model_state(bound.adapter.model, bound.x.device),
        force_eager(),
        torch.enable_grad(),
        bound.substitute_input(bound.x.clone()) as batch,
    ):
        recorder = Recorder(index, batch, is_replayable=True)
        with recorder.record():
            logits = recorder.get_value(bound.read_output(bound.call_model(batch)))
    return recorder.trace, [] if logits is None else [logits]


def find_mode_dependent_modules(trace: Trace, index: ModuleIndex) -> set[nn.Module]:
    """Return the single-node modules that return something else in eval mode, such as features or probabilities."""
    modules = set()
    root = index.modules[0]
    for node in trace.select_nodes(trace.losses):
        if not isinstance(node.function, nn.Module) or node.function in index.atomic:
            continue
        args, kwargs = map_leaves((node.args, node.kwargs), Value, lambda value: value.tensor.detach().clone())
        with preserve_model_state(root, node.outputs[0].tensor.device), force_eager():
            outputs = list(iterate_tensors(node.function(*args, **kwargs)))
        if list(map(_describe_output, outputs)) != [_describe_output(value.tensor) for value in node.outputs]:
            modules.add(node.function)
    return modules


def _describe_output(tensor: Tensor) -> tuple[torch.Size, bool]:
    return tensor.shape, bool(((tensor >= 0) & (tensor <= 1)).all())


def get_loss(step_output: Any) -> Any:
    """Return the loss in what `training_step` returned."""
    return step_output.get("loss") if isinstance(step_output, Mapping) else step_output


def _list_stubs(pl_module: LightningModule, collect_loss: Callable[..., None]) -> list[tuple[object, str, Any]]:
    stubs: list[tuple[object, str, Any]] = [(pl_module, "log", _do_nothing), (pl_module, "print", _do_nothing)]
    if pl_module.automatic_optimization:
        return stubs
    trainer = pl_module.trainer
    wrappers = pl_module.optimizers()
    optimizers = [*trainer.optimizers, *(wrappers if isinstance(wrappers, list) else [wrappers])]
    stubs += [(pl_module, "manual_backward", collect_loss), (pl_module, "clip_gradients", _do_nothing)]
    stubs += [(optimizer, "step", _call_closure) for optimizer in optimizers]
    stubs += [(config.scheduler, "step", _do_nothing) for config in trainer.lr_scheduler_configs]
    return stubs


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _call_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return closure and closure()
