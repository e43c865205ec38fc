"""Stores, restores, validates and synchronizes the `VecNormalize` statistics that an agent was trained with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from torch import Tensor

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.logging import logger

Statistics = dict[str, Any]
"""The settings and running moments of a `VecNormalize`, as JSON values."""

STOCK_AGENT_HINT = "A stock agent's zip holds none: use VecNormalize.load(path, env) with the file saved in training."
_SETTING_NAMES = ("norm_obs", "norm_obs_keys", "clip_obs", "epsilon")


def get_observation_moments(wrapper: VecNormalize | None) -> dict[Any, RunningMeanStd]:
    """Return the running moments of the normalized parts by key. A space that is not a Dict has the key `None`."""
    if wrapper is None or not wrapper.norm_obs:
        return {}
    return dict(wrapper.obs_rms) if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}


def is_untrained(wrapper: VecNormalize) -> bool:
    """Return whether `wrapper` normalizes observations but has seen at most one reset."""
    return any(moments.count < wrapper.num_envs + 1 for moments in get_observation_moments(wrapper).values())


def get_agent_statistics(agent: BaseAlgorithm) -> Statistics | None:
    """Return the statistics of the agent's environment, or else those that a smooth agent was saved with."""
    wrapper = agent.get_vec_normalize_env()
    if wrapper is None or not wrapper.norm_obs or (is_untrained(wrapper) and agent.num_timesteps > 0):
        return getattr(agent, "smooth_statistics", None)
    return _export_statistics(wrapper)


def restore_statistics(statistics: Statistics, wrapper: VecNormalize) -> None:
    """Copy `statistics` into a wrapper that normalizes the same parts."""
    moments_by_key = get_observation_moments(wrapper)
    stored_by_key = {part["key"]: part for part in statistics["observations"]}
    if set(moments_by_key) != set(stored_by_key):
        raise ValueError(
            f"This VecNormalize normalizes the keys {[*moments_by_key]}, but the agent's normalized "
            f"{[*stored_by_key]}. Create it with norm_obs=True and norm_obs_keys={statistics['norm_obs_keys']}."
        )
    wrapper.clip_obs = statistics["clip_obs"]
    wrapper.epsilon = statistics["epsilon"]
    pairs = [(moments, stored_by_key[key]) for key, moments in moments_by_key.items()]
    for moments, stored in [*pairs, (wrapper.ret_rms, statistics["returns"])]:
        _set_moments(moments, stored["mean"], stored["var"], stored["count"])


def create_frozen_wrapper(statistics: Statistics, env: VecEnv) -> VecNormalize:
    """Wrap `env` in a `VecNormalize` that has `statistics`, never updates them and returns raw rewards."""
    wrapper = VecNormalize(env, training=False, norm_reward=False, **{key: statistics[key] for key in _SETTING_NAMES})
    restore_statistics(statistics, wrapper)
    return wrapper


def validate_statistics(agent: BaseAlgorithm, env: VecEnv) -> None:
    """Raise a `ValueError` unless `env` normalizes observations as the agent's training environment did."""
    wrapper = unwrap_vec_normalize(env)
    expected = get_agent_statistics(agent)
    actual = _export_statistics(wrapper) if wrapper is not None and wrapper.norm_obs else None
    if expected is not None:
        if actual is None or any(actual[key] != expected[key] for key in ("observations", "clip_obs")):
            raise ValueError(
                f"The agent was trained under VecNormalize, but env has {'different' if actual else 'no'} "
                "normalization statistics. Pass with_statistics(agent, unnormalized_env)."
            )
        return
    was_normalized = _infer_normalization(agent)
    if (actual is None and was_normalized) or (wrapper is not None and is_untrained(wrapper)):
        raise ValueError(f"env lacks the normalization statistics that the agent was trained with. {STOCK_AGENT_HINT}")
    if actual is not None and was_normalized is False:
        raise ValueError("The agent runs without VecNormalize statistics, but env has some. Pass an unnormalized env.")
    if wrapper is None and was_normalized is None and _was_trained_under_vec_normalize(agent):
        # Logged and not raised as a Python warning, since the call is correct for norm_obs=False.
        logger.warning(
            "The agent was trained under VecNormalize, and its zip does not show whether norm_obs was set. It is "
            "evaluated on raw observations, which is correct only for norm_obs=False. To rule out an error, pass "
            "VecNormalize.load(path, env) with the file saved in training."
        )


class SharedStatistics:
    """Starts each rank's `VecNormalize` from that of rank 0, then merges the samples added since the last merge.

    Merging the full statistics would count their common history once per rank.
    """

    def __init__(self, wrapper: VecNormalize | None, group: RankGroup) -> None:
        self._local: dict[Any, RunningMeanStd] = {}
        if wrapper is not None:
            self._local = {**get_observation_moments(wrapper), ("returns",): wrapper.ret_rms}
        gathered = group.gather({key: moments.copy() for key, moments in self._local.items()})
        if any(list(moments) != list(gathered[0]) for moments in gathered):
            raise ValueError("All ranks require the same VecNormalize, or none, but they normalize different keys.")
        self._merged = list(gathered[0].values())
        self._overwrite_local()

    def compute_increments(self) -> list[Tensor]:
        """Return, for each statistic, the new samples' count, sum and sum of squares about the merged mean."""
        increments = []
        for old, new in zip(self._merged, self._local.values(), strict=True):
            shift = new.mean - old.mean
            sum_of_squares = new.count * (new.var + shift**2) - old.count * old.var
            increments += [new.count - old.count, new.count * shift, sum_of_squares]
        return [torch.tensor(increment, dtype=torch.float64) for increment in increments]

    def merge_increments(self, totals: Sequence[Tensor]) -> None:
        """Add `totals`, the sum over ranks of `compute_increments`."""
        for index, old in enumerate(self._merged):
            added_count, sums, sum_of_squares = (total.numpy() for total in totals[3 * index : 3 * index + 3])
            if added_count > 0:
                count = old.count + float(added_count)
                shift = sums / count
                variance = np.maximum((old.count * old.var + sum_of_squares) / count - shift**2, 0)
                _set_moments(old, old.mean + shift, variance, count)
        self._overwrite_local()

    def _overwrite_local(self) -> None:
        for moments, merged in zip(self._local.values(), self._merged, strict=True):
            _set_moments(moments, merged.mean, merged.var, merged.count)


def _set_moments(moments: RunningMeanStd, mean: Any, variance: Any, count: float) -> None:
    moments.mean = np.array(mean)
    moments.var = np.array(variance)
    moments.count = count


def _export_statistics(wrapper: VecNormalize) -> Statistics:
    def export(moments: RunningMeanStd) -> dict[str, Any]:
        return {"mean": moments.mean.tolist(), "var": moments.var.tolist(), "count": float(moments.count)}

    return {
        **{key: getattr(wrapper, key) for key in _SETTING_NAMES},
        "observations": [{"key": key, **export(moments)} for key, moments in get_observation_moments(wrapper).items()],
        "returns": export(wrapper.ret_rms),
    }


def _was_trained_under_vec_normalize(agent: BaseAlgorithm) -> bool:
    return isinstance(agent, OnPolicyAlgorithm) and sb3_compat.get_last_observations(agent)[0] is not None


def _infer_normalization(agent: BaseAlgorithm) -> bool | None:
    """Return whether the agent's observations were normalized, or `None` if a stock zip leaves that open."""
    wrapper = agent.get_vec_normalize_env()
    if wrapper is not None:
        return wrapper.norm_obs
    if hasattr(agent, "smooth_format"):
        return False
    raw, received = sb3_compat.get_last_observations(agent)
    if raw is not None and received is not None:
        space: Any = agent.observation_space
        parts = [(space[key], raw[key], received[key]) for key in raw] if isinstance(raw, dict) else None
        # VecNormalize casts to float32, and its output often leaves the raw bounds.
        for part_space, raw_part, received_part in parts or [(space, raw, received)]:
            is_out_of_bounds = part_space.contains(raw_part[0]) and not part_space.contains(received_part[0])
            if raw_part.dtype != received_part.dtype or is_out_of_bounds:
                return True
    return False if agent.get_env() is not None and not _was_trained_under_vec_normalize(agent) else None
