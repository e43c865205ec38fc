"""Every private name of torch's FSDP and FSDP2 that this library uses."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_adv.callbacks.strategies.base import ParameterRef
from lightning_adv.utils.patching import patch_attribute


class FlatLayout(NamedTuple):
    """The storage of an FSDP wrapper: one flat vector, split into equal shards. Lists have one entry per parameter."""

    local_shard: Tensor
    is_sharded: bool
    views: list[Tensor]
    """Each parameter as a view of the full flat vector, on the meta device."""
    refs: list[list[ParameterRef]]
    optimizer_parameters: list[Tensor]


def get_module_paths(model: nn.Module) -> dict[nn.Module, str]:
    """Map each submodule to its dotted name, without the components that FSDP's wrappers add."""
    return {module: path.replace("._fsdp_wrapped_module", "") for path, module in model.named_modules()}


def read_flat_layout(wrapper: Any) -> FlatLayout:
    """Return the layout of a `FullyShardedDataParallel`, and free its gathered copy, which could become stale."""
    handle = wrapper._handle
    if handle is None:
        return FlatLayout(torch.empty(0), False, [], [], [])
    flat = handle.flat_param
    if handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(free_unsharded_flat_param=True)
    if handle._use_orig_params:
        handle._writeback_orig_params()  # Some optimizers replace a parameter's storage.
    refs = {(module, name): [(module, name)] for name, module, _ in flat._param_infos}
    for name, module, _, primary_name, primary_module, _ in flat._shared_param_infos:
        refs[primary_module, primary_name].append((module, name))
    views = list(handle._get_unflat_views(torch.empty(flat._unpadded_unsharded_size, device="meta")))
    parameters = list(flat._params or [flat] * len(views))
    return FlatLayout(flat._local_shard.detach(), handle.uses_sharded_strategy, views, list(refs.values()), parameters)


def get_precision_policy(module: Any) -> Any:
    """Return the `mp_policy` that was passed to `fully_shard(module)`."""
    return module._get_fsdp_state()._mp_policy


@contextmanager
def replace_fsdp2_hooks(module: Any, pre_hook: Callable[..., Any], post_hook: Callable[..., Any]) -> Iterator[None]:
    """Replace the forward pre-hook and the forward hook that `fully_shard` registered on `module`."""
    state = module._get_fsdp_state()
    replacements = [("_forward_pre_hooks", "_pre_forward", pre_hook), ("_forward_hooks", "_post_forward", post_hook)]
    with ExitStack() as stack:
        for table_name, method_name, replacement in replacements:
            hooks = OrderedDict(getattr(module, table_name))
            (key,) = (key for key, hook in hooks.items() if getattr(hook, "__module__", "") == type(state).__module__)
            hooks[key] = replacement
            stack.enter_context(patch_attribute(module, table_name, hooks))
            # A method registered with `register_fsdp_forward_method` calls the state object instead of the hooks.
            stack.enter_context(patch_attribute(state, method_name, replacement))
        yield
