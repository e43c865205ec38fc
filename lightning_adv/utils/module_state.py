"""Temporary changes to a user's module. Each is undone on exit, also after an exception."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.rng import model_rng_scope


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then restore each submodule's own flag, so that a frozen BatchNorm stays frozen."""
    flags = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        for module in filter(_is_exported, flags):
            _validate_exported_graph(module)
            for name in ("train", "eval"):
                stack.enter_context(patch_attribute(module, name, partial(getattr(nn.Module, name), module)))
        stack.callback(_restore_training_flags, flags)
        if any(flags.values()):
            model.eval()
        for module in flags:
            for name, value in _get_attribute_overrides(module).items():
                stack.enter_context(patch_attribute(module, name, value))
        yield


@contextmanager
def preserve_model_state(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run `model` in eval mode without gradients, leaving its statistics and autocast's cache unchanged.

    A random model that is called through a `BoundBatch` draws from private generators within the block.
    """
    autocast_dtype = torch.get_autocast_dtype(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        eval_mode(model),
        model_rng_scope(),
        # A weight that is cast and cached during a pass without gradients would get none in the user's next pass.
        torch.autocast(device.type, autocast_dtype, torch.is_autocast_enabled(device.type), cache_enabled=False),
    ):
        yield


def _restore_training_flags(flags: dict[nn.Module, bool]) -> None:
    for module, training in flags.items():
        if module.training != training:
            # Some models clear caches in `train()`, and some overrides of it do not set the flag.
            module.train(training)
            module.training = training


def _is_exported(module: nn.Module) -> bool:
    """Return whether `torch.export` has fixed the module's mode in its graph and replaced `train` to raise."""
    return isinstance(module, torch.fx.GraphModule) and "train" in vars(module)


def _validate_exported_graph(module: Any) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function" and any(name in str(node.target) for name in ("dropout", "batch_norm")):
            kwargs = node.normalized_arguments(module, normalize_to_only_use_kwargs=True).kwargs
            if (kwargs.get("train") and kwargs["p"]) or (kwargs.get("training") and kwargs.get("running_mean")):
                raise ValueError(
                    f"The model was exported in training mode, which is fixed in its node {node.name}. "
                    "Call eval() before torch.export.export."
                )


def _get_attribute_overrides(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that have to change, besides the flag, for passes to work without side effects."""
    if isinstance(module, nn.RNNBase):
        # cuDNN has no backward pass for recurrent layers in eval mode. Without dropout, the two modes are equal.
        return {"training": True, "dropout": 0.0}
    if isinstance(module, nn.parallel.DistributedDataParallel):
        # The wrapper broadcasts buffers in each forward pass, and ranks make different numbers of passes.
        return {"forward": module.module}
    if isinstance(module, torch.ao.quantization.FakeQuantizeBase):
        return {"observer_enabled": torch.zeros_like(module.observer_enabled)}
    if hasattr(type(module), "log_dict"):  # A LightningModule may log in `forward`.
        return {"log": lambda *args, **kwargs: None}
    return {}
