"""The benchmark's vectorized tasks must equal Gymnasium's."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.rl.batched_envs import create_env
from benchmarks.rl.grid import RADII


@pytest.mark.parametrize("task", RADII)
def test_batched_env_matches_gymnasium(task):
    if task != "Pendulum-v1":
        pytest.importorskip("gymnasium.envs.mujoco", exc_type=gym.error.DependencyNotInstalled)
    batched = create_env(task, 2)
    reference = DummyVecEnv([lambda: gym.make(task)] * 2)
    for env in (batched, reference):
        env.seed(0)
    np.testing.assert_array_equal(batched.reset(), reference.reset())
    # NumPy's vectorized sine can round differently from its scalar one.
    tolerance = 1e-4 if task == "Pendulum-v1" else 0
    done_count = 0
    for actions in np.random.default_rng(0).uniform(-1, 1, (1010, 2, *batched.action_space.shape)).astype(np.float32):
        *actual, infos = batched.step(actions)
        *expected, expected_infos = reference.step(actions)
        assert np.abs(np.column_stack(actual) - np.column_stack(expected)).max() <= tolerance
        for i in np.flatnonzero(actual[2]):
            done_count += 1
            for key in ("terminal_observation", "TimeLimit.truncated"):
                np.testing.assert_allclose(infos[i][key], expected_infos[i][key], rtol=0, atol=tolerance)
        if done_count >= 4:
            break
    assert done_count >= 2
