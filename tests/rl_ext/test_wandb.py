import importlib
import sys
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.logger import Image, KVWriter, Logger, Video
from stable_baselines3.common.torch_layers import FlattenExtractor

from lightning_adv import rl_ext
from lightning_adv.rl_ext import RobustnessCallback, SmoothTRPO, WandbLogging
from tests.rl_ext.helpers import RandomEnv, create_agent
from tests.wandb_files import read_run


def test_wandb_receives_all_rows_config_and_curves(tmp_path, monkeypatch):
    monkeypatch.delattr("matplotlib.pyplot", raising=False)

    class RowRecorder(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            rows.append({**key_values, "global_step": step})

    rows = []
    agent = create_agent(SmoothTRPO, smooth_eps=0.1, smooth_coef=lambda remaining: 1.0)
    agent.set_logger(Logger(None, [RowRecorder()]))
    logging = WandbLogging(project="test", dir=tmp_path)
    robustness = RobustnessCallback(RandomEnv(), [0.1], attacks=["random"], n_episodes=1)
    agent.learn(32, callback=logging)
    agent.learn(32, callback=[logging, robustness], reset_num_timesteps=False)
    with pytest.warns(UserWarning, match="ignores name"):
        create_agent(SmoothTRPO, smooth_eps=0.1, smooth_coef=lambda remaining: 1.0).learn(
            0, callback=WandbLogging(name="second")
        )
    logging.run.finish()
    expected_rows = list(rows)
    agent.learn(32)

    run = read_run(tmp_path)
    for expected_row, actual_row in zip(expected_rows, run.history, strict=True):
        assert {key: actual_row[key] for key in expected_row if "curves" not in key} == pytest.approx(
            {key: value for key, value in expected_row.items() if "curves" not in key}
        )
    assert [row["train/n_updates"] for row in run.history if "smooth/actor_penalty" in row] == [1, 2]
    assert "rollout/ep_rew_mean" in run.history[0]
    assert run.history[-1]["robustness/worst_return_0.1"] == robustness.reports[0][1].worst_return[0.1]
    assert list(run.files.rglob("curves*.png"))
    expected = {"algorithm": "SmoothTRPO", "smooth_eps": 0.1, "smooth_coef": "schedule", "target_kl": 0.01}
    assert expected.items() <= run.config.items()
    assert any(metric.step_metric == "global_step" for metric in run.metrics)


def test_missing_extra_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    with pytest.raises(ImportError, match=r'sb3_contrib.*pip install "lightning-adv\[rl\]"'):
        importlib.reload(rl_ext)


def test_callbacks_raise_at_construction_without_their_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r'pip install "lightning-adv\[wandb\]"'):
        WandbLogging()
    with pytest.raises(ImportError, match=r'matplotlib.*pip install "lightning-adv\[rl\]"'):
        RobustnessCallback("Pendulum-v1")


def test_recorded_images_videos_and_histograms_are_uploaded(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    frames = torch.zeros(2, 3, 1, 4, 6)
    frames[:, 1] = 1

    def record_media(*_):
        agent.logger.record("image", Image(pixels.transpose(2, 0, 1) / 255, "CHW"))
        agent.logger.record("video", Video(frames, fps=10))
        agent.logger.record("histogram", torch.tensor([1.0, 2.0, 2.0, torch.nan]))
        agent.logger.record("excluded", Image(pixels, "HWC"), exclude="wandb")
        return True

    agent = create_agent(SmoothTRPO)
    callback = WandbLogging(project="test", dir=tmp_path)
    agent.learn(32, [callback, ConvertCallback(record_media)])
    callback.run.finish()
    run = read_run(tmp_path)
    (image_path,) = run.files.rglob("*.png")
    with PIL.Image.open(image_path) as image:
        np.testing.assert_array_equal(image, pixels)
    (video_path,) = run.files.rglob("*.gif")
    with PIL.Image.open(video_path) as video:
        assert (video.n_frames, video.size, video.info["duration"]) == (3, (12, 4), 100)
    assert sum(run.history[0]["histogram.values"]) == 3


def test_config_holds_hyperparameters_but_no_user_data():
    class CustomExtractor(FlattenExtractor):
        def __init__(self, space, reference):
            super().__init__(space)

    secret = np.array([271828])
    policy_kwargs = {"features_extractor_class": CustomExtractor, "features_extractor_kwargs": {"reference": secret}}
    agent = create_agent(SmoothTRPO, policy_kwargs=policy_kwargs)
    agent.demonstrations = secret
    run = mock.Mock()
    agent.learn(32, WandbLogging(run))
    config = run.config.update.call_args.args[0]
    assert config["policy_kwargs"]["features_extractor_class"] == "CustomExtractor"
    assert config["n_steps"] == 32
    assert "271828" not in str(run.mock_calls)
