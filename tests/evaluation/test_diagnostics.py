import pytest
import torch
from torch import nn

from lightning_adv import PGD, Ensemble, Linf, Square
from lightning_adv.adapters.diagnostics import RandomModelWarning
from lightning_adv.evaluation import diagnostics
from tests.evaluation.problems import (
    WrappedModel,
    assert_matches_distances,
    build_linear_problem,
    compute_distances,
    reverse_gradient,
    run_evaluation,
)

THREAT = Linf(0.1, None)
QUICK = Ensemble(effort=0.1)


class ZeroBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x * 500).round() / 500

    @staticmethod
    def backward(context, gradient):
        return torch.zeros_like(gradient)


@pytest.mark.parametrize("postprocess", [lambda z: (1000 * z).softmax(1), lambda z: (1000 * z).softmax(1).log()])
def test_saturated_softmax_is_attacked_through_its_logits(postprocess):
    model, x, y = build_linear_problem()
    report = run_evaluation(WrappedModel(model, postprocess=postprocess), (x, y), THREAT, QUICK)
    assert report.findings == [diagnostics.SOFTMAX_FINDING]
    assert "Square" not in report.broken
    assert_matches_distances(report, compute_distances(model, x, y), 0.1, 1e-5)


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: (x * 500).round() / 500,
        lambda x: (x * 500).round_() / 500,
        lambda x: (x * 1000).long().float() / 1000,
        lambda x: x // 0.001 * 0.001,
        lambda x: (x * 1000).long().clamp(-9000, 9000).view(len(x), -1) / 1000,
        ZeroBackward.apply,
    ],
    ids=["round", "in-place round", "cast", "floor division", "integer operations", "zero backward"],
)
def test_quantization_is_bypassed_with_bpda(preprocess):
    model, x, y = build_linear_problem()
    report = run_evaluation(WrappedModel(model, preprocess), (x, y), THREAT, QUICK)
    assert report.findings == [diagnostics.BPDA_FINDING]
    assert "Square" not in report.broken
    assert_matches_distances(report, compute_distances(model, x, y), 0.1, 0.002)
    with pytest.raises(RuntimeError, match=r"gradient|derivative"):
        run_evaluation(WrappedModel(model, preprocess), (x, y), THREAT, PGD())


@pytest.mark.parametrize("preprocess", [lambda x: x.detach(), lambda x: x.data], ids=["detach", "data"])
def test_detached_input_is_attacked_with_gradients(preprocess):
    model, x, y = build_linear_problem()
    report = run_evaluation(WrappedModel(model, preprocess), (x, y), THREAT, QUICK)
    assert "Square" not in report.broken
    assert torch.equal(report.robust, compute_distances(model, x, y) > 0.1)


@pytest.mark.parametrize("preprocess", [lambda x: (x > 0).float(), lambda x: (torch.zeros(12) < x) * 1.0])
def test_threshold_is_bypassed_with_bpda(preprocess):
    model, x, y = build_linear_problem(class_count=2)
    binarized = WrappedModel(model, preprocess)
    direction = (model[1].weight.diff(dim=0) * (2 * y - 1)[:, None]).sign()
    report = run_evaluation(binarized, (x, y), Linf(0.3, None), QUICK)
    assert report.findings[0] == diagnostics.BPDA_FINDING
    assert torch.equal(report.robust, binarized(x - 0.3 * direction).argmax(1) == y)


@pytest.mark.parametrize("noise", [0, 1e-2])
def test_partial_quantization_is_bypassed_with_bpda(noise):
    model, x, y = build_linear_problem(shape=(200,))

    def quantize_most_features(x):
        return torch.cat([x[:, :4], (x[:, 4:] * 2000).round() / 2000], 1) + noise * torch.randn_like(x)

    report = run_evaluation(WrappedModel(model, quantize_most_features), (x, y), Linf(0.03, None), QUICK)
    assert diagnostics.BPDA_FINDING in report.findings
    assert_matches_distances(report, compute_distances(model, x, y), 0.03, 0.004)


def test_numpy_model_gets_black_box_attacks():
    model, x, y = build_linear_problem(class_count=2)
    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())

    def numpy_model(x):
        return torch.from_numpy(x.detach().numpy() @ weight.T + bias)

    report = run_evaluation(numpy_model, (x, y), THREAT, QUICK)
    assert report.findings == [diagnostics.NO_GRADIENT_FINDING]
    assert list(report.broken) == ["Square"]
    assert_matches_distances(report, compute_distances(model, x, y), 0.1, 0.005)
    assert run_evaluation(numpy_model, (x, y), THREAT, Square(steps=50)).robust_accuracy < report.clean_accuracy


def test_failing_backward_pass_raises_its_cause():
    def fail(gradient):
        raise RuntimeError("kernel failure")

    def register_failure(x):
        if x.requires_grad:
            x.register_hook(fail)
        return x

    model, x, y = build_linear_problem()
    with pytest.raises(RuntimeError, match="kernel failure"):
        run_evaluation(WrappedModel(model, register_failure), (x, y), THREAT)


def test_forward_that_calls_autograd_is_attacked_with_gradients():
    def add_zero_gradient(x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return x + 0 * torch.autograd.grad(leaf.sin().sum(), leaf)[0]

    model, x, y = build_linear_problem()
    report = run_evaluation(WrappedModel(model, add_zero_gradient), (x, y), THREAT, QUICK)
    assert "Square" not in report.broken
    assert torch.equal(report.robust, compute_distances(model, x, y) > 0.1)


def test_square_detects_misleading_gradients():
    model, x, y = build_linear_problem(100)
    masked = WrappedModel(model, reverse_gradient)
    report = run_evaluation(masked, (x, y), THREAT)
    assert "gradient masking" in report.findings[0]
    assert_matches_distances(report, compute_distances(model, x, y), 0.1, 0.005)
    assert run_evaluation(masked, (x, y), THREAT, PGD(steps=20)).robust_accuracy > report.robust_accuracy + 0.15


def test_zero_gradient_at_some_inputs_is_reported():
    model, x, y = build_linear_problem()
    x[:4] = -x[:4].abs()
    assert (
        diagnostics.ZERO_GRADIENT_FINDING
        in run_evaluation(WrappedModel(model, torch.relu), (x, y), THREAT, QUICK).findings
    )


def test_random_model_is_attacked_with_eot():
    model, x, _ = build_linear_problem(300, class_count=2)
    y = model(x).argmax(1)
    threat = Linf(0.15, None)

    def add_noise(x):  # The predictions stay close to the linear model's, and the gradients are mostly noise.
        noise = torch.randn_like(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * (1 + 2 * noise))
        return model(x + 0.01 * noise)

    expected = (compute_distances(model, x, y) > 0.15).float().mean()
    report = run_evaluation(add_noise, (x, y), threat)
    with pytest.warns(RandomModelWarning):
        single = run_evaluation(add_noise, (x, y), threat, PGD(steps=3))
    assert report.findings == [diagnostics.RANDOM_FINDING]
    assert single.findings == [diagnostics.UNCORRECTED_RANDOM_FINDING]
    assert expected - 0.02 < report.robust_accuracy < expected + 0.03 < single.robust_accuracy


def test_random_model_result_depends_only_on_seed():
    model, x, y = build_linear_problem()
    noisy = WrappedModel(model, lambda x: x + 0.3 * torch.randn_like(x))
    first, second, other = (
        run_evaluation(noisy, (x, y), THREAT, Square(steps=3), seed=seed).broken_by for seed in (0, 0, 1)
    )
    assert first == second != other


def test_batch_dependent_model_is_evaluated_on_its_own_batches():
    model, x, _ = build_linear_problem(32)
    model.insert(0, nn.BatchNorm1d(12, track_running_stats=False))
    data = [(batch, model(batch).argmax(1)) for batch in (x[:16], x[16:] + 5)]
    report = run_evaluation(model, data, Linf(0.001, None), PGD())
    assert report.findings == [diagnostics.BATCH_DEPENDENT_FINDING]
    assert report.clean_accuracy == 1


def test_sigmoid_without_autograd_node_is_not_read_as_logit():
    model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())
    x = torch.randn(50, 8)
    data = x, model(x)[:, 0].round().detach()
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    expected = model[0](x)[:, 0].abs() > 0.1 * model[0].weight.norm(1)
    variants = exported, lambda x: exported(x), torch.no_grad()(model.forward), lambda x: 1 / (1 + (-model[0](x)).exp())
    for variant in variants:
        assert torch.equal(run_evaluation(variant, data, THREAT, PGD(steps=2)).robust, expected)


@pytest.mark.parametrize(
    ("preprocess", "batch_size"),
    [(lambda x: x - x.mean(), 1), (lambda x: x.view(1, 12), 1), (lambda x: x.view(4, 12), 4)],
)
def test_batches_are_not_concatenated_for_model_that_needs_them_whole(preprocess, batch_size):
    model, x, _ = build_linear_problem(8)
    model = WrappedModel(model, preprocess)
    data = [(batch, model(batch).argmax(1)) for batch in (x + 3 * torch.arange(8)[:, None]).split(batch_size)]
    assert run_evaluation(model, data, Linf(1e-5, None), PGD(steps=1)).robust_accuracy == 1
