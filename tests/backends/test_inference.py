import pytest
import torch
from torch import nn

from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.backends.fusion import FusionBackend
from lightning_adv.backends.inference import Predictor
from lightning_adv.utils.module_state import preserve_model_state
from tests.backends.cases import enable_fusion_everywhere
from tests.helpers import generate_images


@pytest.mark.parametrize("error", [0, 5e-6, 0.1])
def test_predictions_are_the_models_own_whatever_the_backends_error(error, monkeypatch):
    enable_fusion_everywhere(monkeypatch)
    compute_logits = FusionBackend.compute_logits
    calls = []

    def add_error(*args):
        calls.append(None)
        logits = compute_logits(*args)
        return logits + error * logits.abs().max() * torch.tensor([0, 1, 0])

    monkeypatch.setattr(FusionBackend, "compute_logits", add_error)
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3)).eval()
    model[-1].weight.data[1] = model[-1].weight.data[0]
    model[-1].bias.data[1] = model[-1].bias.data[0] - 5e-7  # Class 1 is always a near tie with class 0.
    bound = ModelAdapter(model).bind(generate_images(200))
    with preserve_model_state(model, bound.x.device):
        predictions = Predictor("auto", 200).compute_logits(bound, bound.x.clone()).argmax(1)
    assert torch.equal(predictions, model(bound.x).argmax(1))
    assert len(calls) == (3 if error < 1e-5 else 2)
