from dataclasses import dataclass, replace

import pytest
import torch

from lightning_adv import APGD, PGD, Linf, Square
from lightning_adv.attacks import Score
from lightning_adv.maximization.compaction import BUCKETED_COMPACTION, EXACT_COMPACTION, Compaction

NO_COMPACTION = Compaction(interval=10**9, bucketed=False)


@dataclass
class ThresholdObjective:
    """The sum of an example's features, which succeeds above the example's threshold."""

    thresholds: torch.Tensor
    compaction: Compaction
    batch_sizes: list

    def __call__(self, point):
        self.batch_sizes.append(len(point))
        return Score(point.sum(1), point.sum(1) > self.thresholds)

    def __getitem__(self, rows):
        return replace(self, thresholds=self.thresholds[rows])


def run_attack(attack, compaction):
    thresholds = torch.linspace(1.5, 2.9, 100, dtype=torch.float64)[torch.arange(100) * 37 % 100]
    objective = ThresholdObjective(thresholds, compaction, [])
    region = Linf(0.2).around(torch.full((100, 4), 0.5, dtype=torch.float64))
    return attack.maximize(objective, region, torch.Generator().manual_seed(0)), objective.batch_sizes


@pytest.mark.parametrize(
    "attack",
    [PGD(steps=60, relative_step_size=0.1, stop_at_win=True, restarts=2), APGD(steps=60), Square(steps=200)],
    ids=["PGD", "APGD", "Square"],
)
def test_bucketed_compaction_keeps_the_result_and_saves_most_rows(attack):
    expected, full_sizes = run_attack(attack, NO_COMPACTION)
    exact, exact_sizes = run_attack(attack, EXACT_COMPACTION)
    bucketed, bucketed_sizes = run_attack(attack, BUCKETED_COMPACTION)
    torch.testing.assert_close((exact, bucketed), (expected, expected), rtol=0, atol=0)
    assert set(bucketed_sizes) <= {100, 64, 32, 16, 8, 4, 2, 1}
    assert sum(exact_sizes) <= sum(bucketed_sizes) < min(2.5 * sum(exact_sizes), sum(full_sizes) / 2)


@pytest.mark.parametrize(("active_count", "batch_size", "expected"), [(1, 100, 1), (33, 100, 64), (33, 70, 70)])
def test_bucket_is_the_next_power_of_two_if_that_is_much_smaller(active_count, batch_size, expected):
    assert BUCKETED_COMPACTION.get_batch_size(active_count, batch_size) == expected
