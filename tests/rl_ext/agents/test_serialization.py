import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import fsspec
import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from lightning_adv import PGD
from lightning_adv.rl_ext import SmoothActorCriticPolicy, SmoothDDPG, SmoothPPO, SmoothTRPO, jeffreys, with_statistics
from tests.rl_ext.helpers import (
    SMOOTH_CLASSES,
    STOCK_CLASSES,
    RandomEnv,
    create_agent,
    create_normalized_env,
    flatten_weights,
)

STORED = Path(__file__).parents[2] / "stored"
"""Files written by earlier releases. Never regenerate them."""

STOCK_SCRIPT = """
import json, sys, warnings
import numpy as np, sb3_contrib, stable_baselines3
sys.modules["lightning_adv"] = None
warnings.simplefilter("error")
classes = {name: getattr(sb3_contrib if name == "TRPO" else stable_baselines3, name) for name in sys.argv[1:]}
observations = np.eye(3, dtype=np.float32)
actions = {name: cls.load(name).predict(observations, deterministic=True)[0].tolist() for name, cls in classes.items()}
print(json.dumps(actions))
"""


def test_stock_sb3_loads_zip_without_this_package():
    expected = {}
    attack = PGD(steps=1)
    for cls, stock in STOCK_CLASSES.items():
        schedule = lambda remaining: attack.steps * (1 - remaining)  # noqa: E731
        agent = create_agent(
            cls, create_normalized_env(), smooth_eps=torch.ones(3), smooth_coef=schedule, smooth_attack=attack
        ).learn(32)
        agent.save(stock.__name__)
        expected[stock.__name__] = agent.predict(np.eye(3, dtype=np.float32), deterministic=True)[0].tolist()
    process = subprocess.run([sys.executable, "-c", STOCK_SCRIPT, *expected], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == expected


@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_eval_callback_best_model_resumes(cls):
    best = EvalCallback(Monitor(RandomEnv()), n_eval_episodes=1, eval_freq=40, best_model_save_path=".", verbose=0)
    settings = {"smooth_eps": np.array([0.1, 0.2, 0.3]), "smooth_attack": PGD(steps=3), "smooth_ramp": (0, 1)}
    first = create_agent(cls, smooth_coef=lambda remaining: 2 - remaining, **settings).learn(40, callback=best)
    agent = cls.load("best_model", env=RandomEnv())
    assert type(agent.policy) is type(first.policy) is cls.policy_aliases["MlpPolicy"]
    assert agent.smooth_settings() == first.smooth_settings()
    assert agent.smooth_coef(0.25) == 1.75
    searches = agent.smooth_searches
    before = flatten_weights(agent)
    assert agent.learn(32, reset_num_timesteps=False).smooth_searches > searches > 0
    assert not torch.equal(flatten_weights(agent), before)


def test_smooth_entries_are_versioned_json():
    create_agent(SmoothDDPG, create_normalized_env(), smooth_eps=lambda remaining: np.full(3, remaining)).learn(
        32
    ).save("agent")
    data = json.loads(zipfile.ZipFile("agent.zip").read("data"))
    assert data["smooth_format"] == 3
    assert ":serialized:" not in json.dumps({key: value for key, value in data.items() if key.startswith("smooth")})
    with pytest.raises(ValueError, match="later release"):
        SmoothDDPG.load("agent", smooth_format=4)


def test_stock_zip_resumes_as_smooth_agent():
    create_agent(TRPO).learn(32).save("agent")
    agent = SmoothTRPO.load("agent", env=RandomEnv(), smooth_coef=2.0).learn(32)
    assert agent.logger.name_to_value["smooth/actor_weight"] == 2


def test_policy_saves_and_loads():
    policy = create_agent(SmoothTRPO).policy
    policy.save("policy.pt")
    observations = torch.randn(4, 3)
    assert torch.equal(
        SmoothActorCriticPolicy.load("policy.pt").action_output(observations).loc,
        policy.action_output(observations).loc,
    )


def test_statistics_are_stored_in_zip():
    env = create_normalized_env(clip_obs=1.5)
    raw = np.array([[11.0, 20.0, 29.9]])
    create_agent(SmoothTRPO, env).learn(32).save("agent")
    resumed = SmoothTRPO.load("agent", env=create_normalized_env()).get_env()
    restored = with_statistics(SmoothTRPO.load("agent"), env.venv)
    for wrapper in (resumed, restored):
        np.testing.assert_array_equal(wrapper.normalize_obs(raw), env.normalize_obs(raw))
        assert wrapper.ret_rms.var == env.ret_rms.var
    assert resumed.training
    assert not restored.training
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        SmoothTRPO.load("agent", env=env.venv).learn(32)


def test_failed_save_keeps_previous_file():
    agent = create_agent(SmoothTRPO)
    agent.save("agent")
    before = Path("agent.zip").read_bytes()
    with mock.patch("torch.save", side_effect=OSError("No space remaining")), pytest.raises(OSError, match="No space"):
        agent.learn(32).save("agent")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"agent.zip": before}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_save_path_matches_sb3():
    actual = []
    for cls in (TRPO, SmoothTRPO):
        agent = create_agent(cls)
        root = Path(cls.__name__)
        (root / "directory.1").mkdir(parents=True)
        (root / "link.zip").symlink_to("target.zip")
        for name in ("plain", "other.suffix", "new/parents/agent.zip", "directory.1", "link"):
            agent.save(root / name)
        actual.append({(path.relative_to(root), path.lstat().st_mode) for path in root.rglob("*")})
    assert actual[0] == actual[1]
    file = io.BytesIO()
    agent.save(file)
    assert torch.equal(flatten_weights(SmoothTRPO.load(file)), flatten_weights(agent))


def test_format_1_trpo_loads_and_resumes():
    agent = SmoothTRPO.load(STORED / "smooth-trpo-0.1.zip", env=create_normalized_env())
    actions, _ = agent.predict(np.eye(3, dtype=np.float32), deterministic=True)
    np.testing.assert_allclose(actions, [[0.192695, -0.039385], [0.306874, -0.035754], [0.281299, 0.04]], atol=1e-5)
    assert flatten_weights(agent).abs().sum().item() == pytest.approx(22.66272)
    assert (agent.smooth_eps(0.5), agent.smooth_attack, agent.smooth_searches) == (0.2, PGD(steps=3), 2)
    np.testing.assert_allclose(agent.get_env().obs_rms.var, [37.1377852, 31.00481627, 41.75351617])
    assert {int(state["step"]) for state in agent.policy.optimizer.state.values()} == {4}
    agent._current_progress_remaining = 1.0
    assert agent.smooth_weight(0.4, None) == pytest.approx(0.04)
    agent.learn(32, reset_num_timesteps=False)
    assert (agent.num_timesteps, agent._n_updates, agent.smooth_searches) == (96, 3, 3)


def test_format_1_ddpg_loads_and_resumes():
    agent = SmoothDDPG.load(STORED / "smooth-ddpg-0.1.zip", env=RandomEnv())
    actions, _ = agent.predict(np.eye(3, dtype=np.float32), deterministic=True)
    np.testing.assert_allclose(actions, [[-0.21805, 0.265341], [-0.475139, 0.158574], [-0.222697, 0.187825]], atol=1e-5)
    assert flatten_weights(agent).abs().sum().item() == pytest.approx(48.39673)
    assert (agent.smooth_critic_coef, agent.smooth_every, agent.smooth_searches) == (0.5, 2, 40)
    agent._current_progress_remaining = 1.0
    assert agent.smooth_weight(0.4, None) == pytest.approx(0.031301537)
    assert agent.learn(4, reset_num_timesteps=False).smooth_searches == 44
    assert SmoothDDPG.load(STORED / "smooth-ddpg-0.1.zip", smooth_floor=2).smooth_floor == 2


def test_format_2_ppo_keeps_floor_and_ramp():
    agent = SmoothPPO.load(STORED / "smooth-ppo-format-2.zip", env=create_normalized_env())
    actions, _ = agent.predict(np.eye(3, dtype=np.float32), deterministic=True)
    np.testing.assert_allclose(actions, [[0.002239, 0.000452], [0.007151, 0.006968], [-0.006109, 0.00045]], atol=1e-5)
    agent._current_progress_remaining = 0.25
    assert agent.smooth_weight(0.4, None) == pytest.approx(0.25)
    assert agent.learn(32, reset_num_timesteps=False).smooth_searches == 8


def test_foreign_bytecode_requires_custom_objects():
    class Features(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = torch.nn.Linear(3, 4)

        def forward(self, x):
            return self.layer(x)

    path = STORED / "smooth-ddpg-python-3.11.zip"
    for source in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(ValueError, match=r"Python 3\.11.*: policy_kwargs .*'n_critics': 1.*, learning_rate\.$"):
            SmoothDDPG.load(source)
    policy_kwargs = {"features_extractor_class": Features, "net_arch": [8], "n_critics": 1}
    code = {"learning_rate": lambda remaining: 1e-3 * remaining, "policy_kwargs": policy_kwargs}
    agent = SmoothDDPG.load(path, gymnasium.make("Pendulum-v1"), custom_objects=code)
    actions, _ = agent.predict(np.eye(3, dtype=np.float32), deterministic=True)
    np.testing.assert_allclose(actions, [[0.025993], [-0.146028], [0.063541]], atol=1e-5)
    assert {int(state["step"]) for state in agent.critic.optimizer.state.values()} == {8}
    assert agent.learn(4, reset_num_timesteps=False).num_timesteps == 20


def test_format_2_ddpg_keeps_its_settings_and_weights():
    path = STORED / "smooth-ddpg-0.3.zip"
    agent = SmoothDDPG.load(path, env=gymnasium.make("Pendulum-v1"))
    with zipfile.ZipFile(path) as archive:
        stored_entries = json.loads(archive.read("data"))
        stored_weights = torch.load(io.BytesIO(archive.read("policy.pth")))
    torch.testing.assert_close(agent.policy.state_dict(), stored_weights, rtol=0, atol=0)
    settings = agent.smooth_settings()
    assert (settings.pop("worst_case_fraction"), settings.pop("smooth_perturb_goal")) == (0, True)
    assert settings == {name: stored_entries[name] for name in settings}
    # Its ramp was complete, so every fourth of the 8 updates is penalized, and no worst-case search runs.
    agent.learning_starts = 0
    assert agent.learn(8).smooth_searches == 25 + 2
    agent.save("agent")
    assert SmoothDDPG.load("agent").smooth_settings() == agent.smooth_settings()


def test_names_that_pickled_policy_classes_refer_to_keep_their_modules():
    assert {cls.__module__ for cls in SmoothActorCriticPolicy.__mro__[:2]} == {"lightning_adv.rl_ext.policies"}
    assert jeffreys.__module__ == "lightning_adv.rl_ext.divergences"


def test_fsspec_url_round_trip(tmp_path):
    agent = create_agent(SmoothPPO)
    url = f"memory://{tmp_path.name}/agent"
    agent.save(url)
    assert fsspec.filesystem("memory").isfile(f"{url}.zip")
    assert torch.equal(flatten_weights(SmoothPPO.load(url)), flatten_weights(agent))
    assert not list(tmp_path.iterdir())


def test_truncated_or_corrupt_zip_names_cause():
    content = (STORED / "smooth-ddpg-0.3.zip").read_bytes()
    index = content.index(b"policy.pth") + 200
    for damaged in (b"", content[: len(content) // 2], content[:index] + b"corrupt" + content[index + 7 :]):
        Path("agent.zip").write_bytes(damaged)
        with pytest.raises(ValueError, match="agent is truncated, corrupt"):
            SmoothDDPG.load("agent")


@pytest.mark.parametrize(
    ("member", "content", "message"),
    [
        ("data", "[" * 10**6, "nested too deeply"),
        ("data", "[]", "not a JSON object"),
        ("other", "", "'data' is missing"),
    ],
    ids=["nested", "list", "missing"],
)
def test_invalid_data_member_names_cause(member, content, message):
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.writestr(member, content)
    with pytest.raises(ValueError, match=message):
        SmoothDDPG.load("agent.zip")
