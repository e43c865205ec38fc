"""A callback that audits the training data at the end of a fit."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_adv.adapters.forward import Forward
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.callbacks import lightning_compat, loggers
from lightning_adv.callbacks.base import ClassifierCallback, RunState
from lightning_adv.callbacks.indices import IndexedLoader
from lightning_adv.poisoning.auditing import run_audit, validate_example_count
from lightning_adv.poisoning.features import FeatureExtractor
from lightning_adv.poisoning.loading import ExampleSource
from lightning_adv.poisoning.report import Audit
from lightning_adv.stats.sample import validate_contamination
from lightning_adv.utils.batches import Key
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.io import PathLike, check_writable, write_text
from lightning_adv.utils.validation import validate_int

_ROWS_WITHOUT_IMAGES = 16


class PoisonAudit(ClassifierCallback[RunState]):
    """Runs `lightning_adv.poisoning.audit` at the end of training, and stores the `Audit` in `result`.

    It prints the table of classes and, with a `WandbLogger`, logs it and the top suspects. It removes nothing: inspect
    the suspects, then train a new model on `result.filtered()`. Under DDP each rank reads a shard of the data, and
    every rank gets the whole result.

    Args:
        contamination: The largest expected fraction of poisons in the whole dataset.
        dataset: The training examples without random augmentation, or a DataLoader of them. By default the training
            loader's dataset, in index order.
        layer: The dotted names of the submodules to read, from first to last. By default four hidden layers.
        path: The path or URL of a JSON file for the findings. Under `ddp_spawn`, only it reaches the parent process.
        log_examples: How many suspects of each class are uploaded to W&B as images. By default no input is uploaded.
        forward: The method, submodule or function that returns the logits, if calling the module on the input does not.
        input_key: The index or key of the input in a batch, if it is not first or under a common key.
        label_key: The same for the label.
    """

    def __init__(
        self,
        contamination: float = 0.01,
        *,
        dataset: Any = None,
        layer: str | Sequence[str] | None = None,
        path: PathLike | None = None,
        log_examples: int = 0,
        forward: Forward | None = None,
        input_key: Key | None = None,
        label_key: Key | None = None,
    ) -> None:
        super().__init__(forward=forward, input_key=input_key, label_key=label_key)
        self.contamination = validate_contamination(contamination)
        self.dataset = dataset
        self.layer = layer
        self.path = path
        self.log_examples = validate_int(log_examples, "log_examples", 0)
        self.result: Audit | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # One batch reveals most invalid settings now, instead of after hours of training.
        self._validate_trainer(trainer, pl_module, "training_step")
        extractor = self._create_extractor(trainer, pl_module)
        validate_example_count(extractor.source, RankGroup(trainer.global_rank, trainer.world_size))
        with trainer.precision_plugin.train_step_context():
            extractor.extract(extractor.source.indices[: extractor.source.batch_size])
        if self.path is not None and trainer.is_global_zero:
            check_writable(self.path)
        self.result = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = RankGroup(trainer.global_rank, trainer.world_size)
        progress = trainer.is_global_zero and trainer.progress_bar_callback is not None
        with _use_rank_zero_buffers(trainer, pl_module), trainer.precision_plugin.train_step_context():
            self.result = run_audit(self._create_extractor(trainer, pl_module), self.contamination, ranks, progress)
        if trainer.is_global_zero:
            self._report_result(trainer, self.result)

    def _create_extractor(self, trainer: Trainer, pl_module: LightningModule) -> FeatureExtractor:
        data = self.dataset
        if data is None:
            data = trainer.train_dataloader
            if isinstance(data, list | tuple | dict):
                raise ValueError("The Trainer has several training loaders. Pass the data to audit as dataset=.")
        source = ExampleSource.from_data(data.original_loader if isinstance(data, IndexedLoader) else data)
        adapter = ModelAdapter(pl_module, check_gradient=False, **self._get_adapter_options(trainer))
        prepare = partial(lightning_compat.prepare_batch_for_step, trainer, pl_module)
        return FeatureExtractor(adapter, source, self.layer, prepare)

    def _report_result(self, trainer: Trainer, result: Audit) -> None:
        rank_zero_info(f"Poison audit: {result}")
        classes = [{"class": label, **asdict(signature)} for label, signature in result.signatures.items()]
        if self.path is not None:
            findings = {
                "suspects": result.suspects.tolist(),
                "poisoned_classes": result.poisoned_classes,
                "classes": classes,
                "label_suspects": result.label_suspects.tolist(),
                "label_flips": [asdict(flip) for flip in result.label_flips],
            }
            write_text(self.path, json.dumps(findings))
        if not loggers.has_wandb_logger(trainer):
            return
        summary = {
            "audit/suspect_count": len(result.suspects),
            "audit/poisoned_classes": result.poisoned_classes,
            "audit/label_suspect_count": len(result.label_suspects),
        }
        loggers.log_summary(trainer, summary)
        loggers.log_table(trainer, "audit/classes", list(classes[0]), [list(row.values()) for row in classes])
        rows = [[*row, result.scores[row[1]].item()] for row in self._build_rows(result, result.suspects)]
        loggers.log_table(trainer, "audit/suspects", ["image", "index", "class", "score"], rows)
        rows = self._build_rows(result, result.label_suspects)
        loggers.log_table(trainer, "audit/label_suspects", ["image", "index", "class"], rows)

    def _build_rows(self, result: Audit, suspects: Tensor) -> list[list[Any]]:
        """Return `[image or None, index, class]` for the first `suspects` of each class."""
        rows = []
        for label in dict.fromkeys(result.labels[suspects].tolist()):
            indices = suspects[result.labels[suspects] == label][: self.log_examples or _ROWS_WITHOUT_IMAGES]
            images = result.pictures(indices) if self.log_examples else None
            for position, index in enumerate(indices.tolist()):
                rows.append([None if images is None else images[position], index, label])
        return rows


@contextmanager
def _use_rank_zero_buffers(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Give all ranks equal BatchNorm statistics, since differences between the shards could look like a trigger."""
    buffers = list(module.buffers()) if trainer.world_size > 1 else []
    local_values = [buffer.to("cpu", copy=True) for buffer in buffers]

    @torch.no_grad()
    def load_values(values: list[Tensor]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)

    load_values(trainer.strategy.broadcast(local_values))
    try:
        yield
    finally:
        load_values(local_values)
