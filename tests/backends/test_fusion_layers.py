"""Each layer that fusion rewrites has torch's output and gradient."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lightning_adv.backends.cpu import pooling
from tests.backends.cases import Fused

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def assert_matches_eager(model, x, dtype=torch.float32):
    """Compare on two batch sizes with the same cached weights, and return the backend."""
    fused, tolerance = Fused(dtype), 1e-4 if dtype == torch.float32 else 0.03
    for rows in (x, x, x[:1]):
        rows = rows.clone().requires_grad_()
        outputs = model(rows), fused(model, rows).float()
        upstream = torch.randn(outputs[0].shape)
        gradients = [torch.autograd.grad(output, rows, upstream)[0] for output in outputs]
        for expected, actual in (outputs, gradients):
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * (1 + expected.abs().max().item()))
    return fused.backend


@st.composite
def generate_convolutions(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 6]))
    sizes = [
        draw(st.tuples(*[st.integers(low, high)] * axes)) for low, high in ((1, 3), (1, 2), (0, 3), (1, 2), (1, 7))
    ]
    size, stride, padding, dilation, input_sizes = sizes
    assume(all(length + 2 * pad > step * (k - 1) for k, _, pad, step, length in zip(*sizes, strict=True)))
    in_channels, out_channels = (groups * draw(st.sampled_from([1, 2, 5])) for _ in range(2))
    stride = draw(st.sampled_from([stride, 1]))
    return CONVOLUTIONS[axes](in_channels, out_channels, size, stride, padding, dilation, groups), torch.randn(
        3, in_channels, *input_sizes
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=150, derandomize=True, deadline=None)
@given(generate_convolutions())
def test_random_convolution_matches_eager(dtype, case):
    assert_matches_eager(*case, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("settings", "input_sizes"),
    [
        ((1, 17, (1, 3), (1, 3), (0, 1)), (3, 1)),
        ((6, 102, (4, 5), (1, 2), 2, 1, 6), (6, 1)),
        ((12, 6, 1, (1, 3), (0, 4), (3, 2), 6), (4, 1)),
        ((2, 3, 2, 4, 3, 2), (1,)),
        ((1, 17, (3, 4, 3), 1, (1, 2, 1)), (1, 5, 8)),
        ((1, 1, 5), (5, 5, 5)),
    ],
)
def test_sizes_unsafe_for_channels_last_match_eager(settings, input_sizes, dtype):
    layers = (CONVOLUTIONS[len(input_sizes)](*arguments) for arguments in ((2, settings[0], 1), settings))
    assert_matches_eager(nn.Sequential(*layers), torch.randn(3, 2, *input_sizes), dtype)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options", [{}, {"padding": "same"}, {"padding": "valid"}, {"stride": [2], "padding": 1}, {"dilation": [1, 2]}]
)
@pytest.mark.parametrize("size", [2, 3])
def test_convolution_accepts_every_form_of_its_settings(options, size):
    weight = nn.Parameter(torch.randn(4, 2, size, size))
    assert_matches_eager(lambda x: F.conv2d(x, weight, **options), torch.randn(3, 2, 7, 6))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pairs_are_fused_in_every_dimension(axes):
    conv, norm, pool, mean = (
        getattr(nn, f"{name}{axes}d") for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
    )
    model = nn.Sequential(conv(2, 5, 3), norm(5), nn.ReLU(inplace=True), pool(2), conv(5, 6, 1), nn.GELU(), mean(1))
    x = torch.randn(3, 2, *[6] * axes)
    model(x + 1)
    assert len(assert_matches_eager(model.eval(), x).pairs) == 2


@pytest.mark.parametrize(
    ("mean", "is_rewritten"),
    [
        (lambda y: y.mean((2, 3), keepdim=True) * y, True),
        (lambda y: torch.mean(y, dim=[-1, -2]), True),
        (lambda y: F.adaptive_avg_pool2d(y, (1, 1)), True),
        (lambda y: F.adaptive_avg_pool2d(y, (1, None)), False),
        (lambda y: F.adaptive_avg_pool3d(y, 1), False),
        (lambda y: y.mean((1, 2)), False),
        (lambda y: y.mean(axis=3), False),
        (lambda y: y.mean(), False),
    ],
)
def test_only_a_global_mean_is_rewritten(mean, is_rewritten, monkeypatch):
    calls, compute_global_mean_gradient, conv = [], pooling.compute_global_mean_gradient, nn.Conv2d(2, 4, 3)
    monkeypatch.setattr(
        pooling,
        "compute_global_mean_gradient",
        lambda *args, **kwargs: calls.append(1) or compute_global_mean_gradient(*args, **kwargs),
    )
    assert_matches_eager(lambda x: mean(conv(x)), torch.randn(4, 2, 6, 6))
    assert bool(calls) == is_rewritten


def test_group_norm_matches_eager():
    assert_matches_eager(nn.Sequential(nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8)), torch.randn(3, 2, 6, 6), torch.bfloat16)
