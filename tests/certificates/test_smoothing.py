import math

import numpy as np
import pytest
import torch
from scipy.stats import binom, norm
from torch import nn
from torchmetrics import MetricCollection

from lightning_adv import L2, PGD, Linf
from lightning_adv.attacks import FMN
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.certificates import (
    Certificate,
    CertifiedAccuracy,
    GaussianNoise,
    SmoothedClassifier,
    certify,
)
from lightning_adv.certificates.sampling import SamplingPlan
from lightning_adv.methods import Method
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_conv_net,
    build_loader,
    build_trainer,
    copy_state_dict,
    generate_images,
)

UNBOUNDED = L2(0.5, bounds=None)


def build_halfspace(distances, shape=(4,), outputs=2):
    """Return a linear model and inputs at `distances` from its boundary, which smoothing does not move."""
    normal = nn.functional.normalize(torch.randn(math.prod(shape)), dim=0)
    linear = nn.Linear(len(normal), outputs, bias=False)
    linear.weight.data = torch.stack([-normal, normal])[-outputs:]
    x = (torch.as_tensor(distances)[:, None] * normal).view(-1, *shape)
    return nn.Sequential(nn.Flatten(), linear), x, torch.ones(len(x), dtype=torch.long)


@pytest.mark.parametrize(("shape", "outputs"), [((4,), 2), ((4,), 1), ((2, 3, 2, 2), 2)])
def test_linear_model_radius_is_just_below_boundary_distance(shape, outputs):
    distances = torch.tensor([-0.8, -0.3, 0.2, 0.6, 1.0])
    model, x, y = build_halfspace(distances, shape, outputs)
    certificate = SmoothedClassifier(model, UNBOUNDED, 0.5, samples=20_000, radii="all", seed=0).certify(x)
    assert certificate.prediction.tolist() == [0, 0, 1, 1, 1]
    report = certify(model, build_loader(x, y, batch_size=2), UNBOUNDED, 0.5, samples=20_000, radii="all")
    for shortfall in (distances.abs() - certificate.radius, (distances - report.radius)[2:]):
        assert 0 < shortfall.min() < shortfall.max() < 0.06
    assert report.radius[:2].tolist() == [0, 0]
    assert report.draws[:2].max() < 1000 < report.draws[2:].min() == 20_000


def test_sigma_and_radius_are_in_pixel_units():
    model, raw, y = build_halfspace([0.1, 0.3], (2, 3))
    mean = torch.tensor([[0.5], [0.1]])
    std = torch.tensor([[0.2], [3.0]])
    threat = L2(0.2, None, mean=mean[:, 0], std=std[:, 0])
    options = {"samples": 2000, "radii": "all"}
    normalized = certify(
        model, ((raw - mean) / std, y), threat, 0.2, forward=lambda x: model(x * std + mean), **options
    )
    torch.testing.assert_close(normalized.radius, certify(model, (raw, y), L2(0.2, None), 0.2, **options).radius)


@pytest.mark.parametrize("radii", [(0.0, 1.0), None])
def test_false_certificate_rate_with_early_stopping_is_at_most_alpha(radii):
    rng = np.random.default_rng(0)
    examples = 20_000
    plan = SamplingPlan(1.0, 2000, 0.1, radii)
    certified, _ = plan.certify_examples(lambda rows, draws: rng.binomial(draws, norm.cdf(1.0), len(rows)), examples)
    assert 0.08 * examples < (certified > 1.0).sum() < binom.isf(1e-4, examples, 0.1)


def test_early_stopping_certifies_same_examples_with_tenth_of_samples():
    probabilities = norm.cdf(np.linspace(-1, 4, 2000))
    stage_ends = [0, *(64 << k for k in range(11)), 100_000]
    vote_counts = np.random.default_rng(0).binomial(np.diff(stage_ends), probabilities[:, None])

    def run_plan(radii):
        stage_votes = iter(vote_counts.T)
        return SamplingPlan(1.0, 100_000, 0.001, radii).certify_examples(
            lambda rows, _: next(stage_votes)[rows], len(probabilities)
        )

    early, draws = run_plan((2.0,))
    full, _ = run_plan(None)
    assert ((early > 2) == (full > 2)).all()
    assert draws.mean() < 10_000


def test_attacks_fail_within_certified_radius():
    model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 3, bias=False))
    x = 2 * torch.randn(12, 2)
    certificate = SmoothedClassifier(model, UNBOUNDED, 0.5, samples=2000, radii="all", seed=0).certify(x)
    x, y, radius = (
        values[certificate.radius > 0] for values in (x, certificate.prediction, certificate.radius.float())
    )
    # In two dimensions the smoothed classifier can be integrated, on a grid of the noise's quantiles.
    quantiles = torch.special.ndtri((torch.arange(24) + 0.5) / 24)
    noise = 0.5 * torch.cartesian_prod(quantiles, quantiles)

    def smoothed(points):
        logits = model(points[:, None] + noise)
        soft = (5 * logits).softmax(2).mean(1)
        votes = nn.functional.one_hot(logits.argmax(2), 3).float().mean(1)
        return 10 * (votes + soft - soft.detach() - 0.5)

    for attack in (PGD(steps=20), FMN(steps=20, bisections=0)):
        inside, outside = (attack.perturb(smoothed, x, y, L2(k * radius, None), objective="margin") for k in (1, 2))
        assert (smoothed(inside).argmax(1) == y).all()
        assert (smoothed(outside).argmax(1) != y).sum() >= 3


def test_radii_match_art():
    pytest.importorskip("statsmodels", reason="ART's certificates need statsmodels")
    art = pytest.importorskip("art.estimators.certification.randomized_smoothing")
    model, x, _ = build_halfspace([-0.4, 0.3, 0.7, 9.0])
    np.random.seed(0)
    peer = art.PyTorchRandomizedSmoothing(model, nn.CrossEntropyLoss(), (4,), 2, device_type="cpu", scale=0.5)
    classes, radii = peer.certify(x.numpy(), 10_000, batch_size=5000)
    certificate = SmoothedClassifier(model, UNBOUNDED, 0.5, samples=10_000, radii="all", seed=0).certify(x)
    assert certificate.prediction.tolist() == classes.tolist()
    np.testing.assert_allclose(certificate.radius, radii, atol=0.04)
    assert certificate.radius[-1].item() == pytest.approx(radii[-1])


def test_predict_and_certify_abstain_only_on_boundary():
    model, x, _ = build_halfspace([-0.2, 0.0, 0.2])
    smoothed = SmoothedClassifier(model, UNBOUNDED, 0.5, seed=0)
    assert smoothed.predict(x).tolist() == smoothed.certify(x).prediction.tolist() == [0, -1, 1]


def test_batch_size_is_respected_and_model_and_global_rng_are_unchanged():
    model = build_conv_net(dropout=0.5)
    data = generate_images(6)
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    before = copy_state_dict(model)
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        first, again, other = (
            certify(model, data, L2(0.1), 0.25, samples=300, batch_size=50, radii="all", seed=seed)
            for seed in (1, 1, 2)
        )
    assert first.radius.tolist() == again.radius.tolist() != other.radius.tolist()
    assert max(sizes) == 50
    assert model.training
    assert torch.equal(rng_state, torch.get_rng_state())
    assert_same_weights(before, model, atol=0)
    assert SmoothedClassifier(model, L2(0.1), 0.25).seed != SmoothedClassifier(model, L2(0.1), 0.25).seed


def test_model_without_gradients_is_certified():
    x, y = torch.tensor([[3.0, 0.0]]), torch.tensor([0])
    assert certify(nn.Identity(), (x, y), UNBOUNDED, 0.5, forward=torch.round).certified_accuracy == 1


def test_report_metric_and_plot_show_same_curve():
    model, x, y = build_halfspace([-1.0, 0.1, 0.4, 0.8])
    smoothed = SmoothedClassifier(model, UNBOUNDED, 0.5, radii=[0, 0.25], seed=0)
    report = smoothed.evaluate((x, y))
    metric = CertifiedAccuracy([0, 0.25, 0.5])
    for rows in (slice(1), slice(1, 4)):
        metric.update(smoothed.certify(x[rows]), y[rows])
    assert metric.compute().tolist() == report.curve()[1] == [0.75, 0.5, 0.25]
    assert report.plot().axes[0].lines[0].get_xydata().tolist() == [[0, 0.75], [0.25, 0.5], [0.5, 0.25]]
    assert report.certified_accuracy == 0.25
    assert repr(report).split()[-2:] == ["0.5", "25.00%"]
    for undecided in (lambda: report.accuracy_at(0.3), lambda: CertifiedAccuracy(0.3)(smoothed.certify(x), y)):
        with pytest.raises(ValueError, match="Add it to radii="):
            undecided()
    radii, accuracies = certify(model, (x, y), UNBOUNDED, 0.5, samples=10_000, radii="all").curve()
    assert accuracies == [0.75, 0.5, 0.25, 0]
    assert radii == pytest.approx([0, 0.1, 0.4, 0.8], abs=0.06)


def test_metric_collection_separates_radii_and_rejects_abstention_as_label():
    metrics = MetricCollection({"near": CertifiedAccuracy(0.1), "far": CertifiedAccuracy("1/2")})
    for radius in (1.0, 0.3):
        metrics.update(Certificate(torch.tensor([1]), torch.tensor([radius]), 2, None), torch.tensor([1]))
    assert metrics.compute() == {"near": 1.0, "far": 0.5}
    with pytest.raises(ValueError, match="abel -1"):
        metrics.update(Certificate(torch.tensor([-1]), torch.tensor([0.0]), 2, None), torch.tensor([-1]))


def test_gaussian_noise_is_fresh_unclipped_and_in_pixel_units():
    inputs_seen = []
    method = GaussianNoise("1/4")

    class RecordingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            inputs_seen.append(batch[0])
            return super().training_step(batch, batch_idx)

    callback = AdversarialTraining(L2(0.5, mean=0.5, std=[0.5, 0.125]), method=Method.from_config(method.to_config()))
    build_trainer(callback, max_epochs=2).fit(
        RecordingModule(), build_loader(torch.zeros(200, 2, 6, 6), generate_images(200)[1], batch_size=200)
    )
    assert inputs_seen[0].std((0, 2, 3)).tolist() == pytest.approx([0.5, 2.0], rel=0.03)
    assert inputs_seen[0][:, 0].max() > 1.2
    assert not torch.equal(*inputs_seen)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": []}, "empty|0 batches"),
        ({"data": (torch.rand(0, 3), torch.zeros(0))}, "batch is empty"),
        ({"data": (torch.rand(2, 3), torch.tensor([0, 3]))}, "abel 3"),
        ({"data": (torch.rand(2, 3), torch.ones(2, 3))}, "multilabel"),
        ({"data": (torch.rand(2, 3) - 2, torch.tensor([0, 1]))}, "pass mean= and std="),
        ({"forward": lambda x: 3 * x.log()}, "NaN logit"),
        ({"threat": Linf(0.1)}, "certifies an L2 radius"),
        ({"threat": L2(1.0)}, "0.9528 at most.*218,4.. samples"),
        ({"data": (torch.rand(2, 3), torch.tensor([0, -100]))}, "ignored label"),
        ({"sigma": 0}, "sigma"),
        ({"alpha": 0.999}, "alpha"),
        ({"radii": "some"}, "radii"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        certify(
            **{"model": nn.Identity(), "data": generate_images(4, shape=(3,)), "threat": L2(0.1), "sigma": 0.25}
            | change
        )


class FunctionModel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x + 0.01 * x.roll(1, 0),
        lambda x: x * torch.tensor([len(x), 1, 1]),
        lambda x: x - x.mean(0) + 0.1 * torch.randn_like(x),
    ],
    ids=["centered", "weak dependence", "batch size", "random"],
)
@pytest.mark.parametrize("count", [1, 5])
def test_batch_dependent_model_is_rejected(function, count):
    x, y = generate_images(count, shape=(3,))
    smoothed = SmoothedClassifier(FunctionModel(function), L2(0.1), 0.25, samples=200)
    with pytest.raises(ValueError, match="rest of its batch"):
        smoothed.evaluate((x, y))
    with pytest.raises(ValueError, match="rest of its batch"):
        smoothed.predict(x)


def test_random_model_is_certified_reproducibly():
    model = FunctionModel(lambda x: x + 0.5 * torch.randn_like(x))
    data = torch.tensor([[1.0, 0.0]]), torch.tensor([0])
    first, second = (certify(model, data, L2(0.1), 0.25, samples=500, radii="all").radius for _ in range(2))
    assert first == second > 0.1


def test_predict_requires_enough_samples_for_significance():
    model, x, _ = build_halfspace([9.0])
    smoothed = SmoothedClassifier(model, UNBOUNDED, 0.5)
    assert smoothed.predict(x, samples=11).tolist() == [1]
    with pytest.raises(ValueError, match=r"samples=10.*at least 11"):
        smoothed.predict(x, samples=10)


def test_probability_output_is_thresholded_at_one_half():
    model = FunctionModel(lambda x: 1 / (1 + (-x).exp()))
    x = torch.tensor([[-3.0], [3.0]])
    assert SmoothedClassifier(model, UNBOUNDED, 0.5).predict(x).tolist() == [0, 1]
    assert (certify(model, (x, torch.ones(2)), UNBOUNDED, 0.5, samples=500).radius > 0).tolist() == [False, True]
