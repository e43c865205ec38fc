import pytest
import torch
from torch import nn

from lightning_adv import L2, Linf
from lightning_adv.backends import hardware, rules
from lightning_adv.backends.profile import profile_forward
from tests.backends.cases import X, enable_fusion_everywhere, run_attack
from tests.helpers import build_conv_net

DEFAULT_THRESHOLD = rules.MIN_MULTIPLY_ADDS_PER_LAYER


@pytest.fixture(autouse=True)
def _enable_fusion(monkeypatch):
    enable_fusion_everywhere(monkeypatch)


@pytest.mark.parametrize(("threat", "x"), [(Linf(0.5 / 255), X), (Linf(0.1, None), X + 500), (L2(0.5, None), X * 255)])
def test_radius_below_bfloat16_resolution_uses_float32(threat, x):
    assert run_attack(build_conv_net(), threat, x).backend == "fusion-float32"


def test_float64_model_runs_eagerly():
    assert run_attack(build_conv_net().double(), x=X.double()).backend == "eager"


def test_processor_without_bfloat16_uses_float32_only_where_it_helps(monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bfloat16", lambda device: False)
    monkeypatch.setattr(hardware, "prefers_onednn", lambda device: False)
    assert run_attack(build_conv_net()).backend == "fusion-float32"
    assert run_attack(nn.Sequential(nn.Flatten(), nn.Linear(72, 3))).backend == "eager"


def test_small_model_runs_eagerly(monkeypatch):
    monkeypatch.setattr(rules, "MIN_MULTIPLY_ADDS_PER_LAYER", DEFAULT_THRESHOLD)
    assert run_attack(build_conv_net()).backend == "eager"


def test_unverified_device_type_runs_eagerly(monkeypatch):
    monkeypatch.setattr(rules, "AUTO_DEVICE_TYPES", frozenset())
    assert run_attack(build_conv_net(), expected_batches=1e9).backend == "eager"


@pytest.mark.parametrize("options", [{"precision": "full"}, {"backend": "eager"}])
def test_options_select_the_eager_backend(options):
    assert run_attack(build_conv_net(), expected_batches=1e9, **options).backend == "eager"


def test_profile_counts_convolutions_and_linear_layers():
    profile = profile_forward(build_conv_net(), X)
    assert (profile.layer_count, profile.convolution_count) == (2, 1)
    assert profile.multiply_adds == 4 * 4 * 4 * 2 * 9 + 64 * 3


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("is_packed", [False, True])
def test_profile_counts_recurrent_layers(layer_class, is_packed):
    layer = layer_class(32, 128, batch_first=True)

    def forward(x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [50] * len(x), batch_first=True) if is_packed else x)

    profile = profile_forward(forward, torch.randn(8, 50, 32))
    assert profile.multiply_adds == 50 * sum(weight.numel() for weight in layer.parameters())
