import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.backends.cases import (
    ConfigurableNet,
    Fused,
    X,
    compute_logits_and_gradient,
    enable_fusion_everywhere,
    run_attack,
)
from tests.helpers import assert_same_weights, build_conv_net, copy_state_dict

MASK = torch.arange(6) < 4


@pytest.fixture(autouse=True)
def _enable_fusion(monkeypatch):
    enable_fusion_everywhere(monkeypatch)


@pytest.mark.parametrize(
    ("connect", "pair_count"),
    [
        (lambda m, x: m.norm(m.conv(x)).relu_(), 1),
        (lambda m, x: m.norm(m.conv(x)) * m.other_norm(m.conv(x)), 2),
        (lambda m, x: m.norm(m.conv(x).relu_()), 0),
        (lambda m, x: m.norm(y := m.conv(x)) + y, 0),
        (lambda m, x: torch.stack([m.norm(y := m.conv(x)), y]).sum(0), 0),
        (lambda m, x: m.norm(y := m.conv(x)) * m.other_norm(y), 0),
        (lambda m, x: m.other_norm(m.norm(m.conv(x))), 1),
        (lambda m, x: F.batch_norm(m.conv(x), None, None, training=True), 0),
        (lambda m, x: m.norm(F.conv2d(x, 2 * m.conv.weight)), 0),
        (lambda m, x: F.max_pool2d(F.relu(m.conv(x)), 3, 1, 1), 1),
        (lambda m, x: F.max_pool2d(F.relu(m.norm(m.conv(x)), inplace=True), 3, 1, 1), 2),
        (lambda m, x: F.max_pool2d((y := m.conv(x)).relu(), 3, 1, 1) + y, 1),
        (lambda m, x: F.max_pool2d(y := m.conv(x).relu(), 3, 1, 1) + y, 0),
        (lambda m, x: F.max_pool2d(F.relu(y := m.conv(x), inplace=True), 3, 1, 1) + y, 0),
        (lambda m, x: F.max_pool2d(m.conv(x), 3, 1, 1), 0),
    ],
)
def test_pairs_are_fused_only_where_the_result_is_unchanged(connect, pair_count):
    model, fused = ConfigurableNet(connect), Fused(torch.float32)
    for _ in range(2):
        torch.testing.assert_close(
            compute_logits_and_gradient(lambda x: fused(model, x)), compute_logits_and_gradient(model)
        )
    assert len(fused.backend.pairs) == pair_count


def test_fusion_follows_a_change_of_control_flow():
    model = ConfigurableNet(lambda m, x: m.conv(x) if m.flag else m.norm(m.conv(x)))
    fused = Fused(torch.float32)
    for model.flag in (False, False, True, False):
        torch.testing.assert_close(fused(model, X), model(X))


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 2.0}, {"attn_mask": MASK[None]}, {"attn_mask": MASK[None].float().log()}, {"is_causal": True}],
)
def test_explicit_attention_matches_torch(options):
    def attend(x):
        return F.scaled_dot_product_attention(x, x.flip(2), x * 2, **options)

    actual = compute_logits_and_gradient(lambda x: Fused(torch.bfloat16)(attend, x))
    torch.testing.assert_close(actual, compute_logits_and_gradient(attend), rtol=0.05, atol=0.05)


def build_encoder():
    layer = nn.TransformerEncoderLayer(36, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(2), layer, nn.Flatten(), nn.Linear(72, 3))


def build_hugging_face_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=6, patch_size=3, num_channels=2, num_labels=3, **sizes)
    return transformers.ViTForImageClassification(config)


@pytest.mark.parametrize(
    "build",
    [
        build_conv_net,
        build_encoder,
        build_hugging_face_vit,
        lambda: timm.models.VisionTransformer(6, 3, 2, 3, embed_dim=16, depth=1, num_heads=2),
        lambda: timm.create_model("test_resnet", in_chans=2, num_classes=3),
        lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 3, 36), nn.Flatten()),
    ],
)
def test_fusion_gains_the_eager_loss_and_does_not_modify_the_model(build):
    model = build()
    weights, strides = copy_state_dict(model), [weight.stride() for weight in model.parameters()]
    backend, gain, _ = run_attack(model)
    assert backend == "fusion-bfloat16-int8"
    assert gain >= 0.99 * run_attack(model, precision="full").loss_gain > 0
    assert_same_weights(model, weights, 0)
    assert strides == [weight.stride() for weight in model.parameters()]
