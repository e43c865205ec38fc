import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from lightning_adv.rl_ext import SmoothPPO, evaluate_robustness, with_statistics
from tests.rl_ext.helpers import create_agent, create_offset_env

STACKS = {
    "normalize": VecNormalize,
    "stack": lambda env: VecFrameStack(env, 3),
    "normalize_then_stack": lambda env: VecFrameStack(VecNormalize(env), 3),
    "stack_then_normalize": lambda env: VecNormalize(VecFrameStack(env, 3)),
}


@pytest.mark.parametrize("stack", STACKS)
def test_env_id_receives_training_wrappers(stack):
    env = STACKS[stack](make_vec_env("CartPole-v1", 2))
    agent = create_agent(SmoothPPO, env).learn(64)
    agent.save("agent")
    settings = {"eps": 0.1, "attacks": "random", "n_episodes": 2}
    expected = evaluate_robustness(agent, env, **settings)
    for evaluated in (agent, SmoothPPO.load("agent")):
        assert evaluate_robustness(evaluated, "CartPole-v1", **settings) == expected


def test_with_statistics_adds_only_missing_wrappers():
    agent = create_agent(PPO, STACKS["stack_then_normalize"](create_offset_env())).learn(32)
    envs = [with_statistics(agent, env) for env in (create_offset_env(), VecFrameStack(create_offset_env(), 3))]
    for env in envs:
        env.seed(0)
    np.testing.assert_array_equal(envs[0].reset(), envs[1].reset())


def test_wrong_wrapper_order_names_training_order():
    env = STACKS["normalize_then_stack"](create_offset_env())
    agent = create_agent(PPO, env).learn(32)
    order = r"VecFrameStack\(VecNormalize\(env\), n_stack=3\)"
    with pytest.raises(ValueError, match=order):
        with_statistics(agent, VecFrameStack(create_offset_env(), 3))
    with pytest.raises(ValueError, match=order):
        evaluate_robustness(agent, env.venv)


def test_wrapper_that_cannot_be_rebuilt_warns():
    agent = create_agent(PPO, make_vec_env("CartPole-v1", wrapper_class=gym.wrappers.NormalizeReward))
    with pytest.warns(UserWarning, match="trained with NormalizeReward"):
        evaluate_robustness(agent, "CartPole-v1", 0, attacks="random", n_episodes=1)
