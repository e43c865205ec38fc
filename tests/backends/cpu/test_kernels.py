import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv.backends import hardware
from lightning_adv.backends.cpu import narrow, pooling
from tests.backends.cases import Fused


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_blockwise_gradient_matches_autograd(channels):
    for size, stride, padding, length in itertools.product([2, 3, 4, 7], [1, 2, 3, 5], [0, 1, 3, 8], [7, 12]):
        settings = (stride, max(stride - 1, 1)), (padding, padding // 2), (1, 1), 1
        weight = torch.randn(5, channels, size, max(size - 1, 2), dtype=torch.float64)
        x = torch.randn(2, channels, length, length + 3, dtype=torch.float64, requires_grad=True)
        output = F.conv2d(x, weight, None, *settings)
        upstream = torch.randn_like(output)
        actual = narrow.build_convolution_backward(weight, x.shape, *settings)(upstream)
        torch.testing.assert_close(actual, torch.autograd.grad(output, x, upstream)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": "same"}, {"dilation": 2}, {"groups": 3}, {"padding": 1, "padding_mode": "reflect"}],
    ids=str,
)
def test_first_layer_gradient_matches_eager(options, dtype):
    layer, fused = nn.Conv2d(3, 6, 3, **options), Fused(dtype)
    for length in (9, 12):
        x = torch.randn(2, 3, length, length, requires_grad=True)
        upstream = torch.randn_like(layer(x))
        actual, expected = (torch.autograd.grad(y.float(), x, upstream)[0] for y in (fused(layer, x), layer(x)))
        assert (actual - expected).norm() <= max(2 * torch.finfo(dtype).eps, 1e-5) * expected.norm()


def compute_pooling(layer, x):
    """Return the output and the input gradient, computed eagerly and with fusion."""
    x = x.to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    upstream = torch.randn_like(layer(x))
    outputs = layer(x), Fused(torch.bfloat16)(layer, x)
    return [(output, torch.autograd.grad(output, x, upstream)[0]) for output in outputs]


@pytest.mark.parametrize(
    ("layer", "length", "is_rewritten"),
    [
        (nn.MaxPool2d(2), 6, True),
        (nn.Sequential(nn.MaxPool2d((2, 2), ceil_mode=True), nn.ReLU(inplace=True)), 6, True),
        (lambda x: F.max_pool2d(x.relu(), kernel_size=2), 6, True),
        (nn.MaxPool2d(2), 7, False),
        (nn.MaxPool2d(2, 1), 6, False),
        (nn.MaxPool2d(2, padding=1), 6, False),
        (nn.MaxPool2d(2, dilation=2), 6, False),
        (nn.MaxPool2d((2, 1)), 6, False),
    ],
)
def test_max_pool_is_bitwise_equal_to_torch(layer, length, is_rewritten, monkeypatch):
    calls, max_pool_2x2 = [], pooling.max_pool_2x2
    monkeypatch.setattr(pooling, "max_pool_2x2", lambda x: calls.append(x) or max_pool_2x2(x))
    expected, actual = compute_pooling(layer, torch.randperm(2 * 3 * length * 4).view(2, 3, length, 4) - 100.0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert bool(calls) == is_rewritten


def test_max_pool_routes_gradient_to_one_of_equal_pixels():
    expected, actual = compute_pooling(nn.MaxPool2d(2), torch.ones(2, 3, 4, 4))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(
    not hardware.has_native_bfloat16(torch.device("cpu")), reason="needs a processor with native bfloat16"
)
@pytest.mark.parametrize(
    ("build", "shape", "is_quantized"),
    [
        (lambda: nn.Linear(512, 640), (4, 512), True),
        (lambda: nn.Linear(640, 512, bias=False), (4, 3, 640), True),
        (lambda: nn.Conv2d(64, 80, 3, padding=1), (4, 64, 5, 6), True),
        (lambda: nn.Conv2d(96, 96, (2, 3), padding=(1, 0)), (4, 96, 5, 6), True),
        (lambda: nn.Conv2d(64, 64, 3, 2), (4, 64, 5, 6), False),
        (lambda: nn.Conv2d(64, 64, 3, padding="same"), (4, 64, 5, 6), True),
        (lambda: nn.Conv1d(128, 128, 5, padding=1), (4, 128, 9), True),
        (lambda: nn.Conv2d(128, 128, 3, groups=2), (4, 128, 5, 6), False),
        (lambda: nn.Linear(512, 10), (4, 512), False),
    ],
)
def test_int8_gradient_is_accurate_at_any_magnitude(build, shape, is_quantized):
    layer, x = nn.Sequential(build(), nn.ReLU(inplace=True)), torch.randn(shape, requires_grad=True)
    sizes = torch.tensor([1e6, 1, 1e-12, 0]).view(-1, *[1] * (x.ndim - 1))
    upstream = torch.randn_like(layer(x)) * sizes
    outputs = [Fused(torch.bfloat16, int8)(layer, x) for int8 in (False, True)]
    expected, actual = (
        torch.autograd.grad(output, x, upstream.bfloat16())[0].flatten(1).double() for output in outputs
    )
    assert torch.equal(*outputs)
    assert ((actual - expected).norm(dim=1) <= 0.03 * expected.norm(dim=1)).all()
    assert torch.equal(actual, expected) != is_quantized
