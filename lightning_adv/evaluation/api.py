"""`evaluate`: robustness evaluation in plain PyTorch."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.data import iterate_batches, move_to_model_device
from lightning_adv.adapters.forward import Forward
from lightning_adv.adapters.function import as_module
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.evaluation.config import (
    AttackSpec,
    CurveSpec,
    EvaluationConfig,
    ThreatSpec,
    create_threat_config,
    resolve_threats,
    validate_targets,
)
from lightning_adv.evaluation.criteria import TargetSpec
from lightning_adv.evaluation.evaluator import Evaluator
from lightning_adv.evaluation.report import Report
from lightning_adv.tasks.base import TaskName
from lightning_adv.tasks.objectives import ObjectiveName
from lightning_adv.utils import batches
from lightning_adv.utils.io import PathLike

_LOADING_BATCH_SIZE = 256


def evaluate(
    model: Callable[..., Any],
    data: Any,
    threat: ThreatSpec,
    attack: AttackSpec = "ensemble",
    *,
    targets: TargetSpec | None = None,
    surrogate: Callable[..., Any] | None = None,
    max_examples: int | None = None,
    keep_examples: bool = False,
    curve: CurveSpec = False,
    resume: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
    batch_size: int | None = None,
    precision: Precision = "auto",
    backend: BackendName = "auto",
    objective: ObjectiveName = "ce",
    forward: Forward | None = None,
    input_key: batches.Key | None = None,
    label_key: batches.Key | None = None,
    embedding: str | None = None,
    task: TaskName | None = None,
    ignore_index: int | None = None,
) -> Report:
    """Measure a model's clean and robust metrics. The model runs in eval mode on its own device, and is not changed.

    Args:
        model: Maps a batch of inputs to logits or regression outputs. A plain function receives the batches on the
            device that they are on.
        data: A data loader or another iterable of batches, a data set, or tensors such as `(x, y)`.
        threat: The threat model. For a `UnionThreat`, a list or a dict, `Report.members` has each member's result.
        attack: `"ensemble"`, `"autoattack"`, an `Ensemble` or `AutoAttack`, an attack such as `PGD(steps=20)`, or a
            list of attacks.
        targets: Makes the evaluation targeted: only a prediction of an example's target class is a success. One class
            per example in the order of the data, one class for all, `"random"` or `"least_likely"`.
        surrogate: Makes it a transfer evaluation: the attacks run on this model, which takes the same inputs on the
            same device, and `model` only classifies their results.
        max_examples: Evaluates only this many examples from the start of the data.
        keep_examples: Whether the report gets the adversarial examples. They take as much memory as the data.
        curve: Further values of `eps` at which to report the accuracy. `True` selects the eighths of `eps`.
        resume: A directory or URL for the progress. After an interruption, the same call continues from there.
        seed: Seeds the attacks and a model that is random in eval mode.
        progress: Whether to show a progress bar.
        batch_size: The most examples per pass. The default follows from the model's activations and the free device
            memory. It is halved after an out-of-memory error.
        precision: `"full"` rules out reduced precision in the attacks. Success is always decided in the model's own.
        backend: How the attacks call the model: `"auto"`, `"eager"` or `"compile"`.
        objective: What an attack that is given by itself or in a list maximizes.
        forward: The method or function that returns the outputs, if calling `model` on the input does not.
        input_key: The position or name of the input in a batch, if it is not first or under a common name.
        label_key: The same for the label, which is otherwise second or under a common name.
        embedding: For token ids, the dotted name of the layer whose output is perturbed.
        task: `"multiclass"`, `"binary"`, `"multilabel"`, `"dense"` or `"regression"`, if the labels leave it open.
        ignore_index: A label to exclude, in addition to -100.

    Examples:
        >>> from lightning_adv import Linf
        >>> x = torch.tensor([[1.8, 0.2], [1.2, 1.0], [0.4, 1.4], [1.6, 0.6]])
        >>> y = torch.tensor([0, 0, 1, 1])
        >>> report = evaluate(torch.nn.Identity(), (x, y), Linf(0.2, bounds=None), progress=False)
        >>> report.clean_accuracy, report.robust_accuracy, report.broken_by
        (0.75, 0.5, [None, 'PGD', None, 'clean'])
    """
    threats = resolve_threats(threat)
    is_transfer = surrogate is not None
    config = EvaluationConfig(
        threats={
            name: create_threat_config(each, attack, objective, curve, is_transfer) for name, each in threats.items()
        },
        seed=seed,
        precision=precision,
        backend=backend,
        batch_size=batch_size,
        max_examples=max_examples,
        targets=validate_targets(targets),
        keep_examples=keep_examples,
        resume=resume,
        show_progress=progress,
        always_chunk=True,
    )
    conditions = {"model": _get_model_name(model)}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))

        def create_adapter(function: Callable[..., Any], task: Any, check_gradient: bool) -> ModelAdapter:
            module = stack.enter_context(as_module(function))
            options: dict[str, Any] = {"ignore_index": ignore_index, "check_gradient": check_gradient}
            return ModelAdapter(module, forward, input_key, label_key, embedding, task, **options)

        adapter = create_adapter(model, task, config.needs_gradient and not is_transfer)
        bounds = (
            # A copy, since a loader may reuse its buffers while the batch waits for its chunk.
            adapter.bind(move_to_model_device(adapter, batches.map_tensors(batch, torch.clone)), config.first_threat)
            for batch in iterate_batches(
                data, min(batch_size or _LOADING_BATCH_SIZE, max_examples or _LOADING_BATCH_SIZE)
            )
        )
        first = next(bounds)
        surrogate_adapter = None
        if surrogate is not None:
            surrogate_adapter = create_adapter(surrogate, first.head, config.needs_gradient)
            _validate_surrogate(surrogate_adapter, first)
            conditions["surrogate"] = _get_model_name(surrogate)
        evaluator = Evaluator(adapter.model, first.x.device, data, config, surrogate=surrogate_adapter)
        stack.callback(evaluator.close_progress_bars)
        count = 0
        for bound in chain([first], bounds):
            evaluator.add_batch(bound, torch.arange(count, count + len(bound)))
            count += len(bound)
            if max_examples is not None and count >= max_examples:
                break
        else:
            if isinstance(config.targets, Tensor) and len(config.targets) != count:
                raise ValueError(f"targets has {len(config.targets)} entries, but data has {count} examples.")
        evaluator.finish()
    report = evaluator.build_report(evaluator.gather_results(), **conditions)
    evaluator.delete_checkpoint()
    return report


def _get_model_name(model: Callable[..., Any]) -> str:
    return getattr(model, "__name__", type(model).__name__)


def _validate_surrogate(surrogate: ModelAdapter, bound: BoundBatch) -> None:
    if surrogate.embedding is not None:
        raise ValueError("surrogate= cannot be combined with embedding=: embeddings do not transfer between models.")
    try:
        class_count = surrogate.bind(bound.batch).info.class_count
    except ValueError as error:
        raise ValueError(f"surrogate does not fit the data: {error}") from error
    if class_count != bound.info.class_count:
        raise ValueError(f"surrogate has {class_count} outputs, but model has {bound.info.class_count}.")
