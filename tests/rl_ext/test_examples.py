"""Runs the unmodified examples for a few updates, with short training of the adversaries."""

import runpy
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import PPO

from lightning_adv.rl_ext import RobustnessReport, SmoothTRPO, evaluation
from tests.rl_ext.helpers import flatten_weights, shorten_sarsa_fit

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    resolve_adversaries = evaluation._resolve_adversaries
    monkeypatch.setattr(evaluation, "_resolve_adversaries", lambda attacks, *_: resolve_adversaries(attacks, 64, 64))
    shorten_sarsa_fit(monkeypatch)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_script


# SB3's progress bar uses tqdm.rich, which warns that it is experimental.
pytestmark = pytest.mark.filterwarnings("ignore::tqdm.TqdmExperimentalWarning")


def test_existing_script_trains_with_both_classes(run_example):
    run_example("rl_existing_script.py", "--task=CartPole-v1", "--steps=1", "--episodes=8", "--out=.")
    stock, smooth = (PPO.load(f"{name}/agent.zip") for name in ("PPO", "SmoothPPO"))
    assert type(smooth.policy.features_extractor).__name__ == "Encoder"
    assert not torch.equal(flatten_weights(stock), flatten_weights(smooth))
    for name in ("PPO", "SmoothPPO"):
        report = RobustnessReport.load(f"{name}/report.json")
        assert (report.settings["agent"], report.settings["normalised"]) == (name, True)
        assert report.worst_return[0.2] < report.clean_return
    assert Path("curves.png").stat().st_size > 1000


def test_mujoco_example_saves_agent_with_statistics_and_report(run_example):
    run_example("rl_mujoco.py", "--task=CartPole-v1", "--steps=1", "--episodes=2", "--out=out")
    assert SmoothTRPO.load("out/agent.zip").smooth_statistics["observations"][0]["count"] > 2048
    assert list(RobustnessReport.load("out/report.json").worst_return) == [0.05, 0.1, 0.2]
    assert Path("out/curves.png").stat().st_size > 1000


def test_pendulum_example_compares_both_agents(run_example, capsys, monkeypatch):
    monkeypatch.setattr(gym.spec("Pendulum-v1"), "max_episode_steps", 10)
    assert run_example("rl_pendulum.py", "--steps=80")["agent"].smooth_searches > 0
    assert capsys.readouterr().out.count("DDPG: clean return") == 2
    assert Path("pendulum.png").stat().st_size > 1000
