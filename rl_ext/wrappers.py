"""Observation noise as a Gymnasium wrapper."""

from typing import Any

import gymnasium as gym
import numpy as np

from lightning_adv.rl_ext.observations import ObservationLayout, Radius

_NOISE_STREAM_ID = 0x0B5
"""Separates the noise from the environment's own generator, which has the same seed."""


class ObservationNoise(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Adds uniform noise to the continuous parts of each observation, within the bounds of the space.

    The seed passed to `reset` determines the noise. The environment's own generator is not advanced.

    Args:
        env: The environment to wrap.
        eps: The largest absolute noise in the environment's units, or a fraction of 255 for an image: a number, one
            per dimension, or a dict by key.
    """

    def __init__(self, env: gym.Env, eps: Radius) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, eps=eps)
        gym.ObservationWrapper.__init__(self, env)
        self._layout = ObservationLayout(env.observation_space)
        self._radii = self._layout.broadcast_radius(eps, "eps")
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, _NOISE_STREAM_ID])
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        if None in self._radii:
            return self._add_noise(None, observation)
        return {key: self._add_noise(key, value) if key in self._radii else value for key, value in observation.items()}

    def _add_noise(self, key: Any, value: np.ndarray) -> np.ndarray:
        box = self._layout.boxes[key]
        radius = self._radii[key]
        if np.issubdtype(box.dtype, np.integer):
            # 8 / 255 * 255 can round to just below 8.
            levels = (radius + 1e-6).astype(int)
            noise: np.ndarray = self._rng.integers(-levels, levels, endpoint=True)
        else:
            noise = self._rng.uniform(-radius, radius)
        # Some environments exceed their own bounds. Clipping such a value would change it by more than eps.
        return np.clip(value + noise, np.minimum(box.low, value), np.maximum(box.high, value)).astype(box.dtype)
