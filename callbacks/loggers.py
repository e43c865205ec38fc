"""Logging of settings, metrics, tables and reports to a Trainer's loggers. Only rank 0 logs."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_adv.callbacks.lightning_compat import add_logger_prefix, get_logger_step, is_instance_by_name
from lightning_adv.evaluation.report import Report
from lightning_adv.utils.images import to_pil_image
from lightning_adv.utils.wandb_keys import shorten_media_key


def log_hyperparams(trainer: Trainer, params: dict[str, Any]) -> None:
    """Add `params`, which hold built-in types, to the hyperparameters of every logger."""
    for logger in _get_loggers(trainer):
        logger.log_hyperparams(params)


def log_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Log scalars to every logger at Lightning's logging step, regardless of `log_every_n_steps`."""
    for logger in _get_loggers(trainer):
        logger.log_metrics(metrics, step=get_logger_step(trainer))


def has_wandb_logger(trainer: Trainer) -> bool:
    """Return whether this process logs to W&B, so that callers can skip building tables."""
    return bool(_get_wandb_loggers(trainer))


def log_summary(trainer: Trainer, summary: Mapping[str, Any]) -> None:
    """Add values to the summary of each W&B run."""
    for logger in _get_wandb_loggers(trainer):
        logger.experiment.summary.update({add_logger_prefix(logger, key): value for key, value in summary.items()})


def log_table(trainer: Trainer, key: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Log a table to each W&B run. A tensor cell is an image of shape (1 or 3, height, width) with values in [0, 1]."""
    for logger in _get_wandb_loggers(trainer):
        import wandb

        data = [[wandb.Image(to_pil_image(cell)) if isinstance(cell, Tensor) else cell for cell in row] for row in rows]
        media_key = shorten_media_key(add_logger_prefix(logger, key), logger.experiment.id)
        table = wandb.Table(columns=list(columns), data=data)
        logger.experiment.log({media_key: table, "trainer/global_step": get_logger_step(trainer)})


def log_report(trainer: Trainer, key: str, report: Report) -> None:
    """Log the summary, per-class table and curve of `report` to each W&B run. No inputs are included."""
    for logger in _get_wandb_loggers(trainer):
        report.to_wandb(logger.experiment, add_logger_prefix(logger, key), step=get_logger_step(trainer))


def _get_loggers(trainer: Trainer) -> list[Any]:
    return trainer.loggers if trainer.is_global_zero else []


def _get_wandb_loggers(trainer: Trainer) -> list[Any]:
    return [logger for logger in _get_loggers(trainer) if is_instance_by_name(logger, "WandbLogger")]
