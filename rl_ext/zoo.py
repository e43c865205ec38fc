"""Registers the smooth agents in RL Baselines3 Zoo. This is the only file that patches the Zoo."""

from functools import cache, wraps
from pathlib import Path
from typing import Any

from lightning_adv.rl_ext.agents.off_policy import SmoothDDPG, SmoothSAC, SmoothTD3
from lightning_adv.rl_ext.agents.on_policy import SmoothPPO
from lightning_adv.rl_ext.agents.trpo import SmoothTRPO

_AGENT_CLASSES: dict[str, Any] = {
    "smooth_ddpg": SmoothDDPG,
    "smooth_ppo": SmoothPPO,
    "smooth_sac": SmoothSAC,
    "smooth_td3": SmoothTD3,
    "smooth_trpo": SmoothTRPO,
}


@cache
def register_zoo_agents() -> None:
    """Add `smooth_ddpg`, `smooth_ppo`, `smooth_sac`, `smooth_td3` and `smooth_trpo` to the Zoo's `--algo` choices.

    Each uses its stock algorithm's hyperparameter file and Optuna search space. The `smooth_*` settings are not
    tuned, since the Zoo optimizes the clean return. Requires the `rl_zoo3` package.
    """
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from rl_zoo3.utils import ALGOS

    ALGOS.update(_AGENT_CLASSES)
    tables: list[dict[str, Any]] = [HYPERPARAMS_SAMPLER, HYPERPARAMS_CONVERTER]
    for table in tables:
        table.update({name: table[name.removeprefix("smooth_")] for name in _AGENT_CLASSES})
    read_hyperparameters = ExperimentManager.read_hyperparameters

    # The Zoo derives its default file name from the algorithm's name, and has no table for it.
    @wraps(read_hyperparameters)
    def read_stock_hyperparameters(manager: Any) -> Any:
        path = Path(manager.config)
        if manager.algo in _AGENT_CLASSES and path.name == f"{manager.algo}.yml" and not path.exists():
            manager.config = str(path.with_name(path.name.removeprefix("smooth_")))
        return read_hyperparameters(manager)

    ExperimentManager.read_hyperparameters = read_stock_hyperparameters  # type: ignore[method-assign, assignment]
