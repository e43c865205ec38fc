import copy
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ChainDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate

from lightning_adv.metrics import BackdoorSuccessRate
from lightning_adv.poisoning import Blend, Patch, Poisoned, audit
from tests.helpers import assert_same_weights, copy_state_dict
from tests.poisoning.backdoor import (
    FRACTION,
    SOURCE,
    TARGET,
    build_network,
    compute_recall,
    generate_clean_data,
    get_backdoored_model,
    get_poisoned_data,
    train_network,
)


@pytest.fixture(scope="module")
def baseline():
    return audit(get_backdoored_model(), get_poisoned_data(), FRACTION)


def test_retraining_without_suspects_removes_backdoor(baseline):
    assert baseline.poisoned_classes == [TARGET]
    assert compute_recall(baseline) == 1
    assert len(baseline.suspects) <= 0.05 * len(get_poisoned_data())
    x, y = generate_clean_data(400, seed=1).tensors
    before, after = (
        BackdoorSuccessRate(TARGET, SOURCE)(net(x), net(Patch()(x)), y)
        for net in (get_backdoored_model(), train_network(baseline.filtered()))
    )
    assert before > 0.9
    assert after < 0.1


def test_poisons_have_highest_scores(baseline):
    assert set(baseline.scores.topk(len(get_poisoned_data().poisons)).indices.tolist()) == set(
        get_poisoned_data().poisons.tolist()
    )
    assert sorted(baseline.filtered().indices + baseline.suspects.tolist()) == list(range(len(get_poisoned_data())))


@pytest.mark.parametrize("count", [100, 1200])
def test_clean_data_has_no_suspects(count):
    result = audit(train_network(generate_clean_data(count)), generate_clean_data(count), FRACTION)
    assert (result.poisoned_classes, len(result.suspects), len(result.filtered())) == ([], 0, count)


def test_blended_backdoor_is_detected():
    data = Poisoned(generate_clean_data(), Blend(0.5), source=1, target=3, share=FRACTION)
    assert compute_recall(audit(train_network(data), data, FRACTION), data.poisons) == 1


def test_flipped_labels_are_label_suspects():
    data = Poisoned(generate_clean_data(), source=1, target=3, share=FRACTION)
    result = audit(train_network(data), data, FRACTION)
    assert [(flip.source, flip.label) for flip in result.label_flips] == [(1, 3)]
    assert torch.isin(data.poisons, result.label_suspects).all()
    assert len(result.label_suspects) <= 4 * len(data.poisons)
    assert not set(result.filtered(drop_label_suspects=True).indices) & set(data.poisons.tolist())
    assert len(result.filtered()) == len(data) - len(result.suspects)
    assert "labeled 3 resemble class 1" in str(result)


def test_two_targets_with_same_trigger_are_detected():
    data = Poisoned(get_poisoned_data(), Patch(), source=1, target=3, share=FRACTION)
    result = audit(train_network(data), data, 2 * FRACTION)
    assert compute_recall(result, torch.cat([data.poisons, get_poisoned_data().poisons])) == 1


@pytest.mark.parametrize("contamination", [0.002, 0.2])
def test_detection_tolerates_wrong_contamination(contamination):
    assert compute_recall(audit(get_backdoored_model(), get_poisoned_data(), contamination)) == 1


def test_shuffling_and_drop_last_do_not_change_scores(baseline):
    result = audit(get_backdoored_model(), DataLoader(get_poisoned_data(), 70, shuffle=True, drop_last=True), FRACTION)
    torch.testing.assert_close(result.scores, baseline.scores, atol=1e-2, rtol=1e-3)


def test_tensor_pair_gives_same_scores(baseline):
    x, y = default_collate(list(get_poisoned_data()))
    assert audit(get_backdoored_model(), (x, y.numpy()), FRACTION).scores.equal(baseline.scores)


@pytest.mark.parametrize(
    "loader_options",
    [
        {"batch_size": 64, "sampler": SubsetRandomSampler(range(200, 1200))},
        {"batch_size": 64, "sampler": np.arange(200, 1200)},
        {"batch_size": 64, "sampler": torch.arange(200, 1200)},
        {"batch_sampler": torch.arange(200, 1200).split(64)},
    ],
)
def test_examples_excluded_by_sampler_are_not_scored_or_kept(loader_options):
    result = audit(get_backdoored_model(), DataLoader(get_poisoned_data(), **loader_options), FRACTION)
    assert result.scores[:200].isnan().all()
    assert result.keep.min() >= 200
    assert compute_recall(result, get_poisoned_data().poisons[get_poisoned_data().poisons >= 200]) == 1


def test_audit_preserves_model_and_rng_and_retains_no_batches():
    alive = weakref.WeakSet()
    alive_counts = []

    def augment(items):
        x, y = default_collate(items)
        alive.add(x := x + 0.01 * torch.randn_like(x))
        alive_counts.append(len(alive))
        return {"label": y, "image": x}

    net = copy.deepcopy(get_backdoored_model()).train()
    weights = copy_state_dict(net)
    rng_state = torch.get_rng_state()
    assert compute_recall(audit(net, DataLoader(get_poisoned_data(), 50, collate_fn=augment), FRACTION)) == 1
    assert (len(alive_counts), max(alive_counts)) == (1200 / 50, 2)
    assert net.training
    assert torch.get_rng_state().equal(rng_state)
    assert not any(module._forward_hooks for module in net.modules())
    assert_same_weights(net, weights, atol=0)


def test_non_finite_examples_are_suspects():
    x, y = default_collate(list(get_poisoned_data()))
    x[5] = torch.nan
    x[6] = torch.inf
    result = audit(get_backdoored_model(), TensorDataset(x, y), FRACTION)
    assert result.suspects[:2].tolist() == [5, 6]
    assert compute_recall(result) == 1


def test_small_classes_are_listed_as_unchecked():
    result = audit(get_backdoored_model(), Subset(generate_clean_data(), [i for i in range(400) if i % 4 or i < 20]))
    assert result.unchecked_classes == [0]
    assert "Too small to audit: classes [0]" in str(result)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1200, 4)
        self.conv = nn.Conv2d(1, 300, 3)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return self.head(F.max_pool2d(self.conv(x).relu_(), 3).flatten(1))


def build_transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 16), block, nn.Flatten(), nn.Linear(128, 4))


def build_shared_activation_mlp():
    relu = nn.ReLU()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), relu, nn.Linear(32, 16), relu, nn.Linear(16, 4))


@pytest.mark.parametrize(
    ("build_model", "layers"),
    [
        (build_network, ["3", "7"]),
        (Functional, ["conv"]),
        (build_shared_activation_mlp, ["2", "2"]),
        (build_transformer, ["2.norm1", "2.linear1", "2.norm2"]),
        (lambda: torch.compile(build_network(), backend="eager"), ["_orig_mod.3", "_orig_mod.7"]),
    ],
)
def test_hidden_layers_are_selected(build_model, layers):
    assert audit(build_model(), generate_clean_data(100)).layers == layers


def test_named_layer_is_used():
    result = audit(get_backdoored_model(), get_poisoned_data(), FRACTION, layer="7")
    assert (result.layers, result.poisoned_classes) == (["7"], [TARGET])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (generate_clean_data(100), {"layer": "fc"}, "no layer 'fc'. Its layers are: head, conv, unused"),
        (generate_clean_data(100), {"layer": "unused"}, "no tensor"),
        (generate_clean_data(100), {"contamination": 0.5}, "contamination"),
        (generate_clean_data(10), {}, "Too few rows"),
        (generate_clean_data(60), {}, "0 of the 4 classes"),
        (ChainDataset([]), {}, "by their index"),
        (DataLoader(generate_clean_data(100), batch_size=None), {}, "by their index"),
        (
            DataLoader(generate_clean_data(100), 10, collate_fn=lambda items: default_collate(items[1:])),
            {},
            "drops or adds",
        ),
        (TensorDataset(torch.rand(50, 1, 8, 8), torch.ones(50, 4)), {}, "multilabel"),
    ],
)
def test_invalid_arguments_are_rejected(data, options, message):
    with pytest.raises(ValueError, match=message):
        audit(Functional(), data, **options)


def test_plot_shows_top_suspects_and_literal_class_names(baseline):
    figure = baseline.plot(class_names=["a", "b", r"$\nonsense$", "d"], count=2)
    figure.savefig(io.BytesIO(), dpi=30)
    histogram, first, _, mean = figure.axes
    assert histogram.get_title() == r"$\nonsense$ looks poisoned"
    assert first.get_title() == f"#{baseline.suspects[0]}"
    corner = mean.images[0].get_array()[-3:, -3:, 0]
    assert corner[0, 0] - corner[0, 1] > 0.8


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_multiprocessing_context_is_reused(baseline):
    # Only a forked worker can be given a lambda.
    loader = DataLoader(
        get_poisoned_data(),
        128,
        collate_fn=lambda rows: default_collate(rows),
        num_workers=1,
        multiprocessing_context="fork",
    )
    assert torch.equal(audit(get_backdoored_model(), loader, FRACTION).suspects, baseline.suspects)
