"""Forked processes over gloo. No launcher terminates the others when one fails, as on a bare cluster."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.strategies import ModelParallelStrategy
from stable_baselines3 import A2C
from stable_baselines3.common import callbacks
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from lightning_adv.rl_ext import (
    RobustnessCallback,
    SmoothAgentMixin,
    SmoothDDPG,
    SmoothOnPolicyMixin,
    SmoothPPO,
    SmoothSAC,
    SmoothTD3,
    SmoothTRPO,
    WandbLogging,
    evaluate_robustness,
    with_statistics,
)
from tests.rl_ext.helpers import (
    SMOOTH_CLASSES,
    STOCK_CLASSES,
    LinearExtractor,
    RandomEnv,
    create_agent,
    create_offset_env,
    flatten_weights,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires fork and the network interface lo")

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
TIMEOUT_SECONDS = 180


class SmoothA2C(SmoothOnPolicyMixin, A2C):
    pass


def run_ranks(function, size=2):
    """Run `function(fabric)` on each rank, and return the exit codes. That of a rank that times out is `None`."""
    port = str(find_free_network_port())

    def main(rank):
        os.environ.update(LOOPBACK, MASTER_PORT=port, LOCAL_RANK=str(rank))
        function(Fabric(accelerator="cpu", devices=size, strategy="ddp"))

    processes = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def all_gather(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def assert_equal_on_all_ranks(agent):
    first, *others = all_gather(flatten_weights(agent))
    assert all(torch.equal(first, other) for other in others)


def fix_corner(cls):
    """Return a subclass of `cls` whose searches signal_number in the same corner for any random start."""

    def maximize(self, objective, observations, radius):
        return cls._maximize(self, lambda observations: observations.sum(1), observations, radius)

    return type("FixedCorner", (cls,), {"_maximize": maximize})


def compare_with_single_process(fabric, cls, reference=None, **settings):
    """Compare one distributed update with a single-process one on all ranks' data. SGD exposes a scaled gradient."""
    size = fabric.world_size
    reference = reference or fix_corner(cls)
    settings |= {"learning_rate": 0.05, "policy_kwargs": {"optimizer_class": torch.optim.SGD}}
    on_policy = cls in (SmoothTRPO, SmoothPPO, SmoothA2C)
    rows = {"n_steps": 16} if on_policy else {"learning_starts": 10**6}
    batches = ({}, {}) if cls is SmoothA2C else ({"batch_size": 16}, {"batch_size": 16 * size})
    distributed = create_agent(fix_corner(cls), fabric=fabric, **rows, **batches[0], **settings)
    if not issubclass(reference, SmoothAgentMixin):
        del settings["smooth_coef"]
    single = create_agent(
        reference, DummyVecEnv([RandomEnv] * size), policy="MlpPolicy", **rows, **batches[1], **settings
    )
    with mock.patch.object(distributed, "train"):
        distributed.learn(16 * size)
    single.learn(0)._total_timesteps = distributed._total_timesteps
    single._current_progress_remaining = distributed._current_progress_remaining
    if on_policy:
        distributed.policy.action_net.weight.data *= 50
        distributed.rollout_buffer.advantages += fabric.global_rank
        data = distributed.rollout_buffer
        data.log_probs[:, 0] = distributed.policy.evaluate_actions(
            torch.tensor(data.observations[:, 0]), torch.tensor(data.actions[:, 0])
        )[1].detach()
        for name in ("observations", "actions", "log_probs", "advantages", "returns", "values"):
            setattr(single.rollout_buffer, name, np.concatenate(all_gather(getattr(data, name)), 1))
        single.rollout_buffer.full = True
    else:
        batch = distributed.replay_buffer.sample(16)
        joint = type(batch)(*(None if part is None else torch.cat(all_gather(part)) for part in batch))
        distributed.replay_buffer.sample = lambda *_, **__: batch
        single.replay_buffer.sample = lambda *_, **__: joint
        distributed.target_policy_noise = single.target_policy_noise = 0
    single.policy.load_state_dict(distributed.policy.state_dict())
    before = flatten_weights(distributed)
    with mock.patch.object(torch.distributions.Normal, "rsample", lambda self: self.loc + 0.3 * self.scale):
        for agent in (distributed, single):
            agent.train(*(() if on_policy else (4, 16)))
    assert_equal_on_all_ranks(distributed)
    actual = flatten_weights(distributed) - before
    expected = flatten_weights(single) - before
    assert (actual - expected).norm() < 2e-3 * expected.norm(), (cls, settings)
    assert distributed._n_updates == single._n_updates
    return distributed, single


def test_three_ranks_match_single_process_update_on_joint_batch():
    def run_checks(fabric):
        fabric.launch()
        settings = {"smooth_strength": 1.0, "smooth_floor": 0.1, "smooth_fraction": 1.0, "smooth_ramp": (0, 0)}
        for cls in SMOOTH_CLASSES:
            compare_with_single_process(fabric, cls, STOCK_CLASSES[cls], smooth_coef=0)
        for cls in (SmoothTRPO, SmoothPPO, SmoothA2C):
            for normalize in (True, False):
                compare_with_single_process(fabric, cls, normalize_advantage=normalize, **settings)
        for cls in (SmoothDDPG, SmoothTD3, SmoothSAC):
            off_policy = {"worst_case_fraction": 1.0}
            distributed, single = compare_with_single_process(
                fabric, cls, smooth_critic_coef=5.0, smooth_every=2, **settings, **off_policy
            )
        assert distributed.log_ent_coef.item() == pytest.approx(single.log_ent_coef.item(), rel=1e-4)
        distributed, _ = compare_with_single_process(fabric, SmoothPPO, target_kl=1e-3, n_epochs=20, **settings)
        assert 1 < distributed._n_updates < 20
        assert (distributed.target_kl, distributed.max_grad_norm, distributed.normalize_advantage) == (1e-3, 0.5, True)

    assert run_ranks(run_checks, 3) == [0, 0, 0]


class ObservationRecorder(callbacks.BaseCallback):
    """Records the raw observations, and compares the ranks' weights after each update."""

    def _on_training_start(self):
        self.observations = [self.training_env.get_original_obs()]

    def _on_rollout_start(self):
        assert_equal_on_all_ranks(self.model)

    def _on_step(self):
        self.observations.append(self.training_env.get_original_obs())
        return True


def test_ranks_collect_own_data_and_share_weights_and_statistics():
    def run_checks(fabric):
        policy_kwargs = {"features_extractor_class": LinearExtractor, "features_extractor_kwargs": {"stochastic": True}}
        for cls in SMOOTH_CLASSES:
            env = VecNormalize(create_offset_env(2))
            recorder = ObservationRecorder()
            agent = create_agent(cls, env, policy_kwargs=policy_kwargs, fabric=fabric).learn(
                256 if cls in SMOOTH_CLASSES[:2] else 64, recorder
            )
            assert_equal_on_all_ranks(agent)
            observations = np.concatenate(all_gather(np.stack(recorder.observations)), 1)
            assert agent.num_timesteps == 4 * (len(observations) - 1) == agent._total_timesteps
            # The initial observations of one process that holds all four environments.
            single = create_offset_env(4)
            single.seed(0)
            np.testing.assert_array_equal(observations[0], single.reset())
            np.testing.assert_allclose(env.obs_rms.mean, observations.mean((0, 1)), rtol=1e-4)
            np.testing.assert_allclose(env.obs_rms.var, observations.var((0, 1)), rtol=1e-3)
            assert env.obs_rms.count == pytest.approx(4 * len(observations), abs=1e-3)
            assert env.ret_rms.count == pytest.approx(agent.num_timesteps, abs=1e-3)
            assert len(set(all_gather(float(env.ret_rms.var)))) == 1
        fabric.seed_everything(1)
        unseeded = create_agent(SmoothPPO, seed=None, fabric=fabric).learn(64)
        assert len(set(all_gather(float(unseeded.rollout_buffer.actions.sum())))) == 2

    assert run_ranks(run_checks) == [0, 0]


@pytest.mark.filterwarnings("ignore::tqdm.TqdmExperimentalWarning")
def test_callback_on_one_rank_stops_all_and_only_rank_zero_writes():
    def run_checks(fabric):
        fabric.launch()
        rank = fabric.global_rank
        for cls, steps in ((SmoothTRPO, 2 * 32 + 8 + 32), (SmoothDDPG, 80)):
            calls = iter(range(1, 99))
            agent = create_agent(cls, fabric=fabric, smooth_ramp=(0, 0))
            agent.learn(10**6, lambda *_, calls=calls: rank == 0 or next(calls) < 40)
            assert agent.num_timesteps == steps
            assert_equal_on_all_ranks(agent.learn(64, reset_num_timesteps=False))
        os.mkdir(f"rank{rank}")
        os.chdir(f"rank{rank}")
        agent = create_agent(SmoothPPO, VecNormalize(create_offset_env(1)), fabric=fabric, smooth_ramp=(0, 0))
        agent.set_logger(configure("../logs", ["json"]))
        reward_threshold = callbacks.StopTrainingOnRewardThreshold(-np.inf)
        evaluation = VecNormalize(DummyVecEnv([lambda: Monitor(create_offset_env(1).envs[0])]))
        run = mock.Mock()
        robustness = RobustnessCallback(create_offset_env(1), 0.1, n_episodes=1, attacks="random")
        writers = [
            callbacks.EvalCallback(evaluation, reward_threshold, eval_freq=70, log_path=".", best_model_save_path="."),
            callbacks.EveryNTimesteps(100, callbacks.CheckpointCallback(1, ".", save_vecnormalize=True)),
            callbacks.CallbackList([WandbLogging(run), robustness]),
        ]
        agent.learn(10**6, writers, progress_bar=True).save("last")
        assert run.log.called == bool(robustness.reports) == (rank == 0)

    assert run_ranks(run_checks) == [0, 0]
    written = {"best_model.zip", "evaluations.npz", "last.zip", "rl_model_100_steps.zip"}
    assert {path.name for path in Path("rank0").iterdir()} == written | {"rl_model_vecnormalize_100_steps.pkl"}
    assert not list(Path("rank1").iterdir())
    assert Path("logs/progress.json").read_text().count('"time/iterations": 1,') == 1


def test_mismatched_ranks_raise_on_all_ranks():
    class UnsynchronizedA2C(SmoothAgentMixin, A2C):
        def train(self):
            A2C.train(self)

    class NonFinitePolicy(SmoothTRPO.policy_aliases["MlpPolicy"]):
        def divergence(self, clean, perturbed):
            # The value is finite, but its gradient on rank 1 is not.
            return (super().divergence(clean, perturbed) * (torch.distributed.get_rank() == 0) + 0.0).sqrt()

    def run_checks(fabric):
        fabric.launch()
        rank = fabric.global_rank
        for cls, env, settings, message in [
            (SmoothDDPG, RandomEnv(), {"train_freq": (1, "episode")}, "train_freq in episodes"),
            (SmoothDDPG, create_offset_env(1 + rank), {}, "n_envs: 1 on rank 0 and 2 on rank 1"),
            (SmoothDDPG, RandomEnv(), {"smooth_every": 1 + rank}, "differ in smooth_every"),
            (SmoothTRPO, RandomEnv(), {"cg_max_steps": 1 + rank}, "differ in cg_max_steps"),
            (SmoothPPO, RandomEnv(), {"policy_kwargs": {"net_arch": [4 + rank]}}, "parameter shapes"),
            (SmoothPPO, VecNormalize(create_offset_env(1)) if rank else create_offset_env(1), {}, "same VecNormalize"),
        ]:
            with pytest.raises(ValueError, match=message):
                create_agent(cls, env, fabric=fabric, **settings).learn(64)
        with pytest.raises(ValueError, match="differ in total_timesteps"):
            create_agent(SmoothPPO, fabric=fabric).learn(64 + rank)
        with pytest.raises(RuntimeError, match="weights differ between ranks"):
            create_agent(UnsynchronizedA2C, fabric=fabric).learn(64)
        with pytest.warns(RuntimeWarning, match="not finite"):
            agent = create_agent(SmoothTRPO, policy=NonFinitePolicy, fabric=fabric).learn(64)
        assert agent.smooth_skipped == 1
        assert flatten_weights(agent).isfinite().all()

    assert run_ranks(run_checks) == [0, 0]


@pytest.mark.parametrize(
    ("fabric", "error", "message"),
    [
        (lambda: "ddp", TypeError, "must be a lightning.Fabric"),
        (lambda: Fabric(accelerator="cpu", precision="bf16-mixed"), ValueError, "would be ignored"),
        (lambda: Fabric(strategy=ModelParallelStrategy(print)), ValueError, "ModelParallelStrategy is not"),
        (lambda: Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn"), TypeError, "called with a function"),
    ],
)
def test_unsupported_fabric_raises(fabric, error, message):
    with pytest.raises(error, match=message):
        create_agent(SmoothTRPO, fabric=fabric())


@pytest.mark.parametrize("cls", [SmoothTRPO, SmoothSAC])
def test_single_device_fabric_does_not_change_weights(cls):
    expected = flatten_weights(create_agent(cls).learn(32))
    assert torch.equal(
        flatten_weights(create_agent(cls, fabric=Fabric(accelerator="cpu", devices=1)).learn(32)), expected
    )


@pytest.mark.parametrize(
    ("failing_rank", "phase", "signal_number"),
    [
        (0, "save", signal.SIGKILL),
        (0, "save", signal.SIGTERM),
        (1, "rollout", signal.SIGKILL),
        (0, "rollout", signal.SIGTERM),
        (1, "update", None),
    ],
)
def test_rank_failure_exits_all_ranks_and_last_save_resumes(failing_rank, phase, signal_number):
    def fail(*_, **__):
        if signal_number is None:
            raise RuntimeError("One rank fails.")
        os.kill(os.getpid(), signal_number)

    def train(fabric):
        agent = create_agent(SmoothTRPO, VecNormalize(create_offset_env(1)), fabric=fabric).learn(64)
        agent.save("agent")
        torch.save(flatten_weights(agent), f"weights{fabric.global_rank}.pt")
        if fabric.global_rank == failing_rank:
            # The zip's first entry is written before the first torch.save.
            targets = {"save": (torch, "save"), "rollout": (agent.env, "step"), "update": (agent, "_update_critic")}
            setattr(*targets[phase], fail)
        while True:
            agent.learn(64, reset_num_timesteps=False).save("agent")

    codes = run_ranks(train)
    assert (codes[failing_rank], codes[1 - failing_rank]) == (-signal_number if signal_number else 1, 1)
    agent = SmoothTRPO.load("agent", env=VecNormalize(create_offset_env(2)))
    assert torch.equal(flatten_weights(agent), torch.load("weights0.pt"))
    assert agent.learn(64, reset_num_timesteps=False).num_timesteps == 128
    assert agent.get_env().obs_rms.count == pytest.approx(2 * (2 + 64), abs=0.01)


def test_ddp_fork_synchronizes_and_only_gloo_threads_are_rescheduled():
    policy = os.sched_getscheduler(0)

    def train(fabric):
        agent = create_agent(SmoothTRPO, fabric=fabric).learn(64)
        assert_equal_on_all_ranks(agent)
        assert os.sched_getscheduler(0) == policy
        names = {int(thread.name): (thread / "comm").read_text() for thread in Path("/proc/self/task").iterdir()}
        gloo_threads = {
            thread for thread, name in names.items() if name.startswith(("gloo_tcp_loop", "pt_gloo_runloop"))
        }
        assert gloo_threads
        changed = {thread for thread in names if os.sched_getscheduler(thread) != policy}
        assert changed == (gloo_threads if policy == os.SCHED_OTHER else set())
        assert all(os.sched_getscheduler(thread) == os.SCHED_BATCH for thread in changed)
        return agent.num_timesteps, agent._n_updates

    with mock.patch.dict(os.environ, LOOPBACK):
        assert Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(train) == (64, 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_gpu_agent_trains_evaluates_and_loads_on_cpu(cls):
    agent = create_agent(cls, VecNormalize(create_offset_env(2)), fabric=Fabric(accelerator="cuda", devices=1)).learn(
        64
    )
    assert flatten_weights(agent).is_cuda
    assert agent.smooth_searches > agent.smooth_skipped == 0
    report = evaluate_robustness(
        agent, with_statistics(agent, create_offset_env(2)), 0.1, n_episodes=2, sarsa_steps=64, learned_steps=64
    )
    assert np.isfinite(report.worst_return[0.1])
    agent.save("agent")
    assert torch.equal(flatten_weights(cls.load("agent", device="cpu")), flatten_weights(agent).cpu())


SCRIPT = """
import gymnasium
from lightning.fabric import Fabric
from lightning_adv.rl_ext import SmoothTRPO

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
agent = SmoothTRPO.load("first", env=gymnasium.make("Pendulum-v1"), fabric=fabric)
agent.learn(128, reset_num_timesteps=False).save("second")
"""


def test_script_launches_ranks_and_resumes_single_process_agent():
    create_agent(SmoothTRPO, "Pendulum-v1", "MlpPolicy").learn(32).save("first")
    Path("train.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, "train.py"], env=os.environ | LOOPBACK, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    agent = SmoothTRPO.load("second")
    assert (agent.num_timesteps, agent._n_updates, agent.fabric) == (160, 3, None)
