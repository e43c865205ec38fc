"""A failure after an upgrade means that SB3 changed a private name: update rl_ext/sb3_compat.py."""

import ast
import inspect
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from lightning_adv.rl_ext import sb3_compat
from tests.rl_ext.helpers import IMAGE, STOCK_CLASSES, RandomEnv, create_agent, create_normalized_env

CALLBACK_HOOKS = {"_on_step", "_on_training_start", "_on_training_end"}
AGENT_HOOKS = ["_setup_model", "_setup_learn", "_init_callback", "_sample_action", "_excluded_save_params"]


def find_private_names(files):
    """Return the private attributes, methods and strings in `files`. Strings can be arguments of getattr."""
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    names = {getattr(node, "attr", None) for node in nodes}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names |= {getattr(item, "name", None) for node in nodes if isinstance(node, ast.ClassDef) for item in node.body}
    return {name for name in names if name and name[0] == "_" and name[1:2].isalpha()}


def test_private_sb3_names_occur_only_in_compat_module():
    sb3_names = find_private_names(
        f for p in (stable_baselines3, sb3_contrib) for f in Path(p.__file__).parent.rglob("*.py")
    )
    compat_path = Path(sb3_compat.__file__)
    assert {"_last_obs", "_n_updates"} <= find_private_names([compat_path]) & sb3_names
    other_names = find_private_names(file for file in compat_path.parent.rglob("*.py") if file != compat_path)
    assert other_names & sb3_names <= CALLBACK_HOOKS | {"_replace", "_asdict", *AGENT_HOOKS}


@pytest.mark.parametrize("stock", STOCK_CLASSES.values())
def test_sb3_calls_each_overridden_hook(stock):
    calls = []

    def create_hook(name):
        return lambda self, *args, **kwargs: calls.append(name) or getattr(stock, name)(self, *args, **kwargs)

    hooks = [name for name in AGENT_HOOKS if hasattr(stock, name)]
    cls = type("Hooked", (stock,), {name: create_hook(name) for name in hooks})
    create_agent(cls).learn(1).save("agent")
    cls.load("agent")
    assert calls == [*hooks, "_setup_model"]
    assert [*inspect.signature(BaseAlgorithm._init_callback).parameters] == ["self", "callback", "progress_bar"]


def test_counters_and_learning_rate():
    agent = create_agent(PPO, learning_rate=lambda remaining: 0.001 * remaining, n_epochs=1)
    recorded = set()
    agent.learn(128, lambda *_: recorded.add(sb3_compat.get_progress_remaining(agent)) or True)
    assert recorded == {1, 0.75, 0.5, 0.25}
    sb3_compat.increment_update_count(agent)
    agent.learn(32, reset_num_timesteps=False)
    assert sb3_compat.get_update_count(agent) == agent.logger.name_to_value["train/n_updates"] == 6
    assert sb3_compat.get_total_timesteps(agent) == 160
    optimizer = torch.optim.SGD(agent.policy.parameters(), lr=1.0)
    sb3_compat.update_learning_rate(agent, optimizer)
    assert optimizer.param_groups[0]["lr"] == 0


def test_last_observations_and_reset_request():
    env = create_normalized_env()
    agent = create_agent(PPO, env).learn(32)
    np.testing.assert_array_equal(sb3_compat.get_last_observations(agent)[1], env.normalize_obs(env.get_original_obs()))
    assert sb3_compat.get_last_observations(agent)[0].min() >= 10
    assert sb3_compat.get_last_observations(create_agent(PPO).learn(32))[0] is None
    with mock.patch.object(env, "reset", wraps=env.reset) as reset:
        agent.learn(0, reset_num_timesteps=False)
        sb3_compat.request_env_reset(agent)
        agent.learn(0, reset_num_timesteps=False)
    assert reset.call_count == 1


def test_extra_tensors_env_wrapping_and_prediction():
    agent = create_agent(SAC)
    observations = np.eye(3, dtype=np.float32)
    assert [id(tensor) for tensor in sb3_compat.get_extra_tensors(agent)] == [id(agent.log_ent_coef)]
    assert sb3_compat.wrap_env(DummyVecEnv([lambda: RandomEnv(IMAGE)])).observation_space.shape == (1, 36, 36)
    action = sb3_compat.predict_deterministic(agent.policy, torch.from_numpy(observations))
    np.testing.assert_allclose(action.detach(), agent.predict(observations, deterministic=True)[0], atol=1e-6)
