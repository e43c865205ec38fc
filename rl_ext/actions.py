"""Action encodings of shape (batch_size, encoded_size): a Box scaled to [-1, 1], one-hot choices, or binary values."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical, Normal

from lightning_adv.rl_ext.divergences import Output

_EXPLORATION_NOISE = 0.2
"""The noise's standard deviation in a Box scaled to [-1, 1], and the probability of a random action otherwise."""


def encode_actions(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """Encode a batch of environment actions."""
    if isinstance(space, spaces.Box):
        actions = 2 * ((actions - space.low) / _get_range(space)) - 1
    rows = actions.reshape(len(actions), -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(_get_choice_counts(space))
        rows = np.concatenate([column[:, None] == np.arange(n) for column, n in zip(rows.T, sizes, strict=True)], 1)
    return rows.astype(np.float32)


def encode_output(space: spaces.Space, output: Output, squash_output: bool, relaxed: bool) -> Tensor:
    """Encode a policy's deterministic action. If `relaxed`, discrete actions are differentiable probabilities."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, list):
        return torch.cat([encode_output(space, distribution, squash_output, relaxed) for distribution in output], 1)
    if isinstance(output, Categorical) and not relaxed:
        return torch.zeros_like(output.probs).scatter(1, output.probs.argmax(1, keepdim=True), 1.0)
    if not isinstance(output, Normal):
        return output.probs if relaxed else output.probs.round()
    if squash_output:
        return output.loc.tanh()
    assert isinstance(space, spaces.Box)
    low = output.loc.new_tensor(space.low.ravel())
    scaled = 2 * (output.loc - low) / output.loc.new_tensor(_get_range(space).ravel()) - 1
    # A straight-through clip: its zero gradient would hide that a saturated action can be moved back into range.
    return scaled + (scaled.clamp(-1, 1) - scaled).detach()


def compute_action_change(space: spaces.Space, previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return each row's mean absolute change in a Box scaled to [-1, 1], or its fraction of changed choices."""
    if isinstance(space, spaces.Box):
        change = 2 * np.abs(current - previous) / _get_range(space)
    else:
        change = current != previous
    return change.reshape(len(change), -1).mean(1)


def add_exploration_noise(space: spaces.Space, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `actions` with Gaussian noise in a Box, and epsilon-greedy noise in other spaces."""
    if isinstance(space, spaces.Box):
        noise = rng.normal(0, _EXPLORATION_NOISE, actions.shape) * (space.high - space.low) / 2
        return np.clip(actions + noise, space.low, space.high).astype(space.dtype)
    is_random = rng.random(actions.shape) < _EXPLORATION_NOISE
    return np.where(is_random, rng.integers(_get_choice_counts(space), size=actions.shape), actions)


def _get_choice_counts(space: spaces.Space) -> np.ndarray | int:
    return int(space.n) if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)


def _get_range(space: spaces.Box) -> np.ndarray:
    """Return high - low. It is infinite where both are equal, so that such a dimension scales to a constant."""
    return np.where(space.high > space.low, space.high - space.low, np.inf)
