import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_adv import L1, L2, PGD, Ensemble, Linf, Spatial, UnionThreat, evaluate
from lightning_adv.evaluation import AutoAttack, chunking, diagnostics, evaluator
from lightning_adv.evaluation.progress import ProgressBar
from tests.evaluation.problems import WrappedModel, build_linear_problem, compute_distances, run_evaluation
from tests.helpers import assert_same_weights, build_conv_net, build_loader, copy_state_dict, generate_images

THREAT = Linf(0.1, None)
QUICK = Ensemble(effort=0.1)
MODEL, X, Y = build_linear_problem()
DISTANCES = compute_distances(MODEL, X, Y)


def test_result_does_not_depend_on_data_format(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_EXAMPLES", 16)
    model = build_conv_net().eval()
    x, _ = generate_images(40)
    y = model(x).argmax(1)

    def get_random_starts(data, **options):
        return run_evaluation(model, data, Linf(0.03), PGD(steps=0), keep_examples=True, **options).examples

    expected = get_random_starts((x, y))
    assert not torch.equal(expected, x)
    assert not torch.equal(expected, get_random_starts((x, y), seed=1))
    for data in (
        TensorDataset(x, y),
        build_loader(x, y, batch_size=7),
        {"image": x, "label": y},
        iter(build_loader(x, y)),
        (x.numpy(), y.numpy()),
        list(zip(x, y, strict=True)),
    ):
        assert torch.equal(get_random_starts(data), expected)


def test_at_most_one_chunk_is_buffered(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_EXAMPLES", 16)
    model, x, y = build_linear_problem(64)
    loaded = []
    loaded_counts = []
    model.register_forward_hook(lambda *_: loaded_counts.append(len(loaded)))

    def generate_batches():
        for batch in zip(x.split(8), y.split(8), strict=True):
            loaded.append(batch)
            yield batch

    report = run_evaluation(model, generate_batches(), THREAT, Ensemble(effort=0.05))
    assert [count for count in range(2, 9) if loaded_counts.count(count) > 1] == [2, 4, 6, 8]
    assert torch.equal(report.robust, compute_distances(model, x, y) > 0.1)


def test_max_examples_stops_loading():
    loader = iter(build_loader(X, Y))
    report = run_evaluation(MODEL, loader, THREAT, QUICK, max_examples=19)
    assert torch.equal(report.robust, DISTANCES[:19] > 0.1)
    assert report.conditions["max_examples"] == 19
    assert torch.equal(next(loader)[0], X[24:32])


def test_model_and_global_random_state_are_unchanged():
    model = build_conv_net(dropout=0.5)
    weights = copy_state_dict(model)
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        report = run_evaluation(model, generate_images(), Linf(0.01), Ensemble(effort=0.05))
    assert report.findings == []
    assert model.training
    assert_same_weights(weights, model, 0)
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("label_count", [1, 3])
def test_binary_and_multilabel_models_match_closed_form(label_count):
    model = nn.Linear(8, label_count)
    x = torch.randn(50, 8)
    y = (model(x) > 0).float()
    report = run_evaluation(model, (x, y.squeeze(1)), THREAT, QUICK, task="multilabel")
    expected = (model(x).abs() > 0.1 * model.weight.norm(1, dim=1)).all(1)
    assert torch.equal(report.robust, expected)
    assert report.per_class[-1].robust_accuracy == pytest.approx(expected[y[:, -1] == 1].float().mean().item())


def test_examples_with_ignored_label_are_excluded():
    is_ignored = torch.arange(60) % 4 == 1
    report = run_evaluation(MODEL, (X, Y.masked_fill(is_ignored, 255)), THREAT, QUICK, ignore_index=255)
    assert torch.equal(report.robust, DISTANCES[~is_ignored] > 0.1)


def test_sequences_of_different_lengths_keep_their_order():
    class BagOfWords(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(20, 4)
            self.head = nn.Linear(4, 2)

        def forward(self, ids):
            return self.head(self.words(ids).mean(1))

    model = BagOfWords()
    texts = [torch.randint(20, (5, length)) for length in (3, 6, 3)]
    data = [{"input_ids": ids, "labels": model(ids).argmax(1)} for ids in texts]
    report = run_evaluation(model, data, Linf(0.3, None), QUICK, embedding="words", keep_examples=True)
    margins = torch.cat([model(ids).diff()[:, 0].abs() for ids in texts])
    assert torch.equal(report.robust, margins > 0.3 * model.head.weight.diff(dim=0).norm(1))
    embeddings = [row for ids in texts for row in model.words(ids)]
    assert all((x_adv - x).abs().max() <= 0.3 + 1e-6 for x_adv, x in zip(report.examples, embeddings, strict=True))


def test_fixed_batch_size_model_supports_curve_and_max_examples():
    fixed = WrappedModel(MODEL, lambda x: x.view(8, 12))
    report = run_evaluation(fixed, build_loader(X, Y), THREAT, QUICK, curve=[0.05], max_examples=21)
    assert report.curve()[1] == [(DISTANCES[:21] > radius).double().mean() for radius in (0, 0.05, 0.1)]


def test_per_feature_radii_with_normalization_match_closed_form():
    model, x, y = build_linear_problem(class_count=2)
    radii = torch.tensor([0.0, 0.4] * 6)
    report = run_evaluation(model, (x, y), Linf(radii, None, mean=1, std=2), QUICK, keep_examples=True)
    margins = model(x).diff()[:, 0] * (2 * y - 1)
    assert torch.equal(report.robust, margins > (model[1].weight.diff(dim=0).abs() * radii / 2).sum())
    assert torch.equal(report.examples[:, ::2], x[:, ::2])


@pytest.mark.parametrize("curve", [True, [0.3, "1/20", 0, 0.1]])
def test_curve_matches_closed_form(curve):
    radii, accuracies = run_evaluation(MODEL, (X, Y), THREAT, Ensemble(effort=0.05), curve=curve).curve()
    assert radii == pytest.approx([index / 80 for index in range(9)] if curve is True else [0, 0.05, 0.1, 0.3])
    assert accuracies == [(radius < DISTANCES).double().mean() for radius in radii]


def test_union_and_its_members_match_closed_form():
    members = [Linf(0.1, None), L2(0.3, None), L1(0.7, None)]
    report = run_evaluation(MODEL, (X, Y), UnionThreat(members), QUICK, keep_examples=True)
    expected = torch.stack([compute_distances(MODEL, X, Y, threat.order) > threat.eps for threat in members])
    assert list(report.members) == ["linf_0.1", "l2_0.3", "l1_0.7"]
    assert torch.equal(torch.stack([member.robust for member in report.members.values()]), expected)
    assert torch.equal(report.robust, expected.all(0))
    assert report.robust.sum() < expected[0].sum()
    assert torch.equal(MODEL(report.examples).argmax(1) == Y, report.robust)
    assert UnionThreat.from_config(report.threat) == UnionThreat(members)


def test_union_members_with_equal_names_are_numbered():
    threats = [Linf(torch.full((12,), radius), None) for radius in (0.1, 0.2)]
    assert list(run_evaluation(MODEL, (X, Y), threats, PGD(steps=1)).members) == ["linf", "linf_2"]


def test_8_bit_examples_stay_adversarial_after_saving():
    x = (torch.rand(60, 12) * 255).round() / 255
    y = MODEL(x).argmax(1)
    report = run_evaluation(MODEL, (x, y), L2(0.1, bits=8), QUICK, keep_examples=True)
    saved = (report.examples * 255).round().byte() / 255
    assert not report.robust.all()
    assert torch.equal(MODEL(saved).argmax(1) == y, report.robust)
    assert (saved - x).norm(dim=1).max() <= 0.1 + 1e-6


def test_transformations_get_worst_of_100():
    x = torch.zeros(6, 1, 9, 9)
    x[:, 0, 4, 4] = 1

    def read_center(image):
        return torch.stack([image[:, 0, 4, 4], torch.tensor(0.5).expand(len(image))], 1)

    small, large = (run_evaluation(read_center, (x, torch.zeros(6).long()), Spatial(0, shift)) for shift in (0.2, 1))
    assert small.robust_accuracy == 1
    assert large.robust_accuracy == 0
    assert large.attack == "WorstOf(tries=100)"


def test_transfer_attack_follows_surrogate_and_is_scored_on_model():
    model, x, y = build_linear_problem(class_count=2)
    surrogate = build_linear_problem(class_count=2, seed=1)[0]
    surrogate[1].weight.data += model[1].weight.data
    black_box = WrappedModel(model, lambda x: torch.from_numpy(x.numpy()))
    report = run_evaluation(black_box, (x, y), Linf(0.2, None), surrogate=surrogate)
    x_adv = x - 0.2 * (surrogate[1].weight.diff(dim=0) * (2 * y - 1)[:, None]).sign()
    assert torch.equal(report.robust, (model(x_adv).argmax(1) == y) & report.correct)
    assert (compute_distances(model, x, y) > 0.2).sum() < report.robust.sum() < report.correct.sum()
    assert report.findings == [diagnostics.TRANSFER_FINDING]
    assert report.conditions["surrogate"] == "Sequential"


def test_progress_bar_shows_robust_accuracy(capsys):
    report = evaluate(MODEL, (X, Y), THREAT, Ensemble(effort=0.05))
    last_line = capsys.readouterr().err.strip().split("\r")[-1]
    assert "60/60" in last_line
    assert f"robust {report.robust_accuracy:.2%}" in last_line


def test_progress_advances_through_radii_of_curve(monkeypatch):
    completed = []
    monkeypatch.setattr(ProgressBar, "update_chunk", lambda _, __, completed_runs: completed.append(completed_runs))
    run_evaluation(MODEL, (X, Y), THREAT, PGD(), curve=[0.05, 0.2])
    assert completed == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "empty|0 batches"),
        ({"data": (X[:0], Y[:0])}, "empty|0 examples"),
        ({"data": (X, torch.full_like(Y, -100))}, "labels are ignored"),
        ({"data": X}, "loader"),
        ({"data": [(X, Y), (X, Y + 1)]}, "[Ll]abel 5"),
        ({"data": (X, Y[:5])}, r"\(5,\)"),
        ({"data": (X / 0, Y)}, "NaN or infinity"),
        ({"model": WrappedModel(MODEL, postprocess=torch.log)}, "NaN logit on a clean input"),
        ({"model": WrappedModel(MODEL, torch.sqrt), "data": (X.abs(), Y)}, "NaN logit on a perturbed input"),
        ({"threat": Linf(0.1)}, "outside the threat's bounds"),
        ({"threat": []}, "at least 1 threat model"),
        ({"attack": "strongest"}, "must be 'ensemble', 'autoattack' or an attack"),
        ({"attack": []}, "empty list"),
        ({"attack": "autoattack", "threat": Spatial(10)}, "requires Linf, L2 or L1, not Spatial"),
        ({"curve": 0.2}, "list of radii"),
        ({"curve": [-1]}, "at least 0"),
        ({"curve": True, "threat": Linf(0, None)}, "radius above 0"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_examples": 0}, "max_examples must be"),
        ({"backend": "jit"}, "backend must be"),
        ({"targets": "nearest"}, "targets must be"),
        ({"targets": 5}, r"Target 5 is outside \[0, num_classes=5\)"),
        ({"targets": Y}, r"targets\[0\] equals"),
        ({"targets": (Y[:9] + 1) % 5}, "targets has 9 entries"),
        ({"surrogate": nn.Linear(12, 3)}, "surrogate does not fit"),
        ({"surrogate": nn.Linear(12, 6)}, "surrogate has 6 outputs, but model has 5"),
        ({"surrogate": MODEL, "attack": AutoAttack()}, r"not AutoAttack\(\)"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_evaluation(**{"model": MODEL, "data": (X, Y), "threat": THREAT} | arguments)


def test_loader_may_reuse_its_buffers():
    def generate_batches():
        x = torch.empty(20, 12)
        y = torch.empty(20, dtype=torch.long)
        for rows in torch.arange(60).split(20):
            yield x.copy_(X[rows]), y.copy_(Y[rows])

    assert torch.equal(run_evaluation(MODEL, generate_batches(), THREAT, QUICK).robust, DISTANCES > 0.1)


def test_per_example_list_stays_aligned_with_its_rows():
    def shift_by_site(x, site):
        return MODEL(x + torch.tensor([name == "b" for name in site])[:, None])

    sites = ["a", "b", "b"] * 4
    shifted = X[:12] + torch.tensor([0, 1, 1] * 4)[:, None]
    y = MODEL(shifted).argmax(1)
    data = [{"x": X[rows], "y": y[rows], "site": sites[rows]} for rows in (slice(5), slice(5, 12))]
    report = run_evaluation(shift_by_site, data, THREAT, QUICK)
    assert torch.equal(report.robust, compute_distances(MODEL, shifted, y) > 0.1)


@pytest.mark.parametrize("batch_size", [1, 40])
def test_runner_gets_backend_and_same_validation_examples_for_any_batch_size(monkeypatch, batch_size):
    runners = []

    class RecordingRunner(evaluator.AttackRunner):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            runners.append(self)

    monkeypatch.setattr(evaluator, "AttackRunner", RecordingRunner)
    run_evaluation(MODEL, DataLoader(TensorDataset(X, Y), batch_size), THREAT, PGD(), backend="eager")
    (runner,) = runners
    assert runner.backend == "eager"
    assert torch.equal(runner.trial[0].x, X[:32])
