"""Gymnasium tasks with the arithmetic of all copies vectorized.

About half of a Gymnasium step is NumPy calls on scalars. The simulator and the resets are Gymnasium's, and
tests/rl_ext/test_benchmarks.py compares the observations, rewards and done flags with Gymnasium's.
"""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor
lazy import mujoco

CONTROL_COSTS = {"Swimmer-v5": 1e-4, "HalfCheetah-v5": 0.1, "Hopper-v5": 1e-3, "Walker2d-v5": 1e-3, "Ant-v5": 0.5}


def create_env(task: str, n_envs: int) -> VecEnv:
    env_class = {"Pendulum-v1": BatchedPendulum, "InvertedPendulum-v5": BatchedInvertedPendulum}
    return VecMonitor(env_class.get(task, BatchedLocomotion)(task, n_envs))


class BatchedEnv(DummyVecEnv):
    """`n_envs` copies of `task`, without the reward terms in `info`. Subclasses implement `simulate`."""

    def __init__(self, task: str, n_envs: int) -> None:
        super().__init__([lambda: gym.make(task, disable_env_checker=True)] * n_envs)
        self.task = task
        self.simulators = [env.unwrapped for env in self.envs]
        self.max_length = self.envs[0].spec.max_episode_steps
        self.lengths = np.zeros(n_envs, dtype=int)

    def simulate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Apply `self.actions`, and return the observations, rewards and termination flags."""
        raise NotImplementedError

    def reset(self) -> np.ndarray:
        self.lengths[:] = 0
        return super().reset()

    def step_wait(self) -> tuple:
        observations, rewards, terminated = self.simulate()
        self.lengths += 1
        dones = terminated | (self.lengths >= self.max_length)
        infos = [{} for _ in self.envs]
        for i in np.flatnonzero(dones):
            infos[i] = {"terminal_observation": observations[i].copy(), "TimeLimit.truncated": not terminated[i]}
            observations[i], _ = self.envs[i].reset()
            self.lengths[i] = 0
        return observations, rewards.astype(np.float32), dones, infos


class BatchedPendulum(BatchedEnv):
    def simulate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        angle, velocity = np.array([simulator.state for simulator in self.simulators]).T
        angle, velocity, rewards = step_pendulum(angle, velocity, self.actions[:, 0].clip(-2, 2))
        for simulator, state in zip(self.simulators, np.stack([angle, velocity], 1), strict=True):
            simulator.state = state
        observations = np.stack([np.cos(angle), np.sin(angle), velocity], 1).astype(np.float32)
        return observations, rewards, np.zeros(self.num_envs, dtype=bool)


def step_pendulum(angle: np.ndarray, velocity: np.ndarray, torque: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return Pendulum-v1's next angle, next angular velocity and reward."""
    cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * velocity**2 + 0.001 * torque**2
    velocity = (velocity + (15.0 * np.sin(angle) + 3.0 * torque) * 0.05).clip(-8, 8)
    return angle + velocity * 0.05, velocity, -cost


class BatchedMujocoEnv(BatchedEnv):
    def __init__(self, task: str, n_envs: int) -> None:
        super().__init__(task, n_envs)
        names = ("ctrl", "qpos", "qvel", "xpos", "cfrc_ext")
        self.views = {name: [getattr(simulator.data, name) for simulator in self.simulators] for name in names}

    def step_physics(self) -> tuple[np.ndarray, np.ndarray]:
        """Apply `self.actions`, and return the joint positions and velocities."""
        first = self.simulators[0]
        for simulator, control, action in zip(self.simulators, self.views["ctrl"], self.actions, strict=True):
            control[:] = action
            mujoco.mj_step(first.model, simulator.data, first.frame_skip)
        return np.array(self.views["qpos"]), np.array(self.views["qvel"])


class BatchedInvertedPendulum(BatchedMujocoEnv):
    def simulate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        observations = np.hstack(self.step_physics())
        is_healthy = np.isfinite(observations).all(1) & (np.abs(observations[:, 1]) <= 0.2)
        return observations, is_healthy, ~is_healthy


class BatchedLocomotion(BatchedMujocoEnv):
    """The tasks in `CONTROL_COSTS`."""

    def simulate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        previous_x = self._get_x()
        observations, is_healthy, contact_cost = self._observe(*self.step_physics())
        rewards = (self._get_x() - previous_x) / self.simulators[0].dt + (0 if is_healthy is None else is_healthy)
        rewards -= CONTROL_COSTS[self.task] * np.square(self.actions).sum(1) + contact_cost
        return observations, rewards, np.zeros(self.num_envs, dtype=bool) if is_healthy is None else ~is_healthy

    def _get_x(self) -> np.ndarray:
        if self.task == "Ant-v5":
            return np.array([bodies[1, 0] for bodies in self.views["xpos"]])
        return np.array([joints[0] for joints in self.views["qpos"]])

    def _observe(self, position: np.ndarray, velocity: np.ndarray) -> tuple:
        """Return the observations, the healthy flags if the task can terminate, and the contact cost."""
        if self.task in ("Swimmer-v5", "HalfCheetah-v5"):
            return np.hstack([position[:, 2 if self.task == "Swimmer-v5" else 1 :], velocity]), None, 0.0
        state = np.hstack([position, velocity])
        if self.task == "Ant-v5":
            for simulator in self.simulators:
                mujoco.mj_rnePostConstraint(self.simulators[0].model, simulator.data)
            forces = np.array(self.views["cfrc_ext"]).clip(-1, 1).reshape(self.num_envs, -1)
            is_healthy = np.isfinite(state).all(1) & (position[:, 2] >= 0.2) & (position[:, 2] <= 1)
            return np.hstack([state[:, 2:], forces[:, 6:]]), is_healthy, 5e-4 * np.square(forces).sum(1)
        height = position[:, 1]
        tilt = np.abs(position[:, 2])
        if self.task == "Hopper-v5":
            is_healthy = (height > 0.7) & (tilt < 0.2) & (np.abs(state[:, 2:]) < 100).all(1)
        else:
            is_healthy = (height > 0.8) & (height < 2) & (tilt < 1)
        return np.hstack([position[:, 1:], velocity.clip(-10, 10)]), is_healthy, 0.0
