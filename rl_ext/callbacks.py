"""Robustness evaluation during training, as an SB3 callback."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Figure
from stable_baselines3.common.type_aliases import GymEnv

from lightning_adv.attacks import Attack
from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.adversaries.directed import DEFAULT_LEARNED_STEPS
from lightning_adv.rl_ext.adversaries.sarsa import DEFAULT_SARSA_STEPS
from lightning_adv.rl_ext.evaluation import DEFAULT_ATTACKS, DEFAULT_RADII, Attacks, RobustnessEvaluator
from lightning_adv.rl_ext.observations import Radius
from lightning_adv.rl_ext.report import RobustnessReport, create_figure
from lightning_adv.utils.validation import validate_int


class RobustnessCallback(BaseCallback):
    """Runs `evaluate_robustness` at the end of training, and logs `robustness/*` and a plot of the returns.

    See `evaluate_robustness` for the other arguments.

    Args:
        env: An environment other than the training one, or an id. It receives the agent's `VecNormalize` statistics.
        eps: The L-infinity radii.
        every: Also evaluate at this interval in timesteps, counted over all environments.

    Attributes:
        reports: The timestep and the report of each evaluation so far.
    """

    rank_zero_only = True

    def __init__(
        self,
        env: GymEnv | str,
        eps: float | Sequence[float] = DEFAULT_RADII,
        *,
        every: int | None = None,
        n_episodes: int = 10,
        attacks: Attacks = DEFAULT_ATTACKS,
        scale: Radius = 1.0,
        raw_units: bool = False,
        maximizer: Attack | None = None,
        sarsa_steps: int = DEFAULT_SARSA_STEPS,
        learned_steps: int = DEFAULT_LEARNED_STEPS,
        seed: int = 0,
        progress_bar: bool = False,
    ) -> None:
        super().__init__()
        # Raises before training if matplotlib is missing.
        create_figure()
        self.env = env
        self.every = None if every is None else validate_int(every, "every", 1)
        self.reports: list[tuple[int, RobustnessReport]] = []
        self._evaluator = RobustnessEvaluator(
            eps, n_episodes, attacks, scale, raw_units, maximizer, sarsa_steps, learned_steps, seed, progress_bar
        )

    def _on_training_start(self) -> None:
        self._evaluator.setup(self.model, self.env)
        if self._evaluator.uses_training_env():
            raise ValueError(
                "env is the training environment, whose episodes it would reset. Pass another environment."
            )
        self._evaluator.update_statistics()
        self._evaluator.validate()
        self._evaluated_timestep = self.model.num_timesteps

    def _on_step(self) -> bool:
        is_due = self.every is not None and self.num_timesteps // self.every > self._evaluated_timestep // self.every
        # The final timestep is evaluated in _on_training_end, after the last update.
        if is_due and self.num_timesteps < sb3_compat.get_total_timesteps(self.model):
            self._run_evaluation()
        return True

    def _on_training_end(self) -> None:
        self._run_evaluation()
        self._evaluator.close()

    def _run_evaluation(self) -> None:
        self._evaluator.update_statistics()
        report = self._evaluator.run()
        self._evaluated_timestep = self.model.num_timesteps
        self.reports.append((self._evaluated_timestep, report))
        for name, value in report.metrics().items():
            self.logger.record(f"robustness/{name}", value)
        figure: Any = report.plot().figure
        self.logger.record("robustness/curves", Figure(figure, close=False), exclude=("stdout", "log", "json", "csv"))
        self.logger.record("time/total_timesteps", self._evaluated_timestep, exclude="tensorboard")
        self.logger.dump(self._evaluated_timestep)
