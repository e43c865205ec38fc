"""Running attack passes under each Lightning strategy."""

from lightning.pytorch import Trainer

from lightning_adv.callbacks.lightning_compat import is_instance_by_name
from lightning_adv.callbacks.strategies.base import StrategyAdapter
from lightning_adv.callbacks.strategies.sharded import ShardedStrategyAdapter


def is_sharded(strategy: object) -> bool:
    """Return whether `strategy` shards parameters with FSDP or FSDP2."""
    return is_instance_by_name(strategy, "FSDPStrategy", "ModelParallelStrategy")


def create_strategy_adapter(trainer: Trainer, gathered_gib: float | None) -> StrategyAdapter:
    """Create the adapter for the Trainer's strategy. Collective; call it after the strategy has wrapped the model.

    Args:
        trainer: The running Trainer.
        gathered_gib: Memory limit for gathered parameters on each device, in GiB. `None` is 1/16 of the device's.
    """
    if not is_sharded(trainer.strategy):
        return StrategyAdapter()
    return ShardedStrategyAdapter(trainer, None if gathered_gib is None else gathered_gib * 2**30)
