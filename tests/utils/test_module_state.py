import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import PGD, Linf
from lightning_adv.utils.module_state import eval_mode
from tests.helpers import build_conv_net, generate_images

X, Y = generate_images()


def export_model(model):
    return torch.export.export(model, (X,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()


def test_eval_mode_restores_each_flag_after_exception():
    model = build_conv_net()
    model[1].eval()
    flags = [module.training for module in model.modules()]
    with pytest.raises(KeyError), eval_mode(model):
        raise KeyError
    assert [module.training for module in model.modules()] == flags


def test_recurrent_layer_runs_in_training_mode_without_dropout():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 3, 2, dropout=0.9, batch_first=True)
            self.states = set()

        def forward(self, x):
            self.states.add((self.lstm.training, self.lstm.dropout))
            return self.lstm(x[:, 0])[0][:, -1]

    model = Recurrent().eval()
    x_adv = PGD().perturb(model, X, Y, Linf(0.1))
    assert model.states == {(True, 0.0)}
    assert (model.lstm.training, model.lstm.dropout) == (False, 0.9)
    assert F.cross_entropy(model(x_adv), Y) > F.cross_entropy(model(X), Y)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)], ids=["logits", "softmax"])
def test_exported_model_equals_its_source(ending):
    model = nn.Sequential(build_conv_net(), nn.Dropout(), ending).eval()
    attack = PGD(steps=3, random_start=False)
    exported = export_model(model)
    expected = attack.perturb(model, X, Y, Linf(0.1))
    for variant in (exported, nn.Sequential(exported), lambda x: exported(x)):
        assert torch.equal(attack.perturb(variant, X, Y, Linf(0.1)), expected)
    with pytest.raises(NotImplementedError):
        exported.eval()


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Dropout()], ids=["batch_norm", "dropout"])
def test_model_exported_in_training_mode_is_rejected(layer):
    exported = export_model(nn.Sequential(nn.Flatten(), nn.Linear(72, 3), layer))
    for variant, error_class in ((exported, ValueError), (lambda x: exported(x), RuntimeError)):
        with pytest.raises(error_class, match="exported in training mode"):
            PGD().perturb(variant, X, Y, Linf(0.1))
