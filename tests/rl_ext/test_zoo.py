import sys
from pathlib import Path

import pytest

from lightning_adv.rl_ext import SmoothPPO, register_zoo_agents

# The Zoo emits deprecation warnings of Gymnasium and Optuna, and does not close its log files.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run_zoo(monkeypatch):
    zoo_train = pytest.importorskip("rl_zoo3.train")

    def run_train_command(*arguments):
        register_zoo_agents()
        common = ["--algo=smooth_ppo", "--env=CartPole-v1", "-n=64", "--eval-episodes=1", "--seed=0", "--device=cpu"]
        monkeypatch.setattr(sys, "argv", ["train", *common, *arguments])
        zoo_train.train()

    return run_train_command


def test_zoo_trains_with_stock_hyperparameters_and_linear_schedule(run_zoo):
    run_zoo("--eval-freq=-1", "--hyperparams", "smooth_eps:'lin_0.1'", "n_epochs:1")
    agent = SmoothPPO.load("logs/smooth_ppo/CartPole-v1_1/CartPole-v1.zip")
    assert (agent.n_envs, agent.n_steps, agent.gamma) == (8, 32, 0.98)
    assert [agent.smooth_eps(remaining) for remaining in (1, 0.25, 0)] == pytest.approx([0.1, 0.025, 0])
    assert agent.smooth_searches > 0


def test_zoo_tunes_with_stock_search_space(run_zoo, monkeypatch):
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    register_zoo_agents()
    for table in (HYPERPARAMS_SAMPLER, HYPERPARAMS_CONVERTER):
        assert table["smooth_trpo"] is table["trpo"]
    sample = HYPERPARAMS_SAMPLER["smooth_ppo"]
    short_rollout = {"n_steps": 8, "batch_size": 64, "n_epochs": 1}
    monkeypatch.setitem(HYPERPARAMS_SAMPLER, "smooth_ppo", lambda *args: sample(*args) | short_rollout)
    run_zoo("-optimize", "--n-trials=1", "--n-evaluations=1", "--no-optim-plots")
    (report,) = Path("logs/smooth_ppo").glob("report_*.csv")
    assert "COMPLETE" in report.read_text()
