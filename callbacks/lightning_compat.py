"""Every private name of Lightning that this library uses, and every patch of a Lightning object.

Each patch is a context manager that removes it on exit.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch.utils.data import DataLoader

from lightning_adv.utils.patching import patch_attribute

_FSDP_ROOT_ATTRIBUTE = "lightning_adv_fsdp_root"

restricted_classmethod = _restricted_classmethod
"""Lightning's `classmethod` that raises when called on an instance, for overrides of `load_from_checkpoint`."""


def is_instance_by_name(value: object, *class_names: str) -> bool:
    """Check `isinstance` by class name, which covers both `lightning` and `pytorch_lightning`."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


@contextmanager
def wrap_strategy_methods(strategy: Any, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """Replace each named method of `strategy` with `wrapper(original_method, *args, **kwargs)`."""
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            stack.enter_context(patch_attribute(strategy, name, partial(wrapper, getattr(strategy, name))))
        yield


@contextmanager
def disable_inference_mode(trainer: Any) -> Iterator[None]:
    """Run `validate` and `test` under `no_grad`: autograd cannot use tensors cached in inference mode."""
    with (
        patch_attribute(trainer.validate_loop, "inference_mode", False),
        patch_attribute(trainer.test_loop, "inference_mode", False),
    ):
        yield


@contextmanager
def replace_sigterm_handling(trainer: Any, handler: Callable[..., None], poll: Callable[[], None]) -> Iterator[None]:
    """Replace Lightning's SIGTERM handler, and call `poll` before each training batch and after the fit.

    Does nothing if another callback has already replaced the handler.
    """
    connector = trainer._signal_connector
    if "_sigterm_notifier_fn" in vars(connector):
        yield
        return
    on_run_end = trainer.fit_loop.on_run_end

    def end_run_and_poll() -> None:
        on_run_end()
        poll()

    with (
        patch_attribute(connector, "_sigterm_notifier_fn", handler),
        patch_attribute(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", poll),
        patch_attribute(trainer.fit_loop, "on_run_end", end_run_and_poll),
    ):
        yield


def mark_sigterm_received(trainer: Any) -> BaseException:
    """Set `trainer.received_sigterm`, and return the `SIGTERMException` of that Trainer's namespace."""
    trainer._signal_connector.received_sigterm = True
    return sys.modules[type(trainer.fit_loop).__module__].SIGTERMException()


class DeferredInputCast:
    """Replacement for `strategy.batch_to_device` that applies the precision plugin's input cast after the transfer."""

    def __init__(self, transfer: Callable[..., Any], cast: Callable[[Any], Any]) -> None:
        self._transfer = transfer
        self._cast = cast
        self.uncast_batch: Any = None
        """The latest batch, after the transfer hooks and before the cast."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.uncast_batch = self._transfer(*args, **kwargs)
        return self._cast(self.uncast_batch)


@contextmanager
def defer_input_cast(trainer: Any) -> Iterator[DeferredInputCast]:
    """Move the precision plugin's input cast behind the transfer hooks. Callbacks of one run share the result."""
    strategy = trainer.strategy
    if isinstance(strategy.batch_to_device, DeferredInputCast):
        yield strategy.batch_to_device
        return
    deferred = DeferredInputCast(strategy.batch_to_device, trainer.precision_plugin.convert_input)
    with (
        patch_attribute(trainer.precision_plugin, "convert_input", lambda batch: batch),
        patch_attribute(strategy, "batch_to_device", deferred),
    ):
        yield deferred


def is_step_compiled(pl_module: Any) -> bool:
    """Return whether `torch.compile` was applied to the whole module, which compiles its step methods."""
    return pl_module._compiler_ctx is not None


def record_fsdp_root(trainer: Any) -> None:
    """Store the strategy's outermost wrapper on the LightningModule, for `restore_fsdp_root`."""
    if trainer.strategy.model is not trainer.lightning_module:
        # `setattr` would register the wrapper as a submodule of the module that it wraps.
        vars(trainer.lightning_module)[_FSDP_ROOT_ATTRIBUTE] = trainer.strategy.model


def restore_fsdp_root(trainer: Any) -> None:
    """Give `FSDPStrategy` the outermost wrapper from an earlier run.

    Lightning discards it between runs, such as `fit` and `test`, although its parameters are still sharded.
    """
    if is_instance_by_name(trainer.strategy, "FSDPStrategy"):
        trainer.strategy.model = vars(trainer.lightning_module).get(_FSDP_ROOT_ATTRIBUTE, trainer.strategy.model)


def has_validation_data(trainer: Any) -> bool:
    """Return whether `fit` has validation data from any source. Valid before the loaders are built."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def is_backward_skipped(trainer: Any) -> bool:
    """Return whether the fit loop skips backward passes, as in `StochasticWeightAveraging`'s BatchNorm epoch."""
    return trainer.fit_loop._skip_backward


def get_combination_mode(trainer: Any) -> str:
    """Return the mode of the running evaluation loop's `CombinedLoader`, such as `"sequential"`."""
    return trainer._evaluation_loop._combined_loader._mode


def get_logger_step(trainer: Any) -> int:
    """Return the step at which Lightning logs metrics. `global_step` differs: it counts each optimizer's steps."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def add_logger_prefix(logger: Any, key: str) -> str:
    """Return `key` with the prefix that `logger` adds to metric names."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}" if logger._prefix else key


def prepare_batch_for_step(trainer: Any, pl_module: Any, batch: Any) -> Any:
    """Apply Lightning's dtype conversion and the batch transfer hooks, which may normalize the batch."""
    batch = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


def replace_batch_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """Return a shallow copy of `loader` with `batch_sampler=sampler`."""
    loader = copy.copy(loader)
    # `DataLoader.__setattr__` rejects a new sampler, and persistent workers would keep using the old one.
    vars(loader).update(batch_sampler=sampler, _iterator=None)
    return loader
