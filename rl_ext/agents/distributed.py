"""Data-parallel training of one agent on the ranks of a Lightning Fabric."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit
from stable_baselines3.common.utils import get_device
from torch import Tensor
lazy from lightning.fabric import Fabric

from lightning_adv.rl_ext import normalization, sb3_compat
from lightning_adv.rl_ext.distributed import TensorRankGroup, set_gloo_batch_scheduling
from lightning_adv.utils.patching import patch_attribute

_SHARED_SETTING_NAMES = (
    *("n_envs", "num_timesteps", "batch_size", "max_grad_norm", "target_kl", "gamma"),
    *("n_steps", "n_epochs", "normalize_advantage", "n_critic_updates", "sub_sampling_factor"),
    *("cg_max_steps", "cg_damping", "line_search_max_iter", "line_search_shrinking_factor"),
    *("train_freq", "gradient_steps", "learning_starts", "policy_delay", "tau", "target_update_interval"),
)
"""If one of these differed between ranks, they would deadlock in a collective or apply different updates."""


class DistributedMixin(BaseAlgorithm):
    """Adds the `fabric` argument. Collectives run only inside `learn`, so one rank may call any other method alone.

    Args:
        fabric: N ranks with E environments each act as one agent with N * E environments. Timesteps are counted over
            all ranks; `batch_size` and `buffer_size` are per rank. The Fabric selects the device.
    """

    ranks = TensorRankGroup()
    """The processes of the Fabric."""
    update_group = TensorRankGroup()
    """`ranks` inside `shared_update`, and this process alone outside it."""

    def __init__(self, *args: Any, fabric: Fabric | None = None, **kwargs: Any) -> None:
        self.fabric = fabric
        super().__init__(*args, **kwargs)

    @contextmanager
    def shared_update(self, *optimizers: torch.optim.Optimizer, max_norm: float | None = None) -> Iterator[None]:
        """Wrap `train` in this. Before each step of `optimizers`, gradients are averaged and clipped to `max_norm`."""
        if self.ranks.size == 1:
            yield
            return

        def average_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self.ranks.average_gradients(parameters)
            if max_norm is not None:
                torch.nn.utils.clip_grad_norm_(parameters, max_norm)

        with patch_attribute(self, "update_group", self.ranks), ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(average_gradients))
            yield
        buffers = [buffer for buffer in self.policy.buffers() if buffer.is_floating_point()]
        for buffer, mean in zip(buffers, self.ranks.mean_tensors(*buffers), strict=True):
            buffer.copy_(mean)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        """Collect as SB3 does. One collective then merges the statistics, and stops all ranks if any was stopped."""
        first_timestep = self.num_timesteps
        result = super().collect_rollouts(*args, **kwargs)  # type: ignore[misc]
        if self.ranks.size == 1:
            return result
        continue_training = result.continue_training if isinstance(result, RolloutReturn) else result
        checksum = float(sum(weight.detach().abs().sum(dtype=torch.float64) for weight in self.policy.parameters()))
        status = torch.tensor(
            [not continue_training, self.num_timesteps - first_timestep, checksum], dtype=torch.float64
        )
        status, *increments = self.ranks.mean_tensors(status, *self._shared_statistics.compute_increments())
        stopped_fraction, timestep_count, mean_checksum = status.tolist()
        if abs(checksum - mean_checksum) > 1e-6 * mean_checksum:
            raise RuntimeError(
                "The weights differ between ranks. A custom train() must run inside "
                "`with self.shared_update(*optimizers)`, and a callback must change the weights equally on all ranks."
            )
        self._shared_statistics.merge_increments([self.ranks.size * increment for increment in increments])
        self.num_timesteps = first_timestep + round(timestep_count)
        if isinstance(result, RolloutReturn):
            return result._replace(continue_training=not stopped_fraction)
        return not stopped_fraction

    def set_random_seed(self, seed: int | None = None) -> None:
        """Give each environment the seed that it would have if one process held those of all ranks."""
        if self.ranks.size > 1:
            # Also without a seed: after seed_everything, all ranks would collect the same data.
            seed = int(np.random.randint(2**30) if seed is None else seed) + self.ranks.rank * self.n_envs
        super().set_random_seed(seed)

    def _setup_model(self) -> None:
        if self.fabric is not None:
            self.ranks = TensorRankGroup.from_fabric(self.fabric)
            self.device = get_device(self.ranks.device)
        super()._setup_model()  # type: ignore[safe-super]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.size == 1:
            return super()._setup_learn(*args, **kwargs)
        if hasattr(self, "train_freq") and self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            raise ValueError(
                "With train_freq in episodes, ranks would make different numbers of updates and deadlock. "
                'Count it in steps, such as train_freq=(100, "step").'
            )
        if self.ranks.rank > 0:
            self.set_logger(Logger(None, []))
        self._shared_statistics = normalization.SharedStatistics(self.get_vec_normalize_env(), self.ranks)
        result = super()._setup_learn(*args, **kwargs)
        _validate_equal_settings(self.ranks.gather(self._get_shared_settings()))
        self.ranks.broadcast_tensors(self._get_trained_tensors())
        set_gloo_batch_scheduling()
        return result

    def _init_callback(self, callback: Any, progress_bar: bool = False) -> callbacks.BaseCallback:
        if self.ranks.size == 1:
            return super()._init_callback(callback, progress_bar)
        if not isinstance(callback, list | callbacks.BaseCallback):
            callback = callbacks.ConvertCallback(callback)
        children = [_GlobalTimestepCounter(), *(callback if isinstance(callback, list) else [callback])]
        if progress_bar:
            children.append(_GlobalProgressBar())
        combined = callbacks.CallbackList(children)
        return super()._init_callback(_disable_rank_zero_callbacks(combined) if self.ranks.rank > 0 else combined)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "fabric", "ranks", "update_group", "_shared_statistics"]

    def _get_shared_settings(self) -> dict[str, Any]:
        return {
            "agent class": type(self).__name__,
            "parameter shapes": [tuple(tensor.shape) for tensor in self._get_trained_tensors()],
            "learning_rate": self.lr_schedule(1.0),
            "total_timesteps": sb3_compat.get_total_timesteps(self),
            "n_updates": sb3_compat.get_update_count(self),
            **{name: getattr(self, name, None) for name in _SHARED_SETTING_NAMES},
        }

    def _get_trained_tensors(self) -> list[Tensor]:
        return [*self.policy.state_dict().values(), *sb3_compat.get_extra_tensors(self)]


class _GlobalTimestepCounter(callbacks.BaseCallback):
    """Adds the other ranks' timesteps to `num_timesteps` before any other callback or schedule reads it."""

    model: DistributedMixin

    def _on_step(self) -> bool:
        self.model.num_timesteps += (self.model.ranks.size - 1) * self.model.n_envs
        return True


class _GlobalProgressBar(callbacks.ProgressBarCallback):
    model: DistributedMixin

    def _on_step(self) -> bool:
        self.pbar.update(self.model.ranks.size * self.model.n_envs)
        return True


def _disable_rank_zero_callbacks(callback: Any) -> Any:
    """Return `callback` with a no-op in place of each callback that writes files or to the terminal."""
    writer_classes = (callbacks.EvalCallback, callbacks.CheckpointCallback, callbacks.ProgressBarCallback)
    if getattr(callback, "rank_zero_only", isinstance(callback, writer_classes)):
        return callbacks.ConvertCallback(None)
    if isinstance(callback, callbacks.CallbackList):
        callback = copy.copy(callback)
        callback.callbacks = [_disable_rank_zero_callbacks(child) for child in callback.callbacks]
    elif isinstance(callback, callbacks.EventCallback):
        callback.callback = _disable_rank_zero_callbacks(callback.callback)
    return callback


def _validate_equal_settings(settings_by_rank: list[dict[str, Any]]) -> None:
    for rank, settings in enumerate(settings_by_rank):
        for name, expected in settings_by_rank[0].items():
            if settings[name] != expected:
                raise ValueError(
                    f"All ranks require the same settings, but they differ in {name}: "
                    f"{expected!s:.200} on rank 0 and {settings[name]!s:.200} on rank {rank}."
                )
