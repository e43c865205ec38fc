"""Coordinated shutdown of a distributed run on SIGTERM.

Lightning's handler starts a broadcast at whatever point the signal interrupts a rank. That is usually inside the
attack, so the broadcast is matched with another rank's gradient all-reduce and both deadlock.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_adv.callbacks import lightning_compat


def synchronize_sigterm(trainer: Trainer) -> AbstractContextManager[None]:
    """Return a context in which SIGTERM on any rank stops the fit on all ranks before the next batch."""
    if trainer.world_size == 1:
        return nullcontext()
    received = False

    def handle_signal(signal_number: int, _frame: Any) -> None:
        nonlocal received
        if not received and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal_number)  # type: ignore[arg-type]
        received = True
        if trainer.state.fn != "fit":  # Batch counts may differ between ranks here, so each rank stops on its own.
            lightning_compat.mark_sigterm_received(trainer)

    def poll_ranks() -> None:
        signal_count = torch.full((1,), received, dtype=torch.long, device=trainer.strategy.root_device)
        torch.distributed.all_reduce(signal_count)
        if signal_count.item():
            raise lightning_compat.mark_sigterm_received(trainer)

    return lightning_compat.replace_sigterm_handling(trainer, handle_signal, poll_ranks)
