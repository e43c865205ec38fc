"""Sends the logs of an SB3 agent to Weights & Biases, without TensorBoard."""

import inspect
import io
import warnings
from collections.abc import Mapping
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Figure, Image, KVWriter, Video
from torch import Tensor
lazy import PIL.Image
lazy import wandb

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.agents.base import SmoothAgentMixin
from lightning_adv.utils.imports import require_extra

_NON_HYPERPARAMETERS = {"env", "policy", "tensorboard_log"}


class WandbLogging(BaseCallback):
    """Logs what the agent's logger records against `global_step`, and its hyperparameters as the run's config.

    Observations and other data are uploaded only if your code records them: SB3's `Image`, `Video` and `Figure`
    become W&B media, and arrays become histograms.

    Args:
        run: The W&B run. The default is the active run, or else a new one. It stays open after training.
        **init: Arguments of `wandb.init` for a new run, such as `project`.
    """

    rank_zero_only = True

    def __init__(self, run: Any = None, **init: Any) -> None:
        super().__init__()
        with require_extra("wandb"):
            import wandb  # noqa: F401
        if run is not None and init:
            raise ValueError(f"The arguments {[*init]} are for a new run. Pass either them or run=.")
        self.run = run
        self._user_run = run
        self._init_kwargs = init

    def _on_training_start(self) -> None:
        if self._init_kwargs and wandb.run is not None and wandb.run is not self.run:
            warnings.warn(
                f"A W&B run is already active, so this agent logs to it and ignores {', '.join(self._init_kwargs)}. "
                "Call wandb.finish() first to start a new run.",
                stacklevel=2,
            )
        self.run = self._user_run or wandb.run or wandb.init(**self._init_kwargs)
        self.run.config.update(_get_config(self.model), allow_val_change=True)
        self.run.define_metric("*", step_metric="global_step")
        other_writers = [writer for writer in self.logger.output_formats if not isinstance(writer, _WandbWriter)]
        self.logger.output_formats = [*other_writers, _WandbWriter(self.run, self.model)]

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        # SB3 dumps its logs before each update, so the metrics of the last update are still pending.
        if self.logger.name_to_value:
            self.logger.dump(self.model.num_timesteps)


class _WandbWriter(KVWriter):
    """Writes during one `learn` call. It stays installed after training, since later callbacks may still log."""

    def __init__(self, run: Any, agent: BaseAlgorithm) -> None:
        self._run = run
        self._agent = agent
        self._start_time = agent.start_time

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self._agent.start_time != self._start_time:
            return
        row = {
            key: _to_wandb(value) for key, value in key_values.items() if "wandb" not in (key_excluded.get(key) or ())
        }
        self._run.log({key: value for key, value in row.items() if value is not None} | {"global_step": step})

    def close(self) -> None:
        pass


def _to_wandb(value: Any) -> Any:
    """Convert a value of SB3's logger, or return `None` if W&B has no type for it."""
    if isinstance(value, Number | np.generic | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        values = torch.as_tensor(value).detach().cpu().double()
        return values.item() if values.ndim == 0 else wandb.Histogram(values[values.isfinite()].tolist())
    if isinstance(value, Image):
        if isinstance(value.image, str):
            return wandb.Image(value.image)
        return wandb.Image(_to_frames(value.image, value.dataformats)[0])
    file = io.BytesIO()
    if isinstance(value, Figure):
        # wandb.Image fails on a matplotlib figure unless pyplot has been imported.
        value.figure.savefig(file, format="png")
        return wandb.Image(PIL.Image.open(file))
    if isinstance(value, Video):
        # Encoded here, since wandb.Video requires moviepy for an array.
        first, *others = _to_frames(value.frames, "NTCHW")
        first.save(file, "GIF", save_all=True, append_images=others, duration=1000 / value.fps, loop=0)
        file.seek(0)
        return wandb.Video(file, format="gif")
    return None


def _to_frames(pixels: Any, axes: str) -> list[Any]:
    """Return one Pillow image per index of the time axis T, with the batch axis N laid out side by side.

    As in TensorBoard, `pixels` is uint8 or in [0, 1], and `axes` names its dimensions, such as `"HWC"`.
    """
    pixels = torch.as_tensor(pixels).detach().cpu()
    if pixels.dtype != torch.uint8:
        pixels = (255 * pixels.float()).round().clamp(0, 255).byte()
    missing_axes = "".join(axis for axis in "THNWC" if axis not in axes)
    pixels = pixels[(None,) * len(missing_axes)].permute([(missing_axes + axes).index(axis) for axis in "THNWC"])
    return [PIL.Image.fromarray(frame.flatten(1, 2).squeeze(2).numpy()) for frame in pixels]


def _get_config(agent: BaseAlgorithm) -> dict[str, Any]:
    """Return SB3's and the regularizer's constructor arguments. Other attributes of `agent` may hold user data."""
    sb3_classes = [
        cls for cls in type(agent).__mro__ if cls.__module__.startswith(("stable_baselines3", "sb3_contrib"))
    ]
    names = {name for cls in sb3_classes for name in inspect.signature(cls).parameters} - _NON_HYPERPARAMETERS
    config = {name: _describe_value(value) for name, value in vars(agent).items() if name in names}
    if isinstance(agent, SmoothAgentMixin):
        for name, value in agent.smooth_settings().items():
            config[name] = "schedule" if callable(getattr(agent, name)) else value
        config["ranks"] = agent.ranks.size
    return config | {
        "algorithm": type(agent).__name__,
        "policy_class": agent.policy_class.__name__,
        "n_envs": agent.n_envs,
        "total_timesteps": sb3_compat.get_total_timesteps(agent),
    }


def _describe_value(value: Any) -> Any:
    """Return a hyperparameter as JSON values. Arrays and unknown objects are reduced to the name of their type."""
    if isinstance(value, Number | str | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, Enum | torch.device) or type(value).__module__ == "stable_baselines3.common.utils":
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
