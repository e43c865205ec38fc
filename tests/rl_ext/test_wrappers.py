import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lightning_adv.rl_ext import ObservationNoise
from tests.rl_ext.helpers import MIXED, RandomEnv


def test_noise_spans_radius_and_skips_discrete_parts():
    clean = RandomEnv(MIXED)
    noisy = ObservationNoise(RandomEnv(MIXED), {"position": [0.1, 0, 0.3], "camera": "8/255"})
    pairs = [(clean.reset(seed=1)[0], noisy.reset(seed=1)[0])]
    pairs += [(clean.step(0)[0], noisy.step(0)[0]) for _ in range(100)]
    max_change = {key: np.max([abs(b[key] - np.float64(a[key])) for a, b in pairs], axis=0) for key in MIXED}
    np.testing.assert_allclose(max_change["position"], [0.095, 0, 0.285], rtol=0.053)
    assert max_change["camera"].max() == 8
    assert not max_change["gear"].any()
    assert not max_change["count"].any()
    assert all(MIXED.contains(observation) for _, observation in pairs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_noise_passes_env_checker_and_depends_on_seed():
    env = ObservationNoise(gym.make("Pendulum-v1"), 0.1)
    check_env(env, skip_render_check=True)
    assert (env.reset(seed=0)[0] == env.reset(seed=0)[0]).all()
    assert (env.reset(seed=0)[0] != env.unwrapped.reset(seed=0)[0]).all()
