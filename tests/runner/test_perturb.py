from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_adv import FGSM, PGD, Linf


class SwitchableSoftmax(nn.Linear):
    def forward(self, x):
        logits = 1000 * super().forward(x)
        return logits.softmax(1) if self.is_softmax(self) else logits


def test_repeated_call_makes_only_the_attacks_own_passes():
    model = nn.Linear(4, 3)
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    for batch_size in (8, 5):
        calls.clear()
        FGSM().perturb(model, torch.rand(batch_size, 4), torch.zeros(batch_size, dtype=torch.long), Linf(0.1))
    assert len(calls) == 1


@pytest.mark.parametrize("get_settings", [vars, lambda model: model.options, lambda model: vars(model.config)])
def test_model_is_inspected_again_after_a_setting_changes(get_settings):
    model = SwitchableSoftmax(4, 2)
    model.options = {}
    model.config = SimpleNamespace()
    model.is_softmax = lambda model: get_settings(model)["softmax"]
    get_settings(model)["softmax"] = False
    x = torch.full((3, 4), 0.5)
    y = model(x).argmax(1)
    expected = PGD().perturb(model, x, y, Linf(0.01))
    get_settings(model)["softmax"] = True
    torch.testing.assert_close(PGD().perturb(model, x, y, Linf(0.01)), expected)


def test_perturb_runs_inside_a_compiled_function():
    model = nn.Linear(4, 3)
    x, y = torch.rand(8, 4), torch.randint(3, (8,))

    def attack(x):
        return PGD().perturb(model, x, y, Linf(0.1))

    torch.testing.assert_close(torch.compile(attack, backend="eager")(x), attack(x))


def test_two_heads_that_the_labels_cannot_tell_apart_are_rejected():
    heads = nn.ModuleList([nn.Linear(4, 16), nn.Linear(4, 3)])
    labels = torch.zeros(8, dtype=torch.long)
    with pytest.raises(ValueError, match="forward="):
        PGD().perturb(lambda x: tuple(head(x) for head in heads), torch.rand(8, 4), labels, Linf(0.1))
