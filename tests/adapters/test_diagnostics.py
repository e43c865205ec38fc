import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_adv import PGD
from lightning_adv.adapters import diagnostics
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.maximization.objective import NoGradientError
from tests.adapters.linear_problem import THREAT, assert_attack_is_exact, build_problem

LEVELS = torch.linspace(0, 1, 256)


def build_rounding_function(backward):
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, level_count):
            return torch.from_numpy((x.detach().numpy() * level_count).round() / level_count)

    if backward is not None:
        Round.backward = staticmethod(lambda ctx, gradient: (backward(gradient), None))
    return lambda x: Round.apply(x, 255)


MASKING_STEPS = {
    "round": lambda x: (x * 255).round() / 255,
    "in_place": lambda x: (x * 255).round_() / 255,
    "uint8": lambda x: (x * 255).to(torch.uint8) / 255,
    "floor_division": lambda x: x // (1 / 255) / 255,
    "rounding_mode": lambda x: torch.div(x, 1 / 255, rounding_mode="floor") / 255,
    "bucketize": lambda x: torch.bucketize(x, LEVELS) / 255,
    "searchsorted": lambda x: LEVELS[torch.searchsorted(LEVELS, x)],
    "lookup_table": lambda x: LEVELS[(x * 255).long()],
    "nearest_level": lambda x: LEVELS[(x[..., None] - LEVELS).abs().argmin(-1)],
    "threshold": lambda x: (x > 0.5).float(),
    "reversed_threshold": lambda x: (torch.tensor(0.5) < x) * 1.0,
    "inverted_threshold": lambda x: (~(x < 0.5)).float(),
    "where": lambda x: torch.where(x > 0.5, 1.0, 0.0),
    "masked_fill": lambda x: torch.zeros_like(x).masked_fill(x > 0.5, 1.0),
    "detach": lambda x: x.detach(),
    "no_grad": torch.no_grad()(lambda x: x * 1),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy().round(2)),
    "numpy_without_detach": lambda x: torch.tensor(x.numpy().round(2)),
    "zero_backward": build_rounding_function(torch.zeros_like),
    "none_backward": build_rounding_function(lambda gradient: None),
    "missing_backward": build_rounding_function(None),
}


def bind(forward, x, y):
    return ModelAdapter(nn.Sequential(), forward, check_gradient=False).bind((x, y))


def compute_gradient(forward, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(forward(x * 1)[:, 0].sum(), x)[0]


@pytest.mark.parametrize("step", MASKING_STEPS.values(), ids=MASKING_STEPS)
def test_bpda_gives_masking_step_the_identity_gradient(step, request):
    # The scaling keeps the step from being bypassed as a whole, which only opaque steps have to rely on.
    scale = 1 if request.node.callspec.id in ("nearest_level", "numpy", "numpy_without_detach") else 2
    layer, x, y = build_problem()
    bound = bind(lambda x: layer(scale * step(x)), x, y)
    assert diagnostics.diagnose_gradient(bound) == ("bpda", False)
    with_bpda = bound.with_options(bpda=True)
    torch.testing.assert_close(compute_gradient(with_bpda.logits, x), scale * compute_gradient(layer, x))
    assert torch.equal(with_bpda.logits(x.clone().requires_grad_() * 1), layer(scale * step(x)))


def test_bpda_keeps_nonzero_custom_backward():
    layer, x, y = build_problem()
    step = build_rounding_function(lambda gradient: 3 * gradient)
    bound = bind(lambda x: layer(2 * step(x)), x, y).with_options(bpda=True)
    torch.testing.assert_close(compute_gradient(bound.logits, x), 6 * compute_gradient(layer, x))


def test_bpda_bypasses_smooth_approximation_of_identity():
    layer, x, y = build_problem()
    bound = bind(lambda x: layer(x + 1e-3 * torch.sin(1e4 * x)), x, y)
    assert diagnostics.diagnose_gradient(bound).kind == "both"
    torch.testing.assert_close(compute_gradient(bound.with_options(bpda=True).logits, x), compute_gradient(layer, x))
    assert diagnostics.diagnose_gradient(bind(lambda x: layer(x.flip(1)), x, y)).kind == "exact"


def test_misclassified_mask_is_not_a_zero_gradient():
    convolution = nn.Conv2d(2, 2, 1)
    x = torch.rand(3, 2, 4, 4)
    assert diagnostics.diagnose_gradient(bind(convolution, x, convolution(x).argmin(1))) == ("exact", False)


def test_partly_masked_input_has_both_gradients():
    layer, x, y = build_problem()
    assert diagnostics.diagnose_gradient(bind(lambda x: layer(x * (x > 0.5)), x, y)).kind == "both"


def test_model_outside_torch_has_no_gradient():
    layer, x, y = build_problem()
    weight = layer.weight.detach().numpy()
    bound = bind(lambda x: torch.from_numpy(x.numpy() @ weight.T), x, y)
    assert diagnostics.diagnose_gradient(bound).kind == "none"
    with pytest.raises(NoGradientError):
        diagnostics.validate_gradient(bound)


def test_failed_backward_pass_raises_its_cause():
    def fail(gradient):
        raise RuntimeError("defective kernel")

    layer, x, y = build_problem()
    step = build_rounding_function(fail)
    with pytest.raises(RuntimeError, match="defective kernel"):
        diagnostics.diagnose_gradient(bind(lambda x: layer(step(x)), x, y))


def test_failed_differentiable_forward_pass_raises_its_cause():
    layer, x, y = build_problem()
    bound = bind(lambda x: layer(torch.mul(x, 2, out=torch.empty_like(x))), x, y)
    with pytest.raises(RuntimeError, match="out="):
        diagnostics.diagnose_gradient(bound)


def test_rounding_raises_zero_gradient_error():
    layer, x, y = build_problem()
    with pytest.raises(diagnostics.ZeroGradientError):
        PGD().perturb(lambda x: layer(x.round()), x, y, THREAT)


def build_inference_scale(layer):
    with torch.inference_mode():
        scale = torch.ones(20)
    # The straight-through estimator has to keep its `detach`.
    return lambda x: layer(scale * (x + ((x * 1e6).round() / 1e6 - x).detach()))


def build_inference_weights(layer):
    with torch.inference_mode():
        copy = nn.Linear(20, 2)
        copy.load_state_dict(layer.state_dict())
    return copy


def build_inner_gradient(layer):
    def forward(x):
        (gradient,) = torch.autograd.grad(x.square().sum() / 2, x, create_graph=True)
        return layer(gradient)

    return forward


def build_detached_inner_gradient(layer):
    def forward(x):
        with torch.enable_grad():
            probe = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(probe.square().sum(), probe)
        return layer(x + 0 * gradient)

    return forward


def build_reentrant_checkpoint(layer):
    return lambda x: checkpoint(layer, x, use_reentrant=True) if x.requires_grad else layer(x)


@pytest.mark.parametrize(
    "build_model",
    [
        build_inference_scale,
        build_inference_weights,
        build_inner_gradient,
        build_detached_inner_gradient,
        build_reentrant_checkpoint,
    ],
)
def test_exact_gradient_is_recovered(build_model):
    layer, x, y = build_problem()
    model = build_model(layer)
    assert diagnostics.diagnose_gradient(bind(model, x, y)) == ("exact", False)
    assert_attack_is_exact(model, layer, x, y)
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    "freeze",
    [torch.no_grad(), torch.inference_mode(), lambda f: lambda x: f(x).detach(), lambda f: lambda x: f(x).data],
    ids=["no_grad", "inference_mode", "detach", "data"],
)
def test_frozen_backbone_is_attacked_but_not_trained(freeze):
    layer, x, y = build_problem()
    head = nn.Linear(2, 2)
    head.weight.data = torch.eye(2)
    head.bias.data.zero_()
    backbone = freeze(layer.forward)
    assert_attack_is_exact(lambda x: head(backbone(x).clone()), layer, x, y)
    ModelAdapter(head, lambda x: head(backbone(x).clone())).bind((x, y)).logits(x).sum().backward()
    assert layer.weight.grad is None


def test_random_model_is_detected():
    layer, x, y = build_problem()
    noisy = bind(lambda x: layer(x + torch.randn_like(x)), x, y)
    assert diagnostics.is_random(noisy)
    assert not diagnostics.depends_on_batch(noisy)
    assert not diagnostics.is_random(bind(layer, x, y))
    with pytest.warns(diagnostics.RandomModelWarning):
        diagnostics.validate_gradient(noisy)


@pytest.mark.parametrize(
    ("step", "expected"),
    [(lambda x: x - x.mean(0), True), (lambda x: x / x.max(), True), (lambda x: x - x.mean(1, keepdim=True), False)],
)
def test_batch_dependence_is_detected(step, expected):
    layer, x, y = build_problem()
    x = x * torch.linspace(0.2, 1, len(x))[:, None]
    assert diagnostics.depends_on_batch(bind(lambda x: layer(step(x)), x, y)) == expected


@pytest.mark.parametrize("batch_size", [4, 48])
def test_fixed_batch_size_is_detected(batch_size):
    layer, x, y = build_problem()
    bound = bind(lambda x: layer(x.view(batch_size, 20)), x[:batch_size], y[:batch_size])
    assert not diagnostics.accepts_other_batch_sizes(bound)
    assert diagnostics.accepts_other_batch_sizes(bind(layer, x, y))
