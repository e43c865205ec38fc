"""Small environments and agents for the tests."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import DDPG, PPO, SAC, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from lightning_adv import PGD
from lightning_adv.rl_ext import SmoothDDPG, SmoothPPO, SmoothSAC, SmoothTD3, SmoothTRPO
from lightning_adv.rl_ext.adversaries import sarsa

STOCK_CLASSES = {SmoothTRPO: TRPO, SmoothPPO: PPO, SmoothDDPG: DDPG, SmoothTD3: TD3, SmoothSAC: SAC}
SMOOTH_CLASSES = list(STOCK_CLASSES)

VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict(
    {"position": VECTOR, "gear": spaces.Discrete(3), "count": spaces.Box(0, 9, (2,), np.int64), "camera": IMAGE}
)
TORQUES = spaces.Box(-1, 1, (2,))
DISCRETE_ACTIONS = [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]

SHORT_EVALUATION = {"n_episodes": 1, "maximizer": PGD(steps=1), "sarsa_steps": 8, "learned_steps": 8}
GAINS = (0.5, -0.25, 0.25)


class RandomEnv(gym.Env):
    """Episodes of 8 random observations. The reward is the sum of the action."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUES):
        self.observation_space = deepcopy(observation_space)
        self.action_space = deepcopy(action_space)
        self.total_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.episode_steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.episode_steps += 1
        self.total_steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.episode_steps == 8, {}


class ZeroEnv(RandomEnv):
    """The observation is always 0, so a linear policy's return under attack has a closed form."""

    def __init__(self, action_space=None):
        super().__init__(VECTOR, action_space or spaces.Box(-1, 1, (1,)))
        self.observation_space.sample = lambda: np.zeros(3, np.float32)


class LinearExtractor(BaseFeaturesExtractor):
    def __init__(self, space, stochastic=False):
        super().__init__(space, 4)
        extra_layers = [nn.BatchNorm1d(4), nn.Dropout(0.5)] if stochastic else []
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 4), nn.Tanh(), *extra_layers)

    def forward(self, observations):
        return self.layers(observations)


def create_offset_env(n_envs=1):
    return DummyVecEnv([lambda: RandomEnv(spaces.Box(10, 30, (3,)))] * n_envs)


def create_normalized_env(**settings):
    return VecNormalize(create_offset_env(), **settings)


def create_agent(cls, env=None, policy=None, policy_kwargs=None, **settings):
    """Return a small agent that has made its first update after 32 steps."""
    env = RandomEnv() if env is None else env
    defaults = {"seed": 0, "device": "cpu"}
    if issubclass(cls, TRPO):
        defaults |= {"n_steps": 32, "batch_size": 16, "n_critic_updates": 1, "cg_max_steps": 5}
    elif issubclass(cls, PPO | MaskablePPO | RecurrentPPO):
        defaults |= {"n_steps": 32, "batch_size": 16, "n_epochs": 2}
    elif issubclass(cls, OffPolicyAlgorithm):
        defaults |= {"learning_starts": 24, "batch_size": 16, "buffer_size": 500}
    if policy is None and isinstance(env.observation_space, spaces.Dict):
        policy = "MultiInputPolicy"
    elif policy is None:
        policy = "CnnPolicy" if env.observation_space == IMAGE else "MlpPolicy"
    return cls(policy, env, policy_kwargs={"net_arch": [8], **(policy_kwargs or {})}, **defaults | settings)


def create_linear_agent(gains=GAINS):
    """Return a PPO agent for `ZeroEnv` whose action and value are both `gains @ observation`."""
    agent = create_agent(PPO, ZeroEnv(), policy_kwargs={"net_arch": []})
    agent.policy.action_net.weight.data = torch.tensor([gains])
    agent.policy.value_net.weight.data = torch.tensor([gains])
    return agent


def flatten_weights(agent):
    return torch.cat([value.flatten().float() for value in agent.policy.state_dict().values()])


def shorten_sarsa_fit(monkeypatch, epoch_count=1, updates_per_epoch=2):
    monkeypatch.setattr(sarsa, "_EPOCH_COUNT", epoch_count)
    monkeypatch.setattr(sarsa, "_UPDATES_PER_EPOCH", updates_per_epoch)
